"""Run kernels in Triton's interpreter, which works on the host's memory and needs no GPU."""

import ctypes
import threading
from collections.abc import Sequence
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
    kernel: Any, grid: tuple[int, ...], pointed_to: Sequence[str | None], constants: dict[str, Any], *arguments: Any
) -> None:
    """Run a kernel. `pointed_to` has the name of a dtype for each argument that is an address, and None for others."""
    values = [
        _tensor_at(value or ctypes.addressof(_NOWHERE), dtype) if dtype else value
        for dtype, value in zip(pointed_to, arguments, strict=True)
    ]
    with _lock, np.errstate(all="ignore"):
        kernel[grid](*values, **constants)


def _tensor_at(address: int, dtype: str) -> torch.Tensor:
    return torch.frombuffer((ctypes.c_byte * 8).from_address(address), dtype=getattr(torch, dtype))


def _patch_tensor(tensor: Any, scope: Any) -> None:
    """As Triton 3.6 does, but its loop bounds are arrays of one item, which NumPy 2.4 will not take for integers."""
    _patch_tensor_as_released(tensor, scope)
    scope.set_attr(tensor, "__index__", lambda self: int(self.handle.data.item()))


if release(triton.__version__) < (3, 9):  # which takes every `tl.condition` for true, and so loops for ever
    tl.condition.__bool__ = lambda self: bool(self.condition)
if release(triton.__version__) < (3, 7):
    _patch_tensor_as_released, interpreter._patch_lang_tensor = interpreter._patch_lang_tensor, _patch_tensor
