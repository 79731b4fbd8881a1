"""Split a search into passes, and turn their keys into hits."""

from itertools import starmap

import numpy as np

from sluicedb.backends.cpu.dense.costs import FEWEST, Route, pass_size, route
from sluicedb.backends.cpu.dense.norms import squared_norms
from sluicedb.backends.cpu.dense.pipeline import Rows, Screen, eligible, screen_of
from sluicedb.backends.cpu.dense.quantise import OFFSET, UNIT
from sluicedb.backends.cpu.dense.tile import GROUP
from sluicedb.backends.cpu.dense.two_pass import SORTED
from sluicedb.backends.cpu.selection.heap import UNFILLED, unpack_keys
from sluicedb.backends.protocols.backend import Plan, RangeHits, RepeatableSearch, SearchJob, Table
from sluicedb.core.arrays import Array
from sluicedb.core.bounds import Tier, acceptable
from sluicedb.core.memory import require, require_hits
from sluicedb.core.results import worst_score
from sluicedb.core.vectors import VectorSpec
from sluicedb.host import threads
from sluicedb.host.buffers import FLOAT32, INT64, as_float32


def search(
    table: Table, allowed: Array | None, queries: Array, job: SearchJob, plan: Plan, shape: tuple[int, ...], watch: bool
) -> tuple[Array, Array, float | None]:
    batch, width, way = job.batch, shape[-1], route(table.spec, job, plan)
    require_hits(batch * width)
    screen, rows = screen_of(table, plan.tier), eligible(allowed, job, way.gathered)
    scores, ids = np.empty((batch, width), FLOAT32), np.empty((batch, width), INT64)
    if batch <= FEWEST and way.workers == 1:
        rescored = _run(table, screen, rows, job, way, queries, scores, ids)
    else:
        passes = [
            (table, screen, rows, job, way, queries[part], scores[part], ids[part])
            for part in _parts(table.spec, batch, plan.tier, way.workers)
        ]
        shared = way.held and way.workers > 1
        rescored = sum(
            threads.run_each(_run, passes, way.nanoseconds, way.workers) if shared else starmap(_run, passes)
        )
    candidates = rescored / batch if watch else None
    return (scores, ids, candidates) if len(shape) == 2 else (scores[0], ids[0], candidates)


def _run(
    table: Table, screen: Screen, rows: Rows, job: SearchJob, way: Route, queries: Array, scores: Array, ids: Array
) -> int:
    """Fill in the hits of one pass, and return how many rows it scored."""
    k = job.k
    if way.held:
        rescored = screen.survey(rows, queries, k, way.held, scores, ids)
        if k <= SORTED:
            return rescored
    else:
        ids[:, :k], nanoseconds = UNFILLED, way.nanoseconds * len(ids) / job.batch
        rescored = screen.scan(rows, queries, ids, k, nanoseconds, np.zeros(len(ids), INT64))[0]
    ids[:, :k].sort()
    unpack_keys(ids, k, table.spec.metric == "l2", scores)
    return rescored


def collect(
    table: Table, allowed: Array | None, queries: Array, job: SearchJob, plan: Plan, room: int
) -> tuple[RangeHits, float]:
    assert job.threshold is not None
    require(20 * room, "the hits", "tighten the threshold")
    way = route(table.spec, job, plan)
    screen, rows = screen_of(table, plan.tier), eligible(allowed, job, way.gathered)
    out, total, rescored = np.empty((2, room), np.int64), 0, 0
    for part in _parts(table.spec, job.batch, plan.tier):
        locks = np.full(part.stop - part.start, total, np.int64)
        nanoseconds = way.nanoseconds * len(locks) / job.batch
        rescored += screen.scan(rows, queries[part], out, 0, nanoseconds, locks, job.threshold)[0]
        out[1, total : locks[0]] += part.start
        total = int(locks[0])
    count = min(total, room)
    ids, scores = out[0, :count].copy(), np.empty(count, np.float32)
    unpack_keys(ids[None], count, table.spec.metric == "l2", scores[None])
    return RangeHits(out[1, :count].astype(np.int32), scores, ids, total), rescored / job.batch


def repeatable(table: Table, job: SearchJob, plan: Plan) -> RepeatableSearch:
    def run(allowed: Array | None, queries: Array, scores: Array, ids: Array, verdicts: Array) -> None:
        narrow = as_float32(queries)
        good = acceptable(squared_norms(narrow), table.spec.metric == "cosine")
        count = job.slots if allowed is None else int(np.count_nonzero(allowed))
        now = SearchJob(job.slots, count, int(good.sum()), min(job.k, count))
        scores[:], ids[:], verdicts[:] = worst_score(table.spec.metric), -1, ~good
        if now.k and now.batch:
            found = search(table, allowed, narrow[good], now, plan, (now.batch, now.k), False)
            scores[good, : now.k], ids[good, : now.k] = found[:2]

    return run


def _parts(spec: VectorSpec, batch: int, tier: Tier, fewest: int = 1) -> list[slice]:
    size = -(-batch // max(fewest, -(-batch // pass_size(spec, tier))))
    size = -(-size // GROUP) * GROUP if size > GROUP else size
    return [slice(start, min(start + size, batch)) for start in range(0, batch, size)]


def upper_bounds(table: Table, slots: int, queries: Array, tier: Tier) -> tuple[Array, Array, Array]:
    batch = len(queries)
    rows, bounds = eligible(None, SearchJob(slots, slots, batch, 1), False), np.full((batch, slots), np.nan, np.float32)
    heaps, locks = np.empty((batch, 1), np.int64), np.zeros(batch, np.int64)
    terms = screen_of(table, tier).scan(rows, queries, heaps, 1, 0, locks, audit=bounds)[1]
    return bounds, terms[:, UNIT], terms[:, OFFSET]
