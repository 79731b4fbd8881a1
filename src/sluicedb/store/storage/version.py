"""An immutable view of a collection as of one commit.

A row's *position* is its index in the segments laid end to end, followed by the log. That is also the order in which
the rows were written.
"""

import bisect
import itertools
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from sluicedb.core.errors import NotFoundError
from sluicedb.core.files.sections import ListedFile
from sluicedb.core.memory import FEWER_ROWS, require
from sluicedb.core.versioned import lazy
from sluicedb.store.indexes.partitions import PartitionIndex
from sluicedb.store.schema.columns import id_keys
from sluicedb.store.schema.fields import Schema
from sluicedb.store.schema.kinds import ArrowTable, Column, Positions, take_rows
from sluicedb.store.schema.matrices import empty_values
from sluicedb.store.schema.vectors import NO_ROWS, VectorRows
from sluicedb.store.storage.catalogue import Head
from sluicedb.store.storage.layers import vector_blocks
from sluicedb.store.storage.layers.layered import LayeredPart
from sluicedb.store.storage.log import WriteLog
from sluicedb.store.storage.parts import CollectionPart, LruCache


class PartSelection(NamedTuple):
    """Some of the live rows of one part."""

    part: CollectionPart
    start: int  # the position of the part's first row
    mask: NDArray[np.bool_]  # [part.count]
    size: int  # how many rows the mask selects


def positions_of(selections: list[PartSelection]) -> Positions:
    """The positions of all the selected rows, in write order."""
    return np.concatenate([np.empty(0, np.int64), *(np.flatnonzero(each.mask) + each.start for each in selections)])


def files_of(segments: list[LayeredPart], indexes: Mapping[str, PartitionIndex]) -> list[ListedFile]:
    """The files of these segments and indexes, each once."""
    owners: list[LayeredPart | PartitionIndex] = [*segments, *indexes.values()]
    return list({file.name: file for owner in owners for file in owner.files}.values())


class CollectionVersion:
    """The schema, the parts and the live rows after one commit.

    Versions share a log that goes on growing. Each remembers how many entries the log had, and ignores later ones.
    """

    def __init__(self, head: Head, schema: Schema, log: WriteLog, indexes: Mapping[str, PartitionIndex]) -> None:
        self.head, self.schema, self.segments, self.log, self.live = head, schema, log.segments, log, log.live
        self.entries, self.log_size, self.indexes = log.entries, log.size, indexes
        self.layered = [*self.segments, log.tail(schema)] if log.count else self.segments
        self.parts = [each.part for each in self.layered]
        self.starts = [0, *itertools.accumulate(part.count for part in self.parts)]  # the last is the total
        self.cache, self.vector_targets = LruCache(), LruCache()  # apart, so that neither pushes the other out

    @property
    def files(self) -> list[ListedFile]:
        """Every file that the manifest lists."""
        return files_of(self.segments, self.indexes)

    def layered_at(self, start: int) -> LayeredPart:
        """The part whose first row has this position, with its layers."""
        return self.layered[bisect.bisect_left(self.starts, start)]

    def live_mask(self, start: int, stop: int) -> NDArray[np.bool_]:
        """A new mask of the live rows among the positions `start` to `stop`."""
        return np.asarray(self.log.deleted_at[start:stop] > self.entries)

    @lazy
    def live_rows(self) -> list[PartSelection]:
        """The live rows of each part that has any."""
        masks = map(self.live_mask, self.starts, self.starts[1:])
        parts = zip(self.parts, self.starts, masks, strict=False)
        selections = [PartSelection(part, start, mask, int(np.count_nonzero(mask))) for part, start, mask in parts]
        return [selection for selection in selections if selection.size]

    def find(self, ids: Column) -> Positions:
        """Return the position of each id's live row, or -1 if it has none."""
        positions = np.full(len(ids), -1)
        if not self.live:
            return positions
        keys = id_keys(ids)
        for part, start in zip(self.parts, self.starts, strict=False):
            found_at, rows = part.lookup(ids, keys)
            if len(rows):
                is_live = self.log.deleted_at[found := rows + start] > self.entries
                positions[found_at[is_live]] = found[is_live]
        return positions

    def locate(self, ids: Column) -> Positions:
        """Return the position of each id's live row, and raise NotFoundError if one has none."""
        positions = self.find(ids)
        if len(missing := (positions < 0).nonzero()[0]):
            others = f", nor for {len(missing) - 1:,} more of those asked for" if len(missing) > 1 else ""
            raise NotFoundError(f"there is no row for the id {ids[missing[0]].as_py()!r:.60}{others}")
        return positions

    def check_unaltered(self) -> None:
        """Raise if a segment's file was changed in place. An iterator calls this whenever it resumes."""
        for listed in files_of(self.segments, {}):
            listed.file.check_unaltered()

    def table(self, positions: Positions, wanted: Schema, subset: Schema | None = None) -> tuple[ArrowTable, int]:
        """Copy those columns of these rows that `wanted` has. Also returns a bound on their bytes.

        Given `subset`, only its columns are copied, and the caller copies the rest, which the bound still covers.
        """
        (pieces, order), names = self.split(positions), tuple(wanted.names)
        size = _require_memory(pieces, names)
        if subset is not None:
            wanted, names = subset, tuple(subset.names)
        tables = [part.take(rows, None if wanted is self.schema else names) for part, rows in pieces]
        table = wanted.concatenate(tables, wanted.arrow_schema)
        return table if order is None else take_rows(table, order), size

    def field(self, positions: Positions, name: str) -> Column:
        """Copy one column of these rows."""
        pieces, order = self.split(positions)
        _require_memory(pieces, (name,))
        each = [part.field(self.schema, name, rows) for part, rows in pieces]
        values = pa.chunked_array(each, self.schema.type(name))
        return values if order is None else take_rows(values, order)

    def vectors(self, positions: Positions, field: str) -> VectorRows:
        """Copy the vectors that these rows have in a field. The result's rows are indexes into `positions`."""
        (pieces, order), spec = self.split(positions), self.schema.spec_of(field)
        require(len(positions) * (spec.row_bytes * (1 if order is None else 2) + 32), "the vectors", FEWER_ROWS)
        found, first = [], 0
        for part, rows in pieces:
            if blocks := self.layered[self.parts.index(part)].vectors.get(field):
                each = vector_blocks.gather(blocks, rows)
                found.append(VectorRows(each.rows + first, each.values) if first else each)
            first += len(rows)
        if not found:
            return VectorRows(NO_ROWS, empty_values(0, spec))
        if order is None:
            return found[0]
        slots, present = np.full(len(positions), -1), np.concatenate([each.rows for each in found])
        slots[present] = np.arange(len(present))
        slots = slots[order]
        return VectorRows(
            np.flatnonzero(slots >= 0), np.concatenate([each.values for each in found])[slots[slots >= 0]]
        )

    def with_vectors(self, field: str) -> Iterator[Positions]:
        """Yield the positions of the live rows that have a vector in a field, block by block."""
        for _, start, is_live, _ in self.live_rows:
            for block, slots in self.layered_at(start).eligible_slots(field, is_live):
                yield block.rows_of(np.flatnonzero(slots)) + start

    def vectors_in_matrices(self, field: str) -> int:
        """How many vectors the live rows have in all, in a field of matrices."""
        parts = (self.layered_at(start).eligible_slots(field, is_live) for _, start, is_live, _ in self.live_rows)
        return sum(int(block.lengths(np.flatnonzero(slots)).sum()) for each in parts for block, slots in each)

    def split(self, positions: Positions) -> tuple[list[tuple[CollectionPart, Positions]], Positions | None]:
        """Divide positions among the parts. Returns each part with its rows, and the order that undoes the division.

        The order is None if the positions all lie in one part.
        """
        if len(self.parts) == 1:
            return [(self.parts[0], positions)], None
        part_of = np.array(self.starts[1:], np.int64).searchsorted(positions, "right")
        present = np.bincount(part_of).nonzero()[0].tolist()
        pieces = [(self.parts[at], positions[part_of == at] - self.starts[at]) for at in present]
        if len(pieces) < 2:
            return pieces, None
        order = np.empty(len(part_of), np.int64)
        order[part_of.argsort(kind="stable")] = np.arange(len(part_of))
        return pieces, order


def _require_memory(pieces: list[tuple[CollectionPart, Positions]], names: tuple[str, ...]) -> int:
    """Raise unless there is memory to copy these columns of these rows. Returns the bytes of one copy.

    Arrow's buffers grow by doubling, and the rows of several parts are copied twice more.
    """
    size = sum([part.copied_bytes(rows, names) + 16 * len(rows) for part, rows in pieces])
    require(size * (2 if len(pieces) < 2 else 4), "the rows' ids, text and metadata", FEWER_ROWS)
    return size
