"""The inner loop of the screen: the dot products of a tile of 64 rows with a block of queries, on the vector units.

A register holds one word of codes for each of LANES rows. It is multiplied by the same word of a query, broadcast to
every lane, so each lane sums one row's dot product and no horizontal addition is needed.
"""

import functools
from dataclasses import dataclass

from numba.core import cgutils

from sluicedb.backends.cpu.dense.bit_counts import minus_distances
from sluicedb.backends.cpu.dense.views import PACKED_BITS
from sluicedb.backends.cpu.runtime.isa import FLOATS, INTS, LANES, REGISTERS, code_operand, multiply_add
from sluicedb.core.arrays import Array
from sluicedb.host import codegen
from sluicedb.host.codegen import ArrayAccess, Builder, Int64, Value, emitter, i8, i64
from sluicedb.host.intrinsics import stack_allocator
from sluicedb.host.jit import inlined_helper

TILE_ROWS = 64
QUERY_GROUP = 4  # queries whose sums are in registers together, unless the batch has only one
QUERY_BLOCK = 32  # queries whose products with a tile are stored together
PREFETCH_DISTANCE = 2048  # in bytes of codes, for a single query

new_products = stack_allocator("float32", QUERY_BLOCK, TILE_ROWS)  # the products of integers are stored as int32


@dataclass
class _ProductEmitter:
    """Emits the products of a tile with one group of queries, for one number of bits."""

    builder: Builder
    codes: ArrayAccess  # laid out as `SketchView.codes`
    block: Int64  # the first of the tile's four blocks of 16 rows
    queries: ArrayAccess
    group: list[Int64]  # the queries' positions in the batch
    bits: int

    def emit(self, out: ArrayAccess, first: Int64) -> None:
        # One query waits for memory, so it reads block after block as one stream. A batch waits for arithmetic.
        step = 16 if len(self.group) == 1 else REGISTERS * LANES
        for start in range(0, TILE_ROWS, step):
            rows = range(start, start + step, LANES)
            if self.bits == PACKED_BITS:
                found = minus_distances(self.builder, self.codes, self.block, rows, self.queries, self.group)
            else:
                found = self._dot_products(rows)
            for q, products in enumerate(found):
                for row, product in zip(rows, products, strict=True):
                    out.store(product, self.builder.add(first, i64(q)), row)

    def _dot_products(self, rows: range) -> list[list[Value]]:
        """For each query, a register of dot products for the LANES rows that start at each of `rows`."""
        builder, codes, kind = self.builder, self.codes, FLOATS if self.bits == 32 else INTS
        (planes, _, words, _), halves = codes.shape, 2 if self.bits == 4 else 1
        chains = halves if len(self.group) == 1 else 1  # separate sums hide the latency of an addition
        zero = functools.partial(cgutils.alloca_once_value, builder, kind(None))
        sums = [[[zero() for _ in range(chains)] for _ in rows] for _ in self.group]
        blocks = [(builder.add(self.block, i64(row // 16)), 4 * (row % 16)) for row in rows]
        with cgutils.for_range(builder, planes) as outer, cgutils.for_range(builder, words) as inner:
            plane, word = outer.index, inner.index
            if self.bits != 32 and (len(self.group) == 1 or not rows[0]):
                self._prefetch(plane, blocks[0][0], word)
            lines = [codes.load(kind, plane, block, word, byte) for block, byte in blocks]
            first_column = builder.mul(builder.add(builder.mul(plane, words), word), i64(halves))
            for half in range(halves):
                operands, column = [self._operand(line, half) for line in lines], builder.add(first_column, i64(half))
                for query, totals in zip(self.group, sums, strict=True):
                    factor = codegen.splat(builder, self.queries.load(kind.element, query, column), LANES)
                    for operand, chain in zip(operands, totals, strict=True):
                        total = chain[half % chains]
                        builder.store(multiply_add(builder, builder.load(total), operand, factor), total)
        return [[functools.reduce(builder.add, map(builder.load, chain)) for chain in totals] for totals in sums]

    def _prefetch(self, plane: Int64, block: Int64, word: Int64) -> None:
        """Prefetch one line of the codes that will be read after this one."""
        builder, codes = self.builder, self.codes
        if len(self.group) == 1:
            address = codes.at(i8, plane, block, word, skip=PREFETCH_DISTANCE)
        else:  # successive groups of queries each fetch one block of the next tile
            turn = builder.and_(builder.udiv(self.group[0], i64(QUERY_GROUP)), i64(3))
            address = codes.at(i8, plane, builder.add(builder.add(block, i64(TILE_ROWS // 16)), turn), word)
        codegen.emit_prefetch(builder, address)

    def _operand(self, line: Value, half: int) -> Value:
        """A line as `multiply_add` takes it. With 4 bits, that is one half of its components, in the high nibbles."""
        if self.bits == 4:
            shifted = self.builder.shl(line, codegen.constant_vector(INTS, 4 * half))
            line = self.builder.and_(shifted, codegen.constant_vector(INTS, ~0x0F0F0F0F))
        return line if self.bits == 32 else code_operand(self.builder, line)


@emitter
def multiply_group(
    builder: Builder, codes: ArrayAccess, slot: Int64, queries: ArrayAccess, query: Int64, out: ArrayAccess,
    out_row: Int64, bits: int, size: int,
) -> None:  # fmt: skip
    """Multiply the tile that starts at `slot` by `size` queries from `query` on, into `out` from `out_row` on."""
    group = [builder.add(query, i64(q)) for q in range(size)]
    _ProductEmitter(builder, codes, builder.lshr(slot, i64(4)), queries, group, bits).emit(out, out_row)


@inlined_helper
def multiply_tile(codes: Array, slot: int, queries: Array, first: int, count: int, out: Array, bits: int) -> None:
    """Fill `out`, from `new_products`, for the tile that starts at `slot` and `count` queries from `first` on.

    Whole groups of queries are multiplied. Each branch below is a loop of its own, made for its literals.
    """
    for row in range(0, count, QUERY_GROUP):
        if bits == 32:
            multiply_group(codes, slot, queries, first + row, out, row, 32, QUERY_GROUP)
        elif bits == PACKED_BITS and count == 1:
            multiply_group(codes, slot, queries, first, out, 0, PACKED_BITS, 1)
        elif bits == PACKED_BITS:
            multiply_group(codes, slot, queries, first + row, out, row, PACKED_BITS, QUERY_GROUP)
        elif bits == 4 and count == 1:
            multiply_group(codes, slot, queries, first, out, 0, 4, 1)
        elif bits == 4:
            multiply_group(codes, slot, queries, first + row, out, row, 4, QUERY_GROUP)
        elif count == 1:
            multiply_group(codes, slot, queries, first, out, 0, 8, 1)
        else:
            multiply_group(codes, slot, queries, first + row, out, row, 8, QUERY_GROUP)
