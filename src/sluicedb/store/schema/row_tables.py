"""Split a table of whole rows into the arguments of `add`. This undoes what `Records.to_arrow` does.

Only the columns are sorted out here. Their values are converted and checked as those of any other write are.
"""

import re
from collections import Counter
from collections.abc import Container, Mapping, Sequence
from contextlib import suppress
from typing import Any

import pyarrow as pa

from sluicedb.core import sequences
from sluicedb.core.errors import InputError, InputTypeError
from sluicedb.store.schema import runs
from sluicedb.store.schema.columns import id_column, index_columns
from sluicedb.store.schema.fields import DEFAULT_VECTOR, Schema, check_field_names, unknown_name_error
from sluicedb.store.schema.kinds import Column
from sluicedb.store.schema.vectors import drop_missing

CLASH_PREFIX = "metadata."  # put before the name of a field that another column of a result has
ROW_COLUMNS = ("id", "vector", "text", "sparse")
METADATA = "metadata"
VECTOR_NAMES = ("vector", "embedding", "vectors", "embeddings", "emb", "values")  # the usual ones, in files
EMBEDDING_WIDTH = 32  # a list of this many floats looks like a vector under any name
ARGUMENTS = ("vectors", "metadata", "text", "sparse")


def needs_prefix(name: str, taken: Container[str]) -> bool:
    """Whether a field's column gets CLASH_PREFIX. The field "metadata.id" does too, or it would be read as "id"."""
    return name in taken or re.sub(f"^(?:{re.escape(CLASH_PREFIX)})+", "", name) in taken


def holds_rows(value: Any) -> bool:
    """Whether a write's first argument is a table or a list of dicts, and not ids."""
    if isinstance(value, list | tuple):
        return bool(value) and isinstance(value[0], Mapping)
    return sequences.is_table(value) or isinstance(value, pa.RecordBatchReader)


def split(schema: Schema, table: Any, *given: Any) -> tuple[Any, ...]:
    """Return the ids, vectors, metadata, text and sparse vectors. `given` has the caller's own last four, or None."""
    own = (*ROW_COLUMNS, *schema.vectors)
    split_table = _split_dicts if isinstance(table, list | tuple) else _split_columns
    columns, metadata = split_table(schema, table, own)
    vectors = {name: columns[name] for name in (DEFAULT_VECTOR, *schema.vectors) if name in columns}
    if DEFAULT_VECTOR in vectors and schema.vectors and (named := _members(vectors[DEFAULT_VECTOR])):
        vectors = _unique([each for each in vectors.items() if each[0] != DEFAULT_VECTOR] + named)
    if DEFAULT_VECTOR in vectors and not schema.vectors:
        present = drop_missing(vectors[DEFAULT_VECTOR], len(columns["id"]))[0]
        if present is not None and not present.all():
            raise InputError(
                f"row {int(present.argmin())} of the table has no vector. If that is meant, take the column out of the "
                'table and pass it as vectors={"vector": column}. Nothing was written.'
            )
    return combined((columns["id"], vectors or None, metadata, columns.get("text"), columns.get("sparse")), given)


def check_no_stray_vectors(schema: Schema, fields: Mapping[str, Column]) -> None:
    """For a table that gave no vectors, raise if a column that would become a new field looks like them."""
    for name, column in fields.items():
        if name in schema.fields or not len(values := runs.present(column)[1]):
            continue
        if _looks_like_vector(name, values[0].as_py()):
            declare = f"call add_field({name!r}, sluicedb.Vector(dim)) first"
            raise InputError(
                f"the table has no column of vectors, but {name!r} looks like one. To search by it, "
                f"{'' if schema.dim == 0 else 'rename it to vector, or '}{declare}. To keep it as metadata, pass "
                "vectors={}. Nothing was written."
            )


def _looks_like_vector(name: str, value: object) -> bool:
    usual = name.casefold() in VECTOR_NAMES
    if isinstance(value, str):  # as a CSV file holds one
        return usual and value.startswith("[")
    if not isinstance(value, list) or not value:
        return False
    found = set(map(type, value))
    return found <= {int, float} and (usual or (float in found and len(value) >= EMBEDDING_WIDTH))


def combined(from_table: Sequence[Any], given: Sequence[Any]) -> tuple[Any, ...]:
    """Complete the five arguments that a table holds with those, after the ids, that were given beside it."""
    arguments = list(from_table)
    for at, (name, value) in enumerate(zip(ARGUMENTS, given, strict=False), 1):
        if value is not None and arguments[at] is not None:
            raise InputError(f"the table has {name} already, so {name}= cannot be given too. Nothing was written.")
        arguments[at] = arguments[at] if value is None else value
    return tuple(arguments)


def _split_columns(schema: Schema, table: Any, own: Sequence[str]) -> tuple[dict[str, Any], dict[Any, Any] | None]:
    """Return those of a table's columns that are in `own`, and its fields."""
    if sequences.is_instance(table, "polars", "LazyFrame"):
        table = table.collect()
    named = sequences.named_columns(table)
    if sequences.is_instance(table, "pandas", "DataFrame") and "id" in table.index.names and "id" not in table.columns:
        named.append(("id", table.index.get_level_values("id")))
    columns = _unique(named)
    if "id" not in columns:
        error = unknown_name_error("column", "id", list(map(str, columns)))
        raise InputError(f"a table of rows needs their ids, but {error}")
    columns["id"] = id_column(_as_held(columns["id"], schema.ids), schema.ids)
    fields = [(_field_name(name, own), values) for name, values in columns.items() if name not in own]
    fields += index_columns(table, columns["id"])
    if METADATA in columns and METADATA not in schema.fields and (members := _members(columns[METADATA])) is not None:
        fields = [each for each in fields if each[0] != METADATA] + members
    fields = [(name, _as_held(values, schema.fields.get(name))) for name, values in fields]
    return {name: columns[name] for name in own if name in columns}, _unique(fields) or None


def _as_held(column: Any, kind: str | None) -> Any:
    """Polars has no UUIDs, and makes bytes of them. Turn those back where the collection holds UUIDs."""
    if kind == "uuid" and sequences.is_instance(column, "polars", "Series") and str(column.dtype) == "Binary":
        with suppress(pa.ArrowInvalid):  # some are not 16 bytes long
            return pa.uuid().wrap_array(column.to_arrow().cast(pa.binary(16)))
    return column


def _members(column: Any) -> list[tuple[Any, Any]] | None:
    """A column for each member of a column of structs or dicts. None if it holds anything else."""
    if sequences.is_arrow(column := sequences.to_native(column)):
        if not pa.types.is_struct(column.type):
            return None
        return list(zip([member.name for member in column.type], column.flatten(), strict=True))
    if getattr(column, "ndim", 1) != 1:
        return None
    rows = sequences.to_list(column)
    if not all(isinstance(row, Mapping | None) for row in rows):
        return None
    names = dict.fromkeys(name for row in rows for name in row or ())
    check_field_names(list(names))  # before a list is made for each, since there may be too many
    return [(name, [row.get(name) if row else None for row in rows]) for name in names]


def _split_dicts(schema: Schema, rows: Any, own: Sequence[str]) -> tuple[dict[str, Any], list[dict[Any, Any]] | None]:
    """As `_split_columns`, but the fields stay a dict for each row."""
    metadata = []
    for at, row in enumerate(rows):
        if not isinstance(row, Mapping):
            raise InputTypeError(f"row {at} must be a dict, as the first is, not {type(row).__name__}")
        if "id" not in row:
            raise InputError(f"row {at} has no 'id'. Nothing was written.")
        fields = [(_field_name(name, own), value) for name, value in row.items() if name not in own]
        if isinstance(members := row.get(METADATA, ()), Mapping | None) and METADATA not in schema.fields:
            fields = [each for each in fields if each[0] != METADATA] + list((members or {}).items())
        metadata.append(_unique(fields))
    columns = {name: [row.get(name) for row in rows] for name in own}
    held = {name: values for name, values in columns.items() if name == "id" or any(one is not None for one in values)}
    return held, metadata if any(metadata) else None


def _field_name(column: Any, own: Sequence[str]) -> Any:
    """The field that a column stands for. "metadata.id" is the field "id"."""
    return column.removeprefix(CLASH_PREFIX) if isinstance(column, str) and needs_prefix(column, own) else column


def _unique(named: list[tuple[Any, Any]]) -> dict[Any, Any]:
    if len(by_name := dict(named)) < len(named):
        twice = Counter(name for name, _ in named).most_common(1)[0][0]
        raise InputError(f"the table has {twice!r} twice. Nothing was written.")
    return by_name
