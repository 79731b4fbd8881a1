"""Find the cheapest settings that reach a recall, for each of several values of k.

Rescoring is exact, so it finds a true neighbour just when that is among the candidates. One deep search therefore gives
the recall of every number of candidates for its number of probes.
"""

import bisect
import math
import numbers
from functools import partial
from typing import Any, NamedTuple

from sluicedb.core.errors import InputError
from sluicedb.core.progress import progress
from sluicedb.dense.index import Snapshot
from sluicedb.ivfpq.lists import InvertedLists
from sluicedb.ivfpq.recall import RecallSample
from sluicedb.ivfpq.tuned_search import TunedLevel

# Each is a little above a usual k, so that a filter can leave out a few rows. They double from the last if asked to.
LEVELS = (1, 4, 12, 32, 64, 128)
CODES_PER_CANDIDATE = 200  # scanning so many takes about as long as one more candidate does
PLATEAU = 0.001  # a similarity in recall below which more probes are tried in longer strides


class Tuning(NamedTuple):
    """The settings for the k that was tuned for, and the recall that searches reach."""

    probes: int
    refine: int
    recall: float


def is_recall(value: Any) -> bool:
    return not isinstance(value, bool) and isinstance(value, numbers.Real) and 0 < float(value) <= 1


def tune(
    lists: InvertedLists,
    exact: Snapshot,
    recall: float,
    k: int,
    most_probes: int,
    queries: Any = None,
    refined: bool = True,
) -> tuple[TunedLevel, ...]:
    """Levels of rising k, as far as the recall is within reach of `most_probes`. They go up to `k` at the least.

    With `refined`, each level reaches the recall on just those neighbours that the level before does not return. Those
    are its hardest, and may be all that a filter leaves. Without it, the codes decide the order of the hits, so each
    level reaches the recall on all its neighbours, the first is for `k`, and it is a ValueError if that one fails.
    """
    sizes = [*LEVELS]
    while sizes[-1] < min(k, len(lists)):
        sizes.append(2 * sizes[-1])
    trial, levels = RecallSample(lists, exact, queries, sizes[-1], recall), list[TunedLevel]()
    sizes = sorted({min(size, trial.k) for size in (*sizes, k) if (size in sizes if refined else size >= k)})
    with progress("Tuning", sum(sizes)) as advance:
        for size in sizes:
            level, reached = _cheapest(trial, size, levels[-1] if levels else None, recall, most_probes, refined)
            if level is None and not (levels or refined):
                raise InputError(
                    f"recall {recall} is out of reach: probing every list gives {reached:.3f}. "
                    "Build with keep_vectors=True, or with more subvectors or bits"
                )
            if level is None:
                break
            levels.append(level)
            advance(size)
    return tuple(levels)


def settings_for(levels: tuple[TunedLevel, ...], k: int) -> tuple[int, int] | None:
    """The `probes` and `refine` of the level that serves a k, or None if none does."""
    return next(((level.probes, -(-level.candidates // k)) for level in levels if level.k >= k), None)


def _cheapest(
    trial: RecallSample, k: int, below: TunedLevel | None, recall: float, most_probes: int, refined: bool
) -> tuple[TunedLevel | None, float]:
    """A level that has at least the probes and candidates of the one below, and the recall of the last search tried."""
    first, probes, fewest = (below.k * refined, below.probes, max(k, below.candidates)) if below else (0, 1, k)
    depth, deepest = (max(8, 3 * fewest), 32 * k + 512) if refined else (k, k)
    best, least_cost, reached = None, math.inf, 0.0
    while True:
        ranks, counts = trial.ranks(k, probes, depth)[:, first:], range(fewest, depth + 1)
        before, reached = reached, float((ranks < depth).mean())
        enough = counts[bisect.bisect_left(counts, recall, key=partial(trial.assured, k, ranks)) :]
        cost = probes * trial.rows_per_list + CODES_PER_CANDIDATE * enough[0] if enough else math.inf
        if cost < least_cost:
            radius = trial.radius(k) if refined else None
            best, least_cost, depth = TunedLevel(k, probes, enough[0] * refined, radius), cost, enough[0]
        elif best:
            break
        elif depth < deepest and (probes >= most_probes or reached - (ranks < depth // 2).mean() > (1 - recall) / 4):
            depth, reached = 2 * depth, before
            continue
        if probes >= most_probes or (best and depth == fewest):
            break
        probes = min(most_probes, probes + (probes if not best and reached - before < PLATEAU else -(-probes // 5)))
    return best, reached
