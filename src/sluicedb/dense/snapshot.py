"""Everything that reads an index."""

import os
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from sluicedb.core import checks
from sluicedb.core.arrays import Array
from sluicedb.core.results import Hits, Pairs
from sluicedb.core.tables import html_table
from sluicedb.core.vectors import QueryBatch
from sluicedb.core.versioned import IndexReader
from sluicedb.dense import accessors, joins, storage
from sluicedb.dense import groups as grouping
from sluicedb.dense.accessors import Segment
from sluicedb.dense.placement import scratch_bytes
from sluicedb.dense.search import nearest
from sluicedb.dense.searcher import Searcher
from sluicedb.dense.version import DenseVersion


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


class Snapshot(IndexReader[DenseVersion]):
    """An index as it was at one moment. Later writes do not show in it, and it keeps its memory while it lives."""

    @property
    def dim(self) -> int:
        """How many components a vector has."""
        return self._version.table.spec.dim

    @property
    def metric(self) -> str:
        """One of "cosine", "dot" and "l2"."""
        return self._version.table.spec.metric

    @property
    def dtype(self) -> str:
        """How the vectors are stored: as "float32", "float16" or "bfloat16"."""
        return self._version.table.spec.dtype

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
        version, k = self._version, checks.positive(k, "k")
        with version.backend.guard(), QueryBatch(version.backend, version.spec, queries) as asked:
            allowed, eligible = version.eligible(exclude, only)
            if groups is not None:
                return asked.hits(*grouping.best_groups(version, allowed, eligible, asked, k, groups))
            shape = (min(k, eligible),) if asked.single else (asked.count, min(k, version.live))
            return asked.hits(*nearest(version, allowed, eligible, asked.batch, shape))

    def search_range(
        self, queries: Any, threshold: float, *, exclude: Any = None, only: Any = None
    ) -> Hits | list[Hits]:
        """Every row that scores `threshold` or better, best first: a Hits for one query, and a list for a batch.

        The threshold is rounded to float32. Raises MemoryError, with the count, if the hits would not fit.
        """
        version = self._version
        with version.backend.guard(), QueryBatch(version.backend, version.spec, queries) as asked:
            found = joins.in_range(version, *version.eligible(exclude, only), asked, threshold)
            return found[0] if asked.single else found

    def pairs(self, threshold: float, *, exclude: Any = None, only: Any = None) -> Pairs:
        """Each pair of rows that scores `threshold` or better, once, sorted by `left` and then `right`.

        Raises MemoryError, with the count, if they would not fit; `pair_batches` has no such limit.
        """
        return joins.all_pairs(self._version, threshold, exclude, only)

    def pair_batches(self, threshold: float, *, exclude: Any = None, only: Any = None) -> Iterator[Pairs]:
        """The same pairs in pieces of bounded size, in no promised order."""
        return (piece for piece, _ in joins.pair_pieces(self._version, threshold, exclude, only) if len(piece.left))

    def knn_graph(self, k: int) -> Hits:
        """For each row number, the k best other rows. A removed row has only padding."""
        return joins.knn_graph(self._version, checks.positive(k, "k"))

    def scores(self, queries: Any, exclude: Any = None) -> Array:
        """Every row's score, [queries, row_count], summed in float32. A row left out gets the worst infinity."""
        version = self._version
        with version.backend.guard(), QueryBatch(version.backend, version.spec, queries) as asked:
            return accessors.scores(version, asked, exclude)

    def gather(self, rows: Any) -> Array:
        """Copies of the stored vectors of some rows, in the order and shape asked. KeyError for a removed row."""
        version = self._version
        with version.backend.guard():
            return accessors.gather(version, rows)

    def segments(self) -> list[Segment]:
        """Read-only views of the stored vectors on the device, with their row numbers, for your own kernels."""
        version = self._version
        with version.backend.guard():
            return accessors.segments(version)

    def searcher(self, batch: int, k: int = 10) -> Searcher:
        """A search of the index as it is now, for a fixed batch and k, that reuses its buffers and never waits."""
        return Searcher(self._version, checks.positive(batch, "batch"), checks.positive(k, "k"))

    def snapshot(self) -> "Snapshot":
        """A read-only view that later writes do not change. It copies nothing."""
        return Snapshot(self._version, self._device)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write one file, atomically and durably: if this fails, what was at `path` is still there."""
        version = self._version
        with version.backend.guard():
            storage.save(version, path)

    def memory(self) -> Memory:
        """The bytes that the index holds, by kind and by place."""
        version = self._version
        table = version.table
        kinds = [table.vectors], table.sketch_buffers, [table.norms, table.rows, table.dead]
        held = [sum(int(buffer.nbytes) for buffer in buffers) for buffers in kinds]
        vectors, sketched, bookkeeping = (size * version.live // max(1, len(table.rows)) for size in held)
        spare = sum(held) - vectors - sketched - bookkeeping
        away = [(table.vectors, table.vectors_on), *((one.codes, table.codes_on) for one in table.sketches.values())]
        on_device = sum(held) - sum(int(buffer.nbytes) for buffer, place in away if place != "device")
        scratch = scratch_bytes(version.backend, table)
        return Memory(vectors, sketched, bookkeeping, spare, scratch, table.vectors_on, table.codes_on, on_device)


def version_of(index: Snapshot) -> DenseVersion:
    """An index's current version, for the parts of this package that work below its public calls."""
    return index._version
