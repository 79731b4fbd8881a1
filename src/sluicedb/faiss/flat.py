"""The flat indexes, whose search is exact."""

from sluicedb.faiss.base.stored import IndexFlatCodes
from sluicedb.faiss.common.arguments import METRIC_INNER_PRODUCT, METRIC_L2, METRIC_NAMES
from sluicedb.faiss.common.errors import FaissError
from sluicedb.faiss.storage.stores import FlatStore


class IndexFlat(IndexFlatCodes):
    """An index that stores whole vectors and finds the exact nearest, with the kernels of `sluicedb.Index`.

    Parameters
    ----------
    d : int
        The number of components of a vector, from 1 to 65,536.
    metric : {METRIC_L2, METRIC_INNER_PRODUCT}

    Raises
    ------
    ValueError
        If `d` is out of range.
    NotImplementedError
        For any other of Faiss's metrics.
    """

    __slots__ = ()

    def __init__(self, d: int, metric: int = METRIC_L2) -> None:
        self._init_state(d, metric)
        self._publish(self._version.reset(FlatStore.empty(self._d, METRIC_NAMES[self.metric_type])))

    def _decoding_bytes(self) -> int:
        return 0 if self.device == "cpu" else 2 * self._d  # a GPU may hold float16

    def _check_mergeable(self, other: object) -> None:
        if not isinstance(other, IndexFlat) or other.d != self.d:
            raise FaissError(f"can only merge a flat index with d = {self.d} into this one, not {other!r}")
        if type(other) is not type(self) and other.metric_type != self.metric_type:
            raise FaissError(f"cannot merge {other!r} into {self!r}, whose metric differs; add its vectors")


class IndexFlatL2(IndexFlat):
    """An `IndexFlat` that ranks by squared Euclidean distance.

    Parameters
    ----------
    d : int
        The number of components of a vector.
    """

    __slots__ = ()

    def __init__(self, d: int) -> None:
        super().__init__(d, METRIC_L2)


class IndexFlatIP(IndexFlat):
    """An `IndexFlat` that ranks by inner product.

    Parameters
    ----------
    d : int
        The number of components of a vector.
    """

    __slots__ = ()

    def __init__(self, d: int) -> None:
        super().__init__(d, METRIC_INNER_PRODUCT)
