"""Set each query's limit: score the peak, the group with the top bound, of each of about 2k stripes, and take the k-th
best of those scores. A stripe is every `stripes`-th run of groups.
"""

from __future__ import annotations

import triton.language as tl

from sluicedb.backends.gpu.dense.group_scoring import member_slots, query_at, slot_keys
from sluicedb.backends.gpu.dense.quantise import BAD, FIELDS, FLOOR, HELD, KEPT, LIMIT, OFFSET, SEEDED, UNIT
from sluicedb.backends.gpu.dense.scan import LOWEST_BOUND, narrowed, widened
from sluicedb.backends.gpu.runtime.launch import (
    F32,
    F64,
    I8,
    I32,
    I64,
    U8,
    AlignedLong,
    Int,
    Long,
    Pointer,
    Tile,
    device_function,
    formulas,
    kernel,
)
from sluicedb.backends.gpu.selection.keys import (
    MAX_ROW,
    NO_KEY,
    append_shared,
    keep_best,
    key_row,
    key_similarity,
    last_to_finish,
    ordered_int,
)

LONG_RUN = tl.constexpr(32)  # groups in a run, unless stripes are so short that a run is one group
BUNDLE = tl.constexpr(32)  # such short stripes that a program takes


@device_function
def _list_peaks(
    bounds: Tile, groups: Tile, peaks: Tile, first: Tile, stripes: Tile,
    BUNDLE: tl.constexpr, RUN: tl.constexpr, TURNS: tl.constexpr,
) -> None:  # fmt: skip
    """Move the peaks of BUNDLE stripes from `bounds` to `peaks`, so that they are not listed again. -1 is none."""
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
    found, stripe = tl.where(keys >> 32 > LOWEST_BOUND, key_row(keys), -1), first + tl.arange(0, BUNDLE)
    tl.store(bounds + found, narrowed(tl.full((BUNDLE,), -(2**31), tl.int32), bounds), found >= 0)
    tl.store(peaks + stripe, found.to(tl.int32), stripe < stripes)


@kernel()
def find_peaks(bounds: Pointer, groups: AlignedLong, peaks: I32, stripes: Int, run: Int) -> None:
    q = tl.program_id(1).to(tl.int64)
    bounds, peaks = bounds + q * groups, peaks + q * stripes
    if run == LONG_RUN:
        _list_peaks(bounds, groups, peaks, tl.program_id(0), stripes, 1, LONG_RUN, 32)
    else:
        _list_peaks(bounds, groups, peaks, tl.program_id(0) * BUNDLE, stripes, BUNDLE, 1, 16)


@kernel()
def seed(
    vectors: Pointer, rows: I32, codes: I8, scales: F32, biases: F32, errors: F32, allowed: U8, filtered: Int,
    places: Long, tile_bits: Int, depth: Int, wide: F64, coded: I8, terms: F64, counts: I32, bounds: Pointer,
    groups: AlignedLong, kept: I64, room: Long, k: Int, peaks: I32, stripes: Int, found: Int,
    DIM: tl.constexpr, METRIC: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """Unless `find_peaks` has `found` them, each stripe has a program, which spares a small search a launch."""
    q, program = tl.program_id(1).to(tl.int64), tl.program_id(0).to(tl.int64)
    terms, counts, bounds, kept = terms + q * FIELDS, counts + q * FIELDS, bounds + q * groups, kept + q * room
    corpus = vectors, rows, allowed, filtered, places, tile_bits, depth, (codes, scales, biases, errors)
    query, peaks = query_at(wide, coded, q, terms, DIM), peaks + q * stripes
    begin, end, step = program * ROWS, tl.cast(stripes, tl.int64) << depth, tl.num_programs(0) * ROWS
    if found == 0:
        _list_peaks(bounds, groups, peaks, tl.program_id(0), stripes, 1, LONG_RUN, 2 * ROWS if ROWS < 64 else 128)
        tl.debug_barrier()
        begin, end, step = program << depth, program + 1 << depth, tl.full((), ROWS, tl.int32)
    for start in range(begin, tl.where(tl.load(counts + BAD) != 0, 0, end), step):
        at = (start + tl.arange(0, ROWS)).to(tl.int32)  # a layout has far fewer seeds than slots, or groups of one
        group = tl.load(peaks + (at >> depth), tl.arange(0, ROWS) < tl.minimum(end - start, ROWS).to(tl.int32), -1)
        slot, live = member_slots(corpus, group, at & (1 << depth) - 1, group >= 0)
        keys = slot_keys(corpus, query, slot, live, DIM, METRIC)
        append_shared(keys, keys != NO_KEY, kept, counts + KEPT, room)
    if last_to_finish(counts + SEEDED):
        count = tl.load(counts + KEPT, volatile=True)
        if count >= k:
            count, worst = keep_best(kept, count, k, k + k // 8, BLOCK)
            similarity = key_similarity(worst).to(tl.float64)
            limit = formulas.screen_threshold(similarity, tl.load(terms + UNIT), tl.load(terms + OFFSET))
            tl.store(counts + LIMIT, ordered_int(limit.to(tl.float32)))
            tl.store(terms.to(tl.pointer_type(tl.int64)) + FLOOR, worst)
            tl.store(counts + KEPT, count)
        tl.store(counts + HELD, count)
