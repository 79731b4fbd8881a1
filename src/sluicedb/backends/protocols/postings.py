"""What sparse and text search need from a backend.

A row's score is a float64 sum over the terms that it shares with the query, in the query's order and with no fused
multiply-add, rounded to float32. A term adds `weight * value` or, under BM25,
`weight * (value / (value + (base + slope * length)))`.

The terms of all the queries of a batch lie end to end, so "query terms" counts a term once for each query that has it.
"""

from typing import Any, NamedTuple, Protocol

from sluicedb.core.arrays import Array

LengthNorm = tuple[float, float]  # BM25's base, k1 * (1 - b), and its slope, k1 * b / mean length


class PostingLists(NamedTuple):
    """A segment's posting lists, on the host. Each term has a list of the rows that hold it, in ascending order."""

    row_count: int  # rows are numbered from 0 within the segment
    starts: Array  # int64 [terms + 1]: where each list starts in `rows` and `values`
    rows: Array  # int32 [postings]
    values: Array  # float32 [postings]: the row's weight for the term, or how often the text has it
    extremes: Array  # float32 [terms, 2]: the highest value, then the lowest value or, for texts, length / value
    lengths: Array  # int32 [row_count]: each text's tokens, or -1 for a row without a text. Empty for vectors


class SegmentScan(NamedTuple):
    """One segment's share of a search."""

    lists: Any  # the result of `PostingsKernels.prepare`
    first_id: int  # the id to report for the segment's row 0
    eligible: Array | None  # bool [row_count], on the device: the rows that may be hits. None stands for all
    list_ids: Array  # int64 [query terms], on the host: each term's list in this segment, or -1


class SparseJob(NamedTuple):
    """A batch of queries, on the host."""

    pointers: Array  # int64 [queries + 1]: query i has the terms from pointers[i] up to pointers[i + 1]
    weights: Array  # float64 [query terms]
    length_norm: LengthNorm  # not used for vectors
    k: int
    postings: int  # about how many postings the lists of all the query terms hold


class PostingsKernels(Protocol):
    """The `Kernels` class of a backend's `postings` package."""

    scratch_bytes: int  # the most that a search takes, beyond a few times the size of its queries and its result

    def prepare(self, lists: PostingLists) -> Any:
        """Put lists on the device in the form that `search` takes, ready for any thread and stream."""

    def sketch_bytes(self, prepared: Any) -> int:
        """The bytes that `prepare` added to speed up common terms, beyond a copy of the rows, values and lengths."""

    def search(self, scans: list[SegmentScan], job: SparseJob) -> tuple[Array, Array]:
        """Scores and ids, [queries, k], padded with minus infinity and -1. It returns once the lists have been read."""
