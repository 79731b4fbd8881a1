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
SPAN = tl.constexpr(1024)  # a program sorts at least this many keys, so it takes several rows if they are short


@device_function
def _count(found: Candidates, row: Tile, live: Tile) -> Tile:
    """How many candidates some rows have: the `fixed_count` that all rows share or, if that is 0, their own counts."""
    return tl.load(found.counts + row, tl.where(found.fixed_count == 0, live, False), 0) + found.fixed_count


@device_function
def _store_result(found: Candidates, row: Tile, column: Tile, live: Tile, values: Tile, indices: Tile) -> None:
    """Store the values and indices of the candidates at these rows and columns.

    With a `fixed_count` the candidates are whole rows, so a candidate's column is its index.
    """
    start = row * found.stride
    index = tl.load(found.indices + start + column, tl.where(found.fixed_count == 0, live, False))
    tl.store(indices, tl.where(found.fixed_count == 0, index, column), live)
    tl.store(values, tl.load(found.items + start + column, live), live)


@device_function
def bitonic(keys: Tile, position: Tile, SIZE_BITS: tl.constexpr, SPAN_BITS: tl.constexpr) -> Tile:
    """Sort each run of 2^SIZE_BITS keys in a tile of 2^SPAN_BITS, highest first, with a bitonic network.

    `position` is each key's place in the sequence, which is not its offset in the tile. With T = 2^(SPAN_BITS - 3)
    threads, offset `j * T + t` must hold position `8 * t + j`, so that thread t has eight consecutive keys. An offset
    is thus a position with its bits rotated right by 3, and bit b of a position is bit `(b - 3) mod SPAN_BITS` of the
    offset.

    Stage s merges runs of 2^s keys. For each bit below s, highest first, it compares the keys whose positions differ in
    just that bit, and the lower position takes the higher key. The next stage needs every other run in rising order.
    `rising` is all ones in those runs, and so inverts their keys for the length of the stage.
    """
    for stage in range(1, SIZE_BITS + 1):
        rising = -((position & (1 << SIZE_BITS) - 1) >> stage & 1)
        keys ^= rising
        for bit in tl.static_range(SIZE_BITS - 1, -1, -1):
            if bit < stage:
                other = _partners(keys, (bit + SPAN_BITS - 3) % SPAN_BITS)
                keys = tl.where((keys > other) == (position >> bit & 1 == 0), keys, other)
        keys ^= rising
    return keys


@device_function
def _partners(keys: Tile, BIT: tl.constexpr) -> Tile:
    """Swap the keys whose offsets in the tile differ in just this bit.

    Triton cannot reverse an axis, so each key's partner is found as the pair's sum minus the key. That is right even if
    the sum wraps around.
    """
    pairs = tl.reshape(keys, (keys.shape[0] >> (BIT + 1), 2, 1 << BIT))
    return tl.reshape(tl.sum(pairs, 1, keep_dims=True) - pairs, keys.shape)


@kernel(unaligned=("found", "values", "indices"))
def sort_candidates(
    found: Candidates, order: Order, rows: Long, k: Int, values: Pointer, indices: I64,
    SIZE_BITS: tl.constexpr, SPAN_BITS: tl.constexpr,
) -> None:  # fmt: skip
    """Fill `values` and `indices` [rows, k]. A program sorts 2^SPAN_BITS keys, in rows of 2^SIZE_BITS.

    Each key carries its candidate's column, `source`, in its low bits, which makes the sort stable and says what to
    write. The column is inverted so that a lower one sorts first, and `~key & COLUMN_MASK` reads it back. From the
    highest bits down, what is sorted holds:

    - For items of up to 16 bits, an int32: the key (16 bits), then the inverted source (16 bits).
    - For wider items, an int64: 32 bits of the key, a zero bit, and then, both inverted, the `column` at which the
      previous sort left the candidate (15 bits) and the source (16 bits).

    The network leaves the sources in the order that `bitonic` describes. Transposing them as an [8, THREADS] matrix
    puts each at the offset of its position, so that neighbouring threads write neighbouring results.
    """
    BITS: tl.constexpr = found.items.dtype.element_ty.primitive_bitwidth
    COLUMN_MASK: tl.constexpr = (1 << SIZE_BITS) - 1
    THREADS: tl.constexpr = 1 << (SPAN_BITS - 3)
    at = tl.arange(0, 8 * THREADS)
    first_row = tl.program_id(0).to(tl.int64) << (SPAN_BITS - SIZE_BITS)
    position = at % THREADS * 8 + at // THREADS  # neighbours, which the network compares most often, share a thread
    row, column = first_row + (position >> SIZE_BITS), position & COLUMN_MASK
    count, source = _count(found, row, row < rows).to(tl.int32), column
    for shift in tl.static_range(0, BITS, 32):  # 64-bit keys take two stable sorts, lower half first
        keys = load_keys(found.items, row * found.stride + source, (row < rows) & (source < count), order)
        if BITS <= 16:
            keys = keys << 16 | COLUMN_MASK - source
        else:
            half = (keys >> shift).to(tl.int32) ^ (-(2**31) if shift + 32 < BITS else 0)  # a lower half is unsigned
            keys = pack_key(half, column << 16 | source)
        source = ~bitonic(keys, position, SIZE_BITS, SPAN_BITS).to(tl.int32) & COLUMN_MASK

    source = tl.reshape(tl.trans(tl.reshape(source, (8, THREADS))), at.shape)
    row, column = first_row + (at >> SIZE_BITS), at & COLUMN_MASK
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
    some = load_keys(found.items + row * found.stride, column, column < _count(found, row, live=True), order)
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
    """The kernels that run before and after torch's sort, for items of `size` bytes."""
    x = INTEGER_TYPES[size]
    return write_keys.variant(items=x, keys=x), write_sorted.variant(items=x, values=x)


def variants(target: vendors.GpuTarget) -> Iterator[Variant]:
    for size in INTEGER_TYPES:
        yield from (network_variant(target, size, candidates) for candidates in SIZES)
        yield from write_variants(size)
