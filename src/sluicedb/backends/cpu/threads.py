"""Run a kernel on several cores. Numba's own parallel loops survive neither fork nor concurrent callers."""

import collections
import os
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from typing import Any, TypeVar

import numba
import numpy as np
from numpy.typing import NDArray

from sluicedb.cgroups import usable_cores

Result = TypeVar("Result")
Cursor = NDArray[np.int64]

CORES: int = numba.config.NUMBA_NUM_THREADS if "NUMBA_NUM_THREADS" in os.environ else usable_cores()
WORTH_A_THREAD_NS = 150_000
LONG_NS = 200_000_000
STOP = 2**60  # a cursor past every piece

_pool: ThreadPoolExecutor
_limit = ContextVar("threads", default=CORES)
_caller = threading.local()  # `sharing` is set while a thread is in a call to the pool


def _new_pool() -> None:
    global _pool
    _pool = ThreadPoolExecutor(CORES, "sluicedb")


_new_pool()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_new_pool)


@contextmanager
def limited(count: int) -> Iterator[None]:
    """Within it, the calling thread's kernels use at most this many threads."""
    token = _limit.set(count)
    try:
        yield
    finally:
        _limit.reset(token)


def share(work: Callable[[Cursor], Result], nanoseconds: float, most: int = CORES) -> list[Result]:
    """Call `work` on as many threads as its estimated time deserves. Each claims pieces from the cursor it is given.

    A thread inside a kernel cannot see Ctrl-C, so the main thread leaves long work to others and only waits.
    """
    cursor = np.zeros(1, np.int64)
    worth = nanoseconds // WORTH_A_THREAD_NS
    threads = max(1, min(CORES, _limit.get(), most, int(worth))) if worth > 1 else 1
    # A signal handler works alone, because the call that it interrupted may hold the pool's locks.
    if (threads == 1 and nanoseconds < LONG_NS) or getattr(_caller, "sharing", False):
        return [work(cursor)]
    watching = nanoseconds >= LONG_NS and threading.current_thread() is threading.main_thread()
    jobs = []
    try:
        _caller.sharing = True
        with suppress(RuntimeError):  # no thread can start, as at exit: this one does it all
            for _ in range(threads if watching else threads - 1):
                jobs.append(_pool.submit(work, cursor))
        while watching and wait(jobs, 0.05).not_done:  # a signal that reaches another thread does not end a wait
            pass
        mine = [] if watching and jobs else [work(cursor)]
    except BaseException:
        cursor[0] = STOP
        raise
    finally:  # leave no thread writing to the caller's buffers
        try:
            others = [job.result() for job in jobs if not job.cancel()]
        finally:
            _caller.sharing = False
    return mine + others


def each(work: Callable[..., Result], jobs: Sequence[tuple[Any, ...]], nanoseconds: float, most: int) -> list[Result]:
    """Call `work(*job)` for every job, and return the results in no order."""
    waiting = collections.deque(jobs)

    def drain(cursor: Cursor) -> "list[Result]":
        done = []
        while cursor[0] != STOP:
            try:
                job = waiting.popleft()
            except IndexError:
                break
            done.append(work(*job))
        return done

    return [result for some in share(drain, nanoseconds, min(most, len(jobs))) for result in some]
