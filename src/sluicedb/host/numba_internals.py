"""Every use of Numba's private internals. `jit` imports this module only for the versions that it was tested with.

The two functions here stand in for `numba.njit`. They turn off reference counting, which slows kernels that run on
several threads, and skip two steps of Numba's that delay the first answer.
"""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

import numba
from numba.core.caching import FunctionCache
from numba.core.codegen import JITCodeLibrary
from numba.core.compiler import Compiler

# Kernels allocate nothing, so they can do without the reference counts of Numba's runtime (NRT).
PRIVATE_OPTIONS = {"_nrt": False, "no_cfunc_wrapper": True}


class _KernelCache(FunctionCache):  # type: ignore[misc]
    """Loads a kernel without setting up the compiler, which imports SciPy, or the allocator, which no kernel calls."""

    def load_overload(self, signature: Any, context: Any) -> Any:
        with suppress(OSError):
            return self._load_overload(signature, context)


class _LinkOnlyLibrary(JITCodeLibrary):  # type: ignore[misc]
    """Keeps a helper's code for its callers to link in, and leaves LLVM no function to make machine code for."""

    def _optimize_final_module(self) -> None:
        self._finalized = True
        self._get_module_for_linking()
        for function in self._final_module.functions:
            if not function.is_declaration:
                function.linkage = "available_externally"


class _HelperCompiler(Compiler):  # type: ignore[misc]
    """Does not optimise a helper by itself, since each kernel that calls the helper optimises it again."""

    def compile_extra(self, function: Any) -> Any:
        self.state.library = _LinkOnlyLibrary(self.state.targetctx.codegen(), function.__qualname__)
        return super().compile_extra(function)


def compile_kernel(function: Callable[..., Any], cache: bool, **options: object) -> Any:
    """Like `numba.njit`, this raises RuntimeError if `cache` is set and no folder for the cache can be written."""
    dispatcher = numba.njit(function, **PRIVATE_OPTIONS, **options)
    if cache:
        dispatcher._cache = _KernelCache(function)
    return dispatcher


def compile_helper(function: Callable[..., Any], **options: object) -> Any:
    """Like `numba.njit`, for a function that Python never calls."""
    return numba.njit(function, no_cpython_wrapper=True, pipeline_class=_HelperCompiler, **PRIVATE_OPTIONS, **options)
