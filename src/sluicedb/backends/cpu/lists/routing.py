"""Check and move each query, and find the lists that it probes."""

import math

import numpy as np
from numba import types

from sluicedb.backends.cpu.dense.exact_score import squared_norm
from sluicedb.backends.cpu.lists.panels import GROUP, WIDTH, rank_panel, ranks_above
from sluicedb.backends.cpu.lists.views import Prepared
from sluicedb.backends.cpu.runtime import isa
from sluicedb.backends.cpu.selection.heap import UNFILLED, key_similarity, rank_key, replace_worst
from sluicedb.core.arrays import Array
from sluicedb.core.vectors import BadQuery
from sluicedb.host import threads
from sluicedb.host.intrinsics import fetch_add, lowest_bit, stack_allocator
from sluicedb.host.jit import COSINE, formulas, kernel

BLOCK = 32  # queries that share a panel of centroids while it is in the cache
PROBE_NS = 100

_new_ranks = stack_allocator(types.float32, GROUP, WIDTH)


@kernel
def _route(
    cursor: Array, metric: int, origin: Array, panels: Array, bias: Array, queries: Array, moved: Array, probed: Array
) -> bool:
    """Returns False on meeting a bad query."""
    ranks = _new_ranks()
    while True:
        start = fetch_add(cursor, BLOCK)
        stop = min(start + BLOCK, len(queries))
        if start >= stop:
            return True
        for q in range(start, stop):
            squares = squared_norm(queries, q)
            if not formulas.acceptable(squares, metric == COSINE):
                return False
            scale = 1 / math.sqrt(squares) if metric == COSINE else 1.0
            for j in range(queries.shape[1]):
                moved[q, j] = queries[q, j] * scale - origin[j]
            for j in range(probed.shape[1]):
                probed[q, j] = UNFILLED
        for panel in range(len(panels)):
            for first in range(start, stop, GROUP):
                rank_panel(panels, panel, bias, moved, first, ranks)
                for q in range(first, min(first + GROUP, stop)):
                    heap = probed[q]
                    lanes = ranks_above(ranks, q - first, key_similarity(heap[0]))  # the similarity of UNFILLED is NaN
                    while lanes:
                        lane = lowest_bit(lanes)
                        lanes &= lanes - 1
                        key = rank_key(ranks[q - first, lane], panel * WIDTH + lane)
                        if key < heap[0]:
                            replace_worst(heap, len(heap), key)


def route(prepared: Prepared, queries: Array, probes: int) -> tuple[Array, Array]:
    """Each query's `p`, and the keys of its lists' ranks, nearest first. Raises BadQuery."""
    book, words, count = prepared.book, prepared.words, len(queries)
    moved = np.zeros((-(-count // GROUP) * GROUP, words.sizes[0] * words.sizes[2]), np.float32)
    probed = np.empty((count, probes), np.int64)

    def work(cursor: Array) -> bool:
        return _route(cursor, words.metric, book.origin, prepared.centroids, words.bias, queries, moved, probed)

    nanoseconds = moved.size * len(words.bias) / isa.FLOAT_PRODUCTS_PER_NS + PROBE_NS * probed.size
    if not all(threads.run_parallel(work, nanoseconds, -(-count // BLOCK))):
        raise BadQuery
    probed.sort()
    return moved, probed
