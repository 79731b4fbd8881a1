"""The IVF index whose lists hold scalar codes."""

import copy

from sluicedb.backends.protocols.backend import Backend
from sluicedb.clustering import kmeans
from sluicedb.core.arrays import Array
from sluicedb.faiss.base.index import Index
from sluicedb.faiss.base.training import choose_seed
from sluicedb.faiss.common.arguments import METRIC_L2
from sluicedb.faiss.ivf_base import ResidualIVF
from sluicedb.faiss.scalar_quantizer import ScalarQuantizer
from sluicedb.faiss.storage.stores import CodedStore
from sluicedb.faiss.storage.version import IndexStore
from sluicedb.ivfpq.quantiser import Quantiser

TRAINING_ROWS = 100_000  # from which the ranges are learned, as in Faiss


class IndexIVFScalarQuantizer(ResidualIVF):
    """An IVF index that stores a few bits for each component. It must be trained.

    Parameters
    ----------
    quantizer, d, nlist
        As for `IndexIVFFlat`, which also lists the errors.
    qtype : int
        As for `ScalarQuantizer`. The 16-bit types are rounded so, but take 32 bits a component in memory.
    metric : {METRIC_L2, METRIC_INNER_PRODUCT}
    by_residual : bool
        Whether a code stands for the vector less its list's centroid.
    """

    __slots__ = ("_sq",)

    def __init__(
        self, quantizer: Index, d: int, nlist: int, qtype: int, metric: int = METRIC_L2, by_residual: bool = True
    ) -> None:
        self._init_lists(quantizer, d, nlist, metric)
        self._sq, self._by_residual = ScalarQuantizer(d, qtype), bool(by_residual)

    @property
    def sq(self) -> ScalarQuantizer:
        """The ranges. The index follows changes to them only while it is empty."""
        return self._sq

    def _code_bytes(self) -> int:
        return int(self._sq.code_size)

    def _decoding_bytes(self) -> int:
        return 4 * self._d if self._sq.bits == 16 else self._code_bytes()

    def _training_state(self) -> tuple[object, ...] | None:
        coarse, fine = super()._training_state(), self._sq._training_state()
        return coarse and fine and coarse + fine

    def _make_quantiser(self) -> Quantiser:
        return self._quantiser_for(self._quantizer.reconstruct_n(), self._sq._codec.codebooks(), self._by_residual)

    def _empty_store(self, state: tuple[object, ...]) -> IndexStore:
        return CodedStore.empty(self._backend, self._make_quantiser(), state, self._sq._codec)

    def _train(self, x: Array) -> None:
        if self._sq._codec.kind.ranges or not (self.ntotal and self._training_state()):  # or there is nothing to learn
            super()._train(x)

    def _train_codebooks(self, backend: Backend, x: Array, centroids: Array) -> None:
        if self._sq._codec.kind.ranges:
            self._sq.train(self._residuals(backend, kmeans.sample(x, TRAINING_ROWS, choose_seed(self.cp)), centroids))

    def _copy_quantizers(self) -> None:
        super()._copy_quantizers()
        self._sq = copy.copy(self._sq)
