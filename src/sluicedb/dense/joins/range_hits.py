"""The result of a range search for a batch: flat arrays, behind a list with the hits of each query."""

import functools
import itertools
import threading
from collections.abc import Callable
from typing import Any

import numpy as np

from sluicedb.core.arrays import Array, is_tensor
from sluicedb.core.results import Hits

# The methods of `list` that read or change its items.
LIST_METHODS = (
    "__add__ __contains__ __delitem__ __eq__ __ge__ __getitem__ __gt__ __iadd__ __imul__ __iter__ __le__ __lt__ "
    "__mul__ __ne__ __repr__ __reversed__ __rmul__ __setitem__ append clear copy count extend index insert pop remove "
    "reverse sort"
)


class RangeHits(list[Hits]):
    """The hits of a range search for a batch: a list with a `Hits` for each query, and the same hits as flat arrays.

    The arrays are NumPy's or, for torch queries, tensors. Each `Hits` is a view of them. Views of tensors can take
    longer to make than the search, so those are made when an item of the list is first read.

    Attributes
    ----------
    scores : float32 array of shape (n_hits,)
        Query by query, and best first for each.
    ids : int64 array of shape (n_hits,)
    counts : int64 array of shape (n_queries,)
        How many hits each query has.
    """

    def __init__(self, scores: Array, ids: Array, counts: Array) -> None:
        self.scores, self.ids, self.counts = scores, ids, counts
        self._filled, self._filling = False, threading.Lock()
        if not is_tensor(ids):
            self._fill()

    @property
    def offsets(self) -> Array:
        """The hits of query q are at `offsets[q]:offsets[q + 1]` of `scores` and `ids`."""
        length = len(self.counts) + 1
        offsets = self.counts.new_zeros(length) if is_tensor(self.counts) else np.zeros(length, np.int64)
        offsets[1:] = self.counts.cumsum(0)
        return offsets

    def _fill(self) -> None:
        with self._filling:
            if self._filled:
                return
            if is_tensor(self.ids):  # one call for all the views takes a fraction of the time of a slice for each
                sizes = self.counts.tolist()
                found = list(map(Hits, self.scores.split(sizes), self.ids.split(sizes))) if sizes else []
            else:
                found = [Hits(self.scores[a:b], self.ids[a:b]) for a, b in itertools.pairwise(self.offsets.tolist())]
            list.extend(self, found)
            self._filled = True

    def __len__(self) -> int:
        return super().__len__() if self._filled else len(self.counts)

    def __radd__(self, other: list[Hits]) -> list[Hits]:
        return other + self.copy()

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.scores, self.ids, self.counts)


def _after_filling(method: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap a method of `list`, which would read the items of both its operands directly."""

    @functools.wraps(method)
    def wrapper(*operands: Any, **options: Any) -> Any:
        for operand in operands:
            if isinstance(operand, RangeHits) and not operand._filled:
                operand._fill()
        return method(*operands, **options)

    return wrapper


for _name in LIST_METHODS.split():
    setattr(RangeHits, _name, _after_filling(getattr(list, _name)))
