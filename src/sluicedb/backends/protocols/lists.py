"""What inverted lists need from a backend, and the buffers that they hand it.

A query is first moved to `p`: made unit under cosine, less the book's origin. A row is its list's anchor plus a
residual `r`. A scan estimates `p · (anchor - origin) + p · r`, and turns that into a merit with the row's term: it
multiplies under cosine, and adds otherwise. The merit is the score, except under l2, where it is half of
`|p|² - distance`. Each estimate comes with a slack that covers its error, and every row that might be among the best
is then decoded and given the contract's score. So the answer does not depend on how a backend estimates.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol, runtime_checkable

import numpy as np
from numpy.typing import NDArray

from sluicedb.core.arrays import Array

# The columns of `Pages.margins`. A list's slack is `|p| * LINEAR + CONSTANT + |p|² * SQUARE`.
LINEAR, CONSTANT, SQUARE, REACH = range(4)


class CodeSpec(NamedTuple):
    """The sizes of a quantiser. With no bits, a code is the row's float32 bytes."""

    metric: str
    dim: int
    subvectors: int
    bits: int

    @property
    def width(self) -> int:
        """Components in a subvector. Zeros pad the last ones."""
        return -(-self.dim // self.subvectors)

    @property
    def code_size(self) -> int:
        return -(-self.subvectors * self.bits // 8) if self.bits else 4 * self.dim


@dataclass(frozen=True, eq=False)
class DeviceQuantiser:
    """A quantiser on a device, in float32. Lists are probed in order of `p · shifted + bias`."""

    shape: CodeSpec
    residual: bool
    anchors: Array  # [lists, dim]: the centroids, or zeros without residuals
    codebooks: Array  # [subvectors, 2**bits, width]
    origin: Array  # [dim]
    shifted: Array  # [lists, dim]: the centroids less the origin
    bias: Array  # [lists]


@dataclass(frozen=True, eq=False)
class Pages:
    """The rows of each list, in pages of `ListKernels.page` slots. Slots past a list's size may hold anything."""

    codes: Array  # uint8 [capacity, page, code size], with the strides that the backend likes
    rows: Array  # int32 [capacity, page]
    terms: Array  # float32 [capacity, page]
    sizes: Array  # int32 [lists]
    first: Array  # int32 [lists + 1]: where each list starts in `order`
    order: Array  # int32 page numbers
    margins: Array  # float32 [lists, 4]
    depths: NDArray[np.int64]  # the most pages that 1, 2, 3... lists have between them
    stamps: Array  # int16 by row number, for at least the dead slots. See `ivfpq.removals`
    floor: int  # a row whose stamp is above this has been removed
    streams: set[int] = field(default_factory=set, init=False)  # those on which a GPU has read it
    memo: dict[int, Any] = field(default_factory=dict, init=False)  # the kernels' own


class InsertBatch(NamedTuple):
    """Rows on their way into pages. The i-th in order of list goes to place `i + leaps[owner]` of its list."""

    owners: Array
    codes: Array
    rows: Array
    ranking: Array  # the positions of those three in order of list
    leaps: NDArray[np.int64]  # [lists]


class ListKernels(Protocol):
    page: int
    chunk_bytes: int  # how many bytes of rows are best worked on at a time
    scratch_bytes: int  # the most that a search may take, unless a single query needs more
    residual_error: float  # the most by which an estimate of `p · r` is off, over the norms
    anchor_error: float  # the same for the anchor. Neither counts float32 sums, or what a scan adds to the slack

    def nearest(self, rows: Array, centroids: Array, origin: Array | None) -> tuple[Array, Array]:
        """Labels (int32) and losses, both [parts, n], of rows [n, parts * width] among [parts, count, width] centroids.

        The loss is the squared distance, measured about an `origin` [parts, width], or without one minus the product.
        """

    def totals(self, rows: Array, labels: Array, count: int) -> tuple[Array, Array]:
        """The float64 sums [parts, count, width] and the sizes of the clusters, with the same bits on every run."""

    def pack(self, labels: Array, shape: CodeSpec) -> Array:
        """Codes [n, code size] from labels [subvectors, n], least significant bit first."""

    def residuals(self, book: DeviceQuantiser, codes: Array) -> Array:
        """The [n, dim] codewords that codes name."""

    def new_codes(self, capacity: int, shape: CodeSpec) -> Array:
        """See `Pages.codes`."""

    def prepare(self, book: DeviceQuantiser) -> Any:
        """The book as `search` wants it."""

    def search(
        self, prepared: Any, pages: Pages, allowed: Array | None, queries: Array, k: int, probes: int,
        least: float = -math.inf,
    ) -> tuple[Array, Array]:  # fmt: skip
        """Padded scores and ids of the best decoded rows of the nearest lists. Raises BadQuery.

        `allowed` is by row number, and on a GPU it must leave out removed rows. Rows whose similarity is below `least` may be
        left out.
        """

    def refine(
        self, vectors: Array, metric: str, queries: Array, slots: Array, ids: Array, k: int
    ) -> tuple[Array, Array]:
        """The best k of each good query's `ids` (-1 for none), scored from `vectors[slots]`, padded."""


@runtime_checkable
class FusedListKernels(Protocol):
    """What the CPU's kernels have besides, because an array operation there takes longer to start than to write a row.

    Their `search` also reads `Pages.stamps`.
    """

    def labeller(self, centroids: Array, origin: Array | None) -> Callable[[Array], Array]:
        """The labels of `nearest`, as a function of the rows."""

    def file(self, prepared: Any, pages: Pages, new: InsertBatch, reach: NDArray[np.float64]) -> NDArray[np.float64]:
        """See `ivfpq.filing.file`."""

    def fetch(self, pages: Pages, shape: CodeSpec, slots: NDArray[np.int64]) -> Array:
        """See `ivfpq.filing.fetch`."""
