"""The results of searches and joins."""

from typing import Any, NamedTuple

import numpy as np

from sluicedb.arrays import to_numpy
from sluicedb.tables import Tabular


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

        return pa.table({"left": self.left, "right": self.right, "score": self.scores})


def worst_score(metric: str) -> float:
    return float("inf" if metric == "l2" else "-inf")
