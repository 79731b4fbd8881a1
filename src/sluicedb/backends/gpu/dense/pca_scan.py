"""The screen of the PCA tiers: for each query, the two highest integer products in each group of rows.

A few consecutive rows form a *subgroup*, whose bound is their highest product. Subgroups form groups as rows do in
`scan`. A group's *details* say which subgroup has its highest bound, and what the next highest is. If that is below the
query's threshold, as it usually is, only one subgroup has to be read again, so groups can be large and few.

The details are an int16. Its upper byte is how far the second bound is below the first, in units of GAP_UNIT, or
NO_SECOND. Then comes the bit SEEDED, and the best subgroup is in the lowest seven.
"""

from __future__ import annotations

import triton.language as tl

from sluicedb.backends.gpu.dense.arguments import PLANE, GroupBounds
from sluicedb.backends.gpu.dense.masks import SLOT_LIST, SLOT_MASK
from sluicedb.backends.gpu.dense.query_filters.scan_tags import MASKS, OWN_LABEL, ScanTags, passes, tag_pointer
from sluicedb.backends.gpu.dense.scan import decode_bound, encode_bound
from sluicedb.backends.gpu.runtime.launch import I8, I16, U8, AlignedLong, Int, Tile, device_function, kernel
from sluicedb.backends.gpu.selection.keys import float_of, ordered_int

MOST_GROUP_BITS = 7
MEMBER_MASK = tl.constexpr(2**MOST_GROUP_BITS - 1)
SEEDED = tl.constexpr(2**MOST_GROUP_BITS)  # the best subgroup has been scored already
GAP_UNIT, NO_SECOND = tl.constexpr(256), tl.constexpr(255)
NOTHING = tl.constexpr(-(2**31))  # in place of a product or a bound. It reaches no threshold
ACCEPTED = tl.constexpr(0x3F800000)  # the bits of 1.0, which are added to the product of a row that passes its test
REJECTED = tl.constexpr(-(2**23))  # below every product. Shifted up by eight bits, it is NOTHING


@device_function
def second_bound(stored: Tile, details: Tile) -> Tile:
    """A group's second bound as an ordered int32, from its stored first bound and its details."""
    gap = details.to(tl.int32) >> 8 & 255
    return tl.where(gap == NO_SECOND, NOTHING, ordered_int(_highest_product(stored) - gap * GAP_UNIT))


@device_function
def _highest_product(stored: Tile) -> Tile:
    """The highest whole number that a stored bound stands for, as a float32. Sums of such numbers are exact."""
    return tl.floor(float_of(decode_bound(stored)))


@device_function
def _first_products(of_rows: Tile, of_queries: Tile, TESTS: tl.constexpr, NVIDIA: tl.constexpr) -> Tile:
    """What a tile's products start from: ACCEPTED where the tags pass, and otherwise 0.

    NVIDIA's `set` writes that with one instruction, for which the compiler would take about five.
    """
    if NVIDIA and TESTS != MASKS:
        SET: tl.constexpr = "set.eq.f32.f32 $0, $1, $2;" if TESTS == OWN_LABEL else "set.ne.f32.f32 $0, $1, $2;"
        ones = tl.inline_asm_elementwise(SET, "=f,f,f", [of_rows, of_queries], tl.float32, is_pure=True, pack=1)
    else:
        ones = tl.where(passes(of_rows, of_queries, TESTS), 1.0, 0.0)
    return ones.to(tl.int32, bitcast=True)


@device_function
def _without_rejected(tagged: Tile) -> Tile:
    return tl.where(tagged >> 8 == REJECTED, NOTHING, tagged)


@kernel(direct_loads=True)
def scan_planes(
    codes: I8, plane_bytes: AlignedLong, allowed: U8, queries: I8, batch: Int, screen: GroupBounds, details: I16,
    tags: ScanTags,
    PLANES: tl.constexpr, ROWS: tl.constexpr, QUERIES: tl.constexpr, SUBGROUP: tl.constexpr, FILTER: tl.constexpr,
    TESTS: tl.constexpr, NVIDIA: tl.constexpr,
) -> None:  # fmt: skip
    """Fill `screen.bounds` and `details`. A program takes one block of rows for one tile of the queries' codes.

    `allowed` and FILTER are the fields of a `SlotFilter`. Under a mask, a subgroup with no allowed row has no bound. In
    the others, a row that is not allowed is read as zeros, which few thresholds let through. With TESTS, the
    `tags` take the place of a mask, and only the rows that a query accepts count towards its bounds.

    While the maxima are taken, a product is shifted up by eight bits, and marked with its tile.

    NVIDIA's matrix units give a thread two adjacent columns in every eight. `local` orders a tile's rows so that those
    of a subgroup land in one thread, which can then take their maximum alone.
    """
    across, bits = tl.cdiv(batch, QUERIES), screen.group_bits
    q, block = tl.program_id(0) % across * QUERIES + tl.arange(0, QUERIES), (tl.program_id(0) // across).to(tl.int64)
    asked, within, column = q[:, None] < batch, tl.arange(0, PLANE)[None, :], tl.arange(0, ROWS)
    SPAN: tl.constexpr = 4 * SUBGROUP
    local = column // SPAN * SPAN + column // 2 % 4 * SUBGROUP + column % SPAN // 8 * 2 + column % 2
    resident = ()
    for plane in tl.static_range(PLANES):
        resident += (tl.load(queries + (q[:, None] * PLANES + plane) * PLANE + within, asked, 0),)  # type: ignore[assignment]

    if TESTS:
        of_queries = tl.load(tag_pointer(tags.of_queries, TESTS) + q[:, None], asked, 0)

    start = (block << bits) * ROWS
    length = tl.minimum(screen.positions - start, ROWS << bits).to(tl.int32)
    best = tl.full((QUERIES, ROWS // SUBGROUP), NOTHING, tl.int32)
    second = best
    for member in range(tl.cdiv(length, ROWS)):
        row, product = member * ROWS + local, tl.zeros((QUERIES, ROWS), tl.int32)
        read, starts = tl.full((ROWS,), True, tl.int1), codes + start * PLANE + row * PLANE
        if TESTS:
            in_pairs = tl.max_contiguous(tl.multiple_of(row, 2), 2)  # which lets a thread load two tags at once
            of_rows = tl.load(tag_pointer(tags.of_positions, TESTS) + start + in_pairs)
            product = _first_products(of_rows[None, :], of_queries, TESTS, NVIDIA)
        if FILTER == SLOT_MASK:
            read = tl.load(allowed + start + row, row < length, 0) != 0
        elif FILTER == SLOT_LIST:
            read = row < length
            starts = codes + tl.load(allowed.to(tl.pointer_type(tl.int32)) + start + row, read, 0).to(tl.int64) * PLANE
        for plane in tl.static_range(PLANES):
            x = tl.load(starts[:, None] + within + plane * plane_bytes, read[:, None], 0)
            product = tl.dot(resident[plane], x.T, product, out_dtype=tl.int32)
        highest = tl.max(tl.max(tl.reshape(product, (QUERIES, ROWS // SPAN, SUBGROUP // 2, 4, 2)), 4), 2)
        if TESTS:  # shifted up, ACCEPTED is the sign bit, which adding NOTHING flips back
            tagged = tl.maximum(tl.reshape(highest, best.shape), ACCEPTED + REJECTED) * 256 + (member + NOTHING)
        else:
            tagged = tl.reshape(highest, best.shape) * 256 + member
        if FILTER == SLOT_MASK:
            rows = member * ROWS + tl.arange(0, best.shape[1])[:, None] * SUBGROUP + tl.arange(0, SUBGROUP)[None, :]
            any_allowed = tl.max(tl.load(allowed + start + rows, rows < length, 0), 1) != 0
            tagged = tl.where(any_allowed[None, :], tagged, NOTHING)
        best, second = tl.maximum(best, tagged), tl.maximum(second, tl.minimum(best, tagged))

    if TESTS:
        best, second = _without_rejected(best), _without_rejected(second)
    at = q[:, None].to(tl.int64) * screen.groups + block * best.shape[1] + tl.arange(0, best.shape[1])[None, :]
    stored = encode_bound(tl.where(best == NOTHING, NOTHING, ordered_int((best >> 8).to(tl.float32))), screen.bounds)
    gap = tl.minimum((_highest_product(stored).to(tl.int32) - (second >> 8)) // GAP_UNIT, NO_SECOND - 1)
    tl.store(screen.bounds + at, stored, asked)
    tl.store(details + at, (tl.where(second == NOTHING, NO_SECOND, gap) << 8 | best & MEMBER_MASK).to(tl.int16), asked)
