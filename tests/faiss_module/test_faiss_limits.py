"""Results that outgrow memory, and writes that are interrupted or re-entered."""

import io
import signal
import tracemalloc
from collections import namedtuple

import faiss_kit as kit
import numpy as np
import psutil
import pytest
from faiss_kit import assert_equal, filled
from helpers import gaussian, in_forked_child

import sluicedb.faiss as faiss
from sluicedb.core import memory
from sluicedb.faiss.base.stored import stored_indexes
from sluicedb.faiss.storage import stores

Memory = namedtuple("Memory", "available")

ROWS = 2000
LARGE = {
    "search": lambda index, x: index.search(x, ROWS - 1),
    "padded search": lambda index, x: index.search(x[:700], 3 * ROWS),
    "range_search": lambda index, x: index.range_search(x, np.inf),
    "search_and_reconstruct": lambda index, x: index.search_and_reconstruct(x, 300),
    "reconstruct_batch": lambda index, x: index.reconstruct_batch(np.repeat(index.assign(x[:1])[0], 10**6)),
    "knn": lambda index, x: faiss.knn(x[:150], x, 15 * ROWS),
    "pairwise_distances": lambda index, x: faiss.pairwise_distances(np.tile(x, (6, 1)), x),
}


@pytest.mark.slow
@pytest.mark.parametrize("call", LARGE)
@pytest.mark.parametrize("description", ["Flat", "IDMap2,Flat", "IDMap2,IVF2,Flat", "PQ2x4np"])
def test_a_result_is_refused_before_it_takes_more_memory_than_is_free(description, call, rng, monkeypatch):
    """Free memory falls by what has been allocated, as it does under a container's limit."""
    for piece in (
        "sluicedb.dense.joins.pieces.PIECE_HITS",
        "sluicedb.ivfpq.search.HITS_AT_ONCE",
        "sluicedb.faiss.storage.stores.CHUNK_HITS",
    ):
        monkeypatch.setattr(piece, 2**15)  # so that scratch is small beside the result, as it is for a large one
    rows = gaussian(rng, ROWS, 8)
    index = filled(faiss, description, rows)
    index.remove_ids(index.assign(rows[:1])[0])
    LARGE[call](index, rows)  # which compiles its kernels
    tracemalloc.start()
    try:
        LARGE[call](index, rows)
        free = int(0.9 * tracemalloc.get_traced_memory()[1])
        monkeypatch.setattr(psutil, "virtual_memory", lambda: Memory(free - tracemalloc.get_traced_memory()[0]))
        monkeypatch.setattr(memory, "LARGE_BYTES", 2**20)
        tracemalloc.reset_peak()
        with pytest.raises(MemoryError, match="fewer"):
            LARGE[call](index, rows)
        assert tracemalloc.get_traced_memory()[1] <= free
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("description", kit.PLAIN)
def test_copies_of_a_whole_index_are_counted_and_an_absurd_k_is_refused(description, rng, monkeypatch):
    rows = gaussian(rng, 100)
    index = filled(faiss, description, rows)
    for k in 10**12, 10**30:
        with pytest.raises(MemoryError, match="lower k"):
            index.search(rows, k)
    monkeypatch.setattr(memory, "LARGE_BYTES", 0)
    monkeypatch.setattr(memory, "free_host_bytes", lambda: 500)
    for call, remedy in (index.reconstruct_n, "fewer"), (lambda: faiss.serialize_index(index), "write_index"):
        with pytest.raises(MemoryError, match=remedy):
            call()


def test_a_wide_ivf_range_takes_little_more_than_the_two_copies_that_are_counted(rng):
    index = filled(faiss, "IVF2,Flat", rows := gaussian(rng, 4000, 8))
    index.range_search(rows[:9], np.inf)
    tracemalloc.start()
    try:
        hits = len(index.range_search(rows, np.inf)[2])
        assert tracemalloc.get_traced_memory()[1] < 30 * hits
    finally:
        tracemalloc.stop()


def test_an_endless_stream_is_not_kept_beyond_the_free_memory(monkeypatch):
    start = faiss.serialize_index(faiss.IndexFlatL2(4)).tobytes()[:37]
    stream = io.BytesIO(start[:8] + np.int64(2**50).tobytes() + start[16:])
    monkeypatch.setattr(memory, "free_host_bytes", lambda: 10**6)
    with pytest.raises(MemoryError):
        faiss.read_index(faiss.PyCallbackIOReader(lambda size: stream.read(size) or bytes(size)))


@pytest.mark.parametrize("description", kit.PLAIN)
def test_the_order_of_a_range_does_not_depend_on_the_pieces_that_are_sorted(description, rng, monkeypatch):
    index, queries = filled(faiss, description, gaussian(rng, 200)), gaussian(rng, 30)
    queries[[0, 7, 29]] = 99
    threshold = np.median(index.search(queries, 9)[0])
    want = index.range_search(queries, threshold)
    for piece in 1, 20:
        monkeypatch.setattr(stores, "CHUNK_HITS", piece)
        monkeypatch.setattr(stores, "CHUNK_COMPONENTS", piece)
        assert_equal(index.range_search(queries, threshold), want)


def after_each_call(monkeypatch, owner, name, action):
    original = getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *given: (original(*given), action())[0])


@pytest.mark.parametrize("empty", [False, True])
@pytest.mark.parametrize("description", kit.PLAIN)
def test_a_signal_handler_can_read_during_a_write_and_is_refused_a_write(description, empty, rng, monkeypatch):
    rows, seen = gaussian(rng, 60), []
    index = filled(faiss, description, rows)
    other = faiss.clone_index(index)
    if empty:
        index.reset()
    before = faiss.serialize_index(index).tobytes()

    def handle(*_):
        monkeypatch.undo()
        seen.extend(faiss.serialize_index(each).tobytes() for each in (index, faiss.clone_index(index)))
        index.search(rows, 1)
        for write in index.reset, lambda: index.add(rows), lambda: other.merge_from(index):
            with pytest.raises(RuntimeError, match="already writing"):
                write()

    def add():
        signal.signal(signal.SIGTERM, handle)
        store = stores.FlatStore if description == "Flat" else stores.CodedStore
        after_each_call(monkeypatch, store, "add", lambda: signal.raise_signal(signal.SIGTERM))
        index.add(rows)
        return seen, index.ntotal, other.ntotal

    assert in_forked_child(add) == (([before] * 2, 60 if empty else 120, 60), 0)


@pytest.mark.parametrize("description", ["Flat", "IDMap,Flat"])
def test_a_selector_s_callback_can_use_the_index(description, rng):
    rows = gaussian(rng, 9)
    index = filled(faiss, description, rows, ids=np.arange(9) if "IDMap" in description else None)

    def remove():
        rule = faiss.PyCallbackIDSelector(lambda number: index.remove_ids([99]) == 0 and number % 2)
        return index.remove_ids(rule), index.ntotal

    assert in_forked_child(remove) == ((4, 5), 0)


@pytest.mark.parametrize("write", ["add", "remove"])
@pytest.mark.parametrize("description", ["Flat", "IDMap2,Flat", "IVF6,Flat", "PQ7x4np"])
def test_a_write_that_is_interrupted_leaves_no_trace(description, write, rng, monkeypatch):
    rows, more = gaussian(rng, 60), gaussian(rng, 9)
    index, twin = (filled(faiss, description, rows) for _ in range(2))
    first = index.assign(rows[:1])[0]

    def add(each, vectors):
        each.add_with_ids(vectors, range(len(vectors))) if "IDMap" in description else each.add(vectors)

    def interrupt():
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        after_each_call(patch, type(stored_indexes(index)[0]._version.store), write, interrupt)
        add(index, -more) if write == "add" else index.remove_ids(first)
    for each in index, twin:
        add(each, more)
    assert_equal(index.search(more, 80), twin.search(more, 80))
    assert index.remove_ids(first) == 1
