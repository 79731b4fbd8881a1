"""The values of a vector field that has a matrix for each row.

In memory they are *cells*: an array of objects, each a matrix. That is indexed, filtered and joined as an array of
single vectors is, so most code need not tell the two apart. On disk, the matrices lie end to end beside their offsets.
"""

from collections.abc import Iterable
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from sluicedb.core import memory
from sluicedb.core.arrays import numpy_dtype
from sluicedb.core.matrices import Matrices, MatrixSpec, offsets_of
from sluicedb.core.vectors import VectorSpec
from sluicedb.store.schema.kinds import Column, Positions

Cells = NDArray[np.object_]


def as_cells(matrices: Iterable[Any]) -> Cells:
    return np.fromiter(matrices, object)


def are_cells(values: NDArray[Any]) -> bool:
    return bool(values.dtype == object)


def lengths_of(cells: Cells) -> Positions:
    """The rows of each matrix."""
    return np.fromiter(map(len, cells), np.int64, len(cells))


def joined(cells: Cells, spec: VectorSpec) -> Matrices:
    """Lay stored matrices end to end."""
    if not len(cells):
        return Matrices(np.empty((0, spec.dim), numpy_dtype(spec.dtype)), offsets_of([]))
    return Matrices.join(list(cells))


def split(stored: NDArray[Any], offsets: Positions) -> Cells:
    """View matrices that lie end to end."""
    return as_cells(Matrices(stored, offsets))


def empty_values(count: int, spec: VectorSpec) -> NDArray[Any]:
    """Room for the values of so many rows, in a field of either sort."""
    if isinstance(spec, MatrixSpec):
        return np.empty(count, object)
    return np.empty((count, spec.dim), numpy_dtype(spec.dtype))


def bytes_of(values: NDArray[Any]) -> int:
    """The size of some rows' vectors or cells."""
    return sum([cell.nbytes for cell in values]) if are_cells(values) else values.nbytes


def numbers_in(values: NDArray[Any]) -> int:
    return sum([cell.size for cell in values]) if are_cells(values) else values.size


def matrix_column(rows: Positions, cells: Cells, count: int, spec: VectorSpec) -> Column:
    """A list of vectors for each of `count` rows, as Arrow, which has no bfloat16. Those not in `rows` are null."""
    dtype, lengths = np.dtype(np.float16 if spec.dtype == "float16" else np.float32), np.zeros(count, np.int64)
    lengths[rows] = lengths_of(cells)
    memory.require(2 * dtype.itemsize * spec.dim * int(lengths.sum()), "the vectors as Arrow", memory.FEWER_ROWS)
    numbers = joined(cells, spec).vectors.astype(dtype, copy=False).reshape(-1)
    vectors, mask = pa.FixedSizeListArray.from_arrays(pa.array(numbers), spec.dim), pa.array(lengths == 0)
    return pa.LargeListArray.from_arrays(offsets_of(lengths), vectors, mask=mask if len(rows) < count else None)
