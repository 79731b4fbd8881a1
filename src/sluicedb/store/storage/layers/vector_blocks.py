"""Blocks of vectors. A block holds one field's vectors for some rows of one part, and is searched as one dense index.

A block's *slots* are in the order of its rows. A part has a list of blocks for each field, because an update adds a
block and leaves the earlier ones as they are. The last block that has or clears a row decides its vector.
"""

import copy
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from sluicedb.core.arrays import numpy_dtype
from sluicedb.core.device import Device
from sluicedb.core.files.sections import SectionWriter
from sluicedb.core.vectors import VectorSpec
from sluicedb.core.versioned import lazy
from sluicedb.dense.index import Index
from sluicedb.dense.mapped import StoredSketches, snapshot_from_sketches, snapshot_of
from sluicedb.dense.snapshot import Snapshot
from sluicedb.store.indexes import sketches
from sluicedb.store.schema.kinds import Positions
from sluicedb.store.schema.vectors import NO_ROWS, VectorRows
from sluicedb.store.storage.parts import SegmentFile


def match(ascending: Positions, rows: Positions) -> tuple[Positions, Positions]:
    """Find `rows` among distinct, ascending ones. Returns each match as an index into `rows` and into `ascending`."""
    if not len(ascending):
        return NO_ROWS, NO_ROWS
    slots = ascending.searchsorted(rows)
    found = np.flatnonzero(ascending.take(slots, mode="clip") == rows)
    return found, slots[found]


class VectorBlock(ABC):
    """`count` vectors that never change."""

    rows: Positions | None  # the row of each slot, or None if the block has every row of its part
    cleared: Positions  # the rows whose earlier vectors it removes
    is_stored = False

    def __init__(self, spec: VectorSpec, count: int) -> None:
        self.spec, self.count = spec, count
        self.snapshot: Snapshot | None = None  # the dense index, once a search has needed it
        self.token = object()  # stands for the block in a cache's key, without keeping its file mapped

    @property
    def changes(self) -> int:
        """How many rows it has or clears."""
        return self.count + len(self.cleared)

    @abstractmethod
    def gather(self, slots: Positions) -> NDArray[Any]:
        """Copy the vectors of these slots."""

    def rows_of(self, slots: Positions) -> Positions:
        return slots if self.rows is None else self.rows[slots]

    def changed_rows(self) -> Positions:
        """The rows for which this block overrides the earlier ones."""
        return np.concatenate([self.rows_of(np.arange(self.count)), self.cleared])

    def reopened(self) -> "VectorBlock":
        """The same block, with none of its stored bytes taken as checked."""
        return self


class StoredVectors(VectorBlock):
    """The vectors of a mapped file, which is a segment's own or holds nothing else."""

    is_stored = True

    def __init__(self, listed: SegmentFile) -> None:
        self.listed, self.file, self.name, header = listed, listed.file, listed.name, listed.file.header
        super().__init__(
            VectorSpec(header["dim"], header["metric"], header["dtype"]), header.get("slots", header["rows"])
        )

    @lazy
    def rows(self) -> Positions | None:  # type: ignore[override]
        return self.file.read("vector_rows").view(np.int64) if "vector_rows" in self.file.header["sections"] else None

    @lazy
    def cleared(self) -> Positions:  # type: ignore[override]
        return self.file.read("cleared").view(np.int64) if "cleared" in self.file.header["sections"] else NO_ROWS

    def gather(self, slots: Positions) -> NDArray[Any]:
        return np.asarray(as_vectors(self.file.read("vectors", slots, self.spec.row_bytes), self.spec)[slots])

    def vectors(self) -> NDArray[Any]:
        """All the vectors, as a checked view of the mapped file."""
        return as_vectors(self.file.read("vectors"), self.spec)

    def stored_sketches(self, low_memory: bool = False) -> StoredSketches | None:
        """The result of `sketches.read`."""
        by_slot = copy.copy(self.file)  # the sketches have an entry for each slot, not for each row of the part
        by_slot.header = {**self.file.header, "rows": self.count}
        return sketches.read(by_slot, self.spec, low_memory)

    def load(self, device: Device, place: str, low_memory: bool = False) -> Snapshot:
        """Make the vectors searchable on a device, with them on the "device", on the "host" or left on "disk".

        `low_memory` says that the collection is larger than the free memory; see `sketches.read`.
        """
        if (device, place) == ("cpu", "disk") and (stored := self.stored_sketches(low_memory)):
            return snapshot_from_sketches(self.vectors(), self.spec, stored)
        return snapshot_of(self.vectors(), self.spec, device, place)

    def reopened(self) -> VectorBlock:
        return StoredVectors(self.listed.reopened())


class MemoryVectors(VectorBlock):
    """Vectors that are still in the log.

    `indexes` holds, by device, the dense index of an earlier block whose vectors are the first of these.
    """

    def __init__(
        self,
        spec: VectorSpec,
        rows: Positions | None,
        values: NDArray[Any],
        cleared: Positions = NO_ROWS,
        indexes: dict[str, Index] | None = None,
    ) -> None:
        super().__init__(spec, len(values))
        self.rows, self.cleared, self._values, self._indexes = rows, cleared, values, {} if indexes is None else indexes

    def gather(self, slots: Positions) -> NDArray[Any]:
        return np.asarray(self._values[slots])

    def load(self, device: Device) -> Snapshot:
        """Make the vectors searchable on a device, by adding the new ones to an earlier block's index."""
        index = self._indexes.pop(device, None)  # so that no other thread adds to it meanwhile
        if index is None or len(index) > self.count:
            index = Index(*self.spec, device)
        if len(index) < self.count:
            index.add(self._values[len(index) :])
        snapshot = index.snapshot()
        self._indexes[device] = index
        return snapshot


def gather(blocks: Sequence[VectorBlock], rows: Positions) -> VectorRows:
    """Copy the vectors that these rows have in one or more blocks. The result's rows are indexes into `rows`."""
    every = np.arange(len(rows))
    if len(blocks) == 1 and blocks[0].rows is None:
        return VectorRows(every, blocks[0].gather(rows))
    owners, slots, spec = np.full(len(rows), -1), np.zeros(len(rows), np.int64), blocks[0].spec
    for number, block in enumerate(blocks):
        owners[match(block.cleared, rows)[0]] = -1
        found, found_slots = (every, rows) if block.rows is None else match(block.rows, rows)
        owners[found], slots[found] = number, found_slots
    present = np.flatnonzero(owners >= 0)
    owners, slots, values = owners[present], slots[present], np.empty((len(present), spec.dim), numpy_dtype(spec.dtype))
    for number in np.unique(owners).tolist():
        values[owners == number] = blocks[number].gather(slots[owners == number])
    return VectorRows(present, values)


def changed_rows(blocks: Sequence[VectorBlock]) -> Positions:
    """The rows that any of the blocks has or clears, ascending."""
    return np.unique(np.concatenate([block.changed_rows() for block in blocks]))


def merge_in_memory(blocks: Sequence[VectorBlock]) -> MemoryVectors:
    """Make one block that has the effect of these."""
    present, values, _ = gather(blocks, rows := changed_rows(blocks))
    return MemoryVectors(blocks[0].spec, rows[present], values, np.delete(rows, present))


def finish_block(
    out: SectionWriter, spec: VectorSpec, count: int, rows: Positions, cleared: Positions = NO_ROWS
) -> dict[str, Any]:
    """Add what follows the section "vectors" for a part of `count` rows. Returns the footer's entries."""
    header = {**spec._asdict(), "rows": count, "slots": len(rows)}
    if spec.dim and len(rows) < count:
        out.add_arrays({"vector_rows": rows, "cleared": cleared})
    if len(rows):
        header["sketch"] = sketches.write(out, as_vectors(out.map_section("vectors"), spec), spec)
    return header


def as_vectors(data: NDArray[np.uint8], spec: VectorSpec) -> NDArray[Any]:
    """View the bytes of a section "vectors" as [slots, dim]."""
    return data.view(numpy_dtype(spec.dtype)).reshape(-1, spec.dim)
