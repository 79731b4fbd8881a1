"""k-means with Faiss's options."""

from dataclasses import fields
from typing import Any

import numpy as np
from numpy.typing import NDArray

from sluicedb.backends import choose
from sluicedb.backends.protocols.backend import Backend
from sluicedb.core.arrays import Array, to_numpy
from sluicedb.faiss.common import arguments, unsupported
from sluicedb.faiss.common.bad_vectors import Explaining, check_rows
from sluicedb.faiss.common.errors import ArgumentError
from sluicedb.faiss.flat import IndexFlat, IndexFlatIP, IndexFlatL2
from sluicedb.faiss.parameters import ClusteringParameters
from sluicedb.faiss.processors import get_num_gpus
from sluicedb.ivfpq import kmeans


def training_rows(x: Array, k: int, cp: ClusteringParameters) -> Array:
    """As many rows of x as k centroids need."""
    for option in ("int_centroids", "frozen_centroids"):
        if getattr(cp, option):
            raise unsupported.refusal(f"{option} for training", option)
    if len(x) < k:
        raise RuntimeError(f"the number of training points ({len(x)}) must be at least the number of clusters ({k})")
    return kmeans.sample(x, k * arguments.count(cp.max_points_per_centroid, "max_points_per_centroid"), seed(cp))


def seed(cp: ClusteringParameters) -> int:
    """A negative one asks for a different result each time."""
    return cp.seed if cp.seed >= 0 else int(np.random.default_rng().integers(2**31))


def cluster(
    backend: Backend, x: Array, k: int, cp: ClusteringParameters, start: Array | None = None
) -> tuple[NDArray[np.float32], list[float]]:
    """The best centroids of `nredo` runs, and the objective of each iteration of all runs up to that one."""
    rows, first, sign = training_rows(x, k, cp), seed(cp), -1 if cp.spherical else 1
    if len(rows) == k:  # each row is its own centroid
        return np.array(to_numpy(rows), np.float32), [0.0]
    if start is not None and len(start) < k:
        start = np.concatenate([start, to_numpy(kmeans.sample(rows, k - len(start), first))])
    with Explaining(backend, rows):
        runs = [
            kmeans.kmeans(backend, rows, k, iterations=cp.niter, seed=first + run, spherical=cp.spherical, start=start)
            for run in range(arguments.count(cp.nredo, "nredo"))
        ]
    best = int(np.argmin([sign * run.objectives[-1] if run.objectives else 0 for run in runs]))
    return runs[best].centroids, [value for run in runs[: best + 1] for value in _until_settled(run.objectives, cp)]


def _until_settled(objectives: list[float], cp: ClusteringParameters) -> list[float]:
    """Faiss stops at the first iteration that leaves the objective as it was. A sum of squares is never below 0."""
    stop = next((at + 1 for at in range(1, len(objectives)) if objectives[at] == objectives[at - 1]), None)
    return [value if cp.spherical else max(0.0, value) for value in objectives[:stop]]


class Kmeans:
    """Options are the fields of `ClusteringParameters`, and `gpu`: True for one if there is any, or a device's name."""

    def __init__(self, d: int, k: int, **options: Any) -> None:
        self.d, gpu = arguments.count(d, "d"), options.pop("gpu", False)
        self.gpu: int | str = get_num_gpus() if gpu in (True, -1) else gpu
        known = [field.name for field in fields(ClusteringParameters)]
        for name in options.keys() - known:
            raise AttributeError(f"sluicedb.faiss.Kmeans has no option {name!r}; it has gpu, {', '.join(known)}")
        self.cp = ClusteringParameters(**options)
        self.reset(k)
        self.index: IndexFlat = (IndexFlatIP if self.cp.spherical else IndexFlatL2)(d)

    def reset(self, k: int | None = None) -> None:
        """Forget the training and, if `k` is given, change the number of centroids."""
        if k is not None:
            self.k = arguments.count(int(k), "k")
        self.centroids: Any = None
        self.obj: Any = None
        self.iteration_stats: list[dict[str, float]] | None = None

    def train(self, x: Any, weights: Any = None, init_centroids: Any = None) -> float:
        """Set `centroids`, `index` and `obj`, and return the last objective. `init_centroids` may be fewer than k."""
        if weights is not None:
            raise unsupported.refusal("weights for Kmeans", "weights")
        rows, start = arguments.matrix(x, self.d), None
        if init_centroids is not None:
            start = to_numpy(arguments.matrix(init_centroids, self.d, "init_centroids"))
            if len(start) > self.k:
                raise ArgumentError(f"init_centroids must have at most k = {self.k} rows, not {len(start)}")
        backend = choose(self.gpu if isinstance(self.gpu, str) else "auto" if self.gpu else "cpu")[0]
        if start is not None:
            check_rows(backend, start, "init_centroids")
        centroids, objectives = cluster(backend, check_rows(backend, rows), self.k, self.cp, start)
        index = (IndexFlatIP if self.cp.spherical else IndexFlatL2)(self.d)._copy(backend.name)
        index.add(centroids)
        self.centroids, self.index, self.obj = centroids, index, np.array(objectives, np.float64)
        self.iteration_stats = [{"obj": value} for value in objectives]
        return np.float64(objectives[-1]) if objectives else 0.0

    def assign(self, x: Any) -> tuple[Array, Array]:
        """Each row's distance to its nearest centroid, and that centroid's number."""
        if self.centroids is None:
            raise ArgumentError("this Kmeans is not trained; call train(x) first")
        index = self.index
        if index.ntotal != len(self.centroids) or not np.array_equal(index.reconstruct_n(), self.centroids):
            index.reset()  # the caller has set centroids of their own
            index.add(self.centroids)
        distances, numbers = index.search(x, 1)
        return distances[:, 0], numbers[:, 0]
