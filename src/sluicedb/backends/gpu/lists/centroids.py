"""Compare rows with centroids: the scores of the coarse search, and the two steps of k-means.

The nearest centroid `c` to a row `x` is the one with the highest score `x · c - |c|² / 2`, whose second term is the
centroid's *bias*. A row's *loss* is then its squared distance, `|x|² - 2 * score`. Where rows choose by dot product
instead, the bias is zero and the loss is minus the score.
"""

from __future__ import annotations

import triton.language as tl

from sluicedb.backends.gpu.lists.arguments import CentroidArrays
from sluicedb.backends.gpu.runtime.launch import F32, F64, I32, I64, Int, Tile, device_function, kernel


@device_function
def _load_columns(starts: Tile, base: Tile, WIDTH: tl.constexpr, STEP: tl.constexpr) -> Tile:
    columns = base + tl.arange(0, STEP)[None, :]
    return tl.load(starts + columns, (columns < WIDTH) | (WIDTH % STEP == 0), 0.0)


@device_function
def _products(
    rows: Tile, origin: Tile, pieces: Tile, WIDTH: tl.constexpr, STEP: tl.constexpr, SHIFT: tl.constexpr
) -> Tile:
    """Multiply rows, minus the `origin` if SHIFT, with centroids. Both are tiles of pointers [n, 1].

    Three bfloat16 products stand for one of float32. So a centroid is stored in two `pieces`: its components rounded to
    bfloat16, and then the remainders.
    """
    PADDED: tl.constexpr = (WIDTH + STEP - 1) // STEP * STEP
    total = tl.zeros((rows.shape[0], pieces.shape[0]), tl.float32)
    for base in range(0, WIDTH, STEP):
        x = _load_columns(rows, base, WIDTH, STEP)
        if SHIFT:
            x -= _load_columns(origin, base, WIDTH, STEP)
        high, low = _load_columns(pieces, base, PADDED, STEP).T, _load_columns(pieces + PADDED, base, PADDED, STEP).T
        x_high = x.to(high.dtype)
        total = tl.dot((x - x_high.to(tl.float32)).to(high.dtype), high, total)
        total = tl.dot(x_high, low, total)
        total = tl.dot(x_high, high, total)
    return total


@kernel(fused=True)
def score_lists(
    shifted: F32, batch: Int, centroids: CentroidArrays, out: F32,
    WIDTH: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr, STEP: tl.constexpr,
) -> None:  # fmt: skip
    """Fill `out` [batch, lists] with the scores of the `shifted` queries [batch, WIDTH] for every centroid."""
    STRIDE: tl.constexpr = (WIDTH + STEP - 1) // STEP * STEP * 2
    count = centroids.per_part
    tiles = tl.cdiv(count, COLUMNS)
    q = ((tl.program_id(0) // tiles).to(tl.int64) * ROWS + tl.arange(0, ROWS))[:, None]
    list_ids = (tl.program_id(0) % tiles).to(tl.int64) * COLUMNS + tl.arange(0, COLUMNS)
    clamped, starts = tl.minimum(list_ids, count - 1), shifted + tl.minimum(q, batch - 1) * WIDTH
    scores = _products(starts, shifted, centroids.components + clamped[:, None] * STRIDE, WIDTH, STEP, SHIFT=False)
    scores += tl.load(centroids.bias + clamped)[None, :]
    tl.store(out + q * count + list_ids[None, :], scores, (q < batch) & (list_ids < count)[None, :])


@kernel(fused=True)
def assign_wide(
    rows: F32, length: Int, parts: Int, centroids: CentroidArrays, l2: Int, labels: I32, losses: F32,
    WIDTH: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr, STEP: tl.constexpr,
) -> None:  # fmt: skip
    """Find the nearest centroid to each part of `rows` [length, parts * WIDTH], on the matrix units.

    `labels` and `losses` are [parts, length]. A program takes one part of ROWS rows.
    """
    STRIDE: tl.constexpr = (WIDTH + STEP - 1) // STEP * STEP * 2
    part, count = (tl.program_id(0) % parts).to(tl.int64), centroids.per_part
    at = (tl.program_id(0) // parts).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    starts = rows + (tl.minimum(at, length - 1) * parts + part)[:, None] * WIDTH
    origin = centroids.origin + part * WIDTH
    best, label = tl.full((ROWS,), float("-inf"), tl.float32), tl.zeros((ROWS,), tl.int32)
    for first in range(0, count, COLUMNS):
        numbers = tl.minimum(first + tl.arange(0, COLUMNS), count - 1)
        pieces = centroids.components + (part * count + numbers)[:, None] * STRIDE
        scores = _products(starts, origin, pieces, WIDTH, STEP, SHIFT=True)
        scores += tl.load(centroids.bias + part * count + numbers)[None, :]
        peak = tl.max(scores, 1)
        label = tl.where(peak > best, tl.min(tl.where(scores == peak[:, None], numbers[None, :], count - 1), 1), label)
        best = tl.maximum(best, peak)
    squares = tl.zeros((ROWS, STEP), tl.float32)
    for base in range(0, WIDTH * l2, STEP):
        x = _load_columns(starts, base, WIDTH, STEP) - _load_columns(origin, base, WIDTH, STEP)
        squares += x * x
    tl.store(labels + part * length + at, label, at < length)
    tl.store(losses + part * length + at, tl.sum(squares, 1) - (1 + l2) * best, at < length)


@kernel(fused=True)
def assign_narrow(
    rows: F32, length: Int, parts: Int, centroids: CentroidArrays, l2: Int, labels: I32, losses: F32,
    WIDTH: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    """Do what `assign_wide` does, in plain float32, for parts so narrow that their components stay in registers."""
    part, count = (tl.program_id(0) % parts).to(tl.int64), centroids.per_part
    at = (tl.program_id(0) // parts).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    starts = rows + (tl.minimum(at, length - 1) * parts + part) * WIDTH
    x, squares = (), tl.zeros((ROWS, 1), tl.float32)
    for j in tl.static_range(WIDTH):
        x += ((tl.load(starts + j) - tl.load(centroids.origin + part * WIDTH + j))[:, None],)  # type: ignore[assignment]
        squares += x[j] * x[j]
    best, label = tl.full((ROWS, COLUMNS), float("-inf"), tl.float32), tl.zeros((ROWS, COLUMNS), tl.int32)
    components, biases = centroids.components + part * count * WIDTH, centroids.bias + part * count
    for first in tl.range(0, count, COLUMNS, loop_unroll_factor=4):
        numbers = tl.minimum(first + tl.arange(0, COLUMNS), count - 1)[None, :]
        scores = tl.load(biases + numbers)
        for j in tl.static_range(WIDTH):
            scores = x[j] * tl.load(components + numbers * WIDTH + j) + scores
        label = tl.where(scores > best, numbers, label)
        best = tl.maximum(best, scores)
    peak = tl.max(best, 1)
    tl.store(labels + part * length + at, tl.min(tl.where(best == peak[:, None], label, count - 1), 1), at < length)
    tl.store(losses + part * length + at, tl.sum(squares, 1) * l2 - (1 + l2) * peak, at < length)


@kernel(fused=True)
def sum_clusters(
    rows: F32, length: Int, dim: Int, width: Int, labels: I32, count: Int, scale: F64, sums: I64, sizes: I32,
    ROWS: tl.constexpr,
) -> None:  # fmt: skip
    """Add each part of `rows` [length, dim] to `sums` [parts, count, width], and count it in `sizes` [parts, count].

    The values are multiplied by `scale[0]` and added as integers, so the order of the atomics does not matter.
    """
    at = (tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS))[:, None]
    columns = (tl.program_id(1) * 64 + tl.arange(0, 64))[None, :]
    live, part, component = (at < length) & (columns < dim), (columns // width).to(tl.int64), columns % width
    cluster = part * count + tl.load(labels + part * length + at, live, 0)
    value = tl.floor(tl.load(rows + at * dim + columns, live, 0.0).to(tl.float64) * tl.load(scale) + 0.5)
    tl.atomic_add(sums + cluster * width + component, value.to(tl.int64), live, sem="relaxed")
    tl.atomic_add(sizes + cluster, 1, live & (component == 0), sem="relaxed")
