"""The kinds of value that a field can hold, and how Python's and Arrow's values become columns of them.

The names of the kinds are part of the stored format.
"""

import itertools
from datetime import date, datetime
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from sluicedb.core import sequences
from sluicedb.core.arrays import is_tensor
from sluicedb.core.errors import InputError, InputTypeError
from sluicedb.store.schema import times
from sluicedb.store.schema.times import RowNamer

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
TIMES = ("date", "timestamp", "timestamp with zone")
TYPES = SCALARS | {LIST + name: pa.list_(element) for name, element in SCALARS.items()}
KINDS = {arrow: name for name, arrow in TYPES.items()}
CLASSES = {type(None): "null", bool: "boolean", int: "integer", float: "float", str: "text", date: "date"}
ALLOWED = "numbers, text, booleans, dates, timestamps and flat lists of those can be stored"
PLAIN = frozenset({type(None), bool, int, str, date})
NUMBER_CODES = "?bhilqBHILQefd"  # of the NumPy types that Arrow has too
TAKE = pc.get_function("take")


def taken(values: Any, rows: NDArray[np.int64]) -> Any:
    """`values.take(rows)` for a table or a column. On a few rows, that method spends half its time on its arguments."""
    return TAKE.call([values, pa.array(rows)])


def single_array(values: Column) -> Column:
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
    """A value as Python's own type. NaN and the other marks for a missing value become None.

    A time that cannot be kept exactly is a ValueError, whose message follows the name of the value.
    """
    if type(value) in PLAIN:
        return value
    if isinstance(value, float):
        return None if value != value else float(value)
    if isinstance(value, list | tuple):
        return list(value) if PLAIN.issuperset(map(type, value)) else [plain(element) for element in value]
    if isinstance(value, datetime | np.datetime64 | np.timedelta64):
        return None if value != value else value if isinstance(value, np.timedelta64) else times.exact(value)
    if isinstance(value, np.generic):
        return value if isinstance(value, np.void | np.longdouble | np.clongdouble) else plain(value.item())
    if isinstance(value, np.ndarray) and not value.ndim:
        return None if np.ma.is_masked(value) else plain(value[()])
    if is_tensor(value):
        return plain(value.tolist())
    if sequences.is_instance(value, "pyarrow", "Scalar"):
        return _from_arrow(sequences.plain_arrow(pa.repeat(value, 1)), lambda _: "", "")[0].as_py()
    if sequences.is_arrow(values := sequences.to_native(value)):
        return _from_arrow(single_array(values), lambda _: "", "").to_pylist()
    if isinstance(values, list | range | np.ndarray):
        return plain(sequences.to_list(values))
    return None if type(value).__name__ == "NAType" else value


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
    raise InputTypeError(f"{name} is a {'nested list' if isinstance(value, list) else type(value).__name__}; {ALLOWED}")


def column(values: Any, name: str) -> Column:
    """A sequence or array of any sort as one Arrow array whose type is in `TYPES`."""
    if isinstance(values, list | range):
        return _from_python(list(values), name)
    if not sequences.is_ordered(values):
        raise InputTypeError(
            f"{name} must be a list or an array with a value for each row, not {type(values).__name__}"
        )

    def place(row: int) -> str:
        return f"{name}[{row}]"

    try:
        values = sequences.to_native(values)
        if type(values) is np.ndarray and values.ndim == 1 and values.dtype.kind == "M":
            return times.from_numpy(values, place)
        if isinstance(values, np.ndarray) and values.ndim == 1 and values.dtype.char in NUMBER_CODES:
            values = pa.array(values.astype(values.dtype.newbyteorder("="), copy=False))
        elif not sequences.is_arrow(values):
            return _from_python(sequences.to_list(values), name)
        return _from_arrow(single_array(values), place, name)
    except pa.ArrowInvalid as error:
        raise InputError(f"{name} cannot be stored exactly: {error}") from None


def _common_kind(values: list[Any], name: str) -> str:
    common = "null"
    for row, value in enumerate(values):
        kind = CLASSES.get(type(value)) or kind_of(value, f"{name}[{row}]")  # which spares making the name
        if (both := unify(common, kind)) is None:
            raise InputTypeError(f"{name}[{row}] is {kind} ({value!r:.60}), but earlier values are {common}")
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
        given, values = values, []
        try:
            values.extend(map(plain, given))
        except (TypeError, ValueError) as error:
            error_class = TypeError if isinstance(error, TypeError) else ValueError
            raise error_class(f"{name}[{len(values)}]{error}") from None
        kind = _common_kind(values, name)
    try:
        return pa.array(values, TYPES[kind], from_pandas=kind == "float")  # which makes NaN a missing value
    except (OverflowError, ValueError):
        for row, value in enumerate(values):
            try:
                pa.scalar(value, TYPES[kind])
            except (OverflowError, ValueError) as error:
                raise InputError(f"{name}[{row}] is {value!a:.60}, which cannot be stored as {kind}: {error}") from None
        raise


def _from_arrow(array: Column, place: RowNamer, name: str) -> Column:
    """From one array that `plain_arrow` has been through."""
    types, given = pa.types, array.type
    if sequences.is_list(given) and not sequences.is_list(given.value_type):
        elements = _from_arrow(array.flatten(), element_namer(array, place), name)
        return sequences.with_elements(array, elements).cast(pa.list_(elements.type))
    elif types.is_null(given) or types.is_boolean(given):
        return array
    elif types.is_integer(given):
        return _cast(array, "integer")
    elif types.is_floating(given):
        array = _cast(array, "float")
        return pc.if_else(missing, None, array) if (missing := pc.is_nan(array)).true_count else array
    elif types.is_large_string(given):
        array.validate(full=True)
        return array
    elif types.is_date(given) or types.is_timestamp(given):
        return times.from_arrow(array, place)
    raise InputTypeError(f"{name} has the type {given}; {ALLOWED}")


def element_namer(lists: Column, place: RowNamer) -> RowNamer:
    """Names the row that an element of `lists.flatten()` is in."""
    return lambda at: place(int(pc.list_value_length(lists).fill_null(0).to_numpy().cumsum().searchsorted(at, "right")))


def _cast(array: Column, kind: str) -> Column:
    return array if array.type == TYPES[kind] else array.cast(TYPES[kind])
