"""Check a `where` dict against a schema.

A parsed filter is a tree of tuples, so that it can be the key of a cache. A test of a missing value is false, and
`$ne`, `$nin` and `$not` are plain complements, so every row is on exactly one side of any filter.
"""

import math
from collections.abc import Mapping
from datetime import date, datetime, time
from typing import Any, NamedTuple

import numpy as np

from sluicedb.core import sequences
from sluicedb.core.errors import InputError, InputTypeError
from sluicedb.store.schema import kinds, times
from sluicedb.store.schema.fields import Schema, unknown_name_error
from sluicedb.store.schema.kinds import LIST, TIMES

COMPARISONS = {"$gt": "greater", "$gte": "greater_equal", "$lt": "less", "$lte": "less_equal"}
TESTS = ("$eq", "$ne", *COMPARISONS, "$in", "$nin", "$contains", "$not")
CONNECTIVES = ("$and", "$or", "$not")
MAX_DEPTH = 64


class Filter(NamedTuple):
    operator: str
    operands: tuple[Any, ...]  # filters under a connective, else values of the field's own kind
    field: str = ""
    kind: str = ""


def parse(where: Any, schema: Schema) -> Filter | None:
    """None if there is no condition at all."""
    return None if where is None or (isinstance(where, Mapping) and not where) else _clauses(where, schema, 0)


def _clauses(where: Any, schema: Schema, depth: int, field: str | None = None) -> Filter:
    """A dict of fields and connectives or, under a field, of tests."""
    if depth > MAX_DEPTH:
        raise InputError(f"the filter is nested more than {MAX_DEPTH} deep")
    if not isinstance(where, Mapping):
        raise InputTypeError(f'a filter must be a dict such as {{"year": {{"$gte": 2020}}}}, not {where!r:.60}')
    if not where:
        raise InputError(f"the filter has an empty condition{f' on {field!r}' if field else ''}")
    parts = []
    for key, value in where.items():
        if key == "$not":
            parts.append(Filter("$not", (_clauses(value, schema, depth + 1, field),)))
        elif field is not None:
            parts.append(_test(field, schema.kind(field), key, value))
        elif key in CONNECTIVES:
            if not (clauses := sequences.to_list(value) if sequences.is_sequence(value) else []):
                raise InputError(f"{key} needs a list of at least one filter, not {value!r:.60}")
            parts.append(Filter(key, tuple(_clauses(clause, schema, depth + 1) for clause in clauses)))
        elif str(key).startswith("$"):
            raise unknown_name_error("top-level operator", key, CONNECTIVES)
        else:
            schema.kind(key)
            parts.append(_clauses(value if isinstance(value, Mapping) else {"$eq": value}, schema, depth + 1, key))
    return parts[0] if len(parts) == 1 else Filter("$and", tuple(parts))


def _test(field: str, kind: str, operator: Any, operand: Any) -> Filter:
    if operator not in TESTS:
        raise unknown_name_error("operator", operator, TESTS)
    if operator in ("$ne", "$nin"):
        return Filter("$not", (_test(field, kind, "$eq" if operator == "$ne" else "$in", operand),))
    if operator == "$in" and not sequences.is_sequence(operand):
        raise InputTypeError(f"$in and $nin need a list of values for {field!r}, not {operand!r:.60}")
    values = _operands(operand if operator == "$in" else [operand], field)
    if operand is None and operator != "$eq":
        raise InputTypeError(f"{operator} needs a value for {field!r}; only $eq, $ne, $in and $nin take None")
    if operator == "$contains":
        if kind not in ("text", "null") and not kind.startswith(LIST):
            raise InputTypeError(f"$contains needs a field of lists or text, but {field!r} holds {kind}")
    elif kind.startswith(LIST) and any(value is not None for value in values):
        raise InputTypeError(f"the field {field!r} holds {kind}; test it with $contains, or compare it with None")
    element = kind.removeprefix(LIST)
    if operator == "$in" and _are_storable(values, element):
        return Filter(operator, tuple(values), field, kind)
    values = [None if value is None else _literal(value, field, element) for value in values]
    if element == "null":
        return Filter("$in", (None,) if None in values else (), field, kind)
    if operator in COMPARISONS:
        value, nearest = values[0], _nearest(values[0], element)
        if nearest != value:  # no stored value lies between the two
            above, below = ("$gte", "$lt") if nearest > value else ("$gt", "$lte")
            operator = above if operator in ("$gt", "$gte") else below
        return Filter(operator, (nearest,), field, kind)
    possible = tuple(_nearest(value, element) for value in values if _nearest(value, element) == value)
    return Filter("$contains" if operator == "$contains" and possible else "$in", possible, field, kind)


def _operands(given: Any, field: str) -> list[Any]:
    """Python's own values. Only None asks for a missing value: a gap in the caller's data must not match rows."""
    if type(given) is list and kinds.PLAIN.issuperset(map(type, given)):
        return given
    name, given = f"the filter's value for {field!r}", sequences.to_native(given)
    if sequences.is_arrow(given):
        values: list[Any] = kinds.column(given, name).to_pylist()
        gaps = ["a null or NaN"] * (None in values)
    elif isinstance(given, np.ndarray) and np.ma.is_masked(given):
        gaps = ["a masked value"]
    else:
        given = sequences.to_list(given)
        try:
            values = kinds.plain(given)
        except ValueError as error:
            raise InputError(f"{name}{error}") from None
        pairs = zip(given, values, strict=True) if None in values else ()
        gaps = [repr(each) for each, value in pairs if value is None and each is not None]
    if gaps:
        raise InputError(f"the filter has {gaps[0]} for {field!r}; drop it, or write None to match a missing value")
    return values


def _are_storable(values: list[Any], kind: str) -> bool:
    """A quick test for the long lists that are usual. It may say no to others that are."""
    classes = set(map(type, values))
    if kind == "integer":
        return classes == {int} and -(2**63) <= min(values) <= max(values) < 2**63
    return kind == "text" and classes == {str}


def _literal(value: Any, field: str, kind: str) -> Any:
    """A value that can be compared with a field's. Times may be ISO 8601 text, since JSON has no other."""
    if isinstance(value, str) and kind in TIMES:
        if (parsed := times.from_text(value, kind == "date", f"the filter's value for {field!r}")) is None:
            raise InputError(f"the field {field!r} holds {kind}, and {value!r:.60} is not one in ISO 8601")
        value = parsed
    elif type(value) is date and kind == "timestamp":
        value = datetime.combine(value, time())
    given = kinds.kind_of(value, f"the filter's value for {field!r}")
    if kinds.unify(kind, given) is None:
        raise InputTypeError(
            f"the field {field!r} holds {kind}, but the filter compares it with {given} ({value!r:.60})"
        )
    return value


def _nearest(value: Any, kind: str) -> Any:
    """A value that a column of this kind can hold, with none between it and `value`."""
    if value is None or kind not in ("integer", "float"):
        return value
    if kind == "integer":
        return math.floor(max(-(2**63), min(2**63 - 1, value)))
    try:
        return float(value) + 0.0
    except OverflowError:
        return math.inf if value > 0 else -math.inf
