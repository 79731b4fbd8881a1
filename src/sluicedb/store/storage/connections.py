"""One handle's SQLite connections to a catalogue: one for reading and one for writing, which its threads share.

Connections are opened when they are needed. They are closed before a fork, and when too many handles have some.
"""

import os
import sqlite3
import time
from collections.abc import Callable
from contextlib import ExitStack, closing
from pathlib import Path
from sqlite3 import Cursor
from typing import Any, cast
from urllib.parse import quote

from sluicedb.core.errors import FormatError
from sluicedb.core.files.filesystem import POSIX, descriptor_limit, is_writable, on_fork
from sluicedb.core.types import Result
from sluicedb.store.storage.connection_lock import ConnectionLock
from sluicedb.store.storage.sqlite_locks import SharedDescriptors, registry_lock

BUSY_SECONDS = 60
DESCRIPTORS = 6  # how many a handle's connections take: two each of the database, its WAL and its shared memory
MIN_CONNECTED = 4  # handles that may stay connected, however low the limit on descriptors
CONNECT_ATTEMPTS = 8
FIRST_READ = "PRAGMA user_version"
WRITER_SETTINGS = "PRAGMA synchronous = FULL; PRAGMA fullfsync = ON; PRAGMA secure_delete = ON"

_open: set["Connections"] = set()
_connected: set["Connections"] = set()


def replaced_error(path: Path) -> FormatError:
    """The error for a catalogue that is no longer the one that its handle opened."""
    return FormatError(f"{path} was moved, removed or replaced while it was open; open the collection again")


def connect(path: Path, options: str) -> sqlite3.Connection:
    """Open a connection that any thread may use, and that begins no transaction by itself."""
    # `Path.as_uri` would turn the start of a long or a shared Windows path into a host's name, which SQLite refuses.
    address = f"file:{quote(os.fsencode(path), safe='')}?{options}{'' if POSIX else '&vfs=win32-longpath'}"
    return sqlite3.connect(address, timeout=BUSY_SECONDS, isolation_level=None, check_same_thread=False, uri=True)


class Connections:
    """A read-only connection (the reader) and a writable one (the writer).

    The reader is opened first and closed last. SQLite therefore never checkpoints on closing, which would happen
    outside the folder's lock. It also keeps its WAL file, without which a read-only folder could not be read.
    """

    def __init__(self, path: Path) -> None:
        self.path, self._write_lock, self._last_used = path, ConnectionLock(), 0.0
        self._cursors: dict[str, Cursor] = {}  # by SQLite's mode: "ro" for the reader and "rw" for the writer
        self._forks = 0  # how many forks have closed the connections
        registry_lock.run(self._register)

    @property
    def has_writer(self) -> bool:
        return "rw" in self._cursors

    def check_in_place(self) -> None:
        """Raise unless the path still leads to the catalogue that was opened."""
        if not self.descriptors.is_at(self.path):
            raise replaced_error(self.path)

    def with_read_lock(self, work: Callable[..., Result], *arguments: Any) -> Result:
        """Call `work(*arguments)` while no other thread reads this catalogue."""
        self._last_used = time.monotonic()
        if not self._cursors:
            _disconnect_idle()
        return self.descriptors.read_lock.run(work, *arguments)

    def query(self, work: Callable[[Cursor, bytes], Result]) -> Result:
        """Call `work` with the reader and the WAL index's header, if known. The caller holds the read lock."""
        return self._retry_after_fork(self._query, work)

    def write(self, work: Callable[[Cursor], Result]) -> Result:
        """Call `work` with the writer. If a fork interrupts it before it has committed, it is called again."""
        return self._write_lock.run(lambda: self._retry_after_fork(self._write, work))

    def disconnect(self, then: Callable[[], None] = lambda: None) -> None:
        """Close both connections and call `then`: now, or as soon as they are not in use."""

        def drop_writer() -> None:
            self._drop("rw")
            self.descriptors.read_lock.when_free(drop_reader)

        def drop_reader() -> None:
            if not self.has_writer:
                self._drop("ro")
                then()

        self._write_lock.when_free(drop_writer)

    def close(self) -> None:
        self.disconnect(then=lambda: registry_lock.when_free(self._unregister))

    def __del__(self) -> None:
        """Close the writer, because Python's exit would otherwise close the reader first."""
        self._drop("rw")

    def _register(self) -> None:
        self.descriptors = SharedDescriptors.join(self.path, self)
        _open.add(self)

    def _unregister(self) -> None:
        _open.discard(self)
        self.descriptors.leave(self)

    def _retry_after_fork(self, step: Callable[[Any], Any], work: Callable[..., Result]) -> Result:
        """Call `step(work)`, and again if it failed because a signal handler forked, which closes the connections."""
        while True:
            forks = self._forks
            try:
                return cast(Result, step(work))
            except (sqlite3.ProgrammingError, ValueError, KeyError) as error:
                if forks == self._forks or isinstance(error, FormatError):
                    raise

    def _query(self, work: Callable[[Cursor, bytes], Result]) -> Result:
        """Call `work` with the reader, which is connected first if need be."""
        if "ro" in self._cursors:
            return work(self._cursors["ro"], self.descriptors.wal_index_header())
        if is_writable(self.path.parent) or Path(f"{self.path}-wal").exists():
            return work(self._connect("ro"), b"")
        # The folder is read-only and has no WAL, so no writer is connected. That can change, so nothing is kept open.
        with closing(connect(self.path, "mode=ro&immutable=1")) as connection:
            self.check_in_place()
            return work(connection.cursor(), b"")

    def _write(self, work: Callable[[Cursor], Result]) -> Result:
        return work(self._cursors.get("rw") or self.descriptors.read_lock.run(self._connect_writer))

    def _connect_writer(self) -> Cursor:
        if "ro" not in self._cursors:
            self._connect("ro")
        return self._connect("rw")

    def _connect(self, mode: str) -> Cursor:
        """Open the reader or the writer, and make sure that its three files all belong to this catalogue.

        SQLite opens the database by path at once, and the WAL and "-shm" files at the first read. All three are the
        right ones if the path leads to the catalogue after each step, unless the folder was moved away and back. Such a
        move changes the folder's ctime. So does every new file, so a change is only a reason to try again.
        """
        attempts_left = CONNECT_ATTEMPTS
        while True:
            attempts_left -= 1
            verified, ctime = False, self._folder_ctime()
            try:
                self.descriptors.connected.add(self)
                _connected.add(self)
                cursor = self._cursors[mode] = connect(self.path, f"mode={mode}").cursor()
                if self._folder_ctime() == ctime or not attempts_left:
                    cursor.executescript(FIRST_READ if mode == "ro" else f"{FIRST_READ}; {WRITER_SETTINGS}")
                    self.descriptors.lock(self.path)
                    verified = self._folder_ctime() == ctime or not attempts_left
            finally:
                if not verified or self not in self.descriptors.connected:
                    self._drop(mode)
            if verified:
                return cursor

    def _folder_ctime(self) -> int:
        """Check that the catalogue is in place, and return its folder's time of last change."""
        self.check_in_place()
        return self.path.parent.stat().st_ctime_ns

    def _drop(self, mode: str) -> None:
        """Close the reader or the writer, if it is open."""
        if cursor := self._cursors.get(mode):
            connection = cursor.connection
            del self._cursors[mode]
            cursor.close()  # a statement that is under way would keep the connection open
            connection.close()
        if mode == "ro":
            self.descriptors.unlock(self)
            _connected.discard(self)


def _disconnect_idle() -> None:
    """Disconnect the least recently used handles, so that collections take at most about half of the descriptors.

    The `capacity - 1` most recent ones stay connected, which leaves room for the caller.
    """
    capacity = max(MIN_CONNECTED, (descriptor_limit() // 2 - len(_open)) // DESCRIPTORS)
    if len(_connected) >= capacity:
        for connections in sorted(_connected.copy(), key=lambda each: each._last_used)[: 1 - capacity]:
            connections.disconnect()


_forking: list[ExitStack] = []  # the locks that are held for the length of a fork


def _before_fork() -> None:
    """Take every lock and close every connection.

    In a child that inherits a connection, SQLite believes that it holds the parent's locks, even on new connections. If
    one lock is slow to come, all are released and tried again, because its holder may be waiting for another.
    """
    while True:
        with ExitStack() as held:
            if registry_lock.try_hold(held, 1) and all(
                each._write_lock.try_hold(held, 1) and each.descriptors.read_lock.try_hold(held, 1)
                for each in _open.copy()
            ):
                for each in _connected.copy():
                    each._forks += 1
                    each._drop("rw")
                    each._drop("ro")
                _forking.append(held.pop_all())
                return


def _after_fork() -> None:
    if _forking:
        _forking.pop().close()


on_fork(before=_before_fork, after_in_parent=_after_fork, after_in_child=_after_fork)
