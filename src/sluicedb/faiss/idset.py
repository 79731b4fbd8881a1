"""Test many ids at once for membership of a set. Unlike `np.isin`, it keeps its tables from one call to the next."""

import numpy as np

from sluicedb.core.sizes import slices
from sluicedb.faiss.common.arguments import Flags, Ids

FEW_IDS = 4  # up to this many are compared one by one
TABLE_BYTES_PER_ID = 64  # a table of flags is used if it takes at most this much for each id, plus TABLE_BYTES
TABLE_BYTES = 2**16
CHUNK_IDS = 2**15  # tested at a time, so that their offsets or hashes stay in the cache


class IdSet:
    """A fixed set of int64 ids.

    Ids that lie close together become a table with a flag for every id in their range. Others are sorted for binary
    search, behind a table of their hashes that rules most non-members out first.
    """

    _table: Flags | None = None  # a flag for each id from `_low`, with False at both ends
    _hashed: tuple[Flags, Ids] | None = None  # the table of hashes and the sorted ids, made on first use

    def __init__(self, ids: Ids) -> None:
        self._ids = ids
        if len(ids) > FEW_IDS:
            low, high = int(ids.min()) - 1, int(ids.max()) + 1
            if high - low <= TABLE_BYTES_PER_ID * len(ids) + TABLE_BYTES and low >= -(2**63):
                self._low, self._table = low, np.zeros(high - low + 1, bool)
                self._table[ids - low] = True

    def contains(self, ids: Ids) -> Flags:
        """Whether each of these ids is in the set."""
        flags = np.zeros(len(ids), bool)
        if len(self._ids) <= FEW_IDS:
            for member in self._ids.tolist():
                flags |= ids == member
            return flags
        for part in slices(len(ids), CHUNK_IDS):
            if self._table is None:
                self._search_sorted(ids[part], flags[part])
            else:  # an offset that overflows is outside the table too
                self._table.take(ids[part] - self._low, out=flags[part], mode="clip")
        return flags

    def contains_range(self, count: int) -> Flags:
        """Whether each id from 0 to count - 1 is in the set."""
        flags = np.zeros(count, bool)
        if self._table is None:
            flags[self._ids[self._ids.view(np.uint64) < count]] = True
        elif (start := max(0, self._low)) < (stop := min(count, self._low + len(self._table))):
            flags[start:stop] = self._table[start - self._low : stop - self._low]
        return flags

    def _search_sorted(self, ids: Ids, out: Flags) -> None:
        bits = min(26, len(self._ids).bit_length() + 5)
        if self._hashed is None:
            table = np.zeros(1 << bits, bool)
            table[_hashes(self._ids, bits)] = True
            self._hashed = table, np.sort(self._ids)
        table, members = self._hashed
        candidates = table.take(_hashes(ids, bits)).nonzero()[0]
        out[candidates] = members.take(members.searchsorted(ids[candidates]), mode="clip") == ids[candidates]


def _hashes(ids: Ids, bits: int) -> Ids:
    """Fibonacci hashes of `bits` bits."""
    hashes = ids.view(np.uint64) * np.uint64(0x9E3779B97F4A7C15)
    hashes >>= np.uint64(64 - bits)
    return hashes.view(np.int64)
