"""Make batches of rows from columns whose values carry their own types, as those of JSON Lines and Parquet do."""

import itertools
import re
from typing import Any, TypeAlias

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from sluicedb.core import sequences
from sluicedb.core.errors import InputError
from sluicedb.formats import text_cells, vector_columns
from sluicedb.formats.column_mapping import ColumnMapping, RowBatch
from sluicedb.store.schema import kinds
from sluicedb.store.schema.fields import SPARSE
from sluicedb.store.schema.kinds import KINDS, LIST, TIMES, ArrowType, Column
from sluicedb.store.schema.times import RowNamer

Values: TypeAlias = Column | list[Any]  # an Arrow array, or parsed JSON values


def to_batch(
    columns: dict[str, Values], count: int, mapping: ColumnMapping, name_row: RowNamer, progress: float
) -> RowBatch:
    """Convert the columns of `count` rows."""
    names = list(columns)
    id_column, vector_names = mapping.find_id(names), mapping.find_vector(names)
    if len(vector_names) > 1 or not mapping.is_searchable(names):
        raise mapping.no_vector_error(names)
    matrix = to_vectors(columns[vector_names[0]], vector_names[0], name_row) if vector_names else None
    fields = {}
    for column, name in mapping.field_names(names, [id_column, *vector_names]).items():
        if name == SPARSE:
            fields[name] = vector_columns.to_sparse(columns[column], column, name_row)
        else:
            values = _to_field(columns[column], column, mapping, name, name_row)
            if values.null_count < count or not mapping.is_absent_object(column):
                fields[name] = values
    ids = _to_field(columns[id_column], id_column, mapping, None, name_row) if id_column else None
    if ids is not None and ids.null_count:
        raise InputError(f"{name_row(pc.index(ids.is_null(), True).as_py())} has no id")
    return RowBatch(ids, matrix, fields, count, progress, name_row(0))


def to_vectors(values: Values, name: str, name_row: RowNamer) -> NDArray[Any]:
    """Convert a column of vectors, given as lists of numbers or as text, into a [rows, dim] array."""
    if isinstance(values, list):
        values = _number_lists(values) or _to_storable(values, name, name_row)
    values = sequences.plain_arrow(values)
    if values.type in (pa.large_string(), pa.null()):
        values = vector_columns.parse_lists(values.cast(pa.large_string()), name_row)
    element = getattr(values.type, "value_type", pa.string())
    if not (pa.types.is_floating(element) or pa.types.is_integer(element)):
        first = values[0].as_py()
        raise InputError(f"the column {name!r} must hold lists of numbers, but {name_row(0)} has {first!r:.40}")
    return vector_columns.to_matrix(values, name_row)


def _number_lists(rows: list[Any]) -> Column | None:
    """Quickly make an Arrow column of lists of plain numbers. Returns None if the rows are anything else."""
    if set(map(type, rows)) != {list}:
        return None
    numbers = list(itertools.chain.from_iterable(rows))
    if not set(map(type, numbers)) <= {int, float}:
        return None
    return pa.LargeListArray.from_arrays(np.cumsum([0, *map(len, rows)]), np.array(numbers, np.float64))


def _to_field(values: Values, column: str, mapping: ColumnMapping, name: str | None, name_row: RowNamer) -> Column:
    """Convert a column to the kind of its field `name`, or to ids if that is None.

    Text stays text, unless --type says otherwise or the field holds times, which JSON can only write as text.
    """
    kind, declared = mapping.kind(column, name), mapping.declared_kind(column, name)
    if isinstance(values, list):
        values = text_cells.restore_infinities(values) if kind in ("float", f"{LIST}float") else values
    elif declared and not _is_float_or_text(_element_type((values := sequences.plain_arrow(values)).type)):
        values = _cast(values, declared, column, name_row)  # first, because the given type may not be storable
    array = _to_storable(values, column, name_row)
    if kind and kind.startswith(LIST) and KINDS[array.type] == f"{LIST}null":
        return _cast(array, kind, column, name_row)
    if kind is None or KINDS[array.type] == kind or not (declared or kind.removeprefix(LIST) in TIMES):
        return array
    if KINDS[array.type] == "text":
        return text_cells.parse(array, kind, column, name_row)
    return _cast(array, kind, column, name_row) if declared or KINDS[array.type] == "list of text" else array


def _element_type(given: ArrowType) -> ArrowType:
    """The type of a list's or a dictionary's values. Any other type is its own."""
    return getattr(given, "value_type", given)


def _is_float_or_text(given: ArrowType) -> bool:
    """Floats and text have their own marks for a missing value, such as NaN, which a cast would not see."""
    return bool(pa.types.is_floating(given) or given == pa.large_string())


def _cast(values: Column, kind: str, column: str, name_row: RowNamer) -> Column:
    try:
        return text_cells.cast(values, kind, name_row)
    except ValueError as error:
        raise InputError(f"the column {column!r} cannot be read as {kind}: {error}") from None


def _can_be_declared(values: Values) -> bool:
    """Whether --type could make a column storable. Any JSON value can be text."""
    if isinstance(values, list):
        return True
    checks = pa.types.is_integer, pa.types.is_decimal, pa.types.is_temporal
    return any(check(_element_type(values.type)) for check in checks)


def _to_storable(values: Values, name: str, name_row: RowNamer) -> Column:
    """Convert a column as a collection's write would, with errors that name the place in the file."""
    try:
        return kinds.column(values, "\0")
    except (TypeError, ValueError) as error:
        # The column was given the name NUL. That, and any [row] after it, become the real name and a place in the file.
        text = re.sub(r"^\0\[(\d+)\](\[\d+\])?", lambda row: f"\0 at {name_row(int(row[1]))}", str(error))
        advice = "--type and --skip" if _can_be_declared(values) else "--skip"
        raise InputError(f"{text.replace(chr(0), f'the column {name!r}', 1)}; see {advice}") from None
