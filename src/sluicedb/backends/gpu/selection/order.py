"""Read rows of any dtype as integer keys that are higher for better values.

The kernels see only an item's bits, so one variant serves every dtype of a size. An `Order` says how bits become a key.
"""

from __future__ import annotations

from typing import NamedTuple

import torch
import triton.language as tl

from sluicedb.backends.gpu.runtime.launch import I64, Long, Pointer, Tile, device_function
from sluicedb.backends.protocols.backend import Order

INTEGER_TYPES = {1: "int8", 2: "int16", 4: "int32", 8: "int64"}  # by bytes in an item


class ItemRows(NamedTuple):
    """The rows to select from."""

    items: Pointer  # [rows, stride]
    stride: Long
    length: Long


class Candidates(NamedTuple):
    """The items of each row that may be among its best. They are in order of index, so a stable sort settles ties.

    With a `fixed_count`, nothing has been narrowed: `items` are the caller's rows, and `indices` and `counts` are not
    read.
    """

    items: Pointer  # [rows, stride]
    indices: I64  # [rows, stride]
    counts: I64  # [rows]
    stride: Long
    fixed_count: Long = 0  # 0 if each row has its own count. Otherwise each row's items are all candidates, so many


def as_rows(x: torch.Tensor) -> tuple[torch.Tensor, int, int, int]:
    """`x`, or a copy if its rows are not evenly spaced runs of memory, with the rows' count, length and stride."""
    length = x.shape[-1]
    if x.is_contiguous():
        return x, x.numel() // length, length, length
    x = x.reshape(-1, length)
    x = x if x.stride(1) == 1 else x.contiguous()
    return x, x.shape[0], length, x.stride(0)


@device_function
def round_down(count: Tile, ALIGN: tl.constexpr) -> Tile:
    """Round down to a multiple of ALIGN, as an int64. This also tells the compiler that a count is such a multiple."""
    return tl.cast(count, tl.int64) // ALIGN * ALIGN


@device_function
def lowest_key(x: Tile) -> Tile:
    """The key of NaN and of padding, for the items that `x` points to. Keys are int32 unless the items need int64."""
    BITS: tl.constexpr = x.dtype.element_ty.primitive_bitwidth
    return tl.full((), -(1 << (BITS - 1)), tl.int64 if BITS == 64 else tl.int32)


@device_function
def keys_of(x: Tile, items: Tile, live: Tile, order: Order) -> Tile:
    """The keys of items that were loaded from the pointer `x`. Those that are not `live` get the lowest key.

    `sign` is the lowest integer of the items' width, so `~sign` is the highest and also masks a float's magnitude. A
    negative float becomes minus its magnitude, which is `sign - bits`. An order whose `infinity` is `~sign` is for
    integers, which stay as they are. A magnitude above `infinity` is NaN.
    """
    sign = lowest_key(x)
    bits, infinity = items.to(sign.dtype), tl.cast(order.infinity, sign.dtype)
    keys = tl.where(bits < tl.where(infinity == ~sign, sign, 0), sign - bits, bits) ^ tl.cast(order.flip, sign.dtype)
    return tl.where(live & ((bits & ~sign) <= infinity), keys, sign)


@device_function
def load_keys(x: Tile, at: Tile, live: Tile, order: Order) -> Tile:
    return keys_of(x, tl.load(x + at, live), live, order)
