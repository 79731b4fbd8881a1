"""Matrices for the tests of sparse products. Their numbers are small and whole, so sums are exact in any order."""

import warnings

import numpy as np
import scipy.sparse

from sluicedb.core.arrays import to_numpy

TYPES = ["float32", "float64", "complex64", "complex128", "int32", "int64"]
PATTERNS = ["uniform", "hot rows", "long columns", "one row", "one column", "few lines", "diagonal"]


def whole(rng, shape, dtype="float32"):
    real, imaginary = rng.integers(-5, 6, (2, *np.atleast_1d(shape)))
    return np.asarray(real + 1j * imaginary if "complex" in dtype else real, dtype)


def csc(pointers, indices, values, shape, position="int32"):
    """SciPy's class around any arrays, with none of its checks."""
    matrix = scipy.sparse.csc_array(shape)
    matrix.indptr, matrix.indices = np.asarray(pointers, position), np.asarray(indices, position)
    matrix.data = np.asarray(values, getattr(values, "dtype", "float32"))
    return matrix


def drawn(rng, shape, entries, dtype="float32", pattern="uniform", position="int32"):
    """Its entries are unsorted, and some are repeated."""
    rows, columns = rng.random((2, entries))
    rows, columns = {
        "uniform": (rows, columns),
        "hot rows": (rows**6, columns),
        "long columns": (rows, 0.999 - 0.999 * columns**6),
        "one row": (0 * rows + 0.5, columns),
        "one column": (rows, 0 * columns + 0.5),
        "few lines": (np.floor(5 * rows) / 5 + 0.1, np.floor(5 * columns) / 5 + 0.1),
        "diagonal": (np.sort(rows), np.sort(rows)),
    }[pattern]
    pointers = np.searchsorted(np.sort(columns * shape[1]), np.arange(shape[1] + 1))
    return csc(pointers, rows * shape[0], whole(rng, entries, dtype), shape, position)


def product(matrix, x):
    """The reference: NumPy alone, in the widest type of its kind."""
    values, x = matrix.data, np.asarray(x)
    wide = np.result_type(values, x, np.int64)
    columns = np.repeat(np.arange(matrix.shape[1]), np.diff(matrix.indptr))
    out = np.zeros((matrix.shape[0], *x.shape[1:]), wide)
    np.add.at(out, matrix.indices, (x[columns].T.astype(wide) * values).T)
    return out


def as_torch(matrix, put=None):
    import torch

    put = put or torch.from_numpy
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Sparse .* beta|Sparse invariant checks")
        arrays = map(put, (matrix.indptr, matrix.indices, matrix.data))
        return torch.sparse_csc_tensor(*arrays, matrix.shape, check_invariants=False)


def assert_equal(found, wanted, dtype):
    np.testing.assert_array_equal(to_numpy(found), np.asarray(wanted).astype(dtype), strict=True)


def malformed(position):
    """Pointers and indices of a 4 x 4 matrix, and what the error must say."""
    cases = [
        ([0, 3], [0, 1, 2], "has 4 columns, so it needs 5 pointers, not 2"),
        ([0, 1, 2, 3, 3], [0, 4, 2], "column 1 has an entry in row 4, outside its 4 rows"),
        ([0, 0, 0, 3, 3], [0, 1, -1], "column 2 has an entry in row -1"),
        ([0, 1, 2, 3, 3], [2**31 - 1, 1, 2], "row 2147483647"),
        ([1, 1, 2, 3, 3], [0, 1, 2], "first pointer must be 0, not 1"),
        ([0, 2, 1, 3, 3], [0, 1, 2], "column 1 runs from 2 to 1"),
        ([0, 2**31 - 1, -(2**31), 3, 3], [0, 1, 2], "must not fall"),
        ([0, 1, 2, 3, 10**9], [0, 1, 2], "last pointer must be its number of entries, 3, not 1000000000"),
        ([0, 0, 0, 0, 1], [], "last pointer must be its number of entries, 0, not 1"),
    ]
    if position == "int64":  # these are sound if cut to 32 bits
        cases += [([0, 1, 2, 3, 3], [0, 2**32 + 1, 2], "row 4294967297"), ([0, 2**32 + 1, 2, 3, 3], [0, 1, 2], "fall")]
    return [
        (csc(pointers, rows, np.ones(len(rows), "float32"), (4, 4), position), why) for pointers, rows, why in cases
    ]
