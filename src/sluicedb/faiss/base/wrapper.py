"""The bases of the indexes that pass their calls on to others, their parts."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any, Self

from sluicedb.core.arrays import Array
from sluicedb.core.versioned import WriteLock
from sluicedb.faiss.base.hooks import Codes, IndexHooks, Request
from sluicedb.faiss.base.index import Index, check_index
from sluicedb.faiss.base.stored import stored_indexes
from sluicedb.faiss.common.arguments import Ids
from sluicedb.faiss.common.errors import FaissError
from sluicedb.faiss.selectors import IDSelector
from sluicedb.faiss.storage.version import RangeHits


class Wrapper(Index):
    """By default a write goes to every part, and a read to the first."""

    __slots__ = ("_parts",)

    _parts: tuple[Index, ...]

    def _init_parts(self, d: int, *parts: Index) -> None:
        self._init_unused_attributes()
        self._d, self._parts = d, parts

    @property
    def _first(self) -> Index:
        if not self._parts:
            raise FaissError(f"this {type(self).__name__} has no indexes yet; call addIndex")
        return self._parts[0]

    def _is_mapped(self, part: Index, mapped: bool) -> bool:
        """Hook: whether a call that is passed on to a part uses an id map's ids."""
        return mapped

    def _changing(self) -> AbstractContextManager[object]:
        """Hook: surrounds each write. A write to a single part is whole already."""
        return nullcontext()

    def _with_parts(self, change: Callable[[Index], Index]) -> Self:
        """A shallow copy that has other parts."""
        twin = self._shallow_copy()
        twin._parts = tuple(map(change, self._parts))
        return twin

    def _joined(self, mapped: bool) -> Index:
        """Hook: see `joined`."""
        return self._with_parts(lambda part: joined(part, self._is_mapped(part, mapped)))

    def _walk(self) -> Iterator[IndexHooks]:
        yield self
        for part in self._parts:
            yield from part._walk()

    def _metric(self) -> int:
        return self._first._metric()

    def _set_metric(self, metric: int) -> None:
        with self._changing():
            for part in self._parts:
                part._set_metric(metric)

    def _count(self) -> int:
        return self._first._count()

    def _trained(self) -> bool:
        return all(part._trained() for part in self._parts)

    def _set_trained(self, trained: bool) -> None:
        with self._changing():
            for part in self._parts:
                part._set_trained(trained)

    def _device(self) -> str:
        return self._first._device()

    def _stores_ids(self) -> bool:
        return self._first._stores_ids()

    def _train(self, x: Array) -> None:
        with self._changing():
            for part in self._parts:
                part._train(x)

    def _add(self, x: Array, ids: Ids | None, mapped: bool) -> None:
        with self._changing():
            for part in (self._first, *self._parts[1:]):
                part._add(x, ids, self._is_mapped(part, mapped))

    def _remove(self, selector: IDSelector, mapped: bool) -> int:
        with self._changing():
            return max((part._remove(selector, self._is_mapped(part, mapped)) for part in self._parts), default=0)

    def _check_mergeable(self, other: object) -> None:
        if not isinstance(other, Wrapper) or not (isinstance(other, type(self)) or isinstance(self, type(other))):
            raise FaissError(f"can only merge another {type(self).__name__} into this one, not {other!r}")
        self._first._check_mergeable(other._first)

    def _merge(self, other: IndexHooks, add_id: int | None, mapped: bool) -> None:
        for index in stored_indexes(self):
            index._follow_quantizers()
        self._check_mergeable(other)
        assert isinstance(other, Wrapper)
        self._first._merge(other._first, add_id, self._is_mapped(self._first, mapped))

    def _reset(self) -> None:
        with self._changing():
            for part in self._parts:
                part._reset()

    def _map_ids(self, ids: Ids) -> None:
        with self._changing():
            for part in (self._first, *self._parts[1:]):
                if self._is_mapped(part, True):
                    part._map_ids(ids)

    def _mapped_ids(self) -> Ids:
        return self._first._mapped_ids()

    def _search(self, x: Array, k: int, request: Request) -> Sequence[Array]:
        return self._first._search(x, k, self._pass_on(request))

    def _range_search(self, x: Array, thresh: float, request: Request) -> RangeHits:
        return self._first._range_search(x, thresh, self._pass_on(request))

    def _pass_on(self, request: Request) -> Request:
        """Hook: the request for the part that is searched."""
        return request

    def _reconstruct_ids(self, ids: Ids, mapped: bool) -> Array:
        return self._first._reconstruct_ids(ids, self._is_mapped(self._first, mapped))

    def _reconstruct_range(self, first: int, count: int, mapped: bool) -> Array:
        return self._first._reconstruct_range(first, count, self._is_mapped(self._first, mapped))

    def _decoding_bytes(self) -> int:
        return self._first._decoding_bytes()

    def _standalone_bytes(self) -> int:
        return self._first._standalone_bytes()

    def _encode(self, x: Array) -> Codes:
        return self._first._encode(x)

    def _decode(self, codes: Codes) -> Array:
        return self._first._decode(codes)

    def _copy(self, device: str | None, dtype: str | None = None, mapped: bool = False) -> Self:
        view = self._frozen()
        twin = view._with_parts(lambda part: part._copy(device, dtype, view._is_mapped(part, mapped)))
        twin.own_fields = True
        return twin

    def _frozen(self) -> Self:
        return self._with_parts(lambda part: part._frozen())


class Composite(Wrapper):
    """A wrapper of several parts. A write changes all or none, and a read sees all at one moment."""

    __slots__ = ("_before_write", "_write_lock")

    def _init_parts(self, d: int, *parts: Index) -> None:
        super()._init_parts(d)
        self._write_lock = WriteLock()
        self._before_write: Any = None  # what reads see while a write is under way
        for part in parts:
            self._append_part(part)

    def _append_part(self, part: Index) -> None:
        with self._write_lock.held():
            if not {*check_index(part)._walk()}.isdisjoint(self._walk()):
                raise FaissError(f"this {type(self).__name__} has that index already; pass a clone_index of it")
            if self._d not in (0, part.d) or (self._parts and part.metric_type != self.metric_type):
                raise FaissError(f"{part!r} must have the d and the metric of {self!r}")
            self._d, self._parts = part.d, (*self._parts, part)

    @contextmanager
    def _changing(self) -> Iterator[None]:
        with self._write_lock.held():
            before = super()._frozen()
            try:
                self._before_write = before
                yield
            except BaseException:
                for index, old in zip(stored_indexes(self), stored_indexes(before), strict=True):
                    index._publish(old._version)
                raise
            finally:
                self._before_write = None

    def _with_parts(self, change: Callable[[Index], Index]) -> Self:
        twin = super()._with_parts(change)
        twin._write_lock, twin._before_write = WriteLock(), None
        return twin

    def _frozen(self) -> Self:
        before: Self | None = self._before_write
        if before is not None:
            return before
        with self._write_lock.held():
            return super()._frozen()

    def _check_mergeable(self, other: object) -> None:
        raise FaissError(f"merge_from is not implemented for {type(self).__name__}; add the other index's vectors")


def joined(index: Index, mapped: bool = False) -> Index:
    """An index for reading that has the same vectors and ids, with one index in the place of any shards or replicas."""
    return index._joined(mapped) if isinstance(index, Wrapper) else index
