"""A collection's folder: the names in it, the writers' lock, and the removal of what no commit refers to."""

import fcntl
import os
import re
import secrets
import struct
import threading
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import xxhash

from sluicedb.files import FormatError, local_path, sync_folder
from sluicedb.store.catalogue import Catalogue

CATALOGUE = "catalogue.sqlite"
LOCK = "writer.lock"
LISTED = re.compile(r"[0-9a-f]{16}\.(segment|index)")
DRAFT = re.compile(r"[0-9a-f]{16}\.draft")
WITNESS = struct.Struct("<q8s")

_held: dict[int, tuple[int, Path]] = {}  # each open lock's descriptor, with its thread and folder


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
                raise FileExistsError(f"{self.path} is not a collection and holds {name!r}; use a new or empty folder")

    def create(self, manifest: bytes) -> None:
        """The catalogue appears whole or not at all, so that an empty one always means damage."""
        missing = [folder for folder in (self.path, *self.path.parents) if not folder.exists()]
        self.path.mkdir(parents=True, exist_ok=True)
        with self.locked():
            if not self.catalogue.exists():
                self.sweep(DRAFT)
                draft = self.new_draft()
                Catalogue.create(draft, manifest)
                with draft.open("r+b") as file:
                    os.fsync(file.fileno())
                draft.rename(self.catalogue)
                for folder in (self.path, *(made.parent for made in missing)):
                    sync_folder(folder)

    def remove(self, itself: bool) -> None:
        """Undo `create`."""
        for name in (f"{CATALOGUE}-shm", f"{CATALOGUE}-wal", CATALOGUE, LOCK):
            (self.path / name).unlink(missing_ok=True)
        if itself:
            self.path.rmdir()

    @contextmanager
    def locked(self) -> Iterator[int]:
        """Wait until no other thread or process is writing. The system frees the lock of one that dies."""
        holder = threading.get_ident(), self.path
        if holder in list(_held.values()):
            raise RuntimeError("a collection cannot be written from inside one of its own writes")
        descriptor = os.open(self.lock, os.O_RDWR | os.O_CREAT, 0o666)
        try:
            _held[descriptor] = holder
            fcntl.flock(descriptor, fcntl.LOCK_EX)
            yield descriptor
        finally:
            if descriptor in _held:  # which it is not in a forked child
                del _held[descriptor]  # no call comes before the unlock, so Ctrl-C cannot
                try:
                    fcntl.flock(descriptor, fcntl.LOCK_UN)
                finally:
                    os.close(descriptor)

    def witness(self, lock: int, commit: int) -> None:
        """Note a commit outside SQLite, which drops the rest of its log without a word if a frame is damaged."""
        with suppress(OSError):  # an old note only proves less
            os.pwrite(lock, _note(commit), 0)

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

    def new_draft(self) -> Path:
        return self.path / f"{secrets.token_hex(8)}.draft"

    def sweep(self, names: re.Pattern[str], keep: Collection[str] = ()) -> None:
        for path in self.path.iterdir():
            if names.fullmatch(path.name) and path.name not in keep:
                path.unlink(missing_ok=True)


def _note(commit: int) -> bytes:
    return WITNESS.pack(commit, xxhash.xxh3_64_digest(struct.pack("<q", commit)))


def _drop_inherited_locks() -> None:
    while _held:
        os.close(_held.popitem()[0])


os.register_at_fork(after_in_child=_drop_inherited_locks)
