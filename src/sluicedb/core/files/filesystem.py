"""Folders held open, file locks and permissions, on any system. `posix` and `windows` make the calls that differ."""

import io
import os
import shutil
import sys
from collections.abc import Callable
from contextlib import AbstractContextManager, suppress
from pathlib import Path
from typing import NamedTuple

from filelock import lock_descriptor, unlock_descriptor

from sluicedb.core.errors import PathNotFoundError

if sys.platform == "win32":
    from sluicedb.core.files import windows as system
else:
    from sluicedb.core.files import posix as system

POSIX = sys.platform != "win32"

claim, descriptor_limit, is_writable = system.claim, system.descriptor_limit, system.is_writable
map_file, open_file, read_despite_lock = system.map_file, system.open_file, system.read_despite_lock
open_pinned, sync, with_any_length = system.open_pinned, system.sync, system.with_any_length


class Access(NamedTuple):
    """Who may use a file or a folder: its permission bits, and the ids of its owner and its group."""

    mode: int
    owner: int
    group: int

    @classmethod
    def of(cls, first: os.stat_result, *others: os.stat_result) -> "Access":
        """The permissions that all of these files give, with the first one's owner and group."""
        mode = first.st_mode & 0o777 if POSIX else 0o777  # Windows makes its bits up
        for other in others:
            mode &= cls.of(other).mode_for(first.st_gid)
        return cls(mode, first.st_uid, first.st_gid)

    def mode_for(self, group: int) -> int:
        """The mode for a file that belongs to `group`, reduced if need be so that it lets nobody new in.

        Under another group, a user may move between the classes "group" (bits 3 to 5) and "others" (bits 0 to 2). So
        both get only the permissions that both had.
        """
        common = (self.mode >> 3) & self.mode & 0o7
        return self.mode if group == self.group else (self.mode & 0o700) | (common << 3) | common

    def limited_by(self, folder: "Access") -> "Access":
        """This access without the rights of users who cannot enter a folder on the way to the file."""
        folder_mode = folder.mode_for(self.group)
        mask = 0o700 | (0o070 if folder_mode & 0o010 else 0) | (0o007 if folder_mode & 0o001 else 0)
        return self._replace(mode=self.mode & mask)

    def grant(self, descriptor: int) -> None:
        """Apply this access to a file that is still private, as far as this user and the file system allow."""
        if sys.platform == "win32":
            return
        for owner in self.owner, -1:  # only root can give a file away
            with suppress(OSError):
                os.fchown(descriptor, owner, self.group)
                break
        with suppress(OSError):
            os.fchmod(descriptor, self.mode_for(os.fstat(descriptor).st_gid))


class Directory(AbstractContextManager["Directory"]):
    """A folder that is held open, so that names are looked up in it even if another folder takes its path.

    Windows looks names up by path, but it does not let a folder be moved while any file in it is open. A folder that is
    opened `to_claim` can be given to `claim`.
    """

    def __init__(self, path: Path, parent: "Directory | None" = None, to_claim: bool = False) -> None:
        self.path, self.closed = path, False
        name, within = (parent._argument(path.name), parent._within) if parent else (path, None)
        self._descriptor = system.open_folder(name, within, to_claim)
        self._within: int | None = self._descriptor if POSIX else None  # the `dir_fd` of names in the folder
        if sys.platform != "win32":
            system.detach_on_fork(self)

    def fileno(self) -> int:
        return self._descriptor

    def open(self, name: str, mode: str, permissions: int = 0o666) -> io.FileIO:
        """Open an unbuffered file in the folder, as `open_file` does. A mode with "x" creates it."""
        try:
            return open_file(self._argument(name), mode, permissions, self._within)
        except OSError as error:
            error.filename = str(self.path / name)
            raise

    def create(self, name: str, access: Access | None) -> io.FileIO:
        """Create a file that is never more open than `access`. Without that, it is like any other new file."""
        file = self.open(name, "x+", 0o600 if access else 0o666)
        if access:
            access.grant(file.fileno())
        return file

    def copy_access_list(self, source: str, target: str) -> None:
        """On Windows, which has no permission bits, give one file the access control list of another."""
        if sys.platform == "win32":
            system.copy_access_list(self.path / source, self.path / target)

    def status(self, name: str) -> os.stat_result | None:
        """The `stat` of a name in the folder, or None if there is no such name."""
        try:
            return os.stat(self._argument(name), dir_fd=self._within)
        except FileNotFoundError:
            return None

    def has(self, name: str) -> bool:
        return os.access(self._argument(name), os.F_OK, dir_fd=self._within)

    def holds(self, name: str, file: os.stat_result) -> bool:
        """Whether a name in the folder still leads to the file with this `stat`."""
        found = self.status(name)
        return found is not None and os.path.samestat(found, file)

    def names(self) -> list[str]:
        return system.list_folder(self.path, self._descriptor)

    def make_private_folder(self, name: str) -> None:
        """Make a folder that only its owner can enter."""
        os.mkdir(self._argument(name), 0o700, dir_fd=self._within)

    def rename(self, name: str, new: str, into: "Directory | None" = None) -> None:
        """Rename atomically, perhaps into another folder, replacing whatever has the new name."""
        into = into or self
        system.replace(self._argument(name), into._argument(new), self._within, into._within)

    def remove(self, name: str) -> None:
        """Remove a file, if it exists. On Windows, another program that has it open can cause BlockingIOError."""
        with suppress(FileNotFoundError):
            system.remove(self._argument(name), self._within)

    def remove_tree(self, name: str) -> None:
        shutil.rmtree(self._argument(name), ignore_errors=True, dir_fd=self._within)

    def if_unclaimed(self, name: str, work: Callable[[], object]) -> None:
        """Call `work` unless a file or a folder in this one is claimed. Nobody can claim it meanwhile."""
        system.if_unclaimed(self._argument(name), self._within, work)

    def sync(self) -> None:
        """Make the folder's names durable."""
        system.sync_folder(self.path, self._descriptor)

    def check_in_place(self) -> None:
        """Raise unless the path still leads to this folder."""
        with suppress(FileNotFoundError, NotADirectoryError):
            if os.path.samestat(self.path.stat(), os.fstat(self._descriptor)):
                return
        raise PathNotFoundError(f"the folder {self.path} was moved or removed while it was being written; try again")

    def close(self) -> None:
        if not self.closed:
            self.closed = True
            os.close(self._descriptor)

    def __exit__(self, *_: object) -> None:
        self.close()

    def _argument(self, name: str) -> str | Path:
        """What to pass to an `os` function, beside `dir_fd`, for a name in the folder."""
        return self.path / name if self._within is None else name


def try_lock(file: io.FileIO) -> bool:
    """Lock an open file, unless another holds it. The lock ends when the file is closed or its process dies.

    This is `flock`, or on Windows a lock on the first byte, which only `read_despite_lock` can then read.
    """
    return lock_descriptor(file.fileno(), blocking=False)


def unlock(file: io.FileIO) -> None:
    """Release a file's lock, if it holds one."""
    with suppress(OSError):  # Windows reports that it holds none
        unlock_descriptor(file.fileno())


def on_fork(**handlers: Callable[[], object]) -> None:
    """Pass handlers to `os.register_at_fork`, on systems that can fork."""
    if sys.platform != "win32":
        os.register_at_fork(**handlers)
