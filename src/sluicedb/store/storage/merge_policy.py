"""Decide which segments to rewrite, by a size-tiered policy. Only neighbours merge, so rows stay in write order."""

from collections.abc import Sequence
from typing import NamedTuple

from sluicedb.store.storage import segments

SMALL_WEIGHT = 2**24  # segments that weigh no more together are always merged
GROWTH = 3.5  # any other merge makes a row's segment this many times larger, so a row moves O(log n) times
MAX_DELETED_SHARE = 0.25


class SegmentSize(NamedTuple):
    """What the policy knows of a segment. `weight` and `rows` include its deleted rows."""

    weight: int
    rows: int
    live: int


class _MergeRun(NamedTuple):
    """Neighbouring segments that the plan makes into one."""

    start: int
    stop: int
    weight: float  # of their live rows
    rewrite: bool


def has_too_many_deleted(rows: int, live: int) -> bool:
    return rows - live > MAX_DELETED_SHARE * rows


def next_merge(sizes: Sequence[SegmentSize], thorough: bool) -> slice | None:
    """Return the first segments to rewrite as one, or None if there is nothing to do.

    A `thorough` plan leaves no deleted row, and as few segments as it can.
    """
    runs: list[_MergeRun] = []
    for at, (weight, rows, live) in enumerate(sizes):
        rewrite = live < rows if thorough else has_too_many_deleted(rows, live)
        runs.append(_MergeRun(at, at + 1, weight * live / rows, rewrite))
        while (first := _first_to_merge(runs, thorough)) < len(runs) - 1:
            runs[first:] = [_MergeRun(runs[first].start, at + 1, sum(run.weight for run in runs[first:]), True)]
    return next((slice(run.start, run.stop) for run in runs if run.rewrite), None)


def _first_to_merge(runs: list[_MergeRun], thorough: bool) -> int:
    """Return the earliest run that should merge with all the later ones, or else the last run."""
    first, total, largest = len(runs) - 1, 0.0, 0.0
    for at in reversed(range(len(runs))):
        total, largest = total + runs[at].weight, max(largest, runs[at].weight)
        if total > segments.MAX_WEIGHT * 7 / 8:  # weights are estimates, and the result must not be split again
            break
        if thorough or total <= SMALL_WEIGHT or total >= GROWTH * largest:
            first = at
    return first
