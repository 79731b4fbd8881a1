"""Give an index's vectors ids of your own."""

from typing import Any, Self

from sluicedb.faiss import arguments
from sluicedb.faiss.contents import Store
from sluicedb.faiss.index import Index
from sluicedb.faiss.labels import Labels
from sluicedb.faiss.stored import StoredIndex
from sluicedb.faiss.vectors import Vector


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
        return Vector(self._view()[1].ids)

    @property
    def _base(self) -> StoredIndex:
        return self._index

    def _view(self) -> tuple[Store | None, Labels]:
        store, _, mapped = self._index._contents
        assert mapped is not None
        return store, mapped

    def train(self, x: Any) -> None:
        self._index.train(x)

    def add(self, x: Any) -> None:
        raise RuntimeError(f"add does not make sense with {type(self).__name__}; use add_with_ids")

    def add_with_ids(self, x: Any, ids: Any) -> None:
        """Append vectors. An id may be given to several."""
        self._index._add(x, arguments.ids(ids), mapped=True)

    def remove_ids(self, x: Any) -> int:
        """Remove the ids in an array or a selector, and say how many vectors went."""
        return self._index._remove(x, mapped=True)

    def merge_from(self, otherIndex: Index, add_id: int | None = None) -> None:
        """Move all the vectors of another id map to this one, adding `add_id` to their ids."""
        self._index._merge(otherIndex, add_id, mapped=True)

    def reset(self) -> None:
        self._index.reset()

    def _check_lookup(self) -> None:
        raise RuntimeError("reconstruct is not implemented for IndexIDMap; use IndexIDMap2")

    def _copy(self, device: str, dtype: str | None = None) -> Self:
        copy = object.__new__(type(self))._take(self)
        copy._index = self._index._copy(device, dtype, mapped=True)
        return copy


class IndexIDMap2(IndexIDMap):
    """An id map that can also reconstruct a vector from its id."""

    __slots__ = ()

    def _check_lookup(self) -> None:
        pass
