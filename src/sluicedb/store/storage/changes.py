"""Work out what a write does to a version: which rows it deletes, which it appends, and the schema that results.

An upsert or an update deletes the old row and appends a new one.
"""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import chain
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from sluicedb.core.errors import DuplicateIdError, InputError, InputTypeError
from sluicedb.store.schema import runs
from sluicedb.store.schema.columns import earlier_repeats, id_column, metadata_columns, normalise_metadata
from sluicedb.store.schema.fields import ID, Schema
from sluicedb.store.schema.kinds import JSON, ArrowTable, Column, Positions, single_array, take_rows, would_round
from sluicedb.store.schema.rows import RowChunk, WriteBatch, chunk_slices, row_bytes
from sluicedb.store.storage.parts import StoredSegment
from sluicedb.store.storage.version import CollectionVersion

REPEATED = -2  # in place of a position: the id comes again later in its batch


class Change:
    """One write. Call one of `insert`, `update`, `delete`, `copy` and `set_settings`, then read `chunks`.

    Batches are parsed as `chunks` is read, so `schema`, `count` and `deleted()` are final only at its end.
    """

    def __init__(self, version: CollectionVersion) -> None:
        self.version, self.schema = version, version.schema
        self.count = 0  # rows taken in so far
        self.chunks: Iterator[RowChunk] = iter(())  # the rows to append
        self._deleted: list[Positions] = []
        self._upsert = True
        # A later batch may turn a field of integers into floats, which must not round those of earlier batches.
        self._integer_extremes: dict[str, list[Column]] = {}
        self._unmeasured: list[ArrowTable] = []  # the last batch; its extremes are found only if another follows

    def deleted(self) -> Positions:
        """The positions of the rows that the write deletes or replaces."""
        return np.concatenate([np.empty(0, np.int64), *self._deleted])

    def set_settings(self, settings: dict[str, Any]) -> None:
        """Give values to settings of the schema that have none yet."""
        self.schema = replace(self.schema, **settings)

    def delete(self, positions: Positions) -> None:
        self._deleted.append(positions)

    def insert(self, batches: Iterable[tuple[Any, ...]], upsert: bool) -> None:
        """Append batches, each a tuple of the arguments of `add`. With `upsert`, they replace rows of the same id."""
        self._upsert = upsert
        self.chunks = (rows for batch in batches for rows in self._insert_batch(WriteBatch.parse(self.schema, *batch)))

    def copy(self, source: CollectionVersion) -> None:
        """Fill an empty collection with the live rows of another."""
        self.schema = source.schema
        self.chunks = (rows for part, _, is_live, _ in source.live_rows for rows in part.chunks(is_live))

    def update(self, ids: Any, metadata: Any) -> None:
        """Replace rows by copies in which the given fields are changed."""
        names, metadata = id_column(ids, self.schema.ids), normalise_metadata(ids, metadata)
        if metadata is None:
            raise InputTypeError("update_metadata needs metadata; to clear a field, give it the value None")
        if len(repeats := earlier_repeats(names)):
            raise _duplicate_error(names[repeats[0]], "is given more than once; update_metadata takes each id once")
        positions, fields = self.version.locate(names), metadata_columns(metadata, names, self.schema.fields)
        if not len(names) or not fields:
            return
        self._widen_schema(self.schema.with_fields(fields))
        fields = {name: self.schema.cast_exactly(name, values) for name, values in fields.items()}
        self._deleted.append(positions)
        self.chunks = self._updated_chunks(positions, fields, metadata if isinstance(metadata, list) else None)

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
            wanted, found = found[: len(rows.vectors)] != REPEATED, found[len(rows.vectors) :]
            self.count += len(wanted)
            self._unmeasured.append(rows.columns)
            if (kept := np.count_nonzero(wanted)) == len(wanted):
                yield rows
            elif kept:
                yield RowChunk(take_rows(rows.columns, wanted.nonzero()[0]), rows.vectors[wanted])

    def _updated_chunks(
        self, positions: Positions, fields: dict[str, Column], dicts: list[Any] | None
    ) -> Iterator[RowChunk]:
        """Yield the new rows of an update.

        If the update was given by row, as `dicts`, a row keeps the stored values of the fields that its dict lacks.

        To choose, the stored values and then the new ones are put end to end, and row i takes item i or `len(chunk) +
        i`.
        """
        for span in self._update_slices(positions, fields):
            chunk = positions[span]
            old, _ = self.version.table(chunk, sparse=True)
            columns = {name: self.schema.values(old, name) for name in self.schema.names}
            for name, values in fields.items():
                given = True if dicts is None else np.array([name in (row or ()) for row in dicts[span]])
                both = pa.concat_arrays([*columns[name].chunks, values[span]])
                columns[name] = both.take(np.arange(len(chunk)) + given * len(chunk))
            used = {name: values for name, values in columns.items() if values.null_count < len(chunk)}
            yield RowChunk(pa.table(used), self.version.vectors(chunk))

    def _update_slices(self, positions: Positions, fields: dict[str, Column]) -> Iterable[slice]:
        """Cut an update into chunks by the size of each row, counting both its stored and its new values."""
        if len(positions) == 1:
            return [slice(0, 1)]
        given = row_bytes(pa.table(fields), np.arange(len(positions)))
        return chunk_slices(given + self.version.row_bytes(positions), self.schema.spec)

    def _widen_schema(self, schema: Schema) -> None:
        """Switch to a wider schema. A field that would round one of its integers as a float becomes "json" instead."""
        for name, before in self.schema.fields.items() if schema is not self.schema else ():
            if before != (kind := schema.fields[name]) and before.endswith("integer") and kind != JSON:
                stored = (
                    self.schema.values(part.columns, name).filter(live) for part, _, live, _ in self.version.live_rows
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
