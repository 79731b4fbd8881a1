"""Sum tiles in float64, term after term, and list the candidates: the rows whose keys beat their query's threshold.

The threshold rises as tiles are summed. Each query has BLOCK *lanes*, and lane i keeps a good key of some row whose
number is i modulo BLOCK. Those rows are distinct, so a threshold that k lanes reach is reached by k rows. Programs race
to raise the lanes, and a lost update only costs time.
"""

from __future__ import annotations

from typing import NamedTuple

import triton.language as tl

from sluicedb.backends.gpu.postings import tiles
from sluicedb.backends.gpu.postings.tiles import SPAN, QueryTerms, SegmentArrays, TileQueue, TileTerms
from sluicedb.backends.gpu.runtime.launch import F32, F64, I64, Int, Long, Tile, device_function, kernel
from sluicedb.backends.gpu.selection import keys
from sluicedb.backends.gpu.selection.keys import NO_KEY

UNTOUCHED = tl.constexpr(-(2**63))  # the bits of -0.0, which a sum starts at and no addition gives


class TileCandidates(NamedTuple):
    """Each query's list of candidates, and the threshold that a new one must beat."""

    k: Int
    max_lanes: Int  # a tile adds the keys of at most so many lanes
    lanes: I64  # [queries, BLOCK]
    thresholds: I64  # [queries]: every hit's key is above this
    counts: I64  # [queries]
    keys: I64  # [queries, capacity]
    capacity: Long


@device_function
def _load_keys(sums: Tile, segment: Tile, first_row: Tile, at: Tile) -> Tile:
    """The keys of some rows of a tile, with NO_KEY for those that are not eligible or share no term with the query."""
    total, row = tl.load(sums + at), first_row + at
    hit = (total.to(tl.int64, bitcast=True) != UNTOUCHED) & tiles.is_eligible(segment, row)
    return tl.where(hit, keys.rank_key(total.to(tl.float32), segment.first_id + row), NO_KEY)


@kernel(unaligned=("segment", "batch", "queue", "scratch", "out"))
def sum_tiles(
    segment: SegmentArrays, batch: QueryTerms, queue: TileQueue, scratch: F64, screened: Int, out: TileCandidates,
    TEXT: tl.constexpr, TILE: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """Sum each pair that may hold a hit, and append its candidates to `out`.

    `scratch` is [programs, TILE]. If `screened`, `queue.bounds` has been filled and says which pairs to pass over.
    """
    sums, block = scratch + tl.program_id(0) * TILE, tl.arange(0, BLOCK)
    base, slope = tl.load(batch.length_norm), tl.load(batch.length_norm + 1)
    pair = tiles.claim_pair(queue)
    while pair < queue.tiles * batch.queries:
        tile, query = pair // batch.queries, pair % batch.queries
        first_row, first_term = (queue.first_tile + tile) * TILE, tl.load(batch.pointers + query)
        starts = queue.offsets + tile * batch.terms + first_term
        count = (tl.load(batch.pointers + query + 1) - first_term).to(tl.int32)
        threshold = tl.atomic_add(out.thresholds + query, 0, sem="relaxed")  # a load could differ between threads
        if screened != 0:  # a tile with any postings is bounded above 0
            wanted = tl.load(queue.bounds + pair) > tl.maximum(threshold, 0)
        else:
            wanted = not tiles.is_empty(starts, starts + batch.terms, count, BLOCK)
        if wanted:
            for at in range(0, TILE, BLOCK):
                tl.store(sums + at + block, tl.full((BLOCK,), UNTOUCHED, tl.int64).to(tl.float64, bitcast=True))
            terms = TileTerms(starts, starts + batch.terms, batch.weights + first_term, starts)
            tiles.add_postings(sums - first_row, segment, terms, count, base, slope, 1.0, TEXT, True, BLOCK)
            best = tl.full((BLOCK,), NO_KEY, tl.int64)
            for at in range(0, TILE, BLOCK):
                best = tl.maximum(best, _load_keys(sums, segment, first_row, at + block))
            if tl.max(best) > threshold:
                others = tl.load(out.lanes + query * BLOCK + block, volatile=True)
                tl.store(out.lanes + query * BLOCK + block, best, best > others)
                low, _, _ = keys.bisect_threshold(tl.maximum(best, others), threshold + 1, out.k, out.max_lanes)
                tl.atomic_max(out.thresholds + query, low - 1, sem="relaxed")
                for at in range(0, TILE, BLOCK):
                    some, capacity = _load_keys(sums, segment, first_row, at + block), out.capacity
                    keys.append_shared(some, some >= low, out.keys + query * capacity, out.counts + query, capacity)
        pair = tiles.claim_pair(queue)


@kernel(unaligned=("scores", "ids"))
def unpack_keys(best: I64, size: Long, scores: F32, ids: I64) -> None:
    """Split `size` keys into scores and ids. NO_KEY becomes padding."""
    at = tl.program_id(0).to(tl.int64) * SPAN + tl.arange(0, SPAN)
    key = tl.load(best + at, at < size)
    tl.store(scores + at, tl.where(key == NO_KEY, float("-inf"), keys.key_similarity(key)), at < size)
    tl.store(ids + at, tl.where(key == NO_KEY, -1, keys.key_row(key)), at < size)
