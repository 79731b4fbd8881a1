"""Read the formats whose values carry their own types: JSON Lines and Parquet."""

import io
import json
import math
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any
from urllib.parse import unquote

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from sluicedb.cli.formats import cells
from sluicedb.cli.formats.cells import Place
from sluicedb.cli.formats.layout import BATCH_BYTES, Layout, Piece
from sluicedb.cli.formats.origin import Origin, recorded
from sluicedb.cli.options import distinct, parse_json
from sluicedb.store import kinds
from sluicedb.store.kinds import KINDS, LIST, Column
from sluicedb.store.results import CLASH_PREFIX, ROW_COLUMNS
from sluicedb.store.schema import MAX_FIELDS, SPARSE

PARQUET_SUFFIXES = (".parquet", ".pq")
TIMES = ("date", "timestamp", "timestamp with zone")
TEXTS = ("text", f"{LIST}text")


class Numeral(str):
    """A JSON number, as it is written."""


def json_lines(path: Path, layout: Layout) -> Iterator[Piece]:
    size, done, rows = path.stat().st_size, 0, {}
    with path.open("rb") as raw, io.TextIOWrapper(raw, layout.encoding) as file:
        for number, line in enumerate(file, 1):
            if line.strip():
                rows[number] = _row(line, number, layout)
            if rows and raw.tell() - done > BATCH_BYTES // 4:
                done = raw.tell()
                yield _json_piece(rows, layout, done / size)
                rows = {}
    if rows:
        yield _json_piece(rows, layout, 1.0)


def parquet(path: Path, layout: Layout) -> Iterator[Piece]:
    """A file, or a folder's files in natural order. A subfolder named year=2020 gives its rows that field."""
    files = parquet_files(path)
    partitions = _partitions(files, path, layout) if path.is_dir() else {}
    for at, file in enumerate(files):
        constants = {name: values[at] for name, values in partitions.items()}
        with _naming(file, path):
            for piece in _parquet_file(file, layout, constants):
                start = f"{piece.start} of {file.name}" if path.is_dir() else piece.start
                yield piece._replace(progress=(at + piece.progress) / len(files), start=start)


def origins(path: Path) -> list[Origin]:
    """What a Parquet file, or each of a folder's, records about the collection that it came from."""
    found = []
    for file in parquet_files(path):
        with _naming(file, path):
            found.append(recorded(pq.read_schema(file)))
    return found


@contextmanager
def _naming(file: Path, path: Path) -> Iterator[None]:
    try:
        yield
    except (ValueError, TypeError, OSError) as error:
        raise ValueError(f"{file.relative_to(path)}: {error}" if path.is_dir() else str(error)) from error


def _row(line: str, number: int, layout: Layout) -> dict[str, Any]:
    """A line is parsed again, more slowly, only where it matters how a number is written."""
    row = _object(line, number, layout)
    texts = {
        name: kind for name in row if (kind := layout.declared_kind(name, name.removeprefix(CLASH_PREFIX))) in TEXTS
    }
    infinite = [name for name, value in row.items() if name not in texts and _has_infinity(value)]
    if texts or infinite:
        written = _object(line, number, layout, parse_float=Numeral, parse_int=Numeral)
        for name in infinite:
            if any(isinstance(each, Numeral) and math.isinf(float(each)) for each in _elements(written[name])):
                raise ValueError(f"the column {name!r} at line {number:,} has a number that is too large for a float")
        for name, kind in texts.items():
            value = written[name]
            row[name] = list(map(_text, value)) if kind != "text" and isinstance(value, list) else _text(value)
    return row


def _elements(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _has_infinity(value: Any) -> bool:
    return math.inf in (elements := _elements(value)) or -math.inf in elements


def _text(value: Any) -> str | None:
    return None if value is None else str(value) if isinstance(value, str) else _as_written(value)


def _as_written(value: Any) -> str:
    if isinstance(value, list):
        return f"[{', '.join(map(_as_written, value))}]"
    if isinstance(value, dict):
        return "{" + ", ".join(f"{_as_written(name)}: {_as_written(each)}" for name, each in value.items()) + "}"
    return value if isinstance(value, Numeral) else json.dumps(value)


def _object(line: str, number: int, layout: Layout, **parsers: Callable[[str], Any]) -> dict[str, Any]:
    """A line's values, by their dotted names."""
    try:
        value = parse_json(line, **parsers)
    except ValueError as error:
        why = f"{error.msg} at column {error.colno}" if isinstance(error, json.JSONDecodeError) else error
        raise ValueError(f"line {number:,} is not one whole JSON object ({why}): {line.strip()!r:.40}") from None
    if not isinstance(value, dict):
        raise ValueError(f"line {number:,} is not a JSON object; JSON Lines has one a line, and no list around them")
    try:
        return distinct(list(_flattened(value, layout)))
    except ValueError as error:
        raise ValueError(f"at line {number:,}, {error} once nested names are joined with dots") from None


def _flattened(row: Mapping[str, Any], layout: Layout, prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, value in row.items():
        if isinstance(value, dict) and not layout.find_sparse([prefix + name]):
            yield from _flattened(value, layout, f"{prefix}{name}.")
        else:
            yield prefix + name, value


def _json_piece(rows: dict[int, dict[str, Any]], layout: Layout, progress: float) -> Piece:
    lines, names = list(rows), list(dict.fromkeys(name for row in rows.values() for name in row))
    if len(names) > MAX_FIELDS + len(ROW_COLUMNS):
        raise ValueError(f"it has {len(names):,} different keys; a collection has at most {MAX_FIELDS:,} fields")
    columns = {name: [row.get(name) for row in rows.values()] for name in names}
    return _piece(columns, len(rows), layout, lambda row: f"line {lines[row]:,}", progress)


def parquet_files(folder: Path) -> list[Path]:
    if not folder.is_dir():
        return [folder]
    files = [
        file
        for file in folder.rglob("*")
        if file.suffix.lower() in PARQUET_SUFFIXES and file.is_file()
        if not any(part.startswith((".", "_")) for part in file.relative_to(folder).parts)
    ]
    if not files:
        raise ValueError("the folder has no .parquet files")
    return sorted(files, key=lambda file: re.sub(r"\d+", lambda digits: digits[0].zfill(20), str(file)))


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


def _parquet_file(path: Path, layout: Layout, constants: dict[str, Any]) -> Iterator[Piece]:
    with pq.ParquetFile(path, buffer_size=2**20, pre_buffer=False, page_checksum_verification=True) as file:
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
                yield _piece(columns, len(batch), layout, _rows_from(first), (first + len(batch)) / total)
                first += len(batch)


def _leaves(struct: Column, layout: Layout, prefix: str = "") -> Iterator[tuple[str, Column]]:
    for member, values in zip(struct.type, struct.flatten(), strict=True):
        if pa.types.is_struct(values.type) and not layout.find_sparse([prefix + member.name]):
            yield from _leaves(values, layout, f"{prefix}{member.name}.")
        else:
            yield prefix + member.name, values


def _rows_from(first: int) -> Place:
    return lambda row: f"row {first + row + 1:,}"


def _piece(columns: dict[str, Any], count: int, layout: Layout, place: Place, progress: float) -> Piece:
    names = list(columns)
    id_column, vector_columns, vectors = layout.find_id(names), layout.find_vector(names), None
    if len(vector_columns) > 1 or not layout.is_searchable(names):
        raise layout.no_vector(names)
    if vector_columns:
        vectors = cells.matrix(vector_lists(columns[vector_columns[0]], vector_columns[0], place), place)
    fields = {}
    for column, name in layout.field_names(names, [id_column, *vector_columns]).items():
        if name == SPARSE:
            fields[name] = cells.sparse_vectors(columns[column], column, place)
        else:
            values = _field(columns[column], column, layout, name, place)
            if values.null_count < count or not layout.is_absent_object(column):
                fields[name] = values
    ids = _field(columns[id_column], id_column, layout, None, place) if id_column else None
    if ids is not None and ids.null_count:
        raise ValueError(f"{place(pc.index(ids.is_null(), True).as_py())} has no id")
    return Piece(ids, vectors, fields, count, progress, place(0))


def vector_lists(values: Any, name: str, place: Place) -> Column:
    if isinstance(values, list):
        if not all(isinstance(row, list) and set(map(type, row)) <= {int, float} for row in values):
            values = _column(values, name, place)
        else:
            values = pa.array([np.array(row, np.float64) for row in values], pa.list_(pa.float64()))
    values = values.storage if isinstance(values, pa.ExtensionArray) else values
    if values.type in (pa.string(), pa.large_string(), pa.null()):
        return cells.vectors(values.cast(pa.large_string()), place)
    element = getattr(values.type, "value_type", pa.string())
    if not (pa.types.is_floating(element) or pa.types.is_integer(element)):
        raise ValueError(
            f"the column {name!r} must hold lists of numbers, but {place(0)} has {values[0].as_py()!r:.40}"
        )
    return values


def _field(values: Any, column: str, layout: Layout, name: str | None, place: Place) -> Column:
    """Text stays text, unless an option says otherwise or the field holds times, which JSON can only write so."""
    kind, declared = layout.kind(column, name), layout.declared_kind(column, name)
    if isinstance(values, list):
        values = cells.with_infinities(values) if kind in ("float", f"{LIST}float") else values
    elif declared and not _is_float_or_text(cells.element_type(values.type)):
        values = _cast(values, declared, column)  # first, because it may not be storable as it is
    array = _column(values, column, place)
    if kind is None or KINDS[array.type] == kind or not (declared or kind.removeprefix(LIST) in TIMES):
        return array
    if KINDS[array.type] == "text":
        return cells.converted(array, kind, column, place)
    return _cast(array, kind, column) if declared or KINDS[array.type] == "list of text" else array


def _is_float_or_text(given: Any) -> bool:
    """These have their own marks for a missing value, which a cast would not see."""
    return bool(pa.types.is_floating(given)) or given in (pa.string(), pa.large_string(), pa.string_view())


def _cast(values: Column, kind: str, column: str) -> Column:
    try:
        return cells.cast(values.dictionary_decode() if pa.types.is_dictionary(values.type) else values, kind)
    except ValueError as error:
        raise ValueError(f"the column {column!r} cannot be read as {kind}: {error}") from None


def _can_be_declared(values: Any) -> bool:
    """Whether --type could make a column storable. Any JSON value can be text."""
    if isinstance(values, list):
        return True
    element = cells.element_type(values.type)
    checks = pa.types.is_integer, pa.types.is_decimal, pa.types.is_temporal
    return any(check(element) for check in checks)


def _column(values: Any, name: str, place: Place) -> Column:
    try:
        return kinds.column(values, "\0")
    except (TypeError, ValueError) as error:
        # The placeholder, and any row after it, become the column and a place in the file.
        text = re.sub(r"^\0\[(\d+)\](\[\d+\])?", lambda row: f"\0 at {place(int(row[1]))}", str(error))
        advice = "--type and --skip" if _can_be_declared(values) else "--skip"
        raise ValueError(f"{text.replace(chr(0), f'the column {name!r}', 1)}; see {advice}") from None
