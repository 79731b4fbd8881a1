"""Decide which segments to rewrite. Only neighbours merge, so rows stay in the order they were written."""

from collections.abc import Sequence
from typing import NamedTuple

from sluicedb.store.storage import segments

SMALL_WEIGHT = 2**24  # segments that weigh no more together are always merged
GROWTH = 3.5  # any other merge makes a row's segment this much larger, so a row moves a logarithmic number of times
DEAD_SHARE = 0.25


class Size(NamedTuple):
    weight: int
    rows: int
    live: int


class Run(NamedTuple):
    """Neighbouring segments that will be one."""

    start: int
    stop: int
    weight: float  # of their live rows
    rewrite: bool


def is_wasteful(rows: int, live: int) -> bool:
    return rows - live > DEAD_SHARE * rows


def first_run(sizes: Sequence[Size], thorough: bool) -> slice | None:
    """The first segments to rewrite as one. A thorough plan leaves no dead row, and as few segments as it can."""
    runs: list[Run] = []
    for at, (weight, rows, live) in enumerate(sizes):
        runs.append(Run(at, at + 1, weight * live / rows, live < rows if thorough else is_wasteful(rows, live)))
        while (first := _first_to_merge(runs, thorough)) < len(runs) - 1:
            runs[first:] = [Run(runs[first].start, at + 1, sum(run.weight for run in runs[first:]), True)]
    return next((slice(run.start, run.stop) for run in runs if run.rewrite), None)


def _first_to_merge(runs: list[Run], thorough: bool) -> int:
    first, total, largest = len(runs) - 1, 0.0, 0.0
    for at in reversed(range(len(runs))):
        total, largest = total + runs[at].weight, max(largest, runs[at].weight)
        if total > segments.MAX_WEIGHT * 7 / 8:  # weights are estimates, and the result must not be split again
            break
        if thorough or total <= SMALL_WEIGHT or total >= GROWTH * largest:
            first = at
    return first
