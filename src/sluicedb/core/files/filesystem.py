"""What differs between operating systems: folders held open, syncs, file locks, permissions and mappings.

Index files are saved on any system. The rest serves collections, which need POSIX.
"""

import ctypes
import errno
import functools
import io
import mmap
import os
import shutil
import sys
import weakref
from contextlib import AbstractContextManager, suppress
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from sluicedb.core.errors import PathNotFoundError, StorageError

POSIX = os.name == "posix"
if POSIX:
    import fcntl
    import resource

MAP_FIXED = 0x10  # on Linux, macOS and the BSDs


class Access(NamedTuple):
    """Who may use a file or a folder: its permission bits, and the ids of its owner and its group."""

    mode: int
    owner: int
    group: int

    @classmethod
    def of(cls, first: os.stat_result, *others: os.stat_result) -> "Access":
        """The permissions that all of these files give, with the first one's owner and group."""
        mode = first.st_mode & 0o777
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
        if not POSIX:
            return
        for owner in self.owner, -1:  # only root can give a file away
            with suppress(OSError):
                os.fchown(descriptor, owner, self.group)
                break
        with suppress(OSError):
            os.fchmod(descriptor, self.mode_for(os.fstat(descriptor).st_gid))


class Directory(AbstractContextManager["Directory"]):
    """A folder that is held open, so that names are looked up in it even if another folder takes its path.

    Where folders cannot be opened, as on Windows, it goes by path.
    """

    descriptor: int | None = None

    def __init__(self, path: Path, parent: "Directory | None" = None) -> None:
        self.path, self.closed = path, False
        if POSIX:
            name, within = (path.name, parent.descriptor) if parent else (path, None)
            self.descriptor = os.open(name, os.O_RDONLY | os.O_DIRECTORY, dir_fd=within)
            _detach_on_fork(self)

    def fileno(self) -> int:
        assert self.descriptor is not None
        return self.descriptor

    def open(self, name: str, mode: str, permissions: int = 0o666) -> io.FileIO:
        """Open an unbuffered file in the folder, as `open_fork_safe` does. A mode with "x" creates it."""
        try:
            return open_fork_safe(self._argument(name), mode, permissions, self.descriptor)
        except OSError as error:
            error.filename = str(self.path / name)
            raise

    def create(self, name: str, access: Access | None) -> io.FileIO:
        """Create a file that is never more open than `access`. Without that, it is like any other new file."""
        file = self.open(name, "x+", 0o600 if access else 0o666)
        if access:
            access.grant(file.fileno())
        return file

    def status(self, name: str) -> os.stat_result | None:
        """The `stat` of a name in the folder, or None if there is no such name."""
        try:
            return os.stat(self._argument(name), dir_fd=self.descriptor)
        except FileNotFoundError:
            return None

    def holds(self, name: str, file: os.stat_result) -> bool:
        """Whether a name in the folder still leads to the file with this `stat`."""
        found = self.status(name)
        return found is not None and os.path.samestat(found, file)

    def names(self) -> list[str]:
        return os.listdir(self.path if self.descriptor is None else self.descriptor)  # noqa: PTH208

    def rename(self, name: str, new: str, into: "Directory | None" = None) -> None:
        """Rename atomically, perhaps into another folder, replacing whatever has the new name."""
        into = into or self
        os.replace(self._argument(name), into._argument(new), src_dir_fd=self.descriptor, dst_dir_fd=into.descriptor)

    def remove(self, name: str) -> None:
        """Remove a file, if it exists."""
        with suppress(FileNotFoundError):
            os.unlink(self._argument(name), dir_fd=self.descriptor)

    def remove_tree(self, name: str) -> None:
        shutil.rmtree(self._argument(name), ignore_errors=True, dir_fd=self.descriptor)

    def sync(self) -> None:
        """Make the folder's names durable."""
        if self.descriptor is not None:
            sync(self.descriptor)

    def check_in_place(self) -> None:
        """Raise unless the path still leads to this folder."""
        with suppress(FileNotFoundError, NotADirectoryError):
            if self.descriptor is None or os.path.samestat(self.path.stat(), os.fstat(self.descriptor)):
                return
        raise PathNotFoundError(f"the folder {self.path} was moved or removed while it was being written; try again")

    def close(self) -> None:
        if self.descriptor is not None and not self.closed:
            self.closed = True
            os.close(self.descriptor)

    def __exit__(self, *_: object) -> None:
        self.close()

    def _argument(self, name: str) -> str | Path:
        """What to pass to an `os` function, beside `dir_fd`, for a name in the folder."""
        return self.path / name if self.descriptor is None else name


def open_fork_safe(path: str | Path, mode: str, permissions: int = 0o666, within: int | None = None) -> io.FileIO:
    """Open an unbuffered file that a forked child cannot write to, and whose lock the child does not keep.

    `within` is the descriptor of the folder that `path` is relative to.
    """
    process = os.getpid()
    file = io.FileIO(path, mode, opener=lambda name, flags: os.open(name, flags, permissions, dir_fd=within))
    _detach_on_fork(file)
    if os.getpid() != process:  # a signal handler forked in between
        _detach_all()
    return file


def sync(descriptor: int) -> None:
    """Put a file or a folder on the disk itself. On macOS, `fsync` would leave it in the drive's cache."""
    if POSIX and hasattr(fcntl, "F_FULLFSYNC"):
        try:
            fcntl.fcntl(descriptor, fcntl.F_FULLFSYNC)
            return
        except OSError as error:
            if error.errno not in (errno.ENOTSUP, errno.EOPNOTSUPP, errno.EINVAL, errno.ENOTTY):  # as on some shares
                raise
    os.fsync(descriptor)


def try_lock(descriptor: int, shared: bool = False) -> bool:
    """Lock an open file or folder, unless another holds it. The lock ends when that is closed or its process dies."""
    try:
        if POSIX:
            fcntl.flock(descriptor, (fcntl.LOCK_SH if shared else fcntl.LOCK_EX) | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


def unlock(descriptor: int) -> None:
    fcntl.flock(descriptor, fcntl.LOCK_UN)


def descriptor_limit() -> int:
    """How many files this process may have open."""
    limit = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    return sys.maxsize if limit == resource.RLIM_INFINITY else limit


def map_file(descriptor: int) -> NDArray[np.uint8]:
    """Map a whole file as bytes. Unlike `mmap.mmap` before Python 3.13, the mapping holds no descriptor.

    It is read-only, so that it counts against no limit on memory. Never write to it, though the array would allow
    that: Numba would compile its kernels again for an array that is marked as read-only.
    """
    size = os.fstat(descriptor).st_size
    # The file is mapped over an anonymous mapping, whose object unmaps it once the last array is gone.
    pages = np.frombuffer(mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE, prot=mmap.PROT_READ), np.uint8)
    address = pages.ctypes.data
    if _system_mmap()(address, size, mmap.PROT_READ, mmap.MAP_SHARED | MAP_FIXED, descriptor, 0) != address:
        raise StorageError(ctypes.get_errno(), f"cannot map {size:,} bytes: {os.strerror(ctypes.get_errno())}")
    interface = {**pages.__array_interface__, "data": (address, False)}
    return np.asarray(SimpleNamespace(__array_interface__=interface, pages=pages))


@functools.cache
def _system_mmap() -> Any:
    """The C library's `mmap`."""
    function, pointer, integer = ctypes.CDLL(None, use_errno=True).mmap, ctypes.c_void_p, ctypes.c_int
    function.argtypes, function.restype = (pointer, ctypes.c_size_t, integer, integer, integer, ctypes.c_int64), pointer
    return function


_fork_safe: set[weakref.ref[Directory | io.FileIO]] = set()


def _detach_on_fork(opened: Directory | io.FileIO) -> None:
    """Register an open file or folder for `_detach_all`.

    A WeakSet would run Python code as each entry goes, and a Ctrl-C that struck there would be lost.
    """
    _fork_safe.add(weakref.ref(opened, _fork_safe.discard))


def _detach_all() -> None:
    """In a forked child, point every registered descriptor at the null device.

    A child that goes on with its parent's write, or unwinds it, then does no harm.
    """
    alive = (reference() for reference in _fork_safe.copy())
    if descriptors := [each.fileno() for each in alive if each is not None and not each.closed]:
        with io.FileIO(os.devnull, "r+") as null:
            for descriptor in descriptors:
                os.dup2(null.fileno(), descriptor, inheritable=False)


if POSIX:
    os.register_at_fork(after_in_child=_detach_all)
