"""The definition of a right answer, in plain NumPy. Slow; the tests and `sluicedb doctor` check kernels against it."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

LANES = 32


def ordered_sum(terms: NDArray[np.float64]) -> NDArray[np.float64]:
    """Sum the last axis: term j joins partial sum j % 32, then the upper half is added to the lower, five times."""
    partial = np.zeros((*terms.shape[:-1], LANES))
    for start in range(0, terms.shape[-1], LANES):
        part = terms[..., start : start + LANES]
        partial[..., : part.shape[-1]] += part
    while partial.shape[-1] > 1:
        lower, upper = np.split(partial, 2, axis=-1)
        partial = lower + upper
    return partial[..., 0]


def wide_scores(vectors: NDArray[Any], queries: NDArray[Any], metric: str) -> NDArray[np.float64]:
    """The [queries, rows] scores before they are rounded to float32."""
    if metric == "hamming":
        bits = vectors.astype(np.uint8)
        counts = [np.bitwise_count(bits ^ query).sum(1) for query in queries.astype(np.uint8)]
        return np.array(counts, np.float64).reshape(len(queries), len(bits))
    rows = vectors.astype(np.float64)
    squares = ordered_sum(rows * rows)
    out = np.empty((len(queries), len(rows)))
    for i, query in enumerate(queries.astype(np.float32).astype(np.float64)):
        out[i] = ordered_sum((rows - query) ** 2 if metric == "l2" else rows * query)
        if metric == "cosine":
            out[i] /= np.sqrt(squares * ordered_sum(query * query))
    return out


def maxsim_scores(
    documents: Sequence[NDArray[Any]], queries: Sequence[NDArray[Any]], metric: str
) -> NDArray[np.float64]:
    """The [queries, documents] scores of matrices, before they are rounded to float32, which `best` does.

    Each row of a query takes its best float32 score among a document's rows, and `ordered_sum` adds those up.
    """
    vectors, starts = np.concatenate(documents), np.cumsum([0, *map(len, documents[:-1])])
    better, out = np.minimum if metric == "l2" else np.maximum, np.empty((len(queries), len(documents)))
    for i, query in enumerate(queries):
        matches = better.reduceat(wide_scores(vectors, query, metric).astype(np.float32), starts, axis=1)
        out[i] = ordered_sum(matches.T.astype(np.float64))
    return out


def search(
    vectors: NDArray[Any], queries: NDArray[Any], k: int, metric: str, eligible: NDArray[np.bool_] | None = None
) -> tuple[NDArray[np.float32], NDArray[np.int64]]:
    """Search by scoring every row, in the order of summation that defines sluicedb's scores.

    Parameters
    ----------
    vectors : array of shape (n_rows, dim)
    queries : array of shape (n_queries, dim)
    k : int
    metric : "cosine", "dot", "l2" or "hamming"
    eligible : boolean array of shape (n_rows,), optional
        The only rows to consider.

    Returns
    -------
    scores, ids : arrays of shape (n_queries, min(k, eligible rows))
        Best first, without padding.
    """
    return best(wide_scores(vectors, queries, metric), k, metric, eligible)


def best(
    wide: NDArray[np.float64], k: int, metric: str, eligible: NDArray[np.bool_] | None = None
) -> tuple[NDArray[np.float32], NDArray[np.int64]]:
    """Round `wide_scores`, and order them by score, then by row."""
    rows = np.arange(wide.shape[1]) if eligible is None else np.flatnonzero(eligible)
    scores = wide[:, rows].astype(np.float32) + np.float32(0)  # -0.0 becomes 0.0
    order = np.argsort(scores if metric in ("l2", "hamming") else -scores, axis=1, kind="stable")[:, :k]
    return np.take_along_axis(scores, order, axis=1), rows[order]
