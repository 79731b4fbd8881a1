"""Write an index in Faiss's file format."""

import io
import itertools
import struct
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from sluicedb.core import memory
from sluicedb.core.arrays import Array, to_numpy
from sluicedb.core.types import PathLike
from sluicedb.faiss.base.index import Index, check_index
from sluicedb.faiss.common.arguments import METRIC_INNER_PRODUCT, METRIC_L2, Ids
from sluicedb.faiss.idmap import IndexIDMap, IndexIDMap2
from sluicedb.faiss.io import layout, streams
from sluicedb.faiss.ivf import DirectMap, IndexIVF, IndexIVFPQ
from sluicedb.faiss.pq import IndexPQ, ProductQuantizer
from sluicedb.faiss.storage.stores import CodedStore, FlatStore
from sluicedb.faiss.storage.version import FaissVersion


def write_index(index: Index, f: PathLike | streams.IOWriter, io_flags: int = 0) -> None:
    """Write an index, from any device, as a file that Faiss can read.

    Parameters
    ----------
    index : Index
    f : path or IOWriter
        A regular file is replaced atomically: if the write fails, the old one is still there.
    io_flags : int
        Has no effect.

    Raises
    ------
    StorageError
        If the file cannot be written. It is also a RuntimeError.
    """
    check_index(index)
    with streams.open_target(f) as write:
        _IndexSerializer(write).index(index)


def serialize_index(index: Index, io_flags: int = 0) -> NDArray[np.uint8]:
    """Get the bytes that `write_index` would write.

    Parameters
    ----------
    index : Index
    io_flags : int
        Has no effect.

    Returns
    -------
    ndarray of uint8

    Raises
    ------
    MemoryError
        If they would not fit in free memory.
    """
    size = check_index(index).ntotal * (index._inner._code_bytes() + 8)
    memory.require(size, f"the bytes of {index.ntotal:,} vectors", "write_index needs no such copy")
    file = io.BytesIO()
    _IndexSerializer(file.write).index(index)
    return np.frombuffer(file.getbuffer(), np.uint8)


class _ExportedLists(NamedTuple):
    """The vectors of a coded index in the file's order, which is list by list."""

    rows: NDArray[np.int32]
    list_ids: NDArray[np.int32]
    batches: Iterable[tuple[slice, Array]]  # consecutive ranges of those vectors, each with its codes


class _IndexSerializer:
    """Has a method for each part of the file, which writes that part."""

    def __init__(self, write: streams.Write) -> None:
        self._write = write

    def index(self, index: Index) -> None:
        inner = index._inner
        inner._follow_quantizers()
        version = inner._version  # one version throughout, whatever other threads write
        count = version.own_ids.count
        header = index.d, count, version.store is not None, version.metric
        if isinstance(index, IndexIDMap):
            self._header(layout.ID_MAP_2 if isinstance(index, IndexIDMap2) else layout.ID_MAP, *header)
        if isinstance(inner, IndexIVF):
            self._header(layout.IVF_PQ if isinstance(inner, IndexIVFPQ) else layout.IVF_FLAT, *header)
            self._ivf(inner, version)
        elif isinstance(inner, IndexPQ):
            self._header(layout.PQ, *header)
            self._pq(inner, version)
        else:
            assert isinstance(version.store, FlatStore)
            self._header(layout.FLAT[version.metric], *header)
            self._vector_in_batches(count * index.d, version.store.batches(version.own_ids.live_rows()), "<f4")
        if isinstance(index, IndexIDMap):
            self._vector(version.id_table(mapped=True).ids, "<i8")

    def _pack(self, fields: str, *values: int | bytes) -> None:
        self._write(struct.pack(f"<{fields}", *values))

    def _vector(self, values: NDArray[Any], dtype: str) -> None:
        """Write an array, preceded by its length."""
        self._vector_in_batches(values.size, [values], dtype)

    def _vector_in_batches(self, length: int, batches: Iterable[Array], dtype: str) -> None:
        self._pack("Q", length)
        for batch in batches:
            self._write(_bytes(batch, dtype))

    def _header(self, tag: bytes, d: int, ntotal: int, trained: bool, metric: int) -> None:
        self._pack(f"4s{layout.HEADER}", tag, d, ntotal, layout.FILLER, layout.FILLER, trained, metric)

    def _product_quantizer(self, pq: ProductQuantizer, version: FaissVersion) -> None:
        self._pack("3Q", pq.d, pq.M, pq.nbits)
        store = version.store
        self._vector(np.asarray(store.quantiser.codebooks if isinstance(store, CodedStore) else pq.centroids), "<f4")

    def _pq(self, index: IndexPQ, version: FaissVersion) -> None:
        self._product_quantizer(index.pq, version)
        batches = (codes for _, codes in _export(version).batches)
        self._vector_in_batches(version.own_ids.count * index.code_size, batches, "u1")
        self._pack(layout.PQ_MODE, 0, 0, index.polysemous_ht)

    def _ivf(self, index: IndexIVF, version: FaissVersion) -> None:
        self._pack("2Q", index.nlist, index.nprobe)
        if isinstance(version.store, CodedStore):  # its copy of the quantizer, which the caller may have changed since
            metric = METRIC_L2 if version.store.quantiser.probing == "l2" else METRIC_INNER_PRODUCT
            self._header(layout.FLAT[metric], index.d, index.nlist, trained=True, metric=metric)
            self._vector(version.store.quantiser.centroids, "<f4")
        else:
            self.index(index.quantizer)
        lists = _export(version)
        ids = version.own_ids.ids_of(lists.rows.astype(np.int64))
        offsets = lists.list_ids.searchsorted(np.arange(index.nlist + 1, dtype=np.int32))  # where each list starts
        self._direct_map(index.direct_map.type, lists, ids, offsets)
        if isinstance(index, IndexIVFPQ):
            self._pack("BQ", index.by_residual, index.code_size)
            self._product_quantizer(index.pq, version)
        sizes = np.diff(offsets)
        used = sizes.nonzero()[0]
        full = len(used) > index.nlist // 2
        self._pack("4s2Q4s", layout.LISTS, index.nlist, index.code_size, layout.FULL if full else layout.SPARSE)
        self._vector(sizes if full else np.stack([used, sizes[used]], axis=1), "<u8")
        self._lists(lists, ids, offsets, index.code_size)

    def _lists(self, lists: _ExportedLists, ids: Ids, offsets: Ids, width: int) -> None:
        """Write each list's codes, which may lie in several batches, and then its ids."""
        id_bytes = _bytes(ids, "<i8")
        spans = ((start, stop) for start, stop in itertools.pairwise(offsets.tolist()) if start < stop)
        start = stop = 0  # of the list that is being written
        for part, batch in lists.batches:
            codes, done = _bytes(batch, "u1"), part.start
            while done < part.stop:
                start, stop = next(spans) if done == stop else (start, stop)
                end = min(stop, part.stop)
                self._write(codes[(done - part.start) * width : (end - part.start) * width])
                if (done := end) == stop:
                    self._write(id_bytes[8 * start : 8 * stop])

    def _direct_map(self, kind: int, lists: _ExportedLists, ids: Ids, offsets: Ids) -> None:
        """Write each id's location: its list id in the upper 32 bits, and its place in that list in the lower."""
        self._pack("B", kind)
        array = np.full(len(ids) if kind == DirectMap.Array else 0, -1)
        if kind != DirectMap.NoMap:
            locations = (lists.list_ids.astype(np.int64) << 32) + np.arange(len(ids)) - offsets[lists.list_ids]
        if kind == DirectMap.Array:
            array[ids] = locations
        self._vector(array, "<i8")
        if kind == DirectMap.Hashtable:  # an id that several vectors have leads to the last that was added
            newest_first = lists.rows.argsort()[::-1]
            distinct, newest = np.unique(ids[newest_first], return_index=True)
            self._pack("Q", len(distinct))
            self._write(_bytes(np.stack([distinct, locations[newest_first[newest]]], axis=1), "<i8"))


def _export(version: FaissVersion) -> _ExportedLists:
    if not isinstance(version.store, CodedStore):  # the index is not trained
        return _ExportedLists(np.empty(0, np.int32), np.empty(0, np.int32), ())
    with version.store.lists.backend.guard():
        return _ExportedLists(*version.store.lists.export_by_list())


def _bytes(values: Array, dtype: str) -> memoryview:
    return np.ascontiguousarray(to_numpy(values), dtype).reshape(-1).view(np.uint8).data
