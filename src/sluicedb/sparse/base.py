"""What `SparseIndex` and `TextIndex` share: filters, the shape of results, writes and the merging of segments.

An add makes a new segment, and merges the last few so that each segment is several times the size of the next. A
removal only changes a segment's mask, until enough of its rows are gone for a rewrite to pay.
"""

from dataclasses import dataclass

import numpy as np

from sluicedb.backends import choose
from sluicedb.core import checks
from sluicedb.core.arrays import like
from sluicedb.core.errors import InputError, NotFoundError
from sluicedb.core.filters import RowFilter, distinct_rows, eligible_mask, row_mask
from sluicedb.core.memory import require_hits
from sluicedb.core.results import Hits, empty_hits
from sluicedb.core.types import DeviceLike, RowNumbers
from sluicedb.core.versioned import IndexReader, IndexWriter, WriteLock
from sluicedb.sparse.postings import Postings
from sluicedb.sparse.search import BM25, InvertedIndex, TermQueries
from sluicedb.sparse.segment import SparseSegment

MERGE_FACTOR = 4  # each segment is this much larger than the next, so there are few, and a row moves a few times
MIN_SEGMENT_SIZE = 2**12  # a segment with fewer postings and rows is always merged with the next
MAX_DELETED_SHARE = 0.25  # a segment is rewritten when more than this share of its rows with postings are deleted


@dataclass(frozen=True)
class SparseMemory:
    """The memory of a sparse or text index, in bytes on its device unless stated.

    Attributes
    ----------
    postings : int
        The postings of live rows.
    sketches : int
        What speeds up common terms: for each row and such term, a byte on a GPU and two bits on the CPU.
    bookkeeping : int
        Terms, the lengths of texts and the masks of live rows.
    spare : int
        An estimate of the postings of removed rows that have not been cleared out yet.
    scratch : int
        The most that one search takes while it runs, beyond a few times its queries and its result.
    host : int
        What an index on a GPU also keeps on the host, for writes, files and BM25's statistics.
    """

    postings: int
    sketches: int
    bookkeeping: int
    spare: int
    scratch: int
    host: int

    @property
    def total(self) -> int:
        """What the index holds on its device between searches."""
        return self.postings + self.sketches + self.bookkeeping + self.spare


class InvertedReader(IndexReader[InvertedIndex]):
    """The reading side of a sparse or text index."""

    def memory(self) -> SparseMemory:
        """Count the bytes that the index holds, by kind.

        Returns
        -------
        SparseMemory
        """
        version, postings, sketches, bookkeeping, spare, host = self._version, 0, 0, 0, 0, 0
        on_host = version.backend.name == "cpu"
        for segment in version.segments:
            lists, mask = segment.postings.lists, 0 if segment.alive is None else segment.row_count
            stored, whole = 8 * len(lists.rows), mask + sum(each.nbytes for each in segment.postings.arrays().values())
            deleted = int(stored * segment.deleted_share)
            postings, spare = postings + stored - deleted, spare + deleted
            sketches += version.kernels.sketch_bytes(segment.postings.lists_on(version.backend))
            bookkeeping += whole - stored if on_host else mask + lists.lengths.nbytes
            host += 0 if on_host else whole
        return SparseMemory(postings, sketches, bookkeeping, spare, version.kernels.scratch_bytes, host)

    def _search(
        self, queries: TermQueries, given: object, k: int, exclude: RowFilter | None, only: RowFilter | None
    ) -> Hits:
        """Search the current version. The hits are tensors if `given`, the caller's own queries, is one."""
        version, k = self._version, checks.positive(k, "k")
        backend, eligible = version.backend, None
        with backend.guard():
            if (mask := row_mask(backend, version.row_count, exclude, only)) is not None:
                eligible = [
                    eligible_mask(mask[first : first + segment.row_count], segment.mask_on(backend))
                    for first, segment in version.placed
                ]
            scores, ids = version.search(queries, k, eligible)
            (batch, found), width = ids.shape, min(k, version.live)
            if not queries.single and found < width:  # a batch's width does not depend on its queries
                require_hits(batch * (found + width) * (backend.xp is np))
                wider = empty_hits(backend, (batch, width))
                for array, narrow, padding in zip(wider, (scores, ids), (-np.inf, -1), strict=True):
                    array[:, :found], array[:, found:] = narrow, padding
                scores, ids = wider
            scores, ids = like(scores, given), like(ids, given)
            if not queries.single:
                return Hits(scores, ids)
            if found and ids[0, -1] < 0:
                found = int((ids >= 0).sum())
            return Hits(scores[0, :found], ids[0, :found])


class InvertedWriter(InvertedReader, IndexWriter[InvertedIndex]):
    """The writing side of a sparse or text index. It starts empty."""

    def __init__(self, device: DeviceLike, bm25: BM25 | None) -> None:
        backend, chosen = choose(device)
        IndexReader.__init__(self, InvertedIndex(backend, [], bm25), chosen)
        self._write_lock = WriteLock()

    def remove(self, rows: RowNumbers) -> None:
        """Remove rows. Their numbers are not used again.

        Parameters
        ----------
        rows : row numbers or boolean mask
            The rows to remove.

        Raises
        ------
        NotFoundError
            If one of the rows has been removed already. Nothing is removed then.
        RowIndexError
            If one of the rows was never added.
        """
        with self._writing() as version:
            numbers, segments = distinct_rows(rows, version.row_count), []
            for first, segment in version.placed:
                local = numbers[slice(*numbers.searchsorted([first, first + segment.row_count]))] - first
                if segment.alive is not None and not segment.alive[local].all():
                    raise NotFoundError(f"row {first + local[segment.alive[local].argmin()]} has been removed")
                segments.append(segment.mark_deleted(local) if len(local) else segment)
            segments = [SparseSegment.merge([s]) if s.deleted_share > MAX_DELETED_SHARE else s for s in segments]
            self._publish_segments(segments, version.bm25)

    def _append(self, postings: Postings) -> range:
        """Add postings as the last segment, merge it with its neighbours if they are too small, and return its rows."""
        with self._writing() as version:
            rows = range(version.row_count, version.row_count + postings.row_count)
            if rows.stop > checks.MAX_ROWS:
                raise InputError(f"the index would have {rows.stop:,} rows; the limit is {checks.MAX_ROWS:,}")
            if rows:
                kept, tail = list(version.segments), [SparseSegment(postings)]
                while kept and _size(kept[-1]) < max(MIN_SEGMENT_SIZE, MERGE_FACTOR * sum(map(_size, tail))):
                    tail.insert(0, kept.pop())
                self._publish_segments([*kept, SparseSegment.merge(tail) if len(tail) > 1 else tail[0]], version.bm25)
        return rows

    def _publish_segments(self, segments: list[SparseSegment], bm25: BM25 | None) -> None:
        """Put segments on the device and make them the current version. Call this within `_writing`."""
        backend = self._version.backend
        for segment in segments:  # now, so that a lack of memory fails the write and not every later search
            segment.postings.lists_on(backend)
            segment.mask_on(backend)
        self._publish(InvertedIndex(backend, segments, bm25))


def _size(segment: SparseSegment) -> int:
    return len(segment.postings.lists.rows) + segment.row_count
