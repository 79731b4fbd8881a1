"""The public k-means: `clustering` finds the centroids on a sample, and an exact search of them labels every row."""

from contextlib import suppress
from typing import Literal, NamedTuple

import numpy as np

from sluicedb.backends import choose
from sluicedb.backends.protocols.backend import Backend
from sluicedb.clustering.kmeans import cluster
from sluicedb.clustering.rows import float_rows, kernels_for, row_chunks
from sluicedb.clustering.seeding import Weights, check_weights, shuffled_sample, spread_centroids
from sluicedb.core import checks
from sluicedb.core.arrays import Array, as_array, like, to_numpy
from sluicedb.core.errors import InputError
from sluicedb.core.progress import progress
from sluicedb.core.types import AnyArray, ArrayOrTensor, DeviceLike, VectorsLike
from sluicedb.core.vectors import BadQuery, BadRow, VectorSpec
from sluicedb.dense.search import nearest
from sluicedb.dense.version import DenseVersion

USUAL_ROWS = 256  # for each cluster, or all the rows if there are fewer
SCHEDULE = (*[1 / 4] * 4, *[1 / 2] * 4, 1, 1, 1, 1.5)  # the multiple of those rows that each iteration uses
SEEDING_ROWS = 32  # for each cluster. No iteration uses fewer
MIN_ROWS = 2048
MAX_SAMPLE_COMPONENTS = 2**31
OVERSHOOT, MOMENTUM = 1.8, 0.5


class Clusters(NamedTuple):
    """The result of `kmeans`: NumPy arrays or, for a tensor of vectors, tensors.

    Attributes
    ----------
    centroids : float32 array of shape (clusters, dim)
        Under "cosine" and "dot" they have unit length.
    labels : int64 array of shape (n_rows,)
        Each vector's best centroid, as an exact search of `centroids` finds it.
    inertia : float
        The weighted sum, over all the vectors, of the squared distance to that centroid. Under "cosine" it sums 1 less
        the cosine, and under "dot" the vector's norm less the product.
    """

    centroids: ArrayOrTensor
    labels: ArrayOrTensor
    inertia: float


def kmeans(
    vectors: VectorsLike,
    clusters: int,
    metric: Literal["l2", "cosine", "dot"] = "l2",
    weights: AnyArray | None = None,
    seed: int = 0,
    *,
    refine: int = 0,
    device: DeviceLike = "auto",
) -> Clusters:
    """Cluster vectors by k-means. The centroids are trained on a sample of up to 384 rows for each.

    Parameters
    ----------
    vectors : array of shape (n_rows, dim)
        They are rounded to float32. A memory-mapped array is read a piece at a time.
    clusters : int
        How many. If there are fewer distinct vectors, some clusters are empty.
    metric : "l2", "cosine" or "dot"
        The last two are spherical k-means. Under "dot" a longer vector counts for more.
    weights : array of shape (n_rows,), optional
        How many times each vector counts. One with weight 0 moves no centroid, but gets a label.
    seed : int
        The same seed and input give the same bits on one kind of processor, with any number of threads.
    refine : int
        Further iterations of Lloyd's algorithm, on all the vectors. They need a float32 copy of those on the device.
    device : "auto", "cpu", "cuda" or "cuda:N"
        "auto" takes a GPU if one works.

    Returns
    -------
    Clusters
        `centroids`, `labels` and `inertia`.

    Raises
    ------
    InputError
        If a vector holds NaN or infinity or is zero under cosine, if a weight is negative, or if there are more
        clusters than vectors with a positive weight.
    """
    rows, count = as_array(vectors, "vectors"), checks.positive(clusters, "clusters")
    if rows.ndim != 2:
        raise InputError(f"vectors must have shape (rows, dim), not {tuple(rows.shape)}")
    checks.metric_name(metric)
    for name, value in ("seed", seed), ("refine", refine):
        if checks.integer(value, name) < 0:
            raise InputError(f"{name} must not be negative, but is {value}")
    checks.dimension(rows.shape[1])
    shares = None if weights is None else check_weights(weights, len(rows))
    if count > (usable := len(rows) if shares is None else np.count_nonzero(shares)):
        which = "vectors" if usable == len(rows) else "vectors with a positive weight"
        raise InputError(f"clusters is {count:,}, but there are only {usable:,} {which}")
    backend, _ = choose(device)
    with backend.guard():
        try:
            centroids = _train(backend, rows, count, metric, shares, seed, refine)
            labels, inertia = _label(backend, rows, centroids, metric, shares)
        except (BadRow, BadQuery):
            _refuse_first_bad(backend, rows, metric)
            raise
        return Clusters(like(centroids, vectors), like(labels, vectors), inertia)


def _train(
    backend: Backend, vectors: Array, count: int, metric: str, weights: Weights | None, seed: int, refine: int
) -> Array:
    """Find the centroids. Early iterations use fewer rows, and move further than Lloyd's would."""
    rng, dim, kernels = np.random.default_rng(seed), vectors.shape[1], kernels_for(backend)
    xp, spherical, least = backend.xp, metric != "l2", max(MIN_ROWS, SEEDING_ROWS * count)
    most = min(int(USUAL_ROWS * count * max(SCHEDULE)), max(count, MAX_SAMPLE_COMPONENTS // dim))
    numbers, sample_weights = shuffled_sample(len(vectors), max(MIN_ROWS, most), weights, rng)
    rows, usual = float_rows(backend, vectors, metric, numbers=numbers), min(len(numbers), USUAL_ROWS * count)
    schedule = [min(len(rows), max(least, int(share * usual))) for share in SCHEDULE]

    def assign(some: Array, centroids: Array, origin: Array | None) -> tuple[Array, Array]:
        if count * dim >= kernels.screened_size:
            with suppress(BadRow):  # a centroid has overshot the largest norm that an index takes
                scores, labels = _search(_index(backend, centroids[0], "dot" if spherical else "l2"), some)
                return xp.asarray(labels[None], dtype=xp.int32), -scores[None] if spherical else scores[None]
        return kernels.assign(some, centroids, origin)

    first_weights = None if sample_weights is None else sample_weights[:least]
    start = spread_centroids(backend, rows[:least], count, first_weights, rng)
    with progress("Clustering", len(schedule) + refine) as advance:
        centroids, _ = cluster(
            backend, rows, 1, count, schedule, seed, spherical=spherical, start=start[None],
            weights=sample_weights, overshoot=OVERSHOOT, momentum=MOMENTUM, advance=advance, assign=assign,
        )  # fmt: skip
        if refine:
            del rows
            counted = None if weights is None else np.flatnonzero(weights)
            rows = float_rows(backend, vectors, metric, numbers=counted)
            centroids, _ = cluster(
                backend, rows, 1, count, [len(rows)] * refine, seed, spherical=spherical, start=centroids,
                weights=None if weights is None else weights[counted], advance=advance, assign=assign,
            )  # fmt: skip
    if spherical:  # a cluster whose rows cancel out has no direction, and any will do
        centroids[0, :, 0] += ~centroids[0].any(1)
    return centroids[0]


def _label(
    backend: Backend, vectors: Array, centroids: Array, metric: str, weights: Weights | None
) -> tuple[Array, float]:
    """Every vector's best centroid, and the inertia."""
    index, labels, inertia = _index(backend, centroids, metric), backend.empty((len(vectors),), "int64"), 0.0
    with progress("Assigning rows", len(vectors)) as advance:
        for part in row_chunks(backend, *vectors.shape):
            rows = float_rows(backend, vectors[part], metric) if metric == "dot" else vectors[part]
            scores, labels[part] = _search(index, rows)
            losses = to_numpy(scores).astype(np.float64)
            if metric != "l2":
                losses = ((1 if metric == "cosine" else np.sqrt(to_numpy(backend.squares(rows)))) - losses).clip(0)
            inertia += float((losses if weights is None else losses * weights[part]).sum())
            advance(len(rows))
    return labels, inertia


def _index(backend: Backend, centroids: Array, metric: str) -> DenseVersion:
    """Make a dense index of float32 centroids. Raises BadRow."""
    version = DenseVersion.new(backend, VectorSpec(centroids.shape[1], metric, "float32"), len(centroids), "device")
    version = version.append(centroids).with_sketches()
    version.require_checked_kernels()
    return version


def _search(index: DenseVersion, rows: Array) -> tuple[Array, Array]:
    """The best score and centroid for each row, on the device. Raises BadQuery."""
    scores, ids = map(index.backend.put, nearest(index, None, index.slots, rows, (len(rows), 1)))
    return scores[:, 0], ids[:, 0]


def _refuse_first_bad(backend: Backend, vectors: Array, metric: str) -> None:
    try:
        for part in row_chunks(backend, *vectors.shape):
            float_rows(backend, vectors[part], metric, part.start)
    except BadRow as bad:
        raise InputError(f"vectors[{bad.position}] {checks.fault(vectors[bad.position], 'float32', metric)}") from None
