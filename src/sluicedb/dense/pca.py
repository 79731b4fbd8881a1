"""Learn the basis of a PCA sketch from a sample of a table's rows.

The bounds hold for any matrix that lengthens no vector, and for any scales. So all that is chosen here affects only
speed, and the one thing that must be right, the matrix's norm, is checked at the end.
"""

import math
from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from sluicedb.backends.protocols.backend import MAX_PLANES, PLANE, Backend, PcaBasis, PcaScales, PlaneLimits, Table
from sluicedb.core import bounds
from sluicedb.core.arrays import Array, to_numpy
from sluicedb.core.bounds import PCA_TIERS
from sluicedb.core.sizes import slices

KEPT = PLANE - 1  # a plane's projected components
MAX_DIM = 4096  # learning takes time in proportion to the cube of the width
MIN_ROWS_PER_DIM = 128  # with fewer rows, learning would take longer than all the rest of a build
TRAINING_SHARE = 16  # one row in so many is learnt from, within the next two limits
MIN_TRAINING_ROWS_PER_DIM = 12
MAX_TRAINING_ROWS = 2**15
CALIBRATION_ROWS = 4096
CHUNK_ROWS = 2048

# These are shares of a typical row's squared norm that are left in the tail.
MAX_TAIL = 0.18  # if the longest sketch that fits leaves more, the 4-bit sketch rules out more rows
SHORT_TAIL = 0.36  # the shortest tier leaves at most this
LONG_TAIL = 0.03  # further planes would not pay, as quantising loses about as much

FAR = 4  # a row that is this many times as far from the centre as the median row is not learnt from

# Quantiles of the sample, and the margins by which limits lie beyond them.
UNCLIPPED, PEAK_MARGIN = 0.99, 1.05  # of rows' largest components. Finer levels are worth clipping a few
COVERED, NORM_MARGIN, TAIL_MARGIN = 0.999, 1.1, 1.8
USUAL_ERROR, LOW_TAIL = 0.7, 0.05

Floats = NDArray[np.float64]
Sampler = Callable[[NDArray[np.int64]], Array]  # gives the rows in some slots as float64, made unit under cosine


def learn(backend: Backend, table: Table, sample: Sampler, rows: int, max_planes: int) -> PcaBasis | None:
    """A basis for a table that has its centre and so many rows. Returns None if a PCA sketch would not pay."""
    dim, max_planes = table.spec.dim, min(max_planes, MAX_PLANES)
    if not max_planes or dim > MAX_DIM or rows < MIN_ROWS_PER_DIM * dim:
        return None
    training = min(max(rows // TRAINING_SHARE, MIN_TRAINING_ROWS_PER_DIM * dim), MAX_TRAINING_ROWS)
    picked = np.random.default_rng(0).integers(rows, size=CALIBRATION_ROWS + training)
    held_out = sample(picked[:CALIBRATION_ROWS]) - table.centre
    typical = float(np.median(to_numpy(_squares(held_out))))
    if not 2.0**-100 < typical < 2.0**100:
        return None
    held_out = held_out[_squares(held_out) <= FAR**2 * typical]
    covariance = 0
    for part in slices(training, CHUNK_ROWS):
        residuals = sample(picked[CALIBRATION_ROWS:][part]) - table.centre
        residuals *= (_squares(residuals) <= FAR**2 * typical)[:, None] / math.sqrt(typical)
        covariance += residuals.T @ residuals
    if _is_flat(covariance, max_planes * KEPT):
        return None
    components = backend.xp.fliplr(backend.xp.linalg.eigh(covariance)[1])[:, : max_planes * KEPT - 1]
    kept = to_numpy(((held_out @ components) ** 2).sum(0).cumsum(0) / _squares(held_out).sum())
    shares = 1 - kept[KEPT - 2 :: KEPT]  # the bias takes the place of one component
    if not shares[-1] <= MAX_TAIL:
        return None
    lengths = _tier_lengths(shares)
    matrix = _matrix(backend, components[:, : lengths[-1] * KEPT - 1], lengths[0])
    if not _lengthens_nothing(matrix):
        return None
    scales, limits = _calibrate(table, held_out, matrix, math.sqrt(typical), lengths)
    planes = dict(zip(PCA_TIERS, lengths, strict=False))
    by_plane = backend.empty((lengths[-1], dim + 1, PLANE), "float32")
    by_plane[:] = 0
    by_plane[:, :, :KEPT] = matrix.reshape(dim + 1, -1, KEPT).swapaxes(0, 1)
    tail_shares = {tier: max(0.0, float(shares[count - 1])) for tier, count in planes.items()}
    return PcaBasis(by_plane, backend.put(np.array(limits, np.float64)), scales, planes, tail_shares)


def _squares(rows: Array) -> Array:
    return (rows * rows).sum(-1)


def _is_flat(covariance: Array, count: int) -> bool:
    """Whether it is plain, without the eigenvalues, that the `count` largest leave more than MAX_TAIL of their sum.

    Their sum is at most the root of `count` times the sum of all the eigenvalues' squares, which is that of the matrix.
    """
    return not math.sqrt(count * float(_squares(covariance).sum())) > (1 - MAX_TAIL) * float(covariance.trace())


def _tier_lengths(shares: Floats) -> list[int]:
    """How many planes each tier reads, given the share of the squared norm that is left after each plane."""
    short = 1 + int(np.argmax(shares <= SHORT_TAIL))
    long = min(len(shares), 1 + int(np.count_nonzero(shares > LONG_TAIL)))
    return sorted({short, (short + long) // 2, long})


def _matrix(backend: Backend, components: Array, first_planes: int) -> Array:
    """The projection [dim + 1, components + 1], in float64 but rounded to float32. Its last row takes the bias.

    A random rotation gives the shortest tier's components equal variance, so that one scale suits them all. Later
    components vary less than those, and so fit that scale as they are.
    """
    (dim, count), xp, size = components.shape, backend.xp, first_planes * KEPT
    matrix = backend.empty((dim + 1, count + 1), "float64")
    matrix[:] = 0
    matrix[dim, 0], matrix[:dim, 1:] = 1, components
    rotation = xp.linalg.qr(backend.put(np.random.default_rng(0).standard_normal((size, size))))[0]
    matrix[:, :size] = matrix[:, :size] @ rotation
    return xp.asarray(xp.asarray(matrix * (1 - 2.0**-16), dtype=xp.float32), dtype=xp.float64)


def _lengthens_nothing(matrix: Array) -> bool:
    """By Gershgorin's theorem, no eigenvalue of the columns' Gram matrix exceeds the largest sum of a row of it."""
    return bool(abs(matrix.T @ matrix).sum(1).max() <= 1 - 2.0**-20)


def _calibrate(
    table: Table, residuals: Array, matrix: Array, typical_norm: float, lengths: list[int]
) -> tuple[PcaScales, list[PlaneLimits]]:
    """Choose the scales and each plane's limits so that nearly every row like these `residuals` fits them."""
    dim, planes = table.spec.dim, lengths[-1]
    biases, bias_centre, bias_weight = _bias_terms(table, residuals, typical_norm)
    last = (biases - bias_centre) * bias_weight
    projected = to_numpy(residuals @ matrix[:dim] + last[:, None] * matrix[dim])
    scale = max(PEAK_MARGIN * _quantile(abs(projected).max(1), UNCLIPPED) / 127, typical_norm * 2.0**-12)
    squares, projected = (
        to_numpy(_squares(residuals) + last * last) / scale**2,
        projected.reshape(-1, planes, KEPT) / scale,
    )
    norm_limit = NORM_MARGIN * math.sqrt(_quantile(squares, COVERED))
    scales = PcaScales(scale, bias_centre, bias_weight, norm_limit, projection_rounding(dim, planes))
    levels = bounds.pca_level(projected)
    sums = (np.einsum("ijk,ijk->ij", part, part).cumsum(1).T for part in (projected, projected - levels, levels))
    unread = PlaneLimits(0, 2.0**30, 0, 1, 2.0**30)  # no tier ends at such a plane, so it makes no row an outlier
    return scales, [
        _plane_limits(bounds.pca_tail(squares, kept, scales.rounding), kept, missed, coded)
        if count in lengths
        else unread
        for count, (kept, missed, coded) in enumerate(zip(*sums, strict=True), 1)
    ]


def _plane_limits(tails: Floats, kept: Floats, missed: Floats, coded: Floats) -> PlaneLimits:
    """The limits for rows with these tails, and these squared norms of their heads, errors and levels."""
    error = math.sqrt(_quantile(missed, USUAL_ERROR)) + 2.0**-10
    share = min(1, max(2.0**-5, _quantile(tails / np.sqrt(kept + 1), LOW_TAIL)))
    tails = tails + np.maximum(np.sqrt(missed) - error, 0) / share
    low, middle, high = (_quantile(tails, part) for part in (LOW_TAIL, 0.5, COVERED))
    high = middle + TAIL_MARGIN * max(high - middle, error / share)
    centre, step = (low + high) / 2, (high - low) / 254
    coded = coded + np.maximum((tails - centre) / step, -127) ** 2
    return PlaneLimits(centre, step, error, share, NORM_MARGIN * math.sqrt(_quantile(coded, COVERED)) + 1)


def _quantile(values: Floats, share: float) -> float:
    return float(np.quantile(values, share))


def _bias_terms(table: Table, residuals: Array, typical_norm: float) -> tuple[Array, float, float]:
    """The rows' biases, their centre, and the weight that makes them about as large as a query's factor for them."""
    if table.spec.metric == "l2":
        biases, least_spread, factor = _squares(residuals) / -2, typical_norm**2 * 2.0**-10, 1.0
    else:  # a query's factor is its length along the centre, which is taken to be like a row's
        biases, least_spread = residuals @ table.centre / (table.centre_norm or 1), typical_norm * 2.0**-10
        factor = max(least_spread, math.sqrt(float(((biases + table.centre_norm) ** 2).mean())))
    centre = float(biases.mean())
    spread = max(least_spread, math.sqrt(float(((biases - centre) ** 2).mean())))
    return biases, centre, math.sqrt(factor / (3 * spread))


def projection_rounding(dim: int, planes: int) -> float:
    """`PcaScales.rounding`: each component is a float32 sum of `dim + 1` products of rounded factors, in any order."""
    return (dim + 3) * 1.01 * 2.0**-24 * math.sqrt(planes * KEPT)
