"""Range search: every row that reaches a threshold, for each query."""

import sys
from collections.abc import Callable, Iterator

import numpy as np

from sluicedb.core.arrays import Array, is_tensor, like
from sluicedb.core.memory import FEWER_QUERIES, Budget
from sluicedb.core.progress import progress
from sluicedb.core.ranking import NO_HITS, score_keys
from sluicedb.core.vectors import QueryBatch, check_queries
from sluicedb.dense.joins import pieces
from sluicedb.dense.joins.pieces import HIT_BYTES, collect, query_slices, similarity_threshold
from sluicedb.dense.joins.range_hits import RangeHits
from sluicedb.dense.version import DenseVersion

QUERY_BYTES = 640  # a Hits and its two views, as tensors


def in_range(
    version: DenseVersion, allowed: Array | None, eligible: int, query_batch: QueryBatch, threshold: float
) -> RangeHits:
    """The hits of `Snapshot.search_range` for each query, counted against free memory as they come."""
    free = version.backend.free_bytes if getattr(query_batch.given, "is_cuda", False) else None
    budget = range_budget(query_batch.count, HIT_BYTES, free)
    given, count, done = query_batch.given, query_batch.count, 0
    found = [] if count else [[like(values.copy(), given) for values in NO_HITS]]
    with progress("Searching", count) as advance:
        for piece in range_pieces(version, allowed, eligible, query_batch, threshold):
            budget.spend(len(piece[2]), (done := done + len(piece[0])) / count)
            found.append([like(values, given) for values in piece])
            advance(len(piece[0]))
    xp = sys.modules["torch"] if is_tensor(given) else np
    counts, scores, ids = found[0] if len(found) == 1 else map(xp.concatenate, zip(*found, strict=True))
    return RangeHits(scores, ids, counts)


def range_budget(queries: int, each: int, free: Callable[[], int] | None = None) -> Budget:
    """The memory guard for a range search whose hits take `each` bytes."""
    return Budget("hits", f"tighten the threshold, or {FEWER_QUERIES}", each, QUERY_BYTES * queries, free)


def range_pieces(
    version: DenseVersion, allowed: Array | None, eligible: int, query_batch: QueryBatch, threshold: float
) -> Iterator[tuple[Array, Array, Array]]:
    """For each slice of the queries, yield each one's number of hits, then all their scores and ids in order.

    Hits are sorted by one int64 that has the score's key above the 31 bits of the row number, and then, stably, by
    query. The arrays stay on the device, and sorting them does not wait for it.
    """
    min_similarity, xp = similarity_threshold(version, threshold), version.backend.xp
    with query_batch:
        if not eligible or query_batch.count > pieces.PIECE_QUERIES:  # no kernel would notice a bad one, or not soon
            check_queries(version.backend, version.spec, query_batch.batch)
        for part in query_slices(version, query_batch.count):
            for _, count, found in collect(
                version, allowed, version.slots, eligible, query_batch.batch[part], min_similarity
            ):
                order = xp.argsort(score_keys(found.scores, version.spec.metric, xp) << 31 | found.ids)
                numbers = xp.asarray(found.queries, dtype=xp.int16)  # the quickest type to sort
                order = order[xp.argsort(numbers[order], stable=True)]
                edges = xp.searchsorted(numbers[order], xp.arange(count + 1, dtype=xp.int16, device=numbers.device))
                yield edges[1:] - edges[:-1], found.scores[order], found.ids[order]
