"""Sparse and text search on the CPU."""

import threading
from typing import Any

import numpy as np
from numpy.typing import NDArray

from sluicedb.arrays import Array
from sluicedb.backends.cpu import postings_scan, threads
from sluicedb.backends.cpu.best import UNFILLED
from sluicedb.backends.cpu.postings_scan import TERM, WINDOW
from sluicedb.backends.postings import Lists, Request, Scan
from sluicedb.backends.protocol import Backend

POSTING_NS = 0.4  # between a search that skips most postings and one that skips none
STRIPED_KEYS = 2**20  # the most in all the heaps, when the threads split the rows because queries are too few
ALL_ROWS = np.empty(0, np.bool_)


class Window(threading.local):
    """A thread's scratch, which is kept because filling it takes as long as a small search."""

    def __init__(self) -> None:
        self.arrays = np.full(WINDOW, -0.0), np.empty(WINDOW + 1, np.int32), np.empty(WINDOW + 1, np.int32)


class Kernels:
    scratch_bytes = 16 * WINDOW * threads.CORES + 8 * STRIPED_KEYS

    def __init__(self, backend: Backend) -> None:
        self._backend, self._window = backend, Window()

    def hold(self, lists: Lists) -> Lists:
        return lists

    def sketch_bytes(self, held: Lists) -> int:
        return 0

    def search(self, scans: list[Scan], request: Request) -> tuple[Array, Array]:
        pointers, weights, formula, k, postings = request
        batch, nanoseconds = len(pointers) - 1, postings * POSTING_NS + 200 * len(weights)
        wanted = min(threads.CORES, int(nanoseconds // threads.WORTH_A_THREAD_NS))
        stripes = max(1, min(-(-wanted // batch), STRIPED_KEYS // (batch * k)))
        heaps = self._backend.empty((batch, stripes, k), "int64")
        heaps.fill(UNFILLED)
        longest = len(weights) if batch == 1 else int(np.diff(pointers).max())
        rows = sum(scan.held.row_count for scan in scans)
        for lists, first, allowed, places in scans:
            mask = ALL_ROWS if allowed is None else np.ascontiguousarray(allowed).view()
            mask.setflags(write=False)  # one kind of array, so one compilation
            arguments = lists, first, mask, places, pointers, weights, formula

            def work(cursor: NDArray[np.int64], arguments: tuple[Any, ...] = arguments) -> None:
                terms, keys = np.empty(longest + 1, TERM), np.empty(longest, np.int64)
                postings_scan.scan(cursor, *arguments, heaps, terms, keys, *self._window.arrays)

            threads.share(work, nanoseconds * lists.row_count / rows, batch * stripes)
        keys, scores = heaps.reshape(batch, -1), self._backend.empty((batch, k), "float32")
        keys.sort()
        ids = keys if stripes == 1 else np.empty((batch, k), np.int64)
        postings_scan.finish(keys, scores, ids)
        return scores, ids
