"""One version of a dense index, and the writes that lead to the next.

A version is a table and two counts: how many of its slots are filled, and how many of those are deleted. A write only
fills entries past those counts, so it disturbs no reader, and a write that fails leaves no trace. When the table is
full or largely deleted, the live rows move to a new one, at an amortised constant cost for each row written.
"""

import os
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Self

import numpy as np
from numpy.typing import NDArray

from sluicedb.backends import gate
from sluicedb.backends.protocols.backend import Backend, FilterKind, Table
from sluicedb.core import checks
from sluicedb.core.arrays import Array
from sluicedb.core.errors import InputError
from sluicedb.core.filters import RowFilter, eligible_mask, row_mask
from sluicedb.core.sizes import slices
from sluicedb.core.vectors import BadRow, VectorSpec, chunks, store_rows
from sluicedb.core.versioned import lazy
from sluicedb.dense import placement
from sluicedb.dense.placement import HEADROOM
from sluicedb.dense.planner import Planner
from sluicedb.dense.sketches import add_sketches, fill_sketches, wanted_tiers
from sluicedb.partition.state import Partition

# Unlike a GPU's, the CPU's kernels are the same at every width. This one reaches each vector loop and its remainder.
CPU_CHECK_DIM, CPU_CHECK_PLANES = 301, (1, 2, 5)
GROWTH_FACTORS = (1.5, 1.125)  # a full table grows by the first for which there is memory


@dataclass(frozen=True)
class DenseVersion:
    """A dense index as of one write. Its methods that write return the next version."""

    backend: Backend
    table: Table
    planner: Planner
    slots: int = 0  # how many are filled
    deleted: int = 0  # how many entries of `table.deleted` apply
    row_count: int = 0  # how many rows were ever added
    in_order: bool = True  # slot i holds row i
    vectors_on: str = "auto"  # as asked for; the table says where they are
    process: int = field(default_factory=os.getpid)  # the one that made the table
    partition: Partition | None = None  # `partitioning` brings it up to date after each write

    @classmethod
    def new(cls, backend: Backend, spec: VectorSpec, capacity: int = 0, vectors_on: str = "auto") -> Self:
        """Make an empty version, with a table for at least `capacity` rows."""
        table = placement.allocate(
            backend, spec, capacity * HEADROOM, placement.pick(backend, spec, capacity, vectors_on)
        )
        return cls(backend, table, Planner(backend, table), vectors_on=vectors_on)

    @property
    def spec(self) -> VectorSpec:
        return self.table.spec

    @property
    def live(self) -> int:
        """How many rows a search can find."""
        return self.slots - self.deleted

    @property
    def rows_are_slots(self) -> bool:
        """Whether every row ever added is live, and in the slot of its own number."""
        return self.in_order and not self.deleted and self.slots == self.row_count

    @property
    def lacks_sketches(self) -> bool:
        """Whether a lack of memory left a sketch out, or kept one off the device."""
        table = self.table
        missing = not table.pca and len(table.sketches) < len(wanted_tiers(self.backend, table))
        return self.slots > 0 and (missing or table.codes_on != "device")

    @lazy
    def live_mask(self) -> Array | None:
        """A boolean for each slot, true unless it is deleted, or None if none is."""
        if not self.deleted:
            return None
        mask = self.backend.empty((self.slots,), "bool")
        mask[:] = True
        for part in slices(self.deleted):
            mask[self.table.deleted[part]] = False
        self.backend.wait()
        return mask

    @lazy
    def live_list_sizes(self) -> Array:
        """About how many live slots each list has. The version must have lists."""
        assert self.partition is not None
        assert self.partition.lists is not None
        sizes = self.partition.lists.eligible_sizes(self.live_mask)
        self.backend.wait()
        return sizes

    def require_checked_kernels(self, probing: bool = False, filter_kind: FilterKind = FilterKind.NONE) -> None:
        """Raise DeviceError if the backend is untried, and fails its self-check for this kind of index.

        With `probing`, that includes the kernels of a partition, and with a `filter_kind`, those for such filters.
        """
        spec = self.spec._replace(dim=CPU_CHECK_DIM) if self.backend.name == "cpu" else self.spec
        gate.require(self.backend, "dense:first_use", spec, self.table.vectors_on)
        planes: tuple[int, ...] = ()
        if pca := self.table.pca:
            planes = CPU_CHECK_PLANES if self.backend.name == "cpu" else tuple(pca.basis.planes.values())
            gate.require(self.backend, "pca:first_use", spec, self.table.vectors_on, planes)
        if probing:
            gate.require(self.backend, "partition:first_use", spec, self.table.vectors_on, planes)
        if filter_kind:
            gate.require(self.backend, "query_filters:first_use", spec, self.table.vectors_on, planes, filter_kind)

    def slot_mask(self, exclude: RowFilter | None, only: RowFilter | None) -> Array | None:
        """A boolean for each slot that a search may return, or None for all. Filters on a GPU cause no wait for it."""
        mask = row_mask(self.backend, self.row_count, exclude, only)
        if mask is not None and self.in_order:
            mask = mask[: self.slots]
        elif mask is not None:
            by_row, mask = mask, self.backend.empty((self.slots,), "bool")
            for part in slices(self.slots):
                mask[part] = by_row[self.table.rows[part]]
        return eligible_mask(mask, self.live_mask)

    def eligible(self, exclude: RowFilter | None, only: RowFilter | None) -> tuple[Array | None, int]:
        """The `slot_mask`, and how many slots it allows."""
        if exclude is None and only is None:
            return self.live_mask, self.live
        mask = self.slot_mask(exclude, only)
        return mask, self.backend.count(mask)

    def slots_of(self, rows: Array) -> Array:
        """The slots of some row numbers, and -1 for removed rows. The first call may read every slot."""
        return rows if self.rows_are_slots else self._slot_of_row[rows]

    @lazy
    def _slot_of_row(self) -> Array:
        slots, live = self.backend.empty((self.row_count,), "int32"), self.slots_in(self.live_mask)
        slots[:] = -1
        slots[self.table.rows[live]] = self.backend.xp.asarray(live, dtype=slots.dtype)
        self.backend.wait()
        return slots

    def slots_in(self, allowed: Array | None) -> Array:
        """The slots that a mask allows, in rising order. None allows all."""
        xp = self.backend.xp
        return xp.arange(self.slots, device=self.table.rows.device) if allowed is None else xp.where(allowed)[0]

    def live_chunks(self) -> Iterable[Callable[[Array], Array]]:
        """Yield a function for each chunk of live slots, which picks that chunk out of any of the table's buffers."""
        alive = self.live_mask
        for part in chunks(self.slots, self.spec):
            at = part if alive is None else self.backend.xp.where(alive[part])[0] + part.start
            yield lambda buffer, at=at: buffer[at]  # type: ignore[misc]

    def mark_deleted(self, slots: NDArray[np.int64]) -> Self:
        """Delete live slots. Older versions, which count fewer entries of `table.deleted`, still see them."""
        self.table.deleted[self.deleted : self.deleted + len(slots)] = self.backend.put(slots.astype(np.int32))
        partition = self.partition and self.partition.after_writing(len(slots))
        return replace(self, deleted=self.deleted + len(slots), partition=partition)

    def append(self, vectors: Array, rows: NDArray[np.integer] | None = None) -> Self:
        """Fill new slots with vectors, under the row numbers `rows` or as new rows. Raises BadRow.

        If that takes a new table, the result has no sketches until `with_sketches` is called.
        """
        count, backend = len(vectors), self.backend
        row_count = self.row_count + count if rows is None else self.row_count
        if row_count > checks.MAX_ROWS:
            raise InputError(f"an index holds at most {checks.MAX_ROWS:,} rows; this would make {row_count:,}")
        shared = self.table.vectors_on == "disk" and self.process != os.getpid()  # a fork does not copy a mapped file
        version = self._move_to_new_table(count) if shared or self.slots + count > len(self.table.rows) else self
        table, start, on_device = version.table, version.slots, version.table.vectors_on == "device"
        for part in chunks(count, table.spec):
            into = slice(start + part.start, start + part.stop)
            shape = part.stop - part.start, table.spec.dim
            stored = table.vectors[into] if on_device else backend.empty(shape, table.spec.dtype)
            try:
                squares = store_rows(backend, table.spec, stored, vectors[part])
            except BadRow as bad:
                raise BadRow(part.start + bad.position) from None
            if not on_device:
                table.vectors[into] = stored
            backend.assign(table.norms[into], backend.xp.sqrt(squares))
            if rows is None:
                first = self.row_count + part.start
                table.rows[into] = backend.xp.arange(first, first + len(squares), device=table.rows.device)
            else:
                table.rows[into] = backend.put(rows[part].astype(np.int32))
        fill_sketches(backend, table, start, start + count)
        in_place = start == self.row_count if rows is None else np.array_equal(rows, np.arange(start, start + count))
        in_order, partition = (
            version.in_order and in_place,
            version.partition and version.partition.after_writing(count),
        )
        return replace(version, slots=start + count, row_count=row_count, in_order=in_order, partition=partition)

    def compacted(self) -> Self:
        """Drop the deleted slots, if they are over a third of the table and there is memory for a new one."""
        if 3 * self.deleted > self.slots:
            with suppress(MemoryError), self.backend.guard():
                return self._move_to_new_table(0)
        return self

    def with_sketches(self) -> Self:
        """Sketch the table afresh, with a new centre and a new planner."""
        table = add_sketches(self.backend, self.table, self.slots)
        return replace(self, table=table, planner=Planner(self.backend, table))

    def _move_to_new_table(self, extra: int) -> Self:
        """Copy the live rows, in order, to a new table with capacity for `extra` more. It has no sketches."""
        backend, old, filled = self.backend, self.table, 0
        new = self._allocate_with_growth(self.live + extra, self.vectors_on if extra else old.vectors_on)
        for pick in self.live_chunks():
            rows = pick(old.rows)
            into = slice(filled, filled + len(rows))
            new.vectors[into], new.norms[into], new.rows[into] = pick(old.vectors), pick(old.norms), rows
            filled = into.stop
        partition = self.partition and self.partition.after_moving(self.live_mask)
        moved = replace(self, table=new, planner=Planner(backend, new), process=os.getpid(), partition=partition)
        return replace(moved, slots=filled, deleted=0, in_order=self.in_order and not self.deleted)

    def _allocate_with_growth(self, rows: int, vectors_on: str) -> Table:
        """Allocate a table for so many rows, with as much spare capacity as still fits in the place that suits them."""
        backend, old = self.backend, self.table
        place = placement.pick(backend, old.spec, rows, vectors_on, old)
        for growth in GROWTH_FACTORS if self.slots else ():
            if placement.pick(backend, old.spec, int(rows * growth), vectors_on, old) == place:
                with suppress(MemoryError):
                    return placement.allocate(backend, old.spec, rows * growth, place)
        return placement.allocate(backend, old.spec, rows * HEADROOM, place)
