"""The inverted file (IVF) indexes, which keep a vector in the list of its nearest centroid and search a few lists."""

from sluicedb.backends.protocols.backend import Backend
from sluicedb.core.arrays import Array
from sluicedb.faiss.base.index import Index, check_index
from sluicedb.faiss.base.training import training_sample
from sluicedb.faiss.common.arguments import METRIC_L2
from sluicedb.faiss.common.errors import FaissError
from sluicedb.faiss.ivf_base import IndexIVF, ResidualIVF
from sluicedb.faiss.pq import ProductQuantizer
from sluicedb.ivfpq.quantiser import Quantiser


class IndexIVFFlat(IndexIVF):
    """An IVF index whose lists hold whole vectors.

    Parameters
    ----------
    quantizer : IndexFlat or IndexHNSWFlat
        Holds the centroids. If it has `nlist` vectors already, the index needs no training.
    d : int
        The number of components of a vector.
    nlist : int
        The number of lists.
    metric : {METRIC_L2, METRIC_INNER_PRODUCT}

    Raises
    ------
    RuntimeError
        If the quantizer has another `d`.
    TypeError
        If the quantizer is not a flat or HNSW index.
    """

    __slots__ = ()

    def __init__(self, quantizer: Index, d: int, nlist: int, metric: int = METRIC_L2) -> None:
        self._init_lists(quantizer, d, nlist, metric)
        self.is_trained = quantizer.ntotal == nlist

    @property
    def by_residual(self) -> bool:
        """Always False."""
        return False

    def _train(self, x: Array) -> None:
        if not (self.ntotal and self._training_state()):  # or the centroids would stay, with nothing else to learn
            super()._train(x)


class IndexIVFPQ(ResidualIVF):
    """An IVF index whose lists hold product codes. It must be trained.

    Parameters
    ----------
    quantizer, d, nlist
        As for `IndexIVFFlat`.
    M, nbits : int
        As for `ProductQuantizer`.
    metric : {METRIC_L2, METRIC_INNER_PRODUCT}

    Attributes
    ----------
    do_polysemous_training, polysemous_ht, scan_table_threshold, use_precomputed_table
        Can be set, and have no effect: every code of a probed list is scored.

    Raises
    ------
    RuntimeError
        If the quantizer has another `d`, `d` is not a multiple of `M`, or `nbits` is above 8.
    TypeError
        If the quantizer is not a flat or HNSW index.
    """

    __slots__ = ("_pq", "do_polysemous_training", "polysemous_ht", "scan_table_threshold", "use_precomputed_table")

    def __init__(self, quantizer: Index, d: int, nlist: int, M: int, nbits: int, metric: int = METRIC_L2) -> None:
        self._init_lists(quantizer, d, nlist, metric)
        self._pq = ProductQuantizer(d, M, nbits)
        self._by_residual, self.do_polysemous_training = True, False
        self.polysemous_ht = self.scan_table_threshold = self.use_precomputed_table = 0

    def precompute_table(self) -> None:
        """Has no effect."""

    @property
    def pq(self) -> ProductQuantizer:
        """The codebooks. The index follows changes to them only while it is empty."""
        return self._pq

    def _code_bytes(self) -> int:
        return int(self._pq.code_size)

    def _training_state(self) -> tuple[object, ...] | None:
        coarse = super()._training_state()
        return None if coarse is None or self._pq._codebooks is None else (*coarse, self._pq._codebooks)

    def _make_quantiser(self) -> Quantiser:
        return self._quantiser_for(self._quantizer.reconstruct_n(), self._pq._codebooks, self._by_residual)

    def _train_codebooks(self, backend: Backend, x: Array, centroids: Array) -> None:
        self._pq._train(backend, self._residuals(backend, training_sample(x, self._pq.ksub, self._pq.cp), centroids))

    def _copy_quantizers(self) -> None:
        super()._copy_quantizers()
        self._pq = self._pq._copy()


def try_extract_index_ivf(index: Index) -> IndexIVF | None:
    """Get the IVF index that an index is or wraps, if there is one.

    Parameters
    ----------
    index : Index

    Returns
    -------
    IndexIVF or None
    """
    return next((each for each in check_index(index)._walk() if isinstance(each, IndexIVF)), None)


def extract_index_ivf(index: Index) -> IndexIVF:
    """Get the IVF index that an index is or wraps.

    Parameters
    ----------
    index : Index

    Returns
    -------
    IndexIVF
        The index itself, or the first inside its wrappers.

    Raises
    ------
    RuntimeError
        If neither is an IVF index.
    """
    if (inner := try_extract_index_ivf(index)) is None:
        raise FaissError(f"{index!r} is not an IVF index, and holds none")
    return inner


def merge_into(index0: Index, index1: Index, shift_ids: bool) -> None:
    """Move the vectors of one IVF index to another.

    Parameters
    ----------
    index0 : Index
        Receives the vectors.
    index1 : Index
        Is left empty.
    shift_ids : bool
        Whether `index0.ntotal` is added to the ids of the moved vectors.

    Raises
    ------
    RuntimeError
        If the two differ in kind or training.
    """
    check_index(index0).merge_from(index1, extract_index_ivf(index0).ntotal if shift_ids else 0)
