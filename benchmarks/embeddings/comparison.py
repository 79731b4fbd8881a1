"""Check, then time, sluicedb and its peers on one file. Each contender runs all its cases before the next is built."""

import gc
import math
import sys
import traceback
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

import sluicedb
from benchmarks.command import Run
from benchmarks.dense.peers import Peer
from benchmarks.embeddings.approximate import RECALL, Approximate, Partitioned, least_effort, nn_descent_graph
from benchmarks.embeddings.cases import Case, Embeddings, K
from benchmarks.embeddings.judge import Judge
from benchmarks.embeddings.trial import Answers, Trial, gather
from benchmarks.machines import Array
from benchmarks.report import OURS, Result, Timing, describe, figure
from benchmarks.timing import once_ms
from sluicedb.host import threads

CHECKED = 32  # queries whose scores and ids must equal the reference's
CPU_SCAN_BATCH = 500  # enough for a matrix product to run at its full speed
REHEARSAL_ROWS = 20_000
REPEATED_MS = 100  # a quicker search is run twice for its point of a curve
GRAPH_REQUESTS = (0.7, 0.8, 0.9)


class Comparison:
    """Adds a result for each case to the report, and saves the report whenever one of them gains a figure."""

    def __init__(self, run: Run, name: str, data: Embeddings, cases: list[Case]) -> None:
        self.machine, self.options, self.report, self.data = run.machine, run.options, run.report, data
        self.judge = Judge(run.machine, data, cases, run.options.metric)
        self.results = {case: Result(f"{name}/{case.name}", f"{data}; {case.work}") for case in cases}
        self.builds = Result(f"{name}/build", str(data))
        self.report.results += [*self.results.values(), self.builds]
        self.name, self.libraries = name, list[str]()

    def ours(self) -> None:
        build = partial(sluicedb.Index.build, metric=self.options.metric, device=self.machine.device)
        index, rows = None, self.data.rows
        with self._recording(self.builds, OURS):
            build(rows[: 5 * REHEARSAL_ROWS] if self.machine.device == "cpu" else rows)  # compiles the kernels
            index = self._build(OURS, build)
            self.builds.figures[f"{OURS} sketches, bytes a row"] = index.memory().sketches / len(index)
        if index is None:
            return
        for case in (case for case in self.results if not case.recall):
            self._add_ours(case, index, self._our_graph if case.source == "rows" else self._our_search)
        if any(case.recall for case in self.results):
            index.partition()  # compiles the kernels
            self.approximate(OURS, lambda _: Partitioned(index))
        for case in (case for case in self.results if case.recall and case.source == "rows"):
            self._add_ours(case, index, self._our_probed_graph)

    def _add_ours(self, case: Case, index: sluicedb.Index, measure: Callable[..., Timing | None]) -> None:
        with self._recording(self.results[case], OURS):
            if timing := measure(index, case):
                self.results[case].timings[OURS] = timing

    def scans(self, makers: Mapping[str, Callable[[Array], Peer]]) -> None:
        """All take the headline cases. The fastest in the first of those then takes the other cases."""
        exact = [case for case in self.results if not case.recall]
        headline = [case for case in exact if case.headline]
        others = [case for case in exact if not case.headline and OURS in self.results[case].timings]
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
        """Build an index, and time it in each case at the least effort that reaches the case's recall."""
        cases, peer = [case for case in self.results if case.headline and (case.recall or name != OURS)], None
        if not cases:
            return
        with self._recording(self.builds, name):
            gc.collect()
            if self.machine.device != "cpu" and name != OURS:
                make(self.data.rows[:REHEARSAL_ROWS])  # loads the kernels
            peer = self._build(f"{name} partition" if name == OURS else name, make)
            self.libraries += filter(None, [peer.library])
        tried: dict[Case, dict[int, tuple[float, float]]] = {}
        count = len(self.data.queries["held out"])
        everything = Case("large", "held out", count, count)
        for case in cases if peer else ():
            with self._recording(self.results[case], name):
                on = replace(case, name="", recall=None) if peer.recall_varies_with_batch else everything
                on = everything if on.batch == count else on
                tuned = self._tune(peer, on, case.recall or RECALL, tried.setdefault(on, {}))
                self.results[case].timings[name] = self._time_approximate(peer, case, *tuned)
        if points := tried.get(everything):
            curve = [[recall, 1000 * count / ms] for recall, ms in sorted(points.values())]
            self.report.extras.setdefault("curves", {}).setdefault(self.name, {})[name] = curve

    def graph_by_descent(self) -> None:
        for case in (case for case in self.results if case.source == "rows" and case.recall):
            with self._recording(self.results[case], "nndescent"):
                nn_descent_graph(self.data.rows[:REHEARSAL_ROWS])  # loads the kernels
                graph, ms = once_ms(self.machine, partial(nn_descent_graph, self.data.rows))
                self.results[case].timings["nndescent"] = Timing(ms, self._graph_recall(case, graph, "l2"))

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
        if not self._graph_is_affordable(case, partial(index.search, k=case.k), len(index)):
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

    def _tune(
        self, peer: Approximate, case: Case, wanted: float, tried: dict[int, tuple[float, float]]
    ) -> tuple[int, float]:
        """`least_effort`. `tried` keeps the recall and the milliseconds at each effort."""
        trial = self._trial(case, peer.prepare)

        def recall_at(effort: int) -> float:
            if effort not in tried:
                search = next(iter(peer.searches(effort, trial.batch).values()))
                ms, answers = trial.time_all(search)
                if len(trial.batches) == 1 and (ms < REPEATED_MS or not tried or self.machine.device != "cpu"):
                    ms = min(ms, trial.time_all(search)[0])
                tried[effort] = self._recall(case, trial, answers, peer.metric), ms
            return tried[effort][0]

        return least_effort(recall_at, *peer.efforts, wanted)

    def _time_approximate(self, peer: Approximate, case: Case, effort: int, recall: float) -> Timing:
        """One that falls short of the recall at its greatest effort is timed there, and still counts as a peer.

        Where sluicedb is approximate too, a single query gets one thread.
        """
        trial, wanted = self._trial(case, peer.prepare), case.recall or RECALL
        searches = list(peer.searches(effort, trial.batch).items())
        alone = bool(case.recall) and trial.batch == 1
        with threads.limit(1) if alone else nullcontext():
            ms, way = min(
                (trial.time(search, self.options.seconds, 2)[0], way)
                for way, search in searches[: 1 if alone else None]
            )
        notes = [peer.setting and f"{peer.setting} {effort}", way, f"never reached {wanted}" * (recall < wanted)]
        return Timing(ms, recall, note=", ".join(filter(None, notes)))

    def _our_probed_graph(self, index: sluicedb.Index, case: Case) -> Timing | None:
        """At the least of a few requests that reaches the case's recall, as NN-descent cannot be asked for one."""
        search = partial(index.search, k=case.k, recall=case.recall)
        if not self._graph_is_affordable(case, search, len(index)):
            return None
        for asked in (*GRAPH_REQUESTS, case.recall):
            graph, ms = min(
                (once_ms(self.machine, partial(index.knn_graph, K, recall=asked)) for _ in range(2)),
                key=lambda run: run[1],
            )
            if (recall := self._graph_recall(case, graph.ids, self.options.metric)) >= case.recall:
                break
        return Timing(ms, recall, note=f"asked for {asked}")

    def _graph_recall(self, case: Case, graph: Array, metric: str) -> float:
        """That of the first rows. The judge counts each row as its own hit, which is taken out again."""
        asked = np.arange(len(self.data.queries["rows"]))
        with_self = self.judge.recall(case, asked, np.column_stack([asked, graph[asked].astype(np.int64)]), metric)
        return (with_self * (K + 1) - 1) / K

    def _graph_is_affordable(self, case: Case, search: Callable[[Array], Any], rows: int) -> bool:
        trial = self._trial(case)
        seconds = trial.time(search, 0, 1)[0] / 1000 * rows / trial.batch
        if seconds > self.options.graph_seconds:
            self.results[case].skipped[OURS] = f"it would take about {figure(seconds)} s; see --graph-seconds"
        return seconds <= self.options.graph_seconds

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
