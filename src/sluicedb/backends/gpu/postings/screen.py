"""Bound the best score in each tile, so that few tiles have to be summed in float64 and in order.

Scattered adds are what takes the time. A screen needs no order, so it reads common terms from the sketch's dense
columns, and adds only the other terms' postings, as integers. `planning` works out the scale and the error.
"""

from __future__ import annotations

import triton.language as tl

from sluicedb.backends.gpu.postings import planning, tiles
from sluicedb.backends.gpu.postings.tiles import QueryTerms, SegmentArrays, TileQueue, TileTerms
from sluicedb.backends.gpu.runtime.launch import I32, I64, U8, AlignedLong, Int, Tile, device_function, kernel
from sluicedb.backends.gpu.selection.keys import find_threshold, rank_key

TINY = tl.constexpr(2.0**-120)  # scores nearer to zero may be subnormal in float32
ORDER, COLUMN, FACTOR = map(tl.constexpr, (planning.ORDER, planning.COLUMN, planning.FACTOR))
LISTED, SCALE, ERROR = map(tl.constexpr, (planning.LISTED, planning.SCALE, planning.ERROR))
TERM_FIELDS = tl.constexpr(planning.TERM_FIELDS)


@device_function
def _load_real(item: Tile) -> Tile:
    """Load one of a plan's float64 items."""
    return tl.load(item).to(tl.float64, bitcast=True)


@device_function
def _sum_columns(
    sums: Tile, codes: Tile, stride: Tile, columns: Tile, factors: Tile, count: Tile, lengths: Tile, rows_left: Tile,
    length_norm: Tile, scale: Tile, TEXT: tl.constexpr, TILE: tl.constexpr,
) -> None:  # fmt: skip
    """Set a tile's sums to what `count` of the sketch's columns add, each times its factor.

    `codes` and `lengths` point at the tile's first row, from which the segment has `rows_left` rows.
    """
    base, slope = length_norm
    WIDE: tl.constexpr = TILE // 2 if TEXT else TILE
    for part in tl.static_range(TILE // WIDE):
        at, total = part * WIDE + tl.arange(0, WIDE), tl.zeros((WIDE,), tl.float32 if TEXT else tl.int32)
        if TEXT:
            length = tl.load(lengths + at, at < tl.where(count > 0, rows_left, 0), 0).to(tl.float32)
            norm = tl.maximum(base.to(tl.float32) + slope.to(tl.float32) * length, 2.0**-60)
        for term in range(count):
            code = tl.load(codes + tl.load(columns + term) * stride + at).to(tl.int8, bitcast=True)
            factor = _load_real(factors + term) * scale
            if TEXT:
                value = code.to(tl.int32).to(tl.float32)
                total += factor.to(tl.float32) * (value / (value + norm))
            else:
                total += factor.to(tl.int32) * code.to(tl.int32)
        tl.store(sums + at, total.to(tl.int32))


@kernel(unaligned=("segment", "batch", "queue", "scratch", "lower_bounds", "plan"))
def screen_tiles(
    segment: SegmentArrays, batch: QueryTerms, queue: TileQueue, scratch: I32, aligned_scratch: I32,
    lower_bounds: I64, plan: I64, sketch: U8, stride: AlignedLong,
    TEXT: tl.constexpr, TILE: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """Bound each pair's best key: from above in `queue.bounds`, and from below in `lower_bounds` [queries, tiles].

    `sketch` is [common terms, stride]. `scratch` and `aligned_scratch` are the same array, [programs, TILE]. Given an
    aligned pointer, Triton hands each thread neighbouring items and shuffles them back for every atomic, so only the
    sums of the sketch's columns take it as aligned.
    """
    sums, queries, terms = scratch + tl.program_id(0) * TILE, batch.queries, batch.terms
    base, slope = tl.load(batch.length_norm), tl.load(batch.length_norm + 1)
    pair = tiles.claim_pair(queue)
    while pair < queue.tiles * queries:
        tile, query = pair // queries, pair % queries
        first_row, first_term = (queue.first_tile + tile) * TILE, tl.load(batch.pointers + query)
        query_plan, starts = plan + TERM_FIELDS * terms + query, queue.offsets + tile * terms + first_term
        count = (tl.load(batch.pointers + query + 1) - first_term).to(tl.int32)
        low, high = tl.full((), float("-inf"), tl.float64), tl.full((), float("-inf"), tl.float64)
        if not tiles.is_empty(starts, starts + terms, count, BLOCK):
            listed = tl.load(query_plan + LISTED * queries).to(tl.int32)
            scale = _load_real(query_plan + SCALE * queries)
            _sum_columns(
                aligned_scratch + tl.program_id(0) * TILE, sketch + first_row, stride,
                plan + COLUMN * terms + first_term + listed, plan + FACTOR * terms + first_term + listed,
                count - listed, segment.lengths + first_row, segment.row_count - first_row, (base, slope), scale,
                TEXT, TILE,
            )  # fmt: skip
            lists = TileTerms(starts, starts + terms, batch.weights + first_term, plan + ORDER * terms + first_term)
            tiles.add_postings(sums - first_row, segment, lists, listed, base, slope, scale, TEXT, False, BLOCK)
            half, maxima = tl.arange(0, TILE // 2), tl.zeros((TILE // 2,), tl.int32)
            for at in range(0, TILE, TILE // 2):
                total = tl.load(sums + at + half, volatile=True)  # atomics bypass the nearest cache
                maxima = tl.maximum(maxima, tl.where(tiles.is_eligible(segment, first_row + at + half), total, 0))
            best, error, unit = tl.max(maxima), _load_real(query_plan + ERROR * queries), 1 / scale
            low, high = (best - error) * unit * (1 - 2.0**-22), tl.maximum((best + error) * unit, TINY)
            low = tl.where(low > TINY, low, float("-inf"))  # a sum near 0 may be that of a row that shares no term
        tl.store(lower_bounds + query * queue.tiles + tile, rank_key(low.to(tl.float32), segment.first_id + first_row))
        tl.store(queue.bounds + pair, rank_key(high.to(tl.float32), segment.first_id + first_row))
        pair = tiles.claim_pair(queue)


@kernel(unaligned=("lower_bounds", "thresholds"))
def raise_thresholds(lower_bounds: I64, size: Int, k: Int, thresholds: I64) -> None:
    """Raise each query's threshold to just below its k-th best lower bound. `lower_bounds` is [queries, size]."""
    query = tl.program_id(0)
    tl.atomic_max(thresholds + query, find_threshold(lower_bounds + query * size, size, k, k) - 1, sem="relaxed")
