"""Measure the margin that each recall needs, with some of the table's own rows as queries.

For each of their true neighbours, there is a least margin at which its list would have been probed. The margin for a
recall is a quantile of those. Queries unlike the rows, such as short questions, miss up to twice as many neighbours at
the same margin, so a search aims at about half the misses that it is allowed. docs/approximate.md has the figures.
"""

import math
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from sluicedb.backends.protocols.backend import Backend, Table
from sluicedb.core import bounds
from sluicedb.core.arrays import Array, to_numpy
from sluicedb.partition.clusters import kernels_for
from sluicedb.partition.lists import Lists

QUERIES = 1000
DEPTHS = (1, 10, 100)  # the margin is the highest that any of these k needs
USUAL_K = 10
SHARE_QUERIES = 128
MISSES = np.geomspace(1e-4, 0.2, 24)  # the shares of missed neighbours for which a margin is kept
FEWEST_MISSED = 3  # a quantile with fewer neighbours beyond it is taken at this many
MAX_MARGIN = 1e30
COPY_SHARE = 0.1  # a near-copy of a row is within this share of the squared distance to its last neighbour
SAFETY, LOW_RECALL_SAFETY = 0.5, 3  # a low recall is cheap, and varies most between kinds of queries


class Calibration(NamedTuple):
    """For each of MISSES, the margin and the share of the rows that a query then reads, and the longest row's norm."""

    margins: tuple[float, ...]
    shares: tuple[float, ...]
    radius: float

    @classmethod
    def checked(cls, margins: list[float], shares: list[float], radius: float) -> Self:
        """Make one from the values in a file. Raises ValueError or TypeError if they are not valid."""
        if not len(margins) == len(shares) == len(MISSES) or not all(
            0 <= x < 1e300 for x in (*margins, *shares, radius)
        ):
            raise ValueError("the partition's calibration is out of range")
        return cls(tuple(map(float, margins)), tuple(map(float, shares)), float(radius))

    def for_recall(self, recall: float) -> tuple[float, float] | None:
        """The margin and the share for a recall, or None if it is too near to 1 to have been measured."""
        miss = SAFETY * (1 - recall) / (1 + LOW_RECALL_SAFETY * (1 - recall))
        if miss < MISSES[0]:
            return None
        at = math.log(miss / MISSES[0]) / math.log(MISSES[1] / MISSES[0])
        below, part = int(at), at % 1
        margin, share = (values[below] * (1 - part) + values[below + 1] * part for values in self[:2])
        return margin, share


class Neighbours(NamedTuple):
    """Some rows as queries, and each one's best other rows in order."""

    queries: Array  # on the device
    similarities: NDArray[np.float64]  # [queries, depth]
    labels: NDArray[np.int16]  # [queries, depth]
    norms: NDArray[np.float64]  # [queries, depth]

    def are_copies(self, metric: str, squares: NDArray[np.float64]) -> NDArray[np.bool_]:
        """Which are near-copies of their query. A row finds those at any margin, and a new query would have none."""
        distances, rounding = (metric == "cosine") - self.similarities, np.zeros((len(squares), 1))
        if metric == "dot":
            distances, rounding = squares[:, None] + self.norms**2 - 2 * self.similarities, squares[:, None] * 2.0**-21
        return distances <= np.maximum(COPY_SHARE * distances[:, -1:], rounding)


def calibrate(backend: Backend, table: Table, lists: Lists, allowed: Array | None, known: Neighbours) -> Calibration:
    """Measure the margins of a table's lists, of whose slots `allowed` marks the live ones."""
    radius, sizes = float(table.norms[: len(lists.labels)].max()), lists.eligible_sizes(allowed)
    squares, metric = to_numpy(backend.squares(known.queries)), table.spec.metric
    margins, depth = np.zeros(len(MISSES)), known.labels.shape[1]
    others = ~known.are_copies(metric, squares)
    # Queries that are near-copies of each other miss together, and so tell less. The quantiles are then further out.
    repeats = 1 + (~others).sum(1).mean() * len(others) / len(lists.labels)
    for wanted in DEPTHS:
        k, router = min(wanted, depth), lists.clusters.for_queries
        routing = kernels_for(backend).route(router, known.queries, lists.first_round(sizes, k, 1))
        scores, levels, units = map(to_numpy, routing)
        gaps = levels[:, None].astype(np.float64) - np.take_along_axis(scores, known.labels.astype(np.int64), 1)
        kth_found = np.minimum((((gaps <= 0) & others).cumsum(1) < k).sum(1), depth - 1)  # in the first round
        worst = known.similarities[np.arange(len(gaps)), kth_found]
        scales = bounds.shortfall(worst, squares, radius, metric == "cosine", metric == "l2") / units
        query, place = np.nonzero(others & (others.cumsum(1) <= k) & (scales[:, None] > 0))
        needed = np.sort((gaps[query, place] / scales[query]).clip(0, MAX_MARGIN))[::-1]
        if len(needed) > FEWEST_MISSED:
            margins = np.maximum(margins, needed[np.maximum(MISSES * len(needed) / repeats, FEWEST_MISSED).astype(int)])
        else:
            margins[:] = MAX_MARGIN
        if wanted == USUAL_K:
            usual = scores[:SHARE_QUERIES], levels[:SHARE_QUERIES, None], scales[:SHARE_QUERIES, None]
    (scores, levels, scales), weights = usual, to_numpy(lists.sizes)[: len(lists)] / len(lists.labels)
    shares = [float(((scores >= levels - margin * scales) * weights).sum(1).mean()) for margin in margins]
    return Calibration(tuple(margins.tolist()), tuple(shares), radius)
