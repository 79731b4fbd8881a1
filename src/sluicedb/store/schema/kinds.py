"""The kinds of value that a metadata field can hold, and the conversion of a caller's values to Arrow columns.

A kind is a name such as "integer" or "list of text", and stands for one Arrow type. The names are part of the stored
format.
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
Positions = NDArray[np.int64]  # indexes into a collection's rows, a part's rows or a batch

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
KIND_OF_CLASS = {type(None): "null", bool: "boolean", int: "integer", float: "float", str: "text", date: "date"}
ALLOWED = "numbers, text, booleans, dates, timestamps and flat lists of those can be stored"
STORABLE_CLASSES = frozenset({type(None), bool, int, str, date})  # whose values need no conversion
NUMPY_NUMBER_CODES = "?bhilqBHILQefd"  # of the NumPy types that Arrow has too
TAKE = pc.get_function("take")


def take_rows(values: Any, rows: Positions) -> Any:
    """Do `values.take(rows)` on a table or a column. For a few rows, that method spends half its time on parsing."""
    return TAKE.call([values, pa.array(rows)])


def single_array(values: Column) -> Column:
    """Return a column as one array. Unlike `combine_chunks`, this does not copy a column of one chunk."""
    if not isinstance(values, pa.ChunkedArray):
        return values
    return values.chunk(0) if values.num_chunks == 1 else values.combine_chunks()


def unify(first: str, second: str) -> str | None:
    """Return the kind that can hold the values of both kinds, or None if there is none."""
    if first == second or "null" in (first, second):
        return first if second == "null" else second
    if first.startswith(LIST) and second.startswith(LIST):
        element = unify(first.removeprefix(LIST), second.removeprefix(LIST))
        return element and LIST + element
    return "float" if {first, second} == {"integer", "float"} else None


def to_python(value: Any) -> Any:
    """Convert a NumPy, Arrow, pandas or torch value to Python's own type. NaN, NaT and NA become None.

    A time that cannot be kept exactly raises an error whose message starts " is ...", so that the caller can put the
    value's name before it.
    """
    if type(value) in STORABLE_CLASSES:
        return value
    if isinstance(value, float):
        return None if value != value else float(value)
    if isinstance(value, list | tuple):
        return list(value if STORABLE_CLASSES.issuperset(map(type, value)) else map(to_python, value))
    if isinstance(value, datetime | np.datetime64 | np.timedelta64):
        return None if value != value else value if isinstance(value, np.timedelta64) else times.to_python_time(value)
    if isinstance(value, np.generic):
        return value if isinstance(value, np.void | np.longdouble | np.clongdouble) else to_python(value.item())
    if isinstance(value, np.ndarray) and not value.ndim:
        return None if np.ma.is_masked(value) else to_python(value[()])
    if is_tensor(value):
        return to_python(value.tolist())
    if sequences.is_instance(value, "pyarrow", "Scalar"):
        return _from_arrow(sequences.plain_arrow(pa.repeat(value, 1)), lambda _: "", "")[0].as_py()
    if sequences.is_arrow(values := sequences.to_native(value)):
        return _from_arrow(single_array(values), lambda _: "", "").to_pylist()
    if isinstance(values, list | range | np.ndarray):
        return to_python(sequences.to_list(values))
    return None if type(value).__name__ == "NAType" else value


def kind_of(value: Any, name: str) -> str:
    """Return the kind of a value from `to_python`. `name` is what an error calls the value."""
    if type(value) in KIND_OF_CLASS:
        return KIND_OF_CLASS[type(value)]
    if isinstance(value, datetime):
        return "timestamp" if value.utcoffset() is None else "timestamp with zone"
    if isinstance(value, list) and not any(isinstance(element, list) for element in value):
        return LIST + _common_kind(value, name)
    for known, kind in KIND_OF_CLASS.items():
        if isinstance(value, known):
            return kind
    raise InputTypeError(f"{name} is a {'nested list' if isinstance(value, list) else type(value).__name__}; {ALLOWED}")


def column(values: Any, name: str) -> Column:
    """Convert any sequence or array to one Arrow array whose type is in `TYPES`. Errors call it `name`."""
    if isinstance(values, list | range):
        return _from_python(list(values), name)
    if not sequences.is_ordered(values):
        raise InputTypeError(
            f"{name} must be a list or an array with a value for each row, not {type(values).__name__}"
        )

    def name_row(row: int) -> str:
        return f"{name}[{row}]"

    try:
        values = sequences.to_native(values)
        if type(values) is np.ndarray and values.ndim == 1 and values.dtype.kind == "M":
            return times.from_numpy(values, name_row)
        if isinstance(values, np.ndarray) and values.ndim == 1 and values.dtype.char in NUMPY_NUMBER_CODES:
            values = pa.array(values.astype(values.dtype.newbyteorder("="), copy=False))
        elif not sequences.is_arrow(values):
            return _from_python(sequences.to_list(values), name)
        return _from_arrow(single_array(values), name_row, name)
    except pa.ArrowInvalid as error:
        raise InputError(f"{name} cannot be stored exactly: {error}") from None


def _common_kind(values: list[Any], name: str) -> str:
    """Return the kind that holds all the values, or raise an error that names the first that does not fit."""
    common = "null"
    for row, value in enumerate(values):
        kind = KIND_OF_CLASS.get(type(value)) or kind_of(value, f"{name}[{row}]")  # the name is slow to format
        if (both := unify(common, kind)) is None:
            raise InputTypeError(f"{name}[{row}] is {kind} ({value!r:.60}), but earlier values are {common}")
        common = both
    return common


def _uniform_kind(values: list[Any]) -> str | None:
    """Find the kind quickly if the values are all of one storable class, or are all lists of one. Otherwise None."""
    classes, prefix = set(map(type, values)) - {type(None)}, ""
    if classes == {list}:
        classes, prefix = set(map(type, itertools.chain.from_iterable(filter(None, values)))) - {type(None)}, LIST
    # Lists of floats take the slow path, because lists that hold only NaN have no element kind yet.
    if len(classes) == 1 and classes <= (STORABLE_CLASSES if prefix else KIND_OF_CLASS.keys()):
        return prefix + KIND_OF_CLASS[classes.pop()]
    return None


def _from_python(values: list[Any], name: str) -> Column:
    """Convert a list of Python objects. An error names the first row that cannot be stored."""
    if (kind := _uniform_kind(values)) is None:
        given, values = values, []
        try:
            values.extend(map(to_python, given))
        except (TypeError, ValueError) as error:
            error_class = InputTypeError if isinstance(error, TypeError) else InputError
            raise error_class(f"{name}[{len(values)}]{error}") from None
        kind = _common_kind(values, name)
    try:
        return pa.array(values, TYPES[kind], from_pandas=kind == "float")  # `from_pandas` turns NaN into null
    except (OverflowError, ValueError):
        for row, value in enumerate(values):
            try:
                pa.scalar(value, TYPES[kind])
            except (OverflowError, ValueError) as error:
                raise InputError(f"{name}[{row}] is {value!a:.60}, which cannot be stored as {kind}: {error}") from None
        raise


def _from_arrow(array: Column, name_row: RowNamer, name: str) -> Column:
    """Cast an array from `sequences.plain_arrow` to the type of its kind, with NaN as null."""
    types, given = pa.types, array.type
    if sequences.is_list(given) and not sequences.is_list(given.value_type):
        elements = _from_arrow(array.flatten(), element_namer(array, name_row), name)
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
        return times.from_arrow(array, name_row)
    raise InputTypeError(f"{name} has the type {given}; {ALLOWED}")


def element_namer(lists: Column, name_row: RowNamer) -> RowNamer:
    """Return a function that names the row to which an element of `lists.flatten()` belongs."""
    return lambda element: name_row(int(list_lengths(lists).cumsum().searchsorted(element, "right")))


def list_lengths(lists: Column) -> NDArray[Any]:
    """The length of each list in a column, with 0 for a null."""
    return np.asarray(pc.list_value_length(lists).fill_null(0).to_numpy())


def _cast(array: Column, kind: str) -> Column:
    return array if array.type == TYPES[kind] else array.cast(TYPES[kind])
