"""Time an empty job, and dense searches, on 1 to 16 threads."""

import statistics
import sys
import time
from functools import cache, partial

import numpy as np

import sluicedb
from benchmarks.command import Command
from benchmarks.machines import Array, Host
from benchmarks.timing import median_ms
from sluicedb.host import threads
from sluicedb.host.intrinsics import fetch_add
from sluicedb.host.parallel_kernel import parallel_kernel

DIM, IDLE_SECONDS, REPEATS = 384, 0.005, 30
ROWS = {"50k": 50_000, "500k": 500_000}
JOBS = {"empty/busy": (False, 0.0), "empty/idle": (False, IDLE_SECONDS)}
JOBS |= {"all-join/busy": (True, 0.0), "all-join/idle": (True, IDLE_SECONDS)}


class Alone(Host):
    """No peer runs here, so there are no other threads to wait for between timings."""

    def settle(self) -> None:
        pass


@parallel_kernel
def wait_for_all(cursor: Array, count: int) -> None:
    """Return once `count` threads have called."""
    fetch_add(cursor, 1)
    while fetch_add(cursor, 0) < count:
        pass


def job_microseconds(count: int, all_join: bool, idle_seconds: float) -> float:
    """The median time of a job with no work, which ends at once or when every thread has joined."""
    taken = []
    for _ in range(REPEATS):
        if idle_seconds:
            time.sleep(idle_seconds)
        start = time.perf_counter()
        threads.run_parallel(wait_for_all, (count if all_join else 1,), count * threads.MIN_NS_PER_THREAD)
        taken.append(time.perf_counter() - start)
    return 1e6 * statistics.median(taken)


@cache
def build(rows: int) -> sluicedb.Index:
    return sluicedb.Index.build(np.random.default_rng(0).standard_normal((rows, DIM), np.float32), device="cpu")


def main() -> int:
    command = Command("threads", __doc__, seconds=0.15, devices=["cpu"])
    command.add_argument("--spin-ns", type=int, default=threads.SPIN_NS)
    command.add_argument("--min-ns-per-thread", type=int, default=threads.MIN_NS_PER_THREAD)
    run = command.start()
    threads.SPIN_NS, threads.MIN_NS_PER_THREAD = run.options.spin_ns, run.options.min_ns_per_thread
    counts = [count for count in (1, 2, 4, 8, 16) if count <= threads.CORES]
    searches = {f"{size}/b{batch}": (run.scaled(rows), batch) for size, rows in ROWS.items() for batch in (1, 16, 500)}
    for name in run.select([*JOBS, *searches]):
        if name in JOBS:
            with run.report.case(name, "a job with no work") as result:
                for count in counts:
                    result.figures[f"{count} threads, µs"] = job_microseconds(count, *JOBS[name])
            continue
        rows, batch = searches[name]
        with run.report.case(name, f"{rows:,} x {DIM}, batch {batch}, k=10") as result:
            search = partial(build(rows).search, k=10)
            queries = list(run.machine.normal(4 * batch, DIM, 1).reshape(4, batch, DIM))
            for count in counts:
                with threads.limit(count):
                    ms = median_ms(Alone(), search, queries, run.options.seconds)
                result.figures[f"{count} threads, ms"] = ms
    return run.finish([f"NumPy {np.__version__}"])


if __name__ == "__main__":
    sys.exit(main())
