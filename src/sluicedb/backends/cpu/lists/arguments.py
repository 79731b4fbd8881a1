"""The groups of arguments that the kernels share: a quantiser, the pages of the lists, and a batch of queries."""

from typing import NamedTuple

import numpy as np

from sluicedb.backends.cpu.lists.panels import as_panels, pad_bias
from sluicedb.backends.protocols.lists import CodeSpec, DeviceQuantiser, Pages
from sluicedb.core.arrays import Array
from sluicedb.core.checks import METRICS
from sluicedb.host.jit import Integer, inlined_helper

PAGE = 64  # slots in a page, which is one byte of each code in a cache line
LOW_BITS = 0x7FFFFFFF  # the part of a key that holds a list id or a row
COPY_WIDTH = 8  # floats that `codes.decode` moves at a time, so it may read and write this many too far


class QuantiserView(NamedTuple):
    """A quantiser as the kernels read it. Its arrays are float32."""

    metric: int
    residual: bool
    sizes: tuple[int, int, int]  # subvectors, bits and width
    codeword_panels: Array  # [subvectors, panels, width, PANEL]
    codewords: Array  # [subvectors * 2**bits * width + COPY_WIDTH]
    centroids: Array  # [lists, dim], or zeros without residuals
    bias: Array  # [lists, rounded up to whole panels], padded with minus infinity


class PreparedQuantiser(NamedTuple):
    """What `prepare` makes of a quantiser."""

    arrays: DeviceQuantiser
    centroid_panels: Array  # float32 [panels, dim, PANEL]: the shifted centroids
    view: QuantiserView


class ListsView(NamedTuple):
    """`Pages` as the kernels read them. The fields without a comment are described there."""

    codes: Array  # uint8, flat. A page is [code size, PAGE], or [PAGE, code size] for float32 rows
    page_bytes: int  # how many bytes of `codes` a page has
    rows: Array
    terms: Array
    sizes: Array
    page_starts: Array
    page_table: Array
    margins: Array
    delete_epochs: Array
    epoch: int


class SearchBatch(NamedTuple):
    """The queries of one pass, with what they search for and where their hits go."""

    queries: Array  # float32 [batch, dim]
    shifted: Array  # float32 [at least batch, subvectors * width]: the shifted queries, padded with zeros
    probed: Array  # int64 [batch, probes]: keys that hold each list's coarse score and id, nearest first
    allowed: Array  # bool [row count], or empty to allow all rows
    threshold: float  # rows with a lower similarity may be left out
    pools: Array  # int64 [batch, pool size]: see `pools`


def prepare(arrays: DeviceQuantiser) -> PreparedQuantiser:
    spec, codewords = arrays.spec, np.concatenate([arrays.codebooks.reshape(-1), np.zeros(COPY_WIDTH, np.float32)])
    view = QuantiserView(
        METRICS.index(spec.metric), bool(arrays.residual), (spec.subvectors, spec.bits, spec.width),
        as_panels(arrays.codebooks), codewords, arrays.centroids, pad_bias(arrays.bias),
    )  # fmt: skip
    return PreparedQuantiser(arrays, as_panels(arrays.shifted_centroids), view)


def view_of(pages: Pages, spec: CodeSpec) -> ListsView:
    codes = (pages.codes.swapaxes(1, 2) if spec.bits else pages.codes).reshape(-1)
    return ListsView(
        codes, PAGE * spec.code_size, pages.rows, pages.terms, pages.sizes, pages.page_starts, pages.page_table,
        pages.margins, pages.delete_epochs, pages.epoch,
    )  # fmt: skip


@inlined_helper
def is_eligible(lists: ListsView, allowed: Array, page: Integer, lane: Integer) -> bool:
    """Whether the row in a slot is live and allowed. A slot's `lane` is its position in its page."""
    row = np.uint32(lists.rows[page, lane])
    live = row >= len(lists.delete_epochs) or lists.delete_epochs[row] <= lists.epoch
    return live & (len(allowed) == 0 or allowed[row])  # type: ignore[return-value]


def as_writeable(array: Array) -> Array:
    """A contiguous and writeable array, as the kernels are compiled for. It is a copy only if it has to be."""
    return array if array.flags.carray else array.copy()
