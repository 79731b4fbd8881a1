"""Files on Linux, macOS and other POSIX systems. `windows` has the same functions, and `filesystem` picks one."""

import ctypes
import errno
import fcntl
import functools
import io
import mmap
import os
import resource
import stat
import sys
import weakref
from collections.abc import Callable
from pathlib import Path
from types import SimpleNamespace
from typing import Any, Protocol

import numpy as np
from filelock import lock_descriptor, unlock_descriptor
from numpy.typing import NDArray

from sluicedb.core.errors import StorageError

MAP_FIXED = 0x10  # on Linux, macOS and the BSDs


class Opened(Protocol):
    """An open file or folder."""

    @property
    def closed(self) -> bool: ...

    def fileno(self) -> int: ...


def open_file(path: str | Path, mode: str, permissions: int = 0o666, within: int | None = None) -> io.FileIO:
    """Open an unbuffered file that a forked child cannot write to.

    If it is opened for writing, the child does not keep its lock either. `within` is the descriptor of the folder
    that `path` is relative to.
    """
    process = os.getpid()
    file = io.FileIO(path, mode, opener=lambda name, flags: os.open(name, flags, permissions, dir_fd=within))
    if file.writable():
        detach_on_fork(file)
    if os.getpid() != process:  # a signal handler forked in between
        _detach_all()
    return file


def open_pinned(path: Path) -> io.FileIO:
    """Open a file for reading, so that no other file can take its inode's number."""
    return io.FileIO(path)


def open_folder(path: str | Path, within: int | None, to_claim: bool) -> int:
    """Open a folder, and return its descriptor. Any such descriptor can be given to `claim`."""
    return os.open(path, os.O_RDONLY | os.O_DIRECTORY, dir_fd=within)


def claim(descriptor: int) -> bool:
    """Mark a file or a folder as being written, until it is closed. Returns False if `if_unclaimed` has it."""
    return lock_descriptor(descriptor, blocking=False)


def if_unclaimed(path: str | Path, within: int | None, work: Callable[[], object]) -> None:
    """Call `work` unless a file or a folder is claimed. Nobody can claim it meanwhile."""
    mode = os.stat(path, dir_fd=within).st_mode
    writable = stat.S_ISREG(mode) and mode & stat.S_IWUSR  # NFS locks only files that are open for writing
    descriptor = os.open(path, os.O_RDWR if writable else os.O_RDONLY, dir_fd=within)
    try:
        if claim(descriptor):
            work()
            unlock_descriptor(descriptor)
    finally:
        os.close(descriptor)


def read_despite_lock(path: Path) -> bytes:
    """Read a small file that another process may have locked."""
    return path.read_bytes()


def replace(source: str | Path, target: str | Path, within: int | None, into: int | None) -> None:
    """Rename atomically, replacing whatever has the new name."""
    os.replace(source, target, src_dir_fd=within, dst_dir_fd=into)


def remove(path: str | Path, within: int | None) -> None:
    """Remove a file. Those who have it open or mapped can go on reading it."""
    os.unlink(path, dir_fd=within)


def list_folder(path: Path, descriptor: int) -> list[str]:
    return os.listdir(descriptor)


def is_writable(folder: Path) -> bool:
    """Whether this user may make files in a folder."""
    return os.access(folder, os.W_OK)


def with_any_length(path: Path) -> Path:
    """An absolute path in a form under which it, and the files below it, may be as long as the system allows."""
    return path


def sync(descriptor: int) -> None:
    """Put a file or a folder on the disk itself. On macOS, `fsync` would leave it in the drive's cache."""
    if hasattr(fcntl, "F_FULLFSYNC"):
        try:
            fcntl.fcntl(descriptor, fcntl.F_FULLFSYNC)
            return
        except OSError as error:
            if error.errno not in (errno.ENOTSUP, errno.EOPNOTSUPP, errno.EINVAL, errno.ENOTTY):  # as on some shares
                raise
    os.fsync(descriptor)


def sync_folder(path: Path, descriptor: int) -> None:
    """Make a folder's names durable."""
    sync(descriptor)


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


_fork_safe: set[weakref.ref[Opened]] = set()


def detach_on_fork(opened: Opened) -> None:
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


os.register_at_fork(after_in_child=_detach_all)
