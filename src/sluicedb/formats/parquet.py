"""Read Parquet: a file, or a folder of them."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any
from urllib.parse import unquote

import pyarrow as pa
import pyarrow.parquet as pq

from sluicedb.formats import cells, typed
from sluicedb.formats.cells import Place
from sluicedb.formats.layout import BATCH_BYTES, Layout, Piece
from sluicedb.formats.origin import Origin, recorded
from sluicedb.store.kinds import Column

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


def origins(path: Path) -> list[Origin]:
    """What a Parquet file, or each of a folder's, records about the collection that it came from."""
    found = []
    for file in files_of(path):
        with _naming(file, path):
            found.append(recorded(pq.read_schema(file)))
    return found


@contextmanager
def _naming(file: Path, path: Path) -> Iterator[None]:
    try:
        yield
    except (ValueError, TypeError, OSError) as error:
        raise ValueError(f"{file.relative_to(path)}: {error}" if path.is_dir() else str(error)) from error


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
        raise ValueError("the folder has no .parquet files")
    return sorted(files, key=lambda file: re.sub(r"\d+", lambda digits: digits[0].zfill(20), str(file)))


def opened(path: str | Path) -> Any:
    """For reading a batch at a time, with any checksums checked."""
    return pq.ParquetFile(path, buffer_size=2**20, pre_buffer=False, page_checksum_verification=True)


def _partitions(files: list[Path], folder: Path, layout: Layout) -> dict[str, Column]:
    """For each key in the folders' names, its value for each file."""
    pairs = [dict(part.split("=", 1) for part in file.relative_to(folder).parts[:-1] if "=" in part) for file in files]
    columns = {}
    for name in dict.fromkeys(name for found in pairs for name in found):
        texts = [found.get(name) for found in pairs]
        values = pa.array([unquote(t) if t and t != "__HIVE_DEFAULT_PARTITION__" else None for t in texts], pa.string())
        if (kind := layout.kind(name, name)) is None:
            (tally := cells.Tally(name)).add(values, lambda row: str(files[row].parent))
            kind = tally.kind()
        columns[name] = cells.converted(values, kind, name, lambda row: str(files[row].parent))
    return columns


def _pieces(path: Path, layout: Layout, constants: dict[str, Any]) -> Iterator[Piece]:
    with opened(path) as file:
        layout = replace(layout, recorded=recorded(file.schema_arrow).fields)
        groups = [file.metadata.row_group(at) for at in range(file.num_row_groups)]
        size = sum(
            max(chunk.total_uncompressed_size, 4 * chunk.num_values)
            for group in groups
            for chunk in map(group.column, range(group.num_columns))
        )
        total, first = file.metadata.num_rows, 0
        for at in range(len(groups)):  # one at a time, or Arrow keeps what it has read
            for batch in file.iter_batches(max(1, BATCH_BYTES * total // max(1, size)), [at], use_threads=False):
                leaves = list(_leaves(batch.to_struct_array(), layout))
                if len(dict(leaves)) < len(leaves):
                    raise ValueError("two of its columns have the same name")
                columns = {name: pa.repeat(value, len(batch)) for name, value in constants.items()}
                for name, values in leaves:
                    if not (pa.types.is_integer(values.type) and layout.is_spare_index(name)):
                        columns[name] = values
                yield typed.piece(columns, len(batch), layout, _rows_from(first), (first + len(batch)) / total)
                first += len(batch)


def _leaves(struct: Column, layout: Layout, prefix: str = "") -> Iterator[tuple[str, Column]]:
    for member, values in zip(struct.type, struct.flatten(), strict=True):
        if pa.types.is_struct(values.type) and not layout.is_sparse(prefix + member.name):
            yield from _leaves(values, layout, f"{prefix}{member.name}.")
        else:
            yield prefix + member.name, values


def _rows_from(first: int) -> Place:
    return lambda row: f"row {first + row + 1:,}"
