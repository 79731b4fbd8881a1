"""A trained quantiser, as plain arrays on the host."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from sluicedb.backends.protocols.lists import CodeSpec
from sluicedb.core import checks
from sluicedb.core.errors import InputError

MAX_BITS = 8
MAX_NORM = 1e19  # of a decoded row. A given row's is at most 1e18, and float32 still holds the product of two of these


@dataclass(frozen=True, eq=False)
class Quantiser:
    """The centroids of the inverted lists, and the codebooks of the product quantiser.

    A row goes to the list of its nearest centroid. Its residual, the row minus that centroid, is split into subvectors,
    and each is encoded as the number of its nearest codeword. Under cosine, rows are made unit first.

    Attributes
    ----------
    metric : str
        "cosine", "dot" or "l2".
    centroids : float32 array of shape (lists, dim)
        One centroid for each list.
    codebooks : float32 array of shape (subvectors, 2**bits, ceil(dim / subvectors)), or None
        The codewords, which are zero past the last component. With None, a code is the row itself, as in IVF-Flat.
    residual : bool
        Whether codes describe residuals, and not whole rows (Faiss's `by_residual`).
    filing : {"l2", "dot"}
        How a row chooses its list: by the lowest distance to a centroid, or by the highest dot product.
    probing : {"l2", "dot"}
        How a query ranks the lists.
    """

    metric: str
    centroids: NDArray[np.float32]
    codebooks: NDArray[np.float32] | None
    residual: bool = True
    filing: str = "l2"
    probing: str = "l2"

    def __post_init__(self) -> None:
        checks.metric_name(self.metric)
        if not {self.filing, self.probing} <= {"l2", "dot"}:
            raise InputError(f"filing and probing must be 'l2' or 'dot', not {self.filing!r} and {self.probing!r}")
        object.__setattr__(self, "centroids", _copy_and_check(self.centroids, "centroids", 2))
        checks.dimension(self.dim)
        if self.codebooks is None:
            return
        codebooks = _copy_and_check(self.codebooks, "codebooks", 3)
        object.__setattr__(self, "codebooks", codebooks)
        wanted = self.subvectors, 1 << self.bits, self.shape.width
        if codebooks.shape != wanted or not 1 <= self.bits <= MAX_BITS or self.subvectors > self.dim:
            raise InputError(
                f"codebooks must have shape (subvectors, 2**bits, ceil({self.dim} / subvectors)), with at most "
                f"{self.dim} subvectors and 1 to {MAX_BITS} bits, not {codebooks.shape}"
            )
        if codebooks.swapaxes(0, 1).reshape(1 << self.bits, -1)[:, self.dim :].any():
            raise InputError(f"codebooks must hold zeros past component {self.dim}")

    @property
    def dim(self) -> int:
        """How many components a vector has."""
        return int(self.centroids.shape[1])

    @property
    def lists(self) -> int:
        """How many inverted lists there are (Faiss's `nlist`)."""
        return len(self.centroids)

    @property
    def subvectors(self) -> int:
        """How many parts a vector is split into (Faiss's `M`)."""
        return 1 if self.codebooks is None else len(self.codebooks)

    @property
    def bits(self) -> int:
        """How many bits encode each subvector (Faiss's `nbits`), or 0 without codebooks."""
        return 0 if self.codebooks is None else int(self.codebooks.shape[1]).bit_length() - 1

    @property
    def shape(self) -> CodeSpec:
        """The tuple of `metric`, `dim`, `subvectors` and `bits`, which decides the kernels that are used."""
        return CodeSpec(self.metric, self.dim, self.subvectors, self.bits)

    @property
    def code_size(self) -> int:
        """How many bytes a code has."""
        return self.shape.code_size


def _copy_and_check(values: NDArray[np.float32], name: str, axes: int) -> NDArray[np.float32]:
    """Copy centroids or codewords as float32, and check their shape and norms."""
    array = np.array(values, np.float32, order="C")
    if array.ndim != axes or not array.size:
        raise InputError(f"{name} must have {axes} axes, none of them empty, not shape {array.shape}")
    with np.errstate(all="ignore"):
        if not (np.einsum("...i,...i", array, array) <= MAX_NORM**2 / 4).all():
            raise InputError(f"{name} must be finite, with norms of at most {MAX_NORM / 2:g}")
    return array
