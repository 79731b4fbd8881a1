"""A collection as of one commit.

Rows have positions: their places in the segments laid end to end, and then in the log. That is the order in which
they were written.
"""

import bisect
import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from sluicedb.core.arrays import numpy_dtype
from sluicedb.core.files.sections import Stored
from sluicedb.core.memory import FEWER_ROWS, require
from sluicedb.store.indexes.ivfpq import Approximation
from sluicedb.store.query.columns import FEW_CELLS, Columns
from sluicedb.store.query.filters import Filter
from sluicedb.store.query.masks import evaluate
from sluicedb.store.schema import ids as id_arrays
from sluicedb.store.schema.fields import Schema
from sluicedb.store.schema.ids import Positions
from sluicedb.store.schema.kinds import ArrowTable, Column, single_array, taken
from sluicedb.store.storage.catalogue import Head
from sluicedb.store.storage.log import Log, Tail
from sluicedb.store.storage.parts import Cache, Part
from sluicedb.store.storage.segments import Segment


class Selection(NamedTuple):
    """Some of the live rows of a part."""

    part: Part
    start: int
    mask: NDArray[np.bool_]
    size: int

    def positions(self) -> Positions:
        return np.flatnonzero(self.mask) + self.start


class Version:
    """It takes the log as it stands. Later commits do not show in it."""

    def __init__(
        self, head: Head, schema: Schema, segments: list[Segment], log: Log, index: Approximation | None
    ) -> None:
        self.head, self.schema, self.segments, self.log, self.live = head, schema, segments, log, log.live
        self.entries, self.log_size, self.index = log.entries, log.size, index
        self.parts: list[Part] = [*segments, Tail(log, schema)] if log.count else [*segments]
        self.starts = [0, *itertools.accumulate(part.count for part in self.parts)]
        self.cache = Cache()

    @property
    def files(self) -> list[Stored]:
        return [*self.segments, *(self.index.files if self.index else ())]

    def alive(self, start: int, stop: int) -> NDArray[np.bool_]:
        return np.asarray(self.log.until[start:stop] > self.entries)

    def select(self, where: Filter | None) -> list[Selection]:
        """The live rows that pass a filter, for each part that has any."""
        return self.cache.get(where, lambda: list(self._select(where)))

    def matching(self, where: Filter | None) -> Positions:
        return np.concatenate([np.empty(0, np.int64), *(selection.positions() for selection in self.select(where))])

    def find(self, ids: Column) -> Positions:
        """Each id's position, or -1."""
        positions = np.full(len(ids), -1)
        if not self.live:
            return positions
        keys = id_arrays.keys(ids)
        for part, start in zip(self.parts, self.starts, strict=False):
            places, rows = part.lookup(ids, keys)
            if len(places):
                found = rows + start
                alive = self.log.until[found] > self.entries
                positions[places[alive]] = found[alive]
        return positions

    def columns(self, positions: Positions, sparse: bool = True) -> Columns:
        """Every column of these rows, or all but the sparse vectors, in the order asked."""
        names = self.schema.names if sparse else self.schema.hit_names
        if len(positions) * len(names) > FEW_CELLS:
            table, size = self._copied(positions, sparse)
            return Columns(self.schema, dict(zip(names, table.columns, strict=True)), size)
        values: dict[str, Any] = {name: [] for name in names}
        for position in positions.tolist():
            at = bisect.bisect(self.starts, position) - 1
            arrays, row = self.parts[at].arrays(self.schema), position - self.starts[at]
            for name, listed in values.items():
                listed.append(arrays[name][row].as_py() if name in arrays else None)
        return Columns(self.schema, values)

    def table(self, positions: Positions, sparse: bool = True) -> ArrowTable:
        """The same, always through Arrow."""
        return self._copied(positions, sparse)[0]

    def _copied(self, positions: Positions, sparse: bool) -> tuple[ArrowTable, int]:
        """The table, and at least its bytes."""
        pieces, places = self._split(positions)
        size = _require_copies(pieces, tuple(self.schema.names if sparse else self.schema.hit_names))
        tables = [taken(part.columns() if sparse else part.hit_columns, rows) for part, rows in pieces]
        table = self.schema.joined(tables, self.schema.layout if sparse else self.schema.hit_layout)
        return table if places is None else taken(table, places), size

    def field(self, positions: Positions, name: str) -> Column:
        """One field of these rows, or their ids."""
        pieces, places = self._split(positions)
        _require_copies(pieces, (name,))
        each = [single_array(taken(self.schema.values(part.columns(), name), rows)) for part, rows in pieces]
        values = pa.chunked_array(each, self.schema.type(name))
        return values if places is None else taken(values, places)

    def vectors(self, positions: Positions) -> NDArray[Any]:
        (pieces, places), spec = self._split(positions), self.schema.spec
        require(len(positions) * (spec.row_bytes * (1 if places is None else 2) + 32), "the vectors", FEWER_ROWS)
        if places is not None:
            return np.asarray(np.concatenate([part.gather(rows) for part, rows in pieces])[places])
        return pieces[0][0].gather(pieces[0][1]) if pieces else np.empty((0, spec.dim), numpy_dtype(spec.dtype))

    def _split(self, positions: Positions) -> tuple[list[tuple[Part, Positions]], Positions | None]:
        """The rows of each part that has some of these positions, and each position's place when those are joined.

        The places are None unless there are several such parts.
        """
        if len(self.parts) == 1:
            return [(self.parts[0], positions)], None
        owners = np.array(self.starts[1:], np.int64).searchsorted(positions, "right")
        present = np.bincount(owners).nonzero()[0].tolist()
        pieces = [(self.parts[at], positions[owners == at] - self.starts[at]) for at in present]
        if len(pieces) < 2:
            return pieces, None
        places = np.empty(len(owners), np.int64)
        places[owners.argsort(kind="stable")] = np.arange(len(owners))
        return pieces, places

    def _select(self, where: Filter | None) -> Iterator[Selection]:
        if where is None:
            bounds = zip(self.parts, self.starts, self.starts[1:], strict=False)
            masks = [(part, start, self.alive(start, stop)) for part, start, stop in bounds]
        else:
            masks = []
            for part, start, alive, size in self.select(None):
                passing = self._passing(part, where)
                masks.append((part, start, passing if size == part.count else passing & alive))
        for part, start, mask in masks:
            if size := int(np.count_nonzero(mask)):
                yield Selection(part, start, mask, size)

    def _passing(self, part: Part, where: Filter) -> NDArray[np.bool_]:
        return part.cache.get(where, lambda: evaluate(where, part, self.schema))


def _require_copies(pieces: list[tuple[Part, Positions]], names: tuple[str, ...]) -> int:
    """The bytes of one copy. Arrow's buffers grow by doubling, and the rows of several parts are copied twice more."""
    size = sum([part.copied_bytes(rows, names) + 16 * len(rows) for part, rows in pieces])
    require(size * (2 if len(pieces) < 2 else 4), "the rows' ids, text and metadata", FEWER_ROWS)
    return size
