"""Run a batch of queries through as many passes as its scratch needs."""

import functools
import threading
from collections.abc import Iterator
from dataclasses import replace

import torch

from sluicedb.arrays import Array
from sluicedb.backends.gpu import quantise
from sluicedb.backends.gpu.launch import INTERPRETED, current_stream
from sluicedb.backends.gpu.layout import Layout, best_layout
from sluicedb.backends.gpu.passes import Corpus, Pass
from sluicedb.backends.gpu.scores import score_batch
from sluicedb.backends.gpu.transfer import as_float32
from sluicedb.backends.gpu.vendors import Target
from sluicedb.backends.protocol import BadQuery, Form, Found, Job, Plan, Repeat, Table
from sluicedb.bounds import Tier

PENDING = -1
KEPT_BYTES = 2**21
QUEUED_PASSES = 16  # an interrupted search has to wait for those that it has launched


class Mailbox:
    """Pinned host memory that kernels write to, which spares a copy: a verdict and a report for each query."""

    def __init__(self, size: int) -> None:
        self._memory = torch.empty((2, size), dtype=torch.int32, device="cpu", pin_memory=not INTERPRETED)
        self.size, (self.verdicts, self.reports) = size, self._memory.numpy()
        self.verdicts_at, self.reports_at = self._memory[0].data_ptr(), self._memory[1].data_ptr()

    def check(self, batch: int) -> None:
        if any(verdicts := self.verdicts[:batch].tolist()):
            raise BadQuery(verdicts.index(1))

    def survivors(self, batch: int) -> float:
        return float(sum(self.reports[:batch].tolist()) / batch)


class Searches:
    """The searching half of the GPU backend."""

    def __init__(self, device: torch.device, target: Target) -> None:
        self.device, self.target, self._local = device, target, threading.local()
        # Making a tensor like another is twice as quick as naming its type and device.
        self._floats, self._longs = (torch.empty(0, dtype=kind, device=device) for kind in (torch.float32, torch.int64))
        self._passes = functools.lru_cache(256)(self._bind)

    def wait(self) -> None:
        if not INTERPRETED:
            torch.accelerator.current_stream(self.device.index).synchronize()

    def cost(self, form: Form, job: Job, plan: Plan) -> float:
        return best_layout(self.target, form, job, plan)[1]

    def search(
        self,
        table: Table,
        allowed: Array | None,
        queries: Array,
        job: Job,
        plan: Plan,
        shape: tuple[int, ...],
        watch: bool,
    ) -> tuple[Array, Array, float | None]:
        """Unless watched, it returns once its queries are known to be good, with its last kernels still queued."""
        (full, last), stream = self._passes(table.form, job, plan), current_stream(self.device)
        corpus, mail = self._corpus(table, allowed, job, plan), self._mailbox(job.batch)
        scratch = self._scratch(stream, max(full.size, last.size))
        base = scratch.data_ptr()
        mail.verdicts[: job.batch] = PENDING
        try:
            for run, start in self._screens(full, last, stream, base, corpus, queries, job.batch, mail.verdicts_at):
                if not start:  # only now, while the card is busy
                    scores, ids = self._floats.new_empty(shape), self._longs.new_empty(shape)
                hits = (scores[start:], ids[start:]) if start else (scores, ids)
                run.rescore(stream, base, corpus, *hits, mail.reports_at + 4 * start if watch else None)
                if start // full.layout.job.batch % QUEUED_PASSES == QUEUED_PASSES - 1:
                    self.wait()
            if not watch and not any(mail.verdicts[: job.batch].tolist()):
                self._outlive(stream, corpus)
                return scores, ids, None
        except BaseException:  # no kernel may outlive the buffers it uses
            self.wait()
            raise
        self.wait()
        mail.check(job.batch)
        return scores, ids, mail.survivors(job.batch) + job.k if watch else None

    def select(self, table: Table, allowed: Array | None, queries: Array, job: Job, plan: Plan) -> torch.Tensor:
        """The keys of each query's best k, in no order. It does not wait: the mailbox fills in later."""
        (full, last), stream = self._passes(table.form, job, plan), current_stream(self.device)
        corpus, mail = self._corpus(table, allowed, job, plan), self._mailbox(job.batch)
        scratch, keys = self._scratch(stream, max(full.size, last.size)), self._longs.new_empty((job.batch, job.k))
        base = scratch.data_ptr()
        for run, start in self._screens(full, last, stream, base, corpus, queries, job.batch, mail.verdicts_at):
            run.select(stream, base, corpus, keys[start:], mail.reports_at + 4 * start)
        return keys

    def collect(
        self, table: Table, allowed: Array | None, queries: Array, job: Job, plan: Plan, room: int
    ) -> tuple[Found, float]:
        assert job.least is not None
        full, last = self._passes(table.form, job._replace(least=job.rough_least), plan)
        corpus = self._corpus(table, allowed, job, plan)._replace(least=job.least)
        stream, mail = current_stream(self.device), self._mailbox(job.batch)
        scratch = torch.empty(max(full.size, last.size), dtype=torch.uint8, device=self.device)
        out = [
            torch.empty(room + 1, dtype=kind, device=self.device) for kind in (torch.int32, torch.float32, torch.int64)
        ]
        base, counter = scratch.data_ptr(), torch.zeros(1, dtype=torch.int64, device=self.device)
        try:
            for run, start in self._screens(full, last, stream, base, corpus, queries, job.batch, mail.verdicts_at):
                addresses = (part.data_ptr() for part in out)
                run.collect(
                    stream, base, corpus, start, *addresses, room, counter.data_ptr(), mail.reports_at + 4 * start
                )
        finally:
            self.wait()
        mail.check(job.batch)
        total = int(counter)
        positions, scores, ids = (part[: min(total, room)] for part in out)
        return Found(positions, scores, ids, total), mail.survivors(job.batch)

    def repeatable(self, table: Table, job: Job, plan: Plan) -> Repeat:
        full, last = self._passes(table.form, job, plan)
        listed = self._corpus(table, None, job, plan).listed
        scratch = torch.empty(max(full.size, last.size), dtype=torch.uint8, device=self.device)

        streams: set[int] = set()

        def search(allowed: Array | None, queries: Array, scores: Array, ids: Array, verdicts: Array) -> None:
            stream, base, corpus = current_stream(self.device), scratch.data_ptr(), Corpus(table, allowed, listed)
            for run, start in self._screens(full, last, stream, base, corpus, queries, job.batch, verdicts.data_ptr()):
                hits = (scores[start:], ids[start:]) if start else (scores, ids)
                run.rescore(stream, base, corpus, *hits, None)
            if stream not in streams and not INTERPRETED and not torch.cuda.is_current_stream_capturing():
                self._outlive(stream, corpus, scratch, listed, scores, ids, verdicts)
                streams.add(stream)

        return search

    def scores(self, table: Table, slots: int, allowed: Array | None, queries: Array, out: Array) -> None:
        mail = self._mailbox(len(queries))
        try:
            score_batch(self.target, table, slots, allowed, as_float32(queries, self.device), out, mail.verdicts_at)
        finally:
            self.wait()
        mail.check(len(queries))

    def upper_bounds(self, table: Table, slots: int, queries: Array, tier: Tier) -> tuple[Array, Array, Array]:
        batch, part, mail = len(queries), as_float32(queries, self.device), self._mailbox(len(queries))
        run = Pass(Layout(self.target, table.form, Job(slots, slots, batch, 1), Plan(tier, 1), 0, precise=True))
        scratch = torch.empty(run.size, dtype=torch.uint8, device=self.device)
        run.screen(
            current_stream(self.device),
            scratch.data_ptr(),
            Corpus(table, None, None),
            part.data_ptr(),
            mail.verdicts_at,
        )
        self.wait()
        ordered = scratch[run.offsets.bounds :].view(torch.int32)[: batch * run.layout.groups].view(batch, -1)
        bounds = (ordered ^ ((ordered >> 31) & 0x7FFFFFFF)).view(torch.float32)
        terms = scratch[run.offsets.terms :].view(torch.float64)[: batch * quantise.FIELDS.value].view(batch, -1)
        return bounds[:, :slots], terms[:, quantise.UNIT.value], terms[:, quantise.OFFSET.value]

    def _screens(
        self, full: Pass, last: Pass, stream: int, base: int, corpus: Corpus, queries: Array, batch: int, verdicts: int
    ) -> Iterator[tuple[Pass, int]]:
        """Each pass and its first query, once its survivors are on their way."""
        size = full.layout.job.batch
        for start in range(0, batch, size):
            run = full if start + size <= batch else last
            part = as_float32(queries if size == batch else queries[start : start + size], self.device)
            run.screen(stream, base, corpus, part.data_ptr(), verdicts + 4 * start)
            run.list_survivors(stream, base, corpus)
            yield run, start

    def _bind(self, form: Form, job: Job, plan: Plan) -> tuple[Pass, Pass]:
        """The kernels for a whole pass and for the queries that are left over."""
        layout = best_layout(self.target, form, job.rounded(), plan)[0]
        size = min(job.batch, layout.job.batch)
        full, left = Pass(replace(layout, job=job._replace(batch=size))), job.batch % size
        return full, Pass(replace(layout, job=job._replace(batch=left))) if left else full

    def _corpus(self, table: Table, allowed: Array | None, job: Job, plan: Plan) -> Corpus:
        if plan.tier != Tier.EXACT:
            return Corpus(table, allowed, None)
        listed = torch.arange(job.slots, device=self.device) if allowed is None else allowed[: job.slots].nonzero()
        return Corpus(table, allowed, listed.to(torch.int32))

    def _scratch(self, stream: int, size: int) -> torch.Tensor:
        """A thread keeps a small scratch for as long as it stays on one stream, whose order makes reuse safe."""
        if size > KEPT_BYTES:
            return torch.empty(size, dtype=torch.uint8, device=self.device)
        if getattr(self._local, "stream", None) != stream:
            self._local.scratch = torch.empty(KEPT_BYTES, dtype=torch.uint8, device=self.device)
            self._local.stream = stream
        return self._local.scratch  # type: ignore[no-any-return]

    def _mailbox(self, batch: int) -> Mailbox:
        mail: Mailbox | None = getattr(self._local, "mail", None)
        if mail is None or mail.size < batch:
            mail = self._local.mail = Mailbox(max(batch, 1024))
        return mail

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
