"""Commit a change: a small one as an entry of the log, and a large one as new segments and a new manifest.

Everything here runs under the folder's lock. Files are written as drafts and synced, then renamed, and then listed by
one SQLite transaction. Only after that is anything removed.
"""

import itertools
import logging
import math
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial

import numpy as np
from numpy.typing import NDArray

from sluicedb.backends.protocols.backend import Backend
from sluicedb.core.errors import FormatError, LockTimeoutError
from sluicedb.core.files.sections import ListedFile
from sluicedb.store.indexes.ivfpq import IvfIndex, NewPath
from sluicedb.store.schema.kinds import Positions
from sluicedb.store.schema.rows import RowChunk
from sluicedb.store.storage import connections, segments
from sluicedb.store.storage.catalogue import Head, NotCommittedError
from sluicedb.store.storage.changes import Change
from sluicedb.store.storage.commits import LogEntry, Manifest
from sluicedb.store.storage.folder import DRAFT_NAME, LISTED_NAME, LockedFolder
from sluicedb.store.storage.parts import StoredSegment
from sluicedb.store.storage.reader import CommitReader
from sluicedb.store.storage.version import CollectionVersion
from sluicedb.store.storage.writer_lock import NOTICE_SECONDS

LOG_ENTRIES, LOG_BYTES = 1024, 2**22  # a write that would take the log past either flushes it to a segment
ENTRY_BYTES = 2**20  # a larger write goes straight to a segment

MaskedSegments = list[tuple[StoredSegment, NDArray[np.bool_]]]  # segments, and which of their rows are live

logger = logging.getLogger("sluicedb")


@dataclass
class WriterState:
    """What a handle keeps from one write to the next."""

    backend: Backend  # encodes new segments if there is an IVF-PQ index
    timeout: float | None
    cleaned: bool = False  # whether the files that no manifest lists have been removed
    stalled_manifest: int | None = None  # one whose compaction was tried, so that a failure is not repeated


class CommitWriter:
    """Makes commits during one hold of the folder's lock."""

    def __init__(self, reader: CommitReader, folder: LockedFolder, state: WriterState) -> None:
        self._reader, self._folder, self._catalogue, self._state = reader, folder, reader.catalogue, state

    def apply(self, describe: Callable[[Change], object]) -> Change:
        """Call `describe` to fill in a change to the latest version, and commit the change."""
        describe(change := Change(self._reader.latest()))
        self._commit(change)
        return change

    def compact(self) -> None:
        """Rewrite the collection so that no file, not even SQLite's WAL, holds a deleted row."""
        self._flush(Change(self._reader.latest()))
        self._merge(thorough=True)
        self._remove_unlisted(self._reader.latest().files)
        self._truncate_wal()
        if in_use := self._folder.in_use:
            raise LockTimeoutError(
                f"another program has {self._folder.directory.path / min(in_use)} open, so that file is still there "
                "and may hold deleted rows; close it, and compact again"
            )

    def replace_index(self, make: Callable[[CollectionVersion, NewPath], IvfIndex | None]) -> None:
        """Flush the log, and commit the IVF-PQ index that `make` returns. None drops the index."""
        if (version := self._reader.latest()).entries:
            self._flush(Change(version))
            self._merge(thorough=False)
        version = self._reader.latest()
        with self._drafting(version) as new_path:
            self._publish(Change(version), _masked_segments(version), make(version, new_path), new_path)
        with self._maintenance():
            self._reader.latest()  # lets go of the files that were removed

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

    def _commit(self, change: Change) -> None:
        """Log the change if it is small and the log has space, and otherwise flush. Then compact if that is due."""
        version, rest = change.version, change.chunks
        ahead = list(itertools.islice(rest, 2))
        deleted = change.deleted()
        if not ahead and not len(deleted) and change.schema == version.schema:
            return
        size = deleted.nbytes + sum(rows.vectors.nbytes + rows.columns.get_total_buffer_size() for rows in ahead)
        log_has_space = version.entries < LOG_ENTRIES and version.log_size + size <= LOG_BYTES
        if len(ahead) < 2 and size <= ENTRY_BYTES and log_has_space:
            entry = LogEntry(change.schema, deleted, ahead[0] if ahead else None)
            head, body = Head(version.head.first, version.head.last + 1), entry.encode(version.schema)
            compact_after = head.first != self._state.stalled_manifest and _needs_compaction(version, deleted)
            self._commit_record(head, body)
            with self._maintenance():
                self._reader.advance(version, head, entry, len(body))
                if not self._state.cleaned:
                    self._remove_unlisted(version.files)
                if compact_after:
                    self._state.stalled_manifest = version.head.first
                    self._flush(Change(self._reader.latest()))
                    self._merge(thorough=False)
        else:
            self._flush(change, itertools.chain(ahead, rest))
            with self._maintenance():
                self._merge(thorough=False)

    def _flush(self, change: Change, chunks: Iterable[RowChunk] = ()) -> None:
        """Commit a manifest whose new segments hold the log's live rows and then `chunks`. The log is then empty."""
        version = change.version

        def remaining() -> NDArray[np.bool_]:
            is_live = version.live_mask(0, version.starts[-1])
            is_live[change.deleted()] = False
            return is_live

        if version.log.count:
            chunks = itertools.chain(version.parts[-1].chunks(remaining()[version.log.start :]), chunks)
        with self._drafting(version) as new_path:
            new = segments.write(chunks, lambda: change.schema, new_path)
            added = np.ones(sum(segment.count for segment in new), bool)
            is_live = np.concatenate([remaining()[: version.log.start], added])
            repeats = segments.superseded_rows(new)
            change.check_repeats(new, repeats)
            is_live[repeats + version.log.start] = False
            self._publish(change, _split_mask(version.segments + new, is_live), version.index, new_path)

    def _merge(self, thorough: bool) -> None:
        """Commit one merge at a time, so that little free disk space is needed. The log must be empty."""
        for _ in range(2 * len(self._reader.latest().segments)):  # each merge removes a segment or purges one
            if not self._merge_next(self._reader.latest(), thorough):
                return
        self._reader.latest()  # lets go of the files that were removed

    def _merge_next(self, version: CollectionVersion, thorough: bool) -> bool:
        """Commit the next merge that the policy asks for. Returns False if there is none."""
        masked = _masked_segments(version)
        sizes = [segments.SegmentSize(part.weight, part.count, int(is_live.sum())) for part, is_live in masked]
        if (run := segments.next_merge(sizes, thorough)) is None:
            return False
        # The files are opened again, so that damage done since they were checked does not get new checksums.
        chunks = (rows for old, mask in masked[run] for rows in StoredSegment(old.file.path, old.checksum).chunks(mask))
        with self._drafting(version) as new_path:
            new = segments.write(chunks, lambda: version.schema, new_path)
            masked[run] = [(segment, np.ones(segment.count, bool)) for segment in new]
            self._publish(Change(version), masked, version.index, new_path)
        return True

    def _publish(self, change: Change, masked: MaskedSegments, index: IvfIndex | None, new_path: NewPath) -> None:
        """Rename the drafts, commit a manifest of the segments that have live rows, and remove all other files.

        If that fails, the renamed files are removed only when the commit cannot have reached SQLite's WAL. Otherwise
        the recovery after a crash could bring back a manifest that lists them.
        """
        kept = [(segment, is_live) for segment, is_live in masked if is_live.any()]
        index = index and index.for_segments((segment for segment, _ in kept), self._state.backend, new_path)
        files: list[ListedFile] = [*(segment for segment, _ in kept), *(index.files if index else ())]
        drafts = {one.file.path.name: one.name for one in files if one.file.path.suffix == ".draft"}
        listed = [(segment.reference, is_live) for segment, is_live in kept]
        manifest = Manifest(change.schema, listed, index.manifest_entry() if index else None).encode()
        number, recoverable = change.version.head.last + 1, False
        self._state.cleaned = False
        try:
            self._folder.check()
            for draft, name in drafts.items():
                self._folder.directory.rename(draft, name)
            self._folder.directory.sync()
            recoverable = True  # a commit that fails while syncing may yet be found in the WAL after a crash
            self._commit_record(Head(number, number), manifest)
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

    def _commit_record(self, head: Head, body: bytes) -> None:
        self._catalogue.commit(head, body, self._folder.check)
        self._folder.note_commit(head.last)

    def _remove_unlisted(self, keep: Iterable[ListedFile]) -> None:
        """Remove drafts and unlisted files. Only after a commit is that safe: a failed one cannot then be recovered."""
        self._folder.remove_matching(LISTED_NAME, {stored.name for stored in keep})
        self._folder.remove_matching(DRAFT_NAME)
        self._state.cleaned = True

    @contextmanager
    def _drafting(self, version: CollectionVersion) -> Iterator[NewPath]:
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


def _masked_segments(version: CollectionVersion) -> MaskedSegments:
    return _split_mask(version.segments, version.live_mask(0, version.log.start))


def _split_mask(parts: list[StoredSegment], is_live: NDArray[np.bool_]) -> MaskedSegments:
    """Pair each segment with its share of a mask over all of their rows."""
    return list(zip(parts, np.split(is_live, np.cumsum([part.count for part in parts], dtype=np.int64)), strict=False))


def _needs_compaction(version: CollectionVersion, deleted: Positions) -> bool:
    """Whether deleting these rows leaves a segment with too many deleted. A tiny one waits for the next flush."""
    return any(
        segment.weight > ENTRY_BYTES and segments.has_too_many_deleted(segment.count, segment.count - count)
        for segment, count in zip(version.segments, version.log.deleted_counts(deleted), strict=False)
    )
