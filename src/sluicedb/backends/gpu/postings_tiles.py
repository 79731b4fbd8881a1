"""Sum a query's postings over a tile of rows, in scratch that stays in the cache, and list the rows that may be hits.

Programs claim (tile, query) pairs, with the queries of a tile together, so that they share the postings they read.
Once a query has a floor, a tile is first summed in integers, which take half the traffic and need no order. Only a
tile that may reach the floor is summed in float64, term after term.

Each query has BLOCK *lanes*, which hold the best key yet seen among the rows at that place in their blocks. A floor
that k lanes reach is reached by k rows. Programs race to update lanes and floors, and a lost update only costs time.
"""

from __future__ import annotations

import triton.language as tl

from sluicedb.backends.gpu.keys import NOTHING, append, bisect, key_gain, key_row, rank_key
from sluicedb.backends.gpu.launch import F32, F64, I32, I64, U8, Int, Long, Tile, device_function, kernel

UNTOUCHED = tl.constexpr(-(2**63))  # the bits of -0.0, which a sum starts at and no addition gives
ROUNDING = tl.constexpr(2**12)  # more than float32 can lose on gains whose magnitudes add up to 2**30
SPAN = tl.constexpr(128)


@kernel(unaligned=("spans", "claims"))
def locate(
    rows: I32, spans: I64, entries: Long, first_tile: Int, tiles: Int, offsets: I64, claims: I64, TILE: tl.constexpr
) -> None:
    """`offsets` [tiles + 1, entries]: where each tile starts in each list. `spans` has the lists' starts, then ends."""
    pieces = tiles // SPAN + 1
    entry, tile = tl.program_id(0) // pieces, tl.program_id(0) % pieces * SPAN + tl.arange(0, SPAN)
    wanted = (first_tile + tile).to(tl.int64) * TILE
    start = tl.load(spans + entry)
    size, low = tl.load(spans + entries + entry) - start, start + tl.zeros((SPAN,), tl.int64)
    while size > 0:
        half = (size + 1) >> 1
        low += tl.where(tl.load(rows + low + (size >> 1)) < wanted, half, 0)
        size -= half
    tl.store(offsets + tile * entries + entry, low, tile <= tiles)
    if tl.program_id(0) == 0:
        tl.store(claims, 0)


@device_function
def _sum(
    sums: Tile, lists: Tile, terms: Tile, formula: Tile, scale: Tile, top: Tile,
    TEXT: tl.constexpr, ATOMIC: tl.constexpr, EXACT: tl.constexpr, TILE: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """Sum the tile whose first row is `top`. Unless EXACT, the sums are int32, of gains that are scaled and cut."""
    rows, values, lengths = lists
    starts, ends, weights, count = terms
    block = tl.arange(0, BLOCK)
    REAL: tl.constexpr = tl.float64 if EXACT else tl.float32
    base, slope, by_row = formula[0].to(REAL), formula[1].to(REAL), sums - top
    for at in range(0, TILE, BLOCK):
        if EXACT:
            tl.store(sums + at + block, tl.full((BLOCK,), UNTOUCHED, tl.int64).to(tl.float64, bitcast=True))
        else:
            tl.store(sums + at + block, 0)
    tl.debug_barrier()
    term, start = count * 0, tl.load(starts)
    size = (tl.load(ends) - start).to(tl.int32)
    row, stored = tl.load(rows + start + block, block < size), tl.load(values + start + block, block < size, 1.0)
    while term < count:
        live, weight, last = block < size, (tl.load(weights + term) * scale).to(REAL), size <= BLOCK
        if last:
            term += 1
            start = tl.load(starts + term, term < count, 0)
            size = (tl.load(ends + term, term < count, 0) - start).to(tl.int32)
        else:
            start, size = start + BLOCK, size - BLOCK
        places, value = by_row + row, stored.to(REAL)
        if TEXT:
            length = tl.load(lengths + row, live, 0)
        # The next block is asked for before this one is used. Otherwise the compiler waits for each load in turn.
        row, stored = tl.load(rows + start + block, block < size), tl.load(values + start + block, block < size, 1.0)
        if TEXT:
            value = value / (value + (base + slope * length.to(REAL)))
        if not EXACT:
            tl.atomic_add(places, (weight * value).to(tl.int32), live, sem="relaxed")
        elif ATOMIC:
            tl.atomic_add(places, weight * value, live, sem="relaxed")
        else:
            tl.store(places, tl.load(places, live) + weight * value, live)
        if EXACT:
            tl.debug_barrier()
    tl.debug_barrier()


@device_function
def _eligible(rows: Tile, row: Tile) -> Tile:
    allowed, masked, row_count, _ = rows
    return (row < row_count) & (tl.load(allowed + row, (row < row_count) & (masked != 0), 1) != 0)


@device_function
def _keys(sums: Tile, rows: Tile, top: Tile, at: Tile) -> Tile:
    total, row = tl.load(sums + at, volatile=True), top + at
    shares = total.to(tl.int64, bitcast=True) != UNTOUCHED
    return tl.where(shares & _eligible(rows, row), rank_key(total.to(tl.float32), rows[3] + row), NOTHING)


# With any aligned pointer, Triton gives each thread neighbouring items, and shuffles them back for every atomic.
_ALL = "rows values lengths allowed pointers weights scales formula offsets claims scratch lanes floors counts out"


@kernel(unaligned=tuple(_ALL.split()))
def sum_tiles(
    rows: I32, values: F32, lengths: I32, allowed: U8, masked: Int, row_count: Int, first: Int,
    pointers: I64, weights: F64, scales: F64, formula: F64, queries: Int, entries: Long,
    offsets: I64, first_tile: Int, tiles: Int, claims: I64, scratch: F64,
    k: Int, most: Int, lanes: I64, floors: I64, counts: I64, out: I64, pitch: Long,
    TEXT: tl.constexpr, ATOMIC: tl.constexpr, TILE: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """Append keys to each query's row of `out`: from a tile, at most those of `most` lanes. A scale of 0 means none."""
    sums, block = scratch + tl.program_id(0) * TILE, tl.arange(0, BLOCK)
    lists, extent = (rows, values, lengths), (allowed, masked, row_count, first)
    constants = tl.load(formula), tl.load(formula + 1)
    item = tl.atomic_add(claims, 1, sem="relaxed").to(tl.int32)
    while item < tiles * queries:
        tile, query = item // queries, item % queries
        top, entry, scale = (first_tile + tile) * TILE, tl.load(pointers + query), tl.load(scales + query)
        starts, count = offsets + tile * entries + entry, (tl.load(pointers + query + 1) - entry).to(tl.int32)
        terms, present = (starts, starts + entries, weights + entry, count), tl.zeros((SPAN,), tl.int32)
        for at in range(0, count, SPAN):
            term = at + tl.arange(0, SPAN)
            sizes = tl.load(starts + entries + term, term < count, 0) - tl.load(starts + term, term < count, 0)
            present |= sizes.to(tl.int32)
        hopeful = tl.max(present) != 0
        floor = tl.atomic_add(floors + query, 0, sem="relaxed")  # a load could give each thread another value
        needed = key_gain(floor).to(tl.float64)
        needed = (needed - needed * 2.0**-22 - 2.0**-120) * scale - count - ROUNDING
        if hopeful & (floor > 0) & (needed > 0):
            rough, highest = sums.to(tl.pointer_type(tl.int32)), tl.zeros((BLOCK,), tl.int32)
            _sum(rough, lists, terms, constants, scale, top, TEXT, ATOMIC, False, TILE, BLOCK)
            for at in range(0, TILE, BLOCK):
                total = tl.load(rough + at + block, volatile=True)
                highest = tl.maximum(highest, tl.where(_eligible(extent, top + at + block), total, 0))
            hopeful = tl.max(highest) >= needed
        if hopeful:
            _sum(sums, lists, terms, constants, 1.0, top, TEXT, ATOMIC, True, TILE, BLOCK)
            best = tl.full((BLOCK,), NOTHING, tl.int64)
            for at in range(0, TILE, BLOCK):
                best = tl.maximum(best, _keys(sums, extent, top, at + block))
            if tl.max(best) > floor:
                mine = lanes + query * BLOCK + block
                others = tl.load(mine, volatile=True)
                tl.store(mine, best, best > others)
                floor, _, _ = bisect(tl.maximum(best, others), floor + 1, k, most)
                tl.atomic_max(floors + query, floor - 1, sem="relaxed")
                for at in range(0, TILE, BLOCK):
                    keys = _keys(sums, extent, top, at + block)
                    append(keys, keys >= floor, out + query * pitch, counts + query, pitch)
        tl.debug_barrier()
        item = tl.atomic_add(claims, 1, sem="relaxed").to(tl.int32)


@kernel(unaligned=("scores", "ids"))
def unpack(keys: I64, count: Long, scores: F32, ids: I64) -> None:
    at = tl.program_id(0).to(tl.int64) * SPAN + tl.arange(0, SPAN)
    key = tl.load(keys + at, at < count)
    tl.store(scores + at, tl.where(key == NOTHING, float("-inf"), key_gain(key)), at < count)
    tl.store(ids + at, tl.where(key == NOTHING, -1, key_row(key)), at < count)
