"""Which rows a query of a PCA tier has to score: its seeds, and then its candidates. `pca_scan` explains the terms.

A group that reaches the threshold is listed once: as its best subgroup or, if its second bound also does, whole. The
two kinds fill one list from opposite ends, so it cannot overflow. The table's outliers are candidates of every query.
"""

from __future__ import annotations

from typing import NamedTuple

import triton.language as tl

from sluicedb.backends.gpu.dense import arguments as fields
from sluicedb.backends.gpu.dense.arguments import GroupBounds, QueryState
from sluicedb.backends.gpu.dense.group_scoring import QueryView, allowed_slots, member_positions
from sluicedb.backends.gpu.dense.masks import SlotFilter
from sluicedb.backends.gpu.dense.pca_scan import MEMBER_MASK, SEEDED, tagged_bound
from sluicedb.backends.gpu.dense.scan import decode_bound, encode_bound
from sluicedb.backends.gpu.runtime.launch import I32, U8, Int, Long, Tile, device_function, kernel


class Subgroups(NamedTuple):
    """What the kernels after a PCA tier's scan need. The other tiers pass any valid addresses."""

    details: I32  # [batch, groups]
    listed: I32  # [batch, groups]: subgroups from the start, and whole groups from the end
    is_outlier: U8  # [slots]
    outliers: I32  # [outlier_count], their slots
    outlier_count: Int
    limit: Long  # a query with more subgroups than this to score is given up


class SubgroupView(NamedTuple):
    """One query's candidates, as a sequence of `length` rows: its subgroups, its whole groups, and the outliers."""

    details: Tile
    listed: Tile
    groups_start: Tile
    outliers_start: Tile
    length: Tile
    given_up: Tile
    report: Tile  # about how many rows passed the screen


@device_function
def take_seeds(
    screen: GroupBounds, subgroups: Subgroups, allowed: SlotFilter, q: Tile, group: Tile, row: Tile,
    SUBGROUP: tl.constexpr,
) -> Tile:  # fmt: skip
    """The slot of the `row`-th row of the best subgroup of each `group`, and whether to score it. -1 is no group.

    The group's bound becomes that of the rest of it.
    """
    at, first = q * screen.groups + group, (group >= 0) & (row == 0)
    details = tl.load(subgroups.details + at, group >= 0, 0)
    tl.store(subgroups.details + at, details | SEEDED, first)
    tl.store(screen.bounds + at, encode_bound(tagged_bound(details), screen.bounds), first)
    position = member_positions(screen, group, details & MEMBER_MASK) * SUBGROUP + row
    slot, live = allowed_slots(screen, allowed, position, group >= 0)
    return slot, live & (tl.load(subgroups.is_outlier + slot, live, 0) == 0)


@kernel()
def list_subgroups(queries: QueryState, screen: GroupBounds, subgroups: Subgroups, BLOCK: tl.constexpr) -> None:
    """List what reaches the threshold. Both kinds are counted in one sum: subgroups in its lower half."""
    q, group = tl.program_id(1).to(tl.int64), tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    counts, row, inside = queries.counts + q * fields.FIELDS, q * screen.groups, group < screen.groups
    threshold = tl.load(counts + fields.BOUND_THRESHOLD)
    passed = inside & (decode_bound(tl.load(screen.bounds + row + group, inside)) >= threshold)
    details = tl.load(subgroups.details + row + group, passed, 0)
    whole = passed & (tagged_bound(details) >= threshold)
    flags = tl.where(whole, 2**16, (passed & (details & SEEDED == 0)).to(tl.int32))
    total = tl.sum(flags)
    if total > 0:
        before = tl.cumsum(flags, 0) - flags
        front = tl.atomic_add(counts + fields.CANDIDATES, total & 0xFFFF, sem="relaxed") + (before & 0xFFFF)
        back = tl.atomic_add(counts + fields.WHOLE_GROUPS, total >> 16, sem="relaxed") + (before >> 16)
        entry = tl.where(whole, group, member_positions(screen, group, details & MEMBER_MASK))
        tl.store(subgroups.listed + row + tl.where(whole, screen.groups - 1 - back, front), entry, flags != 0)


@device_function
def view_subgroups(
    subgroups: Subgroups, screen: GroupBounds, query: QueryView, q: Tile, SUBGROUP: tl.constexpr
) -> SubgroupView:
    """The view of the candidates of the query at index `q`. It has none if it is bad, or is given up."""
    single, whole = tl.load(query.counts + fields.CANDIDATES), tl.load(query.counts + fields.WHOLE_GROUPS)
    groups_start = single.to(tl.int64) * SUBGROUP
    outliers_start = groups_start + (whole.to(tl.int64) << screen.group_bits) * SUBGROUP
    length = outliers_start + subgroups.outlier_count
    given_up = length // SUBGROUP > subgroups.limit
    length = tl.where(given_up | (tl.load(query.counts + fields.BAD) != 0), 0, length)
    report = tl.where(given_up, subgroups.limit, single + 2 * whole + subgroups.outlier_count // SUBGROUP)
    details, listed = subgroups.details + q * screen.groups, subgroups.listed + q * screen.groups
    return SubgroupView(details, listed, groups_start, outliers_start, length, given_up, report.to(tl.int32))


@device_function
def subgroup_slots(
    screen: GroupBounds, subgroups: Subgroups, allowed: SlotFilter, view: SubgroupView, at: Tile, SUBGROUP: tl.constexpr
) -> Tile:
    """The slots of the candidate rows at the indices `at`, and whether to score each."""
    live, outlier, whole = at < view.length, at >= view.outliers_start, at >= view.groups_start
    nth = (at - view.groups_start) // SUBGROUP  # of the whole groups' subgroups
    source = view.listed + tl.where(whole, screen.groups - 1 - (nth >> screen.group_bits), at // SUBGROUP)
    entry = tl.load(source, tl.where(outlier, False, live), 0)
    member = (nth & (1 << screen.group_bits) - 1).to(tl.int32)
    details = tl.load(view.details + entry, tl.where(outlier, False, live & whole), 0)
    live &= details & (SEEDED | MEMBER_MASK) != SEEDED | member
    position = tl.where(whole, member_positions(screen, entry, member), entry) * SUBGROUP + (at % SUBGROUP).to(tl.int32)
    position = tl.where(outlier, tl.load(subgroups.outliers + at - view.outliers_start, outlier & live, 0), position)
    slot, live = allowed_slots(screen, allowed, position, live)
    return slot, live & (tl.load(subgroups.is_outlier + slot, tl.where(outlier, False, live), 0) == 0)
