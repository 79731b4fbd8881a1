"""Files on Windows. `posix` has the same functions, and `filesystem` picks one.

Windows renames or removes an open file only if everyone who opened it allowed that, which Python's `open` does not. So
files are opened with `CreateFileW`. Paths are always absolute here: `within`, `into` and `permissions` are not used.
"""

import ctypes
import errno
import io
import mmap
import msvcrt
import os
import re
import secrets
import stat
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from ctypes.wintypes import DWORD, HANDLE, LPCWSTR, LPVOID
from pathlib import Path
from types import SimpleNamespace

import numpy as np
from numpy.typing import NDArray

from sluicedb.core.types import Result

assert sys.platform == "win32"  # type checkers on other systems stop here

GENERIC_READ, GENERIC_WRITE, DELETE = 0x80000000, 0x40000000, 0x10000
FILE_READ_DATA, FILE_ADD_FILE, FILE_ADD_SUBDIRECTORY, FILE_READ_ATTRIBUTES = 0x1, 0x2, 0x4, 0x80
SHARE_ALL, FILE_SHARE_WRITE = 0x7, 0x2
CREATE_NEW, OPEN_EXISTING = 1, 3
FILE_FLAG_BACKUP_SEMANTICS, FILE_FLAG_DELETE_ON_CLOSE = 0x02000000, 0x04000000  # the first lets a folder be opened
DACL_SECURITY_INFORMATION = 4
ERROR_SHARING_VIOLATION = 32
CANNOT_FLUSH = 1, 5, 50, 87  # ERROR_INVALID_FUNCTION, ERROR_ACCESS_DENIED, ERROR_NOT_SUPPORTED, ERROR_INVALID_PARAMETER

BUSY_SECONDS = 2.0  # how long to wait for a reader, a virus scanner or an indexer to close the file
SHORT_PATH = 170  # this leaves room for a temporary folder and a file in it, within the usual limit of 259 characters
REMOVED = re.compile(r"\.sluicedb-[0-9a-f]{16}\.removed")  # a removed file that somebody still has mapped

_kernel = ctypes.WinDLL("kernel32", use_last_error=True)
_kernel.CreateFileW.argtypes = LPCWSTR, DWORD, DWORD, LPVOID, DWORD, DWORD, HANDLE
_kernel.CreateFileW.restype = HANDLE
_kernel.FlushFileBuffers.argtypes = (HANDLE,)
_kernel.CloseHandle.argtypes = (HANDLE,)
_security = ctypes.WinDLL("advapi32")
_security.GetFileSecurityW.argtypes = LPCWSTR, DWORD, LPVOID, DWORD, LPVOID
_security.SetFileSecurityW.argtypes = LPCWSTR, DWORD, LPVOID


def open_file(path: str | Path, mode: str, permissions: int = 0o666, within: int | None = None) -> io.FileIO:
    """Open an unbuffered file that can be renamed and removed while it is open or mapped. `mode` has "r" or "x"."""
    access = GENERIC_READ if mode == "r" else GENERIC_READ | GENERIC_WRITE
    creation = CREATE_NEW if "x" in mode else OPEN_EXISTING
    return io.FileIO(path, mode, opener=lambda *_: _open(path, access, creation=creation, flags=0))


def open_pinned(path: Path) -> io.FileIO:
    """Open a file for reading, so that it cannot be moved or removed. A rename that is just ending is waited for."""
    return _patiently(lambda: io.FileIO(path))


def open_folder(path: str | Path, within: int | None, to_claim: bool) -> int:
    """Open a folder, and return its descriptor."""
    try:
        return _open(path, FILE_READ_ATTRIBUTES | (FILE_ADD_FILE if to_claim else 0))
    except PermissionError as error:
        if error.winerror == ERROR_SHARING_VIOLATION:  # `if_unclaimed` has it, and is removing it
            raise FileNotFoundError(errno.ENOENT, "the folder is being removed", str(path)) from error
        raise


def claim(descriptor: int) -> bool:
    """Mark a file or a folder as being written, until it is closed. Having it open for writing does that already."""
    return True


def if_unclaimed(path: str | Path, within: int | None, work: Callable[[], object]) -> None:
    """Call `work` unless a file or a folder is open for writing. Nobody can open it for writing meanwhile."""
    try:
        descriptor = _open(path, FILE_READ_DATA, share=SHARE_ALL & ~FILE_SHARE_WRITE)
    except PermissionError as error:
        if error.winerror == ERROR_SHARING_VIOLATION:
            return
        raise
    try:
        work()
    finally:
        os.close(descriptor)


def read_despite_lock(path: Path) -> bytes:
    """Read a small file that another process may have locked. A lock stops `read`, but not reads of a mapping."""
    with open_file(path, "r") as file:
        return map_file(file.fileno()).tobytes() if os.fstat(file.fileno()).st_size else b""


def replace(source: str | Path, target: str | Path, within: int | None = None, into: int | None = None) -> None:
    """Rename atomically, replacing whatever has the new name. This waits a little if either file is in use."""
    _patiently(lambda: Path(source).replace(target))


def remove(path: str | Path, within: int | None) -> None:
    """Remove a file. Those who have it mapped can go on reading it.

    A mapped file may refuse deletion, but it can be renamed. So its name goes at once, as on other systems, and the
    file itself goes with its last mapping. Raises BlockingIOError if another program allows neither.
    """
    removed = Path(path).with_name(f".sluicedb-{secrets.token_hex(8)}.removed")
    try:
        replace(path, removed)
    except OSError as error:
        if error.winerror == ERROR_SHARING_VIOLATION:
            raise BlockingIOError(errno.EAGAIN, "another program has the file open", str(path)) from error
        Path(path).unlink()  # a full disk may have no room for the new name
    else:
        _delete(removed)


def list_folder(path: Path, descriptor: int) -> list[str]:
    """The names in a folder, without those of removed files. Any of those that a kill left behind is deleted now."""
    names = []
    for entry in path.iterdir():
        if REMOVED.fullmatch(entry.name):
            _delete(entry)
        else:
            names.append(entry.name)
    return names


def is_writable(folder: Path) -> bool:
    """Whether this user may make files in a folder. `os.access` alone does not look at access control lists."""
    try:
        os.close(_open(folder, FILE_ADD_FILE))
    except PermissionError as error:
        return error.winerror == ERROR_SHARING_VIOLATION
    return os.access(folder, os.W_OK)


def with_any_length(path: Path) -> Path:
    """An absolute path in a form under which it, and the files below it, may be as long as the system allows."""
    text = os.path.abspath(path)  # noqa: PTH100 - Windows does not resolve ".." after the prefix
    if len(text.encode("utf-16-le", "surrogatepass")) <= 2 * SHORT_PATH or text.startswith(("\\\\?\\", "\\\\.\\")):
        return path
    return Path(f"\\\\?\\UNC{text[1:]}" if text.startswith("\\\\") else f"\\\\?\\{text}")


def sync(descriptor: int) -> None:
    """Put a file that is open for writing on the disk itself."""
    os.fsync(descriptor)


def sync_folder(path: Path, descriptor: int) -> None:
    """Make a folder's names durable, if its file system can. That takes the right to add either files or folders."""
    for access in FILE_ADD_FILE, FILE_ADD_SUBDIRECTORY:
        try:
            writable = _open(path, access)
        except PermissionError:
            continue
        try:
            flushed = _kernel.FlushFileBuffers(msvcrt.get_osfhandle(writable))
            if not flushed and ctypes.get_last_error() not in CANNOT_FLUSH:
                raise _last_error(path)
            return
        finally:
            os.close(writable)


def descriptor_limit() -> int:
    """How many files this process may have open, which the C runtime fixes."""
    return 8192


def map_file(descriptor: int) -> NDArray[np.uint8]:
    """Map a whole file as bytes, read-only. As in `posix`, the array is not marked so, and must never be written."""
    pages = np.frombuffer(mmap.mmap(descriptor, 0, access=mmap.ACCESS_READ), np.uint8)
    interface = {**pages.__array_interface__, "data": (pages.ctypes.data, False)}
    return np.asarray(SimpleNamespace(__array_interface__=interface, pages=pages))


def copy_access_list(source: Path, target: Path) -> None:
    """Give one file the access control list of another, as far as this user and the file system allow."""
    size = DWORD()
    _security.GetFileSecurityW(str(source), DACL_SECURITY_INFORMATION, None, 0, ctypes.byref(size))
    listed = ctypes.create_string_buffer(size.value)
    if _security.GetFileSecurityW(str(source), DACL_SECURITY_INFORMATION, listed, size, ctypes.byref(size)):
        _security.SetFileSecurityW(str(target), DACL_SECURITY_INFORMATION, listed)


def _patiently(call: Callable[[], Result]) -> Result:
    """Repeat a call while it is denied, for BUSY_SECONDS. A file in use can give the same error as a protected one."""
    deadline = time.monotonic() + BUSY_SECONDS
    while time.monotonic() < deadline:
        with suppress(PermissionError):
            return call()
        time.sleep(0.01)
    return call()


def _delete(path: Path) -> None:
    """Delete a file now or, if it is mapped, when the last process lets go of it. It may be marked for that already."""
    with suppress(FileNotFoundError, PermissionError):
        try:
            path.unlink()
        except PermissionError:
            path.chmod(stat.S_IWRITE)  # a read-only file refuses too
            os.close(_open(path, DELETE, flags=FILE_FLAG_DELETE_ON_CLOSE))


def _open(
    path: str | Path,
    access: int,
    share: int = SHARE_ALL,
    creation: int = OPEN_EXISTING,
    flags: int = FILE_FLAG_BACKUP_SEMANTICS,
) -> int:
    """Call `CreateFileW`, and return a descriptor in binary mode that child processes do not inherit."""
    handle = _kernel.CreateFileW(str(path), access, share, None, creation, flags, None)
    if handle == HANDLE(-1).value:
        raise _last_error(path)
    try:
        return msvcrt.open_osfhandle(handle, os.O_NOINHERIT)
    except OSError:
        _kernel.CloseHandle(handle)
        raise


def _last_error(path: str | Path) -> OSError:
    error = ctypes.WinError(ctypes.get_last_error())
    error.filename = str(path)
    return error
