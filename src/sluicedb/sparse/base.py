"""What the sparse index and the text index share: versions, filters, writes and memory."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NoReturn

import numpy as np

from sluicedb.core import checks
from sluicedb.core.arrays import like
from sluicedb.core.device import Device
from sluicedb.core.errors import InputError, InputTypeError, NotFoundError
from sluicedb.core.filters import distinct_rows, row_mask
from sluicedb.core.memory import require_hits
from sluicedb.core.results import Hits, empty_hits
from sluicedb.core.rowset import RowSet
from sluicedb.core.versioned import WriteLock
from sluicedb.sparse.postings import Postings
from sluicedb.sparse.search import InvertedIndex, TermQueries
from sluicedb.sparse.segment import SparseSegment

GROWTH = 4  # each part is this much larger than the next, so there are few, and a row moves a few times
SMALL = 2**12  # a part with fewer postings always takes in the next
DEAD_SHARE = 0.25  # a part is rewritten when more than this share of the rows that it holds are removed


@dataclass(frozen=True)
class SparseMemory:
    """Bytes on an index's device."""

    postings: int
    sketches: int  # for each row and common term, a byte on a GPU and two bits on the CPU
    bookkeeping: int  # terms, lengths and tombstones
    spare: int  # about how many are those of removed rows that have not been cleared out yet
    scratch: int  # the most that one search takes while it runs, beyond a few times its queries and its result
    host: int  # what an index on a GPU keeps on the host too, for writes, files and BM25's statistics

    @property
    def total(self) -> int:
        """What the index holds on its device between searches."""
        return self.postings + self.sketches + self.bookkeeping + self.spare


class Reader:
    """A version is a `Corpus`, which never changes. A write makes another, and publishes it with one assignment."""

    def __init__(self, corpus: InvertedIndex, device: Device) -> None:
        self._corpus, self._device = corpus, device

    @property
    def device(self) -> Device:
        """Where the index lives, such as "cpu" or "cuda:0". Its `reason` says why."""
        return self._device

    @property
    def row_count(self) -> int:
        """How many rows were ever added, which is the length of a mask."""
        return self._corpus.row_count

    def __len__(self) -> int:
        return self._corpus.live

    def __reduce__(self) -> NoReturn:
        raise InputTypeError("an index cannot be pickled or copied; use save and load, or snapshot")

    def row_set(self) -> RowSet:
        """An empty set of row numbers on the index's device, for `exclude` and `only`."""
        return RowSet(self._corpus.backend, lambda: self.row_count)

    def memory(self) -> SparseMemory:
        """The bytes that the index holds, by kind."""
        corpus, postings, spare, bookkeeping, host = self._corpus, 0, 0, 0, 0
        on_host = corpus.backend.name == "cpu"
        for part in corpus.parts:
            lists, mask = part.postings.lists, 0 if part.alive is None else part.count
            entries, whole = 8 * len(lists.rows), mask + sum(item.nbytes for item in part.postings.arrays().values())
            dead = int(entries * part.waste)
            postings, spare = postings + entries - dead, spare + dead
            bookkeeping += whole - entries if on_host else mask + lists.lengths.nbytes
            host += 0 if on_host else whole
        sketches = sum(corpus.kernels.sketch_bytes(part.postings.on(corpus.backend)) for part in corpus.parts)
        return SparseMemory(postings, sketches, bookkeeping, spare, corpus.kernels.scratch_bytes, host)

    def _search(self, queries: TermQueries, given: Any, k: int, exclude: Any, only: Any) -> Hits:
        corpus, k = self._corpus, checks.positive(k, "k")
        backend, allowed = corpus.backend, None
        with backend.guard():
            if exclude is not None or only is not None:
                mask = row_mask(backend, corpus.row_count, exclude, only)
                allowed = [mask[at : at + part.count] for at, part in zip(corpus.firsts, corpus.parts, strict=True)]
            scores, ids = corpus.search(queries, k, allowed)
            (batch, found), width = ids.shape, min(k, corpus.live)
            if not queries.single and found < width:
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


class Writer(Reader):
    def __init__(self, corpus: InvertedIndex, device: Device) -> None:
        Reader.__init__(self, corpus, device)
        self._write_lock = WriteLock()

    def remove(self, rows: Any) -> None:
        """Remove rows. Their numbers are not used again. Raises KeyError for one that is gone already."""
        with self._writing() as corpus:
            numbers, parts = distinct_rows(rows, corpus.row_count), []
            for first, part in zip(corpus.firsts, corpus.parts, strict=True):
                mine = numbers[slice(*numbers.searchsorted([first, first + part.count]))] - first
                if part.alive is not None and not part.alive[mine].all():
                    raise NotFoundError(f"row {first + mine[part.alive[mine].argmin()]} has been removed")
                parts.append(part.without(mine) if len(mine) else part)
            self._publish([SparseSegment.joined([part]) if part.waste > DEAD_SHARE else part for part in parts])

    def _append(self, postings: Postings) -> range:
        with self._writing() as corpus:
            rows = range(corpus.row_count, corpus.row_count + postings.count)
            if rows.stop > checks.MAX_ROWS:
                raise InputError(f"the index would have {rows.stop:,} rows; the limit is {checks.MAX_ROWS:,}")
            if rows:
                parts = [*corpus.parts, SparseSegment(postings)]
                first, size = len(parts) - 1, _size(parts[-1])
                while first and _size(parts[first - 1]) < max(SMALL, GROWTH * size):
                    first, size = first - 1, size + _size(parts[first - 1])
                self._publish(
                    parts if first == len(parts) - 1 else [*parts[:first], SparseSegment.joined(parts[first:])]
                )
        return rows

    @contextmanager
    def _writing(self) -> Iterator[InvertedIndex]:
        with self._write_lock.held(), self._corpus.backend.guard():
            yield self._corpus

    def _publish(self, parts: list[SparseSegment]) -> None:
        backend = self._corpus.backend
        for part in parts:  # now, so that a lack of memory fails the write and not every later search
            part.postings.on(backend)
            part.mask_on(backend)
        self._corpus = InvertedIndex(backend, parts, self._corpus.bm25)


def _size(part: SparseSegment) -> int:
    return len(part.postings.lists.rows) + part.count
