"""The two things that the catalogue stores: a manifest of segments, and the small writes logged since.

Each is a JSON header followed by named runs of bytes. docs/collection-format.md has the layout.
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
from sluicedb.store.schema.ids import Positions
from sluicedb.store.schema.rows import Rows, read_table, write_table

LENGTH = struct.Struct("<Q")


class Named(NamedTuple):
    """A file, with the checksum of its footer."""

    name: str
    checksum: int

    def encode(self) -> dict[str, Any]:
        return {"name": self.name, "checksum": f"{self.checksum:016x}"}

    @classmethod
    def decode(cls, listed: dict[str, Any]) -> "Named":
        return cls(listed["name"], int(listed["checksum"], 16))


class Listed(NamedTuple):
    """A segment, as a manifest lists it."""

    file: Named
    alive: NDArray[np.bool_]


class ListedIndex(NamedTuple):
    book: Named
    settings: dict[str, Any]
    codes: dict[str, Named]  # by the segment's name

    def encode(self) -> dict[str, Any]:
        codes = {segment: file.encode() for segment, file in self.codes.items()}
        return {"quantiser": self.book.encode(), "settings": self.settings, "codes": codes}

    @classmethod
    def decode(cls, listed: dict[str, Any]) -> "ListedIndex":
        codes = {segment: Named.decode(file) for segment, file in listed["codes"].items()}
        return cls(Named.decode(listed["quantiser"]), listed["settings"], codes)


class Manifest(NamedTuple):
    schema: Schema
    segments: list[Listed]
    approximation: ListedIndex | None = None

    def encode(self) -> bytes:
        index = self.approximation.encode() if self.approximation else None
        listed = [{**s.file.encode(), "rows": len(s.alive)} for s in self.segments]
        alive = {s.file.name: zlib.compress(np.packbits(s.alive, bitorder="little").data, 1) for s in self.segments}
        return _pack({"schema": asdict(self.schema), "segments": listed, "index": index}, alive)

    @classmethod
    def decode(cls, body: bytes) -> "Manifest":
        (header, runs), segments = _unpack(body), []
        for listed in header["segments"]:
            bits = np.frombuffer(zlib.decompress(runs[listed["name"]]), np.uint8)
            alive = np.unpackbits(bits, count=listed["rows"], bitorder="little").view(bool)
            segments.append(Listed(Named.decode(listed), alive))
        return cls(Schema(**header["schema"]), segments, header["index"] and ListedIndex.decode(header["index"]))


class Entry(NamedTuple):
    """One small write."""

    schema: Schema  # once it is done
    dead: Positions  # the rows that it deletes or replaces
    rows: Rows | None

    def encode(self, before: Schema) -> bytes:
        runs: dict[str, Any] = {"dead": as_bytes(self.dead.astype(np.int64))}
        if self.rows:
            write_table(self.rows.columns, sink := pa.BufferOutputStream())
            runs |= {"vectors": as_bytes(self.rows.vectors), "columns": sink.getvalue()}
        return _pack({} if self.schema == before else {"schema": asdict(self.schema)}, runs)

    @classmethod
    def decode(cls, body: bytes, before: Schema) -> "Entry":
        (header, runs), rows = _unpack(body), None
        schema = Schema(**header["schema"]) if "schema" in header else before
        if "vectors" in runs:
            columns, vectors = (
                read_table(runs["columns"]),
                np.frombuffer(runs["vectors"], numpy_dtype(schema.spec.dtype)),
            )
            rows = Rows(columns, vectors.reshape(columns.num_rows, schema.spec.dim))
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
