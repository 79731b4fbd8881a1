"""What the reference says of bounds, ranges, groups and joins, and the assertions that every plan agrees."""

import numpy as np
from dense_fixtures import reaching
from helpers import assert_answers, assert_same, plans

from sluicedb import reference
from sluicedb.core.bounds import Tier
from sluicedb.dense import audit


def true_scores(rows, queries, metric):
    """Higher is better, under l2 as well."""
    scores = reference.wide_scores(rows, queries, metric)
    return -scores if metric == "l2" else scores


def assert_bounded(index, rows, queries):
    scores = true_scores(rows, queries, index.metric)
    screens = [tier for tier in audit.tiers(index) if tier is not Tier.EXACT]
    assert screens
    for tier in screens:
        bounds = audit.upper_bounds(index, queries, tier)
        assert (bounds.shape, bounds.dtype) == (scores.shape, np.float64)
        wrong = ~(bounds >= scores)  # a NaN is wrong too
        assert not wrong.any(), (
            f"{tier.name}: {wrong.sum()} bounds fail, first at (query, row) {np.argwhere(wrong)[0]}: "
            f"{bounds[wrong][0]} for a score of {scores[wrong][0]}"
        )


def within(model, queries, threshold, allowed=True):
    scores, ids = model.search(queries, len(model.live) + 1, allowed)
    kept = reaching(scores, threshold, model.metric) & (ids >= 0)
    return [(scores[q, kept[q]], ids[q, kept[q]]) for q in range(len(queries))]


def assert_ranges(index, model, queries, threshold, allowed=True, **filters):
    """Every plan gives the reference's hits. Returns how many each query has."""
    want = within(model, queries, threshold, allowed)
    for plan in plans(index):
        for q, (hits, its) in enumerate(zip(index.search_range(queries, threshold, **filters), want, strict=True)):
            assert_same(hits, its, f"{plan}, query {q}, threshold {threshold}")
    return [len(ids) for _, ids in want]


def score_at(model, query, rank):
    return model.search(query[None], rank)[0][0, -1]


def best_of_groups(model, queries, k, groups, allowed=True):
    """Rank every row, and keep the first of each group."""
    shape = len(queries), min(k, model.live.sum())
    scores, ids = np.full(shape, np.inf if model.metric == "l2" else -np.inf, np.float32), np.full(shape, -1)
    for q, (all_scores, ranked) in enumerate(zip(*model.search(queries, len(groups), allowed), strict=True)):
        firsts = np.sort(np.unique(groups[ranked[ranked >= 0]], return_index=True)[1])[:k]
        scores[q, : len(firsts)], ids[q, : len(firsts)] = all_scores[firsts], ranked[firsts]
    return scores, ids


def assert_groups(index, model, queries, k, groups, allowed=True, **filters):
    assert_answers(index, queries, k, best_of_groups(model, queries, k, groups, allowed), groups=groups, **filters)
    if index.device.startswith("cuda"):  # where labels on the GPU are sorted out there
        labels = index._version.backend.put(groups)
        assert_same(
            index.search(queries, k, groups=labels, **filters), best_of_groups(model, queries, k, groups, allowed)
        )


def all_scores(model):
    return reference.wide_scores(model.vectors, model.vectors, model.metric).astype(np.float32) + np.float32(0)


def score_of_pair(model, rank):
    scores = np.sort(all_scores(model)[np.triu(np.outer(model.live, model.live), 1)])
    return scores[rank - 1 if model.metric == "l2" else -rank]


def pairs_of(model, threshold, allowed=True):
    scores, eligible = all_scores(model), model.live & allowed
    left, right = np.nonzero(np.triu(reaching(scores, threshold, model.metric) & np.outer(eligible, eligible), 1))
    return left, right, scores[left, right]


def assert_same_pairs(pairs, want, note=""):
    np.testing.assert_array_equal(pairs[0], want[0], err_msg=f"left {note}", strict=True)
    assert_same((pairs[2], pairs[1]), (want[2], want[1]), note)


def assert_pairs(index, model, threshold, allowed=True, **filters):
    """Every plan gives the reference's pairs. Returns how many there are."""
    want = pairs_of(model, threshold, allowed)
    for plan in plans(index):
        assert_same_pairs(index.pairs(threshold, **filters), want, f"{plan}, threshold {threshold}")
    return len(want[0])


def graph_of(model, k):
    count, wide = len(model.live), all_scores(model)
    shape = count, min(k, max(model.live.sum() - 1, 0))
    scores, ids = np.full(shape, np.inf if model.metric == "l2" else -np.inf, np.float32), np.full(shape, -1)
    for row in np.flatnonzero(model.live):
        scores[row], ids[row] = reference.best(wide[[row]], k, model.metric, model.live & (np.arange(count) != row))
    return scores, ids


def assert_graph(index, model, k):
    want = graph_of(model, k)
    for plan in plans(index):
        assert_same(index.knn_graph(k), want, f"{plan}, k={k}")
