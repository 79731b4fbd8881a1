"""Encode the two kinds of record in a catalogue: a manifest of segments, and a log entry for one small write.

A record is a JSON header followed by named runs of bytes. docs/collection-format.md has the layout.
"""

import json
import struct
import zlib
from dataclasses import asdict
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from sluicedb.core.arrays import numpy_dtype
from sluicedb.core.files.sections import as_bytes
from sluicedb.store.schema.fields import Schema
from sluicedb.store.schema.kinds import Positions
from sluicedb.store.schema.rows import RowChunk, read_table, write_table

LENGTH = struct.Struct("<Q")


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
        """Encode the entry. The schema is stored only if it differs from the one `before`."""
        runs: dict[str, Any] = {"dead": as_bytes(self.deleted.astype(np.int64))}  # the stored name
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


def _pack(header: dict[str, Any], runs: dict[str, Any]) -> bytes:
    text = json.dumps({**header, "runs": [[name, len(run)] for name, run in runs.items()]}).encode()
    return b"".join([LENGTH.pack(len(text)), text, *runs.values()])


def _unpack(body: bytes) -> tuple[dict[str, Any], dict[str, bytes]]:
    end = LENGTH.size + LENGTH.unpack_from(body)[0]
    header, runs = json.loads(body[LENGTH.size : end]), {}
    for name, size in header["runs"]:
        runs[name], end = body[end : end + size], end + size  # a copy, and so aligned
    return header, runs
