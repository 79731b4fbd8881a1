"""Keep the items of a tile that reach a floor, in order.

A thread holds quads of four consecutive items, as four tiles, so only one item in four pays for a scan across threads.
"""

from __future__ import annotations

from typing import Any

import triton.language as tl

from sluicedb.backends.gpu.runtime import vendors
from sluicedb.backends.gpu.runtime.launch import Tile, device_function
from sluicedb.backends.gpu.selection.order import WIDTHS, keys_of


@device_function
def quad_starts(HELD: tl.constexpr, WARPS: tl.constexpr, LANES: tl.constexpr) -> Tile:
    """The multiples of 4 below HELD, shuffled so that each warp has a run of them and a scan crosses warps once."""
    at = tl.arange(0, HELD // 4)
    return 4 * (at // LANES % WARPS * (HELD // 4 // WARPS) + at // (WARPS * LANES) * LANES + at % LANES)


@device_function
def load_quads(x: Tile, starts: Tile, size: Tile, infinity: Tile, flip: Tile) -> Tile:
    """Four tiles of items and four of keys. From `size` on, they are padding."""
    items, keys = (), ()
    for i in tl.static_range(4):
        live = starts < size - i
        item = tl.load(x + starts + i, live)
        items, keys = items + (item,), keys + (keys_of(x, item, live, infinity, flip),)  # type: ignore[assignment]  # noqa: RUF005
    return items, keys


@device_function
def store_kept(
    quads: Tile, starts: Tile, floor: Tile, ties: Tile, items: Tile, indices: Tile,
    WARPS: tl.constexpr, LANES: tl.constexpr,
) -> Tile:  # fmt: skip
    """Store the items whose keys exceed `floor`, and the first `ties` that equal it, with their indices.

    Returns how many keys exceed it and how many equal it. The quads follow `quad_starts`, and hold under 2^15 items.
    """
    loaded, keys = quads
    flags = tl.zeros(starts.shape, tl.int32)  # two counts, for one scan
    for i in tl.static_range(4):
        flags += tl.where(keys[i] > floor, 1, tl.where(keys[i] == floor, 1 << 16, 0))
    cube = tl.reshape(flags, (starts.shape[0] // (WARPS * LANES), WARPS, LANES))
    runs = tl.sum(cube, 2, keep_dims=True)
    warps = tl.sum(runs, 0, keep_dims=True)
    sums = (tl.cumsum(warps, 1) - warps) + (tl.cumsum(runs, 0) - runs) + tl.cumsum(cube, 2)
    before = tl.reshape(sums, starts.shape) - flags
    place, ties = (before & 0xFFFF) + tl.minimum(before >> 16, ties), ties - (before >> 16)
    for i in tl.static_range(4):
        keep = (keys[i] > floor) | ((keys[i] == floor) & (ties > 0))
        tl.store(items + place, loaded[i], keep)
        tl.store(indices + place, starts + i, keep)
        place, ties = place + keep.to(tl.int32), ties - (keys[i] == floor).to(tl.int32)
    total = tl.sum(flags)
    return total & 0xFFFF, total >> 16


def choices(target: vendors.GpuTarget, size: int, held: int) -> dict[str, Any]:
    """For the variant of a kernel that holds this many items of `size` bytes, four quads to a thread."""
    warps, registers = max(1, held // 16 // target.lanes), 128 if size == 8 and held <= 8192 else 64
    shape = {"HELD": held, "WARPS": warps, "LANES": min(target.lanes, held // 4)}
    return {"items": WIDTHS[size], **shape, "warps": warps, "registers": registers}
