"""Stream compaction: store the items of a tile that reach a threshold, in their order.

A thread holds *quads* of four consecutive items, as four tiles, so only one item in four pays for a prefix sum across
threads.
"""

from __future__ import annotations

from typing import Any

import triton.language as tl

from sluicedb.backends.gpu.runtime import vendors
from sluicedb.backends.gpu.runtime.launch import Tile, device_function
from sluicedb.backends.gpu.selection.order import INTEGER_TYPES, Candidates, keys_of
from sluicedb.backends.protocols.backend import Order


@device_function
def quad_starts(HELD: tl.constexpr, WARPS: tl.constexpr, LANES: tl.constexpr) -> Tile:
    """The multiples of 4 below HELD, shuffled so that each warp has a run and a prefix sum crosses warps once.

    Triton deals a tile to threads as [turns, WARPS, LANES]. The quads are numbered as [WARPS, turns, LANES].
    """
    at = tl.arange(0, HELD // 4)
    return 4 * (at // LANES % WARPS * (HELD // 4 // WARPS) + at // (WARPS * LANES) * LANES + at % LANES)


@device_function
def load_quads(x: Tile, starts: Tile, size: Tile, order: Order) -> Tile:
    """Load the quads at `starts`, as four tiles of items and four of keys. From `size` on, they are padding."""
    items, keys = (), ()
    for i in tl.static_range(4):
        live = starts < size - i
        item = tl.load(x + starts + i, live)
        items, keys = items + (item,), keys + (keys_of(x, item, live, order),)  # type: ignore[assignment]  # noqa: RUF005
    return items, keys


@device_function
def store_kept(
    quads: Tile, starts: Tile, threshold: Tile, ties: Tile, out: Candidates, first: Tile,
    WARPS: tl.constexpr, LANES: tl.constexpr,
) -> Tile:  # fmt: skip
    """Store the items whose keys exceed `threshold`, and the first `ties` that equal it, from `first` on in `out`.

    Returns how many keys exceed it and how many equal it. The quads follow `quad_starts`, and hold under 2^15 items.

    One int32 counts both kinds of key: its low 16 bits those that exceed the threshold, and its high 16 bits those that
    equal it. The prefix sum adds up the earlier warps, this warp's earlier turns, and this turn's earlier lanes.
    """
    loaded, keys = quads
    flags = tl.zeros(starts.shape, tl.int32)  # two 16-bit counts share one prefix sum
    for i in tl.static_range(4):
        flags += tl.where(keys[i] > threshold, 1, tl.where(keys[i] == threshold, 1 << 16, 0))
    cube = tl.reshape(flags, (starts.shape[0] // (WARPS * LANES), WARPS, LANES))
    runs = tl.sum(cube, 2, keep_dims=True)
    warps = tl.sum(runs, 0, keep_dims=True)
    sums = (tl.cumsum(warps, 1) - warps) + (tl.cumsum(runs, 0) - runs) + tl.cumsum(cube, 2)
    before = tl.reshape(sums, starts.shape) - flags
    offset, ties = (before & 0xFFFF) + tl.minimum(before >> 16, ties), ties - (before >> 16)
    items, indices = out.items + first, out.indices + first
    for i in tl.static_range(4):
        keep = (keys[i] > threshold) | ((keys[i] == threshold) & (ties > 0))
        tl.store(items + offset, loaded[i], keep)
        tl.store(indices + offset, starts + i, keep)
        offset, ties = offset + keep.to(tl.int32), ties - (keys[i] == threshold).to(tl.int32)
    total = tl.sum(flags)
    return total & 0xFFFF, total >> 16


def compaction_choices(target: vendors.GpuTarget, size: int, held: int) -> dict[str, Any]:
    """The choices for the variant of a kernel that holds `held` items of `size` bytes, four quads to a thread."""
    warps, registers = max(1, held // 16 // target.lanes), 128 if size == 8 and held <= 8192 else 64
    shape = {"HELD": held, "WARPS": warps, "LANES": min(target.lanes, held // 4)}
    return {"items": INTEGER_TYPES[size], **shape, "warps": warps, "registers": registers}
