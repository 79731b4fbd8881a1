"""Find the list and the slot that hold a row."""

from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from numpy.typing import NDArray

from sluicedb.core.arrays import to_numpy

if TYPE_CHECKING:
    from sluicedb.ivfpq.lists import InvertedLists

GROWTH = 1.25

Integers = NDArray[np.int64]


class Known(NamedTuple):
    row_count: int
    filled: Integers
    owners: NDArray[np.int32]  # by row number
    slots: Integers


class Places:
    """A map that is made on first use, and shared by the versions that share buffers. It catches up with each.

    Threads that do so at once write the same values, and only for rows that no earlier version has.
    """

    _known: Known | None = None

    def find(self, lists: "InvertedLists", rows: Integers) -> tuple[NDArray[np.int32], Integers]:
        """The lists and slots of some live rows."""
        known = self._known
        if known is None or len(known.slots) < lists.row_count:
            room = int(GROWTH * lists.row_count)
            known = Known(0, np.zeros_like(lists.filled), np.empty(room, np.int32), np.empty(room, np.int64))
        if known.row_count < lists.row_count:
            numbers, owners, slots = contents(lists, known.filled)
            known.owners[numbers], known.slots[numbers] = owners, slots
            self._known = known = known._replace(row_count=lists.row_count, filled=lists.filled)
        return known.owners[rows], known.slots[rows]


def contents(
    lists: "InvertedLists", skipped: Integers | int = 0
) -> tuple[NDArray[np.int32], NDArray[np.int32], Integers]:
    """The row number, list and slot of all but the first so many rows of each list, in order of list, dead or not."""
    page, counts = lists.coder.kernels.page, lists.filled - skipped
    held = -(-lists.filled // page)
    leaps = (held.cumsum() - held) * page + lists.filled - counts.cumsum()
    owners = np.repeat(np.arange(len(counts), dtype=np.int32), counts)
    along = np.repeat(leaps, counts)
    along += np.arange(len(along))
    shifts = (lists.order.astype(np.int64) - np.arange(len(lists.order))) * page  # from the chains to the buffers
    slots = along + shifts.take(along // page)
    return to_numpy(lists.pages.rows.take(lists.backend.put(slots))), owners, slots
