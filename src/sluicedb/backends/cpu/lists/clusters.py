"""The two steps of k-means."""

import numpy as np

from sluicedb.backends.cpu.lists.panels import GROUP, WIDTH, as_panels, best_centroid, best_centroids, in_panels
from sluicedb.backends.cpu.runtime import isa
from sluicedb.core.arrays import Array
from sluicedb.host import threads
from sluicedb.host.buffers import empty_aligned
from sluicedb.host.intrinsics import fetch_add
from sluicedb.host.jit import kernel

FEW = WIDTH // 2  # rows that are not worth a panel


@kernel
def _assign(
    cursor: Array, rows: Array, origin: Array, distances: bool, centroids: Array, bias: Array, labels: Array,
    losses: Array, tile: Array, best: Array, merits: Array,
) -> None:  # fmt: skip
    parts, width = origin.shape
    while True:
        start = fetch_add(cursor, WIDTH)
        if start >= len(rows):
            break
        count = min(WIDTH, len(rows) - start)
        for part in range(parts):
            for j in range(width):
                column, middle = np.uint64(part * width + j), origin[part, j]
                for i in range(count):
                    tile[part, j, i] = rows[np.uint64(start + i), column] - middle
            best_centroids(tile, part, centroids, bias, best, merits)
            for i in range(WIDTH):
                merits[i] *= np.float32(-2 if distances else -1)
            for j in range(width * distances):
                for i in range(WIDTH):
                    merits[i] += tile[part, j, i] * tile[part, j, i]
            for i in range(count):
                labels[part, np.uint64(start + i)], losses[part, np.uint64(start + i)] = best[i], merits[i]


def _about(centroids: Array, origin: Array | None) -> tuple[Array, Array, Array]:
    """The origin, the centroids less that, and their biases. Centroids that cannot win fill the last GROUP."""
    parts, count, width = centroids.shape
    middle = np.zeros((parts, width), np.float32) if origin is None else origin
    shifted = np.zeros((parts, -(-count // GROUP) * GROUP, width), np.float32)
    np.subtract(centroids, middle[:, None], out=shifted[:, :count])
    bias = np.einsum("ijk,ijk->ij", shifted, shifted) * np.float32(0 if origin is None else -0.5)
    bias[:, count:] = -np.inf
    return middle, shifted, bias


def nearest(rows: Array, centroids: Array, origin: Array | None) -> tuple[Array, Array]:
    (parts, count, width), (middle, shifted, bias) = centroids.shape, _about(centroids, origin)
    labels, losses = np.empty((parts, len(rows)), np.int32), np.empty((parts, len(rows)), np.float32)

    def work(cursor: Array) -> None:
        tile = empty_aligned((parts, width, WIDTH), np.dtype(np.float32))
        tile[...] = 0
        best, merits = np.empty(WIDTH, np.int32), np.empty(WIDTH, np.float32)
        _assign(cursor, rows, middle, origin is not None, shifted, bias, labels, losses, tile, best, merits)

    threads.run_parallel(work, rows.size * (count + 32) / isa.FLOAT_PRODUCTS_PER_NS, -(-len(rows) // WIDTH))
    return labels, losses


@kernel
def _label(rows: Array, origin: Array, panels: Array, bias: Array, labels: Array, moved: Array) -> None:
    parts, width = origin.shape
    for part in range(parts):
        for i in range(len(rows)):
            for j in range(width):
                moved[part, j] = rows[i, np.uint64(part * width + j)] - origin[part, j]
            labels[part, i] = best_centroid(moved, part, panels, bias)


class Labeller:
    """The labels of `nearest`, for centroids that stay as they are. For a few rows, the centroids fill the lanes."""

    def __init__(self, centroids: Array, origin: Array | None) -> None:
        self._centroids, self._origin = centroids, origin
        self._panels: tuple[Array, Array, Array] | None = None

    def __call__(self, rows: Array) -> Array:
        if len(rows) > FEW:
            return nearest(rows, self._centroids, self._origin)[0]
        if self._panels is None:
            middle, shifted, bias = _about(self._centroids, self._origin)
            self._panels = middle, as_panels(shifted), in_panels(bias)
        labels = np.empty((len(self._centroids), len(rows)), np.int32)
        middle, panels, bias = self._panels
        _label(rows, middle, panels, bias, labels, np.empty(middle.shape, np.float32))
        return labels


@kernel
def _total(cursor: Array, rows: Array, labels: Array, shares: int, sums: Array, sizes: Array) -> None:
    """A thread takes a range of the parts or, if there is only one, of the clusters. So sums are in order of row."""
    parts, count, width = sums.shape
    while True:
        share = fetch_add(cursor, 1)
        if share >= shares:
            break
        split = parts if parts > 1 else count
        low, high = split * share // shares, split * (share + 1) // shares
        for start in range(0, len(rows), 256):
            for part in range(low if parts > 1 else 0, high if parts > 1 else 1):
                for i in range(start, min(start + 256, len(rows))):
                    label = labels[part, i]
                    if parts > 1 or low <= label < high:
                        sizes[part, label] += 1
                        for j in range(width):
                            sums[part, label, j] += rows[i, np.uint64(part * width + j)]


def totals(rows: Array, labels: Array, count: int) -> tuple[Array, Array]:
    parts = len(labels)
    sums, sizes = np.zeros((parts, count, rows.shape[1] // parts)), np.zeros((parts, count), np.int64)
    shares = threads.CORES
    threads.run_parallel(lambda cursor: _total(cursor, rows, labels, shares, sums, sizes), rows.size / 2)
    return sums, sizes
