"""Find the cheapest settings that reach a recall.

Rescoring is exact, so it finds a true neighbour just when that is among the candidates. One deep search therefore gives
the recall of every refinement for its number of probes.
"""

import math
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from sluicedb import checks
from sluicedb.arrays import Array, as_array, to_numpy
from sluicedb.dense.snapshot import Snapshot
from sluicedb.dense.state import runs
from sluicedb.ivfpq.kmeans import sample
from sluicedb.ivfpq.lists import Lists
from sluicedb.ivfpq.search import HITS, search
from sluicedb.progress import progress

QUERIES = 1000
FIRST_DEPTH, DEEPEST = 8, 512  # refinements
CODES_PER_CANDIDATE = 200  # scanning so many takes about as long as one more candidate does
PLATEAU = 0.001  # a gain in recall below which more probes are tried in longer strides


class Tuning(NamedTuple):
    probes: int
    refine: int
    recall: float  # as measured with those


class Trial:
    """Queries and their true neighbours. A row that stands as a query is not its own neighbour."""

    def __init__(self, lists: Lists, exact: Snapshot, queries: Any, k: int) -> None:
        self._lists, own = lists, queries is None
        if own:
            self._own = sample(lists.live_rows(), QUERIES, 0)
            self._queries: Array = exact.gather(self._own)
        else:
            self._queries = checks.matrix(as_array(queries, "queries"), exact.dim, "queries")
            self._own = np.full(len(self._queries), -2)
        self.k = min(k, len(lists) - own)
        if self.k < 1 or not len(self._queries):
            raise ValueError("tuning needs a query and a row to find, so two rows, or one row and some queries")
        self._true = _others(to_numpy(exact.search(self._queries, self.k + 1).ids), self._own)[:, : self.k]

    def ranks(self, probes: int, depth: int) -> NDArray[np.float64]:
        """Each true neighbour's place among `depth` candidates for each hit, or infinity."""
        count, ranks = min(self.k * depth + 1, len(self._lists)), np.full(self._true.shape, np.inf)
        for part in runs(len(ranks), max(1, HITS // count)):
            found = _others(to_numpy(search(self._lists, self._queries[part], count, probes)[1]), self._own[part])
            for ids, true, places in zip(found, self._true[part], ranks[part], strict=True):
                _, ours, theirs = np.intersect1d(ids, true, return_indices=True)
                places[theirs] = ours
        return ranks


def tune(lists: Lists, exact: Snapshot, queries: Any, k: int, recall: float, refinable: bool) -> Tuning:
    """The recall must be met with a standard error to spare. Raises ValueError if no settings reach it."""
    trial, count = Trial(lists, exact, queries, k), len(lists.filled)
    probes, depth, reached, best, least = 1, FIRST_DEPTH if refinable else 1, 0.0, None, math.inf

    def cost(refine: int) -> float:
        return probes * len(lists) / count + CODES_PER_CANDIDATE * trial.k * refine

    with progress("Tuning", math.log2(count) + 1) as advance:
        while cost(1) < least:
            ranks = trial.ranks(probes, depth)
            curve = [(ranks < trial.k * refine).mean(1) for refine in range(1, depth + 1)]
            enough = [each.mean() - each.std() / math.sqrt(len(each)) >= recall for each in curve]
            if any(enough) and cost(refine := enough.index(True) + 1) < least:
                best, least = Tuning(probes, refine * refinable, float(curve[refine - 1].mean())), cost(refine)
            before, reached = reached, float(curve[-1].mean())
            shallow = reached - curve[depth // 2].mean() > (1 - recall) / 4 or probes == count
            if best is None and shallow and refinable and depth < DEEPEST:
                depth *= 2
                continue
            if probes == count:
                break
            stride = probes if best is None and reached - before < PLATEAU else -(-probes // 5)
            advance(math.log2(1 + stride / probes))
            probes = min(count, probes + stride)
    if best is None:
        cure = "more subvectors or bits" if refinable else "keep_vectors=True, or with more subvectors or bits"
        raise ValueError(f"recall {recall} is out of reach: probing every list gives {reached:.3f}. Build with {cure}")
    return best


def _others(ids: NDArray[np.int64], own: NDArray[np.int64]) -> NDArray[np.int64]:
    """Each query's ids, with its own row moved to the end."""
    return np.take_along_axis(ids, np.argsort(ids == own[:, None], axis=1, kind="stable"), 1)
