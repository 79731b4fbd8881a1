"""Where a shard's rows come from: ranges of rows in arrays, .npy files and Parquet files."""

import os
from collections.abc import Callable, Iterator, Sequence, Sized
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

from numpy.typing import NDArray

from sluicedb.core import checks, sequences
from sluicedb.core.arrays import Array, as_array, to_numpy
from sluicedb.core.errors import InputError, PathNotFoundError
from sluicedb.core.files.paths import local_path
from sluicedb.core.sizes import slices
from sluicedb.core.vectors import VectorSpec, batches_of, default_dtype, natural_dtype
from sluicedb.formats.array_files import map_vectors

PIECE_BYTES = 2**24  # rows are read, and arrays sent, in pieces of about this size


@dataclass(frozen=True)
class RowSpan:
    """Rows `start` to `stop` of a file, which a worker reads, or of an array, which the client sends."""

    read: Callable[["RowSpan"], Iterator[NDArray[Any]]]  # yields the span's vectors in batches
    source: Any  # a path as text, or an array
    start: int
    stop: int
    column: str = ""  # of a Parquet file

    def __len__(self) -> int:
        return self.stop - self.start


class VectorSource(NamedTuple):
    """One whole file or array that an index is built from."""

    span: RowSpan
    name: str  # what errors call it
    dim: int
    dtype: str  # the storage type that it gets unless the user names one


def as_paths(vectors: Any) -> list[str] | None:
    """The files that `vectors` names, or None if it holds vectors.

    The paths are absolute, because a worker has a working folder of its own.
    """
    given = sequences.to_native(vectors) if isinstance(vectors, Sized) else vectors  # a stream can only be read once
    has_many = isinstance(given, list | tuple) or sequences.is_arrow(given) or getattr(given, "ndim", 0) == 1
    items = given if has_many else [given]
    if not len(items) or not all(isinstance(sequences.unbox(item), str | os.PathLike) for item in items):
        return None
    return [str(local_path(sequences.unbox(item), "a file of vectors")) for item in items]


def from_arrays(vectors: Any) -> list[VectorSource]:
    """Describe an array, or each of a list or a stream of batches. The client keeps them, to reload a lost shard."""
    batches, sources = batches_of(vectors), []
    for at, batch in enumerate(batches):
        array = as_array(batch, "vectors")
        if tuple(array.shape) == (0,):
            continue
        if array.ndim not in (1, 2):
            raise InputError(f"vectors must have shape (rows, dim), but got shape {tuple(array.shape)}")
        array = checks.matrix(array, array.shape[-1], "vectors")
        if not isinstance(batches, list | tuple):  # a stream may fill one buffer again and again
            array = to_numpy(array).copy()
        sources.append(_source(RowSpan(_read_array, array, 0, len(array)), f"batch {at}", array))
    return sources


def from_files(paths: Sequence[str], column: str | None) -> list[VectorSource]:
    """Describe each file, and each Parquet file of a folder. It runs on a worker: the client need not see them."""
    from sluicedb.formats import parquet_reader

    sources = []
    for path in map(Path, paths):
        if not path.exists():
            raise PathNotFoundError(f"there is no file {path}; every worker must see the files at the same path")
        if path.suffix.lower() == ".npy":
            array = _map_npy(str(path))
            sources.append(_source(RowSpan(_read_npy, str(path), 0, len(array)), str(path), array))
        elif path.is_dir() or path.suffix.lower() in parquet_reader.SUFFIXES:
            for file in parquet_reader.list_files(path):
                name, count = parquet_reader.find_vector_column(file, column)
                if count:
                    sample = next(parquet_reader.read_vectors(file, name, range(1), 1))
                    sources.append(_source(RowSpan(_read_parquet, str(file), 0, count, name), str(file), sample))
        else:
            raise InputError(f"{path} must be a .npy file, a Parquet file or a folder of Parquet files")
    return sources


def common_spec(sources: Sequence[VectorSource], metric: str, dtype: str | None) -> VectorSpec:
    """Check that the sources agree, and return the spec that `Index.build` would give them."""
    if not sum(len(source.span) for source in sources):
        raise InputError("vectors has no rows, and rows cannot be added to a sharded index later")
    first = sources[0]
    for other in sources:
        if other.dim != first.dim:
            raise InputError(f"{other.name} has vectors of {other.dim} components, but {first.name} has {first.dim}")
        if dtype is None and metric != "hamming" and first.dtype not in ("float32", other.dtype):
            problem = f"{other.name} would be stored as {other.dtype}, but {first.name} as {first.dtype}"
            raise InputError(f"{problem}; pass dtype to choose one")
    natural = default_dtype(metric) if metric == "hamming" else first.dtype
    return VectorSpec(checks.dimension(first.dim), metric, dtype or natural)


def rows_per_message(spans: Sequence[RowSpan], dim: int) -> int:
    """How many rows one call of `Shard.fill` loads. It is more for files, of which only the names are sent."""
    return _piece_rows(dim) * (1 if spans[0].read is _read_array else 64)


def spans_to_send(spans: Sequence[RowSpan], rows: range) -> list[RowSpan]:
    """The parts of `spans` that hold `rows`, which are numbered through all the spans in order.

    An array is cut down to those rows, so that nothing else is sent to the worker.
    """
    parts, first = [], 0
    for span in spans:
        start, stop = span.start + max(rows.start - first, 0), min(span.start + rows.stop - first, span.stop)
        if start < stop and span.read is _read_array:
            parts.append(RowSpan(_read_array, to_numpy(span.source[start:stop]), 0, stop - start))
        elif start < stop:
            parts.append(replace(span, start=start, stop=stop))
        first += len(span)
    return parts


def _piece_rows(dim: int) -> int:
    return PIECE_BYTES // (4 * max(dim, 1)) + 1


def _source(span: RowSpan, name: str, sample: Array) -> VectorSource:
    return VectorSource(span, name, sample.shape[1], natural_dtype(sample))


def _read_array(span: RowSpan) -> Iterator[NDArray[Any]]:
    yield span.source[span.start : span.stop]


def _map_npy(path: str) -> NDArray[Any]:
    return to_numpy(as_array(map_vectors(Path(path)), path))


def _read_npy(span: RowSpan) -> Iterator[NDArray[Any]]:
    # Each piece has a mapping of its own, because Dask counts mapped pages toward a worker's memory limit.
    for part in slices(len(span), _piece_rows(_map_npy(span.source).shape[1])):
        yield _map_npy(span.source)[span.start : span.stop][part]


def _read_parquet(span: RowSpan) -> Iterator[NDArray[Any]]:
    from sluicedb.formats.parquet_reader import read_vectors

    rows = range(span.start, span.stop)
    dim = next(read_vectors(span.source, span.column, rows[:1], 1024)).shape[1]
    return read_vectors(span.source, span.column, rows, _piece_rows(dim))
