"""A set of row numbers that lives on an index's device."""

import operator
from collections.abc import Callable, Iterator
from typing import Any

from sluicedb.core import checks
from sluicedb.core.arrays import Array, dtype_name, is_tensor
from sluicedb.core.device import ArrayBackend
from sluicedb.core.errors import RowIndexError


class RowSet:
    """A flag for each row, for `exclude` and `only`. Get one from `Index.row_set`.

    `add` and `discard` take row numbers of any shape, and skip the -1 that pads hits. Tensors on a GPU never reach the
    host, so those calls can be captured in a CUDA graph, and a number out of range in one is refused later, by `len`.
    """

    def __init__(self, backend: ArrayBackend, row_count: Callable[[], int]) -> None:
        self._backend, self._row_count = backend, row_count
        self._outgrown: list[Array] = []  # a captured graph may still use them
        with backend.guard():
            self._flags = self._cleared(row_count())

    def add(self, rows: Any) -> None:
        """Put row numbers in the set."""
        self._set(rows, True)

    def discard(self, rows: Any) -> None:
        """Take row numbers out, if they are in it."""
        self._set(rows, False)

    def clear(self) -> None:
        """Take every row out."""
        with self._backend.guard():
            self._flags[:] = False

    def __len__(self) -> int:
        with self._backend.guard():
            if self._flags[-1]:
                raise RowIndexError("a row number out of range was given to this set, and ignored; clear() resets it")
            return int(self._backend.xp.count_nonzero(self._flags[:-2]))

    def __iter__(self) -> Iterator[int]:
        """The row numbers, in rising order."""
        with self._backend.guard():
            rows: list[int] = self._backend.xp.where(self._flags[:-2])[0].tolist()
        return iter(rows)

    def __contains__(self, row: int) -> bool:
        row = int(operator.index(row))
        return 0 <= row < len(self._flags) - 2 and bool(self._flags[row])

    def mask(self, row_count: int) -> Array:
        """A view of the flags of the first rows."""
        size = len(self._flags) - 2
        if row_count > size:
            flags = self._cleared(max(row_count, 2 * size))
            flags[:size], flags[-2:] = self._flags[:size], self._flags[-2:]
            self._outgrown.append(self._flags)
            self._flags = flags
        return self._flags[:row_count]

    def _cleared(self, size: int) -> Array:
        """A flag for each row, a place for numbers to skip, and whether any was out of range."""
        flags = self._backend.empty((size + 2,), "bool")
        flags[:] = False
        return flags

    def _set(self, rows: Any, value: bool) -> None:
        backend, row_count = self._backend, self._row_count()
        array = checks.listing(rows, "rows", row_count).reshape(-1)
        with backend.guard():
            self.mask(row_count)
            on_card = is_tensor(self._flags) and is_tensor(array) and array.is_cuda
            if on_card and dtype_name(array.dtype).startswith("int"):
                array = backend.put(array).long()
                places = array.masked_fill((array < 0) | (array >= row_count), len(self._flags) - 2)
                self._flags[-1:].logical_or_(((array < -1) | (array >= row_count)).any())
            else:
                places = backend.put(checks.row_numbers(array, row_count, "rows", padded=True))
                places = places[places >= 0]
            if is_tensor(self._flags):
                self._flags.index_fill_(0, places, value)  # assigning by index would copy the value from the host
            else:
                self._flags[places] = value
