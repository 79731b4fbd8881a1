"""What the public methods of `Index` ask of each kind, once they have checked their arguments.

An index either holds vectors (`StoredIndex`) or passes each call on to other indexes (`Wrapper`). Both implement these
hooks, so wrappers nest in any order. `mapped` is true of a call that has passed through an id map, whose ids it uses.
"""

import functools
from abc import abstractmethod
from collections.abc import Iterator, Sequence
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from sluicedb.core.arrays import Array
from sluicedb.faiss.common.arguments import Ids
from sluicedb.faiss.parameters import SearchParameters
from sluicedb.faiss.selectors import IDSelector
from sluicedb.faiss.storage.version import RangeHits

Codes = NDArray[np.uint8]
_UNSET = object()


class Request(NamedTuple):
    """The options of a search, which each wrapper adjusts for the indexes inside it."""

    params: SearchParameters | None = None  # their selectors are not read, since `selector` has them all
    selector: IDSelector | None = None
    mapped: bool = False
    with_vectors: bool = False
    candidates: Ids | None = None  # [queries, any] positions to score in place of a search, padded with -1


@functools.cache
def _slot_names(cls: type) -> list[str]:
    return [name for kind in cls.__mro__ for name in vars(kind).get("__slots__", ()) if name != "__weakref__"]


class IndexHooks:
    """The attributes that every index has, and the methods that every kind implements."""

    __slots__ = ("__weakref__", "_d", "metric_arg", "own_fields", "referenced_objects", "thisown", "verbose")

    _d: int

    def _init_unused_attributes(self) -> None:
        """Set the attributes that Faiss programs read and write, and that have no effect here."""
        self.verbose, self.own_fields, self.thisown, self.metric_arg = False, False, True, 0.0

    def _assign_slots(self, other: "IndexHooks") -> Self:
        """Make this object a shallow copy of another."""
        kind: type = type(other)
        for name in _slot_names(kind):
            if (value := getattr(other, name, _UNSET)) is not _UNSET:
                setattr(self, name, value)
        return self

    def _shallow_copy(self) -> Self:
        return object.__new__(type(self))._assign_slots(self)

    def _walk(self) -> Iterator["IndexHooks"]:
        """This index and all that it wraps, the outermost first."""
        yield self

    @abstractmethod
    def _metric(self) -> int: ...

    @abstractmethod
    def _set_metric(self, metric: int) -> None: ...

    @abstractmethod
    def _count(self) -> int: ...

    @abstractmethod
    def _trained(self) -> bool: ...

    @abstractmethod
    def _set_trained(self, trained: bool) -> None: ...

    @abstractmethod
    def _device(self) -> str: ...

    @abstractmethod
    def _stores_ids(self) -> bool:
        """Whether the caller may choose ids. Otherwise an id is a position, and removal renumbers."""

    @abstractmethod
    def _train(self, x: Array) -> None: ...

    @abstractmethod
    def _add(self, x: Array, ids: Ids | None, mapped: bool) -> None: ...

    @abstractmethod
    def _remove(self, selector: IDSelector, mapped: bool) -> int: ...

    @abstractmethod
    def _check_mergeable(self, other: object) -> None:
        """Raise unless the vectors of `other` can be moved to this index."""

    @abstractmethod
    def _merge(self, other: "IndexHooks", add_id: int | None, mapped: bool) -> None: ...

    @abstractmethod
    def _reset(self) -> None: ...

    @abstractmethod
    def _map_ids(self, ids: Ids) -> None:
        """Start to keep an id map's ids, given one for each vector."""

    @abstractmethod
    def _mapped_ids(self) -> Ids:
        """The id map's id at each position. The caller must not change the array."""

    @abstractmethod
    def _search(self, x: Array, k: int, request: Request) -> Sequence[Array]:
        """Scores and ids, [queries, k] with Faiss's padding, and the hits' vectors if the request asks for them."""

    @abstractmethod
    def _range_search(self, x: Array, thresh: float, request: Request) -> RangeHits:
        """How many hits each query has, then their scores and ids, in NumPy."""

    @abstractmethod
    def _reconstruct_ids(self, ids: Ids, mapped: bool) -> Array: ...

    @abstractmethod
    def _reconstruct_range(self, first: int, count: int, mapped: bool) -> Array: ...

    @abstractmethod
    def _decoding_bytes(self) -> int:
        """The memory that reconstructing a vector takes beside the result."""

    @abstractmethod
    def _standalone_bytes(self) -> int:
        """The size of a code of `_encode`."""

    @abstractmethod
    def _encode(self, x: Array) -> Codes: ...

    @abstractmethod
    def _decode(self, codes: Codes) -> Array: ...

    @abstractmethod
    def _copy(self, device: str | None, dtype: str | None = None, mapped: bool = False) -> Self:
        """Make an independent index on a device, or where it is. `dtype` is what a flat index is to store."""

    @abstractmethod
    def _frozen(self) -> Self:
        """A cheap copy for reading, which later writes to this index do not change."""
