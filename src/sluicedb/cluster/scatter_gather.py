"""Searches over all shards, a bounded batch at a time, and the joins that are made of them.

A row scores the same bits in any shard. Shards are in order of row, and each gives its hits in order, so a selection
that keeps the earlier of equal scores gives what one index of all the rows would.
"""

from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from sluicedb import ops
from sluicedb.cluster.filters import Filter, eligible_rows
from sluicedb.cluster.placement import Shards
from sluicedb.cluster.shard import Matches, Shard
from sluicedb.core.arrays import numpy_dtype
from sluicedb.core.memory import FEWER_HITS, FEWER_ROWS, require
from sluicedb.core.progress import progress
from sluicedb.core.ranking import first_of_each
from sluicedb.core.results import Hits, Pairs, worst_score
from sluicedb.core.sizes import slices
from sluicedb.dense.joins import PIECE_HITS, PIECE_QUERIES, require_graph

COMPONENTS = 2**22  # of the vectors in one message
HITS = 2**22  # that the client merges at a time


def nearest(
    shards: Shards, queries: NDArray[Any], k: int, filters: list[Filter], labels: NDArray[Any] | None = None
) -> Hits:
    """[queries, k], padded. `k` is at most the number of rows."""
    count = len(queries) * k
    merging = min(count * len(shards.rows), max(HITS, k * len(shards.rows))) * (48 if labels is None else 96)
    require(12 * count + merging, f"{count:,} hits", FEWER_HITS)
    metric, hits = shards.settings.spec.metric, _unfilled(len(queries), k)
    own = [None if labels is None else labels[rows.start : rows.stop] for rows in shards.rows]
    for part in slices(len(queries), _step(shards, HITS // (k * len(own)))):
        found = shards.ask(Shard.search, {at: (queries[part], k, filters[at], own[at]) for at in range(len(own))})
        scores, ids = map(np.hstack, zip(*found.values(), strict=True))
        if labels is not None:  # a group may have a best row in several shards
            scores, ids = _best(scores, ids, scores.shape[1], metric)
            repeated = ~first_of_each(labels[ids])
            scores[repeated], ids[repeated] = worst_score(metric), -1
        hits.scores[part], hits.ids[part] = _best(scores, ids, k, metric)
    return hits


def gather(shards: Shards, rows: NDArray[np.int64]) -> NDArray[Any]:
    spec = shards.settings.spec
    require(len(rows) * spec.row_bytes, "the vectors", FEWER_ROWS, spare=16 * COMPONENTS)
    vectors = np.empty((len(rows), spec.dim), numpy_dtype(spec.dtype))
    for part in slices(len(rows), COMPONENTS // spec.dim):
        owners, within = _locate(shards, rows[part])
        asked = {int(at): (within[owners == at],) for at in np.unique(owners)}
        for at, found in shards.ask(Shard.gather, asked).items():
            vectors[part][owners == at] = found
    return vectors


def knn_graph(shards: Shards, k: int) -> Hits:
    count = shards.rows[-1].stop
    require_graph(count, k)
    graph = _unfilled(count, k)
    with progress("Finding neighbours", count) as advance:
        for part in slices(count if k else 0, _step(shards, PIECE_HITS // (k + 1))):
            rows = np.arange(part.start, part.stop)
            found = nearest(shards, gather(shards, rows), k + 1, [{} for _ in shards.rows])
            past_itself = np.cumsum(found.ids == rows[:, None], 1)[:, :k] > 0  # a row need not be its own best hit
            graph.scores[part], graph.ids[part] = (np.where(past_itself, each[:, 1:], each[:, :k]) for each in found)
            advance(len(rows))
    return graph


def matches(
    shards: Shards, queries: NDArray[Any], threshold: float, filters: list[Filter], extent: int
) -> Iterator[Matches]:
    """Hits among the first `extent` rows of each shard, in pieces of bounded size."""
    done = dict.fromkeys(range(len(filters)), 0)
    while asked := {at: (queries[n:], threshold, filters[at], extent) for at, n in done.items() if n < len(queries)}:
        for at, found in shards.ask(Shard.matches, asked).items():
            yield found._replace(queries=found.queries + done[at])
            done[at] += found.done


def range_batches(shards: Shards, count: int) -> Iterator[slice]:
    return slices(count, _step(shards, PIECE_QUERIES))


def pair_pieces(shards: Shards, threshold: float, filters: list[Filter]) -> Iterator[tuple[Pairs, float]]:
    """Pairs, with the share of the work that is done.

    Rows are taken in the order of their place within their shard, and each is searched for among the rows before it
    in that order. So the work is a triangle, and at every step all shards have the same amount.
    """
    longest, count = len(shards.rows[0]), len(shards.rows)
    stride = -(-longest // 32)  # few distinct extents, so that plans are reused
    for part in slices(longest, max(1, _step(shards, PIECE_QUERIES) // count)):
        rows = np.concatenate([eligible_rows(*shard, part) for shard in zip(filters, shards.rows, strict=True)])
        for found in matches(shards, gather(shards, rows), threshold, filters, -(-part.stop // stride) * stride):
            ends = rows[found.queries], found.ids
            turns = [within * count + owner for owner, within in (_locate(shards, end) for end in ends)]
            kept = turns[1] < turns[0]
            piece = Pairs(np.minimum(*ends)[kept], np.maximum(*ends)[kept], found.scores[kept])
            yield piece, (part.stop / longest) ** 2


def _best(scores: NDArray[np.float32], ids: NDArray[np.int64], k: int, metric: str) -> Hits:
    values, places = ops.topk(scores, k, largest=metric != "l2")
    return Hits(values, np.take_along_axis(ids, places, axis=1))


def _locate(shards: Shards, rows: NDArray[np.int64]) -> tuple[NDArray[np.intp], NDArray[np.int64]]:
    """Each row's shard, and its number within that."""
    starts = np.array([each.start for each in shards.rows])
    owners = starts.searchsorted(rows, side="right") - 1
    return owners, rows - starts[owners]


def _step(shards: Shards, most: int) -> int:
    return max(1, min(most, COMPONENTS // shards.settings.spec.dim))


def _unfilled(count: int, k: int) -> Hits:
    return Hits(np.empty((count, k), np.float32), np.empty((count, k), np.int64))
