"""Size a search: how many queries share a pass, how many rows share a bound, and where scratch goes.

Larger groups shrink the matrix of bounds, which lets more queries share a pass, but each survivor then costs more to
rescore. The rates are an H100's. Only their ratios matter, and only for speed.
"""

import functools
import math
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from sluicedb.backends.gpu.launch import cdiv
from sluicedb.backends.gpu.survivors import RANKED
from sluicedb.backends.gpu.vendors import Target, Tile, scan_tile
from sluicedb.backends.protocol import Form, Job, Plan
from sluicedb.bounds import Tier

SCRATCH_BYTES = 232 * 10**6
MOST_QUERIES = 4096
STREAM_BYTES_PER_NS = 3050
GATHER_BYTES_PER_NS = 1800
PRODUCTS_PER_NS = {Tier.INT4: 200_000, Tier.INT8: 675_000, Tier.FLOAT: 50_000}
SELECT_NS = 5  # for each key that one program selects among
LAUNCH_NS = 7000


def code_width(dim: int, tier: Tier) -> int:
    """Elements in a row of what a tier scans. Rows of codes start on 16 bytes."""
    return cdiv(dim * tier, 128) * 16 if tier in (Tier.INT4, Tier.INT8) else dim


class Buffers(NamedTuple):
    """A number for each part of a pass's scratch: its size, offset or address."""

    wide: int
    coded: int
    terms: int
    factors: int
    counts: int
    bounds: int
    entries: int
    kept: int


@dataclass(frozen=True)
class Layout:
    """One pass: `job.batch` queries over all slots, in groups of 2**depth rows."""

    target: Target
    form: Form
    job: Job
    plan: Plan
    depth: int
    precise: bool = False  # keep all 32 bits of a sketch's bounds

    @property
    def screened(self) -> bool:
        return self.plan.tier != Tier.EXACT

    @property
    def seeded(self) -> bool:
        return self.screened and self.job.least is None

    @cached_property
    def by_ceilings(self) -> bool:
        """Whether survivors are ranked by the 8-bit sketch, and not by their scores."""
        return bool(self.plan.away) and self.plan.tier in (Tier.INT4, Tier.INT8)

    @cached_property
    def bound_bytes(self) -> int:
        return 4 if self.precise or self.plan.tier == Tier.FLOAT else 2

    @cached_property
    def width(self) -> int:
        return code_width(self.form.dim, self.plan.tier)

    @cached_property
    def coded(self) -> int:
        """Elements in a coded query."""
        return 2 * self.width if self.plan.tier == Tier.INT4 else cdiv(self.width, 32) * 32

    @cached_property
    def tile(self) -> Tile:
        return scan_tile(self.target, self.plan.tier, self.width, self.job.batch)

    @cached_property
    def groups(self) -> int:
        return cdiv(self.job.slots, self.tile.rows << self.depth) * self.tile.rows if self.screened else 0

    @cached_property
    def stripes(self) -> int:
        """With 2k, the k-th best seed is about the 1.4k-th best row. More keep the card busy for a small batch.

        The number is odd, so that rows that recur with a round period do not share a stripe.
        """
        busy = min(self.groups // 4096, 2 * self.target.units // self.job.batch)
        return min(max(2 * self.job.k + (8 >> self.depth), busy), self.groups) | 1 if self.seeded else 0

    @cached_property
    def entry_room(self) -> int:
        if not self.screened:
            return self.job.eligible
        return min(self.groups, 2**31 - 1, max(self.groups // 16, 4 * self.plan.survivors, 2**22 // self.job.batch))

    @cached_property
    def room(self) -> int:
        """For each query's kept rows: all the seeds, and enough beyond k that a drain frees half."""
        least = max(2 * self.job.k + 4096, self.stripes << self.depth, 0 if self.screened else 2**24)
        return min(self.job.eligible, max(least, min(self.job.eligible // 8, 2**22) // self.job.batch))

    @cached_property
    def sizes(self) -> Buffers:
        coded = self.coded * (1 if self.plan.tier in (Tier.INT4, Tier.INT8) else 4)
        entries = 4 * self.entry_room if self.screened else 0
        each = 8 * self.form.dim, coded, 64, 8, 32, self.bound_bytes * self.groups, entries, 8 * self.room
        return Buffers(*(cdiv(size * self.job.batch + 8, 256) * 256 for size in each))

    @property
    def scratch(self) -> int:
        """Bytes, counting converted queries, a sort's temporaries and an unscreened search's list of rows."""
        others = 16 * self.form.dim + (48 * self.job.k if self.job.k > RANKED else 0)
        return sum(self.sizes) + self.job.batch * others + (0 if self.screened else 12 * self.job.eligible)

    @property
    def cost(self) -> float:
        job, (tier, survivors, _), dim = self.job, self.plan, self.form.dim
        fetch = max(dim + 96 if self.by_ceilings else self.form.row_bytes, 256) / GATHER_BYTES_PER_NS
        waves = cdiv(job.batch, 2 * self.target.units)
        if not self.screened:
            return 2 * LAUNCH_NS + job.eligible * (job.batch * fetch + waves * SELECT_NS)
        read = (self.form.row_bytes + 4 if tier == Tier.FLOAT else self.width + 12) / STREAM_BYTES_PER_NS
        multiply = cdiv(job.batch, self.tile.queries) * self.tile.queries * (dim + 64) / PRODUCTS_PER_NS[tier]
        blocks = self.groups // self.tile.rows * cdiv(job.batch, self.tile.queries)
        idle = max(1, self.target.units * self.tile.per_unit / blocks)
        rescored = min(job.eligible, survivors + self.stripes // 2 << self.depth)
        afterwards = job.batch * (
            self.groups * (6 if self.seeded else 4) * self.bound_bytes / STREAM_BYTES_PER_NS + rescored * fetch
        )
        seeds = self.stripes << self.depth
        selection = waves * (SELECT_NS * seeds + (LAUNCH_NS if seeds > 128 else 0))
        # Reading and multiplying overlap, but not fully when they take about as long.
        return 6 * LAUNCH_NS + job.slots * math.cbrt(read**3 + multiply**3) * idle + afterwards + selection


@functools.lru_cache(4096)
def best_layout(target: Target, form: Form, job: Job, plan: Plan) -> tuple[Layout, float]:
    """The pass that gets through the whole batch soonest, and how long that takes."""
    depths = range(1 if plan.tier == Tier.EXACT else max(1, (job.slots // (8 * job.k + 256)).bit_length()))
    best: tuple[Layout, float] | None = None
    for batch in sorted({min(job.batch, MOST_QUERIES >> halvings) for halvings in range(13)}, reverse=True):
        options = [Layout(target, form, job._replace(batch=batch), plan, depth) for depth in depths]
        room = SCRATCH_BYTES
        if batch == 1:  # if nothing fits, as when k is in the millions, stay near the least that will do
            least = min(layout.scratch for layout in options)
            room = room if least <= room else least * 9 // 8
        layout = min((layout for layout in options if layout.scratch <= room), key=lambda one: one.cost, default=None)
        if layout is not None:
            cost = layout.cost * job.batch / batch * max(1, layout.scratch / SCRATCH_BYTES)
            if best is not None and cost > 1.25 * best[1]:  # smaller passes will only be slower
                break
            if best is None or cost < best[1]:
                best = layout, cost
    assert best is not None
    return best
