"""Named vector fields in every command, and `restore`."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from cli_fixtures import assert_refused, succeeds, written

import sluicedb
from sluicedb import Vector
from sluicedb.formats import csv_reader, jsonl_reader, parquet_reader

FIELDS = {"image": Vector(2, "l2", "float16"), "embedding": Vector(3, "dot", "bfloat16"), "unused": Vector(4)}


@pytest.fixture(autouse=True)
def tiny_batches(monkeypatch):
    for module in csv_reader, jsonl_reader, parquet_reader:
        monkeypatch.setattr(module, "BATCH_BYTES", 40)


def fill(path="db", dim=None, fields=FIELDS):
    vectors = (
        {"image": [None, [1, 0], [5, 0], [1, 0.5]], "embedding": [None, None, [1, 2, 3], [0, 1, 0]]} if fields else {}
    )
    if dim:
        vectors["vector"] = [None, None, [0, 1], [1, 1]]
    with sluicedb.open(path, dim=dim, vectors=fields, device="cpu") as db:
        db.add(list("abcd"), vectors, {"n": [1, 2, 3, 4]}, None if fields else list("wxyz"))


def everything(path):
    with sluicedb.open(path, device="cpu", read_only=True) as db:
        info = db.info()
        return (
            [row for batch in db.batches() for row in batch.to_arrow().to_pylist()],
            info.dim,
            info.vectors,
            info.fields,
        )


@pytest.mark.parametrize("name", ["a.csv", "a.jsonl", "a.parquet"])
@pytest.mark.parametrize(("dim", "fields"), [(None, FIELDS), (2, FIELDS), (2, {})], ids=["named", "both", "default"])
def test_fields_and_missing_vectors_come_back(run, name, dim, fields):
    fill("source", dim, fields)
    succeeds(run("export", "source", name))
    for _ in "new collection", "existing collection":
        succeeds(run("import", "db", name, "--upsert"))
        assert everything("db") == everything("source")


@pytest.mark.parametrize("name", ["a.csv", "a.parquet", "a.npz"])
def test_an_option_makes_a_field_of_a_column(run, name):
    columns = {"id": [1, 2], "image": [[1.0, 0], [0, 2.0]], "words": [[1.0, 2, 3], [4.0, 5, 6]]}
    frame = pd.DataFrame(columns)
    {"a.csv": frame.to_csv, "a.parquet": frame.to_parquet, "a.npz": lambda name: np.savez(name, **columns)}[name](name)
    succeeds(run("import", "db", name, "--vector-field", "image=2,l2", "--vector-field", "words=3"))
    rows, dim, fields, _ = everything("db")
    assert rows == frame.to_dict("records")
    assert (dim, fields["image"]["metric"], fields["words"]["metric"]) == (0, "l2", "cosine")


def test_a_failed_import_adds_no_field(run):
    fill()
    before, name = everything("db"), written("a.csv", "id,text,new\nz,a,1 2 3")
    for option, words in ("new=2", "3"), ("nwe=3", "'nwe'"), ("new", "NAME=DIM"), ("new=3,far", "metric"):
        assert_refused(run("import", "db", name, "--vector-field", option), words)
        assert everything("db") == before


def test_commands_take_a_field(run):
    def printed(*arguments):
        return json.loads(succeeds(run(*arguments, "--json")))

    fill()
    search = "search", "db", "--device", "cpu"
    found = printed(*search, "--like", "b", "--vector-field", "image")
    assert (found["metric"], found["ids"], found["scores"]) == ("l2", [["d", "c"]], [[0.25, 16]])
    assert printed(*search, "--vector", "0,1,0", "--vector-field", "embedding", "--threshold", "2")["ids"] == [["c"]]
    assert_refused(run(*search, "--like", "b"), "--vector-field", "image, embedding")
    assert_refused(run(*search, "--like", "a", "--vector-field", "image"), "has no vector")
    assert_refused(run(*search, "--like", "b", "--vector-field", "imgae"), "did you mean 'image'")
    pairs = printed("duplicates", "db", "--device", "cpu", "--vector-field", "image", "--threshold", "1")
    assert (pairs["metric"], pairs["left"], pairs["right"]) == ("l2", ["b"], ["d"])
    assert printed("get", "db", "b", "--vectors") == [
        {"id": "b", "image": [1, 0], "embedding": None, "unused": None, "metadata": {"n": 2}}
    ]
    assert "vector of 2 float16, l2, in 3 rows" in succeeds(run("info", "db"))


def test_a_field_gets_its_own_index(run):
    with sluicedb.open("db", vectors={"a": Vector(3), "b": Vector(3)}, device="cpu") as db:
        db.add(range(3), {"a": np.eye(3), "b": np.eye(3)})
    options = "--vector-field", "b", "--device", "cpu", "--json"
    assert json.loads(succeeds(run("index", "db", *options)))["index"]["recall"] == 0.95
    assert json.loads(succeeds(run("search", "db", "--vector", "0,1,0", "-k", "1", "--approximate", *options)))[
        "ids"
    ] == [[1]]
    assert json.loads(succeeds(run("index", "db", "--drop", *options))) == {"index": None}


def test_restore_undoes_a_mistake_under_an_open_handle(run):
    fill()
    before = everything("db")
    succeeds(run("backup", "db", "saved"))
    succeeds(run("delete", "db", "a", "b"))
    with sluicedb.open("db", device="cpu", read_only=True) as db:
        assert_refused(run("restore", "db", "typo"), "no collection")
        assert len(db) == 2
        assert json.loads(succeeds(run("restore", "db", "saved", "--json"))) == {"rows": 4, "rows_before": 2}
        assert len(db) == 4
    assert everything("db") == before
    assert_refused(run("restore", "typo", "saved"), "no collection")
    assert not Path("typo").exists()


@pytest.mark.parametrize("name", ["a.jsonl", "a.parquet"])
def test_an_object_holds_a_rows_named_vectors(run, name):
    vectors = [{"image": [1.0, 0.0], "words": [1.0, 2.0, 3.0]}, {"image": [0.0, 2.0]}]
    frame = pd.DataFrame({"id": [1, 2], "vector": vectors})
    frame.to_parquet(name) if name == "a.parquet" else frame.to_json(name, orient="records", lines=True)
    assert_refused(run("import", "db", name), "--vector-field")
    assert_refused(run("import", "db", name, "--vector-field", "image=2"), "no vector field 'words'")
    succeeds(run("import", "db", name, "--vector-field", "image=2", "--vector-field", "words=3"))
    assert everything("db")[0] == [{"id": 1, **vectors[0]}, {"id": 2, **vectors[1], "words": None}]
