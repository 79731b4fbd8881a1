"""Find the cheapest probes and candidates that reach a recall, for each of several values of k.

Rescoring is exact, so it finds a true neighbour just when that neighbour is among the candidates. One search for many
candidates therefore gives the recall of every smaller number too. Tuning raises the probes step by step, takes the
fewest candidates that suffice at each step, and stops when the total cost no longer falls.

Recall is measured against exact search, on the caller's queries or on a sample of the rows (`RecallSample`).
"""

import bisect
import math
import numbers
from functools import partial
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from sluicedb.clustering import kmeans
from sluicedb.clustering.rows import float_rows
from sluicedb.core import checks
from sluicedb.core.arrays import Array, as_array, to_numpy
from sluicedb.core.errors import InputError
from sluicedb.core.memory import require
from sluicedb.core.progress import progress
from sluicedb.core.sizes import cdiv, slices
from sluicedb.core.types import VectorsLike
from sluicedb.dense.snapshot import Snapshot, version_of
from sluicedb.ivfpq.lists import InvertedLists
from sluicedb.ivfpq.search import search
from sluicedb.ivfpq.tuned_search import TunedLevel, hit_distances

# The k of each level is a little above a usual one, so that a filter can leave out a few rows. More levels, each twice
# the last, are added if a larger k is asked for.
LEVELS = (1, 4, 12, 32, 64, 128)
CODES_PER_CANDIDATE = 200  # scanning this many codes takes about as long as rescoring one candidate
PLATEAU = 0.001  # if more probes raise the recall by less than this, the next step doubles them

QUERIES = 1000  # rows that are sampled, if the caller gives no queries
LARGE_K, LARGE_K_QUERIES = 32, 300  # a query's recall varies less among many neighbours, so fewer queries will do
GAP = 0.75  # hits form a group if their squared distance is below this share of that of the hits twice as far down
MAX_COPIES = 256  # the most near-copies that are left out of one query's neighbours
TOLERANCE = 0.01  # how much the luck of a sample may overstate a recall
SUBSETS = 8  # the queries are split in order into this many subsets, none of which may fall clearly short
CANDIDATES_AT_ONCE = 2**20
NEIGHBOUR_BYTES = 80  # the peak memory for each exact neighbour


class Tuning(NamedTuple):
    """What `IVFPQ.tune` chose for the k that it was given.

    Attributes
    ----------
    probes : int
        Lists that each query reads (Faiss's `nprobe`).
    refine : int
        Candidates that are rescored for each hit, or 0 in an index without its vectors.
    recall : float
        The share of the exact hits that searches find, at the least, on average over queries.
    """

    probes: int
    refine: int
    recall: float


class RecallSample:
    """Queries with their exact `k` nearest neighbours, for a measurement that has to show the given `recall`.

    Without `queries`, a sample of the rows stands in for them. Such a row would find itself and its near-copies in the
    first list that it probes, as no new query would. So those count neither as its neighbours nor as its candidates.
    """

    def __init__(
        self, lists: InvertedLists, exact: Snapshot, queries: VectorsLike | None, k: int, recall: float
    ) -> None:
        sampled = queries is None
        given = exact.gather(kmeans.sample(lists.live_rows(), QUERIES, 0)) if sampled else queries
        batch = to_numpy(checks.matrix(as_array(given, "queries"), exact.dim, "queries"))
        if len(lists) < (2 if sampled else 1) or not len(batch):
            raise InputError("tuning needs a query and a row to find, so two rows, or one row and some queries")
        # If n queries miss nothing, others may still miss about 3 in n.
        if not sampled and len(batch) < (fewest := math.ceil(3 / (1 - recall + TOLERANCE))):
            raise InputError(f"{len(batch)} queries cannot show recall {recall}; pass at least {fewest}, or none")
        self.k = min(k, len(lists) // 2 if sampled else len(lists))
        self.rows_per_list = len(lists) / lists.list_count
        width = min(self.k + (MAX_COPIES if sampled else 0), len(lists))
        require(NEIGHBOUR_BYTES * len(batch) * width)
        scores, ids = exact.search(batch, width)
        is_copy = _find_near_copies(lists, exact, batch, scores, ids) if sampled else np.zeros(ids.shape, bool)

        # Queries that are copies of each other would make the sample look larger than it is, so only the first stays.
        lowest_copy = np.where(is_copy, ids, lists.row_count).min(1)
        groups = np.where(is_copy.any(1), lowest_copy, -1 - np.arange(len(ids)))
        distinct = np.sort(np.unique(groups, return_index=True)[1])
        self._too_many_copies = is_copy[distinct].sum(1) > width - self.k
        is_copy &= is_copy.cumsum(1) <= width - self.k  # so that each query still has k neighbours
        self._lists, self._queries, self._ids, self._is_copy = lists, batch[distinct], ids[distinct], is_copy[distinct]
        self._neighbour_columns = np.argsort(self._is_copy, axis=1, kind="stable")[:, : self.k]  # columns of `_ids`
        self._scores = np.take_along_axis(scores[distinct], self._neighbour_columns, 1)

    def ranks(self, k: int, probes: int, depth: int) -> NDArray[np.float64]:
        """Search `probes` lists, and return [queries, k]: each true neighbour's rank among the candidates, from 0.

        A neighbour that is not among the first `depth` candidates may get infinity.
        """
        used = self._queries_for(k)
        queries, ids, is_copy = self._queries[used], self._ids[used], self._is_copy[used]
        width, ranks = min(depth + int(is_copy.sum(1).max()), len(self._lists)), np.full(ids.shape, np.inf)
        # For the current query, each row's column in `ids`, or -1. Padding, whose id is -1, reads the extra entry.
        column_of = np.full(self._lists.row_count + 1, -1, np.int32)
        for part in slices(len(queries), max(1, CANDIDATES_AT_ONCE // width)):
            for query, found in enumerate(to_numpy(search(self._lists, queries[part], width, probes)[1]), part.start):
                column_of[ids[query]] = np.arange(ids.shape[1])
                columns = column_of[found]
                column_of[ids[query]] = -1
                columns = columns[(columns < 0) | ~is_copy[query, columns]]
                ranks[query, columns[columns >= 0]] = np.flatnonzero(columns >= 0)
        return np.take_along_axis(ranks, self._neighbour_columns[used, :k], 1)

    def recall_lower_bound(self, k: int, ranks: NDArray[np.float64], candidates: int) -> float:
        """The recall that new queries can count on from so many `candidates`, given some columns of the `ranks` for k.

        It allows two standard errors and one query for the luck of the sample. It also holds without the queries that
        still have copies to find, and for each subset of the queries, as later rows may be unlike earlier ones.
        """
        recalls = (ranks < candidates).mean(1)
        if not len(without_copies := recalls[~self._too_many_copies[self._queries_for(k)]]):
            return 0.0
        overall = [some.mean() - 2 * _standard_error(some) - 1 / len(some) for some in (recalls, without_copies)]
        subsets = np.array_split(recalls, min(SUBSETS, len(recalls)))
        return float(min(overall + [some.mean() + _standard_error(some) for some in subsets]))

    def radius(self, k: int) -> float:
        """A distance that is clearly beyond that of these queries' k-th neighbours. See `TunedLevel.radius`."""
        distances = hit_distances(self._lists.coder.spec.metric, self._queries, self._scores[:, k - 1])
        median, high = np.quantile(distances, [0.5, 0.99])
        return float(high + (high - median) / 2)

    def _queries_for(self, k: int) -> slice:
        return slice(None, None, max(1, len(self._queries) // LARGE_K_QUERIES) if k >= LARGE_K else 1)


def is_recall(value: object) -> bool:
    """Whether a caller's value is a number above 0 and at most 1."""
    return not isinstance(value, bool) and isinstance(value, numbers.Real) and 0 < float(value) <= 1


def tune(
    lists: InvertedLists, exact: Snapshot, recall: float, k: int, queries: VectorsLike | None = None,
    rescoring: bool = True,
) -> tuple[TunedLevel, ...]:  # fmt: skip
    """Find levels of rising k, up to at least `k`. It stops at the first that no number of probes brings to `recall`.

    `exact` holds the same rows as `lists`. With `rescoring`, each level reaches the recall on just the neighbours that
    the level before does not return. Those are its hardest, and may be all that a filter leaves.

    Without `rescoring`, the codes decide the order of the hits, so each level reaches the recall on all its neighbours.
    The first level is then for `k`, and InputError is raised if it fails.
    """
    ks = [*LEVELS]
    while ks[-1] < min(k, len(lists)):
        ks.append(2 * ks[-1])
    sample, levels = RecallSample(lists, exact, queries, ks[-1], recall), list[TunedLevel]()
    ks = ks if rescoring else [k, *(each for each in ks if each > k)]
    ks = sorted({min(each, sample.k) for each in ks})
    with progress("Tuning", sum(ks)) as advance:
        for each in ks:
            previous = levels[-1] if levels else None
            level, reached = _cheapest_level(sample, each, previous, recall, lists.list_count, rescoring)
            if level is None and not (levels or rescoring):
                raise InputError(
                    f"recall {recall} is out of reach: probing every list gives {reached:.3f}. "
                    "Build with keep_vectors=True, or with more subvectors or bits"
                )
            if level is None:
                break
            levels.append(level)
            advance(each)
    return tuple(levels)


def settings_for(levels: tuple[TunedLevel, ...], k: int) -> tuple[int, int] | None:
    """The `probes` and `refine` of the first level that serves `k`, or None if none does."""
    return next(((level.probes, cdiv(level.candidates, k)) for level in levels if level.k >= k), None)


def _cheapest_level(
    sample: RecallSample, k: int, previous: TunedLevel | None, recall: float, max_probes: int, rescoring: bool
) -> tuple[TunedLevel | None, float]:
    """Find the cheapest level for `k` that has at least the probes and candidates of the `previous` one.

    Returns it, or None if the recall is out of reach, together with the recall of the last search that was tried.
    """
    first_neighbour = previous.k if previous and rescoring else 0
    probes, min_candidates = (previous.probes, max(k, previous.candidates)) if previous else (1, k)
    depth, max_depth = (max(8, 3 * min_candidates), 32 * k + 512) if rescoring else (k, k)  # candidates to search for
    best, best_cost, reached = None, math.inf, 0.0
    while True:
        ranks, counts = sample.ranks(k, probes, depth)[:, first_neighbour:], range(min_candidates, depth + 1)
        before, reached = reached, float((ranks < depth).mean())
        enough = counts[bisect.bisect_left(counts, recall, key=partial(sample.recall_lower_bound, k, ranks)) :]
        cost = probes * sample.rows_per_list + CODES_PER_CANDIDATE * enough[0] if enough else math.inf
        depth_helps = reached - (ranks < depth // 2).mean() > (1 - recall) / 4
        if cost < best_cost:
            best = TunedLevel(k, probes, enough[0], sample.radius(k)) if rescoring else TunedLevel(k, probes, 0, None)
            best_cost, depth = cost, enough[0]
        elif best:
            break
        elif depth < max_depth and (probes >= max_probes or depth_helps):
            depth, reached = 2 * depth, before
            continue
        if probes >= max_probes or (best and depth == min_candidates):
            break
        probes = min(max_probes, probes + (probes if not best and reached - before < PLATEAU else cdiv(probes, 5)))
    return best, reached


def _standard_error(values: NDArray[np.float64]) -> float:
    return float(values.std()) / math.sqrt(len(values))


def _find_near_copies(lists: InvertedLists, exact: Snapshot, rows: Array, scores: Array, ids: Array) -> Array:
    """Given the exact hits of some stored `rows`, mark each hit that is the row itself or a near-copy of it.

    Squared distances are compared with a scale: the row's squared distance to its centroid, or a tenth of the spread
    of all rows if that is more, as where copies have a list to themselves. A near-copy is within a quarter of the
    scale, or within the whole scale and in a group of hits that a gap sets apart from the rest.
    """
    coder, vectors = lists.coder, version_of(exact)
    points = to_numpy(float_rows(coder.backend, rows, exact.metric)).astype(np.float64)
    distances = scores.astype(np.float64)  # all distances here are squared
    if exact.metric == "cosine":
        distances = 2 - 2 * distances
    elif exact.metric == "dot":
        norms = to_numpy(vectors.table.norms[vectors.slots_of(vectors.backend.put(ids))]).astype(np.float64)
        distances = np.square(points).sum(1)[:, None] + norms**2 - 2 * distances
    to_centroid = np.square(points - coder.quantiser.centroids[to_numpy(coder.assign(rows))]).sum(1)
    spread = np.median(np.square(points - points.mean(0)).sum(1))
    scale, rising = np.maximum(to_centroid, spread / 10)[:, None], np.sort(distances)
    twice_as_far_down = rising[:, np.minimum(2 * np.arange(rising.shape[1]) + 8, rising.shape[1] - 1)]
    group_edge = np.where((rising <= scale) & (rising < GAP * twice_as_far_down), rising, 0).max(1, keepdims=True)
    return distances <= np.maximum(group_edge, scale / 4)
