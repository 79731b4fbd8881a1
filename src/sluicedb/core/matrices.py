"""Matrices of one width and any heights, such as the token vectors of documents, and how a caller's are taken in."""

import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

from sluicedb.core import sequences
from sluicedb.core.arrays import Array, as_array, is_tensor, to_numpy
from sluicedb.core.errors import InputError, InputTypeError
from sluicedb.core.sizes import ranges
from sluicedb.core.vectors import VectorSpec, is_stream


class MatrixSpec(VectorSpec):
    """That of a collection's field whose rows each have a matrix. It describes one of the matrix's vectors."""

    __slots__ = ()


def spec_from(dim: int, metric: str, dtype: str, multi: bool = False) -> VectorSpec:
    """The inverse of `settings_of`."""
    return (MatrixSpec if multi else VectorSpec)(dim, metric, dtype)


def settings_of(spec: VectorSpec) -> dict[str, Any]:
    """A vector field as it is stored and sent. Only one of matrices has `multi`, which older releases refuse."""
    return spec._asdict() | ({"multi": True} if isinstance(spec, MatrixSpec) else {})


def offsets_of(lengths: NDArray[np.integer] | Sequence[int]) -> NDArray[np.int64]:
    """Where each of some consecutive runs starts, and then where the last one ends."""
    offsets = np.zeros(len(lengths) + 1, np.int64)
    np.cumsum(lengths, out=offsets[1:])
    return offsets


@dataclass(frozen=True, eq=False)
class Matrices:
    """Matrices laid end to end. It is counted and indexed as an array with an item for each would be."""

    vectors: Array  # [offsets[-1], dim]
    offsets: NDArray[np.int64]  # matrix i is `vectors[offsets[i] : offsets[i + 1]]`

    @classmethod
    def join(cls, matrices: Sequence[Array]) -> "Matrices":
        """Lay one or more matrices end to end. A lone one is not copied, and mixed types become float32."""
        offsets, first = offsets_of([matrix.shape[0] for matrix in matrices]), matrices[0]
        if len(matrices) == 1:
            return cls(first, offsets)
        alike = len({(type(matrix), matrix.dtype, matrix.device) for matrix in matrices}) == 1
        if alike and is_tensor(first):
            return cls(sys.modules["torch"].cat(list(matrices)), offsets)
        with np.errstate(all="ignore"):
            parts = matrices if alike else [to_numpy(matrix).astype(np.float32) for matrix in matrices]
        return cls(np.concatenate(parts), offsets)

    @property
    def lengths(self) -> NDArray[np.int64]:
        """The rows of each matrix."""
        return np.diff(self.offsets)

    @property
    def nbytes(self) -> int:
        return int(self.vectors.nbytes + self.offsets.nbytes)

    def __len__(self) -> int:
        return len(self.offsets) - 1

    def __iter__(self) -> Iterator[Array]:
        return (self.vectors[start:stop] for start, stop in pairwise(self.offsets.tolist()))

    def __getitem__(self, which: slice | NDArray[Any] | list[int]) -> "Matrices":
        """View the matrices of a slice without a step, or copy those that a mask or positions pick."""
        if isinstance(which, slice):
            start, stop, _ = which.indices(len(self))
            offsets = self.offsets[start : max(start, stop) + 1]
            return Matrices(self.vectors[offsets[0] : offsets[-1]], offsets - offsets[0])
        starts = self.offsets[:-1][which]
        lengths = self.offsets[1:][which] - starts
        return Matrices(self.vectors[ranges(starts, lengths)], offsets_of(lengths))

    def locate(self, position: int) -> tuple[int, int]:
        """The matrix that has a row of `vectors`, and the row's number there."""
        matrix = int(self.offsets.searchsorted(position, "right")) - 1
        return matrix, position - int(self.offsets[matrix])


def read_matrices(
    value: Any, dim: int | None, name: str, numbers: Sequence[int] | NDArray[np.int64] | None = None
) -> tuple[list[Array], bool]:
    """Check the shapes of one matrix or of a sequence of them. Returns views of them, and whether one came alone.

    Without `dim`, the first decides the width. With `numbers`, the value must be a sequence, and errors number its
    matrices by those. The matrices of a stream are copied, as it may fill one buffer again and again.
    """
    items, single = _split(value, name)
    if single and numbers is not None:
        items, single = value, False
    matrices, streamed = [], is_stream(items)
    for at, item in enumerate(items):
        label = name if single else f"{name}[{at if numbers is None or at >= len(numbers) else numbers[at]}]"
        if item is None:
            raise InputError(f"{label} is missing")
        shape = tuple((matrix := as_array(item, label)).shape)
        if shape[:1] == (0,):
            raise InputError(f"{label} has no rows, and needs at least one")
        if len(shape) != 2 or shape[1] != (dim := dim or shape[1]):
            raise InputError(f"{label} must be a matrix of shape (rows, {dim or 'dim'}), not {shape}")
        if streamed:
            matrix = matrix.clone() if is_tensor(matrix) else matrix.copy()
        matrices.append(matrix)
    return matrices, single


def _split(value: Any, name: str) -> tuple[Iterable[Any], bool]:
    """The matrices that a value stands for, unchecked, and whether it is itself the only one."""
    if isinstance(value, str | bytes | Mapping) or value is None:
        raise InputTypeError(f"{name} must be a matrix or a sequence of matrices, not {value!r:.60}")
    if is_stream(value := sequences.to_native(value)):
        return value, False
    if sequences.is_arrow(value) and holds_matrices(value.type):
        return split_arrow(value, name), False
    if isinstance(value, list | tuple) or (isinstance(value, np.ndarray) and value.dtype == object and value.ndim == 1):
        first = sequences.to_native(value[0]) if len(value) else None
        single = first is not None and (not sequences.is_sequence(first) or _is_vector(first))
        return [value] if single else list(value), single
    if is_tensor(value) and value.is_nested:
        return value.unbind(), False
    array = as_array(value, name)
    return (list(array), False) if array.ndim == 3 or tuple(array.shape) == (0,) else ([array], True)


def _is_vector(items: Any) -> bool:
    """Whether a sequence starts with a number."""
    first = next(iter(items), None)
    return first is not None and not sequences.is_sequence(first)


def holds_matrices(arrow: Any) -> bool:
    """Whether an Arrow type is a list of lists."""
    return sequences.is_list(arrow) and sequences.is_list(arrow.value_type)


def split_arrow(column: Any, name: str) -> list[Any]:
    """The cells of a column of lists of vectors: views of one array, unless some cell has to be found at fault."""
    import pyarrow.compute as pc

    try:
        vectors = as_array(pc.list_flatten(column), name)
    except InputError:
        return list(column.to_pylist())
    cells = Matrices(vectors, offsets_of(pc.list_value_length(column).fill_null(0).to_numpy()))
    return [cell if valid else None for cell, valid in zip(cells, column.is_valid().to_pylist(), strict=True)]
