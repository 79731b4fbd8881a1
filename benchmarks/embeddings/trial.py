"""One case's batches of queries, in the form that one contender takes, and the timing of searches of them."""

import itertools
import statistics
import time
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from benchmarks.machines import Array, Machine
from benchmarks.timing import call_times

Answers = dict[int, Any]  # by the number of the batch


class Trial:
    """Calls take the batches in turn, so that none is repeated until all have been used."""

    def __init__(self, machine: Machine, queries: NDArray[np.float32], batch: int, prepare: Callable[[Array], Array]):
        self.machine, self.batch = machine, min(batch, len(queries))
        placed = machine.xp.asarray(queries, device=machine.device)
        starts = range(0, len(queries) - self.batch + 1, self.batch)
        self.batches = [prepare(placed[start : start + self.batch]) for start in starts]

    def answer(self, search: Callable[[Array], Any], queries: int | None = None) -> Answers:
        """Search, untimed, all the batches or those that hold the last so many queries."""
        self.machine.synchronize()
        first = max(0, len(self.batches) + -queries // self.batch) if queries else 0
        return {number: search(self.batches[number]) for number in range(first, len(self.batches))}

    def time_all(self, search: Callable[[Array], Any]) -> tuple[float, Answers]:
        """Search every batch once, with no warm-up. Returns the milliseconds of all, and the answers."""
        start, answers = time.perf_counter(), self.answer(search)
        self.machine.synchronize()
        return 1000 * (time.perf_counter() - start), answers

    def time(self, search: Callable[[Array], Any], seconds: float, calls: int) -> tuple[float, Answers]:
        """Mean milliseconds of at least `calls` calls, in about `seconds`, after a warm-up; and their answers.

        A lone batch is the same work each time, so there the median is taken.
        """
        answers: Answers = {}
        numbers = range(len(self.batches))
        self._repeat(lambda number: search(self.batches[number]), numbers[::-1], seconds / 4, 1)
        times = self._repeat(lambda n: answers.setdefault(n, search(self.batches[n])), numbers, seconds, calls)
        return 1000 * (statistics.mean if len(numbers) > 1 else statistics.median)(times), answers

    def asked(self, answers: Answers) -> NDArray[np.int64]:
        """The numbers of the queries that were answered."""
        return (np.array(list(answers))[:, None] * self.batch + np.arange(self.batch)).ravel()

    def _repeat(self, call: Callable[[int], object], numbers: range, seconds: float, calls: int) -> list[float]:
        times, deadline = call_times(self.machine, call, itertools.cycle(numbers)), time.perf_counter() + seconds
        taken = list(itertools.islice(times, calls))
        while time.perf_counter() < deadline:
            taken.append(next(times))
        return taken


def gather(parts: Any) -> NDArray[Any]:
    """Join the arrays that NumPy, torch or cuVS returned, on the host."""
    return np.vstack([_to_numpy(part) for part in parts])


def _to_numpy(array: Any) -> NDArray[Any]:
    if isinstance(array, np.ndarray):
        return array
    if hasattr(array, "cpu"):
        return np.asarray(array.cpu())
    import cupy

    return np.asarray(cupy.asarray(array).get())
