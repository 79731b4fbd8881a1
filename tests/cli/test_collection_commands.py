"""The commands that work on collections."""

import csv
import json
from datetime import UTC, date, datetime, timedelta
from decimal import Decimal
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from cli_fixtures import assert_refused, stored, succeeds, written

import sluicedb
from sluicedb.formats import csv_reader, jsonl_reader, parquet_reader, readers

pytestmark = pytest.mark.oldest


CLEAN = 'id,vector,title,price,day\n007,"[1.5, 2]",Café,1234.5,2024-01-02\n7,"[0, -1]","red, kite",2,2024-03-25\n'
ROWS = [
    ("007", [1.5, 2], {"title": "Café", "price": 1234.5, "day": date(2024, 1, 2)}),
    ("7", [0, -1], {"title": "red, kite", "price": 2, "day": date(2024, 3, 25)}),
]
VECTORS = np.arange(1, 25, dtype=np.float32).reshape(8, 3)


@pytest.fixture(autouse=True)
def tiny_batches(monkeypatch):
    for module in csv_reader, jsonl_reader, parquet_reader, readers:
        monkeypatch.setattr(module, "BATCH_BYTES", 40)


def fvecs(vectors):
    return np.hstack([np.full((len(vectors), 1), vectors.shape[1], np.int32), vectors.view(np.int32)]).tobytes()


def fbin(vectors):
    return np.uint32(vectors.shape).tobytes() + vectors.tobytes()


def test_import_numbers_the_rows_of_arrays(run):
    np.save("a.npy", np.asfortranarray(VECTORS.astype(">f8")))
    for at, name in enumerate(["a.npy", written("a.FVECS", fvecs(VECTORS)), written("a.fbin", fbin(VECTORS))]):
        assert json.loads(succeeds(run("import", "db", name, "--first-id", str(8 * at), "--json")))["imported"] == 8
    assert stored() == [(at, VECTORS[at % 8].tolist(), {}) for at in range(24)]
    assert_refused(run("import", "db", "a.npy"), "0 already exists")
    assert "now has 24" in succeeds(run("import", "db", "a.npy", "--upsert"))


def test_import_takes_an_arrays_metadata_from_a_table(run):
    np.save("a.npy", VECTORS[:2])
    assert_refused(run("import", "db", "a.npy", "--metadata", written("m.csv", "id\na\n")), "2 vectors", "1 rows")
    succeeds(run("import", "db", "a.npy", "--metadata", written("m.csv", "n;ID\n1;a\n2;b\n")))
    assert stored() == [("a", [1, 2, 3], {"n": 1}), ("b", [4, 5, 6], {"n": 2})]


def test_import_reads_a_folder_of_parquet_in_natural_order(run):
    for at, name in enumerate(
        ["zip=007/part-2.parquet", "zip=007/part-10.parquet", "zip=8/a.parquet", "_tmp/a.parquet"]
    ):
        Path("in", name).parent.mkdir(parents=True, exist_ok=True)
        columns = {
            "key": [at],
            "embedding": [VECTORS[at]],
            "metadata": [{"exif": {"iso": at}}],
            "length": [timedelta(1)],
        }
        pq.write_table(pa.table(columns | {"cost": [Decimal("1.25")]}), Path("in", name))
    options = "--id-column", "key", "--type", "cost=float"
    assert_refused(run("import", "db", "in", *options), "part-2.parquet", "'length'", "--skip")
    succeeds(run("import", "db", "in", *options, "--skip", "length"))
    assert stored() == [
        (at, VECTORS[at].tolist(), {"zip": code, "exif": {"iso": at}, "cost": 1.25})
        for at, code in enumerate(["007", "007", "8"])
    ]


@pytest.mark.parametrize(
    "text",
    [
        CLEAN,
        "\ufeff" + CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r"),
        "Report\nExported,today\n\n" + CLEAN.replace("\n7", "\n  \n,,,,\n7") + "\n\n",
        CLEAN.replace("\n", ",\n"),
        CLEAN.replace("id,vector,", "ID , Vector ,").replace(",Café,", ", Café ,").replace(',"[', ', "['),
        CLEAN.replace("1234.5", "1.2345E+03"),
        "sep=;\nid;vector;title;price;day\n007;1.5,2;Café;1234.5;2024-01-02\n7;0,-1;red, kite;2;2024-03-25",
        "\tid\tvector\ttitle\tprice\tday\n0\t007\t[1.5  2.]\tCafé\t1234.5\t2024-01-02\n"
        "1\t7\t[ 0. -1.]\tred, kite\t2\t2024-03-25",
    ],
)
def test_csv_as_people_save_it(run, text):
    succeeds(run("import", "db", written("a.csv", text)))
    assert stored() == ROWS


def test_a_csv_columns_kind_rests_on_all_its_cells(run):
    lines = [f"{i},{i},1,{i},{i},{'NA' if i else 'FR'},{i or 'n/a'},{i}" for i in range(1, 30)]
    text = "\n".join(["id,v0,v1,zip,size,country,n,long", *lines, f"030,1,1,01234,0.5,FR,n/a,{2**63}"])
    succeeds(run("import", "db", written("a.csv", text), "--vector-column", "v*"))
    assert stored()[0] == ("1", [1, 1], {"zip": "1", "size": 1, "country": "NA", "n": 1, "long": "1"})
    assert stored()[-1] == ("030", [1, 1], {"zip": "01234", "size": 0.5, "country": "FR", "long": str(2**63)})
    succeeds(run("import", "db", written("b.csv", 'id,vector,ZIP,n\n99,"1,2",12345,0.5')))
    assert stored()[-1] == ("99", [1, 2], {"zip": "12345", "n": 0.5})


def test_options_settle_what_a_file_leaves_open(run):
    name = written("a.csv", CLEAN.replace("1234.5", '"1.234,5"').encode("cp1252"))
    succeeds(run("import", "db", name, "--encoding", "cp1252", "--type", "price=text", "--skip", "day"))
    assert stored()[0][2] == {"title": "Café", "price": "1.234,5"}


@pytest.mark.parametrize(
    ("name", "data", "words"),
    [
        ("a.csv", CLEAN.replace("1234.5", '"1,234"'), ["'price'", "'1,234' (line 2)", "--type price=text"]),
        ("a.csv", CLEAN.replace("1234.5", "#DIV/0!"), ["'price'", "#DIV/0!", "line 2"]),
        ("a.csv", CLEAN.replace("2024-01-02", "01/02/2024"), ["01/02/2024", "2024-01-31"]),
        ("a.csv", CLEAN.replace("2024-03-25", "2024-02-30"), ["line 3", "2024-02-30"]),
        ("a.csv", CLEAN.replace("007", "1.23E+15"), ["spreadsheet", "line 2"]),
        ("a.csv", CLEAN.replace("007", ""), ["line 2 has no id"]),
        ("a.csv", CLEAN.replace("007", "7"), ["id 7 is given more than once"]),
        ("a.csv", CLEAN.replace("1.5, 2", "1,5, 2"), ["line 2", "decimal commas"]),
        ("a.csv", CLEAN.replace("0, -1", "0.5 ... 1"), ["line 3", "'...'"]),
        ("a.csv", CLEAN.replace("0, -1", "0, 0"), ["id '7'", "zero vector"]),
        ("a.csv", CLEAN.replace("0, -1", "1, 2, 3"), ["3"]),
        ("a.csv", CLEAN.replace('"red, kite"', "red, kite"), ["line 3 has 6 cells", "quotes"]),
        ("a.csv", CLEAN.replace('kite"', "kite"), ["line 3", "quote"]),
        ("a.csv", CLEAN + "Total,,,1236.5,\n", ["line 4 has no vector"]),
        ("a.csv", "id,text,n\n1,a,1\n2,b,2\nTotal,,3", ["'Total' (line 4)", "--type id=text"]),
        ("a.csv", CLEAN.replace("price", "title"), ["'title' twice"]),
        ("a.csv", CLEAN.replace("vector", "x"), ["--vector-column", "'x'"]),
        ("a.csv", CLEAN.replace("id", "key"), ["--id-column"]),
        ("a.csv", CLEAN.encode("utf-16"), ["--encoding"]),
        ("a.csv", "id,vector\n", ["no rows"]),
        ("a.csv", "", ["empty"]),
        ("a.jsonl", '[{"id": 1, "vector": [1]}]', ["line 1", "no list"]),
        ("a.jsonl", '\n{"id": 1, "vector": [1]', ["line 2"]),
        ("a.jsonl", '{"id": 1, "id": 2, "vector": [1]}', ["'id' comes twice"]),
        ("a.jsonl", '{"id": 1, "vector": ["1"]}', ["lists of numbers"]),
        ("a.jsonl", '{"id": 1, "vector": [1, null]}', ["line 1", "null"]),
        ("a.jsonl", '{"id": 1, "vector": [1], "n": 1}\n{"id": "x", "vector": [1]}', ["line 2", "text"]),
        ("a.fvecs", fvecs(VECTORS)[:-4], ["truncated"]),
        ("a.fbin", fbin(VECTORS)[:-4], ["truncated"]),
        ("a.npy", b"", ["not a .npy"]),
        ("a.parquet", b"PAR1", ["a.parquet"]),
        ("a.xlsx", b"", [".csv"]),
    ],
    ids=lambda value: value if isinstance(value, str) and len(value) < 10 else "",
)
def test_a_refused_file_names_the_cause_and_leaves_nothing(run, name, data, words):
    assert_refused(run("import", "db", written(name, data)), *words)
    assert not Path("db").exists()


def test_a_failed_import_leaves_an_existing_collection_as_it_was(run):
    succeeds(run("import", "db", written("a.csv", CLEAN)))
    assert_refused(run("import", "db", written("b.csv", CLEAN.replace("0, -1", "nan, 1")), "--upsert"), "NaN")
    assert_refused(run("import", "db", "a.csv", "--upsert", "--skip", "prise"), "did you mean 'price'")
    assert stored() == ROWS


@pytest.fixture
def library(run):
    texts = ['=HYPERLINK("x")', "+1", "-2", "@a", "\t=1", "'=quoted", "it's\n\x1b[2J[red]", "＝1"]  # noqa: RUF001
    metadata = [{"=text": text, "n": at - 2, "album": f"a{at // 4}"} for at, text in enumerate(texts)]
    metadata[0] |= {"tags": ["é", '"'], "seen": datetime(2024, 1, 2, 3, tzinfo=UTC), "id": 0.1, "ok": True}
    with sluicedb.open("db", metric="l2", device="cpu") as db:
        db.add(["007", "7", "=1+1", *"defgh"], VECTORS / 7, metadata)
    return stored()


@pytest.mark.parametrize("suffix", [".parquet", ".jsonl", ".csv"])
def test_what_is_exported_imports_unchanged(run, library, suffix):
    assert "8 rows" in succeeds(run("export", "db", f"out{suffix}"))
    succeeds(run("import", "copy", f"out{suffix}", "--type", "seen=timestamp with zone"))
    assert stored("copy") == library
    assert_refused(run("export", "db", f"out{suffix}"), "--force")
    assert json.loads(succeeds(run("export", "db", f"out{suffix}", "--force", "--where", '{"n": 99}', "--json"))) == {
        "exported": 0
    }


def test_no_exported_cell_is_a_formula(run, library):
    succeeds(run("export", "db", "out.csv"))
    with Path("out.csv").open(encoding="utf-8", newline="") as file:
        cells = [cell for row in csv.reader(file) for cell in row]
    assert [cell for cell in cells if cell.startswith(tuple("=+-@\t\r\uff1d"))] == ["-2", "-1"]  # numbers
    assert {"'=text", "'=1+1", "'-2"} <= set(cells)


def test_search(run, library):
    def found(*options):
        return json.loads(succeeds(run("search", "db", "--device", "cpu", "--json", *options)))

    np.save("q.npy", VECTORS[[7, 0]] / 7)
    assert found("--like", "007", "-k", "2", "--exclude", "=1+1")["ids"] == [["7", "d"]]
    assert found("--queries", "q.npy", "--group-by", "album")["ids"] == [["h", "d"], ["007", "e"]]
    assert found("--queries", "q.npy", "--threshold", "0")["scores"] == [[0], [0]]
    filtered = found("--vector", "[0, 0, 0]", "--where", '{"seen": {"$gt": "2024-01-01T00:00Z"}}', "--field", "seen")
    assert filtered["metadata"] == [[{"seen": "2024-01-02T03:00:00+00:00"}]]
    table = succeeds(run("search", "db", "--device", "cpu", "--vector", "0 0 0", "--field", "=text"))
    assert table.split()[:6] == ["rank", "id", "l2", "=text", "1", "007"]
    assert r"it's \x1b[2J[red]" in table
    assert_refused(run("search", "db", "--like", "07"), "no row for the id '07'")
    assert_refused(run("search", "db", "--like", "7", "--where", "{n: 1}"), "--where")
    assert_refused(run("search", "db", "--like", "7", "--where", '{"albun": 1}'), "did you mean 'album'")
    assert run("search", "db").status == 2


def test_duplicates(run, library):
    assert_refused(run("duplicates", "db"), "--threshold")
    options = "duplicates", "db", "--device", "cpu", "--threshold", "1", "--where", '{"n": {"$lt": 0}}'
    pairs = json.loads(succeeds(run(*options, "--json")))
    assert (pairs["left"], pairs["right"], pairs["scores"]) == (["007"], ["7"], [pytest.approx(27 / 49)])
    assert succeeds(run(*options)).split()[3:5] == ["007", "7"]
    assert json.loads(succeeds(run(*options, "--groups", "--json"))) == {"metric": "l2", "groups": [["007", "7"]]}
    assert succeeds(run(*options, "--groups")).split()[:6] == ["rows", "first", "others", "2", "007", "7"]


def test_info_compact_and_verify(run, library):
    with sluicedb.open("db", device="cpu") as db:
        db.delete("h")
    assert json.loads(succeeds(run("info", "db", "--json")))["dead_rows"] == 1
    assert "Erased 1 dead" in succeeds(run("compact", "db"))
    assert "list of text" in succeeds(run("info", "db"))
    assert "No damage in 7 rows" in succeeds(run("verify", "db"))
    (segment,) = Path("db").glob("*.segment")
    segment.write_bytes(segment.read_bytes().replace(b"HYPER", b"hyper"))
    assert_refused(run("verify", "db"), segment.name)
    assert_refused(run("export", "db", "out.csv"), segment.name)
    assert not Path("out.csv").exists()


@pytest.mark.parametrize("command", ["info", "compact", "verify", "duplicates"])
def test_a_mistyped_path_makes_no_collection(run, command):
    assert_refused(run(command, "typo"), "no collection")
    assert not Path("typo").exists()


def test_a_terminal_gets_a_progress_bar(run, monkeypatch):
    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.setenv("TERM", "xterm")
    result = run("import", "db", written("a.csv", CLEAN), "--json")
    assert "Importing" in result.err
    assert json.loads(result.out)["imported"] == 2
