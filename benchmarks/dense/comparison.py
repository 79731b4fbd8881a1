"""Check, then time, sluicedb and its peers on one corpus."""

from collections.abc import Callable, Mapping, Sequence
from functools import cached_property, partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

import sluicedb
from benchmarks.corpora import Corpus
from benchmarks.dense.cases import Search
from benchmarks.dense.peers import Peer
from benchmarks.machines import Array, Machine
from benchmarks.report import OURS, Result, Timing
from benchmarks.timing import measure
from benchmarks.truth import exact_search

CHECKED = 32  # queries whose answers are checked


class DenseComparison:
    """Indexes and right answers are made on first use, and shared by the corpus's cases."""

    def __init__(
        self, machine: Machine, corpus: Corpus, metric: str, peers: Mapping[str, Callable[[Array], Peer]]
    ) -> None:
        self.machine = machine
        self.corpus = corpus
        self.metric = metric
        self.makers = peers
        self.peers: dict[str, Peer] = {}
        self.truths: dict[tuple[str, int], tuple[NDArray[np.float32], NDArray[np.int64]]] = {}

    @cached_property
    def index(self) -> sluicedb.Index:
        return sluicedb.Index.build(self.corpus.rows, metric=self.metric, device=self.machine.device)

    def run(self, search: Search, seconds: float, result: Result) -> None:
        result.timings[OURS] = self._time_ours(search, seconds)
        for name in self.makers:
            with result.skipping(name):
                result.timings[name] = self._time_peer(self._peer(name), search, seconds)

    def _time_ours(self, search: Search, seconds: float) -> Timing:
        batches = self.corpus.batches(search.batch)
        call = partial(self.index.search, k=search.k)
        self._check_ours(call, batches, search)
        timing = measure(self.machine, call, batches, seconds)
        self._check_ours(call, batches, search)  # the plan may have changed while it was timed
        return timing

    def _check_ours(self, call: Callable[[Array], Any], batches: Sequence[Array], search: Search) -> None:
        hits = [call(batch) for batch in _checked(batches)]
        scores, ids = self._truth(self.metric, search.k)
        wrong = (self._join([h.ids for h in hits]) != ids) | (self._join([h.scores for h in hits]) != scores)
        if wrong.any():
            raise AssertionError(f"{wrong.any(1).sum()} of {CHECKED} queries differ from the float64 reference")

    def _time_peer(self, peer: Peer, search: Search, seconds: float) -> Timing:
        batches = [peer.prepare(batch) for batch in self.corpus.batches(search.batch)]
        call = partial(peer.search, k=search.k)
        found = self._join([call(batch) for batch in _checked(batches)])
        _, ids = self._truth(peer.metric, search.k)
        agreement = (np.sort(found) == np.sort(ids)).all(1).mean()  # the right rows in any order will do
        return measure(self.machine, call, batches, seconds, float(agreement))

    def _peer(self, name: str) -> Peer:
        if name not in self.peers:
            self.machine.settle()
            self.peers[name] = self.makers[name](self.corpus.rows)
        return self.peers[name]

    def _truth(self, metric: str, k: int) -> tuple[NDArray[np.float32], NDArray[np.int64]]:
        if (metric, k) not in self.truths:
            queries = self.corpus.queries[:CHECKED]
            self.truths[metric, k] = exact_search(self.machine, self.corpus.rows, queries, k, metric)
        return self.truths[metric, k]

    def _join(self, parts: Sequence[Array]) -> NDArray[Any]:
        return np.vstack([self.machine.to_numpy(part) for part in parts])[:CHECKED]


def _checked(batches: Sequence[Array]) -> Sequence[Array]:
    """The batches that hold the checked queries."""
    return batches[: -(-CHECKED // len(batches[0]))]
