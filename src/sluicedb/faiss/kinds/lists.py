"""The factory strings and files of the IVF indexes.

After the header come nlist, nprobe, the quantizer as a whole index and the direct map. Then, before the lists:

    IVF-Flat      nothing
    IVF-PQ        by_residual, code_size, the product quantizer
    IVF scalar    the scalar quantizer, code_size, by_residual

The lists are the tag `LISTS`, nlist, code_size and a table of sizes, and then for each list that is not empty, its
codes followed by its ids.
"""

import itertools
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np

from sluicedb.clustering.rows import row_chunks
from sluicedb.faiss.base.index import Index
from sluicedb.faiss.coded.ivf_scalar import IndexIVFScalarQuantizer
from sluicedb.faiss.common.arguments import METRIC_INNER_PRODUCT, METRIC_L2, Ids
from sluicedb.faiss.hnsw import IndexHNSW
from sluicedb.faiss.io import layout
from sluicedb.faiss.io.reading import IndexHeader, IndexParser
from sluicedb.faiss.io.writing import IndexSerializer, as_bytes
from sluicedb.faiss.ivf import IndexIVFFlat, IndexIVFPQ
from sluicedb.faiss.ivf_base import DirectMap, IndexIVF
from sluicedb.faiss.kinds import codes, hnsw
from sluicedb.faiss.kinds.codes import ExportedLists, FileBatch
from sluicedb.faiss.kinds.kind import NUMBER, Kind, Token
from sluicedb.faiss.storage.stores import CodedStore

LISTS = b"ilar"
FULL, SPARSE = b"full", b"sprs"  # a table of sizes has one for every list, or pairs of a list id and a size

IVF_TOKEN = rf"IVF(?P<nlist>{NUMBER})(?P<unit>[kM]?)(?:_(?P<graph>HNSW\d*)|\((?P<quantizer>Flat|HNSW\d*(?:,Flat)?)\))?,"
UNITS = {"": 1, "k": 2**10, "M": 2**20}


def coarse_arguments(token: Token) -> tuple[Index, int, int]:
    """The quantizer, `d` and `nlist` of a factory string."""
    groups = token.groups
    quantizer = token.build(token.d, groups["graph"] or groups["quantizer"] or "Flat")
    return quantizer, token.d, int(groups["nlist"]) * UNITS[groups["unit"]]


class Head(NamedTuple):
    """What every IVF index's file has after its header."""

    header: IndexHeader
    arguments: tuple[Index, int, int]  # the quantizer, `d` and `nlist`
    nprobe: int
    direct_map: int

    def fill(self, index: IndexIVF, sizes: Ids, ids: Ids, batches: Iterable[FileBatch]) -> IndexIVF:
        index.nprobe, index.own_fields = self.nprobe, True
        codes.load_codes(index, self.header.trained, sizes, ids, batches)
        index.set_direct_map_type(self.direct_map)
        return index


def read_head(file: IndexParser, header: IndexHeader) -> Head:
    """The direct map's entries are skipped, since they follow from the lists."""
    nlist, nprobe = file.unpack("2Q")
    quantizer = file.index("an IVF index's quantizer", only=(*codes.FLAT.tags, b"IHNf"))
    if header.trained:
        file.expect("the number of centroids", quantizer.ntotal, nlist)
    direct_map = file.unpack("B")[0]
    for entry_bytes in (8, 16) if direct_map == DirectMap.Hashtable else (8,):
        file.skip_vector(entry_bytes, "the direct map")
    return Head(header, (quantizer, header.d, nlist), nprobe, direct_map)


def _read_sizes(file: IndexParser, nlist: int, ntotal: int) -> tuple[Ids, Ids]:
    """The ids and the sizes of the lists that are not empty."""
    tag = file.tag()
    if tag == FULL:
        sizes = file.vector((nlist,), "<u8", "the table of sizes")
        list_ids = np.arange(nlist, dtype=np.uint64)
    elif tag == SPARSE:
        pairs, odd = divmod(file.unpack("Q")[0], 2)
        list_ids, sizes = file.array((pairs, 2), "<u8", "the table of sizes").T
        if odd or (list_ids >= nlist).any() or (list_ids[1:] <= list_ids[:-1]).any():
            raise file.error(f"its table of sizes does not name lists below {nlist} in rising order")
    else:
        raise file.error(f"{repr(tag)[1:]} is not the tag of a table of sizes")
    file.expect("the sum of the lists' sizes", sum(sizes.tolist()), ntotal)
    return list_ids[sizes > 0].astype(np.int64), sizes[sizes > 0].astype(np.int64)


def read_lists(file: IndexParser, head: Head, index: IndexIVF) -> IndexIVF:
    """Fill an index from its lists, whose codes are read a batch at a time."""
    if (tag := file.tag()) != LISTS:
        raise file.tag_error(tag, "inverted lists")
    width, ntotal = index.code_size, head.header.ntotal
    file.expect("(nlist, code_size) of the lists", file.unpack("2Q"), (index.nlist, width))
    list_ids, sizes = _read_sizes(file, index.nlist, ntotal)
    stops = sizes.cumsum()  # where each list starts and stops, counted in vectors
    starts = stops - sizes
    offsets = file.skip(ntotal * (width + 8), "the lists") + starts * (width + 8)  # and where it starts in the file

    def batches() -> Iterator[FileBatch]:
        for part in row_chunks(index._backend, ntotal, min(index.d, width)):
            lists = slice(stops.searchsorted(part.start, "right"), starts.searchsorted(part.stop))
            firsts = np.maximum(starts[lists], part.start)
            counts = np.minimum(stops[lists], part.stop) - firsts
            found = file.gather(offsets[lists] + (firsts - starts[lists]) * width, counts * width)
            yield part, np.repeat(list_ids[lists].astype(np.int32), counts), found.reshape(-1, width)

    all_sizes = np.zeros(index.nlist if ntotal else 0, np.int64)  # an empty index's nlist may be huge
    all_sizes[list_ids] = sizes
    return head.fill(index, all_sizes, file.gather(offsets + sizes * width, 8 * sizes).view("<i8"), batches())


class Contents(NamedTuple):
    """An index's lists, the ids of their vectors, and where each list starts among those."""

    lists: ExportedLists
    ids: Ids
    offsets: Ids


def write_head(out: IndexSerializer, tag: bytes, index: IndexIVF) -> Contents:
    out.header(tag, index)
    out.pack("2Q", index.nlist, index.nprobe)
    store, quantizer = index._version.store, index.quantizer
    if isinstance(store, CodedStore):  # its copy of the quantizer, which the caller may have changed since
        metric = METRIC_L2 if store.quantiser.probing == "l2" else METRIC_INNER_PRODUCT
        if isinstance(quantizer, IndexHNSW):
            out.note = hnsw.note_of(quantizer)
        out.header_fields(layout.FLAT[metric], index.d, index.nlist, True, metric)
        out.components(store.quantiser.centroids)
    else:
        out.index(quantizer._frozen())
    lists = codes.export(index)
    ids = index._version.own_ids.ids_of(lists.rows.astype(np.int64))
    contents = Contents(lists, ids, lists.list_ids.searchsorted(np.arange(index.nlist + 1, dtype=np.int32)))
    _write_direct_map(out, index.direct_map.type, *contents)
    return contents


def _write_direct_map(out: IndexSerializer, kind: int, lists: ExportedLists, ids: Ids, offsets: Ids) -> None:
    """Write each id's location: its list id in the upper 32 bits, and its place in that list in the lower."""
    out.pack("B", kind)
    array = np.full(len(ids) if kind == DirectMap.Array else 0, -1)
    if kind != DirectMap.NoMap:
        locations = (lists.list_ids.astype(np.int64) << 32) + np.arange(len(ids)) - offsets[lists.list_ids]
    if kind == DirectMap.Array:
        array[ids] = locations
    out.vector(array, "<i8")
    if kind == DirectMap.Hashtable:  # an id that several vectors have leads to the last that was added
        newest_first = lists.rows.argsort()[::-1]
        distinct, newest = np.unique(ids[newest_first], return_index=True)
        out.pack("Q", len(distinct))
        out.write(as_bytes(np.stack([distinct, locations[newest_first[newest]]], axis=1), "<i8"))


def _write_lists(out: IndexSerializer, index: IndexIVF, contents: Contents) -> None:
    """Write the sizes, and then each list's codes, which may lie in several batches, and its ids."""
    sizes, width = np.diff(contents.offsets), index.code_size
    used = sizes.nonzero()[0]
    full = len(used) > index.nlist // 2
    out.pack("4s2Q4s", LISTS, index.nlist, width, FULL if full else SPARSE)
    out.vector(sizes if full else np.stack([used, sizes[used]], axis=1), "<u8")
    id_bytes = as_bytes(contents.ids, "<i8")
    spans = ((start, stop) for start, stop in itertools.pairwise(contents.offsets.tolist()) if start < stop)
    start = stop = 0  # of the list that is being written
    for part, batch in contents.lists.batches:
        data, done = as_bytes(batch, "u1"), part.start
        while done < part.stop:
            start, stop = next(spans) if done == stop else (start, stop)
            end = min(stop, part.stop)
            out.write(data[(done - part.start) * width : (end - part.start) * width])
            if (done := end) == stop:
                out.write(id_bytes[8 * start : 8 * stop])


def _read_flat(file: IndexParser, header: IndexHeader) -> IndexIVF:
    head = read_head(file, header)
    return read_lists(file, head, IndexIVFFlat(*head.arguments, header.metric))


def _write_flat(out: IndexSerializer, index: IndexIVFFlat) -> None:
    _write_lists(out, index, write_head(out, b"IwFl", index))


def _make_pq(token: Token) -> IndexIVFPQ:
    index = IndexIVFPQ(*coarse_arguments(token), *codes.pq_shape(token), token.metric)
    index.do_polysemous_training = not token.groups["not_polysemous"]
    return index


def _read_pq(file: IndexParser, header: IndexHeader) -> IndexIVF:
    head, (by_residual, code_size) = read_head(file, header), file.unpack("BQ")
    index = IndexIVFPQ(*head.arguments, *codes.read_pq_shape(file, header), header.metric)
    index.by_residual = by_residual
    file.expect("code_size", code_size, index.code_size)
    codes.read_codebooks(file, index.pq, header)
    return read_lists(file, head, index)


def _write_pq(out: IndexSerializer, index: IndexIVFPQ) -> None:
    contents = write_head(out, b"IwPQ", index)
    out.pack("BQ", index.by_residual, index.code_size)
    codes.write_product_quantizer(out, index.pq, index)
    _write_lists(out, index, contents)


def _make_scalar(token: Token) -> IndexIVFScalarQuantizer:
    return IndexIVFScalarQuantizer(*coarse_arguments(token), codes.SQ_NAMES[token.groups["qtype"]], token.metric)


def _read_scalar(file: IndexParser, header: IndexHeader) -> IndexIVF:
    head, sq = read_head(file, header), codes.read_scalar_quantizer(file, header)
    file.expect("code_size", file.unpack("Q")[0], sq.code_size)
    index = IndexIVFScalarQuantizer(*head.arguments, sq.qtype, header.metric, *file.unpack("B"))
    index._sq = sq
    return read_lists(file, head, index)


def _write_scalar(out: IndexSerializer, index: IndexIVFScalarQuantizer) -> None:
    contents = write_head(out, b"IwSq", index)
    codes.write_scalar_quantizer(out, index.sq, index)
    out.pack("QB", index.code_size, index.by_residual)
    _write_lists(out, index, contents)


IVF_FLAT = Kind(
    IndexIVFFlat, IVF_TOKEN + "Flat", lambda token: IndexIVFFlat(*coarse_arguments(token), token.metric), (b"IwFl",),
    _read_flat, _write_flat,
)  # fmt: skip
IVF_PQ = Kind(IndexIVFPQ, IVF_TOKEN + codes.PQ_TOKEN, _make_pq, (b"IwPQ",), _read_pq, _write_pq)
IVF_SCALAR = Kind(
    IndexIVFScalarQuantizer, IVF_TOKEN + codes.SQ_TOKEN, _make_scalar, (b"IwSq",), _read_scalar, _write_scalar
)
