"""Where a shard's rows come from: runs of rows in arrays, .npy files and Parquet files."""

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
from sluicedb.core.vectors import VectorSpec, batches_of, natural_dtype
from sluicedb.formats.array_files import mapped

PIECE_BYTES = 2**24

Reader = Callable[["Span"], Iterator[NDArray[Any]]]


@dataclass(frozen=True)
class Span:
    """Rows `start` to `stop` of a file, which a worker reads, or of an array, which the client sends."""

    read: Reader
    source: Any
    start: int
    stop: int
    column: str | None = None

    def __len__(self) -> int:
        return self.stop - self.start


class Source(NamedTuple):
    """A whole file or array."""

    span: Span
    name: str
    dim: int
    dtype: str  # what it is stored as by default


def paths_of(vectors: Any) -> list[str] | None:
    """Absolute paths, if `vectors` names files: a worker has a working folder of its own."""
    given = sequences.to_native(vectors) if isinstance(vectors, Sized) else vectors  # a stream can only be read once
    has_many = isinstance(given, list | tuple) or sequences.is_arrow(given) or getattr(given, "ndim", 0) == 1
    items = given if has_many else [given]
    if not len(items) or not all(isinstance(sequences.unbox(item), str | os.PathLike) for item in items):
        return None
    return [str(local_path(sequences.unbox(item), "a file of vectors")) for item in items]


def of_arrays(vectors: Any) -> list[Source]:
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
        sources.append(_source(Span(_read_array, array, 0, len(array)), f"batch {at}", array))
    return sources


def of_files(paths: Sequence[str], column: str | None) -> list[Source]:
    """Runs on a worker, because the client need not see the files."""
    from sluicedb.formats import parquet_reader

    sources = []
    for path in map(Path, paths):
        if not path.exists():
            raise PathNotFoundError(f"there is no file {path}; every worker must see the files at the same path")
        if path.suffix.lower() == ".npy":
            sources.append(_npy_source(path))
        elif path.is_dir() or path.suffix.lower() in parquet_reader.SUFFIXES:
            sources += [source for file in parquet_reader.files_of(path) for source in _parquet_source(file, column)]
        else:
            raise InputError(f"{path} must be a .npy file, a Parquet file or a folder of Parquet files")
    return sources


def common_spec(sources: Sequence[Source], metric: str, dtype: str | None) -> VectorSpec:
    """The form that `Index.build` would give these batches."""
    if not sum(len(source.span) for source in sources):
        raise InputError("vectors has no rows, and rows cannot be added to a sharded index later")
    first = sources[0]
    for other in sources:
        if other.dim != first.dim:
            raise InputError(f"{other.name} has vectors of {other.dim} components, but {first.name} has {first.dim}")
        if dtype is None and first.dtype not in ("float32", other.dtype):
            raise InputError(
                f"{other.name} would be stored as {other.dtype}, but {first.name} as {first.dtype}; "
                "pass dtype to choose one"
            )
    return VectorSpec(checks.dimension(first.dim), metric, dtype or first.dtype)


def cut(spans: Sequence[Span], rows: range) -> list[Span]:
    """Some rows of spans that are laid end to end."""
    parts, first = [], 0
    for span in spans:
        start, stop = max(rows.start - first, 0), min(rows.stop - first, len(span))
        if start < stop:
            parts.append(replace(span, start=span.start + start, stop=span.start + stop))
        first += len(span)
    return parts


def parcel_rows(spans: Sequence[Span], dim: int) -> int:
    """How many rows one message loads. A worker that is given the names of files can be left for longer."""
    return _piece_rows(dim) * (1 if spans[0].read is _read_array else 64)


def parcel(spans: Sequence[Span], rows: range) -> list[Span]:
    """Some rows, fit to send: of an array, those alone."""
    parts = cut(spans, rows)
    if spans[0].read is not _read_array:
        return parts
    return [Span(_read_array, to_numpy(part.source[part.start : part.stop]), 0, len(part)) for part in parts]


def _piece_rows(dim: int) -> int:
    return PIECE_BYTES // (4 * max(dim, 1)) + 1


def _source(span: Span, name: str, sample: Array) -> Source:
    return Source(span, name, sample.shape[1], natural_dtype(sample))


def _read_array(span: Span) -> Iterator[NDArray[Any]]:
    yield span.source[span.start : span.stop]


def _mapped(path: str) -> NDArray[Any]:
    return to_numpy(as_array(mapped(Path(path)), path))


def _npy_source(path: Path) -> Source:
    array = _mapped(str(path))
    return _source(Span(_read_npy, str(path), 0, len(array)), str(path), array)


def _read_npy(span: Span) -> Iterator[NDArray[Any]]:
    # Each piece has a mapping of its own, because Dask counts mapped pages toward a worker's memory limit.
    for part in slices(len(span), _piece_rows(_mapped(span.source).shape[1])):
        yield _mapped(span.source)[span.start : span.stop][part]


def _parquet_source(path: Path, column: str | None) -> Iterator[Source]:
    import pyarrow as pa
    import pyarrow.parquet as pq

    from sluicedb.formats.column_mapping import VECTOR_NAMES

    try:
        with pq.ParquetFile(path) as file:
            schema, count = file.schema_arrow, file.metadata.num_rows
    except pa.ArrowInvalid as error:
        raise InputError(f"{path}: {error}") from error
    name = next((name for name in ([column] if column else VECTOR_NAMES) if name in schema.names), None)
    if name is None:
        wanted = repr(column) if column else "'vector' or 'embedding'"
        raise InputError(f"{path} has no column {wanted}; pass column= with one of {schema.names[:20]}")
    if count:
        span = Span(_read_parquet, str(path), 0, count, name)
        yield _source(span, str(path), next(_read_parquet(replace(span, stop=1), 1)))


def _read_parquet(span: Span, step: int = 0) -> Iterator[NDArray[Any]]:
    from sluicedb.formats import parquet_reader

    with parquet_reader.opened(span.source) as file:
        step = step or _piece_rows(next(_read_parquet(replace(span, stop=span.start + 1), 1024)).shape[1])
        end = 0
        for group in range(file.num_row_groups):
            first, end = end, end + file.metadata.row_group(group).num_rows
            if end <= span.start:
                continue
            for batch in file.iter_batches(step, [group], [span.column], use_threads=False):
                start, stop = max(span.start, first), min(span.stop, first + len(batch))
                if start < stop:
                    yield _vectors(batch.column(0)[start - first : stop - first], span, start)
                first += len(batch)
                if first >= span.stop:
                    return


def _vectors(lists: Any, span: Span, first: int) -> NDArray[Any]:
    from sluicedb.formats import typed_columns

    def place(row: int) -> str:
        return f"row {first + row + 1:,} of {span.source}"

    return typed_columns.dense(lists, str(span.column), place)
