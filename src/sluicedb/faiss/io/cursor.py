"""Read an index file's fields. Each count is checked against the bytes that are left before anything is allocated."""

import math
import struct
from typing import Any

import numpy as np
from numpy.typing import NDArray

from sluicedb.core import memory
from sluicedb.faiss.common.arguments import Ids
from sluicedb.faiss.common.errors import FormatError
from sluicedb.faiss.io.streams import Source


class Cursor:
    def __init__(self, source: Source, name: str) -> None:
        self._source, self.name, self._at = source, name, 0

    def invalid(self, why: str) -> FormatError:
        return FormatError(f"{self.name} is not a valid Faiss index: {why}")

    def expect(self, what: str, found: object, wanted: object) -> None:
        if found != wanted:
            raise self.invalid(f"{what} is {found}, but should be {wanted}")

    def require(self, size: int, what: str) -> None:
        """Raise unless so many bytes follow. They must all belong to the index, since a stream is read that far."""
        if size > (left := self._source.reach(self._at + size) - self._at):
            raise self.invalid(f"{what} would take {size:,} bytes and {left:,} are left, so it may be truncated")

    def skip(self, size: int, what: str) -> int:
        """Returns where those bytes start."""
        self.require(size, what)
        self._at += size
        return self._at - size

    def numbers(self, spec: str) -> tuple[Any, ...]:
        data = bytearray(struct.calcsize(f"<{spec}"))
        self._read(self.skip(len(data), "the next field"), memoryview(data))
        return struct.unpack(f"<{spec}", data)

    def tag(self) -> bytes:
        return bytes(self.numbers("4s")[0])

    def array(self, shape: tuple[int, ...], dtype: str, what: str) -> NDArray[Any]:
        size = math.prod(shape) * np.dtype(dtype).itemsize
        return self.gathered(np.array([self.skip(size, what)]), np.array([size])).view(dtype).reshape(shape)

    def vector(self, shape: tuple[int, ...], dtype: str, what: str) -> NDArray[Any]:
        """An array that follows its length."""
        self.expect(f"the length of {what}", self.numbers("Q")[0], math.prod(shape))
        return self.array(shape, dtype, what)

    def gathered(self, starts: Ids, sizes: Ids) -> NDArray[np.uint8]:
        """Some stretches of what has been skipped, end to end."""
        memory.require(total := int(sizes.sum()))
        joined, done = np.empty(total, np.uint8), 0
        view = joined.data
        for start, size in zip(starts.tolist(), sizes.tolist(), strict=True):
            self._read(start, view[done : done + size])
            done += size
        return joined

    def _read(self, start: int, target: memoryview) -> None:
        if self._source.read_at(start, target) != len(target):
            raise self.invalid("it became shorter while it was being read")
