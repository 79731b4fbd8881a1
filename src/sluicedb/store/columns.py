"""A result's own copy of some rows' columns."""

from typing import Any

import pyarrow as pa

from sluicedb.store.kinds import Column
from sluicedb.store.schema import ID, SPARSE, TEXT, Schema

FEW_CELLS = 64  # so few are quicker read one by one than by Arrow's `take`


class Columns:
    """Each is held as it was read, as a list or as Arrow, and becomes the other when asked. The ids come first."""

    def __init__(self, schema: Schema, values: dict[str, list[Any] | Column]) -> None:
        self._schema, self._values = schema, values
        self.count = len(values[ID])

    def listed(self, name: str) -> list[Any]:
        """New lists, which the caller may change."""
        values = self._values.get(name)
        if isinstance(values, list):
            return [value[:] if type(value) is list else value for value in values]
        return [None] * self.count if values is None else values.to_pylist()

    def dicts(self) -> list[dict[str, Any]]:
        """The fields of each row. A null and an absent value are the same thing, and are left out."""
        rows: list[dict[str, Any]] = [{} for _ in range(self.count)]
        for name, values in self._values.items():
            if name not in (ID, TEXT, SPARSE) and getattr(values, "null_count", 0) < self.count:
                for row, value in zip(rows, self.listed(name), strict=True):
                    if value is not None:
                        row[name] = value
        return rows

    def arrow(self) -> dict[str, Column]:
        return {
            name: pa.chunked_array([values], self._schema.type(name)) if isinstance(values, list) else values
            for name, values in self._values.items()
        }
