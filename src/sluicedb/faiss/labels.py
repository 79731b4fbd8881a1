"""Translate between a store's row numbers, which never change, and Faiss's ids.

A vector's position is its row number less the removed rows before it. Its id is its position, or a number kept for it.
"""

from collections.abc import Hashable

import numpy as np

from sluicedb.arrays import Array
from sluicedb.backends.protocol import Backend
from sluicedb.faiss.arguments import Ids
from sluicedb.faiss.selectors import Flags, IDSelector

NONE = np.empty(0, np.int64)
UNSORTED = 1024  # ids that may be added before those in order are sorted again


class Labels:
    """The ids of one version of an index. A later version may share `buffer`, but writes only past `count`."""

    def __init__(self, count: int = 0, buffer: Ids | None = None, removed: Ids = NONE) -> None:
        self.count, self._buffer, self.removed = count, buffer, removed
        self.plain = buffer is None and not len(removed)  # every id is its row number
        self._sorted = NONE, NONE  # the first so many ids in order, and their positions
        self._mask: tuple[Hashable, Array] = None, None
        self._known_gaps: Ids | None = None

    @property
    def ids(self) -> Ids:
        return np.arange(self.count) if self._buffer is None else self._buffer[: self.count]

    @property
    def sequential(self) -> bool:
        return self._buffer is None or bool((self.ids == np.arange(self.count)).all())

    def rows(self, positions: Ids | None = None) -> Ids:
        """The rows at some positions, or at all."""
        if positions is None:
            return np.delete(np.arange(self.count + len(self.removed)), self.removed)
        return positions + self._gaps().searchsorted(positions, "right") if len(self.removed) else positions

    def of_rows(self, rows: Ids) -> Ids:
        """The ids of live rows. Padding stays -1."""
        positions = rows - self.removed.searchsorted(rows) if len(self.removed) else rows
        if self._buffer is None or not self.count:
            return positions
        ids: Ids = self._buffer[positions]
        ids[rows < 0] = -1
        return ids

    def find(self, ids: Ids) -> Ids:
        """The position of each id, or the last if it has several, or -1."""
        if self._buffer is None:
            return np.where((ids >= 0) & (ids < self.count), ids, -1)
        if self.count - len(self._sorted[0]) > UNSORTED:
            self._sorted = self._in_order(0)
        found, first = np.full(len(ids), -1), self._sorted
        for keys, positions in first, self._in_order(len(first[0])):
            if len(keys):
                at = keys.searchsorted(ids, "right") - 1
                found = np.where(keys[at] == ids, positions[at], found)
        return found

    def selected(self, selector: IDSelector) -> Flags:
        """A flag for each position."""
        return selector._first_flags(self.count) if self._buffer is None else selector._flags(self.ids)

    def mask(self, selector: IDSelector, backend: Backend) -> Array:
        """A flag for each row, on the device. The last is kept, since searches in a loop often share a selector."""
        wanted, (key, mask) = selector._key(), self._mask
        if key != wanted:
            flags = self.selected(selector)
            with backend.guard():
                mask = backend.put(np.insert(flags, self._gaps(), False) if len(self.removed) else flags)
                backend.wait()
            self._mask = wanted, mask
        return mask

    def extended(self, count: int, ids: Ids | None) -> "Labels":
        """With more vectors, whose ids by default are their positions."""
        total, buffer = self.count + count, self._buffer
        if ids is not None or buffer is not None:
            if buffer is None or len(buffer) < total:
                buffer = np.empty(total + self.count // 2, np.int64)
                buffer[: self.count] = self.ids
            buffer[self.count : total] = np.arange(self.count, total) if ids is None else ids
        labels = Labels(total, buffer, self.removed)
        labels._sorted, labels._known_gaps = self._sorted, self._known_gaps
        return labels

    def without(self, positions: Ids, renumber: bool) -> "Labels":
        """Less the vectors at some distinct positions, in rising order."""
        rows = self.rows(positions)
        removed = np.insert(self.removed, self.removed.searchsorted(rows), rows)
        return Labels(self.count - len(rows), None if renumber else np.delete(self.ids, positions), removed)

    def packed(self) -> "Labels":
        """The same ids for a store that has only the live rows."""
        return Labels(self.count, None if self._buffer is None else self.ids)

    def _gaps(self) -> Ids:
        """For each removed row, the position of the next live one."""
        if self._known_gaps is None:
            self._known_gaps = self.removed - np.arange(len(self.removed))
        return self._known_gaps

    def _in_order(self, start: int) -> tuple[Ids, Ids]:
        ids = self.ids[start:]
        order = ids.argsort(stable=True)
        return ids[order], order + start
