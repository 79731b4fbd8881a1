"""Copies of a collection, and what making them does to the original."""

import errno
import itertools
import os
import shutil
import signal
import subprocess
import sys
import threading

import numpy as np
import pytest
from helpers import in_forked_child, not_on_windows

import sluicedb
from sluicedb.core.files import filesystem, sections


def filled(path, rng):
    db = sluicedb.open(path, metric="l2", dtype="float16", device="cpu")
    db.add(np.arange(9000), rng.standard_normal((9000, 64)), {"n": np.arange(9000)})
    db.upsert([3, 9000], rng.standard_normal((2, 64)), [{"n": 0.5}, {"tag": "late"}])
    db.delete([7, 8])
    return db


def contents(db):
    return [row for part in db.batches() for row in zip(part.ids, part.vectors.tolist(), part.metadata, strict=True)]


def test_a_backup_holds_one_snapshot(tmp_path, rng):
    db = filled(tmp_path / "db", rng)
    db.backup(tmp_path / "new" / "copy")
    want = contents(db)
    db.delete([0])
    copy = sluicedb.open(tmp_path / "new" / "copy", device="cpu", read_only=True)
    assert contents(copy) == want
    assert (copy.metric, copy.dtype, copy.fields, copy.info().dead_rows) == ("l2", "float16", db.fields, 0)
    with pytest.raises(FileExistsError, match="new or empty"):
        db.backup(copy.path)


@pytest.mark.parametrize("count", [0, 2])
def test_a_backup_of_next_to_nothing(tmp_path, count):
    db = sluicedb.open(tmp_path / "db", metric="dot", device="cpu")
    for name in range(count):
        db.add(name, [name, 1], {f"field{name}": name})
    (tmp_path / "copy").mkdir()
    db.backup(tmp_path / "copy")
    copy = sluicedb.open(tmp_path / "copy", device="cpu")
    assert (contents(copy), copy.metric, len(copy)) == (contents(db), "dot", count)


def test_batches_can_fill_another_collection(tmp_path, rng):
    db, other = filled(tmp_path / "db", rng), sluicedb.open(tmp_path / "other", device="cpu")
    assert other.add_batches(db.batches()) == len(db)
    assert contents(other) == contents(db)


@pytest.mark.parametrize("truncate", [False, pytest.param(True, marks=not_on_windows("a mapped file cannot be cut"))])
def test_damage_stops_a_backup_and_an_iteration_under_way(tmp_path, rng, truncate):
    db = filled(tmp_path / "db", rng)
    batches, (segment,) = db.batches(size=10), db.path.glob("*.segment")
    next(batches)
    with segment.open("r+b") as file:
        file.seek(64 + 15 * 128)
        file.truncate() if truncate else file.write(b"flip")
    for read in (lambda: next(batches), lambda: db.backup(tmp_path / "copy")):
        with pytest.raises(sluicedb.FormatError, match=segment.name):
            read()
    assert list(tmp_path.iterdir()) == [db.path]


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux has locks that outlive other descriptors")
def test_copying_the_folder_does_not_hide_an_open_collection_from_other_processes(tmp_path, rng):
    db = filled(tmp_path / "db", rng)
    shutil.copytree(db.path, tmp_path / "copy")
    peek = "import sqlite3, sys; c = sqlite3.connect(sys.argv[1]); c.execute('SELECT * FROM head'); c.close()"
    subprocess.run([sys.executable, "-c", peek, db.path / "catalogue.sqlite"], check=True)
    db.add(-1, np.ones(64))
    count = "import sluicedb, sys; print(len(sluicedb.open(sys.argv[1], device='cpu')))"
    assert int(subprocess.check_output([sys.executable, "-c", count, db.path])) == len(db) == 9000


@not_on_windows("the file would not be sparse, and would fill the disk")
def test_a_file_larger_than_memory_can_be_mapped(tmp_path):
    with (tmp_path / "sparse").open("w+b") as file:
        file.truncate(2**40)
        assert filesystem.map_file(file.fileno())[2**40 - 1] == 0


def test_rewriting_one_row_does_not_make_a_segment_each_time(tmp_path, rng):
    db, names = filled(tmp_path / "db", rng), set()
    db.compact()
    for views in range(1100):
        db.update_metadata(5, {"n": views})
        names |= set(db.path.glob("*.segment"))
    assert len(names) <= 3 and db.get(5).metadata == [{"n": 1099}]


def test_a_filter_matches_nothing_before_the_first_row(tmp_path):
    db = sluicedb.open(tmp_path / "db", device="cpu")
    assert db.delete(where={"doc": "a"}) == db.count({"doc": "a"}) == 0
    assert db.search([1, 0], where={"tenant": {"$gt": 1}, "tags": {"$contains": "a"}}, group_by="doc").ids == []
    db.add("a", [1, 0], {"doc": "a"})
    with pytest.raises(ValueError, match="'doc'"):
        db.count({"dco": "a"})


def test_a_sync_that_fails_in_the_background_fails_the_write(tmp_path, rng, monkeypatch):
    db, fsync, caller = filled(tmp_path / "db", rng), os.fsync, threading.get_ident()

    def failing(descriptor):
        if threading.get_ident() != caller:
            raise OSError(errno.EIO, "injected")
        fsync(descriptor)

    monkeypatch.setattr(sections, "SYNC_BYTES", 1)
    monkeypatch.setattr(os, "fsync", failing)
    with pytest.raises(OSError, match="injected"):
        db.add(-1 - np.arange(9000), rng.standard_normal((9000, 64)))
    assert len(db) == 8999 and not list(db.path.glob("*.draft"))


def modes(folder):
    return folder.stat().st_mode & 0o777, {path.stat().st_mode & 0o777 for path in folder.iterdir()}


@pytest.fixture
def umask():
    old = os.umask(0o022)
    yield
    os.umask(old)


@pytest.mark.parametrize("exists", [False, True])
@pytest.mark.parametrize(
    ("private", "mode", "want"),
    [
        ("above/db", 0o755, (0o755, {0o644})),
        ("above/db", 0o700, (0o700, {0o644})),
        ("above/db", 0o750, (0o750, {0o644})),
        ("above", 0o700, (0o700, {0o644})),
        ("above/db/catalogue.sqlite", 0o600, (0o755, {0o600})),
        ("above/db/*.segment", 0o640, (0o755, {0o640})),
    ],
)
@not_on_windows("it has no permission bits")
def test_a_backup_is_no_more_open_than_its_source(tmp_path, rng, umask, exists, private, mode, want):
    db = filled(tmp_path / "above" / "db", rng)
    next(tmp_path.glob(private)).chmod(mode)
    if exists:
        (tmp_path / "copy").mkdir()
    db.backup(tmp_path / "copy")
    assert modes(tmp_path / "copy") == want


@not_on_windows("it has no permission bits")
def test_new_segments_are_as_private_as_the_old(tmp_path, rng, umask):
    db = filled(tmp_path / "db", rng)
    for path in db.path.iterdir():
        path.chmod(0o600)
    db.compact()
    assert modes(db.path)[1] == {0o600}


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
@pytest.mark.parametrize("exists", [False, True])
def test_the_next_backup_cleans_up_after_one_killed_at_any_rename(tmp_path, rng, exists):
    db, target, replace = filled(tmp_path / "db", rng), tmp_path / "copy", os.replace

    def killed(step):
        renames = itertools.count()

        def dying(*names, **folders):
            if next(renames) == step:
                os.kill(os.getpid(), signal.SIGKILL)
            replace(*names, **folders)

        os.replace = dying
        db.backup(target)

    for step in itertools.count():
        if exists:
            target.mkdir()
        if in_forked_child(lambda step=step: killed(step))[1] == 0:
            break
        assert list(tmp_path.rglob(".sluicedb-*")) and not (target / "catalogue.sqlite").exists()
        db.backup(target)
        assert not list(tmp_path.rglob(".sluicedb-*")) and len(list(target.glob("*.segment"))) == 1
        with sluicedb.open(target, device="cpu") as copy:
            copy.verify()
            assert len(copy) == len(db)
        shutil.rmtree(target)
    assert step >= 3


def test_a_backup_to_a_mount_point_stays_on_that_disk(tmp_path, rng):
    """A mount point cannot be replaced, and the disk above it may be full."""
    db, target = filled(tmp_path / "db", rng), tmp_path / "mnt" / "disk"
    (target / "lost+found").mkdir(parents=True)
    os.utime(target.parent, ns=(0, 0))
    before = target.stat()
    db.backup(target)
    assert os.path.samestat(target.stat(), before) and target.parent.stat().st_mtime_ns == 0
    assert contents(sluicedb.open(target, device="cpu")) == contents(db)
