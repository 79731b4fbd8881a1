"""Save and load a sparse or text index.

A file has a JSON header, whose "parts" lists each segment's number of rows. Each segment's mask of live rows and its
arrays follow as blocks. docs/sparse-search.md has the layout.
"""

import operator
from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np

from sluicedb.core import checks, memory
from sluicedb.core.files.container import BlockReader, FileFormat, loading, saving
from sluicedb.core.sizes import cdiv
from sluicedb.core.types import PathLike
from sluicedb.sparse.postings import TEXT_ARRAYS, VECTOR_ARRAYS, Postings
from sluicedb.sparse.search import InvertedIndex
from sluicedb.sparse.segment import SparseSegment

Settings = TypeVar("Settings")

SPARSE_FILE, TEXT_FILE = FileFormat(b"SLUICESP", 1, "sparse index"), FileFormat(b"SLUICETX", 1, "text index")


def save(path: PathLike, kind: FileFormat, settings: dict[str, Any], version: InvertedIndex) -> None:
    """Write a version, with the index's settings in the header. The postings of deleted rows are left out."""
    with saving(path, kind, {**settings, "parts": [segment.row_count for segment in version.segments]}) as blocks:
        for segment in version.segments:
            blocks.write(np.packbits(segment.full_mask()))
            compacted = SparseSegment.merge([segment]) if segment.deleted_share else segment
            for array in compacted.postings.arrays().values():
                blocks.write(array)


def load(
    path: PathLike, kind: FileFormat, read_settings: Callable[[dict[str, Any]], Settings]
) -> tuple[Settings, list[SparseSegment]]:
    """Return what `read_settings` makes of a file's header, and the file's segments. Damage raises FormatError."""
    with loading(path, kind) as blocks:
        with blocks.header() as header:
            counts, settings = [operator.index(count) for count in header["parts"]], read_settings(header)
        if min(counts, default=1) < 1 or sum(counts) > checks.MAX_ROWS:
            raise blocks.damaged("its header has a number of rows that is out of range")
        memory.require(blocks.left)
        dtypes = TEXT_ARRAYS if kind == TEXT_FILE else VECTOR_ARRAYS
        return settings, [_read_segment(blocks, dtypes, count) for count in counts]


def _read_segment(blocks: BlockReader, dtypes: dict[str, str], row_count: int) -> SparseSegment:
    """Read a segment's blocks, and check all that the kernels rely on."""
    bits, arrays = blocks.read(), {name: blocks.read() for name in dtypes}
    ragged = any(len(arrays[name]) % np.dtype(dtype).itemsize for name, dtype in dtypes.items())
    if ragged or len(arrays["peaks"]) % 8 or len(bits) != cdiv(row_count, 8):
        raise blocks.damaged("its blocks do not match its header")
    postings = Postings.from_arrays(row_count, arrays)
    if fault := postings.fault():
        raise blocks.damaged(fault)
    return SparseSegment(postings, np.unpackbits(bits, count=row_count).view(bool), compacted=True)
