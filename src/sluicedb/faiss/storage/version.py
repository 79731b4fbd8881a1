"""One version of what a Faiss index holds: a store of vectors or codes, and the ids of its rows."""

from typing import NamedTuple, Protocol, Self

from sluicedb.core.arrays import Array
from sluicedb.faiss.common.arguments import METRIC_NAMES, Ids
from sluicedb.faiss.common.errors import FaissError
from sluicedb.faiss.storage.id_table import IdTable

MIN_COMPACTED_ROWS = 1024  # fewer removed rows than this are not worth a rebuild

RangeHits = tuple[Ids, Array, Ids]  # how many hits each query has, then the scores and rows of all, query by query


class ProbeLimits(NamedTuple):
    """How much of an IVF index a search reads. Other kinds ignore it."""

    nprobe: int = 1
    max_codes: int = 0  # 0 is no limit


class IndexStore(Protocol):
    """A version of one of sluicedb's own indexes. A write returns the next version, and leaves this one searchable.

    Rows are numbered in the order added, and keep their numbers when others are removed. In a search, `mask` has a flag
    for each row, on the store's device, or is None to allow all.
    """

    def search(self, x: Array, k: int, mask: Array | None, limits: ProbeLimits) -> tuple[Array, Array]:
        """Scores and rows, [queries, at most k], padded with infinity and -1. Raises ValueError or BadQuery."""

    def search_range(self, x: Array, threshold: float, mask: Array | None, limits: ProbeLimits) -> RangeHits:
        """The rows that score `threshold` or better, in the order in which Faiss would give them."""

    def reconstruct(self, rows: Ids) -> Array:
        """A new float32 array of what is stored for some rows."""

    def add(self, x: Array) -> Self: ...

    def merge(self, other: Self, rows: Ids) -> Self:
        """Append the vectors of a store that was trained alike, on any device. `rows` are all its live rows, sorted."""

    def remove(self, rows: Ids) -> Self: ...

    def empty_copy(self, device: str, dtype: str | None = None, metric: str | None = None) -> Self:
        """A store with the same training and no rows. `dtype`, which only a flat store has, and `metric` may change."""

    @property
    def stale(self) -> bool:
        """Whether a write that was never published has changed what the next write would build on."""


class FaissVersion(NamedTuple):
    """Everything that a search reads. The methods make the next version."""

    metric: int
    store: IndexStore | None  # None until the index is trained
    own_ids: IdTable
    mapped_ids: IdTable | None = None  # those of an IndexIDMap around the index, whose own ids are then positions

    def id_table(self, mapped: bool) -> IdTable:
        """The ids that a call sees. `mapped` says whether it came through the id map."""
        return (mapped and self.mapped_ids) or self.own_ids

    def reset(self, store: IndexStore | None) -> "FaissVersion":
        """Start again with an empty store."""
        return FaissVersion(self.metric, store, IdTable(), self.mapped_ids and IdTable())

    def rebuild(self, device: str, dtype: str | None = None, metric: int | None = None) -> "FaissVersion":
        """Copy the live rows to a new store, which may have another device, storage type or metric."""
        empty = self.store and self.store.empty_copy(device, dtype, None if metric is None else METRIC_NAMES[metric])
        store = empty and self.store and empty.merge(self.store, self.own_ids.live_rows())
        ids = self.own_ids.compact(), self.mapped_ids and self.mapped_ids.compact()
        return FaissVersion(self.metric if metric is None else metric, store, *ids)

    def append_ids(self, count: int, ids: Ids | None, mapped: bool) -> tuple[IdTable, IdTable | None]:
        """The next `own_ids` and `mapped_ids`, for `count` more vectors."""
        if self.mapped_ids is None:
            return self.own_ids.append(count, ids), None
        if not mapped:
            raise FaissError("this index is inside an IndexIDMap; add to that, so that each vector has an id")
        return self.own_ids.append(count, None), self.mapped_ids.append(count, ids)

    def remove(self, rows: Ids, renumber: bool) -> "FaissVersion":
        """Remove live rows. An id map's ids never change, and `renumber` says whether the index's own do."""
        assert self.store is not None
        own_ids = self.own_ids.remove(rows, renumber or self.mapped_ids is not None)
        mapped_ids = self.mapped_ids and self.mapped_ids.remove(rows, renumber=False)
        return FaissVersion(self.metric, self.store.remove(rows), own_ids, mapped_ids)

    @property
    def mostly_removed(self) -> bool:
        """Whether so many rows have been removed that they are most of every mask, and a rebuild is due."""
        return len(self.own_ids.removed) > 2 * self.own_ids.count + MIN_COMPACTED_ROWS
