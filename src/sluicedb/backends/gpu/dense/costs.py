"""Estimate how long a layout takes, and choose the quickest.

The rates are an H100's. Only their ratios matter, and only for speed.
"""

import functools
import math

from sluicedb.backends.gpu.dense.layout import MOST_QUERIES, ONE_WARP_BATCH, SCRATCH_BYTES, PassLayout, subgroups
from sluicedb.backends.gpu.dense.pca_scan import MOST_GROUP_BITS
from sluicedb.backends.gpu.runtime import vendors
from sluicedb.backends.protocols.backend import Plan, SearchJob
from sluicedb.core.bounds import Tier
from sluicedb.core.sizes import cdiv
from sluicedb.core.vectors import VectorSpec

LISTED_SHARE = 2  # a filter is listed if it allows no more than one slot in so many
MOST_LISTED = 2**23
STREAM_BYTES_PER_NS = 3050
GATHER_BYTES_PER_NS = 1800
STREAMED_SHARE = 0.6  # of the rate below, for a tile whose queries do not stay on the chip
PRODUCTS_PER_NS: dict[Tier, float] = {Tier.INT4: 200_000, Tier.INT8: 675_000, Tier.FLOAT: 50_000}
PRODUCTS_PER_NS |= {Tier.BYTES: 675_000, Tier.BITS: 400_000}
SELECT_NS = 2  # for each key that one program selects among
LAUNCH_NS = 7000

# The PCA tiers.
PCA_PRODUCTS_PER_NS = 840_000
MAXIMA_WIDTH = 160  # taking a subgroup's maxima costs as much as multiplying so many components
CANDIDATE_COST = 1.1  # of a row, beside a seed's, as its slot takes more loads to find
LAST_TASK_NS = 40_000  # for which a large pass leaves most of the GPU idle


def pass_cost(layout: PassLayout) -> float:
    """An estimate of a pass's time in nanoseconds.

    The constants are in bytes for a row: a gather costs at least 256, a sketch has 12 of terms and the float tier
    4, and following a filter's list costs about 96. `idle` is how many times over the GPU could hold the scan's
    programs.
    """
    job, tier, candidates, dim = layout.job, layout.plan.tier, layout.plan.candidates, layout.spec.dim
    int8, whole = (max(size, 256) / GATHER_BYTES_PER_NS for size in (layout.int8_bytes, layout.spec.row_bytes))
    fetch, waves = int8 if layout.by_ceilings else whole, max(1, job.batch / (2 * layout.target.units))
    if not layout.screened:
        return 2 * LAUNCH_NS + layout.positions * job.batch * fetch + job.eligible * waves * SELECT_NS
    if layout.subgroup:
        return _pca_cost(layout, fetch, int8 if layout.refining else fetch)
    scanned = layout.spec.row_bytes + 4 if tier == Tier.FLOAT else layout.width + 12 * (tier != Tier.BITS)
    read = (scanned + 96 * layout.listed) / STREAM_BYTES_PER_NS
    rate = PRODUCTS_PER_NS[tier]
    if tier in (Tier.INT8, Tier.BYTES) or layout.in_halves:
        rate = PRODUCTS_PER_NS[Tier.INT8] * (1 if layout.tile.resident else STREAMED_SHARE) / (1 + layout.in_halves)
    products = layout.query_width if tier == Tier.BITS else dim
    multiply = cdiv(job.batch, layout.tile.queries) * layout.tile.queries * (products + 64) / rate
    blocks = layout.blocks * cdiv(job.batch, layout.tile.queries)
    idle = max(1, layout.target.units * layout.tile.per_unit / blocks)
    seeds, others = layout.stripes << layout.group_bits, max(0, candidates - layout.stripes // 2) << layout.group_bits
    scoring = min(job.eligible * fetch, seeds * fetch + others * (int8 if layout.refining else fetch))
    rereading = layout.groups * (6 if layout.seeded else 4) * layout.bound_bytes / STREAM_BYTES_PER_NS
    afterwards = job.batch * (rereading + scoring)
    selection = waves * (SELECT_NS * seeds + (LAUNCH_NS if seeds > 128 else 0))
    # Reading and multiplying overlap, but not fully when they take about as long.
    return 6 * LAUNCH_NS + layout.positions * math.cbrt(read**3 + multiply**3) * idle + afterwards + selection


def _pca_cost(layout: PassLayout, seed_ns: float, candidate_ns: float) -> float:
    """`pass_cost` in a PCA tier, given the time to score a row.

    The scan's programs run in waves, of which the last is short, and a short block is read less quickly. A group
    costs about 10 bytes of traffic.
    """
    job, across = layout.job, cdiv(layout.job.batch, layout.tile.queries)
    waves = layout.blocks * across / (layout.target.units * layout.tile.per_unit)
    read = layout.width * (1 + 0.5 * layout.listed) / STREAM_BYTES_PER_NS * (1 + 0.4 / (1 << layout.group_bits))
    multiply = across * layout.tile.queries * (layout.width + MAXIMA_WIDTH / layout.subgroup) / PCA_PRODUCTS_PER_NS
    scan = layout.positions * math.cbrt(read**3 + multiply**3) * max(1 / waves, 1 + 0.3 / waves)
    scoring = layout.stripes * layout.rows_read * seed_ns + layout.rows_rescored * candidate_ns * CANDIDATE_COST
    each = layout.spec.dim * layout.width / 10_000 + layout.groups * 10 / STREAM_BYTES_PER_NS + scoring
    return 8 * LAUNCH_NS + LAST_TASK_NS * (job.batch >= ONE_WARP_BATCH) + scan + job.batch * each


@functools.lru_cache(4096)
def best_layout(target: vendors.GpuTarget, spec: VectorSpec, job: SearchJob, plan: Plan) -> tuple[PassLayout, float]:
    """The pass that gets through the whole batch soonest, and how many nanoseconds the batch takes."""
    listed = job.eligible * LISTED_SHARE <= job.slots and job.eligible <= MOST_LISTED
    positions = job.eligible if listed else job.slots
    choices = range(1 if plan.tier == Tier.EXACT else max(1, (positions // (8 * job.depth + 256)).bit_length()))
    shapes = [(bits, 0) for bits in choices]
    if plan.planes:
        shapes = [(bits, rows) for bits in choices[: MOST_GROUP_BITS + 1] for rows in subgroups(job.batch)]
    best: tuple[PassLayout, float] | None = None
    for batch in sorted({min(job.batch, MOST_QUERIES >> halvings) for halvings in range(16)}, reverse=True):
        part = job._replace(batch=batch)
        options = [PassLayout(target, spec, part, plan, bits, listed, subgroup=rows) for bits, rows in shapes]
        budget = SCRATCH_BYTES
        if batch == 1:  # if nothing fits, as when k is in the millions, stay near the least that will do
            least = min(layout.scratch for layout in options)
            budget = budget if least <= budget else least * 9 // 8
        layout = min((one for one in options if one.scratch <= budget), key=pass_cost, default=None)
        if layout is not None:
            cost = pass_cost(layout) * job.batch / batch * max(1, layout.scratch / SCRATCH_BYTES)
            if best is not None and cost > 1.25 * best[1]:  # smaller passes will only be slower
                break
            if best is None or cost < best[1]:
                best = layout, cost
    assert best is not None
    return best
