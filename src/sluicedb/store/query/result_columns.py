"""The copy of its rows' ids, text and metadata that each result keeps."""

import bisect
from dataclasses import fields
from typing import Any, Self, TypeAlias, cast

import pyarrow as pa

from sluicedb.core import memory
from sluicedb.core.tables import AS_ARROW, python_bytes, to_list
from sluicedb.store.query import rare_fields
from sluicedb.store.query.rare_fields import Cells, RareFields
from sluicedb.store.schema import kinds, runs
from sluicedb.store.schema.fields import ID, SPARSE, Schema
from sluicedb.store.schema.kinds import JSON, Column, Positions
from sluicedb.store.storage.version import CollectionVersion

Metadata: TypeAlias = dict[str, Any]  # a row's fields

FEW_CELLS = 64  # up to this many values are read faster one by one than by Arrow's `take`
NESTED_CELLS = 40  # reading one value of the kind "json" by itself takes as long as so many others
MAX_GROWTH = 512  # the most bytes that Python takes for one value of an Arrow column, or for one byte of it


class ResultColumns:
    """A copy of some rows' columns. A few values are held as lists and more as Arrow; either converts on demand."""

    def __init__(self, version: CollectionVersion, positions: Positions, wanted: Schema) -> None:
        """`wanted` is the version's schema, less any columns that are to be left out."""
        self.schema, self.count, self._large, names = wanted, len(positions), False, wanted.names
        cells = self.count * len(names)
        self._as_arrow = cells > FEW_CELLS or cells + self.count * NESTED_CELLS * _nested(wanted) > FEW_CELLS
        self._cells: list[Cells] = []  # the values of any wanted fields that `_values` lacks
        if self._as_arrow:
            rare = RareFields.of(version, wanted)
            table, size = version.table(positions, wanted, rare and rare.others)
            self._values: dict[str, list[Any] | Column] = dict(zip(table.column_names, table.columns, strict=True))
            if rare:
                self._cells = list(rare.take(version, positions))
            self._large = MAX_GROWTH * (size + cells) >= memory.LARGE_BYTES  # so conversions need the memory guard
            return
        self._values = {name: [] for name in names}
        for position in positions.tolist():
            at = bisect.bisect(version.starts, position) - 1
            version.parts[at].append_cells(version.schema, position - version.starts[at], self._values)

    @classmethod
    def from_state(cls, state: dict[str, Any]) -> Self:
        columns = cls.__new__(cls)
        columns.schema, columns.count, columns._large = Schema(**state["schema"]), state["count"], state["large"]
        columns._values, columns._as_arrow = state["values"], not isinstance(state["values"][ID], list)
        columns._cells = [Cells(*each) for each in state["cells"]]
        return columns

    def state(self) -> dict[str, Any]:
        """What a server sends: the schema as it is stored, and the columns."""
        schema = {field.name: getattr(self.schema, field.name) for field in fields(Schema)}
        cells = list(map(list, self._cells))
        return {"schema": schema, "count": self.count, "large": self._large, "values": self._values, "cells": cells}

    def to_list(self, name: str) -> list[Any]:
        """Return a column as a new list, which the caller may change."""
        values = self._values.get(name)
        if isinstance(values, list):
            return [_copy(value) if type(value) in (list, dict) else value for value in values]
        if values is None:
            return [None] * self.count
        values = runs.plain(values)
        return to_list(values) if self._large else cast("list[Any]", values.to_pylist())

    def to_dicts(self) -> list[Metadata]:
        """Return the fields of each row. A null and an absent value are the same thing, and are left out."""
        rows: list[Metadata]
        if not self._as_arrow:
            rows = [{} for _ in range(self.count)]
            for name in self.schema.fields:
                for row, value in zip(rows, self._values[name], strict=True):
                    if value is not None:
                        row[name] = _copy(value) if type(value) in (list, dict) else value
            return rows
        # For each field that has a value: the rows that its array covers, or None for all of them, and that array.
        columns: dict[str, tuple[Positions | None, Column]] = {}
        values: Column
        for name, values in self._values.items():
            if name not in self.schema.fields:
                continue
            owners, values = runs.present(values) if runs.is_encoded(values) else (None, values)
            if values.null_count < len(values):
                columns[name] = owners, values
        if self._large:
            entries = sum(32 * (len(each) - each.null_count) + python_bytes(each) for _, each in columns.values())
            if self._cells:  # every value then has its row, field and place in lists too
                entries += sum(32 * len(each.rows) + python_bytes(each.values) for each in self._cells)
                entries += 160 * (sum(len(each.rows) for each in self._cells) + len(columns) * self.count)
            memory.require((208 if entries else 80) * self.count + entries, "the dicts of metadata", AS_ARROW)
        rows = [{} for _ in range(self.count)]
        if self._cells:
            rare_fields.fill(rows, list(self.schema.fields), self._cells, columns)
            return rows
        for name, (owners, values) in columns.items():
            covered = rows if owners is None else [rows[at] for at in owners.tolist()]
            for row, value in zip(covered, values.to_pylist(), strict=True):
                if value is not None:
                    row[name] = value
        return rows

    def to_arrow(self) -> dict[str, Column]:
        """Return every column as Arrow, the ids first."""
        columns, held = {}, self._values
        if len(held) < len(self.schema.names):
            held = rare_fields.to_columns(self.schema, self._cells, self.count) | held
        for name in self.schema.names:
            values = held[name]
            if isinstance(values, list):
                arrow = self.schema.type(name)
                values = pa.array(values, arrow) if name == SPARSE else kinds.array(values, kinds.KINDS[arrow])
            columns[name] = pa.chunked_array([values]) if isinstance(values, pa.Array) else values
        return columns


def _nested(schema: Schema) -> int:
    """How many fields are of the kind "json"."""
    return list(schema.fields.values()).count(JSON)


def _copy(value: Any) -> Any:
    """Copy the lists and dicts in a value."""
    if type(value) is dict:
        return {key: _copy(member) for key, member in value.items()}
    return list(map(_copy, value)) if type(value) is list else value
