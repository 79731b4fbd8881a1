"""Scan lists that hold whole float32 rows.

A list is read once for all the queries that probe it. Float32 sums rule out most rows, and the rest get the contract's
score. Threads claim spans of pages, and share one heap for each query under a lock of its own.
"""

import math

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numpy.typing import NDArray

from sluicedb.arrays import Array
from sluicedb.backends.cpu import isa, threads
from sluicedb.backends.cpu.best import UNFILLED, key_gain, rank_key, replace_worst
from sluicedb.backends.cpu.costs import STREAM_BYTES_PER_NS
from sluicedb.backends.cpu.isa import FLOATS, LANES
from sluicedb.backends.cpu.jit import (
    COSINE,
    DOT,
    L2,
    Integer,
    Value,
    Vector,
    call,
    f32,
    helper,
    i32,
    i64,
    intrinsic,
    kernel,
    splat,
)  # fmt: skip
from sluicedb.backends.cpu.lists.fields import PAGE
from sluicedb.backends.cpu.lists.panels import GROUP, arrays_of
from sluicedb.backends.cpu.machine import exchange, fetch_add, hint, lowest_bit
from sluicedb.backends.cpu.score import gain, squared_norm, widen
from sluicedb.backends.lists import CONSTANT, LINEAR, Pages

ROWS = LANES // GROUP  # in a tile, whose pairs then fill one register: lane `member * ROWS + row`
EACH_MEMBER = sum(1 << member * ROWS for member in range(GROUP))
SPAN = 4  # pages that a thread claims at a time
AHEAD_BYTES = 4096


def _lanes(numbers: range | list[int]) -> Value:
    return Vector(i32, len(numbers))(list(numbers))


def _sums(builder: Value, vectors: list[Value]) -> Value:
    """A register whose lane i is the sum of vector i."""
    while len(vectors) > 1:
        vectors = [
            builder.fadd(*(builder.shuffle_vector(one, other, _lanes(range(odd, 2 * LANES, 2))) for odd in (0, 1)))
            for one, other in zip(vectors[::2], vectors[1::2], strict=True)
        ]
    return vectors[0]


def _gains(builder: Value, rows: list[Value], queries: list[Value], dim: Value, distance: bool) -> Value:
    """Emit the products, or the negated distances, of the rows and the queries at some addresses."""
    totals = [cgutils.alloca_once_value(builder, FLOATS(None)) for _ in range(LANES)]

    def step(column: Value, live: Value) -> None:
        def load(address: Value) -> Value:
            place = builder.bitcast(builder.gep(address, [column]), FLOATS.as_pointer())
            if live is None:
                return builder.load(place, align=4)
            return call(builder, f"llvm.masked.load.v{LANES}f32.p0", FLOATS, place, i32(4), live, FLOATS(None))

        values = list(map(load, rows))
        for member, query in enumerate(map(load, queries)):
            for row, total in zip(values, totals[member * ROWS :], strict=False):
                factors = [builder.fsub(row, query)] * 2 if distance else [row, query]
                builder.store(call(builder, f"llvm.fmuladd.v{LANES}f32", FLOATS, *factors, builder.load(total)), total)

    whole = builder.and_(dim, i64(-LANES))
    ahead = builder.gep(rows[0], [builder.add(builder.mul(dim, i64(ROWS)), i64(AHEAD_BYTES // 4))])
    with cgutils.for_range_slice(builder, i64(0), whole, i64(LANES)) as (column, _):
        for line in range(0, ROWS * LANES, 16):
            hint(builder, builder.gep(ahead, [builder.add(builder.mul(column, i64(ROWS)), i64(line))]))
        step(column, None)
    with builder.if_then(builder.icmp_signed("<", whole, dim)):
        left = splat(builder, builder.trunc(builder.sub(dim, whole), i32), LANES)
        step(whole, builder.icmp_signed("<", _lanes(range(LANES)), left))
    sums = _sums(builder, [builder.load(total) for total in totals])
    return builder.fneg(sums) if distance else sums


@intrinsic
def _passing(_: Value, whole: Value, slot: Value, queries: Value, group: Value, limits: Value, metric: Value) -> Value:
    """A bit for each pair of a tile whose float32 gain reaches its query's limit."""

    def generate(context: Value, builder: Value, signature: Value, arguments: Value) -> Value:
        whole, slot, queries, group, limits, metric = arrays_of(context, builder, signature, arguments)
        rows = [whole.at(f32, builder.add(slot, i64(row))) for row in range(ROWS)]
        members = [queries.at(f32, group.load(i64, member)) for member in range(GROUP)]
        gains = cgutils.alloca_once(builder, FLOATS)
        with builder.if_else(builder.icmp_signed("==", metric, i64(L2))) as branches:
            for branch, distance in zip(branches, (True, False), strict=True):
                with branch:
                    builder.store(_gains(builder, rows, members, whole.shape[1], distance), gains)
        held = limits.load(Vector(f32, GROUP), 0)
        spread = builder.shuffle_vector(held, held, _lanes([lane // ROWS for lane in range(LANES)]))
        flags = builder.fcmp_ordered(">=", builder.load(gains), spread)
        return builder.zext(builder.bitcast(flags, ir.IntType(LANES)), i64)

    return types.int64(whole, types.int64, queries, group, limits, types.int64), generate


@helper
def _limit(worst: Integer, least: float, squares: float, margins: Array, dim: int, metric: int) -> float:
    """The lowest float32 gain that a row may get if its key is below `worst` and its gain reaches `least`."""
    if metric == COSINE:
        return -math.inf
    if worst != UNFILLED:
        least = max(least, np.float64(key_gain(worst)))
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
        for owner in probed[q]:
            ends[owner, 0] += 1
    placed = spans = rows = pairs = 0
    for owner in range(len(ends)):
        count = ends[owner, 0]
        if count:
            spans, rows = spans - (-sizes[owner] // (SPAN * PAGE)), rows + sizes[owner]
            pairs += sizes[owner] * (-(-count // GROUP) * GROUP)
        ends[owner, 0], ends[owner, 1], placed = placed, spans, placed + count
    for q in range(len(queries)):
        for owner in probed[q]:
            askers[ends[owner, 0]] = q
            ends[owner, 0] += 1
    return rows, pairs


@kernel
def _scan(
    cursor: Array, metric: int, whole: Array, rows: Array, sizes: Array, first: Array, order: Array, margins: Array,
    allowed: Array, queries: Array, wide: Array, squares: Array, ends: Array, askers: Array, heaps: Array, locks: Array,
    least: float, group: Array, limits: Array,
) -> None:  # fmt: skip
    owner, dim = np.int64(0), whole.shape[1]
    while True:
        span = fetch_add(cursor, 1)
        if span >= ends[-1, 1]:
            break
        while ends[owner, 1] <= span:
            owner += 1
        start, span = (ends[owner - 1, 0], span - ends[owner - 1, 1]) if owner else (0, span)
        stop = ends[owner, 0]
        for link in range(span * SPAN, min((span + 1) * SPAN, -(-sizes[owner] // PAGE))):
            page, count = np.int64(order[first[owner] + link]), min(PAGE, sizes[owner] - link * PAGE)
            eligible = -1 if count == PAGE else (1 << count) - 1
            for lane in range(count if len(allowed) else 0):
                eligible ^= np.int64(not allowed[rows[page, lane]]) << lane  # type: ignore[assignment]
            for at in range(start, stop, GROUP):
                for member in range(GROUP):
                    q = group[member] = askers[min(at + member, stop - 1)]
                    limit = _limit(heaps[q, 0], least, squares[q], margins[owner], dim, metric)
                    limits[member] = limit if at + member < stop else math.nan
                for tile in range(0, count, ROWS):
                    pairs = (eligible >> tile & (1 << ROWS) - 1) * EACH_MEMBER
                    if pairs:
                        pairs &= _passing(whole, page * PAGE + tile, queries, group, limits, metric)
                    while pairs:
                        member, lane = divmod(lowest_bit(pairs), ROWS)
                        pairs &= pairs - 1
                        q, lane = group[member], tile + lane
                        value = gain(whole, page * PAGE + lane, wide, q, squares[q], metric)
                        key = rank_key(value, rows[page, lane])
                        if key < heaps[q, 0]:
                            while exchange(locks, q, 1):
                                pass
                            if key < heaps[q, 0]:
                                replace_worst(heaps[q], heaps.shape[1], key)
                            exchange(locks, q, 0)
                            limits[member] = _limit(heaps[q, 0], least, squares[q], margins[owner], dim, metric)


def scan(pages: Pages, metric: int, allowed: Array, queries: Array, probed: Array, k: int, least: float) -> Array:
    """The keys of each good query's k best rows in the lists that it probes, in no order.

    An empty `allowed` allows all. A row whose gain is below `least` may be left out.
    """
    batch, dim = queries.shape
    whole, heaps = pages.codes.view(np.float32).reshape(-1, dim), np.full((batch, k), UNFILLED)
    wide, squares, locks = np.empty((batch, -(-dim // 32) * 32)), np.empty(batch), np.zeros(batch, np.int64)
    ends, askers = np.zeros((len(pages.sizes), 2), np.int64), np.empty(probed.size, np.int32)
    rows, pairs = _arrange(queries, probed, pages.sizes, wide, squares, ends, askers)

    def work(cursor: NDArray[np.int64]) -> None:
        _scan(
            cursor, metric, whole, pages.rows, pages.sizes, pages.first, pages.order, pages.margins, allowed, queries,
            wide, squares, ends, askers, heaps, locks, least, np.empty(GROUP, np.int64), np.empty(GROUP, np.float32),
        )  # fmt: skip

    threads.share(work, dim * (4 * rows / STREAM_BYTES_PER_NS + pairs / isa.FLOAT_PRODUCTS_PER_NS), ends[-1, 1])
    return heaps
