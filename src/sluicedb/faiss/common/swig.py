"""Stand-ins for the C++ vectors and pointers that Faiss's SWIG bindings show to Python."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from sluicedb.core.arrays import as_array, to_numpy
from sluicedb.core.types import AnyArray
from sluicedb.faiss.common import errors
from sluicedb.faiss.common.arguments import Value, finite, integer, require_attribute


class StdVector:
    """A `std::vector`. It follows its owner's changes, because it calls `read` for the values each time.

    `write` replaces the values for `copy_array_to_vector`. Without it, the vector is read-only.
    """

    def __init__(self, read: Callable[[], NDArray[Any]], write: Callable[[NDArray[Any]], None] | None = None) -> None:
        self._read, self._write = read, write

    def size(self) -> int:
        """The number of elements."""
        return self._read().size

    def at(self, position: int) -> Any:
        """The element at a position. Raises RuntimeError if there is none."""
        values = self._read().reshape(-1)
        if not 0 <= integer(position, "position") < len(values):
            raise errors.FaissError(f"position {position} is out of range for a vector of {len(values)}")
        return values.item(position)

    def swap(self, other: "StdVector") -> None:
        """Exchange contents with a vector of the same type. Raises RuntimeError if either is read-only."""
        own = vector_to_array(self)
        copy_array_to_vector(vector_to_array(other), self)
        try:
            copy_array_to_vector(own, other)
        except BaseException:
            copy_array_to_vector(own, self)
            raise

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> NDArray[Any]:
        return np.array(self._read().reshape(-1), dtype)


def vector_of(objects: Sequence[object]) -> StdVector:
    """A read-only vector of Python objects."""
    return StdVector(lambda: np.fromiter(objects, object, len(objects)))


def vector_property(get: Callable[[Any], StdVector], doc: str) -> property:
    """A property that gives a vector. As in C++, assigning another to it copies that one's contents."""
    return property(get, lambda owner, other: copy_array_to_vector(vector_to_array(other), get(owner)), doc=doc)


def vector_field(name: str, doc: str) -> property:
    """A property that shows the float32 array in the attribute `name` as a vector that can be replaced."""

    def get(owner: object) -> StdVector:
        return StdVector(lambda: getattr(owner, name), lambda values: setattr(owner, name, finite(values, "a")))

    return vector_property(get, doc)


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


def copy_array_to_vector(a: AnyArray, v: StdVector) -> None:
    """Replace the contents of a C++ vector.

    Parameters
    ----------
    a : array of shape (n,)
        Of the vector's type.
    v : StdVector
        Such as a transform's `A`, a product quantizer's `centroids` or a `VectorIOReader`'s `data`.

    Raises
    ------
    RuntimeError
        If the vector is read-only, as `id_map` is, or cannot take these values.
    ValueError
        If `a` has another type or shape.
    """
    if (write := require_attribute(v, "_write", "v", "a vector of this module")._write) is None:
        raise errors.FaissError("this vector is read-only; give an id map its ids with add_with_ids")
    values, dtype = to_numpy(as_array(a, "a")), v._read().dtype
    if values.ndim != 1 or values.dtype != dtype:
        raise errors.ArgumentError(f"a must be one-dimensional {dtype}, not {values.dtype} of shape {values.shape}")
    write(values.copy())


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
