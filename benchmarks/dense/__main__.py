"""Check sluicedb's dense search against float64, then time it beside its peers."""

import gc
import sys
from dataclasses import replace

from benchmarks import corpora
from benchmarks.command import Command, Run
from benchmarks.dense import cases, maintenance
from benchmarks.dense.cases import DataSet, Search
from benchmarks.dense.comparison import DenseComparison
from benchmarks.dense.peers import PEERS
from benchmarks.machines import Machine


def make_corpus(machine: Machine, data: DataSet) -> corpora.Corpus:
    generate = corpora.gaussian if data.kind == "Gaussian" else corpora.unprunable
    return generate(machine, data.rows, data.dim, data.dtype)


def run_data_set(run: Run, data: DataSet) -> list[str]:
    """Run its cases, and return the libraries of the peers that took part."""
    machine, options, comparison = run.machine, run.options, None
    peers = run.peers(PEERS[machine.device])
    for work in data.work:
        detail = f"; batch {work.batch}, k={work.k}" if isinstance(work, Search) else ""
        with run.report.case(data.case(work), f"{data}{detail}") as result:
            comparison = comparison or DenseComparison(machine, make_corpus(machine, data), options.metric, peers)
            if isinstance(work, Search):
                comparison.run(work, options.seconds, result)
            else:
                result.figures = maintenance.MEASURES[work](machine, comparison.corpus, options.metric)
    return [peer.library for peer in comparison.peers.values()] if comparison else []


def main() -> int:
    command = Command("dense", __doc__, seconds=0.3)
    command.add_argument("--peers", help="comma-separated names, or 'none' (default: all of the device's)")
    command.add_argument("--metric", choices=["cosine", "dot", "l2"], default="cosine", help="sluicedb's metric")
    run = command.start()
    data_sets, libraries = cases.DATA_SETS[run.machine.device], []
    chosen = run.select(cases.names(data_sets))
    for data in data_sets:
        if not (work := [each for each in data.work if data.case(each) in chosen]):
            continue
        libraries += run_data_set(run, replace(data, work=work, rows=run.scaled(data.rows)))
        gc.collect()  # the next corpus needs the memory
    return run.finish(libraries)


if __name__ == "__main__":
    sys.exit(main())
