"""Bound the best score in each tile, so that few tiles have to be summed in float64 and in order.

Scattered adds are what takes the time. A screen needs no order, so it reads common terms from dense columns of int8
codes, and adds only the others' postings, as integers. `postings_plan` works out the scale and the error.
"""

from __future__ import annotations

import triton.language as tl

from sluicedb.backends.gpu.postings.tiles import (
    BY_ENTRY,
    COLUMN,
    ERROR,
    FACTOR,
    LISTED,
    ORDER,
    SCALE,
    SCATTERED,
    claim,
    eligible,
    is_empty,
    scatter,
)
from sluicedb.backends.gpu.runtime.launch import (
    F32,
    F64,
    I32,
    I64,
    U8,
    AlignedLong,
    Int,
    Long,
    Tile,
    device_function,
    kernel,
)
from sluicedb.backends.gpu.selection.keys import find_threshold, rank_key

TINY = tl.constexpr(2.0**-120)  # scores nearer to zero may be subnormal in float32


@device_function
def _real(place: Tile) -> Tile:
    return tl.load(place).to(tl.float64, bitcast=True)


@device_function
def _sum_columns(
    sums: Tile, codes: Tile, stride: Tile, columns: Tile, factors: Tile, count: Tile, lengths: Tile, rows_left: Tile,
    formula: Tile, scale: Tile, TEXT: tl.constexpr, TILE: tl.constexpr,
) -> None:  # fmt: skip
    """Start the sums with those of the dense columns. `codes` and `lengths` point at the tile's first row."""
    WIDE: tl.constexpr = TILE // 2 if TEXT else TILE
    for part in tl.static_range(TILE // WIDE):
        at, total = part * WIDE + tl.arange(0, WIDE), tl.zeros((WIDE,), tl.float32 if TEXT else tl.int32)
        if TEXT:
            length = tl.load(lengths + at, at < tl.where(count > 0, rows_left, 0), 0).to(tl.float32)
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


# Next to an aligned pointer, Triton gives each thread neighbouring items, and shuffles them back for every atomic. So
# `scratch` comes twice, and only the sums of the columns take it as aligned.
@kernel(unaligned=(*SCATTERED, "plan", "lowest", "highest"))
def screen_tiles(
    rows: I32, values: F32, lengths: I32, allowed: U8, masked: Int, row_count: Int, first: Int,
    pointers: I64, weights: F64, formula: F64, queries: Int, entries: Long, claims: I64, scratch: I32,
    claimed: Long, offsets: I64, first_tile: Int, tiles: Int, highest: I64,
    lowest: I64, aligned_scratch: I32, plan: I64, codes: U8, stride: AlignedLong,
    TEXT: tl.constexpr, TILE: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """Write keys that each tile's best lies between: `highest` is [tiles, queries], and `lowest` [queries, tiles]."""
    sums, constants = scratch + tl.program_id(0) * TILE, (tl.load(formula), tl.load(formula + 1))
    item = claim(claims, claimed)
    while item < tiles * queries:
        tile, query = item // queries, item % queries
        top, entry, of_query = (first_tile + tile) * TILE, tl.load(pointers + query), plan + BY_ENTRY * entries + query
        starts, count = offsets + tile * entries + entry, (tl.load(pointers + query + 1) - entry).to(tl.int32)
        low, high = tl.full((), float("-inf"), tl.float64), tl.full((), float("-inf"), tl.float64)
        if not is_empty(starts, starts + entries, count, BLOCK):
            listed, scale = tl.load(of_query + LISTED * queries).to(tl.int32), _real(of_query + SCALE * queries)
            _sum_columns(
                aligned_scratch + tl.program_id(0) * TILE, codes + top, stride,
                plan + COLUMN * entries + entry + listed, plan + FACTOR * entries + entry + listed, count - listed,
                lengths + top, row_count - top, constants, scale, TEXT, TILE,
            )  # fmt: skip
            terms = starts, starts + entries, weights + entry, plan + ORDER * entries + entry
            scatter(sums - top, (rows, values, lengths), terms, listed, constants, scale, TEXT, False, BLOCK)
            half, peaks = tl.arange(0, TILE // 2), tl.zeros((TILE // 2,), tl.int32)
            for at in range(0, TILE, TILE // 2):
                total = tl.load(sums + at + half, volatile=True)  # atomics bypass the nearest cache
                peaks = tl.maximum(peaks, tl.where(eligible(allowed, masked, row_count, top + at + half), total, 0))
            peak, error, unit = tl.max(peaks), _real(of_query + ERROR * queries), 1 / scale
            low, high = (peak - error) * unit * (1 - 2.0**-22), tl.maximum((peak + error) * unit, TINY)
            low = tl.where(low > TINY, low, float("-inf"))  # a sum near 0 may be that of a row that shares no term
        tl.store(lowest + query * tiles + tile, rank_key(low.to(tl.float32), first + top))
        tl.store(highest + item, rank_key(high.to(tl.float32), first + top))
        item = claim(claims, claimed)


@kernel(unaligned=("lowest", "floors"))
def raise_floors(lowest: I64, tiles: Int, k: Int, floors: I64) -> None:
    query = tl.program_id(0)
    tl.atomic_max(floors + query, find_threshold(lowest + query * tiles, tiles, k, k) - 1, sem="relaxed")
