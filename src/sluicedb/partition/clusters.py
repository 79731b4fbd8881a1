"""The centroids of a partition's lists: how they are found, and how rows and queries are matched with them."""

import functools
import math
from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy.typing import NDArray

from sluicedb import backends
from sluicedb.backends.protocols.backend import ALIGN, Backend, Sketch, Table
from sluicedb.backends.protocols.partition import MAX_LISTS, PartitionKernels, Router
from sluicedb.clustering.kmeans import cluster
from sluicedb.clustering.rows import float_rows
from sluicedb.core.arrays import Array, to_numpy
from sluicedb.core.bounds import Tier
from sluicedb.core.progress import progress
from sluicedb.core.sizes import cdiv, slices

MIN_LIST_ROWS = 256  # on average, by default. A shorter list is not read at the memory's full speed
LISTS_PER_ROOT = 2.5  # by default, a large table has this times the square root of its rows
TRAINING_ROWS = 48  # for each list
MAX_TRAINING_COMPONENTS = 2**29
SCHEDULE = (1 / 4, 1 / 4, 1 / 2, 1 / 2, 1, 1)  # the share of the training rows that each iteration uses
OVERSHOOT = 1.5
CHUNK_COMPONENTS = 2**24


@functools.cache
def kernels_for(backend: Backend) -> PartitionKernels:
    """A backend's kernels for partitions, which are imported on first use."""
    kernels: PartitionKernels = backends.kernels(backend, "partition")
    return kernels


def default_lists(rows: int) -> int:
    return max(1, min(rows // MIN_LIST_ROWS, int(LISTS_PER_ROOT * math.sqrt(rows)), MAX_LISTS))


@dataclass(frozen=True)
class Clusters:
    """Under dot, rows join the centroid that is nearest in l2. Queries meet its direction at the length of its rows.

    Attributes
    ----------
    centroids : float32 [lists, dim], on the host
    lengths : float32 [lists], on the host
        The root mean square of the norms of each list's rows.
    for_rows, for_queries : Router
    """

    centroids: NDArray[np.float32]
    lengths: NDArray[np.float32]
    for_rows: Router
    for_queries: Router

    @classmethod
    def of(cls, backend: Backend, table: Table, centroids: NDArray[np.float32], lengths: NDArray[np.float32]) -> Self:
        """Put centroids on the device, to search a table that has its centre."""
        for_queries = for_rows = _router(backend, table, backend.put(centroids), _clustering_metric(table))
        if table.spec.metric == "dot":
            norms = np.linalg.norm(centroids.astype(np.float64), axis=1).clip(1e-300)
            stretched = (centroids / norms[:, None] * lengths[:, None]).astype(np.float32)
            for_queries = _router(backend, table, backend.put(stretched), "dot")
        return cls(centroids, lengths, for_rows, for_queries)

    @classmethod
    def train(cls, backend: Backend, table: Table, slots: NDArray[np.int64], lists: int) -> Self:
        """Run k-means on the rows in the first few `slots`, which are in a random order."""
        metric, kernels, xp = _clustering_metric(table), kernels_for(backend), backend.xp
        slots = slots[: max(lists, min(TRAINING_ROWS * lists, MAX_TRAINING_COMPONENTS // table.spec.dim))]
        rows = backend.empty((len(slots), table.spec.dim), "float32")
        for part in slices(len(slots), max(1, CHUNK_COMPONENTS // 16 // table.spec.dim)):
            rows[part] = float_rows(backend, table.vectors[backend.put(slots[part])], metric)
        labels = np.zeros(0)

        def assign(some: Array, centroids: Array, origin: Array | None) -> tuple[Array, Array]:
            nonlocal labels
            labels = kernels.nearest_lists(_router(backend, table, centroids[0], metric), some)
            return xp.asarray(labels[None], dtype=xp.int32), xp.zeros_like(labels[None], dtype=xp.float32)

        schedule = [max(lists, int(share * len(rows))) for share in SCHEDULE]
        with progress("Clustering", len(schedule)) as advance:
            centroids, _ = cluster(
                backend, rows, 1, lists, schedule, 0, spherical=metric == "cosine", overshoot=OVERSHOOT,
                advance=advance, assign=assign,
            )  # fmt: skip
        labels, norms = to_numpy(labels), to_numpy(table.norms[backend.put(slots)]).astype(np.float64)
        squares = np.bincount(labels, norms**2, lists) / np.bincount(labels, minlength=lists).clip(1)
        return cls.of(backend, table, np.array(to_numpy(centroids[0])), np.sqrt(squares).astype(np.float32))

    def assign(self, backend: Backend, table: Table, start: int, stop: int) -> Array:
        """The list of each of a range of slots, as int16."""
        labels, kernels = backend.empty((stop - start,), "int16"), kernels_for(backend)
        with progress("Assigning rows", stop - start) as advance:
            for part in slices(stop - start, max(1, CHUNK_COMPONENTS // table.spec.dim)):
                labels[part] = kernels.nearest_lists(
                    self.for_rows, table.vectors[start + part.start : start + part.stop]
                )
                advance(part.stop - part.start)
        return labels


def _clustering_metric(table: Table) -> str:
    return "cosine" if table.spec.metric == "cosine" else "l2"


def _router(backend: Backend, table: Table, centroids: Array, metric: str) -> Router:
    """Sketch float32 centroids about a table's centre."""
    lists, spec = len(centroids), table.spec._replace(metric=metric, dtype="float32")
    capacity = cdiv(lists, ALIGN) * ALIGN
    vectors, numbers = backend.empty((capacity, spec.dim), "float32"), backend.empty((capacity,), "int32")
    vectors[:lists] = centroids
    if metric == "cosine":  # which has no place for a zero vector
        vectors[:lists, 0] += ~vectors[:lists].any(1)
    bias, scale, error = (backend.empty((capacity,), "float32") for _ in range(3))
    codes = backend.empty(backend.code_shape(capacity, spec.dim, Tier.INT8), "int8")
    bias[:], scale[:], sketches = 0, 0, {Tier.INT8: Sketch(codes, scale, error, 1.0)}
    rows = Table(spec, vectors, error, numbers, numbers, table.centre, table.centre_norm, bias, sketches)
    backend.sketch(rows, Tier.INT8, 0, lists)
    error[:] = 0
    return Router(rows, lists)
