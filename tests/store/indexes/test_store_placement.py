"""The places where a collection's vectors can be kept."""

import sys
from pathlib import Path

import numpy as np
import pytest
from helpers import in_forked_child

import sluicedb
from sluicedb.core import memory as host
from sluicedb.dense import placement
from sluicedb.store.storage import segments, writer


@pytest.fixture(autouse=True)
def few_rows_make_a_segment(monkeypatch):
    monkeypatch.setattr(segments, "SMALL_WEIGHT", 0)
    monkeypatch.setattr(writer, "ENTRY_BYTES", 2000)


def clustered(rng, count):
    centres = np.random.default_rng(0).standard_normal((60, 16))
    return (centres[rng.integers(60, size=count)] + 0.4 * rng.standard_normal((count, 16))).astype(np.float32)


@pytest.mark.quick
@pytest.mark.parametrize("place", ["device", "host", "disk"])
def test_the_answers_are_the_same_from_any_place(db, folder, device, rng, sized, place):
    count, queries = sized(2000, 120), clustered(rng, 2)
    db.add(range(count), clustered(rng, count), {"odd": np.arange(count) % 2})
    db.upsert(0, queries[0])
    placed = sluicedb.open(folder, device=device, vectors_on=place)
    for options in [{}, {"where": {"odd": 1}}][: sized(2, 1)]:
        assert placed.search(queries, 3, **options).to_arrow() == db.search(queries, 3, **options).to_arrow()
    memory = placed.memory()
    assert (memory.vectors_on, memory.vectors) == (place, 64 * (count + 1))
    with pytest.raises(ValueError, match="vectors_on"):
        sluicedb.open(folder, device=device, vectors_on="gpu")


@pytest.mark.triton
def test_auto_leaves_memory_for_the_segments_to_come(db, folder, device, rng, monkeypatch):
    for ids in range(100), range(100, 140):
        db.add(ids, clustered(rng, len(ids)))
    monkeypatch.setattr(
        placement,
        "pick",
        lambda backend, form, rows, wanted, *_: wanted if wanted != "auto" else "host" if rows > 120 else "device",
    )
    placed = sluicedb.open(folder, device=device)
    assert placed.memory().vectors_on == "host"
    assert [each.vectors["vector"][0].snapshot.memory().vectors_on for each in placed._latest().segments] == [
        "host",
        "device",
    ]


@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_the_cpu_searches_more_than_it_may_allocate(db, folder, rng, monkeypatch):
    vectors = rng.standard_normal((20_000, 512), np.float32)
    db.add(range(len(vectors)), vectors)
    want, ample = db.search(vectors[:9]).to_arrow(), db.memory()
    monkeypatch.setattr(host, "free_host_bytes", lambda: vectors.nbytes // 2)

    def search_within_a_limit():
        import resource

        db.search(vectors[:99]).to_arrow()  # starts the threads, whose stacks count
        used = 1024 * int(Path("/proc/self/status").read_text().partition("VmData:")[2].split()[0])
        resource.setrlimit(resource.RLIMIT_DATA, (used + vectors.nbytes // 2,) * 2)
        fresh = sluicedb.open(folder, device="cpu")
        assert fresh.search(vectors[:9]).to_arrow() == want
        with pytest.raises(MemoryError):
            sluicedb.open(folder, device="cpu", vectors_on="host").search(vectors[0])
        return fresh.memory()

    low_memory, _ = in_forked_child(search_within_a_limit)
    assert (low_memory.vectors_on, low_memory.on_device) == ("disk", 0)
    assert low_memory.sketches < 0.7 * ample.sketches
