"""Find a page of rows in the order of a field.

Each part gives the few rows that could be on the page or before it, and only those are sorted. Every sort is stable and
starts from the write order, so the order is total, and does not depend on how the rows are divided among parts.
"""

import math
from datetime import date, datetime
from decimal import Decimal
from typing import Any
from uuid import UUID

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from sluicedb.core import memory
from sluicedb.core.errors import InputTypeError
from sluicedb.core.tables import to_list
from sluicedb.store.query import groups
from sluicedb.store.query.comparisons import unpack_bits
from sluicedb.store.query.pages import Page
from sluicedb.store.schema import kinds, nested, paths
from sluicedb.store.schema.fields import ID, Schema
from sluicedb.store.schema.kinds import LIST, Column, Positions, take_rows
from sluicedb.store.schema.paths import FieldPath
from sluicedb.store.storage.version import CollectionVersion, PartSelection, positions_of

# The order of values of different kinds. Timestamps come next, and then lists and dicts, which all tie.
PLACE_OF_CLASS = {bool: 0, int: 1, float: 1, Decimal: 1, str: 2, bytes: 3, UUID: 4, date: 5}
TIMESTAMPS, CONTAINERS, MISSING = 6, 8, 9


def find_page(
    version: CollectionVersion, passing: list[PartSelection], order_by: object, descending: bool, page: Page
) -> Positions:
    """The positions of a page of the passing rows."""
    if order_by is None:
        return _in_write_order(passing, descending, page)
    path = _resolve(version.schema, order_by)
    if not passing or not page.size:
        return positions_of([])
    found = [each.start + _leading_rows(version.schema, each, path, descending, page.stop) for each in passing]
    positions = np.concatenate(found)
    keys = _sortable(groups.values_at(version, positions, path))
    return positions[_sort(keys, descending)[page.offset : page.stop]]


def sort_key(value: Any) -> tuple[int, Any]:
    """A key by which any two stored values compare."""
    if isinstance(value, datetime):
        return TIMESTAMPS + (value.tzinfo is not None), value
    if isinstance(value, list | dict | None):
        return MISSING if value is None else CONTAINERS, 0
    return PLACE_OF_CLASS[type(value)], value


def _resolve(schema: Schema, name: object) -> FieldPath:
    if not isinstance(name, str):
        raise InputTypeError(f"order_by must be the name of one field, not {name!r:.60}")
    if name == "id" and name not in schema.fields:
        return FieldPath(ID, None, schema.ids or "integer")
    if (path := paths.resolve(schema, name)).kind.startswith(LIST) and path.keys is None:
        raise InputTypeError(f"order_by needs one value a row, but the field {name!r} holds {path.kind}")
    return path


def _in_write_order(passing: list[PartSelection], descending: bool, page: Page) -> Positions:
    """Only the parts that the page reaches are read."""
    found, before, step = [positions_of([])], 0, -1 if descending else 1
    for each in passing[::step]:
        if page.offset < before + each.size and before < page.stop:
            rows = np.flatnonzero(each.mask)[::step]
            found.append(rows[max(0, page.offset - before) : page.stop - before] + each.start)
        before += each.size
    return np.concatenate(found)


def _leading_rows(schema: Schema, selection: PartSelection, path: FieldPath, descending: bool, count: int) -> Positions:
    """Some of a part's selected rows, in write order, among which are the first `count` in the field's order.

    The `count`-th value of an even sample is a limit that at least `count` rows reach, and seldom many more than there
    are in the sample. One comparison of the column with that limit finds them.
    """
    if selection.size <= 4 * count:
        return np.flatnonzero(selection.mask)
    part, mask = selection.part.source_of(path.field), selection.mask
    keys = part.paths.get(("sortable", path), lambda: _sortable(groups.part_values(schema, part, path)))
    present = mask & unpack_bits(keys.is_valid()) if keys.null_count else mask
    if (size := int(np.count_nonzero(present))) <= count:
        return np.union1d(np.flatnonzero(present), np.flatnonzero(mask & ~present)[:count])
    step = math.isqrt(size // count)
    rows = np.flatnonzero(present[::step]) * step
    sample = take_rows(keys, rows if len(rows) >= count else np.flatnonzero(present)[::step])
    at = len(sample) - count if descending else count - 1
    limit = sample[pc.partition_nth_indices(sample, at)[at].as_py()]
    better = np.flatnonzero(present & unpack_bits((pc.greater if descending else pc.less)(keys, limit)))
    if len(better) >= count:
        return better
    return np.union1d(better, np.flatnonzero(present & unpack_bits(pc.equal(keys, limit)))[:count])


def _sortable(values: Column) -> Column:
    """An array that Arrow can sort, and that has the order and the nulls of these values."""
    if values.null_count == len(values):
        return pa.nulls(len(values), pa.int64())
    if values.type not in (nested.JSON, nested.DECIMAL):
        return kinds.storage(values)
    memory.require(192 * len(values), "the keys to sort by", "order by a field whose values are of one kind")
    keys = [None if value is None else sort_key(value) for value in to_list(values)]
    rank_of = {key: rank for rank, key in enumerate(sorted({key for key in keys if key is not None}))}
    return pa.array([None if key is None else rank_of[key] for key in keys], pa.int64())


def _sort(keys: Column, descending: bool) -> Positions:
    """The indexes that sort an array, with nulls last. Arrow keeps ties in their order in both directions."""
    order = pc.array_sort_indices(keys, order="descending" if descending else "ascending")
    return np.asarray(order.to_numpy(), np.int64)
