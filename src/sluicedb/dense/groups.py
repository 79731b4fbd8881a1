"""The best row of each of the k best groups, found by plain searches.

The groups among a query's best rows are its best groups, in order. If they are too few, a further search leaves them
out altogether, so every round finds at least one more, however many of the top rows one group holds.
"""

from collections import defaultdict
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from sluicedb.core.arrays import Array, is_tensor, like, to_numpy
from sluicedb.core.filters import OwnFilter, check_labels
from sluicedb.core.memory import FEWER_HITS, require, require_hits
from sluicedb.core.ranking import first_group_depth, first_of_each, padding, take_along_rows
from sluicedb.core.types import (
    AnyArray,
)
from sluicedb.core.vectors import QueryBatch, check_queries
from sluicedb.dense.approximate import nearest_at_recall
from sluicedb.dense.query_filters import Scope, nearest_for_each
from sluicedb.dense.version import DenseVersion

HITS_AT_ONCE = 2**21


class GroupHits(NamedTuple):
    """The best row of each of the best groups found so far, as [queries, k], and how many each query has."""

    scores: Array
    ids: Array
    counts: NDArray[np.int64]

    @classmethod
    def empty(cls, version: DenseVersion, count: int, k: int) -> "GroupHits":
        return cls(*padding(count, k, version.spec.metric), np.zeros(count, np.int64))

    def extend(self, members: NDArray[np.int64], more: "GroupHits") -> None:
        """Append further hits to the queries numbered in `members`, up to k."""
        k = self.ids.shape[1]
        taken = np.minimum(more.counts, k - self.counts[members])
        q, at = np.nonzero(np.arange(k) < taken[:, None])
        into = members[q], self.counts[members[q]] + at
        self.scores[into], self.ids[into] = to_numpy(more.scores)[q, at], to_numpy(more.ids)[q, at]
        self.counts[members] += taken


def best_groups(
    version: DenseVersion, allowed: Array | None, eligible: int, query_batch: QueryBatch, k: int, groups: AnyArray,
    recall: float | None, own: OwnFilter | None = None,
) -> tuple[Array, Array]:  # fmt: skip
    """Scores and ids for `Snapshot.search` with `groups`. Raises BadQuery."""
    backend, k = version.backend, min(k, version.live)
    labels = check_labels(groups, "groups", version.row_count, "rows")
    on_gpu = backend.xp is not np and getattr(labels, "is_cuda", False)
    labels = backend.put(labels) if on_gpu else to_numpy(labels)
    require_hits(query_batch.count * k, 24)
    if not eligible or not query_batch.count:
        check_queries(version.backend, version.spec, query_batch.batch)
        found = GroupHits.empty(version, query_batch.count, k)
    else:
        queries = query_batch.batch
        found = _search_once(version, labels, queries, k, allowed, eligible, first_group_depth(k), recall, own)
        if found.counts.min() < k:
            found = _search_until_full(version, labels, queries, k, allowed, eligible, found, recall, own)
    if query_batch.single:
        return found.scores[0, : found.counts[0]], found.ids[0, : found.counts[0]]
    return found.scores, found.ids


def _search_once(
    version: DenseVersion, labels: Array, queries: Array, k: int, allowed: Array | None, eligible: int, depth: int,
    recall: float | None, own: OwnFilter | None,
) -> GroupHits:  # fmt: skip
    """Find up to k groups among each query's best `depth` rows. Entries past a query's count are arbitrary.

    Labels that are on a GPU are grouped there, by work that is queued while the search runs.
    """
    depth, xp, parts = min(depth, eligible), version.backend.xp if is_tensor(labels) else np, []
    step = max(1, HITS_AT_ONCE // max(depth, version.spec.dim))
    # The result and its parts take 24 bytes a hit, and the rows that one step groups take 64 each.
    require(24 * len(queries) * k + 64 * min(step, len(queries)) * depth, f"{len(queries) * k:,} hits", FEWER_HITS)
    for start in range(0, len(queries), step):
        some = queries if step >= len(queries) else queries[start : start + step]
        if own:
            theirs = own.of(np.arange(start, start + len(some)))
            found = nearest_for_each(Scope(version, allowed, eligible), some, depth, theirs)
        else:
            found = nearest_at_recall(version, allowed, eligible, some, (len(some), depth), recall)
        scores, ids = (like(part, labels) for part in found)
        first = first_of_each(labels.take(ids), xp)
        if own:
            first &= ids >= 0
        picks = xp.argsort(~first, stable=True)[:, :k]
        parts.append((take_along_rows(scores, picks), take_along_rows(ids, picks), first.sum(1)))
    scores, ids, counts = parts[0] if len(parts) == 1 else map(xp.concat, zip(*parts, strict=True))
    return GroupHits(scores, ids, np.minimum(to_numpy(counts), k))


def _search_until_full(
    version: DenseVersion,
    labels: Array,
    queries: Array,
    k: int,
    allowed: Array | None,
    eligible: int,
    first_round: GroupHits,
    recall: float | None,
    own: OwnFilter | None,
) -> GroupHits:
    """Search again for the queries that have fewer than k groups, until they have k or there are no more.

    They first look deeper together. After that, each search excludes the groups found so far, so only queries that have
    found the same groups can share one.
    """
    require_hits(len(queries) * k, 112)  # three GroupHits, and the indices that copy one into another
    backend, found = version.backend, GroupHits.empty(version, len(queries), k)

    def search(members: NDArray[np.int64], allowed: Array | None, eligible: int, depth: int) -> NDArray[np.int64]:
        """Add the groups of one search, and return the queries that may have more."""
        before, theirs = found.counts[members], own and own.of(members)
        if eligible:
            more = _search_once(version, labels, queries[members], k, allowed, eligible, depth, recall, theirs)
            found.extend(members, more)
        return members[(before < found.counts[members]) & (found.counts[members] < k) & (depth < eligible)]

    found.extend(np.arange(len(queries)), first_round)
    waiting = np.flatnonzero((found.counts < k) & (first_group_depth(k) < eligible))
    if len(waiting):
        found.counts[waiting] = 0
        waiting = search(waiting, allowed, eligible, 32 * k + 256)
    if len(waiting):
        label_of_slot = backend.put(labels)[version.table.rows[: version.slots]]
    while len(waiting):
        by_groups_found, unfinished = defaultdict(list), []
        for q, found_labels in zip(waiting, to_numpy(labels[found.ids[waiting]]), strict=True):
            by_groups_found[np.sort(found_labels[: found.counts[q]]).tobytes()].append(q)
        for seen, members in by_groups_found.items():
            rest = backend.xp.isin(label_of_slot, backend.put(np.frombuffer(seen, np.int64).copy()), invert=True)
            if allowed is not None:
                rest &= allowed
            unfinished.append(search(np.sort(members), rest, backend.count(rest), 8 * k + 64))
        waiting = np.concatenate(unfinished)
    return found
