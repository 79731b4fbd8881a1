"""Choose a quantiser's sizes, and train it on a sample."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from sluicedb import checks
from sluicedb.arrays import Array, to_numpy
from sluicedb.backends.protocol import Backend
from sluicedb.dense.state import BadRow
from sluicedb.ivfpq.kmeans import cluster, middle, sample, sample_numbers, take
from sluicedb.ivfpq.quantiser import MOST_BITS, Quantiser
from sluicedb.ivfpq.rows import float_rows, kernels_for, padded
from sluicedb.progress import progress

LEAST_BITS = 4
ROWS_PER_LIST = 256
ROWS_PER_CODEBOOK = 32_768

# Rounds of k-means as (rows for each centroid, iterations). Centroids travel far at first, and a few rows will do.
LIST_ROUNDS = ((32, 6), (ROWS_PER_LIST // 2, 3), (ROWS_PER_LIST, 1))
CODEBOOK_ITERATIONS = 16


def default_lists(count: int) -> int:
    """A power of two near the root of twice the rows, if that leaves 32 rows a list."""
    return max(1, min(2 ** round(math.log2(2 * max(1, count)) / 2), count // 32))


def default_subvectors(dim: int) -> int:
    """One for four components, but at least eight."""
    return -(-dim // min(4, max(1, dim // 8)))


def wanted_rows(count: int, lists: int | None = None) -> int:
    """How many of `count` rows training would look at."""
    return min(count, max(ROWS_PER_LIST * (lists or default_lists(count)), ROWS_PER_CODEBOOK))


def sizes(count: int, dim: int, lists: Any, subvectors: Any, bits: Any) -> tuple[int, int, int]:
    """The numbers of lists, subvectors and bits, checked, with defaults in place of None."""
    lists = default_lists(count) if lists is None else checks.positive(lists, "lists")
    subvectors = default_subvectors(dim) if subvectors is None else checks.positive(subvectors, "subvectors")
    if not LEAST_BITS <= (bits := checks.positive(bits, "bits")) <= MOST_BITS:
        raise ValueError(f"bits must be from {LEAST_BITS} to {MOST_BITS}, not {bits}")
    if subvectors > dim:
        raise ValueError(f"subvectors is {subvectors}, but can be at most the number of dimensions, {dim}")
    if count < lists:
        raise ValueError(f"training needs a row for each list, so at least {lists:,}, but got {count:,}")
    return lists, subvectors, bits


def train(
    backend: Backend,
    rows: Array,
    metric: str,
    lists: int | None = None,
    subvectors: int | None = None,
    bits: int = 8,
    seed: int = 0,
) -> Quantiser:
    """Raises BadRow if a row of its sample is bad."""
    lists, subvectors, bits = sizes(len(rows), checks.dimension(rows.shape[1]), lists, subvectors, bits)
    if seed != 0:
        seed = checks.positive(seed, "a seed other than 0")
    kernels, numbers = kernels_for(backend), sample_numbers(len(rows), wanted_rows(len(rows), lists), seed)
    try:
        some = float_rows(backend, rows if len(numbers) == len(rows) else take(rows, numbers), metric)
    except BadRow as bad:
        raise BadRow(int(numbers[bad.position])) from None

    with progress("Training", sum(turns for _, turns in LIST_ROUNDS) + CODEBOOK_ITERATIONS) as advance:
        start = None
        for each, turns in LIST_ROUNDS:
            start, _ = cluster(backend, sample(some, each * lists, seed), 1, lists, turns, seed, False, start, advance)
        assert start is not None
        centroids, some = to_numpy(start[0]), sample(some, ROWS_PER_CODEBOOK, seed + 1)
        some -= start[0][kernels.nearest(some, start, backend.put(middle(centroids[None])))[0][0]]
        codebooks = _codebooks(backend, some, subvectors, bits, CODEBOOK_ITERATIONS, seed, advance)
    return Quantiser(metric, centroids, codebooks, probing="dot" if metric == "dot" else "l2")


def train_codebooks(
    backend: Backend, rows: Array, subvectors: int, bits: int, iterations: int = CODEBOOK_ITERATIONS, seed: int = 0
) -> NDArray[np.float32]:
    """Codebooks for all of `rows`, which may be residuals. Raises BadRow."""
    return _codebooks(backend, float_rows(backend, rows, "l2"), subvectors, bits, iterations, seed, lambda _: None)


def _codebooks(
    backend: Backend,
    rows: Array,
    subvectors: int,
    bits: int,
    iterations: int,
    seed: int,
    advance: Callable[[float], None],
) -> NDArray[np.float32]:
    rows = padded(backend, rows, -(-rows.shape[1] // subvectors) * subvectors)
    return to_numpy(cluster(backend, rows, subvectors, 1 << bits, iterations, seed, advance=advance)[0])
