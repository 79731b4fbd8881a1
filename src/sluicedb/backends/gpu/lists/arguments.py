"""The groups of arguments that the kernels of inverted lists share, and the fields kept for each query and probe."""

from __future__ import annotations

from typing import NamedTuple

import triton.language as tl

from sluicedb.backends.gpu.runtime.launch import F32, F64, I32, I64, U8, Int, Long, Pointer, Real
from sluicedb.backends.protocols import lists

HALF_SCALE = tl.constexpr(2.0**14)  # vectors are scaled to this size, which is far from both ends of float16's range
LINEAR, CONSTANT, SQUARE, RADIUS = map(tl.constexpr, (lists.LINEAR, lists.CONSTANT, lists.SQUARE, lists.RADIUS))

# A query's terms: its squared norm as given and as shifted, the baseline that its bounds are stored relative to, and
# the first page and the number of pages that it has in `RowBounds`.
SQUARES, SHIFTED_SQUARES, BASELINE, FIRST_PAGE, PAGE_COUNT, QUERY_FIELDS = map(tl.constexpr, range(6))
# A probe's record: its first page in `RowBounds`, then three float32. A row's bound is its float16 product times UNIT
# plus OFFSET, combined with its term. Under cosine, PROBE_BASELINE has to be subtracted after that.
PROBE_PAGE, OFFSET, UNIT, PROBE_BASELINE, PROBE_FIELDS = map(tl.constexpr, range(5))


class ListArrays(NamedTuple):
    """The buffers of a `Pages`."""

    codes: U8  # [capacity, PAGE, code size]
    rows: I32  # [capacity, PAGE]
    terms: F32  # [capacity, PAGE]
    sizes: I32  # [lists]
    page_starts: I32  # [lists + 1]
    page_table: I32  # [pages in use]
    margins: F32  # [lists, 4]


class QuantiserArrays(NamedTuple):
    """The buffers of a `DeviceQuantiser`, with the float16 codebooks that the scan multiplies."""

    centroids: F32  # [lists, dim], or zeros without residuals
    codebooks: F32  # [subvectors, 2**bits, width]
    half_codebooks: Pointer  # [subvectors, 2**bits, padded width], float16
    bias: F32  # [lists]
    residual: Int
    unit: Real  # the value of 1 in `half_codebooks`, or 0 for float32 rows, which each list scales by its radius
    flush_error: Real  # the most that a decoded row changes if float16's subnormals count as zero


class CentroidArrays(NamedTuple):
    """Centroids that rows are compared with. A row's score for one is their product about the origin, plus its bias."""

    components: Pointer  # [parts, per_part, 2, padded width] in two bfloat16 pieces, or float32 for `assign_narrow`
    bias: F32  # [parts, per_part]
    origin: F32  # [parts, width], which has been subtracted from the components
    per_part: Int


class ShiftedQueries(NamedTuple):
    """What `prepare_queries` and `plan_probes` work out for each query."""

    terms: F64  # [batch, QUERY_FIELDS]
    shifted: F32  # [batch, dim]
    halves: Pointer  # [batch, padded dim]: the shifted queries as float16, scaled to a length of HALF_SCALE
    batch: Int


class ProbePlan(NamedTuple):
    """What `plan_probes` works out for each *probe*: a pair of a query and a list, numbered query by query."""

    records: I32  # [batch * per_query, PROBE_FIELDS]
    per_query: Int
    grouped: Int  # 1 if the probes are sorted by list, so that those of one list share each decoded page
    counts: I32  # [1 + lists]: the pages of `RowBounds` that were asked for, then each list's number of probes
    by_list: I32  # [lists, stride]: the numbers of each list's probes, if they are grouped
    stride: Long


class RowBounds(NamedTuple):
    """The scan's output. Each query has a range of pages here, one for each page of the lists that it probes."""

    bounds: Pointer  # [capacity, PAGE]: the upper 16 bits of each float32 bound minus the baseline
    sources: I64  # [capacity]: the list id of each page in the upper 32 bits, and its page of `ListArrays` in the lower
