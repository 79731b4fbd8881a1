"""One version of a set of inverted lists, and the writes that lead to the next.

A list is a chain of pages. An add fills slots past the sizes that its version counts, so it disturbs no reader. A
removal only marks its rows as deleted. When a third of the slots hold deleted rows, the live rows move to new pages.
"""

from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Self

import numpy as np
from numpy.typing import NDArray

from sluicedb.backends.protocols.backend import Backend
from sluicedb.backends.protocols.lists import InsertBatch, Pages
from sluicedb.clustering.rows import row_chunks
from sluicedb.core import checks
from sluicedb.core.arrays import Array, dtype_name, to_numpy
from sluicedb.core.errors import InputError, NotFoundError
from sluicedb.core.versioned import lazy
from sluicedb.ivfpq.coder import Coder
from sluicedb.ivfpq.deletions import Deletions, WriteToken
from sluicedb.ivfpq.pages import FilledSlots, Int32s, Int64s, Radii, RowLocator, insert, read_codes

GROWTH = 1.5

CodeBatch = tuple[Array, Array, Array]  # row numbers, list ids and codes
PageBuffers = tuple[Array, Array, Array]  # `Pages.codes`, `Pages.rows` and `Pages.terms`


@dataclass(frozen=True, eq=False)
class InvertedLists:
    """Encoded rows, grouped by their nearest centroid. It is immutable: each write returns the next version."""

    coder: Coder
    pages: Pages
    slot_counts: Int64s  # `pages.sizes` on the host: each list's filled slots, including those of deleted rows
    page_table: Int32s  # `pages.page_table` on the host
    radii: Radii  # the length of the longest residual in each list
    deletions: Deletions
    row_count: int = 0  # rows that were ever added
    live: int = 0  # rows that are not deleted
    slots: int = 0  # filled slots in all the lists
    locator: RowLocator = field(default_factory=RowLocator)
    _token: WriteToken = field(default_factory=WriteToken)  # to fill the free slots of `pages`

    @classmethod
    def empty(cls, coder: Coder, deletions: Deletions | None = None) -> Self:
        """Make lists with no rows. `deletions` names row numbers that will never be inserted."""
        backend, count = coder.backend, coder.quantiser.lists
        deletions = deletions or Deletions(backend, backend.empty((0,), "int16"))
        zeros, page_table, radii = np.zeros(count, np.int64), np.zeros(0, np.int32), np.zeros(count)
        pages = Pages(
            *_allocate(coder, 0), backend.put(zeros.astype(np.int32)), *_put_page_table(backend, zeros, page_table),
            backend.put(coder.margins(radii)), zeros, deletions.delete_epochs[:0], deletions.epoch,
        )  # fmt: skip
        backend.wait()
        return cls(coder, pages, zeros, page_table, radii, deletions)

    @classmethod
    def wrap_vectors(cls, coder: Coder, vectors: NDArray[np.float32], max_norm: float) -> Self:
        """View float32 rows, without copying them, as a single list that the CPU can search.

        The coder has one centroid, which is zero, and no codebooks.
        """
        sizes, radii = np.array([len(vectors)]), np.array([max_norm])
        page_counts, deletions = _page_counts(coder, sizes), Deletions(coder.backend, np.empty(0, np.int16))
        page_table, page_size = np.arange(page_counts[0], dtype=np.int32), coder.kernels.page_size
        rows = np.arange(len(page_table) * page_size, dtype=np.int32).reshape(-1, page_size)
        unread_terms = rows.view(np.float32)
        pages = Pages(
            vectors.view(np.uint8), rows, unread_terms, sizes.astype(np.int32),
            *_put_page_table(coder.backend, page_counts, page_table), coder.margins(radii), page_counts,
            deletions.delete_epochs, deletions.epoch,
        )  # fmt: skip
        return cls(coder, pages, sizes, page_table, radii, deletions, len(vectors), len(vectors), len(vectors))

    def __len__(self) -> int:
        return self.live

    @property
    def backend(self) -> Backend:
        return self.coder.backend

    @property
    def list_count(self) -> int:
        return len(self.slot_counts)

    @lazy
    def sizes(self) -> Int64s:
        """How many live rows each list has."""
        if self.live == self.slots:
            return self.slot_counts
        return np.bincount(self.export_by_list()[1], minlength=self.list_count)

    @lazy
    def live_mask(self) -> Array:
        """A boolean on the device for each row number."""
        return self.deletions.live_mask(self.row_count)

    @lazy
    def min_slots(self) -> Int64s:
        """Entry i is the total slots of the i + 1 shortest lists."""
        return np.sort(self.slot_counts).cumsum()

    def live_rows(self) -> Int64s:
        """The numbers of the live rows, in rising order."""
        return np.flatnonzero(self._host_live_mask())

    def locate(self, rows: Int64s) -> tuple[Int32s, Int64s]:
        """The list ids and slots of some live rows."""
        return self.locator.find(rows, self.row_count, self.slot_counts, self._slots_after)

    def add(self, list_ids: Array, codes: Array) -> Self:
        """Check codes that came from outside, such as from a file, and append them."""
        count, size = len(list_ids), self.coder.spec.code_size
        if tuple(codes.shape) != (count, size) or dtype_name(codes.dtype) != "uint8":
            raise InputError(f"codes must be uint8 of shape {count, size}, not {codes.dtype} of {tuple(codes.shape)}")
        if count and (list_ids.min() < 0 or list_ids.max() >= self.list_count):
            raise InputError(f"list numbers must be from 0 to {self.list_count - 1}")
        return self.append(list_ids, codes)

    def append(self, list_ids: Array, codes: Array) -> Self:
        """Insert what `Coder.encode` returned, under the next row numbers."""
        xp, row_count = self.backend.xp, self._row_count_with(len(list_ids))
        rows = xp.arange(self.row_count, row_count, dtype=xp.int32, device=self.pages.rows.device)
        return self._insert(rows, list_ids, codes, row_count) if len(list_ids) else self

    def merge(self, other: Self) -> Self:
        """Append the live rows of other lists, on any device, that have an equal quantiser."""
        new_numbers = other._host_live_mask().cumsum() + (self.row_count - 1)
        return self._copy_from(other, new_numbers.take, self._row_count_with(len(other)))

    def bulk_load(self, sizes: Int64s, batches: Iterable[CodeBatch], row_count: int) -> Self:
        """Insert rows that bring their own numbers, all below the new `row_count`.

        `sizes` says how many rows the batches have for each list, so that the pages are allocated only once.
        """
        lists, capacity = self, int(_page_counts(self.coder, self.slot_counts + sizes).sum())
        for batch in batches:
            lists = lists._insert(*batch, row_count, capacity) if len(batch[0]) else lists
        return replace(lists, row_count=row_count)

    def remove(self, rows: Int64s) -> Self:
        """Delete rows, which are sorted, distinct and in range. Raises NotFoundError if one is deleted already."""
        if not len(rows):
            return self
        if (deleted := self.deletions.first_deleted(rows)) is not None:
            raise NotFoundError(f"row {deleted} has been removed")
        deletions = self.deletions.mark_deleted(rows, self.row_count)
        pages = replace(self.pages, delete_epochs=deletions.delete_epochs, epoch=deletions.epoch)
        lists = replace(self, pages=pages, deletions=deletions, live=self.live - len(rows))
        if 3 * lists.live < 2 * lists.slots:
            with suppress(MemoryError), self.backend.guard():  # compaction can wait until there is memory for it
                return self.empty(self.coder, deletions)._copy_from(lists, np.asarray, self.row_count)
        return lists

    def export(self, rows: Int64s) -> tuple[Int32s, Array]:
        """The list ids of some rows in range, and their codes on the device. Raises NotFoundError if one is deleted."""
        if (deleted := self.deletions.first_deleted(rows)) is not None:
            raise NotFoundError(f"row {deleted} is not in the index")
        list_ids, slots = self.locate(rows)
        return list_ids, read_codes(self.coder, self.pages, slots)

    def export_by_list(self) -> tuple[Int32s, Int32s, Iterator[tuple[slice, Array]]]:
        """List all the live rows, by list and then in order of insertion.

        Returns their row numbers, their list ids, and an iterator over ranges of those two arrays with their codes.
        """
        rows, list_ids, slots = self._slots_after(0)
        if self.live < self.slots:
            live = np.flatnonzero(self._host_live_mask()[rows])
            rows, list_ids, slots = rows[live], list_ids[live], slots[live]
        parts = row_chunks(self.backend, len(rows), self.coder.spec.dim)
        return rows, list_ids, ((part, read_codes(self.coder, self.pages, slots[part])) for part in parts)

    def _host_live_mask(self) -> NDArray[np.bool_]:
        return to_numpy(self.deletions.live_mask(self.row_count))

    def _row_count_with(self, more: int) -> int:
        if (total := self.row_count + more) > checks.MAX_ROWS:
            raise InputError(f"an index holds at most {checks.MAX_ROWS:,} rows; this would make {total:,}")
        return total

    def _slots_after(self, skipped: Int64s | int) -> FilledSlots:
        """List the filled slots after the first `skipped` of each list, in order of list, with the deleted rows."""
        page_size, counts = self.coder.kernels.page_size, self.slot_counts - skipped
        page_counts = _page_counts(self.coder, self.slot_counts)
        # A position counts slots as if the pages lay end to end, in the order of the page table.
        list_ends = (page_counts.cumsum() - page_counts) * page_size + self.slot_counts
        positions = np.repeat(list_ends - counts.cumsum(), counts)
        positions += np.arange(len(positions))
        page_shifts = (self.page_table.astype(np.int64) - np.arange(len(self.page_table))) * page_size
        slots = positions + page_shifts.take(positions // page_size)
        list_ids = np.repeat(np.arange(len(counts), dtype=np.int32), counts)
        return to_numpy(self.pages.rows.take(self.backend.put(slots))), list_ids, slots

    def _copy_from(self, other: Self, renumber: Callable[[Array], Array], row_count: int) -> Self:
        """Insert the live rows of other lists, under the numbers that `renumber` gives them."""
        rows, list_ids, chunks = other.export_by_list()
        batches = ((renumber(rows[part]), list_ids[part], codes) for part, codes in chunks)
        return self.bulk_load(np.bincount(list_ids, minlength=self.list_count), batches, row_count)

    def _insert(self, rows: Array, list_ids: Array, codes: Array, row_count: int, capacity: int = 0) -> Self:
        """Insert one batch, in buffers of at least `capacity` pages. Arrays that do not change are not copied."""
        coder, backend, old = self.coder, self.backend, self.pages
        xp, put = backend.xp, backend.put
        list_ids = xp.asarray(put(list_ids), dtype=xp.int16 if self.list_count < 2**15 else xp.int32)  # to sort faster
        counts = to_numpy(xp.bincount(list_ids, minlength=self.list_count))
        sizes = self.slot_counts + counts

        page_table, device_table, max_pages = self.page_table, (old.page_starts, old.page_table), old.max_pages
        page_counts = _page_counts(coder, sizes)
        if (total := int(page_counts.sum())) > len(page_table):  # the next unused pages go at the ends of their lists
            before, new_pages = _page_counts(coder, self.slot_counts), np.arange(len(page_table), total)
            page_table = np.insert(page_table, np.repeat(before.cumsum(), page_counts - before), new_pages)
            device_table = _put_page_table(backend, page_counts, page_table)
            max_pages = np.sort(page_counts)[::-1].cumsum()
        buffers = self._writable_buffers(max(total, capacity))
        pages = Pages(
            *buffers, put(sizes.astype(np.int32)), *device_table, old.margins, max_pages, old.delete_epochs, old.epoch
        )

        batch = InsertBatch(list_ids, put(codes), put(rows), list_ids.argsort(stable=True), sizes - counts.cumsum())
        radii = insert(coder, pages, batch, counts, self.radii)
        if radii.tobytes() != self.radii.tobytes():
            pages = replace(pages, margins=put(coder.margins(radii)))
        backend.wait()
        locator = self.locator if buffers[0] is old.codes else RowLocator()
        live, slots = self.live + len(rows), self.slots + len(rows)
        return type(self)(coder, pages, sizes, page_table, radii, self.deletions, row_count, live, slots, locator)

    def _writable_buffers(self, capacity: int) -> PageBuffers:
        """The present buffers if they have `capacity` pages and no other version uses their free slots, or copies."""
        old, used = (self.pages.codes, self.pages.rows, self.pages.terms), len(self.page_table)
        if capacity <= len(self.pages.rows) and self._token.take():
            return old
        new = None
        with suppress(MemoryError):  # the retry is outside, because a traceback holds what the first try allocated
            new = _allocate(self.coder, max(capacity, int(GROWTH * used)))
        new = new or _allocate(self.coder, capacity)
        for target, source in zip(new, old, strict=True):
            target[:used] = source[:used]
        return new


def _allocate(coder: Coder, capacity: int) -> PageBuffers:
    shape, empty = (capacity, coder.kernels.page_size), coder.backend.empty
    return coder.kernels.allocate_codes(capacity, coder.spec), empty(shape, "int32"), empty(shape, "float32")


def _page_counts(coder: Coder, sizes: Int64s) -> Int64s:
    """How many pages lists of these sizes take."""
    return (sizes + (coder.kernels.page_size - 1)) // coder.kernels.page_size


def _put_page_table(backend: Backend, page_counts: Int64s, page_table: Int32s) -> tuple[Array, Array]:
    """Make `Pages.page_starts` and `Pages.page_table`, given the number of pages in each list."""
    return backend.put(np.concatenate([[0], page_counts.cumsum()]).astype(np.int32)), backend.put(page_table)
