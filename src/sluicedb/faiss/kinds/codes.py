"""The factory strings and files of the indexes without lists. After the header come:

    flat      a vector of the float32 components
    PQ        the product quantizer, a vector of the codes, `PQ_MODE`
    scalar    the scalar quantizer, a vector of the codes

A product quantizer is d, M, nbits and a vector of its codebooks. A scalar one is `SQ_FIELDS` and a vector of ranges.
"""

from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from sluicedb.core.arrays import Array, to_numpy
from sluicedb.core.vectors import VectorSpec, chunks
from sluicedb.faiss.base.stored import StoredIndex
from sluicedb.faiss.common.arguments import METRIC_L2, Ids, check_on_host
from sluicedb.faiss.flat import IndexFlat, IndexFlatIP, IndexFlatL2
from sluicedb.faiss.io import layout
from sluicedb.faiss.io.reading import IndexHeader, IndexParser
from sluicedb.faiss.io.writing import IndexSerializer
from sluicedb.faiss.kinds.kind import NUMBER, Kind, Token
from sluicedb.faiss.pq import IndexPQ, ProductQuantizer
from sluicedb.faiss.scalar_quantizer import IndexScalarQuantizer, ScalarQuantizer
from sluicedb.faiss.storage.id_table import IdTable
from sluicedb.faiss.storage.stores import CodedStore, FlatStore

PQ_MODE = "iBi"  # search_type, encode_signs, polysemous_ht
SQ_FIELDS = "iifQQ"  # qtype, rangestat, rangestat_arg, d, code_size

PQ_TOKEN = rf"PQ(?P<M>{NUMBER})(?:x(?P<nbits>{NUMBER}))?(?P<not_polysemous>np)?"
SQ_NAMES = {"8": 0, "4": 1, "fp16": 4, "8_direct": 5, "6": 6, "bf16": 7, "8_direct_signed": 8}
SQ_TOKEN = f"SQ(?P<qtype>{'|'.join(SQ_NAMES)})"

# Some of a file's vectors: their places in the file's order, their list ids and their codes.
FileBatch = tuple[slice, NDArray[np.int32], NDArray[np.uint8]]


class ExportedLists(NamedTuple):
    """The vectors of a coded index in the file's order, which is list by list."""

    rows: NDArray[np.int32]
    list_ids: NDArray[np.int32]
    batches: Iterable[tuple[slice, Array]]  # consecutive ranges of those vectors, each with its codes


def export(index: StoredIndex) -> ExportedLists:
    store = index._version.store
    if not isinstance(store, CodedStore):  # the index is not trained
        return ExportedLists(np.empty(0, np.int32), np.empty(0, np.int32), ())
    with store.lists.backend.guard():
        rows, list_ids, batches = store.lists.export_by_list()
    return ExportedLists(rows, list_ids, ((part, store.faiss_codes(list_ids[part], codes)) for part, codes in batches))


def load_codes(index: StoredIndex, trained: bool, sizes: Ids, ids: Ids, batches: Iterable[FileBatch]) -> None:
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

    def stored() -> Iterator[tuple[Array, Array, Array]]:
        for part, list_ids, codes in batches:
            codes = store.stored_codes(list_ids, codes)
            if not store.quantiser.bits:
                check_on_host(codes.view("<f4"), "vectors", part.start)
            yield rows[part], list_ids, codes

    index._publish(index._version._replace(store=store.bulk_load(sizes, stored()), own_ids=table))


def load_single_list(index: StoredIndex, trained: bool, codes: NDArray[np.uint8]) -> None:
    batch = slice(0, len(codes)), np.zeros(len(codes), np.int32), codes
    load_codes(index, trained, np.array([len(codes)]), np.arange(len(codes)), [batch])


def load_vectors(file: IndexParser, index: StoredIndex, count: int, convert: Any, width: int) -> None:
    """Fill a flat store a batch at a time, from rows of `width` bytes that `convert` turns into vectors."""
    file.require(count * width, "the vectors")
    parts = chunks(count, VectorSpec(index.d, "l2", "float32"))
    batches = (convert(file.array((part.stop - part.start, width), "u1", "the vectors")) for part in parts)
    store = index._version.store
    assert isinstance(store, FlatStore)
    index._publish(index._version._replace(store=store.bulk_load(count, batches), own_ids=IdTable(count)))


def stored_vectors(index: StoredIndex) -> Iterable[Array]:
    store = index._version.store
    assert isinstance(store, FlatStore)
    return store.batches(index._version.own_ids.live_rows())


def _read_flat(file: IndexParser, header: IndexHeader) -> IndexFlat:
    index = IndexFlatL2(header.d) if header.metric == METRIC_L2 else IndexFlatIP(header.d)
    file.expect("the number of floats", file.unpack("Q")[0], header.ntotal * header.d)
    load_vectors(file, index, header.ntotal, lambda rows: rows.view("<f4"), 4 * header.d)
    return index


def _write_flat(out: IndexSerializer, index: IndexFlat) -> None:
    out.header(layout.FLAT[index.metric_type], index)
    out.vector_in_batches(index.ntotal * index.d, stored_vectors(index), "<f4")


def pq_shape(token: Token) -> tuple[int, int]:
    return int(token.groups["M"]), int(token.groups["nbits"] or 8)


def read_pq_shape(file: IndexParser, header: IndexHeader) -> tuple[int, int]:
    d, subvectors, bits = file.unpack("3Q")
    file.expect("the product quantizer's d", d, header.d)
    return subvectors, bits


def read_codebooks(file: IndexParser, pq: ProductQuantizer, header: IndexHeader) -> None:
    codebooks = file.vector((pq.M, pq.ksub, pq.dsub), "<f4", "the codebooks")
    if header.trained:
        pq._codebooks = codebooks


def write_product_quantizer(out: IndexSerializer, pq: ProductQuantizer, index: StoredIndex) -> None:
    out.pack("3Q", pq.d, pq.M, pq.nbits)
    store = index._version.store
    out.vector(np.asarray(store.quantiser.codebooks if isinstance(store, CodedStore) else pq.centroids), "<f4")


def _make_pq(token: Token) -> IndexPQ:
    index = IndexPQ(token.d, *pq_shape(token), token.metric)
    index.do_polysemous_training = not token.groups["not_polysemous"]
    return index


def _read_pq(file: IndexParser, header: IndexHeader) -> IndexPQ:
    index = IndexPQ(header.d, *read_pq_shape(file, header), header.metric)
    read_codebooks(file, index.pq, header)
    codes = file.vector((header.ntotal, index.code_size), "u1", "the codes")
    index.search_type, _, index.polysemous_ht = file.unpack(PQ_MODE)
    load_single_list(index, header.trained, codes)
    return index


def _write_pq(out: IndexSerializer, index: IndexPQ) -> None:
    out.header(b"IxPq", index)
    write_product_quantizer(out, index.pq, index)
    out.vector_in_batches(index.ntotal * index.code_size, (codes for _, codes in export(index).batches), "u1")
    out.pack(PQ_MODE, 0, 0, index.polysemous_ht)


def read_scalar_quantizer(file: IndexParser, header: IndexHeader) -> ScalarQuantizer:
    qtype, rangestat, rangestat_arg, d, code_size = file.unpack(SQ_FIELDS)
    sq = ScalarQuantizer(header.d, qtype)
    file.expect("(d, code_size) of the scalar quantizer", (d, code_size), (sq.d, sq.code_size))
    sq.rangestat, sq.rangestat_arg = rangestat, rangestat_arg
    if len(ranges := file.any_vector("<f4", "the ranges")):
        sq._set_ranges(ranges)
    return sq


def write_scalar_quantizer(out: IndexSerializer, sq: ScalarQuantizer, index: StoredIndex) -> None:
    out.pack(SQ_FIELDS, sq.qtype, sq.rangestat, sq.rangestat_arg, sq.d, sq.code_size)
    codec = getattr(index._version.store, "codec", sq._codec)  # the caller may have trained `sq` again since
    out.vector(np.frombuffer(codec.trained, np.float32), "<f4")


def _read_scalar(file: IndexParser, header: IndexHeader) -> IndexScalarQuantizer:
    sq = read_scalar_quantizer(file, header)
    file.expect("the length of the codes", file.unpack("Q")[0], header.ntotal * sq.code_size)
    index = IndexScalarQuantizer(sq.d, sq.qtype, header.metric)
    index._sq = sq
    index.is_trained = header.trained or not sq._codec.kind.ranges
    if isinstance(index._version.store, FlatStore):
        load_vectors(file, index, header.ntotal, sq._codec.as_vectors, sq.code_size)
    else:
        load_single_list(index, header.trained, file.array((header.ntotal, sq.code_size), "u1", "the codes"))
    return index


def _write_scalar(out: IndexSerializer, index: IndexScalarQuantizer) -> None:
    out.header(b"IxSQ", index)
    write_scalar_quantizer(out, index.sq, index)
    if isinstance(index._version.store, FlatStore):
        batches = (index.sq._codec.as_codes(to_numpy(vectors)) for vectors in stored_vectors(index))
    else:
        batches = (codes for _, codes in export(index).batches)
    out.vector_in_batches(index.ntotal * index.code_size, batches, "u1")


FLAT = Kind(
    IndexFlat, "Flat", lambda token: IndexFlat(token.d, token.metric), (*layout.FLAT.values(), b"IxFl"),
    _read_flat, _write_flat,
)  # fmt: skip
PQ = Kind(IndexPQ, PQ_TOKEN, _make_pq, (b"IxPq",), _read_pq, _write_pq)
SCALAR = Kind(
    IndexScalarQuantizer, SQ_TOKEN,
    lambda token: IndexScalarQuantizer(token.d, SQ_NAMES[token.groups["qtype"]], token.metric), (b"IxSQ",),
    _read_scalar, _write_scalar,
)  # fmt: skip
