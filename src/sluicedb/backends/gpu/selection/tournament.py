"""Find each row's k best items while reading the row little more than once.

`find_peaks` takes the best key of each group of consecutive items, then of each group of those, until one program can
hold a whole level. The k best of a level lie in the groups with the k best peaks, so `descend` goes back down, keeping
about k groups at each level. They stay in order of index, which settles ties, and no input makes them more numerous.
"""

from __future__ import annotations

from collections.abc import Iterator

import triton.language as tl

from sluicedb.backends.gpu.runtime import vendors
from sluicedb.backends.gpu.runtime.launch import I64, Int, Long, Pointer, Variant, kernel
from sluicedb.backends.gpu.selection import compaction
from sluicedb.backends.gpu.selection.compaction import load_quads, quad_starts, store_kept
from sluicedb.backends.gpu.selection.keys import bisect_threshold
from sluicedb.backends.gpu.selection.order import VECTOR_BYTES, WIDTHS, load_keys, lowest, whole

FANS = (4, 16, 64)  # items in a group
HELD = (128, 256, 512, 1024, 2048, 4096, 16384)  # items that a program of `descend` holds
SPAN = 2048  # items that a program of `find_peaks` reads
LONGEST = 2**31 - 64  # items in a row, so that indices fit int32


def find_peaks(
    x: Pointer, stride: Long, length: Long, infinity: Long, flip: Long, spans: Int, out: Pointer, pitch: Long,
    FAN: tl.constexpr, GROUPS: tl.constexpr, ALIGN: tl.constexpr,
) -> None:  # fmt: skip
    row, first = (tl.program_id(0) // spans).to(tl.int64), (tl.program_id(0) % spans).to(tl.int64) * GROUPS
    left = tl.minimum(whole(length, ALIGN) - first * FAN, GROUPS * FAN).to(tl.int32)
    group = tl.arange(0, GROUPS)
    at = group[:, None] * FAN + tl.arange(0, FAN)[None, :]
    keys = load_keys(x + row * whole(stride, ALIGN) + first * FAN, at, at < left, infinity, flip)
    tl.store(out + row * pitch + first + group, tl.max(keys, 1), group * FAN < left)


aligned_peaks, unaligned_peaks = kernel(unaligned=("out",))(find_peaks), kernel(unaligned=("x", "out"))(find_peaks)


@kernel(unaligned=("x", "items", "indices", "counts", "levels"))
def descend(
    x: Pointer, stride: Long, length: Int, infinity: Long, flip: Long, items: Pointer, room: Int, indices: I64,
    counts: I64, rows: Long, levels: Pointer, pitch: Long, height: Int, fan_bits: Int, k: Int, most: Int,
    HELD: tl.constexpr, WARPS: tl.constexpr, LANES: tl.constexpr,
) -> None:  # fmt: skip
    """Make each row's `ranking.Candidates`, from k to `most`. A row of `levels` has its peaks, lowest level first."""
    at, sign = quad_starts(HELD, WARPS, LANES), lowest(x)
    for turn in range(tl.program_id(0).to(tl.int64), rows, tl.num_programs(0)):
        row = tl.cast(turn, tl.int64)
        end, floor, count, listed = (row + 1) * pitch, sign, tl.full((), 0, tl.int32), indices + row * room
        for step in range(height + 1):
            level = height - step
            size = ((length - 1) >> level * fan_bits) + 1
            end -= size
            starts = at
            if step > 0:
                group = tl.load(listed + (at >> fan_bits), at < count << fan_bits).to(tl.int32)
                starts = tl.where(at < count << fan_bits, group << fan_bits | at & ((1 << fan_bits) - 1), size)
            source = tl.where(level == 0, x + row * stride, levels + end)
            held = load_quads(
                source, starts, size, tl.where(level == 0, infinity, ~sign), tl.where(level == 0, flip, 0)
            )
            tl.debug_barrier()

            a, b, c, d = held[1]
            if step == 0:
                least = tl.where(starts < size, a, ~sign)
                for i in tl.static_range(1, 4):
                    least = tl.minimum(least, tl.where(starts < size - i, held[1][i], ~sign))
                floor = tl.min(least)
            enough = tl.where(level == 0, most, HELD >> fan_bits)
            floor, reached, above = bisect_threshold(tl.join(tl.join(a, b), tl.join(c, d)), floor, k, enough)
            count, ties = tl.where(reached > enough, k, reached), tl.where(reached > enough, k - above, enough)
            store_kept(held, starts, floor, ties, items + row * room, listed, WARPS, LANES)
            tl.debug_barrier()
        tl.store(counts + row, count)


def peaks_variant(target: vendors.GpuTarget, size: int, fan: int, aligned: bool) -> Variant:
    return (aligned_peaks if aligned else unaligned_peaks).variant(
        x=WIDTHS[size], out=WIDTHS[size], FAN=fan, GROUPS=SPAN // fan, ALIGN=VECTOR_BYTES // size if aligned else 1,
        warps=max(1, min(128, 32 * size) // target.lanes),
    )  # fmt: skip


def descend_variant(target: vendors.GpuTarget, size: int, held: int) -> Variant:
    return descend.variant(x=WIDTHS[size], levels=WIDTHS[size], **compaction.choices(target, size, held))


def variants(target: vendors.GpuTarget) -> Iterator[Variant]:
    for size in WIDTHS:
        yield from (peaks_variant(target, size, fan, aligned) for fan in FANS for aligned in (False, True))
        yield from (descend_variant(target, size, held) for held in HELD)
