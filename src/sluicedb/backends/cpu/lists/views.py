"""A book and its pages, as the kernels read them."""

from typing import NamedTuple
from weakref import WeakKeyDictionary

import numpy as np
from numpy.typing import NDArray

from sluicedb.backends.cpu.lists.fields import COPIED, PAGE
from sluicedb.backends.cpu.lists.panels import as_panels, in_panels
from sluicedb.backends.protocols.lists import CodeSpec, DeviceQuantiser, Pages
from sluicedb.core.arrays import Array
from sluicedb.core.checks import METRICS
from sluicedb.host.buffers import padded_dim
from sluicedb.host.jit import Integer, inlined_helper

LIST = 0x7FFFFFFF  # the part of a probe's key that is the list's number

_flat: WeakKeyDictionary[DeviceQuantiser, NDArray[np.float32]] = WeakKeyDictionary()


class Words(NamedTuple):
    metric: int
    residual: bool
    sizes: tuple[int, int, int]  # subvectors, bits and width
    panels: Array
    words: Array  # the codebooks, flat and padded
    anchors: Array
    bias: Array  # minus infinity past the last list


class Prepared(NamedTuple):
    book: DeviceQuantiser
    centroids: Array  # panels
    words: Words


class Shelf(NamedTuple):
    codes: Array  # flat
    page_bytes: int
    rows: Array
    terms: Array
    sizes: Array
    first: Array
    order: Array
    margins: Array
    stamps: Array
    floor: int


def prepare(book: DeviceQuantiser) -> Prepared:
    shape = book.shape
    words = Words(
        METRICS.index(shape.metric), bool(book.residual), sizes_of(shape), as_panels(book.codebooks), flat_words(book),
        book.anchors, in_panels(book.bias),
    )  # fmt: skip
    return Prepared(book, as_panels(book.shifted), words)


def flat_codes(pages: Pages, shape: CodeSpec) -> Array:
    return (pages.codes.swapaxes(1, 2) if shape.bits else pages.codes).reshape(-1)


def shelf_of(pages: Pages, shape: CodeSpec) -> Shelf:
    return Shelf(
        flat_codes(pages, shape), PAGE * shape.code_size, pages.rows, pages.terms, pages.sizes, pages.first,
        pages.order, pages.margins, pages.stamps, pages.floor,
    )  # fmt: skip


@inlined_helper
def is_eligible(shelf: Shelf, allowed: Array, page: Integer, lane: Integer) -> bool:
    """An empty `allowed` allows all that have not been removed."""
    row = np.uint32(shelf.rows[page, lane])
    living = row >= len(shelf.stamps) or shelf.stamps[row] <= shelf.floor
    return living & (len(allowed) == 0 or allowed[row])  # type: ignore[return-value]


def plain(array: Array) -> Array:
    """As the kernels are compiled for it: contiguous and writeable."""
    return array if array.flags.carray else array.copy()


def sizes_of(shape: CodeSpec) -> tuple[int, int, int]:
    return shape.subvectors, shape.bits, shape.width


def flat_words(book: DeviceQuantiser) -> NDArray[np.float32]:
    if book not in _flat:
        _flat[book] = np.concatenate([book.codebooks.reshape(-1), np.zeros(COPIED, np.float32)])
    return _flat[book]


def new_row(shape: CodeSpec) -> NDArray[np.float32]:
    """Room for `fields.decode` to write to."""
    return np.empty(shape.subvectors * shape.width + COPIED, np.float32)


def new_wide(count: int, dim: int) -> NDArray[np.float64]:
    """Room for `score.widen` to write to."""
    return np.empty((count, padded_dim(dim)))
