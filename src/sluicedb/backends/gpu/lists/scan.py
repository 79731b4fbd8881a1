"""Send queries to their lists, and bound every row there on the matrix units.

Each query has a strip with a page of bounds for each page of its lists. A program decodes a page of rows to float16 on
the chip, multiplies it with the queries that probe its list, and fills in their strips. A bound is stored as the first
16 bits of its distance above the query's level, which is near the best merits. It is minus infinity for no row.
"""

from __future__ import annotations

import triton.language as tl

from sluicedb.backends.gpu.dense.exact_score import ordered_sums
from sluicedb.backends.gpu.lists.fields import codewords
from sluicedb.backends.gpu.runtime.launch import (
    F32,
    F64,
    I32,
    I64,
    U8,
    Int,
    Long,
    Pointer,
    Real,
    Tile,
    device_function,
    formulas,
    kernel,
)
from sluicedb.backends.protocols import lists

LINEAR, CONSTANT, SQUARE, REACH = map(tl.constexpr, (lists.LINEAR, lists.CONSTANT, lists.SQUARE, lists.REACH))
SQUARES, MOVED_SQUARES, LEVEL, START, EXTENT, FACTS = map(tl.constexpr, range(6))  # of a query; its strip is in pages
SPOT, BASE, UNIT, DROP, RECORD = map(tl.constexpr, range(5))  # of a probe. The last three are float32
TOP = tl.constexpr(2.0**14)  # what vectors are scaled to, far from both ends of float16's range


@kernel(unaligned=("queries", "verdicts"))
def prepare(
    queries: F32, batch: Int, origin: F32, verdicts: I32, facts: F64, moved: F32, halves: Pointer, counts: I32,
    count: Int, DIM: tl.constexpr, METRIC: tl.constexpr, WIDTH: tl.constexpr, PADDED: tl.constexpr,
    CODED: tl.constexpr, ROWS: tl.constexpr,
) -> None:  # fmt: skip
    """Check and move queries, and clear the lists' counts. In `halves`, each subvector takes PADDED columns."""
    block = tl.arange(0, 256)
    for start in range(tl.program_id(0) * 256, count, tl.num_programs(0) * 256):
        tl.store(counts + start + block, 0, start + block < count)
    at = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    live, starts = at < batch, queries + at * DIM
    squares = ordered_sums(starts, live, facts, DIM, "")[1]
    good = formulas.acceptable(squares, METRIC == "cosine")
    tl.store(verdicts + at, tl.where(good, 0, 1), live)
    scale = tl.where(good, 1 / tl.sqrt(squares) if METRIC == "cosine" else 1.0, 0.0)[:, None]
    sums = tl.zeros((ROWS, 256), tl.float64)
    for start in range(0, DIM, 256):
        columns = start + block[None, :]
        inside = live[:, None] & (columns < DIM)
        given = tl.load(starts[:, None] + columns, inside & good[:, None], 0.0).to(tl.float64)
        p = (given * scale - tl.load(origin + columns, columns < DIM, 0.0)).to(tl.float32)
        tl.store(moved + at[:, None] * DIM + columns, p, inside)
        sums += p.to(tl.float64) * p.to(tl.float64)
    moved_squares = tl.sum(sums, 1)
    tl.store(facts + at * FACTS + SQUARES, squares, live)
    tl.store(facts + at * FACTS + MOVED_SQUARES, moved_squares, live)
    scale = tl.where(moved_squares > 0, TOP / tl.sqrt(moved_squares), 0.0)[:, None]
    tl.debug_barrier()
    for start in range(0, CODED, 256):
        places = start + block[None, :]
        columns = places // PADDED * WIDTH + places % PADDED
        p = tl.load(
            moved + at[:, None] * DIM + columns, live[:, None] & (places % PADDED < WIDTH) & (columns < DIM), 0.0
        )
        half = (p.to(tl.float64) * scale).to(tl.float32).to(tl.float16)
        tl.store(halves + at[:, None] * CODED + places, half, live[:, None] & (places < CODED))


@kernel()
def route(
    probed: I64, ranks: F32, batch: Int, probes: Int, bias: F32, residual: Int, distances: Int, cosine: Int,
    sizes: I32,
    margins: F32, unit: Real, flushed: Real, room: Int, facts: F64, records: I32, grouped: Int, counts: I32,
    members: I32, PAGE: tl.constexpr, ROWS: tl.constexpr, PROBES: tl.constexpr,
) -> None:  # fmt: skip
    """Make a record for each probe and, if they are `grouped`, enter it among its list's `members` [lists, batch].

    `counts` has the pages given to strips, then each list's members. A query that would pass `room` gets no strip.
    """
    q = (tl.program_id(0) * ROWS + tl.arange(0, ROWS))[:, None]
    live = q < batch
    squares = tl.load(facts + q * FACTS + MOVED_SQUARES, live, 0.0)
    length, extent = tl.sqrt(squares), tl.zeros((ROWS, 1), tl.int32)
    for start in range(0, probes, PROBES):
        turn = start + tl.arange(0, PROBES)[None, :]
        asked = live & (turn < probes)
        extent += tl.sum(tl.cdiv(tl.load(sizes + tl.load(probed + q * probes + turn, asked, 0), asked, 0), PAGE), 1)[
            :, None
        ]
    spot = tl.atomic_add(counts, tl.sum(extent), sem="relaxed") + tl.cumsum(extent, 0) - extent
    fits = live & (spot + extent <= room)
    tl.store(facts + q * FACTS + START, spot.to(tl.float64), live)
    tl.store(facts + q * FACTS + EXTENT, tl.where(fits, extent, 0).to(tl.float64), live)
    nearest = tl.load(bias + tl.load(probed + q * probes, live, 0))
    level = (tl.load(ranks + q * probes, live, 0.0) - nearest * (1 - distances)) * residual
    for start in range(0, probes, PROBES):
        turn = start + tl.arange(0, PROBES)[None, :]
        pair, asked = q * probes + turn, fits & (turn < probes)
        owner = tl.load(probed + pair, asked, 0)
        pages = tl.cdiv(tl.load(sizes + owner, asked, 0), PAGE)
        margin, record = margins + 4 * owner, records + pair.to(tl.int64) * RECORD
        slack = length * (tl.load(margin + LINEAR) + flushed) + tl.load(margin + CONSTANT)
        base = (tl.load(ranks + pair, asked, 0.0).to(tl.float64) - tl.load(bias + owner)) * residual
        base += slack + squares * tl.load(margin + SQUARE)
        if cosine == 0:  # the level can come off here, at the price of rounding sums as large as it is
            base += tl.abs(level).to(tl.float64) * 2.0**-21 - level
        step = length * tl.where(unit > 0, unit, tl.load(margin + REACH).to(tl.float64) / TOP) / TOP
        tl.store(record + SPOT, spot + tl.cumsum(pages, 1) - pages, asked)
        tl.store(record + BASE, base.to(tl.float32).to(tl.int32, bitcast=True), asked)
        tl.store(record + UNIT, step.to(tl.float32).to(tl.int32, bitcast=True), asked)
        tl.store(record + DROP, level.to(tl.int32, bitcast=True), asked)
        if grouped:
            place = tl.atomic_add(counts + 1 + owner, 1, asked, sem="relaxed")
            tl.store(members + owner * batch + place, pair, asked)
        spot += tl.sum(pages, 1)[:, None]
    tl.store(facts + q * FACTS + LEVEL, level.to(tl.float64), live)


@device_function
def _narrowed(
    rows: Tile, filled: Tile, anchor: Tile, scale: Tile, base: Tile, DIM: tl.constexpr, STEP: tl.constexpr
) -> Tile:
    """STEP columns of the residuals of whole rows, in float16."""
    columns = base + tl.arange(0, STEP)[None, :]
    inside = (columns < DIM) | (DIM % STEP == 0)
    x = tl.load(rows.to(tl.pointer_type(tl.float32)) + columns, inside, 0.0) - tl.load(anchor + columns, inside, 0.0)
    return tl.where(filled[:, None], x * scale, 0.0).to(tl.float16)


@device_function
def _real(record: Tile, field: tl.constexpr) -> Tile:
    return tl.load(record + field).to(tl.float32, bitcast=True)[:, None]


@kernel(fused=True, unaligned=("allowed",))
def scan(
    codes: U8, rows: I32, terms: F32, sizes: I32, first: I32, order: I32, margins: F32, allowed: U8,
    words: Pointer, anchors: F32, halves: Pointer, probed: I64, records: I32, grouped: Int, counts: I32, members: I32,
    batch: Long, probes: Int, shares: Int, strips: Pointer, visited: I64, FILTERED: tl.constexpr,
    DIM: tl.constexpr, COSINE: tl.constexpr, SIZE: tl.constexpr, SUBVECTORS: tl.constexpr, BITS: tl.constexpr,
    PADDED: tl.constexpr, CODED: tl.constexpr, PAGE: tl.constexpr, QUERIES: tl.constexpr, STEP: tl.constexpr,
) -> None:  # fmt: skip
    """`shares` programs divide the pages of a list between them if probes are `grouped`, and else those of one probe.

    `visited` gets the list and the page for each page of the strips.
    """
    job, share, lanes = tl.program_id(0) // shares, (tl.program_id(0) % shares).to(tl.int64), tl.arange(0, PAGE)
    owner, asking = job.to(tl.int64), 1
    if grouped:
        asking = tl.load(counts + 1 + job)
    else:
        owner = tl.load(probed + job)
    size, chain = tl.load(sizes + owner), order + tl.load(first + owner)
    begin = (tl.cdiv(size, PAGE) * share // shares).to(tl.int32)
    end = (tl.cdiv(size, PAGE) * (share + 1) // shares).to(tl.int32)
    for start in range(0, tl.where(begin < end, asking, 0), QUERIES):
        turn = start + tl.arange(0, QUERIES)
        pairs = tl.load(members + owner * batch + tl.minimum(turn, asking - 1), turn * 0 < grouped, job)
        asked, record = turn < asking, records + pairs.to(tl.int64) * RECORD
        coded = (halves + (pairs // probes).to(tl.int64) * CODED)[:, None] + tl.arange(0, STEP)[None, :]
        spots, unit, base = tl.load(record + SPOT), _real(record, UNIT), _real(record, BASE)
        level, upcoming = _real(record, DROP), tl.load(chain + begin)
        for link in range(begin, end):
            page, upcoming = upcoming.to(tl.int64), tl.load(chain + tl.minimum(link + 1, end - 1))
            starts, wanted = (codes + page * (PAGE * SIZE) + lanes * SIZE)[:, None], lanes < size - link * PAGE
            total = tl.zeros((QUERIES, PAGE), tl.float32)
            for column in range(0, CODED, STEP):
                if BITS == 0:
                    scale = TOP / tl.load(margins + 4 * owner + REACH)
                    x = _narrowed(starts, wanted, anchors + owner * DIM, scale, column, DIM, STEP)
                else:
                    x = codewords(starts, words, column, SUBVECTORS, BITS, PADDED, STEP)
                total = tl.dot(tl.load(coded + column), x.T, total)
            if FILTERED:
                wanted = tl.load(allowed + tl.load(rows + page * PAGE + lanes), wanted, 0) != 0
            term, total = tl.load(terms + page * PAGE + lanes), total * unit + base
            if COSINE:
                total, term = total * tl.where(wanted, term, 0.0)[None, :] - level, 0.0
            total += tl.where(wanted, term, float("-inf"))[None, :]
            places = (spots + link).to(tl.int64)
            leading = (total.to(tl.int32, bitcast=True) >> 16).to(tl.int16)
            tl.store(strips + places[:, None] * PAGE + lanes[None, :], leading, asked[:, None])
            tl.store(visited + places, owner << 32 | page, asked)
