"""The results of searches and joins."""

import math
from typing import Any, NamedTuple

import numpy as np

from sluicedb.core import memory
from sluicedb.core.arrays import Array, to_numpy
from sluicedb.core.device import ArrayBackend
from sluicedb.core.tables import Tabular


class _Hits(NamedTuple):
    scores: Any
    ids: Any


class _Pairs(NamedTuple):
    left: Any
    right: Any
    scores: Any


class Hits(_Hits, Tabular):
    """Scores (float32) and ids (int64), best first, as NumPy arrays or, for torch queries, tensors.

    A batch gives [queries, min(k, rows)], padded with id -1 and the worst infinity where a filter leaves too few rows.
    One query gives 1-D arrays without padding.
    """

    __slots__ = ()

    @property
    def counts(self) -> Any:
        """How many hits each query has."""
        return (self.ids >= 0).sum(-1)

    def to_arrow(self) -> Any:
        """A row for each hit, and none for padding: `query` (its place in the batch), `id` and `score`."""
        import pyarrow as pa

        scores, ids = (np.atleast_2d(to_numpy(part)) for part in self)
        memory.require(40 * ids.size, "a table of the hits", "use ids and scores as they are")
        real = ids >= 0
        return pa.table({"query": np.nonzero(real)[0], "id": ids[real], "score": scores[real]})


class Pairs(_Pairs, Tabular):
    """Pairs of row numbers (int64) with `left < right`, and their scores (float32), as NumPy arrays.

    A collection gives lists instead, of ids and scores, the closest first. The left id of a pair was written earlier.
    """

    __slots__ = ()

    def to_arrow(self) -> Any:
        """A row for each pair: `left`, `right` and `score`."""
        import pyarrow as pa

        if isinstance(self.left, list) and self.left:  # these lists share their ids, and a table repeats them
            text = sum(len(name.encode()) for side in self[:2] for name in side) if type(self.left[0]) is str else 0
            memory.require(2 * (24 * len(self.left) + text), "a table of the pairs", "make one of each of pair_batches")
        return pa.table({"left": self.left, "right": self.right, "score": self.scores})


def empty_hits(backend: ArrayBackend, shape: tuple[int, ...]) -> tuple[Array, Array]:
    """Scores and ids to fill in. They are counted together, because memory is not taken until it is written to."""
    if backend.xp is np:
        memory.require_hits(math.prod(shape))
    return backend.empty(shape, "float32"), backend.empty(shape, "int64")


def worst_score(metric: str) -> float:
    return float("inf" if metric == "l2" else "-inf")
