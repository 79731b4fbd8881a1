"""Launch the kernels of a sparse search: locate tiles in the lists, screen them, sum the hopeful ones, and select."""

import functools
import itertools
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from sluicedb.backends.gpu.backend import GpuBackend
from sluicedb.backends.gpu.postings import exact as postings_exact
from sluicedb.backends.gpu.postings import plan as postings_plan
from sluicedb.backends.gpu.postings import screen as postings_screen
from sluicedb.backends.gpu.postings import tiles as postings_tiles
from sluicedb.backends.gpu.postings.plan import BY_ENTRY, BY_QUERY
from sluicedb.backends.gpu.runtime import vendors
from sluicedb.backends.gpu.runtime.launch import Launch, Variant, current_stream
from sluicedb.backends.gpu.selection.keys import NO_KEY
from sluicedb.backends.protocols.backend import Order, round_up
from sluicedb.backends.protocols.postings import Request, Scan
from sluicedb.core.arrays import Array
from sluicedb.core.sizes import cdiv

KEYS = 2**23  # candidates that may wait for a selection
OFFSETS = 2**22
TILES_A_HIT = 3  # with fewer, too many tiles would pass a screen for it to pay
SPAN: int = postings_tiles.SPAN.value
AS_KEYS = Order(2**63 - 1, 0)
RAISE_FLOORS, UNPACK = postings_screen.raise_floors.variant(), postings_exact.unpack.variant()


class Grid(NamedTuple):
    block: int  # postings that a program takes at a time
    warps: int
    per_unit: int  # programs that share a multiprocessor
    registers: int | None = None


class Shape(NamedTuple):
    tile: int  # rows
    screen: Grid
    exact: Grid


def shape_for(target: vendors.GpuTarget) -> Shape:
    if target.family == "interpreter":
        return Shape(512, Grid(256, 4, 2), Grid(256, 4, 2))
    if target.family == "sm_90":  # the sums of all programs should stay within half of the L2 cache
        return Shape(4096, Grid(128, 4, 8, 64), Grid(512, 4, 6, 80))
    return Shape(2048, Grid(256, 4, 4), Grid(512, 4, 4))


class Pass:
    """The search of some of a batch's queries, in bounded scratch."""

    def __init__(
        self, backend: GpuBackend, shape: Shape, scans: list[Scan], request: Request, start: int, stop: int
    ) -> None:
        self._backend, self._shape, self._scans, self._stream = backend, shape, scans, current_stream(backend.device)
        self._k, self._queries = request.k, stop - start
        self._entries = int(request.pointers[stop] - request.pointers[start])
        self._tiles = [cdiv(scan.held.host.row_count, shape.tile) for scan in scans]
        pieces = _description(scans, request, start, stop)
        self._described = torch.from_numpy(np.concatenate(pieces)).to(backend.device)
        addresses = itertools.accumulate((piece.nbytes for piece in pieces), initial=self._described.data_ptr())
        self._counts, self._floors, self._claims, self._formula, self._pointers, self._weights, *self._plans = addresses
        self._claimed, self._each = 0, keys_of_a_tile(shape, self._k)
        room = max(cdiv(self._k, self._each), (KEYS // self._queries - self._k) // self._each)  # in tiles
        self._pitch = 16 * cdiv(round_up(self._k + min(room, sum(self._tiles)) * self._each), 16)
        self._left = self._pitch // self._each  # how many more tiles' candidates are sure to fit

    def best_keys(self) -> Array:
        shape, queries, entries, device = self._shape, self._queries, self._entries, self._backend.device
        reach, size = (
            max(1, min(max(self._tiles), OFFSETS // (entries + 2 * queries) - 1)),
            sums_size(shape, self._backend.target),
        )
        scratch = torch.empty(size + (reach + 1) * (entries + 2 * queries), dtype=torch.int64, device=device)
        sums = scratch.data_ptr()
        highest, lowest, offsets = (sums + 8 * (size + at * reach * queries) for at in range(3))
        for (held, first, allowed, _), total, plan in zip(self._scans, self._tiles, self._plans, strict=False):
            text, rows = bool(len(held.host.lengths)), held.rows.data_ptr()  # which stands in for arrays never read
            locate, screen, exact = _variants(shape, text)
            common = (
                rows, held.values.data_ptr(), held.lengths.data_ptr() or rows,
                rows if allowed is None else allowed.data_ptr(), int(allowed is not None), held.host.row_count, first,
                self._pointers, self._weights, self._formula, queries, entries, self._claims, sums,
            )  # fmt: skip
            for start in range(0, total if entries else 0, reach):
                tiles = min(reach, total - start)
                bound(locate, entries * (tiles // SPAN + 1), device)(
                    self._stream, rows, plan, entries, start, tiles, offsets
                )
                if screened := tiles >= TILES_A_HIT * self._k:
                    more = lowest, sums, plan, held.codes.data_ptr() or rows, held.codes.shape[1]
                    self._launch(screen, shape.screen, common, offsets, start, tiles, highest, *more)
                    if tiles >= self._k:
                        bound(RAISE_FLOORS, queries, device)(self._stream, lowest, tiles, self._k, self._floors)
                for done, some in self._fitting(tiles):
                    keys = self._keys.data_ptr()
                    self._launch(
                        exact, shape.exact, common, offsets + 8 * done * entries, start + done, some,
                        highest + 8 * done * queries, int(screened), self._k, _lanes_kept(shape, self._k),
                        keys + 8 * queries * self._pitch, self._floors, self._counts, keys, self._pitch,
                    )  # fmt: skip
        return self._selected()

    @functools.cached_property
    def _keys(self) -> Array:
        """Each query's candidates, then each query's lanes. Made on first use, by when the card is busy."""
        size = self._queries * (self._pitch + self._shape.exact.block)
        return torch.full((size,), NO_KEY.value, dtype=torch.int64, device=self._backend.device)

    def _launch(
        self, variant: Variant, grid: Grid, common: tuple[int, ...], offsets: int, start: int, tiles: int, *more: int
    ) -> None:
        pairs = tiles * self._queries
        programs = min(pairs, grid.per_unit * self._backend.target.units)
        launch = bound(variant, programs, self._backend.device)
        launch(self._stream, *common, self._claimed, offsets, start, tiles, *more)
        self._claimed += pairs + programs  # each program's last claim fails

    def _fitting(self, tiles: int) -> Iterator[tuple[int, int]]:
        """The starts and sizes of runs of tiles whose candidates are sure to fit."""
        done = 0
        while done < tiles:
            self._left = self._left or self._make_room()
            some = min(tiles - done, self._left)
            yield done, some
            done, self._left = done + some, self._left - some

    def _make_room(self) -> int:
        """Few tiles give as many candidates as they might. Once there are many, keep the best and raise the floors."""
        queries, k = self._queries, self._k
        counts, floors = self._described[:queries], self._described[queries : 2 * queries]
        filled = int(counts.max())
        if filled > min(4 * k, self._pitch - self._each):
            best, filled = self._selected(), k
            self._keys[: queries * self._pitch].fill_(NO_KEY.value).view(queries, self._pitch)[:, :k] = best
            counts.fill_(k)
            floors.clamp_(min=best[:, -1])
        return (self._pitch - filled) // self._each

    def _selected(self) -> Array:
        candidates = self._keys.as_strided((self._queries, self._pitch), (self._pitch, 1))
        return self._backend.topk(candidates, self._k, AS_KEYS)[0]


def _description(scans: list[Scan], request: Request, start: int, stop: int) -> list[NDArray[np.int64]]:
    """All that the kernels need to know of some queries, to be sent in one copy."""
    pointers, entries = request.pointers[start : stop + 1], slice(request.pointers[start], request.pointers[stop])
    pointers, weights, formula = pointers - pointers[0], request.weights[entries], np.array(request.formula)
    counts, floors, claims = (
        np.zeros(stop - start, np.int64),
        np.full(stop - start, NO_KEY.value),
        np.zeros(1, np.int64),
    )
    pieces = [counts, floors, claims, formula.view(np.int64), pointers, weights.view(np.int64)]
    for held, _, _, places in scans:
        plan, lists = np.zeros(BY_ENTRY * len(weights) + BY_QUERY * (stop - start), np.int64), held.host
        postings_plan.fill_plan(
            lists.starts, lists.peaks, bool(len(lists.lengths)), held.columns, held.steps, places[entries], pointers,
            weights, plan, plan.view(np.float64),
        )  # fmt: skip
        pieces.append(plan)
    return pieces


def _lanes_kept(shape: Shape, k: int) -> int:
    return min(shape.exact.block, k + k // 4)


def keys_of_a_tile(shape: Shape, k: int) -> int:
    return _lanes_kept(shape, k) * (shape.tile // shape.exact.block)


@functools.lru_cache(1024)
def bound(variant: Variant, programs: int, device: torch.device) -> Launch:
    return variant.bind(programs)


def sums_size(shape: Shape, target: vendors.GpuTarget) -> int:
    """How many float64 hold the sums of all programs."""
    return max(cdiv(shape.screen.per_unit, 2), shape.exact.per_unit) * target.units * shape.tile


@functools.cache
def _variants(shape: Shape, text: bool) -> tuple[Variant, ...]:
    summing = (
        kernel.variant(TEXT=text, TILE=shape.tile, BLOCK=grid.block, warps=grid.warps, registers=grid.registers)
        for kernel, grid in ((postings_screen.screen_tiles, shape.screen), (postings_exact.sum_tiles, shape.exact))
    )
    return postings_tiles.locate.variant(TILE=shape.tile, warps=2), *summing


def variants(target: vendors.GpuTarget) -> Iterator[Variant]:
    yield from (*_variants(shape_for(target), False), *_variants(shape_for(target), True), RAISE_FLOORS, UNPACK)
