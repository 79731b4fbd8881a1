"""Bind the kernels of a layout once, and launch them for each pass."""

import functools
import itertools
import math
from dataclasses import replace
from typing import NamedTuple

import torch

from sluicedb.backends.gpu.dense import arguments as fields
from sluicedb.backends.gpu.dense.arguments import (
    CandidateList,
    GroupBounds,
    HitArrays,
    KeptKeys,
    QueryState,
    centring_of,
    projection_of,
    table_arrays,
)
from sluicedb.backends.gpu.dense.masks import slot_filter
from sluicedb.backends.gpu.partition import rounds
from sluicedb.backends.gpu.partition.arguments import LEVEL, Members, Pages, Routes
from sluicedb.backends.gpu.partition.layout import ProbeLayout, ScratchParts
from sluicedb.backends.gpu.runtime.launch import load_ahead
from sluicedb.backends.protocols.backend import RUN_BYTES, Table
from sluicedb.backends.protocols.partition import OrderedSketch, Probing, Router, Routing
from sluicedb.core.bounds import Tier


class ProbeSearch(NamedTuple):
    """What every pass of one search uses, beyond the router."""

    ordered: OrderedSketch
    slots: int
    allowed: torch.Tensor | None
    probing: Probing


class PassScratch:
    """The groups of arguments that point into a pass's scratch, if that starts at the address `base`."""

    def __init__(self, layout: ProbeLayout, offsets: ScratchParts, base: int) -> None:
        at = self.at = ScratchParts(*(base + offset for offset in offsets))
        self.queries = QueryState(at.components, at.quantised, at.terms, at.factors, at.counts)
        self.routed = QueryState(
            at.components, at.routed_quantised, at.routed_terms, at.routed_factors, at.routed_counts
        )
        self.scores = GroupBounds(at.scores, layout.stride, layout.lists, 0, 0)
        capacity = layout.batch if layout.pages else 0
        self.first = Members(at.members, capacity, at.first_counts)
        self.second = Members(at.members, capacity, at.second_counts)
        self.candidates = CandidateList(at.candidates, layout.capacity)
        self.kept = KeptKeys(at.kept, layout.capacity // 2)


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
        )  # fmt: skip
        return self._view(memory, "scores", torch.int32, layout.stride)[:, : layout.lists]

    def routing(self, stream: int, memory: torch.Tensor, scores: torch.Tensor, probing: Probing) -> Routing:
        """After `score_lists`, find the levels. The scores and levels are ordered int32."""
        scratch = self._scratch_at(memory.data_ptr())
        routes = self._routes(scratch, probing)
        self._launch["start"](
            stream, queries=scratch.routed, routes=routes, members=scratch.first, floors=0, has_floors=0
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
        launch["start"](stream, queries=state, routes=routes, members=scratch.first, **given)
        lists = {"queries": state, "candidates": scratch.candidates, "kept": scratch.kept}
        scanned = lists | {
            "sketch": Pages(ordered.pages.data_ptr(), ordered.slots.data_ptr(), slots, *codes),
            "terms": table_arrays(replace(table, vectors=table.norms), Tier.INT8, with_vectors=False),
            "allowed": slot_filter(allowed, base),
            "query_codes": at.pca_codes if table.pca else at.quantised,
        }
        select = functools.partial(
            launch["select"], stream, routes=routes, members=scratch.second, hits=hits, reports=reports, **lists
        )
        launch["peaks"](stream, members=scratch.first, **scanned)
        select(stage=rounds.PEAKS.value)
        self._score(stream, memory, ordered)
        select(stage=rounds.SEEDS.value)
        for name, members, stage in (
            ("first", scratch.first, rounds.FIRST_ROUND),
            ("second", scratch.second, rounds.SECOND_ROUND),
        ):
            launch[name](stream, members=members, **scanned)
            self._score(stream, memory, ordered)
            select(stage=stage.value)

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

    def _score(self, stream: int, memory: torch.Tensor, ordered: OrderedSketch) -> None:
        """Score the listed candidates. Kernels read pinned vectors where they are, and the host gathers any others."""
        table, scratch, capacity = ordered.table, self._scratch_at(memory.data_ptr()), self.layout.capacity
        launch = functools.partial(
            self._launch["score"], stream, queries=scratch.queries, candidates=scratch.candidates, kept=scratch.kept
        )
        if table.vectors_on != "disk":
            launch(table=table_arrays(table, Tier.EXACT), slots=ordered.slots.data_ptr(), begin=0, end=capacity)
            return
        counts = self._view(memory, "counts", torch.int32, fields.FIELDS.value)[:, fields.CANDIDATES.value, None]
        counts, positions = counts * (counts <= capacity), self._view(memory, "candidates", torch.int32, capacity)
        step = max(1, RUN_BYTES // (self.layout.batch * table.spec.row_bytes))
        for begin in range(0, int(counts.max()), step):
            some = positions[:, begin : begin + step]
            listed = (torch.arange(begin, begin + some.shape[1], device=some.device) < counts) & (some >= 0)
            slots, places = ordered.slots[some[listed]].unique(return_inverse=True)
            if len(slots):
                fetched, places = (
                    replace(table, vectors=table.vectors[slots.long()], rows=table.rows[slots]),
                    places.int(),
                )
                some[listed] = torch.arange(len(places), dtype=torch.int32, device=some.device)
                launch(table=table_arrays(fetched, Tier.EXACT), slots=places.data_ptr(), begin=begin, end=begin + step)

    def _view(self, memory: torch.Tensor, part: str, kind: torch.dtype, width: int) -> torch.Tensor:
        """One part of the scratch, as [batch, width]."""
        start = getattr(self._offsets, part)
        return memory[start : start + self.layout.batch * width * kind.itemsize].view(kind).view(-1, width)
