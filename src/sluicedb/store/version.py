"""A collection as of one commit.

Rows have positions: their places in the segments laid end to end, and then in the log. That is the order in which
they were written.
"""

import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from sluicedb.arrays import numpy_dtype
from sluicedb.store import filters
from sluicedb.store import ids as id_arrays
from sluicedb.store.approximation import Approximation
from sluicedb.store.catalogue import Head
from sluicedb.store.filters import Filter
from sluicedb.store.ids import Positions
from sluicedb.store.kinds import ArrowTable, Column
from sluicedb.store.log import Log, Tail
from sluicedb.store.parts import Cache, Part
from sluicedb.store.schema import SPARSE, Schema
from sluicedb.store.sections import Stored
from sluicedb.store.segments import Segment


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
        keys, order = id_arrays.keys(ids), np.arange(len(ids))
        if len(ids) > 1024:  # searches for ascending keys stay in the cache
            order = np.argsort(keys)
            keys, ids = keys[order], ids.take(order)
        for part, start in zip(self.parts, self.starts, strict=False):
            places, rows = part.lookup(ids, keys)
            if len(places):
                alive = self.log.until[rows + start] > self.entries
                positions[order[places[alive]]] = rows[alive] + start
        return positions

    def columns(self, positions: Positions, sparse: bool = True) -> ArrowTable:
        """Every column of these rows, or all but the sparse vectors, in the order asked."""
        pieces, tables = list(self._split(positions)), []
        names = [name for name in self.schema.names if sparse or name != SPARSE]
        for part, _, rows in pieces:
            held = part.columns()
            tables.append((held if sparse or not part.has(SPARSE) else held.drop_columns(SPARSE)).take(rows))
        return _in_order(self.schema.joined(tables, names), pieces)

    def field(self, positions: Positions, name: str) -> Column:
        """One field of these rows, or their ids."""
        pieces = list(self._split(positions))
        values = [self.schema.values(part.columns(), name).take(rows).combine_chunks() for part, _, rows in pieces]
        return _in_order(pa.chunked_array(values, self.schema.type(name)), pieces)

    def vectors(self, positions: Positions) -> NDArray[Any]:
        form = self.schema.form
        vectors = np.empty((len(positions), form.dim), numpy_dtype(form.dtype))
        for part, places, rows in self._split(positions):
            vectors[places] = part.gather(rows)
        return vectors

    def _split(self, positions: Positions) -> Iterator[tuple[Part, Positions, Positions]]:
        """Each part that has some of these positions, with their places among them and their rows in it."""
        if len(self.parts) == 1:
            yield self.parts[0], np.arange(len(positions)), positions
            return
        owners = np.searchsorted(self.starts, positions, "right") - 1
        for owner in np.flatnonzero(np.bincount(owners)):
            places = np.flatnonzero(owners == owner)
            yield self.parts[owner], places, positions[places] - self.starts[owner]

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
        return part.cache.get(where, lambda: filters.evaluate(where, part, self.schema))


def _in_order(gathered: Any, pieces: list[tuple[Part, Positions, Positions]]) -> Any:
    """A table or column that was gathered part by part, in the order that was asked."""
    if len(pieces) < 2:
        return gathered
    return gathered.take(np.argsort(np.concatenate([places for _, places, _ in pieces]), kind="stable"))
