"""A result is refused before it takes more memory than is free, and the advice that comes with the refusal works."""

import json
import tracemalloc
from contextlib import contextmanager, redirect_stdout

import numpy as np
import pyarrow as pa
import pytest
from helpers import gaussian

import sluicedb
from sluicedb import Index, ops
from sluicedb.cli.search import duplicates
from sluicedb.core import memory
from sluicedb.dense import groups
from sluicedb.dense.joins import pieces as joins
from sluicedb.store.query import joins as collection_joins

ROWS = 600
NAMES = [f"photos/2024/holiday/IMG_{row:06}.jpg" for row in range(ROWS)]
VECTORS = gaussian(np.random.default_rng(0), ROWS, 8)
WORDS, WEIGHTS = ["sea"] * 300, [{0: 1.0}] * 300
POOLS = []  # a pool must outlive its buffers


@pytest.fixture(autouse=True)
def small_pieces(monkeypatch):
    """So that scratch is small beside these results, as it is beside a large one."""
    monkeypatch.setattr(joins, "PIECE_HITS", 2**12)
    monkeypatch.setattr(groups, "HITS_AT_ONCE", 2**12)
    monkeypatch.setattr(collection_joins, "BATCH_PAIRS", 2**10)
    monkeypatch.setattr(memory, "LARGE_BYTES", 2**17)


def filled(path, parts, metric="cosine", vectors=VECTORS):
    db = sluicedb.open(path, metric=metric, device="cpu")
    for rows in np.array_split(np.arange(ROWS), parts):
        db.compact()
        db.add(
            [NAMES[row] for row in rows],
            vectors[rows],
            [{"album": f"album {row // 2}", "size": 1000 + int(row), "tags": ["sun", "sand"]} for row in rows],
            ["sea " + ("🌊" + " " * 20_000 if row == 7 else "shore") for row in rows],
            [dict.fromkeys([0, *range(1000, 1020)], 0.5) for _ in rows],
        )
    assert db.info().logged_rows and db.info().segments == parts - 1
    return db


@pytest.fixture(scope="module", params=[1, 2], ids=["one part", "two parts"])
def db(request, tmp_path_factory):
    with filled(tmp_path_factory.mktemp("db"), request.param) as db:
        yield db


@contextmanager
def measured():
    """Gives a function for the peak so far. NumPy, Numba and Python report to tracemalloc, and Arrow to its pool."""
    usual = pa.default_memory_pool()
    POOLS.append(pool := pa.proxy_memory_pool(usual))
    pa.set_memory_pool(pool)
    tracemalloc.start()
    try:
        yield lambda: max(tracemalloc.get_traced_memory()[1], pool.max_memory())
    finally:
        tracemalloc.stop()
        pa.set_memory_pool(usual)


def assert_counted(call, monkeypatch):
    """It is refused in time with a little less free memory than it takes, and runs with several times as much."""
    call()  # which compiles its kernels
    with measured() as peak:
        call()
        needed = peak()
    assert needed > 4 * memory.LARGE_BYTES
    monkeypatch.setattr(memory, "free_host_bytes", lambda: int(0.9 * needed))
    with measured() as peak, pytest.raises(MemoryError, match=r"fewer|pair_batches|in batches|a part|as they are"):
        try:
            call()
        finally:
            assert peak() <= 0.9 * needed
    monkeypatch.setattr(memory, "free_host_bytes", lambda: 6 * needed)
    call()


ON_AN_INDEX = {
    "search": lambda index: index.search(np.tile(VECTORS, (10, 1)), ROWS),
    "search of no rows": lambda index: index.search(VECTORS, ROWS, only=[]),
    "searcher": lambda index: index.searcher(ROWS, ROWS),
    "groups": lambda index: index.search(VECTORS, ROWS, groups=np.arange(ROWS)),
    "too few groups": lambda index: index.search(VECTORS, ROWS, groups=np.arange(ROWS) // 2),
    "range": lambda index: index.search_range(VECTORS, -1),
    "range without hits": lambda index: index.search_range(np.broadcast_to(VECTORS[0], (50_000, 8)), 2),
    "pairs": lambda index: index.pairs(-1),
    "graph": lambda index: index.knn_graph(ROWS),
    "scores": lambda index: index.scores(np.tile(VECTORS, (20, 1))),
    "gather": lambda index: index.gather(np.broadcast_to(np.arange(ROWS), (500, ROWS))),
    "table": lambda index: index.search(VECTORS, ROWS).to_arrow(),
    "topk": lambda _: ops.topk(np.broadcast_to(VECTORS.ravel(), (200, 8 * ROWS)), 1),
}


@pytest.mark.parametrize("call", ON_AN_INDEX)
def test_the_results_of_an_index_are_counted(call, monkeypatch):
    index = Index.build(VECTORS, device="cpu")
    assert_counted(lambda: ON_AN_INDEX[call](index), monkeypatch)


def test_the_rows_that_are_being_grouped_are_counted(monkeypatch):
    monkeypatch.setattr(groups, "HITS_AT_ONCE", ROWS * ROWS)
    index = Index.build(VECTORS, device="cpu")
    assert_counted(lambda: ON_AN_INDEX["groups"](index), monkeypatch)


@pytest.mark.parametrize("added", [0, 100], ids=["as tuned", "with later rows"])
def test_the_hits_of_a_tuned_search_are_counted(added, monkeypatch):
    monkeypatch.setattr("sluicedb.ivfpq.tuned_search.HITS_AT_ONCE", 2**12)
    index = sluicedb.IVFPQ.build(VECTORS[added:], device="cpu")
    index.tune()
    index.add(VECTORS[:added])
    assert_counted(lambda: index.search(np.tile(VECTORS, (4, 1)), ROWS), monkeypatch)


def test_the_padding_of_a_sparse_search_is_counted(monkeypatch):
    index = sluicedb.TextIndex.build(["sea"] * 300 + ["sand"] * 300, device="cpu")
    assert_counted(lambda: index.search(WORDS, ROWS), monkeypatch)


ON_A_COLLECTION = {
    "search": lambda db: db.search(VECTORS[:300], ROWS, exclude=[NAMES[7]]),
    "one large row": lambda db: db.search(np.tile(VECTORS[7], (500, 1)), 1),
    "groups": lambda db: db.search(VECTORS[:300], 250, group_by="album"),
    "text": lambda db: db.search(text=WORDS, k=ROWS),
    "sparse": lambda db: db.search(sparse=WEIGHTS, k=ROWS),
    "fused": lambda db: db.search(VECTORS[:300], 1, text=WORDS, depth=ROWS),
    "fused groups": lambda db: db.search(VECTORS[:300], 1, text=WORDS, depth=ROWS, group_by="album"),
    "range": lambda db: db.search_range(VECTORS[:300], -1),
    "pairs": lambda db: db.pairs(-1),
    "table of pairs": lambda db: db.pairs(-1).to_arrow(),
    "get": lambda db: db.get([NAMES[7]] * 500),
}


@pytest.mark.parametrize("call", ON_A_COLLECTION)
def test_the_results_of_a_collection_are_counted(db, call, monkeypatch):
    assert_counted(lambda: ON_A_COLLECTION[call](db), monkeypatch)


@pytest.mark.parametrize("name", ["ids", "scores", "metadata", "text"])
def test_the_lists_of_hits_are_counted(db, name, monkeypatch):
    found = db.search(VECTORS[:40], ROWS)
    assert_counted(lambda: getattr(type(found), name).func(found), monkeypatch)


@pytest.mark.parametrize("name", ["metadata", "sparse"])
def test_the_lists_of_records_are_counted(db, name, monkeypatch):
    records = db.get(NAMES * 5)
    assert_counted(lambda: getattr(type(records), name).func(records), monkeypatch)


def test_small_results_do_not_ask_the_system(db, monkeypatch):
    monkeypatch.setattr(memory, "LARGE_BYTES", 2**25)
    monkeypatch.setattr(memory, "free_host_bytes", None)
    found = db.search(VECTORS[:10], 100, text=WORDS[:10])
    assert len(found.metadata) == len(found.text) == len(db.get(NAMES[:10]).sparse) == 10
    assert db.search_range(VECTORS[0], 0.99).ids[0] == NAMES[0] and db.pairs(0.9).left


@pytest.mark.parametrize("metric", ["cosine", "dot", "l2"])
@pytest.mark.parametrize("parts", [1, 2])
def test_a_collections_pairs_come_in_batches_when_they_do_not_fit(tmp_path, metric, parts, monkeypatch):
    db = filled(tmp_path, parts, metric, np.round(VECTORS) + np.eye(8, dtype=np.float32)[0] / 2)  # with many ties
    scope = {"where": {"size": {"$gt": 1100}}, "exclude": NAMES[-3:]}
    threshold = {"cosine": -0.2, "dot": -2, "l2": 18}[metric]
    want = list(zip(*db.pairs(threshold, **scope), strict=True))
    monkeypatch.setattr(memory, "free_host_bytes", lambda: 10**6)
    with pytest.raises(MemoryError, match="pair_batches"):
        db.pairs(threshold, **scope)
    plain, ordered = (db.pair_batches(threshold, **scope, ordered=ordered) for ordered in (False, True))
    db.delete(NAMES[::2])
    db.compact()
    batches = list(plain)
    assert all(0 < len(batch.left) <= collection_joins.BATCH_PAIRS for batch in batches)
    assert sorted(pair for batch in batches for pair in zip(*batch, strict=True)) == sorted(want)
    assert [pair for batch in ordered for pair in zip(*batch, strict=True)] == want


def test_pair_batches_checks_its_arguments_at_once_and_may_be_empty(db, tmp_path):
    with pytest.raises(ValueError, match="NaN"):
        db.pair_batches(float("nan"))
    for ordered in False, True:
        assert not list(db.pair_batches(2, ordered=ordered))
        assert not list(sluicedb.open(tmp_path, device="cpu").pair_batches(0, ordered=ordered))


@pytest.mark.slow
@pytest.mark.parametrize("as_json", [False, True])
def test_the_duplicates_command_holds_no_more_than_a_piece(db, tmp_path, as_json, capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", "120")
    want = db.pairs(-1)
    duplicates(db.path, 0.9, device="cpu", as_json=as_json)  # which imports what it needs
    with (tmp_path / "out").open("w") as out, redirect_stdout(out), measured() as peak:
        duplicates(db.path, -1, device="cpu", as_json=as_json)
        assert peak() < 12 * len(want.left)
    printed = (tmp_path / "out").read_text()
    if as_json:
        assert printed == json.dumps({"metric": "cosine", **want._asdict()}) + "\n"
    else:
        assert printed.splitlines()[1].split()[:2] == [want.left[0], want.right[0]]
        assert "first 200 of 179,700 pairs" in capsys.readouterr().err
