"""Histories in which folders are swapped, removed or remade, and signal handlers run, in the middle of every write."""

import itertools
import os
import shutil
import sys
from contextlib import contextmanager, suppress

import numpy as np
import pytest
from durability_fixtures import connect, files, full_rows, indexed, listed, rows
from helpers import in_forked_child, needs_fork
from store_faults import is_locked
from store_model import Model, contents

import sluicedb
from sluicedb import FormatError

pytestmark = [pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning"), pytest.mark.usefixtures("warm_kernels")]

ROUNDS = 3
WATCHED = {
    "contextlib", "sluicedb.core.files.temporary", "sluicedb.core.files.filesystem", "sluicedb.core.files.posix",
    *(f"sluicedb.store.storage.{name}" for name in (
        "backup", "catalogue", "connection_lock", "connections", "folder", "handle", "reader", "sqlite_locks", "writer",
        "writer_lock",
    )),
}  # fmt: skip
KINDS = ["add", "upsert", "stream", "update", "delete", "compact", "index", "drop index", "backup", "read"]


@contextmanager
def interrupted(handlers):
    """Run each handler at its moment. The moments are where Python runs signal handlers: at calls and returns."""
    moments = [0]

    def profile(frame, event, _):
        if event in ("call", "c_return") and frame.f_globals.get("__name__") in WATCHED:
            moments[0] += 1
            if moments[0] in handlers:
                handlers[moments[0]]()

    sys.setprofile(profile)
    try:
        yield moments
    finally:
        sys.setprofile(None)


class History:
    """A collection and its model, which go through one interrupted call after another."""

    def __init__(self, root, rng):
        self.root, self.rng, self.path, self.backup = root, rng, root / "live", root / "backup"
        self.db, self.model, self.number, self.lengths = connect(self.path), Model(), 0, {}
        for target in self.db, self.model:
            target.upsert(*rows(range(60), 0))
            indexed(target)
        for kind in KINDS:
            assert self.call(kind, lambda _: {}) is None

    def plan(self, kind):
        """The call, and the model after it."""
        self.number += 1
        db, after, count = self.db, Model(self.model), self.rng.choice([1, 30])
        held = self.rng.choice(list(after), min(count, len(after) - 20), replace=False).tolist()
        new = range(100 * self.number, 100 * self.number + count)
        if kind == "update":
            after.update_metadata(held, metadata := [{"stamp": self.number}] * len(held))
            return lambda: db.update_metadata(held, metadata), after
        if kind == "delete":
            after.delete(held)
            return lambda: db.delete(held), after
        batches = {"add": [new], "upsert": [held or new], "stream": [new, held or new]}.get(kind, [])
        batches = [full_rows(ids, self.number) for ids in batches]
        for batch in batches:
            after.upsert(*batch)

        def read():
            db.verify()
            assert contents(db) == after.contents() and db.info().rows == len(after)

        return {
            "add": lambda: db.add(*batches[0]),
            "upsert": lambda: db.upsert(*batches[0]),
            "stream": lambda: db.add_batches(iter(batches), upsert=True),
            "compact": db.compact,
            "index": lambda: indexed(db),
            "drop index": db.drop_index,
            "backup": lambda: db.backup(self.backup),
            "read": read,
        }[kind], after

    def call(self, kind, handlers_at):
        """Returns what the call raised. `possible` is then what its collection may hold."""
        (call, after), error, process = self.plan(kind), None, os.getpid()
        if self.rng.random() < 0.3:  # as a fork does, so that the call has to connect again
            self.db._handle._connections.disconnect()
        if kind == "backup" and self.rng.random() < 0.5:
            self.backup.mkdir()
        handlers = handlers_at(1 + int(self.rng.integers(self.lengths.get(kind, 1))))
        with interrupted(handlers) as moments:
            try:
                call()
            except (OSError, ValueError, RuntimeError, SystemExit) as raised:
                error = raised
            finally:
                if os.getpid() != process:
                    os._exit(0)
        for moment in sorted(handlers):
            if moment > moments[0]:
                with suppress(SystemExit):
                    handlers[moment]()
                if os.getpid() != process:
                    os._exit(0)
        if error is None:
            self.lengths[kind] = moments[0]
        if kind == "backup" and (error is None or (self.backup / "catalogue.sqlite").exists()):
            assert_holds(self.backup, [after])
        shutil.rmtree(self.backup, ignore_errors=True)
        self.possible, self.model = ([after], after) if error is None else ([self.model, after], self.model)
        return error

    def reopen(self, possible):
        self.db.close()
        self.db, self.model = connect(self.path), assert_holds(self.path, possible)

    def newcomer(self, how):
        """A folder to put in the collection's place, and its model."""
        path = self.root / "newcomer"
        if how == "copy":
            return shutil.copytree(self.path, path), Model(self.model)
        if how == "backup":
            self.db.backup(path)
            return path, Model(self.model)
        with connect(path) as other:
            for target in other, (model := Model()):
                target.upsert(*rows(range(20, 90), -self.number))
                target.upsert(*rows([3], -self.number))
        return path, model

    def kinds(self):
        return [kind for _ in range(ROUNDS) for kind in self.rng.permutation(KINDS).tolist()]


def assert_holds(path, possible):
    with sluicedb.open(path, device="cpu", read_only=True) as db:
        db.verify()
        found = contents(db)
    matching = [model for model in possible if model.contents() == found]
    assert matching
    return Model(matching[-1])


def assert_refuses_everything(history):
    for kind in KINDS:
        with pytest.raises(FormatError, match="replaced"):
            history.plan(kind)[0]()


def swap(first, second):
    first.rename(aside := first.with_name("aside"))
    second.rename(first)
    aside.rename(second)


def swapped(history, kind):
    other, model = history.newcomer(history.rng.choice(["backup", "copy", "other"]))
    names = files(other)
    error = history.call(kind, lambda moment: {moment: lambda: swap(history.path, other)})
    assert error is None or "replaced" in str(error)
    possible = history.possible
    assert_refuses_everything(history)
    history.reopen([model])
    assert files(history.path) == names
    assert_holds(other, possible)
    shutil.rmtree(other)
    return error


def swapped_and_back(history, kind):
    other, model = history.newcomer(history.rng.choice(["backup", "copy", "other"]))
    names, gap = files(other), int(history.rng.choice([1, 3, 10, 50]))
    error = history.call(kind, lambda at: dict.fromkeys([at, at + gap], lambda: swap(history.path, other)))
    history.model = assert_holds(history.path, history.possible)
    assert contents(history.db) == history.model.contents()
    assert_holds(other, [model])
    assert files(other) == names
    shutil.rmtree(other)
    return error


def remade(history, kind):
    """The folder is removed or only emptied. The new files are likely to get the old ones' inode numbers."""
    (other, model), whole = history.newcomer(history.rng.choice(["backup", "other"])), history.rng.random() < 0.5

    def remake():
        if whole:
            shutil.rmtree(history.path)
        for path in [] if whole else list(history.path.iterdir()):
            path.unlink()
        shutil.copytree(other, history.path, dirs_exist_ok=True)

    error = history.call(kind, lambda moment: {moment: remake})
    assert error is None or "replaced" in str(error)
    assert_refuses_everything(history)
    history.reopen([model])
    assert files(history.path) == files(other)
    shutil.rmtree(other)
    return error


def forked(history, kind):
    """The child writes through the handle that it inherits, or else unwinds its copy of the parent's call."""
    children, (receive, send), unwinds = [], os.pipe(), history.rng.random() < 0.5

    def fork():
        if child := os.fork():
            children.append(child)
            if unwinds:
                os.waitid(os.P_PID, child, os.WEXITED | os.WNOWAIT)
        elif unwinds:
            sys.exit()
        else:
            try:
                os.read(receive, 1)
                history.db.upsert(*rows([-1], history.number))
                os._exit(0)
            finally:
                os._exit(1)

    try:
        assert history.call(kind, lambda moment: {moment: fork}) is None
        assert not is_locked(history.path)
    finally:
        os.write(send, b".")
        os.close(send), os.close(receive)
    assert os.waitpid(children[0], 0)[1] == 0
    if not unwinds:
        history.model.upsert(*rows([-1], history.number))
    assert contents(history.db) == history.model.contents()
    assert_holds(history.path, [history.model])
    return True


def closed(history, kind):
    exits = history.rng.random() < 0.5

    def close():
        history.db.close()
        if exits:
            sys.exit()

    error = history.call(kind, lambda moment: {moment: close})
    assert error is None or isinstance(error, SystemExit) or "has been closed" in str(error)
    assert not is_locked(history.path)  # though the error's traceback keeps every frame alive
    with pytest.raises(ValueError, match="has been closed"):
        len(history.db)
    history.reopen(history.possible)
    return error


def reentered(history, kind):
    """The handler reads, and makes a write that changes nothing, through this handle and another."""
    before, seen, refused, second = history.model.contents(), [], [], connect(history.path)

    def use():
        for db in history.db, second:
            for call in (lambda db=db: seen.append(contents(db))), (lambda db=db: db.delete(-5)):
                try:
                    call()
                except RuntimeError as error:
                    refused.append(str(error))

    assert history.call(kind, lambda moment: {moment: use}) is None
    assert all(each in (before, history.model.contents()) for each in seen)
    assert all("signal handler" in message for message in refused)
    assert contents(second) == contents(history.db) == history.model.contents()
    second.close()
    return refused


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")  # an exit that lands in a finaliser
@pytest.mark.parametrize("upset", [swapped, swapped_and_back, remade, forked, closed, reentered])
def test_every_call_survives(tmp_path, small, rng, upset):
    def run():
        history = History(tmp_path, np.random.default_rng(rng.integers(2**32)))
        noticed = [bool(upset(history, kind)) for kind in history.kinds()]
        history.db.compact()
        assert files(history.path) == listed(history.db)
        history.db.backup(history.backup)
        assert sorted(tmp_path.iterdir()) == [history.backup, history.path]
        return sum(noticed)

    noticed, status = in_forked_child(run)  # so that a deadlock fails the test
    assert status == 0 and noticed


@needs_fork
def test_a_fork_at_each_moment_leaves_the_parent_undisturbed(db):
    """The fork closes the connections under the call that it interrupts."""

    def fork():
        if not (child := os.fork()):
            os._exit(0)
        os.waitpid(child, 0)

    for moment in itertools.count(1):
        db.upsert(*rows([1], moment))
        with interrupted({moment: fork}) as moments:
            found = db.get(1).metadata
        assert found == [{"stamp": moment}]
        if moments[0] < moment:
            break
