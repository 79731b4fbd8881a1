"""Rank by a vector field that has a matrix for each row."""

import copy
from typing import Any

from sluicedb.backends import choose
from sluicedb.core import memory
from sluicedb.core.arrays import to_numpy
from sluicedb.core.ranking import FlatHits
from sluicedb.multi.index import documents_of
from sluicedb.multi.search import MatrixQueries, nearest
from sluicedb.store.query.ranker import RANKED_BYTES, Ranker
from sluicedb.store.query.scope import SearchScope
from sluicedb.store.query.vector_search import merge_targets
from sluicedb.store.schema.fields import Schema


class MatrixRanker(Ranker):
    """Search by MaxSim: each block is searched as a multi-vector index, and their hits are merged."""

    def __init__(self, schema: Schema, field: str, queries: Any) -> None:
        self._field, self._spec = field, schema.specs[field]
        self._queries = MatrixQueries(queries, self._spec, f"vector[{field!r}]")
        self.count, self.single = len(self._queries.matrices), self._queries.single

    def for_queries(self, queries: list[int]) -> Ranker:
        ranker = copy.copy(self)
        ranker._queries, ranker.count = copy.copy(self._queries), len(queries)
        ranker._queries.matrices = [self._queries.matrices[query] for query in queries]
        return ranker

    def check(self) -> None:
        self._queries.check(choose("cpu")[0])

    def top_k(self, scope: SearchScope, k: int) -> FlatHits:
        if not (targets := scope.vector_targets(self._field)):
            self.check()
        memory.require_hits(self.count * sum([min(k, target.size) for target in targets]), RANKED_BYTES)
        found = []
        for target in targets:
            documents = documents_of(scope.placement.matrix_snapshot(scope.version, target.block))
            with documents.backend.guard():
                only = target.only
                if only is not None and documents.backend is not scope.placement.backend:
                    only = to_numpy(only)
                padded = nearest(documents.allowed_by(only), self._queries, min(k, target.size))
                hits = FlatHits.from_padded(*padded)
            found.append(hits._replace(ids=target.positions(hits.ids)))
        return merge_targets(found, targets, self._spec.metric).first(k)
