"""Where an index file's bytes come from and go to: a path, or one of Faiss's readers and writers."""

import io
import os
import socket
import stat
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Protocol

import numpy as np

from sluicedb.core import memory
from sluicedb.core.files.paths import local_path, replacing
from sluicedb.faiss.common.errors import ArgumentError, FileError, MissingFileError, RefusedError

BLOCK = 2**20

Write = Callable[[Any], object]


class IOReader:
    """The base of Faiss's readers."""

    def read_bytes(self, totsz: int) -> bytes:
        """The next `totsz` bytes, or fewer if the stream ends first."""
        raise NotImplementedError(f"{type(self).__name__} reads nothing; use PyCallbackIOReader")


class IOWriter:
    """The base of Faiss's writers."""

    def write_bytes(self, b: Any) -> int:
        """Write all of the bytes `b`, and return how many they are."""
        raise NotImplementedError(f"{type(self).__name__} writes nothing; use PyCallbackIOWriter")


class PyCallbackIOReader(IOReader):
    """Reads through `callback`, a function such as a file's `read`, which is asked for at most `bs` bytes at a time."""

    def __init__(self, callback: Callable[[int], bytes], bs: int = BLOCK) -> None:
        self.callback, self.bs = callback, bs

    def read_bytes(self, totsz: int) -> bytes:
        pieces = []
        while wanted := min(totsz, self.bs):
            piece = self.callback(wanted)
            if not isinstance(piece, bytes | bytearray | memoryview):
                raise FileError(f"the reader's callback must return bytes, not {type(piece).__name__}")
            if len(piece) > wanted:
                raise FileError(f"the reader's callback was asked for {wanted:,} bytes, and returned {len(piece):,}")
            if not piece:
                break
            pieces.append(bytes(piece))
            totsz -= len(piece)
        return b"".join(pieces)


class PyCallbackIOWriter(IOWriter):
    """Writes through `callback`, a function such as a file's `write`, which is given at most `bs` bytes at a time."""

    def __init__(self, callback: Callable[[bytes], object], bs: int = BLOCK) -> None:
        self.callback, self.bs = callback, bs

    def write_bytes(self, b: Any) -> int:
        # An unbuffered file or a socket may take only a part, and says how much. As in Faiss, what any other callback
        # returns means nothing: it may be True, or the size of the piece once compressed.
        counts = isinstance(getattr(self.callback, "__self__", None), io.RawIOBase | socket.socket)
        left = memoryview(b)
        while left:
            piece = bytes(left[: self.bs])
            taken = self.callback(piece)
            if counts and not taken and self.callback.__name__ != "sendall":
                raise FileError("the writer's file took no bytes; it must be in blocking mode")
            left = left[taken if counts and isinstance(taken, int) else len(piece) :]
        return len(b)


class BufferedIOReader(PyCallbackIOReader):
    """Passes each read on to `reader`. Unlike Faiss's, it does not read ahead."""

    def __init__(self, reader: IOReader, bsz: int = BLOCK) -> None:
        super().__init__(reader.read_bytes, bsz)


class BufferedIOWriter(PyCallbackIOWriter):
    """Passes each write on to `writer` at once, so that nothing is left to flush."""

    def __init__(self, writer: IOWriter, bsz: int = BLOCK) -> None:
        super().__init__(writer.write_bytes, bsz)


class Source(Protocol):
    """The bytes of an index, which the reader takes in any order."""

    def reach(self, stop: int) -> int:
        """How many bytes there are. A stream is read up to `stop` to find out, and no further."""

    def read_at(self, start: int, target: memoryview) -> int:
        """Fill `target` with bytes that have been reached, and return how many there were."""


class InMemory:
    """A `Source` over bytes or a uint8 array."""

    def __init__(self, data: Any) -> None:
        if isinstance(data, np.ndarray) and data.dtype != np.uint8:
            raise ArgumentError(f"data must be the uint8 array that serialize_index gave, not {data.dtype}")
        self._bytes = np.frombuffer(np.ascontiguousarray(data) if isinstance(data, np.ndarray) else data, np.uint8).data

    def reach(self, stop: int) -> int:
        return len(self._bytes)

    def read_at(self, start: int, target: memoryview) -> int:
        target[:] = self._bytes[start : start + len(target)]
        return len(target)


class _RegularFile:
    def __init__(self, file: io.BufferedIOBase) -> None:
        self._file, self._size = file, file.seek(0, os.SEEK_END)

    def reach(self, stop: int) -> int:
        return self._size

    def read_at(self, start: int, target: memoryview) -> int:
        self._file.seek(start)
        return self._file.readinto(target)


class StreamFailure(Exception):
    """Carries a callback's own error, as its cause, past the code that blames errors on the file."""


class _Stream:
    """Keeps what it has read, because a stream cannot go back. Whatever follows the index stays in the stream."""

    def __init__(self, reader: IOReader) -> None:
        self._reader, self._kept = reader, io.BytesIO()

    def reach(self, stop: int) -> int:
        size = self._kept.seek(0, os.SEEK_END)
        while size < stop:
            if size % memory.LARGE_BYTES >= memory.LARGE_BYTES - BLOCK:  # a damaged count must not reserve anything
                memory.require(2 * memory.LARGE_BYTES)
            try:
                piece = self._reader.read_bytes(min(stop - size, BLOCK))
            except Exception as error:
                raise StreamFailure from error
            if not piece:
                break
            size += self._kept.write(piece)
        return size

    def read_at(self, start: int, target: memoryview) -> int:
        self._kept.seek(start)
        return self._kept.readinto(target)


@contextmanager
def opened(source: str | os.PathLike[str] | IOReader) -> Iterator[tuple[Source, str]]:
    """The bytes of a file, a pipe or a reader, and their name for messages."""
    if isinstance(source, IOReader):
        with _unwrapping_failures():
            yield _Stream(source), "the stream"
    else:
        with _as_runtime_errors(), _unwrapping_failures(), _path(source).open("rb") as file:
            regular = stat.S_ISREG(os.fstat(file.fileno()).st_mode)
            unbuffered = PyCallbackIOReader(lambda size: os.read(file.fileno(), size))
            yield _RegularFile(file) if regular else _Stream(unbuffered), os.fspath(source)


@contextmanager
def created(target: str | os.PathLike[str] | IOWriter) -> Iterator[Write]:
    """A function that writes bytes. A regular file is replaced atomically, and a pipe or a device is written to."""
    if isinstance(target, IOWriter):
        yield target.write_bytes
    else:
        path = _path(target)
        with _as_runtime_errors(), path.open("wb") if path.exists() and not path.is_file() else replacing(path) as file:
            yield file.write


def _path(path: str | os.PathLike[str]) -> Path:
    try:
        return local_path(path, "f")
    except ValueError as error:
        raise RefusedError(*error.args) from None


@contextmanager
def _unwrapping_failures() -> Iterator[None]:
    try:
        yield
    except StreamFailure as failure:
        raise failure.__cause__ or failure from None


@contextmanager
def _as_runtime_errors() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        kind = MissingFileError if isinstance(error, FileNotFoundError) else FileError
        raise (kind(error.errno, error.strerror, error.filename) if error.errno else kind(*error.args)) from None
