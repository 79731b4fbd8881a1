"""Find each row's k best items while reading the row little more than once.

A *peak* is the best key in a group of consecutive items. `find_peaks` takes a row's peaks, then the peaks of those,
until one program can hold a whole level. The k best of a level lie in the groups with the k best peaks, so `descend`
goes back down, keeping about k groups at each level. They stay in order of index, which settles ties, and no input
makes them more numerous.
"""

from __future__ import annotations

from collections.abc import Iterator

import triton.language as tl

from sluicedb.backends.gpu.runtime import vendors
from sluicedb.backends.gpu.runtime.launch import Int, Long, Pointer, Variant, kernel
from sluicedb.backends.gpu.selection.compaction import compaction_choices, load_quads, quad_starts, store_kept
from sluicedb.backends.gpu.selection.keys import bisect_threshold
from sluicedb.backends.gpu.selection.order import INTEGER_TYPES, Candidates, ItemRows, load_keys, lowest_key, round_down
from sluicedb.backends.protocols.backend import Order

FANS = (4, 16, 64)  # items in a group
HELD = (128, 256, 512, 1024, 2048, 4096, 16384)  # items that a program of `descend` holds
SPAN = 2048  # items that a program of `find_peaks` reads
LONGEST = 2**31 - 64  # items in a row, so that indices fit int32


def find_peaks(
    rows: ItemRows, order: Order, spans: Int, peaks: Pointer, pitch: Long,
    FAN: tl.constexpr, GROUPS: tl.constexpr, ALIGN: tl.constexpr,
) -> None:  # fmt: skip
    """Write the best key of every FAN items to `peaks` [rows, pitch]. Each row is shared by `spans` programs."""
    row, first = (tl.program_id(0) // spans).to(tl.int64), (tl.program_id(0) % spans).to(tl.int64) * GROUPS
    left = tl.minimum(round_down(rows.length, ALIGN) - first * FAN, GROUPS * FAN).to(tl.int32)
    group = tl.arange(0, GROUPS)
    at = group[:, None] * FAN + tl.arange(0, FAN)[None, :]
    keys = load_keys(rows.items + row * round_down(rows.stride, ALIGN) + first * FAN, at, at < left, order)
    tl.store(peaks + row * pitch + first + group, tl.max(keys, 1), group * FAN < left)


aligned_peaks = kernel(unaligned=("peaks",))(find_peaks)
unaligned_peaks = kernel(unaligned=("rows", "peaks"))(find_peaks)


@kernel(unaligned=("rows", "peaks", "out"))
def descend(
    rows: ItemRows, order: Order, row_count: Long, peaks: Pointer, pitch: Long, height: Int, fan_bits: Int,
    k: Int, most: Int, out: Candidates, HELD: tl.constexpr, WARPS: tl.constexpr, LANES: tl.constexpr,
) -> None:  # fmt: skip
    """Write from k to `most` candidates for each row. A row of `peaks` has `height` levels, the lowest first.

    Level 0 is the row itself. Above it, `out.indices` holds the groups to look into at the next level down.

    A group has 2^fan_bits items, so level n has the row's length over 2^(n * fan_bits), rounded up. Below the top, the
    program holds the members of the `count` groups that it kept: offset `at` is member `at mod 2^fan_bits` of the kept
    group `at >> fan_bits`. `~lowest` is the highest key.
    """
    at, lowest, length = quad_starts(HELD, WARPS, LANES), lowest_key(rows.items), tl.cast(rows.length, tl.int32)
    for turn in range(tl.program_id(0).to(tl.int64), row_count, tl.num_programs(0)):
        row = tl.cast(turn, tl.int64)
        level_start, threshold, count, first = (row + 1) * pitch, lowest, tl.full((), 0, tl.int32), row * out.stride
        for step in range(height + 1):
            level = height - step
            size = ((length - 1) >> level * fan_bits) + 1
            level_start -= size
            starts = at
            if step > 0:
                group = tl.load(out.indices + first + (at >> fan_bits), at < count << fan_bits).to(tl.int32)
                starts = tl.where(at < count << fan_bits, group << fan_bits | at & ((1 << fan_bits) - 1), size)
            source = tl.where(level == 0, rows.items + row * rows.stride, peaks + level_start)
            infinity, flip = tl.where(level == 0, order.infinity, ~lowest), tl.where(level == 0, order.flip, 0)
            items, keys = load_quads(source, starts, size, Order(infinity, flip))  # peaks are keys already
            tl.debug_barrier()

            if step == 0:  # start from the lowest key of the top level
                least = tl.where(starts < size, keys[0], ~lowest)
                for i in tl.static_range(1, 4):
                    least = tl.minimum(least, tl.where(starts < size - i, keys[i], ~lowest))
                threshold = tl.min(least)
            enough = tl.where(level == 0, most, HELD >> fan_bits)
            joined = tl.join(tl.join(keys[0], keys[1]), tl.join(keys[2], keys[3]))
            threshold, reached, above = bisect_threshold(joined, threshold, k, enough)
            count, ties = tl.where(reached > enough, k, reached), tl.where(reached > enough, k - above, enough)
            store_kept((items, keys), starts, threshold, ties, out, first, WARPS, LANES)
            tl.debug_barrier()
        tl.store(out.counts + row, count)


def peaks_variant(target: vendors.GpuTarget, size: int, fan: int, aligned: bool) -> Variant:
    """For items of `size` bytes. In `aligned` rows, every row starts and ends on a multiple of VECTOR_BYTES."""
    return (aligned_peaks if aligned else unaligned_peaks).variant(
        items=INTEGER_TYPES[size], peaks=INTEGER_TYPES[size], FAN=fan, GROUPS=SPAN // fan,
        ALIGN=vendors.VECTOR_BYTES // size if aligned else 1, warps=max(1, min(128, 32 * size) // target.lanes),
    )  # fmt: skip


def descend_variant(target: vendors.GpuTarget, size: int, held: int) -> Variant:
    return descend.variant(peaks=INTEGER_TYPES[size], **compaction_choices(target, size, held))


def variants(target: vendors.GpuTarget) -> Iterator[Variant]:
    for size in INTEGER_TYPES:
        yield from (peaks_variant(target, size, fan, aligned) for fan in FANS for aligned in (False, True))
        yield from (descend_variant(target, size, held) for held in HELD)
