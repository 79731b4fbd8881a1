"""Range search, and the joins of a collection with itself: pairs, duplicates and the neighbour graph.

Each block's dense index gives its hits in pieces of bounded size, so that a result too large for memory raises early.
"""

import functools
from collections.abc import Iterator
from contextlib import suppress

import numpy as np

from sluicedb.core import memory
from sluicedb.core.arrays import Array, to_numpy
from sluicedb.core.errors import InputError
from sluicedb.core.progress import progress
from sluicedb.core.ranking import FlatHits, concatenate, score_keys, without_self
from sluicedb.core.results import Duplicates, Graph, Pairs
from sluicedb.core.sizes import slices
from sluicedb.core.tables import to_list
from sluicedb.core.vectors import QueryBatch
from sluicedb.dense import partitioning
from sluicedb.dense.joins.duplicates import Groups, settle_large_groups
from sluicedb.dense.joins.graph import require_graph
from sluicedb.dense.joins.pairs import concatenate_pairs, pair_pieces
from sluicedb.dense.joins.pieces import PIECE_HITS, collect_at_recall, probes_ranges, similarity_threshold, with_guard
from sluicedb.dense.joins.ranges import range_budget, range_pieces
from sluicedb.dense.snapshot import version_of
from sluicedb.dense.version import DenseVersion
from sluicedb.store.query.ranker import RANKED_BYTES
from sluicedb.store.query.results import Found
from sluicedb.store.query.scope import SearchScope, VectorTarget
from sluicedb.store.query.vector_search import VectorRanker, empty_index, merge_targets, queries_by_field
from sluicedb.store.schema.fields import ID, Schema
from sluicedb.store.schema.rows import chunk_rows, weight

PAIR_QUERIES = 1024  # rows of one block that are searched for in another at a time
GRAPH_QUERIES = 2**14
GROUPED_BYTES = 128  # a row of `duplicates`, as arrays and then in lists, without its id
PAIR_BYTES = 104  # a pair, as arrays before and after sorting, and then as lists
BATCH_PAIRS = 2**16  # the most that `pair_batches` yields at a time
PAIR_RECORD = np.dtype([("rank", ">u4"), ("left", ">i8"), ("right", ">i8"), ("score", "f4")])  # sorts by its bytes


def search_range(scope: SearchScope, vector: object, threshold: float, wanted: Schema) -> Found:
    """Find every eligible row that scores `threshold` or better with each query."""
    schema, found = scope.version.schema, []
    if len(by_field := queries_by_field(schema, vector)) != 1:
        raise InputError(f"search_range takes the queries of one vector field, not of {len(by_field)}")
    field, given = by_field.popitem()
    queries = VectorRanker(schema, schema.single_vector_field(field, "search_range"), given)
    if not (targets := scope.vector_targets(queries.field)):
        empty_index(queries.spec, queries.batch.shape[1]).search_range(queries.batch, threshold)
    budget, done, work = range_budget(0, RANKED_BYTES), 0, queries.count * len(targets)
    with progress("Searching", work) as advance:
        for target in targets:
            for hits, count in _range_pieces(version_of(scope.snapshot(target)), target, queries.batch, threshold):
                budget.spend(len(hits.queries), (done := done + count) / work)
                found.append(hits)
                advance(count)
    hits = merge_targets(found, targets, queries.spec.metric) if len(targets) > 1 else concatenate(found)
    found.clear()
    return Found(scope.version, hits, queries.count, queries.single, wanted)


def pairs(scope: SearchScope, field: str, threshold: float, recall: float | None) -> Pairs:
    """Find every pair of eligible rows that score `threshold` or better with each other, the closest first."""
    found = concatenate_pairs(_pair_pieces(scope, field, threshold, recall), PAIR_BYTES)
    found = _closest_first(found, scope.version.schema.spec_of(field).metric)  # rebound, to free the unsorted arrays
    return _with_ids(scope, found)


def pair_batches(
    scope: SearchScope, field: str, threshold: float, recall: float | None, ordered: bool
) -> Iterator[Pairs]:
    """Yield the same pairs in batches. Bad arguments raise at once, and not at the first batch."""
    empty_index(spec := scope.version.schema.spec_of(field), 1).pair_batches(threshold)
    pieces = (piece for piece, _ in _pair_pieces(scope, field, threshold, recall))

    def batches() -> Iterator[Pairs]:
        scope.version.check_unaltered()
        for piece in [_sort_on_disk(pieces, spec.metric)] if ordered else pieces:
            for batch in slices(len(piece.left), BATCH_PAIRS):
                yield _with_ids(scope, Pairs(*(values[batch] for values in piece)))
                scope.version.check_unaltered()

    return batches()


def duplicates(scope: SearchScope, field: str, threshold: float, recall: float | None) -> Duplicates:
    """Group the eligible rows that a chain of pairs connects."""
    empty_index(scope.version.schema.spec_of(field), 1).pair_batches(threshold)
    if not (targets := scope.vector_targets(field)):
        return Duplicates([], [], [], [])
    blocks = [version_of(scope.snapshot(target)) for target in targets]
    memory.require(GROUPED_BYTES * sum(block.row_count for block in blocks), "the groups", "narrow the filter")
    nodes = np.concatenate([target.positions(np.arange(target.block.count)) for target in targets])
    eligible = np.concatenate(
        [np.ones(target.size, bool) if target.only is None else to_numpy(target.only) for target in targets]
    )
    groups = Groups(int(nodes.max()) + 1)
    settled = nodes[eligible & ~settle_large_groups(blocks, eligible, nodes, threshold, groups)]
    groups.link_pairs(_pair_pieces(scope.without(settled) if len(settled) else scope, field, threshold, recall))
    labels, is_first = groups.of(positions := np.sort(nodes[eligible]))
    ids = np.array(to_list(scope.version.field(positions, ID)), object)
    return Duplicates(labels.tolist(), ids[is_first].tolist(), ids[~is_first].tolist(), ids.tolist())


def knn_graph(scope: SearchScope, field: str, k: int, recall: float | None) -> Graph:
    """Search for each eligible row's k + 1 best, and drop the row itself."""
    schema, targets = scope.version.schema, scope.vector_targets(field)
    positions = np.sort(np.concatenate([np.empty(0, np.int64), *(each.positions(each.slots) for each in targets)]))
    count, k, spec = len(positions), min(k, max(len(positions) - 1, 0)), schema.spec_of(field)
    require_graph(count, k)
    graph = Graph([], np.empty((count, k), np.int64), np.empty((count, k), np.float32))
    if count:
        graph.ids.extend(to_list(scope.version.field(positions, ID)))
    places = np.empty(positions.max(initial=0) + 1, np.int64)
    places[positions] = np.arange(count)
    step = max(1, min(GRAPH_QUERIES, PIECE_HITS // (k + 1), chunk_rows(1, weight(1, spec.row_bytes, 0))))
    with progress("Finding neighbours", count) as advance:
        for target in targets if k else ():
            slots = target.slots
            for part in slices(len(slots), step):
                hits = VectorRanker(schema, field, target.block.gather(slots[part]), recall).top_k(scope, k + 1)
                rows = places[target.positions(slots[part])]
                scores, found = hits.scores.reshape(-1, k + 1), places[hits.ids].reshape(-1, k + 1)
                graph.scores[rows], graph.neighbours[rows] = without_self(scores, found, rows)
                advance(len(rows))
    return graph


def _closest_first(found: Pairs, metric: str) -> Pairs:
    """Sort pairs by score, then by their left and right positions."""
    order = np.lexsort((found.right, found.left, score_keys(found.scores, metric)))
    return Pairs(*(values[order] for values in found))


def _sort_on_disk(pieces: Iterator[Pairs], metric: str) -> Pairs:
    """Sort as `_closest_first` does, but in a temporary file.

    Records are compared byte by byte, so their sort keys are big-endian and not negative. Adding 2**31 moves a score's
    key from the range of int32 into that of uint32.
    """
    records = (np.rec.fromarrays([score_keys(piece.scores, metric) + 2**31, *piece], PAIR_RECORD) for piece in pieces)
    found = memory.sorted_bytewise(records, PAIR_RECORD)
    return Pairs(found["left"], found["right"], found["score"])


def _with_ids(scope: SearchScope, found: Pairs) -> Pairs:
    """Turn arrays of positions into lists of ids. Each id is made once, however many pairs it is in."""
    sides = []
    for positions in found.left, found.right:
        distinct = np.unique(positions).astype(np.int64)
        ids = np.array(to_list(scope.version.field(distinct, ID)), object)
        sides.append(ids[distinct.searchsorted(positions)].tolist())
    return Pairs(sides[0], sides[1], found.scores.tolist())


def _pair_pieces(
    scope: SearchScope, field: str, threshold: float, recall: float | None
) -> Iterator[tuple[Pairs, float]]:
    """Yield pairs of positions, each piece with the share of the work that is done.

    Each block is joined with itself, and then with each later one by a range search for the smaller one's rows.

    Work is counted in ordered pairs of rows: n² for a block with itself, and 2nm for two.
    """
    spec = scope.version.schema.spec_of(field)
    if not (targets := scope.vector_targets(field)):
        empty_index(spec, 1).pairs(threshold)
    done, work = 0, sum(target.size for target in targets) ** 2

    @functools.cache
    def dense_at(at: int) -> DenseVersion:
        return _dense_for_pairs(scope, targets[at], recall)

    for at, target in enumerate(targets):
        own_work = target.size**2
        for piece, share in pair_pieces(dense_at(at), threshold, None, target.only, recall):
            left, right = target.positions(piece.left), target.positions(piece.right)
            yield Pairs(left, right, piece.scores), (done + share * own_work) / work
        done += own_work
        for later in range(at + 1, len(targets)):
            sides = sorted((at, later), key=lambda side: targets[side].size)
            (smaller, larger), dense = (targets[side] for side in sides), dense_at(sides[1])
            slots = smaller.slots
            for chunk in slices(len(slots), min(PAIR_QUERIES, chunk_rows(1, weight(1, spec.row_bytes, 0)))):
                for hits, count in _range_pieces(dense, larger, smaller.block.gather(slots[chunk]), threshold, recall):
                    ends = smaller.positions(slots[chunk][hits.queries]), hits.ids
                    done += 2 * count * larger.size
                    yield Pairs(np.minimum(*ends), np.maximum(*ends), hits.scores), done / work


def _dense_for_pairs(scope: SearchScope, target: VectorTarget, recall: float | None) -> DenseVersion:
    """A block's dense index. With a recall it has its stored lists or, if that pays, lists for this join alone."""
    if recall is None:
        return version_of(scope.snapshot(target))
    dense = version_of(scope.placement.partitioned(scope.version, target.block))
    if not dense.partition and partitioning.pays(dense, target.size**2 // (2 * dense.live), recall):
        with suppress(MemoryError), dense.backend.guard():
            return partitioning.partitioned(dense, None)
    return dense


def _range_pieces(
    dense: DenseVersion, target: VectorTarget, batch: Array, threshold: float, recall: float | None = None
) -> Iterator[tuple[FlatHits, int]]:
    """Yield one block's hits in pieces, each with the number of queries that it finishes."""
    first = 0
    if probes_ranges(dense, target.size, recall):
        similarity = similarity_threshold(dense, threshold)
        probed = collect_at_recall(dense, target.only, target.size, batch, similarity, recall)
        for hits, answered in with_guard(dense, probed):
            numbers, scores, rows = map(to_numpy, hits)
            yield FlatHits(numbers, scores, target.positions(rows)), answered - first
            first = answered
        return
    with dense.backend.guard():
        queries = QueryBatch(dense.backend, dense.spec, batch)
        pieces = range_pieces(dense, *dense.eligible(None, target.only), queries, threshold)
    for sizes, scores, rows in with_guard(dense, pieces):
        numbers = np.arange(first, first := first + len(sizes)).repeat(to_numpy(sizes))
        yield FlatHits(numbers, to_numpy(scores), target.positions(to_numpy(rows))), len(sizes)
