"""A lock between threads that a signal handler, a finaliser or a fork cannot turn into a deadlock."""

import os
import threading
import weakref
from collections import deque
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any, TypeVar

from sluicedb.core.errors import ConcurrencyError

Result = TypeVar("Result")


class Lock:
    """It runs a function, rather than the body of a `with`, because Ctrl-C can strike inside `__enter__`."""

    def __init__(self) -> None:
        self._deferred: deque[Callable[[], object]] = deque()
        self._reset()
        _locks.add(self)

    def refuse_reentry(self) -> None:
        if threading.get_ident() in self._threads:
            raise ConcurrencyError(
                "this call interrupted another on the same collection, as a signal handler does; set a flag in the "
                "handler, and make the call after it has returned"
            )

    def run(self, work: Callable[..., Result], *arguments: Any) -> Result:
        self.refuse_reentry()
        threads, thread = self._threads, threading.get_ident()
        try:
            threads.add(thread)
            with self._lock:
                return work(*arguments)
        finally:
            threads.discard(thread)
            self._catch_up()

    def when_free(self, work: Callable[[], object]) -> None:
        """Run it under the lock: now, or else when the last thread that is using the lock leaves."""
        self._deferred.append(work)
        self._catch_up()

    def hold(self, held: ExitStack, seconds: float) -> bool:
        """Try to take the lock until `held` closes, even from inside a call that has it."""
        if (thread := threading.get_ident()) not in self._threads:
            held.callback(self._catch_up)
            held.callback(self._threads.discard, thread)
            self._threads.add(thread)
        if acquired := self._lock.acquire(timeout=seconds):
            held.callback(self._lock.release)
        return acquired

    def _catch_up(self) -> None:
        if self._deferred and not self._threads:
            self.run(self._run_deferred)

    def _run_deferred(self) -> None:
        while self._deferred:
            self._deferred.popleft()()

    def _reset(self) -> None:
        self._lock = threading.RLock()
        self._threads: set[int] = set()  # those that hold it or wait for it


_locks: weakref.WeakSet[Lock] = weakref.WeakSet()


def _after_fork() -> None:
    for lock in _locks:
        lock._reset()


os.register_at_fork(after_in_child=_after_fork)
