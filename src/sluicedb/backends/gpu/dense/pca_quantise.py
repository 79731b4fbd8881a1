"""Project rows and queries on a table's PCA basis, and quantise them. `PcaBasis` describes the planes.

The projection multiplies in plain float32, so that `PcaScales.rounding` holds whatever a GPU's matrix units do.
"""

from __future__ import annotations

import triton.language as tl

from sluicedb.backends.gpu.dense import arguments as fields
from sluicedb.backends.gpu.dense.arguments import FIELDS, PLANE, Centring, Projection, QueryState
from sluicedb.backends.gpu.dense.exact_score import ordered_sums
from sluicedb.backends.gpu.runtime.launch import (
    F32,
    I8,
    U8,
    Int,
    Long,
    Pointer,
    Real,
    Tile,
    device_function,
    formulas,
    kernel,
)
from sluicedb.backends.gpu.selection.keys import ordered_int

LARGEST = tl.constexpr(2.0**40)  # a component is cut down to this, which makes its row an outlier and keeps sums finite


@device_function
def _project(
    starts: Tile, live: Tile, terms: Tile, centre: Tile, matrix: Tile, DIM: tl.constexpr, STEP: tl.constexpr
) -> Tile:
    """One plane of the projections of the rows at `starts`, and those rows' squared norms. Both are float64.

    `terms` has a factor, a share, an inverse and a last component for each row. What is projected is the row times its
    factor, less its share of the centre, with the last component appended, and all that times the inverse.
    """
    factor, share, inverse, last = terms
    across = tl.arange(0, PLANE)[None, :]
    projected, squares = tl.zeros((starts.shape[0], PLANE), tl.float32), tl.zeros((starts.shape[0], STEP), tl.float64)
    for base in tl.range(0, DIM, STEP, loop_unroll_factor=3 if starts.shape[0] == 1 else 1):
        columns = base + tl.arange(0, STEP)
        inside = (columns < DIM) | (DIM % STEP == 0)
        x = tl.load(starts[:, None] + columns[None, :], live[:, None] & inside[None, :], 0.0)
        x = x.to(tl.float32).to(tl.float64) * factor[:, None]
        x = _limited((x - tl.load(centre + columns, inside, 0.0)[None, :] * share[:, None]) * inverse[:, None])
        squares += x * x
        directions = tl.load(matrix + columns[:, None] * PLANE + across, inside[:, None], 0.0)
        if starts.shape[0] == 1:
            projected += tl.sum(tl.reshape(x.to(tl.float32), (STEP, 1)) * directions, 0)[None, :]
        else:
            projected = tl.dot(x.to(tl.float32), directions, projected, input_precision="ieee")
    last = _limited(last * inverse)
    projected += last.to(tl.float32)[:, None] * tl.load(matrix + DIM * PLANE + across)
    return projected.to(tl.float64), tl.sum(squares, 1) + last * last


@device_function
def _limited(values: Tile) -> Tile:
    return tl.minimum(tl.maximum(values, -LARGEST), LARGEST)


@kernel(unaligned=("biases", "outliers"))
def project_rows(
    vectors: Pointer, biases: F32, count: Long, centring: Centring, projection: Projection, planes: Int, codes: I8,
    outliers: U8, DIM: tl.constexpr, METRIC: tl.constexpr, ROWS: tl.constexpr, STEP: tl.constexpr,
) -> None:  # fmt: skip
    """Fill in `count` rows of each plane of `codes`, and of `outliers`, from their `vectors` and `biases`.

    As in `squared_norms`, `vectors` may start at any row of an aligned array.
    """
    slots, across = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS), tl.arange(0, PLANE)[None, :]
    starts, live, zero = vectors + slots * DIM, slots < count, tl.zeros((ROWS,), tl.float64)
    factor = zero + 1
    if METRIC == "cosine":
        factor = 1 / tl.sqrt(tl.where(live, ordered_sums(starts, live, centring.centre, DIM, "")[1], 1.0))
    last = (tl.load(biases + slots, live, 0.0).to(tl.float64) - projection.bias_centre) * projection.bias_weight
    terms = factor, zero + 1, 1 / (zero + projection.scale), last
    kept, missed, fits = zero, zero, live
    for plane in range(planes):
        matrix, limits = projection.matrix + plane * (DIM + 1) * PLANE, projection.limits + plane * 3
        projected, squares = _project(starts, live, terms, centring.centre, matrix, DIM, STEP)
        levels = formulas.pca_level(projected)
        kept += tl.sum(projected * projected, 1)
        missed += tl.sum((projected - levels) * (projected - levels), 1)
        tail = formulas.pca_tail(squares, kept, projection.rounding)
        tail = formulas.pca_row_tail(tail, tl.load(limits), tl.load(limits + 1))
        fits &= formulas.pca_fits(squares, missed, tail, projection.norm_limit, tl.load(limits + 2))
        levels = tl.where(across == PLANE - 1, formulas.pca_level(tail)[:, None], levels)
        out = codes + plane * projection.plane_bytes + slots[:, None] * PLANE + across
        tl.store(out, tl.where(fits[:, None], levels, 0.0).to(tl.int32).to(tl.int8), live[:, None])
    tl.store(outliers + slots, tl.where(fits, 0, 1).to(tl.uint8), live)


@kernel()
def project_queries(
    queries: QueryState, batch: Int, centring: Centring, projection: Projection, planes: Int, min_similarity: Real,
    projected: F32, codes: I8, DIM: tl.constexpr, METRIC: tl.constexpr, ROWS: tl.constexpr, STEP: tl.constexpr,
) -> None:  # fmt: skip
    """Fill `codes` [batch, planes * PLANE] from prepared queries, and replace their terms with those of this screen.

    `projected` is scratch of the same shape. A query is projected in units of its largest component, its `size`.
    """
    q, across = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS), tl.arange(0, PLANE)[None, :]
    live, zero, terms, counts = q < batch, tl.zeros((ROWS,), tl.float64), queries.terms + q * FIELDS, queries.counts
    good = tl.load(counts + q * FIELDS + fields.BAD, live, 1) == 0
    TIMES: tl.constexpr = 2.0 if METRIC == "l2" else 1.0  # a similarity has the product of the residuals so many times
    int8_step = tl.load(terms + fields.INT8_UNIT, good, 1.0) / TIMES
    bias = tl.load(terms + fields.INT8_BIAS, good, 0.0) * int8_step  # what it multiplies a row's bias by
    size = tl.maximum(127 * int8_step, tl.abs(bias) / projection.bias_weight)
    factor, share = zero + 1, zero + 1
    if METRIC == "cosine":
        factor = 1 / tl.sqrt(tl.load(terms + fields.SQUARES, good, 1.0))
    if METRIC != "l2":
        share = bias * centring.inverse_norm
    scaling, at = (factor, share, 1 / size, bias / projection.bias_weight), q[:, None] * planes * PLANE + across

    squares, kept, peak = zero, zero, zero
    for plane in range(planes):
        matrix = projection.matrix + plane * (DIM + 1) * PLANE
        part, squares = _project(queries.components + q * DIM, good, scaling, centring.centre, matrix, DIM, STEP)
        kept, peak = kept + tl.sum(part * part, 1), tl.maximum(peak, tl.max(tl.abs(part), 1))
        tl.store(projected + at + plane * PLANE, part.to(tl.float32), live[:, None])
    tl.debug_barrier()

    limits = projection.limits + (planes - 1) * 3
    tail = formulas.pca_tail(squares, kept, projection.rounding)
    tail_factor = tail * tl.load(limits + 1)
    step, coded, missed = tl.maximum(peak, tail_factor) / 127, zero, zero
    for plane in range(planes):
        part = tl.load(projected + at + plane * PLANE, live[:, None], 0.0, volatile=True).to(tl.float64)
        exact = tl.where(across + plane * PLANE == planes * PLANE - 1, tail_factor[:, None], part) * (1 / step)[:, None]
        levels = formulas.pca_level(exact)
        coded, missed = coded + tl.sum(levels * levels, 1), missed + tl.sum((exact - levels) * (exact - levels), 1)
        tl.store(codes + at + plane * PLANE, levels.to(tl.int32).to(tl.int8), live[:, None])

    unit = TIMES * size * step * projection.scale
    slack = formulas.pca_slack(
        coded, missed, squares / (step * step), bias / (size * step), projection.norm_limit, tl.load(limits + 2),
        projection.rounding,
    )  # fmt: skip
    offset = formulas.pca_offset(
        tl.load(terms + fields.INT8_OFFSET, live, 0.0), TIMES * bias * projection.bias_centre,
        unit * tail / step * tl.load(limits), unit * slack,
    )  # fmt: skip
    tl.store(terms + fields.UNIT, unit, live)
    tl.store(terms + fields.OFFSET, offset, live)
    threshold = formulas.screen_threshold(zero + min_similarity, unit, offset).to(tl.float32)
    tl.store(counts + q * FIELDS + fields.BOUND_THRESHOLD, ordered_int(threshold), good)
