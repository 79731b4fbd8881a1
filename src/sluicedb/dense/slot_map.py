"""Find the slot that holds a row, in time that does not depend on the size of the index."""

import weakref
from typing import Any

import numpy as np
from numpy.typing import NDArray

from sluicedb.core.arrays import to_numpy
from sluicedb.core.errors import NotFoundError
from sluicedb.dense.version import DenseVersion


class SlotMap:
    """The writer's map from rows to slots. It catches up with a version by reading what was appended since."""

    def __init__(self) -> None:
        self._rows: weakref.ref[Any] | None = None
        self._slots = self._deleted = 0
        self._places = np.zeros(0, np.uint32)  # slot + 1, so that pages of removed rows are never touched

    def find(self, version: DenseVersion, rows: NDArray[np.int64]) -> NDArray[np.int64]:
        """Raises KeyError for a row that has been removed."""
        if version.rows_are_slots:
            return rows
        self._catch_up(version)
        slots = self._places[rows].astype(np.int64) - 1
        if (slots < 0).any():
            raise NotFoundError(f"row {rows[slots.argmin()]} has been removed")
        return slots

    def _catch_up(self, version: DenseVersion) -> None:
        table = version.table
        current = self._rows is not None and self._rows() is table.rows
        self._rows = None  # until the end, so that an interrupted call is not trusted
        if not current:
            self._slots, self._deleted, self._places = 0, 0, np.zeros(0, np.uint32)
        if len(self._places) < version.row_count:
            places = np.zeros(2 * version.row_count, np.uint32)
            places[: len(self._places)] = self._places
            self._places = places
        self._places[to_numpy(table.rows[table.deleted[self._deleted : version.deleted]])] = 0
        slots = np.arange(self._slots, version.slots, dtype=np.uint32)
        deleted = to_numpy(table.deleted[self._deleted : version.deleted])
        alive = np.ones(len(slots), bool)
        alive[deleted[deleted >= self._slots] - self._slots] = False
        self._places[to_numpy(table.rows[self._slots : version.slots])[alive]] = slots[alive] + 1
        self._slots, self._deleted, self._rows = version.slots, version.deleted, weakref.ref(table.rows)
