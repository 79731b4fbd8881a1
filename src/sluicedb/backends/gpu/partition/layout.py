"""Size a pass of an approximate search, and choose its kernels."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

from sluicedb.backends.gpu.dense.arguments import FIELDS
from sluicedb.backends.gpu.dense.kernel_variants import pass_kernels
from sluicedb.backends.gpu.dense.layout import ONE_WARP_BATCH, SUBGROUPS, PassLayout, code_width
from sluicedb.backends.gpu.partition import candidates, rounds
from sluicedb.backends.gpu.partition.arguments import WORDS
from sluicedb.backends.gpu.partition.scan import plan_tasks, scan_pages
from sluicedb.backends.gpu.runtime import vendors
from sluicedb.backends.gpu.runtime.launch import Variant
from sluicedb.backends.protocols.backend import ALIGN, MAX_PLANES, PLANE, Plan, SearchJob
from sluicedb.core.bounds import Tier
from sluicedb.core.sizes import cdiv
from sluicedb.core.vectors import VectorSpec

SCRATCH_BYTES = 3 * 2**28  # the most for one pass, unless a single query needs more
MOST_QUERIES = 2**15 - 1  # in one pass, so that a query's number fits an int16
CANDIDATES_PER_BITMAP = 16  # for which there is room
PLANNED_PAGES = 128  # by one program
TOTALS, TOTAL_BYTES = 7, 16  # two queues of tasks, two rounds of bitmaps and three lists of candidates are counted
LEVEL_BLOCK, LEVEL_WARPS = 1024, 4  # for any batch, so that the lists' sizes are always summed in the same order
POINTERS: dict[str, Any] = {"codes": "int8", "quantised": "int8"}

Step = tuple[Variant, tuple[int, ...], dict[str, int]]  # a kernel, its grid, and the arguments that the layout fixes


class ScratchParts(NamedTuple):
    """A number for each part of a pass's scratch: its size, offset or address."""

    components: int  # this and the next four make the table's `QueryState`
    quantised: int
    terms: int
    factors: int
    counts: int
    routed_quantised: int  # and with these four, the router's
    routed_terms: int
    routed_factors: int
    routed_counts: int
    scores: int
    projected: int
    pca_codes: int
    members: int
    tasks: int
    words: int  # this and the next two are the `Bitmaps`
    starts: int
    of_queries: int
    positions: int  # this and the next are the `Candidates`
    owners: int
    kept: int
    first_counts: int  # this and the next are each round's `Members.counts`
    second_counts: int
    totals: int


@dataclass(frozen=True)
class ProbeLayout:
    """The sizes of one pass. One that only scores the lists has no pages."""

    target: vendors.GpuTarget
    spec: VectorSpec
    batch: int
    lists: int
    pages: int = 0
    k: int = 0
    slots: int = 0
    capacity: int = 0  # the candidates of an average query for which there is room
    planes: int = 0  # of the PCA sketch, or 0 for the 8-bit one
    members: int = 0  # about how many queries probe a list in the second round

    @property
    def stride(self) -> int:
        """Scores for each query."""
        return cdiv(self.lists, ALIGN) * ALIGN

    @cached_property
    def scoring(self) -> vendors.RescoreConfig:
        """Its `rows` are a chunk of candidates."""
        return vendors.rescore_config(self.target, one_warp=True)

    @cached_property
    def candidates(self) -> int:
        """Room for those of all queries. No query has more than every slot, and a part of a chunk for each page."""
        chunk = self.scoring.rows
        return cdiv(min(self.capacity, self.slots + chunk * self.pages), chunk) * chunk * self.batch

    @property
    def bitmaps(self) -> int:
        """Room for those of all queries."""
        return min(self.pages, cdiv(self.capacity, CANDIDATES_PER_BITMAP)) * self.batch

    @property
    def most_bitmaps(self) -> int:
        """For one query."""
        return min(self.pages, self.capacity)

    @property
    def most_kept(self) -> int:
        """Keys for one query."""
        return min(self.capacity, self.slots)

    @cached_property
    def sizes(self) -> ScratchParts:
        """The bytes in each part of the scratch."""
        state = cdiv(self.spec.dim, 32) * 32, 8 * FIELDS.value, 8, 4 * FIELDS.value
        probing = 4 * self.planes * PLANE, self.planes * PLANE, 2 * (self.lists + 1) * bool(self.pages)
        each = [size * self.batch for size in (8 * self.spec.dim, *state, *state, 4 * self.stride, *probing)]
        tasks = 16 * self.pages * cdiv(self.batch, self._tile(0).queries)
        bitmaps = 4 * WORDS.value * self.bitmaps, 4 * self.bitmaps, 4 * self.most_bitmaps * self.batch
        listed = 4 * self.candidates, 4 * self.candidates // self.scoring.rows, 8 * self.most_kept * self.batch
        sizes = *each, tasks, *bitmaps, *listed, *[4 * (self.lists + 1)] * 2, TOTALS * TOTAL_BYTES
        return ScratchParts(*(cdiv(size + 8, 256) * 256 for size in sizes))

    def most_queries(self) -> int:
        """How many queries like these fit one pass, counting their conversion to float32."""
        return max(
            1, min(MOST_QUERIES, SCRATCH_BYTES * self.batch // (sum(self.sizes) + 4 * self.spec.dim * self.batch))
        )

    def steps(self) -> dict[str, Step]:
        """The kernels. Those that score the lists are the same for any batch, and so round the same way."""
        routing = self._exact_layout(self.spec._replace(dtype="float32"), ONE_WARP_BATCH, Plan(Tier.INT8, 1))
        kernels, across = pass_kernels(routing), cdiv(self.batch, routing.tile.queries)
        shares = max(1, min(self.stride // routing.tile.rows, self.target.units * routing.tile.per_unit // across))
        steps: dict[str, Step] = {
            "prepare": (kernels["prepare"][0], (self.batch,), {"candidates": 0}),
            "route": (kernels["scan"][0], (across, shares), {"batch": self.batch}),
            "start": (rounds.start.variant(**POINTERS, BLOCK=LEVEL_BLOCK, warps=LEVEL_WARPS), (self.batch,), {}),
        }
        if not self.pages:
            return steps
        if self.planes:
            plan = Plan(Tier.PCA_1, 1, planes=self.planes)
            steps["project"] = pass_kernels(self._exact_layout(self.spec, self.batch, plan))["project"]
        config, units = self.scoring, self.target.units
        score = candidates.score.variant(
            **POINTERS, vectors=self.spec.dtype, DIM=self.spec.dim, METRIC=self.spec.metric, CHUNK=config.rows,
            warps=config.warps, registers=vendors.SCORING_REGISTERS,
        )  # fmt: skip
        listing = candidates.list_marked.variant(**POINTERS, CHUNK=config.rows, warps=1)
        shares = min(cdiv(self.most_bitmaps, candidates.BITMAPS.value), max(4, config.per_unit * units // self.batch))
        selecting = vendors.rescore_config(self.target, one_warp=self.batch >= ONE_WARP_BATCH)
        select = rounds.select.variant(
            **POINTERS, METRIC=self.spec.metric, BLOCK=selecting.block, CHUNK=config.rows, warps=selecting.warps
        )
        first, second = self._tile(0), self._tile(self.members)
        planning, blocks = plan_tasks.variant(BLOCK=PLANNED_PAGES), (cdiv(self.pages, PLANNED_PAGES),)
        return steps | {
            "list": (listing, (shares, self.batch), {}),
            "score": (score, (config.per_unit * units,), {}),
            "select": (select, (self.batch,), {"k": self.k}),
            "plan_first": (planning, blocks, {"pages": self.pages, "queries": first.queries}),
            "plan_second": (planning, blocks, {"pages": self.pages, "queries": second.queries}),
            "peaks": self._scan(first, peaks=True),
            "first": self._scan(first, peaks=False),
            "second": self._scan(second, peaks=False),
        }

    def _exact_layout(self, spec: VectorSpec, batch: int, plan: Plan) -> PassLayout:
        """That of an exact search whose first kernels this one shares."""
        job, subgroup = SearchJob(self.stride, self.stride, batch, 1), min(SUBGROUPS) if plan.planes else 0
        return PassLayout(self.target, spec, job, plan, group_bits=0, precise=True, subgroup=subgroup)

    @property
    def _width(self) -> int:
        return self.planes * PLANE or code_width(self.spec.dim, Tier.INT8)

    def _tile(self, members: int) -> vendors.ScanTile:
        return vendors.page_tile(self.target, self.planes, self._width, members)

    def _scan(self, tile: vendors.ScanTile, peaks: bool) -> Step:
        variant = scan_pages.variant(
            **POINTERS, vectors="int8", PLANES=self.planes, WIDTH=self._width, STEP=tile.step, QUERIES=tile.queries,
            QUERY_WIDTH=self.planes * PLANE or cdiv(self.spec.dim, 32) * 32, PEAKS=peaks, warps=tile.warps,
            stages=tile.stages, registers=tile.registers,
        )  # fmt: skip
        return variant, (tile.per_unit * self.target.units,), {}


def variants(target: vendors.GpuTarget) -> Iterator[Variant]:
    """What the compile tests cover of the kernels that only an approximate search has."""
    spec = VectorSpec(384, "dot", "float16")
    for planes, (batch, members) in itertools.product((0, 4, MAX_PLANES), ((1, 0), (4096, 64), (4096, 4096))):
        steps = ProbeLayout(target, spec, batch, 4096, 4096, 10, 2**22, 2048, planes, members).steps()
        yield from (steps[name][0] for name in ("start", "plan_first", "list", "score", "select", "peaks", "second"))
