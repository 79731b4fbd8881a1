"""Self-checks of a backend's sparse products against NumPy. Each describes a fault, or returns "".

The numbers are small and whole, so their sums are exact in any order.
"""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from sluicedb import backends
from sluicedb.backends.protocols.backend import Backend
from sluicedb.backends.protocols.products import ProductKernels
from sluicedb.core.arrays import to_numpy
from sluicedb.products.compressed import CompressedMatrix, entry_lines

SIDE = 101  # of the square matrices


def checks(backend: Backend) -> Iterator[tuple[str, Callable[[], str]]]:
    """The named checks that `sluicedb doctor` runs."""
    for position, dtype in (("int32", "float32"), ("int64", "complex128")):
        yield f"csc_matvec, {dtype}", partial(check_scatter, backend, position, position, dtype, dtype)
        yield f"SparseMatrix, {dtype}", partial(check_prepared, backend, dtype, dtype)


def check_scatter(backend: Backend, pointers: str, indices: str, values: str, operand: str) -> str:
    """Check the one-shot product for these dtypes, and that it notices a row index that is out of range."""
    kernels: ProductKernels = backends.kernels(backend, "products")
    rng = np.random.default_rng(0)
    matrix, dense = _random_matrix(rng, max(kernels.all_kernels_from, 1000), values)
    x = _random_numbers(rng, (SIDE,), operand)
    positions = backend.put(matrix.pointers.astype(pointers)), backend.put(matrix.indices.astype(indices))
    arrays = *positions, backend.put(matrix.values), backend.put(x)
    out = kernels.scatter(*arrays, SIDE)
    if out is None or not np.array_equal(to_numpy(out), dense.T @ x):
        return f"a CSC product of {values} with {operand} is wrong"
    return "" if kernels.scatter(*arrays, SIDE - 1) is None else "a row index that is out of range goes unnoticed"


def check_prepared(backend: Backend, values: str, operand: str) -> str:
    """Check prepared products for these dtypes: with a vector in the small and the large layout, and with a matrix."""
    kernels: ProductKernels = backends.kernels(backend, "products")
    rng = np.random.default_rng(0)
    matrix, dense = _random_matrix(rng, 200 if backend.name == "interpreter" else 30_000, values)
    arrays, dense = [backend.put(array) for array in matrix[2:]], dense if kernels.layout == "csr" else dense.T
    for large, shape in ((False, (SIDE,)), (True, (SIDE,)), (False, (SIDE, 17))):
        x = _random_numbers(rng, shape, operand)
        out = kernels.prepare(arrays[0], arrays[1], arrays[2], SIDE, large).multiply(backend.put(x))
        if not np.array_equal(to_numpy(out), dense @ x):
            return f"a prepared product of {values} with {operand} of shape {shape} is wrong"
    return ""


def _random_matrix(rng: np.random.Generator, entries: int, dtype: str) -> tuple[CompressedMatrix, NDArray[Any]]:
    """Make a CSR matrix that has an empty row and a row with half the entries. Also returns it as a dense array."""
    pointers = np.sort([0, 0, entries, *rng.integers(0, entries // 2, SIDE - 2)])
    indices = np.append(rng.integers(0, SIDE, entries - 1), SIDE - 1)
    matrix = CompressedMatrix("csr", (SIDE, SIDE), pointers, indices, _random_numbers(rng, (entries,), dtype))
    dense = np.zeros(matrix.shape, dtype)
    np.add.at(dense, (entry_lines(matrix), indices), matrix.values)
    return matrix, dense


def _random_numbers(rng: np.random.Generator, shape: tuple[int, ...], dtype: str) -> NDArray[Any]:
    real, imaginary = rng.integers(-7, 8, (2, *shape))
    return np.asarray(real + 1j * imaginary if dtype.startswith("complex") else real, dtype)
