"""Sparse products on the CPU. See `backends.products`."""

import numpy as np

from sluicedb.arrays import Array
from sluicedb.backends.cpu import threads
from sluicedb.backends.cpu.jit import Value, helper, intrinsic, kernel
from sluicedb.backends.cpu.lanes import packed
from sluicedb.backends.cpu.machine import fetch_add, prefetch
from sluicedb.backends.protocol import Backend

AHEAD = 32  # entries between the prefetch of an item and its use
PIECE = 2**16  # terms that a thread claims at a time
PER_COPY = 4  # entries for each row of a thread's own result, which must be cleared and then added up
index = np.uint64  # Numba tests a signed index for being negative


@intrinsic
def _as_item(_: Value, value: Value, array: Value) -> Value:
    """A number converted to the type of an array's items."""

    def generate(context: Value, builder: Value, signature: Value, arguments: Value) -> Value:
        return context.cast(builder, arguments[0], value, array.dtype)

    return array.dtype(value, array), generate


@helper
def _line_of(pointers: Array, entry: int) -> int:
    """The first line that starts at an entry or after it."""
    low, high = 0, len(pointers) - 1
    while low < high:
        middle = (low + high) // 2
        if pointers[middle] < entry:
            low = middle + 1
        else:
            high = middle
    return low


@kernel
def scatter_parts(cursor: Array, pointers: Array, indices: Array, values: Array, x: Array, out: Array) -> bool:
    """Sum an equal share of the entries into each row of `out`. The pointers are sound. False for a bad index."""
    (parts, rows), entries = out.shape, len(values)
    while True:
        part = fetch_add(cursor, 1)
        if part >= parts:
            return True
        sums, start, stop = out[part], entries * part // parts, entries * (part + 1) // parts
        for row in range(rows):
            sums[row] = 0
        column = _line_of(pointers, start + 1) - 1
        while start < stop:
            factor, end = x[column], min(pointers[column + 1], stop)
            for entry in range(index(start), index(end)):
                prefetch(sums, indices[min(entry + index(AHEAD), index(entries - 1))], 0)
                at = index(np.int64(indices[entry]))
                if at >= index(rows):
                    return False
                sums[at] += _as_item(values[entry], x) * factor
            start, column = end, column + 1


@kernel
def sum_rows(cursor: Array, pointers: Array, indices: Array, values: Array, x: Array, out: Array) -> None:
    """`indices` has AHEAD more than the entries."""
    while True:
        start = fetch_add(cursor, PIECE)
        if start >= len(values):
            return
        for row in range(_line_of(pointers, start), _line_of(pointers, min(start + PIECE, len(values)))):
            total = _as_item(0, x)
            for entry in range(index(pointers[row]), index(pointers[row + 1])):
                prefetch(x, indices[entry + index(AHEAD)], 0)
                total = _as_item(total + _as_item(values[entry], x) * x[indices[entry]], x)
            out[row] = total


@kernel
def sum_wide_rows(cursor: Array, pointers: Array, indices: Array, values: Array, x: Array, out: Array) -> None:
    """Add the product with a matrix to `out`."""
    width = x.shape[1]
    piece = max(1, PIECE // width)
    while True:
        start = fetch_add(cursor, piece)
        if start >= len(values):
            return
        for row in range(_line_of(pointers, start), _line_of(pointers, min(start + piece, len(values)))):
            for entry in range(index(pointers[row]), index(pointers[row + 1])):
                for byte in range(0, min(width * x.itemsize, 256), 64):
                    prefetch(x, indices[entry + index(AHEAD // 2)], byte)
                value, at = _as_item(values[entry], x), indices[entry]
                for column in range(width):
                    out[row, column] += value * x[at, column]


class Rows:
    """CSR arrays. One thread sums a row, in the order of its entries, so threads cannot change the bits."""

    def __init__(self, backend: Backend, pointers: Array, indices: Array, values: Array) -> None:
        self._backend, self._pointers = backend, pointers.astype(np.int64)
        self._indices = backend.empty((len(values) + AHEAD,), "uint32")
        self._values = backend.empty((len(values),), values.dtype.name)
        self._indices[:-AHEAD], self._indices[-AHEAD:], self._values[:] = indices, 0, values

    @property
    def nbytes(self) -> int:
        return int(self._pointers.nbytes + self._indices.nbytes + self._values.nbytes)

    def arrays(self) -> tuple[Array, Array, Array]:
        return self._pointers, self._indices[:-AHEAD].view(np.int32), self._values

    def multiply(self, x: Array) -> Array:
        x, out = packed(x), self._backend.empty((len(self._pointers) - 1, *x.shape[1:]), x.dtype.name)
        out.fill(0)
        run, cost = (sum_rows, 1) if x.ndim == 1 else (sum_wide_rows, 2 + x.shape[1] / 8)
        threads.share(
            lambda cursor: run(cursor, self._pointers, self._indices, self._values, x, out), cost * len(self._values)
        )
        return out


class Kernels:
    crowd = 1

    def __init__(self, backend: Backend) -> None:
        self._backend = backend

    def scatter(self, pointers: Array, indices: Array, values: Array, x: Array, rows: int) -> Array | None:
        entries, arrays = len(values), [packed(array) for array in (pointers, indices, values, x)]
        if pointers[0] != 0 or pointers[-1] != entries or (pointers[1:] < pointers[:-1]).any():
            return None
        parts = max(1, min(threads.CORES, entries // (PER_COPY * rows), entries // threads.WORTH_A_THREAD_NS))
        out = self._backend.empty((parts, rows), x.dtype.name)
        if not all(threads.share(lambda cursor: scatter_parts(cursor, *arrays, out), entries, parts)):
            return None
        with np.errstate(all="ignore"):
            return out[0] if parts == 1 else out.sum(0, out.dtype)

    def prepare(self, pointers: Array, indices: Array, values: Array, columns: int, large: bool = False) -> Rows:
        return Rows(self._backend, pointers, indices, values)
