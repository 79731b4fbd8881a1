"""`Kmeans`, for clustering without an index."""

from dataclasses import fields

import numpy as np
from numpy.typing import NDArray

from sluicedb.backends import choose
from sluicedb.core.arrays import to_numpy
from sluicedb.core.types import AnyArray, ArrayOrTensor, VectorsLike
from sluicedb.faiss.base.training import run_kmeans
from sluicedb.faiss.common import arguments, unsupported
from sluicedb.faiss.common.errors import ArgumentError, UnknownNameError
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
        weights : None
            Any other value raises NotImplementedError.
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
        if weights is not None:
            raise unsupported.error("weights for Kmeans", "weights")
        rows, start = arguments.matrix(x, self.d), None
        backend = choose(self.gpu if isinstance(self.gpu, str) else "auto" if self.gpu else "cpu")[0]
        if init_centroids is not None:
            start = to_numpy(arguments.matrix(init_centroids, self.d, "init_centroids"))
            if len(start) > self.k:
                raise ArgumentError(f"init_centroids must have at most k = {self.k} rows, not {len(start)}")
            arguments.check_rows(backend, start, "init_centroids")
        centroids, objectives = run_kmeans(backend, arguments.check_rows(backend, rows), self.k, self.cp, start)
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
