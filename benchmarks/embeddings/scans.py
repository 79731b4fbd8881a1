"""The full scans: those of `benchmarks.dense`, and two more. A peer imports its library when built."""

import functools
from collections.abc import Callable
from typing import Any

from llvmlite.binding import get_host_cpu_features

from benchmarks.dense.peers import FaissCpu, FlashLib, NumpyScan, Peer, TorchScan
from benchmarks.machines import Array

RMM_POOL_BYTES = 8 * 2**30  # at first; the pool grows


@functools.cache
def cuvs_resources() -> Any:
    """One handle and one memory pool for the process. With no pool, each search asks the driver for memory."""
    import rmm
    from cuvs.common import Resources

    rmm.mr.set_current_device_resource(rmm.mr.PoolMemoryResource(rmm.mr.CudaMemoryResource(), RMM_POOL_BYTES))
    return Resources()


class Cuvs:
    """What cuVS's indexes share: they take CuPy's views of float16 tensors, and work on a stream of their own."""

    def __init__(self, rows: Array) -> None:
        import cupy
        import cuvs

        self.library = f"cuVS {cuvs.__version__}"
        self.view, self.resources = cupy.from_dlpack, cuvs_resources()
        self.rows = self.view(rows)

    def prepare(self, queries: Array) -> Array:
        return self.view(queries.half())


class CuvsScan(Cuvs):
    """cuVS's brute-force index."""

    metric = "dot"

    def __init__(self, rows: Array) -> None:
        super().__init__(rows)
        from cuvs.neighbors import brute_force

        self.module = brute_force
        self.index = brute_force.build(self.rows, metric="inner_product", resources=self.resources)
        self.resources.sync()

    def search(self, queries: Array, k: int) -> Array:
        _, ids = self.module.search(self.index, queries, k, resources=self.resources)
        self.resources.sync()
        return ids


class TorchBfloat16(TorchScan):
    """torch on the CPU, where bfloat16 products use AMX or AVX-512. Its scores have 8 bits, so it misses some rows."""

    SCORES = 2**23  # few enough to stay in the caches

    def __init__(self, rows: Array) -> None:
        if not any(present and "bf16" in feature for feature, present in get_host_cpu_features().items()):
            raise ValueError("this processor has no bfloat16 instructions")
        import torch

        super().__init__(torch.from_numpy(rows).bfloat16())

    def prepare(self, queries: Array) -> Array:
        return self.torch.from_numpy(queries).bfloat16()


SCANS: dict[str, dict[str, Callable[[Array], Peer]]] = {
    "cuda": {"cuvs": CuvsScan, "torch": TorchScan, "flashlib": FlashLib},
    "cpu": {"torch": TorchBfloat16, "numpy": NumpyScan, "faiss": FaissCpu},
}
