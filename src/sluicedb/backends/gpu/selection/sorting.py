"""Sort each row's candidates, and write the values and indices of the first k.

`sort_candidates` does so with a bitonic network. For longer rows, torch sorts between `write_keys` and `write_sorted`.
"""

from __future__ import annotations

from collections.abc import Iterator

import triton.language as tl

from sluicedb.backends.gpu.runtime import vendors
from sluicedb.backends.gpu.runtime.launch import I64, Int, Long, Pointer, Tile, Variant, device_function, kernel
from sluicedb.backends.gpu.selection.keys import pack_key
from sluicedb.backends.gpu.selection.order import INTEGER_TYPES, Candidates, load_keys
from sluicedb.backends.protocols.backend import Order

SIZES = (16, 64, 128, 256, 512, 1024, 2048)  # the most candidates in a row that each variant of the network takes
SPAN = tl.constexpr(1024)  # the fewest that one program takes, from one row or several


@device_function
def _count(found: Candidates, row: Tile, live: Tile) -> Tile:
    """How many candidates some rows have."""
    return tl.load(found.counts + row, tl.where(found.length == 0, live, False), 0) + found.length


@device_function
def _store_result(found: Candidates, row: Tile, column: Tile, live: Tile, values: Tile, indices: Tile) -> None:
    """Store the values and indices of the candidates at these rows and columns."""
    start = row * found.stride
    index = tl.load(found.indices + start + column, tl.where(found.length == 0, live, False))
    tl.store(indices, tl.where(found.length == 0, index, column), live)
    tl.store(values, tl.load(found.items + start + column, live), live)


@device_function
def bitonic(keys: Tile, position: Tile, SIZE_BITS: tl.constexpr, SPAN_BITS: tl.constexpr) -> Tile:
    """Sort each run of 2^SIZE_BITS keys in a tile of 2^SPAN_BITS, highest first.

    `position` is each key's place in the sequence. It must put eight consecutive keys in each thread.
    """
    for stage in range(1, SIZE_BITS + 1):
        rising = -(
            (position & (1 << SIZE_BITS) - 1) >> stage & 1
        )  # all ones in every other run, which is sorted inverted
        keys ^= rising
        for bit in tl.static_range(SIZE_BITS - 1, -1, -1):
            if bit < stage:
                other = _partners(keys, (bit + SPAN_BITS - 3) % SPAN_BITS)
                keys = tl.where((keys > other) == (position >> bit & 1 == 0), keys, other)
        keys ^= rising
    return keys


@device_function
def _partners(keys: Tile, BIT: tl.constexpr) -> Tile:
    """Swap the keys whose positions differ in just this bit."""
    pairs = tl.reshape(keys, (keys.shape[0] >> (BIT + 1), 2, 1 << BIT))
    return tl.reshape(tl.sum(pairs, 1, keep_dims=True) - pairs, keys.shape)


@kernel(unaligned=("found", "values", "indices"))
def sort_candidates(
    found: Candidates, order: Order, rows: Long, k: Int, values: Pointer, indices: I64,
    SIZE_BITS: tl.constexpr, SPAN_BITS: tl.constexpr,
) -> None:  # fmt: skip
    """Fill `values` and `indices` [rows, k]. A program sorts 2^SPAN_BITS keys, in rows of 2^SIZE_BITS.

    Each key carries its candidate's column in its low bits, which makes the sort stable and says what to write.
    """
    BITS: tl.constexpr = found.items.dtype.element_ty.primitive_bitwidth
    LAST: tl.constexpr = (1 << SIZE_BITS) - 1
    THREADS: tl.constexpr = 1 << (SPAN_BITS - 3)
    at, first = tl.arange(0, 8 * THREADS), tl.program_id(0).to(tl.int64) << (SPAN_BITS - SIZE_BITS)
    position = at % THREADS * 8 + at // THREADS  # neighbours, which the network compares most often, share a thread
    row, column = first + (position >> SIZE_BITS), position & LAST
    count, source = _count(found, row, row < rows).to(tl.int32), column
    for shift in tl.static_range(0, BITS, 32):  # 64-bit keys take two stable sorts, lower half first
        keys = load_keys(found.items, row * found.stride + source, (row < rows) & (source < count), order)
        if BITS <= 16:
            keys = keys << 16 | LAST - source
        else:
            half = (keys >> shift).to(tl.int32) ^ (-(2**31) if shift + 32 < BITS else 0)  # a lower half is unsigned
            keys = pack_key(half, column << 16 | source)
        source = ~bitonic(keys, position, SIZE_BITS, SPAN_BITS).to(tl.int32) & LAST

    source = tl.reshape(tl.trans(tl.reshape(source, (8, THREADS))), at.shape)
    row, column = first + (at >> SIZE_BITS), at & LAST
    out = row * k + column
    _store_result(found, row, source, (row < rows) & (column < k), values + out, indices + out)


@device_function
def _columns(width: Tile) -> Tile:
    """This program's row and columns, when each row of `width` items is split into spans."""
    spans = tl.cast(tl.cdiv(width, SPAN), tl.int32)
    column = (tl.program_id(0) % spans).to(tl.int64) * SPAN + tl.arange(0, SPAN)
    return (tl.program_id(0) // spans).to(tl.int64), column


@kernel(unaligned=("found",))
def write_keys(found: Candidates, order: Order, width: Long, keys: Pointer) -> None:
    """Fill `keys` [rows, width] for torch to sort."""
    row, column = _columns(width)
    some = load_keys(found.items + row * found.stride, column, column < _count(found, row, True), order)
    tl.store(keys + row * width + column, some, column < width)


@kernel(unaligned=("found", "values", "indices"))
def write_sorted(found: Candidates, width: Long, best_first: I64, k: Long, values: Pointer, indices: I64) -> None:
    """Fill `values` and `indices` [rows, k], given the candidates' columns in `best_first` [rows, width]."""
    row, column = _columns(k)
    source, out = tl.load(best_first + row * width + column, column < k, 0), row * k + column
    _store_result(found, row, source, column < k, values + out, indices + out)


def network_variant(target: vendors.GpuTarget, size: int, candidates: int) -> Variant:
    """For items of `size` bytes, and one of SIZES candidates in a row."""
    x, span = INTEGER_TYPES[size], max(candidates, SPAN.value)
    bits = {"SIZE_BITS": candidates.bit_length() - 1, "SPAN_BITS": span.bit_length() - 1}
    return sort_candidates.variant(items=x, values=x, **bits, warps=span // 8 // target.lanes)


def write_variants(size: int) -> tuple[Variant, Variant]:
    x = INTEGER_TYPES[size]
    return write_keys.variant(items=x, keys=x), write_sorted.variant(items=x, values=x)


def variants(target: vendors.GpuTarget) -> Iterator[Variant]:
    for size in INTEGER_TYPES:
        yield from (network_variant(target, size, candidates) for candidates in SIZES)
        yield from write_variants(size)
