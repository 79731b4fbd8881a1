"""Vectors in host memory or on disk, and codes that are streamed, give the same bits as those on the device."""

import sys
import weakref
from types import SimpleNamespace

import corpora
import numpy as np
import pytest
from helpers import METRICS, WIDTH, Model, assert_exact, assert_same, compiled, gaussian, in_forked_child, plans

from sluicedb import Index, backends
from sluicedb.core.bounds import Tier
from sluicedb.core.vectors import VectorSpec
from sluicedb.dense import audit, placement
from sluicedb.dense.mapped import snapshot_of

LAYOUTS = [("host", "device"), ("disk", "device"), ("host", "host"), compiled("disk", "disk")]


@pytest.fixture
def backend(device):
    return backends.choose(device)[0]


@pytest.fixture
def cramped(backend, monkeypatch):
    """cramped(place) leaves no room for codes anywhere nearer, and makes a run a few hundred rows."""

    def limit(nearest):
        keep = backend.keep

        def short(shape, dtype, place, spare=0):
            if dtype == "int8" and place != nearest:
                raise MemoryError
            return keep(shape, dtype, place, spare)

        monkeypatch.setattr(backend, "keep", short)
        if backend.name != "cpu":
            monkeypatch.setattr("sluicedb.backends.gpu.runtime.host_memory.RUN_BYTES", 512 * 80)

    return limit


@pytest.mark.sanitize
@pytest.mark.parametrize(("vectors_on", "sketches_on"), LAYOUTS)
def test_every_plan_is_exact(device, rng, sized, cramped, vectors_on, sketches_on):
    cramped(sketches_on)
    count = sized(20_011, 700)
    rows, queries = gaussian(rng, count, dtype="float16"), gaussian(rng, sized(70, 1))
    index = Index.build(rows, device=device, vectors_on=vectors_on)
    assert (index.memory().vectors_on, index.memory().sketches_on) == (vectors_on, sketches_on)
    eligible = rng.random(count) < 0.6
    assert_exact(index, rows, queries, 10, eligible, only=eligible)
    if device != "interpreter":
        few = np.arange(count) >= count - 3
        assert_exact(index, rows, queries, 10, few, only=few)
        for k in (1, 3000, count + 1):
            assert_exact(index, rows, queries[:3], k)


@pytest.mark.compiled
@pytest.mark.parametrize("metric", METRICS)
@pytest.mark.parametrize("name", corpora.CORPORA)
def test_hard_corpora(device, rng, name, metric):
    rows, queries = corpora.make(name, rng, 20_000 if device == "cuda" else 300, 5)
    assert_exact(Index.build(rows, metric, device=device, vectors_on="disk"), rows, queries, 10)


@pytest.mark.triton
@pytest.mark.parametrize("copies", [150, 1500], ids=["deeper", "streamed"])
def test_a_query_with_more_ties_than_candidates_looks_further(device, rng, sized, copies):
    rows = gaussian(rng, sized(200_000, 2100), dtype="float16")
    rows[rng.choice(len(rows), copies, replace=False)] = rows[7]
    queries = rows[[7, 8]].astype(np.float32)
    index = Index.build(rows, device=device, vectors_on="host")
    for plan in plans(index):
        if plan == "under INT8" or device == "cuda":
            assert_same(index.search(queries, 1), Model(rows, "cosine").search(queries, 1), plan)


@pytest.mark.parametrize(("vectors_on", "sketches_on"), [compiled("host", "device"), ("disk", "disk")])
def test_joins_and_pieces_match_the_device(device, rng, sized, cramped, vectors_on, sketches_on):
    rows, queries = gaussian(rng, sized(3000, 600)), 0.9 * gaussian(rng, 2)
    resident = Index.build(rows, "l2", device="cpu")
    scores = Index.build(rows, "l2", device=device).scores(queries, exclude=[5])
    cramped(sketches_on)
    index = Index.build(rows, "l2", device=device, vectors_on=vectors_on)
    want = resident.search_range(queries, 125, exclude=[3])
    assert all(len(hits.ids) > 3 for hits in want)
    for plan in plans(index):
        for hits, its in zip(index.search_range(queries, 125, exclude=[3]), want, strict=True):
            assert_same(hits, its, plan)
    np.testing.assert_array_equal(index.scores(queries, exclude=[5]), scores)
    np.testing.assert_array_equal(index.gather([599, 0, 599]), rows[[599, 0, 599]])
    if device != "interpreter":
        assert_same(index.knn_graph(5), resident.knn_graph(5))
        np.testing.assert_array_equal(index.pairs(75), resident.pairs(75))
        groups = np.arange(len(rows)) // 7
        assert_same(index.search(queries, groups=groups), resident.search(queries, groups=groups))


@pytest.mark.compiled
@pytest.mark.parametrize(("vectors_on", "sketches_on"), LAYOUTS)
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_writes_and_files(device, rng, cramped, tmp_path, dtype, vectors_on, sketches_on):
    cramped(sketches_on)
    rows, queries = gaussian(rng, 3000, dtype=dtype), gaussian(rng, 3)
    index, model = Index(WIDTH, "dot", dtype, device, vectors_on=vectors_on), Model(rows[:0], "dot")
    steps = [("add", rows[:1000]), ("add", rows[1000:1003]), ("update", [5, 1], rows[2000:2002]), ("remove", [9])]
    for name, *arguments in [*steps, ("add", rows), ("remove", np.arange(10, 3000))]:
        before = index.snapshot(), model
        getattr(index, name)(*arguments)
        model = getattr(model, name)(*arguments)
        model.assert_describes(index, queries, 20)
        before[1].assert_describes(before[0], queries, 20)
    with pytest.raises(ValueError, match=r"vectors\[1\]"):
        index.add([[1] * WIDTH, [np.nan] * WIDTH])
    with pytest.raises(ValueError, match=r"queries\[1\]"):
        index.search([[1] * WIDTH, [np.nan] * WIDTH])
    index.save(tmp_path / "index")
    loaded = Index.load(tmp_path / "index", device, vectors_on=vectors_on)
    model.assert_describes(loaded, queries)
    assert loaded.memory().vectors_on == index.memory().vectors_on == vectors_on


@pytest.mark.quick
def test_borrowed_vectors_are_left_in_their_file(device, rng, tmp_path):
    rows = gaussian(rng, 333)
    np.save(tmp_path / "rows.npy", rows)
    mapped = np.load(tmp_path / "rows.npy", mmap_mode="c")
    index = snapshot_of(mapped, VectorSpec(WIDTH, "cosine", "float32"), backends.choose(device)[1], "disk")
    assert_exact(index, rows, rows[:1], 3)
    assert index.memory().on_device == index.memory().total - rows.nbytes


@pytest.mark.triton
def test_a_searcher_reads_host_memory_and_refuses_a_file(device, rng):
    rows = gaussian(rng, 300)
    index = Index.build(rows, device=device, vectors_on="host")
    assert_same(index.searcher(2, 3)(rows[:2]), Model(rows, "cosine").search(rows[:2], 3))
    with pytest.raises(ValueError, match="gather"):
        index.segments()
    with pytest.raises(ValueError, match='vectors_on="host"'):
        Index.build(rows, device=device, vectors_on="disk").searcher(2)


@pytest.mark.parametrize(
    ("device_gb", "host_gb", "place"),
    [(13, 0, "device"), (9, 20, "host"), (9, 5, "device"), (5, 20, "host"), (5, 9, "disk")],
)
def test_auto_picks_by_free_memory(monkeypatch, device_gb, host_gb, place):
    """The vectors are 7.7 GB, and their first sketch 4."""
    backend = backends.choose("cpu")[0]
    monkeypatch.setattr(backend, "free_bytes", lambda: device_gb * 10**9)
    monkeypatch.setattr(placement, "free_host_bytes", lambda: host_gb * 10**9)
    assert placement.pick(backend, VectorSpec(384, "dot", "float16"), 10**7) == place


def test_an_index_that_outgrows_memory_moves_to_disk(rng, monkeypatch):
    rows = gaussian(rng, 130_000)
    index = Index.build(rows[:1000], device="cpu")
    monkeypatch.setattr(backends.choose("cpu")[0], "free_bytes", lambda: 10**7)
    monkeypatch.setattr(placement, "free_host_bytes", lambda: 10**7)
    index.add(rows[1000:])
    assert index.memory().vectors_on == "disk"
    assert_same(index.search(rows[-2:]), Model(rows, "cosine").search(rows[-2:], 10))


def test_reserved_room_is_not_grown(rng):
    rows = gaussian(rng, 5000)
    index = Index.build(np.split(rows, 10), device="cpu", reserve=5000)
    assert index.memory() == Index.build(rows, device="cpu").memory()
    assert_exact(index, rows, rows[:2], 3)
    with pytest.raises(ValueError, match="at most"):
        Index.build(rows, device="cpu", reserve=2**31)


@pytest.mark.skipif(sys.platform != "linux", reason="needs fork")
def test_a_forked_child_does_not_write_into_its_parents_file(rng):
    rows = gaussian(rng, 12)
    index = Index.build(rows[:10], device="cpu", vectors_on="disk")
    stale = Index(WIDTH, device="cpu")
    stale._version = index._version  # as a child forked before the parent's write would have it
    index.add(rows[10])
    (added, stored), _ = in_forked_child(lambda: (stale.add(rows[11]), stale.gather([10])))
    assert added == range(10, 11)
    np.testing.assert_array_equal(stored, rows[11:])
    np.testing.assert_array_equal(index.gather([10]), rows[10:11])


def test_bad_places_are_refused(tmp_path, monkeypatch):
    with pytest.raises(ValueError, match="vectors_on must be"):
        Index(3, vectors_on="gpu")
    monkeypatch.setenv("TMPDIR", str(tmp_path / "missing"))
    index = Index(3, device="cpu", vectors_on="disk")
    with pytest.raises(MemoryError, match="TMPDIR"):
        index.add([1, 2, 3])
    assert index.row_count == 0


@pytest.mark.triton
def test_a_streamed_range_search_keeps_no_room_for_runs_that_are_done(device, rng, cramped, monkeypatch):
    from sluicedb.backends.gpu.dense.search import DenseSearch

    cramped("host")
    rows, collect, rooms = gaussian(rng, 1100, dtype="float16"), DenseSearch.collect, []
    index = Index.build(rows, device=device, vectors_on="host")

    def watched(*arguments):
        assert sum(room() is not None for room in rooms) <= 1
        found = collect(*arguments)
        rooms.append(weakref.ref(found.hits.scores._base))
        return found

    monkeypatch.setattr(DenseSearch, "collect", watched)
    with audit.forced(index, Tier.INT8):
        assert index.search_range(rows[1050], 0.99).ids.tolist() == [1050]
    assert len(rooms) >= 3


@pytest.mark.triton
@pytest.mark.skipif(sys.platform != "linux", reason="needs fork")
def test_pinned_pages_are_not_shared_with_a_forked_child(device, monkeypatch):
    """Shared pages would be copied on the parent's next write, and the GPU would go on reading the old ones."""
    if device != "interpreter":
        pytest.skip("stands in for the driver")
    from sluicedb.backends.gpu.runtime import host_memory

    monkeypatch.setattr(host_memory, "INTERPRETED", False)
    monkeypatch.setattr(host_memory, "_runtime", lambda name: lambda *arguments: 0)
    monkeypatch.setattr(host_memory, "_unpin", lambda *arguments: None)
    rows = host_memory.pinned_rows((300, WIDTH), np.dtype(np.float32), host_memory.HOST)
    rows.array[:] = 1
    assert in_forked_child(lambda: bool(rows.array.any())) == (False, 0)
    assert rows.array.all()


def test_swap_is_not_room_for_an_index(monkeypatch):
    monkeypatch.setattr("psutil.virtual_memory", lambda: SimpleNamespace(available=10**9))
    monkeypatch.setattr("psutil.swap_memory", lambda: SimpleNamespace(free=10**11))
    assert placement.pick(backends.choose("cpu")[0], VectorSpec(384, "dot", "float32"), 10**6) == "disk"


def test_codes_leave_other_programs_some_host_memory(rng, monkeypatch):
    backend, rows = backends.choose("cpu")[0], gaussian(rng, 3000)
    keep = backend.keep

    def full(shape, dtype, place, spare=0):
        if dtype == "int8" and place == "device":
            raise MemoryError
        return keep(shape, dtype, place, spare)

    monkeypatch.setattr(backend, "keep", full)
    for free, place in [(2 * rows.size, "host"), (1.2 * rows.size, "disk")]:
        monkeypatch.setattr(placement, "free_host_bytes", lambda free=free: free)
        assert Index.build(rows, device="cpu", vectors_on="disk").memory().sketches_on == place


@pytest.mark.parametrize(("device_mb", "host_mb", "place"), [(64, 100, "device"), (0, 64, "host")])
def test_room_to_grow_is_not_taken_from_the_sketch_or_from_other_programs(rng, monkeypatch, device_mb, host_mb, place):
    backend, rows = backends.choose("cpu")[0], gaussian(rng, 40 * 10**6 // (4 * WIDTH))
    index = Index.build(rows[:10], device="cpu")
    monkeypatch.setattr(backend, "free_bytes", lambda: backend.scratch_bytes + device_mb * 10**6)
    monkeypatch.setattr(placement, "free_host_bytes", lambda: host_mb * 10**6)
    index.add(rows[10:])
    memory = index.memory()
    assert memory.vectors_on == place
    assert 0.1 < memory.spare / memory.total < 0.15
