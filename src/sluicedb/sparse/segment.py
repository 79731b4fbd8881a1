"""Postings together with the mask of their live rows."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from sluicedb.backends.protocols.backend import Backend
from sluicedb.host import postings as build
from sluicedb.host.buffers import as_read_only
from sluicedb.sparse.postings import Mask, Postings


class SparseSegment:
    """Postings, and which of their rows are alive (all, for None). The mask must not change afterwards.

    `cleared` says that the dead rows have no postings left.
    """

    def __init__(self, postings: Postings, alive: Mask | None = None, cleared: bool = False) -> None:
        self.postings, self.count = postings, postings.count
        self.live = self.count if alive is None else int(np.count_nonzero(alive))
        self.alive = None if alive is None or self.live == self.count else as_read_only(alive, np.bool_)
        self._listed = self.live if cleared else self.count  # the rows that may have postings
        self._census: tuple[NDArray[np.int64], NDArray[np.uint32]] | None = None
        self._totals: tuple[int, int] | None = None
        self._masks: dict[Backend, Any] = {}

    @staticmethod
    def joined(parts: Sequence["SparseSegment"]) -> "SparseSegment":
        """Neighbours as one, with the same row numbers and without the postings of dead rows."""
        alive = np.concatenate([np.ones(part.count, bool) if part.alive is None else part.alive for part in parts])
        return SparseSegment(
            Postings.merge([(part.postings, part.alive) for part in parts], False), alive, cleared=True
        )

    @property
    def waste(self) -> float:
        """The share of the rows with postings that are dead."""
        return 1 - self.live / self._listed if self._listed else 0.0

    def without(self, rows: NDArray[np.int64]) -> "SparseSegment":
        """The same postings with these rows dead, which are distinct and alive now."""
        alive = np.ones(self.count, bool) if self.alive is None else self.alive.copy()
        alive[rows] = False
        part = SparseSegment(self.postings, alive)
        part._listed = self._listed
        if self._totals is not None:
            texts, tokens = _totals(self.postings.lists.lengths[rows])
            part._totals = self._totals[0] - texts, self._totals[1] - tokens
        return part

    def add_sizes(self, places: NDArray[np.int64], sizes: NDArray[np.int64]) -> None:
        """Add the number of live rows in each of these lists."""
        lists = self.postings.lists
        if self.live == self._listed:
            build.add_sizes(lists.starts, places, sizes)
        else:
            build.add_live_sizes(lists.starts, lists.rows, self.alive, *self._dead(), places, sizes)

    def totals(self) -> tuple[int, int]:
        """How many live rows have a text, and how many tokens those have."""
        if self._totals is None:
            lengths = self.postings.lists.lengths
            self._totals = _totals(lengths if self.alive is None else lengths[self.alive])
        return self._totals

    def mask_on(self, backend: Backend) -> Any:
        if self.alive is not None and backend not in self._masks:
            mask = backend.put(self.alive)
            backend.wait()
            self._masks[backend] = mask
        return self._masks.get(backend)

    def _dead(self) -> tuple[NDArray[np.int64], NDArray[np.uint32]]:
        if self._census is None:
            assert self.alive is not None
            self._census = np.flatnonzero(~self.alive), np.zeros(self.postings.vocabulary.size, np.uint32)
        return self._census


def _totals(lengths: NDArray[np.int32]) -> tuple[int, int]:
    texts = int(np.count_nonzero(lengths >= 0))
    return texts, int(lengths.sum(dtype=np.int64)) + len(lengths) - texts  # each of the others is -1
