"""Score each query's candidates exactly from the stored vectors, and keep the best."""

import numpy as np

from sluicedb.backends.cpu.dense.exact_score import similarity, squared_norm, widen
from sluicedb.backends.cpu.lists.pools import new_pools, offer, write_hits
from sluicedb.core.arrays import Array
from sluicedb.core.checks import METRICS
from sluicedb.host import threads
from sluicedb.host.buffers import as_float32, as_numba_dtype, padded_dim
from sluicedb.host.intrinsics import fetch_add, prefetch
from sluicedb.host.jit import Integer, kernel


@kernel
def _rescore(
    cursor: Array, vectors: Array, metric: int, queries: Array, slots: Array, ids: Array, pools: Array, query: Array
) -> None:
    """A thread claims one query at a time. `query` is float64 scratch of shape [1, padded dim]."""
    zero: Integer = np.int64(0)
    while True:
        q = fetch_add(cursor, 1)
        if q >= len(queries):
            break
        widen(queries, q, query[0])
        squares = squared_norm(queries, q)
        for i in range(ids.shape[1]):
            for byte in range(0, min(2048, vectors.strides[0]), 64):
                prefetch(vectors, slots[q, min(i + 2, ids.shape[1] - 1)], byte)
            if ids[q, i] >= 0:
                value = similarity(vectors, slots[q, i], query, zero, squares, metric)
                offer(pools[q], value, ids[q, i], np.bool_(False))


def rescore(vectors: Array, metric: str, queries: Array, slots: Array, ids: Array, k: int) -> tuple[Array, Array]:
    given, stored, pools = as_float32(queries), as_numba_dtype(vectors), new_pools(len(ids), min(k, ids.shape[1]))
    dim = given.shape[1]

    def work(cursor: Array) -> None:
        _rescore(cursor, stored, METRICS.index(metric), given, slots, ids, pools, np.empty((1, padded_dim(dim))))

    threads.run_parallel(work, ids.size * (50 + dim / 4), len(ids))
    scores, best = np.empty((len(ids), k), np.float32), np.empty((len(ids), k), np.int64)
    write_hits(pools, metric, scores, best)
    return scores, best
