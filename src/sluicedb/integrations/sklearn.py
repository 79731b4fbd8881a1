"""scikit-learn's KNeighborsTransformer, on an exact index.

Samples are first mapped to points whose squared Euclidean distance gives the chosen metric: `_Points` centres and
scales them, and `_Directions` makes them unit vectors. An `Index` finds the nearest points in float32. Neighbours that
are too close for float32 are then measured again in float64, and if that could have changed which are nearest, a k-d
tree repeats the search. With few features and many samples, the tree does the whole search.

Pickles name those two classes and the private attributes, so they must keep their names.
"""

from collections.abc import Iterator
from numbers import Integral, Real
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray
from scipy.sparse import csr_matrix
from scipy.spatial import KDTree

from sluicedb.core import checks, extras, memory, ranking
from sluicedb.core.errors import InputError, InputTypeError, RequestError
from sluicedb.core.results import Hits
from sluicedb.core.sizes import slices
from sluicedb.dense.index import Index, partition_if_it_pays
from sluicedb.host import threads

with extras.importing("sklearn"):
    import joblib
    from sklearn import exceptions, neighbors
    from sklearn.utils import Tags
    from sklearn.utils.validation import validate_data

CHUNK_COMPONENTS = 2**22  # vector components that are converted at a time
TREE_GROWTH = 3  # each feature makes a k-d tree read about this many times as many samples for a neighbour
TREE_MAX_VALUE = 1e17  # a query with a larger component goes to the index, which decides whether it is too large
# Rounding a query and a sample to float32 moves them apart by up to 2**-23 of the query's norm. That is at most 2**-16
# of their distance, unless its square is below this share of the query's squared norm.
NEAR = 2.0**-14
UNDERFLOW = 2.0**-100  # a float32 square below this may have lost digits
TIE_WIDENING = 8  # a tie for the last place makes the tree return this many times as many neighbours
GRAPH_BYTES = 20  # for each neighbour: a float64 value, its index, and the narrower index of a sparse matrix
EXPONENTS = -12, 24  # data whose extent is beyond these powers of two is scaled, or its squares could leave float32
MODES = "distance", "connectivity"
METRICS = "euclidean", "l2", "minkowski", "sqeuclidean", "cosine"


class ParameterError(InputError, InputTypeError):
    """A parameter of the transformer is not valid. As in scikit-learn, this is both a ValueError and a TypeError."""


class NotFittedError(RequestError, exceptions.NotFittedError):  # type: ignore[misc]
    """The transformer was used before `fit`."""


class KNeighborsTransformer(neighbors.KNeighborsTransformer):  # type: ignore[misc]
    """Turn dense samples into a sparse graph of their nearest neighbours among the fitted samples.

    They are exact unless `recall` is given. Samples are compared in float32, or in float64 where they are too close for
    that. Ties go to the earlier sample.

    Parameters
    ----------
    mode : {"distance", "connectivity"}
        Whether `transform` gives distances or ones. As in scikit-learn, a fitted sample is its own neighbour, and
        "distance" gives one more than `n_neighbors`.
    n_neighbors : int
    metric : {"euclidean", "l2", "minkowski", "sqeuclidean", "cosine"}
        The first three are the same.
    n_jobs : int, optional
        The most CPU threads to use. By default, all.
    device : str
        As for `sluicedb.Index`.
    recall : float, optional
        The share of the exact neighbours that is enough, on average. `fit` then clusters the samples, if they are many.

    Attributes
    ----------
    n_samples_fit_, n_features_in_ : int
        The shape of the fitted samples.
    effective_metric_ : {"euclidean", "sqeuclidean", "cosine"}
    effective_metric_params_ : dict
        Always empty.
    """

    recall: float | None = None  # a pickle may lack it
    _samples: NDArray[Any] | None = None  # a copy of the samples, or None if the index holds them without rounding

    def __init__(
        self,
        *,
        mode: str = "distance",
        n_neighbors: int = 5,
        metric: str = "euclidean",
        n_jobs: int | None = None,
        device: str = "auto",
        recall: float | None = None,
    ) -> None:
        self.mode, self.n_neighbors, self.metric, self.n_jobs, self.device = mode, n_neighbors, metric, n_jobs, device
        self.recall = recall

    def fit(self, X: ArrayLike, y: ArrayLike | None = None) -> Self:
        """Index the samples.

        Parameters
        ----------
        X : array of shape (n_samples, n_features)
        y : None
            Not used.

        Returns
        -------
        KNeighborsTransformer
            This one.

        Raises
        ------
        InputError
            If a parameter is not valid, or `X` is empty or has NaN or infinity.
        InputTypeError
            If `X` is sparse.
        """
        self._check_parameters()
        samples = self._check_samples(X, reset=True)
        space = _Directions(samples) if self.metric == "cosine" else _Points(samples, self.metric == "sqeuclidean")
        with threads.limit(self._threads()):
            batches = (space.embed(samples[part]) for part in self._chunks(len(samples)))
            self._index = Index.build(batches, "l2", device=self.device, reserve=len(samples))
            if not self._tree_is_faster(self.n_neighbors):
                partition_if_it_pays(self._index, len(samples), self.recall)
        self._samples = self._tree = None
        if samples.dtype != np.float32 or self.metric == "cosine":
            memory.require(samples.nbytes)
            self._samples = samples.copy()
        self._space, self.n_samples_fit_, self._n_features_out = space, len(samples), len(samples)
        if self._tree_is_faster(self.n_neighbors):
            self._get_tree()
        self.effective_metric_ = self.metric if self.metric in ("cosine", "sqeuclidean") else "euclidean"
        self.effective_metric_params_: dict[str, Any] = {}
        return self

    def transform(self, X: ArrayLike) -> csr_matrix:
        """Make the graph of each sample's `n_neighbors` nearest fitted samples, in the transformer's `mode`.

        Parameters
        ----------
        X : array of shape (n_queries, n_features)

        Returns
        -------
        CSR matrix of shape (n_queries, n_samples_fit_)

        Raises
        ------
        NotFittedError, InputError, OutOfMemoryError
            As `kneighbors` does.
        """
        self._check_fitted()
        return super().transform(X)

    def kneighbors_graph(
        self, X: ArrayLike | None = None, n_neighbors: int | None = None, mode: str = "connectivity"
    ) -> csr_matrix:
        """Get the result of `kneighbors` as a graph.

        Parameters
        ----------
        X, n_neighbors
            As for `kneighbors`, which also lists the errors.
        mode : {"connectivity", "distance"}
            Whether an edge holds 1 or the distance.

        Returns
        -------
        CSR matrix of shape (n_queries, n_samples_fit_)
        """
        self._check_fitted()
        if mode not in MODES:
            raise InputError(f"mode must be 'connectivity' or 'distance', not {mode!r}")
        return super().kneighbors_graph(X, n_neighbors, mode)

    def kneighbors(
        self, X: ArrayLike | None = None, n_neighbors: int | None = None, return_distance: bool = True
    ) -> tuple[NDArray[np.float64], NDArray[np.int64]] | NDArray[np.int64]:
        """Find the nearest fitted samples.

        Parameters
        ----------
        X : array of shape (n_queries, n_features), optional
            By default the queries are the fitted samples, and none is its own neighbour.
        n_neighbors : int, optional
            By default, the transformer's.
        return_distance : bool
            If False, only the indices are returned.

        Returns
        -------
        distances : ndarray of float64, of shape (n_queries, n_neighbors)
            Nearest first.
        indices : ndarray of int64, of the same shape

        Raises
        ------
        NotFittedError
            Before `fit`.
        InputError
            If there are too few fitted samples, or `X` has another width, NaN or infinity.
        OutOfMemoryError
            If the neighbours would not fit in free memory.
        """
        self._check_fitted()
        k = checks.positive(self.n_neighbors if n_neighbors is None else n_neighbors, "n_neighbors")
        samples = None if X is None else self._check_samples(X, reset=False)
        if k + (X is None) > self.n_samples_fit_:
            raise InputError(
                f"Expected n_neighbors {'<' if X is None else '<='} n_samples_fit, but n_neighbors = {k}, "
                f"n_samples_fit = {self.n_samples_fit_}"
            )
        count = self.n_samples_fit_ if samples is None else len(samples)
        advice = "lower n_neighbors, or transform fewer samples at a time"
        memory.require(GRAPH_BYTES * count * k, f"{count * k:,} neighbours", advice, spare=16 * CHUNK_COMPONENTS)
        distances, indices = np.empty((count, k)), np.empty((count, k), np.int64)
        with threads.limit(self._threads()):
            for part in self._chunks(count, k):
                if samples is None:
                    rows = np.arange(part.start, part.stop)
                    squares, indices[part] = ranking.without_self(*self._nearest(self._points(rows), k + 1), rows)
                else:
                    squares, indices[part] = self._nearest(self._space.embed(samples[part]), k)
                distances[part] = self._space.distances(squares)
        if samples is not None and self.effective_metric_ == "cosine":
            zero = ~samples.any(axis=1)  # scikit-learn puts a zero vector at 1 from every sample
            distances[zero], indices[zero] = 1, np.arange(k)
        return (distances, indices) if return_distance else indices

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = False
        return tags

    def __getstate__(self) -> dict[str, Any]:
        """An index cannot be pickled, so its vectors are stored, and it is built again on loading."""
        state = dict(super().__getstate__())
        if "_index" in state:
            state["_index"] = self._index.gather(range(len(self._index)))
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if "_index" in state:
            self._index = Index.build(state["_index"], "l2", device=self.device)
            if not self._tree_is_faster(self.n_neighbors):
                partition_if_it_pays(self._index, len(self._index), self.recall)

    def _check_parameters(self) -> None:
        for name, valid, wanted in (
            ("mode", self.mode in MODES, f"one of {MODES}"),
            ("metric", self.metric in METRICS, f"one of {METRICS}"),
            ("n_neighbors", isinstance(self.n_neighbors, Integral) and self.n_neighbors > 0, "an int of at least 1"),
            ("n_jobs", isinstance(self.n_jobs, Integral | None) and self.n_jobs != 0, "None or a nonzero int"),
            ("device", isinstance(self.device, str), "a str"),
            ("recall", self.recall is None or _is_share(self.recall), "None or a float in the range (0, 1]"),
        ):
            if not valid:
                got = f"Got {getattr(self, name)!r} instead."
                raise ParameterError(f"The {name!r} parameter of {type(self).__name__} must be {wanted}. {got}")

    def _check_samples(self, X: ArrayLike, reset: bool) -> Any:
        """scikit-learn's checks, with its errors raised as sluicedb's of the same built-in types."""
        try:
            return validate_data(self, X, dtype=[np.float64, np.float32], reset=reset)
        except (ValueError, TypeError) as error:
            raise (InputError if isinstance(error, ValueError) else InputTypeError)(*error.args) from None

    def _check_fitted(self) -> None:
        if not hasattr(self, "n_samples_fit_"):
            raise NotFittedError(f"This {type(self).__name__} instance is not fitted yet. Call 'fit' first.")

    def _tree_is_faster(self, k: int) -> bool:
        """With few features and many samples, a k-d tree skips most of them, which no CPU scan can match."""
        return self._index.device == "cpu" and int(k) * TREE_GROWTH ** (self._index.dim + 1) < len(self._index)

    def _get_tree(self) -> KDTree:
        """The k-d tree of the fitted samples, which is built on first use."""
        if self._tree is None:
            memory.require(16 * len(self._index) * self._index.dim)
            self._tree = KDTree(self._points(np.arange(len(self._index))), leafsize=32)
        return self._tree

    def _points(self, rows: NDArray[np.int64]) -> NDArray[Any]:
        """The points of some fitted samples, without rounding to float32."""
        return self._index.gather(rows) if self._samples is None else self._space.embed(self._samples[rows])

    def _nearest(self, queries: NDArray[Any], k: int) -> Hits:
        """The squared distances, as float64, and the indices of the k nearest points."""
        if self._tree is None or not self._tree_is_faster(k) or np.abs(queries).max() > TREE_MAX_VALUE:
            return self._scan(queries, k)
        (squares, indices), tied = self._query_tree(queries, k, k + 1)
        if tied.any():
            squares[tied], indices[tied] = self._scan(queries[tied], k)
        return Hits(squares, indices)

    def _scan(self, queries: NDArray[Any], k: int) -> Hits:
        """Search the index, and measure again in float64 the neighbours that are too near for float32."""
        float32_squares, indices = self._index.search(queries, k, recall=self.recall)
        squares, thresholds = float32_squares.astype(np.float64), np.full(len(queries), UNDERFLOW)
        if self._samples is not None or queries.dtype != np.float32:
            thresholds += NEAR * np.einsum("ij,ij->i", queries, queries)
        near = squares < thresholds[:, None]
        query_numbers, ranks = near.nonzero()
        for part in self._chunks(len(ranks)):
            places = query_numbers[part], ranks[part]
            offsets = np.subtract(queries[query_numbers[part]], self._points(indices[places]), dtype=np.float64)
            squares[places] = _round_like_float32(np.einsum("ij,ij->i", offsets, offsets))
        _sort_neighbours(squares, indices)
        # If even the k-th neighbour is that near, the index may have missed a nearer one, unless all equal the query.
        if (unsure := near[:, -1] & squares.any(axis=1)).any():
            distinct, inverse = np.unique(queries[unsure], axis=0, return_inverse=True)
            found = self._query_tree_past_ties(distinct, k, k + 1)
            squares[unsure], indices[unsure] = found.scores[inverse], found.ids[inverse]
        return Hits(squares, indices)

    def _query_tree(self, queries: NDArray[Any], k: int, count: int) -> tuple[Hits, NDArray[np.bool_]]:
        """The best k of the tree's nearest `count`, and for which queries a sample beyond those may tie."""
        shape, workers = (len(queries), min(count, len(self._index))), self._threads() if len(queries) > 1000 else 1
        distances, indices = self._get_tree().query(queries, shape[1], workers=workers)
        squares, indices = _round_like_float32(np.square(distances)).reshape(shape), indices.reshape(shape)
        _sort_neighbours(squares, indices)
        tied = (squares[:, k - 1] == squares[:, -1]) & (count < len(self._index))
        return Hits(squares[:, :k], indices[:, :k]), tied

    def _query_tree_past_ties(self, queries: NDArray[Any], k: int, count: int) -> Hits:
        """Ask the tree for ever more neighbours, until every sample that ties with the k-th is among them."""
        squares, indices = np.empty((len(queries), k)), np.empty((len(queries), k), np.int64)
        for part in self._chunks(len(queries), count):
            (squares[part], indices[part]), tied = self._query_tree(queries[part], k, count)
            if len(again := tied.nonzero()[0] + part.start):
                squares[again], indices[again] = self._query_tree_past_ties(queries[again], k, TIE_WIDENING * count)
        return Hits(squares, indices)

    def _chunks(self, count: int, k: int = 1) -> Iterator[slice]:
        """Split `count` samples into slices whose features, and whose k neighbours, take bounded memory."""
        return slices(count, max(1, CHUNK_COMPONENTS // max(self.n_features_in_, 4 * k)))

    def _threads(self) -> int:
        return threads.CORES if self.n_jobs is None else int(joblib.effective_n_jobs(self.n_jobs))


def _is_share(value: object) -> bool:
    return isinstance(value, Real) and not isinstance(value, bool) and 0 < float(value) <= 1


def _round_like_float32(squares: NDArray[np.float64]) -> NDArray[np.float64]:
    """Round to float32's precision but not its range, so that distances tie as the index's do."""
    return ((squares.view(np.int64) + 2**28) & -(2**29)).view(np.float64)


def _sort_neighbours(squares: NDArray[np.float64], indices: NDArray[np.int64]) -> None:
    """Order each query's neighbours, in place, by distance and then by index."""
    unsorted = (squares[:, 1:] <= squares[:, :-1]).any(axis=1)
    order = np.lexsort((indices[unsorted], squares[unsorted]))
    for values in (squares, indices):
        values[unsorted] = np.take_along_axis(values[unsorted], order, axis=1)


class _Points:
    """Maps samples for the Euclidean metrics: moved and scaled, so that float32 loses as little as it can."""

    def __init__(self, samples: NDArray[Any], squared: bool) -> None:
        # The origin is a median that is one of the values, which keeps whole numbers whole and so keeps their ties.
        # float32 samples are not moved, because the index can hold them exactly as they are.
        subset = np.sort(samples[:: len(samples) // 256 + 1], axis=0)
        self._origin = subset[len(subset) // 2] * (samples.dtype != np.float32)
        extent = max((samples.max(axis=0) - self._origin).max(), (self._origin - samples.min(axis=0)).max())
        exponent = int(np.frexp(extent)[1])
        self._shift, self._squared = int(np.clip(exponent, *EXPONENTS)) - exponent, squared

    def embed(self, samples: NDArray[Any]) -> NDArray[Any]:
        centred = samples - self._origin
        return np.asarray(np.ldexp(centred, self._shift) if self._shift else centred)

    def distances(self, squares: NDArray[np.float64]) -> NDArray[np.float64]:
        return np.ldexp(squares, -2 * self._shift) if self._squared else np.ldexp(np.sqrt(squares), -self._shift)


class _Directions:
    """Maps samples for the cosine metric, to unit vectors.

    Their squared distance is twice the cosine distance, and is more precise near 0 than a cosine is. scikit-learn puts
    a zero vector at distance 1 from the others, so if one is fitted, zero vectors get an extra axis of their own.
    """

    def __init__(self, samples: NDArray[Any]) -> None:
        self._padded = not samples.any(axis=1).all()

    def embed(self, samples: NDArray[Any]) -> NDArray[Any]:
        largest = np.abs(samples).max(axis=1, keepdims=True)
        zero = largest == 0
        scaled = samples / (largest + zero).astype(np.float64)
        scaled /= np.sqrt(np.einsum("ij,ij->i", scaled, scaled))[:, None] + zero
        return np.hstack([scaled, zero]) if self._padded else scaled

    def distances(self, squares: NDArray[np.float64]) -> NDArray[np.float64]:
        return np.minimum(squares / 2, 2)
