"""Filters by dotted path, on lists and on text, against a plain Python evaluator."""

import shutil
import tempfile
from decimal import Decimal
from uuid import UUID

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, rule, run_state_machine_as_test
from metadata_model import NOON, POOL, SCALARS, VALUES, WORDS, filters, passes, same
from store_model import shrink

import sluicedb
from sluicedb.core.bounds import Tier
from sluicedb.dense.planner import Planner
from sluicedb.store.query import comparisons, scope
from sluicedb.store.query.filters import Lenient
from sluicedb.store.schema import runs

PATHS = ["m", "m.a", "m.b", "m.a.b", "m.a.a.b", "m.", "m.$uuid", "n", "n.a"]
PHRASES = st.builds(lambda words: {"$text": {"$phrase": words}}, WORDS)
ROWS = st.lists(st.fixed_dictionaries({}, optional={"m": VALUES, "n": SCALARS}), min_size=1, max_size=8)
QUIET = {"deadline": None, "suppress_health_check": list(HealthCheck)}


def add(db, rows, text=None):
    db.add(range(len(rows)), np.arange(len(rows))[:, None], rows, text)


def matching(db, where):
    return [name for batch in db.batches(where) for name in batch.ids]


class History(RuleBasedStateMachine):
    """The first row makes both fields "json", so that every value keeps its class and any filter is valid."""

    @initialize()
    def start(self):
        self.folder = tempfile.mkdtemp()
        self.db, self.model = sluicedb.open(self.folder, metric="l2", device="cpu"), {}
        self.upsert([{"m": {}, "n": {}}], 0, "x")

    @rule(rows=ROWS, first=st.integers(0, 20), text=WORDS | st.none())
    def upsert(self, rows, first, text):
        ids = [UUID(int=first + at) for at in range(len(rows))]
        self.db.upsert(ids, np.ones((len(rows), 1)), rows, [text] * len(rows))
        for name, row in zip(ids, rows, strict=True):
            self.model.pop(name, None)
            self.model[name] = {field: value for field, value in row.items() if value is not None}, text

    @rule(at=st.integers(0, 20), value=VALUES)
    def update(self, at, value):
        if (name := UUID(int=at)) in self.model:
            self.db.update_metadata(name, {"m": value})
            row, text = self.model[name]
            self.model[name] = {key: each for key, each in (row | {"m": value}).items() if each is not None}, text

    @rule(where=filters(PATHS) | PHRASES)
    def delete(self, where):
        names = self.matching(where)
        assert self.db.delete(where=where) == len(names)
        self.model = {name: row for name, row in self.model.items() if name not in names}

    @rule(wheres=st.lists(filters(PATHS) | PHRASES, min_size=3, max_size=6))
    def read(self, wheres):
        for where in wheres:
            assert self.db.search([1], k=99, where=where).ids == self.matching(where), where
        for found, (row, _) in zip(self.db.get(list(self.model)).metadata, self.model.values(), strict=True):
            assert same(sorted(map(list, found.items())), sorted(map(list, row.items())))

    @rule()
    def compact(self):
        self.db.compact()

    def matching(self, where):
        return [name for name, (row, text) in self.model.items() if passes(row, where, text)]

    def teardown(self):
        if hasattr(self, "db"):
            self.db.close()
            shutil.rmtree(self.folder)


@pytest.mark.parametrize("examples", [4, pytest.param(60, marks=pytest.mark.slow)])
def test_any_history_of_nested_rows_equals_the_model(monkeypatch, examples):
    shrink(monkeypatch)
    monkeypatch.setattr(runs, "ROWS_PER_VALUE", 2)
    monkeypatch.setattr(runs, "MIN_ROWS", 1)
    run_state_machine_as_test(History, settings=settings(max_examples=examples, stateful_step_count=15, **QUIET))


def test_every_pair_of_values_compares_as_in_python(db):
    rows = [{"m": {"a": value}} for value in POOL] + [{"m": {"a": [value]}} for value in POOL]
    add(db, rows)
    for value in POOL:
        for where in ({"m.a": {name: value}} for name in ("$eq", "$gt", "$lte", "$contains")):
            assert matching(db, where) == [at for at, row in enumerate(rows) if passes(row, where)], where


def test_a_device_makes_the_masks_that_the_host_does(device, folder, monkeypatch):
    monkeypatch.setattr(scope, "DEVICE_ROWS", 1)
    monkeypatch.setattr(comparisons, "SAMPLE", 16)
    texts = ["a", "ab", "b", None]
    rows = [{"m": {"a": POOL[at % len(POOL)], "b": texts[at % 4]}, "n": {"a": at % 3}} for at in range(64)]
    with sluicedb.open(folder, metric="l2", device=device) as db:
        add(db, rows)
        db.delete(5)

        @settings(max_examples=25, **QUIET)
        @given(filters(["m.a", "m.b", "n.a"]))
        def check(where):
            found = [at for target in db._scope(where, None).targets for at in target.mask.nonzero()[0]]
            assert found == [at for at, row in enumerate(rows) if at != 5 and passes(row, where)]

        check()


@pytest.mark.parametrize("tier", [Tier.EXACT, Tier.INT4, Tier.INT8, Tier.FLOAT])
def test_a_filter_finds_the_same_hits_when_it_is_new_and_when_it_is_not(device, folder, monkeypatch, rng, tier):
    monkeypatch.setattr(Planner, "begin", lambda self, job, _: (self._plan_for(job.rounded(), tier), False))
    monkeypatch.setattr(scope, "DEVICE_ROWS", 1)
    vectors = rng.standard_normal((3000, 64), np.float32)
    with sluicedb.open(folder, metric="l2", device=device) as db:
        db.add(range(3000), vectors, [{"m": {"n": at}} for at in range(3000)])
        db.compact()
        for count in 2, 40, 2000:
            want = sluicedb.reference.search(vectors[:count], vectors[-1:], min(5, count), "l2")[1][0].tolist()
            assert [db.search(vectors[-1], 5, where={"m.n": {"$lt": count}}).ids for _ in range(2)] == [want] * 2


def test_a_field_with_a_dot_in_its_name_comes_before_a_path(db):
    add(db, [{"a.b": 1, "a": {"b": 2, "c.d": 3}, "x.y": {"z": 4}}, {"a": {"c": {"d": 3}}}])
    wheres = {"a.b": 1}, {"a.b": 2}, {"a.c.d": 3}, {"x.y.z": 4}, {"a.nothing": None}
    assert [matching(db, where) for where in wheres] == [[0], [], [0, 1], [0], [0, 1]]
    with pytest.raises(ValueError, match=r"reach inside by a path: 'a\.b'"):
        db.count({"a": {"b": 2}})
    with pytest.raises(sluicedb.InputError, match="not valid text"):
        db.search([0], group_by="a.\ud800")


def test_lists_prefixes_and_presence_in_plain_fields(db):
    add(db, [{"tags": ["a", "b"], "path": "2024/%_"}, {"tags": [], "path": "2024"}, {"tags": ["c", None]}, {}])
    cases = [
        ({"tags": {"$in": ["b", "c"]}}, [0, 2]),
        ({"tags": {"$nin": ["a"]}}, [1, 2, 3]),
        ({"tags": {"$in": ["a", None]}}, [0, 3]),
        ({"tags": {"$exists": True}}, [0, 1, 2]),
        ({"path": {"$exists": False}}, [2, 3]),
        ({"path": {"$prefix": "2024/"}}, [0]),
        ({"path": {"$prefix": "%"}}, []),
    ]
    assert [(where, matching(db, where)) for where, _ in cases] == cases


def test_json_can_name_times_uuids_and_decimals(db):
    row = {"at": NOON, "key": UUID(int=1), "price": Decimal("19.99")}
    add(db, [row | {"m": row}])
    for name, value in {"at": NOON.isoformat(), "key": str(UUID(int=1)), "price": 19.99}.items():
        assert db.count({name: value, f"m.{name}": {"$lte": value, "$gte": value}}) == 1
    with pytest.raises(ValueError, match="holds uuid"):
        db.count({"key": "nonsense"})


def test_a_cached_filter_does_not_take_one_for_true(db):
    add(db, [{"v": 1}, {"v": True}])
    assert [matching(db, {"v": value}) for value in (1, True, 1.0)] == [[0], [1], [0]]


def test_an_adapter_may_name_a_field_that_no_row_has(db):
    add(db, [{"year": 2020}])
    wheres = (
        {"author": "Ann"},
        {"author.name": {"$ne": "Ann"}},
        {"$or": [{"year.x": None}]},
        {"$text": {"$phrase": "a"}},
    )
    assert [db.count(Lenient(where)) for where in wheres] == [0, 1, 1, 0]
    for where in wheres:
        with pytest.raises(sluicedb.InputError):
            db.count(where)


def test_hits_are_grouped_by_any_value(db):
    values = [1, 1.0, True, {"a": [1]}, {"a": [1]}, None, None, Decimal(1), "x"]
    add(db, [{"m": {"v": value}, "key": UUID(int=at // 5)} for at, value in enumerate(values)], ["word"] * 9)
    for query in {"vector": [0]}, {"text": "word"}:
        assert db.search(**query, group_by="m.v").ids == [0, 2, 3, 5, 6, 8]
        assert db.search(**query, group_by="key").ids == [0, 5]


def test_phrases(db):
    texts = [
        "The Event-loop runs",
        "loop event",
        "event, and a loop",
        "prevent loops",
        None,
        "東京タワーへ",
        "京東 Café",
    ]
    add(db, [{}] * len(texts), texts)
    cases = {
        "event loop": [0],
        "LOOP": [0, 1, 2],
        "東京": [5],
        "京タワ": [5],
        "ワ": [5],
        "東 cafe": [6],
        "a loop a": [],
    }
    for _ in "logged", "in a segment":
        assert {phrase: matching(db, {"$text": {"$phrase": phrase}}) for phrase in cases} == cases
        db.compact()
    assert db.search(text="event", where={"$text": {"$not": {"$phrase": "event loop"}}}).ids == [1, 2]
    for bad in {"$phrase": "..."}, {"$phrase": 1}, {"$contains": "a"}, "a":
        with pytest.raises(sluicedb.InputError, match="phrase"):
            db.delete(where={"$text": bad})


def test_a_phrase_is_stemmed_as_the_text_is(folder):
    pytest.importorskip("Stemmer")
    with sluicedb.open(folder, device="cpu", stemmer="english") as db:
        db.add([0, 1], text=["Event loops", "Événts looping é"])
        assert db.count({"$text": {"$phrase": "events loop"}}) == 2


def test_a_value_is_empty_if_it_is_missing_or_empty_text_or_an_empty_list(db):
    values = ["", "a", [], [""], {}, 0, None]
    add(db, [{"any": value, "in": [{"a": value}, {"a": []}]} for value in values])
    db.update([0, 1], metadata=[{"word": "", "tags": [], "n": 0}, {"word": "a", "tags": [""], "n": None}])
    for _ in "logged", "stored":
        assert matching(db, {"any": {"$empty": True}}) == matching(db, {"in.a": {"$empty": True}}) == [0, 2, 6]
        assert [matching(db, {name: {"$empty": False}}) for name in ("word", "tags", "n")] == [[1], [1], [0]]
        db.compact()


@pytest.mark.parametrize(
    ("arguments", "advice"),
    [
        ({"where": {"id": 0}}, "choose rows by id with get"),
        ({"where": {"text": "kite"}}, "phrase"),
        ({"where": {"vector": [1.0]}}, "is a vector field, so its only test"),
        ({"where": {"tags": ["a"]}}, r"is a list; use \$in"),
        ({"fields": ["exif.iso"]}, "a whole field can be named here, such as 'exif'"),
    ],
)
def test_what_is_not_a_field_or_a_value_is_refused_with_what_to_use(db, arguments, advice):
    add(db, [{"tags": ["a"], "exif": {"iso": 100}}])
    with pytest.raises(sluicedb.RequestError, match=advice):
        db.select(**arguments)
