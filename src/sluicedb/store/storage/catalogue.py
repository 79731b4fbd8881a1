"""The SQLite database whose transactions are a collection's commits.

It holds numbered records: a manifest, and then the entries of the log. SQLite does not notice damage inside a value, or
a page that has lost a row. So each record has a checksum, and a head with its own checksum says which records must
exist.
"""

import errno
import os
import secrets
import sqlite3
import struct
import weakref
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, ExitStack, closing, suppress
from functools import partial
from io import FileIO
from pathlib import Path
from sqlite3 import Cursor
from typing import Any, NamedTuple

import xxhash

from sluicedb.core.errors import FormatError, StorageError
from sluicedb.core.files.container import newer_format_error
from sluicedb.store.storage import connections
from sluicedb.store.storage.connections import Connections, replaced_error
from sluicedb.store.storage.sqlite_locks import registry_lock

VERSION = 2
APPLICATION_ID = int.from_bytes(b"SLDB")
TABLES = f"""
    PRAGMA auto_vacuum = FULL;
    PRAGMA application_id = {APPLICATION_ID};
    PRAGMA user_version = {VERSION};
    CREATE TABLE head (first INTEGER NOT NULL, last INTEGER NOT NULL, checksum BLOB NOT NULL, identity BLOB);
    CREATE TABLE records (number INTEGER PRIMARY KEY, checksum BLOB NOT NULL, body BLOB NOT NULL);
"""
HEAD_QUERY = "SELECT (SELECT checksum FROM records WHERE number = ?), * FROM head"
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
    """The range of record numbers that the catalogue holds."""

    first: int  # the manifest
    last: int  # the latest log entry, or the manifest if the log is empty

    @property
    def checksum(self) -> bytes:
        return xxhash.xxh3_64_digest(struct.pack("<qq", *self))


class NotCommittedError(StorageError):
    """A commit failed before it was whole in SQLite's WAL, so no recovery after a crash can bring it back."""


class Catalogue:
    """The catalogue that is at a path when this object is made. If another takes its place, calls raise."""

    def __init__(self, path: Path) -> None:
        self.path, self._translate_errors, self.connections = path, _TranslateErrors(path), Connections(path)
        self._finaliser = weakref.finalize(self, self.connections.close)
        self._finaliser.atexit = False  # the program's exit handlers may still use it
        self._seen: tuple[bytes, Head] | None = None  # the WAL index's header, and the head that was read after it
        # The next two show when another catalogue was copied over this one's file, which keeps the inode.
        self._identity: list[Any] | None = None  # empty for a catalogue that was made without one
        self._latest = 0, b""  # the number and checksum of the last record that was read or written
        self.version = 0  # of the stored format, once the catalogue has been read

    @staticmethod
    def create(path: Path, manifest: bytes) -> None:
        """Turn an empty file into a catalogue that holds one manifest."""

        def fill() -> None:
            with _TranslateErrors(path), closing(connections.connect(path, "mode=rw")) as connection:
                cursor = connection.executescript(f"PRAGMA journal_mode = OFF; PRAGMA synchronous = OFF; {TABLES}")
                cursor.execute("INSERT INTO head VALUES (0, 0, '', ?)", (secrets.token_bytes(16),))
                _insert(cursor, Head(1, 1), [manifest])
                cursor.execute("PRAGMA journal_mode = WAL").fetchall()

        registry_lock.run(fill)  # the lock keeps other threads from forking meanwhile

    def damaged(self, why: str) -> FormatError:
        """The error to raise for this catalogue."""
        return FormatError(f"{self.path} is damaged: {why}")

    def read(self, known: Head | None) -> tuple[Head, list[bytes]]:
        """Return the head and the records after `known`, or all records if the manifest has changed since.

        The caller holds the read lock.
        """
        with self._translate_errors:
            return self.connections.query(partial(self._read, known))

    def commit(self, head: Head, bodies: Sequence[bytes], check: Callable[[], None]) -> None:
        """Durably add records that end at `head.last`, unless `check` raises. A manifest replaces all earlier ones.

        The same transaction raises an older format's version, so that older releases never meet a newer record.
        """

        def transaction(cursor: Cursor) -> None:
            try:
                cursor.execute("BEGIN IMMEDIATE")
                check()
                if self._read_head(cursor, self._latest).last != head.last - len(bodies):
                    why = "another process wrote without the collection's lock"
                    raise NotCommittedError(errno.EBUSY, why, str(self.path))
                checksum = _insert(cursor, head, bodies)
                if self.version < VERSION:
                    cursor.execute(f"PRAGMA user_version = {VERSION}")
                cursor.execute("COMMIT")
            except BaseException:
                with suppress(sqlite3.Error):
                    cursor.connection.rollback()
                raise
            self._latest, self.version = (head.last, checksum), VERSION

        with self._translate_errors:
            self.connections.write(transaction)

    def truncate_wal(self, seconds: float = 0.02) -> bool:
        """Checkpoint SQLite's WAL into the database and truncate it. Returns False if readers block that for `seconds`.

        The caller holds the folder's lock: up to SQLite 3.51.2, a checkpoint beside another connection's commit can
        damage the database.
        """

        def checkpoint(cursor: Cursor) -> bool:
            self._read_head(cursor, self._latest)
            try:
                cursor.execute(f"PRAGMA busy_timeout = {round(1000 * seconds)}")
                return not cursor.execute("PRAGMA wal_checkpoint(TRUNCATE)").fetchall()[0][0]
            finally:
                with suppress(sqlite3.ProgrammingError):
                    cursor.execute(f"PRAGMA busy_timeout = {1000 * connections.BUSY_SECONDS}").fetchall()

        with self._translate_errors:
            return self.connections.write(checkpoint)

    def verify(self) -> None:
        """Run SQLite's integrity check."""
        with self._translate_errors:
            verdict = self.connections.with_read_lock(
                self.connections.query, lambda cursor, _: cursor.execute("PRAGMA integrity_check(1)").fetchall()[0][0]
            )
        if verdict != "ok":
            raise self.damaged(" ".join(verdict.split()))

    def close(self) -> None:
        self.connections.close()
        self._finaliser.detach()

    def _read(self, known: Head | None, cursor: Cursor, wal_header: bytes) -> tuple[Head, list[bytes]]:
        """Do `read`, after two cheaper tests for no change: the WAL index's header, and then the head alone."""
        if known and wal_header and (wal_header, known) == self._seen:
            return known, []
        latest, self._seen = self._latest, None  # taken first, since another thread may commit meanwhile
        if known and self._read_head(cursor, latest) == known:
            self._seen = wal_header, known
            return known, []
        try:
            cursor.execute("BEGIN")
            self._check_format(cursor)
            head = self._read_head(cursor, latest)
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

    def _read_head(self, cursor: Cursor, latest: tuple[int, bytes]) -> Head:
        """Read the head, and check that the catalogue still has the `latest` record that this handle saw."""
        found = cursor.execute(HEAD_QUERY, latest[:1]).fetchall()
        if len(found) != 1 or len(found[0]) < 4:
            raise self.damaged("its head fails its checksum")
        latest_checksum, first, last, checksum, *identity = found[0]
        if not (isinstance(first, int) and isinstance(last, int) and (head := Head(first, last)).checksum == checksum):
            raise self.damaged("its head fails its checksum")
        if self._identity is None:
            self._identity = identity
        if identity != self._identity or (first <= latest[0] <= last and latest_checksum != latest[1]):
            raise replaced_error(self.path)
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
            raise newer_format_error(self.path, version, VERSION)
        self.version = max(self.version, version)


def _insert(cursor: Cursor, head: Head, bodies: Sequence[bytes]) -> bytes:
    """Store records that end at the number `head.last`, and move the head. Returns the last one's checksum."""
    cursor.execute("UPDATE head SET first = ?, last = ?, checksum = ?", (*head, head.checksum))
    if head.first == head.last:
        cursor.execute("DELETE FROM records")
    for number, body in enumerate(bodies, head.last + 1 - len(bodies)):
        checksum = xxhash.xxh3_64_digest(body, number)
        cursor.execute("INSERT INTO records VALUES (?, ?, ?)", (number, checksum, body))
    return checksum


class _TranslateErrors(AbstractContextManager[None]):
    """Turns SQLite's errors into the OSError that caused them, or else into a FormatError.

    `sqlite_errorcode` is an extended result code, whose low byte is the primary one.
    """

    def __init__(self, path: Path) -> None:
        self._path = path

    def __exit__(self, _kind: object, error: BaseException | None, _traceback: object) -> None:
        if error is None or not isinstance(error, sqlite3.Error | UnicodeDecodeError):
            return
        code = getattr(error, "sqlite_errorcode", 0)
        if code & 0xFF == sqlite3.SQLITE_CANTOPEN:  # raise EMFILE if that was the cause, since SQLite does not say
            with ExitStack() as spare:
                for _ in range(connections.DESCRIPTORS):
                    spare.enter_context(FileIO(os.devnull))
        if code & 0xFF not in SYSTEM_ERRORS:
            raise FormatError(f"{self._path} is damaged: {error}") from error
        kind = NotCommittedError if code in (sqlite3.SQLITE_FULL, sqlite3.SQLITE_IOERR_WRITE) else OSError
        raise kind(SYSTEM_ERRORS[code & 0xFF], str(error), str(self._path)) from error
