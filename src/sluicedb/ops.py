"""Selection and reduction on plain arrays. A CUDA tensor is worked on where it is; anything else, on the CPU."""

import functools
import math
from typing import Any

import numpy as np

from sluicedb import backends
from sluicedb.backends import gate
from sluicedb.backends.protocols.backend import Order
from sluicedb.core import checks
from sluicedb.core.arrays import Array, as_array, dtype_name, is_tensor, like, numpy_dtype
from sluicedb.core.errors import InputError, InputTypeError
from sluicedb.core.memory import require
from sluicedb.core.types import AnyArray, ArrayOrTensor
from sluicedb.products.matvec import csc_matvec

__all__ = ["argmax", "argmin", "column_dot", "csc_matvec", "topk"]

FLOATS = ("float16", "bfloat16", "float32", "float64")
INTEGERS = ("bool", "int8", "uint8", "int16", "uint16", "int32", "uint32", "int64", "uint64")


def topk(x: AnyArray, k: int, largest: bool = True) -> tuple[ArrayOrTensor, ArrayOrTensor]:
    """Select the k largest or smallest values along the last axis.

    Equal values come in order of index, and NaN comes after every number. A row shorter than k is returned whole.

    Parameters
    ----------
    x : array of integers or floats, with at least one axis
    k : int
    largest : bool
        False selects the smallest.

    Returns
    -------
    values : array of shape (..., k)
        Best first.
    indices : int64 array of shape (..., k)

    Raises
    ------
    InputError
        If k is below 1, or `x` is a single number.

    Examples
    --------
    >>> topk([7, 1, 7, 9], 3)
    (array([9, 7, 7]), array([3, 0, 2]))
    """
    if not isinstance(largest, bool | np.bool_):
        raise InputTypeError(f"largest must be True or False, not {largest!r}")
    array = _check_operand(x, "x")
    k, backend = min(checks.positive(k, "k"), array.shape[-1]), _backend(array)
    order = _order(array.dtype, largest)
    gate.require(backend, "primitives:topk", dtype_name(array.dtype), order)
    with backend.guard():
        values, indices = backend.topk(array, k, order)
    return like(values, x), like(indices, x)


def argmax(x: AnyArray) -> ArrayOrTensor:
    """Find the index of the largest value along the last axis: the first that `topk` gives.

    Parameters
    ----------
    x : array of integers or floats, with at least one axis

    Returns
    -------
    int64 array of shape x.shape[:-1]

    Raises
    ------
    InputError
        If the last axis is empty.
    """
    return _best_index(x, True)


def argmin(x: AnyArray) -> ArrayOrTensor:
    """Find the index of the smallest value along the last axis: the first that `topk` gives.

    Parameters
    ----------
    x : array of integers or floats, with at least one axis

    Returns
    -------
    int64 array of shape x.shape[:-1]

    Raises
    ------
    InputError
        If the last axis is empty.
    """
    return _best_index(x, False)


def column_dot(a: AnyArray, b: AnyArray) -> ArrayOrTensor:
    """Sum `a * b` over the first axis, with the same bits on every run.

    Parameters
    ----------
    a, b : arrays of one shape, on one device

    Returns
    -------
    array of shape a.shape[1:]
        float32, or float64 if either input holds float64 or integers. Sums are at least that wide.

    Raises
    ------
    InputError
        If the shapes or the devices differ.

    Examples
    --------
    >>> column_dot([[1, 2], [3, 4]], [[1, 1], [10, 10]])
    array([31., 42.])
    """
    left, right = _check_operand(a, "a"), _check_operand(b, "b")
    if left.shape != right.shape:
        raise InputError(f"a and b must have the same shape, not {tuple(left.shape)} and {tuple(right.shape)}")
    backend = _backend(left)
    if (other := _backend(right)) is not backend:
        raise InputError(f"a is on {backend.name} and b is on {other.name}; move one to the other's device")
    with backend.guard():
        left, right = _as_floats(left), _as_floats(right)
        out = "float64" if 8 in (left.itemsize, right.itemsize) else "float32"
        gate.require(backend, "primitives:column_dot", dtype_name(left.dtype), dtype_name(right.dtype), out)
        sums = backend.column_dot(left, right, out)
    return like(sums, a if is_tensor(a) else b)


def _best_index(x: AnyArray, largest: bool) -> Array:
    array = _check_operand(x, "x")
    if not array.shape[-1]:
        raise InputError(f"x has shape {tuple(array.shape)}, and an empty row has no largest or smallest value")
    backend, order = _backend(array), _order(array.dtype, largest)
    gate.require(backend, "primitives:argmax", dtype_name(array.dtype), order)
    with backend.guard():
        indices = like(backend.argmax(array, order), x)
    return indices if indices.ndim or is_tensor(indices) else indices[()]


def _check_operand(value: Any, name: str) -> Array:
    array = as_array(value, name)
    if not array.ndim:
        raise InputError(f"{name} must have at least one axis, but is a single number")
    if (kind := dtype_name(array.dtype)) not in FLOATS and kind not in INTEGERS:
        raise InputTypeError(f"{name} must hold integers, {', '.join(FLOATS[:-1])} or float64, not {kind}")
    return array


def _as_floats(array: Array) -> Array:
    if dtype_name(array.dtype) in FLOATS:
        return array
    if not getattr(array, "is_cuda", False):
        require(8 * math.prod(array.shape), "the input as float64", "pass fewer columns at a time")
    return array.double() if is_tensor(array) else array.astype(np.float64)


_backend = backends.holding


@functools.cache
def _order(dtype: Any, largest: bool) -> Order:
    """How the kernels turn values of this type into keys that are higher for better."""
    name, flip = dtype_name(dtype), 0 if largest else -1
    kind = numpy_dtype(name)
    sign = -(1 << 8 * kind.itemsize - 1)
    if name in FLOATS:
        return Order(int(np.array(np.inf, kind).view(f"i{kind.itemsize}")), flip)
    return Order(~sign, flip ^ sign if kind.kind == "u" else flip)
