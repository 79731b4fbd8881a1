"""Read rows of any type as integer keys that are higher for better values. See `protocol.Order`."""

from __future__ import annotations

import torch
import triton.language as tl

from sluicedb.backends.gpu.runtime.launch import Tile, device_function

WIDTHS = {1: "int8", 2: "int16", 4: "int32", 8: "int64"}  # kernels see only bits, so one serves each size of item
VECTOR_BYTES = 16


def as_rows(x: torch.Tensor) -> tuple[torch.Tensor, int, int, int]:
    """`x`, or a copy if its rows are not evenly spaced runs of memory, with their count, length and stride."""
    length = x.shape[-1]
    if x.is_contiguous():
        return x, x.numel() // length, length, length
    x = x.reshape(-1, length)
    x = x if x.stride(1) == 1 else x.contiguous()
    return x, x.shape[0], length, x.stride(0)


@device_function
def whole(count: Tile, ALIGN: tl.constexpr) -> Tile:
    """An int64 that the compiler knows to be a multiple of ALIGN."""
    return tl.cast(count, tl.int64) // ALIGN * ALIGN


@device_function
def lowest(x: Tile) -> Tile:
    """The key of NaN and of padding in the array at `x`. Keys are int32 unless its items need int64."""
    BITS: tl.constexpr = x.dtype.element_ty.primitive_bitwidth
    return tl.full((), -(1 << (BITS - 1)), tl.int64 if BITS == 64 else tl.int32)


@device_function
def keys_of(x: Tile, items: Tile, live: Tile, infinity: Tile, flip: Tile) -> Tile:
    sign = lowest(x)
    bits, infinity = items.to(sign.dtype), tl.cast(infinity, sign.dtype)
    keys = tl.where(bits < tl.where(infinity == ~sign, sign, 0), sign - bits, bits) ^ tl.cast(flip, sign.dtype)
    return tl.where(live & ((bits & ~sign) <= infinity), keys, sign)


@device_function
def load_keys(x: Tile, at: Tile, live: Tile, infinity: Tile, flip: Tile) -> Tile:
    return keys_of(x, tl.load(x + at, live), live, infinity, flip)
