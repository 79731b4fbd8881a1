"""Turn the screen's bounds and a query's threshold into its hits, with no decision on the host.

`list_candidates` lists the groups whose bounds reach the threshold. `rescore` scores their rows and keeps those that
reach it too, and its last program to finish picks the best k.

Both lists have a fixed capacity, and neither can lose a row. If the list of groups overflows, every group's bound is
checked again in its place. If the list of kept keys overflows, the last program scores all the candidates again by
itself, and drops the worst keys whenever the list fills.

A PCA tier lists its candidates as `pca_candidates` describes. SUBGROUP is a subgroup's rows, or 0 in other tiers.
TESTED says whether each query has a filter of its own, in `each`.
"""

from __future__ import annotations

from typing import NamedTuple

import triton.language as tl

from sluicedb.backends.gpu.dense import arguments as fields
from sluicedb.backends.gpu.dense.arguments import (
    KEPT,
    CandidateList,
    GroupBounds,
    HitArrays,
    KeptKeys,
    QueryState,
    TableArrays,
)
from sluicedb.backends.gpu.dense.group_scoring import (
    QueryView,
    allowed_slots,
    member_positions,
    slot_ceilings,
    slot_keys,
    view_query,
)
from sluicedb.backends.gpu.dense.hits import store_hits
from sluicedb.backends.gpu.dense.masks import SlotFilter
from sluicedb.backends.gpu.dense.pca_candidates import (
    Subgroups,
    is_outlier,
    subgroup_positions,
    take_task,
    view_subgroups,
)
from sluicedb.backends.gpu.dense.query_filters.row_tests import QueryTests, accepts
from sluicedb.backends.gpu.dense.scan import decode_bound
from sluicedb.backends.gpu.runtime.launch import F32, I32, I64, Int, Long, Tile, device_function, kernel
from sluicedb.backends.gpu.selection.keys import (
    NO_KEY,
    append_shared,
    count_above,
    keep_best,
    last_to_finish,
    lowest_bit,
    rank_key,
)

SLACK = tl.constexpr(256)  # how many keys beyond k may be left when a full list is cut down

# What `rescore` writes: hits in order, the best k keys in no order (in place of ids), or nothing beyond the kept keys.
SORTED_HITS, BEST_KEYS, KEPT_ONLY = (tl.constexpr(output) for output in range(3))


class Selection(NamedTuple):
    """What `rescore` is to find."""

    k: Int
    most: Long  # it keeps from k to this many keys
    output: Int  # SORTED_HITS, BEST_KEYS or KEPT_ONLY


class RangeOutput(NamedTuple):
    """One list for the hits of every query of a range search."""

    queries: I32  # [capacity], the index of each hit's query
    scores: F32  # [capacity]
    ids: I64  # [capacity]
    total: I64  # [1], which goes on counting once the list is full
    capacity: Long


class CandidateView(NamedTuple):
    """One query's candidates, as a sequence of `length` rows: the rows of its first group, then of the next."""

    groups: Tile
    length: Tile
    overflowed: Tile  # if so, the sequence has the rows of every group
    recheck: Tile  # whether each group's bound has then to be compared with `bound_threshold`
    bound_threshold: Tile
    report: Tile  # how many groups passed the screen


@kernel()
def list_candidates(queries: QueryState, screen: GroupBounds, candidates: CandidateList, WORDS: tl.constexpr) -> None:
    """List the groups whose bounds reach the threshold.

    Few do, so they are first packed 32 to a word, and only the words go through a prefix sum.

    Bit i of a word stands for the group `firsts + i`. Each turn takes every word's lowest set bit.
    """
    q, bits = tl.program_id(1).to(tl.int64), tl.arange(0, 32)[None, :]
    counts, firsts = queries.counts + q * fields.FIELDS, (tl.program_id(0) * WORDS + tl.arange(0, WORDS)) * 32
    inside = firsts[:, None] < screen.groups
    bound = decode_bound(tl.load(screen.bounds + q * screen.groups + firsts[:, None] + bits, inside))
    passed = (inside & (bound >= tl.load(counts + fields.BOUND_THRESHOLD))).to(tl.int32)
    words, sizes = tl.sum(passed << bits, 1), tl.sum(passed, 1)
    most = tl.max(sizes)
    if most > 0:
        offsets = tl.atomic_add(counts + fields.CANDIDATES, tl.sum(sizes), sem="relaxed") + tl.cumsum(sizes, 0) - sizes
        for turn in range(most):
            bit, stored = lowest_bit(words), (words != 0) & (offsets + turn < candidates.capacity)
            tl.store(candidates.groups + q * candidates.capacity + offsets + turn, firsts + bit, stored)
            words &= words - 1


@device_function
def _view_candidates(
    candidates: CandidateList, screen: GroupBounds, query: QueryView, q: Tile, ROWS: tl.constexpr
) -> CandidateView:
    """The view of the candidates of the query at index `q`, for reading ROWS at a time."""
    count = tl.load(query.counts + fields.CANDIDATES)
    length = tl.where(count > candidates.capacity, screen.groups, count).to(tl.int64) << screen.group_bits
    overflowed = tl.zeros((ROWS,), tl.int32) + count > candidates.capacity
    groups, recheck = candidates.groups + q * candidates.capacity, tl.where(candidates.capacity > 0, overflowed, False)
    return CandidateView(groups, length, overflowed, recheck, tl.load(query.counts + fields.BOUND_THRESHOLD), count)


@device_function
def _group_slots(screen: GroupBounds, allowed: SlotFilter, query: QueryView, listed: CandidateView, at: Tile) -> Tile:
    """The slots of the candidate rows at the indices `at`, and whether to score each.

    Index `at` is member `at mod 2^group_bits` of the candidate group `at >> group_bits`.
    """
    bits, live = screen.group_bits, at < listed.length
    group = tl.load(listed.groups + (at >> bits), tl.where(listed.overflowed, False, live), 0)
    group = tl.where(listed.overflowed, at >> bits, group)
    bound = decode_bound(tl.load(query.bounds + group, tl.where(listed.recheck, live, False)))
    live &= tl.where(listed.recheck, bound >= listed.bound_threshold, True)
    return allowed_slots(screen, allowed, member_positions(screen, group, at & ((1 << bits) - 1)), live)


@device_function
def _candidate_keys(
    table: TableArrays, allowed: SlotFilter, screen: GroupBounds, candidates: CandidateList, subgroups: Subgroups,
    query: QueryView, listed: Tile, at: Tile, threshold: Tile, refining: Tile, each: Tile, q: Tile,
    DIM: tl.constexpr, METRIC: tl.constexpr, REFINES: tl.constexpr, SUBGROUP: tl.constexpr, TESTED: tl.constexpr,
) -> Tile:  # fmt: skip
    """The keys of the rows at the indices `at` of a view of candidates. One below `threshold` may be given as NO_KEY.

    Where most rows are far below it, `refining` rules them out by the 8-bit sketch, which is less to read.
    """
    if SUBGROUP:
        position, live, as_outlier = subgroup_positions(screen, candidates, subgroups, listed, at, SUBGROUP)
        slot, live = allowed_slots(screen, allowed, position, live)
        repeated = is_outlier(subgroups, slot, tl.where(as_outlier, False, live))
    else:
        slot, live = _group_slots(screen, allowed, query, listed, at)
    if TESTED:
        live = accepts(each, q, tl.load(table.rows + slot, live, 0), live)
    if REFINES:
        keys, any_live = tl.full(at.shape, NO_KEY, tl.int64), tl.full((), 1, tl.int32)
        if refining != 0:
            live &= rank_key(slot_ceilings(table, query, slot, live, DIM), 0) >= threshold
            any_live = tl.max(live.to(tl.int32))
        if any_live != 0:
            keys = slot_keys(table, query, slot, live, DIM, METRIC)
    else:
        keys = slot_keys(table, query, slot, live, DIM, METRIC)
    if SUBGROUP:  # only now, so that the rows' loads need not wait for this one
        keys = tl.where(repeated, NO_KEY, keys)
    return keys


@device_function
def _own_work(
    queries: QueryState, screen: GroupBounds, candidates: CandidateList, subgroups: Subgroups,
    DIM: tl.constexpr, ROWS: tl.constexpr, SUBGROUP: tl.constexpr,
) -> Tile:  # fmt: skip
    """This program's query, its views and its key threshold, then which of how many programs for that query this is.

    Outside the PCA tiers, the grid is shares of the candidates by queries. A program with nothing to do gets 0 last.
    """
    if SUBGROUP:
        q, program, programs = take_task(queries, subgroups)
        query = view_query(queries, screen, q, DIM)
        listed: Tile = view_subgroups(queries, screen, candidates, subgroups, q, SUBGROUP)
    else:
        q, program, programs = tl.program_id(1).to(tl.int64), tl.program_id(0), tl.num_programs(0)
        query = view_query(queries, screen, q, DIM)
        listed = _view_candidates(candidates, screen, query, q, ROWS)
    threshold = tl.load(query.terms.to(tl.pointer_type(tl.int64)) + fields.KEY_THRESHOLD)
    return q, query, listed, threshold, program, programs


@device_function
def write_output(
    best: Tile, count: Tile, wanted: Selection, hits: HitArrays, q: Tile, METRIC: tl.constexpr, BLOCK: tl.constexpr
) -> None:
    """Write what is wanted of a query's `count` best keys. They are few, so a hit's rank is found by counting."""
    scores, ids, k = hits.scores + q * hits.stride, hits.ids + q * hits.stride, wanted.k
    if wanted.output == SORTED_HITS:
        for first in range(0, tl.maximum(count, k), 32):
            at = first + tl.arange(0, 32)
            some = tl.load(best + at, at < count, NO_KEY)
            rank = tl.where(at < count, count_above(some, best, count, BLOCK // 16), at)
            store_hits(scores + rank, ids + rank, some, rank < k, METRIC)
    elif wanted.output == BEST_KEYS:
        for begin in range(0, k, BLOCK):
            block = begin + tl.arange(0, BLOCK)
            tl.store(ids + block, tl.load(best + block, block < count, NO_KEY), block < k)


@kernel(unaligned=("hits", "reports", "each"))
def rescore(
    table: TableArrays, allowed: SlotFilter, queries: QueryState, screen: GroupBounds, candidates: CandidateList,
    subgroups: Subgroups, refining: Int, kept: KeptKeys, wanted: Selection, hits: HitArrays, reports: I32,
    each: QueryTests,
    DIM: tl.constexpr, METRIC: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr, REFINES: tl.constexpr,
    SUBGROUP: tl.constexpr, TESTED: tl.constexpr,
) -> None:  # fmt: skip
    """Score the candidates, select each query's best, and write its number of candidate groups to `reports`.

    The work is done in rounds. In the first, the programs score their shares, and usually that is all. If the kept keys
    overflowed, the last program to finish goes back to the seeds and does further rounds, each of as many rows as are
    sure to fit. One loop serves both, so scoring is compiled once.
    """
    q, query, listed, threshold, program, programs = _own_work(
        queries, screen, candidates, subgroups, DIM, ROWS, SUBGROUP
    )
    if programs == 0:
        return
    best, begin, end, step = kept.keys + q * kept.capacity, program.to(tl.int64) * ROWS, listed.length, programs * ROWS
    another_round, is_last, count = tl.full((), True, tl.int1), tl.full((), False, tl.int1), tl.full((), 0, tl.int32)
    while tl.condition(another_round, disable_licm=True):
        for start in range(begin, end, step):
            at = start + tl.arange(0, ROWS).to(tl.int64)
            keys = _candidate_keys(
                table, allowed, screen, candidates, subgroups, query, listed, at, threshold, refining, each, q,
                DIM, METRIC, REFINES, SUBGROUP, TESTED,
            )  # fmt: skip
            append_shared(keys, keys >= threshold, best, query.counts + KEPT, kept.capacity)
        if is_last:
            tl.debug_barrier()
        else:
            is_last = last_to_finish(query.counts + fields.RESCORING_DONE, programs)
        another_round = is_last
        if is_last:
            count = tl.load(query.counts + KEPT, volatile=True)
            if count > kept.capacity:  # keys were lost, so start again from the seeds, alone
                count = tl.load(query.counts + fields.SEEDS_KEPT)
                end, step = tl.full((), 0, tl.int64), tl.full((), ROWS, tl.int32)
            another_round, enough = end < listed.length, wanted.k + SLACK
            if count > tl.where(another_round, tl.maximum(enough, kept.capacity // 2), wanted.most):
                count, threshold = keep_best(best, count, wanted.k, tl.where(another_round, enough, wanted.most), BLOCK)
            tl.debug_barrier()
            tl.store(query.counts + KEPT, count)
            tl.debug_barrier()
            begin, end = end, tl.minimum(listed.length, end + (kept.capacity - count) // ROWS * ROWS)
    if is_last:
        if SUBGROUP:
            count = tl.where(listed.given_up, 0, count)
            tl.store(query.counts + KEPT, count)
        tl.store(reports + q, listed.report)
        write_output(best, count, wanted, hits, q, METRIC, BLOCK)


@kernel(unaligned=("reports",))
def collect(
    table: TableArrays, allowed: SlotFilter, queries: QueryState, screen: GroupBounds, candidates: CandidateList,
    subgroups: Subgroups, refining: Int, first_query: Int, out: RangeOutput, reports: I32,
    DIM: tl.constexpr, METRIC: tl.constexpr, ROWS: tl.constexpr, REFINES: tl.constexpr, SUBGROUP: tl.constexpr,
) -> None:  # fmt: skip
    """What a range search runs in place of `rescore`: add every row that reaches the query's threshold to `out`."""
    q, query, listed, threshold, program, programs = _own_work(
        queries, screen, candidates, subgroups, DIM, ROWS, SUBGROUP
    )
    if programs == 0:
        return
    for start in range(program.to(tl.int64) * ROWS, listed.length, programs * ROWS):
        at = start + tl.arange(0, ROWS).to(tl.int64)
        keys = _candidate_keys(
            table, allowed, screen, candidates, subgroups, query, listed, at, threshold, refining, 0, q,
            DIM, METRIC, REFINES, SUBGROUP, False,
        )  # fmt: skip
        hit = (keys >= threshold).to(tl.int32)
        found = tl.sum(hit)
        if found > 0:
            offsets = tl.atomic_add(out.total, found.to(tl.int64), sem="relaxed") + tl.cumsum(hit, 0) - 1
            stored = (hit != 0) & (offsets < out.capacity)
            tl.store(out.queries + offsets, first_query + q.to(tl.int32), stored)
            store_hits(out.scores + offsets, out.ids + offsets, keys, stored, METRIC)
    if program == 0:
        tl.store(reports + q, listed.report)
