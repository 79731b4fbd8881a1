"""The groups of arguments that the dense kernels share, and the fields that they keep for each query."""

from __future__ import annotations

from typing import NamedTuple

import triton.language as tl

from sluicedb.backends.gpu.runtime.launch import F32, F64, I32, I64, AlignedLong, Int, Long, Pointer, Real
from sluicedb.backends.protocols import backend
from sluicedb.backends.protocols.backend import Table
from sluicedb.core.bounds import Tier

PLANE = tl.constexpr(backend.PLANE)
LIMITS = tl.constexpr(len(backend.PlaneLimits._fields))
FIELDS = tl.constexpr(16)  # in a row of `QueryState.terms`, and of `QueryState.counts`

# The terms: the squared norm, two terms of the scanned tier's bound, and the lowest key to keep (an int64).
SQUARES, UNIT, OFFSET, KEY_THRESHOLD = (tl.constexpr(field) for field in range(4))
# Then those of the 8-bit sketch's bound.
INT8_UNIT, INT8_OFFSET, INT8_BIAS, INT8_WEIGHT = (tl.constexpr(field) for field in range(4, 8))
RESIDUAL_SQUARES = tl.constexpr(8)  # the squared norm of the query less its share of the centre
# The counts: what to add to a 4-bit product, 1 for a bad query, and the lowest bound that passes, as an ordered int32.
SHIFT, BAD, BOUND_THRESHOLD = (tl.constexpr(field) for field in range(3))
# Then the groups listed, the keys kept, the seeds among those, and the programs of two kernels that have finished.
CANDIDATES, KEPT, SEEDS_KEPT, SEEDING_DONE, RESCORING_DONE = (tl.constexpr(field) for field in range(3, 8))
# Then, in a PCA tier: the subgroups and the whole groups to score, the programs that do so, and the tasks queued.
SINGLES, WHOLES, PROGRAMS, TASKS, PROJECTING_DONE, SPLITTING_DONE = (tl.constexpr(field) for field in range(8, 14))


class TableArrays(NamedTuple):
    """A table's buffers, with those of one sketch. See `table_arrays`."""

    vectors: Pointer  # [slots, dim]
    norms: F32  # [slots]
    rows: I32  # [slots]
    codes: Pointer  # [slots, code width], int8 or, where the vectors serve as codes, of their type
    scales: F32  # [slots]
    biases: F32  # [slots]
    errors: F32  # [slots]


class Centring(NamedTuple):
    """The centre that a table's sketches subtract from its rows, and what limits their error. See `core.bounds`."""

    centre: F64  # [dim]
    norm: Real
    inverse_norm: Real  # 0 if the norm is
    ratio: Real  # that of the scanned sketch or, in the float tier, the relative error of its dot product
    int8_ratio: Real


class Projection(NamedTuple):
    """A table's `PcaBasis`, with its `PcaScales`."""

    matrix: F32  # [planes, dim + 1, PLANE]
    limits: F64  # [planes, LIMITS]
    plane_bytes: AlignedLong  # from one plane of the table's codes to the next
    scale: Real
    bias_centre: Real
    bias_weight: Real
    norm_limit: Real
    rounding: Real


class QueryState(NamedTuple):
    """What `prepare_queries` works out for each query, and the counters of its search."""

    components: F64  # [batch, dim]
    quantised: Pointer  # [batch, query width], int8 or, in the float tier, float16 or float32
    terms: F64  # [batch, FIELDS]
    factors: F32  # [batch, 2], the bias and the weight of the scanned tier's bound
    counts: I32  # [batch, FIELDS]


class GroupBounds(NamedTuple):
    """The screen's output. `scan` explains which rows form a group."""

    bounds: Pointer  # [batch, groups], ordered int32 or their upper halves as int16
    groups: AlignedLong
    positions: Long  # how many were screened
    tile_bits: Int  # a tile of the scan has 2**tile_bits rows or, in a PCA tier, subgroups
    group_bits: Int  # a group has 2**group_bits of them


class CandidateList(NamedTuple):
    """The groups that passed the screen. Each query's CANDIDATES counts them, even beyond the capacity."""

    groups: I32  # [batch, capacity]
    capacity: Int  # 0 in the exact tier, where every row is a candidate and there are no bounds


class KeptKeys(NamedTuple):
    """The keys of the scored rows that may be hits. Each query's KEPT says how many it has."""

    keys: I64  # [batch, capacity]
    capacity: Long


class HitArrays(NamedTuple):
    """Where hits are written."""

    scores: F32  # [batch, stride]
    ids: I64  # [batch, stride]
    stride: Long


def table_arrays(table: Table, tier: Tier, with_vectors: bool = True) -> TableArrays:
    """The addresses of a table's buffers and of its sketch in `tier`. If it has none, the norms stand in for that.

    Without `with_vectors`, the sketch's codes stand in for the vectors, which may be off the GPU.
    """
    sketch = table.sketches.get(tier)
    codes = table.vectors if sketch is None or sketch.codes is None else sketch.codes
    parts = (codes, sketch.scale, table.bias, sketch.error) if sketch else (table.norms,) * 4
    vectors = table.vectors if with_vectors else codes
    return TableArrays(*(buffer.data_ptr() for buffer in (vectors, table.norms, table.rows, *parts)))


def projection_of(table: Table) -> Projection:
    """For a table that has a PCA sketch."""
    assert table.pca is not None
    basis = table.pca.basis
    return Projection(basis.matrix.data_ptr(), basis.limits.data_ptr(), table.pca.codes.stride(0), *basis.scales)


def centring_of(table: Table, tier: Tier) -> Centring:
    """For a tier in which the table has a sketch or, if it has only a PCA sketch, for the 8-bit tier."""
    norm, ratios = table.centre_norm, {tier: sketch.ratio for tier, sketch in table.sketches.items()}
    ratio = ratios.get(tier, 1.0)
    return Centring(table.centre.data_ptr(), norm, 1 / norm if norm else 0.0, ratio, ratios.get(Tier.INT8, ratio))
