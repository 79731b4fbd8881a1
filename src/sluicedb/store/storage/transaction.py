"""Several writes that make one commit.

A transaction holds the folder's lock, and applies each write to a private version. Small writes are entries of a fork
of the log, and large ones are written as drafts. Nothing is committed until the end: either all the entries in one
SQLite transaction or, if there are drafts, one manifest.
"""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

from sluicedb.core.errors import ConcurrencyError
from sluicedb.core.types import Result
from sluicedb.store.indexes.partitions import NewPath
from sluicedb.store.storage import layouts
from sluicedb.store.storage.changes import Change
from sluicedb.store.storage.connection_lock import ConnectionLock
from sluicedb.store.storage.version import CollectionVersion
from sluicedb.store.storage.writer import CommitWriter, EncodedEntries, MakeLayout, log_entry


class _State(NamedTuple):
    """What the writes so far add up to."""

    version: CollectionVersion
    entries: EncodedEntries = ()  # since the start, unless there are drafts
    has_drafts: bool = False


class Transaction:
    """Takes the same writes as a `CommitWriter`, until it is committed or ended."""

    def __init__(self, writer: CommitWriter, start: CollectionVersion, new_path: NewPath) -> None:
        self._writer, self._start, self._new_path = writer, start, new_path
        self._state = _State(start)
        self._lock, self._process = ConnectionLock(), os.getpid()
        self._ended = False

    @property
    def is_open(self) -> bool:
        """Whether it takes writes. A forked child is never inside its parent's transaction."""
        return not self._ended and self._process == os.getpid()

    def latest(self) -> CollectionVersion:
        """The version that has every write of the transaction so far."""
        return self._state.version

    def apply(self, describe: Callable[[Change], object]) -> Change:
        """Call `describe` to fill in a change to the latest version, and apply the change."""
        return self._exclusively(lambda: self._apply(describe))

    def rewrite(self, make: MakeLayout) -> None:
        """Switch to the layout that `make` returns for the latest version."""
        self._exclusively(lambda: self._rewrite(make))

    @contextmanager
    def nested(self) -> Iterator[None]:
        """Undo the body's writes if it raises."""
        before = self._state
        try:
            yield
        except BaseException:
            self._state = before
            raise

    def commit(self) -> None:
        self._exclusively(self._commit)

    def end(self) -> None:
        self._ended, self._state = True, _State(self._start)

    def _exclusively(self, work: Callable[[], Result]) -> Result:
        def run() -> Result:
            if not self.is_open:
                raise ConcurrencyError("the transaction has ended, or belongs to another process. Nothing was written.")
            return work()

        return self._lock.run(run)

    def _apply(self, describe: Callable[[Change], object]) -> Change:
        version, entries, has_drafts = self._state
        describe(change := Change(version))
        if (entry := log_entry(change)) is None:
            self._rewrite(lambda _, new_path: layouts.flushed(change, new_path))
        elif not entry.changes_nothing(version.schema):
            body, log = entry.encode(version.schema), version.log.fork()
            log.add(entry, len(body))
            added = CollectionVersion(version.head, entry.schema, log, version.indexes)
            self._state = _State(added, () if has_drafts else (*entries, (entry, body)), has_drafts)
        return change

    def _rewrite(self, make: MakeLayout) -> None:
        self._state = _State(make(self.latest(), self._new_path).version(self._start.head), has_drafts=True)

    def _commit(self) -> None:
        version, entries, has_drafts = self._state
        self._ended = True
        if has_drafts:
            self._writer.publish(self._start, layouts.flushed(Change(version), self._new_path), self._new_path)
            self._writer.merge_if_due()
        else:
            self._writer.discard_drafts()  # those of writes that failed or were undone
            if entries:
                self._writer.append(self._start, entries)
