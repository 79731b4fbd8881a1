"""The kernels of a multi-vector search. See `protocols.multi`.

`bound_documents` and `score_documents` each write a value for each document and query row, [n, rows of all queries].
`sum_rows` then adds up each query's values.
"""

from __future__ import annotations

from typing import NamedTuple

import triton.language as tl

from sluicedb.backends.gpu.dense.arguments import FIELDS, OFFSET, SQUARES, UNIT, QueryState, TableArrays
from sluicedb.backends.gpu.dense.exact_score import similarities, sum_by_halves
from sluicedb.backends.gpu.dense.scan import load_columns, tile_bounds
from sluicedb.backends.gpu.runtime.launch import F32, I32, I64, Int, Long, Tile, device_function, formulas, kernel
from sluicedb.backends.gpu.selection.keys import ordered_int

NO_KEY = tl.constexpr(-(2**31))  # below that of any bound, even minus infinity


class DocumentLists(NamedTuple):
    """Some columns of the lists of documents, and the queries that have each list."""

    spans: I32  # [lists, stride, 2], from the first of these columns on
    stride: Long
    length: Int  # how many columns
    offsets: I64  # [queries + 1], as in `Matrices`
    sharing: Int  # how many consecutive queries have each list


class RowValues(NamedTuple):
    """A bound or a similarity for each document and query row."""

    best: F32  # [length, width]
    width: Long  # the rows of all the queries


class QueryTile(NamedTuple):
    """What a program holds of some query rows, to bound slots with."""

    starts: Tile  # pointers to their quantised components
    asked: Tile
    resident: Tile  # the first STEP of those components
    bias: Tile
    weight: Tile


@device_function
def _span(lists: DocumentLists, line: Tile, document: Tile) -> Tile:
    """A document's first slot and its number of slots, which is 0 past the end of the list."""
    at, listed = lists.spans + 2 * (line * lists.stride + document), document < lists.length
    start = tl.load(at, listed, 0)
    return start, tl.load(at + 1, listed, 0) - start


@device_function
def _multiply(x: Tile, q: Tile, sums: Tile, QUERIES_FIRST: tl.constexpr) -> Tile:
    """Add the products of slots `x` and query rows `q` to `sums`, which has the query rows first or last."""
    if QUERIES_FIRST:
        sums = tl.dot(q, x.T, sums, out_dtype=tl.int32)
    else:
        sums = tl.dot(x, q.T, sums, out_dtype=tl.int32)
    return sums


@device_function
def _query_tile(
    queries: QueryState, q: Tile, asked: Tile, WIDTH: tl.constexpr, QUERY_WIDTH: tl.constexpr, STEP: tl.constexpr
) -> QueryTile:
    starts, factors = queries.quantised + q * QUERY_WIDTH, queries.factors + q * 2
    bias, weight = tl.load(factors, asked, 0.0)[None, :], tl.load(factors + 1, asked, 1.0)[None, :]
    return QueryTile(starts, asked, load_columns(starts, asked, 0, WIDTH, STEP), bias, weight)


@device_function
def _slot_bounds(
    table: TableArrays, first: Tile, inside: Tile, queries: QueryTile, WIDTH: tl.constexpr, STEP: tl.constexpr,
    QUERIES_FIRST: tl.constexpr,
) -> Tile:  # fmt: skip
    """The bounds [slots, query rows] of the slots from `first` on. Those that are not `inside` get minus infinity."""
    ROWS: tl.constexpr = inside.shape[0]
    QUERIES: tl.constexpr = queries.asked.shape[0]
    local = tl.arange(0, ROWS)
    scale = tl.load(table.scales + first + local, inside, 0.0)
    bias = tl.load(table.biases + first + local, inside, 0.0)
    error = tl.load(table.errors + first + local, inside, 0.0)
    starts = table.codes + first * WIDTH + local * WIDTH
    sums = tl.zeros((QUERIES, ROWS) if QUERIES_FIRST else (ROWS, QUERIES), tl.int32)
    if WIDTH <= STEP:
        sums = _multiply(load_columns(starts, inside, 0, WIDTH, STEP), queries.resident, sums, QUERIES_FIRST)
    else:
        for column in range(0, WIDTH, STEP):
            x = load_columns(starts, inside, column, WIDTH, STEP)
            sums = _multiply(x, load_columns(queries.starts, queries.asked, column, WIDTH, STEP), sums, QUERIES_FIRST)
    terms, query_terms = (scale, bias, error, inside), (queries.bias, queries.weight, 0)
    return tile_bounds(sums.T if QUERIES_FIRST else sums, terms, query_terms, "", 8, False)


@kernel(unaligned=("lists.spans",), fused=True)
def bound_documents(
    table: TableArrays, queries: QueryState, lists: DocumentLists, tiles: Int, shares: Int, out: RowValues,
    WIDTH: tl.constexpr, QUERY_WIDTH: tl.constexpr, ROWS: tl.constexpr, QUERIES: tl.constexpr, STEP: tl.constexpr,
    QUERIES_FIRST: tl.constexpr,
) -> None:  # fmt: skip
    """Write each query row's highest bound in each document.

    The grid is the lists, by `shares` of their documents, by `tiles` of QUERIES query rows. A document is too short for
    a pipeline of loads, so the programs are small, and several share a multiprocessor. With QUERIES_FIRST, each warp
    has its own query rows, and takes their maxima alone. That needs enough of them to go round.
    """
    program = tl.program_id(0)
    tile, share, line = program % tiles, program // tiles % shares, program // (tiles * shares)
    first_row = tl.load(lists.offsets + line * lists.sharing) + tile * QUERIES
    last_row = tl.load(lists.offsets + (line + 1) * lists.sharing)
    q, local = first_row + tl.arange(0, QUERIES), tl.arange(0, ROWS)
    asked = q < last_row
    screened = _query_tile(queries, q, asked, WIDTH, QUERY_WIDTH, STEP)
    start, length = _span(lists, line, share)
    for document in range(share, tl.where(first_row < last_row, lists.length, 0), shares):
        next_start, next_length = _span(lists, line, document + shares)
        best = tl.full((QUERIES,) if QUERIES_FIRST else (ROWS, QUERIES), float("-inf"), tl.float32)
        for done in range(0, length, ROWS):
            first, inside = start.to(tl.int64) + done, local < length - done
            bounds = _slot_bounds(table, first, inside, screened, WIDTH, STEP, QUERIES_FIRST)
            best = tl.maximum(best, tl.max(bounds, 0) if QUERIES_FIRST else bounds)
        tl.store(out.best + document * out.width + q, best if QUERIES_FIRST else tl.max(best, 0), asked)
        start, length = next_start, next_length


@device_function
def _may_improve(keys: Tile, best: Tile, unit: Tile, offset: Tile, ROWS: tl.constexpr) -> Tile:
    """Whether the slots with these keys could beat their query rows' `best` similarities.

    A bad query's threshold may be NaN, so NO_KEY is refused by name, or the caller's loop might never end.
    """
    threshold = formulas.screen_threshold(best.to(tl.float64), unit, offset).to(tl.float32)
    return (keys != NO_KEY) & ((keys | (ROWS - 1)) >= ordered_int(threshold))


@kernel(unaligned=("lists.spans",))
def score_documents(
    table: TableArrays, queries: QueryState, lists: DocumentLists, tiles: Int, out: RowValues,
    DIM: tl.constexpr, METRIC: tl.constexpr, WIDTH: tl.constexpr, QUERY_WIDTH: tl.constexpr, ROWS: tl.constexpr,
    QUERIES: tl.constexpr, STEP: tl.constexpr,
) -> None:  # fmt: skip
    """Write each query row's highest similarity in each document of its query's own list.

    The grid is the queries, by their documents, by `tiles` of QUERIES query rows. Each row scores ROWS slots in order
    of bound, until none could improve on its best. A key is a bound whose low bits count down with the slot. Past the
    query's end, its last row is repeated.
    """
    program, local = tl.program_id(0), tl.arange(0, ROWS)
    document, line = program // tiles % lists.length, program // (tiles * lists.length)
    first_row, last_row = tl.load(lists.offsets + line) + program % tiles * QUERIES, tl.load(lists.offsets + line + 1)
    q = tl.minimum(first_row + tl.arange(0, QUERIES), last_row - 1)
    screened, terms = _query_tile(queries, q, q < last_row, WIDTH, QUERY_WIDTH, STEP), queries.terms + q * FIELDS
    unit, offset, squares = tl.load(terms + UNIT), tl.load(terms + OFFSET), tl.load(terms + SQUARES)
    start, length = _span(lists, line, document)
    best = tl.full((QUERIES,), float("-inf"), tl.float32)
    for done in range(0, tl.where(first_row < last_row, length, 0), ROWS):
        first, inside = start.to(tl.int64) + done, local < length - done
        bounds = _slot_bounds(table, first, inside, screened, WIDTH, STEP, False)
        keys = tl.where(inside[:, None], (ordered_int(bounds) | (ROWS - 1)) - local[:, None], NO_KEY)
        highest = tl.max(keys, 0)
        wanted = _may_improve(highest, best, unit, offset, ROWS)
        while tl.max(wanted.to(tl.int32)) > 0:
            starts = table.vectors + (first + (ROWS - 1 - (highest & (ROWS - 1)))) * DIM
            found = similarities(starts, wanted, (queries.components + q * DIM)[:, None], squares, DIM, METRIC)
            best = tl.where(wanted & (found > best), found, best)
            highest = tl.max(tl.where(keys < highest[None, :], keys, NO_KEY), 0)
            wanted = _may_improve(highest, best, unit, offset, ROWS)
    tl.store(out.best + document * out.width + q, best, first_row + tl.arange(0, QUERIES) < last_row)


@kernel(unaligned=("lists.spans", "out"))
def sum_rows(
    queries: QueryState, lists: DocumentLists, found: RowValues, out: F32,
    ARE_BOUNDS: tl.constexpr, DOCUMENTS: tl.constexpr,
) -> None:  # fmt: skip
    """Fill `out` [queries, stride] with the ordered sum of each query's values or, if they are bounds, their ceilings.

    The grid is tiles of DOCUMENTS by the queries.
    """
    document, query = tl.program_id(0) * DOCUMENTS + tl.arange(0, DOCUMENTS), tl.program_id(1)
    listed, last_row = document < lists.length, tl.load(lists.offsets + query + 1)
    partial = tl.zeros((DOCUMENTS, 32), tl.float64)
    for first_row in range(tl.load(lists.offsets + query), last_row, 32):
        q = first_row + tl.arange(0, 32)[None, :]
        value = tl.load(found.best + document[:, None] * found.width + q, listed[:, None] & (q < last_row), 0.0)
        if ARE_BOUNDS:
            terms = queries.terms + q * FIELDS
            unit, offset = tl.load(terms + UNIT, q < last_row, 0.0), tl.load(terms + OFFSET, q < last_row, 0.0)
            value = formulas.finite_ceiling(value.to(tl.float64), unit, offset).to(tl.float32)
        partial += tl.where(q < last_row, value, 0.0).to(tl.float64)
    length = _span(lists, query // lists.sharing, document)[1]
    total = tl.where(length > 0, sum_by_halves(partial).to(tl.float32) + 0.0, float("nan"))
    tl.store(out + query * lists.stride + document, total, listed)
