"""A result's own copy of some rows' columns."""

from typing import Any, cast

import pyarrow as pa

from sluicedb.core import memory
from sluicedb.core.tables import AS_ARROW, python_bytes, to_list
from sluicedb.store.schema.fields import ID, SPARSE, TEXT, Schema
from sluicedb.store.schema.kinds import Column

FEW_CELLS = 64  # so few are quicker read one by one than by Arrow's `take`
MOST_GROWTH = 512  # Python's bytes for a value of an Arrow column, or for a byte of it


class Columns:
    """Each is held as it was read, as a list or as Arrow, and becomes the other when asked. The ids come first."""

    def __init__(self, schema: Schema, values: dict[str, list[Any] | Column], size: int = 0) -> None:
        """`size` is the bytes of those that are Arrow's."""
        self._schema, self._values = schema, values
        self.count = len(values[ID])
        self._large = size and MOST_GROWTH * (size + self.count * len(values)) >= memory.LARGE_BYTES

    def listed(self, name: str) -> list[Any]:
        """New lists, which the caller may change."""
        values = self._values.get(name)
        if isinstance(values, list):
            return [value[:] if type(value) is list else value for value in values]
        if values is None:
            return [None] * self.count
        return to_list(values) if self._large else cast("list[Any]", values.to_pylist())

    def dicts(self) -> list[dict[str, Any]]:
        """The fields of each row. A null and an absent value are the same thing, and are left out."""
        if self._large:
            self._require_dicts()
        rows: list[dict[str, Any]] = [{} for _ in range(self.count)]
        for name, values in self._values.items():
            if name not in (ID, TEXT, SPARSE) and getattr(values, "null_count", 0) < self.count:
                for row, value in zip(rows, self.listed(name), strict=True):
                    if value is not None:
                        row[name] = value
        return rows

    def _require_dicts(self) -> None:
        fields: list[Column] = [values for name, values in self._values.items() if name not in (ID, TEXT, SPARSE)]
        present = [values for values in fields if values.null_count < self.count]
        entries = sum(32 * (self.count - values.null_count) + python_bytes(values) for values in present)
        memory.require((208 if present else 80) * self.count + entries, "the dicts of metadata", AS_ARROW)

    def arrow(self) -> dict[str, Column]:
        return {
            name: pa.chunked_array([values], self._schema.type(name)) if isinstance(values, list) else values
            for name, values in self._values.items()
        }
