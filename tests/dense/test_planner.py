"""The planner follows the data, and does not stay put off by a few hard queries."""

import numpy as np
import pytest
from helpers import gaussian

from sluicedb import Index
from sluicedb.backends.protocols.backend import Plan, SearchJob
from sluicedb.core.bounds import Tier
from sluicedb.core.vectors import VectorSpec

pytestmark = pytest.mark.compiled

ROWS = 200_000


def planned(index, batch, eligible=ROWS):
    return index._version.planner.plan(SearchJob(ROWS, eligible, batch, 10)).tier


def test_it_screens_ordinary_data_and_scores_a_few_eligible_rows_directly(device, rng):
    index = Index.build(gaussian(rng, ROWS), device=device)
    index.search(gaussian(rng, 512))
    assert planned(index, 512) == Tier.INT8
    # The CPU packs so few into one tile, and bounds them sooner than it could set up a scan to score them.
    assert planned(index, 1, eligible=50) == (Tier.FLOAT if device == "cpu" else Tier.EXACT)


def test_one_large_batch_is_enough_to_leave_sketches_that_do_not_prune(device, rng):
    rows, queries = gaussian(rng, ROWS), gaussian(rng, 512)
    rows[:, :4] *= 1000
    queries[:, :4] = 0
    index = Index.build(rows, "dot", device=device)
    index.search(queries)
    assert planned(index, 512) == Tier.FLOAT


def test_a_few_queries_that_tie_every_row_do_not_unscreen_a_large_batch(device, rng):
    index, queries = Index.build(gaussian(rng, ROWS), "dot", device=device), gaussian(rng, 512)
    queries[:4] = queries[64::128] = 0
    index.search(queries)
    assert planned(index, 512) != Tier.EXACT


def test_similar_searches_share_a_plan(device, rng, monkeypatch):
    index = Index.build(gaussian(rng, ROWS), device=device)
    before = planned(index, 60)
    monkeypatch.setattr(index._version.planner, "_compare", None)
    assert planned(index, 61, eligible=ROWS - 5) == before


@pytest.mark.parametrize("rows", [10**6, 3 * 10**8, 2**31 - 1])
@pytest.mark.parametrize(("batch", "k"), [(1, 10), (1024, 10), (100_000, 1000), (3, 45_000)])
def test_gpu_scratch_is_bounded_at_any_size(torch, rows, batch, k):
    from sluicedb.backends.gpu.dense.costs import best_layout
    from sluicedb.backends.gpu.runtime.vendors import GpuTarget

    job = SearchJob(rows, rows, batch, k).rounded()
    layout, _ = best_layout(
        GpuTarget("sm_90", 132), VectorSpec(96, "l2", "float16"), job, Plan(Tier.INT8, min(rows, 5 * k))
    )
    assert layout.scratch <= 256 * 10**6
    assert k > 10 or layout.job.batch >= min(batch, 64)


@pytest.mark.parametrize("rows", [10**6, 3 * 10**8, 2**31 - 1])
@pytest.mark.parametrize(("batch", "k"), [(1, 10), (1024, 10), (100_000, 1000), (3, 45_000)])
def test_gpu_scratch_is_bounded_in_a_pca_tier(torch, rows, batch, k):
    from sluicedb.backends.gpu.dense.costs import best_layout
    from sluicedb.backends.gpu.runtime.vendors import GpuTarget

    job, plan = SearchJob(rows, rows, batch, k).rounded(), Plan(Tier.PCA_1, min(rows, 50 * k), planes=1)
    assert best_layout(GpuTarget("sm_90", 132), VectorSpec(96, "l2", "float16"), job, plan)[0].scratch <= 256 * 10**6


def test_it_returns_to_the_sketches_after_queries_that_tie_every_row(device, rng):
    index, queries = Index.build(gaussian(rng, ROWS), "dot", device=device), gaussian(rng, 8)
    for _ in range(24):
        index.search(np.zeros_like(queries))
    for _ in range(100 if device == "cpu" else 4000):
        index.search(queries)
    plan = index._version.planner.plan(SearchJob(ROWS, ROWS, 8, 10))
    assert plan.tier in (Tier.INT4, Tier.INT8) and plan.candidates < ROWS / 10


def test_four_bits_must_win_by_a_margin(rng, monkeypatch):
    index = Index.build(gaussian(rng, 1000, 128), device="cpu")
    for batch, cost, tier in [(1, 97, Tier.INT8), (2, 93, Tier.INT4)]:
        costs = {Tier.INT4: cost, Tier.INT8: 100}
        monkeypatch.setattr(index._version.backend, "cost", lambda _, job, plan, costs=costs: costs.get(plan.tier, 999))
        assert planned(index, batch) == tier
