"""Killed writers, failing disks, and many users at once."""

import itertools
import multiprocessing
import os
import shutil
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import numpy as np
import pytest
from durability_fixtures import assert_searchable, connect, files, full_rows, indexed, listed, rows
from helpers import PATIENCE, WINDOWS, needs_fork
from store_faults import Faults
from store_model import Model, contents

import sluicedb
from sluicedb.dense import partitioning
from sluicedb.store.indexes import partitions

pytestmark = [pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning"), pytest.mark.usefixtures("warm_kernels")]

FORMAT_1 = Path(__file__).parents[1] / "format-1"
FORK = None if WINDOWS else multiprocessing.get_context("fork")  # test_store_processes.py needs no fork


def started(work, *arguments):
    child = FORK.Process(target=work, args=arguments, daemon=True)
    child.start()
    return child


def finish(*children):
    for child in children:
        child.join(PATIENCE)
        child.kill()
    assert [child.exitcode for child in children] == [0] * len(children)


def restore(target):
    """Restore the backup that lies beside a collection's folder, which holds `rows(range(60), 9)`."""
    if isinstance(target, Model):
        target.clear()
        target.upsert(*rows(range(60), 9))
    else:
        target.restore(target.path.parent / "backup")


@pytest.fixture
def backup(tmp_path):
    with connect(tmp_path / "backup") as db:
        db.upsert(*rows(range(60), 9))
        indexed(db)


def replace_rows(target, old, new, stamp):
    with target.transaction():
        target.delete(old)
        target.upsert(*rows(new, stamp))
        target.update(new[:1], metadata={"first": stamp}, text="row one")


def fill_named_field(target, ids):
    with target.transaction():
        target.add_field("extra", sluicedb.Vector(1, "l2"))
        target.update(ids, vectors={"extra": [[name] for name in ids]})


def change_fields(target, number):
    """Rename a field and drop another, which both exist whatever came before."""
    with target.transaction():
        target.add_field("first", "integer")
        target.add_field("extra", sluicedb.Vector(1, "l2"))
        target.rename_field("first", f"first {number}")
        target.drop_field("extra")


def rename_stamp(target):
    """Rename a field, unless that has been done."""
    if "stamp" in getattr(target, "fields", ["stamp"]):
        target.rename_field("stamp", "mark")


STEPS = 11


def step(target, number):
    """The same writes for a collection and for its model."""
    rng = np.random.default_rng(number)
    ids = rng.choice(300, rng.choice([1, 3, 20, 150]), replace=False).tolist()
    if (kind := number % STEPS) == 6:
        getattr(target, "compact", list)()
    elif kind == 3:
        target.delete(ids)
    elif kind == 1:
        target.update(where={"stamp": {"$lt": number}}, metadata={"stamp": number}, text=f"row s{number}")
    elif kind == 4:
        replace_rows(target, list(range(number % 50, 300, 50)), ids, number)
    elif kind == 7:
        fill_named_field(target, [name for name in ids if name in target])
    elif kind == 9:
        change_fields(target, number)
    elif kind == 10:
        restore(target)
    else:
        target.upsert(*(rows if number % 2 else full_rows)(ids, number))


@pytest.mark.slow
@needs_fork
def test_200_kills_lose_no_acknowledged_write_and_leave_no_half_batch(folder, backup, small, rng):
    def write(first, pipe):
        db = connect(folder)
        for number in itertools.count(first):
            os.write(pipe, b".")  # all earlier steps have returned
            step(db, number)

    model, done, interrupted, left_files = Model(), 0, set(), 0
    with connect(folder) as db:
        for target in db, model:
            target.upsert(*rows(range(50), 0))
            indexed(target)
    for kill in range(200):
        watcher = connect(folder) if kill % 2 else None  # with one open, SQLite does not recover its log
        receive, send = os.pipe()
        child = started(write, done, send)
        os.close(send)
        with os.fdopen(receive, "rb") as pipe:
            begun = len(pipe.read(rng.choice([1, 1, 2])))
            time.sleep(rng.uniform(0, 0.03))
            child.kill()
            child.join()
            begun += len(pipe.read())
        assert child.exitcode == -signal.SIGKILL
        for number in range(done, done + begun - 1):
            step(model, number)
        done += begun
        interrupted.add((done - 1) % STEPS)
        possible = [model.contents()]
        step(finished := Model(model), done - 1)
        possible.append(finished.contents())
        if watcher is not None:  # it may not see a commit that the next recovery will find
            with watcher:
                possible = possible[possible.index(contents(watcher)) :]
        with connect(folder) as db:
            db.verify()
            assert contents(db) in possible, f"after kill {kill}"
            model = finished if contents(db) == possible[-1] else model
            if kill % 5 == 0:
                assert_searchable(db)
            left_files += files(folder) > listed(db)
    assert interrupted == set(range(STEPS))
    assert left_files
    with connect(folder) as db:
        db.compact()
        assert files(folder) == listed(db)


WRITES = {
    "a logged write": lambda target: target.upsert(*rows([5, 500], 2)),
    "a new segment": lambda target: target.upsert(*rows(range(80, 180), 2)),
    "a delete that sets off a merge": lambda target: target.delete(range(40)),
    "compact": lambda target: getattr(target, "compact", list)(),
}
FURTHER_WRITES = {
    "postings": lambda target: target.upsert(*full_rows(range(90, 110), 2)),
    "create_index": indexed,
    "a logged update": lambda target: target.update([1, 50], metadata={"stamp": 2}),
    "an update in layers": lambda target: target.update(range(90), None, {"stamp": 2}, rows(range(90), 2)[1], "row"),
    "a logged transaction": lambda target: replace_rows(target, [7], [500], 2),
    "a transaction with drafts": lambda target: replace_rows(target, [7], list(range(80, 180)), 2),
    "a named vector field": lambda target: fill_named_field(target, range(90)),
    "rename_field": rename_stamp,
    "drop_field": lambda target: "stamp" in getattr(target, "fields", ["stamp"]) and target.drop_field("stamp"),
    "restore": restore,
}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "failure"),
    [*itertools.product(WRITES, ["once", "from then on"]), *((name, "from then on") for name in FURTHER_WRITES)],
)
@needs_fork
def test_each_write_sync_and_rename_fails_in_turn(tmp_path, folder, backup, small, name, failure):
    before, after, write, lasting = Model(), Model(), (WRITES | FURTHER_WRITES)[name], failure != "once"
    with connect(folder) as db:
        for target in db, before, after:
            target.upsert(*rows(range(100), 0))
            target.upsert(*rows([1, 2], 1))
    write(after)

    def attempts():
        faults, failed, work, crashed = Faults(), set(), tmp_path / "work", tmp_path / "crashed"
        for turn in itertools.count():
            db = connect(shutil.copytree(folder, work))
            faults.arm(lambda number, _, turn=turn: number >= turn if lasting else number == turn)
            try:
                write(db)
                possible = [after.contents()]
            except OSError:
                possible = [before.contents(), after.contents()]
            seen = faults.seen
            faults.arm(lambda *_: False)
            assert contents(db) == possible[0], seen
            with connect(shutil.copytree(work, crashed)) as recovered:  # as if the process had died just now
                recovered.verify()
                assert contents(recovered) in possible, seen
                assert_searchable(recovered)
            write(db)
            db.compact()
            db.verify()
            assert contents(db) == after.contents()
            db.close()
            shutil.rmtree(work), shutil.rmtree(crashed)
            if turn >= len(seen):
                break
            failed.add(seen[turn])
        assert failed >= {"sqlite write", "sqlite sync"} | (set() if "logged" in name else {"write", "fsync", "rename"})

    finish(started(attempts))


@needs_fork
@pytest.mark.slow
def test_a_first_format_folder_is_whole_wherever_its_first_write_stops(tmp_path):
    def attempts():
        faults, outcomes = Faults(), set()
        for turn in itertools.count():
            db = sluicedb.open(shutil.copytree(FORMAT_1, tmp_path / f"work {turn}"), device="cpu")
            before = contents(db)
            faults.arm(lambda number, _, turn=turn: number >= turn)
            with suppress(OSError):
                db.delete(before[0][0])
            seen = faults.seen
            faults.arm(lambda *_: False)
            with sluicedb.open(shutil.copytree(db.path, tmp_path / f"crashed {turn}"), device="cpu") as recovered:
                outcomes.add(version := recovered.info().format)
                assert contents(recovered) == {1: before, 2: before[1:]}[version]
            if turn >= len(seen):
                break
        assert outcomes == {1, 2}

    finish(started(attempts))


def first_transaction(db):
    with db.transaction():
        db.add_field("extra", sluicedb.Vector(1, "dot"))
        db.update(["001", "058"], metadata={"n": {"nested": 7}}, vectors={"extra": [[1], [2]]})
        db.rename_field("name", "title")


@needs_fork
@pytest.mark.slow
@pytest.mark.parametrize(
    "write",
    [lambda db: db.delete("020"), first_transaction, sluicedb.Collection.create_index],
    ids=["a logged write", "a new manifest", "a new index"],
)
def test_a_first_format_folder_survives_a_kill_at_each_step_of_its_first_write(tmp_path, write, monkeypatch):
    """The first new manifest also replaces the folder's IVF-PQ index by a partition."""
    for module in partitions, partitioning:
        monkeypatch.setattr(module, "MIN_ROWS", 30)

    def opened(path):
        return sluicedb.open(path, device="cpu")

    def die_at(turn, path):
        faults, db = Faults(), opened(path)
        steps = itertools.count()  # a run of writes to a draft is one step
        faults.arm(
            lambda *_: faults.seen[-2:] != ["write"] * 2 and next(steps) == turn and signal.raise_signal(signal.SIGKILL)
        )
        write(db)

    with opened(shutil.copytree(FORMAT_1, tmp_path / "whole")) as db:
        want = {1: contents(db)}
        write(db)
        want[2] = contents(db)
    survived = set()
    for turn in itertools.count():
        child = started(die_at, turn, path := shutil.copytree(FORMAT_1, tmp_path / str(turn)))
        child.join(PATIENCE)
        assert child.exitcode in (0, -signal.SIGKILL)
        with opened(path) as db:
            db.verify()
            version = db.info().format
            assert contents(db) == want[version]
            if version == 1:
                write(db)
            db.compact()
            assert contents(db) == want[2] and files(path) == listed(db)
            assert db.info().index["rows"] == len(db)
        if not child.exitcode:
            break
        survived.add(version)
    assert survived == {1, 2}


@needs_fork
def test_creation_fails_in_turn_and_can_be_tried_again(tmp_path):
    def attempts():
        faults = Faults()
        for turn in itertools.count():
            faults.arm(lambda number, _, turn=turn: number == turn)
            try:
                connect(tmp_path / str(turn)).close()
            except OSError:
                assert len(faults.seen) > turn
            seen = faults.seen
            faults.arm(lambda *_: False)
            with connect(tmp_path / str(turn)) as db:
                db.add(1, [1])
                db.verify()
            if turn >= len(seen):
                assert seen[seen.index("rename") - 1 :][:3] == ["fsync", "rename", "fsync"]
                break

    finish(started(attempts))


@needs_fork
def test_everything_is_synced_before_a_write_returns(folder, small):
    def write():
        faults, db = Faults(), connect(folder)
        db.add(*rows([0], 0))
        faults.arm(lambda *_: False)
        db.add(*rows([1], 0))
        assert faults.seen[-2:] == ["sqlite write", "sqlite sync"]
        faults.arm(lambda *_: False)
        db.add(*rows(range(2, 50), 0))
        order = [name for name, _ in itertools.groupby(faults.seen)]
        assert order[:6] == ["write", "fsync", "rename", "fsync", "sqlite write", "sqlite sync"]

    finish(started(write))


@pytest.mark.parametrize("batch", [1, 20_000], ids=["the log", "a segment"])
@needs_fork
def test_a_full_disk_loses_nothing_and_leaves_nothing(folder, batch):
    import resource

    def fill():
        db, limits = connect(folder), resource.getrlimit(resource.RLIMIT_FSIZE)
        db.add(*rows(range(100), 0))
        resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, limits[1]))
        with pytest.raises(OSError, match=r"too large|I/O error"):
            for first in range(100, 1000):
                db.add(range(first, first + batch), np.ones((batch, 2)), {"text": ["x" * 50] * batch})
        assert len(db) == first
        assert not [*folder.glob("*.draft"), *folder.glob("*.segment")]
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        db.add(*rows([first], 1))
        db.verify()
        assert len(db) == first + 1

    finish(started(fill))


def write_stamps(db, first, acknowledged):
    """Each write gives all of one writer's rows the same new stamp."""
    for stamp in range(1, 61):
        db.upsert(*rows(range(first, first + (40 if first else 3)), stamp))
        acknowledged[first > 0] = stamp
        if stamp % 20 == 0:
            db.compact()


def read_stamps(db, acknowledged):
    while (least := list(acknowledged)) != [60, 60]:
        found, stored = db.search([0, 0], 100), contents(db, size=7)
        assert len(found) == len(stored) == 43
        assert found.scores == [
            name**2 + row["stamp"] ** 2 for name, row in zip(found.ids, found.metadata, strict=True)
        ]
        for seen in dict(zip(found.ids, found.metadata, strict=True)), {name: row for name, _, row in stored}:
            for ids, floor in zip((range(3), range(3, 43)), least, strict=True):
                (stamp,) = {seen[name]["stamp"] for name in ids}
                assert stamp >= floor


@pytest.mark.parametrize("inherited", [False, True], ids=["their own handles", "a handle from before the fork"])
@needs_fork
def test_two_writing_processes_with_readers(folder, small, inherited):
    db, acknowledged = connect(folder), FORK.RawArray("i", 2)
    db.add(*rows(range(43), 0))

    def handle():
        return db if inherited else connect(folder)

    children = [started(lambda: read_stamps(handle(), acknowledged)) for _ in range(2)]
    children += [started(lambda first: write_stamps(handle(), first, acknowledged), first) for first in (0, 3)]
    db.close()
    try:
        finish(*children[2:])
    finally:
        acknowledged[:] = [60, 60]
    finish(*children[:2])
    assert connect(folder).count({"stamp": 60}) == 43


def test_two_writing_threads_with_readers(db, small):
    db.add(*rows(range(43), 0))
    acknowledged = [0, 0]
    with ThreadPoolExecutor(4) as pool:
        readers = [pool.submit(read_stamps, db, acknowledged) for _ in range(2)]
        try:
            list(pool.map(lambda first: write_stamps(db, first, acknowledged), (0, 3)))
        finally:
            acknowledged[:] = [60, 60]
        for reader in readers:
            reader.result()
    assert db.count({"stamp": 60}) == 43


@needs_fork
def test_processes_that_create_at_once_share_one_collection(folder):
    barrier = FORK.Barrier(4)

    def create(name):
        for turn in range(10):
            barrier.wait(PATIENCE)
            connect(folder / str(turn)).add(name, [name])

    finish(*(started(create, name) for name in range(4)))
    assert [len(connect(folder / str(turn))) for turn in range(10)] == [4] * 10


@needs_fork
def test_a_fork_in_mid_write_leaves_the_child_able_to_write(db):
    writing, forked = threading.Event(), threading.Event()

    def batches():
        yield rows([1], 0)
        writing.set()
        forked.wait(PATIENCE)

    with ThreadPoolExecutor(1) as pool:
        job = pool.submit(db.add_batches, batches())
        writing.wait(PATIENCE)
        assert len(db) == 0
        child = started(lambda: db.add(*rows([2], 0)))
        forked.set()
        assert job.result() == 1
    finish(child)
    assert (db.get([1, 2]).ids, db.count(), db.search([9, 0]).ids) == ([1, 2], 2, [2, 1])


@needs_fork
def test_a_fork_in_mid_read_leaves_the_child_able_to_read(db, monkeypatch):
    db.add(*rows([1], 0))
    db.compact()
    file, reading, forked = db._latest().segments[0].segment.file, threading.Event(), threading.Event()

    def read(*arguments, real=file.read):
        if not reading.is_set():
            reading.set()
            forked.wait(PATIENCE)
        return real(*arguments)

    monkeypatch.setattr(file, "read", read)
    with ThreadPoolExecutor(1) as pool:
        job = pool.submit(db.get, 1)
        assert reading.wait(PATIENCE)
        child = started(db.get, 1)
        forked.set()
        assert job.result().ids == [1]
    finish(child)


@needs_fork
def test_ctrl_c_leaves_the_handle_usable_and_each_write_whole(folder, backup, small, rng):
    def interrupt_writes():
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        db, model, stopped = connect(folder), Model(), set()
        for target in db, model:
            target.upsert(*rows(range(50), 0))
            indexed(target)
        for number in range(70):
            step(finished := Model(model), number)
            try:
                signal.setitimer(signal.ITIMER_REAL, 10 ** rng.uniform(-4, -2))
                step(db, number)
                signal.setitimer(signal.ITIMER_REAL, 0)
                model = finished
            except KeyboardInterrupt:
                stopped.add(number % STEPS)
            model = finished if contents(db) == finished.contents() else model
            assert contents(db) == model.contents(), f"after step {number}"
            assert_searchable(db)
        assert len(stopped) > 3
        db.compact()
        db.verify()
        assert files(folder) == listed(db)

    finish(started(interrupt_writes))
