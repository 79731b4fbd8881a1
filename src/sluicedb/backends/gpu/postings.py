"""Plan and launch sparse and text search on a GPU. Only the lists' rows and values, and texts' lengths, live there."""

import functools
import itertools
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from sluicedb.arrays import Array
from sluicedb.backends.gpu import postings_tiles, vendors
from sluicedb.backends.gpu.backend import GpuBackend
from sluicedb.backends.gpu.keys import NOTHING
from sluicedb.backends.gpu.launch import Launch, Variant, cdiv, current_stream
from sluicedb.backends.postings import Lists, Request, Scan
from sluicedb.backends.protocol import Order, round_up

KEYS = 2**23  # candidates that may wait for a selection
OFFSETS = 2**22
MOST_QUERIES = 1024  # in a pass
COPIED = 2**24  # items sent to the device at a time
SPAN: int = postings_tiles.SPAN.value
AS_KEYS = Order(2**63 - 1, 0)


class Shape(NamedTuple):
    tile: int  # rows
    block: int  # postings or rows that a program takes at a time
    warps: int
    per_unit: int  # programs that share a multiprocessor
    registers: int | None = None
    atomic: bool = False  # whether to add float64 with atomics, which many GPUs only imitate
    screen: bool = True


def shape_for(target: vendors.Target) -> Shape:
    if target.family == "interpreter":
        return Shape(1024, 256, 4, 2)
    if target.family == "sm_90":
        return Shape(4096, 512, 4, 8, 64, True)
    return Shape(2048, 512, 4, 4)


class Kernels:
    def __init__(self, backend: GpuBackend) -> None:
        self._backend, self._shape = backend, shape_for(backend.target)
        self._programs = self._shape.per_unit * backend.target.units
        self.scratch_bytes = 8 * (3 * KEYS + OFFSETS + self._programs * self._shape.tile)

    def hold(self, lists: Lists) -> Lists:
        held = lists._replace(**{name: self._copied(getattr(lists, name)) for name in ("rows", "values", "lengths")})
        self._backend.wait()
        return held

    def search(self, scans: list[Scan], request: Request) -> tuple[Array, Array]:
        backend, shape, batch, k = self._backend, self._shape, len(request.pointers) - 1, request.k
        step = max(1, min(MOST_QUERIES, KEYS // (2 * k + 16 * _keys_of_a_tile(shape, k))))
        scans = [scan if scan.allowed is None else scan._replace(allowed=scan.allowed.contiguous()) for scan in scans]
        scores = ids = None
        for start in range(0, batch, step):
            best = self._best_keys(scans, request, start, min(batch, start + step))
            if scores is None or ids is None:  # only now, while the card is busy
                scores, ids = backend.empty((batch, k), "float32"), backend.empty((batch, k), "int64")
            _bound(postings_tiles.unpack.variant(), cdiv(best.numel(), SPAN), backend.device)(
                current_stream(backend.device), best.data_ptr(), best.numel(),
                scores.data_ptr() + 4 * start * k, ids.data_ptr() + 8 * start * k,
            )  # fmt: skip
        backend.wait()  # after which a writer on another stream may free the lists
        return scores, ids

    def _best_keys(self, scans: list[Scan], request: Request, start: int, stop: int) -> Array:
        """The k best keys of some queries. Candidates are narrowed to those whenever more might not fit."""
        backend, shape, k, queries = self._backend, self._shape, request.k, stop - start
        device, entries = backend.device, int(request.pointers[stop] - request.pointers[start])
        each, tile_counts = _keys_of_a_tile(shape, k), [cdiv(scan.lists.row_count, shape.tile) for scan in scans]
        room = min(sum(tile_counts), max(cdiv(k, each), (KEYS // queries - k) // each))  # in tiles
        reach, pitch = max(1, min(room, OFFSETS // max(1, entries) - 1)), 16 * cdiv(round_up(k + room * each), 16)
        screened = shape.screen and queries * sum(tile_counts) > self._programs

        pieces = _description(scans, request, start, stop, screened)
        described = torch.from_numpy(np.concatenate(pieces)).to(device)
        addresses = itertools.accumulate((piece.nbytes for piece in pieces), initial=described.data_ptr())
        counts, claims, formula, pointers, weights, *of_scans = addresses
        keys = torch.full((queries * (pitch + shape.block + 1),), NOTHING.value, dtype=torch.int64, device=device)
        sums = self._programs * shape.tile
        scratch = torch.empty(sums + (reach + 1) * entries, dtype=torch.int64, device=device)
        offsets, lanes = scratch.data_ptr() + 8 * sums, keys.data_ptr() + 8 * queries * pitch
        candidates, stream, left = keys.as_strided((queries, pitch), (pitch, 1)), current_stream(device), room

        for (lists, first, allowed, _), total, spans, scales in zip(
            scans, tile_counts, of_scans[::2], of_scans[1::2], strict=False
        ):
            rows, mask = lists.rows.data_ptr(), lists.rows if allowed is None else allowed
            text, done = bool(lists.lengths.numel()), 0 if entries else total
            while done < total:
                if not left:
                    best, left = backend.topk(candidates, k, AS_KEYS)[0], room
                    candidates.fill_(NOTHING.value)[:, :k] = best
                    torch.maximum(keys[-queries:], best[:, -1], out=keys[-queries:])
                    described[:queries] = k
                tiles = min(total - done, left, reach)
                _bound(_locating(shape), entries * (tiles // SPAN + 1), device)(
                    stream, rows, spans, entries, done, tiles, offsets, claims
                )
                _bound(_summing(shape, text), min(self._programs, tiles * queries), device)(
                    stream, rows, lists.values.data_ptr(), lists.lengths.data_ptr() if text else rows,
                    mask.data_ptr(), int(allowed is not None), lists.row_count, first,
                    pointers, weights, scales, formula, queries, entries, offsets, done, tiles, claims,
                    scratch.data_ptr(), k, _lanes_kept(shape, k), lanes, lanes + 8 * queries * shape.block, counts,
                    keys.data_ptr(), pitch,
                )  # fmt: skip
                done, left = done + tiles, left - tiles
        return backend.topk(candidates, k, AS_KEYS)[0]

    def _copied(self, array: NDArray[np.generic]) -> Array:
        copy = self._backend.empty(array.shape, array.dtype.name, self.scratch_bytes)
        for start in range(0, len(array), COPIED):  # torch copies a read-only array on the host first
            copy[start : start + COPIED].copy_(torch.from_numpy(array[start : start + COPIED].copy()))
        return copy


def _description(scans: list[Scan], request: Request, start: int, stop: int, screened: bool) -> list[NDArray[np.int64]]:
    """All that the kernels need to know of some queries, to be sent in one copy."""
    pointers, entries = request.pointers[start : stop + 1], slice(request.pointers[start], request.pointers[stop])
    pointers, weights, queries = pointers - pointers[0], request.weights[entries], stop - start
    pieces = [np.zeros(queries, np.int64), np.zeros(1, np.int64), np.array([request.base, request.slope])]
    pieces += [pointers, weights]
    for lists, _, _, every_place in scans:
        places, scales = every_place[entries], np.zeros(queries)
        known = places >= 0
        if screened:  # such that no sum of a query's gains leaves int32, and no scaled weight leaves float32
            peaks = 1 if len(lists.lengths) else np.abs(lists.peaks[places]).max(1, initial=2.0**-60)
            most = np.abs(weights) * known * peaks
            totals = np.bincount(np.repeat(np.arange(queries), np.diff(pointers)), most, queries)
            np.divide(2.0**30, totals, out=scales, where=totals > 0)
        pieces += [lists.starts[np.concatenate([places * known, places + 1])], scales]
    return [piece.view(np.int64) for piece in pieces]


def _lanes_kept(shape: Shape, k: int) -> int:
    return min(shape.block, k + k // 4)


def _keys_of_a_tile(shape: Shape, k: int) -> int:
    return _lanes_kept(shape, k) * (shape.tile // shape.block)


@functools.lru_cache(1024)
def _bound(variant: Variant, programs: int, device: torch.device) -> Launch:
    return variant.bind(programs)


@functools.cache
def _locating(shape: Shape) -> Variant:
    return postings_tiles.locate.variant(TILE=shape.tile, warps=2)


@functools.cache
def _summing(shape: Shape, text: bool) -> Variant:
    return postings_tiles.sum_tiles.variant(
        TEXT=text, ATOMIC=shape.atomic, TILE=shape.tile, BLOCK=shape.block, warps=shape.warps, registers=shape.registers
    )


def variants(target: vendors.Target) -> Iterator[Variant]:
    shape = shape_for(target)
    yield from (_locating(shape), _summing(shape, True), _summing(shape, False), postings_tiles.unpack.variant())
