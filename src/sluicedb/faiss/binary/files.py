"""The factory strings and files of the binary indexes.

A file is that of the like index of floats, with other tags, `HEADER`, and a vector of bytes for one of floats.
"""

import io
from collections.abc import Collection

import numpy as np

from sluicedb.core import memory
from sluicedb.core.arrays import Array
from sluicedb.core.types import PathLike
from sluicedb.faiss.base.hooks import Codes
from sluicedb.faiss.base.index import Index
from sluicedb.faiss.binary.bits import FlatBits, IVFBits, pack
from sluicedb.faiss.binary.indexes import IndexBinary, check_binary, in_front_of
from sluicedb.faiss.common.arguments import METRIC_L2
from sluicedb.faiss.factory import build_index
from sluicedb.faiss.hnsw import IndexHNSW
from sluicedb.faiss.io import streams
from sluicedb.faiss.io.layout import FLOAT_TAGS
from sluicedb.faiss.io.reading import IndexHeader, IndexParser
from sluicedb.faiss.io.writing import IndexSerializer
from sluicedb.faiss.kinds import codes, hnsw, lists, wrappers
from sluicedb.faiss.kinds.kind import NUMBER, Kind, Token

HEADER = "iiqBi"  # d, code_size, ntotal, is_trained, metric
BINARY_TAGS = {ordinary: binary for binary, ordinary in FLOAT_TAGS.items()}


class _Parser(IndexParser):
    def _header(self, expected: str, only: Collection[bytes]) -> IndexHeader:
        if (tag := self.tag()) in BINARY_TAGS:
            raise self.error(f"{expected} is not binary; read_index reads an index of floats")
        if FLOAT_TAGS.get(tag) not in only:
            raise self.tag_error(tag, expected)
        d, code_size, ntotal, trained, _ = self.unpack(HEADER)
        self.expect("d", d, 8 * code_size)
        return IndexHeader(FLOAT_TAGS[tag], d, ntotal, b"", bool(trained), METRIC_L2)


class _Serializer(IndexSerializer):
    def header_fields(self, tag: bytes, d: int, ntotal: int, trained: bool, metric: int) -> None:
        self.pack(f"4s{HEADER}", BINARY_TAGS[tag], d, d // 8, ntotal, trained, metric)

    def components(self, vectors: Array) -> None:
        self.vector(pack(vectors), "u1")


def _read_flat(file: IndexParser, header: IndexHeader) -> Index:
    index = FlatBits(header.d)
    file.expect("the length of the vectors", file.unpack("Q")[0], header.ntotal * index.code_size)
    codes.load_vectors(file, index, header.ntotal, lambda rows: rows, index.code_size)
    return index


def _write_flat(out: IndexSerializer, index: FlatBits) -> None:
    out.header(b"IxF2", index)
    out.vector_in_batches(index.ntotal * index.code_size, codes.stored_vectors(index), "u1")


def _make_ivf(token: Token) -> Index:
    return IVFBits(token.build(token.d, "B" + (token.groups["graph"] or "Flat")), token.d, int(token.groups["nlist"]))


def _read_ivf(file: IndexParser, header: IndexHeader) -> Index:
    head = lists.read_head(file, header)
    return lists.read_lists(file, head, IVFBits(*head.arguments))


def _make_graph(token: Token) -> Index:
    return IndexHNSW(FlatBits(token.d), int(token.groups["links"]))


KINDS = (
    wrappers.ID_MAP,
    hnsw.GRAPH._replace(pattern=f"BHNSW(?P<links>{NUMBER})", make=_make_graph),
    Kind(FlatBits, "BFlat", lambda token: FlatBits(token.d), (b"IxF2",), _read_flat, _write_flat),
    lists.IVF_FLAT._replace(
        pattern=f"BIVF(?P<nlist>{NUMBER})(?:_(?P<graph>HNSW{NUMBER}))?", make=_make_ivf, read=_read_ivf
    ),
)
READERS = {tag: kind.read for kind in KINDS for tag in kind.tags}
WRITERS = {kind.cls: kind.write for kind in KINDS}


def index_binary_factory(d: int, description: str) -> IndexBinary:
    """Make an empty binary index from a factory string.

    Parameters
    ----------
    d : int
        The number of bits of a vector.
    description : str
        "BFlat", "BHNSW<M>" or "BIVF<nlist>[_HNSW<M>]", with or without "IDMap" or "IDMap2" before or after.

    Returns
    -------
    IndexBinary

    Raises
    ------
    RuntimeError
        As `index_factory` does.
    """
    return in_front_of(build_index(KINDS, d, description, METRIC_L2, "'BFlat', 'BHNSW<M>' and 'BIVF<nlist>'"))


def read_index_binary(f: PathLike | streams.IOReader, io_flags: int = 0) -> IndexBinary:
    """Read a binary index that this module or Faiss wrote.

    Parameters
    ----------
    f, io_flags
        As for `read_index`, which also lists the errors.

    Returns
    -------
    IndexBinary
    """
    with streams.open_source(f) as (source, name):
        return in_front_of(_Parser(source, name, READERS).parse())


def deserialize_index_binary(data: streams.BytesLike) -> IndexBinary:
    """Make a binary index from the bytes of its file.

    Parameters
    ----------
    data
        As for `deserialize_index`, which also lists the errors.

    Returns
    -------
    IndexBinary
    """
    return in_front_of(_Parser(streams.MemorySource(data), "the data", READERS).parse())


def write_index_binary(index: IndexBinary, f: PathLike | streams.IOWriter) -> None:
    """Write a binary index as a file that Faiss can read.

    Parameters
    ----------
    index : IndexBinary
    f : path or IOWriter
        As for `write_index`, which also lists the errors.
    """
    view = check_binary(index)._bits._frozen()
    with streams.open_target(f) as write:
        _Serializer(write, WRITERS).index(view)


def serialize_index_binary(index: IndexBinary) -> Codes:
    """Get the bytes that `write_index_binary` would write.

    Parameters
    ----------
    index : IndexBinary

    Returns
    -------
    ndarray of uint8
    """
    size = check_binary(index).ntotal * (index.code_size + 8)
    memory.require(size, f"the bytes of {index.ntotal:,} vectors", "write_index_binary needs no such copy")
    file = io.BytesIO()
    _Serializer(file.write, WRITERS).index(index._bits._frozen())
    return np.frombuffer(file.getbuffer(), np.uint8)
