"""Values come through import and export as they are, or are refused with the cause."""

import json
import math
from datetime import datetime
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from cli_fixtures import assert_refused, parquet_of, stored, succeeds, written, xs

import sluicedb
from sluicedb.formats import parquet_reader

pytestmark = pytest.mark.oldest


INDEX = "__index_level_0__"


def csv_of(*cells):
    return written("a.csv", "id,vector,x\n" + "".join(f"{at},1 0,{cell}\n" for at, cell in enumerate(cells)))


def json_of(value):
    return written("a.jsonl", f'{{"id": 1, "vector": [1, 0], "x": {value}}}')


def collection(metadata, path="source", **settings):
    with sluicedb.open(path, device="cpu", **settings) as db:
        db.add(range(len(metadata)), np.ones((len(metadata), 2)), metadata)
    return stored(path)


@pytest.mark.parametrize(("metric", "dtype"), [("l2", "bfloat16"), ("dot", "float16")])
def test_parquet_keeps_settings_and_field_names(run, metric, dtype):
    names = ["metadata.x", "metadata.id", "id", "vector", "metadata.y", "y", INDEX]
    rows = collection([{name: at for at, name in enumerate(names)}], metric=metric, dtype=dtype)
    succeeds(run("export", "source", "a.parquet"))
    assert f"metric: {metric}, dtype: {dtype}" in succeeds(run("import", "db", "a.parquet"))
    assert stored() == rows
    for options in ["--metric", "cosine"], ["--upsert"]:  # an option wins, and so does an existing collection
        summary = json.loads(succeeds(run("import", "other", "a.parquet", "--json", *options)))
        assert (summary["metric"], summary["dtype"]) == ("cosine", dtype)


def test_a_folder_of_exports_must_agree(run):
    Path("in").mkdir()
    for metric in "l2", "dot":
        collection([{}], metric, metric=metric)
        succeeds(run("export", metric, f"in/{metric}.parquet"))
    assert_refused(run("import", "db", "in", "--upsert"), "dot, l2", "--metric")


def test_a_held_field_keeps_its_prefix(run):
    rows = collection([{"metadata.x": 1}], "db")
    succeeds(run("export", "db", "a.jsonl"))
    succeeds(run("import", "db", "a.jsonl", "--upsert"))
    assert stored() == rows


@pytest.mark.parametrize("names", ["v1,v2,views", "views,v1,v2", "v1_1,v1_2,v2_1", "v1,v2,v3x"])
def test_components_differ_only_by_a_number(run, names):
    assert_refused(run("import", "db", written("a.csv", f"id,{names}\n1,1,2,3"), "--vector-column", "v*"), "one number")


def test_a_pattern_leaves_the_index_out(run):
    succeeds(run("import", "db", written("a.csv", ",0,1\n5,1,2"), "--vector-column", "*", "--id-column", ""))
    assert stored() == [(5, [1, 2], {})]


@pytest.mark.parametrize("name", ["m.csv", "m.parquet"])
def test_an_index_of_names_is_kept(run, name):
    np.save("v.npy", [[1.0, 0]])
    written("m.csv", ",year\na.jpg,1\n")
    pq.write_table(pa.table({"year": [1], INDEX: ["a.jpg"]}), "m.parquet")
    succeeds(run("import", "db", "v.npy", "--metadata", name))
    assert stored() == [(0, [1, 0], {"year": 1, INDEX: "a.jpg"})]
    succeeds(run("import", "named", "v.npy", "--metadata", name, "--id-column", INDEX))
    assert stored("named") == [("a.jpg", [1, 0], {"year": 1})]


def test_an_index_of_integers_is_dropped(run):
    succeeds(run("import", "db", parquet_of([5], INDEX)))
    assert stored() == [(1, [1, 0], {})]


@pytest.mark.parametrize("years", [range(2020, 2025), range(50, -50, -20), [3, 1, 2, 9, 8]])
def test_a_named_pandas_index_is_kept(run, monkeypatch, years):
    monkeypatch.setattr(parquet_reader, "BATCH_BYTES", 40)
    frame = pd.DataFrame({"text": list("abcde")}, pd.Index(years, name="year"))
    frame.to_parquet("a.parquet", row_group_size=3)
    succeeds(run("import", "db", "a.parquet", "--first-id", "0"))
    assert [fields["year"] for _, _, fields in stored()] == list(years)
    Path("in").mkdir()
    for at, part in enumerate([frame[:2], frame[2:]]):
        part.rename_axis("id").to_parquet(f"in/{at}.parquet")
    succeeds(run("import", "folder", "in"))
    assert stored("folder") == [(year, [], {"$text": text}) for year, text in zip(years, "abcde", strict=True)]


def test_a_pandas_range_without_a_name_is_only_taken_when_asked_for(run):
    pd.DataFrame({"text": list("abcd")})[1::2].to_parquet("a.parquet")
    succeeds(run("import", "db", "a.parquet", "--first-id", "0"))
    assert stored() == [(0, [], {"$text": "b"}), (1, [], {"$text": "d"})]
    succeeds(run("import", "named", "a.parquet", "--id-column", ""))
    assert [name for name, _, _ in stored("named")] == [1, 3]


def test_a_pandas_range_that_was_split_among_files_is_refused(run):
    frame = pd.DataFrame({"id": [1, 2], "text": ["a", "b"], "part": ["x", "y"]}, pd.RangeIndex(5, 7, name="year"))
    frame.to_parquet("in", partition_cols=["part"])
    assert_refused(run("import", "db", "in"), "'year'", "index=True", "--skip year")
    succeeds(run("import", "db", "in", "--skip", "year"))
    frame.to_parquet("again", partition_cols=["part"], index=True)
    succeeds(run("import", "whole", "again"))
    assert [fields["year"] for _, _, fields in stored("whole")] == [5, 6]


def test_a_header_cell_may_hold_a_line_break(run):
    succeeds(run("import", "db", written("a.csv", 'id,"unit\nprice",vector\n1,2,1 0\n')))
    assert stored() == [(1, [1, 0], {"unit\nprice": 2})]


def test_files_may_be_named_from_the_home_folder_but_not_by_an_address(run, monkeypatch, tmp_path):
    (tmp_path / "home").mkdir()
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.setenv("USERPROFILE", str(tmp_path / "home"))
    np.save("home/v.npy", np.eye(2))
    written("home/m.csv", "x\n1\n2")
    succeeds(run("import", "db", "~/v.npy", "--metadata", "~/m.csv"))
    succeeds(run("search", "db", "--queries", "~/v.npy", "--device", "cpu"))
    succeeds(run("export", "db", "~/out.csv"))
    assert_refused(run("export", "db", "~/out.csv"), "--force")
    assert run("knn", "~/v.npy", "~/v.npy", "--device", "cpu", "-o", "~/hits.npz").status == 0
    assert {path.name for path in Path("home").iterdir()} >= {"out.csv", "hits.npz"}
    for command in ("import", "db"), ("export", "db"), ("knn", "~/v.npy"):
        assert_refused(run(*command, "s3://bucket/a.csv"), "local files")


@pytest.mark.parametrize(
    ("make", "values", "kind", "expected"),
    [
        (csv_of, ["007.10", "110.20"], None, ["007.10", "110.20"]),
        (csv_of, [2**53, 0.5, "-inf", "1e300", ""], None, [2**53, 0.5, -math.inf, 1e300, None]),
        (csv_of, ["2024-01-01T00:00:00.123456000"], None, [datetime(2024, 1, 1, 0, 0, 0, 123456)]),
        (json_of, ["1.10"], "text", ["1.10"]),
        (json_of, ["12e345"], "text", ["12e345"]),
        (json_of, ['[1.10, {"a": "1"}]'], "text", ['[1.10, {"a": "1"}]']),
        (json_of, ['[1.10, "a", null]'], "list of text", [["1.10", "a", None]]),
        (json_of, ["Infinity"], None, [math.inf]),
        (json_of, ['"Infinity"'], None, ["Infinity"]),
        (parquet_of, [pa.array([1000], pa.timestamp("ns"))], "timestamp", [datetime(1970, 1, 1, 0, 0, 0, 1)]),
        (parquet_of, [pa.array([1001], pa.timestamp("ns"))], "text", ["1970-01-01 00:00:00.000001001"]),
        (parquet_of, [[math.nan]], "integer", [None]),
        (parquet_of, [[b"a"]], "text", ["a"]),
        (parquet_of, [[[1]]], "text", ["[1]"]),
        (parquet_of, [[{"a": 1, "b": {"c": [0.5, None]}}]], "text", ['{"a": 1, "b": {"c": [0.5, null]}}']),
        (parquet_of, [pa.array([None], pa.struct({"a": pa.int8()}))], "text", [None]),
        (parquet_of, [pa.array([{"a": 1}], pa.map_(pa.string(), pa.int8()))], "text", ['{"a": 1}']),
        (
            parquet_of,
            [pa.array([{"t": 1}], pa.struct({"t": pa.timestamp("ns")}))],
            "text",
            ['{"t": "1970-01-01 00:00:00.000000001"}'],
        ),
        (json_of, ['{"a": 1.10}'], "text", ['{"a": 1.10}']),
    ],
)
def test_values_are_kept(run, make, values, kind, expected):
    succeeds(run("import", "db", make(*values), *(["--type", f"x={kind}"] if kind else [])))
    assert xs() == expected


@pytest.mark.parametrize(
    ("make", "values", "kind", "words"),
    [
        (csv_of, [0.5, 2**53 + 1], None, ["line 3", "round"]),
        (csv_of, ["1e5", "12e345"], None, ["line 3", "too large"]),
        (csv_of, ["[12e345]"], None, ["too large"]),
        (csv_of, ["007.10"], "float", ["leading zeros"]),
        (csv_of, ["2024-01-01T00:00:00.123456789Z"], None, ["line 2", "six decimals"]),
        (csv_of, ["[1700000000]"], "list of timestamp", ["line 2"]),
        (json_of, ["[12e345]"], None, ["line 1", "too large"]),
        (json_of, ['1, "metadata": {"b": 2}, "metadata.b": 1'], None, ["line 1", "'metadata.b' comes twice"]),
        (json_of, ["1}\n\ufeff{"], None, ["line 2", "byte order mark"]),
        (json_of, [1700000000], "timestamp", ["'x'", "which time"]),
        (json_of, [[19700]], "list of date", ["which time"]),
        (parquet_of, [[1700000000]], "timestamp with zone", ["which time"]),
        (parquet_of, [pa.array([[(1, 2)]], pa.map_(pa.int8(), pa.int8()))], None, ["see --skip"]),
        (parquet_of, [[{"a": b"\xff"}]], "text", ["'x' cannot be read as text"]),
        (parquet_of, [[{"a": 1}]], "integer", ["'x' cannot be read as integer"]),
        (json_of, ['{"a": 1}'], "integer", ["'x'"]),
    ],
)
def test_what_would_change_is_refused(run, make, values, kind, words):
    assert_refused(run("import", "db", make(*values), *(["--type", f"x={kind}"] if kind else [])), *words)


def test_a_component_beyond_any_float_is_refused(run):
    assert_refused(run("import", "db", written("a.jsonl", '{"id": 1, "vector": [1e999, 1]}')), "line 1")


def test_unsigned_ids_can_be_text(run):
    succeeds(run("import", "db", parquet_of(pa.array([2**63 + 5], pa.uint64()), "id"), "--type", "id=text"))
    assert stored() == [(str(2**63 + 5), [1, 0], {})]


def test_a_data_row_is_not_the_header(run):
    np.save("v.npy", np.eye(3))
    succeeds(run("import", "db", "v.npy", "--metadata", written("m.csv", "title,x\nA,en\nB,id\nC,fr\n")))
    assert xs() == ["en", "id", "fr"]
    succeeds(
        run("import", "db", "v.npy", "--upsert", "--metadata", written("m.csv", "Report,\n,\nid,x\n0,a\n1,b\n2,c"))
    )
    assert xs() == ["a", "b", "c"]


def test_infinities_are_valid_json(run):
    rows = collection([{"x": math.inf, "l": [-math.inf, 1.5], "t": '" Infinity'}, {"x": 0.5}])
    expected = {"x": "Infinity", "l": ["-Infinity", 1.5], "t": '" Infinity'}
    found = json.loads(succeeds(run("search", "source", "--like", "1", "--device", "cpu", "--json")))
    assert found["metadata"] == [[expected]]
    for name in "a.jsonl", "a.csv":
        succeeds(run("export", "source", name, "--plain"))
        succeeds(run("import", f"{name}.db", name, "--type", "x=float", "--type", "l=list of float"))
        assert stored(f"{name}.db") == rows
    assert json.loads(Path("a.jsonl").read_text().splitlines()[0]) == {"id": 0, "vector": [1, 1], **expected}


@pytest.mark.parametrize("encoding", ["hex", "rot13", "nonsense"])
def test_an_encoding_must_be_of_text(run, encoding):
    assert_refused(run("import", "db", csv_of(1), "--encoding", encoding), "--encoding")


def test_types_bring_back_what_a_plain_csv_loses(run):
    rows = collection([{"a": "NA", "b": "1.10", "c": 2.0}, {"a": "NA", "b": "1.1"}])
    succeeds(run("export", "source", "a.csv", "--plain"))
    kinds = json.loads(succeeds(run("import", "plain", "a.csv", "--json")))["fields"]
    assert kinds == {"a": "null", "b": "float", "c": "float"}
    succeeds(run("import", "db", "a.csv", "--type", "a=text", "--type", "b=text"))
    assert stored() == rows


def test_backup(run):
    rows = collection([{"x": 1}, {"x": 2}])
    assert "Copied 2 rows" in succeeds(run("backup", "source", "db"))
    assert stored() == rows
    assert_refused(run("backup", "source", "db"), "db")
    assert_refused(run("backup", "typo", "other"), "no collection")
