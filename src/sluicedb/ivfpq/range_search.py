"""Range searches of inverted lists, as searches for ever more hits."""

from collections.abc import Iterable

import numpy as np
from numpy.typing import NDArray

from sluicedb.core.arrays import Array, like, to_numpy
from sluicedb.core.memory import require
from sluicedb.core.sizes import slices
from sluicedb.ivfpq import search
from sluicedb.ivfpq.lists import InvertedLists

FIRST_HITS = 512
WIDENING = 8

Found = tuple[NDArray[np.int64], NDArray[np.float32], NDArray[np.int64]]  # each query's count, then scores and rows


def search_range(
    lists: InvertedLists, queries: Array, threshold: float, probes: int, allowed: Array | None = None
) -> Found:
    """The decoded rows of each query's lists that score `threshold`, a float32's value, or better."""
    return _Search(lists, threshold, probes, allowed).gather(queries, FIRST_HITS)


class _Search:
    def __init__(self, lists: InvertedLists, threshold: float, probes: int, allowed: Array | None) -> None:
        self._lists, self._probes, self._allowed = lists, probes, search.living(lists, allowed)
        self._threshold, self._l2, self._held = threshold, lists.coder.book.shape.metric == "l2", 0
        self._most = max(1, lists.pages.depths.item(min(probes, len(lists.filled)) - 1) * lists.coder.kernels.page)

    def gather(self, queries: Array, k: int) -> Found:
        """Those that have k hits or more are searched again for more."""
        k = min(k, self._most)
        if len(queries) > (step := max(1, search.HITS_AT_ONCE // k)):
            return _joined(self.gather(queries[part], k) for part in slices(len(queries), step))
        found, again = self._first(queries, k)
        return _merged(found, again, self.gather(queries[like(again, queries)], WIDENING * k)) if len(again) else found

    def _first(self, queries: Array, k: int) -> tuple[Found, NDArray[np.int64]]:
        threshold, l2 = self._threshold, self._l2
        hits = search.scan(self._lists, queries, k, self._probes, self._allowed, -threshold if l2 else threshold)
        scores, ids = map(to_numpy, hits)
        within = (scores <= threshold if l2 else scores >= threshold) & (ids >= 0)
        if len(again := within[: len(within) * (k < self._most), -1].nonzero()[0]):
            within[again] = False
        found = within.sum(1), scores[within], ids[within]
        self._held += len(found[2])
        require(2 * 12 * self._held)
        return found, again


def _joined(parts: Iterable[Found]) -> Found:
    counts, scores, ids = map(np.concatenate, zip(*parts, strict=True))
    return counts, scores, ids


def _merged(found: Found, queries: NDArray[np.int64], more: Found) -> Found:
    """With the hits of some queries that had none."""
    counts, later = found[0], np.zeros(len(found[0]), bool)
    counts[queries], later[queries] = more[0], True
    later = np.repeat(later, counts)
    scores, ids = np.empty(len(later), np.float32), np.empty(len(later), np.int64)
    scores[later], ids[later] = more[1:]
    np.logical_not(later, out=later)
    scores[later], ids[later] = found[1:]
    return counts, scores, ids
