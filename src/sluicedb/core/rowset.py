"""A set of row numbers that lives on an index's device."""

import operator
from collections.abc import Callable, Iterator

from sluicedb.core import checks
from sluicedb.core.arrays import Array, dtype_name, is_tensor
from sluicedb.core.device import ArrayBackend
from sluicedb.core.errors import RowIndexError
from sluicedb.core.types import ArrayOrTensor, RowNumbers


class RowSet:
    """A flag for each row, for `exclude` and `only`. Get one from `Index.row_set`.

    Tensors on a GPU never reach the host, so `add` and `discard` can be captured in a CUDA graph. A number out of range
    in such a tensor is therefore refused later, by `len`.
    """

    def __init__(self, backend: ArrayBackend, row_count: Callable[[], int]) -> None:
        self._backend, self._row_count = backend, row_count
        # Blocks of flags by their first row. A growing set adds blocks and moves none, as a captured graph holds their
        # addresses. Each has one more entry, which takes the writes of row numbers that belong elsewhere.
        self._blocks: dict[int, Array] = {}
        self._capacity = 0
        with backend.guard():
            self._out_of_range = self._falses(1)
            self._reserve(row_count())

    def add(self, rows: RowNumbers) -> None:
        """Put rows in the set.

        Parameters
        ----------
        rows : row numbers of any shape
            The -1 that pads hits is skipped.

        Raises
        ------
        RowIndexError
            If a row was never added to the index.
        """
        self._set(rows, value=True)

    def discard(self, rows: RowNumbers) -> None:
        """Take rows out of the set, if they are in it.

        Parameters
        ----------
        rows : row numbers of any shape
            The -1 that pads hits is skipped.

        Raises
        ------
        RowIndexError
            If a row was never added to the index.
        """
        self._set(rows, value=False)

    def clear(self) -> None:
        """Take every row out."""
        with self._backend.guard():
            for flags in (self._out_of_range, *self._blocks.values()):
                flags[:] = False

    def __len__(self) -> int:
        with self._backend.guard():
            if self._out_of_range[0]:
                raise RowIndexError("a row number out of range was given to this set, and ignored; clear() resets it")
            return int(self._backend.xp.count_nonzero(self.mask(self._capacity)))

    def __iter__(self) -> Iterator[int]:
        """The row numbers, in rising order."""
        with self._backend.guard():
            rows: list[int] = self._backend.xp.where(self.mask(self._capacity))[0].tolist()
        return iter(rows)

    def __contains__(self, row: int) -> bool:
        row = int(operator.index(row))
        return any(0 <= row - first < len(flags) - 1 and flags[row - first] for first, flags in self._blocks.items())

    def mask(self, row_count: int) -> ArrayOrTensor:
        """Give the set as a boolean mask on its device. It may share the set's memory, so do not write to it.

        Parameters
        ----------
        row_count : int
            The length of the mask.

        Returns
        -------
        boolean array of shape (row_count,)
        """
        self._reserve(row_count)
        if row_count < len(self._blocks[0]):
            return self._blocks[0][:row_count]
        return self._backend.xp.concatenate([flags[:-1] for flags in self._blocks.values()])[:row_count]

    def _reserve(self, row_count: int) -> None:
        if row_count > self._capacity or not self._blocks:
            size = max(row_count - self._capacity, self._capacity)
            self._blocks = {**self._blocks, self._capacity: self._falses(size + 1)}
            self._capacity += size

    def _falses(self, size: int) -> Array:
        flags = self._backend.empty((size,), "bool")
        flags[:] = False
        return flags

    def _set(self, rows: RowNumbers, value: bool) -> None:
        backend, row_count = self._backend, self._row_count()
        array = checks.listing(rows, "rows", row_count).reshape(-1)
        with backend.guard():
            self._reserve(row_count)
            on_gpu = is_tensor(self._out_of_range) and is_tensor(array) and array.is_cuda
            if on_gpu and dtype_name(array.dtype).startswith("int"):
                numbers = backend.put(array).long()
                self._out_of_range.logical_or_(((numbers < -1) | (numbers >= row_count)).any())
            else:
                numbers = backend.put(checks.row_numbers(array, row_count, "rows", padded=True))
            for first, flags in self._blocks.items():
                size = len(flags) - 1
                inside = (numbers >= first) & (numbers < min(first + size, row_count))
                places = backend.xp.where(inside, numbers - first, size)
                if is_tensor(flags):
                    flags.index_fill_(0, places, value)  # assigning by index would copy the value from the host
                else:
                    flags[places] = value
