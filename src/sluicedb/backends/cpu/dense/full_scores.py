"""The full scan: every row's score with float32 sums. A score that float32 cannot be trusted with is made exactly."""

import math

import numpy as np
from numba import types
from numba.core import cgutils

from sluicedb.backends.cpu.dense.exact_score import for_each_stride, similarity
from sluicedb.backends.cpu.dense.norms import squared_norms
from sluicedb.backends.cpu.dense.packing import eligible_rows
from sluicedb.backends.cpu.runtime import isa
from sluicedb.backends.protocols.backend import Table
from sluicedb.core.arrays import Array
from sluicedb.core.bounds import acceptable, float_is_safe
from sluicedb.core.checks import METRICS
from sluicedb.core.vectors import BadQuery
from sluicedb.host import threads
from sluicedb.host.buffers import as_float32, as_numba_dtype, empty_aligned, padded_dim
from sluicedb.host.codegen import ArrayAccess, Value, Vector, call, emit_prefetch, f32, i8, i32, i64, intrinsic
from sluicedb.host.intrinsics import fetch_add, stack_allocator
from sluicedb.host.jit import COSINE, L2, formulas, helper, kernel

ROWS, QUERIES = (4, 4) if isa.LANES == 16 else (2, 4)
SPAN = 1024
RUN = 64  # rows whose products become scores together, and whose flags make one word
AHEAD = 2048
CACHED_BYTES = 24_000  # of queries, which stay in the first-level cache while a span of rows passes

_new_scores = stack_allocator(types.float32, RUN)


@intrinsic
def _products(_: Value, vectors: Value, row: Value, queries: Value, query: Value, out: Value, ahead: Value) -> Value:
    """Put the products of QUERIES padded queries and ROWS rows in `out`, which has a column for each row of a run.

    Past the end of `vectors`, which may be a caller's array with no padding, the last row repeats.
    Meanwhile prefetch `ahead`: from an offset in bytes, at a pace in bytes for each component.
    """

    def generate(context: Value, builder: Value, signature: Value, arguments: Value) -> Value:
        stored, narrow, result = (ArrayAccess(context, builder, signature.args[i], arguments[i]) for i in (0, 2, 4))
        offset, pace = cgutils.unpack_tuple(builder, arguments[5])
        last, later = builder.sub(stored.shape[0], i64(1)), [builder.add(arguments[1], i64(i)) for i in range(1, ROWS)]
        rows = [arguments[1], *(builder.select(builder.icmp_signed("<", row, last), row, last) for row in later)]
        sums = [[cgutils.alloca_once_value(builder, isa.FLOATS(None)) for _ in rows] for _ in range(QUERIES)]

        def accumulate(values: list[Value], column: Value) -> None:
            start = builder.add(offset, builder.mul(column, pace))
            for line in range(ROWS):
                byte = builder.add(start, builder.mul(pace, i64(line * isa.LANES // ROWS)))
                emit_prefetch(builder, builder.gep(stored.at(i8, rows[0]), [byte]))
            for q, totals in enumerate(sums):
                other = narrow.load(isa.FLOATS, builder.add(arguments[3], i64(q)), column)
                for value, total in zip(values, totals, strict=True):
                    added = call(
                        builder, f"llvm.fmuladd.v{isa.LANES}f32", isa.FLOATS, value, other, builder.load(total)
                    )
                    builder.store(added, total)

        for_each_stride(builder, stored, rows, isa.LANES, accumulate)
        joined = _lane_sums(builder, [builder.load(total) for totals in sums for total in totals])
        for q in range(QUERIES):
            its = builder.shuffle_vector(joined, joined, Vector(i32, ROWS)(list(range(q * ROWS, (q + 1) * ROWS))))
            result.store(its, q, builder.and_(arguments[1], i64(RUN - 1)))

    return types.void(vectors, types.int64, queries, types.int64, out, ahead), generate


def _lane_sums(builder: Value, registers: list[Value]) -> Value:
    """One vector of each register's sum, made by adding neighbouring lanes of two registers at a time."""
    wanted = len(registers)
    while len(registers) > 1 or registers[0].type.count > wanted:
        single = len(registers) == 1
        lanes = registers[0].type.count // (2 if single else 1)
        picks = [Vector(i32, lanes)(list(range(odd, 2 * lanes, 2))) for odd in (0, 1)]
        twos = [registers * 2] if single else [registers[i : i + 2] for i in range(0, len(registers), 2)]
        if registers[0].type.count * len(registers) == wanted:  # the sums are complete, and only need joining
            joined = Vector(i32, 2 * lanes)(list(range(2 * lanes)))
            registers = [builder.shuffle_vector(*two, joined) for two in twos]
        else:
            registers = [builder.fadd(*(builder.shuffle_vector(*two, pick) for pick in picks)) for two in twos]
    assert registers[0].type == Vector(f32, wanted)
    return registers[0]


@helper
def _to_scores(products: Array, norms: Array, size: float, metric: int, out: Array) -> bool:
    """Score a run of rows for one query, with NaN for a score that cannot be trusted. Returns whether all can."""
    sound = True
    for i in range(len(norms)):
        score, trusted = formulas.float_score(products[i], norms[i], np.float32(size), metric == COSINE, metric == L2)
        out[i] = score if trusted else math.nan
        sound &= trusted & (score == score)
    return sound


@kernel
def _score_spans(
    cursor: Array, span: int, slots: int, allowed: Array, vectors: Array, rows: Array, norms: Array, metric: int,
    narrow: Array, wide: Array, query_squares: Array, out: Array, products: Array,
) -> None:  # fmt: skip
    batch, block, scores = len(wide), len(products), _new_scores()
    turns = 1 if batch <= QUERIES else 2  # groups of queries that share the fetching of later rows, to keep it steady
    pace = ROWS * vectors.itemsize // turns
    while True:
        start = fetch_add(cursor, span)
        if start >= slots:
            break
        for begin in range(0, batch, block):
            end = min(begin + block, batch)
            for first in range(start, min(start + span, slots), RUN):
                stop = min(first + RUN, slots)
                for row in range(first, stop, ROWS):
                    for query in range(0, end - begin, QUERIES):
                        turn = query // QUERIES & turns - 1
                        ahead = AHEAD + turn * pace * vectors.shape[1] + ROWS * vectors.strides[0], pace
                        _products(vectors, row, narrow, begin + query, products[query:], ahead)
                its, eligible = rows[first:stop], eligible_rows(allowed, first, slots)
                direct = eligible == -1  # the scores are a run of the result
                for i in range(len(its)):
                    direct &= its[i] == its[0] + i
                for q in range(begin, end):
                    size, target = query_squares[q], out[q][its[0] :] if direct else scores
                    if _to_scores(products[q - begin], norms[first:stop], size, metric, target) and direct:
                        continue
                    for i in range(len(its)):
                        if eligible >> i & 1:
                            score = target[i]
                            if math.isnan(score):
                                score = similarity(vectors, first + i, wide, q, size, metric)
                                score = abs(score) if metric == L2 else score
                            out[q, its[i]] = score


def scores(table: Table, slots: int, allowed: Array | None, queries: Array, out: Array) -> None:
    spec, given = table.spec, as_float32(queries)
    sizes = squared_norms(given)
    if not acceptable(sizes, spec.metric == "cosine").all():
        raise BadQuery
    batch, width, lengths = len(given), padded_dim(spec.dim), np.sqrt(sizes)[:, None]
    wide, narrow = np.zeros((batch, width)), empty_aligned((batch + QUERIES, width), np.dtype(np.float32))
    wide[:, : spec.dim], narrow[batch:] = given, 0
    narrow[:batch] = (
        wide / lengths if spec.metric == "cosine" else np.where(float_is_safe(lengths) | (lengths == 0), wide, np.nan)
    )
    block = max(1, CACHED_BYTES // (4 * width * QUERIES)) * QUERIES
    span = SPAN if batch <= block else max(RUN, min(SPAN, 2**19 // spec.row_bytes // RUN * RUN))
    mask, vectors = np.empty(0, np.bool_) if allowed is None else allowed, as_numba_dtype(table.vectors)

    def work(cursor: Array) -> None:
        _score_spans(
            cursor, span, slots, mask, vectors, table.rows, table.norms, METRICS.index(spec.metric),
            narrow, wide, sizes, out, np.empty((block, RUN), np.float32),
        )  # fmt: skip

    threads.run_parallel(work, slots * spec.dim * (batch + 8) / isa.FLOAT_PRODUCTS_PER_NS)
