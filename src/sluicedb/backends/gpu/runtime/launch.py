"""Compile kernels from their annotations, and launch them with raw addresses that are passed by name.

Triton's own launcher inspects every argument on every call, which takes longer than a small search's kernels, and it
recompiles for lengths that are 1 or a multiple of 16. Here a kernel varies only by its constants and pointer types, so
the same description also compiles it for a GPU that is not present.

Arguments that belong together form a group: a NamedTuple whose annotations give each field's type, and whose comments
give each array's shape. The host fills a group with addresses and numbers, and the kernel reads the same fields::

    class Matrix(NamedTuple):
        items: Pointer  # [rows, width]
        width: Long

    @kernel(unaligned=("matrix.items",))
    def first_column(matrix: Matrix, out: F32, ROWS: tl.constexpr) -> None:
        row = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
        tl.store(out + row, tl.load(matrix.items + row * matrix.width))

    launch = first_column.variant(items="float16", ROWS=64).bind(programs)
    launch(stream, matrix=Matrix(items=x.data_ptr(), width=x.shape[1]), out=out.data_ptr())

A missing or unknown argument, or a group of the wrong class, raises TypeError. Making a group costs about as much as
passing twenty arguments, so a frequent launch reuses its groups, or gives those that never change to `Variant.bind`.

A module that defines kernels or groups needs `from __future__ import annotations`. A kernel's groups hold no constants
and no other groups, and no field is named `values`, `type`, `count` or `index`, which tuples already have. Device
functions may take, build and return any NamedTuple, but Triton has no `_replace`.
"""

import functools
import inspect
import threading
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, TypeAlias, TypeVar, cast, get_type_hints

import torch
import triton
import triton.language as tl

from sluicedb.backends.gpu.runtime import triton_internals, vendors
from sluicedb.backends.gpu.runtime.triton_internals import INTERPRETED as INTERPRETED
from sluicedb.backends.gpu.runtime.triton_internals import Runner
from sluicedb.backends.gpu.runtime.triton_internals import current_stream as current_stream
from sluicedb.core import bounds
from sluicedb.core.cgroups import usable_cores

Function = TypeVar("Function", bound=Callable[..., Any])
Jit = Callable[[Callable[..., None]], Any]
Launch = Callable[..., None]  # takes a stream and then, by name, the kernel's arguments other than its constants

# The annotations of a kernel's parameters and of a group's fields.
Pointer: TypeAlias = tl.tensor  # to items whose dtype `Kernel.variant` is given, under this parameter's or field's name
F32: TypeAlias = tl.tensor  # a pointer to float32, and so on
F64: TypeAlias = tl.tensor
I8: TypeAlias = tl.tensor
I16: TypeAlias = tl.tensor
I32: TypeAlias = tl.tensor
I64: TypeAlias = tl.tensor
U8: TypeAlias = tl.tensor
Int: TypeAlias = tl.tensor  # an int32
Long: TypeAlias = tl.tensor  # an int64, as is an `int` in a NamedTuple that the CPU backend shares
AlignedLong: TypeAlias = tl.tensor  # an int64 that is a multiple of 16
Real: TypeAlias = tl.tensor  # a float64
Tile: TypeAlias = tl.tensor  # any value in a device function

TYPES = {"F32": "*fp32", "F64": "*fp64", "I8": "*i8", "I16": "*i16", "I32": "*i32", "I64": "*i64", "U8": "*u8"}
TYPES |= {"Int": "i32", "Long": "i64", "AlignedLong": "i64", "Real": "fp64", "int": "i64", "tl.constexpr": "constexpr"}
POINTER_TYPES = {"float16": "*fp16", "bfloat16": "*bf16", "float32": "*fp32", "float64": "*fp64"}
POINTER_TYPES |= {"int8": "*i8", "uint8": "*u8", "int16": "*i16", "int32": "*i32", "int64": "*i64"}
RESERVED_FIELDS = {"values", "type"}  # attributes of Triton's own tuples, which would hide fields of these names
MOST_COMPILERS = 16

_loading = threading.Lock()
_LOADED: dict[tuple["Variant", int], Any] = {}  # the compiled kernel of each variant on each device


def device_function(function: Function) -> Function:
    """Mark a function that kernels call. This is `triton.jit`, but type checkers still see the signature."""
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


@device_function
def _sqrt(value: Tile) -> Tile:
    return tl.sqrt(value)


# The formulas of `core.bounds`, as device functions. Triton evaluates annotations, and takes only its own types there.
formulas = bounds.compiled(
    triton.jit, tl=tl, floor=_floor, maximum=_maximum, minimum=_minimum, sqrt=_sqrt, Number=Tile, bool=Tile
)


class Kernel:
    """A Triton kernel, with what its annotations say of its parameters. See `kernel`."""

    def __init__(
        self, function: Callable[..., None], unaligned: tuple[str, ...], fused: bool, direct_loads: bool, jit: Jit
    ) -> None:
        self.name, self.jit = function.__name__, jit(function)
        self.unaligned, self.fused, self.direct_loads = unaligned, fused, direct_loads
        self.kinds = _annotations(function)
        self.constants = [name for name, kind in self.kinds.items() if kind == "tl.constexpr"]
        self.groups = {name: hint for name, hint in get_type_hints(function).items() if hasattr(hint, "_fields")}
        self.aligned: list[tuple[int, ...]] = []  # the positions of the arguments that are multiples of 16
        names = set(self.kinds)
        for at, (name, annotation) in enumerate(self.kinds.items()):
            fields = _annotations(self.groups[name]) if name in self.groups else {"": annotation}
            for within, (field, kind) in enumerate(fields.items()):
                names.add(path := f"{name}.{field}" if field else name)
                if field in RESERVED_FIELDS or kind not in (*TYPES, "Pointer") or (field and kind == "tl.constexpr"):
                    raise TypeError(f"the kernel {self.name} cannot take `{path}: {kind}`")
                pointer = kind == "Pointer" or TYPES[kind].startswith("*")
                if kind == "AlignedLong" or (pointer and name not in unaligned and path not in unaligned):
                    self.aligned.append((at, within) if field else (at,))
        if unknown := set(unaligned) - names:
            raise TypeError(f"the kernel {self.name} has no {sorted(unknown)} to take as unaligned")

    def variant(self, *, warps: int = 4, stages: int = 1, registers: int | None = None, **choices: Any) -> "Variant":
        """Choose the value of each constant, and the name of the dtype that each `Pointer` points to."""
        return Variant(self, warps, stages, registers, tuple(choices.items()))


def kernel(
    *, unaligned: tuple[str, ...] = (), fused: bool = False, direct_loads: bool = False, jit: Jit = triton.jit
) -> Callable[[Callable[..., None]], Kernel]:
    """Mark a function as a kernel.

    Pointers are taken to be 16-byte aligned unless `unaligned` names them: as "parameter", as "group.field" or, for
    all of a group's, as "group". Multiplies and adds are rounded separately unless `fused`. With `direct_loads`,
    the AMD GPUs that can do so load the operands of a loop's dots straight into shared memory. A kernel that is written
    in Gluon passes that language's `jit`.
    """
    return lambda function: Kernel(function, unaligned, fused, direct_loads, jit)


def _annotations(owner: Callable[..., Any]) -> dict[str, str]:
    """The text of the annotation of each parameter of a function, or of each field of a NamedTuple."""
    kinds = {name: kind for name, kind in inspect.get_annotations(owner).items() if name != "return"}
    return {name: "int" if kind is int else getattr(kind, "__forward_arg__", kind) for name, kind in kinds.items()}


@functools.cache
def _launch_maker(kernel: Kernel, header_size: int) -> Callable[..., Launch]:
    """A function that makes a kernel's `Launch`, given a runner's `run`, its header and the kernel's constants.

    The launch is generated from text, as a dataclass's `__init__` is, so that it has the kernel's own parameters.
    Python then matches arguments by name, and no list or dict is built on the way to the driver.
    """
    header = [f"_header{at}" for at in range(header_size)]
    parameters = [name for name in kernel.kinds if name not in kernel.constants]
    passed = [f"{name}[:]" if name in kernel.groups else name for name in kernel.kinds]  # plain tuples unpack sooner
    lines = [
        f"def make({', '.join(['_run', *header, *kernel.constants])}):",
        f"    def {kernel.name}(_stream, /, *, {', '.join(parameters)}):",
        *(
            f"        if {name}.__class__ is not _{name}_class: "
            f"raise TypeError('{kernel.name}() takes a {group.__name__} as {name}, not ' + repr({name}))"
            for name, group in kernel.groups.items()
        ),
        f"        _run({', '.join(['_stream', *header, *passed])})",
        f"    return {kernel.name}",
    ]
    scope = {f"_{name}_class": group for name, group in kernel.groups.items()}
    exec("\n".join(lines), scope)
    return cast(Callable[..., Launch], scope["make"])


@dataclass(frozen=True)
class Variant:
    """A kernel with its constants, pointer types and compiler options chosen. Each variant is compiled once."""

    kernel: Kernel
    warps: int
    stages: int
    registers: int | None  # the most for each thread. Of Triton's compilers, only NVIDIA's takes such a limit
    choices: tuple[tuple[str, Any], ...]

    @functools.cached_property
    def constants(self) -> dict[str, Any]:
        choices = dict(self.choices)
        return {name: choices[name] for name in self.kernel.constants}

    @property
    def signature(self) -> dict[str, Any]:
        """Triton's name for the type of each parameter. For a group, it is such a group of names."""
        choices, groups = dict(self.choices), self.kernel.groups

        def type_of(name: str, kind: str) -> str:
            return POINTER_TYPES[choices[name]] if kind == "Pointer" else TYPES[kind]

        return {
            name: groups[name](*(type_of(*field) for field in _annotations(groups[name]).items()))
            if name in groups
            else type_of(name, kind)
            for name, kind in self.kernel.kinds.items()
        }

    def compile(self, target: Any = None) -> Any:
        """Compile for one of Triton's `GPUTarget`s, or for the current device."""
        target = target or triton_internals.current_target()
        options = {"num_warps": self.warps, "num_stages": self.stages, "enable_fp_fusion": self.kernel.fused}
        if self.registers and target.backend == "cuda":
            options["maxnreg"] = self.registers
        source = triton_internals.ast_source(self.kernel.jit, self.signature, self.constants, self.kernel.aligned)
        if target.backend == "hip":
            direct = self.kernel.direct_loads and vendors.dots_load_directly(target.arch)
            return triton_internals.compile_for_amd(source, target, options, direct)
        return triton.compile(source, target=target, options=options)

    def runner(self, grid: tuple[int, ...]) -> Runner:
        """What starts this variant on the current device, or in the interpreter."""
        if INTERPRETED:
            from sluicedb.backends.gpu.runtime import interpreter

            dtypes = {pointer: dtype for dtype, pointer in POINTER_TYPES.items()}
            return Runner(lambda _, *values: interpreter.launch(self.kernel.jit, grid, self.signature, dtypes, values))
        key = self, torch.cuda.current_device()
        if key not in _LOADED:
            with _loading:
                _load(*key)
        return triton_internals.runner(_LOADED[key], grid)

    def bind(self, *grid: int, **fixed: Any) -> Launch:
        """Prepare to launch a grid of programs on the current device. Launches may leave out the `fixed` arguments."""
        if unknown := [name for name in fixed if name not in self.kernel.kinds or name in self.kernel.constants]:
            raise TypeError(f"the kernel {self.kernel.name} has no arguments named {unknown}")
        run, header = self.runner(grid)
        launch = _launch_maker(self.kernel, len(header))(run, *header, **self.constants)
        launch.__kwdefaults__ = fixed
        return launch


def _load(variant: Variant, device: int) -> None:
    if (variant, device) not in _LOADED:
        with torch.cuda.device(device):
            compiled = variant.compile()
            triton_internals.runner(compiled, (1,))
        _LOADED[variant, device] = compiled


def load_ahead(needed: Iterable[Variant], likely: Iterable[Variant]) -> None:
    """If any needed variant is missing, compile those and the likely ones side by side, for the current device.

    A variant that fails here, or is not reached, is compiled when it is bound, and raises its error then.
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
