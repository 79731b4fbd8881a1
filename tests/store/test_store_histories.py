"""Any sequence of calls, through two handles, leaves a collection equal to a dict."""

import shutil
import tempfile
from contextlib import suppress
from pathlib import Path

import numpy as np
import pytest
from hypothesis import HealthCheck, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, rule, run_state_machine_as_test
from store_model import Model, contents, hits, shrink

import sluicedb

DIM = 3
NUMBERS = st.sampled_from([-1, 0, 1, 2, 2.5, 4])
WORDS = st.sampled_from(["", "a", "b", "ab"])
KEYS = st.lists(st.integers(0, 120), max_size=4) | st.builds(range, st.integers(0, 60), st.integers(0, 120)).map(list)
SEEDS, HANDLES = st.integers(0, 2**16), st.integers(0, 1)
TESTS = st.one_of(
    st.builds(lambda op, v: {"n": {op: v}}, st.sampled_from(["$eq", "$ne", "$gt", "$gte", "$lt", "$lte"]), NUMBERS),
    st.builds(lambda op, v: {"s": {op: v}}, st.sampled_from(["$in", "$nin"]), st.lists(WORDS | st.none(), max_size=3)),
    st.builds(lambda field, v: {field: {"$contains": v}}, st.sampled_from(["s", "tags"]), WORDS),
    st.builds(lambda field: {field: None}, st.sampled_from(["n", "s", "tags"])),
)
FILTERS = st.recursive(
    TESTS,
    lambda inner: (
        st.builds(lambda clause: {"$not": clause}, inner)
        | st.builds(lambda op, parts: {op: parts}, st.sampled_from(["$and", "$or"]), st.lists(inner, min_size=1))
    ),
    max_leaves=4,
)


def draw_rows(seed, count):
    """Few distinct vectors, so that scores tie. A batch may lack any column, or be the first with floats in `n`."""
    rng = np.random.default_rng(seed)
    choices = {
        "n": [None, 0, 1, 2] + [2.5] * (seed % 5 == 0),
        "s": [None, "", "a", "ab"],
        "tags": [None, [], ["a", "b"]],
    }
    choices = {field: values for field, values in choices.items() if rng.random() < 0.7}
    metadata = [
        {field: values[rng.integers(len(values))] for field, values in choices.items() if rng.random() < 0.8}
        for _ in range(count)
    ]
    text = [" ".join(rng.choice(list("abcdef"), rng.integers(5))) if rng.random() < 0.9 else None for _ in metadata]
    sparse = [{int(at): float(rng.choice([-1, 0.5, 2])) for at in rng.integers(6, size=rng.integers(3))} for _ in text]
    terms = (column if rng.random() < 0.7 else None for column in (text, sparse))
    return rng.choice([-1, 1, 2], (count, DIM)).astype(np.float32), metadata, *terms


def draw_vectors(seed, count):
    """Vectors for the field "extra", which some of the rows lack."""
    rng = np.random.default_rng(seed)
    return [None if rng.random() < 0.3 else rng.choice([-1.0, 1, 2], 2) for _ in range(count)]


def draw_write(seed, model, name):
    """A write of any sort that suits the model's rows, as a function of a collection or a model."""
    rng = np.random.default_rng(seed)
    count, sort = int(rng.choice([1, 3, 40])), rng.integers(8)
    ids = [name(int(key)) for key in rng.choice(120, count, replace=False)]
    held = [list(model)[at] for at in rng.permutation(len(model))[:count]]
    vectors, metadata, text, sparse = draw_rows(seed, len(held))
    new, extra = draw_rows(seed, count), draw_vectors(seed, count)
    return [
        lambda db: db.upsert(ids, {"vector": new[0], "extra": extra}, *new[1:]),
        lambda db: db.delete(held[:20]),
        lambda db: db.update(held, metadata=metadata),
        lambda db: db.update(held, {"n": {"$ne": 1}}, metadata, vectors, text, sparse),
        lambda db: db.update(held, vectors={"extra": extra[: len(held)]}),
        lambda db: db.update(where={"s": "a"}, metadata={"n": seed % 3, "tags": ["b"]}, text="c a"),
        lambda db: db.update(where={"n": 0}, vectors={"extra": None}),
        lambda db: db.update(held, metadata={}, text=text, sparse=sparse),
    ][sort]


class History(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.root, self.model, self.handles, self.backups = Path(tempfile.mkdtemp()), Model(), [], []
        self.folder = self.root / "db"

    @initialize(metric=st.sampled_from(["cosine", "dot", "l2"]), name=st.sampled_from([int, str]))
    def start(self, metric, name):
        self.metric, self.name = metric, name
        self.handles = [sluicedb.open(self.folder, DIM, metric, device="cpu") for _ in range(2)]
        self.handles[0].add(name(0), np.ones(DIM), dict.fromkeys(["n", "s", "tags"]), "a", {0: 1})
        self.handles[1].add_field("extra", sluicedb.Vector(2, "l2", "float16"))
        self.model.upsert([name(0)], [np.ones(DIM)], None, ["a"], [{0: 1}])

    def ids(self, keys):
        return list(map(self.name, keys))

    @rule(at=HANDLES, keys=KEYS, seed=SEEDS)
    def upsert(self, at, keys, seed):
        self.handles[at].upsert(self.ids(keys), *draw_rows(seed, len(keys)))
        self.model.upsert(self.ids(keys), *draw_rows(seed, len(keys)))

    @rule(at=HANDLES, batches=st.lists(KEYS, max_size=3), seed=SEEDS, upsert=st.booleans())
    def stream(self, at, batches, seed, upsert):
        batches = [(self.ids(keys), *draw_rows(seed + n, len(keys))) for n, keys in enumerate(batches)]
        ids = [name for batch in batches for name in batch[0]]
        if not upsert and (len(set(ids)) < len(ids) or self.model.keys() & ids):
            with pytest.raises(ValueError, match=r"already exists|more than once"):
                self.handles[at].add_batches(iter(batches))
            return
        assert self.handles[at].add_batches(iter(batches), upsert=upsert) == len(ids)
        for batch in batches:
            self.model.upsert(*batch)

    @rule(at=HANDLES, keys=KEYS, seed=SEEDS)
    def update_metadata(self, at, keys, seed):
        ids = [name for name in dict.fromkeys(self.ids(keys)) if name in self.model]
        metadata = [{"s": "b"} | row for row in draw_rows(seed, len(ids))[1]]
        self.handles[at].update_metadata(ids, metadata)
        self.model.update_metadata(ids, metadata)

    @rule(at=HANDLES, seeds=st.lists(SEEDS, min_size=1, max_size=6))
    def write(self, at, seeds):
        for seed in seeds:
            write = draw_write(seed, self.model, self.name)
            assert write(self.handles[at]) == write(self.model)
        self.search_terms(at, 8, None, [], None)
        self.search_extra(at, 8, {"n": {"$ne": 2}}, None)

    @rule(
        at=HANDLES,
        blocks=st.lists(st.tuples(st.lists(SEEDS, max_size=3), st.booleans()), max_size=3),
        fail=st.booleans(),
    )
    def transaction(self, at, blocks, fail):
        db, before = self.handles[at], self.model.contents()
        with suppress(ZeroDivisionError), db.transaction(), self.model.transaction():
            for seeds, undo in blocks:
                with suppress(ZeroDivisionError), db.transaction(), self.model.transaction():
                    self.write(at, seeds)
                    if undo:
                        raise ZeroDivisionError
                assert (contents(db), contents(self.handles[1 - at])) == (self.model.contents(), before)
            if fail:
                raise ZeroDivisionError
        assert contents(self.handles[1 - at]) == self.model.contents()

    @rule(at=HANDLES)
    def swap_names(self, at):
        for old, new in ("s", "was s"), ("n", "s"), ("extra", "n"), ("n", "extra"), ("s", "n"), ("was s", "s"):
            self.handles[at].rename_field(old, new)
            self.model.rename_field(old, new)
            assert contents(self.handles[1 - at]) == self.model.contents()

    @rule(at=HANDLES, field=st.sampled_from(["s", "extra"]))
    def drop_and_add_again(self, at, field):
        for target in self.handles[at], self.model:
            with target.transaction():
                target.drop_field(field)
                target.add_field(field, "text" if field == "s" else sluicedb.Vector(2, "l2", "float16"))

    @rule(at=HANDLES, restore=st.booleans())
    def back_up_or_restore(self, at, restore):
        if restore and self.backups:
            path, saved = self.backups.pop()
            self.handles[at].restore(path)
            self.model.restore(saved)
        else:
            self.handles[at].backup(path := tempfile.mkdtemp(dir=self.root))
            self.backups.append((path, dict(self.model)))

    @rule(at=HANDLES, k=st.integers(1, 50), where=st.none() | FILTERS, field=st.sampled_from([None, "n"]))
    def search_extra(self, at, k, where, field):
        db, model, query = self.handles[at], self.model.of_field("extra"), np.float32([1, 2])
        ranking = model.ranked(query, "l2", where)
        assert hits(db.search({"extra": query}, k, where=where, group_by=field)) == model.grouped(ranking, field)[:k]
        assert hits(db.search_range({"extra": query}, 1, where=where)) == model.within(query, "l2", 1, where)
        assert list(zip(*db.pairs(0, where=where, field="extra"), strict=True)) == model.pairs("l2", 0, where)
        rankings = [ranking, self.model.ranked(np.float32([1, 2, 1]), self.metric, where)]
        found = db.search({"extra": query, "vector": [1, 2, 1]}, k, where=where, weights={"extra": 2})
        assert hits(found) == self.model.fused(rankings, [2, 1], k)
        described = db.info().vectors["extra"]
        assert described["rows"] == len(model)
        if described["index"]:
            found = db.search({"extra": query}, 5, where=where, approximate=True)
            assert hits(found) == ranking[:5]

    @rule(at=HANDLES, keys=KEYS)
    def delete_ids(self, at, keys):
        assert self.handles[at].delete(self.ids(keys)) == self.model.delete(self.ids(keys))

    @rule(at=HANDLES, where=FILTERS, keys=st.none() | KEYS)
    def delete_where(self, at, where, keys):
        ids = None if keys is None else self.ids(keys)
        doomed = [name for name in self.model.matching(where) if ids is None or name in ids]
        assert self.handles[at].delete(ids, where) == self.model.delete(doomed)

    @rule(at=HANDLES)
    def compact(self, at):
        self.handles[at].compact()
        assert self.handles[1 - at].info().dead_rows == 0

    @rule(at=HANDLES)
    def reopen(self, at):
        self.handles[at].close()
        self.handles[at] = sluicedb.open(self.folder, device="cpu")
        self.handles[at].verify()

    @rule(at=HANDLES, seed=SEEDS, k=st.integers(1, 150), where=st.none() | FILTERS, keys=KEYS, grouped=st.booleans())
    def search(self, at, seed, k, where, keys, grouped):
        query = draw_rows(seed, 1)[0][0]
        options = {"where": where, "exclude": self.ids(keys), "group_by": "n" if grouped else None}
        found = self.handles[at].search(query, k, **options)
        assert hits(found) == self.model.ranked(query, self.metric, **options)[:k]
        assert found.metadata == [self.model.metadata(name) for name in found.ids]
        assert self.handles[at].count(where) == len(self.model.matching(where))

    @rule(at=HANDLES, k=st.integers(1, 12), where=st.none() | FILTERS, keys=KEYS, field=st.sampled_from([None, "n"]))
    def search_terms(self, at, k, where, keys, field):
        db, model, scope = self.handles[at], self.model, {"where": where, "exclude": self.ids(keys)}
        asked = {"vector": np.float32([1, 2, -1]), "text": "a c c z", "sparse": {0: 1, 3: -2, 9: 1}}
        rankings = [
            model.ranked(asked["vector"], self.metric, **scope),
            model.by_text(asked["text"], **scope),
            model.by_sparse(asked["sparse"], **scope),
        ]
        for kind, ranking in zip(asked, rankings, strict=True):
            found = db.search(k=k, **{kind: asked[kind]}, **scope, group_by=field)
            assert hits(found) == model.grouped(ranking, field)[:k]
        found = db.search(k=k, **asked, **scope, group_by=field, weights=[1, 2, 0.5], depth=3)
        assert hits(found) == model.fused(rankings, [1, 2, 0.5], k, 3, field)

    @rule(at=HANDLES, where=st.none() | FILTERS, size=st.sampled_from([1, 2, 7]), descending=st.booleans())
    def select(self, at, where, size, descending):
        db = self.handles[at]
        for order_by in None, "n", "s", "id":
            want = self.model.select(where, order_by, descending)
            assert db.select(where, order_by, descending).ids == want
            for offset in 0, size, len(want) // 2, len(want):
                page = db.select(where, order_by, descending, size, offset, fields=["s"])
                assert page.ids == want[offset : offset + size]
                assert [row.metadata.get("s") for row in page] == [self.model[name][1].get("s") for name in page.ids]
        for field in "n", "s", "tags":
            assert db.count_by(field, where) == self.model.count_by(field, where)

    @rule(at=HANDLES, k=st.integers(1, 8), page=st.integers(0, 6), keys=KEYS, field=st.sampled_from([None, "n"]))
    def search_pages(self, at, k, page, keys, field):
        db, model, offset, query = self.handles[at], self.model, k * page, np.float32([1, 2, -1])
        others = model.keys() - self.ids(keys)
        options = {"k": k, "offset": offset, "only": self.ids(keys), "group_by": field, "fields": []}
        asked = {"vector": {"vector": query}, "text": "a c", "sparse": {0: 1, 3: -2}}
        rankings = [
            model.ranked(query, self.metric, exclude=others),
            model.by_text(asked["text"], exclude=others),
            model.by_sparse(asked["sparse"], exclude=others),
        ]
        for kind, ranking in zip(asked, rankings, strict=True):
            assert hits(db.search(**{kind: asked[kind]}, **options)) == model.grouped(ranking, field)[offset:][:k]
        asked["vector"]["extra"] = extra = np.float32([1, 2])
        rankings.insert(1, model.of_field("extra").ranked(extra, "l2", exclude=others))
        found = db.search(**asked, **options, weights=[1, 3, 2, 0.5], depth=3)
        assert hits(found) == model.fused(rankings, [1, 3, 2, 0.5], k, 3, field, offset)
        assert not any(found.metadata)

    @rule(at=HANDLES, drop=st.booleans())
    def index(self, at, drop):
        if drop or len(self.model) < 2:
            self.handles[at].drop_index()
        else:
            self.handles[at].create_index(0.9, lists=2)
            if len(self.model.of_field("extra")) > 1:
                self.handles[at].create_index(field="extra")

    @rule(at=HANDLES, where=st.none() | FILTERS)
    def search_approximately(self, at, where):
        if self.handles[at].info().index:
            query = np.float32([2, 1, -1])
            found = self.handles[at].search(query, 5, where=where, approximate=True)
            assert hits(found) == self.model.ranked(query, self.metric, where)[:5]

    @rule(at=HANDLES, where=st.none() | FILTERS)
    def ranges(self, at, where):
        db, threshold = self.handles[at], {"cosine": 0.9, "dot": 5, "l2": 1}[self.metric]
        query = np.float32([1, 2, 1])
        assert hits(db.search_range(query, threshold, where=where)) == self.model.within(
            query, self.metric, threshold, where
        )
        assert list(zip(*db.pairs(threshold, where=where), strict=True)) == self.model.pairs(
            self.metric, threshold, where
        )

    @invariant()
    def holds_the_model(self):
        for db in self.handles[:1]:  # the other falls behind, and must catch up over many commits
            assert contents(db, size=50) == self.model.contents()
            assert len(db) == len(self.model)
            assert db.get(list(self.model)[::-1]).ids == list(self.model)[::-1]
            assert (self.name(7) in db) == (self.name(7) in self.model)

    def teardown(self):
        for db in self.handles:
            db.close()
        shutil.rmtree(self.root)


@pytest.mark.parametrize("histories", [10, pytest.param(80, marks=pytest.mark.slow)])
def test_any_history_matches_a_dict(monkeypatch, histories):
    shrink(monkeypatch)
    options = {"deadline": None, "derandomize": True, "database": None, "suppress_health_check": list(HealthCheck)}
    run_state_machine_as_test(History, settings=settings(max_examples=histories, stateful_step_count=40, **options))
