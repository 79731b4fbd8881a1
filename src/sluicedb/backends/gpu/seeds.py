"""Set each query's limit: score the group with the top bound in each of about 2k stripes, and take the k-th best."""

from __future__ import annotations

import triton.language as tl

from sluicedb.backends.gpu.keys import MAX_ROW, NOTHING, append, keep_best, key_gain, key_row, last_to_finish, ordered
from sluicedb.backends.gpu.launch import (
    F32,
    F64,
    I8,
    I32,
    I64,
    U8,
    Groups,
    Int,
    Long,
    Pointer,
    Tile,
    device_function,
    formulas,
    kernel,
)
from sluicedb.backends.gpu.members import member_slots, query_at, slot_keys
from sluicedb.backends.gpu.quantise import BAD, FIELDS, FLOOR, HELD, KEPT, LIMIT, OFFSET, SEEDED, UNIT
from sluicedb.backends.gpu.scan import LOWEST_BOUND, narrowed, widened


@device_function
def _peaks(
    bounds: Tile, groups: Tile, first: Tile, stripes: Tile, BUNDLE: tl.constexpr, RUN: tl.constexpr, ROWS: tl.constexpr
) -> Tile:
    """The group with the top bound in each of BUNDLE stripes, or -1, repeated to make ROWS. None will be listed.

    A stripe is every `stripes`-th run of groups.
    """
    TURNS: tl.constexpr = (64 * ROWS if ROWS < 64 else 4096) // (BUNDLE * RUN)
    across = tl.cast(first, tl.int64) * RUN + tl.arange(0, BUNDLE * RUN)
    turns, period = tl.arange(0, TURNS)[:, None], tl.cast(stripes, tl.int64) * RUN
    # A bound and its turn share an integer. If turns outgrow their half, a lesser group is seeded, which is harmless.
    HALF: tl.constexpr = bounds.dtype.element_ty.primitive_bitwidth
    LAST: tl.constexpr = 0xFFFF if HALF == 16 else 0x7FFFFFFF
    none = tl.full((TURNS, BUNDLE * RUN), -(1 << 2 * HALF - 1), tl.int32 if HALF == 16 else tl.int64)
    best, offsets = none, turns * period + across[None, :]
    for lap in tl.range(tl.cast(tl.cdiv(groups, period * TURNS), tl.int32), num_stages=3):
        group = lap * period * TURNS + offsets
        inside = (group < groups) & (across[None, :] < period)
        marked = tl.load(bounds + group, inside).to(best.dtype) << HALF | ~(lap * TURNS + turns) & LAST
        best = tl.maximum(best, tl.where(inside, marked, none))
    top = tl.max(best, 0)
    bound = widened((top >> HALF).to(bounds.dtype.element_ty))
    at = ((~top & LAST) * period + across).to(tl.int32) & MAX_ROW
    keys = tl.max(tl.reshape((bound.to(tl.int64) << 32) | (MAX_ROW - at), (BUNDLE, RUN)), 1)
    peaks = tl.where(keys >> 32 > LOWEST_BOUND, key_row(keys), -1)
    tl.store(bounds + peaks, narrowed(tl.full((BUNDLE,), -(2**31), tl.int32), bounds), peaks >= 0)
    return tl.reshape(tl.broadcast_to(peaks[None, :], (ROWS // BUNDLE, BUNDLE)), (ROWS,))


@kernel()
def seed(
    vectors: Pointer, rows: I32, codes: I8, scales: F32, leans: F32, errors: F32, allowed: U8, filtered: Int,
    places: Long, tile_bits: Int, depth: Int, wide: F64, coded: I8, terms: F64, counts: I32, bounds: Pointer,
    groups: Groups, kept: I64, room: Long, k: Int, stripes: Int, run: Int, bundle_bits: Int,
    DIM: tl.constexpr, METRIC: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """A program takes a bundle of stripes at a time: 1 with runs of 32, 8 with runs of 16, or ROWS with runs of 1."""
    q, members = tl.program_id(1).to(tl.int64), tl.arange(0, ROWS).to(tl.int64) >> bundle_bits
    terms, counts, bounds, kept = terms + q * FIELDS, counts + q * FIELDS, bounds + q * groups, kept + q * room
    corpus = vectors, rows, allowed, filtered, places, tile_bits, depth, (codes, scales, leans, errors)
    query = query_at(wide, coded, q, terms, DIM)
    end = tl.where(tl.load(counts + BAD) != 0, 0, stripes)
    # Hoisting the offsets of all three branches would spill.
    for first in tl.range(tl.program_id(0) << bundle_bits, end, tl.num_programs(0) << bundle_bits, disable_licm=True):
        if run == 32:
            group = _peaks(bounds, groups, first, stripes, 1, 32, ROWS)
        elif run == 16:
            group = _peaks(bounds, groups, first, stripes, 8, 16, ROWS)
        else:
            group = _peaks(bounds, groups, first, stripes, ROWS, 1, ROWS)
        for start in range(0, 1 << depth, ROWS >> bundle_bits):
            slot, live = member_slots(corpus, group, start + members, (group >= 0) & (start + members < 1 << depth))
            keys = slot_keys(corpus, query, slot, live, DIM, METRIC)
            append(keys, keys != NOTHING, kept, counts + KEPT, room)
    if last_to_finish(counts + SEEDED):
        count = tl.load(counts + KEPT, volatile=True)
        if count >= k:
            count, worst = keep_best(kept, count, k, k + k // 8, BLOCK)
            gain = key_gain(worst).to(tl.float64)
            limit = formulas.screen_limit(gain, tl.load(terms + UNIT), tl.load(terms + OFFSET))
            tl.store(counts + LIMIT, ordered(limit.to(tl.float32)))
            tl.store(terms.to(tl.pointer_type(tl.int64)) + FLOOR, worst)
            tl.store(counts + KEPT, count)
        tl.store(counts + HELD, count)
