"""Files of named, aligned sections, which hold a collection's segments and indexes.

A file is mapped into memory whole, and each block of a section is checked against its checksum when it is first read. A
JSON footer holds the caller's header, and each section's offset, size and checksums. docs/collection-format.md has the
layout.
"""

import io
import json
import os
import struct
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import xxhash
from numpy.typing import NDArray

from sluicedb.core.errors import FormatError
from sluicedb.core.files.container import PREFIX, as_bytes, newer_format_error
from sluicedb.core.files.filesystem import map_file, open_file, sync
from sluicedb.core.sizes import cdiv

MAGIC = b"SLUICESG"
VERSION = 1
ALIGNMENT = 64
BLOCK_BYTES = 2**20
SYNC_BYTES = 2**27  # a file that is being written is synced in the background after this many
TRAILER = struct.Struct("<QQ")  # the footer's length and checksum

Bytes = NDArray[np.uint8]


def _checksum(section: Bytes, block: int, size: int) -> int:
    return xxhash.xxh3_64_intdigest(section[block * size : (block + 1) * size].data)


class SectionWriter:
    """Lays out the sections of a new file, one after another."""

    def __init__(self, file: BinaryIO, sync_thread: Executor) -> None:
        self._file, self._end = file, PREFIX.size
        self._sync_thread, self._unsynced = sync_thread, 0
        self._syncing: Future[None] | None = None
        self._extents: dict[str, tuple[int, int]] = {}  # each section's offset and size
        file.write(PREFIX.pack(MAGIC, VERSION))

    def reserve(self, name: str, size: int) -> None:
        """Add a section of `size` bytes, to be written with `fill`."""
        start = cdiv(self._end, ALIGNMENT) * ALIGNMENT
        self._extents[name], self._end = (start, size), start + size

    def fill(self, name: str, offset: int, array: NDArray[Any]) -> None:
        """Write an array at a byte offset within a reserved section."""
        self._file.seek(self._extents[name][0] + offset)
        self.append(array)

    def append(self, array: NDArray[Any]) -> None:
        """Write at the file's position. A large file is synced as it grows, so that the disk works meanwhile."""
        self._unsynced += self._file.write(as_bytes(array))
        if self._unsynced >= SYNC_BYTES and (self._syncing is None or self._syncing.done()):
            self._await_sync()
            self._syncing, self._unsynced = self._sync_thread.submit(sync, self._file.fileno()), 0

    def _await_sync(self) -> None:
        if self._syncing:
            self._syncing.result()  # the system reports a failed write only once

    @contextmanager
    def streaming(self, name: str) -> Iterator[BinaryIO]:
        """Add a section that holds whatever the body writes to the file."""
        self.reserve(name, 0)
        start = self._file.seek(self._end)
        yield self._file
        self._end = self._file.tell()
        self._extents[name] = start, self._end - start

    def add_arrays(self, arrays: Mapping[str, NDArray[Any]], prefix: str = "") -> None:
        """Add a section for each array, named by `prefix` and the array's key."""
        for name, array in arrays.items():
            with self.streaming(prefix + name):
                self.append(array)

    def map_section(self, name: str) -> Bytes:
        """Map a section that has been written, to read it back."""
        self._file.flush()
        start, size = self._extents[name]
        return map_file(self._file.fileno())[start : start + size]

    def finish(self, header: dict[str, Any]) -> int:
        """Add the footer and sync the file. Returns the footer's checksum, which covers those of all sections."""
        sections = {}
        for name, (start, size) in self._extents.items():
            data = self.map_section(name)
            checksums = [f"{_checksum(data, block, BLOCK_BYTES):016x}" for block in range(cdiv(size, BLOCK_BYTES))]
            sections[name] = {"offset": start, "size": size, "checksums": checksums}
        footer = json.dumps({**header, "block_bytes": BLOCK_BYTES, "sections": sections}).encode()
        checksum = xxhash.xxh3_64_intdigest(footer)
        self._file.seek(self._end)
        self._file.write(footer + TRAILER.pack(len(footer), checksum))
        self._file.flush()
        self._await_sync()
        sync(self._file.fileno())
        return checksum


class SectionFile:
    """A mapped file whose footer has the expected `checksum`. Any damage raises FormatError."""

    def __init__(self, path: Path, checksum: int) -> None:
        self.path = path
        with open_file(path, "r") as file:
            self._status = os.fstat(file.fileno())
            self._identity = _identity(self._status)
            prefix = file.read(PREFIX.size)
            if len(prefix) < PREFIX.size or not prefix.startswith(MAGIC):
                raise self.damaged("it is cut short, or does not start as a collection's files do")
            if (version := PREFIX.unpack(prefix)[1]) > VERSION:
                raise newer_format_error(path, version, VERSION)
            if version != VERSION:
                raise self.damaged("it has no format version")
            self._data = map_file(file.fileno())
        self.size = len(self._data)
        length, stated = TRAILER.unpack(self._data[-TRAILER.size :].tobytes().rjust(TRAILER.size))
        footer_start = self.size - TRAILER.size - length
        footer = self._data[max(0, footer_start) : -TRAILER.size]
        if footer_start < 0 or not checksum == stated == xxhash.xxh3_64_intdigest(footer.data):
            raise self.damaged("its footer is not the one that the catalogue expects, so it may be truncated")
        self.header: dict[str, Any] = json.loads(footer.tobytes())
        self._block = self.header["block_bytes"]
        self._unchecked = {name: set(range(len(at["checksums"]))) for name, at in self.header["sections"].items()}

    def damaged(self, why: str) -> FormatError:
        """The error to raise for this file."""
        return FormatError(f"{self.path} is damaged: {why}")

    def status(self) -> os.stat_result:
        """The file's status now or, if it has been removed, when it was mapped."""
        with suppress(FileNotFoundError, NotADirectoryError):
            return self.path.stat()
        return self._status

    def has_changed(self) -> bool:
        """Whether the file was removed or altered after it was mapped."""
        try:
            return _identity(self.path.stat()) != self._identity
        except FileNotFoundError:
            return True

    def check_unaltered(self) -> None:
        """Raise if the mapped bytes were changed in place. A removed file is fine, because its mapping stays valid."""
        if os.path.samestat(now := self.status(), self._status) and _identity(now) != self._identity:
            raise self.damaged("it was changed while it was being read")

    def read(self, name: str, rows: NDArray[np.int64] | None = None, row_bytes: int = 0) -> Bytes:
        """Return a whole section. Given `rows` of `row_bytes` each, check only the blocks that hold them."""
        extent, unchecked = self.header["sections"][name], self._unchecked[name]
        section = self._data[extent["offset"] : extent["offset"] + extent["size"]]
        if not unchecked:
            return section
        blocks = unchecked.copy()
        if rows is not None:  # a row is shorter than a block
            ends = np.concatenate([rows * row_bytes, (rows + 1) * row_bytes - 1])
            blocks &= set(np.bincount(ends // self._block).nonzero()[0].tolist())
        for block in sorted(blocks):
            if _checksum(section, block, self._block) != int(extent["checksums"][block], 16):
                at = extent["offset"] + block * self._block
                raise self.damaged(f"the block at byte {at}, in its section {name!r}, fails its checksum")
            unchecked.discard(block)
        return section

    def arrays(self, prefix: str) -> dict[str, Bytes]:
        """The sections whose names start with a prefix, by the rest of their names."""
        names = (name for name in self.header["sections"] if name.startswith(prefix))
        return {name.removeprefix(prefix): self.read(name) for name in names}

    def verify(self) -> None:
        """Check every byte, even the padding."""
        end = PREFIX.size
        for name, extent in sorted(self.header["sections"].items(), key=lambda item: item[1]["offset"]):
            if self._data[end : extent["offset"]].any():
                raise self.damaged(f"the padding at byte {end} is not zero")
            end = extent["offset"] + len(self.read(name))


class ListedFile:
    """A section file that a collection's manifest lists, by `name` and `checksum`."""

    SUFFIX: str

    def __init__(self, path: Path, checksum: int) -> None:
        self.file, self.checksum = SectionFile(path, checksum), checksum
        self.name = path.with_suffix(self.SUFFIX).name  # a draft gets this name when it is committed
        self.reference = {"name": self.name, "checksum": f"{checksum:016x}"}  # how a manifest lists the file


def write(path: Path, fill: Callable[[SectionWriter], dict[str, Any]]) -> int:
    """Write and sync a section file, and return its checksum. `fill` adds the sections and returns the header."""
    with writing(path) as writer:
        return writer.finish(fill(writer))


@contextmanager
def writing(path: Path) -> Iterator[SectionWriter]:
    """Open a section file, for the body to fill and finish.

    `path` must be an empty file that exists already, so that no file is made in another folder that has taken its path.
    """
    with io.BufferedRandom(open_file(path, "r+")) as file, ThreadPoolExecutor(1) as sync_thread:
        yield SectionWriter(file, sync_thread)


def _identity(status: os.stat_result) -> tuple[int, int, int]:
    return status.st_ino, status.st_size, status.st_mtime_ns
