"""Nested and mixed values, bytes, UUIDs and decimals, and fields that few rows have."""

import json
import math
from collections import OrderedDict
from datetime import UTC, datetime
from decimal import Decimal
from uuid import UUID, uuid4

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from metadata_model import NOON, POOL, VALUES, same

import sluicedb
from sluicedb.store.schema import json_text, kinds, paths, runs
from sluicedb.store.schema.fields import Schema

pytestmark = pytest.mark.oldest

PHOTO = {
    "exif": {"camera": {"make": "Fuji"}, "iso": 200, "gain": 1.0, "flash": True, "lens": None, "empty": [{}, []]},
    "faces": [{"name": "Ann", "box": [1, 2.5]}, {"name": "Bob"}],
    "hash": b"\0\xff",
    "key": UUID(int=7),
    "price": Decimal("1.10"),
    "serial": 2**64,
}


def add(db, metadata, first=0):
    count = len(next(iter(metadata.values())) if isinstance(metadata, dict) else metadata)
    db.add(range(first, first + count), np.arange(first, first + count)[:, None], metadata)


def test_every_value_comes_back_unchanged(db, folder):
    add(db, [PHOTO, {}] * 20)
    assert list(db.fields.values()) == ["json", "json", "bytes", "uuid", "decimal", "json"]
    for _ in "logged", "in a segment":
        with sluicedb.open(folder, device="cpu") as other:
            assert same(other.get(range(40)).metadata, [PHOTO, {}] * 20)
            assert same(other.search([0], k=2).metadata, [PHOTO, {}])
        db.compact()


@settings(max_examples=60, deadline=None)
@given(st.lists(VALUES, max_size=4))
def test_any_value_survives_its_column_and_json_text(values):
    column = kinds.column([0, *values], "v", "json")[1:]
    assert same(column.to_pylist(), values)
    assert same([each.as_py() for each in column], values)
    texts = list(map(json_text.dumps, values))
    assert same(list(map(json_text.loads, texts)), values)
    for text in texts:
        json.loads(text, parse_constant=pytest.fail)


@pytest.mark.parametrize("value", [{"$dict": ["$uuid", 1]}, {"$date": "2024-01-02"}, {"$float": "1.5"}, {"$dict": 1}])
def test_a_dict_that_looks_like_a_label_stays_a_dict(value):
    assert json_text.loads(json_text.dumps(value)) == value


@pytest.mark.parametrize("value", POOL, ids=repr)
def test_any_kind_widens_to_json(value):
    for values in [None, value, value], [[value, None], None, [], [value]]:
        assert same(kinds.widen(kinds.column([None, *values], "v")[1:], "json").to_pylist(), values)


def test_a_mix_of_kinds_keeps_each_value(db):
    values = [1, True, 1.0, "1", [1], {}, Decimal(1)]
    for at, value in enumerate(values):
        add(db, [{"v": value}], at)
    add(db, {"v": [2, 2.5]}, len(values))
    for _ in "logged", "in a segment":
        assert same([row["v"] for row in db.get(range(9)).metadata], [*values, 2, 2.5])
        db.compact()


def test_other_libraries_values_are_converted_at_any_depth(db):
    inner = OrderedDict(n=np.int8(1), nan=math.nan, row=np.float32([0.5]), pair=(1, pd.NA), at=pd.Timestamp(NOON))
    add(db, [{"v": [inner], "data": bytearray(b"a"), "gap": Decimal("NaN")}])
    want = {"n": 1, "nan": None, "row": [0.5], "pair": [1, None], "at": NOON}
    assert same(db.get(0).metadata, [{"v": [want], "data": b"a"}])


@pytest.mark.parametrize(
    ("column", "want"),
    [
        (pa.array([{"a": 9}, {"a": 1, "b": {"c": ["x"]}}, None])[1:], [{"a": 1, "b": {"c": ["x"]}}, None]),
        (pa.array([[("z", 0)], [("k", 1)], []], pa.map_(pa.string(), pa.int8()))[1:], [{"k": 1}, {}]),
        (pa.array(DEEP := [{"a": [{"b": [1.5], "c": "x"}, None], "d": [[True], []]}, {"a": [], "d": None}]), DEEP),
        (pa.array([{}, None], pa.struct([])), [{}, None]),
        (pa.array([{"a": None}, None]), [{"a": None}, None]),
        (pa.array([[[1], []], None]), [[[1], []], None]),
        (pa.array([[b"a"], []]), [[b"a"], []]),
        (pa.array([Decimal("1.50"), None]), [Decimal("1.50"), None]),
        (pa.array([UUID(int=1).bytes, None], pa.uuid()), [UUID(int=1), None]),
        (pa.array(['{"a": [1, 1.0]}', "null"], pa.json_()), [{"a": [1, 1.0]}, None]),
        (pa.array([2**64 - 1, 0], pa.uint64()), [2**64 - 1, 0]),
    ],
)
@pytest.mark.parametrize("block", [1, 2])
def test_arrow_columns(db, column, want, block, monkeypatch):
    monkeypatch.setattr(kinds, "NESTED_BLOCK", block)
    add(db, {"v": column})
    assert same([row.get("v") for row in db.get([0, 1]).metadata], want)


def test_arrow_json_stays_text_where_text_is_held(db):
    texts = pa.array(['{"a": 1}'], pa.json_())
    db.add(0, [0], {"v": "plain"})
    db.add([1], [[1]], {"v": texts}, texts)
    assert (db.get(1).metadata, db.get(1).text) == ([{"v": '{"a": 1}'}], ['{"a": 1}'])


def test_values_that_cannot_be_kept_are_refused(db):
    loop, ring = {}, []
    loop["a"] = loop["b"] = loop
    ring += ring, ring
    twice = pa.array([[("k", 1), ("k", 2)]], pa.map_(pa.string(), pa.int8()))
    fine = pa.StructArray.from_arrays([pa.array([1], pa.timestamp("ns"))], ["at"])
    for column, words in ([loop], "64 deep"), ([ring], "64 deep"), (twice, "key twice"), (fine, "microsecond"):
        with pytest.raises(sluicedb.InputError, match=words):
            add(db, {"v": column})
    assert (len(db), db.fields) == (0, {})


def test_tables_hold_every_value(db, tmp_path):
    add(db, [PHOTO, {}])
    records = db.get([0, 1])
    table = records.to_arrow()
    assert json.loads(table["exif"][0].as_py()) == PHOTO["exif"]
    assert same(records.to_pandas().iloc[0][list(PHOTO)].to_dict(), PHOTO)
    assert records.to_polars()["price"].to_list() == [Decimal("1.10"), None]
    with sluicedb.open(tmp_path / "copy", metric="l2", device="cpu") as other:
        add(other, table.select(list(PHOTO)))
        assert same(other.get([0, 1]).metadata, [PHOTO, {}])


def test_a_result_can_be_changed_without_changing_the_next(db):
    add(db, [PHOTO])
    found = db.get(0)
    found.metadata[0]["exif"]["camera"].clear()
    assert "Fuji" in found.to_arrow()["exif"][0].as_py()


def test_uuids_are_ids(db):
    ids = [uuid4() for _ in range(100)]
    db.upsert([*ids, ids[0]], np.arange(101)[:, None])
    for _ in "logged", "in a segment":
        assert (db.id_kind, len(db), ids[5] in db, uuid4() in db) == ("uuid", 100, True, False)
        assert db.search([1], k=2, exclude=ids[2]).ids == [ids[1], ids[3]]
        assert db.get(db.get(ids).to_arrow()["id"]).ids == ids
        assert db.pairs(1).left[0] == ids[1]
        with pytest.raises(sluicedb.DuplicateIdError, match=str(ids[7])):
            db.add(ids[7], [1])
        db.compact()
    assert db.delete({ids[0], uuid4()}) == 1
    with pytest.raises(TypeError, match="ids are uuid"):
        db.get(str(ids[1]))


@pytest.mark.parametrize(
    ("kind", "good", "bad"),
    [("integer", 1, 0.5), ("float", 1, "1"), ("list of text", [], [1]), ("timestamp", NOON, datetime.now(UTC))],
)
def test_a_declared_kind_never_widens(kind, good, bad):
    schema = Schema("l2", fields={"v": kind}, declared=["v"])
    assert schema.with_fields({"v": kinds.column([good, None], "v")}) is schema
    with pytest.raises(TypeError, match=rf"declared as {kind}, but metadata\['v'\]\[1\] is"):
        schema.with_fields({"v": kinds.column([None, bad], "v")})


def test_a_path_as_a_column():
    values = [{"n": 1, "v": 1, "l": [{"x": 1}]}, None, {"n": 2, "v": "a", "l": {"x": 2}}, {"n": None}]
    schema, table = Schema("l2", ids="integer", fields={"m": "json"}), pa.table({"m": kinds.column(values, "m")})
    want = {"m.n": [1, None, 2, None], "m.v": [1, None, "a", None], "m.l.x": [[1], None, 2, None], "m.z": [None] * 4}
    columns = {name: paths.path_column(schema, table, paths.resolve(schema, name)) for name in want}
    assert {name: column.to_pylist() for name, column in columns.items()} == want
    assert columns["m.n"].type == pa.int64()


def test_space_follows_the_values(tmp_path):
    sizes = []
    for fields in 10, 250:
        with sluicedb.open(tmp_path / str(fields), metric="l2", device="cpu") as db:
            add(db, [{f"f{at % fields}": at} for at in range(5000)])
            db.compact()
            sizes.append(db.info().bytes)
            assert db.get([4999, 3, 3]).metadata == [{f"f{4999 % fields}": 4999}, {"f3": 3}, {"f3": 3}]
            assert db.count({"f3": {"$gt": 3}}) == 5000 // fields - 1
    assert sizes[1] < 1.5 * sizes[0]


def test_an_error_in_a_rare_field_names_its_row(db):
    with pytest.raises(TypeError, match=r"metadata\['v'\]\[999\] is a set"):
        add(db, [{}] * 999 + [{"v": {1}}])


@settings(max_examples=40, deadline=None)
@given(st.sets(st.integers(0, 399), max_size=6), st.lists(st.integers(0, 399)), st.integers(0, 399))
def test_an_encoded_column_reads_as_a_plain_one(present, rows, start):
    values = [str(at) if at in present else None for at in range(400)]
    column = runs.compact(pa.array(values, pa.large_string()))
    assert runs.is_encoded(column)
    taken = runs.take_rows(pa.table({"at": range(400), "v": column}), np.array(rows, np.int64))
    assert runs.plain(taken["v"]).to_pylist() == [values[at] for at in rows]
    assert runs.plain(runs.copy(column[start:])).to_pylist() == values[start:]
    assert runs.plain(runs.join([(0, column[:start]), (400, column)], 800)).to_pylist()[400:] == values


def test_keys_that_differ_in_one_byte_are_told_apart(db):
    keys = ["", "é", *("a" * at + "b" + "a" * (size - at - 1) for size in (1, 3, 8, 15, 17) for at in range(size))]
    db.add(range(len(keys)), np.ones((len(keys), 1)), [{"m": {key: 1}} for key in keys])
    assert [db.select({f"m.{key}": 1}).ids for key in keys] == [[row] for row in range(len(keys))]
