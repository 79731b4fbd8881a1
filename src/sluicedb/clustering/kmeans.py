"""Seeded k-means (Lloyd's algorithm), for whole rows or for each of their subvectors at once.

Unless the caller has better ones, the centroids start as randomly chosen rows. The backend's kernels do the two steps
of each iteration: they assign rows to their nearest centroids, and sum each cluster.
"""

from collections.abc import Callable, Sequence
from types import ModuleType
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from sluicedb.backends import gate
from sluicedb.backends.protocols.backend import Backend
from sluicedb.clustering.rows import float_rows, kernels_for, take
from sluicedb.core.arrays import Array, to_numpy
from sluicedb.core.sizes import cdiv

DRAWS = 8  # an empty cluster restarts at the worst fitted of this many random rows


class KMeansResult(NamedTuple):
    """The [k, dim] centroids, and the objective before each update."""

    centroids: NDArray[np.float32]
    objectives: list[float]  # the sum of the squared distances or, if spherical, of the dot products


def kmeans(
    backend: Backend,
    rows: Array,
    k: int,
    *,
    iterations: int = 10,
    seed: int = 0,
    spherical: bool = False,
    start: Array | None = None,
    weights: NDArray[np.float64] | None = None,
) -> KMeansResult:
    """Find k centroids of all the `rows`, beginning with `start` if it is given. Raises BadRow.

    With `spherical`, the centroids have unit length, and each row joins the one with the highest dot product.
    """
    first = None if start is None else float_rows(backend, start, "l2")[None]
    rows, schedule = float_rows(backend, rows, "l2"), [len(rows)] * iterations
    centroids, objectives = cluster(
        backend, rows, 1, k, schedule, seed, spherical=spherical, start=first, weights=weights
    )
    return KMeansResult(np.array(to_numpy(centroids[0])), objectives)


def sample(rows: Array, size: int, seed: int) -> Array:
    """Draw at most `size` of the rows, and keep their order."""
    return rows if len(rows) <= size else take(rows, sample_numbers(len(rows), size, seed))


def sample_numbers(count: int, size: int, seed: int) -> NDArray[np.int64]:
    """Draw one of `count` positions from each of `size` equal ranges, so that a sorted corpus is covered evenly."""
    if count <= size:
        return np.arange(count)
    edges = np.arange(size + 1) * count // size
    return edges[:-1] + (np.random.default_rng(seed).random(size) * np.diff(edges)).astype(np.int64)


def median_point(centroids: NDArray[np.float32]) -> NDArray[np.float32]:
    """The median of each component over a few of the centroids [..., count, width].

    Distances are measured about this point, to keep their precision. Unlike the mean, no outlier drags it away.
    """
    some = np.sort(centroids[..., :: cdiv(centroids.shape[-2], 31), :], axis=-2)
    return np.ascontiguousarray(some[..., some.shape[-2] // 2, :])


def cluster(
    backend: Backend,
    rows: Array,
    parts: int,
    count: int,
    schedule: Sequence[int],
    seed: int,
    *,
    spherical: bool = False,
    start: Array | None = None,
    weights: NDArray[np.float64] | None = None,
    overshoot: float = 1.0,
    momentum: float = 0.0,
    advance: Callable[[float], None] = lambda _: None,
    assign: Callable[[Array, Array, Array | None], tuple[Array, Array]] | None = None,
) -> tuple[Array, list[float]]:
    """Find `count` centroids for each of `parts` equal parts of float32 rows on the device.

    `schedule` says how many of the first rows each iteration uses. In all iterations but the first and the last, a
    centroid moves `overshoot` times the way to its cluster's mean, and `momentum` times its previous move. With too few
    rows, some centroids repeat. `weights`, one for each row, apply to the means and not to the objectives. `assign`
    takes the place of `ListKernels.assign`.

    Returns the centroids [parts, count, width], and the objectives of `KMeansResult`.
    """
    gate.require(backend, "ivfpq:check_kmeans", rows.shape[1] // parts)
    xp, kernels, rng = backend.xp, kernels_for(backend), np.random.default_rng(seed)
    centroids = backend.empty((parts, count, rows.shape[1] // parts), "float32")
    if start is None:
        chosen = np.resize(rng.choice(len(rows), min(count, len(rows)), replace=False), count)
        start = take(rows, chosen).reshape(count, parts, -1).swapaxes(0, 1)
    centroids[...] = _normalise(xp, start) if spherical else start
    origin = None if spherical else backend.put(median_point(to_numpy(centroids)))
    objectives = []
    empty: Array = ()
    move: Array = 0
    sum_clusters = _cluster_summer(backend, rows, parts, weights)
    for iteration, row_count in enumerate(schedule):
        batch, last = rows[:row_count], iteration + 1 == len(schedule)
        labels, losses = (assign or kernels.assign)(batch, centroids, origin)
        objectives.append(losses.sum(dtype=xp.float64))
        sums, sizes = sum_clusters(labels, count)
        filled = sizes[..., None] > 0
        means = xp.where(filled, sums / xp.where(filled, sizes[..., None], 1), centroids)
        if overshoot != 1 and iteration and not last:
            means = _normalise(xp, means) if spherical else means  # or a short mean would overshoot without bound
            means += (overshoot - 1) * (means - centroids)
            if momentum:
                means += momentum * move * filled
                move = means - centroids
        centroids[...] = _normalise(xp, means) if spherical else means
        if iteration < 2 or len(empty):  # this makes the host wait, and clusters seldom become empty later on
            part, empty = xp.where(sizes == 0)
        if len(empty) and not last:
            drawn = backend.put(rng.integers(len(batch), size=(len(empty), DRAWS)))
            worst = drawn[xp.arange(len(empty), device=drawn.device), losses[part[:, None], drawn].argmax(1)]
            restarts = batch.reshape(len(batch), parts, -1)[worst, part]
            centroids[part, empty] = _normalise(xp, restarts) if spherical else restarts
        advance(1)
    return centroids, [-float(loss) if spherical else float(loss) for loss in objectives]


def _cluster_summer(
    backend: Backend, rows: Array, parts: int, weights: NDArray[np.float64] | None
) -> Callable[[Array, int], tuple[Array, Array]]:
    """Make `ListKernels.sum_clusters` for the labels of the first rows. With weights, a size is a sum of them."""
    sum_clusters = kernels_for(backend).sum_clusters
    if weights is None:
        return lambda labels, count: sum_clusters(rows[: labels.shape[1]], labels, count)
    shares = backend.put((weights / weights.max()).astype(np.float32)[:, None].repeat(parts, 1))
    weighted = backend.empty(tuple(rows.shape), "float32")
    backend.xp.multiply(rows, shares[:, :1], out=weighted)

    def summer(labels: Array, count: int) -> tuple[Array, Array]:
        sums, sizes = (sum_clusters(values[: labels.shape[1]], labels, count)[0] for values in (weighted, shares))
        return sums, sizes[..., 0]

    return summer


def _normalise(xp: ModuleType, vectors: Array) -> Array:
    """Scale vectors to unit length, in float64 so that no square overflows."""
    precise = xp.asarray(vectors, dtype=xp.float64)
    return xp.asarray(precise / xp.sqrt((precise * precise).sum(-1))[..., None].clip(1e-300), dtype=xp.float32)
