"""The GPU backend: opening a device, its memory, and the entry to each operation.

Torch provides memory and streams. The kernels are Triton's, and run on NVIDIA and AMD GPUs or in its interpreter.
"""

import functools
import math
import os
from collections.abc import Iterator
from types import TracebackType
from typing import Any

import torch
import triton

from sluicedb.backends.gate import brief
from sluicedb.backends.gpu import column_dot
from sluicedb.backends.gpu.dense import pca_quantise, quantise
from sluicedb.backends.gpu.dense.arguments import centring_of, projection_of
from sluicedb.backends.gpu.dense.exact_score import squared_norms
from sluicedb.backends.gpu.dense.kernel_variants import FEW_PROJECTED, pass_kernels
from sluicedb.backends.gpu.dense.layout import SCRATCH_BYTES, PassLayout, code_width
from sluicedb.backends.gpu.dense.offload import OffloadSearch
from sluicedb.backends.gpu.runtime import vendors
from sluicedb.backends.gpu.runtime.host_memory import HostRows, pinned_rows, row_runs
from sluicedb.backends.gpu.runtime.launch import INTERPRETED, Variant, current_stream
from sluicedb.backends.gpu.runtime.transfer import as_tensor, as_vectors
from sluicedb.backends.gpu.selection import argmax, topk
from sluicedb.backends.protocols.backend import PLANE, Order, Plan, SearchJob, Table
from sluicedb.core.arrays import Array, dtype_name, numpy_dtype
from sluicedb.core.bounds import Tier
from sluicedb.core.errors import DeviceError, OutOfMemoryError
from sluicedb.core.memory import free_host_bytes, on_disk
from sluicedb.core.sizes import cdiv, power_of_two
from sluicedb.core.vectors import VectorSpec

LARGE_BYTES = 2**24  # a smaller allocation is not what keeps a search from running
FORKED = "a GPU cannot be used after fork; start worker processes with multiprocessing's 'spawn' method"


def open_device(name: str) -> "GpuBackend":
    """The backend for "cuda", "cuda:N" or "interpreter". Raises DeviceError, with the reason, if it cannot be had."""
    if (name == "interpreter") != INTERPRETED:
        raise DeviceError("device='interpreter' needs TRITON_INTERPRET=1, and a GPU needs it unset")
    if INTERPRETED:
        return _backend(torch.device("cpu"), 0)
    if not torch.cuda.is_available():
        build = "ROCm" if torch.version.hip else "CUDA" if torch.version.cuda else "the CPU alone"
        raise DeviceError(f"torch {torch.__version__}, which is built for {build}, finds no usable GPU")
    number = int(name.partition(":")[2] or torch.cuda.current_device())
    if number >= torch.cuda.device_count():
        raise DeviceError(f"there is no {name}: torch finds {torch.cuda.device_count()} GPUs")
    backend = _backend(torch.device("cuda", number), os.getpid())
    if backend.compile_fault:
        raise DeviceError(backend.compile_fault)
    return backend


class DeviceGuard:
    """A context in which a backend's GPU is the current device, and running out of its memory raises MemoryError."""

    def __init__(self, backend: "GpuBackend") -> None:
        self._backend, self._previous = backend, backend.device.index

    def __enter__(self) -> None:
        if not INTERPRETED:
            if os.getpid() != self._backend.process:
                raise DeviceError(FORKED)
            self._previous = torch.cuda.current_device()
            if self._previous != self._backend.device.index:
                torch.cuda.set_device(self._backend.device)

    def __exit__(self, kind: object, error: BaseException | None, traceback: TracebackType | None) -> None:
        if self._previous != self._backend.device.index:
            torch.cuda.set_device(self._previous)
        if isinstance(error, torch.OutOfMemoryError):
            raise OutOfMemoryError(f"out of memory on {self._backend.name}. Nothing was changed.") from error


class GpuBackend(OffloadSearch):
    """One GPU in one process, or Triton's interpreter. `protocols.backend.Backend` describes the methods."""

    xp: Any = torch
    scratch_bytes = SCRATCH_BYTES

    def __init__(self, device: torch.device, process: int) -> None:
        self.process = process
        if INTERPRETED:
            self.name, self.hardware, target = "interpreter", "Triton's interpreter", vendors.INTERPRETER
        else:
            self.name, (self.hardware, target) = str(device), vendors.describe(device)
        super().__init__(device, target)
        self.toolchain = f"{self.hardware}, {target}, Triton {triton.__version__}, torch {torch.__version__}"
        self.compile_fault = self._try_compiling()

    def _try_compiling(self) -> str:
        """Why kernels cannot be loaded, or "". Triton needs a C compiler and Python.h, and does not know every GPU."""
        variants = [_norms_variant(self.target, "float32", 1)]
        if not self.tried:  # the scan needs integer matrix instructions
            spec, job = VectorSpec(32, "dot", "float32"), SearchJob(1, 1, 1, 1)
            variants.append(pass_kernels(PassLayout(self.target, spec, job, Plan(Tier.INT8, 1), 0))["scan"][0])
        with self.guard():
            try:
                for variant in variants:
                    variant.bind(1)
            except Exception as error:
                return (
                    f"Triton {triton.__version__} cannot compile for {self.hardware} ({self.target.family}). It needs "
                    f"a C compiler, Python's headers and a GPU that it supports. {brief(error)}"
                )
        return ""

    @property
    def tried(self) -> bool:
        return self.target.tried

    def guard(self) -> DeviceGuard:
        return DeviceGuard(self)

    def empty(self, shape: tuple[int, ...], dtype: str, spare: int = 0) -> Array:
        if torch.is_inference_mode_enabled():  # its tensors could not be written to afterwards
            with torch.inference_mode(False):
                return self.empty(shape, dtype, spare)
        kind = getattr(torch, dtype)
        try:
            array = torch.empty(shape, dtype=kind, device=self.device)
            if spare and array.nbytes >= LARGE_BYTES:
                torch.empty(spare, dtype=torch.uint8, device=self.device)
        except torch.OutOfMemoryError:
            size = math.prod(shape) * kind.itemsize + spare
            message = f"out of memory on {self.name}: {size:,} bytes are needed. Nothing was changed."
            raise OutOfMemoryError(message) from None
        return array

    def keep(self, shape: tuple[int, ...], dtype: str, place: str, spare: int = 0) -> Array:
        if place == "device":
            return self.empty(shape, dtype, spare)
        if place == "host":
            return pinned_rows(shape, numpy_dtype(dtype), self.device)
        return self.borrow(on_disk(shape, numpy_dtype(dtype)))

    def borrow(self, mapped: Array) -> Array:
        return HostRows(mapped, self.device)

    def put(self, array: Array) -> Array:
        return as_tensor(array, self.device)

    def assign(self, target: Array, source: Array) -> None:
        source = as_vectors(source, self.device)
        target.copy_(source if source.dtype == target.dtype else source.float())

    def free_bytes(self) -> int:
        if INTERPRETED:
            return free_host_bytes()
        free, total = torch.cuda.mem_get_info(self.device)
        held, used = torch.cuda.memory_reserved(self.device), torch.cuda.memory_allocated(self.device)
        return int(min(free + held, total * torch.cuda.get_per_process_memory_fraction(self.device))) - used

    def code_shape(self, capacity: int, dim: int, tier: Tier) -> tuple[int, ...]:
        return capacity, code_width(dim, tier)

    def squares(self, vectors: Array) -> Array:
        (count, dim), rows = vectors.shape, self.target.rows_scored
        out = self.empty((count,), "float64")
        launch = _norms_variant(self.target, dtype_name(vectors.dtype), dim).bind(cdiv(count, rows))
        launch(current_stream(self.device), vectors=vectors.data_ptr(), out=out.data_ptr(), count=count)
        return out

    def sketch(self, table: Table, tier: Tier, start: int, stop: int) -> None:
        sketch, variant = table.sketches[tier], _sketch_variant(self.target, table.spec, tier)
        whole, streamed = table.vectors_on == "device", table.codes_on != "device"
        for part in [slice(start, stop)] if whole else row_runs(start, stop, table.spec.row_bytes):
            vectors, count = table.vectors[part], part.stop - part.start
            if streamed:
                codes = self.empty(self.code_shape(count, table.spec.dim, tier), "int8")
            else:
                codes = sketch.scale if sketch.codes is None else sketch.codes[part]  # which then is not written
            variant.bind(cdiv(count, self.target.rows_scored))(
                current_stream(self.device), vectors=vectors.data_ptr(), centring=centring_of(table, tier), count=count,
                codes=codes.data_ptr(), scales=sketch.scale.data_ptr() + 4 * part.start,
                errors=sketch.error.data_ptr() + 4 * part.start, biases=table.bias.data_ptr() + 4 * part.start,
            )  # fmt: skip
            if streamed:
                sketch.codes[part] = codes

    def project(self, table: Table, start: int, stop: int) -> None:
        assert table.pca is not None
        variant, codes = _project_variant(self.target, table.spec, few=stop - start <= FEW_PROJECTED), table.pca.codes
        for part in (
            [slice(start, stop)] if table.vectors_on == "device" else row_runs(start, stop, table.spec.row_bytes)
        ):
            vectors, count = table.vectors[part], part.stop - part.start
            variant.bind(cdiv(count, variant.constants["ROWS"]))(
                current_stream(self.device), vectors=vectors.data_ptr(), count=count,
                centring=centring_of(table, Tier.INT8), projection=projection_of(table), planes=len(codes),
                codes=codes.data_ptr() + PLANE * part.start, outliers=table.pca.outliers.data_ptr() + part.start,
            )  # fmt: skip

    def topk(self, x: Array, k: int, order: Order) -> tuple[Array, Array]:
        return topk.topk(self.target, x, k, order)

    def argmax(self, x: Array, order: Order) -> Array:
        return argmax.argmax(self.target, x, order)

    def column_dot(self, a: Array, b: Array, dtype: str) -> Array:
        return column_dot.column_dot(self.target, a, b, dtype)


_backend = functools.cache(GpuBackend)


def _norms_variant(target: vendors.GpuTarget, dtype: str, dim: int) -> Variant:
    return squared_norms.variant(vectors=dtype, DIM=dim, ROWS=target.rows_scored)


def _sketch_variant(target: vendors.GpuTarget, spec: VectorSpec, tier: Tier) -> Variant:
    bits, width = (8, 0) if tier == Tier.BYTES else (int(tier), code_width(spec.dim, tier))
    return quantise.sketch_rows.variant(
        vectors=spec.dtype, codes="int8", DIM=spec.dim, METRIC=spec.metric, BITS=bits, WIDTH=width,
        ROWS=target.rows_scored, COLUMNS=min(64, max(16, power_of_two(spec.dim))),
    )  # fmt: skip


def _project_variant(target: vendors.GpuTarget, spec: VectorSpec, few: bool) -> Variant:
    """A `few` rows each get a program, which takes long steps through the matrix."""
    rows, step = (1, 256) if few and target.family != "interpreter" else (target.rows_scored, 16)
    return pca_quantise.project_rows.variant(
        vectors=spec.dtype, DIM=spec.dim, METRIC=spec.metric, ROWS=rows, STEP=target.columns_projected(step), warps=8
    )


def variants(target: vendors.GpuTarget) -> Iterator[Variant]:
    """What the compile tests cover of the kernels that this module launches."""
    for spec in map(VectorSpec._make, ((9, "dot", "float32"), (25, "l2", "bfloat16"), (384, "cosine", "float16"))):
        yield _norms_variant(target, spec.dtype, spec.dim)
        yield from (_project_variant(target, spec, few) for few in (False, True))
        yield from (_sketch_variant(target, spec, tier) for tier in (Tier.INT8, Tier.INT4))
    yield _norms_variant(target, "uint8", 100)
    yield _sketch_variant(target, VectorSpec(100, "cosine", "int8"), Tier.BYTES)
