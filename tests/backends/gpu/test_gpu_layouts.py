"""The layouts that the GPU backend chooses only for huge searches, imposed on small ones.

This is how the interpreter and compute-sanitizer reach grouped bounds, full lists and batches of several passes.
"""

import corpora
import numpy as np
import pytest
from helpers import assert_exact, assert_same, compiled, expected, gaussian, plans

from sluicedb import Index

pytestmark = [pytest.mark.triton, pytest.mark.sanitize]


@pytest.mark.quick
@pytest.mark.parametrize("group_bits", [1, 3, compiled(6)])
def test_rows_that_share_a_bound(device, sized, rng, impose, group_bits):
    """The last block is ragged, and each group mixes rows that may be returned with rows that may not."""
    rows, queries = corpora.make("clusters", rng, sized(20_011, 2501), 2)
    rows[-1], eligible = queries[0], rng.random(len(rows)) < 0.7
    eligible[-1] = True
    index = Index.build(rows, device=device)
    impose(index, group_bits)
    assert_exact(index, rows, queries, 10, eligible, only=eligible)


@pytest.mark.quick
@pytest.mark.parametrize("group_bits", [0, compiled(2)])
def test_a_full_list_of_groups(device, rng, impose, group_bits):
    rows, queries = corpora.make("last_bits", rng, 1501, 2)
    index = Index.build(rows, "l2", device=device)
    impose(index, group_bits, candidate_capacity=4)
    assert_exact(index, rows, queries, 10)


@pytest.mark.parametrize(
    ("name", "group_bits", "k"),
    [("best_last", 0, 10), ("gaussian", 2, 4), *(compiled(name, 1, 300) for name in ("best_last", "duplicates"))],
)
def test_a_full_list_of_kept_keys_is_cut_down(device, sized, rng, impose, name, group_bits, k):
    """One stripe gives too few seeds to set a useful threshold, or any."""
    rows, queries = corpora.make(name, rng, sized(30_011, 5003), sized(3, 1))
    index, eligible = Index.build(rows, "dot", device=device), np.arange(len(rows)) % 50 != 7
    impose(index, group_bits, stripes=1, kept_capacity=2 * k + sized(4096, 1400))
    assert_exact(index, rows, queries, k, eligible, only=eligible)


@pytest.mark.parametrize(("group_bits", "k"), [(0, 10), compiled(0, 300), compiled(3, 10), compiled(5, 70)])
def test_a_warp_for_each_query(device, sized, rng, impose, monkeypatch, group_bits, k):
    monkeypatch.setattr("sluicedb.backends.gpu.dense.layout.ONE_WARP_BATCH", 1)
    monkeypatch.setattr("sluicedb.backends.gpu.dense.layout.ONE_WARP_POSITIONS", 10**6)
    rows, queries = corpora.make("clusters", rng, sized(40_011, 701), sized(3, 1))
    index = Index.build(rows, "l2", device=device)
    impose(index, group_bits)
    assert_exact(index, rows, queries, k)


@pytest.mark.parametrize("name", ["gaussian", compiled("last_bits"), compiled("duplicates")])
@pytest.mark.parametrize("metric", ["cosine", compiled("dot"), compiled("l2")])
def test_members_ruled_out_by_the_int8_sketch(device, sized, rng, impose, name, metric):
    rows, queries = corpora.make(name, rng, sized(20_011, 1101), sized(3, 1))
    index = Index.build(rows, metric, device=device)
    impose(index, 1, refining=True)
    assert_exact(index, rows, queries, 10)
    scores, ids = expected(rows, queries[:1], len(rows), metric)
    inside = scores[0] <= scores[0, 30] if metric == "l2" else scores[0] >= scores[0, 30]
    for plan in plans(index):
        assert_same(index.search_range(queries[0], scores[0, 30]), (scores[0, inside], ids[0, inside]), plan)


@pytest.mark.parametrize("group_bits", [1, compiled(0), compiled(4)])
def test_a_filter_that_is_listed(device, sized, rng, impose, group_bits):
    """Several programs count and list the mask, whose last span is ragged and whose last slot is allowed."""
    rows, queries = gaussian(rng, sized(50_021, 4201)), gaussian(rng, sized(3, 1))
    rows[-1], eligible = queries[0], rng.random(len(rows)) < 0.15
    eligible[-1] = True
    index = Index.build(rows, device=device)
    impose(index, group_bits)
    assert_exact(index, rows, queries, 10, eligible, only=eligible)


@pytest.mark.parametrize(("count", "k"), [(2300, 1300), *(compiled(30_011, k) for k in (257, 1024, 5000, 30_011))])
def test_hits_that_are_merged_from_runs(device, sized, rng, count, k):
    rows, queries = corpora.make("duplicates", rng, count, sized(3, 1))
    index = Index.build(rows, "l2", device=device)
    assert_exact(index, rows, queries, k)
    few = np.arange(count) < 200
    assert_same(index.searcher(len(queries), k)(queries, only=few), expected(rows, queries, k, "l2", few))


@pytest.mark.parametrize(("one_warp", "k"), [(True, 280), compiled(False, 2100), compiled(False, 4500)])
def test_barely_more_seeds_than_k(device, rng, impose, monkeypatch, one_warp, k):
    """They are more than a program holds at once, yet all of them may be kept."""
    monkeypatch.setattr("sluicedb.backends.gpu.dense.layout.ONE_WARP_BATCH", 1 if one_warp else 10**6)
    monkeypatch.setattr("sluicedb.backends.gpu.dense.layout.ONE_WARP_POSITIONS", 10**6)
    rows, queries = gaussian(rng, k + 20), gaussian(rng, 2)
    index = Index.build(rows, "dot", device=device)
    impose(index, 0)
    assert_exact(index, rows, queries, k)


def test_a_few_numpy_queries_get_hits_of_their_own(device, rng):
    """They pass through memory that the thread keeps, which the next search uses again."""
    rows, queries = gaussian(rng, 40), gaussian(rng, 4).astype(">f8")
    index, few = Index.build(rows, device=device), np.arange(40) < 2
    first, second = index.search(queries[::2], 3), index.search(queries[1::2], 3, only=few)
    assert_same(first, expected(rows, queries[::2], 3, "cosine"))
    assert_same(second, expected(rows, queries[1::2], 3, "cosine", few))
    queries[1, 0] = 1e300
    with pytest.raises(ValueError, match=r"queries\[1\] holds 1e\+300"):
        index.search(queries)


@pytest.mark.parametrize("k", [3, compiled(2100)])
def test_a_batch_of_several_passes(device, sized, rng, impose, k):
    rows, queries = gaussian(rng, sized(3001, 301)), gaussian(rng, 3)
    index = Index.build(rows, device=device)
    impose(index, 0, most_queries=2)
    assert_exact(index, rows, queries, k)
    queries[2, 5] = np.nan
    with pytest.raises(ValueError, match=r"queries\[2\]"):
        index.search(queries, k)
