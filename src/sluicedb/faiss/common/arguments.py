"""Check and convert the values that pass between a Faiss program and this module.

In order, these are constants, numbers and ids, vectors that no index can take, and the arrays that a caller passes for
results.
"""

import numbers
import operator
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeAlias, TypeVar

import numpy as np
from numpy.typing import NDArray

from sluicedb.backends import choose
from sluicedb.backends.protocols.backend import Backend
from sluicedb.clustering.rows import float_rows, row_chunks, squared_norms
from sluicedb.core import bounds, checks
from sluicedb.core.arrays import Array, as_array, dtype_name, like, to_numpy
from sluicedb.core.errors import InputTypeError
from sluicedb.core.types import RowNumbers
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


def codes(value: object, width: int, name: str = "codes") -> NDArray[np.uint8]:
    """Convert codes of `width` bytes to a NumPy matrix."""
    packed = to_numpy(matrix(value, width, name))
    if packed.dtype != np.uint8:
        raise InputTypeError(f"{name} must be uint8, not {packed.dtype}")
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


def finite(values: NDArray[Any], name: str) -> NDArray[Any]:
    """Return parameters that came from outside, if all are finite."""
    if not np.isfinite(values).all():
        raise errors.FaissValueError(f"{name} must be finite, but holds {values[~np.isfinite(values)][0]}")
    return values
