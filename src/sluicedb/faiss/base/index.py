"""`Index`: the methods that every kind of index has, with Faiss's conventions for ids, padding and results.

A search reads the current `FaissVersion` once, asks its store for scores and row numbers, and turns the rows into ids
with its `IdTable`. Writes are passed on to `WritableIndex`.
"""

import math
from collections.abc import Callable
from typing import Self, TypeVar

import numpy as np
from numpy.typing import NDArray

from sluicedb.core import memory, ranking
from sluicedb.core.arrays import Array, is_tensor, like, to_numpy
from sluicedb.core.errors import InputTypeError
from sluicedb.core.types import ArrayOrTensor, VectorsLike
from sluicedb.faiss.base.writes import WritableIndex
from sluicedb.faiss.common import arguments
from sluicedb.faiss.common.arguments import METRIC_L2, METRIC_NAMES, Float32, Ids, IdsLike, as_result
from sluicedb.faiss.common.errors import FaissError, FaissValueError
from sluicedb.faiss.parameters import SearchParameters
from sluicedb.faiss.selectors import IDSelector, check_selector
from sluicedb.faiss.storage.id_table import NO_ROWS, IdTable
from sluicedb.faiss.storage.version import FaissVersion, ProbeLimits

AnyIndex = TypeVar("AnyIndex", bound="Index")

FLOAT32_MAX = float(np.finfo(np.float32).max)
MANY_HITS = 2**20  # fewer are not worth checking against free memory
LOOKUP_BYTES = 48  # the ids, rows, lists and slots through which one vector is found
NO_LIMITS = ProbeLimits()


class FileCodec:
    """How an index is pickled. `faiss.io` imports every kind of index, so the package sets these to avoid a cycle."""

    serialize: Callable[["Index"], NDArray[np.uint8]]
    deserialize: Callable[[bytes], "Index"]


class Index(WritableIndex):
    """The abstract base of all indexes. Any number of threads may search while one writes.

    Results are NumPy arrays, or tensors on the same device if the call was given tensors.

    Parameters
    ----------
    *arguments
        Not used: only the subclasses can be made.

    Attributes
    ----------
    verbose, own_fields, thisown, metric_arg, referenced_objects
        Can be set, and have no effect.
    """

    __slots__ = ("__weakref__", "referenced_objects")

    this = arguments.SwigPointer()

    def __init__(self, *arguments: object) -> None:
        raise InputTypeError(f"{type(self).__name__} is abstract; use IndexFlatL2, IndexFlatIP or index_factory")

    @property
    def d(self) -> int:
        """The number of components of a vector."""
        return self._inner._d

    @property
    def metric_type(self) -> int:
        """METRIC_L2 or METRIC_INNER_PRODUCT. Setting it keeps the vectors or codes, and changes how they are scored."""
        return self._inner._version.metric

    @metric_type.setter
    def metric_type(self, metric: int) -> None:
        number = arguments.metric_type(metric)
        with self._inner._writing() as version:
            if number != version.metric:
                self._inner._publish(version.rebuild(self.device, metric=number))

    @property
    def ntotal(self) -> int:
        """The number of vectors."""
        return self._inner._version.own_ids.count

    @property
    def is_trained(self) -> bool:
        """Whether vectors can be added. Set it after filling the quantizers yourself. A flat index always is."""
        return self._inner._version.store is not None

    @is_trained.setter
    def is_trained(self, trained: bool) -> None:
        self._inner._set_trained(trained)

    @property
    def device(self) -> str:
        """Where the index lives, such as "cpu" or "cuda:0". Faiss has no such attribute."""
        return self._inner._backend.name

    def sa_code_size(self) -> int:
        """Measure the code of one vector, with the number of its list if the index has lists.

        Returns
        -------
        int
            A number of bytes.
        """
        return self._inner._code_bytes() + self._inner._list_id_bytes()

    def train(self, x: VectorsLike, *, numeric_type: int = Float32, xq_train: VectorsLike | None = None) -> None:
        """Learn the centroids and codebooks. A flat index has nothing to learn.

        Parameters
        ----------
        x : array of shape (n, d)
        numeric_type : int
            Must be `Float32`. Vectors of any real type are converted.
        xq_train : array, optional
            Not used, as for these kinds of index in Faiss.

        Raises
        ------
        RuntimeError
            If there are fewer rows than centroids, or the index holds vectors that its present training coded.
        ValueError
            If `x` has another shape, or a row has NaN, infinity or a norm above 1e18.
        """
        arguments.check_numeric_type(numeric_type)
        self._inner._train(arguments.matrix(x, self.d))

    def add(self, x: VectorsLike, numeric_type: int = Float32) -> None:
        """Append vectors, with ids that count on from `ntotal`. If this raises, nothing was added.

        Parameters
        ----------
        x : array of shape (n, d)
        numeric_type : int
            Must be `Float32`. Vectors of any real type are converted.

        Raises
        ------
        RuntimeError
            If the index is not trained, is an id map, or is inside one.
        ValueError
            If `x` has another shape, or a row has NaN, infinity or a norm above 1e18.
        """
        arguments.check_numeric_type(numeric_type)
        if self._inner is not self:
            raise FaissError(f"add does not make sense with {type(self).__name__}; use add_with_ids")
        self._add(x, None, mapped=False)

    def add_with_ids(self, x: VectorsLike, ids: IdsLike, numeric_type: int = Float32) -> None:
        """Append vectors to an IVF index or an id map. If this raises, nothing was added.

        Parameters
        ----------
        x : array of shape (n, d)
        ids : array of int, of shape (n,)
            Several vectors may have the same id.
        numeric_type : int
            Must be `Float32`. Vectors of any real type are converted.

        Raises
        ------
        RuntimeError
            If the index is not trained, or cannot store ids.
        ValueError
            If the shapes do not fit, or a row has NaN, infinity or a norm above 1e18.
        """
        arguments.check_numeric_type(numeric_type)
        self._inner._add(x, arguments.id_array(ids), mapped=self is not self._inner)

    def remove_ids(self, x: IDSelector | IdsLike) -> int:
        """Remove vectors. A flat or PQ index then renumbers the later ones.

        Parameters
        ----------
        x : IDSelector or array of int
            The ids to remove. Those that the index does not have are ignored.

        Returns
        -------
        int
            How many vectors were removed.

        Raises
        ------
        RuntimeError
            If the index has a direct map of type `DirectMap.Array`.
        """
        return self._inner._remove(x, mapped=self is not self._inner)

    def check_compatible_for_merge(self, otherIndex: "Index") -> None:
        """Check that another index is of the same kind and training, as `merge_from` needs.

        Parameters
        ----------
        otherIndex : Index

        Raises
        ------
        RuntimeError
            If it is not.
        """
        self._check_mergeable(otherIndex)

    def merge_from(self, otherIndex: "Index", add_id: int | None = None) -> None:
        """Move all the vectors of another index to this one.

        Parameters
        ----------
        otherIndex : Index
            Of the same kind and training, on any device. It is left empty.
        add_id : int, optional
            Is added to the ids of the moved vectors. By default it is 0, or `ntotal` for two IVF indexes whose ids
            count from 0.

        Raises
        ------
        RuntimeError
            If the two differ in kind or training, or are the same index.
        """
        source, mapped = check_index(otherIndex)._inner, self is not self._inner
        if source is self._inner:
            raise FaissError("cannot merge an index with itself")
        if mapped != (source is not otherIndex):
            raise FaissError("cannot merge an index that has an IndexIDMap with one that has none")
        self._inner._merge(source, add_id, mapped)

    def reset(self) -> None:
        """Remove all vectors, and keep the training."""
        with self._inner._writing():
            self._inner._clear()

    def search(
        self,
        x: VectorsLike,
        k: int,
        *,
        params: SearchParameters | None = None,
        D: ArrayOrTensor | None = None,
        I: ArrayOrTensor | None = None,  # noqa: E741
        numeric_type: int = Float32,
    ) -> tuple[ArrayOrTensor, ArrayOrTensor]:
        """Find the k nearest vectors to each query.

        Parameters
        ----------
        x : array of shape (n, d)
            The queries. One that has NaN or infinity gets no hits.
        k : int
        params : SearchParameters, optional
            A selector and, for an IVF index, how many lists to read. Its class must suit the index.
        D, I : array of shape (n, k), optional
            A float32 and an int64 array to put the results in.
        numeric_type : int
            Must be `Float32`. Queries of any real type are converted.

        Returns
        -------
        D : array of float32, of shape (n, k)
            Squared distances or inner products, best first. A missing hit has float32's worst finite value.
        I : array of int64, of shape (n, k)
            Ids. A missing hit has -1.

        Raises
        ------
        RuntimeError
            If the index is not trained, or `params` is for another kind.
        ValueError
            If a shape is wrong, k is below 1, or a query's norm is above 1e18.
        MemoryError
            If the hits would not fit in free memory.
        """
        arguments.check_numeric_type(numeric_type)
        version, table = self._view()
        scores, rows = self._inner._search_rows(version, table, x, k, params)
        ids = rows if table.ids_are_rows else table.ids_of(to_numpy(rows))
        return as_result(scores, x, D, "D"), as_result(ids, x, I, "I")

    def assign(self, x: VectorsLike, k: int = 1, labels: ArrayOrTensor | None = None) -> ArrayOrTensor:
        """`search`, returning only the ids.

        Parameters
        ----------
        x : array of shape (n, d)
        k : int
        labels : array of int64, of shape (n, k), optional
            An array to put the ids in.

        Returns
        -------
        array of int64, of shape (n, k)
        """
        return self.search(x, k, I=labels)[1]

    def search_and_reconstruct(
        self,
        x: VectorsLike,
        k: int,
        *,
        params: SearchParameters | None = None,
        D: ArrayOrTensor | None = None,
        I: ArrayOrTensor | None = None,  # noqa: E741
        R: ArrayOrTensor | None = None,
    ) -> tuple[ArrayOrTensor, ArrayOrTensor, ArrayOrTensor]:
        """`search`, returning the stored vector of each hit as well. It needs no direct map.

        Parameters
        ----------
        x, k, params, D, I
            As for `search`, which also lists the errors.
        R : array of float32, of shape (n, k, d), optional
            An array to put the vectors in.

        Returns
        -------
        D, I : array of shape (n, k)
        R : array of float32, of shape (n, k, d)
            The vector of a missing hit is all NaN.
        """
        version, table = self._view()
        scores, rows = self._inner._search_rows(version, table, x, k, params)
        rows = to_numpy(rows)
        self._require_memory(rows.size, copies=2)
        vectors = np.full((*rows.shape, self.d), np.nan, np.float32)
        vectors[rows >= 0] = to_numpy(self._inner._require_store(version).reconstruct(rows[rows >= 0]))
        return as_result(scores, x, D, "D"), as_result(table.ids_of(rows), x, I, "I"), as_result(vectors, x, R, "R")

    def range_search(
        self, x: VectorsLike, thresh: float, *, params: SearchParameters | None = None
    ) -> tuple[ArrayOrTensor, ArrayOrTensor, ArrayOrTensor]:
        """Find every vector that scores strictly better than a threshold.

        As in Faiss, a query's hits are not sorted by distance. They come in the order added, list by list in an IVF.

        Parameters
        ----------
        x, params
            As for `search`, which also lists the errors.
        thresh : float
            A squared distance or an inner product.

        Returns
        -------
        lims : array of shape (n + 1,)
            The hits of query i are those from `lims[i]` up to `lims[i + 1]`.
        D : array of float32
        I : array of int64
        """
        inner, (version, table) = self._inner, self._view()
        store, queries = inner._require_store(version), arguments.matrix(x, inner._d)
        mask, limits = inner._read_params(table, params)
        threshold = arguments.inclusive_threshold(thresh, version.metric)
        lims, scores, rows = np.zeros(len(queries) + 1, np.int64), np.empty(0, np.float32), NO_ROWS
        if len(queries) and not math.isnan(threshold):
            finite, hits = arguments.search_finite(
                lambda batch: store.search_range(batch, threshold, mask, limits), queries
            )
            if hits is not None:
                lims[1:][finite], scores, rows = hits
        lims = lims.cumsum(dtype=np.int64 if is_tensor(x) else np.uint64)
        memory.require(table.lookup_bytes * len(rows), f"{len(rows):,} hits", memory.FEWER_QUERIES)
        return like(lims, x), like(scores, x), like(table.ids_of(rows), x)

    def reconstruct(self, key: int, x: ArrayOrTensor | None = None) -> ArrayOrTensor:
        """Get the stored vector that has an id, decoded if the index stores codes.

        Parameters
        ----------
        key : int
            If several vectors have this id, the last that was added is returned.
        x : array of float32, of shape (d,), optional
            An array to put the vector in.

        Returns
        -------
        array of float32, of shape (d,)

        Raises
        ------
        RuntimeError
            If no vector has the id, or the index is an `IndexIDMap` or an IVF index without a direct map.
        """
        return as_result(self._reconstruct_ids(np.array([arguments.one_id(key, "key")], np.int64))[0], None, x, "x")

    def reconstruct_batch(self, key: IdsLike, x: ArrayOrTensor | None = None) -> ArrayOrTensor:
        """`reconstruct` for several ids.

        Parameters
        ----------
        key : array of int, of shape (n,)
        x : array of float32, of shape (n, d), optional
            An array to put the vectors in.

        Returns
        -------
        array of float32, of shape (n, d)

        Raises
        ------
        RuntimeError
            As `reconstruct` does.
        MemoryError
            If the vectors would not fit in free memory.
        """
        ids = arguments.id_array(key, "key")
        self._require_memory(len(ids))
        return as_result(self._reconstruct_ids(ids), key, x, "x")

    def reconstruct_n(self, n0: int = 0, ni: int = -1, x: ArrayOrTensor | None = None) -> ArrayOrTensor:
        """Get the stored vectors that have consecutive ids. An IVF index needs no direct map for this.

        Parameters
        ----------
        n0 : int
            The first id.
        ni : int
            How many vectors. By default, `ntotal - n0`.
        x : array of float32, of shape (ni, d), optional
            An array to put the vectors in.

        Returns
        -------
        array of float32, of shape (ni, d)
            An IVF index gives NaN for an id that it does not have.

        Raises
        ------
        RuntimeError
            If the range is not in the index.
        MemoryError
            If the vectors would not fit in free memory.
        """
        n0, ni, total = arguments.integer(n0, "n0"), arguments.integer(ni, "ni"), self.ntotal
        count = total - n0 if ni == -1 else ni
        if not 0 <= count <= total:
            raise FaissValueError(f"cannot reconstruct {count} vectors from id {n0}: the index has {total}")
        self._require_memory(count)
        vectors = self._reconstruct_range(n0, count) if count else np.empty((0, self.d), np.float32)
        return as_result(vectors, None, x, "x")

    def __getstate__(self) -> dict[str, bytes]:
        """The index file's bytes, under the key that Faiss's own pickles use."""
        return {"this": FileCodec.serialize(self).tobytes()}

    def __setstate__(self, state: dict[str, bytes]) -> None:
        self._assign_slots(FileCodec.deserialize(state["this"]))

    def __deepcopy__(self, memo: object = None) -> Self:
        return self._copy(self.device)

    __copy__ = __deepcopy__

    def __repr__(self) -> str:
        metric = "L2" if self.metric_type == METRIC_L2 else "inner product"
        return f"<sluicedb.faiss.{type(self).__name__}: {self.ntotal:,} x {self.d}, {metric}, on {self.device}>"

    def _search_rows(
        self, version: FaissVersion, table: IdTable, x: object, k: int, params: SearchParameters | None
    ) -> tuple[Array, Array]:
        """Scores and rows, [queries, k], with Faiss's padding. A query that is not finite gets only padding."""
        store, queries, k = self._require_store(version), arguments.matrix(x, self._d), arguments.positive(k, "k")
        count = len(queries)
        if count * k > MANY_HITS and not (table.ids_are_rows and getattr(queries, "is_cuda", False)):
            memory.require_hits(count * k, 12 + table.lookup_bytes)
        mask, limits = self._read_params(table, params)
        finite, hits = arguments.search_finite(lambda batch: store.search(batch, k, mask, limits), queries)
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

    def _read_params(self, table: IdTable, params: SearchParameters | None) -> tuple[Array | None, ProbeLimits]:
        """The mask of rows and the probe limits that a search's `params` ask for."""
        if params is not None and not isinstance(params, SearchParameters):
            raise InputTypeError(f"params must be SearchParameters or SearchParametersIVF, not {type(params).__name__}")
        limits = self._probe_limits(params)
        if params is None or params.sel is None:
            return None, limits
        return table.mask(check_selector(params.sel, "params.sel"), self._backend), limits

    def _reconstruct_ids(self, ids: Ids) -> Array:
        self._check_lookup_by_id()
        version, table = self._view()
        rows = table.find(ids)
        if len(rows) and rows[at := rows.argmin()] < 0:
            raise FaissError(f"key {ids[at]} not found among the index's {table.count} vectors")
        return self._inner._require_store(version).reconstruct(rows)

    def _require_memory(self, count: int, copies: int = 1) -> None:
        """Raise MemoryError unless there is memory to reconstruct `count` vectors and hold `copies` of each."""
        size = count * (4 * self.d * copies + self._inner._decoding_bytes() + LOOKUP_BYTES)
        memory.require(size, f"{count:,} vectors", "reconstruct fewer at a time")

    def _view(self) -> tuple[FaissVersion, IdTable]:
        """The current version, and the ids that this index gives its rows."""
        inner = self._inner
        version = inner._version
        return version, version.id_table(mapped=inner is not self)

    @property
    def _inner(self) -> "Index":
        """Hook: the index that holds the vectors, which is this one unless it is an id map."""
        return self

    def _set_trained(self, trained: bool) -> None:
        """Hook: set `is_trained`."""
        if not trained:
            raise FaissError("a flat index needs no training, so is_trained cannot be False")

    def _probe_limits(self, params: SearchParameters | None) -> ProbeLimits:
        """Hook: check that `params` suit this kind of index, and say how much of it a search reads."""
        return NO_LIMITS

    def _check_lookup_by_id(self) -> None:
        """Hook: raise unless `reconstruct` may look ids up."""

    def _reconstruct_range(self, first: int, count: int) -> Array:
        """Hook: the vectors with ids from `first`."""
        return self._reconstruct_ids(arguments.one_id(first, "n0") + np.arange(count))

    def _code_bytes(self) -> int:
        """Hook: the size of one vector in a file, which is the `code_size` of the kinds that have one."""
        return 4 * self._d

    def _list_id_bytes(self) -> int:
        """Hook: the size of the number of a vector's list."""
        return 0

    def _decoding_bytes(self) -> int:
        """Hook: the memory that reconstructing a vector takes beside the result, by default a copy of its code."""
        return self._code_bytes()


class IndexFlatCodes(Index):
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


def check_index(index: AnyIndex) -> AnyIndex:
    """Return `index` if it is one of this module's. The usual mistake is to pass one of Faiss's own."""
    if not isinstance(index, Index):
        kind = f"{type(index).__module__}.{type(index).__qualname__}"
        raise InputTypeError(
            f"expected an index of sluicedb.faiss, not {kind}; "
            "deserialize_index converts what Faiss's own serialize_index gives"
        )
    return index


def downcast_index(index: AnyIndex | None) -> AnyIndex | None:
    """Get an index as an object of its own class, which here it always is.

    Parameters
    ----------
    index : Index or None

    Returns
    -------
    Index or None
        The same object.
    """
    return None if index is None else check_index(index)
