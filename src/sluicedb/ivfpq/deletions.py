"""Which rows a version has deleted, recorded in time that does not depend on the size of the index.

Versions share one array with a delete epoch for each row, which is 0 while the row is live. Each version has an epoch
too, and these count down. A delete writes its version's epoch into the array, and the next version's epoch is one
lower. A row is deleted in a version if its delete epoch is above that version's, so earlier versions still see it.
"""

from dataclasses import dataclass, field
from typing import Self

import numpy as np
from numpy.typing import NDArray

from sluicedb.backends.protocols.backend import Backend
from sluicedb.core.arrays import Array, to_numpy

MAX_EPOCH = 2**15 - 1  # the delete epoch of rows that were deleted before the array was made
GROWTH = 1.25


class WriteToken:
    """The right to write in place to buffers that several versions share.

    Only the first write from a version gets it. A second, as after a write that failed, must copy the buffers.
    """

    def __init__(self) -> None:
        self._unused = iter((True,))  # `next` is atomic

    def take(self) -> bool:
        return next(self._unused, False)


@dataclass(frozen=True, eq=False)
class Deletions:
    """The deleted rows of one version."""

    backend: Backend
    delete_epochs: Array  # int16 by row number, on the device. Rows past its end are live
    epoch: int = MAX_EPOCH - 1
    _token: WriteToken = field(default_factory=WriteToken)

    @classmethod
    def all_but(cls, backend: Backend, live_rows: NDArray[np.int64], row_count: int) -> Self:
        """Delete every row below `row_count`, except the distinct `live_rows`."""
        epochs = backend.empty((row_count if len(live_rows) < row_count else 0,), "int16")
        if len(epochs):
            epochs[:] = MAX_EPOCH
            epochs[backend.put(live_rows)] = 0
        return cls(backend, epochs)

    def live_mask(self, row_count: int) -> Array:
        """Make a new boolean on the device for each row number."""
        mask, covered = self.backend.empty((row_count,), "bool"), min(row_count, len(self.delete_epochs))
        mask[:covered] = self.delete_epochs[:covered] <= self.epoch
        mask[covered:] = True
        self.backend.wait()
        return mask

    def first_deleted(self, rows: NDArray[np.int64]) -> int | None:
        """The first of `rows` that is deleted, if any is."""
        if not len(self.delete_epochs):
            return None
        rows = rows[rows < len(self.delete_epochs)]
        deleted = rows[to_numpy(self.delete_epochs[self.backend.put(rows)]) > self.epoch]
        return int(deleted[0]) if len(deleted) else None

    def mark_deleted(self, rows: NDArray[np.int64], row_count: int) -> Self:
        """Make the next version, in which the sorted `rows` are deleted too.

        The array is copied if it is too short, if the epochs have run out, or if another write has used it.

        The copy starts the epochs again: rows that are already deleted get MAX_EPOCH, and all others 0.
        """
        backend, old, epochs, epoch = self.backend, self.delete_epochs, self.delete_epochs, self.epoch
        if rows[-1] >= len(old) or not epoch or not self._token.take():
            epochs, epoch = backend.empty((max(len(old), int(GROWTH * row_count)),), "int16"), MAX_EPOCH - 1
            epochs[: len(old)], epochs[len(old) :] = old > self.epoch, 0
            epochs *= MAX_EPOCH
        epochs[backend.put(rows)] = epoch
        backend.wait()
        return type(self)(backend, epochs, epoch - 1)
