"""The inner loop of the screen: the bounds of a tile of 64 rows for up to four queries, summed in registers.

A register holds one word of codes for each of LANES rows. It is multiplied by the same word of a query, broadcast to
every lane, so each lane sums one row's dot product and no horizontal addition is needed.
"""

import functools
from dataclasses import dataclass

from numba.core import cgutils

from sluicedb.backends.cpu.dense.views import PreparedQueries, SketchView
from sluicedb.backends.cpu.runtime.isa import FLOATS, INTS, LANES, REGISTERS, multiply_add
from sluicedb.core.arrays import Array
from sluicedb.host import codegen
from sluicedb.host.codegen import ArrayAccess, Builder, Int64, Value, emitter, f32, i8, i32, i64
from sluicedb.host.intrinsics import stack_allocator
from sluicedb.host.jit import inlined_helper

TILE_ROWS = 64
QUERY_GROUP = 4  # queries that are screened together, unless the batch has only one
PREFETCH_DISTANCE = 2048  # in bytes of codes, for a single query

new_bounds = stack_allocator("float32", QUERY_GROUP, TILE_ROWS)
new_masks = stack_allocator("int64", QUERY_GROUP)


@dataclass
class _TileEmitter:
    """Emits `bound_tile` for one number of bits and one size of query group. Each array is an `ArrayAccess`."""

    builder: Builder
    sketch: SketchView
    queries: PreparedQueries
    first_slot: Int64
    group: list[Int64]  # the queries' positions in the batch
    bits: int

    def emit(self, bounds: ArrayAccess, out_masks: ArrayAccess) -> Int64:
        builder, masks = self.builder, [i64(0)] * len(self.group)
        # One query waits for memory, so it reads block after block as one stream. A batch waits for arithmetic.
        step = 16 if len(self.group) == 1 else REGISTERS * LANES
        for start in range(0, TILE_ROWS, step):
            rows = range(start, start + step, LANES)
            for q, products in enumerate(self._dot_products(rows)):
                for row, product in zip(rows, products, strict=True):
                    bound = self._bound(self.group[q], row, product)
                    bounds.store(bound, q, row)
                    passed = builder.fcmp_ordered(">=", bound, self._term(f32, self.group[q], "threshold"))
                    masks[q] = builder.or_(masks[q], builder.shl(codegen.mask_bits(builder, passed), i64(row)))
        for q, mask in enumerate(masks):
            out_masks.store(mask, q)
        return functools.reduce(builder.or_, masks)

    def _dot_products(self, rows: range) -> list[list[Value]]:
        """For each query, a register of dot products for the LANES rows that start at each of `rows`."""
        builder, codes, kind = self.builder, self.sketch.codes, FLOATS if self.bits == 32 else INTS
        block, halves = builder.lshr(self.first_slot, i64(4)), 2 if self.bits == 4 else 1
        chains = halves if len(self.group) == 1 else 1  # separate sums hide the latency of an addition
        zero = functools.partial(cgutils.alloca_once_value, builder, kind(None))
        sums = [[[zero() for _ in range(chains)] for _ in rows] for _ in self.group]
        with cgutils.for_range(builder, codes.shape[1]) as loop:
            if self.bits != 32:
                self._prefetch(block, rows[0], loop.index)
            lines = [codes.load(kind, builder.add(block, i64(row // 16)), loop.index, 4 * (row % 16)) for row in rows]
            for half in range(halves):
                column = builder.add(builder.mul(loop.index, i64(halves)), i64(half))
                operands = [self._high_nibbles(line, half) if self.bits == 4 else line for line in lines]
                for query, totals in zip(self.group, sums, strict=True):
                    word = codegen.splat(builder, self.queries.codes.load(kind.element, query, column), LANES)
                    for operand, chain in zip(operands, totals, strict=True):
                        total = chain[half % chains]
                        builder.store(multiply_add(builder, builder.load(total), operand, word), total)
        return [[functools.reduce(builder.add, map(builder.load, chain)) for chain in totals] for totals in sums]

    def _prefetch(self, block: Int64, row: int, word: Int64) -> None:
        """Prefetch one line of the codes that will be read after those of this row and word."""
        builder, codes = self.builder, self.sketch.codes
        if len(self.group) == 1:
            address = codes.at(i8, builder.add(block, i64(row // 16)), word, skip=PREFETCH_DISTANCE)
        else:  # successive groups of queries each fetch one block of the next tile
            turn = builder.and_(builder.udiv(self.group[0], i64(QUERY_GROUP)), i64(3))
            address = codes.at(i8, builder.add(builder.add(block, i64(TILE_ROWS // 16)), turn), word)
        codegen.emit_prefetch(builder, address)

    def _high_nibbles(self, line: Value, half: int) -> Value:
        """The first or second four components of each word of 4-bit codes, in the high halves of its bytes."""
        shifted = self.builder.shl(line, codegen.constant_vector(INTS, 4 * half))
        return self.builder.and_(shifted, codegen.constant_vector(INTS, ~0x0F0F0F0F))

    def _term(self, kind: Value, query: Int64, name: str) -> Value:
        """One of a query's QUERY_TERMS, in every lane. The threshold is read atomically, as other threads raise it."""
        address = self.queries.terms.at(kind, query, skip=self.queries.terms.dtype.offset(name))
        value = self.builder.load_atomic(address, "monotonic", 4) if name == "threshold" else self.builder.load(address)
        return codegen.splat(self.builder, value, LANES)

    def _bound(self, query: Int64, row: int, product: Value) -> Value:
        """Turn a register of dot products into bounds, by the formula in `core.bounds`."""
        builder, sketch, slot = self.builder, self.sketch, self.builder.add(self.first_slot, i64(row))
        if self.bits != 32:
            product = builder.sitofp(builder.add(product, self._term(i32, query, "shift")), FLOATS)
        bound = builder.fmul(product, sketch.scales.load(FLOATS, slot))
        bound = multiply_add(builder, bound, sketch.biases.load(FLOATS, slot), self._term(f32, query, "bias"))
        return multiply_add(builder, bound, sketch.errors.load(FLOATS, slot), self._term(f32, query, "weight"))


@emitter
def _bound_tile(
    builder: Builder, sketch: SketchView, first_slot: Int64, queries: PreparedQueries, first_query: Int64,
    bounds: ArrayAccess, masks: ArrayAccess, bits: int, group_size: int,
) -> Int64:  # fmt: skip
    group = [builder.add(first_query, i64(q)) for q in range(group_size)]
    return _TileEmitter(builder, sketch, queries, first_slot, group, bits).emit(bounds, masks)


@inlined_helper
def bound_tile(
    sketch: SketchView, slot: int, queries: PreparedQueries, query: int, bounds: Array, masks: Array, bits: int
) -> int:
    """Bound the tile of `sketch` that starts at `slot`, for the group of queries that starts at `query`.

    Fills in `bounds`, from `new_bounds`, and `masks`, from `new_masks`, which has a bit for each row that reaches a
    query's threshold. Returns the union of the masks. Each branch below is a loop of its own, made for its literals.
    """
    single = len(queries.values) == 2  # the query and a row of scratch
    if bits == 32:
        passed: int = _bound_tile(sketch, slot, queries, query, bounds, masks, 32, QUERY_GROUP)
    elif bits == 8 and single:
        passed = _bound_tile(sketch, slot, queries, query, bounds, masks, 8, 1)
    elif bits == 8:
        passed = _bound_tile(sketch, slot, queries, query, bounds, masks, 8, QUERY_GROUP)
    elif single:
        passed = _bound_tile(sketch, slot, queries, query, bounds, masks, 4, 1)
    else:
        passed = _bound_tile(sketch, slot, queries, query, bounds, masks, 4, QUERY_GROUP)
    return passed
