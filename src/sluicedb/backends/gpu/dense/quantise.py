"""Quantise rows and queries, and work out their terms of the bound.

A row of codes is WIDTH bytes. With 4 bits, byte j holds component j in its signed high half and component WIDTH + j in
its unsigned low half, so that the scan unpacks it with two masks and no shift.
"""

from __future__ import annotations

import triton.language as tl

from sluicedb.backends.gpu.dense.exact_score import ordered_sums
from sluicedb.backends.gpu.runtime.launch import (
    F32,
    F64,
    I32,
    Int,
    Long,
    Pointer,
    Real,
    Tile,
    device_function,
    formulas,
    kernel,
)
from sluicedb.backends.gpu.selection.keys import MAX_ROW, ordered_int, rank_key

# Each query has FIELDS float64 terms and int32 counts, and two float32 factors.
FIELDS = tl.constexpr(8)
SQUARES, UNIT, OFFSET, FLOOR = (tl.constexpr(field) for field in range(4))  # the floor is an int64 key
FINE_BIAS, FINE_WEIGHT = (tl.constexpr(field) for field in range(4, 6))  # for the 8-bit sketch, whatever is scanned
SHIFT, BAD, LIMIT, LISTED, KEPT, HELD, SEEDED, RESCORED = (tl.constexpr(field) for field in range(8))
BIAS, WEIGHT = (tl.constexpr(field) for field in range(2))


@device_function
def _residual(starts: Tile, live: Tile, factor: Tile, centre: Tile, columns: Tile, DIM: tl.constexpr) -> Tile:
    inside = columns[None, :] < DIM
    x = tl.load(starts[:, None] + columns[None, :], live[:, None] & inside, 0.0).to(tl.float32).to(tl.float64)
    middle = tl.load(centre + columns[None, :], inside, 0.0)
    return x * factor[:, None] - middle, middle


@device_function
def _levels(
    starts: Tile, live: Tile, factor: Tile, centre: Tile, columns: Tile, scale: Tile, inverse: Tile,
    DIM: tl.constexpr, BITS: tl.constexpr,
) -> Tile:  # fmt: skip
    """The levels of some columns, and the squared norm of what they miss."""
    residual, _ = _residual(starts, live, factor, centre, columns, DIM)
    level = formulas.level(residual * inverse[:, None], BITS)
    missed = tl.where(columns[None, :] < DIM, residual - level * scale[:, None], 0.0)
    return level.to(tl.int32), tl.sum(missed * missed, 1)


@kernel(unaligned=("scales", "errors", "biases"))
def sketch_rows(
    vectors: Pointer, centre: F64, centre_inverse: Real, ratio: Real, count: Long,
    codes: Pointer, scales: F32, errors: F32, biases: F32,
    DIM: tl.constexpr, METRIC: tl.constexpr, BITS: tl.constexpr, WIDTH: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    """As in `measure`, `vectors` may start at any row."""
    slots = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    starts, live, block = vectors + slots * DIM, slots < count, tl.arange(0, COLUMNS)
    zero = tl.zeros((ROWS,), tl.float64)
    factor = zero + 1
    if METRIC == "cosine":
        factor = 1 / tl.sqrt(tl.where(live, ordered_sums(starts, live, centre, DIM, "")[1], 1.0))
    peak, squares, along, missed = zero, zero, zero, zero
    for base in range(0, DIM, COLUMNS):
        residual, middle = _residual(starts, live, factor, centre, base + block, DIM)
        peak = tl.maximum(peak, tl.max(tl.abs(residual), 1))
        squares += tl.sum(residual * residual, 1)
        along += tl.sum(residual * middle, 1)
    scale = formulas.row_scale(peak, tl.sqrt(squares / DIM), BITS).to(tl.float32).to(tl.float64)
    inverse = 1 / scale
    for base in range(0, WIDTH, COLUMNS):
        columns = base + block
        inside = columns < WIDTH
        code, part = _levels(starts, live, factor, centre, tl.where(inside, columns, DIM), scale, inverse, DIM, BITS)
        missed += part
        if BITS == 4:
            low, part = _levels(starts, live, factor, centre, WIDTH + columns, scale, inverse, DIM, BITS)
            code = code - 8 + ((low + 120) >> 4)
            missed += part
        tl.store(codes + slots[:, None] * WIDTH + columns[None, :], code.to(tl.int8), live[:, None] & inside[None, :])
    tl.store(scales + slots, scale.to(tl.float32), live)
    tl.store(errors + slots, formulas.row_error(tl.sqrt(missed), tl.sqrt(squares), ratio).to(tl.float32), live)
    tl.store(biases + slots, formulas.row_bias(along * centre_inverse, squares, METRIC == "l2").to(tl.float32), live)


@device_function
def ceilings(sketch: Tile, slot: Tile, live: Tile, coded: Tile, terms: Tile, DIM: tl.constexpr) -> Tile:
    """The most that some slots' float32 similarities can be, by the 8-bit sketch alone."""
    WIDTH: tl.constexpr = (DIM + 15) // 16 * 16
    codes, scales, biases, errors = sketch
    scale, bias, error = tl.load(scales + slot, live), tl.load(biases + slot, live), tl.load(errors + slot, live)
    STEP: tl.constexpr = 32 if WIDTH <= 32 else 128
    STEPS: tl.constexpr = (WIDTH + STEP - 1) // STEP if WIDTH < 3 * STEP else 3  # their loads are in flight together
    product = tl.zeros((slot.shape[0], STEP), tl.int32)
    for base in range(0, WIDTH, STEP * STEPS):
        for step in tl.static_range(STEPS):
            columns = base + STEP * step + tl.arange(0, STEP)[None, :]
            inside = (columns < WIDTH) | (WIDTH % (STEP * STEPS) == 0)
            x = tl.load(codes + slot[:, None] * WIDTH + columns, live[:, None] & inside, 0)
            product += x.to(tl.int32) * tl.load(coded + columns, inside, 0).to(tl.int32)
    bound = tl.sum(product, 1).to(tl.float64) * scale + bias * tl.load(terms + FINE_BIAS)
    bound += error * tl.load(terms + FINE_WEIGHT)
    return formulas.ceiling(bound, tl.load(terms + UNIT), tl.load(terms + OFFSET)).to(tl.float32)


@device_function
def _query_part(query: Tile, centre: Tile, good: Tile, columns: Tile, DIM: tl.constexpr, BITS: tl.constexpr) -> Tile:
    """Some components of a query (zeros for a bad one) and of the centre (zeros if nothing is centred)."""
    values = tl.load(query + columns, columns < tl.where(good, DIM, 0), 0.0).to(tl.float64)
    return values, tl.load(centre + columns, (columns < DIM) & (BITS != 32), 0.0)


@kernel(unaligned=("queries", "verdicts"))
def prepare_queries(
    queries: F32, centre: F64, centre_norm: Real, centre_inverse: Real, ratio: Real, fine_ratio: Real,
    wide: F64, coded: Pointer, terms: F64, factors: F32, counts: I32, listed: Int, least: Real, verdicts: I32,
    DIM: tl.constexpr, METRIC: tl.constexpr, BITS: tl.constexpr, CODED: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    """One program for each query: check it, widen it, code it, and start its search from a similarity of `least`.

    A verdict is 1 for a bad query. With 32 bits, `ratio` is the dot product's rounding.
    """
    q = tl.program_id(0).to(tl.int64)
    query, block, one = queries + q * DIM, tl.arange(0, COLUMNS), tl.zeros((1,), tl.int32)
    squares = tl.sum(ordered_sums(query + one, one == 0, centre, DIM, "")[1])
    good = formulas.acceptable(squares, METRIC == "cosine")
    tl.store(verdicts + q, tl.where(good, 0, 1))
    zero = tl.zeros((), tl.float64)
    norm, factor = tl.where(good, tl.sqrt(squares), 1.0), zero + 1
    if METRIC == "cosine":
        norm, factor = factor, 1 / norm

    at_centre, peak, rest = zero, zero, zero
    for base in range(0, DIM, COLUMNS):
        values, middle = _query_part(query, centre, good, base + block, DIM, BITS)
        tl.store(wide + q * DIM + base + block, values, base + block < DIM)
        at_centre += tl.sum(values * middle) * factor
    along = at_centre * centre_inverse
    share = along * centre_inverse
    if METRIC == "l2":
        along, share = zero, zero + 1
    for base in range(0, DIM, COLUMNS):
        values, middle = _query_part(query, centre, good, base + block, DIM, BITS)
        residual = values * factor - middle * share
        peak = tl.maximum(peak, tl.max(tl.abs(residual)))
        rest += tl.sum(residual * residual)

    step = formulas.query_step(peak, along, 127.0)
    inverse, size, missed, shift = 1 / step, zero, zero, tl.zeros((), tl.int32)
    for base in range(0, CODED, COLUMNS):
        columns = base + block
        values, middle = _query_part(query, centre, good, columns, DIM, BITS)
        exact = (values * factor - middle * share) * inverse
        if BITS == 32:
            rounded = exact.to(tl.float32).to(coded.dtype.element_ty)
            tl.store(coded + q * CODED + columns, rounded, columns < CODED)
            exact -= rounded.to(tl.float32).to(tl.float64)
            missed += tl.sum(exact * exact)
        else:
            level = formulas.level(exact, 8)
            tl.store(coded + q * CODED + columns, level.to(tl.int32).to(tl.int8), columns < CODED)
            size += tl.sum(level * level)
            missed += tl.sum((exact - level) * (exact - level))
            if BITS == 4:
                shift += tl.sum(level.to(tl.int32) * tl.where(columns < CODED // 2, 8, -120))
    if BITS == 32:
        weight = formulas.float_weight(tl.sqrt(rest) * inverse, ratio) + tl.sqrt(missed) * (1 + 2.0**-20)
    else:
        weight = formulas.query_weight(tl.sqrt(size), tl.sqrt(missed), along * inverse, ratio)
    reach = norm * centre_norm + (1.0 if METRIC == "cosine" else 0.0)
    bias, unit, offset = formulas.query_terms(step, along, at_centre, reach, rest, METRIC == "l2")

    terms, factors, counts = terms + q * FIELDS, factors + q * 2, counts + q * FIELDS
    tl.store(terms + SQUARES, squares)
    tl.store(terms + UNIT, unit)
    tl.store(terms + OFFSET, offset)
    tl.store(terms + FINE_BIAS, bias)
    tl.store(terms + FINE_WEIGHT, formulas.query_weight(tl.sqrt(size), tl.sqrt(missed), along * inverse, fine_ratio))
    tl.store(factors + BIAS, bias.to(tl.float32))
    tl.store(factors + WEIGHT, weight.to(tl.float32))
    tl.store(terms.to(tl.pointer_type(tl.int64)) + FLOOR, rank_key((zero + least).to(tl.float32), MAX_ROW))
    tl.store(counts + SHIFT, shift)
    tl.store(counts + BAD, tl.where(good, 0, 1))
    limit = formulas.screen_threshold(zero + least, unit, offset).to(tl.float32)
    tl.store(counts + LIMIT, tl.where(good, ordered_int(limit), 2**31 - 1))
    tl.store(counts + LISTED, tl.where(good, listed, 0))
    tl.store(counts + KEPT + tl.arange(0, 4), 0)
