"""From the screen's bounds and the seeds' limit to hits, with no decision on the host.

`sweep` lists the groups whose bounds reach the limit, and `rescore` scores them. Its last program to finish picks the
best of the rows that were kept.

A full list of groups stands for all groups. A full list of rows is made again by that last program, which drains it as
it goes.
"""

from __future__ import annotations

import triton.language as tl

from sluicedb.backends.gpu.dense.group_scoring import member_slots, query_at, slot_ceilings, slot_keys
from sluicedb.backends.gpu.dense.quantise import FIELDS, FLOOR, HELD, KEPT, LIMIT, LISTED, RESCORED
from sluicedb.backends.gpu.dense.scan import widened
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
    kernel,
)
from sluicedb.backends.gpu.selection.keys import NO_KEY, append_shared, count_above, keep_best, last_to_finish, rank_key
from sluicedb.backends.gpu.selection.merging import store_hits

SLACK = tl.constexpr(256)  # how many keys beyond k a drain may leave

# What `rescore` ends with: hits in order, the k best keys in no order, or the best keys left where they were kept.
HITS, BEST_KEYS, IN_PLACE = (tl.constexpr(ending) for ending in range(3))


@kernel()
def sweep(
    bounds: Pointer, groups: AlignedLong, counts: I32, entries: I32, entry_room: Int, WORDS: tl.constexpr
) -> None:
    """Few groups pass, so they are first packed 32 to a word, and only the words go through a prefix sum."""
    q, bits = tl.program_id(1).to(tl.int64), tl.arange(0, 32)[None, :]
    firsts = (tl.program_id(0) * WORDS + tl.arange(0, WORDS)) * 32
    inside = firsts[:, None] < groups
    bound = widened(tl.load(bounds + q * groups + firsts[:, None] + bits, inside))
    passed = (inside & (bound >= tl.load(counts + q * FIELDS + LIMIT))).to(tl.int32)
    words, sizes = tl.sum(passed << bits, 1), tl.sum(passed, 1)
    most = tl.max(sizes)
    if most > 0:
        start = tl.atomic_add(counts + q * FIELDS + LISTED, tl.sum(sizes), sem="relaxed")
        places = start + tl.cumsum(sizes, 0) - sizes
        for turn in range(most):
            lowest = words & -words
            bit = (lowest.to(tl.float32).to(tl.int32, bitcast=True) >> 23 & 0xFF) - 127
            tl.store(
                entries + q * entry_room + places + turn, firsts + bit, (words != 0) & (places + turn < entry_room)
            )
            words ^= lowest


@device_function
def _listing(
    entries: Tile, room: Tile, counts: Tile, bounds: Tile, groups: Tile, depth: Tile, refining: Tile, ROWS: tl.constexpr
) -> Tile:
    """With no room there was no screen, and no bounds to check."""
    listed = tl.load(counts + LISTED)
    length = tl.where(listed > room, groups, listed).to(tl.int64) << depth
    full = tl.zeros((ROWS,), tl.int32) + listed > room
    return entries, length, full, tl.where(room > 0, full, False), bounds, tl.load(counts + LIMIT), refining


@device_function
def _listed_keys(
    corpus: Tile, query: Tile, listing: Tile, at: Tile, floor: Tile,
    DIM: tl.constexpr, METRIC: tl.constexpr, REFINES: tl.constexpr,
) -> Tile:  # fmt: skip
    """The keys at some positions in the run of all listed groups' members. One below the floor may be NO_KEY.

    Where most members are far below it, `refining` rules them out by the 8-bit sketch, which is less to read.
    """
    entries, length, full, checked, bounds, limit, refining = listing
    depth, live = corpus[6], at < length
    group = tl.where(full, at >> depth, tl.load(entries + (at >> depth), tl.where(full, False, live), 0))
    live &= tl.where(checked, widened(tl.load(bounds + group, tl.where(checked, live, False))) >= limit, True)
    slot, live = member_slots(corpus, group, at & ((1 << depth) - 1), live)
    if REFINES:
        keys, some = tl.full(at.shape, NO_KEY, tl.int64), tl.full((), 1, tl.int32)
        if refining != 0:
            live &= rank_key(slot_ceilings(corpus, query, slot, live, DIM), 0) >= floor
            some = tl.max(live.to(tl.int32))
        if some != 0:
            keys = slot_keys(corpus, query, slot, live, DIM, METRIC)
    else:
        keys = slot_keys(corpus, query, slot, live, DIM, METRIC)
    return keys


@device_function
def _finish(
    kept: Tile, count: Tile, k: Tile, ending: Tile, scores: Tile, ids: Tile, METRIC: tl.constexpr, BLOCK: tl.constexpr
) -> None:
    if ending == HITS:
        for first in range(0, tl.maximum(count, k), 32):
            at = first + tl.arange(0, 32)
            mine = tl.load(kept + at, at < count, NO_KEY)
            rank = tl.where(at < count, count_above(mine, kept, count, BLOCK // 16), at)
            store_hits(scores + rank, ids + rank, mine, rank < k, METRIC)
    elif ending == BEST_KEYS:
        for begin in range(0, k, BLOCK):
            place = begin + tl.arange(0, BLOCK)
            tl.store(ids + place, tl.load(kept + place, place < count, NO_KEY), place < k)


@kernel(unaligned=("scores", "ids", "report"))
def rescore(
    vectors: Pointer, rows: I32, codes: I8, scales: F32, biases: F32, errors: F32, allowed: U8, filtered: Int,
    places: Long, tile_bits: Int, depth: Int, wide: F64, coded: I8, terms: F64, counts: I32, bounds: Pointer,
    groups: AlignedLong, entries: I32, entry_room: Int, refining: Int, kept: I64, room: Long, k: Int, most: Long,
    ending: Int, scores: F32, ids: I64, hit_stride: Long, report: I32,
    DIM: tl.constexpr, METRIC: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr, REFINES: tl.constexpr,
) -> None:  # fmt: skip
    """Keeps from k to `most` keys for its ending, and reports how many groups were listed for each query."""
    q = tl.program_id(1).to(tl.int64)
    terms, counts, kept = terms + q * FIELDS, counts + q * FIELDS, kept + q * room
    corpus = vectors, rows, allowed, filtered, places, tile_bits, depth, (codes, scales, biases, errors)
    query, floor = query_at(wide, coded, q, terms, DIM), tl.load(terms.to(tl.pointer_type(tl.int64)) + FLOOR)
    listing = _listing(entries + q * entry_room, entry_room, counts, bounds + q * groups, groups, depth, refining, ROWS)
    begin, end, step = tl.program_id(0).to(tl.int64) * ROWS, listing[1], tl.num_programs(0) * ROWS
    going, last, count = step > 0, step < 0, step * 0
    while tl.condition(going, disable_licm=True):  # once, unless the list of rows overflows
        for start in range(begin, end, step):
            at = start + tl.arange(0, ROWS).to(tl.int64)
            keys = _listed_keys(corpus, query, listing, at, floor, DIM, METRIC, REFINES)
            append_shared(keys, keys >= floor, kept, counts + KEPT, room)
        if last:
            tl.debug_barrier()
        else:
            last = last_to_finish(counts + RESCORED)
        going = last
        if last:
            count = tl.load(counts + KEPT, volatile=True)
            if count > room:
                count, end, step = tl.load(counts + HELD), end * 0, step * 0 + ROWS
            going = end < listing[1]
            if count > tl.where(going, tl.maximum(k + SLACK, room // 2), most):
                count, floor = keep_best(kept, count, k, tl.where(going, k + SLACK, most), BLOCK)
            tl.debug_barrier()
            tl.store(counts + KEPT, count)
            tl.debug_barrier()
            begin, end = end, tl.minimum(listing[1], end + (room - count) // ROWS * ROWS)  # as many as surely fit
    if last:
        tl.store(report + q, tl.load(counts + LISTED))
        _finish(kept, count, k, ending, scores + q * hit_stride, ids + q * hit_stride, METRIC, BLOCK)


@kernel(unaligned=("report",))
def collect(
    vectors: Pointer, rows: I32, codes: I8, scales: F32, biases: F32, errors: F32, allowed: U8, filtered: Int,
    places: Long, tile_bits: Int, depth: Int, wide: F64, coded: I8, terms: F64, counts: I32, bounds: Pointer,
    groups: AlignedLong, entries: I32, entry_room: Int, refining: Int, first_query: Int, queries: I32, scores: F32,
    ids: I64, room: Long, total: I64, report: I32,
    DIM: tl.constexpr, METRIC: tl.constexpr, ROWS: tl.constexpr, REFINES: tl.constexpr,
) -> None:  # fmt: skip
    """In place of `rescore`, for a fixed floor: put every query's hits in one list. `total` counts past its `room`."""
    q = tl.program_id(1).to(tl.int64)
    terms, counts = terms + q * FIELDS, counts + q * FIELDS
    corpus = vectors, rows, allowed, filtered, places, tile_bits, depth, (codes, scales, biases, errors)
    query, floor = query_at(wide, coded, q, terms, DIM), tl.load(terms.to(tl.pointer_type(tl.int64)) + FLOOR)
    listing = _listing(entries + q * entry_room, entry_room, counts, bounds + q * groups, groups, depth, refining, ROWS)
    for start in range(tl.program_id(0).to(tl.int64) * ROWS, listing[1], tl.num_programs(0) * ROWS):
        at = start + tl.arange(0, ROWS).to(tl.int64)
        keys = _listed_keys(corpus, query, listing, at, floor, DIM, METRIC, REFINES)
        hit = (keys >= floor).to(tl.int32)
        found = tl.sum(hit)
        if found > 0:
            spots = tl.atomic_add(total, found.to(tl.int64), sem="relaxed") + tl.cumsum(hit, 0) - 1
            stored = (hit != 0) & (spots < room)
            tl.store(queries + spots, first_query + tl.program_id(1), stored)
            store_hits(scores + spots, ids + spots, keys, stored, METRIC)
    if tl.program_id(0) == 0:
        tl.store(report + q, tl.load(counts + LISTED))
