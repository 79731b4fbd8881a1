"""Vector fields of bytes and of bits."""

import numpy as np
import pyarrow as pa
import pytest

import sluicedb as sdb
from sluicedb import reference
from sluicedb.store.indexes import partitions

FIELDS = {"small": sdb.Vector(24, "dot", "int8"), "hash": sdb.Vector(8, "hamming")}


def vectors_of(count):
    random = np.random.default_rng(0)
    return {
        "vector": random.integers(1, 256, (count, 40), np.uint8),
        "small": random.integers(-128, 128, (count, 24), np.int8),
        "hash": random.integers(0, 256, (count, 8), np.uint8),
    }


@pytest.mark.parametrize("place", ["device", "disk"])
def test_logged_and_stored_rows_are_searched_exactly_and_come_back_unchanged(device, place, tmp_path):
    given, even = vectors_of(1200), np.arange(1200) % 2 == 0
    with sdb.open(tmp_path, 40, "l2", "uint8", "cpu", vectors=FIELDS) as db:
        for part in slice(1000), slice(1000, None):
            db.compact()
            db.add(range(1200)[part], {name: rows[part] for name, rows in given.items()}, {"even": even[part]})
    with sdb.open(tmp_path, device=device, vectors_on=place) as db:
        assert db.vector_fields == {"vector": sdb.Vector(40, "l2", "uint8"), **FIELDS}
        for name, rows in given.items():
            for where, eligible in (None, None), ({"even": True}, even):
                scores, ids = reference.search(rows, rows[-3:], 20, db.vector_fields[name].metric, eligible)
                found = db.search({name: rows[-3:]}, 20, where=where)
                assert (found.ids, found.scores) == (ids.tolist(), scores.tolist())
            back = db.get(range(1200)).vectors[name]
            assert (back.dtype, back.tobytes()) == (rows.dtype, rows.tobytes())
        assert db.to_arrow()["small"].type == pa.list_(pa.int8(), 24)
        db.verify()


def test_a_folder_holds_its_bytes_once(tmp_path):
    rows = np.random.default_rng(0).integers(-128, 128, (20_000, 384), np.int8)
    with sdb.open(tmp_path, dtype="int8", device="cpu") as db:
        db.add(range(len(rows)), rows)
        db.compact()
    assert sum(file.stat().st_size for file in tmp_path.rglob("*") if file.is_file()) < 1.15 * rows.nbytes


def test_ranges_pairs_and_updates_under_hamming(tmp_path):
    with sdb.open(tmp_path, metric="hamming", device="cpu") as db:
        assert db.search([0, 0]).ids == []
        db.add(["none", "one", "three", "all"], [[0, 0], [0, 1], [7, 0], [255, 255]])
        db.compact()
        db.update(["three"], vectors=[[3, 1]])
        found = db.search_range([0, 0], 3)
        assert (db.info().dtype, found.ids, found.scores) == ("uint8", ["none", "one", "three"], [0, 1, 3])
        assert tuple(db.pairs(2)) == (["none", "one"], ["one", "three"], [1, 2])


def test_what_does_not_fit_is_refused(tmp_path):
    with pytest.raises(ValueError, match="bits packed as 'uint8'"):
        sdb.Vector(8, "hamming", "int8")
    with sdb.open(tmp_path, metric="hamming", device="cpu", vectors={"small": sdb.Vector(2, "dot", "int8")}) as db:
        with pytest.raises(ValueError, match=r"vectors\['small'\]\[1\] \(id 'b'\) holds 200.*Nothing was written"):
            db.add(["a", "b"], {"small": [[1, 2], [3, 200]]})
        with pytest.raises(ValueError, match="always searched exactly"):
            db.create_index(field="small")
        for field in "small", "vector":
            with pytest.raises(ValueError, match="always searched exactly"):
                db.search({field: [1, 2]}, approximate=True)
        assert len(db) == 0
    with pytest.raises(ValueError, match="bits packed as 'uint8'"):
        sdb.open(tmp_path, dtype="float16")


@pytest.mark.parametrize("kind", [sdb.Vector(8, "l2", "uint8"), sdb.Vector(8, "hamming")])
def test_an_index_that_came_before_the_type_stops_no_write(tmp_path, kind):
    rows = vectors_of(partitions.MIN_ROWS)["hash"]
    with sdb.open(tmp_path, device="cpu") as db:
        db.create_index()
        db.add_field("vector", kind)
        db.add(range(len(rows)), rows)
        db.compact()
        assert db.search(rows[7], 5, approximate=True).ids == db.search(rows[7], 5).ids
