"""Product quantisation: the quantizer itself, and the index that scans the codes of all its vectors."""

import copy
from typing import Self

import numpy as np
from numpy.typing import NDArray

from sluicedb.backends import choose
from sluicedb.backends.protocols.backend import Backend
from sluicedb.core import checks, memory
from sluicedb.core.arrays import Array, like
from sluicedb.core.sizes import cdiv
from sluicedb.core.types import AnyArray, ArrayOrTensor, VectorsLike
from sluicedb.faiss.base.stored import NO_LIMITS, IndexFlatCodes
from sluicedb.faiss.base.training import CodedIndex, choose_seed, training_sample
from sluicedb.faiss.common import arguments, unsupported
from sluicedb.faiss.common.arguments import METRIC_L2, METRIC_NAMES, check_rows, guard_rows
from sluicedb.faiss.common.errors import FaissError, FaissValueError
from sluicedb.faiss.common.swig import StdVector
from sluicedb.faiss.parameters import ClusteringParameters, SearchParameters, SearchParametersPQ
from sluicedb.faiss.storage.version import ProbeLimits
from sluicedb.ivfpq.coder import Coder
from sluicedb.ivfpq.quantiser import MAX_BITS, Quantiser
from sluicedb.ivfpq.training import train_codebooks


class ProductQuantizer:
    """Splits a vector into M subvectors, and codes each as the nearest of 2 ** nbits centroids.

    Parameters
    ----------
    d : int
        The number of components of a vector, which must be a multiple of `M`.
    M : int
        The number of subvectors.
    nbits : int
        The bits of each subvector's code, from 1 to 8.

    Attributes
    ----------
    cp : ClusteringParameters
        The options for training.

    Raises
    ------
    RuntimeError
        If `d` is not a multiple of `M`, or `nbits` is above 8.
    """

    __slots__ = ("_codebooks", "_shape", "cp", "verbose")

    def __init__(self, d: int, M: int, nbits: int) -> None:
        if M == 0:
            raise FaissValueError("M must be at least 1, not 0")
        self._shape = checks.dimension(d), arguments.positive(M, "M"), arguments.positive(nbits, "nbits")
        if self.d % self.M:
            raise FaissError(f"d ({d}) must be a multiple of the number of subquantizers M ({M}); sluicedb.IVFPQ pads")
        if self.nbits > MAX_BITS:
            raise unsupported.error(f"codes of {nbits} bits", "nbits")
        self._codebooks: NDArray[np.float32] | None = None  # [M, ksub, dsub]; replaced, and never changed in place
        self.cp, self.verbose = ClusteringParameters(), False

    d = property(lambda self: self._shape[0], doc="The number of components of a vector.")
    M = property(lambda self: self._shape[1], doc="The number of subvectors.")
    nbits = property(lambda self: self._shape[2], doc="The bits of each subvector's code.")
    dsub = property(lambda self: self.d // self.M, doc="The number of components of a subvector.")
    ksub = property(lambda self: 2**self.nbits, doc="The number of centroids for each subvector.")
    code_size = property(lambda self: cdiv(self.M * self.nbits, 8), doc="The size in bytes of one vector's code.")

    @property
    def centroids(self) -> StdVector:
        """The codebooks, [M, ksub, dsub], flattened. They are zero until trained or set by `copy_array_to_vector`."""

        def write(values: NDArray[np.float32]) -> None:
            if values.size != self.d * self.ksub:
                raise FaissValueError(f"the codebooks have {self.d * self.ksub} numbers, not {values.size}")
            self._codebooks = arguments.finite(values, "a").reshape(self.M, self.ksub, self.dsub)

        return StdVector(
            lambda: np.zeros(self.d * self.ksub, "f4") if self._codebooks is None else self._codebooks, write
        )

    def train(self, x: VectorsLike) -> None:
        """Learn the codebooks, on the CPU.

        Parameters
        ----------
        x : array of shape (n, d)

        Raises
        ------
        RuntimeError
            If there are fewer than `ksub` rows.
        ValueError
            If `x` has another shape, or a row has NaN, infinity or a norm above 1e18.
        """
        backend = choose("cpu")[0]
        self._train(backend, check_rows(backend, arguments.matrix(x, self.d)))

    def compute_codes(self, x: VectorsLike) -> ArrayOrTensor:
        """Encode vectors.

        Parameters
        ----------
        x : array of shape (n, d)

        Returns
        -------
        array of uint8, of shape (n, code_size)

        Raises
        ------
        RuntimeError
            If the quantizer is not trained.
        ValueError
            If `x` has another shape, or a row has NaN, infinity or a norm above 1e18.
        """
        rows, backend = arguments.matrix(x, self.d), choose("cpu")[0]
        with guard_rows(backend, rows):
            return like(Coder(backend, self._make_quantiser("l2")).encode(rows)[1], x)

    def decode(self, codes: AnyArray) -> ArrayOrTensor:
        """Turn codes into the vectors that they stand for.

        Parameters
        ----------
        codes : array of uint8, of shape (n, code_size)

        Returns
        -------
        array of float32, of shape (n, d)

        Raises
        ------
        RuntimeError
            If the quantizer is not trained.
        ValueError, TypeError
            If `codes` has another shape or type.
        """
        packed = arguments.codes(codes, self.code_size)
        memory.require(4 * len(packed) * self.d, f"{len(packed):,} vectors", "decode fewer at a time")
        coder = Coder(choose("cpu")[0], self._make_quantiser("l2"))
        return like(coder.decode(np.zeros(len(packed), np.int32), packed), codes)

    def _train(self, backend: Backend, x: Array) -> None:
        rows, seed = training_sample(x, self.ksub, self.cp), choose_seed(self.cp)
        with guard_rows(backend, rows):
            self._codebooks = train_codebooks(backend, rows, self.M, self.nbits, iterations=self.cp.niter, seed=seed)

    def _make_quantiser(self, metric: str) -> Quantiser:
        """The codebooks as those of an IVF-PQ index that has one list, whose centroid is zero."""
        if self._codebooks is None:
            raise FaissError("this ProductQuantizer is not trained; call train(x) first")
        return Quantiser(metric, np.zeros((1, self.d), np.float32), self._codebooks)

    def _copy(self) -> Self:
        twin = copy.copy(self)
        twin.cp = copy.copy(self.cp)
        return twin


class IndexPQ(CodedIndex, IndexFlatCodes):
    """An index that stores a product code for each vector, and scores every code in a search. It must be trained.

    Parameters
    ----------
    d, M, nbits : int
        As for `ProductQuantizer`, which also lists the errors.
    metric : {METRIC_L2, METRIC_INNER_PRODUCT}

    Attributes
    ----------
    do_polysemous_training, polysemous_ht
        Can be set, and have no effect.
    """

    __slots__ = ("_pq", "do_polysemous_training", "polysemous_ht")

    ST_PQ, ST_HE, ST_generalized_HE, ST_SDC, ST_polysemous, ST_polysemous_generalize = range(6)

    def __init__(self, d: int, M: int, nbits: int, metric: int = METRIC_L2) -> None:
        self._init_state(d, metric)
        self._pq = ProductQuantizer(d, M, nbits)
        self.do_polysemous_training, self.polysemous_ht = False, self._pq.M * self._pq.nbits + 1

    @property
    def search_type(self) -> int:
        """Always `ST_PQ`. Setting another raises NotImplementedError."""
        return self.ST_PQ

    @search_type.setter
    def search_type(self, search_type: int) -> None:
        if search_type != self.ST_PQ:
            raise unsupported.error(f"IndexPQ's search_type {search_type}, only 0 (ST_PQ)")

    @property
    def pq(self) -> ProductQuantizer:
        """The codebooks. The index follows changes to them only while it is empty."""
        return self._pq

    def _code_bytes(self) -> int:
        return int(self._pq.code_size)

    def _probe_limits(self, params: SearchParameters | None) -> ProbeLimits:
        if params is not None and not isinstance(params, SearchParametersPQ):
            raise FaissError(f"an IndexPQ takes SearchParametersPQ, not {type(params).__name__}")
        return NO_LIMITS

    def _training_state(self) -> tuple[object, ...] | None:
        return None if self._pq._codebooks is None else (self._pq._codebooks,)

    def _make_quantiser(self) -> Quantiser:
        return self._pq._make_quantiser(METRIC_NAMES[self.metric_type])

    def _train_quantizers(self, x: Array) -> None:
        self._pq._train(self._backend, x)

    def _copy_quantizers(self) -> None:
        self._pq = self._pq._copy()
