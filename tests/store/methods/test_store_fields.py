"""Named vector fields, changes of the schema, and restoring a backup."""

import numpy as np
import pyarrow as pa
import pytest
from store_model import contents

import sluicedb
from sluicedb import Vector
from sluicedb.store.query import scope

FIELDS = {"image": Vector(2, "l2"), "words": Vector(3, "dot", np.float16)}


@pytest.fixture
def photos(folder):
    with sluicedb.open(folder, device="cpu", vectors=FIELDS) as db:
        vectors = {"image": [[1, 0], None, [3, 0]], "words": np.eye(3)}
        db.add(["a", "b", "c"], vectors, {"n": [1, 2, 3]})
        yield db


def test_each_field_has_its_own_rows_and_settings(photos):
    assert photos.vector_fields == FIELDS and photos.dim == 0
    assert photos.search({"image": [0, 0]}).scores == [1, 9]
    assert photos.search({"words": [[0, 2, 0], [0, 0, 1]]}, 1).ids == [["b"], ["c"]]
    stored = photos.get(["b", "c"])
    assert stored.vectors["image"][0] is None and stored.vectors["words"].dtype == np.float16
    assert stored.to_arrow()["image"].to_pylist() == [None, [3, 0]]
    assert photos.info().vectors["image"] == {"dim": 2, "metric": "l2", "dtype": "float32", "rows": 2, "index": None}
    assert photos.memory().vectors == 2 * 8 + 3 * 6


def test_rows_can_be_copied_as_records_or_as_arrow(photos, tmp_path):
    copy, table = sluicedb.open(tmp_path / "copy", device="cpu", vectors=FIELDS), next(photos.batches()).to_arrow()
    copy.add_batches(photos.batches())
    assert contents(copy) == contents(photos)
    copy.upsert(table["id"], {name: table[name] for name in FIELDS}, pa.table({"n": table["n"]}))
    assert contents(copy) == contents(photos)


def test_a_new_model_replaces_the_old_one(db, folder, small, rng):
    new = rng.standard_normal((100, 4)).astype(np.float32)
    db.add(range(100), np.ones((100, 2)))
    other = sluicedb.open(folder, device="cpu", vectors={"new": Vector(4)})
    for start in 0, 50:
        db.update(range(start, start + 50), vectors={"new": new[start : start + 50]})
    db.create_index(0.9, field="new")
    db.drop_field("vector")
    assert other.search(new[70], 1).ids == [70]  # the only field stands in for the default one
    db.rename_field("new", "vector")
    assert (other.dim, other.metric, other.info().index["recall"]) == (4, "cosine", 0.9)
    assert other.search(new[70], 1, approximate=True).ids == [70]
    np.testing.assert_array_equal(other.get(range(100)).vectors, new)
    other.verify()


@pytest.mark.parametrize("write", ["update", "add"])
def test_damage_to_a_layers_file_is_named(photos, folder, small, write):
    photos.compact()
    before = set(folder.glob("*.segment"))
    if write == "update":
        photos.update("a", metadata={"s": "x" * 500}, vectors={"image": [5, 5]})
    else:
        photos.add("d", {"image": [5, 5]}, {"s": "x" * 500})
    for path in (new := set(folder.glob("*.segment")) - before):
        data = path.read_bytes()
        with path.open("r+b") as file:
            file.write(data[:64] + bytes([data[64] ^ 1]))
            file.flush()
            with pytest.raises(sluicedb.FormatError, match=path.name):
                photos.verify()
            file.seek(0)
            file.write(data)
    assert len(new) >= 2


def test_a_declared_field_keeps_its_kind_under_a_new_name(db):
    db.add_field("year", "integer")
    db.rename_field("year", "made")
    with pytest.raises(sluicedb.InputTypeError, match="declared as integer"):
        db.add(1, [1], {"made": "long ago"})
    db.drop_field("made")
    db.add(1, [1], {"made": "long ago"})
    assert db.fields == {"made": "text"}


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda db: db.search([1, 0]), "name one of 'image', 'words'"),
        (lambda db: db.search({"imgae": [1, 0]}), "did you mean 'image'"),
        (lambda db: db.search({"image": [1, 0]}, approximate=True), r"create_index\(field='image'\)"),
        (lambda db: db.add("d", {"image": [1, 2, 3]}), r"vectors\['image'\] must have shape"),
        (lambda db: db.add(["d", "e"], {"image": [None, [np.inf, 0]]}), r"vectors\['image'\]\[1\] \(id 'e'\)"),
        (lambda db: db.add(["d", "e"], {"image": [None]}), "2 ids but 1"),
        (lambda db: db.add("d", {}, {"image": 1}), "is a vector field"),
        (lambda db: db.add_field("image", Vector(3)), "not Vector"),
        (lambda db: db.add_field("image", "text"), "is a vector field"),
        (lambda db: db.add_field("n", Vector(3)), "names a metadata field"),
        (lambda db: db.add_field("text", Vector(3)), "cannot name a vector field"),
        (lambda db: db.add_field("n", "text"), "holds integer"),
        (lambda db: db.add_field("m", "int"), "no kind 'int'"),
        (lambda db: db.add_field("m", Vector(0)), "dim"),
        (lambda db: db.rename_field("n", "image"), "already"),
        (lambda db: db.rename_field("image", "n"), "names a metadata field"),
        (lambda db: db.rename_field("n", None), "must be text"),
        (lambda db: db.drop_field("$id"), "no field"),
        (lambda db: db.restore(db.path / "nowhere"), "no collection"),
        (lambda db: sluicedb.open(db.path, vectors={"image": Vector(2)}), "not Vector"),
        (lambda db: sluicedb.open(db.path, vectors={"more": 2}), "needs a sluicedb.Vector"),
    ],
)
def test_a_bad_call_changes_nothing(photos, call, words):
    before = contents(photos), photos.fields, photos.vector_fields
    with pytest.raises(sluicedb.SluiceError, match=words):
        call(photos)
    assert (contents(photos), photos.fields, photos.vector_fields) == before


def test_open_handles_follow_a_restore(photos, tmp_path):
    live = sluicedb.open(tmp_path / "live", device="cpu")
    live.add(1, [1.0], {"n": "other"})
    watcher, earlier = sluicedb.open(live.path, device="cpu", read_only=True), live.batches()
    photos.create_index(field="words")
    photos.backup(tmp_path / "backup")
    live.restore(tmp_path / "backup")
    assert contents(watcher) == contents(photos) and watcher.info().vectors == photos.info().vectors
    assert next(earlier).ids == [1]


def test_a_damaged_backup_is_not_restored(photos, folder, tmp_path):
    photos.backup(tmp_path / "backup")
    for path in (tmp_path / "backup").glob("*.segment"):
        data = path.read_bytes()
        path.write_bytes(data[:64] + bytes([data[64] ^ 1]) + data[65:])
    photos.delete("a")
    with pytest.raises(sluicedb.FormatError, match="backup"):
        photos.restore(tmp_path / "backup")
    assert len(photos) == 2 and not list(folder.glob("*.draft"))


def test_a_bare_array_never_makes_a_default_field_beside_named_ones(tmp_path):
    words = {"words": sluicedb.Vector(2, "dot")}
    with sluicedb.open(tmp_path / "one", device="cpu", vectors=words) as db:
        with pytest.raises(sluicedb.InputError, match="2"):
            db.search([1, 2, 3])
        db.add(1, [3, 4])
        assert db.vector_fields == words and db.search([1, 1]).scores == db.search({"words": [1, 1]}).scores == [7]
    with sluicedb.open(tmp_path / "two", device="cpu", vectors=words | {"image": sluicedb.Vector(2)}) as db:
        with pytest.raises(sluicedb.InputError, match="name one of 'words', 'image'"):
            db.add(1, [3, 4])
        db.add(1, {"vector": [1, 2, 3]})
        assert db.dim == 3
    with sluicedb.open(tmp_path / "default", 2, device="cpu", vectors=words) as db:
        db.add(1, [3, 4])
        assert db.search([1, 1]).ids == [1] and db.search({"words": [1, 1]}).ids == []


@pytest.mark.parametrize("compacted", [False, True])
def test_a_filter_finds_the_rows_that_lack_a_vector(folder, device, monkeypatch, compacted):
    monkeypatch.setattr(scope, "DEVICE_ROWS", 1)
    lacking = {"next": {"$exists": False}}

    def passing(where):
        ids = db.select(where).ids
        assert db.search([1, 1], 20, where=where).ids == ids and db.count(where) == len(ids)
        return ids

    with sluicedb.open(folder, device=device) as db:
        db.add(range(6), np.ones((6, 2)), {"n": range(6)})
        if compacted:
            db.compact()
        db.add_field("next", Vector(3))
        assert passing(lacking) == passing({"vector": {"$exists": True}}) == [0, 1, 2, 3, 4, 5]
        db.update([1, 2, 4], vectors={"next": np.eye(3)})
        assert passing(lacking) == passing({"next": None}) == [0, 3, 5]
        db.update([2, 3], vectors={"next": [None, [1, 1, 1]]})
        db.add([6, 7], {"vector": np.ones((2, 2)), "next": [[1, 1, 1], None]})
        db.delete(5)
        assert passing({"next": {"$exists": True}}) == [1, 3, 4, 6]
        assert passing({"$or": [{**lacking, "n": {"$gt": 0}}, {"n": 4}]}) == [2, 4]
        for rows in db.batches(lacking, size=2):
            db.update(rows.ids, vectors={"next": np.ones((len(rows.ids), 3))})
        assert passing(lacking) == []
        db.drop_field("next")
        db.add_field("next", Vector(3))
        assert len(passing(lacking)) == 7


def test_a_metadata_field_named_vector_is_what_a_filter_tests(db):
    db.add([1, 2], np.ones((2, 2)), [{"vector": "mosquito"}, {}])
    assert db.select({"vector": {"$exists": False}}).ids == [2]
