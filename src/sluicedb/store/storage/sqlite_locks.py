"""What all the handles of a process share for one catalogue: the descriptors that hold on to its files.

One descriptor stays open as long as any handle does. The system cannot give the inode's number to another file
meanwhile, so that number tells the catalogue from every copy and successor.

SQLite marks a database as in use with POSIX locks, and a process loses those as soon as it closes any descriptor of the
file, as copying the folder does. Another process would then reset or delete the log under it. So on Linux, while there
are connections, the same bytes are also locked with the kind of lock that only its own descriptor releases. One of
those descriptors also shows cheaply whether anything has been committed.
"""

import errno
import fcntl
import os
import struct
from io import FileIO
from pathlib import Path

from sluicedb.store.storage.connection_lock import Lock

IN_USE = {"": (2**30 + 2, 510), "-shm": (128, 1)}  # the start and length that a connection locks in each file
WAL_HEADERS = 96  # the bytes at the start of "-shm", which SQLite's file format has every commit change
FLOCK = struct.Struct("hhqqi4x")

registry = Lock()  # held while handles come and go
_anchors: dict[tuple[int, int], "Anchor"] = {}


class Anchor:
    """It is shared because closing one handle's descriptor would drop the POSIX locks of the others' connections."""

    def __init__(self, status: os.stat_result) -> None:
        self.status, self.reading = status, Lock()
        self.connected: set[object] = set()  # the handles that have connections or are making them; needs `reading`
        self._handles: set[object] = set()
        self._pins: list[FileIO] = []
        self._locked: dict[str, FileIO] = {}

    @classmethod
    def join(cls, path: Path, handle: object) -> "Anchor":
        """Needs `registry`, as `leave` does."""
        anchor = _anchors.get(_key(path.stat()))
        if anchor is None:
            status = os.fstat((pin := FileIO(path)).fileno())
            anchor = _anchors.setdefault(_key(status), cls(status))
            anchor._pins.append(pin)
        anchor._handles.add(handle)
        return anchor

    def leave(self, handle: object) -> None:
        self._handles.discard(handle)
        if not self._handles and self._pins:
            del _anchors[_key(self.status)]
            while self._pins:
                self._pins.pop().close()

    def is_at(self, path: Path) -> bool:
        try:
            return os.path.samestat(path.stat(), self.status)
        except (FileNotFoundError, NotADirectoryError):
            return False

    def lock(self, path: Path) -> None:
        """Call it after a connection's first read."""
        if not hasattr(fcntl, "F_OFD_SETLK"):
            return
        for suffix in IN_USE.keys() - self._locked.keys():
            try:
                file = self._locked[suffix] = FileIO(f"{path}{suffix}")
                fcntl.fcntl(file, fcntl.F_OFD_SETLK, FLOCK.pack(fcntl.F_RDLCK, 0, *IN_USE[suffix], 0))
            except OSError as error:  # SQLite's own locks remain
                if error.errno == errno.EMFILE:
                    raise

    def unlock(self, handle: object) -> None:
        """Call it once the handle's connections are closed."""
        self.connected.discard(handle)
        while self._locked and not self.connected:
            self._locked.popitem()[1].close()

    def stamp(self) -> bytes:
        """What SQLite compares to tell whether its cache is current, or nothing if that cannot be read."""
        try:
            return os.pread(self._locked["-shm"].fileno(), WAL_HEADERS, 0)
        except (KeyError, OSError):  # a fork in a signal handler can close the descriptor at any moment
            return b""


def _key(status: os.stat_result) -> tuple[int, int]:
    return status.st_dev, status.st_ino
