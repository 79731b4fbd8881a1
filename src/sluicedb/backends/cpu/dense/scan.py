"""Search in one pass over the rows, with a threshold that rises as better hits are found.

Threads claim spans of rows and screen them a tile at a time. They share a heap of the best k keys for each query, whose
worst key sets the query's threshold. A candidate whose estimate (its bound without the error term) reaches the
threshold is probably a hit, so it is rescored at once, which raises the threshold. The other candidates wait in the
thread's queue, and most have fallen below the threshold by the time it is drained.

A range search has a fixed threshold, and appends its hits to a list. The exact tier queues every eligible row, and a
PCA tier every outlier. A candidate that its query's own filter rejects is dropped before it is queued or rescored.
"""

from typing import NamedTuple

import numpy as np

from sluicedb.backends.cpu.dense import amx
from sluicedb.backends.cpu.dense.exact_score import similarity
from sluicedb.backends.cpu.dense.packing import eligible_mask, new_tile_terms, outlier_mask, pack_tile, tile_to_read
from sluicedb.backends.cpu.dense.products import QUERY_BLOCK, QUERY_GROUP, TILE_ROWS, multiply_tile, new_products
from sluicedb.backends.cpu.dense.stored_bytes import FEW_QUERIES, is_whole_tile, multiply_in_place
from sluicedb.backends.cpu.dense.tile import bound_tile, passing_rows
from sluicedb.backends.cpu.dense.views import (
    MAX_PASS_SIZE,
    QUERY_NUMBERS,
    Positions,
    PreparedQueries,
    SketchView,
    TableView,
    products_are_bounds,
)
from sluicedb.backends.cpu.selection.heap import UNFILLED, key_similarity, rank_key, replace_worst
from sluicedb.backends.protocols.backend import BITS, START, STOP, VALUE
from sluicedb.core.arrays import Array
from sluicedb.host.buffers import CACHE_LINE
from sluicedb.host.intrinsics import (
    atomic_exchange,
    atomic_load,
    claims,
    fetch_add,
    lowest_bit,
    pause,
    prefetch,
    stack_allocator,
)
from sluicedb.host.jit import Fields, Integer, formulas, helper, inlined_helper
from sluicedb.host.parallel_kernel import parallel_kernel

SLOT, QUERY, BOUND = range(3)  # the columns of the queue; BOUND holds the bits of a float32
PREFETCH_ROWS = 4  # how many candidates ahead of the one being rescored a vector is prefetched
PREFETCH_BYTES = 2048  # the most that is prefetched of one vector
RECHECKED = 256  # queued candidates that are compared with their thresholds, and then rescored, at a time
APART = CACHE_LINE // 8  # int64 that different threads write are so many items apart

_new_counts = stack_allocator("int32", MAX_PASS_SIZE)


class Schedule(NamedTuple):
    """How the threads of a scan share its work."""

    span: int  # positions that are claimed at a time
    stride: int  # spans are visited so far apart, so that a sorted corpus is no worse than a shuffled one
    part: int  # queries for which a span is claimed at a time
    with_amx: bool
    claimed: Array  # int64 zeros [parts + 1, APART]: how many spans of each part are taken, then how many threads began


class Span(NamedTuple):
    """Some adjacent positions, and the queries to screen them for."""

    start: Integer
    stop: Integer
    which: Array  # int16, the queries' numbers in the batch
    codes: Array  # their codes in that order, with the padding of `PreparedQueries.codes`
    with_amx: bool


class ScanOutput(NamedTuple):
    """Where the threads of a scan put their hits."""

    k: int  # 0 for a range search
    keys: Array  # int64 [batch, >= k] heaps or, for a range search, [2, capacity]: each hit's key and its query
    locks: Array  # int64 [batch * APART], a spin lock for each heap; a range search counts its hits in the first
    bounds: Array = np.empty((0, 0), np.float32)  # [batch, slots]; if given, it gets the bounds and nothing is rescored
    limit: int = 0  # as in `Plan`
    queued: Array = np.empty(0, np.int64)  # [batch], with a limit: a query is given up if its count exceeds that
    tests: Array = np.empty((0, 4), np.int64)  # this and the next two are the fields of a `QueryFilter`, or empty
    tags: Array = np.empty(0, np.int64)
    listed: Array = np.empty(0, np.int32)


@inlined_helper
def prefetch_vector(vectors: Array, slot: Integer) -> None:
    """Prefetch the start of a stored row that is about to be rescored."""
    for byte in range(0, min(vectors.strides[0], PREFETCH_BYTES), CACHE_LINE):
        prefetch(vectors, slot, byte)


@inlined_helper
def _rejects(output: ScanOutput, q: Integer, row: Integer) -> bool:
    """Whether a query's own filter rejects a row."""
    tests, listed = output.tests, output.listed
    if tests[q, BITS] and not (output.tags[row] ^ tests[q, VALUE]) & tests[q, BITS]:
        return True
    last, length = tests[q, START], tests[q, STOP] - tests[q, START]
    while length > 1:  # a binary search for the last listed row that is not above `row`
        half = length >> 1
        last += half if listed[last + half] <= row else 0
        length -= half
    return bool(length and listed[last] == row)


@inlined_helper
def _rescore(table: TableView, queries: PreparedQueries, output: ScanOutput, slot: Integer, q: Integer) -> None:
    """Score a candidate exactly. If it is a hit, record it and raise the query's threshold."""
    keys, locks, terms = output.keys, output.locks, queries.terms[q]
    key = rank_key(similarity(table.vectors, slot, queries.values, q, terms.squares, table.metric), table.rows[slot])
    if key_similarity(key) < terms.min_similarity:
        return
    if not output.k:
        hit = fetch_add(locks, 1)
        if hit < keys.shape[1]:
            keys[0, hit], keys[1, hit] = key, q
        return
    while key < atomic_load(keys[q], 0):  # while a thread waits, others often find better hits than its own
        if atomic_load(locks, q * APART) or atomic_exchange(locks, q * APART, 1):
            pause()
            continue
        if key < keys[q, 0]:
            replace_worst(keys[q], output.k, key)
            if keys[q, 0] != UNFILLED:
                worst = np.float64(key_similarity(keys[q, 0]))
                queries.thresholds[q] = formulas.screen_threshold(worst, terms.unit, terms.offset)
        atomic_exchange(locks, q * APART, 0)
        return


@helper
def _give_up_hard_queries(queries: PreparedQueries, output: ScanOutput, queue: Array, queued: int) -> None:
    """Count some queued candidates against their queries' limit, and let no more rows pass for those that exceed it."""
    counts = _new_counts()[: len(output.queued)]
    for q in range(len(counts)):
        counts[q] = 0
    for i in range(queued):
        counts[queue[i, QUERY]] += 1
    for q in range(len(counts)):
        if counts[q] and fetch_add(output.queued[q:], counts[q]) + counts[q] > output.limit:
            queries.thresholds[q] = np.nan


@inlined_helper
def _drop_below_threshold(queries: PreparedQueries, queue: Array, queued: int) -> int:
    """Keep only the queued candidates that still reach their thresholds, and return how many they are."""
    left = 0
    for i in range(queued):
        slot, q, bound = queue[i, SLOT], queue[i, QUERY], queue[i, BOUND]
        queue[left, SLOT], queue[left, QUERY], queue[left, BOUND] = slot, q, bound
        left += np.int32(bound).view(np.float32) >= queries.thresholds[q]
    return left


@helper
def drain(
    table: TableView, queries: PreparedQueries, output: ScanOutput, queue: Array, queued: Integer, keep: Integer
) -> tuple[int, int]:
    """Drop the queued candidates that are now below their threshold, and rescore the rest if more than `keep` are left.

    Returns how many stay in the queue, and how many were rescored.
    """
    left = _drop_below_threshold(queries, queue, queued)
    if left <= keep:
        return left, 0
    if output.limit:
        _give_up_hard_queries(queries, output, queue, left)
    rescored = 0
    for start in range(0, left, RECHECKED):
        some = queue[start:]
        count = _drop_below_threshold(queries, some, min(RECHECKED, left - start))
        for i in range(-PREFETCH_ROWS, count):
            ahead = i + PREFETCH_ROWS
            if ahead < count and (ahead == 0 or some[ahead, SLOT] != some[ahead - 1, SLOT]):
                prefetch(table.rows, some[ahead, SLOT], 0)
                prefetch_vector(table.vectors, some[ahead, SLOT])
            if i >= 0:
                _rescore(table, queries, output, np.int64(some[i, SLOT]), np.int64(some[i, QUERY]))
        rescored += count
    return 0, rescored


@helper
def screen_span(
    table: TableView, sketch: SketchView, positions: Positions, queries: PreparedQueries, output: ScanOutput,
    own: Fields, span: Span, queued: Integer,
) -> tuple[Integer, int]:  # fmt: skip
    """Screen a span of positions. Returns the new number `queued` in the thread's queue, and how many were rescored.

    `own` is the thread's scratch: the codes of a packed tile, which are empty if the sketch is read in place, and the
    queue, int32 [capacity, 3]. A sketch that is read in place is by position, and the filter is always by slot.
    """
    (tile_codes, queue), (start, stop, which, codes, with_amx), (_, allowed, slots) = own, span, positions
    packed, bounds, bits, terms = len(tile_codes) > 0, new_products(), table.bits, queries.terms
    tile, integers = tile_to_read(sketch, tile_codes, new_tile_terms()), products_are_bounds(bits)
    capacity, rescored = len(queue) - QUERY_BLOCK * TILE_ROWS, 0
    read = Positions(stop, allowed[: 0 if len(slots) else stop], slots[: stop if packed else 0])
    for first in range(start & -16, stop, TILE_ROWS):
        eligible = eligible_mask(read.allowed, first, stop) & -1 << max(0, start - first)
        if not eligible:
            continue
        base = 0 if packed else first
        unbounded = eligible & outlier_mask(sketch, read, first) if bits else eligible  # these always pass
        in_place = len(which) <= FEW_QUERIES and is_whole_tile(table, positions, first)
        if packed and not in_place:
            pack_tile(table, sketch, positions, first, tile)
        for block in range(0, len(which), QUERY_BLOCK):
            count, passed = min(QUERY_BLOCK, len(which) - block), 0
            if in_place:
                multiply_in_place(table, sketch, first, tile, codes, count, bounds)
            elif with_amx:
                amx.multiply_tile(tile.codes, base, codes, block, bounds)
            elif bits:
                multiply_tile(tile.codes, base, codes, block, count, bounds, bits)
            if bits:
                passed = bound_tile(bounds, tile, base, queries, which[block:], count, bits)
            passed = (1 << count) - 1 if unbounded else passed
            while passed:
                j = lowest_bit(passed)
                passed, q = passed & passed - 1, np.int64(which[block + j])
                candidates = passing_rows(bounds, j, queries.thresholds[q], integers) & eligible | unbounded
                while candidates:
                    i = lowest_bit(candidates)
                    candidates, bounded = candidates & candidates - 1, not unbounded >> i & 1
                    bound = bounds[j, i] if bounded else np.float32(np.inf)
                    slot = np.int64(slots[first + i]) if len(slots) else first + i
                    error = tile.errors[base + i] if bounded and not integers else np.float32(1)
                    if len(allowed) and not allowed[slot]:
                        continue
                    if len(output.tests) and _rejects(output, q, table.rows[slot]):
                        continue
                    if len(output.bounds):
                        output.bounds[q, slot] = bound
                    elif bounded and bound - terms[q].weight * error >= queries.thresholds[q]:
                        _rescore(table, queries, output, slot, q)
                        rescored += 1
                    else:
                        queue[queued, SLOT], queue[queued, QUERY] = slot, q
                        queue[queued, BOUND] = np.float32(bound).view(np.int32)
                        queued += 1
            if queued > (capacity if bits else TILE_ROWS * QUERY_GROUP):
                queued, drained = drain(table, queries, output, queue, queued, capacity * 3 // 4 if bits else 0)
                rescored += drained
    return queued, rescored


@parallel_kernel
def scan(
    cursor: Array, schedule_fields: Fields, table_fields: Fields, sketch_fields: Fields, position_fields: Fields,
    query_fields: Fields, output_fields: Fields, own: Fields,
) -> int:  # fmt: skip
    """Search the spans of positions that this thread claims, and return how many rows it rescored."""
    table, sketch, positions = TableView(*table_fields), SketchView(*sketch_fields), Positions(*position_fields)
    queries, output = PreparedQueries(*query_fields), ScanOutput(*output_fields)
    size, stride, part, with_amx, claimed = Schedule(*schedule_fields)
    length, batch, parts = positions.length, len(queries.values) - 1, len(claimed) - 1
    spans, queued, rescored = (length + size - 1) // size, np.int64(0), 0
    own_part = fetch_add(claimed[parts], 1) % parts
    if with_amx:
        amx.configure()
    for _ in claims(cursor, spans * parts, 1):
        turn = fetch_add(claimed[own_part], 1)
        while turn >= spans:  # a thread keeps to one part of the batch until that is done, and then helps with the next
            own_part = (own_part + 1) % parts
            turn = fetch_add(claimed[own_part], 1)
        start, first = turn * stride % spans * size, own_part * part
        which = QUERY_NUMBERS[first : min(first + part, batch)]
        span = Span(start, min(start + size, length), which, queries.codes[first:], with_amx)
        queued, scored = screen_span(table, sketch, positions, queries, output, own, span, queued)
        rescored += scored
    if with_amx:
        amx.release()
    return rescored + drain(table, queries, output, own[1], queued, np.int64(0))[1]
