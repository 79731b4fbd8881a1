"""Run kernels in Triton's interpreter, which works on the host's memory and needs no GPU.

Importing this module also corrects two faults in the interpreters of older Triton releases.
"""

import ctypes
import threading
from typing import Any

import numpy as np
import torch
import triton
import triton.language as tl
from triton.runtime import interpreter

from sluicedb.host.versions import release

_lock = threading.Lock()  # the interpreter keeps its state in globals
_NOWHERE = ctypes.c_int64()  # stands for an empty tensor, whose address is 0, as the interpreter touches every argument


def launch(
    jit: Any, grid: tuple[int, ...], signature: dict[str, Any], dtypes: dict[str, str], arguments: tuple[Any, ...]
) -> None:
    """Run a kernel. The interpreter takes tensors for addresses, so `dtypes` names the dtype of each pointer type."""

    def convert(kind: Any, value: Any) -> Any:
        if isinstance(kind, tuple):
            return type(kind)(*map(convert, kind, value))
        if kind not in dtypes:
            return value
        memory = (ctypes.c_byte * 8).from_address(value or ctypes.addressof(_NOWHERE))
        return torch.frombuffer(memory, dtype=getattr(torch, dtypes[kind]))

    with _lock, np.errstate(all="ignore"):
        jit[grid](*map(convert, signature.values(), arguments))


def _patch_tensor(tensor: Any, scope: Any) -> None:
    """Let a scalar be a loop's bound. Triton 3.6 keeps it in an array of one item, which NumPy 2.4 will not convert."""
    _patch_tensor_as_released(tensor, scope)
    scope.set_attr(tensor, "__index__", lambda self: int(self.handle.data.item()))


if release(triton.__version__) < (3, 9):  # these take every `tl.condition` for true, and so loop for ever
    tl.condition.__bool__ = lambda self: bool(self.condition)
if release(triton.__version__) < (3, 7):
    _patch_tensor_as_released, interpreter._patch_lang_tensor = interpreter._patch_lang_tensor, _patch_tensor
