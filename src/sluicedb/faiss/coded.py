"""What the IVF and PQ indexes share: their vectors are codes in the inverted lists of `sluicedb.ivfpq`."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from sluicedb import checks
from sluicedb.arrays import Array, to_numpy
from sluicedb.backends import choose
from sluicedb.backends.protocol import Backend, BadQuery
from sluicedb.dense import index as dense
from sluicedb.dense.state import BadRow, runs
from sluicedb.faiss import arguments
from sluicedb.faiss.arguments import Ids
from sluicedb.faiss.contents import Contents, Probing
from sluicedb.faiss.index import Index
from sluicedb.faiss.labels import Labels
from sluicedb.faiss.stored import StoredIndex
from sluicedb.ivfpq import search
from sluicedb.ivfpq.coder import Coder
from sluicedb.ivfpq.lists import Lists
from sluicedb.ivfpq.quantiser import Quantiser
from sluicedb.ivfpq.rows import float_rows, pieces


@contextmanager
def explaining(backend: Backend, x: Array, name: str = "x") -> Iterator[None]:
    """Select the device, and say what is wrong with a row of x that is turned down."""
    try:
        with backend.guard():
            yield
    except (BadRow, BadQuery) as bad:
        raise ValueError(f"{name}[{bad.position}] {checks.fault(x[bad.position], 'float32', 'l2')}") from None


def check_rows(backend: Backend, x: Array, name: str = "x") -> Array:
    """x, unless it has a row that an index would turn down. Training looks at only a sample."""
    with explaining(backend, x, name):
        for part in pieces(backend, *x.shape):
            float_rows(backend, x[part], "l2", part.start)
    return x


class CodedStore:
    """A `contents.Store`."""

    def __init__(self, lists: Lists, centroids: list[dense.Index]) -> None:
        self._backend, self._coder, self._lists = lists.backend, lists.coder, lists
        self._centroids = centroids  # filled on first use, and shared by all versions

    @classmethod
    def empty(cls, backend: Backend, quantiser: Quantiser) -> Self:
        with backend.guard():
            return cls(Lists.empty(Coder(backend, quantiser)), [])

    @property
    def quantiser(self) -> Quantiser:
        return self._coder.quantiser

    def search(self, x: Array, k: int, allowed: Array | None, probing: Probing) -> tuple[Array, Array]:
        k = min(k, max(1, len(self._lists)))
        if probing.max_codes:
            return self._search_sparingly(x, k, allowed, probing)
        with explaining(self._backend, x):
            return search.search(self._lists, x, k, probing.nprobe, allowed)

    def _search_sparingly(self, x: Array, k: int, allowed: Array | None, probing: Probing) -> tuple[Array, Array]:
        """Search together the queries that reach `max_codes` in the same number of lists."""
        if not self._centroids:
            self._centroids.append(dense.Index.build(self.quantiser.centroids, self.quantiser.probing, device="cpu"))
        x, scores, rows = to_numpy(x), np.empty((len(x), k), np.float32), np.empty((len(x), k), np.int64)
        sizes = self._lists.sizes
        for part in runs(len(x), max(1, 2**22 // min(probing.nprobe, len(sizes)))):
            seen = sizes[self._centroids[0].search(x[part], probing.nprobe).ids].cumsum(axis=1)
            probes = (seen[:, :-1] < probing.max_codes).sum(axis=1) + 1
            for count in np.unique(probes).tolist():
                some = np.flatnonzero(probes == count) + part.start
                scores[some], rows[some] = map(to_numpy, self.search(x[some], k, allowed, Probing(count)))
        return scores, rows

    def in_range(self, x: Array, limit: float, allowed: Array | None, probing: Probing) -> tuple[Ids, Array, Ids]:
        with explaining(self._backend, x):
            return search.search_range(self._lists, x, limit, probing.nprobe, allowed)

    def vectors(self, rows: Ids) -> Array:
        with self._backend.guard():
            return to_numpy(self._coder.decode(*self.codes(rows)))

    def codes(self, rows: Ids) -> tuple[NDArray[Any], NDArray[np.uint8]]:
        """The list and the code of each of some rows."""
        with self._backend.guard():
            return self._lists.export(rows)[1:]

    def added(self, x: Array) -> Self:
        with explaining(self._backend, x):
            return self.with_codes(*self._coder.encode(x))

    def with_codes(self, lists: Array, codes: Array) -> Self:
        with self._backend.guard():
            return type(self)(self._lists.add(lists, codes), self._centroids)

    def with_rows(self, rows: Ids, lists: Array, codes: Array) -> Self:
        """An empty store, filled with codes whose row numbers are a shuffle of their positions."""
        with self._backend.guard():
            return type(self)(self._lists.restored(rows, lists, codes, len(rows)), self._centroids)

    def joined(self, other: Self, rows: Ids) -> Self:
        return self.with_codes(*other.codes(rows))

    def without(self, rows: Ids) -> Self:
        with self._backend.guard():
            return type(self)(self._lists.remove(rows), self._centroids)

    def emptied(self, device: str, dtype: str | None = None) -> Self:
        return self.empty(choose(device)[0], self.quantiser)


class CodedIndex(StoredIndex):
    __slots__ = ("_trained_from",)

    def _sources(self) -> tuple[object, ...] | None:
        """Objects that are replaced when the caller changes the quantizers, or None if those are not ready."""
        raise NotImplementedError

    def _quantiser(self) -> Quantiser:
        raise NotImplementedError

    def _learn(self, x: Array) -> None:
        """Train the quantizers."""
        raise NotImplementedError

    @property
    def is_trained(self) -> bool:
        return self._contents.store is not None

    @is_trained.setter
    def is_trained(self, trained: bool) -> None:
        """For callers who fill the quantizers themselves."""
        with self._writing() as contents:
            if not trained:
                self._require_empty("mark it as untrained")
                self._contents = Contents(None, Labels(), contents.mapped and Labels())
            elif contents.store is None:
                self._adopt()

    @property
    def metric_type(self) -> int:
        return self._metric

    @metric_type.setter
    def metric_type(self, metric: int) -> None:
        if self.is_trained and metric != self._metric:
            raise RuntimeError("metric_type must be set before training; pass the metric to the constructor")
        self._metric = arguments.metric_type(metric)

    def _train(self, x: Any) -> None:
        rows = check_rows(self._backend, arguments.matrix(x, self._d))
        with self._writing():
            self._require_empty("train it again")
            self._learn(rows)
            self._adopt()

    def check_compatible_for_merge(self, otherIndex: Index) -> None:
        other = otherIndex._view()[0] if isinstance(otherIndex, CodedIndex) else None
        mine = self._trained(self._contents.store)
        if not (
            isinstance(other, CodedStore)
            and isinstance(mine, CodedStore)
            and otherIndex._base.KEEPS_IDS == self.KEEPS_IDS
            and _alike(mine.quantiser, other.quantiser)
        ):
            raise RuntimeError(
                f"cannot merge {otherIndex!r} into {self!r}: they must be of one kind and share their training, "
                "so train one index and fill copies made by clone_index"
            )

    def _require_empty(self, action: str) -> None:
        if count := self._contents.own.count:
            raise RuntimeError(
                f"the index holds {count} vectors, coded with its present training; reset() it to {action}"
            )

    def _adopt(self) -> None:
        sources = self._sources()
        if sources is None:
            raise RuntimeError("the index's quantizers are not trained; call train(x)")
        store = CodedStore.empty(self._backend, self._quantiser())
        self._contents, self._trained_from = Contents(store, Labels(), self._contents.mapped and Labels()), sources

    def _catch_up(self) -> None:
        with self._writing() as contents:
            if contents.store and not contents.own.count:
                sources = self._sources()
                if sources and any(now is not then for now, then in zip(sources, self._trained_from, strict=True)):
                    self._adopt()


def _alike(one: Quantiser, other: Quantiser) -> bool:
    return (
        (one.metric, one.residual, one.filing) == (other.metric, other.residual, other.filing)
        and np.array_equal(one.centroids, other.centroids)
        and np.array_equal(np.asarray(one.codebooks), np.asarray(other.codebooks))
    )
