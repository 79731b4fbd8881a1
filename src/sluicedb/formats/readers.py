"""Any importable file as batches of rows."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from types import ModuleType

from sluicedb.core.errors import InputError, PathNotFoundError
from sluicedb.formats import array_files, csv_reader, jsonl_reader, parquet_reader
from sluicedb.formats.column_mapping import BATCH_BYTES, Layout, Piece
from sluicedb.formats.export_metadata import Origin

TABLES: dict[str, ModuleType] = {  # each has `read` and `origins`
    **dict.fromkeys(parquet_reader.SUFFIXES, parquet_reader),
    **dict.fromkeys((".jsonl", ".ndjson", ".json"), jsonl_reader),
    **dict.fromkeys((".csv", ".tsv"), csv_reader),
}


def pieces(path: Path, metadata: Path | None, layout: Layout, first_id: int | None) -> Iterator[Piece]:
    """Rows without ids are numbered from `first_id`. For an array that is 0 unless given; a table must ask."""
    is_array = path.suffix.lower() in array_files.READERS
    if metadata and not is_array:
        raise InputError(f"--metadata goes with a {', '.join(array_files.READERS)} file, not with {path}")
    count = 0
    for piece in _array(path, metadata, layout) if is_array else _table(path, layout):
        if piece.ids is None:
            if first_id is None and not is_array:
                raise InputError(f"{path} has no column 'id'; pass --id-column, or --first-id 0 to number its rows")
            first = (first_id or 0) + count
            piece = piece._replace(ids=range(first, first + piece.rows))
        elif first_id is not None:
            raise InputError(f"--first-id is for rows without ids, but {metadata or path} has them")
        count += piece.rows
        yield piece
    if not count:
        raise InputError(f"{path} has no rows")
    layout.check_options()


def origins(path: Path, encoding: str) -> list[Origin]:
    """What `export` recorded in a file, or in each of a folder's files."""
    if (reader := _reader(path)) is None:
        return []
    with _naming(path):
        return list(reader.origins(path, Layout(encoding=encoding)))


def common_settings(path: Path, found: Sequence[Origin], names: Sequence[str]) -> dict[str, str]:
    """Those of the named settings that a folder's files, or one file, record."""
    settings = {}
    for name in names:
        values = sorted({origin.settings[name] for origin in found if name in origin.settings})
        if len(values) > 1:
            advice = "import them into separate collections" if name == "model" else f"pass --{name}"
            raise InputError(f"{path}: its files differ in {name} ({', '.join(values)}); {advice}")
        if values:
            settings[name] = values[0]
    return settings


def _array(path: Path, metadata: Path | None, layout: Layout) -> Iterator[Piece]:
    vectors, start = array_files.mapped(path), 0
    if metadata is None:
        step = max(1, 4 * BATCH_BYTES // max(1, vectors[:1].nbytes + 64))
        for start in range(0, len(vectors), step):
            part = vectors[start : start + step]
            yield Piece(None, part, {}, len(part), (start + len(part)) / len(vectors), f"row {start + 1:,}")
        return
    for piece in _table(metadata, replace(layout, has_vectors=False)):
        start += piece.rows
        if start <= len(vectors):
            yield piece._replace(vectors=vectors[start - piece.rows : start])
    if start != len(vectors):
        raise InputError(f"{path} has {len(vectors):,} vectors, but {metadata} has {start:,} rows")


def _reader(path: Path) -> ModuleType | None:
    if not path.exists():
        raise PathNotFoundError(f"there is no file {path}")
    return parquet_reader if path.is_dir() else TABLES.get(path.suffix.lower())


def _table(path: Path, layout: Layout) -> Iterator[Piece]:
    if (reader := _reader(path)) is None:
        raise InputError(f"{path} is not of a kind that can be imported: {', '.join([*array_files.READERS, *TABLES])}")
    with _naming(path):
        yield from reader.read(path, layout)


@contextmanager
def _naming(path: Path) -> Iterator[None]:
    try:
        yield
    except UnicodeError as error:
        raise InputError(
            f"{path} is not in the expected encoding ({error}); pass --encoding, such as cp1252 or utf-16"
        ) from None
    except (ValueError, TypeError, OverflowError) as error:
        raise InputError(f"{path}: {error}") from error
