"""The exact score of one row for one query, which every result on the CPU comes from, and the norms of rows.

Sums are made in float64 in one fixed order: component j goes to partial sum j % 32, and the 32 partial sums are then
added by halves. The GPU kernels and `sluicedb.reference` use the same order, so all three give the same bits.
"""

import math
from collections.abc import Callable

import numpy as np
from numba import types
from numba.core import cgutils

from sluicedb.backends.cpu.runtime import isa
from sluicedb.core.arrays import Array
from sluicedb.host import codegen, threads
from sluicedb.host.buffers import as_numba_dtype
from sluicedb.host.codegen import (
    ArrayAccess,
    Builder,
    Float64,
    Float64Pair,
    Int64,
    Value,
    Vector,
    emitter,
    f64,
    i8,
    i32,
    i64,
)
from sluicedb.host.intrinsics import claims
from sluicedb.host.jit import DOT, HAMMING, L2, helper
from sluicedb.host.parallel_kernel import parallel_kernel
from sluicedb.reference import LANES

PARTIAL_SUMS = Vector(f64, LANES)
MEASURED_SPAN, SCALED_SPAN = 1024, 256  # rows that a thread claims at a time


def for_each_stride(
    builder: Builder, vectors: ArrayAccess, rows: list[Value], lanes: int, body: Callable[[list[Value], Value], None]
) -> None:
    """Emit `body(values, column)` for each `lanes` components of some stored rows.

    `values` has a float32 vector for each row. The last stride is padded with zeros, and nothing past a row is read.
    """
    kind, dim = Vector(vectors.item, lanes), vectors.shape[1]
    whole = builder.and_(dim, i64(-lanes))
    with cgutils.for_range_slice(builder, i64(0), whole, i64(lanes)) as (column, _):
        body([isa.to_float(builder, vectors.load(kind, row, column), vectors.dtype) for row in rows], column)
    with builder.if_then(builder.icmp_signed("<", whole, dim)):
        tails = _load_tails(builder, vectors, kind, rows, whole)
        body([isa.to_float(builder, tail, vectors.dtype) for tail in tails], whole)


def _load_tails(builder: Builder, vectors: ArrayAccess, kind: Value, rows: list[Value], start: Value) -> list[Value]:
    """Load the components of some rows from `start` on, as vectors of type `kind` that are padded with zeros."""
    left = builder.sub(vectors.shape[1], start)
    if isa.MASKED_LOADS:
        mask = codegen.first_lanes(builder, left, kind.count)
        return [vectors.masked_load(mask, kind, row, start) for row in rows]
    tails = [cgutils.alloca_once_value(builder, kind(None)) for _ in rows]
    with cgutils.for_range(builder, left) as loop:
        for row, tail in zip(rows, tails, strict=True):
            lane = builder.gep(builder.bitcast(tail, kind.element.as_pointer()), [loop.index])
            builder.store(vectors.load(kind.element, row, builder.add(start, loop.index)), lane)
    return [builder.load(tail) for tail in tails]


def _ordered_sums(
    builder: Builder, vectors: ArrayAccess, row: Value, *terms: Callable[[Value, Value], Value]
) -> list[Value]:
    """For each of `terms`, sum `term(values, column)` over the strides of a row, in the fixed order."""
    partials = [cgutils.alloca_once_value(builder, PARTIAL_SUMS(None)) for _ in terms]

    def accumulate(narrow: list[Value], column: Value) -> None:
        values = builder.fpext(narrow[0], PARTIAL_SUMS)
        for partial, term in zip(partials, terms, strict=True):
            builder.store(builder.fadd(builder.load(partial), term(values, column)), partial)

    for_each_stride(builder, vectors, [row], LANES, accumulate)
    return [_add_by_halves(builder, builder.load(partial)) for partial in partials]


def _add_by_halves(builder: Builder, sums: Value) -> Value:
    """Add the upper half of a vector to its lower half until one lane is left."""
    while (half := sums.type.count // 2) > 0:
        halves = codegen.lane_numbers(range(half)), codegen.lane_numbers(range(half, 2 * half))
        sums = builder.fadd(*(builder.shuffle_vector(sums, sums, lanes) for lanes in halves))
    return builder.extract_element(sums, codegen.i32(0))


@emitter
def squared_norm(builder: Builder, vectors: ArrayAccess, row: Int64) -> Float64:
    """The squared norm of a stored row."""
    return _ordered_sums(builder, vectors, row, lambda x, _: builder.fmul(x, x))[0]


@emitter
def _dot(builder: Builder, vectors: ArrayAccess, row: Int64, queries: ArrayAccess, q: Int64) -> Float64:
    return _ordered_sums(builder, vectors, row, lambda x, j: builder.fmul(x, queries.load(PARTIAL_SUMS, q, j)))[0]


@emitter
def _dot_and_squares(builder: Builder, vectors: ArrayAccess, row: Int64, queries: ArrayAccess, q: Int64) -> Float64Pair:
    terms = lambda x, j: builder.fmul(x, queries.load(PARTIAL_SUMS, q, j)), lambda x, _: builder.fmul(x, x)
    return cgutils.pack_array(builder, _ordered_sums(builder, vectors, row, *terms))


@emitter
def _squared_distance(builder: Builder, vectors: ArrayAccess, row: Int64, queries: ArrayAccess, q: Int64) -> Float64:
    def term(values: Value, column: Value) -> Value:
        difference = builder.fsub(values, queries.load(PARTIAL_SUMS, q, column))
        return builder.fmul(difference, difference)

    return _ordered_sums(builder, vectors, row, term)[0]


@emitter
def _differing_bits(builder: Builder, vectors: ArrayAccess, row: Int64, queries: ArrayAccess, q: Int64) -> Float64:
    """The Hamming distance. The loop is left out of the kernels for other types than uint8."""
    if vectors.dtype != types.uint8:
        return f64(0)
    ints, octets, words = Vector(i32, LANES), Vector(i8, LANES), Vector(i64, LANES // 8)
    total = cgutils.alloca_once_value(builder, words(None))

    def count(values: list[Value], column: Value) -> None:
        own, asked = (builder.fptosi(part, ints) for part in (values[0], queries.load(PARTIAL_SUMS, q, column)))
        differing = builder.bitcast(builder.trunc(builder.xor(own, asked), octets), words)
        counts = codegen.call(builder, f"llvm.ctpop.v{words.count}i64", words, differing)
        builder.store(builder.add(builder.load(total), counts), total)

    for_each_stride(builder, vectors, [row], LANES, count)
    return builder.sitofp(
        codegen.call(builder, f"llvm.vector.reduce.add.v{words.count}i64", i64, builder.load(total)), f64
    )


@emitter
def widen(builder: Builder, vectors: ArrayAccess, row: Int64, out: ArrayAccess) -> None:
    """Copy a stored row to `out`, float64 [padded_dim], with zeros as padding."""
    for_each_stride(builder, vectors, [row], LANES, lambda x, j: out.store(builder.fpext(x[0], PARTIAL_SUMS), j))


@helper
def similarity(vectors: Array, row: int, queries: Array, q: int, query_squares: float, metric: int) -> float:
    """The exact score of a stored row for query q, negated if it is a distance. `widen` has written the `queries`."""
    if metric == L2:
        value: float = -_squared_distance(vectors, row, queries, q)
    elif metric == HAMMING:
        value = -_differing_bits(vectors, row, queries, q)
    elif metric == DOT:
        value = _dot(vectors, row, queries, q)
    else:
        product, squares = _dot_and_squares(vectors, row, queries, q)
        value = product / math.sqrt(squares * query_squares)
    return value


@parallel_kernel
def _squared_norms(cursor: Array, vectors: Array, out: Array) -> None:
    for start in claims(cursor, len(vectors), MEASURED_SPAN):
        for row in range(start, min(start + MEASURED_SPAN, len(vectors))):
            out[row] = squared_norm(vectors, row)


def squared_norms(vectors: Array) -> Array:
    """Each row's squared norm in float64, summed in the fixed order."""
    out, stored = np.empty(len(vectors)), as_numba_dtype(vectors)
    threads.run_parallel(_squared_norms, (stored, out), vectors.size / 4)
    return out


@parallel_kernel
def _normalise(cursor: Array, vectors: Array) -> None:
    for start in claims(cursor, len(vectors), SCALED_SPAN):
        for row in range(start, min(start + SCALED_SPAN, len(vectors))):
            squares, values = squared_norm(vectors, row), vectors[row]
            if squares > 0:
                scale = 1 / math.sqrt(squares)
                for column in range(len(values)):
                    values[column] = np.float64(values[column]) * scale


def normalise(vectors: Array) -> None:
    """Scale float32, contiguous, writeable rows to unit length in place. A row that is zero or holds NaN is skipped."""
    threads.run_parallel(_normalise, (vectors,), vectors.size / 4)
