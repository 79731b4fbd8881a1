"""Inverted lists on the CPU. `backends.protocols.lists` says what each kernel must do.

A search picks each query's lists (`probing`), and scans them as codes (`pq_scan`) or as float32 rows (`flat_scan`).
Either scan collects each query's best rows in a pool (`pools`), from which the hits are written out.
"""

import math

import numpy as np

from sluicedb.backends.cpu.lists import arguments, codes, flat_scan, kmeans, pools, pq_scan
from sluicedb.backends.cpu.lists.arguments import PAGE, PreparedQuantiser, SearchBatch
from sluicedb.backends.cpu.lists.probing import choose_lists
from sluicedb.backends.protocols.backend import Backend
from sluicedb.backends.protocols.lists import CodeSpec, Pages
from sluicedb.core.arrays import Array
from sluicedb.core.memory import require_hits
from sluicedb.host.buffers import as_float32

PASS_BYTES = 2**24  # a large batch is searched in passes that each take about this much scratch
NO_FILTER = np.empty(0, np.bool_)


class Kernels:
    """The CPU's `ListKernels` and `FusedListKernels`."""

    page_size = PAGE
    chunk_bytes = 2**24
    residual_error = centroid_error = 0.0  # products are float32, and `pq_scan` allows for its own tables
    screened_size = 2**17

    assign = staticmethod(kmeans.assign)
    sum_clusters = staticmethod(kmeans.sum_clusters)
    labeller = kmeans.Labeller
    pack = staticmethod(codes.pack)
    decode_residuals = staticmethod(codes.decode_residuals)
    prepare = staticmethod(arguments.prepare)
    rescore = staticmethod(flat_scan.rescore)
    insert = staticmethod(codes.insert)
    read_codes = staticmethod(codes.read_codes)

    def __init__(self, backend: Backend) -> None:
        self._backend, self.scratch_bytes = backend, backend.scratch_bytes

    def allocate_codes(self, capacity: int, spec: CodeSpec) -> Array:
        """Pages of codes are transposed, so that one cache line holds the same byte of all of a page's codes."""
        if not spec.bits:
            return self._backend.empty((capacity, PAGE, spec.code_size), "uint8")
        lines = self._backend.empty((capacity * spec.code_size + 8, PAGE), "uint8")  # a scan may read 8 lines too far
        return lines[:-8].reshape(capacity, spec.code_size, PAGE).swapaxes(1, 2)

    def search(
        self, prepared: PreparedQuantiser, pages: Pages, allowed: Array | None, queries: Array, k: int, probes: int,
        threshold: float = -math.inf,
    ) -> tuple[Array, Array]:  # fmt: skip
        spec, count = prepared.arrays.spec, len(queries)
        require_hits(count * k)
        scores, ids = np.empty((count, k), np.float32), np.empty((count, k), np.int64)
        mask = NO_FILTER if allowed is None else arguments.as_writeable(allowed)
        if probes not in pages.cache:
            pages.cache[probes] = arguments.view_of(pages, spec), max(1, int(pages.max_pages[probes - 1]) * PAGE)
        lists, max_hits = pages.cache[probes]
        k, scan = min(k, max_hits), pq_scan.scan if spec.bits else flat_scan.scan
        step = max(1, PASS_BYTES // (12 * probes + 16 * spec.dim + 16 * k + 100))
        for start in range(0, count, step):
            part = slice(start, start + step)
            given = as_float32(queries[part])
            shifted, probed = choose_lists(prepared, given, probes)
            best = pools.new_pools(len(given), k)
            scan(prepared, lists, SearchBatch(given, shifted, probed, mask, threshold, best), k)
            pools.write_hits(best, spec.metric, scores[part], ids[part])
        return scores, ids
