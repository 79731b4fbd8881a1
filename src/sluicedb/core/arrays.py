"""Take any kind of array in, as NumPy or torch, and hand results back in the caller's kind."""

import functools
import sys
from typing import Any, cast

import numpy as np
from numpy import ndarray
from numpy.typing import NDArray

from sluicedb.core import sequences
from sluicedb.core.errors import InputError, InputTypeError
from sluicedb.core.memory import FEWER_HITS, require

Array = Any  # a NumPy array or a torch tensor

STORAGE = {"float32": 4, "float16": 2, "bfloat16": 2, "int8": 1, "uint8": 1}  # bytes
DLPACK_CPU = 1


def is_tensor(value: object) -> bool:
    """Whether a value is a torch tensor. It never imports torch."""
    torch = None if type(value) is ndarray else sys.modules.get("torch")  # a caller who has a tensor has imported it
    return torch is not None and isinstance(value, torch.Tensor)


@functools.cache
def numpy_dtype(name: str) -> np.dtype[Any]:
    """NumPy's type for a name, including "bfloat16"."""
    if name == "bfloat16":
        import ml_dtypes  # half a second, so only when needed

        return cast(np.dtype[Any], np.dtype(ml_dtypes.bfloat16))
    return np.dtype(name)


@functools.lru_cache(typed=True)  # NumPy takes microseconds to spell a name
def dtype_name(dtype: Any) -> str:
    """The name of NumPy's or torch's type, such as "float32"."""
    return str(dtype).removeprefix("torch.") if type(dtype).__module__ == "torch" else np.dtype(dtype).name


def as_array(value: Any, name: str) -> Array:
    """`value` as an array of real numbers or booleans. It may share the caller's memory: never write to it."""
    if type(value) is ndarray and value.dtype.kind in "fiub":
        return value
    if is_tensor(value):
        strided = value.layout is sys.modules["torch"].strided
        if not strided or value.dtype.is_complex or value.is_quantized or value.is_nested:
            raise InputTypeError(f"{name} must be a dense tensor of real numbers, not {value.dtype} in {value.layout}")
        return value.detach().resolve_neg() if value.requires_grad or value.is_neg() else value
    array = value if type(value) is ndarray and value.dtype != object else _convert(value, name)
    if not is_tensor(array) and array.dtype.kind not in "biuf" and not np.can_cast(array.dtype, np.float32):
        raise InputTypeError(f"{name} must hold real numbers, not {array.dtype.name} (got {type(value).__name__})")
    return array


def _convert(value: Any, name: str) -> Array:
    """Make an array of anything but an array of numbers, with errors that name the first bad row."""
    value = _from_table(value, name) if sequences.is_table(value) else sequences.to_native(value)
    if sequences.is_arrow(value):
        return _from_arrow(value, name)
    if (
        isinstance(value, list | tuple)
        and value
        and all(is_tensor(row) and row.shape == value[0].shape for row in value)
    ):
        return to_numpy(as_array(sys.modules["torch"].stack(list(value)), name))
    if isinstance(value, np.ma.MaskedArray) and np.ma.is_masked(value):
        row = np.argwhere(np.atleast_1d(np.ma.getmaskarray(value)))[0, 0]
        raise InputError(f"{name}[{row}] has a masked value; fill it first")
    if hasattr(value, "__dlpack__"):
        if value.__dlpack_device__()[0] != DLPACK_CPU:
            from torch.utils.dlpack import from_dlpack

            return as_array(from_dlpack(value), name)
        if not hasattr(value, "__array__"):
            return np.from_dlpack(value)
    try:
        array = np.asarray(value)
        if array.dtype == object and array.ndim:  # a column of lists, or Python integers beyond 64 bits
            array = _from_objects(value if isinstance(value, list | tuple) else array, name)
    except ValueError as error:
        widths = [len(row) if isinstance(row, list | tuple) else np.size(row) for row in value]
        row = next((i for i, width in enumerate(widths) if width != widths[0]), None)
        if row is None:
            raise InputError(f"{name} is not a rectangular array of numbers: {error}") from error
        raise InputError(f"{name}[{row}] has {widths[row]} components, but {name}[0] has {widths[0]}") from error
    integral = isinstance(value, list | tuple) and value and type(value[0]) is not float
    if integral and array.dtype == np.float64 and 2.0**63 <= array.max(initial=0) <= 2.0**64:
        items = np.asarray(value, object)  # NumPy makes floats of a mix of small integers and unsigned 64-bit ones
        if all(isinstance(item, int) and item >= 0 for item in items.flat):
            return items.astype(np.uint64)
    if array.dtype == object and all(isinstance(item, int | float) for item in array.flat):
        try:
            return array.astype(np.float64)
        except OverflowError:
            row = next(at[0] for at, item in np.ndenumerate(np.atleast_1d(array)) if too_large(item))
            raise InputError(f"{name}[{row}] holds an integer that is too large for any float") from None
    return array


def _from_objects(rows: Any, name: str) -> NDArray[Any]:
    """Stack rows that are Python objects. Times are refused here, since NumPy would turn nanoseconds into integers."""
    items = [row.tolist() if type(row) is ndarray and row.dtype == object else sequences.unbox(row) for row in rows]
    for row, item in enumerate(items):
        if getattr(getattr(item, "dtype", None), "kind", "") in ("m", "M"):
            raise InputTypeError(f"{name}[{row}] must hold real numbers, not {item.dtype}")
    return np.asarray(items)


def _from_table(table: Any, name: str) -> Any:
    """A table's only column, if that holds lists. Otherwise the table itself, whose columns are the components."""
    if sequences.is_instance(table, "polars", "DataFrame"):  # beside numbers, NumPy would get its times as numbers
        for column, dtype in table.schema.items():
            if dtype.is_temporal():
                raise InputTypeError(f"{name} must hold real numbers, but its column {column!r} holds {dtype}")
    if len(table.columns) == 1:
        column = sequences.to_native(sequences.named_columns(table)[0][1])
        if sequences.is_list(column.type) if sequences.is_arrow(column) else len(column) and np.ndim(column[0]):
            return column
    return table


def too_large(item: float) -> bool:
    """Whether a number is an integer beyond the range of a float."""
    return isinstance(item, int) and abs(item) > sys.float_info.max


def _from_arrow(column: Any, name: str) -> NDArray[Any]:
    """Convert an Arrow column of numbers, or of lists of equal length. Nulls are refused."""
    import pyarrow as pa
    import pyarrow.compute as pc

    if isinstance(column, pa.ChunkedArray):
        column = column.chunk(0) if column.num_chunks == 1 else column.combine_chunks()
    if isinstance(column, pa.ExtensionArray):
        raise InputTypeError(f"{name} must hold real numbers, not {column.type}")
    if pa.types.is_null(column.type) and not len(column):
        return np.empty(0)
    if column.null_count:
        raise InputError(f"{name}[{pc.index(column.is_null(), True).as_py()}] is null")
    if not sequences.is_list(column.type):
        return np.asarray(column.to_numpy(zero_copy_only=False))
    widths = pc.list_value_length(column).to_numpy()
    width = widths[0] if len(widths) else getattr(column.type, "list_size", 0)
    if (odd := np.flatnonzero(widths != width)).size:
        raise InputError(f"{name}[{odd[0]}] has {widths[odd[0]]} components, but {name}[0] has {width}")
    values = column.flatten()
    if values.null_count:
        raise InputError(f"{name}[{pc.index(values.is_null(), True).as_py() // width}] holds a null")
    flat = _from_arrow(values, name)
    return flat.reshape(len(column), width, *flat.shape[1:])


def to_numpy(array: Array) -> NDArray[Any]:
    """An array on the host, without a copy if it is there already."""
    if type(array) is ndarray:
        return array
    if not is_tensor(array):
        return np.asarray(array)
    torch, dtype = sys.modules["torch"], array.dtype
    if dtype is torch.bfloat16:
        return to_numpy(array.view(torch.int16)).view(numpy_dtype("bfloat16"))
    if dtype.itemsize == 1 and dtype.is_floating_point:
        array = array.float()
    if not array.is_cpu:
        require(array.nbytes, "a copy on the host", f"{FEWER_HITS}, or keep it on the GPU by passing CUDA tensors")
        array = array.cpu()
    found: NDArray[Any] = array.numpy()
    return found


def like(result: Array, original: Any) -> Array:
    """Convert a result to the caller's kind: a tensor on the same device if `original` is a tensor, else NumPy."""
    if not is_tensor(original):
        return to_numpy(result)
    torch = sys.modules["torch"]
    if type(result) is not ndarray:
        if not is_tensor(result):
            return like(np.asarray(result), original)
        return result if result.device == original.device else result.to(original.device)
    if result.dtype.kind == "V":  # bfloat16
        return like(result.view(np.int16), original).view(torch.bfloat16)
    return torch.from_numpy(result) if original.is_cpu else torch.from_numpy(result).to(original.device)
