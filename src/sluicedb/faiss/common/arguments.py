"""Check arguments as Faiss does, and fill the arrays that a caller passes for results."""

import numbers
import operator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from sluicedb.core import checks
from sluicedb.core.arrays import Array, as_array, dtype_name, like, to_numpy
from sluicedb.faiss.common import unsupported
from sluicedb.faiss.common.errors import ArgumentError

METRIC_INNER_PRODUCT = 0
METRIC_L2 = 1
METRICS = {METRIC_INNER_PRODUCT: "dot", METRIC_L2: "l2"}
OTHER_METRICS = {
    "METRIC_L1": 2, "METRIC_Linf": 3, "METRIC_Lp": 4, "METRIC_Canberra": 20, "METRIC_BrayCurtis": 21,
    "METRIC_JensenShannon": 22, "METRIC_Jaccard": 23, "METRIC_NaNEuclidean": 24, "METRIC_GOWER": 25,
}  # fmt: skip

Float32, Float16, UInt8, Int8 = range(4)

Ids = NDArray[np.int64]


def metric_type(metric: Any) -> int:
    if not hasattr(metric, "__index__"):
        raise TypeError(f"metric must be METRIC_L2 or METRIC_INNER_PRODUCT, not {metric!r}")
    number = operator.index(metric)
    if number not in METRICS:
        name = next((name for name, value in OTHER_METRICS.items() if value == number), f"metric {number}")
        raise unsupported.refusal(name, "METRIC_")
    return number


def check_numeric_type(numeric_type: int) -> None:
    if numeric_type != Float32:
        raise unsupported.refusal(f"numeric_type {numeric_type}, only Float32", "numeric_type")


def count(value: Any, name: str) -> int:
    try:
        return checks.positive(value, name)
    except ValueError as error:
        raise ArgumentError(*error.args) from None


def matrix(value: Any, d: int | None, name: str = "x") -> Array:
    array = as_array(value, name)
    if array.ndim != 2 or (d is not None and array.shape[1] != d):
        advice = f"; for one vector pass {name}[None]" if array.ndim == 1 else ""
        raise ArgumentError(f"{name} must have shape (n, {d or 'd'}), not {tuple(array.shape)}{advice}")
    return array


def ids(value: Any, name: str = "ids") -> Ids:
    """A new 1-D array. As in Faiss, uint64 keeps its bits."""
    array = to_numpy(checks.listing(value, name))
    if array.ndim > 1:
        raise ArgumentError(f"{name} must be one-dimensional, not of shape {array.shape}")
    array = array.reshape(-1)
    if array.dtype.kind == "b":
        raise TypeError(f"{name} must hold integers, not booleans; np.flatnonzero turns a mask into ids")
    if array.dtype.kind not in "iu":
        wide = array.astype(np.float64)
        whole = (np.abs(wide) < 2**53) & (wide == np.floor(wide))
        if not whole.all():
            raise TypeError(f"{name}[{whole.argmin()}] is {array[whole.argmin()]}, which is not an exact integer")
    return array.astype(np.int64)


def inclusive_threshold(thresh: Any, metric: int) -> float:
    """The last float32 that is strictly better than a threshold."""
    number = thresh.item() if getattr(thresh, "ndim", None) == 0 else thresh
    if not isinstance(number, float | numbers.Real):
        raise TypeError(f"thresh must be a number, not {thresh!r}")
    with np.errstate(all="ignore"):
        return float(np.nextafter(np.float32(float(number)), -np.inf if metric == METRIC_L2 else np.inf))


def check_output(out: Array | None, shape: tuple[int, ...], dtype: str, name: str) -> None:
    if out is not None and (tuple(out.shape), dtype_name(out.dtype)) != (shape, dtype):
        got = f"{dtype_name(out.dtype)} of shape {tuple(out.shape)}"
        raise ArgumentError(f"{name} must be {dtype} of shape {shape}, not {got}")


def deliver(result: Array, given: object, out: Array | None, name: str) -> Array:
    """`result` in the kind of array that the caller gave, or copied into `out` if there is one."""
    if out is None:
        return like(result, given)
    check_output(out, tuple(result.shape), dtype_name(result.dtype), name)
    out[...] = like(result, out)
    return out
