"""The one scoring routine of the contract: float64, 32 strided partial sums, then a halving tree."""

import math
from collections.abc import Callable

import numpy as np
from numba import types
from numba.core import cgutils

from sluicedb.backends.cpu.runtime import isa
from sluicedb.backends.cpu.selection.vector_loops import first_lanes
from sluicedb.core.arrays import Array
from sluicedb.host import threads
from sluicedb.host.buffers import as_stored
from sluicedb.host.intrinsics import fetch_add
from sluicedb.host.jit import DOT, L2, Addresses, Value, Vector, f32, f64, helper, i16, i32, i64, intrinsic, kernel
from sluicedb.reference import LANES

WIDE = Vector(f64, LANES)


def each_stride(
    builder: Value,
    vectors: Addresses,
    dtype: Value,
    rows: list[Value],
    lanes: int,
    body: Callable[[list[Value], Value], None],
) -> None:
    """Emit `body(values, column)` for each `lanes` components of some rows, as float32. Zeros pad the last."""
    item = f32 if dtype == types.float32 else i16
    stored, dim = Vector(item, lanes), vectors.shape[1]

    def as_float(raw: Value) -> Value:
        return isa.to_float(builder, raw, dtype)

    whole = builder.and_(dim, i64(-lanes))
    with cgutils.for_range_slice(builder, i64(0), whole, i64(lanes)) as (column, _):
        body([as_float(vectors.load(stored, row, column)) for row in rows], column)
    with builder.if_then(builder.icmp_signed("<", whole, dim)):
        body([as_float(tail) for tail in _tails(builder, vectors, stored, rows, whole)], whole)


def _tails(builder: Value, vectors: Addresses, stored: Value, rows: list[Value], start: Value) -> list[Value]:
    """The last components of some rows, padded with zeros. Nothing past them is read."""
    left = builder.sub(vectors.shape[1], start)
    if isa.MASKED_LOADS:
        live = first_lanes(builder, left, stored.count)
        return [vectors.load_where(live, stored, row, start) for row in rows]
    tails = [cgutils.alloca_once_value(builder, stored(None)) for _ in rows]
    with cgutils.for_range(builder, left) as loop:
        for row, tail in zip(rows, tails, strict=True):
            place = builder.gep(builder.bitcast(tail, stored.element.as_pointer()), [loop.index])
            builder.store(vectors.load(stored.element, row, builder.add(start, loop.index)), place)
    return [builder.load(tail) for tail in tails]


def _each_wide_stride(builder: Value, vectors: Addresses, dtype: Value, row: Value, body: Callable[..., None]) -> None:
    each_stride(
        builder, vectors, dtype, [row], LANES, lambda values, column: body(builder.fpext(values[0], WIDE), column)
    )


def _fold(builder: Value, partial: Value) -> Value:
    while (half := partial.type.count // 2) > 0:
        lower, upper = (Vector(i32, half)(list(range(start, start + half))) for start in (0, half))
        partial = builder.fadd(*(builder.shuffle_vector(partial, partial, lanes) for lanes in (lower, upper)))
    return builder.extract_element(partial, i32(0))


def _ordered_sums(terms: Callable[[Value, Value, Value], tuple[Value, ...]], count: int) -> Value:
    """An intrinsic that sums each of `terms(builder, row values, query values)` in the contract's order."""

    def sums(_: Value, vectors: Value, row: Value, queries: Value, query: Value) -> Value:
        result = types.UniTuple(types.float64, count)

        def generate(context: Value, builder: Value, signature: Value, arguments: Value) -> Value:
            stored, wide = (
                Addresses(context, builder, vectors, arguments[0]),
                Addresses(context, builder, queries, arguments[2]),
            )
            partials = [cgutils.alloca_once_value(builder, WIDE(None)) for _ in range(count)]

            def accumulate(values: Value, column: Value) -> None:
                other = wide.load(WIDE, arguments[3], column) if queries.dtype == types.float64 else None
                for partial, term in zip(partials, terms(builder, values, other), strict=True):
                    builder.store(builder.fadd(builder.load(partial), term), partial)

            _each_wide_stride(builder, stored, vectors.dtype, arguments[1], accumulate)
            return context.make_tuple(builder, result, [_fold(builder, builder.load(p)) for p in partials])

        return result(vectors, types.int64, queries, types.int64), generate

    return intrinsic(sums)


_squares = _ordered_sums(lambda b, x, _: (b.fmul(x, x),), 1)
_dot = _ordered_sums(lambda b, x, q: (b.fmul(x, q),), 1)
_dot_and_squares = _ordered_sums(lambda b, x, q: (b.fmul(x, q), b.fmul(x, x)), 2)
_distance = _ordered_sums(lambda b, x, q: (b.fmul(b.fsub(x, q), b.fsub(x, q)),), 1)


@intrinsic
def widen(_: Value, vectors: Value, row: Value, out: Value) -> Value:
    """Copy a stored row to a 1-D float64 array, with zeros up to a multiple of 32 components."""

    def generate(context: Value, builder: Value, signature: Value, arguments: Value) -> Value:
        stored, wide = (
            Addresses(context, builder, vectors, arguments[0]),
            Addresses(context, builder, out, arguments[2]),
        )
        _each_wide_stride(builder, stored, vectors.dtype, arguments[1], wide.store)

    return types.void(vectors, types.int64, out), generate


@helper
def squared_norm(vectors: Array, row: int) -> float:
    return _squares(vectors, row, vectors, row)[0]  # type: ignore[no-any-return]


@helper
def similarity(vectors: Array, row: int, wide: Array, query: int, query_squares: float, metric: int) -> float:
    """A stored row's score for a widened query, negated under l2."""
    if metric == L2:
        value: float = -_distance(vectors, row, wide, query)[0]
    elif metric == DOT:
        value = _dot(vectors, row, wide, query)[0]
    else:
        product, squares = _dot_and_squares(vectors, row, wide, query)
        value = product / math.sqrt(squares * query_squares)
    return value


@kernel
def _measure(cursor: Array, vectors: Array, out: Array) -> None:
    while True:
        start = fetch_add(cursor, 1024)
        if start >= len(vectors):
            break
        for row in range(start, min(start + 1024, len(vectors))):
            out[row] = squared_norm(vectors, row)


def squares(vectors: Array) -> Array:
    out, stored = np.empty(len(vectors)), as_stored(vectors)
    threads.share(lambda cursor: _measure(cursor, stored, out), vectors.size / 4)
    return out
