"""Inverted files, of whole vectors or of product codes."""

import copy
import operator
from typing import Any

import numpy as np

from sluicedb.backends.protocols.backend import Backend
from sluicedb.core import checks
from sluicedb.core.arrays import Array, to_numpy
from sluicedb.faiss import clustering
from sluicedb.faiss.base.index import Index, checked
from sluicedb.faiss.base.training import CodedIndex
from sluicedb.faiss.common import arguments, unsupported
from sluicedb.faiss.common.arguments import METRIC_INNER_PRODUCT, METRIC_L2, METRICS, Ids
from sluicedb.faiss.common.bad_vectors import Explaining
from sluicedb.faiss.common.errors import RefusedError
from sluicedb.faiss.flat import IndexFlat
from sluicedb.faiss.parameters import ClusteringParameters, SearchParameters, SearchParametersIVF
from sluicedb.faiss.pq import ProductQuantizer
from sluicedb.faiss.storage.version import Probing
from sluicedb.ivfpq.coder import Coder
from sluicedb.ivfpq.quantiser import Quantiser

USE_HASHTABLE = "use set_direct_map_type(DirectMap.Hashtable)"


class DirectMap:
    """Whether an IVF index lets `reconstruct` look ids up. No table is built until it does."""

    __slots__ = ("_type",)
    NoMap, Array, Hashtable = range(3)

    def __init__(self, kind: int) -> None:
        self._type = kind

    @property
    def type(self) -> int:
        return self._type

    def no(self) -> bool:
        return self._type == DirectMap.NoMap


class IndexIVF(CodedIndex):
    __slots__ = (
        "_direct_map", "_nlist", "_quantizer", "_reach", "clustering_index", "cp", "parallel_mode",
        "quantizer_trains_alone",
    )  # fmt: skip

    KEEPS_IDS = True

    def _create_lists(self, quantizer: IndexFlat, d: int, nlist: int, metric: int) -> None:
        self._create(d, metric)
        self.quantizer, self._nlist = quantizer, arguments.count(nlist, "nlist")
        if self._nlist > checks.MAX_ROWS:
            raise ValueError(f"nlist is {nlist:,}; the limit is {checks.MAX_ROWS:,}")
        self._reach, self._direct_map = Probing(), DirectMap(DirectMap.NoMap)
        self.cp = ClusteringParameters(niter=10, spherical=self._metric == METRIC_INNER_PRODUCT)
        self.clustering_index: Index | None = None  # if set, training runs on its device
        self.parallel_mode, self.quantizer_trains_alone = 0, "\0"  # these have no effect

    @property
    def quantizer(self) -> IndexFlat:
        """The centroids. The index works from a copy, and follows changes to them only while it is empty."""
        return self._quantizer

    @quantizer.setter
    def quantizer(self, quantizer: IndexFlat) -> None:
        if not isinstance(checked(quantizer), IndexFlat):
            raise TypeError(f"quantizer must be an IndexFlatL2 or IndexFlatIP, not {quantizer!r}")
        if quantizer.d != self._d:
            raise RuntimeError(f"the quantizer has d = {quantizer.d}, but the index has d = {self._d}")
        with self._writing():
            if self.ntotal and not (
                quantizer.metric_type == self._quantizer.metric_type
                and np.array_equal(quantizer.reconstruct_n(), self._quantizer.reconstruct_n())
            ):
                self._require_empty("give it other centroids")
            self._quantizer: IndexFlat = quantizer

    @property
    def nlist(self) -> int:
        return self._nlist

    @property
    def nprobe(self) -> int:
        return self._reach.nprobe

    @nprobe.setter
    def nprobe(self, nprobe: int) -> None:
        self._reach = _reach(nprobe, self.max_codes)

    @property
    def max_codes(self) -> int:
        """If not 0, `search` opens no more lists for a query once it has seen this many vectors."""
        return self._reach.max_codes

    @max_codes.setter
    def max_codes(self, max_codes: int) -> None:
        self._reach = _reach(self.nprobe, max_codes)

    @property
    def direct_map(self) -> DirectMap:
        return self._direct_map

    def sa_code_size(self) -> int:
        """A code that stands alone also holds its list's number, in whole bytes."""
        return super().sa_code_size() + ((self._nlist - 1).bit_length() + 7) // 8

    def make_direct_map(self, new_maintain_direct_map: bool = True) -> None:
        self.set_direct_map_type(DirectMap.Array if new_maintain_direct_map else DirectMap.NoMap)

    def set_direct_map_type(self, type: int) -> None:
        if type not in (DirectMap.NoMap, DirectMap.Array, DirectMap.Hashtable):
            raise RefusedError(f"the direct map's type must be DirectMap.NoMap, Array or Hashtable, not {type!r}")
        with self._writing() as contents:
            if type == DirectMap.Array and (contents.own.ids.view(np.uint64) >= contents.own.count).any():
                raise RuntimeError(f"an array direct map needs ids from 0 to ntotal - 1; {USE_HASHTABLE}")
            self._direct_map = DirectMap(int(type))

    def _check_ids(self, ids: Ids | None) -> None:
        if ids is not None and self._direct_map.type == DirectMap.Array:
            raise RuntimeError(f"an index with an array direct map cannot take ids; {USE_HASHTABLE}")

    def _check_removal(self) -> None:
        if self._direct_map.type == DirectMap.Array:
            raise RuntimeError(f"an index with an array direct map cannot remove vectors; {USE_HASHTABLE}")

    def _check_lookup(self) -> None:
        if self._direct_map.no():
            raise RuntimeError("the direct map is not initialized; call make_direct_map() before reconstruct")

    def _reconstruct_range(self, first: int, count: int) -> Array:
        """This needs no direct map. The row of an id that is absent is NaN."""
        store, labels = self._view()
        if not 0 <= first <= labels.count - count:
            raise RuntimeError(f"cannot reconstruct {count} vectors from id {first}: the index has {labels.count}")
        rows = labels.find(np.arange(first, first + count))
        found = self._trained(store).vectors(rows[rows >= 0])
        if len(found) == count:
            return found
        self._require_room_for(count)
        vectors = np.full((count, self._d), np.nan, np.float32)
        vectors[rows >= 0] = found
        return vectors

    def _probing(self, params: SearchParameters | None) -> Probing:
        if params is None:
            reach = self._reach
        elif not isinstance(params, SearchParametersIVF):
            raise RuntimeError(f"an IVF index takes SearchParametersIVF(sel=, nprobe=), not {type(params).__name__}")
        elif params.quantizer_params is not None and params.quantizer_params.sel is not None:
            raise unsupported.refusal("a selector of lists in quantizer_params", "")
        else:
            reach = _reach(params.nprobe, params.max_codes)
        if not reach.nprobe:
            raise RuntimeError("nprobe must be at least 1 to search, not 0")
        return reach

    def _sources(self) -> tuple[object, ...] | None:
        contents = self._quantizer._contents
        return (contents,) if contents.own.count == self._nlist else None

    def _quantiser(self) -> Quantiser:
        return self._coarse(self._quantizer.reconstruct_n())

    def _coarse(self, centroids: Array, codebooks: Array = None, residual: bool = True) -> Quantiser:
        coarse = METRICS[self._quantizer.metric_type]
        return Quantiser(METRICS[self._metric], centroids, codebooks, residual, filing=coarse, probing=coarse)

    @property
    def _trainer(self) -> Backend:
        return self._backend if self.clustering_index is None else checked(self.clustering_index)._base._backend

    def _learn(self, x: Array) -> None:
        """A quantizer that has nlist centroids already keeps them."""
        ready = self._quantizer.ntotal == self._nlist
        centroids = (
            self._quantizer.reconstruct_n() if ready else clustering.cluster(self._trainer, x, self._nlist, self.cp)[0]
        )
        self._learn_codes(x, centroids)
        if not ready:
            self._quantizer.reset()
            self._quantizer.add(centroids)

    def _learn_codes(self, x: Array, centroids: Array) -> None:
        pass

    def _separate(self) -> None:
        self._quantizer, self.cp, self.clustering_index = self._quantizer._copy("cpu"), copy.copy(self.cp), None
        self.own_fields = True


def _reach(nprobe: int, max_codes: int) -> Probing:
    reach = Probing(operator.index(nprobe), operator.index(max_codes))
    if not (0 <= reach.nprobe < 2**64 and reach.max_codes >= 0):
        raise RuntimeError(f"nprobe and max_codes must be from 0 to 2**64 - 1, not {nprobe} and {max_codes}")
    return reach


class IndexIVFFlat(IndexIVF):
    __slots__ = ()

    def __init__(self, quantizer: IndexFlat, d: int, nlist: int, metric: int = METRIC_L2) -> None:
        self._create_lists(quantizer, d, nlist, metric)
        self.is_trained = quantizer.ntotal == nlist

    @property
    def code_size(self) -> int:
        return 4 * self._d

    @property
    def by_residual(self) -> bool:
        return False

    def _train(self, x: Any) -> None:
        if self.ntotal and self._sources():  # the centroids would stay, and there is nothing else to learn
            arguments.matrix(x, self._d)
        else:
            super()._train(x)


class IndexIVFPQ(IndexIVF):
    __slots__ = (
        "_by_residual", "_pq", "do_polysemous_training", "polysemous_ht", "scan_table_threshold",
        "use_precomputed_table",
    )  # fmt: skip

    def __init__(self, quantizer: IndexFlat, d: int, nlist: int, M: int, nbits: int, metric: int = METRIC_L2) -> None:
        self._create_lists(quantizer, d, nlist, metric)
        self._pq, self._by_residual = ProductQuantizer(d, M, nbits), True
        # These have no effect: every code of a probed list is scored.
        self.do_polysemous_training = False
        self.polysemous_ht = self.scan_table_threshold = self.use_precomputed_table = 0

    def precompute_table(self) -> None:
        """Has no effect."""

    @property
    def pq(self) -> ProductQuantizer:
        return self._pq

    @property
    def code_size(self) -> int:
        return int(self._pq.code_size)

    @property
    def by_residual(self) -> bool:
        """Whether a code stands for the vector less its list's centroid."""
        return self._by_residual

    @by_residual.setter
    def by_residual(self, by_residual: bool) -> None:
        if self.is_trained and bool(by_residual) != self._by_residual:
            raise RuntimeError("by_residual must be set before training, since the codebooks depend on it")
        self._by_residual = bool(by_residual)

    def _sources(self) -> tuple[object, ...] | None:
        lists = super()._sources()
        return None if lists is None or self._pq._codebooks is None else (*lists, self._pq._codebooks)

    def _quantiser(self) -> Quantiser:
        return self._coarse(self._quantizer.reconstruct_n(), self._pq._codebooks, self._by_residual)

    def _learn_codes(self, x: Array, centroids: Array) -> None:
        rows, backend = clustering.training_rows(x, self._pq.ksub, self._pq.cp), self._trainer
        if self._by_residual:
            with Explaining(backend, rows):
                lists = to_numpy(Coder(backend, self._coarse(centroids)).assign(rows))
            rows = np.asarray(to_numpy(rows), np.float32) - centroids[lists]
        self._pq._codebooks = self._pq._learned(backend, rows)

    def _separate(self) -> None:
        super()._separate()
        self._pq = self._pq._copy()


def try_extract_index_ivf(index: Index) -> IndexIVF | None:
    base = checked(index)._base
    return base if isinstance(base, IndexIVF) else None


def extract_index_ivf(index: Index) -> IndexIVF:
    """The index itself, or the one inside an id map."""
    found = try_extract_index_ivf(index)
    if found is None:
        raise RuntimeError(f"{index!r} is not an IVF index, and holds none")
    return found


def merge_into(index0: Index, index1: Index, shift_ids: bool) -> None:
    """Move the vectors of the IVF index `index1` to `index0`. With `shift_ids`, its ntotal is added to their ids."""
    index0.merge_from(index1, extract_index_ivf(index0).ntotal if shift_ids else 0)
