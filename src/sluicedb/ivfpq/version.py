"""An IVFPQ index as of one write, and the choice of how to search it."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple, Self

import numpy as np

from sluicedb.backends.protocols.backend import Backend
from sluicedb.core import checks
from sluicedb.core.arrays import Array, to_numpy
from sluicedb.core.errors import InputError
from sluicedb.core.progress import progress
from sluicedb.core.sizes import cdiv
from sluicedb.core.vectors import BadRow
from sluicedb.core.versioned import lazy
from sluicedb.dense.search import nearest
from sluicedb.dense.version import DenseVersion
from sluicedb.ivfpq import search
from sluicedb.ivfpq.lists import InvertedLists
from sluicedb.ivfpq.pages import Int64s
from sluicedb.ivfpq.search import ScoresAndIds
from sluicedb.ivfpq.tuned_search import TunedLevel, TunedSearch, in_host_batches
from sluicedb.ivfpq.tuning import CODES_PER_CANDIDATE

FEW_ROWS = 4096  # a filter that leaves at most this many rows may be answered from the kept vectors alone


class TuningRecord(NamedTuple):
    """What `tune` found, and which rows it measured."""

    levels: tuple[TunedLevel, ...]
    row_count: int  # rows from this number on were added later
    sizes: Int64s  # how many rows each list had
    remaining: Int64s | None = None  # how many of those are still live, or None if all are

    def remove(self, lists: InvertedLists, rows: Int64s) -> Self:
        """Count the removal of some rows, which are still live in `lists`."""
        removed = np.bincount(lists.locate(rows[rows < self.row_count])[0], minlength=len(self.sizes))
        return self._replace(remaining=(self.sizes if self.remaining is None else self.remaining) - removed)


class EligibleRows(NamedTuple):
    """The live rows that a search may return."""

    mask: Array | None  # a boolean for each row number, or None for all the live rows
    total: int


@dataclass(frozen=True)
class IVFPQVersion:
    """The lists, the kept vectors and the default settings. Its searches return padded hits, and raise BadQuery."""

    lists: InvertedLists
    vectors: DenseVersion  # it has no sketches, and no rows unless `keeps_vectors`
    keeps_vectors: bool
    probes: int
    refine: int  # 0 for no rescoring
    tuning: TuningRecord | None = None

    @property
    def backend(self) -> Backend:
        return self.vectors.backend

    @property
    def row_count(self) -> int:
        return self.lists.row_count

    @property
    def live(self) -> int:
        return self.lists.live

    def append(self, batches: Iterable[Array]) -> Self:
        """Encode and add the rows of some 2-D arrays. Raises InputError for a row that is not valid."""
        coder, vectors, encoded, done = self.lists.coder, self.vectors, [], 0
        for batch in filter(len, batches):
            try:
                vectors = vectors.append(batch) if self.keeps_vectors else vectors
                with progress("Encoding", len(batch)) as advance:
                    encoded.append(coder.encode(batch, advance))
            except BadRow as bad:
                dtype = vectors.spec.dtype if self.keeps_vectors else "float32"
                raise bad_row_error(batch[bad.position], done + bad.position, dtype, coder.spec.metric) from None
            done += len(batch)
        if not encoded:
            return self
        concatenate = self.backend.xp.concatenate
        list_ids, codes = encoded[0] if len(encoded) == 1 else map(concatenate, zip(*encoded, strict=True))
        del encoded  # before the pages are allocated
        return replace(self, lists=self.lists.append(list_ids, codes), vectors=vectors)

    def search(self, queries: Array, k: int, probes: int | None, refine: int, rows: EligibleRows) -> ScoresAndIds:
        """Search with fixed settings. Without `probes`, the default is scaled to suit the filter."""
        if probes is None:
            if refine and self._are_few(rows):
                return self._search_exactly(k, rows, queries)
            # A filter leaves fewer rows in each list, and the nearest of them further away.
            probes = cdiv(self.probes * self.lists.live, rows.total) if rows.total else 1
        if refine and rows.total:
            return search.search_and_rescore(self.lists, self.vectors, queries, k, k * refine, probes, *rows)
        return search.search_until_full(self.lists, queries, k, probes, *rows)

    def search_tuned(self, queries: Array, k: int, rows: EligibleRows) -> ScoresAndIds:
        """Search at the tuned recall. Rows added since tuning may be of any kind, so they are searched exactly."""
        assert self.tuning is not None
        levels, measured_row_count, sizes, remaining = self.tuning
        live_shares = None if remaining is None else np.maximum(remaining, sizes == 0) / np.maximum(sizes, 1)
        if self.row_count == measured_row_count or not self.keeps_vectors:
            measured, older, newer = EligibleRows(None, self.live), rows, None
        else:
            measured, added = self._measured_and_added_rows
            older, newer = self._intersect(measured, rows), self._intersect(added, rows)
        allowed, exact = None if rows.mask is None else older.mask, partial(self._search_exactly, k, older)
        tuned = TunedSearch(
            self.lists, self.vectors, k, allowed, older.total, exact, measured.total, measured.mask, live_shares
        )
        if newer is None:
            return tuned.run(levels, queries)

        def search_both(batch: Array) -> ScoresAndIds:
            """Both results are padded already. Flattening them for `core.ranking.merge` would slow a small search."""
            found = tuned.run(levels, batch), map(to_numpy, self._search_exactly(k, newer, batch))
            scores, ids = map(np.hstack, zip(*found, strict=True))
            best = (scores if self.vectors.spec.metric == "l2" else -scores).argsort(axis=1, kind="stable")[:, :k]
            return np.take_along_axis(scores, best, 1), np.take_along_axis(ids, best, 1)

        return in_host_batches(search_both, queries, k, 2 * k)

    def _search_exactly(self, k: int, rows: EligibleRows, queries: Array) -> ScoresAndIds:
        """Find the exact best k or, if the vectors are not kept, the best k codes in all the lists."""
        if not self.keeps_vectors:
            return search.search_until_full(self.lists, queries, k, self.lists.list_count, *rows)
        if self._are_few(rows):
            return search.search_rows(self.vectors, queries, self.backend.xp.where(rows.mask)[0], k)
        self.vectors.require_checked_kernels()
        return nearest(self.vectors, *self.vectors.eligible(None, rows.mask), queries, (len(queries), k))

    def _are_few(self, rows: EligibleRows) -> bool:
        """Whether a filter leaves so few rows that scoring them all is faster than a scan."""
        return rows.mask is not None and 0 < rows.total <= min(FEW_ROWS, self.live // CODES_PER_CANDIDATE)

    def _intersect(self, some: EligibleRows, rows: EligibleRows) -> EligibleRows:
        return some if rows.mask is None else EligibleRows(mask := rows.mask & some.mask, self.backend.count(mask))

    @lazy
    def _measured_and_added_rows(self) -> tuple[EligibleRows, EligibleRows]:
        """The live rows that tuning measured, and those that were added after it."""
        assert self.tuning is not None
        backend, live = self.backend, self.lists.live_mask
        measured = live & (backend.xp.arange(len(live), device=live.device) < self.tuning.row_count)
        added, count = live ^ measured, backend.count(measured)
        backend.wait()
        return EligibleRows(measured, count), EligibleRows(added, self.live - count)


def bad_row_error(vector: Array, position: int, dtype: str, metric: str) -> InputError:
    """The error for a vector that cannot be added, which says what is wrong with it."""
    return InputError(f"vectors[{position}] {checks.fault(vector, dtype, metric)}. Nothing was added.")
