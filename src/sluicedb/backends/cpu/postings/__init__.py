"""Sparse and text search on the CPU."""

from functools import partial
from typing import Any

import numpy as np

from sluicedb.backends.cpu.postings import scan as postings_scan
from sluicedb.backends.cpu.postings.scan import TERM, WINDOW, Held
from sluicedb.backends.cpu.runtime import scratch
from sluicedb.backends.cpu.selection.heap import UNFILLED
from sluicedb.backends.protocols.backend import Backend
from sluicedb.backends.protocols.postings import Lists, Request, Scan
from sluicedb.core.arrays import Array
from sluicedb.core.memory import require_hits
from sluicedb.host import postings as postings_build
from sluicedb.host import threads
from sluicedb.host.buffers import FLOAT32, INT64, as_read_only

POSTING_NS = 0.8  # between a search that skips most postings and one that skips none
STRIPED_KEYS = 2**20  # the most in all the heaps, when the threads split the rows because queries are too few
STRIPE_POSTINGS, HIT_POSTINGS = 200_000, 500  # the least that pay for a stripe, and for each of its own k best
COMMON = 32  # a term that one row in so many has gets marks, which then take no more room than its list
SHORT = 64  # unless its list is shorter than this
ALL_ROWS = np.frombuffer(b"", np.bool_)  # read-only, as every mask is made: one kind of array, so one compilation


def _new_window() -> tuple[Array, ...]:
    """A thread's scratch. A scan leaves the sums at -0.0, as it found them."""
    return np.full(WINDOW, -0.0), np.empty(WINDOW), np.empty(WINDOW + 1, np.int32), np.empty(WINDOW + 1, np.int32)


class Kernels:
    scratch_bytes = 24 * WINDOW * threads.CORES + 8 * STRIPED_KEYS

    def __init__(self, backend: Backend) -> None:
        self._backend = backend

    def hold(self, lists: Lists) -> Held:
        terms = np.flatnonzero(np.diff(lists.starts) >= max(SHORT, lists.row_count // COMMON))
        columns = np.full(len(lists.peaks), -1, np.int32)
        columns[terms] = np.arange(len(terms))
        marks = self._backend.empty((len(terms), lists.row_count // 64 + 1, 2), "int64")
        postings_build.mark(lists.starts, lists.rows, terms, marks)
        return Held(*lists, columns, marks)

    def sketch_bytes(self, held: Held) -> int:
        return int(held.marks.nbytes + held.columns.nbytes)

    def search(self, scans: list[Scan], request: Request) -> tuple[Array, Array]:
        pointers, weights, formula, k, postings = request
        batch, nanoseconds = len(pointers) - 1, postings * POSTING_NS + 200 * len(weights)
        stripes = _stripes(batch, k, postings // 4 if len(scans[0].held.lengths) else postings)  # BM25 skips most
        require_hits(batch * k, 12 if stripes == 1 else 8 * stripes + 12)
        heaps = np.empty((batch, stripes, k), INT64)
        heaps.fill(UNFILLED)
        longest = len(weights) if batch == 1 else int(np.diff(pointers).max())
        rows = sum([scan.held.row_count for scan in scans])
        for lists, first, allowed, places in scans:
            mask = ALL_ROWS if allowed is None else as_read_only(allowed)
            arguments = lists, first, mask, places, pointers, weights, formula, heaps
            threads.run_parallel(
                partial(self._work, arguments, longest), nanoseconds * lists.row_count / rows, batch * stripes
            )
        keys, scores = heaps.reshape(batch, -1), np.empty((batch, k), FLOAT32)
        keys.sort()
        ids = keys if stripes == 1 else np.empty((batch, k), np.int64)
        postings_scan.finish(keys, scores, ids)
        return scores, ids

    def _work(self, arguments: Any, longest: int, cursor: Array) -> None:
        with scratch.borrow(_new_window) as window:
            own = np.empty(longest + 1, TERM), np.empty(longest, np.int64), window
            postings_scan.scan(cursor, *(arguments + own))


def _stripes(batch: int, k: int, postings: int) -> int:
    """Into how many runs to split the rows, so that each thread has work."""
    affordable = postings // (batch * (STRIPE_POSTINGS + HIT_POSTINGS * k))
    return 1 if affordable < 2 else max(1, min(-(-threads.CORES // batch), STRIPED_KEYS // (batch * k), affordable))
