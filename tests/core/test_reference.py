"""Everything else is compared with the reference, so the reference is compared with plain Python."""

import math
import struct
from fractions import Fraction

import numpy as np
import pytest
from helpers import DTYPES, METRICS, gaussian

from sluicedb import reference


def documented_sum(terms):
    lanes = [0.0] * 32
    for j, term in enumerate(terms):
        lanes[j % 32] += term
    for half in (16, 8, 4, 2, 1):
        lanes = [lanes[j] + lanes[j + half] for j in range(half)]
    return lanes[0]


def score(row, query, metric, add_up):
    if metric == "l2":
        return add_up((x - q) * (x - q) for x, q in zip(row, query, strict=True))
    dot = add_up(x * q for x, q in zip(row, query, strict=True))
    return dot if metric == "dot" else dot / math.sqrt(add_up(x * x for x in row) * add_up(q * q for q in query))


def to_float32(value):
    return struct.unpack("f", struct.pack("f", value))[0]


@pytest.mark.parametrize("width", [1, 31, 32, 33, 200])
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("metric", METRICS)
def test_sums_follow_the_documented_order(rng, metric, dtype, width):
    rows, queries = (gaussian(rng, count, width) * 10 ** rng.uniform(-3, 3, (count, width)) for count in (8, 3))
    rows, queries = rows.astype(DTYPES[dtype]), queries.astype(np.float32)
    want = [[score(row, query, metric, documented_sum) for row in rows.tolist()] for query in queries.tolist()]
    assert reference.wide_scores(rows, queries, metric).tolist() == want


@pytest.mark.parametrize("metric", METRICS)
def test_search_agrees_with_rational_arithmetic(rng, metric):
    """Sixteenths of small integers sum exactly in float64, so the order of summation cannot matter."""
    rows = rng.integers(1, 40, (20, 37)) / 16 * rng.choice([-1, 1], (20, 37))
    rows = rng.choice(rows, 60).astype(np.float32)
    queries = (rng.integers(-(2**16), 2**16, (4, 37)) / 16).astype(np.float32)
    eligible = rng.random(60) < 0.7
    scores, ids = reference.search(rows, queries, 25, metric, eligible)
    for i, query in enumerate(queries.tolist()):
        exact = {
            row: to_float32(score([*map(Fraction, rows[row].tolist())], [*map(Fraction, query)], metric, sum))
            for row in range(60)
            if eligible[row]
        }
        best = sorted(exact, key=lambda row: (exact[row] if metric == "l2" else -exact[row], row))[:25]
        assert ids[i].tolist() == best
        assert scores[i].tolist() == [exact[row] for row in best]


def test_rows_are_ranked_after_rounding():
    rows = np.array([[1, 0], [1, 2**-30], [1, 2**-23]], np.float32)
    assert reference.search(rows, np.ones((1, 2)), 3, "dot")[1].tolist() == [[2, 0, 1]]


def test_queries_are_rounded_to_float32_first():
    assert reference.wide_scores(np.ones((1, 1), np.float32), np.array([[1 + 2**-40]]), "l2").tolist() == [[0]]


def test_a_score_that_underflows_from_below_is_plain_zero():
    scores, ids = reference.search(np.array([[-1e-30], [0]], np.float32), np.array([[1e-30]]), 2, "dot")
    assert ids.tolist() == [[0, 1]]
    assert scores.tobytes() == bytes(8)


@pytest.mark.parametrize(("eligible", "count"), [(None, 3), ([True, False, True], 2), ([False] * 3, 0)])
def test_search_returns_no_more_than_the_eligible_rows(eligible, count):
    scores, ids = reference.search(np.eye(3, dtype=np.float32), np.eye(3)[:2], 8, "cosine", eligible)
    assert (scores.shape, scores.dtype) == ((2, count), np.float32)
    assert (ids.shape, ids.dtype) == ((2, count), np.int64)
