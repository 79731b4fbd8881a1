"""The id maps, which give the vectors of another index ids that the caller chooses."""

from typing import Self

from sluicedb.core.arrays import Array
from sluicedb.core.errors import InputTypeError
from sluicedb.faiss.base.hooks import Request
from sluicedb.faiss.base.index import Index
from sluicedb.faiss.base.wrapper import Wrapper
from sluicedb.faiss.common.arguments import Ids
from sluicedb.faiss.common.errors import FaissError
from sluicedb.faiss.common.swig import StdVector
from sluicedb.faiss.storage.id_table import NO_ROWS


class IndexIDMap(Wrapper):
    """A wrapper that lets any index take `add_with_ids`, and keeps those ids when vectors are removed.

    The ids are part of the inner index's version, so a write publishes them and the vectors together.

    Parameters
    ----------
    index : Index
        An empty index.

    Raises
    ------
    RuntimeError
        If `index` is not empty.
    TypeError
        If it is or holds another id map, or is not an index.
    """

    __slots__ = ()

    def __init__(self, index: Index) -> None:
        self._wrap(index, NO_ROWS)

    def _wrap(self, index: Index, ids: Ids) -> Self:
        """Initialise the map, with an id for each vector of an index that has never had one removed."""
        if not isinstance(index, Index) or has_id_map(index):
            raise InputTypeError(f"index must be an index of sluicedb.faiss that has no id map, not {index!r}")
        index._map_ids(ids)
        self._init_parts(index.d, index)
        return self

    @property
    def index(self) -> Index:
        """The inner index."""
        return self._first

    @property
    def id_map(self) -> StdVector:
        """The id at each position of the inner index. `vector_to_array` makes an array of it."""
        return StdVector(self._mapped_ids)

    def _is_mapped(self, part: Index, mapped: bool) -> bool:
        return True

    def _stores_ids(self) -> bool:
        return True

    def _pass_on(self, request: Request) -> Request:
        return request._replace(mapped=True)

    def _add(self, x: Array, ids: Ids | None, mapped: bool) -> None:
        if ids is None:
            raise FaissError(f"add does not make sense with {type(self).__name__}; use add_with_ids")
        self._first._add(x, ids, mapped=True)

    def _check_mergeable(self, other: object) -> None:
        if not isinstance(other, IndexIDMap):
            raise FaissError(f"can only merge another id map into this IndexIDMap, not {other!r}")
        self._first._check_mergeable(other._first)

    def _reconstruct_ids(self, ids: Ids, mapped: bool) -> Array:
        self._check_lookup_by_id()
        return super()._reconstruct_ids(ids, mapped)

    def _reconstruct_range(self, first: int, count: int, mapped: bool) -> Array:
        self._check_lookup_by_id()
        return super()._reconstruct_range(first, count, mapped)

    def _check_lookup_by_id(self) -> None:
        raise FaissError("reconstruct is not implemented for IndexIDMap; use IndexIDMap2")


class IndexIDMap2(IndexIDMap):
    """An `IndexIDMap` that can also reconstruct a vector from its id.

    Parameters
    ----------
    index : Index
        An empty index.
    """

    __slots__ = ()

    def construct_rev_map(self) -> None:
        """Has no effect, since the map from ids to positions is always current."""

    def _check_lookup_by_id(self) -> None:
        """Any id may be looked up."""


def has_id_map(index: Index) -> bool:
    return any(isinstance(each, IndexIDMap) for each in index._walk())
