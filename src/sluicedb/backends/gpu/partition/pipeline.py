"""Bind the kernels of a layout once, and launch them for each pass."""

import functools
import itertools
import math
from dataclasses import replace
from typing import NamedTuple

import torch

from sluicedb.backends.gpu.dense import arguments as fields
from sluicedb.backends.gpu.dense.arguments import (
    GroupBounds,
    HitArrays,
    KeptKeys,
    QueryState,
    centring_of,
    projection_of,
    table_arrays,
)
from sluicedb.backends.gpu.dense.masks import slot_filter
from sluicedb.backends.gpu.dense.query_filters.scan_tags import ScanTags
from sluicedb.backends.gpu.partition import rounds
from sluicedb.backends.gpu.partition.arguments import LEVEL, Bitmaps, Candidates, Members, Pages, Routes, Tasks
from sluicedb.backends.gpu.partition.layout import TOTAL_BYTES, ProbeLayout, ScratchParts
from sluicedb.backends.gpu.runtime.launch import load_ahead
from sluicedb.backends.protocols.backend import RUN_BYTES, Table
from sluicedb.backends.protocols.partition import OrderedSketch, Probing, Router, Routing
from sluicedb.core.bounds import Tier
from sluicedb.core.sizes import cdiv, slices


class ProbeSearch(NamedTuple):
    """What every pass of one search uses, beyond the router."""

    ordered: OrderedSketch
    slots: int
    allowed: torch.Tensor | None
    probing: Probing

    def of(self, queries: slice | list[int]) -> "ProbeSearch":
        """The same search, for some of its queries."""
        floors = self.probing.floors
        return self if floors is None else self._replace(probing=self.probing._replace(floors=floors[queries]))


class Round(NamedTuple):
    """The rounds take turns in the same memory, but have counters of their own."""

    members: Members
    tasks: Tasks
    bitmaps: Bitmaps
    candidates: Candidates


class PassScratch:
    """The groups of arguments that point into a pass's scratch, if that starts at the address `base`."""

    def __init__(self, layout: ProbeLayout, offsets: ScratchParts, base: int) -> None:
        at = self.at = ScratchParts(*(base + offset for offset in offsets))
        self.queries = QueryState(at.components, at.quantised, at.terms, at.factors, at.counts)
        self.routed = QueryState(
            at.components, at.routed_quantised, at.routed_terms, at.routed_factors, at.routed_counts
        )
        self.scores = GroupBounds(at.scores, layout.stride, layout.lists, 0, 0)
        capacity, totals = layout.batch if layout.pages else 0, itertools.count(at.totals, TOTAL_BYTES)
        self.seeds, *listed = (Candidates(at.positions, at.owners, layout.candidates, next(totals)) for _ in range(3))
        bitmaps = at.words, at.starts, layout.bitmaps, at.of_queries, layout.most_bitmaps
        self.first, self.second = (
            Round(
                Members(at.members, capacity, counts),
                Tasks(at.tasks, next(totals)),
                Bitmaps(*bitmaps, next(totals)),
                candidates,
            )
            for counts, candidates in zip((at.first_counts, at.second_counts), listed, strict=True)
        )
        self.kept = KeptKeys(at.kept, layout.most_kept)


class ProbePass:
    """The kernels of one layout, bound to the current device. It holds no memory, so threads can share it."""

    def __init__(self, layout: ProbeLayout) -> None:
        *offsets, self.size = itertools.accumulate(layout.sizes, initial=0)
        self.layout, self._offsets, steps = layout, ScratchParts(*offsets), layout.steps()
        self._scratch_at = functools.lru_cache(32)(functools.partial(PassScratch, layout, self._offsets))
        load_ahead((variant for variant, _, _ in steps.values()), ())
        self._launch = {name: variant.bind(*grid, **fixed) for name, (variant, grid, fixed) in steps.items()}

    def score_lists(
        self, stream: int, memory: torch.Tensor, router: Router, queries: int, verdicts: int
    ) -> torch.Tensor:
        """Score the lists for the float32 queries at an address. Returns a view of the scores, as ordered int32."""
        table, scratch, layout = router.table, self._scratch_at(memory.data_ptr()), self.layout
        self._prepare(stream, table, queries, scratch.routed, verdicts)
        self._launch["route"](
            stream, table=table_arrays(table, Tier.INT8, with_vectors=False), queries=scratch.routed,
            allowed=slot_filter(None, memory.data_ptr()), screen=scratch.scores,
            tags=ScanTags(memory.data_ptr(), memory.data_ptr()),
        )  # fmt: skip
        return self._view(memory, "scores", torch.int32, layout.stride)[:, : layout.lists]

    def routing(self, stream: int, memory: torch.Tensor, scores: torch.Tensor, probing: Probing) -> Routing:
        """After `score_lists`, find the levels. The scores and levels are ordered int32."""
        scratch = self._scratch_at(memory.data_ptr())
        routes = self._routes(scratch, probing)
        self._launch["start"](
            stream, queries=scratch.routed, routes=routes, members=scratch.first.members, floors=0, has_floors=0
        )
        levels = self._view(memory, "routed_counts", torch.int32, fields.FIELDS.value)[:, LEVEL.value]
        units = self._view(memory, "routed_terms", torch.float64, fields.FIELDS.value)[:, fields.UNIT.value]
        return Routing(scores, levels, units)

    def probe(
        self, stream: int, memory: torch.Tensor, search: ProbeSearch, queries: int, hits: HitArrays, verdicts: int,
        reports: int,
    ) -> None:  # fmt: skip
        """After `score_lists`, run both rounds. Each query's outcome goes to `reports`."""
        (ordered, slots, allowed, probing), launch, base = search, self._launch, memory.data_ptr()
        table, scratch, floors = ordered.table, self._scratch_at(base), probing.floors
        at, state, routes = scratch.at, scratch.queries, self._routes(scratch, probing)
        memory[self._offsets.first_counts : self.size].zero_()
        self._prepare(stream, table, queries, state, verdicts)
        if table.pca:
            projection = projection_of(table)
            launch["project"](
                stream, queries=state, centring=centring_of(table, Tier.INT8), projection=projection,
                min_similarity=-math.inf, projected=at.projected, codes=at.pca_codes,
            )  # fmt: skip
            codes = table.pca.codes.data_ptr(), projection.plane_bytes, table.pca.outliers.data_ptr()
        else:
            codes = table.sketches[Tier.INT8].codes.data_ptr(), 0, base
        given = {"floors": base if floors is None else floors.data_ptr(), "has_floors": int(floors is not None)}
        first, second = scratch.first, scratch.second
        launch["start"](stream, queries=state, routes=routes, members=first.members, **given)
        sketch = Pages(ordered.pages.data_ptr(), ordered.slots.data_ptr(), slots, *codes)
        scanned = {
            "sketch": sketch, "queries": state, "kept": scratch.kept, "allowed": slot_filter(allowed, base),
            "terms": table_arrays(replace(table, vectors=table.norms), Tier.INT8, with_vectors=False),
            "query_codes": at.pca_codes if table.pca else at.quantised,
        }  # fmt: skip
        select = functools.partial(
            launch["select"], stream, queries=state, routes=routes, members=second.members, candidates=scratch.seeds,
            kept=scratch.kept, hits=hits, reports=reports,
        )  # fmt: skip

        def scan(name: str, of: Round) -> None:
            launch[name](stream, members=of.members, tasks=of.tasks, bitmaps=of.bitmaps, **scanned)

        def search_round(name: str, of: Round) -> None:
            scan(name, of)
            launch["list"](stream, queries=state, bitmaps=of.bitmaps, candidates=of.candidates)
            self._score(stream, memory, ordered, of.candidates)

        launch["plan_first"](stream, sketch=sketch, members=first.members, tasks=first.tasks)
        scan("peaks", first)
        select(stage=rounds.PEAKS.value)
        self._score(stream, memory, ordered, scratch.seeds)
        select(stage=rounds.SEEDS.value)
        search_round("first", first)
        select(stage=rounds.FIRST_ROUND.value)
        launch["plan_second"](stream, sketch=sketch, members=second.members, tasks=second.tasks)
        search_round("second", second)
        select(stage=rounds.SECOND_ROUND.value)

    def _prepare(self, stream: int, table: Table, queries: int, out: QueryState, verdicts: int) -> None:
        centring = centring_of(table, Tier.INT8)
        self._launch["prepare"](
            stream, queries=queries, centring=centring, out=out, min_similarity=-math.inf, verdicts=verdicts
        )

    def _routes(self, scratch: PassScratch, probing: Probing) -> Routes:
        scores = scratch.at.scores, self.layout.stride, self.layout.lists, scratch.at.routed_terms
        sizes, rows, all_sizes, all_rows = probing.first
        first = sizes.data_ptr(), float(rows), all_sizes.data_ptr(), float(all_rows)
        return Routes(*scores, *first, probing.margin, probing.radius)

    def _score(self, stream: int, memory: torch.Tensor, ordered: OrderedSketch, candidates: Candidates) -> None:
        """Score the listed candidates. Kernels read pinned vectors where they are, and the host gathers any others."""
        table, scratch, chunk = ordered.table, self._scratch_at(memory.data_ptr()), self.layout.scoring.rows
        launch = functools.partial(
            self._launch["score"], stream, queries=scratch.queries, candidates=candidates, kept=scratch.kept
        )
        if table.vectors_on != "disk":
            slots = ordered.slots.data_ptr()
            launch(table=table_arrays(table, Tier.EXACT), slots=slots, begin=0, end=candidates.capacity)
            return
        total = int(memory[candidates.total - memory.data_ptr() :][:8].view(torch.int64))
        positions = memory[self._offsets.positions :][: 4 * min(total, candidates.capacity)].view(torch.int32)
        for part in slices(len(positions), cdiv(RUN_BYTES, chunk * table.spec.row_bytes) * chunk):
            some = positions[part]
            slots, places = ordered.slots[some[listed := some >= 0]].unique(return_inverse=True)
            if len(slots):
                fetched = replace(table, vectors=table.vectors[slots.long()], rows=table.rows[slots])
                places = places.int()
                some[listed] = torch.arange(len(places), dtype=torch.int32, device=some.device)
                launch(
                    table=table_arrays(fetched, Tier.EXACT), slots=places.data_ptr(), begin=part.start, end=part.stop
                )

    def _view(self, memory: torch.Tensor, part: str, kind: torch.dtype, width: int) -> torch.Tensor:
        """One part of the scratch, as [batch, width]."""
        start = getattr(self._offsets, part)
        return memory[start : start + self.layout.batch * width * kind.itemsize].view(kind).view(-1, width)
