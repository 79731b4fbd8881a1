"""A collection's folder: the names in it, its creation, and what a writer does to its files.

A path may lead to another folder at any moment. So files are made, renamed and removed only through the open folder
that was locked. They are read by path, because the manifest's checksums show whether they are the right ones.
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

from sluicedb.core.errors import FormatError, PathExistsError
from sluicedb.core.files.filesystem import Access, Directory, sync
from sluicedb.core.files.paths import local_path
from sluicedb.store.storage import folder_lock
from sluicedb.store.storage.catalogue import Catalogue, Unwritten
from sluicedb.store.storage.folder_lock import LOCK

CATALOGUE = "catalogue.sqlite"
SQLITE_FILES = (f"{CATALOGUE}-shm", f"{CATALOGUE}-wal", CATALOGUE)
LISTED = re.compile(r"[0-9a-f]{16}\.(segment|index)")
DRAFT = re.compile(r"[0-9a-f]{16}\.draft(-wal|-shm)?")
WITNESS = struct.Struct("<q8s")


class Folder:
    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = local_path(path).resolve()
        self.catalogue, self.lock = self.path / CATALOGUE, self.path / LOCK

    def check_unused(self) -> None:
        """Raise if a folder that has no catalogue holds anything of value."""
        if self.path.exists() and not self.path.is_dir():
            raise NotADirectoryError(f"{self.path} is a file, and a collection is a folder")
        names = sorted(entry.name for entry in self.path.glob("*"))
        used = self.witnessed() or any(LISTED.fullmatch(name) or name.startswith(CATALOGUE) for name in names)
        if self.catalogue.exists():  # another process has just made it
            return
        if used:
            raise FormatError(f"{self.catalogue} is missing, though other files of a collection are there")
        for name in names:
            if name not in (LOCK, "lost+found") and not name.startswith(".") and not DRAFT.fullmatch(name):
                raise PathExistsError(f"{self.path} is not a collection and holds {name!r}; use a new or empty folder")

    def create(self, manifest: bytes, timeout: float | None) -> None:
        """Make a collection here, unless another process does so first."""
        make_folders(self.path)
        with Directory(self.path) as directory:
            create_in(directory, manifest, timeout)

    def witnessed(self) -> int:
        """A commit that was made, or 0."""
        with suppress(FileNotFoundError, struct.error):
            note = self.lock.read_bytes()
            if note == _note(commit := int(WITNESS.unpack(note)[0])):
                return commit
        return 0

    def size(self) -> int:
        total = 0
        for path in self.path.iterdir():
            with suppress(FileNotFoundError):  # a writer has just removed it
                total += path.stat().st_size
        return total


class LockedFolder:
    """A folder while this thread holds its writers' lock. `check_in_place` raises if it has left its path."""

    def __init__(self, directory: Directory, lock: FileIO, check_in_place: Callable[[], None]) -> None:
        self.directory, self._lock, self._check_in_place = directory, lock, check_in_place
        self._drafts: list[str] = []

    def check(self) -> None:
        """Raise unless this is still the collection at its path, and this process still its only writer."""
        try:
            self._check_in_place()
            if self.directory.holds(LOCK, os.fstat(self._lock.fileno())):
                return
            why = f"{LOCK} was removed during the write"
        except NotADirectoryError:
            why = "a forked process cannot finish its parent's write"
        except (FormatError, FileNotFoundError):
            why = "the collection was moved, removed or replaced during the write"
        raise Unwritten(errno.ESTALE, why, str(self.directory.path / CATALOGUE))

    def access(self, files: Iterable[os.stat_result] = ()) -> Access | None:
        """For a new file: no more than the catalogue and these files all allow, though its owner can use it."""
        if (catalogue := self.directory.status(CATALOGUE)) is None:
            return None
        access = Access.of(catalogue, *files)
        return access._replace(mode=access.mode | 0o600)

    def new_draft(self, access: Access | None) -> Path:
        """Make an empty file."""
        self.check()
        self._drafts.append(name := f"{secrets.token_hex(8)}.draft")
        self.directory.create(name, access).close()
        return self.directory.path / name

    def discard_drafts(self) -> None:
        with suppress(OSError):
            while self._drafts:
                self.directory.remove(self._drafts.pop())

    def sweep(self, names: re.Pattern[str], keep: Collection[str] = ()) -> None:
        for name in self.directory.names():
            if names.fullmatch(name) and name not in keep:
                self.check()  # the folder may have been emptied and filled with another collection
                self.directory.remove(name)

    def witness(self, commit: int) -> None:
        """Note a commit outside SQLite, which drops the rest of its log without a word if a frame is damaged."""
        with suppress(OSError):  # an old note only proves less
            os.pwrite(self._lock.fileno(), _note(commit), 0)


def make_folders(path: Path) -> None:
    """Make a folder and those above it, durably."""
    missing = [folder for folder in (path, *path.parents) if not folder.exists()]
    path.mkdir(parents=True, exist_ok=True)
    for made in missing:
        with Directory(made.parent) as parent:
            parent.sync()


def create_in(directory: Directory, manifest: bytes, timeout: float | None, access: Access | None = None) -> None:
    """The catalogue appears whole or not at all, so that an empty one always means damage."""

    def create(lock: FileIO) -> None:
        if directory.status(CATALOGUE):
            return
        folder = LockedFolder(directory, lock, directory.check_in_place)
        folder.sweep(DRAFT)
        Catalogue.create(draft := folder.new_draft(access), manifest)
        with directory.open(draft.name, "r+") as file:
            sync(file.fileno())
        folder.check()
        directory.rename(draft.name, CATALOGUE)
        directory.sync()

    folder_lock.holding(directory, create, timeout, access=access)


def _note(commit: int) -> bytes:
    return WITNESS.pack(commit, xxhash.xxh3_64_digest(struct.pack("<q", commit)))
