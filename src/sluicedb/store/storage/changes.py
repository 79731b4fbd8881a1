"""What each kind of write does to a version: which rows die, and which are appended."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from sluicedb.core.errors import InputError, InputTypeError, NotFoundError
from sluicedb.store.schema import ids as id_arrays
from sluicedb.store.schema.fields import ID, Schema, metadata_columns
from sluicedb.store.schema.ids import Positions
from sluicedb.store.schema.kinds import ArrowTable, Column, single_array
from sluicedb.store.schema.rows import Rows, WriteBatch, as_rows, chunk_spans, row_bytes
from sluicedb.store.storage.segments import Segment
from sluicedb.store.storage.version import Version

REPEATED = -2  # in place of a position: the id comes again later in its batch


class Change:
    """The schema and the dead are final only when `chunks` has been read to its end."""

    def __init__(self, version: Version) -> None:
        self.version, self.schema = version, version.schema
        self.count = 0  # rows taken in so far
        self._chunks: Iterator[Rows] = iter(())
        self._dead: list[Positions] = []
        self._replaces = True
        self._integers: dict[str, list[Column]] = {}  # the extremes of each batch, in case a later one brings floats
        self._last: list[ArrowTable] = []  # the batch whose extremes are not there yet

    def chunks(self) -> Iterator[Rows]:
        return self._chunks

    def dead(self) -> Positions:
        return np.concatenate([np.empty(0, np.int64), *self._dead])

    def settle(self, settings: dict[str, Any]) -> None:
        self.schema = replace(self.schema, **settings)

    def delete(self, positions: Positions) -> None:
        self._dead.append(positions)

    def insert(self, batches: Iterable[tuple[Any, ...]], replaces: bool) -> None:
        self._replaces = replaces
        self._chunks = (rows for batch in batches for rows in self._inserted(WriteBatch.parse(self.schema, *batch)))

    def copy(self, source: Version) -> None:
        """Make a new collection hold the live rows of another."""
        self.schema = source.schema
        spans = zip(source.parts, source.starts, strict=False)
        self._chunks = (rows for part, at in spans for rows in part.chunks(source.alive(at, at + part.count)))

    def update(self, ids: Any, metadata: Any) -> None:
        """Write rows again, with their stored vectors and with the given fields changed."""
        names, metadata = id_arrays.parse(ids, self.schema.ids), as_rows(ids, metadata)
        if metadata is None:
            raise InputTypeError("update_metadata needs metadata; to clear a field, give it the value None")
        if len(repeats := id_arrays.repeated_later(names)):
            raise _repeated(names[repeats[0]], "update_metadata takes each id once")
        positions, fields = located(self.version, names), metadata_columns(metadata, len(names), names)
        if not len(names) or not fields:
            return
        self._adopt(self.schema.admitting(fields))
        fields = {name: self.schema.exactly(name, values) for name, values in fields.items()}
        self._dead.append(positions)
        self._chunks = self._updated(positions, fields, metadata if isinstance(metadata, list) else None)

    def check_repeats(self, segments: list[Segment], repeats: Positions) -> None:
        """Refuse an id that came in two batches, unless later rows replace earlier ones."""
        if len(repeats) and not self._replaces:
            ids = pa.chunked_array([chunk for segment in segments for chunk in segment.columns()[ID].chunks])
            raise _repeated(ids[repeats[0]], "upsert would keep the last")

    def _inserted(self, batch: WriteBatch) -> Iterator[Rows]:
        while self._last:
            columns = self._last.pop()
            for name in columns.column_names:
                if self.schema.fields.get(name, "").endswith("integer"):
                    self._integers.setdefault(name, []).append(_extremes(single_array(columns[name])))
        self._adopt(batch.schema)
        repeats, found = id_arrays.repeated_later(batch.ids), self.version.find(batch.ids)
        if not self._replaces:
            if len(repeats):
                raise _repeated(batch.ids[repeats[0]], "upsert would keep the last")
            if (found >= 0).any():
                name = batch.ids[int(np.argmax(found >= 0))].as_py()
                raise InputError(f"the id {name!r:.60} already exists; upsert would replace it. Nothing was written.")
        found[repeats] = REPEATED
        self._dead.append(found[found >= 0])
        for rows in batch.chunks(self.count):
            wanted, found = found[: len(rows.vectors)] != REPEATED, found[len(rows.vectors) :]
            self.count += len(wanted)
            self._last.append(rows.columns)
            if (kept := np.count_nonzero(wanted)) == len(wanted):
                yield rows
            elif kept:
                yield Rows(rows.columns.filter(wanted), rows.vectors[wanted])

    def _updated(self, positions: Positions, fields: dict[str, Column], dicts: Any) -> Iterator[Rows]:
        for span in self._spans(positions, fields):
            part = positions[span]
            old = self.version.table(part)
            columns = {name: self.schema.values(old, name) for name in self.schema.names}
            for name, values in fields.items():
                given = True if dicts is None else np.array([name in (row or ()) for row in dicts[span]])
                both = pa.concat_arrays([*columns[name].chunks, values[span]])
                columns[name] = both.take(np.arange(len(part)) + given * len(part))
            used = {name: values for name, values in columns.items() if values.null_count < len(part)}
            yield Rows(pa.table(used), self.version.vectors(part))

    def _spans(self, positions: Positions, fields: dict[str, Column]) -> Iterable[slice]:
        """Which of these rows to update at a time. Only their own sizes count, as stored and as given."""
        if len(positions) == 1:
            return [slice(0, 1)]
        sizes = row_bytes(pa.table(fields), np.arange(len(positions)))
        owners = np.searchsorted(self.version.starts, positions, "right") - 1
        for at in np.flatnonzero(np.bincount(owners)).tolist():
            own = owners == at
            sizes[own] += row_bytes(self.version.parts[at].columns(), positions[own] - self.version.starts[at])
        return chunk_spans(sizes, self.schema.spec)

    def _adopt(self, schema: Schema) -> None:
        """Take on a wider schema, unless a stored integer would be rounded by becoming a float."""
        for name, before in self.schema.fields.items() if schema is not self.schema else ():
            if before != schema.fields[name] and before.endswith("integer"):
                for part, _, alive, _ in self.version.select(None):
                    schema.exactly(name, self.schema.values(part.columns(), name).filter(alive))
                for values in self._integers.pop(name, []):
                    schema.exactly(name, values)
        self.schema = schema


def located(version: Version, ids: Column) -> Positions:
    """The positions of ids that must all be there."""
    positions = version.find(ids)
    if len(missing := (positions < 0).nonzero()[0]):
        others = f", nor for {len(missing) - 1:,} more of those asked for" if len(missing) > 1 else ""
        raise NotFoundError(f"there is no row for the id {ids[missing[0]].as_py()!r:.60}{others}")
    return positions


def _extremes(values: Column) -> Column:
    """A column of the same kind with only the least and the greatest of these integers."""
    is_list = pa.types.is_list(values.type)
    ends = list(pc.min_max(values.flatten() if is_list else values).as_py().values())
    return pa.array([ends] if is_list else ends, values.type)


def _repeated(name: Any, advice: str) -> ValueError:
    return InputError(f"the id {name.as_py()!r:.60} is given more than once; {advice}. Nothing was written.")
