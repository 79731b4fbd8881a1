"""Give an index's vectors ids of your own."""

from typing import Any, Self

from sluicedb.faiss.base.index import Index
from sluicedb.faiss.base.writes import StoredIndex
from sluicedb.faiss.common.arguments import Float32
from sluicedb.faiss.common.swig import Vector
from sluicedb.faiss.storage.id_table import Labels
from sluicedb.faiss.storage.version import Store


class IndexIDMap(Index):
    """The ids are kept with the inner index's vectors, so that one assignment publishes both."""

    __slots__ = ("_index",)

    def __init__(self, index: Index) -> None:
        if not isinstance(index, StoredIndex):
            raise TypeError(f"index must be a flat, PQ or IVF index of sluicedb.faiss, not {index!r}")
        with index._writing() as contents:
            if contents.own.count:
                raise RuntimeError(f"index must be empty on input, but it holds {contents.own.count} vectors")
            index._clear()
            index._contents = index._contents._replace(mapped=Labels())
        self._start()
        self._index = index

    @property
    def index(self) -> Any:
        return self._index

    @property
    def id_map(self) -> Vector:
        """The id at each position of the inner index. `vector_to_array` makes an array of it."""
        return Vector(lambda: self._view()[1].cached_ids())

    @property
    def _base(self) -> StoredIndex:
        return self._index

    def _view(self) -> tuple[Store | None, Labels]:
        store, _, mapped = self._index._contents
        assert mapped is not None
        return store, mapped

    def add(self, x: Any, numeric_type: int = Float32) -> None:
        raise RuntimeError(f"add does not make sense with {type(self).__name__}; use add_with_ids")

    def check_compatible_for_merge(self, otherIndex: Index) -> None:
        """Raise RuntimeError unless `merge_from(otherIndex)` would work."""
        if not isinstance(otherIndex, IndexIDMap):
            raise RuntimeError(f"can only merge another id map into this one, not {otherIndex!r}")
        self._index.check_compatible_for_merge(otherIndex._index)

    def _check_lookup(self) -> None:
        raise RuntimeError("reconstruct is not implemented for IndexIDMap; use IndexIDMap2")

    def _copy(self, device: str, dtype: str | None = None) -> Self:
        copy = object.__new__(type(self))._take(self)
        copy._index, copy.own_fields = self._index._copy(device, dtype, mapped=True), True
        return copy


class IndexIDMap2(IndexIDMap):
    """An id map that can also reconstruct a vector from its id."""

    __slots__ = ()

    def construct_rev_map(self) -> None:
        """Has no effect, since the map from ids to positions is always current."""

    def _check_lookup(self) -> None:
        pass
