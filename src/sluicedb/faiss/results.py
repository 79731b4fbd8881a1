"""Merge the hits of several searches."""

import numpy as np

from sluicedb.core import memory
from sluicedb.core.arrays import Array, as_array, to_numpy
from sluicedb.core.types import AnyArray
from sluicedb.faiss.base.stored import FLOAT32_MAX
from sluicedb.faiss.common import arguments
from sluicedb.faiss.common.arguments import Ids, IdsLike
from sluicedb.faiss.common.errors import ArgumentError


def best_columns(scores: Array, k: int, keep_max: bool) -> Ids:
    """The columns of the best k scores in each row, best first. Ties go to the earlier column, and NaN comes last."""
    if scores.dtype.kind != "f":
        scores = scores.astype(np.int64)  # so that each can be negated
    columns: Ids = (-scores if keep_max else scores).argsort(stable=True)[:, :k]
    return columns


class ResultHeap:
    """Keeps the best k hits of each query, over searches of several parts of the data.

    Parameters
    ----------
    nq, k : int
        The number of queries, and of hits for each.
    keep_max : bool
        Whether higher scores are better, as under inner product.

    Attributes
    ----------
    D, I : ndarray of shape (nq, k)
        The scores and ids so far, best first, padded as those of a search are.
    """

    def __init__(self, nq: int, k: int, keep_max: bool = False) -> None:
        self.nq, self.k, self._keep_max = arguments.integer(nq, "nq"), arguments.positive(k, "k"), bool(keep_max)
        if self.nq < 0:
            raise ArgumentError(f"nq must not be negative, but is {nq}")
        memory.require_hits(self.nq * self.k, 12)
        self.D = np.full((self.nq, self.k), -FLOAT32_MAX if keep_max else FLOAT32_MAX, np.float32)
        self.I = np.full((self.nq, self.k), -1, np.int64)

    def add_result(self, D: AnyArray, I: AnyArray) -> None:  # noqa: E741
        """Take in more hits for every query.

        Parameters
        ----------
        D, I : array of shape (nq, any)
            Scores and ids, in any order.
        """
        self.add_result_subset(np.arange(self.nq), D, I)

    def add_result_subset(self, subset: IdsLike, D: AnyArray, I: AnyArray) -> None:  # noqa: E741
        """Take in more hits for some queries.

        Parameters
        ----------
        subset : array of int, of shape (n,)
            The numbers of the queries, each at most once.
        D : array of shape (n, any)
        I : array of the shape of `D`, or of one row of it if all the queries have the same ids
        """
        rows, scores = arguments.id_array(subset, "subset"), to_numpy(arguments.matrix(D, None, "D"))
        ids = _ids(I, "I")
        if len(rows) != len(scores) or ids.shape not in (scores.shape, scores.shape[1:]):
            raise ArgumentError(f"got {len(rows)} queries, D of shape {scores.shape} and I of shape {ids.shape}")
        if (rows.view(np.uint64) >= self.nq).any() or len(np.unique(rows)) < len(rows):
            raise ArgumentError(f"subset must hold distinct numbers from 0 to {self.nq - 1}")
        ids = np.hstack([self.I[rows], np.broadcast_to(ids, scores.shape)])
        scores = np.hstack([self.D[rows], scores], dtype=np.float32)
        best = best_columns(scores, self.k, self._keep_max)
        self.D[rows], self.I[rows] = np.take_along_axis(scores, best, 1), np.take_along_axis(ids, best, 1)

    def finalize(self) -> None:
        """Has no effect, since `D` and `I` are always in order."""


def merge_knn_results(Dall: AnyArray, Iall: AnyArray, keep_max: bool = False) -> tuple[Array, Ids]:
    """Merge the results of searches of several shards.

    Parameters
    ----------
    Dall, Iall : array of shape (shards, nq, k)
        Scores and ids. As in Faiss, a hit with a negative id is missing.
    keep_max : bool
        Whether higher scores are better, as under inner product.

    Returns
    -------
    D, I : ndarray of shape (nq, k)
        Best first. Ties go to the earlier shard.
    """
    scores, ids = to_numpy(as_array(Dall, "Dall")), _ids(Iall, "Iall")
    if scores.ndim != 3 or scores.shape != ids.shape or not len(scores):
        raise ArgumentError(f"Dall and Iall must have one shape (shards, nq, k), not {scores.shape} and {ids.shape}")
    k, limits = scores.shape[2], (np.finfo if scores.dtype.kind == "f" else np.iinfo)(scores.dtype)
    scores = np.hstack(list(np.where(ids < 0, limits.min if keep_max else limits.max, scores)))
    best = best_columns(scores, k, keep_max)
    return np.take_along_axis(scores, best, 1), np.take_along_axis(np.hstack(list(ids.clip(-1))), best, 1)


def _ids(value: AnyArray, name: str) -> Ids:
    array = to_numpy(as_array(value, name))
    return arguments.id_array(array.reshape(-1), name).reshape(array.shape)
