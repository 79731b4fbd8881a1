"""The coarse search: check and shift each query, and find the lists that it probes."""

import math

import numpy as np

from sluicedb.backends.cpu.dense.exact_score import squared_norm
from sluicedb.backends.cpu.lists.arguments import PreparedQuantiser
from sluicedb.backends.cpu.lists.panels import GROUP, PANEL, lanes_above, score_panel
from sluicedb.backends.cpu.runtime import isa
from sluicedb.backends.cpu.selection.heap import UNFILLED, key_similarity, offer
from sluicedb.core.arrays import Array
from sluicedb.core.sizes import cdiv
from sluicedb.core.vectors import BadQuery
from sluicedb.host import threads
from sluicedb.host.intrinsics import claims, lowest_bit, stack_allocator
from sluicedb.host.jit import COSINE, formulas
from sluicedb.host.parallel_kernel import parallel_kernel

BLOCK = 32  # queries that share a panel of centroids while it is in the cache
PROBE_NS = 100  # the time to keep one probe in its heap

_new_scores = stack_allocator("float32", GROUP, PANEL)


@parallel_kernel
def _choose_lists(
    cursor: Array, metric: int, origin: Array, panels: Array, bias: Array, queries: Array, shifted: Array, probed: Array
) -> bool:
    """Fill in `shifted`, and make each row of `probed` a heap of the nearest lists. Returns True at a bad query."""
    scores = _new_scores()
    for start in claims(cursor, len(queries), BLOCK):
        stop = min(start + BLOCK, len(queries))
        for q in range(start, stop):
            squares = squared_norm(queries, q)
            if not formulas.acceptable(squares, metric == COSINE):
                return True
            scale = 1 / math.sqrt(squares) if metric == COSINE else 1.0
            for j in range(queries.shape[1]):
                shifted[q, j] = queries[q, j] * scale - origin[j]
            for j in range(probed.shape[1]):
                probed[q, j] = UNFILLED
        for panel in range(len(panels)):
            for first in range(start, stop, GROUP):
                score_panel(panels, panel, bias, shifted, first, scores)
                for q in range(first, min(first + GROUP, stop)):
                    heap = probed[q]
                    lanes = lanes_above(scores, q - first, key_similarity(heap[0]))  # which is NaN for UNFILLED
                    while lanes:
                        lane = lowest_bit(lanes)
                        lanes &= lanes - 1
                        offer(heap, scores[q - first, lane], panel * PANEL + lane)
    return False


def choose_lists(prepared: PreparedQuantiser, queries: Array, probes: int) -> tuple[Array, Array]:
    """Return `SearchBatch.shifted` and `SearchBatch.probed` for some float32 queries. Raises BadQuery."""
    view, origin, count = prepared.view, prepared.arrays.origin, len(queries)
    subvectors, _, width = view.sizes
    shifted = np.zeros((cdiv(count, GROUP) * GROUP, subvectors * width), np.float32)
    probed = np.empty((count, probes), np.int64)
    given = view.metric, origin, prepared.centroid_panels, view.bias, queries, shifted, probed
    nanoseconds = shifted.size * len(view.bias) / isa.FLOAT_PRODUCTS_PER_NS + PROBE_NS * probed.size
    if threads.run_parallel(_choose_lists, given, nanoseconds, cdiv(count, BLOCK)):
        raise BadQuery
    probed.sort()
    return shifted, probed
