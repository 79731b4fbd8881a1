"""Compile kernels from their annotations and launch them with raw addresses.

Triton's own launcher inspects every argument on every call, which takes longer than a small search's kernels, and it
recompiles for lengths that are 1 or a multiple of 16. Here a kernel varies only by its constants and pointer types, so
the same description also compiles it for a GPU that is not present.
"""

import inspect
import threading
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, TypeAlias, TypeVar, cast

import torch
import triton
import triton.language as tl

from sluicedb.backends.gpu.runtime.vendors import register_cap
from sluicedb.core import bounds
from sluicedb.core.cgroups import usable_cores

Function = TypeVar("Function", bound=Callable[..., Any])
Launch = Callable[..., None]  # takes a stream, then the kernel's arguments up to its constants

# The annotations of a kernel's parameters. A `Pointer` gets its element type by name from `Kernel.variant`.
Tile: TypeAlias = tl.tensor
Pointer: TypeAlias = tl.tensor
F32: TypeAlias = tl.tensor
F64: TypeAlias = tl.tensor
I8: TypeAlias = tl.tensor
I32: TypeAlias = tl.tensor
I64: TypeAlias = tl.tensor
U8: TypeAlias = tl.tensor
Int: TypeAlias = tl.tensor
Long: TypeAlias = tl.tensor
Real: TypeAlias = tl.tensor
Groups: TypeAlias = tl.tensor
TYPES = {"F32": "*fp32", "F64": "*fp64", "I8": "*i8", "I32": "*i32", "I64": "*i64", "U8": "*u8"}
TYPES |= {"Int": "i32", "Long": "i64", "Real": "fp64", "Groups": "i64"}  # `Groups` is a multiple of 16
ELEMENTS = {"float16": "fp16", "bfloat16": "bf16", "float32": "fp32", "float64": "fp64"}
ELEMENTS |= {"int8": "i8", "uint8": "u8", "int16": "i16", "int32": "i32", "int64": "i64"}

INTERPRETED: bool = triton.knobs.runtime.interpret
_loading = threading.Lock()
_LOADED: dict[tuple["Variant", int], tuple[Any, tuple[Any, ...]]] = {}  # by device: the kernel and its constants
MOST_COMPILERS = 16


def device_function(function: Function) -> Function:
    return cast(Function, triton.jit(function))


# The interpreter replaces the functions of `tl` as it runs, so these look them up late.
@device_function
def _floor(value: Tile) -> Tile:
    return tl.floor(value)


@device_function
def _maximum(left: Tile, right: Tile) -> Tile:
    return tl.maximum(left, right)


@device_function
def _minimum(left: Tile, right: Tile) -> Tile:
    return tl.minimum(left, right)


# Triton evaluates annotations, and takes only its own types there.
formulas = bounds.compiled(triton.jit, tl=tl, floor=_floor, maximum=_maximum, minimum=_minimum, Number=Tile, bool=Tile)


class Kernel:
    def __init__(self, function: Callable[..., None], unaligned: tuple[str, ...], fused: bool) -> None:
        self.jit, self.unaligned, self.fused = triton.jit(function), unaligned, fused
        self.kinds = {name: str(kind) for name, kind in inspect.get_annotations(function).items() if name != "return"}

    def variant(self, *, warps: int = 4, stages: int = 1, registers: int | None = None, **choices: Any) -> "Variant":
        """`choices` gives each constant's value, and the dtype's name for each `Pointer`."""
        return Variant(self, warps, stages, registers, tuple(choices.items()))


def kernel(*, unaligned: tuple[str, ...] = (), fused: bool = False) -> Callable[[Callable[..., None]], Kernel]:
    """Pointers are taken to be 16-byte aligned unless named. Multiplies and adds stay apart unless `fused`."""
    return lambda function: Kernel(function, unaligned, fused)


@dataclass(frozen=True)
class Variant:
    kernel: Kernel
    warps: int
    stages: int
    registers: int | None  # the most for each thread, where the compiler takes such a limit
    choices: tuple[tuple[str, Any], ...]

    @property
    def constants(self) -> dict[str, Any]:
        choices = dict(self.choices)
        return {name: choices[name] for name, kind in self.kernel.kinds.items() if kind == "tl.constexpr"}

    @property
    def signature(self) -> dict[str, str]:
        choices = dict(self.choices)
        return {
            name: "*" + ELEMENTS[choices[name]] if kind == "Pointer" else TYPES.get(kind, "constexpr")
            for name, kind in self.kernel.kinds.items()
        }

    def compile(self, target: Any = None) -> Any:
        """For a `GPUTarget`, or for the current device."""
        kernel, signature = self.kernel, self.signature
        target = target or triton.runtime.driver.active.get_current_target()
        hints = {
            (position,): [["tt.divisibility", 16]]
            for position, (name, kind) in enumerate(kernel.kinds.items())
            if kind == "Groups" or (signature[name].startswith("*") and name not in kernel.unaligned)
        }
        options = {"num_warps": self.warps, "num_stages": self.stages, "enable_fp_fusion": kernel.fused}
        options |= register_cap(target.backend, self.registers)
        source = triton.compiler.ASTSource(kernel.jit, signature, self.constants, hints)
        return triton.compile(source, target=target, options=options)

    def bind(self, *grid: int) -> Launch:
        """Ready to launch on the current device."""
        if INTERPRETED:
            return self._interpreted(grid)
        key = self, torch.cuda.current_device()
        if key not in _LOADED:
            with _loading:
                _load(*key)
        compiled, constants = _LOADED[key]
        # What `compiled[grid]` does, less the profilers' hooks, which would double its cost.
        run, (x, y, z) = compiled.run, (*grid, 1, 1)[:3]
        function, metadata = compiled.function, compiled.packed_metadata
        return lambda stream, *values: run(x, y, z, stream, function, metadata, None, None, None, *values, *constants)

    def _interpreted(self, grid: tuple[int, ...]) -> Launch:
        from sluicedb.backends.gpu.runtime import interpreter

        dtypes = {"*" + short: name for name, short in ELEMENTS.items()}

        def run(_: int, *arguments: Any) -> None:
            pointed_to = [dtypes.get(kind) for kind in self.signature.values() if kind != "constexpr"]
            interpreter.launch(self.kernel.jit, grid, pointed_to, self.constants, *arguments)

        return run


def _load(variant: Variant, device: int) -> None:
    if (variant, device) not in _LOADED:
        with torch.cuda.device(device):
            compiled = variant.compile()
            compiled.run  # noqa: B018 - loads it
        _LOADED[variant, device] = compiled, tuple(variant.constants.values())


def load_ahead(needed: Iterable[Variant], likely: Iterable[Variant]) -> None:
    """If any needed variant is missing, compile those and the likely ones side by side, for the current device.

    One that is left over is compiled, or raises its error, when it is bound.
    """
    if INTERPRETED:
        return
    device = torch.cuda.current_device()
    if missing := [variant for variant in needed if (variant, device) not in _LOADED]:
        with _loading:
            pool = ThreadPoolExecutor(min(usable_cores(), MOST_COMPILERS))
            try:
                with suppress(RuntimeError):  # no thread starts once the main one has returned
                    wait([pool.submit(_load, variant, device) for variant in dict.fromkeys([*missing, *likely])])
            finally:
                pool.shutdown(cancel_futures=True)


def current_stream(device: torch.device) -> int:
    return 0 if INTERPRETED else int(triton.runtime.driver.active.get_current_stream(device.index))
