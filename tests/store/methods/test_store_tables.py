"""Whole tables go in and come out unchanged, through each library."""

from datetime import date
from uuid import UUID

import duckdb
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from store_model import contents

import sluicedb
from sluicedb import InputError, InputTypeError

FIELDS = {"image": sluicedb.Vector(3, "dot", "float16")}


def through_duckdb(db):
    connection = duckdb.connect()
    connection.execute("SET arrow_lossless_conversion = true")
    return connection.from_arrow(db.to_arrow())


FORMS = {
    "Arrow": lambda db: db.to_arrow(),
    "a stream": lambda db: db.to_arrow().to_reader(1),
    "pandas": lambda db: db.select(vectors=True).to_pandas(),
    "a pandas index": lambda db: db.select(vectors=True).to_pandas().set_index("id"),
    "Polars": lambda db: db.select(vectors=True).to_polars(),
    "lazy Polars": lambda db: db.select(vectors=True).to_polars().lazy(),
    "DuckDB": lambda db: duckdb.from_arrow(db.to_arrow()),
    "lossless DuckDB": through_duckdb,
    "Records": lambda db: db.select(vectors=True),
}


@pytest.mark.parametrize("ids", [["a", "b", "c"], [UUID(int=n) for n in range(3)]], ids=["text", "uuid"])
@pytest.mark.parametrize("form", FORMS)
def test_a_table_that_came_out_goes_back_in(tmp_path, form, ids):
    half = FIELDS if "DuckDB" not in form else {"image": sluicedb.Vector(3)}  # DuckDB has no float16
    db, copy = (sluicedb.open(tmp_path / name, 2, device="cpu", vectors=half) for name in "ab")
    metadata = [
        {"n": 2**60 + 1, "id": 4, "text": "field", "on": date(2020, 1, 2), "exif": {"iso": [1, {"a": None}]}},
        {"tags": ["x"], "exif": "none", "a.b": 1.5, "flag": True, "metadata.id": 5, "metadata.vector": 6},
        {},
    ]
    vectors = {"vector": [[1, 2], [3, 4], None], "image": [None, [1, 2, 3], [4, 5, 6]]}
    db.add(ids, vectors, metadata, ["one", None, ""], [{5: 0.5}, None, None])
    if "Polars" in form:  # it has no UUIDs, so the collection must know its kind of id
        copy.add(ids[0], [1, 1])
        copy.delete(ids[0])
    copy.add(FORMS[form](db))
    assert contents(copy) == contents(db) and copy.fields == db.fields
    copy.upsert(FORMS[form](db))
    assert contents(copy) == contents(db)


@pytest.mark.parametrize("make", [list, pa.Table.from_pylist, pd.DataFrame, pl.DataFrame])
def test_fields_are_columns_or_members_of_metadata(db, make):
    rows = [{"id": n, "vector": [1.0, n], "text": "a", "year": 2000 + n, "metadata": {"id": "x"}} for n in (1, 2)]
    db.add(make(rows))
    assert db.get([1, 2]).metadata == [{"year": 2001, "id": "x"}, {"year": 2002, "id": "x"}]
    db.upsert(make([{"id": 2, "year": 1}]), [[5, 5]])
    assert contents(db)[1] == (2, [5, 5], {"year": 1})
    assert db.add_batches([make(rows[:1]), make(rows[1:])], upsert=True) == 2
    assert db.get(2).text == ["a"]


def test_a_field_named_metadata_stays_whole(db):
    db.add(1, [1], {"metadata": {"a": 1}})
    db.upsert(db.select(vectors=True).to_pandas())
    db.upsert([{"id": 2, "vector": [1], "metadata": {"a": 1}}])
    assert db.select().metadata == [{"metadata": {"a": 1}}] * 2


def test_results_are_still_tables_to_other_libraries(db):
    db.add([1, 2], [[1], [2]], {"n": [3, 4]})
    assert pl.DataFrame(db.search([1]))["n"].to_list() == pa.table(db.select())["n"].to_pylist() == [3, 4]


@pytest.mark.parametrize(
    ("arguments", "error", "words"),
    [
        ([pa.table({"ID": [1], "vector": [[1]]})], InputError, "no column 'id'"),
        ([[{"id": 1, "vector": [1]}, {"vector": [1]}]], InputError, "row 1 has no 'id'"),
        ([[{"id": 1, "vector": [1]}, 2]], InputTypeError, "row 1 must be a dict"),
        ([[{"id": 1, "vector": [1]}, {"id": 2}]], InputError, "row 1 of the table has no vector"),
        ([pa.table({"id": [1, 2], "vector": [[1], None]})], InputError, "row 1 of the table has no vector"),
        ([pa.table({"id": [1], "size": [[1.0]]})], InputTypeError, "at least one of vectors"),
        ([[{"id": 1, "vector": [1], "a": 1, "metadata": {"a": 2}}]], InputError, "'a' twice"),
        ([pd.DataFrame([[1, "a", "b"]], columns=["id", "text", "text"])], InputError, "'text' twice"),
        ([[{"id": 1, "vector": [1]}], np.ones((1, 1))], InputError, "has vectors already"),
    ],
)
def test_a_bad_table_is_refused_whole(db, arguments, error, words):
    with pytest.raises(error, match=words):
        db.upsert(*arguments)
    assert len(db) == 0


@pytest.mark.parametrize("make", [list, pa.Table.from_pylist, pd.DataFrame, pl.DataFrame])
def test_a_rows_named_vectors_may_be_one_dict(db, make):
    for name in "a", "b":
        db.add_field(name, sluicedb.Vector(2))
    db.add(make([{"id": 1, "vector": {"a": [1, 2], "b": [3, 4]}}, {"id": 2, "vector": {"a": [5, 6]}}]))
    assert db.to_arrow().to_pydict() == {"id": [1, 2], "a": [[1, 2], [5, 6]], "b": [[3, 4], None]}
    with pytest.raises(InputError, match="no vector field 'c'"):
        db.add(make([{"id": 3, "vector": {"c": [1, 2]}}]))


@pytest.mark.parametrize("make", [list, pa.Table.from_pylist, pd.DataFrame, pl.DataFrame])
@pytest.mark.parametrize(
    ("name", "value"), [("embedding", [0.5, 1.0]), ("Vector", [1, 2]), ("emb", "[0.5, 1]"), ("ada", [0.5] * 32)]
)
def test_vectors_under_another_name_are_not_taken_as_metadata_unasked(db, make, name, value):
    table = make([{"id": 1, "text": "kite", name: None}, {"id": 2, "text": "owl", name: value}])
    for write in db.upsert, lambda rows: db.add_batches([rows]):
        with pytest.raises(InputError, match=f"{name!r} looks like one"):
            write(table)
    assert len(db) == 0 and db.dim is None
    db.add(table, vectors={})
    db.upsert(table)
    assert db.get(2).metadata == [{name: value}]


def test_a_table_of_text_may_have_lists_of_numbers_or_declare_its_vectors(db):
    rows = [{"id": 1, "text": "kite", "box": [0.5, 1.0], "tokens": list(range(40)), "emb": "a model's name"}]
    db.add(rows)
    db.add_field("embedding", sluicedb.Vector(2))
    db.add([{"id": 2, "text": "owl", "embedding": [0.5, 1.0]}])
    assert db.search([1, 1]).ids == [2] and list(db.fields) == ["box", "tokens", "emb"]
