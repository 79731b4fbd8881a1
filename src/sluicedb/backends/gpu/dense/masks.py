"""The filter that all of a search's queries share, and kernels to count and list the slots that a mask allows.

The kernels take one or two launches and no scratch, whereas torch would widen the whole mask and wait for the GPU.
"""

from __future__ import annotations

import functools
from collections.abc import Iterator
from typing import NamedTuple

import torch
import triton.language as tl

from sluicedb.backends.gpu.runtime import launch
from sluicedb.backends.gpu.runtime.launch import I32, U8, AlignedLong, Int, Long, Tile, device_function, kernel
from sluicedb.backends.gpu.runtime.vendors import GpuTarget
from sluicedb.core.sizes import cdiv

SPAN = tl.constexpr(2048)  # slots that a program reads at a time
MOST_PARTS = tl.constexpr(1024)  # programs that share a mask

UNFILTERED, SLOT_MASK, SLOT_LIST = (tl.constexpr(kind) for kind in range(3))


class SlotFilter(NamedTuple):
    """The slots that a search may return."""

    slots: U8  # a flag for each slot, or the allowed slots as int32, or not to be read
    kind: Int  # SLOT_MASK, SLOT_LIST or UNFILTERED


@device_function
def _flags(mask: Tile, start: Tile, length: Tile) -> Tile:
    """SPAN of a mask's flags from `start` on, as 0 or 1, with 0 past its end."""
    at = tl.arange(0, SPAN)
    if start + SPAN <= length:  # only a load without a ragged edge takes 16 bytes at a time
        flags = tl.load(mask + start + at)
    else:
        flags = tl.load(mask + start + at, at < (length - start).to(tl.int32), 0)
    return (flags != 0).to(tl.int32)


@kernel(unaligned=("counts",))
def count_allowed(mask: U8, length: Long, share: AlignedLong, counts: I32) -> None:
    """Each program writes to `counts` how many slots its `share` of the mask allows."""
    first, total = tl.program_id(0) * share, tl.zeros((SPAN,), tl.int32)
    for start in range(first, tl.minimum(first + share, length), SPAN):
        total += _flags(mask, start, length)
    tl.store(counts + tl.program_id(0), tl.sum(total))


@kernel(unaligned=("counts",))
def list_allowed(mask: U8, length: Long, share: AlignedLong, counts: I32, slots: I32, capacity: Long) -> None:
    """Write the allowed slots to `slots` in order, given `count_allowed`'s counts for the earlier programs."""
    first, parts = tl.program_id(0) * share, tl.arange(0, MOST_PARTS)
    done = tl.sum(tl.load(counts + parts, parts < tl.program_id(0), 0))
    for start in range(first, tl.minimum(first + share, length), SPAN):
        flags = _flags(mask, start, length)
        offsets = done + tl.cumsum(flags, 0) - 1
        tl.store(slots + offsets, (start + tl.arange(0, SPAN)).to(tl.int32), (flags != 0) & (offsets < capacity))
        done += tl.sum(flags)


def variants(target: GpuTarget) -> Iterator[launch.Variant]:
    yield from (count_allowed.variant(), list_allowed.variant())


def _shares(length: int) -> tuple[int, int]:
    """How many programs share a mask, and how many slots each takes."""
    share = SPAN.value * cdiv(length, SPAN.value * MOST_PARTS.value)
    return cdiv(length, share), share


@functools.cache
def _bind(parts: int, device: torch.device) -> tuple[launch.Launch, launch.Launch]:
    return count_allowed.variant().bind(parts), list_allowed.variant().bind(parts)


def start_count(stream: int, mask: torch.Tensor, counts: int) -> int:
    """Queue the counting of a mask that is not empty. Returns how many partial counts will be written to `counts`."""
    parts, share = _shares(length := mask.numel())
    _bind(parts, mask.device)[0](stream, mask=mask.data_ptr(), length=length, share=share, counts=counts)
    return parts


def allowed_list(stream: int, mask: torch.Tensor, length: int, count: int) -> torch.Tensor:
    """An int32 array that starts with the `count` slots that are allowed among the first `length`, in order."""
    parts, share = _shares(length)
    slots = torch.empty(count + parts, dtype=torch.int32, device=mask.device)
    (count_parts, list_parts), flags, address = _bind(parts, mask.device), mask.data_ptr(), slots.data_ptr()
    counts = address + 4 * count
    if parts > 1:
        count_parts(stream, mask=flags, length=length, share=share, counts=counts)
    list_parts(stream, mask=flags, length=length, share=share, counts=counts, slots=address, capacity=count)
    return slots


def slot_filter(allowed: torch.Tensor | None, unread: int) -> SlotFilter:
    """The filter for a mask, a list of slots or neither. `unread` is any valid address, which the last case takes."""
    if allowed is None:
        return SlotFilter(unread, UNFILTERED.value)
    return SlotFilter(allowed.data_ptr(), (SLOT_LIST if allowed.dtype is torch.int32 else SLOT_MASK).value)
