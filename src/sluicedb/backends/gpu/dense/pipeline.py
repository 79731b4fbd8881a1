"""Bind the kernels of a layout once, and launch them for each pass."""

import functools
import itertools
import math

import torch

from sluicedb.backends.gpu.dense import arguments, rescoring
from sluicedb.backends.gpu.dense.arguments import (
    Centring,
    HitArrays,
    TableArrays,
    centring_of,
    projection_of,
    table_arrays,
)
from sluicedb.backends.gpu.dense.hits import RUN_BITS
from sluicedb.backends.gpu.dense.kernel_variants import pass_kernels
from sluicedb.backends.gpu.dense.layout import MOST_RANKED, PassLayout, ScratchParts
from sluicedb.backends.gpu.dense.masks import slot_filter
from sluicedb.backends.gpu.dense.pca_candidates import Subgroups
from sluicedb.backends.gpu.dense.query_filters.row_tests import query_tests
from sluicedb.backends.gpu.dense.query_filters.scan_tags import TAGGED, ScanTags
from sluicedb.backends.gpu.dense.rescoring import RangeOutput, Selection
from sluicedb.backends.gpu.dense.scan import float_rounding
from sluicedb.backends.protocols.backend import VALUE, FilterKind, QueryFilter, Table
from sluicedb.core.bounds import Tier
from sluicedb.core.sizes import cdiv

NO_LIMIT = 2**62


class SearchContext:
    """What every pass of one search uses. It keeps the scratch and the filters alive.

    `allowed` is a mask or, if the layout is listed, the slots that it allows. `threshold` is the lowest similarity that
    a range search wants. A PCA tier also has the positions of its `outliers`, and may have a `limit`, as in `Plan`.
    `tests` is the part of `each` for the pass that is being launched, which begins with the query `first`.
    """

    def __init__(
        self, stream: int, scratch: torch.Tensor, table: Table, allowed: torch.Tensor | None, threshold: float | None,
        outliers: torch.Tensor | None = None, limit: int = 0, each: QueryFilter | None = None,
    ) -> None:  # fmt: skip
        self.outliers, self.limit = outliers, limit or NO_LIMIT
        self.stream, self.scratch, self.table, self.allowed = stream, scratch, table, allowed
        self.base, self.threshold = scratch.data_ptr(), -math.inf if threshold is None else threshold
        self.filter = slot_filter(allowed, self.base)
        self.tags: torch.Tensor | None = None  # which the pass's scan reads
        self.each, self.first, self.tests = each, 0, query_tests(each, 0, self.base)

    def begin_at(self, first: int) -> None:
        """Move on to the pass that begins with this query."""
        self.first, self.tests = first, query_tests(self.each, first, self.base)


class PassScratch:
    """The groups of arguments that point into a pass's scratch, if that starts at the address `base`."""

    def __init__(self, layout: PassLayout, offsets: ScratchParts, base: int) -> None:
        at = self.at = ScratchParts(*(base + offset for offset in offsets))
        self.queries = arguments.QueryState(at.components, at.quantised, at.terms, at.factors, at.counts)
        tile_bits = (layout.tile.rows // (layout.subgroup or 1)).bit_length() - 1
        self.screen = arguments.GroupBounds(at.bounds, layout.groups, layout.positions, tile_bits, layout.group_bits)
        self.candidates = arguments.CandidateList(at.candidates, layout.candidate_capacity)
        self.kept = arguments.KeptKeys(at.kept, layout.kept_capacity)
        self.no_tags = ScanTags(base, base)
        self._outlier_bit = 1 << layout.plan.planes >> 1
        self._tasks, self._unused = layout.task_capacity, Subgroups(base, base, base, base, 0, base, 0, 0, base, 0)

    def subgroups(self, search: SearchContext) -> Subgroups:
        if search.outliers is None or search.table.pca is None:
            return self._unused
        outliers = search.table.pca.outliers.data_ptr(), self._outlier_bit, search.outliers.data_ptr() or search.base
        lists = self.at.details, self.at.singles, self.at.wholes
        return Subgroups(*lists, *outliers, search.outliers.numel(), search.limit, self.at.tasks, self._tasks)


class SearchPass:
    """The kernels of one layout, bound to the current device. It holds no memory, so threads can share it.

    A pass is `screen`, then `list_candidates`, and then one of `rescore`, `select` and `collect`.

    The methods take raw addresses for `verdicts` and `reports`, which `PinnedStatus` describes.
    """

    def __init__(self, layout: PassLayout) -> None:
        self.layout, self.batch, k = layout, layout.job.batch, layout.job.k
        self._tier = Tier.INT8 if layout.subgroup else layout.plan.tier
        *offsets, self.size = itertools.accumulate(layout.sizes, initial=0)
        self.offsets = ScratchParts(*offsets)
        self._scratch_at = functools.lru_cache(32)(functools.partial(PassScratch, layout, self.offsets))
        kernels = pass_kernels(layout).items()
        self._launch = {name: variant.bind(*grid, **fixed) for name, (variant, grid, fixed) in kernels}
        self._scoring_key = self._tier, layout.by_ceilings
        # Ranking takes 32 keys at a step, and one more step costs less than selecting them more closely.
        self._wanted = Selection(k, k + 22 + k // 8, rescoring.SORTED_HITS.value)
        if k > MOST_RANKED:
            self._wanted = Selection(k, layout.sorted_keys, rescoring.KEPT_ONLY.value)

    def screen(self, search: SearchContext, queries: int, verdicts: int) -> None:
        """Prepare the float32 queries at the address `queries` and, unless the tier is exact, fill in their bounds."""
        stream, table, scratch = search.stream, search.table, self._scratch_at(search.base)
        centring, arrays = table.cache.get(self._tier) or table.cache.setdefault(self._tier, self._screened(table))
        self._launch["prepare"](
            stream, queries=queries, centring=centring, out=scratch.queries, min_similarity=search.threshold,
            verdicts=verdicts,
        )  # fmt: skip
        tags = self._tag(search, scratch) if "tag" in self._launch else scratch.no_tags
        if scan := self._launch.get("scan"):
            scan(stream, table=arrays, allowed=search.filter, queries=scratch.queries, screen=scratch.screen, tags=tags)
        elif table.pca and (project := self._launch.get("project")):
            projection, at = table.cache.get("pca") or table.cache.setdefault("pca", projection_of(table)), scratch.at
            project(
                stream, queries=scratch.queries, centring=centring, projection=projection,
                min_similarity=search.threshold, projected=at.projected, codes=at.pca_codes,
            )  # fmt: skip
            self._launch["scan_planes"](
                stream, codes=table.pca.codes.data_ptr(), plane_bytes=projection.plane_bytes,
                allowed=search.filter.slots, queries=at.pca_codes, screen=scratch.screen, details=at.details, tags=tags,
            )  # fmt: skip

    def list_candidates(self, search: SearchContext) -> None:
        """Set each query's threshold, unless it was given, and list the groups that reach it."""
        stream, scratch = search.stream, self._scratch_at(search.base)
        if find_peaks := self._launch.get("peaks"):
            find_peaks(stream, screen=scratch.screen, peaks=scratch.at.peaks)
        if seed := self._launch.get("seed"):
            seed(
                stream, table=self._scored(search.table), allowed=search.filter, queries=scratch.queries,
                screen=scratch.screen, kept=scratch.kept, peaks=scratch.at.peaks, subgroups=scratch.subgroups(search),
                each=search.tests,
            )  # fmt: skip
        if list_candidates := self._launch.get("list"):
            list_candidates(stream, queries=scratch.queries, screen=scratch.screen, candidates=scratch.candidates)
        if split := self._launch.get("split"):
            split(
                stream, queries=scratch.queries, screen=scratch.screen, candidates=scratch.candidates,
                subgroups=scratch.subgroups(search),
            )  # fmt: skip

    def rescore(self, search: SearchContext, hits: HitArrays, reports: int, wanted: Selection | None = None) -> None:
        """Turn the candidates into hits. If `reports` is 0, the reports go where the scan has finished reading."""
        stream, table, scratch = search.stream, search.table, self._scratch_at(search.base)
        self._launch["rescore"](
            stream, table=self._scored(table), allowed=search.filter, queries=scratch.queries, screen=scratch.screen,
            candidates=scratch.candidates, subgroups=scratch.subgroups(search), refining=self._refining(table),
            kept=scratch.kept, wanted=wanted or self._wanted, hits=hits, reports=reports or scratch.at.factors,
            each=search.tests,
        )  # fmt: skip
        if "sort" in self._launch and not wanted:
            runs, merged = scratch.at.runs, scratch.at.merged
            self._launch["sort"](stream, kept=scratch.kept, queries=scratch.queries, out=runs)
            for bits in range(RUN_BITS, (self.layout.sorted_keys - 1).bit_length()):
                self._launch["merge"](stream, keys=runs, bits=bits, out=merged)
                runs, merged = merged, runs
            self._launch["unpack"](stream, keys=runs, hits=hits)

    def select(self, search: SearchContext, keys: int, reports: int) -> None:
        """Write the keys of each query's best k candidates, in no order, to the address `keys`."""
        k = self.layout.job.k
        self.rescore(search, HitArrays(keys, keys, k), reports, Selection(k, k, rescoring.BEST_KEYS.value))

    def collect(self, search: SearchContext, first_query: int, out: RangeOutput, reports: int) -> None:
        """Add the hits of a range search to `out`, numbering this pass's queries from `first_query`."""
        table, scratch = search.table, self._scratch_at(search.base)
        self._launch["rescore"](
            search.stream, table=self._scored(table), allowed=search.filter, queries=scratch.queries,
            screen=scratch.screen, candidates=scratch.candidates, refining=self._refining(table),
            subgroups=scratch.subgroups(search), first_query=first_query, out=out, reports=reports,
        )  # fmt: skip

    def _tag(self, search: SearchContext, scratch: PassScratch) -> ScanTags:
        """Tag the positions and this pass's queries. The tags grow with the table, so they are not in the scratch."""
        assert search.each is not None
        labels, padded = search.each.tests[search.first : search.first + self.batch, VALUE], self.layout.tagged
        by_masks, size = search.each.kind == FilterKind.MASKS, padded + cdiv(self.batch, TAGGED.value) * TAGGED.value
        search.tags = tags = labels.new_empty(size, dtype=torch.int64 if by_masks else torch.float32)
        labels = tags if by_masks else labels.sort().values.contiguous()
        self._launch["tag"](
            search.stream, rows=search.table.rows.data_ptr(), allowed=search.filter, screen=scratch.screen,
            each=search.tests, labels=labels.data_ptr(), out=tags.data_ptr(),
        )  # fmt: skip
        return ScanTags(tags.data_ptr(), tags.data_ptr() + padded * tags.itemsize)

    def _screened(self, table: Table) -> tuple[Centring, TableArrays]:
        """What preparing the queries, and then the scan, take from a table."""
        arrays = table_arrays(table, self._tier, with_vectors=False)
        if self._tier in table.sketches or self.layout.subgroup:
            return centring_of(table, self._tier), arrays
        rounding = float_rounding(table.spec.dim, self.layout.in_halves)
        return Centring(table.centre.data_ptr(), 0.0, 0.0, rounding, rounding), arrays

    def _scored(self, table: Table) -> TableArrays:
        """What scoring takes from a table. The 8-bit sketch is included only if the queries are quantised for one."""
        if (arrays := table.cache.get(self._scoring_key)) is None:
            tier = Tier.INT8 if self._tier in table.sketches else self._tier
            arrays = table.cache[self._scoring_key] = table_arrays(
                table, tier, with_vectors=not self.layout.by_ceilings
            )
        return arrays

    def _refining(self, table: Table) -> int:
        return int(self.layout.refining and Tier.INT8 in table.sketches)
