"""Search inverted lists: for the top k, with or without exact rescoring, or for all rows in a range.

Queries are [batch, dim] arrays of any library, and one that is not valid raises BadQuery. `allowed` is a boolean for
each row number, or None for all rows, and `eligible` is how many live rows it allows. A top-k search returns
[batch, k] scores and ids, padded with id -1.
"""

import math
from collections.abc import Callable

import numpy as np

from sluicedb.backends.protocols.backend import RUN_BYTES
from sluicedb.clustering.rows import kernels_for
from sluicedb.core.arrays import Array, like, to_numpy
from sluicedb.core.memory import require
from sluicedb.core.results import empty_hits
from sluicedb.core.sizes import cdiv, slices
from sluicedb.core.vectors import check_queries
from sluicedb.dense.version import DenseVersion
from sluicedb.ivfpq.lists import InvertedLists

DEFAULT_REFINE = 4  # candidates that are rescored for each hit
PROBE_GROWTH = 4  # a query with too few hits tries again with this many times the probes
FIRST_RANGE_K, RANGE_K_GROWTH = 512, 8
HITS_AT_ONCE = 2**22  # the most hits or candidates that a kernel is asked for in one call

ScoresAndIds = tuple[Array, Array]
RaggedHits = tuple[Array, Array, Array]  # in NumPy: each query's number of hits, then all the scores and all the ids
BatchSearch = Callable[[Array], ScoresAndIds]  # a search with all its arguments bound, except the queries


def default_probes(lists: int) -> int:
    return min(lists, max(8, math.isqrt(lists)))


def search(lists: InvertedLists, queries: Array, k: int, probes: int, allowed: Array | None = None) -> ScoresAndIds:
    """Find the best k decoded rows in exactly `probes` lists for each query."""
    return _scan(lists, queries, k, probes, _kernel_mask(lists, allowed))


def search_until_full(
    lists: InvertedLists, queries: Array, k: int, probes: int, allowed: Array | None, eligible: int
) -> ScoresAndIds:
    """Like `search`, but a query probes more lists until it has k hits, or all the eligible rows."""
    count, wanted, mask = lists.list_count, min(k, eligible), _kernel_mask(lists, allowed)
    probes = min(count, max(probes, cdiv(wanted * count, max(1, eligible))))  # fewer would not do on average
    scores, ids = _scan(lists, queries, k, probes, mask)
    # Looking for short queries makes the host wait for a GPU, so it is skipped if any `probes` lists hold enough rows.
    while wanted and probes < count and lists.min_slots.item(probes - 1) - (lists.slots - eligible) < wanted:
        short = lists.backend.xp.where(ids[:, wanted - 1] < 0)[0]
        if not len(short):
            break
        probes = min(count, PROBE_GROWTH * probes)
        scores[short], ids[short] = _scan(lists, queries[like(short, queries)], k, probes, mask)
    return scores, ids


def search_and_rescore(
    lists: InvertedLists, vectors: DenseVersion, queries: Array, k: int, candidates: int, probes: int,
    allowed: Array | None, eligible: int,
) -> ScoresAndIds:  # fmt: skip
    """Find so many `candidates` by their codes, and keep the best k by their exact scores. `eligible` is at least 1."""
    candidates = max(k, min(candidates, eligible))

    def search_batch(batch: Array) -> ScoresAndIds:
        return rescore(vectors, batch, search_until_full(lists, batch, candidates, probes, allowed, eligible)[1], k)

    return in_batches(search_batch, queries, HITS_AT_ONCE // candidates, lambda n: empty_hits(lists.backend, (n, k)))


def search_rows(vectors: DenseVersion, queries: Array, rows: Array, k: int) -> ScoresAndIds:
    """Find the exact best k of a few stored `rows`, without reading any list."""
    backend = vectors.backend
    check_queries(backend, vectors.spec, queries)

    def search_batch(batch: Array) -> ScoresAndIds:
        return rescore(vectors, batch, backend.xp.tile(rows, (len(batch), 1)), k)

    return in_batches(search_batch, queries, HITS_AT_ONCE // len(rows), lambda n: empty_hits(backend, (n, k)))


def rescore(vectors: DenseVersion, queries: Array, ids: Array, k: int) -> ScoresAndIds:
    """Keep the best k of each query's candidate `ids`, by the exact scores of the stored vectors.

    The queries must be known to be valid. No row of `vectors` may have been updated, so that its slots are sorted by
    row number.
    """
    backend, table, kernels, slots = vectors.backend, vectors.table, kernels_for(vectors.backend), ids
    if not vectors.in_order:
        slots = backend.xp.searchsorted(table.rows[: vectors.slots], backend.xp.asarray(ids, dtype=backend.xp.int32))
        backend.wait()  # or a writer on another stream could free the table before it has been read
    if table.vectors_on != "disk" or backend.name == "cpu":
        return kernels.rescore(table.vectors, table.spec.metric, queries, slots, ids, k)
    # A GPU cannot read a mapped file, so the candidates' vectors are copied to it, a bounded number at a time.
    scores, best = empty_hits(backend, (len(ids), k))
    for part in slices(len(ids), max(1, RUN_BYTES // (ids.shape[1] * table.spec.row_bytes))):
        copied = table.vectors[slots[part].clip(0).reshape(-1)]
        positions = backend.xp.arange(len(copied), device=ids.device).reshape(-1, ids.shape[1])
        scores[part], best[part] = kernels.rescore(copied, table.spec.metric, queries[part], positions, ids[part], k)
    return scores, best


def in_batches(
    search_batch: BatchSearch, queries: Array, batch_size: int, allocate: Callable[[int], ScoresAndIds]
) -> ScoresAndIds:
    """Search at most `batch_size` queries at a time, to bound scratch. `allocate(n)` makes the result for n queries."""
    count, batch_size = len(queries), max(1, batch_size)
    if 0 < count <= batch_size:
        return search_batch(queries)
    scores, ids = allocate(count)
    for part in slices(count, batch_size):
        scores[part], ids[part] = search_batch(queries[part])
    return scores, ids


def search_range(
    lists: InvertedLists, queries: Array, threshold: float, probes: int, allowed: Array | None = None
) -> RaggedHits:
    """Find the decoded rows in each query's `probes` lists that score `threshold` or better, best first.

    It is a top-k search that is repeated with a larger k for the queries that filled theirs. `threshold` is a value
    that float32 holds. Raises OutOfMemoryError if the hits would not fit.
    """
    mask, l2, hit_count = _kernel_mask(lists, allowed), lists.coder.spec.metric == "l2", 0
    max_k = max(1, lists.pages.max_pages.item(min(probes, lists.list_count) - 1) * lists.coder.kernels.page_size)

    def search_once(batch: Array, k: int) -> tuple[RaggedHits, Array]:
        """Also returns the positions of the queries that may have more than k hits. Those are given none."""
        nonlocal hit_count
        scores, ids = map(to_numpy, _scan(lists, batch, k, probes, mask, -threshold if l2 else threshold))
        in_range = (scores <= threshold if l2 else scores >= threshold) & (ids >= 0)
        if len(overflowed := in_range[: len(batch) if k < max_k else 0, -1].nonzero()[0]):
            in_range[overflowed] = False
        hits = in_range.sum(1), scores[in_range], ids[in_range]
        hit_count += len(hits[2])
        require(2 * 12 * hit_count)  # scores and ids are held twice while results are joined
        return hits, overflowed

    return _search_wider(search_once, queries, FIRST_RANGE_K, max_k)


def _search_wider(
    search_once: Callable[..., tuple[RaggedHits, Array]], queries: Array, k: int, max_k: int
) -> RaggedHits:
    """Search a bounded batch at a time, and search the queries that overflow k again."""
    k = min(k, max_k)
    if len(queries) > (step := max(1, HITS_AT_ONCE // k)):
        parts = (_search_wider(search_once, queries[part], k, max_k) for part in slices(len(queries), step))
        counts, scores, ids = map(np.concatenate, zip(*parts, strict=True))
        return counts, scores, ids
    hits, overflowed = search_once(queries, k)
    if not len(overflowed):
        return hits
    more = _search_wider(search_once, queries[like(overflowed, queries)], RANGE_K_GROWTH * k, max_k)
    return _fill_in(hits, overflowed, more)


def _fill_in(hits: RaggedHits, positions: Array, more: RaggedHits) -> RaggedHits:
    """Insert `more`, the hits of the queries at some `positions`, into `hits`, which has none for those queries."""
    counts, is_more = hits[0], np.zeros(len(hits[0]), bool)
    counts[positions], is_more[positions] = more[0], True
    mask = np.repeat(is_more, counts)
    scores, ids = np.empty(len(mask), np.float32), np.empty(len(mask), np.int64)
    scores[mask], ids[mask] = more[1:]
    np.logical_not(mask, out=mask)
    scores[mask], ids[mask] = hits[1:]
    return counts, scores, ids


def _kernel_mask(lists: InvertedLists, allowed: Array | None) -> Array | None:
    """The mask to give the kernels. The CPU's skip deleted rows themselves, and a GPU's need them masked out."""
    if lists.live == lists.slots or lists.coder.fused:
        return allowed
    return lists.live_mask if allowed is None else allowed & lists.live_mask


def _scan(
    lists: InvertedLists, queries: Array, k: int, probes: int, mask: Array | None, threshold: float = -math.inf
) -> ScoresAndIds:
    """Call the kernels with a `_kernel_mask`. Rows whose similarity is below `threshold` may be left out."""
    coder, probes = lists.coder, min(probes, len(lists.slot_counts))
    return coder.kernels.search(coder.prepared, lists.pages, mask, queries, k, probes, threshold)
