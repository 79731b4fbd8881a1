"""Sets of ids, for searching or removing a part of an index."""

import operator
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
import xxhash
from numpy.typing import NDArray

from sluicedb.core.arrays import as_array, to_numpy
from sluicedb.faiss.common import arguments
from sluicedb.faiss.common.arguments import Ids
from sluicedb.faiss.idset import Flags, IdSet


class IDSelector:
    __slots__ = ()
    _pure = True  # so it may be asked about ids that the index no longer has

    def is_member(self, id: int) -> bool:
        return bool(self._flags(arguments.ids([id], "id"))[0])

    def _flags(self, ids: Ids) -> Flags:
        """A new array that says which of these ids are in the set."""
        raise NotImplementedError(
            f"{type(self).__name__} selects nothing; for a rule in Python use PyCallbackIDSelector"
        )

    def _first_flags(self, count: int) -> Flags:
        """The same for the ids from 0 to count - 1."""
        return self._flags(np.arange(count))

    def _key(self) -> Hashable:
        """A value that is equal for two selectors only if they select the same ids, so that a mask can be reused."""
        return object()


def selector(value: Any, name: str) -> IDSelector:
    if not isinstance(value, IDSelector):
        raise TypeError(f"{name} must be an IDSelector, such as IDSelectorBatch(ids), not {type(value).__name__}")
    return value


class IDSelectorAll(IDSelector):
    def _flags(self, ids: Ids) -> Flags:
        return np.ones(len(ids), bool)

    def _key(self) -> Hashable:
        return "all"


@dataclass(slots=True, eq=False)
class IDSelectorRange(IDSelector):
    """The ids from `imin` up to but not including `imax`."""

    imin: int
    imax: int
    assume_sorted: bool = False

    def __post_init__(self) -> None:
        self.imin, self.imax = operator.index(self.imin), operator.index(self.imax)

    def _flags(self, ids: Ids) -> Flags:
        return (ids >= self.imin) & (ids < self.imax)

    def _first_flags(self, count: int) -> Flags:
        flags = np.zeros(count, bool)
        flags[max(0, self.imin) : max(0, self.imax)] = True
        return flags

    def _key(self) -> Hashable:
        return "range", self.imin, self.imax


def _buffer(given: tuple[Any, ...], name: str) -> Any:
    """The array of either form of call: (array), or the older (n, swig_ptr(array))."""
    if len(given) == 1:
        return given[0]
    if len(given) != 2:
        raise TypeError(f"pass {name}, or its length and swig_ptr({name}); got {len(given)} arguments")
    if operator.index(given[0]) < 0:
        raise ValueError(f"the length of {name} must not be negative, but is {given[0]}")
    return given[1][: given[0]]  # callers often give a bitmap's length in bits


class IDSelectorBatch(IDSelector):
    """The ids in an array, which is copied."""

    def __init__(self, *ids: Any) -> None:
        mine = arguments.ids(_buffer(ids, "ids"))
        self._set, self._digest = IdSet(mine), _digest(mine)

    def _flags(self, ids: Ids) -> Flags:
        return self._set.flags(ids)

    def _first_flags(self, count: int) -> Flags:
        return self._set.first_flags(count)

    def _key(self) -> Hashable:
        return self._digest


class IDSelectorArray(IDSelector):
    """The ids in an array. As in Faiss, the array is not copied, so a later change to it changes the set."""

    def __init__(self, *ids: Any) -> None:
        self._source = _buffer(ids, "ids")
        arguments.ids(self._source)

    def _flags(self, ids: Ids) -> Flags:
        return IdSet(arguments.ids(self._source)).flags(ids)

    def _first_flags(self, count: int) -> Flags:
        return IdSet(arguments.ids(self._source)).first_flags(count)

    def _key(self) -> Hashable:
        return _digest(arguments.ids(self._source))


def _digest(ids: Ids) -> Hashable:
    return "ids", xxhash.xxh3_128_digest(ids.data)


class IDSelectorBitmap(IDSelector):
    """Id i is bit i % 8 of byte i // 8. As in Faiss, the array is not copied."""

    def __init__(self, *bitmap: Any) -> None:
        source = _buffer(bitmap, "bitmap")
        self._source = np.frombuffer(source, np.uint8) if isinstance(source, bytes | bytearray) else source
        array = self._bytes()
        if array.dtype != np.uint8 or array.ndim != 1:
            raise TypeError(
                f"bitmap must be one-dimensional uint8, such as np.packbits(mask, bitorder='little'), "
                f"not {array.dtype} of shape {array.shape}"
            )

    @property
    def n(self) -> int:
        """The bitmap's length in bytes."""
        return len(self._source)

    def _bytes(self) -> NDArray[np.uint8]:
        return np.ascontiguousarray(to_numpy(as_array(self._source, "bitmap")))

    def _flags(self, ids: Ids) -> Flags:
        known = np.append(self._bytes(), np.uint8(0))
        byte = known[np.minimum(ids.view(np.uint64) >> 3, len(known) - 1).view(np.int64)]
        flags: Flags = (byte >> (ids.astype(np.uint8) & 7) & 1).view(bool)
        return flags

    def _first_flags(self, count: int) -> Flags:
        known = np.append(self._bytes(), np.uint8(0))  # NumPy pads with zeros only if there is a byte to unpack
        return np.unpackbits(known, count=count, bitorder="little").view(bool)

    def _key(self) -> Hashable:
        return "bitmap", xxhash.xxh3_128_digest(self._bytes().data)


class PyCallbackIDSelector(IDSelector):
    """The ids for which a function is true. It is called for every id of the index in every search."""

    _pure = False

    def __init__(self, callback: Callable[[int], object]) -> None:
        self._callback = callback

    def _flags(self, ids: Ids) -> Flags:
        return np.fromiter(map(self._callback, ids.tolist()), bool, len(ids))


class _Combined(IDSelector):
    _operator: ClassVar[np.ufunc]

    def __init__(self, *parts: IDSelector) -> None:
        if len(parts) != self._operator.nin:
            raise TypeError(f"{type(self).__name__} takes {self._operator.nin} selectors, not {len(parts)}")
        self._parts = [selector(part, f"each argument of {type(self).__name__}") for part in parts]
        self._pure = all(part._pure for part in parts)

    def _flags(self, ids: Ids) -> Flags:
        return np.asarray(self._operator(*(part._flags(ids) for part in self._parts)))

    def _first_flags(self, count: int) -> Flags:
        return np.asarray(self._operator(*(part._first_flags(count) for part in self._parts)))

    def _key(self) -> Hashable:
        return self._operator, *(part._key() for part in self._parts)


class IDSelectorNot(_Combined):
    _operator = np.logical_not


class IDSelectorAnd(_Combined):
    _operator = np.logical_and


class IDSelectorOr(_Combined):
    _operator = np.logical_or


class IDSelectorXOr(_Combined):
    _operator = np.logical_xor
