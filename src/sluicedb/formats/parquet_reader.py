"""Read Parquet: a file, or a folder of them."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from urllib.parse import unquote

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from numpy.typing import NDArray

from sluicedb.core.errors import FormatError, InputError
from sluicedb.formats import parquet_columns, text_cells, typed_columns
from sluicedb.formats.column_mapping import BATCH_BYTES, VECTOR_NAMES, ColumnMapping, RowBatch
from sluicedb.formats.exported_schema import PARQUET_KEY, ExportedSchema, from_json
from sluicedb.store.schema.kinds import Column
from sluicedb.store.schema.times import RowNamer

SUFFIXES = (".parquet", ".pq")


def read(path: Path, mapping: ColumnMapping) -> Iterator[RowBatch]:
    """Yield the rows of a file, or of a folder's files. A subfolder named year=2020 gives its rows that field."""
    files = list_files(path)
    partitions = _partition_values(files, path, mapping) if path.is_dir() else {}
    for at, file in enumerate(files):
        constants = {name: values[at] for name, values in partitions.items()}
        with _prefix_errors(file, path):
            for batch in _read_file(file, mapping, constants):
                start = f"{batch.start} of {file.name}" if path.is_dir() else batch.start
                yield batch._replace(progress=(at + batch.progress) / len(files), start=start)


def read_schemas(path: Path, mapping: ColumnMapping) -> list[ExportedSchema]:
    """The schemas that `export` recorded in a file, or in each of a folder's files."""
    found = []
    for file in list_files(path):
        with _prefix_errors(file, path):
            found.append(_exported_schema(pq.read_schema(file)))
    return list(filter(None, found))


def find_vector_column(path: Path, wanted: str | None) -> tuple[str, int]:
    """The name of a file's column of vectors, which is `wanted` or else a usual one, and the file's number of rows."""
    try:
        metadata = pq.read_metadata(path)
    except pa.ArrowInvalid as error:
        raise FormatError(f"{path}: {error}") from error
    names = metadata.schema.to_arrow_schema().names
    if found := [name for name in ([wanted] if wanted else VECTOR_NAMES) if name in names]:
        return found[0], metadata.num_rows
    sought = repr(wanted) if wanted else "'vector' or 'embedding'"
    raise InputError(f"{path} has no column {sought}; pass column= with one of {names[:20]}")


def read_vectors(path: str | Path, column: str, rows: range, batch_rows: int) -> Iterator[NDArray[Any]]:
    """Yield the vectors of a range of rows in batches, without reading other columns or other row groups."""
    with _open(path) as file:
        end = 0
        for group in range(file.num_row_groups):
            first, end = end, end + file.metadata.row_group(group).num_rows
            if end <= rows.start:
                continue
            for batch in file.iter_batches(batch_rows, [group], [column], use_threads=False):
                start, stop = max(rows.start, first), min(rows.stop, first + len(batch))
                if start < stop:
                    lists = batch.column(0)[start - first : stop - first]
                    yield typed_columns.to_vectors(lists, column, _row_namer(start, f" of {path}"))
                if (first := first + len(batch)) >= rows.stop:
                    return


def _exported_schema(arrow_schema: Any) -> ExportedSchema | None:
    return from_json(arrow_schema.metadata[PARQUET_KEY]) if PARQUET_KEY in (arrow_schema.metadata or {}) else None


@contextmanager
def _prefix_errors(file: Path, path: Path) -> Iterator[None]:
    """Start any error's message with the file's name, if it is one of a folder's."""
    try:
        yield
    except (ValueError, TypeError, OSError) as error:
        raise InputError(f"{file.relative_to(path)}: {error}" if path.is_dir() else str(error)) from error


def list_files(folder: Path) -> list[Path]:
    """A folder's Parquet files in natural order, without names that start with "." or "_". A file stands for itself."""
    if not folder.is_dir():
        return [folder]
    files = [
        file
        for file in folder.rglob("*")
        if file.suffix.lower() in SUFFIXES and file.is_file()
        if not any(part.startswith((".", "_")) for part in file.relative_to(folder).parts)
    ]
    if not files:
        raise InputError("the folder has no .parquet files")
    return sorted(files, key=lambda file: re.sub(r"\d+", lambda digits: digits[0].zfill(20), str(file)))


def _open(path: str | Path, int96_unit: str = "ms") -> Any:
    """Open a file for reading a batch at a time, with any checksums checked."""
    buffering = {"buffer_size": 2**20, "pre_buffer": False}
    return pq.ParquetFile(path, page_checksum_verification=True, coerce_int96_timestamp_unit=int96_unit, **buffering)


def _partition_values(files: list[Path], folder: Path, mapping: ColumnMapping) -> dict[str, Column]:
    """Make a column for each key in subfolders' names such as year=2020, with a value for each file."""
    pairs = [dict(part.split("=", 1) for part in file.relative_to(folder).parts[:-1] if "=" in part) for file in files]
    columns = {}
    for name in dict.fromkeys(name for found in pairs for name in found):
        texts = [found.get(name) for found in pairs]
        values = pa.array([unquote(t) if t and t != "__HIVE_DEFAULT_PARTITION__" else None for t in texts], pa.string())
        if (kind := mapping.kind(name, name)) is None:
            (inference := text_cells.KindInference(name)).add(values, lambda row: str(files[row].parent))
            kind = inference.kind()
        columns[name] = text_cells.parse(values, kind, name, lambda row: str(files[row].parent))
    return columns


def _read_file(path: Path, mapping: ColumnMapping, constants: dict[str, Any]) -> Iterator[RowBatch]:
    """Yield one file's rows in batches. `constants` are columns with one value for the whole file."""
    with _open(path) as file:
        mapping = mapping.with_schema(_exported_schema(file.schema_arrow))
        indexes, total, first = parquet_columns.range_index(file, mapping), file.metadata.num_rows, 0
        for count, read in _read_columns(path, file, mapping):
            columns = {name: pa.repeat(value, count) for name, value in constants.items()}
            for name, numbers in indexes.items():
                columns[name] = pa.array(numbers[first] + numbers.step * np.arange(count))
            for name, values in read.items():
                if not (pa.types.is_integer(values.type) and mapping.is_unused_index(name)):
                    columns[name] = values
            yield typed_columns.to_batch(columns, count, mapping, _row_namer(first), (first + count) / total)
            first += count


def _read_columns(path: Path, file: Any, mapping: ColumnMapping) -> Iterator[tuple[int, dict[str, Column]]]:
    """Yield the length and the flattened columns of each batch. INT96 columns are read a second time to be exact."""
    groups = [file.metadata.row_group(at) for at in range(file.num_row_groups)]
    chunks = (chunk for group in groups for chunk in map(group.column, range(group.num_columns)))
    size = sum(max(chunk.total_uncompressed_size, 4 * chunk.num_values) for chunk in chunks)
    batch_rows, first = max(1, BATCH_BYTES * file.metadata.num_rows // max(1, size)), 0
    with _open(path, "ns") as finer:
        pairs = zip(file.schema_arrow, finer.schema_arrow, strict=True)
        int96 = [column.name for column, other in pairs if column.type != other.type]
        units = parquet_columns.faulty_int96_units(file.metadata) if int96 else set()
        for at in range(len(groups)):  # one at a time, or Arrow keeps what it has read
            nanoseconds = finer.read_row_group(at, int96, use_threads=False).combine_chunks() if int96 else None
            for batch in file.iter_batches(batch_rows, [at], use_threads=False):
                count, name_row, flat = len(batch), _row_namer(first), parquet_columns.flatten(batch, mapping)
                if nanoseconds is not None:
                    (same_rows,), nanoseconds = nanoseconds[:count].to_batches(), nanoseconds[count:]
                    for name, fine in parquet_columns.flatten(same_rows, mapping).items():
                        if fine.type != flat[name].type:
                            flat[name] = parquet_columns.from_int96(flat[name], fine, name, mapping, units, name_row)
                yield count, flat
                first += count


def _row_namer(first: int, suffix: str = "") -> RowNamer:
    return lambda row: f"row {first + row + 1:,}{suffix}"
