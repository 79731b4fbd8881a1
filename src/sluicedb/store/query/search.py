"""Top-k search of a collection: by vector, by text, by sparse vector, or by several of them fused.

Each kind of query gets a `Ranker`, which finds the best rows of a scope. With one ranker, its hits are the answer. With
several, each ranks the same scope to some depth, and the rankings are combined by reciprocal rank fusion.

The ids in a ranker's `FlatHits` are positions. A row scores the same bits in any part, and positions are in write
order, so merging the parts' hits by score and then by position gives what one index of all the rows would.
"""

from abc import ABC, abstractmethod
from typing import Any, NamedTuple

import numpy as np

from sluicedb.backends.protocols.backend import Backend
from sluicedb.core import checks, memory
from sluicedb.core.arrays import Array, as_array
from sluicedb.core.errors import InputError, InputTypeError
from sluicedb.core.ranking import NO_HITS, FlatHits, concatenate, first_group_depth, merge
from sluicedb.core.vectors import QueryBatch
from sluicedb.dense.index import Index, version_of
from sluicedb.dense.search import nearest, planned_size
from sluicedb.ivfpq.search import search_and_rescore
from sluicedb.ivfpq.tuned_search import TunedSearch
from sluicedb.sparse import fusion
from sluicedb.sparse.search import BM25, InvertedIndex, TermQueries
from sluicedb.sparse.vectors import read_vectors
from sluicedb.store.indexes import ivfpq
from sluicedb.store.indexes.ivfpq import IvfIndex
from sluicedb.store.indexes.postings import PostingsBlock
from sluicedb.store.query import groups
from sluicedb.store.query.results import Found
from sluicedb.store.query.scope import SearchScope, SearchTarget
from sluicedb.store.schema.columns import text_column
from sluicedb.store.schema.fields import SPARSE, TEXT, Schema
from sluicedb.store.schema.kinds import Positions
from sluicedb.store.schema.paths import resolve
from sluicedb.store.storage.parts import CollectionPart, StoredSegment
from sluicedb.store.storage.version import CollectionVersion

RANKED_BYTES = 96  # a hit of one part, and the scratch to merge it with those of the others
GROUPED_BYTES = 144  # a hit, its group's label, and the scratch to sort them
FUSED_DEPTH = 100
FUSED_BYTES = 144  # a hit of one ranking, and the scratch to sum its shares and sort them


class Ranker(ABC):
    """Ranks rows for a batch of queries. Grouped search is built here on `top_k`."""

    count: int  # the number of queries
    single: bool  # whether the caller gave one query, and not a batch

    @abstractmethod
    def top_k(self, scope: SearchScope, k: int) -> FlatHits:
        """Find each query's best k rows, or all that are eligible if there are fewer."""

    @abstractmethod
    def for_query(self, query: int) -> "Ranker":
        """Return a ranker for just one of the queries."""

    def top_groups(self, scope: SearchScope, k: int, field: str) -> FlatHits:
        """Find the best row of each of each query's k best groups."""
        return _best_of_groups(scope, self.cover_groups(scope, first_group_depth(k), k, field), field).first(k)

    def cover_groups(self, scope: SearchScope, depth: int, k: int, field: str) -> FlatHits:
        """Find each query's best `depth` rows and, if those make fewer than k groups, the best row of each next group.

        Each further search leaves out the groups found so far, so it finds at least one more.
        """
        rounds = [hits := self.top_k(scope, depth)]
        found = np.bincount(_best_of_groups(scope, hits, field).queries, minlength=self.count)
        ends = hits.queries.searchsorted(np.arange(self.count + 1))
        for query in np.flatnonzero((np.diff(ends) == depth) & (found < k)):
            ranker, rest, missing = self.for_query(int(query)), scope, k - int(found[query])
            last = hits.take(slice(ends[query], ends[query + 1]))
            while missing and len(last.queries) == depth:
                rest = rest.without_groups(field, last.ids)
                last = ranker.top_k(rest, depth)
                more = _best_of_groups(scope, last, field).first(missing)
                rounds.append(more._replace(queries=more.queries + query))
                missing -= len(more.queries)
        hits = concatenate(rounds)
        return hits.take(np.argsort(hits.queries, kind="stable"))


def make_rankers(
    version: CollectionVersion, queries: tuple[object, ...], approximate: object, probes: int | None, refine: int | None
) -> dict[str, Ranker]:
    """Make a ranker for each of the `queries` by vector, text and sparse vector that is not None, under that name."""
    schema, (vector, text, sparse) = version.schema, queries
    rankers: dict[str, Ranker] = {}
    if not isinstance(approximate, (bool, np.bool_)):
        raise InputTypeError(f"approximate must be True or False, not {approximate!r}")
    if approximate:
        if vector is None:
            raise InputError("approximate=True is for a search by vector; text and sparse searches are always exact")
        if version.index is None:
            raise InputError("approximate=True needs an index; make one with create_index(), or `sluicedb index`")
        rankers["vector"] = ApproximateRanker(schema, vector, version.index, probes, refine)
    elif probes is not None or refine is not None:
        raise InputError("probes and refine need approximate=True")
    elif vector is not None:
        rankers["vector"] = VectorRanker(schema, vector)
    if text is not None:
        rankers["text"] = TextRanker(schema, text)
    if sparse is not None:
        rankers["sparse"] = SparseRanker(schema, sparse)
    if not rankers:
        raise InputTypeError("search needs at least one of vector, text and sparse")
    return rankers


def find_top_k(
    scope: SearchScope, rankers: dict[str, Ranker], k: int, group_by: str | None, weights: object, depth: int | None
) -> Found:
    """Find each query's best k rows or, with `group_by`, the best row of each of its k best groups."""
    k = min(checks.positive(k, "k"), checks.MAX_ROWS)
    if group_by is not None:
        groups.check(scope.version.schema, group_by)
    first, *others = rankers.values()
    if others:
        hits = _fuse(scope, rankers, k, group_by, weights, depth)
    elif weights is not None or depth is not None:
        raise InputError("weights and depth are for a search by more than one of vector, text and sparse")
    else:
        hits = first.top_k(scope, k) if group_by is None else first.top_groups(scope, k, group_by)
    return Found(scope.version, hits, first.count, all(ranker.single for ranker in rankers.values()))


def _fuse(
    scope: SearchScope, rankers: dict[str, Ranker], k: int, group_by: str | None, weights: object, depth: int | None
) -> FlatHits:
    """Rank to `depth` with each ranker whose weight is not 0, and keep the best k of the fused ranking."""
    if len({ranker.count for ranker in rankers.values()}) > 1:
        counts = " and ".join(f"{ranker.count} by {name}" for name, ranker in rankers.items())
        raise InputError(f"each kind of query must come in the same number, but got {counts}")
    depth = min(max(k, FUSED_DEPTH if depth is None else checks.positive(depth, "depth")), checks.MAX_ROWS)
    rankings = []
    for ranker, weight in zip(rankers.values(), fusion.read_weights(weights, list(rankers)), strict=True):
        if weight:
            hits = ranker.top_k(scope, depth) if group_by is None else ranker.cover_groups(scope, depth, k, group_by)
            rankings.append((hits.queries, hits.ids, weight))
            memory.require_hits(sum(len(rows) for _, rows, _ in rankings), FUSED_BYTES)
    hits = FlatHits(*fusion.fuse(rankings))
    return (hits if group_by is None else _best_of_groups(scope, hits, group_by)).first(k)


def _best_of_groups(scope: SearchScope, hits: FlatHits, field: str) -> FlatHits:
    """Keep each query's first hit with each value of `field`."""
    memory.require_hits(len(hits.queries), GROUPED_BYTES)
    if not len(hits.queries):
        return hits
    return hits.best_of_groups(groups.labels(groups.values_at(scope.version, hits.ids, field)))


def empty_index(schema: Schema, dim: int) -> Index:
    """An index to search when no row is eligible, so that bad arguments raise as they would if some were."""
    return Index(dim, schema.metric, device="cpu")


class VectorRanker(Ranker):
    """Exact search by vector: each part's dense index is searched, and their hits are merged."""

    def __init__(self, schema: Schema, vector: Any) -> None:
        if isinstance(vector, str) or (isinstance(vector, list) and vector and isinstance(vector[0], str)):
            raise InputTypeError("vector must hold numbers; to search by words, pass text=")
        array = as_array(vector, "vector")
        schema.require_vectors()
        dim = schema.dim or (array.shape[-1] if array.ndim else 0) or 1
        self._schema, self.batch = schema, checks.matrix(array, dim, "vector")
        self.count, self.single = len(self.batch), array.ndim == 1 and len(self.batch) == 1

    def for_query(self, query: int) -> Ranker:
        return VectorRanker(self._schema, self.batch[query : query + 1])

    def top_k(self, scope: SearchScope, k: int) -> FlatHits:
        found = self._search_parts(scope, k, None)
        return found[0] if len(found) == 1 else merge(found, self._schema.metric).first(k)

    def top_groups(self, scope: SearchScope, k: int, field: str) -> FlatHits:
        """The k best groups overall are among the k best of each part, which its dense index can find by itself."""
        found = self._search_parts(scope, k, field)
        hits = merge(found, self._schema.metric)
        return hits if len(found) == 1 else _best_of_groups(scope, hits, field).first(k)

    def _search_parts(self, scope: SearchScope, k: int, field: str | None) -> list[FlatHits]:
        """Search each target, for its best k rows or, if `field` is given, its best k groups."""
        if not scope.targets:
            empty_index(self._schema, self.batch.shape[1]).search(self.batch, k)
        memory.require_hits(self.count * sum([min(k, target.size) for target in scope.targets]), RANKED_BYTES)
        return [self._search_part(scope, target, min(k, target.size), field) for target in scope.targets]

    def _search_part(self, scope: SearchScope, target: SearchTarget, k: int, field: str | None) -> FlatHits:
        snapshot = scope.snapshot(target)
        if field is not None:
            labels = self._part_labels(scope.placement.backend, target.part, field)
            return FlatHits.from_padded(*snapshot.search(self.batch, k, only=target.only, groups=labels), target.start)
        dense = version_of(snapshot)  # its slots are the part's rows, so the mask needs no second count
        with dense.backend.guard(), QueryBatch(dense.backend, dense.spec, self.batch) as queries:
            size = planned_size(dense, target.size, queries.count, k) if scope.is_new else target.size
            hits = nearest(dense, target.only, size, queries.batch, (queries.count, k))
            return FlatHits.from_padded(*queries.hits(*hits), target.start)

    def _part_labels(self, backend: Backend, part: CollectionPart, field: str) -> Array:
        """The group label of each of a part's rows, cached on the device."""

        def upload() -> Array:
            with backend.guard():
                return backend.put(groups.labels(groups.part_values(self._schema, part, field)))

        return part.cache.get(("groups", resolve(self._schema, field)), upload)


class ApproximateRanker(VectorRanker):
    """Search by vector through the IVF-PQ index, in each segment where that is faster than an exact search.

    Candidates are always rescored from the stored vectors, so their scores compare with those of the other parts.
    """

    def __init__(self, schema: Schema, vector: Any, index: IvfIndex, probes: int | None, refine: int | None) -> None:
        super().__init__(schema, vector)
        self._index, self._probes = index, None if probes is None else checks.positive(probes, "probes")
        self._refine = None if refine is None else checks.positive(refine, "refine")

    def for_query(self, query: int) -> Ranker:
        return ApproximateRanker(self._schema, self.batch[query : query + 1], self._index, self._probes, self._refine)

    def top_groups(self, scope: SearchScope, k: int, field: str) -> FlatHits:
        """Inverted lists cannot group, so this takes the general route."""
        return Ranker.top_groups(self, scope, k, field)

    def _search_part(self, scope: SearchScope, target: SearchTarget, k: int, field: str | None) -> FlatHits:
        """Probe the segment's lists, or search it exactly if it has no codes or too many lists would be probed.

        `self._probes` and `self._refine` are the caller's settings, or None. If neither is given and the index has a
        target recall, the search is `tuned`: it uses the settings that were measured for the segment, `codes.levels`. A
        caller who gives `probes` always gets the lists, however small the segment.
        """
        part, start, size, only, index = target.part, target.start, target.size, target.only, self._index
        tuned = index.recall is not None and self._probes is None and self._refine is None
        # A filter leaves fewer rows in each list, and the nearest of them further away, so it needs more probes.
        probes = self._probes or round(index.probes * part.count / size)
        codes = index.codes.get(part.name) if isinstance(part, StoredSegment) else None
        max_probes = ivfpq.MAX_PROBED_SHARE * index.quantiser.file.header["lists"]
        few_probes = codes and (codes.levels if tuned else probes <= max_probes)
        if not (codes and self.count and (self._probes or (size >= ivfpq.MIN_ROWS and few_probes))):
            return super()._search_part(scope, target, k, field)
        backend, dense = scope.placement.backend, version_of(scope.snapshot(target))

        def exact(queries: Array) -> tuple[Array, Array]:
            return nearest(dense, only, size, queries, (len(queries), k))

        with backend.guard(), QueryBatch(dense.backend, dense.spec, self.batch) as queries:
            lists = codes.lists(index.quantiser.coder(backend))
            if tuned:
                hits = TunedSearch(lists, dense, k, only, size, exact, part.count).run(codes.levels, queries.batch)
            else:
                candidates = k * (self._refine or index.refine)
                hits = search_and_rescore(lists, dense, queries.batch, k, candidates, probes, only, size)
            return FlatHits.from_padded(*hits, start)


class _JointPostings(NamedTuple):
    """One inverted index over the postings of all parts. It numbers its rows through the blocks."""

    inverted: InvertedIndex
    blocks: list[tuple[CollectionPart, PostingsBlock]]
    ends: Positions  # [blocks], where each block's rows end in that numbering
    shifts: Positions  # [blocks], what to add to a block's row numbers to get positions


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
        allowed = None
        if sum(target.size for target in scope.targets) < scope.version.live:
            masks = {target.part: target.only for target in scope.targets}
            allowed = [_block_mask(masks, part, block) for part, block in joint.blocks]
        with scope.placement.backend.guard():
            scores, rows = joint.inverted.search(self._queries, min(k, scope.version.live), allowed)
            memory.require_hits(self.count * rows.shape[1], RANKED_BYTES)
            hits = FlatHits.from_padded(scores, rows)
        return hits._replace(ids=hits.ids + joint.shifts[joint.ends.searchsorted(hits.ids, "right")])

    def _join_postings(self, scope: SearchScope) -> _JointPostings:
        """Gather the postings of every part that has live rows. The result holds for the whole version."""
        blocks, segments, stops = [], [], []
        for part, start, is_live, _ in scope.version.live_rows:
            for block in part.postings_blocks(self._column, self._schema):
                blocks.append((part, block))
                segments.append(block.with_live_rows(is_live))
                stops.append(start + block.stop)
        ends = np.cumsum([block.stop - block.start for _, block in blocks], dtype=np.int64)
        with scope.placement.backend.guard():
            inverted = InvertedIndex(scope.placement.backend, segments, BM25() if self._column == TEXT else None)
        return _JointPostings(inverted, blocks, ends, np.array(stops, np.int64) - ends)


def _block_mask(masks: dict[CollectionPart, Array | None], part: CollectionPart, block: PostingsBlock) -> Array | None:
    """The eligible rows of a block, or None if all are. A part that is not in `masks` has none."""
    if part not in masks:
        return np.zeros(block.stop - block.start, bool)
    return None if (mask := masks[part]) is None else mask[block.start : block.stop]


class TextRanker(TermRanker):
    """Search by text, scored by BM25."""

    def __init__(self, schema: Schema, text: Any) -> None:
        self._texts = text if isinstance(text, str | list) else text_column(text).to_pylist()
        if isinstance(text, list) and not all(isinstance(each, str) for each in text):
            raise InputTypeError(f"text must be a str or a list of them, not {text!r:.60}")
        super().__init__(schema, TEXT, TermQueries.from_texts(self._texts, schema.text_tokenizer, "text"))

    def for_query(self, query: int) -> Ranker:
        return self if self.single else TextRanker(self._schema, self._texts[query])


class SparseRanker(TermRanker):
    """Search by sparse vector, scored by dot product."""

    def __init__(self, schema: Schema, sparse: Any) -> None:
        self._rows = read_vectors(sparse, "sparse")
        super().__init__(schema, SPARSE, TermQueries.from_vectors(self._rows))

    def for_query(self, query: int) -> Ranker:
        entries = slice(*self._rows.pointers[query : query + 2])
        return SparseRanker(self._schema, {"indices": self._rows.terms[entries], "values": self._rows.weights[entries]})
