"""The parts that make up a collection: its segments, and then the rows that are still in the log.

A segment is an immutable file that holds rows, a lookup table of their ids, and their sketches and postings.
"""

import itertools
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from sluicedb.core import memory
from sluicedb.core.arrays import numpy_dtype
from sluicedb.core.device import Device
from sluicedb.core.files.sections import ListedFile
from sluicedb.core.sizes import slices
from sluicedb.core.types import Result
from sluicedb.core.vectors import VectorSpec
from sluicedb.core.versioned import lazy
from sluicedb.dense.index import Index, Snapshot
from sluicedb.dense.mapped import snapshot_from_sketches, snapshot_of
from sluicedb.store.indexes import postings, sketches
from sluicedb.store.indexes.postings import PostingsBlock
from sluicedb.store.schema.fields import SPARSE, Schema
from sluicedb.store.schema.kinds import JSON, ArrowTable, Column, Positions, single_array, storage, take_rows
from sluicedb.store.schema.rows import RowChunk, chunk_rows, read_table, weight
from sluicedb.store.schema.runs import TableRows
from sluicedb.store.schema.tables import as_type, row_bytes
from sluicedb.store.storage.commits import WriteLog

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
    def rows(self) -> TableRows:
        """Takes rows from `columns`."""
        return TableRows(self.columns)

    @lazy
    def hit_rows(self) -> TableRows:
        """Takes rows from the columns that a search returns, which are all but the sparse vectors."""
        return TableRows(self.columns.drop_columns(SPARSE)) if self.has(SPARSE) else self.rows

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
            return row_bytes(self.columns.select([name for name in names if self.has(name)]))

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
            yield RowChunk(self.rows.take(rows[chunk]), self.gather(rows[chunk]))


class StoredSegment(CollectionPart, ListedFile):
    """A mapped segment file. Each section is read, and checked, when it is first needed."""

    SUFFIX = ".segment"

    def __init__(self, path: Path, checksum: int) -> None:
        ListedFile.__init__(self, path, checksum)
        header, count = self.file.header, self.file.header["rows"]
        self.spec = VectorSpec(header["dim"], header["metric"], header["dtype"])
        self._blocks: dict[str, list[PostingsBlock]] = {}
        CollectionPart.__init__(self, count, weight(count, self.spec, header["sections"]["columns"]["size"]))

    @lazy
    def columns(self) -> ArrowTable:
        return read_table(self.file.read("columns"))

    @lazy
    def sorted_keys(self) -> tuple[Positions, NDArray[np.uint32]]:
        """The ids' keys in ascending order, and the row of each."""
        return self.file.read("keys").view(np.int64), self.file.read("key_rows").view(np.uint32)

    def gather(self, rows: Positions) -> NDArray[Any]:
        if not self.spec.dim:
            return np.empty((len(rows), 0), np.float32)
        return np.asarray(as_vectors(self.file.read("vectors", rows, self.spec.row_bytes), self.spec)[rows])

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
        both = take_rows(self.columns.column(0), rows), take_rows(ids, found_at)
        same = pc.equal(*map(storage, both)).to_numpy(zero_copy_only=False)
        return found_at[same], rows[same]

    def postings_blocks(self, name: str, schema: Schema) -> list[PostingsBlock]:
        if name not in self._blocks and self.has(name):
            loaded = postings.read(self.file, name, schema) or postings.build(self.columns[name], name, schema)
            self._blocks[name] = [PostingsBlock(0, self.count, loaded)]
        return self._blocks.get(name, [])

    def vectors(self) -> NDArray[Any]:
        """All the vectors, as a checked view of the mapped file."""
        return as_vectors(self.file.read("vectors"), self.spec)

    def load(self, device: Device, place: str, low_memory: bool = False) -> Snapshot:
        """Make the vectors searchable on a device, with them on the "device", on the "host" or left on "disk".

        `low_memory` says that the collection is larger than the free memory; see `sketches.read`.
        """
        if (device, place) == ("cpu", "disk") and (stored := sketches.read(self.file, self.spec, low_memory)):
            return snapshot_from_sketches(self.vectors(), self.spec, stored)
        return snapshot_of(self.vectors(), self.spec, device, place)


class LogTail(CollectionPart):
    """The rows that a log holds when this object is made. It is the last part of a version."""

    def __init__(self, log: WriteLog, schema: Schema) -> None:
        super().__init__(log.count, weight(log.count, schema.spec, 0))
        self._log, self._schema, self._batches = log, schema, len(log.batches)

    @lazy
    def columns(self) -> ArrowTable:
        """The batches joined as one table, starting from an earlier version's table if there is one."""
        covered, tables = self._log.columns
        if covered > self._batches:
            covered, tables = 0, []
        columns = self._schema.concatenate(tables + self._log.batches[covered : self._batches]).combine_chunks()
        self._log.columns = self._batches, [columns]
        return columns

    def gather(self, rows: Positions) -> NDArray[Any]:
        return np.asarray(self._log.vectors[rows])

    def lookup(self, ids: Column, keys: Positions) -> tuple[Positions, Positions]:
        """Find only each id's latest row. Any earlier row of the log with that id has been replaced."""
        names = keys.tolist() if self._schema.ids == "integer" else ids.to_pylist()
        rows_of, found = self._log.rows_of, []
        for at in itertools.compress(range(len(names)), map(rows_of.__contains__, names)):
            latest = next((row for row in rows_of[names[at]][::-1] if row < self.count), None)
            if latest is not None:
                found.append((at, latest))
        found_at, rows = np.array(found, np.int64).reshape(-1, 2).T
        return found_at, rows

    def postings_blocks(self, name: str, schema: Schema) -> list[PostingsBlock]:
        if not self.has(name):
            return []
        blocks = postings.extend_blocks(self._log.blocks.get(name, []), self.columns[name], name, schema)
        self._log.blocks[name] = blocks
        return blocks

    def load(self, device: Device) -> Snapshot:
        """Make the vectors searchable on a device, by adding the new ones to an earlier version's index."""
        index = self._log.indexes.pop(device, None)  # so that no other thread adds to it meanwhile
        if index is None or len(index) > self.count:
            index = Index(*self._schema.spec, device)
        if len(index) < self.count:
            index.add(self._log.vectors[len(index) : self.count])
        snapshot = index.snapshot()
        self._log.indexes[device] = index
        return snapshot


def as_vectors(data: NDArray[np.uint8], spec: VectorSpec) -> NDArray[Any]:
    """View the bytes of a segment's section "vectors" as [rows, dim]."""
    return data.view(numpy_dtype(spec.dtype)).reshape(-1, spec.dim)
