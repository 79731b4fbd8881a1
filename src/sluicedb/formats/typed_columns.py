"""Make rows of columns whose values carry their own types, as those of JSON Lines and Parquet do."""

import itertools
import re
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from sluicedb.core import sequences
from sluicedb.core.errors import InputError
from sluicedb.formats import text_cells
from sluicedb.formats import vector_columns as vectors
from sluicedb.formats.column_mapping import Layout, Piece
from sluicedb.store.schema import kinds
from sluicedb.store.schema.fields import SPARSE
from sluicedb.store.schema.kinds import KINDS, LIST, TIMES, Column
from sluicedb.store.schema.times import RowNamer


def piece(columns: dict[str, Any], count: int, layout: Layout, place: RowNamer, progress: float) -> Piece:
    names = list(columns)
    id_column, vector_columns, matrix = layout.find_id(names), layout.find_vector(names), None
    if len(vector_columns) > 1 or not layout.is_searchable(names):
        raise layout.no_vector(names)
    if vector_columns:
        matrix = dense(columns[vector_columns[0]], vector_columns[0], place)
    fields = {}
    for column, name in layout.field_names(names, [id_column, *vector_columns]).items():
        if name == SPARSE:
            fields[name] = vectors.sparse(columns[column], column, place)
        else:
            values = _field(columns[column], column, layout, name, place)
            if values.null_count < count or not layout.is_absent_object(column):
                fields[name] = values
    ids = _field(columns[id_column], id_column, layout, None, place) if id_column else None
    if ids is not None and ids.null_count:
        raise InputError(f"{place(pc.index(ids.is_null(), True).as_py())} has no id")
    return Piece(ids, matrix, fields, count, progress, place(0))


def dense(values: Any, name: str, place: RowNamer) -> NDArray[Any]:
    """A column of vectors, as lists of numbers or as text."""
    if isinstance(values, list):
        values = _number_lists(values) or _column(values, name, place)
    values = sequences.plain_arrow(values)
    if values.type in (pa.large_string(), pa.null()):
        values = vectors.lists(values.cast(pa.large_string()), place)
    element = getattr(values.type, "value_type", pa.string())
    if not (pa.types.is_floating(element) or pa.types.is_integer(element)):
        raise InputError(
            f"the column {name!r} must hold lists of numbers, but {place(0)} has {values[0].as_py()!r:.40}"
        )
    return vectors.matrix(values, place)


def _number_lists(rows: list[Any]) -> Column | None:
    """None if they are anything else."""
    if set(map(type, rows)) != {list}:
        return None
    numbers = list(itertools.chain.from_iterable(rows))
    if not set(map(type, numbers)) <= {int, float}:
        return None
    return pa.LargeListArray.from_arrays(np.cumsum([0, *map(len, rows)]), np.array(numbers, np.float64))


def _field(values: Any, column: str, layout: Layout, name: str | None, place: RowNamer) -> Column:
    """Text stays text, unless an option says otherwise or the field holds times, which JSON can only write so."""
    kind, declared = layout.kind(column, name), layout.declared_kind(column, name)
    if isinstance(values, list):
        values = text_cells.with_infinities(values) if kind in ("float", f"{LIST}float") else values
    elif declared and not _is_float_or_text(text_cells.element_type((values := sequences.plain_arrow(values)).type)):
        values = _cast(values, declared, column, place)  # first, because it may not be storable as it is
    array = _column(values, column, place)
    if kind and kind.startswith(LIST) and KINDS[array.type] == f"{LIST}null":
        return _cast(array, kind, column, place)
    if kind is None or KINDS[array.type] == kind or not (declared or kind.removeprefix(LIST) in TIMES):
        return array
    if KINDS[array.type] == "text":
        return text_cells.converted(array, kind, column, place)
    return _cast(array, kind, column, place) if declared or KINDS[array.type] == "list of text" else array


def _is_float_or_text(given: Any) -> bool:
    """These have their own marks for a missing value, which a cast would not see."""
    return bool(pa.types.is_floating(given) or given == pa.large_string())


def _cast(values: Column, kind: str, column: str, place: RowNamer) -> Column:
    try:
        return text_cells.cast(values, kind, place)
    except ValueError as error:
        raise InputError(f"the column {column!r} cannot be read as {kind}: {error}") from None


def _can_be_declared(values: Any) -> bool:
    """Whether --type could make a column storable. Any JSON value can be text."""
    if isinstance(values, list):
        return True
    element = text_cells.element_type(values.type)
    checks = pa.types.is_integer, pa.types.is_decimal, pa.types.is_temporal
    return any(check(element) for check in checks)


def _column(values: Any, name: str, place: RowNamer) -> Column:
    try:
        return kinds.column(values, "\0")
    except (TypeError, ValueError) as error:
        # The placeholder, and any row after it, become the column and a place in the file.
        text = re.sub(r"^\0\[(\d+)\](\[\d+\])?", lambda row: f"\0 at {place(int(row[1]))}", str(error))
        advice = "--type and --skip" if _can_be_declared(values) else "--skip"
        raise InputError(f"{text.replace(chr(0), f'the column {name!r}', 1)}; see {advice}") from None
