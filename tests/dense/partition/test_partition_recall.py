"""A search at a recall reaches it, with exact scores, and gives a query the same hits in any batch."""

import numpy as np
import pytest
from helpers import assert_same
from partition_fixtures import WIDTH, partitioned, recall_of, topics

from sluicedb import Index, InputError, reference

pytestmark = [pytest.mark.compiled, pytest.mark.usefixtures("probing")]
ROWS = 20_000
METRICS = ["cosine", "dot", "l2"]


def assert_reaches(index, queries, k, recall, **options):
    exact, found = index.search(queries, k, **options), index.search(queries, k, recall=recall, **options)
    assert (found.ids >= 0).all()
    got = recall_of(found.ids, exact.ids)
    assert got >= recall - 0.01
    return got


@pytest.mark.parametrize("metric", METRICS)
def test_the_recall_is_reached_for_each_kind_of_query(rng, device, metric):
    rows = topics(rng, ROWS)
    index = partitioned(rows, metric, device)
    near_copies = rows[:300] + 0.02 * rng.standard_normal((300, WIDTH), np.float32)
    off_topic = topics(rng, 300) + 0.5 * topics(rng, 1, kind=1)  # as the same few words in every question make them
    for queries in topics(rng, 300), near_copies, off_topic:
        got = [assert_reaches(index, queries, k, recall) for k in (1, 10, 100) for recall in (0.8, 0.95, 0.99, 0.999)]
        assert min(got) < 1, "every search was exact"


@pytest.mark.parametrize("metric", METRICS)
def test_filters_that_follow_or_oppose_the_clusters_fill_k_and_reach_the_recall(rng, device, metric):
    rows, queries = topics(rng, ROWS), topics(rng, 3000)
    index, side = partitioned(rows, metric, device), rows[:, 0] > np.median(rows[:, 0])
    queries = queries[np.argsort(-queries[:, 0])[:300]]
    for only in side, ~side, ~side | (rng.random(ROWS) < 0.02), rng.random(ROWS) < 0.3:
        for recall in 0.8, 0.95:
            assert_reaches(index, queries, 10, recall, only=only)
        assert only[index.search(queries, 10, only=only, recall=0.8).ids].all()
    few = index.search(queries, 10, only=[5, 6, 7], recall=0.8)
    assert_same(few, index.search(queries, 10, only=[5, 6, 7]))


def test_a_first_round_that_finds_too_few_rows_still_fills_k(rng, device):
    index, queries = partitioned(topics(rng, ROWS), "l2", device, lists=4), topics(rng, 20)
    lists = index._version.partition.lists
    labels, sampled = (np.array(part.tolist()) for part in (lists.labels, lists.sampled))
    only = labels == 0
    only[sampled[1:4]] = True  # so these lists seem to be wholly eligible
    assert_same(index.search(queries, 60, only=only, recall=0.8), index.search(queries, 60, only=only))


@pytest.mark.parametrize("metric", METRICS)
def test_scores_are_exact_and_hits_do_not_depend_on_the_batch(rng, device, metric):
    rows, queries = topics(rng, ROWS), topics(rng, 600)
    index = partitioned(rows, metric, device)
    whole = index.search(queries, 10, recall=0.8)
    for at in range(0, 600, 40):
        alone, true = index.search(queries[at], 10, recall=0.8), whole.ids[at]
        assert alone.ids.tolist() == true.tolist()
        assert (
            alone.scores == reference.wide_scores(rows[true], queries[at : at + 1], metric).astype(np.float32)
        ).all()
    for size in 7, 64, 300:
        assert_same(index.search(queries[-size:], 10, recall=0.8), (whole.scores[-size:], whole.ids[-size:]))


@pytest.mark.parametrize("seed", [10, 22])
def test_few_distinct_rows_among_the_calibration_queries_do_not_lower_the_recall(device, seed):
    """With these seeds, the 333 distinct rows happen to find their neighbours more easily than new queries do."""
    rng = np.random.default_rng(seed)
    test_many_copies_of_each_row_do_not_make_new_queries_look_easy(rng, device, "cosine", 60, 0.01)


@pytest.mark.parametrize(("copies", "noise"), [(5, 0), (60, 0.01), (150, 0)])
@pytest.mark.parametrize("metric", METRICS)
def test_many_copies_of_each_row_do_not_make_new_queries_look_easy(rng, device, metric, copies, noise):
    rows = np.repeat(topics(rng, ROWS // copies), copies, axis=0)
    rows = rows / np.linalg.norm(rows, axis=1, keepdims=True) + noise * rng.standard_normal(rows.shape, np.float32)
    index, queries = partitioned(rows, metric, device), topics(rng, 1000)
    queries /= np.linalg.norm(queries, axis=1, keepdims=True)
    got = [assert_reaches(index, queries, k, recall) for k in (1, 10) for recall in (0.8, 0.99)]
    assert min(got) < 1 or copies > 100, "every search was exact"


@pytest.mark.parametrize("scale", [1e-12, 1e12])
@pytest.mark.parametrize("metric", METRICS)
def test_the_scale_of_the_rows_does_not_matter(rng, device, metric, scale):
    index = partitioned(topics(rng, 8000) * np.float32(scale), metric, device)
    assert_reaches(index, topics(rng, 300) * np.float32(scale), 10, 0.9)


@pytest.mark.parametrize("metric", METRICS)
def test_rows_that_are_all_alike_or_far_apart(rng, device, metric):
    queries = topics(rng, 50)
    alike = partitioned(np.ones((5000, WIDTH), np.float32), metric, device)
    assert_same(alike.search(queries, 10, recall=0.8), alike.search(queries, 10))
    rows = topics(rng, 8000)
    rows[7] *= 1e9
    rows[8] *= metric == "cosine"
    assert_reaches(partitioned(rows, metric, device), queries, 10, 0.9)


def test_groups_fill_k_and_reach_the_recall(rng, device):
    index, queries, groups = partitioned(topics(rng, ROWS), "cosine", device), topics(rng, 200), np.arange(ROWS) % 300
    assert_reaches(index, queries, 10, 0.9, groups=groups)
    assert all(len(set(found)) == 10 for found in groups[index.search(queries, 10, groups=groups, recall=0.9).ids])


@pytest.mark.parametrize("place", ["host", "disk"])
def test_vectors_off_the_device_give_the_same_hits(rng, device, place):
    rows, queries = topics(rng, 8000), topics(rng, 100)
    near, far = partitioned(rows, "cosine", device), partitioned(rows, "cosine", device, vectors_on=place)
    assert_same(far.search(queries, 10, recall=0.8), near.search(queries, 10, recall=0.8))


def test_the_neighbour_graph_reaches_the_recall(rng, device):
    index = partitioned(topics(rng, 8000), "l2", device)
    index.remove(range(0, 8000, 50))
    exact, found, live = index.knn_graph(5), index.knn_graph(5, recall=0.8), np.arange(8000) % 50 > 0
    assert 0.79 <= recall_of(found.ids[live], exact.ids[live]) < 1
    assert (found.ids[~live] == -1).all() and live[found.ids[live]].all()
    assert (found.ids != np.arange(8000)[:, None]).all()


@pytest.mark.parametrize(("metric", "threshold"), [("cosine", 0.86), ("l2", 1.2)])
def test_pairs_are_true_ones_once_each_and_reach_the_recall(rng, device, metric, threshold):
    rows = topics(rng, 8000)
    rows[100:140], rows[200:500] = rows[100], rows[200]  # more than each depth that is probed for
    index, exclude = partitioned(rows, metric, device), range(0, 8000, 7)
    exact, found = (index.pairs(threshold, exclude=exclude, recall=recall) for recall in (None, 0.8))
    true, got = (list(zip(*(part.tolist() for part in pairs), strict=True)) for pairs in (exact, found))
    copies = {pair for pair in true if (rows[pair[0]] == rows[pair[1]]).all()}
    assert copies <= set(got) <= set(true) and got == sorted(set(got))
    assert 1000 < 0.79 * (len(true) - len(copies)) <= len(got) - len(copies)
    assert sum(len(part.left) for part in index.pair_batches(threshold, exclude=exclude, recall=0.8)) == len(got)


def test_a_recall_is_only_a_permission(rng, device):
    rows, queries = topics(rng, 5000), topics(rng, 30)
    exact = Index.build(rows, device=device).search(queries, 10)
    assert_same(Index.build(rows, device=device).search(queries, 10, recall=0.5), exact)
    index = partitioned(rows, "cosine", device)
    assert_same(index.search(queries, 10), exact)
    assert_same(index.search(queries, 10, recall=1), exact)
    assert index.search(queries[:0], 10, recall=0.9).ids.shape == (0, 10)
    assert (index.search(queries, 10, only=[], recall=0.9).ids == -1).all()
    assert len(index.search(queries[0], 6000, recall=0.9).ids) == 5000


def test_bad_arguments_are_named(rng, device):
    index, queries = partitioned(topics(rng, 5000), "cosine", device), topics(rng, 40)
    for recall in 0, 95, -0.1, np.nan:
        with pytest.raises(InputError, match="recall must be above 0 and at most 1"):
            index.search(queries, recall=recall)
    for recall in True, "0.9":
        with pytest.raises(TypeError, match="recall must be a number"):
            index.knn_graph(3, recall=recall)
    for lists in 0, 32_001:
        with pytest.raises(InputError, match="lists"):
            index.partition(lists)
    queries[37, 5] = np.nan
    with pytest.raises(InputError, match=r"queries\[37\]"):
        index.search(queries, recall=0.8)
