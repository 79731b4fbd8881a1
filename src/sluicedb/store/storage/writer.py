"""Commit a change: a small one to the log, a large one as new segments and a new manifest.

Everything here runs under the folder's lock. Files are written as drafts and synced, then named, then listed by one
SQLite transaction; only after that is anything removed.
"""

import itertools
import logging
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial

import numpy as np
from numpy.typing import NDArray

from sluicedb.backends.protocols.backend import Backend
from sluicedb.core.errors import FormatError, LockTimeoutError
from sluicedb.core.files.sections import Stored
from sluicedb.store.indexes.ivfpq import Approximation, NewPath
from sluicedb.store.schema.fields import Schema
from sluicedb.store.schema.rows import Rows
from sluicedb.store.storage import connections, merge_policy, segments
from sluicedb.store.storage.catalogue import Head, Unwritten
from sluicedb.store.storage.changes import Change
from sluicedb.store.storage.commits import Entry, Listed, ListedIndex, Manifest, Named
from sluicedb.store.storage.folder import DRAFT, LISTED, LockedFolder
from sluicedb.store.storage.folder_lock import NOTICE_SECONDS
from sluicedb.store.storage.reader import Reader
from sluicedb.store.storage.segments import Segment
from sluicedb.store.storage.version import Version

LOG_ENTRIES = 1024
LOG_BYTES = 2**22
ENTRY_BYTES = 2**20

Layout = list[tuple[Segment, NDArray[np.bool_]]]  # segments, and which of their rows are alive

logger = logging.getLogger("sluicedb")


@dataclass
class Progress:
    """What a handle remembers of its upkeep, from one write to the next."""

    swept: bool = False
    stalled: int | None = None  # a manifest that could not be compacted


class Writer:
    """It lasts for one hold of the lock."""

    def __init__(
        self, reader: Reader, folder: LockedFolder, backend: Backend, progress: Progress, timeout: float | None
    ) -> None:
        self._reader, self._folder, self._catalogue = reader, folder, reader.catalogue
        self._backend, self._progress, self._timeout = backend, progress, timeout

    def apply(self, describe: Callable[[Change], object]) -> Change:
        """Commit the change that `describe` fills in."""
        describe(change := Change(self._reader.latest()))
        self._commit(change)
        return change

    def compact(self) -> None:
        self._fold(Change(self._reader.latest()), iter(()))
        self._merge(thorough=True)
        self._sweep(self._reader.latest().files)
        self._empty_log()

    def replace_index(self, make: Callable[[Version, NewPath], Approximation | None]) -> None:
        if (version := self._reader.latest()).entries:
            self._fold(Change(version), iter(()))
            self._merge(thorough=False)
        version = self._reader.latest()
        layout = _divided(version.segments, version.alive(0, version.log.start))
        with self._drafting(version) as new_path:
            self._publish(version, version.schema, layout, make(version, new_path), new_path)
        with self._upkeep():
            self._reader.latest()  # lets go of the files that were removed

    def _empty_log(self) -> None:
        seconds = min(connections.BUSY_SECONDS, connections.BUSY_SECONDS if self._timeout is None else self._timeout)
        if self._catalogue.empty_log(min(seconds, NOTICE_SECONDS)):
            return
        if seconds > NOTICE_SECONDS:
            logger.warning("Waiting for another program to finish reading %s.", self._catalogue.path)
            if self._catalogue.empty_log(seconds - NOTICE_SECONDS):
                return
        raise LockTimeoutError(
            f"another program is reading {self._catalogue.path}, so its log may still hold deleted rows"
        )

    def _commit(self, change: Change) -> None:
        version, rest = change.version, change.chunks()
        ahead = list(itertools.islice(rest, 2))
        dead = change.dead()
        if not ahead and not len(dead) and change.schema == version.schema:
            return
        size = dead.nbytes + sum(rows.vectors.nbytes + rows.columns.get_total_buffer_size() for rows in ahead)
        room = version.entries < LOG_ENTRIES and version.log_size + size <= LOG_BYTES
        if len(ahead) < 2 and size <= ENTRY_BYTES and room:
            entry = Entry(change.schema, dead, ahead[0] if ahead else None)
            head, body = Head(version.head.first, version.head.last + 1), entry.encode(version.schema)
            wasteful = head.first != self._progress.stalled and _leaves_waste(version, dead)
            self._record(head, body)
            with self._upkeep():
                self._reader.advance(version, head, entry, len(body))
                if not self._progress.swept:
                    self._sweep(version.files)
                if wasteful:
                    self._progress.stalled = version.head.first
                    self._fold(Change(self._reader.latest()), iter(()))
                    self._merge(thorough=False)
        else:
            self._fold(change, itertools.chain(ahead, rest))
            with self._upkeep():
                self._merge(thorough=False)

    def _fold(self, change: Change, chunks: Iterator[Rows]) -> None:
        """Commit a manifest whose new segments hold the log's live rows and then `chunks`."""
        version = change.version

        def candidates() -> NDArray[np.bool_]:
            alive = version.alive(0, version.starts[-1])
            alive[change.dead()] = False
            return alive

        if version.log.count:
            chunks = itertools.chain(version.parts[-1].chunks(candidates()[version.log.start :]), chunks)
        with self._drafting(version) as new_path:
            new = segments.write(chunks, lambda: change.schema, new_path)
            alive = np.concatenate([candidates()[: version.log.start], np.ones(sum(s.count for s in new), bool)])
            repeats = segments.superseded(new)
            change.check_repeats(new, repeats)
            alive[repeats + version.log.start] = False
            self._publish(version, change.schema, _divided(version.segments + new, alive), version.index, new_path)

    def _merge(self, thorough: bool) -> None:
        """Rewrite a run at a time, so that little spare room is needed. The log must be empty."""
        for _ in range(2 * len(self._reader.latest().segments)):  # each leaves fewer, or fewer that are wasteful
            if not self._merge_first(self._reader.latest(), thorough):
                return
        self._reader.latest()  # lets go of the files that were removed

    def _merge_first(self, version: Version, thorough: bool) -> bool:
        layout = _divided(version.segments, version.alive(0, version.log.start))
        run = merge_policy.first_run(
            [merge_policy.Size(s.weight, s.count, int(alive.sum())) for s, alive in layout], thorough
        )
        if run is None:
            return False
        # Opened afresh, so that damage done since they were checked does not get new checksums.
        chunks = (rows for s, alive in layout[run] for rows in Segment(s.file.path, s.checksum).chunks(alive))
        with self._drafting(version) as new_path:
            new = segments.write(chunks, lambda: version.schema, new_path)
            layout[run] = [(segment, np.ones(segment.count, bool)) for segment in new]
            self._publish(version, version.schema, layout, version.index, new_path)
        return True

    def _publish(
        self, version: Version, schema: Schema, layout: Layout, index: Approximation | None, new_path: NewPath
    ) -> None:
        kept = [(segment, alive) for segment, alive in layout if alive.any()]
        index = index and index.covering((segment for segment, _ in kept), self._backend, new_path)
        files: list[Stored] = [*(segment for segment, _ in kept), *(index.files if index else ())]
        drafts = {one.file.path.name: one.name for one in files if one.file.path.suffix == ".draft"}
        number, manifest, recoverable = version.head.last + 1, _manifest(schema, kept, index).encode(), False
        self._progress.swept = False
        try:
            self._folder.check()
            for draft, name in drafts.items():
                self._folder.directory.rename(draft, name)
            self._folder.directory.sync()
            recoverable = True  # a commit that fails while syncing may yet be found in the log after a crash
            self._record(Head(number, number), manifest)
        except BaseException as error:
            if not recoverable or (isinstance(error, Unwritten) and error.filename == str(self._catalogue.path)):
                with suppress(OSError):
                    for name in drafts.values():
                        self._folder.directory.remove(name)
            raise
        with self._upkeep():
            self._sweep(files)
            self._catalogue.empty_log()

    def _record(self, head: Head, body: bytes) -> None:
        self._catalogue.commit(head, body, self._folder.check)
        self._folder.witness(head.last)

    def _sweep(self, keep: Iterable[Stored]) -> None:
        """Only safe after a commit, which makes sure that an earlier, failed one will never be recovered."""
        self._folder.sweep(LISTED, {stored.name for stored in keep})
        self._folder.sweep(DRAFT)
        self._progress.swept = True

    @contextmanager
    def _drafting(self, version: Version) -> Iterator[NewPath]:
        """Gives a function that makes a draft, which is no more open than any of the version's files."""
        self._folder.sweep(DRAFT)
        access = self._folder.access(stored.file.status() for stored in version.files)
        try:
            yield partial(self._folder.new_draft, access)
        except BaseException:
            self._folder.discard_drafts()
            raise

    @contextmanager
    def _upkeep(self) -> Iterator[None]:
        """Work that follows a commit. The write has happened, so it must not seem to fail."""
        try:
            yield
        except (OSError, MemoryError, FormatError, ImportError) as error:
            logger.warning("%s was written, but not compacted: %s", self._reader.folder.path, error)


def _manifest(schema: Schema, layout: Layout, index: Approximation | None) -> Manifest:
    def named(stored: Stored) -> Named:
        return Named(stored.name, stored.checksum)

    segments = [Listed(named(segment), alive) for segment, alive in layout]
    if index is None:
        return Manifest(schema, segments)
    codes = {segment: named(stored) for segment, stored in index.codes.items()}
    return Manifest(schema, segments, ListedIndex(named(index.book), index.settings, codes))


def _divided(parts: list[Segment], alive: NDArray[np.bool_]) -> Layout:
    return list(zip(parts, np.split(alive, np.cumsum([part.count for part in parts], dtype=np.int64)), strict=False))


def _leaves_waste(version: Version, dead: NDArray[np.int64]) -> bool:
    """Whether these deaths leave one of a version's segments with too many. A tiny one waits for the next fold."""
    deaths = version.log.deaths(dead)
    return any(
        s.weight > ENTRY_BYTES and merge_policy.is_wasteful(s.count, s.count - died)
        for s, died in zip(version.segments, deaths, strict=False)
    )
