"""Convert a file's columns to ids, fields, vectors and sparse vectors, with errors that name the place in the file.

`to_batch` converts all the columns of JSON Lines and Parquet, whose values carry their own types. CSV has only text,
so its reader parses fields with `text_cells`, and uses this module for its vectors.
"""

import itertools
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any, TypeAlias

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from sluicedb.core import sequences
from sluicedb.core.errors import InputError, InputTypeError
from sluicedb.core.matrices import Matrices, holds_matrices, offsets_of
from sluicedb.formats import text_cells
from sluicedb.formats.cell_spellings import NUMPY_SCALAR
from sluicedb.formats.column_mapping import SPELT_KINDS, ColumnMapping, RowBatch, Vectors
from sluicedb.formats.json_text import parse_json, to_json, unique_keys
from sluicedb.store.schema import kinds, times
from sluicedb.store.schema.columns import id_column as to_ids
from sluicedb.store.schema.columns import sparse_column
from sluicedb.store.schema.fields import SPARSE
from sluicedb.store.schema.kinds import JSON, KINDS, LIST, TIMES, TYPES, ArrowType, Column
from sluicedb.store.schema.times import RowNamer

Values: TypeAlias = Column | list[Any]  # an Arrow array, or parsed JSON values
DECIMAL_COMMAS = r"[^.]*(\d,\d[^.]* | [^.]*\d,\d)[^.]*"


def to_batch(
    columns: dict[str, Values], count: int, mapping: ColumnMapping, name_row: RowNamer, progress: float
) -> RowBatch:
    """Convert the columns of `count` rows."""
    names = list(columns)
    id_column, vector_names = mapping.find_id(names), mapping.find_vector(names)
    if len(vector_names) > 1 or not mapping.is_searchable(names):
        raise mapping.no_vector_error(names)
    convert = to_optional_vectors if mapping.vectors_optional else to_vectors
    matrix = convert(columns[vector_names[0]], vector_names[0], name_row) if vector_names else None
    named = {name: to_named(columns[name], name, mapping, name_row) for name in mapping.find_named_vectors(names)}
    fields = {}
    for column, name in mapping.field_names(names, [id_column, *vector_names]).items():
        if name == SPARSE:
            fields[name] = to_sparse(columns[column], column, name_row)
        else:
            values = _to_field(columns[column], column, mapping, name, name_row)
            if values.null_count < count or not mapping.is_absent_object(column):
                fields[name] = values
    ids = _to_field(columns[id_column], id_column, mapping, None, name_row) if id_column else None
    if ids is not None and KINDS[ids.type] == JSON:  # as for a mix of integers and text
        with _named_errors(str(id_column), name_row, "--type"):
            to_ids(ids, None, "\0")
    if ids is not None and ids.null_count:
        raise InputError(f"{name_row(pc.index(ids.is_null(), True).as_py())} has no id")
    return RowBatch(ids, matrix, fields, count, progress, name_row(0), named)


def to_vectors(values: Values, name: str, name_row: RowNamer) -> NDArray[Any]:
    """Convert a column of vectors, given as lists of numbers or as text, into a [rows, dim] array."""
    if isinstance(values, list):
        values = _number_lists(values) or _to_storable(values, name, name_row)
    values = sequences.plain_arrow(values)
    if values.type in (pa.large_string(), pa.null()):
        values = parse_lists(values.cast(pa.large_string()), name_row)
    element = getattr(values.type, "value_type", pa.string())
    if not (pa.types.is_floating(element) or pa.types.is_integer(element)):
        first = values[0].as_py()
        advice = "; for named vectors, pass --vector-field for each" * isinstance(first, dict)
        raise InputError(f"the column {name!r} must hold lists of numbers, but {name_row(0)} has {first!r:.40}{advice}")
    return to_matrix(values, name_row)


def to_optional_vectors(values: Values, name: str, name_row: RowNamer) -> Vectors:
    """As `to_vectors`, but a row may have no value."""
    if isinstance(values, list):
        rows = [row for row, value in enumerate(values) if value is not None]
        present = [values[row] for row in rows]
    else:
        rows, present = (
            np.flatnonzero(np.asarray(values.is_valid())).tolist(),
            values.drop_null() if values.null_count else values,
        )
    if len(rows) == len(values):
        return to_vectors(values, name, name_row)
    found = dict(zip(rows, to_vectors(present, name, lambda at: name_row(rows[at])), strict=True)) if rows else {}
    return [found.get(row) for row in range(len(values))]


def to_named(values: Values, name: str, mapping: ColumnMapping, name_row: RowNamer) -> Vectors:
    """Convert the column of a named vector field."""
    return (to_matrices if name in mapping.matrix_fields else to_optional_vectors)(values, name, name_row)


def to_matrices(values: Values, name: str, name_row: RowNamer) -> Vectors:
    """Convert a column in which each row has no value, or a list of vectors, which may be written as JSON text."""
    if isinstance(values, list) or not holds_matrices((values := sequences.plain_arrow(values)).type):
        cells = [_to_vector_list(cell, name, row, name_row) for row, cell in enumerate(sequences.to_list(values))]
        lengths = np.array([-1 if cell is None else len(cell) for cell in cells])
        vectors = [vector for cell in cells for vector in cell or ()]
    else:
        lengths, vectors = pc.list_value_length(values).fill_null(-1).to_numpy(), pc.list_flatten(values)
    if not lengths.all():
        raise InputError(f"at {name_row(int((lengths == 0).argmax()))}, {name!r} has no vectors, and needs one or null")
    offsets = offsets_of(lengths.clip(0))

    def name_vector(at: int) -> str:
        row = int(offsets.searchsorted(at, "right")) - 1
        return f"{name_row(row)} (vector {at - offsets[row] + 1:,} of {name!r})"

    found = Matrices(to_vectors(vectors, name, name_vector) if len(vectors) else np.empty(0), offsets)
    return [matrix if len(matrix) else None for matrix in found]


def _to_vector_list(cell: Any, name: str, row: int, name_row: RowNamer) -> list[Any] | None:
    with suppress(ValueError, RecursionError):
        cell = parse_json(cell) if isinstance(cell, str) else cell
        if cell is None or (isinstance(cell, list) and all(isinstance(vector, list) for vector in cell)):
            return cell
    raise InputError(f"at {name_row(row)}, {name!r} must be a matrix, such as [[1, 2], [3, 4]], not {cell!r:.40}")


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

    Text stays text, unless --type says otherwise or the field holds a kind that JSON can only write as text.
    """
    kind, declared = mapping.kind(column, name), mapping.declared_kind(column, name)
    held = JSON if kind == JSON else mapping.stored_kinds.get(name or "")
    if isinstance(values, list):
        values = text_cells.restore_infinities(values) if kind in ("float", f"{LIST}float") else values
    elif declared == "text" and pa.types.is_nested((values := sequences.plain_arrow(values)).type):
        values = _to_json_texts(values, column)
    elif kind == JSON and (values := sequences.plain_arrow(values)).type == pa.large_string():
        return text_cells.parse(values, JSON, column, name_row)
    elif declared and declared != JSON:
        element = _element_type((values := sequences.plain_arrow(values)).type)
        # The given type may not be storable, so it is cast first. Floats and text are not, because they have their own
        # marks for a missing value, such as NaN, which a cast would not see.
        if not (pa.types.is_floating(element) or element == pa.large_string()):
            values = _cast(values, declared, column, name_row)
    array = _to_storable(values, column, name_row, held if kind == JSON or not declared else None)
    if kind == JSON:
        return kinds.widen(array, JSON)
    if kind and kind.startswith(LIST) and KINDS[array.type] == f"{LIST}null":
        return _cast(array, kind, column, name_row)
    if kind is None or KINDS[array.type] == kind or not (declared or kind.removeprefix(LIST) in (*TIMES, *SPELT_KINDS)):
        return array
    if (
        KINDS[array.type] == "text" and kind == "bytes"
    ):  # as JSON has them; the words for a missing value are base64 too
        return text_cells.parse(array, kind, column, name_row, missing=None)
    if KINDS[array.type] == "text":
        return text_cells.parse(array, kind, column, name_row)
    return _cast(array, kind, column, name_row) if declared or KINDS[array.type] == "list of text" else array


def _to_json_texts(values: Column, column: str) -> Column:
    """Write each struct, map or list as JSON."""
    try:
        return pa.array([None if row is None else to_json(row) for row in _to_objects(values)], pa.large_string())
    except (TypeError, ValueError) as error:
        raise InputError(f"the column {column!r} cannot be read as text: {error}; see --skip") from None


def _to_objects(values: Column) -> list[Any]:
    """Convert Arrow values to those of JSON. Times and decimals become text, with every digit."""
    given = (values := sequences.plain_arrow(values)).type
    if pa.types.is_map(given):
        pairs = _to_objects(map_entries(values))
        return [row if row is None else unique_keys([tuple(pair.values()) for pair in row]) for row in pairs]
    if pa.types.is_struct(given):
        members = {member.name: _to_objects(each) for member, each in zip(given, values.flatten(), strict=True)}
        rows: list[Any] = [{name: each[row] for name, each in members.items()} for row in range(len(values))]
    elif sequences.is_list(given):
        elements = iter(_to_objects(values.flatten()))
        rows = [list(itertools.islice(elements, length)) for length in kinds.list_lengths(values)]
    elif pa.types.is_temporal(given):
        rows = times.as_text(values).to_pylist()
    elif pa.types.is_floating(given) or pa.types.is_integer(given) or given in (pa.bool_(), pa.null()):
        rows = [None if row != row else row for row in values.to_pylist()]
    elif given == TYPES["uuid"]:
        rows = values.to_pylist()
    else:
        rows = values.cast(pa.large_string()).to_pylist()
    return [row if valid else None for row, valid in zip(rows, values.is_valid().to_pylist(), strict=True)]


def map_entries(maps: Column) -> Column:
    """View maps as lists of structs of a key and a value, for which Arrow has more functions."""
    return maps.cast(pa.list_(pa.struct([maps.type.key_field, maps.type.item_field])))


def _element_type(given: ArrowType) -> ArrowType:
    """The type of a list's or a dictionary's values. Any other type is its own."""
    return getattr(given, "value_type", given)


def _cast(values: Column, kind: str, column: str, name_row: RowNamer) -> Column:
    try:
        return text_cells.cast(values, kind, name_row)
    except ValueError as error:
        raise InputError(f"the column {column!r} cannot be read as {kind}: {error}") from None


def _to_storable(values: Values, name: str, name_row: RowNamer, held: str | None = None) -> Column:
    """Convert a column as a collection's write would, with errors that name the place in the file."""
    castable = pa.types.is_integer, pa.types.is_temporal  # and any JSON value can be text
    type_helps = isinstance(values, list) or any(is_type(_element_type(values.type)) for is_type in castable)
    with _named_errors(name, name_row, "--type and --skip" if type_helps else "--skip"):
        return kinds.column(values, "\0", held)


@contextmanager
def _named_errors(name: str, name_row: RowNamer, advice: str) -> Iterator[None]:
    """Reword errors about a column that was given the name NUL, with its real name and the place of any [row]."""
    try:
        yield
    except (TypeError, ValueError) as error:
        text = re.sub(r"^\0\[(\d+)\](\[\d+\])?", lambda row: f"\0 at {name_row(int(row[1]))}", str(error))
        raise InputError(f"{text.replace(chr(0), f'the column {name!r}', 1)}; see {advice}") from None


def parse_lists(cells: Column, name_row: RowNamer) -> Column:
    """Parse text such as "[1, 2]", "1,2" or "[1 2]" into lists of numbers."""
    if pc.match_substring(cells, "np.").true_count:
        cells = pc.replace_substring_regex(cells, NUMPY_SCALAR + r"([^()]*)\)", r"\1")
    bare = pc.utf8_trim(cells.fill_null(""), "[](){} \t\r\n")
    if (row := pc.index(bare, "").as_py()) >= 0:
        raise InputError(f"{name_row(row)} has no vector")
    commas = pc.any(pc.match_substring(bare, ",")).as_py()
    if (row := pc.index(text_cells.matches(bare, DECIMAL_COMMAS), True).as_py()) >= 0:
        raise InputError(f"the vector at {name_row(row)} may have decimal commas; write numbers as 0.25")
    split = pc.split_pattern(bare, ",") if commas else pc.ascii_split_whitespace(bare)
    texts = pc.ascii_trim_whitespace(split.flatten())
    try:
        return pa.ListArray.from_arrays(split.offsets, texts.cast(pa.float64()))
    except pa.ArrowInvalid:
        at = text_cells.first_failure(texts, lambda part: part.cast(pa.float64()))
        place = name_row(pc.list_parent_indices(split)[at].as_py())
        raise InputError(f"the vector at {place} has {texts[at].as_py()!r:.40}, which is not a number") from None


def to_matrix(lists: Column, name_row: RowNamer) -> NDArray[Any]:
    """Turn lists of numbers, which must be equally long and without nulls, into a [rows, dim] array."""
    widths = kinds.list_lengths(lists)
    if not widths.all():
        raise InputError(f"{name_row(int(widths.argmin()))} has no vector")
    if len(odd := np.flatnonzero(widths != widths[0])):
        raise InputError(f"{name_row(int(odd[0]))} has {widths[odd[0]]} components, but {name_row(0)} has {widths[0]}")
    values = lists.flatten()
    if values.null_count:
        row = pc.index(values.is_null(), True).as_py() // widths[0]
        raise InputError(f"the vector at {name_row(row)} has a null or NaN")
    return np.asarray(values.to_numpy(zero_copy_only=False)).reshape(len(lists), -1)


def to_sparse(values: Any, name: str, name_row: RowNamer | None) -> Column:
    """Make a column of sparse vectors from JSON text, parsed JSON or Arrow."""
    if sequences.is_arrow(values := sequences.to_native(values)) and values.type == pa.large_string():
        values = values.to_pylist()
    try:
        if isinstance(values, list):
            values = [_sparse_vector(value, row) for row, value in enumerate(values)]
        return sparse_column(values)
    except (TypeError, ValueError) as error:
        start = re.compile(r"^sparse(\[(\d+)\])?")
        problem = start.sub(lambda at: f" at {name_row(int(at[2]))}" if name_row and at[2] else "", str(error))
        raise InputError(f"the sparse vector in {name!r}{problem}") from None


def _sparse_vector(value: Any, row: int) -> Any:
    """Parse one sparse vector. JSON can only write the indices of {"7": 0.5} as text, so they become integers."""
    try:
        value = parse_json(value or "null") if isinstance(value, str) else value
    except ValueError as error:
        raise InputError(f"sparse[{row}] is not valid JSON ({error})") from None
    if not isinstance(value, dict | None):
        raise InputTypeError(f'sparse[{row}] must be an object, such as {{"7": 0.5}}, not {value!r:.40}')
    integer = text_cells.PATTERNS["integer"]
    return value and {int(key) if re.fullmatch(integer, key) else key: each for key, each in value.items()}
