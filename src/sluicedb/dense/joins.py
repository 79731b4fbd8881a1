"""Range search, all pairs above a threshold, and the neighbour graph, a bounded piece at a time."""

import itertools
import numbers
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

import numpy as np

from sluicedb.backends.protocols.backend import Plan, RangeHits, SearchJob
from sluicedb.core.arrays import Array, is_tensor, like, to_numpy
from sluicedb.core.errors import InputError, InputTypeError
from sluicedb.core.memory import FEWER_QUERIES, Budget, require
from sluicedb.core.progress import progress
from sluicedb.core.results import Hits, Pairs, worst_score
from sluicedb.core.sizes import slices
from sluicedb.core.vectors import QueryBatch, check_queries
from sluicedb.dense.search import nearest, sample_queries
from sluicedb.dense.version import DenseVersion

PIECE_HITS = 2**21  # hits in one piece, unless one query has more
PIECE_QUERIES = 4096
HIT_BYTES = 48  # a hit or a pair, and the room to sort it
QUERY_BYTES = 640  # a Hits and its two views, as tensors
FLOAT32_MAX = float(np.finfo(np.float32).max)

Piece = TypeVar("Piece")


def in_range(
    version: DenseVersion, allowed: Array | None, eligible: int, asked: QueryBatch, threshold: float
) -> list[Hits]:
    free = version.backend.free_bytes if getattr(asked.given, "is_cuda", False) else None
    budget, pieces = (
        range_budget(asked.count, HIT_BYTES, free),
        range_pieces(version, allowed, eligible, asked, threshold),
    )
    results: list[Hits] = []
    with progress("Searching", asked.count) as advance:
        for sizes, scores, ids in pieces:
            budget.spend(len(ids), (len(results) + len(sizes)) / asked.count)
            results += map(
                Hits, split_by_query(like(scores, asked.given), sizes), split_by_query(like(ids, asked.given), sizes)
            )
            advance(len(sizes))
    return results


def range_budget(queries: int, each: int, free: Callable[[], int] | None = None) -> Budget:
    return Budget("hits", f"tighten the threshold, or {FEWER_QUERIES}", each, QUERY_BYTES * queries, free)


def range_pieces(
    version: DenseVersion, allowed: Array | None, eligible: int, asked: QueryBatch, threshold: float
) -> Iterator[tuple[Array, Array, Array]]:
    """For successive runs of queries: how many hits each has, then the scores and ids, by query and best first."""
    least, xp = least_similarity(version, threshold), version.backend.xp
    with asked:
        if not eligible or asked.count > PIECE_QUERIES:  # no kernel would notice a bad one, or not soon
            check_queries(version.backend, version.spec, asked.batch)
        for part in _parts(version, asked.count):
            for _, count, found in collect(version, allowed, version.slots, eligible, asked.batch[part], least):
                order = xp.argsort(_ranks(xp, found, version.table.spec.metric))
                owners = xp.asarray(found.queries, dtype=xp.int16)  # which sorts soonest
                order = order[xp.argsort(owners[order], stable=True)]
                yield np.bincount(to_numpy(owners), minlength=count), found.scores[order], found.ids[order]


def guarded(version: DenseVersion, pieces: Iterator[Piece]) -> Iterator[Piece]:
    """Make each piece within the backend's guard, which is never held while the caller runs."""
    while True:
        with version.backend.guard():
            piece = next(pieces, None)
        if piece is None:
            return
        yield piece


def all_pairs(version: DenseVersion, threshold: float, exclude: Any, only: Any) -> Pairs:
    left, right, scores = concatenate_pairs(pair_pieces(version, threshold, exclude, only), HIT_BYTES)
    order = np.argsort(left << 31 | right)
    return Pairs(left[order], right[order], scores[order])


def concatenate_pairs(pieces: Iterable[tuple[Pairs, float]], each: int) -> Pairs:
    """End to end. `each` is the bytes that a pair will take at the caller's peak."""
    budget, before = Budget("pairs", "take them in pieces with pair_batches", each), 0.0
    held = [Pairs(np.empty(0, np.int64), np.empty(0, np.int64), np.empty(0, np.float32))]
    with progress("Finding pairs", 1) as advance:
        for piece, done in pieces:
            budget.spend(len(piece.left), done)
            held.append(piece)
            advance(done - before)
            before = done
    return Pairs(*map(np.concatenate, zip(*held, strict=True)))


def pair_pieces(version: DenseVersion, threshold: float, exclude: Any, only: Any) -> Iterator[tuple[Pairs, float]]:
    """Pairs, with the share of the work that is done. Bad arguments are refused before the first is asked for."""
    with version.backend.guard():
        allowed, _ = version.eligible(exclude, only)
        return guarded(
            version, _pair_pieces(version, least_similarity(version, threshold), allowed, version.live_slots(allowed))
        )


def _pair_pieces(
    version: DenseVersion, least: float, allowed: Array | None, slots: Array
) -> Iterator[tuple[Pairs, float]]:
    """Each row is searched for among the slots before it, so the work is a triangle."""
    table, count = version.table, len(slots)
    stride = -(-count // 32)  # few distinct extents, so that plans are reused
    for part in _parts(version, count):
        mine, eligible = slots[part], min(count, -(-part.stop // stride) * stride)
        extent = int(slots[eligible - 1]) + 1
        for first, size, found in collect(version, allowed, extent, eligible, table.vectors[mine], least):
            own = mine[first:][found.queries]
            earlier = version.slots_of(found.ids) < own
            one, other, scores = (to_numpy(values[earlier]) for values in (table.rows[own], found.ids, found.scores))
            done = (part.start + first + size) / count
            yield Pairs(np.minimum(one, other), np.maximum(one, other), scores), done**2


def knn_graph(version: DenseVersion, k: int) -> Hits:
    backend, table, k = version.backend, version.table, min(k, max(version.live - 1, 0))
    require_graph(version.row_count, k)
    scores, ids = np.empty((version.row_count, k), np.float32), np.empty((version.row_count, k), np.int64)
    if version.live < version.row_count:
        scores[:], ids[:] = worst_score(table.spec.metric), -1

    def file(rows: Array, its_scores: Array, its_ids: Array) -> None:
        scores[rows], ids[rows] = its_scores, its_ids

    # A thread files each piece, and takes the page faults of doing so, while the next is searched.
    with backend.guard(), progress("Finding neighbours", version.live) as advance, ThreadPoolExecutor(1) as clerk:
        slots, xp, filed = version.live_slots(version.live_mask), backend.xp, clerk.submit(lambda: None)
        for part in _parts(version, version.live if k else 0, max(1, min(4 * PIECE_QUERIES, PIECE_HITS // (k + 1)))):
            rows = table.rows[slots[part]]
            found = nearest(version, version.live_mask, version.live, table.vectors[slots[part]], (len(rows), k + 1))
            past_itself = xp.cumsum(found[1] == rows[:, None], 1)[:, :k] > 0  # a row need not be its own best hit
            others = [xp.where(past_itself, values[:, 1:], values[:, :k]) for values in found]
            filed.result()
            filed = clerk.submit(file, *map(to_numpy, (rows, *others)))
            advance(len(rows))
        filed.result()
    return Hits(scores, ids)


def require_graph(rows: int, k: int) -> None:
    pieces = 64 * min(PIECE_HITS, rows * k)
    require(12 * rows * k + pieces, f"{rows * k:,} neighbours", "lower k, or search for index.gather(rows) in batches")


def _ranks(xp: Any, found: RangeHits, metric: str) -> Array:
    """Integers that are lower for better hits."""
    bits = (found.scores if metric == "l2" else 0 - found.scores).view(xp.int32)
    return xp.asarray(bits ^ (bits >> 31 & 0x7FFFFFFF), dtype=xp.int64) << 31 | found.ids


def split_by_query(values: Array, sizes: Array) -> Iterable[Array]:
    if is_tensor(values):  # slicing a tensor once for each query would take longer than the search
        return tuple(values.split(sizes.tolist()))
    return (values[a:b] for a, b in itertools.pairwise([0, *sizes.cumsum().tolist()]))


def _parts(version: DenseVersion, count: int, most: int = PIECE_QUERIES) -> Iterator[slice]:
    return slices(count, min(most, 2**23 // version.table.spec.dim))


def least_similarity(version: DenseVersion, threshold: Any) -> float:
    number: Any = threshold.item() if getattr(threshold, "ndim", None) == 0 else threshold
    if not issubclass(type(number), numbers.Real):
        raise InputTypeError(f"threshold must be a number, not {threshold!r}")
    if number != number:
        raise InputError("threshold must not be NaN")
    with np.errstate(all="ignore"):
        rounded = float(np.float32(float(max(-1e39, min(number, 1e39)))))
    return min(-rounded if version.table.spec.metric == "l2" else rounded, FLOAT32_MAX)  # no score comes near that


def collect(
    version: DenseVersion, allowed: Array | None, slots: int, eligible: int, queries: Array, least: float
) -> Iterator[tuple[int, int, RangeHits]]:
    """The hits of successive runs of queries, each with its first query and its length."""
    backend, planner = version.backend, version.planner
    if not eligible:
        positions, scores, ids = (backend.empty((0,), kind) for kind in ("int32", "float32", "int64"))
        yield 0, len(queries), RangeHits(positions, scores, ids, 0)
        return
    # A few queries go first if they might have very many hits, to see how many more will fit a piece.
    first, size = (
        0,
        len(queries) if planner.knows(SearchJob(slots, eligible, 1, 1, least)) else max(8, PIECE_HITS // eligible),
    )

    def run(job: SearchJob, plan: Plan, room: int) -> tuple[RangeHits, float]:
        return backend.collect(
            version.table, allowed, sample_queries(queries[first : first + size], job.batch), job, plan, room
        )

    while first < len(queries):
        job = SearchJob(slots, eligible, min(size, len(queries) - first), 1, least)
        plan = planner.tried(job, lambda pilot, plan: run(pilot, plan, 0)[1])
        found, candidates = run(job, plan, min(PIECE_HITS, job.batch * eligible))
        planner.observe(job, plan, candidates)
        size = max(1, job.batch * PIECE_HITS // (2 * found.total + 1))
        if found.total > PIECE_HITS and job.batch == 1:
            found = run(job, plan, found.total)[0]
        if found.total == len(found.ids):
            yield first, job.batch, found
            first += job.batch
