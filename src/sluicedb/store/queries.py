"""A collection's searches, each within one scope."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from sluicedb import checks
from sluicedb.arrays import Array, to_numpy
from sluicedb.hits import Pairs
from sluicedb.sparse import fusion
from sluicedb.store.kinds import LIST
from sluicedb.store.ranked import NO_HITS, Ranked, joined, loss, merged
from sluicedb.store.rankings import BySparse, ByText, ByVector, Ranking, best_of_groups, dense, empty_index
from sluicedb.store.results import Found
from sluicedb.store.rows import chunk_rows
from sluicedb.store.schema import ID
from sluicedb.store.scope import Scope, Target
from sluicedb.store.version import Version

FUSED_DEPTH = 100
PAIR_QUERIES = 1024


def rankings(
    version: Version, vector: Any, text: Any, sparse: Any, approximate: Any, probes: Any, refine: Any
) -> dict[str, Ranking]:
    """One for each kind of query that is given."""
    schema = version.schema
    asked: dict[str, Ranking] = {}
    if not isinstance(approximate, (bool, np.bool_)):
        raise TypeError(f"approximate must be True or False, not {approximate!r}")
    if approximate:
        from sluicedb.store.indexing import Approximately

        if vector is None:
            raise ValueError("approximate=True is for a search by vector; text and sparse searches are always exact")
        if version.index is None:
            raise ValueError("approximate=True needs an index; make one with create_index(), or `sluicedb index`")
        asked["vector"] = Approximately(schema, vector, version.index, probes, refine)
    elif probes is not None or refine is not None:
        raise ValueError("probes and refine need approximate=True")
    elif vector is not None:
        asked["vector"] = ByVector(schema, vector)
    if text is not None:
        asked["text"] = ByText(schema, text)
    if sparse is not None:
        asked["sparse"] = BySparse(schema, sparse)
    if not asked:
        raise TypeError("search needs at least one of vector, text and sparse")
    return asked


def search(scope: Scope, rankings: dict[str, Ranking], k: int, group_by: str | None, weights: Any, depth: Any) -> Found:
    k = checks.positive(k, "k")
    if group_by is not None and (kind := scope.version.schema.kind(group_by)).startswith(LIST):
        raise TypeError(f"group_by needs one value a row, but the field {group_by!r} holds {kind}")
    first, *others = rankings.values()
    if others:
        hits = _fused(scope, rankings, k, group_by, weights, depth)
    elif weights is not None or depth is not None:
        raise ValueError("weights and depth are for a search by more than one of vector, text and sparse")
    else:
        k = min(k, checks.MAX_ROWS)
        hits = first.best(scope, k) if group_by is None else first.best_groups(scope, k, group_by)
    return _found(scope, hits, first.count, all(ranking.single for ranking in rankings.values()))


def _fused(
    scope: Scope, rankings: dict[str, Ranking], k: int, group_by: str | None, weights: Any, depth: Any
) -> Ranked:
    if len({ranking.count for ranking in rankings.values()}) > 1:
        counts = " and ".join(f"{ranking.count} by {name}" for name, ranking in rankings.items())
        raise ValueError(f"each kind of query must come in the same number, but got {counts}")
    k, lists = min(k, checks.MAX_ROWS), []
    depth = min(max(k, FUSED_DEPTH if depth is None else checks.positive(depth, "depth")), checks.MAX_ROWS)
    for ranking, weight in zip(rankings.values(), fusion.checked_weights(weights, list(rankings)), strict=True):
        if weight:
            hits = (
                ranking.best(scope, depth) if group_by is None else ranking.reaching_groups(scope, depth, k, group_by)
            )
            lists.append((hits.queries, hits.positions, weight))
    hits = Ranked(*fusion.fuse(lists))
    return (hits if group_by is None else best_of_groups(scope, hits, group_by)).first(k)


def search_range(scope: Scope, vector: Any, threshold: float) -> Found:
    schema = scope.version.schema
    asked = ByVector(schema, vector)
    if not scope.targets:
        empty_index(schema, asked.batch.shape[1]).search_range(asked.batch, threshold)
    hits = merged([_within(scope, target, asked.batch, threshold) for target in scope.targets], schema.metric)
    return _found(scope, hits, asked.count, asked.single)


def pairs(scope: Scope, threshold: float) -> Pairs:
    schema = dense(scope.version.schema)
    if not scope.targets:
        empty_index(schema, 1).pairs(threshold)
    left, scores, right = joined(_pairs(scope, threshold))
    order = np.lexsort((right, left, loss(scores, schema.metric)))
    left_ids, right_ids = (scope.version.field(side[order], ID).to_pylist() for side in (left, right))
    return Pairs(left_ids, right_ids, scores[order].tolist())


def _pairs(scope: Scope, threshold: float) -> Iterator[Ranked]:
    """Pairs within each part, then between it and each later one. The earlier row stands as the query."""
    for at, target in enumerate(scope.targets):
        left, right, scores = map(to_numpy, scope.snapshot(target).pairs(threshold, only=target.only))
        yield Ranked(left + target.selection.start, scores, right + target.selection.start)
        for later in scope.targets[at + 1 :]:
            few, many = sorted((target, later), key=lambda side: side.selection.size)
            part, positions = few.selection.part, few.selection.positions()
            step = min(PAIR_QUERIES, chunk_rows(part.count, part.weight))
            for start in range(0, len(positions), step):
                asked = positions[start : start + step]
                hits = _within(scope, many, part.gather(asked - few.selection.start), threshold)
                ends = asked[hits.queries], hits.positions
                yield Ranked(np.minimum(*ends), hits.scores, np.maximum(*ends))


def _within(scope: Scope, target: Target, batch: Array, threshold: float) -> Ranked:
    found = scope.snapshot(target).search_range(batch, threshold, only=target.only)
    scores = np.concatenate([NO_HITS.scores, *(to_numpy(hits.scores) for hits in found)])
    rows = np.concatenate([NO_HITS.positions, *(to_numpy(hits.ids) for hits in found)])
    queries = np.repeat(np.arange(len(found)), np.array([len(hits.ids) for hits in found], np.int64))
    return Ranked(queries, scores, rows + target.selection.start)


def _found(scope: Scope, hits: Ranked, batch: int, single: bool) -> Found:
    return Found(scope.version.columns(hits.positions, sparse=False), hits.scores, hits.queries, batch, single)
