"""Find the index of each row's best item. Programs share long rows, and a second launch picks among their winners."""

from __future__ import annotations

import functools
from collections.abc import Iterator

import torch
import triton.language as tl

from sluicedb.backends.gpu.runtime import vendors
from sluicedb.backends.gpu.runtime.launch import I64, Int, Launch, Long, Pointer, Variant, current_stream, kernel
from sluicedb.backends.gpu.selection.order import INTEGER_TYPES, ItemRows, as_rows, load_keys, lowest_key, round_down
from sluicedb.backends.protocols.backend import Order
from sluicedb.core.sizes import cdiv

SPAN = 2048  # items in a tile
COLUMNS = (4, 32, 256, SPAN)  # the widths that a tile can have
UNSHARED = 16 * SPAN  # one program reads a row this long sooner than a second launch could start
LONGEST_SHARE = 2**30  # so that indices within a part fit int32


@kernel(unaligned=("origins", "out", "winners"))
def first_best(
    rows: ItemRows, order: Order, skip: Int, row_count: Long, parts: Int, share: Int, final: Int, origins: I64,
    out: I64, winners: Pointer, ROWS: tl.constexpr, COLUMNS: tl.constexpr, ALIGN: tl.constexpr,
) -> None:  # fmt: skip
    """Fill `out` [rows, parts] with the best index in each `share` items and, if parts > 1, `winners` with that item.

    The rows start `skip` items after `rows.items`, which is aligned. In the `final` launch the rows are the first
    launch's winners, and `origins` has their indices.

    Each part is read as a *body* of whole aligned vectors of ALIGN items, which starts `lead` items in. The first ALIGN
    and the last 3 * ALIGN items, which cover whatever the body leaves out, are then read one by one.
    """
    part = (tl.program_id(0) % parts).to(tl.int64)
    row = (tl.program_id(0) // parts).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    begin = skip + tl.minimum(row, row_count - 1) * rows.stride + part * share
    count, column = tl.minimum(rows.length - part * share, share).to(tl.int32), tl.arange(0, COLUMNS)[None, :]

    body = round_down(begin + (ALIGN - 1), ALIGN)[:, None]  # whole vectors start here, in a row at any address
    lead = (body - begin[:, None]).to(tl.int32)
    size, lowest = tl.maximum(count - (ALIGN - 1), 0) // ALIGN * ALIGN, lowest_key(rows.items)
    best, best_start = tl.zeros((ROWS, COLUMNS), tl.int32) + lowest, tl.zeros((ROWS, COLUMNS), tl.int32)
    for start in range(0, size, COLUMNS):
        keys = load_keys(rows.items + body + start, column, column < size - start, order)
        best, best_start = tl.maximum(best, keys), tl.where(keys > best, start, best_start)
    top = tl.max(best, 1, keep_dims=True)
    index = tl.min(tl.where(best == top, best_start + column, count), 1, keep_dims=True) + lead
    if ALIGN > 1:  # the few items at either end
        edge = tl.arange(0, 4 * ALIGN)[None, :]
        edge = tl.where(edge < ALIGN, tl.minimum(edge, count - 1), tl.maximum(count - 4 * ALIGN + edge, 0))
        keys = load_keys(rows.items + begin[:, None], edge, edge < count, order)
        peak = tl.maximum(top, tl.max(keys, 1, keep_dims=True))
        at_edge = tl.min(tl.where(keys == peak, edge, count), 1, keep_dims=True)
        index = tl.minimum(tl.where(top == peak, index, count), at_edge)
    index = tl.reshape(index, (ROWS,))

    if parts > 1:
        tl.store(winners + row * parts + part, tl.load(rows.items + begin + index), row < row_count)
    found = part * share + index
    if final:
        found = tl.load(origins + row * rows.stride + index, row < row_count)
    tl.store(out + row * parts + part, found, row < row_count)


def _variant(target: vendors.GpuTarget, size: int, columns: int) -> Variant:
    align = vendors.VECTOR_BYTES // size if columns >= 256 else 1
    return first_best.variant(
        items=INTEGER_TYPES[size], winners=INTEGER_TYPES[size], ROWS=SPAN // columns, COLUMNS=columns, ALIGN=align,
        warps=(256 if size == 8 or align == 1 else 128) // target.lanes, registers=64,
    )  # fmt: skip


def variants(target: vendors.GpuTarget) -> Iterator[Variant]:
    return (_variant(target, size, columns) for size in INTEGER_TYPES for columns in COLUMNS)


@functools.lru_cache(1024)
def _bind(target: vendors.GpuTarget, device: torch.device, size: int, rows: int, length: int) -> tuple[Launch, int]:
    """The launch for rows of this shape, and the number of parts that it splits each row into.

    The tile is the narrowest that reads a row in fewer than `turns` steps. With many rows the GPU is full anyway, so
    more steps are allowed.
    """
    turns = 8 if rows >= 16 * target.units else 2
    columns = next((count for count in COLUMNS if length < count * turns), SPAN)
    blocks = cdiv(rows, SPAN // columns)
    parts = 1 if length <= UNSHARED else max(cdiv(length, LONGEST_SHARE), min(SPAN, 8 * target.units // blocks))
    share = min(length, columns * cdiv(length, parts * columns))
    parts = cdiv(length, share)
    return _variant(target, size, columns).bind(blocks * parts, row_count=rows, parts=parts, share=share), parts


def argmax(target: vendors.GpuTarget, x: torch.Tensor, order: Order) -> torch.Tensor:
    """The first index of the highest key along the last axis of `x`."""
    shape, device = tuple(x.shape)[:-1] or ((),), x.device  # torch parses sizes sooner one by one
    x, rows, length, stride = as_rows(x)
    if not rows:
        return torch.empty(*shape, dtype=torch.int64, device=device)
    address, size, stream = x.data_ptr(), x.itemsize, current_stream(device)
    launch, parts = _bind(target, device, size, rows, length)
    origins, final, skip = address, 0, address % vendors.VECTOR_BYTES // size
    source = ItemRows(address - skip * size, stride, length)
    if parts > 1:
        scratch = torch.empty(2 * rows * parts, dtype=torch.int64, device=device)
        winners = scratch.data_ptr()
        origins = winners + 8 * rows * parts
        launch(stream, rows=source, order=order, skip=skip, final=0, origins=origins, out=origins, winners=winners)
        source, skip, final = ItemRows(winners, parts, parts), 0, 1
        launch, _ = _bind(target, device, size, rows, parts)
    out = torch.empty(*shape, dtype=torch.int64, device=device)
    best = out.data_ptr()  # with one part, no winners are written
    launch(stream, rows=source, order=order, skip=skip, final=final, origins=origins, out=best, winners=best)
    return out
