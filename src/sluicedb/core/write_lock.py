"""The lock under which the writers of an in-memory index take turns."""

import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field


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
                raise RuntimeError(
                    "this thread is already writing to the index, so it cannot start another write from a signal "
                    "handler, a generator or a callback; write after the first call returns. Nothing was changed."
                )
            try:
                own.writing = True
                yield
            finally:
                own.writing = False
