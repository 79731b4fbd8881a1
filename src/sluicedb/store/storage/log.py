"""What the entries of the log add up to in memory, and its rows as the last part of a version."""

import copy
import itertools
import operator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from sluicedb.core.vectors import VectorSpec
from sluicedb.core.versioned import lazy
from sluicedb.store.indexes import postings
from sluicedb.store.indexes.postings import PostingsBlock
from sluicedb.store.schema.fields import Schema
from sluicedb.store.schema.kinds import ArrowTable, Column, Positions, storage
from sluicedb.store.schema.rows import weight
from sluicedb.store.schema.updates import Update
from sluicedb.store.schema.vectors import NO_ROWS
from sluicedb.store.storage.commits import LogEntry
from sluicedb.store.storage.layers.layered import Blocks, LayeredPart, Mask, add_layers
from sluicedb.store.storage.layers.patches import Patches
from sluicedb.store.storage.layers.vector_blocks import MemoryVectors
from sluicedb.store.storage.parts import CollectionPart

NEVER = 2**16 - 1  # the delete epoch of a live row; a log has fewer entries than this


class _AppendedVectors:
    """One field's vectors of the log's rows, in buffers that double when they are full."""

    def __init__(self, rows: Positions, values: NDArray[Any]) -> None:
        self._rows, self._values, self._count = rows, values, len(rows)
        self._indexes: dict[str, Any] = {}  # by device; one version's block builds it and the next one's extends it

    def append(self, rows: Positions, values: NDArray[Any]) -> None:
        start, stop = self._count, self._count + len(rows)
        if stop > len(self._rows):
            old_rows, old_values = self._rows[:start], self._values[:start]
            self._rows = np.empty(2 * stop, np.int64)
            self._values = np.empty((2 * stop, *values.shape[1:]), values.dtype)
            self._rows[:start], self._values[:start] = old_rows, old_values
        self._rows[start:stop], self._values[start:stop], self._count = rows, values, stop

    def fork(self) -> "_AppendedVectors":
        """A copy that takes over the buffers' spare room, so that neither overwrites what the other appends."""
        fork = copy.copy(self)
        self._rows, self._values, fork._indexes = self._rows[: self._count], self._values[: self._count], {}
        return fork

    def block(self, spec: VectorSpec, log_rows: int) -> MemoryVectors:
        rows = None if self._count == log_rows else self._rows[: self._count]
        return MemoryVectors(spec, rows, self._values[: self._count], NO_ROWS, self._indexes)


class WriteLog:
    """The log of one manifest, which all the versions since that manifest share.

    Rows are only appended, and a deletion is recorded as the number of the entry that made it: the row's delete epoch.
    So a version that has seen n entries finds its live rows as those whose epoch is above n. An update replaces
    `segments` or the log's own layers by new objects, and each version keeps those of its time.
    """

    def __init__(self, segments: list[tuple[LayeredPart, Mask]]) -> None:
        """Start an empty log after a manifest's segments, each with its live rows."""
        self.segments, masks = [segment for segment, _ in segments], [mask for _, mask in segments]
        is_live = np.concatenate([np.empty(0, bool), *masks])
        self._segment_ends = np.cumsum([len(mask) for mask in masks], dtype=np.int64)
        self._deleted_counts = [len(mask) - int(np.count_nonzero(mask)) for mask in masks] + [0]
        self.start = len(is_live)  # the position of the first logged row
        self.deleted_at = is_live * np.uint16(NEVER)  # uint16, the delete epoch of each position
        self.batches: list[ArrowTable] = []  # the columns of each entry that added rows
        self._vectors: dict[str, _AppendedVectors] = {}
        self._layers: tuple[Patches, Blocks] = {}, {}  # the updates of the log's own rows
        self.last_row: dict[int | str | bytes, int] = {}  # by id, the last of the log's rows that has had it
        self.earlier_row: list[int] = []  # for each row, the one before it that had its id, or -1
        self.entries = self.count = self.size = 0  # the numbers of entries, rows and encoded bytes
        # Caches that one version's `LogTail` builds and the next one's extends.
        self.columns: tuple[int, list[ArrowTable]] = 0, []  # a number of batches, and those joined as one table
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
        self.deleted_at[entry.deleted] = self.entries
        self._deleted_counts = self.deleted_counts(entry.deleted)
        if entry.update:
            self.segments = update_parts(self.segments, entry.update, entry.schema)
            own = entry.update.within(self.start, self.start + self.count)
            self._layers = add_layers(*self._layers, own, entry.schema)
        if entry.rows:
            for field, (rows, values, _) in entry.rows.vectors.items():
                if field not in self._vectors:
                    self._vectors[field] = _AppendedVectors(rows[:0], values[:0])
                self._vectors[field].append(rows + self.count, values)
            for name in storage(entry.rows.columns.column(0)).to_pylist():  # a UUID as bytes, as `lookup` has it
                self.earlier_row.append(self.last_row.get(name, -1))
                self.last_row[name] = self.count
                self.count += 1
            self.batches.append(entry.rows.columns)
            if self.start + self.count > len(self.deleted_at):
                self.deleted_at = np.concatenate([self.deleted_at, np.full(self.count + 4096, NEVER, np.uint16)])

    def tail(self, schema: Schema) -> LayeredPart:
        """The rows that the log holds now."""
        columns, vectors = self._layers[0], dict(self._layers[1])
        for field, appended in self._vectors.items():
            vectors[field] = appended.block(schema.specs[field], self.count), *vectors.get(field, ())
        return LayeredPart(LogTail(self, schema), columns, vectors, schema)

    def fork(self) -> "WriteLog":
        """Copy the log, so that entries can be added which this one's versions never see."""
        fork = copy.copy(self)
        for name in "deleted_at", "batches", "last_row", "earlier_row", "blocks":
            setattr(fork, name, getattr(self, name).copy())
        fork._vectors = {field: appended.fork() for field, appended in self._vectors.items()}
        return fork


def update_parts(parts: list[LayeredPart], update: Update, schema: Schema) -> list[LayeredPart]:
    """Apply an update to parts that lie end to end from the position 0."""
    starts = itertools.accumulate((part.count for part in parts), initial=0)
    return [part.updated(update.within(at, at + part.count), schema) for part, at in zip(parts, starts, strict=False)]


class LogTail(CollectionPart):
    """The rows that a log holds when this object is made."""

    def __init__(self, log: WriteLog, schema: Schema) -> None:
        super().__init__(log.count, weight(log.count, 0, 0))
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

    def lookup(self, ids: Column, keys: Positions) -> tuple[Positions, Positions]:
        """Find only each id's latest row. Any earlier row of the log with that id has been replaced."""
        names = (keys if self._schema.ids == "integer" else ids.to_numpy(zero_copy_only=False)).tolist()
        last_row, found = self._log.last_row, []
        for at in itertools.compress(range(len(names)), map(last_row.__contains__, names)):
            row = last_row[names[at]]
            while row >= self.count:  # it was written after this version
                row = self._log.earlier_row[row]
            if row >= 0:
                found.append((at, row))
        found_at, rows = np.array(found, np.int64).reshape(-1, 2).T
        return found_at, rows

    def postings_blocks(self, name: str, schema: Schema) -> list[PostingsBlock]:
        if not self.has(name):
            return []
        blocks = postings.extend_blocks(self._log.blocks.get(name, []), self.columns[name], name, schema)
        self._log.blocks[name] = blocks
        return blocks
