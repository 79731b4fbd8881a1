"""Lay 64 rows out as a sketch of one tile: stored vectors, whose words are float32, or rows from all over a sketch.

`picks` lists the slots that a filter allows, if they are few. Positions then count those, so that every tile is full.
"""

import math

import numpy as np
from numba import types
from numba.core import cgutils

from sluicedb.backends.cpu.dense.exact_score import for_each_stride
from sluicedb.backends.cpu.dense.tile import ROWS
from sluicedb.backends.cpu.runtime.isa import LANES
from sluicedb.core.arrays import Array
from sluicedb.host.codegen import ArrayAccess, Value, Vector, emit_prefetch, i8, i32, i64, intrinsic
from sluicedb.host.intrinsics import lowest_bit, pack_flags, stack_allocator
from sluicedb.host.jit import COSINE, L2, Integer, formulas, helper, inlined_helper, kernel

AHEAD = 16  # rows that are prefetched while others are copied

new_terms, _new_places = stack_allocator(types.float32, ROWS), stack_allocator(types.int64, ROWS + AHEAD)


@inlined_helper
def eligible_rows(allowed: Array, first: Integer, slots: int) -> int:
    """Which of a tile's rows may be returned, as bits. An empty `allowed` allows all."""
    if first + ROWS <= slots:
        return pack_flags(allowed, first) if len(allowed) else -1
    mask = 0
    for i in range(slots - first):
        mask |= np.int64(len(allowed) == 0 or allowed[first + i]) << i  # type: ignore[assignment]
    return mask


@kernel
def pick_allowed(allowed: Array, slots: int, picks: Array) -> int:
    """List the allowed slots, as far as there is room, and return how many were listed."""
    count = 0
    for first in range(0, slots, ROWS):
        mask = eligible_rows(allowed, first, slots)
        while mask and count < len(picks):
            picks[count] = first + lowest_bit(mask)
            mask &= mask - 1
            count += 1
    return count


def _transposed(builder: Value, registers: list[Value]) -> list[Value]:
    """Swap the off-diagonal quarters of ever smaller squares."""
    side = LANES // 2
    while side:
        lower = Vector(i32, LANES)([j - side + LANES if j & side else j for j in range(LANES)])
        upper = Vector(i32, LANES)([j + LANES if j & side else j + side for j in range(LANES)])
        registers = [
            builder.shuffle_vector(registers[i & ~side], registers[i | side], upper if i & side else lower)
            for i in range(LANES)
        ]
        side //= 2
    return registers


def _place(builder: Value, row: Value, word: Value) -> tuple[Value, Value, Value]:
    """Where a row's word is among int8 codes."""
    return builder.lshr(row, i64(4)), word, builder.shl(builder.and_(row, i64(15)), i64(2))


@intrinsic
def _copy_vectors(_: Value, vectors: Value, places: Value, row: Value, tile: Value) -> Value:
    """Fill LANES of a tile's rows."""

    def generate(context: Value, builder: Value, signature: Value, arguments: Value) -> Value:
        stored, slots, words = (ArrayAccess(context, builder, signature.args[i], arguments[i]) for i in (0, 1, 3))
        now, later = (
            [slots.load(i64, builder.add(arguments[2], i64(start + i))) for i in range(LANES)] for start in (0, AHEAD)
        )

        def copy(values: list[Value], column: Value) -> None:
            for slot in later:
                emit_prefetch(builder, stored.at(i8, slot, column))
            for j, register in enumerate(_transposed(builder, values)):
                word = builder.add(column, i64(j))
                with builder.if_then(builder.icmp_signed("<", word, words.shape[1])):
                    words.store(register, *_place(builder, arguments[2], word))

        for_each_stride(builder, stored, now, LANES, copy)

    return types.void(vectors, places, types.int64, tile), generate


@intrinsic
def _copy_codes(_: Value, codes: Value, slot: Value, later: Value, row: Value, tile: Value) -> Value:
    """Fill one of a tile's rows, and prefetch a later one."""

    def generate(context: Value, builder: Value, signature: Value, arguments: Value) -> Value:
        source, target = (ArrayAccess(context, builder, signature.args[i], arguments[i]) for i in (0, 4))
        with cgutils.for_range(builder, target.shape[1]) as loop:
            here, ahead, there = (_place(builder, row, loop.index) for row in arguments[1:4])
            emit_prefetch(builder, source.at(i8, *ahead))
            target.store(source.load(i32, *here), *there)

    return types.void(codes, types.int64, types.int64, types.int64, tile), generate


@helper
def pack_tile(stored: Array, first: int, count: int, metric: int, bits: int, tile: Array) -> None:
    """Fill `tile` with the rows from position `first`. Past `count` positions, the last row repeats."""
    vectors, norms, picks, sketch = stored
    codes, scales, biases, errors = tile
    places = _new_places()
    for i in range(ROWS + AHEAD):
        places[i] = first + i if first + i < count else count - 1
    for i in range(ROWS + AHEAD if len(picks) else 0):
        places[i] = picks[places[i]]
    if bits != 32:
        for i in range(ROWS):
            slot = places[i]
            _copy_codes(sketch[0], slot, places[i + AHEAD // 4], i, codes)
            scales[i], biases[i], errors[i] = sketch[1][slot], sketch[2][slot], sketch[3][slot]
        return
    for i in range(ROWS):
        errors[i] = norms[np.uint64(places[i])]
    for i in range(0, ROWS, LANES):
        _copy_vectors(vectors, places, i, codes)
    safe = True
    for i in range(ROWS):
        safe &= formulas.float_is_safe(errors[i])
        scales[i], biases[i], errors[i] = formulas.float_terms(np.float64(errors[i]), metric == COSINE, metric == L2)
    for i in range(ROWS if metric == COSINE and not safe else 0):
        if not formulas.float_is_safe(norms[places[i]]):  # its bound is made infinite, so that it is always scored
            scales[i], biases[i], errors[i] = 0, 0, math.inf
            for byte in range(4 * codes.shape[1]):
                codes[i >> 4, byte >> 2, 4 * (i & 15) + (byte & 3)] = 0
