"""One version of what an index holds. A write makes the next version and publishes it with one assignment."""

from typing import NamedTuple, Protocol, Self

from sluicedb.core.arrays import Array
from sluicedb.faiss.common.arguments import Ids
from sluicedb.faiss.storage.id_table import Labels

SLACK = 1024  # removed rows that are not worth a rebuild


class Probing(NamedTuple):
    """How much of an IVF index to read. Other kinds ignore it."""

    nprobe: int = 1
    max_codes: int = 0


class Store(Protocol):
    """A version of one of sluicedb's indexes. Rows are numbered as they were added, whatever is removed."""

    def search(self, x: Array, k: int, allowed: Array | None, probing: Probing) -> tuple[Array, Array]:
        """Scores and rows, [queries, at most k], padded with infinity and -1. Raises ValueError or BadQuery."""

    def in_range(self, x: Array, limit: float, allowed: Array | None, probing: Probing) -> tuple[Ids, Array, Ids]:
        """How many rows score `limit` or better for each query, then their scores and rows in Faiss's order."""

    def vectors(self, rows: Ids) -> Array:
        """A new float32 array of what is stored for some rows."""

    def added(self, x: Array) -> Self: ...

    def joined(self, other: Self, rows: Ids) -> Self:
        """With the live `rows`, in rising order, of a store that was trained alike, on any device."""

    def without(self, rows: Ids) -> Self: ...

    def emptied(self, device: str, dtype: str | None = None, metric: str | None = None) -> Self:
        """A store with the same training and no rows, by default under the same metric. A flat one heeds `dtype`."""

    @property
    def overtaken(self) -> bool:
        """Whether a write that was interrupted has changed what the next one would build on."""


class Contents(NamedTuple):
    store: Store | None  # None until the index is trained
    own: Labels
    mapped: Labels | None = None  # the ids of an IndexIDMap around the index, whose own are then always positions

    def rebuilt(self, device: str, dtype: str | None = None, metric: str | None = None) -> "Contents":
        """A copy without the removed rows."""
        store = self.store and self.store.emptied(device, dtype, metric).joined(self.store, self.own.rows())
        return Contents(store, self.own.packed(), self.mapped and self.mapped.packed())

    def extended(self, count: int, ids: Ids | None, mapped: bool) -> "Contents":
        """With labels for more vectors. The caller adds them to the store."""
        if mapped and self.mapped:
            return Contents(self.store, self.own.extended(count, None), self.mapped.extended(count, ids))
        if self.mapped:
            raise RuntimeError("this index is inside an IndexIDMap; add to that, so that each vector has an id")
        return Contents(self.store, self.own.extended(count, ids))

    def without(self, rows: Ids, renumber: bool) -> "Contents":
        assert self.store is not None
        own = self.own.without(rows, renumber or self.mapped is not None)
        mapped = self.mapped and self.mapped.without(rows, renumber=False)
        return Contents(self.store.without(rows), own, mapped)

    @property
    def wasteful(self) -> bool:
        """Whether removed rows have become most of every mask."""
        return len(self.own.removed) > 2 * self.own.count + SLACK
