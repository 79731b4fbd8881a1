"""Translate between a store's row numbers, which never change, and Faiss's ids.

Three numbers can name a vector. Its *row* counts all the vectors that were added before it. Its *position* counts only
those that have not been removed. Its *id* is what callers see: either its position, or a number that is stored for it.
"""

from collections.abc import Hashable
from typing import NamedTuple

import numpy as np

from sluicedb.backends.protocols.backend import Backend
from sluicedb.core.arrays import Array
from sluicedb.core.versioned import lazy
from sluicedb.faiss.common.arguments import Flags, Ids
from sluicedb.faiss.selectors import IDSelector

NO_ROWS = np.empty(0, np.int64)
MAX_UNSORTED = 1024  # `find` sorts all the ids again once more than this many have been added since it last did


class SortedIds(NamedTuple):
    """Stored ids in rising order, each with its row. It covers the rows below `row_count` that were live when made."""

    ids: Ids
    rows: Ids
    row_count: int


class IdTable:
    """The ids of one version of an index. It never changes, apart from its caches.

    `stored` has an id for each row, or is None if ids are positions. It may be longer than `row_count`: later versions
    share the array, and append to it in place. `removed` has the removed rows in rising order.
    """

    # Caches, which are filled on first use.
    _sorted = SortedIds(NO_ROWS, NO_ROWS, 0)
    _last_mask: tuple[Hashable, Array] = None, None
    _cached_gaps: Ids | None = None

    def __init__(self, row_count: int = 0, stored: Ids | None = None, removed: Ids = NO_ROWS) -> None:
        self._row_count, self._stored, self.removed = row_count, stored, removed
        self.count = row_count - len(removed)
        self.ids_are_rows = stored is None and not len(removed)

    @property
    def ids(self) -> Ids:
        """The id at each position."""
        return np.arange(self.count) if self._stored is None else self._drop_removed(self._stored[: self._row_count])

    @lazy
    def cached_ids(self) -> Ids:
        """`ids`, for callers that ask for one at a time and do not change the array."""
        return self.ids

    @property
    def ids_are_positions(self) -> bool:
        return self._stored is None or bool((self.ids == np.arange(self.count)).all())

    @property
    def lookup_bytes(self) -> int:
        """The memory that `ids_of` takes for each row."""
        return 0 if self.ids_are_rows else 16 if self._stored is None else 9

    def live_rows(self) -> Ids:
        return self._drop_removed(np.arange(self._row_count))

    def ids_of(self, rows: Ids) -> Ids:
        """The ids of live rows. Padding stays -1."""
        if self._stored is None or not self._row_count:
            return rows - self.removed.searchsorted(rows) if len(self.removed) else rows
        ids: Ids = self._stored[rows]
        ids[rows < 0] = -1
        return ids

    def find(self, ids: Ids) -> Ids:
        """The live row that has each id: the last one if there are several, and -1 if there is none."""
        if self._stored is None:
            return np.where(ids.view(np.uint64) < self.count, self._rows_at(ids), -1)
        if self._row_count - self._sorted.row_count > MAX_UNSORTED:
            self._sorted = self._sort(self._stored, 0)
        found, runs = np.full(len(ids), -1), [self._sorted]
        if runs[0].row_count < self._row_count:
            runs.append(self._sort(self._stored, runs[0].row_count))
        for sorted_ids, rows, _ in runs:
            if len(rows):
                at = sorted_ids.searchsorted(ids, "right") - 1
                found = np.where(sorted_ids[at] == ids, rows[at], found)
        if len(self.removed) and self._is_removed(found).any():  # an earlier row may have the same id
            self._sorted = self._sort(self._stored, 0)
            return self.find(ids)
        return found

    def select_rows(self, selector: IDSelector) -> Ids:
        """The live rows whose ids a selector selects, in rising order."""
        if self._stored is None:
            return self._rows_at(selector._contains_range(self.count).nonzero()[0])
        rows = self._row_flags(selector).nonzero()[0]
        return rows[~self._is_removed(rows)] if len(self.removed) else rows

    def mask(self, selector: IDSelector, backend: Backend) -> Array:
        """A selector's flag for each row, on the device. The last mask is reused, as loops often share a selector."""
        wanted, (key, mask) = selector._cache_key(), self._last_mask
        if key != wanted:
            flags = self._row_flags(selector)
            with backend.guard():
                mask = backend.put(flags)
                backend.wait()
            self._last_mask = wanted, mask
        return mask

    def append(self, count: int, ids: Ids | None) -> "IdTable":
        """Make the next version, with `count` more vectors. Without `ids`, theirs are their positions."""
        row_count, stored = self._row_count + count, self._stored
        if ids is not None or stored is not None:
            if stored is None or len(stored) < row_count:
                stored = np.empty(row_count + self._row_count // 2, np.int64)
                stored[: self._row_count] = self._ids_by_row()
            stored[self._row_count : row_count] = np.arange(self.count, self.count + count) if ids is None else ids
        table = IdTable(row_count, stored, self.removed)
        table._sorted, table._cached_gaps = self._sorted, self._cached_gaps
        return table

    def remove(self, rows: Ids, renumber: bool) -> "IdTable":
        """Make the next version, without some distinct live rows, which are in rising order.

        With `renumber`, the ids of the other vectors become their new positions. Otherwise they stay as they are.
        """
        removed = np.concatenate([self.removed, rows])
        removed.sort(stable=True)  # which merges the two runs
        stored = None if renumber else self._ids_by_row() if self._stored is None else self._stored
        table = IdTable(self._row_count, stored, removed)
        table._sorted = self._sorted
        return table

    def compact(self) -> "IdTable":
        """Make a table of the same ids for a store that has only the live rows."""
        return IdTable(self.count, None if self._stored is None else self.ids)

    def _row_flags(self, selector: IDSelector) -> Flags:
        """Whether each row is selected. The flag of a removed row means nothing."""
        if self._stored is not None and (selector._pure or not len(self.removed)):
            return selector._contains(self._stored[: self._row_count])
        flags = selector._contains_range(self.count) if self._stored is None else selector._contains(self.ids)
        return np.insert(flags, self._gaps(), False) if len(self.removed) else flags

    def _ids_by_row(self) -> Ids:
        return self.ids_of(np.arange(self._row_count)) if self._stored is None else self._stored[: self._row_count]

    def _drop_removed(self, by_row: Ids) -> Ids:
        return np.delete(by_row, self.removed) if len(self.removed) else by_row

    def _rows_at(self, positions: Ids) -> Ids:
        return positions + self._gaps().searchsorted(positions, "right") if len(self.removed) else positions

    def _is_removed(self, rows: Ids) -> Flags:
        """Whether each row has been removed. `removed` must not be empty."""
        return self.removed.take(self.removed.searchsorted(rows), mode="clip") == rows  # type: ignore[no-any-return]

    def _gaps(self) -> Ids:
        """For each removed row, the position of the next live one."""
        if self._cached_gaps is None:
            self._cached_gaps = self.removed - np.arange(len(self.removed))
        return self._cached_gaps

    def _sort(self, stored: Ids, first_row: int) -> SortedIds:
        """Sort the live rows from `first_row` by id, and those with equal ids by row."""
        rows = np.arange(first_row, self._row_count)
        rows = rows[~self._is_removed(rows)] if len(self.removed) else rows
        rows = rows[stored[rows].argsort(stable=True)]
        return SortedIds(stored[rows], rows, self._row_count)
