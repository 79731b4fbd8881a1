"""Score the lists for each query, and enlist the query with those that it is to probe."""

from typing import NamedTuple

import numpy as np
from numba.core import cgutils

from sluicedb.backends.cpu.dense import amx
from sluicedb.backends.cpu.dense.products import QUERY_BLOCK, TILE_ROWS, multiply_tile, new_products
from sluicedb.backends.cpu.dense.quantise import prepare_queries
from sluicedb.backends.cpu.dense.tile import bound_tile
from sluicedb.backends.cpu.dense.views import QUERY_NUMBERS, PreparedQueries, SketchParameters, SketchView
from sluicedb.backends.cpu.selection.heap import UNFILLED, key_similarity
from sluicedb.core.arrays import Array
from sluicedb.host.codegen import (
    ArrayAccess,
    Builder,
    Float32,
    Int64,
    Vector,
    call,
    constant_vector,
    emitter,
    f32,
    i64,
    splat,
)
from sluicedb.host.intrinsics import claims, fetch_add, lowest_bit
from sluicedb.host.jit import COSINE, L2, Fields, Integer, formulas, helper
from sluicedb.host.parallel_kernel import parallel_kernel

Score = np.float32


class Routes(NamedTuple):
    """The arrays of a `Routing`, and what its levels depend on. With `labels`, the others are empty."""

    scores: Array  # float32 [batch, lists rounded up to whole tiles]
    levels: Array
    units: Array
    lists: int
    first: Fields  # of a `FirstRound`
    labels: Array  # int16 [batch], each query's best list, or empty


class Members(NamedTuple):
    """The queries that probe each list in one round, and the pages that have any. With no `queries`, none is kept."""

    queries: Array  # int16 [lists + 1, batch]
    counts: Array  # int64 zeros [lists + 2], of each list's queries and then of the pages
    pages: Array  # int32 [pages]
    first_pages: Array  # as in `OrderedSketch`


@emitter
def _scores_between(builder: Builder, scores: ArrayAccess, first: Int64, low: Float32, high: Float32) -> Int64:
    """A bit for each of the 64 scores from `first` on that is at least `low` and below `high`."""
    values = scores.load(Vector(f32, TILE_ROWS), first)
    reached = builder.fcmp_ordered(">=", values, splat(builder, low, TILE_ROWS))
    below = builder.fcmp_ordered("<", values, splat(builder, high, TILE_ROWS))
    return builder.bitcast(builder.and_(reached, below), i64)


@helper
def _add_member(members: Members, number: Integer, q: Integer) -> None:
    at = fetch_add(members.counts[number:], 1)
    members.queries[number, at] = q
    if at == 0:
        first, count = members.first_pages[number], members.first_pages[number + 1] - members.first_pages[number]
        listed = fetch_add(members.counts[len(members.counts) - 1 :], count)
        for page in range(count):
            members.pages[listed + page] = first + page


@helper
def _enlist(members: Members, scores: Array, low: Score, high: Score, q: Integer) -> None:
    """Add a query to each list whose score is at least `low` and below `high`."""
    for first in range(0, len(scores), TILE_ROWS):
        chosen = _scores_between(scores, first, low, high)
        while chosen:
            _add_member(members, first + lowest_bit(chosen), q)
            chosen &= chosen - 1


@emitter
def _next_best(builder: Builder, scores: ArrayAccess, sizes: ArrayAccess, above: Float32) -> Float32:
    """The highest score that is below `above`, of a list whose size is not 0. It is -inf if there is none."""
    kind, lists = Vector(f32, TILE_ROWS), scores.shape[0]
    best, limit = cgutils.alloca_once_value(builder, constant_vector(kind, -np.inf)), splat(builder, above, TILE_ROWS)
    with cgutils.for_range_slice(builder, i64(0), lists, i64(TILE_ROWS)) as (first, _):
        values, before = scores.load(kind, first), builder.load(best)
        between = builder.and_(builder.fcmp_ordered(">", values, before), builder.fcmp_ordered("<", values, limit))
        filled = builder.fcmp_ordered(">", sizes.load(kind, first), kind(None))
        builder.store(builder.select(builder.and_(between, filled), values, before), best)
    return call(builder, f"llvm.vector.reduce.fmax.v{TILE_ROWS}f32", f32, builder.load(best))


@helper
def _level(scores: Array, sizes: Array, rows: Integer) -> Score:
    """The highest score that lists with so many rows in all reach, or -inf."""
    level, total = np.float32(np.inf), 0.0
    while total < rows and level > -np.inf:
        above, level = level, _next_best(scores, sizes, level)
        for first in range(0, len(scores), TILE_ROWS):
            chosen = _scores_between(scores, first, level, above)
            while chosen:
                total, chosen = total + sizes[first + lowest_bit(chosen)], chosen & chosen - 1
    return level


@helper
def _best_list(scores: Array, sizes: Array) -> int:
    best = _next_best(scores, sizes, np.float32(np.inf))
    for first in range(0, len(scores), TILE_ROWS):
        chosen = _scores_between(scores, first, best, np.float32(np.inf))
        if chosen:
            return first + lowest_bit(chosen)  # type: ignore[no-any-return]
    return 0


@parallel_kernel
def route(
    cursor: Array, given: Array, parameter_fields: Fields, sketch_fields: Fields, with_amx: bool, route_fields: Fields,
    member_fields: Fields, own: Fields,
) -> int:  # fmt: skip
    """Fill in the routes and first members of the queries that this thread claims. Returns more than 0 for a bad one.

    `own` has the fields of a `PreparedQueries` for one block, and scores for a block that only needs its labels.
    """
    parameters, sketch, out = SketchParameters(*parameter_fields), SketchView(*sketch_fields), Routes(*route_fields)
    members, queries, products = Members(*member_fields), PreparedQueries(*own[0]), new_products()
    sizes, rows, all_sizes, all_rows = out.first
    lists, bad = out.lists, 0
    if with_amx:
        amx.configure()
    for first in claims(cursor, len(given), QUERY_BLOCK):
        count, scores = min(QUERY_BLOCK, len(given) - first), own[1] if len(out.labels) else out.scores[first:]
        if not prepare_queries(given[first : first + count], parameters, -np.inf, queries):
            bad = 1
            break
        for start in range(0, lists, TILE_ROWS):
            if with_amx:
                amx.multiply_tile(sketch.codes, start, queries.codes, 0, products)
            else:
                multiply_tile(sketch.codes, start, queries.codes, 0, count, products, 8)
            bound_tile(products, sketch, start, queries, QUERY_NUMBERS, count, 8)
            for i in range(count):
                tile = scores[i][start:]
                for j in range(TILE_ROWS):
                    tile[j] = products[i, j]
        for i in range(count):
            q, row = first + i, scores[i]
            for j in range(lists, len(row)):
                row[j] = np.nan
            if len(out.labels):
                out.labels[q] = _best_list(row, sizes)
                continue
            out.levels[q], out.units[q] = _level(row, sizes, rows), queries.terms[i].unit
            if all_rows != rows:
                unfiltered = np.float64(_level(row, all_sizes, all_rows))
                out.levels[q] = formulas.opposed_level(np.float64(out.levels[q]), unfiltered)
            if len(members.queries):
                _enlist(members, row, out.levels[q], np.float32(np.inf), q)
                _add_member(members, lists, q)
    if with_amx:
        amx.release()
    return bad


@parallel_kernel
def enlist_second_round(
    cursor: Array, route_fields: Fields, terms: Array, heaps: Array, metric: int, margin: float, radius: float,
    member_fields: Fields,
) -> None:  # fmt: skip
    """Fill in the second round's members, from the `heaps` of the first. `terms` are those of `PreparedQueries`."""
    routes, members = Routes(*route_fields), Members(*member_fields)
    for first in claims(cursor, len(heaps), QUERY_BLOCK):
        for q in range(first, min(first + QUERY_BLOCK, len(heaps))):
            worst = terms[q].min_similarity if heaps[q, 0] == UNFILLED else np.float64(key_similarity(heaps[q, 0]))
            if worst > -np.inf:
                short = formulas.shortfall(worst, terms[q].squares, radius, metric == COSINE, metric == L2)
                lowest = formulas.lowest_probed(np.float64(routes.levels[q]), routes.units[q], margin, short)
                _enlist(members, routes.scores[q], np.float32(lowest), routes.levels[q], q)
