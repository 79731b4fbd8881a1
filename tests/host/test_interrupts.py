"""Ctrl-C abandons long work and leaves an index as it was. No signal handler or fork makes a write hang."""

import contextlib
import itertools
import os
import signal
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from helpers import PATIENCE, Model, gaussian, in_forked_child

from sluicedb import IVFPQ, Index, SparseIndex, TextIndex
from sluicedb.host import threads


def press():
    os.kill(os.getpid(), signal.SIGINT)


def test_long_kernels_are_told_to_stop_and_are_waited_for():
    first, started, stopped = threading.Lock(), [], []

    def kernel(cursor):
        assert threading.current_thread() is not threading.main_thread()
        started.append(True)
        threading.Event().wait(0.1)  # for the other threads to start
        if first.acquire(blocking=False):
            press()
        for _ in range(3000):
            if cursor[0] >= threads.STOP:
                return stopped.append(True)
            threading.Event().wait(0.01)

    with pytest.raises(KeyboardInterrupt):
        threads.run_parallel(kernel, threads.LONG_NS)
    assert len(stopped) == len(started) > 0


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
@pytest.mark.parametrize("raises", [False, True], ids=["a handler that shares work too", "Ctrl-C"])
def test_a_signal_at_any_line_of_sharing_work_leaves_the_threads_working(raises):
    def squares():
        return sorted(threads.run_each(lambda number: number**2, [(number,) for number in range(9)], 1e7, 2))

    def interrupt_every_line():
        threads.CORES, right = 2, [number**2 for number in range(9)]
        for moment in itertools.count():
            lines = itertools.count()

            def trace(frame, event, _, moment=moment, lines=lines):
                if frame.f_code.co_filename == threads.__file__ and next(lines) == moment:
                    if raises:
                        raise KeyboardInterrupt
                    assert squares() == right
                return trace

            with threads.limit(2), contextlib.suppress(KeyboardInterrupt):
                sys.settrace(trace)
                try:
                    assert squares() == right
                finally:
                    sys.settrace(None)
            if next(lines) <= moment:
                break
        both = threading.Barrier(2, timeout=PATIENCE)
        with threads.limit(2):
            return moment > 20 and len(threads.run_parallel(lambda _: both.wait(), 1e7)) == 2

    assert in_forked_child(interrupt_every_line) == (True, 0)


@pytest.mark.compiled
@pytest.mark.parametrize("step", ["assign", "squares", "sketch"])
@pytest.mark.parametrize("count", [2, 3000], ids=["in place", "growing"])
def test_an_interrupted_write_changes_nothing(device, rng, monkeypatch, step, count):
    rows, more = gaussian(rng, 300), gaussian(rng, count)
    index = Index.build(rows, device=device)
    backend = index._version.backend
    run = getattr(backend, step)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(backend, step, lambda *arguments: (run(*arguments), press())[0])
        index.add(more)
    model = Model(rows, "cosine")
    model.assert_describes(index, more[:2])
    index.add(more)
    model.add(more).assert_describes(index, more[:2], 5)


@pytest.fixture(params=[Index, IVFPQ, SparseIndex, TextIndex], ids=lambda kind: kind.__name__)
def index_and_rows(request):
    """An index of three rows, and those rows."""
    rows = {SparseIndex: [{1: 1}, {2: 1}, {3: 1}], TextIndex: ["owl", "barn", "nest"]}.get(request.param, np.eye(3))
    return request.param.build(rows, device="cpu"), rows


class FirstRow:
    """Row 0, as an array that calls back when a write reads it, which is while that write holds the lock."""

    def __init__(self, callback):
        self._callback = callback

    def __array__(self, dtype=None, copy=None):
        self._callback()
        return np.array([0])


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_write_from_a_signal_handler_during_another_is_refused(index_and_rows):
    index, rows = index_and_rows

    def write_twice_at_once():
        signal.signal(signal.SIGUSR1, lambda *_: index.add(rows))
        with pytest.raises(RuntimeError, match="already writing"):
            index.remove(FirstRow(lambda: signal.raise_signal(signal.SIGUSR1)))
        return len(index), index.add(rows)

    assert in_forked_child(write_twice_at_once) == ((3, range(3, 6)), 0)


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_refused_inner_write_leaves_the_outer_one_whole(index_and_rows):
    index, rows = index_and_rows

    def write_inside():
        for _ in range(2):
            with pytest.raises(RuntimeError, match="already writing"):
                index.add(rows)

    def write_outside():
        index.remove(FirstRow(write_inside))
        return len(index), index.row_count

    assert in_forked_child(write_outside) == ((2, 3), 0)


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_write_in_progress_holds_up_other_threads_but_not_a_forked_child(index_and_rows):
    (index, rows), inside, release = index_and_rows, threading.Event(), threading.Event()
    with ThreadPoolExecutor(2) as pool:
        try:
            first = pool.submit(index.remove, FirstRow(lambda: (inside.set(), release.wait(PATIENCE))))
            assert inside.wait(PATIENCE)
            assert in_forked_child(lambda: (index.add(rows), len(index))) == ((range(3, 6), 6), 0)
            second = pool.submit(index.add, rows)
            with pytest.raises(TimeoutError):
                second.result(0.05)
        finally:
            release.set()
        first.result(PATIENCE)
        assert (second.result(PATIENCE), len(index)) == (range(3, 6), 5)
