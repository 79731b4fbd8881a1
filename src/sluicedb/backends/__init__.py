"""Pick a backend. Torch and Triton are imported only if a GPU is asked for or may be there."""

import functools
import re
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from sluicedb.backends.protocols.backend import Backend
from sluicedb.core.device import Device
from sluicedb.core.errors import DeviceError, InputError
from sluicedb.host.versions import release

DRIVER_FILES = ("/dev/nvidiactl", "/dev/kfd", "/dev/dxg")  # NVIDIA, AMD, and either under WSL
OLDEST = {"torch": "2.11", "triton": "3.6"}


def choose(device: object) -> tuple[Backend, Device]:
    """Open the backend for "auto", "cpu", "cuda", "cuda:N" or, for debugging kernels, "interpreter"."""
    name = str(device)
    if name == "auto":
        backend, reason = _automatic()
    elif name == "cpu":
        backend, reason = _cpu(), "asked for by name"
    elif re.fullmatch(r"cuda(:\d+)?|interpreter", name):
        backend, reason = _gpu(name), "asked for by name"
    else:
        raise InputError(f"device must be 'auto', 'cpu', 'cuda' or 'cuda:N', not {device!r}")
    return backend, Device(backend.name, backend.hardware, reason)


def holding(array: Any) -> Backend:
    """The backend for an array: that of its GPU for a CUDA tensor, and otherwise the CPU's."""
    return _opened(array.device if getattr(array, "is_cuda", False) else "cpu")


@functools.cache
def _opened(device: object) -> Backend:
    return choose(device)[0]


@functools.cache
def kernels(backend: Backend, family: str) -> Any:
    """A backend's "products", "postings", "lists" or "partition" kernels, as that module of `protocols` describes them.

    They are imported on first use, so that a dense search does not wait for them.
    """
    package = type(backend).__module__.rpartition(".")[0]
    return import_module(f"{package}.{family}").Kernels(backend)


def normalise_on_cpu(rows: Any) -> None:
    """Scale the rows of a float32, contiguous, writeable NumPy array to unit length, in place."""
    from sluicedb.backends.cpu.dense.exact_score import normalise

    normalise(rows)


def _automatic() -> tuple[Backend, str]:
    """A GPU if one works and otherwise the CPU, with the reason."""
    if not any(Path(file).exists() for file in DRIVER_FILES):
        return _cpu(), "no NVIDIA or AMD GPU driver was found"
    try:
        return _gpu("cuda"), "a GPU is available"
    except RuntimeError as error:
        return _cpu(), str(error)


@functools.cache
def _cpu() -> Backend:
    from sluicedb.backends.cpu.backend import CpuBackend

    return CpuBackend()


def _gpu(name: str) -> Backend:
    """Raises RuntimeError, with the reason, if the device cannot be had."""
    for package, oldest in OLDEST.items():
        needs = f"a GPU needs {package} {oldest} or newer"
        remedy = "install sluicedb's 'gpu' extra for NVIDIA, or torch's ROCm build for AMD"
        if find_spec(package) is None:
            raise DeviceError(f"{needs}, which is not installed; {remedy}")
        try:
            version = import_module(package).__version__
        except (ImportError, OSError) as error:
            raise DeviceError(f"{needs}, which cannot be imported ({error}); {remedy}") from error
        if release(version) < release(oldest):
            raise DeviceError(f"{needs}, and this is {version}; {remedy}")
    from sluicedb.backends.gpu.backend import open_device

    return open_device(name)
