"""Parse a `where` dict against a schema, and evaluate it as a boolean mask over the rows of each part.

A parsed filter is a tree of tuples, so that it can be the key of a cache. A test of a missing value is false, and
`$ne`, `$nin` and `$not` are plain complements, so every row is on exactly one side of any filter.
"""

import math
from collections.abc import Iterator, Mapping
from datetime import date, datetime, time
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from sluicedb.core import sequences
from sluicedb.core.errors import InputError, InputTypeError
from sluicedb.core.sizes import cdiv
from sluicedb.store.schema import kinds, times
from sluicedb.store.schema.fields import Schema, unknown_name_error
from sluicedb.store.schema.kinds import LIST, TIMES, Column, Positions
from sluicedb.store.storage.parts import CollectionPart
from sluicedb.store.storage.version import CollectionVersion, PartSelection

COMPARISONS = {"$gt": "greater", "$gte": "greater_equal", "$lt": "less", "$lte": "less_equal"}
TESTS = ("$eq", "$ne", *COMPARISONS, "$in", "$nin", "$contains", "$not")
CONNECTIVES = ("$and", "$or", "$not")
MAX_DEPTH = 64
SAMPLE = 2**13  # how many values are looked at to decide whether a text field repeats itself


class Filter(NamedTuple):
    """One node of a parsed filter: a connective over other filters, or a test of one field."""

    operator: str  # a connective, a comparison, "$in" or "$contains"; the other tests are rewritten as these
    operands: tuple[Any, ...]  # filters under a connective, and otherwise values of the field's own kind
    field: str = ""
    kind: str = ""


def parse(where: object, schema: Schema) -> Filter | None:
    """Parse a caller's filter. Returns None for None or an empty dict, which every row passes."""
    return None if where is None or (isinstance(where, Mapping) and not where) else _parse_clauses(where, schema, 0)


def _parse_clauses(where: object, schema: Schema, depth: int, field: str | None = None) -> Filter:
    """Parse a dict of fields and connectives or, if `field` is given, a dict of tests of that field."""
    if depth > MAX_DEPTH:
        raise InputError(f"the filter is nested more than {MAX_DEPTH} deep")
    if not isinstance(where, Mapping):
        raise InputTypeError(f'a filter must be a dict such as {{"year": {{"$gte": 2020}}}}, not {where!r:.60}')
    if not where:
        raise InputError(f"the filter has an empty condition{f' on {field!r}' if field else ''}")
    parts = []
    for key, value in where.items():
        if key == "$not":
            parts.append(Filter("$not", (_parse_clauses(value, schema, depth + 1, field),)))
        elif field is not None:
            parts.append(_parse_test(field, schema.kind(field), key, value))
        elif key in CONNECTIVES:
            if not (clauses := sequences.to_list(value) if sequences.is_sequence(value) else []):
                raise InputError(f"{key} needs a list of at least one filter, not {value!r:.60}")
            parts.append(Filter(key, tuple(_parse_clauses(clause, schema, depth + 1) for clause in clauses)))
        elif str(key).startswith("$"):
            raise unknown_name_error("top-level operator", key, CONNECTIVES)
        else:
            schema.kind(key)  # raises for an unknown field
            tests = value if isinstance(value, Mapping) else {"$eq": value}
            parts.append(_parse_clauses(tests, schema, depth + 1, key))
    return parts[0] if len(parts) == 1 else Filter("$and", tuple(parts))


def _parse_test(field: str, kind: str, operator: Any, operand: Any) -> Filter:
    """Parse one test, and rewrite it so that its operands are values that the field's column can hold."""
    if operator not in TESTS:
        raise unknown_name_error("operator", operator, TESTS)
    if operator in ("$ne", "$nin"):
        return Filter("$not", (_parse_test(field, kind, "$eq" if operator == "$ne" else "$in", operand),))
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
    if operator == "$in" and _all_storable(values, element):
        return Filter(operator, tuple(values), field, kind)
    values = [None if value is None else _literal(value, field, element) for value in values]
    if element == "null":
        return Filter("$in", (None,) if None in values else (), field, kind)
    if operator in COMPARISONS:
        value, nearest = values[0], _round_to_kind(values[0], element)
        if nearest != value:  # no stored value lies between the two
            above, below = ("$gte", "$lt") if nearest > value else ("$gt", "$lte")
            operator = above if operator in ("$gt", "$gte") else below
        return Filter(operator, (nearest,), field, kind)
    possible = tuple(_round_to_kind(value, element) for value in values if _round_to_kind(value, element) == value)
    return Filter("$contains" if operator == "$contains" and possible else "$in", possible, field, kind)


def _operands(given: Any, field: str) -> list[Any]:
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


def _all_storable(values: list[Any], kind: str) -> bool:
    """Whether the values need no conversion. It is a shortcut for long lists, and may return False needlessly."""
    classes = set(map(type, values))
    if kind == "integer":
        return classes == {int} and -(2**63) <= min(values) <= max(values) < 2**63
    return kind == "text" and classes == {str}


def _literal(value: Any, field: str, kind: str) -> Any:
    """Check that a value can be compared with a field of this kind. Times may be ISO 8601 text, as in JSON."""
    name = f"the filter's value for {field!r}"
    if isinstance(value, str) and kind in TIMES:
        if (parsed := times.from_text(value, kind == "date", name)) is None:
            raise InputError(f"the field {field!r} holds {kind}, and {value!r:.60} is not one in ISO 8601")
        value = parsed
    elif type(value) is date and kind == "timestamp":
        value = datetime.combine(value, time())
    if kinds.unify(kind, got := kinds.kind_of(value, name)) is None:
        raise InputTypeError(f"the field {field!r} holds {kind}, but the filter compares it with {got} ({value!r:.60})")
    return value


def _round_to_kind(value: Any, kind: str) -> Any:
    """Return a value that a column of this kind can hold, with no other such value between it and `value`."""
    if value is None or kind not in ("integer", "float"):
        return value
    if kind == "integer":
        return math.floor(max(-(2**63), min(2**63 - 1, value)))
    try:
        return float(value) + 0.0
    except OverflowError:
        return math.inf if value > 0 else -math.inf


class _EncodedField(NamedTuple):
    """A part's values of one field or, for a field of lists, their elements."""

    values: Column  # only the distinct ones, if there are codes
    codes: NDArray[Any] | None  # for each value or element, its index in `values`
    ends: Positions | None  # for lists, where each row's elements end


def select(version: CollectionVersion, where: Filter | None) -> list[PartSelection]:
    """Return the live rows that pass a filter, for each part that has any."""
    try:
        return version.live_rows if where is None else version.cache.get(where, lambda: list(_select(version, where)))
    except UnicodeEncodeError as error:
        raise InputError(f"the filter has {error.object!a:.60}, which is not valid text") from None


def _select(version: CollectionVersion, where: Filter) -> Iterator[PartSelection]:
    """Each part caches its mask, so that after a write only the new rows are tested."""
    for part, start, is_live, live in version.live_rows:
        mask = part.cache.get(where, partial(evaluate, where, part, version.schema))
        if size := int(np.count_nonzero(mask := mask if live == part.count else mask & is_live)):
            yield PartSelection(part, start, mask, size)


def evaluate(where: Filter, part: CollectionPart, schema: Schema) -> NDArray[np.bool_]:
    """Return a new mask of the part's rows, live or deleted, that pass the filter."""
    if where.operator in CONNECTIVES:
        mask = evaluate(where.operands[0], part, schema)
        for other in where.operands[1:]:
            (np.logical_and if where.operator == "$and" else np.logical_or)(mask, evaluate(other, part, schema), mask)
        return ~mask if where.operator == "$not" else mask
    if where.kind in ("integer", "float") and len(where.operands) == 1 and None not in where.operands:
        key = "numbers", where.field, where.kind
        numbers, present = part.cache.get(key, lambda: _as_numbers(schema.values(part.columns, where.field)))
        mask = getattr(np, COMPARISONS.get(where.operator, "equal"))(numbers, where.operands[0])
        return np.asarray(mask if present is None else mask & present)
    if where.kind.startswith(LIST) and where.operator == "$in":  # a list can only be compared with None
        return _is_in(schema.values(part.columns, where.field), where.operands)
    key = "values", where.field, where.kind
    values, codes, ends = part.cache.get(key, lambda: _encode_field(schema.values(part.columns, where.field)))
    mask = _test_values(values, where)
    if codes is not None:
        passing = mask.nonzero()[0]
        mask = codes == int(passing[0]) if len(passing) == 1 else mask.take(codes)
    if ends is None:
        return mask
    rows = np.zeros(len(ends), bool)
    rows[ends.searchsorted(mask.nonzero()[0], "right")] = True
    return rows


def _test_values(values: Column, where: Filter) -> NDArray[np.bool_]:
    """Apply a filter that is a single test to a flat column."""
    if where.operator in COMPARISONS:
        operand = pa.scalar(where.operands[0], values.type)
        return _unpack_bits(pc.call_function(COMPARISONS[where.operator], [values, operand]))
    if where.operator == "$contains" and where.kind == "text":
        return _unpack_bits(pc.match_substring(values, where.operands[0]))
    return _is_in(values, where.operands)


def _encode_field(column: Column) -> _EncodedField:
    """Flatten a column of lists, and dictionary-encode text that repeats, so that each value is tested once."""
    values, ends = kinds.single_array(column), None
    if pa.types.is_list(values.type):
        values, ends = values.flatten(), np.cumsum(kinds.list_lengths(values))
    if values.type != pa.large_string() or len(values) < SAMPLE or 2 * len(values[:SAMPLE].unique()) > SAMPLE:
        return _EncodedField(values, None, ends)
    coded = values.dictionary_encode("encode")
    codes = coded.indices.to_numpy().astype(np.min_scalar_type(len(coded.dictionary)))
    return _EncodedField(coded.dictionary, codes, ends)


def _as_numbers(values: Column) -> tuple[NDArray[Any], NDArray[np.bool_] | None]:
    """Convert a column for NumPy's faster comparisons, with the narrowest integers. Also returns its validity mask.

    `~n` is `-n - 1`, which fits the same signed types as n does. So the type that holds the lowest of -1, the minimum
    and `~maximum` is signed, and holds every value.
    """
    present = _unpack_bits(values.is_valid()) if values.null_count else None
    numbers = (values if present is None else values.fill_null(0)).to_numpy()
    if numbers.dtype == np.int64:
        numbers = numbers.astype(np.min_scalar_type(min(-1, int(numbers.min()), ~int(numbers.max()))), copy=False)
    return numbers, present


def _is_in(values: Column, operands: tuple[Any, ...]) -> NDArray[np.bool_]:
    """Mask the values that equal one of the operands. None among them matches a null."""
    present = [operand for operand in operands if operand is not None]
    if not present:
        mask = np.zeros(len(values), bool)
    elif len(present) == 1:
        mask = _unpack_bits(pc.equal(values, pa.scalar(present[0], values.type)))
    else:
        present += [-0.0] if values.type == pa.float64() and 0 in present else []  # Arrow's sets compare bits
        mask = _unpack_bits(pc.is_in(values, pa.array(present, values.type)))
    return mask | _unpack_bits(values.is_null()) if None in operands else mask


def _unpack_bits(flags: Column) -> NDArray[np.bool_]:
    """Convert Arrow booleans to NumPy's, with null as False. Arrow's own conversion is ten times slower.

    An Arrow array of booleans is two bitmaps, validity and values, with the lowest bit first. Both start at the bit
    `flags.offset`, and the first is absent if nothing is null.
    """
    if not len(flags):
        return np.zeros(0, bool)
    flags = kinds.single_array(flags)
    valid, bits = (None if buffer is None else np.frombuffer(buffer, np.uint8) for buffer in flags.buffers())
    assert bits is not None
    size = cdiv(flags.offset + len(flags), 8)
    packed = bits[:size] if valid is None else bits[:size] & valid[:size]
    return np.unpackbits(packed, bitorder="little")[flags.offset :][: len(flags)].view(bool)
