"""Searches of inverted lists. Queries are [batch, dim] arrays of any kind, and a bad one raises BadQuery."""

import math
from collections.abc import Callable

from sluicedb.backends.protocols.backend import RUN_BYTES
from sluicedb.core.arrays import Array, like
from sluicedb.core.results import empty_hits
from sluicedb.core.sizes import slices
from sluicedb.core.vectors import check_queries
from sluicedb.dense.version import DenseVersion
from sluicedb.ivfpq.lists import InvertedLists
from sluicedb.ivfpq.rows import kernels_for

DEFAULT_REFINE = 4  # candidates that are rescored for each hit, by default
WIDENING = 4
HITS_AT_ONCE = 2**22  # the most hits or candidates that are asked for at a time


def default_probes(lists: int) -> int:
    return min(lists, max(8, math.isqrt(lists)))


def search(
    lists: InvertedLists, queries: Array, k: int, probes: int, allowed: Array | None = None
) -> tuple[Array, Array]:
    """The best k decoded rows of exactly `probes` lists, padded. `allowed` has a boolean for each row number."""
    return scan(lists, queries, k, probes, living(lists, allowed))


def search_until_full(
    lists: InvertedLists, queries: Array, k: int, probes: int, allowed: Array | None, eligible: int
) -> tuple[Array, Array]:
    """The same, but a query probes further until it has k hits, or all the `eligible` live rows that are allowed."""
    xp, count, allowed = lists.coder.backend.xp, len(lists.filled), living(lists, allowed)
    wanted = min(k, eligible)
    probes = min(count, max(probes, -(-wanted * count // max(1, eligible))))  # fewer would not do on average
    scores, ids = scan(lists, queries, k, probes, allowed)
    while wanted and probes < count and lists.fewest(probes) - (lists.slots - eligible) < wanted:
        short = xp.where(ids[:, wanted - 1] < 0)[0]
        if not len(short):
            break
        probes = min(count, WIDENING * probes)
        scores[short], ids[short] = scan(lists, queries[like(short, queries)], k, probes, allowed)
    return scores, ids


def search_and_rescore(
    lists: InvertedLists,
    state: DenseVersion,
    queries: Array,
    k: int,
    count: int,
    probes: int,
    allowed: Array | None,
    eligible: int,
) -> tuple[Array, Array]:
    """The best k of `count` candidates from `filled`, by their exact scores. `eligible` is at least 1."""
    count = max(k, min(count, eligible))

    def best(some: Array) -> tuple[Array, Array]:
        return refined(state, some, search_until_full(lists, some, count, probes, allowed, eligible)[1], k)

    return _in_runs(state, queries, k, count, best)


def refined(state: DenseVersion, queries: Array, ids: Array, k: int) -> tuple[Array, Array]:
    """The best k of each query's candidates, by the exact scores of stored rows. The queries have been searched.

    No row of `state` has been updated, so its slots hold rising numbers.
    """
    backend, table, kernels, slots = state.backend, state.table, kernels_for(state.backend), ids
    if not state.in_order:
        slots = backend.xp.searchsorted(table.rows[: state.slots], backend.xp.asarray(ids, dtype=backend.xp.int32))
        backend.wait()  # or a writer on another stream could free the table before it has been read
    if table.vectors_on != "disk" or backend.name == "cpu":
        return kernels.refine(table.vectors, table.spec.metric, queries, slots, ids, k)
    scores, best = backend.empty((len(ids), k), "float32"), backend.empty((len(ids), k), "int64")
    for part in slices(len(ids), max(1, RUN_BYTES // (ids.shape[1] * table.spec.row_bytes))):
        fetched = table.vectors[slots[part].clip(0).reshape(-1)]
        places = backend.xp.arange(len(fetched), device=ids.device).reshape(-1, ids.shape[1])
        scores[part], best[part] = kernels.refine(fetched, table.spec.metric, queries[part], places, ids[part], k)
    return scores, best


def among(state: DenseVersion, queries: Array, rows: Array, k: int) -> tuple[Array, Array]:
    """The exact best k of a few stored rows, padded."""
    check_queries(state.backend, state.spec, queries)
    tile = state.backend.xp.tile
    return _in_runs(state, queries, k, len(rows), lambda some: refined(state, some, tile(rows, (len(some), 1)), k))


def _in_runs(
    state: DenseVersion, queries: Array, k: int, candidates: int, best: Callable[[Array], tuple[Array, Array]]
) -> tuple[Array, Array]:
    """The `best` k of so few queries at a time that their candidates take bounded memory."""
    count, step = len(queries), max(1, HITS_AT_ONCE // candidates)
    if 0 < count <= step:
        return best(queries)
    scores, ids = empty_hits(state.backend, (count, k))
    for part in slices(count, step):
        scores[part], ids[part] = best(queries[part])
    return scores, ids


def living(lists: InvertedLists, allowed: Array | None) -> Array | None:
    """The mask for the kernels. A GPU's need the removed rows that are still in the pages left out of it."""
    if lists.live == lists.slots or lists.coder.fused:
        return allowed
    return lists.present if allowed is None else allowed & lists.present


def scan(
    lists: InvertedLists, queries: Array, k: int, probes: int, allowed: Array | None, least: float = -math.inf
) -> tuple[Array, Array]:
    """`search` under a mask from `living`. Rows whose similarity is below `least` may be left out."""
    coder, probes = lists.coder, min(probes, len(lists.filled))
    return coder.kernels.search(coder.prepared, lists.pages, allowed, queries, k, probes, least)
