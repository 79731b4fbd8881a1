"""Quantise rows and queries, and work out their terms of the bound.

Codes are stored as [blocks, words, 16] uint32: one cache line holds the same word of 16 rows. A word is 4 components
as unsigned bytes or, with 4 bits, 8 components, the first four in the high halves of its bytes.
"""

import math

import numpy as np

from sluicedb.backends.cpu.dense.exact_score import squared_norm, widen
from sluicedb.backends.cpu.runtime.isa import MAX_QUERY_LEVEL
from sluicedb.core.arrays import Array
from sluicedb.host.intrinsics import fetch_add, view_as
from sluicedb.host.jit import COSINE, L2, Integer, fastmath_helper, formulas, kernel

SQUARES, UNIT, OFFSET, LEAST = range(4)  # a query's float64 terms
BIAS, WEIGHT, SHIFT, LIMIT = range(4)  # its float32 terms; the shift is an int32 that undoes the codes' bias
SPAN = 256


@fastmath_helper
def _dot(left: Array, right: Array) -> float:
    total = 0.0
    for j in range(len(right)):
        total += left[j] * right[j]
    return total


@fastmath_helper
def _subtract(values: Array, factor: float, centre: Array, share: float) -> float:
    """Replace values by `factor * values - share * centre`, and return the largest magnitude."""
    peak: Integer = 0  # compared as bits, because an integer maximum vectorises
    for j in range(len(centre)):
        value = values[j] * factor - centre[j] * share
        values[j] = value
        peak = max(peak, np.float64(abs(value)).view(np.int64))
    return float(np.int64(peak).view(np.float64))


@fastmath_helper
def _to_levels(values: Array, scale: float, bits: Integer, levels: Array) -> float:
    """Round values to levels, and return the norm of what that missed."""
    inverse, missed = 1 / scale, 0.0
    for j in range(len(values)):
        level = formulas.level(values[j] * inverse, bits)
        levels[j] = np.int32(level)
        rest = values[j] - level * scale
        missed += rest * rest
    return math.sqrt(missed)


@fastmath_helper
def _level_sums(levels: Array) -> tuple[float, float]:
    """The sum of some int8 levels, and of their squares. Both are exact.

    They are summed as floats, because for 256-bit SVE, LLVM 22 drops half the terms of an int64 sum of bytes.
    """
    total, squares = 0.0, 0.0
    for j in range(len(levels)):
        level = np.float64(levels[j])
        total += level
        squares += level * level
    return total, squares


@kernel
def sketch_rows(
    cursor: Array, start: int, stop: int, vectors: Array, metric: int, centre: Array, centre_norm: float,
    bits: int, ratio: float, codes: Array, scales: Array, errors: Array, biases: Array,
    residual: Array, levels: Array, words: Array,
) -> None:  # fmt: skip
    """Sketch a range of slots. `residual` and `levels` are a row of scratch each; `words` is `levels` as uint32."""
    dim = vectors.shape[1]
    while True:
        first = start + fetch_add(cursor, SPAN)
        if first >= stop:
            break
        for slot in range(first, min(first + SPAN, stop)):
            widen(vectors, slot, residual)
            factor = 1 / math.sqrt(_dot(residual, residual)) if metric == COSINE else 1.0
            peak = _subtract(residual, factor, centre, 1.0)
            squares = _dot(residual, residual)
            scale = np.float32(formulas.row_scale(peak, math.sqrt(squares / dim), bits))
            missed = _to_levels(residual[:dim], np.float64(scale), bits, levels)
            along = _dot(residual, centre) / centre_norm if centre_norm else 0.0
            scales[slot] = scale
            errors[slot] = formulas.row_error(missed, math.sqrt(squares), ratio)
            biases[slot] = formulas.row_bias(along, squares, metric == L2)
            for j in range(codes.shape[1]):
                word = words[j] if bits == 8 else (words[2 * j] & 0xF0F0F0F0) | (words[2 * j + 1] >> 4 & 0x0F0F0F0F)
                codes[slot >> 4, j, slot & 15] = word ^ (0x80808080 if bits == 8 else 0x88888888)


@kernel
def prepare_queries(
    queries: Array, metric: int, centre: Array, centre_norm: float, bits: int, ratio: float, least: float,
    wide: Array, coded: Array, terms: Array, factors: Array,
) -> bool:  # fmt: skip
    """Fill in each query's codes and terms. False if a query is not acceptable.

    `wide` has a spare last row. `coded` holds zeros. Without a sketch, `centre` is zero and `ratio` is the rounding.
    """
    dim, residual, l2 = queries.shape[1], wide[len(wide) - 1], metric == L2
    for q in range(len(queries)):
        squares = squared_norm(queries, q)
        if not formulas.acceptable(squares, metric == COSINE):
            return False
        widen(queries, q, wide[q])
        widen(queries, q, residual)
        norm, factor = (1.0, 1 / math.sqrt(squares)) if metric == COSINE else (math.sqrt(squares), 1.0)
        at_centre = _dot(residual, centre) * factor
        along = 0.0 if l2 or not centre_norm else at_centre / centre_norm
        peak = _subtract(residual, factor, centre, 1.0 if l2 else along / centre_norm if centre_norm else 0.0)
        step, rest = formulas.query_step(peak, along, np.int64(MAX_QUERY_LEVEL)), _dot(residual, residual)
        reach = norm * (centre_norm + (metric == COSINE))
        bias, unit, offset = formulas.query_terms(step, along, at_centre, reach, rest, l2)
        total = 0.0
        if bits == 4 or bits == 8:
            levels = view_as(coded[q], np.int8)
            missed = _to_levels(residual[:dim], step, np.int64(8), levels)
            total, size = _level_sums(levels[:dim])
            weight = formulas.query_weight(math.sqrt(size), missed / step, along / step, ratio)
        else:
            for j in range(dim):
                coded[q, j] = residual[j] / step
            weight = formulas.float_weight(math.sqrt(rest) / step, ratio)
        terms[q, SQUARES], terms[q, UNIT], terms[q, OFFSET] = squares, unit, offset
        terms[q, LEAST], factors[q, LIMIT] = least, formulas.screen_threshold(least, unit, offset)
        factors[q, BIAS], factors[q, WEIGHT] = bias, weight
        view_as(factors[q], np.int32)[SHIFT] = -(120 if bits == 4 else 128) * np.int64(total)
    return True
