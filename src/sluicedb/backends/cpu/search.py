"""Lay out a search's buffers, and run its kernels."""

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from sluicedb.arrays import Array
from sluicedb.backends.cpu import isa, threads
from sluicedb.backends.cpu.best import UNFILLED, unpack
from sluicedb.backends.cpu.costs import SCRATCH_BYTES, route
from sluicedb.backends.cpu.lanes import LANES
from sluicedb.backends.cpu.memory import aligned, as_float32, as_stored
from sluicedb.backends.cpu.quantise import OFFSET, UNIT, prepare_queries
from sluicedb.backends.cpu.scan import scan
from sluicedb.backends.cpu.score import squares
from sluicedb.backends.cpu.survey import survey
from sluicedb.backends.cpu.tile import GROUP, ROWS
from sluicedb.backends.protocol import BadQuery, Form, Found, Job, Plan, Repeat, Table
from sluicedb.bounds import Tier, acceptable
from sluicedb.checks import METRICS
from sluicedb.hits import worst_score
from sluicedb.host import require

CODED_BYTES = 400_000  # the queries of one pass stay in a core's second-level cache
QUEUE = 2**16
SPAN = 2048

NO_FILTER = np.empty(0, np.bool_)
NO_AUDIT = np.empty((0, 0), np.float32)
NO_SKETCH = (np.empty((0, 0, 16), np.uint32), *np.empty((3, 0), np.float32))


def search(
    table: Table, allowed: Array | None, queries: Array, job: Job, plan: Plan, shape: tuple[int, ...], watch: bool
) -> tuple[Array, Array, float]:
    require(12 * math.prod(shape))
    nanoseconds, gathered, held, workers = route(table.form, job, plan)
    if gathered and allowed is not None:
        at = np.flatnonzero(allowed[: job.slots])
        table = replace(table, vectors=table.vectors.take(at, 0), norms=table.norms.take(at), rows=table.rows.take(at))
        allowed, job = None, job._replace(slots=len(at))
    scores, ids = np.empty((job.batch, shape[-1]), np.float32), np.empty((job.batch, shape[-1]), np.int64)

    def run(start: int, stop: int) -> int:
        keys, some = ids[start:stop], _Pass(table, queries[start:stop], plan.tier, start)
        if held:
            rescored = some.survey(job.slots, allowed, keys, job.k, held)
        else:
            keys[:, : job.k] = UNFILLED
            rescored = some.scan(job.slots, allowed, keys, job.k, nanoseconds * len(keys) / job.batch)
        keys[:, : job.k].sort()
        unpack(keys, job.k, table.form.metric == "l2", scores[start:stop])
        return rescored

    if held and workers > 1:
        rescored = threads.each(run, list(_passes(table.form, job, plan, workers)), nanoseconds, workers)
    else:
        rescored = [run(*part) for part in _passes(table.form, job, plan)]
    return scores.reshape(shape), ids.reshape(shape), sum(rescored) / job.batch


def collect(
    table: Table, allowed: Array | None, queries: Array, job: Job, plan: Plan, room: int
) -> tuple[Found, float]:
    assert job.least is not None
    require(20 * room)
    nanoseconds = route(table.form, job, plan).nanoseconds
    out, total, rescored = np.empty((2, room), np.int64), 0, 0
    for start, stop in _passes(table.form, job, plan):
        run = _Pass(table, queries[start:stop], plan.tier, start, job.least)
        run.locks[0] = total
        rescored += run.scan(job.slots, allowed, out, 0, nanoseconds * (stop - start) / job.batch)
        out[1, total : run.locks[0]] += start
        total = int(run.locks[0])
    count = min(total, room)
    ids, scores = out[0, :count].copy(), np.empty(count, np.float32)
    unpack(ids[None], count, table.form.metric == "l2", scores[None])
    return Found(out[1, :count].astype(np.int32), scores, ids, total), rescored / job.batch


def repeatable(table: Table, job: Job, plan: Plan) -> Repeat:
    def run(allowed: Array | None, queries: Array, scores: Array, ids: Array, verdicts: Array) -> None:
        narrow = as_float32(queries)
        good = acceptable(squares(narrow), table.form.metric == "cosine")
        eligible = job.slots if allowed is None else int(np.count_nonzero(allowed))
        now = Job(job.slots, eligible, int(good.sum()), min(job.k, eligible))
        scores[:], ids[:], verdicts[:] = worst_score(table.form.metric), -1, ~good
        if now.k and now.batch:
            found = search(table, allowed, narrow[good], now, plan, (now.batch, now.k), False)
            scores[good, : now.k], ids[good, : now.k] = found[:2]

    return run


def _passes(form: Form, job: Job, plan: Plan, fewest: int = 1) -> Iterator[tuple[int, int]]:
    most = max(16, min(1024, CODED_BYTES // (form.dim * (4 if plan.tier == Tier.FLOAT else 1))))
    size = -(-job.batch // max(fewest, -(-job.batch // most)))
    size = -(-size // GROUP) * GROUP if size > GROUP else size
    return ((start, min(start + size, job.batch)) for start in range(0, job.batch, size))


def upper_bounds(table: Table, slots: int, queries: Array, tier: Tier) -> tuple[Array, Array, Array]:
    run, bounds = _Pass(table, queries, tier, 0), np.full((len(queries), slots), np.nan, np.float32)
    run.scan(slots, None, np.empty((len(queries), 1), np.int64), 1, 0, bounds)
    return bounds, run.terms[:, UNIT], run.terms[:, OFFSET]


class _Pass:
    """Queries, quantised for one pass over a table."""

    def __init__(self, table: Table, queries: Array, tier: Tier, position: int, least: float = -math.inf) -> None:
        self.table, self.bits, self.sketch = table, int(tier), table.sketches.get(tier)
        self.metric = METRICS.index(table.form.metric)
        count, dim = len(queries), table.form.dim
        padded, self.width = -(-count // GROUP) * GROUP, -(-dim // 32) * 32
        self.wide = np.empty((count + 1, self.width))
        self.coded = np.zeros((padded, self.width // 4 if self.sketch else dim), np.float32)
        self.terms = np.empty((count, 4))
        self.locks = np.zeros(count, np.int64)
        self.factors = np.full((padded, 4), np.nan, np.float32)  # no row passes for the padding
        if self.sketch:
            frame = table.centre, table.centre_norm, self.bits, self.sketch.ratio
        else:
            frame = np.zeros(dim), 0.0, self.bits, (dim + 2) * 1.01 * 2.0**-24
        bad = prepare_queries(
            as_float32(queries),
            self.metric,
            *frame,
            isa.QUERY_TOP,
            least,
            self.wide,
            self.coded,
            self.terms,
            self.factors,
        )
        if bad >= 0:
            raise BadQuery(position + bad)

    def scan(
        self, slots: int, allowed: Array | None, heaps: Array, k: int, nanoseconds: float, audit: Array = NO_AUDIT
    ) -> int:
        table, dim = self.table, self.table.form.dim
        span = max(ROWS, min(SPAN, slots // (8 * threads.CORES) // ROWS * ROWS))
        spans = -(-slots // span)
        stride = int(spans * 0.618) + 1
        while math.gcd(stride, spans) != 1:
            stride += 1
        vectors = as_stored(table.vectors)
        waiting = min(QUEUE, slots * len(self.terms)) + 2 * GROUP * ROWS

        def work(cursor: NDArray[np.int64]) -> int:
            return scan(
                cursor, span, stride, slots, NO_FILTER if allowed is None else allowed,
                vectors, table.rows, table.norms, self.metric, self.bits, *self._rows(),
                self.wide, self.coded, self.terms, self.factors, heaps, k, self.locks,
                np.empty((waiting, 3), np.int32), np.empty((GROUP, ROWS), np.float32), np.empty(GROUP, np.int64),
                np.empty(self.width), audit,
            )  # fmt: skip

        each = 12 * waiting + (4 * ROWS * dim if self.bits == Tier.FLOAT else 0) + 8 * self.width
        return sum(threads.share(work, nanoseconds, min(spans, (SCRATCH_BYTES - 2**25) // each)))

    def survey(self, slots: int, allowed: Array | None, out: Array, k: int, held: int) -> int:
        table, length = self.table, -(-slots // ROWS) * ROWS + LANES
        return survey(
            slots, NO_FILTER if allowed is None else allowed, as_stored(table.vectors), table.rows, table.norms,
            self.metric, self.bits, *self._rows(), self.wide, self.coded, self.terms, self.factors, out, k,
            np.empty((min(held, len(out)), length), np.int32), np.empty((2, length), np.int32),
            np.empty(length, np.int64), np.empty((GROUP, ROWS), np.float32), np.empty(GROUP, np.int64),
            np.empty(self.width),
        )  # fmt: skip

    def _rows(self) -> tuple[Any, Any, Any, Any]:
        """Codes, scales, leans and errors: the sketch's, or room for one tile of them."""
        if self.sketch:
            return self.sketch.codes.view(np.uint32), self.sketch.scale, self.table.lean, self.sketch.error
        if self.bits == Tier.EXACT:
            return NO_SKETCH  # type: ignore[return-value]
        codes = aligned((ROWS // 16, self.table.form.dim, 16), np.dtype(np.uint32))
        codes[:] = 0
        scales, leans, errors = np.zeros((3, ROWS), np.float32)
        return codes, scales, leans, errors
