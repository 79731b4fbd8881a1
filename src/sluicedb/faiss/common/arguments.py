"""Check and convert the values that pass between a Faiss program and this module.

In order, these are constants, numbers and ids, vectors that no index can take, the arrays that a caller passes for
results, and the C++ vectors and pointers that Faiss's SWIG bindings show to Python.
"""

import numbers
import operator
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, TypeAlias, TypeVar

import numpy as np
from numpy.typing import DTypeLike, NDArray

from sluicedb.backends import choose
from sluicedb.backends.protocols.backend import Backend
from sluicedb.clustering.rows import float_rows, row_chunks, squared_norms
from sluicedb.core import bounds, checks
from sluicedb.core.arrays import Array, as_array, dtype_name, like, to_numpy
from sluicedb.core.errors import InputTypeError
from sluicedb.core.types import AnyArray, RowNumbers
from sluicedb.core.vectors import BadQuery, BadRow
from sluicedb.faiss.common import errors, unsupported
from sluicedb.host.buffers import as_float32

METRIC_INNER_PRODUCT = 0
METRIC_L2 = 1
METRIC_NAMES = {METRIC_INNER_PRODUCT: "dot", METRIC_L2: "l2"}  # what the rest of sluicedb calls them
OTHER_METRICS = {
    "METRIC_L1": 2, "METRIC_Linf": 3, "METRIC_Lp": 4, "METRIC_Canberra": 20, "METRIC_BrayCurtis": 21,
    "METRIC_JensenShannon": 22, "METRIC_Jaccard": 23, "METRIC_NaNEuclidean": 24, "METRIC_GOWER": 25,
}  # fmt: skip

Float32, Float16, UInt8, Int8 = range(4)  # the values of `numeric_type`

Value = TypeVar("Value")
Ids = NDArray[np.int64]
Flags = NDArray[np.bool_]
IdsLike: TypeAlias = RowNumbers


def metric_type(metric: int) -> int:
    """Check that `metric` is one of the two that this module has."""
    number = integer(metric, "metric", "METRIC_L2 or METRIC_INNER_PRODUCT")
    if number not in METRIC_NAMES:
        name = next((name for name, value in OTHER_METRICS.items() if value == number), f"metric {number}")
        raise unsupported.error(name, "METRIC_")
    return number


def check_numeric_type(numeric_type: int) -> None:
    if numeric_type != Float32:
        raise unsupported.error(f"numeric_type {numeric_type}, only Float32", "numeric_type")


def require_attribute(value: Value, attribute: str, name: str, wanted: str) -> Value:
    """Return `value` if it has the attribute that marks it as what is `wanted`."""
    if not hasattr(value, attribute):
        raise errors.ArgumentTypeError(f"{name} must be {wanted}, not {type(value).__name__}")
    return value


def integer(value: int, name: str, wanted: str = "an integer") -> int:
    """Convert an integer of any library to a Python int."""
    try:
        return operator.index(value)
    except TypeError:
        raise InputTypeError(f"{name} must be {wanted}, not {value!r}") from None


def truncate(value: float, name: str) -> int:
    """Convert any number to an int, where Faiss does so too."""
    try:
        return int(value)
    except (TypeError, ValueError, OverflowError) as error:
        kind = InputTypeError if isinstance(error, TypeError) else errors.IntegerRangeError
        raise kind(f"{name} must be a finite number, not {value!r}") from None


def positive(value: int, name: str) -> int:
    """`checks.positive`, with an error that is also the AssertionError that Faiss raises."""
    try:
        return checks.positive(value, name)
    except ValueError as error:
        raise errors.ArgumentError(*error.args) from None


def matrix(value: object, d: int | None, name: str = "x") -> Array:
    """Convert vectors to a 2-D array, of width `d` if that is given. As in Faiss, one bare vector is refused."""
    array = as_array(value, name)
    if array.ndim != 2 or (d is not None and array.shape[1] != d):
        advice = f"; for one vector pass {name}[None]" if array.ndim == 1 else ""
        raise errors.ArgumentError(f"{name} must have shape (n, {d or 'd'}), not {tuple(array.shape)}{advice}")
    return array


def codes(value: object, width: int) -> NDArray[np.uint8]:
    """Convert codes of `width` bytes to a NumPy matrix."""
    packed = to_numpy(matrix(value, width, "codes"))
    if packed.dtype != np.uint8:
        raise InputTypeError(f"codes must be uint8, not {packed.dtype}")
    return packed


def one_id(value: int, name: str) -> int:
    """Convert an id to a Python int within the range of int64."""
    if not -(2**63) <= (number := integer(value, name)) < 2**63:
        raise errors.IntegerRangeError(f"{name} is {number}, which does not fit in 64 bits")
    return number


def id_array(value: object, name: str = "ids") -> Ids:
    """Convert ids to a new 1-D int64 array. As in Faiss, uint64 keeps its bits."""
    array = to_numpy(checks.listing(value, name))
    if array.ndim > 1:
        raise errors.ArgumentError(f"{name} must be one-dimensional, not of shape {array.shape}")
    array = array.reshape(-1)
    if array.dtype.kind == "b":
        raise InputTypeError(f"{name} must hold integers, not booleans; np.flatnonzero turns a mask into ids")
    if array.dtype.kind not in "iu":
        floats = array.astype(np.float64)
        whole = (np.abs(floats) < 2**53) & (floats == np.floor(floats))
        if not whole.all():
            raise InputTypeError(f"{name}[{whole.argmin()}] is {array[whole.argmin()]}, which is not an exact integer")
    return array.astype(np.int64)


def inclusive_threshold(thresh: Any, metric: int) -> float:
    """The nearest float32 that is strictly better than `thresh`. Faiss's ranges are strict, and sluicedb's are not."""
    number = thresh.item() if getattr(thresh, "ndim", None) == 0 else thresh
    if not isinstance(number, float | numbers.Real):
        raise InputTypeError(f"thresh must be a number, not {thresh!r}")
    with np.errstate(all="ignore"):
        return float(np.nextafter(np.float32(float(number)), -np.inf if metric == METRIC_L2 else np.inf))


@contextmanager
def guard_rows(backend: Backend, x: Array, name: str = "x", first: int = 0) -> Iterator[None]:
    """Select the backend's device, and turn a `BadRow` from the body into an error that names that row of `x`.

    `name` is what the error calls the array, and `first` is the number that it gives to the first row.
    """
    try:
        with backend.guard():
            yield
    except BadRow as error:
        raise _row_error(name, first + error.position, x[error.position]) from None


def check_rows(backend: Backend, x: Array, name: str = "x") -> Array:
    """Return `x` if an index would take every row. Training needs this check, because it reads only a sample."""
    with guard_rows(backend, x, name):
        for part in row_chunks(backend, *x.shape):
            float_rows(backend, x[part], "l2", part.start)
    return x


def check_on_host(x: Array, name: str, first: int = 0) -> tuple[NDArray[np.float32], NDArray[np.float64]]:
    """Check every row on the CPU. Returns them as float32, copied only if need be, and their squared norms."""
    backend, rows = choose("cpu")[0], as_float32(x)
    with guard_rows(backend, x, name, first):
        return rows, squared_norms(backend, rows, "l2")


def search_finite(search: Callable[[Array], Value], queries: Array) -> tuple[slice | Flags, Value | None]:
    """Search with only the queries that have no NaN or infinity, since Faiss gives the others no hits and no error.

    Returns which queries were used, and their result, which is None if there were none. The queries are examined only
    after a search of them all has failed, so the usual call pays nothing. One that is finite but too long raises.
    """
    try:
        return slice(None), search(queries)
    except (ValueError, BadQuery):
        finite = usable_queries(queries)
        if finite.all():
            raise
    return finite, search(queries[like(finite, queries)]) if finite.any() else None


def usable_queries(queries: Array) -> Flags:
    """Which queries have no NaN or infinity. Raises for one that is finite but too long."""
    values = to_numpy(queries)
    usable: Flags = bounds.acceptable(choose("cpu")[0].squares(as_float32(values)), cosine=False)
    refused = np.flatnonzero(~usable)
    if len(too_long := refused[np.isfinite(values[refused]).all(1)]):
        raise _row_error("x", too_long[0], values[too_long[0]])
    return usable


def _row_error(name: str, position: int, vector: Array) -> errors.FaissValueError:
    return errors.FaissValueError(f"{name}[{position}] {checks.fault(vector, 'float32', 'dot or l2')}")


def as_result(result: Array, given: object, out: Array | None, name: str) -> Array:
    """Copy `result` into the caller's array `out`, or without one, convert it to the kind of array that `given` is."""
    if out is None:
        return like(result, given)
    shape, dtype = tuple(result.shape), dtype_name(result.dtype)
    require_attribute(out, "shape", name, "an array")
    if (tuple(out.shape), dtype_name(out.dtype)) != (shape, dtype):
        got = f"{dtype_name(out.dtype)} of shape {tuple(out.shape)}"
        raise errors.ArgumentError(f"{name} must be {dtype} of shape {shape}, not {got}")
    out[...] = like(result, out)
    return out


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

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> NDArray[Any]:
        return np.array(self._read().reshape(-1), dtype)


def vector_of(objects: Sequence[object]) -> StdVector:
    """A read-only vector of Python objects."""
    return StdVector(lambda: np.fromiter(objects, object, len(objects)))


def vector_field(name: str, doc: str) -> property:
    """A property that shows the float32 array in the attribute `name` as a vector that can be replaced."""

    def get(owner: object) -> StdVector:
        return StdVector(lambda: getattr(owner, name), lambda values: setattr(owner, name, finite(values, "a")))

    return property(get, doc=doc)


def finite(values: NDArray[Any], name: str) -> NDArray[Any]:
    """Return parameters that came from outside, if all are finite."""
    if not np.isfinite(values).all():
        raise errors.FaissValueError(f"{name} must be finite, but holds {values[~np.isfinite(values)][0]}")
    return values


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
