"""How the CPU kernels are compiled."""

import math
from collections.abc import Callable
from contextlib import suppress
from typing import Any, TypeVar, cast

import numba
from llvmlite import ir
from numba.core import cgutils

from sluicedb.core import bounds
from sluicedb.host import source_checksum

Function = TypeVar("Function", bound=Callable[..., Any])
Value = Any  # an LLVM value or type, or a Numba type

Integer = Any  # Numba compiles a function again for each literal, so callers pass some as np.int64

COSINE, DOT, L2 = range(3)  # positions in `checks.METRICS`

i1, i8, i16, i32, i64 = (ir.IntType(bits) for bits in (1, 8, 16, 32, 64))
f32, f64, Vector = ir.FloatType(), ir.DoubleType(), ir.VectorType

# Kernels allocate nothing, so they can do without Numba's reference counts, on which threads would contend.
OPTIONS = {"nogil": True, "error_model": "numpy", "_nrt": False, "no_cfunc_wrapper": True}

# The newest Numba whose internals `compiling` has run on. A mistake there can abort the process, so a later one takes
# its own, slower, steps.
NEWEST_TRIED = (0, 68)

if numba.version_info.short <= NEWEST_TRIED:
    from sluicedb.host.numba_internals import HelperCompiler, KernelCache
else:
    from numba.core.caching import FunctionCache as KernelCache  # type: ignore[no-redef]
    from numba.core.compiler import Compiler as HelperCompiler  # type: ignore[no-redef]


def kernel(function: Function) -> Function:
    """A function that Python calls. It is cached on disk.

    Numba checks only a kernel's own file before it trusts its cache, so the name carries a checksum of all the others.
    """
    function.__qualname__ += f"_{source_checksum.checksum(function.__module__)}"
    compiled = numba.njit(**OPTIONS)(function)
    with suppress(RuntimeError):  # neither the package's folder nor the user's cache can be written
        compiled._cache = KernelCache(function)
    return cast(Function, compiled)


def helper(function: Function, **options: Any) -> Function:
    """A function that only kernels call."""
    compiled = numba.njit(no_cpython_wrapper=True, pipeline_class=HelperCompiler, **OPTIONS, **options)(function)
    return cast(Function, compiled)


def inlined_helper(function: Function) -> Function:
    """A large helper in a hot loop. A call would pass seven words for each of its arrays."""
    return helper(function, forceinline=True)


def loose_helper(function: Function) -> Function:
    """A helper whose float64 sums may be reordered, and so vectorised. The bounds allow for any order.

    It must not use `**`: Numba compiles that once for the whole process, with the flags of whoever asks first.
    """
    return helper(function, fastmath={"reassoc", "nnan", "nsz"})


def intrinsic(function: Callable[..., Any]) -> Any:
    """A function that returns a signature and a generator of LLVM code."""
    return numba.extending.intrinsic(prefer_literal=True)(function)


def call(builder: Value, name: str, result: Value, *arguments: Value) -> Value:
    kind = ir.FunctionType(result, [argument.type for argument in arguments])
    return builder.call(cgutils.get_or_insert_function(builder.module, kind, name), arguments)


def splat(builder: Value, value: Value, lanes: int) -> Value:
    first = builder.insert_element(Vector(value.type, lanes)(None), value, i32(0))
    return builder.shuffle_vector(first, first, Vector(i32, lanes)(None))


def filled(kind: Value, value: float) -> Value:
    return kind([value] * kind.count)


class Addresses:
    """Loads and stores of any LLVM type at a position in a Numba array. Missing indices are zero."""

    def __init__(self, context: Value, builder: Value, kind: Value, array: Value) -> None:
        self._builder, self._array = builder, context.make_array(kind)(context, builder, array)
        self._strides = cgutils.unpack_tuple(builder, self._array.strides)
        self._strides[-1] = i64(context.get_abi_sizeof(context.get_data_type(kind.dtype)))
        self.shape = cgutils.unpack_tuple(builder, self._array.shape)

    def at(self, kind: Value, *index: Value, skip: int = 0) -> Value:
        builder = self._builder
        offset = i64(skip)
        for position, stride in zip(index, self._strides, strict=False):
            offset = builder.add(offset, builder.mul(i64(position) if isinstance(position, int) else position, stride))
        start = builder.bitcast(self._array.data, i8.as_pointer())
        return builder.bitcast(builder.gep(start, [offset]), kind.as_pointer())

    def load(self, kind: Value, *index: Value, skip: int = 0) -> Value:
        return self._builder.load(self.at(kind, *index, skip=skip), align=1)

    def load_where(self, live: Value, kind: Value, *index: Value) -> Value:
        """A vector, with zeros for the lanes that are not live. Those are not read."""
        name = f"llvm.masked.load.v{kind.count}{kind.element.intrinsic_name}.p0"
        return call(self._builder, name, kind, self.at(kind, *index), i32(1), live, kind(None))

    def store(self, value: Value, *index: Value, skip: int = 0) -> None:
        self._builder.store(value, self.at(value.type, *index, skip=skip), align=1)


@intrinsic
def _floor(_: Value, value: Value) -> Value:
    def generate(context: Value, builder: Value, signature: Value, arguments: Value) -> Value:
        return call(builder, "llvm.floor.f64", f64, arguments[0])

    return numba.float64(numba.float64), generate


formulas = bounds.compiled(helper, floor=_floor, maximum=max, minimum=min, sqrt=math.sqrt)
