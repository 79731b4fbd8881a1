"""Run a range search for many queries a bounded piece at a time, which all the joins by threshold build on."""

import numbers
from collections.abc import Iterator
from typing import Any, TypeVar

import numpy as np

from sluicedb.backends.protocols.backend import Plan, RangeResult, SearchJob
from sluicedb.core.arrays import Array
from sluicedb.core.checks import DISTANCES
from sluicedb.core.errors import InputError, InputTypeError
from sluicedb.core.ranking import FlatHits
from sluicedb.core.sizes import slices
from sluicedb.dense import approximate
from sluicedb.dense.planner import Measurement
from sluicedb.dense.search import sample_queries
from sluicedb.dense.version import DenseVersion

PIECE_HITS = 2**21  # hits in one piece, unless one query has more
PIECE_QUERIES = 4096
PAIR_DEPTHS = (16, 256)
HIT_BYTES = 48  # a hit or a pair, and the memory to sort it
FLOAT32_MAX = float(np.finfo(np.float32).max)

Piece = TypeVar("Piece")


def similarity_threshold(version: DenseVersion, threshold: Any) -> float:
    """Check a caller's threshold, round it to float32, and orient it so that higher is better."""
    number: Any = threshold.item() if getattr(threshold, "ndim", None) == 0 else threshold
    if not issubclass(type(number), numbers.Real):
        raise InputTypeError(f"threshold must be a number, not {threshold!r}")
    if number != number:
        raise InputError("threshold must not be NaN")
    with np.errstate(all="ignore"):
        rounded = float(np.float32(float(max(-1e39, min(number, 1e39)))))
    return min(-rounded if version.spec.metric in DISTANCES else rounded, FLOAT32_MAX)  # no score comes near that


def query_slices(version: DenseVersion, count: int, most: int | None = None) -> Iterator[slice]:
    return slices(count, most_queries(version, most))


def most_queries(version: DenseVersion, most: int | None = None) -> int:
    """How many queries to search for at a time."""
    return min(most or PIECE_QUERIES, 2**23 // version.spec.dim)


def with_guard(version: DenseVersion, pieces: Iterator[Piece]) -> Iterator[Piece]:
    """Advance an iterator inside the backend's guard, which is never held while the caller's own code runs."""
    while True:
        with version.backend.guard():
            piece = next(pieces, None)
        if piece is None:
            return
        yield piece


def collect(
    version: DenseVersion, allowed: Array | None, slots: int, eligible: int, queries: Array, min_similarity: float
) -> Iterator[tuple[int, int, FlatHits]]:
    """Run a range search over the first `slots` slots, in pieces of at most PIECE_HITS hits unless one query has more.

    Yields the position of a piece's first query, its number of queries, and its hits. A piece whose hits overflow is
    searched again with fewer queries.
    """
    backend, planner = version.backend, version.planner
    if not eligible:
        yield 0, len(queries), FlatHits(*(backend.empty((0,), kind) for kind in ("int32", "float32", "int64")))
        return
    # A few queries go first if they might have very many hits, to see how many more will fit a piece.
    few_expected = planner.expects_few_candidates(SearchJob(slots, eligible, 1, 1, min_similarity))
    first, size = 0, len(queries) if few_expected else max(8, PIECE_HITS // eligible)

    def run(job: SearchJob, plan: Plan, capacity: int) -> RangeResult:
        return backend.collect(
            version.table, allowed, sample_queries(queries[first : first + size], job.batch), job, plan, capacity
        )

    while first < len(queries):
        job = SearchJob(slots, eligible, min(size, len(queries) - first), 1, min_similarity)
        plan = planner.plan_with_pilot(job, lambda pilot, plan: Measurement(run(pilot, plan, 0).candidates))
        found, total, candidates = run(job, plan, min(PIECE_HITS, job.batch * eligible))
        planner.observe(job, plan, Measurement(candidates))
        size = max(1, job.batch * PIECE_HITS // (2 * total + 1))
        if total > PIECE_HITS and job.batch == 1:
            found, total, _ = run(job, plan, total)
        if total == len(found.ids):
            yield first, job.batch, found
            first += job.batch


def probes_ranges(version: DenseVersion, eligible: int, recall: float | None) -> bool:
    """Whether `collect_at_recall` would be quicker than `collect`."""
    return bool(eligible and approximate.plan(version, eligible, PAIR_DEPTHS[0], recall))


def collect_at_recall(
    version: DenseVersion, allowed: Array | None, eligible: int, queries: Array, min_similarity: float,
    recall: float | None,
) -> Iterator[tuple[FlatHits, int]]:  # fmt: skip
    """Yield valid queries' hits in pieces and in no order, each with how many of the first queries are now finished.

    Each probes for its best few rows. If all reach the threshold, it looks deeper, and in the end searches exactly.
    """
    backend, sign, queries = version.backend, -1 if version.spec.metric == "l2" else 1, version.backend.put(queries)
    waiting = backend.put(np.arange(len(queries)))

    def answered(searched: int) -> int:
        return int(waiting[searched]) if searched < len(waiting) else len(queries)

    for depth in PAIR_DEPTHS:
        floors, shape = backend.put(np.full(len(waiting), min_similarity, np.float32)), (len(waiting), depth)
        if not (len(waiting) and approximate.plan(version, eligible, depth, recall)):
            break
        scores, ids = approximate.nearest_at_recall(version, allowed, eligible, queries[waiting], shape, recall, floors)
        hit = (ids >= 0) & (sign * scores >= min_similarity)
        which, places = backend.xp.where(hit & ~hit[:, -1:])
        hits, waiting = FlatHits(waiting[which], scores[which, places], ids[which, places]), waiting[hit[:, -1]]
        yield hits, answered(0)
    for first, size, hits in collect(version, allowed, version.slots, eligible, queries[waiting], min_similarity):
        yield hits._replace(queries=waiting[first:][hits.queries]), answered(first + size)
