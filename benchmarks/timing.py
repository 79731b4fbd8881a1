"""Wall-clock timing, the same for every contender."""

import itertools
import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from typing import TypeVar

from benchmarks.machines import Machine
from benchmarks.report import Timing

T = TypeVar("T")


def call_times(machine: Machine, call: Callable[[T], object], inputs: Iterator[T]) -> Iterator[float]:
    """Seconds from each call until the device has finished its work."""
    machine.synchronize()
    for value in inputs:
        start = time.perf_counter()
        call(value)
        machine.synchronize()
        yield time.perf_counter() - start


def median_ms(machine: Machine, call: Callable[[T], object], inputs: Sequence[T], seconds: float) -> float:
    """Warm up, then take the median of at least three calls, in about `seconds`. The inputs take turns."""
    machine.settle()
    times = call_times(machine, call, itertools.cycle(inputs))
    _take(times, at_least=1, seconds=seconds / 4)
    return 1000 * statistics.median(_take(times, at_least=3, seconds=seconds))


def measure(
    machine: Machine, call: Callable[[T], object], inputs: Sequence[T], seconds: float, agreement: float = 1.0
) -> Timing:
    """The median time, and then the peak memory of one more call."""
    ms = median_ms(machine, call, inputs, seconds)
    return Timing(ms, agreement, machine.peak_bytes(lambda: call(inputs[0])) / 1e6)


def once_ms(machine: Machine, work: Callable[[], T]) -> tuple[T, float]:
    """What `work` made, and how long it took. For work too long to repeat."""
    machine.settle()
    machine.synchronize()
    start = time.perf_counter()
    made = work()
    machine.synchronize()
    return made, 1000 * (time.perf_counter() - start)


def _take(times: Iterator[float], at_least: int, seconds: float) -> list[float]:
    deadline = time.perf_counter() + seconds
    taken = list(itertools.islice(times, at_least))
    while time.perf_counter() < deadline:
        taken.append(next(times))
    return taken
