"""A collection's folder: the names of its files, its creation, and what the holder of its lock may do in it.

A path may lead to another folder at any moment. So files are made, renamed and removed only through the descriptor of
the folder that was locked. They are read by path, because the manifest's checksums show whether they are the right
ones. Windows has no such descriptors, but there the folder cannot leave its path while a file in it is open.
"""

import errno
import os
import re
import secrets
import struct
from collections.abc import Callable, Collection, Iterable
from contextlib import suppress
from io import FileIO
from pathlib import Path

import xxhash

from sluicedb.core.errors import FormatError, NotAFolderError, PathExistsError
from sluicedb.core.files.filesystem import Access, Directory, read_despite_lock, sync
from sluicedb.core.files.paths import resolved_path
from sluicedb.core.types import PathLike
from sluicedb.store.storage.catalogue import Catalogue, NotCommittedError
from sluicedb.store.storage.writer_lock import LOCK_FILE, LOCK_FILES, run_locked

CATALOGUE = "catalogue.sqlite"
WAL_FILES = (f"{CATALOGUE}-shm", f"{CATALOGUE}-wal")
SQLITE_FILES = (*WAL_FILES, CATALOGUE)
LISTED_NAME = re.compile(r"[0-9a-f]{16}\.(segment|index)")  # a file that a manifest can list
DRAFT_NAME = re.compile(r"[0-9a-f]{16}\.draft(-wal|-shm)?")  # a file that is still being written
COMMIT_NOTE = struct.Struct("<q8s")  # the lock file's contents: a commit's number, and that number's checksum


class Folder:
    """A collection's folder, reached by its path. The folder need not exist yet."""

    def __init__(self, path: PathLike) -> None:
        self.path = resolved_path(path)
        self.catalogue, self.lock = self.path / CATALOGUE, self.path / LOCK_FILE

    def check_unused(self) -> None:
        """Raise if the folder has no catalogue but holds files that a new collection must not be mixed with."""
        for path in self.path, *self.path.parents:
            if path.exists() and not path.is_dir():
                raise NotAFolderError(f"{path} is a file, and a collection is a folder")
        names = sorted(entry.name for entry in self.path.glob("*"))
        used = self.noted_commit() or any(LISTED_NAME.fullmatch(name) or name.startswith(CATALOGUE) for name in names)
        if self.catalogue.exists():  # another process has just made it
            return
        if used:
            raise FormatError(f"{self.catalogue} is missing, though other files of a collection are there")
        for name in names:
            if not (name in (*LOCK_FILES, "lost+found") or name.startswith(".") or DRAFT_NAME.fullmatch(name)):
                raise PathExistsError(f"{self.path} is not a collection and holds {name!r}; use a new or empty folder")

    def create(self, manifest: bytes, timeout: float | None) -> None:
        """Make a collection here, unless another process does so first."""
        make_folders(self.path)
        with Directory(self.path) as directory:
            create_in(directory, manifest, timeout)

    def noted_commit(self) -> int:
        """The number of a commit that is known to have been made, from the lock file. 0 if there is no valid note."""
        with suppress(FileNotFoundError, struct.error):
            note = read_despite_lock(self.lock)
            if note == _commit_note(commit := int(COMMIT_NOTE.unpack(note)[0])):
                return commit
        return 0

    def size(self) -> int:
        """The total bytes of the folder's files."""
        total = 0
        for path in self.path.iterdir():
            with suppress(FileNotFoundError, PermissionError):  # a writer has just removed it
                total += path.stat().st_size
        return total


class LockedFolder:
    """An open folder whose lock this thread holds. `check_in_place` raises if the folder has left its path."""

    def __init__(self, directory: Directory, lock: FileIO, check_in_place: Callable[[], None]) -> None:
        self.directory, self._lock, self._check_in_place = directory, lock, check_in_place
        self._drafts: list[str] = []
        self.in_use: set[str] = set()  # the files that `remove_matching` had to leave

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
        """Remove every file whose name matches, except those in `keep`.

        On Windows, another program can keep a file from being removed. It is then added to `in_use`, and left.
        """
        for name in self.directory.names():
            if names.fullmatch(name) and name not in keep:
                self.check()  # the folder may have been emptied and filled with another collection
                try:
                    self.directory.remove(name)
                    self.in_use.discard(name)
                except BlockingIOError:
                    self.in_use.add(name)

    def note_commit(self, commit: int) -> None:
        """Record a commit's number in the lock file.

        SQLite silently drops whatever follows a damaged frame of its WAL. A catalogue that ends before the noted commit
        reveals that loss.
        """
        with suppress(OSError):  # an older note is still true
            self._lock.seek(0)
            self._lock.write(_commit_note(commit))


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
