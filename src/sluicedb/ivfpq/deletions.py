"""Which rows a version has lost, recorded in time that does not depend on the size of the index.

Versions share an array with a stamp for each row, which is 0 while the row lives. A removal stamps its rows with the
floor of its version, and the next version has a lower floor. So only later versions see those stamps above theirs.
"""

from dataclasses import dataclass, field
from typing import Self

import numpy as np
from numpy.typing import NDArray

from sluicedb.backends.protocols.backend import Backend
from sluicedb.core.arrays import Array, to_numpy
from sluicedb.ivfpq.permit import Permit

TOP = 2**15 - 1  # the stamp of a row that was gone when the array was made
GROWTH = 1.25


@dataclass(frozen=True, eq=False)
class Deletions:
    backend: Backend
    stamps: Array  # int16, on the device. Rows past its end live
    floor: int = TOP - 1
    _permit: Permit = field(default_factory=Permit)  # to stamp in place

    @classmethod
    def all_but(cls, backend: Backend, rows: NDArray[np.int64], row_count: int) -> Self:
        """Of the rows below `row_count`, except some distinct ones."""
        stamps = backend.empty((row_count * (len(rows) < row_count),), "int16")
        if len(stamps):
            stamps[:] = TOP
            stamps[backend.put(rows)] = 0
        return cls(backend, stamps)

    def living(self, row_count: int) -> Array:
        """A new boolean on the device for each row number."""
        flags, known = self.backend.empty((row_count,), "bool"), min(row_count, len(self.stamps))
        flags[:known], flags[known:] = self.stamps[:known] <= self.floor, True
        self.backend.wait()
        return flags

    def first_among(self, rows: NDArray[np.int64]) -> int | None:
        """The first of some row numbers that has been removed."""
        if not len(self.stamps):
            return None
        rows = rows[rows < len(self.stamps)]
        gone = rows[to_numpy(self.stamps[self.backend.put(rows)]) > self.floor]
        return int(gone[0]) if len(gone) else None

    def with_rows(self, rows: NDArray[np.int64], row_count: int) -> Self:
        """With some more rows, in rising order."""
        backend, stamps, floor = self.backend, self.stamps, self.floor
        if rows[-1] >= len(stamps) or not floor or not self._permit.take():
            stamps, floor = backend.empty((max(len(stamps), int(GROWTH * row_count)),), "int16"), TOP - 1
            stamps[: len(self.stamps)], stamps[len(self.stamps) :] = self.stamps > self.floor, 0
            stamps *= TOP
        stamps[backend.put(rows)] = floor
        backend.wait()
        return type(self)(backend, stamps, floor - 1)
