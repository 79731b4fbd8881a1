"""Sum a * b over rows. Programs sum parts of the rows, and later launches add up those sums in a fixed order.

Several rows are *folded*, or read as one longer row, so that narrow and odd widths fill whole tiles with aligned loads.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Iterator

import torch
import triton.language as tl

from sluicedb.backends.gpu.runtime import vendors
from sluicedb.backends.gpu.runtime.launch import Int, Launch, Long, Pointer, Variant, current_stream, kernel
from sluicedb.backends.gpu.runtime.transfer import as_aligned
from sluicedb.backends.gpu.selection.order import round_down
from sluicedb.core.arrays import dtype_name
from sluicedb.core.sizes import cdiv

TALL, USUAL, FLAT = (128, 16), (8, 256), (2, 1024)  # rows and columns of a tile
ALIGN = 8  # items that make whole vectors in every type
STAGES = tl.constexpr(3)  # two tiles are on their way while the third is multiplied
PER_UNIT = 4  # programs that share a multiprocessor

SumStep = tuple[Launch, int]  # a launch, and how many sums it writes


@kernel(fused=True)
def column_sums(
    a: Pointer, b: Pointer, out: Pointer, rows: Long, width: Long, extra: Long, tiles: Int, parts: Int,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, ALIGN: tl.constexpr, PRODUCT: tl.constexpr,
) -> None:  # fmt: skip
    """Sum a * b, or just a, into `out` [parts, width]. After `rows` whole rows, the arrays have `extra` more items.

    Each part is shared by `tiles` programs, which take COLUMNS columns each.
    """
    part, width = (tl.program_id(0) // tiles).to(tl.int64), round_down(width, ALIGN)
    row, column = tl.arange(0, ROWS)[:, None], (tl.program_id(0) % tiles).to(tl.int64) * COLUMNS + tl.arange(0, COLUMNS)
    at, inside = row * width + column[None, :], column < width
    sums = tl.zeros((ROWS, COLUMNS), out.dtype.element_ty)
    for first in tl.range(part * ROWS, rows, parts * ROWS, num_stages=STAGES):
        live = inside[None, :] & (row < rows - first)
        terms = tl.load(a + first * width + at, live, 0.0).to(sums.dtype)
        if PRODUCT:
            terms *= tl.load(b + first * width + at, live, 0.0).to(sums.dtype)
        sums += terms
    leftover = column < tl.where(part == 0, extra, 0)
    last = tl.load(a + (rows * width + column), leftover, 0.0).to(sums.dtype)
    if PRODUCT:
        last *= tl.load(b + (rows * width + column), leftover, 0.0).to(sums.dtype)
    tl.store(out + part * width + column, tl.sum(sums, 0) + last, inside)


def _variant(target: vendors.GpuTarget, a: str, b: str | None, out: str, tile: tuple[int, int], align: int) -> Variant:
    """The variant for these dtypes. With no `b`, it sums `a` alone."""
    rows = tile[0] // 2 if "float64" in (a, b) else tile[0]
    shape = {"ROWS": rows, "COLUMNS": tile[1], "ALIGN": align, "warps": 128 // target.lanes}
    if a == b and align == ALIGN and (vector := vendors.direct_load_bytes(target.family) // getattr(torch, a).itemsize):
        from sluicedb.backends.gpu.column_dot_lds import column_sums_in_lds  # other GPUs need none of Gluon

        return column_sums_in_lds.variant(a=a, b=b, out=out, VECTOR=vector, **shape)
    return column_sums.variant(a=a, b=b or a, out=out, PRODUCT=b is not None, **shape)


def variants(target: vendors.GpuTarget) -> Iterator[Variant]:
    for a, out in (("float16", "float32"), ("float32", "float32"), ("float64", "float64")):
        for b, tile, align in itertools.product((a, None) if a == out else (a,), (TALL, USUAL, FLAT), (1, ALIGN)):
            yield _variant(target, a, b, out, tile, align)


def _rows_to_fold(rows: int, columns: int) -> int:
    """How many rows to read as one.

    The number doubles until the folded row fills whole tiles (`filling`), or is long and aligned, or fewer than 256
    folded rows remain.
    """
    fold, filling = 1, USUAL[1] // math.gcd(columns, USUAL[1])
    while fold < filling and rows >= 256 * fold and (columns * fold < 2**13 or columns * fold % (2 * ALIGN)):
        fold *= 2
    return fold


@functools.lru_cache(1024)
def _bind(
    target: vendors.GpuTarget, device: torch.device, a: torch.dtype, b: torch.dtype, out: str, rows: int, columns: int
) -> list[SumStep]:
    """The launches that sum arrays of these dtypes and this shape. Each one reads what the one before wrote.

    The first leaves `parts * fold` partial sums for each column. One more launch adds those up or, if they are over
    1024, one adds the parts and another the folded rows.
    """

    def step(first: str, second: str | None, items: int, width: int, tile: tuple[int, int], parts: int) -> SumStep:
        variant = _variant(target, first, second, out, tile, 1 if width % ALIGN else ALIGN)
        tiles = cdiv(width, tile[1])
        sizes = {"rows": items // width, "width": width, "extra": items % width, "tiles": tiles, "parts": parts}
        return variant.bind(tiles * parts, **sizes), parts * width

    fold = _rows_to_fold(rows, columns) if rows > 8 * TALL[0] or rows * columns > 2**20 else 1
    height, width = rows // fold, columns * fold
    tile = FLAT if height < 32 else TALL if fold == 1 and rows * columns <= 2**20 else USUAL
    tiles, resident = cdiv(width, tile[1]), PER_UNIT * target.units
    parts = resident // tiles if 2 * tiles <= resident else cdiv(8 * resident, tiles)  # one wave, or many
    parts = max(1, min(parts, height // (8 * tile[0])))
    steps = [step(dtype_name(a), dtype_name(b), rows * columns, width, tile, parts)]
    for count, across in ((parts, width), (fold, columns)) if parts * fold > 1024 else ((parts * fold, columns),):
        if count > 1:
            tile = TALL if count > 32 else USUAL if count > 4 else FLAT
            steps.append(step(out, None, count * across, across, tile, 1))
    return steps


def column_dot(target: vendors.GpuTarget, a: torch.Tensor, b: torch.Tensor, dtype: str) -> torch.Tensor:
    """The sum of a * b over the first axis, computed in `dtype`."""
    shape, device, kind = a.shape, a.device, getattr(torch, dtype)
    if not a.numel():
        return torch.zeros(shape[1:], dtype=kind, device=device)
    steps = _bind(target, device, a.dtype, b.dtype, dtype, shape[0], a.numel() // shape[0])
    a, b, stream = as_aligned(a), as_aligned(b), current_stream(device)
    for launch, written in steps:
        out = torch.empty(tuple(shape)[1:] if launch is steps[-1][0] else written, dtype=kind, device=device)
        launch(stream, a=a.data_ptr(), b=b.data_ptr(), out=out.data_ptr())
        a = b = out
    return a
