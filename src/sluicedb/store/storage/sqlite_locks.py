"""The only code that touches SQLite's files without going through SQLite.

It depends on three facts of SQLite's documented file and WAL formats: the bytes that a connection locks in the
database, the byte that it locks in the "-shm" file, and the header of the "-shm" file. It serves three purposes:

- To identify the catalogue. One descriptor stays open as long as any handle (an open `Collection`) does. The system
  cannot reuse the inode's number meanwhile, so no copy, and no catalogue made later at the same path, can have it.
  On Windows, that descriptor also keeps the catalogue and its folder from being moved or removed.
- To keep SQLite's locks. SQLite marks a database as in use with POSIX locks, and a process loses those as soon as it
  closes any descriptor of the file, as copying the folder does. Another process would then reset or delete the WAL
  while it is in use. So the same bytes also get open file description locks, which only their own descriptor releases.
- To see cheaply that nothing was committed, by comparing the header of the "-shm" file with the last one read.

The last two need Linux. Elsewhere, SQLite's own locks are the only ones, and every read queries the catalogue.
"""

import errno
import os
import struct
import sys
from io import FileIO
from pathlib import Path

from sluicedb.core.files.filesystem import open_pinned
from sluicedb.store.storage.connection_lock import ConnectionLock

if sys.platform != "win32":
    import fcntl

SHARED_FIRST, SHARED_SIZE = 2**30 + 2, 510  # SQLite's names for the bytes that a reader locks in the database
UNIX_SHM_DMS = 128  # SQLite's "dead man switch": the byte of "-shm" that is locked while any connection uses the file
LOCKED_BYTES = {"": (SHARED_FIRST, SHARED_SIZE), "-shm": (UNIX_SHM_DMS, 1)}  # start and length, by file suffix
WAL_INDEX_HEADER_BYTES = 96  # two copies of the header, at the start of "-shm"; every commit changes them
FLOCK = struct.Struct("hhqqi4x")  # struct flock: type, whence, start, length, pid

registry_lock = ConnectionLock()  # held while a handle is opened or closed
_by_inode: dict[tuple[int, int], "SharedDescriptors"] = {}


class SharedDescriptors:
    """The descriptors of one catalogue, which all of this process's handles to it share.

    If each handle had its own, closing one would drop the POSIX locks of the other handles' connections.

    `read_lock` is a mutex. It lets one thread at a time, over all of those handles, read the catalogue or open a
    connection to it. Each handle is represented here by its `Connections`.
    """

    def __init__(self, status: os.stat_result) -> None:
        self.status, self.read_lock = status, ConnectionLock()
        self.connected: set[object] = set()  # handles that have or are making connections; guarded by `read_lock`
        self._handles: set[object] = set()
        self._kept_open: list[FileIO] = []
        self._locked: dict[str, FileIO] = {}

    @classmethod
    def join(cls, path: Path, handle: object) -> "SharedDescriptors":
        """Add a handle to the users of the catalogue at `path`. The caller holds `registry_lock`.

        Between the `stat` and the opening, another catalogue may take the path, and it may be one that is already open
        here. Closing the new descriptor would drop that catalogue's POSIX locks, so it is added to those that are kept
        open.
        """
        shared = _by_inode.get(_inode(path.stat()))
        if shared is None:
            status = os.fstat((file := open_pinned(path)).fileno())
            shared = _by_inode.setdefault(_inode(status), cls(status))
            shared._kept_open.append(file)
        shared._handles.add(handle)
        return shared

    def leave(self, handle: object) -> None:
        """Remove a handle, and close the descriptor if it was the last. The caller holds `registry_lock`."""
        self._handles.discard(handle)
        if not self._handles and self._kept_open:
            del _by_inode[_inode(self.status)]
            while self._kept_open:
                self._kept_open.pop().close()

    def is_at(self, path: Path) -> bool:
        """Whether `path` still leads to this catalogue."""
        try:
            return os.path.samestat(path.stat(), self.status)
        except (FileNotFoundError, NotADirectoryError):
            return False

    def lock(self, path: Path) -> None:
        """Duplicate SQLite's locks. Call this after a connection's first read, which makes the "-shm" file.

        Where a file is missing or its file system refuses such locks, SQLite's own remain. Running out of descriptors
        (EMFILE) is raised, because then the locks are possible and the user can do something about it.
        """
        if sys.platform == "win32" or not hasattr(fcntl, "F_OFD_SETLK"):
            return
        for suffix in LOCKED_BYTES.keys() - self._locked.keys():
            try:
                file = self._locked[suffix] = FileIO(f"{path}{suffix}")
                fcntl.fcntl(file, fcntl.F_OFD_SETLK, FLOCK.pack(fcntl.F_RDLCK, 0, *LOCKED_BYTES[suffix], 0))
            except OSError as error:  # SQLite's own locks remain
                if error.errno == errno.EMFILE:
                    raise

    def unlock(self, handle: object) -> None:
        """Note that a handle's connections are closed, and release the locks if no other handle has any."""
        self.connected.discard(handle)
        while self._locked and not self.connected:
            self._locked.popitem()[1].close()

    def wal_index_header(self) -> bytes:
        """The bytes that SQLite compares to tell whether its cache is current. Empty if they cannot be read.

        Every connection is closed before a fork, and this descriptor with them. A signal handler that forks can do that
        between any two steps here, even though the caller holds `read_lock`.
        """
        if sys.platform == "win32":
            return b""
        try:
            return os.pread(self._locked["-shm"].fileno(), WAL_INDEX_HEADER_BYTES, 0)
        except (KeyError, OSError):
            return b""


def _inode(status: os.stat_result) -> tuple[int, int]:
    return status.st_dev, status.st_ino
