"""Turn Arrow record batches, from Parquet or Arrow files, into batches of rows.

This adds what Arrow's readers alone would leave out: pandas' index, and the schema that `export` recorded.
"""

from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import pyarrow as pa

from sluicedb.core.errors import InputError
from sluicedb.formats import column_values
from sluicedb.formats.column_mapping import PANDAS_INDEX, ColumnMapping, RowBatch
from sluicedb.formats.exported_schema import PARQUET_KEY, ExportedSchema, from_json
from sluicedb.store.schema.kinds import Column
from sluicedb.store.schema.times import RowNamer

PERIOD = "pandas.period"

ColumnBatches = Iterable[tuple[int, int, dict[str, Column]]]  # each batch's first row, length and flattened columns


def to_batches(
    batches: ColumnBatches, schema: Any, total: int, mapping: ColumnMapping, constants: dict[str, Any]
) -> Iterator[RowBatch]:
    """Convert the batches of a file of `total` rows. `constants` are columns with one value for the whole file."""
    indexes = _range_index(schema, total, mapping)
    for first, count, read in batches:
        columns = {name: pa.repeat(value, count) for name, value in constants.items()}
        for name, numbers in indexes.items():
            columns[name] = pa.array(numbers[first] + numbers.step * np.arange(count))
        for name, values in read.items():
            if not (pa.types.is_integer(values.type) and mapping.is_unused_index(name)):
                columns[name] = values
        yield column_values.to_batch(columns, count, mapping, row_namer(first), (first + count) / total)


def exported_schema(arrow_schema: Any) -> ExportedSchema | None:
    return from_json(arrow_schema.metadata[PARQUET_KEY]) if PARQUET_KEY in (arrow_schema.metadata or {}) else None


def row_namer(first: int, suffix: str = "") -> RowNamer:
    return lambda row: f"row {first + row + 1:,}{suffix}"


def flatten(batch: Any, mapping: ColumnMapping) -> dict[str, Column]:
    """A record batch's columns, with dotted names for the members of any struct that the mapping splits."""
    found = list(_flatten_struct(batch.to_struct_array(), mapping, ""))
    if len(dict(found)) < len(found):
        raise InputError("two of its columns have the same name")
    return dict(found)


def _flatten_struct(struct: Column, mapping: ColumnMapping, prefix: str) -> Iterator[tuple[str, Column]]:
    for member, values in zip(struct.type, struct.flatten(), strict=True):
        name = mapping.member_name(prefix, member.name)
        if pa.types.is_struct(values.type) and not mapping.is_whole(name):
            yield from _flatten_struct(values, mapping, f"{name}.")
        elif _is_period(member) and not mapping.is_skipped(name):
            advice = "save them as timestamps or as text, or see --skip"
            raise InputError(f"the column {name!r} holds pandas periods; {advice}")
        else:
            yield name, values


def _is_period(field: Any) -> bool:
    """Whether an Arrow field holds pandas periods. Unless pandas has registered the type, only its metadata tells."""
    field = getattr(field.type, "value_field", field)
    written = (field.metadata or {}).get(b"ARROW:extension:name", b"").decode()
    return bool(getattr(field.type, "extension_name", written) == PERIOD)


def _range_index(schema: Any, rows: int, mapping: ColumnMapping) -> dict[str, range]:
    """Recover a pandas index of evenly spaced integers, which is written as no column but as its ends in metadata."""
    match (schema.pandas_metadata or {}).get("index_columns"):
        case [{"kind": "range", "name": name, "start": int(start), "stop": int(stop), "step": int(step)}]:
            column, numbers = PANDAS_INDEX if name is None else str(name), range(start, stop, step)
        case _:
            return {}
    if column in schema.names or mapping.is_unused_index(column):
        return {}
    if mapping.is_skipped(column):
        return {column: range(rows)}
    if len(numbers) != rows:  # as when pandas splits one frame among files
        raise InputError(
            f"pandas recorded its index {column!r} for {len(numbers):,} rows, but it has {rows:,}, so the values are "
            f"lost; save it again with to_parquet(index=True), or pass --skip {column}"
        )
    return {column: numbers}
