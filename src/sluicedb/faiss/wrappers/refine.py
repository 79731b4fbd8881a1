"""The wrappers that take candidates from one index, and score them again from the vectors of another."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from sluicedb.core import memory
from sluicedb.core.arrays import Array, to_numpy
from sluicedb.core.errors import InputTypeError
from sluicedb.core.sizes import slices
from sluicedb.core.types import VectorsLike
from sluicedb.faiss.base.hooks import Codes, Request
from sluicedb.faiss.base.index import Index, check_index
from sluicedb.faiss.base.stored import stored_indexes
from sluicedb.faiss.base.wrapper import Composite
from sluicedb.faiss.common import arguments, unsupported
from sluicedb.faiss.common.arguments import Ids
from sluicedb.faiss.common.errors import FaissError, FaissValueError
from sluicedb.faiss.flat import IndexFlat
from sluicedb.faiss.idmap import has_id_map
from sluicedb.faiss.parameters import IndexRefineSearchParameters
from sluicedb.faiss.selectors import IDSelector, TranslatedSelector
from sluicedb.faiss.storage.version import RangeHits

CHUNK_CANDIDATES = 2**21


class IndexRefine(Composite):
    """Searches a base index for `k * k_factor` candidates, and keeps the best k by the vectors of a finer index.

    Parameters
    ----------
    base_index, refine_index : Index
        They have the same `d`, metric and vectors, and no id map: put that around this index.

    Raises
    ------
    RuntimeError
        If the two differ in `d`, metric or `ntotal`.
    """

    __slots__ = ("_k_factor",)

    def __init__(self, base_index: Index, refine_index: Index) -> None:
        # The finer index is the first part, so it has an id map's ids and reconstructs the vectors.
        self._init_parts(check_index(base_index).d, refine_index, base_index)
        if has_id_map(self) or any(isinstance(each, Composite) for each in refine_index._walk()):
            raise InputTypeError("an IndexRefine cannot hold an id map, and its refine_index must be a single index")
        if not all(each._version.own_ids.ids_are_positions for each in stored_indexes(self)):
            raise FaissError("the ids inside an IndexRefine must count from 0; for others, use IndexIDMap around it")
        self._check_in_step()
        self.k_factor = 1.0

    @property
    def base_index(self) -> Index:
        """The index that finds the candidates."""
        return self._parts[1]

    @property
    def refine_index(self) -> Index:
        """The index whose vectors score them."""
        return self._first

    @property
    def k_factor(self) -> float:
        """How many candidates are scored for each hit. It starts at 1, its lowest value."""
        return self._k_factor

    @k_factor.setter
    def k_factor(self, k_factor: float) -> None:
        self._k_factor = _check_factor(k_factor)

    def _check_in_step(self) -> None:
        if self.base_index.ntotal != self.refine_index.ntotal:
            raise FaissError(
                f"base_index holds {self.base_index.ntotal} vectors and refine_index {self.refine_index.ntotal}; "
                "start with both empty, and add to the IndexRefine"
            )

    def _is_mapped(self, part: Index, mapped: bool) -> bool:
        return mapped and part is self._first

    def _stores_ids(self) -> bool:
        return False

    def _add(self, x: Array, ids: Ids | None, mapped: bool) -> None:
        if ids is not None and not mapped:
            raise FaissError(f"an {type(self).__name__} numbers its vectors itself; for ids use IndexIDMap(index)")
        with self._changing():
            self._check_in_step()
            self.base_index._add(x, None, mapped=False)
            self.refine_index._add(x, ids, mapped)

    def _remove(self, selector: IDSelector, mapped: bool) -> int:
        raise unsupported.error("remove_ids on an IndexRefine, nor has Faiss", "IndexRefine")

    def _range_search(self, x: Array, thresh: float, request: Request) -> RangeHits:
        raise unsupported.error("range_search on an IndexRefine", "IndexRefine")

    def _search(self, x: Array, k: int, request: Request) -> Sequence[Array]:
        view, queries, params, selector = self._frozen(), to_numpy(x), request.params, request.selector
        view._check_in_step()
        factor = self._k_factor
        if isinstance(params, IndexRefineSearchParameters):
            factor, params = _check_factor(params.k_factor), params.base_index_params
        if selector and request.mapped:
            selector = TranslatedSelector(selector, view._mapped_ids().take)
        memory.require_hits(len(x) * k, 2 * (12 + 4 * self._d * request.with_vectors))
        wanted = int(np.float32(k) * np.float32(min(factor, 2**31)))  # rounded as in Faiss
        width = max(1, min(max(k, wanted), view.ntotal))
        arguments.usable_queries(queries)  # so that an error counts the rows of the whole batch

        def search(batch: Array) -> Sequence[Array]:
            candidates = view.base_index._search(batch, width, Request(params, selector))[1]
            return view._first._search(batch, k, request._replace(candidates=to_numpy(candidates)))

        found = [search(queries[part]) for part in slices(max(1, len(x)), max(1, CHUNK_CANDIDATES // width))]
        return [np.concatenate(arrays) for arrays in zip(*found, strict=True)]

    def _standalone_bytes(self) -> int:
        return self.base_index._standalone_bytes() + super()._standalone_bytes()

    def _encode(self, x: Array) -> Codes:
        return np.hstack([self.base_index._encode(x), super()._encode(x)])

    def _decode(self, codes: Codes) -> Array:
        return super()._decode(codes[:, self.base_index._standalone_bytes() :])


class IndexRefineFlat(IndexRefine):
    """An `IndexRefine` that keeps whole vectors to score with.

    Parameters
    ----------
    base_index : Index
    xb : array of shape (base_index.ntotal, d), optional
        The vectors that `base_index` holds. Without them, it must be empty.
    """

    __slots__ = ()

    def __init__(self, base_index: Index, xb: VectorsLike | None = None) -> None:
        vectors = IndexFlat(check_index(base_index).d, base_index.metric_type)._copy(base_index.device)
        if xb is not None:
            vectors.add(xb)
        super().__init__(base_index, vectors)


def _check_factor(k_factor: Any) -> float:
    number = arguments.require_attribute(k_factor, "__float__", "k_factor", "a number")
    if not 1 <= float(number) < math.inf:
        raise FaissValueError(f"k_factor must be finite and at least 1, not {k_factor}")
    return min(float(number), float(np.finfo(np.float32).max))
