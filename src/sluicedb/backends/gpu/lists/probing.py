"""The two kernels on either side of the coarse search: one prepares the queries, and one plans the scan."""

from __future__ import annotations

import triton.language as tl

from sluicedb.backends.gpu.dense.exact_score import ordered_sums
from sluicedb.backends.gpu.lists import arguments as fields
from sluicedb.backends.gpu.lists.arguments import HALF_SCALE, ListArrays, ProbePlan, QuantiserArrays, ShiftedQueries
from sluicedb.backends.gpu.runtime.launch import F32, I32, I64, Int, formulas, kernel


@kernel(unaligned=("given", "verdicts"))
def prepare_queries(
    given: F32, origin: F32, verdicts: I32, out: ShiftedQueries, counts: I32, count: Int, DIM: tl.constexpr,
    METRIC: tl.constexpr, WIDTH: tl.constexpr, PADDED_WIDTH: tl.constexpr, PADDED_DIM: tl.constexpr, ROWS: tl.constexpr,
) -> None:  # fmt: skip
    """Check and shift the `given` queries [batch, DIM], and clear the first `count` of `ProbePlan.counts`.

    A query's verdict is 0 if it is valid, and 1 if not. In `out.halves`, each subvector takes PADDED_WIDTH columns.
    """
    block = tl.arange(0, 256)
    for start in range(tl.program_id(0) * 256, count, tl.num_programs(0) * 256):
        tl.store(counts + start + block, 0, start + block < count)
    q = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    live, starts = q < out.batch, given + q * DIM
    squares = ordered_sums(starts, live, out.terms, DIM, "")[1]
    valid = formulas.acceptable(squares, METRIC == "cosine")
    tl.store(verdicts + q, tl.where(valid, 0, 1), live)

    scale = tl.where(valid, 1 / tl.sqrt(squares) if METRIC == "cosine" else 1.0, 0.0)[:, None]
    sums = tl.zeros((ROWS, 256), tl.float64)
    for start in range(0, DIM, 256):
        columns = start + block[None, :]
        inside = live[:, None] & (columns < DIM)
        x = tl.load(starts[:, None] + columns, inside & valid[:, None], 0.0).to(tl.float64)
        p = (x * scale - tl.load(origin + columns, columns < DIM, 0.0)).to(tl.float32)
        tl.store(out.shifted + q[:, None] * DIM + columns, p, inside)
        sums += p.to(tl.float64) * p.to(tl.float64)
    shifted_squares = tl.sum(sums, 1)
    tl.store(out.terms + q * fields.QUERY_FIELDS + fields.SQUARES, squares, live)
    tl.store(out.terms + q * fields.QUERY_FIELDS + fields.SHIFTED_SQUARES, shifted_squares, live)

    scale = tl.where(shifted_squares > 0, HALF_SCALE / tl.sqrt(shifted_squares), 0.0)[:, None]
    tl.debug_barrier()
    for start in range(0, PADDED_DIM, 256):
        padded = start + block[None, :]
        columns = padded // PADDED_WIDTH * WIDTH + padded % PADDED_WIDTH
        sources = out.shifted + q[:, None] * DIM + columns
        p = tl.load(sources, live[:, None] & (padded % PADDED_WIDTH < WIDTH) & (columns < DIM), 0.0)
        half = (p.to(tl.float64) * scale).to(tl.float32).to(tl.float16)
        tl.store(out.halves + q[:, None] * PADDED_DIM + padded, half, live[:, None] & (padded < PADDED_DIM))


@kernel()
def plan_probes(
    probed: I64, coarse_scores: F32, lists: ListArrays, quantiser: QuantiserArrays, queries: ShiftedQueries,
    plan: ProbePlan, capacity: Int, l2: Int, cosine: Int, PAGE: tl.constexpr, ROWS: tl.constexpr, PROBES: tl.constexpr,
) -> None:  # fmt: skip
    """Give each query its pages of `RowBounds`, and fill in the `plan` for its probes.

    `probed` and `coarse_scores` are [batch, probes]: the ids and scores of the nearest lists, best first. A query whose
    pages would pass `capacity` gets none, which the host can tell from `plan.counts[0]`.

    `l2` and `cosine` are 1 or 0. A record's float32 fields are stored as their bits, as the records are int32.
    """
    q, probes = (tl.program_id(0) * ROWS + tl.arange(0, ROWS))[:, None], plan.per_query
    live, terms = q < queries.batch, queries.terms + q * fields.QUERY_FIELDS
    squares = tl.load(terms + fields.SHIFTED_SQUARES, live, 0.0)
    norm, page_count = tl.sqrt(squares), tl.zeros((ROWS, 1), tl.int32)
    for start in range(0, probes, PROBES):
        rank = start + tl.arange(0, PROBES)[None, :]
        inside = live & (rank < probes)
        sizes = tl.load(lists.sizes + tl.load(probed + q * probes + rank, inside, 0), inside, 0)
        page_count += tl.sum(tl.cdiv(sizes, PAGE), 1)[:, None]
    first_page = tl.atomic_add(plan.counts, tl.sum(page_count), sem="relaxed") + tl.cumsum(page_count, 0) - page_count
    fits = live & (first_page + page_count <= capacity)
    tl.store(terms + fields.FIRST_PAGE, first_page.to(tl.float64), live)
    tl.store(terms + fields.PAGE_COUNT, tl.where(fits, page_count, 0).to(tl.float64), live)

    # The baseline is the estimate of the nearest centroid. The best bounds are close to it, so 16 bits tell them apart.
    nearest_bias = tl.load(quantiser.bias + tl.load(probed + q * probes, live, 0))
    baseline = (tl.load(coarse_scores + q * probes, live, 0.0) - nearest_bias * (1 - l2)) * quantiser.residual
    for start in range(0, probes, PROBES):
        rank = start + tl.arange(0, PROBES)[None, :]
        probe, inside = q * probes + rank, fits & (rank < probes)
        list_id = tl.load(probed + probe, inside, 0)
        pages = tl.cdiv(tl.load(lists.sizes + list_id, inside, 0), PAGE)
        margins, record = lists.margins + 4 * list_id, plan.records + probe.to(tl.int64) * fields.PROBE_FIELDS
        slack = norm * (tl.load(margins + fields.LINEAR) + quantiser.flush_error) + tl.load(margins + fields.CONSTANT)
        offset = tl.load(coarse_scores + probe, inside, 0.0).to(tl.float64) - tl.load(quantiser.bias + list_id)
        offset = offset * quantiser.residual + (slack + squares * tl.load(margins + fields.SQUARE))
        if cosine == 0:  # the baseline can be subtracted here, at the price of rounding sums that are as large as it is
            offset += tl.abs(baseline).to(tl.float64) * 2.0**-21 - baseline
        radius = tl.load(margins + fields.RADIUS).to(tl.float64)
        unit = norm * tl.where(quantiser.unit > 0, quantiser.unit, radius / HALF_SCALE) / HALF_SCALE
        tl.store(record + fields.PROBE_PAGE, first_page + tl.cumsum(pages, 1) - pages, inside)
        tl.store(record + fields.OFFSET, offset.to(tl.float32).to(tl.int32, bitcast=True), inside)
        tl.store(record + fields.UNIT, unit.to(tl.float32).to(tl.int32, bitcast=True), inside)
        tl.store(record + fields.PROBE_BASELINE, baseline.to(tl.int32, bitcast=True), inside)
        if plan.grouped:
            position = tl.atomic_add(plan.counts + 1 + list_id, 1, inside, sem="relaxed")
            tl.store(plan.by_list + list_id * plan.stride + position, probe, inside)
        first_page += tl.sum(pages, 1)[:, None]
    tl.store(terms + fields.BASELINE, baseline.to(tl.float64), live)
