"""A collection's folder: the names of its files, its creation, its lock, and what the lock's holder may do in it.

The lock makes writers take turns, whichever threads and processes they are in.

A path may lead to another folder at any moment. So files are made, renamed and removed only through the descriptor of
the folder that was locked. They are read by path, because the manifest's checksums show whether they are the right
ones.
"""

import errno
import logging
import os
import re
import secrets
import struct
import threading
import time
from collections.abc import Callable, Collection, Iterable
from contextlib import suppress
from io import FileIO
from pathlib import Path

import xxhash

from sluicedb.core.errors import ConcurrencyError, FormatError, LockTimeoutError, NotAFolderError, PathExistsError
from sluicedb.core.files.filesystem import Access, Directory, sync, try_lock, unlock
from sluicedb.core.files.paths import local_path
from sluicedb.core.types import PathLike, Result
from sluicedb.store.storage.catalogue import Catalogue, NotCommittedError

LOCK_FILE = "writer.lock"
CATALOGUE = "catalogue.sqlite"
WAL_FILES = (f"{CATALOGUE}-shm", f"{CATALOGUE}-wal")
SQLITE_FILES = (*WAL_FILES, CATALOGUE)
LISTED_NAME = re.compile(r"[0-9a-f]{16}\.(segment|index)")  # a file that a manifest can list
DRAFT_NAME = re.compile(r"[0-9a-f]{16}\.draft(-wal|-shm)?")  # a file that is still being written
COMMIT_NOTE = struct.Struct("<q8s")  # the lock file's contents: a commit's number, and that number's checksum
POLL_SECONDS = 0.002
QUEUE_SECONDS = 0.05  # after which a waiting writer asks newcomers to let it go first
NOTICE_SECONDS = 2.0  # after which a waiting writer logs a warning

logger = logging.getLogger("sluicedb")

_writers: set[tuple[int, ...]] = set()  # the process, thread and folder of each write that holds or awaits a lock


class Folder:
    """A collection's folder, reached by its path. The folder need not exist yet."""

    def __init__(self, path: PathLike) -> None:
        self.path = local_path(path).resolve()
        self.catalogue, self.lock = self.path / CATALOGUE, self.path / LOCK_FILE

    def check_unused(self) -> None:
        """Raise if the folder has no catalogue but holds files that a new collection must not be mixed with."""
        if self.path.exists() and not self.path.is_dir():
            raise NotAFolderError(f"{self.path} is a file, and a collection is a folder")
        names = sorted(entry.name for entry in self.path.glob("*"))
        used = self.noted_commit() or any(LISTED_NAME.fullmatch(name) or name.startswith(CATALOGUE) for name in names)
        if self.catalogue.exists():  # another process has just made it
            return
        if used:
            raise FormatError(f"{self.catalogue} is missing, though other files of a collection are there")
        for name in names:
            if name not in (LOCK_FILE, "lost+found") and not name.startswith(".") and not DRAFT_NAME.fullmatch(name):
                raise PathExistsError(f"{self.path} is not a collection and holds {name!r}; use a new or empty folder")

    def create(self, manifest: bytes, timeout: float | None) -> None:
        """Make a collection here, unless another process does so first."""
        make_folders(self.path)
        with Directory(self.path) as directory:
            create_in(directory, manifest, timeout)

    def noted_commit(self) -> int:
        """The number of a commit that is known to have been made, from the lock file. 0 if there is no valid note."""
        with suppress(FileNotFoundError, struct.error):
            note = self.lock.read_bytes()
            if note == _commit_note(commit := int(COMMIT_NOTE.unpack(note)[0])):
                return commit
        return 0

    def size(self) -> int:
        """The total bytes of the folder's files."""
        total = 0
        for path in self.path.iterdir():
            with suppress(FileNotFoundError):  # a writer has just removed it
                total += path.stat().st_size
        return total


class LockedFolder:
    """An open folder whose lock this thread holds. `check_in_place` raises if the folder has left its path."""

    def __init__(self, directory: Directory, lock: FileIO, check_in_place: Callable[[], None]) -> None:
        self.directory, self._lock, self._check_in_place = directory, lock, check_in_place
        self._drafts: list[str] = []

    def check(self) -> None:
        """Raise unless this is still the collection at its path, and this process still its only writer."""
        try:
            self._check_in_place()
            if self.directory.holds(LOCK_FILE, os.fstat(self._lock.fileno())):
                return
            why = f"{LOCK_FILE} was removed during the write"
        except NotADirectoryError:
            why = "a forked process cannot finish its parent's write"  # its descriptor is now the null device
        except (FormatError, FileNotFoundError):
            why = "the collection was moved, removed or replaced during the write"
        raise NotCommittedError(errno.ESTALE, why, str(self.directory.path / CATALOGUE))

    def access(self, files: Iterable[os.stat_result] = ()) -> Access | None:
        """The permissions for a new file: no more than the catalogue and `files` all allow, but usable by its owner."""
        if (catalogue := self.directory.status(CATALOGUE)) is None:
            return None
        access = Access.of(catalogue, *files)
        return access._replace(mode=access.mode | 0o600)

    def new_draft(self, access: Access | None) -> Path:
        """Make an empty file under a draft's name, and return its path."""
        self.check()
        self._drafts.append(name := f"{secrets.token_hex(8)}.draft")
        self.directory.create(name, access).close()
        return self.directory.path / name

    def discard_drafts(self) -> None:
        """Remove the drafts that this object made, as far as that is possible."""
        with suppress(OSError):
            while self._drafts:
                self.directory.remove(self._drafts.pop())

    def remove_matching(self, names: re.Pattern[str], keep: Collection[str] = ()) -> None:
        """Remove every file whose name matches, except those in `keep`."""
        for name in self.directory.names():
            if names.fullmatch(name) and name not in keep:
                self.check()  # the folder may have been emptied and filled with another collection
                self.directory.remove(name)

    def note_commit(self, commit: int) -> None:
        """Record a commit's number in the lock file.

        SQLite silently drops whatever follows a damaged frame of its WAL. A catalogue that ends before the noted commit
        reveals that loss.
        """
        with suppress(OSError):  # an older note is still true
            os.pwrite(self._lock.fileno(), _commit_note(commit), 0)


def make_folders(path: Path) -> None:
    """Make a folder and those above it, durably."""
    missing = [folder for folder in (path, *path.parents) if not folder.exists()]
    path.mkdir(parents=True, exist_ok=True)
    for made in missing:
        with Directory(made.parent) as parent:
            parent.sync()


def create_in(directory: Directory, manifest: bytes, timeout: float | None, access: Access | None = None) -> None:
    """Make a catalogue in an open folder, unless it has one.

    The catalogue appears whole or not at all, so an empty one always means damage.
    """

    def create(lock: FileIO) -> None:
        if directory.status(CATALOGUE):
            return
        folder = LockedFolder(directory, lock, directory.check_in_place)
        folder.remove_matching(DRAFT_NAME)
        Catalogue.create(draft := folder.new_draft(access), manifest)
        with directory.open(draft.name, "r+") as file:
            sync(file.fileno())
        folder.check()
        directory.rename(draft.name, CATALOGUE)
        directory.sync()

    run_locked(directory, create, timeout, access=access)


def _commit_note(commit: int) -> bytes:
    return COMMIT_NOTE.pack(commit, xxhash.xxh3_64_digest(struct.pack("<q", commit)))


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
            with _open_lock_file(directory, access) as file:
                try:
                    _acquire(directory, file, timeout, check)
                    if directory.holds(LOCK_FILE, os.fstat(file.fileno())):  # it was not removed during the wait
                        return work(file)
                finally:
                    unlock(file.fileno())  # closing is not enough while a child that has just been forked shares it
            check()
    finally:
        _writers.discard(writer)


def _open_lock_file(directory: Directory, access: Access | None) -> FileIO:
    """Open the lock file, and make it first if it is missing. Another process may make it at the same time."""
    try:
        return directory.open(LOCK_FILE, "r+")
    except FileNotFoundError:
        with suppress(FileExistsError):
            return directory.create(LOCK_FILE, access)
        return directory.open(LOCK_FILE, "r+")


def _acquire(directory: Directory, file: FileIO, timeout: float | None, check: Callable[[], None]) -> None:
    """Wait for the lock by polling, so that the wait can time out.

    A writer that writes without a break would always get in first. So one that has waited long takes a shared lock on
    the folder itself, and a newcomer that finds the folder locked pauses before it tries.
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
                f"gave up after {timeout:g} s of waiting for {_describe_holder(directory)}, or raise the timeout. "
                "Nothing was written."
            )
        if waited >= NOTICE_SECONDS and not noticed:
            logger.warning("Waiting for %s.", _describe_holder(directory))
            noticed = True
        if waited >= QUEUE_SECONDS:
            try_lock(queue, shared=True)
        time.sleep(pause := min(2 * pause, POLL_SECONDS))
    if waited >= QUEUE_SECONDS:
        unlock(queue)


def _describe_holder(directory: Directory) -> str:
    return f"another writer, which holds {directory.path / LOCK_FILE}. If its process is stopped, resume it or end it"
