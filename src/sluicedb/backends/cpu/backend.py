"""The CPU backend: NumPy arrays, and the Numba kernels of this package."""

import math
import platform
import threading
from typing import Any

import llvmlite
import numba
import numpy as np

from sluicedb.backends.cpu import column_dot, copying
from sluicedb.backends.cpu.dense import amx, costs, rerank, search
from sluicedb.backends.cpu.dense.bit_scores import bit_scores
from sluicedb.backends.cpu.dense.exact_score import squared_norms
from sluicedb.backends.cpu.dense.full_scores import scores
from sluicedb.backends.cpu.dense.pca_quantise import project_slots
from sluicedb.backends.cpu.dense.quantise import sketch_slots
from sluicedb.backends.cpu.runtime import isa
from sluicedb.backends.cpu.selection import topk
from sluicedb.backends.protocols.backend import Table
from sluicedb.core.arrays import Array, numpy_dtype, to_numpy
from sluicedb.core.bounds import Tier
from sluicedb.core.memory import free_host_bytes, on_disk, require
from sluicedb.core.sizes import cdiv
from sluicedb.host import buffers, threads
from sluicedb.host.jit import NEWEST_TRIED


class CpuBackend:
    """Implements `protocols.backend.Backend`, which describes each member."""

    name = "cpu"
    hardware = (
        f"{platform.machine()} {isa.FAMILY}, {threads.CORES} threads, {isa.NAME}{', AMX' if amx.COMPILED else ''}"
    )
    toolchain = f"{isa.TARGET}, Numba {numba.__version__}, llvmlite {llvmlite.__version__}"
    tried = isa.FAMILY in isa.TRIED and numba.version_info.short <= NEWEST_TRIED
    xp: Any = np
    scratch_bytes = costs.SCRATCH_BYTES

    guard = staticmethod(threading.Lock)  # a new lock guards nothing, and is quicker to enter than a nullcontext
    put = borrow = staticmethod(to_numpy)
    assign = staticmethod(copying.assign)
    cost = staticmethod(costs.cost)
    upper_bounds = staticmethod(search.upper_bounds)
    squares = staticmethod(squared_norms)
    sketch = staticmethod(sketch_slots)
    project = staticmethod(project_slots)
    free_bytes = staticmethod(free_host_bytes)
    collect = staticmethod(search.collect)
    repeatable = staticmethod(search.repeatable)
    rerank = staticmethod(rerank.rerank)
    search = staticmethod(search.search)
    argmax = staticmethod(topk.argmax)
    topk = staticmethod(topk.topk)
    column_dot = staticmethod(column_dot.column_dot)

    def empty(self, shape: tuple[int, ...], dtype: str, spare: int = 0) -> Array:
        kind = numpy_dtype(dtype)
        size = math.prod(shape) * kind.itemsize
        require(size, spare=spare)
        return buffers.empty_aligned(shape, kind) if size >= 2**14 else np.empty(shape, kind)

    def keep(self, shape: tuple[int, ...], dtype: str, place: str, spare: int = 0) -> Array:
        return on_disk(shape, numpy_dtype(dtype)) if place == "disk" else self.empty(shape, dtype, spare)

    def scores(self, table: Table, slots: int, allowed: Array | None, queries: Array, out: Array) -> None:
        (bit_scores if table.spec.metric == "hamming" else scores)(table, slots, allowed, queries, out)

    def wait(self) -> None:
        """Kernels on the CPU have finished by the time that they return."""

    def count(self, mask: Array) -> int:
        return int(np.count_nonzero(mask))

    def code_shape(self, capacity: int, dim: int, tier: Tier) -> tuple[int, ...]:
        return capacity // 16, cdiv(dim * tier, 32), 64
