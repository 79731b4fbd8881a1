"""Copy 64 rows into a tile that is laid out like a sketch, so that `multiply_tile` can read them.

Two kinds of search need this. A tier that has no codes of its own packs its tiles from the stored vectors, with a
float32 component, four bytes or 32 bits for a word. And if a filter allows few slots, those are *gathered* into a list,
and their codes are packed together so that every tile is full.
"""

import math

import numpy as np
from numba.core import cgutils

from sluicedb.backends.cpu.dense.exact_score import for_each_stride
from sluicedb.backends.cpu.dense.products import TILE_ROWS
from sluicedb.backends.cpu.dense.stored_bytes import copy_listed, copy_whole_tile, is_whole_tile
from sluicedb.backends.cpu.dense.transposing import transpose, word_index
from sluicedb.backends.cpu.dense.views import BYTES, PACKED_BITS, Positions, SketchView, TableView, products_are_bounds
from sluicedb.backends.cpu.runtime.isa import LANES
from sluicedb.core.arrays import Array
from sluicedb.host.codegen import ArrayAccess, Builder, Int64, Value, emit_prefetch, emitter, i8, i32, i64
from sluicedb.host.intrinsics import lowest_bit, pack_flags, stack_allocator
from sluicedb.host.jit import COSINE, L2, Integer, formulas, helper, inlined_helper, kernel

LOOKAHEAD = 16  # rows that are prefetched while others are copied

new_tile_terms = stack_allocator("float32", 3, TILE_ROWS)
_new_slots = stack_allocator("int64", TILE_ROWS + LOOKAHEAD)


@inlined_helper
def eligible_mask(allowed: Array, first: Integer, length: int) -> int:
    """A bit for each of the 64 positions from `first` on that is below `length` and allowed. Empty allows all."""
    if first + TILE_ROWS <= length:
        return pack_flags(allowed, first, 255) if len(allowed) else -1
    mask = 0
    for i in range(length - first):
        mask |= np.int64(len(allowed) == 0 or allowed[first + i]) << i  # type: ignore[assignment]
    return mask


@inlined_helper
def outlier_mask(sketch: SketchView, positions: Positions, first: Integer) -> int:
    """A bit for each of the 64 positions from `first` on that a PCA tier has no bound for. Other tiers have none."""
    if not len(sketch.outliers):
        return 0
    bit, gathered = 1 << len(sketch.codes) - 1, len(positions.gathered) > 0
    mask: int = 0 if gathered else pack_flags(sketch.outliers, first, bit)
    for i in range(min(TILE_ROWS, positions.length - first) if gathered else 0):
        mask |= np.int64(sketch.outliers[positions.gathered[first + i]] & bit != 0) << i  # type: ignore[assignment]
    return mask


@kernel
def gather_allowed(allowed: Array, slots: int, gathered: Array) -> int:
    """List the allowed slots in `gathered`, as many as fit, and return how many were listed."""
    count = 0
    for first in range(0, slots, TILE_ROWS):
        mask = eligible_mask(allowed, first, slots)
        while mask and count < len(gathered):
            gathered[count] = first + lowest_bit(mask)
            mask &= mask - 1
            count += 1
    return count


@emitter
def _copy_vectors(builder: Builder, vectors: ArrayAccess, slots: ArrayAccess, row: Int64, tile: ArrayAccess) -> None:
    """Fill LANES of a tile's rows, from `row` on, with the vectors of their `slots`. Prefetch later ones meanwhile."""
    now, later = ([slots.load(i64, builder.add(row, i64(start + i))) for i in range(LANES)] for start in (0, LOOKAHEAD))

    def copy(values: list[Value], column: Int64) -> None:
        for slot in later:
            emit_prefetch(builder, vectors.at(i8, slot, column))
        for j, register in enumerate(transpose(builder, values)):
            word = builder.add(column, i64(j))
            with builder.if_then(builder.icmp_signed("<", word, tile.shape[2])):
                tile.store(register, *word_index(builder, i64(0), row, word))

    for_each_stride(builder, vectors, now, LANES, copy)


@emitter
def copy_codes(builder: Builder, codes: ArrayAccess, slot: Int64, later: Int64, row: Int64, tile: ArrayAccess) -> None:
    """Fill one of a tile's rows with the codes of `slot`, and prefetch those of the slot `later`."""
    with cgutils.for_range(builder, tile.shape[0]) as planes, cgutils.for_range(builder, tile.shape[2]) as words:
        source, ahead, target = (word_index(builder, planes.index, each, words.index) for each in (slot, later, row))
        emit_prefetch(builder, codes.at(i8, *ahead))
        tile.store(codes.load(i32, *source), *target)


@inlined_helper
def tile_to_read(sketch: SketchView, codes: Array, terms: Array) -> SketchView:
    """A tile to pack, from its `codes` and from `new_tile_terms`, or the sketch itself if those codes are empty."""
    return SketchView(codes, terms[0], terms[1], terms[2], sketch.outliers) if len(codes) else sketch


@inlined_helper
def pack_tile(table: TableView, sketch: SketchView, positions: Positions, first: int, tile: SketchView) -> None:
    """Fill `tile` with the rows from position `first` on. Past the last position, the last row repeats."""
    if is_whole_tile(table, positions, first):
        copy_whole_tile(table, sketch, first, tile)
    else:
        _pack_listed(table, sketch, positions, first, tile)


@helper
def _pack_listed(table: TableView, sketch: SketchView, positions: Positions, first: int, tile: SketchView) -> None:
    codes, scales, biases, errors, _ = tile
    slots, cosine, l2 = _new_slots(), table.metric == COSINE, table.metric == L2
    for i in range(TILE_ROWS + LOOKAHEAD):
        slots[i] = first + i if first + i < positions.length else positions.length - 1
    for i in range(TILE_ROWS + LOOKAHEAD if len(positions.gathered) else 0):
        slots[i] = positions.gathered[slots[i]]
    of_bytes = table.bits in (BYTES, PACKED_BITS)
    for i in range(0, TILE_ROWS if of_bytes else 0, LANES):
        copy_listed(table.vectors, slots, i, i + LOOKAHEAD, codes)
    if table.bits != 32:
        for i in range(TILE_ROWS):
            slot = slots[i]
            if not of_bytes:
                copy_codes(sketch.codes, slot, slots[i + LOOKAHEAD // 4], i, codes)
            if not products_are_bounds(table.bits):
                scales[i], biases[i], errors[i] = sketch.scales[slot], sketch.biases[slot], sketch.errors[slot]
        return
    for i in range(TILE_ROWS):
        errors[i] = table.norms[np.uint64(slots[i])]  # `errors` holds the norms until the terms are worked out
    for i in range(0, TILE_ROWS, LANES):
        _copy_vectors(table.vectors, slots, i, codes)
    safe = True
    for i in range(TILE_ROWS):
        safe &= formulas.float_is_safe(errors[i])
        scales[i], biases[i], errors[i] = formulas.float_terms(np.float64(errors[i]), cosine, l2)
    for i in range(TILE_ROWS if cosine and not safe else 0):
        if not formulas.float_is_safe(table.norms[slots[i]]):  # make its bound infinite, so that it is always rescored
            scales[i], biases[i], errors[i] = 0, 0, math.inf
            for byte in range(4 * codes.shape[2]):
                codes[0, i >> 4, byte >> 2, 4 * (i & 15) + (byte & 3)] = 0
