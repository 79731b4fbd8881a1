"""The HNSW indexes. They build no graph: a search scores their storage exactly, so no `efSearch` would find more."""

import copy
from dataclasses import dataclass
from typing import Self

from sluicedb.core.errors import InputTypeError
from sluicedb.faiss.base.hooks import Request
from sluicedb.faiss.base.index import Index
from sluicedb.faiss.base.stored import IndexFlatCodes
from sluicedb.faiss.base.wrapper import Wrapper
from sluicedb.faiss.common import arguments
from sluicedb.faiss.common.arguments import METRIC_L2
from sluicedb.faiss.flat import IndexFlatIP, IndexFlatL2
from sluicedb.faiss.pq import IndexPQ
from sluicedb.faiss.scalar_quantizer import IndexScalarQuantizer


@dataclass(slots=True, eq=False)
class HNSW:
    """The options of a graph, which are an index's `hnsw`. They have no effect, and a file keeps the first three.

    Attributes
    ----------
    M, efConstruction, efSearch : int
    check_relative_distance, search_bounded_queue : bool
    """

    M: int = 32
    efConstruction: int = 40
    efSearch: int = 16
    check_relative_distance: bool = True
    search_bounded_queue: bool = True


class IndexHNSW(Wrapper):
    """An index with the attributes of Faiss's HNSW, whose searches are those of its storage.

    Parameters
    ----------
    storage : IndexFlat, IndexPQ or IndexScalarQuantizer
    M : int
        Has no effect.

    Attributes
    ----------
    hnsw : HNSW
    """

    __slots__ = ("hnsw",)

    def __init__(self, storage: Index, M: int = 32) -> None:
        if not isinstance(storage, IndexFlatCodes):
            raise InputTypeError(f"storage must be a flat, PQ or scalar quantizer index, not {storage!r}")
        self._init_parts(storage.d, storage)
        self.hnsw = HNSW(arguments.positive(M, "M"))

    @property
    def storage(self) -> Index:
        """The index that holds the vectors."""
        return self._first

    def _pass_on(self, request: Request) -> Request:
        return request if request.params is None else request._replace(params=None)

    def _frozen(self) -> Self:
        twin = super()._frozen()
        twin.hnsw = copy.copy(self.hnsw)
        return twin


class IndexHNSWFlat(IndexHNSW):
    """An `IndexHNSW` over whole vectors, which finds the exact nearest.

    Parameters
    ----------
    d : int
        The number of components of a vector.
    M : int
        Has no effect.
    metric : {METRIC_L2, METRIC_INNER_PRODUCT}
    """

    __slots__ = ()

    def __init__(self, d: int, M: int, metric: int = METRIC_L2) -> None:
        super().__init__(IndexFlatL2(d) if arguments.metric_type(metric) == METRIC_L2 else IndexFlatIP(d), M)


class IndexHNSWSQ(IndexHNSW):
    """An `IndexHNSW` over an `IndexScalarQuantizer`.

    Parameters
    ----------
    d, qtype, metric
        As for `IndexScalarQuantizer`.
    M : int
        Has no effect.
    """

    __slots__ = ()

    def __init__(self, d: int, qtype: int, M: int, metric: int = METRIC_L2) -> None:
        super().__init__(IndexScalarQuantizer(d, qtype, metric), M)


class IndexHNSWPQ(IndexHNSW):
    """An `IndexHNSW` over an `IndexPQ`.

    Parameters
    ----------
    d, pq_m, pq_nbits, metric
        The `d`, `M`, `nbits` and `metric` of the `IndexPQ`.
    M : int
        Has no effect.
    """

    __slots__ = ()

    def __init__(self, d: int, pq_m: int, M: int, pq_nbits: int = 8, metric: int = METRIC_L2) -> None:
        super().__init__(IndexPQ(d, pq_m, pq_nbits, metric), M)
