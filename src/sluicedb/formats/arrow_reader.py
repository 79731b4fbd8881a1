"""Read Arrow's own files, which Feather files also are: one, a folder of them, or a saved Hugging Face data set."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pyarrow as pa

from sluicedb.core.errors import FormatError, InputError
from sluicedb.core.sizes import slices
from sluicedb.formats import arrow_columns, table_folders
from sluicedb.formats.column_mapping import BATCH_BYTES, ColumnMapping, RowBatch
from sluicedb.formats.exported_schema import ExportedSchema

SUFFIXES = (".arrow", ".arrows", ".feather", ".ipc")
FILE_MAGIC = b"ARROW1"  # a file without it is in the streaming format
STATE, SPLITS = "state.json", "dataset_dict.json"  # what `save_to_disk` writes for a data set, and for a dict of them


def read(path: Path, mapping: ColumnMapping) -> Iterator[RowBatch]:
    """Yield the rows of a file, or of a folder's files."""
    return table_folders.read(path, _list_files(path), mapping, _read_file)


def read_schemas(path: Path, mapping: ColumnMapping) -> Iterator[ExportedSchema]:
    """The schemas that `export` recorded, which a file keeps if it was converted from our Parquet."""
    for file in _list_files(path):
        with table_folders.prefix_errors(file, path), pa.memory_map(str(file)) as source:
            if schema := arrow_columns.exported_schema(_open(source)[0]):
                yield schema


def is_data_set(folder: Path) -> bool:
    """Whether Hugging Face's `save_to_disk` wrote a folder."""
    return (folder / SPLITS).is_file() or all((folder / name).is_file() for name in (STATE, "dataset_info.json"))


def _list_files(path: Path) -> list[Path]:
    """The files to read. A data set lists its own, and its folder may hold others that cache the results of `map`."""
    if not path.is_dir():
        return [path]
    if not is_data_set(path):
        return table_folders.find_files(path, SUFFIXES)
    try:
        if (path / SPLITS).is_file():
            splits = [path / Path(name).name for name in json.loads((path / SPLITS).read_bytes())["splits"]]
            if len(splits) != 1:
                raise InputError(f"the data set has {len(splits)} splits; import one of {', '.join(map(str, splits))}")
            path = splits[0]
        return [path / Path(entry["filename"]).name for entry in json.loads((path / STATE).read_bytes())["_data_files"]]
    except (KeyError, TypeError, json.JSONDecodeError) as error:
        raise FormatError(f"the data set's list of files is damaged ({error!r})") from None


def _open(source: Any) -> tuple[Any, Iterator[Any]]:
    """A mapped file's schema and record batches, from its start."""
    source.seek(0)
    is_file = source.read(len(FILE_MAGIC)) == FILE_MAGIC
    source.seek(0)
    try:
        reader = pa.ipc.open_file(source) if is_file else pa.ipc.open_stream(source)
    except (pa.ArrowInvalid, OSError) as error:
        raise FormatError(f"it is truncated, or not an Arrow or Feather version 2 file: {error}") from None
    return reader.schema, map(reader.get_batch, range(reader.num_record_batches)) if is_file else iter(reader)


def _read_file(path: Path, mapping: ColumnMapping, constants: dict[str, Any]) -> Iterator[RowBatch]:
    """Yield one file's rows. The file does not state their number, so a first pass counts them."""
    with pa.memory_map(str(path)) as source:
        total = sum(map(len, _open(source)[1]))
        schema, batches = _open(source)
        mapping = mapping.with_schema(arrow_columns.exported_schema(schema))
        yield from arrow_columns.to_batches(_read_columns(batches, mapping), schema, total, mapping, constants)


def _read_columns(batches: Iterator[Any], mapping: ColumnMapping) -> arrow_columns.ColumnBatches:
    """Cut record batches, one of which may hold the whole file, into parts of about BATCH_BYTES."""
    first = 0
    for batch in batches:
        batch.validate(full=True)  # Arrow maps offsets without checking them, and a damaged one could crash it
        row_bytes = 64 + batch.get_total_buffer_size() // max(1, len(batch))
        for part in slices(len(batch), max(1, BATCH_BYTES // row_bytes)):
            yield first + part.start, part.stop - part.start, arrow_columns.flatten(batch[part], mapping)
        first += len(batch)
