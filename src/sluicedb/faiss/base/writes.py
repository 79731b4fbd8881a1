"""The state of an index that holds vectors, and every write to it: add, remove, merge, reset and copy.

Writes follow `core.versioned`: each takes the write lock, makes the next `FaissVersion` and publishes it. An id map has
no version of its own. It calls these methods on the index inside it with `mapped=True`, which means that the ids in the
call are the id map's.
"""

from contextlib import ExitStack, suppress
from typing import ClassVar, Self

from sluicedb.backends import choose
from sluicedb.backends.protocols.backend import Backend
from sluicedb.core import checks
from sluicedb.core.arrays import Array
from sluicedb.core.versioned import IndexWriter, WriteLock
from sluicedb.faiss.base.hooks import IndexHooks
from sluicedb.faiss.base.index import Index
from sluicedb.faiss.common import arguments
from sluicedb.faiss.common.arguments import Ids
from sluicedb.faiss.common.errors import FaissError
from sluicedb.faiss.selectors import IDSelector, IDSelectorBatch
from sluicedb.faiss.storage.id_table import IdTable
from sluicedb.faiss.storage.version import FaissVersion, IndexStore


class WritableIndex(Index, IndexWriter[FaissVersion]):
    """The half of `StoredIndex` that writes. Each kind overrides some of the methods whose docstrings say "Hook"."""

    __slots__ = ("_backend", "_version", "_write_lock")

    _backend: Backend
    _STORES_IDS: ClassVar[bool] = False  # otherwise an id is a position, and removal renumbers

    def _init_state(self, d: int, metric: int) -> None:
        """Start untrained, on the CPU."""
        self._d = checks.dimension(arguments.positive(d, "d"))
        self._version = FaissVersion(arguments.metric_type(metric), None, IdTable())
        self._backend, self._write_lock = choose("cpu")[0], WriteLock()
        self._init_unused_attributes()

    def _metric(self) -> int:
        return self._version.metric

    def _count(self) -> int:
        return self._version.own_ids.count

    def _trained(self) -> bool:
        return self._version.store is not None

    def _device(self) -> str:
        return self._backend.name

    def _stores_ids(self) -> bool:
        return self._STORES_IDS

    def _set_metric(self, metric: int) -> None:
        with self._writing() as version:
            if metric != version.metric:
                self._publish(version.rebuild(self.device, metric=metric))

    def _require_store(self, version: FaissVersion) -> IndexStore:
        if version.store is None:
            raise FaissError(f"this {type(self).__name__} is not trained; call train(x) first")
        return version.store

    def _version_to_extend(self) -> FaissVersion:
        """The current version, rebuilt first if Ctrl-C or a fork cut a write short. The caller holds the write lock."""
        if self._version.store and self._version.store.stale:
            self._publish(self._version.rebuild(self._backend.name))
        return self._version

    def _add(self, x: Array, ids: Ids | None, mapped: bool) -> None:
        self._follow_quantizers()
        with self._writing():
            version = self._version_to_extend()
            self._check_own_ids(None if mapped else ids)
            id_tables = version.append_ids(len(x), ids, mapped)
            self._publish(FaissVersion(version.metric, self._extend(self._require_store(version), x), *id_tables))

    def _remove(self, selector: IDSelector, mapped: bool) -> int:
        if not selector._pure:  # the caller's function may use the index, so it runs before the lock is taken
            ids = self._version.id_table(mapped).ids
            selector = IDSelectorBatch(ids[selector._contains(ids)])
        with self._writing():
            version = self._version_to_extend()
            if not version.mapped_ids:
                self._check_removal()
            rows = version.id_table(mapped).select_rows(selector)
            if len(rows):
                self._publish(version := version.remove(rows, renumber=not self._STORES_IDS))
            if version.mostly_removed:
                with suppress(MemoryError):  # the removal is done, and a later one will try again
                    self._publish(version.rebuild(self._backend.name))
        return len(rows)

    def _merge(self, other: IndexHooks, add_id: int | None, mapped: bool) -> None:
        if not isinstance(other, WritableIndex):
            raise FaissError(f"cannot merge an {type(other).__name__} with an index that has no such wrapper")
        self._follow_quantizers()
        with ExitStack() as stack:
            for index in sorted((self, other), key=id):  # one order of locking, so that two merges cannot deadlock
                stack.enter_context(index._writing())
            self._check_mergeable(other)
            target, source = self._version_to_extend(), other._version
            moved, existing = source.id_table(mapped), target.own_ids
            ids: Ids | None = moved.ids + arguments.id_array([add_id or 0], "add_id")
            continues = moved.ids_are_positions and existing.ids_are_positions and add_id in (None, existing.count)
            if not mapped and (continues if self._STORES_IDS else not add_id):
                ids = None  # they are numbered on from ntotal
            self._check_own_ids(None if mapped else ids)
            id_tables = target.append_ids(moved.count, ids, mapped)
            store = self._require_store(target).merge(other._require_store(source), moved.live_rows())
            self._publish(FaissVersion(target.metric, store, *id_tables))
            other._clear()

    def _reset(self) -> None:
        with self._writing():
            self._clear()

    def _map_ids(self, ids: Ids) -> None:
        with self._writing():
            if self.ntotal != len(ids):
                raise FaissError(f"index must be empty on input, but it holds {self.ntotal} vectors")
            if not len(ids):
                self._clear()  # it may have removed rows, which the new table would lack
            self._publish(self._version._replace(mapped_ids=IdTable(len(ids), ids)))

    def _clear(self) -> None:
        """Remove all vectors. The caller holds the write lock."""
        store = self._version.store
        self._publish(self._version.reset(store and store.empty_copy(self._backend.name)))

    def _copy(self, device: str | None, dtype: str | None = None, mapped: bool = False) -> Self:
        copy = self._frozen()
        version = copy._version if mapped else copy._version._replace(mapped_ids=None)
        copy._backend = choose(device or self.device)[0]
        copy._copy_quantizers()
        copy._publish(version.rebuild(copy._backend.name, dtype))
        return copy

    def _frozen(self) -> Self:
        self._follow_quantizers()
        copy = self._shallow_copy()
        copy._write_lock = WriteLock()
        return copy

    def _extend(self, store: IndexStore, x: Array) -> IndexStore:
        """Hook: make the next store, with more vectors."""
        return store.add(x)

    def _set_trained(self, trained: bool) -> None:
        """Hook: set `is_trained`."""
        if not trained:
            raise FaissError("a flat index needs no training, so is_trained cannot be False")

    def _train(self, x: Array) -> None:
        """Hook: learn from checked vectors. A flat index has nothing to learn."""

    def _follow_quantizers(self) -> None:
        """Hook: if the index is empty, take up any change that the caller has made to its quantizers."""

    def _copy_quantizers(self) -> None:
        """Hook: give a shallow copy of an index its own quantizers and training options."""

    def _check_removal(self) -> None:
        """Hook: raise unless vectors can be removed."""

    def _check_own_ids(self, ids: Ids | None) -> None:
        """Hook: raise if `ids` are given and the index cannot store them."""
        if ids is not None and not self._STORES_IDS:
            raise FaissError(f"an {type(self).__name__} numbers its vectors itself; for ids use IndexIDMap(index)")
