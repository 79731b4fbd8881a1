"""What the writes of every kind of index take in."""

from collections.abc import Iterable, ValuesView
from typing import Any

import numpy as np
from numpy.typing import NDArray

from sluicedb.core import checks
from sluicedb.core.arrays import STORAGE, Array, as_array, dtype_name, to_numpy


def batches_of(vectors: Any) -> Iterable[Any]:
    vectors = list(vectors) if isinstance(vectors, ValuesView) else vectors
    if isinstance(vectors, list | tuple):
        return vectors if vectors and as_array(vectors[0], "vectors").ndim == 2 else [vectors]
    is_array = any(hasattr(vectors, protocol) for protocol in ("__array__", "__dlpack__", "__array_interface__"))
    is_stream = isinstance(vectors, Iterable) and not isinstance(vectors, str | bytes | memoryview)
    return vectors if is_stream and not is_array else [vectors]


def natural_dtype(array: Array) -> str:
    name = dtype_name(array.dtype)
    return name if name in STORAGE else "float32"


def named_rows(rows: Any, row_count: int) -> NDArray[np.int64]:
    numbers = checks.row_numbers(checks.selection(rows, "rows", row_count), row_count, "rows")
    checks.refuse_numeric_mask(numbers, row_count, "rows")
    return to_numpy(numbers)


def distinct_rows(rows: Any, row_count: int) -> NDArray[np.int64]:
    """In rising order. `np.unique` hashes, which takes tens of times as long as this."""
    numbers = np.sort(named_rows(rows, row_count))
    return np.delete(numbers, np.flatnonzero(numbers[1:] == numbers[:-1]))
