"""The results of searches and joins."""

import math
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from sluicedb.core import memory
from sluicedb.core.arrays import Array, to_numpy
from sluicedb.core.checks import DISTANCES
from sluicedb.core.device import ArrayBackend
from sluicedb.core.tables import Tabular
from sluicedb.core.types import ArrayOrTensor

if TYPE_CHECKING:
    import pyarrow as pa


class _Hits(NamedTuple):
    scores: ArrayOrTensor
    ids: ArrayOrTensor


class _Pairs(NamedTuple):
    left: ArrayOrTensor
    right: ArrayOrTensor
    scores: ArrayOrTensor


class Hits(_Hits, Tabular):
    """The result of a search, best first: NumPy arrays or, for torch queries, tensors. It unpacks as `scores, ids`.

    A batch gives arrays of shape (n_queries, min(k, rows)), padded with id -1 and the worst infinity where a filter
    leaves too few rows. One query gives 1-D arrays without padding.

    Attributes
    ----------
    scores : float32 array
    ids : int64 array
        Row numbers.
    """

    __slots__ = ()

    @property
    def counts(self) -> ArrayOrTensor:
        """How many hits each query has."""
        return (self.ids >= 0).sum(-1)

    def to_arrow(self) -> "pa.Table":
        """Make a table with a row for each hit, and none for padding.

        Returns
        -------
        pyarrow.Table
            The columns are `query` (its position in the batch), `id` and `score`.
        """
        import pyarrow as pa

        scores, ids = (np.atleast_2d(to_numpy(part)) for part in self)
        memory.require(40 * ids.size, "a table of the hits", "use ids and scores as they are")
        real = ids >= 0
        return pa.table({"query": np.nonzero(real)[0], "id": ids[real], "score": scores[real]})


class Pairs(_Pairs, Tabular):
    """Pairs of rows that reach a threshold. It unpacks as `left, right, scores`.

    An index gives NumPy arrays. A collection gives lists of ids and scores, with the closest pair first.

    Attributes
    ----------
    left, right : int64 arrays, or lists of ids
        The left row of a pair has the lower number or, in a collection, was written earlier.
    scores : float32 array, or list of float
    """

    __slots__ = ()

    def to_arrow(self) -> "pa.Table":
        """Make a table with a row for each pair.

        Returns
        -------
        pyarrow.Table
            The columns are `left`, `right` and `score`.
        """
        import pyarrow as pa

        if isinstance(self.left, list) and self.left:  # these lists share their ids, and a table repeats them
            text = sum(len(name.encode()) for side in self[:2] for name in side) if type(self.left[0]) is str else 0
            memory.require(2 * (24 * len(self.left) + text), "a table of the pairs", "make one of each of pair_batches")
        return pa.table({"left": self.left, "right": self.right, "score": self.scores})


def empty_hits(backend: ArrayBackend, shape: tuple[int, ...]) -> tuple[Array, Array]:
    """Allocate scores and ids. Both are counted at once, as neither takes memory until it is filled."""
    if backend.xp is np:
        memory.require_hits(math.prod(shape))
    return backend.empty(shape, "float32"), backend.empty(shape, "int64")


def worst_score(metric: str) -> float:
    """The score that pads hits."""
    return float("inf" if metric in DISTANCES else "-inf")
