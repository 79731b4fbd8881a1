"""Sparse and text search on a GPU. Terms are looked up on the host, so the lists' starts stay there."""

from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from sluicedb.backends.gpu.backend import GpuBackend
from sluicedb.backends.gpu.postings import plan
from sluicedb.backends.gpu.postings.pipeline import (
    KEYS,
    OFFSETS,
    SPAN,
    UNPACK,
    Pass,
    bound,
    keys_of_a_tile,
    shape_for,
    sums_size,
)
from sluicedb.backends.gpu.postings.plan import CODES
from sluicedb.backends.gpu.runtime.launch import current_stream
from sluicedb.backends.protocols.postings import Lists, Request, Scan
from sluicedb.core.arrays import Array
from sluicedb.core.sizes import cdiv

MOST_QUERIES = 1024  # in a pass
MOST_TILES = 1024  # a pass takes no more queries than can be located in so many at once
COPIED = 2**24  # items sent to the device at a time
COMMON = 16  # a term that one row in so many has gets a column of codes
SCREENED_TILES = 3  # fewer are never screened, so they need no codes


class Held(NamedTuple):
    """Lists on the device, with a column of codes for each common term."""

    host: Lists
    columns: NDArray[np.int32]  # for each term, or -1
    steps: NDArray[np.float64]  # for each column, the value of a code of 1
    rows: Array
    values: Array
    lengths: Array
    codes: Array  # int8 [columns, whole tiles of rows]


class Kernels:
    def __init__(self, backend: GpuBackend) -> None:
        self._backend, self._shape = backend, shape_for(backend.target)
        self.scratch_bytes = 8 * (
            3 * KEYS + OFFSETS + sums_size(self._shape, backend.target)
        )  # selection takes room too

    def hold(self, lists: Lists) -> Held:
        tiles, peaks = cdiv(lists.row_count, self._shape.tile), np.abs(lists.peaks.astype(np.float64))
        common = (np.diff(lists.starts) * COMMON >= lists.row_count) & (tiles >= SCREENED_TILES)
        terms = np.flatnonzero(common & (peaks[:, 0] <= CODES) if len(lists.lengths) else common)
        steps = np.ones(len(terms)) if len(lists.lengths) else peaks[terms].max(1) / CODES  # texts' codes are exact
        columns, stride = np.full(len(peaks), -1, np.int32), tiles * self._shape.tile
        columns[terms] = np.arange(len(terms))
        codes, step = self._backend.empty((len(terms), stride), "int8", self.scratch_bytes), cdiv(COPIED, stride)
        for start in range(0, len(terms), step):
            some = slice(start, start + step)
            filled = np.zeros((len(terms[some]), stride), np.int8)
            plan.fill_columns(lists.starts, lists.rows, lists.values, terms[some], steps[some], filled)
            codes[some].copy_(torch.from_numpy(filled))
        rows, values, lengths = map(self._copied, (lists.rows, lists.values, lists.lengths))
        self._backend.wait()
        return Held(lists, columns, steps, rows, values, lengths, codes)

    def sketch_bytes(self, held: Held) -> int:
        return int(held.codes.nbytes)

    def search(self, scans: list[Scan], request: Request) -> tuple[Array, Array]:
        backend, batch, k = self._backend, len(request.pointers) - 1, request.k
        tiles = sum(cdiv(scan.held.host.row_count, self._shape.tile) for scan in scans)
        located = OFFSETS // (min(tiles + 1, MOST_TILES) * (cdiv(len(request.weights), batch) + 2))
        step = max(1, min(MOST_QUERIES, located, KEYS // (16 * (k + keys_of_a_tile(self._shape, k)))))
        scans = [scan if scan.allowed is None else scan._replace(allowed=scan.allowed.contiguous()) for scan in scans]
        scores = ids = None
        for start in range(0, batch, step):
            best = Pass(backend, self._shape, scans, request, start, min(batch, start + step)).best_keys()
            if scores is None or ids is None:  # only now, while the card is busy
                scores, ids = backend.empty((batch, k), "float32"), backend.empty((batch, k), "int64")
            bound(UNPACK, cdiv(best.numel(), SPAN), backend.device)(
                current_stream(backend.device), best.data_ptr(), best.numel(),
                scores.data_ptr() + 4 * start * k, ids.data_ptr() + 8 * start * k,
            )  # fmt: skip
        backend.wait()  # after which a writer on another stream may free the lists
        return scores, ids

    def _copied(self, array: NDArray[Any]) -> Array:
        copy = self._backend.empty(array.shape, array.dtype.name, self.scratch_bytes)
        for start in range(0, len(array), COPIED):  # torch takes no read-only array
            copy[start : start + COPIED].copy_(torch.from_numpy(array[start : start + COPIED].copy()))
        return copy
