"""What every kind of index can do, with Faiss's conventions."""

import math
import operator
from typing import TYPE_CHECKING, Any, Self, TypeVar

import numpy as np

from sluicedb.core import memory
from sluicedb.core.arrays import Array, is_tensor, like, to_numpy
from sluicedb.core.memory import FEWER_QUERIES
from sluicedb.faiss import selectors
from sluicedb.faiss.common import arguments, bad_vectors
from sluicedb.faiss.common.arguments import METRIC_L2, Float32, Ids
from sluicedb.faiss.common.errors import RefusedError
from sluicedb.faiss.common.swig import Pointer
from sluicedb.faiss.parameters import SearchParameters
from sluicedb.faiss.storage.id_table import NONE, Labels
from sluicedb.faiss.storage.version import Probing, Store

if TYPE_CHECKING:
    from sluicedb.faiss.base.writes import StoredIndex

AnyIndex = TypeVar("AnyIndex", bound="Index")

FLOAT32_MAX = float(np.finfo(np.float32).max)
MANY_HITS = 2**20  # fewer are not worth counting
LOOKUP_BYTES = 48  # the ids, rows, lists and slots through which one vector is found
NO_HITS: tuple[Array, Array] = np.empty((0, 0), np.float32), np.empty((0, 0), np.int64)


class Index:
    """The base of all indexes. Any number of threads may search while one writes."""

    __slots__ = ("__weakref__", "metric_arg", "own_fields", "referenced_objects", "thisown", "verbose")

    this = Pointer()

    def __init__(self, *arguments: Any) -> None:
        raise TypeError(f"{type(self).__name__} is abstract; use IndexFlatL2, IndexFlatIP or index_factory")

    def _start(self) -> None:
        self.verbose, self.own_fields, self.thisown, self.metric_arg = False, False, True, 0.0  # these have no effect

    @property
    def _base(self) -> "StoredIndex":
        """The index that holds the vectors."""
        raise NotImplementedError

    def _view(self) -> tuple[Store | None, Labels]:
        """The current store, and the ids that this index gives its rows."""
        raise NotImplementedError

    def _copy(self, device: str, dtype: str | None = None) -> Self:
        """An independent index on a device. `dtype` is what a flat index is to store."""
        raise NotImplementedError

    def _check_lookup(self) -> None:
        """Raise unless vectors can be looked up by id."""

    @property
    def d(self) -> int:
        return self._base._d

    @property
    def metric_type(self) -> int:
        return self._base._metric

    @metric_type.setter
    def metric_type(self, metric: int) -> None:
        """The vectors or codes stay as they are, and later searches score them under the new metric."""
        self._base._set_metric(arguments.metric_type(metric))

    @property
    def ntotal(self) -> int:
        return self._view()[1].count

    @property
    def is_trained(self) -> bool:
        return self._view()[0] is not None

    @is_trained.setter
    def is_trained(self, trained: bool) -> None:
        """Faiss programs set it on an id map after training the inner index. A flat index is always trained."""
        if self is not self._base:
            self._base.is_trained = trained
        elif not trained:
            raise RuntimeError("a flat index needs no training, so is_trained cannot be False")

    @property
    def device(self) -> str:
        """Where the index lives, such as "cpu" or "cuda:0". Faiss has no such attribute."""
        return self._base._backend.name

    def sa_code_size(self) -> int:
        return self._base.sa_code_size()

    def train(self, x: Any, *, numeric_type: int = Float32, xq_train: Any = None) -> None:
        """Learn the centroids and codebooks from the rows of x. As for these kinds in Faiss, `xq_train` is not used."""
        arguments.check_numeric_type(numeric_type)
        self._base._train(x)

    def add(self, x: Any, numeric_type: int = Float32) -> None:
        """Append vectors, with ids from ntotal."""
        arguments.check_numeric_type(numeric_type)
        self._base._add(x, None, mapped=False)

    def add_with_ids(self, x: Any, ids: Any, numeric_type: int = Float32) -> None:
        """Append vectors to an IVF index or an id map. An id may be given to several."""
        arguments.check_numeric_type(numeric_type)
        self._base._add(x, arguments.ids(ids), mapped=self is not self._base)

    def remove_ids(self, x: Any) -> int:
        """Remove the ids in an array or a selector, and say how many vectors went. Flat and PQ indexes renumber."""
        return self._base._remove(x, mapped=self is not self._base)

    def merge_from(self, otherIndex: "Index", add_id: int | None = None) -> None:
        """Move all the vectors of another index, of the same kind and training, to this one.

        `add_id` is added to their ids. By default it is 0, or ntotal for two IVF indexes whose ids count from 0.
        """
        self._base._merge(otherIndex, add_id, mapped=self is not self._base)

    def reset(self) -> None:
        """Remove all vectors, and keep the training."""
        with self._base._writing():
            self._base._clear()

    def search(
        self, x: Any, k: int, *, params: Any = None, D: Array = None, I: Array = None,  # noqa: E741
        numeric_type: int = Float32,
    ) -> tuple[Array, Array]:  # fmt: skip
        """The k best distances and ids for each row of x. A missing hit has id -1 and float32's worst finite value."""
        arguments.check_numeric_type(numeric_type)
        store, labels = self._view()
        scores, rows = self._nearest(store, labels, x, k, params)
        ids = rows if labels.plain else labels.of_rows(to_numpy(rows))
        return arguments.deliver(scores, x, D, "D"), arguments.deliver(ids, x, I, "I")

    def assign(self, x: Any, k: int = 1, labels: Array = None) -> Array:
        return self.search(x, k, I=labels)[1]

    def search_and_reconstruct(
        self, x: Any, k: int, *, params: Any = None, D: Array = None, I: Array = None, R: Array = None  # noqa: E741
    ) -> tuple[Array, Array, Array]:  # fmt: skip
        """`search`, and the stored vector of each hit, which is NaN for a missing one."""
        store, labels = self._view()
        scores, rows = self._nearest(store, labels, x, k, params)
        rows = to_numpy(rows)
        self._require_room_for(rows.size, copies=2)
        vectors = np.full((*rows.shape, self.d), np.nan, np.float32)
        vectors[rows >= 0] = to_numpy(self._trained(store).vectors(rows[rows >= 0]))
        results = (scores, D, "D"), (labels.of_rows(rows), I, "I"), (vectors, R, "R")
        scores, ids, vectors = (arguments.deliver(result, x, out, name) for result, out, name in results)
        return scores, ids, vectors

    def range_search(self, x: Any, thresh: float, *, params: Any = None) -> tuple[Array, Array, Array]:
        """Every hit strictly better than `thresh`: those of query i are `D[lims[i]:lims[i + 1]]`, and likewise I.

        As in Faiss, a query's hits are not sorted by distance. They come in the order added, list by list in an IVF.
        """
        store, labels = self._view()
        store, queries, how = self._trained(store), arguments.matrix(x, self.d), self._options(labels, params)
        limit = arguments.inclusive_threshold(thresh, self.metric_type)
        lims, scores, rows = np.zeros(len(queries) + 1, np.int64), np.empty(0, np.float32), NONE
        if len(queries) and not math.isnan(limit):
            good, found = bad_vectors.search_finite(lambda some: store.in_range(some, limit, *how), queries)
            if found is not None:
                lims[1:][good], scores, rows = found
        lims = lims.cumsum(dtype=np.int64 if is_tensor(x) else np.uint64)
        memory.require(labels.lookup_bytes * len(rows), f"{len(rows):,} hits", FEWER_QUERIES)
        return like(lims, x), like(scores, x), like(labels.of_rows(rows), x)

    def reconstruct(self, key: int, x: Array = None) -> Array:
        return arguments.deliver(self._lookup(np.array([operator.index(key)], np.int64))[0], None, x, "x")

    def reconstruct_batch(self, key: Any, x: Array = None) -> Array:
        ids = arguments.ids(key, "key")
        self._require_room_for(len(ids))
        return arguments.deliver(self._lookup(ids), key, x, "x")

    def reconstruct_n(self, n0: int = 0, ni: int = -1, x: Array = None) -> Array:
        """The vectors with ids from n0 to n0 + ni - 1. By default ni is ntotal - n0."""
        n0, ni, total = operator.index(n0), operator.index(ni), self.ntotal
        count = total - n0 if ni == -1 else ni
        if not 0 <= count <= total:
            raise RefusedError(f"cannot reconstruct {count} vectors from id {n0}: the index has {total}")
        self._require_room_for(count)
        vectors = self._reconstruct_range(n0, count) if count else np.empty((0, self.d), np.float32)
        return arguments.deliver(vectors, None, x, "x")

    def _require_room_for(self, count: int, copies: int = 1) -> None:
        """Count the copies of each vector, the code that it is decoded from, and the numbers that lead to that."""
        base = self._base
        size = count * (4 * base._d * copies + base._decoding_bytes() + LOOKUP_BYTES)
        memory.require(size, f"{count:,} vectors", "reconstruct fewer at a time")

    def _reconstruct_range(self, first: int, count: int) -> Array:
        return self._lookup(np.arange(first, first + count))

    def _lookup(self, ids: Ids) -> Array:
        self._check_lookup()
        store, labels = self._view()
        rows = labels.find(ids)
        if len(rows) and rows[at := rows.argmin()] < 0:
            raise RuntimeError(f"key {ids[at]} not found among the index's {labels.count} vectors")
        return self._trained(store).vectors(rows)

    def _trained(self, store: Store | None) -> Store:
        if store is None:
            raise RuntimeError(f"this {type(self._base).__name__} is not trained; call train(x) first")
        return store

    def _options(self, labels: Labels, params: Any) -> tuple[Array | None, Probing]:
        if params is not None and not isinstance(params, SearchParameters):
            raise TypeError(f"params must be SearchParameters or SearchParametersIVF, not {type(params).__name__}")
        base = self._base
        probing = base._probing(params)
        if params is None or params.sel is None:
            return None, probing
        return labels.mask(selectors.selector(params.sel, "params.sel"), base._backend), probing

    def _nearest(self, store: Store | None, labels: Labels, x: Any, k: int, params: Any) -> tuple[Array, Array]:
        """Scores and rows, [queries, k], with Faiss's padding. A query that is not finite gets only padding."""
        base = self._base
        store, queries, k = self._trained(store), arguments.matrix(x, base._d), arguments.count(k, "k")
        if len(queries) * k > MANY_HITS and not (labels.plain and getattr(queries, "is_cuda", False)):
            memory.require_hits(len(queries) * k, 12 + labels.lookup_bytes)
        how = self._options(labels, params)
        good, found = bad_vectors.search_finite(lambda some: store.search(some, k, *how), queries)
        scores, rows = found or NO_HITS
        worst = FLOAT32_MAX if base._metric == METRIC_L2 else -FLOAT32_MAX
        if rows.shape != (len(queries), k):
            memory.require_hits(len(queries) * k, 12 + labels.lookup_bytes)
            some = to_numpy(scores), to_numpy(rows)
            scores, rows = np.full((len(queries), k), worst, np.float32), np.full((len(queries), k), -1, np.int64)
            scores[good, : some[1].shape[1]], rows[good, : some[1].shape[1]] = some
        if is_tensor(scores):
            return scores.clamp_(-FLOAT32_MAX, FLOAT32_MAX), rows
        return (np.minimum if worst > 0 else np.maximum)(scores, worst, out=scores), rows

    def __getstate__(self) -> dict[str, bytes]:
        """The index file's bytes, under the key that Faiss's own pickles use."""
        from sluicedb.faiss.io.writing import serialize_index

        return {"this": serialize_index(self).tobytes()}

    def __setstate__(self, state: dict[str, bytes]) -> None:
        from sluicedb.faiss.io.reading import deserialize_index

        self._take(deserialize_index(state["this"]))

    def __copy__(self) -> Self:
        return self._copy(self.device)

    def __deepcopy__(self, memo: object) -> Self:
        return self._copy(self.device)

    def _take(self, other: "Index") -> Self:
        """Give this object the other's fields."""
        for kind in type(other).__mro__:
            for name in vars(kind).get("__slots__", ()):
                if name != "__weakref__" and hasattr(other, name):
                    setattr(self, name, getattr(other, name))
        return self

    def __repr__(self) -> str:
        metric = "L2" if self.metric_type == METRIC_L2 else "inner product"
        return f"<sluicedb.faiss.{type(self).__name__}: {self.ntotal:,} x {self.d}, {metric}, on {self.device}>"


def checked(index: AnyIndex) -> AnyIndex:
    if not isinstance(index, Index):
        kind = f"{type(index).__module__}.{type(index).__qualname__}"
        raise TypeError(
            f"expected an index of sluicedb.faiss, not {kind}; "
            "deserialize_index converts what Faiss's own serialize_index gives"
        )
    return index


def downcast_index(index: Any) -> Any:
    """The index itself, which has its own class already, or None for None."""
    return None if index is None else checked(index)
