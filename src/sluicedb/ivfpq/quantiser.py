"""A trained quantiser, as plain arrays on the host."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from sluicedb.backends.protocols.lists import CodeSpec
from sluicedb.core import checks
from sluicedb.core.errors import InputError

MAX_BITS = 8
LONGEST = 1e19  # of a decoded row. Rows are at most 1e18 long, and float32 still holds the products of these


@dataclass(frozen=True, eq=False)
class Quantiser:
    """A row is filed under a centroid, and coded as the nearest codeword to each part of what is left of it.

    Without codebooks, the code is the row itself. Under cosine, rows are made unit first.
    """

    metric: str
    centroids: NDArray[np.float32]  # [lists, dim]
    codebooks: NDArray[np.float32] | None  # [subvectors, 2**bits, ceil(dim / subvectors)]
    residual: bool = True  # if not, codes describe whole rows
    filing: str = "l2"  # how a row picks its list: "l2" or "dot"
    probing: str = "l2"  # how a query ranks the lists

    def __post_init__(self) -> None:
        checks.metric_name(self.metric)
        if not {self.filing, self.probing} <= {"l2", "dot"}:
            raise InputError(f"filing and probing must be 'l2' or 'dot', not {self.filing!r} and {self.probing!r}")
        object.__setattr__(self, "centroids", _own(self.centroids, "centroids", 2))
        checks.dimension(self.dim)
        if self.codebooks is None:
            return
        books = _own(self.codebooks, "codebooks", 3)
        object.__setattr__(self, "codebooks", books)
        wanted = self.subvectors, 1 << self.bits, self.shape.width
        if books.shape != wanted or not 1 <= self.bits <= MAX_BITS or self.subvectors > self.dim:
            raise InputError(
                f"codebooks must have shape (subvectors, 2**bits, ceil({self.dim} / subvectors)), with at most "
                f"{self.dim} subvectors and 1 to {MAX_BITS} bits, not {books.shape}"
            )
        if books.swapaxes(0, 1).reshape(1 << self.bits, -1)[:, self.dim :].any():
            raise InputError(f"codebooks must hold zeros past component {self.dim}")

    @property
    def dim(self) -> int:
        return int(self.centroids.shape[1])

    @property
    def lists(self) -> int:
        return len(self.centroids)

    @property
    def subvectors(self) -> int:
        return 1 if self.codebooks is None else len(self.codebooks)

    @property
    def bits(self) -> int:
        return 0 if self.codebooks is None else int(self.codebooks.shape[1]).bit_length() - 1

    @property
    def shape(self) -> CodeSpec:
        return CodeSpec(self.metric, self.dim, self.subvectors, self.bits)

    @property
    def code_size(self) -> int:
        return self.shape.code_size


def _own(values: NDArray[np.float32], name: str, axes: int) -> NDArray[np.float32]:
    array = np.array(values, np.float32, order="C")
    if array.ndim != axes or not array.size:
        raise InputError(f"{name} must have {axes} axes, none of them empty, not shape {array.shape}")
    with np.errstate(all="ignore"):
        if not (np.einsum("...i,...i", array, array) <= LONGEST**2 / 4).all():
            raise InputError(f"{name} must be finite, with norms of at most {LONGEST / 2:g}")
    return array
