"""Run a batch of queries through as many passes as its scratch needs."""

import functools
import math
from collections.abc import Iterator
from dataclasses import replace

import torch

from sluicedb.backends.gpu.dense import kernel_variants, masks, quantise
from sluicedb.backends.gpu.dense.full_scores import score_batch
from sluicedb.backends.gpu.dense.layout import Layout, best_layout
from sluicedb.backends.gpu.dense.pipeline import Corpus, Pass
from sluicedb.backends.gpu.runtime.launch import INTERPRETED, current_stream, load_ahead
from sluicedb.backends.gpu.runtime.transfer import as_float32
from sluicedb.backends.gpu.runtime.vendors import GpuTarget
from sluicedb.backends.gpu.runtime.workspace import PENDING, PinnedStaging, Workspace
from sluicedb.backends.protocols.backend import Plan, RangeHits, RepeatableSearch, SearchJob, Table
from sluicedb.core.arrays import Array
from sluicedb.core.bounds import Tier
from sluicedb.core.vectors import VectorSpec

QUEUED_PASSES = 16  # an interrupted search has to wait for those that it has launched


class Searches(Workspace):
    """The searching half of the GPU backend."""

    def __init__(self, device: torch.device, target: GpuTarget) -> None:
        super().__init__(device, target)
        # Making a tensor like another is twice as quick as naming its type and device.
        self._floats, self._longs = (torch.empty(0, dtype=kind, device=device) for kind in (torch.float32, torch.int64))
        self._passes = functools.lru_cache(256)(self._bind)

    def count(self, mask: Array) -> int:
        if not mask.numel():
            return 0
        mail = self.pinned_status(masks.MOST_PARTS.value)
        parts = masks.start_tallies(current_stream(self.device), mask, mail.reports_at)
        self.wait()
        return mail.total(parts)

    def cost(self, spec: VectorSpec, job: SearchJob, plan: Plan) -> float:
        return best_layout(self.target, spec, job, plan)[1]

    def search(
        self,
        table: Table,
        allowed: Array | None,
        queries: Array,
        job: SearchJob,
        plan: Plan,
        shape: tuple[int, ...],
        watch: bool,
    ) -> tuple[Array, Array, float | None]:
        """Unless watched, it returns once its queries are known to be good, with its last kernels still queued."""
        (full, last), stream = self._passes(table.spec, job, plan), current_stream(self.device)
        corpus, mail = _corpus(stream, full, table, allowed), self.pinned_status(job.batch)
        scratch = self.scratch(stream, max(full.size, last.size))
        base, width = scratch.data_ptr(), shape[-1]
        if full.batch == job.batch and PinnedStaging.takes(queries, width):
            return self._by_parcel(full, stream, base, corpus, queries, shape, watch)
        mail.verdicts[: job.batch] = PENDING
        try:
            for run, start, listing in self._screens(full, last, stream, base, corpus, queries, mail.verdicts_at):
                if not start:  # only now, while the card is busy
                    scores, ids = self._floats.new_empty(shape), self._longs.new_empty(shape)
                hits = scores.data_ptr() + 4 * start * width, ids.data_ptr() + 8 * start * width
                run.rescore(listing, base, *hits, width, mail.reports_at + 4 * start if watch else 0)
                if start // full.batch % QUEUED_PASSES == QUEUED_PASSES - 1:
                    self.wait()
            if not watch and mail.all_good(job.batch):
                self._outlive(stream, corpus)
                return scores, ids, None
        except BaseException:  # no kernel may outlive the buffers it uses
            self.wait()
            raise
        self.wait()
        mail.check(job.batch)
        return scores, ids, mail.candidates(job.batch) + job.k if watch else None

    def select(self, table: Table, allowed: Array | None, queries: Array, job: SearchJob, plan: Plan) -> torch.Tensor:
        """The keys of each query's best k, in no order. It does not wait: the mailbox fills in later."""
        (full, last), stream = self._passes(table.spec, job, plan), current_stream(self.device)
        corpus, mail = _corpus(stream, full, table, allowed), self.pinned_status(job.batch)
        scratch, keys = self.scratch(stream, max(full.size, last.size)), self._longs.new_empty((job.batch, job.k))
        base = scratch.data_ptr()
        for run, start, listing in self._screens(full, last, stream, base, corpus, queries, mail.verdicts_at):
            run.select(listing, base, keys[start:].data_ptr(), mail.reports_at + 4 * start)
        return keys

    def collect(
        self, table: Table, allowed: Array | None, queries: Array, job: SearchJob, plan: Plan, room: int
    ) -> tuple[RangeHits, float]:
        assert job.threshold is not None
        full, last = self._passes(table.spec, job._replace(threshold=job.rounded_threshold), plan)
        stream, mail = current_stream(self.device), self.pinned_status(job.batch)
        corpus = _corpus(stream, full, table, allowed, job.threshold)
        scratch = torch.empty(max(full.size, last.size), dtype=torch.uint8, device=self.device)
        out = [
            torch.empty(room + 1, dtype=kind, device=self.device) for kind in (torch.int32, torch.float32, torch.int64)
        ]
        base, counter = scratch.data_ptr(), torch.zeros(1, dtype=torch.int64, device=self.device)
        try:
            for run, start, listing in self._screens(full, last, stream, base, corpus, queries, mail.verdicts_at):
                addresses = (part.data_ptr() for part in out)
                run.collect(listing, start, *addresses, room, counter.data_ptr(), mail.reports_at + 4 * start)
        finally:
            self.wait()
        mail.check(job.batch)
        total = int(counter)
        positions, scores, ids = (part[: min(total, room)] for part in out)
        return RangeHits(positions, scores, ids, total), mail.candidates(job.batch)

    def repeatable(self, table: Table, job: SearchJob, plan: Plan) -> RepeatableSearch:
        full, last = self._passes(table.spec, job, plan)
        scratch = torch.empty(max(full.size, last.size), dtype=torch.uint8, device=self.device)

        streams: set[int] = set()

        def search(allowed: Array | None, queries: Array, scores: Array, ids: Array, verdicts: Array) -> None:
            stream, base, corpus = current_stream(self.device), scratch.data_ptr(), Corpus(table, allowed)
            for run, start, listing in self._screens(full, last, stream, base, corpus, queries, verdicts.data_ptr()):
                hits = scores.data_ptr() + 4 * start * job.k, ids.data_ptr() + 8 * start * job.k
                run.rescore(listing, base, *hits, job.k, 0)
            if stream not in streams and not INTERPRETED and not torch.cuda.is_current_stream_capturing():
                self._outlive(stream, corpus, scratch, scores, ids, verdicts)
                streams.add(stream)

        return search

    def scores(self, table: Table, slots: int, allowed: Array | None, queries: Array, out: Array) -> None:
        mail = self.pinned_status(len(queries))
        try:
            score_batch(self.target, table, slots, allowed, as_float32(queries, self.device), out, mail.verdicts_at)
        finally:
            self.wait()
        mail.check(len(queries))

    def upper_bounds(self, table: Table, slots: int, queries: Array, tier: Tier) -> tuple[Array, Array, Array]:
        batch, part, mail = len(queries), as_float32(queries, self.device), self.pinned_status(len(queries))
        run = Pass(Layout(self.target, table.spec, SearchJob(slots, slots, batch, 1), Plan(tier, 1), 0, precise=True))
        scratch = torch.empty(run.size, dtype=torch.uint8, device=self.device)
        run.screen(
            current_stream(self.device),
            scratch.data_ptr(),
            Corpus(table, None),
            part.data_ptr(),
            mail.verdicts_at,
        )
        self.wait()
        ordered = scratch[run.offsets.bounds :].view(torch.int32)[: batch * run.layout.groups].view(batch, -1)
        bounds = (ordered ^ ((ordered >> 31) & 0x7FFFFFFF)).view(torch.float32)
        terms = scratch[run.offsets.terms :].view(torch.float64)[: batch * quantise.FIELDS.value].view(batch, -1)
        return bounds[:, :slots], terms[:, quantise.UNIT.value], terms[:, quantise.OFFSET.value]

    def _by_parcel(
        self, run: Pass, stream: int, base: int, corpus: Corpus, queries: Array, shape: tuple[int, ...], watch: bool
    ) -> tuple[Array, Array, float | None]:
        parcel, mail = self.pinned_staging(), self.pinned_status(run.batch)
        parcel.put(queries)
        try:
            run.screen(stream, base, corpus, parcel.queries_at, mail.verdicts_at)
            listing = run.list_candidates(stream, base, corpus)
            run.rescore(listing, base, parcel.scores_at, parcel.ids_at, shape[-1], mail.reports_at if watch else 0)
        finally:
            self.wait()
        mail.check(run.batch)
        return *parcel.hits(shape), mail.candidates(run.batch) + run.layout.job.k if watch else None

    def _screens(
        self, full: Pass, last: Pass, stream: int, base: int, corpus: Corpus, queries: Array, verdicts: int
    ) -> Iterator[tuple[Pass, int, tuple[int, ...]]]:
        """Each pass, its first query and its listing, once its candidates are on their way."""
        size, batch = full.batch, queries.shape[0]
        for start in range(0, batch, size):
            run = full if start + size <= batch else last
            part = as_float32(queries if size == batch else queries[start : start + size], self.device)
            run.screen(stream, base, corpus, part.data_ptr(), verdicts + 4 * start)
            yield run, start, run.list_candidates(stream, base, corpus)

    def _bind(self, spec: VectorSpec, job: SearchJob, plan: Plan) -> tuple[Pass, Pass]:
        """The kernels for a whole pass and for the queries that are left over."""
        best = best_layout(self.target, spec, job.rounded(), plan)[0]
        size = min(job.batch, best.job.batch)
        layouts = [replace(best, job=job._replace(batch=batch)) for batch in (size, job.batch % size) if batch]
        needed = (variant for layout in layouts for variant, _ in kernel_variants.kernels(layout).values())
        load_ahead(needed, kernel_variants.kindred(best, job.batch))
        passes = [Pass(layout) for layout in layouts]
        return passes[0], passes[-1]

    def _outlive(self, stream: int, corpus: Corpus, *others: torch.Tensor | None) -> None:
        """Keep torch from reusing an index's memory, should another stream free it, before this stream is done."""
        if INTERPRETED:
            return
        table, buffers = corpus.table, [buffer for buffer in (corpus.allowed, *others) if buffer is not None]
        if stream not in table.streams:
            buffers += [table.vectors, table.norms, table.rows, table.centre, *table.sketch_buffers]
        for buffer in buffers:
            buffer.record_stream(torch.cuda.current_stream(self.device))
        table.streams.add(stream)


def _corpus(stream: int, run: Pass, table: Table, allowed: Array | None, least: float = -math.inf) -> Corpus:
    if run.layout.listed:
        assert allowed is not None
        allowed = masks.allowed_list(stream, allowed, run.layout.job.slots, run.layout.job.eligible)
    return Corpus(table, allowed, least)
