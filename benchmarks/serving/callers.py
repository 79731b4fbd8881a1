"""Threads or tasks that each search one query at a time, in this process."""

import asyncio
import itertools
import threading
import time
from collections.abc import Awaitable, Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np

from benchmarks.machines import Array

WRITES_A_SECOND = 20


class Served(NamedTuple):
    """What some callers got in a timing."""

    seconds: float
    latencies: list[float]
    answers: dict[int, Any]  # the last for each query, by its number

    @property
    def rate(self) -> float:
        return len(self.latencies) / self.seconds

    def percentile_ms(self, percent: float) -> float:
        return 1000 * float(np.percentile(self.latencies, percent))


def in_threads(search: Callable[[int], Any], queries: int, callers: int, seconds: float) -> Served:
    """`search` takes the number of a query."""
    numbers, latencies, answers, starts = itertools.count(), [], {}, []
    all_started = threading.Barrier(callers, lambda: starts.append(time.perf_counter()))

    def call() -> None:
        all_started.wait()
        while (begun := time.perf_counter()) < starts[0] + seconds:
            number = next(numbers) % queries
            answers[number] = search(number)
            latencies.append(time.perf_counter() - begun)

    with ThreadPoolExecutor(callers) as pool:
        for future in [pool.submit(call) for _ in range(callers)]:
            future.result()
    return Served(time.perf_counter() - starts[0], latencies, answers)


async def in_tasks(searches: list[Callable[[int], Awaitable[Any]]], queries: int, seconds: float) -> Served:
    """There is a task for each of `searches`."""
    numbers, latencies, answers, start = itertools.count(), [], {}, time.perf_counter()

    async def call(search: Callable[[int], Awaitable[Any]]) -> None:
        while (begun := time.perf_counter()) < start + seconds:
            number = next(numbers) % queries
            answers[number] = await search(number)
            latencies.append(time.perf_counter() - begun)

    await asyncio.gather(*map(call, searches))
    return Served(time.perf_counter() - start, latencies, answers)


def batch_rate(search: Callable[[Array], Any], queries: Array, batch: int, seconds: float) -> float:
    """Queries a second, for one thread that searches whole batches."""
    return batch * in_threads(lambda at: search(queries[at * batch :][:batch]), len(queries) // batch, 1, seconds).rate


@contextmanager
def writing(write: Callable[[int], Any]) -> Iterator[list[int]]:
    """Call `write` with 0, 1, 2 and so on during the body, at a steady rate. Gives the list of those that are done."""
    done, stop = [], threading.Event()

    def run() -> None:
        start = time.perf_counter()
        while not stop.wait(start + len(done) / WRITES_A_SECOND - time.perf_counter()):
            write(len(done))
            done.append(len(done))

    with ThreadPoolExecutor(1) as pool:
        writer = pool.submit(run)
        try:
            yield done
        finally:
            stop.set()
        writer.result()
