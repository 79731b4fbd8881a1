"""From the screen's bounds to hits, with no decision on the host.

1. `seed` scores the group with the highest bound in each of about 2k stripes. Its last program to finish turns the
   k-th best of those scores into a limit.
2. `sweep` lists the other groups whose bounds reach the limit.
3. `rescore` scores them. Its last program to finish orders the rows that were kept.

A full list of groups stands for all groups. A full list of rows is made again by that last program, which drains it as
it goes.

When the vectors are not on the card, `vectors` is the 8-bit codes. The same steps then find the slots with the highest
ceilings, and `offload` fetches only those.
"""

from __future__ import annotations

import triton.language as tl

from sluicedb.backends.gpu.keys import (
    MAX_ROW,
    NOTHING,
    append,
    keep_best,
    key_gain,
    key_row,
    last_to_finish,
    ordered,
    rank_key,
    ranks,
    threshold,
)
from sluicedb.backends.gpu.launch import (
    F32,
    F64,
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
from sluicedb.backends.gpu.quantise import (
    BAD,
    FIELDS,
    FLOOR,
    HELD,
    KEPT,
    LIMIT,
    LISTED,
    OFFSET,
    RESCORED,
    SEEDED,
    SQUARES,
    UNIT,
    ceilings,
)
from sluicedb.backends.gpu.scan import LOWEST_BOUND, narrowed, widened
from sluicedb.backends.gpu.score import gains

RANKED = 2048  # up to this k, hits are put in order by counting
SLACK = tl.constexpr(256)  # how many keys beyond k are not worth another round of selection


@device_function
def _member_keys(
    corpus: Tile, query: Tile, group: Tile, member: Tile, live: Tile, DIM: tl.constexpr, METRIC: tl.constexpr
) -> Tile:
    """The keys of some members of groups, or NOTHING where they may not be returned."""
    vectors, rows, allowed, filtered, slots, tile_bits, depth, sides = corpus
    components, squares, terms = query
    slot = (((group >> tile_bits << depth) + member) << tile_bits) + (group & ((1 << tile_bits) - 1))
    live &= slot < slots
    live &= tl.load(allowed + slot, tl.where(filtered != 0, live, False), 1) != 0
    if vectors.dtype.element_ty == tl.int8:
        keys = rank_key(ceilings(vectors, sides, slot, live, components, terms, DIM), slot)
    else:
        row = tl.load(rows + slot, live, 0)
        keys = rank_key(gains(vectors + slot * DIM, live, components, squares, DIM, METRIC), row)
    return tl.where(live, keys, NOTHING)


@device_function
def _query(asked: Tile, q: Tile, terms: Tile, DIM: tl.constexpr) -> Tile:
    """The queries are widened to float64, or coded."""
    STRIDE: tl.constexpr = (DIM + 31) // 32 * 32 if asked.dtype.element_ty == tl.int8 else DIM
    return asked + q * STRIDE, tl.load(terms + SQUARES), terms


@device_function
def _peaks(bounds: Tile, groups: Tile, first: Tile, stripes: Tile, BUNDLE: tl.constexpr) -> Tile:
    """The group with the top bound in each of BUNDLE stripes, or -1. A stripe is every `stripes`-th run of groups."""
    RUN: tl.constexpr = 32 if BUNDLE == 1 else 16 if BUNDLE == 8 else 1
    TURNS: tl.constexpr = 4096 // (BUNDLE * RUN)
    across = tl.cast(first, tl.int64) * RUN + tl.arange(0, BUNDLE * RUN)[None, :]
    turns, period = tl.arange(0, TURNS)[:, None], tl.cast(stripes, tl.int64) * RUN
    # A bound and its lap share an integer. If laps outgrow their half, a lesser group is seeded, which is harmless.
    HALF: tl.constexpr = bounds.dtype.element_ty.primitive_bitwidth
    LAST: tl.constexpr = (1 << HALF - 1) - 1
    none = tl.full((TURNS, BUNDLE * RUN), -(1 << 2 * HALF - 1), tl.int32 if HALF == 16 else tl.int64)
    best, offsets = none, turns * period + across
    for lap in tl.range(tl.cast(tl.cdiv(groups, period * TURNS), tl.int32), num_stages=3):
        group = lap * period * TURNS + offsets
        inside = (group < groups) & (across < period)
        marked = tl.load(bounds + group, inside).to(best.dtype) << HALF | LAST - (lap & LAST)
        best = tl.maximum(best, tl.where(inside, marked, none))
    bound = widened((best >> HALF).to(bounds.dtype.element_ty))
    at = ((LAST - (best & LAST)) * period * TURNS + offsets).to(tl.int32) & MAX_ROW
    keys = tl.max((bound.to(tl.int64) << 32) | (MAX_ROW - at), 0)
    keys = tl.max(tl.reshape(keys, (BUNDLE, RUN)), 1)
    return tl.where(keys >> 32 > LOWEST_BOUND, key_row(keys), -1)


@kernel()
def seed(
    vectors: Pointer, rows: I32, allowed: U8, filtered: Int, slots: Long, tile_bits: Int, depth: Int,
    scales: F32, leans: F32, errors: F32, asked: Pointer,
    terms: F64, counts: I32, bounds: Pointer, groups: Groups, kept: I64, room: Long, k: Int, stripes: Int,
    DIM: tl.constexpr, METRIC: tl.constexpr, ROWS: tl.constexpr, BUNDLE: tl.constexpr,
) -> None:  # fmt: skip
    """A program takes BUNDLE stripes at a time: 1, 8 or ROWS."""
    q, members = tl.program_id(1).to(tl.int64), tl.arange(0, ROWS).to(tl.int64) // BUNDLE
    terms, counts, bounds, kept = terms + q * FIELDS, counts + q * FIELDS, bounds + q * groups, kept + q * room
    corpus = vectors, rows, allowed, filtered, slots, tile_bits, depth, (scales, leans, errors)
    query = _query(asked, q, terms, DIM)
    end = tl.where(tl.load(counts + BAD) != 0, 0, stripes)
    for first in range(tl.program_id(0) * BUNDLE, end, tl.num_programs(0) * BUNDLE):
        group = _peaks(bounds, groups, first, stripes, BUNDLE)
        tl.store(
            bounds + group, narrowed(tl.full((BUNDLE,), -(2**31), tl.int32), bounds), group >= 0
        )  # not to be listed
        group = tl.reshape(tl.broadcast_to(group[None, :], (ROWS // BUNDLE, BUNDLE)), (ROWS,))
        for start in range(0, 1 << depth, ROWS // BUNDLE):
            live = (group >= 0) & (start + members < 1 << depth)
            keys = _member_keys(corpus, query, group, start + members, live, DIM, METRIC)
            append(keys, keys != NOTHING, kept, counts + KEPT, room)
    if last_to_finish(counts + SEEDED):
        count = tl.load(counts + KEPT, volatile=True)
        if count >= k:
            count, worst = keep_best(kept, count, k, k + k // 8)
            gain = key_gain(worst).to(tl.float64)
            limit = formulas.screen_limit(gain, tl.load(terms + UNIT), tl.load(terms + OFFSET))
            tl.store(counts + LIMIT, ordered(limit.to(tl.float32)))
            tl.store(terms.to(tl.pointer_type(tl.int64)) + FLOOR, worst)
            tl.store(counts + KEPT, count)
        tl.store(counts + HELD, count)


@kernel()
def sweep(bounds: Pointer, groups: Groups, counts: I32, entries: I32, entry_room: Int, WORDS: tl.constexpr) -> None:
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
def _store_hits(scores: Tile, ids: Tile, keys: Tile, mask: Tile, METRIC: tl.constexpr) -> None:
    gain = tl.where(keys == NOTHING, float("-inf"), key_gain(keys))
    if METRIC == "l2":  # gains are never positive, so this negates them, and keeps zero positive
        gain = tl.abs(gain)
    tl.store(scores, gain, mask)
    tl.store(ids, tl.where(keys == NOTHING, -1, key_row(keys)), mask)


@device_function
def _listing(
    entries: Tile, room: Tile, counts: Tile, bounds: Tile, groups: Tile, depth: Tile, ROWS: tl.constexpr
) -> Tile:
    listed = tl.load(counts + LISTED)
    length = tl.where(listed > room, groups, listed).to(tl.int64) << depth
    return entries, length, tl.zeros((ROWS,), tl.int32) + listed > room, bounds, tl.load(counts + LIMIT)


@device_function
def _listed_keys(corpus: Tile, query: Tile, listing: Tile, at: Tile, DIM: tl.constexpr, METRIC: tl.constexpr) -> Tile:
    """The keys at some positions in the run of all listed groups' members."""
    entries, length, full, bounds, limit = listing
    depth, live = corpus[6], at < length
    group = tl.where(full, at >> depth, tl.load(entries + (at >> depth), tl.where(full, False, live), 0))
    live &= tl.where(full, widened(tl.load(bounds + group, tl.where(full, live, False))) >= limit, True)
    return _member_keys(corpus, query, group, at & ((1 << depth) - 1), live, DIM, METRIC)


@device_function
def _redo(
    corpus: Tile, query: Tile, listing: Tile, kept: Tile, count: Tile, room: Tile, k: Tile,
    DIM: tl.constexpr, METRIC: tl.constexpr, ROWS: tl.constexpr,
) -> Tile:  # fmt: skip
    """Refill a list that overflowed, after its first `count` keys, draining it whenever it is full."""
    floor = threshold(kept, room.to(tl.int32), k, k + SLACK)
    for start in range(0, listing[1], ROWS):
        keys = _listed_keys(corpus, query, listing, start + tl.arange(0, ROWS).to(tl.int64), DIM, METRIC)
        keep = (keys >= floor).to(tl.int32)
        tl.store(kept + count + tl.cumsum(keep, 0) - 1, keys, keep != 0)
        count += tl.sum(keep)
        if count + ROWS > room:
            tl.debug_barrier()
            count, floor = keep_best(kept, count, k, k + SLACK)
    tl.debug_barrier()
    return count


@device_function
def _finish(kept: Tile, count: Tile, k: Tile, ranked: Tile, scores: Tile, ids: Tile, METRIC: tl.constexpr) -> None:
    """Write a query's hits or, unless `ranked`, its k best keys to `ids`."""
    most = tl.where(ranked, k + SLACK, k)
    if count > most:
        count, _ = keep_best(kept, count, k, most)
    if ranked:
        for first in range(0, tl.maximum(count, k), 32):
            at = first + tl.arange(0, 32)
            mine = tl.load(kept + at, at < count, NOTHING)
            rank = tl.where(at < count, ranks(mine, kept, count), at)
            _store_hits(scores + rank, ids + rank, mine, rank < k, METRIC)
    else:
        for begin in range(0, k, 1024):
            place = begin + tl.arange(0, 1024)
            tl.store(ids + place, tl.load(kept + place, place < count, NOTHING), place < k)


@kernel(unaligned=("scores", "ids", "report"))
def rescore(
    vectors: Pointer, rows: I32, allowed: U8, filtered: Int, slots: Long, tile_bits: Int, depth: Int,
    scales: F32, leans: F32, errors: F32, asked: Pointer,
    terms: F64, counts: I32, bounds: Pointer, groups: Groups, kept: I64, room: Long, k: Int,
    entries: I32, entry_stride: Long, entry_room: Int, ranked: Int, scores: F32, ids: I64, hit_stride: Long,
    report: I32, DIM: tl.constexpr, METRIC: tl.constexpr, ROWS: tl.constexpr,
) -> None:  # fmt: skip
    """Reports how many groups were listed for each query."""
    q = tl.program_id(1).to(tl.int64)
    terms, counts, kept = terms + q * FIELDS, counts + q * FIELDS, kept + q * room
    corpus = vectors, rows, allowed, filtered, slots, tile_bits, depth, (scales, leans, errors)
    query = _query(asked, q, terms, DIM)
    floor = tl.load(terms.to(tl.pointer_type(tl.int64)) + FLOOR)
    listing = _listing(entries + q * entry_stride, entry_room, counts, bounds + q * groups, groups, depth, ROWS)
    for start in range(tl.program_id(0).to(tl.int64) * ROWS, listing[1], tl.num_programs(0) * ROWS):
        keys = _listed_keys(corpus, query, listing, start + tl.arange(0, ROWS).to(tl.int64), DIM, METRIC)
        append(keys, keys >= floor, kept, counts + KEPT, room)
    if last_to_finish(counts + RESCORED):
        tl.store(report + q, tl.load(counts + LISTED))
        count = tl.load(counts + KEPT, volatile=True)
        if count > room:
            count = _redo(corpus, query, listing, kept, tl.load(counts + HELD), room, k, DIM, METRIC, ROWS)
        _finish(kept, count, k, ranked != 0, scores + q * hit_stride, ids + q * hit_stride, METRIC)


@kernel(unaligned=("report",))
def collect(
    vectors: Pointer, rows: I32, allowed: U8, filtered: Int, slots: Long, tile_bits: Int, depth: Int,
    scales: F32, leans: F32, errors: F32, asked: Pointer,
    terms: F64, counts: I32, bounds: Pointer, groups: Groups, entries: I32, entry_stride: Long,
    entry_room: Int, first_query: Int, queries: I32, scores: F32, ids: I64, room: Long, total: I64, report: I32,
    DIM: tl.constexpr, METRIC: tl.constexpr, ROWS: tl.constexpr,
) -> None:  # fmt: skip
    """In place of `rescore`, for a fixed floor: put every query's hits in one list. `total` counts past its `room`."""
    q = tl.program_id(1).to(tl.int64)
    terms, counts = terms + q * FIELDS, counts + q * FIELDS
    corpus = vectors, rows, allowed, filtered, slots, tile_bits, depth, (scales, leans, errors)
    query, floor = _query(asked, q, terms, DIM), tl.load(terms.to(tl.pointer_type(tl.int64)) + FLOOR)
    listing = _listing(entries + q * entry_stride, entry_room, counts, bounds + q * groups, groups, depth, ROWS)
    for start in range(tl.program_id(0).to(tl.int64) * ROWS, listing[1], tl.num_programs(0) * ROWS):
        keys = _listed_keys(corpus, query, listing, start + tl.arange(0, ROWS).to(tl.int64), DIM, METRIC)
        hit = (keys >= floor).to(tl.int32)
        found = tl.sum(hit)
        if found > 0:
            places = tl.atomic_add(total, found.to(tl.int64), sem="relaxed") + tl.cumsum(hit, 0) - 1
            stored = (hit != 0) & (places < room)
            tl.store(queries + places, first_query + tl.program_id(1), stored)
            _store_hits(scores + places, ids + places, keys, stored, METRIC)
    if tl.program_id(0) == 0:
        tl.store(report + q, tl.load(counts + LISTED))


@kernel(unaligned=("scores", "ids"))
def unpack(keys: I64, k: Int, scores: F32, ids: I64, hit_stride: Long, METRIC: tl.constexpr) -> None:
    """Sorted keys [batch, k] to hits."""
    q, at = tl.program_id(1).to(tl.int64), tl.program_id(0) * 1024 + tl.arange(0, 1024)
    part = tl.load(keys + q * k + at, at < k, NOTHING)
    _store_hits(scores + q * hit_stride + at, ids + q * hit_stride + at, part, at < k, METRIC)
