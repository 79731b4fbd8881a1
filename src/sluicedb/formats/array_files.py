"""Files that hold nothing but vectors: .npy, and those of the ANN benchmarks. They are memory-mapped, not read."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from sluicedb.core.errors import FormatError, InputError


def map_npy(path: Path) -> NDArray[Any]:
    """Map a .npy file of any shape."""
    # Unlike np.load, this has no route to pickle or zip files.
    open_memmap: Callable[..., NDArray[Any]] = np.lib.format.open_memmap
    try:
        return open_memmap(path, mode="r")
    except ValueError as error:
        raise FormatError(f"{path} is not a .npy file of numbers: {error}") from error


def _map_vecs(component: str, path: Path) -> NDArray[Any]:
    """In .fvecs and .bvecs, each row is its width as an int32, and then that many components."""
    data = _map_bytes(path, 5)
    dim = int(data[:4].view("<i4")[0])
    if dim < 1 or len(data) % (row_bytes := 4 + dim * np.dtype(component).itemsize):
        problem = f"{len(data):,} bytes do not make rows of {dim:,} numbers"
        raise FormatError(f"{path} is truncated or not {path.suffix}: {problem}")
    rows = data.reshape(-1, row_bytes)
    widths = rows[:, :4].view("<i4")[:, 0]
    if widths.min() != widths.max():
        row = int((widths != dim).argmax())
        raise FormatError(f"row {row:,} of {path} says it has {widths[row]:,} components, but the first has {dim}")
    return rows[:, 4:].view(component)


def _map_bin(component: str, path: Path) -> NDArray[Any]:
    """.fbin, .u8bin and .i8bin have the number of rows and their width as uint32, and then the components."""
    data = _map_bytes(path, 8)
    rows, dim = data[:8].view("<u4").tolist()
    if len(data) != 8 + rows * dim * np.dtype(component).itemsize:
        problem = f"it says {rows:,} x {dim:,} numbers, but has {len(data) - 8:,} bytes of them"
        raise FormatError(f"{path} is truncated or not {path.suffix}: {problem}")
    return data[8:].view(component).reshape(rows, dim)


def _map_bytes(path: Path, least: int) -> NDArray[Any]:
    if (size := path.stat().st_size) < least:
        raise FormatError(f"{path} is truncated or not {path.suffix}: it has {size:,} bytes")
    return np.asarray(np.memmap(path, np.uint8, "r"))


READERS: dict[str, Callable[[Path], NDArray[Any]]] = {
    ".npy": map_npy,
    ".fvecs": partial(_map_vecs, "<f4"),
    ".bvecs": partial(_map_vecs, "u1"),
    ".fbin": partial(_map_bin, "<f4"),
    ".u8bin": partial(_map_bin, "u1"),
    ".i8bin": partial(_map_bin, "i1"),
}


def map_vectors(path: Path, matrices: bool = False) -> NDArray[Any]:
    """Map a file in the format that its suffix names, as [rows, dim] or, with `matrices`, as [matrices, rows, dim]."""
    if path.suffix.lower() not in READERS:
        raise InputError(f"{path} must be a {', '.join(READERS)} file")
    array = READERS[path.suffix.lower()](path)
    if not 1 <= array.ndim <= 2 + matrices:
        raise InputError(f"{path} has shape {array.shape}; vectors need (rows, dim)")
    return array[(None,) * (2 + matrices - array.ndim)]
