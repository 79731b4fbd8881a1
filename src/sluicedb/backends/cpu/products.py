"""Sparse products on the CPU. See `backends.products`."""

import math
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from sluicedb.backends.protocols.backend import Backend
from sluicedb.core.arrays import Array, dtype_name
from sluicedb.host import buffers, threads
from sluicedb.host.buffers import as_contiguous
from sluicedb.host.codegen import Value, intrinsic
from sluicedb.host.intrinsics import fetch_add, prefetch
from sluicedb.host.jit import kernel

AHEAD = 64  # entries between the prefetch of an item and its use
NEAR = 2**13  # so many sums are in the first-level cache, and need no prefetch
STRIPE = 2**16  # no stripe crosses a multiple of so many rows
GRAIN = 16  # and each starts at a multiple of so many
ROWS_PER_TERM = 4  # of the threads' own results, so many rows are added up in the time that one term takes
index = np.uint64  # Numba tests a signed index for being negative


class Entries(NamedTuple):
    rows: Array  # modulo STRIPE
    columns: Array
    values: Array


@intrinsic
def _as_item(_: Value, value: Value, array: Value) -> Value:
    """A number converted to the type of an array's items."""

    def generate(context: Value, builder: Value, signature: Value, arguments: Value) -> Value:
        return context.cast(builder, arguments[0], value, array.dtype)

    return array.dtype(value, array), generate


@kernel
def find_firsts(pointers: Array, entries: int, firsts: Array) -> bool:
    """Find the column in which each equal share of the entries starts. False if the pointers are not sound."""
    sound = (pointers[0] == 0) & (pointers[len(pointers) - 1] == entries)
    for column in range(len(pointers) - 1):
        sound &= pointers[column] <= pointers[column + 1]
    column = 0
    for part in range(len(firsts) if sound else 0):
        while pointers[column + 1] <= entries * part // len(firsts) and column + 2 < len(pointers):
            column += 1
        firsts[part] = column
    return sound  # type: ignore[no-any-return]


@kernel
def scatter_parts(
    cursor: Array, firsts: Array, pointers: Array, indices: Array, values: Array, x: Array, out: Array
) -> bool:
    """Sum an equal share of the entries, whose first column is in `firsts`, into each row of `out`.

    The pointers are sound. False for a bad index.
    """
    (parts, rows), entries = out.shape, len(values)
    while True:
        part = fetch_add(cursor, 1)
        if part >= parts:
            return True
        sums, start, stop = out[part], entries * part // parts, entries * (part + 1) // parts
        for row in range(rows):
            sums[row] = 0
        column = firsts[part]
        while start < stop:
            factor, end = x[column], min(pointers[column + 1], stop)
            for entry in range(index(start), index(end)):
                if rows > NEAR:
                    prefetch(sums, indices[min(entry + index(AHEAD), index(entries - 1))], 0)
                at = index(np.int64(indices[entry]))
                if at >= index(rows):
                    return False
                sums[at] += _as_item(values[entry], x) * factor
            start, column = end, column + 1


@kernel
def count_entries(indices: Array, counts: Array) -> None:
    for row in indices:
        counts[index(row // GRAIN)] += 1


@kernel
def deal(pointers: Array, indices: Array, values: Array, stripe_of: Array, fill: Array, out: Entries) -> None:
    """Append each entry of CSC arrays to its stripe, whose next free place is in `fill`."""
    for column in range(len(pointers) - 1):
        for entry in range(index(pointers[column]), index(pointers[column + 1])):
            stripe = stripe_of[index(indices[entry] // GRAIN)]
            at = index(fill[stripe])
            out.rows[at], out.columns[at], out.values[at] = indices[entry] % STRIPE, column, values[entry]
            fill[stripe] += 1


@kernel
def sum_stripes(
    cursor: Array, edges: Array, starts: Array, rows: Array, columns: Array, values: Array, x: Array, out: Array
) -> None:
    """The product with a vector or a matrix."""
    while True:
        stripe = fetch_add(cursor, 1)
        if stripe >= len(edges) - 1:
            return
        out[edges[stripe] : edges[stripe + 1]] = 0
        sums, stop = out[edges[stripe] // STRIPE * STRIPE :], index(starts[stripe + 1])
        for entry in range(index(starts[stripe]), stop):
            value, row, column = _as_item(values[entry], x), rows[entry], columns[entry]
            if x.ndim == 1:
                sums[row] += value * x[column]
            else:
                coming = min(entry + index(AHEAD // 4), stop - index(1))
                for byte in range(0, min(x.shape[1] * x.itemsize, 256), buffers.CACHE_LINE):
                    prefetch(sums, rows[coming], byte)
                    prefetch(x, columns[coming], byte)
                for part in range(x.shape[1]):
                    sums[row, part] += value * x[column, part]


class Stripes:
    """The entries of each stripe of rows, in order of column: x is read in order, and the sums stay in a core's cache.

    One thread sums a whole stripe, so threads cannot change the bits.
    """

    def __init__(self, backend: Backend, pointers: Array, indices: Array, values: Array, rows: int) -> None:
        self._backend, self._rows, count = backend, rows, len(values)
        before = np.zeros(-(-rows // GRAIN) + 1, np.int64)
        count_entries(indices, before[1:])
        before.cumsum(out=before)
        shares = np.searchsorted(before, np.linspace(0, count, min(4 * threads.CORES, 1 + count // 2**16), False))
        edges = np.unique([*shares, *range(0, len(before), STRIPE // GRAIN), len(before) - 1])
        self._edges, self._starts = np.minimum(edges * GRAIN, rows), before[edges]
        self._entries = Entries(*(backend.empty((count,), kind) for kind in ("uint16", "uint32", values.dtype.name)))
        stripe_of = np.repeat(np.arange(len(edges) - 1, dtype=np.uint32), np.diff(edges))
        deal(pointers, indices, values, stripe_of, self._starts.copy(), self._entries)

    @property
    def nbytes(self) -> int:
        return sum(array.nbytes for array in (self._edges, self._starts, *self._entries))

    def arrays(self) -> tuple[Array, Array, Array]:
        rows, columns, values = self._entries
        pointers = np.zeros(self._rows + 1, np.int64)
        indices, ordered = (self._backend.empty(values.shape, kind) for kind in ("int32", values.dtype.name))
        for (first, last), (start, stop) in zip(pairwise(self._edges), pairwise(self._starts), strict=True):
            pointers[first + 1 : last + 1] = np.bincount(rows[start:stop] - first % STRIPE, minlength=last - first)
            order = start + np.argsort(rows[start:stop], stable=True)
            indices[start:stop], ordered[start:stop] = columns[order], values[order]
        return pointers.cumsum(), indices, ordered

    def multiply(self, x: Array) -> Array:
        x, out = as_contiguous(x), self._backend.empty((self._rows, *x.shape[1:]), dtype_name(x.dtype))
        threads.run_parallel(
            lambda cursor: sum_stripes(cursor, self._edges, self._starts, *self._entries, x, out),
            len(self._entries.values) * (0.5 if x.ndim == 1 else 2 + x.shape[1] / 8),
        )
        return out


class Kernels:
    crowd, layout = 1, "csc"

    def __init__(self, backend: Backend) -> None:
        self._backend = backend

    def scatter(self, pointers: Array, indices: Array, values: Array, x: Array, rows: int) -> Array | None:
        entries, arrays = (
            len(values),
            (as_contiguous(pointers), as_contiguous(indices), as_contiguous(values), as_contiguous(x)),
        )
        quickest = math.isqrt(ROWS_PER_TERM * entries // rows)
        parts = max(1, min(threads.CORES, quickest, entries // threads.MIN_NS_PER_THREAD))
        firsts = np.empty(parts, np.int64)
        if not find_firsts(arrays[0], entries, firsts):
            return None
        out = self._backend.empty((parts, rows), dtype_name(x.dtype))
        if not all(threads.run_parallel(lambda cursor: scatter_parts(cursor, firsts, *arrays, out), entries, parts)):
            return None
        return out[0] if parts == 1 else out.sum(0, out.dtype)

    def prepare(self, pointers: Array, indices: Array, values: Array, width: int, large: bool = False) -> Stripes:
        return Stripes(self._backend, as_contiguous(pointers), as_contiguous(indices), as_contiguous(values), width)
