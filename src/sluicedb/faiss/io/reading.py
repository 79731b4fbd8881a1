"""Read Faiss's index files. Each count is checked against the bytes that are left before anything is allocated."""

import math
import struct
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from sluicedb.core import memory
from sluicedb.core.errors import InputTypeError
from sluicedb.faiss.base.index import Index
from sluicedb.faiss.common import arguments, unsupported
from sluicedb.faiss.common.arguments import Ids
from sluicedb.faiss.common.errors import IndexFormatError, UnsupportedError
from sluicedb.faiss.io import layout, streams


class _FileCursor:
    """A position in an index file. In each method, `what` names the field for error messages."""

    def __init__(self, source: streams.ByteSource, name: str) -> None:
        self._source, self.name, self._offset = source, name, 0

    def error(self, why: str) -> IndexFormatError:
        return IndexFormatError(f"{self.name} is not a valid Faiss index: {why}")

    def expect(self, what: str, found: object, wanted: object) -> None:
        if found != wanted:
            raise self.error(f"{what} is {found}, but should be {wanted}")

    def require(self, size: int, what: str) -> None:
        """Raise unless `size` bytes follow. They must all belong to the index, since a stream is read that far."""
        if size > (left := self._source.available(self._offset + size) - self._offset):
            raise self.error(f"{what} would take {size:,} bytes and {left:,} are left, so it may be truncated")

    def skip(self, size: int, what: str) -> int:
        """Move past `size` bytes, and return the offset at which they start."""
        self.require(size, what)
        self._offset += size
        return self._offset - size

    def unpack(self, fields: str) -> tuple[Any, ...]:
        """Read fixed fields, given their format for `struct`."""
        data = bytearray(struct.calcsize(f"<{fields}"))
        self._read(self.skip(len(data), "the next field"), memoryview(data))
        return struct.unpack(f"<{fields}", data)

    def tag(self) -> bytes:
        return bytes(self.unpack("4s")[0])

    def array(self, shape: tuple[int, ...], dtype: str, what: str) -> NDArray[Any]:
        size = math.prod(shape) * np.dtype(dtype).itemsize
        return self.gather(np.array([self.skip(size, what)]), np.array([size])).view(dtype).reshape(shape)

    def vector(self, shape: tuple[int, ...], dtype: str, what: str) -> NDArray[Any]:
        """Read an array that is preceded by its length."""
        self.expect(f"the length of {what}", self.unpack("Q")[0], math.prod(shape))
        return self.array(shape, dtype, what)

    def any_vector(self, dtype: str, what: str) -> NDArray[Any]:
        """Read an array whose length only the file knows."""
        return self.array(self.unpack("Q"), dtype, what)

    def skip_vector(self, entry_bytes: int, what: str) -> None:
        self.skip(entry_bytes * self.unpack("Q")[0], what)

    def gather(self, starts: Ids, sizes: Ids) -> NDArray[np.uint8]:
        """Read several ranges of bytes that have been skipped into one array, end to end."""
        memory.require(total := int(sizes.sum()))
        joined, done = np.empty(total, np.uint8), 0
        view = joined.data
        for start, size in zip(starts.tolist(), sizes.tolist(), strict=True):
            self._read(start, view[done : done + size])
            done += size
        return joined

    def _read(self, start: int, target: memoryview) -> None:
        if self._source.read_at(start, target) != len(target):
            raise self.error("it became shorter while it was being read")


class IndexHeader(NamedTuple):
    """The fields with which every index starts."""

    tag: bytes
    d: int
    ntotal: int
    note: bytes
    trained: bool
    metric: int


Reader = Callable[["IndexParser", IndexHeader], Index]


class IndexParser(_FileCursor):
    """Reads an index's header, and leaves the rest to the one of `readers` that its tag names."""

    def __init__(self, source: streams.ByteSource, name: str, readers: Mapping[bytes, Reader]) -> None:
        super().__init__(source, name)
        self._readers, self._depth, self.tags = readers, 0, set(readers) - {layout.HNSW_NOTE}

    @contextmanager
    def blaming_the_file(self) -> Iterator[None]:
        """Surrounds the reading of a whole file, and makes the errors of what is built from it errors of format."""
        try:
            yield
        except streams.CallbackFailure as failure:
            raise failure.__cause__ or failure from None
        except IndexFormatError:
            raise
        except NotImplementedError as error:
            raise UnsupportedError(f"cannot read {self.name}: {error}") from None
        except (ValueError, RuntimeError, InputTypeError) as error:  # from a constructor, or from adding what was read
            raise self.error(str(error)) from None

    def parse(self) -> Index:
        with self.blaming_the_file():
            return self.index()

    def index(self, expected: str = "an index", only: Collection[bytes] | None = None) -> Index:
        """Read a whole index, whose tag must be among `only` if that is given."""
        _, d, ntotal, _, trained, _ = header = self._header(expected, only or self.tags)
        if d < 1 or ntotal < 0 or (ntotal and not trained):
            raise self.error(f"a header has d = {d}, ntotal = {ntotal} and is_trained = {trained}")
        self.require(ntotal, f"{ntotal:,} vectors")
        return self.body(header)

    def _header(self, expected: str, only: Collection[bytes]) -> IndexHeader:
        if (tag := self.tag()) in layout.FLOAT_TAGS:
            raise self.error(f"{expected} is binary; read_index_binary reads that")
        if tag not in only:
            raise self.tag_error(tag, expected)
        d, ntotal, note, trained, metric = self.unpack(layout.HEADER)
        return IndexHeader(tag, d, ntotal, note, bool(trained), arguments.metric_type(metric))

    def inner_index(self, outer: IndexHeader, expected: str, only: Collection[bytes]) -> Index:
        """Read an index that holds the vectors of the one around it."""
        index = self.index(expected, only)
        self.expect(f"(d, ntotal) of {expected}", (index.d, index.ntotal), (outer.d, outer.ntotal))
        return index

    def body(self, header: IndexHeader) -> Index:
        """Read what follows a header. An index with the note of an HNSW index goes to that kind's reader."""
        if self._depth == layout.MAX_DEPTH:
            raise self.error(f"its indexes are nested more than {layout.MAX_DEPTH} deep")
        self._depth += 1
        index = self._readers[layout.HNSW_NOTE if header.note.startswith(layout.HNSW_NOTE) else header.tag](
            self, header
        )
        self._depth -= 1
        return index

    def tag_error(self, tag: bytes, expected: str) -> RuntimeError:
        """The error for an unknown tag. One that looks like Faiss's is unsupported, and any other is damage."""
        shown = repr(tag)[1:]
        if tag in layout.UNSUPPORTED:
            return unsupported.error(f"{layout.UNSUPPORTED[tag]}, whose tag is {shown}", tag.decode())
        if tag.isalnum() and tag[:1] in b"Ii":
            return unsupported.error(f"what Faiss tags {shown}, as {expected}", tag.decode())
        return self.error(f"{shown} is not the tag of {expected}")
