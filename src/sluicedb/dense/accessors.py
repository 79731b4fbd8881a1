"""The reads that select nothing: all scores, stored vectors, and the memory report."""

import math
from dataclasses import dataclass
from typing import NamedTuple

from sluicedb.core import checks
from sluicedb.core.arrays import Array, is_tensor, like, to_numpy
from sluicedb.core.errors import InputError, NotFoundError
from sluicedb.core.filters import RowFilter
from sluicedb.core.memory import FEWER_ROWS, require
from sluicedb.core.results import worst_score
from sluicedb.core.types import (
    ArrayOrTensor,
    RowNumbers,
)
from sluicedb.core.vectors import QueryBatch, check_queries
from sluicedb.dense.placement import scratch_bytes
from sluicedb.dense.version import DenseVersion


@dataclass(frozen=True)
class Memory:
    """The bytes that a dense index holds, and where.

    Attributes
    ----------
    vectors, sketches : int
        Those of the live rows. A partition counts among the sketches.
    bookkeeping : int
        Norms, row numbers and the list of deleted slots.
    spare : int
        Capacity for later rows, and removed rows that have not been compacted away yet.
    scratch : int
        The most that one search takes while it runs, beyond its result.
    vectors_on, sketches_on : "device", "host" or "disk"
    on_device : int
        The part of `total` that is on the device.
    """

    vectors: int
    sketches: int
    bookkeeping: int
    spare: int
    scratch: int
    vectors_on: str
    sketches_on: str
    on_device: int

    @property
    def total(self) -> int:
        """What the index holds between searches, so without `scratch`."""
        return self.vectors + self.sketches + self.bookkeeping + self.spare


class Segment(NamedTuple):
    """A view of stored vectors on the index's device.

    Attributes
    ----------
    vectors : contiguous array of shape (n, dim)
    rows : int32 array of shape (n,)
        The row number of each vector, or -1 if it has been removed or replaced.
    """

    vectors: ArrayOrTensor
    rows: ArrayOrTensor


def scores(version: DenseVersion, query_batch: QueryBatch, exclude: RowFilter | None) -> Array:
    """See `Snapshot.scores`. Raises BadQuery."""
    backend, spec, allowed = version.backend, version.spec, version.slot_mask(exclude, None)
    if not getattr(query_batch.given, "is_cuda", False):
        require(4 * query_batch.count * version.row_count, "the scores", "score fewer queries at a time")
    out = backend.empty((query_batch.count, version.row_count), "float32")
    if allowed is not None or version.slots != version.row_count:
        out[:] = worst_score(spec.metric)
    if not version.slots:
        check_queries(version.backend, version.spec, query_batch.batch)
    step = min(1024, 2**22 // spec.dim)
    for start in range(0, query_batch.count if version.slots else 0, step):
        backend.scores(version.table, version.slots, allowed, query_batch.batch[start : start + step], out[start:])
    return like(out[0] if query_batch.single else out, query_batch.given)


def gather(version: DenseVersion, rows: RowNumbers) -> Array:
    """See `Snapshot.gather`."""
    array = checks.listing(rows, "rows", version.row_count)
    if not getattr(rows, "is_cuda", False):
        require(math.prod(array.shape) * (version.spec.row_bytes + 24), "the vectors", FEWER_ROWS)
    numbers = version.backend.put(checks.row_numbers(array.reshape(-1), version.row_count, "rows"))
    slots = version.slots_of(numbers)
    if slots is not numbers and (slots < 0).any():
        raise NotFoundError(f"row {to_numpy(numbers[slots < 0])[0]} has been removed")
    vectors = version.table.vectors[slots].reshape(*array.shape, version.spec.dim)
    version.backend.wait()  # another thread may free the table
    return like(vectors, rows)


def segments(version: DenseVersion) -> list[Segment]:
    """See `Snapshot.segments`."""
    if version.table.vectors_on != "device" and is_tensor(version.table.rows):
        raise InputError(
            f"segments are views on the GPU, but the vectors are on {version.table.vectors_on!r}; use gather, or build "
            'the index with vectors_on="device"'
        )
    vectors, rows = version.table.vectors[: version.slots], version.table.rows[: version.slots]
    if version.live_mask is not None:
        rows = version.backend.xp.where(version.live_mask, rows, -1)
    if not is_tensor(vectors):  # torch has no read-only tensors
        vectors.flags.writeable = rows.flags.writeable = False
    return [Segment(vectors, rows)] if version.slots else []


def memory(version: DenseVersion) -> Memory:
    """Add up a table's buffers. Each kind is split between live rows and spare capacity by their numbers of slots."""
    table = version.table
    lists = version.partition and version.partition.lists
    kinds = (
        [table.vectors],
        table.sketch_buffers + (lists.buffers if lists else []),
        [table.norms, table.rows, table.deleted],
    )
    held = [sum(int(buffer.nbytes) for buffer in buffers) for buffers in kinds]
    vectors, sketched, bookkeeping = (size * version.live // max(1, len(table.rows)) for size in held)
    spare = sum(held) - vectors - sketched - bookkeeping
    places = [(table.vectors, table.vectors_on), *((one.codes, table.codes_on) for one in table.sketches.values())]
    on_device = sum(held) - sum(int(buffer.nbytes) for buffer, place in places if place != "device")
    scratch = scratch_bytes(version.backend, table)
    return Memory(vectors, sketched, bookkeeping, spare, scratch, table.vectors_on, table.codes_on, on_device)
