"""Where an index file's bytes come from and go to: a path, or one of Faiss's readers and writers."""

import io
import os
import socket
import stat
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from sluicedb.core import memory
from sluicedb.core.errors import InputTypeError
from sluicedb.core.files.paths import local_path, replacing
from sluicedb.core.types import PathLike
from sluicedb.faiss.common.arguments import positive, require_attribute
from sluicedb.faiss.common.errors import ArgumentError, FaissValueError, FileError, MissingFileError, UnsupportedError
from sluicedb.faiss.common.swig import StdVector, vector_property

BLOCK_BYTES = 2**20

BytesLike = bytes | bytearray | memoryview | NDArray[np.uint8]
Write = Callable[[bytes | memoryview], object]


class IOReader:
    """The abstract base of the readers that `read_index` takes in place of a path."""

    def read_bytes(self, totsz: int) -> bytes:
        """Read the next bytes.

        Parameters
        ----------
        totsz : int
            How many to read.

        Returns
        -------
        bytes
            Fewer than `totsz` only if the stream has ended.
        """
        raise UnsupportedError(f"{type(self).__name__} reads nothing; use PyCallbackIOReader")


class IOWriter:
    """The abstract base of the writers that `write_index` takes in place of a path."""

    def write_bytes(self, b: bytes | bytearray | memoryview) -> int:
        """Write some bytes, all of them.

        Parameters
        ----------
        b : bytes-like

        Returns
        -------
        int
            How many there were.
        """
        raise UnsupportedError(f"{type(self).__name__} writes nothing; use PyCallbackIOWriter")


class PyCallbackIOReader(IOReader):
    """Reads through a function.

    Parameters
    ----------
    callback : callable
        Such as a file's `read`. It takes a count and returns at most so many bytes, or none at the end.
    bs : int
        The most bytes to ask for at a time.
    """

    def __init__(self, callback: Callable[[int], bytes], bs: int = BLOCK_BYTES) -> None:
        self.callback, self.bs = require_attribute(callback, "__call__", "callback", "a function"), positive(bs, "bs")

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
    """Writes through a function.

    Parameters
    ----------
    callback : callable
        Such as a file's `write`. What it returns is ignored, unless it is a method of an unbuffered file or a socket,
        which is then given whatever it did not take.
    bs : int
        The most bytes to give it at a time.
    """

    def __init__(self, callback: Callable[[bytes], object], bs: int = BLOCK_BYTES) -> None:
        self.callback, self.bs = require_attribute(callback, "__call__", "callback", "a function"), positive(bs, "bs")

    def write_bytes(self, b: bytes | bytearray | memoryview) -> int:
        # An unbuffered file or a socket may take only a part, and says how much. As in Faiss, what any other callback
        # returns means nothing: it may be True, or the size of the piece once compressed.
        partial = isinstance(getattr(self.callback, "__self__", None), io.RawIOBase | socket.socket)
        left = whole = memoryview(b).cast("B")
        while left:
            piece = bytes(left[: self.bs])
            taken = self.callback(piece)
            if partial and not taken and self.callback.__name__ != "sendall":
                raise FileError("the writer's file took no bytes; it must be in blocking mode")
            left = left[taken if partial and isinstance(taken, int) else len(piece) :]
        return len(whole)


class BufferedIOReader(PyCallbackIOReader):
    """Passes each read on to another reader. Unlike Faiss's, it does not read ahead.

    Parameters
    ----------
    reader : IOReader
    bsz : int
        The most bytes to ask for at a time.
    """

    def __init__(self, reader: IOReader, bsz: int = BLOCK_BYTES) -> None:
        super().__init__(require_attribute(reader, "read_bytes", "reader", "an IOReader").read_bytes, bsz)


class BufferedIOWriter(PyCallbackIOWriter):
    """Passes each write on to another writer at once, so that nothing is left to flush.

    Parameters
    ----------
    writer : IOWriter
    bsz : int
        The most bytes to give it at a time.
    """

    def __init__(self, writer: IOWriter, bsz: int = BLOCK_BYTES) -> None:
        super().__init__(require_attribute(writer, "write_bytes", "writer", "an IOWriter").write_bytes, bsz)


class VectorIOReader(IOReader):
    """Reads from memory.

    Attributes
    ----------
    rp : int
        How many have been read.
    """

    def __init__(self) -> None:
        self._bytes, self.rp = np.empty(0, np.uint8), 0

    data = vector_property(
        lambda self: StdVector(lambda: self._bytes, lambda values: setattr(self, "_bytes", values)),
        "The bytes. Fill it with `copy_array_to_vector`, or from a writer's `data`.",
    )

    def read_bytes(self, totsz: int) -> bytes:
        piece = self._bytes[self.rp : self.rp + totsz].tobytes()
        self.rp += len(piece)
        return piece


class VectorIOWriter(IOWriter):
    """Writes to memory."""

    def __init__(self) -> None:
        self._file = io.BytesIO()

    data = vector_property(
        lambda self: StdVector(lambda: np.frombuffer(self._file.getvalue(), np.uint8), self._replace),
        "What has been written. `vector_to_array` makes an array of it.",
    )

    def _replace(self, values: NDArray[np.uint8]) -> None:
        self._file = io.BytesIO()
        self._file.write(values.data)

    def write_bytes(self, b: bytes | bytearray | memoryview) -> int:
        return self._file.write(b)


class ByteSource:
    """The bytes of an index, which can be read in any order. This class takes them from a regular file."""

    def __init__(self, file: io.BufferedIOBase) -> None:
        self._file, self._size = file, file.seek(0, os.SEEK_END)

    def available(self, stop: int) -> int:
        """How many bytes there are. A stream is read up to `stop` to find out, and no further."""
        return self._size

    def read_at(self, start: int, target: memoryview) -> int:
        """Fill `target` with bytes that `available` has counted, and return how many there were."""
        self._file.seek(start)
        return self._file.readinto(target)


class MemorySource(ByteSource):
    """A `ByteSource` over bytes or a uint8 array, which it does not copy."""

    def __init__(self, data: BytesLike) -> None:
        if isinstance(data, np.ndarray) and data.dtype != np.uint8:
            raise ArgumentError(f"data must be the uint8 array that serialize_index gave, not {data.dtype}")
        try:
            self._bytes = np.frombuffer(data.ravel() if isinstance(data, np.ndarray) else data, np.uint8).data
        except TypeError:
            raise InputTypeError(f"data must be bytes or a uint8 array, not {type(data).__name__}") from None
        self._size = len(self._bytes)

    def read_at(self, start: int, target: memoryview) -> int:
        target[:] = self._bytes[start : start + len(target)]
        return len(target)


class CallbackFailure(Exception):
    """Carries a callback's own error, as its cause, past the code that blames errors on the file."""


class _StreamSource(ByteSource):
    """A `ByteSource` over a reader. It keeps what it has read, and leaves what follows the index in the stream."""

    def __init__(self, reader: IOReader) -> None:
        self._reader, self._file = reader, io.BytesIO()

    def available(self, stop: int) -> int:
        size = self._file.seek(0, os.SEEK_END)
        while size < stop:
            # `stop` may come from a damaged count, so memory is checked as the bytes arrive, once in each LARGE_BYTES.
            if size % memory.LARGE_BYTES >= memory.LARGE_BYTES - BLOCK_BYTES:
                memory.require(2 * memory.LARGE_BYTES)
            try:
                piece = self._reader.read_bytes(min(stop - size, BLOCK_BYTES))
            except Exception as error:
                raise CallbackFailure from error
            if not piece:
                break
            size += self._file.write(piece)
        return size


@contextmanager
def open_source(source: PathLike | IOReader) -> Iterator[tuple[ByteSource, str]]:
    """Open a file, a pipe or a reader. Gives its bytes, and its name for messages."""
    if isinstance(source, IOReader):
        yield _StreamSource(source), "the stream"
    else:
        with _as_file_errors(), _path(source).open("rb") as file:
            regular = stat.S_ISREG(os.fstat(file.fileno()).st_mode)
            unbuffered = PyCallbackIOReader(lambda size: os.read(file.fileno(), size))
            yield ByteSource(file) if regular else _StreamSource(unbuffered), os.fspath(source)


@contextmanager
def open_target(target: PathLike | IOWriter) -> Iterator[Write]:
    """Give a function that writes bytes. A regular file is replaced atomically, and a pipe or device is written to."""
    if isinstance(target, IOWriter):
        yield target.write_bytes
    else:
        path = _path(target)
        with _as_file_errors(), path.open("wb") if path.exists() and not path.is_file() else replacing(path) as file:
            yield file.write


def _path(path: PathLike) -> Path:
    try:
        return local_path(path, "f")
    except ValueError as error:
        raise FaissValueError(*error.args) from None


@contextmanager
def _as_file_errors() -> Iterator[None]:
    """Make an OSError a RuntimeError too, since that is what Faiss raises."""
    try:
        yield
    except OSError as error:
        kind = MissingFileError if isinstance(error, FileNotFoundError) else FileError
        raise (kind(error.errno, error.strerror, error.filename) if error.errno else kind(*error.args)) from None
