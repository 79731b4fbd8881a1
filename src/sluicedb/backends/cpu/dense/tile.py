"""The inner loop of the screen: the bounds of 64 rows for a few queries, summed in registers."""

from llvmlite import ir
from numba import types
from numba.core import cgutils

from sluicedb.backends.cpu.dense.quantise import BIAS, LIMIT, SHIFT, WEIGHT
from sluicedb.backends.cpu.runtime.isa import FLOATS, INTS, LANES, REGISTERS, dot4
from sluicedb.core.arrays import Array
from sluicedb.host.codegen import (
    ArrayAccess,
    Value,
    call,
    constant_vector,
    emit_prefetch,
    f32,
    i8,
    i32,
    i64,
    intrinsic,
    splat,
)
from sluicedb.host.intrinsics import stack_allocator
from sluicedb.host.jit import inlined_helper

ROWS = 64
GROUP = 4  # queries at a time, unless there is only one
AHEAD = 2048  # bytes that a single query's scan prefetches ahead

new_bounds, new_masks = stack_allocator(types.float32, GROUP, ROWS), stack_allocator(types.int64, GROUP)


class _Tile:
    """Emits `bound_tile` for one number of bits and of queries."""

    def __init__(self, builder: Value, arrays: list[ArrayAccess], places: list[Value], bits: int, queries: int) -> None:
        self.builder, self.bits = builder, bits
        self.codes, self.scales, self.biases, self.errors, self.coded, self.factors, self.bounds, self.masks = arrays
        self.first_row, self.first_query = places
        self.queries = [builder.add(self.first_query, i64(q)) for q in range(queries)]

    def emit(self) -> Value:
        builder, masks = self.builder, [i64(0)] * len(self.queries)
        # One query waits for memory, so it reads block after block as one stream. A batch waits for arithmetic.
        step = 16 if len(self.queries) == 1 else REGISTERS * LANES
        for start in range(0, ROWS, step):
            rows = list(range(start, start + step, LANES))
            for q, sums in enumerate(self._products(rows)):
                for row, total in zip(rows, sums, strict=True):
                    masks[q] = builder.or_(masks[q], self._screen(q, row, total))
        passed = i64(0)
        for q, mask in enumerate(masks):
            self.masks.store(mask, q)
            passed = builder.or_(passed, mask)
        return passed

    def _products(self, rows: list[int]) -> list[list[Value]]:
        """For each query, a register of dot products for each of `rows`."""
        builder, kind = self.builder, FLOATS if self.bits == 32 else INTS
        block, halves = builder.lshr(self.first_row, i64(4)), 2 if self.bits == 4 else 1
        chains = halves if len(self.queries) == 1 else 1  # separate sums hide the latency of an addition
        sums = [
            [[cgutils.alloca_once_value(builder, kind(None)) for _ in range(chains)] for _ in rows]
            for _ in self.queries
        ]
        with cgutils.for_range(builder, self.codes.shape[1]) as loop:
            places = [(builder.add(block, i64(row // 16)), loop.index, 4 * (row % 16)) for row in rows]
            self._prefetch(block, places[0])
            lines = [self.codes.load(kind, *place) for place in places]
            for half in range(halves):
                column = builder.add(builder.mul(loop.index, i64(halves)), i64(half))
                operands = [self._unpacked(line, half) for line in lines]
                for query, totals in zip(self.queries, sums, strict=True):
                    word = splat(builder, self.coded.load(kind.element, query, column), LANES)
                    for operand, chain in zip(operands, totals, strict=True):
                        total = chain[half % chains]
                        builder.store(self._multiply_add(operand, word, builder.load(total)), total)
        return [[self._joined(chain) for chain in totals] for totals in sums]

    def _prefetch(self, block: Value, place: tuple[Value, Value, int]) -> None:
        builder = self.builder
        if len(self.queries) == 1:
            address = self.codes.at(i8, *place, skip=AHEAD)
        else:  # successive groups of queries each fetch one block of the next tile
            turn = builder.and_(builder.udiv(self.first_query, i64(GROUP)), i64(3))
            address = self.codes.at(i8, builder.add(builder.add(block, i64(ROWS // 16)), turn), place[1])
        if self.bits != 32:
            emit_prefetch(builder, address)

    def _unpacked(self, line: Value, half: int) -> Value:
        if self.bits != 4:
            return line
        return self.builder.and_(
            self.builder.shl(line, constant_vector(INTS, 4 * half)), constant_vector(INTS, ~0x0F0F0F0F)
        )

    def _multiply_add(self, left: Value, right: Value, total: Value) -> Value:
        if left.type == FLOATS:
            return call(self.builder, f"llvm.fmuladd.v{LANES}f32", FLOATS, left, right, total)
        return dot4(self.builder, total, left, right)

    def _joined(self, chain: list[Value]) -> Value:
        parts = [self.builder.load(part) for part in chain]
        return parts[0] if len(parts) == 1 else self.builder.add(*parts)

    def _screen(self, q: int, row: int, total: Value) -> Value:
        """Store a register of bounds, and return which reach the query's limit, as bits of the tile's mask."""
        builder, query = self.builder, self.queries[q]
        if self.bits != 32:
            total = builder.sitofp(
                builder.add(total, splat(builder, self.factors.load(i32, query, SHIFT), LANES)), FLOATS
            )
        slot = builder.add(self.first_row, i64(row))
        bound = builder.fmul(total, self.scales.load(FLOATS, slot))
        for column, term in ((self.biases, BIAS), (self.errors, WEIGHT)):
            factor = splat(builder, self.factors.load(f32, query, term), LANES)
            bound = self._multiply_add(column.load(FLOATS, slot), factor, bound)
        self.bounds.store(bound, q, row)
        limit = builder.load_atomic(self.factors.at(f32, query, LIMIT), "monotonic", 4)  # other threads raise it
        passed = builder.bitcast(builder.fcmp_ordered(">=", bound, splat(builder, limit, LANES)), ir.IntType(LANES))
        return builder.shl(builder.zext(passed, i64), i64(row))


@intrinsic
def _bound_tile(
    _: Value, codes: Value, scales: Value, biases: Value, errors: Value, coded: Value, factors: Value,
    bounds: Value, masks: Value, first_row: Value, first_query: Value, bits: Value, queries: Value,
) -> Value:  # fmt: skip
    if not isinstance(bits, types.IntegerLiteral) or not isinstance(queries, types.IntegerLiteral):
        return None
    kinds = codes, scales, biases, errors, coded, factors, bounds, masks

    def generate(context: Value, builder: Value, signature: Value, arguments: Value) -> Value:
        arrays = [ArrayAccess(context, builder, kind, array) for kind, array in zip(kinds, arguments, strict=False)]
        return _Tile(builder, arrays, arguments[8:10], bits.literal_value, queries.literal_value).emit()

    return types.int64(*kinds, types.int64, types.int64, bits, queries), generate


@inlined_helper
def bound_tile(
    sketch: Array, coded: Array, factors: Array, bounds: Array, masks: Array, row: int, query: int, bits: int,
    single: bool,
) -> int:  # fmt: skip
    """Fill `bounds` [GROUP, ROWS] and a mask of passing rows for each query; return the union of the masks."""
    codes, scales, biases, errors = sketch
    if bits == 32:
        passed: int = _bound_tile(codes, scales, biases, errors, coded, factors, bounds, masks, row, query, 32, GROUP)
    elif bits == 8 and single:
        passed = _bound_tile(codes, scales, biases, errors, coded, factors, bounds, masks, row, query, 8, 1)
    elif bits == 8:
        passed = _bound_tile(codes, scales, biases, errors, coded, factors, bounds, masks, row, query, 8, GROUP)
    elif single:
        passed = _bound_tile(codes, scales, biases, errors, coded, factors, bounds, masks, row, query, 4, 1)
    else:
        passed = _bound_tile(codes, scales, biases, errors, coded, factors, bounds, masks, row, query, 4, GROUP)
    return passed
