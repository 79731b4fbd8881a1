"""What text in a cell stands for. A column's kind is decided from all its cells, and is never guessed from a tie."""

import bisect
import json
import math
import re
from collections import Counter
from collections.abc import Callable
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from sluicedb.core import sequences
from sluicedb.core.errors import InputError
from sluicedb.formats.json_text import INFINITIES
from sluicedb.store.schema import kinds, times
from sluicedb.store.schema.kinds import LIST, TIMES, TYPES, ArrowType, Column
from sluicedb.store.schema.times import RowNamer

DATE = r"\d{4}-\d\d-\d\d"
TIME = DATE + r"[T ]\d\d:\d\d(:\d\d(\.\d+)?)?"
ELEMENT = r'\s*("([^"\\]|\\.)*"|-?(0|[1-9]\d*)(\.\d+)?(e[+-]?\d+)?|true|false|null)\s*'
MONTH = "(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*"
MISSING = r"|n/?a|nan|null|none|#n/a|\\N"
SHAPES = {  # a cell has the first shape that it matches
    "missing": MISSING,
    "integer": r"0|-?[1-9]\d{0,18}",
    "padded": r"[+-]?0\d+(\.\d*)?(e[+-]?\d+)?",  # 007 or 007.10
    "code": r"[+-]?\d+",  # a telephone number, or too many digits
    "float": r"[+-]?((\d+\.?\d*|\.\d+)(e[+-]?\d+)?|inf(inity)?)",
    "boolean": "true|false",
    "date": DATE,
    "timestamp": TIME,
    "timestamp with zone": TIME + r"(Z|[+-]\d\d(:?\d\d)?)",
    "list": rf"\[({ELEMENT}(,{ELEMENT})*)?\]",
    "local number": r"-?\d{1,3}([,.' \x{a0}\x{202f}]\d{3}){1,2}([.,]\d+)?|-?\d+,\d+"
    r"|[$€£¥] ?-?[\d.,]+|-?[\d.,]+( ?[%$€£¥]| \pL{1,3})",
    "local date": rf"(\d\d?[./-]\d\d?[./-]\d{{4}}|\d\d?/\d\d?/\d\d|\d{{4}}[./]\d\d?[./]\d\d?"
    rf"|\d\d?[ -]{MONTH}[ -]\d{{2,4}}|{MONTH} \d\d?, \d{{4}})( \d\d?:\d\d.*)?",
}
ADVICE = {
    "local number": "write numbers as 1234.5, without units or separators",
    "local date": "write dates as 2024-01-31",
}
FORMULA = r"[=+\-@\s\x{ff1d}\x{ff0b}\x{ff0d}\x{ff20}]"


class Inexact(ValueError):
    """A value can be read, but not stored as it is written. The message follows the value in a sentence."""


class Tally:
    """The shapes of a column's cells."""

    def __init__(self, name: str) -> None:
        self.name = name
        self._counts: Counter[str] = Counter()
        self._examples: dict[str, str] = {}

    def add(self, cells: Column, place: RowNamer) -> None:
        counted = cells.value_counts()  # in the order that they first come
        texts, counts = counted.field("values"), counted.field("counts").to_numpy()
        for shape, pattern in {**SHAPES, "text": "(?s).*"}.items():
            if not len(texts):
                break
            fitting = matches(texts, pattern).to_numpy(zero_copy_only=False)
            if not len(found := texts.filter(fitting)) or (shape == "integer" and _overflows(found)):
                continue
            self._counts[shape] += int(counts[fitting].sum())
            if shape not in self._examples:
                row = pc.index(cells, found[0]).as_py()
                self._examples[shape] = f"{found[0].as_py()!r:.40} ({place(row)})"
            texts, counts = texts.filter(~fitting), counts[~fitting]

    def id_kind(self) -> str:
        if self._counts["float"] and self._counts.keys() <= {"float", "integer"}:
            raise self._unclear(f"has the id {self._examples['float']}, which a spreadsheet may have rounded")
        if self._counts.keys() == {"integer", "text"} and self._counts["text"] == 1 < self._counts["integer"]:
            raise self._unclear(f"has {self._examples['text']} among integer ids, so that row may be a total or a note")
        return "integer" if self._counts.keys() <= {"integer"} else "text"

    def kind(self) -> str:
        counts = Counter({shape: count for shape, count in self._counts.items() if shape != "missing"})
        if not counts:
            return "null"
        if counts.keys() == {"integer", "float"}:
            return "float"
        if counts.keys() == {"date", "timestamp"}:
            return "timestamp"
        if len(counts) == 1 and (only := next(iter(counts))) in (*TYPES, "list"):
            return only
        codes = {"padded", "code", "integer", "float"} if counts["padded"] else {"code", "integer"}
        if 2 * (counts["text"] + counts["padded"] + counts["code"]) > counts.total() or counts.keys() <= codes:
            return "text"
        for shape, advice in ADVICE.items():
            if counts[shape]:
                raise self._unclear(f"has {self._examples[shape]}, which can be read in more than one way", advice)
        usual = counts.most_common(1)[0][0]
        odd = min(counts, key=lambda shape: (shape == usual, shape in ("integer", "float"), counts[shape]))
        raise self._unclear(f"has {self._examples[odd]} among values such as {self._examples[usual]}")

    def _unclear(self, problem: str, advice: str = "correct it") -> ValueError:
        return InputError(f"the column {self.name!r} {problem}; {advice}, or pass --type {self.name}=text")


def converted(cells: Column, kind: str, name: str, place: RowNamer) -> Column:
    """Text as values of a kind. "list" is any JSON list."""
    if kind == "text":
        return cells
    cells = pc.if_else(matches(cells, MISSING), None, cells)
    if kind == "null":
        return pa.nulls(len(cells))

    def convert(part: Column) -> Column:
        if "timestamp" in kind:
            part = _to_microseconds(part)
        if kind == "list" or kind.startswith(LIST):
            rows = [text and json.loads(text, parse_float=finite) for text in part.to_pylist()]
            lists = kinds.column(with_infinities(rows) if kind == f"{LIST}float" else rows, name)
            return lists if kind == "list" else cast(lists, kind, place)
        if kind == "float":
            return _to_floats(part)
        return _to_integers(part) if kind == "integer" else part.cast(TYPES[kind])

    try:
        return convert(cells)
    except (TypeError, ValueError):
        row = first_failure(cells, convert) or 0
    problem = f"the column {name!r} holds {kind}, but {place(row)} has {cells[row].as_py()!r:.40}"
    try:
        convert(cells[row : row + 1])
    except (TypeError, ValueError) as error:
        if isinstance(error, Inexact):
            problem += f", {error}; correct it, or import the column as text with --type {name}=text"
    raise InputError(problem)


def cast(values: Column, kind: str, place: RowNamer) -> Column:
    """Typed values as a kind that was asked for. No time is cut, and none becomes a number or is made from one."""
    given = values.type
    if sequences.is_list(given) and kind.startswith(LIST):
        elements = cast(values.flatten(), kind.removeprefix(LIST), kinds.element_namer(values, place))
        return sequences.with_elements(values, elements).cast(TYPES[kind])
    if pa.types.is_temporal(given):
        return _cast_times(values, kind, place)
    if kind in TIMES and (pa.types.is_integer(given) or pa.types.is_floating(given)):
        raise InputError("a number does not say which time it stands for; write times as 2024-01-31T12:00:00")
    try:
        return values.cast(TYPES[kind])
    except pa.ArrowNotImplementedError:
        raise InputError(f"it has the type {given}") from None


def _cast_times(values: Column, kind: str, place: RowNamer) -> Column:
    given = values.type
    if kind == "text":
        return times.as_text(values)
    if kind not in TIMES or not (pa.types.is_date(given) or pa.types.is_timestamp(given)):
        raise InputError(f"it holds times of the type {given}; the kind text keeps them exactly")
    if getattr(given, "tz", None) and kind != "timestamp with zone":
        raise InputError("its zone would be lost; use the kind 'timestamp with zone'")
    stored = times.from_arrow(values, place)
    asked = stored.cast(TYPES[kind])
    if (row := pc.index(pc.not_equal(asked.cast(stored.type), stored), True).as_py()) >= 0:
        raise InputError(f"{place(row)} is {stored[row]}, whose time of day would be lost; use the kind timestamp")
    return asked


def element_type(given: ArrowType) -> ArrowType:
    """Of a list or a dictionary; any other type is its own."""
    return getattr(given, "value_type", given)


def finite(literal: str) -> float:
    if math.isinf(number := float(literal)):
        raise Inexact("which is too large for a float")
    return number


def with_infinities(value: Any) -> Any:
    """Parsed JSON, with the text that `to_json` writes for an infinity as that number."""
    if isinstance(value, list):
        return list(map(with_infinities, value))
    return float(value) if value in INFINITIES else value


def guarded(texts: Column, verbatim: bool = False) -> Column:
    """Text that a spreadsheet would run gets an apostrophe, which marks it as text.

    In a file that is read `verbatim`, so does empty text, because an empty cell is a missing value.
    """
    return pc.replace_substring_regex(texts, f"^({_guarded_start(verbatim)})", r"'\1", max_replacements=1)


def unguarded(texts: Column, verbatim: bool = False) -> Column:
    return pc.replace_substring_regex(texts, f"^'({_guarded_start(verbatim)})", r"\1", max_replacements=1)


def _guarded_start(verbatim: bool) -> str:
    return f"'*(?:{FORMULA}|$)" if verbatim else f"'*{FORMULA}"


def matches(cells: Column, pattern: str) -> Column:
    return pc.match_substring_regex(cells, f"^({pattern})$", ignore_case=True).fill_null(True)


def _overflows(integers: Column) -> bool:
    try:
        integers.cast(pa.int64())
    except pa.ArrowInvalid:
        return True
    return False


def _to_integers(cells: Column) -> Column:
    """Arrow alone would also read 007 and 0x7 as 7."""
    if not pc.all(matches(cells, SHAPES["integer"]), min_count=0).as_py():
        raise InputError("not an integer")
    return cells.cast(pa.int64())


def _to_floats(cells: Column) -> Column:
    """Arrow alone would also drop leading zeros, round long integers and turn 1e999 into infinity."""
    numbers = cells.cast(pa.float64())
    if matches(cells.drop_null(), SHAPES["padded"]).true_count:
        raise Inexact("whose leading zeros would be lost")
    for text in cells.filter(pc.greater_equal(pc.abs(numbers), 2.0**53)).to_pylist():
        if "inf" not in text.lower():
            number = finite(text)
            if re.fullmatch(SHAPES["code"], text) and int(text) != number:
                raise Inexact("which a float would round")
    return numbers


def _to_microseconds(cells: Column) -> Column:
    """Times without the zeros after their sixth decimal."""
    if pc.match_substring_regex(cells, times.EXTRA_DECIMALS).true_count:
        raise Inexact("which has more than the six decimals that a time can keep")
    return pc.replace_substring_regex(cells, r"(\.\d{6})0+", r"\1")


def first_failure(cells: Column, convert: Callable[[Column], Column]) -> int | None:
    """The last row of the shortest prefix that cannot be converted."""

    def fails(length: int) -> bool:
        try:
            convert(cells[:length])
        except (TypeError, ValueError):
            return True
        return False

    return bisect.bisect(range(1, len(cells) + 1), False, key=fails) if fails(len(cells)) else None
