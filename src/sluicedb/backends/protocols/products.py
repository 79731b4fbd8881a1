"""What sparse products need from a backend.

Values and operands hold float32, float64, complex64, complex128, int32 or int64, and are both complex or both not. The
values are converted to the operand's type, which is also that of the sums. No side of a matrix exceeds 2**31 - 1.
"""

from typing import Protocol

from sluicedb.core.arrays import Array


class PreparedMatrix(Protocol):
    """A matrix in a backend's own layout. It shares no memory with the arrays that it was made from."""

    @property
    def nbytes(self) -> int: ...

    def multiply(self, x: Array) -> Array:
        """The product with a vector or a matrix, with the same bits on every run. Neither operand is empty."""

    def to_csr(self) -> tuple[Array, Array, Array]:
        """The matrix's pointers, indices and values in CSR form."""


class ProductKernels(Protocol):
    """The `Kernels` class of a backend's `products` module."""

    all_kernels_from: int  # `scatter` runs all of its kernels for a matrix with at least this many entries
    layout: str  # "csr" or "csc": the form in which `prepare` wants its arrays

    def scatter(self, pointers: Array, indices: Array, values: Array, x: Array, rows: int) -> Array | None:
        """The product of unchecked CSC arrays with a vector, or None if the arrays are malformed.

        There is at least one entry, row and column. A bad pointer or index is never used as an address.
        """

    def prepare(self, pointers: Array, indices: Array, values: Array, width: int, large: bool) -> PreparedMatrix:
        """Lay out checked arrays, whose indices are below `width`, for repeated products.

        `large` asks for the layout of a large matrix whatever the size, so that a self-check can cover its kernels.
        """
