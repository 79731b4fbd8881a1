"""The ways to rank rows for a batch of queries: by vector, by text and by sparse vector."""

from abc import ABC, abstractmethod
from typing import Any

import numpy as np

from sluicedb.core import checks, memory
from sluicedb.core.arrays import Array, as_array
from sluicedb.core.errors import InputError, InputTypeError
from sluicedb.core.ranking import NO_HITS, FlatHits, concatenate, merge
from sluicedb.dense.index import Index
from sluicedb.sparse.search import BM25, InvertedIndex, TermQueries
from sluicedb.sparse.tokens import Tokenizer
from sluicedb.sparse.vectors import read_vectors
from sluicedb.store.indexes.postings import Block
from sluicedb.store.query.ranked import RANKED_BYTES, numbered
from sluicedb.store.query.scope import Scope, Target
from sluicedb.store.schema import text_sparse
from sluicedb.store.schema.fields import SPARSE, TEXT, Schema
from sluicedb.store.schema.ids import Positions
from sluicedb.store.storage.parts import Part

GROUPED_BYTES = 144  # a hit, its group's number, and the room to sort them


class Ranking(ABC):
    count: int  # of queries
    single: bool  # whether the caller gave one query, and not a batch

    @abstractmethod
    def best(self, scope: Scope, k: int) -> FlatHits:
        """Each query's best k rows, or all that are eligible."""

    @abstractmethod
    def alone(self, query: int) -> "Ranking":
        """For a batch of just one of the queries."""

    def best_groups(self, scope: Scope, k: int, field: str) -> FlatHits:
        """The best row of each of each query's k best groups."""
        return best_of_groups(scope, self.reaching_groups(scope, 3 * k + 16, k, field), field).first(k)

    def reaching_groups(self, scope: Scope, depth: int, k: int, field: str) -> FlatHits:
        """The best `depth` rows and then, for a query that has fewer than k groups, the best row of each next group.

        A further search leaves out the groups found so far, so each finds at least one more.
        """
        rounds = [hits := self.best(scope, depth)]
        groups = np.bincount(best_of_groups(scope, hits, field).queries, minlength=self.count)
        ends = hits.queries.searchsorted(np.arange(self.count + 1))
        for query in np.flatnonzero((np.diff(ends) == depth) & (groups < k)):
            ranking, rest, missing = self.alone(int(query)), scope, k - int(groups[query])
            last = hits.take(slice(ends[query], ends[query + 1]))
            while missing and len(last.queries) == depth:
                rest = rest.without_groups(field, last.ids)
                last = ranking.best(rest, depth)
                more = best_of_groups(scope, last, field).first(missing)
                rounds.append(more._replace(queries=more.queries + query))
                missing -= len(more.queries)
        hits = concatenate(rounds)
        return hits.take(np.argsort(hits.queries, kind="stable"))


def best_of_groups(scope: Scope, hits: FlatHits, field: str) -> FlatHits:
    memory.require_hits(len(hits.queries), GROUPED_BYTES)
    return hits.best_of_groups(numbered(scope.version.field(hits.ids, field))) if len(hits.queries) else hits


class ByVector(Ranking):
    def __init__(self, schema: Schema, vector: Any) -> None:
        if isinstance(vector, str) or (isinstance(vector, list) and vector and isinstance(vector[0], str)):
            raise InputTypeError("vector must hold numbers; to search by words, pass text=")
        array = as_array(vector, "vector")
        dim = dense(schema).dim or (array.shape[-1] if array.ndim else 0) or 1
        self._schema, self.batch = schema, checks.matrix(array, dim, "vector")
        self.count, self.single = len(self.batch), array.ndim == 1 and len(self.batch) == 1

    def alone(self, query: int) -> Ranking:
        return ByVector(self._schema, self.batch[query : query + 1])

    def best(self, scope: Scope, k: int) -> FlatHits:
        found = self._by_part(scope, k, None)
        return found[0] if len(found) == 1 else merge(found, self._schema.metric).first(k)

    def best_groups(self, scope: Scope, k: int, field: str) -> FlatHits:
        found = self._by_part(scope, k, field)
        return found[0] if len(found) == 1 else best_of_groups(scope, merge(found, self._schema.metric), field).first(k)

    def _by_part(self, scope: Scope, k: int, field: str | None) -> list[FlatHits]:
        if not scope.targets:
            empty_index(self._schema, self.batch.shape[1]).search(self.batch, k)
        widths = [min(k, target.selection.size) for target in scope.targets]
        memory.require_hits(self.count * sum(widths), RANKED_BYTES)
        return [self._in_part(scope, *each, field) for each in zip(scope.targets, widths, strict=True)]

    def _in_part(self, scope: Scope, target: Target, k: int, field: str | None) -> FlatHits:
        groups = None if field is None else self._groups(scope, target.selection.part, field)
        hits = scope.snapshot(target).search(self.batch, k, only=target.only, groups=groups)
        return FlatHits.from_padded(*hits, target.selection.start)

    def _groups(self, scope: Scope, part: Part, field: str) -> Array:
        def on_device() -> Array:
            with scope.placement.backend.guard():
                return scope.placement.backend.put(numbered(self._schema.values(part.columns(), field)))

        return part.cache.get(("groups", field, self._schema.fields[field]), on_device)


def dense(schema: Schema) -> Schema:
    if schema.dim == 0:
        raise InputError("this collection has no vectors; search it by text= or sparse=")
    return schema


def empty_index(schema: Schema, dim: int) -> Index:
    """With no rows to search, this still refuses what a search of some would."""
    return Index(dim, schema.metric, device="cpu")


class ByTerms(Ranking):
    """One corpus holds the blocks of all parts, because BM25 weighs a term by how many live rows have it."""

    def __init__(self, schema: Schema, name: str, queries: TermQueries) -> None:
        if schema.ids is not None and name not in schema.names:
            raise InputError(
                f"no row of this collection was written with {name[1:]}=, so it cannot be searched by that"
            )
        self._schema, self._name, self._queries = schema, name, queries
        self.count, self.single = len(queries.pointers) - 1, queries.single

    def best(self, scope: Scope, k: int) -> FlatHits:
        if not scope.targets:
            return NO_HITS
        corpus, blocks, ends, shifts = scope.version.cache.get(("corpus", self._name), lambda: self._corpus(scope))
        if not blocks:
            return NO_HITS
        allowed = None
        if sum(target.selection.size for target in scope.targets) < scope.version.live:
            masks = {target.selection.part: target.only for target in scope.targets}
            allowed = [_mask(masks, part, block) for part, block in blocks]
        with scope.placement.backend.guard():
            scores, rows = corpus.search(self._queries, min(k, scope.version.live), allowed)
            memory.require_hits(self.count * rows.shape[1], RANKED_BYTES)
            hits = FlatHits.from_padded(scores, rows)
        return hits._replace(ids=hits.ids + shifts[ends.searchsorted(hits.ids, "right")])

    def _corpus(self, scope: Scope) -> tuple[InvertedIndex, list[tuple[Part, Block]], Positions, Positions]:
        """Also its blocks, where each ends among its rows, and what turns each one's rows into positions."""
        blocks, living, stops = [], [], []
        for part, start, alive, _ in scope.version.select(None):
            for block in part.blocks(self._name, self._schema):
                blocks.append((part, block))
                living.append(block.living(alive))
                stops.append(start + block.stop)
        ends = np.cumsum([block.stop - block.start for _, block in blocks], dtype=np.int64)
        with scope.placement.backend.guard():
            corpus = InvertedIndex(scope.placement.backend, living, BM25() if self._name == TEXT else None)
        return corpus, blocks, ends, np.array(stops, np.int64) - ends


def _mask(masks: dict[Part, Array | None], part: Part, block: Block) -> Array | None:
    if part not in masks:
        return np.zeros(block.stop - block.start, bool)
    return None if (mask := masks[part]) is None else mask[block.start : block.stop]


class ByText(ByTerms):
    def __init__(self, schema: Schema, text: Any) -> None:
        self._texts = text if isinstance(text, str | list) else text_sparse.text_column(text).to_pylist()
        if isinstance(text, list) and not all(isinstance(each, str) for each in text):
            raise InputTypeError(f"text must be a str or a list of them, not {text!r:.60}")
        super().__init__(schema, TEXT, TermQueries.from_texts(self._texts, Tokenizer(schema.stemmer), "text"))

    def alone(self, query: int) -> Ranking:
        return self if self.single else ByText(self._schema, self._texts[query])


class BySparse(ByTerms):
    def __init__(self, schema: Schema, sparse: Any) -> None:
        self._bags = read_vectors(sparse, "sparse")
        super().__init__(schema, SPARSE, TermQueries.from_vectors(self._bags))

    def alone(self, query: int) -> Ranking:
        entries = slice(*self._bags.pointers[query : query + 2])
        return BySparse(self._schema, {"indices": self._bags.terms[entries], "values": self._bags.weights[entries]})
