"""The postings (inverted lists) of a collection's text and sparse vectors.

A segment stores its postings as sections of its file. Those of the log are built in memory, in blocks that are merged
as the log grows.

Postings are derived data. A release that changes their layout raises `VERSION`. Postings of another version, or made by
another version of the tokenizer or the stemmer, are built again from their columns.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from sluicedb.core.files.sections import SectionFile, SectionWriter
from sluicedb.sparse import tokens
from sluicedb.sparse.postings import Postings
from sluicedb.sparse.segment import SparseSegment
from sluicedb.store.schema.columns import as_sparse_rows
from sluicedb.store.schema.fields import SPARSE, TEXT, Schema
from sluicedb.store.schema.kinds import ArrowTable, Column

VERSION = 1
PREFIXES = {TEXT: "text/", SPARSE: "sparse/"}
GROWTH = 8  # each of the log's blocks has at least this many times the rows of the next


class PostingsBlock:
    """The postings of the rows `start` to `stop` of a segment or of the log."""

    def __init__(self, start: int, stop: int, postings: Postings) -> None:
        self.start, self.stop, self.postings = start, stop, postings
        self._latest: tuple[NDArray[np.bool_], SparseSegment] | None = None

    def with_live_rows(self, is_live: NDArray[np.bool_]) -> SparseSegment:
        """Pair the postings with the mask and statistics of the live rows. `is_live` covers the whole segment or log.

        The last result is cached with its mask.
        """
        is_live, latest = is_live[self.start : self.stop], self._latest
        if latest is None or not np.array_equal(latest[0], is_live):
            self._latest = latest = is_live, SparseSegment(self.postings, None if is_live.all() else is_live)
        return latest[1]


def build(values: Column, name: str, schema: Schema) -> Postings:
    """Build the postings of a column, whose `name` is TEXT or SPARSE."""
    if name == SPARSE:
        return Postings.from_vectors(as_sparse_rows(values))
    return Postings.from_texts(values, schema.text_tokenizer, "text", optional=True)


def extend_blocks(blocks: list[PostingsBlock], values: Column, name: str, schema: Schema) -> list[PostingsBlock]:
    """Return blocks that cover all of the log's column, reusing `blocks`. Only new rows are tokenized.

    `blocks` may come from an earlier or a later version of the log.
    """
    blocks = [block for block in blocks if block.stop <= len(values)]
    start = blocks[-1].stop if blocks else 0
    if start == len(values):
        return blocks
    pieces = [build(values[start:], name, schema)]
    while blocks and blocks[-1].stop - blocks[-1].start < GROWTH * (len(values) - start):
        last = blocks.pop()
        start, pieces = last.start, [last.postings, *pieces]
    merged = pieces[0] if len(pieces) == 1 else Postings.merge([(each, None) for each in pieces], renumber=True)
    return [*blocks, PostingsBlock(start, len(values), merged)]


def write(out: SectionWriter, columns: ArrowTable, schema: Schema, under: str = "") -> dict[str, Any]:
    """Write the postings of some columns, `under` a prefix. Returns the `postings` entry of the file's footer."""
    for name, prefix in PREFIXES.items():
        if name in columns.column_names:
            out.add_arrays(build(columns[name], name, schema).arrays(), under + prefix)
    return _versions(TEXT in columns.column_names, schema)


def read(file: SectionFile, name: str, schema: Schema, under: str = "", rows: int | None = None) -> Postings | None:
    """Map the stored postings of a column. Returns None if they are of another version."""
    if not _versions(name == TEXT, schema).items() <= file.header["postings"].items():
        return None
    return Postings.from_arrays(rows or file.header["rows"], file.arrays(under + PREFIXES[name]))


def _versions(text: bool, schema: Schema) -> dict[str, Any]:
    """The versions of everything that determines the postings."""
    stems = {"stemmer": tokens.stemmer_release()} if text and schema.stemmer else {}
    return {"version": VERSION, "tokenizer": schema.tokenizer, **stems}
