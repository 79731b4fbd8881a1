"""The arithmetic that makes screening exact, written once and compiled into the kernels of both backends.

A *similarity* is a score oriented so that higher is better. For a query q and a row x, a screen computes in float32

    bound = scale[x] * (codes[q] . codes[x]) + bias[q] * bias[x] + weight[q] * error[x]

The first term estimates the product of their residuals from the table's centre, the second adds what depends on the
centre or on the row's norm alone, and the third covers all that quantising and rounding can have lost. The formulas
here guarantee `similarity <= offset[q] + unit[q] * bound`. In the PCA sketch all rows share one scale and one error, so
the bound is the integer product alone. docs/exactness.md has the proofs. The formulas take float64 unless they say
otherwise, and use only what Numba and Triton both compile.
"""

from collections.abc import Callable
from enum import IntEnum
from types import FunctionType, ModuleType
from typing import Any

from numpy import floor, maximum, minimum, sqrt

Number = Any  # a NumPy, Numba or Triton scalar or array

FORMULAS: list[Callable[..., Any]] = []


class Tier(IntEnum):
    """What a search screens. Up to FLOAT, the value is the bits that it reads for a component."""

    EXACT = 0  # nothing: every eligible row is scored
    INT4 = 4
    INT8 = 8
    FLOAT = 32  # the stored vectors, with float32 sums
    PCA_1, PCA_2, PCA_3, PCA_4 = range(101, 105)  # each reads more of the PCA sketch than the one before
    BYTES = 201  # stored int8 or uint8 vectors, which are their own 8-bit codes
    BITS = 202  # stored bits. The bound is the similarity itself


PCA_TIERS = (Tier.PCA_1, Tier.PCA_2, Tier.PCA_3, Tier.PCA_4)


def compiled(jit: Callable[..., Any], **primitives: Any) -> Any:
    """Compile every formula with `jit`, as a module in which `primitives` replace the NumPy functions."""
    module = ModuleType(__name__)
    vars(module).update(primitives)
    for function in FORMULAS:
        setattr(module, function.__name__, jit(FunctionType(function.__code__, vars(module))))
    return module


def formula(function: Callable[..., Number]) -> Callable[..., Number]:
    """Register a function for `compiled`. It still works on NumPy values as it is."""
    FORMULAS.append(function)
    return function


@formula
def acceptable(squares: Number, cosine: bool) -> Number:
    """Whether a vector with this squared norm may be stored or searched for. False for NaN."""
    if cosine:
        good = (squares > 0) & (squares - 2.0**300 < 0)
    else:
        good = squares - 1e36 <= 0  # in a comparison Triton would round the constant to float32
    return good


@formula
def row_scale(peak: Number, spread: Number, bits: int) -> Number:
    """The size of one level, for a residual with this largest and this root-mean-square component."""
    if bits == 4:
        scale = minimum(peak / 120, spread * (0.335 / 16))  # clipping the tails lowers the error
    else:
        scale = peak / 127
    return scale + 2.0**-100


@formula
def level(value: Number, bits: int) -> Number:
    """The nearest level to a value in units of its scale: -127..127, or with 4 bits -120, -104, .. 120."""
    if bits == 4:
        nearest = minimum(maximum(floor(value * 0.0625), -8.0), 7.0) * 16 + 8
    else:
        nearest = floor(value + 0.5)
    return nearest


@formula
def row_error(missed: Number, norm: Number, ratio: Number) -> Number:
    """A row's `error`: at least `missed`, the norm of its quantisation error, and at least its `norm` over `ratio`."""
    return maximum(missed, norm / ratio) * (1 + 2.0**-20) + 2.0**-100


@formula
def byte_terms(factor: Number, norm: Number, root_dim: Number, residual: Number, ratio: Number) -> Number:
    """Scale and error of a row that is its own codes, and that counts as `factor` times those.

    Nothing is lost to quantising. But the product is taken before the centre is, and perhaps with 128 added to or taken
    from each component, so its rounding goes by the stored `norm` and the width, and not by the norm of the `residual`.
    """
    return factor, row_error(factor * (norm + 128 * root_dim) * 2.0**-20, residual, ratio)


@formula
def byte_centring(at_centre: Number, unit: Number, offset: Number, cosine: bool) -> Number:
    """What to add to a query's products with rows that are their own codes, and its new offset.

    Between them, they take off `at_centre`, the product of its codes with the centre. Rows of one scale lose most of it
    as integers, which keeps their bounds small, and so precise.
    """
    if cosine:
        whole = at_centre * 0
    else:
        whole = floor(at_centre)
    return -whole, offset - unit * (at_centre - whole)


@formula
def row_bias(along: Number, squares: Number, l2: bool) -> Number:
    """A row's `bias`: its length `along` the centre or, under l2, about minus half of its squared norm."""
    if l2:
        bias = squares * (2.0**-21 - 0.5)
    else:
        bias = along
    return bias


@formula
def float_is_safe(norm: Number) -> Number:
    """Whether float32 sums over a row of this float32 norm stay clear of overflow and underflow."""
    return (norm >= 2.0**-60) & (norm <= 2.0**60)


@formula
def float_terms(norm: Number, cosine: bool, l2: bool) -> Number:
    """Scale, bias and error of an unquantised row, from its float32 norm. Under cosine it must be safe."""
    if cosine:
        scale, error = 1 / norm, norm * 0 + 1
    else:
        scale, error = norm * 0 + 1, norm + 2.0**-60
    return scale, row_bias(norm * 0, norm * norm, l2), error


@formula
def float_score(product: Number, norm: Number, query_squares: Number, cosine: bool, l2: bool) -> Number:
    """A float32 score from a float32 product (with a unit query, under cosine), and whether it can be trusted."""
    trusted = float_is_safe(norm) | (norm == 0)
    if cosine:
        score = product * (1 / norm)
    elif l2:
        size = norm * norm + query_squares
        score = size - 2 * product
        trusted = trusted & (score * 16 >= size)  # otherwise too many bits have cancelled
    else:
        score = product
    return score, trusted


@formula
def query_step(peak: Number, along: Number, top: Number) -> Number:
    """The size of one level of a query whose codes reach `top`. Its lower limits keep the query's bias finite."""
    return maximum(peak / top, maximum(along, -along) * 2.0**-20) + 2.0**-100


@formula
def query_terms(step: Number, along: Number, at_centre: Number, reach: Number, squares: Number, l2: bool) -> Number:
    """A query's bias, unit and offset.

    `step` is from `query_step`, `along` is its length along the centre, `at_centre` is its product with the centre,
    `reach` is at least the product of their norms (plus 1 under cosine), and `squares` is its residual's squared norm.
    """
    if l2:
        bias, unit, offset = 1 / step, 2 * step, squares * (2.0**-34 - 1)
    else:
        bias, unit, offset = along / step, step, at_centre + reach * 2.0**-34
    return bias, unit, offset + 2.0**-126


@formula
def query_weight(coded: Number, missed: Number, along: Number, ratio: Number) -> Number:
    """A query's `weight` for a sketch, from the norms of its codes and of their error, and `along`, all in levels."""
    rounding = (coded + maximum(along, -along)) * 2.0**-20
    return (coded + ratio * (missed + rounding)) * (1 + 2.0**-20) + 2.0**-20


@formula
def float_weight(coded: Number, rounding: Number) -> Number:
    """A query's `weight` for the float tier, if the backend's dot product is off by `rounding` times the norms."""
    return coded * (rounding + 2.0**-20) + 2.0**-20


@formula
def pca_level(value: Number) -> Number:
    """The nearest 8-bit level to a value in units of its scale, which may lie beyond the levels."""
    return minimum(maximum(floor(value + 0.5), -127.0), 127.0)


@formula
def pca_tail(squares: Number, kept_squares: Number, rounding: Number) -> Number:
    """At least the norm of what a projection leaves out of a vector whose squared norm is `squares`.

    `kept_squares` is the squared norm of the projection, which is off by at most `rounding` times the vector's norm.
    """
    return sqrt(maximum(squares - kept_squares, 0.0) + squares * rounding * 2.5 + 2.0**-40)


@formula
def pca_tail_level(tail: Number, missed: Number, centre: Number, step: Number, error: Number, share: Number) -> Number:
    """A row's tail as a level, rounded up. Beyond 127 it is no level, and the row is an outlier there.

    `missed` is the squared norm of the error of the row's other levels. As much of that norm as exceeds the usual
    `error` is added to the tail, which suffices because every query's tail counts as at least `share` of its head.
    """
    return maximum(floor((tail + maximum(sqrt(missed) - error, 0.0) / share - centre) / step) + 1, -127.0)


@formula
def pca_fits(squares: Number, coded: Number, tail_level: Number, norm_limit: Number, code_limit: Number) -> Number:
    """Whether a row is no outlier, given the squared norms of the row and of its levels other than the tail's."""
    short = (squares <= norm_limit * norm_limit) & (coded + tail_level * tail_level <= code_limit * code_limit)
    return short & (tail_level <= 127)


@formula
def pca_query_tail(squares: Number, kept_squares: Number, rounding: Number, share: Number) -> Number:
    """A query's tail, raised to `share` of its head's norm. See `pca_tail` and `pca_tail_level`."""
    return maximum(pca_tail(squares, kept_squares, rounding), share * sqrt(kept_squares))


@formula
def pca_slack(
    squares: Number, kept_squares: Number, bias: Number, missed: Number, error: Number, code_limit: Number,
    norm_limit: Number, rounding: Number,
) -> Number:  # fmt: skip
    """The most that quantising and projecting can take from a query's product with a row that is no outlier.

    The first two are as in `pca_query_tail`, `bias` is what the query multiplies a row's bias by, and `missed` is the
    norm of the error of the query's levels. Those four are in one unit, and the result is in that times a row's level.
    """
    projecting = (2.5 * rounding * sqrt(squares) + maximum(bias, -bias) * 2.0**-20) * norm_limit
    return (sqrt(kept_squares) * error + missed * code_limit + projecting) * (1 + 2.0**-20) + 2.0**-20


@formula
def pca_offset(offset: Number, bias: Number, tail: Number, slack: Number) -> Number:
    """A query's offset for the PCA sketch, from its `offset` for the others and three further parts of the similarity.

    Those are what centring took out of the rows' biases and of their tails, and what quantising can have lost.
    """
    size = maximum(offset, -offset) + maximum(bias, -bias) + tail + slack
    return offset + bias + tail + slack + size * 2.0**-40


@formula
def ceiling(bound: Number, unit: Number, offset: Number) -> Number:
    """Turn a bound into a similarity that, rounded to float32, is at least that of any row with this bound."""
    top = offset + unit * bound
    return top + maximum(top, -top) * 2.0**-23 + maximum(offset, -offset) * 2.0**-50 + 2.0**-126


@formula
def finite_ceiling(bound: Number, unit: Number, offset: Number) -> Number:
    """As `ceiling`, also for a bound that has overflowed to minus infinity. Its true value is below the one used."""
    return ceiling(maximum(bound, -(2.0**126)), unit, offset)


@formula
def shortfall(similarity: Number, squares: Number, radius: Number, cosine: bool, l2: bool) -> Number:
    """How far a similarity is below the highest for a query of this squared norm, if no row is longer than `radius`."""
    if cosine:
        highest = squares * 0 + 1
    elif l2:
        highest = squares * 0
    else:
        highest = sqrt(squares) * radius
    return maximum(highest - similarity, 0.0)


@formula
def opposed_level(level: Number, unfiltered: Number) -> Number:
    """The level of a first round, from those at which it has enough rows with its filter and with a random one.

    A filter that lowers the level opposes the lists' ranking, which then says less about where the hits are.
    """
    finite = maximum(level, -(2.0**120))
    return finite - 2 * maximum(unfiltered - finite, 0.0)


@formula
def lowest_probed(level: Number, unit: Number, margin: Number, shortfall: Number) -> Number:
    """The lowest score of a list that an approximate search probes, from the `shortfall` of its k-th best row so far.

    This is an estimate, and no bound. `protocols.partition` explains the terms, and the margin is measured.
    """
    return maximum(level - margin * shortfall / unit, -(2.0**126))


@formula
def screen_threshold(similarity: Number, unit: Number, offset: Number) -> Number:
    """Turn a similarity into a threshold on bounds: a row whose bound is below it cannot reach that similarity.

    The threshold may be rounded to float32, and so may the row's similarity.
    """
    lowest = similarity - maximum(similarity, -similarity) * (2.0**-24 + 2.0**-44) - 2.0**-126
    threshold = (lowest - offset) / unit
    return threshold - maximum(threshold, -threshold) * 2.0**-22 - 2.0**-126
