"""More rows pass the screen than a candidate list can hold. None may be lost."""

import corpora
import numpy as np
import pytest
from helpers import assert_answers, assert_exact, compiled, expected, gaussian, mask_of

from sluicedb import Index


@pytest.mark.compiled
def test_a_million_identical_rows(device):
    index = Index.build(np.broadcast_to(np.float32([3, 4]), (1_000_000, 2)), "dot", device=device)
    assert_answers(index, [[1, 1], [-1, 0]], 5, (np.float32([[7] * 5, [-3] * 5]), np.tile(np.arange(5), (2, 1))))


@pytest.mark.kernels
@pytest.mark.parametrize("metric", [compiled("cosine"), "dot", compiled("l2")])
def test_winners_that_no_sketch_can_tell_from_the_crowd(device, sized, rng, metric):
    """Two crowds of equal rows, with a few rows that are a hair better scattered from the first to the last."""
    count = sized(100_003, 2503)
    crowd, query = gaussian(rng, 2)
    rows = np.where(np.arange(count)[:, None] % 8 == 1, -crowd, crowd) * np.sign(crowd @ query)
    winners = np.linspace(0, count - 1, 7).astype(int)
    rows[winners] = rows[0] + np.float32(1e-5) * rng.uniform(1, 2, (7, 1)) * query
    want = expected(rows, query[None], 10, metric)
    assert set(want[1][0, :7]) == set(winners)
    assert_answers(Index.build(rows, metric, device=device), query[None], 10, want)


@pytest.mark.compiled
@pytest.mark.parametrize(("name", "k"), [("identical", 3), ("last_bits", 10), ("duplicates", 300), ("best_last", 10)])
def test_every_query_of_a_large_batch_overflows(device, rng, name, k):
    rows, queries = corpora.make(name, rng, 40_001 if device == "cuda" else 10_001, 5)
    assert_exact(
        Index.build(rows, "l2", device=device), rows, rng.choice(queries, 1100 if device == "cuda" else 130), k
    )


@pytest.mark.compiled
def test_one_query_overflows_beside_others_that_do_not(device, rng):
    rows, queries = gaussian(rng, 40_001), gaussian(rng, 3)
    rows[rng.random(len(rows)) < 0.8] = queries[1]
    queries[::2] -= queries[1]
    index = Index.build(rows, device=device)
    assert_exact(index, rows, queries, 10)
    assert_exact(index, rows, queries[::2], 10)  # nothing is left over from the search before


@pytest.mark.compiled
def test_ties_go_to_the_lowest_eligible_rows_wherever_they_are_stored(device, rng):
    rows = np.tile(gaussian(rng, 1), (50_000, 1))
    index = Index.build(rows, device=device)
    index.update([9, 4, 30_000], rows[:3])
    index.remove([0, 5])
    assert_exact(index, rows, rows[:1], 8, ~mask_of([0, 1, 5, 6], len(rows)), exclude=[1, 6])
