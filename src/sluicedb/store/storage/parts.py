"""The base class of the parts that make up a collection: its segments, and then the rows that are still in the log."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterator
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from sluicedb.core import memory
from sluicedb.core.sizes import slices
from sluicedb.core.versioned import lazy
from sluicedb.dense.index import Snapshot
from sluicedb.store.indexes.postings import PostingsBlock
from sluicedb.store.schema.fields import SPARSE, Schema
from sluicedb.store.schema.kinds import ArrowTable, Column, Positions, single_array
from sluicedb.store.schema.rows import RowChunk, chunk_rows, variable_bytes

Value = TypeVar("Value")

CACHE_SIZE = 16


class LruCache:
    """Keeps the values most recently asked for. It takes no lock, so racing threads may each compute a value."""

    def __init__(self) -> None:
        self._values: dict[Hashable, Any] = {}

    def get(self, key: Hashable, compute: Callable[[], Value]) -> Value:
        """Return the value under `key`, calling `compute` if it is not cached."""
        value: Value | None = self._values.pop(key, None)
        if value is None:
            value = compute()
            for old in list(self._values)[: 1 - CACHE_SIZE]:
                self._values.pop(old, None)
        self._values[key] = value
        return value


class CollectionPart(ABC):
    """`count` rows in the order they were written. They never change; each version knows which of them are live."""

    def __init__(self, count: int, weight: int) -> None:
        self.count, self.weight, self.cache = count, weight, LruCache()
        self.snapshot: Snapshot | None = None  # the dense index of the vectors, once a search has needed it
        self._arrays: tuple[Schema | None, dict[str, Column]] = None, {}
        self._widest: dict[tuple[str, ...], int] = {}  # for some columns, the bytes of the largest row

    @property
    @abstractmethod
    def columns(self) -> ArrowTable:
        """The ids and any text, sparse vectors and fields, as they were stored."""

    @abstractmethod
    def gather(self, rows: Positions) -> NDArray[Any]:
        """Copy the vectors of these rows."""

    @abstractmethod
    def lookup(self, ids: Column, keys: Positions) -> tuple[Positions, Positions]:
        """Find ids, given with their keys. Returns each match, live or deleted, as an index into `ids` and a row."""

    @abstractmethod
    def postings_blocks(self, name: str, schema: Schema) -> list[PostingsBlock]:
        """The postings of the column TEXT or SPARSE. The list is empty if the part lacks that column."""

    @lazy
    def hit_columns(self) -> ArrowTable:
        """The columns that a search returns, which are all but the sparse vectors."""
        return self.columns.drop_columns(SPARSE) if self.has(SPARSE) else self.columns

    def arrays(self, schema: Schema) -> dict[str, Column]:
        """The columns that are not all null, each as one array of its present kind."""
        known, arrays = self._arrays
        if known is not schema:
            table = self.columns
            names = [name for name in table.column_names if table[name].null_count < self.count]
            arrays = {name: single_array(schema.values(table, name)) for name in names}
            self._arrays = schema, arrays
        return arrays

    def copied_bytes(self, rows: Positions, names: tuple[str, ...]) -> int:
        """An upper bound on the bytes of the named columns of these rows.

        It assumes that every row is as large as the largest, unless that total is enough to matter to the memory guard.
        """

        def sizes() -> Positions:
            stored = (single_array(self.columns[name]) for name in names if self.has(name))
            variable = sum(variable_bytes(values, slice(self.count), slice(1, self.count + 1)) for values in stored)
            return np.broadcast_to(8 * len(names) + variable, self.count)

        if names not in self._widest:
            self._widest[names] = int(sizes().max(initial=0))
        if (upper_bound := len(rows) * self._widest[names]) < memory.LARGE_BYTES // 4:
            return upper_bound
        return int(self.cache.get(("sizes", names), sizes)[rows].sum())

    def has(self, name: str) -> bool:
        """Whether the part stores a column of this name."""
        return bool(self.columns.schema.get_field_index(name) >= 0)

    def chunks(self, is_live: NDArray[np.bool_]) -> Iterator[RowChunk]:
        """Copy the live rows, in chunks of bounded size."""
        rows = np.flatnonzero(is_live)
        for chunk in slices(len(rows), chunk_rows(self.count, self.weight)):
            yield RowChunk(self.columns.take(rows[chunk]), self.gather(rows[chunk]))
