"""Turn the products of a tile of 64 rows with a block of queries into bounds, and see which reach the thresholds."""

import functools

import numpy as np

from sluicedb.backends.cpu.dense.products import TILE_ROWS
from sluicedb.backends.cpu.dense.views import PreparedQueries, SketchView, products_are_bounds
from sluicedb.backends.cpu.runtime.isa import FLOATS, INTS, LANES, multiply_add
from sluicedb.core.arrays import Array
from sluicedb.host import codegen
from sluicedb.host.codegen import ArrayAccess, Boolean, Builder, Float32, Int64, Value, emitter, f32, i32, i64
from sluicedb.host.jit import inlined_helper

ROWS = range(0, TILE_ROWS, LANES)  # the first of each register


def _term(builder: Builder, terms: ArrayAccess, kind: Value, query: Int64, name: str) -> Value:
    """One of a query's QUERY_TERMS, in every lane."""
    return codegen.splat(builder, terms.load(kind, query, skip=terms.dtype.offset(name)), LANES)


def _any_reaches(builder: Builder, bounds: list[Value], threshold: Float32) -> Int64:
    """1 if any lane of these registers reaches a threshold, and otherwise 0."""
    lowest = codegen.splat(builder, threshold, LANES)
    passed = functools.reduce(builder.or_, [builder.fcmp_ordered(">=", bound, lowest) for bound in bounds])
    return builder.zext(builder.icmp_unsigned("!=", codegen.mask_bits(builder, passed), i64(0)), i64)


@emitter
def _to_bounds(
    builder: Builder, products: ArrayAccess, i: Int64, sketch: SketchView, slot: Int64, terms: ArrayAccess,
    query: Int64, threshold: Float32, bits: int,
) -> Int64:  # fmt: skip
    """Replace `products[i]` with bounds, by the formula in `core.bounds`, and say whether any passes."""
    bias, weight, bounds = *(_term(builder, terms, f32, query, name) for name in ("bias", "weight")), []
    shift = _term(builder, terms, i32, query, "shift")
    for row in ROWS:
        at, product = builder.add(slot, i64(row)), products.load(FLOATS if bits == 32 else INTS, i, row)
        if bits != 32:
            product = builder.sitofp(builder.add(product, shift), FLOATS)
        bound = builder.fmul(product, sketch.scales.load(FLOATS, at))
        bound = multiply_add(builder, bound, sketch.biases.load(FLOATS, at), bias)
        bounds.append(multiply_add(builder, bound, sketch.errors.load(FLOATS, at), weight))
        products.store(bounds[-1], i, row)
    return _any_reaches(builder, bounds, threshold)


@emitter
def _highest_passes(builder: Builder, products: ArrayAccess, i: Int64, threshold: Float32) -> Int64:
    """Whether any of the integers in `products[i]` passes. In a PCA tier, and under hamming, they are the bounds."""
    larger = functools.partial(codegen.call, builder, f"llvm.smax.v{LANES}i32", INTS)
    highest = functools.reduce(larger, [products.load(INTS, i, row) for row in ROWS])
    return _any_reaches(builder, [builder.sitofp(highest, FLOATS)], threshold)


@emitter
def passing_rows(builder: Builder, bounds: ArrayAccess, i: Int64, threshold: Float32, integers: Boolean) -> Int64:
    """A bit for each of `bounds[i]` that reaches a threshold. If they are `integers`, they become floats."""
    lowest, mask = codegen.splat(builder, threshold, LANES), i64(0)
    for row in ROWS:
        stored = bounds.load(INTS, i, row)
        bound = builder.select(integers, builder.sitofp(stored, FLOATS), builder.bitcast(stored, FLOATS))
        bounds.store(bound, i, row)
        passed = codegen.mask_bits(builder, builder.fcmp_ordered(">=", bound, lowest))
        mask = builder.or_(mask, builder.shl(passed, i64(row)))
    return mask


@inlined_helper
def bound_tile(
    products: Array, sketch: SketchView, slot: int, queries: PreparedQueries, which: Array, count: int, bits: int
) -> int:
    """Turn the `products` of the tile at `slot`, with the first `count` of the queries numbered `which`, into bounds.

    Returns a bit for each of those queries whose threshold some row reaches. No branch depends on the products.
    """
    passed = 0
    if bits == 32:
        for i in range(count):
            q = np.uint64(which[i])
            passed |= _to_bounds(products, i, sketch, slot, queries.terms, q, queries.thresholds[q], 32) << i
    elif not products_are_bounds(bits):
        for i in range(count):
            q = np.uint64(which[i])
            passed |= _to_bounds(products, i, sketch, slot, queries.terms, q, queries.thresholds[q], 8) << i
    else:
        for i in range(count):
            passed |= _highest_passes(products, i, queries.thresholds[np.uint64(which[i])]) << i
    return passed
