"""Stand-ins for Faiss's C++ vectors and pointers, and `normalize_L2`."""

import sys
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from sluicedb.arrays import Array, dtype_name, is_tensor
from sluicedb.backends.cpu.memory import as_float32
from sluicedb.backends.cpu.normalise import normalise
from sluicedb.faiss import arguments

Value = TypeVar("Value")


class Vector:
    """A read-only `std::vector`."""

    def __init__(self, values: NDArray[Any]) -> None:
        self._values = values.reshape(-1)

    def size(self) -> int:
        return len(self._values)

    def at(self, position: int) -> Any:
        if not 0 <= position < len(self._values):
            raise RuntimeError(f"position {position} is out of range for a vector of {len(self._values)}")
        return self._values[position].item()

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> NDArray[Any]:
        return np.array(self._values, dtype)


def vector_to_array(vector: Vector) -> NDArray[Any]:
    return np.asarray(vector)


def swig_ptr(array: Value) -> Value:
    """The array itself."""
    return array


def normalize_L2(x: Array) -> None:
    """Scale each row of a float32 array to length 1, in place. Zero rows stay zero."""
    if is_tensor(x) and dtype_name(x.dtype) == "float32":
        arguments.matrix(x, None)
        norms = x.norm(dim=1, keepdim=True, dtype=sys.modules["torch"].float64)
        x.div_(norms.masked_fill_(~(norms > 0), 1))
    elif isinstance(x, np.ndarray) and x.dtype == np.float32:
        rows = as_float32(arguments.matrix(x, None))
        normalise(rows)
        if not x.flags.carray:
            x[...] = rows
    else:
        got = dtype_name(x.dtype) if hasattr(x, "dtype") else type(x).__name__
        raise TypeError(f"normalize_L2 works in place, so x must be a float32 array, not {got}")
