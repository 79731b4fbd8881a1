"""Seeded k-means, for whole rows or for each of their parts at once."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from sluicedb.arrays import Array, like, to_numpy
from sluicedb.backends import trust
from sluicedb.backends.protocol import Backend
from sluicedb.ivfpq.rows import float_rows, kernels_for

DRAWS = 8  # an empty cluster restarts at the worst fitted of this many rows


class Clustering(NamedTuple):
    centroids: NDArray[np.float32]
    objectives: list[float]  # before each update: the sum of squared distances or, if spherical, of products


def kmeans(
    backend: Backend,
    rows: Array,
    k: int,
    *,
    iterations: int = 10,
    seed: int = 0,
    spherical: bool = False,
    start: Array | None = None,
) -> Clustering:
    """Cluster all of `rows`. Spherical centroids have unit length, and rows join them by product. Raises BadRow."""
    first = None if start is None else float_rows(backend, start, "l2")[None]
    centroids, objectives = cluster(backend, float_rows(backend, rows, "l2"), 1, k, iterations, seed, spherical, first)
    return Clustering(np.array(to_numpy(centroids[0])), objectives)


def sample(rows: Array, most: int, seed: int) -> Array:
    """At most `most` of some rows, in their order."""
    return rows if len(rows) <= most else take(rows, sample_numbers(len(rows), most, seed))


def sample_numbers(count: int, most: int, seed: int) -> NDArray[np.int64]:
    """One row from each of `most` equal stretches, which suits a sorted corpus."""
    if count <= most:
        return np.arange(count)
    edges = np.arange(most + 1) * count // most
    return edges[:-1] + (np.random.default_rng(seed).random(most) * np.diff(edges)).astype(np.int64)


def take(rows: Array, numbers: NDArray[np.int64]) -> Array:
    return rows[like(numbers, rows)]


def middle(centroids: NDArray[np.float32]) -> NDArray[np.float32]:
    """A point among centroids [..., count, width] that no outlier drags away, about which to measure distances."""
    some = np.sort(centroids[..., :: -(-centroids.shape[-2] // 31), :], axis=-2)
    return np.ascontiguousarray(some[..., some.shape[-2] // 2, :])


def cluster(
    backend: Backend,
    rows: Array,
    parts: int,
    count: int,
    iterations: int,
    seed: int,
    spherical: bool = False,
    start: Array | None = None,
    advance: Callable[[float], None] = lambda _: None,
) -> tuple[Array, list[float]]:
    """Centroids [parts, count, width] of float32 rows on the device. With too few rows, some centroids repeat."""
    from sluicedb.ivfpq import probe  # which imports this

    trust.require(backend, probe.clustering, rows.shape[1] // parts)
    xp, kernels, rng = backend.xp, kernels_for(backend), np.random.default_rng(seed)
    pieces = rows.reshape(len(rows), parts, -1)
    centroids = backend.empty((parts, count, pieces.shape[2]), "float32")
    if start is None:
        chosen = np.resize(rng.choice(len(rows), min(count, len(rows)), replace=False), count)
        start = pieces[backend.put(chosen)].swapaxes(0, 1)
    centroids[...] = _unit(xp, start) if spherical else start
    origin = None if spherical else backend.put(middle(to_numpy(centroids)))
    objectives = []
    empty: Array = ()
    for turn in range(iterations):
        labels, losses = kernels.nearest(rows, centroids, origin)
        objectives.append(losses.sum(dtype=xp.float64))
        sums, sizes = kernels.totals(rows, labels, count)
        means = xp.where(sizes[..., None] > 0, sums / sizes.clip(1)[..., None], centroids)
        centroids[...] = _unit(xp, means) if spherical else means
        if turn < 2 or len(empty):  # looking makes the host wait, and clusters seldom empty later on
            part, empty = xp.where(sizes == 0)
        if len(empty) and turn + 1 < iterations:
            drawn = backend.put(rng.integers(len(rows), size=(len(empty), DRAWS)))
            worst = drawn[xp.arange(len(empty), device=drawn.device), losses[part[:, None], drawn].argmax(1)]
            centroids[part, empty] = _unit(xp, pieces[worst, part]) if spherical else pieces[worst, part]
        advance(1)
    return centroids, [-float(loss) if spherical else float(loss) for loss in objectives]


def _unit(xp: Any, vectors: Array) -> Array:
    wide = xp.asarray(vectors, dtype=xp.float64)
    return xp.asarray(wide / xp.sqrt((wide * wide).sum(-1))[..., None].clip(1e-300), dtype=xp.float32)
