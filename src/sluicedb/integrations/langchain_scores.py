"""Relevance from 0 to 1, and maximal marginal relevance, for the LangChain store."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from sluicedb.core.errors import InputError
from sluicedb.sparse import fusion

UNIT_TOLERANCE = 0.005  # a unit vector that is rounded to bfloat16 changes its length by less


def cosine_relevance(score: float, metric: str) -> float:
    """The cosine that a score stands for, or 0 if that is negative. Under dot and l2 the vectors must be unit."""
    return min(1.0, max(0.0, 1 - score / 2 if metric == "l2" else score))


def require_unit_length(vectors: NDArray[Any], what: str, metric: str) -> None:
    """Raise unless every vector has length 1. Otherwise scores have no fixed range, and no relevance follows."""
    lengths = np.linalg.norm(np.asarray(vectors, np.float64), axis=1)
    if len(others := lengths[np.abs(lengths - 1) > UNIT_TOLERANCE]):
        raise InputError(
            f"relevance under {metric} needs embeddings of length 1, but {what} has length {others[0]:.4g}; use a "
            "collection with metric='cosine', give the store a relevance_score_fn, or call "
            "similarity_search_with_score for the raw scores"
        )


def best_fused_score(options: dict[str, Any]) -> float | None:
    """The score of a document that is first in every ranking, or None if these options ask for only one ranking."""
    others = [name for name in ("text", "sparse") if options.get(name) is not None]
    if not others:
        return None
    return sum(fusion.read_weights(options.get("weights"), ["vector", *others])) / (fusion.RANK_CONSTANT + 1)


def maximal_marginal_relevance(query: NDArray[Any], vectors: NDArray[Any], weight: float, k: int) -> list[int]:
    """Pick k vectors one by one, each for its cosine with the query, less its highest cosine with those picked before.

    `weight` is the share of the first term. LangChain's function picks the same, but finds each cosine k times.
    """
    rows = np.concatenate([query[None], vectors], dtype=np.float64)
    norms = np.sqrt(np.einsum("ij,ij->i", rows, rows))
    rows /= np.where(norms, norms, 1)[:, None]

    def cosines(row: int) -> NDArray[np.float64]:
        return np.asarray(np.einsum("ij,j->i", rows[1:], rows[row]))  # unlike BLAS, it gives equal rows equal sums

    relevance, redundancy = cosines(0), np.full(len(vectors), -np.inf)
    chosen = [int(relevance.argmax())]
    while len(chosen) < min(k, len(vectors)):
        redundancy = np.maximum(redundancy, cosines(chosen[-1] + 1))
        marginal = weight * relevance - (1 - weight) * redundancy
        marginal[chosen] = -np.inf
        chosen.append(int(marginal.argmax()))
    return chosen
