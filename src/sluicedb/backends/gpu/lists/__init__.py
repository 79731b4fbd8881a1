"""Inverted lists on a GPU. `backends.protocols.lists` says what each method must do.

One pass of a search is these kernels, which `pipeline` launches without waiting for any:

1. `probing.prepare_queries` checks and shifts the queries.
2. `centroids.score_lists` and a top-k choose each query's lists.
3. `probing.plan_probes` gives each query space for its bounds, and sorts the probes by list.
4. `scan.scan` writes an upper bound for every row of the probed lists.
5. `select.select_hits` decodes and scores the rows with the highest bounds.
"""

import functools
import itertools
import math
from collections.abc import Iterator
from contextlib import suppress

import torch

from sluicedb.backends.gpu.backend import GpuBackend
from sluicedb.backends.gpu.lists import arguments, kernel_variants, pipeline
from sluicedb.backends.gpu.lists.pipeline import HitTensors, ListSearchContext, ListSearchJob, PreparedQuantiser
from sluicedb.backends.gpu.lists.select import MAX_SORTED, CandidateArrays, TopHits
from sluicedb.backends.gpu.runtime.launch import INTERPRETED, Launch, Variant, current_stream
from sluicedb.backends.gpu.runtime.transfer import as_aligned, as_float32, record_stream
from sluicedb.backends.gpu.runtime.workspace import PENDING
from sluicedb.backends.protocols.backend import round_up
from sluicedb.backends.protocols.lists import CodeSpec, DeviceQuantiser, Pages
from sluicedb.core.arrays import Array, dtype_name
from sluicedb.core.errors import InputError
from sluicedb.core.sizes import cdiv

MAX_SCANNED_SLOTS = 2**31 - 2**14  # for one query, whose positions are int32
SCRATCH_SHARE = 32  # a search may take 1/32 of the GPU's memory. The more queries a pass has, the more share each page


class Kernels:
    """A GPU's `ListKernels`."""

    page_size = kernel_variants.PAGE
    chunk_bytes = 2**28
    residual_error = 2.0**-10 + 2.0**-18  # two factors are rounded to float16, and may be subnormal
    centroid_error = 2.0**-14  # three bfloat16 products stand for one of float32
    screened_size = math.inf

    def __init__(self, backend: GpuBackend) -> None:
        self._backend, self._target, self._device = backend, backend.target, backend.device
        self._pass_for = functools.lru_cache(256)(pipeline.ListSearchPass)
        self._rescorer_for = functools.lru_cache(256)(self._bind_rescore)
        memory = 0 if INTERPRETED else torch.cuda.get_device_properties(backend.device).total_memory
        self.scratch_bytes = max(backend.scratch_bytes, memory // SCRATCH_SHARE)
        self.chunk_bytes = min(self.chunk_bytes, self.scratch_bytes // 4)

    def assign(self, rows: Array, centroids: Array, origin: Array | None) -> tuple[Array, Array]:
        parts, count, width = centroids.shape
        rows, length, empty = as_aligned(rows), len(rows), self._backend.empty
        if origin is None:
            centre, shifted, bias = centroids.new_zeros(parts, width), centroids, centroids.new_zeros(parts, count)
        else:
            centre, shifted = origin, centroids - origin[:, None]
            bias = (shifted * shifted).sum(-1).mul_(-0.5)
        components = shifted.contiguous() if width <= kernel_variants.MAX_NARROW_WIDTH else self._split(shifted)
        labels, losses = empty((parts, length), "int32"), empty((parts, length), "float32")
        variant = kernel_variants.assign(self._target, width)
        variant.bind(cdiv(length, variant.constants["ROWS"]) * parts)(
            current_stream(self._device), rows=rows.data_ptr(), length=length, parts=parts, l2=int(origin is not None),
            centroids=arguments.CentroidArrays(components.data_ptr(), bias.data_ptr(), centre.data_ptr(), count),
            labels=labels.data_ptr(), losses=losses.data_ptr(),
        )  # fmt: skip
        return labels, losses

    def sum_clusters(self, rows: Array, labels: Array, count: int) -> tuple[Array, Array]:
        rows, parts = as_aligned(rows), len(labels)
        length, dim = rows.shape
        scale = 2.0**61 / length / torch.linalg.vector_norm(rows, math.inf).double().clamp_(1e-60)  # no sum overflows
        sums, sizes = rows.new_zeros((parts, count, dim // parts), dtype=torch.int64), labels.new_zeros(parts, count)
        self._tiled(kernel_variants.sum_clusters(self._target), length, cdiv(dim, 64))(
            rows=rows.data_ptr(), length=length, dim=dim, width=dim // parts, labels=labels.data_ptr(), count=count,
            scale=scale.data_ptr(), sums=sums.data_ptr(), sizes=sizes.data_ptr(),
        )  # fmt: skip
        return sums.double().div_(scale), sizes

    def pack(self, labels: Array, spec: CodeSpec) -> Array:
        codes = self._backend.empty((labels.shape[1], spec.code_size), "uint8")
        self._tiled(kernel_variants.pack(self._target), len(codes), cdiv(spec.code_size, 32))(
            labels=labels.data_ptr(), count=len(codes), parts=spec.subvectors, bits=spec.bits, code_size=spec.code_size,
            out=codes.data_ptr(),
        )  # fmt: skip
        return codes

    def decode_residuals(self, prepared: PreparedQuantiser, codes: Array) -> Array:
        codes, spec = codes.contiguous(), prepared.arrays.spec
        rows = self._backend.empty((len(codes), spec.dim), "float32")
        self._tiled(kernel_variants.decode(self._target, spec), len(codes), cdiv(spec.dim, 64))(
            codes=codes.data_ptr(), count=len(codes), codebooks=prepared.quantiser.codebooks, out=rows.data_ptr()
        )
        return rows

    def allocate_codes(self, capacity: int, spec: CodeSpec) -> Array:
        return self._backend.empty((capacity, self.page_size, spec.code_size), "uint8")

    def prepare(self, arrays: DeviceQuantiser) -> PreparedQuantiser:
        """Add the centroids' bfloat16 pieces, and float16 codebooks that are scaled to reach HALF_SCALE.

        2**-14 is the smallest normal float16, so it limits what flushing a subnormal to zero does to one component.
        """
        spec, pieces, bias = arrays.spec, self._split(arrays.shifted_centroids), arrays.bias.data_ptr()
        unit = max(float(arrays.codebooks.abs().max()), 1e-30) / arguments.HALF_SCALE.value if spec.bits else 0.0
        halves = (arrays.codebooks.double() / (unit or 1)).half()
        halves = torch.nn.functional.pad(halves, (0, kernel_variants.padded_width(spec) - spec.width))
        quantiser = arguments.QuantiserArrays(
            arrays.centroids.data_ptr(), arrays.codebooks.data_ptr(), halves.data_ptr(), bias, int(arrays.residual),
            unit, flush_error=unit * 2.0**-14 * math.sqrt(spec.dim),
        )  # fmt: skip
        centroids = arguments.CentroidArrays(pieces.data_ptr(), bias, arrays.origin.data_ptr(), len(pieces))
        return PreparedQuantiser(arrays, pieces, halves, quantiser, centroids)

    def search(
        self, prepared: PreparedQuantiser, pages: Pages, allowed: Array | None, queries: Array, k: int, probes: int,
        threshold: float = -math.inf,
    ) -> tuple[Array, Array]:  # fmt: skip
        """This returns once the queries are known to be valid, with its last kernels still queued."""
        backend, batch, stream = self._backend, queries.shape[0], current_stream(self._device)
        spec, mask = prepared.arrays.spec, None if allowed is None else allowed.contiguous()
        lists, page_counts = pages.cache.get(probes) or self._page_arguments(pages, probes)
        job = ListSearchJob(self._target, spec, len(pages.max_pages), probes, k, mask is not None, *page_counts)
        search = ListSearchContext(backend, prepared, lists, mask, threshold, stream)
        status = backend.pinned_status(batch)
        status.verdicts[:batch] = PENDING
        try:
            if 0 < batch * job.query_bytes <= backend.scratch_bytes - pipeline.PROGRAM_BYTES:
                kernels = self._pass_for(job, batch)
                hits = kernels.run(search, queries, status.verdicts_at, lambda: backend.new_hits((batch, k)))[0]
            else:
                hits = self._search_large_batch(job, search, pages, queries, status.verdicts_at)
        except BaseException:  # no kernel may outlive the buffers that it uses
            backend.wait()
            raise
        if not status.all_good(batch):  # some query is bad, or has not been checked yet
            backend.wait()
            status.check(batch)
        if stream not in pages.streams:
            record_stream(self._device, *vars(pages).values(), *vars(prepared.arrays).values(), *prepared)
            pages.streams.add(stream)
        record_stream(self._device, mask)
        return _sort_if_unsorted(*hits, spec.metric)

    def rescore(
        self, vectors: Array, metric: str, queries: Array, slots: Array, ids: Array, k: int
    ) -> tuple[Array, Array]:
        (batch, count), given = ids.shape, as_float32(queries, self._device)
        hits, stream = self._backend.new_hits((batch, k)), current_stream(self._device)
        if batch:
            dtype = vectors.dtype if isinstance(vectors, torch.Tensor) else vectors.array.dtype  # in host memory
            launch, size = self._rescorer_for(dtype, given.shape[1], metric, batch, k)
            scratch, slots, ids = self._backend.scratch(stream, size), slots.contiguous(), ids.contiguous()
            launch(
                stream, vectors=vectors.data_ptr(), queries=given.data_ptr(), scratch=scratch.data_ptr(),
                candidates=CandidateArrays(slots.data_ptr(), ids.data_ptr(), count),
                hits=TopHits(hits[0].data_ptr(), hits[1].data_ptr(), k),
            )  # fmt: skip
            record_stream(self._device, vectors)
        return _sort_if_unsorted(*hits, metric)

    def _bind_rescore(self, dtype: object, dim: int, metric: str, batch: int, k: int) -> tuple[Launch, int]:
        """Returns the launch, and the bytes of scratch that it needs."""
        capacity = pipeline.key_capacity(k)
        programs = pipeline.query_programs(self._target, batch, 8 * capacity)
        variant = kernel_variants.rescore(self._target, dtype_name(dtype), dim, metric)
        return variant.bind(programs, batch=batch, capacity=capacity), 8 * capacity * programs

    def _tiled(self, variant: Variant, rows: int, column_tiles: int) -> Launch:
        """Bind a kernel to the current stream, and to a grid of tiles of its ROWS rows by `column_tiles`."""
        launch = variant.bind(cdiv(rows, variant.constants["ROWS"]), column_tiles)
        return functools.partial(launch, current_stream(self._device))

    def _page_arguments(self, pages: Pages, probes: int) -> tuple[arguments.ListArrays, list[int]]:
        """Work out and cache the pages' addresses, and the pages in all lists, in the longest, and in `probes` longest.

        The counts are rounded, so that an index that grows can go on using the passes that are bound already.
        """
        if (slots := int(pages.max_pages[probes - 1]) * self.page_size) > MAX_SCANNED_SLOTS:
            raise InputError(f"{probes:,} lists may hold {slots:,} slots, and a query can scan {MAX_SCANNED_SLOTS:,}")
        lists = arguments.ListArrays(*(getattr(pages, name).data_ptr() for name in arguments.ListArrays._fields))
        pages.cache[probes] = found = lists, [round_up(max(1, int(pages.max_pages[at]))) for at in (-1, 0, probes - 1)]
        return found

    def _search_large_batch(
        self, job: ListSearchJob, search: ListSearchContext, pages: Pages, queries: Array, verdicts: int
    ) -> HitTensors:
        """Search in passes: large ones if the GPU has the memory free, and else small ones.

        Few queries probe only the longest lists, so a speculative pass, with space for lists of the usual length, is
        tried first. If it overflows, its queries are searched again in passes that cannot.
        """
        batch, hits = len(queries), self._backend.new_hits((len(queries), job.k))

        def overflows(chosen: ListSearchJob, start: int, stop: int) -> bool:
            kernels, out = self._pass_for(chosen, stop - start), (hits[0][start:stop], hits[1][start:stop])
            return kernels.run(search, queries[start:stop], verdicts + 4 * start, lambda: out)[1]

        def run_passes(scratch_bytes: int) -> HitTensors:
            first_try = job if batch * job.query_bytes <= scratch_bytes else job.speculate(pages.max_pages)
            for start, stop in _even_ranges(0, batch, scratch_bytes // first_try.query_bytes):
                if overflows(first_try, start, stop):
                    for part in _even_ranges(start, stop, scratch_bytes // job.query_bytes):
                        overflows(job, *part)
            return hits

        # Asking how much memory is free would take a tenth as long as the search. The second try comes after the
        # exception has gone, because its traceback holds what the first try allocated.
        with suppress(torch.OutOfMemoryError):
            return run_passes(self.scratch_bytes - pipeline.PROGRAM_BYTES)
        return run_passes(self._backend.scratch_bytes - pipeline.PROGRAM_BYTES)

    def _split(self, centroids: torch.Tensor) -> torch.Tensor:
        """Split float32 centroids into the two pieces of `CentroidArrays.components`."""
        *outer, width = centroids.shape
        kind, step = getattr(torch, self._target.product_type("bfloat16")), kernel_variants.CENTROID_STEP
        pieces = centroids.new_zeros((*outer, 2, cdiv(width, step) * step), dtype=kind)
        pieces[..., 0, :width] = centroids
        pieces[..., 1, :width] = centroids - pieces[..., 0, :width]
        return pieces


def _even_ranges(start: int, stop: int, max_size: int) -> Iterator[tuple[int, int]]:
    """Split a range into as few as can be of at most `max_size`, and of nearly equal size."""
    count = cdiv(stop - start, max(1, max_size))
    return itertools.pairwise(start + (stop - start) * i // max(1, count) for i in range(count + 1))


def _sort_if_unsorted(scores: torch.Tensor, ids: torch.Tensor, metric: str) -> HitTensors:
    """Sort each query's hits by score and then by id, if they were too many for the kernel to sort."""
    if ids.shape[1] <= MAX_SORTED.value:
        return scores, ids
    ids, order = ids.sort()
    scores, order = scores.gather(1, order).sort(stable=True, descending=metric != "l2")
    return scores, ids.gather(1, order)
