"""The sum over rows of a * b, in float64. The pieces depend on the shape alone, so threads cannot change the bits."""

import math

import numpy as np
from numba import types

from sluicedb.backends.cpu.runtime import isa
from sluicedb.core.arrays import Array
from sluicedb.core.memory import require
from sluicedb.host import buffers, threads
from sluicedb.host.buffers import as_contiguous
from sluicedb.host.codegen import LOOP_LANES, ArrayAccess, Value, Vector, f64, for_each_vector, i64, intrinsic
from sluicedb.host.intrinsics import fetch_add
from sluicedb.host.jit import kernel

STRIP = 2**14  # columns summed together: a long run of each row, whose sums stay in a core's own cache
NARROW = 512  # columns; shorter rows are read several at a time
PIECES = 64
WIDE = Vector(f64, LOOP_LANES)


def _widened(builder: Value, raw: Value, dtype: Value) -> Value:
    return raw if dtype == types.float64 else builder.fpext(isa.to_float(builder, raw, dtype), WIDE)


@intrinsic
def _accumulate(_: Value, a: Value, b: Value, start: Value, count: Value, sums: Value) -> Value:
    """Add `count` products to the front of `sums`, and zeros up to a multiple of LANES."""

    def generate(context: Value, builder: Value, signature: Value, arguments: Value) -> Value:
        totals = ArrayAccess(context, builder, sums, arguments[4])

        def body(column: Value, live: Value) -> None:
            at = builder.add(arguments[2], column)
            left, right = (
                _widened(
                    builder,
                    ArrayAccess(context, builder, kind, array).masked_load(
                        live, Vector(context.get_data_type(kind.dtype), LOOP_LANES), at
                    ),
                    kind.dtype,
                )
                for kind, array in zip((a, b), arguments, strict=False)
            )
            totals.store(builder.fadd(totals.load(WIDE, column), builder.fmul(left, right)), column)

        for_each_vector(builder, i64(0), arguments[3], body)

    return types.void(a, b, types.int64, types.int64, sums), generate


@kernel
def sum_parts(cursor: Array, a: Array, b: Array, share: int, sums: Array, out: Array) -> None:
    """Row p of `out` sums `share` rows as wide as its own. The flat arrays may end part of the way through a row."""
    parts, width = out.shape
    strips = -(-width // STRIP)
    while True:
        piece = fetch_add(cursor, 1)
        if piece >= parts * strips:
            break
        part, first = piece // strips, piece % strips * STRIP
        count = min(STRIP, width - first)
        for column in range(len(sums)):
            sums[column] = 0
        for start in range(part * share * width + first, min((part + 1) * share * width, len(a)), width):
            _accumulate(a, b, start, min(count, len(a) - start), sums)
        strip = out[part, first:]
        for column in range(count):
            strip[column] = sums[column]


def column_dot(a: Array, b: Array, dtype: str) -> Array:
    a, b = as_contiguous(a), as_contiguous(b)
    require(math.prod(a.shape[1:]) * np.dtype(dtype).itemsize, "the sums", "pass fewer columns at a time")
    if not a.size:
        return np.zeros(a.shape[1:], dtype)
    columns = a.size // len(a)
    fold = max(1, min(len(a) // 16, NARROW // columns))
    rows, width = -(-len(a) // fold), fold * columns
    share = max(64, -(-rows // -(-PIECES * STRIP // max(width, STRIP))))
    parts = -(-rows // share)
    out = np.empty((parts, width), dtype if parts * fold == 1 else np.float64)
    left, right = (x.reshape(-1) if x.itemsize == 8 else buffers.as_numba_dtype(x.reshape(-1)) for x in (a, b))

    def work(cursor: Array) -> None:
        sum_parts(
            cursor,
            left,
            right,
            share,
            buffers.empty_aligned((min(STRIP, width + LOOP_LANES),), np.dtype(np.float64)),
            out,
        )

    threads.run_parallel(work, (a.nbytes + b.nbytes) / 30)
    with np.errstate(all="ignore"):
        sums = out if parts * fold == 1 else out.reshape(-1, columns).sum(0).astype(dtype)
    return sums.reshape(a.shape[1:])
