"""Check what callers pass, and say what is wrong with it."""

import numbers
import operator
from collections.abc import Iterator, Set
from typing import Any

import numpy as np

from sluicedb.core.arrays import STORAGE, Array, as_array, dtype_name, is_tensor, numpy_dtype, to_numpy
from sluicedb.core.errors import InputError, InputTypeError, RowIndexError

METRICS = ("cosine", "dot", "l2")
ALL_METRICS = (*METRICS, "hamming")  # the last compares packed bits, which only the exact search takes
DISTANCES = ("l2", "hamming")  # the metrics under which a lower score is better
LARGEST = {"float32": 3.40282e38, "float16": 65504, "bfloat16": 3.38953e38}
BYTE_RANGES = {"int8": (-128, 127), "uint8": (0, 255)}
MAX_DIM = 65_536
MAX_ROWS = 2**31 - 1


def integer(value: Any, name: str) -> int:
    """Check an integer of any class but bool."""
    try:
        return operator.index(None if isinstance(value, bool) else value)  # type: ignore[arg-type]
    except TypeError:
        raise InputTypeError(f"{name} must be an integer, not {value!r:.60}") from None


def positive(value: Any, name: str) -> int:
    """Check an integer that must be at least 1."""
    if type(value) is int and value > 0:
        return value
    if (number := integer(value, name)) < 1:
        raise InputError(f"{name} must be at least 1, not {number}")
    return number


def recall(value: Any) -> float | None:
    """Check a recall that a caller may have asked for."""
    if value is None:
        return None
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise InputTypeError(f"recall must be a number above 0 and at most 1, not {value!r}")
    if not 0 < float(value) <= 1:
        raise InputError(f"recall must be above 0 and at most 1, not {value!r}")
    return float(value)


def dimension(dim: Any) -> int:
    """Check a vector width."""
    number = positive(dim, "dim")
    if number > MAX_DIM:
        raise InputError(f"dim is {number:,}; the limit is {MAX_DIM:,}")
    return number


def metric_name(metric: Any, allowed: tuple[str, ...] = METRICS) -> str:
    """Check a metric."""
    if not isinstance(metric, str) or metric not in allowed:
        raise InputError(f"metric must be {_one_of(allowed)}, not {metric!r}")
    return metric


def storage_name(dtype: Any, metric: str | None = None, allowed: tuple[str, ...] = (*STORAGE,)) -> str:
    """Check a storage type, given by name or as NumPy's or torch's type, and return its name."""
    try:
        name = dtype if isinstance(dtype, str) and dtype in STORAGE else dtype_name(dtype)
    except (TypeError, ValueError, SyntaxError):  # NumPy parses a name with a comma as Python
        name = None
    if name not in allowed:
        raise InputError(f"dtype must be {_one_of(allowed)}, not {dtype!r}")
    if metric == "hamming" and name != "uint8":
        raise InputError(f"under hamming, vectors are bits packed as 'uint8', not {name!r}; leave dtype out")
    return name


def _one_of(names: tuple[str, ...]) -> str:
    return f"{', '.join(map(repr, names[:-1]))} or {names[-1]!r}"


def matrix(array: Array, dim: int, name: str) -> Array:
    """Check an array's width, and view it as [rows, dim]. One vector is one row, and an empty list is none."""
    if array.ndim == 2 and array.shape[1] == dim:
        return array
    if array.ndim == 1 and len(array) == dim:
        return array[None]
    if tuple(array.shape) in ((0,), (0, 0)):
        return array.reshape(0, dim)
    raise InputError(f"{name} must have shape ({dim},) or (rows, {dim}), not {tuple(array.shape)}")


def listing(value: Any, name: str, row_count: int = MAX_ROWS) -> Array:
    """Make an array of any shape from one number, a set, a range or any array."""
    if isinstance(value, range):
        value = value[: row_count + 1]  # so many cannot all be in range, and the first that is not is among them
        return np.arange(value.start, value.stop, value.step)
    return as_array(list(value) if isinstance(value, Set | Iterator) else value, name)


def selection(value: Any, name: str, row_count: int = MAX_ROWS) -> Array:
    """As `listing`, for row numbers or a mask, which must have one dimension."""
    array = listing(value, name, row_count)
    if array.ndim > 1:
        raise InputError(f"{name} must be one-dimensional, not of shape {tuple(array.shape)}")
    return array if array.ndim else array.reshape(1)


def row_numbers(array: Array, row_count: int, name: str, padded: bool = False) -> Array:
    """Check that a 1-D array holds row numbers in range or, if `padded`, -1, and return them as int64."""
    if len(array) and not dtype_name(array.dtype).startswith(("int", "uint")):
        raise InputTypeError(f"{name} must hold integer row numbers, not {dtype_name(array.dtype)}")
    rows = array.long() if is_tensor(array) else array.astype(np.int64)
    outside = (rows < -int(padded and not dtype_name(array.dtype).startswith("uint"))) | (rows >= row_count)
    if outside.any():
        at = int(to_numpy(outside).argmax())
        why = "row numbers start at 0" if array[at].item() < 0 else f"only {row_count} rows have been added"
        raise RowIndexError(f"{name}[{at}] is {array[at].item()}, but {why}")
    return rows


def refuse_numeric_mask(rows: Array, row_count: int, name: str) -> None:
    """Raise for a 0 or a 1 for each row, which the caller surely meant as a mask."""
    if len(rows) == row_count > 2 and rows.max() <= 1:
        raise InputTypeError(
            f"{name} has a 0 or a 1 for each row, which would be read as row numbers; a mask must be boolean"
        )


def first_misfit(vectors: Array, dtype: str) -> int | None:
    """The first of some rows with a value that a type of byte cannot hold exactly. Floats may round, and have none."""
    if dtype not in BYTE_RANGES or dtype_name(vectors.dtype) == dtype:
        return None
    good = to_numpy(_fits(vectors.double() if is_tensor(vectors) else vectors, dtype).all(1))
    return None if good.all() else int(good.argmin())


def _fits(values: Array, dtype: str) -> Array:
    """Which values are whole numbers in the range of a type of byte."""
    lowest, highest = BYTE_RANGES[dtype]
    with np.errstate(invalid="ignore"):
        inside = (values >= lowest) & (values <= highest)
        return inside if not is_tensor(values) and values.dtype.kind in "biu" else inside & (values == values.round())


def fault(vector: Array, dtype: str, metric: str) -> str:
    """Say why a vector is a misfit, or fails `bounds.acceptable` once stored as `dtype`, as the end of a sentence."""
    values = to_numpy(vector)
    with np.errstate(invalid="ignore"):  # a signalling NaN
        values = values if values.dtype == np.longdouble else values.astype(np.float64)
    if not np.isfinite(values).all():
        return "holds NaN" if np.isnan(values).any() else "holds infinity"
    if dtype in BYTE_RANGES and not (fitting := _fits(values, dtype)).all():
        value, (lowest, highest) = to_numpy(vector)[fitting.argmin()], BYTE_RANGES[dtype]
        if metric == "hamming":
            return f"holds {value}, but under hamming a vector is bytes from 0 to 255, as np.packbits makes them"
        remedy = 'quantise the vectors first, or use dtype="float32"'
        return f"holds {value}, but {dtype} has only the whole numbers from {lowest} to {highest}; {remedy}"
    with np.errstate(over="ignore", under="ignore"):
        stored = values.astype(np.float32).astype(numpy_dtype(dtype)).astype(np.float64)
    wider = '; use dtype="float32"' if dtype != "float32" else ""
    if np.isinf(stored).any():
        value, largest = values[np.isinf(stored)][0], LARGEST[dtype]
        return f"holds {value}, beyond {dtype}'s largest value ({largest:g}){wider}"
    if metric != "cosine":
        return f"has norm {np.linalg.norm(stored):.6g}, above the limit of 1e18 under {metric}"
    if values.any():
        return f"rounds to a zero vector in {dtype}, and a zero vector has no cosine{wider}"
    return "is a zero vector, which has no cosine"
