"""Save and load a sparse or a text index: a JSON header, then for each part a bit for each row and its arrays."""

import operator
import os
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import numpy as np

from sluicedb.backends.protocols.postings import Lists
from sluicedb.core import checks, memory
from sluicedb.core.files.container import BlockReader, FileFormat, loading, saving
from sluicedb.sparse.postings import DTYPES, Postings
from sluicedb.sparse.search import InvertedIndex
from sluicedb.sparse.segment import SparseSegment
from sluicedb.sparse.vocabulary import Numbers, Words

Index = TypeVar("Index")


class Kind(NamedTuple):
    format: FileFormat
    arrays: tuple[str, ...]


SPARSE = Kind(FileFormat(b"SLUICESP", 1, "sparse index"), (*Numbers._fields, *Lists._fields[1:]))
TEXT = Kind(FileFormat(b"SLUICETX", 1, "text index"), (*Words._fields, *Lists._fields[1:]))


def save(kind: Kind, settings: dict[str, Any], corpus: InvertedIndex, path: str | os.PathLike[str]) -> None:
    header = {**settings, "parts": [part.count for part in corpus.parts]}
    with saving(path, kind.format, header) as blocks:
        for part in corpus.parts:
            blocks.write(np.packbits(np.ones(part.count, bool) if part.alive is None else part.alive))
            arrays = (
                SparseSegment.joined([part]) if part.waste else part
            ).postings.arrays()  # removed rows are not written
            for name in kind.arrays:
                blocks.write(arrays[name])


def load(
    kind: Kind, path: str | os.PathLike[str], configure: Callable[[dict[str, Any]], Index]
) -> tuple[Index, list[SparseSegment]]:
    """What `configure` makes of the settings, and the parts."""
    with loading(path, kind.format) as blocks:
        with blocks.header() as header:
            counts, configured = [operator.index(count) for count in header["parts"]], configure(header)
        if min(counts, default=1) < 1 or sum(counts) > checks.MAX_ROWS:
            raise blocks.damaged("its header has a number of rows that is out of range")
        memory.require(blocks.left)
        parts = [_part(kind, blocks, count) for count in counts]
    return configured, parts


def _part(kind: Kind, blocks: BlockReader, count: int) -> SparseSegment:
    bits, arrays = blocks.read(), {name: blocks.read() for name in kind.arrays}
    ragged = any(len(data) % np.dtype(DTYPES[name]).itemsize for name, data in arrays.items())
    if ragged or len(arrays["peaks"]) % 8 or len(bits) != -(-count // 8):
        raise blocks.damaged("its blocks do not match its header")
    postings = Postings.from_arrays(count, arrays)
    if fault := postings.fault():
        raise blocks.damaged(fault)
    return SparseSegment(postings, np.unpackbits(bits, count=count).view(bool), cleared=True)
