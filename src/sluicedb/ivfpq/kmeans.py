"""Seeded k-means, for whole rows or for each of their parts at once."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from sluicedb.backends import gate
from sluicedb.backends.protocols.backend import Backend
from sluicedb.core.arrays import Array, to_numpy
from sluicedb.ivfpq.rows import float_rows, kernels_for, take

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
    rows, schedule = float_rows(backend, rows, "l2"), [len(rows)] * iterations
    centroids, objectives = cluster(backend, rows, 1, k, schedule, seed, spherical=spherical, start=first)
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


def middle(centroids: NDArray[np.float32]) -> NDArray[np.float32]:
    """A point among centroids [..., count, width] that no outlier drags away, about which to measure distances."""
    some = np.sort(centroids[..., :: -(-centroids.shape[-2] // 31), :], axis=-2)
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
    overshoot: float = 1.0,
    advance: Callable[[float], None] = lambda _: None,
) -> tuple[Array, list[float]]:
    """Centroids [parts, count, width] of float32 rows on the device. With too few rows, some centroids repeat.

    `schedule` says how many of the first rows each iteration uses. In all but the first and the last, a centroid
    moves `overshoot` times as far as its mean.
    """

    gate.require(backend, "ivfpq:clustering", rows.shape[1] // parts)
    xp, kernels, rng = backend.xp, kernels_for(backend), np.random.default_rng(seed)
    centroids = backend.empty((parts, count, rows.shape[1] // parts), "float32")
    if start is None:
        chosen = np.resize(rng.choice(len(rows), min(count, len(rows)), replace=False), count)
        start = take(rows, chosen).reshape(count, parts, -1).swapaxes(0, 1)
    centroids[...] = _unit(xp, start) if spherical else start
    origin = None if spherical else backend.put(middle(to_numpy(centroids)))
    objectives = []
    empty: Array = ()
    for turn, most in enumerate(schedule):
        some, last = rows[:most], turn + 1 == len(schedule)
        labels, losses = kernels.nearest(some, centroids, origin)
        objectives.append(losses.sum(dtype=xp.float64))
        sums, sizes = kernels.totals(some, labels, count)
        means = xp.where(sizes[..., None] > 0, sums / sizes.clip(1)[..., None], centroids)
        if overshoot != 1 and turn and not last:
            means += (overshoot - 1) * (means - centroids)
        centroids[...] = _unit(xp, means) if spherical else means
        if turn < 2 or len(empty):  # looking makes the host wait, and clusters seldom empty later on
            part, empty = xp.where(sizes == 0)
        if len(empty) and not last:
            drawn = backend.put(rng.integers(len(some), size=(len(empty), DRAWS)))
            worst = drawn[xp.arange(len(empty), device=drawn.device), losses[part[:, None], drawn].argmax(1)]
            fresh = some.reshape(len(some), parts, -1)[worst, part]
            centroids[part, empty] = _unit(xp, fresh) if spherical else fresh
        advance(1)
    return centroids, [-float(loss) if spherical else float(loss) for loss in objectives]


def _unit(xp: Any, vectors: Array) -> Array:
    wide = xp.asarray(vectors, dtype=xp.float64)
    return xp.asarray(wide / xp.sqrt((wide * wide).sum(-1))[..., None].clip(1e-300), dtype=xp.float32)
