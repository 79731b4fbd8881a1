"""Screening is exact only if no bound is ever below the true score, and fast only if most bounds are close to it."""

import corpora
import ml_dtypes
import numpy as np
import pytest
from dense_answers import assert_bounded, true_scores
from helpers import DTYPES, METRICS, WIDTH, compiled, drifted, gaussian

from sluicedb import Index
from sluicedb.core.bounds import Tier
from sluicedb.dense import audit

pytestmark = pytest.mark.kernels


@pytest.mark.parametrize("metric", METRICS)
@pytest.mark.parametrize("name", corpora.CORPORA)
def test_no_bound_is_below_the_score(device, sized, rng, name, metric):
    rows, queries = corpora.make(name, rng, sized(2001, 301), 7)
    assert_bounded(Index.build(rows, metric, device=device), rows, queries)


@pytest.mark.compiled
@pytest.mark.parametrize("metric", METRICS)
def test_narrow_rows(device, rng, metric):
    """In two dimensions errors often line up by chance, and only the slack for rounding is left."""
    for name in corpora.CORPORA:
        rows, queries = corpora.make(name, rng, 1001, 7, width=2)
        assert_bounded(Index.build(rows, metric, device=device), rows, queries)


@pytest.mark.parametrize(
    ("dtype", "metric", "end"),
    [
        ("float16", "dot", "smallest"),
        ("float16", "dot", "largest"),
        compiled("bfloat16", "cosine", "smallest"),  # the interpreter misreads bfloat16's subnormals
        ("bfloat16", "cosine", "largest"),
        ("bfloat16", "l2", "largest"),
    ],
)
def test_ends_of_the_half_precision_ranges(device, sized, rng, dtype, metric, end):
    limits = ml_dtypes.finfo(DTYPES[dtype])
    largest = float(limits.max) if metric == "cosine" else min(float(limits.max), 1e17)
    step = float(limits.smallest_subnormal) if end == "smallest" else largest / 100
    rows = (step * rng.integers(-100, 101, (sized(1001, 101), WIDTH))).astype(DTYPES[dtype])
    queries = corpora.powers_of_ten(rng, gaussian(rng, 7), -10, 10).astype(np.float32)
    assert_bounded(Index.build(rows, metric, device=device), rows, queries)


@pytest.mark.triton
@pytest.mark.parametrize("metric", ["cosine", compiled("dot"), compiled("l2")])
@pytest.mark.parametrize("width", [72, compiled(4096)])
def test_float16_rows_that_are_multiplied_as_stored(device, sized, rng, metric, width):
    """Rows that line up with a query's rounding, sums that only ever lose, and subnormals beside a large factor."""
    queries, count = gaussian(rng, 7, width), sized(500, 50)
    queries[:, 0] = 127  # so that a level is 1
    queries[1:4, 1:] = np.abs(queries[1:4, 1:]).astype(np.float16) * np.float32([[1], [2**-11], [2**-17]])
    queries[4, 1:] = 1 + 2**-11 - 2**-20  # all rounded down, by nearly half a unit
    signs = np.sign(queries - queries.astype(np.float16))
    signs[:, 0] = 1
    faint = 2.0**-24 * rng.integers(1, 4, (count, width))
    rows = np.concatenate([signs, np.abs(gaussian(rng, count, width)), faint, gaussian(rng, count, width)])
    rows = rows.astype(np.float16)
    assert_bounded(Index.build(rows, metric, device=device), rows, queries)


def test_cosine_over_the_whole_float32_range(device, sized, rng):
    rows = corpora.powers_of_ten(rng, gaussian(rng, sized(2001, 101)), -43, 37.5).astype(np.float32)
    queries = gaussian(rng, 7) * np.logspace(-43, 37.5, 7, dtype=np.float32)[:, None]
    assert_bounded(Index.build(rows, "cosine", device=device), rows, queries)


@pytest.mark.parametrize("metric", ["dot", "l2"])
def test_zero_rows_and_queries(device, sized, rng, metric):
    rows, queries = gaussian(rng, sized(1001, 101)) + 1, gaussian(rng, 7)
    rows[::3] = queries[::3] = 0
    assert_bounded(Index.build(rows, metric, device=device), rows, queries)
    assert_bounded(Index.build(0 * rows, metric, device=device), 0 * rows, queries)


@pytest.mark.parametrize("metric", METRICS)
@pytest.mark.parametrize(("before", "after"), [(5, -1000), compiled(1e-20, 1e15), compiled(1e15, 1e-20)])
def test_rows_that_drift_after_the_centre_is_set(device, sized, rng, metric, before, after):
    old, new = before * (gaussian(rng, sized(5001, 301)) + 3), after * (gaussian(rng, sized(500, 30)) + 3)
    queries = np.concatenate([old[:2], new[:2], gaussian(rng, 3)])
    assert_bounded(drifted(old, new, metric, device), np.concatenate([old, new]), queries)


@pytest.mark.compiled
def test_the_widest_rows_at_the_largest_code(device, rng):
    """The integer sums are as large as they can be, and floating-point sums have the most rounding."""
    signs = rng.choice([-1, 1], 65_536)
    rows = np.array([np.ones(65_536), signs, 0.1 * signs, gaussian(rng, 1, 65_536)[0]], np.float32)
    rows = np.concatenate([rows, -rows])
    assert_bounded(Index.build(rows, "dot", device=device), rows, rows[:7])


@pytest.mark.quick
@pytest.mark.parametrize("metric", METRICS)
@pytest.mark.parametrize("shift", [compiled(0), 20])
def test_bounds_rule_out_most_rows(device, sized, rng, metric, shift):
    """An infinite bound would pass every other test. The shifted rows cannot be told apart without centring."""
    rows, queries = gaussian(rng, sized(5000, 300)) + shift, gaussian(rng, 7) + shift
    index = Index.build(rows, metric, device=device)
    best = true_scores(rows, queries, metric).max(axis=1, keepdims=True)
    most_that_survive = {Tier.INT4: 0.2, Tier.INT8: 0.02, Tier.FLOAT: 0.02 if shift == 0 else 1}
    assert Tier.INT8 in audit.tiers(index)
    for tier in set(audit.tiers(index)) - {Tier.EXACT}:
        assert (audit.upper_bounds(index, queries, tier) >= best).mean() <= most_that_survive[tier], tier.name
