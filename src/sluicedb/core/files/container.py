"""The container in which indexes are saved: a magic string, a format version, a JSON header, then blocks of bytes.

A block is its length, a checksum of its bytes, and the bytes; the header is the first. Each checksum is seeded with
the one before, so blocks cannot be swapped. docs/storage.md has the layout.
"""

import io
import json
import os
import struct
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, BinaryIO, NamedTuple

import numpy as np
import xxhash
from numpy.typing import NDArray

from sluicedb.core.errors import FormatError
from sluicedb.core.files.filesystem import open_file
from sluicedb.core.files.paths import local_path, replacing
from sluicedb.core.types import PathLike

PREFIX = struct.Struct("<8sI")
BLOCK = struct.Struct("<QQ")


class FileFormat(NamedTuple):
    """One kind of saved file."""

    magic: bytes
    version: int  # the one that is written, and the newest that is read
    name: str  # what errors call it


def as_bytes(array: NDArray[Any]) -> memoryview:
    """View an array as bytes. It is copied only if it is not contiguous."""
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8).data


def newer_format_error(path: PathLike, version: int, newest: int) -> FormatError:
    """The error for a file that a later release wrote."""
    return FormatError(
        f"{path} is in format version {version}, newer than this sluicedb reads ({newest}); upgrade sluicedb"
    )


class BlockWriter:
    """Starts a file with its prefix, and then appends its header and blocks."""

    def __init__(self, file: BinaryIO, kind: FileFormat) -> None:
        prefix = PREFIX.pack(kind.magic, kind.version)
        file.write(prefix)
        self._file, self._checksum = file, xxhash.xxh3_64_intdigest(prefix)

    def write_header(self, header: dict[str, Any]) -> None:
        """Write the first block."""
        self.write(np.frombuffer(json.dumps(header).encode(), np.uint8))

    def write(self, array: NDArray[Any]) -> None:
        """Append an array's bytes as one block."""
        data = as_bytes(array)
        self._checksum = xxhash.xxh3_64_intdigest(data, self._checksum)
        self._file.write(BLOCK.pack(len(data), self._checksum))
        self._file.write(data)


class BlockReader:
    """Checks a file's prefix, and then reads its header and blocks in order. Damage raises FormatError."""

    def __init__(self, file: BinaryIO, kind: FileFormat) -> None:
        self._file, self._size = file, os.fstat(file.fileno()).st_size
        prefix = file.read(PREFIX.size)
        if len(prefix) < PREFIX.size or not prefix.startswith(kind.magic):
            raise FormatError(f"{file.name} is not a sluicedb {kind.name}, or its start is damaged")
        self.version: int = PREFIX.unpack(prefix)[1]
        if self.version > kind.version:
            raise newer_format_error(file.name, self.version, kind.version)
        self._checksum = xxhash.xxh3_64_intdigest(prefix)

    @property
    def left(self) -> int:
        """How many bytes have not been read yet."""
        return self._size - self._file.tell()

    def damaged(self, why: str) -> FormatError:
        """The error to raise for this file."""
        return FormatError(f"{self._file.name} is damaged: {why}")

    def read(self) -> NDArray[np.uint8]:
        """The bytes of the next block, checked against its checksum."""
        at, length, expected = self._start_block()
        data = np.fromfile(self._file, np.uint8, length)
        self._checksum = xxhash.xxh3_64_intdigest(data.data, self._checksum)
        if self._checksum != expected:
            raise self.damaged(f"the block at byte {at} fails its checksum")
        return data

    def skip(self) -> None:
        """Pass a block unread. Its recorded checksum seeds the next one's."""
        _, length, self._checksum = self._start_block()
        self._file.seek(length, os.SEEK_CUR)

    @contextmanager
    def header(self) -> Iterator[dict[str, Any]]:
        """Read the JSON header. If the body finds a key missing or a value wrong, the file is reported as damaged."""
        text = self.read().tobytes()
        try:
            yield json.loads(text)
        except (KeyError, TypeError, ValueError) as error:
            raise self.damaged(f"its header is not valid ({error})") from error

    def _start_block(self) -> tuple[int, ...]:
        """Read the head of the next block. Returns the block's offset, length and recorded checksum."""
        at, head = self._file.tell(), self._file.read(BLOCK.size)
        if len(head) < BLOCK.size or BLOCK.unpack(head)[0] > self.left:
            raise self.damaged(f"the block at byte {at} runs past the end, so the file may be truncated")
        return at, *BLOCK.unpack(head)


@contextmanager
def saving(path: PathLike, kind: FileFormat, header: dict[str, Any]) -> Iterator[BlockWriter]:
    """Write a file that replaces `path`, atomically and durably, only if the body finishes."""
    with replacing(path) as file:
        blocks = BlockWriter(file, kind)
        blocks.write_header(header)
        yield blocks


@contextmanager
def loading(path: PathLike, kind: FileFormat) -> Iterator[BlockReader]:
    """Open a saved file, all of whose blocks the body must read."""
    with io.BufferedReader(open_file(str(local_path(path)), "r")) as file:
        yield (blocks := BlockReader(file, kind))
        if blocks.left:
            raise blocks.damaged(f"{blocks.left} bytes follow its last block")
