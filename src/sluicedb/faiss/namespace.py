"""The names of the module that are looked up on first use: those for GPUs, and those of what it lacks."""

import sys
from importlib import import_module
from typing import Any

from sluicedb.backends import choose
from sluicedb.faiss import devices, placeholders, processors
from sluicedb.faiss.common import unsupported

# Programs test for these with `hasattr` to learn whether Faiss has a GPU, so they exist only where there is one.
# GpuIndex is always there, because it serves only in `isinstance`.
GPU = frozenset([
    "GpuClonerOptions", "GpuIndexFlat", "GpuIndexFlatConfig", "GpuIndexFlatIP", "GpuIndexFlatL2", "GpuIndexIVF",
    "GpuIndexIVFFlat", "GpuIndexIVFFlatConfig", "GpuIndexIVFPQ", "GpuIndexIVFPQConfig", "GpuMultipleClonerOptions",
    "GpuParameterSpace", "INDICES_32_BIT", "INDICES_64_BIT", "INDICES_CPU", "INDICES_IVF", "StandardGpuResources",
    "index_cpu_to_gpu", "index_gpu_to_cpu",
])  # fmt: skip
GPU_PLACEHOLDERS = frozenset([
    "GpuIndexBinaryFlat", "GpuIndexIVFScalarQuantizer", "GpuResourcesVector", "index_cpu_to_gpu_multiple",
    "index_cpu_to_gpu_multiple_py",
])  # fmt: skip
# Faiss's inner modules, from which libraries import and which its pickles name. Each is this module itself.
INNER_MODULES = (
    "array_conversions", "extra_wrappers", "gpu_wrappers", "loader", "swigfaiss", "swigfaiss_avx2", "swigfaiss_avx512",
    "swigfaiss_avx512_spr", "swigfaiss_sve",
)  # fmt: skip


class NoGpuError(AttributeError, RuntimeError):
    """A name for GPUs was used without one. faiss-cpu raises the first of these types, and faiss-gpu the second."""


def attribute(name: str, ordinary: list[str]) -> Any:
    """The module's `__getattr__`. `ordinary` are the public names that it defines itself."""
    if name in placeholders.NAMES:
        return placeholders.placeholder(name)
    if name in GPU or name in GPU_PLACEHOLDERS:
        if not processors.get_num_gpus():
            raise NoGpuError(
                f"sluicedb.faiss has {name} only where there is a GPU, and {choose('auto')[1].reason}; "
                "test get_num_gpus() first"
            )
        return getattr(devices, name) if name in GPU else placeholders.placeholder(name)
    if name in INNER_MODULES:
        return sys.modules["sluicedb.faiss"]
    if name == "contrib":
        return import_module("sluicedb.faiss.contrib")
    if name == "__all__":
        return public(ordinary)
    raise AttributeError(str(unsupported.refusal(name, name)))


def public(ordinary: list[str]) -> list[str]:
    """What `from faiss import *` gives."""
    return sorted({*ordinary, *placeholders.NAMES, *(GPU | GPU_PLACEHOLDERS if processors.get_num_gpus() else ())})
