"""The id maps, which give the vectors of another index ids that the caller chooses."""

from typing import Self

from sluicedb.core.errors import InputTypeError
from sluicedb.faiss.base.index import Index
from sluicedb.faiss.common.arguments import StdVector
from sluicedb.faiss.common.errors import FaissError
from sluicedb.faiss.storage.id_table import IdTable


class IndexIDMap(Index):
    """A wrapper that lets any index take `add_with_ids`, and keeps those ids when vectors are removed.

    The ids are part of the inner index's version, so a write publishes them and the vectors together.

    Parameters
    ----------
    index : Index
        An empty flat, PQ or IVF index.

    Raises
    ------
    RuntimeError
        If `index` is not empty.
    TypeError
        If it is another id map, or not an index.
    """

    __slots__ = ("_index",)

    def __init__(self, index: Index) -> None:
        if not isinstance(index, Index) or isinstance(index, IndexIDMap):
            raise InputTypeError(f"index must be a flat, PQ or IVF index of sluicedb.faiss, not {index!r}")
        with index._writing():
            if index.ntotal:
                raise FaissError(f"index must be empty on input, but it holds {index.ntotal} vectors")
            index._clear()  # it may have removed rows, which the new table would lack
            index._publish(index._version._replace(mapped_ids=IdTable()))
        self._init_unused_attributes()
        self._index = index

    @property
    def index(self) -> Index:
        """The inner index."""
        return self._index

    _inner = index

    @property
    def id_map(self) -> StdVector:
        """The id at each position of the inner index. `vector_to_array` makes an array of it."""
        return StdVector(lambda: self._view()[1].cached_ids)

    def _check_mergeable(self, other: object) -> None:
        if not isinstance(other, IndexIDMap):
            raise FaissError(f"can only merge another id map into this one, not {other!r}")
        self._index._check_mergeable(other._index)

    def _check_lookup_by_id(self) -> None:
        raise FaissError("reconstruct is not implemented for IndexIDMap; use IndexIDMap2")

    def _copy(self, device: str, dtype: str | None = None, mapped: bool = False) -> Self:
        copy = object.__new__(type(self))._assign_slots(self)
        copy._index, copy.own_fields = self._index._copy(device, dtype, mapped=True), True
        return copy


class IndexIDMap2(IndexIDMap):
    """An `IndexIDMap` that can also reconstruct a vector from its id.

    Parameters
    ----------
    index : Index
        An empty flat, PQ or IVF index.
    """

    __slots__ = ()

    def construct_rev_map(self) -> None:
        """Has no effect, since the map from ids to positions is always current."""

    def _check_lookup_by_id(self) -> None:
        """Any id may be looked up."""
