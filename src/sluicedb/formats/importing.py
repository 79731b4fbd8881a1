"""Read any importable file as batches of rows, and write those into a collection."""

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from types import ModuleType
from typing import Any

from sluicedb.core.errors import FormatError, InputError, PathNotFoundError
from sluicedb.core.sizes import slices
from sluicedb.formats import array_files, csv_reader, jsonl_reader, parquet_reader
from sluicedb.formats.column_mapping import BATCH_BYTES, ColumnMapping, RowBatch
from sluicedb.formats.exported_schema import ExportedSchema
from sluicedb.store.collection import Collection
from sluicedb.store.schema.fields import SPARSE, TEXT, unknown_name_error
from sluicedb.store.schema.kinds import KINDS, TYPES

EMBEDDED_ROWS = 512  # rows embedded and then written at a time
TABLE_READERS: dict[str, ModuleType] = {  # by suffix; each has `read` and `read_schemas`
    **dict.fromkeys(parquet_reader.SUFFIXES, parquet_reader),
    **dict.fromkeys((".jsonl", ".ndjson", ".json"), jsonl_reader),
    **dict.fromkeys((".csv", ".tsv"), csv_reader),
}


def read_batches(path: Path, metadata: Path | None, mapping: ColumnMapping, first_id: int | None) -> Iterator[RowBatch]:
    """Yield the rows of a table, or of an array file with those of its `metadata` table.

    Rows without ids are numbered from `first_id`. For an array file that is 0 unless given; a table must ask.
    """
    is_array = path.suffix.lower() in array_files.READERS
    if metadata and not is_array:
        raise InputError(f"--metadata goes with a {', '.join(array_files.READERS)} file, not with {path}")
    count = 0
    for batch in _read_array(path, metadata, mapping) if is_array else _read_table(path, mapping):
        if batch.ids is None:
            if first_id is None and not is_array:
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
    if (reader := _reader_for(path)) is None:
        return []
    with _prefix_errors(path):
        return list(reader.read_schemas(path, ColumnMapping(encoding=encoding)))


def common_settings(path: Path, schemas: Sequence[ExportedSchema], names: Sequence[str]) -> dict[str, str]:
    """Those of the named settings that the schemas record. It is an error if they disagree."""
    settings = {}
    for name in names:
        values = sorted({schema.settings[name] for schema in schemas if name in schema.settings})
        if len(values) > 1:
            advice = "import them into separate collections" if name == "model" else f"pass --{name}"
            raise InputError(f"{path}: its files differ in {name} ({', '.join(values)}); {advice}")
        if values:
            settings[name] = values[0]
    return settings


def parse_type_option(option: str) -> tuple[str, str]:
    """Split the value of --type into a column and a kind."""
    column, _, kind = option.rpartition("=")
    if not column:
        raise InputError(f"--type is {option!r}; it needs COLUMN=KIND, such as zip=text")
    if kind not in (valid := [name for name in TYPES if not name.endswith("null")]):
        raise unknown_name_error("kind", kind, valid)
    return column, kind


def read_ahead(batches: Iterator[RowBatch]) -> Iterator[RowBatch]:
    """Pass batches through, and decode the next on another thread while each is written."""
    with ThreadPoolExecutor(1) as pool:
        batch = next(batches, None)  # on this thread, where it can be interrupted: for CSV it takes a whole pass
        while batch is not None:
            coming = pool.submit(lambda: next(batches, None))
            yield batch
            batch = coming.result()


def refuse_stray_vectors(batches: Iterator[RowBatch], path: Path, mapping: ColumnMapping) -> Iterator[RowBatch]:
    """Pass batches through, unless they lack vectors and have a field that looks like vectors under another name.

    A collection whose first rows have no vectors can never take any.
    """
    for batch in batches:
        for name, values in batch.fields.items() if batch.vectors is None else ():
            if KINDS.get(values.type) == "list of float" and not mapping.declared_kind(name, name):
                raise InputError(
                    f"{path} has no column 'vector', but {name!r} holds lists of floats; pass --vector-column {name}, "
                    f"or keep it as a field with --type '{name}=list of float'"
                )
        yield batch


def embed_batches(
    batches: Iterator[RowBatch], path: Path, embed: Callable[..., Any], required: bool, show: Callable[[float], None]
) -> Iterator[RowBatch]:
    """Give vectors, made from the text, to batches that have none. With `required`, a batch must not have its own.

    Embedding is the slow part, so the progress bar moves with each text: `embed(texts, advance)` returns the vectors,
    and calls `advance(1)` as it finishes each.
    """
    done, share_of_row = 0.0, 0.0

    def advance(rows: int) -> None:
        nonlocal done
        show(done := done + rows * share_of_row)

    for batch in batches:
        if batch.vectors is not None:
            if required:
                raise InputError(f"--embed makes vectors, but {path} has its own; leave their column out with --skip")
            done = batch.progress
            yield batch
            continue
        if TEXT not in batch.fields:
            raise InputError(f"{path} has no column 'text' to embed; pass --text-column")
        share_of_row = (batch.progress - done) / batch.rows
        for part in slices(batch.rows, EMBEDDED_ROWS):
            ids, fields = batch.ids[part], {name: values[part] for name, values in batch.fields.items()}
            texts = fields[TEXT].to_pylist()
            for name, text in zip(ids, texts, strict=True):
                if not isinstance(text, str) or not text.strip():
                    raise InputError(f"{path}: the row with the id {name!s:.60} has no text to embed")
            vectors = embed(texts, advance)  # which moves `done` on
            yield RowBatch(ids, vectors, fields, len(ids), done, batch.start)


def write_batches(
    db: Collection, path: Path, batches: Iterator[RowBatch], upsert: bool, show: Callable[[float], None]
) -> int:
    """Add all the batches as one write, and return the number of rows. `show` is told the share that is done.

    An error that the collection finds in a batch is prefixed with the place in the file where that batch starts.
    """
    start = None

    def arguments() -> Iterator[tuple[Any, ...]]:
        nonlocal start
        for batch in batches:
            start, fields = batch.start, dict(batch.fields)
            text, sparse = fields.pop(TEXT, None), fields.pop(SPARSE, None)
            yield batch.ids, batch.vectors, fields, text, sparse
            start = None
            show(batch.progress)

    try:
        return db.add_batches(arguments(), upsert=upsert)
    except (ValueError, TypeError) as error:
        if start is None or isinstance(error, FormatError):
            raise
        raise InputError(f"{path}, at or after {start}: {error}") from error


def _read_array(path: Path, metadata: Path | None, mapping: ColumnMapping) -> Iterator[RowBatch]:
    """Yield an array file's vectors, each batch beside the same rows of the `metadata` table if there is one."""
    vectors, start = array_files.map_vectors(path), 0
    if metadata is None:
        step = max(1, 4 * BATCH_BYTES // max(1, vectors[:1].nbytes + 64))
        for part in slices(len(vectors), step):
            count = part.stop - part.start
            yield RowBatch(None, vectors[part], {}, count, part.stop / len(vectors), f"row {part.start + 1:,}")
        return
    for batch in _read_table(metadata, replace(mapping, has_vectors=False)):
        start += batch.rows
        if start <= len(vectors):
            yield batch._replace(vectors=vectors[start - batch.rows : start])
    if start != len(vectors):
        raise InputError(f"{path} has {len(vectors):,} vectors, but {metadata} has {start:,} rows")


def _reader_for(path: Path) -> ModuleType | None:
    """The module that reads a table with this suffix, or a folder. None for any other file."""
    if not path.exists():
        raise PathNotFoundError(f"there is no file {path}")
    return parquet_reader if path.is_dir() else TABLE_READERS.get(path.suffix.lower())


def _read_table(path: Path, mapping: ColumnMapping) -> Iterator[RowBatch]:
    if (reader := _reader_for(path)) is None:
        suffixes = ", ".join([*array_files.READERS, *TABLE_READERS])
        raise InputError(f"{path} is not of a kind that can be imported: {suffixes}")
    with _prefix_errors(path):
        yield from reader.read(path, mapping)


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
