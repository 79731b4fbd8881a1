"""Bound every row of the probed lists, on the matrix units.

A program decodes a page of rows to float16 on the chip, and multiplies it with all the queries that probe its list.
That replaces the usual lookup tables, and costs less the more queries share a list. Each bound is stored as the upper
16 bits of its distance above the query's baseline. A slot with no eligible row gets minus infinity.
"""

from __future__ import annotations

import triton.language as tl

from sluicedb.backends.gpu.lists import arguments as fields
from sluicedb.backends.gpu.lists.arguments import ListArrays, ProbePlan, QuantiserArrays, RowBounds, ShiftedQueries
from sluicedb.backends.gpu.lists.codes import load_codewords
from sluicedb.backends.gpu.runtime.launch import I64, U8, Int, Tile, device_function, kernel


@device_function
def _half_residuals(
    rows: Tile, filled: Tile, centroid: Tile, scale: Tile, base: Tile, DIM: tl.constexpr, STEP: tl.constexpr
) -> Tile:
    """Load STEP columns, from `base` on, of the float32 rows at the pointers [n, 1], as scaled float16 residuals."""
    columns = base + tl.arange(0, STEP)[None, :]
    inside = (columns < DIM) | (DIM % STEP == 0)
    x = tl.load(rows.to(tl.pointer_type(tl.float32)) + columns, inside, 0.0) - tl.load(centroid + columns, inside, 0.0)
    return tl.where(filled[:, None], x * scale, 0.0).to(tl.float16)


@device_function
def _float_field(records: Tile, field: tl.constexpr) -> Tile:
    return tl.load(records + field).to(tl.float32, bitcast=True)[:, None]


@kernel(fused=True, unaligned=("allowed",))
def scan(
    lists: ListArrays, allowed: U8, quantiser: QuantiserArrays, queries: ShiftedQueries, probed: I64, plan: ProbePlan,
    shares: Int, out: RowBounds, FILTERED: tl.constexpr, DIM: tl.constexpr, COSINE: tl.constexpr,
    CODE_SIZE: tl.constexpr, SUBVECTORS: tl.constexpr, BITS: tl.constexpr, PADDED_WIDTH: tl.constexpr,
    PADDED_DIM: tl.constexpr, PAGE: tl.constexpr, QUERIES: tl.constexpr, STEP: tl.constexpr,
) -> None:  # fmt: skip
    """A *task* is a list with all its probes if the plan is grouped, and else one probe. `shares` programs split it.

    `allowed` has a byte for each row number if FILTERED, and `probed` [batch, probes] has each probe's list id.

    `at * 0 < plan.grouped` is a mask that is all true or all false. Without grouping, the load that it masks gives the
    task's own probe.
    """
    task, share, lanes = tl.program_id(0) // shares, (tl.program_id(0) % shares).to(tl.int64), tl.arange(0, PAGE)
    list_id, probe_count = task.to(tl.int64), 1
    if plan.grouped:
        probe_count = tl.load(plan.counts + 1 + task)
    else:
        list_id = tl.load(probed + task)
    size, page_table = tl.load(lists.sizes + list_id), lists.page_table + tl.load(lists.page_starts + list_id)
    begin = (tl.cdiv(size, PAGE) * share // shares).to(tl.int32)
    end = (tl.cdiv(size, PAGE) * (share + 1) // shares).to(tl.int32)
    for start in range(0, tl.where(begin < end, probe_count, 0), QUERIES):
        at = start + tl.arange(0, QUERIES)
        probe_pointers = plan.by_list + list_id * plan.stride + tl.minimum(at, probe_count - 1)
        probes = tl.load(probe_pointers, at * 0 < plan.grouped, task)
        live, records = at < probe_count, plan.records + probes.to(tl.int64) * fields.PROBE_FIELDS
        query_starts = queries.halves + (probes // plan.per_query).to(tl.int64) * PADDED_DIM
        halves, first_pages = query_starts[:, None] + tl.arange(0, STEP)[None, :], tl.load(records + fields.PROBE_PAGE)
        unit, offset = _float_field(records, fields.UNIT), _float_field(records, fields.OFFSET)
        baseline, next_page = _float_field(records, fields.PROBE_BASELINE), tl.load(page_table + begin)
        for i in range(begin, end):
            page, next_page = next_page.to(tl.int64), tl.load(page_table + tl.minimum(i + 1, end - 1))
            codes = (lists.codes + page * (PAGE * CODE_SIZE) + lanes * CODE_SIZE)[:, None]
            eligible, products = lanes < size - i * PAGE, tl.zeros((QUERIES, PAGE), tl.float32)
            for column in range(0, PADDED_DIM, STEP):
                if BITS == 0:
                    scale = fields.HALF_SCALE / tl.load(lists.margins + 4 * list_id + fields.RADIUS)
                    x = _half_residuals(codes, eligible, quantiser.centroids + list_id * DIM, scale, column, DIM, STEP)
                else:
                    x = load_codewords(codes, quantiser.half_codebooks, column, SUBVECTORS, BITS, PADDED_WIDTH, STEP)
                products = tl.dot(tl.load(halves + column), x.T, products)
            if FILTERED:
                eligible = tl.load(allowed + tl.load(lists.rows + page * PAGE + lanes), eligible, 0) != 0
            term, bounds = tl.load(lists.terms + page * PAGE + lanes), products * unit + offset
            if COSINE:
                bounds, term = bounds * tl.where(eligible, term, 0.0)[None, :] - baseline, 0.0
            bounds += tl.where(eligible, term, float("-inf"))[None, :]
            out_pages = (first_pages + i).to(tl.int64)
            upper_halves = (bounds.to(tl.int32, bitcast=True) >> 16).to(tl.int16)
            tl.store(out.bounds + out_pages[:, None] * PAGE + lanes[None, :], upper_halves, live[:, None])
            tl.store(out.sources + out_pages, list_id << 32 | page, live)
