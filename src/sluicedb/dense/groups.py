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
from sluicedb.dense.search import Queries, check_queries, nearest
from sluicedb.dense.state import State
from sluicedb.hits import worst_score
from sluicedb.host import require

HITS_AT_ONCE = 2**21


def best_groups(
    state: State, allowed: Array | None, eligible: int, asked: Queries, k: int, groups: Any
) -> tuple[Array, Array]:
    backend, finder = state.backend, _Finder(state, checked_labels(state, groups), asked, min(k, state.live))
    if not eligible:
        check_queries(state, asked.batch)
    # Queries share a search for as long as they can: first by looking deeper, then if they have found the same groups.
    waiting = np.arange(asked.count)
    for depth in (3 * k + 16, 32 * k + 256):
        finder.counts[waiting] = 0
        waiting = finder.extend(waiting, allowed, eligible, depth)
    if len(waiting):
        of_slot = backend.put(finder.labels)[state.table.rows[: state.slots]]
    while len(waiting):
        alike, unfinished = defaultdict(list), []
        for q, labels in zip(waiting, to_numpy(finder.labels[finder.ids[waiting, 1:]]), strict=True):
            alike[frozenset(labels[: finder.counts[q]].tolist())].append(q)
        for found, members in alike.items():
            rest = backend.xp.isin(of_slot, backend.put(np.array(list(found), np.int64)), invert=True)
            if allowed is not None:
                rest &= allowed
            unfinished.append(finder.extend(np.sort(members), rest, backend.count(rest), 8 * k + 64))
        waiting = np.concatenate(unfinished)
    hits = (0, slice(1, 1 + finder.counts[0])) if asked.single else (slice(None), slice(1, -1))
    scores, ids = (finder.xp.asarray(part[hits], copy=True) for part in (finder.scores, finder.ids))
    return scores, ids


def checked_labels(state: State, groups: Any) -> Array:
    labels = checks.selection(groups, "groups")
    if len(labels) != state.row_count:
        raise ValueError(f"groups needs one entry for each of {state.row_count} rows, not {len(labels)}")
    if len(labels) and not dtype_name(labels.dtype).startswith(("int", "uint", "bool")):
        raise TypeError(f"groups must hold integers, not {dtype_name(labels.dtype)}")
    return labels.long() if is_tensor(labels) else labels.astype(np.int64, copy=False)


class _Finder:
    """Each query's best groups so far, between two columns that take the hits that are not wanted.

    They are sorted out on a GPU if the labels are there too, by work that is queued while the search runs.
    """

    def __init__(self, state: State, labels: Array, asked: Queries, k: int) -> None:
        self.state, self.queries, self.k, shape = state, asked.batch, k, (asked.count, k + 2)
        self.xp = xp = state.backend.xp if getattr(labels, "is_cuda", False) else np
        self.labels = to_numpy(labels) if xp is np else state.backend.put(labels)
        require(24 * asked.count * (k + 2) if xp is np else 0)
        self.scores = xp.full(shape, worst_score(state.table.form.metric), dtype=xp.float32, device=self.labels.device)
        self.ids = xp.full(shape, -1, dtype=xp.int64, device=self.labels.device)
        self.counts = np.zeros(asked.count, np.int64)

    def extend(self, members: NDArray[np.int64], allowed: Array | None, eligible: int, depth: int) -> NDArray[np.int64]:
        """Add the groups among some queries' best `depth` rows, and return the queries that may have more."""
        depth = min(depth, eligible)
        step = max(1, HITS_AT_ONCE // max(depth, self.state.table.form.dim))
        for start in range(0, len(members) if depth else 0, step):
            some = members[start : start + step]
            rows, before = like(np.stack([some, self.counts[some]])[:, :, None], self.labels)
            queries = self.queries if len(some) == len(self.queries) else self.queries[some]
            found = nearest(self.state, allowed, eligible, queries, (len(some), depth))
            scores, ids = (like(part, self.labels) for part in found)
            first = first_of_each(self.labels[ids], self.xp)
            reached = first.cumsum(1) + before
            places = (reached * first).clip(max=self.k + 1)
            self.scores[rows, places], self.ids[rows, places] = scores, ids
            self.counts[some] = np.minimum(to_numpy(reached[:, -1]), self.k)
        return members[:0] if depth == eligible else members[self.counts[members] < self.k]


def first_of_each(labels: Array, xp: Any = np) -> Array:
    """Where each value first appears in its row."""
    rows, order = xp.arange(len(labels), device=labels.device)[:, None], xp.argsort(labels, stable=True)
    ordered, first = labels[rows, order], xp.ones_like(labels, dtype=bool)
    first[rows, order[:, 1:]] = ordered[:, 1:] != ordered[:, :-1]
    return first
