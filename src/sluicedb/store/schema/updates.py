"""The arguments of `update`, checked and converted to the new values of some rows."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from sluicedb.core import memory
from sluicedb.core.errors import InputError
from sluicedb.store.schema.columns import metadata_columns, normalise_metadata, sparse_column, text_column
from sluicedb.store.schema.fields import SPARSE, TEXT, Schema
from sluicedb.store.schema.kinds import Column, Positions, single_array, take_rows
from sluicedb.store.schema.matrices import bytes_of
from sluicedb.store.schema.vectors import VectorRows, parse_vectors

SMALLER_UPDATES = "update fewer rows at a time, in a transaction if they must change together"


class ColumnRows(NamedTuple):
    """One column's values for some rows. A null clears a value."""

    rows: Positions
    values: Column


class Update(NamedTuple):
    """New values for rows that exist. Each column's and field's rows are ascending."""

    columns: dict[str, ColumnRows]
    vectors: dict[str, VectorRows]

    @property
    def size(self) -> int:
        """About how many bytes the values and their rows take."""
        columns = sum(array.nbytes for each in self.columns.values() for array in each)
        return int(columns + sum(bytes_of(array) for each in self.vectors.values() for array in each))

    def within(self, start: int, stop: int) -> "Update":
        """The share of the rows `start` to `stop`, numbered from 0."""
        columns, vectors = {}, {}
        for name, (rows, values) in self.columns.items():
            if len(inside := np.arange(*rows.searchsorted((start, stop)))):
                share = values if len(inside) == len(rows) else take_rows(values, inside)
                columns[name] = ColumnRows(rows[inside] - start, share)
        for name, (rows, matrix, cleared) in self.vectors.items():
            span, cleared = slice(*rows.searchsorted((start, stop))), cleared[(start <= cleared) & (cleared < stop)]
            if span.stop > span.start or len(cleared):
                vectors[name] = VectorRows(rows[span] - start, matrix[span], cleared - start)
        return Update(columns, vectors)


class NewValues(NamedTuple):
    """What a caller gave for the rows of an update."""

    metadata: Any = None  # by row or by column, as for `add`
    shared: Mapping[str, object] | None = None  # metadata that is the same for every row
    vectors: Any = None
    text: Any = None
    sparse: Any = None

    @property
    def by_row(self) -> bool:
        """Whether any of the values must line up with the ids."""
        vectors = self.vectors.values() if isinstance(self.vectors, Mapping) else [self.vectors]
        texts = None if isinstance(self.text, str) else self.text
        return any(each is not None for each in (self.metadata, texts, self.sparse, *vectors))


def parse_update(schema: Schema, ids: Column | None, positions: Positions, given: NewValues) -> tuple[Schema, Update]:
    """Return the schema after an update, and the update. A negative position is a row that the filter has left out.

    `ids` is None if a filter alone chose the rows.
    """
    count, order = len(positions), positions.argsort()
    order = order[positions[order] >= 0]
    each_row = metadata_columns(metadata := normalise_metadata([], given.metadata), ids, schema.fields)
    shared = metadata_columns([given.shared], pa.nulls(1), schema.fields) if given.shared else {}
    _refuse_paths(schema, each_row | shared)
    schema = schema.with_fields(each_row | shared)
    if given.text is not None:
        (shared if isinstance(given.text, str) else each_row)[TEXT] = text_column(given.text)
        schema = schema if schema.text else replace(schema, text=True)
    if given.sparse is not None:
        each_row[SPARSE] = sparse_column(given.sparse)
        schema = schema if schema.sparse else replace(schema, sparse=True)
    for name, noun in (TEXT, "texts"), (SPARSE, "sparse vectors"):
        if name in each_row and len(each_row[name]) != count:
            raise InputError(f"got {count} ids but {len(each_row[name])} {noun}")
    memory.require(
        len(order) * sum(2 * values.nbytes + 16 for values in shared.values()), "the update", SMALLER_UPDATES
    )

    columns, named = {}, _rows_by_field(metadata, order) if isinstance(metadata, list) else {}
    for name, values in (each_row | shared).items():
        rows = named.get(name, order)
        values = single_array(schema.cast_exactly(name, values))
        columns[name] = ColumnRows(positions[rows], take_rows(values, 0 * rows if name in shared else rows))

    vectors = {}
    for name, parsed in parse_vectors(schema, given.vectors, count).items():
        if name in schema.specs:  # otherwise the collection has never had a row
            memory.require(2 * parsed.vector_count * schema.specs[name].row_bytes, "the update", SMALLER_UPDATES)
            stored = parsed.convert(slice(0, count), schema.specs[name], ids, 0)
            slots = np.full(count, -1)
            slots[stored.rows] = np.arange(len(stored.rows))
            kept, cleared = order[slots[order] >= 0], order[slots[order] < 0]
            vectors[name] = VectorRows(positions[kept], stored.values[slots[kept]], positions[cleared])
    return schema, Update(columns, vectors)


def _refuse_paths(schema: Schema, names: Iterable[str]) -> None:
    """Raise for a name such as "exif.iso". As a new field, it would hide every row's value at that path."""
    for name in names:
        if name not in schema.fields and (parent := schema.parent_of(name)):
            raise InputError(
                f"{name!r} is a path into the field {parent!r}, which an update replaces whole; give the new value of "
                f"{parent!r}, or call add_field first for a field with this name. Nothing was updated."
            )


def _rows_by_field(dicts: list[Any], order: Positions) -> dict[str, Positions]:
    """For each field, the rows of `order` whose dicts name it."""
    rows: dict[str, list[int]] = defaultdict(list, {name: [] for row in dicts for name in row or ()})
    for at in order.tolist():
        for name in dicts[at] or ():
            rows[name].append(at)
    return {name: np.array(each, np.int64) for name, each in rows.items()}
