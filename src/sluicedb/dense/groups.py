"""The best row of each of the k best groups, found by plain searches.

The groups among a query's best rows are its best groups, in order. If they are too few, a further search leaves them
out altogether, so every round finds at least one more, however many of the top rows one group holds.
"""

from collections import defaultdict
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from sluicedb.core import checks
from sluicedb.core.arrays import Array, dtype_name, is_tensor, like, to_numpy
from sluicedb.core.errors import InputError, InputTypeError
from sluicedb.core.memory import require_hits
from sluicedb.core.ranking import first_of_each, take_along_rows
from sluicedb.core.results import worst_score
from sluicedb.core.vectors import QueryBatch, check_queries
from sluicedb.dense.search import nearest
from sluicedb.dense.version import DenseVersion

HITS_AT_ONCE = 2**21


class Tally(NamedTuple):
    """The best rows of each query's best groups so far, and how many of them it has."""

    scores: Array
    ids: Array
    counts: NDArray[np.int64]

    @classmethod
    def empty(cls, version: DenseVersion, count: int, k: int) -> "Tally":
        scores = np.full((count, k), worst_score(version.table.spec.metric), np.float32)
        return cls(scores, np.full((count, k), -1, np.int64), np.zeros(count, np.int64))

    def extend(self, members: NDArray[np.int64], more: "Tally") -> None:
        k = self.ids.shape[1]
        taken = np.minimum(more.counts, k - self.counts[members])
        q, at = np.nonzero(np.arange(k) < taken[:, None])
        into = members[q], self.counts[members[q]] + at
        self.scores[into], self.ids[into] = to_numpy(more.scores)[q, at], to_numpy(more.ids)[q, at]
        self.counts[members] += taken


def best_groups(
    version: DenseVersion, allowed: Array | None, eligible: int, asked: QueryBatch, k: int, groups: Any
) -> tuple[Array, Array]:
    backend, labels, k = version.backend, check_labels(version, groups), min(k, version.live)
    on_card = backend.xp is not np and getattr(labels, "is_cuda", False)
    labels = backend.put(labels) if on_card else to_numpy(labels)
    require_hits(asked.count * k, 24)
    if not eligible or not asked.count:
        check_queries(version.backend, version.spec, asked.batch)
        found = Tally.empty(version, asked.count, k)
    else:
        found = _firsts(version, labels, asked.batch, k, allowed, eligible, _first_depth(k))
        if found.counts.min() < k:
            found = _completed(version, labels, asked.batch, k, allowed, eligible, found)
    if asked.single:
        return found.scores[0, : found.counts[0]], found.ids[0, : found.counts[0]]
    return found.scores, found.ids


def check_labels(version: DenseVersion, groups: Any) -> Array:
    labels = checks.selection(groups, "groups")
    if len(labels) != version.row_count:
        raise InputError(f"groups needs one entry for each of {version.row_count} rows, not {len(labels)}")
    if len(labels) and not dtype_name(labels.dtype).startswith(("int", "uint", "bool")):
        raise InputTypeError(f"groups must hold integers, not {dtype_name(labels.dtype)}")
    return labels.long() if is_tensor(labels) else labels.astype(np.int64, copy=False)


def _first_depth(k: int) -> int:
    return 3 * k + 16


def _firsts(
    version: DenseVersion, labels: Array, queries: Array, k: int, allowed: Array | None, eligible: int, depth: int
) -> Tally:
    """Up to k groups among each query's best `depth` rows. What follows a query's count is not padding.

    If the labels are on a GPU they are sorted out there, by work that is queued while the search runs.
    """
    depth, xp, parts = min(depth, eligible), version.backend.xp if is_tensor(labels) else np, []
    require_hits(depth, 64)  # one query's may be more than a piece
    step = max(1, HITS_AT_ONCE // max(depth, version.table.spec.dim))
    for start in range(0, len(queries), step):
        some = queries if step >= len(queries) else queries[start : start + step]
        scores, ids = (like(part, labels) for part in nearest(version, allowed, eligible, some, (len(some), depth)))
        first = first_of_each(labels.take(ids), xp)
        picks = xp.argsort(~first, stable=True)[:, :k]
        parts.append((take_along_rows(scores, picks), take_along_rows(ids, picks), first.sum(1)))
    scores, ids, counts = parts[0] if len(parts) == 1 else map(xp.concat, zip(*parts, strict=True))
    return Tally(scores, ids, np.minimum(to_numpy(counts), k))


def _completed(
    version: DenseVersion, labels: Array, queries: Array, k: int, allowed: Array | None, eligible: int, begun: Tally
) -> Tally:
    """Queries share a search for as long as they can: first by looking deeper, then if they found the same groups."""
    require_hits(len(queries) * k, 112)  # three tallies, and the places by which one is copied to another
    backend, found = version.backend, Tally.empty(version, len(queries), k)

    def search(members: NDArray[np.int64], allowed: Array | None, eligible: int, depth: int) -> NDArray[np.int64]:
        """Returns those that may have more groups."""
        if eligible:
            found.extend(members, _firsts(version, labels, queries[members], k, allowed, eligible, depth))
        return members[(found.counts[members] < k) & (depth < eligible)]

    found.extend(np.arange(len(queries)), begun)
    waiting = np.flatnonzero((found.counts < k) & (_first_depth(k) < eligible))
    if len(waiting):
        found.counts[waiting] = 0
        waiting = search(waiting, allowed, eligible, 32 * k + 256)
    if len(waiting):
        of_slot = backend.put(labels)[version.table.rows[: version.slots]]
    while len(waiting):
        alike, unfinished = defaultdict(list), []
        for q, its in zip(waiting, to_numpy(labels[found.ids[waiting]]), strict=True):
            alike[np.sort(its[: found.counts[q]]).tobytes()].append(q)
        for seen, members in alike.items():
            rest = backend.xp.isin(of_slot, backend.put(np.frombuffer(seen, np.int64).copy()), invert=True)
            if allowed is not None:
                rest &= allowed
            unfinished.append(search(np.sort(members), rest, backend.count(rest), 8 * k + 64))
        waiting = np.concatenate(unfinished)
    return found
