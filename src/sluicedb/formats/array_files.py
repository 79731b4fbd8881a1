"""Files of nothing but vectors, mapped and not read: .npy, .fvecs and .fbin."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from sluicedb.core.errors import InputError


def npy(path: Path) -> NDArray[Any]:
    # Unlike np.load, this has no route to pickle or zip files.
    open_memmap: Callable[..., NDArray[Any]] = np.lib.format.open_memmap
    try:
        return open_memmap(path, mode="r")
    except ValueError as error:
        raise InputError(f"{path} is not a .npy file of numbers: {error}") from error


def fvecs(path: Path) -> NDArray[Any]:
    """Each row is its width as an int32, then that many float32."""
    words = _words(path)
    dim = int(words[0])
    if dim < 1 or len(words) % (dim + 1):
        raise InputError(
            f"{path} is truncated or not .fvecs: {4 * len(words):,} bytes do not make rows of {dim:,} numbers"
        )
    rows = words.reshape(-1, dim + 1)
    if len(odd := np.flatnonzero(rows[:, 0] != dim)):
        raise InputError(
            f"row {odd[0]:,} of {path} says it has {rows[odd[0], 0]:,} components, but the first has {dim}"
        )
    return rows.view("<f4")[:, 1:]


def fbin(path: Path) -> NDArray[Any]:
    """The number of rows and their width as uint32, then the float32 values."""
    words = _words(path)
    rows, dim = words[:2].view("<u4").tolist()
    if len(words) != 2 + rows * dim:
        raise InputError(
            f"{path} is truncated or not .fbin: it says {rows:,} x {dim:,} numbers, but has {len(words) - 2:,}"
        )
    return words[2:].view("<f4").reshape(rows, dim)


def _words(path: Path) -> NDArray[Any]:
    size = path.stat().st_size
    if size < 8 or size % 4:
        raise InputError(f"{path} is truncated or not {path.suffix}: it has {size:,} bytes")
    return np.asarray(np.memmap(path, "<i4", "r"))


READERS = {".npy": npy, ".fvecs": fvecs, ".fbin": fbin}


def mapped(path: Path) -> NDArray[Any]:
    """The file's vectors, as [rows, dim]."""
    if path.suffix.lower() not in READERS:
        raise InputError(f"{path} must be a {', '.join(READERS)} file")
    array = READERS[path.suffix.lower()](path)
    if array.ndim not in (1, 2):
        raise InputError(f"{path} has shape {array.shape}; vectors need (rows, dim)")
    return np.atleast_2d(array)
