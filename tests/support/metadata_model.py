"""Strategies for any metadata and any filter, and a plain Python evaluator of filters."""

import math
import operator
from datetime import UTC, date, datetime, time
from decimal import Decimal
from uuid import UUID

from hypothesis import strategies as st

COMPARE = {"$eq": operator.eq, "$gt": operator.gt, "$gte": operator.ge, "$lt": operator.lt, "$lte": operator.le}
NOON = datetime(2024, 1, 2, 12)
POOL = [
    *(True, False, 0, 1, -200, 2**53 + 1, 2**63, -(10**30)),
    *(1.0, -0.0, 0.1, 2.0**63, math.inf),
    *(Decimal("1.00"), Decimal("0.1"), Decimal("-1E+30")),
    *("", "a", "ab", "b", "é", b"", b"a", UUID(int=1), UUID(int=2**127)),
    *(NOON.date(), NOON, datetime(2024, 1, 2), NOON.replace(tzinfo=UTC)),
]
SCALARS = st.sampled_from(POOL)
KEYS = st.sampled_from(["a", "b", "a.b", "", "$uuid"])
VALUES = st.recursive(
    SCALARS | st.none(),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(KEYS, inner, max_size=3),
    max_leaves=6,
)
WORDS = st.lists(st.sampled_from(["x", "y", "z"]), min_size=1, max_size=3).map(" ".join)


def filters(paths):
    tests = st.one_of(
        st.builds(lambda name, value: {name: value}, st.sampled_from([*COMPARE, "$ne", "$contains"]), SCALARS),
        st.dictionaries(st.sampled_from(["$in", "$nin"]), st.lists(SCALARS | st.none(), max_size=7), min_size=1),
        st.builds(lambda text: {"$prefix": text}, st.sampled_from(["", "a", "ab"])),
        st.builds(lambda name, wanted: {name: wanted}, st.sampled_from(["$exists", "$empty"]), st.booleans()),
        st.none(),
    )
    return st.recursive(
        st.builds(lambda path, test: {path: test}, st.sampled_from(paths), tests),
        lambda inner: (
            st.builds(lambda clause: {"$not": clause}, inner)
            | st.builds(lambda op, *parts: {op: list(parts)}, st.sampled_from(["$and", "$or"]), inner, inner)
        ),
        max_leaves=3,
    )


def same(one, other):
    """Whether two values have the same classes, digits and order of keys, at every depth."""
    if type(one) is not type(other):
        return False
    if isinstance(one, dict):
        return list(one) == list(other) and same(list(one.values()), list(other.values()))
    if isinstance(one, list):
        return len(one) == len(other) and all(map(same, one, other))
    return str(one) == str(other)


def reach(value, path):
    """Every value at a dotted path. A path of None has ended."""
    if path is None:
        return [value]
    if isinstance(value, list):
        return [found for element in value for found in reach(element, path)]
    found = []
    for key, member in value.items() if isinstance(value, dict) else ():
        if path == key or path.startswith(f"{key}."):
            found += reach(member, None if path == key else path[len(key) + 1 :])
    return found


def flatten(value):
    return [leaf for element in value for leaf in flatten(element)] if isinstance(value, list) else [value]


def compares(stored, name, operand):
    classes = type(stored), type(operand)
    if classes == (Decimal, float):
        operand = Decimal(repr(operand))
    elif classes == (float, Decimal):
        operand = float(operand)
    elif classes == (datetime, date) and stored.tzinfo is None:
        operand = datetime.combine(operand, time())
    elif classes[0] is not classes[1] and not {int, float, Decimal}.issuperset(classes):
        return False
    if classes == (datetime, datetime) and (stored.tzinfo is None) != (operand.tzinfo is None):
        return False
    return COMPARE[name](stored, operand)


def satisfy(found, name, operand):
    found = [value for value in found if value is not None]
    if name in ("$ne", "$nin"):
        return not satisfy(found, "$eq" if name == "$ne" else "$in", operand)
    if name == "$in":
        return any(satisfy(found, "$eq", each) for each in operand)
    if name == "$empty":
        return all(value in ("", []) for value in found) == operand
    if name == "$exists" or operand is None:
        return bool(found) == (operand is True)
    if name == "$contains":
        in_lists = satisfy([value for value in found if isinstance(value, list)], "$eq", operand)
        return in_lists or any(type(value) is type(operand) is str and operand in value for value in found)
    if name == "$prefix":
        return any(isinstance(value, str) and value.startswith(operand) for value in flatten(found))
    return any(compares(value, name, operand) for value in flatten(found))


def passes(row, where, text=None):
    def clause(key, value):
        if key in ("$and", "$or"):
            return (all if key == "$and" else any)(passes(row, part, text) for part in value)
        if key == "$not":
            return not passes(row, value, text)
        if key == "$text":
            return f" {value['$phrase']} " in f" {text or ''} "
        tests = value if isinstance(value, dict) else {"$eq": value}
        return all(satisfy(reach(row, key), *test) for test in tests.items())

    return all(clause(*item) for item in where.items())
