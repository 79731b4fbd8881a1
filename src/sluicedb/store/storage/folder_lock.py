"""The lock that makes a collection's writers take turns, whichever threads and processes they are in."""

import logging
import os
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from io import FileIO
from typing import TypeVar

from sluicedb.core.errors import ConcurrencyError, LockTimeoutError
from sluicedb.core.files.filesystem import Access, Directory, try_lock, unlock

Result = TypeVar("Result")

LOCK = "writer.lock"
POLL_SECONDS = 0.002
QUEUE_SECONDS = 0.05  # after which a waiting writer asks newcomers to let it go first
NOTICE_SECONDS = 2.0

logger = logging.getLogger("sluicedb")

_writers: set[tuple[int, ...]] = set()  # the process, thread and folder of each write that holds or awaits a lock


def holding(
    directory: Directory,
    work: Callable[[FileIO], Result],
    timeout: float | None,
    check: Callable[[], None] = lambda: None,
    access: Access | None = None,
) -> Result:
    """Run `work` with the locked file. The system frees the lock of a process that dies.

    `check` is called while waiting, and may raise to end the wait. `access` is for the lock's file, if that is missing.
    This is not a context manager, because Ctrl-C can strike inside one of those and leave it entered.
    """
    folder = os.fstat(directory.fileno())
    writer = os.getpid(), threading.get_ident(), folder.st_dev, folder.st_ino
    if writer in _writers:
        raise ConcurrencyError(
            f"{directory.path} cannot be written from inside one of its own writes, as by a signal handler or by the "
            "batches given to add_batches; write after that call has returned"
        )
    try:
        _writers.add(writer)
        while True:
            with _opened(directory, access) as file:
                try:
                    _acquire(directory, file, timeout, check)
                    if directory.holds(LOCK, os.fstat(file.fileno())):  # it was not removed during the wait
                        return work(file)
                finally:
                    unlock(file.fileno())  # closing is not enough while a child that has just been forked shares it
            check()
    finally:
        _writers.discard(writer)


def _opened(directory: Directory, access: Access | None) -> FileIO:
    try:
        return directory.open(LOCK, "r+")
    except FileNotFoundError:
        with suppress(FileExistsError):
            return directory.create(LOCK, access)
        return directory.open(LOCK, "r+")


def _acquire(directory: Directory, file: FileIO, timeout: float | None, check: Callable[[], None]) -> None:
    """It polls, so that it can give up. A writer that has waited long holds a shared lock on the folder itself.

    Others then pause before they try, since one that writes without a break would otherwise always get in first.
    """
    start, queue = time.monotonic(), directory.fileno()
    waited, pause, noticed = 0.0, POLL_SECONDS / 16, False
    if timeout != 0:
        if try_lock(queue):
            unlock(queue)
        else:
            time.sleep(2 * POLL_SECONDS)
    while not try_lock(file.fileno()):
        check()
        waited = time.monotonic() - start
        if timeout is not None and waited >= timeout:
            raise LockTimeoutError(
                f"gave up after {timeout:g} s of waiting for {_holder(directory)}, or raise the timeout. "
                "Nothing was written."
            )
        if waited >= NOTICE_SECONDS and not noticed:
            logger.warning("Waiting for %s.", _holder(directory))
            noticed = True
        if waited >= QUEUE_SECONDS:
            try_lock(queue, shared=True)
        time.sleep(pause := min(2 * pause, POLL_SECONDS))
    if waited >= QUEUE_SECONDS:
        unlock(queue)


def _holder(directory: Directory) -> str:
    return f"another writer, which holds {directory.path / LOCK}. If its process is stopped, resume it or end it"
