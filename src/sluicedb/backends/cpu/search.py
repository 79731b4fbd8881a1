"""Split a search into passes, and turn their keys into hits."""

from itertools import starmap

import numpy as np

from sluicedb.arrays import Array
from sluicedb.backends.cpu import threads
from sluicedb.backends.cpu.best import UNFILLED, unpack
from sluicedb.backends.cpu.costs import FEWEST, Route, pass_size, route
from sluicedb.backends.cpu.memory import FLOAT32, INT64, as_float32
from sluicedb.backends.cpu.passes import Rows, Screen, eligible, screen_of
from sluicedb.backends.cpu.quantise import OFFSET, UNIT
from sluicedb.backends.cpu.score import squares
from sluicedb.backends.cpu.survey import SORTED
from sluicedb.backends.cpu.tile import GROUP
from sluicedb.backends.protocol import Form, Found, Job, Plan, Repeat, Table
from sluicedb.bounds import Tier, acceptable
from sluicedb.hits import worst_score
from sluicedb.host import require, require_hits


def search(
    table: Table, allowed: Array | None, queries: Array, job: Job, plan: Plan, shape: tuple[int, ...], watch: bool
) -> tuple[Array, Array, float | None]:
    batch, width, way = job.batch, shape[-1], route(table.form, job, plan)
    require_hits(batch * width)
    screen, rows = screen_of(table, plan.tier), eligible(allowed, job, way.gathered)
    scores, ids = np.empty((batch, width), FLOAT32), np.empty((batch, width), INT64)
    if batch <= FEWEST and way.workers == 1:
        rescored = _run(table, screen, rows, job, way, queries, scores, ids)
    else:
        passes = [
            (table, screen, rows, job, way, queries[part], scores[part], ids[part])
            for part in _parts(table.form, batch, plan.tier, way.workers)
        ]
        shared = way.held and way.workers > 1
        rescored = sum(threads.each(_run, passes, way.nanoseconds, way.workers) if shared else starmap(_run, passes))
    survivors = rescored / batch if watch else None
    return (scores, ids, survivors) if len(shape) == 2 else (scores[0], ids[0], survivors)


def _run(
    table: Table, screen: Screen, rows: Rows, job: Job, way: Route, queries: Array, scores: Array, ids: Array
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
    unpack(ids, k, table.form.metric == "l2", scores)
    return rescored


def collect(
    table: Table, allowed: Array | None, queries: Array, job: Job, plan: Plan, room: int
) -> tuple[Found, float]:
    assert job.least is not None
    require(20 * room, "the hits", "tighten the threshold")
    way = route(table.form, job, plan)
    screen, rows = screen_of(table, plan.tier), eligible(allowed, job, way.gathered)
    out, total, rescored = np.empty((2, room), np.int64), 0, 0
    for part in _parts(table.form, job.batch, plan.tier):
        locks = np.full(part.stop - part.start, total, np.int64)
        nanoseconds = way.nanoseconds * len(locks) / job.batch
        rescored += screen.scan(rows, queries[part], out, 0, nanoseconds, locks, job.least)[0]
        out[1, total : locks[0]] += part.start
        total = int(locks[0])
    count = min(total, room)
    ids, scores = out[0, :count].copy(), np.empty(count, np.float32)
    unpack(ids[None], count, table.form.metric == "l2", scores[None])
    return Found(out[1, :count].astype(np.int32), scores, ids, total), rescored / job.batch


def repeatable(table: Table, job: Job, plan: Plan) -> Repeat:
    def run(allowed: Array | None, queries: Array, scores: Array, ids: Array, verdicts: Array) -> None:
        narrow = as_float32(queries)
        good = acceptable(squares(narrow), table.form.metric == "cosine")
        count = job.slots if allowed is None else int(np.count_nonzero(allowed))
        now = Job(job.slots, count, int(good.sum()), min(job.k, count))
        scores[:], ids[:], verdicts[:] = worst_score(table.form.metric), -1, ~good
        if now.k and now.batch:
            found = search(table, allowed, narrow[good], now, plan, (now.batch, now.k), False)
            scores[good, : now.k], ids[good, : now.k] = found[:2]

    return run


def _parts(form: Form, batch: int, tier: Tier, fewest: int = 1) -> list[slice]:
    size = -(-batch // max(fewest, -(-batch // pass_size(form, tier))))
    size = -(-size // GROUP) * GROUP if size > GROUP else size
    return [slice(start, min(start + size, batch)) for start in range(0, batch, size)]


def upper_bounds(table: Table, slots: int, queries: Array, tier: Tier) -> tuple[Array, Array, Array]:
    batch = len(queries)
    rows, bounds = eligible(None, Job(slots, slots, batch, 1), False), np.full((batch, slots), np.nan, np.float32)
    heaps, locks = np.empty((batch, 1), np.int64), np.zeros(batch, np.int64)
    terms = screen_of(table, tier).scan(rows, queries, heaps, 1, 0, locks, audit=bounds)[1]
    return bounds, terms[:, UNIT], terms[:, OFFSET]
