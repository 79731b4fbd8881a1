"""Bring rows to the device as validated float32, a bounded chunk at a time."""

from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from sluicedb import backends
from sluicedb.backends.protocols.backend import Backend
from sluicedb.backends.protocols.lists import ListKernels
from sluicedb.core import bounds
from sluicedb.core.arrays import Array, like, to_numpy
from sluicedb.core.sizes import cdiv, slices
from sluicedb.core.vectors import BadRow


def kernels_for(backend: Backend) -> ListKernels:
    """A backend's kernels for inverted lists, which are imported on first use."""
    kernels: ListKernels = backends.kernels(backend, "lists")
    return kernels


def row_chunks(backend: Backend, count: int, dim: int) -> Iterator[slice]:
    """Split `count` rows into ranges of the size that the backend works on best."""
    return slices(count, max(1, kernels_for(backend).chunk_bytes // (4 * dim + 64)))


def take(rows: Array, numbers: NDArray[np.int64]) -> Array:
    """Index an array on any device with positions that are on the host."""
    return rows[like(numbers, rows)]


def float_rows(
    backend: Backend, vectors: Array, metric: str, first: int = 0, numbers: NDArray[np.int64] | None = None
) -> Array:
    """Copy all the vectors, or those at `numbers`, to the device as float32. Under cosine they are made unit.

    Raises BadRow, whose position is `first` plus the bad row's position in the copy.
    """
    xp = backend.xp
    rows = backend.empty((len(vectors if numbers is None else numbers), vectors.shape[1]), "float32")
    for part in row_chunks(backend, *rows.shape):
        chunk = rows[part]
        backend.assign(chunk, vectors[part] if numbers is None else take(vectors, numbers[part]))
        squares = squared_norms(backend, chunk, metric, first + part.start)
        if metric == "cosine":
            norms = xp.sqrt(squares)[:, None]
            fits_float32 = ((norms > 2.0**-100) & (norms < 2.0**100)).all()
            chunk /= xp.asarray(norms, dtype=xp.float32) if fits_float32 else norms
    return rows


def squared_norms(backend: Backend, rows: Array, metric: str, first: int = 0) -> Array:
    """The squared norms of float32 rows on the device. Raises BadRow, whose position counts from `first`."""
    squares = backend.squares(rows)
    valid = bounds.acceptable(squares, metric == "cosine")
    if not valid.all():
        raise BadRow(first + int(to_numpy(valid).argmin()))
    return squares


def pad_columns(backend: Backend, rows: Array, parts: int) -> Array:
    """Append columns of zeros until the rows divide into `parts` equal parts."""
    if rows.shape[1] % parts == 0:
        return rows
    wider = backend.empty((len(rows), cdiv(rows.shape[1], parts) * parts), "float32")
    wider[:, : rows.shape[1]], wider[:, rows.shape[1] :] = rows, 0
    return wider
