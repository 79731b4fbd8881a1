"""Search a table whose vectors, and perhaps its codes too, are off the GPU.

The sketches find the slots with the highest ceilings for each query, and only those vectors are fetched. Their number
is the *depth*. The answer is *settled* if the lowest of those ceilings is below the k-th best score. A query that is
not settled looks deeper, and in the end has all the vectors streamed past it.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

import numpy as np
import torch
import triton.language as tl

from sluicedb.backends.gpu.dense import hits, masks
from sluicedb.backends.gpu.dense.arguments import HitArrays
from sluicedb.backends.gpu.dense.costs import LAUNCH_NS
from sluicedb.backends.gpu.dense.exact_score import ordered_sums, similarities
from sluicedb.backends.gpu.dense.layout import code_width
from sluicedb.backends.gpu.dense.search import DenseSearch
from sluicedb.backends.gpu.runtime.host_memory import row_runs
from sluicedb.backends.gpu.runtime.launch import F32, I32, I64, Int, Long, Pointer, Variant, current_stream, kernel
from sluicedb.backends.gpu.runtime.transfer import as_float32
from sluicedb.backends.gpu.runtime.vendors import GpuTarget
from sluicedb.backends.gpu.selection.keys import MAX_ROW, NO_KEY, key_row, rank_key
from sluicedb.backends.gpu.selection.topk import top_keys
from sluicedb.backends.protocols.backend import (
    RUN_BYTES,
    OffloadMode,
    Plan,
    QueryFilter,
    RangeResult,
    RepeatableSearch,
    SearchJob,
    Table,
    round_up,
)
from sluicedb.core.arrays import Array, to_numpy
from sluicedb.core.bounds import PCA_TIERS, Tier
from sluicedb.core.checks import DISTANCES
from sluicedb.core.ranking import FlatHits
from sluicedb.core.sizes import cdiv
from sluicedb.core.vectors import VectorSpec

LINK_BYTES_PER_NS = 45  # from pinned memory to the GPU
GATHERED_BYTES_PER_NS = 5  # by the host
KEYS_AT_ONCE = RUN_BYTES // 64
DEEPER = 8  # how many times deeper an unsettled query looks next
SKETCHES = (*PCA_TIERS, Tier.INT4, Tier.INT8)


class OffloadSearch(DenseSearch):
    """Adds to `DenseSearch` the plans that fetch from outside the GPU's memory."""

    def cost(self, spec: VectorSpec, job: SearchJob, plan: Plan) -> float:
        if not plan.offload:
            return super().cost(spec, job, plan)
        if plan.tier == Tier.EXACT:
            return super().cost(spec, job, plan) + 8 * LAUNCH_NS + job.eligible * spec.row_bytes / GATHERED_BYTES_PER_NS
        if plan.tier not in SKETCHES:
            return max(super().cost(spec, job, plan), job.slots * spec.row_bytes / LINK_BYTES_PER_NS) + 16 * LAUNCH_NS
        depth = min(job.eligible, _first_depth(job.k))
        streaming = job.slots * code_width(spec.dim, plan.tier) if plan.offload == OffloadMode.CODES_TOO else 0
        screening = max(super().cost(spec, job._replace(k=depth), plan), streaming / LINK_BYTES_PER_NS)
        return screening + 16 * LAUNCH_NS + job.batch * depth * spec.row_bytes / LINK_BYTES_PER_NS

    def search(
        self, table: Table, allowed: Array | None, queries: Array, job: SearchJob, plan: Plan, shape: tuple[int, ...],
        watch: bool, each: QueryFilter | None = None,
    ) -> tuple[Array, Array, float | None]:  # fmt: skip
        if not plan.offload:
            return super().search(table, allowed, queries, job, plan, shape, watch, each)
        scores, ids = self.new_hits(shape)
        depth = table.fetch_depths.get(job.k, _first_depth(job.k))
        step, passed = max(1, min(KEYS_AT_ONCE // depth, KEYS_AT_ONCE * 4 // table.spec.dim)), 0.0
        try:
            for start in range(0, job.batch, step):
                some = as_float32(queries[start : start + step], self.device)
                own = each and each.of(slice(start, start + step))
                keys, count = self._settle(table, allowed, own, some, job._replace(batch=len(some)), plan, depth)
                self._unpack(table, keys, scores[start:], ids[start:])
                passed += count * len(some)
        finally:
            self.wait()
        return scores, ids, passed / job.batch

    def rerank(self, table: Table, queries: Array, slots: Array, k: int) -> tuple[Array, Array]:
        candidates = torch.where(slots < 0, NO_KEY.value, MAX_ROW.value - slots).contiguous()
        keys = _exact_keys(self.target, table, as_float32(queries, self.device), candidates, query_of=None)
        scores, ids = self.new_hits((len(slots), k))
        self._unpack(table, top_keys(self.target, keys, k), scores, ids)
        self.wait()
        return scores, ids

    def collect(
        self, table: Table, allowed: Array | None, queries: Array, job: SearchJob, plan: Plan, capacity: int
    ) -> RangeResult:
        """If the candidates overflow the capacity, `total` counts them and not the hits, which may be fewer.

        In a sketch's tier, the pieces give slots whose ceilings reach the threshold. `MAX_ROW - slot` is a key that
        names such a slot, from which its exact key is computed.
        """
        if not plan.offload:
            return super().collect(table, allowed, queries, job, plan, capacity)
        assert job.threshold is not None
        queries, found, total, passed = as_float32(queries, self.device), [], 0, 0.0
        for first, piece, mask, part in self._pieces(table, allowed, job, plan.tier):
            result = super().collect(piece, mask, queries, part, _piece_plan(plan, part), max(0, capacity - total))
            some, total, passed = result.hits, total + result.total, passed + result.candidates
            ids = some.ids + (first if plan.tier in SKETCHES else 0)
            found.append((some.queries.clone(), some.scores.clone(), ids))  # views would keep whole buffers alive
        query_of, scores, ids = map(torch.cat, zip(*found, strict=True))
        if plan.tier not in SKETCHES or not 0 < total <= capacity:
            return RangeResult(FlatHits(query_of, scores, ids), total, passed)
        self._unpack(table, _exact_keys(self.target, table, queries, MAX_ROW.value - ids, query_of)[None], scores, ids)
        hit = ((-scores if table.spec.metric in DISTANCES else scores) >= job.threshold).nonzero()[:, 0]
        return RangeResult(FlatHits(query_of, scores, ids).take(hit), len(hit), passed)

    def repeatable(self, table: Table, job: SearchJob, plan: Plan) -> RepeatableSearch:
        """With no host to settle an answer, the usual kernels read each candidate group from pinned memory."""
        if plan.offload:
            table.vectors.data_ptr()  # which raises for vectors in a file
            unsketched = Tier.BITS if table.spec.metric == "hamming" else Tier.FLOAT
            tier = next((tier for tier in (Tier.INT8, Tier.BYTES) if tier in table.sketches), unsketched)
            plan = Plan(tier, min(job.eligible, 5 * job.k))
        return super().repeatable(table, job, plan)

    def scores(self, table: Table, slots: int, allowed: Array | None, queries: Array, out: Array) -> None:
        if table.vectors_on == "device":
            return super().scores(table, slots, allowed, queries, out)
        queries = as_float32(queries, self.device)
        for _, piece, mask, part in self._pieces(table, allowed, SearchJob(slots, slots, len(queries), 1), Tier.FLOAT):
            super().scores(piece, part.slots, mask, queries, out)

    def _settle(
        self, table: Table, allowed: Array | None, each: QueryFilter | None, queries: torch.Tensor, job: SearchJob,
        plan: Plan, depth: int,
    ) -> tuple[torch.Tensor, float]:  # fmt: skip
        """Each query's best keys, in order, and the mean number of rows that passed the screen."""
        if plan.tier not in SKETCHES:
            keys, pieces = self._best_keys(table, allowed, each, queries, job, plan)
            return top_keys(self.target, keys, job.k), self._mean_candidates(job, pieces)
        keys, needed, passed = self._search_to_depth(table, allowed, each, queries, job, plan, depth)
        unsettled = np.flatnonzero(needed >= depth)
        while len(unsettled) and depth < job.eligible:
            depth = round_up(depth * DEEPER)
            streaming = 4 * len(unsettled) * depth > job.slots or depth > max(KEYS_AT_ONCE, 64 * job.k)
            step = len(unsettled) if streaming else max(1, KEYS_AT_ONCE // depth)
            for some in np.split(unsettled, range(step, len(unsettled), step)):
                at, part = torch.as_tensor(some, device=self.device), job._replace(batch=len(some))
                given = table, allowed, each and each.of(at), queries[at], part
                if streaming:
                    keys[at] = self._settle(*given, Plan(Tier.FLOAT, 2 * job.k), depth)[0]
                else:
                    keys[at], needed[some], _ = self._search_to_depth(*given, plan, depth)
            unsettled = unsettled[needed[unsettled] >= depth]
        _update_depth(table, job.k, needed)
        return keys, passed

    def _search_to_depth(
        self, table: Table, allowed: Array | None, each: QueryFilter | None, queries: torch.Tensor, job: SearchJob,
        plan: Plan, depth: int,
    ) -> tuple[torch.Tensor, Array, float]:  # fmt: skip
        """Each query's best k keys among `depth` candidates, the depth that it needed, and the mean that passed.

        The depth needed is how many candidates have a ceiling that reaches the k-th best score.

        Clearing the lower 32 bits of the k-th key, which hold its row, gives the lowest key with that score.
        """
        deep = job._replace(k=min(depth, job.eligible))
        candidates, pieces = self._best_keys(table, allowed, each, queries, deep, plan)
        keys = top_keys(self.target, _exact_keys(self.target, table, queries, candidates, query_of=None), job.k)
        needed = to_numpy((candidates >= (keys[:, -1:] & -(2**32)).clamp(min=NO_KEY.value + 1)).sum(1))
        return keys, needed, self._mean_candidates(deep, pieces)

    def _best_keys(
        self, table: Table, allowed: Array | None, each: QueryFilter | None, queries: torch.Tensor, job: SearchJob,
        plan: Plan,
    ) -> tuple[torch.Tensor, int]:  # fmt: skip
        """The best k keys of all pieces, in no order, and the number of pieces. In a sketch's tier, keys name slots.

        A piece numbers its slots from 0. A key holds its slot inverted, so subtracting the piece's `first` slot from
        the key adds it to the slot.
        """
        found: list[torch.Tensor] = []
        pieces = 0
        for first, piece, mask, part in self._pieces(table, allowed, job, plan.tier):
            keys = self.select(piece, mask, queries, part, _piece_plan(plan, part), each)
            found.append((keys - first).clamp_(min=NO_KEY.value) if first and plan.tier in SKETCHES else keys)
            pieces += 1
            if len(found) > 1 and sum(one.shape[1] for one in found) >= 2 * job.k:
                found = [top_keys(self.target, torch.cat(found, 1), job.k)]
        return found[0] if len(found) == 1 else top_keys(self.target, torch.cat(found, 1), job.k), pieces

    def _pieces(
        self, table: Table, allowed: Array | None, job: SearchJob, tier: Tier
    ) -> Iterator[tuple[int, Table, Array | None, SearchJob]]:
        """Split a table into pieces that have on the GPU what a tier reads. Yields first slot, piece, mask and job."""

        def sized(count: int) -> SearchJob:
            return job._replace(slots=count, eligible=count, k=min(job.k, count))

        if tier in SKETCHES and table.codes_on == "device":
            yield 0, table, allowed, job
        elif tier == Tier.EXACT:
            if allowed is None:
                listed = torch.arange(job.slots, device=self.device)
            else:
                listed = masks.allowed_list(current_stream(self.device), allowed, job.slots, job.eligible)
            for part in row_runs(0, job.eligible, table.spec.row_bytes):
                at = listed[part]
                yield 0, replace(table, vectors=table.vectors[at], rows=table.rows[at]), None, sized(len(at))
        else:
            sketch = table.sketches.get(tier)
            for part, rows in (sketch.codes if sketch and tier in SKETCHES else table.vectors).stream_runs(job.slots):
                rest = slice(part.start, None)
                piece = replace(table, vectors=rows, norms=table.norms[rest], rows=table.rows[rest])
                if sketch:
                    run = replace(sketch, codes=rows, scale=sketch.scale[rest], error=sketch.error[rest])
                    piece = replace(piece, bias=table.bias[rest], sketches={tier: run})
                yield part.start, piece, None if allowed is None else allowed[rest], sized(part.stop - part.start)

    def _mean_candidates(self, job: SearchJob, pieces: int) -> float:
        """Wait for the kernels, and estimate the candidates of a query from the last piece's. Raises BadQuery."""
        self.wait()
        status = self.pinned_status(job.batch)
        status.check(job.batch)
        return status.candidates(job.batch) * pieces + job.k

    def _unpack(self, table: Table, keys: torch.Tensor, scores: torch.Tensor, ids: torch.Tensor) -> None:
        """Write `keys` [batch, k] as hits."""
        batch, k = keys.shape
        runs = cdiv(k, hits.RUN.value)
        for start in range(0, batch, 2**15):  # a grid's second axis is short
            launch = hits.unpack.variant(METRIC=table.spec.metric).bind(runs, min(2**15, batch - start))
            out = HitArrays(scores[start:].data_ptr(), ids[start:].data_ptr(), ids.shape[-1])
            launch(current_stream(self.device), keys=keys[start:].data_ptr(), stride=k, k=k, hits=out)


def _piece_plan(plan: Plan, job: SearchJob) -> Plan:
    """The plan for one piece of a table."""
    return Plan(plan.tier, min(plan.candidates, job.eligible), OffloadMode(plan.tier in SKETCHES), plan.planes)


def _first_depth(k: int) -> int:
    """The depth for a table's first search with this k."""
    return round_up(min(8 * k + 32, 3 * k + 1024))


def _update_depth(table: Table, k: int, needed: Array) -> None:
    """Make later searches go a little deeper than this one's usual queries had to, or slowly less deep than before.

    The depth aims a quarter above the deepest query, or above four times the median if that is less. It
    falls to a lower aim by a quarter of the way each time, on a logarithmic scale.
    """
    wanted = 1.25 * min(needed.max(), 4 * np.median(needed), 64 * k + 4096) + 24
    before = table.fetch_depths.get(k, _first_depth(k))
    if len(table.fetch_depths) > 1024:
        table.fetch_depths.clear()
    table.fetch_depths[k] = round_up(int(max(wanted, wanted**0.25 * before**0.75)))


@kernel(unaligned=("queries", "candidates", "query_of", "keys"))
def score_candidates(
    vectors: Pointer, gathered: Int, rows: I32, queries: F32, candidates: I64, query_of: I32, first: Long, each: Long,
    count: Long, keys: I64, DIM: tl.constexpr, METRIC: tl.constexpr, ROWS: tl.constexpr,
) -> None:  # fmt: skip
    """Turn `candidates` [count], whose keys name slots, into the `keys` [count] of their rows and exact scores.

    `vectors` holds every slot or, if `gathered`, just the candidates. These are numbered from `first`, and each query
    has `each` of them in turn. If `each` is 0, `query_of` [count] has each candidate's query.
    """
    at = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    candidate = tl.load(candidates + at, at < count, NO_KEY)
    live, slot = candidate != NO_KEY, key_row(candidate)
    listed_query = tl.load(query_of + at, tl.where(each > 0, False, live), 0)
    q = tl.where(each > 0, (first + at) // tl.maximum(each, 1), listed_query)
    query = queries + tl.where(live, q, 0) * DIM
    squares = ordered_sums(query, live, query, DIM, "")[1]
    starts = vectors + tl.where(gathered != 0, at, slot) * DIM
    similarity = similarities(starts, live, query[:, None], squares, DIM, METRIC)
    tl.store(keys + at, tl.where(live, rank_key(similarity, tl.load(rows + slot, live, 0)), NO_KEY), at < count)


def _exact_keys(
    target: GpuTarget, table: Table, queries: torch.Tensor, candidates: torch.Tensor, query_of: torch.Tensor | None
) -> torch.Tensor:
    """The exact keys of `candidates` [queries, n], or of a flat list with the int32 index of each one's query.

    Kernels read pinned vectors where they are. Those in a file are gathered by the host, a run at a time.

    The host reads each slot from its key as `key_row` does, by inverting the low 31 bits.
    """
    keys, listed, variant = torch.empty_like(candidates), candidates.view(-1), _scoring_variant(target, table.spec)
    gathered = table.vectors_on != "device" and table.vectors.address is None
    for part in row_runs(0, len(listed), table.spec.row_bytes if gathered else 1):
        vectors, count = table.vectors, part.stop - part.start
        if gathered:
            vectors = vectors[torch.where(listed[part] == NO_KEY.value, 0, ~listed[part] & (2**31 - 1))]
        variant.bind(cdiv(count, target.rows_scored))(
            current_stream(keys.device), vectors=vectors.data_ptr(), gathered=int(gathered), rows=table.rows.data_ptr(),
            queries=queries.data_ptr(), candidates=listed[part].data_ptr(), first=part.start, count=count,
            query_of=(table.rows if query_of is None else query_of[part]).data_ptr(),
            each=candidates.shape[1] if query_of is None else 0, keys=keys.data_ptr() + 8 * part.start,
        )  # fmt: skip
    return keys


def _scoring_variant(target: GpuTarget, spec: VectorSpec) -> Variant:
    rows = target.rows_scored
    return score_candidates.variant(vectors=spec.dtype, DIM=spec.dim, METRIC=spec.metric, ROWS=rows, warps=8)


def variants(target: GpuTarget) -> Iterator[Variant]:
    yield _scoring_variant(target, VectorSpec(384, "l2", "float16"))
    yield _scoring_variant(target, VectorSpec(48, "hamming", "uint8"))
