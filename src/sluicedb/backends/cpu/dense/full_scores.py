"""Score every row for every query, with float32 sums.

This is a blocked matrix product whose dot products become scores while they are still in cache. Where float32 cannot be
trusted, because of overflow, underflow or cancellation, the score is made again by `exact_score`.
"""

import math
from typing import NamedTuple

import numpy as np
from numba.core import cgutils

from sluicedb.backends.cpu.dense.exact_score import for_each_stride, similarity, squared_norms
from sluicedb.backends.cpu.dense.packing import eligible_mask
from sluicedb.backends.cpu.dense.products import QUERY_GROUP, TILE_ROWS
from sluicedb.backends.cpu.dense.views import ALL_ALLOWED, TableView, table_view
from sluicedb.backends.cpu.runtime.isa import FLOAT_PRODUCTS_PER_NS, FLOATS, LANES, multiply_add, sum_each
from sluicedb.backends.protocols.backend import Table
from sluicedb.core.arrays import Array
from sluicedb.core.bounds import Tier, acceptable, float_is_safe
from sluicedb.core.vectors import BadQuery
from sluicedb.host import threads
from sluicedb.host.buffers import FLOAT32, as_float32, empty_aligned, padded_dim
from sluicedb.host.codegen import ArrayAccess, Builder, Int64, Value, emit_prefetch, emitter, i8, i64, lane_numbers
from sluicedb.host.intrinsics import claims, stack_allocator
from sluicedb.host.jit import COSINE, L2, Fields, formulas, helper
from sluicedb.host.parallel_kernel import parallel_kernel

ROW_GROUP = 4 if LANES == 16 else 2  # rows whose sums with a group of queries fit the registers
MAX_SPAN = 1024  # slots that a thread claims at a time
PREFETCH_DISTANCE = 2048  # bytes
QUERY_BLOCK_BYTES = 24_000  # of queries, which stay in the first-level cache while a span of rows passes

_new_tile_scores = stack_allocator("float32", TILE_ROWS)


class FloatQueries(NamedTuple):
    """A batch of queries, padded with zeros to `padded_dim`."""

    narrow: Array  # [batch + QUERY_GROUP, width] float32; of unit length under cosine, and NaN if float32 is unsafe
    wide: Array  # [batch, width] float64, for exact scores
    squares: Array  # [batch] float64, the squared norms


@emitter
def _dot_products(
    builder: Builder, vectors: ArrayAccess, slot: Int64, queries: ArrayAccess, query: Int64, out: ArrayAccess,
    ahead: Int64, pace: Int64,
) -> None:  # fmt: skip
    """Multiply a group of rows from `slot` on by a group of queries. `out` has a column for each row of their tile.

    Past the end of `vectors`, which may be a caller's array with no padding, the last row repeats. Meanwhile, this
    prefetches from `ahead` bytes past the first row, and moves on by `pace` bytes for each component.
    """
    last, later = builder.sub(vectors.shape[0], i64(1)), [builder.add(slot, i64(i)) for i in range(1, ROW_GROUP)]
    rows = [slot, *(builder.select(builder.icmp_signed("<", row, last), row, last) for row in later)]
    sums = [[cgutils.alloca_once_value(builder, FLOATS(None)) for _ in rows] for _ in range(QUERY_GROUP)]

    def accumulate(values: list[Value], column: Int64) -> None:
        start = builder.add(ahead, builder.mul(column, pace))
        for line in range(ROW_GROUP):
            byte = builder.add(start, builder.mul(pace, i64(line * LANES // ROW_GROUP)))
            emit_prefetch(builder, builder.gep(vectors.at(i8, slot), [byte]))
        for q, totals in enumerate(sums):
            components = queries.load(FLOATS, builder.add(query, i64(q)), column)
            for value, total in zip(values, totals, strict=True):
                builder.store(multiply_add(builder, builder.load(total), value, components), total)

    for_each_stride(builder, vectors, rows, LANES, accumulate)
    registers = [builder.load(total) for totals in sums for total in totals]
    products = [sum_each(builder, registers[start : start + LANES]) for start in range(0, len(registers), LANES)]
    for q in range(QUERY_GROUP):
        at, first = divmod(q * ROW_GROUP, LANES)
        own = builder.shuffle_vector(products[at], products[at], lane_numbers(range(first, first + ROW_GROUP)))
        out.store(own, q, builder.and_(slot, i64(TILE_ROWS - 1)))


@helper
def _to_scores(products: Array, norms: Array, squares: float, metric: int, out: Array) -> bool:
    """Turn a tile's products with a query into scores, with NaN for any that is unsafe. Returns whether none is."""
    all_trusted, size = True, np.float32(squares)
    for i in range(len(norms)):
        score, trusted = formulas.float_score(products[i], norms[i], size, metric == COSINE, metric == L2)
        out[i] = score if trusted else math.nan
        all_trusted &= trusted & (score == score)
    return all_trusted


@parallel_kernel
def _score_spans(
    cursor: Array, span: int, slots: int, allowed: Array, table_fields: Fields, query_fields: Fields, out: Array,
    products: Array,
) -> None:  # fmt: skip
    """Score the spans that this thread claims. `products` is its scratch, float32 [queries in a block, TILE_ROWS]."""
    table, queries, tile_scores = TableView(*table_fields), FloatQueries(*query_fields), _new_tile_scores()
    vectors, metric, batch, block = table.vectors, table.metric, len(queries.wide), len(products)
    turns = 1 if batch <= QUERY_GROUP else 2  # query groups that share the prefetching of later rows, to keep it steady
    pace = ROW_GROUP * vectors.itemsize // turns
    for start in claims(cursor, slots, span):
        for begin in range(0, batch, block):
            end = min(begin + block, batch)
            for first in range(start, min(start + span, slots), TILE_ROWS):
                stop = min(first + TILE_ROWS, slots)
                for slot in range(first, stop, ROW_GROUP):
                    for group in range(0, end - begin, QUERY_GROUP):
                        turn = group // QUERY_GROUP & turns - 1
                        ahead = PREFETCH_DISTANCE + turn * pace * vectors.shape[1] + ROW_GROUP * vectors.strides[0]
                        _dot_products(vectors, slot, queries.narrow, begin + group, products[group:], ahead, pace)
                rows, norms = table.rows[first:stop], table.norms[first:stop]
                eligible = eligible_mask(allowed, first, slots)
                consecutive = eligible == -1  # if so, the scores can be written straight to the result
                for i in range(len(rows)):
                    consecutive &= rows[i] == rows[0] + i
                for q in range(begin, end):
                    squares, target = queries.squares[q], out[q][rows[0] :] if consecutive else tile_scores
                    if _to_scores(products[q - begin], norms, squares, metric, target) and consecutive:
                        continue
                    for i in range(len(rows)):
                        if eligible >> i & 1:
                            score = target[i]
                            if math.isnan(score):
                                score = similarity(vectors, first + i, queries.wide, q, squares, metric)
                                score = abs(score) if metric == L2 else score
                            out[q, rows[i]] = score


def scores(table: Table, slots: int, allowed: Array | None, queries: Array, out: Array) -> None:
    """Score each allowed slot into the column of its row in `out`, float32 [queries, rows]. Raises BadQuery."""
    spec, given = table.spec, as_float32(queries)
    squares = squared_norms(given)
    if not acceptable(squares, spec.metric == "cosine").all():
        raise BadQuery
    batch, width, norms = len(given), padded_dim(spec.dim), np.sqrt(squares)[:, None]
    wide, narrow = np.zeros((batch, width)), empty_aligned((batch + QUERY_GROUP, width), FLOAT32)
    wide[:, : spec.dim], narrow[batch:] = given, 0
    if spec.metric == "cosine":
        narrow[:batch] = wide / norms
    else:
        narrow[:batch] = np.where(float_is_safe(norms) | (norms == 0), wide, np.nan)
    block = max(1, QUERY_BLOCK_BYTES // (4 * width * QUERY_GROUP)) * QUERY_GROUP
    # A span is read once for each block of queries, so with several blocks it must fit the second-level cache.
    span = MAX_SPAN if batch <= block else min(MAX_SPAN, max(1, 2**19 // spec.row_bytes // TILE_ROWS) * TILE_ROWS)
    table_fields, query_fields = tuple(table_view(table, Tier.FLOAT)), tuple(FloatQueries(narrow, wide, squares))
    mask = ALL_ALLOWED if allowed is None else allowed
    shared, nanoseconds = (span, slots, mask, table_fields, query_fields, out), slots * spec.dim * (batch + 8)
    own = threads.PerThread(np.empty, (block, TILE_ROWS), FLOAT32)
    threads.run_parallel(_score_spans, shared, nanoseconds / FLOAT_PRODUCTS_PER_NS, own=own)
