"""The two steps of k-means: assign rows to their nearest centroids, and sum each cluster.

The nearest centroid `c` to a row `x` is the one with the highest `x · c - |c|² / 2`. The second term is its *bias*.
"""

from typing import NamedTuple

import numpy as np

from sluicedb.backends.cpu.lists.panels import GROUP, PANEL, as_panels, label_panel, label_row, pad_bias
from sluicedb.backends.cpu.runtime import isa
from sluicedb.core.arrays import Array
from sluicedb.core.sizes import cdiv
from sluicedb.core.versioned import lazy
from sluicedb.host import threads
from sluicedb.host.buffers import FLOAT32, empty_aligned
from sluicedb.host.intrinsics import claims, stack_allocator
from sluicedb.host.jit import kernel
from sluicedb.host.parallel_kernel import parallel_kernel

FEW_ROWS = PANEL // 2  # up to this many rows are not worth a panel of their own
SUM_BLOCK = 256  # rows that stay in the cache while each of their parts is summed

_new_labels, _new_scores = stack_allocator("int32", PANEL), stack_allocator("float32", PANEL)


class ShiftedCentroids(NamedTuple):
    """Centroids about an origin, in float32. Extra centroids that never win pad them to a multiple of GROUP."""

    origin: Array  # [parts, width]
    centroids: Array  # [parts, count, width], minus the origin
    bias: Array  # [parts, count]


def _shift(centroids: Array, origin: Array | None) -> ShiftedCentroids:
    """Without an `origin`, rows choose by dot product, so nothing is shifted and the biases are zero."""
    parts, count, width = centroids.shape
    centre = np.zeros((parts, width), np.float32) if origin is None else origin
    shifted = np.zeros((parts, cdiv(count, GROUP) * GROUP, width), np.float32)
    np.subtract(centroids, centre[:, None], out=shifted[:, :count])
    bias = np.einsum("ijk,ijk->ij", shifted, shifted) * np.float32(0 if origin is None else -0.5)
    bias[:, count:] = -np.inf
    return ShiftedCentroids(centre, shifted, bias)


@parallel_kernel
def _assign(
    cursor: Array, rows: Array, shifted: ShiftedCentroids, l2: bool, labels: Array, losses: Array, panels: Array
) -> None:
    """A thread claims PANEL rows at a time, and transposes them into its `panels` [parts, width, PANEL]."""
    (parts, width), best, scores = shifted.origin.shape, _new_labels(), _new_scores()
    for start in claims(cursor, len(rows), PANEL):
        count = min(PANEL, len(rows) - start)
        for part in range(parts):
            for j in range(width):
                column, origin = np.uint64(part * width + j), shifted.origin[part, j]
                for i in range(count):
                    panels[part, j, i] = rows[np.uint64(start + i), column] - origin
            label_panel(panels, part, shifted.centroids, shifted.bias, best, scores)
            for i in range(PANEL):  # the loss is `|x|² - 2 * score` under l2, and minus the score otherwise
                scores[i] *= np.float32(-2 if l2 else -1)
            for j in range(width * l2):
                for i in range(PANEL):
                    scores[i] += panels[part, j, i] * panels[part, j, i]
            for i in range(count):
                labels[part, np.uint64(start + i)], losses[part, np.uint64(start + i)] = best[i], scores[i]


def assign(rows: Array, centroids: Array, origin: Array | None) -> tuple[Array, Array]:
    (parts, count, width), shifted = centroids.shape, _shift(centroids, origin)
    labels, losses = np.empty((parts, len(rows)), np.int32), np.empty((parts, len(rows)), np.float32)
    given, panels = (rows, shifted, origin is not None, labels, losses), threads.PerThread(_new_panels, parts, width)
    nanoseconds = rows.size * (count + 32) / isa.FLOAT_PRODUCTS_PER_NS
    threads.run_parallel(_assign, given, nanoseconds, cdiv(len(rows), PANEL), panels)
    return labels, losses


def _new_panels(parts: int, width: int) -> Array:
    panels = empty_aligned((parts, width, PANEL), FLOAT32)
    panels[...] = 0
    return panels


@kernel
def _label_rows(rows: Array, origin: Array, panels: Array, bias: Array, labels: Array, shifted_row: Array) -> None:
    parts, width = origin.shape
    for part in range(parts):
        for i in range(len(rows)):
            for j in range(width):
                shifted_row[part, j] = rows[i, np.uint64(part * width + j)] - origin[part, j]
            labels[part, i] = label_row(shifted_row, part, panels, bias)


class Labeller:
    """Gives the labels of `assign`, for centroids that do not change.

    A few rows would leave most of a panel empty, so for those it is the centroids that are transposed, once.
    """

    def __init__(self, centroids: Array, origin: Array | None) -> None:
        self._centroids, self._origin = centroids, origin

    @lazy
    def _transposed(self) -> tuple[Array, Array, Array]:
        origin, centroids, bias = _shift(self._centroids, self._origin)
        return origin, as_panels(centroids), pad_bias(bias)

    def __call__(self, rows: Array) -> Array:
        if len(rows) > FEW_ROWS:
            return assign(rows, self._centroids, self._origin)[0]
        (origin, panels, bias), labels = self._transposed, np.empty((len(self._centroids), len(rows)), np.int32)
        _label_rows(rows, origin, panels, bias, labels, np.empty(origin.shape, np.float32))
        return labels


@parallel_kernel
def _sum_clusters(cursor: Array, rows: Array, labels: Array, shares: int, sums: Array, sizes: Array) -> None:
    """A thread claims a range of the parts or, if there is only one part, of the clusters.

    So one thread makes each sum, in order of row, and its bits do not depend on the number of threads.
    """
    parts, count, width = sums.shape
    for share in claims(cursor, shares, 1):
        divided = parts if parts > 1 else count
        low, high = divided * share // shares, divided * (share + 1) // shares
        for start in range(0, len(rows), SUM_BLOCK):
            for part in range(low if parts > 1 else 0, high if parts > 1 else 1):
                for i in range(start, min(start + SUM_BLOCK, len(rows))):
                    label = labels[part, i]
                    if parts > 1 or low <= label < high:
                        sizes[part, label] += 1
                        for j in range(width):
                            sums[part, label, j] += rows[i, np.uint64(part * width + j)]


def sum_clusters(rows: Array, labels: Array, count: int) -> tuple[Array, Array]:
    parts, shares = len(labels), threads.CORES
    sums, sizes = np.zeros((parts, count, rows.shape[1] // parts)), np.zeros((parts, count), np.int64)
    threads.run_parallel(_sum_clusters, (rows, labels, shares, sums, sizes), rows.size / 2)
    return sums, sizes
