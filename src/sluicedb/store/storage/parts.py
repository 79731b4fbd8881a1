"""The parts that make up a collection: its segments, and then the rows that are still in the log.

A segment is an immutable file that holds rows, a lookup table of their ids, and their postings. Its vectors, and the
updates made since it was written, are its `layers`.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from sluicedb.core import memory
from sluicedb.core.files.sections import ListedFile
from sluicedb.core.types import Result
from sluicedb.core.versioned import lazy
from sluicedb.store.indexes import postings
from sluicedb.store.indexes.postings import PostingsBlock
from sluicedb.store.schema.fields import Schema
from sluicedb.store.schema.kinds import JSON, ArrowTable, Column, Positions, single_array, storage, take_rows
from sluicedb.store.schema.rows import read_table, weight
from sluicedb.store.schema.runs import TableRows
from sluicedb.store.schema.tables import as_type, row_bytes

CACHE_SIZE = 16


class LruCache:
    """Keeps the values most recently asked for. It takes no lock, so racing threads may each compute a value."""

    def __init__(self) -> None:
        self._values: dict[Hashable, Any] = {}

    def get(self, key: Hashable, compute: Callable[[], Result]) -> Result:
        """Return the value under `key`, calling `compute` if it is not cached."""
        value: Result | None = self._values.pop(key, None)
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
        self.paths = LruCache()  # the values that filters test, which a stream of new filters must not push out
        self._arrays: tuple[Schema | None, dict[str, Column]] = None, {}
        self._chosen, self._widest = LruCache(), LruCache()  # for some columns: a TableRows, the largest row's bytes

    @property
    @abstractmethod
    def columns(self) -> ArrowTable:
        """The ids and any text, sparse vectors and fields, as they were stored."""

    @abstractmethod
    def lookup(self, ids: Column, keys: Positions) -> tuple[Positions, Positions]:
        """Find ids, given with their keys. Returns each match, live or deleted, as an index into `ids` and a row."""

    @abstractmethod
    def postings_blocks(self, name: str, schema: Schema) -> list[PostingsBlock]:
        """The postings of the column TEXT or SPARSE. The list is empty if the part lacks that column."""

    @lazy
    def rows(self) -> TableRows:
        """Takes rows from `columns`."""
        return TableRows(self.columns)

    def source_of(self, name: str) -> "CollectionPart":
        """The longest-lived part that has the same values in this column, and so the best one to cache them in."""
        return self

    def take(self, rows: Positions, names: tuple[str, ...] | None = None) -> ArrowTable:
        """Copy the named columns of these rows, or all of them."""
        chosen = self.rows if names is None else self._chosen.get(names, lambda: TableRows(self._select(names)))
        return chosen.take(rows)

    def _select(self, names: tuple[str, ...]) -> ArrowTable:
        return self.columns.select([name for name in names if self.has(name)])

    def field(self, schema: Schema, name: str, rows: Positions) -> Column:
        """Copy one column of these rows, in its present kind."""
        stored = self.columns.select([name] if self.has(name) else [0])
        return single_array(schema.values(take_rows(stored, rows), name))

    def append_cells(self, schema: Schema, row: int, columns: dict[str, list[Any]]) -> None:
        """Append one row's values, as reads return them, to the list of each of these columns."""
        arrays = self.arrays(schema)
        for name, values in columns.items():
            values.append(arrays[name][row].as_py() if name in arrays else None)

    def arrays(self, schema: Schema) -> dict[str, Column]:
        """The columns that are not all null, each as one array whose scalars give the values that reads return."""
        known, arrays = self._arrays
        if known is not schema:
            table, arrays = self.columns, {}
            for name, values in zip(table.column_names, table.columns, strict=True):
                if values.null_count < self.count:
                    is_json = schema.fields.get(name) == JSON  # which changes no value, so nothing need be converted
                    arrays[name] = single_array(values if is_json else as_type(values, schema.type(name)))
            self._arrays = schema, arrays
        return arrays

    def copied_bytes(self, rows: Positions, names: tuple[str, ...]) -> int:
        """An upper bound on the bytes of the named columns of these rows.

        It assumes that every row is as large as the largest, unless that total is enough to matter to the memory guard.
        """

        def sizes() -> Positions:
            return row_bytes(self._select(names))

        widest = self._widest.get(names, lambda: int(sizes().max(initial=0)))
        if (upper_bound := len(rows) * widest) < memory.LARGE_BYTES // 4:
            return upper_bound
        return int(self.cache.get(("sizes", names), sizes)[rows].sum())

    def has(self, name: str) -> bool:
        """Whether the part stores a column of this name."""
        return bool(self.columns.schema.get_field_index(name) >= 0)


class SegmentFile(ListedFile):
    """A file that holds a segment's rows, or vectors or patches that belong to segments."""

    SUFFIX = ".segment"

    def reopened(self) -> "SegmentFile":
        """Map the file again, with none of its bytes taken as checked."""
        return SegmentFile(self.file.path, self.checksum)


class StoredSegment(CollectionPart):
    """The rows of a mapped segment file. Each section is read, and checked, when it is first needed.

    `renamed` has the present name of each stored column that was renamed, and None for each that was dropped.
    """

    def __init__(self, listed: SegmentFile, renamed: dict[str, str | None]) -> None:
        self.listed, self.file, self.name, self.renamed = listed, listed.file, listed.name, renamed
        header, count = self.file.header, self.file.header["rows"]
        self.has_vectors = bool(header["sections"]["vectors"]["size"])
        self._blocks: dict[str, list[PostingsBlock]] = {}
        super().__init__(count, weight(count, 0, header["sections"]["columns"]["size"]))

    @lazy
    def columns(self) -> ArrowTable:
        table = read_table(self.file.read("columns"))
        if not self.renamed:
            return table
        table = table.drop_columns([name for name, now in self.renamed.items() if now is None])
        return table.rename_columns([self.renamed.get(name, name) for name in table.column_names])

    def renaming(self, old: str, new: str | None) -> dict[str, str | None]:
        """What `renamed` becomes when the field `old` gets another name, or is dropped."""
        stored = next((name for name, now in self.renamed.items() if now == old), old)
        return {**self.renamed, stored: new} if self.has(old) else self.renamed

    def reopened(self) -> "StoredSegment":
        return StoredSegment(self.listed.reopened(), self.renamed)

    @lazy
    def sorted_keys(self) -> tuple[Positions, NDArray[np.uint32]]:
        """The ids' keys in ascending order, and the row of each."""
        return self.file.read("keys").view(np.int64), self.file.read("key_rows").view(np.uint32)

    def lookup(self, ids: Column, keys: Positions) -> tuple[Positions, Positions]:
        """Search the sorted keys. Text ids are then compared, because two of them may share a key.

        An id's key is the int64 that `id_keys` makes of it. The matches of each id are the stored keys from `first` up
        to `last`, and the `arange` plus a repeated shift lists all of those ranges end to end.
        """
        stored, key_rows = self.sorted_keys
        order = keys.argsort()  # searches for ascending keys stay in the cache
        first, last = stored.searchsorted(keys := keys[order]), stored.searchsorted(keys, "right")
        found_at = order.repeat(counts := last - first)
        if not len(found_at):
            return found_at, found_at
        rows = key_rows[np.arange(len(found_at)) + (last - counts.cumsum()).repeat(counts)].astype(np.int64)
        if ids.type == pa.int64():  # an integer is its own key, so every match is real
            return found_at, rows
        both = single_array(take_rows(self.columns.column(0), rows)), take_rows(ids, found_at)
        if both[0].equals(single_array(both[1])):  # as they nearly always are
            return found_at, rows
        same = pc.equal(*map(storage, both)).to_numpy(zero_copy_only=False)
        return found_at[same], rows[same]

    def postings_blocks(self, name: str, schema: Schema) -> list[PostingsBlock]:
        if name not in self._blocks and self.has(name):
            loaded = postings.read(self.file, name, schema) or postings.build(self.columns[name], name, schema)
            self._blocks[name] = [PostingsBlock(0, self.count, loaded)]
        return self._blocks.get(name, [])
