"""Evaluate a parsed filter on a part's metadata."""

from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from sluicedb.store.query.filters import COMPARISONS, CONNECTIVES, Filter
from sluicedb.store.schema import kinds
from sluicedb.store.schema.fields import Schema
from sluicedb.store.schema.ids import Positions
from sluicedb.store.schema.kinds import LIST, Column
from sluicedb.store.storage.parts import Part

SAMPLE = 2**13  # values that show whether a field repeats itself


class _Field(NamedTuple):
    """A part's values of a field, or the elements of its lists."""

    values: Column  # each once, if there are codes
    codes: NDArray[Any] | None
    ends: Positions | None  # of each row's list


def evaluate(where: Filter, part: Part, schema: Schema) -> NDArray[np.bool_]:
    """A new array with a boolean for each row."""
    if where.operator in CONNECTIVES:
        mask = evaluate(where.operands[0], part, schema)
        for other in where.operands[1:]:
            (np.logical_and if where.operator == "$and" else np.logical_or)(mask, evaluate(other, part, schema), mask)
        return ~mask if where.operator == "$not" else mask
    if where.kind in ("integer", "float") and len(where.operands) == 1 and None not in where.operands:
        key = "numbers", where.field, where.kind
        numbers, present = part.cache.get(key, lambda: _numbers(schema.values(part.columns(), where.field)))
        mask = getattr(np, COMPARISONS.get(where.operator, "equal"))(numbers, where.operands[0])
        return np.asarray(mask if present is None else mask & present)
    if where.kind.startswith(LIST) and where.operator == "$in":  # a list can only be compared with None
        return _among(schema.values(part.columns(), where.field), where.operands)
    key = "values", where.field, where.kind
    values, codes, ends = part.cache.get(key, lambda: _field(schema.values(part.columns(), where.field)))
    mask = _tested(values, where)
    if codes is not None:
        passing = mask.nonzero()[0]
        mask = codes == int(passing[0]) if len(passing) == 1 else mask.take(codes)
    if ends is None:
        return mask
    rows = np.zeros(len(ends), bool)
    rows[ends.searchsorted(mask.nonzero()[0], "right")] = True
    return rows


def _tested(values: Column, where: Filter) -> NDArray[np.bool_]:
    if where.operator in COMPARISONS:
        operand = pa.scalar(where.operands[0], values.type)
        return _unpacked(pc.call_function(COMPARISONS[where.operator], [values, operand]))
    if where.operator == "$contains" and where.kind == "text":
        return _unpacked(pc.match_substring(values, where.operands[0]))
    return _among(values, where.operands)


def _field(column: Column) -> _Field:
    """Text that repeats is numbered, so that a filter tests each value once."""
    values, ends = kinds.single_array(column), None
    if pa.types.is_list(values.type):
        values, ends = values.flatten(), np.cumsum(pc.list_value_length(values).fill_null(0).to_numpy())
    if values.type != pa.large_string() or len(values) < SAMPLE or 2 * len(values[:SAMPLE].unique()) > SAMPLE:
        return _Field(values, None, ends)
    coded = values.dictionary_encode("encode")
    return _Field(coded.dictionary, coded.indices.to_numpy().astype(np.min_scalar_type(len(coded.dictionary))), ends)


def _numbers(values: Column) -> tuple[NDArray[Any], NDArray[np.bool_] | None]:
    """A column for NumPy's faster comparisons, with integers as narrow as they can be, and where it has values."""
    present = _unpacked(values.is_valid()) if values.null_count else None
    numbers = (values if present is None else values.fill_null(0)).to_numpy()
    if numbers.dtype == np.int64:
        numbers = numbers.astype(np.min_scalar_type(min(-1, int(numbers.min()), ~int(numbers.max()))), copy=False)
    return numbers, present


def _among(values: Column, operands: tuple[Any, ...]) -> NDArray[np.bool_]:
    present = [operand for operand in operands if operand is not None]
    if not present:
        mask = np.zeros(len(values), bool)
    elif len(present) == 1:
        mask = _unpacked(pc.equal(values, pa.scalar(present[0], values.type)))
    else:
        present += [-0.0] if values.type == pa.float64() and 0 in present else []  # Arrow's sets compare bits
        mask = _unpacked(pc.is_in(values, pa.array(present, values.type)))
    return mask | _unpacked(values.is_null()) if None in operands else mask


def _unpacked(flags: Column) -> NDArray[np.bool_]:
    """Arrow's own conversion takes each bit in turn, and is ten times slower."""
    if not len(flags):
        return np.zeros(0, bool)
    flags = kinds.single_array(flags)
    valid, bits = (None if buffer is None else np.frombuffer(buffer, np.uint8) for buffer in flags.buffers())
    assert bits is not None
    size = -(-(flags.offset + len(flags)) // 8)
    packed = bits[:size] if valid is None else bits[:size] & valid[:size]
    return np.unpackbits(packed, bitorder="little")[flags.offset :][: len(flags)].view(bool)
