"""The factory strings and files of the fast-scan indexes. After the header come:

    flat    the product quantizer, `FLAT_FIELDS`, a vector of the blocks
    IVF     what every IVF index has, `IVF_FIELDS`, the product quantizer, the tag `BLOCK_LISTS`, `LIST_FIELDS`, and
            for every list a vector of its ids and one of its blocks

A block has the codes of `bbs` vectors, padded with zeros. It is ordered by byte of the code, then by group of 32
vectors, then by half of that byte. The 16 bytes of such a half hold vectors 0, 8, 1, 9... in their low bits, and
vectors 16, 24, 17, 25... in their high bits.
"""

import itertools
from collections.abc import Iterable, Iterator

import numpy as np

from sluicedb.core.arrays import Array, to_numpy
from sluicedb.core.sizes import cdiv, slices
from sluicedb.faiss.base.hooks import Codes
from sluicedb.faiss.coded.fast_scan import BLOCK, IndexIVFPQFastScan, IndexPQFastScan
from sluicedb.faiss.io.reading import IndexHeader, IndexParser
from sluicedb.faiss.io.writing import IndexSerializer
from sluicedb.faiss.ivf_base import IndexIVF
from sluicedb.faiss.kinds import codes, lists
from sluicedb.faiss.kinds.kind import NUMBER, Kind, Token
from sluicedb.faiss.pq import ProductQuantizer
from sluicedb.faiss.storage.id_table import NO_ROWS

FLAT_FIELDS = "iiiQQ"  # implem, bbs, qbs, ntotal in whole blocks, M made even
IVF_FIELDS = "BQiQiQ"  # by_residual, code_size, bbs, M made even, implem, qbs2
BLOCK_LISTS = b"ilbl"
LIST_FIELDS = "4Q"  # nlist, `NO_CODE_SIZE`, bbs, the bytes of a block
NO_CODE_SIZE = 2**64 - 1
CHUNK_BLOCKS = 1024


def _to_blocks(rows: Codes, bbs: int) -> Codes:
    padded = np.pad(rows, ((0, -len(rows) % bbs), (0, 0)))
    # The axes are the block, the group, the vector's number in three parts (16s, 8s and 1s) and the byte.
    low, high = np.moveaxis(padded.reshape(-1, bbs // BLOCK, 2, 2, 8, rows.shape[1]), 2, 0)
    halves = np.stack([low & 15 | high << 4, low >> 4 | high & 240])
    return halves.transpose(1, 5, 2, 0, 4, 3).ravel()


def _from_blocks(blocks: Codes, bbs: int, width: int) -> Codes:
    even, odd = blocks.reshape(-1, width, bbs // BLOCK, 2, 8, 2).transpose(3, 0, 2, 5, 4, 1)
    return np.stack([even & 15 | odd << 4, even >> 4 | odd & 240], axis=2).reshape(-1, width)


def _read_blocks(file: IndexParser, count: int, bbs: int, width: int) -> Codes:
    return _from_blocks(file.vector((cdiv(count, bbs) * bbs * width,), "u1", "the codes"), bbs, width)[:count]


class _BlockWriter:
    """Takes codes from batches of any size, and writes so many of them at a time as a vector of blocks."""

    def __init__(self, out: IndexSerializer, batches: Iterable[tuple[slice, Array]], bbs: int, width: int) -> None:
        self._out, self._batches, self._bbs, self._left = out, iter(batches), bbs, np.empty((0, width), np.uint8)

    def write(self, count: int) -> None:
        self._out.vector_in_batches(cdiv(count, self._bbs) * self._bbs * self._left.shape[1], self._blocks(count), "u1")

    def _blocks(self, count: int) -> Iterator[Codes]:
        for part in slices(count, CHUNK_BLOCKS * self._bbs):
            while len(self._left) < (size := part.stop - part.start):
                self._left = np.concatenate([self._left, to_numpy(next(self._batches)[1])])
            rows, self._left = self._left[:size], self._left[size:]
            yield _to_blocks(rows, self._bbs)


def _make_flat(token: Token) -> IndexPQFastScan:
    return IndexPQFastScan(token.d, int(token.groups["M"]), 4, token.metric, int(token.groups["bbs"] or BLOCK))


def _read_flat(file: IndexParser, header: IndexHeader) -> IndexPQFastScan:
    pq = ProductQuantizer(header.d, *codes.read_pq_shape(file, header))
    codes.read_codebooks(file, pq, header)
    _, bbs, _, _, even = file.unpack(FLAT_FIELDS)
    index = IndexPQFastScan(pq.d, pq.M, pq.nbits, header.metric, bbs)
    index._pq = pq
    file.expect("M made even", even, 2 * pq.code_size)
    codes.load_single_list(index, header.trained, _read_blocks(file, header.ntotal, bbs, pq.code_size))
    return index


def _write_flat(out: IndexSerializer, index: IndexPQFastScan) -> None:
    out.header(b"IPfs", index)
    codes.write_product_quantizer(out, index.pq, index)
    out.pack(FLAT_FIELDS, 0, index.bbs, 0, cdiv(index.ntotal, index.bbs) * index.bbs, 2 * index.code_size)
    _BlockWriter(out, codes.export(index).batches, index.bbs, index.code_size).write(index.ntotal)


def _make_ivf(token: Token) -> IndexIVFPQFastScan:
    shape, bbs = (int(token.groups["M"]), 4), int(token.groups["bbs"] or BLOCK)
    index = IndexIVFPQFastScan(*lists.coarse_arguments(token), *shape, token.metric, bbs)
    index.by_residual = bool(token.groups["residual"])
    return index


def _read_ivf(file: IndexParser, header: IndexHeader) -> IndexIVF:
    head, (by_residual, width, bbs, even, _, _) = lists.read_head(file, header), file.unpack(IVF_FIELDS)
    index = IndexIVFPQFastScan(*head.arguments, *codes.read_pq_shape(file, header), header.metric, bbs)
    index.by_residual = by_residual
    file.expect("(code_size, M made even)", (width, even), (index.code_size, 2 * index.code_size))
    codes.read_codebooks(file, index.pq, header)
    if (tag := file.tag()) != BLOCK_LISTS:
        raise file.tag_error(tag, "lists of blocks")
    file.expect("the shape of the lists", file.unpack(LIST_FIELDS), (index.nlist, NO_CODE_SIZE, bbs, bbs * width))
    file.require(16 * index.nlist, "the lists")
    sizes, ids, rows = np.zeros(index.nlist, np.int64), [NO_ROWS], [np.empty((0, width), np.uint8)]
    for number in range(index.nlist):
        found = file.any_vector("<i8", "the ids of a list")
        blocks = _read_blocks(file, len(found), bbs, width)
        if len(found):
            sizes[number] = len(found)
            ids.append(found)
            rows.append(blocks)
    file.expect("the sum of the lists' sizes", int(sizes.sum()), header.ntotal)
    batch = slice(0, header.ntotal), np.repeat(np.arange(index.nlist, dtype=np.int32), sizes), np.concatenate(rows)
    return head.fill(index, sizes, np.concatenate(ids), [batch])


def _write_ivf(out: IndexSerializer, index: IndexIVFPQFastScan) -> None:
    contents, width, bbs = lists.write_head(out, b"IwPf", index), index.code_size, index.bbs
    out.pack(IVF_FIELDS, index.by_residual, width, bbs, 2 * width, 0, 0)
    codes.write_product_quantizer(out, index.pq, index)
    out.pack(f"4s{LIST_FIELDS}", BLOCK_LISTS, index.nlist, NO_CODE_SIZE, bbs, bbs * width)
    blocks = _BlockWriter(out, contents.lists.batches, bbs, width)
    for start, stop in itertools.pairwise(contents.offsets.tolist()):
        out.vector(contents.ids[start:stop], "<i8")
        blocks.write(stop - start)


_CODES, _BBS = rf"PQ(?P<M>{NUMBER})x4fs", rf"(?:_(?P<bbs>{NUMBER}))?"
FAST_SCAN = Kind(IndexPQFastScan, _CODES + _BBS, _make_flat, (b"IPfs",), _read_flat, _write_flat)
IVF_FAST_SCAN = Kind(
    IndexIVFPQFastScan, f"{lists.IVF_TOKEN}{_CODES}(?P<residual>r)?{_BBS}", _make_ivf, (b"IwPf",), _read_ivf, _write_ivf
)
