"""Saved files: what survives a round trip, what a failed save leaves behind, and how damage is reported."""

import errno
import io
import json
import os
import re
import signal
import stat
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pytest
from helpers import (
    WIDTH,
    WINDOWS,
    Model,
    assert_answers,
    assert_same,
    compiled,
    gaussian,
    in_forked_child,
    not_on_windows,
)

from sluicedb import FormatError, Index
from sluicedb.core.files.container import BlockWriter
from sluicedb.core.files.filesystem import system
from sluicedb.core.files.paths import local_path, replacing
from sluicedb.dense.storage import FORMAT

if not WINDOWS:
    import resource

FORMAT_1 = Path(__file__).parents[1] / "data" / "format-1.sluice"


@pytest.fixture
def path(tmp_path):
    return tmp_path / "saved.sluice"


def with_a_past(rng, device, count, metric="cosine", dtype="float32"):
    """An index with updated and removed rows, the last row among them, and its model."""
    rows, fresh = gaussian(rng, count, dtype=dtype), gaussian(rng, 3, dtype=dtype)
    index = Index.build(rows, metric, device=device)
    index.update([7, 2, 5], fresh)
    index.remove([0, 5, count - 1])
    return index, Model(rows, metric).update([7, 2, 5], fresh).remove([0, 5, count - 1])


@pytest.mark.sanitize
@pytest.mark.parametrize(
    ("metric", "dtype"), [compiled("cosine", "float32"), compiled("dot", "float16"), ("l2", "bfloat16")]
)
def test_round_trip(device, sized, rng, path, metric, dtype):
    index, model = with_a_past(rng, device, sized(3001, 41), metric, dtype)
    index.save(path)
    loaded, queries = Index.load(path, device=device), gaussian(rng, 2)
    assert (loaded.dim, loaded.metric, loaded.dtype, loaded.device) == (WIDTH, metric, dtype, index.device)
    model.assert_describes(loaded, queries)
    assert_answers(loaded, queries, 10, model.search(queries, 10))
    with pytest.raises(KeyError):
        loaded.remove([5])
    assert loaded.add(queries) == range(index.row_count, index.row_count + 2)
    assert list(path.parent.iterdir()) == [path]


@pytest.mark.compiled
def test_a_file_too_long_for_one_write(device, rng, path):
    rows = np.tile(gaussian(rng, 1000), (300, 1))
    rows[:, 0] = np.arange(len(rows))
    index = Index.build(rows, "l2", device=device)
    index.remove(range(0, len(rows), 7))
    index.save(path)
    assert_same(Index.load(path, device=device).search(rows[-1], len(rows)), index.search(rows[-1], len(rows)))


def test_files_move_between_backends(device, rng, path):
    for source, target in [(device, "cpu"), ("cpu", device)]:
        index, model = with_a_past(rng, source, 20)
        index.save(path)
        model.assert_describes(Index.load(path, device=target), gaussian(rng, 2))


@pytest.mark.parametrize("count", [0, 4])
def test_an_index_with_no_live_rows(device, rng, path, count):
    index = Index(WIDTH, "dot", "float16", device)
    index.remove(index.add(gaussian(rng, count)))
    index.save(path)
    loaded = Index.load(path, device=device)
    assert (len(loaded), loaded.row_count, loaded.dim, loaded.dtype) == (0, count, WIDTH, "float16")
    loaded.add(np.ones(WIDTH))
    assert loaded.search(np.ones(WIDTH)).ids.tolist() == [count]


def test_a_snapshot_saves_what_it_saw(device, rng, path):
    index, model = with_a_past(rng, device, 20)
    snapshot = index.snapshot()
    index.update([1, 2], gaussian(rng, 2))
    index.remove([3])
    index.add(gaussian(rng, 2))
    snapshot.save(path)
    model.assert_describes(Index.load(path, device=device), gaussian(rng, 2))


def test_a_loaded_index_and_its_file_are_independent(rng, path):
    index, model = with_a_past(rng, "cpu", 20)
    index.save(path)
    saved, loaded, fresh = path.read_bytes(), Index.load(path, device="cpu"), gaussian(rng, 1)
    loaded.update([1], fresh)
    assert path.read_bytes() == saved
    path.write_bytes(bytes(len(saved)))
    model.update([1], fresh).assert_describes(loaded, fresh)


def test_paths_as_text_relative_and_beyond_ascii(rng, tmp_path, monkeypatch):
    index, model = with_a_past(rng, "cpu", 20)
    monkeypatch.chdir(tmp_path)
    Path("данные 検索").mkdir()
    for name in ["plain", "данные 検索/é 🙂.index", "n" * 250]:
        index.save(name)
        assert local_path(name).is_file()
        model.assert_describes(Index.load(name, device="cpu"), gaussian(rng, 1))


def test_missing_files_and_folders(tmp_path):
    with pytest.raises(FileNotFoundError):
        Index.load(tmp_path / "absent", device="cpu")
    with pytest.raises(FileNotFoundError):
        Index(2, device="cpu").save(tmp_path / "absent" / "index")
    assert list(tmp_path.iterdir()) == []


def test_a_saved_file_has_ordinary_permissions(path, tmp_path):
    """A temporary file is private by default, and a rename keeps that."""
    Index(2, device="cpu").save(path)
    (tmp_path / "ordinary").touch()
    assert path.stat().st_mode == (tmp_path / "ordinary").stat().st_mode


def format_1_model():
    rows = ((np.arange(60).reshape(12, 5) * 37 % 101 - 50) / 8).astype(np.float16)
    return Model(rows, "l2").update([4], -rows[:1]).remove([1, 11])


def test_format_1_still_opens(device):
    """The file holds `format_1_model()`, saved by version 0.1.0. Never write it again: a new format gets a new file."""
    index = Index.load(FORMAT_1, device=device)
    assert (index.dim, index.metric, index.dtype) == (5, "l2", "float16")
    format_1_model().assert_describes(index, np.eye(5)[:2])


def assert_reported(path, content):
    path.write_bytes(content)
    with pytest.raises(FormatError, match=re.escape(path.name)) as caught:
        Index.load(path, device="cpu")
    return caught.value


@pytest.fixture
def small_file(rng, path):
    index = Index.build(gaussian(rng, 6, 3), device="cpu")
    index.remove([2])
    index.save(path)
    return path.read_bytes()


def test_any_flipped_bit_is_reported(small_file, path):
    for offset in range(len(small_file)):
        for bit in {0, offset % 8, 7}:
            damaged = bytearray(small_file)
            damaged[offset] ^= 1 << bit
            assert_reported(path, damaged)


def test_any_truncation_is_reported(small_file, path):
    for length in range(len(small_file)):
        assert_reported(path, small_file[:length])


def test_trailing_bytes_are_reported(small_file, path):
    assert_reported(path, small_file + b"\0")


def test_damage_deep_in_a_large_file_is_reported(rng, path):
    Index.build(gaussian(rng, 20_000), device="cpu").save(path)
    intact = path.read_bytes()
    for offset in rng.integers(len(intact), size=5):
        damaged = bytearray(intact)
        damaged[offset] ^= 1
        assert_reported(path, damaged)


def test_foreign_files_are_reported(rng, path, tmp_path):
    np.save(tmp_path / "array.npy", gaussian(rng, 50))
    for content in [(tmp_path / "array.npy").read_bytes(), b"id,vector\n" * 50, bytes(5000), rng.bytes(5000)]:
        assert isinstance(assert_reported(path, content), ValueError)


def file_bytes(numbers=(0, 2), vectors=((1, 0), (0, 1)), version=FORMAT.version, **changes):
    """The bytes of a file whose checksums hold, whatever it says."""
    header = {"dim": 2, "metric": "cosine", "dtype": "float32", "rows": len(numbers), "row_count": 3, **changes}
    file = io.BytesIO()
    blocks = BlockWriter(file, FORMAT._replace(version=version))
    for block in (np.frombuffer(json.dumps(header).encode(), np.uint8), np.int32(numbers), np.float32(vectors)):
        blocks.write(block)
    return file.getvalue()


def test_a_newer_format_asks_for_an_upgrade(path):
    error = assert_reported(path, file_bytes(version=FORMAT.version + 1))
    assert "upgrade" in str(error).replace(str(path), "")


@pytest.mark.parametrize(
    "changes",
    [
        {"numbers": (0, 3)},
        {"numbers": (-1, 2)},
        {"numbers": (2, 2)},
        {"vectors": ((1, 0), (np.nan, 1))},
        {"vectors": ((1, 0), (0, 0))},
        {"dim": 1},
        {"dim": None},
        {"metric": "manhattan"},
        {"dtype": "object"},
        {"rows": 1},
        {"rows": 2**31 - 1, "row_count": 2**31 - 1},
        {"row_count": 2**31},
        {"row_count": float("inf")},
    ],
    ids=str,
)
def test_a_file_that_contradicts_itself_is_reported(path, changes):
    path.write_bytes(file_bytes())
    assert Index.load(path, device="cpu").search([1, 2]).ids.tolist() == [2, 0]
    assert_reported(path, file_bytes(**changes))


def test_the_highest_row_numbers(device, path):
    """A file is the quick way to an index that has used up nearly all of them."""
    last = 2**31 - 2
    path.write_bytes(file_bytes((last - 1, 5), ((1, 0), (1, 0)), row_count=last))
    index = Index.load(path, device=device)
    assert index.add([1, 0]) == range(last, last + 1)
    with pytest.raises(ValueError, match="2,147,483,647"):
        index.add([1, 0])
    assert_answers(index, [[1, 0]], 3, (np.ones((1, 3), np.float32), np.array([[5, last - 1, last]])))


class Overwrite:
    """A file of 100 rows, about to be replaced by one of 200."""

    def __init__(self, rng, path):
        self.path, self.rows = path, gaussian(rng, 200)
        self.index = Index.build(self.rows, device="cpu")
        self.index.save(path)
        self.new_size = path.stat().st_size
        Index.build(self.rows[:100], device="cpu").save(path)

    def save(self):
        self.index.save(self.path)

    def rows_on_disk(self):
        """Checks that the file is wholly the old index or wholly the new one."""
        loaded = Index.load(self.path, device="cpu")
        assert len(loaded) in (100, 200)
        Model(self.rows[: len(loaded)], "cosine").assert_describes(loaded, self.rows[:1])
        return len(loaded)

    def sizes_short_of_the_new_file(self):
        return [0, 1, 20, 100, *range(1000, self.new_size, 4001), self.new_size - 9, self.new_size - 1]


@pytest.fixture
def overwrite(rng, path):
    return Overwrite(rng, path)


@contextmanager
def room_for(size):
    """The kernel cuts short, then fails, any write that would take a file past `size`, as on a full disk."""
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


@contextmanager
def watching_commit(before_step=lambda number: None):
    """Record each sync and rename, calling before_step with its position first."""
    steps = []

    def watched(name, real):
        def call(target, *args, **kwargs):
            before_step(len(steps))
            if "sync" not in name:
                steps.append("rename")
            else:
                status = os.fstat(target)
                steps.append("sync folder" if stat.S_ISDIR(status.st_mode) else f"sync {status.st_size} bytes")
            return real(target, *args, **kwargs)

        return call

    with pytest.MonkeyPatch.context() as patch:
        for name in ("fsync", "fdatasync", "rename", "replace"):
            if hasattr(os, name):
                patch.setattr(os, name, watched(name, getattr(os, name)))
        if WINDOWS:  # where `fsync` does not take a folder
            sync = watched("sync", lambda descriptor, path, real=system.sync_folder: real(path, descriptor))
            patch.setattr(system, "sync_folder", lambda path, descriptor: sync(descriptor, path))
        yield steps


# Before each step of the commit, the rows that the file holds.
ROWS_BEFORE_STEP = [(0, 100), (1, 100), (2, 200)]


def test_a_save_is_durable_before_it_returns(overwrite):
    with watching_commit() as steps:
        overwrite.save()
    assert steps == [f"sync {overwrite.new_size} bytes", "rename", "sync folder"]
    assert overwrite.rows_on_disk() == 200


@not_on_windows("it has no limit on the size of a file")
def test_a_failed_write_keeps_the_old_file(overwrite, path):
    for size in overwrite.sizes_short_of_the_new_file():
        with pytest.raises(OSError) as caught, room_for(size):
            overwrite.save()
        assert caught.value.errno == errno.EFBIG
        assert overwrite.rows_on_disk() == 100
        assert list(path.parent.iterdir()) == [path]
    overwrite.save()
    assert overwrite.rows_on_disk() == 200


@pytest.mark.parametrize("error", [OSError(errno.EIO, "Input/output error"), KeyboardInterrupt()], ids=repr)
@pytest.mark.parametrize(("step", "rows"), ROWS_BEFORE_STEP)
def test_a_failed_sync_or_rename_raises_and_leaves_a_whole_file(overwrite, path, step, rows, error):
    due = [step]

    def fail(number):
        if number in due:
            due.clear()  # on Windows, cleaning up takes a rename too
            raise error

    with pytest.raises(type(error)), watching_commit(fail):
        overwrite.save()
    assert overwrite.rows_on_disk() == rows
    assert list(path.parent.iterdir()) == [path]


def test_a_process_killed_in_a_write_keeps_the_old_file(overwrite):
    def save_until_killed(size):
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
        with room_for(size):
            overwrite.save()

    for size in (0, overwrite.new_size // 2, overwrite.new_size - 1):
        assert in_forked_child(lambda size=size: save_until_killed(size)) == (None, -signal.SIGXFSZ)
        assert overwrite.rows_on_disk() == 100
    overwrite.save()
    assert overwrite.rows_on_disk() == 200
    assert list(overwrite.path.parent.iterdir()) == [overwrite.path]


@not_on_windows("it has no permission bits")
def test_a_save_keeps_a_private_file_private(overwrite, path):
    path.chmod(0o600)
    overwrite.save()
    assert path.stat().st_mode & 0o777 == 0o600


def test_a_save_leaves_another_that_is_under_way_alone(overwrite, path):
    with replacing(path.with_name("other")) as file:
        file.write(b"whole")
        overwrite.save()
    assert path.with_name("other").read_bytes() == b"whole"


@not_on_windows("a folder with an open file in it cannot be moved")
def test_a_save_fails_if_its_folder_is_swapped(tmp_path):
    (folder := tmp_path / "live").mkdir()
    with pytest.raises(FileNotFoundError, match="was moved"), replacing(folder / "index"):
        folder.rename(tmp_path / "old")
        folder.mkdir()
    assert sorted(tmp_path.rglob("*")) == [folder, tmp_path / "old"]


@pytest.mark.parametrize(("step", "rows"), ROWS_BEFORE_STEP)
def test_a_process_killed_in_the_commit_leaves_a_whole_file(overwrite, step, rows):
    def save_until_killed():
        with watching_commit(lambda number: number == step and signal.raise_signal(signal.SIGKILL)):
            overwrite.save()

    assert in_forked_child(save_until_killed) == (None, -signal.SIGKILL)
    assert overwrite.rows_on_disk() == rows
