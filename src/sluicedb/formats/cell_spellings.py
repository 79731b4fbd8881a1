"""Dates, lists and objects as spreadsheets, pandas, NumPy and PostgreSQL write them in a cell of CSV.

The patterns are for Arrow's regular expressions, and match a whole cell in any letter case.
"""

import ast
import base64
import json
import re
from collections.abc import Callable
from decimal import Decimal
from typing import Any
from uuid import UUID

import pyarrow as pa
import pyarrow.compute as pc

from sluicedb.formats.json_text import finite_float, unique_keys
from sluicedb.store.schema.json_text import from_labelled
from sluicedb.store.schema.kinds import JSON, Column

MONTHS = "january february march april may june july august september october november december".split()  # noqa: SIM905
MONTH = f"(?:{'|'.join(f'{name}|{name[:3]}' for name in MONTHS)}|sept)"
DATE = rf"(\d{{4}}-\d\d-\d\d|\d{{4}}/\d\d?/\d\d?|\d\d?[ -]{MONTH}[ -]\d{{4}}|{MONTH} \d\d?,? \d{{4}})"
TIME = DATE + r"[T ]\d\d?:\d\d(:\d\d(\.\d+)?)?"
ISO_START = r"^\d{4}-\d\d-\d\d($|[T ]\d\d)"

DOUBLE_QUOTED, SINGLE_QUOTED = r'"(?:[^"\\]|\\.)*"', r"'(?:[^'\\]|\\.)*'"
JSON_ELEMENT = rf"\s*({DOUBLE_QUOTED}|-?(0|[1-9]\d*)(\.\d+)?([eE][+-]?\d+)?|true|false|null)\s*"
JSON_LIST = rf"\[({JSON_ELEMENT}(,{JSON_ELEMENT})*)?\]"
PYTHON_VALUE = rf"{DOUBLE_QUOTED}|{SINGLE_QUOTED}|-?(?:0|[1-9]\d*)(?:\.\d*)?(?:e[+-]?\d+)?|true|false|none|nan|-?inf"
NUMPY_SCALAR = r"np\.[a-z]+[0-9_]*\("  # NumPy 2 writes the elements of a list as np.float32(0.5)
PYTHON_ELEMENT = rf"(?:{PYTHON_VALUE}|{NUMPY_SCALAR}(?:{PYTHON_VALUE})\)|np\.(?:true|false)_)"
PYTHON_LIST = rf"\[\s*({PYTHON_ELEMENT}((, *{PYTHON_ELEMENT})*|(\s+{PYTHON_ELEMENT})*)\s*)?\]"  # NumPy has no commas
POSTGRESQL_ELEMENT = rf"""{DOUBLE_QUOTED}|[^\s{{}}",\\'][^\s{{}}",\\]*"""
POSTGRESQL_ARRAY = rf"\{{(({POSTGRESQL_ELEMENT})(,({POSTGRESQL_ELEMENT}))*)?\}}"
NESTED = r"""(?s)\{\s*["'].*:.*\}|\[\s*[\[{].*\]"""  # what may be an object, or a list of lists or of objects
BRACED_GUID = r"\{[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}\}"  # as Windows writes one; it is not an array

_PYTHON_CONSTANTS = {"true": "true", "false": "false", "none": "null", "nan": "null"}
_PYTHON_CONSTANTS |= {"inf": "Infinity", "-inf": "-Infinity"}
_is_json_list = re.compile(JSON_LIST).fullmatch
_is_python_list, _is_postgresql_array, _match_date = (
    re.compile(pattern, re.IGNORECASE).fullmatch
    for pattern in (PYTHON_LIST, POSTGRESQL_ARRAY, DATE + r"(?:[T ](\d\d?)(:.*))?")
)
_python_values = re.compile(rf"(?:{NUMPY_SCALAR})?({PYTHON_VALUE})", re.IGNORECASE).findall


def to_iso_times(cells: Column) -> Column:
    """Rewrite the cells that match DATE or TIME in ISO 8601, and leave the others as they are."""
    if pc.all(pc.match_substring_regex(cells, ISO_START), min_count=0).as_py():
        return cells
    return pa.array([text and _to_iso_time(text) for text in cells.to_pylist()], cells.type)


def _to_iso_time(text: str) -> str:
    if not (found := _match_date(text)):
        return text
    day_text, hour, rest = found.groups()
    numbers = list(map(int, re.findall(r"\d+", day_text)))
    if name := re.search("[a-z]{3}", day_text.lower()):
        (day, year), month = numbers, [each[:3] for each in MONTHS].index(name[0]) + 1
    else:
        year, month, day = numbers
    return f"{year:04}-{month:02}-{day:02}" + (f" {hour:0>2}{rest}" if hour else "")


def list_as_json(text: str) -> str:
    """Rewrite a list that Python or NumPy printed as JSON. Any other text is left as it is."""
    if _is_json_list(text) or not _is_python_list(text):
        return text
    return f"[{', '.join(map(_value_as_json, _python_values(text)))}]"


def _value_as_json(text: str) -> str:
    if text[0] not in "'\"":
        return _PYTHON_CONSTANTS.get(text.lower()) or re.sub(r"\.(?!\d)", ".0", text)
    try:
        return json.dumps(ast.literal_eval(text))
    except SyntaxError as error:
        raise ValueError(error.msg) from None


def postgresql_elements(cells: Column) -> Column:
    """Split PostgreSQL's arrays, such as {1,NULL} and {a,"b c"}, into lists of text."""
    return pa.array([text and _split_array(text) for text in cells.to_pylist()], pa.large_list(pa.large_string()))


def _split_array(text: str) -> list[str | None]:
    if not _is_postgresql_array(text):
        raise ValueError("not an array of one dimension")
    return [
        re.sub(r"\\(.)", r"\1", each[1:-1]) if each[0] == '"' else None if each.upper() == "NULL" else each
        for each in re.findall(POSTGRESQL_ELEMENT, text)
    ]


def read_nested(text: str) -> Any:
    """Read a value that is written as JSON, or as Python prints it."""
    try:
        try:
            return _parse_labelled(text)
        except json.JSONDecodeError:
            return ast.literal_eval(text)
    except (SyntaxError, RecursionError, MemoryError):  # the last is how Python's parser refuses deep nesting
        raise ValueError("not JSON") from None


def _read_bytes(text: str) -> bytes:
    """Read bytes as PostgreSQL writes them, in hexadecimal after \\x, or else as base64."""
    return bytes.fromhex(text[2:]) if text.startswith("\\x") else base64.b64decode(text, validate=True)


def _read_decimal(text: str) -> Decimal:
    try:
        return Decimal(text)
    except ArithmeticError:
        raise ValueError("not a decimal") from None


_parse_labelled = json.JSONDecoder(
    object_pairs_hook=lambda pairs: from_labelled(unique_keys(pairs)), parse_float=finite_float
).decode
READERS: dict[str, Callable[[str], Any]] = {
    "bytes": _read_bytes,
    "uuid": UUID,
    "decimal": _read_decimal,
    JSON: read_nested,
}
