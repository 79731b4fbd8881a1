"""Stand-ins for the C++ vectors and pointers that Faiss's SWIG bindings show to Python."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from sluicedb.faiss.common.arguments import Value, integer
from sluicedb.faiss.common.errors import FaissError


class StdVector:
    """A read-only `std::vector`. It follows its owner's changes, because it calls `read` for the values each time."""

    def __init__(self, read: Callable[[], NDArray[Any]]) -> None:
        self._read = read

    def size(self) -> int:
        """The number of elements."""
        return self._read().size

    def at(self, position: int) -> int | float:
        """The element at a position. Raises RuntimeError if there is none."""
        values = self._read().reshape(-1)
        if not 0 <= integer(position, "position") < len(values):
            raise FaissError(f"position {position} is out of range for a vector of {len(values)}")
        element: int | float = values[position].item()
        return element

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> NDArray[Any]:
        return np.array(self._read().reshape(-1), dtype)


class SwigPointer:
    """An object's `this`, through which programs hand ownership to C++. Python owns everything here, so it is inert."""

    def disown(self) -> None:
        """Has no effect."""

    acquire = disown

    def own(self, owned: bool = True) -> bool:
        """Has no effect, and says that Python owns the object."""
        return True


def vector_to_array(vector: StdVector) -> NDArray[Any]:
    """Copy a C++ vector into an array.

    Parameters
    ----------
    vector : StdVector
        Such as an id map's `id_map`, or a product quantizer's `centroids`.

    Returns
    -------
    ndarray of shape (vector.size(),)
    """
    return np.asarray(vector)


def swig_ptr(array: Value) -> Value:
    """Stand for a pointer to an array's data.

    Parameters
    ----------
    array : array

    Returns
    -------
    array
        The same object, since every call that takes a pointer in Faiss takes the array here.
    """
    return array
