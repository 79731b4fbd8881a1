"""Kinds of metadata, and filters on them."""

import math
from datetime import UTC, date, datetime, timedelta, timezone

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from store_model import Model

from sluicedb.store.query import comparisons, masks, result_columns

pytestmark = pytest.mark.oldest

NOON = datetime(2024, 1, 2, 12)
EVERY_KIND = {
    "boolean": True,
    "integer": 2**63 - 1,
    "float": 0.1,
    "text": "a\0b",
    "date": NOON.date(),
    "timestamp": NOON,
    "timestamp with zone": NOON.replace(tzinfo=timezone(timedelta(hours=2))),
}


def fill(db, values):
    db.add(range(len(values)), np.ones((len(values), 1)), {"v": values})


def matching(db, where):
    return [name for batch in db.batches(where) for name in batch.ids]


def test_every_kind_comes_back_and_can_be_found(db):
    row = EVERY_KIND | {f"list of {kind}": [value, None] for kind, value in EVERY_KIND.items()}
    db.add([1, 2], [[1], [2]], [row, None])
    for _ in "logged", "in a segment":
        assert db.get([1, 2]).metadata == [row, {}]
        assert db.fields == {kind: kind for kind in row}
        for kind, value in EVERY_KIND.items():
            for where in {kind: value}, {kind: {"$lte": value}}, {f"list of {kind}": {"$contains": value}}:
                assert matching(db, where) == [1]
        db.compact()


@pytest.mark.parametrize(
    ("values", "want"),
    [
        (np.float16([1.5, np.nan]), [1.5, None]),
        ([np.float32(1.5), 2], [1.5, 2]),
        (["a", math.nan], ["a", None]),
        (np.array(["a", "b"]), ["a", "b"]),
        (np.array(["2024-01-02T12", "NaT"], "M8[ns]"), [NOON, None]),
        ([np.datetime64("2024-01-02"), None], [NOON.date(), None]),
        (np.array([[1, 2], [3, 4]]), [[1, 2], [3, 4]]),
        ([(1, 2.5), np.arange(1)], [[1, 2.5], [0]]),
        (pa.array(["a", None]).dictionary_encode(), ["a", None]),
        (pa.array([[9], [1], None], pa.large_list(pa.int8()))[1:], [[1], None]),
        (pa.array([[1, math.nan], None], pa.list_(pa.float32(), 2)), [[1, None], None]),
    ],
)
def test_columns_of_any_sort(db, values, want):
    fill(db, values)
    assert [row.get("v") for row in db.get([0, 1]).metadata] == want


def test_the_three_forms_of_metadata_agree(db):
    rows = [{"a": 1, "b": "x"}, {"a": 2}]
    for at, metadata in enumerate([rows, {"a": [1, 2], "b": ["x", None]}, pa.Table.from_pylist(rows)]):
        db.add([2 * at, 2 * at + 1], np.ones((2, 1)), metadata)
    assert db.get(range(6)).metadata == rows * 3


def test_names_of_fields_come_back_as_plain_text(db):
    db.add([1], [[1]], {np.str_("year"): [2020]})
    assert [type(name) for name in (*db.fields, *db.get(1).metadata[0])] == [str, str]


def test_null_missing_and_mixed_values(db):
    for name, row in enumerate([{"v": 4}, {"v": 5}, {"v": 4.25}, {"v": None}, {}]):
        db.add(name, [1], row)
    cases = ({"$gte": 4.5}, [1]), ({"$lt": 4.5}, [0, 2]), (4.5, []), ({"$ne": 4}, [1, 2, 3, 4]), (None, [3, 4])
    for condition, want in cases:
        assert matching(db, {"v": condition}) == want
    db.add(5, [1], {"v": "4"})
    assert (db.fields, matching(db, {"v": 4}), matching(db, {"v": "4"})) == ({"v": "json"}, [0], [5])


@pytest.mark.parametrize(
    "values",
    [
        [-128, 0, 127, None],
        [-1, 128],
        [-(2**63), -1, 0, 2**53, 2**53 + 1, 2**63 - 1, None],
        [-math.inf, -0.0, 0.5, 2.0**53, 2.0**53 + 2, math.inf],
    ],
)
def test_numbers_compare_exactly_as_in_python(db, values):
    fill(db, values)
    model = Model({at: (None, {"v": value}) for at, value in enumerate(values)})
    for literal in 0, 128, -0.0, -0.5, 0.5, 2**53 + 1, 2.0**53, 2.0**63, -(2**63) - 1, 10**400, math.inf, -math.inf:
        tests = [{name: literal} for name in ("$eq", "$ne", "$gt", "$gte", "$lt", "$lte")]
        for test in *tests, {"$in": [literal, -1]}:
            assert matching(db, {"v": test}) == model.matching({"v": test}), test


def test_an_integer_is_never_rounded_by_a_float(db):
    big = 2**53 + 1
    db.add(0, [1], {"stored": big, "deleted": big, "later": 0.5})
    db.update_metadata(0, {"deleted": None})
    db.add(1, [1], {"stored": 0.5, "deleted": 0.5, "later": big})
    db.add_batches([(2, [1], {"streamed": [big]}), (3, [1], {"streamed": [0.5]})])
    db.add([4, 5], [[1], [1]], {"together": [big, 0.5]})
    assert db.fields == dict.fromkeys(["stored", "later", "streamed", "together"], "json") | {"deleted": "float"}
    assert db.get([0, 1, 2, 4]).metadata == [
        {"stored": big, "later": 0.5},
        {"stored": 0.5, "deleted": 0.5, "later": big},
        {"streamed": [big]},
        {"together": big},
    ]


def test_times_may_be_given_as_text(db):
    db.add(0, [1], {"day": NOON.date(), "local": NOON, "instant": NOON.replace(tzinfo=UTC)})
    assert db.count({"day": "2024-01-02", "local": {"$gt": date(2024, 1, 2)}, "instant": "2024-01-02T14:00+02:00"}) == 1
    with pytest.raises(TypeError, match="holds timestamp with zone"):
        db.count({"instant": "2024-01-02T12:00"})


@pytest.mark.parametrize(
    ("error", "words", "metadata"),
    [
        (TypeError, r"\['v'\]\[1\] is a set", [{"v": 1.5}, {"v": {1}}]),
        (TypeError, r"\['v'\]\[1\]\['a'\]\[1\] is a timedelta", {"v": [{}, {"a": [1, timedelta(1)]}]}),
        (TypeError, r"\['v'\]\[1\] has a dict with the key 1", {"v": [{}, {"a": {1: 2}}]}),
        (ValueError, r"\['v'\]\[1\] has .*not valid text", {"v": [{}, {"\ud800": 1}]}),
        (ValueError, r"\['v'\]\[0\] has an integer of over 4,096 bits", {"v": [2**5000, 1]}),
        (TypeError, "for each row", {"v": "ab"}),
        (TypeError, "name must be text", [{1: 1}, {}]),
        (TypeError, "must be a dict", ["a", "b"]),
        (ValueError, "cannot name a field", {"$id": [1, 2]}),
        (ValueError, "cannot name a field", {"\ud800": [1, 2]}),
        (ValueError, "surrogate", {"v": ["a", "\ud800"]}),
        (ValueError, "2 ids but 1 values", {"v": [1]}),
        (ValueError, "metadata for 1 rows", [{}]),
        (ValueError, "exactly", {"v": np.array([1, 2], "M8[ns]")}),
        (ValueError, "years 1 to 9999", {"v": np.array(["12000", "2000"], "M8[s]")}),
        (ValueError, "at most 1,024", [dict.fromkeys(map(str, range(1025))), {}]),
    ],
)
def test_bad_metadata_changes_nothing(db, error, words, metadata):
    with pytest.raises(error, match=words):
        db.add([1, 2], [[1], [2]], metadata)
    assert (len(db), db.fields) == (0, {})


@pytest.mark.parametrize(
    ("error", "words", "where"),
    [
        (ValueError, r"did you mean 'year'\?\); the fields are 'year', 'tags'", {"yaer": 1}),
        (ValueError, r"the operators are '\$eq', '\$ne'", {"year": {"$geq": 1}}),
        (ValueError, r"top-level operators are '\$and'", {"$gt": 1}),
        (TypeError, "holds integer, but the filter compares it with text", {"year": "2020"}),
        (TypeError, "with boolean", {"year": True}),
        (TypeError, "is a list", {"year": [2020]}),
        (TypeError, "need a list", {"year": {"$in": 2020}}),
        (TypeError, "needs a value", {"year": {"$gt": None}}),
        (TypeError, "lists or text", {"year": {"$contains": 2}}),
        (TypeError, "is a list", {"tags": ["a"]}),
        (TypeError, "needs a field of text", {"year": {"$prefix": "20"}}),
        (TypeError, "needs text", {"tags": {"$prefix": 2}}),
        (TypeError, "True or False", {"year": {"$exists": 1}}),
        (ValueError, "there is no field 'year.month'", {"year.month": 1}),
        (TypeError, "must be a dict", "year > 2020"),
    ],
)
def test_bad_filters_say_what_would_work(db, error, words, where):
    db.add(1, [1], {"year": 2020, "tags": ["a"]})
    with pytest.raises(error, match=words):
        db.count(where)


@pytest.mark.parametrize(
    "gap",
    [math.nan, np.float32("nan"), pd.NA, pd.NaT, np.datetime64("NaT"), np.ma.masked, pa.scalar(None), np.array(np.nan)],
    ids=repr,
)
def test_only_none_asks_for_a_missing_value(db, gap):
    db.add([1, 2], [[1], [2]], [{"owner": "ann", "size": 0.5, "tags": ["a"], "unset": None}, {}])
    tests = gap, {"$ne": gap}, {"$gt": gap}, {"$in": [gap]}, {"$nin": (None, gap)}, {"$not": {"$eq": gap}}
    for where in *({field: test} for field in db.fields for test in tests), {"tags": {"$contains": gap}}:
        with pytest.raises(ValueError, match="write None"):
            db.delete(where=where)
    assert (len(db), matching(db, {"owner": {"$in": ["bob", None]}})) == (2, [2])


@pytest.mark.parametrize(
    "owners",
    [
        pd.Series(["bob", None], dtype="string"),
        pd.Series(["bob", math.nan], dtype=object),
        pd.Categorical(["bob", None]),
        pl.Series(["bob", None]),
        pa.array(["bob", None]),
        np.ma.masked_array(["bob", "x"], [False, True]),
        {"bob", math.nan},
    ],
    ids=lambda owners: type(owners).__name__,
)
def test_a_gap_in_a_column_matches_no_rows(db, owners):
    db.add([1, 2], [[1], [2]], [{"owner": "ann"}, {}])
    with pytest.raises(ValueError, match="write None"):
        db.delete(where={"owner": {"$in": owners}})
    assert len(db) == 2


def test_a_named_index_of_a_data_frame_is_a_field_unless_it_is_the_ids(db):
    frame = pd.DataFrame({"n": [1, 2]}, pd.RangeIndex(2020, 2022, name="year"))
    db.add([1, 2], [[1], [2]], frame)
    db.add(frame.index, [[1], [2]], frame)
    db.add([3, 4], [[1], [2]], frame.rename_axis(None).set_index("n", append=True))
    assert db.get([1, 2020, 3]).metadata == [{"n": 1, "year": 2020}, {"n": 1}, {"n": 1}]


def test_a_filter_that_contains_itself_is_refused(db):
    where = {}
    where["$not"] = where
    with pytest.raises(ValueError, match="nested"):
        db.count(where)


def test_update_metadata_merges(db):
    db.add([1, 2], [[1], [2]], {"a": [1, 2], "b": ["x", "y"]})
    db.update_metadata([1, 2], [{"a": None, "c": [1]}, {"b": "z"}])
    db.update_metadata(2, {"a": 0.5})
    rows = db.get([1, 2])
    assert (rows.metadata, rows.vectors.tolist()) == ([{"b": "x", "c": [1]}, {"a": 0.5, "b": "z"}], [[1], [2]])


def test_text_that_repeats_is_filtered_as_any_other(db, monkeypatch):
    monkeypatch.setattr(comparisons, "SAMPLE", 8)
    words, model = ["ab", None, "ab", "b", "ab", "b", "b", "ab", *(f"w{at}" for at in range(300))], Model()
    rows = [{"v": word, "l": None if word is None else [word, "b"][: at % 3]} for at, word in enumerate(words)]
    for target in db, model:
        target.upsert(range(len(rows)), np.ones((len(rows), 1)), rows)
    tests = "w299", None, "none", {"$in": ["b", None]}, {"$ne": "ab"}, {"$gte": "b"}, {"$contains": "b"}
    for where in *({"v": test} for test in tests), {"l": None}, *({"l": {"$contains": word}} for word in ("b", "w2")):
        assert [name for batch in db.batches(where) for name in batch.ids] == model.matching(where), where


def test_few_rows_and_many_are_read_alike(db, monkeypatch):
    row = EVERY_KIND | {f"list of {kind}": [value, None] for kind, value in EVERY_KIND.items()}
    db.add([0, 1], [[1, 0], [1, 2]], [row | {"v": 1, "none": None}, {}], ["a", None], [{3: 0.1}, None])
    db.compact()
    db.add(2, [1, 1], {"v": 0.5, "later": []})

    def read(few):
        monkeypatch.setattr(result_columns, "FEW_CELLS", few)
        records, found = db.get([2, 0, 1, 0]), db.search([[1, 0], [0, 1]])
        lists = repr([(each.ids, each.metadata, each.text) for each in (records, found)]), records.sparse
        records.ids.clear(), records.metadata[1]["list of integer"].clear()
        return lists, records.to_arrow(), found.to_arrow(), db.get([]).to_arrow()

    assert read(-1) == read(1000)


def test_a_filter_is_evaluated_once_for_each_segment(db, monkeypatch):
    fill(db, list(range(100)))
    db.compact()
    sizes, evaluate = [], masks.evaluate
    monkeypatch.setattr(masks, "evaluate", lambda *given: sizes.append(given[1].count) or evaluate(*given))
    assert [db.count({"v": {"$lt": 10}}) for _ in range(3)] == [10] * 3
    db.upsert(3, [1], {"v": 50})
    assert db.count({"v": {"$lt": 10}}) == 9
    assert sizes == [100, 1]
