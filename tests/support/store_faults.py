"""Make the writes, syncs and renames of this process fail, SQLite's own included. For forked children only."""

import _sqlite3
import ctypes
import errno
import os
import sqlite3
import sys
from contextlib import contextmanager

from sluicedb.core.files import filesystem, sections

POINTER, INT, LONG = ctypes.c_void_p, ctypes.c_int, ctypes.c_int64
# Places in sqlite3_io_methods and sqlite3_vfs, counted in 64-bit words.
METHODS, VFS_OPEN = 19, 5
HOOKS = {
    "sqlite write": (3, (POINTER, INT, LONG), sqlite3.SQLITE_FULL),
    "sqlite truncate": (4, (LONG,), sqlite3.SQLITE_IOERR_TRUNCATE),
    "sqlite sync": (5, (INT,), sqlite3.SQLITE_IOERR_FSYNC),
}


def is_locked(folder):
    """Whether anyone holds a collection's writers' lock."""
    with (folder / "writer.lock").open() as file:
        return not filesystem.try_lock(file)


@contextmanager
def stopped_writer(folder):
    """Hold a collection's writers' lock. Outside Windows, this is the call that the first release makes."""
    with (folder / "writer.lock").open() as file:
        if sys.platform == "win32":
            assert filesystem.try_lock(file)
        else:
            import fcntl

            fcntl.flock(file, fcntl.LOCK_EX)
        yield


class Faults:
    """Every operation is logged in `seen`, and fails if `fails(its number, its name)`."""

    def __init__(self):
        self.seen, self.fails, self._alive = [], lambda number, name: False, {}
        os.fsync = self._python(os.fsync, "fsync")
        os.replace = self._python(os.replace, "rename")
        os.unlink = self._python(os.unlink, "unlink")
        writer, start = sections.SectionWriter, sections.SectionWriter.__init__
        writer.__init__ = lambda it, file, helper: start(it, _File(file, self._python(file.write, "write")), helper)
        self._hook_sqlite()

    def arm(self, fails):
        self.seen, self.fails = [], fails

    def _happens(self, name):
        self.seen.append(name)
        return not self.fails(len(self.seen) - 1, name)

    def _python(self, function, name):
        def faulty(*arguments, **options):
            if not self._happens(name):
                raise OSError(errno.ENOSPC if name == "write" else errno.EIO, f"injected into {name}")
            return function(*arguments, **options)

        return faulty

    def _hook_sqlite(self):
        find = ctypes.CDLL(getattr(_sqlite3, "__file__", None)).sqlite3_vfs_find
        find.restype = ctypes.POINTER(POINTER)
        vfs, signature = find(None), ctypes.CFUNCTYPE(INT, POINTER, POINTER, POINTER, INT, POINTER)
        real = signature(vfs[VFS_OPEN])

        def opened(system, name, file, flags, out):
            status, methods = real(system, name, file, flags, out), POINTER.from_address(file)
            if methods.value:
                methods.value = ctypes.addressof(self._methods(methods.value))
            return status

        self._alive["open"] = signature(opened)
        vfs[VFS_OPEN] = ctypes.cast(self._alive["open"], POINTER)

    def _methods(self, address):
        if address not in self._alive:
            table = self._alive[address] = (POINTER * METHODS)(*(POINTER * METHODS).from_address(address))
            for name, (place, arguments, code) in HOOKS.items():
                signature = ctypes.CFUNCTYPE(INT, POINTER, *arguments)

                def faulty(*given, name=name, code=code, real=signature(table[place])):  # noqa: B008
                    return real(*given) if self._happens(name) else code

                self._alive[address, name] = signature(faulty)
                table[place] = ctypes.cast(self._alive[address, name], POINTER)
        return self._alive[address]


class _File:
    def __init__(self, file, write):
        self._file, self.write = file, write

    def __getattr__(self, name):
        return getattr(self._file, name)
