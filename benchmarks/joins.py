"""Check, then time, `knn_graph`, `pairs`, `search_range` and `groups=` beside full scans, and `duplicates` alone."""

import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

import sluicedb
from benchmarks import corpora
from benchmarks.command import Command
from benchmarks.dense.peers import PEERS
from benchmarks.joins_peers import RANGE_PEERS, product_groups
from benchmarks.machines import Array, Machine
from benchmarks.report import OURS, Result, Timing
from benchmarks.timing import measure, once_ms
from benchmarks.truth import exact_search

DIM, K = 384, 10
SIZES = {"cuda": (1_000_000, "float16", 16_384), "cpu": (100_000, "float32", 4096)}  # rows, type, a peer's sample
GRAPH_PEERS = {"cuda": ["torch", "flashlib"], "cpu": ["faiss"]}
CHECKED = 32  # queries whose answers are checked
DEEPEST = 512  # more than any checked query's hits
COPY_EVERY, COPY_THRESHOLD = 100, 0.9
RANGE_BATCH, RANGE_THRESHOLD = 1024, 0.18  # about one row in 5,000
GROUP_BATCH, GROUP_SIZE = 64, 10
COPY_NOISE = 0.005  # in each component, which leaves two copies of a row at a cosine of about 0.99

Answer = tuple[NDArray[np.float32], NDArray[np.int64]]  # one query's scores and ids


class Joins:
    """One corpus of Gaussian rows, in which every hundredth row is a noisy copy of one from the other end."""

    def __init__(self, machine: Machine, count: int, dtype: str, sample: int, seconds: float) -> None:
        xp, corpus = machine.xp, corpora.gaussian(machine, count, DIM, dtype)
        self.machine, self.rows, self.queries, self.seconds = machine, corpus.rows, corpus.queries, seconds
        copies = xp.arange(0, count, COPY_EVERY, device=machine.device)
        noisy = self.rows[count - 1 - copies] + 0.01 * machine.normal(len(copies), DIM, 1000)
        self.rows[copies] = xp.asarray(noisy / xp.linalg.norm(noisy, axis=1, keepdims=True), dtype=self.rows.dtype)
        self.index = sluicedb.Index.build(self.rows, device=machine.device)
        # The checked rows, half of them copies, come first in the sample of rows that a peer is timed on.
        self.checked = np.linspace(0, count - COPY_EVERY, CHECKED).astype(np.int64) // COPY_EVERY * COPY_EVERY
        self.checked[1::2] += 1
        sampled = np.concatenate([self.checked, np.arange(min(sample, count) - CHECKED)])
        self.sample = xp.asarray(self.rows[xp.asarray(sampled, device=machine.device)], dtype=xp.float32)
        self.libraries: list[str] = []

    def knn_graph(self, result: Result) -> None:
        result.work += f"; k={K}; peers timed on {len(self.sample):,} query rows and scaled"
        best = self._truth(self.sample, K + 1, "cosine")
        others = [(scores[ids != row], ids[ids != row]) for row, (scores, ids) in zip(self.checked, best, strict=True)]
        self._ours(result, partial(self.index.knn_graph, K), lambda hits: self._of_hits(hits, self.checked), others)
        for name in GRAPH_PEERS[self.machine.device]:
            with result.skipping(name):
                peer = PEERS[self.machine.device][name](self.rows)
                call = partial(peer.search, peer.prepare(self.sample), K + 1)
                share = agreement(self.machine.to_numpy(call()), self._truth(self.sample, K + 1, peer.metric))
                result.timings[name] = self._time(call, share, len(self.rows) / len(self.sample))
                self.libraries.append(peer.library)

    def pairs(self, result: Result) -> None:
        result.work += (
            f"; threshold {COPY_THRESHOLD}; peers timed on {len(self.sample):,} query rows, scaled and halved"
        )
        near = self._within(self.sample, COPY_THRESHOLD, "cosine")
        others = [(scores[ids != row], ids[ids != row]) for row, (scores, ids) in zip(self.checked, near, strict=True)]

        def partners(pairs: sluicedb.Pairs) -> Iterator[Answer]:
            result.figures["pairs"] = len(pairs.left)
            for row in self.checked:
                at = np.flatnonzero((pairs.left == row) | (pairs.right == row))
                at = at[np.argsort(-pairs.scores[at], kind="stable")]
                yield pairs.scores[at], pairs.left[at] + pairs.right[at] - row

        self._ours(result, partial(self.index.pairs, COPY_THRESHOLD), partners, others)
        self._range_peers(result, self.sample, COPY_THRESHOLD, len(self.rows) / len(self.sample) / 2)

    def search_range(self, result: Result) -> None:
        result.work += f"; batch {RANGE_BATCH}, threshold {RANGE_THRESHOLD}"
        queries = self.queries[:RANGE_BATCH]

        def answers(found: sluicedb.RangeHits) -> Iterator[Answer]:
            result.figures["hits a query"] = len(found.ids) / len(found)
            return ((self.machine.to_numpy(scores), self.machine.to_numpy(ids)) for scores, ids in found[:CHECKED])

        call = partial(self.index.search_range, queries, RANGE_THRESHOLD)
        self._ours(result, call, answers, self._within(queries, RANGE_THRESHOLD, "cosine"))
        result.figures["ms, with its list read"] = self._time(lambda: list(call())).ms
        self._range_peers(result, queries, RANGE_THRESHOLD, 1)

    def duplicates(self, result: Result) -> None:
        """The rows become copies of the first few rows, none of which is a copy itself."""
        result.work += f"; threshold {COPY_THRESHOLD}"
        machine, count = self.machine, len(self.rows)
        distinct, noise = self.rows[: count // 2], machine.normal(count, DIM, 2000)
        for name, groups, spread in [
            ("exact copies of one", 1, 0),
            ("near copies of one", 1, COPY_NOISE),
            ("groups of 1,000", count // 1000, COPY_NOISE),
            ("groups of 10", count // 10, COPY_NOISE),
        ]:
            origins = machine.xp.arange(count, device=machine.device) % groups
            rows = machine.xp.asarray(distinct[origins] + spread * noise, dtype=self.rows.dtype)
            call = partial(sluicedb.Index.build(rows, device=machine.device).duplicates, COPY_THRESHOLD)
            for _ in range(1 + (groups == 1)):  # the first call compiles
                found, result.figures[f"ms, {name}"] = once_ms(machine, call)
            if not np.array_equal(found.labels, machine.to_numpy(origins)):
                raise AssertionError("the groups are not those that were made")

    def groups(self, result: Result) -> None:
        result.work += f"; batch {GROUP_BATCH}, k={K}, groups of {GROUP_SIZE}"
        machine, queries = self.machine, self.queries[:GROUP_BATCH]
        groups = machine.xp.arange(len(self.rows), device=machine.device) // GROUP_SIZE

        def truth(metric: str) -> Iterator[Answer]:
            for scores, ids in self._truth(queries, K * GROUP_SIZE, metric):
                firsts = np.sort(np.unique(ids // GROUP_SIZE, return_index=True)[1])[:K]
                yield scores[firsts], ids[firsts]

        call = partial(self.index.search, queries, K, groups=groups)
        self._ours(result, call, lambda hits: self._of_hits(hits, np.arange(CHECKED)), list(truth("cosine")))
        with result.skipping(machine.xp.__name__):
            scan = partial(product_groups(machine, self.rows, GROUP_SIZE, K), queries)
            share = agreement(machine.to_numpy(scan()), list(truth("dot")))
            result.timings[machine.xp.__name__] = self._time(scan, share)

    def _ours(
        self, result: Result, call: Callable[[], Any], answers: Callable[[Any], Iterator[Answer]], truth: list[Answer]
    ) -> None:
        for got, want in zip(answers(call()), truth, strict=True):
            if not all(map(np.array_equal, got, want)):
                raise AssertionError("an answer differs from the float64 reference")
        result.timings[OURS] = self._time(call)

    def _range_peers(self, result: Result, queries: Array, threshold: float, scale: float) -> None:
        truth = self._within(queries, threshold, "dot")
        for name, make in RANGE_PEERS[self.machine.device].items():
            with result.skipping(name):
                call = partial(make(self.machine, self.rows), queries, threshold)
                query, row, _ = map(self.machine.to_numpy, call())
                share = agreement([row[query == q] for q in range(CHECKED)], truth)
                result.timings[name] = self._time(call, share, scale)

    def _truth(self, queries: Array, k: int, metric: str) -> list[Answer]:
        return list(zip(*exact_search(self.machine, self.rows, queries[:CHECKED], k, metric), strict=True))

    def _within(self, queries: Array, threshold: float, metric: str) -> list[Answer]:
        best, least = self._truth(queries, DEEPEST, metric), np.float32(threshold)
        if any(scores[-1] >= least for scores, _ in best):
            raise ValueError(f"a query has more than the {DEEPEST} hits that can be checked; lower --scale")
        return [(scores[scores >= least], ids[scores >= least]) for scores, ids in best]

    def _of_hits(self, hits: sluicedb.Hits, at: NDArray[np.int64]) -> Iterator[Answer]:
        scores, ids = (values if isinstance(values, np.ndarray) else self.machine.to_numpy(values) for values in hits)
        return zip(scores[at], ids[at], strict=True)

    def _time(self, call: Callable[[], object], share: float = 1.0, scale: float = 1.0) -> Timing:
        timing = measure(self.machine, lambda _: call(), [None], self.seconds, share)
        return replace(timing, ms=timing.ms * scale)


def agreement(found: Sequence[Any], truth: list[Answer]) -> float:
    """The share of the checked queries for which a peer found the right rows, in any order."""
    return sum(set(ids) == set(want) for ids, (_, want) in zip(found, truth, strict=False)) / len(truth)


CASES = {
    case.__name__: case for case in (Joins.knn_graph, Joins.pairs, Joins.search_range, Joins.groups, Joins.duplicates)
}


def main() -> int:
    command = Command("joins", __doc__, seconds=0.3)
    command.add_argument("--sample", type=int, help="how many query rows a peer's whole-corpus join is timed on")
    run = command.start()
    cases, (count, dtype, sample) = run.select(CASES), SIZES[run.machine.device]
    count = run.scaled(count) // COPY_EVERY * COPY_EVERY
    joins = Joins(run.machine, count, dtype, max(CHECKED, run.options.sample or sample), run.options.seconds)
    for name in cases:
        with run.report.case(name, f"{count:,} x {DIM} {dtype}") as result:
            CASES[name](joins, result)
    return run.finish(joins.libraries)


if __name__ == "__main__":
    sys.exit(main())
