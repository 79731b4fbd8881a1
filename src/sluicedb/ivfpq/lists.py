"""One version of a set of inverted lists, and the writes that lead to the next.

A list is a chain of pages. An add fills slots past the sizes that its version counts, so it disturbs no reader, and a
removal only stamps its rows. When a third of the slots are dead, the live rows move to new pages.
"""

from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from sluicedb.backends.protocols.backend import Backend
from sluicedb.backends.protocols.lists import InsertBatch, Pages
from sluicedb.core import checks
from sluicedb.core.arrays import Array, dtype_name, to_numpy
from sluicedb.core.errors import InputError, NotFoundError
from sluicedb.ivfpq.coder import Coder
from sluicedb.ivfpq.deletions import Deletions
from sluicedb.ivfpq.margins import margins
from sluicedb.ivfpq.pages import fetch, file
from sluicedb.ivfpq.permit import Permit
from sluicedb.ivfpq.places import Integers, Places, contents
from sluicedb.ivfpq.rows import row_chunks

GROWTH = 1.5

CodeBatch = tuple[Array, Array, Array]  # row numbers, lists and codes


@dataclass(frozen=True, eq=False)
class InvertedLists:
    coder: Coder
    pages: Pages
    filled: Integers  # slots in each list, dead ones included
    order: NDArray[np.int32]  # as in `pages`, but on the host
    reach: NDArray[np.float64]  # the longest residual in each list
    removals: Deletions
    row_count: int = 0
    live: int = 0
    slots: int = 0
    places: Places = field(default_factory=Places)
    _permit: Permit = field(default_factory=Permit)  # to fill the free slots
    _derived: dict[str, Any] = field(default_factory=dict, init=False)

    @classmethod
    def empty(cls, coder: Coder, removals: Deletions | None = None) -> Self:
        backend, count = coder.backend, coder.quantiser.lists
        removals = removals or Deletions(backend, backend.empty((0,), "int16"))
        filled, order, reach = np.zeros(count, np.int64), np.zeros(0, np.int32), np.zeros(count)
        pages = Pages(
            *_allocate(coder, 0), backend.put(filled.astype(np.int32)), *_chains(backend, filled, order),
            backend.put(margins(coder, reach)), filled, removals.stamps[:0], removals.floor,
        )  # fmt: skip
        backend.wait()
        return cls(coder, pages, filled, order, reach, removals)

    @classmethod
    def wrap_vectors(cls, coder: Coder, vectors: NDArray[np.float32], longest: float) -> Self:
        """One list of whole rows, to be searched where they lie, by the CPU. Its centroid is zero."""
        count, page = len(vectors), coder.kernels.page
        filled, held, reach = np.array([count]), np.array([-(-count // page)]), np.array([longest])
        order, rows = np.arange(held[0], dtype=np.int32), np.arange(held[0] * page, dtype=np.int32).reshape(-1, page)
        removals = Deletions(coder.backend, np.empty(0, np.int16))
        pages = Pages(
            vectors.view(np.uint8), rows, rows.view(np.float32), filled.astype(np.int32),
            *_chains(coder.backend, held, order), margins(coder, reach), held, removals.stamps, removals.floor,
        )  # fmt: skip
        return cls(coder, pages, filled, order, reach, removals, count, count, count)

    def __len__(self) -> int:
        return self.live

    @property
    def backend(self) -> Backend:
        return self.coder.backend

    @property
    def sizes(self) -> Integers:
        """The live rows in each list."""
        if self.live == self.slots:
            return self.filled
        return self._once("sizes", lambda: np.bincount(self.export_by_list()[1], minlength=len(self.filled)))  # type: ignore[no-any-return]

    @property
    def present(self) -> Array:
        """A boolean on the device for each row number."""
        return self._once("present", lambda: self.removals.living(self.row_count))

    def live_rows(self) -> Integers:
        """In rising order."""
        return np.flatnonzero(self._living())

    def fewest(self, probes: int) -> int:
        """The fewest slots that so many lists can have between them."""
        return int(self._once("fewest", lambda: np.sort(self.filled).cumsum())[probes - 1])

    def add(self, lists: Array, codes: Array) -> Self:
        """File codes from any source as the next rows."""
        count, size = len(lists), self.coder.book.shape.code_size
        if tuple(codes.shape) != (count, size) or dtype_name(codes.dtype) != "uint8":
            raise InputError(f"codes must be uint8 of shape {count, size}, not {codes.dtype} of {tuple(codes.shape)}")
        if count and (lists.min() < 0 or lists.max() >= len(self.filled)):
            raise InputError(f"list numbers must be from 0 to {len(self.filled) - 1}")
        return self.append(lists, codes)

    def append(self, lists: Array, codes: Array) -> Self:
        """`add`, for lists and codes that the coder gave."""
        xp, total = self.backend.xp, self._count_with(len(lists))
        rows = xp.arange(self.row_count, total, dtype=xp.int32, device=self.pages.rows.device)
        return self._filed(rows, lists, codes, total) if len(lists) else self

    def merge(self, other: Self) -> Self:
        """With the live rows of lists that were trained alike, on any device, as the next rows."""
        ranks = other._living().cumsum() + (self.row_count - 1)
        return self._taking(other, ranks.take, self._count_with(len(other)))

    def bulk_load(self, sizes: Integers, batches: Iterable[CodeBatch], row_count: int) -> Self:
        """With rows under numbers of their own, which make `row_count` in all. `sizes` says how many each list gets."""
        lists, room = self, int((-(-(self.filled + sizes) // self.coder.kernels.page)).sum())
        for batch in batches:
            lists = lists._filed(*batch, row_count, room) if len(batch[0]) else lists
        return replace(lists, row_count=row_count)

    def remove(self, rows: Integers) -> Self:
        """Without some distinct rows, in range and in rising order. Raises KeyError for one that has been removed."""
        if not len(rows):
            return self
        if (gone := self.removals.first_among(rows)) is not None:
            raise NotFoundError(f"row {gone} has been removed")
        removals = self.removals.with_rows(rows, self.row_count)
        pages = replace(self.pages, stamps=removals.stamps, floor=removals.floor)
        fewer = replace(self, pages=pages, removals=removals, live=self.live - len(rows))
        if 3 * fewer.live < 2 * fewer.slots:
            with suppress(MemoryError), self.backend.guard():
                return self.empty(self.coder, removals)._taking(fewer, np.asarray, self.row_count)
        return fewer

    def export(self, rows: Integers) -> tuple[NDArray[np.int32], Array]:
        """The lists of some rows in range, and their codes on the device. Raises KeyError for one that is not live."""
        if (gone := self.removals.first_among(rows)) is not None:
            raise NotFoundError(f"row {gone} is not in the index")
        owners, slots = self.locate(rows)
        return owners, fetch(self.coder, self.pages, slots)

    def locate(self, rows: Integers) -> tuple[NDArray[np.int32], Integers]:
        """The list ids and slots of some live rows."""
        return self.places.find(self, rows)

    def export_by_list(self) -> tuple[NDArray[np.int32], NDArray[np.int32], Iterator[tuple[slice, Array]]]:
        """All live rows and their lists, in order of list and then of filing, and their codes a piece at a time."""
        rows, owners, slots = contents(self)
        if self.live < self.slots:
            at = np.flatnonzero(self._living()[rows])
            rows, owners, slots = rows[at], owners[at], slots[at]
        parts = row_chunks(self.backend, len(rows), self.coder.book.shape.dim)
        return rows, owners, ((part, fetch(self.coder, self.pages, slots[part])) for part in parts)

    def _living(self) -> NDArray[np.bool_]:
        return to_numpy(self.removals.living(self.row_count))

    def _count_with(self, more: int) -> int:
        if (total := self.row_count + more) > checks.MAX_ROWS:
            raise InputError(f"an index holds at most {checks.MAX_ROWS:,} rows; this would make {total:,}")
        return total

    def _taking(self, other: Self, numbered: Callable[[Array], Array], row_count: int) -> Self:
        rows, owners, batches = other.export_by_list()
        moving = ((numbered(rows[part]), owners[part], codes) for part, codes in batches)
        return self.bulk_load(np.bincount(owners, minlength=len(self.filled)), moving, row_count)

    def _filed(self, rows: Array, owners: Array, codes: Array, row_count: int, room: int = 0) -> Self:
        """With more slots filled, and `room` for so many pages. Only the descriptions that change are made again."""
        coder, backend, page, old = self.coder, self.backend, self.coder.kernels.page, self.pages
        xp, put = backend.xp, backend.put
        owners = xp.asarray(put(owners), dtype=xp.int16 if len(self.filled) < 2**15 else xp.int32)  # which sorts sooner
        counts = to_numpy(xp.bincount(owners, minlength=len(self.filled)))
        filled, order, chains, depths = self.filled + counts, self.order, (old.first, old.order), old.depths
        wanted = (filled + (page - 1)) // page
        if (total := int(wanted.sum())) > len(order):
            held = -(-self.filled // page)
            order = np.insert(order, np.repeat(held.cumsum(), wanted - held), np.arange(len(order), total))
            chains, depths = _chains(backend, wanted, order), np.sort(wanted)[::-1].cumsum()
        buffers = self._with_room(max(total, room))
        pages = Pages(*buffers, put(filled.astype(np.int32)), *chains, old.margins, depths, old.stamps, old.floor)
        new = InsertBatch(owners, put(codes), put(rows), owners.argsort(stable=True), filled - counts.cumsum())
        reach = file(coder, pages, new, counts, self.reach)
        if reach.tobytes() != self.reach.tobytes():
            pages = replace(pages, margins=put(margins(coder, reach)))
        backend.wait()
        places, live, slots = self.places if buffers[0] is old.codes else Places(), self.live, self.slots
        return type(self)(
            coder, pages, filled, order, reach, self.removals, row_count, live + len(rows), slots + len(rows), places
        )

    def _with_room(self, count: int) -> tuple[Array, Array, Array]:
        """Buffers for so many pages, whose free slots no other version uses."""
        old, used = (self.pages.codes, self.pages.rows, self.pages.terms), len(self.order)
        if count <= len(self.pages.rows) and self._permit.take():
            return old
        try:
            new = _allocate(self.coder, max(count, int(GROWTH * used)))
        except MemoryError:
            new = None
        new = new or _allocate(self.coder, count)  # outside the handler, whose traceback holds what the first try got
        for target, source in zip(new, old, strict=True):
            target[:used] = source[:used]
        return new

    def _once(self, name: str, make: Callable[[], Any]) -> Any:
        """Made on first use, without a lock that a forked child could inherit held."""
        if name not in self._derived:
            self._derived.setdefault(name, make())
        return self._derived[name]


def _allocate(coder: Coder, capacity: int) -> tuple[Array, Array, Array]:
    shape, empty = (capacity, coder.kernels.page), coder.backend.empty
    return coder.kernels.new_codes(capacity, coder.book.shape), empty(shape, "int32"), empty(shape, "float32")


def _chains(backend: Backend, held: Integers, order: NDArray[np.int32]) -> tuple[Array, Array]:
    """`Pages.first` and `Pages.order`, from the number of pages in each list."""
    return backend.put(np.concatenate([[0], held.cumsum()]).astype(np.int32)), backend.put(order)
