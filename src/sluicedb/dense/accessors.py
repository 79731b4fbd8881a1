"""Pieces for callers who do their own scoring or selection."""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

from sluicedb.core import checks
from sluicedb.core.arrays import Array, is_tensor, like, to_numpy
from sluicedb.core.errors import InputError, NotFoundError
from sluicedb.core.memory import FEWER_ROWS, require
from sluicedb.core.results import worst_score
from sluicedb.core.vectors import QueryBatch, check_queries
from sluicedb.dense.version import DenseVersion


@dataclass(frozen=True)
class Memory:
    """The bytes that an index holds, and where: on the "device", in "host" memory or on "disk"."""

    vectors: int
    sketches: int
    bookkeeping: int  # norms, row numbers and tombstones
    spare: int  # room for later rows, and removed rows that have not been cleared out yet
    scratch: int  # the most that one search takes while it runs, beyond its result
    vectors_on: str
    sketches_on: str
    on_device: int  # the part of `total` that is there

    @property
    def total(self) -> int:
        """What the index holds between searches, so without `scratch`."""
        return self.vectors + self.sketches + self.bookkeeping + self.spare


class Segment(NamedTuple):
    """Stored vectors [n, dim], contiguous, and the row number (int32) of each, which is -1 for one that is gone."""

    vectors: Array
    rows: Array


def scores(version: DenseVersion, asked: QueryBatch, exclude: Any) -> Array:
    backend, spec, allowed = version.backend, version.table.spec, version.slot_mask(exclude, None)
    if not getattr(asked.given, "is_cuda", False):
        require(4 * asked.count * version.row_count, "the scores", "score fewer queries at a time")
    out = backend.empty((asked.count, version.row_count), "float32")
    if allowed is not None or version.slots != version.row_count:
        out[:] = worst_score(spec.metric)
    if not version.slots:
        check_queries(version.backend, version.spec, asked.batch)
    step = min(1024, 2**22 // spec.dim)
    for start in range(0, asked.count if version.slots else 0, step):
        backend.scores(version.table, version.slots, allowed, asked.batch[start : start + step], out[start:])
    return like(out[0] if asked.single else out, asked.given)


def gather(version: DenseVersion, rows: Any) -> Array:
    array = checks.listing(rows, "rows", version.row_count)
    if not getattr(rows, "is_cuda", False):
        require(math.prod(array.shape) * (version.table.spec.row_bytes + 24), "the vectors", FEWER_ROWS)
    numbers = version.backend.put(checks.row_numbers(array.reshape(-1), version.row_count, "rows"))
    slots = version.slots_of(numbers)
    if slots is not numbers and (slots < 0).any():
        raise NotFoundError(f"row {to_numpy(numbers[slots < 0])[0]} has been removed")
    vectors = version.table.vectors[slots].reshape(*array.shape, version.table.spec.dim)
    version.backend.wait()  # another thread may free the table
    return like(vectors, rows)


def segments(version: DenseVersion) -> list[Segment]:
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
