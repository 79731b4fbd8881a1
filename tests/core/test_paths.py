"""Every call that takes a path expands `~`, and refuses what is not a path."""

import re
from pathlib import Path

import numpy as np
import pytest

import sluicedb
from sluicedb import IVFPQ, Index, SparseIndex, TextIndex
from sluicedb.core.files.paths import local_path

NOT_PATHS = [
    "s3://bucket/x", Path("s3://bucket/x"), "HTTPS://host/x", "sqlite:///x.db", "simplecache::gs://b/x", "memory://",
    "me@host:/x", ":memory:", ":memory:named", "file:x?mode=memory", "$HOME/x", "${DATA}/x", "~nobody-at-all/x",
]  # fmt: skip
INDEXES = {
    Index: lambda: Index.build(np.eye(2), device="cpu"),
    IVFPQ: lambda: IVFPQ.build(np.random.default_rng(0).random((64, 4)), lists=2, bits=4, device="cpu"),
    SparseIndex: lambda: SparseIndex.build([{1: 1.0}], device="cpu"),
    TextIndex: lambda: TextIndex.build(["kite"], device="cpu"),
}


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    for name in "home", "work":
        (tmp_path / name).mkdir()
    for variable in "HOME", "USERPROFILE":
        monkeypatch.setenv(variable, str(tmp_path / "home"))
    monkeypatch.chdir(tmp_path / "work")
    yield tmp_path / "home"
    assert not list((tmp_path / "work").iterdir())


@pytest.mark.parametrize("kind", INDEXES)
def test_an_index_is_saved_at_home_and_never_at_an_address(home, kind):
    index = INDEXES[kind]()
    index.save("~/saved")
    assert (home / "saved").is_file()
    assert len(kind.load(Path("~/saved"), device="cpu")) == len(index)
    for path in NOT_PATHS:
        for call in index.save, kind.load:
            with pytest.raises(ValueError, match=re.escape(repr(str(path)))):
                call(path)


def test_a_collection_is_kept_at_home_and_never_at_an_address(home):
    with sluicedb.open("~/photos", device="cpu") as db:
        db.backup("~/copy")
        assert sorted(home.iterdir()) == [home / "copy", db.path]
        for path in NOT_PATHS:
            for call in sluicedb.open, db.backup:
                with pytest.raises(ValueError, match=re.escape(repr(str(path)))):
                    call(path)


@pytest.mark.parametrize("path", ["a\0b", Path("~/a\0"), "a\ud800"], ids=ascii)
def test_a_character_that_no_path_can_hold_is_an_input_error(path):
    index = INDEXES[Index]()
    with sluicedb.open("~/photos", device="cpu") as db:
        for call in sluicedb.open, db.backup, index.save, Index.load:
            with pytest.raises(sluicedb.InputError, match="no path can hold"):
                call(path)


def test_a_name_that_is_not_utf_8_is_still_a_path():
    assert local_path(name := b"caf\xe9".decode(errors="surrogateescape")) == Path.cwd() / name


@pytest.mark.parametrize("name", ["a~", "12:30", "2024-01-02T03:04:05/x", "x/s3://y", "./:memory:", "./~", "$5 off"])
def test_unusual_names_are_still_paths(name):
    assert local_path(name) == Path.cwd() / name


@pytest.mark.parametrize(("path", "error"), [("", ValueError), (None, TypeError), (3, TypeError), (b"x", TypeError)])
def test_what_names_nothing_is_refused(path, error):
    with pytest.raises(error, match="source"):
        local_path(path, "source")


def test_a_collection_in_a_folder_named_with_a_tilde_is_not_passed_over(home):
    with sluicedb.open("./~/photos", device="cpu") as db:
        db.add(1, [1])
    with pytest.raises(ValueError, match="move that there"):
        sluicedb.open("~/photos", device="cpu")
    Path("./~/photos").rename(home / "photos")
    Path("./~").rmdir()
    assert len(sluicedb.open("~/photos", device="cpu")) == 1
