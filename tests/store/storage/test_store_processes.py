"""Writers and readers in processes that are started afresh, as they must be on Windows."""

import itertools
import multiprocessing
import time
from contextlib import contextmanager

import pytest
from durability_fixtures import connect, files, listed, rows
from helpers import PATIENCE
from store_faults import is_locked
from store_model import Model, contents, shrink

from sluicedb import LockTimeoutError

pytestmark = pytest.mark.slow

SPAWN = multiprocessing.get_context("spawn")


def with_small_limits(work, *arguments):
    shrink(pytest.MonkeyPatch())
    work(*arguments)


@contextmanager
def running(work, *arguments):
    """Run `work(pipe, *arguments)` in a new process, which is killed afterwards. Gives the pipe's other end."""
    ours, theirs = SPAWN.Pipe()
    child = SPAWN.Process(target=with_small_limits, args=(work, theirs, *arguments), daemon=True)
    child.start()
    theirs.close()
    try:
        yield ours
    finally:
        child.kill()
        child.join()


def receive(pipe):
    assert pipe.poll(PATIENCE), "the child hung"
    return pipe.recv()


def step(target, number):
    """In turn a logged write, a new segment, a delete and a merge, for a collection or for its model."""
    ids = range(number % 50, number % 50 + [2, 60, 20, 0][number % 4])
    if number % 4 < 2:
        target.upsert(*rows(ids, number))
    elif ids:
        target.delete(list(ids))
    elif not isinstance(target, Model):
        target.compact()


def write_steps(pipe, folder, first, begun):
    db = connect(folder)
    for begun.value in itertools.count(first):
        step(db, begun.value)
        if begun.value == first + 4:
            pipe.send("under way")


def test_kills_lose_no_acknowledged_write_and_leave_no_lock(folder, small, rng):
    model, first, begun = Model(), 0, SPAWN.RawValue("i")
    connect(folder).close()
    for kill in range(12):
        with running(write_steps, folder, first, begun) as pipe:
            receive(pipe)
            time.sleep(rng.uniform(0, 0.2))
        for number in range(first, begun.value):
            step(model, number)
        step(finished := Model(model), begun.value)
        with connect(folder, timeout=PATIENCE) as db:
            db.verify()
            assert contents(db) in (model.contents(), finished.contents()), f"after kill {kill}"
            step(db, begun.value)
            db.compact()
            assert contents(db) == finished.contents() and files(folder) == listed(db)
        model, first = finished, begun.value + 1


def write_stamps(pipe, folder, first):
    """Each write gives 40 rows the same new stamp."""
    db = connect(folder)
    pipe.send("ready")
    pipe.recv()
    for stamp in range(1, 31):
        db.upsert(*rows(range(first, first + 40), stamp))
        db.add(*rows([1000 + first + stamp], stamp))
        if stamp % 5 == 0:
            db.compact()
    pipe.send("done")


def test_two_processes_write_and_merge_under_a_reader(db, folder):
    db.add(*rows(range(80), 0))
    with running(write_stamps, folder, 0) as one, running(write_stamps, folder, 40) as other:
        assert receive(one) == receive(other) == "ready"
        one.send("go"), other.send("go")
        while not (one.poll() and other.poll()):
            with connect(folder, read_only=True) as fresh:
                for reader in db, fresh:
                    stamps = [row["stamp"] for row in reader.get(list(range(80))).metadata]
                    assert len(set(stamps[:40])) == len(set(stamps[40:])) == 1
        assert receive(one) == receive(other) == "done"
    db.compact()
    assert (len(db), db.count({"stamp": 30})) == (140, 82)
    assert files(folder) == listed(db) and not list(folder.glob(".*"))


def stop_in_mid_write(pipe, folder):
    def batches():
        yield rows(range(100, 200), 1)
        pipe.send("locked")
        pipe.recv()

    connect(folder).add_batches(batches())


def test_a_writer_excludes_other_writers_but_no_reader_until_it_is_killed(db, folder):
    db.add(*rows([1], 0))
    with running(stop_in_mid_write, folder) as pipe:
        assert receive(pipe) == "locked" and is_locked(folder)
        with connect(folder, timeout=0.1) as other:
            assert len(other) == 1
            with pytest.raises(LockTimeoutError):
                other.delete(1)
    db.add(*rows([2], 0))
    assert len(db) == 2 and not is_locked(folder)
