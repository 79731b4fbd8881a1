"""The kinds of value that a metadata field can hold, and the conversion of a caller's values to Arrow columns.

A kind is a name such as "integer" or "list of text", and stands for one Arrow type. The names are part of the stored
format. A value that no other kind holds, such as a dict, is of the kind "json", and so is a mix of kinds.
"""

import itertools
from collections.abc import Mapping
from contextlib import suppress
from datetime import date, datetime
from decimal import Decimal
from typing import Any
from uuid import UUID

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from sluicedb.core import sequences
from sluicedb.core.arrays import is_tensor
from sluicedb.core.errors import InputError, InputTypeError
from sluicedb.store.schema import json_text, nested, nested_arrays, nested_values, times
from sluicedb.store.schema.nested_values import ALLOWED
from sluicedb.store.schema.runs import Column as Column
from sluicedb.store.schema.runs import Positions as Positions
from sluicedb.store.schema.runs import single_array as single_array
from sluicedb.store.schema.runs import take_rows as take_rows
from sluicedb.store.schema.times import RowNamer

ArrowTable = Any
ArrowType = Any

JSON = "json"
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
TYPES |= {"bytes": pa.large_binary(), "uuid": pa.uuid(), "decimal": nested.DECIMAL, JSON: nested.JSON}
KINDS = {arrow: name for name, arrow in TYPES.items()}
KIND_OF_CLASS = {type(None): "null", bool: "boolean", int: "integer", float: "float", str: "text", date: "date"}
KIND_OF_CLASS |= {bytes: "bytes", UUID: "uuid", dict: JSON}
STORABLE_CLASSES = frozenset({type(None), bool, int, str, date})  # whose values need no conversion
NESTED_BLOCK = 2**15  # structs that are converted at a time, which takes several times their memory
NUMPY_NUMBER_CODES = "?bhilqBHILQefd"  # of the NumPy types that Arrow has too


def unify(first: str, second: str) -> str:
    """Return the narrowest kind that can hold the values of both kinds."""
    if first == second or "null" in (first, second):
        return first if second == "null" else second
    if first.startswith(LIST) and second.startswith(LIST):
        return _list_of(unify(first.removeprefix(LIST), second.removeprefix(LIST)))
    return "float" if {first, second} == {"integer", "float"} else JSON


def would_round(values: Column, kind: str) -> bool:
    """Whether a plain column has integers that would change as this kind."""
    if not (kind.endswith("float") and KINDS[values.type].endswith("integer")):
        return False
    try:
        values.cast(TYPES[kind])
    except pa.ArrowInvalid:
        return True
    return False


def widen(values: Column, kind: str) -> Column:
    """Convert a plain column to a kind that holds its own."""
    if values.type == TYPES[kind]:
        return values
    if values.null_count == len(values):
        return pa.nulls(len(values), TYPES[kind])
    return _as_json(single_array(values)) if kind == JSON else values.cast(TYPES[kind], safe=False)


def _as_json(values: Column) -> Column:
    if not pa.types.is_list(values.type):
        return nested_arrays.of_scalars(values)
    return nested_arrays.of_containers(values, list_lengths(values), _as_json(values.flatten()))


def array(values: list[Any], kind: str, name_row: RowNamer = str) -> Column:
    """Make an array of Python's values, which must be of this kind."""
    if kind == JSON:
        return nested_values.encode(values, name_row, to_python)
    if kind in ("decimal", "uuid"):
        stored = [None if value is None else str(value) if kind == "decimal" else value.bytes for value in values]
        return TYPES[kind].wrap_array(pa.array(stored, TYPES[kind].storage_type))
    return pa.array(values, TYPES[kind], from_pandas=kind == "float")  # `from_pandas` turns NaN into null


def storage(values: Column) -> Column:
    """A column as one array without any extension type, for which Arrow has few functions."""
    return getattr(values := single_array(values), "storage", values)


def to_python(value: Any) -> Any:
    """Convert a NumPy, Arrow, pandas or torch value to Python's own type. NaN, NaT and NA become None.

    A time that cannot be kept exactly raises an error whose message starts " is ...", so that the caller can put the
    value's name before it.
    """
    if type(value) in STORABLE_CLASSES or type(value) is dict:
        return value
    if isinstance(value, float):
        return None if value != value else float(value)
    if isinstance(value, list | tuple):
        try:
            return list(value if STORABLE_CLASSES.issuperset(map(type, value)) else map(to_python, value))
        except RecursionError:
            raise InputError(f" is nested more than {nested_values.MAX_DEPTH} deep") from None
    if isinstance(value, Decimal):
        return None if value.is_nan() else value
    if isinstance(value, bytearray | memoryview):
        return bytes(value)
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
    if isinstance(value, list):
        return JSON if any(isinstance(each, list) for each in value) else _list_of(_common_kind(value, name))
    if isinstance(value, Decimal | Mapping):
        return "decimal" if isinstance(value, Decimal) else JSON
    for known, kind in KIND_OF_CLASS.items():
        if isinstance(value, known):
            return kind
    raise InputTypeError(f"{name} is a {type(value).__name__}; {ALLOWED}")


def column(values: Any, name: str, held: str | None = None) -> Column:
    """Convert any sequence or array to one Arrow array whose type is in `TYPES`. Errors call it `name`.

    `held` is the kind of the field that the values are for. If it is or becomes "json", integers stay integers.
    If it is "text", Arrow's JSON stays text.
    """
    if isinstance(values, list | range):
        return _from_python(list(values), name, held)
    if not sequences.is_ordered(values):
        raise InputTypeError(
            f"{name} must be a list or an array with a value for each row, not {type(values).__name__}"
        )

    def convert(arrow: Column, first: int) -> Column:
        return _from_arrow(single_array(arrow), lambda row: f"{name}[{first + row}]", name)

    try:
        values = sequences.to_native(values)
        if type(values) is np.ndarray and values.ndim == 1 and values.dtype.kind == "M":
            return times.from_numpy(values, lambda row: f"{name}[{row}]")
        if isinstance(values, np.ndarray) and values.ndim == 1 and values.dtype.char in NUMPY_NUMBER_CODES:
            values = pa.array(values.astype(values.dtype.newbyteorder("="), copy=False))
        elif not sequences.is_arrow(values):
            return _from_python(sequences.to_list(values), name, held)
        if held == "text" and isinstance(values.type, pa.JsonType):
            values = sequences.plain_arrow(storage(values))
        if len(values) > NESTED_BLOCK and (pa.types.is_struct(values.type) or pa.types.is_map(values.type)):
            return pa.concat_arrays(
                [convert(values[at : at + NESTED_BLOCK], at) for at in range(0, len(values), NESTED_BLOCK)]
            )
        return convert(values, 0)
    except pa.ArrowInvalid as error:
        raise InputError(f"{name} cannot be stored exactly: {error}") from None


def _list_of(element: str) -> str:
    return LIST + element if element in SCALARS else JSON


def _common_kind(values: list[Any], name: str) -> str:
    """Return the kind that holds all the values, or raise an error that names the first that cannot be stored."""
    common = "null"
    for row, value in enumerate(values):
        kind = KIND_OF_CLASS.get(type(value)) or kind_of(value, f"{name}[{row}]")  # the name is slow to format
        if kind != common and (common := unify(common, kind)) == JSON:
            break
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


def _from_python(given: list[Any], name: str, held: str | None = None) -> Column:
    """Convert a list of Python objects. An error names the first row that cannot be stored."""
    values = given
    if (kind := JSON if held == JSON else _uniform_kind(values)) is None:
        values = []
        try:
            values.extend(map(to_python, given))
        except (TypeError, ValueError) as error:
            error_class = InputTypeError if isinstance(error, TypeError) else InputError
            raise error_class(f"{name}[{len(values)}]{error}") from None
        kind = _common_kind(values, name)
    if kind != JSON and not (kind.endswith("float") and unify(held or kind, kind) == JSON):
        with suppress(OverflowError, ValueError):  # "json" holds any integer exactly, and names any text that is bad
            return array(values, kind)
    return array(values, JSON, lambda row: f"{name}[{row}]")


def _from_arrow(array: Column, name_row: RowNamer, name: str) -> Column:
    """Cast an array from `sequences.plain_arrow` to the type of its kind, with NaN as null."""
    types, given = pa.types, array.type
    if sequences.is_list(given):
        elements = _from_arrow(array.flatten(), element_namer(array, name_row), name)
        if KINDS[elements.type] not in SCALARS:
            return nested_arrays.of_containers(array, list_lengths(array), _as_json(elements))
        return sequences.with_elements(array, elements).cast(pa.list_(elements.type))
    elif types.is_null(given) or types.is_boolean(given):
        return array
    elif types.is_integer(given):
        too_large = given == pa.uint64() and (pc.max(array).as_py() or 0) >= 2**63
        return nested_values.encode(array.to_pylist(), name_row, to_python) if too_large else _cast(array, "integer")
    elif types.is_floating(given):
        array = _cast(array, "float")
        return pc.if_else(missing, None, array) if (missing := pc.is_nan(array)).true_count else array
    elif types.is_large_string(given):
        array.validate(full=True)
        return array
    elif types.is_date(given) or types.is_timestamp(given):
        return times.from_arrow(array, name_row)
    elif given in (pa.binary(), pa.large_binary(), pa.binary_view()) or types.is_fixed_size_binary(given):
        return _cast(array, "bytes")
    elif types.is_decimal(given):
        return nested.DECIMAL.wrap_array(array.cast(pa.large_string()))
    elif given in (TYPES["uuid"], nested.DECIMAL, nested.JSON):
        return array
    elif isinstance(given, pa.JsonType):
        parsed = [_parse_json(text, row, name_row) for row, text in enumerate(array.storage.to_pylist())]
        return nested_values.encode(parsed, name_row, to_python)
    elif types.is_struct(given):
        if len({member.name for member in given}) < given.num_fields:
            raise InputError(f"{name} has a member twice, so it cannot be stored as dicts")
        members = [_as_json(_from_arrow(member, name_row, name)) for member in array.flatten()]
        return nested_arrays.of_structs(array, members)
    elif types.is_map(given):
        return _from_maps(array, name_row, name)
    raise InputTypeError(f"{name} has the type {given}; {ALLOWED}")


def _from_maps(maps: Column, name_row: RowNamer, name: str) -> Column:
    """Convert Arrow's maps to dicts."""
    entries = sequences.plain_arrow(maps.cast(pa.list_(pa.struct([maps.type.key_field, maps.type.item_field]))))
    (keys, items), counts, name_entry = (
        entries.flatten().flatten(),
        list_lengths(entries),
        element_namer(entries, name_row),
    )
    if keys.type != TYPES["text"]:
        raise InputTypeError(f"{name} has the type {maps.type}, but the keys of a dict must be text")
    keys = _from_arrow(keys, name_entry, name)
    pairs = np.sort(np.arange(len(maps)).repeat(counts) * len(keys) + keys.dictionary_encode().indices.to_numpy())
    if len(twice := pairs[1:][pairs[1:] == pairs[:-1]]):
        raise InputError(f"{name_row(int(twice[0]) // len(keys))} has a key twice, so it cannot be stored as a dict")
    return nested_arrays.of_containers(maps, counts, _as_json(_from_arrow(items, name_entry, name)), keys)


def _parse_json(text: str | None, row: int, name_row: RowNamer) -> Any:
    try:
        return None if text is None else json_text.loads(text)
    except (ValueError, RecursionError) as error:
        raise InputError(f"{name_row(row)} cannot be read as JSON: {error}") from None


def element_namer(lists: Column, name_row: RowNamer) -> RowNamer:
    """Return a function that names the row to which an element of `lists.flatten()` belongs."""
    return lambda element: name_row(int(list_lengths(lists).cumsum().searchsorted(element, "right")))


def list_lengths(lists: Column) -> NDArray[Any]:
    """The length of each list in a column, with 0 for a null."""
    return np.asarray(pc.list_value_length(lists).fill_null(0).to_numpy())


def _cast(array: Column, kind: str) -> Column:
    return array if array.type == TYPES[kind] else array.cast(TYPES[kind])
