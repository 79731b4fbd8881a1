"""What an index reports, what it allocates on the host, and what happens when there is no more."""

import statistics
import sys
import tracemalloc

import numpy as np
import psutil
import pytest
from helpers import WIDTH, Model, assert_exact, gaussian, in_forked_child, plans

from sluicedb import Index
from sluicedb.core import cgroups
from sluicedb.core import memory as host

SCRATCH_LIMIT = 256 * 2**20


def peak_allocation(call, *arguments):
    """The most host memory that the call holds at once. NumPy and Numba both report to tracemalloc."""
    tracemalloc.start()
    try:
        call(*arguments)
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


@pytest.mark.compiled
def test_the_cpu_needs_no_more_scratch_for_vectors_on_disk():
    assert Index(2, device="cpu", vectors_on="disk").memory().scratch == Index(2, device="cpu").memory().scratch


@pytest.mark.parametrize(("width", "dtype"), [(WIDTH, "float32"), (384, "float16")])
def test_the_report_adds_up_and_sketches_keep_to_their_budget(device, rng, width, dtype):
    rows = gaussian(rng, 20_000, width, dtype)
    index = Index.build(rows, device=device)
    for _ in plans(index):
        index.search(rows[:2])
    memory = index.memory()
    parts = [memory.vectors, memory.sketches, memory.bookkeeping, memory.spare]
    assert min(*parts, memory.scratch) >= 0
    assert memory.total == sum(parts)  # scratch is held only while a search runs
    assert memory.vectors == rows.nbytes
    assert 0 < memory.sketches <= 1.5 * rows.size + 32 * len(rows)
    assert index.snapshot().memory().vectors == memory.vectors


def test_an_empty_index_holds_no_rows(device):
    memory = Index(WIDTH, device=device).memory()
    assert (memory.vectors, memory.sketches) == (0, 0)


@pytest.mark.compiled
def test_the_space_of_replaced_rows_is_reclaimed(device, rng):
    rows = gaussian(rng, 10_000)
    index = Index.build(rows, device=device)
    fresh = index.memory().total
    for _ in range(30):
        index.update(range(len(rows)), rows)
    assert index.memory().total < 6 * fresh


def test_small_writes_do_not_copy_anything_as_long_as_the_index(rng):
    """The median leaves out the rare write that grows the buffers. One bit a row would be 125,000 bytes."""
    index, vectors = Index.build(gaussian(rng, 1_000_000, 2), device="cpu"), gaussian(rng, 5, 2)
    for write in (index.add, lambda vectors: index.update(rng.choice(1000, 5, replace=False) * 1000, vectors)):
        write(vectors)
        assert statistics.median(peak_allocation(write, vectors) for _ in range(9)) < 100_000


@pytest.mark.parametrize("tied", [False, True], ids=["distinct", "tied"])
def test_scratch_on_the_cpu_does_not_grow_with_rows_times_queries(rng, tied):
    """A float32 for each pair would be 360 MB."""
    rows, queries = np.ones((30_000, 2), np.float32) if tied else gaussian(rng, 30_000, 2), gaussian(rng, 3000, 2)
    index = Index.build(rows, "l2", device="cpu")
    index.search(queries[:100])
    assert peak_allocation(index.search, queries) < SCRATCH_LIMIT
    assert index.memory().scratch < SCRATCH_LIMIT


@pytest.mark.skipif(sys.platform != "linux", reason="other systems do not enforce a limit on address space")
def test_running_out_of_host_memory_changes_nothing(rng):
    import resource

    rows = gaussian(rng, 1000)
    index = Index.build(rows, device="cpu")
    assert_exact(index, rows, rows[:2], 10)

    def run_out():
        limit = psutil.Process().memory_info().vms + 2**30
        resource.setrlimit(resource.RLIMIT_AS, (limit, limit))
        with pytest.raises(MemoryError):
            index.add(np.broadcast_to(rows[0], (10_000_000, WIDTH)))
        Model(rows, "cosine").assert_describes(index, rows[:2])
        return index.add(rows[:2])

    assert in_forked_child(run_out) == (range(1000, 1002), 0)


@pytest.mark.parametrize(
    ("line", "folder", "limit", "use"),
    [
        ("0::/jobs/7/step", "jobs/7", "memory.max", "anon"),
        ("0::/", ".", "memory.max", "anon"),
        ("4:memory:/docker/abc", "memory", "memory.limit_in_bytes", "total_rss"),
        ("4:blkio,memory:/docker/abc", "memory/docker", "memory.limit_in_bytes", "total_rss"),
    ],
)
def test_free_memory_heeds_any_control_group_above_the_process(tmp_path, monkeypatch, line, folder, limit, use):
    (tmp_path / folder).mkdir(parents=True, exist_ok=True)
    for name, text in {
        "own": f"1:cpu:/\n{line}\n",
        f"{folder}/{limit}": "5000\n",
        f"{folder}/memory.stat": f"{use} 800\n",
    }.items():
        (tmp_path / name).write_text(text)
    monkeypatch.setattr(cgroups, "ROOT", tmp_path)
    monkeypatch.setattr(cgroups, "MEMBERSHIP", tmp_path / "own")
    assert host.free_host_bytes() == 4200
