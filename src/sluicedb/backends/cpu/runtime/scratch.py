"""A pool of scratch buffers for all CPU searches. Allocating them anew would take as long as a small search does.

    with scratch.borrow(new_buffers, dim, k) as own:
        threads.run_parallel(some_kernel, arguments, nanoseconds, own=own)

The pool takes no lock: it uses only atomic operations on a dict and on lists, and lends each set of buffers to one
borrower at a time. It is therefore safe in threads, in signal handlers and after a fork.
"""

from collections.abc import Callable, Hashable
from typing import Any

from sluicedb.host import threads

MAX_KEPT_BYTES = 2**20  # for one thread; larger buffers are freed after use
MAX_KEYS = 16  # the pool is emptied when it has seen more combinations of maker and arguments than this


class Lease:
    """A context that gives each thread's buffers, and returns them to the pool unless an exception was raised."""

    def __init__(self, key: Hashable, own: threads.PerThread) -> None:
        self._key, self._own, self.nbytes = key, own, 0

    def __enter__(self) -> threads.PerThread:
        return self._own

    def __exit__(self, error_type: object, error: object, traceback: object) -> None:
        own = self._own
        if error is None and own.bytes_each <= MAX_KEPT_BYTES:
            if self.nbytes != (nbytes := own.bytes_each * len(own.copies)):
                self.nbytes = nbytes
                _make_room(nbytes)
            _idle.setdefault(self._key, []).append(self)


_idle: dict[Hashable, list[Lease]] = {}


def borrow(make: Callable[..., Any], *arguments: Hashable) -> Lease:
    """Lend a result of `make(*arguments)` for each thread, as the last borrower left them."""
    key = make, arguments
    try:
        return _idle[key].pop()
    except LookupError:
        return Lease(key, threads.PerThread(make, *arguments))


def _make_room(nbytes: int) -> None:
    """Empty the pool if it would be too large with `nbytes` more."""
    idle_bytes = sum(lease.nbytes for leases in _idle.copy().values() for lease in leases)
    if len(_idle) > MAX_KEYS or idle_bytes + nbytes > MAX_KEPT_BYTES * (threads.CORES + 4):
        _idle.clear()
