"""One handle's connections to a catalogue: one for reading and one for writing, which its threads share.

They are opened when needed. They are closed before a fork, and when too many handles have connections.
"""

import os
import sqlite3
import time
from collections.abc import Callable
from contextlib import ExitStack, closing
from pathlib import Path
from sqlite3 import Cursor
from typing import Any, TypeVar, cast

from sluicedb.core.errors import FormatError
from sluicedb.core.files.filesystem import descriptor_limit
from sluicedb.store.storage.connection_lock import Lock
from sluicedb.store.storage.sqlite_locks import Anchor, registry

Result = TypeVar("Result")

BUSY_SECONDS = 60
DESCRIPTORS = 6  # that a handle's connections take: two each of the database, its log and its shared memory
LEAST_CONNECTED = 4
ATTEMPTS = 8
FIRST_READ = "PRAGMA user_version"
WRITER_SETTINGS = "PRAGMA synchronous = FULL; PRAGMA fullfsync = ON; PRAGMA secure_delete = ON"

_open: set["Connections"] = set()
_connected: set["Connections"] = set()


def replaced(path: Path) -> FormatError:
    return FormatError(f"{path} was moved, removed or replaced while it was open; open the collection again")


def connect(path: Path, options: str) -> sqlite3.Connection:
    address = f"{path.as_uri()}?{options}"
    return sqlite3.connect(address, timeout=BUSY_SECONDS, isolation_level=None, check_same_thread=False, uri=True)


class Connections:
    """The reader is opened first and closed last, and cannot write.

    SQLite therefore never checkpoints on closing, which would happen outside the writers' lock. It also keeps its log,
    which a folder that cannot be written needs.
    """

    def __init__(self, path: Path) -> None:
        self.path, self._writing, self._used = path, Lock(), 0.0
        self._cursors: dict[str, Cursor] = {}
        self._drops = 0  # how often a fork has closed them
        registry.run(self._register)

    @property
    def has_writer(self) -> bool:
        return "rw" in self._cursors

    def check_in_place(self) -> None:
        if not self.anchor.is_at(self.path):
            raise replaced(self.path)

    def reading(self, work: Callable[..., Result], *arguments: Any) -> Result:
        """Run it while no other thread reads this catalogue."""
        self._used = time.monotonic()
        if not self._cursors:
            _make_room()
        return self.anchor.reading.run(work, *arguments)

    def query(self, work: Callable[[Cursor, bytes], Result]) -> Result:
        """From inside `reading`, give it the reader, and a stamp that changes with each commit or else is empty."""
        return self._retrying(self._query, work)

    def write(self, work: Callable[[Cursor], Result]) -> Result:
        """Give it the writer. It may be run again if it is interrupted before it has committed."""
        return self._writing.run(lambda: self._retrying(self._write, work))

    def disconnect(self, then: Callable[[], None] = lambda: None) -> None:
        """Now, or as soon as the connections are not in use."""

        def drop_writer() -> None:
            self._drop("rw")
            self.anchor.reading.when_free(drop_reader)

        def drop_reader() -> None:
            if not self.has_writer:
                self._drop("ro")
                then()

        self._writing.when_free(drop_writer)

    def close(self) -> None:
        self.disconnect(then=lambda: registry.when_free(self._unregister))

    def __del__(self) -> None:
        """When Python exits, it would otherwise close the reader first."""
        self._drop("rw")

    def _register(self) -> None:
        self.anchor = Anchor.join(self.path, self)
        _open.add(self)

    def _unregister(self) -> None:
        _open.discard(self)
        self.anchor.leave(self)

    def _retrying(self, step: Callable[[Any], Any], work: Callable[..., Result]) -> Result:
        while True:
            drops = self._drops
            try:
                return cast(Result, step(work))
            except (sqlite3.ProgrammingError, ValueError, KeyError) as error:
                if drops == self._drops or isinstance(error, FormatError):
                    raise  # otherwise a signal handler forked, which closed the connections under this thread

    def _query(self, work: Callable[[Cursor, bytes], Result]) -> Result:
        if "ro" in self._cursors:
            return work(self._cursors["ro"], self.anchor.stamp())
        if os.access(self.path.parent, os.W_OK) or Path(f"{self.path}-wal").exists():
            return work(self._connect("ro"), b"")
        # SQLite can make no log here. Nobody has one open either, but that must be asked again next time.
        with closing(connect(self.path, "mode=ro&immutable=1")) as connection:
            self.check_in_place()
            return work(connection.cursor(), b"")

    def _write(self, work: Callable[[Cursor], Result]) -> Result:
        return work(self._cursors.get("rw") or self.anchor.reading.run(self._connect_writer))

    def _connect_writer(self) -> Cursor:
        if "ro" not in self._cursors:
            self._connect("ro")
        return self._connect("rw")

    def _connect(self, mode: str) -> Cursor:
        """SQLite opens the database by path at once, and its log and shared memory at the first read.

        All three are this catalogue's if the path leads to it after each step, unless the folder left and came back.
        That shows in the folder's time of change, as does every new file in it, so it is only a reason to try again.
        """
        attempts_left = ATTEMPTS
        while True:
            attempts_left -= 1
            sound, changed = False, self._folder_changed()
            try:
                self.anchor.connected.add(self)
                _connected.add(self)
                cursor = self._cursors[mode] = connect(self.path, f"mode={mode}").cursor()
                if self._folder_changed() == changed or not attempts_left:
                    cursor.executescript(FIRST_READ if mode == "ro" else f"{FIRST_READ}; {WRITER_SETTINGS}")
                    self.anchor.lock(self.path)
                    sound = self._folder_changed() == changed or not attempts_left
            finally:
                if not sound or self not in self.anchor.connected:
                    self._drop(mode)
            if sound:
                return cursor

    def _folder_changed(self) -> int:
        self.check_in_place()
        return self.path.parent.stat().st_ctime_ns

    def _drop(self, mode: str) -> None:
        if cursor := self._cursors.get(mode):
            connection = cursor.connection
            del self._cursors[mode]
            cursor.close()  # a statement that is under way would keep the connection open
            connection.close()
        if mode == "ro":
            self.anchor.unlock(self)
            _connected.discard(self)


def _make_room() -> None:
    """Disconnect the handles that were used longest ago, so that collections take about half of the descriptors."""
    room = max(LEAST_CONNECTED, (descriptor_limit() // 2 - len(_open)) // DESCRIPTORS)
    if len(_connected) >= room:
        for connections in sorted(_connected.copy(), key=lambda each: each._used)[: 1 - room]:
            connections.disconnect()


# A child that inherits a connection believes that it holds its parent's locks, even on connections of its own.
_forking: list[ExitStack] = []


def _before_fork() -> None:
    """It lets go of all the locks while one is slow to come, whose holder may be waiting for another."""
    while True:
        with ExitStack() as held:
            if registry.hold(held, 1) and all(
                each._writing.hold(held, 1) and each.anchor.reading.hold(held, 1) for each in _open.copy()
            ):
                for each in _connected.copy():
                    each._drops += 1
                    each._drop("rw")
                    each._drop("ro")
                _forking.append(held.pop_all())
                return


def _after_fork() -> None:
    if _forking:
        _forking.pop().close()


os.register_at_fork(before=_before_fork, after_in_parent=_after_fork, after_in_child=_after_fork)
