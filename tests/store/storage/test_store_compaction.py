"""Files stay few, space comes back, and deleted rows leave no trace."""

import math
import sqlite3

import numpy as np
import pyarrow as pa
import pytest
from helpers import WINDOWS
from store_model import all_bytes

import sluicedb
from sluicedb.store.storage import connections, segments
from sluicedb.store.storage.layers.layered import GROWTH


def test_small_writes_make_no_small_files(db, folder):
    for name in range(2100):
        db.upsert(name, [name, 0])
    assert (len(db), len(list(folder.glob("*.segment"))), db.info().logged_rows) == (2100, 1, 50)


def test_a_stream_lets_go_of_each_batch(db):
    held, before = [], pa.total_allocated_bytes()

    def batches():
        for first in range(0, 3000, 100):
            vectors = pa.FixedSizeListArray.from_arrays(pa.repeat(1.0, 100 * 500), 500)
            table = pa.table(pa.record_batch({"id": np.arange(first, first + 100), "vector": vectors}))
            held.append((pa.total_allocated_bytes() - before) / table.nbytes)
            yield table["id"], table["vector"], table.select(["id"])

    assert db.add_batches(batches()) == 3000
    assert max(held) < 6


@pytest.mark.parametrize("how", ["at once", "a few at a time", "by replacing"])
def test_space_comes_back_unasked(db, rng, how):
    vectors = rng.standard_normal((4000, 256), np.float32)
    db.add(range(4000), vectors)
    full = db.info().bytes
    if how == "by replacing":
        for _ in range(5):
            db.upsert(range(3000), vectors[:3000])
        assert db.info().bytes < 1.2 * full
    else:
        for ids in np.array_split(np.arange(3600), 1 if how == "at once" else 200):
            db.delete(ids)
        assert db.info().bytes < 0.3 * full


@pytest.mark.parametrize("logged", [True, False])
def test_compact_leaves_no_byte_of_a_deleted_row(db, folder, rng, request, logged):
    if not logged:
        request.getfixturevalue("small")
    reader = sluicedb.open(folder, read_only=True, device="cpu")
    vectors = rng.standard_normal((400, 8), np.float32)
    secret = [i % 50 == 3 for i in range(400)]
    ids = [f"{'SECRET' if hidden else 'public'}-{i}" for i, hidden in enumerate(secret)]
    metadata = [{"note": name * (1 + 300 * (i == 3)), "tags": [name]} for i, name in enumerate(ids)]
    for part in slice(0, 300), *(slice(i, i + 2) for i in range(300, 400, 2)):
        db.add(ids[part], vectors[part], metadata[part])
    traces = [b"SECRET", *(row.tobytes() for row in vectors[secret])]
    assert len(reader) == 400
    assert all(trace in all_bytes(folder) for trace in traces[:1] + traces[-1:])
    db.delete(where={"note": {"$contains": "SECRET"}})
    db.compact()
    if WINDOWS:  # where a file stays until its last reader lets go
        len(reader)
    assert not any(trace in all_bytes(folder) for trace in traces)
    assert (folder / "catalogue.sqlite-wal").stat().st_size == 0
    assert reader.get(ids[4]).metadata == [metadata[4]]


def test_compact_says_so_if_a_foreign_reader_pins_the_log(folder, monkeypatch):
    monkeypatch.setattr(connections, "BUSY_SECONDS", 0.05)
    db = sluicedb.open(folder, device="cpu")
    db.add("SECRET", [1])
    foreign = sqlite3.connect(folder / "catalogue.sqlite")
    foreign.executescript("BEGIN; SELECT * FROM records")
    db.delete("SECRET")
    with pytest.raises(TimeoutError, match="may still hold deleted rows"):
        db.compact()
    foreign.close()
    db.compact()
    assert b"SECRET" not in all_bytes(folder)


@pytest.mark.parametrize("pattern", [[1], [1, 40], [1, 3, 1, 9, 1, 3, 1, 27], [50, 20, 7, 2]])
def test_merging_keeps_segments_and_rewrites_logarithmic(monkeypatch, pattern):
    monkeypatch.setattr(segments, "SMALL_WEIGHT", 2)
    monkeypatch.setattr(segments, "MAX_WEIGHT", math.inf)
    sizes, rewritten, most = [], 0, 0
    for weight in pattern * (4000 // len(pattern)):
        sizes.append(segments.SegmentSize(weight, weight, weight))
        while run := segments.next_merge(sizes, thorough=False):
            total = sum(size.weight for size in sizes[run])
            sizes[run], rewritten = [segments.SegmentSize(total, total, total)], rewritten + total
        most = max(most, len(sizes))
    total = sum(size.weight for size in sizes)
    levels = math.log(total, GROWTH)
    assert rewritten <= levels * total
    assert most <= GROWTH * levels
