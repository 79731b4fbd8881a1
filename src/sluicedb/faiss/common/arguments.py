"""Faiss's constants, the checks that Faiss makes of arguments, and the arrays that a caller passes for results."""

import numbers
import operator
from typing import Any, TypeAlias, TypeVar

import numpy as np
from numpy.typing import NDArray

from sluicedb.core import checks
from sluicedb.core.arrays import Array, as_array, dtype_name, like, to_numpy
from sluicedb.core.errors import InputTypeError
from sluicedb.core.types import RowNumbers
from sluicedb.faiss.common import unsupported
from sluicedb.faiss.common.errors import ArgumentError, ArgumentTypeError, IntegerRangeError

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
        raise ArgumentTypeError(f"{name} must be {wanted}, not {type(value).__name__}")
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
        kind = InputTypeError if isinstance(error, TypeError) else IntegerRangeError
        raise kind(f"{name} must be a finite number, not {value!r}") from None


def positive(value: int, name: str) -> int:
    """`checks.positive`, with an error that is also the AssertionError that Faiss raises."""
    try:
        return checks.positive(value, name)
    except ValueError as error:
        raise ArgumentError(*error.args) from None


def matrix(value: object, d: int | None, name: str = "x") -> Array:
    """Convert vectors to a 2-D array, of width `d` if that is given. As in Faiss, one bare vector is refused."""
    array = as_array(value, name)
    if array.ndim != 2 or (d is not None and array.shape[1] != d):
        advice = f"; for one vector pass {name}[None]" if array.ndim == 1 else ""
        raise ArgumentError(f"{name} must have shape (n, {d or 'd'}), not {tuple(array.shape)}{advice}")
    return array


def one_id(value: int, name: str) -> int:
    """Convert an id to a Python int within the range of int64."""
    if not -(2**63) <= (number := integer(value, name)) < 2**63:
        raise IntegerRangeError(f"{name} is {number}, which does not fit in 64 bits")
    return number


def id_array(value: object, name: str = "ids") -> Ids:
    """Convert ids to a new 1-D int64 array. As in Faiss, uint64 keeps its bits."""
    array = to_numpy(checks.listing(value, name))
    if array.ndim > 1:
        raise ArgumentError(f"{name} must be one-dimensional, not of shape {array.shape}")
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


def as_result(result: Array, given: object, out: Array | None, name: str) -> Array:
    """Copy `result` into the caller's array `out`, or without one, convert it to the kind of array that `given` is."""
    if out is None:
        return like(result, given)
    shape, dtype = tuple(result.shape), dtype_name(result.dtype)
    require_attribute(out, "shape", name, "an array")
    if (tuple(out.shape), dtype_name(out.dtype)) != (shape, dtype):
        got = f"{dtype_name(out.dtype)} of shape {tuple(out.shape)}"
        raise ArgumentError(f"{name} must be {dtype} of shape {shape}, not {got}")
    out[...] = like(result, out)
    return out
