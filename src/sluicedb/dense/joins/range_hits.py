"""The result of a range search for a batch: flat arrays, behind a list with the hits of each query."""

import functools
import itertools
import threading
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np

from sluicedb.core.arrays import Array, is_tensor, to_numpy
from sluicedb.core.results import Hits, require_sparse_hits, sparse_hits

if TYPE_CHECKING:
    from scipy.sparse import csr_array

# The methods of `list` that read or change its items.
READING = (
    "__add__ __contains__ __eq__ __ge__ __getitem__ __gt__ __iter__ __le__ __lt__ __mul__ __ne__ __repr__ "
    "__reversed__ __rmul__ copy count index"
)
CHANGING = "__delitem__ __iadd__ __imul__ __setitem__ append clear extend insert pop remove reverse sort"


class RangeHits(list[Hits]):
    """The hits of a range search for a batch: a list with a `Hits` for each query, and the same hits as flat arrays.

    The arrays are NumPy's or, for torch queries, tensors. Each `Hits` is a view of them. Views of tensors can take
    longer to make than the search, so those are made when an item of the list is first read. Changing the list does not
    change the arrays.

    Attributes
    ----------
    scores : float32 array of shape (n_hits,)
        Query by query, and best first for each.
    ids : int64 array of shape (n_hits,)
    counts : int64 array of shape (n_queries,)
        How many hits each query has.
    """

    def __new__(cls, *arguments: Any, **named: Any) -> Any:
        """Code that rebuilds a list as `type(found)(items)`, as `dataclasses.asdict` does, gets a plain one."""
        return list(*arguments) if len(arguments) < 2 and not named else super().__new__(cls)

    def __init__(self, scores: Array, ids: Array, counts: Array) -> None:
        self.scores, self.ids, self.counts = scores, ids, counts
        self._filled, self._changed, self._filling = False, False, threading.Lock()
        if not is_tensor(ids):
            self._fill()

    @property
    def offsets(self) -> Array:
        """The hits of query q are at `offsets[q]:offsets[q + 1]` of `scores` and `ids`."""
        length = len(self.counts) + 1
        offsets = self.counts.new_zeros(length) if is_tensor(self.counts) else np.zeros(length, np.int64)
        offsets[1:] = self.counts.cumsum(0)
        return offsets

    def to_scipy(self, columns: int | None = None) -> "csr_array":
        """Make a sparse matrix of the scores, with a row for each query and a column for each id.

        Parameters
        ----------
        columns : int, optional
            As for `Hits.to_scipy`.

        Returns
        -------
        scipy.sparse.csr_array
        """
        require_sparse_hits(len(self.ids))
        scores, ids = (to_numpy(values).copy() for values in (self.scores, self.ids))  # SciPy sorts a matrix in place
        return sparse_hits(scores, ids, to_numpy(self.counts), columns)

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
        return (list, (self.copy(),)) if self._changed else (type(self), (self.scores, self.ids, self.counts))


def _after_filling(method: Callable[..., Any], changes: bool) -> Callable[..., Any]:
    """Wrap a method of `list`, which would read the items of both its operands directly."""

    @functools.wraps(method)
    def wrapper(*operands: Any, **options: Any) -> Any:
        for operand in operands:
            if isinstance(operand, RangeHits) and not operand._filled:
                operand._fill()
        if changes:
            operands[0]._changed = True
        return method(*operands, **options)

    return wrapper


for _name in f"{READING} {CHANGING}".split():
    setattr(RangeHits, _name, _after_filling(getattr(list, _name), _name in CHANGING.split()))
