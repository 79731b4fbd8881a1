"""Nested and mixed values, bytes, decimals and UUIDs come through import, export and the command line unchanged."""

import json
import math
from datetime import date, datetime
from decimal import Decimal
from pathlib import Path
from uuid import UUID

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from cli_fixtures import assert_refused, parquet_of, stored, succeeds, written, xs

import sluicedb

IDS = [UUID(int=at) for at in (1, 2, 2**127)]
EXIF = {"camera": {"make": "Fuji", "iso": 200}, "faces": [{"name": "Zoë"}, {"name": "Al"}], "gps": None}
METADATA = [
    {"exif": EXIF, "mixed": 1, "price": Decimal("1.10"), "raw": b"\xf8\0", "owner": IDS[1], "metadata": {"a": {}}},
    {
        "exif": {},
        "mixed": "=1",
        "price": Decimal("-2.5"),
        "raw": b"",
        "odd": [{"$uuid": str(IDS[0])}, 2**70, -math.inf],
    },
    {"mixed": 1.0, "raw": b"\x9e\xe9\x65", "odd": [date(2024, 1, 2), b"a", Decimal("1E+3"), IDS[2], "Infinity"]},
]


@pytest.fixture
def source(run):
    with sluicedb.open("source", device="cpu") as db:
        db.add(IDS, np.eye(3), METADATA)


def exactly(folder):
    with sluicedb.open(folder, device="cpu", read_only=True) as db:
        return repr([(name, vector, sorted(row.items())) for name, vector, row in stored(folder)]), db.fields


@pytest.mark.parametrize("name", ["a.csv", "a.jsonl", "a.parquet"])
def test_a_round_trip_gives_back_what_went_in(run, source, name):
    succeeds(run("export", "source", name))
    for _ in "new collection", "existing collection":
        succeeds(run("import", "db", name, "--upsert"))
        assert exactly("db") == exactly("source")
        assert [row for _, _, row in stored()] == METADATA


def test_other_programs_can_read_the_export(run, source):
    succeeds(run("export", "source", "a.jsonl", "--plain"))
    first = json.loads(Path("a.jsonl").read_text("utf-8").splitlines()[0])
    assert (first["id"], first["exif"], first["price"], first["raw"]) == (str(IDS[0]), EXIF, "1.10", "+AA=")
    succeeds(run("export", "source", "a.parquet"))
    assert pq.read_table("a.parquet")["id"].to_pylist() == IDS


@pytest.mark.parametrize("name", ["a.jsonl", "a.json", "a.parquet", "a.feather", "a.csv", "json.csv"])
def test_nested_values_as_pandas_saves_them(run, name):
    frame = pd.DataFrame({"id": [1, 2], "text": ["a", "b"], "x": [EXIF, None]})
    {
        "a.jsonl": lambda name: frame.to_json(name, orient="records", lines=True),
        "a.json": lambda name: frame.to_json(name, orient="records"),
        "a.parquet": frame.to_parquet,
        "a.feather": frame.to_feather,
        "a.csv": frame.to_csv,
        "json.csv": frame.assign(x=[json.dumps(EXIF), None]).to_csv,
    }[name](name)
    succeeds(run("import", "db", name))
    assert xs() == [EXIF, None]


def test_cells_that_only_resemble_objects_stay_text(run):
    cells = ["{'a': 1}", "{'a': b}"]
    pd.DataFrame({"id": [1, 2], "text": "a", "x": cells}).to_csv("a.csv")
    succeeds(run("import", "db", "a.csv"))
    assert xs() == cells


def test_a_mixed_field_takes_any_cell(run):
    succeeds(
        run("import", "db", written("a.jsonl", '{"id": 1, "text": "a", "x": 1}\n{"id": 2, "text": "a", "x": "b"}'))
    )
    succeeds(run("import", "db", written("a.csv", "id,text,x\n3,a,hello")))
    assert xs() == [1, "b", "hello"]


def test_an_option_or_a_stored_field_splits_an_object(run):
    name = written("a.jsonl", '{"id": 1, "text": "a", "x": {"secret": 1, "y": {"z": 2}}}')
    succeeds(run("import", "db", name, "--skip", "x.secret"))
    assert stored()[0][2] == {"x.y": {"z": 2}, "$text": "a"}
    succeeds(run("import", "db", name, "--upsert"))
    assert stored()[0][2] == {"x.y": {"z": 2}, "x.secret": 1, "$text": "a"}
    succeeds(run("import", "whole", name))
    assert_refused(run("import", "whole", name, "--upsert", "--skip", "x.secret"), "keeps 'x' whole")


def test_a_nested_number_is_never_made_infinite(run):
    assert_refused(run("import", "db", written("a.jsonl", '{"id": 1, "text": "a", "x": {"y": [1e999]}}')), "too large")


def test_int96_times_inside_values_keep_every_digit(run):
    moment = datetime(2024, 1, 2, 3, 4, 5, 123456)
    values = {"x": [{"at": [{"t": moment}]}], "y": pa.array([{"t": moment}], pa.map_(pa.string(), pa.timestamp("us")))}
    pq.write_table(pa.table({"id": [1], "text": ["a"], **values}), "a.parquet", use_deprecated_int96_timestamps=True)
    succeeds(run("import", "db", "a.parquet"))
    assert stored()[0][2] == {"x": {"at": [{"t": moment}]}, "y": {"t": moment}, "$text": "a"}


@pytest.mark.parametrize(
    ("values", "kind", "expected"),
    [
        (pa.array([IDS[2].bytes], pa.uuid()), "text", str(IDS[2])),
        (pa.array([IDS[2].bytes], pa.binary(16)), "uuid", IDS[2]),
        ([str(IDS[2])], "uuid", IDS[2]),
        (["1.10"], "decimal", Decimal("1.10")),
        ([7], "decimal", Decimal(7)),
        (['{"a": [1]}'], "json", {"a": [1]}),
        ([{"a": 1}], "json", {"a": 1}),
    ],
)
def test_types_convert_columns(run, values, kind, expected):
    succeeds(run("import", "db", parquet_of(values), "--type", f"x={kind}"))
    assert repr(xs()) == repr([expected])


def test_a_json_number_becomes_a_decimal_as_it_is_written(run):
    name = written("a.jsonl", '{"id": 1, "text": "a", "x": 0.10000000000000000001}')
    succeeds(run("import", "db", name, "--type", "x=decimal"))
    assert xs() == [Decimal("0.10000000000000000001")]


@pytest.mark.parametrize("name", ["a.csv", "a.jsonl"])
def test_text_is_read_as_uuids_if_the_collection_has_them(run, source, name):
    frame = pd.DataFrame({"id": [str(UUID(int=9))], "vector": [[1, 1, 1]]})
    frame.to_csv(name) if name == "a.csv" else frame.to_json(name, orient="records", lines=True)
    succeeds(run("import", "source", name))
    assert stored("source")[-1][0] == UUID(int=9)


def test_commands_take_uuids_and_paths(run, source):
    options = "--field", "exif.camera.make", "--field", "exif.faces.name", "--field", "price"
    shown = {"exif.camera.make": "Fuji", "exif.faces.name": ["Zoë", "Al"], "price": "1.10"}
    assert json.loads(succeeds(run("get", "source", IDS[0].hex, "--json", *options))) == [
        {"id": str(IDS[0]), "metadata": shown}
    ]
    search = "search", "source", "--like", str(IDS[1]), "--device", "cpu", "--where", '{"exif.camera.iso": 200}'
    found = json.loads(succeeds(run(*search, "--json", *options)))
    assert (found["ids"], found["metadata"]) == ([[str(IDS[0])]], [[shown]])
    assert '{"make": "Fuji", "iso": 200}' in succeeds(run(*search, "--field", "exif.camera"))
    assert_refused(run("get", "source", "7"), "UUIDs")
    assert "Deleted 1 " in succeeds(run("delete", "source", "--where", json.dumps({"owner": str(IDS[1])})))
    assert "Deleted 1 " in succeeds(run("delete", "source", str(IDS[2])))
