"""The product of CSC arrays as they are: each program adds the terms of a tile of entries to their rows, atomically.

Atomic adds to one address take turns. So a sample of the entries elects an owner for each slot of a small table, and
the terms of an owner are spread over several copies of its slot. A row wins a slot by getting two votes running.
"""

from __future__ import annotations

import functools
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
import triton.language as tl

from sluicedb.backends.gpu.products.numbers import SAMPLES, fetch, part, times
from sluicedb.backends.gpu.runtime import vendors
from sluicedb.backends.gpu.runtime.launch import (
    I32,
    Int,
    Launch,
    Long,
    Pointer,
    Tile,
    Variant,
    current_stream,
    device_function,
    kernel,
)
from sluicedb.core.arrays import dtype_name
from sluicedb.core.sizes import cdiv

VOTES = 8  # entries sampled for each slot
FOLDED = 64  # slots for each program


class Sizes(NamedTuple):
    tile: int  # entries
    threads: int
    bits: int  # of a slot's number
    copies: int
    crowd: int  # fewer entries cannot keep each other waiting for as long as a further launch takes


def sizes(target: vendors.GpuTarget) -> Sizes:
    return Sizes(512, 256, 6, 4, 1024) if target.family == "interpreter" else Sizes(512, 64, 13, 32, 2**18)


@device_function
def _column_of(pointers: Tile, entry: Tile, first: Tile, count: Tile) -> Tile:
    """The last of `count` columns from `first` that starts by each entry. Bad pointers cannot lead it outside them."""
    entry = entry.to(pointers.dtype.element_ty)
    column = tl.zeros(entry.shape, tl.int32) + first
    while count > 1:
        half = count // 2
        column = tl.where(tl.load(pointers + (column + half)) <= entry, column + half, column)
        count -= half
    return column


@device_function
def _slot(row: Tile, BITS: tl.constexpr) -> Tile:
    return (row ^ (row >> BITS)) & ((1 << BITS) - 1)


@device_function
def _add(array: Tile, at: Tile, real: Tile, imaginary: Tile, live: Tile, COMPLEX: tl.constexpr) -> None:
    if COMPLEX:  # neighbouring lanes take the two parts, which then travel as one request
        both = (array + at + at)[:, None] + tl.arange(0, 2)[None, :]
        tl.atomic_add(both, tl.join(real, imaginary), live[:, None], sem="relaxed")
    else:
        tl.atomic_add(array + at, real, live, sem="relaxed")


@kernel(unaligned=("pointers", "indices"))
def survey(
    pointers: Pointer, indices: Pointer, seen: I32, starts: I32, owners: I32, fault: I32,
    rows: Int, columns: Int, entries: Long, votes: Int, TILE: tl.constexpr, BITS: tl.constexpr,
) -> None:  # fmt: skip
    """Check the pointers, find the column in which each tile starts, and elect `owners`: a row plus 1, or 0."""
    first = tl.program_id(0).to(tl.int64) * TILE
    at = first + tl.arange(0, TILE)
    start, stop = tl.load(pointers + at, at <= columns, 0), tl.load(pointers + at + 1, at < columns, 0)
    bad = ((at == 0) & (start != 0)) | ((at < columns) & (stop < start)) | ((at == columns) & (start != entries))
    tl.store(fault + tl.zeros((TILE,), tl.int32), 1, bad)
    if first * TILE < entries + TILE:
        column = _column_of(pointers, tl.minimum(at * TILE, entries - 1), 0, columns)
        tl.store(starts + at, column, at * TILE < entries + TILE)
    if first < votes:
        index = tl.load(indices + at * 2654435761 % entries)
        row, sound = index.to(tl.int32), (index >= 0) & (index < rows)
        # Given a pointer plus an offset, Triton 3.8 picks an exchange instruction that AMD GPUs do not have.
        vote = (seen.to(tl.int64) + 4 * _slot(row, BITS)).to(tl.pointer_type(tl.int32))
        before = tl.atomic_xchg(vote, row, sound, sem="relaxed")
        tl.store(owners + _slot(row, BITS), row + 1, sound & (before == row))


@kernel(unaligned=("pointers", "indices", "values", "x"), fused=True)
def scatter_terms(
    pointers: Pointer, indices: Pointer, values: Pointer, x: Pointer, out: Pointer, spare: Pointer,
    starts: I32, owners: I32, fault: I32, rows: Int, entries: Long,
    TILE: tl.constexpr, COPIES: tl.constexpr, BITS: tl.constexpr, COMPLEX: tl.constexpr,
) -> None:  # fmt: skip
    """Add each term to its row of `out`, or to `spare` [COPIES, slots] if its row owns a slot."""
    tile = tl.program_id(0)
    at = tile.to(tl.int64) * TILE + tl.arange(0, TILE)
    live = at < entries
    index = tl.load(indices + at, live, 0)
    a, ai = fetch(values, at, live, COMPLEX)
    first = tl.load(starts + tile)
    column = _column_of(pointers, at, first, tl.load(starts + tile + 1) - first + 1)
    row = index.to(tl.int32)
    slot = _slot(row, BITS)
    owner = tl.load(owners + slot) == row + 1
    b, bi = fetch(x, column, live, COMPLEX)
    real, imaginary = times(a, ai, b, bi, COMPLEX)
    bad = (index < 0) | (index >= rows)
    tl.store(fault + tl.zeros((TILE,), tl.int32), 1, bad)
    _add(spare, (tile % COPIES << BITS) + slot, real, imaginary, live & ~bad & owner, COMPLEX)
    _add(out, row, real, imaginary, live & ~bad & ~owner, COMPLEX)


@kernel()
def fold_copies(
    out: Pointer, spare: Pointer, owners: I32,
    SLOTS: tl.constexpr, COPIES: tl.constexpr, BITS: tl.constexpr, COMPLEX: tl.constexpr,
) -> None:  # fmt: skip
    """Add each slot's copies to its owner's row."""
    slot = tl.program_id(0) * SLOTS + tl.arange(0, SLOTS)
    at = (tl.arange(0, COPIES)[:, None] << BITS) + slot[None, :]
    real, imaginary = fetch(spare, at, at >= 0, COMPLEX)
    row = tl.load(owners + slot) - 1
    _add(out, row, tl.sum(real, 0), tl.sum(imaginary, 0), row >= 0, COMPLEX)


def _variants(target: vendors.GpuTarget, *dtypes: torch.dtype) -> tuple[Variant, Variant, Variant]:
    """For the types of the pointers, indices, values and operand."""
    size = sizes(target)
    positions: dict[str, Any] = {"pointers": dtype_name(dtypes[0]), "indices": dtype_name(dtypes[1]), "TILE": size.tile}
    sums: dict[str, Any] = {
        "out": part(dtypes[3]),
        "spare": part(dtypes[3]),
        "COPIES": size.copies,
        "COMPLEX": dtypes[3].is_complex,
    }
    common: dict[str, Any] = {"BITS": size.bits, "warps": size.threads // target.lanes}
    return (
        survey.variant(**(positions | common)),
        scatter_terms.variant(values=part(dtypes[2]), x=part(dtypes[3]), **(positions | sums | common)),
        fold_copies.variant(SLOTS=FOLDED, **(sums | common)),
    )


def variants(target: vendors.GpuTarget) -> Iterator[Variant]:
    for values, x in SAMPLES:
        position = torch.int64 if x.itemsize == 8 else torch.int32
        yield from _variants(target, position, position, values, x)


@functools.lru_cache(256)
def _bind(
    target: vendors.GpuTarget, device: torch.device, dtypes: tuple[torch.dtype, ...], surveyed: int, tiles: int
) -> list[Launch]:
    grids = cdiv(surveyed, sizes(target).tile), tiles, (1 << sizes(target).bits) // FOLDED
    return [variant.bind(grid) for variant, grid in zip(_variants(target, *dtypes), grids, strict=True)]


def product(
    target: vendors.GpuTarget,
    pointers: torch.Tensor,
    indices: torch.Tensor,
    values: torch.Tensor,
    x: torch.Tensor,
    rows: int,
) -> torch.Tensor | None:
    arrays = [array.contiguous() for array in (pointers, indices, values, x)]
    size, device, columns, entries = sizes(target), x.device, x.shape[0], values.shape[0]
    tiles, slots, copies = cdiv(entries, size.tile), 1 << size.bits, size.copies if entries >= size.crowd else 0
    votes = min(VOTES * slots, entries // 8) if copies else 0
    dtypes = tuple(array.dtype for array in arrays)
    surveying, scattering, folding = _bind(target, device, dtypes, max(columns + 1, tiles + 1, votes), tiles)

    spare_bytes = copies * slots * x.itemsize
    scratch = torch.zeros(4 + 2 * slots + spare_bytes // 4 + tiles + 1, dtype=torch.int32, device=device)
    fault = scratch.data_ptr()
    seen, owners, spare = fault + 16, fault + 16 + 4 * slots, fault + 16 + 8 * slots
    notes = spare + spare_bytes, owners, fault
    addresses, stream = [array.data_ptr() for array in arrays], current_stream(device)
    surveying(stream, *addresses[:2], seen, *notes, rows, columns, entries, votes)
    out = torch.zeros(rows, dtype=x.dtype, device=device)
    scattering(stream, *addresses, out.data_ptr(), spare, *notes, rows, entries)
    if copies:
        folding(stream, out.data_ptr(), spare, owners)
    return None if scratch[0].item() else out
