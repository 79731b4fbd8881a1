"""The ceilings and the exact similarities of documents, as `protocols.multi` defines them.

Both kernels take a block of a query's rows, and bound it against tiles of 64 slots. A tile may hold the end of one
document and the start of the next, and is then multiplied once for both. A block has as many rows as the ordered sum
has partial sums, so row i of any block adds to partial sum i.
"""

import functools
import math

import numpy as np

from sluicedb.backends.cpu.dense import amx
from sluicedb.backends.cpu.dense.exact_score import similarity
from sluicedb.backends.cpu.dense.products import QUERY_BLOCK, TILE_ROWS, multiply_tile, new_products
from sluicedb.backends.cpu.dense.tile import ROWS, bound_tile, passing_rows
from sluicedb.backends.cpu.dense.views import QUERY_NUMBERS, PreparedQueries, SketchView, TableView
from sluicedb.backends.cpu.runtime.isa import FLOATS, LANES
from sluicedb.core.arrays import Array
from sluicedb.host import codegen
from sluicedb.host.buffers import CACHE_LINE
from sluicedb.host.codegen import ArrayAccess, Builder, Float32, Int64, Value, emitter, i64
from sluicedb.host.intrinsics import claims, lowest_bit, prefetch, stack_allocator
from sluicedb.host.jit import Fields, Integer, formulas, helper, inlined_helper
from sluicedb.host.parallel_kernel import parallel_kernel

MAX_CLAIMED = 64  # documents that a thread claims at a time
BOUNDED_TOGETHER = 8  # rows of a block, between two runs of prefetches

_new_sums = stack_allocator("float64", MAX_CLAIMED, QUERY_BLOCK)
_new_partial_sums = stack_allocator("float64", QUERY_BLOCK)
_new_lane_maxima = stack_allocator("float32", QUERY_BLOCK, LANES)
_new_best = stack_allocator("float32", QUERY_BLOCK)


def _select(builder: Builder, comparison: str, left: Value, right: Value) -> Value:
    """The larger of each pair of lanes for ">", and the smaller for "<". It is `right` where `left` is NaN."""
    return builder.select(builder.fcmp_ordered(comparison, left, right), left, right)


@emitter
def _highest_lane(builder: Builder, maxima: ArrayAccess, i: Int64) -> Float32:
    """The largest lane of `maxima[i]`, which then becomes minus infinity for the next document."""
    lanes = maxima.load(FLOATS, i)
    maxima.store(codegen.constant_vector(FLOATS, -math.inf), i)
    while (half := lanes.type.count // 2) > 0:
        halves = codegen.lane_numbers(range(half)), codegen.lane_numbers(range(half, 2 * half))
        lanes = _select(builder, ">", *(builder.shuffle_vector(lanes, lanes, part) for part in halves))
    return builder.extract_element(lanes, codegen.i32(0))


@emitter
def _raise_maxima(
    builder: Builder, maxima: ArrayAccess, bounds: ArrayAccess, i: Int64, start: Int64, stop: Int64
) -> None:
    """Raise each lane of `maxima[i]` to the highest of its `bounds[i, start:stop]`. The others may be NaN."""
    infinity, lowest = (codegen.constant_vector(FLOATS, sign * math.inf) for sign in (1, -1))
    highest = []
    for row in ROWS:  # the limits do not depend on i, so they stay in registers through a loop over it
        before, within = (codegen.first_lanes(builder, builder.sub(end, i64(row)), LANES) for end in (start, stop))
        limit = builder.select(builder.and_(within, builder.not_(before)), infinity, lowest)
        highest.append(_select(builder, "<", bounds.load(FLOATS, i, row), limit))
    maxima.store(functools.reduce(functools.partial(_select, builder, ">"), highest, maxima.load(FLOATS, i)), i)


@inlined_helper
def _ordered_total(partial: Array) -> float:
    """Add the partial sums by halves, and round the total to float32."""
    half = QUERY_BLOCK // 2
    while half:
        for i in range(half):
            partial[i] += partial[i + half]
        half //= 2
    return np.float32(partial[0]) + np.float32(0)  # type: ignore[return-value]


@inlined_helper
def _block_of(rows: PreparedQueries, first: Integer) -> PreparedQueries:
    return PreparedQueries(rows.values[first:], rows.codes[first:], rows.terms[first:], rows.thresholds[first:])


@helper
def _bound_tile_at(
    sketch: SketchView, slot: Integer, block: PreparedQueries, count: Integer, with_amx: bool, is_cold: bool,
    bounds: Array,
) -> Integer:  # fmt: skip
    """Fill `bounds` for a tile that has `slot` and a block of `count` rows. Returns the tile's first slot.

    The vector units' products prefetch the next tile themselves. With AMX, this does so if the tile `is_cold`.
    """
    first = min(slot & -16, len(sketch.scales) - TILE_ROWS)
    if with_amx:
        amx.multiply_tile(sketch.codes, first, block.codes, 0, bounds)
    else:
        multiply_tile(sketch.codes, first, block.codes, 0, count, bounds, 8)
    for row in range(0, count, BOUNDED_TOGETHER):
        if with_amx and is_cold:
            ahead = (first + 2 * TILE_ROWS >> 4) + row // BOUNDED_TOGETHER
            for line in range(sketch.codes.shape[2]):
                prefetch(sketch.codes[0], ahead, line * CACHE_LINE)
        bound_tile(bounds[row:], sketch, first, block, QUERY_NUMBERS[row:], min(BOUNDED_TOGETHER, count - row), 8)
    return first


@helper
def _add_ceilings(
    sketch: SketchView, block: PreparedQueries, count: Integer, with_amx: bool, is_cold: bool, spans: Array, sums: Array
) -> None:
    """Add the ceiling of each of a block's rows, in each of some documents, to that document's partial sums."""
    bounds, maxima, first = new_products(), _new_lane_maxima(), np.int64(-TILE_ROWS)
    for i in range(count):
        _highest_lane(maxima, i)
    for document in range(len(spans)):
        slot, stop = np.int64(spans[document, 0]), np.int64(spans[document, 1])
        while slot < stop:
            if not first <= slot < first + TILE_ROWS:
                first = _bound_tile_at(sketch, slot, block, count, with_amx, is_cold, bounds)
            for i in range(count):
                _raise_maxima(maxima, bounds, i, slot - first, stop - first)
            slot = first + TILE_ROWS
        for i in range(count):
            terms, bound = block.terms[i], np.float64(_highest_lane(maxima, i))
            sums[document, i] += np.float32(formulas.finite_ceiling(bound, terms.unit, terms.offset))


@parallel_kernel
def find_ceilings(
    cursor: Array, sketch_fields: Fields, query_fields: Fields, spans: Array, share: int, out: Array
) -> None:
    """Fill in `out` [queries, n]. A thread claims `share` documents of a list at a time, for all who have that list."""
    sketch, (row_fields, offsets, with_amx), sums = SketchView(*sketch_fields), query_fields, _new_sums()
    rows, sharing = PreparedQueries(*row_fields), len(out) // len(spans)
    shares = (spans.shape[1] + share - 1) // share
    if with_amx:
        amx.configure()
    for claim in claims(cursor, len(spans) * shares, 1):
        line, start = claim // shares, claim % shares * share
        some = spans[line][start : start + share]
        for q in range(line * sharing, (line + 1) * sharing):
            for document in range(len(some)):
                for i in range(QUERY_BLOCK):
                    sums[document, i] = 0
            for row in range(offsets[q], offsets[q + 1], QUERY_BLOCK):
                count, is_cold = min(QUERY_BLOCK, offsets[q + 1] - row), row == offsets[line * sharing]
                _add_ceilings(sketch, _block_of(rows, row), count, with_amx, is_cold, some, sums)
            for document in range(len(some)):
                is_empty = some[document, 0] == some[document, 1]
                out[q, start + document] = math.nan if is_empty else _ordered_total(sums[document])
    if with_amx:
        amx.release()


@helper
def _best_in_tile(
    table: TableView, block: PreparedQueries, i: Integer, bounds: Array, first: Integer, left: Integer, best: float
) -> float:
    """The higher of `best` and row i's similarities with the slots of a tile whose bits are set in `left`.

    The slot with the highest bound is scored first, which leaves few others, if any, above the threshold.
    """
    terms = block.terms[i]
    while True:
        threshold = np.float32(formulas.screen_threshold(np.float64(best), terms.unit, terms.offset))
        left &= passing_rows(bounds, i, threshold, False)
        if not left:
            return best
        highest, others = lowest_bit(left), left & left - 1
        while others:
            highest = lowest_bit(others) if bounds[i, lowest_bit(others)] > bounds[i, highest] else highest
            others &= others - 1
        left ^= 1 << highest
        found = similarity(table.vectors, first + highest, block.values, i, terms.squares, table.metric)
        best = max(best, np.float64(np.float32(found)))


@parallel_kernel
def find_similarities(
    cursor: Array, table_fields: Fields, sketch_fields: Fields, query_fields: Fields, spans: Array, out: Array
) -> None:
    """Fill in `out` [queries, n]. A thread claims one document of one query at a time."""
    table, sketch, (row_fields, offsets, with_amx) = TableView(*table_fields), SketchView(*sketch_fields), query_fields
    rows, bounds, best, partial = PreparedQueries(*row_fields), new_products(), _new_best(), _new_partial_sums()
    if with_amx:
        amx.configure()
    for claim in claims(cursor, out.size, 1):
        q, document = claim // out.shape[1], claim % out.shape[1]
        start, stop = np.int64(spans[q, document, 0]), np.int64(spans[q, document, 1])
        for i in range(QUERY_BLOCK):
            partial[i] = 0
        for row in range(offsets[q], offsets[q + 1], QUERY_BLOCK):
            block, count, slot = _block_of(rows, row), min(QUERY_BLOCK, offsets[q + 1] - row), start
            for i in range(count):
                best[i] = -math.inf
            while slot < stop:
                first = _bound_tile_at(sketch, slot, block, count, with_amx, False, bounds)
                within = (-1 << slot - first) & ~(-2 << min(stop - first, TILE_ROWS) - 1)
                for i in range(count):
                    best[i] = _best_in_tile(table, block, i, bounds, first, within, np.float64(best[i]))
                slot = first + TILE_ROWS
            for i in range(count):
                partial[i] += best[i]
        out[q, document] = math.nan if start == stop else _ordered_total(partial)
    if with_amx:
        amx.release()
