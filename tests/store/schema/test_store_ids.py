"""Ids, opening, and writes that are refused whole."""

import os
import subprocess
import sys

import numpy as np
import pyarrow as pa
import pytest
from store_model import contents

import sluicedb
from sluicedb.store.storage import segments, version

ODD_IDS = ["é", "e\u0301", "🙂", "007", "7", "a", "a\0", "", " a", "'; DROP TABLE records; --"]


def test_importing_the_package_loads_neither_arrow_nor_sqlite():
    code = "import sluicedb, sys; assert not {'pyarrow', 'sqlite3', 'numba'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)


def test_deleting_does_not_shift_ids(db):
    db.add(range(100, 600), [(i, 0) for i in range(500)])
    db.delete(100)
    db.compact()
    found = db.search([1, 0], 1000)
    assert (found.ids[0], found.scores[0], len(found)) == (101, 0, 499)
    assert 100 not in found.ids


def test_two_handles_keep_one_row_for_an_id(db, folder):
    other = sluicedb.open(folder, device="cpu")
    db.upsert("x", [1, 0])
    other.upsert("x", [0, 1])
    assert contents(db) == contents(other) == [("x", [0, 1], {})]


def test_an_id_twice_in_one_batch(db):
    with pytest.raises(ValueError, match="'x' is given more than once"):
        db.add(["x", "y", "x"], [[1, 0], [2, 2], [0, 1]])
    assert len(db) == 0
    db.upsert(["x", "y", "x"], [[1, 0], [2, 2], [0, 1]])
    assert contents(db) == [("y", [2, 2], {}), ("x", [0, 1], {})]


def test_a_missing_id_is_reported_each_time(db):
    db.add(7, [1, 2])
    assert db.get(7).vectors.tolist() == [[1, 2]]
    for ids in 8, [7, 8, 7]:
        with pytest.raises(KeyError, match="id 8"):
            db.get(ids)
    with pytest.raises(KeyError, match="id 8"):
        db.update_metadata([7, 8], {"n": [1, 2]})
    assert db.get([7, 7]).metadata == [{}, {}]
    assert (db.get([8, 7, 9], missing_ok=True).ids, db.id_kind) == ([7], "integer")
    assert [name in db for name in (7, 8, "7", 7.0, True, None, 2**70)] == [True] + [False] * 6


def test_unicode_survives_the_c_locale(tmp_path):
    folder = tmp_path / ("данные 検索 #%41" if sys.platform == "win32" else "данные 検索 ?#%41")
    with sluicedb.open(folder, metric="l2", device="cpu") as db:
        db.add(ODD_IDS, np.arange(len(ODD_IDS))[:, None], {"имя": ODD_IDS})
        assert db.get(ODD_IDS).metadata == [{"имя": name} for name in ODD_IDS]
        db.compact()
    code = f"import sluicedb, sys; print(ascii(sluicedb.open(sys.argv[1]).get({ODD_IDS!a}).metadata))"
    plain = os.environ | {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    done = subprocess.run([sys.executable, "-c", code, folder], env=plain, capture_output=True, text=True, check=True)
    assert done.stdout.strip() == ascii([{"имя": name} for name in ODD_IDS])


def test_text_ids_that_share_a_key_stay_apart(db, small, monkeypatch):
    for module in segments, version:
        monkeypatch.setattr(module, "id_keys", lambda ids: np.array([len(name) for name in ids.to_pylist()], np.int64))
    names = [str(i) for i in range(200)]
    db.add(names, np.arange(200)[:, None])
    db.upsert("42", [-1])
    assert db.get(names[41:44]).vectors.tolist() == [[41], [-1], [43]]
    assert len(db) == 200
    assert "xy" not in db


@pytest.mark.parametrize(
    "ids",
    [
        np.array([2, 1], ">u2"),
        pa.array([2, 1], pa.int8()),
        pa.chunked_array([[2], [1]]),
        (np.int32(2), 1),
        range(2, 0, -1),
    ],
)
def test_ids_come_in_any_container(db, ids):
    db.add(ids, [[2], [1]])
    assert contents(db) == [(2, [2], {}), (1, [1], {})]


def test_the_ends_of_the_integer_range(db):
    ids = [2**63 - 1, -(2**63), -1, 0]
    db.add(ids, np.ones((4, 1)))
    db.compact()
    assert db.get(ids).ids == ids


@pytest.mark.parametrize(
    ("error", "words", "ids", "vectors"),
    [
        (ValueError, "1 already exists", [2, 1], [[1, 1], [1, 1]]),
        (TypeError, "ids are integer", ["2"], [[1, 1]]),
        (TypeError, r"ids\[1\] is text", [2, "3"], [[1, 1], [1, 1]]),
        (TypeError, "not float", [2.0], [[1, 1]]),
        (TypeError, "not boolean", [True], [[1, 1]]),
        (TypeError, "bytes", b"ab", [[1, 1]]),
        (TypeError, "not set", {2, 3}, [[1, 1], [2, 2]]),
        (ValueError, r"ids\[1\] is missing", [2, None], [[1, 1], [1, 1]]),
        (ValueError, r"ids\[0\]", [2**63], [[1, 1]]),
        (ValueError, "exactly", np.array([2**63], np.uint64), [[1, 1]]),
        (ValueError, "surrogate", ["\ud800"], [[1, 1]]),
        (ValueError, "2 ids but 1 vectors", [2, 3], [[1, 1]]),
        (ValueError, "shape", [2], [[1, 1, 1]]),
        (ValueError, r"vectors\[299\] \(id 301\) holds NaN", range(2, 302), [[1, 1]] * 299 + [[1, np.nan]]),
        (ValueError, "beyond float16", [2], [[70000, 0]]),
        (ValueError, "zero vector", [2], [[0, 0]]),
    ],
)
def test_a_bad_write_changes_nothing(folder, small, error, words, ids, vectors):
    db = sluicedb.open(folder, dtype="float16", device="cpu")
    db.add(1, [1, 2])
    files = set(folder.iterdir())
    with pytest.raises(error, match=words):
        db.add(ids, vectors)
    assert contents(db) == [(1, [1, 2], {})]
    assert set(folder.iterdir()) == files


def test_arrays_are_never_shared_with_the_caller(db):
    ids, vectors, numbers = np.array([1, 2]), np.ones((2, 2), np.float32), np.array([5, 6])
    db.add(ids, vectors, {"n": numbers})
    for _ in "logged", "in a segment":
        ids[:], vectors[:], numbers[:], db.get(1).vectors[:] = 0, 0, 0, 0
        assert contents(db) == [(1, [1, 1], {"n": 5}), (2, [1, 1], {"n": 6})]
        db.compact()


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"where": {}},
        {"ids": [1], "where": {}},
        {"where": {"$and": []}},
        {"where": {"$or": [{}]}},
        {"where": {"n": {}}},
    ],
)
def test_delete_needs_a_condition(db, options):
    db.add(1, [1], {"n": 1})
    with pytest.raises(ValueError, match=r"empty|at least one"):
        db.delete(**options)
    assert (db.delete([]), len(db)) == (0, 1)


def test_settings_are_settled_once(db, folder):
    with pytest.raises(ValueError, match="NaN"):
        db.add("a", [np.nan])
    assert (db.dim, db.dtype, db.info().ids) == (None, None, None)
    sluicedb.open(folder, dim=2, device="cpu").close()
    db.add(1, np.float16([1, 2]))
    assert (db.dim, db.metric, db.dtype) == (2, "l2", "float16")
    for name, value in ("dim", 3), ("metric", "dot"), ("dtype", "float32"):
        with pytest.raises(ValueError, match=f"has {name}="):
            sluicedb.open(folder, device="cpu", **{name: value})


def test_what_cannot_be_opened(tmp_path, folder):
    with pytest.raises(FileNotFoundError, match="no collection"):
        sluicedb.open(folder, read_only=True)
    with pytest.raises(ValueError, match="metric"):
        sluicedb.open(folder, metric="cos")
    assert not folder.exists()
    (tmp_path / "notes.txt").touch()
    with pytest.raises(FileExistsError, match=r"notes\.txt"):
        sluicedb.open(tmp_path)
    with pytest.raises(NotADirectoryError):
        sluicedb.open(tmp_path / "notes.txt")
    assert [path.name for path in tmp_path.iterdir()] == ["notes.txt"]


def test_read_only_closed_and_nested_writes_are_refused(db, folder):
    with pytest.raises(PermissionError, match="read_only"):
        sluicedb.open(folder, read_only=True, device="cpu").add(1, [1])
    with pytest.raises(RuntimeError, match="inside"):
        db.add_batches((db.add(1, [1]), [1]) for _ in range(1))
    db.close()
    with pytest.raises(ValueError, match="closed"):
        len(db)


def test_batches_keep_their_snapshot(db, small):
    db.add(range(300), np.arange(300)[:, None])
    batches = db.batches(size=128)
    db.delete(range(0, 300, 2))
    db.compact()
    assert [batch.vectors[:, 0].tolist() for batch in batches] == [list(range(300))[i : i + 128] for i in (0, 128, 256)]
