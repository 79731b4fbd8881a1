"""A time is kept exactly, compared exactly, or refused: never wrapped, cut or turned into a number."""

import os
import re
import struct
import subprocess
import sys
from datetime import UTC, date, datetime, time, timedelta, timezone
from pathlib import Path

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from cli_fixtures import assert_refused, parquet_of, stored, succeeds, xs

import sluicedb
from sluicedb.formats import parquet_reader

pytestmark = pytest.mark.oldest


NOON = datetime(2024, 1, 2, 12)
FINE = "2024-01-02T12:00:00.000000001"
EAST, WEST = timezone(timedelta(hours=2)), timezone(timedelta(hours=-5))
ODD_ZONE = timezone(timedelta(seconds=1, microseconds=1))

KEPT = [
    (datetime.max, datetime.max),
    (date.min, date.min),
    (pd.Timestamp(NOON).as_unit("ns"), NOON),
    (pd.Timestamp(NOON, tz="Europe/Paris"), NOON.replace(hour=11, tzinfo=UTC)),
    (NOON.replace(tzinfo=ODD_ZONE), NOON.replace(tzinfo=UTC) - ODD_ZONE.utcoffset(None)),
    (np.datetime64("9999-12-31"), date.max),
    (np.datetime64("2024", "Y"), datetime(2024, 1, 1)),
    (np.datetime64("2024-02", "M"), datetime(2024, 2, 1)),
    *((np.datetime64(NOON, unit), NOON) for unit in ("h", "m", "10s", "s", "ms", "us", "ns")),
    (np.datetime64(-(10**6), "ps"), datetime(1969, 12, 31, 23, 59, 59, 999999)),
    (pa.scalar(NOON, pa.timestamp("ns")), NOON),
]
REFUSED = [
    (np.datetime64(FINE), "finer than a microsecond"),
    (np.datetime64(1, "as"), "finer than a microsecond"),
    (pd.Timestamp(FINE), "finer than a microsecond"),
    (pd.Timestamp(FINE, tz="UTC"), "finer than a microsecond"),
    (pa.scalar(1, pa.timestamp("ns")), "finer than a microsecond"),
    (np.datetime64("12000-01-01"), "years 1 to 9999"),
    (np.datetime64(2**32 + 5, "D"), "years 1 to 9999"),
    (np.datetime64(2**64 // 10**6 + 1, "s"), "years 1 to 9999"),  # which wraps to 1970 in microseconds
    (np.datetime64("0000", "Y"), "years 1 to 9999"),
    (pd.Timestamp(np.datetime64("12000-01-01", "s")), "years 1 to 9999"),
    (datetime.max.replace(tzinfo=WEST), "years 1 to 9999"),
    (datetime.min.replace(tzinfo=EAST), "years 1 to 9999"),
    (np.timedelta64(5, "ns"), "timedelta"),
    (np.timedelta64(5, "Y"), "timedelta"),
    (pd.Timedelta(5), "Timedelta"),
    (timedelta(1), "timedelta"),
    (time(12), "is a time"),
    (pd.Period("2024-01"), "Period"),
]


def columns_of(value):
    """Columns of one row, each with whether that row is a list."""
    yield from (([value], False), ([[value]], True), (pd.Series([value], dtype=object), False))
    if isinstance(value, np.generic):
        yield from ((np.array([value]), False), ([np.array(value)], False), (np.ma.masked_array([value]), False))
        yield from ((np.array([[value]]), True), ([np.array([value])], True))


@pytest.mark.parametrize(("value", "want"), KEPT, ids=range(len(KEPT)))
def test_times_are_kept_and_found(db, value, want):
    for at, (column, is_list) in enumerate(columns_of(value)):
        db.add([at], [[1]], {f"v{at}": column})
        assert db.get(at).metadata == [{f"v{at}": [want] if is_list else want}]
        for test in [{"$contains": value}] if is_list else [value, {"$gte": value}, {"$in": column}]:
            assert db.count({f"v{at}": test}) == 1


@pytest.mark.parametrize(("value", "words"), REFUSED, ids=range(len(REFUSED)))
def test_times_that_would_change_are_refused(db, value, words):
    db.add(0, [1], {"at": NOON, "n": 5})
    for column, is_list in columns_of(value):
        with pytest.raises((TypeError, ValueError), match=rf"metadata\['v'\]\[0\].*(?i:{words})"):
            db.add([1], [[1]], {"v": column})
        for field in () if is_list else ("at", "n"):
            for test in column[0], {"$lt": column[0]}, {"$in": column}:
                with pytest.raises((TypeError, ValueError), match=f"filter's value for '{field}'"):
                    db.delete(where={field: test})
    assert len(db) == 1


@pytest.mark.parametrize(
    ("column", "words"),
    [
        (pd.to_datetime([NOON, pd.Timestamp(FINE)]), r"\[1\] is 2024-01-02T12:00:00.000000001, which is finer"),
        (pd.Series(pd.to_datetime([NOON, pd.Timestamp(FINE)], utc=True)), r"\[1\] .* finer"),
        (pd.Categorical([NOON, pd.Timestamp(FINE)]), r"\[1\] .* finer"),
        (pl.Series([[0, 1000], [1]]).cast(pl.List(pl.Datetime("ns"))), r"\[1\] .* finer"),
        ([pl.Series([0]).cast(pl.Datetime("ns")), pl.Series([1]).cast(pl.Datetime("ns"))], r"\[1\] .* finer"),
        (pa.array([0, 1], pa.date64()), r"\[1\] .* not a whole day"),
        (pa.array([0, 2**31 - 1], pa.date32()), r"\[1\] .* years 1 to 9999"),
        (pa.array([0, -(2**63)], pa.timestamp("us")), r"\[1\] .* years 1 to 9999"),
        (pd.Series(pd.period_range("2024", periods=2, freq="D")), "period"),
        (pd.to_timedelta([1, 2]), "timedelta"),
        (pl.Series([1, 2]).cast(pl.Time), "time64"),
        (pa.array([1, 2], pa.duration("ns")), "duration"),
        (np.zeros(2, [("at", "M8[ns]")]), "void"),
    ],
    ids=lambda value: "" if isinstance(value, str) else type(value).__name__,
)
def test_columns_that_would_change_are_refused(db, column, words):
    with pytest.raises((TypeError, ValueError), match=words):
        db.add([1, 2], [[1], [2]], {"v": column})


@pytest.mark.parametrize(
    "times",
    [
        np.array([1, 2], "M8[ns]"),
        np.array([1, 2], "m8[ns]"),
        [np.timedelta64(1, "ns"), np.timedelta64(2, "ns")],
        np.array([np.datetime64(1, "ns"), np.datetime64(2, "ns")], object),
        pd.to_timedelta([1, 2]),
        pd.Series(pd.period_range("1970", periods=2, freq="D")),
        pl.Series([1, 2]).cast(pl.Date),
    ],
    ids=lambda times: type(times).__name__,
)
def test_times_are_neither_ids_nor_vectors_nor_rows(db, times):
    index = sluicedb.Index.build(np.eye(3, 2), "l2", device="cpu")
    for call in (
        lambda: db.add(times, np.eye(2)),
        lambda: db.add(1, times),
        lambda: db.add([1, 2], [times, [0.5, 1]]),
        lambda: db.add(1, sparse=dict(zip(times, [1, 1], strict=True))),
        lambda: db.add(1, sparse=dict(enumerate(times))),
        lambda: index.search([1, 1], exclude=times),
    ):
        with pytest.raises((TypeError, ValueError)):
            call()
    assert len(db) == 0


@pytest.mark.parametrize("library", [pd, pl])
def test_a_column_of_times_is_no_component_of_a_vector(db, library):
    with pytest.raises(TypeError, match="real numbers"):
        db.add([1], library.DataFrame({"x": [0.5], "day": [NOON]}))


@pytest.mark.parametrize("text", [FINE, "2024-01-02T12.5", "2024-01-02+12:00", "9999-12-31T23:00-05:00"])
def test_text_that_python_would_misread_is_refused_in_a_filter(db, text):
    db.add(0, [1], {"at": NOON})
    with pytest.raises(ValueError, match=r"finer than|ISO 8601|years 1 to 9999"):
        db.count({"at": {"$gte": text}})
    assert db.count({"at": "2024-01-02 12:00:00.000000000"}) == 1


def test_a_zone_is_never_looked_up_to_store_a_time(db):
    db.add([0], [[1]], {"at": pa.array([0], pa.timestamp("s", "Mars/Olympus"))})
    assert db.get(0).metadata == [{"at": datetime(1970, 1, 1, tzinfo=UTC)}]


def test_zoned_times_need_none_of_the_systems_zone_files(folder):
    code = (
        "import datetime as d, sys, sluicedb; db = sluicedb.open(sys.argv[1], device='cpu');"
        "at = d.datetime(2024, 1, 2, tzinfo=d.UTC); db.add(1, text='a', metadata={'at': at});"
        "assert db.get(1).metadata == [{'at': at}] and db.count({'at': at}) == 1"
    )
    subprocess.run([sys.executable, "-c", code, folder], env=os.environ | {"PYTHONTZPATH": ""}, check=True)


def test_lists_of_zoned_times_keep_their_zone_in_pandas(db):
    db.add(0, [1], {"at": [NOON.replace(tzinfo=UTC)]})
    assert db.get(0).to_pandas()["at"].tolist() == [[NOON.replace(tzinfo=UTC)]]


def int96(store_schema=False, **columns):
    rows = len(next(iter(columns.values())))
    table = pa.table({"id": range(rows), "vector": [[1.0]] * rows, **columns})
    options = {"store_schema": store_schema, "row_group_size": 3, "compression": None}
    pq.write_table(table, "a.parquet", use_deprecated_int96_timestamps=True, **options)
    return "a.parquet"


@pytest.mark.parametrize("options", [[], ["--type", "x=timestamp"]])
def test_int96_times_of_any_year_are_kept(run, monkeypatch, options):
    monkeypatch.setattr(parquet_reader, "BATCH_BYTES", 200)
    times = [datetime.max, None, datetime.min, datetime(1969, 12, 31, 23, 59, 59, 999999), NOON]
    name = int96(x=times, lists=[[each] for each in times], nested=[{"at": each, "n": 1} for each in times])
    succeeds(run("import", "db", name, *options))
    rows = sluicedb.open("db", device="cpu").get(range(5)).metadata
    assert [(row.get("x"), row["lists"], row["nested"]["at"]) for row in rows] == [(t, [t], t) for t in times]


def nanoseconds_of(text):
    """Since 1970, for a time of any year with nine decimals."""
    return (datetime.fromisoformat(text[:19]) - datetime(1970, 1, 1)) // timedelta(seconds=1) * 10**9 + int(text[20:])


def test_int96_times_keep_their_zone(run):
    noon = datetime(9999, 1, 1, 12, tzinfo=UTC)
    x = pa.array([noon], pa.timestamp("us", "Asia/Tokyo"))
    lists, nested = pa.ListArray.from_arrays([0, 1], x), pa.StructArray.from_arrays([x], ["at"])
    name = int96(True, x=x, lists=lists, nested=nested, text_of=x, local=[noon.replace(tzinfo=None)])
    assert_refused(run("import", "db", name, "--type", "x=timestamp"), "zone")
    succeeds(run("import", "db", name, "--type", "text_of=text"))
    others = {"text_of": "9999-01-01 12:00:00.000000000Z", "local": noon.replace(tzinfo=None)}
    assert stored()[0][2] == {"x": noon, "lists": [noon], "nested": {"at": noon}, **others}


def test_a_field_without_a_zone_takes_int96_times_in_utc(run):
    succeeds(run("import", "db", int96(x=[datetime(2020, 1, 1)])))
    succeeds(run("import", "db", int96(True, x=pa.array([0], pa.timestamp("us", "Asia/Tokyo"))), "--upsert"))
    assert stored()[0][2] == {"x": datetime(1970, 1, 1)}


def int96_by(version, texts, unit, store_schema=True):
    """The file that this version of Arrow writes for these times. Before 23, it rounds the day toward 1970."""
    day, markers = 86_400 * 10**9, [10**6 * (7654321 + at) for at in range(len(texts))]
    file = Path(int96(store_schema, x=pa.array(markers, pa.timestamp("ns")).cast(pa.timestamp(unit))))
    data = file.read_bytes()
    for marker, time_ns in zip(markers, map(nanoseconds_of, texts), strict=True):
        days = -(-time_ns // day) if version < 23 and time_ns < 0 else time_ns // day
        written = struct.pack("<qi", marker, 2440588)
        assert written in data
        data = data.replace(written, struct.pack("<qi", time_ns - days * day, 2440588 + days))
    file.write_bytes(re.sub(rb"(parquet-cpp-arrow version )\d\d", rb"\g<1>%d" % version, data))
    assert f"version {version}." in pq.read_metadata(file).created_by
    return file.name


# Whole microseconds. Read 2**64 ns late, the first few fall before 1677, before 1970, before 2262, and after that.
IN_MICROSECONDS = [
    *(f"{year}-06-01 12:00:00.000001000" for year in ("0001", 1200, 1500, 1800, 1969, 2024, 2400, 9999)),
    "1900-01-01 00:00:00.000000000",
]
# 2**64 ends in 616, so the first is read as a whole microsecond, and the last as if it were a late whole one.
IN_NANOSECONDS = ["1900-06-01 12:00:00.000000384", "1969-12-31 23:59:59.999999999", "2024-06-01 12:00:00.000000616"]


@pytest.mark.parametrize("version", [22, 23])
@pytest.mark.parametrize(("texts", "unit"), [(IN_MICROSECONDS, "us"), (IN_NANOSECONDS, "ns")])
def test_int96_times_are_kept_whichever_arrow_wrote_them(run, version, texts, unit):
    succeeds(run("import", "db", int96_by(version, texts, unit), "--type", "x=text"))
    assert xs() == texts


@pytest.mark.parametrize(("texts", "store_schema"), [(IN_MICROSECONDS, True), (IN_MICROSECONDS[3:6], False)])
def test_int96_times_of_older_arrow_are_stored_as_times(run, texts, store_schema):
    succeeds(run("import", "db", int96_by(22, texts, "us", store_schema)))
    assert xs() == list(map(datetime.fromisoformat, texts))


@pytest.mark.parametrize("text", [IN_MICROSECONDS[2], IN_MICROSECONDS[6], IN_NANOSECONDS[0], IN_NANOSECONDS[2]])
def test_an_int96_time_that_older_arrow_left_ambiguous_is_refused(run, text):
    name = int96_by(22, [IN_MICROSECONDS[5], text], "us", store_schema=False)
    for options in [], ["--type", "x=text"]:
        assert_refused(run("import", "db", name, *options), "'x' at row 2", "584 years", "Arrow before version 23")
    succeeds(run("import", "db", name, "--skip", "x"))


def test_a_sound_writers_int96_time_is_never_moved(run):
    name = int96_by(23, texts := ["2400-06-01 12:00:00.000000616", "2300-06-01 12:00:00.000000001"], "ns", False)
    assert_refused(run("import", "db", name), "row 1", "finer")
    succeeds(run("import", "db", name, "--type", "x=text"))
    assert xs() == texts


def test_int96_nanoseconds_are_refused_or_kept_as_text(run):
    name = int96(x=pa.array([0, 1001], pa.timestamp("ns")))
    for options in [], ["--type", "x=timestamp"]:
        assert_refused(run("import", "db", name, *options), "row 2", "finer", "--type x=text")
    succeeds(run("import", "without", name, "--skip", "x"))
    succeeds(run("import", "db", name, "--type", "x=text"))
    succeeds(run("import", "db", int96(x=[datetime.max]), "--type", "x=text", "--upsert"))
    assert xs() == ["1970-01-01 00:00:00.000001001", "9999-12-31 23:59:59.999999000"]


@pytest.mark.parametrize(
    ("values", "kind", "want"),
    [
        (pa.array([NOON.replace(hour=0)]), "date", NOON.date()),
        (pa.array([NOON.date()]), "timestamp", NOON.replace(hour=0)),
        (pa.array([NOON]), "timestamp with zone", NOON.replace(tzinfo=UTC)),
        (pa.array([[NOON.date()]]), "list of timestamp", [NOON.replace(hour=0)]),
        (pa.array([-(2**43)], pa.timestamp("ms", "Europe/Paris")), "text", "1691-04-06 08:49:37.792Z"),
        (pa.array([1500], pa.duration("ms")), "text", "1500 ms"),
        (pa.array([time(1, 2, 3)]), "text", "01:02:03.000000"),
    ],
)
def test_a_declared_kind_keeps_a_time(run, values, kind, want):
    succeeds(run("import", "db", parquet_of(values), "--type", f"x={kind}"))
    assert xs() == [want]


@pytest.mark.parametrize(
    ("values", "kind", "words"),
    [
        (pa.array([1001], pa.timestamp("ns")), None, "row 1 is 1970-01-01T00:00:00.000001001"),
        (pa.array([1001], pa.timestamp("ns")), "timestamp", "finer"),
        (pa.array([[1001]], pa.list_(pa.timestamp("ns"))), "list of timestamp", "finer"),
        (pa.array([NOON]), "date", "time of day"),
        (pa.array([[NOON]]), "list of date", "time of day"),
        (pa.array([NOON.replace(tzinfo=EAST)]), "timestamp", "zone"),
        (pa.array([2**60], pa.timestamp("ms")), "text", "too far"),
        (pa.array([2**60], pa.timestamp("ms")), "date", "years 1 to 9999"),
        (pa.array([NOON]), "integer", "holds times"),
        (pa.array([[NOON]]), "list of integer", "holds times"),
        (pa.array([time(1)]), "integer", "holds times"),
        (pa.array([timedelta(1)]), "integer", "holds times"),
        (pa.array([timedelta(1)]), None, "duration"),
        (pa.array(pd.period_range("2024", periods=1, freq="D")), "integer", "periods"),
    ],
)
def test_an_import_that_would_change_a_time_is_refused(run, values, kind, words):
    assert_refused(run("import", "db", parquet_of(values), *(["--type", f"x={kind}"] if kind else [])), "'x'", words)


def test_periods_are_not_integers_where_pandas_is_not_loaded(run):
    command = [sys.executable, "-m", "sluicedb", "import", "db", parquet_of(pa.array(pd.period_range("2024", "2024")))]
    assert "pandas periods" in subprocess.run(command, capture_output=True, text=True, check=False).stderr
    succeeds(run("import", "db", "a.parquet", "--skip", "x"))
