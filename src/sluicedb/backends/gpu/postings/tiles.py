"""What the GPU's sparse kernels share. They work on tiles of rows, whose sums lie in scratch that stays in the cache.

Programs claim (tile, query) pairs, with the queries of a tile together, so that they share the postings they read.
"""

from __future__ import annotations

import triton.language as tl

from sluicedb.backends.gpu.postings import plan as postings_plan
from sluicedb.backends.gpu.runtime.launch import I32, I64, Int, Long, Tile, device_function, kernel

SPAN = tl.constexpr(128)
START, END, ORDER, COLUMN, FACTOR, BY_ENTRY, LISTED, SCALE, ERROR = (
    tl.constexpr(getattr(postings_plan, name))
    for name in ("START", "END", "ORDER", "COLUMN", "FACTOR", "BY_ENTRY", "LISTED", "SCALE", "ERROR")
)
SCATTERED = ("rows", "values", "lengths", "allowed", "pointers", "weights", "formula", "claims", "scratch", "offsets")


@kernel(unaligned=("plan",))
def locate(rows: I32, plan: I64, entries: Long, first_tile: Int, tiles: Int, offsets: I64, TILE: tl.constexpr) -> None:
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


@device_function
def claim(claims: Tile, claimed: Tile) -> Tile:
    """The next pair. The counter is never reset: `claimed` is where it stood when this kernel started."""
    tl.debug_barrier()
    return (tl.atomic_add(claims, 1, sem="relaxed") - claimed).to(tl.int32)


@device_function
def is_empty(starts: Tile, ends: Tile, count: Tile, BLOCK: tl.constexpr) -> Tile:
    block, sizes = tl.arange(0, BLOCK), tl.zeros((BLOCK,), tl.int32)
    for at in range(0, count, BLOCK):
        live = at + block < count
        sizes |= (tl.load(ends + at + block, live, 0) - tl.load(starts + at + block, live, 0)).to(tl.int32)
    return tl.max(sizes) == 0


@device_function
def eligible(allowed: Tile, masked: Tile, row_count: Tile, row: Tile) -> Tile:
    return (row < row_count) & (tl.load(allowed + row, row < row_count * masked, 1) != 0)


@device_function
def _entry(terms: Tile, term: Tile, count: Tile, EXACT: tl.constexpr) -> Tile:
    """The start, the size and the weight of a query's list within the tile. Past the last, there are none."""
    starts, ends, weights, order = terms
    at = term if EXACT else tl.load(order + term, term < count, 0)
    start = tl.load(starts + at, term < count, 0)
    return start, (tl.load(ends + at, term < count, 0) - start).to(tl.int32), tl.load(weights + at, term < count, 0.0)


@device_function
def scatter(
    by_row: Tile, lists: Tile, terms: Tile, count: Tile, formula: Tile, scale: Tile,
    TEXT: tl.constexpr, EXACT: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """Add `count` lists to the sums. Unless EXACT, those are int32, of similarities that are scaled and cut."""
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
