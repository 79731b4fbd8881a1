"""Find the slot that holds a row, in time that does not depend on the size of the index."""

import weakref
from typing import Any

import numpy as np
from numpy.typing import NDArray

from sluicedb.core.arrays import to_numpy
from sluicedb.core.errors import NotFoundError
from sluicedb.dense.version import DenseVersion


class SlotMap:
    """The writer's map from row numbers to slots. It is updated from what was written since its last use.

    `DenseVersion.slots_of` serves readers. It reads the whole table for each version, which a write cannot afford.
    """

    def __init__(self) -> None:
        self._rows: weakref.ref[Any] | None = None
        self._slots = self._deleted = 0
        self._slot_of_row = np.zeros(0, np.uint32)  # slot + 1, or 0: untouched pages take no memory

    def find(self, version: DenseVersion, rows: NDArray[np.int64]) -> NDArray[np.int64]:
        """The slots of some rows. Raises NotFoundError for a row that has been removed."""
        if version.rows_are_slots:
            return rows
        self._catch_up(version)
        slots = self._slot_of_row[rows].astype(np.int64) - 1
        if (slots < 0).any():
            raise NotFoundError(f"row {rows[slots.argmin()]} has been removed")
        return slots

    def _catch_up(self, version: DenseVersion) -> None:
        """Apply the slots filled and deleted since the last call, or start again if the table is a new one."""
        table = version.table
        current = self._rows is not None and self._rows() is table.rows
        self._rows = None  # until the end, so that an interrupted call is not trusted
        if not current:
            self._slots, self._deleted, self._slot_of_row = 0, 0, np.zeros(0, np.uint32)
        if len(self._slot_of_row) < version.row_count:
            slot_of_row = np.zeros(2 * version.row_count, np.uint32)
            slot_of_row[: len(self._slot_of_row)] = self._slot_of_row
            self._slot_of_row = slot_of_row
        self._slot_of_row[to_numpy(table.rows[table.deleted[self._deleted : version.deleted]])] = 0
        slots = np.arange(self._slots, version.slots, dtype=np.uint32)
        deleted = to_numpy(table.deleted[self._deleted : version.deleted])
        alive = np.ones(len(slots), bool)
        alive[deleted[deleted >= self._slots] - self._slots] = False
        self._slot_of_row[to_numpy(table.rows[self._slots : version.slots])[alive]] = slots[alive] + 1
        self._slots, self._deleted, self._rows = version.slots, version.deleted, weakref.ref(table.rows)
