"""What programs find when they import Faiss: `install`, and the names that are looked up on first use."""

import sys
import warnings
from importlib import import_module

from sluicedb.backends import choose
from sluicedb.faiss import devices
from sluicedb.faiss.common import unsupported
from sluicedb.faiss.common.errors import NoGpuError, UnknownNameError

# Programs test for these with `hasattr` to learn whether Faiss has a GPU, so they exist only where there is one.
# GpuIndex is always there, because it serves only in `isinstance`.
GPU_NAMES = frozenset([
    "GpuClonerOptions", "GpuIndexFlat", "GpuIndexFlatConfig", "GpuIndexFlatIP", "GpuIndexFlatL2", "GpuIndexIVF",
    "GpuIndexIVFFlat", "GpuIndexIVFFlatConfig", "GpuIndexIVFPQ", "GpuIndexIVFPQConfig", "GpuMultipleClonerOptions",
    "GpuParameterSpace", "INDICES_32_BIT", "INDICES_64_BIT", "INDICES_CPU", "INDICES_IVF", "StandardGpuResources",
    "index_cpu_to_gpu", "index_gpu_to_cpu",
])  # fmt: skip
GPU_PLACEHOLDER_NAMES = frozenset([
    "GpuIndexBinaryFlat", "GpuIndexIVFScalarQuantizer", "GpuResourcesVector", "index_cpu_to_gpu_multiple",
    "index_cpu_to_gpu_multiple_py",
])  # fmt: skip
# Faiss's submodules, from which libraries import and which its pickles name. Each is `sluicedb.faiss` itself.
SUBMODULES = (
    "array_conversions", "extra_wrappers", "gpu_wrappers", "loader", "swigfaiss", "swigfaiss_avx2", "swigfaiss_avx512",
    "swigfaiss_avx512_spr", "swigfaiss_sve",
)  # fmt: skip


def look_up(name: str, defined: list[str]) -> object:
    """The package's `__getattr__`. `defined` are the public names that it has without this."""
    if name in unsupported.PLACEHOLDER_NAMES:
        return unsupported.placeholder(name)
    if name in GPU_NAMES or name in GPU_PLACEHOLDER_NAMES:
        if not devices.get_num_gpus():
            raise NoGpuError(
                f"sluicedb.faiss has {name} only where there is a GPU, and {choose('auto')[1].reason}; "
                "test get_num_gpus() first"
            )
        return getattr(devices, name) if name in GPU_NAMES else unsupported.placeholder(name)
    if name in SUBMODULES:
        return sys.modules["sluicedb.faiss"]
    if name == "contrib":
        return import_module("sluicedb.faiss.contrib")
    if name == "__all__":
        return public_names(defined)
    raise UnknownNameError(str(unsupported.error(name, name)))


def public_names(defined: list[str]) -> list[str]:
    """What `from faiss import *` gives."""
    for_gpus = GPU_NAMES | GPU_PLACEHOLDER_NAMES if devices.get_num_gpus() else ()
    return sorted({*defined, *unsupported.PLACEHOLDER_NAMES, *for_gpus})


def install() -> None:
    """Make `import faiss` give `sluicedb.faiss` for the rest of this process. Nothing on disk changes.

    Call it before anything imports Faiss itself. It gives a RuntimeWarning otherwise.
    """
    package = sys.modules["sluicedb.faiss"]
    if sys.modules.get("faiss") not in (None, package):
        warnings.warn(
            "Faiss itself was imported before sluicedb.faiss.install(). Code that imported it keeps it, "
            "and indexes of one do not work with functions of the other.",
            RuntimeWarning,
            stacklevel=2,
        )
    contrib = package.contrib
    sys.modules.update({"faiss": package, "faiss.contrib": contrib})
    sys.modules.update({f"faiss.{name}": package for name in SUBMODULES})
    sys.modules.update({f"faiss.contrib.{name}": getattr(contrib, name) for name in contrib.MODULES})
