"""Files that hold nothing but vectors: .npy, .fvecs and .fbin. They are memory-mapped, not read."""

from collections.abc import Callable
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


def _map_fvecs(path: Path) -> NDArray[Any]:
    """In .fvecs, each row is its width as an int32, and then that many float32."""
    words = _map_int32(path)
    dim = int(words[0])
    if dim < 1 or len(words) % (dim + 1):
        problem = f"{words.nbytes:,} bytes do not make rows of {dim:,} numbers"
        raise FormatError(f"{path} is truncated or not .fvecs: {problem}")
    rows = words.reshape(-1, dim + 1)
    if len(odd := np.flatnonzero(rows[:, 0] != dim)):
        row = odd[0]
        raise FormatError(f"row {row:,} of {path} says it has {rows[row, 0]:,} components, but the first has {dim}")
    return rows.view("<f4")[:, 1:]


def _map_fbin(path: Path) -> NDArray[Any]:
    """.fbin has the number of rows and their width as uint32, and then the float32 values."""
    words = _map_int32(path)
    rows, dim = words[:2].view("<u4").tolist()
    if len(words) != 2 + rows * dim:
        problem = f"it says {rows:,} x {dim:,} numbers, but has {len(words) - 2:,}"
        raise FormatError(f"{path} is truncated or not .fbin: {problem}")
    return words[2:].view("<f4").reshape(rows, dim)


def _map_int32(path: Path) -> NDArray[Any]:
    size = path.stat().st_size
    if size < 8 or size % 4:
        raise FormatError(f"{path} is truncated or not {path.suffix}: it has {size:,} bytes")
    return np.asarray(np.memmap(path, "<i4", "r"))


READERS = {".npy": map_npy, ".fvecs": _map_fvecs, ".fbin": _map_fbin}


def map_vectors(path: Path) -> NDArray[Any]:
    """Map a file in the format that its suffix names, as [rows, dim]."""
    if path.suffix.lower() not in READERS:
        raise InputError(f"{path} must be a {', '.join(READERS)} file")
    array = READERS[path.suffix.lower()](path)
    if array.ndim not in (1, 2):
        raise InputError(f"{path} has shape {array.shape}; vectors need (rows, dim)")
    return np.atleast_2d(array)
