"""Exact search, by `sluicedb.Index`."""

from collections.abc import Iterable
from typing import Self

import numpy as np

from sluicedb.core import memory
from sluicedb.core.arrays import Array, to_numpy
from sluicedb.core.memory import FEWER_QUERIES
from sluicedb.core.vectors import VectorSpec, chunks
from sluicedb.dense import index as dense
from sluicedb.faiss.base.index import Index
from sluicedb.faiss.base.writes import IndexFlatCodes
from sluicedb.faiss.common.arguments import METRIC_INNER_PRODUCT, METRIC_L2, METRICS, Ids
from sluicedb.faiss.storage.id_table import Labels
from sluicedb.faiss.storage.range_order import sort_by_row
from sluicedb.faiss.storage.version import Contents, Probing

PLACE = "device"  # as in Faiss, vectors that do not fit there are an error


class FlatStore:
    """A `contents.Store`. Only the newest version is written to."""

    def __init__(self, index: dense.Index) -> None:
        self._index, self.snapshot = index, index.snapshot()

    def search(self, x: Array, k: int, allowed: Array | None, probing: Probing) -> tuple[Array, Array]:
        return self.snapshot.search(x, k, only=allowed)

    def in_range(self, x: Array, limit: float, allowed: Array | None, probing: Probing) -> tuple[Ids, Array, Ids]:
        scores: Array
        rows: Array
        scores, rows = zip(*self.snapshot.search_range(to_numpy(x), limit, only=allowed), strict=True)
        counts = np.fromiter(map(len, rows), np.int64, len(rows))
        memory.require(12 * (total := int(counts.sum())), f"{total:,} hits", FEWER_QUERIES)
        scores, rows = np.concatenate(scores), np.concatenate(rows)  # which frees the pieces before the sort
        sort_by_row(counts, scores, rows)
        return counts, scores, rows

    def vectors(self, rows: Ids) -> Array:
        return self.snapshot.gather(rows).astype(np.float32, copy=False)

    def batches(self, rows: Ids) -> Iterable[Array]:
        """The vectors of rows in rising order, a bounded piece at a time. They may be views, and on the device."""
        spec = VectorSpec(self.snapshot.dim, self.snapshot.metric, self.snapshot.dtype)
        return (self._read(rows, part) for part in chunks(len(rows), spec))

    def _read(self, rows: Ids, part: slice) -> Array:
        whole = len(rows) == self.snapshot.row_count
        return self.snapshot.segments()[0].vectors[part] if whole else self.snapshot.gather(rows[part])

    def added(self, x: Array) -> Self:
        self._index.add(x)
        return type(self)(self._index)

    def filled(self, count: int, batches: Iterable[Array]) -> Self:
        """An empty store with `count` vectors put into it."""
        old = self.snapshot
        if not count:
            return self
        return type(self)(
            dense.Index.build(batches, old.metric, old.dtype, old.device, vectors_on=PLACE, reserve=count)
        )

    def joined(self, other: Self, rows: Ids) -> Self:
        if not self.snapshot.row_count:
            return self.filled(len(rows), other.batches(rows))
        size = 4 * len(rows) * other.snapshot.dim * (len(rows) < other.snapshot.row_count)
        memory.require(size, f"a copy of {len(rows):,} vectors", "add them in batches with reconstruct_n")
        return self.added(other._read(rows, slice(None))) if len(rows) else self

    def without(self, rows: Ids) -> Self:
        self._index.remove(rows)
        return type(self)(self._index)

    def emptied(self, device: str, dtype: str | None = None, metric: str | None = None) -> Self:
        old = self.snapshot
        return type(self)(dense.Index(old.dim, metric or old.metric, dtype or old.dtype, device, vectors_on=PLACE))

    @property
    def overtaken(self) -> bool:
        return self._index.row_count != self.snapshot.row_count or len(self._index) != len(self.snapshot)


class IndexFlat(IndexFlatCodes):
    __slots__ = ()

    def __init__(self, d: int, metric: int = METRIC_L2) -> None:
        self._create(d, metric)
        index = dense.Index(self._d, METRICS[self._metric], device="cpu", vectors_on=PLACE)
        self._contents = Contents(FlatStore(index), Labels())

    @property
    def code_size(self) -> int:
        return 4 * self._d

    def _decoding_bytes(self) -> int:
        return 0 if self.device == "cpu" else 2 * self._d  # a GPU may hold float16

    def check_compatible_for_merge(self, otherIndex: Index) -> None:
        if not isinstance(otherIndex, IndexFlat) or otherIndex.d != self.d:
            raise RuntimeError(f"can only merge a flat index with d = {self.d} into this one, not {otherIndex!r}")
        if type(otherIndex) is not type(self) and otherIndex.metric_type != self.metric_type:
            raise RuntimeError(f"cannot merge {otherIndex!r} into {self!r}, whose metric differs; add its vectors")


class IndexFlatL2(IndexFlat):
    __slots__ = ()

    def __init__(self, d: int) -> None:
        super().__init__(d, METRIC_L2)


class IndexFlatIP(IndexFlat):
    __slots__ = ()

    def __init__(self, d: int) -> None:
        super().__init__(d, METRIC_INNER_PRODUCT)
