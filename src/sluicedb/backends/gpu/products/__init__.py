"""Sparse products on a GPU.

`scatter` multiplies a caller's CSC arrays once, with atomic adds. `prepared` lays a matrix out for repeated products,
which the kernels of `row_sums` compute in a fixed order. For a large matrix, `staging` first gathers the operand.
"""

from sluicedb.backends.gpu.backend import GpuBackend
from sluicedb.backends.gpu.products.prepared import PreparedCsr
from sluicedb.backends.gpu.products.scatter import scatter_config, scatter_product
from sluicedb.core.arrays import Array


class Kernels:
    """The GPU's `ProductKernels`."""

    layout = "csr"

    def __init__(self, backend: GpuBackend) -> None:
        self._target, self.all_kernels_from = backend.target, scatter_config(backend.target).min_contended

    def scatter(self, pointers: Array, indices: Array, values: Array, x: Array, rows: int) -> Array | None:
        return scatter_product(self._target, pointers, indices, values, x, rows)

    def prepare(self, pointers: Array, indices: Array, values: Array, width: int, large: bool) -> PreparedCsr:
        return PreparedCsr(self._target, pointers, indices, values, width, large)
