"""The lock on a collection's folder, by which writers take turns, whichever threads and processes they are in."""

import logging
import os
import threading
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress
from io import FileIO

from sluicedb.core.errors import ConcurrencyError, LockTimeoutError
from sluicedb.core.files.filesystem import Access, Directory, try_lock, unlock
from sluicedb.core.types import Result

LOCK_FILE = "writer.lock"
QUEUE_FILE = "queue.lock"  # made and locked by a writer that has waited long
LOCK_FILES = (QUEUE_FILE, LOCK_FILE)
POLL_SECONDS = 0.002
QUEUE_SECONDS = 0.05  # after which a waiting writer asks newcomers to let it go first
NOTICE_SECONDS = 2.0  # after which a waiting writer logs a warning

logger = logging.getLogger("sluicedb")

_writers: set[tuple[int, ...]] = set()  # the process, thread and folder of each write that holds or awaits a lock


def run_locked(
    directory: Directory,
    work: Callable[[FileIO], Result],
    timeout: float | None,
    check: Callable[[], None] = lambda: None,
    access: Access | None = None,
) -> Result:
    """Lock the folder's lock file, and call `work` with that file. The system frees the lock of a process that dies.

    `check` is called while waiting, and may raise to end the wait. `access` applies if the lock file must be made. This
    is not a context manager, because Ctrl-C can strike inside one of those and leave it entered.
    """
    writer = _new_writer(directory)
    try:
        _writers.add(writer)
        while True:
            with _open_lock_file(directory, LOCK_FILE, access) as file:
                try:
                    _acquire(directory, file, timeout, check, access)
                    if directory.holds(LOCK_FILE, os.fstat(file.fileno())):  # it was not removed during the wait
                        return work(file)
                finally:
                    unlock(file)  # closing is not enough while a child that has just been forked shares it
            check()
    finally:
        _writers.discard(writer)


def hold_lock(
    held: ExitStack, directory: Directory, timeout: float | None, check: Callable[[], None], access: Access | None
) -> FileIO:
    """Take the lock as `run_locked` does, but keep it until `held` is closed. This is for a caller's `with` block."""
    held.callback(_writers.discard, writer := _new_writer(directory))
    _writers.add(writer)
    while True:
        with ExitStack() as attempt:
            attempt.callback(unlock, file := attempt.enter_context(_open_lock_file(directory, LOCK_FILE, access)))
            _acquire(directory, file, timeout, check, access)
            if directory.holds(LOCK_FILE, os.fstat(file.fileno())):
                held.push(attempt.pop_all())
                return file
        check()


def _new_writer(directory: Directory) -> tuple[int, ...]:
    """Identify this thread's write to a folder. Raises if it has one under way, which it would wait for for ever."""
    folder = os.fstat(directory.fileno())
    if (writer := (os.getpid(), threading.get_ident(), folder.st_dev, folder.st_ino)) in _writers:
        raise ConcurrencyError(
            f"{directory.path} cannot be written from inside one of its own writes, as by a signal handler, by the "
            "batches given to add_batches, or by another handle or task during a transaction; write when that ends"
        )
    return writer


def _open_lock_file(directory: Directory, name: str, access: Access | None) -> FileIO:
    """Open a lock file, and make it first if it is missing. Another process may make it at the same time."""
    try:
        return directory.open(name, "r+")
    except FileNotFoundError:
        with suppress(FileExistsError):
            return directory.create(name, access)
        return directory.open(name, "r+")


def _acquire(
    directory: Directory, file: FileIO, timeout: float | None, check: Callable[[], None], access: Access | None
) -> None:
    """Wait for the lock by polling, so that the wait can time out.

    A writer that writes without a break would always get in first. So one that has waited long locks the queue file,
    and a newcomer that finds that file locked pauses before it tries.
    """
    start, pause, noticed = time.monotonic(), POLL_SECONDS / 16, False
    queue, queued = None, False
    if timeout != 0 and _has_queue(directory):
        time.sleep(2 * POLL_SECONDS)
    try:
        while not try_lock(file):
            check()
            waited = time.monotonic() - start
            if timeout is not None and waited >= timeout:
                raise LockTimeoutError(
                    f"gave up after {timeout:g} s of waiting for {_describe_holder(directory)}, or raise the timeout. "
                    "Nothing was written."
                )
            if waited >= NOTICE_SECONDS and not noticed:
                logger.warning("Waiting for %s.", _describe_holder(directory))
                noticed = True
            if waited >= QUEUE_SECONDS and not queued:
                with suppress(OSError):  # the queue only makes waiting fair
                    queued = try_lock(queue := queue or _open_lock_file(directory, QUEUE_FILE, access))
            time.sleep(pause := min(2 * pause, POLL_SECONDS))
    finally:
        if queue:
            with queue:
                unlock(queue)


def _has_queue(directory: Directory) -> bool:
    """Whether another writer has been waiting long."""
    if directory.has(QUEUE_FILE):
        with suppress(OSError), directory.open(QUEUE_FILE, "r+") as queue:
            if not try_lock(queue):
                return True
            unlock(queue)
    return False


def _describe_holder(directory: Directory) -> str:
    return f"another writer, which holds {directory.path / LOCK_FILE}. If its process is stopped, resume it or end it"
