"""A run of rows in the order they were written: a segment, or the rows that are still in the log."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterator
from typing import Any, TypeVar

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from sluicedb.core import memory
from sluicedb.core.versioned import lazy
from sluicedb.dense.index import Snapshot
from sluicedb.store.indexes.postings import Block
from sluicedb.store.schema.fields import SPARSE, Schema
from sluicedb.store.schema.ids import Positions
from sluicedb.store.schema.kinds import ArrowTable, Column, single_array
from sluicedb.store.schema.rows import Rows, chunk_rows

Value = TypeVar("Value")

CACHED = 16


class Cache:
    """The values most recently asked for. It takes no lock, so racing threads may each compute one."""

    def __init__(self) -> None:
        self._values: dict[Hashable, Any] = {}

    def get(self, key: Hashable, compute: Callable[[], Value]) -> Value:
        value: Value | None = self._values.pop(key, None)
        if value is None:
            value = compute()
            for old in list(self._values)[: 1 - CACHED]:
                self._values.pop(old, None)
        self._values[key] = value
        return value


class Part(ABC):
    """Its rows never change. Which of them are alive is up to each version."""

    def __init__(self, count: int, weight: int) -> None:
        self.count, self.weight, self.cache = count, weight, Cache()
        self.snapshot: Snapshot | None = None  # its vectors, once a search has needed them
        self._arrays: tuple[Schema | None, dict[str, Column]] = None, {}
        self._widest: dict[tuple[str, ...], int] = {}

    @abstractmethod
    def columns(self) -> ArrowTable: ...

    @abstractmethod
    def gather(self, rows: Positions) -> NDArray[Any]:
        """A copy of these rows' vectors."""

    @abstractmethod
    def lookup(self, ids: Column, keys: Positions) -> tuple[Positions, Positions]:
        """Every match, dead or alive, as a place in `ids` and a row."""

    @abstractmethod
    def blocks(self, name: str, schema: Schema) -> list[Block]:
        """The postings of its text or of its sparse vectors. There are none if it lacks that column."""

    @lazy
    def hit_columns(self) -> ArrowTable:
        """Those that a search returns."""
        return self.columns().drop_columns(SPARSE) if self.has(SPARSE) else self.columns()

    def arrays(self, schema: Schema) -> dict[str, Column]:
        """The columns in which it has values, each as its present kind."""
        known, arrays = self._arrays
        if known is not schema:
            table = self.columns()
            names = [name for name in table.column_names if table[name].null_count < self.count]
            arrays = {name: single_array(schema.values(table, name)) for name in names}
            self._arrays = schema, arrays
        return arrays

    def copied_bytes(self, rows: Positions, names: tuple[str, ...]) -> int:
        """At least the bytes of some columns of these rows. If that is much, it is the sum of each row's own."""

        def sizes() -> Positions:
            stored = (self.columns()[name] for name in names if self.has(name))
            return np.broadcast_to(8 * len(names) + sum(map(_variable_bytes, stored)), self.count)

        if names not in self._widest:
            self._widest[names] = int(sizes().max(initial=0))
        if (most := len(rows) * self._widest[names]) < memory.LARGE_BYTES // 4:
            return most
        return int(self.cache.get(("sizes", names), sizes)[rows].sum())

    def has(self, name: str) -> bool:
        return bool(self.columns().schema.get_field_index(name) >= 0)

    def chunks(self, alive: NDArray[np.bool_]) -> Iterator[Rows]:
        rows, step = np.flatnonzero(alive), chunk_rows(self.count, self.weight)
        for start in range(0, len(rows), step):
            yield Rows(self.columns().take(rows[start : start + step]), self.gather(rows[start : start + step]))


def _variable_bytes(values: Column) -> Any:
    """For each row, the bytes of its text or of its list's elements. It is a plain 0 for a type of fixed width."""
    if pa.types.is_struct(values.type):
        return sum(map(_variable_bytes, values.flatten()))
    if values.type in (pa.string(), pa.large_string()):
        return pc.binary_length(values).fill_null(0).to_numpy().astype(np.int64)
    if not hasattr(values.type, "value_type"):
        return 0
    lengths = pc.list_value_length(values).fill_null(0).to_numpy().astype(np.int64)
    if not np.ndim(elements := _variable_bytes(pc.list_flatten(values))):
        return 8 * lengths
    return 8 * lengths + np.diff(np.append(0, elements.cumsum())[np.append(0, lengths.cumsum())])
