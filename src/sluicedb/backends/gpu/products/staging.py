"""Bring each chunk of a prepared matrix the items of x that it needs, with no random read of device memory.

A read of x for each entry is bound by the requests that the L2 cache can serve, at a quarter of the memory's bandwidth.
Instead a first kernel keeps one *panel*, a range of x, in the L1 cache, and writes out the items that each chunk needs
from it, chunk after chunk. A chunk then reads one *run* of those from each panel into a *window* on the chip, and picks
from that. This moves twice the bytes, but all in runs. It pays only for items of 4 bytes.
"""

from __future__ import annotations

from typing import NamedTuple

import torch
import triton.language as tl

from sluicedb.backends.gpu.products import row_sums
from sluicedb.backends.gpu.runtime.launch import I32, Pointer, kernel
from sluicedb.backends.gpu.runtime.vendors import GpuTarget
from sluicedb.core.sizes import cdiv

SECTOR, NO_COLUMN = int(row_sums.SECTOR.value), int(row_sums.NO_COLUMN.value)
BAND_ENTRIES = 2**25  # entries that are laid out at a time, which bounds the memory that it takes


class StagingConfig(NamedTuple):
    """The sizes of a staged product on one kind of GPU."""

    window: int  # items of x that a chunk holds
    panel: int  # columns
    step: int  # items that are picked from a panel at a time
    max_picks: int  # the most items that one program picks
    stage_threads: int  # in a program that picks
    sum_threads: int  # in a program that sums a chunk
    min_entries: int  # of the smallest matrix for which staging pays

    def chunk_length(self, columns: int) -> int:
        """The most entries for which a window cannot overflow, with each run padded and one sector of zeros."""
        return (self.window - SECTOR - (SECTOR - 1) * cdiv(columns, self.panel)) // 32 * 32


def staging_config(target: GpuTarget) -> StagingConfig:
    if target.family == "interpreter":
        return StagingConfig(128, panel=64, step=64, max_picks=128, stage_threads=64, sum_threads=64, min_entries=512)
    return StagingConfig(8192, 2**15, 16384, max_picks=2**16, stage_threads=1024, sum_threads=256, min_entries=2**23)


class StagedLayout(NamedTuple):
    """What to stage for a matrix, and where its entries then find their items."""

    positions: torch.Tensor  # int16 [chunks, length]: each entry's position in its window, with its head flag
    sectors: torch.Tensor  # int32 [chunks, window // SECTOR]: the staged sectors that make up a window; -1 is zeros
    picks: torch.Tensor  # int16 [staged items]: each one's position in its panel
    tasks: torch.Tensor  # int32 [programs, 3]: a panel, and the start and end of a range of staged sectors


@kernel(unaligned=("x",))
def stage_operand(x: I32, picks: Pointer, staged: I32, tasks: I32, PANEL: tl.constexpr, STEP: tl.constexpr) -> None:
    """Copy the items of x that a `StagedLayout` picks to `staged`, [staged items]. Each program does one task."""
    task = tasks + 3 * tl.program_id(0)
    panel, start = x + tl.load(task) * PANEL, tl.load(task + 1).to(tl.int64) * row_sums.SECTOR
    count = (tl.load(task + 2) - tl.load(task + 1)) * row_sums.SECTOR
    at = tl.max_contiguous(tl.arange(0, STEP), 4)  # as many picks for each thread as one store takes
    pick = tl.load(picks + start + at, at < count, 0)
    for done in range(0, count, STEP):
        coming = tl.load(picks + start + done + STEP + at, at < count - done - STEP, 0)
        tl.store(staged + start + done + at, tl.load(panel + pick.to(tl.int32)), at < count - done)
        pick = coming


def lay_out(columns: torch.Tensor, width: int, config: StagingConfig) -> StagedLayout:
    """Plan the staging of a matrix `width` wide, from its entries' `columns`, [chunks, length], with head flags."""
    bands, staged = [], 0
    for band in torch.split(columns, max(1, BAND_ENTRIES // columns.shape[1])):
        bands.append(_lay_out_band(band, cdiv(width, config.panel), config, staged))
        staged += len(bands[-1].picks) // SECTOR
    return StagedLayout(*(torch.cat(parts) for parts in zip(*bands, strict=True)))


def _lay_out_band(flagged: torch.Tensor, panels: int, config: StagingConfig, staged: int) -> StagedLayout:
    """`lay_out` for some chunks, whose staged sectors come after the first `staged`.

    An *item* is a distinct column of a chunk. Items are staged by panel, then by chunk, then by column, and each run
    is padded to whole sectors.

    An item is numbered `(panel * chunks + chunk) * config.panel + its column in the panel`, so sorting the numbers
    gives that order. `-(2**15)` is the head flag of an int16 position.
    """
    chunks, device, column = len(flagged), flagged.device, flagged & NO_COLUMN
    panel = torch.where(column == NO_COLUMN, panels, column // config.panel).long()  # padding gets a panel of its own
    run = panel * chunks + torch.arange(chunks, device=device)[:, None]
    items, item_of_entry = torch.unique(run * config.panel + column % config.panel, return_inverse=True)
    del column, panel, run
    edges = torch.searchsorted(items, torch.arange(panels * chunks + 1, device=device) * config.panel)
    items = items[: int(edges[-1])]
    run = items // config.panel
    rank = torch.arange(len(items), device=device) - edges[run]  # each item's position in its run

    counts = ((edges.diff() + SECTOR - 1) // SECTOR).view(panels, chunks)  # sectors in each run
    in_stage, in_window = _exclusive_sum(counts.view(-1)), _exclusive_sum(counts).view(-1) + 1  # each run's first
    picks = torch.zeros(int(counts.sum()) * SECTOR, dtype=torch.int16, device=device)
    picks[in_stage[run] * SECTOR + rank] = (items % config.panel).short()
    position = in_window[run] * SECTOR + rank
    sectors = torch.full((chunks, config.window // SECTOR), -1, dtype=torch.int32, device=device)
    sectors[run % chunks, position // SECTOR] = (staged + in_stage[run] + rank // SECTOR).int()
    position = torch.cat([position, position.new_zeros(1)]).short()[item_of_entry.clamp_(max=len(items))]

    ranges, start = [], staged
    for number, count in enumerate(counts.sum(1).tolist()):
        stop, most = start + count, config.max_picks // SECTOR
        ranges += [(number, first, min(first + most, stop)) for first in range(start, stop, most)]
        start = stop
    tasks = torch.tensor(ranges, dtype=torch.int32, device=device).view(-1, 3)
    return StagedLayout(torch.where(flagged < 0, position | -(2**15), position), sectors, picks, tasks)


def _exclusive_sum(counts: torch.Tensor) -> torch.Tensor:
    return counts.cumsum(0) - counts
