"""scikit-learn's KNeighborsTransformer, on an exact index."""

import numbers
from collections.abc import Iterator
from typing import Any, ClassVar, Self

import numpy as np
from numpy.typing import NDArray
from scipy.spatial import KDTree

from sluicedb.core import checks, extras, memory
from sluicedb.core.errors import InputError
from sluicedb.core.results import Hits
from sluicedb.core.sizes import slices
from sluicedb.dense.index import Index
from sluicedb.host import threads

with extras.importing("sklearn"):
    import joblib
    from sklearn import neighbors
    from sklearn.utils._param_validation import Interval, StrOptions
    from sklearn.utils.validation import check_is_fitted, validate_data

COMPONENTS = 2**22  # converted at a time
TREE_GROWTH = 3  # each feature makes a k-d tree read about this many times as many samples for a neighbour
TREE_LEAF = 32
TREE_REACH = 1e17  # the index decides whether a query beyond this is too large
# Rounding a query and a sample to float32 moves them apart by up to 2**-23 of the query's norm. That is at most 2**-16
# of their distance, unless its square is below this share of the query's squared norm.
NEAR = 2.0**-14
UNDERFLOW = 2.0**-100  # a float32 square below this may have lost digits
WIDENING = 8
GRAPH_BYTES = 20  # for each neighbour: a float64 value, its index, and the narrower index of a sparse matrix
FLOATS = [np.float64, np.float32]
EXPONENTS = -12, 24  # data whose reach is beyond these is scaled, lest float32 squares vanish or overflow


class KNeighborsTransformer(neighbors.KNeighborsTransformer):  # type: ignore[misc]
    """Turn dense samples into a sparse graph of their exact nearest neighbours among the fitted samples.

    As in scikit-learn, a fitted sample is its own neighbour, and `mode="distance"` gives one more than `n_neighbors`.
    `metric` is "euclidean" (also "l2" or "minkowski"), "sqeuclidean" or "cosine". Samples are compared in float32, or
    in float64 where they are too close for that, and ties go to the earlier one. `n_jobs` limits the CPU threads; the
    default is all. `device` is as for an `Index`.
    """

    _samples: NDArray[Any] | None = None  # as given, unless the index holds them without rounding

    _parameter_constraints: ClassVar[dict[str, Any]] = {
        "mode": [StrOptions({"distance", "connectivity"})],
        "n_neighbors": [Interval(numbers.Integral, 1, None, closed="left")],
        "metric": [StrOptions({"euclidean", "l2", "minkowski", "sqeuclidean", "cosine"})],
        "n_jobs": [numbers.Integral, None],
        "device": [str],
    }

    def __init__(
        self,
        *,
        mode: str = "distance",
        n_neighbors: int = 5,
        metric: str = "euclidean",
        n_jobs: int | None = None,
        device: str = "auto",
    ) -> None:
        self.mode, self.n_neighbors, self.metric, self.n_jobs, self.device = mode, n_neighbors, metric, n_jobs, device

    def fit(self, X: Any, y: Any = None) -> Self:
        """Index the samples. `y` is not used."""
        self._validate_params()
        samples = validate_data(self, X, dtype=FLOATS)
        space = _Directions(samples) if self.metric == "cosine" else _Points(samples, self.metric == "sqeuclidean")
        with threads.limit(self._threads()):
            batches = (space.embedded(samples[part]) for part in self._parts(len(samples)))
            self._index = Index.build(batches, "l2", device=self.device, reserve=len(samples))
        self._samples = self._tree = None
        if samples.dtype != np.float32 or self.metric == "cosine":
            memory.require(samples.nbytes)
            self._samples = samples.copy()
        self._space, self.n_samples_fit_, self._n_features_out = space, len(samples), len(samples)
        if self._suits_a_tree(self.n_neighbors):
            self._built_tree()
        self.effective_metric_ = self.metric if self.metric in ("cosine", "sqeuclidean") else "euclidean"
        self.effective_metric_params_: dict[str, Any] = {}
        return self

    def kneighbors(self, X: Any = None, n_neighbors: int | None = None, return_distance: bool = True) -> Any:
        """Distances and indices, nearest first. With no `X`, those of each fitted sample, itself left out."""
        check_is_fitted(self)
        k = checks.positive(self.n_neighbors if n_neighbors is None else n_neighbors, "n_neighbors")
        samples = None if X is None else validate_data(self, X, dtype=FLOATS, reset=False)
        if k + (X is None) > self.n_samples_fit_:
            raise InputError(
                f"Expected n_neighbors {'<' if X is None else '<='} n_samples_fit, but n_neighbors = {k}, "
                f"n_samples_fit = {self.n_samples_fit_}"
            )
        count = self.n_samples_fit_ if samples is None else len(samples)
        advice = "lower n_neighbors, or transform fewer samples at a time"
        memory.require(GRAPH_BYTES * count * k, f"{count * k:,} neighbours", advice, spare=16 * COMPONENTS)
        distances, indices = np.empty((count, k)), np.empty((count, k), np.int64)
        with threads.limit(self._threads()):
            for part in self._parts(count, k):
                if samples is None:
                    squares, indices[part] = self._others(np.arange(part.start, part.stop), k)
                else:
                    squares, indices[part] = self._nearest(self._space.embedded(samples[part]), k)
                distances[part] = self._space.distances(squares)
        if samples is not None and self.effective_metric_ == "cosine":
            zero = ~samples.any(axis=1)
            distances[zero], indices[zero] = 1, np.arange(k)
        return (distances, indices) if return_distance else indices

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = False
        return tags

    def __getstate__(self) -> dict[str, Any]:
        state = dict(super().__getstate__())
        if "_index" in state:
            state["_index"] = self._index.gather(range(len(self._index)))
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if "_index" in state:
            self._index = Index.build(state["_index"], "l2", device=self.device)

    def _suits_a_tree(self, k: int) -> bool:
        """With few features and many samples, it rules out most of them unread, which no scan on a CPU can match."""
        return self._index.device == "cpu" and int(k) * TREE_GROWTH ** (self._index.dim + 1) < len(self._index)

    def _built_tree(self) -> KDTree:
        if self._tree is None:
            memory.require(16 * len(self._index) * self._index.dim)
            self._tree = KDTree(self._points(np.arange(len(self._index))), TREE_LEAF)
        return self._tree

    def _points(self, rows: NDArray[np.int64]) -> NDArray[Any]:
        """Some fitted samples as they are compared, without rounding."""
        return self._index.gather(rows) if self._samples is None else self._space.embedded(self._samples[rows])

    def _nearest(self, queries: NDArray[Any], k: int) -> Hits:
        """Squared distances, as float64, and indices."""
        if self._tree is None or not self._suits_a_tree(k) or np.abs(queries).max() > TREE_REACH:
            return self._scan(queries, k)
        (squares, indices), tied = self._query_tree(queries, k, k + 1)
        if tied.any():
            squares[tied], indices[tied] = self._scan(queries[tied], k)
        return Hits(squares, indices)

    def _scan(self, queries: NDArray[Any], k: int) -> Hits:
        """Search the index, and measure again in float64 the neighbours that are too near for float32."""
        narrow, indices = self._index.search(queries, k)
        squares, limits = narrow.astype(np.float64), np.full(len(queries), UNDERFLOW)
        if self._samples is not None or queries.dtype != np.float32:
            limits += NEAR * np.einsum("ij,ij->i", queries, queries)
        near = squares < limits[:, None]
        which, ranks = near.nonzero()
        for part in self._parts(len(which)):
            places = which[part], ranks[part]
            offsets = np.subtract(queries[which[part]], self._points(indices[places]), dtype=np.float64)
            squares[places] = _shortened(np.einsum("ij,ij->i", offsets, offsets))
        _sort(squares, indices)
        # If even the last is that near, the index may have passed over a nearer one, unless all equal the query.
        if (doubtful := near[:, -1] & squares.any(axis=1)).any():
            distinct, inverse = np.unique(queries[doubtful], axis=0, return_inverse=True)
            found = self._query_tree_past_ties(distinct, k, k + 1)
            squares[doubtful], indices[doubtful] = found.scores[inverse], found.ids[inverse]
        return Hits(squares, indices)

    def _query_tree(self, queries: NDArray[Any], k: int, count: int) -> tuple[Hits, NDArray[np.bool_]]:
        """The best k of the tree's nearest `count`, and for which queries it may have passed over an earlier tie."""
        shape, workers = (len(queries), min(count, len(self._index))), self._threads() if len(queries) > 1000 else 1
        distances, indices = self._built_tree().query(queries, shape[1], workers=workers)
        squares, indices = _shortened(np.square(distances)).reshape(shape), indices.reshape(shape)
        _sort(squares, indices)
        tied = (squares[:, k - 1] == squares[:, -1]) & (count < len(self._index))
        return Hits(squares[:, :k], indices[:, :k]), tied

    def _query_tree_past_ties(self, queries: NDArray[Any], k: int, count: int) -> Hits:
        squares, indices = np.empty((len(queries), k)), np.empty((len(queries), k), np.int64)
        for part in self._parts(len(queries), count):
            (squares[part], indices[part]), tied = self._query_tree(queries[part], k, count)
            if len(again := tied.nonzero()[0] + part.start):
                squares[again], indices[again] = self._query_tree_past_ties(queries[again], k, WIDENING * count)
        return Hits(squares, indices)

    def _others(self, rows: NDArray[np.int64], k: int) -> Hits:
        found = self._nearest(self._points(rows), k + 1)
        kept = np.argsort(found.ids == rows[:, None], axis=1, stable=True)[:, :k]
        return Hits(*(np.take_along_axis(values, kept, axis=1) for values in found))

    def _parts(self, count: int, k: int = 1) -> Iterator[slice]:
        """Stretches of samples whose features, and whose k neighbours, take bounded memory."""
        return slices(count, max(1, COMPONENTS // max(self.n_features_in_, 4 * k)))

    def _threads(self) -> int:
        return threads.CORES if self.n_jobs is None else int(joblib.effective_n_jobs(self.n_jobs))


def _shortened(squares: NDArray[np.float64]) -> NDArray[np.float64]:
    """Rounded to float32's digits, so that they tie as the index's do, but without its limits of range."""
    return ((squares.view(np.int64) + 2**28) & -(2**29)).view(np.float64)


def _sort(squares: NDArray[np.float64], indices: NDArray[np.int64]) -> None:
    """Order each query's neighbours, in place, by distance and then by index."""
    unsorted = (squares[:, 1:] <= squares[:, :-1]).any(axis=1)
    order = np.lexsort((indices[unsorted], squares[unsorted]))
    for values in (squares, indices):
        values[unsorted] = np.take_along_axis(values[unsorted], order, axis=1)


class _Points:
    """Euclidean space, moved and scaled so that float32 loses as little as it can."""

    def __init__(self, samples: NDArray[Any], squared: bool) -> None:
        # A median that is one of the values keeps whole numbers whole, and so keeps their ties.
        some = np.sort(samples[:: len(samples) // 256 + 1], axis=0)
        self._origin = some[len(some) // 2] * (samples.dtype != np.float32)
        reach = max((samples.max(axis=0) - self._origin).max(), (self._origin - samples.min(axis=0)).max())
        exponent = int(np.frexp(reach)[1])
        self._shift, self._squared = int(np.clip(exponent, *EXPONENTS)) - exponent, squared

    def embedded(self, samples: NDArray[Any]) -> NDArray[Any]:
        moved = samples - self._origin
        return np.asarray(np.ldexp(moved, self._shift) if self._shift else moved)

    def distances(self, squares: NDArray[np.float64]) -> NDArray[np.float64]:
        return np.ldexp(squares, -2 * self._shift) if self._squared else np.ldexp(np.sqrt(squares), -self._shift)


class _Directions:
    """Unit vectors, whose squared distance is twice the cosine distance, and more precise near 0 than a cosine."""

    def __init__(self, samples: NDArray[Any]) -> None:
        self._padded = not samples.any(axis=1).all()

    def embedded(self, samples: NDArray[Any]) -> NDArray[Any]:
        """scikit-learn puts a zero vector at 1 from the others, so those that are fitted get an axis of their own."""
        largest = np.abs(samples).max(axis=1, keepdims=True)
        zero = largest == 0
        scaled = samples / (largest + zero).astype(np.float64)
        scaled /= np.sqrt(np.einsum("ij,ij->i", scaled, scaled))[:, None] + zero
        return np.hstack([scaled, zero]) if self._padded else scaled

    def distances(self, squares: NDArray[np.float64]) -> NDArray[np.float64]:
        return np.minimum(squares / 2, 2)
