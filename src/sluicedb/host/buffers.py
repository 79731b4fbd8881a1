"""Allocate and convert host arrays into the forms that the CPU kernels are compiled for.

Numba compiles a kernel again for each combination of dtype, layout and writeability, so callers convert first.
"""

import ctypes
import math
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from sluicedb.core.arrays import Array, to_numpy
from sluicedb.core.memory import require
from sluicedb.core.sizes import cdiv

CACHE_LINE = 64  # bytes
FLOAT32, INT64 = np.dtype(np.float32), np.dtype(np.int64)  # NumPy handles a dtype faster than a scalar type


def padded_dim(dim: int) -> int:
    """The length of a scratch row for `dim` components. Kernels write whole strides of 32, without bounds checks."""
    return cdiv(dim, 32) * 32


def empty_aligned(shape: tuple[int, ...], dtype: np.dtype[Any]) -> NDArray[Any]:
    """An uninitialised array that starts on a cache line."""
    raw = np.empty(math.prod(shape) * dtype.itemsize + CACHE_LINE, np.uint8)
    skip = -ctypes.addressof(ctypes.c_char.from_buffer(raw.data)) % CACHE_LINE  # quicker than `raw.ctypes`
    return np.ndarray(shape, dtype, raw, skip)


def as_numba_dtype(vectors: NDArray[Any]) -> NDArray[Any]:
    """View float16 as uint16 and bfloat16 as int16, because Numba has no 16-bit floats on the CPU."""
    return vectors if vectors.itemsize != 2 else vectors.view(np.uint16 if vectors.dtype == np.float16 else np.int16)


def as_float32(queries: Array) -> NDArray[np.float32]:
    """A float32, contiguous and writeable array. It is a copy only if it has to be."""
    array = to_numpy(queries)
    if array.dtype == FLOAT32 and array.flags.carray:
        return array
    with np.errstate(all="ignore"):
        return np.array(array, np.float32, order="C")


def as_contiguous(array: Array) -> Array:
    """A C-ordered, aligned NumPy array in the machine's byte order. It is a copy only if it has to be."""
    array = to_numpy(array)
    if (flags := array.flags).c_contiguous and flags.aligned and array.dtype.isnative:
        return array
    require(array.nbytes, "a contiguous copy of the input", "pass a part of it at a time")
    return np.array(array, array.dtype.newbyteorder("="), order="C")


def as_read_only(array: NDArray[Any], dtype: DTypeLike | None = None) -> NDArray[Any]:
    """A read-only, contiguous and aligned view of an array, or a copy if no view would be."""
    view = np.ascontiguousarray(array, dtype).view()
    if not view.flags.aligned:
        view = view.copy()
    view.setflags(write=False)
    return view
