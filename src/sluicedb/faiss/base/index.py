"""`Index`: the methods that every kind of index has, with Faiss's conventions for ids, padding and results.

The methods check their arguments, and call the hooks of `IndexHooks`.
"""

from collections.abc import Callable
from typing import Self, TypeVar

import numpy as np
from numpy.typing import NDArray

from sluicedb.core import memory
from sluicedb.core.arrays import is_tensor, like
from sluicedb.core.errors import InputTypeError
from sluicedb.core.types import AnyArray, ArrayOrTensor, VectorsLike
from sluicedb.faiss.base.hooks import IndexHooks, Request
from sluicedb.faiss.common import arguments
from sluicedb.faiss.common.arguments import METRIC_L2, Float32, IdsLike, as_result
from sluicedb.faiss.common.errors import ArgumentError, FaissError, FaissValueError
from sluicedb.faiss.common.swig import SwigPointer
from sluicedb.faiss.parameters import SearchParameters, selector_of
from sluicedb.faiss.selectors import IDSelector, IDSelectorBatch

AnyIndex = TypeVar("AnyIndex", bound="Index")

LOOKUP_BYTES = 48  # the ids, rows, lists and slots through which one vector is found
PLAIN_SEARCH = Request()


class FileCodec:
    """How an index is pickled. `files` imports every kind of index, so the package sets these to avoid a cycle."""

    serialize: Callable[["Index"], NDArray[np.uint8]]
    deserialize: Callable[[bytes], "Index"]


class Index(IndexHooks):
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

    __slots__ = ()

    this = SwigPointer()

    def __init__(self, *arguments: object) -> None:
        raise InputTypeError(f"{type(self).__name__} is abstract; use IndexFlatL2, IndexFlatIP or index_factory")

    @property
    def d(self) -> int:
        """The number of components of a vector."""
        return self._d

    @property
    def metric_type(self) -> int:
        """METRIC_L2 or METRIC_INNER_PRODUCT. Setting it keeps the vectors or codes, and changes how they are scored."""
        return self._metric()

    @metric_type.setter
    def metric_type(self, metric: int) -> None:
        self._set_metric(arguments.metric_type(metric))

    @property
    def ntotal(self) -> int:
        """The number of vectors."""
        return self._count()

    @property
    def is_trained(self) -> bool:
        """Whether vectors can be added. Set it after filling the quantizers yourself. A flat index always is."""
        return self._trained()

    @is_trained.setter
    def is_trained(self, trained: bool) -> None:
        self._set_trained(trained)

    @property
    def device(self) -> str:
        """Where the index lives, such as "cpu" or "cuda:0". Faiss has no such attribute."""
        return self._device()

    def sa_code_size(self) -> int:
        """Measure the code of one vector, with the number of its list if the index has lists.

        Returns
        -------
        int
            A number of bytes.
        """
        return self._standalone_bytes()

    def sa_encode(self, x: VectorsLike, codes: ArrayOrTensor | None = None) -> ArrayOrTensor:
        """Encode vectors as the index would store them, after the numbers of their lists if it has lists.

        Parameters
        ----------
        x : array of shape (n, d)
        codes : array of uint8, of shape (n, sa_code_size()), optional
            An array to put the codes in.

        Returns
        -------
        array of uint8, of shape (n, sa_code_size())

        Raises
        ------
        RuntimeError
            If the index is not trained.
        ValueError
            If `x` has another shape, or a row has NaN, infinity or a norm above 1e18.
        """
        return as_result(self._encode(arguments.matrix(x, self._d)), x, codes, "codes")

    def sa_decode(self, codes: AnyArray, x: ArrayOrTensor | None = None) -> ArrayOrTensor:
        """Turn the codes of `sa_encode` into the vectors that they stand for.

        Parameters
        ----------
        codes : array of uint8, of shape (n, sa_code_size())
        x : array of float32, of shape (n, d), optional
            An array to put the vectors in.

        Returns
        -------
        array of float32, of shape (n, d)

        Raises
        ------
        RuntimeError
            If the index is not trained, or a code names a list that it does not have.
        MemoryError
            If the vectors would not fit in free memory.
        """
        packed = arguments.codes(codes, self._standalone_bytes())
        self._require_memory(len(packed))
        return as_result(self._decode(packed), codes, x, "x")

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
        self._train(arguments.matrix(x, self.d))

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
        self._add(arguments.matrix(x, self._d), None, mapped=False)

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
        numbers, vectors = arguments.id_array(ids), arguments.matrix(x, self._d)
        if len(numbers) != len(vectors):
            raise ArgumentError(f"got {len(vectors)} vectors but {len(numbers)} ids")
        self._add(vectors, numbers, mapped=False)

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
        return self._remove(x if isinstance(x, IDSelector) else IDSelectorBatch(x), mapped=False)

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
        if not {*check_index(otherIndex)._walk()}.isdisjoint(self._walk()):
            raise FaissError("cannot merge an index with itself")
        self._merge(otherIndex, add_id, mapped=False)

    def reset(self) -> None:
        """Remove all vectors, and keep the training."""
        self._reset()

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
        scores, ids = self._search(arguments.matrix(x, self._d), arguments.positive(k, "k"), request_of(params))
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
        request = request_of(params)._replace(with_vectors=True)
        scores, ids, vectors = self._search(arguments.matrix(x, self._d), arguments.positive(k, "k"), request)
        return as_result(scores, x, D, "D"), as_result(ids, x, I, "I"), as_result(vectors, x, R, "R")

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
        counts, scores, ids = self._range_search(arguments.matrix(x, self._d), thresh, request_of(params))
        lims = np.concatenate([[0], counts]).cumsum(dtype=np.int64 if is_tensor(x) else np.uint64)
        return like(lims, x), like(scores, x), like(ids, x)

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
        ids = np.array([arguments.one_id(key, "key")], np.int64)
        return as_result(self._reconstruct_ids(ids, mapped=False)[0], None, x, "x")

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
        return as_result(self._reconstruct_ids(ids, mapped=False), key, x, "x")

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
        vectors = self._reconstruct_range(n0, count, mapped=False) if count else np.empty((0, self.d), np.float32)
        return as_result(vectors, None, x, "x")

    def __getstate__(self) -> dict[str, bytes]:
        """The index file's bytes, under the key that Faiss's own pickles use."""
        return {"this": FileCodec.serialize(self).tobytes()}

    def __setstate__(self, state: dict[str, bytes]) -> None:
        self._assign_slots(FileCodec.deserialize(state["this"]))

    def __deepcopy__(self, memo: object = None) -> Self:
        return self._copy(None)

    __copy__ = __deepcopy__

    def __repr__(self) -> str:
        metric = "L2" if self.metric_type == METRIC_L2 else "inner product"
        return f"<sluicedb.faiss.{type(self).__name__}: {self.ntotal:,} x {self.d}, {metric}, on {self.device}>"

    def _require_memory(self, count: int, copies: int = 1) -> None:
        """Raise MemoryError unless there is memory to reconstruct `count` vectors and hold `copies` of each."""
        size = count * (4 * self.d * copies + self._decoding_bytes() + LOOKUP_BYTES)
        memory.require(size, f"{count:,} vectors", "reconstruct fewer at a time")


def request_of(params: SearchParameters | None) -> Request:
    """Check a search's `params`, and give them as the hooks take them."""
    return PLAIN_SEARCH if params is None else Request(params, selector_of(params))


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
