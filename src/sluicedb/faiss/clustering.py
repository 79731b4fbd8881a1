"""`Kmeans` and `Clustering`, the two interfaces to k-means."""

import copy
from dataclasses import asdict, fields
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from sluicedb.backends import choose
from sluicedb.core.arrays import to_numpy
from sluicedb.core.types import AnyArray, ArrayOrTensor, VectorsLike
from sluicedb.faiss.base.index import Index, check_index
from sluicedb.faiss.base.training import choose_seed, run_kmeans, training_sample
from sluicedb.faiss.common import arguments
from sluicedb.faiss.common.arguments import METRIC_L2
from sluicedb.faiss.common.errors import ArgumentError, FaissValueError, UnknownNameError
from sluicedb.faiss.common.swig import vector_field, vector_of
from sluicedb.faiss.devices import get_num_gpus
from sluicedb.faiss.flat import IndexFlat, IndexFlatIP, IndexFlatL2
from sluicedb.faiss.parameters import ClusteringParameters


class Kmeans:
    """k-means clustering by Lloyd's algorithm.

    Parameters
    ----------
    d : int
        The number of components of a vector.
    k : int
        The number of centroids.
    gpu : bool or str
        True to use a GPU if there is one, or the name of a device.
    **options
        Fields of `ClusteringParameters`, such as `niter`, `nredo`, `seed` and `spherical`.

    Attributes
    ----------
    centroids : ndarray of float32, of shape (k, d), or None
        Set by `train`. `assign` also works with centroids that you put here.
    obj : ndarray of float64, or None
        The objective after each iteration.
    iteration_stats : list of dict, or None
        The same values, each under the key "obj".
    index : IndexFlat
        Holds the centroids.
    cp : ClusteringParameters

    Raises
    ------
    AttributeError
        For an unknown option, as in Faiss.
    """

    def __init__(self, d: int, k: int, *, gpu: int | str = False, **options: float) -> None:
        self.d, self.cp = arguments.positive(d, "d"), ClusteringParameters()
        self.gpu = get_num_gpus() if gpu in (True, -1) else gpu
        known = [field.name for field in fields(ClusteringParameters)]
        for name in options.keys() - known:
            raise UnknownNameError(f"sluicedb.faiss.Kmeans has no option {name!r}; it has gpu, {', '.join(known)}")
        vars(self.cp).update(options)
        self.reset(arguments.truncate(k, "k"))
        self.index = self._empty_index()

    def reset(self, k: int | None = None) -> None:
        """Forget the training.

        Parameters
        ----------
        k : int, optional
            A new number of centroids.
        """
        if k is not None:
            self.k = arguments.positive(arguments.truncate(k, "k"), "k")
        self.centroids: NDArray[np.float32] | None = None
        self.obj: NDArray[np.float64] | None = None
        self.iteration_stats: list[dict[str, float]] | None = None

    def train(
        self, x: VectorsLike, weights: AnyArray | None = None, init_centroids: VectorsLike | None = None
    ) -> float:
        """Find the centroids, and set `centroids`, `index`, `obj` and `iteration_stats`.

        Parameters
        ----------
        x : array of shape (n, d)
        weights : array of shape (n,), optional
            How many times each row counts in its cluster's mean. As in Faiss, the objective ignores them.
        init_centroids : array of shape (at most k, d), optional
            Where every run starts. Sampled rows make up the rest.

        Returns
        -------
        float
            The last objective: the sum of squared distances, or of inner products if `spherical`.

        Raises
        ------
        RuntimeError
            If there are fewer than k rows.
        ValueError
            If a shape is wrong, or a row has NaN, infinity or a norm above 1e18.
        """
        rows, start = arguments.matrix(x, self.d), None
        backend = choose(self.gpu if isinstance(self.gpu, str) else "auto" if self.gpu else "cpu")[0]
        if init_centroids is not None:
            start = to_numpy(arguments.matrix(init_centroids, self.d, "init_centroids"))
            if len(start) > self.k:
                raise ArgumentError(f"init_centroids must have at most k = {self.k} rows, not {len(start)}")
            arguments.check_rows(backend, start, "init_centroids")
        centroids, objectives = run_kmeans(
            backend, arguments.check_rows(backend, rows), self.k, self.cp, start, weights
        )
        index = self._empty_index()._copy(backend.name)
        index.add(centroids)
        self.centroids, self.index, self.obj = centroids, index, np.array(objectives, np.float64)
        self.iteration_stats = [{"obj": value} for value in objectives]
        return np.float64(objectives[-1]) if objectives else 0.0

    def assign(self, x: VectorsLike) -> tuple[ArrayOrTensor, ArrayOrTensor]:
        """Find the nearest centroid to each vector.

        Parameters
        ----------
        x : array of shape (n, d)

        Returns
        -------
        D : array of float32, of shape (n,)
            The squared distance to it, or the inner product if `spherical`.
        I : array of int64, of shape (n,)
            Its number.

        Raises
        ------
        ValueError
            If there are no centroids yet, or `x` has another shape.
        """
        if self.centroids is None:
            raise ArgumentError("this Kmeans is not trained; call train(x) first")
        index = self.index
        if index.ntotal != len(self.centroids) or not np.array_equal(index.reconstruct_n(), self.centroids):
            index.reset()  # the caller has set centroids of their own
            index.add(self.centroids)
        distances, numbers = index.search(x, 1)
        return distances[:, 0], numbers[:, 0]

    def _empty_index(self) -> IndexFlat:
        return IndexFlatIP(self.d) if self.cp.spherical else IndexFlatL2(self.d)


class ClusteringIterationStats(NamedTuple):
    """What `Clustering` records of an iteration.

    Attributes
    ----------
    obj : float
        The objective.
    """

    obj: float


class Clustering(ClusteringParameters):
    """k-means clustering whose result goes to an index. It has the fields of `ClusteringParameters`.

    Parameters
    ----------
    d : int
        The number of components of a vector.
    k : int
        The number of centroids.
    cp : ClusteringParameters, optional
        Options to copy.

    Attributes
    ----------
    iteration_stats : StdVector of ClusteringIterationStats
    """

    centroids = vector_field("_centroids", "[k, d], flattened. Any that are here are where training starts.")

    def __init__(self, d: int, k: int, cp: ClusteringParameters | None = None) -> None:
        super().__init__(
            **(asdict(arguments.require_attribute(cp, "niter", "cp", "ClusteringParameters")) if cp else {})
        )
        self.d, self.k = arguments.positive(d, "d"), arguments.positive(k, "k")
        self._centroids = np.empty(0, np.float32)
        self._stats: list[ClusteringIterationStats] = []

    iteration_stats = property(lambda self: vector_of(self._stats))

    def train(self, x: VectorsLike, index: Index, weights: AnyArray | None = None) -> None:
        """Find the centroids.

        Parameters
        ----------
        x : array of shape (n, d)
        index : Index
            Training runs on its device. It is then emptied, trained if need be, and given the centroids.
        weights : array of shape (n,), optional
            How many times each row counts in its cluster's mean. As in Faiss, the objective ignores them.

        Raises
        ------
        RuntimeError, ValueError
            As `Kmeans.train` does.
        """
        if check_index(index).d != self.d or self._centroids.size % self.d or self._centroids.size > self.k * self.d:
            raise FaissValueError(f"the index must have d = {self.d}, and `centroids` at most {self.k} rows of that")
        backend, start = choose(index.device)[0], self._centroids.reshape(-1, self.d)
        given = arguments.check_rows(backend, arguments.matrix(x, self.d))
        arguments.check_rows(backend, start, "centroids")
        options = copy.copy(self)
        options.seed = choose_seed(self)  # so that the sample can be drawn again
        centroids, objectives = run_kmeans(backend, given, self.k, options, start if len(start) else None, weights)
        if self.spherical and index.metric_type == METRIC_L2:  # from products to distances
            rows = training_sample(given, self.k, options)
            squares = float(arguments.check_on_host(rows, "x")[1].sum()) + len(rows)
            objectives = [squares - 2 * value for value in objectives] if len(rows) > self.k else objectives
        index.reset()
        if not index.is_trained:
            index.train(centroids)
        index.add(centroids)
        self._centroids = centroids.ravel()
        self._stats.extend(map(ClusteringIterationStats, objectives))
