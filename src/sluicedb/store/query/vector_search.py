"""Rank by one vector field: exactly, or through its IVF-PQ index."""

import copy
from collections.abc import Mapping
from typing import Any

from sluicedb.backends.protocols.backend import Backend
from sluicedb.core import checks, memory
from sluicedb.core.arrays import Array, as_array
from sluicedb.core.errors import InputTypeError
from sluicedb.core.ranking import FlatHits, merge
from sluicedb.core.vectors import QueryBatch, VectorSpec
from sluicedb.dense.index import Index, version_of
from sluicedb.dense.search import nearest, planned_size
from sluicedb.ivfpq.search import search_and_rescore
from sluicedb.ivfpq.tuned_search import TunedSearch
from sluicedb.store.indexes import ivfpq
from sluicedb.store.indexes.ivfpq import IvfIndex
from sluicedb.store.query import groups
from sluicedb.store.query.ranker import RANKED_BYTES, Ranker, best_of_groups, merge_overlapping
from sluicedb.store.query.scope import SearchScope, VectorTarget
from sluicedb.store.schema.fields import DEFAULT_VECTOR, Schema
from sluicedb.store.schema.kinds import take_rows
from sluicedb.store.schema.paths import resolve
from sluicedb.store.storage.layers.vector_blocks import StoredVectors


def queries_by_field(schema: Schema, vector: Any) -> dict[str, Any]:
    """Find the field of each query in a dict, or of a bare array."""
    if isinstance(vector, Mapping):
        return {schema.named_vector_field(name): query for name, query in vector.items()}
    if isinstance(vector, str) or (isinstance(vector, list) and vector and isinstance(vector[0], str)):
        raise InputTypeError("vector must hold numbers; to search by words, pass text=")
    return {schema.vector_field(): vector}


def empty_index(spec: VectorSpec, dim: int) -> Index:
    """An index to search when no row is eligible, so that bad arguments raise as they would if some were."""
    return Index(dim, spec.metric, device="cpu")


def merge_targets(found: list[FlatHits], targets: list[VectorTarget], metric: str) -> FlatHits:
    """Merge the targets' hits by score, and then by position."""
    in_order = len({target.start for target in targets}) == len(targets)
    return merge(found, metric) if in_order else merge_overlapping(found, metric)


class VectorRanker(Ranker):
    """Exact search by vector: each block's dense index is searched, and their hits are merged."""

    def __init__(self, schema: Schema, field: str, vector: Any) -> None:
        name = "vector" if field == DEFAULT_VECTOR else f"vector[{field!r}]"
        array, self.field, self.spec = as_array(vector, name), field, schema.spec_of(field)
        dim = self.spec.dim or (array.shape[-1] if array.ndim else 0) or 1
        self._schema, self.batch = schema, checks.matrix(array, dim, name)
        self.count, self.single = len(self.batch), array.ndim == 1 and len(self.batch) == 1

    def for_queries(self, queries: list[int]) -> Ranker:
        ranker = copy.copy(self)
        ranker.batch, ranker.count = self.batch[queries], len(queries)
        return ranker

    def check(self) -> None:
        empty_index(self.spec, self.batch.shape[1]).search(self.batch)

    def top_k(self, scope: SearchScope, k: int) -> FlatHits:
        return self._search(scope, k, None)

    def top_groups(self, scope: SearchScope, k: int, field: str) -> FlatHits:
        """The k best groups overall are among the k best of each block, which its dense index can find by itself."""
        return self._search(scope, k, field)

    def _search(self, scope: SearchScope, k: int, group_by: str | None) -> FlatHits:
        """Find the best k rows or, if `group_by` is given, the best k groups."""
        if not (targets := scope.vector_targets(self.field)):
            empty_index(self.spec, self.batch.shape[1]).search(self.batch, k)
        memory.require_hits(self.count * sum([min(k, target.size) for target in targets]), RANKED_BYTES)
        found = []
        for target in targets:
            hits = self._search_block(scope, target, min(k, target.size), group_by)
            found.append(FlatHits(hits.queries, hits.scores, target.positions(hits.ids)))
        if len(found) == 1:
            return found[0]
        hits = merge_targets(found, targets, self.spec.metric)
        return (hits if group_by is None else best_of_groups(scope, hits, group_by)).first(k)

    def _search_block(self, scope: SearchScope, target: VectorTarget, k: int, group_by: str | None) -> FlatHits:
        """Search one block. The hits' ids are its slots."""
        snapshot = scope.snapshot(target)
        if group_by is not None:
            labels = self._labels(scope.placement.backend, target, group_by)
            return FlatHits.from_padded(*snapshot.search(self.batch, k, only=target.only, groups=labels))
        dense = version_of(snapshot)  # its slots are the block's, so the mask needs no second count
        with dense.backend.guard(), QueryBatch(dense.backend, dense.spec, self.batch) as queries:
            size = planned_size(dense, target.size, queries.count, k) if scope.is_new else target.size
            hits = nearest(dense, target.only, size, queries.batch, (queries.count, k))
            return FlatHits.from_padded(*queries.hits(*hits))

    def _labels(self, backend: Backend, target: VectorTarget, group_by: str) -> Array:
        """The group label of each of a block's slots, cached on the device."""
        path, rows = resolve(self._schema, group_by), target.block.rows
        part = target.part.source_of(path.field)

        def upload() -> Array:
            values = groups.part_values(self._schema, part, path)
            with backend.guard():
                return backend.put(groups.labels(values if rows is None else take_rows(values, rows)))

        return part.cache.get(("groups", path, None if rows is None else target.block.token), upload)


class ApproximateRanker(VectorRanker):
    """Search by vector through the IVF-PQ index, in each segment where that is faster than an exact search.

    Candidates are always rescored from the stored vectors, so their scores compare with those of the other parts.
    """

    def __init__(
        self, schema: Schema, field: str, vector: Any, index: IvfIndex, probes: int | None, refine: int | None
    ) -> None:
        super().__init__(schema, field, vector)
        self._index, self._probes = index, None if probes is None else checks.positive(probes, "probes")
        self._refine = None if refine is None else checks.positive(refine, "refine")

    def top_groups(self, scope: SearchScope, k: int, field: str) -> FlatHits:
        """Inverted lists cannot group, so this takes the general route."""
        return Ranker.top_groups(self, scope, k, field)

    def _search_block(self, scope: SearchScope, target: VectorTarget, k: int, group_by: str | None) -> FlatHits:
        """Probe the segment's lists, or search it exactly if it has no codes or too many lists would be probed.

        `self._probes` and `self._refine` are the caller's settings, or None. If neither is given and the index has a
        target recall, the search is `tuned`: it uses the settings that were measured for the segment, `codes.levels`. A
        caller who gives `probes` always gets the lists, however small the segment.
        """
        (_, _, block, size, only), index = target, self._index
        tuned = index.recall is not None and self._probes is None and self._refine is None
        # A filter leaves fewer rows in each list, and the nearest of them further away, so it needs more probes.
        probes = self._probes or round(index.probes * block.count / size)
        codes = index.codes.get(block.name) if isinstance(block, StoredVectors) else None
        max_probes = ivfpq.MAX_PROBED_SHARE * index.quantiser.file.header["lists"]
        few_probes = codes and (codes.levels if tuned else probes <= max_probes)
        if not (codes and self.count and (self._probes or (size >= ivfpq.MIN_ROWS and few_probes))):
            return super()._search_block(scope, target, k, group_by)
        backend, dense = scope.placement.backend, version_of(scope.snapshot(target))

        def exact(queries: Array) -> tuple[Array, Array]:
            return nearest(dense, only, size, queries, (len(queries), k))

        with backend.guard(), QueryBatch(dense.backend, dense.spec, self.batch) as queries:
            lists = codes.lists(index.quantiser.coder(backend))
            if tuned:
                hits = TunedSearch(lists, dense, k, only, size, exact, block.count).run(codes.levels, queries.batch)
            else:
                candidates = k * (self._refine or index.refine)
                hits = search_and_rescore(lists, dense, queries.batch, k, candidates, probes, only, size)
            return FlatHits.from_padded(*hits)
