"""A query that a PCA tier gives up is searched again in a wider one, and still gets the reference's hits."""

import numpy as np
import pytest
from dense_answers import best_of_groups, graph_of
from dense_fixtures import place
from helpers import Model, assert_same, compiled, drifted, on_host
from pca_fixtures import NARROW, build, directions, make, pca_tiers

from sluicedb.backends.cpu.dense import costs, search
from sluicedb.core.bounds import PCA_TIERS, Tier
from sluicedb.dense import planner

pytestmark = [pytest.mark.kernels, pytest.mark.usefixtures("few_rows_suffice")]


@pytest.fixture
def shortest_first(monkeypatch):
    """shortest_first(index) makes each planner take its shortest PCA tier, with a low limit.

    It returns a list that gets each search's tier, batch, and number of queries given up.
    """

    def watch(index):
        backend, log = index._version.backend, []
        run = backend.search

        def logged(table, allowed, queries, job, plan, *others, **named):
            scores, ids, candidates = run(table, allowed, queries, job, plan, *others, **named)
            log.append((plan.tier, job.batch, int((on_host(ids)[..., 0] < 0).sum())))
            return scores, ids, candidates

        def cost(self, job, plan):
            return 10.0**7 * (plan.tier if plan.planes else 200 if plan.tier == Tier.FLOAT else 300)

        monkeypatch.setattr(backend, "search", logged)
        monkeypatch.setattr(planner.Planner, "_cost", cost)
        monkeypatch.setattr(planner, "GIVE_UP_PER_HIT", 10)
        monkeypatch.setattr(search, "route", lambda *arguments: costs.route(*arguments)._replace(two_pass_batch=0))
        return log

    return watch


def easy_and_hard(rng, count, device):
    """An index, its rows, a query with a dozen close neighbours, and one whose hits no PCA bound tells from a crowd.

    The crowd comes after the basis is learnt, which it would distort.
    """
    rows, (easy, hard, _) = make("embeddings", rng, count, 3)
    easy = 0.8 * easy + 0.2 * rows.mean(axis=0)  # so that its neighbours are no outliers
    old, few = 7 * count // 10, np.arange(12) * (count // 18)
    rows[few], rows[old::2] = easy + np.float32(1e-3) * rows[few], hard + np.float32(1e-3) * rows[old::2]
    return drifted(rows[:old], rows[old:], "l2", device), rows, easy, hard


@pytest.mark.sanitize
@pytest.mark.parametrize("batch", [4, compiled(40), compiled(530)])
def test_only_the_hard_queries_are_searched_again(device, sized, rng, shortest_first, batch):
    """Each has hits of its own, so that none can be put in another's place."""
    index, rows, easy, hard = easy_and_hard(rng, sized(3001, 501), device)
    distinct = np.float32([easy, hard, easy, hard] + 1e-3 * rng.standard_normal((4, NARROW)))
    queries = distinct[np.arange(batch) % 4]
    want, log = Model(rows, "l2").search(queries, 3), shortest_first(index)
    for _ in range(sized(2, 1)):  # the second time, the planners have histories
        log.clear()
        assert_same(index.search(queries, 3), want)
        tiers, batches, given_up = zip(*log, strict=True)
        assert tiers == (*pca_tiers(index), Tier.FLOAT)
        assert batch // 2 <= given_up[0] < batch and (*batches[1:], 0) == given_up


@pytest.mark.compiled
def test_one_query_that_every_pca_tier_gives_up(device, rng, shortest_first):
    index, rows, _, hard = easy_and_hard(rng, 3001, device)
    scores, ids = Model(rows, "l2").search(hard[None], 3)
    log = shortest_first(index)
    assert_same(index.search(hard, 3), (scores[0], ids[0]))
    assert log == [*((tier, 1, 1) for tier in pca_tiers(index)), (Tier.FLOAT, 1, 0)]


@pytest.mark.compiled
def test_a_wider_pca_tier_answers_queries_outside_the_shorter_ones(device, rng, shortest_first):
    rows, _ = make("embeddings", rng, 6001, 1)
    queries = np.float32(rows.mean(axis=0) + 0.5 * rng.standard_normal((9, 30)) @ directions(NARROW)[140:170])
    index = build(rows, "l2", device)
    log = shortest_first(index)
    assert_same(index.search(queries, 1), Model(rows, "l2").search(queries, 1))
    assert log[0][2] and any(tier in PCA_TIERS[1:] and given_up < batch for tier, batch, given_up in log)


@pytest.mark.compiled
@pytest.mark.parametrize("share", [0.3, 0.8])
def test_the_second_search_keeps_the_filter_and_the_deletes(device, rng, shortest_first, share):
    index, rows, easy, hard = easy_and_hard(rng, 3001, device)
    queries, allowed = np.array([easy, hard, easy]), rng.random(len(rows)) < share
    model = Model(rows, "l2")
    gone = model.search(hard[None], 2, allowed)[1][0]
    index.remove(gone)
    log = shortest_first(index)
    assert_same(index.search(queries, 3, only=allowed), model.remove(gone).search(queries, 3, allowed))
    assert log[0][2]


@pytest.mark.compiled
def test_tensors_stay_tensors(device, torch, rng, shortest_first):
    index, rows, easy, hard = easy_and_hard(rng, 3001, device)
    queries = np.array([easy, easy, hard])
    log = shortest_first(index)
    hits = index.search(torch.from_numpy(queries).to(place(device)), 3)
    assert hits.ids.device.type == hits.scores.device.type == place(device) and log[0][2] == 1
    assert_same(hits, Model(rows, "l2").search(queries, 3))


@pytest.mark.compiled
def test_groups_and_searchers_lose_no_query(device, rng, shortest_first):
    index, rows, easy, hard = easy_and_hard(rng, 5001, device)
    queries, groups = np.array([easy, hard, easy]), np.arange(len(rows)) // 7
    model = Model(rows, "l2")
    log = shortest_first(index)
    assert_same(index.search(queries, 2, groups=groups), best_of_groups(model, queries, 2, groups))
    assert any(given_up for _, _, given_up in log)
    assert_same(index.searcher(3, 2)(queries), model.search(queries, 2))


@pytest.mark.compiled
def test_a_graph_loses_no_row(device, rng, shortest_first):
    index, rows, _, _ = easy_and_hard(rng, 501, device)
    log = shortest_first(index)
    assert_same(index.knn_graph(2), graph_of(Model(rows, "l2"), 2))
    assert any(given_up for _, _, given_up in log)
