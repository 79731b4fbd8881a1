"""Screen each page of an ordered sketch for the queries that probe its list.

A page is read a tile of rows at a time. For each query, and each of a tile's rows, one word keeps what the tiles had in
that place: a bit for each tile whose row passed or, when looking for seeds, the highest bound and its tile.
"""

from __future__ import annotations

import triton.language as tl

from sluicedb.backends.gpu.dense import arguments as fields
from sluicedb.backends.gpu.dense.arguments import FIELDS, PLANE, CandidateList, KeptKeys, QueryState, TableArrays
from sluicedb.backends.gpu.dense.masks import SLOT_MASK, SlotFilter
from sluicedb.backends.gpu.dense.scan import load_columns, tile_bounds
from sluicedb.backends.gpu.partition.arguments import NO_PEAK, Members, Pages
from sluicedb.backends.gpu.runtime.launch import I8, Int, Tile, device_function, kernel
from sluicedb.backends.gpu.selection.keys import float_of, ordered_int, pack_key
from sluicedb.backends.protocols.partition import PAGE_ROWS

ROWS = tl.constexpr(64)
TILES = tl.constexpr(PAGE_ROWS // ROWS.value)
NOTHING = tl.constexpr(-(2**31))


@device_function
def _row_bits(sketch: Pages, allowed: SlotFilter, start: Tile, stop: Tile, PLANES: tl.constexpr) -> Tile:
    """For each of a tile's rows, a bit for each tile of a page in which it is eligible, and likewise for outliers."""
    tile = tl.arange(0, TILES)[None, :]
    position = start + tile * ROWS + tl.arange(0, ROWS)[:, None]
    inside = position < stop
    masked = tl.where(allowed.kind == SLOT_MASK, inside, False)
    eligible = inside & (tl.load(allowed.slots + tl.load(sketch.slots + position, masked, 0), masked, 1) != 0)
    outliers = tl.zeros((ROWS,), tl.int32)
    if PLANES:
        outliers = tl.sum((tl.load(sketch.outliers + position, inside, 0).to(tl.int32) >> PLANES - 1 & 1) << tile, 1)
    return tl.sum(eligible.to(tl.int32) << tile, 1)[:, None], outliers[:, None]


@device_function
def _list_passed(bits: Tile, start: Tile, q: Tile, queries: QueryState, candidates: CandidateList) -> None:
    """Add the position of each set bit to its query's candidates. Few are set, so each takes an atomic of its own."""
    q = tl.broadcast_to(q[None, :], bits.shape)
    while tl.max(bits) != 0:
        lowest = bits & -bits
        tile = (lowest.to(tl.float32).to(tl.int32, bitcast=True) >> 23) - 127  # its exponent as a float
        at = tl.atomic_add(queries.counts + (q * FIELDS + fields.CANDIDATES), 1, bits != 0, sem="relaxed")
        position, stored = start + tile * ROWS + tl.arange(0, ROWS)[:, None], (bits != 0) & (at < candidates.capacity)
        tl.store(candidates.groups + (q * candidates.capacity + at), position, stored)
        bits ^= lowest


@device_function
def _keep_peaks(best: Tile, start: Tile, q: Tile, asked: Tile, queries: QueryState, kept: KeptKeys) -> None:
    """Add to each query's kept keys the highest bounds, with their positions. A row with none still takes a place."""
    local = tl.arange(0, ROWS)[:, None]
    at = tl.atomic_add(queries.counts + q * FIELDS + fields.KEPT, ROWS, asked, sem="relaxed")[None, :] + local
    position = tl.where(best == NOTHING, at, start + (best & TILES - 1) * ROWS + local)  # keys must be distinct
    keys = pack_key(tl.maximum(best, NO_PEAK), position)
    tl.store(kept.keys + q[None, :] * kept.capacity + at, keys, asked[None, :] & (at < kept.capacity))


@kernel(fused=True)
def scan_pages(
    sketch: Pages, terms: TableArrays, allowed: SlotFilter, members: Members, shares: Int, queries: QueryState,
    query_codes: I8, candidates: CandidateList, kept: KeptKeys,
    PLANES: tl.constexpr, WIDTH: tl.constexpr, QUERY_WIDTH: tl.constexpr, STEP: tl.constexpr, QUERIES: tl.constexpr,
    PEAKS: tl.constexpr,
) -> None:  # fmt: skip
    """List the positions that reach their query's threshold or, with PEAKS, keep some that have high bounds.

    A page has `shares` programs, which take its members QUERIES at a time. PLANES is 0 for the 8-bit sketch, whose
    `terms` are by position.
    """
    page, share = sketch.pages + tl.program_id(0) // shares * 3, tl.program_id(0) % shares
    start, stop, number = tl.load(page), tl.minimum(tl.load(page + 1), sketch.filled), tl.load(page + 2)
    count = tl.load(members.counts + number)
    if (share * QUERIES >= count) | (start >= stop):
        return
    eligible, outliers = _row_bits(sketch, allowed, start, stop, PLANES)
    ROW_BYTES: tl.constexpr = PLANE if PLANES else WIDTH
    codes, local = sketch.codes + start.to(tl.int64) * ROW_BYTES, tl.arange(0, ROWS)
    for first in tl.range(share * QUERIES, count, shares * QUERIES, num_stages=1, disable_licm=True):
        nth = first + tl.arange(0, QUERIES)
        asked = nth < count
        q = tl.load(members.queries + number * members.capacity + nth, asked, 0).to(tl.int32)
        query_starts, resident = query_codes + q * QUERY_WIDTH, ()
        threshold = tl.load(queries.counts + q * FIELDS + fields.BOUND_THRESHOLD)
        if PLANES:  # whose bounds are whole numbers
            threshold = tl.ceil(tl.minimum(tl.maximum(float_of(threshold), -(2.0**30)), 2.0**30)).to(tl.int32)
            for plane in tl.static_range(PLANES):
                resident += (load_columns(query_starts + plane * PLANE, asked, 0, PLANE, PLANE).T,)  # type: ignore[assignment]
        else:
            factors = tl.load(queries.factors + q * 2)[None, :], tl.load(queries.factors + q * 2 + 1)[None, :], 0
        threshold = tl.where(asked, threshold, 2**31 - 1)[None, :]
        found = tl.full((ROWS, QUERIES), NOTHING if PEAKS else 0, tl.int32)
        for tile in range(tl.cdiv(stop - start, ROWS)):
            row, bound = local + tile * ROWS, tl.zeros((ROWS, QUERIES), tl.int32)
            starts, read = codes + row * ROW_BYTES, row < stop - start
            if PLANES:
                for plane in tl.static_range(PLANES):
                    x = load_columns(starts + plane * sketch.plane_bytes, read, 0, PLANE, PLANE)
                    bound = tl.dot(x, resident[plane], bound, out_dtype=tl.int32)
            else:
                for column in range(0, WIDTH, STEP):
                    x = load_columns(starts, read, column, WIDTH, STEP)
                    y = load_columns(query_starts, asked, column, WIDTH, STEP).T
                    bound = tl.dot(x, y, bound, out_dtype=tl.int32)
                scale, bias = tl.load(terms.scales + start + row, read), tl.load(terms.biases + start + row, read)
                row_terms = scale, bias, tl.load(terms.errors + start + row, read), read
                bound = ordered_int(tile_bounds(bound, row_terms, factors, "l2", 8, False))
            if PEAKS:
                tagged = (bound * TILES if PLANES else bound & -TILES) + tile
                found = tl.maximum(found, tl.where((eligible & ~outliers) >> tile & 1 != 0, tagged, NOTHING))
            else:
                found |= tl.where(bound >= threshold, 1 << tile, 0)
        if PEAKS:
            _keep_peaks(found, start, q, asked, queries, kept)
        else:
            _list_passed(tl.where(asked[None, :], (found | outliers) & eligible, 0), start, q, queries, candidates)
