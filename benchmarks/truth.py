"""Right answers for corpora too large for `sluicedb.reference` alone."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from benchmarks.machines import Array, Machine
from sluicedb import reference

CHUNK = 2**26  # components widened at a time
MARGIN = 32  # rows kept beyond k, for those whose scores tie once rounded to float32


def exact_search(
    machine: Machine, rows: Array, queries: Array, k: int, metric: str
) -> tuple[NDArray[np.float32], NDArray[np.int64]]:
    """Shortlist with a float64 scan on the device, then let the reference settle the scores and the order."""
    return settle(machine, rows, queries, shortlist(machine, rows, queries, k, metric), k, metric)


def settle(
    machine: Machine, rows: Array, queries: Array, shortlists: NDArray[Any], k: int, metric: str
) -> tuple[NDArray[np.float32], NDArray[np.int64]]:
    """The reference's best k of each query's shortlist."""
    scores, ids = [], []
    for query, listed in zip(machine.to_numpy(queries), shortlists, strict=True):
        vectors = machine.to_numpy(rows[machine.xp.asarray(listed, device=machine.device)])
        best_scores, best = reference.search(vectors, query[None], k, metric)
        scores.append(best_scores[0])
        ids.append(listed[best[0]])
    return np.stack(scores), np.stack(ids)


def shortlist(machine: Machine, rows: Array, queries: Array, k: int, metric: str) -> NDArray[Any]:
    """For each query, its best k + MARGIN rows, in ascending order of row."""
    xp = machine.xp
    queries_f64 = xp.asarray(queries, dtype=xp.float64)
    step = CHUNK // rows.shape[1]
    similarities, ids = [], []
    for start in range(0, len(rows), step):
        chunk = xp.asarray(rows[start : start + step], dtype=xp.float64)
        similarity = queries_f64 @ chunk.T
        if metric == "cosine":
            similarity /= xp.linalg.norm(chunk, axis=1)
        elif metric == "l2":
            similarity -= xp.linalg.norm(chunk, axis=1) ** 2 / 2
        best = machine.largest(similarity, min(k + MARGIN, len(chunk)))
        similarities.append(machine.to_numpy(similarity[xp.arange(len(queries), device=machine.device)[:, None], best]))
        ids.append(machine.to_numpy(best) + start)
    kept = np.argsort(-np.hstack(similarities), axis=1)[:, : k + MARGIN]
    return np.sort(np.take_along_axis(np.hstack(ids), kept, axis=1), axis=1)
