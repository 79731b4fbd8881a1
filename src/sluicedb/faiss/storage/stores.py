"""The two main kinds of `IndexStore`: whole vectors in a `sluicedb.Index`, and codes in the lists of `sluicedb.ivfpq`.

Faiss gives the hits of a range search in the order in which it scans the vectors. The functions at the end sort
sluicedb's hits into that order.
"""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from typing import Final, Self, cast

import numpy as np
from numpy.typing import NDArray

from sluicedb.backends import choose
from sluicedb.backends.protocols.backend import Backend
from sluicedb.core import memory
from sluicedb.core.arrays import Array, to_numpy
from sluicedb.core.errors import OutOfMemoryError
from sluicedb.core.sizes import slices
from sluicedb.core.vectors import VectorSpec, chunks
from sluicedb.core.versioned import lazy
from sluicedb.dense.index import Index
from sluicedb.dense.joins import range_hits
from sluicedb.faiss.common.arguments import Ids, guard_rows
from sluicedb.faiss.storage.scalar_codec import ScalarCodec
from sluicedb.faiss.storage.version import ProbeLimits, RangeHits
from sluicedb.ivfpq import search
from sluicedb.ivfpq.coder import Coder
from sluicedb.ivfpq.lists import CodeBatch, InvertedLists
from sluicedb.ivfpq.quantiser import Quantiser

PLACEMENT: Final = "device"  # as in Faiss, vectors that do not fit there are an error
CHUNK_PROBES = 2**22  # pairs of a query and a list that are ranked at a time under `max_codes`
CHUNK_HITS = 2**18  # hits of a range search that are sorted at a time, unless one query has more
CHUNK_COMPONENTS = 2**20  # of the queries and centroids that are compared at a time


class FlatStore:
    """An `IndexStore` that searches a snapshot of a dense index.

    All versions share that index and a write changes it, so only the newest version may be written to.
    """

    def __init__(self, index: Index) -> None:
        self._index, self._snapshot = index, index.snapshot()

    @classmethod
    def empty(cls, dim: int, metric: str, dtype: str = "float32", device: str = "cpu") -> Self:
        return cls(Index(dim, metric, dtype, device, vectors_on=PLACEMENT))

    def search(self, x: Array, k: int, mask: Array | None, limits: ProbeLimits) -> tuple[Array, Array]:
        return self._snapshot.search(x, k, only=mask)

    def search_range(self, x: Array, threshold: float, mask: Array | None, limits: ProbeLimits) -> RangeHits:
        found = cast(range_hits.RangeHits, self._snapshot.search_range(to_numpy(x), threshold, only=mask))
        counts, scores, rows = found.counts, found.scores, found.ids
        _sort_by_row(counts, scores, rows)
        return counts, scores, rows

    def reconstruct(self, rows: Ids) -> Array:
        return self._snapshot.gather(rows).astype(np.float32, copy=False)

    def batches(self, rows: Ids) -> Iterable[Array]:
        """The vectors of rows in rising order, a bounded number at a time. They may be views, and on the device."""
        spec = VectorSpec(self._snapshot.dim, self._snapshot.metric, self._snapshot.dtype)
        return (self._read(rows, part) for part in chunks(len(rows), spec))

    def _read(self, rows: Ids, part: slice) -> Array:
        """The vectors of `rows[part]`. If `rows` are all that were ever added, this copies nothing."""
        every_row = len(rows) == self._snapshot.row_count
        return self._snapshot.segments()[0].vectors[part] if every_row else self._snapshot.gather(rows[part])

    def host_vectors(self) -> Array | None:
        """All the vectors by row without a copy, if they are on the CPU and none has been removed."""
        whole = self._snapshot.device == "cpu" and 0 < len(self._snapshot) == self._snapshot.row_count
        return self._snapshot.segments()[0].vectors if whole else None

    def add(self, x: Array) -> Self:
        self._index.add(x)
        return self._with_index(self._index)

    def bulk_load(self, count: int, batches: Iterable[Array]) -> Self:
        """Make a store like this empty one that holds `count` vectors, allocating its memory once."""
        if not count:
            return self
        old = self._snapshot
        index = Index.build(batches, old.metric, old.dtype, old.device, vectors_on=PLACEMENT, reserve=count)
        return self._with_index(index)

    def merge(self, other: Self, rows: Ids) -> Self:
        if not self._snapshot.row_count:
            return self.bulk_load(len(rows), other.batches(rows))
        if len(rows) < other._snapshot.row_count:  # so `_read` gathers a copy
            size = 4 * len(rows) * other._snapshot.dim
            memory.require(size, f"a copy of {len(rows):,} vectors", "add them in batches with reconstruct_n")
        return self.add(other._read(rows, slice(None))) if len(rows) else self

    def remove(self, rows: Ids) -> Self:
        self._index.remove(rows)
        return self._with_index(self._index)

    def empty_copy(self, device: str, dtype: str | None = None, metric: str | None = None) -> Self:
        old = self._snapshot
        return self._with_index(Index(old.dim, metric or old.metric, dtype or old.dtype, device, vectors_on=PLACEMENT))

    def _with_index(self, index: Index) -> Self:
        return type(self)(index)

    @property
    def stale(self) -> bool:
        return self._index.row_count != self._snapshot.row_count or len(self._index) != len(self._snapshot)


class CodedStore:
    """An `IndexStore` over one version of the lists. IVF-Flat's codes are whole vectors, and `IndexPQ` has one list.

    `trained_from` is the `CodedIndex._training_state` that the quantiser was copied from. A scalar quantizer is a
    product quantizer with a subvector for each component, and its `codec` encodes by arithmetic in place of a search.
    """

    stale = False  # any version of the lists can be written to

    def __init__(
        self, lists: InvertedLists, trained_from: tuple[object, ...], centroid_index: list[Index],
        codec: ScalarCodec | None = None,
    ) -> None:  # fmt: skip
        self._backend, self._coder, self.quantiser = lists.backend, lists.coder, lists.coder.quantiser
        self.lists, self.trained_from, self.codec = lists, trained_from, codec
        self._centroid_index = centroid_index  # empty until `max_codes` needs it; all versions share the one list

    @classmethod
    def empty(
        cls, backend: Backend, quantiser: Quantiser, trained_from: tuple[object, ...], codec: ScalarCodec | None = None
    ) -> Self:
        with backend.guard():
            return cls(InvertedLists.empty(Coder(backend, quantiser)), trained_from, [], codec)

    def search(self, x: Array, k: int, mask: Array | None, limits: ProbeLimits) -> tuple[Array, Array]:
        k = min(k, max(1, len(self.lists)))
        if limits.max_codes:
            return self._search_with_max_codes(to_numpy(x), k, mask, limits)
        with self._backend.guard():
            return search.search(self.lists, x, k, limits.nprobe, mask)

    def _search_with_max_codes(self, x: Array, k: int, mask: Array | None, limits: ProbeLimits) -> tuple[Array, Array]:
        """Count the lists in which each query reaches `max_codes`, and search queries with equal counts together."""
        if not self._centroid_index:
            self._centroid_index.append(Index.build(self.quantiser.centroids, self.quantiser.probing, device="cpu"))
        scores, rows, sizes = np.empty((len(x), k), np.float32), np.empty((len(x), k), np.int64), self._list_sizes(mask)
        for part in slices(len(x), max(1, CHUNK_PROBES // min(limits.nprobe, len(sizes)))):
            codes_seen = sizes[self._centroid_index[0].search(x[part], limits.nprobe).ids].cumsum(axis=1)
            probes = (codes_seen[:, :-1] < limits.max_codes).sum(axis=1) + 1
            for nprobe in np.unique(probes).tolist():
                group = np.flatnonzero(probes == nprobe) + part.start
                scores[group], rows[group] = map(to_numpy, self.search(x[group], k, mask, ProbeLimits(nprobe)))
        return scores, rows

    @lazy
    def rows_by_list(self) -> tuple[NDArray[np.int32], NDArray[np.int32]]:
        """The live rows in order of list, and their list ids."""
        with self._backend.guard():
            return self.lists.export_by_list()[:2]

    def _list_sizes(self, mask: Array | None) -> Array:
        """How many rows of each list the mask allows, since only those count towards `max_codes`."""
        if mask is None:
            return self.lists.sizes
        rows, list_ids = self.rows_by_list
        return np.bincount(list_ids[to_numpy(mask)[rows]], minlength=self.quantiser.lists)

    def search_range(self, x: Array, threshold: float, mask: Array | None, limits: ProbeLimits) -> RangeHits:
        with self._backend.guard():
            try:
                hits = search.search_range(self.lists, x, threshold, limits.nprobe, mask)
            except MemoryError as error:
                message = f"cannot hold the hits of {len(x):,} queries; {memory.FEWER_QUERIES} ({error})"
                raise OutOfMemoryError(message) from None
            if self.quantiser.lists == 1:
                _sort_by_row(*hits)
            else:
                _sort_by_list(self.lists, x, *hits)
        return hits

    def reconstruct(self, rows: Ids) -> Array:
        with self._backend.guard():
            return to_numpy(self._coder.decode(*self.lists.export(rows)))

    def codes(self, rows: Ids) -> Array:
        with self._backend.guard():
            return to_numpy(self.lists.export(rows)[1])

    def assign(self, x: Array) -> Array:
        """The list id of each vector, on the host."""
        with guard_rows(self._backend, x):
            return to_numpy(self._coder.assign(x))

    def encode(self, x: Array) -> tuple[Array, Array]:
        """The list id of each vector, and its code as Faiss has it."""
        if self.codec is None:
            with guard_rows(self._backend, x):
                return self._coder.encode(x)
        list_ids = self.assign(x)
        return list_ids, self.codec.encode(x, self._origins(list_ids))

    def decode(self, list_ids: Array, codes: Array) -> Array:
        """The vectors that the results of `encode` stand for."""
        if self.codec is not None:
            return self.codec.decode(codes, self._origins(list_ids))
        with self._backend.guard():
            return to_numpy(self._coder.decode(list_ids, codes))

    def stored_codes(self, list_ids: Array, codes: Array) -> Array:
        """Turn Faiss's codes into those of the lists, which cannot hold 16-bit components and hold them decoded."""
        if self.codec is None or self.quantiser.bits:
            return codes
        return self.decode(list_ids, codes).view(np.uint8)

    def faiss_codes(self, list_ids: Array, stored: Array) -> Array:
        """The inverse of `stored_codes`."""
        if self.codec is None or self.quantiser.bits:
            return stored
        return self.codec.encode(np.ascontiguousarray(to_numpy(stored)).view(np.float32), self._origins(list_ids))

    def _origins(self, list_ids: Array) -> Callable[[slice], Array]:
        """For a range of vectors, what was subtracted from them before they were encoded."""
        quantiser = self.quantiser
        return lambda part: quantiser.centroids[list_ids[part]] if quantiser.residual else np.float32(0)

    def add(self, x: Array) -> Self:
        return self.add_codes(*self.encode(x))

    def add_codes(self, list_ids: Array, codes: Array) -> Self:
        with self._backend.guard():
            return self._with_lists(self.lists.append(list_ids, self.stored_codes(list_ids, codes)))

    def bulk_load(self, sizes: Ids, batches: Iterable[CodeBatch]) -> Self:
        """Fill this empty store with lists of known sizes. The batches name each row from 0 once, in any order."""
        with self._backend.guard():
            return self._with_lists(self.lists.bulk_load(sizes, batches, int(sizes.sum())))

    def merge(self, other: Self, rows: Ids) -> Self:
        with self._backend.guard():
            return self._with_lists(self.lists.merge(other.lists))

    def remove(self, rows: Ids) -> Self:
        with self._backend.guard():
            return self._with_lists(self.lists.remove(rows))

    def empty_copy(self, device: str, dtype: str | None = None, metric: str | None = None) -> Self:
        backend = choose(device)[0]
        if metric is not None or backend is not self._backend:
            quantiser = self.quantiser if metric is None else replace(self.quantiser, metric=metric)
            return self.empty(backend, quantiser, self.trained_from, self.codec)
        with backend.guard():
            return self._with_lists(InvertedLists.empty(self._coder))

    def _with_lists(self, lists: InvertedLists) -> Self:
        return type(self)(lists, self.trained_from, self._centroid_index, self.codec)


def _sort_by_row(counts: Ids, scores: Array, rows: Ids) -> None:
    """Sort each query's hits, in place, in the order of their rows. `counts` says how many hits each query has.

    The sort key has the query's number in its high 32 bits and the row in its low 32.
    """
    for part, queries in _query_chunks(counts):
        order = np.argsort(queries << 32 | rows[part])
        scores[part], rows[part] = scores[part][order], rows[part][order]


def _sort_by_list(lists: InvertedLists, x: Array, counts: Ids, scores: Array, rows: Ids) -> None:
    """Sort each query's hits, in place, by inverted list, the nearest first, and then by position in the list.

    A scan is a pair of a query and a list in which it has hits, packed with the query in the high 32 bits and the list
    in the low 32. The scans are ranked first, and then the hits by their scan's rank and their slot.
    """
    quantiser, x = lists.coder.quantiser, to_numpy(x)
    for part, queries in _query_chunks(counts):
        list_ids, slots = lists.locate(rows[part])
        scans, scan_of_hit = np.unique(queries << 32 | list_ids, return_inverse=True)
        query_of_scan = scans >> 32
        distances = _coarse_distances(quantiser, x, query_of_scan, scans & 0xFFFFFFFF)
        ranks = np.empty(len(scans), np.int64)
        ranks[np.lexsort((distances, query_of_scan))] = np.arange(len(scans))
        order = np.argsort(ranks[scan_of_hit] * (int(slots.max()) + 1) + slots)
        scores[part], rows[part] = scores[part][order], rows[part][order]


def _coarse_distances(quantiser: Quantiser, x: Array, queries: Ids, list_ids: Ids) -> NDArray[np.float64]:
    """For pairs of a query and a list, a number that is lower for the list that is probed earlier."""
    distances = np.empty(len(queries))
    for part in slices(len(queries), max(1, CHUNK_COMPONENTS // quantiser.dim)):
        chunk, centroids = x[queries[part]].astype(np.float32, copy=False), quantiser.centroids[list_ids[part]]
        if quantiser.probing == "l2":
            chunk -= centroids
            distances[part] = np.einsum("ij,ij->i", chunk, chunk)
        else:
            distances[part] = -np.einsum("ij,ij->i", chunk, centroids)
    return distances


def _query_chunks(counts: Ids) -> Iterator[tuple[slice, Ids]]:
    """Split the hits into slices that hold whole queries. Each comes with the query number of every hit in it."""
    stops, first, start = counts.cumsum(), 0, 0
    while first < len(counts):
        last = max(first + 1, int(stops.searchsorted(start + CHUNK_HITS, "right")))
        if (stop := int(stops[last - 1])) > start:
            yield slice(start, stop), np.repeat(np.arange(first, last), counts[first:last])
        first, start = last, stop
