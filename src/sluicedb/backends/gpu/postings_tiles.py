"""Sum a query's postings over a tile of rows, in scratch that stays in the cache, and list the rows that may be hits.

Programs claim (tile, query) pairs, with the queries of a tile together, so that they share the postings they read.
Scattered adds are what takes the time. So a tile is first *screened*: summed in integers and in any order, with common
terms read from dense columns of int8 codes. Only a tile that may reach the query's floor is summed in float64, term
after term.

Each query has BLOCK *lanes*, each with a key that some row at that place in its block reaches. A floor that k lanes
reach is therefore reached by k rows. Programs race to raise the lanes, and a lost update only costs time.
"""

from __future__ import annotations

import triton.language as tl

from sluicedb.backends.gpu import postings_plan
from sluicedb.backends.gpu.keys import MAX_ROW, NOTHING, append, bisect, key_gain, key_row, rank_key
from sluicedb.backends.gpu.launch import F32, F64, I32, I64, U8, Groups, Int, Long, Tile, device_function, kernel

UNTOUCHED = tl.constexpr(-(2**63))  # the bits of -0.0, which a sum starts at and no addition gives
SPAN = tl.constexpr(128)
START, END, ORDER, COLUMN, FACTOR, BY_ENTRY, LISTED, SCALE, ERROR = (
    tl.constexpr(getattr(postings_plan, name))
    for name in ("START", "END", "ORDER", "COLUMN", "FACTOR", "BY_ENTRY", "LISTED", "SCALE", "ERROR")
)


@kernel(unaligned=("plan", "claims"))
def locate(
    rows: I32, plan: I64, entries: Long, first_tile: Int, tiles: Int, offsets: I64, claims: I64, TILE: tl.constexpr
) -> None:
    """`offsets` [tiles + 1, entries]: where each tile starts in each entry's list."""
    pieces = tiles // SPAN + 1
    entry, tile = tl.program_id(0) // pieces, tl.program_id(0) % pieces * SPAN + tl.arange(0, SPAN)
    wanted = (first_tile + tl.minimum(tile, tiles)).to(tl.int64) * TILE
    start = tl.load(plan + START * entries + entry)
    size, low = tl.load(plan + END * entries + entry) - start, start + tl.zeros((SPAN,), tl.int64)
    while size > 0:
        half = (size + 1) >> 1
        low += tl.where(tl.load(rows + low + (size >> 1)) < wanted, half, 0)
        size -= half
    tl.store(offsets + tile * entries + entry, low, tile <= tiles)
    if tl.program_id(0) == 0:
        tl.store(claims, 0)


@device_function
def _real(place: Tile) -> Tile:
    return tl.load(place).to(tl.float64, bitcast=True)


@device_function
def _entry(terms: Tile, term: Tile, count: Tile, EXACT: tl.constexpr) -> Tile:
    """The start, the size and the weight of a query's list within the tile. Past the last, there are none."""
    starts, ends, weights, order = terms
    at = term if EXACT else tl.load(order + term, term < count, 0)
    start = tl.load(starts + at, term < count, 0)
    return start, (tl.load(ends + at, term < count, 0) - start).to(tl.int32), tl.load(weights + at, term < count, 0.0)


@device_function
def _scatter(
    by_row: Tile, lists: Tile, terms: Tile, count: Tile, formula: Tile, scale: Tile,
    TEXT: tl.constexpr, EXACT: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """Add `count` lists to the sums. Unless EXACT, those are int32, of gains that are scaled and cut."""
    rows, values, lengths = lists
    REAL: tl.constexpr = tl.float64 if EXACT else tl.float32
    base, slope, block, term = formula[0].to(REAL), formula[1].to(REAL), tl.arange(0, BLOCK), count * 0
    start, size, weight = _entry(terms, term, count, EXACT)
    row, stored = tl.load(rows + start + block, block < size), tl.load(values + start + block, block < size, 1.0)
    tl.debug_barrier()
    while term < count:
        live, places, value, factor = block < size, by_row + row, stored.to(REAL), (weight * scale).to(REAL)
        if TEXT:
            length = tl.load(lengths + row, live, 0)
        if size <= BLOCK:
            term += 1
            start, size, weight = _entry(terms, term, count, EXACT)
        else:
            start, size = start + BLOCK, size - BLOCK
        # The next block is asked for before this one is used. Otherwise the compiler waits for each load in turn.
        row, stored = tl.load(rows + start + block, block < size), tl.load(values + start + block, block < size, 1.0)
        if TEXT:
            value = value / (value + (base + slope * length.to(REAL)))
        if EXACT:  # not with atomics, which many GPUs only imitate for float64
            tl.store(places, tl.load(places, live) + factor * value, live)
            tl.debug_barrier()
        else:
            tl.atomic_add(places, (factor * value).to(tl.int32), live, sem="relaxed")
    tl.debug_barrier()


@device_function
def _sum_columns(
    sums: Tile, codes: Tile, stride: Tile, columns: Tile, factors: Tile, count: Tile, lengths: Tile, rows_left: Tile,
    formula: Tile, scale: Tile, TEXT: tl.constexpr, TILE: tl.constexpr,
) -> None:  # fmt: skip
    """Start a screen's sums with those of the dense columns. `codes` and `lengths` point at the tile's first row."""
    WIDE: tl.constexpr = TILE // 2 if TEXT else TILE
    for part in tl.static_range(TILE // WIDE):
        at, total = part * WIDE + tl.arange(0, WIDE), tl.zeros((WIDE,), tl.float32 if TEXT else tl.int32)
        if TEXT:
            length = tl.load(lengths + at, (at < rows_left) & (count > 0), 0).to(tl.float32)
            norm = tl.maximum(formula[0].to(tl.float32) + formula[1].to(tl.float32) * length, 2.0**-60)
        for term in range(count):
            code = tl.load(codes + tl.load(columns + term) * stride + at).to(tl.int8, bitcast=True)
            factor = _real(factors + term) * scale
            if TEXT:
                value = code.to(tl.int32).to(tl.float32)
                total += factor.to(tl.float32) * (value / (value + norm))
            else:
                total += factor.to(tl.int32) * code.to(tl.int32)
        tl.store(sums + at, total.to(tl.int32))


@device_function
def _eligible(extent: Tile, row: Tile) -> Tile:
    allowed, masked, row_count, _ = extent
    return (row < row_count) & (tl.load(allowed + row, (row < row_count) & (masked != 0), 1) != 0)


@device_function
def _keys(sums: Tile, extent: Tile, top: Tile, at: Tile) -> Tile:
    total, row = tl.load(sums + at), top + at
    shares = total.to(tl.int64, bitcast=True) != UNTOUCHED
    return tl.where(shares & _eligible(extent, row), rank_key(total.to(tl.float32), extent[3] + row), NOTHING)


@device_function
def _may_reach(highest: Tile, floor: Tile, scale: Tile, error: Tile) -> Tile:
    """Whether a row with this screened sum could have a key above the floor, once its score is rounded."""
    needed = key_gain(floor).to(tl.float64)
    return (floor <= 0) | (highest + error >= (needed - needed * 2.0**-22 - 2.0**-120) * scale)


@device_function
def _raised(floor: Tile, keys: Tile, lanes: Tile, shared: Tile, k: Tile, most: Tile) -> Tile:
    """A floor that no more than `most` of the keys are above, and that every hit is above."""
    others = tl.load(lanes, volatile=True)
    tl.store(lanes, keys, keys > others)
    reached, _, _ = bisect(tl.maximum(keys, others), floor + 1, k, most)
    tl.atomic_max(shared, reached - 1, sem="relaxed")
    return reached - 1


# Next to an aligned pointer, Triton gives each thread neighbouring items, and shuffles them back for every atomic. So
# `scratch` comes twice: only the sums of the columns use it as aligned.
_SCATTERED = "rows values lengths allowed pointers weights formula plan offsets claims scratch lanes floors counts out"


@kernel(unaligned=tuple(_SCATTERED.split()))
def sum_tiles(
    rows: I32, values: F32, lengths: I32, codes: U8, stride: Groups, allowed: U8, masked: Int, row_count: Int,
    first: Int, pointers: I64, weights: F64, formula: F64, plan: I64, queries: Int, entries: Long,
    offsets: I64, first_tile: Int, tiles: Int, claims: I64, scratch: F64, aligned_scratch: I32,
    k: Int, most: Int, lanes: I64, floors: I64, counts: I64, out: I64, pitch: Long,
    TEXT: tl.constexpr, TILE: tl.constexpr, BLOCK: tl.constexpr, THIN: tl.constexpr,
) -> None:  # fmt: skip
    """Append keys to each query's row of `out`: from one tile, at most those of `most` lanes."""
    sums, block = scratch + tl.program_id(0) * TILE, tl.arange(0, BLOCK)
    lists, extent = (rows, values, lengths), (allowed, masked, row_count, first)
    constants = tl.load(formula), tl.load(formula + 1)
    item = tl.atomic_add(claims, 1, sem="relaxed").to(tl.int32)
    while item < tiles * queries:
        tile, query = item // queries, item % queries
        top, entry, of_query = (first_tile + tile) * TILE, tl.load(pointers + query), plan + BY_ENTRY * entries + query
        starts, count = offsets + tile * entries + entry, (tl.load(pointers + query + 1) - entry).to(tl.int32)
        terms, present = (starts, starts + entries, weights + entry, plan + ORDER * entries + entry), block * 0
        for at in range(0, count, BLOCK):
            live = at + block < count
            present |= (tl.load(terms[1] + at + block, live, 0) - tl.load(starts + at + block, live, 0)).to(tl.int32)
        hopeful, scale = tl.max(present) != 0, _real(of_query + SCALE * queries)
        floor = tl.atomic_add(floors + query, 0, sem="relaxed")  # a load could give each thread another value
        if hopeful & (scale > 0):
            rough, listed = sums.to(tl.pointer_type(tl.int32)), tl.load(of_query + LISTED * queries).to(tl.int32)
            _sum_columns(
                aligned_scratch + tl.program_id(0) * (2 * TILE), codes + top, stride,
                plan + COLUMN * entries + entry + listed, plan + FACTOR * entries + entry + listed, count - listed,
                lengths + top, row_count - top, constants, scale, TEXT, TILE,
            )  # fmt: skip
            _scatter(rough - top, lists, terms, listed, constants, scale, TEXT, False, THIN)
            highest, error = block * 0, _real(of_query + ERROR * queries)
            for at in range(0, TILE, BLOCK):
                total = tl.load(rough + at + block, volatile=True)  # atomics bypass the nearest cache
                highest = tl.maximum(highest, tl.where(_eligible(extent, top + at + block), total, 0))
            peak = tl.max(highest)
            hopeful = _may_reach(peak, floor, scale, error)
            if hopeful:
                least = (highest - error) * ((1 - 2.0**-22) / scale)  # only a row that shares a term can be above 0
                keys = tl.where(least > 2.0**-120, rank_key(least.to(tl.float32), MAX_ROW), NOTHING)
                floor = _raised(floor, keys, lanes + query * BLOCK + block, floors + query, k, most)
                hopeful = _may_reach(peak, floor, scale, error)
        if hopeful:
            for at in range(0, TILE, BLOCK):
                tl.store(sums + at + block, tl.full((BLOCK,), UNTOUCHED, tl.int64).to(tl.float64, bitcast=True))
            _scatter(sums - top, lists, terms, count, constants, 1.0, TEXT, True, BLOCK)
            best = tl.full((BLOCK,), NOTHING, tl.int64)
            for at in range(0, TILE, BLOCK):
                best = tl.maximum(best, _keys(sums, extent, top, at + block))
            if tl.max(best) > floor:
                floor = _raised(floor, best, lanes + query * BLOCK + block, floors + query, k, most)
                for at in range(0, TILE, BLOCK):
                    found = _keys(sums, extent, top, at + block)
                    append(found, found > floor, out + query * pitch, counts + query, pitch)
        tl.debug_barrier()
        item = tl.atomic_add(claims, 1, sem="relaxed").to(tl.int32)


@kernel(unaligned=("scores", "ids"))
def unpack(keys: I64, count: Long, scores: F32, ids: I64) -> None:
    at = tl.program_id(0).to(tl.int64) * SPAN + tl.arange(0, SPAN)
    key = tl.load(keys + at, at < count)
    tl.store(scores + at, tl.where(key == NOTHING, float("-inf"), key_gain(key)), at < count)
    tl.store(ids + at, tl.where(key == NOTHING, -1, key_row(key)), at < count)
