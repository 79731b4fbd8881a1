"""Pack codes, and take their fields out."""

from __future__ import annotations

import triton.language as tl

from sluicedb.backends.gpu.launch import F32, I32, U8, Int, Tile, device_function, kernel


@device_function
def fields(codes: Tile, parts: Tile, live: Tile, BITS: tl.constexpr) -> Tile:
    """Field number `parts` of the code at each address, as int32. The three broadcast together."""
    if BITS == 8:
        value = tl.load(codes + parts, live, 0).to(tl.int32)
    else:
        byte, shift = parts * BITS >> 3, parts * BITS & 7
        value = tl.load(codes + byte, live, 0).to(tl.int32)
        if 8 % BITS != 0:
            value |= tl.load(codes + byte + 1, live & (shift + BITS > 8), 0).to(tl.int32) << 8
        value = value >> shift & ((1 << BITS) - 1)
    return value


@device_function
def codewords(codes: Tile, live: Tile, columns: Tile, codebooks: Tile, BITS: tl.constexpr, WIDTH: tl.constexpr) -> Tile:
    """Some columns [1, n] of the residuals that the codes at addresses [rows, 1] stand for."""
    parts = columns // WIDTH
    return tl.load(
        codebooks + ((parts << BITS) + fields(codes, parts, live, BITS)) * WIDTH + columns % WIDTH, live, 0.0
    )


@kernel(unaligned=("codes",))
def decode(
    codes: U8, count: Int, codebooks: F32, out: F32,
    DIM: tl.constexpr, SIZE: tl.constexpr, BITS: tl.constexpr, WIDTH: tl.constexpr, ROWS: tl.constexpr,
) -> None:  # fmt: skip
    rows = (tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS))[:, None]
    columns = (tl.program_id(1) * 64 + tl.arange(0, 64))[None, :]
    live = (rows < count) & (columns < DIM)
    tl.store(out + rows * DIM + columns, codewords(codes + rows * SIZE, live, columns, codebooks, BITS, WIDTH), live)


@kernel()
def pack(labels: I32, count: Int, parts: Int, bits: Int, size: Int, codes: U8, ROWS: tl.constexpr) -> None:
    """Each byte collects the fields that overlap it."""
    rows = (tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS))[:, None]
    places = (tl.program_id(1) * 32 + tl.arange(0, 32))[None, :]
    value = tl.zeros((ROWS, 32), tl.int32)
    for turn in range(tl.cdiv(8, bits) + (8 % bits != 0).to(tl.int32)):
        part = 8 * places // bits + turn
        label = tl.load(labels + part.to(tl.int64) * count + rows, (rows < count) & (part < parts), 0)
        value |= label << tl.minimum(part * bits - 8 * places + 8, 16) >> 8
    tl.store(codes + rows * size + places, value.to(tl.uint8), (rows < count) & (places < size))
