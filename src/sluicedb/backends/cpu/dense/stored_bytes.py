"""Read stored bytes and bits as the screen's codes, which spares them a second copy.

They are kept row by row. For a batch, each tile of them is copied into the layout of a sketch, at a cost that all the
queries share. A few queries are multiplied by the rows where they are. Either way a row is read in *pieces* of a power
of two of words, so nothing past its end is touched. A piece of w words of LANES rows fills w registers, of which
register i has rows i, i + w, i + 2w and so on. The emitters add nothing to the kernels for floats.
"""

import functools
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext

from numba.core import cgutils

from sluicedb.backends.cpu.dense.bit_counts import subtract_distances
from sluicedb.backends.cpu.dense.products import TILE_ROWS
from sluicedb.backends.cpu.dense.transposing import transpose, transposed_sum, word_index
from sluicedb.backends.cpu.dense.views import BYTES, PACKED_BITS, Positions, SketchView, TableView
from sluicedb.backends.cpu.runtime.isa import INTS, LANES, code_operand, dot4
from sluicedb.core.arrays import Array
from sluicedb.host import codegen
from sluicedb.host.buffers import CACHE_LINE
from sluicedb.host.codegen import ArrayAccess, Builder, Int64, Value, Vector, emitter, i8, i32, i64, lane_numbers
from sluicedb.host.jit import Integer, inlined_helper

FEW_QUERIES = 3  # for more, it pays to copy a tile
COPIED_WORDS = 4  # in a piece that is copied. Transposing more would cross the 128-bit parts of a register
PREFETCH_BYTES = 2048  # how far beyond the next LANES rows consecutive rows are prefetched

Starts = Callable[[], AbstractContextManager[Int64]]  # emits its body for the first byte of each piece of one size


def _piece_sizes(builder: Builder, dim: Int64, widest: int) -> Iterator[tuple[int, Starts]]:
    """Emit the caller's loop body, for each size of piece, under the condition that rows of `dim` bytes have one.

    They have many of the `widest`, and then at most one of each smaller size, down to one of no whole words.
    """

    @contextmanager
    def of_widest() -> Iterator[Int64]:
        with cgutils.for_range_slice(builder, i64(0), builder.and_(dim, i64(-4 * widest)), i64(4 * widest)) as (at, _):
            yield at

    def of_one(words: int) -> Starts:
        return lambda: nullcontext(builder.and_(dim, i64(-8 * words or -4)))

    for words in (widest >> halvings for halvings in range(widest.bit_length() + 1)):
        present = builder.and_(dim, i64(-4 * words if words == widest else 4 * words or 3))
        with builder.if_then(builder.icmp_signed("!=", present, i64(0))):
            yield words, of_widest if words == widest else of_one(words)


def _load_piece(builder: Builder, vectors: ArrayAccess, slots: list[Int64], byte: Int64, words: int) -> list[Value]:
    """Load a piece, as unsigned bytes. One of no `words` is the rest of the rows, padded to a word."""
    registers = [] if words else [_last_word(builder, vectors, slots, byte)]
    for first in range(words):
        registers.append(_join(builder, [vectors.load(Vector(i32, words), slot, byte) for slot in slots[first::words]]))
    flip = codegen.constant_vector(INTS, ~0x7F7F7F7F)
    return [builder.xor(register, flip) if vectors.dtype.signed else register for register in registers]


def _join(builder: Builder, parts: list[Value]) -> Value:
    """Put vectors end to end. Their number is a power of two."""
    while len(parts) > 1:
        both = lane_numbers(range(2 * parts[0].type.count))
        parts = [builder.shuffle_vector(*pair, both) for pair in zip(parts[::2], parts[1::2], strict=True)]
    return parts[0]


def _last_word(builder: Builder, vectors: ArrayAccess, slots: list[Int64], byte: Int64) -> Value:
    word = cgutils.alloca_once_value(builder, INTS(None))
    with cgutils.for_range(builder, builder.sub(vectors.shape[1], byte)) as loop:
        lanes = _join(builder, [vectors.load(Vector(i8, 1), slot, builder.add(byte, loop.index)) for slot in slots])
        shift = codegen.splat(builder, builder.trunc(builder.shl(loop.index, i64(3)), i32), LANES)
        builder.store(builder.or_(builder.load(word), builder.shl(builder.zext(lanes, INTS), shift)), word)
    return builder.load(word)


def _consecutive(builder: Builder, first: Int64) -> list[Int64]:
    return [builder.add(first, i64(i)) for i in range(LANES)]


def _prefetch_in_order(builder: Builder, vectors: ArrayAccess, first: Int64, byte: Int64, words: int) -> None:
    """Prefetch as much of what follows the LANES rows from `first` on as one of their pieces holds."""
    later, reached = builder.add(first, i64(LANES)), builder.mul(byte, i64(LANES))
    for line in range(0, 4 * max(1, words) * LANES, CACHE_LINE):
        codegen.emit_prefetch(builder, vectors.at(i8, later, reached, skip=PREFETCH_BYTES + line))


def _copy(
    builder: Builder, vectors: ArrayAccess, slots: list[Int64], row: Int64, tile: ArrayAccess,
    prefetch: Callable[[Int64, int], None],
) -> None:  # fmt: skip
    """Fill LANES of a tile's rows, from `row` on, with those in `slots`."""
    for words, starts in _piece_sizes(builder, vectors.shape[1], COPIED_WORDS) if vectors.item == i8 else ():
        with starts() as byte:
            prefetch(byte, words)
            for j, register in enumerate(transpose(builder, _load_piece(builder, vectors, slots, byte, words))):
                word = builder.add(builder.lshr(byte, i64(2)), i64(j))
                tile.store(register, *word_index(builder, i64(0), row, word))


@emitter
def copy_listed(
    builder: Builder, vectors: ArrayAccess, slots: ArrayAccess, row: Int64, ahead: Int64, tile: ArrayAccess
) -> None:
    """Fill LANES of a tile's rows, from `row` on, with those of their `slots`. Prefetch those from `ahead` on."""
    now, later = ([slots.load(i64, at) for at in _consecutive(builder, first)] for first in (row, ahead))

    def prefetch(byte: Int64, _: int) -> None:
        for slot in later:
            codegen.emit_prefetch(builder, vectors.at(i8, slot, byte))

    _copy(builder, vectors, now, row, tile, prefetch)


@emitter
def _copy_consecutive(builder: Builder, vectors: ArrayAccess, slot: Int64, row: Int64, tile: ArrayAccess) -> None:
    """`copy_listed` for the rows from `slot` on."""
    prefetch = functools.partial(_prefetch_in_order, builder, vectors, slot)
    _copy(builder, vectors, _consecutive(builder, slot), row, tile, prefetch)


@emitter
def _copy_terms(builder: Builder, sketch: SketchView, first: Int64, tile: SketchView) -> None:
    """Fill in a tile's terms with those of the slots from `first` on."""
    for source, target in (sketch.scales, tile.scales), (sketch.biases, tile.biases), (sketch.errors, tile.errors):
        target.store(source.load(Vector(i32, TILE_ROWS), first))


@emitter
def _multiply(
    builder: Builder, vectors: ArrayAccess, first: Int64, queries: ArrayAccess, query: Int64, out: ArrayAccess,
    bits: int,
) -> None:  # fmt: skip
    """Fill `out[query]` with the products of a query and the 64 rows from `first` on."""
    if vectors.item != i8 or (bits == PACKED_BITS and vectors.dtype.signed):
        return
    out.store(Vector(i32, TILE_ROWS)(None), query)
    for words, starts in _piece_sizes(builder, vectors.shape[1], LANES):
        with cgutils.for_range_slice(builder, i64(0), i64(TILE_ROWS), i64(LANES)) as (row, _):
            slots, count = _consecutive(builder, builder.add(first, row)), max(1, words)
            sums = [cgutils.alloca_once_value(builder, INTS(None)) for _ in range(1 if bits == PACKED_BITS else count)]
            with starts() as byte:
                _prefetch_in_order(builder, vectors, slots[0], byte, words)
                registers = _load_piece(builder, vectors, slots, byte, words)
                asked = queries.load(Vector(i32, count), query, builder.lshr(byte, i64(2)))
                asked = builder.shuffle_vector(asked, asked, lane_numbers([lane % count for lane in range(LANES)]))
                if bits == PACKED_BITS:
                    builder.store(subtract_distances(builder, builder.load(sums[0]), registers, asked), sums[0])
                else:
                    for register, own in zip(registers, sums, strict=True):
                        builder.store(dot4(builder, builder.load(own), code_operand(builder, register), asked), own)
            by_row = transposed_sum(builder, [builder.load(own) for own in sums])
            out.store(builder.add(out.load(INTS, query, row), by_row), query, row)


@inlined_helper
def is_whole_tile(table: TableView, positions: Positions, first: Integer) -> bool:
    """Whether the tile at a position is 64 consecutive rows that are their own codes."""
    consecutive = not len(positions.gathered) and first + TILE_ROWS <= positions.length
    return consecutive and table.bits in (BYTES, PACKED_BITS)


@inlined_helper
def copy_whole_tile(table: TableView, sketch: SketchView, first: Integer, tile: SketchView) -> None:
    """`packing.pack_tile`, where `is_whole_tile` holds."""
    for row in range(0, TILE_ROWS, LANES):
        _copy_consecutive(table.vectors, first + row, row, tile.codes)
    if table.bits == BYTES:
        _copy_terms(sketch, first, tile)


@inlined_helper
def multiply_in_place(
    table: TableView, sketch: SketchView, first: Integer, tile: SketchView, queries: Array, count: int, out: Array
) -> None:
    """In place of `copy_whole_tile` and `multiply_tile`, for the first few queries. The tile gets only its terms."""
    if table.bits == BYTES:
        _copy_terms(sketch, first, tile)
    for q in range(count):
        if table.bits == BYTES:
            _multiply(table.vectors, first, queries, q, out, BYTES)
        else:
            _multiply(table.vectors, first, queries, q, out, PACKED_BITS)
