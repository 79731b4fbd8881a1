"""scikit-learn's KNeighborsTransformer, on an exact index."""

import numbers
from collections.abc import Iterator
from typing import Any, ClassVar, Self

import numpy as np
from numpy.typing import NDArray
from scipy.spatial import KDTree

from sluicedb import checks, extras
from sluicedb.backends.cpu import threads
from sluicedb.dense.index import Index
from sluicedb.dense.state import runs
from sluicedb.hits import Hits

with extras.importing("sklearn"):
    import joblib
    from sklearn import neighbors
    from sklearn.utils._param_validation import Interval, StrOptions
    from sklearn.utils.validation import check_is_fitted, validate_data

COMPONENTS = 2**22  # converted at a time
TREE_GROWTH = 3  # each feature makes a k-d tree read about this many times as many samples for a neighbour
TREE_LEAF = 32
TREE_REACH = 1e17  # the index decides whether a query beyond this is too large
FLOATS = [np.float64, np.float32]
EXPONENTS = -12, 24  # data whose reach is beyond these is scaled, lest float32 squares vanish or overflow


class KNeighborsTransformer(neighbors.KNeighborsTransformer):  # type: ignore[misc]
    """Turn dense samples into a sparse graph of their exact nearest neighbours among the fitted samples.

    As in scikit-learn, a fitted sample is its own neighbour, and `mode="distance"` gives one more than `n_neighbors`.
    `metric` is "euclidean" (also "l2" or "minkowski"), "sqeuclidean" or "cosine". Samples are compared in float32, and
    ties go to the earlier one. `n_jobs` limits the CPU threads; the default is all.
    """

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
        with threads.limited(self._threads()):
            batches = (space.embedded(samples[part]) for part in self._parts(len(samples)))
            self._index = Index.build(batches, "l2", device=self.device, reserve=len(samples))
        wanted = self._suits_a_tree(self.n_neighbors)
        self._tree = KDTree(self._index.gather(range(len(samples))), TREE_LEAF) if wanted else None
        self._space, self.n_samples_fit_, self._n_features_out = space, len(samples), len(samples)
        self.effective_metric_ = self.metric if self.metric in ("cosine", "sqeuclidean") else "euclidean"
        self.effective_metric_params_: dict[str, Any] = {}
        return self

    def kneighbors(self, X: Any = None, n_neighbors: int | None = None, return_distance: bool = True) -> Any:
        """Distances and indices, nearest first. With no `X`, those of each fitted sample, itself left out."""
        check_is_fitted(self)
        k = checks.positive(self.n_neighbors if n_neighbors is None else n_neighbors, "n_neighbors")
        samples = None if X is None else validate_data(self, X, dtype=FLOATS, reset=False)
        if k + (X is None) > self.n_samples_fit_:
            raise ValueError(
                f"Expected n_neighbors {'<' if X is None else '<='} n_samples_fit, but n_neighbors = {k}, "
                f"n_samples_fit = {self.n_samples_fit_}"
            )
        with threads.limited(self._threads()):
            if samples is None:
                found = [self._others(np.arange(part.start, part.stop), k) for part in self._parts(len(self._index))]
            else:
                found = [self._nearest(self._space.embedded(samples[part]), k) for part in self._parts(len(samples))]
        squares, indices = map(np.concatenate, zip(*found, strict=True))
        distances = self._space.distances(squares.astype(np.float64))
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

    def _nearest(self, queries: NDArray[Any], k: int) -> Hits:
        if self._tree is None or not self._suits_a_tree(k) or np.abs(queries).max() > TREE_REACH:
            return self._index.search(queries, k)
        workers = self._threads() if len(queries) > 1000 else 1
        distances, indices = map(np.asarray, self._tree.query(queries.astype(np.float32), k + 1, workers=workers))
        squares = np.square(distances).astype(np.float32)
        equal = squares[:, 1:] == squares[:, :-1]
        some = equal.any(axis=1)
        indices[some] = np.take_along_axis(indices[some], np.lexsort((indices[some], squares[some])), axis=1)
        if (tied := equal[:, -1]).any():  # the tree may have passed over an earlier sample
            squares[tied, :k], indices[tied, :k] = self._index.search(queries[tied], k)
        return Hits(squares[:, :k], indices[:, :k])

    def _others(self, rows: NDArray[np.int64], k: int) -> Hits:
        found = self._nearest(self._index.gather(rows), k + 1)
        kept = np.argsort(found.ids == rows[:, None], axis=1, stable=True)[:, :k]
        return Hits(*(np.take_along_axis(values, kept, axis=1) for values in found))

    def _parts(self, count: int) -> Iterator[slice]:
        return runs(count, max(1, COMPONENTS // self.n_features_in_))

    def _threads(self) -> int:
        return threads.CORES if self.n_jobs is None else int(joblib.effective_n_jobs(self.n_jobs))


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
