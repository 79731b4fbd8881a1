"""Searches across segments and the log give what one scan of the live rows would."""

import ml_dtypes
import numpy as np
import pytest
from store_model import Model, hits

import sluicedb
from sluicedb.dense import audit
from sluicedb.store.indexes import sketches
from sluicedb.store.storage import segments

WIDTH = 70
DTYPES = {"float32": np.float32, "float16": np.float16, "bfloat16": ml_dtypes.bfloat16}


@pytest.fixture
def scattered(folder, rng, monkeypatch):
    """Builds three segments and a log, with deleted rows in each, and with copies of rows across them."""
    monkeypatch.setattr(segments, "SMALL_WEIGHT", 0)
    monkeypatch.setattr(sketches, "CHUNK_COMPONENTS", 256 * WIDTH)

    def build(metric, dtype, device):
        db, model = sluicedb.open(folder, metric=metric, device=device), Model()
        vectors = (rng.standard_normal((900, WIDTH)) + 1).astype(DTYPES[dtype])[rng.integers(0, 900, 1500)]
        for start, stop in (0, 1000), (990, 1300), (1300, 1450), (1440, 1500):
            rows = [f"r{i}" for i in range(start, stop)], vectors[start:stop]
            metadata = [{"n": i, "album": f"a{i % 40}" if i % 9 else None} for i in range(start, stop)]
            with monkeypatch.context() as patch:
                patch.setattr("sluicedb.store.storage.writer.ENTRY_BYTES", 0 if stop < 1500 else 2**20)
                db.upsert(*rows, metadata)
            model.upsert(*rows, metadata)
        doomed = [f"r{i}" for i in range(0, 1500, 17)]
        assert db.delete(doomed) == model.delete(doomed)
        assert (db.info().segments, db.info().logged_rows, db.dtype) == (3, 60, dtype)
        return db, model, vectors[[3, 1100, 1499]].astype(np.float32)

    return build


@pytest.mark.compiled
@pytest.mark.parametrize(("metric", "dtype"), [("cosine", "float32"), ("dot", "float16"), ("l2", "bfloat16")])
def test_every_kind_of_search_equals_the_model(scattered, device, metric, dtype):
    db, model, queries = scattered(metric, dtype, device)
    for where in None, {"n": {"$gte": 700}}, {"n": {"$in": [5, 1200, 1498]}}, {"n": -1}:
        for options in {}, {"exclude": ["r3", "r1499", "absent"]}, {"group_by": "album"}:
            want = [model.ranked(query, metric, where, **options) for query in queries]
            for k in 1, 25, 2000:
                found = db.search(queries, k, where=where, **options)
                assert [list(zip(*each, strict=True)) for each in zip(found.ids, found.scores, strict=True)] == [
                    each[:k] for each in want
                ]
        threshold = model.ranked(queries[0], metric)[30][1]
        assert hits(db.search_range(queries[0], threshold, where=where)) == model.within(
            queries[0], metric, threshold, where
        )


@pytest.mark.compiled
def test_pairs_are_found_within_and_between_parts(scattered, device):
    db, model, _ = scattered("cosine", "float32", device)
    where = {"album": {"$in": [f"a{i}" for i in range(8)]}}
    want = model.pairs("cosine", 0.7, where)
    assert len(want) > 40
    assert list(zip(*db.pairs(0.7, where=where), strict=True)) == want


def test_each_stored_sketch_screens_exactly(scattered):
    db, _, queries = scattered("cosine", "float32", "cpu")
    (segment,) = db._latest().segments[0].vectors["vector"]
    snapshot, fresh = (
        segment.load(db.device, "disk"),
        sluicedb.Index.build(segment.gather(np.arange(1000)), device="cpu"),
    )
    assert audit.tiers(snapshot) == audit.tiers(fresh)
    for tier in audit.tiers(snapshot):
        with audit.forced(snapshot, tier):
            np.testing.assert_array_equal(snapshot.search(queries, 20), fresh.search(queries, 20))


def test_sketches_of_another_version_are_made_again(scattered, folder, monkeypatch):
    _, model, queries = scattered("l2", "float32", "cpu")
    monkeypatch.setattr(sketches, "READABLE", (sketches.VERSION + 1,))
    db = sluicedb.open(folder, device="cpu")
    assert hits(db.search(queries[0])) == model.ranked(queries[0], "l2")[:10]
    assert db._latest().segments[0].segment.file._unchecked["sketch/8/codes"]


@pytest.mark.compiled
def test_a_filter_applies_before_selection(folder, device):
    db = sluicedb.open(folder, metric="l2", device=device)
    db.add(range(1000), [(i, 0) for i in range(1000)], {"tagged": np.arange(1000) >= 997})
    assert db.search([0, 0], 2, where={"tagged": True}).ids == [997, 998]
    assert db.search([0, 0], 10, where={"tagged": True}).ids == [997, 998, 999]
    assert db.search([0, 0], 10, where={"tagged": None}).ids == []


def test_torch_goes_in(folder, device, torch):
    db, place = sluicedb.open(folder, metric="dot", device=device), "cuda" if device == "cuda" else "cpu"
    db.add(torch.tensor([10, 20], device=place), torch.eye(2, device=place), {"n": torch.tensor([1, 2])})
    found = db.search(torch.tensor([1.0, 3.0], device=place))
    assert (found.ids, found.scores, found.metadata) == ([20, 10], [3, 1], [{"n": 2}, {"n": 1}])


@pytest.mark.parametrize("count", [0, 1, 19, 2000])
def test_an_empty_collection_answers_in_the_same_form(db, count):
    for _ in "new", "emptied":
        assert db.search(np.ones((count, 2)), 3).ids == db.search_range(np.ones((count, 2)), 3).ids == [[]] * count
        assert db.search([1, 2]).ids == db.pairs(1).left == list(db.batches()) == []
        with pytest.raises(ValueError, match="NaN"):
            db.search([1, np.nan])
        db.add(1, [1, 2])
        db.delete(1)


def test_k_beyond_the_rows_is_not_padded(db):
    db.add([10, 20, 30], [[0, 0], [1, 0], [2, 0]], {"id": ["x", "y", None]})
    found = db.search([[0, 0], [2, 0]], 10**30)
    assert found.ids == [[10, 20, 30], [30, 20, 10]]
    assert found.to_arrow().slice(2, 2).to_pylist() == [
        {"query": 0, "id": 30, "score": 4, "metadata.id": None},
        {"query": 1, "id": 30, "score": 0, "metadata.id": None},
    ]


def test_bad_searches_say_why(db):
    db.add([1], [[1, 2]], [{"tags": ["a"]}])
    for error, words, options in [
        (ValueError, "shape", {"vector": [1, 2, 3]}),
        (ValueError, "at least 1", {"k": 0}),
        (ValueError, "did you mean 'tags'", {"group_by": "tag"}),
        (TypeError, "one value a row", {"group_by": "tags"}),
        (TypeError, "ids are integer", {"exclude": ["1"]}),
    ]:
        with pytest.raises(error, match=words):
            db.search(**{"vector": [1, 2], **options})
