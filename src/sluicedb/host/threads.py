"""Run a kernel on several cores.

Kernels release the GIL, so a pool of plain threads runs them in parallel. Every thread is handed the same *cursor*, an
int64 array of one item, and claims pieces of the work by adding to it atomically until it is past the end (see
`intrinsics.claims`). Numba's own parallel loops are not used: they survive neither a fork nor concurrent callers.
"""

import functools
import os
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from queue import Empty, SimpleQueue
from typing import Any, TypeVar

import numba
import numpy as np
from numpy.typing import NDArray

from sluicedb.core.cgroups import usable_cores

Result = TypeVar("Result")
Cursor = NDArray[np.int64]

CORES: int = numba.config.NUMBA_NUM_THREADS if "NUMBA_NUM_THREADS" in os.environ else usable_cores()
MIN_NS_PER_THREAD = 150_000  # less work than this does not pay for waking a thread
LONG_NS = 200_000_000  # work that takes longer must be open to Ctrl-C
POLL_SECONDS = 0.05  # a signal that reaches another thread does not end a wait
STOP = 2**60  # a cursor value past the end of any work, which makes every thread stop

_max_threads = ContextVar("threads", default=CORES)


class _ThreadPool:
    """Worker threads. Unlike `ThreadPoolExecutor`, it takes no lock that Ctrl-C or a signal handler could find held."""

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        """Forget all threads and tasks, as a forked child must."""
        self.tasks: SimpleQueue[Callable[[], None]] = SimpleQueue()
        self.size = 0

    def grow(self, count: int) -> int:
        """Start threads until there are `count`, and return `count` or, if some could not start, how many there are."""
        with suppress(RuntimeError):  # no thread can start, as at exit
            while self.size < count:
                threading.Thread(target=self._serve, name="sluicedb", daemon=True).start()
                self.size += 1
        return min(self.size, count)

    def _serve(self) -> None:
        while True:
            self.tasks.get()()


_pool = _ThreadPool()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_pool.reset)


@contextmanager
def limit(count: int) -> Iterator[None]:
    """A context in which the calling thread's kernels use at most `count` threads."""
    token = _max_threads.set(count)
    try:
        yield
    finally:
        _max_threads.reset(token)


def run_parallel(work: Callable[[Cursor], Result], nanoseconds: float, most: int = CORES) -> list[Result]:
    """Call `work(cursor)` on up to `most` threads, and return the results of the calls in no order.

    `nanoseconds` estimates the time of the whole job on one core, and decides how many threads are worth waking.
    A thread inside a kernel cannot see Ctrl-C, so the main thread leaves long work to the pool and only waits.
    """
    cursor = np.zeros(1, np.int64)
    useful = nanoseconds // MIN_NS_PER_THREAD
    threads = max(1, min(CORES, _max_threads.get(), most, int(useful))) if useful > 1 else 1
    if threads == 1 and nanoseconds < LONG_NS:
        return [work(cursor)]
    only_waits = nanoseconds >= LONG_NS and threading.current_thread() is threading.main_thread()
    # A worker holds one lock while it works. By taking it, the caller waits for that worker or cancels its task.
    locks = [threading.RLock() for _ in range(_pool.grow(threads if only_waits else threads - 1))]
    pending = [work]
    results: list[Result] = []
    errors: list[BaseException] = []
    finished: SimpleQueue[None] = SimpleQueue()

    def task(lock: "threading.RLock") -> None:
        if lock.acquire(blocking=False):
            try:
                results.append(pending[0](cursor))
            except BaseException as error:
                cursor[0] = STOP
                errors.append(error)
            lock.release()
            finished.put(None)

    try:
        for lock in locks:
            _pool.tasks.put(functools.partial(task, lock))
        if not (only_waits and locks):
            results.append(work(cursor))
        while not (results or errors):
            with suppress(Empty):
                finished.get(timeout=POLL_SECONDS)
        for lock in locks:
            while not lock.acquire(timeout=POLL_SECONDS):
                pass
    except BaseException:
        cursor[0] = STOP
        for lock in locks:  # leave no thread writing to the caller's buffers
            lock.acquire()
        raise
    # A cancelled task may still be queued, and must not keep the caller's buffers alive.
    pending.clear()
    if errors:
        raise errors.pop()
    return [results.pop() for _ in range(len(results))]


def run_each(work: Callable[..., Result], jobs: list[tuple[Any, ...]], nanoseconds: float, most: int) -> list[Result]:
    """Call `work(*job)` for every job, on threads as `run_parallel` does, and return the results in no order."""
    waiting = iter(jobs)  # `next` is atomic, so each job goes to one thread

    def drain(cursor: Cursor) -> "list[Result]":
        return [work(*job) for job in waiting if cursor[0] != STOP]

    return [result for some in run_parallel(drain, nanoseconds, min(most, len(jobs))) for result in some]
