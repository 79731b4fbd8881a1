"""Segments: immutable files of rows, with their sketches and postings."""

import itertools
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from sluicedb.arrays import numpy_dtype
from sluicedb.backends.protocol import Device, Form
from sluicedb.dense.index import Index
from sluicedb.dense.snapshot import Snapshot
from sluicedb.store import ids as id_arrays
from sluicedb.store import postings, sketches
from sluicedb.store.ids import Positions
from sluicedb.store.kinds import ArrowTable, Column
from sluicedb.store.parts import Part
from sluicedb.store.postings import Block
from sluicedb.store.rows import Rows, copied, read_table, weight, write_table
from sluicedb.store.schema import ID, Schema
from sluicedb.store.sections import SectionFile, SectionWriter

MAX_WEIGHT = 2**32


class Segment(Part):
    def __init__(self, path: Path, checksum: int) -> None:
        self.file, self.checksum = SectionFile(path, checksum), checksum
        header = self.file.header
        self.form = Form(header["dim"], header["metric"], header["dtype"])
        self._columns: ArrowTable = None
        self._blocks: dict[str, list[Block]] = {}
        super().__init__(header["rows"], weight(header["rows"], self.form, header["sections"]["columns"]["size"]))

    def columns(self) -> ArrowTable:
        if self._columns is None:
            self._columns = read_table(self.file.read("columns"))
        return self._columns

    def sorted_keys(self) -> tuple[Positions, NDArray[np.uint32]]:
        """The ids' keys in ascending order, and the row of each."""
        return self.file.read("keys").view(np.int64), self.file.read("key_rows").view(np.uint32)

    def gather(self, rows: Positions) -> NDArray[Any]:
        if not self.form.dim:
            return np.empty((len(rows), 0), np.float32)
        return np.asarray(_vectors(self.file.read("vectors", rows, self.form.row_bytes), self.form)[rows])

    def lookup(self, ids: Column, keys: Positions) -> tuple[Positions, Positions]:
        stored, key_rows = self.sorted_keys()
        first = stored.searchsorted(keys)
        counts = stored.searchsorted(keys, "right") - first
        if not counts.any():
            return counts[:0], counts[:0]
        places = np.repeat(np.arange(len(keys)), counts)
        rows = key_rows[np.arange(len(places)) + (first - counts.cumsum() + counts)[places]].astype(np.int64)
        if ids.type == pa.int64():  # each is its own key
            return places, rows
        same = pc.equal(self.columns()[ID].take(rows), ids.take(places)).to_numpy()
        return places[same], rows[same]

    def blocks(self, name: str, schema: Schema) -> list[Block]:
        if name not in self._blocks and self.has(name):
            held = postings.mapped(self.file, name) or postings.build(self.columns()[name], name, schema)
            self._blocks[name] = [Block(0, self.count, held)]
        return self._blocks.get(name, [])

    def _load(self, device: Device) -> Snapshot:
        vectors = _vectors(self.file.read("vectors"), self.form)
        state = sketches.mapped(self.file, vectors, self.form) if device == "cpu" else None
        return Snapshot(state, device) if state else Index.build(vectors, self.form.metric, self.form.dtype, device)


def write(chunks: Iterable[Rows], schema: Callable[[], Schema], new_path: Callable[[], Path]) -> list[Segment]:
    """Write rows to as few synced segments as will hold them. The schema may grow as the chunks are read."""
    rest, written = iter(chunks), []
    for first in rest:
        path = new_path()
        with path.open("x+b") as file, ThreadPoolExecutor(1) as helper:
            checksum = _fill(SectionWriter(file, helper), itertools.chain([first], rest), schema)
        written.append(Segment(path, checksum))
    return written


def _fill(sections: SectionWriter, chunks: Iterator[Rows], schema: Callable[[], Schema]) -> int:
    form, tables, filled = schema().form, [], 0
    with sections.streaming("vectors"):
        for rows in chunks:
            sections.append(rows.vectors)
            tables.append(copied(rows.columns))
            filled += weight(len(rows.vectors), form, rows.columns.nbytes)
            if filled >= MAX_WEIGHT:
                break
    columns = schema().joined(tables)
    with sections.streaming("columns") as file:
        write_table(columns, file)
    keys = id_arrays.keys(columns[ID])
    order = np.argsort(keys)
    sections.add_arrays({"keys": keys[order], "key_rows": order.astype(np.uint32)})
    header = {**form._asdict(), "rows": len(keys), "postings": postings.write(sections, columns, schema())}
    if form.dim:
        header["sketch"] = sketches.write(sections, _vectors(sections.written("vectors"), form), form)
    return sections.finish(header)


def superseded(segments: list[Segment]) -> Positions:
    """The rows, counted through all the segments, whose ids come again later in them."""
    keys = np.concatenate([np.empty(0, np.int64), *(segment.sorted_keys()[0] for segment in segments)])
    keys.sort()
    shared = np.unique(keys[1:][keys[1:] == keys[:-1]])
    if not len(shared):
        return shared
    positions, ids, start = [], [], 0
    for segment in segments:
        stored, key_rows = segment.sorted_keys()
        rows = np.sort(key_rows[np.isin(stored, shared)]).astype(np.int64)
        positions.append(rows + start)
        ids += segment.columns()[ID].take(rows).chunks
        start += segment.count
    return np.asarray(np.concatenate(positions)[id_arrays.repeated_later(pa.chunked_array(ids))])


def _vectors(data: NDArray[np.uint8], form: Form) -> NDArray[Any]:
    return data.view(numpy_dtype(form.dtype)).reshape(-1, form.dim)
