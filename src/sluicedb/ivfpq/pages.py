"""Write codes into their slots, with the terms that turn a scan's products into merits, and read them out."""

import numpy as np
from numpy.typing import NDArray

from sluicedb.backends.protocols.lists import InsertBatch, Pages
from sluicedb.core.arrays import Array, to_numpy
from sluicedb.ivfpq.coder import Coder
from sluicedb.ivfpq.rows import row_chunks


def file(
    coder: Coder, pages: Pages, new: InsertBatch, counts: NDArray[np.int64], reach: NDArray[np.float64]
) -> NDArray[np.float64]:
    """Returns the longest residual in each list, which was `reach`. `counts` are the new rows of each."""
    if coder.fused:
        return coder.fused.file(coder.prepared, pages, new, reach)
    backend, page, xp = coder.backend, coder.kernels.page, coder.backend.xp
    ends, reach = counts.cumsum(), reach.copy()
    leaps = backend.put(new.leaps) + page * xp.asarray(pages.first[:-1], dtype=xp.int64)  # along all the pages
    for part in row_chunks(backend, len(new.ranking), coder.book.shape.dim):
        at = new.ranking[part]
        owners, codes = xp.asarray(new.owners[at], dtype=xp.int64), new.codes[at]
        terms, lengths = _terms(coder, owners, codes)
        along = xp.arange(part.start, part.stop, device=owners.device) + leaps[owners]
        place = pages.order[along // page], along % page
        pages.codes[place], pages.terms[place] = codes, terms
        pages.rows[place] = xp.asarray(new.rows[at], dtype=xp.int32)
        starts, stops = (ends - counts).clip(part.start), ends.clip(None, part.stop)
        met = np.flatnonzero(starts < stops)
        reach[met] = np.maximum(reach[met], np.maximum.reduceat(to_numpy(lengths), starts[met] - part.start))
    return reach


def fetch(coder: Coder, pages: Pages, slots: NDArray[np.int64]) -> Array:
    """The codes in some slots, on the device."""
    if coder.fused:
        return coder.fused.fetch(pages, coder.book.shape, slots)
    places = coder.backend.put(slots)
    return pages.codes[places // coder.kernels.page, places % coder.kernels.page]


def _terms(coder: Coder, lists: Array, codes: Array) -> tuple[Array, Array]:
    """Each row's float32 term, and the length of its residual."""
    backend, book, xp = coder.backend, coder.book, coder.backend.xp
    rows = coder.kernels.residuals(book, codes) if book.shape.bits else coder.decode(lists, codes) - book.anchors[lists]
    lengths = xp.sqrt(backend.squares(rows))
    if book.shape.metric == "dot":
        return xp.zeros_like(lengths, dtype=xp.float32), lengths
    if book.residual:
        rows += book.shifted[lists]
    squares = backend.squares(rows)
    terms = -squares / 2 if book.shape.metric == "l2" else xp.where(squares > 1e-60, squares**-0.5, 0)
    return xp.asarray(terms, dtype=xp.float32), lengths
