"""Check, then time, sluicedb and its peers on one file. Each contender runs all its cases before the next is built."""

import gc
import math
import sys
import traceback
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

import sluicedb
from benchmarks.command import Run
from benchmarks.dense.peers import Peer
from benchmarks.embeddings.approximate import RECALL, Approximate, least_effort
from benchmarks.embeddings.cases import Case, Embeddings, K
from benchmarks.embeddings.judge import Judge
from benchmarks.embeddings.trial import Answers, Trial, gather
from benchmarks.machines import Array
from benchmarks.report import OURS, Result, Timing, describe, figure
from benchmarks.timing import once_ms

CHECKED = 32  # queries whose scores and ids must equal the reference's
CPU_SCAN_BATCH = 500  # enough for a matrix product to run at its full speed
REHEARSAL_ROWS = 20_000


class Comparison:
    """Adds a result for each case to the report, and saves the report whenever one of them gains a figure."""

    def __init__(self, run: Run, name: str, data: Embeddings, cases: list[Case]) -> None:
        self.machine, self.options, self.report, self.data = run.machine, run.options, run.report, data
        self.judge = Judge(run.machine, data, cases, run.options.metric)
        self.results = {case: Result(f"{name}/{case.name}", f"{data}; {case.work}") for case in cases}
        self.builds = Result(f"{name}/build", str(data))
        self.report.results += [*self.results.values(), self.builds]
        self.libraries: list[str] = []

    def ours(self) -> None:
        build = partial(sluicedb.Index.build, metric=self.options.metric, device=self.machine.device)
        index, rows = None, self.data.rows
        with self._recording(self.builds, OURS):
            build(rows[: 5 * REHEARSAL_ROWS] if self.machine.device == "cpu" else rows)  # compiles the kernels
            index = self._build(OURS, build)
            self.builds.figures[f"{OURS} sketches, bytes a row"] = index.memory().sketches / len(index)
        for case, result in self.results.items() if index else ():
            with self._recording(result, OURS):
                if timing := (self._our_graph if case.source == "rows" else self._our_search)(index, case):
                    result.timings[OURS] = timing

    def scans(self, makers: Mapping[str, Callable[[Array], Peer]]) -> None:
        """All take the headline cases. The fastest in the first of those then takes the other cases."""
        headline = [case for case in self.results if case.headline]
        others = [case for case, result in self.results.items() if not case.headline and OURS in result.timings]
        peers = {}
        for name, make in makers.items():
            with self._recording(self.builds, name):
                peers[name] = make(self.data.rows)
                self.machine.settle()
                self.libraries.append(peers[name].library)
            if name in peers:
                self._time_scan(name, peers[name], headline)
        timings = self.results[headline[0]].timings if headline else {}
        ranked = sorted((name for name in peers if name in timings), key=lambda name: timings[name].ms)
        for name in (ranked[:1] or peers) if others else ():
            self.machine.settle()
            self._time_scan(name, peers[name], others)

    def approximate(self, name: str, make: Callable[[Array], Approximate]) -> None:
        cases, peer = [case for case in self.results if case.headline], None
        if not cases:
            return
        with self._recording(self.builds, name):
            gc.collect()
            if self.machine.device != "cpu":
                make(self.data.rows[:REHEARSAL_ROWS])  # loads the kernels
            peer = self._build(name, make)
            self.libraries.append(peer.library)
        tuned: dict[Case, tuple[int, float]] = {}
        everything = len(self.data.queries["held out"])
        for case in cases if peer else ():
            with self._recording(self.results[case], name):
                on = case if peer.recall_varies_with_batch else replace(cases[0], count=everything, batch=everything)
                tuned[on] = tuned.get(on) or self._tune(peer, on)
                self.results[case].timings[name] = self._time_approximate(peer, case, *tuned[on])

    def _our_search(self, index: sluicedb.Index, case: Case) -> Timing:
        trial, search = self._trial(case), partial(index.search, k=case.k)
        self._check(case, trial, trial.answer(search, CHECKED))
        if self.judge.machine is self.machine:
            self.machine.settle()
        ms, answers = trial.time(search, self.options.seconds, 3)
        self._check(case, trial, answers)
        return Timing(ms, 1.0)

    def _check(self, case: Case, trial: Trial, answers: Answers) -> None:
        scores, ids = gather(hits.scores for hits in answers.values()), gather(hits.ids for hits in answers.values())
        asked = trial.asked(answers)
        sample = slice(None, None, math.ceil(len(asked) / CHECKED))
        _require_equal((scores[sample], ids[sample]), self.judge.exact(case, asked[sample]))
        if (recall := self.judge.recall(case, asked, ids, self.options.metric)) != 1:
            raise AssertionError(f"recall is {recall} over {len(asked):,} queries")

    def _our_graph(self, index: sluicedb.Index, case: Case) -> Timing | None:
        trial = self._trial(case)
        seconds = trial.time(partial(index.search, k=case.k), 0, 1)[0] / 1000 * len(index) / trial.batch
        if seconds > self.options.graph_seconds:
            self.results[case].skipped[OURS] = f"it would take about {figure(seconds)} s; see --graph-seconds"
            return None
        small = sluicedb.Index.build(self.data.rows[:REHEARSAL_ROWS], self.options.metric, device=self.machine.device)
        small.knn_graph(K)  # compiles the kernels
        graph, ms = once_ms(self.machine, partial(index.knn_graph, K))
        asked = np.arange(0, trial.batch, math.ceil(trial.batch / CHECKED))
        scores, ids = self.judge.exact(case, asked)
        others = np.argsort(ids == asked[:, None], axis=1, kind="stable")[:, :K]
        right = np.take_along_axis(scores, others, 1), np.take_along_axis(ids, others, 1)
        _require_equal((graph.scores[asked], graph.ids[asked]), right)
        return Timing(ms, 1.0)

    def _time_scan(self, name: str, peer: Peer, cases: list[Case]) -> None:
        for case in cases:
            with self._recording(self.results[case], name):
                part = min(case.batch, CPU_SCAN_BATCH) if self.machine.device == "cpu" else case.batch
                trial = self._trial(case if part == case.batch else replace(case, count=part, batch=part), peer.prepare)
                ms, answers = trial.time(partial(peer.search, k=case.k), self.options.seconds, 1)
                recall = self._recall(case, trial, answers, peer.metric)
                queries = self.data.rows if case.source == "rows" else self.data.queries[case.source][: case.batch]
                note = f"scaled from {trial.batch:,} queries" if trial.batch < len(queries) else ""
                self.results[case].timings[name] = Timing(ms * len(queries) / trial.batch, recall, note=note)

    def _tune(self, peer: Approximate, case: Case) -> tuple[int, float]:
        trial = self._trial(case, peer.prepare)

        def recall_at(effort: int) -> float:
            search = next(iter(peer.searches(effort, trial.batch).values()))
            return self._recall(case, trial, trial.answer(search), peer.metric)

        return least_effort(recall_at, *peer.efforts)

    def _time_approximate(self, peer: Approximate, case: Case, effort: int, recall: float) -> Timing:
        """One that falls short of the recall at its greatest effort is timed there, and still counts as a peer."""
        trial = self._trial(case, peer.prepare)
        searches = peer.searches(effort, trial.batch).items()
        ms, way = min((trial.time(search, self.options.seconds, 2)[0], way) for way, search in searches)
        notes = [f"{peer.setting} {effort}", way, f"never reached {RECALL}" * (recall < RECALL)]
        return Timing(ms, recall, note=", ".join(filter(None, notes)))

    def _trial(self, case: Case, prepare: Callable[[Array], Array] = lambda queries: queries) -> Trial:
        return Trial(self.machine, self.data.queries[case.source][: case.count], case.batch, prepare)

    def _recall(self, case: Case, trial: Trial, answers: Answers, metric: str) -> float:
        return self.judge.recall(case, trial.asked(answers), gather(answers.values()).astype(np.int64), metric)

    def _build(self, name: str, make: Callable[[Array], Any]) -> Any:
        built, ms = once_ms(self.machine, partial(make, self.data.rows))
        self.builds.figures[f"{name} build, s"] = ms / 1000
        return built

    @contextmanager
    def _recording(self, result: Result, name: str) -> Iterator[None]:
        """Print and save what a contender adds to a result. An error skips a peer, or fails sluicedb's case."""
        known = set(result.figures)
        try:
            with result.skipping(name):
                yield
        except Exception as error:
            traceback.print_exc(limit=-4)
            result.error = describe(error)
        news = [f"{label}: {figure(value)}" for label, value in result.figures.items() if label not in known]
        if timing := result.timings.get(name):
            news.append(f"{name} {figure(timing.ms)} ms, recall {timing.agreement:.4f}")
            if name != OURS and OURS in result.timings:
                news.append(f"{timing.ms / result.timings[OURS].ms:.2f} times ours")
            news.append(timing.note)
        news.append(f"{name} skipped: {result.skipped[name]}" if name in result.skipped else "")
        news.append(f"FAILED: {result.error}" if name == OURS and result.error else "")
        if any(news):
            print(f"{result.case:<17} {'; '.join(filter(None, news))}", file=sys.stderr, flush=True)
        self.report.save()


def _require_equal(found: tuple[Array, Array], right: tuple[Array, Array]) -> None:
    if (wrong := ((found[0] != right[0]) | (found[1] != right[1])).any(1)).any():
        raise AssertionError(f"{wrong.sum()} of {len(wrong)} queries differ from the float64 reference")
