"""Scan lists for one query at a time.

A table of the query's products with the codewords is rounded to bytes, and summed for 64 rows at once. The k best lower
bounds so far set a limit, and rows whose upper bounds reach it wait in a queue. If many still do when it is drained,
they get closer bounds from the unrounded table. That leaves little more than k rows to be decoded and scored.
"""

import math
from typing import NamedTuple

import numpy as np

from sluicedb.backends.cpu.dense.exact_score import similarity, squared_norm, widen
from sluicedb.backends.cpu.lists.fields import LOOKUPS_PER_NS, PAGE, decode, screen, sum_entries
from sluicedb.backends.cpu.lists.panels import tabulate
from sluicedb.backends.cpu.lists.pools import COUNT, FLOOR, assured, new_pools, offer, settle, wanted
from sluicedb.backends.cpu.lists.views import LIST, Prepared, Shelf, Words, is_eligible, new_row, new_wide
from sluicedb.backends.cpu.runtime import scratch
from sluicedb.backends.cpu.selection.heap import key_similarity
from sluicedb.backends.protocols.lists import CONSTANT, LINEAR, SQUARE, CodeSpec
from sluicedb.core.arrays import Array
from sluicedb.host import threads
from sluicedb.host.buffers import empty_aligned
from sluicedb.host.intrinsics import fetch_add, lowest_bit, prefetch
from sluicedb.host.jit import COSINE, L2, Integer, helper, inlined_helper, kernel

HALF_STEP = 0.51  # by which an entry is off, with room for the rounding of the float32 sums
QUEUE = 1024  # rows that may wait, beyond 16 for each hit


class Desk(NamedTuple):
    """A thread's scratch."""

    products: Array
    lows: Array
    tables: Array
    uppers: Array
    floors: Array  # a pool of lower bounds
    places: Array  # the queue's slots and lists
    ranges: Array  # and its upper bounds, anchors' products and slacks
    wide: Array  # the query in float64
    words: Array
    row: Array  # [1, dim], the start of `words`


def _new_desk(shape: CodeSpec, k: int) -> Desk:
    row, entries, queue = new_row(shape), max(PAGE, 1 << shape.bits), QUEUE + 16 * min(k, 2**14)
    tables = empty_aligned((shape.subvectors + 7, entries), np.dtype(np.uint8))
    tables[shape.subvectors :] = 0
    return Desk(
        empty_aligned((shape.subvectors, entries), np.dtype(np.float32)), np.empty(shape.subvectors, np.float32),
        tables, np.empty(PAGE, np.float32), new_pools(1, k)[0], np.empty((queue, 2), np.int64),
        np.empty((queue, 3)), new_wide(1, shape.dim), row, row[None, : shape.dim],
    )  # fmt: skip


@helper
def _make_tables(book: Words, moved: Array, q: int, desk: Desk) -> tuple[float, float]:
    """Returns the value of a step of a table, and that of a sum of no steps."""
    products, lows, tables = desk.products, desk.lows, desk.tables
    span = offset = 0.0
    for part in range(book.sizes[0]):
        lows[part], high = tabulate(book.panels, part, moved, q, products)
        span, offset = max(span, high - lows[part]), offset + lows[part]
    step = max(span / 255, 2.0**-120)
    scale = np.float32(1 / step)
    for part in range(book.sizes[0]):
        low = lows[part]
        for j in range(1 << book.sizes[1]):
            tables[part, j] = np.int32((products[part, j] - low) * scale + np.float32(0.5))
    return step, offset


@helper
def _merit(value: float, moved_squares: float, metric: int) -> float:
    return (value + moved_squares) / 2 if metric == L2 else value


@inlined_helper
def _note(floors: Array, upper: float, doubt: float, slot: Integer, limit: float) -> float:
    """Count a row's lower bound. Returns the new limit."""
    lower = np.float64(np.float32(upper - 2 * doubt))
    return (
        max(limit, assured(floors)) if lower > limit and offer(floors, lower, slot & LIST, np.bool_(False)) else limit
    )


@helper
def _narrow(book: Words, shelf: Shelf, desk: Desk, waiting: int, limit: float) -> float:
    """Give the queue's rows closer bounds, if that is worth it. Returns the new limit."""
    floors, ranges, cosine = desk.floors, desk.ranges, book.metric == COSINE
    settle(floors, np.bool_(False))
    limit, reaching = max(limit, assured(floors)), 0
    for i in range(waiting):
        reaching += ranges[i, 0] >= limit
    if 2 * reaching <= 3 * wanted(floors):
        return limit
    floors[COUNT] = 0  # so that no row counts twice
    for i in range(waiting):
        if ranges[i, 0] >= limit:
            slot, slack = desk.places[i, 0], ranges[i, 2]
            start, term = slot // PAGE * shelf.page_bytes + slot % PAGE, shelf.terms[slot // PAGE, slot % PAGE]
            raw = sum_entries(shelf.codes, start, book.sizes[1], desk.products) + ranges[i, 1] + slack
            ranges[i, 0] = raw * term if cosine else raw + term
            limit = _note(floors, ranges[i, 0], slack * term if cosine else slack, slot, limit)
    settle(floors, np.bool_(False))
    return max(limit, assured(floors))


@helper
def _drain(
    book: Words, shelf: Shelf, desk: Desk, waiting: int, best: Array, shared: bool, limit: float, squares: float,
    moved: float,
) -> float:  # fmt: skip
    """Score the queue's rows that can still be hits. Returns the new limit."""
    row, flat, limit = desk.row, desk.row[0], _narrow(book, shelf, desk, waiting, limit)
    zero: Integer = np.int64(0)
    for i in range(waiting):
        if desk.ranges[i, 0] >= limit:
            page, lane, anchor = desk.places[i, 0] // PAGE, desk.places[i, 0] % PAGE, book.anchors[desk.places[i, 1]]
            decode(shelf.codes, page * shelf.page_bytes + lane, np.int64(PAGE), book.words, book.sizes, desk.words)
            for j in range(len(flat)):
                flat[j] += anchor[j]
            value = similarity(row, zero, desk.wide, zero, squares, book.metric)
            value = 0.0 if math.isnan(value) else value  # a zero vector has no cosine
            if offer(best, value, np.int64(shelf.rows[page, lane]), shared):
                limit = max(limit, _merit(assured(best), moved, book.metric))
    return limit


@kernel
def _scan(
    cursor: Array, book: Words, shelf: Shelf, allowed: Array, queries: Array, moved: Array, probed: Array, least: float,
    pools: Array, shares: int, desk: Desk,
) -> None:  # fmt: skip
    """A thread takes one query's share of every list at a time."""
    shared, cosine, floors = shares > 1, book.metric == COSINE, desk.floors
    while True:
        item = fetch_add(cursor, 1)
        if item >= len(queries) * shares:
            break
        q, share = item // shares, item % shares
        best = pools[q]
        waiting: Integer = np.int64(0)
        floors[COUNT] = floors[FLOOR] = 0
        widen(queries, q, desk.wide[0])
        squares, moved_squares = squared_norm(queries, q), squared_norm(moved, q)
        step, offset = _make_tables(book, moved, q, desk)
        limit = _merit(least, moved_squares, book.metric)
        for j in range(probed.shape[1]):
            owner, upcoming = probed[q, j] & LIST, probed[q, min(j + 1, probed.shape[1] - 1)] & LIST
            margins, first, pages = shelf.margins[owner], shelf.first[owner], -(-shelf.sizes[owner] // PAGE)
            slack = math.sqrt(moved_squares) * margins[LINEAR] + margins[CONSTANT] + moved_squares * margins[SQUARE]
            along = (np.float64(key_similarity(probed[q, j])) - book.bias[owner]) * book.residual
            doubt = slack + HALF_STEP * step * book.sizes[0]
            base = along + offset + doubt
            start, stop = pages * share // shares, pages * (share + 1) // shares
            for link in range(start, stop):
                page, left = np.int64(shelf.order[first + link]), shelf.sizes[owner] - link * PAGE
                lanes = -1 if left >= PAGE else (1 << left) - 1
                later = first + link + 1 if link + 1 < stop else min(shelf.first[upcoming], len(shelf.order) - 1)
                ahead = np.int64(shelf.order[later])
                for byte in range(0, 4 * PAGE, 64):
                    prefetch(shelf.terms, ahead, byte)
                lanes &= screen(
                    shelf.codes, page * shelf.page_bytes, ahead * shelf.page_bytes, desk.tables, book.sizes,
                    shelf.terms, page, (np.float32(step), np.float32(base), np.float32(limit)), cosine, desk.uppers,
                )  # fmt: skip
                while lanes:
                    lane = lowest_bit(lanes)
                    lanes &= lanes - 1
                    if (len(allowed) or len(shelf.stamps)) and not is_eligible(shelf, allowed, page, lane):
                        continue
                    upper, slot = np.float64(desk.uppers[lane]), page * PAGE + lane
                    limit = _note(floors, upper, doubt * shelf.terms[page, lane] if cosine else doubt, slot, limit)
                    desk.places[waiting, 0], desk.places[waiting, 1] = slot, owner
                    desk.ranges[waiting, 0], desk.ranges[waiting, 1], desk.ranges[waiting, 2] = upper, along, slack
                    waiting += 1
                    if waiting == len(desk.places):
                        limit = _drain(book, shelf, desk, waiting, best, shared, limit, squares, moved_squares)
                        waiting = np.int64(0)
        _drain(book, shelf, desk, waiting, best, shared, limit, squares, moved_squares)


def scan(
    prepared: Prepared, shelf: Shelf, allowed: Array, queries: Array, moved: Array, probed: Array, least: float,
    pools: Array, k: int,
) -> None:  # fmt: skip
    """Bring each query's k best rows into its pool. An empty `allowed` allows all."""
    shape, words, (batch, probes) = prepared.book.shape, prepared.words, probed.shape
    each = PAGE * len(shelf.order) * probes / len(shelf.sizes) * shape.subvectors / LOOKUPS_PER_NS
    shares = max(1, min(threads.CORES // batch, int(each // threads.MIN_NS_PER_THREAD)))

    def work(cursor: Array) -> None:
        with scratch.borrow(_new_desk, shape, k) as desk:
            _scan(cursor, words, shelf, allowed, queries, moved, probed, least, pools, shares, desk)

    threads.run_parallel(work, batch * (each + (shape.dim << shape.bits) / 16 + k * (200 + shape.dim)), batch * shares)
