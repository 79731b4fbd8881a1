"""The decorators that compile CPU kernels with Numba.

A *kernel* is a compiled function that Python calls, and a *helper* is one that only compiled code calls. Neither may
allocate: the caller passes scratch in, and small arrays come from `intrinsics.stack_allocator`. Nor may they use `:=`,
which Numba fails to compile.
"""

import math
from collections.abc import Callable
from typing import Any, TypeVar, cast

import numba

from sluicedb.core import bounds
from sluicedb.host import source_checksum
from sluicedb.host.codegen import Builder, Float64, call, emitter, f64

Function = TypeVar("Function", bound=Callable[..., Any])

Integer = Any  # an int or np.int64; callers pass constants as the second, or Numba would compile again for each literal

# The fields of a NamedTuple, as a plain tuple. Numba takes about 0.1 microseconds for each field to recognise a
# NamedTuple, on every call. So where that matters, Python passes `tuple(group)` and the kernel calls `Group(*fields)`.
Fields = tuple[Any, ...]

COSINE, DOT, L2, HAMMING = range(4)  # the metrics as kernels take them: their positions in `checks.ALL_METRICS`

OPTIONS = {"nogil": True, "error_model": "numpy"}

# The newest Numba that `numba_internals` has been tested with. A mistake there can abort the process, so a later Numba
# is used only through its public options, and is slower.
NEWEST_TRIED = (0, 68)

if numba.version_info.short <= NEWEST_TRIED:
    from sluicedb.host.numba_internals import compile_helper, compile_kernel
else:
    compile_helper = compile_kernel = numba.njit


def kernel(function: Function) -> Function:
    """Compile a function that Python calls. It releases the GIL, and its machine code is cached on disk.

    Numba checks only a kernel's own file before it trusts its cache, so the kernel's name is given a checksum of every
    module that the file imports.
    """
    function.__qualname__ += f"_{source_checksum.checksum(function.__module__)}"
    try:
        return cast(Function, compile_kernel(function, cache=True, **OPTIONS))
    except RuntimeError:  # neither the package's folder nor the user's cache can be written
        return cast(Function, compile_kernel(function, cache=False, **OPTIONS))


def helper(function: Function, **options: object) -> Function:
    """Compile a function that only kernels and other helpers call."""
    return cast(Function, compile_helper(function, **OPTIONS, **options))


def inlined_helper(function: Function) -> Function:
    """Compile a helper that is always inlined. Use it in hot loops, where a call passes seven words for each array."""
    return helper(function, forceinline=True)


def fastmath_helper(function: Function) -> Function:
    """Compile a helper whose float64 sums may be reordered, and so vectorised. The bounds allow for any order.

    The helper must not use `**`: Numba compiles that once for the whole process, with the flags of whoever asks first.
    """
    return helper(function, fastmath={"reassoc", "nnan", "nsz"})


@emitter
def _floor(builder: Builder, value: Float64) -> Float64:
    return call(builder, "llvm.floor.f64", f64, value)


formulas = bounds.compiled(helper, floor=_floor, maximum=max, minimum=min, sqrt=math.sqrt)  # `core.bounds`, as helpers
