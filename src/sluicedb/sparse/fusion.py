"""Reciprocal rank fusion: one ranking from several whose scores cannot be compared."""

import numbers
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from sluicedb.core import sequences
from sluicedb.core.errors import InputError, InputTypeError
from sluicedb.core.ranking import ranks

RANK_CONSTANT = 60  # the usual k of reciprocal rank fusion
MAX_WEIGHT = 1e18  # so that a sum fits in float32

Int64s = NDArray[np.int64]


def read_weights(weights: Any, names: Sequence[str]) -> list[float]:
    """Check the caller's weights: None, a dict by name, or numbers in the order of `names`. The default is 1."""
    listed = " and ".join(names)
    if sequences.is_instance(weights, "pandas", "Series") and any(isinstance(label, str) for label in weights.index):
        weights = weights.to_dict()
    if weights is None or isinstance(weights, Mapping):
        for name in weights or ():
            if name not in names:
                raise InputError(f"weights names {name!r}, but this search has only {listed}")
        weights = [(weights or {}).get(name, 1) for name in names]
    if not sequences.is_ordered(weights) or len(weights := sequences.to_list(weights)) != len(names):
        raise InputTypeError(f"weights must be a dict, or a number for each of {listed}, not {weights!r:.60}")
    weights = [weight.item() if isinstance(weight, np.floating) else sequences.unbox(weight) for weight in weights]
    for name, weight in zip(names, weights, strict=True):
        is_number = isinstance(weight, numbers.Real) and not isinstance(weight, np.timedelta64)
        if not is_number or not 0 <= weight <= MAX_WEIGHT:
            raise InputError(f"the weight of {name} must be a number from 0 to {MAX_WEIGHT:g}, not {weight!r:.60}")
    if not any(weights):
        raise InputError("at least one weight must be above 0")
    return [float(weight) for weight in weights]


def fuse(rankings: Sequence[tuple[Int64s, Int64s, float]], depth: int) -> tuple[Int64s, NDArray[np.float32], Int64s]:
    """Fuse rankings, and return the query, score and row of each hit: by query, then best first, then by lower row.

    A ranking is a tuple of each hit's query, each hit's row, and a weight. Its hits go by query and then best first.
    A row's share of a ranking is weight / (60 + rank), with ranks from 1. It scores the sum of its shares at ranks up
    to `depth`, or its largest share if that is more. So longer rankings add hits without changing the order of the
    earlier ones. The sum is made in float64 and then rounded to float32.
    """
    queries, rows = (np.concatenate([ranking[at] for ranking in rankings]) for at in (0, 1))
    places = np.concatenate([ranks(of_hits) for of_hits, _, _ in rankings])
    weights = np.repeat([weight for _, _, weight in rankings], [len(of_hits) for of_hits, _, _ in rankings])
    shares, is_deep = weights / (RANK_CONSTANT + 1 + places), places >= depth
    span = int(rows.max(initial=0)) + 1
    pairs, pair_of_hit = np.unique(queries * span + rows, return_inverse=True)
    scores = np.bincount(pair_of_hit, np.where(is_deep, 0, shares), len(pairs)).astype(np.float32)
    np.maximum.at(scores, pair_of_hit[is_deep], shares[is_deep].astype(np.float32))
    queries, rows = np.divmod(pairs, span)
    order = np.lexsort((-scores, queries))
    return queries[order], scores[order], rows[order]
