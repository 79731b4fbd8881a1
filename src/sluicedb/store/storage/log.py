"""The writes logged since a manifest, in memory."""

import itertools
import operator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from sluicedb.core.device import Device
from sluicedb.dense.index import Index, Snapshot
from sluicedb.store.indexes import postings
from sluicedb.store.indexes.postings import Block
from sluicedb.store.schema.fields import Schema
from sluicedb.store.schema.ids import Positions
from sluicedb.store.schema.kinds import ArrowTable, Column
from sluicedb.store.schema.rows import weight
from sluicedb.store.storage.commits import Entry
from sluicedb.store.storage.parts import Part

NEVER = 2**16 - 1  # more than the entries that a log may have


class Log:
    """Shared by the versions of one manifest. An entry only adds to it, so each version reads it as of its own."""

    def __init__(self, masks: list[NDArray[np.bool_]]) -> None:
        alive = np.concatenate([np.empty(0, bool), *masks])
        self._ends = np.cumsum([len(mask) for mask in masks], dtype=np.int64)
        self._deaths = [len(mask) - int(np.count_nonzero(mask)) for mask in masks] + [0]
        self.start = len(alive)  # the position of the first logged row
        self.until = alive * np.uint16(NEVER)  # for each position, the entry that kills it
        self.batches: list[ArrowTable] = []
        self.vectors: NDArray[Any] = np.empty((0, 0))  # with room to spare
        self.rows_of: dict[Any, list[int]] = {}
        self.entries = self.count = self.size = 0
        # What the last version to need them built, for the next to extend. The columns come with their batch count.
        self.columns: tuple[int, list[ArrowTable]] = 0, []
        self.indexes: dict[str, Index] = {}
        self.blocks: dict[str, list[Block]] = {}

    @property
    def live(self) -> int:
        return self.start + self.count - sum(self._deaths)

    def deaths(self, more: Positions) -> list[int]:
        """How many rows of each segment, and then of the log, would be dead with these."""
        counts = np.bincount(self._ends.searchsorted(more, "right"), minlength=len(self._deaths)).tolist()
        return list(map(operator.add, self._deaths, counts))

    def add(self, entry: Entry, size: int) -> None:
        self.entries += 1
        self.size += size
        self.until[entry.dead], self._deaths = self.entries, self.deaths(entry.dead)
        if entry.rows:
            self._append(entry.rows.vectors)
            for name in entry.rows.columns.column(0).to_pylist():
                self.rows_of.setdefault(name, []).append(self.count)
                self.count += 1
            self.batches.append(entry.rows.columns)
            if self.start + self.count > len(self.until):
                self.until = np.concatenate([self.until, np.full(self.count + 4096, NEVER, np.uint16)])

    def _append(self, vectors: NDArray[Any]) -> None:
        stop = self.count + len(vectors)
        if stop > len(self.vectors):
            grown = np.empty((2 * stop, vectors.shape[1]), vectors.dtype)
            if self.count:
                grown[: self.count] = self.vectors[: self.count]
            self.vectors = grown
        self.vectors[self.count : stop] = vectors


class Tail(Part):
    """The rows of a log, as they stand when this is made."""

    def __init__(self, log: Log, schema: Schema) -> None:
        super().__init__(log.count, weight(log.count, schema.spec, 0))
        self._log, self._schema, self._batches = log, schema, len(log.batches)

    def columns(self) -> ArrowTable:
        return self.cache.get("columns", self._join)

    def gather(self, rows: Positions) -> NDArray[Any]:
        return np.asarray(self._log.vectors[rows])

    def lookup(self, ids: Column, keys: Positions) -> tuple[Positions, Positions]:
        names = (keys if self._schema.ids == "integer" else ids.to_numpy(zero_copy_only=False)).tolist()
        rows_of, found = self._log.rows_of, []
        for place in itertools.compress(range(len(names)), map(rows_of.__contains__, names)):
            latest = next((row for row in rows_of[names[place]][::-1] if row < self.count), None)
            if latest is not None:
                found.append((place, latest))
        places, rows = np.array(found, np.int64).reshape(-1, 2).T
        return places, rows

    def blocks(self, name: str, schema: Schema) -> list[Block]:
        if not self.has(name):
            return []
        blocks = postings.extended(self._log.blocks.get(name, []), self.columns()[name], name, schema)
        self._log.blocks[name] = blocks
        return blocks

    def _join(self) -> ArrowTable:
        covered, tables = self._log.columns
        if covered > self._batches:
            covered, tables = 0, []
        columns = self._schema.joined(tables + self._log.batches[covered : self._batches]).combine_chunks()
        self._log.columns = self._batches, [columns]
        return columns

    def load(self, device: Device) -> Snapshot:
        index = self._log.indexes.pop(device, None)  # so that no other thread adds to it meanwhile
        if index is None or len(index) > self.count:
            index = Index(*self._schema.spec, device)
        if len(index) < self.count:
            index.add(self._log.vectors[len(index) : self.count])
        snapshot = index.snapshot()
        self._log.indexes[device] = index
        return snapshot
