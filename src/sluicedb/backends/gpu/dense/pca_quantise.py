"""Project rows and queries on a table's PCA basis, and quantise them. `PcaBasis` describes the planes.

The projection multiplies in plain float32, so that `PcaScales.rounding` holds whatever a GPU's matrix units do.
"""

from __future__ import annotations

import triton.language as tl

from sluicedb.backends.gpu.dense import arguments as fields
from sluicedb.backends.gpu.dense.arguments import FIELDS, LIMITS, PLANE, Centring, Projection, QueryState
from sluicedb.backends.gpu.dense.quantise import measure_rows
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
from sluicedb.backends.gpu.selection.keys import last_to_finish, ordered_int
from sluicedb.backends.protocols.backend import PlaneLimits


@device_function
def _project(
    starts: Tile, live: Tile, terms: Tile, centre: Tile, matrix: Tile,
    DIM: tl.constexpr, STEP: tl.constexpr, COLUMNS: tl.constexpr,
) -> Tile:  # fmt: skip
    """The projections of the rows at `starts` on COLUMNS columns of a plane, in float32.

    `terms` has a factor, a share, an inverse and a last component for each row. What is projected is the row times its
    factor, less its share of the centre, with the last component appended, and all that times the inverse.
    """
    factor, share, inverse, last = terms
    across = tl.arange(0, COLUMNS)[None, :]
    projected = (last * inverse).to(tl.float32)[:, None] * tl.load(matrix + DIM * PLANE + across)
    for base in tl.range(0, DIM, STEP, num_stages=1 if starts.shape[0] == 1 else 3):
        columns = base + tl.arange(0, STEP)
        inside = (columns < DIM) | (DIM % STEP == 0)
        x = tl.load(starts[:, None] + columns[None, :], live[:, None] & inside[None, :], 0.0)
        x = x.to(tl.float32).to(tl.float64) * factor[:, None]
        x = (x - tl.load(centre + columns, inside, 0.0)[None, :] * share[:, None]) * inverse[:, None]
        directions = tl.load(matrix + columns[:, None] * PLANE + across, inside[:, None], 0.0)
        if starts.shape[0] == 1:
            projected += tl.sum(tl.reshape(x.to(tl.float32), (STEP, 1)) * directions, 0)[None, :]
        else:
            projected = tl.dot(x.to(tl.float32), directions, projected, input_precision="ieee")
    return projected


@device_function
def _plane_limits(projection: Projection, plane: Tile) -> PlaneLimits:
    at = projection.limits + plane * LIMITS
    return PlaneLimits(tl.load(at), tl.load(at + 1), tl.load(at + 2), tl.load(at + 3), tl.load(at + 4))


@kernel(unaligned=("outliers",))
def project_rows(
    vectors: Pointer, count: Long, centring: Centring, projection: Projection, planes: Int, codes: I8,
    outliers: U8, DIM: tl.constexpr, METRIC: tl.constexpr, ROWS: tl.constexpr, STEP: tl.constexpr,
) -> None:  # fmt: skip
    """Fill in `count` rows of each plane of `codes`, and of `outliers`, from their `vectors`.

    As in `squared_norms`, `vectors` may start at any row of an aligned array.
    """
    slots, across = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS), tl.arange(0, PLANE)[None, :]
    starts, live, zero = vectors + slots * DIM, slots < count, tl.zeros((ROWS,), tl.float64)
    factor, _, squares, bias = measure_rows(starts, live, centring, DIM, METRIC, max(32, STEP))
    last, inverse = (bias - projection.bias_centre) * projection.bias_weight, 1 / (zero + projection.scale)
    squares = (squares + last * last) * inverse * inverse
    short = squares <= projection.norm_limit * projection.norm_limit  # a longer row might overflow float32
    terms = factor, zero + 1, tl.where(short, inverse, 0.0), last
    kept, missed, coded, misfits = zero, zero, zero, tl.zeros((ROWS,), tl.int32)
    for plane in range(planes):
        matrix, limits = projection.matrix + plane * (DIM + 1) * PLANE, _plane_limits(projection, plane)
        projected = _project(starts, live, terms, centring.centre, matrix, DIM, STEP, PLANE).to(tl.float64)
        levels = formulas.pca_level(projected)
        kept += tl.sum(projected * projected, 1)
        missed += tl.sum((projected - levels) * (projected - levels), 1)
        coded += tl.sum(levels * levels, 1)
        tail = formulas.pca_tail(squares, kept, projection.rounding)
        tail = formulas.pca_tail_level(
            tail, missed, limits.tail_centre, limits.tail_step, limits.error, limits.tail_share
        )
        fits = formulas.pca_fits(squares, coded, tail, projection.norm_limit, limits.code_limit)
        misfits |= tl.where(fits, 0, 1) << plane
        levels = tl.where(across == PLANE - 1, tl.where(fits, tail, 0.0)[:, None], levels)
        out = codes + plane * projection.plane_bytes + slots[:, None] * PLANE + across
        tl.store(out, levels.to(tl.int32).to(tl.int8), live[:, None])
    tl.store(outliers + slots, misfits.to(tl.uint8), live)


@kernel()
def project_queries(
    queries: QueryState, batch: Int, centring: Centring, projection: Projection, planes: Int, min_similarity: Real,
    projected: F32, codes: I8,
    DIM: tl.constexpr, METRIC: tl.constexpr, ROWS: tl.constexpr, STEP: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    """Fill `codes` [batch, planes * PLANE] from prepared queries, and replace their terms with those of this screen.

    The grid is runs of COLUMNS columns by tiles of ROWS queries. `projected`, of the shape of `codes`, collects the
    runs, and a tile's last program to finish quantises them. A query is divided by its largest component, its `size`.
    """
    first, column = tl.program_id(1).to(tl.int64) * ROWS, tl.program_id(0) * COLUMNS
    q, zero, width = first + tl.arange(0, ROWS), tl.zeros((ROWS,), tl.float64), planes * PLANE
    live, terms, counts = q < batch, queries.terms + q * FIELDS, queries.counts + q * FIELDS
    good = tl.load(counts + fields.BAD, live, 1) == 0
    TIMES: tl.constexpr = 2.0 if METRIC == "l2" else 1.0  # a similarity has the product of the residuals so many times
    int8_step = tl.load(terms + fields.INT8_UNIT, live, 1.0) / TIMES
    bias = tl.load(terms + fields.INT8_BIAS, live, 0.0) * int8_step  # what it multiplies a row's bias by
    size = tl.maximum(127 * int8_step, tl.abs(bias) / projection.bias_weight)
    factor, share = zero + 1, zero + 1
    if METRIC == "cosine":
        factor = 1 / tl.sqrt(tl.where(good, tl.load(terms + fields.SQUARES, live), 1.0))
    if METRIC != "l2":
        share = bias * centring.inverse_norm
    last = bias / projection.bias_weight
    squares = (tl.load(terms + fields.RESIDUAL_SQUARES, live, 0.0) + last * last) / (size * size)
    scaling = factor, share, 1 / size, last
    matrix = projection.matrix + column // PLANE * (DIM + 1) * PLANE + column % PLANE
    part = _project(queries.components + q * DIM, live, scaling, centring.centre, matrix, DIM, STEP, COLUMNS)
    projected, codes = projected + q[:, None] * width, codes + q[:, None] * width
    tl.store(projected + column + tl.arange(0, COLUMNS)[None, :], part, live[:, None])

    if last_to_finish(queries.counts + first * FIELDS + fields.PROJECTING_DONE, tl.num_programs(0)):
        limits = _plane_limits(projection, planes - 1)
        kept, tail, step, missed = _quantise(projected, codes, live, width, squares, projection.rounding, limits)
        slack = formulas.pca_slack(
            squares, kept, bias / size, missed, limits.error, limits.code_limit, projection.norm_limit,
            projection.rounding,
        )  # fmt: skip
        size *= TIMES * projection.scale
        offset, centred = tl.load(terms + fields.INT8_OFFSET, live, 0.0), TIMES * bias * projection.bias_centre
        offset = formulas.pca_offset(offset, centred, size * tail * limits.tail_centre, size * slack)
        tl.store(terms + fields.UNIT, size * step, live)
        tl.store(terms + fields.OFFSET, offset, live)
        threshold = formulas.screen_threshold(zero + min_similarity, size * step, offset).to(tl.float32)
        tl.store(counts + fields.BOUND_THRESHOLD, ordered_int(threshold), good)


@device_function
def _quantise(
    projected: Tile, codes: Tile, live: Tile, width: Tile, squares: Tile, rounding: Tile, limits: PlaneLimits
) -> Tile:
    """Round the projected queries into `codes`, with their tails last. Both are a column of pointers to rows.

    Returns each query's head's squared norm, its tail, the size of its levels, and the norm of their error.
    """
    across = tl.arange(0, 8 * PLANE if live.shape[0] == 1 else PLANE)[None, :]
    kept, peak, missed = squares * 0, squares * 0, squares * 0
    for base in range(0, width, across.shape[1]):
        inside = live[:, None] & (across + base < width)
        part = tl.load(projected + base + across, inside, 0.0, volatile=True).to(tl.float64)
        kept, peak = kept + tl.sum(part * part, 1), tl.maximum(peak, tl.max(tl.abs(part), 1))
    tail = formulas.pca_query_tail(squares, kept, rounding, limits.tail_share)
    step = tl.maximum(peak, tail * limits.tail_step) / 127
    for base in range(0, width, across.shape[1]):
        inside = live[:, None] & (across + base < width)
        part = tl.load(projected + base + across, inside, 0.0, volatile=True).to(tl.float64)
        part = tl.where(across + base == width - 1, (tail * limits.tail_step)[:, None], part)
        levels = formulas.pca_level(part * (1 / step)[:, None])
        missed += tl.sum((part - levels * step[:, None]) * (part - levels * step[:, None]), 1)
        tl.store(codes + base + across, levels.to(tl.int32).to(tl.int8), inside)
    return kept, tail, step, tl.sqrt(missed)
