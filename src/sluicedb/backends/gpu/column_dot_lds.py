"""`column_dot.column_sums` for the AMD GPUs that can load straight into shared memory, the LDS.

Triton does that only for the operands of a dot, so this kernel is written in Gluon, which leaves it to the programmer.
"""

from __future__ import annotations

import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.amd.cdna4 import async_copy

from sluicedb.backends.gpu.runtime.launch import Int, Long, Pointer, Tile, kernel

LANES, WAVES = tl.constexpr(64), tl.constexpr(2)


@gluon.jit  # type: ignore[untyped-decorator]
def _start_loading(buffers: Tile, turn: Tile, starts: Tile, row: Tile, rows: Tile, width: Tile) -> None:
    """Start to copy some rows of both arrays into one of the two buffers that each has.

    The last row stands in for any beyond it. A mask would need branches, and after those LLVM waits for every load.
    """
    for side in gl.static_range(2):
        async_copy.global_load_to_shared(buffers[side].index(turn), starts[side] + gl.minimum(row, rows - 1) * width)
    async_copy.commit_group()


@kernel(fused=True, jit=gluon.jit)
def column_sums_in_lds(
    a: Pointer, b: Pointer, out: Pointer, rows: Long, width: Long, extra: Long, tiles: Int, parts: Int,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, ALIGN: tl.constexpr, VECTOR: tl.constexpr,
) -> None:  # fmt: skip
    """Sum a * b, which have one dtype and at least one whole row. A thread loads VECTOR items at a time.

    The hardware puts the loads of a wave side by side, so LAYOUT gives each wave a run of the tile in row order.
    """
    LANES_ACROSS: tl.constexpr = min(LANES, COLUMNS // VECTOR)
    WAVES_ACROSS: tl.constexpr = min(WAVES, COLUMNS // VECTOR // LANES_ACROSS)
    LAYOUT: tl.constexpr = gl.BlockedLayout(
        [1, VECTOR], [LANES // LANES_ACROSS, LANES_ACROSS], [WAVES // WAVES_ACROSS, WAVES_ACROSS], [1, 0]
    )
    UNSWIZZLED: tl.constexpr = gl.SwizzledSharedLayout(1, 1, 1, [1, 0])
    left = gl.allocate_shared_memory(a.dtype.element_ty, [2, ROWS, COLUMNS], UNSWIZZLED)
    right = gl.allocate_shared_memory(b.dtype.element_ty, [2, ROWS, COLUMNS], UNSWIZZLED)

    part, width, stride = (gl.program_id(0) // tiles).to(gl.int64), width // ALIGN * ALIGN, parts * ROWS
    row = gl.arange(0, ROWS, gl.SliceLayout(1, LAYOUT))[:, None]
    local = gl.arange(0, COLUMNS, gl.SliceLayout(0, LAYOUT))
    column = (gl.program_id(0) % tiles).to(gl.int64) * COLUMNS + local
    read = (gl.minimum(column // ALIGN * ALIGN, width - ALIGN) + local % ALIGN)[None, :]  # stays inside the row
    read = gl.max_contiguous(gl.multiple_of(read, [1, ALIGN]), [1, ALIGN])
    starts = a + read, b + read

    sums, turn = gl.zeros((ROWS, COLUMNS), out.dtype.element_ty, LAYOUT), 0
    _start_loading((left, right), turn, starts, part * ROWS + row, rows, width)
    for first in range(part * ROWS, rows, stride):
        _start_loading((left, right), turn ^ 1, starts, first + stride + row, rows, width)
        async_copy.wait_group(1)
        x = async_copy.load_shared_relaxed(left.index(turn), LAYOUT).to(sums.dtype)
        y = async_copy.load_shared_relaxed(right.index(turn), LAYOUT).to(sums.dtype)
        sums = gl.where(row < rows - first, sums + x * y, sums)
        turn ^= 1
    async_copy.wait_group(0)

    leftover = column < gl.where(part == 0, extra, 0)
    last = gl.load(a + (rows * width + column), leftover, 0.0).to(sums.dtype)
    last *= gl.load(b + (rows * width + column), leftover, 0.0).to(sums.dtype)
    gl.store(out + part * width + column, gl.sum(sums, 0) + last, column < width)
