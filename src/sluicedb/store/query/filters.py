"""Parse a `where` dict against a schema. `masks` evaluates the result.

A parsed filter is a tree of tuples, so that it can be the key of a cache. A missing value passes no test but
`$empty`, and `$ne`, `$nin` and `$not` are plain complements, so every row is on exactly one side of any filter.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from sluicedb.core import sequences
from sluicedb.core.errors import InputError, InputTypeError
from sluicedb.store.query import operands
from sluicedb.store.query.operands import COMPARISONS
from sluicedb.store.schema import kinds, paths
from sluicedb.store.schema.fields import TEXT, Schema, unknown_name_error
from sluicedb.store.schema.kinds import JSON, LIST
from sluicedb.store.schema.paths import FieldPath

TESTS = ("$eq", "$ne", *COMPARISONS, "$in", "$nin", "$contains", "$prefix", "$exists", "$empty", "$not")
CONNECTIVES = ("$and", "$or", "$not")
MAX_DEPTH = 64
TEXT_PATH = FieldPath(TEXT, None, "text")
VECTORS = "vectors"  # the kind of a path that names a vector field


class Lenient(dict[str, Any]):
    """A `where` in which a field that no row has yet is missing from every row, and not an error.

    It is for adapters, whose frameworks have no notion of a schema: `db.search(vector, where=Lenient(their_filter))`.
    """


class Filter(NamedTuple):
    """One node of a parsed filter: a connective over other filters, or a test of one path."""

    operator: str  # a connective, a comparison, "$in", "$contains", "$prefix", "$exists", "$empty" or "$phrase"
    operands: tuple[Any, ...]  # filters under a connective, and otherwise values, none of them None
    path: FieldPath = TEXT_PATH
    classes: tuple[type, ...] = ()  # of the values, or else a cache would take 1 for True

    @property
    def tests_vectors(self) -> bool:
        """Whether any of its tests asks which rows have a vector."""
        if self.operator in CONNECTIVES:
            return any(each.tests_vectors for each in self.operands)
        return self.path.kind == VECTORS


Filters: TypeAlias = Filter | list[Filter | None] | None  # one for all queries, or one for each


def parse(where: object, schema: Schema) -> Filter | None:
    """Parse a caller's filter. Returns None for None or an empty dict, which every row passes."""
    if where is None or (isinstance(where, Mapping) and not where):
        return None
    return _Parser(schema, isinstance(where, Lenient)).clauses(where, 0)


def parse_each(where: object, schema: Schema) -> Filters:
    """As `parse`, but a sequence has a filter for each query."""
    if not sequences.is_ordered(where):
        return parse(where, schema)
    parsed: list[Filter | None] = []
    try:
        parsed.extend(parse(each, schema) for each in sequences.to_list(where))
    except (InputError, InputTypeError) as error:
        raise type(error)(f"where[{len(parsed)}]: {error}") from None
    return parsed


class _Parser(NamedTuple):
    schema: Schema
    lenient: bool

    def clauses(self, where: object, depth: int, path: FieldPath | None = None) -> Filter:
        """Parse a dict of paths and connectives or, if `path` is given, a dict of tests of that path."""
        if depth > MAX_DEPTH:
            raise InputError(f"the filter is nested more than {MAX_DEPTH} deep")
        if not isinstance(where, dict | Mapping):
            raise InputTypeError(f'a filter must be a dict such as {{"year": {{"$gte": 2020}}}}, not {where!r:.60}')
        if not where:
            raise InputError(f"the filter has an empty condition{f' on {str(path)!r}' if path else ''}")
        parts = []
        for key, value in where.items():
            if key == "$not":
                parts.append(_negate(self.clauses(value, depth + 1, path)))
            elif path is not None:
                parts.append(self.phrase(key, value) if path is TEXT_PATH else _parse_test(path, key, value))
            elif key in CONNECTIVES:
                if not (clauses := sequences.to_list(value) if sequences.is_sequence(value) else []):
                    raise InputError(f"{key} needs a list of at least one filter, not {value!r:.60}")
                parts.append(Filter(key, tuple(self.clauses(clause, depth + 1) for clause in clauses)))
            elif str(key).startswith("$") and key != TEXT:
                raise unknown_name_error("top-level operator", key, (*CONNECTIVES, TEXT))
            else:
                tests = value if isinstance(value, dict | Mapping) else {"$eq": value}
                parts.append(self.clauses(tests, depth + 1, self.path(key)))
        return parts[0] if len(parts) == 1 else Filter("$and", tuple(parts))

    def path(self, name: Any) -> FieldPath:
        """What a key names. A metadata field comes before the default vector field, and adapters name only metadata."""
        if name in self.schema.specs and name not in self.schema.fields and not self.lenient:
            return FieldPath(str.__str__(name), None, VECTORS)
        return TEXT_PATH if name == TEXT else paths.resolve(self.schema, name, self.lenient)

    def phrase(self, operator: object, phrase: object) -> Filter:
        """Parse the one test that a row's text takes."""
        if operator != "$phrase" or not isinstance(phrase, str):
            raise InputError(
                f'a filter on the text is written {{"$text": {{"$phrase": "some words"}}}}, not with {phrase!r:.60}'
            )
        if not (self.schema.text or self.schema.ids is None or self.lenient):
            raise InputError("no row of this collection was written with text=, so it cannot be filtered by that")
        if not self.schema.text_tokenizer(phrase):
            raise InputError(f"the phrase {phrase!r:.60} has no words")
        return Filter("$phrase", (phrase,))


def _negate(where: Filter) -> Filter:
    return Filter("$not", (where,))


def _parse_test(path: FieldPath, operator: Any, operand: Any) -> Filter:
    """Parse one test, and rewrite it in the operators of `Filter`."""
    name = str(path)
    if operator not in TESTS:
        if isinstance(operator, str) and not operator.startswith("$") and path.kind == JSON:
            raise InputError(f"a filter cannot compare whole dicts; reach inside by a path: {f'{name}.{operator}'!r}")
        raise unknown_name_error("operator", operator, TESTS)
    if operator in ("$ne", "$nin"):
        return _negate(_parse_test(path, "$eq" if operator == "$ne" else "$in", operand))
    if path.kind == VECTORS and operator != "$exists" and not (operator == "$eq" and operand is None):
        raise InputError(f'{name!r} is a vector field, so its only test is {{"$exists": True}} or {{"$exists": False}}')
    if operator in ("$exists", "$empty"):
        if not isinstance(operand, bool | np.bool_):
            raise InputTypeError(f"{operator} needs True or False for {name!r}, not {operand!r:.60}")
        return Filter(operator, (), path) if operand else _negate(Filter(operator, (), path))
    if operator == "$in" and not sequences.is_sequence(operand):
        raise InputTypeError(f"$in and $nin need a list of values for {name!r}, not {operand!r:.60}")
    given = _python_values(operand if operator == "$in" else [operand], name)
    if operand is None and operator != "$eq":
        raise InputTypeError(f"{operator} needs a value for {name!r}; only $eq, $ne, $in and $nin take None")
    values = tuple([value for value in given if value is not None])
    _check_kinds(path, operator, values)
    test = Filter("$in" if operator == "$eq" else operator, values, path, tuple(map(type, values)))
    if len(values) == len(given):
        return test
    missing = _negate(Filter("$exists", (), path))
    return Filter("$or", (test, missing)) if values else missing


def _check_kinds(path: FieldPath, operator: str, values: tuple[Any, ...]) -> None:
    """Raise if no value of the field's kind could pass the test. In a field of the kind "json", any could."""
    name, element = str(path), path.kind.removeprefix(LIST)
    if operator == "$contains" and path.kind not in ("text", "null", JSON) and not path.kind.startswith(LIST):
        raise InputTypeError(f"$contains needs a field of lists or text, but {name!r} holds {path.kind}")
    if operator == "$prefix" and element not in ("text", "null", JSON):
        raise InputTypeError(f"$prefix needs a field of text, but {name!r} holds {path.kind}")
    if operator == "$prefix" and not isinstance(values[0], str):
        raise InputTypeError(f"$prefix needs text for {name!r}, not {values[0]!r:.60}")
    if not operands.need_no_conversion(values, element):
        for value in values:
            operands.check(value, element, name)


def _python_values(given: Any, field: str) -> list[Any]:
    """Convert a test's operands to Python values.

    Only None asks for a missing value. NaN and the like raise, because a gap in the caller's data must not match rows.
    """
    if type(given) is list and kinds.STORABLE_CLASSES.issuperset(map(type, given)):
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
            values = kinds.to_python(given)
        except ValueError as error:
            raise InputError(f"{name}{error}") from None
        pairs = zip(given, values, strict=True) if None in values else ()
        gaps = [repr(each) for each, value in pairs if value is None and each is not None]
    if gaps:
        raise InputError(f"the filter has {gaps[0]} for {field!r}; drop it, or write None to match a missing value")
    return values
