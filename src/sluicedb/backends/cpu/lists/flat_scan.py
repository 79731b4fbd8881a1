"""Scan lists that hold float32 rows, as IVF-Flat does, or score just the stored rows that are a query's candidates.

A scan sorts the queries by list, so a list is read once for all that probe it. Threads claim *spans* of pages, and
score them in *tiles* of a few rows by a few queries. Those float32 sums rule out most rows, and the rest get their
exact score. All threads share one pool for each query.
"""

import itertools
import math
from typing import NamedTuple

import numpy as np
from numba.core import cgutils

from sluicedb.backends.cpu.dense.costs import STREAM_BYTES_PER_NS
from sluicedb.backends.cpu.dense.exact_score import similarity, squared_norm, widen
from sluicedb.backends.cpu.lists.arguments import LOW_BITS, PAGE, ListsView, PreparedQuantiser, SearchBatch, is_eligible
from sluicedb.backends.cpu.lists.panels import GROUP
from sluicedb.backends.cpu.lists.pools import new_pools, offer, threshold_of, write_hits
from sluicedb.backends.cpu.runtime.isa import FLOAT_PRODUCTS_PER_NS, FLOATS, LANES, multiply_add, sum_each
from sluicedb.backends.protocols.lists import CONSTANT, LINEAR
from sluicedb.core.arrays import Array
from sluicedb.core.checks import METRICS
from sluicedb.host import codegen, threads
from sluicedb.host.buffers import FLOAT32, as_float32, as_numba_dtype, padded_dim
from sluicedb.host.codegen import ArrayAccess, Boolean, Builder, Int64, Value, f32, i1, i64, lane_numbers
from sluicedb.host.intrinsics import claims, lowest_bit, prefetch, stack_allocator
from sluicedb.host.jit import COSINE, DOT, L2, Fields, Integer, helper, kernel
from sluicedb.host.parallel_kernel import parallel_kernel

TILE_ROWS = LANES // GROUP  # a tile's pairs then fill one register, in lane `query * TILE_ROWS + row`
SPAN_PAGES = 4
PREFETCH_BYTES, MAX_PREFETCH_ROWS = 2048, 64

QUERIES_END, SPANS_END = range(2)  # the columns of `ScanSchedule.ends`
SlotPair = tuple[Int64, Int64]  # the slot of a row to read, and that of one to prefetch meanwhile

_new_group, _new_thresholds = stack_allocator("int64", GROUP), stack_allocator("float32", GROUP)
_new_slots = stack_allocator("int64", SPAN_PAGES * PAGE + MAX_PREFETCH_ROWS + TILE_ROWS)


class ScanSchedule(NamedTuple):
    """Which queries read each list, and what their exact scores need."""

    queries_f64: Array  # float64 [batch, padded dim]
    squares: Array  # float64 [batch]: the queries' squared norms
    queries_by_list: Array  # int32 [batch * probes]: positions in the batch
    ends: Array  # int64 [lists, 2]: where each list's queries end, and the running total of the probed lists' spans


def _partial_sums(
    builder: Builder, vectors: ArrayAccess, slots: list[SlotPair], queries: ArrayAccess, group: list[Int64], l2: bool
) -> list[Value]:
    """Emit a register of partial products or squared distances for each query of a group and each row."""
    totals = [cgutils.alloca_once_value(builder, FLOATS(None)) for _ in range(len(group) * len(slots))]

    def step(column: Value, mask: Value | None) -> None:
        for _, later in slots:
            codegen.emit_prefetch(builder, vectors.at(f32, later, column))
        rows = [vectors.masked_load(mask, FLOATS, slot, column) for slot, _ in slots]
        members = [queries.masked_load(mask, FLOATS, q, column) for q in group]
        for (query, row), total in zip(itertools.product(members, rows), totals, strict=True):
            left, right = [builder.fsub(row, query)] * 2 if l2 else [row, query]
            builder.store(multiply_add(builder, builder.load(total), left, right), total)

    codegen.for_each_vector(builder, i64(0), vectors.shape[1], step, LANES)
    return [builder.load(total) for total in totals]


@codegen.emitter
def _screen_tile(
    builder: Builder, vectors: ArrayAccess, slots: ArrayAccess, first: Int64, ahead: Int64, queries: ArrayAccess,
    group: ArrayAccess, thresholds: ArrayAccess, l2: Boolean, single: Boolean,
) -> Int64:  # fmt: skip
    """A bit for each pair of a tile whose float32 similarity reaches its query's threshold.

    The tile is the rows from `slots[first]` on, by the queries that `group` names, or by just the first if `single`.
    The rows `ahead` entries further on in `slots` are prefetched.
    """
    positions = [builder.add(first, i64(row)) for row in range(TILE_ROWS)]
    tile = [(slots.load(i64, at), slots.load(i64, builder.add(at, ahead))) for at in positions]
    similarities = cgutils.alloca_once(builder, FLOATS)
    for count, is_l2 in itertools.product((1, GROUP), (True, False)):
        matches = builder.icmp_unsigned("==", single, i1(count == 1)), builder.icmp_unsigned("==", l2, i1(is_l2))
        with builder.if_then(builder.and_(*matches)):
            members = [group.load(i64, member) for member in range(count)]
            # A single query waits for memory, which is fastest when read in order, so it takes one row at a time.
            sweeps = [tile] if count > 1 else [[row] for row in tile]
            parts = [part for some in sweeps for part in _partial_sums(builder, vectors, some, queries, members, is_l2)]
            sums = sum_each(builder, parts)
            builder.store(builder.fneg(sums) if is_l2 else sums, similarities)
    by_query = thresholds.load(codegen.Vector(f32, GROUP), 0)
    by_lane = builder.shuffle_vector(by_query, by_query, lane_numbers([lane // TILE_ROWS for lane in range(LANES)]))
    return codegen.mask_bits(builder, builder.fcmp_ordered(">=", builder.load(similarities), by_lane))


@helper
def _float32_threshold(pool: Array, threshold: float, squares: float, margins: Array, dim: int, metric: int) -> float:
    """The lowest float32 sum that a row may get if its exact similarity reaches both `threshold` and the pool's."""
    if metric == COSINE:  # the sums are not divided by the norms, so they rule nothing out
        return -math.inf
    threshold = max(threshold, threshold_of(pool))
    slack = math.sqrt(squares) * margins[LINEAR] + margins[CONSTANT] if metric == DOT else 0.0
    return threshold - slack - (dim + 32) * (abs(threshold) * 2.0**-23 + 2.0**-125)


@kernel
def _make_schedule(queries: Array, probed: Array, sizes: Array, schedule_fields: Fields) -> tuple[int, int]:
    """Fill in a schedule whose `ends` are zeros, by a counting sort. Returns the rows to read and pairs to score."""
    queries_f64, squares, queries_by_list, ends = schedule_fields
    for q in range(len(queries)):
        widen(queries, q, queries_f64[q])
        squares[q] = squared_norm(queries, q)
        for key in probed[q]:
            ends[key & LOW_BITS, QUERIES_END] += 1
    placed = spans = rows = pairs = 0
    for list_id in range(len(ends)):
        count = ends[list_id, QUERIES_END]
        if count:
            spans, rows = spans - (-sizes[list_id] // (SPAN_PAGES * PAGE)), rows + sizes[list_id]
            pairs += sizes[list_id] * (-(-count // GROUP) * GROUP if count > 1 else 1)
        ends[list_id, QUERIES_END], ends[list_id, SPANS_END], placed = placed, spans, placed + count
    for q in range(len(queries)):
        for key in probed[q]:
            queries_by_list[ends[key & LOW_BITS, QUERIES_END]] = q
            ends[key & LOW_BITS, QUERIES_END] += 1
    return rows, pairs


@helper
def _list_slots(lists: ListsView, allowed: Array, list_id: Integer, span: Integer, slots: Array) -> int:
    """Write the eligible slots of one span of a list to `slots`, and return their number.

    Copies of the last slot fill the last tile. The slots after it follow, as a guess at what to prefetch.
    """
    count: Integer = np.int64(0)
    size = lists.sizes[list_id]
    for i in range(span * SPAN_PAGES, min((span + 1) * SPAN_PAGES, -(-size // PAGE))):
        page, filled = np.int64(lists.page_table[lists.page_starts[list_id] + i]), min(PAGE, size - i * PAGE)
        if len(allowed) or len(lists.delete_epochs):
            for lane in range(filled):
                slots[np.uint64(count)] = page * PAGE + lane
                count += is_eligible(lists, allowed, page, lane)
        else:
            for lane in range(filled):
                slots[np.uint64(count + lane)] = page * PAGE + lane
            count += filled
    last, copies = slots[max(0, count - 1)], -count % TILE_ROWS
    for extra in range(MAX_PREFETCH_ROWS + TILE_ROWS):
        slots[np.uint64(count + extra)] = last + max(0, extra + 1 - copies)
    return count  # type: ignore[no-any-return]


@parallel_kernel
def _scan(
    cursor: Array, metric: int, list_fields: Fields, vectors: Array, batch_fields: Fields, schedule_fields: Fields
) -> None:
    """A thread claims one span at a time. `vectors` is the lists' codes, viewed as float32 [slots, dim]."""
    lists, batch = ListsView(*list_fields), SearchBatch(*batch_fields)
    queries_f64, squares, queries_by_list, ends = schedule_fields
    group, thresholds, slots, pools = _new_group(), _new_thresholds(), _new_slots(), batch.pools
    list_id, dim = np.int64(0), vectors.shape[1]
    ahead = min(MAX_PREFETCH_ROWS, TILE_ROWS + PREFETCH_BYTES // (4 * dim))
    for span in claims(cursor, ends[-1, SPANS_END], 1):
        while ends[list_id, SPANS_END] <= span:
            list_id += 1
        start, span = (ends[list_id - 1, QUERIES_END], span - ends[list_id - 1, SPANS_END]) if list_id else (0, span)
        stop, margins = ends[list_id, QUERIES_END], lists.margins[list_id]
        count = _list_slots(lists, batch.allowed, list_id, span, slots)
        for first in range(0, count, PAGE):
            for at in range(start, stop, GROUP):
                for member in range(GROUP):  # the last query repeats to fill a group, with a threshold that none reach
                    q = group[member] = queries_by_list[min(at + member, stop - 1)]
                    threshold = _float32_threshold(pools[q], batch.threshold, squares[q], margins, dim, metric)
                    thresholds[member] = threshold if at + member < stop else math.nan
                for tile in range(first, min(first + PAGE, count), TILE_ROWS):
                    l2, single = metric == L2, at + 1 == stop
                    pairs = _screen_tile(vectors, slots, tile, ahead, batch.queries, group, thresholds, l2, single)
                    while pairs:
                        member, lane = divmod(lowest_bit(pairs), TILE_ROWS)
                        pairs &= pairs - 1
                        q, slot = group[member], slots[tile + lane]
                        if tile + lane >= count:
                            continue
                        value = similarity(vectors, slot, queries_f64, q, squares[q], metric)
                        if offer(pools[q], value, np.int64(lists.rows[slot // PAGE, slot % PAGE]), np.bool_(True)):
                            threshold = _float32_threshold(pools[q], batch.threshold, squares[q], margins, dim, metric)
                            thresholds[member] = threshold


def scan(prepared: PreparedQuantiser, lists: ListsView, batch: SearchBatch, k: int) -> None:
    """Bring each query's best k rows into its pool."""
    (count, dim), metric = batch.queries.shape, prepared.view.metric
    queries_by_list, ends = np.empty(batch.probed.size, np.int32), np.zeros((len(lists.sizes), 2), np.int64)
    schedule = ScanSchedule(np.empty((count, padded_dim(dim))), np.empty(count), queries_by_list, ends)
    rows, pairs = _make_schedule(batch.queries, batch.probed, lists.sizes, schedule[:])
    scan_ns = dim * (4 * rows / STREAM_BYTES_PER_NS + pairs / FLOAT_PRODUCTS_PER_NS) + pairs
    given = metric, lists[:], lists.codes.view(FLOAT32).reshape(-1, dim), batch[:], schedule[:]
    threads.run_parallel(_scan, given, scan_ns + 100 * min(pairs, count * k), ends.item(-1, SPANS_END))


@parallel_kernel
def _rescore(
    cursor: Array, vectors: Array, metric: int, queries: Array, slots: Array, ids: Array, pools: Array, query: Array
) -> None:
    """A thread claims one query at a time. `query` is float64 scratch of shape [1, padded dim]."""
    zero: Integer = np.int64(0)
    for q in claims(cursor, len(queries), 1):
        widen(queries, q, query[0])
        squares = squared_norm(queries, q)
        for i in range(ids.shape[1]):
            for byte in range(0, min(PREFETCH_BYTES, vectors.strides[0]), 64):
                prefetch(vectors, slots[q, min(i + 2, ids.shape[1] - 1)], byte)
            if ids[q, i] >= 0:
                value = similarity(vectors, slots[q, i], query, zero, squares, metric)
                offer(pools[q], value, ids[q, i], np.bool_(False))


def rescore(vectors: Array, metric: str, queries: Array, slots: Array, ids: Array, k: int) -> tuple[Array, Array]:
    """Score each query's candidates exactly from the stored vectors, and keep the best k."""
    given, stored, pools = as_float32(queries), as_numba_dtype(vectors), new_pools(len(ids), min(k, ids.shape[1]))
    dim = given.shape[1]
    shared, query = (stored, METRICS.index(metric), given, slots, ids, pools), (1, padded_dim(dim))
    threads.run_parallel(_rescore, shared, ids.size * (50 + dim / 4), len(ids), threads.PerThread(np.empty, query))
    scores, best = np.empty((len(ids), k), np.float32), np.empty((len(ids), k), np.int64)
    write_hits(pools, metric, scores, best)
    return scores, best
