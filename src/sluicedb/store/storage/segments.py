"""Write rows to new segments and updates to new layers, and decide which segments to rewrite.

Merges follow a size-tiered policy. Only neighbours merge, so rows stay in write order.
"""

import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from sluicedb.core.files import sections
from sluicedb.core.files.sections import SectionWriter
from sluicedb.core.vectors import VectorSpec
from sluicedb.store.indexes import postings
from sluicedb.store.indexes.partitions import NewPath
from sluicedb.store.schema import matrices
from sluicedb.store.schema.columns import earlier_repeats, id_keys
from sluicedb.store.schema.fields import DEFAULT_VECTOR, ID, Schema
from sluicedb.store.schema.kinds import ArrowTable, Positions
from sluicedb.store.schema.rows import RowChunk, chunk_rows, chunk_slices, weight, write_table
from sluicedb.store.schema.vectors import NO_ROWS
from sluicedb.store.storage.layers import patches, vector_blocks
from sluicedb.store.storage.layers.layered import LayeredPart, first_to_merge, stored_count
from sluicedb.store.storage.layers.patches import Patch, StoredPatch
from sluicedb.store.storage.layers.vector_blocks import StoredVectors, VectorBlock, finish_block
from sluicedb.store.storage.parts import SegmentFile, StoredSegment

MAX_WEIGHT = 2**32  # a write that is heavier than this goes on in another segment
SMALL_WEIGHT = 2**24  # segments that weigh no more together are always merged
MAX_DELETED_SHARE = 0.25


def write(chunks: Iterable[RowChunk], schema: Callable[[], Schema], new_path: NewPath) -> list[LayeredPart]:
    """Write rows to as few synced segments as will hold them. `schema` is a function, as each chunk may widen it."""
    rest = iter(chunks)
    return [_write_segment(itertools.chain([first], rest), schema, new_path) for first in rest]


def _write_segment(chunks: Iterator[RowChunk], schema: Callable[[], Schema], new_path: NewPath) -> LayeredPart:
    """Write as many chunks as fit in one segment.

    A file can stream only one section at a time. So the default field's vectors go in the segment's own file, and each
    named field's in another.
    """
    with ExitStack() as files:
        own = _VectorWriter(files, new_path(), schema().spec)
        writers, tables, count, total_weight = {DEFAULT_VECTOR: own}, [], 0, 0
        for rows in chunks:
            for name, (present, values, _) in rows.vectors.items():
                if len(present):
                    if name not in writers:
                        writers[name] = _VectorWriter(files, new_path(), schema().specs[name])
                    writers[name].append(present + count, values)
                    total_weight += matrices.bytes_of(values)
            tables.append(rows.columns)
            count += rows.columns.num_rows
            total_weight += weight(rows.columns.num_rows, 0, rows.columns.nbytes)
            if total_weight >= MAX_WEIGHT:
                break
        listed = {name: writer.finish(count) for name, writer in writers.items() if writer is not own}
        listed[DEFAULT_VECTOR] = own.finish(count, more=partial(_write_columns, tables, schema()))
    blocks = {name: (StoredVectors(file),) for name, file in listed.items() if file.file.header["slots"]}
    return LayeredPart(StoredSegment(listed[DEFAULT_VECTOR], {}), {}, blocks, schema())


def _write_columns(tables: list[ArrowTable], schema: Schema, out: SectionWriter) -> dict[str, Any]:
    """Write a segment's columns, keys and postings. Returns their entries of the footer. `tables` is emptied."""
    columns = schema.concatenate(tables).combine_chunks()
    tables.clear()
    with out.streaming("columns") as file:
        write_table(columns, file)
    keys = id_keys(columns[ID])
    order = np.argsort(keys)
    out.add_arrays({"keys": keys[order], "key_rows": order.astype(np.uint32)})
    return {"postings": postings.write(out, columns, schema)}


class _VectorWriter:
    """A new file that starts with a block of vectors. `files` closes it."""

    def __init__(self, files: ExitStack, path: Path, spec: VectorSpec) -> None:
        self._path, self._spec, self._rows, self._lengths = path, spec, [NO_ROWS], [NO_ROWS]
        self._out, self._section = files.enter_context(sections.writing(path)), files.enter_context(ExitStack())
        self._section.enter_context(self._out.streaming("vectors"))

    def append(self, rows: Positions, values: NDArray[Any]) -> None:
        if matrices.are_cells(values):
            self._lengths.append(matrices.lengths_of(values))
            values = matrices.joined(values, self._spec).vectors
        self._out.append(values)
        self._rows.append(rows)

    def finish(
        self, count: int, cleared: Positions = NO_ROWS, more: Callable[[SectionWriter], dict[str, Any]] = lambda _: {}
    ) -> SegmentFile:
        """End the block, for a part of `count` rows. `more` adds other sections, and returns footer entries."""
        self._section.close()
        rows, lengths = np.concatenate(self._rows), np.concatenate(self._lengths)
        header = more(self._out) | finish_block(self._out, self._spec, count, rows, cleared, lengths)
        return SegmentFile(self._path, self._out.finish(header))


def store_layers(parts: list[LayeredPart], schema: Schema, new_path: NewPath) -> list[LayeredPart]:
    """Write the layers of segments that are in memory, merged with stored ones where that is due.

    All the patches share one file.
    """
    unsaved = [
        (at, name, _first_to_store(layers, 0))
        for at, part in enumerate(parts)
        for name, layers in part.patches.items()
        if stored_count(layers) < len(layers)
    ]

    def fill(out: SectionWriter) -> dict[str, Any]:
        versions: dict[str, Any] = {}
        for key, (at, name, first) in enumerate(unsaved):
            merged = patches.merge([patch.reopened() for patch in parts[at].patches[name][first:]], schema)
            versions |= patches.write(out, key, merged, schema)
        return {"postings": versions}

    columns = [dict(part.patches) for part in parts]
    if unsaved:
        listed = SegmentFile(path := new_path(), sections.write(path, fill))
        for key, (at, name, first) in enumerate(unsaved):
            columns[at][name] = *columns[at][name][:first], StoredPatch(listed, key, name)
    vectors = [{name: _store_blocks(part, blocks, new_path) for name, blocks in part.vectors.items()} for part in parts]
    return [
        part if (patched, blocks) == (part.patches, part.vectors) else LayeredPart(part.base, patched, blocks, schema)
        for part, patched, blocks in zip(parts, columns, vectors, strict=True)
    ]


def _store_blocks(part: LayeredPart, blocks: tuple[VectorBlock, ...], new_path: NewPath) -> tuple[VectorBlock, ...]:
    """Write the last of a field's blocks as one. A block in the segment's own file goes only when the segment does."""
    if stored_count(blocks) == len(blocks):
        return blocks
    first = _first_to_store(blocks, int(isinstance(blocks[0], StoredVectors) and blocks[0].name == part.segment.name))
    merged, spec = [block.reopened() for block in blocks[first:]], blocks[0].spec
    changed, cleared = vector_blocks.changed_rows(merged), [NO_ROWS]
    with ExitStack() as files:
        writer = _VectorWriter(files, new_path(), spec)
        step, sizes = chunk_rows(1, weight(1, spec.row_bytes, 0)), [vector_blocks.matrix_bytes(merged, changed)]
        for chunk in chunk_slices(len(changed), step, sizes):
            present, values, _ = vector_blocks.gather(merged, rows := changed[chunk])
            writer.append(rows[present], values)
            cleared.append(np.delete(rows, present))
        return *blocks[:first], StoredVectors(writer.finish(part.count, np.concatenate(cleared)))


def _first_to_store(layers: Sequence[Patch | VectorBlock], kept: int) -> int:
    """The first layer to write as one with all the later ones. It is not among the first `kept`."""
    stored, sizes = stored_count(layers), [layer.changes for layer in layers]
    return kept + first_to_merge([*sizes[kept:stored], sum(sizes[stored:])])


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


class SegmentSize(NamedTuple):
    """What the merge policy knows of a segment. `weight` and `rows` include its deleted rows."""

    weight: int
    rows: int
    live: int
    stale: bool = False  # whether old values or old sketches are a reason to rewrite it


class _MergeRun(NamedTuple):
    """Neighbouring segments that the plan makes into one."""

    start: int
    stop: int
    weight: float  # of their live rows
    rewrite: bool


def has_too_many_deleted(rows: int, live: int) -> bool:
    return rows - live > MAX_DELETED_SHARE * rows


def next_merge(sizes: Sequence[SegmentSize], thorough: bool) -> slice | None:
    """Return the first segments to rewrite as one, or None if there is nothing to do.

    A `thorough` plan leaves no deleted row, and as few segments as it can.
    """
    runs: list[_MergeRun] = []
    for at, size in enumerate(sizes):
        rewrite = size.stale or (size.live < size.rows if thorough else has_too_many_deleted(size.rows, size.live))
        runs.append(_MergeRun(at, at + 1, size.weight * size.live / size.rows, rewrite))
        while (first := _first_to_merge(runs, thorough)) < len(runs) - 1:
            runs[first:] = [_MergeRun(runs[first].start, at + 1, sum(run.weight for run in runs[first:]), rewrite=True)]
    return next((slice(run.start, run.stop) for run in runs if run.rewrite), None)


def _first_to_merge(runs: list[_MergeRun], thorough: bool) -> int:
    """Return the earliest run that should merge with all the later ones, or else the last run."""
    largest = MAX_WEIGHT * 7 / 8  # weights are estimates, and the result must not be split again
    return first_to_merge([run.weight for run in runs], largest if thorough else SMALL_WEIGHT, largest)
