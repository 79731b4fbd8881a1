"""What the GPU's sparse kernels share: their groups of arguments, and adding a tile's postings to its sums.

A program's sums lie in scratch that stays in the cache. Programs claim (tile, query) pairs, with the queries of a tile
together, so that they share the postings that they read.
"""

from __future__ import annotations

from typing import NamedTuple

import triton.language as tl

from sluicedb.backends.gpu.postings import planning
from sluicedb.backends.gpu.runtime.launch import F32, F64, I32, I64, U8, Int, Long, Tile, device_function, kernel

SPAN = tl.constexpr(128)  # items for each program of the elementwise kernels
START, END = tl.constexpr(planning.START), tl.constexpr(planning.END)


class SegmentArrays(NamedTuple):
    """A segment's `PostingLists` and filter on the device. Any valid address stands in for an array that is absent."""

    rows: I32  # [postings]
    data: F32  # [postings]: the values
    lengths: I32  # [row_count], for texts
    eligible: U8  # [row_count], if `masked`
    masked: Int  # 1 or 0
    row_count: Int
    first_id: Int  # the id of row 0


class QueryTerms(NamedTuple):
    """Some queries of a `SparseJob` on the device."""

    pointers: I64  # [queries + 1]: where each query's terms start
    weights: F64  # [terms]
    length_norm: F64  # [2]: BM25's base and slope
    queries: Int
    terms: Long


class TileQueue(NamedTuple):
    """The (tile, query) pairs of one launch, for programs to claim."""

    claims: I64  # [1]: a counter that is never reset
    claimed: Long  # where the counter stands when this launch starts
    offsets: I64  # [tiles + 1, terms]: where each tile starts in each query term's list
    first_tile: Int  # within the segment
    tiles: Int
    bounds: I64  # [tiles, queries]: the screen's upper bound on each pair's best key


class TileTerms(NamedTuple):
    """Pointers to the postings of one query's terms in one tile. Only device functions make and take this."""

    starts: Tile  # int64: where each term's postings start
    ends: Tile  # int64
    weights: Tile  # float64
    order: Tile  # int64: which terms to take. It is not read for exact sums, which take all in order


@kernel(unaligned=("plan",))
def locate(rows: I32, plan: I64, terms: Long, first_tile: Int, tiles: Int, offsets: I64, TILE: tl.constexpr) -> None:
    """Fill `TileQueue.offsets` by binary search. Each program takes one query term and SPAN tiles."""
    spans = tiles // SPAN + 1
    term, tile = tl.program_id(0) // spans, tl.program_id(0) % spans * SPAN + tl.arange(0, SPAN)
    wanted = (first_tile + tl.minimum(tile, tiles)).to(tl.int64) * TILE
    start = tl.load(plan + START * terms + term)
    size, low = tl.load(plan + END * terms + term) - start, start + tl.zeros((SPAN,), tl.int64)
    while size > 0:
        half = (size + 1) >> 1
        low += tl.where(tl.load(rows + low + (size >> 1)) < wanted, half, 0)
        size -= half
    tl.store(offsets + tile * terms + term, low, tile <= tiles)


@device_function
def claim_pair(queue: Tile) -> Tile:
    """Claim the next pair, as tile * queries + query. It is past the last once there are none left."""
    tl.debug_barrier()
    return (tl.atomic_add(queue.claims, 1, sem="relaxed") - queue.claimed).to(tl.int32)


@device_function
def is_empty(starts: Tile, ends: Tile, count: Tile, BLOCK: tl.constexpr) -> Tile:
    """Whether none of a query's `count` terms has a posting in the tile."""
    block, sizes = tl.arange(0, BLOCK), tl.zeros((BLOCK,), tl.int32)
    for at in range(0, count, BLOCK):
        live = at + block < count
        sizes |= (tl.load(ends + at + block, live, 0) - tl.load(starts + at + block, live, 0)).to(tl.int32)
    return tl.max(sizes) == 0


@device_function
def is_eligible(segment: Tile, row: Tile) -> Tile:
    """Whether each row exists and passes the filter."""
    row_count = segment.row_count
    return (row < row_count) & (tl.load(segment.eligible + row, row < row_count * segment.masked, 1) != 0)


@device_function
def _load_term(terms: Tile, term: Tile, count: Tile, EXACT: tl.constexpr) -> Tile:
    """The start, size and weight of a term's postings in the tile. From `count` on, they are all zero."""
    at = term if EXACT else tl.load(terms.order + term, term < count, 0)
    start = tl.load(terms.starts + at, term < count, 0)
    size = (tl.load(terms.ends + at, term < count, 0) - start).to(tl.int32)
    return start, size, tl.load(terms.weights + at, term < count, 0.0)


@device_function
def add_postings(
    sums: Tile, segment: Tile, terms: Tile, count: Tile, base: Tile, slope: Tile, scale: Tile,
    TEXT: tl.constexpr, EXACT: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """Add the postings of `count` `TileTerms` to the sums, where `sums + row` is the address of a row's sum.

    If EXACT, the sums are float64 and the terms are added in order. Otherwise they are int32, and what each posting
    adds is multiplied by `scale` and truncated. `base` and `slope` are BM25's.

    A row occurs once in a term's list, so the exact sums need no atomics, only a barrier between one block and the
    next.
    """
    rows, values = segment.rows, segment.data
    REAL: tl.constexpr = tl.float64 if EXACT else tl.float32
    base, slope, block, term = base.to(REAL), slope.to(REAL), tl.arange(0, BLOCK), count * 0
    start, size, weight = _load_term(terms, term, count, EXACT)
    row, stored = tl.load(rows + start + block, block < size), tl.load(values + start + block, block < size, 1.0)
    tl.debug_barrier()
    while term < count:
        live, targets, value, factor = block < size, sums + row, stored.to(REAL), (weight * scale).to(REAL)
        if TEXT:
            length = tl.load(segment.lengths + row, live, 0)
        if size <= BLOCK:
            term += 1
            start, size, weight = _load_term(terms, term, count, EXACT)
        else:
            start, size = start + BLOCK, size - BLOCK
        # The next block is asked for before this one is used. Otherwise the compiler waits for each load in turn.
        row, stored = tl.load(rows + start + block, block < size), tl.load(values + start + block, block < size, 1.0)
        if TEXT:
            value = value / (value + (base + slope * length.to(REAL)))
        if EXACT:  # not with atomics, which many GPUs only imitate for float64
            tl.store(targets, tl.load(targets, live) + factor * value, live)
            tl.debug_barrier()
        else:
            tl.atomic_add(targets, (factor * value).to(tl.int32), live, sem="relaxed")
    tl.debug_barrier()
