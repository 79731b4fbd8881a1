"""The small writes that were logged since the last manifest, decoded and held in memory."""

import itertools
import operator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from sluicedb.core.device import Device
from sluicedb.core.versioned import lazy
from sluicedb.dense.index import Index, Snapshot
from sluicedb.store.indexes import postings
from sluicedb.store.indexes.postings import PostingsBlock
from sluicedb.store.schema.fields import Schema
from sluicedb.store.schema.kinds import ArrowTable, Column, Positions
from sluicedb.store.schema.rows import weight
from sluicedb.store.storage.commits import LogEntry
from sluicedb.store.storage.parts import CollectionPart

NEVER = 2**16 - 1  # the delete epoch of a live row; a log has fewer entries than this


class WriteLog:
    """The log of one manifest, which all the versions since that manifest share.

    Rows are only appended, and a deletion is recorded as the number of the entry that made it: the row's delete epoch.
    So a version that has seen n entries finds its live rows as those whose epoch is above n.
    """

    def __init__(self, masks: list[NDArray[np.bool_]]) -> None:
        """Start an empty log. `masks` has the live rows of each segment of the manifest."""
        is_live = np.concatenate([np.empty(0, bool), *masks])
        self._segment_ends = np.cumsum([len(mask) for mask in masks], dtype=np.int64)
        self._deleted_counts = [len(mask) - int(np.count_nonzero(mask)) for mask in masks] + [0]
        self.start = len(is_live)  # the position of the first logged row
        self.deleted_at = is_live * np.uint16(NEVER)  # uint16, the delete epoch of each position
        self.batches: list[ArrowTable] = []  # the columns of each entry that added rows
        self.vectors: NDArray[Any] = np.empty((0, 0))  # [capacity, dim]; the first `count` rows are in use
        self.rows_of: dict[int | str, list[int]] = {}  # by id, the log's rows that have had it
        self.entries = self.count = self.size = 0  # the numbers of entries, rows and encoded bytes
        # Caches that one version's `LogTail` builds and the next one's extends.
        self.columns: tuple[int, list[ArrowTable]] = 0, []  # a number of batches, and those joined as one table
        self.indexes: dict[str, Index] = {}  # by device
        self.blocks: dict[str, list[PostingsBlock]] = {}  # by column

    @property
    def live(self) -> int:
        return self.start + self.count - sum(self._deleted_counts)

    def deleted_counts(self, more: Positions) -> list[int]:
        """How many rows of each segment, and then of the log, would be deleted if `more` were too."""
        counts = np.bincount(self._segment_ends.searchsorted(more, "right"), minlength=len(self._deleted_counts))
        return list(map(operator.add, self._deleted_counts, counts.tolist()))

    def add(self, entry: LogEntry, size: int) -> None:
        """Apply the next entry, whose encoded form has `size` bytes."""
        self.entries += 1
        self.size += size
        self.deleted_at[entry.deleted], self._deleted_counts = self.entries, self.deleted_counts(entry.deleted)
        if entry.rows:
            self._append_vectors(entry.rows.vectors)
            for name in entry.rows.columns.column(0).to_pylist():
                self.rows_of.setdefault(name, []).append(self.count)
                self.count += 1
            self.batches.append(entry.rows.columns)
            if self.start + self.count > len(self.deleted_at):
                self.deleted_at = np.concatenate([self.deleted_at, np.full(self.count + 4096, NEVER, np.uint16)])

    def _append_vectors(self, vectors: NDArray[Any]) -> None:
        """Copy vectors to the end of the buffer, which doubles when it is full."""
        stop = self.count + len(vectors)
        if stop > len(self.vectors):
            grown = np.empty((2 * stop, vectors.shape[1]), vectors.dtype)
            if self.count:
                grown[: self.count] = self.vectors[: self.count]
            self.vectors = grown
        self.vectors[self.count : stop] = vectors


class LogTail(CollectionPart):
    """The rows that a log holds when this object is made. It is the last part of a version."""

    def __init__(self, log: WriteLog, schema: Schema) -> None:
        super().__init__(log.count, weight(log.count, schema.spec, 0))
        self._log, self._schema, self._batches = log, schema, len(log.batches)

    @lazy
    def columns(self) -> ArrowTable:
        """The batches joined as one table, starting from an earlier version's table if there is one."""
        covered, tables = self._log.columns
        if covered > self._batches:
            covered, tables = 0, []
        columns = self._schema.concatenate(tables + self._log.batches[covered : self._batches]).combine_chunks()
        self._log.columns = self._batches, [columns]
        return columns

    def gather(self, rows: Positions) -> NDArray[Any]:
        return np.asarray(self._log.vectors[rows])

    def lookup(self, ids: Column, keys: Positions) -> tuple[Positions, Positions]:
        """Find only each id's latest row. Any earlier row of the log with that id has been replaced."""
        names = (keys if self._schema.ids == "integer" else ids.to_numpy(zero_copy_only=False)).tolist()
        rows_of, found = self._log.rows_of, []
        for at in itertools.compress(range(len(names)), map(rows_of.__contains__, names)):
            latest = next((row for row in rows_of[names[at]][::-1] if row < self.count), None)
            if latest is not None:
                found.append((at, latest))
        found_at, rows = np.array(found, np.int64).reshape(-1, 2).T
        return found_at, rows

    def postings_blocks(self, name: str, schema: Schema) -> list[PostingsBlock]:
        if not self.has(name):
            return []
        blocks = postings.extend_blocks(self._log.blocks.get(name, []), self.columns[name], name, schema)
        self._log.blocks[name] = blocks
        return blocks

    def load(self, device: Device) -> Snapshot:
        """Make the vectors searchable on a device, by adding the new ones to an earlier version's index."""
        index = self._log.indexes.pop(device, None)  # so that no other thread adds to it meanwhile
        if index is None or len(index) > self.count:
            index = Index(*self._schema.spec, device)
        if len(index) < self.count:
            index.add(self._log.vectors[len(index) : self.count])
        snapshot = index.snapshot()
        self._log.indexes[device] = index
        return snapshot
