"""The SQLite database whose transactions are a collection's commits.

It holds numbered records: a manifest, then a log. SQLite does not notice damage inside a value or a page that has
lost a row, so each record has a checksum, and a head with its own checksum says which records there must be.
"""

import errno
import os
import secrets
import sqlite3
import struct
import weakref
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack, closing, suppress
from functools import partial
from io import FileIO
from pathlib import Path
from sqlite3 import Cursor
from typing import Any, NamedTuple

import xxhash

from sluicedb.core.errors import FormatError
from sluicedb.core.files.sections import newer
from sluicedb.store.storage import connections
from sluicedb.store.storage.connections import Connections, replaced
from sluicedb.store.storage.sqlite_locks import registry

VERSION = 1
APPLICATION_ID = int.from_bytes(b"SLDB")
TABLES = f"""
    PRAGMA auto_vacuum = FULL;
    PRAGMA application_id = {APPLICATION_ID};
    PRAGMA user_version = {VERSION};
    CREATE TABLE head (first INTEGER NOT NULL, last INTEGER NOT NULL, checksum BLOB NOT NULL, identity BLOB);
    CREATE TABLE records (number INTEGER PRIMARY KEY, checksum BLOB NOT NULL, body BLOB NOT NULL);
"""
HEAD = "SELECT (SELECT checksum FROM records WHERE number = ?), * FROM head"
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
    """The one that is at a path when this is made. It refuses to go on with another that takes its place."""

    def __init__(self, path: Path) -> None:
        self.path, self._translated, self.connections = path, _Translated(path), Connections(path)
        self._finaliser = weakref.finalize(self, self.connections.close)
        self._finaliser.atexit = False  # the program's exit handlers may still use it
        self._seen: tuple[bytes, Head] | None = None  # the anchor's stamp, and the head that was read after it
        # These two show when another catalogue was copied over this one's file, which keeps the inode.
        self._identity: list[Any] | None = None  # empty for a catalogue that was made without one
        self._latest = 0, b""  # the number and checksum of the last record that was read or written

    @staticmethod
    def create(path: Path, manifest: bytes) -> None:
        """Fill an empty file."""

        def fill() -> None:
            with _Translated(path), closing(connections.connect(path, "mode=rw")) as connection:
                cursor = connection.executescript(f"PRAGMA journal_mode = OFF; PRAGMA synchronous = OFF; {TABLES}")
                cursor.execute("INSERT INTO head VALUES (0, 0, '', ?)", (secrets.token_bytes(16),))
                _insert(cursor, Head(1, 1), manifest)
                cursor.execute("PRAGMA journal_mode = WAL").fetchall()

        registry.run(fill)  # which keeps other threads from forking meanwhile

    def damaged(self, why: str) -> FormatError:
        return FormatError(f"{self.path} is damaged: {why}")

    def read(self, known: Head | None) -> tuple[Head, list[bytes]]:
        """The head, and the records that follow `known`, or all if the manifest is another. Needs `reading`."""
        with self._translated:
            return self.connections.query(partial(self._read, known))

    def commit(self, head: Head, body: bytes, check: Callable[[], None]) -> None:
        """Durably add the record `head.last`, unless `check` raises. A manifest takes the place of all before it."""

        def transaction(cursor: Cursor) -> None:
            try:
                cursor.execute("BEGIN IMMEDIATE")
                check()
                if self._head(cursor, self._latest).last != head.last - 1:
                    raise Unwritten(errno.EBUSY, "another process wrote without the collection's lock", str(self.path))
                checksum = _insert(cursor, head, body)
                cursor.execute("COMMIT")
            except BaseException:
                with suppress(sqlite3.Error):
                    cursor.connection.rollback()
                raise
            self._latest = head.last, checksum

        with self._translated:
            self.connections.write(transaction)

    def empty_log(self, seconds: float = 0.02) -> bool:
        """Move SQLite's log into the database and cut it to nothing. False if readers delay that for so long.

        It needs the writers' lock: up to SQLite 3.51.2, a checkpoint beside another's commit can damage the database.
        """

        def checkpoint(cursor: Cursor) -> bool:
            self._head(cursor, self._latest)
            try:
                cursor.execute(f"PRAGMA busy_timeout = {round(1000 * seconds)}")
                return not cursor.execute("PRAGMA wal_checkpoint(TRUNCATE)").fetchall()[0][0]
            finally:
                with suppress(sqlite3.ProgrammingError):
                    cursor.execute(f"PRAGMA busy_timeout = {1000 * connections.BUSY_SECONDS}").fetchall()

        with self._translated:
            return self.connections.write(checkpoint)

    def verify(self) -> None:
        with self._translated:
            verdict = self.connections.reading(
                self.connections.query, lambda cursor, _: cursor.execute("PRAGMA integrity_check(1)").fetchall()[0][0]
            )
        if verdict != "ok":
            raise self.damaged(" ".join(verdict.split()))

    def close(self) -> None:
        self.connections.close()
        self._finaliser.detach()

    def _read(self, known: Head | None, cursor: Cursor, stamp: bytes) -> tuple[Head, list[bytes]]:
        if known and stamp and (stamp, known) == self._seen:
            return known, []
        latest, self._seen = self._latest, None  # taken first, since another thread may commit meanwhile
        if known and self._head(cursor, latest) == known:
            self._seen = stamp, known
            return known, []
        try:
            cursor.execute("BEGIN")
            self._check_format(cursor)
            head = self._head(cursor, latest)
            start = known.last + 1 if known and known.first == head.first else head.first
            found = cursor.execute("SELECT * FROM records WHERE number >= ?", (start,)).fetchall()
        finally:
            with suppress(sqlite3.ProgrammingError):
                cursor.connection.rollback()
        if len(found) != head.last + 1 - start:
            raise self.damaged(f"it should hold commits {head.first} to {head.last}, but does not")
        for expected, (number, checksum, body) in enumerate(found, start):
            if number != expected or not isinstance(body, bytes) or checksum != xxhash.xxh3_64_digest(body, number):
                raise self.damaged(f"commit {expected} fails its checksum")
        if found:
            self._latest = max(self._latest, found[-1][:2])
        return head, [body for _, _, body in found]

    def _head(self, cursor: Cursor, latest: tuple[int, bytes]) -> Head:
        found = cursor.execute(HEAD, latest[:1]).fetchall()
        if len(found) != 1 or len(found[0]) < 4:
            raise self.damaged("its head fails its checksum")
        latest_checksum, first, last, checksum, *identity = found[0]
        if not (isinstance(first, int) and isinstance(last, int) and (head := Head(first, last)).checksum == checksum):
            raise self.damaged("its head fails its checksum")
        if self._identity is None:
            self._identity = identity
        if identity != self._identity or (first <= latest[0] <= last and latest_checksum != latest[1]):
            raise replaced(self.path)
        if last < latest[0]:
            raise FormatError(
                f"{self.path} is damaged, or an older copy replaced it: it ends at commit {last}, but has held "
                f"commit {latest[0]}"
            )
        return head

    def _check_format(self, cursor: Cursor) -> None:
        version = cursor.execute("PRAGMA user_version").fetchall()[0][0]
        if cursor.execute("PRAGMA application_id").fetchall()[0][0] != APPLICATION_ID or version < 1:
            raise FormatError(f"{self.path} is not a sluicedb catalogue, or it is damaged or truncated")
        if version > VERSION:
            raise newer(self.path, version, VERSION)


def _insert(cursor: Cursor, head: Head, body: bytes) -> bytes:
    """Returns the record's checksum."""
    cursor.execute("UPDATE head SET first = ?, last = ?, checksum = ?", (*head, head.checksum))
    if head.first == head.last:
        cursor.execute("DELETE FROM records")
    checksum = xxhash.xxh3_64_digest(body, head.last)
    cursor.execute("INSERT INTO records VALUES (?, ?, ?)", (head.last, checksum, body))
    return checksum


class _Translated(AbstractContextManager[None]):
    """Within it, SQLite's errors become the system's, or else a FormatError."""

    def __init__(self, path: Path) -> None:
        self._path = path

    def __exit__(self, _kind: object, error: BaseException | None, _traceback: object) -> None:
        if error is None or not isinstance(error, sqlite3.Error | UnicodeDecodeError):
            return
        code = getattr(error, "sqlite_errorcode", 0)
        if code & 0xFF == sqlite3.SQLITE_CANTOPEN:  # SQLite does not say if it ran out of descriptors, but this does
            with ExitStack() as spare:
                for _ in range(connections.DESCRIPTORS):
                    spare.enter_context(FileIO(os.devnull))
        if code & 0xFF not in SYSTEM_ERRORS:
            raise FormatError(f"{self._path} is damaged: {error}") from error
        kind = Unwritten if code in (sqlite3.SQLITE_FULL, sqlite3.SQLITE_IOERR_WRITE) else OSError
        raise kind(SYSTEM_ERRORS[code & 0xFF], str(error), str(self._path)) from error
