"""Which rows a query of a PCA tier has to score: its seeds, and then its candidates. `pca_scan` explains the terms.

A group that reaches the threshold brings in its best subgroup or, if its second bound also does, all of itself. The
table's outliers are candidates of every query.

One query can have a thousand times as many candidates as the next, so programs are not dealt out evenly. Each query
has one, and queues a *task* for every further one that it needs.
"""

from __future__ import annotations

from typing import NamedTuple

import triton.language as tl

from sluicedb.backends.gpu.dense import arguments as fields
from sluicedb.backends.gpu.dense.arguments import CandidateList, GroupBounds, QueryState
from sluicedb.backends.gpu.dense.group_scoring import member_positions
from sluicedb.backends.gpu.dense.pca_scan import MEMBER_MASK, SEEDED, second_bound
from sluicedb.backends.gpu.dense.scan import decode_bound
from sluicedb.backends.gpu.runtime.launch import I16, I32, U8, Int, Long, Tile, device_function, kernel
from sluicedb.backends.gpu.selection.keys import append_shared, last_to_finish

MOST_PROGRAMS = tl.constexpr(2**15)  # for one query


class Subgroups(NamedTuple):
    """What the kernels after a PCA tier's scan need. The other tiers pass any valid addresses."""

    details: I16  # [batch, groups]
    singles: I32  # [batch, capacity], the candidate subgroups. The capacity is that of the `CandidateList`
    wholes: I32  # [batch, capacity], the groups that are candidates as a whole
    outlier_flags: U8  # `PcaSketch.outliers`
    outlier_bit: Int  # this tier's, among those
    outliers: I32  # [outlier_count], the positions of this tier's outliers, or -1 for none
    outlier_count: Int
    limit: Long  # a query with more subgroups than this to score is given up
    tasks: I32  # [task_capacity], each a query in the upper 16 bits and one of its programs in the lower
    task_capacity: Int


class SubgroupView(NamedTuple):
    """One query's candidates, as a sequence of `length` rows: its subgroups, its whole groups, and the outliers."""

    q: Tile
    wholes_start: Tile
    outliers_start: Tile
    length: Tile
    overflowed: Tile  # the list of groups did, so every group is taken whole if it reaches `bound_threshold`
    bound_threshold: Tile
    given_up: Tile
    report: Tile  # about how many rows passed the screen


@device_function
def take_seeds(
    screen: GroupBounds, subgroups: Subgroups, q: Tile, group: Tile, row: Tile, SUBGROUP: tl.constexpr
) -> Tile:
    """The position of the `row`-th row of the best subgroup of each `group`, which is marked SEEDED. -1 is no group."""
    at = subgroups.details + q * screen.groups + group
    details = tl.load(at, group >= 0, 0)
    tl.store(at, details | SEEDED, (group >= 0) & (row == 0))
    return member_positions(screen, group, details & MEMBER_MASK) * SUBGROUP + row


@device_function
def is_outlier(subgroups: Subgroups, slot: Tile, live: Tile) -> Tile:
    return tl.load(subgroups.outlier_flags + slot, live, 0).to(tl.int32) & subgroups.outlier_bit != 0


@device_function
def view_subgroups(
    queries: QueryState, screen: GroupBounds, candidates: CandidateList, subgroups: Subgroups, q: Tile,
    SUBGROUP: tl.constexpr,
) -> SubgroupView:  # fmt: skip
    """The view of the candidates of the query at index `q`. It has none if it is bad, or is given up."""
    counts = queries.counts + q * fields.FIELDS
    listed, wholes = tl.load(counts + fields.CANDIDATES), tl.load(counts + fields.WHOLES, volatile=True)
    overflowed = listed > candidates.capacity
    wholes_start = tl.where(overflowed, 0, tl.load(counts + fields.SINGLES, volatile=True)).to(tl.int64) * SUBGROUP
    outliers_start = wholes_start + (tl.where(overflowed, screen.groups, wholes) << screen.group_bits) * SUBGROUP
    length = outliers_start + subgroups.outlier_count
    given_up = length // SUBGROUP > subgroups.limit
    length = tl.where(given_up | (tl.load(counts + fields.BAD) != 0), 0, length)
    report = tl.where(given_up, subgroups.limit, listed + wholes + subgroups.outlier_count // SUBGROUP).to(tl.int32)
    threshold = tl.load(counts + fields.BOUND_THRESHOLD)
    return SubgroupView(q, wholes_start, outliers_start, length, overflowed, threshold, given_up, report)


@kernel()
def split_candidates(
    queries: QueryState, screen: GroupBounds, candidates: CandidateList, subgroups: Subgroups, share: Int,
    BLOCK: tl.constexpr, SUBGROUP: tl.constexpr,
) -> None:  # fmt: skip
    """Sort the listed groups into subgroups and whole groups, and get the query a program for every `share` rows.

    The grid is parts of the list by queries. The first query's TASKS counts the tasks of all.
    """
    q, capacity = tl.program_id(1).to(tl.int64), candidates.capacity
    counts, row = queries.counts + q * fields.FIELDS, q * screen.groups
    listed, threshold = tl.load(counts + fields.CANDIDATES), tl.load(counts + fields.BOUND_THRESHOLD)
    listed = tl.where(listed > capacity, 0, listed)
    programs = tl.minimum(listed // BLOCK + 1, tl.num_programs(0))
    if tl.program_id(0) >= programs:
        return
    for start in range(tl.program_id(0) * BLOCK, listed, programs * BLOCK):
        at = start + tl.arange(0, BLOCK)
        group = tl.load(candidates.groups + q * capacity + at, at < listed, 0)
        details = tl.load(subgroups.details + row + group)
        whole = (at < listed) & (second_bound(tl.load(screen.bounds + row + group), details) >= threshold)
        single = tl.where(whole, False, (at < listed) & (details & SEEDED == 0))
        subgroup = member_positions(screen, group, details & MEMBER_MASK)
        append_shared(subgroup, single, subgroups.singles + q * capacity, counts + fields.SINGLES, capacity)
        append_shared(group, whole, subgroups.wholes + q * capacity, counts + fields.WHOLES, capacity)
    if last_to_finish(counts + fields.SPLITTING_DONE, programs):
        length = view_subgroups(queries, screen, candidates, subgroups, q, SUBGROUP).length
        most = subgroups.task_capacity // tl.minimum(tl.num_programs(1), 4)  # so that one query leaves some for others
        more = tl.minimum(length // share, tl.minimum(most, MOST_PROGRAMS - 1)).to(tl.int32)
        if more > 0:
            first = tl.atomic_add(queries.counts + fields.TASKS, more, sem="relaxed")
            more = tl.maximum(0, tl.minimum(more, subgroups.task_capacity - first))
            for done in range(0, more, BLOCK):
                nth = done + tl.arange(0, BLOCK)
                tl.store(subgroups.tasks + first + nth, tl.program_id(1) << 16 | nth + 1, nth < more)
        tl.store(counts + fields.PROGRAMS, more + 1)


@device_function
def take_task(queries: QueryState, subgroups: Subgroups) -> Tile:
    """This program's query, which of that query's programs it is, and how many those are, or 0 if it has no task.

    The grid has a program for each task that fits the queue, and then one for each query.
    """
    program, capacity = tl.program_id(0), subgroups.task_capacity
    task = tl.load(subgroups.tasks + program, program < capacity, (program - capacity) << 16)
    has_task = (program >= capacity) | (program < tl.load(queries.counts + fields.TASKS))
    q = tl.where(has_task, task >> 16, 0).to(tl.int64)
    return q, task & 0xFFFF, tl.load(queries.counts + q * fields.FIELDS + fields.PROGRAMS, has_task, 0)


@device_function
def subgroup_positions(
    screen: GroupBounds, candidates: CandidateList, subgroups: Subgroups, view: SubgroupView, at: Tile,
    SUBGROUP: tl.constexpr,
) -> Tile:  # fmt: skip
    """The positions of the candidate rows at the indices `at`, which of those exist, and which come as outliers."""
    outlier, bits, lists = at >= view.outliers_start, screen.group_bits, view.q * candidates.capacity
    single, whole = at < view.wholes_start, (at >= view.wholes_start) & (at < view.outliers_start)
    nth, overflowed = (
        (at - view.wholes_start) // SUBGROUP,
        tl.zeros(at.shape, tl.int32) + view.overflowed.to(tl.int32) != 0,
    )
    source = tl.where(single, subgroups.singles + lists + at // SUBGROUP, subgroups.wholes + lists + (nth >> bits))
    source, live = tl.where(outlier, subgroups.outliers + (at - view.outliers_start), source), at < view.length
    entry = tl.load(source, tl.where(whole & overflowed, False, live), 0)
    group, member = tl.where(overflowed, nth >> bits, entry), (nth & (1 << bits) - 1).to(tl.int32)
    details = tl.load(subgroups.details + view.q * screen.groups + group, live & whole, 0)
    bound = decode_bound(tl.load(screen.bounds + view.q * screen.groups + group, live & whole & overflowed))
    live &= details & (SEEDED | MEMBER_MASK) != member | SEEDED
    live &= tl.where(whole & overflowed, bound >= view.bound_threshold, True)
    position = tl.where(whole, member_positions(screen, group, member), entry) * SUBGROUP + (at % SUBGROUP).to(tl.int32)
    return tl.where(outlier, entry, position), live, outlier
