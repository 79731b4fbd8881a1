"""Two steps that Numba takes for any function, and that the kernels can do without. Both delay the first answer."""

from contextlib import suppress
from typing import Any

from numba.core.caching import FunctionCache
from numba.core.codegen import JITCodeLibrary
from numba.core.compiler import Compiler


class KernelCache(FunctionCache):  # type: ignore[misc]
    """Loads a kernel without setting up the compiler, which imports SciPy, or the allocator, which no kernel calls."""

    def load_overload(self, signature: Any, context: Any) -> Any:
        with suppress(OSError):
            return self._load_overload(signature, context)


class _LinkedOnly(JITCodeLibrary):  # type: ignore[misc]
    def _optimize_final_module(self) -> None:
        """Set the code aside for callers to link in, and leave LLVM no function to make machine code for."""
        self._finalized = True
        self._get_module_for_linking()
        for function in self._final_module.functions:
            if not function.is_declaration:
                function.linkage = "available_externally"


class HelperCompiler(Compiler):  # type: ignore[misc]
    """Leaves optimising a helper to the kernels that call it, each of which would do so again."""

    def compile_extra(self, function: Any) -> Any:
        self.state.library = _LinkedOnly(self.state.targetctx.codegen(), function.__qualname__)
        return super().compile_extra(function)
