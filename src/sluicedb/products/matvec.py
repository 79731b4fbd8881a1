"""The product of a CSC matrix, as the caller has it, with a vector."""

import numbers
from typing import Any

import numpy as np

from sluicedb import backends
from sluicedb.backends import gate
from sluicedb.backends.protocols.backend import Backend
from sluicedb.core.arrays import Array, dtype_name, is_tensor, like
from sluicedb.core.errors import ConcurrencyError, InputError, InputTypeError
from sluicedb.products.compressed import Compressed, check, regrouped
from sluicedb.products.operands import REAL, WIDENED, conjugated, converted, dense, result_type, sparse, zeros


def csc_matvec(A: Any, x: Any, alpha: complex = 1, beta: complex = 0, y: Any = None, conj: bool = False) -> Array:
    """A new array that holds `alpha * A @ x + beta * y`, with the conjugate of `A` if `conj` is set.

    `A` is a SciPy sparse array or a sparse torch tensor, and the work is done where it is. CSC is read in place, and
    any other format is converted first. Repeated entries add up. If `beta` is 0, the values of `y` are not read.
    On a GPU the order of each sum varies from run to run; `SparseMatrix` has a fixed one, and is quicker.

    >>> from scipy.sparse import csc_array
    >>> csc_matvec(csc_array([[2, 0], [0, 0], [1, 3]]), [1, 2], alpha=10, beta=1, y=[1, 2, 3])
    array([21,  2, 73])
    """
    if not isinstance(conj, bool | np.bool_):
        raise InputTypeError(f"conj must be True or False, not {conj!r}")
    matrix, alpha, beta = sparse(A, "A"), _scalar(alpha, "alpha"), _scalar(beta, "beta")
    vector = _vector(x, "x", matrix.shape[1], "column")
    addend = None if y is None else _vector(y, "y", matrix.shape[0], "row")
    if beta and addend is None:
        raise InputError(f"beta is {beta}, but there is no y to multiply by it")
    arrays = (matrix.values, vector) if addend is None else (matrix.values, vector, addend)
    dtype = result_type(*[array.dtype for array in arrays], *map(type, (alpha, beta)))
    for name, factor in (("alpha", alpha), ("beta", beta)) if dtype.startswith("int") else ():
        if not -(limit := 2 ** (int(dtype[3:]) - 1)) <= factor.real < limit:
            raise InputError(f"{name} is {factor}, beyond the range of {dtype}; pass it as a float")
    backend = backends.holding(matrix.values)
    with backend.guard(), np.errstate(all="ignore"):
        if matrix.layout != "csc":
            check(matrix, "A")
            matrix = regrouped(matrix)
        out = _product(backend, matrix, vector, dtype, conj)
        if alpha != 1:
            out *= alpha
        if beta:
            out += beta * converted(backend, addend, dtype)
        return like(out, x if is_tensor(x) else y if is_tensor(y) else matrix.values)


def _scalar(value: Any, name: str) -> complex:
    if type(value) is int:
        return value
    number = value.item() if getattr(value, "ndim", None) == 0 else value
    if isinstance(number, int | numbers.Integral):
        return int(number)
    if isinstance(number, float | numbers.Real):
        return float(number)
    if isinstance(number, numbers.Complex):
        return complex(number)
    raise InputTypeError(f"{name} must be a number, not {type(value).__name__}")


def _vector(value: Any, name: str, length: int, axis: str) -> Array:
    array = dense(value, name)
    if array.shape != (length,):
        hint = "; SparseMatrix multiplies by matrices" if array.ndim == 2 and name == "x" else ""
        raise InputError(
            f"{name} must have shape ({length},), one for each {axis} of A, not {tuple(array.shape)}{hint}"
        )
    return array


def _product(backend: Backend, matrix: Compressed, x: Array, dtype: str, conj: bool) -> Array:
    if dtype_name(matrix.values.dtype) in REAL:
        x = converted(backend, x, dtype)
        return conjugated(_scatter(backend, matrix, conjugated(x))) if conj else _scatter(backend, matrix, x)
    real, imaginary = REAL.get(dtype, dtype), dtype_name(x.dtype) in REAL
    out = converted(backend, _scatter(backend, matrix, converted(backend, x.real if imaginary else x, real)), dtype)
    if imaginary:
        out.imag[...] = _scatter(backend, matrix, converted(backend, x.imag, real))
    return out


def _scatter(backend: Backend, matrix: Compressed, x: Array) -> Array:
    if not (matrix.values.shape[0] and min(matrix.shape)):
        check(matrix, "A")
        return zeros(backend, matrix.shape[:1], dtype_name(x.dtype))
    values = converted(backend, matrix.values, WIDENED[dtype_name(matrix.values.dtype)])
    arrays = backend.put(matrix.pointers), backend.put(matrix.indices), values, x
    gate.require(backend, "products:scatter", *[dtype_name(array.dtype) for array in arrays])
    out = backends.kernels(backend, "products").scatter(*arrays, matrix.shape[0])
    if out is None:
        check(matrix, "A")
        raise ConcurrencyError("A was changed while it was being multiplied")
    return out
