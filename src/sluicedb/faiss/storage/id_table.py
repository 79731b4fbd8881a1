"""Translate between a store's row numbers, which never change, and Faiss's ids.

A vector's position is its row number less the removed rows before it. Its id is its position, or a number kept for it.
"""

from collections.abc import Hashable
from typing import NamedTuple

import numpy as np

from sluicedb.backends.protocols.backend import Backend
from sluicedb.core.arrays import Array
from sluicedb.faiss.common.arguments import Ids
from sluicedb.faiss.idset import Flags
from sluicedb.faiss.selectors import IDSelector

NONE = np.empty(0, np.int64)
UNSORTED = 1024  # ids that may be added before those in order are sorted again


class Ordered(NamedTuple):
    """The ids, in order, of the rows below `stop` that lived when they were sorted."""

    ids: Ids
    rows: Ids
    stop: int


class Labels:
    """The ids of one version of an index. `kept` is by row. Later versions share it, and write only past `stop`."""

    _ordered = Ordered(NONE, NONE, 0)
    _mask: tuple[Hashable, Array] = None, None
    _known_gaps: Ids | None = None
    _known_ids: Ids | None = None

    def __init__(self, stop: int = 0, kept: Ids | None = None, removed: Ids = NONE) -> None:
        self._stop, self._kept, self.removed, self.count = stop, kept, removed, stop - len(removed)
        self.plain = kept is None and not len(removed)  # every id is its row number

    @property
    def ids(self) -> Ids:
        """By position."""
        return np.arange(self.count) if self._kept is None else self._live(self._kept[: self._stop])

    def cached_ids(self) -> Ids:
        """`ids`, for callers that ask for one at a time and do not change the array."""
        if self._known_ids is None:
            self._known_ids = self.ids
        return self._known_ids

    @property
    def sequential(self) -> bool:
        return self._kept is None or bool((self.ids == np.arange(self.count)).all())

    @property
    def lookup_bytes(self) -> int:
        """The memory that `of_rows` takes for each row."""
        return 0 if self.plain else 16 if self._kept is None else 9

    def rows(self) -> Ids:
        return self._live(np.arange(self._stop))

    def of_rows(self, rows: Ids) -> Ids:
        """The ids of live rows. Padding stays -1."""
        if self._kept is None or not self._stop:
            return rows - self.removed.searchsorted(rows) if len(self.removed) else rows
        ids: Ids = self._kept[rows]
        ids[rows < 0] = -1
        return ids

    def find(self, ids: Ids) -> Ids:
        """The row of each id, or the last if it has several, or -1."""
        if self._kept is None:
            return np.where(ids.view(np.uint64) < self.count, self._at(ids), -1)
        if self._stop - self._ordered.stop > UNSORTED:
            self._ordered = self._in_order(self._kept, 0)
        found, first = np.full(len(ids), -1), self._ordered
        for keys, rows, _ in [first, self._in_order(self._kept, first.stop)] if first.stop < self._stop else [first]:
            if len(keys):
                at = keys.searchsorted(ids, "right") - 1
                found = np.where(keys[at] == ids, rows[at], found)
        if len(self.removed) and self._gone(found).any():  # an earlier row may have the same id
            self._ordered = self._in_order(self._kept, 0)
            return self.find(ids)
        return found

    def selected(self, selector: IDSelector) -> Ids:
        """The live rows whose ids are in a set, in rising order."""
        if self._kept is None:
            return self._at(selector._first_flags(self.count).nonzero()[0])
        rows = self._flags(selector).nonzero()[0]
        return rows[~self._gone(rows)] if len(self.removed) else rows

    def mask(self, selector: IDSelector, backend: Backend) -> Array:
        """A flag for each row, on the device. The last is kept, since searches in a loop often share a selector."""
        wanted, (key, mask) = selector._key(), self._mask
        if key != wanted:
            flags = self._flags(selector)
            with backend.guard():
                mask = backend.put(flags)
                backend.wait()
            self._mask = wanted, mask
        return mask

    def extended(self, count: int, ids: Ids | None) -> "Labels":
        """With more vectors, whose ids by default are their positions."""
        stop, kept = self._stop + count, self._kept
        if ids is not None or kept is not None:
            if kept is None or len(kept) < stop:
                kept = np.empty(stop + self._stop // 2, np.int64)
                kept[: self._stop] = self._by_row()
            kept[self._stop : stop] = np.arange(self.count, self.count + count) if ids is None else ids
        labels = Labels(stop, kept, self.removed)
        labels._ordered, labels._known_gaps = self._ordered, self._known_gaps
        return labels

    def without(self, rows: Ids, renumber: bool) -> "Labels":
        """Less some distinct live rows, in rising order."""
        removed = np.concatenate([self.removed, rows])
        removed.sort(stable=True)  # which merges the two runs
        labels = Labels(self._stop, None if renumber else self._by_row() if self._kept is None else self._kept, removed)
        labels._ordered = self._ordered
        return labels

    def packed(self) -> "Labels":
        """The same ids for a store that has only the live rows."""
        return Labels(self.count, None if self._kept is None else self.ids)

    def _flags(self, selector: IDSelector) -> Flags:
        """For each row. That of a removed one may be either."""
        if self._kept is not None and (selector._pure or not len(self.removed)):
            return selector._flags(self._kept[: self._stop])
        flags = selector._first_flags(self.count) if self._kept is None else selector._flags(self.ids)
        return np.insert(flags, self._gaps(), False) if len(self.removed) else flags

    def _by_row(self) -> Ids:
        return self.of_rows(np.arange(self._stop)) if self._kept is None else self._kept[: self._stop]

    def _live(self, by_row: Ids) -> Ids:
        return np.delete(by_row, self.removed) if len(self.removed) else by_row

    def _at(self, positions: Ids) -> Ids:
        return positions + self._gaps().searchsorted(positions, "right") if len(self.removed) else positions

    def _gone(self, rows: Ids) -> Flags:
        """Some row must have been removed."""
        return self.removed.take(self.removed.searchsorted(rows), mode="clip") == rows  # type: ignore[no-any-return]

    def _gaps(self) -> Ids:
        """For each removed row, the position of the next live one."""
        if self._known_gaps is None:
            self._known_gaps = self.removed - np.arange(len(self.removed))
        return self._known_gaps

    def _in_order(self, kept: Ids, start: int) -> Ordered:
        rows = np.arange(start, self._stop)
        rows = rows[~self._gone(rows)] if len(self.removed) else rows
        rows = rows[kept[rows].argsort(stable=True)]
        return Ordered(kept[rows], rows, self._stop)
