"""The product of CSC arrays as they are: each program adds the terms of a tile of entries to their rows, atomically.

Atomic adds to one address take turns. So a first kernel samples the entries to find *hot* rows, at most one for each
bucket of a small hash table. A row wins its bucket by being sampled twice running there. The terms of a hot row are
spread over several copies of its bucket, which a last kernel adds up.
"""

from __future__ import annotations

import functools
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
import triton.language as tl
from torch import Tensor

from sluicedb.backends.gpu.products.arithmetic import SAMPLE_TYPES, atomic_add, load, multiply, real_type
from sluicedb.backends.gpu.runtime import launch
from sluicedb.backends.gpu.runtime.launch import I32, Int, Long, Pointer, Tile, Variant, device_function, kernel
from sluicedb.backends.gpu.runtime.vendors import GpuTarget
from sluicedb.core.arrays import dtype_name
from sluicedb.core.sizes import cdiv

SAMPLES_PER_BUCKET = 8
BUCKETS_PER_PROGRAM = 64  # of `add_copies`


class ScatterConfig(NamedTuple):
    """The sizes of a one-shot product on one kind of GPU."""

    tile: int  # entries
    threads: int
    bits: int  # of a bucket's number
    copies: int  # of each bucket
    min_contended: int  # fewer entries cannot keep each other waiting for as long as a further launch takes


def scatter_config(target: GpuTarget) -> ScatterConfig:
    if target.family == "interpreter":
        return ScatterConfig(tile=512, threads=256, bits=6, copies=4, min_contended=1024)
    return ScatterConfig(tile=512, threads=64, bits=13, copies=32, min_contended=2**18)


class InspectedCsc(NamedTuple):
    """The structure of an unchecked CSC matrix, and the arrays, at first zeros, that `inspect_matrix` fills."""

    pointers: Pointer  # int32 or int64 [columns + 1]
    indices: Pointer  # int32 or int64 [entries]
    tile_columns: I32  # [tiles + 1]: the column in which each tile of entries starts
    hot_rows: I32  # [buckets]: each bucket's hot row plus 1, or 0
    malformed: I32  # [1]: set to 1 for a bad pointer or index
    rows: Int
    entries: Long


@device_function
def _column_of(pointers: Tile, entry: Tile, first: Tile, count: Tile) -> Tile:
    """Bisect `count` columns from `first` for the one that holds each entry. Bad pointers cannot lead outside them."""
    entry = entry.to(pointers.dtype.element_ty)
    column = tl.zeros(entry.shape, tl.int32) + first
    while count > 1:
        half = count // 2
        column = tl.where(tl.load(pointers + (column + half)) <= entry, column + half, column)
        count -= half
    return column


@device_function
def _bucket(row: Tile, BITS: tl.constexpr) -> Tile:
    """A row's bucket: the exclusive or of its lowest BITS bits and the BITS above those."""
    return (row ^ (row >> BITS)) & ((1 << BITS) - 1)


@kernel(unaligned=("matrix.pointers", "matrix.indices"))
def inspect_matrix(
    matrix: InspectedCsc, last_sampled: I32, columns: Int, samples: Int, TILE: tl.constexpr, BITS: tl.constexpr
) -> None:
    """Check the pointers, find each tile's first column, and sample entries for hot rows.

    `last_sampled`, [buckets], is scratch for the row that was last sampled in each bucket.

    Item `at` of the grid checks pointer `at`, finds the column of tile `at`, and takes sample `at`, for as many as
    there are of each. 2654435761 is Knuth's prime near 2**32 over the golden ratio.
    """
    first, pointers, entries = tl.program_id(0).to(tl.int64) * TILE, matrix.pointers, matrix.entries
    at = first + tl.arange(0, TILE)
    start, stop = tl.load(pointers + at, at <= columns, 0), tl.load(pointers + at + 1, at < columns, 0)
    bad = ((at == 0) & (start != 0)) | ((at < columns) & (stop < start)) | ((at == columns) & (start != entries))
    tl.store(matrix.malformed + tl.zeros((TILE,), tl.int32), 1, bad)
    if first * TILE < entries + TILE:
        column = _column_of(pointers, tl.minimum(at * TILE, entries - 1), 0, columns)
        tl.store(matrix.tile_columns + at, column, at * TILE < entries + TILE)
    if first < samples:
        index = tl.load(matrix.indices + at * 2654435761 % entries)  # a multiplicative hash spreads the samples
        row, valid = index.to(tl.int32), (index >= 0) & (index < matrix.rows)
        # Given a pointer plus an offset, Triton 3.8 picks an exchange instruction that AMD GPUs do not have.
        last = (last_sampled.to(tl.int64) + 4 * _bucket(row, BITS)).to(tl.pointer_type(tl.int32))
        before = tl.atomic_xchg(last, row, valid, sem="relaxed")
        tl.store(matrix.hot_rows + _bucket(row, BITS), row + 1, valid & (before == row))


@kernel(unaligned=("matrix.pointers", "matrix.indices", "data", "x"), fused=True)
def scatter_terms(
    matrix: InspectedCsc, data: Pointer, x: Pointer, out: Pointer, copies: Pointer,
    TILE: tl.constexpr, COPIES: tl.constexpr, BITS: tl.constexpr, COMPLEX: tl.constexpr,
) -> None:  # fmt: skip
    """Add each entry's value in `data`, times its item of x, to `out`, or if its row is hot to `copies`.

    `out` is [rows] and `copies` is [COPIES, buckets]. Both start as zeros.
    """
    tile = tl.program_id(0)
    at = tile.to(tl.int64) * TILE + tl.arange(0, TILE)
    live = at < matrix.entries
    index = tl.load(matrix.indices + at, live, 0)
    a, ai = load(data, at, live, COMPLEX)
    first = tl.load(matrix.tile_columns + tile)
    column = _column_of(matrix.pointers, at, first, tl.load(matrix.tile_columns + tile + 1) - first + 1)
    row = index.to(tl.int32)
    bucket = _bucket(row, BITS)
    hot = tl.load(matrix.hot_rows + bucket) == row + 1
    b, bi = load(x, column, live, COMPLEX)
    real, imaginary = multiply(a, ai, b, bi, COMPLEX)
    bad = (index < 0) | (index >= matrix.rows)
    tl.store(matrix.malformed + tl.zeros((TILE,), tl.int32), 1, bad)
    atomic_add(copies, (tile % COPIES << BITS) + bucket, real, imaginary, live & ~bad & hot, COMPLEX)
    atomic_add(out, row, real, imaginary, live & ~bad & ~hot, COMPLEX)


@kernel()
def add_copies(
    out: Pointer, copies: Pointer, hot_rows: I32,
    BUCKETS: tl.constexpr, COPIES: tl.constexpr, BITS: tl.constexpr, COMPLEX: tl.constexpr,
) -> None:  # fmt: skip
    """Add each bucket's copies to its hot row of `out`."""
    bucket = tl.program_id(0) * BUCKETS + tl.arange(0, BUCKETS)
    at = (tl.arange(0, COPIES)[:, None] << BITS) + bucket[None, :]
    real, imaginary = load(copies, at, at >= 0, COMPLEX)
    row = tl.load(hot_rows + bucket) - 1
    atomic_add(out, row, tl.sum(real, 0), tl.sum(imaginary, 0), row >= 0, COMPLEX)


def scatter_product(
    target: GpuTarget, pointers: Tensor, indices: Tensor, values: Tensor, x: Tensor, rows: int
) -> Tensor | None:
    """`ProductKernels.scatter`. It waits for the GPU once, to learn whether the matrix is malformed.

    The scratch holds the `malformed` flag in 16 bytes, `last_sampled`, `hot_rows`, the `copies` and `tile_columns`.
    """
    pointers, indices, values, x = pointers.contiguous(), indices.contiguous(), values.contiguous(), x.contiguous()
    config, device, columns, entries = scatter_config(target), x.device, x.shape[0], values.shape[0]
    tiles, buckets, contended = cdiv(entries, config.tile), 1 << config.bits, entries >= config.min_contended
    samples = min(SAMPLES_PER_BUCKET * buckets, entries // 8) if contended else 0
    dtypes = pointers.dtype, indices.dtype, values.dtype, x.dtype
    inspect, scatter, finish = _bind(target, device, dtypes, max(columns + 1, tiles + 1, samples), tiles)

    copy_bytes, stream = contended * config.copies * buckets * x.itemsize, launch.current_stream(device)
    scratch = torch.zeros(4 + 2 * buckets + copy_bytes // 4 + tiles + 1, dtype=torch.int32, device=device)
    malformed = scratch.data_ptr()  # the other arrays follow it, each 16-byte aligned
    last_sampled, hot_rows, copies = malformed + 16, malformed + 16 + 4 * buckets, malformed + 16 + 8 * buckets
    tile_columns = copies + copy_bytes
    matrix = InspectedCsc(pointers.data_ptr(), indices.data_ptr(), tile_columns, hot_rows, malformed, rows, entries)
    inspect(stream, matrix=matrix, last_sampled=last_sampled, columns=columns, samples=samples)
    out = torch.zeros(rows, dtype=x.dtype, device=device)
    scatter(stream, matrix=matrix, data=values.data_ptr(), x=x.data_ptr(), out=out.data_ptr(), copies=copies)
    if contended:
        finish(stream, out=out.data_ptr(), copies=copies, hot_rows=hot_rows)
    return None if scratch[0].item() else out


@functools.lru_cache(256)
def _bind(
    target: GpuTarget, device: torch.device, dtypes: tuple[torch.dtype, ...], inspected: int, tiles: int
) -> list[launch.Launch]:
    """The cached launches of the three kernels. They are bound to the current device, so that is part of the key."""
    config = scatter_config(target)
    grids = cdiv(inspected, config.tile), tiles, (1 << config.bits) // BUCKETS_PER_PROGRAM
    return [variant.bind(grid) for variant, grid in zip(_variants(target, *dtypes), grids, strict=True)]


def _variants(target: GpuTarget, *dtypes: torch.dtype) -> tuple[Variant, Variant, Variant]:
    """The three kernels, for the dtypes of the pointers, the indices, the values and x."""
    pointers, indices, values, x = dtypes
    config, sums = scatter_config(target), real_type(x)
    common: dict[str, Any] = {"BITS": config.bits, "warps": config.threads // target.lanes}
    reading: dict[str, Any] = {"pointers": dtype_name(pointers), "indices": dtype_name(indices), "TILE": config.tile}
    adding: dict[str, Any] = {"out": sums, "copies": sums, "COPIES": config.copies, "COMPLEX": x.is_complex}
    return (
        inspect_matrix.variant(**reading, **common),
        scatter_terms.variant(data=real_type(values), x=sums, **reading, **adding, **common),
        add_copies.variant(BUCKETS=BUCKETS_PER_PROGRAM, **adding, **common),
    )


def variants(target: GpuTarget) -> Iterator[Variant]:
    """A sample of the variants of these kernels, for compiling without a GPU."""
    for values, x in SAMPLE_TYPES:
        position = torch.int64 if x.itemsize == 8 else torch.int32
        yield from _variants(target, position, position, values, x)
