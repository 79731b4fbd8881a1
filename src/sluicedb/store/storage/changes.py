"""Work out what a write does to a version: which rows it deletes, appends and updates, and the schema that results.

An upsert deletes the old row and appends a new one. An update changes values where the row is.
"""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import chain
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from sluicedb.core.errors import DuplicateIdError, InputError
from sluicedb.store.schema import runs
from sluicedb.store.schema.columns import earlier_repeats, id_column
from sluicedb.store.schema.fields import ID, Schema
from sluicedb.store.schema.kinds import JSON, ArrowTable, Column, Positions, single_array, would_round
from sluicedb.store.schema.rows import RowChunk, WriteBatch
from sluicedb.store.schema.updates import NewValues, Update, parse_update
from sluicedb.store.storage.parts import StoredSegment
from sluicedb.store.storage.version import CollectionVersion

REPEATED = -2  # in place of a position: the id comes again later in its batch


class Change:
    """One write. Call one of `insert`, `set_values` and `delete`, or assign `schema`, then read `chunks`.

    Batches are parsed as `chunks` is read, so `schema`, `count` and `deleted()` are final only at its end.
    """

    def __init__(self, version: CollectionVersion) -> None:
        self.version, self.schema = version, version.schema
        self.count = 0  # rows taken in so far
        self.chunks: Iterator[RowChunk] = iter(())  # the rows to append
        self.update: Update | None = None
        self._deleted: list[Positions] = []
        self._upsert = True
        # A later batch may turn a field of integers into floats, which must not round those of earlier batches.
        self._integer_extremes: dict[str, list[Column]] = {}
        self._unmeasured: list[ArrowTable] = []  # the last batch; its extremes are found only if another follows

    def deleted(self) -> Positions:
        """The positions of the rows that the write deletes or replaces."""
        return np.concatenate([np.empty(0, np.int64), *self._deleted])

    def delete(self, positions: Positions) -> None:
        self._deleted.append(positions)

    def insert(self, batches: Iterable[tuple[Any, ...]], upsert: bool) -> None:
        """Append batches, each a tuple of the arguments of `add`. With `upsert`, they replace rows of the same id."""
        self._upsert = upsert
        self.chunks = (rows for batch in batches for rows in self._insert_batch(WriteBatch.parse(self.schema, *batch)))

    def set_values(self, ids: Any, passing: Positions | None, given: NewValues) -> None:
        """Change values of the rows that have these ids, or that are at these ascending positions, or both."""
        names = None if ids is None and passing is not None else id_column(ids, self.schema.ids, ordered=given.by_row)
        if names is None:
            assert passing is not None
            if given.by_row:
                raise InputError(
                    "values for each row need ids; with where alone, give one dict of metadata or one text"
                )
            positions = passing
        else:
            if len(repeats := earlier_repeats(names)):
                raise _duplicate_error(names[repeats[0]], "is given more than once; an update takes each id once")
            positions = self.version.locate(names)
            if passing is not None:
                positions = np.where(np.isin(positions, passing), positions, -1)
        schema, update = parse_update(self.schema, names, positions, given)
        self.count = int(np.count_nonzero(positions >= 0))
        if self.count and any(update):
            self._widen_schema(schema)
            self.update = update

    def check_repeats(self, segments: list[StoredSegment], repeats: Positions) -> None:
        """Unless this is an upsert, raise for an id that came in two batches. `repeats` are rows of `segments`."""
        if len(repeats) and not self._upsert:
            ids = pa.chunked_array([chunk for segment in segments for chunk in segment.columns[ID].chunks])
            raise _duplicate_error(ids[repeats[0]])

    def _insert_batch(self, batch: WriteBatch) -> Iterator[RowChunk]:
        """Yield a batch's rows, and mark as deleted the stored rows that they replace."""
        while self._unmeasured:
            columns = self._unmeasured.pop()
            for name in columns.column_names:
                if self.schema.fields.get(name, "").endswith("integer"):
                    self._integer_extremes.setdefault(name, []).append(_extremes(columns[name]))
        self._widen_schema(batch.schema)
        repeats, found = earlier_repeats(batch.ids), self.version.find(batch.ids)
        if not self._upsert:
            if len(repeats):
                raise _duplicate_error(batch.ids[repeats[0]])
            if (found >= 0).any():
                raise _duplicate_error(batch.ids[int(np.argmax(found >= 0))], "already exists; upsert would replace it")
        found[repeats] = REPEATED
        self._deleted.append(found[found >= 0])
        for rows in batch.chunks(self.count):
            wanted, found = found[: rows.columns.num_rows] != REPEATED, found[rows.columns.num_rows :]
            self.count += len(wanted)
            self._unmeasured.append(rows.columns)
            if (kept := np.count_nonzero(wanted)) == len(wanted):
                yield rows
            elif kept:
                yield rows.filter(wanted)

    def _widen_schema(self, schema: Schema) -> None:
        """Switch to a wider schema. A field that would round one of its integers as a float becomes "json" instead."""
        for name, before in self.schema.fields.items() if schema is not self.schema else ():
            if before != (kind := schema.fields[name]) and before.endswith("integer") and kind != JSON:
                stored = (
                    self.schema.values(part.source_of(name).columns, name).filter(live)
                    for part, _, live, _ in self.version.live_rows
                )
                if any(would_round(values, kind) for values in chain(stored, self._integer_extremes.pop(name, []))):
                    schema = replace(schema, fields=schema.fields | {name: JSON})
        self.schema = schema


def _extremes(values: Column) -> Column:
    """Return a column of the same kind that holds only the smallest and the largest of these integers."""
    values = single_array(runs.stored_values(values))
    is_list = pa.types.is_list(values.type)
    ends = list(pc.min_max(values.flatten() if is_list else values).as_py().values())
    return pa.array([ends] if is_list else ends, values.type)


def _duplicate_error(name: pa.Scalar, why: str = "is given more than once; upsert would keep the last") -> InputError:
    return DuplicateIdError(f"the id {name.as_py()!r:.60} {why}. Nothing was written.")
