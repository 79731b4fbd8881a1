"""Find each row's k best items when k is too large for one program, by radix selection.

Each launch of `count_digits` makes a histogram of the next four bits of the keys that still match the k-th best, and so
fixes four more of its bits. That stops once the threshold admits few enough keys beyond k. `count_parts` then counts
what each part of a row admits, which tells `collect` where to write that part's candidates.

A *digit* is four bits of a key, counted from the top, with the sign bit flipped so that digits order as unsigned
numbers. A *part* is the share of a row that one program reads.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

import triton.language as tl

from sluicedb.backends.gpu.runtime import vendors
from sluicedb.backends.gpu.runtime.launch import I64, Int, Long, Tile, Variant, device_function, kernel
from sluicedb.backends.gpu.selection.compaction import compaction_choices, load_quads, quad_starts, store_kept
from sluicedb.backends.gpu.selection.order import INTEGER_TYPES, Candidates, ItemRows, load_keys, lowest_key
from sluicedb.backends.protocols.backend import Order

DIGIT_BITS = tl.constexpr(4)
BINS = tl.constexpr(16)
SPAN = tl.constexpr(2048)  # items that a program reads at a time
MOST_PARTS = tl.constexpr(1024)  # programs that share a row


class RadixShape(NamedTuple):
    """How rows are split among programs, and how many candidates are wanted."""

    parts: Int  # programs that share a row
    share: Long  # items for each of them
    k: Long
    most: Long  # candidates that a row may have
    pitch: Long  # entries in a row of `histograms`: BINS for each digit, and then two counts for each part


@device_function
def _threshold(x: Tile, histograms: Tile, digits: Tile, shape: RadixShape) -> Tile:
    """Work out from a row's first `digits` histograms the lowest key that starts as its k-th best key does.

    Also returns how many keys with that start to keep, and whether that is all of them, so that no digit is left to do.

    For each value of a digit, `ahead` counts the matching keys with a higher one. The k-th best key's digit is the
    number of values for which those are already all that is `wanted`. `surplus` is how many keys beyond k the threshold
    admits so far.
    """
    BITS: tl.constexpr = x.dtype.element_ty.primitive_bitwidth
    low, wanted, bins = lowest_key(x), tl.cast(shape.k, tl.int64), tl.arange(0, BINS)
    digit, surplus = tl.full((), 0, tl.int32), tl.cast(shape.most, tl.int64)
    while (digit < digits) & (surplus > shape.most - shape.k):
        counts = tl.load(histograms + digit * BINS + bins)
        ahead = tl.sum(counts) - tl.cumsum(counts, 0)
        low += tl.sum((ahead >= wanted).to(low.dtype)) << BITS - (digit + 1) * DIGIT_BITS
        surplus = tl.max(tl.where(ahead < wanted, ahead + counts, 0)) - wanted
        wanted -= tl.max(tl.where(ahead < wanted, ahead, 0))
        digit += 1
    settled = surplus <= shape.most - shape.k
    return low, tl.where(settled, wanted + surplus, wanted), settled


@device_function
def _part(rows: ItemRows, shape: RadixShape) -> Tile:
    """This program's row, and where its part of that row starts and ends."""
    first = (tl.program_id(0) % shape.parts).to(tl.int64) * shape.share
    return (tl.program_id(0) // shape.parts).to(tl.int64), first, tl.minimum(first + shape.share, rows.length)


@kernel(unaligned=("rows", "histograms"))
def count_digits(rows: ItemRows, order: Order, shape: RadixShape, histograms: I64, digits: Int) -> None:
    """Count the values of the next digit, among the keys whose first `digits` are those of the k-th best.

    `known` masks the digits that are fixed, and `low` has their values with zeros below. So `keys ^ low` is zero under
    the mask for a key that matches, and has its next digit just beneath. Each thread counts its eight keys in one
    int64, as 16 counters of 4 bits, which eight cannot overflow.
    """
    BITS: tl.constexpr = rows.items.dtype.element_ty.primitive_bitwidth
    row, first, end = _part(rows, shape)
    low, _, settled = _threshold(rows.items, histograms + row * shape.pitch, digits, shape)
    unknown, bins = BITS - digits * DIGIT_BITS, tl.arange(0, BINS)
    at = tl.arange(0, 8)[:, None] * (SPAN // 8) + tl.arange(0, SPAN // 8)[None, :]
    known = tl.where(digits == 0, 0, lowest_key(rows.items) >> (BITS - 1) << tl.minimum(unknown, BITS - 1))
    counts = tl.zeros((BINS, SPAN // 8), tl.int32)
    for start in range(first, tl.where(settled, first, end), SPAN):
        live = at < (end - start).to(tl.int32)
        keys = load_keys(rows.items + row * rows.stride + start, at, live, order)
        digit = (keys ^ low) >> (unknown - DIGIT_BITS) & (BINS - 1)
        nibbles = tl.sum((live & ((keys ^ low) & known == 0)).to(tl.int64) << 4 * digit, 0)  # 16 counters of 4 bits
        counts += (nibbles[None, :] >> 4 * bins[:, None]).to(tl.int32) & 15
    totals = tl.sum(counts, 1)
    tl.atomic_add(histograms + row * shape.pitch + digits * BINS + bins, totals, totals > 0, sem="relaxed")


@kernel(unaligned=("rows", "histograms"))
def count_parts(rows: ItemRows, order: Order, shape: RadixShape, histograms: I64, digits: Int) -> None:
    """Write, after a row's histograms, how many keys of each part exceed the threshold and how many equal it."""
    row, first, end = _part(rows, shape)
    threshold, _, _ = _threshold(rows.items, histograms + row * shape.pitch, digits, shape)
    at, above, equal = tl.arange(0, SPAN), tl.zeros((SPAN,), tl.int32), tl.zeros((SPAN,), tl.int32)
    for start in range(first, end, SPAN):
        keys = load_keys(rows.items + row * rows.stride + start, at, at < (end - start).to(tl.int32), order)
        above, equal = above + (keys > threshold).to(tl.int32), equal + (keys == threshold).to(tl.int32)
    counts = histograms + row * shape.pitch + digits * BINS + 2 * (tl.program_id(0) % shape.parts)
    tl.store(counts, tl.sum(above))
    tl.store(counts + 1, tl.sum(equal))


@kernel(unaligned=("rows", "histograms", "out"))
def collect(
    rows: ItemRows, order: Order, shape: RadixShape, histograms: I64, digits: Int, out: Candidates,
    HELD: tl.constexpr, WARPS: tl.constexpr, LANES: tl.constexpr,
) -> None:  # fmt: skip
    """Write each row's candidates, of which there are from k to `shape.most`.

    Every key above the threshold is kept, and the first `ties` of those that equal it. The counts of the earlier parts
    say how many ties are left for this part, and where its candidates start.
    """
    row, first, end = _part(rows, shape)
    threshold, ties, _ = _threshold(rows.items, histograms + row * shape.pitch, digits, shape)
    part = tl.arange(0, MOST_PARTS)
    counts, earlier = histograms + row * shape.pitch + digits * BINS + 2 * part, part < tl.program_id(0) % shape.parts
    tied = tl.minimum(tl.sum(tl.load(counts + 1, earlier, 0)), ties)
    done, ties = row * out.stride + tl.sum(tl.load(counts, earlier, 0)) + tied, ties - tied
    at = quad_starts(HELD, WARPS, LANES)
    for start in range(first, end, HELD):
        quads = load_quads(rows.items + row * rows.stride + start, at, (end - start).to(tl.int32), order)
        quota = tl.minimum(ties, HELD).to(tl.int32)
        above, equal = store_kept(quads, at.to(tl.int64) + start, threshold, quota, out, done, WARPS, LANES)
        done, ties = done + above + tl.minimum(equal, quota), ties - tl.minimum(equal, quota)
    if end == rows.length:
        tl.store(out.counts + row, done - row * out.stride)


def step_variants(target: vendors.GpuTarget, size: int) -> tuple[Variant, Variant, Variant]:
    """The three kernels, in the order of their launches, for items of `size` bytes."""
    items, collecting = INTEGER_TYPES[size], collect.variant(**compaction_choices(target, size, SPAN.value))
    return count_digits.variant(items=items, registers=128), count_parts.variant(items=items), collecting


def variants(target: vendors.GpuTarget) -> Iterator[Variant]:
    return (variant for size in INTEGER_TYPES for variant in step_variants(target, size))
