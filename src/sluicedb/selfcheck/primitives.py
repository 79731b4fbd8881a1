"""Check top-k, argmax and column dot against NumPy. Each check describes the fault that it finds, or returns ""."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from sluicedb.backends.protocols.backend import Backend, Order
from sluicedb.core.arrays import numpy_dtype, to_numpy


def topk(backend: Backend, dtype: str, order: Order, shape: tuple[int, int] = (4, 20_011), k: int = 50) -> str:
    x, best = _ranked(shape, dtype, order)
    values, indices = map(to_numpy, backend.topk(backend.put(x), k, order))
    if np.array_equal(indices, best[:, :k]) and values.tobytes() == np.take_along_axis(x, indices, 1).tobytes():
        return ""
    return f"the top {k} of {shape[1]} {dtype} values are wrong"


def argmax(backend: Backend, dtype: str, order: Order, shape: tuple[int, int] = (4, 40_009)) -> str:
    x, best = _ranked(shape, dtype, order)
    right = np.array_equal(to_numpy(backend.argmax(backend.put(x), order)), best[:, 0])
    return "" if right else f"the best of {shape[1]} {dtype} values is wrong"


def column_dot(backend: Backend, left: str, right: str, out: str, shape: tuple[int, int] = (1031, 40)) -> str:
    """The factors are small whole numbers, whose sums are exact in any order."""
    a, b = np.random.default_rng(0).integers(-7, 8, (2, *shape))
    sums = backend.column_dot(backend.put(a.astype(numpy_dtype(left))), backend.put(b.astype(numpy_dtype(right))), out)
    return "" if np.array_equal(to_numpy(sums), (a * b).sum(0)) else f"sums of {left} times {right} are wrong"


def _ranked(shape: tuple[int, int], dtype: str, order: Order) -> tuple[NDArray[Any], NDArray[np.intp]]:
    """Rows with many ties and, if they are floats, some NaNs, and each row's indices from best to worst.

    An `Order` for the smallest items complements its keys, which sets the lowest bit of its `flip`.
    """
    kind, levels = numpy_dtype(dtype), np.random.default_rng(0).integers(-128, 128, shape)
    x = (levels > 120 if kind.kind == "b" else levels + 128 * (kind.kind == "u")).astype(kind)
    if kind.kind not in "biu":
        x[:, ::101] = np.nan
    wide, smallest = x.astype(np.float64), order.flip & 1
    return x, np.argsort(wide if smallest else -wide, stable=True)
