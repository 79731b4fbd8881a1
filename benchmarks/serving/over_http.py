"""The cases that go over HTTP: searches with a filter for each, with a writer, and for a long time."""

import statistics
from functools import cache

import numpy as np

from benchmarks.machines import Array
from benchmarks.report import OURS, Result
from benchmarks.serving.callers import Served, writing
from benchmarks.serving.servers import FIELDS, K, Ours, Server, metadata_of

CLIENTS = 64
JUDGED = 200  # queries whose answers are compared with exact ones
WRITTEN_ROWS = 10
SOAK_STEPS = 10


class Workload:
    """Each query has a filter for a random value of one field, or with `field` None has no filter."""

    def __init__(self, rows: Array, queries: Array, field: str | None) -> None:
        self.rows, self.queries, self.field, self.metadata = rows, queries, field, metadata_of(len(rows))
        values = np.random.default_rng(0).integers(FIELDS.get(field, 1), size=len(queries)).tolist()
        self.where = [{field: value} if field else None for value in values]
        self._least_scores = cache(self._least_scores)

    def run(self, server: Server, seconds: float) -> Served:
        return server.searched(self.queries, self.where, CLIENTS, seconds)

    def recall(self, served: Served) -> float:
        """The share of the hits that pass the filter and score as well as the Kth best, by a scan in NumPy."""
        right = total = 0
        for at in sorted(served.answers)[:JUDGED]:
            ids = np.unique(np.array(served.answers[at], np.int64))
            if self.field:
                ids = ids[self.metadata[self.field][ids] == self.where[at][self.field]]
            least, count = self._least_scores(at)
            right, total = right + np.count_nonzero(self._scores(self.rows[ids], at) >= least - 1e-6), total + count
        return right / total

    def _least_scores(self, at: int) -> tuple[float, int]:
        rows = self.rows[self.metadata[self.field] == self.where[at][self.field]] if self.field else self.rows
        best = np.sort(self._scores(rows, at))[-K:]
        return best.min(initial=np.inf), len(best)

    def _scores(self, rows: Array, at: int) -> Array:
        return rows @ self.queries[at]

    def rewrite(self, server: Ours, step: int) -> None:
        """Upsert some rows as they are, so that the right answers stay the same."""
        ids = np.random.default_rng(step).choice(len(self.rows), WRITTEN_ROWS, replace=False)
        server.db.upsert(ids, self.rows[ids], {name: values[ids] for name, values in self.metadata.items()})


def compare(result: Result, work: Workload, servers: dict[str, Server], seconds: float) -> None:
    """Time each server while the others are idle, after a warm-up."""
    for name, server in servers.items():
        with result.skipping(name):
            work.run(server, seconds / 4)
            record(result, name, work, work.run(server, seconds))
    if len(rates := [value for name, value in result.figures.items() if name.endswith("a second")]) == 2:
        result.figures["multiple"] = rates[0] / rates[1]


def with_writer(result: Result, work: Workload, server: Ours, seconds: float) -> None:
    work.run(server, seconds / 4)
    with writing(lambda step: work.rewrite(server, step)) as writes:
        served = work.run(server, seconds)
    record(result, OURS, work, served)
    result.figures["writes"] = len(writes)


def soak(result: Result, work: Workload, server: Ours, seconds: float) -> None:
    """Search and write for a long time, and note the server's memory after each tenth of it."""
    rates, slowest = [], []
    with writing(lambda step: work.rewrite(server, step)) as writes:
        for step in range(1, SOAK_STEPS + 1):
            served = work.run(server, seconds / SOAK_STEPS)
            result.figures[f"MB at {step * seconds / SOAK_STEPS:g} s"] = server.own_megabytes()
            rates.append(served.rate), slowest.append(served.percentile_ms(99))
    record(result, OURS, work, served)
    result.figures |= {"mean rate": statistics.mean(rates), "worst p99 ms": max(slowest), "writes": len(writes)}


def record(result: Result, name: str, work: Workload, served: Served) -> None:
    figures = {"a second": served.rate, "p50 ms": served.percentile_ms(50), "p99 ms": served.percentile_ms(99)}
    figures["recall"] = work.recall(served)
    assert name != OURS or figures["recall"] == 1, f"sluicedb's recall is {figures['recall']}"
    result.figures |= {f"{name} {what}": value for what, value in figures.items()}
