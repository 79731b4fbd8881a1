"""Sort each row's candidates, and write the values and indices of the first k."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

import triton.language as tl

from sluicedb.backends.gpu.runtime import vendors
from sluicedb.backends.gpu.runtime.launch import I64, Int, Long, Pointer, Tile, Variant, device_function, kernel
from sluicedb.backends.gpu.selection.keys import pack_key
from sluicedb.backends.gpu.selection.order import WIDTHS, load_keys

SIZES = (16, 64, 128, 256, 512, 1024, 2048)  # the most candidates in a row that each variant of `rank` takes
SPAN = tl.constexpr(1024)  # the fewest that one program takes, from one row or several


class Candidates(NamedTuple):
    """Addresses of each row's items, which are in order of index so that a stable sort settles ties."""

    items: int
    stride: int  # of the items and of their indices
    indices: int
    counts: int
    length: int = 0  # if not 0, they are whole rows of this length, and have no indices or counts


@device_function
def _count(counts: Tile, length: Tile, row: Tile, live: Tile) -> Tile:
    return tl.load(counts + row, tl.where(length == 0, live, False), 0) + length


@device_function
def _emit(
    items: Tile, listed: Tile, length: Tile, start: Tile, place: Tile, live: Tile, values: Tile, indices: Tile
) -> None:
    index = tl.load(listed + start + place, tl.where(length == 0, live, False))
    tl.store(indices, tl.where(length == 0, index, place), live)
    tl.store(values, tl.load(items + start + place, live), live)


@device_function
def bitonic(keys: Tile, slot: Tile, SIZE_BITS: tl.constexpr, SPAN_BITS: tl.constexpr) -> Tile:
    """A bitonic network that sorts each run of 2^SIZE_BITS slots, highest key first."""
    for stage in range(1, SIZE_BITS + 1):
        rising = -((slot & (1 << SIZE_BITS) - 1) >> stage & 1)  # all ones in every other run, which is sorted inverted
        keys ^= rising
        for bit in tl.static_range(SIZE_BITS - 1, -1, -1):
            if bit < stage:
                other = _partners(keys, (bit + SPAN_BITS - 3) % SPAN_BITS)
                keys = tl.where((keys > other) == (slot >> bit & 1 == 0), keys, other)
        keys ^= rising
    return keys


@device_function
def _partners(keys: Tile, BIT: tl.constexpr) -> Tile:
    """Swap the keys whose positions differ in just this bit."""
    pairs = tl.reshape(keys, (keys.shape[0] >> (BIT + 1), 2, 1 << BIT))
    return tl.reshape(tl.sum(pairs, 1, keep_dims=True) - pairs, keys.shape)


@kernel(unaligned=("items", "listed", "counts", "values", "indices"))
def rank(
    items: Pointer, stride: Long, listed: I64, counts: I64, length: Int, infinity: Long, flip: Long,
    rows: Long, k: Int, values: Pointer, indices: I64, SIZE_BITS: tl.constexpr, SPAN_BITS: tl.constexpr,
) -> None:  # fmt: skip
    BITS: tl.constexpr = items.dtype.element_ty.primitive_bitwidth
    LAST: tl.constexpr = (1 << SIZE_BITS) - 1
    THREADS: tl.constexpr = 1 << (SPAN_BITS - 3)
    at, first = tl.arange(0, 8 * THREADS), tl.program_id(0).to(tl.int64) << (SPAN_BITS - SIZE_BITS)
    slot = at % THREADS * 8 + at // THREADS  # neighbours, which the network compares most often, share a thread
    row, column = first + (slot >> SIZE_BITS), slot & LAST
    count, place = _count(counts, length, row, row < rows).to(tl.int32), column
    for shift in tl.static_range(0, BITS, 32):  # 64-bit keys take two stable sorts, lower half first
        keys = load_keys(items, row * stride + place, (row < rows) & (place < count), infinity, flip)
        if BITS <= 16:
            keys = keys << 16 | LAST - place
        else:
            keys = pack_key((keys >> shift).to(tl.int32) ^ (-(2**31) if shift + 32 < BITS else 0), column << 16 | place)
        place = ~bitonic(keys, slot, SIZE_BITS, SPAN_BITS).to(tl.int32) & LAST

    place = tl.reshape(tl.trans(tl.reshape(place, (8, THREADS))), at.shape)
    row, column = first + (at >> SIZE_BITS), at & LAST
    out = row * k + column
    _emit(items, listed, length, row * stride, place, (row < rows) & (column < k), values + out, indices + out)


@device_function
def _columns(width: Tile) -> Tile:
    """This program's row, and its columns."""
    spans = tl.cast(tl.cdiv(width, SPAN), tl.int32)
    column = (tl.program_id(0) % spans).to(tl.int64) * SPAN + tl.arange(0, SPAN)
    return (tl.program_id(0) // spans).to(tl.int64), column


@kernel(unaligned=("items", "listed", "counts"))
def write_keys(
    items: Pointer, stride: Long, listed: I64, counts: I64, length: Long, infinity: Long, flip: Long,
    width: Long, keys: Pointer,
) -> None:  # fmt: skip
    """Keys [rows, width] for torch to sort, when there are more than `rank` takes."""
    row, column = _columns(width)
    live = column < _count(counts, length, row, True)
    tl.store(keys + row * width + column, load_keys(items + row * stride, column, live, infinity, flip), column < width)


@kernel(unaligned=("items", "listed", "counts", "values", "indices"))
def write_ranked(
    items: Pointer, stride: Long, listed: I64, counts: I64, length: Long,
    width: Long, ranked: I64, k: Long, values: Pointer, indices: I64,
) -> None:  # fmt: skip
    row, column = _columns(k)
    place, out = tl.load(ranked + row * width + column, column < k, 0), row * k + column
    _emit(items, listed, length, row * stride, place, column < k, values + out, indices + out)


def rank_variant(target: vendors.GpuTarget, size: int, candidates: int) -> Variant:
    x, span = WIDTHS[size], max(candidates, SPAN.value)
    return rank.variant(
        items=x, values=x, SIZE_BITS=candidates.bit_length() - 1, SPAN_BITS=span.bit_length() - 1,
        warps=span // 8 // target.lanes,
    )  # fmt: skip


def write_variants(size: int) -> tuple[Variant, Variant]:
    x = WIDTHS[size]
    return write_keys.variant(items=x, keys=x), write_ranked.variant(items=x, values=x)


def variants(target: vendors.GpuTarget) -> Iterator[Variant]:
    for size in WIDTHS:
        yield from (rank_variant(target, size, candidates) for candidates in SIZES)
        yield from write_variants(size)
