"""Searches of rows that the caller has chosen: each query's candidates, or its lists. They run on the CPU.

The results are [queries, at most k] scores and rows, padded as a store's are. A query that is not finite has no hits.
"""

import functools
import math

import numpy as np

from sluicedb.backends import choose
from sluicedb.core import memory, ranking
from sluicedb.core.arrays import Array, to_numpy
from sluicedb.core.sizes import slices
from sluicedb.faiss.common.arguments import Ids, check_on_host, usable_queries
from sluicedb.faiss.storage.stores import CodedStore, FlatStore
from sluicedb.faiss.storage.version import IndexStore, ProbeLimits
from sluicedb.host.buffers import as_float32
from sluicedb.ivfpq.coder import Coder
from sluicedb.ivfpq.lists import InvertedLists
from sluicedb.ivfpq.quantiser import Quantiser

CHUNK_COMPONENTS = 2**20  # of the vectors that are decoded at a time, unless one query's candidates have more


@functools.lru_cache(8)
def _single_list_coder(d: int, metric: str) -> Coder:
    return Coder(choose("cpu")[0], Quantiser(metric, np.zeros((1, d), np.float32), None))


def store_in_place(rows: Array, metric: str, name: str = "x") -> CodedStore:
    """Treat rows as a single inverted list, so that they are searched without being copied."""
    vectors, squares = check_on_host(rows, name)
    coder = _single_list_coder(rows.shape[1], metric)
    return CodedStore(InvertedLists.wrap_vectors(coder, vectors, math.sqrt(squares.max(initial=0))), (), [])


def rescore(store: IndexStore, metric: str, x: Array, rows: Ids, k: int) -> tuple[Array, Array]:
    """The best of each query's candidate `rows`, where -1 is none, by the scores that a search would give them."""
    queries, (count, width), d = as_float32(x), rows.shape, x.shape[1]
    rows, k = np.where(usable_queries(x)[:, None], rows, -1), min(k, width)
    kernels = _single_list_coder(d, metric).kernels
    if count and isinstance(store, FlatStore) and (vectors := store.host_vectors()) is not None:
        return kernels.rescore(vectors, metric, queries, rows.clip(0), rows, k)
    scores, best = ranking.padding(count, k, metric)
    memory.require(4 * d * width, f"{width:,} candidates", "lower k or k_factor")
    for part in slices(count, max(1, CHUNK_COMPONENTS // (d * width))):
        if (present := rows[part] >= 0).any():
            vectors = as_float32(store.reconstruct(rows[part][present]))
            slots = (present.cumsum() - 1).clip(0).reshape(present.shape)
            scores[part], best[part] = kernels.rescore(vectors, metric, queries[part], slots, rows[part], k)
    return scores, best


def search_lists(store: CodedStore, x: Array, list_ids: Ids, k: int) -> tuple[Array, Array]:
    """The best rows in each query's lists. Each list is decoded once, and searched for all the queries that name it."""
    queries, metric, k = as_float32(x), store.quantiser.metric, min(k, max(1, len(store.lists)))
    memory.require_hits(len(x) * k, 96)  # a merge holds two lists of hits, their keys and their order
    scores, best = ranking.padding(len(x), k, metric)
    query_of_pair, column = ((list_ids >= 0) & usable_queries(x)[:, None]).nonzero()
    pairs = np.unique(list_ids[query_of_pair, column] << 32 | query_of_pair)
    wanted, firsts = np.unique(pairs >> 32, return_index=True)
    all_rows, list_of_row = store.rows_by_list
    starts, stops = list_of_row.searchsorted(np.stack([wanted, wanted + 1]).astype(np.int32))
    for start, stop, group in zip(starts, stops, np.split(pairs & 0xFFFFFFFF, firsts[1:]), strict=False):
        members = np.sort(all_rows[start:stop]).astype(np.int64)
        for part in slices(len(members), max(k, CHUNK_COMPONENTS // x.shape[1])):
            piece = store_in_place(store.reconstruct(members[part]), metric)
            found, places = map(to_numpy, piece.search(queries[group], k, None, ProbeLimits()))
            both = np.hstack([scores[group], found]), np.hstack([best[group], members[part][places]])
            order = (ranking.score_keys(both[0], metric) << 32 | both[1] & 0xFFFFFFFF).argsort()[:, :k]
            scores[group], best[group] = (ranking.take_along_rows(values, order) for values in both)
    return scores, best
