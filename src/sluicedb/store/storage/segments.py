"""Write rows to new segments, and decide which segments to rewrite.

Merges follow a size-tiered policy. Only neighbours merge, so rows stay in write order.
"""

import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from sluicedb.core.files import sections
from sluicedb.core.files.sections import SectionWriter
from sluicedb.store.indexes import postings, sketches
from sluicedb.store.indexes.ivfpq import NewPath
from sluicedb.store.schema.columns import earlier_repeats, id_keys
from sluicedb.store.schema.fields import ID, Schema
from sluicedb.store.schema.kinds import Positions
from sluicedb.store.schema.rows import RowChunk, weight, write_table
from sluicedb.store.storage.parts import StoredSegment, as_vectors

MAX_WEIGHT = 2**32  # a write that is heavier than this goes on in another segment
SMALL_WEIGHT = 2**24  # segments that weigh no more together are always merged
GROWTH = 3.5  # any other merge makes a row's segment this many times larger, so a row moves O(log n) times
MAX_DELETED_SHARE = 0.25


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
        header["sketch"] = sketches.write(out, as_vectors(out.map_section("vectors"), spec), spec)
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


class SegmentSize(NamedTuple):
    """What the merge policy knows of a segment. `weight` and `rows` include its deleted rows."""

    weight: int
    rows: int
    live: int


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
        rewrite = size.live < size.rows if thorough else has_too_many_deleted(size.rows, size.live)
        runs.append(_MergeRun(at, at + 1, size.weight * size.live / size.rows, rewrite))
        while (first := _first_to_merge(runs, thorough)) < len(runs) - 1:
            runs[first:] = [_MergeRun(runs[first].start, at + 1, sum(run.weight for run in runs[first:]), rewrite=True)]
    return next((slice(run.start, run.stop) for run in runs if run.rewrite), None)


def _first_to_merge(runs: list[_MergeRun], thorough: bool) -> int:
    """Return the earliest run that should merge with all the later ones, or else the last run."""
    first, total, largest = len(runs) - 1, 0.0, 0.0
    for at in reversed(range(len(runs))):
        total, largest = total + runs[at].weight, max(largest, runs[at].weight)
        if total > MAX_WEIGHT * 7 / 8:  # weights are estimates, and the result must not be split again
            break
        if thorough or total <= SMALL_WEIGHT or total >= GROWTH * largest:
            first = at
    return first
