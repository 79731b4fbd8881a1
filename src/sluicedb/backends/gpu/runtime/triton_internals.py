"""Every use of Triton's compiler and launcher that goes beyond its documented interface.

The corrections to its interpreter are in `interpreter.py`, which is imported only when kernels are interpreted.
"""

import functools
import threading
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource, CompiledKernel

from sluicedb.host import source_checksum
from sluicedb.host.versions import release

INTERPRETED: bool = triton.knobs.runtime.interpret
# The releases whose launcher is known to take the arguments that `runner` passes. Others take the public route.
DIRECT_LAUNCH = (3, 6) <= release(triton.__version__) <= (3, 9)
# Triton 3.6 builds an extension module for each signature, all under one name, and Python loads those into one module
# object. Two kernels that loaded at the same time could each take the other's launcher.
_one_load_at_a_time = threading.Lock()


class Runner(NamedTuple):
    """Starts one kernel on one grid, when called as `run(stream, *header, *arguments)`.

    The arguments are all of the kernel's, constants included and in order, with each group as one tuple.
    """

    run: Callable[..., None]
    header: tuple[object, ...] = ()


def current_target() -> GPUTarget:
    return triton.runtime.driver.active.get_current_target()


def current_stream(device: torch.device) -> int:
    """The handle of torch's current stream on a device, which every launch takes first."""
    return 0 if INTERPRETED else int(triton.runtime.driver.active.get_current_stream(device.index))


class _ChecksummedSource(ASTSource):  # type: ignore[misc]
    """A kernel whose key in Triton's disk cache covers every module that the kernel's own file imports.

    Triton's key leaves out constants that a kernel reads as `module.NAME`, so a change to one would run stale code.
    """

    def hash(self) -> str:
        return f"{super().hash()}{source_checksum.checksum(self.fn.fn.__module__)}"


def ast_source(
    jit: triton.JITFunction, signature: dict[str, Any], constants: dict[str, Any], aligned: list[tuple[int, ...]]
) -> ASTSource:
    """Describe a kernel to `triton.compile`. `aligned` has the positions of the arguments that are multiples of 16."""
    return _ChecksummedSource(jit, signature, constants, {at: [["tt.divisibility", 16]] for at in aligned})


def runner(compiled: CompiledKernel, grid: tuple[int, ...]) -> Runner:
    """Load a compiled kernel on the current device, unless it is loaded, and prepare to start it."""
    grid = (*grid, 1, 1)[:3]
    with _one_load_at_a_time:
        launcher = compiled.run  # reading this loads the kernel, and so sets `function`
    if DIRECT_LAUNCH:  # what `compiled[grid]` does, less the profilers' hooks, which would double its cost
        run = functools.partial(launcher.__call__, *grid)
        return Runner(run, (compiled.function, compiled.packed_metadata, None, None, None))
    public = compiled[grid]
    return Runner(lambda stream, *arguments: public(*arguments, stream=stream))
