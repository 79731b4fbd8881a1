"""Rank by one vector field: exactly, or at a recall."""

import copy
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from sluicedb.backends.protocols.backend import Backend
from sluicedb.core import checks, memory
from sluicedb.core.arrays import Array, as_array
from sluicedb.core.errors import InputTypeError
from sluicedb.core.ranking import NO_HITS, FlatHits, merge
from sluicedb.core.vectors import QueryBatch, VectorSpec
from sluicedb.dense.approximate import nearest_at_recall
from sluicedb.dense.index import Index
from sluicedb.dense.query_filters import Scope, nearest_under_masks, shares_a_scan
from sluicedb.dense.search import nearest, planned_size
from sluicedb.dense.snapshot import Snapshot, version_of
from sluicedb.store.query import groups
from sluicedb.store.query.ranker import RANKED_BYTES, Ranker, best_of_groups, merge_overlapping
from sluicedb.store.query.scope import SearchScope, VectorTarget
from sluicedb.store.schema.fields import DEFAULT_VECTOR, Schema
from sluicedb.store.schema.kinds import take_rows
from sluicedb.store.schema.paths import resolve


def queries_by_field(schema: Schema, vector: Any) -> dict[str, Any]:
    """Find the field of each query in a dict, or of a bare array."""
    if isinstance(vector, Mapping):
        return {schema.named_vector_field(name): query for name, query in vector.items()}
    if isinstance(vector, str) or (isinstance(vector, list) and vector and isinstance(vector[0], str)):
        raise InputTypeError("vector must hold numbers; to search by words, pass text=")
    return {schema.vector_field(): vector}


def empty_index(spec: VectorSpec, dim: int) -> Index:
    """An index to search when no row is eligible, so that bad arguments raise as they would if some were."""
    return Index(dim, spec.metric, spec.dtype, device="cpu")


def merge_targets(found: list[FlatHits], targets: list[VectorTarget], metric: str) -> FlatHits:
    """Merge the targets' hits by score, and then by position."""
    in_order = len({target.start for target in targets}) == len(targets)
    return merge(found, metric) if in_order else merge_overlapping(found, metric)


class VectorRanker(Ranker):
    """Search by vector: each block's dense index is searched, and their hits are merged.

    With a `recall`, the blocks that have lists are probed, the largest first. A query's k-th best score so far is its
    floor in the next, which then probes only as far as it must to improve on that.
    """

    def __init__(self, schema: Schema, field: str, vector: Any, recall: float | None = None) -> None:
        name = "vector" if field == DEFAULT_VECTOR else f"vector[{field!r}]"
        array, self.field, self.spec = as_array(vector, name), field, schema.spec_of(field)
        dim = self.spec.dim or (array.shape[-1] if array.ndim else 0) or 1
        self._schema, self.batch = schema, checks.matrix(array, dim, name)
        self._recall = recall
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

    def can_share(self, scope: SearchScope, queries: int) -> bool:
        """Whether so many queries in this scope would gain by `top_k_in_each`."""
        targets = [] if self._recall else scope.vector_targets(self.field)
        slots = sum(target.block.count for target in targets)
        return slots > 0 and shares_a_scan(sum(target.size for target in targets) / slots, queries)

    def top_k_in_each(self, scopes: list[tuple[SearchScope, list[int]]], k: int) -> FlatHits:
        """`top_k` for some queries in each of up to MOST_MASKS scopes, with one scan of a block for them all."""
        blocks: dict[int, tuple[VectorTarget, list[tuple[Scope, NDArray[np.int64]]]]] = {}
        for scope, queries in scopes:
            for target in scope.vector_targets(self.field):
                within = Scope(version_of(scope.snapshot(target)), target.only, target.size)
                blocks.setdefault(id(target.block), (target, []))[1].append((within, np.array(queries)))
        memory.require_hits(sum(len(queries) for _, queries in scopes) * k * len(blocks), RANKED_BYTES)
        found, backend = [], scopes[0][0].placement.backend
        for target, masks in blocks.values():
            with backend.guard(), QueryBatch(backend, masks[0][0].version.spec, self.batch) as batch:
                for which, padded in nearest_under_masks(masks, batch.batch, k):
                    hits = FlatHits.from_padded(*padded)
                    found.append(FlatHits(which[hits.queries], hits.scores, target.positions(hits.ids)))
        return merge_overlapping(found, self.spec.metric).first(k)

    def _search(self, scope: SearchScope, k: int, group_by: str | None) -> FlatHits:
        """Find the best k rows or, if `group_by` is given, the best k groups."""
        if not (targets := scope.vector_targets(self.field)):
            empty_index(self.spec, self.batch.shape[1]).search(self.batch, k)
        memory.require_hits(self.count * sum([min(k, target.size) for target in targets]), RANKED_BYTES)
        load = scope.placement.snapshot if self._recall is None else scope.placement.partitioned
        snapshots = [load(scope.version, target.block) for target in targets]
        waiting = 0 if group_by else sum([version_of(each).partition is not None for each in snapshots])
        found, best = [NO_HITS] * len(targets), np.empty((self.count, 0), np.float32)
        for at in sorted(range(len(targets)), key=lambda at: -targets[at].block.count):
            target, floors = targets[at], best[:, 0] if best.shape[1] == k else None
            hits = self._search_block(scope, target, snapshots[at], min(k, target.size), group_by, floors)
            found[at] = FlatHits(hits.queries, hits.scores, target.positions(hits.ids))
            if waiting and (waiting := waiting - (version_of(snapshots[at]).partition is not None)):
                scores = hits.to_padded(self.count, min(k, target.size), self.spec.metric).scores
                best = np.sort(np.hstack([best, -scores if self.spec.metric == "l2" else scores]))[:, -k:]
        if len(found) == 1:
            return found[0]
        hits = merge_targets(found, targets, self.spec.metric)
        return (hits if group_by is None else best_of_groups(scope, hits, group_by)).first(k)

    def _search_block(
        self, scope: SearchScope, target: VectorTarget, snapshot: Snapshot, k: int, group_by: str | None,
        floors: NDArray[np.float32] | None,
    ) -> FlatHits:  # fmt: skip
        """Search one block. The hits' ids are its slots. Rows whose similarities are below `floors` may be left out."""
        if group_by is not None:
            labels = self._labels(scope.placement.backend, target, group_by)
            found = snapshot.search(self.batch, k, only=target.only, groups=labels, recall=self._recall)
            return FlatHits.from_padded(*found)
        dense, shape = version_of(snapshot), (self.count, k)  # its slots are the block's, so the mask needs no count
        with dense.backend.guard(), QueryBatch(dense.backend, dense.spec, self.batch) as queries:
            if dense.partition:
                lowest = None if floors is None else dense.backend.put(floors.copy())
                hits = nearest_at_recall(dense, target.only, target.size, queries.batch, shape, self._recall, lowest)
            else:
                size = planned_size(dense, target.size, queries.count, k) if scope.is_new else target.size
                hits = nearest(dense, target.only, size, queries.batch, shape)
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
