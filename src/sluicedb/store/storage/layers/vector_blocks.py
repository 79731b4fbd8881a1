"""Blocks of vectors. A block holds one field's vectors for some rows of one part, and is searched as one dense index.

A block's *slots* are in the order of its rows. A part has a list of blocks for each field, because an update adds a
block and leaves the earlier ones as they are. The last block that has or clears a row decides its vector.

In a field with `multi=True`, a slot has a matrix, values are `matrices.Cells`, and the index is a multi-vector one.
"""

import copy
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from sluicedb.core import checks, memory
from sluicedb.core.arrays import numpy_dtype
from sluicedb.core.bounds import Tier
from sluicedb.core.device import Device
from sluicedb.core.errors import InputError
from sluicedb.core.files.sections import SectionWriter
from sluicedb.core.matrices import Matrices, MatrixSpec, offsets_of, settings_of, spec_from
from sluicedb.core.sizes import ranges
from sluicedb.core.vectors import VectorSpec
from sluicedb.core.versioned import lazy
from sluicedb.dense.index import Index
from sluicedb.dense.mapped import StoredSketches, snapshot_from_sketches, snapshot_of
from sluicedb.dense.snapshot import Snapshot
from sluicedb.multi.index import MultiVectorIndex, MultiVectorSnapshot
from sluicedb.multi.mapped import snapshot_in_place, snapshot_of_copy
from sluicedb.store.indexes import sketches
from sluicedb.store.schema import matrices
from sluicedb.store.schema.kinds import Positions
from sluicedb.store.schema.vectors import NO_ROWS, VectorRows
from sluicedb.store.storage.parts import SegmentFile

GATHERED_BYTES = 48  # the scratch to find and check one vector of a matrix


def match(ascending: Positions, rows: Positions) -> tuple[Positions, Positions]:
    """Find `rows` among distinct, ascending ones. Returns each match as an index into `rows` and into `ascending`."""
    if not len(ascending):
        return NO_ROWS, NO_ROWS
    slots = ascending.searchsorted(rows)
    found = np.flatnonzero(ascending.take(slots, mode="clip") == rows)
    return found, slots[found]


class VectorBlock(ABC):
    """`count` vectors, or matrices, that never change."""

    rows: Positions | None  # the row of each slot, or None if the block has every row of its part
    cleared: Positions  # the rows whose earlier vectors it removes
    offsets: Positions  # of matrices, as in `Matrices`
    is_stored = False

    def __init__(self, spec: VectorSpec, count: int) -> None:
        self.spec, self.count = spec, count
        self.snapshot: Snapshot | None = None  # the dense index, once a search has needed it
        self.matrix_snapshot: MultiVectorSnapshot | None = None  # likewise, for matrices
        self.token = object()  # stands for the block in a cache's key, without keeping its file mapped

    @property
    def changes(self) -> int:
        """How many rows it has or clears."""
        return self.count + len(self.cleared)

    @property
    def vector_count(self) -> int:
        return int(self.offsets[-1]) if isinstance(self.spec, MatrixSpec) else self.count

    @property
    def nbytes(self) -> int:
        return self.vector_count * self.spec.row_bytes

    def lengths(self, slots: Positions) -> Positions:
        """The rows of these slots' matrices."""
        return np.asarray(self.offsets[slots + 1] - self.offsets[slots])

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
        spec = spec_from(header["dim"], header["metric"], header["dtype"], header.get("multi", False))
        super().__init__(spec, header.get("slots", header["rows"]))

    @lazy
    def rows(self) -> Positions | None:  # type: ignore[override]
        return self.file.read("vector_rows").view(np.int64) if "vector_rows" in self.file.header["sections"] else None

    @lazy
    def cleared(self) -> Positions:  # type: ignore[override]
        return self.file.read("cleared").view(np.int64) if "cleared" in self.file.header["sections"] else NO_ROWS

    @lazy
    def offsets(self) -> Positions:  # type: ignore[override]
        return self.file.read("offsets").view(np.int64)

    def gather(self, slots: Positions) -> NDArray[Any]:
        if not isinstance(self.spec, MatrixSpec):
            return self._copy(slots)
        offsets = offsets_of(lengths := self.lengths(slots))
        memory.require(int(offsets[-1]) * (self.spec.row_bytes + GATHERED_BYTES), "the vectors", memory.FEWER_ROWS)
        return matrices.split(self._copy(ranges(self.offsets[slots], lengths)), offsets)

    def _copy(self, at: Positions) -> NDArray[Any]:
        return np.asarray(as_vectors(self.file.read("vectors", at, self.spec.row_bytes), self.spec)[at])

    def vectors(self) -> NDArray[Any]:
        """All the vectors, as a checked view of the mapped file."""
        return as_vectors(self.file.read("vectors"), self.spec)

    def stored_sketches(self, low_memory: bool = False) -> StoredSketches | None:
        """The result of `sketches.read`."""
        by_vector = copy.copy(self.file)  # the sketches have an entry for each vector, not for each row of the part
        by_vector.header = {**self.file.header, "rows": self.vector_count}
        return sketches.read(by_vector, self.spec, low_memory)

    def load(self, device: Device, place: str, low_memory: bool = False) -> Snapshot:
        """Make the vectors searchable on a device, with them on the "device", on the "host" or left on "disk".

        `low_memory` says that the collection is larger than the free memory; see `sketches.read`.
        """
        if (device, place) == ("cpu", "disk") and (stored := self.stored_sketches(low_memory)):
            return snapshot_from_sketches(self.vectors(), self.spec, stored)
        return snapshot_of(self.vectors(), self.spec, device, place)

    def load_matrices(self, device: Device | None) -> MultiVectorSnapshot:
        """Copy the matrices to a device or, given None, make them searchable by the CPU where they lie."""
        stored, spec = Matrices(self.vectors(), self.offsets), VectorSpec(*self.spec)
        if device is None and (sketched := self.stored_sketches()):
            return snapshot_in_place(stored, spec, sketched)
        return snapshot_of_copy(stored, spec, device or "cpu")

    def reopened(self) -> VectorBlock:
        return StoredVectors(self.listed.reopened())


class MemoryVectors(VectorBlock):
    """Vectors that are still in the log.

    `indexes` holds, by device, the index of an earlier block whose vectors are the first of these.
    """

    def __init__(
        self,
        spec: VectorSpec,
        rows: Positions | None,
        values: NDArray[Any],
        cleared: Positions = NO_ROWS,
        indexes: dict[str, Any] | None = None,
    ) -> None:
        super().__init__(spec, len(values))
        self.rows, self.cleared, self._values, self._indexes = rows, cleared, values, {} if indexes is None else indexes

    @lazy
    def offsets(self) -> Positions:  # type: ignore[override]
        return offsets_of(matrices.lengths_of(self._values))

    def gather(self, slots: Positions) -> NDArray[Any]:
        values = np.asarray(self._values[slots])
        if not isinstance(self.spec, MatrixSpec):
            return values
        memory.require(matrices.bytes_of(values), "the vectors", memory.FEWER_ROWS)
        return matrices.as_cells(cell.copy() for cell in values)

    def load(self, device: Device) -> Any:
        """Make a snapshot of either sort on a device, by adding the new values to an earlier block's index."""
        index = self._indexes.pop(device, None)  # so that no other thread adds to it meanwhile
        if index is None or len(index) > self.count:
            kind: Any = MultiVectorIndex if isinstance(self.spec, MatrixSpec) else Index
            index = kind(*self.spec, device)
        if len(index) < self.count:
            index.add(self._values[len(index) :])
        snapshot = index.snapshot()
        self._indexes[device] = index
        return snapshot


def gather(blocks: Sequence[VectorBlock], rows: Positions) -> VectorRows:
    """Copy the vectors that these rows have in one or more blocks. The result's rows are indexes into `rows`."""
    if len(blocks) == 1 and blocks[0].rows is None:
        return VectorRows(np.arange(len(rows)), blocks[0].gather(rows))
    owners, slots = _locate(blocks, rows)
    present = np.flatnonzero(owners >= 0)
    owners, slots, values = owners[present], slots[present], matrices.empty_values(len(present), blocks[0].spec)
    for number in np.unique(owners).tolist():
        values[owners == number] = blocks[number].gather(slots[owners == number])
    return VectorRows(present, values)


def matrix_bytes(blocks: Sequence[VectorBlock], rows: Positions) -> Positions | None:
    """The size of each of these rows' matrices. None if the blocks hold single vectors."""
    if not isinstance(spec := blocks[0].spec, MatrixSpec):
        return None
    (owners, slots), sizes = _locate(blocks, rows), np.zeros(len(rows), np.int64)
    for number, block in enumerate(blocks):
        sizes[owners == number] = block.lengths(slots[owners == number]) * spec.row_bytes
    return sizes


def _locate(blocks: Sequence[VectorBlock], rows: Positions) -> tuple[Positions, Positions]:
    """The number of the block that has each row's vector, or -1, and its slot there."""
    every, owners, slots = np.arange(len(rows)), np.full(len(rows), -1), np.zeros(len(rows), np.int64)
    for number, block in enumerate(blocks):
        owners[match(block.cleared, rows)[0]] = -1
        found, found_slots = (every, rows) if block.rows is None else match(block.rows, rows)
        owners[found], slots[found] = number, found_slots
    return owners, slots


def changed_rows(blocks: Sequence[VectorBlock]) -> Positions:
    """The rows that any of the blocks has or clears, ascending."""
    return np.unique(np.concatenate([block.changed_rows() for block in blocks]))


def merge_in_memory(blocks: Sequence[VectorBlock]) -> MemoryVectors:
    """Make one block that has the effect of these."""
    present, values, _ = gather(blocks, rows := changed_rows(blocks))
    return MemoryVectors(blocks[0].spec, rows[present], values, np.delete(rows, present))


def finish_block(
    out: SectionWriter, spec: VectorSpec, count: int, rows: Positions, cleared: Positions, lengths: Positions
) -> dict[str, Any]:
    """Add what follows the section "vectors" for a part of `count` rows. Returns the footer's entries.

    `lengths` are those of the matrices, if the block has matrices.
    """
    header, only = {**settings_of(spec), "rows": count, "slots": len(rows)}, None
    if isinstance(spec, MatrixSpec):
        if lengths.sum() > checks.MAX_ROWS:
            raise InputError(f"a segment holds at most {checks.MAX_ROWS:,} vectors in one field. Nothing was written.")
        out.add_arrays({"offsets": offsets_of(lengths)})
        spec, only = VectorSpec(*spec), Tier.INT8
    if spec.dim and len(rows) < count:
        out.add_arrays({"vector_rows": rows, "cleared": cleared})
    if len(rows):
        header["sketch"] = sketches.write(out, as_vectors(out.map_section("vectors"), spec), spec, only)
    return header


def as_vectors(data: NDArray[np.uint8], spec: VectorSpec) -> NDArray[Any]:
    """View the bytes of a section "vectors" as [slots, dim]."""
    return data.view(numpy_dtype(spec.dtype)).reshape(-1, spec.dim)
