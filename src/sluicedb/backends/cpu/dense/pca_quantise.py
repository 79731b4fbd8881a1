"""Project rows and queries on a table's PCA basis, and quantise them. `PcaBasis` describes the planes.

The projection is the float tier's product: the 64 columns of one of the matrix's planes stand for a tile of rows, and
the vectors to project stand for queries. The codes of each plane are laid out as the 8-bit sketch's are.
"""

import math
from typing import NamedTuple

import numpy as np

from sluicedb.backends.cpu.dense.products import QUERY_GROUP, multiply_group, new_products
from sluicedb.backends.cpu.dense.quantise import centre_query, centre_row, level_sums, to_levels
from sluicedb.backends.cpu.dense.views import PreparedQueries, SketchParameters, sketch_views
from sluicedb.backends.cpu.runtime import isa
from sluicedb.backends.protocols.backend import PLANE, PcaBasis, PcaScales, PlaneLimits, Table
from sluicedb.core.arrays import Array
from sluicedb.core.sizes import cdiv
from sluicedb.host import threads
from sluicedb.host.buffers import FLOAT32, as_numba_dtype, as_read_only, padded_dim
from sluicedb.host.intrinsics import claims, stack_allocator, view_as
from sluicedb.host.jit import L2, Fields, fastmath_helper, formulas, helper
from sluicedb.host.parallel_kernel import parallel_kernel

SPAN = 16  # vectors that a thread claims at a time, so that the rows of a cache line of codes have one writer
LIKELY_TAIL_SHARE = 0.6  # of what the bound allows for the tails, this much is missing from a near row's similarity

_new_levels, _new_numbers = stack_allocator("int8", PLANE), stack_allocator("float64", 4, SPAN)


class BasisView(NamedTuple):
    """The first planes of a `PcaBasis`."""

    matrix: Array  # float32, viewed as the codes of one tile for each plane: [planes, 1, 4, dim + 1, 64] bytes
    limits: Array
    scales: Fields  # of `PcaScales`


class ProjectionScratch(NamedTuple):
    """One thread's scratch."""

    residual: Array  # [padded_dim] float64
    vectors: Array  # [SPAN, dim + 1] float32, to be projected
    projected: Array  # [SPAN, planes * PLANE] float64


def basis_view(basis: PcaBasis, planes: int) -> BasisView:
    tiles = as_read_only(basis.matrix)[:planes].view(np.int8).reshape(planes, 1, -1, 4, 64).swapaxes(2, 3)
    return BasisView(tiles, as_read_only(basis.limits), tuple(basis.scales))


def new_projection_scratch(dim: int, planes: int) -> Fields:
    return np.empty(padded_dim(dim)), np.zeros((SPAN, dim + 1), FLOAT32), np.empty((SPAN, planes * PLANE))


def projection_ns(count: int, dim: int, planes: int) -> float:
    """An estimate of the time to project and quantise so many vectors."""
    return cdiv(count, QUERY_GROUP) * QUERY_GROUP * dim * (1 + planes * PLANE / isa.FLOAT_PRODUCTS_PER_NS)


@helper
def _set_vector(residual: Array, last: float, factor: float, out: Array) -> None:
    """Fill `out` with a residual and then a last component, all times a factor."""
    for j in range(len(out) - 1):
        out[j] = residual[j] * factor
    out[len(out) - 1] = last * factor


@helper
def _project(matrix: Array, scratch: ProjectionScratch, count: int) -> None:
    """Project the first `count` of the scratch's vectors."""
    products = new_products()
    for plane in range(len(matrix)):
        for i in range(0, count, QUERY_GROUP):
            multiply_group(matrix[plane], 0, scratch.vectors, i, products, i, 32, QUERY_GROUP)
        for i in range(count):
            out = scratch.projected[i][plane * PLANE :]
            for j in range(PLANE):
                out[j] = products[i, j]


@fastmath_helper
def _round_plane(projected: Array, levels: Array) -> tuple[float, float, float]:
    """Round a plane of a row to `levels`. Returns its squared norm, and those of the error and of the levels."""
    kept, missed, coded = 0.0, 0.0, 0.0
    for j in range(PLANE):
        level = formulas.pca_level(projected[j])
        levels[j] = np.int32(level)
        kept += projected[j] * projected[j]
        missed += (projected[j] - level) * (projected[j] - level)
        coded += level * level
    return kept, missed, coded


@helper
def _plane_limits(basis: BasisView, plane: int) -> PlaneLimits:
    row = basis.limits[plane]
    return PlaneLimits(row[0], row[1], row[2], row[3], row[4])


@parallel_kernel
def _project_slots(
    cursor: Array, start: int, stop: int, vectors: Array, parameter_fields: Fields, basis_fields: Fields,
    codes: Array, outliers: Array, own: Fields,
) -> None:  # fmt: skip
    """Sketch the slots that this thread claims. `codes` is viewed as uint32."""
    parameters, basis, scratch = SketchParameters(*parameter_fields), BasisView(*basis_fields), ProjectionScratch(*own)
    scales, levels, squares = PcaScales(*basis.scales), _new_levels(), _new_numbers()[0]
    words = view_as(levels, np.uint32)
    for offset in claims(cursor, stop - start, SPAN):
        first, count = start + offset, min(SPAN, stop - start - offset)
        for i in range(count):
            _, residual_squares, bias = centre_row(vectors, first + i, parameters, scratch.residual)
            last = (bias - scales.bias_centre) * scales.bias_weight
            squares[i] = (residual_squares + last * last) / (scales.scale * scales.scale)
            short = squares[i] <= scales.norm_limit * scales.norm_limit  # a longer row might overflow float32
            _set_vector(scratch.residual, last, 1 / scales.scale if short else 0.0, scratch.vectors[i])
        _project(basis.matrix, scratch, count)
        for i in range(count):
            slot, kept, missed, coded, misfits = first + i, 0.0, 0.0, 0.0, 0
            for plane in range(len(codes)):
                sums = _round_plane(scratch.projected[i][plane * PLANE :], levels)
                kept, missed, coded = kept + sums[0], missed + sums[1], coded + sums[2]
                centre, step, error, share, code_limit = _plane_limits(basis, plane)
                tail = formulas.pca_tail(squares[i], kept, scales.rounding)
                tail = formulas.pca_tail_level(tail, missed, centre, step, error, share)
                fits = formulas.pca_fits(squares[i], coded, tail, scales.norm_limit, code_limit)
                levels[PLANE - 1], misfits = np.int32(tail if fits else 0.0), misfits | (not fits) << plane
                for j in range(PLANE // 4):
                    codes[plane, slot >> 4, j, slot & 15] = words[j] ^ 0x80808080
            outliers[slot] = misfits


def project_slots(table: Table, start: int, stop: int) -> None:
    """Fill in a range of slots of the PCA sketch."""
    assert table.pca is not None
    dim, planes, parameters = (
        table.spec.dim,
        len(table.pca.codes),
        tuple(sketch_views(table, max(table.pca.basis.planes))[0]),
    )
    codes, basis = table.pca.codes.view(np.uint32).reshape(planes, -1, 16, 16), basis_view(table.pca.basis, planes)
    given = start, stop, as_numba_dtype(table.vectors), parameters, tuple(basis), codes, table.pca.outliers
    own = threads.PerThread(new_projection_scratch, dim, planes)
    threads.run_parallel(_project_slots, given, projection_ns(stop - start, dim, planes), own=own)


@fastmath_helper
def _peak_and_squares(values: Array) -> tuple[float, float]:
    peak, squares = 0.0, 0.0
    for j in range(len(values)):
        peak, squares = max(peak, abs(values[j])), squares + values[j] * values[j]
    return peak, squares


@parallel_kernel
def project_queries(
    cursor: Array, given: Array, parameter_fields: Fields, basis_fields: Fields, min_similarity: float,
    query_fields: Fields, own: Fields,
) -> int:  # fmt: skip
    """As `prepare_queries`, for a PCA tier. Returns more than 0 if a query is not `bounds.acceptable`.

    A query is divided by its `size`, which is its norm unless that is tiny, before it is projected.
    """
    parameters, basis, scratch = SketchParameters(*parameter_fields), BasisView(*basis_fields), ProjectionScratch(*own)
    out, scales = PreparedQueries(*query_fields), PcaScales(*basis.scales)
    limits = _plane_limits(basis, len(basis.matrix) - 1)
    numbers, l2, times = _new_numbers(), parameters.metric == L2, 2.0 if parameters.metric == L2 else 1.0
    biases, sizes, squares = numbers[0], numbers[1], numbers[2]
    for first in claims(cursor, len(given), SPAN):
        count = min(SPAN, len(given) - first)
        for i in range(count):
            terms = out.terms[first + i]
            good, _, along, at_centre, reach, residual_squares = centre_query(
                given, first + i, parameters, out, scratch.residual
            )
            if not good:
                return 1
            biases[i], _, terms.offset = formulas.query_terms(1.0, along, at_centre, reach, residual_squares, l2)
            last = biases[i] / scales.bias_weight
            sizes[i] = math.sqrt(residual_squares + last * last) + 2.0**-200
            squares[i] = (residual_squares + last * last) / (sizes[i] * sizes[i])
            _set_vector(scratch.residual, last, 1 / sizes[i], scratch.vectors[i])
        _project(basis.matrix, scratch, count)
        for i in range(count):
            terms, projected, levels = (
                out.terms[first + i],
                scratch.projected[i],
                view_as(out.codes[first + i], np.int8),
            )
            peak, kept = _peak_and_squares(projected)
            tail = formulas.pca_query_tail(squares[i], kept, scales.rounding, limits.tail_share)
            projected[len(projected) - 1] = tail * limits.tail_step
            step = max(peak, tail * limits.tail_step) / isa.MAX_QUERY_LEVEL
            slack = formulas.pca_slack(
                squares[i], kept, biases[i] / sizes[i], to_levels(projected, step, np.int64(8), levels), limits.error,
                limits.code_limit, scales.norm_limit, scales.rounding,
            )  # fmt: skip
            size, tails = times * sizes[i] * scales.scale, tail * limits.tail_centre
            bias_term, unsigned = (
                times * biases[i] * scales.bias_centre,
                (128 - isa.CODE_OFFSET) * level_sums(levels)[0],
            )
            terms.unit, terms.weight = size * step, (slack + LIKELY_TAIL_SHARE * tails) / step
            terms.offset = (
                formulas.pca_offset(terms.offset, bias_term, size * tails, size * slack) - terms.unit * unsigned
            )
            terms.min_similarity = min_similarity
            out.thresholds[first + i] = formulas.screen_threshold(min_similarity, terms.unit, terms.offset)
    return 0
