"""Products with centroids, and the two steps of k-means."""

from __future__ import annotations

import triton.language as tl

from sluicedb.backends.gpu.runtime.launch import F32, F64, I32, I64, Int, Pointer, Tile, device_function, kernel


@device_function
def _columns(starts: Tile, base: Tile, WIDTH: tl.constexpr, STEP: tl.constexpr) -> Tile:
    columns = base + tl.arange(0, STEP)[None, :]
    return tl.load(starts + columns, (columns < WIDTH) | (WIDTH % STEP == 0), 0.0)


@device_function
def _products(
    rows: Tile, origin: Tile, pieces: Tile, WIDTH: tl.constexpr, STEP: tl.constexpr, SHIFT: tl.constexpr
) -> Tile:
    """Of rows, less an origin, with centroids, both at addresses [n, 1].

    Three bfloat16 products stand for one of float32. A centroid is stored as its leading bits, then what they leave.
    """
    PADDED: tl.constexpr = (WIDTH + STEP - 1) // STEP * STEP
    total = tl.zeros((rows.shape[0], pieces.shape[0]), tl.float32)
    for base in range(0, WIDTH, STEP):
        x = _columns(rows, base, WIDTH, STEP)
        if SHIFT:
            x -= _columns(origin, base, WIDTH, STEP)
        high, low = _columns(pieces, base, PADDED, STEP).T, _columns(pieces + PADDED, base, PADDED, STEP).T
        leading = x.to(high.dtype)
        total = tl.dot((x - leading.to(tl.float32)).to(high.dtype), high, total)
        total = tl.dot(leading, low, total)
        total = tl.dot(leading, high, total)
    return total


@kernel(fused=True)
def rank_lists(
    moved: F32, batch: Int, pieces: Pointer, bias: F32, count: Int, ranks: F32,
    WIDTH: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr, STEP: tl.constexpr,
) -> None:  # fmt: skip
    PITCH: tl.constexpr = (WIDTH + STEP - 1) // STEP * STEP * 2
    tiles = tl.cdiv(count, COLUMNS)
    queries = ((tl.program_id(0) // tiles).to(tl.int64) * ROWS + tl.arange(0, ROWS))[:, None]
    lists = (tl.program_id(0) % tiles).to(tl.int64) * COLUMNS + tl.arange(0, COLUMNS)
    known = tl.minimum(lists, count - 1)
    total = _products(
        moved + tl.minimum(queries, batch - 1) * WIDTH, moved, pieces + known[:, None] * PITCH, WIDTH, STEP, False
    )
    total += tl.load(bias + known)[None, :]
    tl.store(ranks + queries * count + lists[None, :], total, (queries < batch) & (lists < count)[None, :])


@kernel(fused=True)
def assign_wide(
    rows: F32, length: Int, parts: Int, origin: F32, distances: Int, pieces: Pointer, bias: F32, count: Int,
    labels: I32, losses: F32, WIDTH: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr, STEP: tl.constexpr,
) -> None:  # fmt: skip
    """Find nearest centroids on the matrix units. The grid is tiles of rows times parts."""
    PITCH: tl.constexpr = (WIDTH + STEP - 1) // STEP * STEP * 2
    part = (tl.program_id(0) % parts).to(tl.int64)
    at = (tl.program_id(0) // parts).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    starts, middle = rows + (tl.minimum(at, length - 1) * parts + part)[:, None] * WIDTH, origin + part * WIDTH
    best, label = tl.full((ROWS,), float("-inf"), tl.float32), tl.zeros((ROWS,), tl.int32)
    for first in range(0, count, COLUMNS):
        numbers = tl.minimum(first + tl.arange(0, COLUMNS), count - 1)
        total = _products(starts, middle, pieces + (part * count + numbers)[:, None] * PITCH, WIDTH, STEP, True)
        total += tl.load(bias + part * count + numbers)[None, :]
        peak = tl.max(total, 1)
        label = tl.where(peak > best, tl.min(tl.where(total == peak[:, None], numbers[None, :], count - 1), 1), label)
        best = tl.maximum(best, peak)
    squares = tl.zeros((ROWS, STEP), tl.float32)
    for base in range(0, WIDTH * distances, STEP):
        x = _columns(starts, base, WIDTH, STEP) - _columns(middle, base, WIDTH, STEP)
        squares += x * x
    tl.store(labels + part * length + at, label, at < length)
    tl.store(losses + part * length + at, tl.sum(squares, 1) - (1 + distances) * best, at < length)


@kernel(fused=True)
def assign_narrow(
    rows: F32, length: Int, parts: Int, origin: F32, distances: Int, pieces: Pointer, bias: F32, count: Int,
    labels: I32, losses: F32, WIDTH: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    """The same for parts of a few components, which stay in registers. `pieces` is plain float32 centroids."""
    part = (tl.program_id(0) % parts).to(tl.int64)
    at = (tl.program_id(0) // parts).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    starts = rows + (tl.minimum(at, length - 1) * parts + part) * WIDTH
    x, squares = (), tl.zeros((ROWS, 1), tl.float32)
    for j in tl.static_range(WIDTH):
        x += ((tl.load(starts + j) - tl.load(origin + part * WIDTH + j))[:, None],)  # type: ignore[assignment]
        squares += x[j] * x[j]
    best, label = tl.full((ROWS, COLUMNS), float("-inf"), tl.float32), tl.zeros((ROWS, COLUMNS), tl.int32)
    words, biases = pieces + part * count * WIDTH, bias + part * count
    for first in tl.range(0, count, COLUMNS, loop_unroll_factor=4):
        numbers = tl.minimum(first + tl.arange(0, COLUMNS), count - 1)[None, :]
        total = tl.load(biases + numbers)
        for j in tl.static_range(WIDTH):
            total = x[j] * tl.load(words + numbers * WIDTH + j) + total
        label = tl.where(total > best, numbers, label)
        best = tl.maximum(best, total)
    peak = tl.max(best, 1)
    tl.store(labels + part * length + at, tl.min(tl.where(best == peak[:, None], label, count - 1), 1), at < length)
    tl.store(losses + part * length + at, tl.sum(squares, 1) * distances - (1 + distances) * peak, at < length)


@kernel(fused=True)
def add_up(
    rows: F32, length: Int, dim: Int, width: Int, labels: I32, count: Int, scale: F64, sums: I64, sizes: I32,
    ROWS: tl.constexpr,
) -> None:  # fmt: skip
    """Sums in fixed point, which do not depend on the order of the additions."""
    at = (tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS))[:, None]
    columns = (tl.program_id(1) * 64 + tl.arange(0, 64))[None, :]
    live, part, place = (at < length) & (columns < dim), (columns // width).to(tl.int64), columns % width
    cluster = part * count + tl.load(labels + part * length + at, live, 0)
    value = tl.floor(tl.load(rows + at * dim + columns, live, 0.0).to(tl.float64) * tl.load(scale) + 0.5)
    tl.atomic_add(sums + cluster * width + place, value.to(tl.int64), live, sem="relaxed")
    tl.atomic_add(sizes + cluster, 1, live & (place == 0), sem="relaxed")
