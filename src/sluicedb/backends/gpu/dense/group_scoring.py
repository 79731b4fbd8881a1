"""Score the rows of a group for one query, in the kernels that follow the scan.

When the vectors are not on the GPU, `TableArrays.vectors` has the dtype int32. A key is then made of a slot and its
*ceiling*, the most that its similarity can be according to the 8-bit sketch, and not of a row and its similarity.
"""

from __future__ import annotations

from typing import NamedTuple

import triton.language as tl

from sluicedb.backends.gpu.dense import arguments as fields
from sluicedb.backends.gpu.dense.arguments import FIELDS, GroupBounds, QueryState, TableArrays
from sluicedb.backends.gpu.dense.exact_score import similarities
from sluicedb.backends.gpu.dense.masks import SLOT_LIST, SLOT_MASK, SlotFilter
from sluicedb.backends.gpu.runtime.launch import Tile, device_function, formulas
from sluicedb.backends.gpu.selection.keys import NO_KEY, rank_key


class QueryView(NamedTuple):
    """Pointers to one query's rows of a `QueryState` and of the bounds, and its squared norm."""

    components: Tile
    quantised: Tile
    terms: Tile
    counts: Tile
    bounds: Tile
    squares: Tile


@device_function
def view_query(queries: QueryState, screen: GroupBounds, q: Tile, DIM: tl.constexpr) -> QueryView:
    """The view of the query at index `q` of the batch."""
    terms, counts = queries.terms + q * FIELDS, queries.counts + q * FIELDS
    components, quantised = queries.components + q * DIM, queries.quantised + q * ((DIM + 31) // 32 * 32)
    bounds = screen.bounds + q * screen.groups
    return QueryView(components, quantised, terms, counts, bounds, tl.load(terms + fields.SQUARES))


@device_function
def member_positions(screen: GroupBounds, group: Tile, member: Tile) -> Tile:
    """The position of the `member`-th row of each `group`. In a PCA tier, it is the number of that subgroup.

    From the highest bits down, a group's number is its block and then its offset in a tile (`tile_bits`). A row's
    position has the member (`group_bits`) between those two, as the member says which tile of the block it is in.
    """
    group, member, bits = group.to(tl.int32), member.to(tl.int32), screen.tile_bits
    return (((group >> bits << screen.group_bits) + member) << bits) + (group & ((1 << bits) - 1))


@device_function
def allowed_slots(screen: GroupBounds, allowed: SlotFilter, position: Tile, live: Tile) -> Tile:
    """The slot at each position, and whether it exists and may be returned."""
    live &= (position >= 0) & (position < tl.cast(screen.positions, tl.int32))  # the last block may reach past 2**31
    live &= tl.load(allowed.slots + position, tl.where(allowed.kind == SLOT_MASK, live, False), 1) != 0
    slot_list, is_list = allowed.slots.to(tl.pointer_type(tl.int32)), allowed.kind == SLOT_LIST
    listed = tl.load(slot_list + position, tl.where(is_list, live, False), 0)
    return tl.where(is_list, listed, position).to(tl.int64), live


@device_function
def slot_ceilings(table: TableArrays, query: QueryView, slot: Tile, live: Tile, DIM: tl.constexpr) -> Tile:
    """The most that some slots' float32 similarities can be, by the 8-bit sketch alone."""
    WIDTH: tl.constexpr = (DIM + 15) // 16 * 16
    scale, bias = tl.load(table.scales + slot, live), tl.load(table.biases + slot, live)
    error = tl.load(table.errors + slot, live)
    STEP: tl.constexpr = 32 if WIDTH <= 32 else 128
    STEPS: tl.constexpr = (WIDTH + STEP - 1) // STEP if WIDTH < 3 * STEP else 3  # their loads are in flight together
    product = tl.zeros((slot.shape[0], STEP), tl.int32)
    for base in range(0, WIDTH, STEP * STEPS):
        for step in tl.static_range(STEPS):
            columns = base + STEP * step + tl.arange(0, STEP)[None, :]
            inside = (columns < WIDTH) | (WIDTH % (STEP * STEPS) == 0)
            x = tl.load(table.codes + slot[:, None] * WIDTH + columns, live[:, None] & inside, 0)
            product += x.to(tl.int32) * tl.load(query.quantised + columns, inside, 0).to(tl.int32)
    bound = tl.sum(product, 1).to(tl.float64) * scale + bias * tl.load(query.terms + fields.INT8_BIAS)
    bound += error * tl.load(query.terms + fields.INT8_WEIGHT)
    unit, offset = tl.load(query.terms + fields.INT8_UNIT), tl.load(query.terms + fields.INT8_OFFSET)
    return formulas.ceiling(bound, unit, offset).to(tl.float32)


@device_function
def slot_keys(
    table: TableArrays, query: QueryView, slot: Tile, live: Tile, DIM: tl.constexpr, METRIC: tl.constexpr
) -> Tile:
    """The keys of some slots, with NO_KEY for those that are not live."""
    if table.vectors.dtype.element_ty == tl.int32:
        keys = rank_key(slot_ceilings(table, query, slot, live, DIM), slot)
    else:
        row, starts = tl.load(table.rows + slot, live, 0), table.vectors + slot * DIM
        keys = rank_key(similarities(starts, live, query.components, query.squares, DIM, METRIC), row)
    return tl.where(live, keys, NO_KEY)
