"""The exact dense index: everything that writes one."""

import itertools
import os
from collections.abc import Iterator
from contextlib import suppress
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from sluicedb.backends import choose
from sluicedb.core import checks
from sluicedb.core.arrays import Array, as_array, dtype_name
from sluicedb.core.errors import InputError, InputTypeError
from sluicedb.core.filters import distinct_rows, named_rows
from sluicedb.core.results import Hits, Pairs
from sluicedb.core.tables import html_table
from sluicedb.core.vectors import BadRow, QueryBatch, VectorSpec, batches_of, natural_dtype
from sluicedb.core.versioned import IndexReader, IndexWriter, WriteLock
from sluicedb.dense import accessors, joins, placement, storage
from sluicedb.dense import groups as grouping
from sluicedb.dense.accessors import Memory, Segment
from sluicedb.dense.placement import scratch_bytes
from sluicedb.dense.search import nearest
from sluicedb.dense.searcher import Searcher
from sluicedb.dense.slot_map import SlotMap
from sluicedb.dense.version import DenseVersion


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
        kinds = [table.vectors], table.sketch_buffers, [table.norms, table.rows, table.deleted]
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


class Index(Snapshot, IndexWriter[DenseVersion]):
    """Exact nearest-neighbour search over dense vectors. Ids are row numbers, which removal does not change.

    Any number of threads may search while another writes. A write that raises changes nothing. `vectors_on` keeps
    the vectors on the "device", in "host" memory or on "disk"; "auto" picks the nearest that has room.
    """

    def __init__(
        self,
        dim: int,
        metric: str = "cosine",
        dtype: Any = "float32",
        device: Any = "auto",
        *,
        vectors_on: str = "auto",
    ) -> None:
        spec = VectorSpec.checked(dim, metric, dtype)
        backend, chosen = choose(device)
        with backend.guard():
            super().__init__(DenseVersion.new(backend, spec, 0, placement.check_place(vectors_on)), chosen)
        self._slot_map = SlotMap()
        self._write_lock = WriteLock()

    @classmethod
    def build(
        cls,
        vectors: Any,
        metric: str = "cosine",
        dtype: Any = None,
        device: Any = "auto",
        *,
        vectors_on: str = "auto",
        reserve: int | None = None,
    ) -> Self:
        """An index of an array's rows, or of those of an iterable of batches.

        float16 and bfloat16 keep their type, and all else becomes float32, unless `dtype` says otherwise. `reserve` is
        the number of rows to make room for at once, which spares batches the copies of a growing index.
        """
        batches = (as_array(batch, "vectors") for batch in batches_of(vectors))
        first = next((batch for batch in batches if tuple(batch.shape) != (0,)), None)
        if first is None or first.ndim not in (1, 2):
            got = "nothing" if first is None else f"shape {tuple(first.shape)}"
            raise InputError(f"vectors must have shape (rows, dim), but got {got}; Index(dim) makes an empty index")
        stored = natural_dtype(first) if dtype is None else dtype
        index = cls(first.shape[-1], metric, stored, device, vectors_on=vectors_on)
        with index._writing() as version:
            if reserve is not None:
                if (room := checks.positive(reserve, "reserve")) > checks.MAX_ROWS:
                    raise InputError(f"an index holds at most {checks.MAX_ROWS:,} rows, but reserve is {room:,}")
                version = DenseVersion.new(version.backend, version.table.spec, room, vectors_on)
            for batch in itertools.chain([first], batches):
                if dtype is None and index.dtype not in ("float32", natural_dtype(batch)):
                    raise InputError(
                        f"the batch at vectors[{version.row_count}] is {dtype_name(batch.dtype)}, but the first was "
                        f"{index.dtype}; pass dtype to choose one"
                    )
                version = append_or_raise(version, checks.matrix(batch, index.dim, "vectors"), first=version.row_count)
            index._publish(version)
        return index

    @classmethod
    def load(cls, path: str | os.PathLike[str], device: Any = "auto", *, vectors_on: str = "auto") -> Self:
        """Open what `save` wrote, on any device. Raises FormatError if the file is damaged or too new."""
        index = cls(1, device=device, vectors_on=vectors_on)
        with index._writing() as version:
            index._publish(storage.load(version.backend, path, vectors_on))
        return index

    def add(self, vectors: Any) -> range:
        """Append one vector or a batch, and return the new row numbers."""
        batch = checks.matrix(as_array(vectors, "vectors"), self.dim, "vectors")
        with self._writing() as version:
            rows = range(version.row_count, version.row_count + len(batch))
            version = append_or_raise(version, batch)
            self._publish(version)
        return rows

    def update(self, rows: Any, vectors: Any) -> None:
        """Give existing rows new vectors."""
        if isinstance(rows, set | frozenset) and len(rows) > 1:
            raise InputTypeError("rows must be in the order of the vectors, and a set has no order")
        batch = checks.matrix(as_array(vectors, "vectors"), self.dim, "vectors")
        with self._writing() as version:
            numbers = named_rows(rows, version.row_count)
            if len(numbers) != len(batch):
                raise InputError(f"got {len(numbers)} rows but {len(batch)} vectors")
            distinct, times = np.unique(numbers, return_counts=True)
            if len(distinct) < len(numbers):
                raise InputError(f"rows names row {distinct[times.argmax()]} more than once")
            version = append_or_raise(version.mark_deleted(self._slot_map.find(version, numbers)), batch, numbers)
            self._publish(version)

    def remove(self, rows: Any) -> None:
        """Remove rows. Their numbers are not used again."""
        with self._writing() as version:
            version = version.mark_deleted(
                self._slot_map.find(version, distinct_rows(rows, version.row_count))
            ).compacted()
            self._publish(version)

    def _publish(self, version: DenseVersion) -> None:
        """Make a version current, first sketching its table if that is new."""
        if version.slots:
            version.require_checked_kernels()
        had_rows = self._version.slots > 0
        moved = version.table is not self._version.table or not had_rows
        current = version.with_sketches() if moved else version
        version.backend.wait()
        self._version = current
        if moved and had_rows and current.lacks_sketches:  # the old table's release may have made room
            with suppress(MemoryError), version.backend.guard():
                self._version = current = version
                current = version.with_sketches()
                version.backend.wait()
                self._version = current


def append_or_raise(
    version: DenseVersion, batch: Array, rows: NDArray[np.int64] | None = None, first: int = 0
) -> DenseVersion:
    try:
        return version.append(batch, rows) if len(batch) else version
    except BadRow as bad:
        why = checks.fault(batch[bad.position], version.table.spec.dtype, version.table.spec.metric)
        outcome = "added" if rows is None else "updated"
        raise InputError(f"vectors[{first + bad.position}] {why}. Nothing was {outcome}.") from None
