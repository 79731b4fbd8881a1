"""Run a backend's sparse products on made-up matrices, and say how they differ from NumPy: "" if they do not.

The numbers are small and whole, so their sums are exact in any order.
"""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from sluicedb import backends
from sluicedb.backends.protocols.backend import Backend
from sluicedb.backends.protocols.products import Products
from sluicedb.core.arrays import to_numpy
from sluicedb.products.compressed import Compressed, entry_lines

SIDE = 101


def checks(backend: Backend) -> Iterator[tuple[str, Callable[[], str]]]:
    for position, dtype in (("int32", "float32"), ("int64", "complex128")):
        yield f"csc_matvec, {dtype}", partial(scatter, backend, position, position, dtype, dtype)
        yield f"SparseMatrix, {dtype}", partial(prepared, backend, dtype, dtype)


def scatter(backend: Backend, pointers: str, indices: str, values: str, operand: str) -> str:
    kernels: Products = backends.kernels(backend, "products")
    rng = np.random.default_rng(0)
    matrix, whole = _matrix(rng, max(kernels.crowd, 1000), values)
    x = _numbers(rng, (SIDE,), operand)
    positions = backend.put(matrix.pointers.astype(pointers)), backend.put(matrix.indices.astype(indices))
    arrays = *positions, backend.put(matrix.values), backend.put(x)
    out = kernels.scatter(*arrays, SIDE)
    if out is None or not np.array_equal(to_numpy(out), whole.T @ x):
        return f"a CSC product of {values} with {operand} is wrong"
    return "" if kernels.scatter(*arrays, SIDE - 1) is None else "a row index that is out of range goes unnoticed"


def prepared(backend: Backend, values: str, operand: str) -> str:
    kernels: Products = backends.kernels(backend, "products")
    rng = np.random.default_rng(0)
    matrix, whole = _matrix(rng, 200 if backend.name == "interpreter" else 30_000, values)
    arrays, whole = [backend.put(array) for array in matrix[2:]], whole if kernels.layout == "csr" else whole.T
    for large, shape in ((False, (SIDE,)), (True, (SIDE,)), (False, (SIDE, 17))):
        x = _numbers(rng, shape, operand)
        out = kernels.prepare(arrays[0], arrays[1], arrays[2], SIDE, large).multiply(backend.put(x))
        if not np.array_equal(to_numpy(out), whole @ x):
            return f"a prepared product of {values} with {operand} of shape {shape} is wrong"
    return ""


def _matrix(rng: np.random.Generator, entries: int, dtype: str) -> tuple[Compressed, NDArray[Any]]:
    """CSR with an empty row and one that holds half the entries, and the same as a dense array."""
    pointers = np.sort([0, 0, entries, *rng.integers(0, entries // 2, SIDE - 2)])
    indices = np.append(rng.integers(0, SIDE, entries - 1), SIDE - 1)
    matrix = Compressed("csr", (SIDE, SIDE), pointers, indices, _numbers(rng, (entries,), dtype))
    whole = np.zeros(matrix.shape, dtype)
    np.add.at(whole, (entry_lines(matrix), indices), matrix.values)
    return matrix, whole


def _numbers(rng: np.random.Generator, shape: tuple[int, ...], dtype: str) -> NDArray[Any]:
    real, imaginary = rng.integers(-7, 8, (2, *shape))
    return np.asarray(real + 1j * imaginary if dtype.startswith("complex") else real, dtype)
