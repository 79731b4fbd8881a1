"""The two kinds of record in a catalogue: a manifest and a log entry.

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
from sluicedb.core.errors import FormatError, RequestError
from sluicedb.core.files.container import as_bytes
from sluicedb.core.matrices import MatrixSpec
from sluicedb.core.vectors import VectorSpec
from sluicedb.store.indexes.partitions import DEFAULT_RECALL, PartitionIndex
from sluicedb.store.schema import matrices
from sluicedb.store.schema.fields import DEFAULT_VECTOR, Schema
from sluicedb.store.schema.kinds import ArrowTable, Positions, single_array
from sluicedb.store.schema.rows import RowChunk, read_table, write_table
from sluicedb.store.schema.updates import ColumnRows, Update
from sluicedb.store.schema.vectors import VectorRows

LENGTH = struct.Struct("<Q")


class Manifest(NamedTuple):
    """The whole state of a collection, apart from the log entries that follow it."""

    schema: Schema
    segments: list[tuple[dict[str, Any], NDArray[np.bool_]]]  # each one's files, and its live rows
    indexes: dict[str, dict[str, Any]] | None = None  # by vector field, from `PartitionIndex.manifest_entry`

    def encode(self) -> bytes:
        listed = [{**file, "rows": len(is_live)} for file, is_live in self.segments]
        masks = {file["name"]: np.packbits(is_live, bitorder="little") for file, is_live in self.segments}
        header = {"schema": asdict(self.schema), "segments": listed, "indexes": self.indexes or {}}
        return _pack(header, {name: zlib.compress(mask.data, 1) for name, mask in masks.items()})

    @classmethod
    def decode(cls, body: bytes) -> "Manifest":
        """Decode a manifest. In version 1, each segment's vectors are in its own file, and there is one IVF-PQ `index`.

        That is taken as an index with no partitions yet, which the next manifest adds. Its files are not read.
        """
        (header, runs), segments = _unpack(body), []
        schema = _decode_schema(header["schema"])
        for file in header["segments"]:
            bits = np.frombuffer(zlib.decompress(runs[file["name"]]), np.uint8)
            entry = {"vectors": {DEFAULT_VECTOR: [file]} if schema.dim else {}, "patches": {}, "renamed": {}, **file}
            segments.append((entry, np.unpackbits(bits, count=file["rows"], bitorder="little").view(bool)))
        indexes = header.get("indexes")
        if header.get("index"):
            recall = header["index"]["settings"].get("recall") or DEFAULT_RECALL
            indexes = {DEFAULT_VECTOR: PartitionIndex(recall, None).manifest_entry()}
        return cls(schema, segments, indexes)


class LogEntry(NamedTuple):
    """One small write."""

    schema: Schema  # after the write
    deleted: Positions  # the rows that the write deletes or replaces
    rows: RowChunk | None  # the rows that it appends
    update: Update | None  # the values that it changes

    def changes_nothing(self, before: Schema) -> bool:
        return not (self.rows or self.update or len(self.deleted)) and self.schema == before

    def encode(self, before: Schema) -> bytes:
        """Encode the entry. The schema is stored only if it differs from the one `before`."""
        runs: dict[str, Any] = {"dead": as_bytes(self.deleted.astype(np.int64))}
        if self.rows:
            runs["columns"] = _encode_table(self.rows.columns)
            for field, (rows, values, _) in self.rows.vectors.items():
                runs |= _encode_vectors(_vectors_run(field), values, self.schema.spec_of(field))
                if len(rows) < self.rows.columns.num_rows:
                    runs[f"vector_rows/{field}"] = as_bytes(rows)
        if self.update:
            for name, (rows, values) in self.update.columns.items():
                runs[f"set_rows/{name}"] = as_bytes(rows)
                runs[f"set_values/{name}"] = _encode_table(pa.table({"values": values}))
            for field, (rows, values, cleared) in self.update.vectors.items():
                runs[f"set_vector_rows/{field}"] = as_bytes(rows)
                runs |= _encode_vectors(f"set_vectors/{field}", values, self.schema.spec_of(field))
                runs[f"cleared/{field}"] = as_bytes(cleared)
        return _pack({} if self.schema == before else {"schema": asdict(self.schema)}, runs)

    @classmethod
    def decode(cls, body: bytes, before: Schema) -> "LogEntry":
        """Decode an entry. `before` is the schema that holds unless the entry has its own."""
        (header, runs), rows, update = _unpack(body), None, Update({}, {})
        schema = _decode_schema(header["schema"]) if "schema" in header else before

        def numbers(run: str) -> Positions:
            return np.frombuffer(runs[run], np.int64)

        def matrix(run: str, field: str) -> NDArray[Any]:
            spec = schema.specs[field]
            stored = np.frombuffer(runs[run], numpy_dtype(spec.dtype)).reshape(-1, spec.dim)
            return matrices.split(stored, numbers(f"offsets/{run}")) if isinstance(spec, MatrixSpec) else stored

        if "columns" in runs:
            rows = RowChunk(read_table(runs["columns"]), {})
            for field in schema.specs:
                if _vectors_run(field) in runs:
                    values, run = matrix(_vectors_run(field), field), f"vector_rows/{field}"
                    rows.vectors[field] = VectorRows(numbers(run) if run in runs else np.arange(len(values)), values)
        for run in runs:
            prefix, _, name = run.partition("/")
            if prefix == "set_values":
                values = single_array(read_table(runs[run]).column(0))
                update.columns[name] = ColumnRows(numbers(f"set_rows/{name}"), values)
            elif prefix == "set_vectors":
                changed, cleared = numbers(f"set_vector_rows/{name}"), numbers(f"cleared/{name}")
                update.vectors[name] = VectorRows(changed, matrix(run, name), cleared)
        return cls(schema, numbers("dead"), rows, update if any(update) else None)


def _vectors_run(field: str) -> str:
    return "vectors" if field == DEFAULT_VECTOR else f"vectors/{field}"


def _encode_vectors(run: str, values: NDArray[Any], spec: VectorSpec) -> dict[str, Any]:
    if not isinstance(spec, MatrixSpec):
        return {run: as_bytes(values)}
    joined = matrices.joined(values, spec)
    return {run: as_bytes(joined.vectors), f"offsets/{run}": as_bytes(joined.offsets)}


def _decode_schema(stored: dict[str, Any]) -> Schema:
    """Make a schema, unless it has a setting or a type of vector that only a later release knows."""
    try:
        schema = Schema(**stored)
        for spec in schema.specs.values():
            VectorSpec.checked(*spec, any_type=not isinstance(spec, MatrixSpec))
    except (TypeError, RequestError) as error:
        raise FormatError(f"this collection needs a newer release of sluicedb: {error}") from None
    return schema


def _encode_table(table: ArrowTable) -> pa.Buffer:
    write_table(table, sink := pa.BufferOutputStream())
    return sink.getvalue()


def _pack(header: dict[str, Any], runs: dict[str, Any]) -> bytes:
    text = json.dumps({**header, "runs": [[name, len(run)] for name, run in runs.items()]}).encode()
    return b"".join([LENGTH.pack(len(text)), text, *runs.values()])


def _unpack(body: bytes) -> tuple[dict[str, Any], dict[str, bytes]]:
    end = LENGTH.size + LENGTH.unpack_from(body)[0]
    header, runs = json.loads(body[LENGTH.size : end]), {}
    for name, size in header["runs"]:
        runs[name], end = body[end : end + size], end + size  # a copy, and so aligned
    return header, runs
