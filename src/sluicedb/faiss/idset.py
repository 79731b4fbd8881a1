"""Test many ids at once for membership of a set."""

import numpy as np
from numpy.typing import NDArray

from sluicedb.faiss.common.arguments import Ids

Flags = NDArray[np.bool_]

FEW = 4  # ids that are sooner compared with one by one
SPREAD = 64  # the most bytes that a table may take for each id in it, beyond SMALL
SMALL = 2**16
PIECE = 2**15  # ids whose offsets or hashes stay in the cache


class IdSet:
    """Ids that lie close together are kept as a table of flags. Others are sorted, behind a table of their hashes."""

    _table: Flags | None = None  # from `_low`, with False at both ends
    _hashed: tuple[Flags, Ids] | None = None  # made on first use

    def __init__(self, ids: Ids) -> None:
        self._ids = ids
        if len(ids) > FEW:
            low, high = int(ids.min()) - 1, int(ids.max()) + 1
            if high - low <= SPREAD * len(ids) + SMALL and low >= -(2**63):
                self._low, self._table = low, np.zeros(high - low + 1, bool)
                self._table[ids - low] = True

    def flags(self, ids: Ids) -> Flags:
        flags = np.zeros(len(ids), bool)
        if len(self._ids) <= FEW:
            for mine in self._ids.tolist():
                flags |= ids == mine
            return flags
        for start in range(0, len(ids), PIECE):
            some, out = ids[start : start + PIECE], flags[start : start + PIECE]
            if self._table is None:
                self._look_up(some, out)
            else:  # an offset that overflows is outside the table too
                self._table.take(some - self._low, out=out, mode="clip")
        return flags

    def first_flags(self, count: int) -> Flags:
        """For the ids from 0 to count - 1."""
        flags = np.zeros(count, bool)
        if self._table is None:
            flags[self._ids[self._ids.view(np.uint64) < count]] = True
        elif (start := max(0, self._low)) < (stop := min(count, self._low + len(self._table))):
            flags[start:stop] = self._table[start - self._low : stop - self._low]
        return flags

    def _look_up(self, ids: Ids, out: Flags) -> None:
        bits = min(26, len(self._ids).bit_length() + 5)
        if self._hashed is None:
            table = np.zeros(1 << bits, bool)
            table[_hashes(self._ids, bits)] = True
            self._hashed = table, np.sort(self._ids)
        table, ordered = self._hashed
        likely = table.take(_hashes(ids, bits)).nonzero()[0]
        out[likely] = ordered.take(ordered.searchsorted(ids[likely]), mode="clip") == ids[likely]


def _hashes(ids: Ids, bits: int) -> Ids:
    hashes = ids.view(np.uint64) * np.uint64(0x9E3779B97F4A7C15)
    hashes >>= np.uint64(64 - bits)
    return hashes.view(np.int64)
