"""Keep other processes aware of this one's connections to a catalogue, whatever else it does with the files.

SQLite marks a database as in use with POSIX locks, and a process loses those as soon as it closes any descriptor of the
file, as copying the folder does. Another process would then reset or delete the log under it. So on Linux the same
bytes are also locked through descriptors of our own, with the kind of lock that only those descriptors release.
One of them also shows cheaply whether anything has been committed.
"""

import fcntl
import os
import struct
import threading
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

IN_USE = {"": (2**30 + 2, 510), "-shm": (128, 1)}  # the start and length that a connection locks in each file
WAL_HEADERS = 96  # the bytes at the start of "-shm", which SQLite's file format has every commit change
FLOCK = struct.Struct("hhqqi4x")


@dataclass
class _Shared:
    users: int = 0
    descriptors: dict[str, int] = field(default_factory=dict)


_shared: dict[tuple[int, int], _Shared] = {}  # closing a descriptor would drop other connections' POSIX locks
_lock = threading.RLock()  # a finaliser may release one anchor while another is being made


class Anchor:
    """Made before a connection is, held after the connection's first read, and closed after it."""

    def __init__(self, path: Path) -> None:
        status = path.stat()
        self._path, self._key = path, (status.st_dev, status.st_ino)
        with _lock:
            self._shared = _shared.setdefault(self._key, _Shared())
            self._shared.users += 1

    def hold(self) -> None:
        if not hasattr(fcntl, "F_OFD_SETLK"):
            return
        with _lock:
            for suffix in IN_USE.keys() - self._shared.descriptors.keys():
                with suppress(OSError):  # SQLite's own locks remain
                    descriptor = self._shared.descriptors[suffix] = os.open(f"{self._path}{suffix}", os.O_RDONLY)
                    fcntl.fcntl(descriptor, fcntl.F_OFD_SETLK, FLOCK.pack(fcntl.F_RDLCK, 0, *IN_USE[suffix], 0))

    def stamp(self) -> bytes:
        """What SQLite compares to tell whether its cache is current, or nothing if that cannot be read."""
        descriptor = self._shared.descriptors.get("-shm")
        return b"" if descriptor is None else os.pread(descriptor, WAL_HEADERS, 0)

    def close(self) -> None:
        with _lock:
            self._shared.users -= 1
            if not self._shared.users:
                _shared.pop(self._key, None)
                while self._shared.descriptors:
                    os.close(self._shared.descriptors.popitem()[1])


def _after_fork() -> None:
    global _lock
    _lock = threading.RLock()


os.register_at_fork(after_in_child=_after_fork)
