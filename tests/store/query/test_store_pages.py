"""Pages of rows and of hits, counts by value, and results as loops and JSON."""

import json
from datetime import UTC, date, datetime
from decimal import Decimal
from uuid import UUID

import numpy as np
import pytest
from store_model import hits

import sluicedb
from sluicedb import InputError, InputTypeError
from sluicedb.store.query import result_columns

ASCENDING = {
    "boolean": [False, True],
    "number": [-(2**70), -1.5, 0, Decimal("0.5"), 2**53, 2**53 + 1, float("inf")],
    "integer": [-(2**63), 0, 2**63 - 2, 2**63 - 1],
    "float": [float("-inf"), -1.0, 2.5],
    "decimal": [Decimal("-3"), Decimal("9.5"), Decimal("10")],
    "text": ["", "Z", "a", "é", "\uffff", "😀"],
    "bytes": [b"", b"\x01", b"\xff"],
    "uuid": [UUID(int=1), UUID(int=2**127)],
    "date": [date(1969, 1, 1), date(2020, 1, 1)],
    "timestamp": [datetime(1960, 1, 1), datetime(2001, 1, 1)],
    "zoned": [datetime(1950, 1, 1, tzinfo=UTC), datetime(2001, 1, 1, tzinfo=UTC)],
}
MIXED = ["boolean", "number", "text", "bytes", "uuid", "date", "timestamp", "zoned"]
ASCENDING["mixed"] = [value for kind in MIXED for value in ASCENDING[kind]] + [{"a": 1}]


def paged(read, size):
    found = []
    while page := read(size, len(found)):
        found += page
    return found


@pytest.mark.parametrize("kind", ASCENDING)
def test_sorted_pages_put_missing_values_last_and_ties_in_write_order(db, rng, kind):
    values = [*ASCENDING[kind], None]
    places = rng.integers(len(values), size=150).tolist()
    rows = [{"v": values[place], "in": {"v": values[place]}} for place in places]
    db.add(range(100), np.ones((100, 1)), rows[:100])
    db.compact()
    db.add(range(100, 150), np.ones((50, 1)), rows[100:])
    for path in "v", "in.v":
        for sign in 1, -1:
            want = sorted(range(150), key=lambda row: (places[row] == len(values) - 1, sign * places[row]))
            assert db.select(order_by=path, descending=sign < 0).ids == want
            for limit, offset in (1, 0), (3, 2), (10, 10), (20, 140):
                assert db.select(None, path, sign < 0, limit, offset).ids == want[offset : offset + limit]


def test_a_page_of_a_rare_or_updated_field(db, rng):
    db.add(range(3000), np.ones((3000, 1)), [{"rare": -row} if row % 1000 == 7 else {} for row in range(3000)])
    db.compact()
    assert db.select(order_by="rare", limit=5).ids == [2007, 1007, 7, 0, 1]
    values = rng.permutation(3000)
    db.update(range(3000), metadata=[{"rare": int(value)} for value in values])
    assert paged(lambda size, at: db.select(None, "rare", True, size, at).ids, 170) == (-values).argsort().tolist()
    assert db.select(descending=True, limit=2, offset=1).ids == [2998, 2997]
    assert db.select(order_by="rare", limit=0).ids == db.select(offset=10**30).ids == []


@pytest.mark.parametrize("count", [2, 200])
def test_only_the_chosen_fields_and_vectors_come_back(db, count):
    db.add(range(count), np.ones((count, 1)), [{"a": 1, "b": 2, "c": 3}] * count, ["x"] * count, [{1: 1}] * count)
    db.update(0, metadata={"a": 5, "b": 6})
    rows = db.select(fields=["c", "a"])
    assert rows.metadata == [{"c": 3, "a": 5}] + [{"c": 3, "a": 1}] * (count - 1)
    assert rows.vectors is None and rows.to_arrow().column_names == ["id", "text", "sparse", "c", "a"]
    assert db.select(fields=(), vectors=True).vectors.shape == (count, 1)
    for found in db.search([1], count, fields="b"), db.search_range([1], 1, fields={"b"}, only=range(count)):
        assert found.metadata == [{"b": 6}] + [{"b": 2}] * (count - 1) and found.text == ["x"] * count
    assert db.search([1], only=[1, 999], exclude=0).ids == [1] and db.search([1], only=[]).ids == []
    assert db.search([1], only=[0, 1], where={"a": 5}).ids == [0]


def test_a_collection_without_rows_has_empty_pages(db):
    assert list(db.select(order_by="year", fields=["year"])) == db.select(order_by="id").to_list() == []
    assert db.count_by("year") == {} and db.to_arrow().num_rows == 0


@pytest.mark.parametrize(
    ("call", "error", "words"),
    [
        (lambda db: db.select(order_by="yaer"), InputError, "did you mean 'year'"),
        (lambda db: db.select(order_by="tags"), InputTypeError, "one value a row"),
        (lambda db: db.select(order_by=["year"]), InputTypeError, "one field"),
        (lambda db: db.select(None, "year", "asc"), InputTypeError, "descending must be True or False"),
        (lambda db: db.select(limit=-1), InputError, "limit must be 0 or more"),
        (lambda db: db.select(fields=["yaer"]), InputError, "did you mean 'year'"),
        (lambda db: db.select(fields=3), InputTypeError, "fields must be a list"),
        (lambda db: db.search([1], offset=1.5), InputTypeError, "offset must be an integer"),
        (lambda db: db.search([1], only=["a"]), InputTypeError, "only has text"),
        (lambda db: db.search([1])["ids"], InputTypeError, "by position"),
        (lambda db: db.count_by("yaer"), InputError, "did you mean 'year'"),
    ],
)
def test_bad_arguments_are_refused(db, call, error, words):
    db.add(1, [1], {"year": 2020, "tags": ["a"]})
    with pytest.raises(error, match=words):
        call(db)


@pytest.mark.parametrize("group_by", [None, "group"])
def test_hybrid_pages_hold_every_hit_once_whatever_their_size(db, rng, group_by):
    texts = [" ".join(rng.choice(list("abcdef"), 6)) for _ in range(400)]
    db.add(range(400), rng.standard_normal((400, 4)), {"group": np.arange(400) % 200}, texts)
    asked = {"vector": np.ones(4), "text": "a b", "weights": {"text": 2}, "group_by": group_by}
    pages = [paged(lambda k, offset: hits(db.search(k=k, offset=offset, **asked)), size) for size in (7, 100, 150)]
    assert pages[0] == pages[1]
    for found in pages:
        names, scores = zip(*found, strict=True)
        assert sorted(name % 200 if group_by else name for name in names) == list(range(200 if group_by else 400))
        assert list(scores) == sorted(scores, reverse=True)
    batch = db.search(np.ones((2, 4)), 5, text=["a b", "a b"], weights={"text": 2}, group_by=group_by, offset=120)
    assert batch.ids == [[name for name, _ in pages[0][120:125]]] * 2


def test_counts_agree_with_filters(db):
    values = [2, 2.0, "2", [2, 2.0, "a"], [], {"k": 1}, None, Decimal("2.5"), 2**70, UUID(int=1), True, b"x", -0.0, 0]
    db.add(range(14), np.ones((14, 1)), [{"v": value, "in": [{"v": value}, {"v": value}]} for value in values])
    want = {2: 3, 0: 2, True: 1, Decimal("2.5"): 1, 2**70: 1, "2": 1, "a": 1, b"x": 1, UUID(int=1): 1, None: 1}
    for path in "v", "in.v":
        assert list(db.count_by(path).items()) == list(want.items())
        assert {value: db.count({path: value}) for value in want} == want
    db.add(20, [1], {"v": 1})
    with pytest.raises(InputTypeError, match="booleans beside"):
        db.count_by("v")
    assert db.count_by("v", {"v": {"$nin": [True, False]}})[1] == 1


def test_results_are_loops_and_json(db):
    db.add(["a", "b"], [[0], [2]], [{"on": date(2024, 5, 1)}, {"x": float("inf")}], ["one", None], [{3: 0.5}, None])
    found, batch, rows = db.search([0]), db.search([[0], [2]], k=1), db.get(["a", "b"])
    assert list(found) == [
        sluicedb.Hit("a", 0, {"on": date(2024, 5, 1)}, "one"),
        sluicedb.Hit("b", 4, {"x": float("inf")}, None),
    ]
    assert found[-1].id == "b" and found[:1] == [found[0]] == batch[0]
    assert [[hit.id for hit in each] for each in batch] == [["a"], ["b"]]
    assert [(row.id, row.vector.tolist(), row.sparse) for row in rows] == [("a", [0], {3: 0.5}), ("b", [2], {})]
    first = {"id": "a", "metadata": {"on": {"$date": "2024-05-01"}}, "text": "one"}
    assert found.to_list()[0] == batch.to_list()[0][0] == first | {"score": 0}
    assert rows.to_list()[0] == first | {"vector": [0], "sparse": {"indices": [3], "values": [0.5]}}
    for result in found, batch, rows:
        assert json.loads(json.dumps(result.to_list(), allow_nan=False)) == result.to_list()


def test_many_rare_fields_read_together_equal_each_row_read_alone(db, rng):
    values = [1, 2.5, "a", ["b"], {"c": [None]}, UUID(int=1), Decimal("1.10"), date(2020, 1, 2)]

    def write(ids):
        rows = [{f"f{n}": values[n % 8] for n in rng.integers(80, size=2)} | {"every": name} for name in ids]
        db.upsert(ids, np.ones((len(ids), 1)), rows)

    write(range(5000))
    db.compact()
    write(range(4990, 5010))
    db.add(6000, [1], {"f0": 0.5, "f2": 7, "new": True})  # which widens two fields
    db.update([0, 1], metadata={"f3": ["patched"]})
    ids = rng.permutation([*range(0, 5010, 25), *range(4990, 5010), 1, 6000]).tolist()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(result_columns, "FEW_CELLS", 10**6)
        alone, table = db.get(ids).metadata, db.get(ids).to_arrow()
    together = db.get(ids)
    assert together._columns._cells and repr(together.metadata) == repr(alone) and together.to_arrow().equals(table)
    fields = list(db.fields)[:20:-1]
    want = [{name: row[name] for name in fields if name in row} for row in alone]
    by_id = {row.id: row.metadata for row in db.select(fields=fields)}
    assert repr([by_id[name] for name in ids]) == repr(want)
