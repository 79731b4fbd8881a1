"""What only a real GPU can show: huge corpora, streams, and the limits of its memory."""

import gc
import itertools
import subprocess
import sys
from contextlib import contextmanager

import numpy as np
import pytest
from helpers import (
    PATIENCE,
    WIDTH,
    Model,
    assert_answers,
    assert_exact,
    assert_same,
    expected,
    gaussian,
    on_host,
    plans,
)
from pca_fixtures import build

from sluicedb import Index

torch = pytest.importorskip("torch")
pytestmark = pytest.mark.gpu

MIB, GIB = 2**20, 2**30


def release():
    gc.collect()
    torch.cuda.synchronize()
    torch.cuda.empty_cache()


@pytest.fixture(autouse=True)
def memory_handed_back():
    """Other test processes share the GPU."""
    yield
    release()


def require_free(size):
    release()
    if torch.cuda.mem_get_info()[0] < size:
        pytest.skip(f"needs {size // GIB} GiB of free GPU memory")


@contextmanager
def room_for(size):
    """Let this process reserve only `size` more bytes of the GPU."""
    release()
    torch.cuda.set_per_process_memory_fraction((torch.cuda.memory_reserved() + size) / torch.cuda.mem_get_info()[1])
    try:
        yield
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)


def gaussian_on_gpu(count, width, dtype=torch.float16):
    return torch.randn(count, width, dtype=dtype, device="cuda", generator=torch.Generator("cuda").manual_seed(count))


def expected_from_shortlist(rows, queries, k, metric):
    """The reference's answer over the best k + 500 rows of a float32 scan, for Gaussian rows too many for NumPy."""
    pieces = []
    for piece in rows.split(100_000):
        piece = torch.nn.functional.normalize(piece.float()) if metric == "cosine" else piece.float()
        pieces.append(queries.float() @ piece.T)
    shortlist = torch.cat(pieces, dim=1).topk(k + 500).indices.unique()
    scores, ids = expected(on_host(rows[shortlist]), on_host(queries), k, metric)
    return scores, on_host(shortlist)[ids]


def test_more_than_2_to_the_31_components():
    require_free(16 * GIB)
    rows = torch.zeros(2**21 + 1, 1024, dtype=torch.float16, device="cuda")
    rows[-1] = 1
    index = Index.build(rows, "dot", device="cuda")
    assert_answers(index, np.ones((1, 1024)), 3, (np.float32([[1024, 0, 0]]), np.array([[2**21, 0, 1]])))


def test_more_than_2_to_the_32_components():
    require_free(40 * GIB)
    count = 2**22 + 4099
    rows = gaussian_on_gpu(count, 1024)
    landmarks = [0, 2**21 - 1, 2**21, 2**22 - 1, 2**22, count - 1]
    queries = rows[landmarks]
    want = expected_from_shortlist(rows, queries, 10, "dot")
    assert want[1][:, 0].tolist() == landmarks
    index = Index.build(rows, "dot", device="cuda")
    del rows
    release()
    assert_answers(index, queries, 10, want)

    index.update([1], 2 * queries[-1:])
    index.remove([2**22])
    added = index.add(2 * queries[:1])
    for plan in plans(index):
        best = index.search(queries, 2, exclude=[2**21]).ids.tolist()
        assert (best[0], best[-1]) == ([added[0], 0], [1, count - 1]), plan
        assert best[2][0] != 2**21 and best[4][0] != 2**22, plan


@pytest.mark.parametrize(("batch", "k"), [(1, 10), (8, 10), (64, 100), (64, 1024), (1024, 10)])
def test_the_plans_chosen_for_a_million_rows(rng, batch, k):
    require_free(4 * GIB)
    rows, distinct = gaussian_on_gpu(1_000_003, 384), gaussian_on_gpu(min(batch, 8), 384)
    index, chosen = Index.build(rows, device="cuda"), rng.integers(len(distinct), size=batch)
    scores, ids = expected_from_shortlist(rows, distinct, k, "cosine")
    queries = distinct[chosen.tolist()]
    for _ in range(5):
        assert_same(index.search(queries, k), (scores[chosen], ids[chosen]))
    assert_answers(index, queries, k, (scores[chosen], ids[chosen]))


def embeddings_on_gpu(count):
    """Rows of 384 components that vary mostly in the first hundred or two."""
    spread = (torch.arange(384, device="cuda") + 3.0) ** -0.6
    return (gaussian_on_gpu(count, 384, torch.float32) * spread + 0.01).half()


@pytest.mark.parametrize(("batch", "k"), [(1, 10), (64, 10), (200, 100), (2048, 10)])
def test_the_plans_chosen_for_a_million_rows_with_a_pca_sketch(rng, batch, k):
    """Some rows are outliers, and one query in eight lies outside the shorter tiers."""
    require_free(4 * GIB)
    rows, distinct = embeddings_on_gpu(1_000_003), embeddings_on_gpu(8)
    rows[::10_001], distinct[7] = rows[::10_001].flip(1), distinct[7].flip(0)
    index, chosen = build(rows, "cosine", "cuda"), rng.integers(8, size=batch)
    scores, ids = expected_from_shortlist(rows, distinct, k, "cosine")
    queries = distinct[chosen.tolist()]
    for _ in range(5):
        assert_same(index.search(queries, k), (scores[chosen], ids[chosen]))
    assert_answers(index, queries, k, (scores[chosen], ids[chosen]))


def late_copy(tensor):
    """A copy that holds NaNs until the current stream has worked through a long delay."""
    copy = torch.full_like(tensor, torch.nan)
    torch.cuda.current_stream().synchronize()
    torch.cuda._sleep(50_000_000)
    return copy.copy_(tensor)


def test_searches_run_on_the_current_stream(rng):
    rows, batches = gaussian(rng, 20_000), [gaussian(rng, 2) for _ in range(4)]
    index, streams = Index.build(rows, device="cuda"), [torch.cuda.Stream(), torch.cuda.Stream()]
    wanted = [expected(rows, batch, 10, "cosine") for batch in batches]
    for plan in plans(index):
        for stream, batch, want in zip(streams * 2, batches, wanted, strict=True):
            with torch.cuda.stream(stream):
                assert_same(index.search(late_copy(torch.tensor(batch, device="cuda"))), want, plan)


def test_a_write_on_one_stream_is_seen_from_another(rng):
    rows, fresh = gaussian(rng, 20_000), gaussian(rng, 4)
    index, model = Index.build(rows, device="cuda"), Model(rows, "cosine")
    assert_exact(index, rows, fresh, 10)
    stream = torch.cuda.Stream()
    for name, numbers, vectors in [("add", (), fresh[:2]), ("update", ([7, 3],), fresh[2:])]:
        model = getattr(model, name)(*numbers, vectors)
        want = model.search(fresh, 10)
        with torch.cuda.stream(stream):
            getattr(index, name)(*numbers, late_copy(torch.tensor(vectors, device="cuda")))
        assert_same(index.search(fresh, 10), want)
    want = model.remove([7]).search(fresh, 10)
    with torch.cuda.stream(stream):
        torch.cuda._sleep(50_000_000)
        index.remove([7])
    assert_same(index.search(fresh, 10), want)


def test_running_out_of_memory_changes_nothing(rng):
    require_free(4 * GIB)
    rows, too_many = gaussian(rng, 5000), gaussian_on_gpu(4_000_000, WIDTH, torch.float32)
    index = Index.build(rows, device="cuda", vectors_on="device")
    assert_exact(index, rows, rows[:2], 10)
    with room_for(400 * MIB):
        with pytest.raises(MemoryError):
            index.add(too_many)
        with pytest.raises(MemoryError):
            Index.build(too_many, device="cuda", vectors_on="device")
        with pytest.raises(MemoryError):
            index.search(too_many[:100_000], 5000)  # the hits alone are 6 GB
    Model(rows, "cosine").assert_describes(index, rows[:2])
    assert index.add(rows[:2]) == range(5000, 5002)
    assert_exact(index, np.concatenate([rows, rows[:2]]), rows[:2], 10)


def test_sketches_are_dropped_when_memory_is_short():
    require_free(10 * GIB)
    rows, queries = gaussian_on_gpu(4_000_000, 384), gaussian_on_gpu(4, 384)
    want = expected_from_shortlist(rows, queries, 10, "cosine")
    with room_for(rows.nbytes + 700 * MIB):  # the smallest sketch is 732 MiB
        index = Index.build(rows, device="cuda", vectors_on="device")
        assert index.memory().sketches < rows.numel() // 2
        assert_answers(index, queries, 10, want)


@pytest.mark.parametrize(("room", "sketches_on"), [(2600 * MIB, "device"), (1000 * MIB, "host")])
def test_vectors_that_do_not_fit_go_to_the_host(room, sketches_on):
    require_free(10 * GIB)
    rows, queries = gaussian_on_gpu(4_000_000, 384), gaussian_on_gpu(4, 384)
    want = expected_from_shortlist(rows, queries, 10, "cosine")
    with room_for(room):
        index = Index.build(rows, device="cuda")
        memory = index.memory()
        assert (memory.vectors_on, memory.sketches_on) == ("host", sketches_on)
        assert memory.on_device + memory.scratch < room
        assert_answers(index, queries, 10, want)


@pytest.mark.parametrize(
    ("count", "batch", "k", "tied"),
    [
        (100_000, 30_000, 10, False),
        (100_000, 3000, 1000, False),
        (100_000, 2000, 10, True),
        (50_000, 300, 50_000, False),
    ],
)
def test_scratch_is_bounded_at_any_batch(count, batch, k, tied):
    require_free(4 * GIB)
    rows, queries = gaussian_on_gpu(count, WIDTH, torch.float32), gaussian_on_gpu(batch, WIDTH, torch.float32)
    index = Index.build(rows[:1].expand_as(rows) if tied else rows, device="cuda")
    release()
    before = torch.cuda.memory_allocated()
    for plan in plans(index):
        torch.cuda.reset_peak_memory_stats()
        hits = index.search(queries, k)
        result = hits.scores.nbytes + hits.ids.nbytes
        assert torch.cuda.max_memory_allocated() - before - result <= 256 * MIB, plan
        assert index.memory().scratch <= 256 * MIB, plan
        del hits


def test_searches_of_many_shapes_do_not_pile_up_scratch(rng):
    rows = gaussian(rng, 200_000)
    index = Index.build(rows, device="cuda")
    release()
    before = torch.cuda.memory_allocated()
    for batch in [*range(1, 40), *range(1000, 1040)]:
        for _ in range(3):
            index.search(rows[:batch], 1 + batch % 10)
    assert torch.cuda.memory_allocated() - before <= 256 * MIB


@pytest.mark.parametrize("batch", [5, 200])
def test_no_row_count_k_or_nearby_batch_compiles_again(monkeypatch, batch):
    from sluicedb.backends.gpu.runtime.launch import Variant

    width = 72 + batch  # which no other test has compiled for
    rows, queries = gaussian_on_gpu(3_000_000, width), gaussian_on_gpu(2 * batch, width)
    Index.build(rows[:5000], device="cuda").search(queries[:batch], 10)
    compiled, compile_one = [], Variant.compile
    monkeypatch.setattr(Variant, "compile", lambda variant: compiled.append(variant) or compile_one(variant))
    for count in (1, 16, 1000, 5001, 250_000, len(rows)):
        index = Index.build(rows[:count], device="cuda")
        for size, k in itertools.product((1, batch + 1, 2 * batch), (1, 16, 300, 5000)):
            assert index.search(queries[:size], k).ids.shape == (size, min(k, count))
    assert not compiled


@pytest.mark.parametrize("turn", range(6))
def test_sizes_drawn_at_random(rng, turn):
    """Layouts change with the rows, the batch, k and the filter, so k is often close to the rows that are allowed."""
    for _ in range(25):
        count, batch = (int(np.exp(rng.uniform(0, np.log(most)))) for most in (40_000, 700))
        rows = gaussian(rng, max(1, count // rng.choice([1, 1, 50])), 72, "float16")
        rows, queries = rows[rng.integers(len(rows), size=count)], gaussian(rng, 3, 72)[rng.integers(3, size=batch)]
        eligible = rng.random(count) < rng.choice([1, 0.9, 0.4, 0.03])
        k = max(1, int(eligible.sum() * rng.choice([1.1, 1, 0.93, 0.5, 0.1, 0.01, 0.001])))
        assert_exact(Index.build(rows, device="cuda"), rows, queries, k, eligible, only=eligible)


def test_a_thread_that_outlives_the_main_one_can_compile():
    script = """
import threading, numpy, sluicedb
index = sluicedb.Index.build(numpy.eye(5), device="cuda")
def search():
    threading.main_thread().join()
    print(index.search(numpy.eye(5)[3], 1).ids)
threading.Thread(target=search).start()
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, timeout=PATIENCE)
    assert done.stdout == "[3]\n", done.stderr


def test_a_long_mask_is_counted_and_listed():
    rows, queries = gaussian_on_gpu(5_000_011, 8), gaussian_on_gpu(3, 8)
    allowed = torch.arange(len(rows), device="cuda") % 1000 == 10
    scores, ids = expected(on_host(rows[allowed]), on_host(queries), 6000, "l2", live=6000)
    want = scores, np.where(ids < 0, -1, 1000 * ids + 10)
    assert_answers(Index.build(rows, "l2", device="cuda"), queries, 6000, want, only=allowed)


def test_a_deleted_index_frees_the_gpu():
    rows = gaussian_on_gpu(1_000_003, 384)
    release()
    before = torch.cuda.memory_allocated()
    index = Index.build(rows, device="cuda")
    for _ in range(3):
        index.search(rows[:1])
    held = index.memory()
    del index
    release()
    assert torch.cuda.memory_allocated() - before <= held.scratch < held.vectors
