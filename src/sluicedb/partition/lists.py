"""A table's rows in lists: each row's list, and a copy of the sketch in their order."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np
from numpy.typing import NDArray

from sluicedb.backends.protocols.backend import ALIGN, PLANE, Backend, PcaSketch, Table
from sluicedb.backends.protocols.partition import PAGE_ROWS, FirstRound, OrderedSketch
from sluicedb.core.arrays import Array, to_numpy
from sluicedb.core.bounds import Tier
from sluicedb.core.errors import OutOfMemoryError
from sluicedb.core.sizes import cdiv, slices
from sluicedb.partition.clusters import Clusters, kernels_for

UNSORTED_SHARE, MIN_UNSORTED = 1 / 64, 256  # the unsorted list has room for this share of the rows, and these besides
SAMPLED = 16  # rows of each list, from which its share of eligible rows is estimated
TAILS = (0.15, 0.07)  # the narrowest PCA tiers that leave at most these shares of a squared norm are copied
FIRST_LISTS, FIRST_ROWS, FIRST_ROWS_PER_HIT = 4, 2048, 16

Copy = tuple[Table, tuple[Tier, ...]]  # the `table` and `tiers` of an OrderedSketch


@dataclass(frozen=True)
class Lists:
    """The lists of a table's first `len(labels)` slots, with room for a few more in the unsorted list.

    Attributes
    ----------
    clusters : Clusters
    labels : int16 array
        The list of each slot.
    ordered : OrderedSketch
    sizes : float32 array
        The slots in each list, deleted ones included. Empty lists pad this and the next to a multiple of ALIGN.
    sampled : int64 [len(sizes), SAMPLED]
        Evenly spaced slots of each list.
    """

    clusters: Clusters
    labels: Array
    ordered: OrderedSketch
    sizes: Array
    sampled: Array

    @classmethod
    def of(cls, backend: Backend, table: Table, clusters: Clusters, labels: Array, copy: Copy | None = None) -> Self:
        """Order a table's sketch by the `labels` of all its slots. Raises MemoryError if there is no room for that.

        `copy` is the ordered sketch, if there is one already.
        """
        xp, count, lists = backend.xp, len(labels), len(clusters.centroids)
        sizes = to_numpy(xp.bincount(labels, minlength=lists)).astype(np.int64)
        ends = np.cumsum([*sizes.tolist(), _room(count) - count])
        capacity = (cdiv(_room(count), ALIGN) + 1) * ALIGN  # the CPU reads a whole tile from any position
        slots = backend.empty((capacity,), "int32")
        slots[:count] = xp.argsort(labels, stable=True)
        slots[count:] = xp.arange(count, capacity, device=slots.device)
        ordered = OrderedSketch(*copy or empty_copy(backend, table, capacity), slots, *map(backend.put, _pages(ends)))
        if copy is None:
            copy_sketch(backend, table, ordered, 0, count)
        sizes, ends = (np.pad(values, (0, -lists % ALIGN)) for values in (sizes, ends[:-1]))
        positions = (ends[:, None] - 1 - sizes[:, None] * np.arange(1, 2 * SAMPLED, 2) // (2 * SAMPLED)).clip(0)
        sampled = xp.asarray(slots[backend.put(positions)], dtype=xp.int64)
        return cls(clusters, labels, ordered, backend.put(sizes.astype(np.float32)), sampled)

    def __len__(self) -> int:
        return self.clusters.for_queries.lists

    @property
    def room(self) -> int:
        """How many slots they can hold."""
        return _room(len(self.labels))

    @property
    def buffers(self) -> list[Array]:
        """The arrays whose size follows the number of rows."""
        return [self.labels, self.ordered.slots, *self.ordered.table.sketch_buffers]

    def first_rows(self, k: int) -> int:
        """How many eligible rows the first round of a search reads."""
        return max(FIRST_ROWS, FIRST_LISTS * len(self.labels) // len(self)) + FIRST_ROWS_PER_HIT * k

    def first_round(self, sizes: Array, k: int, thinning: float) -> FirstRound:
        """That of a search with these `eligible_sizes`, for which one slot in `thinning` is eligible."""
        rows = self.first_rows(k)
        return FirstRound(sizes, rows, self.sizes, int(rows * thinning))

    def eligible_sizes(self, allowed: Array | None) -> Array:
        """An estimate of how many slots of each list a mask allows, in far less time than it takes to count them."""
        if allowed is None:
            return self.sizes
        return allowed.take(self.sampled).sum(1, dtype=self.sizes.dtype) * self.sizes / SAMPLED


def copy_sketch(backend: Backend, table: Table, ordered: OrderedSketch, start: int, stop: int) -> None:
    """Fill in a range of positions of an ordered sketch, from the table's own sketch."""
    copy, slots = ordered.table, ordered.slots[start:stop]
    if table.pca and copy.pca:
        codes, terms = (table.pca.codes, copy.pca.codes), [(table.pca.outliers, copy.pca.outliers)]
    else:
        old, new = table.sketches[Tier.INT8], copy.sketches[Tier.INT8]
        codes = old.codes[None], new.codes[None]
        terms = [(old.scale, new.scale), (old.error, new.error), (table.bias, copy.bias)]
    kernels_for(backend).copy_codes(*codes, slots, start)
    for source, target in terms:
        for part in slices(len(slots)):
            target[start:stop][part] = source[slots[part]]


def _room(sorted_slots: int) -> int:
    return min(int(sorted_slots * (1 + UNSORTED_SHARE)) + MIN_UNSORTED, 2**31 - 4 * PAGE_ROWS)


def empty_copy(backend: Backend, table: Table, capacity: int) -> Copy:
    """A table with a new, empty sketch, and its tiers.

    A probed list holds most of a query's near rows, so a loose screen would pass about as many as in an exact search,
    and save far less. The copy has the PCA tiers that leave a small tail or, without those, the 8-bit sketch.
    """
    spare = backend.scratch_bytes
    if table.pca:
        basis = table.pca.basis
        shares, widest = basis.tail_shares, max(basis.planes)
        tiers = {min((tier for tier in shares if shares[tier] <= tail), default=widest) for tail in TAILS}
        codes = backend.empty((basis.planes[max(tiers)], capacity, PLANE), "int8", spare)
        copy = PcaSketch(basis, codes, backend.empty((capacity,), "uint8"))
        return replace(table, pca=copy, sketches={}, bias=None), tuple(sorted(tiers))
    if Tier.INT8 not in table.sketches or (table.codes_on != "device" and backend.name != "cpu"):
        raise OutOfMemoryError(f"a partition copies the index's sketch, and {backend.name} has no room even for that")
    codes = backend.keep(backend.code_shape(capacity, table.spec.dim, Tier.INT8), "int8", table.codes_on, spare)
    bias, scale, error = (backend.empty((capacity,), "float32") for _ in range(3))
    sketch = replace(table.sketches[Tier.INT8], codes=codes, scale=scale, error=error)
    return replace(table, sketches={Tier.INT8: sketch}, bias=bias), (Tier.INT8,)


def _pages(ends: NDArray[np.int64]) -> tuple[NDArray[np.int32], NDArray[np.int32]]:
    """The `pages` and `first_pages` of lists that end at these positions."""
    sizes = np.diff(ends, prepend=0)
    counts = -(-sizes // PAGE_ROWS)
    first_pages, lists = np.append(0, counts.cumsum()), np.repeat(np.arange(len(ends)), counts)
    starts = (ends - sizes)[lists] + (np.arange(len(lists)) - first_pages[lists]) * PAGE_ROWS
    pages = np.column_stack([starts, np.minimum(starts + PAGE_ROWS, ends[lists]), lists])
    return pages.astype(np.int32), first_pages.astype(np.int32)
