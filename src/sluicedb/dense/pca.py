"""Learn the basis of a PCA sketch from a sample of a table's rows.

The bounds hold for any matrix that lengthens no vector, and for any finite scales. So all that is chosen here affects
only speed, and those two things, which must be right, are checked at the end.
"""

import math
import threading
from collections.abc import Callable
from contextlib import nullcontext

import numpy as np
from numpy.typing import NDArray

from sluicedb.backends.protocols.backend import PLANE, Backend, PcaBasis, PcaScales, PlaneLimits, Table
from sluicedb.core import bounds
from sluicedb.core.arrays import Array, is_tensor, to_numpy
from sluicedb.core.bounds import PCA_TIERS
from sluicedb.core.sizes import slices

KEPT = PLANE - 1  # a plane's projected components
MAX_DIM = 4096  # learning takes time in proportion to the cube of the width
MIN_ROWS_PER_DIM = 256  # with fewer rows, learning would take longer than all the rest of a build
TRAINING_SHARE = 24  # one row in so many is learnt from, within the next two limits
MIN_TRAINING_ROWS_PER_DIM = 12
MAX_TRAINING_ROWS = 2**15
CALIBRATION_ROWS = 3072
CHUNK_ROWS = 4096

# These are shares of a typical row's squared norm that are left in the tail.
TIER_TAILS = (0.3, 0.15, 0.07)  # each of the first tiers reads as few planes as leave at most so much
MAX_TAIL = 0.16  # if reading SHORT_ENOUGH of the components leaves more, the other sketches are quicker
SHORT_ENOUGH = 0.7

FAR = 4  # a row that is this many times as far from the centre as the median row is not learnt from

# Quantiles of the sample, and the margins by which limits lie beyond them.
UNCLIPPED, PEAK_MARGIN = 0.99, 1.05  # of rows' largest components. Finer levels are worth clipping a few
COVERED, NORM_MARGIN, TAIL_MARGIN = 0.999, 1.1, 1.8
USUAL_ERROR, LOW_TAIL = 0.7, 0.05

TAIL_WEIGHT = 0.13  # a query's tail can weigh this much of its norm, and still be no larger than its other components

Floats = NDArray[np.float64]
Sampler = Callable[[NDArray[np.int64]], Array]  # gives the rows in some slots as float64, made unit under cosine

_torch_linalg = threading.Lock()  # torch loads its GPU solvers at the first call, and raises if two threads make that


@np.errstate(all="ignore")  # with Arm's SME, a matrix product sets every floating-point flag
def learn(backend: Backend, table: Table, sample: Sampler, rows: int, max_planes: int) -> PcaBasis | None:
    """A basis for a table that has its centre and so many rows. Returns None if a PCA sketch would not pay."""
    dim, xp = table.spec.dim, backend.xp
    short_enough = min(max_planes, int(SHORT_ENOUGH * dim / PLANE))
    if not short_enough or dim > MAX_DIM or rows < MIN_ROWS_PER_DIM * dim:
        return None
    training = min(max(rows // TRAINING_SHARE, MIN_TRAINING_ROWS_PER_DIM * dim), MAX_TRAINING_ROWS)
    picked = np.random.default_rng(0).integers(rows, size=CALIBRATION_ROWS + training)
    held_out = sample(picked[:CALIBRATION_ROWS]) - table.centre
    squares = _squares(held_out)
    typical = float(np.median(to_numpy(squares)))
    if not 2.0**-100 < typical < 2.0**100:
        return None
    held_out, covariance = held_out[squares <= FAR**2 * typical], 0
    for part in slices(training, CHUNK_ROWS):
        residuals = sample(picked[CALIBRATION_ROWS:][part])
        residuals -= table.centre
        residuals *= (_squares(residuals) <= FAR**2 * typical)[:, None] / math.sqrt(typical)
        narrow = xp.asarray(residuals, dtype=xp.float32)
        covariance += xp.asarray(narrow.T @ narrow, dtype=xp.float64)
    if _is_flat(covariance, short_enough * KEPT):
        return None
    with _torch_linalg if is_tensor(covariance) else nullcontext():
        components = xp.fliplr(xp.linalg.eigh(covariance)[1])[:, : max_planes * KEPT - 1]
    some = held_out[: CALIBRATION_ROWS // 4]
    kept = to_numpy(_squares((some @ components).T).cumsum(0) / _squares(some).sum())
    ends = np.minimum(KEPT * np.arange(1, max_planes + 1) - 1, len(kept))  # the bias takes the place of one component
    shares = 1 - kept[ends - 1]
    if not shares[short_enough - 1] <= MAX_TAIL:
        return None
    lengths = _tier_lengths(shares, complete=not table.sketches)
    return basis_of(backend, table, components[:, : ends[lengths[-1] - 1]], lengths, shares, held_out, typical)


@np.errstate(all="ignore")
def basis_of(
    backend: Backend, table: Table, components: Array, lengths: list[int], shares: Floats, residuals: Array,
    typical: float,
) -> PcaBasis | None:  # fmt: skip
    """The basis with some `components` [dim, count], whose tiers read `lengths` planes, or None if they are unsafe.

    `shares` are as in `_tier_lengths`. Its limits suit rows like `residuals`, whose squared norms are about `typical`.
    """
    matrix, dim = _matrix(backend, components, lengths), table.spec.dim
    if not _lengthens_nothing(matrix):
        return None
    scales, limits = _calibrate(backend, table, residuals, matrix, math.sqrt(typical))
    if not np.isfinite(np.append(scales, limits)).all():
        return None
    planes = dict(zip(PCA_TIERS, lengths, strict=False))
    by_plane = backend.empty((lengths[-1], dim + 1, PLANE), "float32")
    by_plane[:] = 0
    by_plane[:, :, :KEPT] = matrix.reshape(dim + 1, -1, KEPT).swapaxes(0, 1)
    tail_shares = {tier: max(0.0, float(shares[count - 1])) for tier, count in planes.items()}
    return PcaBasis(by_plane, backend.put(np.array(limits, np.float64)), scales, planes, tail_shares)


def _squares(rows: Array) -> Array:
    return (rows * rows).sum(-1) if is_tensor(rows) else np.einsum("...j,...j->...", rows, rows)


def _is_flat(covariance: Array, count: int) -> bool:
    """Whether it is plain, without the eigenvalues, that the `count` largest leave more than MAX_TAIL of their sum.

    Their sum is at most the root of `count` times the sum of all the eigenvalues' squares, which is that of the matrix.
    """
    return not math.sqrt(count * float(_squares(covariance).sum())) > (1 - MAX_TAIL) * float(covariance.trace())


def _tier_lengths(shares: Floats, complete: bool) -> list[int]:
    """How many planes each tier reads, given the share of the squared norm that is left after each plane.

    A sketch that is the table's only one has to be `complete`, for the queries that no shorter tier suits.
    """
    lengths = {min(len(shares), 1 + int(np.count_nonzero(shares > tail))) for tail in TIER_TAILS}
    return sorted(lengths | {len(shares)} if complete else lengths)


def _matrix(backend: Backend, components: Array, lengths: list[int]) -> Array:
    """The projection [dim + 1, planes * KEPT], in float64 but rounded to float32. Its last row takes the bias.

    A random rotation gives the shortest tier's components equal variance, so that one scale suits them all. Later
    components vary less than those, and so fit that scale as they are.
    """
    (dim, count), xp, size = components.shape, backend.xp, lengths[0] * KEPT
    matrix = backend.empty((dim + 1, lengths[-1] * KEPT), "float64")
    matrix[:] = 0
    matrix[dim, 0], matrix[:dim, 1 : count + 1] = 1, components
    rotation = xp.linalg.qr(backend.put(np.random.default_rng(0).standard_normal((size, size))))[0]
    matrix[:, :size] = matrix[:, :size] @ rotation
    return xp.asarray(xp.asarray(matrix * (1 - 2.0**-16), dtype=xp.float32), dtype=xp.float64)


def _lengthens_nothing(matrix: Array) -> bool:
    """By Gershgorin's theorem, no eigenvalue of the columns' Gram matrix exceeds the largest sum of a row of it."""
    return bool(abs(matrix.T @ matrix).sum(1).max() <= 1 - 2.0**-20)


def _calibrate(
    backend: Backend, table: Table, residuals: Array, matrix: Array, typical_norm: float
) -> tuple[PcaScales, list[PlaneLimits]]:
    """Choose the scales and each plane's limits so that nearly every row like these `residuals` fits them."""
    xp, dim, planes = backend.xp, table.spec.dim, matrix.shape[1] // KEPT
    biases, bias_centre, bias_weight = _bias_terms(table, residuals, typical_norm)
    last = (biases - bias_centre) * bias_weight
    rows, matrix = (xp.asarray(part, dtype=xp.float32) for part in (xp.column_stack([residuals, last]), matrix))
    projected = xp.asarray((rows / typical_norm) @ matrix, dtype=xp.float32).reshape(-1, planes, KEPT)
    level = max(PEAK_MARGIN * _quantile(to_numpy(xp.amax(abs(projected), (1, 2))), UNCLIPPED) / 127, 2.0**-12)
    projected, scale = projected / level, level * typical_norm
    squares, levels = to_numpy(_squares(residuals) + last * last) / scale**2, projected.round().clip(-127, 127)
    norm_limit = NORM_MARGIN * math.sqrt(_quantile(squares, COVERED))
    scales = PcaScales(scale, bias_centre, bias_weight, norm_limit, projection_rounding(dim, planes))
    kept, missed, coded = (to_numpy(_squares(part).cumsum(1)).T for part in (projected, projected - levels, levels))
    tails = bounds.pca_tail(squares, kept, scales.rounding)
    return scales, list(map(_plane_limits, tails, kept, missed, coded))


def _plane_limits(tails: Floats, kept: Floats, missed: Floats, coded: Floats) -> PlaneLimits:
    """The limits for rows with these tails, and these squared norms of their heads, errors and levels."""
    error = math.sqrt(_quantile(missed, USUAL_ERROR)) + 2.0**-10
    share = min(1, max(2.0**-5, _quantile(tails / np.sqrt(kept + 1), LOW_TAIL)))
    tails = tails + np.maximum(np.sqrt(missed) - error, 0) / share
    low, middle, high = (_quantile(tails, part) for part in (LOW_TAIL, 0.5, COVERED))
    high = middle + TAIL_MARGIN * max(high - middle, error / share)
    step = max((high - low) / 254, TAIL_WEIGHT / max(share, middle / math.sqrt(_quantile(kept, 0.5) + 1)))
    centre = low + 127 * step
    coded = coded + np.maximum((tails - centre) / step, -127) ** 2
    return PlaneLimits(centre, step, error, share, NORM_MARGIN * math.sqrt(_quantile(coded, COVERED)) + 1)


def _quantile(values: Floats, share: float) -> float:
    return float(np.sort(values)[int(share * (len(values) - 1))])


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
