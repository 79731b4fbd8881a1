"""Choose a quantiser's sizes, and train it on a sample of the rows.

One k-means finds the centroids of the lists. A second, on every subvector of the sample's residuals at once, finds the
codebooks.
"""

import itertools
import math
from functools import partial

import numpy as np
from numpy.typing import NDArray

from sluicedb.backends.protocols.backend import Backend
from sluicedb.clustering.kmeans import cluster, median_point, sample_numbers
from sluicedb.clustering.rows import float_rows, kernels_for, pad_columns, row_chunks
from sluicedb.core import checks
from sluicedb.core.arrays import Array, to_numpy
from sluicedb.core.errors import InputError
from sluicedb.core.progress import progress
from sluicedb.core.sizes import cdiv
from sluicedb.core.vectors import BadRow
from sluicedb.ivfpq.quantiser import MAX_BITS, Quantiser

MIN_BITS = 4
GOLDEN = (math.sqrt(5) - 1) / 2
ROWS_PER_LIST = 256
ROWS_PER_CODEBOOK = 65_536

# The rows that each iteration of k-means uses: for each list, and in all for the codebooks. Centroids travel far in the
# first iterations, so a few rows will do there.
LIST_SCHEDULE = (64, 64, 64, 64, 128, 128, 128, ROWS_PER_LIST)
CODEBOOK_SCHEDULE = (ROWS_PER_CODEBOOK // 4,) * 7 + (ROWS_PER_CODEBOOK,) * 5
OVERSHOOT = 1.7  # see `kmeans.cluster`. It about halves the iterations that a given error takes


def default_lists(count: int) -> int:
    """A power of two near the square root of twice the rows, or fewer so that each list has 32 rows."""
    return max(1, min(2 ** round(math.log2(2 * max(1, count)) / 2), count // 32))


def default_subvectors(dim: int) -> int:
    """One subvector for every four components, or for fewer where that would give under eight subvectors."""
    return cdiv(dim, min(4, max(1, dim // 8)))


def sample_size(count: int, lists: int | None = None) -> int:
    """How many of `count` rows training would look at."""
    return min(count, max(ROWS_PER_LIST * (lists or default_lists(count)), ROWS_PER_CODEBOOK))


def choose_sizes(count: int, dim: int, lists: int | None, subvectors: int | None, bits: object) -> tuple[int, int, int]:
    """Check a caller's sizes for `count` rows, and choose `lists` and `subvectors` if they are None."""
    lists = default_lists(count) if lists is None else checks.positive(lists, "lists")
    subvectors = default_subvectors(dim) if subvectors is None else checks.positive(subvectors, "subvectors")
    if not MIN_BITS <= (bits := checks.positive(bits, "bits")) <= MAX_BITS:
        raise InputError(f"bits must be from {MIN_BITS} to {MAX_BITS}, not {bits}")
    if subvectors > dim:
        raise InputError(f"subvectors is {subvectors}, but can be at most the number of dimensions, {dim}")
    if count < lists:
        raise InputError(f"training needs a row for each list, so at least {lists:,}, but got {count:,}")
    return lists, subvectors, bits


def train(
    backend: Backend, rows: Array, metric: str, lists: int | None, subvectors: int | None, bits: int, seed: int = 0
) -> Quantiser:
    """Train a quantiser. If the sample has a row that is not valid, raises BadRow for the first such row of all."""
    lists, subvectors, bits = choose_sizes(len(rows), checks.dimension(rows.shape[1]), lists, subvectors, bits)
    if seed != 0:
        seed = checks.positive(seed, "a seed other than 0")
    sample = _draw_sample(backend, rows, sample_size(len(rows), lists), metric, seed)
    with progress("Training", len(LIST_SCHEDULE) + len(CODEBOOK_SCHEDULE)) as advance:
        run_kmeans = partial(cluster, backend, seed=seed, overshoot=OVERSHOOT, advance=advance)
        coarse = run_kmeans(sample, 1, lists, [each * lists for each in LIST_SCHEDULE])[0]
        centroids, sample = to_numpy(coarse[0]), sample[:ROWS_PER_CODEBOOK]
        labels = kernels_for(backend).assign(sample, coarse, backend.put(median_point(centroids[None])))[0]
        sample -= coarse[0][labels[0]]  # which leaves the residuals
        codebooks = run_kmeans(pad_columns(backend, sample, subvectors), subvectors, 1 << bits, CODEBOOK_SCHEDULE)[0]
    return Quantiser(metric, centroids, to_numpy(codebooks), probing="dot" if metric == "dot" else "l2")


def train_codebooks(
    backend: Backend, rows: Array, subvectors: int, bits: int, iterations: int = 25, seed: int = 0
) -> NDArray[np.float32]:
    """Train codebooks as Faiss does, by plain k-means on all the `rows`, which may be residuals. Raises BadRow."""
    rows = pad_columns(backend, float_rows(backend, rows, "l2"), subvectors)
    return to_numpy(cluster(backend, rows, subvectors, 1 << bits, [len(rows)] * iterations, seed)[0])


def _draw_sample(backend: Backend, rows: Array, count: int, metric: str, seed: int) -> Array:
    """Copy `count` of the rows to the device.

    The early iterations use only the start of the sample, so it is ordered in strides of the golden ratio, which
    spreads every prefix evenly over the rows.
    """
    step = next(step for step in itertools.count(int(GOLDEN * count)) if math.gcd(step, count) == 1)
    numbers = sample_numbers(len(rows), count, seed)[np.arange(count) * step % count]
    try:
        return float_rows(backend, rows, metric, numbers=numbers)
    except BadRow:
        for part in row_chunks(backend, *rows.shape):  # to raise for the first bad row, sampled or not
            float_rows(backend, rows[part], metric, part.start)
        raise
