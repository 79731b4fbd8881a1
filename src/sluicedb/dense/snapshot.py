"""Everything that reads an index."""

import os
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NoReturn

from sluicedb.backends.protocols.backend import Device
from sluicedb.core import checks
from sluicedb.core.arrays import Array
from sluicedb.core.hits import Hits, Pairs
from sluicedb.core.tables import html_table
from sluicedb.dense import groups as grouping
from sluicedb.dense import joins, pieces, storage
from sluicedb.dense.filters import allowed_slots
from sluicedb.dense.pieces import Segment
from sluicedb.dense.placement import scratch_bytes
from sluicedb.dense.rowset import RowSet
from sluicedb.dense.search import Queries, nearest
from sluicedb.dense.searcher import Searcher
from sluicedb.dense.state import State


@dataclass(frozen=True)
class Memory:
    """The bytes that an index holds, and where: on the "device", in "host" memory or on "disk"."""

    vectors: int
    sketches: int
    bookkeeping: int  # norms, row numbers and tombstones
    spare: int  # room for later rows, and removed rows that have not been cleared out yet
    scratch: int  # the most that one search takes while it runs, beyond its result
    vectors_on: str
    sketches_on: str
    on_device: int  # the part of `total` that is there

    @property
    def total(self) -> int:
        """What the index holds between searches, so without `scratch`."""
        return self.vectors + self.sketches + self.bookkeeping + self.spare


class Snapshot:
    """An index as it was at one moment. Later writes do not show in it, and it keeps its memory while it lives."""

    def __init__(self, state: State, device: Device) -> None:
        self._state, self._device = state, device

    @property
    def dim(self) -> int:
        """How many components a vector has."""
        return self._state.table.spec.dim

    @property
    def metric(self) -> str:
        """One of "cosine", "dot" and "l2"."""
        return self._state.table.spec.metric

    @property
    def dtype(self) -> str:
        """How the vectors are stored: as "float32", "float16" or "bfloat16"."""
        return self._state.table.spec.dtype

    @property
    def device(self) -> Device:
        """Where the index lives, such as "cpu" or "cuda:0". Its `reason` says why."""
        return self._device

    @property
    def row_count(self) -> int:
        """How many rows were ever added, which is the length of a mask."""
        return self._state.row_count

    def __len__(self) -> int:
        return self._state.live

    def __reduce__(self) -> NoReturn:
        raise TypeError("an index cannot be pickled or copied; use save and Index.load, or snapshot")

    def __repr__(self) -> str:
        return f"<{type(self).__name__}: {len(self):,} x {self.dim} {self.dtype}, {self.metric}, on {self.device}>"

    def _repr_html_(self) -> str:
        memory = self.memory()
        facts = {
            "rows": f"{len(self):,} of {self.row_count:,} ever added",
            "vectors": f"{self.dim} x {self.dtype}, {self.metric}",
            "device": f"{self.device} ({self.device.hardware})",
            "memory": f"{memory.total / 1e6:,.1f} MB, with the vectors on the {memory.vectors_on}",
        }
        return html_table([type(self).__name__, ""], facts.items(), self.device.reason)

    def search(self, queries: Any, k: int = 10, *, exclude: Any = None, only: Any = None, groups: Any = None) -> Hits:
        """The exact best k rows for one query or for each of a batch. Ties go to the lower row.

        `exclude` and `only` are row numbers, masks of length `row_count` or row sets. They apply before the best are
        chosen. With `groups`, an integer for each row, the hits are the best row of each of the k best groups.
        """
        state, k = self._state, checks.positive(k, "k")
        with state.backend.guard(), Queries(state, queries) as asked:
            allowed, eligible = allowed_slots(state, exclude, only)
            if groups is not None:
                return asked.hits(*grouping.best_groups(state, allowed, eligible, asked, k, groups))
            shape = (min(k, eligible),) if asked.single else (asked.count, min(k, state.live))
            return asked.hits(*nearest(state, allowed, eligible, asked.batch, shape))

    def search_range(
        self, queries: Any, threshold: float, *, exclude: Any = None, only: Any = None
    ) -> Hits | list[Hits]:
        """Every row that scores `threshold` or better, best first: a Hits for one query, and a list for a batch.

        The threshold is rounded to float32. Raises MemoryError, with the count, if the hits would not fit.
        """
        state = self._state
        with state.backend.guard(), Queries(state, queries) as asked:
            found = joins.in_range(state, *allowed_slots(state, exclude, only), asked, threshold)
            return found[0] if asked.single else found

    def pairs(self, threshold: float, *, exclude: Any = None, only: Any = None) -> Pairs:
        """Each pair of rows that scores `threshold` or better, once, sorted by `left` and then `right`.

        Raises MemoryError, with the count, if they would not fit; `pair_batches` has no such limit.
        """
        return joins.all_pairs(self._state, threshold, exclude, only)

    def pair_batches(self, threshold: float, *, exclude: Any = None, only: Any = None) -> Iterator[Pairs]:
        """The same pairs in pieces of bounded size, in no promised order."""
        return (piece for piece, _ in joins.pair_pieces(self._state, threshold, exclude, only) if len(piece.left))

    def knn_graph(self, k: int) -> Hits:
        """For each row number, the k best other rows. A removed row has only padding."""
        return joins.knn_graph(self._state, checks.positive(k, "k"))

    def scores(self, queries: Any, exclude: Any = None) -> Array:
        """Every row's score, [queries, row_count], summed in float32. A row left out gets the worst infinity."""
        state = self._state
        with state.backend.guard(), Queries(state, queries) as asked:
            return pieces.scores(state, asked, exclude)

    def gather(self, rows: Any) -> Array:
        """Copies of the stored vectors of some rows, in the order and shape asked. KeyError for a removed row."""
        state = self._state
        with state.backend.guard():
            return pieces.gather(state, rows)

    def segments(self) -> list[Segment]:
        """Read-only views of the stored vectors on the device, with their row numbers, for your own kernels."""
        state = self._state
        with state.backend.guard():
            return pieces.segments(state)

    def row_set(self) -> RowSet:
        """An empty set of row numbers on the index's device, for `exclude` and `only`."""
        return RowSet(self._state.backend, lambda: self.row_count)

    def searcher(self, batch: int, k: int = 10) -> Searcher:
        """A search of the index as it is now, for a fixed batch and k, that reuses its buffers and never waits."""
        return Searcher(self._state, checks.positive(batch, "batch"), checks.positive(k, "k"))

    def snapshot(self) -> "Snapshot":
        """A read-only view that later writes do not change. It copies nothing."""
        return Snapshot(self._state, self._device)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write one file, atomically and durably: if this fails, what was at `path` is still there."""
        state = self._state
        with state.backend.guard():
            storage.save(state, path)

    def memory(self) -> Memory:
        """The bytes that the index holds, by kind and by place."""
        state = self._state
        table = state.table
        kinds = [table.vectors], table.sketch_buffers, [table.norms, table.rows, table.dead]
        held = [sum(int(buffer.nbytes) for buffer in buffers) for buffers in kinds]
        vectors, sketched, bookkeeping = (size * state.live // max(1, len(table.rows)) for size in held)
        spare = sum(held) - vectors - sketched - bookkeeping
        away = [(table.vectors, table.vectors_on), *((one.codes, table.codes_on) for one in table.sketches.values())]
        on_device = sum(held) - sum(int(buffer.nbytes) for buffer, place in away if place != "device")
        scratch = scratch_bytes(state.backend, table)
        return Memory(vectors, sketched, bookkeeping, spare, scratch, table.vectors_on, table.codes_on, on_device)


def state_of(index: Snapshot) -> State:
    """An index's current version, for the parts of this package that work below its public calls."""
    return index._state
