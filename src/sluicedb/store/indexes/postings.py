"""The inverted indexes of a part's text and sparse vectors.

They are derived data. A release that changes their layout raises `VERSION`. Those of another version, or made by
another version of the tokenizer or the stemmer, are built again from their columns.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from sluicedb.core.files.sections import SectionFile, SectionWriter
from sluicedb.sparse import tokens
from sluicedb.sparse.postings import Postings
from sluicedb.sparse.segment import SparseSegment
from sluicedb.sparse.tokens import Tokenizer
from sluicedb.store.schema import text_sparse
from sluicedb.store.schema.fields import SPARSE, TEXT, Schema
from sluicedb.store.schema.kinds import ArrowTable, Column

VERSION = 1
PREFIXES = {TEXT: "text/", SPARSE: "sparse/"}
GROWTH = 8  # each of the log's blocks is this much longer than the next


class Block:
    """The postings of a run of a part's rows."""

    def __init__(self, start: int, stop: int, postings: Postings) -> None:
        self.start, self.stop, self.postings = start, stop, postings
        self._latest: tuple[int, SparseSegment] | None = None

    def living(self, alive: NDArray[np.bool_]) -> SparseSegment:
        """With the statistics of the part's live rows. Rows only die, so their number says which they are."""
        alive = alive[self.start : self.stop]
        live, latest = int(np.count_nonzero(alive)), self._latest
        if latest is None or latest[0] != live:
            self._latest = latest = live, SparseSegment(self.postings, None if live == len(alive) else alive)
        return latest[1]


def build(values: Column, name: str, schema: Schema) -> Postings:
    if name == SPARSE:
        return Postings.from_vectors(text_sparse.as_bags(values))
    return Postings.from_texts(values, Tokenizer(schema.stemmer), "text", optional=True)


def extended(blocks: list[Block], values: Column, name: str, schema: Schema) -> list[Block]:
    """Blocks for all of a growing column, from those of an earlier or later state. Only new rows are tokenized."""
    blocks = [block for block in blocks if block.stop <= len(values)]
    start = blocks[-1].stop if blocks else 0
    if start == len(values):
        return blocks
    run = [build(values[start:], name, schema)]
    while blocks and blocks[-1].stop - blocks[-1].start < GROWTH * (len(values) - start):
        last = blocks.pop()
        start, run = last.start, [last.postings, *run]
    merged = run[0] if len(run) == 1 else Postings.merge([(each, None) for each in run], renumber=True)
    return [*blocks, Block(start, len(values), merged)]


def write(sections: SectionWriter, columns: ArrowTable, schema: Schema) -> dict[str, Any]:
    """Returns what the segment's header must say about them."""
    for name, prefix in PREFIXES.items():
        if name in columns.column_names:
            sections.add_arrays(build(columns[name], name, schema).arrays(), prefix)
    return _versions(TEXT in columns.column_names, schema)


def mapped(file: SectionFile, name: str, schema: Schema) -> Postings | None:
    """None if they are of another version."""
    if not _versions(name == TEXT, schema).items() <= file.header["postings"].items():
        return None
    return Postings.from_arrays(file.header["rows"], file.arrays(PREFIXES[name]))


def _versions(text: bool, schema: Schema) -> dict[str, Any]:
    stems = {"stemmer": tokens.stemmer_release()} if text and schema.stemmer else {}
    return {"version": VERSION, "tokenizer": tokens.VERSION, **stems}
