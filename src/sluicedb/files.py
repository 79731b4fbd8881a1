"""Files that are replaced atomically, carry a format version, and are checksummed block by block.

A file is a magic string, a version, then blocks. A block is its length, a checksum of its bytes, and the bytes.
Each checksum is seeded with the one before, so blocks cannot be swapped. docs/storage.md has the layout.
"""

import io
import os
import re
import struct
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import xxhash
from numpy.typing import NDArray

from sluicedb import drafts
from sluicedb.filesystem import POSIX, Access, Directory, sync

PREFIX = struct.Struct("<8sI")
BLOCK = struct.Struct("<QQ")
# An address such as s3://bucket (of which pathlib keeps one slash), or a name that only SQLite and its like know.
NOT_A_PATH = re.compile(r"[^/\\]{2,}:(/|$)|:memory:|file:", re.IGNORECASE)
VARIABLE = re.compile(r"(\$\w+|\$\{\w+\}|%\w+%)([/\\]|$)")


class FormatError(ValueError):
    """A file is damaged, cut short, not sluicedb's, or in a newer format."""


def local_path(path: str | os.PathLike[str], name: str = "path") -> Path:
    """The absolute form of a path that a user gave, with `~` expanded. `name` is what errors call it.

    Addresses such as "s3://bucket/x" and names such as ":memory:" are refused, because they would become folders.
    """
    text = os.fspath(path) if isinstance(path, os.PathLike) else path
    if not isinstance(text, str):
        raise TypeError(f"{name} must be text or a pathlib.Path, not {path!r:.60}")
    if not text:
        raise ValueError(f"{name} is empty; name a file or folder, or '.' for the current folder")
    literally = "If that is really its name, give its absolute path."
    if NOT_A_PATH.match(text):
        raise ValueError(
            f"{name} is {text!r}, but sluicedb works only with local files and folders; give a path on a mounted "
            f"disk, or one from tempfile for data that need not last. {literally}"
        )
    if VARIABLE.match(text):
        raise ValueError(f"{name} is {text!r}, which starts with a variable; use os.path.expandvars. {literally}")
    written = Path(text).absolute()
    if not text.startswith("~"):
        return written
    try:
        expanded = Path(text).expanduser().absolute()
    except RuntimeError:
        raise ValueError(f"{name} is {text!r}, but no such home folder is known; yours is '~/'. {literally}") from None
    if written.exists() and not expanded.exists():
        raise ValueError(
            f"{name} is {text!r}, which means {expanded}, but it is {written} that exists; move that there, or give "
            "its absolute path"
        )
    return expanded


@contextmanager
def replacing(path: str | os.PathLike[str]) -> Iterator[BinaryIO]:
    """A file that takes the place of `path`, durably, only if the body finishes. It keeps the old file's access."""
    target = local_path(path).resolve()
    if target.exists() and not target.is_file():
        raise (IsADirectoryError if target.is_dir() else OSError)(f"{target} is not a regular file")
    if not target.parent.is_dir():
        raise FileNotFoundError(f"cannot write {target}: there is no folder {target.parent}")
    with Directory(target.parent) as directory, replacing_in(directory, target.name) as file:
        yield file


@contextmanager
def replacing_in(directory: Directory, name: str) -> Iterator[BinaryIO]:
    """The same, in a folder that is already open."""
    old = directory.status(name)
    draft, raw = drafts.new_file(directory, Access.of(old) if old else None)
    try:
        with io.BufferedWriter(raw) as file:
            yield file
            file.flush()
            sync(file.fileno())
            if not POSIX:  # Windows cannot rename an open file; elsewhere, closing it would give up its lock
                file.close()
            directory.check_in_place()
            directory.rename(draft, name)
    except BaseException:
        with suppress(OSError):
            directory.remove(draft)
        raise
    directory.sync()


class BlockWriter:
    def __init__(self, file: BinaryIO, magic: bytes, version: int) -> None:
        prefix = PREFIX.pack(magic, version)
        file.write(prefix)
        self._file, self._checksum = file, xxhash.xxh3_64_intdigest(prefix)

    def write(self, array: NDArray[Any]) -> None:
        data = np.ascontiguousarray(array).reshape(-1).view(np.uint8).data
        self._checksum = xxhash.xxh3_64_intdigest(data, self._checksum)
        self._file.write(BLOCK.pack(len(data), self._checksum))
        self._file.write(data)


class BlockReader:
    def __init__(self, file: BinaryIO, magic: bytes, newest: int, kind: str) -> None:
        self._file, self._size = file, os.fstat(file.fileno()).st_size
        prefix = file.read(PREFIX.size)
        if len(prefix) < PREFIX.size or not prefix.startswith(magic):
            raise FormatError(f"{file.name} is not a sluicedb {kind}, or its start is damaged")
        self.version: int = PREFIX.unpack(prefix)[1]
        if self.version > newest:
            raise FormatError(
                f"{file.name} is in format version {self.version}, newer than this sluicedb reads ({newest}); "
                "upgrade sluicedb"
            )
        self._checksum = xxhash.xxh3_64_intdigest(prefix)

    @property
    def left(self) -> int:
        return self._size - self._file.tell()

    def damaged(self, why: str) -> FormatError:
        return FormatError(f"{self._file.name} is damaged: {why}")

    def read(self) -> NDArray[np.uint8]:
        at, head = self._file.tell(), self._file.read(BLOCK.size)
        if len(head) < BLOCK.size or BLOCK.unpack(head)[0] > self.left:
            raise self.damaged(f"the block at byte {at} runs past the end, so the file may be truncated")
        length, expected = BLOCK.unpack(head)
        data = np.fromfile(self._file, np.uint8, length)
        self._checksum = xxhash.xxh3_64_intdigest(data.data, self._checksum)
        if self._checksum != expected:
            raise self.damaged(f"the block at byte {at} fails its checksum")
        return data
