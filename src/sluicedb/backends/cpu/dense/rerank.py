"""Score each query against a list of its own, with no screen. A thread takes whole queries."""

import numpy as np

from sluicedb.backends.cpu.dense.exact_score import similarity, squared_norms
from sluicedb.backends.cpu.dense.scan import PREFETCH_ROWS, prefetch_vector
from sluicedb.backends.cpu.dense.search import screen_of, unpack_sorted
from sluicedb.backends.cpu.dense.views import TableView
from sluicedb.backends.cpu.selection.heap import UNFILLED, offer
from sluicedb.backends.protocols.backend import Table
from sluicedb.core.arrays import Array
from sluicedb.core.bounds import Tier
from sluicedb.host import threads
from sluicedb.host.buffers import FLOAT32, INT64, as_float32, padded_dim
from sluicedb.host.intrinsics import claims, prefetch
from sluicedb.host.jit import Fields
from sluicedb.host.parallel_kernel import parallel_kernel


@parallel_kernel
def _score_lists(
    cursor: Array, table_fields: Fields, values: Array, squares: Array, slots: Array, heaps: Array
) -> None:
    """Offer the rows at each query's `slots` to its heap. `values` is as in `PreparedQueries`."""
    table, length = TableView(*table_fields), slots.shape[1]
    for q in claims(cursor, len(slots), 1):
        for i in range(-PREFETCH_ROWS, length):
            ahead = slots[q, i + PREFETCH_ROWS] if i + PREFETCH_ROWS < length else -1
            slot = slots[q, i] if i >= 0 else -1
            if ahead >= 0:
                prefetch(table.rows, ahead, 0)
                prefetch_vector(table.vectors, ahead)
            if slot >= 0:
                offer(heaps[q], similarity(table.vectors, slot, values, q, squares[q], table.metric), table.rows[slot])


def rerank(table: Table, queries: Array, slots: Array, k: int) -> tuple[Array, Array]:
    """See `Backend.rerank`."""
    screen, given = screen_of(table, Tier.EXACT), as_float32(queries)
    values = np.zeros((len(given), padded_dim(screen.dim)))
    values[:, : screen.dim] = given
    scores, ids = np.empty((len(given), k), FLOAT32), np.full((len(given), k), UNFILLED, INT64)
    arguments = screen.table, values, squared_norms(given), np.ascontiguousarray(slots), ids
    threads.run_parallel(_score_lists, arguments, slots.size * (50 + screen.dim / 4), len(given))
    unpack_sorted(k, screen.l2, scores, ids)
    return scores, ids
