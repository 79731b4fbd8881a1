"""The screen: for each query, the highest bound in each group of rows.

A *block* is 2**group_bits tiles of ROWS rows, and a *group* is the rows at one offset in each of a block's tiles. So
the loop takes only elementwise maxima, needs no threshold, and writes a fixed amount whatever the data. Bounds are
stored as ordered integers, and those of integer products keep only their upper 16 bits.

Stored bytes are multiplied as they are, less 128 if they are unsigned. Stored bits are multiplied a *plane* at a
time: plane b is bit b of each byte. `quantise` describes their queries.
"""

from __future__ import annotations

import triton.language as tl

from sluicedb.backends.gpu.dense.arguments import FIELDS, SHIFT, GroupBounds, QueryState, TableArrays
from sluicedb.backends.gpu.dense.masks import UNFILTERED, SlotFilter
from sluicedb.backends.gpu.dense.query_filters.scan_tags import OWN_LABEL, ScanTags, passes, tag_pointer
from sluicedb.backends.gpu.runtime.launch import Int, Tile, device_function, formulas, kernel
from sluicedb.backends.gpu.selection.keys import ordered_int

LOWEST_BOUND = tl.constexpr(-0x7F800001)  # -inf, as an ordered int32
LOWEST_FINITE = tl.constexpr(-(2 - 2.0**-23) * 2.0**127)


@device_function
def encode_bound(bound: Tile, bounds: Tile) -> Tile:
    """Convert an ordered int32 to the type that the pointer `bounds` stores."""
    if bounds.dtype.element_ty == tl.int16:
        bound = (bound >> 16).to(tl.int16)
    return bound


@device_function
def decode_bound(stored: Tile) -> Tile:
    """The highest ordered int32 that would be stored as this value."""
    if stored.dtype == tl.int16:
        stored = (stored.to(tl.int32) << 16) | 0xFFFF
    return stored


def float_rounding(dim: int, in_halves: bool) -> float:
    """The most that the float tier's dot product is off by, relative to the product of the norms.

    It covers the splitting of float32 into pieces, if any, and the matrix units' truncated additions.
    """
    additions = 1.04 * (dim + 2) * 2.0**-23
    return additions if in_halves else 2.0**-14 + 3 * additions


@device_function
def load_columns(starts: Tile, live: Tile, base: Tile, WIDTH: tl.constexpr, STEP: tl.constexpr) -> Tile:
    """Load STEP columns, from `base` on, of the rows at the pointers `starts`, with zeros past WIDTH."""
    columns = base + tl.arange(0, STEP)[None, :]
    return tl.load(starts[:, None] + columns, live[:, None] & ((columns < WIDTH) | (WIDTH % STEP == 0)), 0)


@device_function
def _multiply(
    x: Tile, upper: Tile, lower: Tile, high: Tile, low: Tile, BITS: tl.constexpr, PLANE: tl.constexpr,
    PRECISION: tl.constexpr,
) -> Tile:  # fmt: skip
    """Add the products of a tile of rows with the queries `upper` to `high`.

    With 4 bits, that covers the upper half of each byte. The lower halves are multiplied by `lower` and added to `low`.
    With 1 bit, it covers one PLANE.

    The mask -16 keeps a byte's upper half in place, and 15 its lower half. `quantise` describes the codes.
    """
    if upper.dtype == tl.float16:
        high = tl.dot(x, upper, high)
    elif BITS == 32:
        high = tl.dot(x.to(tl.float32), upper, high, input_precision=PRECISION)
    elif BITS == 1:
        bits = x & tl.full((), 1 << PLANE, tl.uint8) if PLANE < 7 else x >> tl.full((), 7, tl.uint8)
        high = tl.dot(bits.to(tl.int8, bitcast=True), upper, high, out_dtype=tl.int32)
    elif x.dtype == tl.uint8:
        high = tl.dot(x.to(tl.int8, bitcast=True) ^ tl.full((), -128, tl.int8), upper, high, out_dtype=tl.int32)
    elif BITS == 8:
        high = tl.dot(x, upper, high, out_dtype=tl.int32)
    else:
        high = tl.dot(x & tl.full((), -16, tl.int8), upper, high, out_dtype=tl.int32)
        low = tl.dot(x & tl.full((), 15, tl.int8), lower, low, out_dtype=tl.int32)
    return high, low


@device_function
def tile_bounds(
    product: Tile, terms: Tile, query_terms: Tile, METRIC: tl.constexpr, BITS: tl.constexpr, HALVES: tl.constexpr
) -> Tile:
    """The bounds [rows, queries] of a tile: -inf for a row that may not be returned, and inf for one with no bound.

    `terms` are the rows' and `query_terms` the queries'. With 32 BITS, the norm takes the place of the scale, and the
    other terms are derived from it. HALVES says that float16 rows were multiplied as they are stored.
    """
    scale, bias, error, flags = terms
    query_bias, weight, shift = query_terms
    wanted = flags != 0
    if BITS == 4:
        product += shift
    if BITS == 32:
        norm = scale
        scale, bias, error = formulas.float_terms(norm, METRIC == "cosine", METRIC == "l2")
        if HALVES:  # sums are cut at a place that takes a subnormal factor for 2**-14
            error += scale * 2.0**-14
        elif METRIC == "cosine":
            error = tl.where(formulas.float_is_safe(norm), error, float("inf"))
    scale, bias = tl.where(wanted, scale, 0.0)[:, None], tl.where(wanted, bias, 0.0)[:, None]
    error = tl.where(wanted, error, float("-inf"))[:, None]
    bound = product.to(tl.float32) * scale
    if BITS != 32 or METRIC == "l2":  # otherwise there is no bias
        bound += bias * query_bias
    bound += error * weight
    if BITS == 32 and not HALVES:  # the products of such rows may be NaN
        bound = tl.where(tl.abs(error) == float("inf"), error, bound)
    return bound


@device_function
def _store_bounds(out: Tile, asked: Tile, block: Tile, best: Tile, TESTS: tl.constexpr) -> None:
    """Store a block's bounds `best` [groups, queries], where `out` points to each query's row of bounds.

    A query with fewer than k rows of its own label gets no threshold, so its empty groups are put below even -inf.
    """
    local = tl.cast(block, tl.int64) * best.shape[0] + tl.arange(0, best.shape[0])
    at, ordered = out[None, :] + local[:, None], ordered_int(best)
    if TESTS == OWN_LABEL:
        ordered = tl.where(ordered == LOWEST_BOUND, -(2**31), ordered)
    tl.store(at, encode_bound(ordered, out), asked[None, :])


@kernel(fused=True, direct_loads=True)
def scan(
    table: TableArrays, allowed: SlotFilter, queries: QueryState, batch: Int, screen: GroupBounds, tags: ScanTags,
    METRIC: tl.constexpr, BITS: tl.constexpr, WIDTH: tl.constexpr, QUERY_WIDTH: tl.constexpr,
    ROWS: tl.constexpr, QUERIES: tl.constexpr, STEP: tl.constexpr, RESIDENT: tl.constexpr, BY_LIST: tl.constexpr,
    OWN_CODES: tl.constexpr, TESTS: tl.constexpr, PRECISION: tl.constexpr,
) -> None:  # fmt: skip
    """Fill `screen.bounds`. The grid is tiles of queries by shares of the blocks.

    With 32 BITS it reads the vectors and their norms, with 1 their bits, and otherwise a sketch, whose codes are the
    stored bytes if OWN_CODES. RESIDENT queries stay on the chip while the rows stream past. BY_LIST says that the
    filter is a list of slots. With TESTS, only the rows that a query accepts by their `tags` count towards its bounds.

    `tile >> 31` is always 0, but the compiler cannot tell, and so does not unroll the loop that it bounds. The bounds
    are stored after a block's last tile, which is when the low `group_bits` of the next tile's number are zero.
    """
    codes = table.vectors if BITS == 32 or BITS == 1 else table.codes
    scales = table.norms if BITS == 32 else table.scales
    q, local = tl.program_id(0) * QUERIES + tl.arange(0, QUERIES), tl.arange(0, ROWS)
    asked, query_starts = q < batch, queries.quantised + q * QUERY_WIDTH
    query_bias = tl.load(queries.factors + q * 2, asked, 0.0)[None, :]
    weight = tl.load(queries.factors + q * 2 + 1, asked, 1.0)[None, :]
    shifts = queries.counts + q * FIELDS + SHIFT
    shift = tl.load(shifts, asked, 0)[None, :]
    UNSIGNED: tl.constexpr = BITS == 8 and codes.dtype.element_ty == tl.uint8
    HALVES: tl.constexpr = queries.quantised.dtype.element_ty == tl.float16
    SECOND: tl.constexpr = WIDTH if BITS == 4 else 0  # where the components that meet the low halves of bytes start
    PLANES: tl.constexpr = 8 if BITS == 1 else 1
    ASKED: tl.constexpr = QUERY_WIDTH // PLANES if OWN_CODES else WIDTH  # a query's columns, in each plane
    resident = ()
    if RESIDENT:  # transposed here, or Triton 3.9 holds them in registers
        for base in tl.static_range(0, WIDTH, STEP):
            for plane in tl.static_range(PLANES):
                upper = load_columns(query_starts + plane * ASKED, asked, base, ASKED, STEP).T
                lower = load_columns(query_starts + SECOND, asked, base, ASKED, STEP).T
                resident += ((upper, lower),)  # type: ignore[assignment]

    blocks, share, shares = screen.groups // ROWS, tl.program_id(1), tl.num_programs(1)
    group_bits, positions = screen.group_bits, screen.positions
    begin = (blocks * share // shares << group_bits).to(tl.int32)
    end = tl.minimum(blocks * (share + 1) // shares << group_bits, tl.cdiv(positions, ROWS)).to(tl.int32)
    best = tl.full((ROWS, QUERIES), float("-inf"), tl.float32)
    REGISTER_LIMITED: tl.constexpr = QUERIES == 128 and not RESIDENT  # hoisting or unrolling would spill
    for tile in tl.range(begin, end, disable_licm=REGISTER_LIMITED):
        first = tl.cast(tile, tl.int64) * ROWS
        inside = local < tl.minimum(positions - first, ROWS).to(tl.int32)
        if BY_LIST:
            slot = tl.load(allowed.slots.to(tl.pointer_type(tl.int32)) + first + local, inside, 0)
            terms = tl.load(scales + slot), tl.load(table.biases + slot), tl.load(table.errors + slot), inside
            starts = codes + slot.to(tl.int64) * WIDTH
        else:
            masked = tl.where(allowed.kind != UNFILTERED, inside, False)
            flags = tl.load(allowed.slots + first + local, masked, inside.to(tl.uint8))
            scale, bias = tl.load(scales + first + local), tl.load(table.biases + first + local)
            terms = scale, bias, tl.load(table.errors + first + local), flags
            starts = codes + first * WIDTH + local * WIDTH
        if TESTS:
            of_rows = tl.load(tag_pointer(tags.of_positions, TESTS) + first + local)[:, None]
        read = inside if HALVES else tl.full((ROWS,), True, tl.int1)  # what lies past the end may be NaN
        high = tl.zeros((ROWS, QUERIES), tl.float32 if BITS == 32 else tl.int32)
        low = high
        if UNSIGNED and METRIC == "cosine":  # loaded for each tile, as no registers are left to keep it in
            high += tl.load(shifts, asked, 0)[None, :]
        if RESIDENT:
            for j in tl.static_range(len(resident) // PLANES):
                x = load_columns(starts, read, j * STEP, WIDTH, STEP)
                for plane in tl.static_range(PLANES):
                    upper, lower = resident[j * PLANES + plane]
                    high, low = _multiply(x, upper, lower, high, low, BITS, plane, PRECISION)
        else:
            for column in range(0, WIDTH + (tile >> 31 if REGISTER_LIMITED else 0), STEP):  # + 0 stops unrolling
                x = load_columns(starts, read, column, WIDTH, STEP)
                for plane in tl.static_range(PLANES):
                    high, low = _multiply(
                        x, load_columns(query_starts + plane * ASKED, asked, column, ASKED, STEP).T,
                        load_columns(query_starts + SECOND, asked, column, ASKED, STEP).T, high, low, BITS, plane,
                        PRECISION,
                    )  # fmt: skip
        if BITS == 4:
            high += 16 * low
        if BITS == 1:
            bound = high.to(tl.float32) + tl.where(terms[3] != 0, 0.0, float("-inf"))[:, None]
        else:
            bound = tile_bounds(high, terms, (query_bias, weight, shift), METRIC, BITS, HALVES)
        if TESTS == OWN_LABEL:
            bound = tl.maximum(bound, LOWEST_FINITE)
        if TESTS:  # loaded for each tile, as no registers are left to keep them in
            of_queries = tl.load(tag_pointer(tags.of_queries, TESTS) + (tile >> 31) * QUERIES + q)[None, :]
            best = tl.where(passes(of_rows, of_queries, TESTS), tl.maximum(best, bound), best)
        else:
            best = tl.maximum(best, bound)
        if ((tile + 1) & ((1 << group_bits) - 1) == 0) | (tile + 1 == end):
            if OWN_CODES and BITS == 8 and METRIC != "cosine":  # every scale is 1, so the shift can wait until now
                best += tl.load(shifts, asked, 0).to(tl.float32)[None, :]
            _store_bounds(screen.bounds + q * screen.groups, asked, tile >> group_bits, best, TESTS)
            best = tl.full((ROWS, QUERIES), float("-inf"), tl.float32)
