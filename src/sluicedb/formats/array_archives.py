"""Read files of named arrays: NumPy's .npz, safetensors and HDF5.

One array holds the vectors. Each array of one dimension and the same length is a column beside them. Arrays are read
a slice at a time, and nothing is ever unpickled.
"""

import functools
import logging
import math
import shutil
import zipfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import ml_dtypes  # noqa: F401  (it gives NumPy the bfloat16 that safetensors asks for)
import numpy as np
import pyarrow as pa
from numpy.lib import format as npy
from numpy.typing import NDArray

from sluicedb.core import extras, memory
from sluicedb.core.errors import FormatError, InputError
from sluicedb.core.sizes import slices
from sluicedb.formats import column_values
from sluicedb.formats.arrow_columns import row_namer
from sluicedb.formats.column_mapping import BATCH_BYTES, ColumnMapping, RowBatch

BENCHMARK_VECTORS = "train"  # the corpus, in the HDF5 files of ANN-Benchmarks
MAX_BATCH_ROWS = 2**14

logger = logging.getLogger(__name__)


class StoredArray(NamedTuple):
    shape: tuple[int, ...]
    read: Callable[[slice], NDArray[Any]]  # some of its rows


Arrays = dict[str, StoredArray]


def read(path: Path, mapping: ColumnMapping) -> Iterator[RowBatch]:
    """Yield a file's rows in batches. An array that cannot be a column is left out, with a warning."""
    with OPENERS[path.suffix.lower()](path) as found:
        mapping.seen.update(found)
        arrays = {name: array for name, array in found.items() if not mapping.is_skipped(name)}
        named = {name: arrays.pop(name) for name in mapping.find_named_vectors(list(arrays))}
        has_default = not named or mapping.vector_column or mapping.find_vector(list(arrays))
        vectors = arrays.pop(_vector_name(arrays, mapping)) if has_default else None
        shapes = [each.shape for each in (vectors, *named.values()) if each]
        if any(len(shape) != 2 or shape[0] != shapes[0][0] for shape in shapes):
            raise InputError(f"its arrays of vectors must be matrices with equally many rows, but are {shapes}")
        total, dim = shapes[0][0], sum(shape[1] for shape in shapes)
        columns = {name: array for name, array in arrays.items() if array.shape == (total,)}
        if others := [name for name in arrays if name not in columns]:
            logger.warning("Leaving out arrays that do not hold one value for each vector: %s", ", ".join(others))
        mapping = replace(mapping, has_vectors=False, usual_ids=(*mapping.usual_ids, "ids"))
        for part in slices(total, max(1, min(MAX_BATCH_ROWS, BATCH_BYTES // (4 * dim + 1)))):
            values = {name: _to_column(array.read(part)) for name, array in columns.items()}
            count, progress = part.stop - part.start, part.stop / total
            batch = column_values.to_batch(values, count, mapping, row_namer(part.start), progress)
            by_field = {name: array.read(part) for name, array in named.items()}
            yield batch._replace(vectors=vectors.read(part) if vectors else None, named_vectors=by_field)


def _vector_name(arrays: Arrays, mapping: ColumnMapping) -> str:
    """The array of vectors: the one that the option names, one with a usual name, or the only matrix."""
    matrices = [name for name, array in arrays.items() if len(array.shape) == 2]
    found = mapping.find_vector(matrices)
    if not found and not mapping.vector_column:
        found = [BENCHMARK_VECTORS] if BENCHMARK_VECTORS in matrices else matrices
    if len(found) == 1:
        return found[0]
    shapes = ", ".join(f"{name!r} {array.shape}" for name, array in list(arrays.items())[:20]) or "none"
    raise InputError(f"pass --vector-column with the name of one array of shape (rows, dim); it has {shapes}")


def _to_column(values: NDArray[Any]) -> Any:
    """Convert an array to Arrow. Bytes are how HDF5 and older NumPy code hold text."""
    if values.dtype.kind == "S":
        return pa.array(values.tolist(), pa.large_binary()).cast(pa.large_string())
    if values.dtype.kind in "biufM":
        return pa.array(values.astype(values.dtype.newbyteorder("="), copy=False))
    return values.tolist()


@contextmanager
def _open_npz(path: Path) -> Iterator[Arrays]:
    """`np.load` would read each array whole. Here one is unpacked to a temporary file when first read, and mapped."""
    with ExitStack() as stack:

        @functools.cache
        def unpack(member: str) -> NDArray[Any]:
            with archive.open(member) as packed:
                shape, fortran_order, dtype = _read_npy_header(packed)
                if dtype.hasobject:
                    name = member.removesuffix(".npy")
                    raise InputError(
                        f"the array {name!r} holds pickled objects, which are never loaded; "
                        f"save text with astype(str), or pass --skip {name}"
                    )
                shutil.copyfileobj(packed, file := stack.enter_context(memory.spool()))
            if file.tell() != math.prod(shape) * dtype.itemsize:
                raise FormatError(f"{member} is damaged: {file.tell():,} bytes do not make the shape {shape}")
            return np.memmap(file, dtype, "r", shape=shape, order="F" if fortran_order else "C")

        def describe(member: str) -> StoredArray:
            with archive.open(member) as packed:
                return StoredArray(_read_npy_header(packed)[0], lambda rows: np.array(unpack(member)[rows]))

        try:
            archive = stack.enter_context(zipfile.ZipFile(path))
            yield {name.removesuffix(".npy"): describe(name) for name in archive.namelist() if name.endswith(".npy")}
        except (zipfile.BadZipFile, zlib.error, EOFError) as error:
            raise FormatError(f"it is truncated, damaged or not .npz: {error}") from None


def _read_npy_header(file: Any) -> tuple[tuple[int, ...], bool, np.dtype[Any]]:
    """Read an array's shape, whether it is in Fortran order, and its type."""
    return (npy.read_array_header_1_0 if npy.read_magic(file) == (1, 0) else npy.read_array_header_2_0)(file)


@contextmanager
def _open_safetensors(path: Path) -> Iterator[Arrays]:
    with extras.importing("formats"):
        import safetensors

    def describe(name: str) -> StoredArray:
        tensor = file.get_slice(name)

        def read_rows(rows: slice) -> Any:
            if (dtype := tensor.get_dtype()).startswith(("F4", "F6", "F8")):
                raise InputError(f"the array {name!r} has the type {dtype}; save it as float16 or wider")
            return tensor[rows]

        return StoredArray(tuple(tensor.get_shape()), read_rows)

    try:
        with safetensors.safe_open(path, "numpy") as file:
            yield {name: describe(name) for name in file.keys()}  # noqa: SIM118  (it is not a dict)
    except safetensors.SafetensorError as error:
        raise FormatError(f"it is truncated or not .safetensors: {error}") from None


@contextmanager
def _open_hdf5(path: Path) -> Iterator[Arrays]:
    """An array in a group is named by its path, such as "train/vectors". No other file is ever read through it."""
    with extras.importing("formats"):
        import h5py
    arrays: Arrays = {}

    def visit(name: str, item: Any) -> None:
        def read_rows(rows: slice) -> Any:
            if item.external or item.is_virtual:
                raise InputError(f"the array {name!r} keeps its values in other files; import those, or copy it first")
            return (item.asstr("utf-8") if h5py.check_string_dtype(item.dtype) else item)[rows]

        if "pandas_type" in item.attrs:
            raise InputError("pandas wrote it, in a layout that needs pickle; save the frame with to_parquet instead")
        if isinstance(item, h5py.Dataset):
            arrays[name] = StoredArray(item.shape or (), read_rows)

    try:
        with h5py.File(path, "r") as file:
            file.visititems(visit)
            yield arrays
    except OSError as error:
        raise FormatError(f"it cannot be read as HDF5: {error}") from None


OPENERS: dict[str, Callable[[Path], AbstractContextManager[Arrays]]] = {
    ".npz": _open_npz,
    ".safetensors": _open_safetensors,
    **dict.fromkeys((".h5", ".hdf5"), _open_hdf5),
}
