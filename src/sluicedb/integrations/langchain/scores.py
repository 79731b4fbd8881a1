"""Arithmetic on embeddings: the check behind relevance scores, and maximal marginal relevance."""

from collections.abc import Iterable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from sluicedb.core.errors import InputError

UNIT_TOLERANCE = 0.005  # a unit vector that is rounded to bfloat16 changes its length by less


def require_unit_length(vectors: Iterable[NDArray[Any] | None], what: str, metric: str) -> None:
    """Raise unless every vector has length 1. Otherwise scores have no fixed range, and no relevance follows."""
    lengths = np.array([np.linalg.norm(each.astype(np.float64)) for each in vectors if each is not None])
    if len(others := lengths[np.abs(lengths - 1) > UNIT_TOLERANCE]):
        raise InputError(
            f"relevance under {metric} needs embeddings of length 1, but {what} has length {others[0]:.4g}; use a "
            "collection with metric='cosine', give the store a relevance_score_fn, or call "
            "similarity_search_with_score for the raw scores"
        )


def as_signs(packed: NDArray[Any]) -> NDArray[np.int8]:
    """Unpack bits as 1 and -1. The cosine of two such vectors is 1 less twice the share of their bits that differ."""
    return 2 * np.unpackbits(packed.astype(np.uint8)).astype(np.int8) - 1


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
