"""Launch the kernels of a sparse search in bounded scratch: locate tiles in the lists, screen them, sum, and select."""

import functools
import itertools
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch

from sluicedb.backends.gpu.backend import GpuBackend
from sluicedb.backends.gpu.postings.exact import TileCandidates, sum_tiles, unpack_keys
from sluicedb.backends.gpu.postings.planning import QUERY_FIELDS, TERM_FIELDS, fill_plan
from sluicedb.backends.gpu.postings.screen import raise_thresholds, screen_tiles
from sluicedb.backends.gpu.postings.tiles import SPAN, QueryTerms, SegmentArrays, TileQueue, locate
from sluicedb.backends.gpu.runtime.launch import Launch, Variant, current_stream
from sluicedb.backends.gpu.runtime.vendors import GpuTarget
from sluicedb.backends.gpu.selection.keys import NO_KEY
from sluicedb.backends.gpu.selection.topk import top_keys
from sluicedb.backends.protocols.backend import round_up
from sluicedb.backends.protocols.postings import SegmentScan, SparseJob
from sluicedb.core.arrays import Array
from sluicedb.core.sizes import cdiv, slices

MAX_KEYS = 2**23  # candidates that may wait for a selection
MAX_OFFSETS = 2**22  # positions of tiles in lists that are held at once
MAX_QUERIES = 1024  # in a sub-batch
MIN_LOCATED_TILES = 1024  # a sub-batch is small enough for so many tiles to be located at once
TILES_PER_HIT = 3  # with fewer, too many tiles would pass a screen for it to pay
RAISE_THRESHOLDS, UNPACK_KEYS = raise_thresholds.variant(), unpack_keys.variant()


class TileKernelConfig(NamedTuple):
    """How the screen, or the exact sum, is compiled and launched."""

    block: int  # postings that a program takes at a time
    warps: int
    per_unit: int  # programs that share a multiprocessor
    registers: int | None = None


class PostingsConfig(NamedTuple):
    """The sizes of the sparse kernels on one kind of GPU."""

    tile: int  # rows
    screen: TileKernelConfig
    exact: TileKernelConfig

    def max_lanes(self, k: int) -> int:
        """The most lanes whose keys one tile adds to a query's candidates."""
        return min(self.exact.block, k + k // 4)

    def keys_per_tile(self, k: int) -> int:
        """The most candidates that one tile gives a query."""
        return self.max_lanes(k) * (self.tile // self.exact.block)

    def sums_size(self, target: GpuTarget) -> int:
        """How many float64 hold the sums of all the programs of either kernel."""
        return max(cdiv(self.screen.per_unit, 2), self.exact.per_unit) * target.units * self.tile


@functools.cache
def postings_config(target: GpuTarget) -> PostingsConfig:
    if target.family == "interpreter":
        return PostingsConfig(tile=512, screen=TileKernelConfig(256, 4, 2), exact=TileKernelConfig(256, 4, 2))
    if target.family == "sm_90":  # the sums of all programs should stay within half of the L2 cache
        return PostingsConfig(tile=4096, screen=TileKernelConfig(128, 4, 8, 64), exact=TileKernelConfig(512, 4, 6, 80))
    return PostingsConfig(tile=2048, screen=TileKernelConfig(256, 4, 4), exact=TileKernelConfig(512, 4, 4))


def search(backend: GpuBackend, scans: list[SegmentScan], job: SparseJob) -> tuple[Array, Array]:
    """`PostingsKernels.search`. The batch is split into sub-batches that each fit the scratch."""
    batch, k, device, config = len(job.pointers) - 1, job.k, backend.device, postings_config(backend.target)
    scans = [scan if scan.eligible is None else scan._replace(eligible=scan.eligible.contiguous()) for scan in scans]
    scores = ids = None
    for some in slices(batch, _sub_batch_size(config, scans, job)):
        best = SubBatchSearch(backend, scans, job, some).run()
        if scores is None or ids is None:  # only now, while the GPU is busy
            scores, ids = backend.empty((batch, k), "float32"), backend.empty((batch, k), "int64")
        _bind(UNPACK_KEYS, cdiv(best.numel(), SPAN.value), device)(
            current_stream(device), best=best.data_ptr(), size=best.numel(),
            scores=scores.data_ptr() + 4 * some.start * k, ids=ids.data_ptr() + 8 * some.start * k,
        )  # fmt: skip
    backend.wait()  # after this, a writer on another stream may free the lists
    return scores, ids


def _sub_batch_size(config: PostingsConfig, scans: list[SegmentScan], job: SparseJob) -> int:
    """How many queries to search at a time, so that their offsets and their candidates fit the scratch.

    A tile takes an offset for each term of a query, and two bounds. Each query is left space for 16 times k and one
    tile's candidates.
    """
    tiles = sum(cdiv(scan.lists.host.row_count, config.tile) for scan in scans)
    offsets = min(tiles + 1, MIN_LOCATED_TILES) * (cdiv(len(job.weights), len(job.pointers) - 1) + 2)
    return max(1, min(MAX_QUERIES, MAX_OFFSETS // offsets, MAX_KEYS // (16 * (job.k + config.keys_per_tile(job.k)))))


class SubBatchSearch:
    """The search of a slice of a job's queries in all segments. It runs once.

    Each query has `_capacity` places for candidates, and one tile adds at most `_per_tile`. Tiles are summed in runs
    that cannot overflow those places, and `_reclaim` frees places between runs.
    """

    def __init__(self, backend: GpuBackend, scans: list[SegmentScan], job: SparseJob, some: slice) -> None:
        config = self._config = postings_config(backend.target)
        self._backend, self._scans = backend, scans
        self._k, self._queries = k, queries = job.k, some.stop - some.start
        self._tiles = [cdiv(scan.lists.host.row_count, config.tile) for scan in scans]
        arrays = _host_arrays(scans, job, some)
        self._uploaded = torch.from_numpy(np.concatenate(arrays)).to(backend.device)
        addresses = itertools.accumulate((array.nbytes for array in arrays[:-1]), initial=self._uploaded.data_ptr())
        self._counts, self._thresholds, self._claims, length_norm, pointers, weights, *self._plans = addresses
        terms = int(job.pointers[some.stop] - job.pointers[some.start])
        self._batch = QueryTerms(pointers, weights, length_norm, queries, terms)
        self._claimed, self._per_tile = 0, config.keys_per_tile(k)
        max_tiles = max(cdiv(k, self._per_tile), (MAX_KEYS // queries - k) // self._per_tile)
        self._capacity = 16 * cdiv(round_up(k + min(max_tiles, sum(self._tiles)) * self._per_tile), 16)
        self._free_tiles = self._capacity // self._per_tile  # how many more tiles' candidates are sure to fit

    def run(self) -> Array:
        """Return each query's best keys, [queries, k]. It takes as many tiles at a time as can be located.

        The scratch holds, in items of 8 bytes: the programs' sums, the upper bounds [step, queries], the lower bounds
        [queries, step], and the offsets [step + 1, terms].
        """
        config, batch, device, k = self._config, self._batch, self._backend.device, self._k
        per_tile, size = batch.terms + 2 * batch.queries, config.sums_size(self._backend.target)
        step = max(1, min(max(self._tiles), MAX_OFFSETS // per_tile - 1))
        scratch = torch.empty(size + (step + 1) * per_tile, dtype=torch.int64, device=device)
        sums, stream = scratch.data_ptr(), current_stream(device)
        bounds, lower_bounds, offsets = (sums + 8 * (size + at * step * batch.queries) for at in range(3))
        for scan, total, plan in zip(self._scans, self._tiles, self._plans, strict=True):
            segment, sketch = _segment_arrays(scan), scan.lists.sketch
            locating, screening, summing = _variants(config, text=bool(len(scan.lists.host.lengths)))
            for start in range(0, total if batch.terms else 0, step):
                tiles = min(step, total - start)
                _bind(locating, batch.terms * (tiles // SPAN.value + 1), device)(
                    stream, rows=segment.rows, plan=plan, terms=batch.terms, first_tile=start, tiles=tiles,
                    offsets=offsets,
                )  # fmt: skip
                if screened := int(tiles >= TILES_PER_HIT * k):
                    launch, queue = self._enqueue(screening, config.screen, start, tiles, offsets, bounds)
                    launch(
                        stream, segment=segment, batch=batch, queue=queue, scratch=sums, aligned_scratch=sums,
                        lower_bounds=lower_bounds, plan=plan, sketch=sketch.data_ptr() or sums, stride=sketch.shape[1],
                    )  # fmt: skip
                    if tiles >= k:
                        launch = _bind(RAISE_THRESHOLDS, batch.queries, device)
                        launch(stream, lower_bounds=lower_bounds, size=tiles, k=k, thresholds=self._thresholds)
                for done, some in self._fitting_runs(tiles):
                    run_offsets, run_bounds = offsets + 8 * done * batch.terms, bounds + 8 * done * batch.queries
                    launch, queue = self._enqueue(summing, config.exact, start + done, some, run_offsets, run_bounds)
                    out = self._candidates()
                    launch(stream, segment=segment, batch=batch, queue=queue, scratch=sums, screened=screened, out=out)
        return self._select()

    @functools.cached_property
    def _keys(self) -> Array:
        """All queries' candidates, and then all their lanes. It is made on first use, by when the GPU is busy."""
        size = self._queries * (self._capacity + self._config.exact.block)
        return torch.full((size,), NO_KEY.value, dtype=torch.int64, device=self._backend.device)

    def _candidates(self) -> TileCandidates:
        keys, k, capacity = self._keys.data_ptr(), self._k, self._capacity
        lanes = keys + 8 * self._queries * capacity
        return TileCandidates(k, self._config.max_lanes(k), lanes, self._thresholds, self._counts, keys, capacity)

    def _enqueue(
        self, variant: Variant, config: TileKernelConfig, first_tile: int, tiles: int, offsets: int, bounds: int
    ) -> tuple[Launch, TileQueue]:
        """Prepare the next launch of a kernel whose programs claim pairs, and the queue that it must be given."""
        pairs, queue = tiles * self._queries, TileQueue(self._claims, self._claimed, offsets, first_tile, tiles, bounds)
        programs = min(pairs, config.per_unit * self._backend.target.units)
        self._claimed += pairs + programs  # each program's last claim fails
        return _bind(variant, programs, self._backend.device), queue

    def _fitting_runs(self, tiles: int) -> Iterator[tuple[int, int]]:
        """Split tiles into runs whose candidates are sure to fit, and yield the start and size of each."""
        done = 0
        while done < tiles:
            self._free_tiles = self._free_tiles or self._reclaim()
            some = min(tiles - done, self._free_tiles)
            yield done, some
            done, self._free_tiles = done + some, self._free_tiles - some

    def _reclaim(self) -> int:
        """Return how many more tiles are sure to fit, going by the real counts of candidates. This waits for the GPU.

        Few tiles give as many candidates as they might. Once there are many, keep the best k and raise the thresholds.

        The counts and the thresholds are the first two arrays of `_host_arrays`.
        """
        queries, k, capacity = self._queries, self._k, self._capacity
        counts, thresholds = self._uploaded[:queries], self._uploaded[queries : 2 * queries]
        filled = int(counts.max())
        if filled > min(4 * k, capacity - self._per_tile):
            best, filled = self._select(), k
            self._keys[: queries * capacity].fill_(NO_KEY.value).view(queries, capacity)[:, :k] = best
            counts.fill_(k)
            thresholds.clamp_(min=best[:, -1])
        return (capacity - filled) // self._per_tile

    def _select(self) -> Array:
        """Each query's best k candidates so far, highest first."""
        candidates = self._keys.as_strided((self._queries, self._capacity), (self._capacity, 1))
        return top_keys(self._backend.target, candidates, self._k)


def _host_arrays(scans: list[SegmentScan], job: SparseJob, some: slice) -> list[Array]:
    """All that the kernels need to know of some queries, as int64 arrays that go to the device in one copy.

    They are the counts of candidates, the thresholds, the counter of claims, the arrays of `QueryTerms`, and then a
    plan for each segment.
    """
    pointers, queries = job.pointers[some.start : some.stop + 1], some.stop - some.start
    terms = slice(pointers[0], pointers[-1])
    pointers, weights = pointers - pointers[0], job.weights[terms]
    arrays: list[Array] = [np.zeros(queries, np.int64), np.full(queries, NO_KEY.value), np.zeros(1, np.int64)]
    arrays += np.array(job.length_norm).view(np.int64), pointers, weights.view(np.int64)
    for lists, _, _, list_ids in scans:
        plan, host = np.zeros(TERM_FIELDS * len(weights) + QUERY_FIELDS * queries, np.int64), lists.host
        fill_plan(
            host.starts, host.extremes, bool(len(host.lengths)), lists.columns, lists.steps, list_ids[terms], pointers,
            weights, plan, plan.view(np.float64),
        )  # fmt: skip
        arrays.append(plan)
    return arrays


def _segment_arrays(scan: SegmentScan) -> SegmentArrays:
    lists, mask, rows = scan.lists, scan.eligible, scan.lists.rows.data_ptr()
    return SegmentArrays(
        rows=rows, data=lists.values.data_ptr(), lengths=lists.lengths.data_ptr() or rows,
        eligible=rows if mask is None else mask.data_ptr(), masked=int(mask is not None),
        row_count=lists.host.row_count, first_id=scan.first_id,
    )  # fmt: skip


@functools.lru_cache(1024)
def _bind(variant: Variant, programs: int, device: torch.device) -> Launch:
    """A cached launch. It is bound to the current device, so `device` is part of the key."""
    return variant.bind(programs)


@functools.cache
def _variants(config: PostingsConfig, text: bool) -> tuple[Variant, ...]:
    """The kernels that locate, screen and sum the tiles of vectors or of texts."""
    screen, exact = (
        kernel.variant(TEXT=text, TILE=config.tile, BLOCK=own.block, warps=own.warps, registers=own.registers)
        for kernel, own in ((screen_tiles, config.screen), (sum_tiles, config.exact))
    )
    return locate.variant(TILE=config.tile, warps=2), screen, exact


def variants(target: GpuTarget) -> Iterator[Variant]:
    """Every variant of the sparse search's kernels, for compiling without a GPU."""
    config = postings_config(target)
    yield from (*_variants(config, text=False), *_variants(config, text=True), RAISE_THRESHOLDS, UNPACK_KEYS)
