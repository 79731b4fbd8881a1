"""Search in two passes: bound every row, then rescore the best. It is quicker than `scan` for a large k or few rows.

`scan` raises its threshold as it goes, and so rescores about k ln(rows / k) rows on the way. Here every bound is kept
first, as an int32 key. A little over k rows with the highest bounds are rescored, and the k-th best of their scores
sets a threshold that few other bounds reach. Rescoring those few completes the search. A thread takes whole queries.

Selection wants higher keys to be better, so the keys of rescored rows are the complement (~) of `rank_key` here.
"""

import math
from typing import NamedTuple

import numpy as np

from sluicedb.backends.cpu.dense.exact_score import similarity
from sluicedb.backends.cpu.dense.packing import eligible_mask, new_tile_terms, outlier_mask, pack_tile, tile_to_read
from sluicedb.backends.cpu.dense.products import QUERY_BLOCK, TILE_ROWS, multiply_tile, new_products
from sluicedb.backends.cpu.dense.quantise import prepare_queries
from sluicedb.backends.cpu.dense.scan import PREFETCH_ROWS, prefetch_vector
from sluicedb.backends.cpu.dense.stored_bytes import FEW_QUERIES, is_whole_tile, multiply_in_place
from sluicedb.backends.cpu.dense.tile import bound_tile, passing_rows
from sluicedb.backends.cpu.dense.views import (
    PROJECTED,
    QUERY_NUMBERS,
    Positions,
    PreparedQueries,
    SketchParameters,
    SketchView,
    TableView,
    products_are_bounds,
)
from sluicedb.backends.cpu.selection.heap import key_similarity, rank_key, split_key
from sluicedb.backends.cpu.selection.kth_key import count_above, find_threshold, list_selected, store_keys
from sluicedb.core.arrays import Array
from sluicedb.host.codegen import ArrayAccess, Builder, Int64, Vector, constant_vector, emitter, i1, i32
from sluicedb.host.intrinsics import claims, lowest_bit, view_as
from sluicedb.host.jit import L2, Fields, Integer, formulas, helper, inlined_helper
from sluicedb.host.parallel_kernel import parallel_kernel

INFINITY = 0x7F800000  # the bits of a float32
FLOAT32_ORDER = (INFINITY, 0)  # the `Order` that reads a float32 as a key
INT32_MAX, INT64_MAX = 2**31 - 1, 2**63 - 1
MAX_SORTED_K = 64  # the kernel sorts up to this many hits itself, by counting the keys above each
EXCLUDED = -(2**31)  # in place of the bound of a row that is not eligible, or has been rescored already
BAD_QUERY = -(2**50)  # keeps the sum of all the threads' results negative
CACHED_BYTES = 2**20  # stored vectors of up to this size in all are not worth prefetching


class TwoPassScratch(NamedTuple):
    """One thread's scratch. `capacity` is the positions rounded up to whole tiles, plus LOOP_LANES."""

    tile_codes: Array  # int8, the codes of a packed tile; empty if the sketch is read in place
    bound_keys: Array  # [queries that are screened at a time, capacity] int32
    lists: Array  # [2, capacity] int32: the candidates' slots, and the maxima from which the first threshold is found
    hit_keys: Array  # [capacity] int64, the keys of rescored rows


@emitter
def _exclude_ineligible(builder: Builder, bound_keys: ArrayAccess, eligible: Int64) -> None:
    """Replace by EXCLUDED each of the first 64 keys whose bit in `eligible` is not set."""
    kind, mask = Vector(i32, TILE_ROWS), builder.bitcast(eligible, Vector(i1, TILE_ROWS))
    bound_keys.store(builder.select(mask, bound_keys.load(kind), constant_vector(kind, EXCLUDED)))


@inlined_helper
def _to_float_bounds(products: Array, i: int, outliers: int) -> None:
    """Turn the integer `products[i]` into float32 bounds, which are infinite for the outliers."""
    passing_rows(products, i, np.float32(0), True)
    while outliers:
        products[i, lowest_bit(outliers)] = np.inf
        outliers &= outliers - 1


@helper
def _rescore_above(
    table: TableView, gathered: Array, queries: PreparedQueries, q: Integer, scratch: TwoPassScratch,
    bound_keys: Array, min_bound_key: Integer, min_hit_key: Integer, hits: Integer,
) -> tuple[int, int]:  # fmt: skip
    """Rescore the rows whose bounds reach `min_bound_key`, and append their keys that reach `min_hit_key`.

    `hits` is the number of keys in `scratch.hit_keys` so far. Returns its new value, and how many rows were rescored.
    """
    vectors, slots, hit_keys, length = table.vectors, scratch.lists[0], scratch.hit_keys, len(bound_keys)
    count = list_selected(bound_keys, length, max(min_bound_key, EXCLUDED + 1), length, slots)
    uncached = len(gathered) or length * vectors.strides[0] > CACHED_BYTES
    for i in range(count):
        bound_keys[slots[i]] = EXCLUDED
        slots[i] = gathered[slots[i]] if len(gathered) else slots[i]
    for i in range(count):
        if uncached and i + PREFETCH_ROWS < count:
            prefetch_vector(vectors, slots[i + PREFETCH_ROWS])
        slot: Integer = np.int64(slots[i])
        value = similarity(vectors, slot, queries.values, q, queries.terms[q].squares, table.metric)
        hit_keys[hits] = ~rank_key(value, table.rows[slot])
        hits += hit_keys[hits] >= min_hit_key
    return hits, count


@helper
def _first_threshold(bound_keys: Array, k: int, maxima: Array) -> int:
    """A key that a little over k of the bounds reach.

    It is selected from the maxima of about 4k interleaved stripes of the bounds, which is quicker than from them all.
    """
    stripes = min(len(bound_keys), (4 * k + TILE_ROWS - 1) // TILE_ROWS * TILE_ROWS)
    for stripe in range(stripes):
        maxima[stripe] = EXCLUDED
    for start in range(0, len(bound_keys), stripes):
        run = bound_keys[start : start + stripes]
        for stripe in range(len(run)):
            maxima[stripe] = max(maxima[stripe], run[stripe])
    wanted = min(stripes, k + k // 8 + 1)
    return find_threshold(maxima, stripes, wanted, wanted + wanted // 4, np.int64(INT32_MAX))[0]


@inlined_helper
def _second_pass(
    table: TableView, gathered: Array, queries: PreparedQueries, q: Integer, scratch: TwoPassScratch,
    bound_keys: Array, any_outliers: bool, k: int, scores: Array, ids: Array,
) -> int:  # fmt: skip
    """Write one query's hits, given all its bounds, and return how many rows were rescored.

    Outliers go first, as their infinite bounds would otherwise crowd out the rows that set a good threshold.
    """
    hit_keys, terms, top = scratch.hit_keys, queries.terms[q], np.int64(INT64_MAX)
    hits: Integer = np.int64(0)
    if any_outliers:
        hits = _rescore_above(table, gathered, queries, q, scratch, bound_keys, np.int64(INFINITY), ~top, hits)[0]
    cut = _first_threshold(bound_keys, k, scratch.lists[1])
    first = hits = _rescore_above(table, gathered, queries, q, scratch, bound_keys, cut, ~top, hits)[0]

    kth = find_threshold(hit_keys, hits, k, k, top)[0]
    threshold = np.float32(formulas.screen_threshold(np.float64(key_similarity(~kth)), terms.unit, terms.offset))
    magnitude: Integer = np.int64(np.float32(abs(threshold)).view(np.int32))
    cut = -magnitude if threshold < 0 else magnitude  # the threshold as a key in FLOAT32_ORDER
    hits, second = _rescore_above(table, gathered, queries, q, scratch, bound_keys, cut, kth, hits)

    kth, kept = find_threshold(hit_keys, hits, k, k, top)[0], 0
    for i in range(hits):
        hit_keys[kept] = hit_keys[i]
        kept += hit_keys[i] >= kth
    for i in range(k):
        if k <= MAX_SORTED_K:
            rank = count_above(hit_keys, k, hit_keys[i])
            scores[rank], ids[rank] = split_key(~hit_keys[i], table.metric >= L2)  # a distance
        else:
            ids[i] = ~hit_keys[i]
    return first + second


@parallel_kernel
def two_pass_search(
    cursor: Array, all_given: Array, parameter_fields: Fields, table_fields: Fields, sketch_fields: Fields,
    position_fields: Fields, projected_fields: Fields, k: int, scores: Array, ids: Array, own: Fields,
) -> int:  # fmt: skip
    """Fill in the first k `scores` and `ids` of the queries that this thread claims, and return the rows rescored.

    If k is above MAX_SORTED_K, `ids` gets the hits' `rank_key`s instead, in no order. Returns BAD_QUERY for one.
    A PCA tier's queries come prepared, as `projected_fields`. Those of the others are prepared here.
    """
    table, sketch, positions = TableView(*table_fields), SketchView(*sketch_fields), Positions(*position_fields)
    queries, scratch = PreparedQueries(*own[0]), TwoPassScratch(*own[1])
    packed, bounds = len(scratch.tile_codes) > 0, new_products()
    tile = tile_to_read(sketch, scratch.tile_codes, new_tile_terms())
    padded_length, rescored = (positions.length + TILE_ROWS - 1) // TILE_ROWS * TILE_ROWS, 0
    any_outliers = False
    for begin in claims(cursor, len(all_given), len(scratch.bound_keys)):
        given = all_given[begin : begin + len(scratch.bound_keys)]
        if table.bits == PROJECTED:
            values, codes, terms, thresholds = projected_fields
            queries = PreparedQueries(values[begin:], codes[begin:], terms[begin:], thresholds[begin:])
        elif not prepare_queries(given, SketchParameters(*parameter_fields), -math.inf, queries):
            return BAD_QUERY
        for first in range(0, positions.length, TILE_ROWS):
            eligible = eligible_mask(positions.allowed, first, positions.length)
            outliers = outlier_mask(sketch, positions, first)
            any_outliers |= outliers != 0
            in_place = len(given) <= FEW_QUERIES and is_whole_tile(table, positions, first)
            if packed and not in_place:
                pack_tile(table, sketch, positions, first, tile)
            for block in range(0, len(given), QUERY_BLOCK):
                base, count = 0 if packed else first, min(QUERY_BLOCK, len(given) - block)
                if in_place:
                    multiply_in_place(table, sketch, first, tile, queries.codes, count, bounds)
                else:
                    multiply_tile(tile.codes, base, queries.codes, block, count, bounds, table.bits)
                bound_tile(bounds, tile, base, queries, QUERY_NUMBERS[block:], count, table.bits)
                for i in range(count):
                    if products_are_bounds(table.bits):
                        _to_float_bounds(bounds, i, outliers)
                    tile_keys = scratch.bound_keys[block + i][first:]
                    store_keys(view_as(bounds[i], np.int32), 0, TILE_ROWS, FLOAT32_ORDER, tile_keys)
                    if eligible != -1:
                        _exclude_ineligible(tile_keys, eligible)
        for q in range(len(given)):
            bound_keys, at = scratch.bound_keys[q][:padded_length], begin + q
            rescored += _second_pass(
                table, positions.gathered, queries, q, scratch, bound_keys, any_outliers, k, scores[at], ids[at]
            )
    return rescored
