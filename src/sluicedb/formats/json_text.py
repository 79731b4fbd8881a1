"""JSON in and out, without the losses that Python's defaults allow."""

import base64
import json
import math
import re
from collections import Counter
from collections.abc import Iterator
from datetime import date
from typing import Any, TextIO

from sluicedb.core.errors import InputError

INFINITIES = ("Infinity", "-Infinity")
STRING_OR_INFINITY = re.compile(r'"(?:[^"\\]|\\.)*+"|(-?Infinity)')
NOT_SPACE = re.compile(r"[^ \t\r\n]")
LONGEST_TOKEN = 16  # an error nearer than this to the end of what has been read may only be a token that is cut short


class InexactValue(ValueError):
    """A value can be read, but not stored as it is written. The message is a clause that follows the value."""


def finite_float(literal: str) -> float:
    """Parse a number, refusing one that would become an infinity."""
    if math.isinf(number := float(literal)):
        raise InexactValue("which is too large for a float")
    return number


def unique_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """Make a dict, refusing a repeated key. JSON's own rule, that the last wins, would drop a value unseen."""
    members = dict(pairs)
    if len(members) < len(pairs):
        raise InputError(f"the key {Counter(name for name, _ in pairs).most_common(1)[0][0]!r} comes twice")
    return members


parse_json = json.JSONDecoder(object_pairs_hook=unique_keys).decode


def array_items(file: TextIO, read_size: int) -> Iterator[str]:
    """Yield the text of each item of a JSON array. `json.load` would hold the whole file, and this holds one item."""
    decode = json.JSONDecoder(parse_float=len, parse_int=len).raw_decode  # only where an item ends matters here
    text, at, count = "", 0, 0

    def read_more() -> bool:
        nonlocal text, at
        more = file.read(max(read_size, len(text) - at))
        text, at = text[at:] + more, 0
        return bool(more)

    def peek() -> str:
        """Move to the next character that is not white space, and return it, or "" at the end."""
        nonlocal at
        while not (found := NOT_SPACE.search(text, at)):
            at = len(text)
            if not read_more():
                return ""
        at = found.start()
        return found[0]

    while peek() == ("," if count else "["):
        at += 1
        if peek() == "]" and not count:
            break
        count += 1
        while True:
            try:
                end = decode(text, at)[1]
                break
            except json.JSONDecodeError as error:
                may_be_cut = error.msg.startswith("Unterminated") or len(text) - error.pos < LONGEST_TOKEN
                if not (may_be_cut and read_more()):
                    raise InputError(f"item {count:,} is not whole, valid JSON ({error.msg})") from None
            except RecursionError:
                raise InputError(f"item {count:,} is nested too deeply") from None
        yield text[at:end]
        at = end
    if peek() != "]":
        raise InputError(f"after item {count:,}, a comma or the closing bracket is missing; is the file truncated?")
    at += 1
    if peek():
        raise InputError("there is more text after the array's closing bracket")


def to_json(value: object, separator: str = ", ") -> str:
    """Write ASCII JSON. Infinities, times (ISO 8601), bytes (base64), UUIDs and decimals become text."""
    text = json.dumps(value, separators=(separator, ": "), default=as_text)
    return STRING_OR_INFINITY.sub(lambda m: f'"{m[1]}"' if m[1] else m[0], text) if "Infinity" in text else text


def as_text(value: object) -> str:
    """Write a value of a kind that JSON lacks."""
    if isinstance(value, bytes):
        return base64.b64encode(value).decode()
    return value.isoformat() if isinstance(value, date) else str(value)
