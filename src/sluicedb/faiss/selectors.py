"""Sets of ids, for searching or removing a part of an index."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
import xxhash
from numpy.typing import NDArray

from sluicedb.core.arrays import as_array, to_numpy
from sluicedb.core.errors import InputError, InputTypeError
from sluicedb.core.types import AnyArray
from sluicedb.faiss.common.arguments import Flags, Ids, IdsLike, id_array, integer, require_attribute
from sluicedb.faiss.common.errors import UnsupportedError
from sluicedb.faiss.idset import IdSet


class IDSelector:
    """The base of the selectors. Pass one to `remove_ids`, or to a search as the `sel` of its `params`."""

    __slots__ = ()

    # False if the selector runs the caller's code, which must not see removed ids nor run under the write lock.
    _pure = True

    def is_member(self, id: int) -> bool:
        """Test one id.

        Parameters
        ----------
        id : int

        Returns
        -------
        bool
            Whether the selector selects it.
        """
        return bool(self._contains(id_array([id], "id"))[0])

    def _contains(self, ids: Ids) -> Flags:
        """A new array that says which of these ids are selected."""
        raise UnsupportedError(f"{type(self).__name__} selects nothing; for a rule in Python use PyCallbackIDSelector")

    def _contains_range(self, count: int) -> Flags:
        """`_contains` for the ids from 0 to count - 1, which most selectors can answer faster."""
        return self._contains(np.arange(count))

    def _cache_key(self) -> Hashable:
        """A value that is equal for two selectors only if they select the same ids, so that a mask can be reused."""
        return object()


def check_selector(value: object, name: str) -> IDSelector:
    if not isinstance(value, IDSelector):
        raise InputTypeError(f"{name} must be an IDSelector, such as IDSelectorBatch(ids), not {type(value).__name__}")
    return value


class IDSelectorAll(IDSelector):
    """Selects every id."""

    def _contains(self, ids: Ids) -> Flags:
        return np.ones(len(ids), bool)

    def _cache_key(self) -> Hashable:
        return "all"


@dataclass(slots=True, eq=False)
class IDSelectorRange(IDSelector):
    """Selects a range of ids.

    Attributes
    ----------
    imin, imax : int
        The ids from `imin` up to but not including `imax` are selected.
    assume_sorted : bool
        Has no effect.
    """

    imin: int
    imax: int
    assume_sorted: bool = False

    def __post_init__(self) -> None:
        self.imin, self.imax = integer(self.imin, "imin"), integer(self.imax, "imax")

    def _contains(self, ids: Ids) -> Flags:
        return (ids >= self.imin) & (ids < self.imax)

    def _contains_range(self, count: int) -> Flags:
        flags = np.zeros(count, bool)
        flags[max(0, self.imin) : max(0, self.imax)] = True
        return flags

    def _cache_key(self) -> Hashable:
        return "range", self.imin, self.imax


class IDSelectorBatch(IDSelector):
    """Selects the ids in an array, which is copied.

    Parameters
    ----------
    *ids : array of int
        The array, or in Faiss's older form, its length and `swig_ptr` of it.

    Raises
    ------
    InputTypeError
        If an id is not an integer.
    """

    def __init__(self, *ids: IdsLike) -> None:
        members = id_array(_array_argument(ids, "ids"))
        self._set, self._digest = IdSet(members), _digest(members)

    def _contains(self, ids: Ids) -> Flags:
        return self._set.contains(ids)

    def _contains_range(self, count: int) -> Flags:
        return self._set.contains_range(count)

    def _cache_key(self) -> Hashable:
        return self._digest


class IDSelectorArray(IDSelector):
    """Selects the ids in an array. As in Faiss, the array is not copied, so a later change to it changes the set.

    Parameters
    ----------
    *ids : array of int
        The array, or in Faiss's older form, its length and `swig_ptr` of it.

    Raises
    ------
    InputTypeError
        If an id is not an integer.
    """

    def __init__(self, *ids: IdsLike) -> None:
        self._source = _array_argument(ids, "ids")
        id_array(self._source)  # so that bad ids raise here, and not in a search

    def _contains(self, ids: Ids) -> Flags:
        return IdSet(id_array(self._source)).contains(ids)

    def _contains_range(self, count: int) -> Flags:
        return IdSet(id_array(self._source)).contains_range(count)

    def _cache_key(self) -> Hashable:
        return _digest(id_array(self._source))


class IDSelectorBitmap(IDSelector):
    """Selects id i if bit i % 8 of byte i // 8 is set. As in Faiss, the array is not copied.

    Parameters
    ----------
    *bitmap : array of uint8, or bytes
        The bitmap, or in Faiss's older form, its length and `swig_ptr` of it. Ids beyond its end are not selected.

    Raises
    ------
    InputTypeError
        If the bitmap is not one-dimensional uint8.
    """

    def __init__(self, *bitmap: AnyArray | bytes | bytearray) -> None:
        source = _array_argument(bitmap, "bitmap")
        self._source = np.frombuffer(source, np.uint8) if isinstance(source, bytes | bytearray) else source
        array = self._bytes()
        if array.dtype != np.uint8 or array.ndim != 1:
            raise InputTypeError(
                f"bitmap must be one-dimensional uint8, such as np.packbits(mask, bitorder='little'), "
                f"not {array.dtype} of shape {array.shape}"
            )

    @property
    def n(self) -> int:
        """The bitmap's length in bytes."""
        return len(self._source)

    def _bytes(self) -> NDArray[np.uint8]:
        return np.ascontiguousarray(to_numpy(as_array(self._source, "bitmap")))

    def _contains(self, ids: Ids) -> Flags:
        """Id i is bit `i % 8` of byte `i // 8`, counted from the lowest bit, as in Faiss."""
        padded = np.append(self._bytes(), np.uint8(0))  # ids that are negative or too large read the extra byte
        byte = padded[np.minimum(ids.view(np.uint64) >> 3, len(padded) - 1).view(np.int64)]
        flags: Flags = (byte >> (ids.astype(np.uint8) & 7) & 1).view(bool)
        return flags

    def _contains_range(self, count: int) -> Flags:
        padded = np.append(self._bytes(), np.uint8(0))  # NumPy pads with zeros only if there is a byte to unpack
        return np.unpackbits(padded, count=count, bitorder="little").view(bool)

    def _cache_key(self) -> Hashable:
        return "bitmap", xxhash.xxh3_128_digest(self._bytes().data)


class PyCallbackIDSelector(IDSelector):
    """Selects the ids for which a function is true.

    Parameters
    ----------
    callback : callable
        Takes one id. It is called for every id of the index in every search.
    """

    _pure = False

    def __init__(self, callback: Callable[[int], object]) -> None:
        self._callback = require_attribute(callback, "__call__", "callback", "a function")

    def _contains(self, ids: Ids) -> Flags:
        return np.fromiter(map(self._callback, ids.tolist()), bool, len(ids))


class _LogicalSelector(IDSelector):
    """Combines the flags of other selectors with a NumPy function."""

    _operator: ClassVar[np.ufunc]

    def __init__(self, *parts: IDSelector) -> None:
        if len(parts) != self._operator.nin:
            raise InputTypeError(f"{type(self).__name__} takes {self._operator.nin} selectors, not {len(parts)}")
        self._parts = [check_selector(part, f"each argument of {type(self).__name__}") for part in parts]
        self._pure = all(part._pure for part in parts)

    def _contains(self, ids: Ids) -> Flags:
        return np.asarray(self._operator(*(part._contains(ids) for part in self._parts)))

    def _contains_range(self, count: int) -> Flags:
        return np.asarray(self._operator(*(part._contains_range(count) for part in self._parts)))

    def _cache_key(self) -> Hashable:
        return self._operator, *(part._cache_key() for part in self._parts)


class IDSelectorNot(_LogicalSelector):
    """Selects the ids that another selector does not.

    Parameters
    ----------
    *parts : IDSelector
        One selector.
    """

    _operator = np.logical_not


class IDSelectorAnd(_LogicalSelector):
    """Selects the ids that both of two selectors do.

    Parameters
    ----------
    *parts : IDSelector
        Two selectors.
    """

    _operator = np.logical_and


class IDSelectorOr(_LogicalSelector):
    """Selects the ids that either of two selectors does.

    Parameters
    ----------
    *parts : IDSelector
        Two selectors.
    """

    _operator = np.logical_or


class IDSelectorXOr(_LogicalSelector):
    """Selects the ids that exactly one of two selectors does.

    Parameters
    ----------
    *parts : IDSelector
        Two selectors.
    """

    _operator = np.logical_xor


class TranslatedSelector(IDSelector):
    """Applies a selector of a wrapper's ids to the ids of an index inside it, which `translate` turns into those."""

    def __init__(self, selector: IDSelector, translate: Callable[[Ids], Ids]) -> None:
        self._selector, self._translate, self._pure = selector, translate, False  # removed rows have no translation

    def _contains(self, ids: Ids) -> Flags:
        return self._selector._contains(self._translate(ids))


def _array_argument(given: tuple[Any, ...], name: str) -> Any:
    """The array from either form of a constructor's arguments: (array), or the older (n, swig_ptr(array))."""
    if len(given) == 1:
        return given[0]
    if len(given) != 2 or not hasattr(given[1], "__getitem__"):
        raise InputTypeError(f"pass {name} as an array, or its length and swig_ptr({name}); got {len(given)} arguments")
    if integer(given[0], f"the length of {name}") < 0:
        raise InputError(f"the length of {name} must not be negative, but is {given[0]}")
    return given[1][: given[0]]  # a length beyond the end is allowed, since callers often give a bitmap's in bits


def _digest(ids: Ids) -> Hashable:
    return "ids", xxhash.xxh3_128_digest(ids.data)
