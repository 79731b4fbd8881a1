"""Run a kernel on several cores.

Every thread calls the kernel with the same *cursor*, an int64 array, and claims pieces of the work by adding to its
first item atomically until it is past the end (see `intrinsics.claims`). The threads are those of `workers`. Numba's
own parallel loops are not used: they survive neither a fork nor concurrent callers.
"""

import os
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from queue import Empty, SimpleQueue
from typing import Any

import numba
import numpy as np

from sluicedb.core.arrays import Array
from sluicedb.core.cgroups import usable_cores
from sluicedb.host.buffers import INT64
from sluicedb.host.jit import Fields
from sluicedb.host.parallel_kernel import FAILED
from sluicedb.host.workers import Pool

CORES: int = numba.config.NUMBA_NUM_THREADS if "NUMBA_NUM_THREADS" in os.environ else usable_cores()
MIN_NS_PER_THREAD = 50_000  # less work than this does not pay for another thread
SPIN_NS = 100_000  # how long a thread with nothing to do stays awake, which spans the gap between two searches
LONG_NS = 200_000_000  # work that takes longer must be open to Ctrl-C
POLL_SECONDS = 0.05  # a signal that reaches another thread does not end a wait
STOP = 2**60  # a cursor value past the end of any work, which makes every thread stop
NO_ADDRESSES = np.empty((0, 0), INT64)

_max_threads = ContextVar("threads", default=CORES)
_pool = Pool()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_pool.reset)


class PerThread:
    """Scratch of which each thread needs its own: the result of `make(*arguments)`, an array or nested tuples of them.

    Every call of `make` must give the same shapes. It is called once for each thread, when that is first needed.
    """

    def __init__(self, make: Callable[..., Any], *arguments: object) -> None:
        self._make, self._arguments, self._addresses = make, arguments, NO_ADDRESSES
        self.copies = [make(*arguments)]
        self.bytes_each = sum([array.nbytes for array in _arrays(self.copies[0])])

    def addresses(self, threads: int) -> Array:
        """The address of each array, with a row for each of at least `threads` threads."""
        if len(self._addresses) < threads:
            self.copies += [self._make(*self._arguments) for _ in range(threads - len(self.copies))]
            self._addresses = np.array([[array.ctypes.data for array in _arrays(own)] for own in self.copies], INT64)
        return self._addresses


def _arrays(value: object) -> list[Array]:
    if isinstance(value, tuple):
        return [array for field in value for array in _arrays(field)]
    return [value] if isinstance(value, np.ndarray) else []


@contextmanager
def limit(count: int) -> Iterator[None]:
    """A context in which the calling thread's kernels use at most `count` threads."""
    token = _max_threads.set(count)
    try:
        yield
    finally:
        _max_threads.reset(token)


def worth_using(nanoseconds: float) -> int:
    """How many threads the calling thread would use for work that takes this long on one core."""
    if nanoseconds < 2 * MIN_NS_PER_THREAD:
        return 1
    return max(1, min(CORES, _max_threads.get(), int(nanoseconds // MIN_NS_PER_THREAD)))


def run_parallel(
    kernel: Callable[..., int], arguments: Fields, nanoseconds: float, most: int = 2**31, own: PerThread | None = None
) -> int:
    """Call a `parallel_kernel` as `kernel(cursor, *arguments)` on up to `most` threads, and sum the results.

    `nanoseconds` estimates the time of the whole job on one core, and decides how many threads are worth using.
    With `own`, the kernel gets its thread's copy of that scratch as one more argument.
    """
    cursor, threads = np.zeros(2, INT64), min(worth_using(nanoseconds), most) if most > 1 else 1
    threads = 1 + _pool.grow(threads - 1, SPIN_NS) if threads > 1 else 1
    scratch, addresses = ((), NO_ADDRESSES) if own is None else ((own.copies[0],), own.addresses(threads))
    call = _pool.board, threads, cursor, arguments, scratch, addresses
    if nanoseconds >= LONG_NS and threading.current_thread() is threading.main_thread():
        total = _run_interruptibly(lambda: kernel(*call), cursor)
    else:
        total = kernel(*call)
    if cursor[FAILED]:
        raise RuntimeError(f"the kernel {kernel.__name__} raised an exception")
    return total


def _run_interruptibly(work: Callable[[], int], cursor: Array) -> int:
    """Call `work` on a new thread and wait for it, because a thread inside a kernel cannot see Ctrl-C."""
    running = threading.RLock()  # by taking it, the caller waits for the work or cancels it
    outcomes: SimpleQueue[int | BaseException] = SimpleQueue()

    def run() -> None:
        if running.acquire(blocking=False):
            try:
                outcomes.put(work())
            except BaseException as error:
                outcomes.put(error)
            running.release()

    outcome = None
    try:
        try:
            threading.Thread(target=run, name="sluicedb", daemon=True).start()
        except RuntimeError:  # no thread can start, as at exit
            run()
        while outcome is None:
            with suppress(Empty):
                outcome = outcomes.get(timeout=POLL_SECONDS)
    except BaseException:
        cursor[0] = STOP
        running.acquire()  # leave no thread writing to the caller's buffers
        raise
    if isinstance(outcome, BaseException):
        raise outcome
    return outcome
