"""Bring each piece of a matrix the items of x that it needs, with no random read of device memory.

A read of x for each entry is bound by the requests that the L2 cache can serve, at a quarter of the memory's bandwidth.
Instead a first kernel keeps one panel of x in the L1 cache, and writes out the items that each piece needs from it,
piece after piece. A piece then reads one run from each panel into a window on the chip, and picks from that. This
moves twice the bytes, all in runs. It pays for items of 4 bytes only.
"""

from __future__ import annotations

from typing import NamedTuple

import torch
import triton.language as tl

from sluicedb.backends.gpu.products import sums
from sluicedb.backends.gpu.runtime import vendors
from sluicedb.backends.gpu.runtime.launch import I32, Pointer, kernel
from sluicedb.core.sizes import cdiv

GROUP: int = sums.GROUP.value
VOID: int = sums.VOID.value
BAND = 2**25  # entries that are laid out at a time, which bounds the memory that it takes


class Sizes(NamedTuple):
    window: int  # items of x that a piece holds
    panel: int  # columns
    step: int  # items that are picked from a panel at a time
    job: int  # the most items that one program picks
    threads: tuple[int, int]  # that pick, and that sum a piece
    least: int  # entries in the smallest matrix that similarities

    def length(self, columns: int) -> int:
        """Entries in a piece whose window cannot overflow, with each run padded and one group of zeros."""
        return (self.window - GROUP - (GROUP - 1) * cdiv(columns, self.panel)) // 32 * 32


def sizes(target: vendors.GpuTarget) -> Sizes:
    if target.family == "interpreter":
        return Sizes(128, 64, 64, 128, (64, 64), 512)
    return Sizes(8192, 2**15, 16384, 2**16, (1024, 256), 2**23)


@kernel(unaligned=("x",))
def stage(x: I32, picks: Pointer, staged: I32, jobs: I32, PANEL: tl.constexpr, STEP: tl.constexpr) -> None:
    """Each of `jobs` is a panel and a range of groups. Copy the items of the panel that `picks` names there."""
    job = jobs + 3 * tl.program_id(0)
    panel, start = x + tl.load(job) * PANEL, tl.load(job + 1).to(tl.int64) * sums.GROUP
    count = (tl.load(job + 2) - tl.load(job + 1)) * sums.GROUP
    at = tl.max_contiguous(tl.arange(0, STEP), 4)  # as many picks for each thread as one store takes
    pick = tl.load(picks + start + at, at < count, 0)
    for done in range(0, count, STEP):
        coming = tl.load(picks + start + done + STEP + at, at < count - done - STEP, 0)
        tl.store(staged + start + done + at, tl.load(panel + pick.to(tl.int32)), at < count - done)
        pick = coming


class Staging(NamedTuple):
    marks: torch.Tensor  # int16 for each entry: a place in the window, and the sign bit as before
    groups: torch.Tensor  # for each piece, the staged groups that make its window, or -1 for zeros
    picks: torch.Tensor  # int16 for each staged item: a place in its panel
    jobs: torch.Tensor


def lay_out(marks: torch.Tensor, columns: int, sizes: Sizes) -> Staging:
    """`marks` is [pieces, length]."""
    bands, staged = [], 0
    for some in torch.split(marks, max(1, BAND // marks.shape[1])):
        bands.append(_band(some, cdiv(columns, sizes.panel), sizes, staged))
        staged += len(bands[-1].picks) // GROUP
    return Staging(*(torch.cat(parts) for parts in zip(*bands, strict=True)))


def _band(marks: torch.Tensor, panels: int, sizes: Sizes, staged: int) -> Staging:
    """A run is the distinct columns that one piece has in one panel. `staged` groups come before this band's."""
    pieces, device, column = len(marks), marks.device, marks & VOID
    panel = torch.where(column == VOID, panels, column // sizes.panel).long()  # void entries go to one of their own
    run = panel * pieces + torch.arange(pieces, device=device)[:, None]
    keys, item_of_entry = torch.unique(run * sizes.panel + column % sizes.panel, return_inverse=True)
    del column, panel, run
    edges = torch.searchsorted(keys, torch.arange(panels * pieces + 1, device=device) * sizes.panel)
    keys = keys[: int(edges[-1])]
    run = keys // sizes.panel
    rank = torch.arange(len(keys), device=device) - edges[run]

    counts = ((edges.diff() + GROUP - 1) // GROUP).view(panels, pieces)  # groups in each run
    in_stage, in_window = _before(counts.view(-1)), _before(counts).view(-1) + 1
    picks = torch.zeros(int(counts.sum()) * GROUP, dtype=torch.int16, device=device)
    picks[in_stage[run] * GROUP + rank] = (keys % sizes.panel).short()
    place = in_window[run] * GROUP + rank
    groups = torch.full((pieces, sizes.window // GROUP), -1, dtype=torch.int32, device=device)
    groups[run % pieces, place // GROUP] = (staged + in_stage[run] + rank // GROUP).int()
    place = torch.cat([place, place.new_zeros(1)]).short()[item_of_entry.clamp_(max=len(keys))]

    jobs, start = [], staged
    for number, count in enumerate(counts.sum(1).tolist()):
        stop, most = start + count, sizes.job // GROUP
        jobs += [(number, first, min(first + most, stop)) for first in range(start, stop, most)]
        start = stop
    listed = torch.tensor(jobs, dtype=torch.int32, device=device).view(-1, 3)
    return Staging(torch.where(marks < 0, place | -(2**15), place), groups, picks, listed)


def _before(counts: torch.Tensor) -> torch.Tensor:
    return counts.cumsum(0) - counts
