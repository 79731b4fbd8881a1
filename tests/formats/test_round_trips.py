"""What `export` writes, `import` gives back with no options."""

import csv
import json
import math
import tempfile
from datetime import UTC, date
from pathlib import Path

import numpy as np
import pytest
from cli_fixtures import assert_refused, stored, succeeds
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from store_model import contents

import sluicedb
from sluicedb.formats import csv_reader, exporting, jsonl_reader, parquet_reader

SUFFIXES = [".csv", ".jsonl", ".parquet"]
AWKWARD = [
    *("", " ", "\xa0x", "\u3000段落", "x ", "x\n", "\r", "a\r\nb", "\0", "\ufeff", '"', '""', ",", ";", "\t", "\\"),
    *("1.10", "1.1", "007", "7", "-0", "1e5", "1,234", "inf", "Infinity", "NA", "null", "true", "[1]", "[]", "Total"),
    *("2024-01-02", "01/02/2024", "2024-01-02 03:04", "=1+1", "+1", "-", "@a", "'", "''", "'=1", "' ", "plain"),
    '$sluicedb {"a": 1}',
]
NAMES = ["a", "a.b", "A", "id", "ID", "text", "Text", "vector", "embedding", "values", "sparse", "sparse_values"]
NAMES += ["metadata", "metadata.a", "metadata.id", "__index_level_0__", " a", "a\nb", "=a", "'=a", "a;b|c", '"']

texts = st.sampled_from(AWKWARD) | st.text(max_size=5)
integers = st.integers(-(2**63), 2**63 - 1)
scalars = [texts, texts, integers, st.floats(allow_nan=False), st.booleans(), st.dates(), st.datetimes()]
scalars.append(st.datetimes(timezones=st.just(UTC)))
scalars += [st.binary(max_size=4), st.uuids(), st.decimals(allow_nan=False)]
keys = texts | st.sampled_from(["$uuid", "$dict", "$date", "a.b"])
nested = st.recursive(
    st.one_of(st.none(), *scalars), lambda each: st.lists(each) | st.dictionaries(keys, each), max_leaves=5
)
kinds = st.sampled_from(scalars).flatmap(lambda kind: st.sampled_from([kind, kind, st.lists(st.none() | kind), nested]))
components = st.floats(-(2.0**40), 2.0**40, width=32)


@st.composite
def writes(draw):
    """The arguments of an `add`."""
    ids = draw(st.lists(draw(st.sampled_from([texts, integers, st.uuids()])), min_size=1, max_size=5, unique=True))

    def column(values):
        return draw(st.lists(values, min_size=len(ids), max_size=len(ids)))

    parts = draw(st.sets(st.sampled_from(["vectors", "text", "sparse"]), min_size=1))
    names = draw(st.lists(st.sampled_from(NAMES), max_size=3, unique=True))
    return (
        ids,
        [[1, last] for last in column(components)] if "vectors" in parts else None,
        {name: column(st.none() | draw(kinds)) for name in names},
        column(st.none() | texts) if "text" in parts else None,
        column(st.dictionaries(st.integers(0, 2**62), components, max_size=2)) if "sparse" in parts else None,
    )


def everything(path):
    """As text, so that 2.0 differs from 2 and -0.0 from 0.0. A field with no values has no kind to compare."""
    with sluicedb.open(path, device="cpu", read_only=True) as db:
        rows, facts = contents(db), db.info()
    kept = facts.metric, facts.dtype, facts.stemmer, facts.model, facts.ids, facts.text, facts.sparse, facts.declared
    return repr([(name, vector, sorted(row.items())) for name, vector, row in rows]), kept, facts.fields


def round_trip(run, suffix, source="source"):
    succeeds(run("export", source, f"out{suffix}"))
    succeeds(run("import", "db", f"out{suffix}"))
    assert everything("db") == everything(source)


@pytest.mark.slow
@pytest.mark.parametrize("suffix", SUFFIXES)
@settings(max_examples=60, deadline=None, database=None, suppress_health_check=list(HealthCheck))
@given(write=writes(), tiny=st.booleans())
def test_any_rows_come_back(run, tmp_path, suffix, write, tiny):
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(tempfile.mkdtemp(dir=tmp_path))
        for module in (csv_reader, jsonl_reader, parquet_reader) if tiny else ():
            patch.setattr(module, "BATCH_BYTES", 40)
            patch.setattr(exporting, "WRITTEN_BYTES", 40)
        with sluicedb.open("source", device="cpu") as db:
            db.add(*write)
        round_trip(run, suffix)


@pytest.mark.parametrize("suffix", SUFFIXES)
@pytest.mark.parametrize("ids", [AWKWARD, ["1.10", "1.1"], ["007", "7"], ["1", "2"], ["\xa0x", "x"]], ids=len)
def test_text_comes_back_whatever_it_looks_like(run, suffix, ids):
    with sluicedb.open("source", device="cpu") as db:
        db.add(ids, None, {"x": ids, "lists": [[name] for name in ids]}, ids)
    round_trip(run, suffix)
    if suffix == ".csv":
        with Path("out.csv").open(encoding="utf-8", newline="") as file:
            assert not [cell for row in csv.reader(file) for cell in row if cell.startswith(tuple("=+-@\t\r\n "))]


@pytest.mark.parametrize("suffix", SUFFIXES)
@pytest.mark.parametrize("given", [{}, {"metric": "l2", "dtype": "bfloat16", "stemmer": "english", "model": "m"}])
def test_settings_and_every_float32_come_back(run, suffix, given):
    with sluicedb.open("source", device="cpu", **given) as db:
        fragile = np.uint32([0x15AE43FD]).view(np.float32)[0]  # its shortest digits are rounded twice by a parser
        db.add([1], [[1, -0.0, fragile, -fragile]], {"x": [-0.0], "y": [2.0]}, ["owls"], [{1: fragile}])
    round_trip(run, suffix)


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_names_that_clash_only_together_come_back(run, suffix):
    with sluicedb.open("source", device="cpu") as db:
        db.add([1], [[1, 0]], {"id": [2], "metadata.id": [3]})
    round_trip(run, suffix)


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_declared_fields_come_back_unless_an_option_overrides_them(run, suffix):
    with sluicedb.open("source", device="cpu") as db:
        db.add([1], [[1, 0]], {"free": [1], "id": [2]})
        for name, kind in {"id": "integer", "any": "json", "unused": "list of text"}.items():
            db.add_field(name, kind)
        db.update(1, metadata={"any": 3})
    round_trip(run, suffix)
    succeeds(run("import", "other", f"out{suffix}", "--type", "metadata.id=float", "--skip", "unused"))
    with sluicedb.open("other", device="cpu") as db:
        assert (db.fields, db.info().declared) == ({"free": "integer", "id": "float", "any": "json"}, ["any"])


def test_an_ordinary_collection_needs_no_note(run):
    with sluicedb.open("source", device="cpu") as db:
        titles = ["Emma", "1984", '=Say "no"']
        db.add(["a", "b", "c"], np.eye(3), {"text": titles, "price": [2.0, None, -0.5], "tags": [["x"], [], None]})
    succeeds(run("export", "source", "out.csv"))
    succeeds(run("export", "source", "out.jsonl"))
    assert Path("out.csv").read_text().splitlines() == [
        '"id","vector","metadata.text","price","tags"',
        '"a","[1,0,0]","Emma",2.0,"[""x""]"',
        '"b","[0,1,0]","1984",,"[]"',
        '"c","[0,0,1]","\'=Say ""no""",-0.5,',
    ]
    assert "$sluicedb" not in Path("out.jsonl").read_text()


@pytest.fixture
def noted(run):
    with sluicedb.open("source", metric="l2", device="cpu") as db:
        db.add(["007", "7"], np.eye(2), {"zip": ["10115", " "], "day": [date(2024, 1, 2), None], "x": [math.inf, 1]})


def test_a_note_leaves_the_values_as_other_programs_expect_them(run, noted):
    for options, extra in ([], 1), (["--plain"], 0):
        for name in "out.csv", "out.jsonl":
            succeeds(run("export", "source", name, "--force", *options))
        header, first, _ = csv.reader(Path("out.csv").read_text().splitlines())
        assert first == ["007", "[1,0]", "10115", "2024-01-02", "inf", *[""] * extra]
        assert [name.split()[0] for name in header] == ["id", "vector", "zip", "day", "x", *["$sluicedb"] * extra]
        lines = Path("out.jsonl").read_text().splitlines()
        assert ["$sluicedb" in json.loads(line) for line in lines] == [bool(extra), False]


def test_a_note_outlasts_another_programs_saving_and_yields_to_options(run, noted):
    succeeds(run("export", "source", "out.csv"))
    with Path("saved.csv").open("w", encoding="utf-8-sig", newline="") as file:
        rows = csv.reader(Path("out.csv").read_text().splitlines())
        csv.writer(file, delimiter=";").writerows([["Title"], *(row[::-1] for row in rows)])
    succeeds(run("import", "db", "saved.csv"))
    assert everything("db") == everything("source")
    succeeds(run("import", "other", "saved.csv", "--type", "day=text", "--skip", "zip", "--metric", "dot"))
    assert stored("other")[0] == ("007", [1, 0], {"day": "2024-01-02", "x": math.inf})


@pytest.mark.parametrize("suffix", [".csv", ".jsonl"])
def test_a_damaged_note_is_refused(run, noted, suffix):
    succeeds(run("export", "source", name := f"out{suffix}"))
    Path(name).write_text(Path(name).read_text().replace("date", "dote"))
    assert_refused(run("import", "db", name), name, "damaged")
