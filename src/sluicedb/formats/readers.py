"""Choose the reader for a file or folder, and yield its rows in batches, each with ids."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from types import ModuleType

from sluicedb.core.errors import InputError, PathNotFoundError
from sluicedb.core.sizes import slices
from sluicedb.formats import (
    array_archives,
    array_files,
    arrow_reader,
    csv_reader,
    documents,
    jsonl_reader,
    parquet_reader,
    vector_text,
)
from sluicedb.formats.column_mapping import BATCH_BYTES, ColumnMapping, RowBatch
from sluicedb.formats.exported_schema import ExportedSchema
from sluicedb.formats.table_folders import find_files
from sluicedb.formats.text_files import format_suffix, is_compressed

TEXT_READERS: dict[str, ModuleType] = {  # by suffix; their files may be compressed
    **dict.fromkeys((".jsonl", ".ndjson", ".json"), jsonl_reader),
    **dict.fromkeys((".csv", ".tsv"), csv_reader),
    **dict.fromkeys(documents.SUFFIXES, documents),
}
BINARY_READERS: dict[str, ModuleType] = {
    **dict.fromkeys(parquet_reader.SUFFIXES, parquet_reader),
    **dict.fromkeys(arrow_reader.SUFFIXES, arrow_reader),
}
SUFFIXES = (*array_files.READERS, *array_archives.OPENERS, *BINARY_READERS, *TEXT_READERS, ".vec")


def read_batches(path: Path, metadata: Path | None, mapping: ColumnMapping, first_id: int | None) -> Iterator[RowBatch]:
    """Yield the rows of a table, or of a file of vectors with those of its `metadata` table.

    Rows without ids are numbered from `first_id`. For a file of vectors that is 0 unless given; a table must ask.
    """
    if first_id is not None or "_id" in mapping.stored_kinds:  # which say that such a column is a field
        mapping = replace(mapping, usual_ids=["id"])
    vectors = _read_vectors(path, replace(mapping, id_column=None) if metadata else mapping)
    if vectors is None and metadata:
        raise InputError(f"--metadata goes with a file of vectors, such as .npy, but {path} is a table")
    batches = vectors or _read_table(path, mapping)
    if metadata:
        batches = _join(batches, _read_table(metadata, replace(mapping, has_vectors=False)), path, metadata)
    count = 0
    for batch in batches:
        if batch.ids is None:
            if first_id is None and vectors is None:
                raise InputError(f"{path} has no column 'id'; pass --id-column, or --first-id 0 to number its rows")
            first = (first_id or 0) + count
            batch = batch._replace(ids=range(first, first + batch.rows))
        elif first_id is not None:
            raise InputError(f"--first-id is for rows without ids, but {metadata or path} has them")
        count += batch.rows
        yield batch
    if not count:
        raise InputError(f"{path} has no rows")
    mapping.check_options()


def read_schemas(path: Path, encoding: str) -> list[ExportedSchema]:
    """The schemas that `export` recorded in a file, or in each of a folder's files."""
    if (reader := _reader_for(path)) is None or reader is documents:
        return []
    with _prefix_errors(path):
        return list(reader.read_schemas(path, ColumnMapping(encoding=encoding)))


def document_names(path: Path, encoding: str) -> list[str]:
    """The name of each text or Markdown document that a path stands for. Empty for any other kind of file."""
    any_numbers = ColumnMapping(id_column=vector_text.FIRST_COLUMN, vector_column="*", encoding=encoding)
    if _reader_for(path) is documents and _read_vectors(path, any_numbers) is None:
        return list(documents.list_files(path))
    return []


def _reader_for(path: Path) -> ModuleType | None:
    """The module whose `read` takes this table, document or folder. None for any other file."""
    if not path.exists():
        raise PathNotFoundError(f"there is no file {path}")
    if not path.is_dir():
        return TEXT_READERS.get(format_suffix(path)) or BINARY_READERS.get(path.suffix.lower())
    if arrow_reader.is_data_set(path):
        return arrow_reader
    for reader in parquet_reader, arrow_reader:
        if find_files(path, reader.SUFFIXES):
            return reader
    if not documents.list_files(path):
        raise InputError(f"the folder {path} has no .parquet, .arrow, .txt or .md files")
    return documents


def _read_table(path: Path, mapping: ColumnMapping) -> Iterator[RowBatch]:
    if (reader := _reader_for(path)) is None:
        if is_compressed(path) and format_suffix(path) in SUFFIXES:
            raise InputError(f"{path} must be decompressed first; only text can be imported while it is compressed")
        raise InputError(f"{path} is not a kind of table or file that can be imported here: {', '.join(SUFFIXES)}")
    if reader is documents and mapping.has_vectors and mapping.needs_vectors:
        raise InputError(f"{path} has only text, but the collection's rows need vectors that --embed did not make")
    with _prefix_errors(path):
        yield from reader.read(path, mapping)


def _read_vectors(path: Path, mapping: ColumnMapping) -> Iterator[RowBatch] | None:
    """The batches of a file that holds vectors and is not a table. None for any other file."""
    if path.suffix.lower() in array_files.READERS:
        return _read_array(path)
    if path.suffix.lower() in array_archives.OPENERS:
        return _with_prefix(path, array_archives.read(path, mapping))
    with _prefix_errors(path):
        layout = vector_text.find_layout(path, mapping)
    if layout is None and format_suffix(path) == ".vec":
        raise InputError(f"{path} does not have a word and its numbers on each line")
    return None if layout is None else _with_prefix(path, vector_text.read(path, mapping, layout))


def _read_array(path: Path) -> Iterator[RowBatch]:
    vectors = array_files.map_vectors(path)
    for part in slices(len(vectors), max(1, 4 * BATCH_BYTES // (4 * vectors.shape[1] + 64))):
        count = part.stop - part.start
        yield RowBatch(None, vectors[part], {}, count, part.stop / len(vectors), f"row {part.start + 1:,}")


def _join(vectors: Iterator[RowBatch], table: Iterator[RowBatch], path: Path, metadata: Path) -> Iterator[RowBatch]:
    """Put each row of a file of vectors beside the same row of a table. The two may be cut into any batches."""
    left, right, done = next(vectors, None), next(table, None), 0
    while left is not None and right is not None:
        clashes = [
            *["id"] * (left.ids is not None and right.ids is not None),
            *left.fields.keys() & right.fields,
            *left.named_vectors.keys() & right.named_vectors.keys(),
        ]
        if clashes:
            raise InputError(f"{path} and {metadata} both have the column {clashes[0]!r}; remove it from one")
        count = min(left.rows, right.rows)
        one, other = left.part(slice(0, count)), right.part(slice(0, count))
        ids = other.ids if one.ids is None else one.ids
        yield RowBatch(
            ids,
            one.vectors,
            one.fields | other.fields,
            count,
            min(left.progress, right.progress),
            right.start,
            {**one.named_vectors, **other.named_vectors},
        )
        left = left.part(slice(count, left.rows)) if count < left.rows else next(vectors, None)
        right = right.part(slice(count, right.rows)) if count < right.rows else next(table, None)
        done += count
    if left is not None or right is not None:
        vector_count, row_count = (
            done + (batch.rows if batch else 0) + sum(each.rows for each in rest)
            for batch, rest in ((left, vectors), (right, table))
        )
        raise InputError(f"{path} has {vector_count:,} vectors, but {metadata} has {row_count:,} rows")


def _with_prefix(path: Path, batches: Iterator[RowBatch]) -> Iterator[RowBatch]:
    with _prefix_errors(path):
        yield from batches


@contextmanager
def _prefix_errors(path: Path) -> Iterator[None]:
    """Start any error's message with the file's path."""
    try:
        yield
    except UnicodeError as error:
        advice = "pass --encoding, such as cp1252 or utf-16"
        raise InputError(f"{path} is not in the expected encoding ({error}); {advice}") from None
    except (ValueError, TypeError, OverflowError) as error:
        raise InputError(f"{path}: {error}") from error
