"""Files of named, aligned sections, which are mapped and then checked block by block as they are first needed.

docs/collection-format.md has the layout.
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
from sluicedb.core.files.container import PREFIX
from sluicedb.core.files.filesystem import map_file, open_fork_safe, sync

MAGIC = b"SLUICESG"
VERSION = 1
ALIGNMENT = 64
BLOCK_BYTES = 2**20
SYNC_BYTES = 2**27
TRAILER = struct.Struct("<QQ")  # the footer's length and checksum

Bytes = NDArray[np.uint8]


def as_bytes(array: NDArray[Any]) -> memoryview:
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8).data


def newer(path: Path, version: int, newest: int) -> FormatError:
    return FormatError(
        f"{path} is in format version {version}, newer than this sluicedb reads ({newest}); upgrade sluicedb"
    )


def _checksum(section: Bytes, block: int, size: int) -> int:
    return xxhash.xxh3_64_intdigest(section[block * size : (block + 1) * size].data)


class SectionWriter:
    def __init__(self, file: BinaryIO, helper: Executor) -> None:
        self._file, self._end = file, PREFIX.size
        self._helper, self._unsynced = helper, 0
        self._syncing: Future[None] | None = None
        self._places: dict[str, tuple[int, int]] = {}
        file.write(PREFIX.pack(MAGIC, VERSION))

    def reserve(self, name: str, size: int) -> None:
        """Set room aside, for `fill`."""
        start = -(-self._end // ALIGNMENT) * ALIGNMENT
        self._places[name], self._end = (start, size), start + size

    def fill(self, name: str, offset: int, array: NDArray[Any]) -> None:
        self._file.seek(self._places[name][0] + offset)
        self.append(array)

    def append(self, array: NDArray[Any]) -> None:
        """Write at the file's position. A large file is synced as it grows, so that the disk works meanwhile."""
        self._unsynced += self._file.write(as_bytes(array))
        if self._unsynced >= SYNC_BYTES and (self._syncing is None or self._syncing.done()):
            self._await_sync()
            self._syncing, self._unsynced = self._helper.submit(sync, self._file.fileno()), 0

    def _await_sync(self) -> None:
        if self._syncing:
            self._syncing.result()  # the system reports a failed write only once

    @contextmanager
    def streaming(self, name: str) -> Iterator[BinaryIO]:
        """A section of whatever the body writes."""
        self.reserve(name, 0)
        start = self._file.seek(self._end)
        yield self._file
        self._end = self._file.tell()
        self._places[name] = start, self._end - start

    def add_arrays(self, arrays: Mapping[str, NDArray[Any]], prefix: str = "") -> None:
        for name, array in arrays.items():
            with self.streaming(prefix + name):
                self.append(array)

    def written(self, name: str) -> Bytes:
        self._file.flush()
        start, size = self._places[name]
        return map_file(self._file.fileno())[start : start + size]

    def finish(self, header: dict[str, Any]) -> int:
        """Add the footer and sync. Returns the footer's checksum, which vouches for the whole file."""
        sections = {}
        for name, (start, size) in self._places.items():
            data = self.written(name)
            checksums = [f"{_checksum(data, block, BLOCK_BYTES):016x}" for block in range(-(-size // BLOCK_BYTES))]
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
    def __init__(self, path: Path, checksum: int) -> None:
        self.path = path
        with path.open("rb") as file:
            self._status = os.fstat(file.fileno())
            self._identity = _identity(self._status)
            prefix = file.read(PREFIX.size)
            if len(prefix) < PREFIX.size or not prefix.startswith(MAGIC):
                raise self.damaged("it is cut short, or does not start as a collection's files do")
            if (version := PREFIX.unpack(prefix)[1]) != VERSION:
                raise newer(path, version, VERSION) if version > VERSION else self.damaged("it has no format version")
            self._data = map_file(file.fileno())
        length, stated = TRAILER.unpack(self._data[-TRAILER.size :].tobytes().rjust(TRAILER.size))
        self._footer_start = self.size - TRAILER.size - length
        footer = self._data[max(0, self._footer_start) : -TRAILER.size]
        if self._footer_start < 0 or not checksum == stated == xxhash.xxh3_64_intdigest(footer.data):
            raise self.damaged("its footer is not the one that the catalogue expects, so it may be truncated")
        self.header: dict[str, Any] = json.loads(footer.tobytes())
        self._block = self.header["block_bytes"]
        self._unchecked = {name: set(range(len(at["checksums"]))) for name, at in self.header["sections"].items()}

    @property
    def size(self) -> int:
        return len(self._data)

    def damaged(self, why: str) -> FormatError:
        return FormatError(f"{self.path} is damaged: {why}")

    def status(self) -> os.stat_result:
        """As it is now, or as it was when it was mapped if it has been removed."""
        with suppress(FileNotFoundError, NotADirectoryError):
            return self.path.stat()
        return self._status

    def changed(self) -> bool:
        """Whether the file was removed or altered after it was mapped."""
        try:
            return _identity(self.path.stat()) != self._identity
        except FileNotFoundError:
            return True

    def check_unaltered(self) -> None:
        """For a reader that holds on to the mapping between calls. The file may have been removed, but not changed."""
        if os.path.samestat(now := self.status(), self._status) and _identity(now) != self._identity:
            raise self.damaged("it was changed while it was being read")

    def read(self, name: str, rows: NDArray[np.int64] | None = None, row_bytes: int = 0) -> Bytes:
        """A whole section, checked throughout or only where these rows lie."""
        place, unchecked = self.header["sections"][name], self._unchecked[name]
        section = self._data[place["offset"] : place["offset"] + place["size"]]
        if not unchecked:
            return section
        blocks = unchecked.copy()
        if rows is not None:  # a row is shorter than a block
            ends = np.concatenate([rows * row_bytes, (rows + 1) * row_bytes - 1])
            blocks &= set(np.unique(ends // self._block).tolist())
        for block in sorted(blocks):
            if _checksum(section, block, self._block) != int(place["checksums"][block], 16):
                at = place["offset"] + block * self._block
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
        for name, place in sorted(self.header["sections"].items(), key=lambda item: item[1]["offset"]):
            if self._data[end : place["offset"]].any():
                raise self.damaged(f"the padding at byte {end} is not zero")
            end = place["offset"] + len(self.read(name))


class Stored:
    """A file that a manifest lists."""

    SUFFIX: str

    def __init__(self, path: Path, checksum: int) -> None:
        self.file, self.checksum = SectionFile(path, checksum), checksum
        self.name = path.with_suffix(self.SUFFIX).name  # a draft's, once it is listed


def write(path: Path, fill: Callable[[SectionWriter], dict[str, Any]]) -> int:
    """Have `fill` write an empty draft's sections and return its header, then sync it. Returns the file's checksum.

    The draft exists already, so this cannot make a file in another folder that has taken the path.
    """
    with io.BufferedRandom(open_fork_safe(path, "r+")) as file, ThreadPoolExecutor(1) as helper:
        writer = SectionWriter(file, helper)
        return writer.finish(fill(writer))


def _identity(status: os.stat_result) -> tuple[int, int, int]:
    return status.st_ino, status.st_size, status.st_mtime_ns
