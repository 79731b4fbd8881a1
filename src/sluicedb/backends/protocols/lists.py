"""What inverted lists need from a backend, and the buffers that they hand it.

A search scans each probed list with cheap arithmetic, and then decodes and scores only the candidates:

1. The query becomes the *shifted query* `p`: it is made unit under cosine, and the quantiser's origin is subtracted.
   Distances between vectors far from zero keep their precision that way.
2. A stored row is its list's centroid plus a residual `r`. The scan approximates `p · (centroid - origin) + p · r`.
3. Each row has a precomputed *term*, which turns that product into the row's *estimate*. The product is multiplied by
   the term under cosine, and added to it otherwise. An estimate approximates the similarity, except under l2, where
   it approximates half of `|p|² - distance`.
4. Adding a *slack*, which covers every rounding error, turns the estimate into an upper bound. Each row whose bound
   may be among the best k is decoded and given its exact score.

So the hits do not depend on how a backend estimates.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol, runtime_checkable

import numpy as np
from numpy.typing import NDArray

from sluicedb.core.arrays import Array
from sluicedb.core.sizes import cdiv

# The columns of `Pages.margins`. A list's slack is `|p| * LINEAR + CONSTANT + |p|² * SQUARE`, and its RADIUS is the
# length of its longest residual.
LINEAR, CONSTANT, SQUARE, RADIUS = range(4)


class CodeSpec(NamedTuple):
    """The metric and the sizes of a quantiser. With 0 bits, a code is the row's own float32 bytes, as in IVF-Flat."""

    metric: str
    dim: int
    subvectors: int
    bits: int

    @property
    def width(self) -> int:
        """How many components a subvector has. Zeros pad the row to a whole number of subvectors."""
        return cdiv(self.dim, self.subvectors)

    @property
    def code_size(self) -> int:
        """How many bytes a code has."""
        return cdiv(self.subvectors * self.bits, 8) if self.bits else 4 * self.dim


@dataclass(frozen=True, eq=False)
class DeviceQuantiser:
    """A quantiser's float32 arrays on a device. Lists are probed in falling order of `p · shifted_centroids + bias`."""

    spec: CodeSpec
    residual: bool  # whether codes describe residuals, and not whole rows
    centroids: Array  # [lists, dim]: what is added to a decoded code, so zeros without residuals
    codebooks: Array  # [subvectors, 2**bits, width]
    origin: Array  # [dim]
    shifted_centroids: Array  # [lists, dim]: the true centroids minus the origin
    bias: Array  # [lists]


@dataclass(frozen=True, eq=False)
class Pages:
    """The rows of all the lists, in pages of `ListKernels.page_size` slots.

    List i has the pages `page_table[page_starts[i] : page_starts[i + 1]]`. Slots past its size may hold anything.
    """

    codes: Array  # uint8 [capacity, page size, code size], with the strides that the backend prefers
    rows: Array  # int32 [capacity, page size]: row numbers
    terms: Array  # float32 [capacity, page size]
    sizes: Array  # int32 [lists]: filled slots, including those of deleted rows
    page_starts: Array  # int32 [lists + 1]
    page_table: Array  # int32 [pages in use]
    margins: Array  # float32 [lists, 4]
    max_pages: NDArray[np.int64]  # [lists]: entry i is the total pages of the i + 1 longest lists
    delete_epochs: Array  # int16 by row number, covering at least the deleted rows that still have slots
    epoch: int  # a row whose delete epoch is above this is deleted. See `ivfpq.deletions`
    streams: set[int] = field(default_factory=set, init=False)  # the GPU streams that have read these buffers
    cache: dict[int, Any] = field(default_factory=dict, init=False)  # what a backend has worked out, by probes


class InsertBatch(NamedTuple):
    """Rows to write into pages. Row `order[i]` goes to position `i + offsets[its list id]` of its list."""

    list_ids: Array  # [n]
    codes: Array  # uint8 [n, code size]
    rows: Array  # [n]: row numbers
    order: Array  # int64 [n]: the stable argsort of `list_ids`
    offsets: NDArray[np.int64]  # [lists]


class ListKernels(Protocol):
    """The kernels that train, encode and search inverted lists."""

    page_size: int
    chunk_bytes: int  # how many bytes of rows are best worked on at a time
    scratch_bytes: int  # the most that a search may take, unless a single query needs more
    # The scan's largest errors in `p · r` and `p · centroid`, relative to the product of the norms. They leave out the
    # rounding of float32 sums, and whatever the scan itself adds to the slack.
    residual_error: float
    centroid_error: float
    screened_size: float  # from so many components of centroids on, a dense index is quicker than `assign`

    def assign(self, rows: Array, centroids: Array, origin: Array | None) -> tuple[Array, Array]:
        """Find the nearest of [parts, count, width] centroids to each part of [n, parts * width] rows.

        Returns int32 labels and float32 losses, both [parts, n]. With an `origin` [parts, width], about which to
        measure, the loss is the squared distance. Without one, it is the negated dot product.
        """

    def sum_clusters(self, rows: Array, labels: Array, count: int) -> tuple[Array, Array]:
        """The float64 sums [parts, count, width] and the sizes of the clusters, with the same bits on every run."""

    def pack(self, labels: Array, spec: CodeSpec) -> Array:
        """Pack labels [subvectors, n] into codes [n, code size], least significant bit first."""

    def decode_residuals(self, prepared: Any, codes: Array) -> Array:
        """Join the codewords that each code names, as [n, dim]."""

    def allocate_codes(self, capacity: int, spec: CodeSpec) -> Array:
        """Make an empty `Pages.codes` of `capacity` pages."""

    def prepare(self, quantiser: DeviceQuantiser) -> Any:
        """Lay a quantiser out as this backend's kernels read it. Other methods take the result as `prepared`."""

    def search(
        self, prepared: Any, pages: Pages, allowed: Array | None, queries: Array, k: int, probes: int,
        threshold: float = -math.inf,
    ) -> tuple[Array, Array]:  # fmt: skip
        """Find the best k decoded rows in each query's `probes` nearest lists, as padded scores and ids.

        `allowed` has a boolean for each row number, and on a GPU it must leave out deleted rows. Rows whose similarity
        is below `threshold` may be left out. Raises BadQuery.
        """

    def rescore(
        self, vectors: Array, metric: str, queries: Array, slots: Array, ids: Array, k: int
    ) -> tuple[Array, Array]:
        """Score each query's candidates exactly from `vectors[slots]`, and return the best k, padded.

        `slots` and `ids` are [queries, candidates], and id -1 is no candidate. The queries are known to be valid.
        """


@runtime_checkable
class FusedListKernels(Protocol):
    """Extra kernels of the CPU, where starting an array operation takes longer than writing a row.

    A backend that has them also skips deleted rows in `search`, by reading `Pages.delete_epochs`.
    """

    def labeller(self, centroids: Array, origin: Array | None) -> Callable[[Array], Array]:
        """Make a function from rows to the labels of `ListKernels.assign`, for centroids that do not change."""

    def insert(self, prepared: Any, pages: Pages, batch: InsertBatch, radii: Array) -> NDArray[np.float64]:
        """Do what `ivfpq.pages.insert` does, in one kernel."""

    def read_codes(self, pages: Pages, spec: CodeSpec, slots: NDArray[np.int64]) -> Array:
        """Do what `ivfpq.pages.read_codes` does, in one kernel."""
