"""Bring rows to the device as the quantisers want them."""

from collections.abc import Iterator

from sluicedb import backends, bounds
from sluicedb.arrays import Array, to_numpy
from sluicedb.backends.lists import Kernels
from sluicedb.backends.protocol import Backend
from sluicedb.dense.state import BadRow, runs


def kernels_for(backend: Backend) -> Kernels:
    kernels: Kernels = backends.kernels(backend, "lists")
    return kernels


def pieces(backend: Backend, count: int, dim: int) -> Iterator[slice]:
    """Ranges of rows to work on at a time."""
    return runs(count, max(1, kernels_for(backend).chunk_bytes // (4 * dim + 64)))


def float_rows(backend: Backend, vectors: Array, metric: str, first: int = 0) -> Array:
    """A float32 copy, with unit rows under cosine. Raises BadRow, counting from `first`."""
    xp, rows = backend.xp, backend.empty(tuple(vectors.shape), "float32")
    for part in pieces(backend, *rows.shape):
        piece = rows[part]
        backend.assign(piece, vectors[part])
        squares = backend.squares(piece)
        good = bounds.acceptable(squares, metric == "cosine")
        if not good.all():
            raise BadRow(first + part.start + int(to_numpy(good).argmin()))
        if metric == "cosine":
            lengths = xp.sqrt(squares)[:, None]
            ordinary = ((lengths > 2.0**-100) & (lengths < 2.0**100)).all()
            piece /= xp.asarray(lengths, dtype=xp.float32) if ordinary else lengths
    return rows


def padded(backend: Backend, rows: Array, columns: int) -> Array:
    if rows.shape[1] == columns:
        return rows
    wider = backend.empty((len(rows), columns), "float32")
    wider[:, : rows.shape[1]], wider[:, rows.shape[1] :] = rows, 0
    return wider
