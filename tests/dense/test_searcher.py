"""A searcher gives `search`'s answers from fixed buffers, flags bad queries, and on a GPU never waits."""

from contextlib import contextmanager

import corpora
import numpy as np
import pytest
from dense_fixtures import HISTORIES, SPECS, churned, place
from helpers import WIDTH, Model, assert_same, compiled, expected, gaussian, mask_of, on_host, plans

from sluicedb import Index


def searchers(index, batch, k):
    """A searcher keeps the plan that was in force when it was made."""
    return [(plan, index.searcher(batch, k)) for plan in plans(index)]


def without(want, bad, metric):
    """The answers `want`, with no hits for the bad queries."""
    scores, ids = map(np.copy, want)
    scores[bad], ids[bad] = np.inf if metric == "l2" else -np.inf, -1
    return scores, ids


@pytest.mark.compiled
@pytest.mark.parametrize(("metric", "dtype"), SPECS)
@pytest.mark.parametrize("name", ["clusters", "duplicates"])
def test_each_call_is_exact(device, rng, name, metric, dtype):
    rows, queries = corpora.make(name, rng, 3001, 9, dtype=dtype)
    batches = [(batch, expected(rows, batch, 10, metric)) for batch in np.split(queries, 3)]
    for plan, searcher in searchers(Index.build(rows, metric, device=device), 3, 10):
        for batch, want in batches:
            assert_same(searcher(batch), want, plan)
            assert searcher.status.tolist() == [0, 0, 0]


@pytest.mark.compiled
@pytest.mark.parametrize("history", HISTORIES)
def test_filters_change_from_call_to_call(device, rng, history):
    """The plan was made for all the rows, and must hold when fewer than k are left, or none."""
    index, model = churned(rng, gaussian(rng, 3001), "l2", device, history)
    queries, half, few = gaussian(rng, 2), rng.random(3001) < 0.5, np.flatnonzero(model.live)[::600]
    seen = index.row_set()
    seen.add(np.flatnonzero(half))
    calls = [
        ({"exclude": seen}, ~half),
        ({"only": few}, mask_of(few, 3001)),
        ({"only": half, "exclude": few}, half & ~mask_of(few, 3001)),
        ({"only": []}, False),
        ({}, True),
    ]
    for plan, searcher in searchers(index, 2, 10):
        for filters, allowed in calls:
            assert_same(searcher(queries, **filters), model.search(queries, 10, allowed), f"{plan}, {list(filters)}")


@pytest.mark.quick
@pytest.mark.sanitize
@pytest.mark.parametrize("metric", ["cosine", compiled("dot"), compiled("l2")])
def test_a_bad_query_has_no_hits_and_a_flag(device, sized, rng, metric):
    rows, good = gaussian(rng, sized(3001, 201)), gaussian(rng, sized(5, 2))
    queries, bad = good.copy(), sized([0, 2, 4], [0])
    queries[bad] = np.float32([[np.nan], [-np.inf], [0 if metric == "cosine" else 1e18]])[: len(bad)]
    want = expected(rows, good, 5, metric)
    for plan, searcher in searchers(Index.build(rows, metric, device=device), len(good), 5):
        for asked, flagged in [(queries, bad), (good, []), (np.full_like(good, np.nan), slice(None))][: sized(3, 1)]:
            hits, flags = searcher(asked), mask_of(flagged, len(good))
            assert_same(hits, without(want, flags, metric), plan)
            assert hits.counts.tolist() == np.where(flags, 0, 5).tolist(), plan
            assert searcher.status.tolist() == flags.tolist(), plan


@pytest.mark.parametrize("k", [compiled(2048), pytest.param(2049, marks=pytest.mark.sanitize), compiled(5000)])
@pytest.mark.compiled
def test_k_beyond_2048(device, rng, k):
    rows, good = corpora.make("small_integers", rng, 5000, 3)
    queries, model, some = good.copy(), Model(rows, "dot"), rng.random(5000) < 0.3
    queries[1, 0] = np.nan
    for plan, searcher in searchers(Index.build(rows, "dot", device=device), 3, k):
        assert_same(searcher(good), model.search(good, k), plan)
        assert_same(searcher(queries, only=some), without(model.search(good, k, some), 1, "dot"), plan)


@pytest.mark.compiled
@pytest.mark.parametrize("name", ["identical", "last_bits", "best_last"])
def test_corpora_that_no_screen_can_prune(device, rng, name):
    rows, queries = corpora.make(name, rng, 70_001, 2)
    want = expected(rows, queries, 10, "cosine")
    for plan, searcher in searchers(Index.build(rows, device=device), 2, 10):
        assert_same(searcher(queries), want, plan)


@pytest.mark.triton
@pytest.mark.sanitize
@pytest.mark.parametrize(
    ("name", "sizes"), [("last_bits", {"candidate_capacity": 4}), ("best_last", {"stripes": 1, "kept_capacity": 1420})]
)
def test_full_candidate_lists(device, sized, rng, impose, name, sizes):
    """The second call finds the scratch as the first left it."""
    rows, queries = corpora.make(name, rng, sized(30_011, 2003), 2)
    index, eligible = Index.build(rows, "dot", device=device), np.arange(len(rows)) % 50 != 7
    impose(index, 0, **sizes)
    for plan, searcher in searchers(index, 1, 10):
        for query in np.split(queries, 2)[: sized(2, 1)]:
            assert_same(searcher(query, only=eligible), Model(rows, "dot").search(query, 10, eligible), plan)


@pytest.mark.triton
@pytest.mark.sanitize
@pytest.mark.parametrize("k", [3, compiled(2100)])
def test_a_batch_of_several_passes(device, sized, rng, impose, k):
    rows, queries = gaussian(rng, sized(3001, 201)), gaussian(rng, 3)
    index, want = Index.build(rows, device=device), expected(rows, queries, k, "cosine")
    impose(index, 0, most_queries=2)
    queries[2, 5] = np.nan
    for plan, searcher in searchers(index, 3, k)[sized(0, -1) :]:
        assert_same(searcher(queries), without(want, 2, "cosine"), plan)
        assert searcher.status.tolist() == [0, 0, 1]


@pytest.mark.compiled
def test_later_writes_do_not_show(device, rng):
    rows, queries = gaussian(rng, 300), gaussian(rng, 2)
    index = Index.build(rows, device=device)
    searcher, seen = index.searcher(2, 400), index.row_set()
    index.update([1], queries[0])
    index.remove(range(100, 300))
    seen.add([*index.add(queries), 7])
    assert searcher.k == 300
    assert_same(searcher.search(queries, exclude=seen), Model(rows, "cosine").search(queries, 400, np.arange(300) != 7))


def test_one_row_and_one_query(device, rng):
    rows, query = gaussian(rng, 1), gaussian(rng, 1)
    assert_same(Index.build(rows, device=device).searcher(1)(query[0]), expected(rows, query, 10, "cosine"))


def test_the_buffers_are_fixed(device, rng, torch):
    rows, queries = gaussian(rng, 50), gaussian(rng, 2)
    searcher, given = Index.build(rows, device=device).searcher(1, 3), torch.tensor(queries, device=place(device))
    first, status = searcher(given[:1]), searcher.status
    second = searcher(given[1:])
    assert [part.data_ptr() for part in first] == [part.data_ptr() for part in second]
    assert searcher.status is status and first.ids.device == given.device
    assert_same(first, expected(rows, queries[1:], 3, "cosine"))


def test_what_is_refused(device, rng):
    rows = gaussian(rng, 9)
    index = Index.build(rows, device=device)
    for batch, k, error, name in [(0, 1, ValueError, "batch"), (1, 0, ValueError, "k"), (1.5, 1, TypeError, "batch")]:
        with pytest.raises(error, match=name):
            index.searcher(batch, k)
    with pytest.raises(ValueError, match="at least one row"):
        Index(WIDTH, device=device).searcher(1)
    searcher = index.searcher(2)
    with pytest.raises(ValueError, match="takes 2 queries at a time, not 3"):
        searcher(rows[:3])
    with pytest.raises(ValueError, match="shape"):
        searcher(rows[:2, 1:])


@contextmanager
def no_waiting(torch):
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


@pytest.mark.gpu
@pytest.mark.parametrize("k", [10, 2100])
def test_nothing_waits_for_the_gpu(rng, torch, k):
    index, model = churned(rng, gaussian(rng, 20_000), "cosine", "cuda")
    queries, half = gaussian(rng, 2, dtype="float16"), rng.random(20_000) < 0.5
    given, mask = torch.tensor(queries, device="cuda"), torch.tensor(half, device="cuda")
    first = model.search(queries, k)
    second = model.search(queries, k, half & ~mask_of(first[1][0][1:], 20_000))
    for plan, searcher in searchers(index, 2, k):
        seen = index.row_set()
        with no_waiting(torch):
            seen.clear()
            ids = searcher(given).ids
            seen.add(ids[0])
            seen.discard(ids[0, :1])
            hits = searcher(given, exclude=seen, only=mask)
        assert_same(hits, second, plan)


@pytest.mark.gpu
@pytest.mark.parametrize(("k", "history"), [(4, None), (4, "tombstones"), (2100, None)])
def test_a_graph_pages_through_the_hits_with_a_row_set(rng, torch, k, history):
    rows, queries = gaussian(rng, 20_000), gaussian(rng, 2)
    if history:
        index, model = churned(rng, rows, "cosine", "cuda", history)
    else:
        index, model = Index.build(rows, device="cuda"), Model(rows, "cosine")
    given = torch.ones(1, WIDTH, device="cuda")
    for plan, searcher in searchers(index, 1, k):
        seen, graph = index.row_set(), torch.cuda.CUDAGraph()
        seen.add(searcher(given, exclude=seen).ids)  # loads torch's kernels before the capture
        with torch.cuda.graph(graph):
            hits = searcher(given, exclude=seen)
            seen.add(hits.ids)
        for query in np.split(queries, 2):
            seen.clear()
            given.copy_(torch.tensor(query))
            for page in zip(*(np.split(part, 3, axis=1) for part in model.search(query, 3 * k)), strict=True):
                graph.replay()
                assert_same(hits, page, plan)
            assert len(seen) == 3 * k
        given.fill_(torch.nan)
        graph.replay()
        assert (on_host(hits.counts).tolist(), searcher.status.tolist(), len(seen)) == ([0], [1], 3 * k), plan
        given.fill_(1)


@pytest.mark.gpu
def test_a_graph_outlives_writes_and_other_searches(rng, torch):
    rows, queries = gaussian(rng, 20_000), gaussian(rng, 8)
    index, given = Index.build(rows, device="cuda"), torch.tensor(queries, device="cuda")
    searcher, graph = index.searcher(8, 10), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):  # a searcher needs no warming up
        hits = searcher(given)
    index.remove(range(15_000))
    index.add(gaussian(rng, 40_000))
    index.search(given, 10)
    torch.cuda.empty_cache()
    graph.replay()
    assert_same(hits, expected(rows, queries, 10, "cosine"))
