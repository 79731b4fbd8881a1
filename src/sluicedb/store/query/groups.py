"""The values of a field or a dotted path by which hits are grouped, and labels that say which of them are equal."""

from collections.abc import Hashable
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from sluicedb.core.errors import InputTypeError
from sluicedb.store.query.comparisons import Mask
from sluicedb.store.schema import kinds, nested, paths
from sluicedb.store.schema.fields import Schema
from sluicedb.store.schema.kinds import LIST, Column, Positions, take_rows
from sluicedb.store.schema.paths import FieldPath
from sluicedb.store.storage.parts import CollectionPart
from sluicedb.store.storage.version import CollectionVersion


def check(schema: Schema, name: str) -> None:
    """Raise unless hits can be grouped by this field or path."""
    if (path := paths.resolve(schema, name)).kind.startswith(LIST) and path.keys is None:
        raise InputTypeError(f"group_by needs one value a row, but the field {name!r} holds {path.kind}")


def part_values(schema: Schema, part: CollectionPart, path: FieldPath) -> Column:
    """The `paths.path_column` of a part, which it caches."""
    part = part.source_of(path.field)
    return part.paths.get(("column", path), lambda: paths.path_column(schema, part.columns, path))


def values_at(version: CollectionVersion, positions: Positions, path: FieldPath) -> Column:
    """Copy the values that these rows have at a field or path."""
    if path.keys is None and path.kind not in (kinds.JSON, "null"):
        return version.field(positions, path.field)
    pieces, order = version.split(positions)
    values = paths.join_columns([take_rows(part_values(version.schema, part, path), rows) for part, rows in pieces])
    return values if order is None else take_rows(values, order)


def labels(values: Column) -> Positions:
    """Label equal values alike, with integers below twice the number of values. Each null gets its own label."""
    if values.type in (nested.JSON, nested.DECIMAL):
        seen: dict[Hashable, int] = {None: -1}
        found = np.array([seen.setdefault(group_key(value), len(seen) - 1) for value in values.to_pylist()], np.int64)
    else:
        values = kinds.storage(values)
        values = pc.add(values, 0.0) if values.type == pa.float64() else values  # -0.0 becomes 0.0
        found = values.dictionary_encode().indices.fill_null(-1).to_numpy().astype(np.int64)
    return np.where(found < 0, len(found) + np.arange(len(found)), found)


def sharing(schema: Schema, part: CollectionPart, path: FieldPath, values: Column) -> Mask:
    """Mask the rows of a part that are in the group of one of these values."""
    both = labels(paths.join_columns([kinds.single_array(values), part_values(schema, part, path)]))
    return np.isin(both[len(values) :], both[: len(values)])


def group_key(value: Any) -> Hashable:
    """What decides a value's group. Equal numbers share one, but True is not 1."""
    if isinstance(value, dict):
        return frozenset((key, group_key(member)) for key, member in value.items())
    if isinstance(value, list):
        return list, *map(group_key, value)
    return (bool, value) if isinstance(value, bool) else value
