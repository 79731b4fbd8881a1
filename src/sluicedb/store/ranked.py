"""The hits of a batch of queries, and how those of several parts become one list.

A row scores the same bits in any part, and positions are in write order, so ranking by score and then by position
gives what one index of all the rows would.
"""

from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from sluicedb.core.arrays import Array, to_numpy
from sluicedb.sparse.fusion import ranks
from sluicedb.store.ids import Positions
from sluicedb.store.kinds import Column, whole

Scores = NDArray[np.float32]

RANKED_BYTES = 96  # a hit of one part, and the room to merge it with those of the others


class Ranked(NamedTuple):
    """Flat arrays, by query and then best first."""

    queries: Positions
    scores: Scores
    positions: Positions

    @classmethod
    def unpadded(cls, scores: Array, rows: Array, start: int = 0) -> "Ranked":
        """From an index's answer to a batch."""
        scores, rows = to_numpy(scores), to_numpy(rows)
        real = rows >= 0
        return cls(real.nonzero()[0], scores[real], rows[real] + start)

    def at(self, places: Any) -> "Ranked":
        return Ranked(self.queries[places], self.scores[places], self.positions[places])

    def first(self, k: int) -> "Ranked":
        """Each query's first k."""
        return self if k >= len(self.queries) else self.at(ranks(self.queries) < k)

    def best_of_groups(self, values: Column) -> "Ranked":
        """Each query's first hit with each value. There is a value for each hit."""
        groups = numbered(values)
        return self.at(np.sort(np.unique(self.queries * (2 * len(groups)) + groups, return_index=True)[1]))


NO_HITS = Ranked(np.empty(0, np.int64), np.empty(0, np.float32), np.empty(0, np.int64))


def joined(found: Iterable[Ranked]) -> Ranked:
    """End to end, and so not yet in order."""
    return Ranked(*map(np.concatenate, zip(NO_HITS, *found, strict=True)))


def merged(found: list[Ranked], metric: str) -> Ranked:
    """The hits of parts, which come in write order."""
    if len(found) < 2:
        return found[0] if found else NO_HITS
    hits = joined(found)
    return hits.at(np.lexsort((loss(hits.scores, metric), hits.queries)))  # stable, so ties stay in write order


def loss(scores: Scores, metric: str) -> Scores:
    return scores if metric == "l2" else -scores


def numbered(values: Column) -> Positions:
    """A number for each distinct value, below twice their count. Each null gets one of its own."""
    values = whole(values)
    if values.type == pa.float64():
        values = pc.add(values, 0.0)  # -0.0 becomes 0.0
    numbers = values.dictionary_encode().indices.fill_null(-1).to_numpy().astype(np.int64)
    return np.where(numbers < 0, len(numbers) + np.arange(len(numbers)), numbers)
