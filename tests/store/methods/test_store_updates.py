"""`update` changes what it is given, and writes nothing else."""

import math

import numpy as np
import pytest
from store_model import Model, all_bytes, contents, hits

import sluicedb
from sluicedb.store.query import scope
from sluicedb.store.storage.layers.layered import GROWTH


@pytest.fixture
def three(db):
    db.add([1, 2, 3], [[1], [2], [3]], {"n": [1, 2, 3], "s": ["a", "b", "c"]}, ["one", "two", "three"])
    return db


def test_one_dict_is_for_every_row_and_rows_keep_their_places(three):
    assert three.update({2, 1}, metadata={"tags": ["x", "y"], "s": None}) == 2
    assert three.update(where={"n": {"$gt": 1}}, text="many") == 2
    assert contents(three) == [
        (1, [1], {"n": 1, "tags": ["x", "y"], "$text": "one"}),
        (2, [2], {"n": 2, "tags": ["x", "y"], "$text": "many"}),
        (3, [3], {"n": 3, "s": "c", "$text": "many"}),
    ]
    assert three.search(text="two many").ids == [2, 3]


@pytest.mark.parametrize("compacted", [False, True])
def test_filters_and_groups_see_updated_values(three, compacted):
    if compacted:
        three.compact()
    assert three.count({"s": "a"}) == three.count({"$text": {"$phrase": "one"}}) == 1
    three.update([1, 3], metadata=[{"s": {"deep": 1}}, {"n": 1.0}], text=["two by two", None])
    assert three.count({"s": "a"}) == three.count({"$text": {"$phrase": "one"}}) == 0
    assert three.count({"s.deep": 1}) == three.count({"$text": {"$phrase": "by two"}}) == 1
    assert three.search([0], group_by="n").ids == [1, 2]


def test_layers_are_searched_on_any_device(folder, device, small, monkeypatch, rng):
    monkeypatch.setattr(scope, "DEVICE_ROWS", 1)
    vectors, model = rng.integers(3, size=(3, 60, 2)).astype(np.float32), Model()
    with sluicedb.open(folder, 2, "l2", device=device, vectors={"extra": sluicedb.Vector(2, "l2")}) as db:
        for target in db, model:
            target.upsert(range(60), vectors[0], [{"n": at % 4} for at in range(60)], ["owl"] * 60)
            target.update(range(0, 60, 2), None, {"n": 1}, {"extra": vectors[1, :30]}, "owl owl nest")
            target.update([3, 4], None, {"n": 2}, {"vector": vectors[2, :2], "extra": [vectors[2, 2], None]}, "owl")
        query, where = np.float32([1, 1]), {"n": {"$in": [1, 2]}}
        for field in "vector", "extra":
            for group_by in None, "n":
                found = db.search({field: query}, 20, where=where, group_by=group_by)
                assert hits(found) == model.of_field(field).ranked(query, "l2", where, group_by=group_by)[:20]
        assert hits(db.search(text="owl", k=60, where=where)) == model.by_text("owl", where)


@pytest.mark.parametrize("count", [4000, 200_000], ids=["in the log", "in a patch"])
def test_a_flag_rewrites_no_segment(db, folder, count):
    db.add(range(count), np.ones((count, 2)), {"n": np.arange(count)})
    db.compact()
    (segment,) = folder.glob("*.segment")
    assert db.update(where={"n": {"$gte": 10}}, metadata={"seen": True}) == count - 10
    assert segment.exists() and db.info().dead_rows == 0
    assert sum(path.stat().st_size for path in folder.glob("*.segment")) < segment.stat().st_size + 9 * count
    assert sluicedb.open(folder, device="cpu").count({"seen": True}) == count - 10


def test_many_updates_leave_few_layers(db, small):
    db.add(range(300), np.ones((300, 1)), {"n": [0] * 300})
    db.add_field("extra", sluicedb.Vector(1, "l2"))
    for start in range(0, 300, 5):
        db.update(range(start, start + 5), metadata={"n": 1}, vectors={"extra": np.full((5, 1), start)}, text="x" * 80)
    layers = [each for part in db._latest().segments for each in (*part.patches.values(), *part.vectors.values())]
    assert 1 < max(map(len, layers)) <= GROWTH * math.log(60, GROWTH)
    assert db.count({"n": 1}) == 300 and db.search({"extra": [152]}, 5).ids == [*range(150, 155)]


def test_compact_erases_old_values_and_dropped_fields(db, folder):
    secret = np.float32([1234.5678])
    db.add_field("extra", sluicedb.Vector(1, "l2"))
    db.add(1, {"vector": secret, "extra": secret + 1}, {"kept": "old value", "gone": "dropped value"}, "oldword")
    for write, erased in [
        (lambda: db.update(1, metadata={"kept": "new"}), b"old value"),
        (lambda: db.update(1, text="new"), b"oldword"),
        (lambda: db.update(1, vectors={"extra": None}), (secret + 1).tobytes()),
        (lambda: db.drop_field("gone"), b"dropped value"),
        (lambda: db.drop_field("vector"), secret.tobytes()),
    ]:
        db.compact()
        assert erased in all_bytes(folder)
        write()
        db.compact()
        assert erased not in all_bytes(folder)


@pytest.mark.parametrize(
    ("arguments", "error", "words"),
    [
        ({"metadata": {"n": 0}}, ValueError, "needs ids or a filter"),
        ({"where": {}, "metadata": {"n": 0}}, ValueError, "not empty"),
        ({"ids": [1]}, TypeError, "needs metadata, vectors"),
        ({"ids": [1, 9], "metadata": {"n": 0}}, KeyError, "9"),
        ({"ids": [1, 1], "metadata": {"n": 0}}, ValueError, "more than once"),
        ({"ids": [1, 2], "metadata": [{"n": 0}]}, ValueError, "2 ids"),
        ({"ids": [1, 2], "text": ["a"]}, ValueError, "2 ids but 1 texts"),
        ({"ids": [1, 2], "vectors": [0]}, ValueError, "2 ids but 1 vectors"),
        ({"ids": {1, 2}, "vectors": [[0], [0]]}, TypeError, "set"),
        ({"ids": [1, 2], "metadata": {"n": 0}, "vectors": [[0], [np.nan]]}, ValueError, r"vectors\[1\] \(id 2\)"),
        ({"where": {"n": 1}, "vectors": [0]}, ValueError, "need ids"),
    ],
)
def test_a_bad_update_changes_nothing(three, arguments, error, words):
    before = contents(three)
    with pytest.raises(error, match=words):
        three.update(**arguments)
    assert contents(three) == before


def test_a_path_is_not_taken_for_a_new_field_that_would_hide_it(db):
    db.add([1, 2], [[1], [2]], [{"exif": {"iso": 100}}] * 2)
    for metadata in {"exif.iso": 200}, [{"exif.iso": 200}]:
        with pytest.raises(sluicedb.InputError, match="a path into the field 'exif'"):
            db.update([1], metadata=metadata)
    assert db.count({"exif.iso": 100}) == 2
    db.add_field("exif.iso", "integer")
    db.update(1, metadata={"exif.iso": 200, "other.iso": 1})
    assert db.get(1).metadata == [{"exif": {"iso": 100}, "exif.iso": 200, "other.iso": 1}]
