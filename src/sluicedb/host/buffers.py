"""Host memory for the kernels."""

import ctypes
import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from sluicedb.core.arrays import Array, to_numpy

LINE = 64
FLOAT32, INT64 = np.dtype(np.float32), np.dtype(np.int64)  # NumPy takes these sooner than the types


def padded_dim(dim: int) -> int:
    """The room that a row needs in a kernel's buffer. They write whole strides of 32 components, unchecked."""
    return -(-dim // 32) * 32


def aligned(shape: tuple[int, ...], dtype: np.dtype[Any]) -> NDArray[Any]:
    """An uninitialised array that starts on a cache line."""
    size = math.prod(shape) * dtype.itemsize
    raw = np.empty(size + LINE, np.uint8)
    skip = -ctypes.addressof(ctypes.c_char.from_buffer(raw.data)) % LINE  # quicker than `raw.ctypes`
    return np.ndarray(shape, dtype, raw, skip)


def as_stored(vectors: NDArray[Any]) -> NDArray[Any]:
    """Vectors in a type that Numba takes: it has no 16-bit floats on the CPU."""
    return vectors if vectors.itemsize == 4 else vectors.view(np.uint16 if vectors.dtype == np.float16 else np.int16)


def as_float32(queries: Array) -> NDArray[np.float32]:
    """Queries as the kernels are compiled for them: float32, contiguous and writeable."""
    array = to_numpy(queries)
    if array.dtype == FLOAT32 and array.flags.carray:
        return array
    with np.errstate(all="ignore"):
        return np.array(array, np.float32, order="C")


def frozen(array: NDArray[Any], dtype: Any = None) -> NDArray[Any]:
    """A read-only, contiguous view or copy. Numba would compile a kernel again for arrays of any other kind."""
    view = np.ascontiguousarray(array, dtype).view()
    if not view.flags.aligned:
        view = view.copy()
    view.setflags(write=False)
    return view
