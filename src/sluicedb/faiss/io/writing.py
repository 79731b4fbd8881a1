"""Write an index in Faiss's file format."""

import io
import itertools
import os
import struct
from collections.abc import Iterable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from sluicedb.core import memory
from sluicedb.core.arrays import Array, to_numpy
from sluicedb.faiss.base.index import Index, checked
from sluicedb.faiss.common.arguments import Ids
from sluicedb.faiss.flat import FlatStore, IndexFlat
from sluicedb.faiss.idmap import IndexIDMap, IndexIDMap2
from sluicedb.faiss.io import layout, streams
from sluicedb.faiss.ivf import DirectMap, IndexIVF, IndexIVFPQ
from sluicedb.faiss.pq import IndexPQ, ProductQuantizer
from sluicedb.faiss.storage.coded_store import CodedStore
from sluicedb.faiss.storage.version import Contents


def write_index(index: Index, f: str | os.PathLike[str] | streams.IOWriter, io_flags: int = 0) -> None:
    """Write an index from any device. A file is replaced atomically: if this fails, the old one is still there."""
    checked(index)
    with streams.created(f) as write:
        _Writer(write).index(index)


def serialize_index(index: Index, io_flags: int = 0) -> NDArray[np.uint8]:
    """The bytes that `write_index` would write for `index`, as a uint8 array. `io_flags` has no effect."""
    size = checked(index).ntotal * (index._base.code_size + 8)
    memory.require(size, f"the bytes of {index.ntotal:,} vectors", "write_index needs no such copy")
    file = io.BytesIO()
    _Writer(file.write).index(index)
    return np.frombuffer(file.getbuffer(), np.uint8)


class _Writer:
    def __init__(self, write: streams.Write) -> None:
        self._write = write

    def index(self, index: Index) -> None:
        base = index._base
        base._catch_up()
        contents = base._contents  # one version throughout, whatever other threads write
        if isinstance(index, IndexIDMap):
            self._header(layout.ID_MAP_2 if isinstance(index, IndexIDMap2) else layout.ID_MAP, index, contents)
        if isinstance(base, IndexFlat):
            self._flat(base, contents)
        elif isinstance(base, IndexPQ):
            self._pq(base, contents)
        else:
            assert isinstance(base, IndexIVF)
            self._ivf(base, contents)
        if isinstance(index, IndexIDMap) and contents.mapped:
            self._vector(contents.mapped.ids, "<i8")

    def _numbers(self, spec: str, *numbers: int | bytes) -> None:
        self._write(struct.pack(f"<{spec}", *numbers))

    def _array(self, values: Any, dtype: str) -> None:
        self._write(_bytes(values, dtype))

    def _vector(self, values: NDArray[Any], dtype: str) -> None:
        self._numbers("Q", values.size)
        self._array(values, dtype)

    def _header(self, tag: bytes, index: Index, contents: Contents) -> None:
        self._fields(tag, index.d, contents.own.count, contents.store is not None, index.metric_type)

    def _fields(self, tag: bytes, d: int, ntotal: int, trained: bool, metric: int) -> None:
        self._numbers(f"4s{layout.HEADER}", tag, d, ntotal, layout.FILLER, layout.FILLER, trained, metric)

    def _flat(self, index: IndexFlat, contents: Contents) -> None:
        assert isinstance(contents.store, FlatStore)
        self._header(layout.FLAT[index.metric_type], index, contents)
        self._numbers("Q", contents.own.count * index.d)
        for batch in contents.store.batches(contents.own.rows()):
            self._array(to_numpy(batch), "<f4")

    def _codebooks(self, pq: ProductQuantizer, contents: Contents) -> None:
        self._numbers("3Q", pq.d, pq.M, pq.nbits)
        store = contents.store
        self._vector(np.asarray(store.quantiser.codebooks if isinstance(store, CodedStore) else pq.centroids), "<f4")

    def _pq(self, index: IndexPQ, contents: Contents) -> None:
        self._header(layout.PQ, index, contents)
        self._codebooks(index.pq, contents)
        self._numbers("Q", contents.own.count * index.code_size)
        for _, codes in _by_list(contents)[2]:
            self._array(to_numpy(codes), "u1")
        self._numbers(layout.PQ_MODE, 0, 0, index.polysemous_ht)

    def _ivf(self, index: IndexIVF, contents: Contents) -> None:
        self._header(layout.IVF_PQ if isinstance(index, IndexIVFPQ) else layout.IVF_FLAT, index, contents)
        self._numbers("2Q", index.nlist, index.nprobe)
        if isinstance(contents.store, CodedStore):
            metric = index.quantizer.metric_type
            self._fields(layout.FLAT[metric], index.d, index.nlist, True, metric)
            self._vector(contents.store.quantiser.centroids, "<f4")
        else:
            self.index(index.quantizer)
        rows, owners, batches = _by_list(contents)
        ids, edges = (
            contents.own.of_rows(rows.astype(np.int64)),
            owners.searchsorted(np.arange(index.nlist + 1, dtype=np.int32)),
        )
        self._direct_map(index.direct_map.type, rows, ids, owners, edges)
        if isinstance(index, IndexIVFPQ):
            self._numbers("BQ", index.by_residual, index.code_size)
            self._codebooks(index.pq, contents)
        sizes = np.diff(edges)
        used = sizes.nonzero()[0]
        full = len(used) > index.nlist // 2
        self._numbers("4s2Q4s", layout.LISTS, index.nlist, index.code_size, layout.FULL if full else layout.SPARSE)
        self._vector(sizes if full else np.stack([used, sizes[used]], axis=1), "<u8")
        self._lists(edges, ids, batches, index.code_size)

    def _lists(self, edges: Ids, ids: Ids, batches: Iterable[tuple[slice, Array]], width: int) -> None:
        """Each list's codes, which may lie in several batches, and then its ids."""
        names, spans = _bytes(ids, "<i8"), (span for span in itertools.pairwise(edges.tolist()) if span[0] < span[1])
        start = stop = 0
        for part, batch in batches:
            codes, done = _bytes(to_numpy(batch), "u1"), part.start
            while done < part.stop:
                start, stop = next(spans) if done == stop else (start, stop)
                end = min(stop, part.stop)
                self._write(codes[(done - part.start) * width : (end - part.start) * width])
                if (done := end) == stop:
                    self._write(names[8 * start : 8 * stop])

    def _direct_map(self, kind: int, rows: NDArray[np.int32], ids: Ids, owners: NDArray[np.int32], edges: Ids) -> None:
        self._numbers("B", kind)
        table = np.full(len(ids) if kind == DirectMap.Array else 0, -1)
        if kind != DirectMap.NoMap:
            places = (owners.astype(np.int64) << 32) + np.arange(len(ids)) - edges[owners]
        if kind == DirectMap.Array:
            table[ids] = places
        self._vector(table, "<i8")
        if kind == DirectMap.Hashtable:
            newest = rows.argsort()[::-1]
            distinct, last = np.unique(ids[newest], return_index=True)
            self._numbers("Q", len(distinct))
            self._array(np.stack([distinct, places[newest[last]]], axis=1), "<i8")


def _by_list(contents: Contents) -> tuple[NDArray[np.int32], NDArray[np.int32], Iterable[tuple[slice, Array]]]:
    if isinstance(contents.store, CodedStore):
        with contents.store.lists.backend.guard():
            return contents.store.lists.export_by_list()
    return np.empty(0, np.int32), np.empty(0, np.int32), ()


def _bytes(values: Any, dtype: str) -> memoryview:
    return np.ascontiguousarray(values, dtype).reshape(-1).view(np.uint8).data
