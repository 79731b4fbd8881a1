"""Self-checks of a backend's sparse products against NumPy. Each describes a fault, or returns "".

The numbers are small and whole, so their sums are exact in any order.

There are two products. `scatter` is the kernel behind `csc_matvec`, which multiplies CSC arrays as they are. `prepare`
is the one behind `SparseMatrix`, which first lays the matrix out for repeated products.

The test matrix is made as CSR. The same three arrays, read as CSC, are its transpose, so a kernel that takes CSC is
compared with `dense.T`.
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

SIDE = 101  # of the square matrices; odd, so that it is no multiple of any tile's size


def checks(backend: Backend) -> Iterator[tuple[str, Callable[[], str]]]:
    """The named checks that `sluicedb doctor` runs."""
    for position, dtype in (("int32", "float32"), ("int64", "complex128")):
        yield f"csc_matvec, {dtype}", partial(check_scatter, backend, position, position, dtype, dtype)
        yield f"SparseMatrix, {dtype}", partial(check_prepared, backend, dtype, dtype)


def check_scatter(backend: Backend, pointers: str, indices: str, values: str, operand: str) -> str:
    """Check `scatter` for these dtypes, and that it notices a row index that is out of range.

    A backend may skip some of its kernels for a matrix with fewer entries than `all_kernels_from`, so this one has at
    least that many. It also has at least 1,000, so that each item of the result is a sum of several terms.
    """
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
    """Check prepared products for these dtypes: with a vector, with and without `large`, and with a matrix.

    With `large`, a GPU uses the kernels that it otherwise keeps for large matrices, which gather the operand first. A
    GPU cuts the entries into chunks, and 30,000 entries fill several, so that the longest row spans more than one.
    Triton's interpreter is slow and has shorter chunks, so it gets 200. The dense operand has 17 columns: too many to
    be taken one at a time, and not a power of two, so that a tile is only partly filled.
    """
    kernels: ProductKernels = backends.kernels(backend, "products")
    rng = np.random.default_rng(0)
    matrix, dense = _random_matrix(rng, 200 if backend.name == "interpreter" else 30_000, values)
    pointers, indices, entries = map(backend.put, (matrix.pointers, matrix.indices, matrix.values))
    dense = dense if kernels.layout == "csr" else dense.T
    for large, shape in ((False, (SIDE,)), (True, (SIDE,)), (False, (SIDE, 17))):
        x = _random_numbers(rng, shape, operand)
        out = kernels.prepare(pointers, indices, entries, SIDE, large).multiply(backend.put(x))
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
