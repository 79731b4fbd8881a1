"""Read Faiss's index files. Each count is checked against the bytes that are left before anything is allocated."""

import math
import os
import struct
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from sluicedb import host
from sluicedb.backends.protocol import Form
from sluicedb.dense.state import chunks
from sluicedb.faiss import absent, arguments, layout, streams
from sluicedb.faiss.arguments import METRIC_L2, Ids
from sluicedb.faiss.coded import CodedStore, check_rows
from sluicedb.faiss.contents import Contents
from sluicedb.faiss.errors import FormatError
from sluicedb.faiss.flat import FlatStore, IndexFlatIP, IndexFlatL2
from sluicedb.faiss.idmap import IndexIDMap, IndexIDMap2
from sluicedb.faiss.index import Index
from sluicedb.faiss.ivf import DirectMap, IndexIVF, IndexIVFFlat, IndexIVFPQ
from sluicedb.faiss.labels import Labels
from sluicedb.faiss.pq import IndexPQ
from sluicedb.faiss.stored import StoredIndex

# A file is always read into memory, so these have no effect.
IO_FLAG_READ_ONLY, IO_FLAG_ONDISK_SAME_DIR, IO_FLAG_MMAP_IFC, IO_FLAG_MMAP = 2, 4, 512, 0x646F0008
FLAT_TAGS = (*layout.FLAT.values(), layout.OTHER_FLAT)


def read_index(f: str | os.PathLike[str] | streams.PyCallbackIOReader, io_flags: int = 0) -> Any:
    """An index on the CPU. Raises RuntimeError if the file is missing, damaged or of a kind that is not supported."""
    with streams.opened(f) as (file, name):
        return _Reader(file, name).whole()


def deserialize_index(data: Any, io_flags: int = 0) -> Any:
    """An index from what `serialize_index` gave, or from bytes."""
    return _Reader(streams.InMemory(data), "the data").whole()


class _Header(NamedTuple):
    d: int
    ntotal: int
    trained: bool
    metric: int


class _Reader:
    def __init__(self, file: streams.Source, name: str) -> None:
        self._file, self._name, self._left = file, name, file.seek(0, os.SEEK_END)
        file.seek(0)

    def whole(self) -> Index:
        try:
            tag = self._tag()
            return self._id_map(tag) if tag in (layout.ID_MAP, layout.ID_MAP_2) else self._stored(tag)
        except FormatError:
            raise
        except NotImplementedError as error:
            raise NotImplementedError(f"cannot read {self._name}: {error}") from None
        except (ValueError, RuntimeError) as error:  # from a constructor, or from adding what was read
            raise self._invalid(str(error)) from None

    def _invalid(self, why: str) -> FormatError:
        return FormatError(f"{self._name} is not a valid Faiss index: {why}")

    def _expect(self, what: str, found: object, wanted: object) -> None:
        if found != wanted:
            raise self._invalid(f"{what} is {found}, but should be {wanted}")

    def _require(self, size: int, what: str) -> None:
        if size > self._left:
            raise self._invalid(f"{what} would take {size:,} bytes and {self._left:,} are left, so it may be truncated")

    def _fill(self, array: NDArray[Any]) -> NDArray[Any]:
        self._left -= array.nbytes
        if array.size and self._file.readinto(array.reshape(-1).view(np.uint8).data) != array.nbytes:
            raise self._invalid("it became shorter while it was being read")
        return array

    def _array(self, shape: tuple[int, ...], dtype: str, what: str) -> NDArray[Any]:
        size = math.prod(shape) * np.dtype(dtype).itemsize
        self._require(size, what)
        host.require(size)
        return self._fill(np.empty(shape, dtype))

    def _numbers(self, form: str) -> tuple[Any, ...]:
        return struct.unpack(f"<{form}", self._array((struct.calcsize(f"<{form}"),), "u1", "the next field").data)

    def _tag(self) -> bytes:
        return bytes(self._numbers("4s")[0])

    def _vector(self, shape: tuple[int, ...], dtype: str, what: str) -> NDArray[Any]:
        self._expect(f"the length of {what}", self._numbers("Q")[0], math.prod(shape))
        return self._array(shape, dtype, what)

    def _header(self) -> _Header:
        d, ntotal, _, _, trained, metric = self._numbers(layout.HEADER)
        if d < 1 or ntotal < 0 or (ntotal and not trained):
            raise self._invalid(f"a header has d = {d}, ntotal = {ntotal} and is_trained = {trained}")
        self._require(ntotal, f"{ntotal:,} vectors")
        return _Header(d, ntotal, bool(trained), arguments.metric_type(metric))

    def _other(self, tag: bytes, place: str) -> RuntimeError:
        shown = repr(tag)[1:]
        if tag in layout.OTHERS:
            return absent.refusal(f"{layout.OTHERS[tag]}, whose tag is {shown}", tag.decode())
        if tag.isalnum() and tag[:1] in b"Ii":
            return absent.refusal(f"what Faiss tags {shown}, as {place}", tag.decode())
        return self._invalid(f"{shown} is not the tag of {place}")

    def _id_map(self, tag: bytes) -> IndexIDMap:
        header, inner = self._header(), self._stored(self._tag(), "the index inside an id map")
        self._expect("(d, ntotal) of the index inside the id map", (inner.d, inner.ntotal), header[:2])
        if not inner._contents.own.sequential:
            raise self._invalid("the ids of the index inside the id map are not 0 to ntotal - 1")
        contents = inner._contents._replace(
            mapped=Labels(header.ntotal, self._vector((header.ntotal,), "<i8", "id_map"))
        )
        inner.reset()
        index = (IndexIDMap2 if tag == layout.ID_MAP_2 else IndexIDMap)(inner)
        inner._contents = contents
        return index

    def _stored(self, tag: bytes, place: str = "an index") -> StoredIndex:
        if tag in FLAT_TAGS:
            return self._flat(self._header())
        if tag == layout.PQ:
            return self._pq(self._header())
        if tag in (layout.IVF_FLAT, layout.IVF_PQ):
            return self._ivf(tag, self._header())
        raise self._other(tag, place)

    def _flat(self, header: _Header) -> IndexFlatL2 | IndexFlatIP:
        index, (d, count) = (IndexFlatL2 if header.metric == METRIC_L2 else IndexFlatIP)(header.d), header[:2]
        self._expect("the number of floats", self._numbers("Q")[0], count * d)
        self._require(4 * count * d, "the vectors")
        parts = chunks(count, Form(d, "l2", "float32"))
        batches = (self._array((part.stop - part.start, d), "<f4", "the vectors") for part in parts)
        assert isinstance(index._contents.store, FlatStore)
        index._contents = Contents(index._contents.store.filled(count, batches), Labels(count))
        return index

    def _pq_shape(self, header: _Header) -> tuple[int, int]:
        d, subvectors, bits = self._numbers("3Q")
        self._expect("the product quantizer's d", d, header.d)
        return subvectors, bits

    def _codebooks(self, index: IndexPQ | IndexIVFPQ, header: _Header) -> None:
        codebooks = self._vector((index.pq.M, index.pq.ksub, index.pq.dsub), "<f4", "the codebooks")
        if header.trained:
            index.pq._codebooks = codebooks

    def _pq(self, header: _Header) -> IndexPQ:
        index = IndexPQ(header.d, *self._pq_shape(header), header.metric)
        self._codebooks(index, header)
        codes = self._vector((header.ntotal, index.code_size), "u1", "the codes")
        if search_type := self._numbers(layout.PQ_MODE)[0]:
            raise absent.refusal(f"IndexPQ's search_type {search_type}, only 0 (ST_PQ)", "")
        _load(index, header, np.zeros(header.ntotal, np.int32), codes, np.arange(header.ntotal))
        return index

    def _ivf(self, tag: bytes, header: _Header) -> IndexIVF:
        nlist, nprobe, quantizer_tag = self._numbers("2Q4s")
        if quantizer_tag not in FLAT_TAGS:
            raise self._other(quantizer_tag, "an IVF index's quantizer")
        quantizer, direct_map = self._flat(self._header()), self._direct_map()
        if header.trained:
            self._expect("the number of centroids", quantizer.ntotal, nlist)
        index: IndexIVF
        if tag == layout.IVF_PQ:
            by_residual, code_size = self._numbers("BQ")
            index = IndexIVFPQ(quantizer, header.d, nlist, *self._pq_shape(header), header.metric)
            index.by_residual = bool(by_residual)
            self._expect("code_size", code_size, index.code_size)
            self._codebooks(index, header)
        else:
            index = IndexIVFFlat(quantizer, header.d, nlist, header.metric)
        index.nprobe = nprobe
        _load(index, header, *self._lists(index, header.ntotal))
        index.set_direct_map_type(direct_map)
        return index

    def _direct_map(self) -> int:
        """Its type. The entries are skipped, since they follow from the lists."""
        kind: int = self._numbers("B")[0]
        for entry_bytes in (8, 16) if kind == DirectMap.Hashtable else (8,):
            size = entry_bytes * self._numbers("Q")[0]
            self._require(size, "the direct map")
            self._left -= size
            self._file.seek(size, os.SEEK_CUR)
        return kind

    def _sizes(self, nlist: int, ntotal: int) -> tuple[Ids, Ids]:
        """The lists that are not empty, and their sizes."""
        tag = self._tag()
        if tag == layout.FULL:
            sizes = self._vector((nlist,), "<u8", "the table of sizes")
            numbers = np.arange(nlist, dtype=np.uint64)
        elif tag == layout.SPARSE:
            pairs, odd = divmod(self._numbers("Q")[0], 2)
            numbers, sizes = self._array((pairs, 2), "<u8", "the table of sizes").T
            if odd or (numbers >= nlist).any() or (numbers[1:] <= numbers[:-1]).any():
                raise self._invalid(f"its table of sizes does not name lists below {nlist} in rising order")
        else:
            raise self._invalid(f"{repr(tag)[1:]} is not the tag of a table of sizes")
        self._expect("the sum of the lists' sizes", sum(sizes.tolist()), ntotal)
        return numbers[sizes > 0].astype(np.int64), sizes[sizes > 0].astype(np.int64)

    def _lists(self, index: IndexIVF, ntotal: int) -> tuple[NDArray[np.int32], NDArray[np.uint8], Ids]:
        if (tag := self._tag()) != layout.LISTS:
            raise self._other(tag, "inverted lists")
        self._expect("(nlist, code_size) of the lists", self._numbers("2Q"), (index.nlist, index.code_size))
        numbers, sizes = self._sizes(index.nlist, ntotal)
        self._require(ntotal * (index.code_size + 8), "the lists")
        host.require(ntotal * (index.code_size + 8))
        codes, ids = np.empty((ntotal, index.code_size), np.uint8), np.empty(ntotal, "<i8")
        for stop, size in zip(sizes.cumsum().tolist(), sizes.tolist(), strict=True):
            self._fill(codes[stop - size : stop])
            self._fill(ids[stop - size : stop])
        if isinstance(index, IndexIVFFlat):
            check_rows(index._backend, codes.view("<f4"), "vectors")
        return np.repeat(numbers.astype(np.int32), sizes), codes, ids


def _load(
    index: IndexPQ | IndexIVF, header: _Header, lists: NDArray[np.int32], codes: NDArray[np.uint8], ids: Ids
) -> None:
    index.is_trained = header.trained
    store, count = index._contents.store, len(ids)
    if not isinstance(store, CodedStore) or not count:
        return
    if ids.min() >= 0 and ids.max() < count and np.bincount(ids, minlength=count).all():  # they can be the row numbers
        index._contents = Contents(store.with_rows(ids, lists, codes), Labels(count))
    else:
        index._contents = Contents(store.with_codes(lists, codes), Labels(count, ids))
