"""Read a folder of Parquet or Arrow files as one table. A subfolder named year=2020 gives its rows that field."""

import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from urllib.parse import unquote

import pyarrow as pa

from sluicedb.core.errors import InputError
from sluicedb.formats import text_cells
from sluicedb.formats.column_mapping import ColumnMapping, RowBatch
from sluicedb.store.schema.kinds import Column

FileReader = Callable[[Path, ColumnMapping, dict[str, Any]], Iterable[RowBatch]]  # the dict holds constant columns


def find_files(folder: Path, suffixes: Sequence[str], hidden: tuple[str, ...] = (".", "_")) -> list[Path]:
    """The files under a folder that have these suffixes, in natural order, without names that start as `hidden`."""
    files = [
        file
        for file in folder.rglob("*")
        if file.suffix.lower() in suffixes and file.is_file()
        if not any(part.startswith(hidden) for part in file.relative_to(folder).parts)
    ]
    return sorted(files, key=lambda file: re.sub(r"\d+", lambda digits: digits[0].zfill(20), str(file)))


def read(path: Path, files: list[Path], mapping: ColumnMapping, read_file: FileReader) -> Iterator[RowBatch]:
    """Yield the rows of each of a folder's files. If `path` is not a folder, it is the only file."""
    partitions = _partition_values(files, path, mapping) if path.is_dir() else {}
    for at, file in enumerate(files):
        constants = {name: values[at] for name, values in partitions.items()}
        with prefix_errors(file, path):
            for batch in read_file(file, mapping, constants):
                start = f"{batch.start} of {file.name}" if path.is_dir() else batch.start
                yield batch._replace(progress=(at + batch.progress) / len(files), start=start)


@contextmanager
def prefix_errors(file: Path, path: Path) -> Iterator[None]:
    """Start any error's message with the file's name, if it is one of a folder's."""
    try:
        yield
    except UnicodeError as error:
        if not path.is_dir():
            raise
        raise UnicodeError(f"in {file.relative_to(path)}, {error}") from None
    except (ValueError, TypeError, OSError) as error:
        raise InputError(f"{file.relative_to(path)}: {error}" if path.is_dir() else str(error)) from error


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
