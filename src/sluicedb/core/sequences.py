"""Take a column or a list in any of the forms that Python, NumPy, pandas, Polars and Arrow hand out.

None of those libraries but NumPy is imported here until a caller passes one of its objects.
"""

import sys
from collections import deque
from collections.abc import Iterable, KeysView, Mapping, Set, ValuesView
from typing import Any
from uuid import UUID

import numpy as np

BUILT_IN = frozenset({list, tuple, dict, str, int, float, np.ndarray})  # common types, which skip the slow checks
KEPT_EXTENSIONS = ("arrow.uuid", "arrow.json", "sluicedb.json", "sluicedb.decimal")  # a collection stores these
NOT_IN_ARROW = ("Object", "Int128", "UInt128")  # Polars types that cannot be converted to Arrow


def is_instance(value: object, library: str, *classes: str) -> bool:
    """`isinstance` for classes of a library, without importing it: a caller who has one of its objects has done so."""
    module = None if type(value) in BUILT_IN else sys.modules.get(library)
    return module is not None and isinstance(value, tuple(getattr(module, name) for name in classes))


def is_arrow(value: object) -> bool:
    """Whether a value is an Arrow array, chunked or not."""
    return is_instance(value, "pyarrow", "Array", "ChunkedArray")


def is_table(value: object) -> bool:
    """Whether a value is a data frame or an Arrow table."""
    return type(value) not in BUILT_IN and hasattr(type(value), "columns")


def is_sequence(value: Any) -> bool:
    """Whether a value is several values, and not a scalar, text, a dict or a table. Sets and iterators count."""
    if type(value) is list:
        return True
    if isinstance(value, str | int | bytes | bytearray | Mapping) or is_table(value) or getattr(value, "ndim", 1) == 0:
        return False
    if is_instance(value, "pyarrow", "Scalar"):
        return is_instance(value, "pyarrow", "ListScalar") and bool(value.is_valid)
    return isinstance(value, Iterable) or _exports_arrow(value)


def is_ordered(value: Any) -> bool:
    """Whether a value is a sequence with an order, so that its items can be lined up with rows."""
    return is_sequence(value) and (not isinstance(value, Set) or isinstance(value, KeysView))


def unbox(value: Any) -> Any:
    """Convert an Arrow scalar to Python's value. Anything else is returned as it is."""
    return value.as_py() if is_instance(value, "pyarrow", "Scalar") else value


def to_native(value: Any) -> Any:
    """Convert a column, a deque or a dict's view to a list, a NumPy array or an Arrow array as `plain_arrow` gives.

    Anything else is returned as it is.
    """
    if isinstance(value, list | tuple | np.ndarray) or is_table(value):
        return value
    if isinstance(value, KeysView | ValuesView | deque):
        return list(value)
    if is_arrow(value):
        return plain_arrow(value)
    if is_instance(value, "pyarrow", "ListScalar") and value.is_valid:
        return plain_arrow(value.values)
    if is_instance(value, "pandas", "Series", "Index") or is_instance(value, "pandas.api.extensions", "ExtensionArray"):
        return _from_pandas(value)
    if is_instance(value, "polars", "Series") and str(value.dtype) in NOT_IN_ARROW:
        return value.to_list()
    if _exports_arrow(value):
        import pyarrow as pa

        return plain_arrow(pa.chunked_array(value) if hasattr(value, "__arrow_c_stream__") else pa.array(value))
    return value


def to_list(values: Any) -> list[Any]:
    """Copy a sequence into a list of Python's values. NumPy's times stay NumPy's: `tolist` makes integers of some."""
    if type(values := to_native(values)) is list:
        return values.copy()
    if is_arrow(values):
        return list(values.to_pylist())
    has_times = isinstance(values, np.ndarray) and values.dtype.kind in "mMV"
    return list(values.tolist() if hasattr(values, "tolist") and not has_times else values)


def named_columns(table: Any) -> list[tuple[Any, Any]]:
    """The columns of a data frame or an Arrow table, each in its own library's form."""
    if hasattr(table, "items"):
        return list(table.items())
    if is_instance(table, "polars", "DataFrame"):
        return [(column.name, column) for column in table.get_columns()]
    import pyarrow as pa

    arrow = pa.table(table)
    columns = arrow.columns
    if is_instance(table, "duckdb", "DuckDBPyRelation"):
        columns = list(map(_from_duckdb, columns, map(str, table.types)))
    return list(zip(arrow.column_names, columns, strict=True))


def _from_duckdb(column: Any, sql_type: str) -> Any:
    """By default DuckDB hands JSON and UUIDs over as plain text. Give such a column Arrow's type for them."""
    import pyarrow as pa

    if isinstance(column.type, pa.BaseExtensionType):
        return column
    if sql_type == "JSON":
        return pa.json_(column.type).wrap_array(column)
    if sql_type == "UUID":
        return pa.uuid().wrap_array(pa.array([text and UUID(text).bytes for text in column.to_pylist()], pa.binary(16)))
    return column


def plain_arrow(array: Any) -> Any:
    """Decode an Arrow array's dictionaries, runs, views and extension types, at any depth.

    Text and lists get 64-bit offsets, so that chunks of any size can be joined.
    """
    import pyarrow as pa

    types, given = pa.types, array.type
    if types.is_primitive(given) or types.is_large_string(given):
        return array
    if isinstance(array, pa.ChunkedArray):
        return pa.chunked_array([plain_arrow(chunk) for chunk in array.chunks or [pa.nulls(0, given)]])
    if types.is_string(given) or types.is_string_view(given):
        return array.cast(pa.large_string())
    if types.is_dictionary(given):
        return plain_arrow(array.dictionary).take(array.indices)
    if types.is_run_end_encoded(given):
        rows = np.arange(array.offset, array.offset + len(array))
        return plain_arrow(array.values).take(array.run_ends.to_numpy().searchsorted(rows, "right"))
    if isinstance(array, pa.ExtensionArray):
        if given.extension_name == "arrow.bool8":
            return array.storage.cast(pa.bool_())
        if given.extension_name in KEPT_EXTENSIONS:
            return array
        # Integers stay wrapped, because they may stand for something else, as those of pandas' periods do.
        return array if types.is_integer(given.storage_type) else plain_arrow(array.storage)
    if types.is_struct(given) and given.num_fields:
        members = [plain_arrow(member) for member in array.flatten()]
        return pa.StructArray.from_arrays(members, [field.name for field in given], mask=array.is_null())
    if is_list(given) and not (types.is_fixed_size_list(given) and types.is_primitive(given.value_type)):
        return with_elements(array, plain_arrow(array.flatten()))
    return array


def is_list(given: Any) -> bool:
    """Whether an Arrow type is any kind of list."""
    from pyarrow import types

    kinds = types.is_list, types.is_large_list, types.is_fixed_size_list, types.is_list_view, types.is_large_list_view
    return any(is_kind(given) for is_kind in kinds)


def with_elements(lists: Any, elements: Any) -> Any:
    """Copy an Arrow array of lists, with `elements` in place of `lists.flatten()`."""
    import pyarrow as pa
    import pyarrow.compute as pc

    offsets = np.concatenate([[0], pc.list_value_length(lists).fill_null(0).to_numpy().cumsum(dtype=np.int64)])
    return pa.LargeListArray.from_arrays(offsets, elements, mask=lists.is_null() if lists.null_count else None)


def _exports_arrow(value: object) -> bool:
    return hasattr(value, "__arrow_c_stream__") or hasattr(value, "__arrow_c_array__")


def _from_pandas(column: Any) -> Any:
    """Convert a pandas column. Python objects stay in NumPy: Arrow's inference cuts nanoseconds and drops zones."""
    pandas, dtype = sys.modules["pandas"], column.dtype
    of_objects = isinstance(dtype, pandas.CategoricalDtype) and dtype.categories.dtype == object
    in_numpy = isinstance(dtype, np.dtype | pandas.SparseDtype) or isinstance(column, pandas.arrays.NumpyExtensionArray)
    if of_objects or in_numpy:
        return np.asarray(column)
    import pyarrow as pa

    return plain_arrow(pa.array(column))
