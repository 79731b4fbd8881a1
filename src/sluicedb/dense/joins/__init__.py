"""Range search, all pairs above a threshold, and the neighbour graph, a bounded piece at a time."""

import itertools
import numbers
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

import numpy as np

from sluicedb.backends.protocols.backend import Plan, RangeResult, SearchJob
from sluicedb.core.arrays import Array, is_tensor, like, to_numpy
from sluicedb.core.checks import DISTANCES
from sluicedb.core.errors import InputError, InputTypeError
from sluicedb.core.filters import Labels, OwnFilter, RowFilter, SameLabel, check_same_label
from sluicedb.core.memory import FEWER_QUERIES, Budget, require
from sluicedb.core.progress import progress
from sluicedb.core.ranking import FlatHits, score_keys, without_self
from sluicedb.core.results import Hits, Pairs, worst_score
from sluicedb.core.sizes import cdiv, slices
from sluicedb.core.vectors import QueryBatch, check_queries
from sluicedb.dense import approximate
from sluicedb.dense.planner import Measurement
from sluicedb.dense.query_filters import Scope, nearest_for_each
from sluicedb.dense.search import sample_queries
from sluicedb.dense.version import DenseVersion

PIECE_HITS = 2**21  # hits in one piece, unless one query has more
PIECE_QUERIES = 4096
PAIR_DEPTHS = (16, 256)
HIT_BYTES = 48  # a hit or a pair, and the memory to sort it
QUERY_BYTES = 640  # a Hits and its two views, as tensors
FLOAT32_MAX = float(np.finfo(np.float32).max)

Piece = TypeVar("Piece")


def in_range(
    version: DenseVersion, allowed: Array | None, eligible: int, query_batch: QueryBatch, threshold: float
) -> list[Hits]:
    """The hits of `Snapshot.search_range` for each query, counted against free memory as they come."""
    free = version.backend.free_bytes if getattr(query_batch.given, "is_cuda", False) else None
    budget = range_budget(query_batch.count, HIT_BYTES, free)
    pieces = range_pieces(version, allowed, eligible, query_batch, threshold)
    results: list[Hits] = []
    with progress("Searching", query_batch.count) as advance:
        for sizes, scores, ids in pieces:
            budget.spend(len(ids), (len(results) + len(sizes)) / query_batch.count)
            results += map(
                Hits,
                split_by_query(like(scores, query_batch.given), sizes),
                split_by_query(like(ids, query_batch.given), sizes),
            )
            advance(len(sizes))
    return results


def range_budget(queries: int, each: int, free: Callable[[], int] | None = None) -> Budget:
    """The memory guard for a range search whose hits take `each` bytes."""
    return Budget("hits", f"tighten the threshold, or {FEWER_QUERIES}", each, QUERY_BYTES * queries, free)


def range_pieces(
    version: DenseVersion, allowed: Array | None, eligible: int, query_batch: QueryBatch, threshold: float
) -> Iterator[tuple[Array, Array, Array]]:
    """For each slice of the queries, yield each one's number of hits, then all their scores and ids in order.

    Hits are sorted by one int64 that has the score's key above the 31 bits of the row number, and then, stably, by
    query.
    """
    min_similarity, xp = similarity_threshold(version, threshold), version.backend.xp
    with query_batch:
        if not eligible or query_batch.count > PIECE_QUERIES:  # no kernel would notice a bad one, or not soon
            check_queries(version.backend, version.spec, query_batch.batch)
        for part in _query_slices(version, query_batch.count):
            for _, count, found in collect(
                version, allowed, version.slots, eligible, query_batch.batch[part], min_similarity
            ):
                order = xp.argsort(score_keys(found.scores, version.spec.metric, xp) << 31 | found.ids)
                query_numbers = xp.asarray(found.queries, dtype=xp.int16)  # the quickest type to sort
                order = order[xp.argsort(query_numbers[order], stable=True)]
                yield np.bincount(to_numpy(query_numbers), minlength=count), found.scores[order], found.ids[order]


def with_guard(version: DenseVersion, pieces: Iterator[Piece]) -> Iterator[Piece]:
    """Advance an iterator inside the backend's guard, which is never held while the caller's own code runs."""
    while True:
        with version.backend.guard():
            piece = next(pieces, None)
        if piece is None:
            return
        yield piece


def all_pairs(
    version: DenseVersion, threshold: float, exclude: RowFilter | None, only: RowFilter | None, recall: float | None
) -> Pairs:
    """See `Snapshot.pairs`.

    Row numbers fit 31 bits, so one int64 with `left` above `right` sorts the pairs by both.
    """
    left, right, scores = concatenate_pairs(pair_pieces(version, threshold, exclude, only, recall), HIT_BYTES)
    order = np.argsort(left << 31 | right)
    return Pairs(left[order], right[order], scores[order])


def concatenate_pairs(pieces: Iterable[tuple[Pairs, float]], each: int) -> Pairs:
    """Join the `pair_pieces` under the memory guard. A pair takes `each` bytes at the caller's peak."""
    budget, before = Budget("pairs", "take them in pieces with pair_batches", each), 0.0
    held = [Pairs(np.empty(0, np.int64), np.empty(0, np.int64), np.empty(0, np.float32))]
    with progress("Finding pairs", 1) as advance:
        for piece, done in pieces:
            budget.spend(len(piece.left), done)
            held.append(piece)
            advance(done - before)
            before = done
    return Pairs(*map(np.concatenate, zip(*held, strict=True)))


def pair_pieces(
    version: DenseVersion, threshold: float, exclude: RowFilter | None, only: RowFilter | None,
    recall: float | None = None,
) -> Iterator[tuple[Pairs, float]]:  # fmt: skip
    """Iterate over pieces of pairs, each with the share of the work done. Bad arguments raise at once."""
    with version.backend.guard():
        (allowed, eligible), min_similarity = version.eligible(exclude, only), similarity_threshold(version, threshold)
        if probes_ranges(version, eligible, recall):
            return with_guard(version, _probed_pair_pieces(version, min_similarity, allowed, recall))
        return with_guard(version, _pair_pieces(version, min_similarity, allowed, version.slots_in(allowed)))


def _pair_pieces(
    version: DenseVersion, min_similarity: float, allowed: Array | None, slots: Array
) -> Iterator[tuple[Pairs, float]]:
    """Search for each of `slots` among the slots before it, which finds each pair once with half the work."""
    table, count = version.table, len(slots)
    stride = cdiv(count, 32)  # few distinct extents, so that plans are reused
    for part in _query_slices(version, count):
        query_slots, eligible = slots[part], min(count, cdiv(part.stop, stride) * stride)
        extent = int(slots[eligible - 1]) + 1
        for first, size, found in collect(
            version, allowed, extent, eligible, table.vectors[query_slots], min_similarity
        ):
            yield _with_earlier_slots(version, query_slots[first:], found), ((part.start + first + size) / count) ** 2


def _probed_pair_pieces(
    version: DenseVersion, min_similarity: float, allowed: Array | None, recall: float | None
) -> Iterator[tuple[Pairs, float]]:
    """Search for each slot among all slots, in the order of the lists."""
    slots = approximate.slots_by_list(version, allowed)
    for part in _query_slices(version, len(slots)):
        queries = version.table.vectors[slots[part]]
        for hits, _ in collect_at_recall(version, allowed, len(slots), queries, min_similarity, recall):
            yield _with_earlier_slots(version, slots[part], hits), part.stop / len(slots)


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


def _with_earlier_slots(version: DenseVersion, query_slots: Array, found: FlatHits) -> Pairs:
    """The pairs of each of `query_slots` with those of its hits that are in slots before its own."""
    own = query_slots[found.queries]
    earlier = version.slots_of(found.ids) < own
    one, other, scores = (to_numpy(values[earlier]) for values in (version.table.rows[own], found.ids, found.scores))
    return Pairs(np.minimum(one, other), np.maximum(one, other), scores)


def knn_graph(
    version: DenseVersion, k: int, recall: float | None = None, exclude: SameLabel | None = None,
    only: SameLabel | None = None,
) -> Hits:  # fmt: skip
    """Search for every live row's k + 1 best, and drop the row itself."""
    backend, table, k = version.backend, version.table, min(k, max(version.live - 1, 0))
    require_graph(version.row_count, k)
    scores, ids = np.empty((version.row_count, k), np.float32), np.empty((version.row_count, k), np.int64)
    if version.live < version.row_count:
        scores[:], ids[:] = worst_score(table.spec.metric), -1

    def copy_out(rows: Array, row_scores: Array, row_ids: Array) -> None:
        scores[rows], ids[rows] = row_scores, row_ids

    # A thread copies each piece into the result, and takes the page faults of doing so, while the next is searched.
    with backend.guard(), progress("Finding neighbours", version.live) as advance, ThreadPoolExecutor(1) as copier:
        allowed, live, xp, copied = version.live_mask, version.live, backend.xp, copier.submit(lambda: None)
        own = OwnFilter(_graph_labels(version, exclude, "exclude"), _graph_labels(version, only, "only"))
        probed = k and not any(own) and approximate.plan(version, live, k + 1, recall)
        slots = approximate.slots_by_list(version, allowed) if probed else version.slots_in(allowed)
        for part in _query_slices(
            version, version.live if k else 0, max(1, min(4 * PIECE_QUERIES, PIECE_HITS // (k + 1)))
        ):
            rows, queries = table.rows[slots[part]], table.vectors[slots[part]]
            if any(own):
                found = nearest_for_each(Scope(version, allowed, live), queries, k + 1, own.of(to_numpy(rows)))
            else:
                found = approximate.nearest_at_recall(version, allowed, live, queries, (len(rows), k + 1), recall)
            others = without_self(*found, rows, xp)
            copied.result()
            copied = copier.submit(copy_out, *map(to_numpy, (rows, *others)))
            advance(len(rows))
        copied.result()
    return Hits(scores, ids)


def _graph_labels(version: DenseVersion, given: SameLabel | None, name: str) -> Labels | None:
    """Check a filter of `knn_graph`, whose queries are the rows."""
    if given is None:
        return None
    if not isinstance(given, SameLabel):
        raise InputTypeError(f"{name} must be a SameLabel here, not {type(given).__name__}")
    if given.label_of_query is None:
        given = SameLabel(given.label_of_row, given.label_of_row)
    return check_same_label(version.backend, given, version.row_count, version.row_count)


def require_graph(rows: int, k: int) -> None:
    """Raise OutOfMemoryError unless a neighbour graph of this size fits in memory."""
    pieces = 64 * min(PIECE_HITS, rows * k)
    require(12 * rows * k + pieces, f"{rows * k:,} neighbours", "lower k, or search for index.gather(rows) in batches")


def split_by_query(values: Array, sizes: Array) -> Iterable[Array]:
    """Cut a flat array into consecutive views of the given sizes."""
    if is_tensor(values):  # slicing a tensor once for each query would take longer than the search
        return tuple(values.split(sizes.tolist()))
    return (values[a:b] for a, b in itertools.pairwise([0, *sizes.cumsum().tolist()]))


def _query_slices(version: DenseVersion, count: int, most: int | None = None) -> Iterator[slice]:
    return slices(count, min(most or PIECE_QUERIES, 2**23 // version.spec.dim))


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
