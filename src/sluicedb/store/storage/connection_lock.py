"""The lock by which threads share SQLite connections. No signal handler, finaliser or fork can deadlock on it.

It does not make writers take turns; the folder's lock does that. Unlike an in-memory index's `WriteLock`, it can defer
work until it is free, so that closing never waits, and it can be held across a fork.
"""

import threading
import weakref
from collections import deque
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

from sluicedb.core.errors import ConcurrencyError
from sluicedb.core.files.filesystem import on_fork
from sluicedb.core.types import Result


class ConnectionLock:
    """A mutex that runs a function. It is no context manager, because Ctrl-C can strike inside `__enter__`."""

    def __init__(self) -> None:
        self._deferred: deque[Callable[[], object]] = deque()
        self._reset()
        _locks.add(self)

    def refuse_reentry(self) -> None:
        """Raise if this thread holds the lock or waits for it, as it does when a signal handler calls back in."""
        if threading.get_ident() in self._threads:
            raise ConcurrencyError(
                "this call interrupted another on the same collection, as a signal handler does; set a flag in the "
                "handler, and make the call after it has returned"
            )

    def run(self, work: Callable[..., Result], *arguments: Any) -> Result:
        """Call `work(*arguments)` under the lock."""
        self.refuse_reentry()
        threads, thread = self._threads, threading.get_ident()
        try:
            threads.add(thread)
            with self._lock:
                return work(*arguments)
        finally:
            threads.discard(thread)
            self._run_deferred_if_free()

    def when_free(self, work: Callable[[], object]) -> None:
        """Call `work` under the lock without waiting: now, or else when the last thread that uses the lock leaves."""
        self._deferred.append(work)
        self._run_deferred_if_free()

    def try_hold(self, held: ExitStack, seconds: float) -> bool:
        """Try for `seconds` to take the lock until `held` closes. This works even inside a call that has the lock."""
        if (thread := threading.get_ident()) not in self._threads:
            held.callback(self._run_deferred_if_free)
            held.callback(self._threads.discard, thread)
            self._threads.add(thread)
        if acquired := self._lock.acquire(timeout=seconds):
            held.callback(self._lock.release)
        return acquired

    def _run_deferred_if_free(self) -> None:
        if self._deferred and not self._threads:
            self.run(self._run_deferred)

    def _run_deferred(self) -> None:
        while self._deferred:
            self._deferred.popleft()()

    def _reset(self) -> None:
        self._lock = threading.RLock()
        self._threads: set[int] = set()  # the threads that hold the lock or wait for it


_locks: weakref.WeakSet[ConnectionLock] = weakref.WeakSet()


def _after_fork() -> None:
    """Give a child free locks, because the threads that held them do not exist there."""
    for lock in _locks:
        lock._reset()


on_fork(after_in_child=_after_fork)
