"""The layouts that a PCA tier gets only in huge searches, imposed on small ones, as in `test_gpu_layouts`."""

import numpy as np
import pytest
from dense_answers import score_at, within
from helpers import Model, assert_same, compiled
from pca_fixtures import WIDE, build, make, pca_tiers

from sluicedb.dense import audit

pytestmark = [pytest.mark.triton, pytest.mark.sanitize, pytest.mark.usefixtures("few_rows_suffice")]


@pytest.fixture
def check(device):
    """check(index, rows, queries, k, allowed) compares a search and a range search with the reference.

    It does so in every PCA tier, or on the interpreter in the first and last.
    """

    def check(index, rows, queries, k, allowed=None):
        model, tiers, eligible = Model(rows, index.metric), pca_tiers(index), True if allowed is None else allowed
        threshold = score_at(model, queries[0], 30)
        nearest, ranges = model.search(queries, k, eligible), within(model, queries[:2], threshold, eligible)
        for tier in {tiers[0], tiers[-1]} if device == "interpreter" else tiers:
            with audit.forced(index, tier):
                assert_same(index.search(queries, k, only=allowed), nearest, tier.name)
                for hits, want in zip(index.search_range(queries[:2], threshold, only=allowed), ranges, strict=True):
                    assert_same(hits, want, tier.name)

    return check


def with_neighbours(rng, count, batch, **options):
    """The first query's hits are side by side, in one group, and in the last row, which is in a ragged block."""
    rows, queries = make("outlier_rows", rng, count, batch, **options)
    queries[0], close = rows[3], [10, 11, 12, 74, 138, 139, 266, 394, count - 1]
    rows[close] = queries[0] + 0.05 * rows[np.subtract(close, 1)]
    return rows, queries


@pytest.mark.parametrize("share", [compiled(1), 0.7, 0.3], ids=["all", "masked", "listed"])
@pytest.mark.parametrize(("group_bits", "subgroup"), [compiled(0, 4), (1, 2), (2, 4), compiled(7, 2), compiled(7, 4)])
def test_rows_that_share_a_bound(device, sized, rng, impose, check, group_bits, subgroup, share):
    rows, queries = with_neighbours(rng, sized(20_011, 1101), 2)
    index, allowed = build(rows, "l2", device), rng.random(len(rows)) < share
    allowed[[-1, 7]] = True, False
    impose(index, group_bits, subgroup=subgroup)
    check(index, rows, queries, 6, None if share == 1 else allowed)


@pytest.mark.quick
def test_a_group_whose_second_bound_also_passes(device, rng, impose):
    rows, queries = with_neighbours(rng, 701, 1)
    index = build(rows, "l2", device)
    impose(index, 2)
    with audit.forced(index, pca_tiers(index)[0]):
        assert_same(index.search(queries, 8), Model(rows, "l2").search(queries, 8))


@pytest.mark.parametrize(
    ("name", "group_bits"), [("duplicates", 1), compiled("queries_outside", 0), compiled("outlier_rows", 3)]
)
def test_a_full_list_of_groups(device, sized, rng, impose, check, name, group_bits):
    rows, queries = make(name, rng, sized(5003, 701), sized(3, 1))
    index = build(rows, "l2", device)
    impose(index, group_bits, candidate_capacity=2)
    check(index, rows, queries, 10)


@pytest.mark.parametrize("k", [3, compiled(300)])
def test_a_full_list_of_kept_keys_is_cut_down(device, sized, rng, impose, check, k):
    """One stripe gives too few seeds to set a useful threshold, or any."""
    rows, queries = make("queries_outside", rng, sized(10_007, 1701), sized(3, 1))
    index = build(rows, "l2", device)
    impose(index, 1, subgroup=2, stripes=1, kept_capacity=2 * k + 1024)
    check(index, rows, queries, k)


@pytest.mark.parametrize("tasks", [4, compiled(1), compiled(1000)])
def test_queries_that_share_out_their_rescoring(device, sized, rng, impose, check, tasks):
    """With a small queue, not every query gets the programs that it asks for."""
    rows, queries = make("queries_outside", rng, sized(5003, 401), sized(9, 5))
    index = build(rows, "l2", device)
    impose(index, 1, task_rows=16, task_capacity=tasks)
    check(index, rows, queries, 5)


@pytest.mark.parametrize(("group_bits", "k"), [(1, 3), compiled(0, 100), compiled(4, 10), compiled(2, 300)])
def test_a_warp_for_each_query_and_seeds_from_the_highest_bounds(
    device, sized, rng, impose, check, monkeypatch, group_bits, k
):
    monkeypatch.setattr("sluicedb.backends.gpu.dense.layout.ONE_WARP_BATCH", 1)
    rows, queries = with_neighbours(rng, sized(20_011, 701), sized(3, 1))
    index = build(rows, "l2", device)
    impose(index, group_bits)
    check(index, rows, queries, k)


@pytest.mark.compiled
@pytest.mark.parametrize("subgroup", [2, 4])
@pytest.mark.parametrize("batch", [100, 530])
def test_wide_tiles_of_queries(device, rng, impose, check, batch, subgroup):
    rows, queries = with_neighbours(rng, 10_007, 5)
    index = build(rows, "l2", device)
    impose(index, 2, subgroup=subgroup)
    check(index, rows, np.resize(queries, (batch, rows.shape[1])), 10)


def test_a_batch_of_several_passes(device, sized, rng, impose, check):
    rows, queries = with_neighbours(rng, sized(3001, 401), 3)
    index = build(rows, "l2", device)
    impose(index, 0, most_queries=2, subgroup=2)
    check(index, rows, queries, 3)


def test_candidates_ruled_out_by_the_int8_sketch(device, sized, rng, impose, check, any_rows_suffice):
    rows, queries = with_neighbours(rng, sized(5003, 401), sized(3, 1), width=WIDE)
    index = build(rows, "l2", device)
    impose(index, 1, refining=True)
    check(index, rows, queries, 10)
