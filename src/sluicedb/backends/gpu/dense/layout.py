"""Size a search: how many queries share a pass, how many rows share a bound, and where scratch goes.

Larger groups shrink the matrix of bounds, which lets more queries share a pass, but each candidate then costs more to
rescore. `costs` weighs one against the other.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from sluicedb.backends.gpu.dense.arguments import FIELDS
from sluicedb.backends.gpu.dense.hits import RUN
from sluicedb.backends.gpu.dense.query_filters.scan_tags import TAGGED
from sluicedb.backends.gpu.dense.thresholds import LONG_RUN, MANY_STRIPES
from sluicedb.backends.gpu.runtime import vendors
from sluicedb.backends.protocols.backend import PLANE, FilterKind, Plan, SearchJob
from sluicedb.core.bounds import Tier
from sluicedb.core.sizes import cdiv
from sluicedb.core.vectors import VectorSpec

SCRATCH_BYTES = 232 * 10**6  # the most for one pass
MOST_QUERIES = 2**15  # in one pass
ONE_WARP_BATCH = 257  # from here on, a query's programs are single warps
ONE_WARP_POSITIONS = 32  # if there are no more than so many positions for each query
MOST_RANKED = 256  # up to this k, hits are put in order by counting

# The PCA tiers.
SUBGROUPS = (4, 2)  # the rows that a subgroup can have
PCA_SEEDS = 3  # stripes for each hit. Their bounds are looser than the others, so 2 would miss more of the best rows
TASK_STEPS = 16  # the least steps of rescoring for which a query of a large batch gets another program


def code_width(dim: int, tier: Tier) -> int:
    """Elements in a row of what a tier scans. Rows of codes start on 16 bytes."""
    return cdiv(dim * tier, 128) * 16 if tier in (Tier.INT4, Tier.INT8) else dim


def subgroups(batch: int) -> tuple[int, ...]:
    """The sizes of subgroup for a PCA tier to choose from. Only a large batch is slowed by taking more maxima."""
    return SUBGROUPS if batch >= ONE_WARP_BATCH else SUBGROUPS[-1:]


class ScratchParts(NamedTuple):
    """A number for each part of a pass's scratch: its size, offset or address."""

    components: int  # this and the next four make the `QueryState`
    quantised: int
    terms: int
    factors: int
    counts: int
    projected: int  # this and the next are a PCA tier's queries, before and after they are quantised
    pca_codes: int
    bounds: int
    details: int
    peaks: int
    candidates: int
    singles: int
    wholes: int
    tasks: int
    kept: int
    runs: int  # this and the next take turns as the input and output of a merge
    merged: int


@dataclass(frozen=True)
class PassLayout:
    """The sizes of one pass: `job.batch` queries over all positions, in groups of 2**group_bits rows.

    A filter is *listed* if it is turned into a list of the slots that it allows, so that the scan reads only those.
    Otherwise it is a mask. In a PCA tier, a group has 2**group_bits subgroups.
    """

    target: vendors.GpuTarget
    spec: VectorSpec
    job: SearchJob
    plan: Plan
    group_bits: int
    listed: bool = False  # whether the filter is a list of slots, so that no others are read
    precise: bool = False  # whether to keep all 32 bits of a sketch's bounds
    masked: bool = False  # whether a PCA tier's scan reads a mask
    subgroup: int = 0  # the rows in a subgroup, or 0 outside the PCA tiers

    @property
    def screened(self) -> bool:
        return self.plan.tier != Tier.EXACT

    @property
    def seeded(self) -> bool:
        """Whether the thresholds come from seeds. A range search is given its own."""
        return self.screened and self.job.threshold is None

    @property
    def scan_tests(self) -> int:
        """The kind of the queries' own filters if the scan applies them, as `scan_tags` describes, and otherwise 0."""
        return int(self.job.filter_kind) if self.screened and self.job.filter_kind != FilterKind.UNLISTED else 0

    @property
    def tagged(self) -> int:
        """How many positions get a tag, if the scan tests any."""
        return int(cdiv(self.positions, TAGGED.value) * TAGGED.value)

    @property
    def query_tier(self) -> Tier:
        """The tier for which queries are prepared first."""
        if self.spec.metric == "hamming":
            return Tier.BITS
        return Tier.INT8 if self.plan.planes else self.plan.tier if self.screened else Tier.FLOAT

    @property
    def bits(self) -> int:
        """The bits of a component of what prepared queries are multiplied by."""
        return {Tier.BYTES: 8, Tier.BITS: 1}.get(self.query_tier, int(self.query_tier))

    @property
    def own_codes(self) -> bool:
        """Whether the stored bytes or bits serve as codes."""
        return self.query_tier in (Tier.BYTES, Tier.BITS)

    @cached_property
    def rows_read(self) -> int:
        """How many rows are read again for a seed or for a candidate."""
        return self.subgroup or 1 << self.group_bits

    @cached_property
    def rows_rescored(self) -> int:
        """About how many rows a query reads again.

        In a PCA tier, two candidates in one group bring in all of it. The chance of that goes with the square of their
        number, whose mean is about three times the square of their mean.
        """
        candidates = self.plan.candidates
        whole = min(candidates // 2, 3 * candidates**2 // (2 * self.groups)) if self.subgroup else 0
        return min(self.positions, (candidates + (whole << self.group_bits)) * self.rows_read)

    @cached_property
    def by_ceilings(self) -> bool:
        """Whether candidates are ranked by the 8-bit sketch, and not by their scores."""
        return bool(self.plan.offload) and self.query_tier != Tier.FLOAT and not self.own_codes

    @cached_property
    def in_halves(self) -> bool:
        """Whether the float tier multiplies the rows as they are stored, by queries rounded to float16."""
        suited = self.spec.dtype == "float16" and self.spec.dim % 4 == 0  # other rows are loaded an item at a time
        return self.plan.tier == Tier.FLOAT and suited and self.target.screens_halves

    @cached_property
    def positions(self) -> int:
        """How many slots are read."""
        return self.job.eligible if self.listed else self.job.slots

    @cached_property
    def rescoring(self) -> vendors.RescoreConfig:
        few_rows = self.positions <= ONE_WARP_POSITIONS * self.job.batch
        return vendors.rescore_config(self.target, self.job.batch >= ONE_WARP_BATCH and (few_rows or self.subgroup > 0))

    @cached_property
    def refinable(self) -> bool:
        """Whether a row is enough larger than its 8-bit sketch that it can pay to look at that first."""
        quantised = self.plan.tier != Tier.FLOAT  # the exact tier shares the sketches' kernel
        smaller = 4 * self.int8_bytes < 3 * self.spec.row_bytes
        if self.subgroup:  # whose candidates are too few to make up for a longer kernel, unless rows are float32
            smaller = (Tier.INT8, 0) in self.plan.sketched and self.spec.dtype == "float32"
        return quantised and smaller and not self.by_ceilings and self.target.can_refine

    @cached_property
    def refining(self) -> bool:
        """Whether to look at the 8-bit sketch first: the screen is looser than that, and passes many rows."""
        many = self.job.batch * self.plan.candidates * self.rows_read > 256 * self.target.units
        return self.refinable and many and (self.plan.tier == Tier.INT4 or self.subgroup > 0)

    @property
    def int8_bytes(self) -> int:
        """What reading one row's 8-bit codes and terms costs, in bytes."""
        return self.spec.dim + 96

    @cached_property
    def bound_bytes(self) -> int:
        return 4 if self.precise or self.plan.tier == Tier.FLOAT else 2

    @cached_property
    def width(self) -> int:
        """Elements in a row of what is scanned."""
        return self.plan.planes * PLANE or code_width(self.spec.dim, self.plan.tier)

    @cached_property
    def query_width(self) -> int:
        """Elements in a quantised query."""
        padded = cdiv(self.spec.dim, 32) * 32
        return 2 * self.width if self.plan.tier == Tier.INT4 else 8 * padded if self.bits == 1 else padded

    @cached_property
    def tile(self) -> vendors.ScanTile:
        if self.plan.planes:
            return vendors.pca_tile(self.target, self.plan.planes, self.job.batch, self.subgroup)
        if self.in_halves:
            return vendors.halves_tile(self.target, self.width, self.job.batch)
        batch = 1 if self.listed and self.target.radeon else self.job.batch  # a wider tile spills before Triton 3.8
        if self.plan.tier == Tier.BITS:
            return vendors.bits_tile(self.target, self.width, batch)
        if self.plan.tier == Tier.BYTES:
            return vendors.bytes_tile(self.target, self.spec.dtype, self.width, batch)
        return vendors.scan_tile(self.target, self.plan.tier, self.width, batch)

    @cached_property
    def blocks(self) -> int:
        return cdiv(self.positions, self.tile.rows << self.group_bits)

    @cached_property
    def groups(self) -> int:
        """Bounds for each query. They make whole blocks, so the last groups may be empty."""
        return self.blocks * self.tile.rows // (self.subgroup or 1)

    @cached_property
    def highest_peaks(self) -> bool:
        """Whether to seed the groups with the highest bounds of all, and not the highest in each stripe."""
        suited = self.job.batch >= ONE_WARP_BATCH and 8 * self.job.depth <= MANY_STRIPES.value and not self.precise
        return self.seeded and self.subgroup > 0 and suited

    @cached_property
    def task_capacity(self) -> int:
        """How many programs, beyond one each, a PCA tier's queries can get for rescoring."""
        waves = 2 * self.rescoring.per_unit * self.target.units
        return waves + (3 * self.job.batch if self.job.batch >= ONE_WARP_BATCH else 0) if self.subgroup else 0

    @cached_property
    def task_rows(self) -> int:
        """A PCA tier's query gets another program for every so many rows, which should fill half the queue."""
        least = self.rescoring.rows * (TASK_STEPS if self.job.batch >= ONE_WARP_BATCH else 1)
        return min(max(least, 2 * self.job.batch * self.rows_rescored // self.task_capacity), 2**30)

    @cached_property
    def stripes(self) -> int:
        """How many groups are seeded. With 2k, the k-th best seed is about the 1.4k-th best row.

        More keep the GPU busy for a small batch. The number is odd, so that rows that recur with a round period do not
        share a stripe.
        """
        if self.highest_peaks:
            return cdiv(2 * self.job.depth + 2, 8) * 8
        busy = min(self.groups // 4096, 2 * self.target.units // self.job.batch)
        for_hits = (PCA_SEEDS if self.subgroup else 2) * self.job.depth
        wanted = max(for_hits + self.rescoring.warps // self.rows_read, busy)
        return min(wanted, self.groups) | 1 if self.seeded else 0

    @cached_property
    def separate_peaks(self) -> bool:
        """Whether the stripes are too many, or too short, for each to have a program that also scores its peak."""
        work = self.stripes * self.job.batch * max(1, self.spec.dim / 512)
        crowded = work > 2 * self.rescoring.per_unit * self.target.units
        return self.seeded and (self.highest_peaks or crowded or self.groups < LONG_RUN.value * self.stripes)

    @cached_property
    def run_length(self) -> int:
        """How many consecutive groups belong to one stripe."""
        return LONG_RUN.value if self.groups >= 8 * LONG_RUN.value * self.stripes else 1

    @cached_property
    def candidate_capacity(self) -> int:
        """The size of each query's list of candidate groups."""
        expected = min(4 * self.plan.candidates, 2 * self.plan.candidates + 2**14)
        wanted = max(self.groups // 16, expected, 2**22 // self.job.batch)
        return min(self.groups, 2**31 - 1, wanted) if self.screened else 0

    @cached_property
    def kept_capacity(self) -> int:
        """The size of each query's list of kept keys: all the seeds, and enough that cutting it to k frees half."""
        spare = 1024 if self.subgroup else 4096
        least = max(2 * self.job.k + spare, self.stripes * self.rows_read, 0 if self.screened else 2**24)
        return min(self.job.eligible, max(least, min(self.job.eligible // 8, 2**22) // self.job.batch))

    @cached_property
    def sorted_keys(self) -> int:
        """How many of a query's keys are sorted by merging, if k needs that. Seldom do more reach the threshold."""
        k = self.job.k
        most = min(self.kept_capacity, 7 * k // 4 + 64 if self.screened else 4 * k)
        return cdiv(most, RUN.value) * RUN.value if k > MOST_RANKED else 0

    @cached_property
    def sizes(self) -> ScratchParts:
        """The bytes in each part of the scratch."""
        quantised, projected = self.query_width * (4 if self.query_tier == Tier.FLOAT else 1), self.plan.planes * PLANE
        listed = 4 * self.candidate_capacity if self.subgroup else 0
        each = ScratchParts(
            components=8 * self.spec.dim, quantised=quantised, terms=8 * FIELDS.value, factors=8,
            counts=4 * FIELDS.value, singles=listed, wholes=listed, tasks=cdiv(4 * self.task_capacity, self.job.batch),
            projected=4 * projected, pca_codes=projected, details=2 * self.groups if self.subgroup else 0,
            bounds=self.bound_bytes * self.groups if self.screened else 0, peaks=4 * self.stripes,
            candidates=4 * self.candidate_capacity, kept=8 * self.kept_capacity, runs=8 * self.sorted_keys,
            merged=8 * self.sorted_keys,
        )  # fmt: skip
        return ScratchParts(*(cdiv(size * self.job.batch + 8, 256) * 256 for size in each))

    @property
    def scratch(self) -> int:
        """All the bytes that the pass needs, counting converted queries and a filter's list."""
        return sum(self.sizes) + self.job.batch * 16 * self.spec.dim + (4 * self.positions if self.listed else 0)
