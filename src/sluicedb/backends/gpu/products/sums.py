"""Sum the terms of each row of a prepared matrix, in an order that depends on the matrix alone.

The entries lie in order of row, and are cut into pieces of equal length wherever that falls. Each has a mark: where to
find its factor of x, with the sign bit set on the first of a row. `firsts` has the row of each piece's first entry. A
piece writes the rows that end in it, and leaves the rest as a carry, which `add_carries` adds where that row ends.
"""

from __future__ import annotations

import triton.language as tl

from sluicedb.backends.gpu.products.numbers import fetch, put, times
from sluicedb.backends.gpu.runtime.launch import I32, AlignedLong, Int, Pointer, Tile, device_function, kernel

VOID = tl.constexpr(2**31 - 1)  # the column of padding, and of the one entry that an empty row is given
GROUP = tl.constexpr(8)  # staged items that are moved together: one sector of memory


@device_function
def _run_on(left: Tile, left_mark: Tile, right: Tile, right_mark: Tile) -> tuple[Tile, Tile]:
    return tl.where(right_mark < 0, right, left + right), left_mark | right_mark


@kernel(unaligned=("x",), fused=True)
def sum_rows(
    marks: Pointer, values: Pointer, x: Pointer, out: Pointer, carries: Pointer, firsts: I32, lasts: I32, groups: I32,
    length: AlignedLong, TILE: tl.constexpr, ROWS: tl.constexpr, STAGED: tl.constexpr, COMPLEX: tl.constexpr,
) -> None:  # fmt: skip
    """The product with a vector. `lasts` has the low bits of the position of each row's last entry.

    If STAGED, `x` is what `staging` wrote, and marks point into a window made of the piece's `groups` of it,
    whose first group is zeros.
    """
    piece, at = tl.program_id(0), tl.arange(0, TILE)
    start, live = piece.to(tl.int64) * length, at < length
    first, stop = tl.load(firsts + piece), tl.load(firsts + piece + 1)
    row = first.to(tl.int64) + tl.arange(0, ROWS)
    ends = tl.load(lasts + row, row < stop, 0)
    if STAGED:
        group = tl.load(groups + piece.to(tl.int64) * (TILE // GROUP) + at // GROUP)
        mark = tl.load(marks + start + at, live, 0).to(tl.int32)
        a, ai = fetch(values + start, at, live, COMPLEX)
        staged = tl.multiple_of(x + group.to(tl.int64) * GROUP + at % GROUP, 16)
        b = tl.gather(tl.load(staged, group >= 0, 0), mark & (TILE - 1), 0)
        bi = b
    else:
        mark = tl.load(marks + start + at)
        a, ai = fetch(values, start + at, at >= 0, COMPLEX)
        b, bi = fetch(x, mark & VOID, (mark & VOID) != VOID, COMPLEX)
    real, imaginary = times(a, ai, b, bi, COMPLEX)
    real = tl.associative_scan((real, mark), 0, _run_on)[0]
    imaginary = tl.associative_scan((imaginary, mark), 0, _run_on)[0] if COMPLEX else real
    for _ in range(0, stop - first + 1, ROWS):
        last = tl.where(row < stop, ends - start.to(tl.int32), TILE - 1)
        ends = tl.load(lasts + row + ROWS, row + ROWS < stop, 0)
        total = tl.gather(real, last, 0)
        other = tl.gather(imaginary, last, 0) if COMPLEX else total
        put(out, row, total, other, row < stop, COMPLEX)
        put(carries, piece + tl.zeros_like(last), total, other, row == stop, COMPLEX)
        row += ROWS


@kernel(unaligned=("marks", "values", "x", "out", "carries"), fused=True)
def walk_rows(
    marks: I32, values: Pointer, x: Pointer, out: Pointer, carries: Pointer, firsts: I32, pieces: Int, length: Int,
    width: Int, LANES: tl.constexpr, COLUMNS: tl.constexpr, COMPLEX: tl.constexpr,
) -> None:  # fmt: skip
    """The product with a matrix of `width` columns. Each lane walks one piece for one column."""
    lane, strips = tl.arange(0, LANES), tl.cdiv(width, COLUMNS)
    piece = (tl.program_id(0) // strips).to(tl.int64) * (LANES // COLUMNS) + lane // COLUMNS
    column = tl.program_id(0) % strips * COLUMNS + lane % COLUMNS
    live, at = (piece < pieces) & (column < width), piece * length
    row, mark = tl.load(firsts + piece, live, 0).to(tl.int64), tl.load(marks + at, live, VOID)
    real, imaginary = tl.zeros((LANES,), out.dtype.element_ty), tl.zeros((LANES,), out.dtype.element_ty)
    for step in range(length):
        b, bi = fetch(x, (mark & VOID).to(tl.int64) * width + column, (mark & VOID) != VOID, COMPLEX)
        a, ai = fetch(values, at + step, live, COMPLEX)
        mark = tl.load(marks + at + step + 1, live, VOID)
        term, other = times(a, ai, b, bi, COMPLEX)
        real, imaginary = real + term, imaginary + other
        put(out, row * width + column, real, imaginary, mark < 0, COMPLEX)
        real, imaginary, row = tl.where(mark < 0, 0, real), tl.where(mark < 0, 0, imaginary), row + (mark < 0)
    put(carries, piece * width + column, real, imaginary, live, COMPLEX)


@kernel(unaligned=("out", "carries"))
def add_carries(
    out: Pointer, carries: Pointer, splits: I32, width: Int, PIECES: tl.constexpr, COLUMNS: tl.constexpr
) -> None:
    """Each of `splits` is a row and the range of pieces that have a carry for it. A complex column counts as two."""
    strips = tl.cdiv(width, COLUMNS)
    split = splits + 3 * (tl.program_id(0) // strips).to(tl.int64)
    column = tl.program_id(0) % strips * COLUMNS + tl.arange(0, COLUMNS)
    row, stop = tl.load(split).to(tl.int64), tl.load(split + 2)
    sums = tl.zeros((PIECES, COLUMNS), out.dtype.element_ty)
    for first in range(tl.load(split + 1), stop, PIECES):
        piece = (first + tl.arange(0, PIECES)[:, None]).to(tl.int64)
        sums += tl.load(carries + piece * width + column[None, :], (piece < stop) & (column < width)[None, :], 0)
    at = out + row * width + column
    tl.store(at, tl.load(at, column < width) + tl.sum(sums, 0), column < width)
