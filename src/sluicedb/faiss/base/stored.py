"""The base of the indexes that hold vectors, and how they are read.

A search reads the current `FaissVersion` once, asks its store for scores and row numbers, and turns the rows into ids
with its `IdTable`.
"""

import math
from collections.abc import Callable, Sequence

import numpy as np

from sluicedb.core import memory, ranking
from sluicedb.core.arrays import Array, is_tensor, to_numpy
from sluicedb.faiss.base.hooks import Codes, Request
from sluicedb.faiss.base.index import Index
from sluicedb.faiss.base.writes import WritableIndex
from sluicedb.faiss.common import arguments
from sluicedb.faiss.common.arguments import METRIC_L2, METRIC_NAMES, Ids
from sluicedb.faiss.common.errors import FaissError
from sluicedb.faiss.parameters import SearchParameters
from sluicedb.faiss.storage import subsets
from sluicedb.faiss.storage.id_table import NO_ROWS, IdTable
from sluicedb.faiss.storage.version import FaissVersion, ProbeLimits, RangeHits

FLOAT32_MAX = float(np.finfo(np.float32).max)
MANY_HITS = 2**20  # fewer are not worth checking against free memory
NO_LIMITS = ProbeLimits()


class StoredIndex(WritableIndex):
    """An index that holds vectors or codes. Each kind overrides some of the methods whose docstrings say "Hook"."""

    __slots__ = ()

    def _search(self, x: Array, k: int, request: Request) -> Sequence[Array]:
        version = self._version
        store, table = self._require_store(version), version.id_table(request.mapped)
        if request.candidates is None:
            mask, limits = self._read_request(table, request)
            scores, rows = self._padded_hits(version, table, x, k, lambda batch: store.search(batch, k, mask, limits))
        else:
            candidates = version.own_ids.find(request.candidates.reshape(-1)).reshape(request.candidates.shape)
            hits = subsets.rescore(store, METRIC_NAMES[version.metric], x, candidates, k)
            scores, rows = self._padded_hits(version, table, x, k, lambda _: hits)
        ids = rows if table.ids_are_rows else table.ids_of(to_numpy(rows))
        if not request.with_vectors:
            return scores, ids
        rows = to_numpy(rows)
        self._require_memory(rows.size, copies=2)
        vectors = np.full((*rows.shape, self._d), np.nan, np.float32)
        vectors[rows >= 0] = to_numpy(store.reconstruct(rows[rows >= 0]))
        return scores, ids, vectors

    def _padded_hits(
        self, version: FaissVersion, table: IdTable, x: Array, k: int, search: Callable[[Array], tuple[Array, Array]]
    ) -> tuple[Array, Array]:
        """Scores and rows, [queries, k], with Faiss's padding. A query that is not finite gets only padding."""
        count = len(x)
        if count * k > MANY_HITS and not (table.ids_are_rows and getattr(x, "is_cuda", False)):
            memory.require_hits(count * k, 12 + table.lookup_bytes)
        finite, hits = arguments.search_finite(search, x)
        if hits is None or hits[1].shape != (count, k):
            memory.require_hits(count * k, 12 + table.lookup_bytes)
            short, hits = hits, ranking.padding(count, k, METRIC_NAMES[version.metric])
            for padded, values in zip(hits, short or (), strict=False):
                padded[finite, : values.shape[1]] = to_numpy(values)
        scores, rows = hits
        if is_tensor(scores):  # stores pad with infinity, and Faiss with the largest finite value
            return scores.clamp_(-FLOAT32_MAX, FLOAT32_MAX), rows
        if version.metric == METRIC_L2:
            return np.minimum(scores, FLOAT32_MAX, out=scores), rows
        return np.maximum(scores, -FLOAT32_MAX, out=scores), rows

    def _range_search(self, x: Array, thresh: float, request: Request) -> RangeHits:
        version = self._version
        store, table = self._require_store(version), version.id_table(request.mapped)
        mask, limits = self._read_request(table, request)
        threshold = arguments.inclusive_threshold(thresh, version.metric)
        counts, scores, rows = np.zeros(len(x), np.int64), np.empty(0, np.float32), NO_ROWS
        if len(x) and not math.isnan(threshold):
            finite, hits = arguments.search_finite(lambda batch: store.search_range(batch, threshold, mask, limits), x)
            if hits is not None:
                counts[finite], scores, rows = hits
        memory.require(table.lookup_bytes * len(rows), f"{len(rows):,} hits", memory.FEWER_QUERIES)
        return counts, scores, table.ids_of(rows)

    def _read_request(self, table: IdTable, request: Request) -> tuple[Array | None, ProbeLimits]:
        """The mask of rows and the probe limits that a search asks for."""
        limits = self._probe_limits(request.params)
        return None if request.selector is None else table.mask(request.selector, self._backend), limits

    def _reconstruct_ids(self, ids: Ids, mapped: bool) -> Array:
        if not mapped:
            self._check_lookup_by_id()
        version = self._version
        table = version.id_table(mapped)
        rows = table.find(ids)
        if len(rows) and rows[at := rows.argmin()] < 0:
            raise FaissError(f"key {ids[at]} not found among the index's {table.count} vectors")
        return self._require_store(version).reconstruct(rows)

    def _reconstruct_range(self, first: int, count: int, mapped: bool) -> Array:
        return self._reconstruct_ids(arguments.one_id(first, "n0") + np.arange(count), mapped)

    def _mapped_ids(self) -> Ids:
        return self._version.id_table(mapped=True).cached_ids

    def _decoding_bytes(self) -> int:
        return self._code_bytes()

    def _standalone_bytes(self) -> int:
        return self._list_id_bytes() + self._code_bytes()

    def _encode(self, x: Array) -> Codes:
        return np.array(arguments.check_on_host(x, "x")[0]).view(np.uint8)

    def _decode(self, codes: Codes) -> Array:
        return np.array(codes, order="C").view(np.float32)

    def _probe_limits(self, params: SearchParameters | None) -> ProbeLimits:
        """Hook: check that `params` suit this kind of index, and say how much of it a search reads."""
        return NO_LIMITS

    def _check_lookup_by_id(self) -> None:
        """Hook: raise unless `reconstruct` may look the index's own ids up."""

    def _code_bytes(self) -> int:
        """Hook: the size of one vector in a file, which is the `code_size` of the kinds that have one."""
        return 4 * self._d

    def _list_id_bytes(self) -> int:
        """Hook: the size of the number of a vector's list."""
        return 0


def stored_indexes(index: Index) -> list[StoredIndex]:
    """The indexes that hold the vectors of an index, which is that index alone unless it is a wrapper."""
    return [each for each in index._walk() if isinstance(each, StoredIndex)]


class IndexFlatCodes(StoredIndex):
    """The abstract base of the indexes that have no inverted lists.

    Parameters
    ----------
    *arguments
        Not used: only the subclasses can be made.
    """

    __slots__ = ()

    @property
    def code_size(self) -> int:
        """The size in bytes of one vector's code."""
        return self._code_bytes()
