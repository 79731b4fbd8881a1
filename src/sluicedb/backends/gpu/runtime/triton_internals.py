"""Every use of Triton's compiler and launcher that goes beyond its documented interface.

The corrections to its interpreter are in `interpreter.py`, which is imported only when kernels are interpreted.
"""

import functools
import threading
from collections.abc import Callable
from contextvars import ContextVar
from importlib import import_module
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
_async_copy: ContextVar[bool] = ContextVar("async_copy")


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


def ast_source(
    jit: triton.JITFunction, signature: dict[str, Any], constants: dict[str, Any], aligned: list[tuple[int, ...]]
) -> ASTSource:
    """Describe a kernel to `triton.compile`. `aligned` has the positions of the arguments that are multiples of 16."""
    source = _source_class(jit.is_gluon())
    return source(jit, signature, constants, {at: [["tt.divisibility", 16]] for at in aligned})


@functools.cache
def _source_class(gluon: bool) -> Any:
    """A class of kernels whose key in Triton's disk cache covers every module that the kernel's own file imports.

    Triton's key leaves out constants that a kernel reads as `module.NAME`, so a change to one would run stale code.
    """
    base: Any = import_module("triton.experimental.gluon._runtime").GluonASTSource if gluon else ASTSource

    class ChecksummedSource(base):  # type: ignore[misc]
        def hash(self) -> str:
            return f"{super().hash()}{source_checksum.checksum(self.fn.fn.__module__)}"

    return ChecksummedSource


def compile_for_amd(source: ASTSource, target: GPUTarget, options: dict[str, Any], direct: bool) -> CompiledKernel:
    """Compile. The operands of a loop's dots are loaded straight into shared memory if, and only if, `direct`."""
    _extend_async_copy_knob()
    before = _async_copy.set(direct)
    try:
        return triton.compile(source, target=target, options=options)
    finally:
        _async_copy.reset(before)


@functools.cache
def _extend_async_copy_knob() -> None:
    """Make the knob `use_async_copy` give the choice of `compile_for_amd` in a thread that is running that.

    It is no option of `triton.compile`, and setting it would also change the kernels that other threads are compiling.
    """
    knob: Any = triton.knobs.amd.knob_descriptors["use_async_copy"]

    class Knob(type(knob)):  # type: ignore[misc]
        def __get__(self, *owner: object) -> Any:
            return _async_copy.get(super().__get__(*owner))

    knob.__class__ = Knob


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
