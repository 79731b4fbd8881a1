"""Pack labels into codes, and decode codes.

A code is a stream of bits, least significant first, with one *label* for each subvector: the number of its codeword.
"""

from __future__ import annotations

import triton.language as tl

from sluicedb.backends.gpu.runtime.launch import F32, I32, U8, Int, Tile, device_function, kernel


@device_function
def _load_labels(codes: Tile, parts: Tile, BITS: tl.constexpr) -> Tile:
    """Load the int32 labels of the subvectors `parts` [1, n] from the codes at the pointers [rows, 1].

    Label i starts at bit `i * BITS` of the code, which is bit `shift` of `byte`. If it runs past the end of that byte,
    the next one is loaded above it.
    """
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
def load_codewords(
    codes: Tile, codebooks: Tile, base: Tile,
    SUBVECTORS: tl.constexpr, BITS: tl.constexpr, WIDTH: tl.constexpr, STEP: tl.constexpr,
) -> Tile:  # fmt: skip
    """Decode STEP columns, from `base` on, of the codes at the pointers [rows, 1]. Past the end, codewords repeat.

    `codebooks` is [SUBVECTORS, 2**BITS, WIDTH]. A codeword is read in runs of the largest power of two that divides
    WIDTH, which is `WIDTH & -WIDTH`, up to 8.
    """
    RUN: tl.constexpr = min(WIDTH & -WIDTH, 8)  # components that one vector load fetches
    RUNS: tl.constexpr = WIDTH // RUN
    runs = base // STEP * (STEP // RUN) + tl.arange(0, STEP // RUN)[None, :]
    parts = runs // RUNS
    if SUBVECTORS * WIDTH % STEP != 0:
        parts = tl.minimum(parts, SUBVECTORS - 1)
    starts = ((parts << BITS) + _load_labels(codes, parts, BITS)) * WIDTH + runs % RUNS * RUN
    offsets = tl.reshape(starts[:, :, None] + tl.arange(0, RUN)[None, None, :], (codes.shape[0], STEP))
    return tl.load(codebooks + tl.max_contiguous(tl.multiple_of(offsets, (1, RUN)), (1, RUN)))


@kernel(unaligned=("codes",))
def decode(
    codes: U8, count: Int, codebooks: F32, out: F32, DIM: tl.constexpr, CODE_SIZE: tl.constexpr,
    SUBVECTORS: tl.constexpr, BITS: tl.constexpr, WIDTH: tl.constexpr, ROWS: tl.constexpr,
) -> None:  # fmt: skip
    """Write the codewords of `codes` [count, CODE_SIZE] to `out` [count, DIM]. A program does ROWS by 64 columns."""
    rows, base = (tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS))[:, None], tl.program_id(1) * 64
    x = load_codewords(codes + tl.minimum(rows, count - 1) * CODE_SIZE, codebooks, base, SUBVECTORS, BITS, WIDTH, 64)
    columns = base + tl.arange(0, 64)[None, :]
    tl.store(out + rows * DIM + columns, x, (rows < count) & (columns < DIM))


@kernel()
def pack(labels: I32, count: Int, parts: Int, bits: Int, code_size: Int, out: U8, ROWS: tl.constexpr) -> None:
    """Pack `labels` [parts, count] into `out` [count, code_size]. Each byte collects the labels that overlap it.

    A label starts `part * bits - 8 * byte` bits into the byte, which is negative if it began in the byte before. So it
    is shifted left by 8 more than that and then right by 8. The cast to a byte drops what lies beyond.
    """
    rows = (tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS))[:, None]
    byte = (tl.program_id(1) * 32 + tl.arange(0, 32))[None, :]
    value = tl.zeros((ROWS, 32), tl.int32)
    for i in range(tl.cdiv(8, bits) + (8 % bits != 0).to(tl.int32)):
        part = 8 * byte // bits + i
        label = tl.load(labels + part.to(tl.int64) * count + rows, (rows < count) & (part < parts), 0)
        value |= label << tl.minimum(part * bits - 8 * byte + 8, 16) >> 8
    tl.store(out + rows * code_size + byte, value.to(tl.uint8), (rows < count) & (byte < code_size))
