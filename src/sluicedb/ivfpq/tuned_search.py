"""Search with tuned settings where they are known to reach their recall, and exactly where they are not.

Tuning measured searches without a filter, by queries that have rows as near to them as the sample had. So a filter is
applied to the hits of an unfiltered search for more than k. A query is searched again if the hits that pass would have
ranked too far down among the rows that were tuned on, or if its k-th hit is unusually far away.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from sluicedb.core.arrays import Array, like, to_numpy
from sluicedb.core.sizes import slices
from sluicedb.dense.version import DenseVersion
from sluicedb.ivfpq import search
from sluicedb.ivfpq.lists import InvertedLists

ATTEMPTS = 2  # levels that a query tries before it is searched exactly
MEAN_RANK = 0.7  # of the neighbours on which a level was tuned, as a share of its k
HITS_AT_ONCE = 2**20

HostHits = tuple[NDArray[np.float32], NDArray[np.int64]]


class TunedLevel(NamedTuple):
    """Settings that reach a recall for up to `k` hits. Files store them as lists in this order."""

    k: int
    probes: int
    candidates: int  # to rescore, or 0 in an index without its vectors
    radius: float | None  # the `distances` of the last hit up to which that holds, or None for any


def distances(lists: InvertedLists, queries: Array, scores: NDArray[np.float32]) -> Array:
    """A score for each query, made lower for nearer rows, and independent of the query's length under dot."""
    metric = lists.coder.quantiser.metric
    if metric != "dot":
        return scores if metric == "l2" else -scores
    rows = to_numpy(queries)
    return -scores / np.sqrt(np.einsum("ij,ij->i", rows, rows, dtype=np.float64, casting="unsafe")).clip(1e-300)


@dataclass
class TunedSearch:
    """A search for the best `k` among the `eligible` rows that `allowed` marks, or among all if it is None."""

    lists: InvertedLists
    vectors: DenseVersion
    k: int
    allowed: Array | None
    eligible: int
    exact: Callable[[Array], tuple[Array, Array]]  # the same search, for queries that no level serves
    count: int  # of the rows that were tuned on, and are still in the lists
    searched: Array | None = None  # a mask of those rows, if the lists have gained others
    survival: NDArray[np.float64] | None = None  # their share of what each list held, if the lists have lost any

    def run(self, levels: Sequence[TunedLevel], queries: Array) -> HostHits:
        """[queries, k] scores and ids, padded. Raises BadQuery."""
        share = self.eligible / max(1, self.count) * (1 if self.survival is None else np.median(self.survival))
        needed = round(self.k / share) if share and self.eligible >= self.k else np.inf
        levels = [level for level in levels if level.k >= needed][:ATTEMPTS]
        step = max(1, HITS_AT_ONCE // (levels[-1].k if levels else self.k))
        if 0 < len(queries) <= step:
            return self._best(levels, queries)
        scores, ids = np.empty((len(queries), self.k), np.float32), np.empty((len(queries), self.k), np.int64)
        for part in slices(len(queries), step):
            scores[part], ids[part] = self._best(levels, queries[part])
        return scores, ids

    def _best(self, levels: Sequence[TunedLevel], queries: Array) -> HostHits:
        if not levels:
            scores, ids = self.exact(queries)
            return to_numpy(scores), to_numpy(ids)
        scores, ids, again = self._at_level(levels[0], queries)
        if len(again):
            scores[again], ids[again] = self._best(levels[1:], queries[like(again, queries)])
        return scores, ids

    def _at_level(self, level: TunedLevel, queries: Array) -> tuple[NDArray[np.float32], NDArray[np.int64], Array]:
        """Scores and ids, and the places of the queries for which they cannot be trusted."""
        k = self.k if self.allowed is None else min(level.k, self.count)
        where = level.probes, self.searched, self.count
        if level.candidates:
            found = search.search_and_rescore(self.lists, self.vectors, queries, k, level.candidates, *where)
        else:
            found = search.search_until_full(self.lists, queries, k, *where)
        scores, ids, mean_rank = to_numpy(found[0]), to_numpy(found[1]), np.full(len(queries), (k + 1) / 2)
        if self.allowed is not None:
            passing = to_numpy(self.allowed[found[1]])
            picks = np.arange(len(ids))[:, None], (~passing).argsort(axis=1, kind="stable")[:, : self.k]
            scores, ids = scores[picks], ids[picks]
            mean_rank = np.where(passing[picks][:, -1], picks[1].mean(1) + 1, np.inf)
        deepest: Array = MEAN_RANK * level.k + 0.5
        if self.survival is not None:  # the rows that have been removed would have come in between
            deepest = deepest * self.survival[to_numpy(self.lists.coder.assign(queries))]
        doubtful = mean_rank > deepest
        if level.radius is not None:
            doubtful |= distances(self.lists, queries, scores[:, -1]) > level.radius
        return scores, ids, doubtful.nonzero()[0]
