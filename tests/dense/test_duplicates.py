"""`duplicates` gives the connected components of `pairs`, without the work of listing a large group's pairs."""

import corpora
import numpy as np
import pytest
from dense_fixtures import HISTORIES, churned
from helpers import METRICS, gaussian
from scipy.sparse.csgraph import connected_components

from sluicedb import Index, reference
from sluicedb.dense.joins import duplicates


@pytest.fixture
def eager(monkeypatch):
    """Makes a leader of any row with three hits, and tries half the rows."""
    monkeypatch.setattr(duplicates, "MANY", 3)
    monkeypatch.setattr(duplicates, "SAMPLE_SHARE", 2)
    monkeypatch.setattr(duplicates, "MIN_BUFFERED", 1)


def all_scores(rows, metric):
    return reference.wide_scores(rows, rows, metric).astype(np.float32)


def assert_groups(found, scores, metric, threshold, eligible=None):
    rows = np.arange(len(scores)) if eligible is None else np.flatnonzero(eligible)
    scores, threshold = scores[np.ix_(rows, rows)], np.float32(threshold)
    components = connected_components(scores <= threshold if metric == "l2" else scores >= threshold)[1]
    firsts = np.unique(components, return_index=True)[1]
    assert found.keep.tolist() == sorted(rows[firsts])
    assert found.keep[found.labels[rows]].tolist() == rows[firsts][components].tolist()
    assert found.drop.tolist() == sorted({*rows} - {*found.keep})
    assert np.flatnonzero(found.labels >= 0).tolist() == rows.tolist()


@pytest.mark.quick
def test_a_chain_written_out(device):
    index = Index.build([[0], [9], [2], [1], [8], [20], [3], [7]], "l2", device=device)
    index.remove([4])
    found = index.duplicates(1)
    assert found.labels.tolist() == [0, 1, 0, 0, -1, 2, 0, 3]
    assert (found.keep.tolist(), found.drop.tolist()) == ([0, 1, 5, 7], [2, 3, 6])
    assert found.to_arrow().to_pydict() == {
        "id": [0, 1, 2, 3, 5, 6, 7],
        "label": [0, 1, 0, 0, 2, 0, 3],
        "keep": [True, True, False, False, True, False, True],
    }


@pytest.mark.compiled
@pytest.mark.parametrize("metric", METRICS)
@pytest.mark.parametrize("name", ["clusters", "duplicates", "last_bits", "offset", "mixed_norms", "subnormal_products"])
def test_hard_corpora_at_thresholds_that_are_scores(device, rng, eager, name, metric):
    rows, _ = corpora.make(name, rng, 201, 1)
    index, scores = Index.build(rows, metric, device=device), all_scores(rows, metric)
    ranked = np.sort(scores[np.triu_indices(len(rows), 1)])[:: 1 if metric == "l2" else -1]
    for threshold in [*ranked[[50, 200, 600, 5000]], np.inf, -np.inf]:
        assert_groups(index.duplicates(threshold), scores, metric, threshold)


@pytest.mark.compiled
@pytest.mark.parametrize("metric", METRICS)
def test_links_at_the_limit_of_the_triangle_inequality(device, rng, eager, metric):
    """Copies of points along an arc, where each step is as long as the threshold allows, and some steps are missing."""
    angles = rng.permutation(np.delete(np.arange(60), [17, 40]).repeat(5)) * 0.002
    rows = np.stack([np.cos(angles), np.sin(angles)], 1).astype(np.float32)
    index, scores = Index.build(rows, metric, device=device), all_scores(rows, metric)
    steps = np.unique(scores[np.isclose(angles[:, None] - angles, 0.002)])
    for threshold in steps[[0, len(steps) // 2, -1]]:
        assert_groups(index.duplicates(threshold), scores, metric, threshold)
    assert len(index.duplicates(steps[-1 if metric == "l2" else 0]).keep) == 3


@pytest.mark.compiled
@pytest.mark.parametrize("history", HISTORIES)
def test_after_writes_and_under_filters(device, rng, eager, limit_pieces, history):
    limit_pieces(50, 16)
    index, model = churned(rng, gaussian(rng, 301), "cosine", device, history)
    live, rows, half = np.flatnonzero(model.live), np.ones((301, index.dim), np.float32), rng.random(301) < 0.5
    rows[live] = index.gather(live)
    scores = all_scores(rows, "cosine")
    assert_groups(index.duplicates(0.3), scores, "cosine", 0.3, model.live)
    assert_groups(index.duplicates(0.25, only=half), scores, "cosine", 0.25, model.live & half)
    assert_groups(index.duplicates(0.25, exclude=half), scores, "cosine", 0.25, model.live & ~half)
    assert index.duplicates(0.3, only=[]).labels.tolist() == [-1] * 301


@pytest.mark.compiled
@pytest.mark.parametrize(("metric", "threshold"), [("cosine", 0.98), ("dot", 0.98), ("l2", 0.04)])
@pytest.mark.parametrize("noise", [0, 0.003])
def test_the_work_is_linear_in_the_copies(device, rng, monkeypatch, metric, threshold, noise):
    """Two large groups follow the distinct rows, so that the first rows give no warning of them."""
    distinct = gaussian(rng, 500)
    distinct /= np.linalg.norm(distinct, axis=1, keepdims=True)
    origins = np.concatenate([np.arange(500), np.full(20_000, 7), np.full(20_000, 300)])
    rows = distinct[origins] + noise * gaussian(rng, len(origins))
    index, work = Index.build(rows, metric, device=device), []
    backend = index._version.backend

    def counted(table, allowed, queries, job, *rest, collect=backend.collect):
        work.append(job.batch * job.eligible)
        return collect(table, allowed, queries, job, *rest)

    monkeypatch.setattr(backend, "collect", counted)
    assert index.duplicates(threshold).labels.tolist() == origins.tolist()
    assert sum(work) < 100 * len(rows)


def test_no_rows_and_bad_arguments(device):
    index = Index(4, device=device)
    found = index.duplicates(0.5)
    assert [part.tolist() for part in found] == [[]] * 4 and found.to_arrow().num_rows == 0
    for threshold, error in [(np.nan, ValueError), ("0.5", TypeError)]:
        with pytest.raises(error, match="threshold"):
            index.duplicates(threshold)
    with pytest.raises(ValueError, match="recall"):
        index.duplicates(0.5, recall=2)
