"""Sum the terms of each row of a prepared matrix, in an order that depends on the matrix alone.

The entries lie in order of row, and are cut into *chunks* of equal length, wherever the rows end. An entry's column has
its sign bit set, as a *head flag*, if the entry is the first of its row. A chunk writes the rows that end in it, and
leaves the sum of its unfinished last row as a *carry*. `add_carries` then adds the carries to their rows.
"""

from __future__ import annotations

from typing import NamedTuple

import triton.language as tl

from sluicedb.backends.gpu.products.arithmetic import load, multiply, store
from sluicedb.backends.gpu.runtime.launch import I32, AlignedLong, Int, Pointer, Tile, device_function, kernel

NO_COLUMN = tl.constexpr(2**31 - 1)  # for padding, and the one entry of an empty row. It also masks off a head flag
SECTOR = tl.constexpr(8)  # staged items that are moved together: one sector of memory


class ChunkedMatrix(NamedTuple):
    """A prepared matrix, cut into chunks of one length."""

    columns: Pointer  # int32 [padded entries], with head flags. If staged, int16 positions in the chunk's window
    data: Pointer  # [padded entries]: the values
    first_rows: I32  # [chunks + 1]: the row of each chunk's first entry
    row_ends: I32  # [rows]: the low 32 bits of the position of each row's last entry
    sectors: I32  # [chunks, TILE // SECTOR], if staged: the staged sectors that make up each chunk's window
    chunks: Int


@device_function
def _segmented_add(left: Tile, left_flags: Tile, right: Tile, right_flags: Tile) -> tuple[Tile, Tile]:
    """The operator of a segmented scan, which starts a new sum at each head flag."""
    return tl.where(right_flags < 0, right, left + right), left_flags | right_flags


@kernel(unaligned=("x",), fused=True)
def multiply_vector(
    matrix: ChunkedMatrix, length: AlignedLong, x: Pointer, out: Pointer, carries: Pointer,
    TILE: tl.constexpr, ROWS: tl.constexpr, STAGED: tl.constexpr, COMPLEX: tl.constexpr,
) -> None:  # fmt: skip
    """Multiply by a vector. Each program scans one chunk of `length` entries. `out` is [rows], and `carries` [chunks].

    If STAGED, `x` is what `staging.stage_operand` wrote. The first sector of each window is zeros, for padding.

    A staged column is an int16 with the head flag as its sign, and `column & (TILE - 1)` is its position in the window.
    Rows from `first` up to `stop` end in this chunk, and the sum so far of row `stop` is the carry.
    """
    chunk, at = tl.program_id(0), tl.arange(0, TILE)
    start, live = chunk.to(tl.int64) * length, at < length
    first, stop = tl.load(matrix.first_rows + chunk), tl.load(matrix.first_rows + chunk + 1)
    row = first.to(tl.int64) + tl.arange(0, ROWS)
    ends = tl.load(matrix.row_ends + row, row < stop, 0)
    if STAGED:
        sector = tl.load(matrix.sectors + chunk.to(tl.int64) * (TILE // SECTOR) + at // SECTOR)
        column = tl.load(matrix.columns + start + at, live, 0).to(tl.int32)
        a, ai = load(matrix.data + start, at, live, COMPLEX)
        window = tl.multiple_of(x + sector.to(tl.int64) * SECTOR + at % SECTOR, 16)
        b = tl.gather(tl.load(window, sector >= 0, 0), column & (TILE - 1), 0)
        bi = b
    else:
        column = tl.load(matrix.columns + start + at)
        a, ai = load(matrix.data, start + at, at >= 0, COMPLEX)
        b, bi = load(x, column & NO_COLUMN, (column & NO_COLUMN) != NO_COLUMN, COMPLEX)
    real, imaginary = multiply(a, ai, b, bi, COMPLEX)
    real = tl.associative_scan((real, column), 0, _segmented_add)[0]
    imaginary = tl.associative_scan((imaginary, column), 0, _segmented_add)[0] if COMPLEX else real
    for _ in range(0, stop - first + 1, ROWS):  # each row's sum is the scan's value at its last entry
        last = tl.where(row < stop, ends - start.to(tl.int32), TILE - 1)
        ends = tl.load(matrix.row_ends + row + ROWS, row + ROWS < stop, 0)
        total = tl.gather(real, last, 0)
        total_imaginary = tl.gather(imaginary, last, 0) if COMPLEX else total
        store(out, row, total, total_imaginary, row < stop, COMPLEX)
        store(carries, chunk + tl.zeros_like(last), total, total_imaginary, row == stop, COMPLEX)
        row += ROWS


@kernel(unaligned=("matrix.columns", "matrix.data", "x", "out", "carries"), fused=True)
def multiply_matrix(
    matrix: ChunkedMatrix, length: Int, x: Pointer, out: Pointer, carries: Pointer, width: Int,
    LANES: tl.constexpr, COLUMNS: tl.constexpr, COMPLEX: tl.constexpr,
) -> None:  # fmt: skip
    """Multiply by x, [columns, width]. Each lane walks through one chunk of `length` entries for one column j of x.

    `out` is [rows, width], and `carries` [chunks, width]. A program takes COLUMNS columns of LANES // COLUMNS chunks.
    """
    lane, strips = tl.arange(0, LANES), tl.cdiv(width, COLUMNS)
    chunk = (tl.program_id(0) // strips).to(tl.int64) * (LANES // COLUMNS) + lane // COLUMNS
    j = tl.program_id(0) % strips * COLUMNS + lane % COLUMNS
    live, at = (chunk < matrix.chunks) & (j < width), chunk * length
    row = tl.load(matrix.first_rows + chunk, live, 0).to(tl.int64)
    column = tl.load(matrix.columns + at, live, NO_COLUMN)
    real, imaginary = tl.zeros((LANES,), out.dtype.element_ty), tl.zeros((LANES,), out.dtype.element_ty)
    for step in range(length):
        b, bi = load(x, (column & NO_COLUMN).to(tl.int64) * width + j, (column & NO_COLUMN) != NO_COLUMN, COMPLEX)
        a, ai = load(matrix.data, at + step, live, COMPLEX)
        column = tl.load(matrix.columns + at + step + 1, live, NO_COLUMN)  # its head flag says that this row has ended
        term, term_imaginary = multiply(a, ai, b, bi, COMPLEX)
        real, imaginary = real + term, imaginary + term_imaginary
        store(out, row * width + j, real, imaginary, column < 0, COMPLEX)
        real, imaginary, row = tl.where(column < 0, 0, real), tl.where(column < 0, 0, imaginary), row + (column < 0)
    store(carries, chunk * width + j, real, imaginary, live, COMPLEX)


@kernel(unaligned=("out", "carries"))
def add_carries(
    out: Pointer, carries: Pointer, split_rows: I32, width: Int, CHUNKS: tl.constexpr, COLUMNS: tl.constexpr
) -> None:
    """Add `carries`, [chunks, width], to the rows of `out` that span several chunks. A complex column counts as two.

    `split_rows` is [such rows, 3]: the row, and the start and end of the range of chunks that have a carry for it.
    """
    strips = tl.cdiv(width, COLUMNS)
    split = split_rows + 3 * (tl.program_id(0) // strips).to(tl.int64)
    column = tl.program_id(0) % strips * COLUMNS + tl.arange(0, COLUMNS)
    row, stop = tl.load(split).to(tl.int64), tl.load(split + 2)
    sums = tl.zeros((CHUNKS, COLUMNS), out.dtype.element_ty)
    for first in range(tl.load(split + 1), stop, CHUNKS):
        chunk = (first + tl.arange(0, CHUNKS)[:, None]).to(tl.int64)
        sums += tl.load(carries + chunk * width + column[None, :], (chunk < stop) & (column < width)[None, :], 0)
    at = out + row * width + column
    tl.store(at, tl.load(at, column < width) + tl.sum(sums, 0), column < width)
