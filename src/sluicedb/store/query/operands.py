"""Convert a filter's values to the kind of the stored values that they are compared with, without changing the answer.

Numbers of any class compare exactly, except that between a float and a decimal, 19.99 is 19.99. Text may stand for a
time or a UUID, as it must in JSON.
"""

import math
import operator
from contextlib import suppress
from datetime import date, datetime, time
from decimal import Decimal
from typing import Any
from uuid import UUID

from sluicedb.core.errors import InputError, InputTypeError
from sluicedb.store.schema import kinds, times
from sluicedb.store.schema.kinds import JSON, LIST, TIMES
from sluicedb.store.schema.paths import BIG_INTEGER

COMPARISONS = {"$gt": operator.gt, "$gte": operator.ge, "$lt": operator.lt, "$lte": operator.le}
NUMBERS = ("integer", "float", "decimal", BIG_INTEGER)
LOWEST, HIGHEST = -(2**63), 2**63 - 1


def need_no_conversion(values: tuple[Any, ...], kind: str) -> bool:
    """Whether values can be compared with this kind as they are. It is a shortcut, and may return False needlessly."""
    classes = set(map(type, values))
    if kind == "integer":
        return classes == {int} and LOWEST <= min(values) <= max(values) <= HIGHEST
    return kind in ("text", JSON) and classes == {str}


def check(value: Any, kind: str, field: str) -> None:
    """Raise unless a value can be compared with a field that holds this kind, or lists of it."""
    name = f"the filter's value for {field!r}"
    got = kinds.kind_of(value, name)
    if isinstance(value, list | tuple | dict) or got.startswith(LIST):
        raise InputTypeError(f"{name} is a {type(value).__name__}; use $in, $contains, $empty or a dotted path")
    if got == "text" and kind in TIMES:
        if times.from_text(value, kind == "date", name) is None:
            raise InputError(f"the field {field!r} holds {kind}, and {value!r:.60} is not one in ISO 8601")
    elif got == "text" and kind == "uuid" and _as_kind(value, kind) is None:
        raise InputError(f"the field {field!r} holds uuid, and {value!r:.60} is not one")
    if kind not in (JSON, "null") and _as_kind(value, kind) is None:
        raise InputTypeError(f"the field {field!r} holds {kind}, but the filter compares it with {got} ({value!r:.60})")


def convert(test: str, values: tuple[Any, ...], kind: str) -> tuple[str, tuple[Any, ...]]:
    """Rewrite "$in" or a comparison for stored values of one kind. With no operands left, none of them passes."""
    if need_no_conversion(values, kind):
        return test, values
    pairs = [(own, _nearest(own, kind)) for value in values if (own := _as_kind(value, kind)) is not None]
    if test not in COMPARISONS or not pairs:
        return test, tuple(nearest for own, nearest in pairs if nearest == own)
    own, nearest = pairs[0]
    if nearest != own:  # no stored value lies between the two
        above, below = ("$gte", "$lt") if nearest > own else ("$gt", "$lte")
        test = above if test in ("$gt", "$gte") else below
    return test, (nearest,)


def _as_kind(value: Any, kind: str) -> Any:
    """What a value means beside stored values of this kind, or None if it cannot be compared with them."""
    if isinstance(value, str) and kind != "text":
        with suppress(ValueError):
            if kind == "uuid":
                return UUID(value)
            value = times.from_text(value, kind == "date", "") if kind in TIMES else None
    elif type(value) is date and kind == "timestamp":
        return datetime.combine(value, time())
    if (got := kinds.kind_of(value, "")) not in NUMBERS or kind not in NUMBERS:
        return value if got == kind else None
    if (got, kind) == ("float", "decimal"):
        return Decimal(repr(value))
    return float(value) if (got, kind) == ("decimal", "float") else value


def _nearest(value: Any, kind: str) -> Any:
    """Return a value that a column of this kind can hold, with no other such value between it and `value`."""
    if kind == "integer":
        return math.floor(max(LOWEST, min(HIGHEST, value)))
    if kind == "float":
        try:
            return float(value) + 0.0
        except OverflowError:
            return math.inf if value > 0 else -math.inf
    return Decimal(value) if kind in NUMBERS else value
