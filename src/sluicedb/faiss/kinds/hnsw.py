"""The factory strings and files of the HNSW indexes.

Faiss's file has the graph and then the storage as a whole index. The graph is skipped. Since there is none to write,
this module writes only the storage, which Faiss searches exhaustively. A note in its header, where Faiss does not look,
brings it back here as an HNSW index.
"""

import struct

import numpy as np

from sluicedb.faiss.base.index import Index
from sluicedb.faiss.common import arguments
from sluicedb.faiss.flat import IndexFlat
from sluicedb.faiss.hnsw import IndexHNSW, IndexHNSWFlat, IndexHNSWPQ, IndexHNSWSQ
from sluicedb.faiss.io.layout import HNSW_NOTE
from sluicedb.faiss.io.reading import IndexHeader, IndexParser
from sluicedb.faiss.io.writing import IndexSerializer
from sluicedb.faiss.kinds import codes
from sluicedb.faiss.kinds.kind import NUMBER, Kind, Token
from sluicedb.faiss.pq import IndexPQ
from sluicedb.faiss.scalar_quantizer import IndexScalarQuantizer

NOTE = struct.Struct("<4s3i")  # the tag, M, efConstruction, efSearch
CLASSES = {IndexFlat: IndexHNSWFlat, IndexPQ: IndexHNSWPQ, IndexScalarQuantizer: IndexHNSWSQ}
STORAGE_TAGS = (*codes.FLAT.tags, *codes.PQ.tags, *codes.SCALAR.tags)


def _around(storage: Index, links: int) -> IndexHNSW:
    cls: type[IndexHNSW] = next((graph for kind, graph in CLASSES.items() if isinstance(storage, kind)), IndexHNSW)
    index = object.__new__(cls)
    IndexHNSW.__init__(index, storage, links)
    return index


def _make(token: Token) -> IndexHNSW:
    return _around(token.build(token.d, token.groups["storage"] or "Flat"), int(token.groups["links"] or 32))


def _read(file: IndexParser, header: IndexHeader) -> IndexHNSW:
    if header.note.startswith(HNSW_NOTE):
        links, construction, search = NOTE.unpack(header.note)[1:]
        storage = file.body(header._replace(note=b""))
    else:
        file.skip_vector(8, "the chances of the levels")
        links = max(1, int(file.any_vector("<i4", "the links of the levels")[1:2].sum()) // 2)
        for size, what in (4, "the levels"), (8, "the offsets"), (4, "the links"):
            file.skip_vector(size, what)
        _, _, construction, search, _ = file.unpack("5i")  # with the entry point, its level and an unused field
        storage = file.inner_index(header, "an HNSW index's storage", only=STORAGE_TAGS)
        storage.metric_type = header.metric
    index = _around(storage, links)
    index.hnsw.efConstruction, index.hnsw.efSearch, index.own_fields = construction, search, True
    return index


def note_of(index: IndexHNSW) -> bytes:
    options = (arguments.integer(getattr(index.hnsw, name), name) for name in ("M", "efConstruction", "efSearch"))
    return NOTE.pack(HNSW_NOTE, *(min(max(1, number), np.iinfo(np.int32).max) for number in options))


def _write(out: IndexSerializer, index: IndexHNSW) -> None:
    out.note = note_of(index)
    out.index(index.storage)


GRAPH = Kind(
    IndexHNSW, rf"HNSW(?P<links>{NUMBER})?(?:[,_](?P<storage>Flat|{codes.PQ_TOKEN}|{codes.SQ_TOKEN}))?", _make,
    (b"IHNf", b"IHNp", b"IHNs", HNSW_NOTE), _read, _write,
)  # fmt: skip
