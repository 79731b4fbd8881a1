"""Inverted lists on a GPU. See `backends.lists`."""

import functools
import itertools
import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch

from sluicedb.backends.gpu.backend import GpuBackend
from sluicedb.backends.gpu.lists import tiles
from sluicedb.backends.gpu.lists.passes import PROGRAM_BYTES, Job, Pass, key_room, query_programs
from sluicedb.backends.gpu.lists.scan import TOP
from sluicedb.backends.gpu.lists.select import SORTED
from sluicedb.backends.gpu.runtime.launch import INTERPRETED, Launch, current_stream
from sluicedb.backends.gpu.runtime.transfer import as_float32
from sluicedb.backends.gpu.runtime.workspace import PENDING
from sluicedb.backends.protocols.backend import Order, round_up
from sluicedb.backends.protocols.lists import CodeSpec, DeviceQuantiser, Pages
from sluicedb.core.arrays import Array, dtype_name
from sluicedb.core.sizes import cdiv

HIGHEST_FIRST = Order(0x7F800000, 0)
LONGEST_STRIP = 2**31 - 2**14
LEEWAY = 1.15  # over the strip of a query whose lists are as long as those of the average row
SCRATCH_SHARE = 32  # of the card's memory. The more queries a pass has, the more of them share each decoded page


class Prepared(NamedTuple):
    book: DeviceQuantiser
    pieces: torch.Tensor  # of the shifted centroids
    words: torch.Tensor  # the codebooks in float16, padded
    unit: float  # the value of 1 in `words`, or 0 for whole rows, which each list scales by its reach
    flushed: float  # the most that a decoded row loses if float16's subnormals count as zero


class Request(NamedTuple):
    prepared: Prepared
    pages: Pages
    allowed: torch.Tensor | None
    least: float
    stream: int


class Kernels:
    page = tiles.PAGE
    chunk_bytes = 2**28
    residual_error = 2.0**-10 + 2.0**-18  # two factors rounded to float16, and their subnormals
    anchor_error = 2.0**-14

    def __init__(self, backend: GpuBackend) -> None:
        self._backend, self._target, self._device = backend, backend.target, backend.device
        self._passes, self._refiners = functools.lru_cache(256)(Pass), functools.lru_cache(256)(self._refiner)
        memory = 0 if INTERPRETED else torch.cuda.get_device_properties(backend.device).total_memory
        self.scratch_bytes = max(backend.scratch_bytes, memory // SCRATCH_SHARE)
        self.chunk_bytes = min(self.chunk_bytes, self.scratch_bytes // 4)

    def nearest(self, rows: Array, centroids: Array, origin: Array | None) -> tuple[Array, Array]:
        (parts, count, width), length, empty = centroids.shape, len(rows), self._backend.empty
        if origin is None:
            middle, shifted, bias = centroids.new_zeros(parts, width), centroids, centroids.new_zeros(parts, count)
        else:
            middle, shifted = origin, centroids - origin[:, None]
            bias = (shifted * shifted).sum(-1).mul_(-0.5)
        pieces, rows = shifted.contiguous() if width <= tiles.NARROW else self._pieces(shifted), _aligned(rows)
        labels, losses = empty((parts, length), "int32"), empty((parts, length), "float32")
        variant = tiles.assigning(self._target, width)
        variant.bind(cdiv(length, variant.constants["ROWS"]) * parts)(
            current_stream(self._device), rows.data_ptr(), length, parts, middle.data_ptr(), int(origin is not None),
            pieces.data_ptr(), bias.data_ptr(), count, labels.data_ptr(), losses.data_ptr(),
        )  # fmt: skip
        return labels, losses

    def totals(self, rows: Array, labels: Array, count: int) -> tuple[Array, Array]:
        (length, dim), parts, variant, rows = rows.shape, len(labels), tiles.adding(self._target), _aligned(rows)
        scale = 2.0**61 / length / torch.linalg.vector_norm(rows, math.inf).double().clamp_(1e-60)
        sums, sizes = rows.new_zeros((parts, count, dim // parts), dtype=torch.int64), labels.new_zeros(parts, count)
        variant.bind(cdiv(length, variant.constants["ROWS"]), cdiv(dim, 64))(
            current_stream(self._device), rows.data_ptr(), length, dim, dim // parts, labels.data_ptr(), count,
            scale.data_ptr(), sums.data_ptr(), sizes.data_ptr(),
        )  # fmt: skip
        return sums.double().div_(scale), sizes

    def pack(self, labels: Array, shape: CodeSpec) -> Array:
        count, variant = labels.shape[1], tiles.packing(self._target)
        codes = self._backend.empty((count, shape.code_size), "uint8")
        variant.bind(cdiv(count, variant.constants["ROWS"]), cdiv(shape.code_size, 32))(
            current_stream(self._device), labels.data_ptr(), count, shape.subvectors, shape.bits, shape.code_size,
            codes.data_ptr(),
        )  # fmt: skip
        return codes

    def residuals(self, book: DeviceQuantiser, codes: Array) -> Array:
        codes, variant = codes.contiguous(), tiles.decoding(self._target, book.shape)
        rows = self._backend.empty((len(codes), book.shape.dim), "float32")
        variant.bind(cdiv(len(codes), variant.constants["ROWS"]), cdiv(book.shape.dim, 64))(
            current_stream(self._device), codes.data_ptr(), len(codes), book.codebooks.data_ptr(), rows.data_ptr()
        )
        return rows

    def new_codes(self, capacity: int, shape: CodeSpec) -> Array:
        return self._backend.empty((capacity, self.page, shape.code_size), "uint8")

    def prepare(self, book: DeviceQuantiser) -> Prepared:
        shape = book.shape
        unit = max(float(book.codebooks.abs().max()), 1e-30) / TOP.value if shape.bits else 0.0
        words = (book.codebooks.double() / (unit or 1)).half()
        words = torch.nn.functional.pad(words, (0, tiles.padded_width(shape) - shape.width))
        return Prepared(book, self._pieces(book.shifted), words, unit, unit * 2.0**-14 * math.sqrt(shape.dim))

    def search(
        self, prepared: Prepared, pages: Pages, allowed: Array | None, queries: Array, k: int, probes: int,
        least: float = -math.inf,
    ) -> tuple[Array, Array]:  # fmt: skip
        """It returns once the queries are known to be good, with its last kernels still queued."""
        backend, batch, stream = self._backend, queries.shape[0], current_stream(self._device)
        job, mail = self._job(prepared, pages, probes, k, allowed is not None), backend.pinned_status(batch)
        request = Request(prepared, pages, None if allowed is None else allowed.contiguous(), least, stream)
        mail.verdicts[:batch] = PENDING
        try:
            if 0 < batch * job.query_bytes <= backend.scratch_bytes - PROGRAM_BYTES:
                hits = self._run(job, request, queries, mail.verdicts_at, None)[0]
            else:
                hits = self._outputs(batch, k)
                passes = functools.partial(self._in_passes, job, request, queries, mail.verdicts_at, hits)
                try:  # asking how much memory is free would take a tenth as long as the search
                    passes(self.scratch_bytes - PROGRAM_BYTES)
                    done = True
                except torch.OutOfMemoryError:
                    done = False
                if not done:  # outside the handler, whose traceback holds what the first try did get
                    passes(backend.scratch_bytes - PROGRAM_BYTES)
        except BaseException:  # no kernel may outlive the buffers it uses
            backend.wait()
            raise
        if mail.verdicts[:batch].any():
            backend.wait()
            mail.check(batch)
        if stream not in pages.streams:
            self._outlive(*vars(pages).values(), *vars(prepared.book).values(), *prepared)
            pages.streams.add(stream)
        if allowed is not None:
            self._outlive(request.allowed)
        return _ordered(*hits, job.shape.metric)

    def refine(
        self, vectors: Array, metric: str, queries: Array, slots: Array, ids: Array, k: int
    ) -> tuple[Array, Array]:
        (batch, count), given = ids.shape, as_float32(queries, self._device)
        hits, stream = self._outputs(batch, k), current_stream(self._device)
        if batch:
            dtype = vectors.dtype if isinstance(vectors, torch.Tensor) else vectors.array.dtype
            launch, size = self._refiners(dtype, given.shape[1], metric, batch, k)
            scratch, slots, ids = self._backend.scratch(stream, size), slots.contiguous(), ids.contiguous()
            launch(
                stream, vectors.data_ptr(), given.data_ptr(), batch, slots.data_ptr(), ids.data_ptr(), count, k,
                scratch.data_ptr(), key_room(k), hits[0].data_ptr(), hits[1].data_ptr(),
            )  # fmt: skip
            self._outlive(vectors)
        return _ordered(*hits, metric)

    def _refiner(self, dtype: object, dim: int, metric: str, batch: int, k: int) -> tuple[Launch, int]:
        programs = query_programs(self._target, batch, 8 * key_room(k))
        return tiles.refining(self._target, dtype_name(dtype), dim, metric).bind(programs), 8 * key_room(k) * programs

    def _job(self, prepared: Prepared, pages: Pages, probes: int, k: int, filtered: bool) -> Job:
        """Its sizes are rounded, so that an index that grows keeps its kernels bound."""
        if probes not in pages.memo:
            if (slots := int(pages.depths[probes - 1]) * self.page) > LONGEST_STRIP:
                raise ValueError(f"{probes:,} lists may hold {slots:,} slots, and a query can scan {LONGEST_STRIP:,}")
            pages.memo[probes] = [round_up(max(1, int(pages.depths[at]))) for at in (-1, 0, probes - 1)]
        total, longest, depth = pages.memo[probes]
        return Job(self._target, prepared.book.shape, len(pages.depths), total, longest, depth, probes, k, filtered)

    def _in_passes(
        self, job: Job, request: Request, queries: Array, verdicts: int, hits: tuple[Array, Array], room: int
    ) -> None:
        """Few queries probe only the longest lists, so a pass that is too large to be safe is tried first."""
        batch, tried = len(queries), job
        if batch * job.query_bytes > room:
            lengths = np.diff(request.pages.depths, prepend=0)
            usual = round_up(1 + int(LEEWAY * job.probes * (lengths @ lengths) / max(1, lengths.sum())))
            tried = job._replace(depth=usual, gamble=True) if usual < job.depth else job

        def run(chosen: Job, start: int, stop: int) -> bool:
            out = hits[0][start:stop], hits[1][start:stop]
            return self._run(chosen, request, queries[start:stop], verdicts + 4 * start, out)[1]

        for start, stop in _even_runs(0, batch, room // tried.query_bytes):
            if not run(tried, start, stop):
                for part in _even_runs(start, stop, room // job.query_bytes):
                    run(job, *part)

    def _run(
        self, job: Job, request: Request, queries: Array, verdicts: int, hits: tuple[Array, Array] | None
    ) -> tuple[tuple[Array, Array], bool]:
        """The hits, and whether every query had room for its strip."""
        prepared, pages, allowed, least, stream = request
        given, book = as_float32(queries, self._device), prepared.book
        batch = given.shape[0]
        run = self._passes(job, batch)
        scratch = self._backend.scratch(stream, run.offsets.end)
        base = scratch.data_ptr()
        facts, moved, halves, counts, members, records, visited, strips, keys, notes, decoded, _ = (
            base + offset for offset in run.offsets
        )
        run.prepare(
            stream, given.data_ptr(), batch, book.origin.data_ptr(), verdicts, facts, moved, halves, counts,
            1 + job.lists * run.grouped,
        )  # fmt: skip
        table, bias = book.bias.new_empty((batch, job.lists)), book.bias.data_ptr()
        run.rank(stream, moved, batch, prepared.pieces.data_ptr(), bias, job.lists, table.data_ptr())
        ranks, probed = self._backend.topk(table, job.probes, HIGHEST_FIRST)
        codes, rows, anchors = pages.codes.data_ptr(), pages.rows.data_ptr(), book.anchors.data_ptr()
        sizes, margins, grouping = pages.sizes.data_ptr(), pages.margins.data_ptr(), (int(run.grouped), counts, members)
        run.route(
            stream, probed.data_ptr(), ranks.data_ptr(), batch, job.probes, bias, int(book.residual),
            int(job.shape.metric == "l2"), int(job.shape.metric == "cosine"), sizes, margins, prepared.unit,
            prepared.flushed, job.depth * batch, facts, records, *grouping,
        )  # fmt: skip
        run.scan(
            stream, codes, rows, pages.terms.data_ptr(), sizes, pages.first.data_ptr(), pages.order.data_ptr(), margins,
            base if allowed is None else allowed.data_ptr(), prepared.words.data_ptr(),
            anchors, halves, probed.data_ptr(), records, *grouping, batch, job.probes, run.shares, strips, visited,
        )  # fmt: skip
        hits = hits or self._outputs(batch, job.k)  # only now, while the card is busy
        run.select(
            stream, codes, rows, book.codebooks.data_ptr(), anchors, given.data_ptr(), batch, facts, strips, visited,
            job.k, run.wanted, least, keys, run.room, notes, decoded, hits[0].data_ptr(), hits[1].data_ptr(),
        )  # fmt: skip
        return hits, not job.gamble or int(scratch[run.offsets.counts :][:4].view(torch.int32)) <= job.depth * batch

    def _outputs(self, batch: int, k: int) -> tuple[Array, Array]:
        return self._backend._floats.new_empty((batch, k)), self._backend._longs.new_empty((batch, k))

    def _pieces(self, centroids: torch.Tensor) -> torch.Tensor:
        """See `clusters._products`."""
        *outer, width = centroids.shape
        kind, step = getattr(torch, self._target.product_type("bfloat16")), tiles.CENTROID_STEP
        pieces = centroids.new_zeros((*outer, 2, cdiv(width, step) * step), dtype=kind)
        pieces[..., 0, :width] = centroids
        pieces[..., 1, :width] = centroids - pieces[..., 0, :width]
        return pieces

    def _outlive(self, *things: object) -> None:
        """Keep torch from reusing some buffers, should another stream free them, before this stream is done."""
        if not INTERPRETED:
            stream = torch.cuda.current_stream(self._device)
            for thing in things:
                if isinstance(thing, torch.Tensor):
                    thing.record_stream(stream)


def _even_runs(start: int, stop: int, most: int) -> Iterator[tuple[int, int]]:
    pieces = cdiv(stop - start, max(1, most))
    return itertools.pairwise(start + (stop - start) * i // max(1, pieces) for i in range(pieces + 1))


def _aligned(rows: torch.Tensor) -> torch.Tensor:
    return (
        rows
        if rows.is_contiguous() and rows.data_ptr() % 16 == 0
        else rows.clone(memory_format=torch.contiguous_format)
    )


def _ordered(scores: torch.Tensor, ids: torch.Tensor, metric: str) -> tuple[Array, Array]:
    """Sort hits, if they were too many for the kernel to."""
    if ids.shape[1] <= SORTED.value:
        return scores, ids
    ids, order = ids.sort()
    scores, order = scores.gather(1, order).sort(stable=True, descending=metric != "l2")
    return scores, ids.gather(1, order)
