"""`csc_matvec`: one product of a CSC matrix with a vector, on the caller's own arrays."""

import numbers
from typing import Any

import numpy as np

from sluicedb import backends
from sluicedb.backends import gate
from sluicedb.backends.protocols.backend import Backend
from sluicedb.core.arrays import Array, dtype_name, is_tensor, like
from sluicedb.core.errors import ConcurrencyError, InputError, InputTypeError
from sluicedb.core.types import AnyArray, ArrayOrTensor
from sluicedb.products import operands
from sluicedb.products.compressed import CompressedMatrix, SparseArray, check_structure, switch_layout
from sluicedb.products.operands import REAL_TYPES, WIDENED, conjugate, convert, zeros


def csc_matvec(
    A: SparseArray, x: AnyArray, alpha: complex = 1, beta: complex = 0, y: AnyArray | None = None, conj: bool = False
) -> ArrayOrTensor:
    """Compute `alpha * A @ x + beta * y` for a sparse matrix, on the device that holds it.

    On a GPU the order of each sum varies from run to run. `SparseMatrix` has a fixed order, and is quicker for
    repeated products.

    Parameters
    ----------
    A : SciPy sparse array or sparse torch tensor of shape (rows, columns)
        CSC is read in place, and any other format is converted first. Repeated entries add up.
    x : array of shape (columns,)
    alpha : number
        The factor of the product.
    beta : number
        The factor of `y`. If it is 0, the values of `y` are not read.
    y : array of shape (rows,), optional
        Needed unless `beta` is 0. It is not changed.
    conj : bool
        Whether to use the complex conjugate of `A`.

    Returns
    -------
    array of shape (rows,)
        A new tensor if `x`, `y` or `A` is one, and otherwise a NumPy array. Types are promoted as in NumPy, and then
        widened to at least 32 bits.

    Raises
    ------
    InputError
        If the shapes do not match, `A` has a bad pointer or index, or `alpha` or `beta` is out of range.
    InputTypeError
        If `A` is not sparse, or an operand has a type that is not supported.
    ConcurrencyError
        If another thread is seen to change `A` during the call.

    Examples
    --------
    >>> from scipy.sparse import csc_array
    >>> csc_matvec(csc_array([[2, 0], [0, 0], [1, 3]]), [1, 2], alpha=10, beta=1, y=[1, 2, 3])
    array([21,  2, 73])
    """
    if not isinstance(conj, bool | np.bool_):
        raise InputTypeError(f"conj must be True or False, not {conj!r}")
    matrix, alpha, beta = operands.read_matrix(A, "A"), _scalar(alpha, "alpha"), _scalar(beta, "beta")
    vector = _vector(x, "x", matrix.shape[1], "column")
    addend = None if y is None else _vector(y, "y", matrix.shape[0], "row")
    if beta and addend is None:
        raise InputError(f"beta is {beta}, but there is no y to multiply by it")
    arrays = (matrix.values, vector) if addend is None else (matrix.values, vector, addend)
    dtype = operands.result_type(*[array.dtype for array in arrays], *map(type, (alpha, beta)))
    alpha, beta = _fit(alpha, "alpha", dtype), _fit(beta, "beta", dtype)
    backend = backends.holding(matrix.values)
    with backend.guard(), np.errstate(all="ignore"):
        if matrix.layout != "csc":
            check_structure(matrix, "A")
            matrix = switch_layout(matrix)
        out = _product(backend, matrix, vector, dtype, conj)
        if alpha != 1:
            out *= alpha
        if beta:
            out += beta * convert(backend, addend, dtype)
        return like(out, x if is_tensor(x) else y if is_tensor(y) else matrix.values)


def _scalar(value: Any, name: str) -> complex:
    """Convert any library's number to Python's int, float or complex."""
    number = value.item() if getattr(value, "ndim", None) == 0 else value
    if not isinstance(number, int | float | numbers.Complex):  # the built-in types are quicker to recognise
        raise InputTypeError(f"{name} must be a number, not {type(value).__name__}")
    try:
        wide = complex(number)
    except OverflowError:
        raise InputError(f"{name} is too large for any float") from None
    if isinstance(number, int | numbers.Integral):
        return int(number)
    return wide.real if isinstance(number, float | numbers.Real) else wide


def _fit(factor: complex, name: str, dtype: str) -> complex:
    """Check an integer factor of an integer product. For any other it becomes a float, as torch takes only 64 bits."""
    if not dtype.startswith("int"):
        return float(factor) if isinstance(factor, int) else factor
    if not -(limit := 2 ** (int(dtype[3:]) - 1)) <= factor.real < limit:
        raise InputError(f"{name} is {factor}, beyond the range of {dtype}; pass it as a float")
    return factor


def _vector(value: Any, name: str, length: int, axis: str) -> Array:
    """Read a dense vector, which must have an item for each row or column of A, as `axis` says."""
    array = operands.read_dense(value, name)
    if (shape := tuple(array.shape)) != (length,):
        hint = "; SparseMatrix multiplies by matrices" if array.ndim == 2 and name == "x" else ""
        raise InputError(f"{name} must have shape ({length},), one for each {axis} of A, not {shape}{hint}")
    return array


def _product(backend: Backend, matrix: CompressedMatrix, x: Array, dtype: str, conj: bool) -> Array:
    """Compute `A @ x` in `dtype`. Kernels do not mix real and complex, so a real A takes each part of x in turn."""
    if dtype_name(matrix.values.dtype) in REAL_TYPES:
        x = convert(backend, x, dtype)
        return conjugate(_scatter(backend, matrix, conjugate(x))) if conj else _scatter(backend, matrix, x)
    real, imaginary = REAL_TYPES.get(dtype, dtype), dtype_name(x.dtype) in REAL_TYPES
    out = convert(backend, _scatter(backend, matrix, convert(backend, x.real if imaginary else x, real)), dtype)
    if imaginary:
        out.imag[...] = _scatter(backend, matrix, convert(backend, x.imag, real))
    return out


def _scatter(backend: Backend, matrix: CompressedMatrix, x: Array) -> Array:
    """Run the backend's kernel. It only reports that a matrix is malformed, so the fault is then found here."""
    if not (matrix.values.shape[0] and min(matrix.shape)):
        check_structure(matrix, "A")
        return zeros(backend, matrix.shape[:1], dtype_name(x.dtype))
    values = convert(backend, matrix.values, WIDENED[dtype_name(matrix.values.dtype)])
    arrays = backend.put(matrix.pointers), backend.put(matrix.indices), values, x
    gate.require(backend, "products:check_scatter", *[dtype_name(array.dtype) for array in arrays])
    out = backends.kernels(backend, "products").scatter(*arrays, matrix.shape[0])
    if out is None:
        check_structure(matrix, "A")
        raise ConcurrencyError("A was changed while it was being multiplied")
    return out
