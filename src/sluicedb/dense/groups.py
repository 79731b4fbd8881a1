"""The best row of each of the k best groups, found by plain searches.

The groups among a query's best rows are its best groups, in order. If they are too few, a further search leaves them
out altogether, so every round finds at least one more, however many of the top rows one group holds.
"""

from collections import defaultdict
from typing import Any

import numpy as np
from numpy.typing import NDArray

from sluicedb import checks
from sluicedb.arrays import Array, dtype_name, is_tensor, like, to_numpy
from sluicedb.dense.filters import count_true
from sluicedb.dense.search import Queries, check_queries, nearest
from sluicedb.dense.state import State
from sluicedb.hits import worst_score
from sluicedb.host import require

HITS_AT_ONCE = 2**21


def best_groups(
    state: State, allowed: Array | None, eligible: int, asked: Queries, k: int, groups: Any
) -> tuple[Array, Array]:
    finder = _Finder(state, checked_labels(state, groups), asked, min(k, state.live))
    if not eligible:
        check_queries(state, asked.batch)
    # Queries share a search for as long as they can: first by looking deeper, then if they have found the same groups.
    waiting = np.arange(asked.count)
    for depth in (3 * k + 16, 32 * k + 256):
        finder.counts[waiting] = 0
        waiting = finder.extend(waiting, allowed, eligible, depth)
    if len(waiting):
        backend = state.backend
        of_slot = backend.put(finder.labels)[state.table.rows[: state.slots]]
    while len(waiting):
        alike, unfinished = defaultdict(list), []
        for q in waiting:
            alike[frozenset(finder.found[q, : finder.counts[q]].tolist())].append(q)
        for found, members in alike.items():
            rest = backend.xp.isin(of_slot, backend.put(np.array(list(found), np.int64)), invert=True)
            if allowed is not None:
                rest &= allowed
            unfinished.append(finder.extend(np.sort(members), rest, count_true(backend, rest), 8 * k + 64))
        waiting = np.concatenate(unfinished)
    if asked.single:
        return finder.scores[0, : finder.counts[0]], finder.ids[0, : finder.counts[0]]
    return finder.scores, finder.ids


def checked_labels(state: State, groups: Any) -> Array:
    labels = checks.selection(groups, "groups")
    if len(labels) != state.row_count:
        raise ValueError(f"groups needs one entry for each of {state.row_count} rows, not {len(labels)}")
    if len(labels) and not dtype_name(labels.dtype).startswith(("int", "uint", "bool")):
        raise TypeError(f"groups must hold integers, not {dtype_name(labels.dtype)}")
    return labels.long() if is_tensor(labels) else labels.astype(np.int64, copy=False)


class _Finder:
    """Each query's best groups so far, on the host."""

    def __init__(self, state: State, labels: Array, asked: Queries, k: int) -> None:
        self.state, self.labels, self.queries, self.k = state, labels, asked.batch, k
        require(20 * asked.count * k)
        self.scores = np.full((asked.count, k), worst_score(state.table.form.metric), np.float32)
        self.ids, self.found = np.full((asked.count, k), -1, np.int64), np.zeros((asked.count, k), np.int64)
        self.counts = np.zeros(asked.count, np.int64)

    def extend(self, members: NDArray[np.int64], allowed: Array | None, eligible: int, depth: int) -> NDArray[np.int64]:
        """Add the groups among some queries' best `depth` rows, and return the queries that may have more."""
        depth = min(depth, eligible)
        step = max(1, HITS_AT_ONCE // max(depth, self.state.table.form.dim))
        for start in range(0, len(members) if depth else 0, step):
            some = members[start : start + step]
            queries = self.queries if len(some) == len(self.queries) else self.queries[some]
            scores, ids = nearest(self.state, allowed, eligible, queries, (len(some), depth))
            labels = self.labels[like(ids, self.labels)]  # queued before anything waits for the search
            scores, ids, labels = map(to_numpy, (scores, ids, labels))
            first = first_of_each(labels)
            places = self.counts[some, None] + first.cumsum(axis=1) - 1
            q, at = np.nonzero(first & (places < self.k))
            into = some[q], places[q, at]
            self.scores[into], self.ids[into], self.found[into] = scores[q, at], ids[q, at], labels[q, at]
            self.counts[some] = np.minimum(places[:, -1] + 1, self.k)
        return members[:0] if depth == eligible else members[self.counts[members] < self.k]


def first_of_each(labels: NDArray[Any]) -> NDArray[np.bool_]:
    """Where each value first appears in its row."""
    order = labels.argsort(axis=1, stable=True)
    ordered, starts = np.take_along_axis(labels, order, axis=1), np.ones(labels.shape, bool)
    starts[:, 1:] = ordered[:, 1:] != ordered[:, :-1]
    first = np.empty_like(starts)
    np.put_along_axis(first, order, starts, axis=1)
    return first
