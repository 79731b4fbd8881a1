"""`groups=` gives the best row of each of the k best groups, however the top rows are shared out."""

import corpora
import numpy as np
import pytest
from dense_answers import assert_groups, best_of_groups
from dense_fixtures import HISTORIES, SPECS, churned, place
from helpers import WIDTH, Model, assert_same, compiled, gaussian, mask_of

from sluicedb import Index
from sluicedb.dense import groups as grouping


@pytest.mark.quick
@pytest.mark.parametrize(("metric", "dtype"), SPECS)
def test_metrics_and_storage_types(device, sized, rng, metric, dtype):
    rows, queries = corpora.make("clusters", rng, sized(3001, 201), sized(4, 1), dtype=dtype)
    groups = rng.integers(len(rows) // 10, size=len(rows))
    assert_groups(Index.build(rows, metric, device=device), Model(rows, metric), queries, 5, groups)


@pytest.mark.compiled
@pytest.mark.parametrize("name", ["duplicates", "identical", "small_integers"])
def test_ties_go_to_the_lower_row_within_and_between_groups(device, rng, name):
    rows, queries = corpora.make(name, rng, 3001, 3)
    groups = 50 - np.arange(3001) // 400 * 3 - rng.integers(2, size=3001)
    assert_groups(Index.build(rows, "dot", device=device), Model(rows, "dot"), queries, 10, groups)


@pytest.mark.compiled
def test_one_group_holds_the_top_100_000_rows(device, rng):
    rows, queries = gaussian(rng, 103_001), gaussian(rng, 2)
    model, groups = Model(rows, "cosine"), np.arange(len(rows)) // 3
    groups[model.search(queries[:1], 100_000)[1]] = -7
    assert_groups(Index.build(rows, device=device), model, queries, 10, groups)


@pytest.mark.compiled
@pytest.mark.parametrize("k", [1, 4, 6, 10])
def test_few_large_groups(device, rng, k):
    """Each group is a cluster larger than any one search looks at, and queries meet the groups in different orders."""
    centres, groups = 4 * gaussian(rng, 6), rng.integers(6, size=6001)
    rows, queries = centres[groups] + gaussian(rng, 6001), centres[[0, 1, 1, 5, 0]] + gaussian(rng, 5)
    index, model, allowed = Index.build(rows, "l2", device=device), Model(rows, "l2"), rng.random(6001) < 0.9
    assert_groups(index, model, queries, k, groups)
    assert_groups(index, model, queries, k, groups, allowed & (groups != 1), only=allowed, exclude=groups == 1)


def test_a_further_search_leaves_out_the_groups_found(device):
    rows, groups = np.arange(400.0)[:, None], np.repeat([5, 3, 9], [397, 2, 1])
    hits = Index.build(rows, "l2", device=device).search([0], 2, groups=groups)
    assert (hits.ids.tolist(), hits.scores.tolist()) == ([0, 397], [0, 397**2])


@pytest.mark.compiled
@pytest.mark.parametrize("history", HISTORIES)
@pytest.mark.parametrize("lopsided", [False, True])
def test_after_writes_and_under_filters(device, rng, history, lopsided):
    index, model = churned(rng, gaussian(rng, 3001), "cosine", device, history)
    queries, groups, few = gaussian(rng, 3), rng.integers(200, size=3001), np.arange(0, 3001, 500)
    if lopsided:
        groups[rng.random(3001) < 0.995] = 0
    assert_groups(index, model, queries, 8, groups)
    assert_groups(index, model, queries, 8, groups, groups % 3 != 1, exclude=groups % 3 == 1)
    assert_groups(index, model, queries, 8, groups, mask_of(few, 3001), only=few)
    assert_groups(index, model, queries, 8, groups, False, only=[])


@pytest.mark.compiled
def test_a_batch_taken_a_few_queries_at_a_time(device, rng, monkeypatch):
    monkeypatch.setattr(grouping, "HITS_AT_ONCE", 3 * WIDTH)
    rows, queries = gaussian(rng, 1001), gaussian(rng, 11)
    groups = np.where(rng.random(1001) < 0.99, 0, np.arange(1001))
    assert_groups(Index.build(rows, device=device), Model(rows, "cosine"), queries, 6, groups)


@pytest.mark.compiled
def test_a_group_for_each_row_is_a_plain_search(device, rng):
    rows, queries = gaussian(rng, 2501), gaussian(rng, 2)
    index, groups = Index.build(rows, device=device), rng.permutation(2501)
    for k in (10, 2100, 2**40):
        assert_same(index.search(queries, k, groups=groups), Model(rows, "cosine").search(queries, k))


@pytest.mark.compiled
def test_any_integers_label_the_groups(device, rng, torch):
    rows, queries, kinds = gaussian(rng, 1001), gaussian(rng, 2), np.repeat([0, 1, 2], [997, 3, 1])
    index, model = Index.build(rows, device=device), Model(rows, "cosine")
    on_device = torch.tensor(kinds, dtype=torch.int32, device=place(device))
    want = best_of_groups(model, queries, 4, kinds)
    extremes = np.int64([-(2**63), -1, 2**63 - 1])[kinds], np.uint64([2**64 - 1, 2**64 - 2, 0])[kinds]
    for groups in (kinds.tolist(), kinds.astype(">i2"), *extremes, on_device):
        assert_same(index.search(queries, 4, groups=groups), want)
    assert_same(index.search(queries, 4, groups=kinds > 0), best_of_groups(model, queries, 4, kinds > 0))
    hits = index.search(torch.tensor(queries, device=on_device.device), 4, groups=on_device)
    assert hits.ids.device == on_device.device
    assert_same(hits, want)


@pytest.mark.parametrize("count", [0, 1, compiled(5)])
def test_one_group_or_none(device, rng, count):
    rows, queries, groups = gaussian(rng, count), gaussian(rng, 2), np.zeros(count, int)
    index = Index.build(rows, device=device)
    scores, ids = best_of_groups(Model(rows, "cosine"), queries, 3, groups)
    assert_same(index.search(queries, 3, groups=groups), (scores, ids))
    assert_same(index.search(queries[0], 3, groups=groups), (scores[0, :1], ids[0, :1]))
    assert index.search(queries[:0], 3, groups=groups).ids.shape == (0, min(3, count))


def test_what_is_refused(device, rng):
    index, queries = Index.build(gaussian(rng, 9), device=device), gaussian(rng, 3)
    index.remove([8])
    for groups, error in [(range(8), ValueError), (np.zeros((9, 1), int), ValueError), (np.zeros(9), TypeError)]:
        with pytest.raises(error, match="groups"):
            index.search(queries, groups=groups)
    queries[2, 0] = np.nan
    with pytest.raises(ValueError, match=r"queries\[2\] holds NaN"):
        index.search(queries, groups=range(9))


def test_a_result_too_large_for_memory_is_refused(rng, monkeypatch):
    index = Index.build(gaussian(rng, 3000), device="cpu")
    monkeypatch.setattr("sluicedb.core.memory.free_host_bytes", lambda: 10**7)
    with pytest.raises(MemoryError):
        index.search(gaussian(rng, 3000), 3000, groups=np.arange(3000))
