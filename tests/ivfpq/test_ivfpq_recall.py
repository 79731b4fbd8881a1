"""New queries get the recall that `tune` states, whatever the rows, the k, the filter and the writes since."""

import numpy as np
import pytest
from helpers import METRICS, assert_same
from ivfpq_kit import DIM, PARTS, normal, recall

from sluicedb import IVFPQ, Index
from sluicedb.ivfpq import tuning, version

TOPICS = 50
TOLERANCE = 0.01


def topical(rng, count, first=0, stop=TOPICS):
    """Rows in clusters, and the cluster of each."""
    topics = rng.integers(first, stop, count)
    return normal(np.random.default_rng(0), 2 * TOPICS, DIM)[topics] + normal(rng, count, DIM) / 2, topics


class Tuned:
    """A tuned index beside an exact one."""

    def __init__(self, rows, device, metric="l2", **choices):
        self.index = IVFPQ.build(rows, metric, subvectors=PARTS, device=device)
        self.exact, self.stated = Index.build(rows, metric, device="cpu"), self.index.tune(**choices).recall

    def write(self, name, argument):
        for index in self.index, self.exact:
            getattr(index, name)(argument)

    def assert_honest(self, queries, *sizes, **filters):
        for k in sizes:
            found, true = (index.search(queries, k, **filters) for index in (self.index, self.exact))
            assert recall(found.ids, true.ids) >= self.stated - TOLERANCE, k
            assert found.counts.tolist() == true.counts.tolist()
            same = found.ids == true.ids
            np.testing.assert_array_equal(found.scores[same], true.scores[same])


@pytest.fixture
def scanned(monkeypatch):
    """The number of queries in each exact search that an IVFPQ makes."""
    counts, exactly = [], version.IVFPQVersion._search_exactly
    monkeypatch.setattr(
        version.IVFPQVersion, "_search_exactly", lambda *given: counts.append(len(given[-1])) or exactly(*given)
    )
    return counts


@pytest.mark.slow
@pytest.mark.compiled
@pytest.mark.parametrize("metric", METRICS)
@pytest.mark.parametrize(("copies", "noise"), [(1, 0), (10, 0), (10, 1e-4), (10, 0.2), (100, 1e-3)])
def test_every_k_reaches_the_recall_among_near_copies(device, rng, scanned, metric, copies, noise):
    rows = np.repeat(topical(rng, 20_000 // copies)[0], copies, 0) + noise * normal(rng, 20_000, DIM)
    Tuned(rows, device, metric).assert_honest(topical(rng, 2000)[0], 1, 3, 10, 40, 100)
    assert sum(scanned) < 200  # of 10,000


@pytest.mark.compiled
@pytest.mark.parametrize(("copies", "noise"), [(100, 0.2), (300, 1e-3), (600, 1e-3)])
def test_copies_that_fill_whole_lists(device, rng, copies, noise):
    rows = np.repeat(topical(rng, 18_000 // copies)[0], copies, 0) + noise * normal(rng, 18_000, DIM)
    Tuned(rows, device).assert_honest(topical(rng, 1000)[0], 1, 10, 30)


@pytest.mark.compiled
def test_a_k_beyond_those_tuned_for_is_exact_until_it_is_tuned_for(device, rng, scanned):
    tuned, queries = Tuned(topical(rng, 20_000)[0], device), topical(rng, 200)[0]
    assert_same(tuned.index.search(queries, 300), tuned.exact.search(queries, 300))
    tuned.index.tune(k=300)
    scanned.clear()
    tuned.assert_honest(queries, 1, 300)
    assert sum(scanned) < 10


@pytest.mark.compiled
@pytest.mark.parametrize("metric", METRICS)
def test_filters_and_removals_that_leave_out_the_nearest_rows(device, rng, scanned, metric):
    rows, topics = topical(rng, 20_000)
    tuned = Tuned(rows * np.exp(normal(rng, 20_000, 1) / 2), device, metric)
    anywhere, left_out = topical(rng, 1000)[0], topical(rng, 1000, 40)[0]
    tuned.assert_honest(anywhere, 1, 10, only=rng.random(20_000) < 0.5)
    assert sum(scanned) < 100
    tuned.assert_honest(anywhere, 1, 10, only=rng.random(20_000) < 0.1)
    tuned.assert_honest(left_out, 1, 10, 100, only=topics < 40)
    tuned.assert_honest(anywhere[:300], 10, exclude=np.unique(tuned.exact.search(anywhere[:300], 20).ids))
    tuned.write("remove", np.flatnonzero(topics >= 40))
    tuned.assert_honest(left_out, 1, 10)
    tuned.write("remove", np.flatnonzero((topics < 40) & (rng.random(20_000) < 0.8)))
    tuned.assert_honest(topical(rng, 1000, 0, 40)[0], 1, 10)


@pytest.mark.compiled
@pytest.mark.parametrize("metric", METRICS)
def test_queries_and_later_rows_of_another_kind(device, rng, metric):
    tuned, strange = Tuned(topical(rng, 20_000)[0], device, metric), topical(rng, 500, TOPICS, TOPICS + 2)[0]
    tuned.assert_honest(strange, 1, 10)
    tuned.write("add", topical(rng, 3000, TOPICS, TOPICS + 2)[0])
    tuned.assert_honest(strange, 1, 10)
    tuned.assert_honest(topical(rng, 1000)[0], 1, 10, exclude=range(0, 23_000, 7))


def test_lists_filters_and_exact_searches_combine(device, rng, tmp_path, monkeypatch, sized):
    """With every row a candidate, the hits are exact, whichever way each query takes to them."""
    monkeypatch.setattr(tuning, "LEVELS", (4, 8))
    monkeypatch.setattr(tuning, "_cheapest_level", lambda _, k, *rest: (tuning.TunedLevel(k, 2, 100, 60.0), 1.0))
    monkeypatch.setattr(tuning, "QUERIES", 2)
    monkeypatch.setattr(tuning, "MAX_COPIES", 2)
    rows, queries = normal(rng, 66, DIM), normal(rng, 2, DIM) * [[1], [9]]
    IVFPQ.build(rows[:60], "l2", 2, PARTS, device="cpu").save(tmp_path / "index")
    index, exact = IVFPQ.load(tmp_path / "index", device), Index.build(rows, "l2", device="cpu")
    index.tune(k=2)
    index.add(rows[60:])
    for each in index, exact:
        each.remove([3, 61])
    nearest = exact.search(queries[0], 2).ids
    for filters in [{"exclude": nearest}, {}, {"only": [1, 65]}, {"only": [64]}, {"only": []}][: sized(5, 1)]:
        assert_same(index.search(queries, 3, **filters), exact.search(queries, 3, **filters))


@pytest.mark.compiled
def test_a_higher_recall_takes_more_probes_and_neither_is_far_exceeded(device):
    rng = np.random.default_rng(0)  # the same rows on every device
    rows, queries = normal(rng, 10_000, DIM), normal(rng, 1000, DIM)
    tuned = Tuned(rows, device, recall=0.6)
    index, true, low = tuned.index, tuned.exact.search(queries).ids, tuned.index.probes
    assert 0.6 <= recall(index.search(queries).ids, true) < 0.75
    assert index.tune(0.95) == (index.probes, index.refine, 0.95)
    assert low < index.probes < index.quantiser.lists
    assert 0.95 <= recall(index.search(queries).ids, true) < 0.99
    assert 0.95 <= recall(index.search(queries, 10, index.probes, index.refine).ids, true) < 0.99
    index.tune(1)
    assert_same(index.search(queries), tuned.exact.search(queries))


@pytest.mark.compiled
def test_tuning_on_the_callers_queries(device, rng, scanned):
    tuned = Tuned(topical(rng, 20_000)[0], device, queries=normal(rng, 300, DIM))
    tuned.assert_honest(normal(rng, 1000, DIM), 1, 10)
    assert sum(scanned) < 40
    with pytest.raises(ValueError, match=r"20 queries cannot show recall 0\.95; pass at least 50"):
        tuned.index.tune(queries=normal(rng, 20, DIM))


@pytest.mark.compiled
@pytest.mark.parametrize("count", [2, 5, 40])
def test_tuning_a_few_rows(device, rng, count):
    Tuned(normal(rng, count, DIM), device).assert_honest(normal(rng, 300, DIM), 1, 10)


@pytest.mark.compiled
def test_tuning_without_the_vectors(device, rng):
    (rows, topics), queries = topical(rng, 5000), topical(rng, 1000, 40)[0]
    index = IVFPQ.build(rows, "l2", subvectors=11, keep_vectors=False, device=device)
    exact, untuned = Index.build(rows, "l2", device="cpu"), index.probes
    with pytest.raises(ValueError, match="pass exact="):
        index.tune()
    with pytest.raises(ValueError, match="same 5,000 rows"):
        index.tune(exact=Index.build(rows[1:], "l2", device="cpu"))
    with pytest.raises(ValueError, match=r"out of reach: probing every list gives 0\.\d+\. Build with keep_vectors"):
        index.tune(0.99, exact=exact)
    assert index.probes == untuned
    assert index.tune(0.8, exact=exact) == (index.probes, 0, 0.8)
    assert index.probes < untuned
    for k, only in (10, None), (100, None), (10, topics < 40):
        assert recall(index.search(queries, k, only=only).ids, exact.search(queries, k, only=only).ids) >= 0.79
