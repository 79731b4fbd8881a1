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

from sluicedb.core.errors import InputError
from sluicedb.formats import parquet_columns, text_cells, typed_columns
from sluicedb.formats.column_mapping import BATCH_BYTES, Layout, Piece
from sluicedb.formats.export_metadata import Origin, recorded
from sluicedb.store.schema.kinds import Column
from sluicedb.store.schema.times import RowNamer

SUFFIXES = (".parquet", ".pq")


def read(path: Path, layout: Layout) -> Iterator[Piece]:
    """A file, or a folder's files in natural order. A subfolder named year=2020 gives its rows that field."""
    files = files_of(path)
    partitions = _partitions(files, path, layout) if path.is_dir() else {}
    for at, file in enumerate(files):
        constants = {name: values[at] for name, values in partitions.items()}
        with _naming(file, path):
            for piece in _pieces(file, layout, constants):
                start = f"{piece.start} of {file.name}" if path.is_dir() else piece.start
                yield piece._replace(progress=(at + piece.progress) / len(files), start=start)


def origins(path: Path, layout: Layout) -> list[Origin]:
    """What a Parquet file, or each of a folder's, records about the collection that it came from."""
    found = []
    for file in files_of(path):
        with _naming(file, path):
            found.append(recorded(pq.read_schema(file)))
    return list(filter(None, found))


@contextmanager
def _naming(file: Path, path: Path) -> Iterator[None]:
    try:
        yield
    except (ValueError, TypeError, OSError) as error:
        raise InputError(f"{file.relative_to(path)}: {error}" if path.is_dir() else str(error)) from error


def files_of(folder: Path) -> list[Path]:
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


def opened(path: str | Path, int96_unit: str = "ms") -> Any:
    """For reading a batch at a time, with any checksums checked."""
    return pq.ParquetFile(
        path,
        buffer_size=2**20,
        pre_buffer=False,
        page_checksum_verification=True,
        coerce_int96_timestamp_unit=int96_unit,
    )


def _partitions(files: list[Path], folder: Path, layout: Layout) -> dict[str, Column]:
    """For each key in the folders' names, its value for each file."""
    pairs = [dict(part.split("=", 1) for part in file.relative_to(folder).parts[:-1] if "=" in part) for file in files]
    columns = {}
    for name in dict.fromkeys(name for found in pairs for name in found):
        texts = [found.get(name) for found in pairs]
        values = pa.array([unquote(t) if t and t != "__HIVE_DEFAULT_PARTITION__" else None for t in texts], pa.string())
        if (kind := layout.kind(name, name)) is None:
            (tally := text_cells.Tally(name)).add(values, lambda row: str(files[row].parent))
            kind = tally.kind()
        columns[name] = text_cells.converted(values, kind, name, lambda row: str(files[row].parent))
    return columns


def _pieces(path: Path, layout: Layout, constants: dict[str, Any]) -> Iterator[Piece]:
    with opened(path) as file, opened(path, "ns") as finer:
        layout = layout.following(recorded(file.schema_arrow))
        indexes = parquet_columns.range_index(file, layout)
        pairs = zip(file.schema_arrow, finer.schema_arrow, strict=True)
        int96 = [column.name for column, other in pairs if column.type != other.type]
        groups = [file.metadata.row_group(at) for at in range(file.num_row_groups)]
        size = sum(
            max(chunk.total_uncompressed_size, 4 * chunk.num_values)
            for group in groups
            for chunk in map(group.column, range(group.num_columns))
        )
        total, first = file.metadata.num_rows, 0
        for at in range(len(groups)):  # one at a time, or Arrow keeps what it has read
            nanoseconds = finer.read_row_group(at, int96, use_threads=False).combine_chunks() if int96 else None
            for batch in file.iter_batches(max(1, BATCH_BYTES * total // max(1, size)), [at], use_threads=False):
                count, place, leaves = len(batch), _rows_from(first), parquet_columns.leaves(batch, layout)
                if nanoseconds is not None:
                    (same_rows,), nanoseconds = nanoseconds[:count].to_batches(), nanoseconds[count:]
                    for name, values in parquet_columns.leaves(same_rows, layout).items():
                        if values.type != leaves[name].type:
                            leaves[name] = parquet_columns.from_int96(leaves[name], values, name, layout, place)
                columns = {name: pa.repeat(value, count) for name, value in constants.items()}
                for name, numbers in indexes.items():
                    columns[name] = pa.array(numbers[first] + numbers.step * np.arange(count))
                for name, values in leaves.items():
                    if not (pa.types.is_integer(values.type) and layout.is_spare_index(name)):
                        columns[name] = values
                yield typed_columns.piece(columns, count, layout, place, (first + count) / total)
                first += count


def _rows_from(first: int) -> RowNamer:
    return lambda row: f"row {first + row + 1:,}"
