"""Hits as flat arrays, and the one way to merge and to group them.

A row scores the same bits in any segment or shard. Those are in order of row, so a stable merge by score gives what
one index of all the rows would.
"""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from sluicedb.core.arrays import Array, is_tensor, to_numpy
from sluicedb.core.checks import DISTANCES
from sluicedb.core.results import Hits, worst_score


class FlatHits(NamedTuple):
    """The hits of a batch with no padding, by query and then best first, unless whoever makes them says otherwise."""

    queries: Array  # each hit's query, as its position in the batch
    scores: Array  # float32
    ids: Array  # int64

    @classmethod
    def from_padded(cls, scores: Array, ids: Array, first_id: int = 0) -> "FlatHits":
        """Flatten the [queries, k] answer of an index whose row 0 has the id `first_id`."""
        scores, ids = to_numpy(scores), to_numpy(ids)
        real = ids >= 0
        return cls(real.nonzero()[0], scores[real], ids[real] + first_id)

    def to_padded(self, count: int, k: int, metric: str) -> Hits:
        """Lay out the hits of `count` queries, none of which has more than k, as [count, k]."""
        hits = padding(count, k, metric)
        places = self.queries, ranks(self.queries)
        hits.scores[places], hits.ids[places] = self.scores, self.ids
        return hits

    def take(self, which: Any) -> "FlatHits":
        """The hits that a mask, a slice or an array of positions picks."""
        return FlatHits(self.queries[which], self.scores[which], self.ids[which])

    def first(self, k: int) -> "FlatHits":
        """Each query's first k hits."""
        return self if k >= len(self.queries) else self.take(ranks(self.queries) < k)

    def best_of_groups(self, labels: NDArray[np.int64]) -> "FlatHits":
        """Each query's first hit with each label. `labels` has a number for each hit, from 0 and below 2**32.

        Each pair of a query and a label is compared as one int64, with the label in the low 32 bits.
        """
        return self.take(first_of_each((self.queries << 32 | labels)[None])[0])


NO_HITS = FlatHits(np.empty(0, np.int64), np.empty(0, np.float32), np.empty(0, np.int64))


def padding(count: int, k: int, metric: str) -> Hits:
    """[count, k] hits that are all padding."""
    return Hits(np.full((count, k), worst_score(metric), np.float32), np.full((count, k), -1, np.int64))


def concatenate(parts: Iterable[FlatHits]) -> FlatHits:
    """Put hits end to end, without ordering them."""
    return FlatHits(*map(np.concatenate, zip(NO_HITS, *parts, strict=True)))


def merge(parts: Sequence[FlatHits], metric: str) -> FlatHits:
    """Merge the ordered hits of several segments or shards. Of equal scores, the earlier part's come first."""
    if len(parts) < 2:
        return parts[0] if parts else NO_HITS
    hits = concatenate(parts)
    return hits.take(np.argsort((hits.queries << 32) + score_keys(hits.scores, metric), stable=True))


def without_self(scores: Array, ids: Array, rows: Array, xp: Any = np) -> Hits:
    """From the k + 1 best hits of each of `rows`, drop the row itself or, if it is not among them, the last hit."""
    past_itself = xp.cumsum(ids == rows[:, None], 1)[:, :-1] > 0
    return Hits(*(xp.where(past_itself, values[:, 1:], values[:, :-1]) for values in (scores, ids)))


def score_keys(scores: Array, metric: str, xp: Any = np) -> Array:
    """Turn float32 scores into int64 keys, within the range of int32, that are lower for better scores.

    Read as int32, positive floats are in order and negative ones in reverse. Flipping the low 31 bits of the negative
    ones puts all in order.
    """
    bits = (scores + 0 if metric in DISTANCES else 0 - scores).view(xp.int32)  # either makes -0.0 tie with 0.0
    return xp.asarray(bits ^ (bits >> 31 & 0x7FFFFFFF), dtype=xp.int64)


def ranks(queries: NDArray[np.int64]) -> NDArray[np.int64]:
    """Each hit's place among its query's, from 0. The hits are sorted by query."""
    return np.arange(len(queries)) - queries.searchsorted(queries)


def first_group_depth(k: int) -> int:
    """How many rows a search for the k best groups asks for at first. That is usually enough to hold k groups."""
    return 3 * k + 16


def first_of_each(labels: Array, xp: Any = np) -> Array:
    """For [queries, hits] labels, mark where each label first appears in its row. This is the step that groups hits."""
    order = xp.argsort(labels, stable=True)
    ordered, first = take_along_rows(labels, order), xp.ones_like(labels, dtype=bool)
    changes = order[:, 1:], ordered[:, 1:] != ordered[:, :-1]
    if xp is np:
        np.put_along_axis(first, *changes, 1)
    else:
        first.scatter_(1, *changes)
    return first


def take_along_rows(values: Array, at: Array) -> Array:
    """`np.take_along_axis` on axis 1, for NumPy arrays and tensors."""
    return values.gather(1, at) if is_tensor(values) else np.take_along_axis(values, at, 1)
