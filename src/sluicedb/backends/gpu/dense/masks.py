"""Count the slots that a mask allows, and list them.

Both take one or two launches and no memory of their own, where torch widens the whole mask and waits for the card.
"""

from __future__ import annotations

import functools
from collections.abc import Iterator

import torch
import triton.language as tl

from sluicedb.backends.gpu.runtime.launch import (
    I32,
    U8,
    AlignedLong,
    Launch,
    Long,
    Tile,
    Variant,
    device_function,
    kernel,
)
from sluicedb.backends.gpu.runtime.vendors import GpuTarget
from sluicedb.core.sizes import cdiv

SPAN = tl.constexpr(2048)
MOST_PARTS = tl.constexpr(1024)

# What a kernel's `filtered` says of its `allowed`: it is not to be read, has a flag for each slot, or lists slots.
UNFILTERED, FLAGGED, LISTING = (tl.constexpr(kind) for kind in range(3))


@device_function
def _flags(mask: Tile, start: Tile, length: Tile) -> Tile:
    at = tl.arange(0, SPAN)
    if start + SPAN <= length:  # only a load without a ragged edge takes 16 bytes at a time
        flags = tl.load(mask + start + at)
    else:
        flags = tl.load(mask + start + at, at < (length - start).to(tl.int32), 0)
    return (flags != 0).to(tl.int32)


@kernel(unaligned=("tallies",))
def tally(mask: U8, length: Long, share: AlignedLong, tallies: I32) -> None:
    first, total = tl.program_id(0) * share, tl.zeros((SPAN,), tl.int32)
    for start in range(first, tl.minimum(first + share, length), SPAN):
        total += _flags(mask, start, length)
    tl.store(tallies + tl.program_id(0), tl.sum(total))


@kernel(unaligned=("tallies",))
def place(mask: U8, length: Long, share: AlignedLong, tallies: I32, slots: I32, room: Long) -> None:
    first, parts = tl.program_id(0) * share, tl.arange(0, MOST_PARTS)
    done = tl.sum(tl.load(tallies + parts, parts < tl.program_id(0), 0))
    for start in range(first, tl.minimum(first + share, length), SPAN):
        flags = _flags(mask, start, length)
        places = done + tl.cumsum(flags, 0) - 1
        tl.store(slots + places, (start + tl.arange(0, SPAN)).to(tl.int32), (flags != 0) & (places < room))
        done += tl.sum(flags)


def variants(target: GpuTarget) -> Iterator[Variant]:
    yield from (tally.variant(), place.variant())


def _shares(length: int) -> tuple[int, int]:
    """How many programs, and how many slots each takes."""
    share = SPAN.value * cdiv(length, SPAN.value * MOST_PARTS.value)
    return cdiv(length, share), share


@functools.cache
def _bound(parts: int, device: torch.device) -> tuple[Launch, Launch]:
    return tally.variant().bind(parts), place.variant().bind(parts)


def start_tallies(stream: int, mask: torch.Tensor, tallies: int) -> int:
    """Queue the counting of a mask that is not empty. Returns how many int32 tallies will add up to it."""
    parts, share = _shares(length := mask.numel())
    _bound(parts, mask.device)[0](stream, mask.data_ptr(), length, share, tallies)
    return parts


def allowed_list(stream: int, mask: torch.Tensor, length: int, count: int) -> torch.Tensor:
    """An int32 array that starts with the `count` slots that are allowed among the first `length`, in order."""
    parts, share = _shares(length)
    slots = torch.empty(count + parts, dtype=torch.int32, device=mask.device)
    (tallying, placing), address = _bound(parts, mask.device), slots.data_ptr()
    common = stream, mask.data_ptr(), length, share, address + 4 * count
    if parts > 1:
        tallying(*common)
    placing(*common, address, count)
    return slots


def filter_of(allowed: torch.Tensor | None, unread: int) -> tuple[int, int]:
    """A kernel's `allowed` and `filtered`, for a mask, a list or neither, in which case any valid address will do."""
    if allowed is None:
        return unread, UNFILTERED.value
    return allowed.data_ptr(), (LISTING if allowed.dtype is torch.int32 else FLAGGED).value
