"""The screen: for each query, the highest bound in each group of rows.

A block is 2**depth tiles of ROWS rows, and a group is the rows at one position of a block's tiles. So the loop takes
only elementwise maxima, needs no threshold, and writes a fixed amount whatever the data. Bounds are stored as
ordered integers, and those of a sketch keep only their upper 16 bits.
"""

from __future__ import annotations

import triton.language as tl

from sluicedb.backends.gpu.dense.quantise import BIAS, FIELDS, SHIFT, WEIGHT
from sluicedb.backends.gpu.runtime.launch import (
    F32,
    I32,
    INTERPRETED,
    U8,
    AlignedLong,
    Int,
    Long,
    Pointer,
    Tile,
    device_function,
    formulas,
    kernel,
)
from sluicedb.backends.gpu.selection.keys import ordered_int

# Three bfloat16 products stand for one of float32. The interpreter lacks that, and multiplies in float32.
PRECISION = tl.constexpr("ieee" if INTERPRETED else "bf16x3")
LOWEST_BOUND = tl.constexpr(-0x7F800001)  # -inf


@device_function
def narrowed(bound: Tile, bounds: Tile) -> Tile:
    """An ordered int32 as `bounds` stores it."""
    if bounds.dtype.element_ty == tl.int16:
        bound = (bound >> 16).to(tl.int16)
    return bound


@device_function
def widened(stored: Tile) -> Tile:
    """The highest ordered int32 that is stored as this."""
    if stored.dtype == tl.int16:
        stored = (stored.to(tl.int32) << 16) | 0xFFFF
    return stored


def float_rounding(dim: int, in_halves: bool) -> float:
    """The most that the float tier's dot is off by, over the norms: any splitting, then truncated additions."""
    additions = 1.04 * (dim + 2) * 2.0**-23
    return additions if in_halves else 2.0**-14 + 3 * additions


@device_function
def columns_of(starts: Tile, live: Tile, base: Tile, WIDTH: tl.constexpr, STEP: tl.constexpr) -> Tile:
    """STEP columns of some rows, with zeros past WIDTH."""
    columns = base + tl.arange(0, STEP)[None, :]
    return tl.load(starts[:, None] + columns, live[:, None] & ((columns < WIDTH) | (WIDTH % STEP == 0)), 0)


@device_function
def _multiply(x: Tile, first: Tile, second: Tile, high: Tile, low: Tile, BITS: tl.constexpr) -> Tile:
    if first.dtype == tl.float16:
        high = tl.dot(x, first, high)
    elif BITS == 32:
        high = tl.dot(x.to(tl.float32), first, high, input_precision=PRECISION)
    elif BITS == 8:
        high = tl.dot(x, first, high, out_dtype=tl.int32)
    else:
        high = tl.dot(x & tl.full((), -16, tl.int8), first, high, out_dtype=tl.int32)
        low = tl.dot(x & tl.full((), 15, tl.int8), second, low, out_dtype=tl.int32)
    return high, low


@device_function
def _bounds(
    product: Tile, terms: Tile, query_terms: Tile, METRIC: tl.constexpr, BITS: tl.constexpr, HALVES: tl.constexpr
) -> Tile:
    """A tile's bounds: -inf for a row that may not be returned, and inf for one that has no bound."""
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
def _store(out: Tile, asked: Tile, block: Tile, best: Tile) -> None:
    local = tl.cast(block, tl.int64) * best.shape[0] + tl.arange(0, best.shape[0])
    tl.store(out[None, :] + local[:, None], narrowed(ordered_int(best), out), asked[None, :])


@kernel(fused=True)
def scan(
    codes: Pointer, scales: F32, biases: F32, errors: F32, allowed: U8, filtered: Int, places: Long,
    coded: Pointer, factors: F32, counts: I32, batch: Int, bounds: Pointer, groups: AlignedLong, depth: Int,
    METRIC: tl.constexpr, BITS: tl.constexpr, WIDTH: tl.constexpr, CODED: tl.constexpr,
    ROWS: tl.constexpr, QUERIES: tl.constexpr, STEP: tl.constexpr, RESIDENT: tl.constexpr, BY_LIST: tl.constexpr,
) -> None:  # fmt: skip
    """Fill `bounds` [batch, groups]. The grid is tiles of queries by shares of the blocks.

    With 32 bits, `codes` is the stored vectors and `scales` their norms. RESIDENT queries stay on the chip. If
    BY_LIST, `allowed` holds the slot to read for each place.
    """
    queries, local = tl.program_id(0) * QUERIES + tl.arange(0, QUERIES), tl.arange(0, ROWS)
    asked, query_starts = queries < batch, coded + queries * CODED
    query_terms = (
        tl.load(factors + queries * 2 + BIAS, asked, 0.0)[None, :],
        tl.load(factors + queries * 2 + WEIGHT, asked, 1.0)[None, :],
        tl.load(counts + queries * FIELDS + SHIFT, asked, 0)[None, :],
    )
    HALVES: tl.constexpr = coded.dtype.element_ty == tl.float16
    SECOND: tl.constexpr = WIDTH if BITS == 4 else 0
    resident = ()
    if RESIDENT:  # transposed here, or Triton 3.9 holds them in registers
        for base in tl.static_range(0, WIDTH, STEP):
            resident += (  # type: ignore[assignment]
                (
                    columns_of(query_starts, asked, base, WIDTH, STEP).T,
                    columns_of(query_starts + SECOND, asked, base, WIDTH, STEP).T,
                ),
            )

    blocks, share, shares = groups // ROWS, tl.program_id(1), tl.num_programs(1)
    begin = (blocks * share // shares << depth).to(tl.int32)
    end = tl.minimum(blocks * (share + 1) // shares << depth, tl.cdiv(places, ROWS)).to(tl.int32)
    best = tl.full((ROWS, QUERIES), float("-inf"), tl.float32)
    CRAMPED: tl.constexpr = QUERIES == 128 and not RESIDENT  # hoisting or unrolling would spill
    for tile in tl.range(begin, end, disable_licm=CRAMPED):
        first = tl.cast(tile, tl.int64) * ROWS
        inside = local < tl.minimum(places - first, ROWS).to(tl.int32)
        if BY_LIST:
            slot = tl.load(allowed.to(tl.pointer_type(tl.int32)) + first + local, inside, 0)
            terms = tl.load(scales + slot), tl.load(biases + slot), tl.load(errors + slot), inside
            starts = codes + slot.to(tl.int64) * WIDTH
        else:
            flags = tl.load(allowed + first + local, tl.where(filtered != 0, inside, False), inside.to(tl.uint8))
            terms = (
                tl.load(scales + first + local),
                tl.load(biases + first + local),
                tl.load(errors + first + local),
                flags,
            )
            starts = codes + first * WIDTH + local * WIDTH
        read = inside if HALVES else tl.full((ROWS,), True, tl.int1)  # what lies past the end may be NaN
        high = tl.zeros((ROWS, QUERIES), tl.float32 if BITS == 32 else tl.int32)
        low = high
        if RESIDENT:
            for j in tl.static_range(len(resident)):
                x = columns_of(starts, read, j * STEP, WIDTH, STEP)
                high, low = _multiply(x, resident[j][0], resident[j][1], high, low, BITS)
        else:
            for column in range(0, WIDTH + (tile >> 31 if CRAMPED else 0), STEP):  # adding zero prevents unrolling
                high, low = _multiply(
                    columns_of(starts, read, column, WIDTH, STEP),
                    columns_of(query_starts, asked, column, WIDTH, STEP).T,
                    columns_of(query_starts + SECOND, asked, column, WIDTH, STEP).T, high, low, BITS,
                )  # fmt: skip
        if BITS == 4:
            high += 16 * low
        best = tl.maximum(best, _bounds(high, terms, query_terms, METRIC, BITS, HALVES))
        if ((tile + 1) & ((1 << depth) - 1) == 0) | (tile + 1 == end):
            _store(bounds + queries * groups, asked, tile >> depth, best)
            best = tl.full((ROWS, QUERIES), float("-inf"), tl.float32)
