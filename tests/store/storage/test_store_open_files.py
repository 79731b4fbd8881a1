"""What Windows makes hard must work on every system: files that are in use, and long or unusual paths."""

import ctypes
import gc
import os
import shutil
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from durability_fixtures import connect, files, listed, rows
from helpers import PATIENCE, WINDOWS
from store_faults import stopped_writer
from store_model import all_bytes, contents

import sluicedb
from sluicedb.core.files import filesystem, temporary
from sluicedb.core.files.filesystem import Directory
from sluicedb.store.storage import writer_lock

only_windows = pytest.mark.skipif(not WINDOWS, reason="only Windows refuses to remove or replace an open file")


@pytest.fixture
def no_collector():
    """Files must be let go of at once, and not when the garbage collector next runs."""
    gc.disable()
    yield
    gc.enable()


@pytest.fixture
def impatient(monkeypatch):
    monkeypatch.setattr(filesystem.system, "BUSY_SECONDS", 0.02)


def test_a_merged_segment_goes_once_its_last_reader_lets_go(db, folder, small, caplog, no_collector):
    db.add(*rows(range(100), 0))
    with connect(folder) as reader:
        batches = reader.batches(size=10)
        seen = next(batches).ids
        db.delete(range(50))
        db.compact()
        assert files(folder) == listed(db) and not caplog.messages
        assert seen + [name for batch in batches for name in batch.ids] == list(range(100))
        assert len(reader) == 50
        assert not list(folder.glob(".*"))


def test_a_closed_collection_holds_no_file(tmp_path, folder, small, no_collector):
    with connect(folder) as db:
        db.add(*rows(range(100), 0))
        found = db.get(5), db.search([0, 0], 1)
        db.backup(tmp_path / "copy")
    for path in folder, tmp_path / "copy":
        shutil.rmtree(path.rename(tmp_path / "moved"))
    assert [each.ids for each in found] == [[5], [0]]


def test_the_last_commit_can_be_read_from_a_locked_lock_file(db, folder):
    db.add(*rows([1], 0))
    with stopped_writer(folder):
        assert db._handle.folder.noted_commit() == db._latest().head.last > 1


def test_a_writer_that_has_waited_long_is_seen_by_newcomers(db, folder):
    with ThreadPoolExecutor(1) as pool, Directory(folder) as directory:
        with stopped_writer(folder):
            assert not writer_lock._has_queue(directory)
            write = pool.submit(db.add, *rows([1], 0))
            while not writer_lock._has_queue(directory):
                assert not write.done()
        write.result(PATIENCE)
        assert not writer_lock._has_queue(directory)


def test_only_abandoned_temporary_files_and_folders_are_removed(tmp_path):
    with Directory(tmp_path) as directory:
        name, file = temporary.new_file(directory, None)
        with file, temporary.new_folder(directory) as draft:
            draft.create("inside", None).close()
            temporary.remove_abandoned(directory)
            assert set(directory.names()) == {name, draft.path.name} and draft.names() == ["inside"]
        temporary.remove_abandoned(directory)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("name", ["50% #1 & café 名前", "/".join(["long" * 20] * 4)], ids=["unusual", "long"])
def test_any_path_holds_a_collection_a_backup_and_an_index(tmp_path, small, monkeypatch, name):
    if WINDOWS and hasattr(ctypes.windll.ntdll, "wine_get_version"):  # Wine 8 fails to resolve a long path
        monkeypatch.setattr(os.path, "realpath", lambda path, strict=False: os.fspath(path))
    with connect(tmp_path / name / "db") as db:
        db.add(*rows(range(100), 10))  # as bytes, these ids include the ends of lines and of text files
        db.backup(tmp_path / name / "copy")
        with connect(tmp_path / name / "copy") as copy:
            copy.verify()
            assert contents(copy) == contents(db)
    sluicedb.Index.build(np.eye(2), device="cpu").save(tmp_path / name / "index")
    assert len(sluicedb.Index.load(tmp_path / name / "index", device="cpu")) == 2


def test_compact_deletes_a_segment_that_is_marked_read_only(db, folder, small):
    db.add(*rows(range(100), 0)[:2], [{"note": "SECRET"}] * 100)
    next(folder.glob("*.segment")).chmod(0o444)
    db.upsert(*rows(range(100), 1))
    db.compact()
    assert b"SECRET" not in all_bytes(folder)


@only_windows
def test_a_segment_that_another_program_has_open_is_removed_later(db, folder, small, caplog, impatient):
    db.add(*rows(range(100), 0)[:2], [{"note": "SECRET"}] * 100)
    (old,) = folder.glob("*.segment")
    with old.open("rb"):
        db.upsert(*rows(range(100), 1))
        assert db.count({"stamp": 1}) == 100 and not caplog.messages
        with pytest.raises(sluicedb.LockTimeoutError, match=f"{old.name} open.*deleted rows"):
            db.compact()
    db.compact()
    assert files(folder) == listed(db) and b"SECRET" not in all_bytes(folder)


@only_windows
def test_a_removal_that_a_kill_cut_short_is_finished(db, folder):
    (left := folder / ".sluicedb-0123456789abcdef.removed").touch()
    db.add(*rows([1], 0))
    assert not left.exists()


@only_windows
def test_an_open_collection_cannot_be_replaced(db, folder):
    db.add(*rows([1], 0))
    db._handle._connections.disconnect()
    with pytest.raises(PermissionError):
        (folder / "catalogue.sqlite").rename(folder / "aside")
    assert len(db) == 1


@only_windows
def test_a_save_waits_for_a_reader_and_never_harms_the_old_file(tmp_path, monkeypatch):
    path = tmp_path / "index"
    old, new = (sluicedb.Index.build(np.eye(count), device="cpu") for count in (2, 3))
    old.save(path)
    with path.open("rb") as reader:
        with monkeypatch.context() as patch, pytest.raises(PermissionError):
            patch.setattr(filesystem.system, "BUSY_SECONDS", 0.02)
            new.save(path)
        assert list(tmp_path.iterdir()) == [path] and len(sluicedb.Index.load(path, device="cpu")) == 2
        monkeypatch.setattr(filesystem.system.time, "sleep", lambda _: reader.close())
        new.save(path)
    assert len(sluicedb.Index.load(path, device="cpu")) == 3
