"""The base of the indexes that hold vectors themselves: everything that writes."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any, ClassVar, Self

from sluicedb.backends import choose
from sluicedb.core import checks
from sluicedb.core.versioned import WriteLock
from sluicedb.faiss.base.index import Index, checked
from sluicedb.faiss.common import arguments
from sluicedb.faiss.common.arguments import METRICS, Ids
from sluicedb.faiss.common.errors import ArgumentError
from sluicedb.faiss.parameters import SearchParameters
from sluicedb.faiss.selectors import IDSelector, IDSelectorBatch
from sluicedb.faiss.storage.id_table import Labels
from sluicedb.faiss.storage.version import Contents, Probing, Store

NO_PROBING = Probing()


class StoredIndex(Index):
    __slots__ = ("_backend", "_contents", "_d", "_metric", "_write_lock")

    KEEPS_IDS: ClassVar[bool] = False  # otherwise an id is a position, and removal renumbers
    code_size: Any

    def _create(self, d: int, metric: int) -> None:
        self._start()
        self._d, self._metric = checks.dimension(arguments.count(d, "d")), arguments.metric_type(metric)
        self._backend = choose("cpu")[0]
        self._contents = Contents(None, Labels())
        self._write_lock = WriteLock()

    @property
    def _base(self) -> "StoredIndex":
        return self

    def _view(self) -> tuple[Store | None, Labels]:
        return self._contents[:2]

    def sa_code_size(self) -> int:
        return int(self.code_size)

    def _decoding_bytes(self) -> int:
        """What reconstructing one vector takes besides the vector: a copy of its code."""
        return int(self.code_size)

    def _train(self, x: Any) -> None:
        arguments.matrix(x, self._d)

    def check_compatible_for_merge(self, otherIndex: Index) -> None:
        raise NotImplementedError

    def _probing(self, params: SearchParameters | None) -> Probing:
        return NO_PROBING

    def _catch_up(self) -> None:
        """While the index is empty, follow any change that the caller has made to its quantizers."""

    def _separate(self) -> None:
        """Copy the parts that a fresh copy of an index still shares with the original."""

    def _check_removal(self) -> None:
        pass

    def _check_ids(self, ids: Ids | None) -> None:
        """Raise unless the index can keep these ids of its own."""
        if ids is not None and not self.KEEPS_IDS:
            raise RuntimeError(f"an {type(self).__name__} numbers its vectors itself; for ids use IndexIDMap(index)")

    @contextmanager
    def _writing(self) -> Iterator[Contents]:
        with self._write_lock.held():
            if self._contents.store and self._contents.store.overtaken:  # by Ctrl-C, or by a fork during a write
                self._contents = self._contents.rebuilt(self.device)
            yield self._contents

    def _set_metric(self, metric: int) -> None:
        with self._writing() as contents:
            if metric != self._metric:
                self._contents, self._metric = contents.rebuilt(self.device, metric=METRICS[metric]), metric

    def _add(self, x: Any, ids: Ids | None, mapped: bool) -> None:
        vectors = arguments.matrix(x, self._d)
        if ids is not None and len(ids) != len(vectors):
            raise ArgumentError(f"got {len(vectors)} vectors but {len(ids)} ids")
        self._catch_up()
        with self._writing() as contents:
            self._check_ids(None if mapped else ids)
            _, own, outer = contents.extended(len(vectors), ids, mapped)
            self._contents = Contents(self._trained(contents.store).added(vectors), own, outer)

    def _remove(self, x: Any, mapped: bool) -> int:
        selector = x if isinstance(x, IDSelector) else IDSelectorBatch(x)
        if not selector._pure:  # the caller's function may use the index, so it runs before the lock is taken
            ids = ((mapped and self._contents.mapped) or self._contents.own).ids
            selector = IDSelectorBatch(ids[selector._flags(ids)])
        with self._writing() as contents:
            if not contents.mapped:
                self._check_removal()
            labels = contents.mapped if mapped and contents.mapped else contents.own
            rows = labels.selected(selector)
            if len(rows):
                self._contents = contents = contents.without(rows, renumber=not self.KEEPS_IDS)
            if contents.wasteful:
                with suppress(MemoryError):
                    self._contents = contents.rebuilt(self.device)
        return len(rows)

    def _merge(self, index: Index, add_id: int | None, mapped: bool) -> None:
        other = checked(index)._base
        if other is self:
            raise RuntimeError("cannot merge an index with itself")
        if mapped != (other is not index):
            raise RuntimeError("cannot merge an index that has an IndexIDMap with one that has none")
        self._catch_up()
        with ExitStack() as stack:
            for each in sorted((self, other), key=id):
                stack.enter_context(each._writing())
            self.check_compatible_for_merge(other)
            (theirs, labels), mine = index._view(), self._contents.own
            ids: Ids | None = labels.ids + arguments.ids([add_id or 0], "add_id")
            continues = labels.sequential and mine.sequential and add_id in (None, mine.count)
            if not mapped and (continues if self.KEEPS_IDS else not add_id):
                ids = None
            self._check_ids(None if mapped else ids)
            store, own, outer = self._contents.extended(labels.count, ids, mapped)
            self._contents = Contents(self._trained(store).joined(other._trained(theirs), labels.rows()), own, outer)
            other._clear()

    def _clear(self) -> None:
        store, _, mapped = self._contents
        self._contents = Contents(store and store.emptied(self.device), Labels(), mapped and Labels())

    def _copy(self, device: str, dtype: str | None = None, mapped: bool = False) -> Self:
        self._catch_up()
        copy = object.__new__(type(self))._take(self)
        copy._backend, copy._write_lock = choose(device)[0], WriteLock()
        copy._separate()
        contents = self._contents if mapped else self._contents._replace(mapped=None)
        copy._contents = contents.rebuilt(copy.device, dtype)
        return copy


class IndexFlatCodes(StoredIndex):
    """The base of the indexes that have no inverted lists."""

    __slots__ = ()
