"""The wrapper that transforms vectors and queries before another index sees them."""

import copy
from collections.abc import Sequence
from typing import Self

from sluicedb.backends import choose
from sluicedb.core.arrays import Array
from sluicedb.core.errors import InputTypeError
from sluicedb.faiss.base.hooks import Codes, Request
from sluicedb.faiss.base.index import Index, check_index
from sluicedb.faiss.base.wrapper import Wrapper
from sluicedb.faiss.common import arguments
from sluicedb.faiss.common.arguments import Ids
from sluicedb.faiss.common.errors import FaissError
from sluicedb.faiss.common.swig import StdVector, vector_of
from sluicedb.faiss.parameters import SearchParametersPreTransform
from sluicedb.faiss.storage.version import RangeHits
from sluicedb.faiss.transforms.basic import VectorTransform, check_transform

MAX_TRANSFORMS = 256


class IndexPreTransform(Wrapper):
    """An index behind a chain of transforms, which run on the CPU. Distances are those after the transforms.

    Parameters
    ----------
    *given
        A `VectorTransform` and an index, or only the index.

    Raises
    ------
    RuntimeError
        If the transform's `d_out` is not the index's `d`.
    """

    __slots__ = ("_chain",)

    def __init__(self, *given: VectorTransform | Index) -> None:
        if not 1 <= len(given) <= 2:
            raise InputTypeError(f"IndexPreTransform takes a transform and an index, not {len(given)} arguments")
        index: Index = check_index(given[-1])  # type: ignore[type-var,assignment]
        self._init_parts(index.d, index)
        self._chain: tuple[VectorTransform, ...] = ()
        for transform in given[:-1]:
            self.prepend_transform(check_transform(transform))

    @property
    def index(self) -> Index:
        """The inner index."""
        return self._first

    @property
    def chain(self) -> StdVector:
        """The transforms in the order in which they are applied, through `size()` and `at(i)`."""
        return vector_of(self._chain)

    def prepend_transform(self, ltrans: VectorTransform) -> None:
        """Put a transform before the others.

        Parameters
        ----------
        ltrans : VectorTransform
            Its `d_out` must be the index's `d`, which then becomes its `d_in`.
        """
        if check_transform(ltrans).d_out != self._d:
            raise FaissError(f"the transform has d_out = {ltrans.d_out}, but what follows it takes d = {self._d}")
        if len(self._chain) == MAX_TRANSFORMS:
            raise FaissError(f"a chain has at most {MAX_TRANSFORMS} transforms")
        self._chain, self._d = (ltrans, *self._chain), ltrans.d_in

    def _apply(self, x: Array) -> Array:
        for transform in self._chain:
            x = transform._apply_all(x)
        return x

    def _apply_to_rows(self, x: Array) -> Array:
        return self._apply(arguments.check_rows(choose("cpu")[0], x))

    def _apply_to_queries(self, x: Array) -> Array:
        usable, queries = arguments.usable_queries(x), self._apply(x)
        if self._chain:
            queries[~usable] = float("nan")  # a transform may have dropped the component that was
        return queries

    def _reverse(self, x: Array) -> Array:
        for transform in reversed(self._chain):
            x = transform._reverse_all(x)
        return x

    def _trained(self) -> bool:
        return super()._trained() and all(transform.is_trained for transform in self._chain)

    def _train(self, x: Array) -> None:
        """As in Faiss, only what is not trained yet is trained."""
        arguments.check_rows(choose("cpu")[0], x)
        for transform in self._chain:
            if not transform.is_trained:
                transform.train(x)
            if self._trained():
                return
            x = transform._apply_all(x)
        if not self._trained():
            super()._train(x)

    def _add(self, x: Array, ids: Ids | None, mapped: bool) -> None:
        super()._add(self._apply_to_rows(x), ids, mapped)

    def _check_mergeable(self, other: object) -> None:
        super()._check_mergeable(other)
        assert isinstance(other, IndexPreTransform)
        if [each._identity() for each in self._chain] != [each._identity() for each in other._chain]:
            raise FaissError("cannot merge indexes whose transforms differ; train one and fill copies of it")

    def _pass_on(self, request: Request) -> Request:
        params = request.params
        return request._replace(params=params.index_params) if type(params) is SearchParametersPreTransform else request

    def _search(self, x: Array, k: int, request: Request) -> Sequence[Array]:
        scores, ids, *vectors = super()._search(self._apply_to_queries(x), k, request)
        if not vectors:
            return scores, ids
        return scores, ids, self._reverse(vectors[0].reshape(-1, self._first.d)).reshape(len(x), k, self._d)

    def _range_search(self, x: Array, thresh: float, request: Request) -> RangeHits:
        return super()._range_search(self._apply_to_queries(x), thresh, request)

    def _reconstruct_ids(self, ids: Ids, mapped: bool) -> Array:
        return self._reverse(super()._reconstruct_ids(ids, mapped))

    def _reconstruct_range(self, first: int, count: int, mapped: bool) -> Array:
        return self._reverse(super()._reconstruct_range(first, count, mapped))

    def _decoding_bytes(self) -> int:
        return super()._decoding_bytes() + 4 * sum(transform.d_out for transform in self._chain)

    def _encode(self, x: Array) -> Codes:
        return super()._encode(self._apply_to_rows(x))

    def _decode(self, codes: Codes) -> Array:
        return self._reverse(super()._decode(codes))

    def _copy(self, device: str | None, dtype: str | None = None, mapped: bool = False) -> Self:
        twin = super()._copy(device, dtype, mapped)
        twin._chain = tuple(map(copy.copy, twin._chain))  # their arrays are replaced, and never changed in place
        return twin
