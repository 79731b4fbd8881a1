"""Launch sparse and text search on a GPU. Terms are looked up on the host, so the lists' starts stay there."""

import functools
import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from sluicedb.arrays import Array
from sluicedb.backends.gpu import postings_plan, postings_tiles, vendors
from sluicedb.backends.gpu.backend import GpuBackend
from sluicedb.backends.gpu.keys import NOTHING
from sluicedb.backends.gpu.launch import Launch, Variant, cdiv, current_stream
from sluicedb.backends.gpu.postings_plan import BY_ENTRY, BY_QUERY, CODES
from sluicedb.backends.postings import Lists, Request, Scan
from sluicedb.backends.protocol import Order, round_up

KEYS = 2**24  # candidates that may wait for a selection
OFFSETS = 2**22
MOST_QUERIES = 1024  # in a pass
COPIED = 2**24  # items sent to the device at a time
COMMON = 16  # a term that one row in so many has gets a column of codes
TILES_A_HIT = 3  # with fewer, too many tiles would pass a screen for it to pay
SPAN: int = postings_tiles.SPAN.value
AS_KEYS = Order(2**63 - 1, 0)


class Shape(NamedTuple):
    tile: int  # rows
    block: int  # postings or rows that a program takes at a time
    thin: int  # the same for the lists of a screen, which are short
    warps: int
    per_unit: int  # programs that share a multiprocessor
    registers: int | None = None


def shape_for(target: vendors.Target) -> Shape:
    if target.family == "interpreter":
        return Shape(512, 256, 256, 4, 2)
    if target.family == "sm_90":  # the sums of all programs should stay within half of the L2 cache
        return Shape(4096, 512, 128, 4, 6, 80)
    return Shape(2048, 512, 256, 4, 4)


class Held(NamedTuple):
    """Lists on the device, with a column of codes for each common term."""

    host: Lists
    columns: NDArray[np.int32]  # for each term, or -1
    steps: NDArray[np.float64]  # for each column, the value of a code of 1
    rows: Array
    values: Array
    lengths: Array
    codes: Array  # int8 [columns, whole tiles of rows]


class Kernels:
    def __init__(self, backend: GpuBackend) -> None:
        self._backend, self._shape = backend, shape_for(backend.target)
        self._programs = self._shape.per_unit * backend.target.units
        self.scratch_bytes = 8 * (3 * KEYS // 2 + OFFSETS + self._programs * self._shape.tile)

    def hold(self, lists: Lists) -> Held:
        tiles, peaks = cdiv(lists.row_count, self._shape.tile), np.abs(lists.peaks.astype(np.float64))
        common = (np.diff(lists.starts) * COMMON >= lists.row_count) & (tiles >= TILES_A_HIT)
        terms = np.flatnonzero(common & (peaks[:, 0] <= CODES) if len(lists.lengths) else common)
        steps = np.ones(len(terms)) if len(lists.lengths) else peaks[terms].max(1) / CODES  # texts' codes are exact
        columns, stride = np.full(len(peaks), -1, np.int32), tiles * self._shape.tile
        columns[terms] = np.arange(len(terms))
        codes, step = self._backend.empty((len(terms), stride), "int8", self.scratch_bytes), cdiv(COPIED, stride)
        for start in range(0, len(terms), step):
            some = slice(start, start + step)
            filled = np.zeros((len(terms[some]), stride), np.int8)
            postings_plan.fill_columns(lists.starts, lists.rows, lists.values, terms[some], steps[some], filled)
            codes[some].copy_(torch.from_numpy(filled))
        rows, values, lengths = map(self._copied, (lists.rows, lists.values, lists.lengths))
        self._backend.wait()
        return Held(lists, columns, steps, rows, values, lengths, codes)

    def sketch_bytes(self, held: Held) -> int:
        return int(held.codes.nbytes)

    def search(self, scans: list[Scan], request: Request) -> tuple[Array, Array]:
        backend, batch, k = self._backend, len(request.pointers) - 1, request.k
        step = max(1, min(MOST_QUERIES, KEYS // (2 * k + 16 * _keys_of_a_tile(self._shape, k))))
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
        each, tile_counts = _keys_of_a_tile(shape, k), [cdiv(scan.held.host.row_count, shape.tile) for scan in scans]
        room = min(sum(tile_counts), max(cdiv(k, each), (KEYS // queries - k) // each))  # in tiles
        reach, pitch = max(1, min(room, OFFSETS // max(1, entries) - 1)), 16 * cdiv(round_up(k + room * each), 16)

        pieces = _description(scans, request, start, stop, sum(tile_counts) >= TILES_A_HIT * k)
        described = torch.from_numpy(np.concatenate(pieces)).to(device)
        addresses = itertools.accumulate((piece.nbytes for piece in pieces), initial=described.data_ptr())
        counts, claims, formula, pointers, weights, *plans = addresses
        keys = torch.full((queries * (pitch + shape.block + 1),), NOTHING.value, dtype=torch.int64, device=device)
        scratch = torch.empty(self._programs * shape.tile + (reach + 1) * entries, dtype=torch.int64, device=device)
        sums, lanes, stream = scratch.data_ptr(), keys.data_ptr() + 8 * queries * pitch, current_stream(device)
        offsets, floors, left = sums + 8 * self._programs * shape.tile, lanes + 8 * queries * shape.block, room

        def selected() -> Array:
            return backend.topk(keys.as_strided((queries, pitch), (pitch, 1)), k, AS_KEYS)[0]

        for (held, first, allowed, _), total, plan in zip(scans, tile_counts, plans, strict=False):
            text, done, rows = bool(len(held.host.lengths)), 0 if entries else total, held.rows.data_ptr()
            lengths, codes = held.lengths.data_ptr() or rows, held.codes.data_ptr() or rows  # unread, but never null
            while done < total:
                if not left:
                    best, left, described[:queries] = selected(), room, k
                    keys[: queries * pitch].fill_(NOTHING.value).view(queries, pitch)[:, :k] = best
                    keys[-queries:].clamp_(min=best[:, -1])
                tiles = min(total - done, left, reach)
                _bound(_locating(shape), entries * (tiles // SPAN + 1), device)(
                    stream, rows, plan, entries, done, tiles, offsets, claims
                )
                _bound(_summing(shape, text), min(self._programs, tiles * queries), device)(
                    stream, rows, held.values.data_ptr(), lengths, codes, held.codes.shape[1],
                    rows if allowed is None else allowed.data_ptr(), int(allowed is not None), held.host.row_count,
                    first, pointers, weights, formula, plan, queries, entries, offsets, done, tiles, claims, sums, sums,
                    k, _lanes_kept(shape, k), lanes, floors, counts, keys.data_ptr(), pitch,
                )  # fmt: skip
                done, left = done + tiles, left - tiles
        return selected()

    def _copied(self, array: NDArray[Any]) -> Array:
        copy = self._backend.empty(array.shape, array.dtype.name, self.scratch_bytes)
        for start in range(0, len(array), COPIED):  # torch takes no read-only array
            copy[start : start + COPIED].copy_(torch.from_numpy(array[start : start + COPIED].copy()))
        return copy


def _description(scans: list[Scan], request: Request, start: int, stop: int, screened: bool) -> list[NDArray[np.int64]]:
    """All that the kernels need to know of some queries, to be sent in one copy. It starts with their counters."""
    pointers, entries = request.pointers[start : stop + 1], slice(request.pointers[start], request.pointers[stop])
    pointers, weights, formula = pointers - pointers[0], request.weights[entries], np.array(request.formula)
    pieces = [np.zeros(stop - start, np.int64), np.zeros(1, np.int64), formula.view(np.int64), pointers]
    pieces.append(weights.view(np.int64))
    for held, _, _, places in scans:
        plan, lists = np.zeros(BY_ENTRY * len(weights) + BY_QUERY * (stop - start), np.int64), held.host
        postings_plan.fill_plan(
            lists.starts, lists.peaks, bool(len(lists.lengths)), held.columns, held.steps, places[entries], pointers,
            weights, screened, plan, plan.view(np.float64),
        )  # fmt: skip
        pieces.append(plan)
    return pieces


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
        TEXT=text, TILE=shape.tile, BLOCK=shape.block, THIN=shape.thin, warps=shape.warps, registers=shape.registers
    )


def variants(target: vendors.Target) -> Iterator[Variant]:
    shape = shape_for(target)
    yield from (_locating(shape), _summing(shape, False), _summing(shape, True), postings_tiles.unpack.variant())
