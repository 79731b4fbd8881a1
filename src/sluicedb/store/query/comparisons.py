"""Apply one test to values of one kind. Each class keeps its values in the form in which they are quickest to test.

A *place* is where a mask is made: on the host, or on a GPU that keeps its own copy of numbers and of the codes of text.
NumPy and torch share the operators that this takes, and none of them makes the host wait for a GPU.
"""

import functools
import operator
from collections.abc import Callable
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from sluicedb.backends.protocols.backend import Backend
from sluicedb.core.arrays import Array
from sluicedb.core.sizes import cdiv
from sluicedb.store.query import operands
from sluicedb.store.query.operands import COMPARISONS
from sluicedb.store.schema import kinds
from sluicedb.store.schema.kinds import TIMES, Column
from sluicedb.store.schema.paths import BIG_INTEGER, Leaves

Place = Backend | None  # None is the host
Mask = NDArray[np.bool_]

SAMPLE = 2**13  # how many values are looked at to decide whether text repeats itself
FEW_OPERANDS = 4  # up to this many are compared one by one, and more are looked up in a set
ARROW_FUNCTIONS = {"$gt": "greater", "$gte": "greater_equal", "$lt": "less", "$lte": "less_equal"}


def put(array: NDArray[Any], place: Place) -> Array:
    return array if place is None else place.put(array)


class TestedValues:
    """The `Leaves` of one part, ready for any number of tests."""

    def __init__(self, leaves: Leaves, count: int) -> None:
        self._leaves, self._count = leaves, count
        self._copies: dict[tuple[str, Backend], Array] = {}

    def rows(self, test: str, values: tuple[Any, ...], place: Place) -> Array | None:
        """Return a new mask of the rows that have a value that passes, or None if none can."""
        kind, _, rows, in_list = self._leaves
        if test == "$prefix" or (test == "$contains" and not in_list):
            values = values if kind == "text" and isinstance(values[0], str) else ()
        else:
            test, values = operands.convert("$in" if test == "$contains" else test, values, kind)
        if not values:
            return None
        if rows is None:
            return self._passing(test, values, place)
        mask = np.zeros(self._count, bool)
        mask[rows[self._passing(test, values, None)]] = True
        return put(mask, place)

    def _passing(self, test: str, values: tuple[Any, ...], place: Place) -> Array:
        """Return a new mask of the values that pass a test whose operands are of their kind."""
        raise NotImplementedError

    def _kept(self, name: str, place: Backend, make: Callable[[], NDArray[Any]]) -> Array:
        """An array that is copied to a device once."""
        if (name, place) not in self._copies:
            self._copies[name, place] = place.put(make())
        return self._copies[name, place]


class _Numbers(TestedValues):
    """Numbers, booleans and times, as an array of floats or of the narrowest integers that hold them."""

    def __init__(self, leaves: Leaves, count: int) -> None:
        super().__init__(leaves, count)
        values = leaves.values
        self._present = unpack_bits(values.is_valid()) if values.null_count else None
        self._numbers = _as_numbers(values)
        if leaves.kind != "float":
            self._range = int(self._numbers.min()), int(self._numbers.max())
            self._numbers = self._numbers.astype(_narrowest(*self._range), copy=False)

    def _passing(self, test: str, values: tuple[Any, ...], place: Place) -> Array:
        if len(values) > FEW_OPERANDS:
            return put(_is_in(self._leaves.values, values), place)
        if self._leaves.kind in TIMES:
            values = tuple(_as_numbers(pa.array(values, self._leaves.values.type)).tolist())
        numbers = self._numbers if place is None else self._kept("numbers", place, lambda: self._numbers)
        masks = (self._compare(numbers, COMPARISONS.get(test, operator.eq), value) for value in values)
        mask = functools.reduce(operator.ior, masks)
        if (present := self._present) is not None:
            mask &= present if place is None else self._kept("present", place, lambda: present)
        return mask

    def _compare(self, numbers: Array, compare: Callable[[Any, Any], Any], value: Any) -> Array:
        if self._leaves.kind == "float":
            return compare(numbers, value)
        lowest, highest = self._range
        if lowest <= value <= highest:
            return compare(numbers, int(value))
        # Every number gives the same answer, and torch would wrap a value that their type cannot hold.
        return numbers >= lowest if compare(lowest, value) else numbers < lowest


class _Strings(TestedValues):
    """Text, bytes and UUIDs. Values that repeat are dictionary-encoded, so that each is tested once."""

    def __init__(self, leaves: Leaves, count: int) -> None:
        super().__init__(leaves, count)
        values = kinds.storage(leaves.values)
        self._values, self._codes = values, None
        if len(values) >= SAMPLE and _repeats(values):
            coded = values.dictionary_encode("encode")
            self._values = coded.dictionary
            self._codes = coded.indices.to_numpy().astype(_narrowest(0, len(coded.dictionary)))

    def _passing(self, test: str, values: tuple[Any, ...], place: Place) -> Array:
        values = tuple(value.bytes for value in values) if self._leaves.kind == "uuid" else values
        if test == "$in":
            mask = _is_in(self._values, values)
        elif test in COMPARISONS:
            operand = pa.scalar(values[0], self._values.type)
            mask = unpack_bits(pc.call_function(ARROW_FUNCTIONS[test], [self._values, operand]))
        else:
            mask = unpack_bits((pc.starts_with if test == "$prefix" else pc.match_substring)(self._values, values[0]))
        if (stored := self._codes) is None:
            return put(mask, place)
        codes = stored if place is None else self._kept("codes", place, lambda: stored.astype(np.int32))
        if len(passing := mask.nonzero()[0]) <= 1:
            return codes == (int(passing[0]) if len(passing) else -1)
        return mask.take(codes) if place is None else place.put(mask)[codes]


class _Decimals(TestedValues):
    """Decimals and big integers, as each value's rank among the distinct ones."""

    def __init__(self, leaves: Leaves, count: int) -> None:
        super().__init__(leaves, count)
        coded = kinds.storage(leaves.values).dictionary_encode()
        decimals = np.array(leaves.values.type.wrap_array(coded.dictionary).to_pylist(), object)
        self._sorted, ranks = np.unique(decimals, return_inverse=True)
        self._ranks = _Numbers(Leaves("integer", pa.array(ranks, pa.int64()).take(coded.indices), None), count)

    def _passing(self, test: str, values: tuple[Any, ...], place: Place) -> Array:
        wanted = np.array(values, object)
        lower, upper = self._sorted.searchsorted(wanted), self._sorted.searchsorted(wanted, "right")
        if test == "$in":
            return self._ranks._passing(test, tuple(lower[lower < upper].tolist()) or (-1,), place)
        first_above = int((upper if test in ("$gt", "$lte") else lower)[0])
        return self._ranks._passing("$gte" if test in ("$gt", "$gte") else "$lt", (first_above,), place)


def prepare(leaves: Leaves, count: int) -> TestedValues:
    """Get ready to test some values of a part that has `count` rows."""
    if leaves.kind in ("decimal", BIG_INTEGER):
        return _Decimals(leaves, count)
    return _Strings(leaves, count) if leaves.kind in ("text", "bytes", "uuid") else _Numbers(leaves, count)


def _repeats(values: Column) -> bool:
    """Whether values repeat among neighbours, as the source of a document's chunks does, or across the column."""
    steps = 1, len(values) // SAMPLE
    return any(2 * len(values[: step * SAMPLE : step].unique()) <= SAMPLE for step in steps)


def _as_numbers(values: Column) -> NDArray[Any]:
    """Convert a column to NumPy's numbers, with 0 for a null. A time is its count of days or microseconds."""
    if pa.types.is_temporal(values.type):
        values = values.view(pa.int32() if values.type == pa.date32() else pa.int64())
    if pa.types.is_boolean(values.type):
        return unpack_bits(values).view(np.int8)
    return np.asarray((values.fill_null(0) if values.null_count else values).to_numpy())


def _narrowest(lowest: int, highest: int) -> np.dtype[Any]:
    """The narrowest signed type for a range. `~n` is `-n - 1`, which fits the same signed types as n does."""
    return np.min_scalar_type(min(-1, lowest, ~highest))


def _is_in(values: Column, wanted: tuple[Any, ...]) -> Mask:
    """Mask the values that equal one of those wanted."""
    if len(wanted) == 1:
        return unpack_bits(pc.equal(values, pa.scalar(wanted[0], values.type)))
    wanted += (-0.0,) if values.type == pa.float64() and 0 in wanted else ()  # Arrow's sets compare bits
    return unpack_bits(pc.is_in(values, pa.array(wanted, values.type)))


def unpack_bits(flags: Column) -> Mask:
    """Convert Arrow booleans to NumPy's, with null as False. Arrow's own conversion is ten times slower.

    An Arrow array of booleans is two bitmaps, validity and values, with the lowest bit first. Both start at the bit
    `flags.offset`, and the first is absent if nothing is null.
    """
    if not len(flags):
        return np.zeros(0, bool)
    flags = kinds.single_array(flags)
    valid, bits = (None if buffer is None else np.frombuffer(buffer, np.uint8) for buffer in flags.buffers())
    assert bits is not None
    size = cdiv(flags.offset + len(flags), 8)
    packed = bits[:size] if valid is None else bits[:size] & valid[:size]
    return np.unpackbits(packed, bitorder="little")[flags.offset :][: len(flags)].view(bool)
