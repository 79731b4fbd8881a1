"""Read JSON Lines, or a JSON array of objects."""

import itertools
import json
import math
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

from sluicedb.core.errors import InputError
from sluicedb.formats import column_values
from sluicedb.formats.column_mapping import BATCH_BYTES, ColumnMapping, RowBatch
from sluicedb.formats.exported_schema import SCHEMA_KEY, ExportedSchema, from_json
from sluicedb.formats.json_text import array_items, parse_json, unique_keys
from sluicedb.formats.text_files import format_suffix, open_text
from sluicedb.store.query.results import CLASH_PREFIX, ROW_COLUMNS
from sluicedb.store.schema import json_text
from sluicedb.store.schema.fields import MAX_FIELDS
from sluicedb.store.schema.kinds import JSON, LIST

TEXT_KINDS = ("text", f"{LIST}text", "decimal")  # for which a number is read as it is written

Lines = list[tuple[str, str]]  # the place of each row, such as "line 3" or "item 3", and its text


class NumberLiteral(str):
    """A JSON number, as it is written in the file."""


_parse_keeping_literals = json.JSONDecoder(parse_float=NumberLiteral, parse_int=NumberLiteral).decode


def read(path: Path, mapping: ColumnMapping) -> Iterator[RowBatch]:
    """Yield a file's rows in batches."""
    mapping = mapping.with_schema(next(iter(read_schemas(path, mapping)), None))
    lines: Lines = []
    size = 0
    for place, text, progress in _row_texts(path, mapping):
        lines.append((place, text))
        if (size := size + len(text)) >= BATCH_BYTES // 4:
            yield _to_batch(lines, mapping, progress())
            lines, size = [], 0
    if lines:
        yield _to_batch(lines, mapping, 1.0)


def read_schemas(path: Path, mapping: ColumnMapping) -> list[ExportedSchema]:
    """The schema that `export` recorded in the first row, if there is one."""
    place, text, _ = next(_row_texts(path, mapping), ("", "", None))
    row = _parse_line(text, place, parse_json) if SCHEMA_KEY in text else {}
    return [from_json(json.dumps(row[SCHEMA_KEY]))] if SCHEMA_KEY in row else []


def _row_texts(path: Path, mapping: ColumnMapping) -> Iterator[tuple[str, str, Callable[[], float]]]:
    """Yield each row's place and text, with a function that gives the share of the file that has been read."""
    with open_text(path, mapping.encoding) as (file, progress):
        is_array = format_suffix(path) == ".json" and file.read(2**12).lstrip().startswith("[")
        file.seek(0)
        noun, texts = ("item", array_items(file, BATCH_BYTES // 16)) if is_array else ("line", file)
        for number, text in enumerate(texts, 1):
            if not text.isspace():
                yield f"{noun} {number:,}", text, progress


def _to_batch(lines: Lines, mapping: ColumnMapping, progress: float) -> RowBatch:
    """Parse lines into a batch.

    They are parsed again, more slowly, where it matters how a number is written: in a column that --type makes text,
    and in one with an infinity, which may have been a finite number that is too large.
    """
    columns, written = _to_columns(lines, mapping, parse_json), None
    # An infinity in a vector is refused later anyway.
    vector = [*mapping.find_vector(list(columns)), *mapping.vector_fields]
    for name, values in columns.items():
        kind = mapping.declared_kind(name, name.removeprefix(CLASH_PREFIX))
        elements = [] if name in vector else _elements(values)
        if kind in TEXT_KINDS or math.inf in elements or -math.inf in elements:
            written = written or _to_columns(lines, mapping, _parse_keeping_literals)
            if kind in TEXT_KINDS:
                columns[name] = [_to_text(value, kind == f"{LIST}text") for value in written[name]]
            else:
                _check_magnitudes(written[name], name, lines)
        if mapping.exported_kinds.get(name) == JSON and kind not in TEXT_KINDS:
            columns[name] = [value if value is None else json_text.loads(json.dumps(value)) for value in values]
    absent = [*mapping.exported_kinds, *mapping.exported_vectors]  # a missing value has no key
    columns = {name: [None] * len(lines) for name in absent} | columns
    return column_values.to_batch(columns, len(lines), mapping, lambda row: lines[row][0], progress)


def _to_columns(lines: Lines, mapping: ColumnMapping, parse: Callable[[str], Any]) -> dict[str, list[Any]]:
    """Parse lines into a list of values for each key, with None where a line lacks the key."""
    rows = [_to_row(line, place, mapping, parse) for place, line in lines]
    names = dict.fromkeys(itertools.chain.from_iterable(rows))
    if len(names) > MAX_FIELDS + len(ROW_COLUMNS):
        raise InputError(f"it has {len(names):,} different keys; a collection has at most {MAX_FIELDS:,} fields")
    return {name: [row.get(name) for row in rows] for name in names}


def _parse_line(line: str, place: str, parse: Callable[[str], Any]) -> dict[str, Any]:
    """Parse a line that must hold one JSON object."""
    try:
        value = parse(line)
    except (ValueError, RecursionError) as error:
        why = f"{error.msg} at column {error.colno}" if isinstance(error, json.JSONDecodeError) else error
        if line.startswith("\ufeff"):
            why = "it starts with a byte order mark, which only the first line may have, and only in utf-8-sig"
        raise InputError(f"{place} is not one whole JSON object ({why}): {line.strip()!r:.40}") from None
    if not isinstance(value, dict):
        advice = "; JSON Lines has one a line, and no list around them, so name a file with a list .json"
        raise InputError(f"{place} is not a JSON object{advice * place.startswith('line')}")
    return value


def _to_row(line: str, place: str, mapping: ColumnMapping, parse: Callable[[str], Any]) -> dict[str, Any]:
    """Parse a line into its values, by their dotted names."""
    value = _parse_line(line, place, parse)
    value.pop(SCHEMA_KEY, None)
    if dict not in map(type, value.values()):
        return value
    pairs = _flatten(value, mapping, "")
    try:
        return unique_keys(pairs)
    except ValueError as error:
        raise InputError(f"at {place}, {error} once nested names are joined with dots") from None


def _flatten(row: Mapping[str, Any], mapping: ColumnMapping, prefix: str) -> list[tuple[str, Any]]:
    """List an object's values. The members of one that the mapping splits get dotted names."""
    pairs = []
    for member, value in row.items():
        name = mapping.member_name(prefix, member) if prefix else member
        if isinstance(value, dict) and not mapping.is_whole(name):
            pairs += _flatten(value, mapping, f"{name}.")
        else:
            pairs.append((name, value))
    return pairs


def _elements(values: list[Any]) -> list[Any]:
    """The values, with each list or object replaced by what is in it, at any depth."""
    found: list[Any] = []
    while not {list, dict}.isdisjoint(map(type, values)):
        found += (value for value in values if not isinstance(value, list | dict))
        inside = (
            value.values() if isinstance(value, dict) else value for value in values if type(value) in (list, dict)
        )
        values = list(itertools.chain.from_iterable(inside))
    return found + values


def _check_magnitudes(written: list[Any], name: str, lines: Lines) -> None:
    """Refuse a number that is written as finite, but would be read as an infinity."""
    for value, (place, _) in zip(written, lines, strict=True):
        if any(isinstance(each, NumberLiteral) and math.isinf(float(each)) for each in _elements([value])):
            raise InputError(f"the column {name!r} at {place} has a number that is too large for a float")


def _to_text(value: Any, keep_list: bool = False) -> str | list[Any] | None:
    """Turn a parsed value into text or, with `keep_list`, a list into a list of texts."""
    if keep_list and isinstance(value, list):
        return list(map(_to_text, value))
    return None if value is None else str(value) if isinstance(value, str) else _as_written(value)


def _as_written(value: Any) -> str:
    """Turn a parsed value back into JSON, with its numbers spelt as they were."""
    if isinstance(value, list):
        return f"[{', '.join(map(_as_written, value))}]"
    if isinstance(value, dict):
        return "{" + ", ".join(f"{_as_written(name)}: {_as_written(each)}" for name, each in value.items()) + "}"
    return value if isinstance(value, NumberLiteral) else json.dumps(value)
