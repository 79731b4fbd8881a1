"""A store whose vectors are codes in the inverted lists of `sluicedb.ivfpq`."""

from collections.abc import Iterable
from dataclasses import replace
from typing import Self

import numpy as np

from sluicedb.backends import choose
from sluicedb.backends.protocols.backend import Backend
from sluicedb.core.arrays import Array, to_numpy
from sluicedb.core.memory import FEWER_QUERIES
from sluicedb.core.sizes import slices
from sluicedb.dense import index as dense
from sluicedb.faiss.common.arguments import Ids
from sluicedb.faiss.common.bad_vectors import Explaining
from sluicedb.faiss.storage.range_order import sort_by_list, sort_by_row
from sluicedb.faiss.storage.version import Probing
from sluicedb.ivfpq import search
from sluicedb.ivfpq.coder import Coder
from sluicedb.ivfpq.lists import CodeBatch, InvertedLists
from sluicedb.ivfpq.quantiser import Quantiser
from sluicedb.ivfpq.range_search import search_range


class CodedStore:
    """A `contents.Store`."""

    overtaken = False  # each version of the lists can be written to

    def __init__(self, lists: InvertedLists, centroids: list[dense.Index]) -> None:
        self._backend, self._coder, self.lists = lists.backend, lists.coder, lists
        self._centroids = centroids  # filled on first use, and shared by all versions

    @classmethod
    def empty(cls, backend: Backend, quantiser: Quantiser) -> Self:
        with backend.guard():
            return cls(InvertedLists.empty(Coder(backend, quantiser)), [])

    @property
    def quantiser(self) -> Quantiser:
        return self._coder.quantiser

    def search(self, x: Array, k: int, allowed: Array | None, probing: Probing) -> tuple[Array, Array]:
        k = min(k, max(1, len(self.lists)))
        if probing.max_codes:
            return self._search_sparingly(x, k, allowed, probing)
        with self._backend.guard():
            return search.search(self.lists, x, k, probing.nprobe, allowed)

    def _search_sparingly(self, x: Array, k: int, allowed: Array | None, probing: Probing) -> tuple[Array, Array]:
        """Search together the queries that reach `max_codes` in the same number of lists."""
        if not self._centroids:
            self._centroids.append(dense.Index.build(self.quantiser.centroids, self.quantiser.probing, device="cpu"))
        x, scores, rows = to_numpy(x), np.empty((len(x), k), np.float32), np.empty((len(x), k), np.int64)
        sizes = self.lists.sizes if allowed is None else self._selected_sizes(allowed)
        for part in slices(len(x), max(1, 2**22 // min(probing.nprobe, len(sizes)))):
            seen = sizes[self._centroids[0].search(x[part], probing.nprobe).ids].cumsum(axis=1)
            probes = (seen[:, :-1] < probing.max_codes).sum(axis=1) + 1
            for count in np.unique(probes).tolist():
                some = np.flatnonzero(probes == count) + part.start
                scores[some], rows[some] = map(to_numpy, self.search(x[some], k, allowed, Probing(count)))
        return scores, rows

    def _selected_sizes(self, allowed: Array) -> Ids:
        """How many rows of each list a selector admits, since only those count towards `max_codes`."""
        with self._backend.guard():
            rows, list_ids, _ = self.lists.export_by_list()
        return np.bincount(list_ids[to_numpy(allowed)[rows]], minlength=self.quantiser.lists)

    def in_range(self, x: Array, limit: float, allowed: Array | None, probing: Probing) -> tuple[Ids, Array, Ids]:
        with self._backend.guard():
            try:
                found = search_range(self.lists, x, limit, probing.nprobe, allowed)
            except MemoryError as error:
                raise MemoryError(f"cannot hold the hits of {len(x):,} queries; {FEWER_QUERIES} ({error})") from None
            if self.quantiser.lists == 1:
                sort_by_row(*found)
            else:
                sort_by_list(self.lists, x, *found)
        return found

    def vectors(self, rows: Ids) -> Array:
        with self._backend.guard():
            return to_numpy(self._coder.decode(*self.lists.export(rows)))

    def added(self, x: Array) -> Self:
        with Explaining(self._backend, x):
            return self._holding(self.lists.append(*self._coder.encode(x)))

    def filled(self, sizes: Ids, batches: Iterable[CodeBatch]) -> Self:
        """An empty store, filled with lists of these sizes. Their rows are a shuffle of the numbers from 0."""
        with self._backend.guard():
            return self._holding(self.lists.bulk_load(sizes, batches, int(sizes.sum())))

    def joined(self, other: Self, rows: Ids) -> Self:
        with self._backend.guard():
            return self._holding(self.lists.merge(other.lists))

    def without(self, rows: Ids) -> Self:
        with self._backend.guard():
            return self._holding(self.lists.remove(rows))

    def _holding(self, lists: InvertedLists) -> Self:
        return type(self)(lists, self._centroids)

    def emptied(self, device: str, dtype: str | None = None, metric: str | None = None) -> Self:
        backend = choose(device)[0]
        if metric is not None:
            return self.empty(backend, replace(self.quantiser, metric=metric))
        if backend is not self._backend:
            return self.empty(backend, self.quantiser)
        with backend.guard():
            return self._holding(InvertedLists.empty(self._coder))
