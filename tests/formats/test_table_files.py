"""Tables import as the libraries that people use save them: compressed text, JSON arrays, Arrow files and data sets."""

import gzip
import io
import json
import math
from datetime import UTC, date, datetime
from pathlib import Path

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from cli_fixtures import assert_refused, stored, succeeds, written, xs
from pyarrow import feather

from sluicedb.formats import arrow_reader, csv_reader, jsonl_reader
from sluicedb.formats.json_text import array_items

COLUMNS = {
    "id": ["a", "b", "c"],
    "vector": [[1.0, 0.5], [0.0, 1.0], [2.0, 2.0]],
    "title": ["é]", '"},', "x"],
    "n": [1, 2, 3],
}
RECORDS = [dict(zip(COLUMNS, row, strict=True)) for row in zip(*COLUMNS.values(), strict=True)]
ROWS = [(row["id"], row["vector"], {"title": row["title"], "n": row["n"]}) for row in RECORDS]


@pytest.fixture(autouse=True)
def tiny_batches(monkeypatch):
    for module in arrow_reader, csv_reader, jsonl_reader:
        monkeypatch.setattr(module, "BATCH_BYTES", 160)


def save_json_lines(name):
    pd.DataFrame(COLUMNS).to_json(name, orient="records", lines=True)


SAVERS = {
    "a.csv.gz": lambda name: pd.DataFrame(COLUMNS).to_csv(name),
    "a.TSV.bz2": lambda name: pd.DataFrame(COLUMNS).to_csv(name, sep="\t", index=False),
    "a.jsonl.gz": save_json_lines,
    "lines.json.xz": save_json_lines,
    "pandas.json.gz": lambda name: pd.DataFrame(COLUMNS).to_json(name, orient="records"),
    "indented.json": lambda name: Path(name).write_text(json.dumps(RECORDS, indent=2), "utf-8-sig"),
    "polars.json": lambda name: pl.DataFrame(COLUMNS).write_json(name),
    "pandas.feather": lambda name: pd.DataFrame(COLUMNS).astype({"title": "category"}).to_feather(name),
    "zstd.feather": lambda name: feather.write_feather(pa.table(COLUMNS), name, "zstd", chunksize=2),
    "polars.arrow": lambda name: pl.DataFrame(COLUMNS).cast({"title": pl.Categorical}).write_ipc(name),
    "polars.arrows": lambda name: pl.DataFrame(COLUMNS).write_ipc_stream(name),
}


@pytest.mark.parametrize("name", SAVERS)
def test_a_saved_table_imports_and_a_truncated_one_does_not(run, name):
    SAVERS[name](name)
    succeeds(run("import", "db", name))
    assert stored() == ROWS
    assert_refused(run("import", "cut", written(name, Path(name).read_bytes()[:-20])), name)
    assert not Path("cut").exists()


def test_compression_must_be_real_and_of_text(run):
    assert_refused(run("import", "db", written("a.csv.gz", "id,text\n1,a")), "a.csv.gz", "not .gz")
    assert_refused(run("import", "db", written("a.parquet.gz", gzip.compress(b""))), "decompressed first")


@pytest.mark.parametrize("read_size", range(1, 12))
def test_an_array_is_split_wherever_reads_end(read_size):
    items = [{"a": [-1.5e-7, True, None, -math.inf], "b": '\\"]é😀' * 9}, {}, {"c": {"d": "}"}}]
    for indent in None, 1:
        texts = array_items(io.StringIO(json.dumps(items, indent=indent)), read_size)
        assert list(map(json.loads, texts)) == items


def test_a_fault_in_an_array_is_found_without_reading_on():
    file = io.StringIO('[{"a": oops}, ' + '{"a": 1}, ' * 1000)
    with pytest.raises(ValueError, match="item 1"):
        list(array_items(file, 100))
    assert file.tell() == 100


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("[ ]", ["no rows"]),
        ("[ROW, 7]", ["item 2 is not a JSON object"]),
        ("[ROW,]", ["item 2"]),
        ("[ROW ROW]", ["after item 1", "comma"]),
        ("[ROW", ["truncated"]),
        ("[ROW][ROW]", ["more text"]),
        ('[ROW, {"id": 2, "id": 3}]', ["item 2", "'id' comes twice"]),
        ("[" * 100_000, ["too deeply"]),
    ],
    ids=range(8),
)
def test_a_bad_array_names_the_item(run, text, words):
    assert_refused(run("import", "db", written("a.json", text.replace("ROW", '{"id": 1, "text": "a"}'))), *words)


def test_feather_keeps_a_named_pandas_index(run):
    feather.write_feather(pd.DataFrame({"text": ["a", "b"]}, pd.RangeIndex(5, 7, name="id")), "a.feather", chunksize=1)
    succeeds(run("import", "db", "a.feather"))
    assert [name for name, _, _ in stored()] == [5, 6]


def test_damaged_offsets_in_an_arrow_file_are_refused(run):
    feather.write_feather(pa.table({"id": [1, 2], "text": ["abc", "defg"]}), "a.arrow", "uncompressed")
    data = Path("a.arrow").read_bytes().replace(np.int32([0, 3, 7]).tobytes(), np.int32([0, 2**30, 7]).tobytes())
    assert_refused(run("import", "db", written("a.arrow", data)), "offset")


@pytest.mark.slow
def test_a_saved_hugging_face_data_set(run):
    datasets = pytest.importorskip("datasets")
    datasets.disable_progress_bars()
    data = datasets.Dataset.from_dict(COLUMNS)
    data.save_to_disk("one", num_shards=2)
    datasets.load_from_disk("one").map(lambda row: {"n": 0})  # which leaves a cache file in the folder
    assert len(list(Path("one").glob("*.arrow"))) == 3
    datasets.DatasetDict(train=data).save_to_disk("single")
    datasets.DatasetDict(train=data, test=data).save_to_disk("two")
    for at, folder in enumerate(["one", "single", "two/test"]):
        succeeds(run("import", f"db{at}", folder))
        assert stored(f"db{at}") == ROWS
    assert_refused(run("import", "db", "two"), "2 splits", str(Path("two/train")))


def test_beirs_ids(run):
    name = written("corpus.jsonl", '{"_id": "MED-10", "title": "Statins", "text": "Recent studies", "metadata": {}}\n')
    succeeds(run("import", "db", name))
    assert stored() == [("MED-10", [], {"title": "Statins", "$text": "Recent studies"})]
    succeeds(run("import", "numbered", name, "--first-id", "0"))
    succeeds(run("import", "both", written("a.csv", "_id,id,text\nMED-10,0,a")))
    for folder in "numbered", "both":
        assert [(name, fields["_id"]) for name, _, fields in stored(folder)] == [(0, "MED-10")]


@pytest.mark.parametrize("container", [list, np.array, lambda values: list(np.array(values))])
@pytest.mark.parametrize(
    "lists",
    [
        [["a b", "it's", 'q"\\\n', "é"], [], ["x"] * 40],
        [[1, -20], [3]],
        [[0.5, 2.0], [1e-9, math.inf]],
        [[True], [False]],
    ],
    ids=["text", "integer", "float", "boolean"],
)
def test_lists_as_pandas_writes_them(run, container, lists):
    vectors = [container(np.float32([1, 0.5]).tolist())] * len(lists)
    pd.DataFrame({"id": range(len(lists)), "vector": vectors, "x": list(map(container, lists))}).to_csv("a.csv")
    succeeds(run("import", "db", "a.csv"))
    assert repr(xs()) == repr(lists)


def csv_of(cells):
    pd.DataFrame({"id": range(len(cells)), "vector": "{1,0}", "x": cells}).to_csv("a.csv", index=False)
    return "a.csv"


@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        (["t", "f", "", r"\N"], [True, False, None, None]),
        (["{1,NULL}", "{}", "{-3}"], [[1, None], [], [-3]]),
        (["{1}", "{2.5}"], [[1.0], [2.5]]),
        (["{t,f}"], [[True, False]]),
        ([r'{a,"b c","NULL",NULL,"q\"\\",""}', "{1}"], [["a", "b c", "NULL", None, 'q"\\', ""], ["1"]]),
        (["{007,1}"], [["007", "1"]]),
        (["{NA}"], [["NA"]]),
        (["{2024-03-14}"], [[date(2024, 3, 14)]]),
        (["2024-03-14 09:05:00.5+02"], [datetime(2024, 3, 14, 7, 5, 0, 500000, UTC)]),
        (["['a', None]", "[]", '["b"]'], [["a", None], [], ["b"]]),
        (["[1.5, nan]"], [[1.5, None]]),
        (["1", "<NA>"], [1, None]),
        (["2024/03/14", "2024/3/4", "NaT"], [date(2024, 3, 14), date(2024, 3, 4), None]),
        (["14 Mar 2024", "14-MAR-2024", "March 14, 2024", "2024-03-14"], [date(2024, 3, 14)] * 4),
        (["2024/03/14 9:05", "14 Mar 2024"], [datetime(2024, 3, 14, 9, 5), datetime(2024, 3, 14)]),
    ],
)
def test_cells_as_other_programs_write_them(run, cells, expected):
    for _ in "new field", "stored field":
        succeeds(run("import", "db", csv_of(cells), "--upsert"))
        assert repr(xs()).replace("zoneinfo.ZoneInfo(key='UTC')", "datetime.timezone.utc") == repr(expected)


@pytest.mark.parametrize(
    "cells",
    [
        ["f", "f", "m"],
        ["T", "F"],
        ["{name}", "{x}", "hello"],
        ["['a']", "see above"],
        ["Nat"],
        ["{0A1B2C3D-0000-0000-0000-000000000000}"],
    ],
)
def test_text_that_resembles_them_stays_text(run, cells):
    succeeds(run("import", "db", csv_of(cells)))
    assert xs() == cells


@pytest.mark.parametrize("cell", ["03/04/2024", "14-Mar-24", "2024/14/03", "31 Feb 2024", "2024/03/14 9:05 PM"])
def test_an_ambiguous_or_impossible_date_is_refused(run, cell):
    assert_refused(run("import", "db", csv_of([cell])), cell, "line 2")
