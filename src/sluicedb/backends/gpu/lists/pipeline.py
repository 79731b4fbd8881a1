"""Lay out the scratch for one pass of a search, bind its kernels once, and launch them."""

import functools
import itertools
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch

from sluicedb.backends.gpu.backend import GpuBackend
from sluicedb.backends.gpu.lists import arguments, kernel_variants
from sluicedb.backends.gpu.lists.arguments import ProbePlan, RowBounds, ShiftedQueries
from sluicedb.backends.gpu.lists.kernel_variants import PAGE, padded_dim
from sluicedb.backends.gpu.lists.select import BLOCK, LANES, SPARE_KEYS, SelectScratch, TopHits
from sluicedb.backends.gpu.runtime.transfer import as_float32
from sluicedb.backends.gpu.runtime.vendors import GpuTarget
from sluicedb.backends.protocols.backend import Order, round_up
from sluicedb.backends.protocols.lists import CodeSpec, DeviceQuantiser
from sluicedb.core.arrays import Array
from sluicedb.core.sizes import cdiv

HIGHEST_FIRST = Order(infinity=0x7F800000, flip=0)  # for float32
PROGRAMS_PER_UNIT = 16  # of the kernels that take one query at a time
PROGRAM_BYTES = 2**26  # the most scratch that those programs have in all
SPECULATIVE_MARGIN = 1.15  # over the pages of a query whose lists are as long as that of the average row
SCANS_PER_UNIT = 256  # enough programs to even out long lists and short ones

HitTensors = tuple[torch.Tensor, torch.Tensor]  # scores and ids


class PreparedQuantiser(NamedTuple):
    """A quantiser's groups of arguments, with the tensors that they point to."""

    arrays: DeviceQuantiser
    centroid_pieces: torch.Tensor
    half_codebooks: torch.Tensor
    quantiser: arguments.QuantiserArrays
    centroids: arguments.CentroidArrays  # the shifted ones, for the coarse search


class ListSearchJob(NamedTuple):
    """The size of a search, apart from its batch. The counts of pages are rounded up."""

    target: GpuTarget
    spec: CodeSpec
    lists: int
    probes: int
    k: int
    filtered: bool
    total_pages: int
    longest_list: int  # in pages
    pages_per_query: int  # of `RowBounds`
    speculative: bool = False  # whether `pages_per_query` is what queries need on average, and not the most they can

    @property
    def query_bytes(self) -> int:
        """The scratch for each query, including that of the coarse search.

        A page takes 2 bytes for each bound and 8 for its source. The coarse search takes 12 bytes for each list, and
        for each probe its record and 48 bytes for the top-k. The query is held as float32 and as float16, with 64 bytes
        of terms.
        """
        coarse = 12 * self.lists + (48 + 4 * arguments.PROBE_FIELDS.value) * self.probes
        return int(self.pages_per_query * (2 * PAGE + 8) + coarse + 4 * self.spec.dim + 2 * padded_dim(self.spec) + 64)

    def speculate(self, max_pages: Array) -> "ListSearchJob":
        """The same job with space for lists of only the usual length, if that is less. See `Pages.max_pages`.

        Queries are taken to fall in lists as rows do, so each list's length is weighted by itself.
        """
        lengths = np.diff(max_pages, prepend=0)
        usual = round_up(1 + int(SPECULATIVE_MARGIN * self.probes * (lengths @ lengths) / max(1, lengths.sum())))
        return self._replace(pages_per_query=usual, speculative=True) if usual < self.pages_per_query else self


class ListSearchContext(NamedTuple):
    """What every pass of one search uses."""

    backend: GpuBackend
    prepared: PreparedQuantiser
    lists: arguments.ListArrays
    allowed: torch.Tensor | None
    threshold: float
    stream: int


def key_capacity(k: int) -> int:
    """How many keys a program that selects k hits may hold."""
    return int(k + max(k, SPARE_KEYS.value) + BLOCK.value)


def query_programs(target: GpuTarget, batch: int, bytes_each: int) -> int:
    """How many programs to launch of a kernel that takes one query at a time."""
    return max(1, min(batch, PROGRAMS_PER_UNIT * target.units, PROGRAM_BYTES // bytes_each))


class ListSearchPass:
    """The kernels for one job and batch size, bound to the current device. It holds no memory, so threads share it.

    A task of the scan is a list if probes are grouped, and else a probe. The scan takes the smallest tile of queries
    that the mean task fills to no more than three quarters, and `shares` programs split each task's pages.
    """

    def __init__(self, job: ListSearchJob, batch: int) -> None:
        target, spec, probes = job.target, job.spec, batch * job.probes
        self._job, self._batch, self._groups_at = job, batch, functools.lru_cache(32)(self._make_groups)
        self._grouped = grouped = job.speculative or (batch > 1 and 2 * probes > job.lists)  # if probes share lists
        probes_per_list, tasks = (probes / job.lists, job.lists) if grouped else (1, probes)
        tiles = kernel_variants.scan_tiles(target)
        tile = next((queries for queries in tiles if probes_per_list <= 0.75 * queries), max(tiles))
        shares = min(job.longest_list, cdiv(2 * job.total_pages, job.lists), cdiv(SCANS_PER_UNIT * target.units, tasks))

        prepare, plan = kernel_variants.prepare_queries(target, spec), kernel_variants.plan_probes(target)
        score, select = kernel_variants.score_lists(target, spec.dim), kernel_variants.select_hits(target, spec)
        program_bytes = {"keys": 8 * key_capacity(job.k), "positions": 4 * (LANES.value + BLOCK.value)}
        program_bytes["decoded"] = 4 * spec.dim * select.constants["ROWS"]
        programs, pages = query_programs(target, batch, sum(program_bytes.values())), job.pages_per_query * batch
        metric = {"l2": int(spec.metric == "l2"), "cosine": int(spec.metric == "cosine")}
        self._prepare = prepare.bind(cdiv(batch, prepare.constants["ROWS"]), count=1 + job.lists * grouped)
        self._score = score.bind(cdiv(batch, score.constants["ROWS"]) * cdiv(job.lists, score.constants["COLUMNS"]))
        self._plan = plan.bind(cdiv(batch, plan.constants["ROWS"]), capacity=pages, **metric)
        self._scan = kernel_variants.scan(target, spec, tile, job.filtered).bind(tasks * shares, shares=shares)
        self._select = select.bind(programs, wanted=job.k + job.k // 8 + 4)

        sizes = {
            "counts": 4 + 4 * job.lists,  # first, where `run` looks for an overflow
            "terms": 8 * arguments.QUERY_FIELDS.value * batch,
            "shifted": 4 * spec.dim * batch,
            "halves": 2 * padded_dim(spec) * batch,
            "by_list": 4 * job.lists * batch * grouped,
            "records": 4 * arguments.PROBE_FIELDS.value * probes,
            "sources": 8 * pages,
            "bounds": 2 * PAGE * pages,
        } | {name: size * programs for name, size in program_bytes.items()}
        *offsets, self._size = itertools.accumulate((cdiv(size, 256) * 256 for size in sizes.values()), initial=0)
        self._offsets = dict(zip(sizes, offsets, strict=True))

    def run(
        self, search: ListSearchContext, queries: Array, verdicts: int, make_hits: Callable[[], HitTensors]
    ) -> tuple[HitTensors, bool]:
        """Launch the kernels for a batch of queries, whose verdicts go to the address `verdicts`.

        Returns the hits, and whether some query found no space for its bounds. Only a speculative pass can overflow
        like that, and it waits for the GPU to find out.
        """
        job, (backend, prepared, lists, allowed, threshold, stream) = self._job, search
        given, scratch = as_float32(queries, backend.device), backend.scratch(stream, self._size)
        state, plan, bounds, select_scratch = self._groups_at(scratch.data_ptr())
        address, quantiser, centroids = given.data_ptr(), prepared.quantiser, prepared.centroids

        self._prepare(stream, given=address, origin=centroids.origin, verdicts=verdicts, out=state, counts=plan.counts)
        all_scores = prepared.arrays.bias.new_empty((state.batch, job.lists))
        self._score(stream, shifted=state.shifted, batch=state.batch, centroids=centroids, out=all_scores.data_ptr())
        coarse_scores, probed = backend.topk(all_scores, job.probes, HIGHEST_FIRST)
        self._plan(
            stream, probed=probed.data_ptr(), coarse_scores=coarse_scores.data_ptr(), lists=lists, quantiser=quantiser,
            queries=state, plan=plan,
        )  # fmt: skip
        self._scan(
            stream, lists=lists, allowed=plan.counts if allowed is None else allowed.data_ptr(), quantiser=quantiser,
            queries=state, probed=probed.data_ptr(), plan=plan, out=bounds,
        )  # fmt: skip
        scores, ids = hits = make_hits()  # only now, while the GPU is busy
        self._select(
            stream, lists=lists, quantiser=quantiser, given=address, queries=state, screen=bounds, threshold=threshold,
            scratch=select_scratch, hits=TopHits(scores.data_ptr(), ids.data_ptr(), job.k),
        )  # fmt: skip
        return hits, job.speculative and int(scratch[:4].view(torch.int32)) > job.pages_per_query * state.batch

    def _make_groups(self, base: int) -> tuple[ShiftedQueries, ProbePlan, RowBounds, SelectScratch]:
        """The groups of arguments that point into a scratch at the address `base`."""
        at, job, batch = {name: base + offset for name, offset in self._offsets.items()}, self._job, self._batch
        return (
            ShiftedQueries(at["terms"], at["shifted"], at["halves"], batch),
            ProbePlan(at["records"], job.probes, int(self._grouped), at["counts"], at["by_list"], batch),
            RowBounds(at["bounds"], at["sources"]),
            SelectScratch(at["keys"], key_capacity(job.k), at["positions"], at["decoded"]),
        )
