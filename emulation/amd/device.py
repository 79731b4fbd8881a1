"""Make sluicedb's device "interpreter" compile for an AMD GPU, and run each launch in the emulator.

The tiles, the lanes and the arithmetic are then those of that GPU. Its memory is the host's, as in the interpreter.
"""

import functools
import os
import sys
import threading
from collections.abc import Iterable
from typing import Any

from triton.backends.compiler import GPUTarget

from emulation.amd.program import Program
from sluicedb.backends.gpu import backend
from sluicedb.backends.gpu.runtime import launch, vendors

UNITS = 2  # compute units. Kernels take more programs on a larger GPU, and each costs time

_one_launch_at_a_time = threading.Lock()


def install(family: str) -> None:
    """Do so for the rest of this process, which must not have TRITON_INTERPRET set."""
    if launch.INTERPRETED:
        raise RuntimeError("Triton cannot compile in a process that interprets: unset TRITON_INTERPRET")
    os.environ.setdefault("TRITON_DISABLE_LINE_INFO", "1")  # which only slows the compiler
    vendors.INTERPRETER = vendors.GpuTarget(family, UNITS)
    launch.Variant.runner = _runner
    backend.GpuBackend.tried = True  # or every test would wait for a first-use check, which `doctor` makes up for

    # The kernels that depend on this have been defined by now. Its other uses keep the backend off torch's GPU calls.
    for name, module in list(sys.modules.items()):
        if name.startswith("sluicedb.") and "INTERPRETED" in vars(module):
            module.INTERPRETED = True


@functools.cache
def program_of(variant: launch.Variant) -> Program:
    target = vendors.INTERPRETER
    compiled = variant.compile(GPUTarget("hip", target.family, target.lanes))
    if compiled.metadata.shared > target.shared_bytes:
        raise RuntimeError(f"{compiled.name} needs {compiled.metadata.shared} bytes of LDS on {target.family}")
    return Program(compiled.asm["amdgcn"], compiled.metadata, _flattened(variant, variant.signature.values()))


def _runner(variant: launch.Variant, grid: tuple[int, ...]) -> launch.Runner:
    def run(stream: int, *arguments: Any) -> None:
        with _one_launch_at_a_time:
            program_of(variant).launch(grid, _flattened(variant, arguments))

    return launch.Runner(run)


def _flattened(variant: launch.Variant, arguments: Iterable[Any]) -> list[Any]:
    """A kernel's arguments as the GPU gets them: without the constants, and with each group's fields in its place."""
    flat = []
    for name, argument in zip(variant.kernel.kinds, arguments, strict=True):
        if name not in variant.kernel.constants:
            flat += argument if name in variant.kernel.groups else [argument]
    return flat
