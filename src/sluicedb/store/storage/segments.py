"""Segments: immutable files of rows, with their sketches and postings."""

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
from sluicedb.core.files.sections import SectionWriter, Stored
from sluicedb.core.vectors import VectorSpec
from sluicedb.core.versioned import lazy
from sluicedb.dense.borrowed import snapshot_of
from sluicedb.dense.index import Snapshot
from sluicedb.dense.stored_sketches import snapshot_from_sketches
from sluicedb.store.indexes import postings, sketches
from sluicedb.store.indexes.postings import Block
from sluicedb.store.schema import ids as id_arrays
from sluicedb.store.schema.fields import ID, Schema
from sluicedb.store.schema.ids import Positions
from sluicedb.store.schema.kinds import ArrowTable, Column, taken
from sluicedb.store.schema.rows import Rows, read_table, weight, write_table
from sluicedb.store.storage.parts import Part

MAX_WEIGHT = 2**32


class Segment(Part, Stored):
    SUFFIX = ".segment"

    def __init__(self, path: Path, checksum: int) -> None:
        Stored.__init__(self, path, checksum)
        header = self.file.header
        self.spec = VectorSpec(header["dim"], header["metric"], header["dtype"])
        self._columns: ArrowTable = None
        self._blocks: dict[str, list[Block]] = {}
        Part.__init__(self, header["rows"], weight(header["rows"], self.spec, header["sections"]["columns"]["size"]))

    def columns(self) -> ArrowTable:
        if self._columns is None:
            self._columns = read_table(self.file.read("columns"))
        return self._columns

    @lazy
    def sorted_keys(self) -> tuple[Positions, NDArray[np.uint32]]:
        """The ids' keys in ascending order, and the row of each."""
        return self.file.read("keys").view(np.int64), self.file.read("key_rows").view(np.uint32)

    def gather(self, rows: Positions) -> NDArray[Any]:
        if not self.spec.dim:
            return np.empty((len(rows), 0), np.float32)
        return np.asarray(_vectors(self.file.read("vectors", rows, self.spec.row_bytes), self.spec)[rows])

    def lookup(self, ids: Column, keys: Positions) -> tuple[Positions, Positions]:
        stored, key_rows = self.sorted_keys
        order = keys.argsort()  # searches for ascending keys stay in the cache
        first, last = stored.searchsorted(keys := keys[order]), stored.searchsorted(keys, "right")
        places = order.repeat(counts := last - first)
        if not len(places):
            return places, places
        rows = key_rows[np.arange(len(places)) + (last - counts.cumsum()).repeat(counts)].astype(np.int64)
        if ids.type == pa.int64():  # each is its own key
            return places, rows
        same = pc.equal(taken(self.columns().column(0), rows), taken(ids, places)).to_numpy()
        return places[same], rows[same]

    def blocks(self, name: str, schema: Schema) -> list[Block]:
        if name not in self._blocks and self.has(name):
            held = postings.mapped(self.file, name, schema) or postings.build(self.columns()[name], name, schema)
            self._blocks[name] = [Block(0, self.count, held)]
        return self._blocks.get(name, [])

    def vectors(self) -> NDArray[Any]:
        return _vectors(self.file.read("vectors"), self.spec)

    def load(self, device: Device, place: str, low_memory: bool = False) -> Snapshot:
        """Make the vectors searchable on a device, with them on the "device", on the "host" or left on "disk"."""
        if (device, place) == ("cpu", "disk") and (stored := sketches.read(self.file, self.spec, low_memory)):
            return snapshot_from_sketches(self.vectors(), self.spec, stored)
        return snapshot_of(self.vectors(), self.spec, device, place)


def write(chunks: Iterable[Rows], schema: Callable[[], Schema], new_path: Callable[[], Path]) -> list[Segment]:
    """Write rows to as few synced segments as will hold them. The schema may grow as the chunks are read."""
    rest, written = iter(chunks), []
    for first in rest:
        path = new_path()
        written.append(Segment(path, sections.write(path, partial(_fill, itertools.chain([first], rest), schema))))
    return written


def _fill(chunks: Iterator[Rows], schema: Callable[[], Schema], out: SectionWriter) -> dict[str, Any]:
    spec, tables, filled = schema().spec, [], 0
    with out.streaming("vectors"):
        for rows in chunks:
            out.append(rows.vectors)
            tables.append(rows.columns)
            filled += weight(len(rows.vectors), spec, rows.columns.nbytes)
            if filled >= MAX_WEIGHT:
                break
    columns = schema().joined(tables).combine_chunks()
    tables.clear()
    with out.streaming("columns") as file:
        write_table(columns, file)
    keys = id_arrays.keys(columns[ID])
    order = np.argsort(keys)
    out.add_arrays({"keys": keys[order], "key_rows": order.astype(np.uint32)})
    header = {**spec._asdict(), "rows": len(keys), "postings": postings.write(out, columns, schema())}
    if spec.dim:
        header["sketch"] = sketches.write(out, _vectors(out.written("vectors"), spec), spec)
    return header


def superseded(segments: list[Segment]) -> Positions:
    """The rows, counted through all the segments, whose ids come again later in them."""
    keys = np.concatenate([np.empty(0, np.int64), *(segment.sorted_keys[0] for segment in segments)])
    keys.sort(kind="stable")  # which merges the sorted runs
    shared = np.unique(keys[1:][keys[1:] == keys[:-1]])
    if not len(shared):
        return shared
    positions, ids, start = [], [], 0
    for segment in segments:
        stored, key_rows = segment.sorted_keys
        rows = np.sort(key_rows[np.isin(stored, shared)]).astype(np.int64)
        positions.append(rows + start)
        ids += segment.columns()[ID].take(rows).chunks
        start += segment.count
    return np.asarray(np.concatenate(positions)[id_arrays.repeated_later(pa.chunked_array(ids))])


def _vectors(data: NDArray[np.uint8], spec: VectorSpec) -> NDArray[Any]:
    return data.view(numpy_dtype(spec.dtype)).reshape(-1, spec.dim)
