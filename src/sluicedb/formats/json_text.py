"""JSON in and out, without the losses that Python's defaults allow."""

import json
import re
from collections import Counter
from typing import Any

from sluicedb.core.errors import InputError

INFINITIES = ("Infinity", "-Infinity")
STRING_OR_INFINITY = re.compile(r'"(?:[^"\\]|\\.)*+"|(-?Infinity)')


def unique_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """Make a dict, refusing a repeated key. JSON's own rule, that the last wins, would drop a value unseen."""
    members = dict(pairs)
    if len(members) < len(pairs):
        raise InputError(f"the key {Counter(name for name, _ in pairs).most_common(1)[0][0]!r} comes twice")
    return members


parse_json = json.JSONDecoder(object_pairs_hook=unique_keys).decode


def to_json(value: object, separator: str = ", ") -> str:
    """Write ASCII JSON, with dates and times in ISO 8601. JSON has no number for an infinity, so that is text too."""
    text = json.dumps(value, separators=(separator, ": "), default=lambda time: time.isoformat())
    return STRING_OR_INFINITY.sub(lambda m: f'"{m[1]}"' if m[1] else m[0], text) if "Infinity" in text else text
