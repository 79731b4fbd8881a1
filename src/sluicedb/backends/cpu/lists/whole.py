"""Scan lists that hold whole float32 rows.

A list is read once for all the queries that probe it. Float32 sums rule out most rows, and the rest get the contract's
score. Threads claim spans of pages, and share one pool for each query.
"""

import itertools
import math

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils

from sluicedb.backends.cpu.dense.costs import STREAM_BYTES_PER_NS
from sluicedb.backends.cpu.dense.exact_score import similarity, squared_norm, widen
from sluicedb.backends.cpu.lists.fields import PAGE
from sluicedb.backends.cpu.lists.panels import GROUP, arrays_of
from sluicedb.backends.cpu.lists.pools import assured, offer
from sluicedb.backends.cpu.lists.views import LIST, Shelf, is_eligible, new_wide
from sluicedb.backends.cpu.runtime import isa
from sluicedb.backends.cpu.runtime.isa import FLOATS, LANES
from sluicedb.backends.protocols.lists import CONSTANT, LINEAR
from sluicedb.core.arrays import Array
from sluicedb.host import threads
from sluicedb.host.buffers import FLOAT32
from sluicedb.host.codegen import Value, Vector, call, emit_prefetch, f32, first_lanes, i1, i32, i64, intrinsic
from sluicedb.host.intrinsics import fetch_add, lowest_bit, stack_allocator
from sluicedb.host.jit import COSINE, DOT, L2, Integer, helper, kernel

ROWS = LANES // GROUP  # in a tile, whose pairs then fill one register: lane `member * ROWS + row`
SPAN = 4  # pages that a thread claims at a time
AHEAD_BYTES = 2048
MOST_AHEAD = 64  # rows

_new_group, _new_limits = stack_allocator(types.int64, GROUP), stack_allocator(types.float32, GROUP)
_new_slots = stack_allocator(types.int64, SPAN * PAGE + MOST_AHEAD + ROWS)


def _lanes(numbers: range | list[int]) -> Value:
    return Vector(i32, len(numbers))(list(numbers))


def _sums(builder: Value, vectors: list[Value]) -> Value:
    """A register whose lane i is the sum of vector i."""
    for _ in range(LANES.bit_length() - 1):
        vectors = [
            builder.fadd(*(builder.shuffle_vector(one, other, _lanes(range(odd, 2 * LANES, 2))) for odd in (0, 1)))
            for one, other in zip(vectors[::2], vectors[1::2] or vectors, strict=True)
        ]
    return vectors[0]


def _partials(
    builder: Value, rows: list[Value], later: list[Value], queries: list[Value], dim: Value, distance: bool
) -> list[Value]:
    """Emit the lanes of the products or distances of the rows and the queries at some addresses, and fetch `later`."""
    totals = [cgutils.alloca_once_value(builder, FLOATS(None)) for _ in range(len(queries) * len(rows))]

    def step(column: Value, live: Value) -> None:
        def load(address: Value) -> Value:
            place = builder.bitcast(builder.gep(address, [column]), FLOATS.as_pointer())
            if live is None:
                return builder.load(place, align=4)
            return call(builder, f"llvm.masked.load.v{LANES}f32.p0", FLOATS, place, i32(4), live, FLOATS(None))

        for address in later:
            emit_prefetch(builder, builder.gep(address, [column]))
        values = list(map(load, rows))
        for (query, row), total in zip(itertools.product(map(load, queries), values), totals, strict=True):
            factors = [builder.fsub(row, query)] * 2 if distance else [row, query]
            builder.store(call(builder, f"llvm.fmuladd.v{LANES}f32", FLOATS, *factors, builder.load(total)), total)

    whole = builder.and_(dim, i64(-LANES))
    with cgutils.for_range_slice(builder, i64(0), whole, i64(LANES)) as (column, _):
        step(column, None)
    with builder.if_then(builder.icmp_signed("<", whole, dim)):
        step(whole, first_lanes(builder, builder.sub(dim, whole), LANES))
    return [builder.load(total) for total in totals]


def _similarities(
    builder: Value, rows: list[Value], later: list[Value], queries: list[Value], dim: Value, distance: bool
) -> Value:
    """Products, or negated distances. One query waits on memory, which is quickest when read in order, row by row."""
    sweeps = [slice(None)] if len(queries) > 1 else [slice(row, row + 1) for row in range(ROWS)]
    lanes = [each for some in sweeps for each in _partials(builder, rows[some], later[some], queries, dim, distance)]
    return builder.fneg(_sums(builder, lanes)) if distance else _sums(builder, lanes)


@intrinsic
def _passing(
    _: Value, whole: Value, slots: Value, at: Value, ahead: Value, queries: Value, group: Value, limits: Value,
    distance: Value, alone: Value,
) -> Value:  # fmt: skip
    """A bit for each pair of a tile whose float32 similarity reaches its query's limit. Query 0 may be `alone`."""

    def generate(context: Value, builder: Value, signature: Value, arguments: Value) -> Value:
        whole, slots, at, ahead, queries, group, limits, distance, alone = arrays_of(
            context, builder, signature, arguments
        )
        rows, later = (
            [whole.at(f32, slots.load(i64, builder.add(first, i64(row)))) for row in range(ROWS)]
            for first in (at, builder.add(at, ahead))
        )
        similarities = cgutils.alloca_once(builder, FLOATS)
        for count, squared in itertools.product((1, GROUP), (True, False)):
            same = (
                builder.icmp_unsigned("==", alone, i1(count == 1)),
                builder.icmp_unsigned("==", distance, i1(squared)),
            )
            with builder.if_then(builder.and_(*same)):
                members = [queries.at(f32, group.load(i64, member)) for member in range(count)]
                builder.store(_similarities(builder, rows, later, members, whole.shape[1], squared), similarities)
        held = limits.load(Vector(f32, GROUP), 0)
        spread = builder.shuffle_vector(held, held, _lanes([lane // ROWS for lane in range(LANES)]))
        flags = builder.fcmp_ordered(">=", builder.load(similarities), spread)
        return builder.zext(builder.bitcast(flags, ir.IntType(LANES)), i64)

    integer, flag = types.int64, types.boolean
    return integer(whole, slots, integer, integer, queries, group, limits, flag, flag), generate


@helper
def _limit(pool: Array, least: float, squares: float, margins: Array, dim: int, metric: int) -> float:
    """The lowest float32 similarity that a row may get if it belongs in a pool and its similarity reaches `least`."""
    if metric == COSINE:
        return -math.inf
    least = max(least, assured(pool))
    slack = math.sqrt(squares) * margins[LINEAR] + margins[CONSTANT] if metric == DOT else 0.0
    return least - slack - (dim + 32) * (abs(least) * 2.0**-23 + 2.0**-125)


@kernel
def _arrange(
    queries: Array, probed: Array, sizes: Array, wide: Array, squares: Array, ends: Array, askers: Array
) -> tuple[int, int]:
    """Sort the queries into `askers` by list. `ends` gets, for each list, where its askers and its spans end.

    Returns the number of rows to read, and of pairs to score.
    """
    for q in range(len(queries)):
        widen(queries, q, wide[q])
        squares[q] = squared_norm(queries, q)
        for key in probed[q]:
            ends[key & LIST, 0] += 1
    placed = spans = rows = pairs = 0
    for owner in range(len(ends)):
        count = ends[owner, 0]
        if count:
            spans, rows = spans - (-sizes[owner] // (SPAN * PAGE)), rows + sizes[owner]
            pairs += sizes[owner] * (-(-count // GROUP) * GROUP if count > 1 else 1)
        ends[owner, 0], ends[owner, 1], placed = placed, spans, placed + count
    for q in range(len(queries)):
        for key in probed[q]:
            askers[ends[key & LIST, 0]] = q
            ends[key & LIST, 0] += 1
    return rows, pairs


@helper
def _list_slots(shelf: Shelf, allowed: Array, owner: Integer, span: Integer, slots: Array) -> int:
    """List a span's eligible slots, and count them. Copies fill the last tile, and guesses to fetch early follow it."""
    count: Integer = np.int64(0)
    for link in range(span * SPAN, min((span + 1) * SPAN, -(-shelf.sizes[owner] // PAGE))):
        page, filled = np.int64(shelf.order[shelf.first[owner] + link]), min(PAGE, shelf.sizes[owner] - link * PAGE)
        if len(allowed) or len(shelf.stamps):
            for lane in range(filled):
                slots[np.uint64(count)] = page * PAGE + lane
                count += is_eligible(shelf, allowed, page, lane)
        else:
            for lane in range(filled):
                slots[np.uint64(count + lane)] = page * PAGE + lane
            count += filled
    last, spare = slots[max(0, count - 1)], -count % ROWS
    for extra in range(MOST_AHEAD + ROWS):
        slots[np.uint64(count + extra)] = last + max(0, extra + 1 - spare)
    return count  # type: ignore[no-any-return]


@kernel
def _scan(
    cursor: Array, metric: int, shelf: Shelf, whole: Array, allowed: Array, queries: Array, wide: Array, squares: Array,
    ends: Array, askers: Array, pools: Array, least: float,
) -> None:  # fmt: skip
    owner, dim, group, limits, slots = np.int64(0), whole.shape[1], _new_group(), _new_limits(), _new_slots()
    ahead = min(MOST_AHEAD, ROWS + AHEAD_BYTES // (4 * dim))
    while True:
        span = fetch_add(cursor, 1)
        if span >= ends[-1, 1]:
            break
        while ends[owner, 1] <= span:
            owner += 1
        start, span = (ends[owner - 1, 0], span - ends[owner - 1, 1]) if owner else (0, span)
        stop, margins, count = ends[owner, 0], shelf.margins[owner], _list_slots(shelf, allowed, owner, span, slots)
        for first in range(0, count, PAGE):
            for at in range(start, stop, GROUP):
                for member in range(GROUP):
                    q = group[member] = askers[min(at + member, stop - 1)]
                    limit = _limit(pools[q], least, squares[q], margins, dim, metric)
                    limits[member] = limit if at + member < stop else math.nan
                for tile in range(first, min(first + PAGE, count), ROWS):
                    pairs = _passing(whole, slots, tile, ahead, queries, group, limits, metric == L2, at + 1 == stop)
                    while pairs:
                        member, lane = divmod(lowest_bit(pairs), ROWS)
                        pairs &= pairs - 1
                        q, slot = group[member], slots[tile + lane]
                        if tile + lane >= count:
                            continue
                        value = similarity(whole, slot, wide, q, squares[q], metric)
                        if offer(pools[q], value, np.int64(shelf.rows[slot // PAGE, slot % PAGE]), np.bool_(True)):
                            limits[member] = _limit(pools[q], least, squares[q], margins, dim, metric)


def scan(
    metric: int, shelf: Shelf, allowed: Array, queries: Array, probed: Array, least: float, pools: Array, k: int
) -> None:
    """Bring each query's k best rows into its pool. An empty `allowed` allows all."""
    batch, dim = queries.shape
    whole, wide, squares = shelf.codes.view(FLOAT32).reshape(-1, dim), new_wide(batch, dim), np.empty(batch)
    ends, askers = np.zeros((len(shelf.sizes), 2), np.int64), np.empty(probed.size, np.int32)
    rows, pairs = _arrange(queries, probed, shelf.sizes, wide, squares, ends, askers)
    nanoseconds = dim * (4 * rows / STREAM_BYTES_PER_NS + pairs / isa.FLOAT_PRODUCTS_PER_NS) + pairs
    threads.run_parallel(
        lambda cursor: _scan(cursor, metric, shelf, whole, allowed, queries, wide, squares, ends, askers, pools, least),
        nanoseconds + 100 * min(pairs, batch * k),
        ends.item(-1),
    )
