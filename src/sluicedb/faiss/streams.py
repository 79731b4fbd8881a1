"""Where an index file's bytes come from and go to: a path, or one of Faiss's readers and writers."""

import io
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from sluicedb.faiss.errors import FileError, MissingFileError
from sluicedb.files import replacing

BLOCK = 2**20

Write = Callable[[Any], object]


class InMemory:
    """Enough of a file for the reader, over a buffer that `io.BytesIO` would copy."""

    def __init__(self, data: Any) -> None:
        buffer = np.ascontiguousarray(data) if isinstance(data, np.ndarray) else data
        self._bytes, self._at = np.frombuffer(buffer, np.uint8).data, 0

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._at = offset + len(self._bytes) * (whence == os.SEEK_END)
        return self._at

    def readinto(self, target: memoryview) -> int:
        target[:] = self._bytes[self._at : self._at + len(target)]
        return len(target)


Source = io.BufferedIOBase | InMemory


class PyCallbackIOReader:
    """Reads through a function such as a file's `read`, to its end."""

    def __init__(self, callback: Callable[[int], bytes], bs: int = BLOCK) -> None:
        self._callback, self._block = callback, bs

    def _contents(self) -> io.BytesIO:
        file = io.BytesIO()
        while piece := self._callback(self._block):
            file.write(piece)
        return file


class PyCallbackIOWriter:
    """Writes through a function such as a file's `write`."""

    def __init__(self, callback: Callable[[bytes], object], bs: int = BLOCK) -> None:
        self._callback, self._block = callback, bs

    def _write(self, data: Any) -> None:
        left = memoryview(data)
        while left:
            piece = bytes(left[: self._block])
            written = self._callback(piece)  # an unbuffered file may take only a part
            if written == 0:
                raise FileError("the writer's callback took no bytes")
            left = left[written if isinstance(written, int) else len(piece) :]


def BufferedIOReader(reader: PyCallbackIOReader, bsz: int = BLOCK) -> PyCallbackIOReader:
    return reader


def BufferedIOWriter(writer: PyCallbackIOWriter, bsz: int = BLOCK) -> PyCallbackIOWriter:
    return writer


@contextmanager
def opened(source: str | os.PathLike[str] | PyCallbackIOReader) -> Iterator[tuple[Source, str]]:
    """A seekable file, and its name for messages."""
    if isinstance(source, PyCallbackIOReader):
        yield source._contents(), "the stream"
    else:
        with _as_runtime_errors(), Path(source).open("rb") as file:
            yield file, os.fspath(source)


@contextmanager
def created(target: str | os.PathLike[str] | PyCallbackIOWriter) -> Iterator[Write]:
    if isinstance(target, PyCallbackIOWriter):
        yield target._write
    else:
        with _as_runtime_errors(), replacing(target) as file:
            yield file.write


@contextmanager
def _as_runtime_errors() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        kind = MissingFileError if isinstance(error, FileNotFoundError) else FileError
        raise (kind(error.errno, error.strerror, error.filename) if error.errno else kind(*error.args)) from None
