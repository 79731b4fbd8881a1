"""What every in-memory index is built on: immutable versions, and one writer at a time.

An index holds its current version in one attribute. A search reads that attribute once, and needs no lock. A write
takes the write lock, makes the next version, and publishes it with one assignment. So a search never sees half of a
write, and a write that raises changes nothing.
"""

import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, Any, Generic, NoReturn, Protocol, TypeVar

from sluicedb.core.device import ArrayBackend, Device
from sluicedb.core.errors import ConcurrencyError, InputTypeError
from sluicedb.core.rowset import RowSet


class CountsRows(Protocol):
    """What `IndexReader` needs from a version."""

    @property
    def backend(self) -> ArrayBackend: ...

    @property
    def row_count(self) -> int:
        """How many rows were ever added."""

    @property
    def live(self) -> int:
        """How many of those have not been removed."""


Version = TypeVar("Version")
CountedVersion = TypeVar("CountedVersion", bound=CountsRows)


class IndexReader(Generic[CountedVersion]):
    """The reading side of an index. Alone, it is a snapshot: its version never changes."""

    def __init__(self, version: CountedVersion, device: Device) -> None:
        self._version, self._device, self._backend = version, device, version.backend

    @property
    def device(self) -> Device:
        """Where the index lives, such as "cpu" or "cuda:0". Its `reason` says why."""
        return self._device

    @property
    def row_count(self) -> int:
        """How many rows were ever added, which is the length of a mask."""
        return self._version.row_count

    def __len__(self) -> int:
        return self._version.live

    def __reduce__(self) -> NoReturn:
        raise InputTypeError("an index cannot be pickled or copied; use save and load")

    def row_set(self) -> RowSet:
        """Make an empty set of row numbers on the index's device, for `exclude` and `only`.

        Returns
        -------
        RowSet
        """
        return RowSet(self._backend, lambda: self.row_count)


class IndexWriter(Generic[Version]):
    """The writing side of an index. A subclass sets `_write_lock`, and `IndexReader` or the subclass sets the rest."""

    __slots__ = ()

    _version: Version
    _backend: ArrayBackend
    _write_lock: "WriteLock"

    @contextmanager
    def _writing(self) -> Iterator[Version]:
        """Hold the write lock with the device selected, and give the current version."""
        with self._write_lock.held(), self._backend.guard():
            yield self._version

    def _publish(self, version: Version) -> None:
        """Make a version current, once other threads and streams can see its buffers."""
        self._backend.wait()
        self._version = version  # type: ignore[misc]


@dataclass
class _ProcessLock:
    # The lock is re-entrant, so that a thread that comes back reaches the flag instead of waiting for itself.
    lock: threading.RLock = field(default_factory=threading.RLock)
    writing: bool = False


class WriteLock:
    """Lets one thread write at a time.

    A write that starts inside another on the same thread, as in a signal handler, raises RuntimeError. A forked child
    has a lock of its own, because the thread that held its parent's does not exist there to release it.
    """

    def __init__(self) -> None:
        self._by_process: dict[int, _ProcessLock] = {}

    @contextmanager
    def held(self) -> Iterator[None]:
        """Wait for other threads' writes, and hold the lock while the body runs."""
        process = os.getpid()
        own = self._by_process.get(process) or self._by_process.setdefault(process, _ProcessLock())
        with own.lock:
            if own.writing:
                raise ConcurrencyError(
                    "this thread is already writing to the index, so it cannot start another write from a signal "
                    "handler, a generator or a callback; write after the first call returns. Nothing was changed."
                )
            try:
                own.writing = True
                yield
            finally:
                own.writing = False


if TYPE_CHECKING:
    lazy = cached_property
else:

    class lazy(cached_property):
        """Without the lock that Python 3.11 takes, which a forked child could inherit held.

        Racing threads may each compute a value, but all get the same one.
        """

        def __get__(self, instance: Any, owner: type | None = None) -> Any:
            return self if instance is None else vars(instance).setdefault(self.attrname, self.func(instance))
