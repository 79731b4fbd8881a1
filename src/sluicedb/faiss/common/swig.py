"""Stand-ins for Faiss's C++ vectors and pointers."""

from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

Value = TypeVar("Value")


class Vector:
    """A read-only `std::vector`. It follows its owner's changes, because it calls `read` for the values each time."""

    def __init__(self, read: Callable[[], NDArray[Any]]) -> None:
        self._read = read

    @property
    def _values(self) -> NDArray[Any]:
        return self._read().reshape(-1)

    def size(self) -> int:
        return len(self._values)

    def at(self, position: int) -> Any:
        if not 0 <= position < len(self._values):
            raise RuntimeError(f"position {position} is out of range for a vector of {len(self._values)}")
        return self._values[position].item()

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> NDArray[Any]:
        return np.array(self._values, dtype)


class Pointer:
    """An object's `this`, through which programs hand over ownership. Here Python owns everything."""

    def disown(self) -> None:
        pass

    def acquire(self) -> None:
        pass

    def own(self, owned: bool = True) -> bool:
        return True


def vector_to_array(vector: Vector) -> NDArray[Any]:
    return np.asarray(vector)


def swig_ptr(array: Value) -> Value:
    """The array itself."""
    return array
