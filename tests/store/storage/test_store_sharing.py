"""What a collection takes from the system and from other processes: locks, descriptors and syncs."""

import errno
import os
import stat
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from durability_fixtures import connect, rows
from helpers import PATIENCE, in_forked_child
from store_faults import is_locked, stopped_writer

import sluicedb
from sluicedb.core.files import filesystem
from sluicedb.store.storage import writer_lock

pytestmark = pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")


def test_a_timeout_ends_the_wait_for_another_writer(db, caplog, monkeypatch):
    monkeypatch.setattr(writer_lock, "NOTICE_SECONDS", 0)
    db.add(*rows([1], 0))
    with stopped_writer(db.path), connect(db.path, timeout=0.05) as other:
        for write in other.compact, other.drop_index, lambda: other.delete(1), lambda: other.add(*rows([2], 0)):
            caplog.clear()
            with pytest.raises(TimeoutError, match=r"writer\.lock.*Nothing was written"):
                write()
            assert len(caplog.messages) == 1 and str(db.path / "writer.lock") in caplog.text
        assert len(other) == 1


@pytest.mark.parametrize("command", ["compact db", "index db --drop", "import db rows.npy"])
def test_commands_say_what_they_wait_for_and_take_a_timeout(db, run, monkeypatch, command):
    monkeypatch.setattr(writer_lock, "NOTICE_SECONDS", 0)
    np.save("rows.npy", np.eye(2))
    with stopped_writer(db.path):
        done = run(*command.split(), "--timeout", "0.05")
    assert done.status == 1 and "Waiting for another writer" in done.err and "gave up after 0.05 s" in done.err


@pytest.mark.parametrize(("timeout", "error"), [(-1, ValueError), (np.nan, ValueError), ("1", TypeError)])
def test_a_bad_timeout_makes_no_collection(folder, timeout, error):
    with pytest.raises(error, match="timeout"):
        connect(folder, timeout=timeout)
    assert not folder.exists()


def test_closing_ends_a_wait(db, monkeypatch):
    waiting = threading.Event()
    monkeypatch.setattr(writer_lock, "NOTICE_SECONDS", 0)
    monkeypatch.setattr(writer_lock.logger, "warning", lambda *_: waiting.set())
    with ThreadPoolExecutor(1) as pool, stopped_writer(db.path):
        write = pool.submit(db.add, *rows([1], 0))
        assert waiting.wait(PATIENCE)
        db.close()
        with pytest.raises(ValueError, match="has been closed"):
            write.result(PATIENCE)


def test_closing_checkpoints_only_under_the_writers_lock(folder):
    log = folder / "catalogue.sqlite-wal"
    (db := connect(folder)).add(*rows([1], 0))
    before = log.read_bytes(), (folder / "catalogue.sqlite").read_bytes()
    with stopped_writer(folder):
        db.close()
    assert before[0] and (log.read_bytes(), (folder / "catalogue.sqlite").read_bytes()) == before
    with connect(folder) as db:
        db.add(*rows([2], 0))
    assert log.stat().st_size == 0 and not is_locked(folder) and len(connect(folder)) == 2


def test_300_collections_stay_open_under_1024_descriptors(tmp_path):
    resource = pytest.importorskip("resource")

    def work():
        resource.setrlimit(resource.RLIMIT_NOFILE, (1024, 1024))
        os.fsync = lambda _: None
        held = [connect(tmp_path / str(number)) for number in range(300)]
        for number, db in enumerate(held):
            db.add(*rows([number], 0))
            db.compact()
        return [db.get(number).ids[0] for number, db in enumerate(held)]

    assert in_forked_child(work) == (list(range(300)), 0)


def test_running_out_of_descriptors_names_the_remedy(tmp_path):
    resource = pytest.importorskip("resource")

    def work():
        resource.setrlimit(resource.RLIMIT_NOFILE, (len(os.listdir("/dev/fd")) + 40,) * 2)  # noqa: PTH208
        held = []
        with pytest.raises(OSError, match="ulimit -n") as caught:
            held.extend(connect(tmp_path / str(number)) for number in range(100))
        return caught.value.errno

    assert in_forked_child(work) == (errno.EMFILE, 0)


def test_every_sync_flushes_the_drive_where_fsync_does_not(tmp_path, small, monkeypatch):
    fcntl = pytest.importorskip("fcntl")
    full, real, flushed = 51, fcntl.fcntl, []  # the number that macOS gives F_FULLFSYNC

    def control(file, command, *rest):
        return flushed.append(stat.S_ISDIR(os.fstat(file).st_mode)) if command == full else real(file, command, *rest)

    monkeypatch.setattr(fcntl, "F_FULLFSYNC", full, raising=False)
    monkeypatch.setattr(fcntl, "fcntl", control)
    monkeypatch.delattr(os, "fsync")
    for write in (
        lambda: connect(tmp_path / "db"),
        lambda: connect(tmp_path / "db").add(*rows(range(60), 0)),
        lambda: connect(tmp_path / "db").backup(tmp_path / "copy"),
        lambda: sluicedb.Index.build(np.eye(2), device="cpu").save(tmp_path / "index"),
    ):
        flushed.clear()
        write()
        assert set(flushed) == {True, False}  # folders and files


@pytest.mark.parametrize("code", [errno.ENOTSUP, errno.EIO])
def test_only_a_file_system_without_the_full_flush_gets_fsync(monkeypatch, code):
    fcntl = pytest.importorskip("fcntl")

    def control(*_):
        raise OSError(code, "injected")

    monkeypatch.setattr(fcntl, "F_FULLFSYNC", 51, raising=False)
    monkeypatch.setattr(fcntl, "fcntl", control)
    monkeypatch.setattr(os, "fsync", (synced := []).append)
    if code == errno.EIO:
        with pytest.raises(OSError, match="injected"):
            filesystem.sync(7)
    else:
        filesystem.sync(7)
    assert synced == ([] if code == errno.EIO else [7])
