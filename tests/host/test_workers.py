"""Work that is shared between threads is done exactly once, whatever else the process is doing."""

import contextlib
import itertools
import os
import signal
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from helpers import PATIENCE, in_forked_child, run_python

from sluicedb.host import threads, workers
from sluicedb.host.intrinsics import claims, fetch_add
from sluicedb.host.parallel_kernel import parallel_kernel

pytestmark = pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")

MUCH_NS = threads.LONG_NS / 2


@parallel_kernel
def tally(cursor, visits, own):
    claimed = 0
    for i in claims(cursor, len(visits), 1):
        if visits[i] < 0:
            raise ValueError
        visits[i] += 1
        own[0] += 1
        claimed += 1
    return claimed


@parallel_kernel
def meet(cursor, counts, wanted):
    """Count this thread in, wait until `wanted` threads have come or all are told to stop, and count it out."""
    fetch_add(counts, 1)
    while fetch_add(counts, 0) < wanted and fetch_add(cursor, 0) < threads.STOP:
        pass
    fetch_add(counts[1:], 1)
    return 1


@pytest.fixture(autouse=True)
def six_threads(monkeypatch):
    monkeypatch.setattr(threads, "CORES", 6)
    with threads.limit(6):
        assert done_once()  # compiles before any fork
        yield


def done_once(items=5000, nanoseconds=MUCH_NS):
    visits, own = np.zeros(items, np.int64), threads.PerThread(np.zeros, 1, np.int64)
    total = threads.run_parallel(tally, (visits,), nanoseconds, own=own)
    return total == sum(own.copies)[0] == items and bool((visits == 1).all())


def threads_that_meet(wanted, nanoseconds=MUCH_NS, most=99):
    return threads.run_parallel(meet, (np.zeros(2, np.int64), wanted), nanoseconds, most)


def wait_until(condition):
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.001)


def all_asleep():
    board = threads._pool.board
    return board[workers.FIRST_WORKER :, workers.ASLEEP].sum() == board[workers.POOL, workers.STARTED]


def test_idle_workers_sleep_and_all_of_them_wake():
    for nanoseconds in (MUCH_NS, MUCH_NS, threads.LONG_NS):
        assert threads_that_meet(6, nanoseconds) == 6
        wait_until(all_asleep)


def test_no_more_threads_join_than_are_allowed():
    assert threads_that_meet(3, most=3) == threads_that_meet(3, 3 * threads.MIN_NS_PER_THREAD) == 3
    with threads.limit(2):
        assert threads_that_meet(2) == 2


@pytest.mark.parametrize("spin_ns", [0, 20_000])
@pytest.mark.parametrize("callers", [1, 4, workers.MAX_JOBS + 8])
def test_concurrent_callers(monkeypatch, callers, spin_ns):
    monkeypatch.setattr(threads, "SPIN_NS", spin_ns)
    monkeypatch.setattr(threads._pool, "_cores", 99)

    def call_often(_):
        with threads.limit(6):
            return all(done_once(items) for items in [0, 1, 50, 5000] * (200 // callers))

    with ThreadPoolExecutor(callers) as pool:
        assert all(pool.map(call_often, range(callers), timeout=PATIENCE))
    wait_until(all_asleep)


def test_a_caller_does_not_wait_for_busy_workers_and_gets_them_when_they_are_free():
    def first_job():
        with threads.limit(6):
            return threads.run_parallel(meet, (counts, 99), MUCH_NS)

    def in_a_new_pool():
        with ThreadPoolExecutor(1) as pool:
            first = pool.submit(first_job)
            wait_until(lambda: counts[0] == 6)
            alone = done_once()
            threading.Timer(0.02, counts.fill, [99]).start()
            return alone, threads_that_meet(6), first.result()

    counts = np.zeros(2, np.int64)
    threads_that_meet(1)
    assert in_forked_child(in_a_new_pool) == ((True, 6, 6), 0)


@pytest.mark.parametrize("nanoseconds", [0, MUCH_NS, threads.LONG_NS])
def test_an_exception_in_a_kernel_reaches_the_caller(nanoseconds):
    with pytest.raises(RuntimeError, match="tally raised"):
        threads.run_parallel(tally, (np.full(99, -1),), nanoseconds, own=threads.PerThread(np.zeros, 1, np.int64))
    assert done_once()


def test_work_is_done_when_no_thread_can_start():
    def refuse(_):
        raise RuntimeError("can't start new thread")

    def work_alone():
        threading.Thread.start = refuse
        return done_once(), done_once(nanoseconds=threads.LONG_NS)

    assert in_forked_child(work_alone) == ((True, True), 0)


def test_the_interpreter_exits_while_workers_are_busy():
    code = """
import threading
import numpy as np
from sluicedb.backends.cpu.dense.exact_score import squared_norms

def keep_working():
    while True:
        squared_norms(rows)

rows = np.ones((20_000, 100), np.float32)
print(squared_norms(rows).sum())
threading.Thread(target=keep_working, daemon=True).start()
"""
    assert run_python(code, NUMBA_NUM_THREADS="4") == "2000000.0"


def test_long_kernels_are_told_to_stop_and_are_waited_for():
    counts = np.zeros(2, np.int64)
    threading.Thread(target=lambda: (wait_until(lambda: counts[0] == 6), os.kill(os.getpid(), signal.SIGINT))).start()
    with pytest.raises(KeyboardInterrupt):
        threads.run_parallel(meet, (counts, 99), threads.LONG_NS)
    assert counts.tolist() == [6, 6]


@pytest.mark.parametrize("nanoseconds", [MUCH_NS, threads.LONG_NS])
@pytest.mark.parametrize("raises", [False, True], ids=["a handler that shares work too", "Ctrl-C"])
def test_a_signal_at_any_line_of_sharing_work_leaves_the_threads_working(raises, nanoseconds):
    def interrupt_every_line():
        for moment in itertools.count():
            lines = itertools.count()

            def trace(frame, event, _, moment=moment, lines=lines):
                if frame.f_code.co_filename in (threads.__file__, workers.__file__) and next(lines) == moment:
                    if raises:
                        raise KeyboardInterrupt
                    assert done_once(9, nanoseconds)
                return trace

            with threads.limit(2), contextlib.suppress(KeyboardInterrupt):
                sys.settrace(trace)
                try:
                    assert done_once(9, nanoseconds)
                finally:
                    sys.settrace(None)
            if next(lines) <= moment:
                return moment > 20 and threads_that_meet(6) == 6

    threads_that_meet(1)
    assert in_forked_child(interrupt_every_line) == (True, 0)
