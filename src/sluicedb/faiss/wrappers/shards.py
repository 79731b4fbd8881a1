"""The wrappers that spread the vectors, or the queries, over several indexes, as on several GPUs."""

import itertools
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

import numpy as np

from sluicedb.backends import choose
from sluicedb.core import memory
from sluicedb.core.arrays import Array, to_numpy
from sluicedb.faiss.base.hooks import Request
from sluicedb.faiss.base.index import FileCodec, Index, check_index
from sluicedb.faiss.base.wrapper import Composite, joined
from sluicedb.faiss.common import arguments, unsupported
from sluicedb.faiss.common.arguments import METRIC_L2, Ids
from sluicedb.faiss.common.errors import FaissError, UnknownNameError
from sluicedb.faiss.common.swig import vector_of
from sluicedb.faiss.ivf_base import IndexIVF
from sluicedb.faiss.results import best_columns
from sluicedb.faiss.selectors import IDSelector, TranslatedSelector
from sluicedb.faiss.storage.version import RangeHits

Result = TypeVar("Result")


class IndexGroup(Composite):
    """What shards and replicas share. `_clones` says that the parts are copies of one index, and are trained as one."""

    __slots__ = ("_clones", "own_indices", "threaded")

    def _init_group(self, d: int, threaded: bool) -> None:
        self._init_parts(d and arguments.positive(d, "d"))
        self.threaded, self.own_indices, self._clones = bool(threaded), False, False

    def addIndex(self, index: Index) -> None:
        """Add an index to the group.

        Parameters
        ----------
        index : Index
            It has the `d` and the metric of the others. A replica has their `ntotal` too.
        """
        self._append_part(index)
        self._clones = False

    def removeIndex(self, index: Index) -> None:
        """Take an index out of the group.

        Parameters
        ----------
        index : Index
        """
        with self._write_lock.held():
            if index not in self._parts:
                raise FaissError(f"this {type(self).__name__} does not have {index!r}")
            self._parts = tuple(part for part in self._parts if part is not index)

    def count(self) -> int:
        """Count the indexes in the group.

        Returns
        -------
        int
        """
        return len(self._parts)

    def at(self, i: int) -> Index:
        """Get one of the indexes.

        Parameters
        ----------
        i : int

        Returns
        -------
        Index
        """
        index: Index = vector_of(self._parts).at(i)
        return index

    def syncWithSubIndexes(self) -> None:
        """Has no effect, since `ntotal` and `is_trained` always follow the indexes."""

    @property
    def nprobe(self) -> int:
        """That of the first IVF index in the group. Setting it sets them all. Faiss has no such attribute."""
        return self._ivf_indexes()[0].nprobe

    @nprobe.setter
    def nprobe(self, nprobe: int) -> None:
        for index in self._ivf_indexes():
            index.nprobe = nprobe

    def __reduce__(self) -> tuple[Any, ...]:
        """A file has no place for a group, so it is pickled as the one index that it stands for."""
        return FileCodec.deserialize, (FileCodec.serialize(self).tobytes(),)

    def _ivf_indexes(self) -> list[IndexIVF]:
        if not (found := [each for each in self._walk() if isinstance(each, IndexIVF)]):
            raise UnknownNameError(f"this {type(self).__name__} has no IVF index, and so no nprobe")
        return found

    def _metric(self) -> int:
        return super()._metric() if self._parts else METRIC_L2

    def _device(self) -> str:
        return super()._device() if self._parts else "cpu"

    def _train(self, x: Array) -> None:
        if not self._clones or self.ntotal or self.is_trained:
            return super()._train(x)
        with self._changing():  # two devices might not find the same centroids, and then the parts could not be joined
            self._first._train(x)
            self._parts = self._first, *(self._first._copy(part.device, mapped=True) for part in self._parts[1:])

    def _map(self, function: Callable[..., Result], *columns: Iterable[Any]) -> list[Result]:
        """Call a function with each part and its value from each column, at the same time if `threaded`."""
        parts = self._first, *self._parts[1:]
        if not self.threaded or len(parts) == 1:
            return list(map(function, parts, *columns))
        with ThreadPoolExecutor(len(parts)) as pool:
            return list(pool.map(function, parts, *columns))


class IndexReplicas(IndexGroup):
    """Indexes that hold the same vectors. A write goes to all, and each searches a share of the queries.

    Parameters
    ----------
    d : int
        By default, that of the first index. As in Faiss, a bool here is `threaded`.
    threaded : bool
        Whether the indexes search at the same time.
    """

    __slots__ = ()

    def __init__(self, d: int = 0, threaded: bool = True) -> None:
        self._init_group(*((0, d) if isinstance(d, bool) else (d, threaded)))

    add_replica, remove_replica = IndexGroup.addIndex, IndexGroup.removeIndex

    def _append_part(self, part: Index) -> None:
        if self._parts and check_index(part).ntotal != self.ntotal:
            raise FaissError(f"a replica must hold the {self.ntotal} vectors of the others, not {part.ntotal}")
        super()._append_part(part)

    def _count(self) -> int:
        return super()._count() if self._parts else 0

    def _search(self, x: Array, k: int, request: Request) -> Sequence[Array]:
        view, queries = self._frozen(), to_numpy(x)
        arguments.usable_queries(queries)  # so that an error counts the rows of the whole batch
        memory.require_hits(len(x) * k, 2 * (12 + 4 * self._d * request.with_vectors))
        shares = even_slices(len(x), view.count())
        found = view._map(lambda part, share: _on_host(part._search(queries[share], k, request)), shares)
        return [np.concatenate(arrays) for arrays in zip(*found, strict=True)]

    def _joined(self, mapped: bool) -> Index:
        return joined(self._first, mapped)


class IndexShards(IndexGroup):
    """Indexes that each hold a share of the vectors. All are searched, and their hits are merged.

    Parameters
    ----------
    d : int
        By default, that of the first index. As in Faiss, the other two arguments may come first in its place.
    threaded : bool
        Whether the indexes search at the same time.
    successive_ids : bool
        Whether the ids of each shard are moved up by the vectors in those before it. Then the first `add` is divided
        evenly, and later ones go to the last shard. Otherwise every add is divided, and the shards must store ids.
    """

    __slots__ = ("successive_ids",)

    def __init__(self, d: int = 0, threaded: bool | None = None, successive_ids: bool = True) -> None:
        if isinstance(d, bool):
            d, threaded, successive_ids = 0, bool(d), threaded is None or threaded
        self._init_group(d, bool(threaded))
        self.successive_ids = bool(successive_ids)

    add_shard, remove_shard = IndexGroup.addIndex, IndexGroup.removeIndex

    def _offsets(self, mapped: bool) -> list[int]:
        """What is added to the ids of each shard."""
        sizes = (part.ntotal * (self.successive_ids and not mapped) for part in self._parts[:-1])
        return [0, *itertools.accumulate(sizes)]

    def _count(self) -> int:
        return sum(part.ntotal for part in (self._before_write or self)._parts)

    def _stores_ids(self) -> bool:
        return not self.successive_ids

    def _add(self, x: Array, ids: Ids | None, mapped: bool) -> None:
        arguments.check_rows(choose(self._first.device)[0], x)  # so that an error counts the rows of the whole batch
        with self._changing():
            total, shares = self.ntotal, even_slices(len(x), self.count())
            if self.successive_ids and not mapped:
                if ids is not None:
                    raise FaissError("shards with successive_ids number their vectors; pass successive_ids=False")
                if total:
                    shares = [slice(0)] * (self.count() - 1) + [slice(None)]
            elif ids is None:
                ids = np.arange(total, total + len(x))
            for part, share in zip(self._parts, shares, strict=True):
                part._add(x[share], None if ids is None else ids[share], mapped)

    def _remove(self, selector: IDSelector, mapped: bool) -> int:
        if self.successive_ids and not mapped and any(part._stores_ids() for part in self._parts):
            raise FaissError("removal would make the successive ids of these shards overlap; pass successive_ids=False")
        with self._changing():
            shards = zip(self._parts, self._offsets(mapped), strict=False)
            return sum(part._remove(_shifted(selector, offset), mapped) for part, offset in shards)

    def _mapped_ids(self) -> Ids:
        return np.concatenate([part._mapped_ids() for part in self._frozen()._parts])

    def _ask_all(self, ask: Callable[[Index, Request], Result], request: Request) -> list[tuple[Result, int]]:
        """Each shard's answer to a search, with the offset of its ids."""
        view, selector = self._frozen(), request.selector
        offsets = view._offsets(request.mapped)
        requests = [request._replace(selector=selector and _shifted(selector, offset)) for offset in offsets]
        return list(zip(view._map(ask, requests), offsets, strict=True))

    def _search(self, x: Array, k: int, request: Request) -> Sequence[Array]:
        queries = to_numpy(x)
        memory.require_hits(len(x) * k * self.count(), 40 + 2 * 4 * self._d * request.with_vectors)
        answers = self._ask_all(lambda part, own: _on_host(part._search(queries, k, own)), request)
        for (_, ids, *_), offset in answers:
            ids[ids >= 0] += offset
        arrays = [np.concatenate(each, axis=1) for each in zip(*(found for found, _ in answers), strict=True)]
        best = best_columns(arrays[0], k, keep_max=self.metric_type != METRIC_L2)
        return [values[np.arange(len(x))[:, None], best] for values in arrays]

    def _range_search(self, x: Array, thresh: float, request: Request) -> RangeHits:
        queries = to_numpy(x)
        answers = self._ask_all(lambda part, own: part._range_search(queries, thresh, own), request)
        counts = np.array([found[0] for found, _ in answers])
        memory.require(40 * (total := int(counts.sum())), f"{total:,} hits", memory.FEWER_QUERIES)
        order = np.repeat(np.tile(np.arange(len(x)), len(counts)), counts.reshape(-1)).argsort(stable=True)
        scores = np.concatenate([found[1] for found, _ in answers])
        return counts.sum(0), scores[order], np.concatenate([found[2] + offset for found, offset in answers])[order]

    def _reconstruct_ids(self, ids: Ids, mapped: bool) -> Array:
        if mapped or not self.successive_ids:
            raise unsupported.error("reconstruct on shards that store ids", "IndexShards")
        view = self._frozen()
        offsets, vectors = view._offsets(mapped), np.empty((len(ids), self._d), np.float32)
        owners = (np.searchsorted(offsets, ids, "right") - 1).clip(0)
        for owner in np.unique(owners).tolist():
            vectors[owners == owner] = view.at(owner)._reconstruct_ids(ids[owners == owner] - offsets[owner], mapped)
        return vectors

    def _reconstruct_range(self, first: int, count: int, mapped: bool) -> Array:
        return self._reconstruct_ids(arguments.one_id(first, "n0") + np.arange(count), mapped)

    def _joined(self, mapped: bool) -> Index:
        whole = joined(self._first, mapped)._copy("cpu", mapped=mapped)
        for part, offset in zip(self._parts[1:], self._offsets(mapped)[1:], strict=True):
            whole._merge(joined(part, mapped)._copy("cpu", mapped=mapped), offset * part._stores_ids(), mapped)
        return whole


def _on_host(arrays: Sequence[Array]) -> list[Array]:
    return [to_numpy(array) for array in arrays]


def _shifted(selector: IDSelector, offset: int) -> IDSelector:
    return TranslatedSelector(selector, lambda ids: ids + offset) if offset else selector


def even_slices(count: int, parts: int) -> list[slice]:
    return [slice(count * at // parts, count * (at + 1) // parts) for at in range(parts)]
