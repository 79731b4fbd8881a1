"""The groups of arguments that the kernels of an approximate search share, beyond those of `dense.arguments`."""

from __future__ import annotations

from typing import NamedTuple

import triton.language as tl

from sluicedb.backends.gpu.runtime.launch import F32, F64, I8, I16, I32, U8, AlignedLong, Int, Long, Real

# Two further counts of a `QueryState`: its level, as an ordered int32, and how its search has gone.
LEVEL, OUTCOME = tl.constexpr(14), tl.constexpr(15)
ANSWERED, TOO_FEW, OVERFLOWED = (tl.constexpr(outcome) for outcome in range(3))
NO_PEAK = tl.constexpr(2 - 2**31)  # in a key, in place of the bound of a seed. It is just above that of NO_KEY


class Routes(NamedTuple):
    """How a pass's queries rank the lists, and the fields of its `Probing`."""

    scores: I32  # [batch, stride], as ordered int32
    stride: AlignedLong
    lists: Int
    terms: F64  # the `QueryState.terms` of the queries as they were prepared for the router
    sizes: F32
    rows: Real
    all_sizes: F32
    all_rows: Real
    margin: Real
    radius: Real


class Members(NamedTuple):
    """The queries that probe each list in one round."""

    queries: I16  # [lists + 1, capacity]
    capacity: Long  # 0 if none is to be kept
    counts: I32  # [lists + 1]


class Pages(NamedTuple):
    """An `OrderedSketch`, of which `filled` positions are in use. Without a PCA sketch, the last two are not read."""

    pages: I32
    slots: I32
    filled: Int
    codes: I8
    plane_bytes: AlignedLong
    outliers: U8
