"""What the IVF indexes share: the quantizer, the limits of a search, and the direct map."""

import copy
from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from sluicedb.backends import choose
from sluicedb.backends.protocols.backend import Backend
from sluicedb.core import checks
from sluicedb.core.arrays import Array, to_numpy
from sluicedb.core.errors import InputError, InputTypeError
from sluicedb.core.sizes import cdiv
from sluicedb.core.types import AnyArray, ArrayOrTensor, VectorsLike
from sluicedb.faiss.base.index import Index, check_index
from sluicedb.faiss.base.stored import stored_indexes
from sluicedb.faiss.base.training import CodedIndex, run_kmeans
from sluicedb.faiss.common import arguments, unsupported
from sluicedb.faiss.common.arguments import METRIC_INNER_PRODUCT, METRIC_NAMES, Ids, as_result
from sluicedb.faiss.common.errors import ArgumentError, FaissError, FaissValueError
from sluicedb.faiss.flat import IndexFlat
from sluicedb.faiss.hnsw import IndexHNSW
from sluicedb.faiss.parameters import ClusteringParameters, SearchParameters, SearchParametersIVF
from sluicedb.faiss.storage import subsets
from sluicedb.faiss.storage.stores import CodedStore
from sluicedb.faiss.storage.version import ProbeLimits
from sluicedb.ivfpq.coder import Coder
from sluicedb.ivfpq.quantiser import Quantiser

USE_HASHTABLE = "use set_direct_map_type(DirectMap.Hashtable)"


@dataclass(frozen=True)
class DirectMap:
    """Says whether an IVF index lets `reconstruct` look ids up. The table itself is built by the first lookup.

    Attributes
    ----------
    type : {DirectMap.NoMap, DirectMap.Array, DirectMap.Hashtable}
    """

    type: int
    NoMap, Array, Hashtable = range(3)

    def no(self) -> bool:
        """Test for the lack of a direct map.

        Returns
        -------
        bool
        """
        return self.type == DirectMap.NoMap


class IndexIVF(CodedIndex):
    """The abstract base of the indexes that have inverted lists.

    Parameters
    ----------
    *arguments
        Not used: only the subclasses can be made.

    Attributes
    ----------
    cp : ClusteringParameters
        The options for training the centroids.
    clustering_index : Index or None
        If it is set, training runs on its device.
    parallel_mode, quantizer_trains_alone
        Can be set, and have no effect.
    """

    __slots__ = (
        "_direct_map", "_limits", "_nlist", "_quantizer", "clustering_index", "cp", "parallel_mode",
        "quantizer_trains_alone",
    )  # fmt: skip

    _STORES_IDS = True
    _QUANTIZER: ClassVar[type[Index]] = IndexFlat

    def _init_lists(self, quantizer: Index, d: int, nlist: int, metric: int) -> None:
        self._init_state(d, metric)
        self.quantizer, self._nlist = quantizer, arguments.positive(nlist, "nlist")
        if self._nlist > checks.MAX_ROWS:
            raise InputError(f"nlist is {nlist:,}; the limit is {checks.MAX_ROWS:,}")
        self._limits, self._direct_map = ProbeLimits(), DirectMap(DirectMap.NoMap)
        self.cp = ClusteringParameters(niter=10, spherical=self.metric_type == METRIC_INNER_PRODUCT)
        self.clustering_index: Index | None = None
        self.parallel_mode, self.quantizer_trains_alone = 0, "\0"

    @property
    def quantizer(self) -> Index:
        """The centroids. The index works from a copy, and follows changes to them only while it is empty."""
        return self._quantizer

    @quantizer.setter
    def quantizer(self, quantizer: Index) -> None:
        storage = quantizer.storage if isinstance(quantizer, IndexHNSW) else check_index(quantizer)
        if not isinstance(storage, self._QUANTIZER):
            raise InputTypeError(f"quantizer must be a flat index such as IndexFlatL2, or its HNSW, not {quantizer!r}")
        if quantizer.d != self._d:
            raise FaissError(f"the quantizer has d = {quantizer.d}, but the index has d = {self._d}")
        with self._writing():
            if self.ntotal and not (
                quantizer.metric_type == self._quantizer.metric_type
                and np.array_equal(quantizer.reconstruct_n(), self._quantizer.reconstruct_n())
            ):
                self._require_empty("give it other centroids")
            self._quantizer: Index = quantizer

    @property
    def nlist(self) -> int:
        """The number of lists."""
        return self._nlist

    @property
    def code_size(self) -> int:
        """The size in bytes of one vector's code."""
        return self._code_bytes()

    @property
    def nprobe(self) -> int:
        """How many lists a search reads for each query. It starts at 1."""
        return self._limits.nprobe

    @nprobe.setter
    def nprobe(self, nprobe: int) -> None:
        self._limits = _check_limits(nprobe, self.max_codes)

    @property
    def max_codes(self) -> int:
        """If not 0, `search` opens no more lists for a query once it has seen this many vectors."""
        return self._limits.max_codes

    @max_codes.setter
    def max_codes(self, max_codes: int) -> None:
        self._limits = _check_limits(self.nprobe, max_codes)

    @property
    def direct_map(self) -> DirectMap:
        """Whether `reconstruct` can look ids up. Change it with `set_direct_map_type`."""
        return self._direct_map

    def make_direct_map(self, new_maintain_direct_map: bool = True) -> None:
        """Allow `reconstruct`, with a direct map of type `DirectMap.Array`.

        Parameters
        ----------
        new_maintain_direct_map : bool
            False drops the direct map.

        Raises
        ------
        RuntimeError
            If an id is not from 0 to `ntotal - 1`.
        """
        self.set_direct_map_type(DirectMap.Array if new_maintain_direct_map else DirectMap.NoMap)

    def set_direct_map_type(self, type: int) -> None:
        """Choose whether and how `reconstruct` looks ids up.

        Parameters
        ----------
        type : {DirectMap.NoMap, DirectMap.Array, DirectMap.Hashtable}
            As in Faiss, `Array` rules out `add_with_ids` and `remove_ids`.

        Raises
        ------
        RuntimeError
            If `type` is none of these, or is `Array` and an id is not from 0 to `ntotal - 1`.
        """
        if type not in (DirectMap.NoMap, DirectMap.Array, DirectMap.Hashtable):
            raise FaissValueError(f"the direct map's type must be DirectMap.NoMap, Array or Hashtable, not {type!r}")
        with self._writing() as version:
            if type == DirectMap.Array and (version.own_ids.ids.view(np.uint64) >= self.ntotal).any():
                raise FaissError(f"an array direct map needs ids from 0 to ntotal - 1; {USE_HASHTABLE}")
            self._direct_map = DirectMap(int(type))

    def search_preassigned(
        self,
        x: VectorsLike,
        k: int,
        Iq: AnyArray,
        Dq: AnyArray | None,
        *,
        params: SearchParameters | None = None,
        D: ArrayOrTensor | None = None,
        I: ArrayOrTensor | None = None,  # noqa: E741
    ) -> tuple[ArrayOrTensor, ArrayOrTensor]:
        """`search` in lists that the caller has chosen.

        Parameters
        ----------
        x, k, D, I
            As for `search`, which also lists the errors.
        Iq : array of int, of shape (n, nprobe)
            The lists of each query. Negative numbers and repeats are skipped.
        Dq : array or None
            Not used, since hits are scored from their decoded vectors.
        params : None
            As in Faiss, there can be none.

        Returns
        -------
        D, I : array of shape (n, k)
        """
        queries, k, version = arguments.matrix(x, self._d), arguments.positive(k, "k"), self._version
        store, chosen = self._require_store(version), arguments.matrix(Iq, self.nprobe, "Iq")
        if params is not None or len(chosen) != len(queries):
            raise ArgumentError("search_preassigned takes no params, and a row of Iq for each query")
        list_ids = arguments.id_array(chosen.reshape(-1), "Iq").reshape(chosen.shape)
        if list_ids.max(initial=0) >= self._nlist:
            raise FaissValueError(f"Iq names list {list_ids.max()}, and the index has {self._nlist}")
        assert isinstance(store, CodedStore)
        hits = subsets.search_lists(store, queries, list_ids, k)
        scores, rows = self._padded_hits(version, version.own_ids, queries, k, lambda _: hits)
        return as_result(scores, x, D, "D"), as_result(version.own_ids.ids_of(rows), x, I, "I")

    def coarse_code_size(self) -> int:
        """The bytes at the start of each code of `sa_encode` that hold its list's number."""
        return self._list_id_bytes()

    def _list_id_bytes(self) -> int:
        return cdiv((self._nlist - 1).bit_length(), 8)

    def _check_own_ids(self, ids: Ids | None) -> None:
        if ids is not None and self._direct_map.type == DirectMap.Array:
            raise FaissError(f"an index with an array direct map cannot take ids; {USE_HASHTABLE}")

    def _check_removal(self) -> None:
        if self._direct_map.type == DirectMap.Array:
            raise FaissError(f"an index with an array direct map cannot remove vectors; {USE_HASHTABLE}")

    def _check_lookup_by_id(self) -> None:
        if self._direct_map.no():
            raise FaissError("the direct map is not initialized; call make_direct_map() before reconstruct")

    def _reconstruct_range(self, first: int, count: int, mapped: bool) -> Array:
        if mapped:
            return super()._reconstruct_range(first, count, mapped)
        version = self._version
        table = version.own_ids
        if not 0 <= first <= table.count - count:
            raise FaissError(f"cannot reconstruct {count} vectors from id {first}: the index has {table.count}")
        rows = table.find(np.arange(first, first + count))
        found = self._require_store(version).reconstruct(rows[rows >= 0])
        if len(found) == count:
            return found
        self._require_memory(count)
        vectors = np.full((count, self._d), np.nan, np.float32)
        vectors[rows >= 0] = found
        return vectors

    def _probe_limits(self, params: SearchParameters | None) -> ProbeLimits:
        if params is None:
            limits = self._limits
        elif not isinstance(params, SearchParametersIVF):
            raise FaissError(f"an IVF index takes SearchParametersIVF(sel=, nprobe=), not {type(params).__name__}")
        else:
            coarse = getattr(params, "quantizer_params", None)  # 0.1.0's pickles lack it
            if coarse and coarse.sel is not None:
                raise unsupported.error("a selector of lists in quantizer_params")
            limits = _check_limits(params.nprobe, params.max_codes)
        if not limits.nprobe:
            raise FaissError("nprobe must be at least 1 to search, not 0")
        return limits

    def _training_state(self) -> tuple[object, ...] | None:
        version = stored_indexes(self._quantizer)[0]._version
        return (version,) if version.own_ids.count == self._nlist else None

    def _make_quantiser(self) -> Quantiser:
        return self._quantiser_for(self._quantizer.reconstruct_n())

    def _quantiser_for(self, centroids: Array, codebooks: Array = None, residual: bool = True) -> Quantiser:
        """As in Faiss, the quantizer's metric chooses the lists, and the index's own scores their vectors."""
        coarse = METRIC_NAMES[self._quantizer.metric_type]
        return Quantiser(METRIC_NAMES[self.metric_type], centroids, codebooks, residual, filing=coarse, probing=coarse)

    def _train_quantizers(self, x: Array) -> None:
        """A quantizer that has nlist centroids already keeps them. It changes only once the codebooks are trained."""
        backend = choose(check_index(self if self.clustering_index is None else self.clustering_index).device)[0]
        ready = self._quantizer.ntotal == self._nlist
        centroids = self._quantizer.reconstruct_n() if ready else run_kmeans(backend, x, self._nlist, self.cp)[0]
        self._train_codebooks(backend, x, centroids)
        if not ready:
            self._quantizer.reset()
            self._quantizer.add(centroids)

    def _train_codebooks(self, backend: Backend, x: Array, centroids: Array) -> None:
        """Hook: learn how to code the vectors within a list."""

    def _copy_quantizers(self) -> None:
        self._quantizer, self.cp, self.clustering_index = self._quantizer._copy("cpu"), copy.copy(self.cp), None
        self.own_fields = True


def _check_limits(nprobe: int, max_codes: int) -> ProbeLimits:
    limits = ProbeLimits(arguments.integer(nprobe, "nprobe"), arguments.integer(max_codes, "max_codes"))
    if not (0 <= limits.nprobe < 2**64 and limits.max_codes >= 0):
        raise FaissError(f"nprobe and max_codes must be from 0 to 2**64 - 1, not {nprobe} and {max_codes}")
    return limits


class ResidualIVF(IndexIVF):
    """The base of the IVF indexes that compress their vectors."""

    __slots__ = ("_by_residual",)

    _by_residual: bool

    @property
    def by_residual(self) -> bool:
        """Whether a code stands for the vector less its list's centroid. It can be changed only before training."""
        return self._by_residual

    @by_residual.setter
    def by_residual(self, by_residual: bool) -> None:
        if self.is_trained and bool(by_residual) != self._by_residual:
            raise FaissError("by_residual must be set before training, since the codebooks depend on it")
        self._by_residual = bool(by_residual)

    def _residuals(self, backend: Backend, rows: Array, centroids: Array) -> Array:
        """What the codes of some training rows would stand for."""
        if not self._by_residual:
            return rows
        with arguments.guard_rows(backend, rows):
            list_ids = to_numpy(Coder(backend, self._quantiser_for(centroids)).assign(rows))
        return np.asarray(to_numpy(rows), np.float32) - centroids[list_ids]
