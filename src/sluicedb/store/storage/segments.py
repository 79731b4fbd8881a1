"""Segments: immutable files that hold rows, a lookup table of their ids, and their sketches and postings."""

import itertools
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from sluicedb.core.arrays import numpy_dtype
from sluicedb.core.device import Device
from sluicedb.core.files import sections
from sluicedb.core.files.sections import ListedFile, SectionWriter
from sluicedb.core.vectors import VectorSpec
from sluicedb.core.versioned import lazy
from sluicedb.dense.index import Snapshot
from sluicedb.dense.mapped import snapshot_from_sketches, snapshot_of
from sluicedb.store.indexes import postings, sketches
from sluicedb.store.indexes.ivfpq import NewPath
from sluicedb.store.indexes.postings import PostingsBlock
from sluicedb.store.schema.columns import earlier_repeats, id_keys
from sluicedb.store.schema.fields import ID, Schema
from sluicedb.store.schema.kinds import ArrowTable, Column, Positions, take_rows
from sluicedb.store.schema.rows import RowChunk, read_table, weight, write_table
from sluicedb.store.storage.parts import CollectionPart

MAX_WEIGHT = 2**32  # a write that is heavier than this goes on in another segment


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
        return np.asarray(_as_vectors(self.file.read("vectors", rows, self.spec.row_bytes), self.spec)[rows])

    def lookup(self, ids: Column, keys: Positions) -> tuple[Positions, Positions]:
        """Search the sorted keys. Text ids are then compared, because two of them may share a key."""
        stored, key_rows = self.sorted_keys
        order = keys.argsort()  # searches for ascending keys stay in the cache
        first, last = stored.searchsorted(keys := keys[order]), stored.searchsorted(keys, "right")
        found_at = order.repeat(counts := last - first)
        if not len(found_at):
            return found_at, found_at
        rows = key_rows[np.arange(len(found_at)) + (last - counts.cumsum()).repeat(counts)].astype(np.int64)
        if ids.type == pa.int64():  # an integer is its own key, so every match is real
            return found_at, rows
        same = pc.equal(take_rows(self.columns.column(0), rows), take_rows(ids, found_at)).to_numpy()
        return found_at[same], rows[same]

    def postings_blocks(self, name: str, schema: Schema) -> list[PostingsBlock]:
        if name not in self._blocks and self.has(name):
            loaded = postings.read(self.file, name, schema) or postings.build(self.columns[name], name, schema)
            self._blocks[name] = [PostingsBlock(0, self.count, loaded)]
        return self._blocks.get(name, [])

    def vectors(self) -> NDArray[Any]:
        """All the vectors, as a checked view of the mapped file."""
        return _as_vectors(self.file.read("vectors"), self.spec)

    def load(self, device: Device, place: str, low_memory: bool = False) -> Snapshot:
        """Make the vectors searchable on a device, with them on the "device", on the "host" or left on "disk"."""
        if (device, place) == ("cpu", "disk") and (stored := sketches.read(self.file, self.spec, low_memory)):
            return snapshot_from_sketches(self.vectors(), self.spec, stored)
        return snapshot_of(self.vectors(), self.spec, device, place)


def write(chunks: Iterable[RowChunk], schema: Callable[[], Schema], new_path: NewPath) -> list[StoredSegment]:
    """Write rows to as few synced segments as will hold them. `schema` is a function, as each chunk may widen it."""
    rest, written = iter(chunks), []
    for first in rest:
        path, fill = new_path(), partial(_write_sections, itertools.chain([first], rest), schema)
        written.append(StoredSegment(path, sections.write(path, fill)))
    return written


def _write_sections(chunks: Iterator[RowChunk], schema: Callable[[], Schema], out: SectionWriter) -> dict[str, Any]:
    """Write one segment's sections from as many chunks as fit in it, and return its footer."""
    spec, tables, total_weight = schema().spec, [], 0
    with out.streaming("vectors"):
        for rows in chunks:
            out.append(rows.vectors)
            tables.append(rows.columns)
            total_weight += weight(len(rows.vectors), spec, rows.columns.nbytes)
            if total_weight >= MAX_WEIGHT:
                break
    columns = schema().concatenate(tables).combine_chunks()
    tables.clear()
    with out.streaming("columns") as file:
        write_table(columns, file)
    keys = id_keys(columns[ID])
    order = np.argsort(keys)
    out.add_arrays({"keys": keys[order], "key_rows": order.astype(np.uint32)})
    header = {**spec._asdict(), "rows": len(keys), "postings": postings.write(out, columns, schema())}
    if spec.dim:
        header["sketch"] = sketches.write(out, _as_vectors(out.map_section("vectors"), spec), spec)
    return header


def superseded_rows(segments: list[StoredSegment]) -> Positions:
    """Find the rows whose ids occur again later. Rows are numbered through all of these segments."""
    keys = np.concatenate([np.empty(0, np.int64), *(segment.sorted_keys[0] for segment in segments)])
    keys.sort(kind="stable")  # a stable sort merges the runs that are sorted already
    shared = np.unique(keys[1:][keys[1:] == keys[:-1]])
    if not len(shared):
        return shared
    positions, ids, start = [], [], 0
    for segment in segments:
        stored, key_rows = segment.sorted_keys
        rows = np.sort(key_rows[np.isin(stored, shared)]).astype(np.int64)
        positions.append(rows + start)
        ids += segment.columns[ID].take(rows).chunks
        start += segment.count
    return np.asarray(np.concatenate(positions)[earlier_repeats(pa.chunked_array(ids))])


def _as_vectors(data: NDArray[np.uint8], spec: VectorSpec) -> NDArray[Any]:
    return data.view(numpy_dtype(spec.dtype)).reshape(-1, spec.dim)
