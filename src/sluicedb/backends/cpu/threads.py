"""Run a kernel on several cores. Numba's own parallel loops survive neither fork nor concurrent callers."""

import os
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from typing import TypeVar

import numba
import numpy as np
from numpy.typing import NDArray

Result = TypeVar("Result")

CORES: int = numba.config.NUMBA_NUM_THREADS
WORTH_A_THREAD_NS = 150_000

_pool: ThreadPoolExecutor
_limit = ContextVar("threads", default=CORES)


def _new_pool() -> None:
    global _pool
    _pool = ThreadPoolExecutor(max(1, CORES - 1), "sluicedb")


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


def share(work: Callable[[NDArray[np.int64]], Result], nanoseconds: float, most: int = CORES) -> list[Result]:
    """Call `work` on as many threads as its estimated time deserves. Each claims pieces from the cursor it is given."""
    cursor = np.zeros(1, np.int64)
    threads = min(CORES, _limit.get(), most, int(nanoseconds // WORTH_A_THREAD_NS))
    if threads <= 1:
        return [work(cursor)]
    jobs = []
    with suppress(RuntimeError):  # no thread can start, as at exit: this one does it all
        for _ in range(threads - 1):
            jobs.append(_pool.submit(work, cursor))
    try:
        mine = work(cursor)
    finally:  # even if interrupted, leave no thread writing to the caller's buffers
        others = [job.result() for job in jobs if not job.cancel()]
    return [mine, *others]
