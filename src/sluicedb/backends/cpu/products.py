"""Sparse products on the CPU.

A one-shot product gives each thread an equal share of the entries and a result of its own, and then adds the results.
A prepared matrix is cut into stripes of rows, each of which one thread sums. Indices are cast to uint64 in hot loops,
because Numba tests a signed index for being negative.
"""

import math
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from numpy import uint64

from sluicedb.backends.protocols.backend import Backend
from sluicedb.core.arrays import Array, dtype_name
from sluicedb.core.sizes import cdiv
from sluicedb.host import threads
from sluicedb.host.buffers import CACHE_LINE, as_contiguous
from sluicedb.host.intrinsics import claims, prefetch
from sluicedb.host.jit import kernel
from sluicedb.host.parallel_kernel import parallel_kernel

PREFETCH_DISTANCE = 64  # entries between the prefetch of an item and its use
CACHED_SUMS = 2**13  # so many sums are in the first-level cache, and need no prefetch
STRIPE_ROWS = 2**16  # no stripe crosses a multiple of so many rows, so a row within it fits uint16
STRIPE_ALIGNMENT = 16  # each stripe starts at a multiple of so many rows
ROWS_PER_TERM = 4  # of the threads' own results, so many rows are added up in the time that one term takes


class StripedEntries(NamedTuple):
    """A matrix's entries, by stripe and then by column."""

    rows: Array  # uint16 [entries]: the row, modulo STRIPE_ROWS
    columns: Array  # uint32 [entries]
    values: Array  # [entries]


@kernel
def split_entries(pointers: Array, entries: int, first_columns: Array) -> bool:
    """Find the column in which each equal share of the entries starts. Returns False if the pointers are malformed."""
    valid, shares = (pointers[0] == 0) & (pointers[len(pointers) - 1] == entries), len(first_columns)
    for column in range(len(pointers) - 1):
        valid &= pointers[column] <= pointers[column + 1]
    column = 0
    for share in range(shares if valid else 0):
        while pointers[column + 1] <= entries * share // shares and column + 2 < len(pointers):
            column += 1
        first_columns[share] = column
    return valid  # type: ignore[no-any-return]


@parallel_kernel
def scatter_shares(
    cursor: Array, first_columns: Array, pointers: Array, indices: Array, values: Array, x: Array, out: Array
) -> bool:
    """Multiply CSC arrays by x, with each share of the entries summed into its own row of `out`, [shares, rows].

    `split_entries` has checked the pointers. Returns True if an index is out of range.
    """
    (shares, rows), entries = out.shape, len(values)
    for share in claims(cursor, shares, 1):
        sums, start, stop = out[share], entries * share // shares, entries * (share + 1) // shares
        for row in range(rows):
            sums[row] = 0
        column = first_columns[share]
        while start < stop:
            factor, end = x[column], min(pointers[column + 1], stop)
            for entry in range(uint64(start), uint64(end)):
                if rows > CACHED_SUMS:
                    prefetch(sums, indices[min(entry + uint64(PREFETCH_DISTANCE), uint64(entries - 1))], 0)
                at = uint64(np.int64(indices[entry]))
                if at >= uint64(rows):
                    return True
                sums[at] += x.dtype.type(values[entry]) * factor
            start, column = end, column + 1
    return False


@kernel
def count_entries(indices: Array, counts: Array) -> None:
    """Count the entries in each block of STRIPE_ALIGNMENT rows."""
    for row in indices:
        counts[uint64(row // STRIPE_ALIGNMENT)] += 1


@kernel
def fill_stripes(
    pointers: Array, indices: Array, values: Array, stripe_of_block: Array, ends: Array, out: StripedEntries
) -> None:
    """Append each entry of CSC arrays to its stripe in `out`. `ends` keeps where each stripe ends so far."""
    for column in range(len(pointers) - 1):
        for entry in range(uint64(pointers[column]), uint64(pointers[column + 1])):
            stripe = stripe_of_block[uint64(indices[entry] // STRIPE_ALIGNMENT)]
            at = uint64(ends[stripe])
            out.rows[at], out.columns[at], out.values[at] = indices[entry] % STRIPE_ROWS, column, values[entry]
            ends[stripe] += 1


@parallel_kernel
def sum_stripes(
    cursor: Array, edges: Array, starts: Array, rows: Array, columns: Array, values: Array, x: Array, out: Array
) -> None:
    """Multiply the arrays of `StripedEntries` by a vector or a matrix.

    Stripe i has the rows from `edges[i]` up to `edges[i + 1]`, and the entries from `starts[i]` up to `starts[i + 1]`.
    """
    for stripe in claims(cursor, len(edges) - 1, 1):
        out[edges[stripe] : edges[stripe + 1]] = 0
        sums, stop = out[edges[stripe] // STRIPE_ROWS * STRIPE_ROWS :], uint64(starts[stripe + 1])
        for entry in range(uint64(starts[stripe]), stop):
            value, row, column = x.dtype.type(values[entry]), rows[entry], columns[entry]
            if x.ndim == 1:
                sums[row] += value * x[column]
            else:
                coming = min(entry + uint64(PREFETCH_DISTANCE // 4), stop - uint64(1))
                for byte in range(0, min(x.shape[1] * x.itemsize, 256), CACHE_LINE):
                    prefetch(sums, rows[coming], byte)
                    prefetch(x, columns[coming], byte)
                for j in range(x.shape[1]):
                    sums[row, j] += value * x[column, j]


class StripedMatrix:
    """The CPU's `PreparedMatrix`, made from CSC arrays.

    Each stripe of rows has its entries in order of column, so x is read in order and the sums stay in a core's cache.
    One thread sums a whole stripe, so the number of threads cannot change the bits.
    """

    def __init__(self, backend: Backend, pointers: Array, indices: Array, values: Array, rows: int) -> None:
        self._backend, self._rows, count = backend, rows, len(values)
        before = np.zeros(cdiv(rows, STRIPE_ALIGNMENT) + 1, np.int64)  # the entries before each block of rows
        count_entries(indices, before[1:])
        before.cumsum(out=before)
        shares = np.searchsorted(before, np.linspace(0, count, min(4 * threads.CORES, 1 + count // 2**16), False))
        edges = np.unique([*shares, *range(0, len(before), STRIPE_ROWS // STRIPE_ALIGNMENT), len(before) - 1])
        self._edges, self._starts = np.minimum(edges * STRIPE_ALIGNMENT, rows), before[edges]
        self._entries = StripedEntries(*(backend.empty((count,), t) for t in ("uint16", "uint32", values.dtype.name)))
        stripe_of_block = np.repeat(np.arange(len(edges) - 1, dtype=np.uint32), np.diff(edges))
        fill_stripes(pointers, indices, values, stripe_of_block, self._starts.copy(), self._entries)

    @property
    def nbytes(self) -> int:
        return sum(array.nbytes for array in (self._edges, self._starts, *self._entries))

    def to_csr(self) -> tuple[Array, Array, Array]:
        rows, columns, values = self._entries
        counts = np.zeros(self._rows + 1, np.int64)
        indices, ordered = (self._backend.empty(values.shape, kind) for kind in ("int32", values.dtype.name))
        for (first, last), (start, stop) in zip(pairwise(self._edges), pairwise(self._starts), strict=True):
            counts[first + 1 : last + 1] = np.bincount(rows[start:stop] - first % STRIPE_ROWS, minlength=last - first)
            order = start + np.argsort(rows[start:stop], stable=True)
            indices[start:stop], ordered[start:stop] = columns[order], values[order]
        return counts.cumsum(), indices, ordered

    def multiply(self, x: Array) -> Array:
        x, out = as_contiguous(x), self._backend.empty((self._rows, *x.shape[1:]), dtype_name(x.dtype))
        nanoseconds = len(self._entries.values) * (0.5 if x.ndim == 1 else 2 + x.shape[1] / 8)
        threads.run_parallel(sum_stripes, (self._edges, self._starts, *self._entries, x, out), nanoseconds)
        return out


class Kernels:
    """The CPU's `ProductKernels`."""

    all_kernels_from, layout = 1, "csc"

    def __init__(self, backend: Backend) -> None:
        self._backend = backend

    def scatter(self, pointers: Array, indices: Array, values: Array, x: Array, rows: int) -> Array | None:
        arrays = as_contiguous(pointers), as_contiguous(indices), as_contiguous(values), as_contiguous(x)
        entries = len(values)
        quickest = math.isqrt(ROWS_PER_TERM * entries // rows)  # each further share is one more result to add up
        shares = max(1, min(threads.CORES, quickest, entries // threads.MIN_NS_PER_THREAD))
        first_columns = np.empty(shares, np.int64)
        if not split_entries(arrays[0], entries, first_columns):
            return None
        out = self._backend.empty((shares, rows), dtype_name(x.dtype))
        if threads.run_parallel(scatter_shares, (first_columns, *arrays, out), entries, shares):
            return None
        return out[0] if shares == 1 else out.sum(0, out.dtype)

    def prepare(self, pointers: Array, indices: Array, values: Array, width: int, large: bool) -> StripedMatrix:
        pointers, indices, values = map(as_contiguous, (pointers, indices, values))
        return StripedMatrix(self._backend, pointers, indices, values, width)
