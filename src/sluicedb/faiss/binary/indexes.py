"""The public classes of the binary indexes. Each has no state but the ordinary index behind it."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from sluicedb.core.errors import InputTypeError
from sluicedb.core.sizes import slices
from sluicedb.core.types import AnyArray
from sluicedb.faiss.base.hooks import Codes
from sluicedb.faiss.base.index import Index, request_of
from sluicedb.faiss.base.training import training_sample
from sluicedb.faiss.binary.bits import CHUNK_BITS, FlatBits, IVFBits, pack, unpack
from sluicedb.faiss.common import arguments
from sluicedb.faiss.common.arguments import METRIC_L2, Ids, IdsLike, as_result
from sluicedb.faiss.common.errors import ArgumentError, FaissValueError
from sluicedb.faiss.common.swig import SwigPointer
from sluicedb.faiss.hnsw import IndexHNSW
from sluicedb.faiss.idmap import IndexIDMap, IndexIDMap2
from sluicedb.faiss.ivf import try_extract_index_ivf
from sluicedb.faiss.parameters import SearchParameters

Distances = NDArray[np.int32]


def _shared(name: str) -> property:
    """An attribute or a method that is the ordinary index's own."""
    return property(
        lambda self: getattr(self._bits, name),
        lambda self, value: setattr(self._bits, name, value),
        doc=f"As `{name}` of an index of floats.",
    )


class BinaryCodec:
    """How a binary index is pickled. The package sets these, to avoid a cycle of imports."""

    serialize: Callable[["IndexBinary"], Codes]
    deserialize: Callable[[bytes], "IndexBinary"]


class IndexBinary:
    """The abstract base of the binary indexes. A vector is `d // 8` bytes, and results are NumPy arrays.

    Parameters
    ----------
    *arguments
        Not used: only the subclasses can be made.

    Attributes
    ----------
    use_heap, query_batch_size, per_invlist_search
        Can be set, and have no effect.
    """

    __slots__ = ("__weakref__", "_bits", "per_invlist_search", "query_batch_size", "use_heap")

    _bits: Index

    this, metric_type = SwigPointer(), METRIC_L2
    d, ntotal, is_trained, verbose, own_fields = map(_shared, ("d", "ntotal", "is_trained", "verbose", "own_fields"))
    thisown, remove_ids, reset = map(_shared, ("thisown", "remove_ids", "reset"))
    code_size = property(lambda self: self.d // 8, doc="The size of a vector in bytes.")

    def __init__(self, *arguments: object) -> None:
        raise InputTypeError("IndexBinary is abstract; use IndexBinaryFlat or index_binary_factory")

    def train(self, x: AnyArray) -> None:
        """Learn the centroids, if the index has lists.

        Parameters
        ----------
        x : array of uint8, of shape (n, code_size)
        """
        codes = self._codes(x)
        if lists := try_extract_index_ivf(self._bits):
            ready = lists.quantizer.ntotal == lists.nlist
            lists.train(unpack(codes[:0] if ready else training_sample(codes, lists.nlist, lists.cp)))

    def add(self, x: AnyArray) -> None:
        """Append vectors, as `Index.add` does.

        Parameters
        ----------
        x : array of uint8, of shape (n, code_size)
        """
        self._bits._add(self._codes(x), None, mapped=False)

    def add_with_ids(self, x: AnyArray, ids: IdsLike) -> None:
        """Append vectors to an IVF index or an id map, as `Index.add_with_ids` does.

        Parameters
        ----------
        x : array of uint8, of shape (n, code_size)
        ids : array of int, of shape (n,)
        """
        codes, numbers = self._codes(x), arguments.id_array(ids)
        if len(numbers) != len(codes):
            raise ArgumentError(f"got {len(codes)} vectors but {len(numbers)} ids")
        self._bits._add(codes, numbers, mapped=False)

    def merge_from(self, otherIndex: "IndexBinary", add_id: int | None = None) -> None:
        """Move all the vectors of another index to this one.

        Parameters
        ----------
        otherIndex, add_id
            As for `Index.merge_from`.
        """
        self._bits.merge_from(check_binary(otherIndex)._bits, add_id)

    def search(self, x: AnyArray, k: int, *, params: SearchParameters | None = None) -> tuple[Distances, Ids]:
        """Find the k nearest vectors to each query.

        Parameters
        ----------
        x : array of uint8, of shape (n, code_size)
        k, params
            As for `Index.search`, which also lists the errors.

        Returns
        -------
        D : ndarray of int32, of shape (n, k)
            How many bits differ, fewest first. A missing hit has 2**31 - 1.
        I : ndarray of int64, of shape (n, k)
        """
        scores, ids = self._bits._search(self._codes(x), arguments.positive(k, "k"), request_of(params))
        distances = scores.clip(max=self.d + 1).astype(np.int32)
        distances[distances > self.d] = np.iinfo(np.int32).max
        return distances, ids

    def assign(self, x: AnyArray, k: int = 1) -> Ids:
        """`search`, returning only the ids.

        Parameters
        ----------
        x : array of uint8, of shape (n, code_size)
        k : int

        Returns
        -------
        ndarray of int64, of shape (n, k)
        """
        return self.search(x, k)[1]

    def range_search(self, x: AnyArray, thresh: int, *, params: SearchParameters | None = None) -> tuple[Any, Any, Any]:
        """Find every vector that differs in fewer than `thresh` bits.

        Parameters
        ----------
        x : array of uint8, of shape (n, code_size)
        thresh, params
            As for `Index.range_search`.

        Returns
        -------
        lims, D, I : ndarray
            As from `Index.range_search`. As in Faiss, these distances are float32.
        """
        counts, distances, ids = self._bits._range_search(self._codes(x), thresh, request_of(params))
        return np.concatenate([[0], counts]).cumsum(dtype=np.uint64), distances, ids

    def reconstruct(self, key: int, x: AnyArray | None = None) -> Codes:
        """Get the vector that has an id, as `Index.reconstruct` does.

        Parameters
        ----------
        key : int
        x : array of uint8, of shape (code_size,), optional
            An array to put the vector in.

        Returns
        -------
        ndarray of uint8, of shape (code_size,)
        """
        codes: Codes = as_result(pack(self._bits.reconstruct(key)), None, x, "x")
        return codes

    def reconstruct_n(self, n0: int = 0, ni: int = -1) -> Codes:
        """Get the vectors that have consecutive ids.

        Parameters
        ----------
        n0, ni : int
            As for `Index.reconstruct_n`.

        Returns
        -------
        ndarray of uint8, of shape (ni, code_size)
            An IVF index gives zeros for an id that it does not have.
        """
        view, first = self._bits._frozen(), arguments.integer(n0, "n0")
        count = view.ntotal - first if ni == -1 else arguments.integer(ni, "ni")
        if not 0 <= count <= view.ntotal:
            raise FaissValueError(f"cannot reconstruct {count} vectors from id {n0}: the index has {view.ntotal}")
        codes = np.empty((count, self.code_size), np.uint8)
        for part in slices(count, max(1, CHUNK_BITS // self.d)):
            codes[part] = pack(view.reconstruct_n(first + part.start, part.stop - part.start))
        return codes

    def __getstate__(self) -> dict[str, bytes]:
        return {"this": BinaryCodec.serialize(self).tobytes()}

    def __setstate__(self, state: dict[str, bytes]) -> None:
        bits = BinaryCodec.deserialize(state["this"])._bits
        self._bits = IndexHNSW(bits) if isinstance(self, IndexBinaryHNSW) and isinstance(bits, FlatBits) else bits

    def __deepcopy__(self, memo: object = None) -> "IndexBinary":
        return clone_binary_index(self)

    __copy__ = __deepcopy__

    def __repr__(self) -> str:
        return f"<sluicedb.faiss.{type(self).__name__}: {self.ntotal:,} x {self.d} bits>"

    def _codes(self, x: AnyArray) -> Codes:
        return arguments.codes(x, self.code_size, "x")


class IndexBinaryFlat(IndexBinary):
    """An index that finds the exact nearest by Hamming distance.

    Parameters
    ----------
    d : int
        The number of bits of a vector, a multiple of 8 up to 65,536.
    """

    __slots__ = ()

    def __init__(self, d: int) -> None:
        self._bits = FlatBits(d)


class IndexBinaryHNSW(IndexBinary):
    """An `IndexBinaryFlat` with the attributes of Faiss's HNSW. Its file is that of the flat index.

    Parameters
    ----------
    d : int
        The number of bits of a vector.
    M : int
        Has no effect.
    """

    __slots__ = ()

    hnsw = _shared("hnsw")
    storage = property(lambda self: in_front_of(self._bits.storage), doc="The index that holds the vectors.")

    def __init__(self, d: int, M: int = 32) -> None:
        self._bits = IndexHNSW(FlatBits(d), M)


class IndexBinaryIVF(IndexBinary):
    """A binary index that keeps a vector in the list of its nearest centroid, and searches `nprobe` lists.

    Parameters
    ----------
    quantizer : IndexBinaryFlat or IndexBinaryHNSW
        Holds the centroids. If it has `nlist` vectors already, the index needs no training.
    d : int
        The number of bits of a vector.
    nlist : int
        The number of lists.
    """

    __slots__ = ()

    nlist, nprobe, max_codes, cp, direct_map = map(_shared, ("nlist", "nprobe", "max_codes", "cp", "direct_map"))
    make_direct_map, set_direct_map_type = map(_shared, ("make_direct_map", "set_direct_map_type"))
    quantizer = property(lambda self: in_front_of(self._bits.quantizer), doc="The centroids.")

    def __init__(self, quantizer: IndexBinary, d: int, nlist: int) -> None:
        self._bits = IVFBits(check_binary(quantizer)._bits, d, nlist)


class IndexBinaryIDMap(IndexBinary):
    """`IndexIDMap` for a binary index.

    Parameters
    ----------
    index : IndexBinary
        An empty index.
    """

    __slots__ = ()

    id_map = _shared("id_map")
    index = property(lambda self: in_front_of(self._bits.index), doc="The inner index.")

    def __init__(self, index: IndexBinary) -> None:
        self._bits = (IndexIDMap2 if isinstance(self, IndexBinaryIDMap2) else IndexIDMap)(check_binary(index)._bits)


class IndexBinaryIDMap2(IndexBinaryIDMap):
    """`IndexIDMap2` for a binary index.

    Parameters
    ----------
    index : IndexBinary
        An empty index.
    """

    __slots__ = ()


CLASSES: dict[type[Index], type[IndexBinary]] = {
    FlatBits: IndexBinaryFlat, IndexHNSW: IndexBinaryHNSW, IVFBits: IndexBinaryIVF, IndexIDMap: IndexBinaryIDMap,
    IndexIDMap2: IndexBinaryIDMap2,
}  # fmt: skip


def in_front_of(bits: Index) -> IndexBinary:
    index = object.__new__(CLASSES[type(bits)])
    index._bits = bits
    return index


def check_binary(index: object) -> IndexBinary:
    if not isinstance(index, IndexBinary):
        raise InputTypeError(f"expected a binary index of sluicedb.faiss, not {index!r}")
    return index


def downcast_IndexBinary(index: IndexBinary) -> IndexBinary:
    """Get a binary index as an object of its own class, which here it always is.

    Parameters
    ----------
    index : IndexBinary

    Returns
    -------
    IndexBinary
        The same object.
    """
    return check_binary(index)


def clone_binary_index(index: IndexBinary) -> IndexBinary:
    """Copy a binary index.

    Parameters
    ----------
    index : IndexBinary

    Returns
    -------
    IndexBinary
    """
    return in_front_of(check_binary(index)._bits._copy(None))
