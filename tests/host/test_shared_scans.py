"""Concurrent searches share a scan, and each caller gets what it would get alone."""

import asyncio
import queue
import threading
import time
import weakref
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial

import numpy as np
import pytest
from helpers import PATIENCE, assert_same, gaussian, in_forked_child

import sluicedb
from sluicedb.host import shared_scans

pytestmark = pytest.mark.compiled  # the interpreter keeps its state in globals
ROWS = 500


@pytest.fixture(autouse=True)
def small_indexes_share(monkeypatch):
    monkeypatch.setattr("sluicedb.dense.shared_search.MIN_COMPONENTS", 0)


@pytest.fixture
def index(rng, device):
    return sluicedb.Index.build(gaussian(rng, ROWS), device=device)


@pytest.fixture
def db(rng, folder, device):
    with sluicedb.open(folder, device=device) as db:
        db.add(range(ROWS), gaussian(rng, ROWS), {"n": np.arange(ROWS) % 50, "m": np.arange(ROWS)}, ["owl"] * ROWS)
        yield db


@pytest.fixture
def held(monkeypatch, rng):
    """held(owner) keeps a scan running during its body. It gives the list of the sizes of the batches that follow."""
    scan = shared_scans._scan

    @contextmanager
    def held(owner):
        sizes, started, release = [], threading.Event(), threading.Event()

        def watched(searches):
            if started.is_set():
                sizes.append(len(searches))
            started.set()
            assert release.wait(PATIENCE)
            return scan(searches)

        monkeypatch.setattr(shared_scans, "_scan", watched)
        first = threading.Thread(target=asyncio.run, args=[owner.asearch(gaussian(rng, 1))])
        first.start()
        try:
            assert started.wait(PATIENCE)
            yield sizes
        finally:
            release.set()
            first.join(PATIENCE)

    return held


def wait_for_callers(owner, futures):
    """Return when each has joined the queue or has finished."""
    deadline = time.monotonic() + PATIENCE
    while owner._scans._waiting.qsize() + sum(future.done() for future in futures) < len(futures):
        assert time.monotonic() < deadline
        time.sleep(0.001)


def outcome(call):
    try:
        return call()
    except sluicedb.SluiceError as error:
        return type(error), str(error)


def at_once(owner, held, calls, meanwhile=lambda: None):
    """Make the calls while a scan runs. Returns their outcomes, and the sizes of their batches."""
    with ThreadPoolExecutor(len(calls)) as pool, held(owner) as sizes:
        futures = [pool.submit(outcome, call) for call in calls]
        wait_for_callers(owner, futures)
        meanwhile()
    return [future.result() for future in futures], sorted(sizes)


def test_an_index_shares_among_any_k_and_equal_filters(index, held, rng, torch):
    few, none, labels, query = np.arange(5), [], np.arange(ROWS) // 3, partial(gaussian, rng)
    calls = [
        partial(index.search, query(1)[0], 1),
        partial(index.search, query(1)[0].astype(np.float64) / 3, 200),
        partial(index.search, query(3).tolist(), 7),
        partial(index.search, torch.from_numpy(query(1)), 2),
        *(partial(index.search, each, k, only=few) for each, k in [(query(1)[0], 9), (query(2), 9), (query(1)[0], 2)]),
        *(partial(index.search, query(1)[0], only=none) for _ in range(2)),
        partial(index.search, query(1)[0], exclude=few),
        *(partial(index.search, query(1)[0], k, groups=labels) for k in (3, 3, 4)),
    ]
    found, sizes = at_once(index, held, calls)
    assert sizes == [1, 1, 2, 2, 3, 4]
    for hits, call in zip(found, calls, strict=True):
        assert_same(hits, alone := call())
        assert type(hits.ids) is type(alone.ids) and hits.ids.shape == alone.ids.shape


def test_a_collection_shares_among_any_k_page_fields_and_filter(db, held, rng):
    calls = [
        partial(db.search, gaussian(rng, 1)[0], 3),
        partial(db.search, gaussian(rng, 1)[0], 30, where={"n": 1}, fields="m"),
        partial(db.search, gaussian(rng, 3), 4, where={"n": 1}, offset=8),
        partial(db.search, gaussian(rng, 1), 2, where={"n": {"$in": [2, 3]}}, offset=1),
        partial(db.search, gaussian(rng, 1)[0], where={"n": 99}),
        *(partial(db.search, {"vector": gaussian(rng, 1)[0]}, k) for k in (1, 2)),
        partial(db.search, gaussian(rng, 1)[0], text="owl"),
        partial(db.search, gaussian(rng, 1)[0], where={"n": {"$in": list(range(300))}}),
        partial(db.search, gaussian(rng, 1)[0], where={"$or": [{"m": {"$gt": least}} for least in range(8)]}),
    ]
    found, sizes = at_once(db, held, calls)
    assert sizes == [2, 5]
    assert [each.to_list() for each in found] == [call().to_list() for call in calls]
    assert [each.to_arrow() for each in found] == [call().to_arrow() for call in calls]


def test_other_options_never_share(db, held, rng):
    """The batches are made up before anything finds that the collection has no index."""
    options = [{}, *[{"approximate": True}] * 2, {"approximate": True, "k": 5}, {"approximate": True, "recall": 0.9}]
    assert at_once(db, held, [partial(db.search, gaussian(rng, 1), **each) for each in options])[1] == [1, 1, 1, 2]


@pytest.mark.parametrize("kind", ["index", "db"])
def test_bad_and_huge_searches_fail_and_hold_up_no_other(request, kind, device, held, rng):
    owner, good = request.getfixturevalue(kind), gaussian(rng, 1)[0]
    bad_options = [{"where": {"x": 1}}, {"fields": "x"}] if kind == "db" else [{"only": [ROWS]}]
    calls = [partial(owner.search, each) for each in (good, good, good * np.nan, good * 0, good[1:], "owl")]
    calls += [partial(owner.search, good, **options) for options in ({"k": 0}, *bad_options)]
    huge = [partial(owner.search, good, ROWS), partial(owner.search, gaussian(rng, 17))]
    found, sizes = at_once(owner, held, calls, meanwhile=lambda: [call() for call in huge])
    assert max(sizes) >= 2 and list(found[0].ids) == list(found[1].ids) == list(owner.search(good).ids)
    assert found[2:] == list(map(outcome, calls[2:])) and all(type(each) is tuple for each in found[2:])


def test_a_caller_sees_every_write_that_returned_before_it_began(index, db, rng, held):
    vector = gaussian(rng, 1)[0]
    for owner, write in (index, partial(index.add, vector)), (db, partial(db.add, ROWS, vector)):
        with ThreadPoolExecutor(2) as pool, held(owner) as sizes:
            wait_for_callers(owner, [early := pool.submit(owner.search, vector, 1)])
            write()
            wait_for_callers(owner, [early, late := pool.submit(owner.search, vector, 1)])
        assert list(late.result().ids) == [ROWS] and sizes == [2]


def test_a_transaction_is_seen_by_its_own_searches_alone(db, held, rng):
    vector = gaussian(rng, 1)[0]
    with ThreadPoolExecutor(1) as pool, db.transaction():
        db.add(ROWS, vector)
        with held(db):
            assert db.search(vector, 1).ids == [ROWS]
            wait_for_callers(db, [outside := pool.submit(db.search, vector, 1)])
        assert outside.result().ids != [ROWS]


def test_tasks_share_and_a_cancelled_one_is_left_out(index, held, rng):
    queries = gaussian(rng, 5)

    async def main():
        with held(index) as sizes:
            tasks = [asyncio.create_task(index.asearch(query, 3)) for query in queries]
            await asyncio.sleep(0)
            tasks[0].cancel()
            with pytest.raises(asyncio.CancelledError):
                await tasks[0]
        return await asyncio.gather(*tasks[1:]), sizes

    found, sizes = asyncio.run(main())
    assert sizes == [4] and [hits.ids.tolist() for hits in found] == index.search(queries[1:], 3).ids.tolist()


def test_a_caller_that_gave_up_may_change_its_arguments(folder, device, rng, held, monkeypatch):
    vectors, spec = {name: gaussian(rng, ROWS) for name in "ab"}, sluicedb.Vector(gaussian(rng, 1).shape[1])
    given_up, kept = {"a": vectors["a"][1]}, {"a": vectors["a"][2]}

    async def main(db):
        with held(db):
            scan, tasks = shared_scans._scan, [asyncio.create_task(db.asearch(each, 1)) for each in (given_up, kept)]
            await asyncio.sleep(0)

            def scan_after_the_change(searches):
                given_up["b"] = given_up.pop("a")
                return scan(searches)

            monkeypatch.setattr(shared_scans, "_scan", scan_after_the_change)
        return (await asyncio.gather(*tasks))[1]

    with sluicedb.open(folder, device=device, vectors={"vector": spec, "a": spec, "b": spec}) as db:
        db.add(range(ROWS), vectors)
        assert asyncio.run(main(db)).to_list() == db.search(kept, 1).to_list()


def test_a_search_inside_a_search_does_not_wait_for_it(index, held, rng):
    """As a signal handler's would."""
    search, inner = index._search, []

    def interrupted(*given, **named):
        del index._search
        inner.append(index.search(gaussian(rng, 1)))
        return search(*given, **named)

    with held(index):
        index._search = interrupted
        index.search(gaussian(rng, 1), ROWS)
        assert len(inner) == 1


def test_many_threads_and_a_thread_that_comes_and_goes(index, rng, monkeypatch):
    monkeypatch.setattr(shared_scans, "LINGER_SECONDS", 0.0001)
    queries = gaussian(rng, 2000)
    with ThreadPoolExecutor(5) as pool:
        found = list(pool.map(lambda at: index.search(queries[at], 1 + at % 9), range(2000), timeout=PATIENCE))
    scores, ids = index.search(queries, 9)
    for at, hits in enumerate(found):
        assert_same(hits, (scores[at, : 1 + at % 9], ids[at, : 1 + at % 9]))


def test_a_queue_that_runs_out_of_memory_leaves_no_caller_waiting(index, rng, monkeypatch):
    def fail(searches):
        raise MemoryError

    monkeypatch.setattr(shared_scans, "_scan", fail)
    query = gaussian(rng, 1)
    assert_same(asyncio.run(asyncio.wait_for(index.asearch(query), PATIENCE)), index.search(query))


def test_threads_that_never_wake_hold_up_no_other():
    answers = [queue.SimpleQueue() for _ in range(3 * shared_scans.WOKEN_AT_ONCE)]
    shared_scans._Delivery([(answer, part) for part, answer in enumerate(answers)]).run()
    assert [answer.get_nowait()[0] for answer in answers] == list(range(len(answers)))


def test_the_queue_keeps_no_index_alive(rng, monkeypatch):
    monkeypatch.setattr(shared_scans, "LINGER_SECONDS", 2 * PATIENCE)
    index, freed = sluicedb.Index.build(gaussian(rng, ROWS), device="cpu"), threading.Event()
    asyncio.run(index.asearch(gaussian(rng, 1)))
    weakref.finalize(index, freed.set)
    del index
    assert freed.wait(PATIENCE)


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_child_forked_during_a_scan_can_search(rng, held):
    index, query = sluicedb.Index.build(gaussian(rng, ROWS), device="cpu"), gaussian(rng, 1)
    want, scan = index.search(query).ids.tolist(), shared_scans._scan

    def search():
        shared_scans._scan = scan
        return index.search(query).ids.tolist(), asyncio.run(index.asearch(query)).ids.tolist()

    with held(index):
        assert in_forked_child(search) == ((want, want), 0)
