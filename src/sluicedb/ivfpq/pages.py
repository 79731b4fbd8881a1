"""Write rows into the pages of inverted lists, read their codes back, and find the slot that holds a row.

A slot is `page * page size + position in the page`. A GPU does this work with the array operations here, and the CPU
with fused kernels that give the same bits.
"""

from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from sluicedb.backends.protocols.lists import InsertBatch, Pages
from sluicedb.clustering.rows import row_chunks
from sluicedb.core.arrays import Array, to_numpy
from sluicedb.ivfpq.coder import Coder

LOCATOR_GROWTH = 1.25

Int32s = NDArray[np.int32]
Int64s = NDArray[np.int64]
Radii = NDArray[np.float64]
FilledSlots = tuple[Int32s, Int32s, Int64s]  # row numbers, list ids and slots


def insert(coder: Coder, pages: Pages, batch: InsertBatch, counts: Int64s, radii: Radii) -> Radii:
    """Write a batch's codes, row numbers and terms into their slots. `counts` is the batch's rows for each list.

    `radii` is the length of the longest residual in each list. Returns a copy that includes the new rows.
    """
    if coder.fused:
        return coder.fused.insert(coder.prepared, pages, batch, radii)
    backend, page_size, xp = coder.backend, coder.kernels.page_size, coder.backend.xp
    ends, radii = counts.cumsum(), radii.copy()
    offsets = backend.put(batch.offsets) + page_size * xp.asarray(pages.page_starts[:-1], dtype=xp.int64)
    for part in row_chunks(backend, len(batch.order), coder.spec.dim):
        picked = batch.order[part]
        list_ids, codes = xp.asarray(batch.list_ids[picked], dtype=xp.int64), batch.codes[picked]
        terms, norms = _terms_and_norms(coder, list_ids, codes)
        positions = xp.arange(part.start, part.stop, device=list_ids.device) + offsets[list_ids]  # along the page table
        slots = pages.page_table[positions // page_size], positions % page_size
        pages.codes[slots], pages.terms[slots] = codes, terms
        pages.rows[slots] = xp.asarray(batch.rows[picked], dtype=xp.int32)
        starts, stops = (ends - counts).clip(part.start), ends.clip(None, part.stop)
        touched = np.flatnonzero(starts < stops)
        radii[touched] = np.maximum(radii[touched], np.maximum.reduceat(to_numpy(norms), starts[touched] - part.start))
    return radii


def read_codes(coder: Coder, pages: Pages, slots: Int64s) -> Array:
    """Copy out the codes in some slots, on the device."""
    if coder.fused:
        return coder.fused.read_codes(pages, coder.spec, slots)
    device_slots, page_size = coder.backend.put(slots), coder.kernels.page_size
    return pages.codes[device_slots // page_size, device_slots % page_size]


def _terms_and_norms(coder: Coder, list_ids: Array, codes: Array) -> tuple[Array, Array]:
    """Compute each row's float32 term, and the norm of its residual.

    With `x` the decoded row minus the origin, the term is `-|x|² / 2` under l2, `1 / |x|` under cosine and 0 under dot.
    """
    backend, arrays, metric, xp = coder.backend, coder.arrays, coder.spec.metric, coder.backend.xp
    if coder.spec.bits:
        rows = coder.kernels.decode_residuals(coder.prepared, codes)
    else:
        rows = coder.decode(list_ids, codes) - arrays.centroids[list_ids]
    norms = xp.sqrt(backend.squares(rows))
    if metric == "dot":
        return xp.zeros_like(norms, dtype=xp.float32), norms
    if arrays.residual:
        rows += arrays.shifted_centroids[list_ids]
    squares = backend.squares(rows)
    terms = -squares / 2 if metric == "l2" else xp.where(squares > 1e-60, squares**-0.5, 0)
    return xp.asarray(terms, dtype=xp.float32), norms


class RowLocator:
    """A map from row number to list id and slot, shared by all the versions that share pages.

    It is filled on first use, and catches up with the rows of each later version. That needs no lock: threads that
    catch up at once write the same values, and only for rows that no earlier version has.
    """

    # The row count and the list sizes of the version last seen, and the list ids and slots by row number.
    _known: tuple[int, Int64s | int, Int32s, Int64s] = (0, 0, np.empty(0, np.int32), np.empty(0, np.int64))

    def find(
        self, rows: Int64s, row_count: int, sizes: Int64s, slots_after: Callable[[Int64s | int], FilledSlots]
    ) -> tuple[Int32s, Int64s]:
        """The list ids and slots of some live rows of a version, which has `row_count` rows in lists of these `sizes`.

        `slots_after` lists that version's slots past some earlier sizes.
        """
        known_rows, known_sizes, list_ids, slots = self._known
        if len(slots) < row_count:
            capacity = int(LOCATOR_GROWTH * row_count)
            known_rows, known_sizes, list_ids, slots = 0, 0, np.empty(capacity, np.int32), np.empty(capacity, np.int64)
        if known_rows < row_count:
            new_rows, new_list_ids, new_slots = slots_after(known_sizes)
            list_ids[new_rows], slots[new_rows] = new_list_ids, new_slots
            self._known = row_count, sizes, list_ids, slots
        return list_ids[rows], slots[rows]
