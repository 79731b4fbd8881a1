"""Rank by postings: text by BM25, and sparse vectors by dot product."""

from typing import Any, NamedTuple

import numpy as np

from sluicedb.core import memory
from sluicedb.core.arrays import Array
from sluicedb.core.errors import InputError, InputTypeError
from sluicedb.core.ranking import NO_HITS, FlatHits
from sluicedb.sparse.search import BM25, InvertedIndex, TermQueries
from sluicedb.sparse.vectors import read_vectors
from sluicedb.store.query.ranker import RANKED_BYTES, Ranker, merge_overlapping
from sluicedb.store.query.scope import SearchScope, SearchTarget
from sluicedb.store.schema.columns import text_column
from sluicedb.store.schema.fields import SPARSE, TEXT, Schema
from sluicedb.store.schema.kinds import Positions
from sluicedb.store.storage.layers.layered import Mask
from sluicedb.store.storage.parts import CollectionPart


class _Block(NamedTuple):
    """Some postings of a part: its own, or those of a patch."""

    part: CollectionPart
    layer: int  # 0 for the part's own, and from 1 for its patches
    rows: slice | Positions  # the part's rows that the postings cover
    size: int  # how many those are
    current: Mask | None  # [size], the live ones that no later patch changes, or None if the part has no patches


class _JointPostings(NamedTuple):
    """One inverted index over the postings of all parts. It numbers its rows through the blocks, the patches' last."""

    inverted: InvertedIndex
    blocks: list[_Block]
    ends: Positions  # [blocks of layer 0], where each one's rows end in that numbering
    shifts: Positions  # [blocks of layer 0], what to add to its row numbers to get positions
    patched: Positions  # the position of each row of the patches


class TermRanker(Ranker):
    """Search by postings. All parts are searched as one, because BM25 weighs a term by how many live rows have it."""

    def __init__(self, schema: Schema, column: str, queries: TermQueries) -> None:
        if schema.ids is not None and column not in schema.names:
            name = column.removeprefix("$")
            raise InputError(f"no row of this collection was written with {name}=, so it cannot be searched by that")
        self._schema, self._column, self._queries = schema, column, queries
        self.count, self.single = len(queries.pointers) - 1, queries.single

    def top_k(self, scope: SearchScope, k: int) -> FlatHits:
        if not scope.targets:
            return NO_HITS
        joint = scope.version.cache.get(("postings", self._column), lambda: self._join_postings(scope))
        if not joint.blocks:
            return NO_HITS
        # Ties go to the lower row number, which is the earlier position only within a layer.
        found = [self._search_layer(scope, joint, layer, k) for layer in {block.layer for block in joint.blocks}]
        return found[0] if len(found) == 1 else merge_overlapping(found, "dot").first(k)

    def _search_layer(self, scope: SearchScope, joint: _JointPostings, layer: int, k: int) -> FlatHits:
        allowed = None
        if len(joint.patched) or sum(target.size for target in scope.targets) < scope.version.live:
            targets = {target.part: target for target in scope.targets}
            allowed = [_block_mask(targets.get(one.part) if one.layer == layer else None, one) for one in joint.blocks]
        with scope.placement.backend.guard():
            scores, rows = joint.inverted.search(self._queries, min(k, scope.version.live), allowed)
            memory.require_hits(self.count * rows.shape[1], RANKED_BYTES)
            hits = FlatHits.from_padded(scores, rows)
        if layer:
            return hits._replace(ids=joint.patched[hits.ids - joint.ends[-1:].sum()])
        return hits._replace(ids=hits.ids + joint.shifts[joint.ends.searchsorted(hits.ids, "right")])

    def _join_postings(self, scope: SearchScope) -> _JointPostings:
        """Gather the postings of every part that has live rows. The result holds for the whole version."""
        own, patched, stops, positions = [], [], [], [np.empty(0, np.int64)]
        for part, start, is_live, _ in scope.version.live_rows:
            patches = scope.version.layered_at(start).patches.get(self._column, ())
            current = is_live.copy() if patches else is_live  # the live rows that no later patch has changed
            for layer, patch in reversed(list(enumerate(patches, 1))):
                (postings,) = patch.postings_blocks(self._column, self._schema)
                block = _Block(part, layer, patch.changed, patch.count, mask := current[patch.changed])
                patched.append((block, postings.with_live_rows(mask)))
                positions.append(patch.changed + start)
                current[patch.changed] = False
            for postings in part.postings_blocks(self._column, self._schema):
                rows = slice(postings.start, postings.stop)
                block = _Block(part, 0, rows, postings.stop - postings.start, current[rows] if patches else None)
                own.append((block, postings.with_live_rows(current)))
                stops.append(start + postings.stop)
        ends, segments = np.cumsum([one.size for one, _ in own], dtype=np.int64), [each for _, each in own + patched]
        with scope.placement.backend.guard():
            inverted = InvertedIndex(scope.placement.backend, segments, BM25() if self._column == TEXT else None)
        blocks = [block for block, _ in own + patched]
        return _JointPostings(inverted, blocks, ends, np.array(stops, np.int64) - ends, np.concatenate(positions))


def _block_mask(target: SearchTarget | None, block: _Block) -> Array | None:
    """The eligible rows of a block, or None if all are. Without a target, it has none."""
    if target is None:
        return np.zeros(block.size, bool)
    if target.only is None:
        return None
    return target.only[block.rows] if block.current is None else target.mask[block.rows] & block.current


class TextRanker(TermRanker):
    """Search by text, scored by BM25."""

    def __init__(self, schema: Schema, text: Any) -> None:
        self._texts = text if isinstance(text, str | list) else text_column(text).to_pylist()
        if isinstance(text, list) and not all(isinstance(each, str) for each in text):
            raise InputTypeError(f"text must be a str or a list of them, not {text!r:.60}")
        super().__init__(schema, TEXT, TermQueries.from_texts(self._texts, schema.text_tokenizer, "text"))

    def for_queries(self, queries: list[int]) -> Ranker:
        return self if self.single else TextRanker(self._schema, [self._texts[query] for query in queries])


class SparseRanker(TermRanker):
    """Search by sparse vector, scored by dot product."""

    def __init__(self, schema: Schema, sparse: Any) -> None:
        self._rows = read_vectors(sparse, "sparse")
        super().__init__(schema, SPARSE, TermQueries.from_vectors(self._rows))

    def for_queries(self, queries: list[int]) -> Ranker:
        pointers, terms, weights, _ = self._rows
        spans = (slice(*pointers[query : query + 2]) for query in queries)
        return SparseRanker(self._schema, [{"indices": terms[span], "values": weights[span]} for span in spans])
