"""Find the vectors that an index cannot take, and say what is wrong with them."""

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
from sluicedb.faiss.common.errors import RefusedError
from sluicedb.host.buffers import as_float32
from sluicedb.ivfpq.rows import float_rows, row_chunks, squared_norms

Found = TypeVar("Found")


class Explaining:
    """A context that selects the device, and names the row of x that is turned down. x starts at row `first`."""

    def __init__(self, backend: Backend, x: Array, name: str = "x", first: int = 0) -> None:
        self._guard, self._x, self._name, self._first = backend.guard(), x, name, first

    def __enter__(self) -> None:
        self._guard.__enter__()

    def __exit__(self, kind: object, error: BaseException | None, traceback: TracebackType | None) -> None:
        self._guard.__exit__(kind, error, traceback)
        if isinstance(error, BadRow):
            raise _refusal(self._name, self._first + error.position, self._x[error.position]) from None


def check_rows(backend: Backend, x: Array, name: str = "x") -> Array:
    """x, unless it has a row that an index would turn down. Training looks at only a sample."""
    with Explaining(backend, x, name):
        for part in row_chunks(backend, *x.shape):
            float_rows(backend, x[part], "l2", part.start)
    return x


def measured(x: Array, name: str, first: int = 0) -> tuple[NDArray[np.float32], NDArray[np.float64]]:
    """Rows that an index would take, as float32 on the host and if possible not copied, and their squared norms."""
    backend, narrow = choose("cpu")[0], as_float32(x)
    with Explaining(backend, x, name, first):
        return narrow, squared_norms(backend, narrow, "l2")


def finite(queries: Array) -> NDArray[np.bool_]:
    """Which queries have no NaN or infinity. Raises ValueError for one that is finite but too long."""
    values = to_numpy(queries)
    good: NDArray[np.bool_] = bounds.acceptable(choose("cpu")[0].squares(as_float32(values)), False)
    bad = np.flatnonzero(~good)
    if len(long := bad[np.isfinite(values[bad]).all(1)]):
        raise _refusal("x", long[0], values[long[0]]) from None
    return good


def search_finite(search: Callable[[Array], Found], queries: Array) -> tuple[slice | NDArray[np.bool_], Found | None]:
    """Which queries are finite, and what they find if there are any."""
    try:
        return slice(None), search(queries)
    except (ValueError, BadQuery):
        good = finite(queries)
        if good.all():
            raise
    return good, search(queries[like(good, queries)]) if good.any() else None


def _refusal(name: str, position: int, vector: Array) -> ValueError:
    return RefusedError(f"{name}[{position}] {checks.fault(vector, 'float32', 'dot or l2')}")
