"""The kinds of value that a field can hold, and how Python's and Arrow's values become columns of them.

The names of the kinds are part of the stored format.
"""

import itertools
from collections.abc import Mapping, Set
from datetime import date, datetime
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from sluicedb.arrays import is_tensor

Column = Any  # a pyarrow.Array or ChunkedArray
ArrowTable = Any
ArrowType = Any

LIST = "list of "
SCALARS = {
    "null": pa.null(),
    "boolean": pa.bool_(),
    "integer": pa.int64(),
    "float": pa.float64(),
    "text": pa.large_string(),
    "date": pa.date32(),
    "timestamp": pa.timestamp("us"),
    "timestamp with zone": pa.timestamp("us", "UTC"),
}
TYPES = SCALARS | {LIST + name: pa.list_(element) for name, element in SCALARS.items()}
KINDS = {arrow: name for name, arrow in TYPES.items()}
CLASSES = {type(None): "null", bool: "boolean", int: "integer", float: "float", str: "text", date: "date"}
ALLOWED = "numbers, text, booleans, dates, timestamps and flat lists of those can be stored"
PLAIN = frozenset({type(None), bool, int, str, date})
TAKE = pc.get_function("take")


def taken(values: Any, rows: NDArray[np.int64]) -> Any:
    """`values.take(rows)` for a table or a column. On a few rows, that method spends half its time on its arguments."""
    return TAKE.call([values, pa.array(rows)])


def whole(values: Column) -> Column:
    """One array. `combine_chunks` would copy even a single chunk."""
    if not isinstance(values, pa.ChunkedArray):
        return values
    return values.chunk(0) if values.num_chunks == 1 else values.combine_chunks()


def unify(first: str, second: str) -> str | None:
    """The kind that holds both, if there is one."""
    if first == second or "null" in (first, second):
        return first if second == "null" else second
    if first.startswith(LIST) and second.startswith(LIST):
        element = unify(first.removeprefix(LIST), second.removeprefix(LIST))
        return element and LIST + element
    return "float" if {first, second} == {"integer", "float"} else None


def plain(value: Any) -> Any:
    """A value as Python's own type. NaN and the other marks for a missing value become None."""
    if type(value) in PLAIN:
        return value
    if isinstance(value, np.datetime64):
        value = value.item() if np.datetime_data(value.dtype)[0] == "D" else value.astype("M8[us]").item()
    elif isinstance(value, np.generic | np.ndarray) or is_tensor(value):
        value = list(value) if value.ndim and not is_tensor(value) else value.tolist()
    if isinstance(value, list | tuple):
        return list(value) if PLAIN.issuperset(map(type, value)) else [plain(element) for element in value]
    missing = value != value if isinstance(value, float | datetime) else type(value).__name__ == "NAType"
    return None if missing else value


def kind_of(value: Any, name: str) -> str:
    """The kind of a `plain` value."""
    if type(value) in CLASSES:
        return CLASSES[type(value)]
    if isinstance(value, datetime):
        return "timestamp" if value.utcoffset() is None else "timestamp with zone"
    if isinstance(value, list) and not any(isinstance(element, list) for element in value):
        return LIST + _common_kind(value, name)
    for known, kind in CLASSES.items():
        if isinstance(value, known):
            return kind
    raise TypeError(f"{name} is a {'nested list' if isinstance(value, list) else type(value).__name__}; {ALLOWED}")


def column(values: Any, name: str) -> Column:
    """A sequence or array of any sort as one Arrow array whose type is in `TYPES`."""
    if isinstance(values, list | range):
        return _from_python(list(values), name)
    if isinstance(values, str | bytes | Mapping | Set) or not hasattr(values, "__len__"):
        raise TypeError(f"{name} must be a list or an array with a value for each row, not {type(values).__name__}")
    if is_tensor(values):
        values = values.tolist()
    try:
        if isinstance(values, np.ndarray) and values.ndim == 1 and values.dtype.kind in "biufM":
            values = pa.array(values.astype(values.dtype.newbyteorder("="), copy=False))
        elif hasattr(values, "__arrow_c_stream__") and getattr(values, "dtype", None) != np.dtype(object):
            values = pa.chunked_array(values)
        elif not isinstance(values, pa.Array):
            return _from_python(values.tolist() if hasattr(values, "tolist") else list(values), name)
        return _from_arrow(whole(values), name)
    except pa.ArrowInvalid as error:
        raise ValueError(f"{name} cannot be stored exactly: {error}") from None


def _common_kind(values: list[Any], name: str) -> str:
    common = "null"
    for row, value in enumerate(values):
        kind = CLASSES.get(type(value)) or kind_of(value, f"{name}[{row}]")  # which spares making the name
        if (both := unify(common, kind)) is None:
            raise TypeError(f"{name}[{row}] is {kind} ({value!r:.60}), but earlier values are {common}")
        common = both
    return common


def _evident_kind(values: list[Any]) -> str | None:
    """The kind of values that are all of one plain class, or all lists of one."""
    classes, prefix = set(map(type, values)) - {type(None)}, ""
    if classes == {list}:
        classes, prefix = set(map(type, itertools.chain.from_iterable(filter(None, values)))) - {type(None)}, LIST
    # Lists of floats are not evident: those of nothing but NaN have no kind yet.
    if len(classes) == 1 and classes <= (PLAIN if prefix else CLASSES.keys()):
        return prefix + CLASSES[classes.pop()]
    return None


def _from_python(values: list[Any], name: str) -> Column:
    if (kind := _evident_kind(values)) is None:
        values = [plain(value) for value in values]
        kind = _common_kind(values, name)
    try:
        array = pa.array(values, TYPES[kind], from_pandas=kind == "float")  # which makes NaN a missing value
    except (OverflowError, ValueError):
        for row, value in enumerate(values):
            try:
                pa.scalar(value, TYPES[kind])
            except (OverflowError, ValueError) as error:
                raise ValueError(f"{name}[{row}] is {value!a:.60}, which cannot be stored as {kind}: {error}") from None
        raise
    return _from_arrow(array, name) if kind.endswith("zone") else array  # in UTC, it may lie beyond the year 9999


def _from_arrow(array: Column, name: str) -> Column:
    types, given = pa.types, array.type
    if types.is_dictionary(given):
        return _from_arrow(array.dictionary_decode(), name)
    if types.is_list(given) or types.is_large_list(given) or types.is_fixed_size_list(given):
        elements = _from_arrow(array.flatten(), name)
        if not types.is_list(elements.type):
            lengths = pc.list_value_length(array).fill_null(0).to_numpy()
            offsets = pa.array(np.concatenate([[0], np.cumsum(lengths)]), pa.int32())
            return pa.ListArray.from_arrays(offsets, elements, mask=array.is_null())
    elif types.is_null(given) or types.is_boolean(given):
        return array
    elif types.is_integer(given):
        return _cast(array, "integer")
    elif types.is_floating(given):
        array = _cast(array, "float")
        return pc.if_else(missing, None, array) if (missing := pc.is_nan(array)).true_count else array
    elif types.is_string(given) or types.is_large_string(given) or types.is_string_view(given):
        array.validate(full=True)
        return _cast(array, "text")
    elif types.is_date(given) or types.is_timestamp(given):
        array = _cast(array, "date" if types.is_date(given) else "timestamp with zone" if given.tz else "timestamp")
        try:
            pc.min_max(array).as_py()
        except (OverflowError, ValueError):
            raise ValueError(f"{name} has a time outside the years 1 to 9999") from None
        return array
    raise TypeError(f"{name} has the type {given}; {ALLOWED}")


def _cast(array: Column, kind: str) -> Column:
    return array if array.type == TYPES[kind] else array.cast(TYPES[kind])
