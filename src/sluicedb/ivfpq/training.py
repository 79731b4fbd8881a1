"""Choose a quantiser's sizes, and train it on a sample."""

import itertools
import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from sluicedb.backends.protocols.backend import Backend
from sluicedb.core import checks
from sluicedb.core.arrays import Array, to_numpy
from sluicedb.core.errors import InputError
from sluicedb.core.progress import progress
from sluicedb.core.vectors import BadRow
from sluicedb.ivfpq.kmeans import cluster, middle, sample_numbers
from sluicedb.ivfpq.quantiser import MAX_BITS, Quantiser
from sluicedb.ivfpq.rows import float_rows, kernels_for, padded, row_chunks

LEAST_BITS = 4
GOLDEN = (math.sqrt(5) - 1) / 2
ROWS_PER_LIST = 256
ROWS_PER_CODEBOOK = 65_536

# Rows in each iteration of k-means: for each list, and in all. Centroids travel far at first, and a few rows will do.
LIST_SCHEDULE = (64, 64, 64, 64, 128, 128, 128, ROWS_PER_LIST)
CODEBOOK_SCHEDULE = (ROWS_PER_CODEBOOK // 4,) * 7 + (ROWS_PER_CODEBOOK,) * 5
OVERSHOOT = 1.7  # which about halves the iterations that a given error takes


def default_lists(count: int) -> int:
    """A power of two near the root of twice the rows, if that leaves 32 rows a list."""
    return max(1, min(2 ** round(math.log2(2 * max(1, count)) / 2), count // 32))


def default_subvectors(dim: int) -> int:
    """One for four components, but at least eight."""
    return -(-dim // min(4, max(1, dim // 8)))


def sample_size(count: int, lists: int | None = None) -> int:
    """How many of `count` rows training would look at."""
    return min(count, max(ROWS_PER_LIST * (lists or default_lists(count)), ROWS_PER_CODEBOOK))


def choose_sizes(count: int, dim: int, lists: Any, subvectors: Any, bits: Any) -> tuple[int, int, int]:
    """The numbers of lists, subvectors and bits, checked, with defaults in place of None."""
    lists = default_lists(count) if lists is None else checks.positive(lists, "lists")
    subvectors = default_subvectors(dim) if subvectors is None else checks.positive(subvectors, "subvectors")
    if not LEAST_BITS <= (bits := checks.positive(bits, "bits")) <= MAX_BITS:
        raise InputError(f"bits must be from {LEAST_BITS} to {MAX_BITS}, not {bits}")
    if subvectors > dim:
        raise InputError(f"subvectors is {subvectors}, but can be at most the number of dimensions, {dim}")
    if count < lists:
        raise InputError(f"training needs a row for each list, so at least {lists:,}, but got {count:,}")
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
    """Raises BadRow, for the first bad row, if its sample has one."""
    lists, subvectors, bits = choose_sizes(len(rows), checks.dimension(rows.shape[1]), lists, subvectors, bits)
    if seed != 0:
        seed = checks.positive(seed, "a seed other than 0")
    kernels, some = kernels_for(backend), _sample(backend, rows, sample_size(len(rows), lists), metric, seed)
    with progress("Training", len(LIST_SCHEDULE) + len(CODEBOOK_SCHEDULE)) as advance:
        schedule = [each * lists for each in LIST_SCHEDULE]
        coarse = cluster(backend, some, 1, lists, schedule, seed, overshoot=OVERSHOOT, advance=advance)[0]
        centroids, some = to_numpy(coarse[0]), some[:ROWS_PER_CODEBOOK]
        some -= coarse[0][kernels.nearest(some, coarse, backend.put(middle(centroids[None])))[0][0]]
        some = padded(backend, some, subvectors)
        books = cluster(
            backend, some, subvectors, 1 << bits, CODEBOOK_SCHEDULE, seed, overshoot=OVERSHOOT, advance=advance
        )[0]
    return Quantiser(metric, centroids, to_numpy(books), probing="dot" if metric == "dot" else "l2")


def train_codebooks(
    backend: Backend, rows: Array, subvectors: int, bits: int, iterations: int = 25, seed: int = 0
) -> NDArray[np.float32]:
    """Codebooks by plain k-means on all of `rows`, which may be residuals. Raises BadRow."""
    rows = padded(backend, float_rows(backend, rows, "l2"), subvectors)
    return to_numpy(cluster(backend, rows, subvectors, 1 << bits, [len(rows)] * iterations, seed)[0])


def _sample(backend: Backend, rows: Array, count: int, metric: str, seed: int) -> Array:
    """In an order whose every beginning is spread over the rows."""
    step = next(step for step in itertools.count(int(GOLDEN * count)) if math.gcd(step, count) == 1)
    numbers = sample_numbers(len(rows), count, seed)[np.arange(count) * step % count]
    try:
        return float_rows(backend, rows, metric, numbers=numbers)
    except BadRow:
        for part in row_chunks(backend, *rows.shape):  # which finds the first
            float_rows(backend, rows[part], metric, part.start)
        raise
