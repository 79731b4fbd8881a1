"""Quantise rows and queries, and work out their terms of the bound.

A row of codes is WIDTH bytes. With 4 bits, byte j holds component j in its signed high half and component WIDTH + j in
its unsigned low half, so that the scan unpacks it with two masks and no shift.

The 16 levels are -120, -104, ... 120. A high half h, from -8 to 7, stands for `16 * h + 8`, and a low half l, from 0 to
15, for `16 * l - 120`. The scan leaves out the 8 and the -120, and a query's SHIFT is what they add to its products.

Under hamming, a query has 1 for each set bit and -1 for each clear one, in eight planes of which plane b has bit b of
each byte. Its product with a row's bits, less the number of its own set bits, is minus their distance. Shifting bytes
is slow, so the scan leaves all but the highest bit in place, and each plane is scaled to make its products 64.
"""

from __future__ import annotations

import triton.language as tl

from sluicedb.backends.gpu.dense import arguments as fields
from sluicedb.backends.gpu.dense.arguments import FIELDS, Centring, QueryState
from sluicedb.backends.gpu.dense.exact_score import ordered_sums
from sluicedb.backends.gpu.runtime import launch
from sluicedb.backends.gpu.runtime.launch import F32, I32, Int, Long, Pointer, Real, Tile, device_function, formulas
from sluicedb.backends.gpu.selection.keys import MAX_ROW, ordered_int, rank_key


@device_function
def _residual(starts: Tile, live: Tile, factor: Tile, centre: Tile, columns: Tile, DIM: tl.constexpr) -> Tile:
    """Some columns of the rows at `starts`, times `factor` and less the centre, and those columns of the centre."""
    inside = columns[None, :] < DIM
    x = tl.load(starts[:, None] + columns[None, :], live[:, None] & inside, 0.0).to(tl.float32).to(tl.float64)
    middle = tl.load(centre + columns[None, :], inside, 0.0)
    return x * factor[:, None] - middle, middle


@device_function
def _levels(
    starts: Tile, live: Tile, factor: Tile, centre: Tile, columns: Tile, scale: Tile, inverse: Tile,
    DIM: tl.constexpr, BITS: tl.constexpr,
) -> Tile:  # fmt: skip
    """The quantised levels of some columns, and the squared norm of the error that they leave."""
    residual, _ = _residual(starts, live, factor, centre, columns, DIM)
    level = formulas.level(residual * inverse[:, None], BITS)
    missed = tl.where(columns[None, :] < DIM, residual - level * scale[:, None], 0.0)
    return level.to(tl.int32), tl.sum(missed * missed, 1)


@device_function
def measure_rows(
    starts: Tile, live: Tile, centring: Centring, DIM: tl.constexpr, METRIC: tl.constexpr, COLUMNS: tl.constexpr
) -> Tile:
    """Each row's factor, which makes it unit under cosine, then its residual's peak and squared norm, and its bias."""
    zero, centre = tl.zeros(live.shape, tl.float64), centring.centre
    factor, peak, squares, along = zero + 1, zero, zero, zero
    if METRIC == "cosine":
        factor = 1 / tl.sqrt(tl.where(live, ordered_sums(starts, live, centre, DIM, "")[1], 1.0))
    for base in range(0, DIM, COLUMNS):
        residual, middle = _residual(starts, live, factor, centre, base + tl.arange(0, COLUMNS), DIM)
        peak = tl.maximum(peak, tl.max(tl.abs(residual), 1))
        squares += tl.sum(residual * residual, 1)
        along += tl.sum(residual * middle, 1)
    return factor, peak, squares, formulas.row_bias(along * centring.inverse_norm, squares, METRIC == "l2")


@launch.kernel(unaligned=("scales", "errors", "biases"))
def sketch_rows(
    vectors: Pointer, centring: Centring, count: Long, codes: Pointer, scales: F32, errors: F32, biases: F32,
    DIM: tl.constexpr, METRIC: tl.constexpr, BITS: tl.constexpr, WIDTH: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    """Quantise `vectors` [count, DIM] into `codes` [count, WIDTH], and write each row's scale, error and bias.

    As in `squared_norms`, `vectors` may start at any row of an aligned array. WIDTH is 0 if they are their own codes.
    """
    slots = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    starts, live, block = vectors + slots * DIM, slots < count, tl.arange(0, COLUMNS)
    centre, missed = centring.centre, tl.zeros((ROWS,), tl.float64)
    factor, peak, squares, bias = measure_rows(starts, live, centring, DIM, METRIC, COLUMNS)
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
    error = formulas.row_error(tl.sqrt(missed), tl.sqrt(squares), centring.ratio)
    if WIDTH == 0:
        norm = tl.sqrt(ordered_sums(starts, live, centre, DIM, "")[1])
        scale, error = formulas.byte_terms(factor, norm, DIM**0.5, tl.sqrt(squares), centring.ratio)
    tl.store(scales + slots, scale.to(tl.float32), live)
    tl.store(errors + slots, error.to(tl.float32), live)
    tl.store(biases + slots, bias.to(tl.float32), live)


@device_function
def _query_part(query: Tile, centre: Tile, good: Tile, columns: Tile, DIM: tl.constexpr, BITS: tl.constexpr) -> Tile:
    """Some components of a query (zeros for a bad one) and of the centre (zeros if nothing is centred)."""
    values = tl.load(query + columns, columns < tl.where(good, DIM, 0), 0.0).to(tl.float64)
    return values, tl.load(centre + columns, (columns < DIM) & (BITS != 32), 0.0)


@device_function
def _start_search(
    out: QueryState, q: Tile, good: Tile, unit: Tile, offset: Tile, candidates: Tile, min_similarity: Tile
) -> None:
    """Set a query's thresholds, the terms that turn a similarity into one, and its counters."""
    terms, counts = out.terms + q * FIELDS, out.counts + q * FIELDS
    tl.store(terms + fields.UNIT, unit)
    tl.store(terms + fields.OFFSET, offset)
    lowest_key = rank_key(min_similarity.to(tl.float32), MAX_ROW)
    tl.store(terms.to(tl.pointer_type(tl.int64)) + fields.KEY_THRESHOLD, lowest_key)
    tl.store(counts + fields.BAD, tl.where(good, 0, 1))
    threshold = formulas.screen_threshold(min_similarity, unit, offset).to(tl.float32)
    tl.store(counts + fields.BOUND_THRESHOLD, tl.where(good, ordered_int(threshold), 2**31 - 1))
    tl.store(counts + fields.CANDIDATES, tl.where(good, candidates, 0))
    later = tl.arange(0, FIELDS)
    tl.store(counts + later, 0, later >= fields.KEPT)


@launch.kernel(unaligned=("queries", "verdicts"))
def prepare_queries(
    queries: F32, centring: Centring, out: QueryState, candidates: Int, min_similarity: Real, verdicts: I32,
    DIM: tl.constexpr, METRIC: tl.constexpr, BITS: tl.constexpr, QUERY_WIDTH: tl.constexpr, COLUMNS: tl.constexpr,
    OWN_CODES: tl.constexpr,
) -> None:  # fmt: skip
    """Check and quantise `queries` [batch, DIM], one to a program, and set the state from which each search starts.

    Its threshold starts at `min_similarity`, and its count of `candidates` is not 0 only in the exact tier. A bad
    query gets a verdict of 1, and a threshold that no row reaches.

    BITS is the tier's: 4 or 8, or 32 for the float tier, whose queries are not centred. A PCA tier starts with 8.
    If the stored bytes serve as codes, OWN_CODES is their type, and otherwise "".
    """
    q, centre = tl.program_id(0).to(tl.int64), centring.centre
    query, block, one = queries + q * DIM, tl.arange(0, COLUMNS), tl.zeros((1,), tl.int32)
    squares = tl.sum(ordered_sums(query + one, one == 0, centre, DIM, "")[1])
    good = formulas.acceptable(squares, METRIC == "cosine")
    tl.store(verdicts + q, tl.where(good, 0, 1))
    zero = tl.zeros((), tl.float64)
    norm, factor = tl.where(good, tl.sqrt(squares), 1.0), zero + 1
    if METRIC == "cosine":
        norm, factor = factor, 1 / norm

    at_centre, peak, rest = zero, zero, zero  # the product with the centre, and the residual's maximum and squares
    for base in range(0, DIM, COLUMNS):
        values, middle = _query_part(query, centre, good, base + block, DIM, BITS)
        tl.store(out.components + q * DIM + base + block, values, base + block < DIM)
        at_centre += tl.sum(values * middle) * factor
    along = at_centre * centring.inverse_norm
    share = along * centring.inverse_norm
    if METRIC == "l2":
        along, share = zero, zero + 1
    for base in range(0, DIM, COLUMNS):
        values, middle = _query_part(query, centre, good, base + block, DIM, BITS)
        residual = values * factor - middle * share
        peak = tl.maximum(peak, tl.max(tl.abs(residual)))
        rest += tl.sum(residual * residual)

    step = formulas.query_step(peak, along, 127.0)
    inverse, size, missed, shift = 1 / step, zero, zero, tl.zeros((), tl.int32)
    coded_at_centre = zero
    for base in range(0, QUERY_WIDTH, COLUMNS):
        columns = base + block
        values, middle = _query_part(query, centre, good, columns, DIM, BITS)
        exact = (values * factor - middle * share) * inverse
        if BITS == 32:
            rounded = exact.to(tl.float32).to(out.quantised.dtype.element_ty)
            tl.store(out.quantised + q * QUERY_WIDTH + columns, rounded, columns < QUERY_WIDTH)
            exact -= rounded.to(tl.float32).to(tl.float64)
            missed += tl.sum(exact * exact)
        else:
            level = formulas.level(exact, 8)
            tl.store(out.quantised + q * QUERY_WIDTH + columns, level.to(tl.int32).to(tl.int8), columns < QUERY_WIDTH)
            size += tl.sum(level * level)
            missed += tl.sum((exact - level) * (exact - level))
            if BITS == 4:
                shift += tl.sum(level.to(tl.int32) * tl.where(columns < QUERY_WIDTH // 2, 8, -120))
            if OWN_CODES != "":
                coded_at_centre += tl.sum(level * middle)
            if OWN_CODES == "uint8":
                shift += 128 * tl.sum(level.to(tl.int32))
    if BITS == 32:
        weight = formulas.float_weight(tl.sqrt(rest) * inverse, centring.ratio) + tl.sqrt(missed) * (1 + 2.0**-20)
    else:
        weight = formulas.query_weight(tl.sqrt(size), tl.sqrt(missed), along * inverse, centring.ratio)
    reach = norm * centring.norm + (1.0 if METRIC == "cosine" else 0.0)
    bias, unit, offset = formulas.query_terms(step, along, at_centre, reach, rest, METRIC == "l2")
    if OWN_CODES != "":
        whole, offset = formulas.byte_centring(coded_at_centre, unit, offset, METRIC == "cosine")
        shift += whole.to(tl.int32)

    terms, factors = out.terms + q * FIELDS, out.factors + q * 2
    tl.store(terms + fields.SQUARES, squares)
    tl.store(terms + fields.RESIDUAL_SQUARES, rest)
    tl.store(terms + fields.INT8_UNIT, unit)
    tl.store(terms + fields.INT8_OFFSET, offset)
    tl.store(terms + fields.INT8_BIAS, bias)
    int8_weight = formulas.query_weight(tl.sqrt(size), tl.sqrt(missed), along * inverse, centring.int8_ratio)
    tl.store(terms + fields.INT8_WEIGHT, int8_weight)
    tl.store(factors, bias.to(tl.float32))
    tl.store(factors + 1, weight.to(tl.float32))
    tl.store(out.counts + q * FIELDS + fields.SHIFT, shift)
    _start_search(out, q, good, unit, offset, candidates, zero + min_similarity)


@launch.kernel(unaligned=("queries", "verdicts"))
def prepare_bits(
    queries: F32, centring: Centring, out: QueryState, candidates: Int, min_similarity: Real, verdicts: I32,
    DIM: tl.constexpr, QUERY_WIDTH: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    """`prepare_queries` under hamming. The queries are bytes that the host has checked, and there is no centre."""
    PLANE_WIDTH: tl.constexpr = QUERY_WIDTH // 8
    q, ones, zero = tl.program_id(0).to(tl.int64), tl.zeros((COLUMNS,), tl.int32), tl.zeros((), tl.float64)
    for base in range(0, PLANE_WIDTH, COLUMNS):
        columns = base + tl.arange(0, COLUMNS)
        values = tl.load(queries + q * DIM + columns, columns < DIM, 0.0)
        tl.store(out.components + q * DIM + columns, values.to(tl.float64), columns < DIM)
        for plane in tl.static_range(8):
            bit, at = values.to(tl.int32) >> plane & 1, q * QUERY_WIDTH + plane * PLANE_WIDTH + columns
            tl.store(out.quantised + at, ((2 * bit - 1) * (64 >> plane % 7)).to(tl.int8), columns < PLANE_WIDTH)
            ones += bit
    tl.store(verdicts + q, 0)
    _start_search(out, q, True, zero + 1 / 64, zero - tl.sum(ones), candidates, zero + min_similarity)
