"""A sparse matrix that is prepared once for many products."""

import copy
from typing import Any

import numpy as np
from scipy.sparse.linalg import LinearOperator

from sluicedb import backends
from sluicedb.backends import gate
from sluicedb.backends.protocols.backend import Backend
from sluicedb.backends.protocols.products import Prepared, Products
from sluicedb.core.arrays import Array, dtype_name, like
from sluicedb.core.errors import InputError
from sluicedb.core.memory import require
from sluicedb.products.compressed import Compressed, check, regrouped
from sluicedb.products.operands import REAL, WIDENED, conjugated, converted, dense, result_type, sparse, zeros

Operator: Any = LinearOperator  # typed the same whether or not stubs for SciPy are installed


class SparseMatrix(Operator):  # type: ignore[misc]
    """A copy of a SciPy sparse array or a sparse torch tensor, laid out for products with vectors and matrices.

    A product has the same bits on every run. `.T` and `.H` share one further copy, which is made on their first
    product. This is a SciPy `LinearOperator`, so the iterative solvers take it.

    >>> from scipy.sparse import csc_array
    >>> matrix = SparseMatrix(csc_array([[2, 0], [0, 0], [1, 3]]), device="cpu")
    >>> matrix @ [1, 2], matrix.T @ [1, 1, 1]
    (array([2, 0, 7]), array([3, 3]))
    """

    def __init__(self, A: Any, device: object = "auto") -> None:
        matrix = sparse(A, "A")
        backend, self.device = backends.choose(device)
        super().__init__(np.dtype(WIDENED[dtype_name(matrix.values.dtype)]), matrix.shape)
        self.nnz = len(matrix.values)  # repeated entries and stored zeros count
        self._given, self._transposed, self._conjugated = matrix.values.dtype, False, False
        with backend.guard():
            values = converted(backend, matrix.values, self.dtype.name)
            matrix = Compressed(
                matrix.layout, matrix.shape, backend.put(matrix.pointers), backend.put(matrix.indices), values
            )
            check(matrix, "A")
            self._layouts = Layouts(backend, matrix)

    @property
    def nbytes(self) -> int:
        """Memory held on the device, with that of the transpose once it has been used."""
        return self._layouts.nbytes

    def __repr__(self) -> str:
        (rows, columns), place = self.shape, self._layouts.backend.name
        return f"<SparseMatrix of {rows} x {columns} {self.dtype} with {self.nnz} entries on {place}>"

    def dot(self, x: Any) -> Any:
        """The product with a vector or a matrix. With a number or another operator, an operator."""
        return super().dot(x) if isinstance(x, LinearOperator) or np.isscalar(x) else self.matvec(x)

    def __matmul__(self, x: Any) -> Any:
        return super().dot(x) if isinstance(x, LinearOperator) else self.matvec(x)

    def __rmatmul__(self, x: Any) -> Array:
        array = dense(x, "x")
        if array.ndim not in (1, 2) or array.shape[-1] != self.shape[0]:
            raise InputError(f"x must have shape ({self.shape[0]},) or (k, {self.shape[0]}), not {tuple(array.shape)}")
        return like(self.T.matvec(array) if array.ndim == 1 else self.T.matvec(array.T).T, x)

    def matvec(self, x: Any) -> Array:
        """The product with a vector or a matrix."""
        array, backend = dense(x, "x"), self._layouts.backend
        if array.ndim not in (1, 2) or array.shape[0] != self.shape[1]:
            raise InputError(f"x must have shape ({self.shape[1]},) or ({self.shape[1]}, k), not {tuple(array.shape)}")
        with backend.guard():
            return like(self._product(backend, array, result_type(self._given, array.dtype)), x)

    def rmatvec(self, x: Any) -> Array:
        """The same for the conjugate transpose."""
        return self.H.matvec(x)

    matmat = _matmat = _matvec = matvec
    rmatmat = _rmatmat = _rmatvec = rmatvec

    def _transpose(self) -> "SparseMatrix":
        view = copy.copy(self)
        view.shape, view._transposed = self.shape[::-1], not self._transposed
        return view

    def _adjoint(self) -> "SparseMatrix":
        view = self._transpose()
        view._conjugated = self.dtype.kind == "c" and not self._conjugated
        return view

    def _product(self, backend: Backend, x: Array, dtype: str) -> Array:
        shape = self.shape[0], *x.shape[1:]
        if 0 in shape or not self.nnz:
            return zeros(backend, shape, dtype)
        x = converted(backend, x, dtype)
        if self._conjugated:
            return conjugated(self._multiply(backend, conjugated(x)))
        if dtype in REAL and self.dtype.kind != "c":  # each complex column is two real ones
            pairs = backend.xp.stack([x.real, x.imag], -1).reshape(len(x), 2 * (shape[1] if x.ndim == 2 else 1))
            return self._multiply(backend, pairs).view(x.dtype).reshape(shape)
        return self._multiply(backend, x)

    def _multiply(self, backend: Backend, x: Array) -> Array:
        gate.require(backend, "products:prepared", dtype_name(self.dtype), dtype_name(x.dtype))
        return self._layouts.get(self._transposed).multiply(x)


class Layouts:
    """What a matrix and its views share. Threads that race to prepare the transpose make the same thing."""

    def __init__(self, backend: Backend, matrix: Compressed) -> None:
        self.backend, self._shape = backend, matrix.shape
        self._direct = self._prepare(matrix)
        self._transposed: Prepared | None = None

    def get(self, transposed: bool) -> Prepared:
        if not transposed:
            return self._direct
        if self._transposed is None:
            self._transposed = self._prepare(Compressed("csr", self._shape, *self._direct.arrays()).transposed())
        return self._transposed

    @property
    def nbytes(self) -> int:
        return self._direct.nbytes + (self._transposed.nbytes if self._transposed else 0)

    def _prepare(self, matrix: Compressed) -> Prepared:
        if self.backend.xp is np:
            require(matrix.indices.nbytes + matrix.values.nbytes + 8 * matrix.width)
        kernels: Products = backends.kernels(self.backend, "products")
        matrix = matrix if matrix.layout == kernels.layout else regrouped(matrix)
        prepared = kernels.prepare(matrix.pointers, matrix.indices, matrix.values, matrix.width)
        self.backend.wait()
        return prepared
