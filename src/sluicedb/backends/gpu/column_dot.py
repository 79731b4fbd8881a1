"""The sum over rows of a * b. Programs sum parts of the rows, and later launches add up their sums, in a fixed order.

Several rows are read as one longer row, so that narrow and odd widths fill whole tiles with aligned loads.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator
from typing import NamedTuple

import torch
import triton.language as tl

from sluicedb.backends.gpu.runtime import vendors
from sluicedb.backends.gpu.runtime.launch import (
    Int,
    Launch,
    Long,
    Pointer,
    Tile,
    Variant,
    current_stream,
    device_function,
    kernel,
)
from sluicedb.backends.gpu.selection.order import VECTOR_BYTES, whole
from sluicedb.core.arrays import dtype_name
from sluicedb.core.sizes import cdiv

TALL, USUAL, FLAT = (128, 16), (8, 256), (2, 1024)  # rows and columns of a tile
ALIGN = 8  # items that make whole vectors in every type
STAGES = tl.constexpr(3)  # two tiles are on their way while the third is multiplied
PER_UNIT = 4  # programs that share a multiprocessor


@device_function
def _terms(a: Tile, b: Tile, at: Tile, live: Tile, out: Tile, PRODUCT: tl.constexpr) -> Tile:
    terms = tl.load(a + at, live, 0.0).to(out.dtype.element_ty)
    if PRODUCT:
        terms *= tl.load(b + at, live, 0.0).to(out.dtype.element_ty)
    return terms


@kernel(fused=True)
def column_sums(
    a: Pointer, b: Pointer, out: Pointer, rows: Long, width: Long, extra: Long, tiles: Int, parts: Int,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, ALIGN: tl.constexpr, PRODUCT: tl.constexpr,
) -> None:  # fmt: skip
    """Sum a * b, or just a, into `out` [parts, width]. After their whole rows, the arrays have `extra` more items."""
    part, width = (tl.program_id(0) // tiles).to(tl.int64), whole(width, ALIGN)
    row, column = tl.arange(0, ROWS)[:, None], (tl.program_id(0) % tiles).to(tl.int64) * COLUMNS + tl.arange(0, COLUMNS)
    at, inside = row * width + column[None, :], column < width
    sums = tl.zeros((ROWS, COLUMNS), out.dtype.element_ty)
    for first in tl.range(part * ROWS, rows, parts * ROWS, num_stages=STAGES):
        sums += _terms(a + first * width, b + first * width, at, inside[None, :] & (row < rows - first), out, PRODUCT)
    last = _terms(a, b, rows * width + column, column < tl.where(part == 0, extra, 0), out, PRODUCT)
    tl.store(out + part * width + column, tl.sum(sums, 0) + last, inside)


def _variant(target: vendors.GpuTarget, a: str, b: str | None, out: str, tile: tuple[int, int], align: int) -> Variant:
    rows = tile[0] // 2 if "float64" in (a, b) else tile[0]
    return column_sums.variant(
        a=a,
        b=b or a,
        out=out,
        ROWS=rows,
        COLUMNS=tile[1],
        ALIGN=align,
        PRODUCT=b is not None,
        warps=128 // target.lanes,
    )


def variants(target: vendors.GpuTarget) -> Iterator[Variant]:
    for a, out in (("float16", "float32"), ("float32", "float32"), ("float64", "float64")):
        for b in (a, None) if a == out else (a,):
            yield from (
                _variant(target, a, b, out, tile, align) for tile in (TALL, USUAL, FLAT) for align in (1, ALIGN)
            )


class Step(NamedTuple):
    launch: Launch
    sizes: tuple[int, ...]  # the kernel's integer arguments
    written: int  # items


def _folding(rows: int, columns: int) -> int:
    """How many rows to read as one."""
    fold, filling = 1, USUAL[1] // math.gcd(columns, USUAL[1])
    while fold < filling and rows >= 256 * fold and (columns * fold < 2**13 or columns * fold % (2 * ALIGN)):
        fold *= 2
    return fold


@functools.lru_cache(1024)
def _bind(
    target: vendors.GpuTarget, device: torch.device, a: torch.dtype, b: torch.dtype, out: str, rows: int, columns: int
) -> list[Step]:
    def step(first: str, second: str | None, items: int, width: int, tile: tuple[int, int], parts: int) -> Step:
        variant = _variant(target, first, second, out, tile, 1 if width % ALIGN else ALIGN)
        tiles = cdiv(width, tile[1])
        return Step(variant.bind(tiles * parts), (items // width, width, items % width, tiles, parts), parts * width)

    fold = _folding(rows, columns) if rows > 8 * TALL[0] or rows * columns > 2**20 else 1
    height, width = rows // fold, columns * fold
    tile = FLAT if height < 32 else TALL if fold == 1 and rows * columns <= 2**20 else USUAL
    tiles, resident = cdiv(width, tile[1]), PER_UNIT * target.units
    parts = resident // tiles if 2 * tiles <= resident else cdiv(8 * resident, tiles)  # one wave, or many
    parts = max(1, min(parts, height // (8 * tile[0])))
    steps = [step(dtype_name(a), dtype_name(b), rows * columns, width, tile, parts)]
    for count, across in ((parts, width), (fold, columns)) if parts * fold > 1024 else ((parts * fold, columns),):
        if count > 1:
            steps.append(
                step(out, None, count * across, across, TALL if count > 32 else USUAL if count > 4 else FLAT, 1)
            )
    return steps


def _packed(x: torch.Tensor) -> torch.Tensor:
    x = x.contiguous()
    return x.clone() if x.data_ptr() % VECTOR_BYTES else x


def column_dot(target: vendors.GpuTarget, a: torch.Tensor, b: torch.Tensor, dtype: str) -> torch.Tensor:
    shape, device, kind = a.shape, a.device, getattr(torch, dtype)
    if not a.numel():
        return torch.zeros(shape[1:], dtype=kind, device=device)
    steps = _bind(target, device, a.dtype, b.dtype, dtype, shape[0], a.numel() // shape[0])
    a, b, stream = _packed(a), _packed(b), current_stream(device)
    for step in steps:
        out = torch.empty(tuple(shape)[1:] if step is steps[-1] else step.written, dtype=kind, device=device)
        step.launch(stream, a.data_ptr(), b.data_ptr(), out.data_ptr(), *step.sizes)
        a = b = out
    return a
