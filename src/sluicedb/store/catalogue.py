"""The SQLite database whose transactions are a collection's commits.

It holds numbered records: a manifest, then a log. SQLite does not notice damage inside a value or a page that has
lost a row, so each record has a checksum, and a head with its own checksum says which records there must be.
"""

import errno
import os
import sqlite3
import struct
import threading
import weakref
from contextlib import AbstractContextManager, ExitStack, closing, suppress
from pathlib import Path
from typing import Any, NamedTuple, cast

import xxhash

from sluicedb.files import FormatError
from sluicedb.store.anchors import Anchor
from sluicedb.store.sections import newer

VERSION = 1
APPLICATION_ID = int.from_bytes(b"SLDB")
BUSY_SECONDS = 60
TABLES = f"""
    PRAGMA auto_vacuum = FULL;
    PRAGMA application_id = {APPLICATION_ID};
    PRAGMA user_version = {VERSION};
    CREATE TABLE head (first INTEGER NOT NULL, last INTEGER NOT NULL, checksum BLOB NOT NULL);
    CREATE TABLE records (number INTEGER PRIMARY KEY, checksum BLOB NOT NULL, body BLOB NOT NULL);
"""
SYSTEM_ERRORS = {
    sqlite3.SQLITE_FULL: errno.ENOSPC,
    sqlite3.SQLITE_IOERR: errno.EIO,
    sqlite3.SQLITE_CANTOPEN: errno.EIO,
    sqlite3.SQLITE_PERM: errno.EACCES,
    sqlite3.SQLITE_READONLY: errno.EACCES,
    sqlite3.SQLITE_BUSY: errno.ETIMEDOUT,
    sqlite3.SQLITE_PROTOCOL: errno.ETIMEDOUT,
}


class Head(NamedTuple):
    first: int  # the manifest's number
    last: int

    @property
    def checksum(self) -> bytes:
        return xxhash.xxh3_64_digest(struct.pack("<qq", *self))


class Unwritten(OSError):
    """A commit did not reach the log whole, so no recovery can bring it back."""


class Catalogue:
    """Threads share one connection for reading and one for writing. Both are opened when first needed."""

    def __init__(self, path: Path) -> None:
        self.path, self._translated = path, _Translated(path)
        self._reading, self._writing = threading.Lock(), threading.Lock()
        self._connections: dict[str, Any] = {}
        self._seen: tuple[bytes, Head] | None = None  # the anchor's stamp, and the head that was read after it
        weakref.finalize(self, _disconnect, self._connections)
        with _registry:
            _catalogues.add(self)

    @staticmethod
    def create(path: Path, manifest: bytes) -> None:
        with _registry, _Translated(path), closing(sqlite3.connect(path, isolation_level=None)) as connection:
            connection.executescript(f"PRAGMA journal_mode = OFF; PRAGMA synchronous = OFF; {TABLES}")
            connection.execute("INSERT INTO head VALUES (0, 0, '')")
            _insert(connection, Head(1, 1), manifest)
            connection.execute("PRAGMA journal_mode = WAL").fetchall()

    def damaged(self, why: str) -> FormatError:
        return FormatError(f"{self.path} is damaged: {why}")

    def read(self, known: Head | None) -> tuple[Head, list[bytes]]:
        """The head, and the records that follow `known`, or all if the manifest is another."""
        with self._reading:
            stamp = self._connections["anchor"].stamp() if "reader" in self._connections else b""
            if known and stamp and (stamp, known) == self._seen:
                return known, []
            with self._translated, self._reader() as connection:
                if known and self._head(connection) == known:
                    self._seen = stamp, known
                    return known, []
                connection.execute("BEGIN")
                self._check_format(connection)
                head = self._head(connection)
                if known and head.last < known.last:
                    raise self.damaged(f"it ends at commit {head.last}, but has held commit {known.last}")
                start = known.last + 1 if known and known.first == head.first else head.first
                found = connection.execute("SELECT * FROM records WHERE number >= ?", (start,)).fetchall()
        if len(found) != head.last + 1 - start:
            raise self.damaged(f"it should hold commits {head.first} to {head.last}, but does not")
        for expected, (number, checksum, body) in enumerate(found, start):
            if number != expected or not isinstance(body, bytes) or checksum != xxhash.xxh3_64_digest(body, number):
                raise self.damaged(f"commit {expected} fails its checksum")
        return head, [body for _, _, body in found]

    def commit(self, head: Head, body: bytes) -> None:
        """Durably add the record `head.last`. A manifest takes the place of all before it."""
        with self._writing, self._translated, self._writer() as connection:
            connection.execute("BEGIN IMMEDIATE")
            if self._head(connection).last != head.last - 1:
                raise Unwritten(errno.EBUSY, "another process wrote without the collection's lock", str(self.path))
            _insert(connection, head, body)

    def empty_log(self, wait: bool) -> None:
        """Move SQLite's log into the database and cut it to nothing. Readers can only delay that if `wait`."""
        with self._writing, self._translated:
            connection = self._writer()
            connection.execute(f"PRAGMA busy_timeout = {1000 * BUSY_SECONDS if wait else 20}")
            try:
                busy = connection.execute("PRAGMA wal_checkpoint(TRUNCATE)").fetchone()[0]
            finally:
                connection.execute(f"PRAGMA busy_timeout = {1000 * BUSY_SECONDS}")
        if busy and wait:
            raise TimeoutError(f"another program is reading {self.path}, so its log may still hold deleted rows")

    def verify(self) -> None:
        with self._reading, self._translated:
            verdict = self._reader().execute("PRAGMA integrity_check(1)").fetchone()[0]
        if verdict != "ok":
            raise self.damaged(" ".join(verdict.split()))

    def close(self) -> None:
        if "writer" in self._connections:
            with suppress(OSError, FormatError):  # the log is as durable as the database
                self.empty_log(wait=False)
        with self._writing, self._reading:
            _disconnect(self._connections)

    def _head(self, connection: sqlite3.Connection) -> Head:
        found = connection.execute("SELECT first, last, checksum FROM head").fetchall()
        if len(found) == 1 and all(isinstance(number, int) for number in found[0][:2]):
            head = Head(*found[0][:2])
            if head.checksum == found[0][2]:
                return head
        raise self.damaged("its head fails its checksum")

    def _check_format(self, connection: sqlite3.Connection) -> None:
        version = connection.execute("PRAGMA user_version").fetchone()[0]
        if connection.execute("PRAGMA application_id").fetchone()[0] != APPLICATION_ID or version < 1:
            raise FormatError(f"{self.path} is not a sluicedb catalogue, or it is damaged or truncated")
        if version > VERSION:
            raise newer(self.path, version, VERSION)

    def _reader(self) -> sqlite3.Connection:
        if "reader" not in self._connections:
            if not os.access(self.path.parent, os.W_OK) and not Path(f"{self.path}-wal").exists():
                # SQLite can make no log here. Nobody has one open either, but that must be asked again next time.
                return self._connect("mode=ro&immutable=1")
            if "anchor" not in self._connections:
                self._connections["anchor"] = Anchor(self.path)
            connection = self._connect("mode=ro")
            connection.execute("PRAGMA user_version").fetchall()
            self._connections["anchor"].hold()
            self._connections["reader"], self._seen = connection, None
        return cast(sqlite3.Connection, self._connections["reader"])

    def _writer(self) -> sqlite3.Connection:
        if "writer" not in self._connections:
            with self._reading:
                self._check_format(self._reader())
            connection = self._connect("mode=rw")
            connection.executescript("PRAGMA synchronous = FULL; PRAGMA fullfsync = ON; PRAGMA secure_delete = ON")
            self._connections["writer"] = connection
        return cast(sqlite3.Connection, self._connections["writer"])

    def _connect(self, options: str) -> sqlite3.Connection:
        address = f"{self.path.as_uri()}?{options}"
        return sqlite3.connect(address, timeout=BUSY_SECONDS, isolation_level=None, check_same_thread=False, uri=True)


def _insert(connection: sqlite3.Connection, head: Head, body: bytes) -> None:
    connection.execute("UPDATE head SET first = ?, last = ?, checksum = ?", (*head, head.checksum))
    if head.first == head.last:
        connection.execute("DELETE FROM records")
    checksum = xxhash.xxh3_64_digest(body, head.last)
    connection.execute("INSERT INTO records VALUES (?, ?, ?)", (head.last, checksum, body))


def _disconnect(connections: dict[str, Any]) -> None:
    """The reader outlasts the writer, so that SQLite keeps its log: a folder that cannot be written needs it."""
    for name in ("writer", "reader", "anchor"):
        if name in connections:
            connections.pop(name).close()


class _Translated(AbstractContextManager[None]):
    """Within it, SQLite's errors become the system's, or else a FormatError."""

    def __init__(self, path: Path) -> None:
        self._path = path

    def __exit__(self, _kind: object, error: BaseException | None, _traceback: object) -> None:
        if error is None or not isinstance(error, sqlite3.Error | UnicodeDecodeError):
            return
        code = getattr(error, "sqlite_errorcode", 0)
        if code & 0xFF not in SYSTEM_ERRORS:
            raise FormatError(f"{self._path} is damaged: {error}") from error
        kind = Unwritten if code in (sqlite3.SQLITE_FULL, sqlite3.SQLITE_IOERR_WRITE) else OSError
        raise kind(SYSTEM_ERRORS[code & 0xFF], str(error), str(self._path)) from error


# A child that inherits a connection believes that it holds its parent's locks, even on connections of its own.
_catalogues: weakref.WeakSet[Catalogue] = weakref.WeakSet()
_registry = threading.Lock()
_forking: list[ExitStack] = []


def _before_fork() -> None:
    held = ExitStack()
    held.enter_context(_registry)
    _forking.append(held)
    for catalogue in list(_catalogues):
        held.enter_context(catalogue._writing)
        held.enter_context(catalogue._reading)
        _disconnect(catalogue._connections)


def _after_fork() -> None:
    _forking.pop().close()


os.register_at_fork(before=_before_fork, after_in_parent=_after_fork, after_in_child=_after_fork)
