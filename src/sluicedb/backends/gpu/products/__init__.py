"""Sparse products on a GPU. See `backends.products`."""

from sluicedb.backends.gpu.backend import GpuBackend
from sluicedb.backends.gpu.products.prepared import Rows
from sluicedb.backends.gpu.products.scatter import product, sizes
from sluicedb.core.arrays import Array


class Kernels:
    layout = "csr"

    def __init__(self, backend: GpuBackend) -> None:
        self._target, self.crowd = backend.target, sizes(backend.target).crowd

    def scatter(self, pointers: Array, indices: Array, values: Array, x: Array, rows: int) -> Array | None:
        return product(self._target, pointers, indices, values, x, rows)

    def prepare(self, pointers: Array, indices: Array, values: Array, width: int, large: bool = False) -> Rows:
        return Rows(self._target, pointers, indices, values, width, large)
