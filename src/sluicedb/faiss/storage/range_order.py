"""Put the hits of a range search in Faiss's order, which is the order in which it scans the vectors."""

from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from sluicedb.core.arrays import Array, to_numpy
from sluicedb.core.sizes import slices
from sluicedb.faiss.common.arguments import Ids
from sluicedb.ivfpq.lists import InvertedLists
from sluicedb.ivfpq.quantiser import Quantiser

PIECE = 2**18  # hits that are sorted at a time, unless one query has more
COMPONENTS = 2**20  # of the queries and centroids that are compared at a time


def sort_by_row(counts: Ids, scores: Array, rows: Ids) -> None:
    """Sort each query's hits, in place, as their vectors were added. `counts` says how many hits each query has."""
    for part, queries in _pieces(counts):
        order = np.argsort(queries << 32 | rows[part])
        scores[part], rows[part] = scores[part][order], rows[part][order]


def sort_by_list(lists: InvertedLists, x: Array, counts: Ids, scores: Array, rows: Ids) -> None:
    """Sort each query's hits, in place, by inverted list, the nearest first, and then by position in the list."""
    quantiser, x = lists.coder.quantiser, to_numpy(x)
    for part, queries in _pieces(counts):
        list_ids, slots = lists.locate(rows[part])
        scanned, scan_of_hit = np.unique(queries << 32 | list_ids, return_inverse=True)
        query_of_scan = scanned >> 32
        distances = _coarse_distances(quantiser, x, query_of_scan, scanned & 0xFFFFFFFF)
        ranks = np.empty(len(scanned), np.int64)
        ranks[np.lexsort((distances, query_of_scan))] = np.arange(len(scanned))
        order = np.argsort(ranks[scan_of_hit] * (int(slots.max()) + 1) + slots)
        scores[part], rows[part] = scores[part][order], rows[part][order]


def _coarse_distances(quantiser: Quantiser, x: Array, queries: Ids, list_ids: Ids) -> NDArray[np.float64]:
    """For pairs of a query and a list, a number that is lower for the list that is probed earlier."""
    distances = np.empty(len(queries))
    for part in slices(len(queries), max(1, COMPONENTS // quantiser.dim)):
        some, centroids = x[queries[part]].astype(np.float32, copy=False), quantiser.centroids[list_ids[part]]
        if quantiser.probing == "l2":
            some -= centroids
            distances[part] = np.einsum("ij,ij->i", some, some)
        else:
            distances[part] = -np.einsum("ij,ij->i", some, centroids)
    return distances


def _pieces(counts: Ids) -> Iterator[tuple[slice, Ids]]:
    """Stretches of the hits that split no query, each with the number of the query of every hit in it."""
    stops, first, start = counts.cumsum(), 0, 0
    while first < len(counts):
        last = max(first + 1, int(stops.searchsorted(start + PIECE, "right")))
        if (stop := int(stops[last - 1])) > start:
            yield slice(start, stop), np.repeat(np.arange(first, last), counts[first:last])
        first, start = last, stop
