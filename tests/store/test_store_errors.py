"""A caller can tell a bad request, a damaged file and a failing system apart by the class of the error."""

import errno
import os

import numpy as np
import pytest
from store_faults import stopped_writer

import sluicedb
from sluicedb import FormatError, RequestError, StorageError

FAMILIES = RequestError, FormatError, StorageError


@pytest.fixture
def db(tmp_path):
    with sluicedb.open(tmp_path / "db", device="cpu", timeout=0) as db:
        db.add([1, 2], np.eye(2), [{"name": "a"}, {"name": "b"}])
        db.compact()
        yield db


def raised(call, kind, built_in):
    """The error, which has the expected class and built-in type, and is in exactly one family."""
    with pytest.raises(kind) as caught:
        call()
    assert isinstance(caught.value, built_in) and sum(isinstance(caught.value, each) for each in FAMILIES) == 1
    return caught.value


BAD_REQUESTS = {
    "stored id": (lambda db: db.add(1, [1, 0]), sluicedb.DuplicateIdError, ValueError),
    "repeated id": (lambda db: db.add([3, 3], np.eye(2)), sluicedb.DuplicateIdError, ValueError),
    "id in two batches": (lambda db: db.add_batches([(3, [1, 0])] * 2), sluicedb.DuplicateIdError, ValueError),
    "repeated update": (lambda db: db.update_metadata([1, 1], [{}, {}]), sluicedb.DuplicateIdError, ValueError),
    "missing id": (lambda db: db.get(3), sluicedb.NotFoundError, KeyError),
    "missing update": (lambda db: db.update_metadata(3, {"name": "c"}), sluicedb.NotFoundError, KeyError),
    "wrong width": (lambda db: db.search([1, 0, 0]), sluicedb.InputError, ValueError),
    "unknown field": (lambda db: db.count({"nome": "a"}), sluicedb.InputError, ValueError),
    "wrong kind": (lambda db: db.count({"name": 1}), sluicedb.InputTypeError, TypeError),
    "far date": (lambda db: db.add(3, [1, 0], {"on": np.datetime64("20000-01-01")}), sluicedb.InputError, ValueError),
    "broken text": (lambda db: db.count({"name": "\ud800"}), sluicedb.InputError, ValueError),
    "no batches": (lambda db: db.add_batches(None), sluicedb.InputTypeError, TypeError),
    "short batch": (lambda db: db.add_batches([(3, [1, 0]), (4,)]), sluicedb.InputTypeError, TypeError),
    "no tuple": (lambda db: db.add_batches([3]), sluicedb.InputTypeError, TypeError),
    "other setting": (lambda db: sluicedb.open(db.path, dim=3), sluicedb.InputError, ValueError),
    "endless timeout": (lambda db: sluicedb.open(db.path, timeout=10**400), sluicedb.InputError, ValueError),
    "negative timeout": (lambda db: sluicedb.open(db.path, timeout=-(10**5000)), sluicedb.InputError, ValueError),
    "read only": (lambda db: sluicedb.open(db.path, read_only=True).delete(1), sluicedb.ReadOnlyError, PermissionError),
}


@pytest.mark.parametrize("case", BAD_REQUESTS)
def test_a_bad_request_is_a_request_error_and_changes_nothing(db, case):
    call, kind, built_in = BAD_REQUESTS[case]
    assert isinstance(raised(lambda: call(db), kind, built_in), RequestError)
    assert db.get([1, 2]).metadata == [{"name": "a"}, {"name": "b"}] and len(db) == 2


def test_a_closed_collection_raises_closed_error(db):
    db.close()
    for call in lambda: db.get(1), lambda: db.add(3, [1, 0]), db.verify:
        raised(call, sluicedb.ClosedError, ValueError)


@pytest.mark.parametrize("pattern", ["*.segment", "catalogue.sqlite"])
def test_a_damaged_file_is_a_format_error(db, pattern):
    db.close()
    (path,) = db.path.glob(pattern)
    path.write_bytes(b"x" * path.stat().st_size)
    raised(lambda: sluicedb.open(db.path, device="cpu").get(1), FormatError, ValueError)


def test_an_unusable_path_is_a_storage_error(db, tmp_path):
    (file := tmp_path / "file").touch()
    raised(lambda: sluicedb.open(tmp_path / "none", read_only=True), sluicedb.PathNotFoundError, FileNotFoundError)
    raised(lambda: sluicedb.open(tmp_path), sluicedb.PathExistsError, FileExistsError)
    raised(lambda: sluicedb.open(file), StorageError, NotADirectoryError)
    raised(lambda: sluicedb.open(file / "below"), StorageError, NotADirectoryError)
    raised(lambda: db.backup(file), sluicedb.PathExistsError, FileExistsError)


def test_a_held_lock_is_a_lock_timeout_error(db):
    with stopped_writer(db.path):
        raised(lambda: db.delete(1), sluicedb.LockTimeoutError, TimeoutError)


@pytest.mark.parametrize(("code", "built_in"), [(errno.ENOSPC, OSError), (errno.EACCES, PermissionError)])
def test_the_systems_error_keeps_its_type_and_number(db, monkeypatch, code, built_in):
    def fail(*_, **__):
        raise OSError(code, os.strerror(code), "some.draft")

    db.delete(1)
    with monkeypatch.context() as patch:
        patch.setattr(os, "replace", fail)
        error = raised(db.compact, StorageError, built_in)
    assert (error.errno, error.filename) == (code, "some.draft") and str(error).startswith(f"[Errno {code}]")


def test_an_error_from_the_callers_batches_comes_back_as_it_was(db):
    own = FileNotFoundError(errno.ENOENT, "no such input", "rows.csv")

    def batches():
        yield 3, [1, 0]
        raise own

    with pytest.raises(FileNotFoundError) as caught:
        db.add_batches(batches())
    assert caught.value is own and len(db) == 2
