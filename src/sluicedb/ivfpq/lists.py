"""One version of a set of inverted lists, and the writes that lead to the next.

A list is a chain of pages. An add fills slots past the sizes that its version counts, so it disturbs no reader, and a
removal only sets a bit in a copy of a bitmap. When a third of the slots are dead, the live rows move to new pages.
"""

from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from sluicedb import checks
from sluicedb.arrays import Array, dtype_name, to_numpy
from sluicedb.backends.lists import Pages
from sluicedb.backends.protocol import Backend
from sluicedb.ivfpq.coder import Coder
from sluicedb.ivfpq.margins import margins, row_terms
from sluicedb.ivfpq.rows import pieces

GROWTH = 1.5

Integers = NDArray[np.int64]


@dataclass(frozen=True, eq=False)
class Lists:
    coder: Coder
    pages: Pages
    filled: Integers  # slots in each list, dead ones included
    order: NDArray[np.int32]  # as in `pages`, but on the host
    reach: NDArray[np.float64]  # the longest residual in each list
    row_count: int = 0
    live: int = 0
    removed: NDArray[np.uint8] = field(
        default_factory=lambda: np.zeros(0, np.uint8)
    )  # a bit for each of the first rows
    _permit: list[None] = field(default_factory=lambda: [None])  # the first add to take it may use the free slots
    _derived: dict[str, Any] = field(default_factory=dict, init=False)

    @classmethod
    def empty(cls, coder: Coder) -> Self:
        count = coder.quantiser.lists
        filled, order, reach = np.zeros(count, np.int64), np.zeros(0, np.int32), np.zeros(count)
        return cls(coder, _described(coder, _allocate(coder, 0), filled, order, reach), filled, order, reach)

    def __len__(self) -> int:
        return self.live

    @property
    def backend(self) -> Backend:
        return self.coder.backend

    @property
    def slots(self) -> int:
        return int(self._once("slots", self.filled.sum))

    @property
    def sizes(self) -> Integers:
        """The live rows in each list."""
        if self.live == self.slots:
            return self.filled.copy()
        return np.bincount(self._places()[1], minlength=len(self.filled))

    @property
    def alive(self) -> Array | None:
        """A boolean on the device for each row number, or None if the pages hold no removed row."""
        return None if self.live == self.slots else self.present

    @property
    def present(self) -> Array:
        """A boolean on the device for each row number."""
        return self._once("present", lambda: self.backend.put(self._live_mask()))

    def live_rows(self) -> Integers:
        """In rising order."""
        return np.flatnonzero(self._live_mask())

    def fewest(self, probes: int) -> int:
        """The fewest slots that so many lists can have between them."""
        return int(self._once("fewest", lambda: np.sort(self.filled).cumsum())[probes - 1])

    def add(self, lists: Array, codes: Array) -> Self:
        """File codes as the next rows."""
        count, size, backend = len(lists), self.coder.book.shape.code_size, self.backend
        if tuple(codes.shape) != (count, size) or dtype_name(codes.dtype) != "uint8":
            raise ValueError(f"codes must be uint8 of shape {count, size}, not {codes.dtype} of {tuple(codes.shape)}")
        if (total := self.row_count + count) > checks.MAX_ROWS:
            raise ValueError(f"an index holds at most {checks.MAX_ROWS:,} rows; this would make {total:,}")
        if not count:
            return self
        if lists.min() < 0 or lists.max() >= len(self.filled):
            raise ValueError(f"list numbers must be from 0 to {len(self.filled) - 1}")
        lists, codes = backend.put(lists), backend.put(codes)
        grown = self._filed(lists, lambda at: (codes[at], at + self.row_count))
        return replace(grown, row_count=total, live=self.live + count)

    def remove(self, rows: Integers) -> Self:
        """Without some rows, whose numbers are in range. Raises KeyError for one that has been removed."""
        rows = np.unique(rows)
        removed = np.zeros(-(-self.row_count // 8), np.uint8)
        removed[: len(self.removed)] = self.removed
        places, bits = _bits(rows)
        if (gone := removed[places] & bits).any():
            raise KeyError(f"row {rows[gone.nonzero()[0][0]]} has been removed")
        np.bitwise_or.at(removed, places, bits)
        fewer = replace(self, removed=removed, live=self.live - len(rows))
        if 3 * fewer.live < 2 * fewer.slots:
            with suppress(MemoryError), self.backend.guard():
                return fewer._compacted()
        return fewer

    def export(self, rows: Integers | None = None) -> tuple[Integers, NDArray[np.int32], NDArray[np.uint8]]:
        """Row numbers, lists and codes, of all live rows or of some. Raises KeyError for one that is not live."""
        numbers, lists, slots = self._places()
        if rows is not None:
            at = numbers.searchsorted(rows)
            missing = numbers.take(at, mode="clip") != rows if len(numbers) else np.ones(len(rows), bool)
            if missing.any():
                raise KeyError(f"row {rows[missing.argmax()]} is not in the index")
            numbers, lists, slots = rows, lists[at], slots[at]
        codes = np.empty((len(slots), self.coder.book.shape.code_size), np.uint8)
        for part in pieces(self.backend, len(slots), self.coder.book.shape.dim):
            codes[part] = to_numpy(self.pages.codes[self._split(self.backend.put(slots[part]))])
        return numbers.copy(), lists.copy(), codes

    def restored(self, rows: Integers, lists: Array, codes: Array, row_count: int) -> Self:
        """These empty lists, filled with what `export` gave."""
        put, removed = self.backend.put, np.full(-(-row_count // 8), 255, np.uint8)
        removed[-1:] >>= -row_count % 8
        np.bitwise_xor.at(removed, *_bits(rows))
        numbers, codes = put(rows), put(codes)
        grown = self._filed(put(lists), lambda at: (codes[at], numbers[at])) if len(rows) else self
        return replace(grown, row_count=row_count, live=len(rows), removed=removed)

    def _compacted(self) -> Self:
        (_, lists, slots), put, pages = self._places(), self.backend.put, self.pages
        places = put(slots)

        def fetch(at: Array) -> tuple[Array, Array]:
            place = self._split(places[at])
            return pages.codes[place], pages.rows[place]

        fresh = self.empty(self.coder)
        fresh = fresh._filed(put(lists), fetch) if self.live else fresh
        return replace(fresh, row_count=self.row_count, live=self.live, removed=self.removed)

    def _filed(self, lists: Array, fetch: Any) -> Self:
        """With more slots filled. `fetch(positions)` gives the codes and row numbers for some positions in `lists`."""
        coder, backend, page = self.coder, self.backend, self.coder.kernels.page
        xp, put = backend.xp, backend.put
        lists = xp.asarray(lists, dtype=xp.int16 if len(self.filled) < 2**15 else xp.int32)  # which sorts sooner
        counts = to_numpy(xp.bincount(lists, minlength=len(self.filled)))
        filled, held = self.filled + counts, -(-self.filled // page)
        wanted = -(-filled // page)
        fresh = np.arange(len(self.order), wanted.sum(), dtype=np.int32)
        order = np.insert(self.order, np.repeat(held.cumsum(), wanted - held), fresh)
        buffers = self._with_room(len(order))

        # In order of list, the i-th new row goes to place `i + leap` of the pages laid end to end.
        ends, reach = counts.cumsum(), self.reach.copy()
        leaps, chain = put((wanted.cumsum() - wanted) * page + self.filled - (ends - counts)), put(order)
        ranking = xp.argsort(lists, stable=True)
        for part in pieces(backend, len(lists), coder.book.shape.dim):
            owners = xp.asarray(lists[ranking[part]], dtype=xp.int64)
            codes, rows = fetch(ranking[part])
            terms, lengths = row_terms(coder, owners, codes)
            link, lane = self._split(xp.arange(part.start, part.stop, device=owners.device) + leaps[owners])
            place = chain[link], lane
            buffers[0][place], buffers[1][place], buffers[2][place] = codes, xp.asarray(rows, dtype=xp.int32), terms
            starts, stops = (ends - counts).clip(part.start), ends.clip(None, part.stop)
            met = np.flatnonzero(starts < stops)
            reach[met] = np.maximum(reach[met], np.maximum.reduceat(to_numpy(lengths), starts[met] - part.start))
        pages = _described(coder, buffers, filled, order, reach)
        return replace(self, pages=pages, filled=filled, order=order, reach=reach, _permit=[None])

    def _with_room(self, count: int) -> tuple[Array, Array, Array]:
        """Buffers for so many pages, whose free slots no other version uses."""
        old, used = (self.pages.codes, self.pages.rows, self.pages.terms), len(self.order)
        if count <= len(self.pages.rows):
            with suppress(IndexError):
                self._permit.pop()
                return old
        try:
            new = _allocate(self.coder, max(count, int(GROWTH * used)))
        except MemoryError:
            new = None
        new = new or _allocate(self.coder, count)  # outside the handler, whose traceback holds what the first try got
        for target, source in zip(new, old, strict=True):
            target[:used] = source[:used]
        return new

    def _places(self) -> tuple[Integers, NDArray[np.int32], Integers]:
        """The live rows in rising order, with their lists and slots."""

        def find() -> tuple[Any, ...]:
            page, held = self.coder.kernels.page, -(-self.filled // self.coder.kernels.page)
            lists = np.repeat(np.arange(len(self.filled), dtype=np.int32), self.filled)
            along = (
                np.arange(self.slots) + ((held.cumsum() - held) * page - (self.filled.cumsum() - self.filled))[lists]
            )
            slots = self.order[along // page].astype(np.int64) * page + along % page
            rows = to_numpy(self.pages.rows[: len(self.order)]).reshape(-1)[slots]
            at = np.flatnonzero(self._live_mask()[rows])
            at = at[np.argsort(rows[at], kind="stable")]
            return rows[at].astype(np.int64), lists[at], slots[at]

        return self._once("places", find)  # type: ignore[no-any-return]

    def _live_mask(self) -> NDArray[np.bool_]:
        if not len(self.removed):
            return np.ones(self.row_count, bool)
        return np.asarray(np.unpackbits(self.removed, count=self.row_count, bitorder="little") == 0)

    def _split(self, slots: Array) -> tuple[Array, Array]:
        return slots // self.coder.kernels.page, slots % self.coder.kernels.page

    def _once(self, name: str, make: Any) -> Any:
        """Made on first use, without a lock that a forked child could inherit held."""
        if name not in self._derived:
            self._derived.setdefault(name, make())
        return self._derived[name]


def _bits(rows: Integers) -> tuple[Integers, NDArray[np.uint8]]:
    """Where some rows are in a bitmap."""
    return rows >> 3, (1 << (rows & 7)).astype(np.uint8)


def _allocate(coder: Coder, capacity: int) -> tuple[Array, Array, Array]:
    shape, empty = (capacity, coder.kernels.page), coder.backend.empty
    return coder.kernels.new_codes(capacity, coder.book.shape), empty(shape, "int32"), empty(shape, "float32")


def _described(
    coder: Coder, buffers: tuple[Array, Array, Array], filled: Integers, order: NDArray[np.int32], reach: Any
) -> Pages:
    held, put = -(-filled // coder.kernels.page), coder.backend.put
    first = np.concatenate([[0], held.cumsum()]).astype(np.int32)
    described = put(filled.astype(np.int32)), put(first), put(order), put(margins(coder, reach))
    coder.backend.wait()
    return Pages(*buffers, *described, depths=np.sort(held)[::-1].cumsum())
