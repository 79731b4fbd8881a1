"""Sparse and text search on the CPU: the host side of the MaxScore scan in `maxscore`.

Threads claim queries. When there are fewer queries than threads, the rows are also split into stripes, each with a heap
of its own, and the heaps are merged by sorting.
"""

import numpy as np

from sluicedb.backends.cpu.postings import maxscore
from sluicedb.backends.cpu.postings.maxscore import MAX_WINDOW, CpuPostings
from sluicedb.backends.cpu.runtime import scratch
from sluicedb.backends.cpu.selection.heap import UNFILLED, unpack_keys
from sluicedb.backends.protocols.backend import Backend
from sluicedb.backends.protocols.postings import PostingLists, SegmentScan, SparseJob
from sluicedb.core.arrays import Array
from sluicedb.core.memory import require_hits
from sluicedb.core.sizes import cdiv
from sluicedb.host import threads
from sluicedb.host.buffers import FLOAT32, INT64, as_read_only

POSTING_NS = 0.8  # the time for each posting, between that of a search that skips most and one that skips none
MAX_STRIPED_KEYS = 2**20  # in all the heaps together, when the rows are split into stripes
STRIPE_POSTINGS, HIT_POSTINGS = 200_000, 500  # the postings that pay for a stripe, and for each of its own k best
COMMON_ONE_IN = 32  # a term that one row in so many has gets a bitmap, which is then no larger than its list
MIN_BITMAP_POSTINGS = 64  # a shorter list gets no bitmap
ALL_ROWS = np.frombuffer(b"", np.bool_)  # no filter. It is read-only, as all masks are made, so the scan compiles once


class Kernels:
    """The CPU's `PostingsKernels`."""

    scratch_bytes = 24 * MAX_WINDOW * threads.CORES + 8 * MAX_STRIPED_KEYS

    def __init__(self, backend: Backend) -> None:
        self._backend = backend

    def prepare(self, lists: PostingLists) -> CpuPostings:
        common = np.flatnonzero(np.diff(lists.starts) >= max(MIN_BITMAP_POSTINGS, lists.row_count // COMMON_ONE_IN))
        bitmap_ids = np.full(len(lists.extremes), -1, np.int32)
        bitmap_ids[common] = np.arange(len(common))
        bitmaps = self._backend.empty((len(common), lists.row_count // 64 + 1, 2), "int64")
        maxscore.fill_bitmaps(lists.starts, lists.rows, common, bitmaps)
        return CpuPostings(*lists, bitmap_ids, bitmaps)

    def sketch_bytes(self, prepared: CpuPostings) -> int:
        return int(prepared.bitmaps.nbytes + prepared.bitmap_ids.nbytes)

    def search(self, scans: list[SegmentScan], job: SparseJob) -> tuple[Array, Array]:
        pointers, weights, norm, k, postings = job
        batch, nanoseconds = len(pointers) - 1, postings * POSTING_NS + 200 * len(weights)
        stripes = _stripes(batch, k, postings // 4 if len(scans[0].lists.lengths) else postings)  # BM25 skips most
        require_hits(batch * k, 12 if stripes == 1 else 8 * stripes + 12)
        heaps = np.empty((batch, stripes, k), INT64)
        heaps.fill(UNFILLED)
        longest = len(weights) if batch == 1 else int(np.diff(pointers).max())
        rows = sum([scan.lists.row_count for scan in scans])
        with scratch.borrow(maxscore.new_scratch, longest | 255) as own:  # rounded up, so that searches share buffers
            for lists, first_id, mask, list_ids in scans:
                eligible = ALL_ROWS if mask is None else as_read_only(mask)
                given = lists, first_id, eligible, list_ids, pointers, weights, norm, heaps
                threads.run_parallel(maxscore.scan, given, nanoseconds * lists.row_count / rows, batch * stripes, own)
        keys, scores = heaps.reshape(batch, -1), np.empty((batch, k), FLOAT32)
        keys.sort()
        ids = keys if stripes == 1 else np.empty((batch, k), np.int64)
        unpack_keys(keys, k, False, scores, ids)
        return scores, ids


def _stripes(batch: int, k: int, postings: int) -> int:
    """Into how many stripes to split the rows so that each thread has work, if there are enough postings to pay."""
    affordable = postings // (batch * (STRIPE_POSTINGS + HIT_POSTINGS * k))
    return 1 if affordable < 2 else max(1, min(cdiv(threads.CORES, batch), MAX_STRIPED_KEYS // (batch * k), affordable))
