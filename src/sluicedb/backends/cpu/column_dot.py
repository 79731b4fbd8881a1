"""The dot product of each column of one matrix with the same column of another, summed in float64.

The rows are split into parts and the columns into strips. A thread sums one strip of one part at a time, and NumPy adds
up the parts. The split depends on the shape alone, so the number of threads cannot change the bits of the result.
"""

import math

import numpy as np
from numba import types

from sluicedb.backends.cpu.runtime import isa
from sluicedb.core.arrays import Array
from sluicedb.core.memory import require
from sluicedb.core.sizes import cdiv
from sluicedb.host import codegen, threads
from sluicedb.host.buffers import as_contiguous, as_numba_dtype, empty_aligned
from sluicedb.host.codegen import LOOP_LANES, ArrayAccess, Builder, Int64, Value, Vector, emitter, f64
from sluicedb.host.intrinsics import claims
from sluicedb.host.parallel_kernel import parallel_kernel

STRIP = 2**14  # columns summed together: a long run of each row, whose sums stay in a core's own cache
MIN_WIDTH = 512  # columns; shorter rows are read several at a time, as one wider row
PIECES = 64  # about how many strips of parts there are for the threads to claim
DOUBLES = Vector(f64, LOOP_LANES)


def _load_doubles(builder: Builder, array: ArrayAccess, position: Int64, mask: Value | None) -> Value:
    raw = array.masked_load(mask, Vector(array.item, LOOP_LANES), position)
    return raw if array.dtype == types.float64 else builder.fpext(isa.to_float(builder, raw, array.dtype), DOUBLES)


@emitter
def _accumulate(
    builder: Builder, a: ArrayAccess, b: ArrayAccess, start: Int64, count: Int64, sums: ArrayAccess
) -> None:
    """Add the `count` products from `start` on to the front of `sums`, and zeros up to a multiple of LOOP_LANES."""

    def body(column: Int64, mask: Value | None) -> None:
        left, right = (_load_doubles(builder, array, builder.add(start, column), mask) for array in (a, b))
        sums.store(builder.fadd(sums.load(DOUBLES, column), builder.fmul(left, right)), column)

    codegen.for_each_vector(builder, codegen.i64(0), count, body)


@parallel_kernel
def _sum_parts(cursor: Array, a: Array, b: Array, part_rows: int, out: Array, sums: Array) -> None:
    """Sum each `part_rows` rows of a * b into one row of `out`, [parts, width]. `sums` is scratch for one strip.

    `a` and `b` are flat, and may end part of the way through a row.
    """
    parts, width = out.shape
    strips = (width + STRIP - 1) // STRIP
    for piece in claims(cursor, parts * strips, 1):
        part, first = piece // strips, piece % strips * STRIP
        count = min(STRIP, width - first)
        for column in range(len(sums)):
            sums[column] = 0
        for start in range(part * part_rows * width + first, min((part + 1) * part_rows * width, len(a)), width):
            _accumulate(a, b, start, min(count, len(a) - start), sums)
        strip = out[part, first:]
        for column in range(count):
            strip[column] = sums[column]


def column_dot(a: Array, b: Array, dtype: str) -> Array:
    """`(a * b).sum(0)` as `dtype`, for float arrays of one shape."""
    a, b = as_contiguous(a), as_contiguous(b)
    require(math.prod(a.shape[1:]) * np.dtype(dtype).itemsize, "the sums", "pass fewer columns at a time")
    if not a.size:
        return np.zeros(a.shape[1:], dtype)
    columns = a.size // len(a)
    fold = max(1, min(len(a) // 16, MIN_WIDTH // columns))  # rows that are read as one
    rows, width = cdiv(len(a), fold), fold * columns
    part_rows = max(64, cdiv(rows, cdiv(PIECES * STRIP, max(width, STRIP))))
    parts = cdiv(rows, part_rows)
    out = np.empty((parts, width), dtype if parts * fold == 1 else np.float64)
    left, right = (x.reshape(-1) if x.itemsize == 8 else as_numba_dtype(x.reshape(-1)) for x in (a, b))
    sums = threads.PerThread(empty_aligned, (min(STRIP, width + LOOP_LANES),), np.dtype(np.float64))
    threads.run_parallel(_sum_parts, (left, right, part_rows, out), (a.nbytes + b.nbytes) / 30, own=sums)
    with np.errstate(all="ignore"):
        totals = out if parts * fold == 1 else out.reshape(-1, columns).sum(0).astype(dtype)
    return totals.reshape(a.shape[1:])
