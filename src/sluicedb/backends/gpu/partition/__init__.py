"""Approximate search on a GPU. `backends.protocols.partition` says what each kernel must do.

The exact search's own kernels prepare the queries and score the lists. `scan` then screens each page for all of its
queries together, `candidates` scores what passes, and `rounds` has the steps in between. `layout` sizes a pass,
and `pipeline` launches it.
"""

import functools
from collections.abc import Iterator
from dataclasses import replace

import numpy as np
import torch

from sluicedb.backends.gpu.backend import GpuBackend
from sluicedb.backends.gpu.dense.arguments import HitArrays
from sluicedb.backends.gpu.partition.arguments import OVERFLOWED, TOO_FEW
from sluicedb.backends.gpu.partition.layout import ProbeLayout
from sluicedb.backends.gpu.partition.pipeline import ProbePass, ProbeSearch
from sluicedb.backends.gpu.runtime.launch import current_stream
from sluicedb.backends.gpu.runtime.transfer import as_float32
from sluicedb.backends.protocols.backend import SearchJob, round_up
from sluicedb.backends.protocols.partition import FirstRound, OrderedSketch, Probing, Router, Routing
from sluicedb.core.arrays import Array
from sluicedb.core.sizes import cdiv, slices

MIN_CAPACITY, CAPACITY_PER_HIT = 1024, 32  # the candidates of an average query for which there is room
SMALL_BATCH_CAPACITY = 2**17  # shared among the queries, if that gives each more
CAPACITY_GROWTH = 16  # for the queries whose lists overflowed


class Kernels:
    """A GPU's `PartitionKernels`."""

    overhead_rows, row_cost = 250_000, 2.0

    def __init__(self, backend: GpuBackend) -> None:
        self._backend, self._pass = backend, functools.lru_cache(256)(ProbePass)

    def nearest_lists(self, router: Router, rows: Array) -> Array:
        labels = self._backend.empty((len(rows),), "int16")
        for part, _, _, _, scores in self._passes(router, rows, self._layout(router, len(rows))):
            labels[part] = scores.argmax(1)
        return labels

    def route(self, router: Router, queries: Array, first: FirstRound) -> Routing:
        stream, probing, parts = current_stream(self._backend.device), Probing(first, 0.0, 0.0, 0.0, None), []
        for _, run, memory, _, scores in self._passes(router, queries, self._layout(router, len(queries))):
            *ordered, units = run.routing(stream, memory, scores, probing)
            parts.append([*((bits ^ (bits >> 31 & 0x7FFFFFFF)).view(torch.float32) for bits in ordered), units.clone()])
        return Routing(*map(torch.cat, zip(*parts, strict=True)))

    def copy_codes(self, source: Array, target: Array, slots: Array, start: int) -> None:
        for old, new in zip(source.view(torch.int64), target.view(torch.int64), strict=False):
            torch.index_select(old, 0, slots, out=new[start : start + len(slots)])

    def probe(
        self, router: Router, ordered: OrderedSketch, probing: Probing, allowed: Array | None, queries: Array,
        job: SearchJob, width: int,
    ) -> tuple[Array, Array, list[int]]:  # fmt: skip
        capacity = max(MIN_CAPACITY + CAPACITY_PER_HIT * job.k, round_up(SMALL_BATCH_CAPACITY // job.batch))
        return self._probe(router, ProbeSearch(ordered, job.slots, allowed, probing), queries, job.k, width, capacity)

    def _probe(
        self, router: Router, search: ProbeSearch, queries: Array, k: int, width: int, capacity: int
    ) -> tuple[Array, Array, list[int]]:
        """`probe`, with lists of so many candidates. A query whose list overflows is searched with longer ones."""
        scores, ids, outcomes = self._probe_once(router, search, queries, k, width, capacity)
        short, again = (np.flatnonzero(outcomes == kind.value).tolist() for kind in (TOO_FEW, OVERFLOWED))
        if again:
            scores[again], ids[again], more = self._probe(
                router, search.of(again), queries[again], k, width, capacity * CAPACITY_GROWTH
            )
            short += [again[position] for position in more]
        return scores, ids, short

    def _probe_once(
        self, router: Router, search: ProbeSearch, queries: Array, k: int, width: int, capacity: int
    ) -> tuple[Array, Array, Array]:
        """Each query's scores, ids and outcome. The scratch is freed on return, before any query is searched again."""
        backend, (ordered, slots, _, probing), batch = self._backend, search, len(queries)
        table, status = ordered.table, backend.pinned_status(batch)
        layout = ProbeLayout(
            backend.target, table.spec, batch, router.lists, len(ordered.pages), k, round_up(slots), capacity,
            table.planes_of(ordered.tiers[-1]), round_up(int(batch * probing.share)),
        )  # fmt: skip
        (scores, ids), stream = backend.new_hits((batch, width)), current_stream(backend.device)
        try:
            for part, run, memory, given, _ in self._passes(router, queries, layout):
                hits = HitArrays(
                    scores.data_ptr() + 4 * part.start * width, ids.data_ptr() + 8 * part.start * width, width
                )
                reports = status.verdicts_at + 4 * part.start, status.reports_at + 4 * part.start
                run.probe(stream, memory, search.of(part), given.data_ptr(), hits, *reports)
        finally:
            backend.wait()
        status.check(batch)
        return scores, ids, status.reports[:batch]

    def _layout(self, router: Router, batch: int) -> ProbeLayout:
        return ProbeLayout(self._backend.target, router.table.spec, batch, router.lists)

    def _passes(
        self, router: Router, queries: Array, layout: ProbeLayout
    ) -> Iterator[tuple[slice, ProbePass, torch.Tensor, torch.Tensor, torch.Tensor]]:
        """Score the lists, a pass at a time. Yields its part of the batch, itself, its scratch, queries and scores."""
        backend, batch = self._backend, len(queries)
        size, stream = cdiv(batch, cdiv(batch, layout.most_queries())), current_stream(backend.device)
        memory, verdicts = None, backend.pinned_status(batch).verdicts_at
        for part in slices(batch, size):
            count = part.stop - part.start
            run = self._pass(
                layout if count == batch else replace(layout, batch=count, members=layout.members * count // batch)
            )
            memory = backend.scratch(stream, run.size) if memory is None else memory
            given = as_float32(queries if count == batch else queries[part], backend.device)
            yield (
                part,
                run,
                memory,
                given,
                run.score_lists(stream, memory, router, given.data_ptr(), verdicts + 4 * part.start),
            )
