"""Quantise rows and queries to integer levels, and work out their terms of the bound. See `core.bounds`.

A sketch's codes are laid out as [slots / 16, words, 16] uint32, so one cache line holds the same word of 16 rows.
With 8 bits, a word is 4 components as unsigned bytes. With 4 bits it is 8 components, of which the first four are in
the high halves of its bytes.
"""

import math

import numpy as np

from sluicedb.backends.cpu.dense.bit_counts import QUERY_PARTS
from sluicedb.backends.cpu.dense.exact_score import squared_norm, widen
from sluicedb.backends.cpu.dense.views import (
    BYTES,
    PACKED_BITS,
    PreparedQueries,
    SketchParameters,
    SketchView,
    sketch_views,
)
from sluicedb.backends.cpu.runtime.isa import CODE_OFFSET, MAX_QUERY_LEVEL
from sluicedb.backends.protocols.backend import Table
from sluicedb.core.arrays import Array
from sluicedb.core.bounds import Tier
from sluicedb.host import threads
from sluicedb.host.buffers import as_numba_dtype, padded_dim
from sluicedb.host.intrinsics import claims, view_as
from sluicedb.host.jit import COSINE, L2, Fields, Integer, fastmath_helper, formulas, helper, kernel
from sluicedb.host.parallel_kernel import parallel_kernel

SPAN = 256  # slots that a thread claims at a time


@fastmath_helper
def _dot(left: Array, right: Array) -> float:
    total = 0.0
    for j in range(len(right)):
        total += left[j] * right[j]
    return total


@fastmath_helper
def _subtract_centre(values: Array, factor: float, centre: Array, centre_factor: float) -> float:
    """Replace values by `factor * values - centre_factor * centre`, and return the largest magnitude among them."""
    peak: Integer = 0  # compared as bits, because an integer maximum vectorises
    for j in range(len(centre)):
        value = values[j] * factor - centre[j] * centre_factor
        values[j] = value
        peak = max(peak, np.float64(abs(value)).view(np.int64))
    return float(np.int64(peak).view(np.float64))


@fastmath_helper
def to_levels(values: Array, scale: float, bits: Integer, levels: Array) -> float:
    """Round values to int8 `levels` that are `scale` apart, and return the norm of the rounding error."""
    inverse, squares = 1 / scale, 0.0
    for j in range(len(values)):
        level = formulas.level(values[j] * inverse, bits)
        levels[j] = np.int32(level)
        error = values[j] - level * scale
        squares += error * error
    return math.sqrt(squares)


@fastmath_helper
def level_sums(levels: Array) -> tuple[float, float]:
    """The sum of some int8 levels, and the sum of their squares. Both are exact.

    They are summed as floats, because for 256-bit SVE, LLVM 22 drops half the terms of an int64 sum of bytes.
    """
    total, squares = 0.0, 0.0
    for j in range(len(levels)):
        level = np.float64(levels[j])
        total += level
        squares += level * level
    return total, squares


@helper
def centre_row(vectors: Array, slot: int, parameters: SketchParameters, residual: Array) -> tuple[float, float, float]:
    """Fill in a stored row's `residual`, and return its largest magnitude, its squared norm and the row's bias."""
    widen(vectors, slot, residual)
    factor = 1 / math.sqrt(_dot(residual, residual)) if parameters.metric == COSINE else 1.0
    peak = _subtract_centre(residual, factor, parameters.centre, 1.0)
    squares = _dot(residual, residual)
    along_centre = _dot(residual, parameters.centre) / parameters.centre_norm if parameters.centre_norm else 0.0
    return peak, squares, formulas.row_bias(along_centre, squares, parameters.metric == L2)


@parallel_kernel
def _sketch_slots(
    cursor: Array, start: int, stop: int, vectors: Array, parameter_fields: Fields, sketch_fields: Fields,
    own: Fields,
) -> None:  # fmt: skip
    """Sketch the slots that this thread claims. `residual`, float64, and `levels`, int8 zeros, are a row of scratch.

    The module's docstring has the layout of the codes. Levels are signed, and flipping the top bit of each byte or half
    byte adds 128 or 8, which makes them unsigned.
    """
    parameters, (residual, levels) = SketchParameters(*parameter_fields), own
    bits, ratio = parameters.bits, parameters.ratio
    sketch, dim, words = SketchView(*sketch_fields), vectors.shape[1], view_as(levels, np.uint32)
    for offset in claims(cursor, stop - start, SPAN):
        for slot in range(start + offset, min(start + offset + SPAN, stop)):
            peak, squares, sketch.biases[slot] = centre_row(vectors, slot, parameters, residual)
            if bits == BYTES:
                norm = math.sqrt(squared_norm(vectors, slot))
                factor = 1 / norm if parameters.metric == COSINE else 1.0
                terms = formulas.byte_terms(factor, norm, math.sqrt(dim), math.sqrt(squares), ratio)
                sketch.scales[slot], sketch.errors[slot] = terms
                continue
            scale = np.float32(formulas.row_scale(peak, math.sqrt(squares / dim), bits))
            error = to_levels(residual[:dim], np.float64(scale), bits, levels)
            sketch.scales[slot] = scale
            sketch.errors[slot] = formulas.row_error(error, math.sqrt(squares), ratio)
            for j in range(sketch.codes.shape[2]):
                word = words[j] if bits == 8 else (words[2 * j] & 0xF0F0F0F0) | (words[2 * j + 1] >> 4 & 0x0F0F0F0F)
                sketch.codes[0, slot >> 4, j, slot & 15] = word ^ (0x80808080 if bits == 8 else 0x88888888)


def sketch_slots(table: Table, tier: Tier, start: int, stop: int) -> None:
    """Fill in a range of slots of one tier's sketch, and of `table.bias`."""
    (parameters, sketch), width = sketch_views(table, tier), padded_dim(table.spec.dim)
    vectors, fields = as_numba_dtype(table.vectors), tuple(sketch._replace(codes=sketch.codes.view(np.uint32)))
    own = threads.PerThread(lambda: (np.empty(width), np.zeros(width, np.int8)))
    given = start, stop, vectors, tuple(parameters), fields
    threads.run_parallel(_sketch_slots, given, (stop - start) * table.spec.dim, own=own)


@helper
def centre_query(
    given: Array, q: int, parameters: SketchParameters, out: PreparedQueries, residual: Array
) -> tuple[bool, float, float, float, float, float]:
    """Fill in a query's `residual`, and its values and `squares` in `out`.

    Returns whether it is `bounds.acceptable`, the residual's largest magnitude, and then the `along`, `at_centre`,
    `reach` and `squares` that `bounds.query_terms` takes.
    """
    metric, _, centre, centre_norm, _, _ = parameters
    squares, l2 = squared_norm(given, q), metric == L2
    if not formulas.acceptable(squares, metric == COSINE):
        return False, 0.0, 0.0, 0.0, 0.0, 0.0
    out.terms[q].squares = squares
    widen(given, q, out.values[q])
    widen(given, q, residual)
    norm, factor = (1.0, 1 / math.sqrt(squares)) if metric == COSINE else (math.sqrt(squares), 1.0)
    at_centre = _dot(residual, centre) * factor
    along = 0.0 if l2 or not centre_norm else at_centre / centre_norm
    peak = _subtract_centre(residual, factor, centre, 1.0 if l2 else along / centre_norm if centre_norm else 0.0)
    return True, peak, along, at_centre, norm * (centre_norm + (metric == COSINE)), _dot(residual, residual)


@helper
def _prepare_bits(given: Array, min_similarity: float, out: PreparedQueries) -> None:
    """`prepare_queries` under hamming, where a bound is the similarity. `bit_counts` describes the codes."""
    for q in range(len(given)):
        widen(given, q, out.values[q])
        codes, terms = view_as(out.codes[q], np.uint8), out.terms[q]
        for j in range(given.shape[1]):
            codes[j] = byte = np.int64(given[q, j])
            for half in range(QUERY_PARTS - 1):
                codes[(half + 1) * len(codes) // QUERY_PARTS + j] = byte >> 4 * half & 15
        terms.squares, terms.unit, terms.offset, terms.weight, terms.min_similarity = 0, 1, 0, 0, min_similarity
        out.thresholds[q] = formulas.screen_threshold(min_similarity, 1.0, 0.0)


@helper
def prepare_queries(given: Array, parameters: SketchParameters, min_similarity: float, out: PreparedQueries) -> bool:
    """Fill in `out` for float32 queries [batch, dim]. Returns False if one of them is not `bounds.acceptable`.

    The padding of `out.codes` must already be zero.
    """
    metric, bits, centre, _, ratio, zero_code = parameters
    if bits == PACKED_BITS:
        _prepare_bits(given, min_similarity, out)
        return True
    values, codes, all_terms, thresholds = out
    dim, residual, l2 = given.shape[1], values[len(values) - 1], metric == L2
    for q in range(len(given)):
        good, peak, along_centre, at_centre, reach, residual_squares = centre_query(given, q, parameters, out, residual)
        if not good:
            return False
        step = formulas.query_step(peak, along_centre, np.int64(MAX_QUERY_LEVEL))
        bias, unit, offset = formulas.query_terms(step, along_centre, at_centre, reach, residual_squares, l2)
        level_sum = shift = 0.0
        if bits in (4, 8, BYTES):
            levels = view_as(codes[q], np.int8)
            error = to_levels(residual[:dim], step, np.int64(8), levels)
            level_sum, level_squares = level_sums(levels[:dim])
            weight = formulas.query_weight(math.sqrt(level_squares), error / step, along_centre / step, ratio)
            if bits == BYTES:
                shift, offset = formulas.byte_centring(_dot(levels, centre), unit, offset, metric == COSINE)
        else:
            for j in range(dim):
                codes[q, j] = residual[j] / step
            weight = formulas.float_weight(math.sqrt(residual_squares) / step, ratio)
        terms = all_terms[q]
        terms.unit, terms.offset, terms.bias, terms.weight = unit, offset, bias, weight
        terms.min_similarity, thresholds[q] = min_similarity, formulas.screen_threshold(min_similarity, unit, offset)
        terms.shift = (CODE_OFFSET - zero_code) * np.int64(level_sum) + np.int64(shift)
    return True


@kernel
def prepare_for_scan(given: Array, parameter_fields: Fields, min_similarity: float, query_fields: Fields) -> bool:
    """`prepare_queries` as a kernel, which runs once before the threads of a scan start."""
    return prepare_queries(given, SketchParameters(*parameter_fields), min_similarity, PreparedQueries(*query_fields))
