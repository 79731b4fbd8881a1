"""The CPU backend."""

import math
import platform
import threading
from typing import Any

import llvmlite
import numba
import numpy as np

from sluicedb.backends.cpu import column_dot
from sluicedb.backends.cpu.dense import costs, search
from sluicedb.backends.cpu.dense.full_scores import scores
from sluicedb.backends.cpu.dense.norms import squared_norms
from sluicedb.backends.cpu.dense.quantise import sketch_rows
from sluicedb.backends.cpu.runtime import isa
from sluicedb.backends.cpu.selection import topk
from sluicedb.backends.protocols.backend import Table
from sluicedb.core.arrays import Array, numpy_dtype, to_numpy
from sluicedb.core.bounds import Tier
from sluicedb.core.checks import METRICS
from sluicedb.core.memory import free_host_bytes, on_disk, require
from sluicedb.host import buffers, threads
from sluicedb.host.buffers import padded_dim
from sluicedb.host.jit import NEWEST_TRIED


class CpuBackend:
    name = "cpu"
    hardware = f"{platform.machine()} {isa.FAMILY}, {threads.CORES} threads, {isa.NAME}"
    toolchain = f"{isa.TARGET}, Numba {numba.__version__}, llvmlite {llvmlite.__version__}"
    tried = isa.FAMILY in isa.TRIED and numba.version_info.short <= NEWEST_TRIED
    xp: Any = np
    scratch_bytes = costs.SCRATCH_BYTES

    guard = staticmethod(threading.Lock)  # a new lock guards nothing, and is entered sooner than nullcontext
    put = borrow = staticmethod(to_numpy)
    cost = staticmethod(costs.cost)
    upper_bounds = staticmethod(search.upper_bounds)
    squares = staticmethod(squared_norms)
    scores = staticmethod(scores)
    free_bytes = staticmethod(free_host_bytes)
    collect = staticmethod(search.collect)
    repeatable = staticmethod(search.repeatable)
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

    def assign(self, target: Array, source: Array) -> None:
        values = to_numpy(source)
        if values.dtype == target.dtype:
            target[...] = values
            return
        with np.errstate(all="ignore"):
            target[...] = values.astype(np.float32, copy=False)

    def wait(self) -> None:
        pass

    def count(self, mask: Array) -> int:
        return int(np.count_nonzero(mask))

    def code_shape(self, capacity: int, dim: int, tier: Tier) -> tuple[int, ...]:
        return capacity // 16, -(-dim * tier // 32), 64

    def sketch(self, table: Table, tier: Tier, start: int, stop: int) -> None:
        sketch, spec = table.sketches[tier], table.spec
        width = padded_dim(spec.dim)

        def work(cursor: Array) -> None:
            levels = np.zeros(width, np.int8)
            sketch_rows(
                cursor, start, stop, buffers.as_numba_dtype(table.vectors), METRICS.index(spec.metric),
                table.centre, table.centre_norm, int(tier), sketch.ratio,
                sketch.codes.view(np.uint32), sketch.scale, sketch.error, table.bias,
                np.empty(width), levels, levels.view(np.uint32),
            )  # fmt: skip

        threads.run_parallel(work, (stop - start) * spec.dim)
