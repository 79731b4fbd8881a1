"""Read JSON Lines."""

import io
import itertools
import json
import math
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

from sluicedb.core.errors import InputError
from sluicedb.formats import typed_columns
from sluicedb.formats.column_mapping import BATCH_BYTES, Layout, Piece
from sluicedb.formats.export_metadata import NOTE, Origin, from_object
from sluicedb.formats.json_text import distinct, parse_json
from sluicedb.store.query.results import CLASH_PREFIX, ROW_COLUMNS
from sluicedb.store.schema.fields import MAX_FIELDS
from sluicedb.store.schema.kinds import LIST

TEXTS = ("text", f"{LIST}text")

Lines = list[tuple[int, str]]  # each with its number


class Numeral(str):
    """A JSON number, as it is written."""


_parse_numerals = json.JSONDecoder(parse_float=Numeral, parse_int=Numeral).decode


def read(path: Path, layout: Layout) -> Iterator[Piece]:
    size, first = path.stat().st_size, 1
    origin = next(iter(origins(path, layout)), None)
    layout = layout.following(origin)
    recorded = list(origin.kinds) if origin else []
    with path.open("rb") as raw, io.TextIOWrapper(raw, layout.encoding) as file:
        while texts := file.readlines(BATCH_BYTES // 4):
            if lines := [(number, line) for number, line in enumerate(texts, first) if not line.isspace()]:
                yield _piece(lines, layout, recorded, raw.tell() / size)
            first += len(texts)


def origins(path: Path, layout: Layout) -> list[Origin]:
    """What the note on the first line says, if there is one."""
    with path.open(encoding=layout.encoding) as file:
        number, line = next(((number, line) for number, line in enumerate(file, 1) if not line.isspace()), (0, ""))
    row = _parsed(line, number, parse_json) if NOTE in line else {}
    return [from_object(row[NOTE])] if NOTE in row else []


def _piece(lines: Lines, layout: Layout, recorded: list[str], progress: float) -> Piece:
    """Lines are parsed again, more slowly, only where it matters how a number is written."""
    columns, written = _columns(lines, layout, parse_json), None
    vector = layout.find_vector(list(columns))  # an infinity in which is refused anyway
    for name, values in columns.items():
        kind = layout.declared_kind(name, name.removeprefix(CLASH_PREFIX))
        if kind in TEXTS or (name not in vector and _has_infinity(values)):
            written = written or _columns(lines, layout, _parse_numerals)
            if kind not in TEXTS:
                _check_magnitudes(written[name], name, lines)
            else:
                columns[name] = [_texts(value) if kind != "text" else _text(value) for value in written[name]]
    columns = {name: [None] * len(lines) for name in recorded} | columns  # a line has no key for a missing value
    return typed_columns.piece(columns, len(lines), layout, lambda row: f"line {lines[row][0]:,}", progress)


def _columns(lines: Lines, layout: Layout, parse: Callable[[str], Any]) -> dict[str, list[Any]]:
    rows = [_object(line, number, layout, parse) for number, line in lines]
    names = dict.fromkeys(itertools.chain.from_iterable(rows))
    if len(names) > MAX_FIELDS + len(ROW_COLUMNS):
        raise InputError(f"it has {len(names):,} different keys; a collection has at most {MAX_FIELDS:,} fields")
    return {name: [row.get(name) for row in rows] for name in names}


def _parsed(line: str, number: int, parse: Callable[[str], Any]) -> dict[str, Any]:
    try:
        value = parse(line)
    except (ValueError, RecursionError) as error:
        why = f"{error.msg} at column {error.colno}" if isinstance(error, json.JSONDecodeError) else error
        if line.startswith("\ufeff"):
            why = "it starts with a byte order mark, which only the first line may have, and only in utf-8-sig"
        raise InputError(f"line {number:,} is not one whole JSON object ({why}): {line.strip()!r:.40}") from None
    if not isinstance(value, dict):
        raise InputError(f"line {number:,} is not a JSON object; JSON Lines has one a line, and no list around them")
    return value


def _object(line: str, number: int, layout: Layout, parse: Callable[[str], Any]) -> dict[str, Any]:
    """A line's values, by their dotted names."""
    value = _parsed(line, number, parse)
    value.pop(NOTE, None)
    try:
        return distinct(_flattened(value, layout, "")) if dict in map(type, value.values()) else value
    except ValueError as error:
        raise InputError(f"at line {number:,}, {error} once nested names are joined with dots") from None


def _flattened(row: Mapping[str, Any], layout: Layout, prefix: str) -> list[tuple[str, Any]]:
    pairs = []
    for name, value in row.items():
        if isinstance(value, dict) and not layout.is_sparse(prefix + name):
            pairs += _flattened(value, layout, f"{prefix}{name}.")
        else:
            pairs.append((prefix + name, value))
    return pairs


def _elements(values: list[Any]) -> list[Any]:
    if list not in set(map(type, values)):
        return values
    return [each for value in values for each in (value if isinstance(value, list) else [value])]


def _has_infinity(values: list[Any]) -> bool:
    return math.inf in (elements := _elements(values)) or -math.inf in elements


def _check_magnitudes(written: list[Any], name: str, lines: Lines) -> None:
    for value, (number, _) in zip(written, lines, strict=True):
        if any(isinstance(each, Numeral) and math.isinf(float(each)) for each in _elements([value])):
            raise InputError(f"the column {name!r} at line {number:,} has a number that is too large for a float")


def _texts(value: Any) -> Any:
    return list(map(_text, value)) if isinstance(value, list) else _text(value)


def _text(value: Any) -> str | None:
    return None if value is None else str(value) if isinstance(value, str) else _as_written(value)


def _as_written(value: Any) -> str:
    if isinstance(value, list):
        return f"[{', '.join(map(_as_written, value))}]"
    if isinstance(value, dict):
        return "{" + ", ".join(f"{_as_written(name)}: {_as_written(each)}" for name, each in value.items()) + "}"
    return value if isinstance(value, Numeral) else json.dumps(value)
