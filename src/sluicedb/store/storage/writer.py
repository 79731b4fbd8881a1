"""Commit a change: a small one as an entry of the log, and a large one as new segments and a new manifest.

Everything here runs under the folder's lock. Files are written as drafts and synced, then renamed, and then listed by
one SQLite transaction. Only after that is anything removed.
"""

import itertools
import logging
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial

import numpy as np

from sluicedb.backends.protocols.backend import Backend
from sluicedb.core.errors import FormatError, LockTimeoutError
from sluicedb.core.files.sections import ListedFile
from sluicedb.store.indexes.partitions import NewPath, PartitionIndex
from sluicedb.store.schema.kinds import Positions
from sluicedb.store.storage import connections, layouts, segments
from sluicedb.store.storage.catalogue import Head, NotCommittedError
from sluicedb.store.storage.changes import Change
from sluicedb.store.storage.commits import LogEntry
from sluicedb.store.storage.folder import DRAFT_NAME, LISTED_NAME, LockedFolder
from sluicedb.store.storage.layers.layered import LayeredPart
from sluicedb.store.storage.layouts import Layout
from sluicedb.store.storage.reader import CommitReader
from sluicedb.store.storage.version import CollectionVersion
from sluicedb.store.storage.writer_lock import NOTICE_SECONDS

LOG_ENTRIES, LOG_BYTES = 1024, 2**22  # a write that would take the log past either flushes it to a segment
ENTRY_BYTES = 2**20  # a larger write goes straight to a segment

MakeLayout = Callable[[CollectionVersion, NewPath], Layout]
EncodedEntries = Sequence[tuple[LogEntry, bytes]]

logger = logging.getLogger("sluicedb")


@dataclass
class WriterState:
    """What a handle keeps from one write to the next."""

    backend: Backend  # clusters new segments if there is an index
    timeout: float | None
    cleaned: bool = False  # whether the files that no manifest lists have been removed
    stalled_manifest: int | None = None  # one whose compaction was tried, so that a failure is not repeated


class CommitWriter:
    """Makes commits during one hold of the folder's lock."""

    def __init__(self, reader: CommitReader, folder: LockedFolder, state: WriterState) -> None:
        self._reader, self._folder, self._catalogue, self._state = reader, folder, reader.catalogue, state

    def latest(self) -> CollectionVersion:
        return self._reader.latest()

    def apply(self, describe: Callable[[Change], object]) -> Change:
        """Call `describe` to fill in a change to the latest version, and commit the change."""
        describe(change := Change(version := self.latest()))
        if (entry := log_entry(change)) is None:
            self._flush(change)
            self.merge_if_due()
        elif not entry.changes_nothing(version.schema):
            self.append(version, [(entry, entry.encode(version.schema))])
        return change

    def rewrite(self, make: MakeLayout) -> None:
        """Commit the layout that `make` returns for the latest version."""
        with self.drafting(version := self.latest()) as new_path:
            self.publish(version, make(version, new_path), new_path)
        self.merge_if_due()

    def compact(self) -> None:
        """Rewrite the collection so that no file, not even SQLite's WAL, holds a deleted row or an old value."""
        self._flush(Change(self.latest()))
        self._merge(thorough=True)
        self._remove_unlisted(self._reader.latest().files)
        self._truncate_wal()
        if in_use := self._folder.in_use:
            raise LockTimeoutError(
                f"another program has {self._folder.directory.path / min(in_use)} open, so that file is still there "
                "and may hold deleted rows; close it, and compact again"
            )

    def replace_index(self, field: str, index: PartitionIndex | None) -> None:
        """Flush the log, and commit a new index of a vector field, with its partitions. None drops the index."""
        if (version := self.latest()).entries:
            self._flush(Change(version))
            self._merge(thorough=False)
        with self.drafting(version := self.latest()) as new_path:
            made = {**version.indexes, field: index}
            indexes = {name: each for name, each in made.items() if each}
            self.publish(version, layouts.current(version)._replace(indexes=indexes), new_path)
        with self._maintenance():
            self.latest()  # lets go of the files that were removed

    def _truncate_wal(self) -> None:
        """Truncate SQLite's WAL, waiting for other programs' readers for as long as the timeout allows."""
        seconds = min(connections.BUSY_SECONDS, math.inf if self._state.timeout is None else self._state.timeout)
        if self._catalogue.truncate_wal(min(seconds, NOTICE_SECONDS)):
            return
        if seconds > NOTICE_SECONDS:
            logger.warning("Waiting for another program to finish reading %s.", self._catalogue.path)
            if self._catalogue.truncate_wal(seconds - NOTICE_SECONDS):
                return
        raise LockTimeoutError(
            f"another program is reading {self._catalogue.path}, so its log may still hold deleted rows"
        )

    def append(self, version: CollectionVersion, entries: EncodedEntries) -> None:
        """Add entries to the latest version's log in one commit. Then compact if that is due."""
        head = Head(version.head.first, version.head.last + len(entries))
        deleted = np.concatenate([entry.deleted for entry, _ in entries])
        compact_after = head.first != self._state.stalled_manifest and _needs_compaction(version, deleted)
        self._commit_records(head, [body for _, body in entries])
        with self._maintenance():
            self._reader.advance(version, head, entries)
            if not self._state.cleaned:
                self._remove_unlisted(version.files)
            if compact_after:
                self._state.stalled_manifest = version.head.first
                self._flush(Change(self.latest()))
                self._merge(thorough=False)

    def merge_if_due(self) -> None:
        """Merge segments after a new manifest. A failure is only logged."""
        with self._maintenance():
            self._merge(thorough=False)

    def discard_drafts(self) -> None:
        self._folder.discard_drafts()

    def _flush(self, change: Change) -> None:
        """Commit a manifest whose files hold the log and then the change. The log is then empty."""
        with self.drafting(change.version) as new_path:
            self.publish(change.version, layouts.flushed(change, new_path), new_path)

    def _merge(self, thorough: bool) -> None:
        """Commit one merge at a time, so that little free disk space is needed. The log must be empty."""
        for _ in range(2 * len(self._reader.latest().segments)):  # each merge removes a segment or purges one
            if not self._merge_next(self._reader.latest(), thorough):
                return
        self._reader.latest()  # lets go of the files that were removed

    def _merge_next(self, version: CollectionVersion, thorough: bool) -> bool:
        """Commit the next merge that the policy asks for. Returns False if there is none."""
        masked = (layout := layouts.current(version)).segments
        sizes = [_size(part, int(is_live.sum()), thorough) for part, is_live in masked]
        if (run := segments.next_merge(sizes, thorough)) is None:
            return False
        reopened = ((part.reopened(version.schema), is_live) for part, is_live in masked[run])
        with self.drafting(version) as new_path:
            masked[run] = layouts.rewritten(reopened, version.schema, new_path)
            self.publish(version, layout, new_path)
        return True

    def publish(self, version: CollectionVersion, layout: Layout, new_path: NewPath) -> None:
        """Rename the drafts, commit a layout's manifest in place of the latest version, and remove all other files.

        If that fails, the renamed files are removed only when the commit cannot have reached SQLite's WAL. Otherwise
        the recovery after a crash could bring back a manifest that lists them.
        """
        layout = layout.indexed(self._state.backend, new_path)
        files, manifest = layout.files, layout.manifest().encode()
        drafts = {one.file.path.name: one.name for one in files if one.file.path.suffix == ".draft"}
        number, recoverable = version.head.last + 1, False
        self._state.cleaned = False
        try:
            self._folder.check()
            for draft, name in drafts.items():
                self._folder.directory.rename(draft, name)
            self._folder.directory.sync()
            recoverable = True  # a commit that fails while syncing may yet be found in the WAL after a crash
            self._commit_records(Head(number, number), [manifest])
        except BaseException as error:
            not_committed = isinstance(error, NotCommittedError) and error.filename == str(self._catalogue.path)
            if not_committed or not recoverable:
                with suppress(OSError):
                    for name in drafts.values():
                        self._folder.directory.remove(name)
            raise
        with self._maintenance():
            self._remove_unlisted(files)
            self._catalogue.truncate_wal()

    def _commit_records(self, head: Head, bodies: list[bytes]) -> None:
        self._catalogue.commit(head, bodies, self._folder.check)
        self._folder.note_commit(head.last)

    def _remove_unlisted(self, keep: Iterable[ListedFile]) -> None:
        """Remove drafts and unlisted files. Only after a commit is that safe: a failed one cannot then be recovered."""
        self._folder.remove_matching(LISTED_NAME, {stored.name for stored in keep})
        self._folder.remove_matching(DRAFT_NAME)
        self._state.cleaned = True

    @contextmanager
    def drafting(self, version: CollectionVersion) -> Iterator[NewPath]:
        """Give the body a function that makes a draft, and remove its drafts if it raises.

        A draft's permissions are no wider than those of any of the version's files.
        """
        self._folder.remove_matching(DRAFT_NAME)
        access = self._folder.access(stored.file.status() for stored in version.files)
        try:
            yield partial(self._folder.new_draft, access)
        except BaseException:
            self._folder.discard_drafts()
            raise

    @contextmanager
    def _maintenance(self) -> Iterator[None]:
        """Log the failure of work that follows a commit. The write has happened, so it must not seem to fail."""
        try:
            yield
        except (OSError, MemoryError, FormatError, ImportError) as error:
            logger.warning("%s was written, but not compacted: %s", self._reader.folder.path, error)


def log_entry(change: Change) -> LogEntry | None:
    """Return the change as an entry if it is small and the log has space, and otherwise None."""
    version, ahead = change.version, list(itertools.islice(change.chunks, 2))
    change.chunks = itertools.chain(ahead, change.chunks)
    entry = LogEntry(change.schema, change.deleted(), ahead[0] if ahead else None, change.update)
    size = entry.deleted.nbytes + sum(each.size for each in (entry.rows, entry.update) if each)
    log_has_space = version.entries < LOG_ENTRIES and version.log_size + size <= LOG_BYTES
    fits = len(ahead) < 2 and size <= ENTRY_BYTES and log_has_space
    return entry if fits or entry.changes_nothing(version.schema) else None


def _size(part: LayeredPart, live: int, thorough: bool) -> segments.SegmentSize:
    """Describe a segment to the merge policy. Vectors that updates have overridden count as deleted rows do."""
    if thorough:
        return segments.SegmentSize(part.weight, part.count, live, part.holds_old_values or part.has_old_sketches)
    stale = segments.has_too_many_deleted(part.count, part.count - part.overridden_vectors())
    return segments.SegmentSize(part.weight, part.count, live, stale)


def _needs_compaction(version: CollectionVersion, deleted: Positions) -> bool:
    """Whether deleting these rows leaves a segment with too many deleted. A tiny one waits for the next flush."""
    return any(
        segment.weight > ENTRY_BYTES and segments.has_too_many_deleted(segment.count, segment.count - count)
        for segment, count in zip(version.segments, version.log.deleted_counts(deleted), strict=False)
    )
