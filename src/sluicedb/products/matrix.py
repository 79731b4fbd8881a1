"""`SparseMatrix`: a sparse matrix that is laid out once for many products."""

import copy
from typing import Any

import numpy as np
from scipy.sparse.linalg import LinearOperator

from sluicedb import backends
from sluicedb.backends import gate
from sluicedb.backends.protocols.backend import Backend
from sluicedb.backends.protocols.products import PreparedMatrix, ProductKernels
from sluicedb.core.arrays import Array, dtype_name, like
from sluicedb.core.errors import InputError
from sluicedb.core.memory import require
from sluicedb.core.types import AnyArray, ArrayOrTensor, DeviceLike
from sluicedb.core.versioned import lazy
from sluicedb.products import operands
from sluicedb.products.compressed import CompressedMatrix, SparseArray, check_structure, switch_layout
from sluicedb.products.operands import REAL_TYPES, WIDENED, conjugate, convert, read_dense, zeros

Operator: Any = LinearOperator  # typed the same whether or not stubs for SciPy are installed


class SparseMatrix(Operator):  # type: ignore[misc]
    """A copy of a SciPy sparse array or a sparse torch tensor, laid out for products with vectors and matrices.

    A product has the same bits on every run. `.T` and `.H` share one further copy, which is made on their first
    product. This is a SciPy `LinearOperator`, so the iterative solvers take it.

    Parameters
    ----------
    A : SciPy sparse array or sparse torch tensor of shape (rows, columns)
        In any format. Entries may be unsorted, and repeated ones add up.
    device : str or torch.device
        "auto", "cpu", "cuda" or "cuda:N".

    Attributes
    ----------
    device : Device
        Where the copy lives.
    nnz : int
        The number of entries. Repeated entries and stored zeros count.

    Raises
    ------
    InputError
        If `A` has a bad pointer or index, or a side above 2**31 - 1.
    InputTypeError
        If `A` is not sparse, or has a type that is not supported.

    Examples
    --------
    >>> from scipy.sparse import csc_array
    >>> matrix = SparseMatrix(csc_array([[2, 0], [0, 0], [1, 3]]), device="cpu")
    >>> matrix @ [1, 2], matrix.T @ [1, 1, 1]
    (array([2, 0, 7]), array([3, 3]))
    """

    def __init__(self, A: SparseArray, device: DeviceLike = "auto") -> None:
        matrix = operands.read_matrix(A, "A")
        backend, self.device = backends.choose(device)
        super().__init__(np.dtype(WIDENED[dtype_name(matrix.values.dtype)]), matrix.shape)
        self.nnz = len(matrix.values)
        self._given_dtype, self._transposed, self._conjugated = matrix.values.dtype, False, False
        with backend.guard():
            values = convert(backend, matrix.values, self.dtype.name)
            pointers, indices = backend.put(matrix.pointers), backend.put(matrix.indices)
            matrix = matrix._replace(pointers=pointers, indices=indices, values=values)
            check_structure(matrix, "A")
            self._copies = PreparedCopies(backend, matrix)

    @property
    def nbytes(self) -> int:
        """The bytes held on the device, including the transpose's once that has been used."""
        return self._copies.nbytes

    def __repr__(self) -> str:
        (rows, columns), place = self.shape, self._copies.backend.name
        return f"<SparseMatrix of {rows} x {columns} {self.dtype} with {self.nnz} entries on {place}>"

    def dot(self, x: AnyArray | LinearOperator) -> ArrayOrTensor | LinearOperator:
        """Multiply by a vector, a matrix, a number or another operator.

        Parameters
        ----------
        x : array of shape (columns,) or (columns, k), number or LinearOperator

        Returns
        -------
        array or LinearOperator
            For an array, what `matvec` returns. For a number or an operator, SciPy's lazy product.
        """
        return super().dot(x) if isinstance(x, LinearOperator) or np.isscalar(x) else self.matvec(x)

    def __matmul__(self, x: AnyArray | LinearOperator) -> ArrayOrTensor | LinearOperator:
        return super().dot(x) if isinstance(x, LinearOperator) else self.matvec(x)

    def __rmatmul__(self, x: AnyArray) -> ArrayOrTensor:
        array = read_dense(x, "x")
        if array.ndim not in (1, 2) or array.shape[-1] != self.shape[0]:
            raise InputError(f"x must have shape ({self.shape[0]},) or (k, {self.shape[0]}), not {tuple(array.shape)}")
        return like(self.T.matvec(array) if array.ndim == 1 else self.T.matvec(array.T).T, x)

    def matvec(self, x: AnyArray) -> ArrayOrTensor:
        """Multiply by a vector or a matrix, as `self @ x` does.

        Parameters
        ----------
        x : array of shape (columns,) or (columns, k)

        Returns
        -------
        array of shape (rows,) or (rows, k)
            A tensor on the same device if `x` is a tensor, and otherwise a NumPy array.

        Raises
        ------
        InputError
            If `x` has another shape.
        """
        array, backend = read_dense(x, "x"), self._copies.backend
        if array.ndim not in (1, 2) or array.shape[0] != self.shape[1]:
            raise InputError(f"x must have shape ({self.shape[1]},) or ({self.shape[1]}, k), not {tuple(array.shape)}")
        with backend.guard():
            return like(self._product(backend, array, operands.result_type(self._given_dtype, array.dtype)), x)

    def rmatvec(self, x: AnyArray) -> ArrayOrTensor:
        """Multiply the conjugate transpose by a vector or a matrix, as `self.H @ x` does.

        Parameters
        ----------
        x : array of shape (rows,) or (rows, k)

        Returns
        -------
        array of shape (columns,) or (columns, k)

        Raises
        ------
        InputError
            If `x` has another shape.
        """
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
        """Compute the product in `dtype`, dealing with the cases that the kernels do not take."""
        shape = self.shape[0], *x.shape[1:]
        if 0 in shape or not self.nnz:
            return zeros(backend, shape, dtype)
        x = convert(backend, x, dtype)
        if self._conjugated:
            return conjugate(self._multiply(backend, conjugate(x)))
        if dtype in REAL_TYPES and self.dtype.kind != "c":  # each complex column is two real ones
            pairs = backend.xp.stack([x.real, x.imag], -1).reshape(len(x), 2 * (shape[1] if x.ndim == 2 else 1))
            return self._multiply(backend, pairs).view(x.dtype).reshape(shape)
        return self._multiply(backend, x)

    def _multiply(self, backend: Backend, x: Array) -> Array:
        gate.require(backend, "products:check_prepared", dtype_name(self.dtype), dtype_name(x.dtype))
        return (self._copies.transposed if self._transposed else self._copies.direct).multiply(x)


class PreparedCopies:
    """The prepared copies of a matrix and of its transpose, which the matrix shares with its `.T` and `.H` views.

    The transpose is prepared on first use. Threads that race to do so make the same thing.
    """

    def __init__(self, backend: Backend, matrix: CompressedMatrix) -> None:
        self.backend, self._shape = backend, matrix.shape
        self.direct = self._prepare(matrix)

    @lazy
    def transposed(self) -> PreparedMatrix:
        return self._prepare(CompressedMatrix("csr", self._shape, *self.direct.to_csr()).transpose())

    @property
    def nbytes(self) -> int:
        return self.direct.nbytes + (self.transposed.nbytes if "transposed" in vars(self) else 0)

    def _prepare(self, matrix: CompressedMatrix) -> PreparedMatrix:
        if self.backend.xp is np:
            require(matrix.indices.nbytes + matrix.values.nbytes + 8 * matrix.width)
        kernels: ProductKernels = backends.kernels(self.backend, "products")
        matrix = matrix if matrix.layout == kernels.layout else switch_layout(matrix)
        prepared = kernels.prepare(matrix.pointers, matrix.indices, matrix.values, matrix.width, large=False)
        self.backend.wait()
        return prepared
