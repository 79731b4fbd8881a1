"""A collection's `duplicates` and `knn_graph`, across segments and the log, equal those of one index of its rows."""

import numpy as np
import pytest
from scipy.sparse.csgraph import connected_components

import sluicedb
from sluicedb.dense.joins import duplicates
from sluicedb.store.query import joins
from sluicedb.store.storage import segments


@pytest.fixture
def scattered(folder, rng, monkeypatch):
    """Builds two segments and a log. Some rows are deleted, some have new vectors, and some have none."""
    monkeypatch.setattr(segments, "SMALL_WEIGHT", 0)

    def build(metric, device):
        db = sluicedb.open(folder, vectors={"image": sluicedb.Vector(32, metric)}, device=device)
        vectors = rng.standard_normal((60, 32))[rng.integers(60, size=500) ** 2 // 60]
        vectors += 0.1 * rng.standard_normal((500, 32)) * rng.integers(2, size=(500, 1))
        for start, stop in (0, 300), (300, 440), (440, 500):
            given = [None if row % 11 == 0 else vectors[row] for row in range(start, stop)]
            with monkeypatch.context() as patch:
                patch.setattr("sluicedb.store.storage.writer.ENTRY_BYTES", 0 if stop < 500 else 2**20)
                db.add([f"r{row}" for row in range(start, stop)], {"image": given}, {"n": list(range(start, stop))})
        db.delete([f"r{row}" for row in range(1, 500, 17)])
        db.update(["r0", "r5", "r350"], vectors={"image": vectors[[499, 498, 2]]})
        assert (db.info().segments, db.info().logged_rows) == (2, 60)
        return db

    return build


def one_index(db, metric, where, without=()):
    rows = [row for row in db.select(where, vectors=True) if row.vector["image"] is not None and row.id not in without]
    return np.array([row.id for row in rows]), sluicedb.Index.build(
        [row.vector["image"] for row in rows], metric, device="cpu"
    )


@pytest.mark.compiled
@pytest.mark.parametrize(("metric", "threshold"), [("cosine", 0.993), ("dot", 27), ("l2", 0.45)])
@pytest.mark.parametrize("many", [3, 256])
def test_duplicates(scattered, device, monkeypatch, metric, threshold, many):
    monkeypatch.setattr(duplicates, "MANY", many)
    monkeypatch.setattr(duplicates, "SAMPLE_SHARE", 4)
    with scattered(metric, device) as db:
        for where in None, {"n": {"$gte": 200}}:
            ids, index = one_index(db, metric, where, ["r300"])
            found = db.duplicates(threshold, where=where, exclude="r300", field="image")
            labels = connected_components(index.pairs(threshold).to_scipy())[1]
            firsts = np.unique(labels, return_index=True)[1]
            assert (found.ids, found.labels, found.keep) == (ids.tolist(), labels.tolist(), ids[firsts].tolist())
            assert found.drop == np.delete(ids, firsts).tolist() and 50 < len(found.drop) < len(ids) - 10
        db.delete(db.duplicates(threshold, field="image").drop)
        assert db.pairs(threshold, field="image").left == []


@pytest.mark.compiled
@pytest.mark.parametrize("metric", ["cosine", "dot", "l2"])
def test_knn_graph(scattered, device, monkeypatch, metric):
    monkeypatch.setattr(joins, "GRAPH_QUERIES", 100)
    with scattered(metric, device) as db:
        for where, k in (None, 6), ({"n": {"$gte": 200}}, 1), ({"n": {"$in": [0, 2, 350, 499]}}, 9):
            ids, index = one_index(db, metric, where, ["r300"])
            found, want = db.knn_graph(k, where=where, exclude="r300", field="image"), index.knn_graph(k)
            assert found.ids == ids.tolist()
            assert np.array_equal(found.neighbours, want.ids) and np.array_equal(found.scores, want.scores)
            assert (found.to_scipy() != want.to_scipy()).nnz == 0
            assert found.to_arrow()["neighbour"].to_pylist() == ids[want.ids].ravel().tolist()


def test_few_rows_and_bad_arguments(folder):
    with sluicedb.open(folder, metric="l2", device="cpu") as db:
        for ids in [], [7]:
            if ids:
                db.add(ids, [[1.0]])
            graph, groups = db.knn_graph(3), db.duplicates(0)
            assert graph.ids == groups.ids == groups.keep == ids and graph.neighbours.shape == (len(ids), 0)
            assert graph.to_scipy().shape == (len(ids),) * 2
            assert (graph.to_arrow().num_rows, groups.to_arrow().num_rows) == (0, len(ids))
            with pytest.raises(TypeError, match="threshold"):
                db.duplicates("near")
            with pytest.raises(ValueError, match="k must"):
                db.knn_graph(0)
