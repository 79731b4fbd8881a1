"""Sum tiles in float64, term after term, and list the rows that may be hits. Every hit is above its query's *floor*.

Each query has BLOCK *lanes*, each with the key of some row at that place in its block. A floor that k lanes reach is
therefore reached by k rows. Programs race to raise the lanes, and a lost update only costs time.
"""

from __future__ import annotations

import triton.language as tl

from sluicedb.backends.gpu.postings.tiles import SCATTERED, SPAN, claim, eligible, is_empty, scatter
from sluicedb.backends.gpu.runtime.launch import F32, F64, I32, I64, U8, Int, Long, Tile, device_function, kernel
from sluicedb.backends.gpu.selection.keys import (
    NO_KEY,
    append_shared,
    bisect_threshold,
    key_row,
    key_similarity,
    rank_key,
)

UNTOUCHED = tl.constexpr(-(2**63))  # the bits of -0.0, which a sum starts at and no addition gives


@device_function
def _keys(sums: Tile, extent: Tile, top: Tile, at: Tile) -> Tile:
    allowed, masked, row_count, first = extent
    total, row = tl.load(sums + at), top + at
    hit = (total.to(tl.int64, bitcast=True) != UNTOUCHED) & eligible(allowed, masked, row_count, row)
    return tl.where(hit, rank_key(total.to(tl.float32), first + row), NO_KEY)


@kernel(unaligned=(*SCATTERED, "highest", "lanes", "floors", "counts", "out"))
def sum_tiles(
    rows: I32, values: F32, lengths: I32, allowed: U8, masked: Int, row_count: Int, first: Int,
    pointers: I64, weights: F64, formula: F64, queries: Int, entries: Long, claims: I64, scratch: F64,
    claimed: Long, offsets: I64, first_tile: Int, tiles: Int, highest: I64,
    screened: Int, k: Int, most: Int, lanes: I64, floors: I64, counts: I64, out: I64, pitch: Long,
    TEXT: tl.constexpr, TILE: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """Append keys to each query's row of `out`: from one tile, at most those of `most` lanes."""
    sums, block = scratch + tl.program_id(0) * TILE, tl.arange(0, BLOCK)
    constants, extent = (tl.load(formula), tl.load(formula + 1)), (allowed, masked, row_count, first)
    item = claim(claims, claimed)
    while item < tiles * queries:
        tile, query = item // queries, item % queries
        top, entry = (first_tile + tile) * TILE, tl.load(pointers + query)
        starts, count = offsets + tile * entries + entry, (tl.load(pointers + query + 1) - entry).to(tl.int32)
        floor = tl.atomic_add(floors + query, 0, sem="relaxed")  # a load could give each thread another value
        if screened != 0:
            hopeful = tl.load(highest + item) > tl.maximum(floor, 0)  # a tile with any postings is bounded above 0
        else:
            hopeful = not is_empty(starts, starts + entries, count, BLOCK)
        if hopeful:
            for at in range(0, TILE, BLOCK):
                tl.store(sums + at + block, tl.full((BLOCK,), UNTOUCHED, tl.int64).to(tl.float64, bitcast=True))
            terms = starts, starts + entries, weights + entry, starts
            scatter(sums - top, (rows, values, lengths), terms, count, constants, 1.0, TEXT, True, BLOCK)
            best = tl.full((BLOCK,), NO_KEY, tl.int64)
            for at in range(0, TILE, BLOCK):
                best = tl.maximum(best, _keys(sums, extent, top, at + block))
            if tl.max(best) > floor:
                others = tl.load(lanes + query * BLOCK + block, volatile=True)
                tl.store(lanes + query * BLOCK + block, best, best > others)
                least, _, _ = bisect_threshold(tl.maximum(best, others), floor + 1, k, most)
                tl.atomic_max(floors + query, least - 1, sem="relaxed")
                for at in range(0, TILE, BLOCK):
                    found = _keys(sums, extent, top, at + block)
                    append_shared(found, found >= least, out + query * pitch, counts + query, pitch)
        item = claim(claims, claimed)


@kernel(unaligned=("scores", "ids"))
def unpack(keys: I64, count: Long, scores: F32, ids: I64) -> None:
    at = tl.program_id(0).to(tl.int64) * SPAN + tl.arange(0, SPAN)
    key = tl.load(keys + at, at < count)
    tl.store(scores + at, tl.where(key == NO_KEY, float("-inf"), key_similarity(key)), at < count)
    tl.store(ids + at, tl.where(key == NO_KEY, -1, key_row(key)), at < count)
