"""Find the vectors that an index cannot take, which hold NaN or infinity or are too long, and say what is wrong."""

from collections.abc import Callable
from types import TracebackType
from typing import TypeVar

import numpy as np
from numpy.typing import NDArray

from sluicedb.backends import choose
from sluicedb.backends.protocols.backend import Backend
from sluicedb.core import bounds, checks
from sluicedb.core.arrays import Array, like, to_numpy
from sluicedb.core.vectors import BadQuery, BadRow
from sluicedb.faiss.common.arguments import Flags
from sluicedb.faiss.common.errors import FaissValueError
from sluicedb.host.buffers import as_float32
from sluicedb.ivfpq.rows import float_rows, row_chunks, squared_norms

Result = TypeVar("Result")


class RowGuard:
    """A context that selects the backend's device, and turns a `BadRow` into an error that names that row of `x`.

    `name` is what the error calls the array, and `first` is the number that it gives to the first row.
    """

    def __init__(self, backend: Backend, x: Array, name: str = "x", first: int = 0) -> None:
        self._guard, self._x, self._name, self._first = backend.guard(), x, name, first

    def __enter__(self) -> None:
        self._guard.__enter__()

    def __exit__(self, kind: object, error: BaseException | None, traceback: TracebackType | None) -> None:
        self._guard.__exit__(kind, error, traceback)
        if isinstance(error, BadRow):
            raise _row_error(self._name, self._first + error.position, self._x[error.position]) from None


def check_rows(backend: Backend, x: Array, name: str = "x") -> Array:
    """Return `x` if an index would take every row. Training needs this check, because it reads only a sample."""
    with RowGuard(backend, x, name):
        for part in row_chunks(backend, *x.shape):
            float_rows(backend, x[part], "l2", part.start)
    return x


def check_on_host(x: Array, name: str, first: int = 0) -> tuple[NDArray[np.float32], NDArray[np.float64]]:
    """Check every row on the CPU. Returns them as float32, copied only if need be, and their squared norms."""
    backend, rows = choose("cpu")[0], as_float32(x)
    with RowGuard(backend, x, name, first):
        return rows, squared_norms(backend, rows, "l2")


def search_finite(search: Callable[[Array], Result], queries: Array) -> tuple[slice | Flags, Result | None]:
    """Search with only the queries that have no NaN or infinity, since Faiss gives the others no hits and no error.

    Returns which queries were used, and their result, which is None if there were none. The queries are examined only
    after a search of them all has failed, so the usual call pays nothing.
    """
    try:
        return slice(None), search(queries)
    except (ValueError, BadQuery):
        finite = _finite_queries(queries)
        if finite.all():
            raise
    return finite, search(queries[like(finite, queries)]) if finite.any() else None


def _finite_queries(queries: Array) -> Flags:
    """Which queries have no NaN or infinity. Raises ValueError for one that is finite but too long."""
    values = to_numpy(queries)
    good: Flags = bounds.acceptable(choose("cpu")[0].squares(as_float32(values)), False)
    bad = np.flatnonzero(~good)
    if len(too_long := bad[np.isfinite(values[bad]).all(1)]):
        raise _row_error("x", too_long[0], values[too_long[0]]) from None
    return good


def _row_error(name: str, position: int, vector: Array) -> FaissValueError:
    return FaissValueError(f"{name}[{position}] {checks.fault(vector, 'float32', 'dot or l2')}")
