"""Pack codes, and take their fields out."""

from __future__ import annotations

import triton.language as tl

from sluicedb.backends.gpu.runtime.launch import F32, I32, U8, Int, Tile, device_function, kernel


@device_function
def _fields(codes: Tile, parts: Tile, BITS: tl.constexpr) -> Tile:
    """Fields [1, n] of the codes at addresses [rows, 1], as int32."""
    if BITS == 8:
        value = tl.load(codes + parts).to(tl.int32)
    else:
        byte, shift = parts * BITS >> 3, parts * BITS & 7
        value = tl.load(codes + byte).to(tl.int32)
        if 8 % BITS != 0:
            value |= tl.load(codes + byte + (shift + BITS > 8).to(tl.int32)).to(tl.int32) << 8
        value = value >> shift & ((1 << BITS) - 1)
    return value


@device_function
def codewords(
    codes: Tile, words: Tile, base: Tile,
    SUBVECTORS: tl.constexpr, BITS: tl.constexpr, WIDTH: tl.constexpr, STEP: tl.constexpr,
) -> Tile:  # fmt: skip
    """STEP columns of what the codes at addresses [rows, 1] stand for. Past the last subvector, it repeats."""
    RUN: tl.constexpr = min(WIDTH & -WIDTH, 8)  # components that are fetched together
    RUNS: tl.constexpr = WIDTH // RUN
    runs = base // STEP * (STEP // RUN) + tl.arange(0, STEP // RUN)[None, :]
    parts = runs // RUNS
    if SUBVECTORS * WIDTH % STEP != 0:
        parts = tl.minimum(parts, SUBVECTORS - 1)
    starts = ((parts << BITS) + _fields(codes, parts, BITS)) * WIDTH + runs % RUNS * RUN
    places = tl.reshape(starts[:, :, None] + tl.arange(0, RUN)[None, None, :], (codes.shape[0], STEP))
    return tl.load(words + tl.max_contiguous(tl.multiple_of(places, (1, RUN)), (1, RUN)))


@kernel(unaligned=("codes",))
def decode(
    codes: U8, count: Int, codebooks: F32, out: F32, DIM: tl.constexpr, SIZE: tl.constexpr, SUBVECTORS: tl.constexpr,
    BITS: tl.constexpr, WIDTH: tl.constexpr, ROWS: tl.constexpr,
) -> None:  # fmt: skip
    rows, base = (tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS))[:, None], tl.program_id(1) * 64
    x = codewords(codes + tl.minimum(rows, count - 1) * SIZE, codebooks, base, SUBVECTORS, BITS, WIDTH, 64)
    columns = base + tl.arange(0, 64)[None, :]
    tl.store(out + rows * DIM + columns, x, (rows < count) & (columns < DIM))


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
