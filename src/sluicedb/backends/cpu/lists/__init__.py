"""Inverted lists on the CPU. See `backends.lists`."""

import math

import numpy as np

from sluicedb.backends.cpu.lists import clusters, fields, filing, pools, refining, scan, views, whole
from sluicedb.backends.cpu.lists.fields import PAGE
from sluicedb.backends.cpu.lists.routing import route
from sluicedb.backends.protocols.backend import Backend
from sluicedb.backends.protocols.lists import CodeSpec, DeviceQuantiser, Pages
from sluicedb.core.arrays import Array
from sluicedb.core.memory import require_hits
from sluicedb.host import threads
from sluicedb.host.buffers import as_float32

PASS_BYTES = 2**24
EVERY_ROW = np.empty(0, np.bool_)


class Kernels:
    page = PAGE
    chunk_bytes = 2**24
    residual_error = anchor_error = 0.0

    nearest = staticmethod(clusters.nearest)
    totals = staticmethod(clusters.totals)
    prepare = staticmethod(views.prepare)
    refine = staticmethod(refining.refine)
    labeller = clusters.Labeller
    file = staticmethod(filing.file)
    fetch = staticmethod(filing.fetch)

    def __init__(self, backend: Backend) -> None:
        self._backend, self.scratch_bytes = backend, backend.scratch_bytes

    def pack(self, labels: Array, shape: CodeSpec) -> Array:
        codes = np.zeros((labels.shape[1], shape.code_size), np.uint8)
        threads.run_parallel(lambda cursor: fields.pack_rows(cursor, labels, shape.bits, codes), labels.size)
        return codes

    def residuals(self, book: DeviceQuantiser, codes: Array) -> Array:
        shape, words, flat = book.shape, views.flat_words(book), views.plain(codes).reshape(-1)
        rows = np.empty((len(codes), shape.dim), np.float32)

        def work(cursor: Array) -> None:
            fields.decode_rows(cursor, flat, shape.code_size, words, views.sizes_of(shape), views.new_row(shape), rows)

        threads.run_parallel(work, rows.size)
        return rows

    def new_codes(self, capacity: int, shape: CodeSpec) -> Array:
        """A line of a page holds the same byte of each code. A scan may read a few lines past the last page."""
        if not shape.bits:
            return self._backend.empty((capacity, PAGE, shape.code_size), "uint8")
        lines = self._backend.empty((capacity * shape.code_size + 8, PAGE), "uint8")
        return lines[:-8].reshape(capacity, shape.code_size, PAGE).swapaxes(1, 2)

    def search(
        self, prepared: views.Prepared, pages: Pages, allowed: Array | None, queries: Array, k: int, probes: int,
        least: float = -math.inf,
    ) -> tuple[Array, Array]:  # fmt: skip
        shape, batch = prepared.book.shape, len(queries)
        require_hits(batch * k)
        scores, ids = np.empty((batch, k), np.float32), np.empty((batch, k), np.int64)
        mask = EVERY_ROW if allowed is None else views.plain(allowed)
        if probes not in pages.memo:
            pages.memo[probes] = views.shelf_of(pages, shape), max(1, int(pages.depths[probes - 1]) * PAGE)
        shelf, most = pages.memo[probes]
        kept = min(k, most)
        step = max(1, PASS_BYTES // (12 * probes + 16 * shape.dim + 16 * kept + 100))
        for start in range(0, batch, step):
            part = slice(start, start + step)
            given = as_float32(queries[part])
            moved, probed = route(prepared, given, probes)
            best = pools.new_pools(len(given), kept)
            if shape.bits:
                scan.scan(prepared, shelf, mask, given, moved, probed, least, best, kept)
            else:
                whole.scan(prepared.words.metric, shelf, mask, given, probed, least, best, kept)
            pools.emit(best, shape.metric, scores[part], ids[part])
        return scores, ids
