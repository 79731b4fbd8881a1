"""Choose the rows that k-means trains on, and the centroids that it starts from."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from sluicedb.backends.protocols.backend import Backend
from sluicedb.clustering.kmeans import median_point
from sluicedb.clustering.rows import kernels_for, take
from sluicedb.core.arrays import Array, as_array, to_numpy
from sluicedb.core.errors import InputError

Weights = NDArray[np.float64]

TRIALS = 3  # candidates for each centroid
EXTRA_TRIALS = 2  # in each round
ROUND_SHARE = 4  # a round chooses one in so many of the centroids that are still to come


def check_weights(value: Any, count: int) -> Weights:
    """Check a caller's weights for so many rows."""
    weights = to_numpy(as_array(value, "weights")).astype(np.float64)
    if weights.shape != (count,):
        raise InputError(f"weights must have shape ({count},), one for each vector, not {weights.shape}")
    if len(bad := np.flatnonzero(~(np.isfinite(weights) & (weights >= 0)))):
        raise InputError(f"weights[{bad[0]}] is {weights[bad[0]]}; a weight must be finite, and not negative")
    if count and not weights.any():
        raise InputError("the weights are all 0; at least one must be positive")
    return weights


def shuffled_sample(
    count: int, size: int, weights: Weights | None, rng: np.random.Generator
) -> tuple[NDArray[np.int64], Weights | None]:
    """Draw at most `size` of `count` rows, in a random order, with the weights that make them stand for all.

    Weighted rows are drawn by priority sampling. A row's priority is its weight over a uniform number, and those with
    the highest are taken. Raising their weights to the next priority leaves every weighted sum unbiased.
    """
    if weights is None:
        return rng.choice(count, min(size, count), replace=False), None
    shares = weights / weights.max()
    priorities = shares / (1 - rng.random(count))
    order = np.argsort(-priorities, stable=True)
    chosen = order[: min(size, np.count_nonzero(weights))]
    return chosen, np.maximum(shares[chosen], priorities[order[size]] if size < count else 0)


def spread_centroids(
    backend: Backend, rows: Array, count: int, weights: Weights | None, rng: np.random.Generator
) -> Array:
    """Choose `count` of some float32 rows by greedy k-means++, several in each round. The first row is one of them.

    A round draws candidates in proportion to their squared distances from the centroids so far, and keeps those that
    lower the objective most.
    """
    kernels, chosen = kernels_for(backend), np.zeros(1, np.int64)
    origin, shares = backend.put(median_point(to_numpy(rows[:31]))[None]), 1 if weights is None else weights

    def nearest(among: NDArray[np.int64]) -> tuple[Array, Weights]:
        labels, losses = kernels.assign(rows, take(rows, among)[None], origin)
        return to_numpy(labels)[0], to_numpy(losses)[0].astype(np.float64).clip(0) * shares

    losses = nearest(chosen)[1]
    while len(chosen) < count:
        size = max(1, min(len(chosen), (count - len(chosen)) // ROUND_SHARE))
        losses[chosen] = 0
        odds = losses / losses.sum() if losses.any() else None
        candidates = np.unique(rng.choice(len(rows), TRIALS * size + EXTRA_TRIALS, p=odds))
        labels, with_candidates = nearest(candidates)
        gains = np.bincount(labels, (losses - with_candidates).clip(0), len(candidates))
        if odds is not None:  # a copy of another candidate gains nothing
            size = max(1, min(size, int(np.count_nonzero(gains))))
        best = candidates[np.argsort(-gains, stable=True)[:size]]
        chosen, losses = np.concatenate([chosen, best]), np.minimum(losses, nearest(best)[1])
    return take(rows, chosen)
