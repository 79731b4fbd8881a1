"""Write any stored value as JSON text, and read it back unchanged.

A value that JSON lacks is written as a dict with one *label*, such as {"$uuid": "..."}. A caller's own dict that looks
like one is wrapped, as {"$dict": [key, value]}.
"""

import base64
import json
import math
from collections.abc import Callable
from datetime import date, datetime
from decimal import Decimal
from typing import Any
from uuid import UUID

# For each label: the class, how to write it, and how to read it. A datetime is also a date, so it comes first.
LABELS: dict[str, tuple[type, Callable[[Any], str], Callable[[str], Any]]] = {
    "$bytes": (bytes, lambda data: base64.b64encode(data).decode(), lambda text: base64.b64decode(text, validate=True)),
    "$uuid": (UUID, str, UUID),
    "$decimal": (Decimal, str, Decimal),
    "$timestamp": (datetime, datetime.isoformat, datetime.fromisoformat),
    "$date": (date, date.isoformat, date.fromisoformat),
    "$float": (float, str, float),  # only the infinities
}
WRAPPED = "$dict"


def dumps(value: Any) -> str:
    """Write a value that a collection returned."""
    return json.dumps(to_plain(value), ensure_ascii=False, separators=(",", ":"))


def loads(text: str) -> Any:
    """Read what `dumps` wrote, or any other JSON. Raises ValueError if the text is not JSON."""
    return json.loads(text, object_hook=from_labelled)


def to_plain(value: Any) -> Any:
    """Replace everything in a value that JSON lacks by a labelled dict."""
    if value is None or isinstance(value, str | int) or (isinstance(value, float) and math.isfinite(value)):
        return value
    if isinstance(value, list):
        return list(map(to_plain, value))
    if isinstance(value, dict):
        plain = {key: to_plain(member) for key, member in value.items()}
        is_ambiguous = len(plain) == 1 and (WRAPPED in plain or not LABELS.keys().isdisjoint(plain))
        return {WRAPPED: list(*plain.items())} if is_ambiguous else plain
    return next({label: write(value)} for label, (cls, write, _) in LABELS.items() if isinstance(value, cls))


def from_labelled(members: dict[str, Any]) -> Any:
    """The value that a dict stands for. One that `to_plain` could not have written stays a dict."""
    if len(members) != 1:
        return members
    match next(iter(members.items())):
        case label, [str(key), value] if label == WRAPPED and (key == WRAPPED or key in LABELS):
            return {key: value}
        case label, str(text) if label in LABELS:
            try:
                value = LABELS[label][2](text)
            except (ValueError, ArithmeticError):
                return members
            return value if to_plain(value) == members else members
    return members
