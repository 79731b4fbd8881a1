"""The queries that tuning measures with, and their true neighbours."""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from sluicedb.core import checks
from sluicedb.core.arrays import as_array, to_numpy
from sluicedb.core.errors import InputError
from sluicedb.core.memory import require
from sluicedb.core.sizes import slices
from sluicedb.dense.index import Snapshot, version_of
from sluicedb.ivfpq.kmeans import sample
from sluicedb.ivfpq.lists import InvertedLists
from sluicedb.ivfpq.rows import float_rows
from sluicedb.ivfpq.search import search
from sluicedb.ivfpq.tuned_search import distances

QUERIES = 1000
LARGE_K, LARGE_K_QUERIES = 32, 300  # a query's recall varies less among many neighbours, so fewer queries will do
GAP = 0.75  # the ratio of squared distances that sets a group of hits apart from those twice as far down
MOST_COPIES = 256  # that are set aside for one query
TOLERANCE = 0.01  # by which the luck of a sample may overstate a recall
STRETCHES = 8  # of the queries in their order, none of which may fall clearly short
CANDIDATES_AT_ONCE = 2**20
NEIGHBOUR_BYTES = 80


class RecallSample:
    """The caller's queries, or a sample of the rows.

    A row would find itself and its near-copies in the first list that it probes, as no new query would. So those count
    neither as its neighbours nor as its candidates.
    """

    def __init__(self, lists: InvertedLists, exact: Snapshot, queries: Any, k: int, recall: float) -> None:
        sampled = queries is None
        if sampled:
            queries = exact.gather(sample(lists.live_rows(), QUERIES, 0))
        queries = to_numpy(checks.matrix(as_array(queries, "queries"), exact.dim, "queries"))
        if len(lists) <= sampled or not len(queries):
            raise InputError("tuning needs a query and a row to find, so two rows, or one row and some queries")
        # If n queries miss nothing, others may still miss about 3 in n.
        if not sampled and len(queries) < (fewest := math.ceil(3 / (1 - recall + TOLERANCE))):
            raise InputError(f"{len(queries)} queries cannot show recall {recall}; pass at least {fewest}, or none")
        self.k = min(k, len(lists) // 2 if sampled else len(lists))
        width = min(self.k + MOST_COPIES * sampled, len(lists))
        require(NEIGHBOUR_BYTES * len(queries) * width)
        scores, ids = exact.search(queries, width)
        copies = _copies(lists, exact, queries, scores, ids) if sampled else np.zeros(ids.shape, bool)
        # Copies of one row would make the sample look larger than it is, so the first stands for them all.
        lowest = np.where(copies, ids, lists.row_count).min(1)
        groups = np.where(copies.any(1), lowest, -1 - np.arange(len(ids)))
        usable = np.sort(np.unique(groups, return_index=True)[1])
        self._crowded = copies[usable].sum(1) > width - self.k
        copies &= copies.cumsum(1) <= width - self.k
        self._lists, self._queries, self._ids, self._copies = lists, queries[usable], ids[usable], copies[usable]
        self._neighbours = np.argsort(self._copies, axis=1, kind="stable")[:, : self.k]  # columns of `_ids`
        self._scores = np.take_along_axis(scores[usable], self._neighbours, 1)
        self.rows_per_list = len(lists) / len(lists.filled)

    def ranks(self, k: int, probes: int, depth: int) -> NDArray[np.float64]:
        """[queries, k]: each neighbour's place among the candidates, or infinity. Those below `depth` are known."""
        some = self._queries_for(k)
        queries, ids, copies = self._queries[some], self._ids[some], self._copies[some]
        width, ranks = min(depth + int(copies.sum(1).max()), len(self._lists)), np.full(ids.shape, np.inf)
        column_of = np.full(self._lists.row_count + 1, -1, np.int32)  # in a query's `ids`; the last is for padding
        for part in slices(len(queries), max(1, CANDIDATES_AT_ONCE // width)):
            for query, found in enumerate(to_numpy(search(self._lists, queries[part], width, probes)[1]), part.start):
                column_of[ids[query]] = np.arange(ids.shape[1])
                columns = column_of[found]
                column_of[ids[query]] = -1
                columns = columns[(columns < 0) | ~copies[query, columns]]
                ranks[query, columns[columns >= 0]] = np.flatnonzero(columns >= 0)
        return np.take_along_axis(ranks, self._neighbours[some, :k], 1)

    def assured(self, k: int, ranks: NDArray[np.float64], candidates: int) -> float:
        """The recall that new queries can count on from so many candidates, given some columns of `ranks` for k.

        It allows two standard errors and one query for the luck of the sample. It also holds without the queries that
        still have copies to find, and for each stretch of the queries, as later rows may be unlike earlier ones.
        """
        each = (ranks < candidates).mean(1)
        if not len(fair := each[~self._crowded[self._queries_for(k)]]):
            return 0.0
        overall = [some.mean() - 2 * _standard_error(some) - 1 / len(some) for some in (each, fair)]
        stretches = np.array_split(each, min(STRETCHES, len(each)))
        return float(min(overall + [some.mean() + _standard_error(some) for some in stretches]))

    def radius(self, k: int) -> float:
        """A distance to the k-th neighbour that is clearly beyond those of these queries."""
        median, high = np.quantile(distances(self._lists, self._queries, self._scores[:, k - 1]), [0.5, 0.99])
        return float(high + (high - median) / 2)

    def _queries_for(self, k: int) -> slice:
        return slice(None, None, max(1, len(self._queries) // LARGE_K_QUERIES) if k >= LARGE_K else 1)


def _standard_error(values: NDArray[np.float64]) -> float:
    return float(values.std()) / math.sqrt(len(values))


def _copies(
    lists: InvertedLists, exact: Snapshot, rows: NDArray[Any], scores: NDArray[np.float32], ids: NDArray[np.int64]
) -> NDArray[np.bool_]:
    """Which of the exact hits of some stored rows are those rows or their near-copies.

    The scale is a row's squared distance to its centroid, or a tenth of the spread of all rows if that is more, as
    where copies have a list to themselves. Copies lie within a quarter of that, or within all of it and before a gap.
    """
    coder, state = lists.coder, version_of(exact)
    points = to_numpy(float_rows(coder.backend, rows, exact.metric)).astype(np.float64)
    residuals = np.square(points - coder.quantiser.centroids[to_numpy(coder.assign(rows))]).sum(1)
    apart = scores.astype(np.float64)  # the squared distance
    if exact.metric == "cosine":
        apart = 2 - 2 * apart
    elif exact.metric == "dot":
        norms = to_numpy(state.table.norms[state.slots_of(state.backend.put(ids))]).astype(np.float64)
        apart = np.square(points).sum(1)[:, None] + norms**2 - 2 * apart
    spread, rising = np.median(np.square(points - points.mean(0)).sum(1)), np.sort(apart)
    scale = np.maximum(residuals, spread / 10)[:, None]
    later = rising[:, np.minimum(2 * np.arange(rising.shape[1]) + 8, rising.shape[1] - 1)]
    group = np.where((rising <= scale) & (rising < GAP * later), rising, 0).max(1, keepdims=True)
    return np.asarray(apart <= np.maximum(group, scale / 4))
