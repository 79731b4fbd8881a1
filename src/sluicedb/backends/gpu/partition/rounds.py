"""The kernels between the scans of an approximate search. They work query by query.

`start` enlists a query for the first round. That round is scanned twice: for seeds, whose scores set a threshold, and
then for the candidates that reach it. Once a scan's candidates have been scored, `select` keeps the best
and does what comes next. A list that overflows loses rows, so its query is marked, and is searched again.
"""

from __future__ import annotations

import triton.language as tl

from sluicedb.backends.gpu.dense import arguments as fields
from sluicedb.backends.gpu.dense.arguments import FIELDS, HitArrays, KeptKeys, QueryState
from sluicedb.backends.gpu.dense.rescoring import SORTED_HITS, Selection, write_output
from sluicedb.backends.gpu.dense.scan import LOWEST_BOUND
from sluicedb.backends.gpu.partition.arguments import (
    LEVEL,
    NO_PEAK,
    OUTCOME,
    OVERFLOWED,
    TOO_FEW,
    Candidates,
    Members,
    Routes,
)
from sluicedb.backends.gpu.partition.candidates import reserve
from sluicedb.backends.gpu.runtime.launch import F32, I32, Int, Tile, device_function, formulas, kernel
from sluicedb.backends.gpu.selection import keys
from sluicedb.backends.gpu.selection.keys import MAX_ROW

# What `select` is given: bounds from which to pick the seeds, the seeds' scores, or those of one of the two rounds.
PEAKS, SEEDS, FIRST_ROUND, SECOND_ROUND = (tl.constexpr(stage) for stage in range(4))
HIGHEST = tl.constexpr(2**31 - 1)


@device_function
def _level(scores: Tile, lists: Tile, sizes: Tile, rows: Tile, BLOCK: tl.constexpr) -> Tile:
    """The highest score that lists with so many `rows` in all reach, or -inf. Each step takes the next lower score."""
    level, lower, total = tl.full((), HIGHEST, tl.int32), tl.full((), HIGHEST, tl.int32), tl.zeros((), tl.float32)
    while (total < rows) & (level > LOWEST_BOUND):
        level, below, reached = lower, tl.full((BLOCK,), LOWEST_BOUND, tl.int32), tl.zeros((BLOCK,), tl.float32)
        for first in range(0, lists, BLOCK):
            at = first + tl.arange(0, BLOCK)
            score, size = tl.load(scores + at, at < lists, 0), tl.load(sizes + at, at < lists, 0.0)
            below = tl.where((score < level) & (size > 0), tl.maximum(below, score), below)
            reached += tl.where(score >= level, size, 0.0)
        lower, total = tl.max(below), tl.sum(reached)
    return level


@device_function
def _enlist(routes: Routes, members: Members, q: Tile, low: Tile, high: Tile, BLOCK: tl.constexpr) -> None:
    """Add a query to each list whose score is at least `low` and below `high`."""
    for first in range(0, routes.lists, BLOCK):
        number = first + tl.arange(0, BLOCK)
        score = tl.load(routes.scores + q * routes.stride + number, number < routes.lists, 0)
        chosen = (number < routes.lists) & (score >= low) & (score < high)
        at = tl.atomic_add(members.counts + number, 1, chosen, sem="relaxed")
        tl.store(members.queries + number * members.capacity + at, q.to(tl.int16), chosen)


@device_function
def _raise_thresholds(queries: QueryState, q: Tile, key: Tile) -> None:
    """Let only rows through that could have this key, or a better one."""
    terms = queries.terms + q * FIELDS
    unit, offset = tl.load(terms + fields.UNIT), tl.load(terms + fields.OFFSET)
    threshold = formulas.screen_threshold(keys.key_similarity(key).to(tl.float64), unit, offset)
    tl.store(queries.counts + q * FIELDS + fields.BOUND_THRESHOLD, keys.ordered_int(threshold.to(tl.float32)))
    tl.store(terms.to(tl.pointer_type(tl.int64)) + fields.KEY_THRESHOLD, key)


@kernel(unaligned=("floors",))
def start(
    queries: QueryState, routes: Routes, members: Members, floors: F32, has_floors: Int, BLOCK: tl.constexpr
) -> None:
    """Find each good query's level. If members are kept, enlist it for the first round, and apply its floor."""
    q = tl.program_id(0).to(tl.int64)
    if tl.load(queries.counts + q * FIELDS + fields.BAD) != 0:
        return
    scores = routes.scores + q * routes.stride
    level = _level(scores, routes.lists, routes.sizes, routes.rows, BLOCK)
    if routes.all_rows != routes.rows:
        unfiltered = keys.float_of(_level(scores, routes.lists, routes.all_sizes, routes.all_rows, BLOCK))
        opposed = formulas.opposed_level(keys.float_of(level).to(tl.float64), unfiltered.to(tl.float64))
        level = keys.ordered_int(opposed.to(tl.float32))
    tl.store(queries.counts + q * FIELDS + LEVEL, level)
    if members.capacity > 0:
        _enlist(routes, members, q, level, HIGHEST, BLOCK)
        unsorted = tl.atomic_add(members.counts + routes.lists, 1, sem="relaxed")
        tl.store(members.queries + routes.lists * members.capacity + unsorted, q.to(tl.int16))
    if has_floors != 0:
        _raise_thresholds(queries, q, keys.rank_key(tl.load(floors + q), MAX_ROW))


@device_function
def _enlist_second_round(
    queries: QueryState, routes: Routes, members: Members, q: Tile, worst: Tile,
    METRIC: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    squares, level = tl.load(queries.terms + q * FIELDS + fields.SQUARES), tl.load(queries.counts + q * FIELDS + LEVEL)
    short = formulas.shortfall(worst.to(tl.float64), squares, routes.radius, METRIC == "cosine", METRIC == "l2")
    unit = tl.load(routes.terms + q * FIELDS + fields.UNIT)
    lowest = formulas.lowest_probed(keys.float_of(level).to(tl.float64), unit, routes.margin, short)
    _enlist(routes, members, q, keys.ordered_int(lowest.to(tl.float32)), level, BLOCK)


@kernel(unaligned=("hits", "reports"))
def select(
    queries: QueryState, routes: Routes, members: Members, candidates: Candidates, kept: KeptKeys, k: Int,
    stage: Int, hits: HitArrays, reports: I32, METRIC: tl.constexpr, BLOCK: tl.constexpr, CHUNK: tl.constexpr,
) -> None:  # fmt: skip
    """Cut each query's kept keys down to the best, and prepare its next step. `reports` gets its outcome last."""
    q = tl.program_id(0).to(tl.int64)
    counts, best = queries.counts + q * FIELDS, kept.keys + q * kept.capacity
    count, outcome = tl.load(counts + fields.KEPT), tl.load(counts + OUTCOME)
    worst = tl.load(queries.terms.to(tl.pointer_type(tl.int64)) + q * FIELDS + fields.KEY_THRESHOLD)
    outcome = tl.where((count > kept.capacity) & (stage >= FIRST_ROUND), OVERFLOWED, outcome)
    count = tl.minimum(count, kept.capacity).to(tl.int32)
    tl.debug_barrier()
    wanted, most = tl.where(stage == PEAKS, 2 * k, k), tl.where(stage == PEAKS, 2 * k + k // 2 + 4, k)
    if count >= wanted:
        count, worst = keys.keep_best(best, count, wanted, most, BLOCK)
        if stage != PEAKS:
            _raise_thresholds(queries, q, worst)
    if stage == PEAKS:
        first = reserve(candidates, q, count, CHUNK)
        for done in range(0, count, BLOCK):
            at = done + tl.arange(0, BLOCK)
            key = tl.load(best + at, at < count)
            position = tl.where(key >> 32 == NO_PEAK, -1, keys.key_row(key)).to(tl.int32)
            tl.store(candidates.positions + first + at, position, (at < count) & (first + at < candidates.capacity))
    elif stage == FIRST_ROUND:
        similarity = keys.key_similarity(worst)
        outcome = tl.where((outcome == 0) & (similarity == float("-inf")), TOO_FEW, outcome)
        if (outcome == 0) & (tl.load(counts + fields.BAD) == 0):
            _enlist_second_round(queries, routes, members, q, similarity, METRIC, BLOCK)
    elif stage == SECOND_ROUND:
        write_output(best, count, Selection(k, k, SORTED_HITS), hits, q, METRIC, BLOCK)
        tl.store(reports + q, outcome)
    tl.store(counts + fields.KEPT, tl.where(stage <= SEEDS, 0, count))
    tl.store(counts + fields.CANDIDATES, 0)
    tl.store(counts + OUTCOME, outcome)
