"""Search with a filter for each query, which is never laid out as a mask of queries by rows.

What a query excludes becomes a `QueryFilter`, which the kernels apply during one scan for the whole batch. The rows to
which a query is confined are scored directly, unless a GPU's scan finds those of its label sooner. Queries that share a
large set of rows may be taken apart from the others, and searched under one ordinary mask.

Queries under different masks can share a scan too. Each mask is then one bit of a word for each row.
"""

import itertools
import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from sluicedb.backends.protocols.backend import BITS, START, STOP, VALUE, FilterKind, QueryFilter, SearchJob
from sluicedb.core.arrays import Array, like, to_numpy
from sluicedb.core.filters import Labels, OwnFilter, RowLists
from sluicedb.core.memory import require_hits
from sluicedb.core.results import worst_score
from sluicedb.core.sizes import power_of_two
from sluicedb.core.vectors import check_queries
from sluicedb.dense.search import nearest
from sluicedb.dense.version import DenseVersion

PAIRS_AT_ONCE = 2**20  # of a query and a row, which are scored directly
MASKED_PAIRS = {"cpu": 2**11, "gpu": 2**19}  # scoring so many takes about as long as starting a search under a mask
LISTING_NS, PAIR_NS = 4_000_000, 1  # about what a GPU takes to search classes by their lists, and more for each pair
SAMPLED_LABELS = 4096  # from which the sizes of classes are estimated
SMALL_CLASS = 1024  # rows. The CPU does not mask a class of up to so many
FEW_REJECTED, MOST_REJECTED = 16, 4096  # what `SearchJob.rejected` is taken to be without a pilot, and at most
PILOT_QUERIES, PILOT_EVERY = 16, 64
MOST_MASKS = 64  # that share a scan
LEAST_SHARE = 1 / 64  # of the slots. Under a mask that allows fewer, reading only those is quicker than sharing a scan
SPARSE_COST = 16  # of a row that a scan picks out, where a row of a full scan costs 1
MOST_SHARING = 16  # queries under one mask. More pay for a scan of their own

Positions = NDArray[np.int64]  # of some queries in their batch
Part = tuple[Positions, tuple[Array, Array]]  # with their hits


class Scope(NamedTuple):
    """The slots that all queries may return, as `DenseVersion.eligible` gives them."""

    version: DenseVersion
    allowed: Array | None
    eligible: int

    def within(self, rows: Array) -> "Scope":
        """Those of the slots whose rows a mask allows."""
        mask = self.version.slot_mask(None, rows)
        assert mask is not None
        if self.allowed is not None:
            mask &= self.allowed
        return Scope(self.version, mask, self.version.backend.count(mask))


def nearest_for_each(scope: Scope, queries: Array, k: int, own: OwnFilter) -> tuple[Array, Array]:
    """Search for a 2-D batch under the queries' own filters. Returns [queries, k] scores and ids. Raises BadQuery."""
    version, count = scope.version, len(queries)
    if not (scope.eligible and count and k):
        return nearest(*scope, queries, (count, k))
    if own.only is None:
        parts = _excluding(scope, queries, k, own.exclude)
    elif isinstance(own.only, Labels):
        parts = _of_own_label(scope, queries, k, own.only, own.exclude)
    else:
        parts = _confined(scope, queries, k, own.only, own.exclude)
    first = next(parts, None)
    if first and tuple(first[1][1].shape) == (count, k):
        return first[1]
    require_hits(count * k, 24)
    scores, ids = version.backend.empty((count, k), "float32"), version.backend.empty((count, k), "int64")
    scores[:], ids[:] = worst_score(version.spec.metric), -1
    for which, found in itertools.chain([first] if first else [], parts):
        at = version.backend.put(which), slice(found[1].shape[1])
        scores[at], ids[at] = (like(values, ids) for values in found)
    return scores, ids


def shares_a_scan(share: float, queries: int) -> bool:
    """Whether some queries, under a mask that allows this share of the slots, gain by joining those under others."""
    return share >= LEAST_SHARE and queries <= MOST_SHARING


def nearest_under_masks(scopes: list[tuple[Scope, Positions]], queries: Array, k: int) -> Iterator[Part]:
    """Search up to MOST_MASKS scopes of one version, each for its own queries. Rows must be in their own slots.

    Raises BadQuery.
    """
    version = scopes[0][0].version
    joins = [shares_a_scan(scope.eligible / version.slots, len(which)) for scope, which in scopes]
    sharing = list(itertools.compress(scopes, joins))
    if sum(min(1, SPARSE_COST * scope.eligible / version.slots) for scope, _ in sharing) < 1.5:  # in full scans
        sharing = []
    for (scope, which), joined in zip(scopes, joins, strict=True):
        if not (sharing and joined):
            yield which, nearest(*scope, _take(queries, which), (len(which), min(k, scope.eligible)))
    if sharing:
        which = np.sort(np.concatenate([which for _, which in sharing]))
        each = filter_of_masks([(scope, which.searchsorted(its)) for scope, its in sharing], len(which))
        everything = Scope(version, None, version.slots)
        yield which, _search(everything, _take(queries, which), min(k, version.slots), each)


def filter_of_masks(sharing: list[tuple[Scope, Positions]], count: int) -> QueryFilter:
    """The kernels' filter for so many queries, each of which is in one of up to MOST_MASKS scopes."""
    version = sharing[0][0].version
    backend, tests = version.backend, np.zeros((count, 4), np.int64)
    tags = backend.empty((version.slots, 8), "uint8")  # the bytes that no mask has are never compared
    for first in range(0, len(sharing), 8):
        byte: Array = 0
        for bit, (scope, which) in enumerate(sharing[first : first + 8]):
            byte |= (1 if scope.allowed is None else scope.allowed.view(backend.xp.uint8)) * (1 << bit)
            tests.view(np.uint8)[which, 8 * BITS + first // 8] = 1 << bit
        tags[:, first // 8] = byte
    words = tags.view(backend.xp.int64)[:, 0]
    return QueryFilter(FilterKind.MASKS, backend.put(tests), words, backend.empty((0,), "int32"))


def _search(scope: Scope, queries: Array, k: int, each: QueryFilter | None, rejected: int = 0) -> tuple[Array, Array]:
    if each:
        scope.version.require_checked_kernels(filter_kind=each.kind)
    return nearest(*scope, queries, (len(queries), k), each, rejected)


def _excluding(scope: Scope, queries: Array, k: int, exclude: Labels | RowLists | None) -> Iterator[Part]:
    """Search once for all the queries but, on the CPU, for those of a class that is quicker to mask."""
    version, rest, rejected = scope.version, np.arange(len(queries)), 0
    each, on_cpu = exclude and kernel_filter(version, exclude), version.backend.name == "cpu"
    if each and isinstance(exclude, RowLists) and not on_cpu:  # a CPU takes no seeds
        rejected = _rejected(scope, queries, k, each, int((exclude.stops - exclude.starts).max()))
    elif each and isinstance(exclude, Labels) and on_cpu:  # whose screen passes a class's rows one by one
        classes, rest = _large_classes(version, exclude)
        for which in classes:
            others = scope.within(exclude.of_rows != exclude.of_queries[which[0]])
            yield which, nearest(*others, _take(queries, which), (len(which), k))
        each = each.of(rest)
    if len(rest):
        yield rest, _search(scope, _take(queries, rest), k, each, rejected)


def _large_classes(version: DenseVersion, labels: Labels) -> tuple[list[Positions], Positions]:
    """The queries of each class that is worth a mask on the CPU, by a sample of the labels, and then all the others."""
    step = version.row_count // SAMPLED_LABELS | 1
    sample = np.sort(labels.of_rows[::step])
    sizes = step * (sample.searchsorted(labels.of_queries, "right") - sample.searchsorted(labels.of_queries))
    return _split_by_key(labels.of_queries, sizes * (sizes > SMALL_CLASS), version.slots)


def _of_own_label(
    scope: Scope, queries: Array, k: int, only: Labels, exclude: Labels | RowLists | None
) -> Iterator[Part]:
    """Search each query's class. A GPU scans every row for that, unless listing the classes is quicker."""
    version, count, scan_ns = scope.version, len(queries), math.inf
    if exclude is None and version.backend.name != "cpu":
        job = SearchJob(version.slots, scope.eligible, count, min(k, scope.eligible), None, FilterKind.OWN_LABEL)
        scan_ns = version.backend.cost(version.spec, job.rounded(), version.planner.plan(job))
    if scan_ns > LISTING_NS:
        lists = only.as_lists(version.backend)
        pairs = np.bincount(np.unique(only.of_queries, return_inverse=True)[1], lists.stops - lists.starts)
        if scan_ns > LISTING_NS + PAIR_NS * pairs.clip(0, _worth_masking(version)).sum():
            yield from _confined(scope, queries, k, lists, exclude)
            return
    each = kernel_filter(version, only)._replace(kind=FilterKind.OWN_LABEL)
    yield np.arange(count), _search(scope, queries, k, each)


def _worth_masking(version: DenseVersion) -> int:
    """How many pairs of a query and a row can be scored directly in the time of a search under a mask."""
    return MASKED_PAIRS["cpu" if version.backend.name == "cpu" else "gpu"] + version.slots // 64


def _confined(
    scope: Scope, queries: Array, k: int, only: RowLists, exclude: Labels | RowLists | None
) -> Iterator[Part]:
    """Search each query's list. Lists of similar length are scored together."""
    version, backend, lengths = scope.version, scope.version.backend, only.stops - only.starts
    check_queries(backend, version.spec, queries)
    sharing, rest = _split_by_key(np.where(lengths > 0, only.starts, -1), lengths, _worth_masking(version))
    for which in sharing:
        rows, mask = (
            only.rows[only.starts[which[0]] : only.stops[which[0]]],
            backend.empty((version.row_count,), "bool"),
        )
        mask[:] = False
        mask[rows[rows >= 0]] = True
        own = OwnFilter(exclude, None).of(which)
        yield which, nearest_for_each(scope.within(mask), _take(queries, which), k, own)
    each, size_classes = exclude and kernel_filter(version, exclude), np.frexp(lengths[rest])[1]
    for bits in np.unique(size_classes[size_classes > 0]).tolist():
        alike, step = rest[size_classes == bits], max(1, PAIRS_AT_ONCE // max(1 << bits, version.spec.dim))
        for which in np.split(alike, range(step, len(alike), step)):
            rows = only.padded(backend, which)
            slots = version.slots_of(rows.clip(0))
            dropped = (rows < 0) | (slots < 0)
            dropped[:, 1:] |= rows[:, 1:] == rows[:, :-1]
            if scope.allowed is not None:
                dropped |= ~scope.allowed[slots]
            if each:
                dropped |= _rejects(each.of(backend.put(which)), rows)
            slots = backend.xp.where(dropped, -1, backend.xp.asarray(slots, dtype=rows.dtype))
            yield which, backend.rerank(version.table, _take(queries, which), slots, min(k, rows.shape[1]))


def _split_by_key(keys: Positions, costs: Positions, least: int) -> tuple[list[Positions], Positions]:
    """The sets of queries with one key whose costs add up to at least `least`, and then all the other queries."""
    if costs.sum() < least:
        return [], np.arange(len(keys))
    labels = np.unique(keys, return_inverse=True)[1]
    costly = np.bincount(labels, costs)[labels] >= least
    chosen = np.flatnonzero(costly)[np.argsort(labels[costly], stable=True)]
    sets = np.split(chosen, np.flatnonzero(np.diff(labels[chosen])) + 1) if len(chosen) else []
    return sets, np.flatnonzero(~costly)


def _take(queries: Array, which: Positions) -> Array:
    """Some of the queries, given their positions in rising order."""
    return queries if len(which) == len(queries) else queries[like(which, queries)]


def kernel_filter(version: DenseVersion, exclude: Labels | RowLists) -> QueryFilter:
    """The kernels' filter that excludes each query's class or list."""
    backend = version.backend
    tags, listed = backend.empty((0,), "int64"), backend.empty((0,), "int32")
    if isinstance(exclude, Labels):
        tests, tags = np.zeros((len(exclude.of_queries), 4), np.int64), exclude.of_rows
        tests[:, VALUE], tests[:, BITS] = exclude.of_queries, -1
    else:
        tests, listed = np.zeros((len(exclude.starts), 4), np.int64), exclude.rows
        tests[:, START], tests[:, STOP] = exclude.starts, exclude.stops
    kind = FilterKind.OTHER_LABELS if isinstance(exclude, Labels) else FilterKind.UNLISTED
    return QueryFilter(kind, backend.put(tests), tags, listed)


def _rejects(each: QueryFilter, rows: Array) -> Array:
    """Which of [queries, m] rows their queries reject, as the kernels would find. The answer for -1 is arbitrary."""
    value, bits, last, stop = (each.tests[:, field, None] for field in (VALUE, BITS, START, STOP))
    if len(each.tags):
        return (each.tags[rows] ^ value) & bits == 0
    length, end = stop - last, len(each.listed) - 1
    for _ in range(int(length.max()).bit_length()):
        half = length >> 1
        last, length = last + half * (each.listed[(last + half).clip(0, end)] <= rows), length - half
    return (length > 0) & (each.listed[last.clip(0, end)] == rows) if end >= 0 else rows < 0


def _rejected(scope: Scope, queries: Array, k: int, each: QueryFilter, size: int) -> int:
    """`SearchJob.rejected` for queries whose lists exclude up to `size` rows each. Only speed depends on it.

    Those may be a query's best rows, or rows like any others. An unfiltered search for a few queries tells which, and
    its answer serves the next searches with lists of this size too.
    """
    most = min(power_of_two(max(FEW_REJECTED, size + size // 4)), MOST_REJECTED)
    if most <= 2 * FEW_REJECTED:
        return most
    known = scope.version.table.cache.setdefault("rejected", {})
    rejected, uses = known.get(key := (most, k.bit_length()), (0, PILOT_EVERY))
    if uses >= PILOT_EVERY:
        which = np.arange(len(queries))[:: -(-len(queries) // PILOT_QUERIES)]
        put, shape = scope.version.backend.put, (len(which), min(k + most, scope.eligible))
        dropped = to_numpy(_rejects(each.of(put(which)), put(nearest(*scope, _take(queries, which), shape)[1])))
        before_kth = (dropped & ((~dropped).cumsum(1) < k)).sum(1).max()
        rejected, uses = min(most, power_of_two(int(before_kth + before_kth // 4 + 4))), 0
    known[key] = rejected, uses + 1
    return int(rejected)
