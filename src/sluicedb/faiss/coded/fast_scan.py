"""The fast-scan indexes. They are the PQ indexes with 4-bit codes, and differ only in their defaults and files."""

from typing import Any

from sluicedb.core.errors import InputTypeError
from sluicedb.faiss.base.index import Index
from sluicedb.faiss.base.stored import NO_LIMITS
from sluicedb.faiss.common import arguments
from sluicedb.faiss.common.errors import FaissValueError
from sluicedb.faiss.ivf import IndexIVFPQ
from sluicedb.faiss.parameters import SearchParameters
from sluicedb.faiss.pq import IndexPQ
from sluicedb.faiss.storage.version import ProbeLimits

BLOCK = 32  # vectors, whose codes a file interleaves
MAX_BLOCK = 1024

_FIELDS = (
    property(lambda self: self._bbs, doc="The number of vectors in a block of the file."),
    property(lambda self: self.pq.M, doc="The number of subvectors."),
    property(lambda self: self.pq.nbits, doc="The bits of each subvector's code."),
    property(lambda self: self.pq.ksub, doc="The number of codewords for each subvector."),
)


class IndexPQFastScan(IndexPQ):
    """An `IndexPQ` with 4-bit codes, whose file is that of Faiss's fast scan.

    Parameters
    ----------
    *given
        `d, M, nbits, metric=METRIC_L2, bbs=32`, or an `IndexPQ` to copy and then `bbs=32`. `nbits` must be 4.
        `bbs` is the number of vectors in a block of the file, a multiple of 32.

    Attributes
    ----------
    implem, qbs
        Can be set, and have no effect.
    """

    __slots__ = ("_bbs", "implem", "qbs")

    def __init__(self, *given: int | IndexPQ) -> None:
        self._bbs, self.implem, self.qbs = _initialise(self, IndexPQ, given, 4), 0, 0

    bbs, M, nbits, ksub = _FIELDS

    def _probe_limits(self, params: SearchParameters | None) -> ProbeLimits:
        return NO_LIMITS


class IndexIVFPQFastScan(IndexIVFPQ):
    """An `IndexIVFPQ` with 4-bit codes, whose file is that of Faiss's fast scan. `by_residual` starts as False.

    Parameters
    ----------
    *given
        `quantizer, d, nlist, M, nbits, metric=METRIC_L2, bbs=32`, or an `IndexIVFPQ` to copy and then `bbs=32`.
        See `IndexPQFastScan`.

    Attributes
    ----------
    implem, qbs, qbs2
        Can be set, and have no effect.
    """

    __slots__ = ("_bbs", "implem", "qbs", "qbs2")

    def __init__(self, *given: int | Index) -> None:
        self._bbs, self.implem, self.qbs, self.qbs2 = _initialise(self, IndexIVFPQ, given, 6), 0, 0, 0
        if not isinstance(given[0], IndexIVFPQ):
            self._by_residual = False

    bbs, M, nbits, ksub = _FIELDS


def _initialise(index: IndexPQ | IndexIVFPQ, base: Any, given: tuple[Any, ...], count: int) -> int:
    """Initialise the `base` class, whose constructor takes `count` arguments, or copy an index of it. Returns `bbs`."""
    if given and isinstance(given[0], base):
        index._assign_slots(given[0]._copy(None))
        rest = given[1:]
    else:
        base.__init__(index, *given[:count])
        rest = given[count:]
    if len(rest) > 1:
        raise InputTypeError(f"{type(index).__name__} got {len(rest) - 1} arguments after bbs")
    bbs = arguments.integer(rest[0], "bbs") if rest else BLOCK
    if index.pq.nbits != 4 or bbs % BLOCK or not 0 < bbs <= MAX_BLOCK:
        raise FaissValueError(
            f"fast scan needs nbits = 4 and a bbs that is a multiple of {BLOCK} up to {MAX_BLOCK}, "
            f"not {index.pq.nbits} and {bbs}"
        )
    return bbs
