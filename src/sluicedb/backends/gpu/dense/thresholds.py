"""Set each query's threshold, by scoring a few groups that are likely to hold hits.

The groups are dealt into about 2k *stripes*: a stripe is every `stripes`-th run of groups. The group with the highest
bound in a stripe is its *peak*, and the rows of the peaks are the *seeds*. The k-th best seed is a lower bound on the
k-th best row, so no row whose bound is below its score can be a hit. In a PCA tier, only a peak's best subgroup is
scored. A query's own list may exclude its best rows, which the scan does not know, so there are more stripes under one.
"""

from __future__ import annotations

import triton.language as tl

from sluicedb.backends.gpu.dense import arguments as fields
from sluicedb.backends.gpu.dense.arguments import KEPT, GroupBounds, KeptKeys, QueryState, TableArrays
from sluicedb.backends.gpu.dense.group_scoring import allowed_slots, member_positions, slot_keys, view_query
from sluicedb.backends.gpu.dense.masks import SlotFilter
from sluicedb.backends.gpu.dense.pca_candidates import Subgroups, is_outlier, take_seeds
from sluicedb.backends.gpu.dense.query_filters.row_tests import QueryTests, accepts
from sluicedb.backends.gpu.dense.scan import LOWEST_BOUND, decode_bound, encode_bound
from sluicedb.backends.gpu.runtime.launch import I32, Int, Tile, device_function, formulas, kernel
from sluicedb.backends.gpu.selection import keys
from sluicedb.backends.gpu.selection.keys import MAX_ROW, NO_KEY

LONG_RUN = tl.constexpr(32)  # groups in a run, unless stripes are so short that a run is one group
SHORT_STRIPES = tl.constexpr(32)  # how many of those short stripes a program takes
MANY_STRIPES = tl.constexpr(1024)


@device_function
def _column_peaks(bounds: Tile, groups: Tile, width: Tile, columns: Tile, ROWS: tl.constexpr) -> Tile:
    """Read a query's bounds as a matrix of `width` columns, ROWS rows at a time.

    For each of `columns`, returns a key made of its highest bound and that bound's group. To find both with one
    maximum, a bound takes the upper half of an integer, and its row, inverted, the lower half. If there are more rows
    than that can count, the wrong group may be named, which only makes the threshold lower.
    """
    HALF: tl.constexpr = bounds.dtype.element_ty.primitive_bitwidth
    ROW_MASK: tl.constexpr = 0xFFFF if HALF == 16 else 0x7FFFFFFF
    rows = tl.arange(0, ROWS)[:, None]
    lowest = tl.full((ROWS, columns.shape[0]), -(1 << 2 * HALF - 1), tl.int32 if HALF == 16 else tl.int64)
    best, offsets = lowest, rows * width + columns[None, :]
    for step in tl.range(tl.cast(tl.cdiv(groups, width * ROWS), tl.int32), num_stages=3):
        group = step * width * ROWS + offsets
        inside = (group < groups) & (columns[None, :] < width)
        tagged = tl.load(bounds + group, inside).to(best.dtype) << HALF | ~(step * ROWS + rows) & ROW_MASK
        best = tl.maximum(best, tl.where(inside, tagged, lowest))
    top = tl.max(best, 0)
    bound, row = decode_bound((top >> HALF).to(bounds.dtype.element_ty)), ~top & ROW_MASK
    return keys.pack_key(bound, (row * width + columns).to(tl.int32) & MAX_ROW)


@device_function
def _take_peaks(
    bounds: Tile, groups: Tile, peaks: Tile, first: Tile, stripes: Tile,
    STRIPES: tl.constexpr, RUN: tl.constexpr, ROWS: tl.constexpr, ERASE: tl.constexpr,
) -> None:  # fmt: skip
    """Write to `peaks` the peaks of STRIPES stripes from `first` on, with -1 for a stripe that has no allowed row.

    If all their rows will be seeds, ERASE their bounds, so that they are not listed again as candidates.
    """
    columns = tl.cast(first, tl.int64) * RUN + tl.arange(0, STRIPES * RUN)  # a stripe is RUN adjacent columns
    by_column = _column_peaks(bounds, groups, tl.cast(stripes, tl.int64) * RUN, columns, ROWS)
    best = tl.max(tl.reshape(by_column, (STRIPES, RUN)), 1)
    peak, stripe = tl.where(best >> 32 > LOWEST_BOUND, keys.key_row(best), -1), first + tl.arange(0, STRIPES)
    if ERASE:
        tl.store(bounds + peak, encode_bound(tl.full((STRIPES,), -(2**31), tl.int32), bounds), peak >= 0)
    tl.store(peaks + stripe, peak.to(tl.int32), stripe < stripes)


@kernel()
def find_peaks(screen: GroupBounds, peaks: I32, stripes: Int, run: Int, ERASE: tl.constexpr) -> None:
    """Fill `peaks` [batch, stripes]. A run is LONG_RUN groups or one."""
    q = tl.program_id(1).to(tl.int64)
    bounds, peaks = screen.bounds + q * screen.groups, peaks + q * stripes
    if run == LONG_RUN:
        _take_peaks(bounds, screen.groups, peaks, tl.program_id(0), stripes, 1, LONG_RUN, 32, ERASE)
    else:
        _take_peaks(
            bounds, screen.groups, peaks, tl.program_id(0) * SHORT_STRIPES, stripes, SHORT_STRIPES, 1, 16, ERASE
        )


@kernel()
def find_highest_peaks(screen: GroupBounds, peaks: I32, stripes: Int) -> None:
    """In place of `find_peaks`, take nearly the highest bounds of all: the best peaks of MANY_STRIPES stripes.

    That sets a higher threshold from fewer seeds, but has only one program for each query. Nothing is erased.
    """
    q, stripe = tl.program_id(0).to(tl.int64), tl.arange(0, MANY_STRIPES)
    best = tl.full((MANY_STRIPES,), -(2**31), tl.int32)
    for step in tl.range(tl.cdiv(screen.groups, MANY_STRIPES).to(tl.int32), num_stages=4):
        group = step * MANY_STRIPES + stripe
        bound = tl.load(screen.bounds + q * screen.groups + group, group < screen.groups, -(2**15))
        best = tl.maximum(best, bound.to(tl.int32) << 16 | step & 0xFFFF)
    lowest = keys.bisect_threshold(best, tl.maximum(tl.min(best), LOWEST_BOUND + 1), stripes - stripes // 8, stripes)[0]
    chosen = (best >= lowest).to(tl.int32)
    nth = tl.cumsum(chosen, 0) - 1
    tl.store(peaks + q * stripes + nth, (best & 0xFFFF) * MANY_STRIPES + stripe, (chosen != 0) & (nth < stripes))
    tl.store(peaks + q * stripes + stripe, -1, (stripe >= tl.sum(chosen)) & (stripe < stripes))


@kernel(unaligned=("each",))
def seed(
    table: TableArrays, allowed: SlotFilter, queries: QueryState, screen: GroupBounds, kept: KeptKeys, k: Int,
    peaks: I32, stripes: Int, have_peaks: Int, subgroups: Subgroups, each: QueryTests,
    DIM: tl.constexpr, METRIC: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr, SUBGROUP: tl.constexpr,
    TESTED: tl.constexpr,
) -> None:  # fmt: skip
    """Score the seeds into `kept`. A query's last program to finish keeps about k of them, and sets its thresholds.

    Unless `find_peaks` has run, each stripe has a program that first finds its peak, which spares a launch.

    SUBGROUP is the rows in a subgroup, or 0 outside the PCA tiers. A peak has 2**bits seeds. `each` is read only
    if TESTED.
    """
    SUBGROUP_BITS: tl.constexpr = SUBGROUP // 2  # it is 2 or 4
    q, program = tl.program_id(1).to(tl.int64), tl.program_id(0).to(tl.int64)
    bits = SUBGROUP_BITS if SUBGROUP else screen.group_bits
    query, seeds, peaks = view_query(queries, screen, q, DIM), kept.keys + q * kept.capacity, peaks + q * stripes
    begin, end, step = program * ROWS, tl.cast(stripes, tl.int64) << bits, tl.num_programs(0) * ROWS
    if have_peaks == 0:
        READ: tl.constexpr = min(2 * ROWS, 128)
        _take_peaks(query.bounds, screen.groups, peaks, tl.program_id(0), stripes, 1, LONG_RUN, READ, SUBGROUP == 0)
        tl.debug_barrier()
        begin, end, step = program << bits, program + 1 << bits, tl.full((), ROWS, tl.int32)
    for start in range(begin, tl.where(tl.load(query.counts + fields.BAD) != 0, 0, end), step):
        at = (start + tl.arange(0, ROWS)).to(tl.int32)  # a layout has far fewer seeds than slots, or groups of one
        group = tl.load(peaks + (at >> bits), tl.arange(0, ROWS) < tl.minimum(end - start, ROWS).to(tl.int32), -1)
        member = at & (1 << bits) - 1
        if SUBGROUP:
            position = take_seeds(screen, subgroups, q, group, member, SUBGROUP)
        else:
            position = member_positions(screen, group, member)
        slot, live = allowed_slots(screen, allowed, position, group >= 0)
        if TESTED:
            live = accepts(each, q, tl.load(table.rows + slot, live, 0), live)
        outlier = is_outlier(subgroups, slot, live) if SUBGROUP else False  # which is scored later
        scored = tl.where(outlier, NO_KEY, slot_keys(table, query, slot, live, DIM, METRIC))
        keys.append_shared(scored, scored != NO_KEY, seeds, query.counts + KEPT, kept.capacity)
    if keys.last_to_finish(query.counts + fields.SEEDING_DONE, tl.num_programs(0)):
        count = tl.load(query.counts + KEPT, volatile=True)
        if count >= k:
            count, worst = keys.keep_best(seeds, count, k, k + k // 8, BLOCK)
            unit, offset = tl.load(query.terms + fields.UNIT), tl.load(query.terms + fields.OFFSET)
            threshold = formulas.screen_threshold(keys.key_similarity(worst).to(tl.float64), unit, offset)
            tl.store(query.counts + fields.BOUND_THRESHOLD, keys.ordered_int(threshold.to(tl.float32)))
            tl.store(query.terms.to(tl.pointer_type(tl.int64)) + fields.KEY_THRESHOLD, worst)
            tl.store(query.counts + KEPT, count)
        tl.store(query.counts + fields.SEEDS_KEPT, count)
