"""Run a kernel on several cores. Numba's own parallel loops survive neither fork nor concurrent callers."""

import collections
import functools
import os
import threading
from collections.abc import Callable, Iterator, Sequence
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
WORTH_A_THREAD_NS = 150_000
LONG_NS = 200_000_000
POLL_SECONDS = 0.05  # a signal that reaches another thread does not end a wait
STOP = 2**60  # a cursor past every piece

_limit = ContextVar("threads", default=CORES)


class _Pool:
    """Worker threads. Unlike `ThreadPoolExecutor`, it takes no lock that Ctrl-C or a signal handler could find held."""

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        """Forget all threads and tasks, as a forked child must."""
        self.tasks: SimpleQueue[Callable[[], None]] = SimpleQueue()
        self.size = 0

    def grow(self, count: int) -> int:
        """Start threads until there are `count`, and return how many of those there are."""
        with suppress(RuntimeError):  # no thread can start, as at exit
            while self.size < count:
                threading.Thread(target=self._serve, name="sluicedb", daemon=True).start()
                self.size += 1
        return min(self.size, count)

    def _serve(self) -> None:
        while True:
            self.tasks.get()()


_pool = _Pool()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_pool.reset)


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
    if threads == 1 and nanoseconds < LONG_NS:
        return [work(cursor)]
    watching = nanoseconds >= LONG_NS and threading.current_thread() is threading.main_thread()
    # A worker holds one lock while it works. By taking it, the caller waits for that worker or cancels its task.
    locks = [threading.RLock() for _ in range(_pool.grow(threads if watching else threads - 1))]
    results: list[Result] = []
    errors: list[BaseException] = []
    finished: SimpleQueue[None] = SimpleQueue()

    def task(lock: "threading.RLock") -> None:
        if lock.acquire(blocking=False):
            try:
                results.append(work(cursor))
            except BaseException as error:
                cursor[0] = STOP
                errors.append(error)
            lock.release()
            finished.put(None)

    try:
        for lock in locks:
            _pool.tasks.put(functools.partial(task, lock))
        if not (watching and locks):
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
    if errors:
        raise errors.pop()
    return results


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
