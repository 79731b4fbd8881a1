"""Evaluate a parsed filter, as a boolean mask over the rows of each part."""

from collections.abc import Iterator
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from sluicedb.core.errors import InputError
from sluicedb.core.sizes import cdiv
from sluicedb.store.query.filters import COMPARISONS, CONNECTIVES, Filter
from sluicedb.store.schema import kinds
from sluicedb.store.schema.fields import Schema
from sluicedb.store.schema.ids import Positions
from sluicedb.store.schema.kinds import LIST, Column
from sluicedb.store.storage.parts import CollectionPart
from sluicedb.store.storage.version import CollectionVersion, PartSelection

SAMPLE = 2**13  # how many values are looked at to decide whether a text field repeats itself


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
    """Convert a column for NumPy's faster comparisons, with the narrowest integers. Also returns its validity mask."""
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
    """Convert Arrow booleans to NumPy's, with null as False. Arrow's own conversion is ten times slower."""
    if not len(flags):
        return np.zeros(0, bool)
    flags = kinds.single_array(flags)
    valid, bits = (None if buffer is None else np.frombuffer(buffer, np.uint8) for buffer in flags.buffers())
    assert bits is not None
    size = cdiv(flags.offset + len(flags), 8)
    packed = bits[:size] if valid is None else bits[:size] & valid[:size]
    return np.unpackbits(packed, bitorder="little")[flags.offset :][: len(flags)].view(bool)
