"""`search_range` gives exactly the rows that reach the threshold, best first."""

import corpora
import numpy as np
import pytest
from dense_answers import assert_ranges, score_at, within
from dense_fixtures import HISTORIES, SPECS, churned, place
from helpers import METRICS, WIDTH, Model, assert_exact, assert_same, compiled, gaussian, mask_of

from sluicedb import Index


@pytest.mark.kernels
@pytest.mark.compiled
@pytest.mark.parametrize("metric", METRICS)
@pytest.mark.parametrize("name", corpora.CORPORA)
def test_hard_corpora_with_the_threshold_on_a_score(device, rng, name, metric):
    rows, queries = corpora.make(name, rng, 1501, 3)
    index, model = Index.build(rows, metric, device=device), Model(rows, metric)
    for q, rank in [(0, 20), (2, 1)]:
        assert assert_ranges(index, model, queries, score_at(model, queries[q], rank))[q] >= rank


@pytest.mark.compiled
@pytest.mark.parametrize("size", [1e9, 9e17])
def test_large_rows_that_a_sketch_holds_without_error(device, size):
    rows = np.float32([[size, 0], [-size, 0], [0, 0]])
    index = Index.build(rows, "l2", device=device)
    assert assert_ranges(index, Model(rows, "l2"), rows, 1) == [1, 1, 1]
    assert_exact(index, rows, rows, 2)


@pytest.mark.quick
@pytest.mark.kernels
@pytest.mark.sanitize
@pytest.mark.parametrize(("metric", "dtype"), SPECS)
def test_metrics_and_storage_types(device, sized, rng, metric, dtype):
    rows, queries = corpora.make("clusters", rng, sized(1031, 301), 2, dtype=dtype)
    index, model = Index.build(rows, metric, device=device), Model(rows, metric)
    assert assert_ranges(index, model, queries, score_at(model, queries[0], 20))[0] >= 20


@pytest.mark.kernels
@pytest.mark.compiled
@pytest.mark.parametrize("metric", METRICS)
def test_the_threshold_is_rounded_to_float32_and_inclusive(device, rng, metric):
    rows, queries = gaussian(rng, 501), gaussian(rng, 1)
    index, model = Index.build(rows, metric, device=device), Model(rows, metric)
    score = score_at(model, queries[0], 20)
    stricter = np.nextafter(score, np.float32(-np.inf if metric == "l2" else np.inf))
    gap = float(stricter) - float(score)
    for threshold, count in [(score, 20), (float(score) + 0.4 * gap, 20), (float(score) + 0.6 * gap, 19)]:
        assert assert_ranges(index, model, queries, threshold) == [count]


@pytest.mark.kernels
@pytest.mark.parametrize("metric", ["l2", compiled("cosine"), compiled("dot")])
@pytest.mark.parametrize("size", [np.inf, compiled(1e300), compiled(3.4e38)])
def test_thresholds_beyond_every_score(device, rng, metric, size):
    """Rows that are filtered out stay out, though the worst infinity reaches an infinite threshold."""
    rows, queries, allowed = gaussian(rng, 101), gaussian(rng, 1), np.arange(101) % 3 != 0
    index, model = Index.build(rows, metric, device=device), Model(rows, metric)
    loosest = size if metric == "l2" else -size
    assert assert_ranges(index, model, queries, loosest, allowed, only=allowed) == [67]
    assert assert_ranges(index, model, queries, -loosest) == [0]


@pytest.mark.kernels
@pytest.mark.compiled
@pytest.mark.parametrize("metric", METRICS)
@pytest.mark.parametrize("threshold", [0.0, -0.0, 1e-60, -1e-60])
def test_a_threshold_of_zero(device, rng, metric, threshold):
    rows, queries = corpora.make("one_hot", rng, 1001, 2)
    model = Model(rows, metric)
    counts = assert_ranges(Index.build(rows, metric, device=device), model, queries, threshold)
    assert counts[-1] == ((rows == queries[-1]).all(axis=1).sum() if metric == "l2" else 1001)


@pytest.mark.compiled
@pytest.mark.parametrize("history", HISTORIES)
def test_after_writes_and_under_filters(device, rng, history):
    index, model = churned(rng, gaussian(rng, 2001), "cosine", device, history)
    queries, half, few, seen = gaussian(rng, 3), rng.random(2001) < 0.5, np.arange(0, 2001, 100), index.row_set()
    seen.add(few)
    assert min(assert_ranges(index, model, queries, 0.2)) > 0
    assert min(assert_ranges(index, model, queries, 0.1, half & ~mask_of(few, 2001), only=half, exclude=seen)) > 0
    assert assert_ranges(index, model, queries, -np.inf, mask_of(few, 2001), only=few) == [model.live[few].sum()] * 3
    assert assert_ranges(index, model, queries, -np.inf, False, only=[]) == [0] * 3


@pytest.mark.kernels
@pytest.mark.sanitize
@pytest.mark.parametrize(("hits", "batch"), [compiled(1, 4096), compiled(50, 7), compiled(700, 4096), (40, 2)])
def test_pieces_that_overflow_their_hits(device, sized, rng, limit_pieces, hits, batch):
    """Most queries have a few hits or none, but some have more than a whole piece holds."""
    rows, queries = gaussian(rng, sized(1001, 151)), gaussian(rng, sized(40, 2))
    queries[sized([11, 12, 39], [1])] *= 100
    limit_pieces(hits, batch)
    counts = assert_ranges(Index.build(rows, "dot", device=device), Model(rows, "dot"), queries, 24)
    assert min(counts) < 5 and max(counts) > sized(400, 40)


@pytest.mark.compiled
def test_a_batch_of_thousands(device, rng):
    """It takes two runs of queries, each of several passes, and is large enough for screens to be tried first."""
    rows, distinct, chosen = gaussian(rng, 20_001), gaussian(rng, 5), rng.integers(5, size=4200)
    want = within(Model(rows, "cosine"), distinct, 0.38)
    found = Index.build(rows, device=device).search_range(distinct[chosen], 0.38)
    assert [len(hits.ids) for hits in found] == [len(want[q][1]) for q in chosen]
    wanted = [want[q] for q in chosen]
    assert_same(*([np.concatenate(parts) for parts in zip(*lists, strict=True)] for lists in (found, wanted)))


@pytest.mark.triton
@pytest.mark.sanitize
@pytest.mark.parametrize(
    ("depth", "sizes"), [(1, {"candidate_capacity": 4}), compiled(3, {}), compiled(0, {"candidate_capacity": 4})]
)
def test_shared_bounds_full_lists_and_several_passes(device, sized, rng, impose, depth, sizes):
    rows, queries = corpora.make("clusters", rng, sized(20_011, 601), sized(5, 2))
    index, model, allowed = Index.build(rows, device=device), Model(rows, "cosine"), rng.random(len(rows)) < 0.7
    impose(index, depth, most_queries=sized(2, 1), **sizes)
    threshold = score_at(model, queries[-1], 40)
    assert assert_ranges(index, model, queries, threshold, allowed, only=allowed)[-1] > 4


@pytest.mark.compiled
def test_too_many_hits_are_refused_with_their_count(device, rng, limit_pieces):
    index, queries = Index.build(gaussian(rng, 2000), device=device), gaussian(rng, 50)
    limit_pieces(100, free=50_000)
    with pytest.raises(MemoryError, match=r"^2,000 hits do not fit in 50,000 bytes"):
        index.search_range(queries[0], -1)
    with pytest.raises(MemoryError, match=r"about 100,000, hits .* fewer queries"):
        index.search_range(queries, -1)
    assert len(index.search_range(queries[0], -1, only=range(500)).ids) == 500


@pytest.mark.parametrize("count", [0, 1])
def test_one_row_or_none(device, rng, count):
    rows, queries = gaussian(rng, count), gaussian(rng, 2)
    index, want = Index.build(rows, device=device), within(Model(rows, "cosine"), queries, -1)
    for hits, its in zip(index.search_range(queries, -1), want, strict=True):
        assert_same(hits, its)
    assert_same(index.search_range(queries[1], -1), want[1])
    assert index.search_range(queries[:0], -1) == []


@pytest.mark.compiled
def test_tensors_give_tensors(device, rng, torch):
    rows, queries = gaussian(rng, 501), gaussian(rng, 3)
    given = torch.tensor(queries, device=place(device))
    found = Index.build(rows, device=device).search_range(given, torch.tensor(0.2, device=given.device))
    for hits, want in zip(found, within(Model(rows, "cosine"), queries, 0.2), strict=True):
        assert hits.scores.device == hits.ids.device == given.device
        assert_same(hits, want)


def test_what_is_refused(device, rng):
    queries = gaussian(rng, 3)
    for index in (Index.build(queries, device=device), Index(WIDTH, device=device)):
        for threshold, error in [(np.nan, ValueError), ("0.5", TypeError), (None, TypeError), ([0.5] * 3, TypeError)]:
            with pytest.raises(error, match="threshold"):
                index.search_range(queries, threshold)
        with pytest.raises(ValueError, match=r"queries\[1\] is a zero vector"):
            index.search_range(queries * [[1], [0], [1]], 0.5)
