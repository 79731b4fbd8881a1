"""What sparse and text search need from a backend.

A row's score is a float64 sum over the terms that it shares with the query, in the query's order and with no fused
multiply-add, rounded to float32. A term adds `weight * value` or, under BM25,
`weight * (value / (value + (base + slope * length)))`.
"""

from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from sluicedb.core.arrays import Array


class Lists(NamedTuple):
    """For each term, the rows that hold it, in ascending order. The rows are numbered from 0."""

    row_count: int
    starts: Array  # int64 [terms + 1]
    rows: Array  # int32
    values: Array  # float32: weights, or how often a text has the term
    peaks: Array  # float32 [terms, 2]: the highest value, then the lowest value or, for texts, length / value
    lengths: Array  # int32: each text's tokens, or -1 for a row without one. Empty for vectors


class Scan(NamedTuple):
    """One set of lists in a search."""

    held: Any  # from `Kernels.hold`
    first: int  # the id of its row 0
    allowed: Array | None  # a boolean for each row
    places: NDArray[np.int64]  # for each entry of the queries, the term's list or -1


class Request(NamedTuple):
    """A batch of queries, on the host. Query i has the entries from `pointers[i]` up to `pointers[i + 1]`."""

    pointers: NDArray[np.int64]
    weights: NDArray[np.float64]
    formula: tuple[float, float]  # BM25's base and slope
    k: int
    postings: int  # about how many its entries' lists hold in all


class Kernels(Protocol):
    scratch_bytes: int  # the most that a search takes, beyond a few times the size of its queries and its result

    def hold(self, lists: Lists) -> Any:
        """The host's lists as `search` takes them, ready for any thread and stream."""

    def sketch_bytes(self, held: Any) -> int:
        """What `hold` made beyond a copy of the rows, values and lengths."""

    def search(self, scans: list[Scan], request: Request) -> tuple[Array, Array]:
        """Scores and ids, [queries, k], padded with minus infinity and -1. It returns once the lists have been read."""
