"""Count the rows that have each value of a field or path. A row counts where a filter on that value would find it."""

from collections import Counter
from collections.abc import Hashable
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from sluicedb.core import memory
from sluicedb.core.errors import InputTypeError
from sluicedb.core.tables import to_list
from sluicedb.store.query.groups import group_key
from sluicedb.store.query.ordering import sort_key
from sluicedb.store.schema import kinds, paths, runs
from sluicedb.store.schema.fields import Schema
from sluicedb.store.schema.kinds import Positions
from sluicedb.store.schema.paths import BIG_INTEGER, FieldPath
from sluicedb.store.storage.parts import CollectionPart
from sluicedb.store.storage.version import CollectionVersion, PartSelection

VALUE_BYTES = 320  # a different value's entries in the dicts that count it, and its key to sort by


class _CodedValues(NamedTuple):
    """Each pair of a part's row and a value that the row has."""

    values: list[Any]  # the different ones
    codes: Positions  # for each pair, an index into `values`
    rows: Positions | None  # for each pair, the row, or None if the pairs are the rows in order


def count_by(version: CollectionVersion, passing: list[PartSelection], name: object) -> dict[Any, int]:
    """Count the passing rows by value. The commonest come first, and ties go by value."""
    path, totals, value_of = paths.resolve(version.schema, name), Counter[Hashable](), dict[Hashable, Any]()
    for part, _, mask, size in passing:
        source = part.source_of(path.field)
        values, codes, rows = source.paths.get(("codes", path), partial(_encode, version.schema, source, path))
        if size < part.count:
            codes = codes.take(np.flatnonzero(mask if rows is None else mask[rows]))
        counts = np.bincount(codes, minlength=len(values))
        memory.require(VALUE_BYTES * len(seen := counts.nonzero()[0]), "the counts", "give a filter")
        for code, count in zip(seen.tolist(), counts[seen].tolist(), strict=True):
            value_of.setdefault(key := group_key(values[code]), values[code])
            totals[key] += count
    ordered = sorted(totals, key=lambda key: (-totals[key], sort_key(value_of[key])))
    if len(by_value := {value_of[key]: totals[key] for key in ordered}) < len(totals):
        raise InputTypeError(
            f"{name!r} holds booleans beside the numbers 0 or 1, which are the same keys in a dict; "
            f"count them apart, as with where={{{name!r}: {{'$nin': [True, False]}}}}"
        )
    return by_value


def _encode(schema: Schema, part: CollectionPart, path: FieldPath) -> _CodedValues:
    """Give the values of every kind their codes. Equal numbers share one, and a missing value has the code 0."""
    is_missing = np.ones(part.count, bool)
    is_missing[paths.present_rows(schema, part.columns, path)] = False
    values: list[Any] = [None]
    code_of: dict[Hashable, int] = {}
    rows = [np.flatnonzero(is_missing)]
    codes = [np.zeros(len(rows[0]), np.int64)]
    for leaves in paths.leaves(schema, part.columns, path):
        owners, present = runs.present(leaves.values)
        coded = kinds.storage(present).dictionary_encode()
        memory.require(VALUE_BYTES * len(coded.dictionary), "the different values", "count by a field that has fewer")
        is_wrapped = isinstance(present, pa.ExtensionArray)
        found = to_list(present.type.wrap_array(coded.dictionary) if is_wrapped else coded.dictionary)
        if leaves.kind == BIG_INTEGER:
            found = list(map(int, found))
        elif path.kind.endswith("float"):  # the part may be older than the field's first float
            found = list(map(float, found))
        for value in found:
            if code_of.setdefault(group_key(value), len(values)) == len(values):
                values.append(value)
        codes.append(np.array([code_of[group_key(value)] for value in found], np.int64)[coded.indices.to_numpy()])
        rows.append(owners if leaves.rows is None else leaves.rows[owners])
    every_row, every_code = np.concatenate(rows), np.concatenate(codes)
    by_row = np.full(part.count, -1)
    by_row[every_row] = every_code
    if len(every_row) == part.count and by_row.min(initial=0) >= 0:
        return _CodedValues(values, by_row, None)
    every_row, every_code = np.divmod(np.unique(every_row * len(values) + every_code), len(values))
    return _CodedValues(values, every_code, every_row)
