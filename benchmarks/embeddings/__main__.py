"""Time exact and approximate search of real embeddings, beside full scans and approximate indexes.

Name one or more .npy files, as benchmarks.real_corpus makes them, and then any cases.
"""

import gc
import sys
from pathlib import Path

from benchmarks.command import Command, Run
from benchmarks.embeddings.approximate import APPROXIMATE, RECALL
from benchmarks.embeddings.cases import HELD_OUT, Case, Embeddings, cases, open_rows, short_file
from benchmarks.embeddings.comparison import Comparison
from benchmarks.embeddings.scans import SCANS

LEGEND = (
    "Milliseconds a batch, and in brackets recall. Small batches give the mean over different queries. "
    f"An approximate index has the least effort that reaches the case's recall, or else {RECALL}, found by bisection."
)


def compare(run: Run, path: Path, rows: int, chosen: list[Case], peers: list[str]) -> list[str]:
    """Run one file's cases, and return the libraries of the peers that took part."""
    scans, approximate = SCANS[run.machine.device], APPROXIMATE[run.machine.device]
    comparison = Comparison(run, path.stem, Embeddings(run.machine, path, rows), chosen)
    comparison.ours()
    comparison.scans({name: scans[name] for name in peers if name in scans})
    for name in peers:
        if name in approximate:
            comparison.approximate(name, approximate[name])
    if "cagra" in peers:
        comparison.graph_by_descent()
    return comparison.libraries


def main() -> int:
    command = Command("embeddings", __doc__, seconds=0.3)
    known = {device: {**SCANS[device], **APPROXIMATE[device]} for device in SCANS}
    listed = "; ".join(f"{device}: {','.join(names)}" for device, names in known.items())
    command.add_argument("--peers", help=f"comma-separated names, or 'none' (default: all; {listed})")
    command.add_argument("--metric", choices=["cosine", "dot", "l2"], default="dot", help="sluicedb's metric")
    command.add_argument("--graph-seconds", type=float, default=10, help="skip a knn_graph that would take longer")
    run = command.start()
    options, device = run.options, run.machine.device
    paths = [Path(name) for name in options.cases if name.endswith(".npy")]
    options.cases = [name for name in options.cases if not name.endswith(".npy")]
    if not paths or len({path.stem for path in paths}) < len(paths):
        command.error("name one or more .npy files, each with a different name")
    rows = {}
    for path in paths:
        try:
            rows[path] = run.scaled(len(open_rows(path)) - HELD_OUT)
        except (OSError, ValueError, EOFError) as error:
            command.error(f"cannot use {path}: {error}")
    every = {
        f"{path.stem}/{case.name}": (path, case)
        for path in paths
        for case in cases(device)
        if case.source != "short" or short_file(path).exists()
    }
    chosen, peers, libraries = [every[name] for name in run.select(every)], list(run.peers(known[device])), []
    run.report.legend = LEGEND
    for path in paths:
        if its_cases := [case for file, case in chosen if file == path]:
            libraries += compare(run, path, rows[path], its_cases, peers)
            gc.collect()  # the next file needs the memory
    return run.finish(libraries)


if __name__ == "__main__":
    sys.exit(main())
