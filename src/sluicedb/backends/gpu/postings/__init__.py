"""Sparse and text search on a GPU.

Rows are cut into *tiles* of a few thousand. For each batch of queries:

1. `planning` works out on the host which lists each query reads. The lists' starts never leave the host.
2. `tiles.locate` finds where each tile starts in each of those lists.
3. `screen` bounds each tile's best score in integers, which gives each query a threshold.
4. `exact` sums in float64 the tiles that may beat the threshold, and lists their candidates.
5. The backend's top-k selects the hits from the candidates.

`pipeline` launches these steps in bounded scratch.
"""

import numpy as np
import torch

from sluicedb.backends.gpu.backend import GpuBackend
from sluicedb.backends.gpu.postings import pipeline
from sluicedb.backends.gpu.postings.planning import MAX_CODE, GpuPostings, fill_sketch
from sluicedb.backends.protocols.postings import PostingLists, SegmentScan, SparseJob
from sluicedb.core.arrays import Array
from sluicedb.core.sizes import cdiv, slices

COPY_ITEMS = 2**24  # items that are sent to the device at a time
COMMON_ONE_IN = 16  # a term that one row in so many has gets a column in the sketch
MIN_SCREENED_TILES = 3  # fewer tiles are never screened, so they need no sketch


class Kernels:
    """The GPU's `PostingsKernels`."""

    def __init__(self, backend: GpuBackend) -> None:
        self._backend, self._config = backend, pipeline.postings_config(backend.target)
        keys = 3 * pipeline.MAX_KEYS  # the candidates, and what selecting among them takes
        self.scratch_bytes = 8 * (keys + pipeline.MAX_OFFSETS + self._config.sums_size(backend.target))

    def prepare(self, lists: PostingLists) -> GpuPostings:
        tiles, text = cdiv(lists.row_count, self._config.tile), bool(len(lists.lengths))
        extremes, stride = np.abs(lists.extremes.astype(np.float64)), tiles * self._config.tile
        is_common = (np.diff(lists.starts) * COMMON_ONE_IN >= lists.row_count) & (tiles >= MIN_SCREENED_TILES)
        common = np.flatnonzero(is_common & (extremes[:, 0] <= MAX_CODE) if text else is_common)
        steps = np.ones(len(common)) if text else extremes[common].max(1) / MAX_CODE  # a text's codes are exact
        columns = np.full(len(extremes), -1, np.int32)
        columns[common] = np.arange(len(common))
        sketch = self._backend.empty((len(common), stride), "int8", self.scratch_bytes)
        for some in slices(len(common), cdiv(COPY_ITEMS, stride)):
            codes = np.zeros((len(common[some]), stride), np.int8)
            fill_sketch(lists.starts, lists.rows, lists.values, common[some], steps[some], codes)
            sketch[some].copy_(torch.from_numpy(codes))
        rows, values, lengths = map(self._upload, (lists.rows, lists.values, lists.lengths))
        self._backend.wait()
        return GpuPostings(lists, columns, steps, rows, values, lengths, sketch)

    def sketch_bytes(self, prepared: GpuPostings) -> int:
        return int(prepared.sketch.nbytes)

    def search(self, scans: list[SegmentScan], job: SparseJob) -> tuple[Array, Array]:
        return pipeline.search(self._backend, scans, job)

    def _upload(self, array: Array) -> Array:
        """Copy a host array to the device, a slice at a time, because torch takes no read-only array as it is."""
        copy = self._backend.empty(array.shape, array.dtype.name, self.scratch_bytes)
        for some in slices(len(array), COPY_ITEMS):
            copy[some].copy_(torch.from_numpy(array[some].copy()))
        return copy
