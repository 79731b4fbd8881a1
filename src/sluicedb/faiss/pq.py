"""Product quantisation without lists."""

import copy
from typing import Any

import numpy as np
from numpy.typing import NDArray

from sluicedb.backends import choose
from sluicedb.backends.protocols.backend import Backend
from sluicedb.core import checks, memory
from sluicedb.core.arrays import Array, like, to_numpy
from sluicedb.faiss import clustering
from sluicedb.faiss.base.training import CodedIndex
from sluicedb.faiss.base.writes import IndexFlatCodes
from sluicedb.faiss.common import arguments, unsupported
from sluicedb.faiss.common.arguments import METRIC_L2, METRICS
from sluicedb.faiss.common.bad_vectors import Explaining, check_rows
from sluicedb.faiss.common.errors import RefusedError
from sluicedb.faiss.common.swig import Vector
from sluicedb.faiss.parameters import ClusteringParameters, SearchParameters, SearchParametersPQ
from sluicedb.faiss.storage.version import Probing
from sluicedb.ivfpq.coder import Coder
from sluicedb.ivfpq.quantiser import MAX_BITS, Quantiser
from sluicedb.ivfpq.training import train_codebooks


class ProductQuantizer:
    """Splits a vector into M parts, and codes each as the nearest of 2 ** nbits centroids."""

    __slots__ = ("_codebooks", "_shape", "cp", "verbose")

    def __init__(self, d: int, M: int, nbits: int) -> None:
        if M == 0:
            raise RefusedError("M must be at least 1, not 0")
        self._shape = checks.dimension(d), arguments.count(M, "M"), arguments.count(nbits, "nbits")
        if self.d % self.M:
            raise RuntimeError(
                f"d ({d}) must be a multiple of the number of subquantizers M ({M}); sluicedb.IVFPQ pads"
            )
        if self.nbits > MAX_BITS:
            raise unsupported.refusal(f"codes of {nbits} bits", "nbits")
        self._codebooks: NDArray[np.float32] | None = None  # replaced, never changed
        self.cp, self.verbose = ClusteringParameters(), False

    d = property(lambda self: self._shape[0])
    M = property(lambda self: self._shape[1])
    nbits = property(lambda self: self._shape[2])
    dsub = property(lambda self: self.d // self.M)
    ksub = property(lambda self: 2**self.nbits)
    code_size = property(lambda self: -(-self.M * self.nbits // 8))

    @property
    def centroids(self) -> Vector:
        """[M, ksub, dsub], flattened."""
        return Vector(lambda: np.zeros(self.d * self.ksub, np.float32) if self._codebooks is None else self._codebooks)

    def train(self, x: Any) -> None:
        backend = choose("cpu")[0]
        self._codebooks = self._learned(backend, check_rows(backend, arguments.matrix(x, self.d)))

    def compute_codes(self, x: Any) -> Array:
        rows, backend = arguments.matrix(x, self.d), choose("cpu")[0]
        with Explaining(backend, rows):
            return like(Coder(backend, self._quantiser("l2")).encode(rows)[1], x)

    def decode(self, codes: Any) -> Array:
        packed = to_numpy(arguments.matrix(codes, self.code_size, "codes"))
        if packed.dtype != np.uint8:
            raise TypeError(f"codes must be uint8, not {packed.dtype}")
        memory.require(4 * len(packed) * self.d, f"{len(packed):,} vectors", "decode fewer at a time")
        return like(
            Coder(choose("cpu")[0], self._quantiser("l2")).decode(np.zeros(len(packed), np.int32), packed), codes
        )

    def _learned(self, backend: Backend, x: Array) -> NDArray[np.float32]:
        rows = clustering.training_rows(x, self.ksub, self.cp)
        with Explaining(backend, rows):
            return train_codebooks(
                backend, rows, self.M, self.nbits, iterations=self.cp.niter, seed=clustering.seed(self.cp)
            )

    def _quantiser(self, metric: str) -> Quantiser:
        """One list, whose centroid is zero."""
        if self._codebooks is None:
            raise RuntimeError("this ProductQuantizer is not trained; call train(x) first")
        return Quantiser(metric, np.zeros((1, self.d), np.float32), self._codebooks)

    def _copy(self) -> "ProductQuantizer":
        twin = copy.copy(self)
        twin.cp = copy.copy(self.cp)
        return twin


class IndexPQ(CodedIndex, IndexFlatCodes):
    __slots__ = ("_pq", "do_polysemous_training", "polysemous_ht")

    ST_PQ, ST_HE, ST_generalized_HE, ST_SDC, ST_polysemous, ST_polysemous_generalize = range(6)

    def __init__(self, d: int, M: int, nbits: int, metric: int = METRIC_L2) -> None:
        self._create(d, metric)
        self._pq = ProductQuantizer(d, M, nbits)
        self.do_polysemous_training, self.polysemous_ht = False, self._pq.M * self._pq.nbits + 1  # with no effect

    @property
    def search_type(self) -> int:
        return self.ST_PQ

    @search_type.setter
    def search_type(self, search_type: int) -> None:
        if search_type != self.ST_PQ:
            raise unsupported.refusal(f"IndexPQ's search_type {search_type}, only 0 (ST_PQ)", "")

    @property
    def pq(self) -> ProductQuantizer:
        return self._pq

    @property
    def code_size(self) -> int:
        return int(self._pq.code_size)

    def _probing(self, params: SearchParameters | None) -> Probing:
        if params is not None and not isinstance(params, SearchParametersPQ):
            raise RuntimeError(f"an IndexPQ takes SearchParametersPQ, not {type(params).__name__}")
        return super()._probing(params)

    def _sources(self) -> tuple[object, ...] | None:
        return None if self._pq._codebooks is None else (self._pq._codebooks,)

    def _quantiser(self) -> Quantiser:
        return self._pq._quantiser(METRICS[self._metric])

    def _learn(self, x: Array) -> None:
        self._pq._codebooks = self._pq._learned(self._backend, x)

    def _separate(self) -> None:
        self._pq = self._pq._copy()
