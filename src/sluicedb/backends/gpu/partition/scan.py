"""Screen each page of an ordered sketch for the queries that probe its list.

`plan_tasks` pairs each page with tiles of its list's queries, and `scan_pages` takes those tasks in turn. It reads a
page a tile of rows at a time. For each query, a word keeps what the tiles had in two adjacent places: a bit for each
row that passed. When looking for seeds, a word has one place's highest bound and its tile.
"""

from __future__ import annotations

import triton.language as tl

from sluicedb.backends.gpu.dense import arguments as fields
from sluicedb.backends.gpu.dense.arguments import FIELDS, PLANE, KeptKeys, QueryState, TableArrays
from sluicedb.backends.gpu.dense.masks import SLOT_MASK, SlotFilter
from sluicedb.backends.gpu.dense.scan import load_columns, tile_bounds
from sluicedb.backends.gpu.partition.arguments import (
    NO_PEAK,
    OUTCOME,
    OVERFLOWED,
    TILE_ROWS,
    TILES,
    WORDS,
    Bitmaps,
    Members,
    Pages,
    Tasks,
    position_of_bit,
)
from sluicedb.backends.gpu.runtime.launch import I8, Int, Tile, device_function, kernel
from sluicedb.backends.gpu.selection.keys import float_of, ordered_int, pack_key

NOTHING = tl.constexpr(-(2**31))


@kernel()
def plan_tasks(sketch: Pages, pages: Int, members: Members, queries: Int, tasks: Tasks, BLOCK: tl.constexpr) -> None:
    """Queue a task for each page and so many `queries` of its list. A page's are adjacent, so they share the cache."""
    page = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    entry, inside = sketch.pages + page * 3, page < pages
    start, stop = tl.load(entry, inside, 0), tl.minimum(tl.load(entry + 1, inside, 0), sketch.filled)
    number = tl.load(entry + 2, inside, 0)
    count = tl.load(members.counts + number, start < stop, 0)
    tiles = tl.cdiv(count, queries)
    at = tl.atomic_add(tasks.total, tl.sum(tiles), sem="relaxed") + tl.cumsum(tiles, 0) - tiles
    for tile in range(tl.max(tiles)):
        first, left = number * members.capacity.to(tl.int32) + tile * queries, count - tile * queries
        task = tl.reshape(tl.join(tl.join(start, first), tl.join(stop, left)), (BLOCK, 4))
        tl.store(tasks.queue + (at + tile)[:, None] * 4 + tl.arange(0, 4)[None, :], task, (tile < tiles)[:, None])


@device_function
def _row_bits(
    sketch: Pages, allowed: SlotFilter, start: Tile, stop: Tile, PLANES: tl.constexpr, PEAKS: tl.constexpr
) -> Tile:
    """The words of a page, with a bit for each eligible row, and likewise for outliers. With PEAKS, a bit is a tile."""
    if PEAKS:
        bit = tl.arange(0, TILES)[None, :]
        position = start + bit * TILE_ROWS + tl.arange(0, TILE_ROWS)[:, None]
    else:
        bit = tl.arange(0, 32)[None, :]
        position = position_of_bit(start, tl.arange(0, WORDS)[:, None], bit)
    inside = position < stop
    masked = tl.where(allowed.kind == SLOT_MASK, inside, False)
    eligible = inside & (tl.load(allowed.slots + tl.load(sketch.slots + position, masked, 0), masked, 1) != 0)
    outliers = tl.zeros((position.shape[0],), tl.int32)
    if PLANES:
        outliers = tl.sum((tl.load(sketch.outliers + position, inside, 0).to(tl.int32) >> PLANES - 1 & 1) << bit, 1)
    return tl.sum(eligible.to(tl.int32) << bit, 1)[None, :], outliers[None, :]


@device_function
def _append_sign(bits: Tile, value: Tile) -> Tile:
    """Shift the sign bit of `value` into `bits` from below, which is one instruction."""
    return bits << 1 | value >> 31 & 1


@device_function
def _keep_bitmaps(words: Tile, start: Tile, q: Tile, queries: QueryState, bitmaps: Bitmaps) -> None:
    """Store the words of each query for which any row passed."""
    counts, wanted = queries.counts + q * FIELDS, tl.max((words != 0).to(tl.int32), 1)
    at = tl.atomic_add(bitmaps.total, tl.sum(wanted).to(tl.int64), sem="relaxed") + tl.cumsum(wanted, 0) - 1
    nth = tl.atomic_add(counts + fields.CANDIDATES, 1, wanted != 0, sem="relaxed")
    fits = (at < bitmaps.capacity) & (nth < bitmaps.most)
    at = tl.where((wanted != 0) & fits, at, -1).to(tl.int32)
    tl.store(counts + OUTCOME, OVERFLOWED, (wanted != 0) & (at < 0))
    tl.store(bitmaps.of_queries + q * bitmaps.most + nth, at, (wanted != 0) & (nth < bitmaps.most))
    tl.store(bitmaps.starts + at, start, at >= 0)
    tl.store(bitmaps.words + (at[:, None] * WORDS + tl.arange(0, WORDS)[None, :]), words, at[:, None] >= 0)


@device_function
def _keep_peaks(best: Tile, start: Tile, q: Tile, asked: Tile, queries: QueryState, kept: KeptKeys) -> None:
    """Add to each query's kept keys the highest bounds, with their positions. A row with none still takes a place."""
    local = tl.arange(0, TILE_ROWS)[None, :]
    at = tl.atomic_add(queries.counts + q * FIELDS + fields.KEPT, TILE_ROWS, asked, sem="relaxed")[:, None] + local
    position = tl.where(best == NOTHING, at, start + (best & TILES - 1) * TILE_ROWS + local)  # keys must be distinct
    keys = pack_key(tl.maximum(best, NO_PEAK), position)
    tl.store(kept.keys + q[:, None] * kept.capacity + at, keys, asked[:, None] & (at < kept.capacity))


@kernel(fused=True, direct_loads=True)
def scan_pages(
    sketch: Pages, terms: TableArrays, allowed: SlotFilter, members: Members, tasks: Tasks, queries: QueryState,
    query_codes: I8, bitmaps: Bitmaps, kept: KeptKeys,
    PLANES: tl.constexpr, WIDTH: tl.constexpr, QUERY_WIDTH: tl.constexpr, STEP: tl.constexpr, QUERIES: tl.constexpr,
    PEAKS: tl.constexpr,
) -> None:  # fmt: skip
    """Mark the positions that reach their query's threshold or, with PEAKS, keep some that have high bounds.

    PLANES is 0 for the 8-bit sketch, whose `terms` are by position.
    """
    ROW_BYTES: tl.constexpr = PLANE if PLANES else WIDTH
    for turn in tl.range(tl.program_id(0), tl.load(tasks.total), tl.num_programs(0), num_stages=1, disable_licm=True):
        task, nth = tasks.queue + turn * 4, tl.arange(0, QUERIES)
        start, stop, asked = tl.load(task), tl.load(task + 1), nth < tl.load(task + 3)
        q = tl.load(members.queries + tl.load(task + 2) + nth, asked, 0).to(tl.int32)
        codes, query_starts, resident = sketch.codes + start.to(tl.int64) * ROW_BYTES, query_codes + q * QUERY_WIDTH, ()
        threshold = tl.load(queries.counts + q * FIELDS + fields.BOUND_THRESHOLD)[:, None]
        if PLANES:  # whose bounds are whole numbers
            threshold = tl.ceil(tl.minimum(tl.maximum(float_of(threshold), -(2.0**30)), 2.0**30)).to(tl.int32)
            for plane in tl.static_range(PLANES):
                resident += (load_columns(query_starts + plane * PLANE, asked, 0, PLANE, PLANE),)  # type: ignore[assignment]
        else:  # halved, as the bounds are, so that their difference cannot overflow
            threshold >>= 1
            factors = tl.load(queries.factors + q * 2)[None, :], tl.load(queries.factors + q * 2 + 1)[None, :], 0
        eligible, outliers = _row_bits(sketch, allowed, start, stop, PLANES, PEAKS)
        found = tl.full((QUERIES, TILE_ROWS if PEAKS else WORDS), NOTHING if PEAKS else 0, tl.int32)
        tiles = tl.cdiv(stop - start, TILE_ROWS)
        for tile in range(tiles):
            row, bound = tl.arange(0, TILE_ROWS) + tile * TILE_ROWS, tl.zeros((QUERIES, TILE_ROWS), tl.int32)
            starts, read = codes + row * ROW_BYTES, row < stop - start
            if PLANES:
                for plane in tl.static_range(PLANES):
                    x = load_columns(starts + plane * sketch.plane_bytes, read, 0, PLANE, PLANE)
                    bound = tl.dot(resident[plane], x.T, bound, out_dtype=tl.int32)
            else:
                for column in range(0, WIDTH, STEP):
                    x = load_columns(starts, read, column, WIDTH, STEP)
                    y = load_columns(query_starts, asked, column, WIDTH, STEP)
                    bound = tl.dot(y, x.T, bound, out_dtype=tl.int32)
                scale, bias = tl.load(terms.scales + start + row, read), tl.load(terms.biases + start + row, read)
                row_terms = scale, bias, tl.load(terms.errors + start + row, read), read
                bound = ordered_int(tile_bounds(bound.T, row_terms, factors, "l2", 8, False)).T
            if PEAKS:
                tagged = (bound * TILES if PLANES else bound & -TILES) + tile
                found = tl.maximum(found, tl.where((eligible & ~outliers) >> tile & 1 != 0, tagged, NOTHING))
            else:
                even, odd = tl.split(tl.reshape(((bound if PLANES else bound >> 1) - threshold), (QUERIES, WORDS, 2)))
                found = _append_sign(_append_sign(found, even), odd)
        if PEAKS:
            _keep_peaks(found, start, q, asked, queries, kept)
        else:
            passed = ~found << 32 - 2 * tiles
            _keep_bitmaps(tl.where(asked[:, None], (passed | outliers) & eligible, 0), start, q, queries, bitmaps)
