"""A matrix laid out for repeated products, and the launches of one. `sums` describes the layout."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch

from sluicedb.backends.gpu.products import staging, sums
from sluicedb.backends.gpu.products.numbers import SAMPLES, part
from sluicedb.backends.gpu.products.staging import VOID
from sluicedb.backends.gpu.runtime import vendors
from sluicedb.backends.gpu.runtime.launch import Launch, Variant, current_stream
from sluicedb.core.sizes import cdiv, power_of_two

HEAD = -(2**31)
FEW = 3  # so many columns are quicker one by one


class Cut(NamedTuple):
    """The entries as pieces of one length."""

    length: int
    pieces: int
    firsts: torch.Tensor
    splits: torch.Tensor


def _cut(starts: torch.Tensor, entries: int, length: int) -> Cut:
    """`starts` has the position of each row's first entry, and then `entries`."""
    edges = torch.arange(cdiv(entries, length) + 1, device=starts.device) * length
    firsts = torch.searchsorted(starts, edges, right=True) - 1
    piece = ((starts[firsts] < edges)[:-1] & (firsts[1:] > firsts[:-1])).nonzero()[:, 0]
    splits = torch.stack([firsts[piece], starts[firsts[piece]] // length, piece], 1)
    return Cut(length, len(edges) - 1, firsts.int(), splits.int())


def _tile(target: vendors.GpuTarget) -> int:
    """Entries in a piece, for a vector that is not staged."""
    return 64 if target.family == "interpreter" else 1024


def _walked(entries: int) -> int:
    """Entries in a piece, for a matrix: more leave fewer carries, and fewer fill the device. Whole sectors."""
    return 8 * (min(entries >> 18, 63) | 1)


def _lanes(columns: int) -> int:
    return min(256, 16 * columns)


class Rows:
    def __init__(
        self,
        target: vendors.GpuTarget,
        pointers: torch.Tensor,
        indices: torch.Tensor,
        values: torch.Tensor,
        columns: int,
        large: bool,
    ) -> None:
        self._target, self._rows = target, len(pointers) - 1
        sizes, counts = staging.sizes(target), pointers.diff().long()
        starts = torch.cat([counts.new_zeros(1), counts.clamp(min=1).cumsum(0)])
        self._entries = entries = int(starts[-1])
        room = (
            entries + max(sizes.window, _tile(target), _walked(entries)) + 1
        )  # kernels read whole pieces, and one mark more
        self._marks, self._values = indices.new_full((room,), VOID, dtype=torch.int32), values.new_zeros(room)
        stored = torch.ones(entries, dtype=torch.bool, device=values.device)
        stored[starts[:-1][counts == 0]] = False
        self._marks[:entries].masked_scatter_(stored, indices.int())
        self._values[:entries].masked_scatter_(stored, values)
        self._marks[starts] |= HEAD
        self._lasts = (starts[1:] - 1).int()
        self._direct, self._walked = (_cut(starts, entries, length) for length in (_tile(target), _walked(entries)))

        self._staged: tuple[Cut, staging.Staging] | None = None
        length = sizes.length(columns)
        large = large or (entries >= sizes.least and columns > sizes.panel)  # one panel stays in the cache as it is
        if large and values.itemsize == 4 and length >= sizes.window // 2:
            cut = _cut(starts, entries, length)
            self._staged = cut, staging.lay_out(self._marks[: cut.pieces * length].view(-1, length), columns, sizes)

        self._streams = {current_stream(values.device)}

    def _held(self) -> list[torch.Tensor]:
        held = [self._marks, self._values, self._lasts, *self._direct, *self._walked]
        held += [*self._staged[0], *self._staged[1]] if self._staged else []
        return [array for array in held if isinstance(array, torch.Tensor)]

    def _stream(self) -> int:
        """The current stream, whose work must end before this matrix's memory is used for anything else."""
        device = self._marks.device
        if (stream := current_stream(device)) not in self._streams:
            for array in self._held():
                array.record_stream(torch.cuda.current_stream(device))
            self._streams.add(stream)
        return stream

    @property
    def nbytes(self) -> int:
        return sum(array.nbytes for array in self._held())

    def arrays(self) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
        marks = self._marks[: self._entries + 1]
        starts, stored = (marks < 0).nonzero()[:, 0], (marks & VOID) != VOID
        void = (~stored[starts]).long()
        return starts - (void.cumsum(0) - void), marks[stored] & VOID, self._values[: self._entries + 1][stored]

    def multiply(self, x: torch.Tensor) -> torch.Tensor:
        if x.ndim == 2 and x.shape[1] <= FEW:
            return torch.stack([self.multiply(column) for column in x.T], 1)
        x, stream = x.contiguous(), self._stream()
        out = x.new_empty((self._rows, *x.shape[1:]))
        cut, carries = self._sum(x, out, stream) if x.ndim == 1 else self._walk(x, out, stream)
        if splits := cut.splits.shape[0]:
            width = (x.shape[1] if x.ndim == 2 else 1) * (2 if x.is_complex() else 1)
            columns = 2 if width <= 2 else 32
            launch = _bind(_carrying, x.device, splits * cdiv(width, columns), x.dtype, columns)
            launch(stream, out.data_ptr(), carries.data_ptr(), cut.splits.data_ptr(), width)
        return out

    def _sum(self, x: torch.Tensor, out: torch.Tensor, stream: int) -> tuple[Cut, torch.Tensor]:
        cut, marks, groups, staged = self._direct, self._marks, self._lasts, False
        if self._staged and x.itemsize == 4:
            (cut, (marks, groups, picks, jobs)), staged = self._staged, True
            source, x = x, x.new_empty(picks.shape)
            launch = _bind(_staging, x.device, jobs.shape[0], self._target)
            launch(stream, source.data_ptr(), picks.data_ptr(), x.data_ptr(), jobs.data_ptr())
        carries = x.new_empty(cut.pieces)
        _bind(_summing, x.device, cut.pieces, self._target, self._values.dtype, x.dtype, staged)(
            stream, marks.data_ptr(), self._values.data_ptr(), x.data_ptr(), out.data_ptr(), carries.data_ptr(),
            cut.firsts.data_ptr(), self._lasts.data_ptr(), groups.data_ptr(), cut.length,
        )  # fmt: skip
        return cut, carries

    def _walk(self, x: torch.Tensor, out: torch.Tensor, stream: int) -> tuple[Cut, torch.Tensor]:
        cut, width = self._walked, x.shape[1]
        columns, carries = min(32, max(8, power_of_two(width))), x.new_empty((cut.pieces, width))
        programs = cdiv(cut.pieces, _lanes(columns) // columns) * cdiv(width, columns)
        _bind(_walking, x.device, programs, self._target, self._values.dtype, x.dtype, columns)(
            stream, self._marks.data_ptr(), self._values.data_ptr(), x.data_ptr(), out.data_ptr(), carries.data_ptr(),
            cut.firsts.data_ptr(), cut.pieces, cut.length, width,
        )  # fmt: skip
        return cut, carries


@functools.lru_cache(1024)
def _bind(choose: Callable[..., Variant], device: torch.device, programs: int, *arguments: object) -> Launch:
    return choose(*arguments).bind(programs)


def _numbers(values: torch.dtype, x: torch.dtype) -> dict[str, Any]:
    return {"values": part(values), "x": part(x), "out": part(x), "carries": part(x), "COMPLEX": x.is_complex}


def _staging(target: vendors.GpuTarget) -> Variant:
    sizes = staging.sizes(target)
    return staging.stage.variant(
        picks="int16", PANEL=sizes.panel, STEP=sizes.step, warps=sizes.threads[0] // target.lanes
    )


def _summing(target: vendors.GpuTarget, values: torch.dtype, x: torch.dtype, staged: bool) -> Variant:
    sizes = staging.sizes(target)
    tile, threads = (sizes.window, sizes.threads[1]) if staged else (_tile(target), 128)
    return sums.sum_rows.variant(
        marks="int16" if staged else "int32", TILE=tile, ROWS=min(threads, tile // 4), STAGED=staged,
        warps=threads // target.lanes, **_numbers(values, x),
    )  # fmt: skip


def _walking(target: vendors.GpuTarget, values: torch.dtype, x: torch.dtype, columns: int) -> Variant:
    return sums.walk_rows.variant(
        LANES=_lanes(columns), COLUMNS=columns, warps=128 // target.lanes, **_numbers(values, x)
    )


def _carrying(x: torch.dtype, columns: int) -> Variant:
    return sums.add_carries.variant(out=part(x), carries=part(x), PIECES=512 // columns, COLUMNS=columns, warps=1)


def variants(target: vendors.GpuTarget) -> Iterator[Variant]:
    for values, x in SAMPLES:
        yield from (_summing(target, values, x, False), _walking(target, values, x, 32), _carrying(x, 2))
    yield from (_staging(target), _summing(target, torch.float32, torch.float32, True))
