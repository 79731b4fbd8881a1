"""Bring rows to the device as the quantisers want them."""

import functools
from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from sluicedb import backends
from sluicedb.backends.protocols.backend import Backend
from sluicedb.backends.protocols.lists import FusedListKernels, ListKernels
from sluicedb.core import bounds
from sluicedb.core.arrays import Array, like, to_numpy
from sluicedb.core.sizes import slices
from sluicedb.core.vectors import BadRow


def kernels_for(backend: Backend) -> ListKernels:
    kernels: ListKernels = backends.kernels(backend, "lists")
    return kernels


@functools.cache
def fused_for(backend: Backend) -> FusedListKernels | None:
    kernels = kernels_for(backend)
    return kernels if isinstance(kernels, FusedListKernels) else None


def row_chunks(backend: Backend, count: int, dim: int) -> Iterator[slice]:
    """Ranges of rows to work on at a time."""
    return slices(count, max(1, kernels_for(backend).chunk_bytes // (4 * dim + 64)))


def take(rows: Array, numbers: NDArray[np.int64]) -> Array:
    return rows[like(numbers, rows)]


def float_rows(
    backend: Backend, vectors: Array, metric: str, first: int = 0, numbers: NDArray[np.int64] | None = None
) -> Array:
    """A float32 copy of all rows or of some, made unit under cosine. Raises BadRow, counting the copy from `first`."""
    xp = backend.xp
    rows = backend.empty((len(vectors if numbers is None else numbers), vectors.shape[1]), "float32")
    for part in row_chunks(backend, *rows.shape):
        piece = rows[part]
        backend.assign(piece, vectors[part] if numbers is None else take(vectors, numbers[part]))
        squares = squared_norms(backend, piece, metric, first + part.start)
        if metric == "cosine":
            lengths = xp.sqrt(squares)[:, None]
            ordinary = ((lengths > 2.0**-100) & (lengths < 2.0**100)).all()
            piece /= xp.asarray(lengths, dtype=xp.float32) if ordinary else lengths
    return rows


def squared_norms(backend: Backend, rows: Array, metric: str, first: int = 0) -> Array:
    """The squared norms of float32 rows on the device. Raises BadRow, counting from `first`."""
    squares = backend.squares(rows)
    good = bounds.acceptable(squares, metric == "cosine")
    if not good.all():
        raise BadRow(first + int(to_numpy(good).argmin()))
    return squares


def padded(backend: Backend, rows: Array, parts: int) -> Array:
    """With as many more columns of zeros as make equal parts."""
    if rows.shape[1] % parts == 0:
        return rows
    wider = backend.empty((len(rows), -(-rows.shape[1] // parts) * parts), "float32")
    wider[:, : rows.shape[1]], wider[:, rows.shape[1] :] = rows, 0
    return wider
