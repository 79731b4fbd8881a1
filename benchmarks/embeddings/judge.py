"""Recall and right answers, from one float64 scan for each set of queries. A GPU does the work if there is one."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from benchmarks.embeddings.cases import Case, Embeddings, Source, place
from benchmarks.machines import Accelerator, Machine
from benchmarks.truth import settle, shortlist
from sluicedb import backends

TIE = 2.0**-22  # scores of unit rows that are this close may round to the same float32
QUERIES_AT_A_TIME = {"cuda": 2500, "cpu": 250}


class Judge:
    """Judges answers to the queries of some cases."""

    def __init__(self, machine: Machine, data: Embeddings, cases: list[Case], metric: str) -> None:
        self.machine, self.rows, self.metric = machine, data.rows, metric
        if machine.device == "cpu" and backends.choose("auto")[0].xp is not np:
            self.machine = Accelerator("cuda")
            self.rows = place(self.machine, data.stored)
        self.queries = {source: self._on_device(queries) for source, queries in data.queries.items()}
        self.depth = {case.source: case.k for case in sorted(cases, key=lambda case: case.k)}
        self.shortlists: dict[Source, NDArray[np.int64]] = {}
        self.ranked: dict[tuple[Source, str], NDArray[np.float64]] = {}

    def exact(self, case: Case, asked: NDArray[np.int64]) -> tuple[NDArray[np.float32], NDArray[np.int64]]:
        """The reference's scores and ids for the queries with the numbers in `asked`."""
        queries, listed = self.queries[case.source][self._on_device(asked)], self._shortlist(case.source)[asked]
        return settle(self.machine, self.rows, queries, listed, case.k, self.metric)

    def recall(self, case: Case, asked: NDArray[np.int64], found: NDArray[np.int64], metric: str) -> float:
        """The share of the best k that was found, under the contender's own metric. A tie with the kth counts."""
        if (case.source, metric) not in self.ranked:
            listed = self._shortlist(case.source)
            scores = self._similarities(case.source, np.arange(len(listed)), listed, metric)
            self.ranked[case.source, metric] = np.sort(scores)
        found = np.sort(found)
        counts = (found >= 0) & (found < len(self.rows)) & (np.diff(found, prepend=-1) != 0)
        scores = self._similarities(case.source, asked, np.where(counts, found, 0), metric)
        kth = self.ranked[case.source, metric][asked, -case.k, None]
        return float((counts & (scores >= kth - TIE)).sum() / (len(asked) * case.k))

    def _shortlist(self, source: Source) -> NDArray[np.int64]:
        """Made under sluicedb's metric. On unit rows the others rank so nearly alike that its margin covers them."""
        if source not in self.shortlists:
            queries, depth = self.queries[source], self.depth[source]
            parts = [shortlist(self.machine, self.rows, queries[at], depth, self.metric) for at in self._parts(queries)]
            self.shortlists[source] = np.vstack(parts)
        return self.shortlists[source]

    def _similarities(
        self, source: Source, asked: NDArray[np.int64], ids: NDArray[np.int64], metric: str
    ) -> NDArray[np.float64]:
        """For each query and each of its ids, a float64 value that rises as the row gets nearer."""
        xp, parts = self.machine.xp, []
        for at in self._parts(asked):
            queries = xp.asarray(self.queries[source][self._on_device(asked[at])], dtype=xp.float64)
            rows = xp.asarray(self.rows[self._on_device(ids[at])], dtype=xp.float64)
            dots, squares = xp.einsum("qd,qkd->qk", queries, rows), xp.einsum("qkd,qkd->qk", rows, rows)
            values = {"dot": dots, "cosine": dots / xp.sqrt(squares), "l2": dots - squares / 2}[metric]
            parts.append(self.machine.to_numpy(values))
        return np.vstack(parts)

    def _parts(self, queries: Any) -> list[slice]:
        step = QUERIES_AT_A_TIME[self.machine.device]
        return [slice(start, start + step) for start in range(0, len(queries), step)]

    def _on_device(self, values: NDArray[Any]) -> Any:
        return self.machine.xp.asarray(values, device=self.machine.device)
