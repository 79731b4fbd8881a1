"""Search with tuned settings where they are known to reach their recall, and exactly where they are not.

Tuning measured unfiltered searches, by queries whose neighbours were about as near as the sample's. It found a *level*
of settings for each of several values of k. So a filter is applied to the hits of an unfiltered search at a level for
more than k. A query moves on to the next level, and at last to an exact search, in two cases: the hits that pass the
filter rank further down than the level was tuned for, or its k-th hit is unusually far away.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from sluicedb.core.arrays import Array, like, to_numpy
from sluicedb.core.memory import require_hits
from sluicedb.dense.version import DenseVersion
from sluicedb.ivfpq import search
from sluicedb.ivfpq.lists import InvertedLists
from sluicedb.ivfpq.search import BatchSearch, ScoresAndIds

ATTEMPTS = 2  # levels that a query tries before it is searched exactly
MEAN_RANK = 0.7  # the mean rank of the neighbours on which a level was tuned, as a share of its k
HITS_AT_ONCE = 2**20


class TunedLevel(NamedTuple):
    """Settings that reach the tuned recall for up to `k` hits. Files store the fields as a list, in this order."""

    k: int
    probes: int
    candidates: int  # how many rows to rescore, or 0 in an index without its vectors
    radius: float | None  # the recall holds if the last hit's `hit_distances` is at most this. None is no limit


def hit_distances(metric: str, queries: Array, scores: NDArray[np.float32]) -> Array:
    """Turn one score for each query into a number that is lower for nearer rows, and comparable between queries."""
    if metric != "dot":
        return scores if metric == "l2" else -scores
    rows = to_numpy(queries)
    return -scores / np.sqrt(np.einsum("ij,ij->i", rows, rows, dtype=np.float64, casting="unsafe")).clip(1e-300)


def in_host_batches(search_batch: BatchSearch, queries: Array, k: int, hits_per_query: int) -> ScoresAndIds:
    """Gather [queries, k] hits in NumPy arrays, from a search that holds `hits_per_query` on the way."""

    def allocate(count: int) -> ScoresAndIds:
        require_hits(count * k)
        return np.empty((count, k), np.float32), np.empty((count, k), np.int64)

    return search.in_batches(search_batch, queries, HITS_AT_ONCE // hits_per_query, allocate)


@dataclass
class TunedSearch:
    """A search for the best `k` among rows that tuning has measured."""

    lists: InvertedLists
    vectors: DenseVersion
    k: int
    allowed: Array | None  # a boolean for each row number, or None without a filter
    eligible: int  # how many of the measured rows are live and allowed
    exact: BatchSearch  # the same search done exactly, for queries that no level serves
    measured_count: int  # how many of the measured rows are live
    measured_mask: Array | None = None  # which rows those are, if others have been added since
    live_shares: NDArray[np.float64] | None = None  # the share of each list's measured rows that is live, if not all

    def run(self, levels: Sequence[TunedLevel], queries: Array) -> ScoresAndIds:
        """Return padded [queries, k] scores and ids as NumPy arrays. Raises BadQuery."""
        live_share = 1 if self.live_shares is None else np.median(self.live_shares)
        passing_share = self.eligible / max(1, self.measured_count) * live_share
        needed = round(self.k / passing_share) if passing_share and self.eligible >= self.k else np.inf
        levels = [level for level in levels if level.k >= needed][:ATTEMPTS]
        return in_host_batches(partial(self._try_levels, levels), queries, self.k, levels[-1].k if levels else self.k)

    def _try_levels(self, levels: Sequence[TunedLevel], queries: Array) -> ScoresAndIds:
        """Answer each query at the first level whose hits can be trusted, or else exactly."""
        if not levels:
            scores, ids = self.exact(queries)
            return to_numpy(scores), to_numpy(ids)
        scores, ids, doubtful = self._search_at(levels[0], queries)
        if len(doubtful):
            scores[doubtful], ids[doubtful] = self._try_levels(levels[1:], queries[like(doubtful, queries)])
        return scores, ids

    def _search_at(self, level: TunedLevel, queries: Array) -> tuple[Array, Array, Array]:
        """Return scores and ids, and the positions of the queries for which the level's recall may not hold."""
        k = self.k if self.allowed is None else min(level.k, self.measured_count)
        scope = level.probes, self.measured_mask, self.measured_count
        if level.candidates:
            found = search.search_and_rescore(self.lists, self.vectors, queries, k, level.candidates, *scope)
        else:
            found = search.search_until_full(self.lists, queries, k, *scope)
        scores, ids, mean_rank = to_numpy(found[0]), to_numpy(found[1]), np.full(len(queries), (k + 1) / 2)
        if self.allowed is not None:
            passing = to_numpy(self.allowed[found[1]])
            ranks = (~passing).argsort(axis=1, kind="stable")[:, : self.k]  # of the first hits that pass
            picks = np.arange(len(ids))[:, None], ranks
            scores, ids = scores[picks], ids[picks]
            mean_rank = np.where(passing[picks][:, -1], ranks.mean(1) + 1, np.inf)
        max_mean_rank: Array = MEAN_RANK * level.k + 0.5
        if self.live_shares is not None:  # when the level was tuned, the deleted rows ranked in between
            max_mean_rank = max_mean_rank * self.live_shares[to_numpy(self.lists.coder.assign(queries))]
        doubtful = mean_rank > max_mean_rank
        if level.radius is not None:
            doubtful |= hit_distances(self.lists.coder.spec.metric, queries, scores[:, -1]) > level.radius
        return scores, ids, doubtful.nonzero()[0]
