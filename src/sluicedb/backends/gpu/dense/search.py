"""Run a batch of queries through as many passes as its scratch needs."""

import functools
from collections.abc import Iterator
from dataclasses import replace

import torch

from sluicedb.backends.gpu.dense import arguments, kernel_variants, masks
from sluicedb.backends.gpu.dense.arguments import HitArrays
from sluicedb.backends.gpu.dense.bit_scores import bit_scores
from sluicedb.backends.gpu.dense.costs import best_layout
from sluicedb.backends.gpu.dense.full_scores import score_batch
from sluicedb.backends.gpu.dense.layout import SUBGROUPS, PassLayout
from sluicedb.backends.gpu.dense.pipeline import SearchContext, SearchPass
from sluicedb.backends.gpu.dense.rescoring import RangeOutput
from sluicedb.backends.gpu.runtime.launch import INTERPRETED, current_stream, load_ahead
from sluicedb.backends.gpu.runtime.transfer import as_float32, record_stream
from sluicedb.backends.gpu.runtime.vendors import GpuTarget
from sluicedb.backends.gpu.runtime.workspace import PENDING, PinnedStaging, Workspace
from sluicedb.backends.protocols.backend import Plan, QueryFilter, RangeResult, RepeatableSearch, SearchJob, Table
from sluicedb.core.arrays import Array
from sluicedb.core.bounds import Tier
from sluicedb.core.ranking import FlatHits
from sluicedb.core.vectors import VectorSpec

QUEUED_PASSES = 16  # an interrupted search has to wait for those that it has launched

Passes = tuple[SearchPass, SearchPass]  # for a full pass, and for the queries that are left over


class DenseSearch(Workspace):
    """The GPU backend's searches of tables that are wholly on the GPU. `Backend` describes the methods."""

    def __init__(self, device: torch.device, target: GpuTarget) -> None:
        super().__init__(device, target)
        self._passes = functools.lru_cache(256)(self._bind)

    def count(self, mask: Array) -> int:
        if not mask.numel():
            return 0
        status = self.pinned_status(masks.MOST_PARTS.value)
        parts = masks.start_count(current_stream(self.device), mask, status.reports_at)
        self.wait()
        return status.total(parts)

    def cost(self, spec: VectorSpec, job: SearchJob, plan: Plan) -> float:
        return best_layout(self.target, spec, job, plan)[1]

    def search(
        self, table: Table, allowed: Array | None, queries: Array, job: SearchJob, plan: Plan, shape: tuple[int, ...],
        watch: bool, each: QueryFilter | None = None,
    ) -> tuple[Array, Array, float | None]:  # fmt: skip
        """Unless `watch` is set, this returns once the queries are known to be good, with kernels still queued.

        `watch` asks for the mean number of candidates, as the third result.
        """
        passes, status = self._passes(table.spec, job, plan, allowed is not None), self.pinned_status(job.batch)
        search = self._context(passes, table, allowed, limit=plan.limit if watch else 0, each=each)
        size, width = passes[0].batch, shape[-1]
        if size == job.batch and PinnedStaging.takes(queries, width):
            return self._search_staged(passes[0], search, queries, shape, watch)
        status.verdicts[: job.batch] = PENDING
        try:
            for run, start in self._screen(passes, search, queries, status.verdicts_at):
                if not start:  # only now, while the GPU is busy
                    scores, ids = self.new_hits(shape)
                run.rescore(search, _hits_at(scores, ids, start, width), status.reports_at + 4 * start if watch else 0)
                if start // size % QUEUED_PASSES == QUEUED_PASSES - 1:
                    self.wait()
            if not watch and status.all_good(job.batch):
                self._record_stream(search)
                return scores, ids, None
        except BaseException:  # no kernel may outlive the buffers it uses
            self.wait()
            raise
        self.wait()
        status.check(job.batch)
        return scores, ids, status.candidates(job.batch) + job.k if watch else None

    def select(
        self, table: Table, allowed: Array | None, queries: Array, job: SearchJob, plan: Plan, each: QueryFilter | None
    ) -> torch.Tensor:
        """The keys of each query's best k, in no order. This does not wait, so the pinned status is filled in later."""
        passes, status = self._passes(table.spec, job, plan, allowed is not None), self.pinned_status(job.batch)
        search, keys = self._context(passes, table, allowed, each=each), self._longs.new_empty((job.batch, job.k))
        for run, start in self._screen(passes, search, queries, status.verdicts_at):
            run.select(search, keys[start:].data_ptr(), status.reports_at + 4 * start)
        return keys

    def collect(
        self, table: Table, allowed: Array | None, queries: Array, job: SearchJob, plan: Plan, capacity: int
    ) -> RangeResult:
        passes = self._passes(table.spec, job._replace(threshold=job.rounded_threshold), plan, allowed is not None)
        search, status = self._context(passes, table, allowed, job.threshold), self.pinned_status(job.batch)
        kinds = torch.int32, torch.float32, torch.int64
        positions, scores, ids = (torch.empty(capacity + 1, dtype=kind, device=self.device) for kind in kinds)
        counter = self._longs.new_zeros(1)
        out = RangeOutput(positions.data_ptr(), scores.data_ptr(), ids.data_ptr(), counter.data_ptr(), capacity)
        try:
            for run, start in self._screen(passes, search, queries, status.verdicts_at):
                run.collect(search, start, out, status.reports_at + 4 * start)
        finally:
            self.wait()
        status.check(job.batch)
        found = slice(min(total := int(counter), capacity))
        return RangeResult(FlatHits(positions, scores, ids).take(found), total, status.candidates(job.batch))

    def repeatable(self, table: Table, job: SearchJob, plan: Plan) -> RepeatableSearch:
        unfiltered, filtered = (self._passes(table.spec, job, plan, masked) for masked in (False, True))
        scratch = torch.empty(max(run.size for run in filtered), dtype=torch.uint8, device=self.device)
        outliers = self._outliers(table, job.slots, plan.planes) if plan.planes else None
        streams: set[int] = set()

        def repeat(allowed: Array | None, queries: Array, scores: Array, ids: Array, verdicts: Array) -> None:
            search = SearchContext(current_stream(self.device), scratch, table, allowed, None, outliers)
            for run, start in self._screen(
                unfiltered if allowed is None else filtered, search, queries, verdicts.data_ptr()
            ):
                run.rescore(search, _hits_at(scores, ids, start, job.k), reports=0)
            if search.stream not in streams and not INTERPRETED and not torch.cuda.is_current_stream_capturing():
                self._record_stream(search, scratch, scores, ids, verdicts)
                streams.add(search.stream)

        return repeat

    def scores(self, table: Table, slots: int, allowed: Array | None, queries: Array, out: Array) -> None:
        if table.spec.metric == "hamming":
            bit_scores(self.target, table, slots, allowed, as_float32(queries, self.device), out)
            self.wait()
            return
        status = self.pinned_status(len(queries))
        try:
            score_batch(self.target, table, slots, allowed, as_float32(queries, self.device), out, status.verdicts_at)
        finally:
            self.wait()
        status.check(len(queries))

    def upper_bounds(self, table: Table, slots: int, queries: Array, tier: Tier) -> tuple[Array, Array, Array]:
        """Screen with groups of one row, or of one subgroup, whose rows then share its bound.

        The ordered int32 bounds become float32 as in `keys.key_similarity`.
        """
        batch, floats, status = len(queries), as_float32(queries, self.device), self.pinned_status(len(queries))
        job, plan = SearchJob(slots, slots, batch, 1), Plan(tier, 1, planes=table.planes_of(tier))
        subgroup = min(SUBGROUPS) if plan.planes else 0
        run = SearchPass(PassLayout(self.target, table.spec, job, plan, group_bits=0, precise=True, subgroup=subgroup))
        scratch = torch.empty(run.size, dtype=torch.uint8, device=self.device)
        search = SearchContext(current_stream(self.device), scratch, table, allowed=None, threshold=None)
        run.screen(search, floats.data_ptr(), status.verdicts_at)
        self.wait()
        ordered = scratch[run.offsets.bounds :].view(torch.int32)[: batch * run.layout.groups].view(batch, -1)
        bounds = (ordered ^ ((ordered >> 31) & 0x7FFFFFFF)).view(torch.float32)
        if table.pca and plan.planes:
            bounds = bounds.repeat_interleave(run.layout.subgroup, 1)[:, :slots]
            bounds[:, table.pca.outliers[:slots] & 1 << plan.planes - 1 != 0] = torch.inf
        terms = scratch[run.offsets.terms :].view(torch.float64)[: batch * arguments.FIELDS.value].view(batch, -1)
        return bounds[:, :slots], terms[:, arguments.UNIT.value], terms[:, arguments.OFFSET.value]

    def _search_staged(
        self, run: SearchPass, search: SearchContext, queries: Array, shape: tuple[int, ...], watch: bool
    ) -> tuple[Array, Array, float | None]:
        """Search for a few NumPy queries, which kernels read from pinned memory and answer there."""
        staging, status = self.pinned_staging(), self.pinned_status(run.batch)
        staging.put(queries)
        try:
            run.screen(search, staging.queries_at, status.verdicts_at)
            run.list_candidates(search)
            hits = HitArrays(staging.scores_at, staging.ids_at, shape[-1])
            run.rescore(search, hits, status.reports_at if watch else 0)
        finally:
            self.wait()
        status.check(run.batch)
        return *staging.hits(shape), status.candidates(run.batch) + run.layout.job.k if watch else None

    def _context(
        self, passes: Passes, table: Table, allowed: Array | None, threshold: float | None = None, limit: int = 0,
        each: QueryFilter | None = None,
    ) -> SearchContext:  # fmt: skip
        """Get scratch for a search on the current stream and, if its layout is listed, list the allowed slots."""
        (full, last), stream = passes, current_stream(self.device)
        if full.layout.listed and allowed is not None:
            allowed = masks.allowed_list(stream, allowed, full.layout.job.slots, full.layout.job.eligible)
        scratch = self.scratch(stream, max(full.size, last.size))
        job, planes = full.layout.job, full.layout.plan.planes
        outliers = self._outliers(table, job.slots, planes) if planes else None
        if full.layout.listed and allowed is not None and outliers is not None and outliers.numel():
            positions = torch.searchsorted(allowed[: job.eligible - 1], outliers, out_int32=True)
            outliers = torch.where(allowed[positions] == outliers, positions, -1)
        return SearchContext(stream, scratch, table, allowed, threshold, outliers, limit, each)

    def _outliers(self, table: Table, slots: int, planes: int) -> torch.Tensor:
        """The slots of a PCA tier's outliers, as int32: all those among the first `slots`, and perhaps later ones.

        Listing them waits for the device, so the table keeps the list, which is extended after a write.
        """
        assert table.pca is not None
        known, listed = table.cache.get(("outliers", planes)) or (0, self._longs.int())
        if known < slots:
            if len(later := (table.pca.outliers[known:slots] & 1 << planes - 1).nonzero()):
                record_stream(self.device, listed)
                listed = torch.cat([listed, (later[:, 0] + known).int()])
                self.wait()
            table.cache["outliers", planes] = slots, listed
        return listed

    def _screen(
        self, passes: Passes, search: SearchContext, queries: Array, verdicts: int
    ) -> Iterator[tuple[SearchPass, int]]:
        """Launch each pass as far as its list of candidates, and then yield it with the index of its first query."""
        (full, last), batch = passes, queries.shape[0]
        for start in range(0, batch, size := full.batch):
            run = full if start + size <= batch else last
            part = as_float32(queries if size == batch else queries[start : start + size], self.device)
            if start and search.each:
                search.begin_at(start)
            run.screen(search, part.data_ptr(), verdicts + 4 * start)
            run.list_candidates(search)
            yield run, start

    def _bind(self, spec: VectorSpec, job: SearchJob, plan: Plan, masked: bool) -> Passes:
        """Choose a search's layout, and compile and bind its kernels."""
        best = best_layout(self.target, spec, job.rounded(), plan)[0]
        best = replace(best, masked=masked and plan.planes > 0 and not best.listed and not best.scan_tests)
        size = min(job.batch, best.job.batch)
        layouts = [replace(best, job=job._replace(batch=batch)) for batch in (size, job.batch % size) if batch]
        needed = (variant for layout in layouts for variant, _, _ in kernel_variants.pass_kernels(layout).values())
        load_ahead(needed, kernel_variants.related_variants(best, job.batch))
        passes = [SearchPass(layout) for layout in layouts]
        return passes[0], passes[-1]

    def _record_stream(self, search: SearchContext, *others: torch.Tensor) -> None:
        """Keep torch from reusing an index's memory, should another stream free it, before this stream is done."""
        record_stream(self.device, search.allowed, search.outliers, *(search.each or ()), *others)
        if search.stream not in (table := search.table).streams:
            record_stream(self.device, table.vectors, table.norms, table.rows, table.centre, *table.sketch_buffers)
            if table.pca:
                record_stream(self.device, table.pca.basis.matrix, table.pca.basis.limits)
            table.streams.add(search.stream)


def _hits_at(scores: torch.Tensor, ids: torch.Tensor, query: int, width: int) -> HitArrays:
    """The rows of `scores` and `ids` [batch, width] from one query on."""
    return HitArrays(scores.data_ptr() + 4 * query * width, ids.data_ptr() + 8 * query * width, width)
