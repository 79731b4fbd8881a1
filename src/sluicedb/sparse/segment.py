"""A segment of an inverted index: postings, and the mask of their rows that have not been deleted."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from sluicedb.backends.protocols.backend import Backend
from sluicedb.core.arrays import Array
from sluicedb.core.versioned import lazy
from sluicedb.host.buffers import as_read_only
from sluicedb.host.postings import add_list_sizes, add_live_list_sizes
from sluicedb.sparse.postings import Mask, Postings


class SparseSegment:
    """Postings with the mask `alive` of their live rows, or None if all are. The mask must not change afterwards.

    A delete makes a new segment that shares the postings. `compacted` says that deleted rows have no postings left.
    """

    def __init__(self, postings: Postings, alive: Mask | None = None, compacted: bool = False) -> None:
        self.postings, self.row_count = postings, postings.row_count
        self.live = self.row_count if alive is None else int(np.count_nonzero(alive))
        self.alive = None if alive is None or self.live == self.row_count else as_read_only(alive, np.bool_)
        self._listed = self.live if compacted else self.row_count  # how many rows may have postings
        self._device_masks: dict[Backend, Array] = {}

    @staticmethod
    def merge(segments: Sequence["SparseSegment"]) -> "SparseSegment":
        """Rewrite neighbouring segments as one, with the same row numbers and without the postings of deleted rows."""
        postings = Postings.merge([(each.postings, each.alive) for each in segments], renumber=False)
        return SparseSegment(postings, np.concatenate([each.full_mask() for each in segments]), compacted=True)

    @property
    def deleted_share(self) -> float:
        """Of the rows that still have postings, the share that has been deleted."""
        return 1 - self.live / self._listed if self._listed else 0.0

    @lazy
    def text_totals(self) -> tuple[int, int]:
        """How many live rows have a text, and how many tokens those texts have."""
        lengths = self.postings.lists.lengths
        return _text_totals(lengths if self.alive is None else lengths[self.alive])

    def full_mask(self) -> Mask:
        """The mask of live rows as an array, even if all are live. Do not write to it."""
        return np.ones(self.row_count, bool) if self.alive is None else self.alive

    def mask_on(self, backend: Backend) -> Array | None:
        """`alive` on a backend's device, ready for any stream. It is copied there on first use."""
        if self.alive is not None and backend not in self._device_masks:
            mask = backend.put(self.alive)
            backend.wait()
            self._device_masks[backend] = mask
        return self._device_masks.get(backend)

    def mark_deleted(self, rows: NDArray[np.int64]) -> "SparseSegment":
        """Return a segment in which these rows, which must be distinct and live, are deleted."""
        alive = self.full_mask().copy()
        alive[rows] = False
        segment = SparseSegment(self.postings, alive)
        segment._listed = self._listed
        if "text_totals" in vars(self):  # subtracting is quicker than counting all the rows again
            texts, tokens = _text_totals(self.postings.lists.lengths[rows])
            segment.text_totals = self.text_totals[0] - texts, self.text_totals[1] - tokens
        return segment

    def add_frequencies(self, list_ids: NDArray[np.int64], frequencies: NDArray[np.int64]) -> None:
        """Add each list's number of live rows, which is its term's document frequency here, to `frequencies`."""
        lists = self.postings.lists
        if self.live == self._listed:
            add_list_sizes(lists.starts, list_ids, frequencies)
        else:
            add_live_list_sizes(lists.starts, lists.rows, self.alive, *self._deleted_and_cache, list_ids, frequencies)

    @lazy
    def _deleted_and_cache(self) -> tuple[NDArray[np.int64], NDArray[np.uint32]]:
        """The deleted rows, and the cache of live list sizes that `add_live_list_sizes` fills."""
        return np.flatnonzero(~self.full_mask()), np.zeros(self.postings.vocabulary.size, np.uint32)


def _text_totals(lengths: NDArray[np.int32]) -> tuple[int, int]:
    texts = int(np.count_nonzero(lengths >= 0))
    return texts, int(lengths.sum(dtype=np.int64)) + len(lengths) - texts  # a row without a text has length -1
