"""A collection's searches, each within one scope."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from sluicedb.core import checks, memory
from sluicedb.core.arrays import Array, to_numpy
from sluicedb.core.errors import InputError, InputTypeError
from sluicedb.core.progress import progress
from sluicedb.core.ranking import FlatHits, concatenate, merge
from sluicedb.core.results import Pairs
from sluicedb.core.sizes import slices
from sluicedb.core.tables import to_list
from sluicedb.core.vectors import QueryBatch
from sluicedb.dense import joins
from sluicedb.dense.index import version_of
from sluicedb.sparse import fusion
from sluicedb.store.query.ranked import RANKED_BYTES, loss
from sluicedb.store.query.rankers import BySparse, ByText, ByVector, Ranking, best_of_groups, dense, empty_index
from sluicedb.store.query.results import Found
from sluicedb.store.query.scope import Scope, Target
from sluicedb.store.schema.fields import ID
from sluicedb.store.schema.kinds import LIST
from sluicedb.store.schema.rows import chunk_rows
from sluicedb.store.storage.version import Version

FUSED_DEPTH = 100
PAIR_QUERIES = 1024
PAIR_BYTES = 104  # as arrays before and after sorting, and then as lists
FUSED_BYTES = 144  # a hit of one ranking, and the room to sum its shares and sort them
LISTED_PAIRS = 2**16  # in one batch
PAIR_RECORD = np.dtype([("rank", ">u4"), ("left", ">i8"), ("right", ">i8"), ("score", "f4")])  # sorts by its bytes


def rankings(
    version: Version, vector: Any, text: Any, sparse: Any, approximate: Any, probes: Any, refine: Any
) -> dict[str, Ranking]:
    """One for each kind of query that is given."""
    schema = version.schema
    asked: dict[str, Ranking] = {}
    if not isinstance(approximate, (bool, np.bool_)):
        raise InputTypeError(f"approximate must be True or False, not {approximate!r}")
    if approximate:
        from sluicedb.store.query.approximate import Approximately

        if vector is None:
            raise InputError("approximate=True is for a search by vector; text and sparse searches are always exact")
        if version.index is None:
            raise InputError("approximate=True needs an index; make one with create_index(), or `sluicedb index`")
        asked["vector"] = Approximately(schema, vector, version.index, probes, refine)
    elif probes is not None or refine is not None:
        raise InputError("probes and refine need approximate=True")
    elif vector is not None:
        asked["vector"] = ByVector(schema, vector)
    if text is not None:
        asked["text"] = ByText(schema, text)
    if sparse is not None:
        asked["sparse"] = BySparse(schema, sparse)
    if not asked:
        raise InputTypeError("search needs at least one of vector, text and sparse")
    return asked


def search(scope: Scope, rankings: dict[str, Ranking], k: int, group_by: str | None, weights: Any, depth: Any) -> Found:
    k = checks.positive(k, "k")
    if group_by is not None and (kind := scope.version.schema.kind(group_by)).startswith(LIST):
        raise InputTypeError(f"group_by needs one value a row, but the field {group_by!r} holds {kind}")
    first, *others = rankings.values()
    if others:
        hits = _fused(scope, rankings, k, group_by, weights, depth)
    elif weights is not None or depth is not None:
        raise InputError("weights and depth are for a search by more than one of vector, text and sparse")
    else:
        k = min(k, checks.MAX_ROWS)
        hits = first.best(scope, k) if group_by is None else first.best_groups(scope, k, group_by)
    return _found(scope, hits, first.count, all(ranking.single for ranking in rankings.values()))


def _fused(
    scope: Scope, rankings: dict[str, Ranking], k: int, group_by: str | None, weights: Any, depth: Any
) -> FlatHits:
    if len({ranking.count for ranking in rankings.values()}) > 1:
        counts = " and ".join(f"{ranking.count} by {name}" for name, ranking in rankings.items())
        raise InputError(f"each kind of query must come in the same number, but got {counts}")
    k, lists = min(k, checks.MAX_ROWS), []
    depth = min(max(k, FUSED_DEPTH if depth is None else checks.positive(depth, "depth")), checks.MAX_ROWS)
    for ranking, weight in zip(rankings.values(), fusion.read_weights(weights, list(rankings)), strict=True):
        if weight:
            hits = (
                ranking.best(scope, depth) if group_by is None else ranking.reaching_groups(scope, depth, k, group_by)
            )
            lists.append((hits.queries, hits.ids, weight))
            memory.require_hits(sum(len(rows) for _, rows, _ in lists), FUSED_BYTES)
    hits = FlatHits(*fusion.fuse(lists))
    return (hits if group_by is None else best_of_groups(scope, hits, group_by)).first(k)


def search_range(scope: Scope, vector: Any, threshold: float) -> Found:
    schema, found = scope.version.schema, []
    asked = ByVector(schema, vector)
    if not scope.targets:
        empty_index(schema, asked.batch.shape[1]).search_range(asked.batch, threshold)
    budget, before, work = joins.range_budget(0, RANKED_BYTES), 0, asked.count * len(scope.targets)
    with progress("Searching", work) as advance:
        for target in scope.targets:
            for hits, count in _within(scope, target, asked.batch, threshold):
                budget.spend(len(hits.queries), (before := before + count) / work)
                found.append(hits)
                advance(count)
    hits = merge(found, schema.metric) if len(scope.targets) > 1 else concatenate(found)
    found.clear()
    return _found(scope, hits, asked.count, asked.single)


def pairs(scope: Scope, threshold: float) -> Pairs:
    return _named(scope, _closest_first(scope, joins.concatenate_pairs(_pair_pieces(scope, threshold), PAIR_BYTES)))


def pair_batches(scope: Scope, threshold: float, ordered: bool) -> Iterator[Pairs]:
    """Bad arguments are refused before the first batch is asked for."""
    empty_index(dense(scope.version.schema), 1).pair_batches(threshold)
    pieces = (piece for piece, _ in _pair_pieces(scope, threshold))

    def batches() -> Iterator[Pairs]:
        for piece in [_sorted_on_disk(scope, pieces)] if ordered else pieces:
            for part in slices(len(piece.left), LISTED_PAIRS):
                yield _named(scope, Pairs(*(values[part] for values in piece)))
                for segment in scope.version.segments:  # the caller may have run for a long time
                    segment.file.check_unaltered()

    return batches()


def _closest_first(scope: Scope, found: Pairs) -> Pairs:
    order = np.lexsort((found.right, found.left, loss(found.scores, scope.version.schema.metric)))
    return Pairs(*(values[order] for values in found))


def _sorted_on_disk(scope: Scope, pieces: Iterator[Pairs]) -> Pairs:
    """In the order of `_closest_first`."""

    def records(piece: Pairs) -> Array:
        bits = (loss(piece.scores, scope.version.schema.metric) + 0).view(np.int32)  # adding 0 turns -0.0 into 0.0
        return np.rec.fromarrays([(bits ^ (bits >> 31 | -(2**31))).view(np.uint32), *piece], PAIR_RECORD)

    found = memory.sorted_bytewise(map(records, pieces), PAIR_RECORD)
    return Pairs(found["left"], found["right"], found["score"])


def _named(scope: Scope, found: Pairs) -> Pairs:
    """As lists, with ids for positions. An id is made once, however many pairs it is in."""
    sides = []
    for positions in found.left, found.right:
        distinct = np.unique(positions).astype(np.int64)
        ids = np.array(to_list(scope.version.field(distinct, ID)), object)
        sides.append(ids[distinct.searchsorted(positions)].tolist())
    return Pairs(sides[0], sides[1], found.scores.tolist())


def _pair_pieces(scope: Scope, threshold: float) -> Iterator[tuple[Pairs, float]]:
    """Pairs of positions within each part, then between it and each later one, with the share of the work done."""
    schema, before = dense(scope.version.schema), 0
    if not scope.targets:
        empty_index(schema, 1).pairs(threshold)
    work = sum(target.selection.size for target in scope.targets) ** 2
    for at, target in enumerate(scope.targets):
        _, first, _, size = target.selection
        for piece, done in joins.pair_pieces(version_of(scope.snapshot(target)), threshold, None, target.only):
            yield Pairs(piece.left + first, piece.right + first, piece.scores), (before + done * size**2) / work
        before += size**2
        for later in scope.targets[at + 1 :]:
            few, many = sorted((target, later), key=lambda side: side.selection.size)
            part, positions = few.selection.part, few.selection.positions()
            for run in slices(len(positions), min(PAIR_QUERIES, chunk_rows(part.count, part.weight))):
                for hits, count in _within(scope, many, part.gather(positions[run] - few.selection.start), threshold):
                    ends, before = (
                        (positions[run][hits.queries], hits.ids),
                        before + 2 * count * many.selection.size,
                    )
                    yield Pairs(np.minimum(*ends), np.maximum(*ends), hits.scores), before / work


def _within(scope: Scope, target: Target, batch: Array, threshold: float) -> Iterator[tuple[FlatHits, int]]:
    """A part's hits in pieces of bounded size, each with the number of queries that it finishes."""
    state, first = version_of(scope.snapshot(target)), 0
    with state.backend.guard():
        pieces = joins.range_pieces(
            state, *state.eligible(None, target.only), QueryBatch(state.backend, state.spec, batch), threshold
        )
    for sizes, scores, rows in joins.with_guard(state, pieces):
        queries = np.arange(first, first := first + len(sizes)).repeat(sizes)
        yield FlatHits(queries, to_numpy(scores), to_numpy(rows) + target.selection.start), len(sizes)


def _found(scope: Scope, hits: FlatHits, batch: int, single: bool) -> Found:
    return Found(scope.version.columns(hits.ids, sparse=False), hits.scores, hits.queries, batch, single)
