"""Any number of threads may search while one writes, and each search sees one snapshot."""

import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext

import numpy as np
import pytest
from helpers import PATIENCE, Model, assert_same, expected, gaussian, plans

from sluicedb import Index
from sluicedb.backends.cpu.dense.costs import Route
from sluicedb.host import threads

pytestmark = pytest.mark.compiled  # the interpreter keeps its state in globals


def in_threads(*jobs):
    with ThreadPoolExecutor(len(jobs)) as pool:
        return [future.result(PATIENCE) for future in [pool.submit(job) for job in jobs]]


def script(rng, model, queries, count):
    """Writes that each change the answer, and the answer before the first and after each."""
    writes, answers = [], [model.search(queries, 10)]
    for step in range(count):
        best = np.unique(answers[-1][1][:, :4])
        near = rng.choice(queries, len(best)) + 0.3 * gaussian(rng, len(best))
        name, arguments = [
            ("add", [np.concatenate([near[:2], gaussian(rng, 200), near[2:]])]),
            ("update", [best, near]),
            ("remove", [best]),
        ][step % 3]
        model = getattr(model, name)(*arguments)
        writes.append((name, arguments))
        answers.append(model.search(queries, 10))
    return writes, answers


def assert_searches_see_whole_writes(rng, device, own_context, convert):
    rows, queries = gaussian(rng, 3000), gaussian(rng, 2)
    writes, answers = script(rng, Model(rows, "l2"), queries, 96)
    index, remaining = Index.build(rows, "l2", device=device), iter(writes)
    searched = threading.Semaphore(0)
    finished = 0

    def write(count, done):
        nonlocal finished
        try:
            with own_context():
                for _ in range(count):
                    assert searched.acquire(timeout=PATIENCE)
                    name, arguments = next(remaining)
                    getattr(index, name)(*map(convert, arguments))
                    finished += 1
        finally:
            done.set()

    def read(done):
        with own_context():
            while not done.is_set():
                oldest = finished
                searched.release()
                scores, ids = (part.tolist() for part in index.search(convert(queries), 10))
                possible = answers[oldest : finished + 2]  # a write is visible a moment before it is counted
                assert (scores, ids) in [(scores.tolist(), ids.tolist()) for scores, ids in possible]

    for _ in plans(index):
        done = threading.Event()
        in_threads(*[lambda done=done: read(done)] * 3, lambda done=done: write(12, done))
        assert_same(index.search(queries, 10), answers[finished])


def test_searches_beside_a_writer(device, rng):
    assert_searches_see_whole_writes(rng, device, nullcontext, np.asarray)


@pytest.mark.gpu
def test_searches_beside_a_writer_each_on_its_own_stream(rng, torch):
    assert_searches_see_whole_writes(
        rng, "cuda", lambda: torch.cuda.stream(torch.cuda.Stream()), lambda array: torch.tensor(array, device="cuda")
    )


def test_threads_do_not_share_scratch(device, rng):
    """Searches of one shape, which would pick the same buffers, but with queries and filters of their own."""
    rows = gaussian(rng, 20_000)
    index, start = Index.build(rows, device=device), threading.Barrier(4)

    def job(queries, only):
        want = expected(rows, queries, 10, "cosine", only)

        def search():
            start.wait(PATIENCE)
            for _ in range(15):
                assert_same(index.search(queries, 10, only=only), want)

        return search

    jobs = [job(gaussian(rng, 2), only) for only in (None, None, *(rng.random((2, len(rows))) < 0.5))]
    for _ in plans(index):
        in_threads(*jobs)


def test_saving_beside_a_writer(device, rng, tmp_path):
    """Each update gives every row the same new vector, so a file that mixes two versions has two scores."""
    versions = gaussian(rng, 30)
    index, done = Index.build(np.tile(versions[0], (5000, 1)), "l2", device=device), threading.Event()

    def write():
        try:
            for vector in versions[1:]:
                index.update(range(5000), np.tile(vector, (5000, 1)))
        finally:
            done.set()

    def save():
        last = False
        while not last:
            last = done.is_set()
            index.save(tmp_path / "index")
            scores, _ = Index.load(tmp_path / "index", device="cpu").search(versions[0], 5001)
            assert (len(scores), len(set(scores))) == (5000, 1)

    in_threads(save, write)


@pytest.mark.parametrize("two_pass", [False, True], ids=["scan", "two passes"])
def test_sixteen_threads_share_a_batch_of_uneven_parts(rng, monkeypatch, two_pass):
    rows, queries = gaussian(rng, 3000), gaussian(rng, 301)
    index, route = Index.build(rows, device="cpu"), Route(1e8, False, 8, 16) if two_pass else Route(1e8)
    monkeypatch.setattr(threads, "CORES", 16)
    monkeypatch.setattr("sluicedb.backends.cpu.dense.search.route", lambda *_: route)
    with threads.limit(16):
        assert_same(index.search(queries, 10), expected(rows, queries, 10, "cosine"))
        queries[200] = np.nan
        with pytest.raises(ValueError, match="200"):
            index.search(queries, 10)
