"""One version of a multi-vector index, and the writes that lead to the next.

The documents' vectors lie end to end in the slots of a dense version, in order of row. Beside it are two arrays with an
entry for each live document, which a write replaces.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
from numpy.typing import NDArray

from sluicedb.backends import gate
from sluicedb.backends.protocols.backend import Backend
from sluicedb.core import checks
from sluicedb.core.arrays import Array, to_numpy
from sluicedb.core.bounds import Tier
from sluicedb.core.errors import InputError, NotFoundError, OutOfMemoryError
from sluicedb.core.matrices import Matrices, offsets_of
from sluicedb.core.sizes import CHUNK_BYTES, ranges, slices_by_size
from sluicedb.core.vectors import VectorSpec
from sluicedb.dense.sketches import add_sketches
from sluicedb.dense.version import CPU_CHECK_DIM, DenseVersion
from sluicedb.multi.search import Documents


def spans_of(offsets: NDArray[np.int64]) -> NDArray[np.int32]:
    """The spans of documents that lie end to end."""
    return np.stack([offsets[:-1], offsets[1:]], 1).astype(np.int32)


def document_chunks(lengths: NDArray[np.int64], spec: VectorSpec) -> Iterator[slice]:
    """Ranges of documents small enough to convert or copy without much memory."""
    return slices_by_size(lengths, CHUNK_BYTES // (4 * spec.dim + 16))


def require_checked_kernels(backend: Backend, spec: VectorSpec) -> None:
    """Raise DeviceError if the backend is untried, and fails its self-check for this kind of vector."""
    gate.require(backend, "multi:first_use", spec._replace(dim=CPU_CHECK_DIM) if backend.name == "cpu" else spec)


@dataclass(frozen=True)
class MultiVersion:
    """A multi-vector index as of one write. Its methods that write return the next version."""

    vectors: DenseVersion  # the row of each slot is that of its document
    spans: Array  # int32 [live, 2], on the device
    rows: Array  # int64 [live], ascending, on the device
    row_count: int = 0  # how many documents were ever added

    @classmethod
    def new(cls, backend: Backend, spec: VectorSpec, capacity: int = 0) -> Self:
        """Make an empty version, with room for at least `capacity` vectors."""
        vectors = DenseVersion.new(backend, spec, capacity, "device")
        return cls(vectors, backend.empty((0, 2), "int32"), backend.empty((0,), "int64"))

    @property
    def backend(self) -> Backend:
        return self.vectors.backend

    @property
    def spec(self) -> VectorSpec:
        return self.vectors.spec

    @property
    def live(self) -> int:
        return len(self.rows)

    @property
    def documents(self) -> Documents:
        """What a search reads. The version must be `sketched`."""
        return Documents(self.backend, self.vectors.table, self.spans, self.rows)

    def append(self, matrices: Matrices, rows: NDArray[np.int64] | None = None) -> Self:
        """Add documents as new rows, or under `rows` that are above all live ones. Raises BadRow for a vector."""
        backend, count = self.backend, len(matrices.vectors)
        row_count = self.row_count + len(matrices) if rows is None else self.row_count
        if max(row_count, self.vectors.live + count) > checks.MAX_ROWS:
            raise InputError(f"an index holds at most {checks.MAX_ROWS:,} documents, and as many vectors in all")
        rows = np.arange(self.row_count, row_count) if rows is None else rows
        kept = self._over(self.vectors.append(matrices.vectors, rows.repeat(matrices.lengths)))
        spans = backend.put(spans_of(matrices.offsets + (kept.vectors.slots - count)))
        joined = backend.xp.concatenate([kept.spans, spans]), backend.xp.concatenate([kept.rows, backend.put(rows)])
        return type(self)(kept.vectors, *joined, row_count)

    def remove(self, rows: NDArray[np.int64]) -> Self:
        """Remove the documents of distinct rows."""
        at, vectors = self.positions_of(rows), self.vectors
        starts, stops = to_numpy(self.spans[at]).astype(np.int64).T
        for part in document_chunks(stops - starts, self.spec):
            vectors = vectors.mark_deleted(ranges(starts[part], stops[part] - starts[part]))
        kept = self.backend.xp.ones_like(self.rows, dtype=bool)
        kept[at] = False
        return replace(self, vectors=vectors, spans=self.spans[kept], rows=self.rows[kept])

    def compacted(self) -> Self:
        """Drop the vectors of removed documents, if they are many and there is memory to move and sketch the rest."""
        try:
            return self._over(self.vectors.compacted()).sketched()
        except MemoryError:
            return self

    def sketched(self) -> Self:
        """Give the table its sketch, unless it has one."""
        if not self.vectors.slots or self.vectors.table.sketches:
            return self
        table = add_sketches(self.backend, self.vectors.table, self.vectors.slots, only=Tier.INT8)
        if not table.sketches:
            raise OutOfMemoryError(f"out of memory on {self.backend.name} for the sketch. Nothing was changed.")
        return replace(self, vectors=replace(self.vectors, table=table))

    def positions_of(self, rows: NDArray[np.int64]) -> Array:
        """Where some rows are among the live ones, on the device. Raises NotFoundError for a removed one."""
        wanted = self.backend.put(rows)
        at = self.backend.xp.searchsorted(self.rows, wanted).clip(max=self.live - 1)
        found = to_numpy(self.rows[at] == wanted) if self.live else np.zeros(len(rows), bool)
        if not found.all():
            raise NotFoundError(f"row {rows[found.argmin()]} has been removed")
        return at

    def gather(self, spans: NDArray[np.int32]) -> Matrices:
        """Copy the documents with these spans to the host."""
        starts, stops = spans.astype(np.int64).T
        slots = self.backend.put(ranges(starts, stops - starts))
        return Matrices(to_numpy(self.vectors.table.vectors[slots]), offsets_of(stops - starts))

    def _over(self, vectors: DenseVersion) -> Self:
        """The same documents in a later dense version, which may have moved them to the start of a new table."""
        if vectors.table is self.vectors.table:
            return replace(self, vectors=vectors)
        starts, stops = to_numpy(self.spans).T
        return replace(self, vectors=vectors, spans=self.backend.put(spans_of(offsets_of(stops - starts))))
