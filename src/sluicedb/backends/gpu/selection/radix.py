"""Find each row's k best items when k is too large for one program, by closing in on the k-th key a digit at a time."""

from __future__ import annotations

from collections.abc import Iterator

import triton.language as tl

from sluicedb.backends.gpu.runtime import vendors
from sluicedb.backends.gpu.runtime.launch import I64, Int, Long, Pointer, Tile, Variant, device_function, kernel
from sluicedb.backends.gpu.selection import compaction
from sluicedb.backends.gpu.selection.compaction import load_quads, quad_starts, store_kept
from sluicedb.backends.gpu.selection.order import WIDTHS, load_keys, lowest

DIGIT = tl.constexpr(4)  # bits
BINS = tl.constexpr(16)
SPAN = tl.constexpr(2048)
MOST_PARTS = tl.constexpr(1024)  # programs that share a row


@device_function
def _found(x: Tile, tallies: Tile, digits: Tile, k: Tile, most: Tile) -> Tile:
    """The lowest key that starts with the k-th best's digits, how many such keys to keep, and if that may be all."""
    BITS: tl.constexpr = x.dtype.element_ty.primitive_bitwidth
    low, wanted, bins = lowest(x), tl.cast(k, tl.int64), tl.arange(0, BINS)
    place, surplus = tl.full((), 0, tl.int32), tl.cast(most, tl.int64)
    while (place < digits) & (surplus > most - k):
        counts = tl.load(tallies + place * BINS + bins)
        ahead = tl.sum(counts) - tl.cumsum(counts, 0)
        low += tl.sum((ahead >= wanted).to(low.dtype)) << BITS - DIGIT * (place + 1)
        surplus = tl.max(tl.where(ahead < wanted, ahead + counts, 0)) - wanted
        wanted -= tl.max(tl.where(ahead < wanted, ahead, 0))
        place += 1
    settled = surplus <= most - k
    return low, tl.where(settled, wanted + surplus, wanted), settled


@device_function
def _part(length: Tile, parts: Tile, share: Tile) -> Tile:
    """This program's row, and the range of it."""
    first = (tl.program_id(0) % parts).to(tl.int64) * share
    return (tl.program_id(0) // parts).to(tl.int64), first, tl.minimum(first + share, length)


@kernel(unaligned=("x", "tallies"))
def tally(
    x: Pointer, stride: Long, length: Long, infinity: Long, flip: Long, parts: Int, share: Long, k: Long, most: Long,
    tallies: I64, pitch: Long, digits: Int,
) -> None:  # fmt: skip
    """Count the values of the next digit, among keys whose first `digits` are those of the k-th best."""
    BITS: tl.constexpr = x.dtype.element_ty.primitive_bitwidth
    row, first, end = _part(length, parts, share)
    low, _, settled = _found(x, tallies + row * pitch, digits, k, most)
    unknown, bins = BITS - DIGIT * digits, tl.arange(0, BINS)
    at = tl.arange(0, 8)[:, None] * (SPAN // 8) + tl.arange(0, SPAN // 8)[None, :]
    known = tl.where(digits == 0, 0, lowest(x) >> (BITS - 1) << tl.minimum(unknown, BITS - 1))
    counts = tl.zeros((BINS, SPAN // 8), tl.int32)
    for start in range(first, tl.where(settled, first, end), SPAN):
        live = at < (end - start).to(tl.int32)
        keys = load_keys(x + row * stride + start, at, live, infinity, flip)
        digit = (keys ^ low) >> (unknown - DIGIT) & (BINS - 1)
        nibbles = tl.sum((live & ((keys ^ low) & known == 0)).to(tl.int64) << 4 * digit, 0)  # each counts one digit
        counts += (nibbles[None, :] >> 4 * bins[:, None]).to(tl.int32) & 15
    totals = tl.sum(counts, 1)
    tl.atomic_add(tallies + row * pitch + digits * BINS + bins, totals, totals > 0, sem="relaxed")


@kernel(unaligned=("x", "tallies"))
def census(
    x: Pointer, stride: Long, length: Long, infinity: Long, flip: Long, parts: Int, share: Long, k: Long, most: Long,
    tallies: I64, pitch: Long, digits: Int,
) -> None:  # fmt: skip
    """After a row's tallies, note how many keys of each part exceed the floor, and how many equal it."""
    row, first, end = _part(length, parts, share)
    floor, _, _ = _found(x, tallies + row * pitch, digits, k, most)
    at, above, equal = tl.arange(0, SPAN), tl.zeros((SPAN,), tl.int32), tl.zeros((SPAN,), tl.int32)
    for start in range(first, end, SPAN):
        keys = load_keys(x + row * stride + start, at, at < (end - start).to(tl.int32), infinity, flip)
        above, equal = above + (keys > floor).to(tl.int32), equal + (keys == floor).to(tl.int32)
    note = tallies + row * pitch + digits * BINS + 2 * (tl.program_id(0) % parts)
    tl.store(note, tl.sum(above))
    tl.store(note + 1, tl.sum(equal))


@kernel(unaligned=("x", "tallies", "items", "indices", "counts"))
def collect(
    x: Pointer, stride: Long, length: Long, infinity: Long, flip: Long, parts: Int, share: Long, k: Long, most: Long,
    tallies: I64, pitch: Long, digits: Int, items: Pointer, room: Long, indices: I64, counts: I64,
    HELD: tl.constexpr, WARPS: tl.constexpr, LANES: tl.constexpr,
) -> None:  # fmt: skip
    """Make each row's `ranking.Candidates`, from k to `most`."""
    row, first, end = _part(length, parts, share)
    floor, ties, _ = _found(x, tallies + row * pitch, digits, k, most)
    part = tl.arange(0, MOST_PARTS)
    notes, earlier = tallies + row * pitch + digits * BINS + 2 * part, part < tl.program_id(0) % parts
    tied = tl.minimum(tl.sum(tl.load(notes + 1, earlier, 0)), ties)
    done, ties = row * room + tl.sum(tl.load(notes, earlier, 0)) + tied, ties - tied
    at = quad_starts(HELD, WARPS, LANES)
    for start in range(first, end, HELD):
        held = load_quads(x + row * stride + start, at, (end - start).to(tl.int32), infinity, flip)
        quota = tl.minimum(ties, HELD).to(tl.int32)
        above, equal = store_kept(
            held, at.to(tl.int64) + start, floor, quota, items + done, indices + done, WARPS, LANES
        )
        done, ties = done + above + tl.minimum(equal, quota), ties - tl.minimum(equal, quota)
    if end == length:
        tl.store(counts + row, done - row * room)


def steps(target: vendors.GpuTarget, size: int) -> tuple[Variant, Variant, Variant]:
    x = WIDTHS[size]
    return (
        tally.variant(x=x, registers=128),
        census.variant(x=x),
        collect.variant(x=x, **compaction.choices(target, size, SPAN.value)),
    )


def variants(target: vendors.GpuTarget) -> Iterator[Variant]:
    for size in WIDTHS:
        yield from steps(target, size)
