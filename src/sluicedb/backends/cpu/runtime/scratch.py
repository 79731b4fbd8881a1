"""A pool of scratch buffers for all CPU searches. Allocating them anew would take as long as a small search does.

    with scratch.borrow(new_buffers, dim, k) as buffers:
        some_kernel(..., buffers)

The pool takes no lock: it uses only atomic operations on a dict and on lists, and lends each set of buffers to one
borrower at a time. It is therefore safe in threads, in signal handlers and after a fork.
"""

from collections.abc import Callable, Hashable
from typing import Any, Generic, TypeVar

from sluicedb.host import threads

Buffers = TypeVar("Buffers", bound=tuple[Any, ...])

MAX_KEPT_BYTES = 2**20  # a larger set of buffers is freed after use
MAX_KEYS = 16  # the pool is emptied when it has seen more combinations of maker and arguments than this


class Lease(Generic[Buffers]):
    """A context that gives a set of buffers, and returns them to the pool unless an exception was raised."""

    def __init__(self, key: Hashable, buffers: Buffers) -> None:
        self._key, self._buffers, self.nbytes = key, buffers, _nbytes(buffers)

    def __enter__(self) -> Buffers:
        return self._buffers

    def __exit__(self, error_type: object, error: object, traceback: object) -> None:
        if error is None and self.nbytes <= MAX_KEPT_BYTES:
            _idle.setdefault(self._key, []).append(self)


_idle: dict[Hashable, list[Lease[Any]]] = {}


def borrow(make: Callable[..., Buffers], *arguments: Hashable) -> Lease[Buffers]:
    """Lend the result of `make(*arguments)`, a tuple of arrays or of such tuples, as its last borrower left it."""
    key = make, arguments
    try:
        return _idle[key].pop()
    except LookupError:
        idle_bytes = sum(lease.nbytes for leases in _idle.copy().values() for lease in leases)
    if len(_idle) > MAX_KEYS or idle_bytes > MAX_KEPT_BYTES * (threads.CORES + 3):
        _idle.clear()
    return Lease(key, make(*arguments))


def _nbytes(buffers: tuple[Any, ...]) -> int:
    return sum([_nbytes(part) if isinstance(part, tuple) else part.nbytes for part in buffers])
