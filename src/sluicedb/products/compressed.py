"""Take SciPy's and torch's sparse arrays in, and refuse malformed ones.

Neither library checks a matrix's indices by default, and their own conversions write out of bounds on bad ones.
"""

import sys
from typing import Any, Literal, NamedTuple

import numpy as np

from sluicedb.core.arrays import Array, dtype_name, is_tensor, to_numpy
from sluicedb.core.errors import InputError, InputTypeError

Layout = Literal["csr", "csc"]
AXES = {"csr": ("row", "column"), "csc": ("column", "row")}
POSITIONS = np.dtype(np.int32), np.dtype(np.int64)


class Compressed(NamedTuple):
    """Line i (a row in "csr", a column in "csc") holds the entries from `pointers[i]` up to `pointers[i + 1]`.

    The arrays are all NumPy or all torch, and may be the caller's own: never write to them. Pointers and indices are
    int32 or int64. A line's entries may be unsorted and repeated.
    """

    layout: Layout
    shape: tuple[int, int]
    pointers: Array
    indices: Array
    values: Array

    @property
    def lines(self) -> int:
        return self.shape[self.layout == "csc"]

    @property
    def width(self) -> int:
        """Indices are below this."""
        return self.shape[self.layout == "csr"]

    def transposed(self) -> "Compressed":
        return self._replace(layout="csc" if self.layout == "csr" else "csr", shape=(self.shape[1], self.shape[0]))

    def on_host(self) -> "Compressed":
        return Compressed(self.layout, self.shape, *map(to_numpy, self[2:]))


def is_sparse(value: Any) -> bool:
    if is_tensor(value):
        return str(value.layout).startswith("torch.sparse")
    scipy = sys.modules.get("scipy.sparse")  # a caller who has such an array has imported it
    return scipy is not None and bool(scipy.issparse(value))


def compressed(value: Any, name: str, layout: Layout) -> Compressed:
    """Any SciPy or torch sparse array, checked in full and in `layout`, on its own device. A vector is one row."""
    matrix = read(value, name)
    check(matrix, name)
    return matrix if matrix.layout == layout else regrouped(matrix)


def read(value: Any, name: str) -> Compressed:
    """A CSR or CSC array as it is, and any other as CSR. What its pointers and indices hold is left for `check`."""
    tensor = is_tensor(value)
    if not is_sparse(value):
        raise InputTypeError(
            f"{name} must be a SciPy sparse array or a sparse torch tensor, not {type(value).__name__}"
        )
    if len(axes := value.shape) not in (1, 2) or (tensor and value.dense_dim()):
        raise InputError(f"{name} must be a matrix that is sparse in both axes, not of shape {tuple(value.shape)}")
    shape = (int(axes[0]) if len(axes) == 2 else 1, int(axes[-1]))
    matrix = _from_torch(value, name, shape) if tensor else _from_scipy(value, name, shape)
    if tuple(matrix.pointers.shape) != (matrix.lines + 1,):
        raise InputError(
            f"{name} has {matrix.lines} {AXES[matrix.layout][0]}s, so it needs {matrix.lines + 1} pointers, "
            f"not {_size(matrix.pointers)}"
        )
    _refuse_unpaired(matrix.indices, matrix.values, name)
    if not tensor and 0 <= (used := matrix.pointers[-1]) < len(matrix.values):  # SciPy allows spare room
        return matrix._replace(indices=matrix.indices[:used], values=matrix.values[:used])
    return matrix


def check(matrix: Compressed, name: str) -> None:
    """Raise ValueError, naming the first bad pointer or index."""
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
        raise InputError(
            f"{name}'s {line} {line_of(matrix, bad)} has an entry in {item} {int(matrix.indices[bad])}, "
            f"outside its {matrix.width} {item}s"
        )


def line_of(matrix: Compressed, entry: int) -> int:
    """The line that holds an entry, for error messages."""
    return int((matrix.pointers <= entry).sum()) - 1


def entry_lines(matrix: Compressed) -> Array:
    """The line of each entry of a checked matrix: int32, or int64 if there are too many lines for that."""
    counts, kind = matrix.pointers[1:] - matrix.pointers[:-1], "int32" if matrix.lines < 2**31 else "int64"
    if not is_tensor(counts):
        return np.repeat(np.arange(matrix.lines, dtype=kind), counts)
    torch = sys.modules["torch"]
    lines = torch.arange(matrix.lines, dtype=getattr(torch, kind), device=counts.device)
    return lines.repeat_interleave(counts.long(), output_size=len(matrix.values))


def regrouped(matrix: Compressed) -> Compressed:
    """A checked matrix in the other layout, with sorted indices. Repeated entries stay apart, in their order."""
    other = matrix.transposed().layout
    if is_tensor(matrix.values):
        return _grouped(other, matrix.shape, matrix.indices, entry_lines(matrix), matrix.values)
    import scipy.sparse

    values = matrix.values
    bits = values.view(np.uint16) if values.itemsize == 2 else values  # SciPy has no 16-bit floats
    kind: Any = scipy.sparse.csr_array if matrix.layout == "csr" else scipy.sparse.csc_array
    done = kind((bits, matrix.indices, matrix.pointers), shape=matrix.shape).asformat(other)
    return Compressed(other, matrix.shape, done.indptr, done.indices, done.data.view(values.dtype))


def _from_scipy(value: Any, name: str, shape: tuple[int, int]) -> Compressed:
    if value.format in AXES:
        positions = _positions(value.indptr, name), _positions(value.indices, name)
        return Compressed(value.format, shape, *positions, _native(value.data))
    entries = value.tocoo()
    return _from_coordinates(name, shape, [_positions(axis, name) for axis in entries.coords], _native(entries.data))


def _from_torch(value: Any, name: str, shape: tuple[int, int]) -> Compressed:
    layout, value = str(value.layout).removeprefix("torch.sparse_"), value.detach() if value.requires_grad else value
    if layout == "coo":
        return _from_coordinates(name, shape, list(value._indices()), _plain(value._values()))
    if layout not in AXES:
        raise InputTypeError(f"{name} must be in torch's CSC, CSR or COO layout, not {value.layout}")
    csr = layout == "csr"
    pointers, indices = (
        (value.crow_indices(), value.col_indices()) if csr else (value.ccol_indices(), value.row_indices())
    )
    for array in (pointers, indices):
        if str(array.dtype) not in ("torch.int32", "torch.int64"):
            raise InputTypeError(f"{name}'s pointers and indices must be int32 or int64, not {dtype_name(array.dtype)}")
    return Compressed("csr" if csr else "csc", shape, pointers, indices, _plain(value.values()))


def _from_coordinates(name: str, shape: tuple[int, int], axes: list[Array], values: Array) -> Compressed:
    rows, columns = axes if len(axes) == 2 else (axes[0] * 0, axes[0])
    for axis, size, item in zip((rows, columns), shape, AXES["csr"], strict=True):
        _refuse_unpaired(axis, values, name)
        if (bad := _first_outside(axis, size)) is not None:
            raise InputError(f"{name} has an entry in {item} {int(axis[bad])}, outside its {size} {item}s")
    return _grouped("csr", shape, rows, columns, values)


def _grouped(layout: Layout, shape: tuple[int, int], lines: Array, indices: Array, values: Array) -> Compressed:
    """Entries put in order of line, and otherwise left in their order."""
    count = shape[layout == "csc"]
    if is_tensor(lines):
        torch = sys.modules["torch"]
        lines, order = lines.sort(stable=True)
        pointers = torch.searchsorted(lines, torch.arange(count + 1, device=lines.device))
        return Compressed(layout, shape, pointers, indices[order], values[order])
    # Converting a matrix with one entry in each row is a counting sort.
    done = regrouped(Compressed("csr", (len(lines), count), np.arange(len(lines) + 1), lines, values))
    return Compressed(layout, shape, done.pointers, indices[done.indices], done.values)


def _positions(array: Any, name: str) -> Array:
    array = _native(array)
    if array.dtype in POSITIONS:
        return array
    if array.dtype.kind not in "iu":
        raise InputTypeError(f"{name}'s pointers and indices must be integers, not {dtype_name(array.dtype)}")
    return array.astype(np.int64)


def _native(array: Any) -> Array:
    array = np.asarray(array)
    return array if array.dtype.isnative else array.astype(array.dtype.newbyteorder("="))


def _plain(values: Array) -> Array:
    return values.resolve_conj().resolve_neg() if values.is_conj() or values.is_neg() else values


def _refuse_unpaired(indices: Array, values: Array, name: str) -> None:
    if values.ndim != 1 or indices.shape != values.shape:
        raise InputError(f"{name} needs an index for each value, but has {_size(indices)} for {_size(values)}")


def _size(array: Array) -> object:
    return len(array) if array.ndim == 1 else f"an array of shape {tuple(array.shape)}"


def _first_outside(indices: Array, size: int) -> int | None:
    if not len(indices) or (int(indices.min()) >= 0 and int(indices.max()) < size):
        return None
    indices = to_numpy(indices)
    return int(((indices < 0) | (indices >= size)).argmax())
