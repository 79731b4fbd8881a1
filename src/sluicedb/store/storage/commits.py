"""The two kinds of record in a catalogue, a manifest and a log entry, and the log that the entries add up to in memory.

A record is a JSON header followed by named runs of bytes. docs/collection-format.md has the layout.
"""

import json
import operator
import struct
import zlib
from dataclasses import asdict
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from sluicedb.core.arrays import numpy_dtype
from sluicedb.core.files.container import as_bytes
from sluicedb.dense.index import Index
from sluicedb.store.indexes.postings import PostingsBlock
from sluicedb.store.schema.fields import Schema
from sluicedb.store.schema.kinds import ArrowTable, Positions
from sluicedb.store.schema.rows import RowChunk, read_table, write_table

LENGTH = struct.Struct("<Q")
NEVER = 2**16 - 1  # the delete epoch of a live row; a log has fewer entries than this


class Manifest(NamedTuple):
    """The whole state of a collection, apart from the log entries that follow it."""

    schema: Schema
    segments: list[tuple[dict[str, Any], NDArray[np.bool_]]]  # each one's `ListedFile.reference`, and its live rows
    ivf_index: dict[str, Any] | None = None  # from `IvfIndex.manifest_entry`

    def encode(self) -> bytes:
        listed = [{**file, "rows": len(is_live)} for file, is_live in self.segments]
        masks = {file["name"]: np.packbits(is_live, bitorder="little") for file, is_live in self.segments}
        header = {"schema": asdict(self.schema), "segments": listed, "index": self.ivf_index}
        return _pack(header, {name: zlib.compress(mask.data, 1) for name, mask in masks.items()})

    @classmethod
    def decode(cls, body: bytes) -> "Manifest":
        (header, runs), segments = _unpack(body), []
        for file in header["segments"]:
            bits = np.frombuffer(zlib.decompress(runs[file["name"]]), np.uint8)
            segments.append((file, np.unpackbits(bits, count=file["rows"], bitorder="little").view(bool)))
        return cls(Schema(**header["schema"]), segments, header["index"])


class LogEntry(NamedTuple):
    """One small write."""

    schema: Schema  # after the write
    deleted: Positions  # the rows that the write deletes or replaces
    rows: RowChunk | None  # the rows that it appends

    def encode(self, before: Schema) -> bytes:
        """Encode the entry. The schema is stored only if it differs from the one `before`.

        The deleted positions are stored as the run "dead".
        """
        runs: dict[str, Any] = {"dead": as_bytes(self.deleted.astype(np.int64))}
        if self.rows:
            write_table(self.rows.columns, sink := pa.BufferOutputStream())
            runs |= {"vectors": as_bytes(self.rows.vectors), "columns": sink.getvalue()}
        return _pack({} if self.schema == before else {"schema": asdict(self.schema)}, runs)

    @classmethod
    def decode(cls, body: bytes, before: Schema) -> "LogEntry":
        """Decode an entry. `before` is the schema that holds unless the entry has its own."""
        (header, runs), rows = _unpack(body), None
        schema = Schema(**header["schema"]) if "schema" in header else before
        if "vectors" in runs:
            columns = read_table(runs["columns"])
            vectors = np.frombuffer(runs["vectors"], numpy_dtype(schema.spec.dtype))
            rows = RowChunk(columns, vectors.reshape(columns.num_rows, schema.spec.dim))
        return cls(schema, np.frombuffer(runs["dead"], np.int64), rows)


class WriteLog:
    """The log of one manifest, which all the versions since that manifest share.

    Rows are only appended, and a deletion is recorded as the number of the entry that made it: the row's delete epoch.
    So a version that has seen n entries finds its live rows as those whose epoch is above n.
    """

    def __init__(self, masks: list[NDArray[np.bool_]]) -> None:
        """Start an empty log. `masks` has the live rows of each segment of the manifest."""
        is_live = np.concatenate([np.empty(0, bool), *masks])
        self._segment_ends = np.cumsum([len(mask) for mask in masks], dtype=np.int64)
        self._deleted_counts = [len(mask) - int(np.count_nonzero(mask)) for mask in masks] + [0]
        self.start = len(is_live)  # the position of the first logged row
        self.deleted_at = is_live * np.uint16(NEVER)  # uint16, the delete epoch of each position
        self.batches: list[ArrowTable] = []  # the columns of each entry that added rows
        self.vectors: NDArray[Any] = np.empty((0, 0))  # [capacity, dim]; the first `count` rows are in use
        self.rows_of: dict[int | str, list[int]] = {}  # by id, the log's rows that have had it
        self.entries = self.count = self.size = 0  # the numbers of entries, rows and encoded bytes
        # Caches that one version's `LogTail` builds and the next one's extends.
        self.columns: tuple[int, list[ArrowTable]] = 0, []  # a number of batches, and those joined as one table
        self.indexes: dict[str, Index] = {}  # by device
        self.blocks: dict[str, list[PostingsBlock]] = {}  # by column

    @property
    def live(self) -> int:
        return self.start + self.count - sum(self._deleted_counts)

    def deleted_counts(self, more: Positions) -> list[int]:
        """How many rows of each segment, and then of the log, would be deleted if `more` were too."""
        counts = np.bincount(self._segment_ends.searchsorted(more, "right"), minlength=len(self._deleted_counts))
        return list(map(operator.add, self._deleted_counts, counts.tolist()))

    def add(self, entry: LogEntry, size: int) -> None:
        """Apply the next entry, whose encoded form has `size` bytes."""
        self.entries += 1
        self.size += size
        self.deleted_at[entry.deleted] = self.entries
        self._deleted_counts = self.deleted_counts(entry.deleted)
        if entry.rows:
            self._append_vectors(entry.rows.vectors)
            for name in entry.rows.columns.column(0).to_pylist():
                self.rows_of.setdefault(name, []).append(self.count)
                self.count += 1
            self.batches.append(entry.rows.columns)
            if self.start + self.count > len(self.deleted_at):
                self.deleted_at = np.concatenate([self.deleted_at, np.full(self.count + 4096, NEVER, np.uint16)])

    def _append_vectors(self, vectors: NDArray[Any]) -> None:
        """Copy vectors to the end of the buffer, which doubles when it is full."""
        stop = self.count + len(vectors)
        if stop > len(self.vectors):
            grown = np.empty((2 * stop, vectors.shape[1]), vectors.dtype)
            if self.count:
                grown[: self.count] = self.vectors[: self.count]
            self.vectors = grown
        self.vectors[self.count : stop] = vectors


def _pack(header: dict[str, Any], runs: dict[str, Any]) -> bytes:
    text = json.dumps({**header, "runs": [[name, len(run)] for name, run in runs.items()]}).encode()
    return b"".join([LENGTH.pack(len(text)), text, *runs.values()])


def _unpack(body: bytes) -> tuple[dict[str, Any], dict[str, bytes]]:
    end = LENGTH.size + LENGTH.unpack_from(body)[0]
    header, runs = json.loads(body[LENGTH.size : end]), {}
    for name, size in header["runs"]:
        runs[name], end = body[end : end + size], end + size  # a copy, and so aligned
    return header, runs
