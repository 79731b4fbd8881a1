"""Read SciPy's and torch's sparse arrays as CSR or CSC arrays, and refuse malformed ones.

Neither library checks a matrix's indices by default, and their own conversions write out of bounds on bad ones.
"""

import sys
from typing import Any, Literal, NamedTuple, Protocol

import numpy as np

from sluicedb.core.arrays import Array, dtype_name, is_tensor, to_numpy
from sluicedb.core.errors import InputError, InputTypeError
from sluicedb.host.buffers import as_contiguous

SparseLayout = Literal["csr", "csc"]
MatrixShape = tuple[int, int]
AXES = {"csr": ("row", "column"), "csc": ("column", "row")}  # what each layout calls a line and an index
INDEX_TYPES = np.dtype(np.int32), np.dtype(np.int64)


class SparseArray(Protocol):
    """A SciPy sparse array or matrix, or a torch tensor in the CSR, CSC or COO layout."""

    @property
    def shape(self) -> tuple[int, ...]: ...


class CompressedMatrix(NamedTuple):
    """A matrix in CSR or CSC form.

    Line i (a row in "csr", a column in "csc") holds the entries from `pointers[i]` up to `pointers[i + 1]`.

    The arrays are all NumPy or all torch, and may be the caller's own: never write to them. Pointers and indices are
    int32 or int64. A line's entries may be unsorted and repeated.
    """

    layout: SparseLayout
    shape: MatrixShape
    pointers: Array
    indices: Array
    values: Array

    @property
    def lines(self) -> int:
        """The number of rows in CSR, or of columns in CSC."""
        return self.shape[self.layout == "csc"]

    @property
    def width(self) -> int:
        """The size of the other axis, which every index is below."""
        return self.shape[self.layout == "csr"]

    def transpose(self) -> "CompressedMatrix":
        """The transpose, which has the same arrays in the other layout."""
        return self._replace(layout="csc" if self.layout == "csr" else "csr", shape=(self.shape[1], self.shape[0]))

    def to_host(self) -> "CompressedMatrix":
        return CompressedMatrix(self.layout, self.shape, *map(to_numpy, self[2:]))


def is_sparse(value: Any) -> bool:
    """Whether this is a SciPy sparse array or a sparse torch tensor."""
    if is_tensor(value):
        return str(value.layout).startswith("torch.sparse")
    scipy = sys.modules.get("scipy.sparse")  # a caller who has such an array has imported it
    return scipy is not None and bool(scipy.issparse(value))


def read_compressed(value: Any, name: str) -> CompressedMatrix:
    """Take a CSR or CSC array as it is, and convert any other to CSR. A vector becomes one row.

    Shapes and types are checked, but the values of pointers and indices are left for `check_structure`.
    """
    tensor, kind = is_tensor(value), type(value)
    if not is_sparse(value):
        raise InputTypeError(f"{name} must be a SciPy sparse array or a sparse torch tensor, not {kind.__name__}")
    if len(axes := value.shape) not in (1, 2) or (tensor and value.dense_dim()):
        raise InputError(f"{name} must be a matrix that is sparse in both axes, not of shape {tuple(value.shape)}")
    shape = (int(axes[0]) if len(axes) == 2 else 1, int(axes[-1]))
    matrix = _from_torch(value, name, shape) if tensor else _from_scipy(value, name, shape)
    if tuple(matrix.pointers.shape) != (matrix.lines + 1,):
        lines, given = f"{matrix.lines} {AXES[matrix.layout][0]}s", _extent(matrix.pointers)
        raise InputError(f"{name} has {lines}, so it needs {matrix.lines + 1} pointers, not {given}")
    _check_pairing(matrix.indices, matrix.values, name)
    if not tensor and 0 <= (used := matrix.pointers[-1]) < len(matrix.values):  # SciPy allows unused entries
        return matrix._replace(indices=matrix.indices[:used], values=matrix.values[:used])
    return matrix


def check_structure(matrix: CompressedMatrix, name: str) -> None:
    """Raise InputError if a matrix is malformed, naming the first bad pointer or index."""
    pointers, entries, (line, item) = matrix.pointers, len(matrix.values), AXES[matrix.layout]
    if (first := int(pointers[0])) != 0:
        raise InputError(f"{name}'s first pointer must be 0, not {first}")
    if (falls := pointers[1:] < pointers[:-1]).any():
        at = int(to_numpy(falls).argmax())
        start, stop = int(pointers[at]), int(pointers[at + 1])
        raise InputError(f"{name}'s pointers must not fall, but {line} {at} runs from {start} to {stop}")
    if (last := int(pointers[-1])) != entries:
        raise InputError(f"{name}'s last pointer must be its number of entries, {entries}, not {last}")
    if (bad := _first_outside(matrix.indices, matrix.width)) is not None:
        at, index = int((pointers <= bad).sum()) - 1, int(matrix.indices[bad])
        raise InputError(f"{name}'s {line} {at} has an entry in {item} {index}, outside its {matrix.width} {item}s")


def entry_lines(matrix: CompressedMatrix) -> Array:
    """The line of each entry of a checked matrix: int32, or int64 if there are too many lines for that."""
    counts, kind = matrix.pointers[1:] - matrix.pointers[:-1], "int32" if matrix.lines < 2**31 else "int64"
    if not is_tensor(counts):
        return np.repeat(np.arange(matrix.lines, dtype=kind), counts)
    torch = sys.modules["torch"]
    lines = torch.arange(matrix.lines, dtype=getattr(torch, kind), device=counts.device)
    return lines.repeat_interleave(counts.long(), output_size=len(matrix.values))


def switch_layout(matrix: CompressedMatrix) -> CompressedMatrix:
    """Convert a checked matrix to the other layout, with sorted indices. Repeated entries stay apart, in order."""
    other = matrix.transpose().layout
    if is_tensor(matrix.values):
        return _compress(other, matrix.shape, matrix.indices, entry_lines(matrix), matrix.values)
    import scipy.sparse

    values = matrix.values
    bits = values.view(np.uint16) if values.itemsize == 2 else values  # SciPy has no 16-bit floats
    kind: Any = scipy.sparse.csr_array if matrix.layout == "csr" else scipy.sparse.csc_array
    done = kind((bits, matrix.indices, matrix.pointers), shape=matrix.shape).asformat(other)
    return CompressedMatrix(other, matrix.shape, done.indptr, done.indices, done.data.view(values.dtype))


def _from_scipy(value: Any, name: str, shape: MatrixShape) -> CompressedMatrix:
    if value.format in AXES:
        positions = _index_array(value.indptr, name), _index_array(value.indices, name)
        return CompressedMatrix(value.format, shape, *positions, as_contiguous(value.data))
    entries = value.tocoo()
    axes = [_index_array(axis, name) for axis in entries.coords]
    return _from_coo(name, shape, axes, as_contiguous(entries.data))


def _from_torch(value: Any, name: str, shape: MatrixShape) -> CompressedMatrix:
    layout, value = str(value.layout).removeprefix("torch.sparse_"), value.detach() if value.requires_grad else value
    if layout == "coo":
        return _from_torch_coo(value, name, shape)
    if layout not in AXES:
        raise InputTypeError(f"{name} must be in torch's CSC, CSR or COO layout, not {value.layout}")
    csr = layout == "csr"
    pointers = value.crow_indices() if csr else value.ccol_indices()
    indices = value.col_indices() if csr else value.row_indices()
    for array in (pointers, indices):
        if str(array.dtype) not in ("torch.int32", "torch.int64"):
            raise InputTypeError(f"{name}'s pointers and indices must be int32 or int64, not {dtype_name(array.dtype)}")
    return CompressedMatrix("csr" if csr else "csc", shape, pointers, indices, _resolve(value.values()))


def _from_torch_coo(value: Any, name: str, shape: MatrixShape) -> CompressedMatrix:
    """Read a COO tensor. This is the only use of torch's `_indices` and `_values`.

    `indices()` and `values()` refuse a tensor that is not coalesced, and `coalesce()` is not safe until the indices
    have been checked. Despite their underscores, torch's guide to sparse tensors gives these two for such a tensor.
    """
    return _from_coo(name, shape, list(value._indices()), _resolve(value._values()))


def _from_coo(name: str, shape: MatrixShape, axes: list[Array], values: Array) -> CompressedMatrix:
    """Check a matrix or vector in COO form, and convert it to CSR."""
    rows, columns = axes if len(axes) == 2 else (axes[0] * 0, axes[0])
    for axis, size, item in zip((rows, columns), shape, AXES["csr"], strict=True):
        _check_pairing(axis, values, name)
        if (bad := _first_outside(axis, size)) is not None:
            raise InputError(f"{name} has an entry in {item} {int(axis[bad])}, outside its {size} {item}s")
    return _compress("csr", shape, rows, columns, values)


def _compress(
    layout: SparseLayout, shape: MatrixShape, lines: Array, indices: Array, values: Array
) -> CompressedMatrix:
    """Sort entries by line, keeping their order within each, and compress the lines into pointers."""
    count = shape[layout == "csc"]
    if is_tensor(lines):
        torch = sys.modules["torch"]
        lines, order = lines.sort(stable=True)
        pointers = torch.searchsorted(lines, torch.arange(count + 1, device=lines.device))
        return CompressedMatrix(layout, shape, pointers, indices[order], values[order])
    # Converting a matrix with one entry in each row is a counting sort.
    done = switch_layout(CompressedMatrix("csr", (len(lines), count), np.arange(len(lines) + 1), lines, values))
    return CompressedMatrix(layout, shape, done.pointers, indices[done.indices], done.values)


def _index_array(array: Any, name: str) -> Array:
    """Pointers or indices as int32 or int64."""
    array = as_contiguous(array)
    if array.dtype in INDEX_TYPES:
        return array
    if array.dtype.kind not in "iu":
        raise InputTypeError(f"{name}'s pointers and indices must be integers, not {dtype_name(array.dtype)}")
    return array.astype(np.int64)


def _resolve(values: Array) -> Array:
    """Apply a tensor's lazy conjugation or negation, which kernels would not see."""
    return values.resolve_conj().resolve_neg() if values.is_conj() or values.is_neg() else values


def _check_pairing(indices: Array, values: Array, name: str) -> None:
    if values.ndim != 1 or indices.shape != values.shape:
        raise InputError(f"{name} needs an index for each value, but has {_extent(indices)} for {_extent(values)}")


def _extent(array: Array) -> object:
    """What an error says of an array that should have been a vector of another length."""
    return len(array) if array.ndim == 1 else f"an array of shape {tuple(array.shape)}"


def _first_outside(indices: Array, size: int) -> int | None:
    """The position of the first index that is not in `range(size)`, if there is one."""
    if not len(indices) or (int(indices.min()) >= 0 and int(indices.max()) < size):
        return None
    indices = to_numpy(indices)
    return int(((indices < 0) | (indices >= size)).argmax())
