"""Read Faiss's index files."""

import os
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from sluicedb.core.vectors import VectorSpec, chunks
from sluicedb.faiss.base.index import Index
from sluicedb.faiss.base.writes import StoredIndex
from sluicedb.faiss.common import arguments, bad_vectors, unsupported
from sluicedb.faiss.common.arguments import METRIC_L2, Ids
from sluicedb.faiss.common.errors import FormatError
from sluicedb.faiss.flat import FlatStore, IndexFlatIP, IndexFlatL2
from sluicedb.faiss.idmap import IndexIDMap, IndexIDMap2
from sluicedb.faiss.io import layout, streams
from sluicedb.faiss.io.cursor import Cursor
from sluicedb.faiss.ivf import DirectMap, IndexIVF, IndexIVFFlat, IndexIVFPQ
from sluicedb.faiss.pq import IndexPQ
from sluicedb.faiss.storage.coded_store import CodedStore
from sluicedb.faiss.storage.id_table import Labels
from sluicedb.faiss.storage.version import Contents
from sluicedb.ivfpq.rows import row_chunks

# A file is always read into memory, so these have no effect.
IO_FLAG_READ_ONLY, IO_FLAG_ONDISK_SAME_DIR, IO_FLAG_MMAP_IFC, IO_FLAG_MMAP = 2, 4, 512, 0x646F0008
IO_FLAG_SKIP_STORAGE, IO_FLAG_SKIP_IVF_DATA, IO_FLAG_SKIP_PRECOMPUTE_TABLE, IO_FLAG_PQ_SKIP_SDC_TABLE = 1, 8, 16, 32
FLAT_TAGS = (*layout.FLAT.values(), layout.OTHER_FLAT)


def read_index(f: str | os.PathLike[str] | streams.IOReader, io_flags: int = 0) -> Any:
    """Read an index onto the CPU from the path or reader `f`. A pipe or a reader is left just past the index's end.

    Raises RuntimeError if the file is missing, damaged or of a kind that is not supported. `io_flags` has no effect.
    """
    with streams.opened(f) as (source, name):
        return _Reader(source, name).whole()


def deserialize_index(data: Any, io_flags: int = 0) -> Any:
    """An index from what `serialize_index` gave, or from bytes."""
    return _Reader(streams.InMemory(data), "the data").whole()


_Batch = tuple[slice, NDArray[np.int32], NDArray[np.uint8]]  # which of a file's vectors, their lists and their codes


class _Header(NamedTuple):
    d: int
    ntotal: int
    trained: bool
    metric: int


class _Reader(Cursor):
    def whole(self) -> Index:
        try:
            tag = self.tag()
            return self._id_map(tag) if tag in (layout.ID_MAP, layout.ID_MAP_2) else self._stored(tag)
        except FormatError:
            raise
        except NotImplementedError as error:
            raise NotImplementedError(f"cannot read {self.name}: {error}") from None
        except (ValueError, RuntimeError) as error:  # from a constructor, or from adding what was read
            raise self.invalid(str(error)) from None

    def _header(self) -> _Header:
        d, ntotal, _, _, trained, metric = self.numbers(layout.HEADER)
        if d < 1 or ntotal < 0 or (ntotal and not trained):
            raise self.invalid(f"a header has d = {d}, ntotal = {ntotal} and is_trained = {trained}")
        self.require(ntotal, f"{ntotal:,} vectors")
        return _Header(d, ntotal, bool(trained), arguments.metric_type(metric))

    def _other(self, tag: bytes, place: str) -> RuntimeError:
        shown = repr(tag)[1:]
        if tag in layout.OTHERS:
            return unsupported.refusal(f"{layout.OTHERS[tag]}, whose tag is {shown}", tag.decode())
        if tag.isalnum() and tag[:1] in b"Ii":
            return unsupported.refusal(f"what Faiss tags {shown}, as {place}", tag.decode())
        return self.invalid(f"{shown} is not the tag of {place}")

    def _id_map(self, tag: bytes) -> IndexIDMap:
        header, inner = self._header(), self._stored(self.tag(), "the index inside an id map")
        self.expect("(d, ntotal) of the index inside the id map", (inner.d, inner.ntotal), header[:2])
        if not inner._contents.own.sequential:
            raise self.invalid("the ids of the index inside the id map are not 0 to ntotal - 1")
        contents = inner._contents._replace(
            mapped=Labels(header.ntotal, self.vector((header.ntotal,), "<i8", "id_map"))
        )
        inner.reset()
        index = (IndexIDMap2 if tag == layout.ID_MAP_2 else IndexIDMap)(inner)
        inner._contents, index.own_fields = contents, True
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
        self.expect("the number of floats", self.numbers("Q")[0], count * d)
        self.require(4 * count * d, "the vectors")
        parts = chunks(count, VectorSpec(d, "l2", "float32"))
        batches = (self.array((part.stop - part.start, d), "<f4", "the vectors") for part in parts)
        assert isinstance(index._contents.store, FlatStore)
        index._contents = Contents(index._contents.store.filled(count, batches), Labels(count))
        return index

    def _pq_shape(self, header: _Header) -> tuple[int, int]:
        d, subvectors, bits = self.numbers("3Q")
        self.expect("the product quantizer's d", d, header.d)
        return subvectors, bits

    def _codebooks(self, index: IndexPQ | IndexIVFPQ, header: _Header) -> None:
        codebooks = self.vector((index.pq.M, index.pq.ksub, index.pq.dsub), "<f4", "the codebooks")
        if header.trained:
            index.pq._codebooks = codebooks

    def _pq(self, header: _Header) -> IndexPQ:
        index = IndexPQ(header.d, *self._pq_shape(header), header.metric)
        self._codebooks(index, header)
        codes = self.vector((header.ntotal, index.code_size), "u1", "the codes")
        index.search_type, _, index.polysemous_ht = self.numbers(layout.PQ_MODE)
        batch = slice(None), np.zeros(header.ntotal, np.int32), codes
        _load(index, header, np.array([header.ntotal]), np.arange(header.ntotal), [batch])
        return index

    def _ivf(self, tag: bytes, header: _Header) -> IndexIVF:
        nlist, nprobe, quantizer_tag = self.numbers("2Q4s")
        if quantizer_tag not in FLAT_TAGS:
            raise self._other(quantizer_tag, "an IVF index's quantizer")
        quantizer, direct_map = self._flat(self._header()), self._direct_map()
        if header.trained:
            self.expect("the number of centroids", quantizer.ntotal, nlist)
        index: IndexIVF
        if tag == layout.IVF_PQ:
            by_residual, code_size = self.numbers("BQ")
            index = IndexIVFPQ(quantizer, header.d, nlist, *self._pq_shape(header), header.metric)
            index.by_residual = bool(by_residual)
            self.expect("code_size", code_size, index.code_size)
            self._codebooks(index, header)
        else:
            index = IndexIVFFlat(quantizer, header.d, nlist, header.metric)
        index.nprobe, index.own_fields = nprobe, True
        _load(index, header, *self._lists(index, header.ntotal))
        index.set_direct_map_type(direct_map)
        return index

    def _direct_map(self) -> int:
        """Its type. The entries are skipped, since they follow from the lists."""
        kind: int = self.numbers("B")[0]
        for entry_bytes in (8, 16) if kind == DirectMap.Hashtable else (8,):
            self.skip(entry_bytes * self.numbers("Q")[0], "the direct map")
        return kind

    def _sizes(self, nlist: int, ntotal: int) -> tuple[Ids, Ids]:
        """The lists that are not empty, and their sizes."""
        tag = self.tag()
        if tag == layout.FULL:
            sizes = self.vector((nlist,), "<u8", "the table of sizes")
            numbers = np.arange(nlist, dtype=np.uint64)
        elif tag == layout.SPARSE:
            pairs, odd = divmod(self.numbers("Q")[0], 2)
            numbers, sizes = self.array((pairs, 2), "<u8", "the table of sizes").T
            if odd or (numbers >= nlist).any() or (numbers[1:] <= numbers[:-1]).any():
                raise self.invalid(f"its table of sizes does not name lists below {nlist} in rising order")
        else:
            raise self.invalid(f"{repr(tag)[1:]} is not the tag of a table of sizes")
        self.expect("the sum of the lists' sizes", sum(sizes.tolist()), ntotal)
        return numbers[sizes > 0].astype(np.int64), sizes[sizes > 0].astype(np.int64)

    def _lists(self, index: IndexIVF, ntotal: int) -> tuple[Ids, Ids, Iterator[_Batch]]:
        """The sizes of the lists, their ids, and their codes, which are read a piece at a time."""
        if (tag := self.tag()) != layout.LISTS:
            raise self._other(tag, "inverted lists")
        width = index.code_size
        self.expect("(nlist, code_size) of the lists", self.numbers("2Q"), (index.nlist, width))
        numbers, sizes = self._sizes(index.nlist, ntotal)
        stops = sizes.cumsum()
        starts = stops - sizes
        places = self.skip(ntotal * (width + 8), "the lists") + starts * (
            width + 8
        )  # a list is its codes, then its ids

        def batches() -> Iterator[_Batch]:
            for part in row_chunks(index._backend, ntotal, min(index.d, width)):
                met = slice(stops.searchsorted(part.start, "right"), starts.searchsorted(part.stop))
                firsts = np.maximum(starts[met], part.start)
                counts = np.minimum(stops[met], part.stop) - firsts
                codes = self.gathered(places[met] + (firsts - starts[met]) * width, counts * width).reshape(-1, width)
                if isinstance(index, IndexIVFFlat):
                    bad_vectors.measured(codes.view("<f4"), "vectors", part.start)
                yield part, np.repeat(numbers[met].astype(np.int32), counts), codes

        every = np.zeros(index.nlist if ntotal else 0, np.int64)
        every[numbers] = sizes
        return every, self.gathered(places + sizes * width, 8 * sizes).view("<i8"), batches()


def _load(index: IndexPQ | IndexIVF, header: _Header, sizes: Ids, ids: Ids, batches: Iterable[_Batch]) -> None:
    index.is_trained = header.trained
    store, count = index._contents.store, len(ids)
    if not isinstance(store, CodedStore) or not count:
        return
    seen = np.zeros(count, bool)
    if ids.view(np.uint64).max() < count:
        seen[ids] = True
    rows, labels = (ids, Labels(count)) if seen.all() else (np.arange(count), Labels(count, ids))
    index._contents = Contents(
        store.filled(sizes, ((rows[part], owners, codes) for part, owners, codes in batches)), labels
    )
