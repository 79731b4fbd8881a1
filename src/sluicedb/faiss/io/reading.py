"""Read Faiss's index files. Each count is checked against the bytes that are left before anything is allocated."""

import math
import struct
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from sluicedb.clustering.rows import row_chunks
from sluicedb.core import memory
from sluicedb.core.types import PathLike
from sluicedb.core.vectors import VectorSpec, chunks
from sluicedb.faiss.base.index import Index
from sluicedb.faiss.common import arguments, unsupported
from sluicedb.faiss.common.arguments import METRIC_L2, Ids
from sluicedb.faiss.common.errors import IndexFormatError, UnsupportedError
from sluicedb.faiss.flat import IndexFlat, IndexFlatIP, IndexFlatL2
from sluicedb.faiss.idmap import IndexIDMap, IndexIDMap2
from sluicedb.faiss.io import layout, streams
from sluicedb.faiss.ivf import DirectMap, IndexIVF, IndexIVFFlat, IndexIVFPQ
from sluicedb.faiss.pq import IndexPQ
from sluicedb.faiss.storage.id_table import IdTable
from sluicedb.faiss.storage.stores import CodedStore, FlatStore

# A file is always read into memory, so these have no effect.
IO_FLAG_READ_ONLY, IO_FLAG_ONDISK_SAME_DIR, IO_FLAG_MMAP_IFC, IO_FLAG_MMAP = 2, 4, 512, 0x646F0008
IO_FLAG_SKIP_STORAGE, IO_FLAG_SKIP_IVF_DATA, IO_FLAG_SKIP_PRECOMPUTE_TABLE, IO_FLAG_PQ_SKIP_SDC_TABLE = 1, 8, 16, 32
FLAT_TAGS = (*layout.FLAT.values(), layout.OTHER_FLAT)

# Some of a file's vectors: their places in the file's order, their list ids and their codes.
_FileBatch = tuple[slice, NDArray[np.int32], NDArray[np.uint8]]


def read_index(f: PathLike | streams.IOReader, io_flags: int = 0) -> Index:
    """Read an index that this module or Faiss wrote, into the CPU's memory.

    Parameters
    ----------
    f : path or IOReader
        A pipe or a reader is left just past the index's end.
    io_flags : int
        Has no effect.

    Returns
    -------
    Index

    Raises
    ------
    StorageError
        If the file is missing or cannot be read. This error and the next two are all RuntimeErrors.
    FormatError
        If the file is damaged.
    NotImplementedError
        If it holds a kind of index that only Faiss has.
    """
    with streams.open_source(f) as (source, name):
        return _IndexParser(source, name).parse()


def deserialize_index(data: streams.BytesLike, io_flags: int = 0) -> Index:
    """Make an index from the bytes of its file.

    Parameters
    ----------
    data : bytes, or array of uint8
        Such as `serialize_index` returns.
    io_flags : int
        Has no effect.

    Returns
    -------
    Index

    Raises
    ------
    FormatError, NotImplementedError
        As `read_index` does.
    """
    return _IndexParser(streams.MemorySource(data), "the data").parse()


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


class _IndexHeader(NamedTuple):
    """The fields that follow every index's tag."""

    d: int
    ntotal: int
    trained: bool
    metric: int


class _IndexParser(_FileCursor):
    """Has a method for each part of the file, which reads that part and moves past it."""

    def parse(self) -> Index:
        try:
            tag = self.tag()
            return self._id_map(tag) if tag in (layout.ID_MAP, layout.ID_MAP_2) else self._unwrapped_index(tag)
        except streams.CallbackFailure as failure:
            raise failure.__cause__ or failure from None
        except IndexFormatError:
            raise
        except NotImplementedError as error:
            raise UnsupportedError(f"cannot read {self.name}: {error}") from None
        except (ValueError, RuntimeError) as error:  # from a constructor, or from adding what was read
            raise self.error(str(error)) from None

    def _header(self) -> _IndexHeader:
        d, ntotal, _, _, trained, metric = self.unpack(layout.HEADER)
        if d < 1 or ntotal < 0 or (ntotal and not trained):
            raise self.error(f"a header has d = {d}, ntotal = {ntotal} and is_trained = {trained}")
        self.require(ntotal, f"{ntotal:,} vectors")
        return _IndexHeader(d, ntotal, bool(trained), arguments.metric_type(metric))

    def _tag_error(self, tag: bytes, expected: str) -> RuntimeError:
        """The error for an unknown tag. One that looks like Faiss's is unsupported, and any other is damage."""
        shown = repr(tag)[1:]
        if tag in layout.UNSUPPORTED:
            return unsupported.error(f"{layout.UNSUPPORTED[tag]}, whose tag is {shown}", tag.decode())
        if tag.isalnum() and tag[:1] in b"Ii":
            return unsupported.error(f"what Faiss tags {shown}, as {expected}", tag.decode())
        return self.error(f"{shown} is not the tag of {expected}")

    def _id_map(self, tag: bytes) -> IndexIDMap:
        header, inner = self._header(), self._unwrapped_index(self.tag(), "the index inside an id map")
        self.expect("(d, ntotal) of the index inside the id map", (inner.d, inner.ntotal), header[:2])
        version = inner._version
        if not version.own_ids.ids_are_positions:
            raise self.error("the ids of the index inside the id map are not 0 to ntotal - 1")
        mapped_ids = IdTable(header.ntotal, self.vector((header.ntotal,), "<i8", "id_map"))
        inner.reset()  # only an empty index can be wrapped, so its vectors are put back afterwards
        index = IndexIDMap2(inner) if tag == layout.ID_MAP_2 else IndexIDMap(inner)
        inner._publish(version._replace(mapped_ids=mapped_ids))
        index.own_fields = True
        return index

    def _unwrapped_index(self, tag: bytes, expected: str = "an index") -> Index:
        if tag in FLAT_TAGS:
            return self._flat(self._header())
        if tag == layout.PQ:
            return self._pq(self._header())
        if tag in (layout.IVF_FLAT, layout.IVF_PQ):
            return self._ivf(tag, self._header())
        raise self._tag_error(tag, expected)

    def _flat(self, header: _IndexHeader) -> IndexFlat:
        d, count = header.d, header.ntotal
        index = IndexFlatL2(d) if header.metric == METRIC_L2 else IndexFlatIP(d)
        self.expect("the number of floats", self.unpack("Q")[0], count * d)
        self.require(4 * count * d, "the vectors")
        parts = chunks(count, VectorSpec(d, "l2", "float32"))
        batches = (self.array((part.stop - part.start, d), "<f4", "the vectors") for part in parts)
        store = index._version.store
        assert isinstance(store, FlatStore)
        index._publish(index._version._replace(store=store.bulk_load(count, batches), own_ids=IdTable(count)))
        return index

    def _pq_shape(self, header: _IndexHeader) -> tuple[int, int]:
        d, subvectors, bits = self.unpack("3Q")
        self.expect("the product quantizer's d", d, header.d)
        return subvectors, bits

    def _codebooks(self, index: IndexPQ | IndexIVFPQ, header: _IndexHeader) -> None:
        codebooks = self.vector((index.pq.M, index.pq.ksub, index.pq.dsub), "<f4", "the codebooks")
        if header.trained:
            index.pq._codebooks = codebooks

    def _pq(self, header: _IndexHeader) -> IndexPQ:
        index = IndexPQ(header.d, *self._pq_shape(header), header.metric)
        self._codebooks(index, header)
        codes = self.vector((header.ntotal, index.code_size), "u1", "the codes")
        index.search_type, _, index.polysemous_ht = self.unpack(layout.PQ_MODE)
        batch = slice(None), np.zeros(header.ntotal, np.int32), codes
        _load_codes(index, header.trained, np.array([header.ntotal]), np.arange(header.ntotal), [batch])
        return index

    def _ivf(self, tag: bytes, header: _IndexHeader) -> IndexIVF:
        nlist, nprobe, quantizer_tag = self.unpack("2Q4s")
        if quantizer_tag not in FLAT_TAGS:
            raise self._tag_error(quantizer_tag, "an IVF index's quantizer")
        quantizer, direct_map = self._flat(self._header()), self._direct_map_type()
        if header.trained:
            self.expect("the number of centroids", quantizer.ntotal, nlist)
        index: IndexIVF
        if tag == layout.IVF_PQ:
            by_residual, code_size = self.unpack("BQ")
            index = IndexIVFPQ(quantizer, header.d, nlist, *self._pq_shape(header), header.metric)
            index.by_residual = bool(by_residual)
            self.expect("code_size", code_size, index.code_size)
            self._codebooks(index, header)
        else:
            index = IndexIVFFlat(quantizer, header.d, nlist, header.metric)
        index.nprobe, index.own_fields = nprobe, True
        _load_codes(index, header.trained, *self._lists(index, header.ntotal))
        index.set_direct_map_type(direct_map)
        return index

    def _direct_map_type(self) -> int:
        """The direct map's entries are skipped, since they follow from the lists."""
        kind: int = self.unpack("B")[0]
        for entry_bytes in (8, 16) if kind == DirectMap.Hashtable else (8,):
            self.skip(entry_bytes * self.unpack("Q")[0], "the direct map")
        return kind

    def _list_sizes(self, nlist: int, ntotal: int) -> tuple[Ids, Ids]:
        """The ids and the sizes of the lists that are not empty."""
        tag = self.tag()
        if tag == layout.FULL:
            sizes = self.vector((nlist,), "<u8", "the table of sizes")
            list_ids = np.arange(nlist, dtype=np.uint64)
        elif tag == layout.SPARSE:
            pairs, odd = divmod(self.unpack("Q")[0], 2)
            list_ids, sizes = self.array((pairs, 2), "<u8", "the table of sizes").T
            if odd or (list_ids >= nlist).any() or (list_ids[1:] <= list_ids[:-1]).any():
                raise self.error(f"its table of sizes does not name lists below {nlist} in rising order")
        else:
            raise self.error(f"{repr(tag)[1:]} is not the tag of a table of sizes")
        self.expect("the sum of the lists' sizes", sum(sizes.tolist()), ntotal)
        return list_ids[sizes > 0].astype(np.int64), sizes[sizes > 0].astype(np.int64)

    def _lists(self, index: IndexIVF, ntotal: int) -> tuple[Ids, Ids, Iterator[_FileBatch]]:
        """The size of every list, the ids of all the vectors, and their codes, which are read a batch at a time."""
        if (tag := self.tag()) != layout.LISTS:
            raise self._tag_error(tag, "inverted lists")
        width = index.code_size
        self.expect("(nlist, code_size) of the lists", self.unpack("2Q"), (index.nlist, width))
        list_ids, sizes = self._list_sizes(index.nlist, ntotal)
        stops = sizes.cumsum()  # where each list starts and stops, counted in vectors
        starts = stops - sizes
        offsets = self.skip(ntotal * (width + 8), "the lists") + starts * (width + 8)  # and where it starts in the file

        def batches() -> Iterator[_FileBatch]:
            for part in row_chunks(index._backend, ntotal, min(index.d, width)):
                lists = slice(stops.searchsorted(part.start, "right"), starts.searchsorted(part.stop))
                firsts = np.maximum(starts[lists], part.start)
                counts = np.minimum(stops[lists], part.stop) - firsts
                codes = self.gather(offsets[lists] + (firsts - starts[lists]) * width, counts * width)
                if isinstance(index, IndexIVFFlat):
                    arguments.check_on_host(codes.view("<f4").reshape(-1, index.d), "vectors", part.start)
                yield part, np.repeat(list_ids[lists].astype(np.int32), counts), codes.reshape(-1, width)

        all_sizes = np.zeros(index.nlist if ntotal else 0, np.int64)  # an empty index's nlist may be huge
        all_sizes[list_ids] = sizes
        return all_sizes, self.gather(offsets + sizes * width, 8 * sizes).view("<i8"), batches()


def _load_codes(index: Index, trained: bool, sizes: Ids, ids: Ids, batches: Iterable[_FileBatch]) -> None:
    """Fill a new index whose quantizers have been read. `sizes` are those of its lists, and `ids` are in file order.

    If the ids are the numbers from 0 in some order, they become the rows, which restores the order added and so the
    order of ties. Otherwise rows follow the file's order, and the ids are stored.
    """
    index.is_trained = trained
    store, count = index._version.store, len(ids)
    if not isinstance(store, CodedStore) or not count:
        return
    seen = np.zeros(count, bool)
    if ids.view(np.uint64).max() < count:
        seen[ids] = True
    rows, table = (ids, IdTable(count)) if seen.all() else (np.arange(count), IdTable(count, ids))
    store = store.bulk_load(sizes, ((rows[part], list_ids, codes) for part, list_ids, codes in batches))
    index._publish(index._version._replace(store=store, own_ids=table))
