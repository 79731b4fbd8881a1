"""Write an index in Faiss's file format."""

import struct
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from sluicedb.core.arrays import Array, to_numpy
from sluicedb.faiss.base.index import Index
from sluicedb.faiss.common.errors import FaissError, FaissValueError
from sluicedb.faiss.io import layout, streams

Writer = Callable[["IndexSerializer", Any], None]


class IndexSerializer:
    """Writes fields for the one of `writers` that an index's class names. `note` is the next header's."""

    def __init__(self, write: streams.Write, writers: Mapping[type[Index], Writer]) -> None:
        self.write, self._writers, self._depth, self.note = write, writers, 0, layout.NO_NOTE

    def index(self, index: Index) -> None:
        """Write a whole index, which nothing else may be changing."""
        if self._depth == layout.MAX_DEPTH - 1:  # an HNSW quantizer takes one level more to read
            raise FaissError(f"a file cannot hold indexes that are nested {layout.MAX_DEPTH} deep")
        self._depth += 1
        next(self._writers[kind] for kind in type(index).__mro__ if kind in self._writers)(self, index)
        self._depth -= 1

    def header(self, tag: bytes, index: Index) -> None:
        self.header_fields(tag, index.d, index.ntotal, index.is_trained, index.metric_type)

    def header_fields(self, tag: bytes, d: int, ntotal: int, trained: bool, metric: int) -> None:
        note, self.note = self.note, layout.NO_NOTE
        self.pack(f"4s{layout.HEADER}", tag, d, ntotal, note, trained, metric)

    def pack(self, fields: str, *values: float | bytes) -> None:
        """Write fixed fields, given their format for `struct`."""
        try:
            data = struct.pack(f"<{fields}", *values)
        except (struct.error, OverflowError) as error:
            raise FaissValueError(f"a file cannot hold one of the index's options {values}: {error}") from None
        self.write(data)

    def vector(self, values: NDArray[Any], dtype: str) -> None:
        """Write an array, preceded by its length."""
        self.vector_in_batches(values.size, [values], dtype)

    def components(self, vectors: Array) -> None:
        """Write vectors as a flat index has them."""
        self.vector(vectors, "<f4")

    def vector_in_batches(self, length: int, batches: Iterable[Array], dtype: str) -> None:
        self.pack("Q", length)
        for batch in batches:
            self.write(as_bytes(batch, dtype))


def as_bytes(values: Array, dtype: str) -> memoryview:
    return np.ascontiguousarray(to_numpy(values), dtype).reshape(-1).view(np.uint8).data
