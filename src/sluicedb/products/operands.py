"""Read the operands of a sparse product, and work out the type in which it is computed."""

import functools
import sys
from typing import Any

import numpy as np

from sluicedb.backends.protocols.backend import Backend
from sluicedb.core.arrays import Array, as_array, dtype_name, is_tensor, numpy_dtype
from sluicedb.core.checks import MAX_ROWS
from sluicedb.core.errors import InputError, InputTypeError
from sluicedb.products.compressed import CompressedMatrix, read_compressed

TYPES = ("int32", "int64", "float32", "float64", "complex64", "complex128")  # the types that kernels take
WIDENED = dict.fromkeys(("bool", "int8", "uint8", "int16", "uint16"), "int32") | {"uint32": "int64"}
WIDENED |= {"float16": "float32", "bfloat16": "float32"} | {name: name for name in TYPES}
REAL_TYPES = {"complex64": "float32", "complex128": "float64"}  # the type of each complex type's two parts


def read_matrix(value: Any, name: str) -> CompressedMatrix:
    """Read a sparse matrix of a type and size that products take. Its pointers and indices are not checked."""
    if len(shape := getattr(value, "shape", (0, 0))) != 2:
        raise InputError(f"{name} must be a sparse matrix, not of shape {tuple(shape)}")
    if max(shape) > MAX_ROWS:
        raise InputError(f"{name} has shape {tuple(shape)}; the limit is {MAX_ROWS:,} rows and as many columns")
    matrix = read_compressed(value, name)
    _check_type(matrix.values, name)
    return matrix


def read_dense(value: Any, name: str) -> Array:
    """Read a dense operand as `as_array` does, but allow complex numbers."""
    if is_tensor(value) and value.is_complex() and str(value.layout) == "torch.strided":
        array = value.detach().resolve_conj().resolve_neg()
    else:
        try:
            array = as_array(value, name)
        except TypeError:
            if is_tensor(value) or not np.iscomplexobj(value):
                raise
            array = np.asarray(value)
    _check_type(array, name)
    return array


def _check_type(array: Array, name: str) -> None:
    if (dtype := dtype_name(array.dtype)) not in WIDENED:
        raise InputTypeError(f"{name} holds {dtype}; convert it to {', '.join(TYPES[:-1])} or {TYPES[-1]}")


@functools.cache
def result_type(*operands: Any) -> str:
    """Promote dtypes and Python's number types as NumPy does, and widen the result to one of TYPES."""
    scalars = [kind() for kind in operands if isinstance(kind, type)]
    names = [dtype_name(kind) for kind in operands if not isinstance(kind, type)]
    return WIDENED[np.result_type(*("float32" if name == "bfloat16" else name for name in names), *scalars).name]


def convert(backend: Backend, array: Array, dtype: str) -> Array:
    """Put an array on a backend's device with a given type. The result is a copy only if it has to be."""
    array = backend.put(array)
    if is_tensor(array):
        return array if dtype_name(array.dtype) == dtype else array.to(getattr(sys.modules["torch"], dtype))
    return array.astype(numpy_dtype(dtype), copy=False)


def zeros(backend: Backend, shape: tuple[int, ...], dtype: str) -> Array:
    array = backend.empty(shape, dtype)
    array[...] = 0
    return array


def conjugate(array: Array) -> Array:
    return array.conj_physical() if is_tensor(array) else array.conj()
