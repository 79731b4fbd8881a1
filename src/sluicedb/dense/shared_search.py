"""How a search of a dense index shares a scan: with those that have the same filters and options."""

from collections.abc import Hashable, Sequence
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from sluicedb.core.arrays import like
from sluicedb.core.filters import is_for_each_query
from sluicedb.core.results import Hits
from sluicedb.core.rowset import RowSet
from sluicedb.host.shared_scans import SCALARS, Search

FILTERS = frozenset({"exclude", "only"})
MIN_COMPONENTS = 2**22  # a CPU scans fewer in less time than it takes to wake a thread


class DenseSearch(Search[Hits]):
    """`owner` is a Snapshot, and `options` has every keyword of its `search`."""

    __slots__ = ()

    def alone(self) -> Hits:
        hits: Hits = self.owner._search(self.queries, self.k, **self.options)
        return hits

    def key(self) -> Hashable:
        """A filter is known by its identity. With any other option, fewer hits may not be the first of more."""
        if self.owner.device == "cpu" and len(self.owner) * self.owner.dim < MIN_COMPONENTS:
            return None
        given = {name: value for name, value in self.options.items() if value is not None}
        if not all(map(self._is_on_host, given.values())) or not self.take_queries(self.queries):
            return None
        known: list[Hashable] = [
            (name, type(value), value if type(value) in SCALARS else id(value)) for name, value in given.items()
        ]
        return *known, 0 if given.keys() <= FILTERS else int(self.k)

    def together(self, searches: Sequence[Self], batch: NDArray[np.float32], spans: list[slice]) -> Sequence[object]:
        hits = self.owner._search(batch, max(search.k for search in searches), **self.options)
        return [(hits, span) for span in spans]

    def finish(self, part: tuple[Hits, slice]) -> Hits:
        (scores, ids), span = part
        rows, count = (span.start if self.single else span), self.k
        if self.single and ids.shape[1] and ids[rows, -1] < 0:
            count = min(count, int(np.count_nonzero(ids[rows] >= 0)))
        return Hits(like(scores[rows, :count].copy(), self.queries), like(ids[rows, :count].copy(), self.queries))

    def _is_on_host(self, value: Any) -> bool:
        """Whether another thread can read an option. On a GPU, this thread's stream may still be writing it."""
        if is_for_each_query(value):  # which would not line up with a shared batch
            return False
        if isinstance(value, RowSet):
            return bool(self.owner.device == "cpu")
        return type(value) in (*SCALARS, list, tuple, set, frozenset, range) or (
            type(value) is np.ndarray and value.ndim == 1
        )
