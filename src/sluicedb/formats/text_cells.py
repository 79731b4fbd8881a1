"""Infer the kind of a column of text, parse it as that kind, and cast typed columns to a declared kind.

A column's kind is decided from all its cells. Where they could be read in more than one way, the column is refused.
"""

import bisect
import json
import re
from collections import Counter
from collections.abc import Callable
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from sluicedb.core import sequences
from sluicedb.core.errors import InputError
from sluicedb.formats import cell_spellings
from sluicedb.formats.cell_spellings import BRACED_GUID, DATE, JSON_LIST, NESTED, POSTGRESQL_ARRAY, PYTHON_LIST, TIME
from sluicedb.formats.json_text import INFINITIES, InexactValue, finite_float
from sluicedb.store.schema import kinds, times
from sluicedb.store.schema.kinds import JSON, LIST, SCALARS, TIMES, TYPES, Column
from sluicedb.store.schema.times import RowNamer

MONTH = "(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*"
MISSING = r"|n/?a|nan|null|none|#n/a|\\N|<NA>|(?-i:NaT)"
PATTERNS = {  # a cell gets the label of the first pattern that it matches
    "missing": MISSING,
    "integer": r"0|-?[1-9]\d{0,18}",
    "padded": r"[+-]?0\d+(\.\d*)?(e[+-]?\d+)?",  # 007 or 007.10
    "code": r"[+-]?\d+",  # a telephone number, or too many digits
    "float": r"[+-]?((\d+\.?\d*|\.\d+)(e[+-]?\d+)?|inf(inity)?)",
    "boolean": "true|false",
    "date": DATE,
    "timestamp": TIME,
    "timestamp with zone": TIME + r"(Z|[+-]\d\d(:?\d\d)?)",
    "list": JSON_LIST,
    "printed list": PYTHON_LIST,
    "guid": BRACED_GUID,
    "empty object": r"\{\}",  # or an empty array of PostgreSQL's
    "array": POSTGRESQL_ARRAY,
    "nested": NESTED,
    "letter": "(?-i:t|f)",  # PostgreSQL's booleans
    "local number": r"-?\d{1,3}([,.' \x{a0}\x{202f}]\d{3}){1,2}([.,]\d+)?|-?\d+,\d+"
    r"|[$€£¥] ?-?[\d.,]+|-?[\d.,]+( ?[%$€£¥]| \pL{1,3})",
    "local date": rf"(\d\d?[./-]\d\d?[./-]\d{{4}}|\d\d?/\d\d?/\d\d|\d{{4}}[./]\d\d?[./]\d\d?"
    rf"|\d\d?[ -]{MONTH}[ -]\d{{2,4}}|{MONTH} \d\d?, \d{{4}})( \d\d?:\d\d.*)?",
}
# These are also ordinary text, such as the "f" beside "m". They count as text unless the whole column is alike.
TEXT_LIKE = ("printed list", "guid", "empty object", "array", "nested", "letter")
AMBIGUOUS_ADVICE = {
    "local number": "write numbers as 1234.5, without units or separators",
    "local date": "write dates as 2024-01-31",
}
FORMULA = r"[=+\-@\s\x{ff1d}\x{ff0b}\x{ff0d}\x{ff20}]"  # first characters that make a spreadsheet run a cell


class KindInference:
    """Counts how many of a column's cells match each of `PATTERNS`, and decides the column's kind from the counts."""

    def __init__(self, name: str) -> None:
        self.name = name
        self._counts: Counter[str] = Counter()
        self._examples: dict[str, str] = {}
        self._elements: KindInference | None = None  # of the cells that are PostgreSQL's arrays

    def add(self, cells: Column, name_row: RowNamer) -> None:
        """Count a batch of cells, and keep the first example of each pattern for errors."""
        counted = cells.value_counts()  # in order of first appearance
        texts, counts = counted.field("values"), counted.field("counts").to_numpy()
        for label, pattern in {**PATTERNS, "text": "(?s).*"}.items():
            if not len(texts):
                break
            fitting = matches(texts, pattern).to_numpy(zero_copy_only=False)
            if not len(found := texts.filter(fitting)) or (label in CHECKS and _fails(CHECKS[label], found)):
                continue
            self._counts[label] += int(counts[fitting].sum())
            if label == "array":
                self._elements = self._elements or KindInference(self.name)
                self._elements.add(cell_spellings.postgresql_elements(found).flatten().drop_null(), str)
            if label not in self._examples:
                row = pc.index(cells, found[0]).as_py()
                self._examples[label] = f"{found[0].as_py()!r:.40} ({name_row(row)})"
            texts, counts = texts.filter(~fitting), counts[~fitting]

    def id_kind(self) -> str:
        """The kind of a column of ids: integer or text."""
        if self._counts["float"] and self._counts.keys() <= {"float", "integer"}:
            raise self._refusal(f"has the id {self._examples['float']}, which a spreadsheet may have rounded")
        if self._counts.keys() == {"integer", "text"} and self._counts["text"] == 1 < self._counts["integer"]:
            raise self._refusal(f"has {self._examples['text']} among integer ids, so that row may be a total or a note")
        return "integer" if self._counts.keys() <= {"integer"} else "text"

    def kind(self) -> str:
        """The kind of a field. A mixed column is text if most of it can only be text, and is otherwise refused."""
        counts = Counter({label: count for label, count in self._counts.items() if label != "missing"})
        if not counts:
            return "null"
        if counts.keys() == {"letter"}:
            return "boolean"
        if counts.keys() <= {"list", "printed list"}:
            return "list"
        if counts.keys() <= {"array", "empty object"}:
            return LIST + self._elements.element_kind() if self._elements else JSON
        if counts["nested"] and counts.keys() <= {"nested", "list", "printed list", "empty object"}:
            return JSON
        for label in counts.keys() & TEXT_LIKE:
            counts["text"] += counts.pop(label)
            self._examples.setdefault("text", self._examples[label])
        if counts.keys() == {"integer", "float"}:
            return "float"
        if counts.keys() == {"date", "timestamp"}:
            return "timestamp"
        if len(counts) == 1 and (only := next(iter(counts))) in TYPES:
            return only
        codes = {"padded", "code", "integer", "float"} if counts["padded"] else {"code", "integer"}
        if 2 * (counts["text"] + counts["padded"] + counts["code"]) > counts.total() or counts.keys() <= codes:
            return "text"
        for label, advice in AMBIGUOUS_ADVICE.items():
            if counts[label]:
                raise self._refusal(f"has {self._examples[label]}, which can be read in more than one way", advice)
        usual = counts.most_common(1)[0][0]
        odd = min(counts, key=lambda label: (label == usual, label in ("integer", "float"), counts[label]))
        raise self._refusal(f"has {self._examples[odd]} among values such as {self._examples[usual]}")

    def element_kind(self) -> str:
        """The kind of arrays' elements. All have one type in PostgreSQL, so a mixture can only have been text."""
        try:
            kind = self.kind()
        except InputError:
            return "text"
        return "text" if kind not in SCALARS or (self._counts["missing"] and kind != "float") else kind

    def _refusal(self, problem: str, advice: str = "correct it") -> InputError:
        return InputError(f"the column {self.name!r} {problem}; {advice}, or pass --type {self.name}=text")


def parse(cells: Column, kind: str, name: str, name_row: RowNamer, missing: str | None = MISSING) -> Column:
    """Parse text as values of a kind, or raise an error that names the first bad cell. "list" is a list of any kind."""
    if kind == "text":
        return cells
    if missing is not None:
        cells = pc.if_else(matches(cells, missing), None, cells)
    if kind == "null":
        return pa.nulls(len(cells))

    def convert(part: Column) -> Column:
        if kind in cell_spellings.READERS:
            read = cell_spellings.READERS[kind]
            return kinds.array([None if text is None else read(text) for text in part.to_pylist()], kind)
        if kind.startswith(LIST) and pc.starts_with(part, "{").true_count:
            arrays = cell_spellings.postgresql_elements(part)
            elements = parse(arrays.flatten(), kind.removeprefix(LIST), name, str)
            return sequences.with_elements(arrays, elements).cast(TYPES[kind])
        if kind == "boolean":
            part = pc.replace_substring_regex(pc.replace_substring_regex(part, "^t$", "true"), "^f$", "false")
        if kind in TIMES:
            part = cell_spellings.to_iso_times(part)
        if "timestamp" in kind:
            if pc.match_substring_regex(part, times.EXTRA_DECIMALS).true_count:
                raise InexactValue("which has more than the six decimals that a time can keep")
            part = pc.replace_substring_regex(part, r"(\.\d{6})0+", r"\1")  # only zeros follow the sixth decimal
        if kind == "list" or kind.startswith(LIST):
            texts = (text and cell_spellings.list_as_json(text) for text in part.to_pylist())
            rows = [text and json.loads(text, parse_float=finite_float) for text in texts]
            lists = kinds.column(restore_infinities(rows) if kind == f"{LIST}float" else rows, name)
            return lists if kind == "list" else cast(lists, kind, name_row)
        if kind == "float":
            return _to_floats(part)
        return _to_integers(part) if kind == "integer" else part.cast(TYPES[kind])

    try:
        return convert(cells)
    except (TypeError, ValueError):
        row = first_failure(cells, convert)
    problem = f"the column {name!r} holds {kind}, but {name_row(row)} has {cells[row].as_py()!r:.40}"
    try:
        convert(cells[row : row + 1])
    except (TypeError, ValueError) as error:
        if isinstance(error, InexactValue):
            problem += f", {error}; correct it, or import the column as text with --type {name}=text"
    raise InputError(problem)


def cast(values: Column, kind: str, name_row: RowNamer) -> Column:
    """Cast typed values to a declared kind. No time is cut, and none becomes a number or is made from one."""
    given = values.type
    if given == TYPES[kind]:
        return values
    if given == TYPES["uuid"] and kind == "text":
        return pa.array([None if value is None else str(value) for value in values.to_pylist()], TYPES[kind])
    if kind in ("decimal", "uuid") and given != pa.binary(16):
        return parse(cast(values, "text", name_row), kind, "", name_row)
    if given == TYPES[JSON]:
        raise InputError("it holds objects, or values of several kinds")
    if sequences.is_list(given) and kind.startswith(LIST):
        elements = cast(values.flatten(), kind.removeprefix(LIST), kinds.element_namer(values, name_row))
        return sequences.with_elements(values, elements).cast(TYPES[kind])
    if pa.types.is_temporal(given):
        return _cast_times(values, kind, name_row)
    if kind in TIMES and (pa.types.is_integer(given) or pa.types.is_floating(given)):
        raise InputError("a number does not say which time it stands for; write times as 2024-01-31T12:00:00")
    try:
        return values.cast(TYPES[kind])
    except pa.ArrowNotImplementedError:
        raise InputError(f"it has the type {given}") from None


def _cast_times(values: Column, kind: str, name_row: RowNamer) -> Column:
    """Cast dates, times or durations, refusing a cast that would lose a zone or a time of day."""
    given = values.type
    if kind == "text":
        return times.as_text(values)
    if kind not in TIMES or not (pa.types.is_date(given) or pa.types.is_timestamp(given)):
        raise InputError(f"it holds times of the type {given}; the kind text keeps them exactly")
    if getattr(given, "tz", None) and kind != "timestamp with zone":
        raise InputError("its zone would be lost; use the kind 'timestamp with zone'")
    stored = times.from_arrow(values, name_row)
    asked = stored.cast(TYPES[kind])
    if (row := pc.index(pc.not_equal(asked.cast(stored.type), stored), True).as_py()) >= 0:
        raise InputError(f"{name_row(row)} is {stored[row]}, whose time of day would be lost; use the kind timestamp")
    return asked


def restore_infinities(value: Any) -> Any:
    """In parsed JSON, replace the text that `to_json` writes for an infinity with that number."""
    if isinstance(value, list):
        return list(map(restore_infinities, value))
    return float(value) if value in INFINITIES else value


def escape_formulas(texts: Column, verbatim: bool = False) -> Column:
    """Put an apostrophe before text that a spreadsheet would run, which marks it as text.

    In a file that is read `verbatim`, empty text gets one too, because an empty cell is a missing value.
    """
    return pc.replace_substring_regex(texts, f"^({_escaped_start(verbatim)})", r"'\1", max_replacements=1)


def unescape_formulas(texts: Column, verbatim: bool = False) -> Column:
    """Undo `escape_formulas`."""
    return pc.replace_substring_regex(texts, f"^'({_escaped_start(verbatim)})", r"\1", max_replacements=1)


def _escaped_start(verbatim: bool) -> str:
    """A pattern for the start of text that is escaped. It allows apostrophes first, so escaping can be undone."""
    return f"'*(?:{FORMULA}|$)" if verbatim else f"'*{FORMULA}"


def matches(cells: Column, pattern: str) -> Column:
    """Whether each whole cell matches a pattern, in any letter case. A null matches."""
    return pc.match_substring_regex(cells, f"^({pattern})$", ignore_case=True).fill_null(True)


def _to_integers(cells: Column) -> Column:
    """Parse integers strictly. Arrow alone would also read 007 and 0x7 as 7."""
    if not pc.all(matches(cells, PATTERNS["integer"]), min_count=0).as_py():
        raise InputError("not an integer")
    return cells.cast(pa.int64())


def _to_floats(cells: Column) -> Column:
    """Parse floats strictly. Arrow alone would drop leading zeros, round long integers and make 1e999 infinite."""
    numbers = cells.cast(pa.float64())
    if matches(cells.drop_null(), PATTERNS["padded"]).true_count:
        raise InexactValue("whose leading zeros would be lost")
    for text in cells.filter(pc.greater_equal(pc.abs(numbers), 2.0**53)).to_pylist():
        if "inf" not in text.lower():
            number = finite_float(text)
            if re.fullmatch(PATTERNS["code"], text) and int(text) != number:
                raise InexactValue("which a float would round")
    return numbers


def first_failure(cells: Column, convert: Callable[[Column], Column]) -> int:
    """In a column that cannot be converted, find the last row of the shortest prefix that cannot be either."""
    return bisect.bisect(range(1, len(cells)), False, key=lambda length: _fails(convert, cells[:length]))


def _fails(convert: Callable[[Column], Column], cells: Column) -> bool:
    try:
        convert(cells)
    except (TypeError, ValueError):
        return True
    return False


CHECKS: dict[str, Callable[[Column], Column]] = {  # of the cells that match a label's pattern
    "integer": _to_integers,
    "nested": lambda cells: kinds.array(list(map(cell_spellings.read_nested, cells.to_pylist())), JSON),
}
