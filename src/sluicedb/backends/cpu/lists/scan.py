"""Scan lists for one query at a time.

A table of the query's products with the codewords is rounded to bytes, and summed for 64 rows at once. The k best lower
bounds so far set a limit. Rows whose upper bounds reach it wait in a queue, and few still do when it is drained.
"""

import math
from typing import NamedTuple

import numpy as np

from sluicedb.arrays import Array
from sluicedb.backends.cpu.best import UNFILLED, key_gain, rank_key, replace_worst
from sluicedb.backends.cpu.jit import COSINE, L2, Integer, Value, formulas, helper, kernel
from sluicedb.backends.cpu.lists.fields import PAGE, decode, screen
from sluicedb.backends.cpu.lists.panels import GROUP, rank_panel, tabulate
from sluicedb.backends.cpu.machine import fetch_add, lowest_bit, prefetch
from sluicedb.backends.cpu.score import gain, squared_norm, widen
from sluicedb.backends.lists import CONSTANT, LINEAR, SQUARE

BLOCK = 32  # queries that share a panel of centroids while it is in the cache
HALF_STEP = 0.51  # by which an entry is off, with room for the rounding of the float32 sums


class Words(NamedTuple):
    """What a scan reads of a book."""

    metric: int
    residual: bool
    sizes: tuple[int, int, int]  # subvectors, bits and width
    panels: Array
    words: Array  # the codebooks, flat and padded
    anchors: Array
    bias: Array


class Shelf(NamedTuple):
    """What a scan reads of the pages."""

    codes: Array  # flat
    page_bytes: int
    rows: Array
    terms: Array
    sizes: Array
    first: Array
    order: Array
    margins: Array
    allowed: Array


class Desk(NamedTuple):
    """A thread's scratch."""

    products: Array
    lows: Array
    tables: Array
    uppers: Array
    floors: Array  # a heap of the keys of lower bounds
    places: Array  # the queue's slots and lists
    ranges: Array  # and its lower and upper bounds
    wide: Array  # the query in float64
    words: Array
    row: Array  # [1, dim], the start of `words`


@kernel
def move(queries: Array, metric: int, origin: Array, moved: Array) -> int:
    """Make each query's `p`. Returns the position of the first bad query, or -1."""
    for q in range(len(queries)):
        squares = squared_norm(queries, q)
        if not formulas.acceptable(squares, metric == COSINE):
            return q
        scale = 1 / math.sqrt(squares) if metric == COSINE else 1.0
        for j in range(queries.shape[1]):
            moved[q, j] = queries[q, j] * scale - origin[j]
    return -1


@kernel
def rank_lists(cursor: Array, panels: Array, bias: Array, moved: Array, ranks: Array) -> None:
    while True:
        start = fetch_add(cursor, BLOCK)
        if start >= len(ranks):
            break
        for panel in range(len(panels)):
            for query in range(start, min(start + BLOCK, len(ranks)), GROUP):
                rank_panel(panels, panel, bias, moved, query, ranks)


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


@helper
def _drain(
    book: Words, shelf: Shelf, desk: Desk, waiting: int, best: Array, limit: float, squares: float, moved: float
) -> float:
    """Score the queue's rows, first those that set the limit. Returns the new limit."""
    row, anchors, first_limit = desk.row, book.anchors, limit
    zero: Integer = np.int64(0)
    for sweep in range(2):
        for i in range(waiting):
            if (desk.ranges[i, 0] >= first_limit) == (sweep == 1) or desk.ranges[i, 1] < limit:
                continue
            page, lane, owner = desk.places[i, 0] // PAGE, desk.places[i, 0] % PAGE, desk.places[i, 1]
            decode(shelf.codes, page * shelf.page_bytes + lane, np.int64(PAGE), book.words, book.sizes, desk.words)
            for j in range(row.shape[1]):
                row[0, j] += anchors[owner, j]
            value = gain(row, zero, desk.wide, zero, squares, book.metric)
            key = rank_key(0.0 if math.isnan(value) else value, shelf.rows[page, lane])  # a zero vector has no cosine
            if key < best[0]:
                replace_worst(best, len(best), key)
                if best[0] != UNFILLED:
                    limit = max(limit, _merit(np.float64(key_gain(best[0])), moved, book.metric))
    return limit


@kernel
def scan(
    cursor: Array, book: Words, shelf: Shelf, queries: Array, moved: Array, probed: Array, ranks: Array, least: float,
    keys: Array, desk: Desk,
) -> None:  # fmt: skip
    """Fill `keys` [queries, shares, k] with heaps, each of the best rows in its share of every list."""
    shares, cosine, floors, allowed = keys.shape[1], book.metric == COSINE, desk.floors, shelf.allowed
    while True:
        item = fetch_add(cursor, 1)
        if item >= len(queries) * shares:
            break
        q, share = item // shares, item % shares
        best = keys[q, share]
        waiting: Integer = np.int64(0)
        best[:], floors[:] = UNFILLED, UNFILLED
        widen(queries, q, desk.wide[0])
        squares, moved_squares = squared_norm(queries, q), squared_norm(moved, q)
        step, offset = _make_tables(book, moved, q, desk)
        limit = _merit(least, moved_squares, book.metric)
        for j in range(probed.shape[1]):
            owner, upcoming = probed[q, j], probed[q, min(j + 1, probed.shape[1] - 1)]
            margins, first, pages = shelf.margins[owner], shelf.first[owner], -(-shelf.sizes[owner] // PAGE)
            slack = math.sqrt(moved_squares) * margins[LINEAR] + margins[CONSTANT] + moved_squares * margins[SQUARE]
            slack += HALF_STEP * step * book.sizes[0]
            base = (np.float64(ranks[q, j]) - book.bias[owner]) * book.residual + offset + slack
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
                    if len(allowed) and not allowed[shelf.rows[page, lane]]:
                        continue
                    upper = desk.uppers[lane]
                    lower: Value = np.float32(upper - 2 * slack * (shelf.terms[page, lane] if cosine else 1))
                    if lower > limit and rank_key(lower, 0) < floors[0]:
                        replace_worst(floors, len(floors), rank_key(lower, 0))
                        if floors[0] != UNFILLED:
                            limit = max(limit, key_gain(floors[0]))
                    desk.places[waiting, 0], desk.places[waiting, 1] = page * PAGE + lane, owner
                    desk.ranges[waiting, 0], desk.ranges[waiting, 1] = lower, upper
                    waiting += 1
                    if waiting == len(desk.places):
                        limit, waiting = _drain(book, shelf, desk, waiting, best, limit, squares, moved_squares), 0
        _drain(book, shelf, desk, waiting, best, limit, squares, moved_squares)


@kernel
def rescore(
    cursor: Array, vectors: Array, metric: int, queries: Array, slots: Array, ids: Array, keys: Array, wide: Array
) -> None:
    zero: Integer = np.int64(0)
    while True:
        q = fetch_add(cursor, 1)
        if q >= len(queries):
            break
        widen(queries, q, wide[0])
        squares = squared_norm(queries, q)
        for i in range(ids.shape[1]):
            for byte in range(0, min(2048, vectors.strides[0]), 64):
                prefetch(vectors, slots[q, min(i + 2, ids.shape[1] - 1)], byte)
            if ids[q, i] < 0:
                keys[q, i] = UNFILLED
            else:
                keys[q, i] = rank_key(gain(vectors, slots[q, i], wide, zero, squares, metric), ids[q, i])


@kernel
def emit(keys: Array, negate: bool, scores: Array, ids: Array) -> None:
    """Split sorted keys into scores and ids, and pad."""
    for q in range(len(ids)):
        for i in range(ids.shape[1]):
            found = i < keys.shape[1] and keys[q, i] != UNFILLED
            value = key_gain(keys[q, i]) if found else np.float32(-np.inf)
            scores[q, i] = np.float32(0) - value if negate else value
            ids[q, i] = keys[q, i] & 0x7FFFFFFF if found else -1
