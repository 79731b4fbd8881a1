"""Every pair of rows that reaches a threshold."""

from collections.abc import Iterable, Iterator

import numpy as np

from sluicedb.core.arrays import Array, to_numpy
from sluicedb.core.filters import RowFilter
from sluicedb.core.memory import Budget
from sluicedb.core.progress import progress
from sluicedb.core.ranking import FlatHits
from sluicedb.core.results import Pairs, with_row_count
from sluicedb.core.sizes import cdiv
from sluicedb.dense import approximate
from sluicedb.dense.joins.pieces import (
    HIT_BYTES,
    collect,
    collect_at_recall,
    probes_ranges,
    query_slices,
    similarity_threshold,
    with_guard,
)
from sluicedb.dense.version import DenseVersion


def all_pairs(
    version: DenseVersion, threshold: float, exclude: RowFilter | None, only: RowFilter | None, recall: float | None
) -> Pairs:
    """See `Snapshot.pairs`.

    Row numbers fit 31 bits, so one int64 with `left` above `right` sorts the pairs by both.
    """
    left, right, scores = concatenate_pairs(pair_pieces(version, threshold, exclude, only, recall), HIT_BYTES)
    order = np.argsort(left << 31 | right)
    return with_row_count(Pairs(left[order], right[order], scores[order]), version.row_count)


def concatenate_pairs(pieces: Iterable[tuple[Pairs, float]], each: int) -> Pairs:
    """Join the `pair_pieces` under the memory guard. A pair takes `each` bytes at the caller's peak."""
    budget, before = Budget("pairs", "take them in pieces with pair_batches", each), 0.0
    held = [Pairs(np.empty(0, np.int64), np.empty(0, np.int64), np.empty(0, np.float32))]
    with progress("Finding pairs", 1) as advance:
        for piece, done in pieces:
            budget.spend(len(piece.left), done)
            held.append(piece)
            advance(done - before)
            before = done
    return Pairs(*map(np.concatenate, zip(*held, strict=True)))


def pair_pieces(
    version: DenseVersion, threshold: float, exclude: RowFilter | None, only: RowFilter | None,
    recall: float | None = None,
) -> Iterator[tuple[Pairs, float]]:  # fmt: skip
    """Iterate over pieces of pairs, each with the share of the work done. Bad arguments raise at once."""
    with version.backend.guard():
        (allowed, eligible), min_similarity = version.eligible(exclude, only), similarity_threshold(version, threshold)
        if probes_ranges(version, eligible, recall):
            return with_guard(version, _probed_pair_pieces(version, min_similarity, allowed, recall))
        return with_guard(version, _pair_pieces(version, min_similarity, allowed, version.slots_in(allowed)))


def _pair_pieces(
    version: DenseVersion, min_similarity: float, allowed: Array | None, slots: Array
) -> Iterator[tuple[Pairs, float]]:
    """Search for each of `slots` among the slots before it, which finds each pair once with half the work."""
    table, count = version.table, len(slots)
    stride = cdiv(count, 32)  # few distinct extents, so that plans are reused
    for part in query_slices(version, count):
        query_slots, eligible = slots[part], min(count, cdiv(part.stop, stride) * stride)
        extent = int(slots[eligible - 1]) + 1
        for first, size, found in collect(
            version, allowed, extent, eligible, table.vectors[query_slots], min_similarity
        ):
            yield _with_earlier_slots(version, query_slots[first:], found), ((part.start + first + size) / count) ** 2


def _probed_pair_pieces(
    version: DenseVersion, min_similarity: float, allowed: Array | None, recall: float | None
) -> Iterator[tuple[Pairs, float]]:
    """Search for each slot among all slots, in the order of the lists."""
    slots = approximate.slots_by_list(version, allowed)
    for part in query_slices(version, len(slots)):
        queries = version.table.vectors[slots[part]]
        for hits, _ in collect_at_recall(version, allowed, len(slots), queries, min_similarity, recall):
            yield _with_earlier_slots(version, slots[part], hits), part.stop / len(slots)


def _with_earlier_slots(version: DenseVersion, query_slots: Array, found: FlatHits) -> Pairs:
    """The pairs of each of `query_slots` with those of its hits that are in slots before its own."""
    own = query_slots[found.queries]
    earlier = version.slots_of(found.ids) < own
    one, other, scores = (to_numpy(values[earlier]) for values in (version.table.rows[own], found.ids, found.scores))
    return Pairs(np.minimum(one, other), np.maximum(one, other), scores)
